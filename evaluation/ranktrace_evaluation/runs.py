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
            f"known. Have a model label them with `ranktrace judge {run.id}`."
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
    """`name#2` for an operator's second call. An untraced step is named for its place."""
    kind: str
    """An operator's kind, `untraced` or `pipeline`."""
    inputs: tuple[str, ...] = ()
    """The stages whose lists it received in any query. For the pipeline, those that gave its result."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """The arguments that had one value throughout."""
    varying: tuple[str, ...] = ()
    """The names of its other arguments: those that changed with the query, or whose value was not recorded."""
    rule: Mapping[str, Any] | None = None
    cost: float = 0.0
    cost_per_candidate: float = 0.0


@dataclass(frozen=True)
class Options:
    """Choices that change what a score means. Runs that differ in these are not comparable."""

    match_on: str | None = None
    """Candidates are judged under this field of the corpus, and not their own id."""
    match_pattern: str | None = None
    """Candidates are judged under this pattern's first group."""
    exclude_query_id: bool = False
    approved_only: bool = False
    """Judgments that await review were left out."""
    excluded_ids: str | None = None
    """How many ids the dataset's queries exclude, and a hash of them. None if they exclude none."""


@dataclass(frozen=True)
class Execution:
    """Choices that change latency and failures, but not what a score means."""

    concurrency: int = 1
    timeout: float | None = None
    """In seconds."""
    retries: int = 0
    warmup: int = 0
    resumed: int = 0
    """Queries that were answered by an earlier, interrupted process."""
    workers: int = 0
    """On Ray, how many answered. The manifest's `platform` is then theirs."""


@dataclass(frozen=True)
class Git:
    commit: str | None = None
    """None before the first commit."""
    branch: str | None = None
    dirty: bool = False
    """Whether a tracked file differs from the commit."""


@dataclass(frozen=True)
class Stale:
    """A judgment that is about content which the corpus no longer has."""

    query_id: str
    doc_id: str
    change: Literal["deleted", "edited"]


@dataclass(frozen=True)
class ModelLabels:
    """How a language model made the labels of a run: one that `judge` copied, or whose qrels name the model."""

    model: str
    copy_of: str
    """Empty if the labels came from qrels. So are `pooled` and `prompt_hash` then, and `depth` is 0."""
    pooled: tuple[str, ...]
    """The runs whose top results it judged."""
    depth: int
    only_unjudged: bool
    """People's judgments stand, and the model's fill the gaps. Otherwise only the model's are scored."""
    prompt_hash: str
    caution: str
    """The warning that goes with every score, with how far the model agreed with people. Stored runs use this key."""


@dataclass(frozen=True)
class Manifest:
    """What was run, on which data, and with which versions. The store keeps it as JSON, with ids as it has them.

    It holds no query text, header value or URL credential, and no absolute path.
    """

    ranktrace: str = ""
    source: Literal["callable", "http", "trec_run"] = "callable"
    target: str = ""
    """The callable; the service's URL without credentials or query string; or the run file."""
    k: int | None = None
    """What the target was given as `k`. It belongs to the pipeline, so it may differ between comparable runs."""
    metrics: tuple[str, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)
    """`queries`, `qrels` and `corpus`, where they are files: below the working folder, or else the bare name."""
    limit: int | None = None

    label_hash: str | None = None
    """Of the judgments of the run's queries and of `missing`, whatever their order or file format."""
    query_hash: str | None = None
    """Of the ids, texts, filters and time anchors of the run's queries. None if they have no text, as in a TREC run."""
    corpus_hash: str | None = None
    """Of every document's id and content, in any order. None if no corpus was given."""
    options: Options = Options()
    chunks: ChunkScoring | None = None
    """How chunks that name a judged document as their parent were scored. None if there were none, or by an option."""
    model_labels: ModelLabels | None = None
    unlabelled: int = 0
    """Queries that were run with no judgments, for a model to label. They are counted in `n`."""

    revisions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The declared values of `version`, `corpus`, `index` and `model`. More than one of a kind means a mixed run."""
    pipeline: tuple[ManifestOperator, ...] = ()
    """In the order they finish, so the pipeline itself is last."""
    execution: Execution = Execution()
    dependencies: Mapping[str, str] = field(default_factory=dict)
    """The version of each installed distribution."""
    platform: Mapping[str, str] = field(default_factory=dict)
    """`python`, `system`, `machine` and `cpus`."""
    git: Git | None = None
    seed: int | None = None
    tags: tuple[str, ...] = ()
    notes: str | None = None

    missing: tuple[str, ...] = ()
    """Judged queries that were not run, for having no text in the queries file. They are not counted in `n`."""
    stale: tuple[Stale, ...] = ()
    unverified: int = 0
    """Judgments that pin their evidence, which could not be checked because no corpus was given."""
    pending: int = 0
    """Judgments that await review, and were scored."""
    index_incomplete: bool = False
    """A flag, a trace or a service's reply said that the index lacks part of the corpus."""

    n: int = 0
    failed: int = 0
    unjudged: int = 0
    scores: Mapping[str, float] = field(default_factory=dict)
    latency_ms: Mapping[str, float] = field(default_factory=dict)
    cost_per_1000: float | None = None
    """An estimate from declared prices. None if there are none."""
    warnings: tuple[str, ...] = ()
    """Only those that the run's queries do not tell. Its evaluation has them all."""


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
