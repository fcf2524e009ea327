"""A stored run: each judged query with its trace, the manifest that says how it was made, and what it cost."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ranktrace.internal import Call, InputError, Trace
from ranktrace_collector import REVISIONS as REVISIONS
from ranktrace_collector import RunQuery, RunRecord, Selection, Store
from ranktrace_evaluation import formats
from ranktrace_evaluation.acceptances import Acceptance, acceptances
from ranktrace_evaluation.formats import listing
from ranktrace_evaluation.metrics import DEFAULT_METRICS, Judgments, Metric

_TRACES_PER_READ = 500


@dataclass(frozen=True)
class JudgedQuery:
    """Ids and metadata are redacted like the run's traces."""

    id: str
    trace: Trace | None
    """None for a query that a TREC run lacks, or whose trace has been deleted."""
    judgments: Judgments
    metadata: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None
    """Why it failed. A failed query scores zero."""
    not_in_corpus: tuple[str, ...] = ()
    """Relevant ids that the corpus lacks. Empty too if no corpus was given."""
    stale: Mapping[str, str] = field(default_factory=dict)
    """Judged ids whose pinned evidence was `deleted` or `edited`."""
    index_incomplete: bool = False
    warmup: bool = False
    """It is scored like any other, but its times are in no figure."""
    attempts: int = 1
    timing_ms: Mapping[str, float] = field(default_factory=dict)
    """`retry`, spent on failed attempts and the waits between them; for a service, `network` and `server` too."""
    model_labelled: frozenset[str] = frozenset()
    """Those of the judged ids whose grade a language model gave. The store keeps these apart from people's."""
    keys_unknown: bool = False
    """Some candidates may be chunks of unjudged documents, and the run does not say of which. It is not stored."""

    @property
    def milliseconds(self) -> float | None:
        """The latency that counts: None for a warm-up, a failure, or a ranking that was made elsewhere."""
        root = self.trace.root if self.trace and self.error is None and not self.warmup else None
        return root.milliseconds or None if root else None

    @property
    def ids(self) -> list[str]:
        """The ranking that is scored."""
        ranking = self.trace.ranking if self.trace and self.error is None else None
        return ranking.ids if ranking else []

    @property
    def relevant(self) -> list[str]:
        return [key for key, grade in self.judgments.grades.items() if grade > 0]


@dataclass(frozen=True)
class Run:
    id: str
    name: str
    manifest: Mapping[str, Any]
    metrics: tuple[Metric, ...]
    """Those it was evaluated with. Any other can be computed from its queries."""
    queries: Sequence[JudgedQuery]
    accepted: frozenset[Acceptance] = frozenset()
    """By the users of its store."""


def load_run(store: Store, name_or_id: str) -> Run:
    """A name means the newest run of that name."""
    record = find_run(store, name_or_id)
    queries = tuple(judged_queries(store, store.run_queries(record.id)))
    return Run(record.id, record.name, record.manifest, run_metrics(record), queries, acceptances(store))


def find_run(store: Store, name_or_id: str) -> RunRecord:
    runs = store.runs()
    for record in (*(run for run in runs if run.id == name_or_id), *(run for run in runs if run.name == name_or_id)):
        lost = [each for each in store.damage() if each.table == "runs" and each.written_ns > record.created_ns]
        if lost and record.id != name_or_id:
            raise InputError(
                f"the newest run named {name_or_id!r} may be lost; to use an older one, give its id, {record.id}. "
                f"The cause: {lost[0].description}."
            )
        return record
    if not runs:
        raise InputError(
            f"no run {name_or_id!r}: this store has none. Make one with `ranktrace evaluate`, or see --db."
        )
    raise InputError(f"no run {name_or_id!r}. The runs, newest first: {listing([run.name for run in runs])}.")


def need_labels(run: Run | RunRecord, what: str = "quality") -> None:
    if unlabelled := run.manifest.get("unlabelled"):
        raise InputError(
            f"{run.name} has no judgments for {formats.queries(unlabelled)}, so its {what} is not "
            f"known. To have a model label them, give `ranktrace judge` the run {run.id} and a --model."
        )


