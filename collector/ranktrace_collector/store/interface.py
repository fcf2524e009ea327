"""The narrow interface that every store offers, whether it is a file or a running collector."""

from __future__ import annotations

import contextlib
import functools
import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, Protocol, TypeVar

from ranktrace.internal import TOKEN_VARIABLE, InputError, Trace

if TYPE_CHECKING:
    import pyarrow as pa

_ATTEMPTS = 50
_CLOCK_TOLERANCE_MS = 60_000

Parameters = ParamSpec("Parameters")
Answer = TypeVar("Answer")

S3 = "s3://"
"""How the name of a store in a bucket begins."""
READ_TOKEN, INGEST_TOKEN = "RANKTRACE_READ_TOKEN", TOKEN_VARIABLE
"""The environment variables that hold a collector's tokens."""
MAX_QUERY = 32_000_000
"""Characters of a query given to `Store.sql`."""
REVISIONS = ("version", "corpus", "index", "model")
"""The labels that say what a search ran on."""


class Unavailable(InputError):
    """The store cannot do this now, but may later: it is busy, unreachable or out of disk."""


class Outdated(Unavailable):
    """A segment that a read had listed is gone or damaged. The same read can be made again at once."""


def retried(read: Callable[Parameters, Answer]) -> Callable[Parameters, Answer]:
    @functools.wraps(read)
    def attempts(*arguments: Parameters.args, **named: Parameters.kwargs) -> Answer:
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(Outdated):
                return read(*arguments, **named)
        return read(*arguments, **named)

    return attempts


def time_ms(trace: str) -> int:
    return int(trace[:12], 16)


def future_ms() -> int:
    """A later time came from a sender whose clock is fast, and does not say when the search was made."""
    return time.time_ns() // 10**6 + _CLOCK_TOLERANCE_MS


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Traces hold no cycles, and searching them for some while they are built costs as much as building them."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@dataclass(frozen=True)
class Selection:
    """Traces that meet every condition given."""

    run: str | None = None
    """A run's id."""
    production: bool = False
    """Only traces that belong to no run."""
    service: str | None = None
    pipeline: str | None = None
    since_ms: int | None = None
    until_ms: int | None = None
    """Unix milliseconds; `until_ms` is exclusive."""
    ids: tuple[str, ...] | None = None
    version: str | None = None
    """A version, or any revision as `KIND=VALUE`. A search has none until the pipeline's span has arrived."""

    @classmethod
    def of_traffic(
        cls,
        service: str | None,
        pipeline: str | None,
        version: str | None,
        since: datetime | None,
        until: datetime | None,
    ) -> Selection:
        """Production searches, as users choose them."""
        since_ms, until_ms = (round(moment.timestamp() * 1000) if moment else None for moment in (since, until))
        return cls(None, True, service, pipeline, since_ms, until_ms, version=version)


class TraceBatch(Protocol):
    """Some traces, by id. They are made as they are iterated, so a reader that keeps none needs little memory."""

    ids: list[str]

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Trace]: ...


def revision_of(version: str) -> tuple[str, str]:
    """The label, and its value, that `Selection.version` asks for."""
    kind, equals, value = version.partition("=")
    return (kind, value) if equals and kind in REVISIONS else ("version", version)


def version_name(kind: str, value: str) -> str:
    """What `Selection.version` takes for this value of a label."""
    return value if revision_of(value) == (kind, value) else f"{kind}={value}"


@dataclass(frozen=True)
class Receipt:
    """Counts of spans."""

    stored: int = 0
    duplicates: int = 0
    rejected: int = 0
    reason: str = ""
    """Why the first rejected span was."""


@dataclass(frozen=True)
class TraceSummary:
    id: str
    """The trace's id, which `explain --trace` takes."""
    otel_trace_id: str
    """The id of the OpenTelemetry trace that it is part of."""
    service: str
    pipeline: str
    query: str | None
    complete: bool
    """Whether every span has arrived, no call failed, and every list was recorded in full."""
    start_ns: int
    """When the search began, in Unix nanoseconds."""
    milliseconds: float | None
    """How long it took. None until the pipeline's own span has arrived."""
    error: str | None
    """The error that the pipeline raised. None if there was none."""
    run: str | None
    query_id: str | None
    """The query's id in its run. None outside a run."""


@dataclass(frozen=True)
class RunRecord:
    id: str
    name: str
    created_ns: int
    manifest: Mapping[str, Any] = field(default_factory=dict)
    """Any JSON. The store does not look inside."""


class RunQuery(NamedTuple):
    """One judged query of a run. Ids and metadata are redacted like the run's traces."""

    query_id: str
    trace: str | None
    judgments: Mapping[str, float]
    metadata: Mapping[str, Any]
    error: str | None = None
    details: Mapping[str, Any] | None = None
    """Any JSON. The store does not look inside."""


