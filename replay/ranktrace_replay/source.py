"""What is replayed: a run's queries, or a selection of production traces, with the profile of each pipeline."""

from __future__ import annotations

import contextlib
import copy
import gc
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count, islice
from typing import Any, NamedTuple, TypeVar

from ranktrace.internal import InputError, Trace
from ranktrace.rules import Rule
from ranktrace_collector import (
    Learned,
    Location,
    Result,
    RunQuery,
    RunRecord,
    Selection,
    Store,
    open_store,
    uncollected,
)
from ranktrace_collector.queries import check_version, traces_since
from ranktrace_evaluation.chunks import Matching, with_feedback
from ranktrace_evaluation.identifiers import every_id
from ranktrace_evaluation.metrics import DEFAULT_METRICS, Judgments, Metric
from ranktrace_evaluation.runs import find_run, judged_queries, need_labels, run_metrics
from ranktrace_replay.facts import PASSES, Assumption, Facts, Test
from ranktrace_replay.pipeline_profile import OperatorRecord, PipelineProfile

T = TypeVar("T")
Db = Location | Store
MAX_NEWEST = 100_000
_QUERIES_AT_ONCE = 500
_IDS_AT_ONCE = 5_000
_MOST_TESTED = 5_000
BATCH = 1_000
_COLLECT_EVERY = 10
"""Batches. Each is freed without the cycle collector, which would otherwise go through it several times."""


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Production traces that meet every condition given. Feedback on them serves as labels.

    A time with no zone is local, as everywhere in Python.
    """

    service: str | None = None
    pipeline: str | None = None
    version: str | None = None
    """Or any revision as `KIND=VALUE`, such as `index=7`."""
    since: datetime | None = None
    until: datetime | None = None
    limit: int | None = None
    """Only this many, the newest."""


class ReplayCase(NamedTuple):
    id: str
    """The query's in a run; else the trace's."""
    trace: Trace | None
    judgments: Judgments | None
    metadata: Mapping[str, Any]
    learned: Sequence[Learned]
    matching: Matching = Matching()
    """For the chunks that only a live replay meets."""

    @property
    def ids(self) -> list[str]:
        """The recorded ranking; empty if the search failed."""
        ranking = self.trace.ranking if self.trace else None
        return ranking.ids if ranking else []

    def unmatched(self, ids: Iterable[str]) -> set[str]:
        """Those of a live search's candidates of which the run does not know what passages they hold."""
        if self.matching.corpus and self.judgments is not None and not self.judgments.unread:
            return set()
        return set(ids).difference(every_id(self.trace))


def opened(db: Db) -> contextlib.AbstractContextManager[Store]:
    return open_store(db) if db is None or isinstance(db, str | os.PathLike) else contextlib.nullcontext(db)