def run_metrics(record: RunRecord) -> tuple[Metric, ...]:
    return tuple(map(Metric.parse, record.manifest.get("metrics", ()))) or DEFAULT_METRICS


def judged_queries(store: Store, rows: Sequence[RunQuery]) -> Iterator[JudgedQuery]:
    """Join rows to their traces, in order, holding a few hundred traces at a time."""
    for start in range(0, len(rows), _TRACES_PER_READ):
        part = rows[start : start + _TRACES_PER_READ]
        ids = tuple(row.trace for row in part if row.trace)
        traces = {trace.id: trace for batch in (store.traces(Selection(ids=ids)) if ids else ()) for trace in batch}
        for row in part:
            yield judged_query(row, traces.get(row.trace or ""))


def judged_query(row: RunQuery, trace: Trace | None) -> JudgedQuery:
    details = row.details or {}
    by_model = details.get("model_grades", {})
    judgments = Judgments(
        {**by_model, **row.judgments} if by_model else row.judgments,
        details.get("aliases", {}),
        frozenset(details.get("ignored", ())),
        details.get("ages", {}),
        details.get("by_text", False),
        details.get("further", {}),
        frozenset(details.get("unread", ())).union(_remote_ids(trace) if details.get("by_text") else ()),
    )
    error = row.error if trace or row.error else "its trace is no longer in the store"
    return JudgedQuery(
        row.query_id,
        trace,
        judgments,
        row.metadata,
        error,
        not_in_corpus=tuple(details.get("not_in_corpus", ())),
        stale=details.get("stale", {}),
        index_incomplete=details.get("index_incomplete", False),
        warmup=details.get("warmup", False),
        attempts=1 + details.get("retries", 0),
        timing_ms=details.get("timing_ms", {}),
        model_labelled=frozenset(by_model),
    )


def _remote_ids(trace: Trace | None) -> set[str]:
    """The candidates that only another service had. Its calls join the trace later, and their texts never do."""
    ids: dict[bool, set[str]] = {True: set(), False: set()}
    for call in filter(None, (trace.root, *trace.calls) if trace else ()):
        for ranking in filter(None, (*call.received, call.output, call.cut)):
            ids["remote" in call.wiring.flags].update(ranking.ids)
    return ids[True] - ids[False]


def to_row(query: JudgedQuery) -> RunQuery:
    grades = dict(query.judgments.grades)
    details = {
        "model_grades": {id: grades.pop(id) for id in sorted(query.model_labelled)},
        "aliases": dict(query.judgments.aliases),
        "ignored": sorted(query.judgments.ignored),
        "ages": dict(query.judgments.ages),
        "by_text": query.judgments.by_text,
        "further": dict(query.judgments.further),
        "unread": sorted(query.judgments.unread),
        "not_in_corpus": list(query.not_in_corpus),
        "stale": dict(query.stale),
        "index_incomplete": query.index_incomplete,
        "warmup": query.warmup,
        "retries": query.attempts - 1,
        "timing_ms": dict(query.timing_ms),
    }
    trace = query.trace.id if query.trace else None
    used = {key: value for key, value in details.items() if value}
    return RunQuery(query.id, trace, grades, query.metadata, query.error, used or None)


MODEL_LABELLED = "model-labelled"
"""The tag of a run that has `ModelLabels`."""
ChunkScoring = Literal["by_parent", "by_id"]


