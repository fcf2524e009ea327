"""What is replayed: a run's queries, or a selection of production traces.

Every trace must be surveyed before any answer stands. But the first batch usually shows all that the rest will. So each
batch is surveyed and then replayed, for as long as the survey stays as it was. If it moves, replay starts again.
"""

from __future__ import annotations

import contextlib
import copy
import gc
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count, islice
from typing import Any, NamedTuple, TypeVar

from ranktrace import rules
from ranktrace.internal import InputError, Trace
from ranktrace.rules import Rule
from ranktrace_collector import open_store
from ranktrace_collector.connection import Location
from ranktrace_collector.queries import traces_since
from ranktrace_collector.store.arrow import uncollected
from ranktrace_collector.store.interface import Learned, Result, RunQuery, RunRecord, Selection, Store
from ranktrace_evaluation.metrics import DEFAULT_METRICS, Judgments, Metric
from ranktrace_evaluation.reports.summary import need_labels
from ranktrace_evaluation.runs import find_run, judged_queries, run_metrics
from ranktrace_replay.change import Change, divide_settings
from ranktrace_replay.pipeline_profile import Assumption, Facts, OperatorRecord, PipelineProfile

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


class ReplayCase(NamedTuple):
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


class TraceSource:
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
        surveys: dict[str, PipelineProfile] = defaultdict(PipelineProfile)
        self._note(self.cases(), surveys)
        self._conclude(surveys)

    def _note(self, cases: Iterable[ReplayCase], surveys: dict[str, PipelineProfile]) -> None:
        for case in cases:
            self.size += 1
            if self._ids is not None:
                self._ids.append(case.id)
            if case.judgments is not None:
                self.labelled.append(case.id)
            if case.trace is not None:
                surveys[self.scope_of(case.trace)].add(case.trace, case.learned)

    def _conclude(self, surveys: Mapping[str, PipelineProfile]) -> None:
        with opened(self.db) as store:
            for scope, survey in surveys.items():
                stored = store.results(scope, "withdrawn")
                self.facts[scope] = Facts(survey, {Assumption(*json.loads(r.key)): r.body["how"] for r in stored})

    def expected(self) -> int:
        """How many cases there are, for showing progress."""
        return self.size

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
            while batch := list(islice(queries, _BATCH)):
                learned = _learned(store, [query.trace for query in batch if query.trace])
                for query in batch:
                    lessons = learned.get(query.trace.id, ()) if query.trace else ()
                    yield ReplayCase(
                        query.id, query.trace, query.judgments if scored else None, query.metadata, lessons
                    )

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


def _traffic_cases(store: Store, traces: Sequence[Trace]) -> Iterator[ReplayCase]:
    learned, feedback = _learned(store, traces), store.feedback([trace.id for trace in traces])
    for trace in traces:
        grades = feedback.get(trace.id)
        metadata = trace.labels.get("metadata", {}) if trace.labels else {}
        yield ReplayCase(trace.id, trace, Judgments(grades) if grades else None, metadata, learned.get(trace.id, ()))


T = TypeVar("T")
BATCH = 1_000
_COLLECT_EVERY = 10
"""Batches. Each is freed without the cycle collector, which would otherwise go through it several times."""


def in_one_pass(traffic: Traffic, db: Db, answer: Callable[[TraceSource], T]) -> T:
    """`answer` must go through all the cases, run no code of the user's, and store nothing before it has."""
    with opened(db) as store:
        subject = _Provisional(traffic, store)
        try:
            with uncollected():
                return answer(subject)
        except (_SurveyMovedError, InputError):  # An operator that the first batch lacks may come later.
            if subject.settled:
                raise
        subject.settle()
        return answer(subject)


class _SurveyMovedError(Exception):
    pass


class _Provisional(TraceSource):
    def survey(self) -> None:
        self.settled = False
        self._surveys: dict[str, PipelineProfile] = defaultdict(PipelineProfile)
        self._unread = super().cases()
        self._read()
        self._first = deepcopy(self._surveys)
        self._conclude(deepcopy(self._surveys))

    def _read(self) -> None:
        self._batch = list(islice(self._unread, BATCH))
        self._note(self._batch, self._surveys)

    def settle(self) -> None:
        self._note(self._unread, self._surveys)
        self._conclude(self._surveys)
        self.settled = True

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
            if self._surveys != self._first:
                raise _SurveyMovedError
        self.settled = True


def operators_of(subject: TraceSource) -> dict[str, OperatorRecord]:
    records = {name: record for facts in subject.facts.values() for name, record in facts.operators.items()}
    if not records:
        raise InputError(
            f"{subject.name} has no traced operators, so there is nothing to replay. "
            "Put @ranktrace.operator on the pipeline's steps, and record it again. "
            "A trace whose spans are not all in the store does not count."
        )
    return records


def rule_of(record: OperatorRecord) -> Rule | None:
    return record.rule


def validate(change: Change, subject: TraceSource) -> None:
    operators = operators_of(subject)
    calls = {call for facts in subject.facts.values() for call in facts.survey.calls}
    if not change.operators:
        raise InputError(f"say what to change, with --without or --set. The operators are: {', '.join(operators)}.")
    if unknown := change.operators - operators.keys() - calls:
        raise InputError(f"{subject.name} has no operator {min(unknown)!r}. Its operators are: {', '.join(operators)}.")
    for name, parameter, text in change.settings:
        record = operators[name.partition("#")[0]]
        rule, value = record.rule, json.loads(text)
        known = [*record.arguments, *(rules.parameters(rule) if rule else ())]
        if parameter not in known:
            has = f"It has: {', '.join(dict.fromkeys(known))}." if known else "It has none; give it an argument."
            raise InputError(f"{name} has no parameter {parameter!r}. {has}")
        if rule is not None:
            try:
                _check_value(rule, record, parameter, value)
            except ValueError as error:
                raise InputError(f"cannot set {name}.{parameter} to {text}. {error}.") from None


def _check_value(rule: Rule, record: OperatorRecord, parameter: str, value: Any) -> None:
    arguments, values = divide_settings({parameter: value}, record.arguments, rule)
    values |= {name: value for name, source in rules.arguments_of(rule).items() if source in arguments}
    replace(rule, **values)
    weighs_lanes = any(rule.domains[name].tuned_as == "lane_weights" for name in values)
    if weighs_lanes and value is not None and len(value) != record.lanes:
        raise ValueError(f"It fuses {record.lanes} lanes, and needs a weight for each")


def labelled_ids(subject: TraceSource) -> list[str]:
    if subject.run is not None:
        need_labels(subject.run)
    if not subject.labelled:
        raise InputError(
            "none of these traces has feedback, so there is no metric. Attach some with rt.feedback(), "
            "or use `ranktrace replay`, which needs no labels."
        )
    return subject.labelled