class TraceSource:
    """Holds the store only while it reads or writes, never while users' code runs."""

    def __init__(self, source: str | Traffic | Selection, db: Db, *, listed: bool = False) -> None:
        """With `listed`, every id is kept, which spares `ids` a pass over the traces."""
        self.db = db
        self._ids: list[str] | None = [] if listed else None
        self._rows: list[RunQuery] | None = None
        self.run: RunRecord | None = None
        self.selection = Selection()
        self._parts: list[Selection] = []
        self.metrics: tuple[Metric, ...] = DEFAULT_METRICS
        self.size = 0
        self.labelled: list[str] = []
        self.facts: dict[str, Facts] = {}
        """By the scope of each pipeline."""
        with opened(db) as store:
            if isinstance(source, Selection):
                self.selection, self._parts = source, [source]
                self.name = self.scope = "the chosen traces"
            elif isinstance(source, Traffic):
                self.selection = _selection(store, source)
                self._parts = _as_of_now(store, self.selection)
                self.name = self.scope = f"traffic:{source.service or '*'}/{source.pipeline or '*'}"
                if source.version is not None:
                    self.name = self.scope = f"{self.scope}/{source.version}"
            else:
                self.run = find_run(store, source)
                self.name, self.scope, self.metrics = self.run.name, self.run.id, run_metrics(self.run)
        self.read_profiles()
        if not self.size:
            raise InputError("no production trace matches. See `ranktrace traces` for what is stored, or name a run.")

    def read_profiles(self) -> None:
        profiles: dict[str, PipelineProfile] = defaultdict(PipelineProfile)
        self._note(self.cases(), profiles)
        self._conclude(profiles, self.cases)

    def _note(self, cases: Iterable[ReplayCase], profiles: dict[str, PipelineProfile]) -> None:
        for case in cases:
            self.size += 1
            if self._ids is not None:
                self._ids.append(case.id)
            if case.judgments is not None:
                self.labelled.append(case.id)
            if case.trace is not None:
                profiles[self.scope_of(case.trace)].add(case.trace, case.learned)

    def _conclude(self, profiles: Mapping[str, PipelineProfile], cases: Callable[[], Iterable[ReplayCase]]) -> None:
        """`cases` are those that were profiled. An inference that a late one upset is held against them all again."""
        while stale := {scope for scope, profile in profiles.items() if not profile.settle()}:
            for case in cases():
                if case.trace is not None and (scope := self.scope_of(case.trace)) in stale:
                    profiles[scope].fit(case.trace)
        with opened(self.db) as store:
            for scope, profile in profiles.items():
                withdrawn = {Assumption(*json.loads(r.key)): r.body["how"] for r in store.results(scope, "withdrawn")}
                stored = [(json.loads(each.key), each.body["traces"]) for each in store.results(scope, "passed")]
                passed = {Test(key[0], Assumption(*key[1]), key[2]): frozenset(traces) for key, traces in stored}
                self.facts[scope] = Facts(profile, withdrawn, passed, self.run.id if self.run else None)

    def expected(self) -> int:
        """How many cases there are, for showing progress."""
        return self.size

    def operators(self) -> dict[str, OperatorRecord]:
        records = {name: record for facts in self.facts.values() for name, record in facts.operators.items()}
        if not records:
            raise InputError(
                f"{self.name} has no traced operators, so there is nothing to replay. "
                "Put @ranktrace.operator on the pipeline's steps, and record it again. "
                "A trace whose spans are not all in the store does not count."
            )
        return records

    def rule(self, operator: str) -> Rule | None:
        """Declared or inferred, in the pipeline that `operators` has it from."""
        return [facts for facts in self.facts.values() if operator in facts.operators][-1].rule(operator)

    def labelled_ids(self) -> list[str]:
        if self.run is not None:
            need_labels(self.run)
        if not self.labelled:
            raise InputError(
                "none of these traces has feedback, so there is no metric. Attach some with rt.feedback(), "
                "or use `ranktrace replay`, which needs no labels."
            )
        return self.labelled

    def ids(self) -> list[str]:
        return [case.id for case in self.cases()] if self._ids is None else self._ids

    def at(self, db: Db) -> TraceSource:
        """A copy with the facts as they stand, for another process, which reaches the store by `db`."""
        other = copy.copy(self)
        other.db, other.facts, other.selection = db, dict(self.facts), replace(self.selection, ids=None)
        other.labelled, other._parts, other._ids, other._rows = [], [], None, None
        return other

    def scope_of(self, trace: Trace) -> str:
        """Traces of one scope are taken to come from the same code."""
        if self.run is not None:
            return self.run.id
        return f"pipeline:{trace.service}/{trace.pipeline}/{trace.labels.get('version', '') if trace.labels else ''}"

    def facts_of(self, trace: Trace) -> Facts:
        return self.facts.get(self.scope_of(trace)) or Facts(PipelineProfile())

    def cases(self, ids: Sequence[str] | None = None) -> Iterator[ReplayCase]:
        """All of them, a batch in memory at a time; or those with the given ids."""
        with opened(self.db) as store:
            if self.run is None:
                for selection in self._parts if ids is None else [replace(self.selection, ids=tuple(ids))]:
                    for traces in store.traces(selection):
                        yield from _traffic_cases(store, traces)
                return
            wanted = None if ids is None else set(ids)
            self._rows = self._rows or store.run_queries(self.run.id)
            rows = [row for row in self._rows if wanted is None or row.query_id in wanted]
            # Any mean would count the queries that lack judgments as failures.
            queries, scored = judged_queries(store, rows), not self.run.manifest.get("unlabelled")
            matching = Matching.of(self.run)
            while batch := list(islice(queries, _QUERIES_AT_ONCE)):
                learned = _learned(store, [query.trace for query in batch if query.trace])
                for query in batch:
                    own = learned.get(query.trace.id, ()) if query.trace else ()
                    judgments = query.judgments if scored else None
                    yield ReplayCase(query.id, query.trace, judgments, query.metadata, own, matching)

    def learn(self, scope: str, broken: Mapping[Assumption, str], passed: Mapping[Test, set[str]]) -> None:
        """Keep what live runs showed. `passed` has the traces on which each test was."""
        facts, tested = self.facts[scope], {}
        fresh = {assumption: how for assumption, how in broken.items() if assumption not in facts.withdrawn}
        for test, traces in passed.items():
            known = facts.passed.get(test, frozenset())
            most = _MOST_TESTED if test.assumption.kind == "outcome" else PASSES
            if new := sorted(traces - known)[: most - len(known)]:
                tested[test] = known.union(new)
        if fresh or tested:
            self.facts[scope] = facts.with_findings(fresh, tested)
            results = [Result(scope, "withdrawn", json.dumps(key), {"how": how}) for key, how in fresh.items()]
            self.keep(results + [Result(scope, "passed", json.dumps(t), {"traces": sorted(tested[t])}) for t in tested])

    def keep(self, results: Sequence[Result], learned: Sequence[Learned] = ()) -> None:
        if not (results or learned):
            return
        # An answer is still worth having from a store that is read-only.
        with contextlib.suppress(InputError), opened(self.db) as store:
            if learned:
                store.add_learned(learned)
            for result in results:
                store.put_result(replace(result, created_ns=time.time_ns()))


