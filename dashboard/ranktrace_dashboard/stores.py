"""The stores that one explorer shows: finding a run or a trace in any of them, and keeping what is worked out."""

from __future__ import annotations

import contextlib
import re
import shlex
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar, cast

from cachetools import LRUCache, cached
from fastapi import Request
from pydantic import BaseModel, Field

from ranktrace.internal import InputError, Trace
from ranktrace_collector import RunQuery, RunRecord, Selection, Store, Unavailable
from ranktrace_collector.queries import Kept, Period
from ranktrace_collector.server import Refusal
from ranktrace_dashboard.corpus import CorpusTexts
from ranktrace_dashboard.findings_cache import FindingsCache
from ranktrace_evaluation.acceptances import acceptances
from ranktrace_evaluation.diagnosis.documents import DocumentHistory, Journey, document_in_production, journey
from ranktrace_evaluation.diagnosis.explain import cutoff_of, find_query, find_trace, with_judgments
from ranktrace_evaluation.diagnosis.presence import Sources, presence_of
from ranktrace_evaluation.findings.model import Findings
from ranktrace_evaluation.formats import listing
from ranktrace_evaluation.gate.results import Comparison
from ranktrace_evaluation.production import Production, production
from ranktrace_evaluation.reports.run_summary import RunSummary, document_in_run, run_summary
from ranktrace_evaluation.runs import JudgedQuery, find_run
from ranktrace_experiments.tradeoffs.decision import Analysis
from ranktrace_replay.results import Replay
from ranktrace_replay.source import TraceSource

T = TypeVar("T")
_QUOTED = re.compile(r"`(ranktrace (?:difficulty )?+[a-z]+ [^`]+)`")
"""A command with arguments. Its bare name is only a mention."""


class Cache(Generic[T]):
    """Makes one value at a time: each may hold a whole run in memory, and two requests often want the same one."""

    def __init__(self, size: int) -> None:
        making = threading.Lock()
        kept = cached(LRUCache(size), key=lambda key, make: key, lock=threading.Lock())
        made = kept(lambda key, make: make())

        @kept
        def get(key: Hashable, make: Callable[[], T]) -> T:
            # It may have been made during the wait.
            with making:
                return cast(T, made(key, make))

        self.get: Callable[[Hashable, Callable[[], T]], T] = get


