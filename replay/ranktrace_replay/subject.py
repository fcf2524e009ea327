"""What is replayed: a run's queries, or a selection of production traces."""

from __future__ import annotations

import contextlib
import copy
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple

from ranktrace._errors import InputError
from ranktrace._lineage import Trace
from ranktrace_collector import open_store
from ranktrace_collector.lookups import traces_since
from ranktrace_collector.opening import Location
from ranktrace_collector.store import Learned, Result, RunQuery, RunRecord, Selection, Store
from ranktrace_evaluation.judgments import Judgments
from ranktrace_evaluation.metrics import DEFAULT_METRICS, Metric
from ranktrace_evaluation.runs import find_run, judged_queries, run_metrics
from ranktrace_replay.facts import Assumption, Facts
from ranktrace_replay.survey import Survey

Db = Location | Store
MAX_NEWEST = 100_000
_BATCH = 500
_NAMED = 5_000


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Production traces that meet every condition given. Feedback on them serves as labels."""

    service: str | None = None
    pipeline: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    limit: int | None = None
    """Only this many, the newest."""


class Case(NamedTuple):
    id: str
    """The query's in a run; else the trace's."""
    trace: Trace | None
    judgments: Judgments | None
    metadata: Mapping[str, Any]
    learned: Sequence[Learned]

    @property
    def ids(self) -> list[str]:
        """The recorded ranking; empty if the search failed."""
        ranking = self.trace.ranking if self.trace else None
        return ranking.ids if ranking else []


def opened(db: Db) -> contextlib.AbstractContextManager[Store]:
    return open_store(db) if db is None or isinstance(db, str | os.PathLike) else contextlib.nullcontext(db)


def held(db: Db, *, runs_code: bool) -> contextlib.AbstractContextManager[Db]:
    """Opening a store is slow, so a command that waits for neither the user's code nor Ray opens it once."""
    return contextlib.nullcontext(db) if runs_code else opened(db)


class Subject:
    """Holds the store only while it reads or writes, never while users' code runs."""

    def __init__(self, source: str | Traffic, db: Db, *, listed: bool = False) -> None:
        """With `listed`, the survey keeps every id, which spares `ids` a pass over the traces."""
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
            if isinstance(source, Traffic):
                self.selection = _selection(store, source)
                self._parts = _as_of_now(store, self.selection)
                self.name = self.scope = f"traffic:{source.service or '*'}/{source.pipeline or '*'}"
            else:
                self.run = find_run(store, source)
                self.name, self.scope, self.metrics = self.run.name, self.run.id, run_metrics(self.run)
        self.survey()
        if not self.size:
            raise InputError("no production trace matches. See `ranktrace traces` for what is stored, or name a run.")

    def survey(self) -> None:
        surveys: dict[str, Survey] = defaultdict(Survey)
        self._note(self.cases(), surveys)
        self._conclude(surveys)

    def _note(self, cases: Iterable[Case], surveys: dict[str, Survey]) -> None:
        for case in cases:
            self.size += 1
            if self._ids is not None:
                self._ids.append(case.id)
            if case.judgments is not None:
                self.labelled.append(case.id)
            if case.trace is not None:
                surveys[self.scope_of(case.trace)].add(case.trace, case.learned)

    def _conclude(self, surveys: Mapping[str, Survey]) -> None:
        with opened(self.db) as store:
            for scope, survey in surveys.items():
                stored = store.results(scope, "withdrawn")
                self.facts[scope] = Facts(survey, {Assumption(*json.loads(r.key)): r.body["how"] for r in stored})

    def expected(self) -> int:
        """How many cases there are, for showing progress."""
        return self.size

    def ids(self) -> list[str]:
        return [case.id for case in self.cases()] if self._ids is None else self._ids

    def at(self, db: Db) -> Subject:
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
        return self.facts.get(self.scope_of(trace)) or Facts(Survey())

    def cases(self, ids: Sequence[str] | None = None) -> Iterator[Case]:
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
            while batch := list(islice(queries, _BATCH)):
                learned = _learned(store, [query.trace for query in batch if query.trace])
                for query in batch:
                    lessons = learned.get(query.trace.id, ()) if query.trace else ()
                    yield Case(query.id, query.trace, query.judgments if scored else None, query.metadata, lessons)

    def withdraw(self, scope: str, broken: Mapping[Assumption, str]) -> None:
        facts = self.facts[scope]
        if news := {assumption: how for assumption, how in broken.items() if assumption not in facts.withdrawn}:
            self.facts[scope] = Facts(facts.survey, {**facts.withdrawn, **news})
            self.keep(Result(scope, "withdrawn", json.dumps(key), {"how": how}) for key, how in news.items())

    def keep(self, results: Iterable[Result], learned: Sequence[Learned] = ()) -> bool:
        """False if the store will not take them. An answer is still worth having from a store that is read-only."""
        try:
            with opened(self.db) as store:
                if learned:
                    store.add_learned(learned)
                for result in results:
                    store.put_result(replace(result, created_ns=time.time_ns()))
        except InputError:
            return False
        return True


def _selection(store: Store, traffic: Traffic) -> Selection:
    since, until = (round(moment.timestamp() * 1000) if moment else None for moment in (traffic.since, traffic.until))
    selection = Selection(None, True, traffic.service, traffic.pipeline, since, until)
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
    named = (replace(selection, ids=tuple(later[n : n + _NAMED])) for n in range(0, len(later), _NAMED))
    return [replace(selection, until_ms=now), *named]


def _learned(store: Store, traces: Sequence[Trace]) -> dict[str, list[Learned]]:
    by_trace = defaultdict(list)
    for lesson in store.learned([trace.id for trace in traces]):
        by_trace[lesson.trace].append(lesson)
    return by_trace


def _traffic_cases(store: Store, traces: Sequence[Trace]) -> Iterator[Case]:
    learned, feedback = _learned(store, traces), store.feedback([trace.id for trace in traces])
    for trace in traces:
        grades = feedback.get(trace.id)
        metadata = trace.labels.get("metadata", {}) if trace.labels else {}
        yield Case(trace.id, trace, Judgments(grades) if grades else None, metadata, learned.get(trace.id, ()))