def _selection(store: Store, traffic: Traffic) -> Selection:
    selection = Selection.of_traffic(traffic.service, traffic.pipeline, traffic.version, traffic.since, traffic.until)
    if traffic.version is not None and not store.summaries(selection, 0)[0]:
        check_version(store, selection)
    if traffic.limit is None:
        return selection
    if not 0 < traffic.limit <= MAX_NEWEST:
        raise InputError(f"a limit is from 1 to {MAX_NEWEST:,} traces. For more, choose them by time.")
    return replace(selection, ids=tuple(summary.id for summary in store.summaries(selection, traffic.limit)[1]))


def _as_of_now(store: Store, selection: Selection) -> list[Selection]:
    """Every pass must see the same traces, though more keep arriving. Those of a fast clock are named by id."""
    if selection.ids is not None or selection.until_ms is not None:
        return [selection]
    now = time.time_ns() // 10**6 + 1
    since, later = max(now, selection.since_ms or 0), []
    if store.summaries(replace(selection, since_ms=since), 0)[0]:
        later = traces_since(store, selection.service, selection.pipeline, since)
    named = (replace(selection, ids=tuple(later[n : n + _IDS_AT_ONCE])) for n in range(0, len(later), _IDS_AT_ONCE))
    return [replace(selection, until_ms=now), *named]


def _learned(store: Store, traces: Sequence[Trace]) -> dict[str, list[Learned]]:
    by_trace = defaultdict(list)
    for each in store.learned([trace.id for trace in traces]):
        by_trace[each.trace].append(each)
    return by_trace


def _traffic_cases(store: Store, traces: Sequence[Trace]) -> Iterator[ReplayCase]:
    learned, feedback = _learned(store, traces), store.feedback([trace.id for trace in traces])
    for trace in traces:
        metadata = trace.labels.get("metadata", {}) if trace.labels else {}
        case = ReplayCase(trace.id, trace, None, metadata, learned.get(trace.id, ()))
        if grades := feedback.get(trace.id):
            query, matching = with_feedback(trace, grades)
            case = case._replace(judgments=query.judgments, matching=matching)
        yield case


def in_one_pass(traffic: Traffic, db: Db, answer: Callable[[TraceSource], T]) -> T:
    """Read the traces once, where that is enough.

    Every trace must be profiled before any answer stands. But the first batch usually shows all that the rest will. So
    each batch is profiled and then replayed, for as long as the profile stays as it was. If not, replay starts again.

    `answer` must go through all the cases, run no code of the user's, and store nothing before it has.
    """
    with opened(db) as store:
        traces = _OnePassSource(traffic, store)
        try:
            with uncollected():
                return answer(traces)
        except (_ProfileChangedError, InputError):  # An operator that the first batch lacks may come later.
            if traces.settled:
                raise
        traces.settle()
        return answer(traces)


class _ProfileChangedError(Exception):
    pass


class _OnePassSource(TraceSource):
    def read_profiles(self) -> None:
        self.settled = False
        self._profiles: dict[str, PipelineProfile] = defaultdict(PipelineProfile)
        self._unread = super().cases()
        self._read()
        self._conclude(self._profiles, lambda: self._batch)
        self._first = copy.deepcopy(self._profiles)
        for scope, facts in self.facts.items():
            self.facts[scope] = Facts(self._first[scope], facts.withdrawn, facts.passed)

    def _read(self) -> None:
        self._batch = list(islice(self._unread, BATCH))
        self._note(self._batch, self._profiles)

    def settle(self) -> None:
        self._note(self._unread, self._profiles)
        self.settled = True
        self._conclude(self._profiles, self.cases)

    def expected(self) -> int:
        if self.settled:
            return self.size
        with opened(self.db) as store:
            return store.summaries(self.selection, 0)[0]

    def cases(self, ids: Sequence[str] | None = None) -> Iterator[ReplayCase]:
        if self.settled or ids is not None:
            yield from super().cases(ids)
            return
        batches = count(1)
        while self._batch:
            yield from self._batch
            if not next(batches) % _COLLECT_EVERY:
                gc.collect(1)
            self._read()
            if self._profiles != self._first:
                raise _ProfileChangedError
        self.settled = True