class NotFound(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(404, message)


@dataclass(frozen=True)
class NamedStore:
    name: str
    open: Callable[[], AbstractContextManager[Store]]
    location: str | None = None
    """What to give `--db` in a command that is shown. None for the default store."""
    read_only: bool = False
    """Whether this server keeps commands from changing it."""

    @property
    def flags(self) -> list[str]:
        return ["--db", self.location] if self.location else []

    @property
    def flags_to_change(self) -> list[str] | None:
        """None if a command that changes it would be refused."""
        return None if self.read_only else self.flags

    def command(self, *words: object) -> str:
        return shlex.join(["ranktrace", *map(str, words), *self.flags])

    def within(self, text: str) -> str:
        """A message's commands do not know their store. This names it in them."""
        return _QUOTED.sub(lambda quoted: f"`{' '.join([quoted[1], *map(shlex.quote, self.flags)])}`", text)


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
class FoundRun:
    source: NamedStore
    store: Store
    record: RunRecord


@dataclass(frozen=True)
class JudgedTrace:
    """A trace with what is known of its documents: a run's judgments, or feedback."""

    source: NamedStore
    store: Store
    trace: Trace
    query: JudgedQuery
    run: RunRecord | None
    db: str | None
    """What a link to it gives as `db`: a copy of it may be in another store, with other judgments."""
    corpus: CorpusTexts

    @property
    def k(self) -> int:
        return cutoff_of(self.run)

    def journey(self, doc: str) -> Journey:
        """While its store is open."""
        found = journey(self.query, doc, self.k, Sources(self.store, self.run))
        return replace(found, text=self.corpus.text(found.id, found.text, found.parent))


class DocumentLookup(BaseModel):
    id: str
    run: str | None = Field(None, description="Without a run, production searches are looked through.")
    db: str | None = Field(None, description="For production: the store's name, if there are several.")
    page: int = Field(1, ge=1)


class Stores:
    """Lasts as long as the server. A run never changes, so what is worked out from one is kept."""

    def __init__(self, sources: Sequence[NamedStore], corpus: CorpusTexts) -> None:
        self.sources, self.corpus = tuple(sources), corpus
        self.findings = FindingsCache(64)
        self.rows: Cache[Sequence[RunQuery]] = Cache(8)
        self.summaries: Cache[RunSummary] = Cache(8)
        self.subjects: Cache[TraceSource] = Cache(16)
        self.replays: Cache[Replay] = Cache(8)
        self.comparisons: Cache[Comparison] = Cache(8)
        self.analyses: Cache[Analysis] = Cache(16)
        self.samples: Cache[Kept] = Cache(32)
        self.other_stores = threading.Lock()


class RequestStores(contextlib.ExitStack):
    """One request. A store that the server does not own is held only this long, so that commands can still use it."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self.shared: Stores = request.app.state.stores
        self._request = request
        self._opened: dict[str, Store] = {}
        self._holding = False
        self.unreachable: dict[str, str] = {}
        """By a store's name, why this request could not open it."""

    def store(self, source: NamedStore) -> Store:
        if source.name in self.unreachable:
            raise Unavailable(self.unreachable[source.name])
        if source.name not in self._opened:
            # One request at a time, or two that open the same files in another order would wait for each other.
            if source is not self.shared.sources[0] and not self._holding:
                self._holding = self.enter_context(self.shared.other_stores)
            try:
                self._opened[source.name] = self.enter_context(source.open())
            except InputError as error:
                # What follows a semicolon is the remedy for a command, not for a page.
                cause = str(error).partition("; ")[0].rstrip(".")
                message = f"The store {source.name} cannot be read now. The cause: {cause}."
                self.unreachable[source.name] = message
                raise Unavailable(message) from None
        return self._opened[source.name]

    def reachable(self) -> Iterator[tuple[NamedStore, Store]]:
        """Each store that opens, in the order given. The others are noted in `unreachable`."""
        for source in self.shared.sources:
            try:
                store = self.store(source)
            except Unavailable:
                continue
            yield source, store

    def missing(self, what: str, remedy: str = "") -> InputError:
        """The refusal for something that no reachable store has. It may be in one of the others."""
        if self.unreachable:
            return Unavailable(f"The stores that can be read have no {what}. {' '.join(self.unreachable.values())}")
        return NotFound(f"There is no {what}. {remedy}")

    def db(self, source: NamedStore) -> str | None:
        """A store's name, for links and labels. None if it is the only store."""
        return source.name if len(self.shared.sources) > 1 else None

    def source(self, name: str | None) -> NamedStore:
        for source in self.shared.sources:
            if name in (None, source.name):
                return source
        raise NotFound(f"No store is named {name!r}. The stores: {listing([s.name for s in self.shared.sources])}.")

    def runs(self) -> Iterator[FoundRun]:
        """Store by store, newest first. A run that a backup copied comes once, from the first store that has it."""
        seen: set[str] = set()
        for source, store in self.reachable():
            records = [record for record in store.runs() if record.id not in seen]
            seen.update(record.id for record in records)
            yield from (FoundRun(source, store, record) for record in records)

    def listed_runs(self) -> list[ListedRun]:
        listed = []
        for found in self.runs():
            run, manifest = found.record, found.record.manifest
            n, failed, scores = manifest.get("n", 0), manifest.get("failed", 0), manifest.get("scores", {})
            listed.append(ListedRun(run.id, run.name, found.source.name, run.created_ns, n, failed, scores))
        return sorted(listed, key=lambda run: -run.created_ns)

    def run(self, name_or_id: str) -> FoundRun:
        """As a command would find it, in the first store that has it."""
        others = []
        for found in self.runs():
            if name_or_id in (found.record.id, found.record.name):
                return FoundRun(found.source, found.store, find_run(found.store, name_or_id))
            others.append(found.record)
        names = [each.name for each in sorted(others, key=lambda each: -each.created_ns)]
        known = f"The runs, newest first: {listing(names)}." if names else "Make one with `ranktrace evaluate`."
        raise self.missing(f"run {name_or_id!r}", known)

    def _rows(self, store: Store, run_id: str) -> Sequence[RunQuery]:
        return self.shared.rows.get(run_id, lambda: store.run_queries(run_id))

    def summary(self, name_or_id: str) -> RunSummary:
        run = self.run(name_or_id)
        # A miss is put down to a fault only until that is accepted.
        key = run.record.id, acceptances(run.store)
        return self.shared.summaries.get(key, lambda: run_summary(run.store, run.record))

    def findings(self, source: NamedStore, selection: Selection, window: str = "") -> Findings:
        key = source.name, replace(selection, since_ms=None), window

        def renew() -> None:
            # A store that is away now will be reported to the next request.
            with contextlib.suppress(Unavailable), RequestStores(self._request) as later:
                self.shared.findings.renew(key, later.store(source), selection)

        renew_later = partial(self._request.state.afterwards.add_task, renew)
        return self.shared.findings.get(key, self.store(source), selection, renew_later)

    def query(self, name_or_id: str, query_id: str) -> JudgedQuery:
        run = self.run(name_or_id)
        rows = self._rows(run.store, run.record.id)
        try:
            return find_query(run.store, run.record, rows, query_id)
        except Unavailable:
            raise
        except InputError as error:
            raise NotFound(f"The {error}") from None

    def search(self, trace_id: str, db: str | None = None) -> JudgedTrace:
        """In the store of this name, or else in the first that has it."""
        for source, store in [(named := self.source(db), self.store(named))] if db else self.reachable():
            if trace := find_trace(store, trace_id):
                query, run = with_judgments(store, trace, partial(self._rows, store))
                return JudgedTrace(source, store, trace, query, run, self.db(source), self.shared.corpus)
        raise self.missing(
            f"trace {trace_id!r}" + (f" in {db}" if db else ""),
            "An id is 32 hex digits, from `rt.trace_id()` or `ranktrace traces`. "
            "A new trace may not have arrived yet, and an old one may have been pruned.",
        )

    def document(self, wanted: DocumentLookup) -> DocumentHistory:
        found = self._document(wanted)
        parent = next(filter(None, (each.journey.parent for each in found.appearances.items)), None)
        return replace(found, text=self.shared.corpus.text(found.id, found.text, parent))

    def _document(self, wanted: DocumentLookup) -> DocumentHistory:
        id, page = wanted.id, wanted.page
        if wanted.run is None:
            if found := document_in_production(store := self.store(self.source(wanted.db)), id, page):
                return found
            elsewhere = presence_of(id, None, Sources(store)).sentence
            raise NotFound(f"No production search had {id!r} as a candidate. {elsewhere}")
        run = self.run(wanted.run)
        rows = self._rows(run.store, run.record.id)
        if found := document_in_run(run.store, self.summary(run.record.id), rows, id, page):
            return found
        absent = f"No operator of {run.record.name} returned a document {id!r}, and no query has it as relevant."
        raise NotFound(f"{absent} {presence_of(id, None, Sources(run.store, run.record)).sentence}")

    def production(self, source: NamedStore, period: Period, findings: Findings) -> Production:
        key = source.name, period.pipeline.condition, period.pipeline.version, period.step_ms
        return production(self.store(source), period, self.shared.samples.get(key, Kept), findings.findings)
