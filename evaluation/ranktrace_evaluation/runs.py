"""A stored run: its manifest, and each judged query with its trace."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ranktrace._errors import InputError
from ranktrace._lineage import Trace
from ranktrace_collector.store import RunQuery, RunRecord, Selection, Store
from ranktrace_evaluation.judgments import Judgments
from ranktrace_evaluation.metrics import DEFAULT_METRICS, Metric

_TRACES_PER_READ = 500
_LISTED = 10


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


def load_run(store: Store, name_or_id: str) -> Run:
    """A name means the newest run of that name."""
    record = find_run(store, name_or_id)
    queries = tuple(judged_queries(store, store.run_queries(record.id)))
    return Run(record.id, record.name, record.manifest, run_metrics(record), queries)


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


def listing(names: Sequence[str], most: int = _LISTED) -> str:
    """The first few distinct names, for a message."""
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:most]) + (f" and {len(distinct) - most} more" if len(distinct) > most else "")


def run_metrics(record: RunRecord) -> tuple[Metric, ...]:
    return tuple(map(Metric.parse, record.manifest.get("metrics", ()))) or DEFAULT_METRICS


def judged_queries(store: Store, rows: Sequence[RunQuery]) -> Iterator[JudgedQuery]:
    """Join rows to their traces, in order, holding a few hundred traces at a time."""
    for start in range(0, len(rows), _TRACES_PER_READ):
        part = rows[start : start + _TRACES_PER_READ]
        ids = tuple(row.trace for row in part if row.trace)
        traces = {trace.id: trace for batch in (store.traces(Selection(ids=ids)) if ids else ()) for trace in batch}
        for row in part:
            yield _from_row(row, traces.get(row.trace or ""))


def _from_row(row: RunQuery, trace: Trace | None) -> JudgedQuery:
    details = row.details or {}
    by_model = details.get("model_grades", {})
    judgments = Judgments(
        {**by_model, **row.judgments} if by_model else row.judgments,
        details.get("aliases", {}),
        frozenset(details.get("ignored", ())),
        details.get("ages", {}),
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


def to_row(query: JudgedQuery) -> RunQuery:
    grades = dict(query.judgments.grades)
    details = {
        "model_grades": {id: grades.pop(id) for id in sorted(query.model_labelled)},
        "aliases": dict(query.judgments.aliases),
        "ignored": sorted(query.judgments.ignored),
        "ages": dict(query.judgments.ages),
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