@dataclass(frozen=True)
class ManifestOperator:
    """One operator of the pipeline graph, or the pipeline itself, over all the queries that succeeded."""

    name: str
    """The operator's name, or `name#2` for its second call. An untraced step is named for its place."""
    kind: str
    """An operator's kind, `untraced` or `pipeline`."""
    inputs: tuple[str, ...] = ()
    """The steps whose lists it received in any query. For the pipeline, those that gave its result."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """The arguments that had one value throughout. So that no query's text is kept, a text must also be a default,
    or have come with two different queries."""
    varying: tuple[str, ...] = ()
    """The names of its other arguments: those that changed with the query, or whose value was not recorded."""
    rule: Mapping[str, Any] | None = None
    """The rule that it declares, with its parameters. None if it declares none."""
    cost: float = 0.0
    """Its declared price for a call."""
    cost_per_candidate: float = 0.0
    """Its declared price for each candidate that it is given."""


@dataclass(frozen=True)
class Options:
    """Choices that change what a score means. Runs that differ in these are not comparable."""

    match_on: str | None = None
    """`--match-on`: the field whose value is a candidate's judged id. None if it was not given."""
    match_pattern: str | None = None
    """`--match-pattern`: its first group in a candidate's id is the judged id. None if it was not given."""
    exclude_query_id: bool = False
    """Whether a result with the query's own id was skipped."""
    approved_only: bool = False
    """Whether judgments that await review were left out."""
    excluded_ids: str | None = None
    """How many ids the dataset's queries exclude, and a hash of them. None if they exclude none."""


@dataclass(frozen=True)
class Execution:
    """Choices that change latency and failures, but not what a score means."""

    concurrency: int = 1
    """How many queries were in flight at once."""
    timeout: float | None = None
    """The seconds that a query was allowed. None if there was no limit."""
    retries: int = 0
    """How many further tries a failed query was allowed."""
    warmup: int = 0
    """How many of each process's first queries were scored but not timed."""
    resumed: int = 0
    """How many queries were answered by an earlier, interrupted process."""
    workers: int = 0
    """How many Ray workers answered, or 0. If any did, the manifest's `platform` is theirs."""


@dataclass(frozen=True)
class Git:
    commit: str | None = None
    """The commit's hash. None before the first commit."""
    branch: str | None = None
    """The branch's name. None if no branch is checked out."""
    dirty: bool = False
    """Whether a tracked file differs from the commit."""


@dataclass(frozen=True)
class Stale:
    """A judgment that is about content which the corpus no longer has."""

    query_id: str
    doc_id: str
    change: Literal["deleted", "edited"]
    """What happened to the document since it was judged."""


@dataclass(frozen=True)
class ModelLabels:
    """For a run that `judge` copied, or whose qrels name a model."""

    model: str
    """The model, as `PROVIDER:NAME`."""
    copy_of: str
    """The id of the original run. Empty if the labels came from qrels, as are `pooled` and `prompt_hash` then."""
    pooled: tuple[str, ...]
    """The ids of the runs whose top results it judged."""
    depth: int
    """How many results of each run it judged for a query. 0 if the labels came from qrels."""
    only_unjudged: bool
    """Whether the model only filled the gaps in people's judgments. If not, only its labels are scored."""
    prompt_hash: str
    """A hash of the prompt's template."""
    caution: str
    """The warning that goes with every score. It says how far the model agreed with people."""