class Learned(NamedTuple):
    """What one operator call did in a live replay, kept beside the trace for later offline replays."""

    trace: str
    call: str
    received: list[str]
    output: list[str]
    scores: list[float | None] | None
    """Of `output`."""


@dataclass(frozen=True)
class Result:
    """A stored replay, attribution or suggestion, or a part of one."""

    scope: str
    """A run's id, or another name for the traces it is about."""
    kind: str
    key: str
    body: Mapping[str, Any]
    created_ns: int = 0


@dataclass(frozen=True)
class ServiceHealth:
    """The latest reports of a service's processes, added up."""

    service: str
    processes: int
    """How many of its processes have sent a report."""
    last_report_ns: int | None
    """When the latest report was made, in Unix nanoseconds. None if there is none."""
    counts: Mapping[str, int]
    """The counts that docs/production.md#check-that-traces-arrive describes, such as `recorded` and `dropped`."""
    stored: int
    """How many of its production traces are in the store now."""


@dataclass(frozen=True)
class Deletion:
    """Traces that meet any condition given."""

    traces: tuple[str, ...] = ()
    documents: tuple[str, ...] = ()
    """Every trace in which one of these was a candidate."""
    runs: tuple[str, ...] = ()
    """Ids of runs."""
    with_runs: bool = False
    """Delete whole any run that would lose a trace or a judgment. Otherwise such a deletion is refused."""


@dataclass(frozen=True)
class Retention:
    """Limits on production traces. Runs are kept."""

    max_age_ms: int | None = None
    max_bytes: int | None = None


@dataclass(frozen=True)
class Removed:
    traces: int = 0
    """How many traces were deleted."""
    runs: tuple[str, ...] = ()
    """The names of the runs that were deleted."""
    used_bytes: int = 0
    """The size of the store's data afterwards."""
    resumed: bool = False
    """Whether this also finished a deletion that had been interrupted."""


@dataclass(frozen=True)
class Damage:
    """A segment that reads go without."""

    table: str
    written_ns: int
    description: str


class Store(Protocol):
    def ingest(self, body: bytes) -> Receipt:
        """Store an OTLP protobuf export request. On return it is durable; sending it again stores nothing."""

    def summaries(self, selection: Selection, limit: int) -> tuple[int, list[TraceSummary]]:
        """How many traces are selected, and the newest of them."""

    def traces(self, selection: Selection) -> Iterator[TraceBatch]:
        """The selected traces by id, in batches of bounded size. Other methods may be called between batches."""

    def add_run(self, run: RunRecord, queries: Sequence[RunQuery]) -> None:
        """Publish a run, all or nothing. Until then its traces are in no listing."""

    def discard_run(self, run: str) -> None:
        """Delete the traces of a run that will not be published."""

    def runs(self) -> list[RunRecord]:
        """Newest first. Names may repeat."""

    def run_queries(self, run: str) -> list[RunQuery]:
        """In the order they were added."""

    def feedback(self, traces: Sequence[str]) -> dict[str, dict[str, float]]:
        """Grades by trace and document. The latest judgment stands; a click counts where there is no judgment."""

    def add_learned(self, learned: Sequence[Learned]) -> None: ...

    def learned(self, traces: Sequence[str]) -> list[Learned]: ...

    def put_result(self, result: Result) -> None:
        """Replaces any result with the same scope, kind and key."""

    def results(self, scope: str, kind: str) -> list[Result]:
        """Oldest first."""

    def delete_results(self, scope: str, kind: str) -> None: ...

    def health(self) -> list[ServiceHealth]:
        """By service."""

    def sql(self, query: str) -> Iterator[pa.RecordBatch]:
        """Run one SELECT that can reach nothing but the store. Gives at least one batch."""

    def dump(self, names: Sequence[str]) -> Iterator[tuple[str, pa.RecordBatch]]:
        """Whole tables or views, all as of one moment. Gives at least one batch of each."""

    def delete(self, deletion: Deletion) -> Removed:
        """Delete traces with everything kept about them, all or nothing, and then the bytes of all deleted rows."""

    def damage(self) -> list[Damage]:
        """What recent reads had to go without."""

    def prune(self, retention: Retention) -> Removed:
        """Delete the oldest production traces until the limits hold."""


def select(store: Store, query: str) -> list[tuple[Any, ...]]:
    batches = store.sql(query)
    return [row for batch in batches for row in zip(*(column.to_pylist() for column in batch.columns), strict=True)]


def span_columns(store: Store) -> list[str]:
    """An older collector's SQL lacks the newer ones."""
    first, *_ = store.sql("FROM spans LIMIT 0")
    return list(first.schema.names)
