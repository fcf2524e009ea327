"""The stores that one explorer shows, and finding a run or a trace in any of them."""

from __future__ import annotations

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Generic, TypeVar

from ranktrace.internal import Trace
from ranktrace_collector.queries import Sample
from ranktrace_collector.server.auth import Refusal
from ranktrace_collector.store.interface import RunQuery, RunRecord, Selection, Store
from ranktrace_dashboard.run_summary import RunSummary, digest
from ranktrace_evaluation.diagnosis.explain import DEFAULT_K, cutoff
from ranktrace_evaluation.gate.results import Comparison
from ranktrace_evaluation.metrics import Judgments
from ranktrace_evaluation.runs import JudgedQuery, judged_queries, listing, run_metrics
from ranktrace_experiments.tradeoffs.decision import Analysis
from ranktrace_replay.results import Replay
from ranktrace_replay.source import TraceSource

T = TypeVar("T")


class Cache(Generic[T]):
    """Makes one value at a time: each may hold a whole run in memory, and two requests often want the same one."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._looking, self._making = threading.Lock(), threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if (value := self._find(key)) is not None:
            return value
        with self._making:
            if (value := self._find(key)) is None:
                value = make()
                with self._looking:
                    self._values[key] = value
                    while len(self._values) > self._size:
                        self._values.popitem(last=False)
            return value

    def _find(self, key: Hashable) -> T | None:
        with self._looking:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)


class NotFound(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(404, message)


@dataclass(frozen=True)
class NamedStore:
    name: str
    open: Callable[[], AbstractContextManager[Store]]
    location: str | None = None
    """What to give `--db` in a command that is shown. None for the default store."""

    @property
    def flags(self) -> list[str]:
        return ["--db", self.location] if self.location else []


@dataclass(frozen=True)
class FoundRun:
    source: NamedStore
    store: Store
    record: RunRecord


@dataclass(frozen=True)
class ListedRun:
    run: str
    name: str
    db: str
    created_ns: int
    n: int
    failed: int
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class JudgedTrace:
    """A trace with what is known of its documents: a run's judgments, or feedback."""

    source: NamedStore
    store: Store
    trace: Trace
    query: JudgedQuery
    run: RunRecord | None

    @property
    def k(self) -> int:
        return cutoff(run_metrics(self.run)) if self.run else DEFAULT_K


@dataclass(frozen=True)
class RunRows:
    by_query: Mapping[str, RunQuery]
    by_trace: Mapping[str | None, RunQuery]


class Stores:
    """Lasts as long as the server. A run never changes, so what is worked out from one is kept."""

    def __init__(self, sources: Sequence[NamedStore], *, read_only: bool = False) -> None:
        self.sources, self.read_only = tuple(sources), read_only
        self.rows: Cache[RunRows] = Cache(8)
        self.digests: Cache[RunSummary] = Cache(8)
        self.subjects: Cache[TraceSource] = Cache(16)
        self.replays: Cache[Replay] = Cache(8)
        self.comparisons: Cache[Comparison] = Cache(8)
        self.analyses: Cache[Analysis] = Cache(16)
        self.samples: Cache[Sample] = Cache(32)
        self._other_stores = threading.Lock()

    @contextlib.contextmanager
    def visit(self) -> Iterator[RequestStores]:
        with contextlib.ExitStack() as stack:
            yield RequestStores(self, stack, self._other_stores)


class RequestStores:
    """One request. A store that the server does not own is held only this long, so that commands can still use it."""

    def __init__(self, library: Stores, stack: contextlib.ExitStack, other_stores: threading.Lock) -> None:
        self.library, self._stack, self._other_stores = library, stack, other_stores
        self._opened: dict[str, Store] = {}
        self._holding = False

    def store(self, source: NamedStore) -> Store:
        if source.name not in self._opened:
            # One request at a time, or two that open the same files in another order would wait for each other.
            if source is not self.library.sources[0] and not self._holding:
                self._holding = self._stack.enter_context(self._other_stores)
            self._opened[source.name] = self._stack.enter_context(source.open())
        return self._opened[source.name]

    def source(self, name: str | None) -> NamedStore:
        for source in self.library.sources:
            if name in (None, source.name):
                return source
        raise NotFound(f"No store is named {name!r}. The stores: {listing([s.name for s in self.library.sources])}.")

    def runs(self) -> Iterator[FoundRun]:
        """Store by store, newest first."""
        for source in self.library.sources:
            store = self.store(source)
            yield from (FoundRun(source, store, record) for record in store.runs())

    def listed_runs(self) -> list[ListedRun]:
        listed = [
            ListedRun(
                r.id, r.name, found.source.name, r.created_ns, m.get("n", 0), m.get("failed", 0), m.get("scores", {})
            )
            for found in self.runs()
            for r, m in [(found.record, found.record.manifest)]
        ]
        return sorted(listed, key=lambda run: -run.created_ns)

    def run(self, name_or_id: str) -> FoundRun:
        """A name means the newest run of that name, in the first store that has one."""
        names = []
        for found in self.runs():
            if name_or_id in (found.record.id, found.record.name):
                return found
            names.append(found.record.name)
        known = f"The runs, newest first: {listing(names)}." if names else "Make one with `ranktrace evaluate`."
        raise NotFound(f"There is no run {name_or_id!r}. {known}")

    def rows(self, run: FoundRun) -> RunRows:
        def read() -> RunRows:
            rows = run.store.run_queries(run.record.id)
            return RunRows({row.query_id: row for row in rows}, {row.trace: row for row in rows})

        return self.library.rows.get(run.record.id, read)

    def digest(self, run: FoundRun) -> RunSummary:
        return self.library.digests.get(run.record.id, lambda: digest(run.store, run.record))

    def query(self, run: FoundRun, query_id: str) -> JudgedQuery:
        rows = self.rows(run).by_query
        if query_id not in rows:
            raise NotFound(f"The run {run.record.name} has no query {query_id!r}. Its queries: {listing(list(rows))}.")
        return next(judged_queries(run.store, [rows[query_id]]))

    def search(self, trace_id: str) -> JudgedTrace:
        for source in self.library.sources:
            store = self.store(source)
            for [trace] in store.traces(Selection(ids=(trace_id.lower(),))):
                return self._judged(source, store, trace)
        raise NotFound(
            f"There is no trace {trace_id!r}. An id is 32 hex digits, from `rt.trace_id()` or `ranktrace traces`. "
            "A new trace may not have arrived yet, and an old one may have been pruned."
        )

    def _judged(self, source: NamedStore, store: Store, trace: Trace) -> JudgedTrace:
        for record in store.runs() if trace.run else ():
            if record.id == trace.run and (row := self.rows(FoundRun(source, store, record)).by_trace.get(trace.id)):
                return JudgedTrace(source, store, trace, next(judged_queries(store, [row])), record)
        return JudgedTrace(source, store, trace, with_feedback(trace, store.feedback([trace.id])), None)


def with_feedback(trace: Trace, feedback: Mapping[str, Mapping[str, float]]) -> JudgedQuery:
    error = trace.root.error if trace.root else None
    return JudgedQuery(trace.query_id or "", trace, Judgments(feedback.get(trace.id, {})), error=error)