@dataclass(frozen=True)
class Manifest:
    """What was run, on which data, and with which versions. The store keeps it as JSON.

    It holds no query text, error message, header, credential or absolute path.
    """

    ranktrace: str = ""
    """The version of ranktrace that made the run."""
    source: Literal["callable", "http", "trec_run"] = "callable"
    """Whether a function, an HTTP service or a run file was evaluated."""
    target: str = ""
    """The callable; the service's URL without credentials or query string; or the run file."""
    k: int | None = None
    """The `k` that the target was given, if any. It is part of the pipeline, so comparable runs may differ in it."""
    metrics: tuple[str, ...] = ()
    """The names of the metrics that it was evaluated with."""
    files: Mapping[str, str] = field(default_factory=dict)
    """The paths of the `queries`, `qrels` and `corpus` files. One outside the working folder has only its name."""
    limit: int | None = None
    """`--limit`. None if all queries were run."""

    label_hash: str | None = None
    """A hash of the judgments, including those of `missing`. Their order and file format do not affect it."""
    query_hash: str | None = None
    """A hash of the queries' ids, texts, filters and time anchors. None if they have no text, as in a TREC run."""
    corpus_hash: str | None = None
    """A hash of every document's id and content, in any order. None if no corpus was given."""
    options: Options = Options()
    """The options that change what a score means."""
    chunks: ChunkScoring | None = None
    """Whether chunks earned the grade of the parent that they name. None if none named a judged parent, or if
    `--match-on` or `--match-pattern` decided."""
    model_labels: ModelLabels | None = None
    """How a language model made its labels. None if people made them all."""
    unlabelled: int = 0
    """How many queries were run with no judgments, for a model to label. They are counted in `n`."""

    revisions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The declared values of `version`, `corpus`, `index` and `model`. More than one of a kind means a mixed run."""
    pipeline: tuple[ManifestOperator, ...] = ()
    """The operators in the order in which they finish, so the pipeline itself is last."""
    execution: Execution = Execution()
    """How the queries were sent."""
    dependencies: Mapping[str, str] = field(default_factory=dict)
    """The version of each installed distribution."""
    platform: Mapping[str, str] = field(default_factory=dict)
    """The machine's `python`, `system`, `machine` and `cpus`."""
    git: Git | None = None
    """The state of the git repository. None outside one."""
    seed: int | None = None
    """`--seed`. None if it was not given."""
    tags: tuple[str, ...] = ()
    notes: str | None = None

    missing: tuple[str, ...] = ()
    """The ids of judged queries that were not run, for having no text. They are not counted in `n`."""
    stale: tuple[Stale, ...] = ()
    """The judgments whose document has been edited or deleted since."""
    unverified: int = 0
    """How many judgments are pinned to a document's content that could not be checked, as without a corpus."""
    pending: int = 0
    """How many judgments await review, and were scored even so."""
    index_incomplete: bool = False
    """Whether a flag, a trace or a service's reply said that the index lacks part of the corpus."""

    n: int = 0
    failed: int = 0
    unjudged: int = 0
    """How many queries were left out for having no judgments."""
    scores: Mapping[str, float] = field(default_factory=dict)
    """The mean of each metric."""
    latency_ms: Mapping[str, float] = field(default_factory=dict)
    cost_per_1000: float | None = None
    """The cost of 1,000 searches, estimated from declared prices. None if no price is declared."""
    warnings: tuple[str, ...] = ()
    """Only the warnings that cannot be worked out again from its queries. Its evaluation has them all."""


def read_manifest(stored: Mapping[str, Any]) -> Manifest:
    """Absent keys take their defaults, and unknown ones are passed over."""
    from pydantic import ValidationError

    try:
        manifest: Manifest = _adapter().validate_python(dict(stored))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InputError(f"a run's manifest is damaged at `{where}`: {first['msg']}. Evaluate it again.") from None
    return manifest


def model_warnings(stored: Mapping[str, Any]) -> tuple[str, ...]:
    """What must be said beside the scores of a run with this manifest: nothing, unless it is model-labelled."""
    return (stored["model_labels"]["caution"],) if stored.get("model_labels") else ()


@functools.cache
def _adapter() -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(Manifest)


USAGE = "model_usage"
"""In a search's metadata: `replies`, `cached`, `uncounted`, `input_tokens` and `output_tokens` of language models."""


def model_usage(trace: Trace) -> dict[str, int]:
    usage = (trace.labels or {}).get("metadata", {}).get(USAGE)
    return {name: n for name, n in usage.items() if isinstance(n, int)} if isinstance(usage, dict) else {}


def size(call: Call) -> int:
    """How many candidates the call was given."""
    return sum([len(ranking.ids) + ranking.omitted for ranking in call.received if ranking is not None])


def cost(call: Call) -> float:
    wiring = call.wiring
    return wiring.cost + wiring.cost_per_candidate * size(call) if wiring.cost_per_candidate else wiring.cost


def search_cost(trace: Trace) -> float | None:
    """Its calls' costs, and any price set on the search as a whole. None if nothing declares a price."""
    priced = [
        call for call in (*trace.calls, trace.root) if call and (call.wiring.cost or call.wiring.cost_per_candidate)
    ]
    return sum(map(cost, priced)) if priced else None
