"""What is replayed: a run's queries, or a selection of production traces, with the profile of each pipeline."""

from __future__ import annotations

import contextlib
import copy
import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import accumulate, chain, islice
from typing import Any, Literal, NamedTuple

from ranktrace.internal import InputError, Trace, build
from ranktrace.rules import Rule
from ranktrace_collector import (
    Learned,
    Location,
    Result,
    RunQuery,
    RunRecord,
    Selection,
    Store,
    TraceBatch,
    open_store,
    uncollected,
)
from ranktrace_collector.queries import check_version, periods, traces_since
from ranktrace_evaluation.chunks import Matching, with_feedback
from ranktrace_evaluation.identifiers import every_id
from ranktrace_evaluation.metrics import DEFAULT_METRICS, Judgments, Metric
from ranktrace_evaluation.runs import find_run, judged_queries, need_labels, run_metrics
from ranktrace_replay.facts import PASSES, Assumption, Facts, Test
from ranktrace_replay.pipeline_profile import OperatorRecord, PipelineProfile

Db = Location | Store
MAX_NEWEST = 100_000
_QUERIES_AT_ONCE = 500
_IDS_AT_ONCE = 5_000
_MOST_TESTED = 5_000
_FEW = 100
BATCH = 1_000
"""The first cases. They are profiled in memory, and that is assumed of the rest until a pass has checked it."""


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


class Partition(NamedTuple):
    """Cases that follow one another: those with these ids, or else the traces of a period."""

    start: int
    """The place of the first."""
    size: int
    ids: Sequence[str] | None = None
    period: Selection | None = None


@dataclass
class Survey:
    """What one pass found in some of the cases. Each id comes with its place."""

    profiles: dict[str, PipelineProfile] = field(default_factory=dict)
    places: dict[str, int] = field(default_factory=dict)
    """Of the first trace of each scope."""
    size: int = 0
    labelled: list[tuple[int, str]] = field(default_factory=list)
    listed: list[tuple[int, str]] = field(default_factory=list)

    def merge(self, other: Survey) -> None:
        for scope, profile in other.profiles.items():
            self.profiles[scope] = self.profiles.get(scope, _UNSEEN).merged(profile)
            self.places[scope] = min(self.places.get(scope, other.places[scope]), other.places[scope])
        self.size += other.size
        self.labelled += other.labelled
        self.listed += other.listed


_UNSEEN = PipelineProfile()


def opened(db: Db) -> contextlib.AbstractContextManager[Store]:
    return open_store(db) if db is None or isinstance(db, str | os.PathLike) else contextlib.nullcontext(db)


class TraceSource:
    """Holds the store only while it reads or writes, never while users' code runs."""

    def __init__(self, source: str | Traffic | Selection, db: Db, *, listed: bool = False, settle: bool = True) -> None:
        """With `listed`, every id is kept, which spares `ids` a pass over the traces.

        Without `settle`, only the first batch is read. `db` is then an open store, and the caller makes the passes
        that are `due`.
        """
        self.location: Location = db if isinstance(db, str | os.PathLike) else None
        """Where other processes find the store."""
        self.due: Literal["add", "fit"] | None = "add"
        """What each trace has yet to go through before the facts stand."""
        self._profiles: dict[str, PipelineProfile] = {}
        self._unread: Iterator[ReplayCase] | None = None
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
            self.db: Db = store
            self._read_first()
            if settle:
                self._settle()
                self._unread = None
        self.db = db
        if not self.size:
            raise InputError("no production trace matches. See `ranktrace traces` for what is stored, or name a run.")

    def _read_first(self) -> None:
        unread = self.cases()
        with uncollected():
            first = list(islice(unread, BATCH))
        # Explanations take several passes to settle, so they are first sought among a few.
        for some in (first[:_FEW], first) if len(first) > 2 * _FEW else (first,):
            self.due = "add"
            self._settle(some)
        self._unread, self.due = chain(iter(first), unread), "add" if len(first) == BATCH else None

    def _settle(self, cases: Sequence[ReplayCase] | None = None) -> None:
        while self.due:
            self.note(enumerate(self.cases() if cases is None else cases), survey := Survey())
            self.conclude(survey)

    def release(self, db: Db) -> None:
        """Let go of the open store, and reach it by `db` from here on."""
        self.db, self._unread = db, None

    def note(self, cases: Iterable[tuple[int, ReplayCase]], survey: Survey) -> None:
        """Do what is due, for cases that come in order, each with its place among all."""
        adds, profiles = self.due == "add", survey.profiles
        for place, case in cases:
            survey.size += 1
            if adds and self._ids is not None:
                survey.listed.append((place, case.id))
            if adds and case.judgments is not None:
                survey.labelled.append((place, case.id))
            if (trace := case.trace) is None:
                continue
            if (profile := profiles.get(scope := self.scope_of(trace))) is None:
                profile, survey.places[scope] = profiles.setdefault(scope, PipelineProfile()), place
            if adds:
                profile.add(trace, case.learned, place, self._profiles.get(scope, _UNSEEN))
            elif scope in self._profiles:
                profile.fit(trace, place, self._profiles[scope])

    def is_upset_by(self, survey: Survey) -> bool:
        """Whether a part of a pass has shown something that the facts did not allow for."""
        assumed = self._profiles
        return any(scope not in assumed or each.adds_to(assumed[scope]) for scope, each in survey.profiles.items())

    def conclude(self, survey: Survey) -> bool:
        """End a pass, given the survey of all the cases. True if the facts that it assumed stand."""
        assumed, found = self._profiles, survey.profiles
        if self.due == "add":
            self.size, self.labelled = survey.size, [id for _, id in sorted(survey.labelled)]
            self._ids = None if self._ids is None else [id for _, id in sorted(survey.listed)]
            profiles = {scope: found[scope] for scope in sorted(found, key=survey.places.__getitem__)}
        else:
            profiles = {scope: each.unfitted().merged(found.get(scope, _UNSEEN)) for scope, each in assumed.items()}
        settled = [each.settle(assumed.get(scope, _UNSEEN)) for scope, each in profiles.items()]
        self._profiles, self.due = profiles, None if all(settled) else "fit"
        if self.due:
            return False
        before, self.facts = self.facts, {}
        with opened(self.db) as store:
            for scope, profile in profiles.items():
                if (known := before.get(scope)) is not None:
                    self.facts[scope] = Facts(profile, known.withdrawn, known.passed, known.run)
                    continue
                withdrawn = {Assumption(*json.loads(r.key)): r.body["how"] for r in store.results(scope, "withdrawn")}
                stored = [(json.loads(each.key), each.body["traces"]) for each in store.results(scope, "passed")]
                passed = {Test(key[0], Assumption(*key[1]), key[2]): frozenset(traces) for key, traces in stored}
                self.facts[scope] = Facts(profile, withdrawn, passed, self.run.id if self.run else None)
        return before.keys() == profiles.keys() and all(p.says_the_same(before[s].profile) for s, p in profiles.items())

    def expected(self) -> int:
        """How many cases there are, for showing progress."""
        if self.due != "add":
            return self.size
        if self._rows is not None:
            return len(self._rows)
        with opened(self.db) as store:
            return store.summaries(self.selection, 0)[0]

    def partitions(self, ids: Sequence[str] | None, least: int, most: int) -> list[Partition]:
        """Of the cases with these ids, or of all: about `least`, unless that gives each more than `most` cases."""

        def of_ids(ids: Sequence[str]) -> list[Partition]:
            step = max(1, min(most, math.ceil(len(ids) / least)))
            return [Partition(0, len(some := ids[at : at + step]), some) for at in range(0, len(ids), step)]

        if ids is None and self._rows is not None:
            ids = [row.query_id for row in self._rows]
        found = [] if ids is None else of_ids(ids)
        for part in self._parts if ids is None else ():
            if part.ids is not None:
                found += of_ids(sorted(part.ids))
                continue
            with opened(self.db) as store:
                found += [Partition(0, size, None, period) for period, size in periods(store, part, least, most)]
        starts = accumulate((each.size for each in found), initial=0)
        return [each._replace(start=start) for each, start in zip(found, starts, strict=False)]

    def cases_of(self, partition: Partition) -> Iterator[ReplayCase]:
        return self._traffic([partition.period]) if partition.period else self.cases(partition.ids)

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
        other.labelled, other._parts, other._ids, other._rows, other._unread = [], [], None, None, None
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
        if ids is None and self._unread is not None:
            unread, self._unread = self._unread, None
            yield from unread
            return
        if self.run is None:
            yield from self._traffic(self._parts if ids is None else [replace(self.selection, ids=tuple(ids))])
            return
        with opened(self.db) as store:
            wanted = None if ids is None else set(ids)
            self._rows = self._rows or store.run_queries(self.run.id)
            rows = [row for row in self._rows if wanted is None or row.query_id in wanted]
            # Any mean would count the queries that lack judgments as failures.
            queries, scored = judged_queries(store, rows), not self.run.manifest.get("unlabelled")
            matching = Matching.of(self.run)
            while batch := list(islice(queries, _QUERIES_AT_ONCE)):
                learned = _learned(store, [query.trace.id for query in batch if query.trace])
                for query in batch:
                    own = learned.get(query.trace.id, ()) if query.trace else ()
                    judgments = query.judgments if scored else None
                    yield ReplayCase(query.id, query.trace, judgments, query.metadata, own, matching)

    def _traffic(self, selections: Iterable[Selection]) -> Iterator[ReplayCase]:
        with opened(self.db) as store:
            for selection in selections:
                for traces in store.traces(selection):
                    yield from _traffic_cases(store, traces)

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


def _learned(store: Store, traces: Sequence[str]) -> dict[str, list[Learned]]:
    by_trace = defaultdict(list)
    for each in store.learned(traces):
        by_trace[each.trace].append(each)
    return by_trace


def _traffic_cases(store: Store, traces: TraceBatch) -> Iterator[ReplayCase]:
    learned, feedback = _learned(store, traces.ids), store.feedback(traces.ids)
    plain = Matching()
    for trace in traces:
        metadata = trace.labels.get("metadata", {}) if trace.labels else {}
        case = build(ReplayCase, (trace.id, trace, None, metadata, learned.get(trace.id, ()), plain))
        if grades := feedback.get(trace.id):
            query, matching = with_feedback(trace, grades)
            case = case._replace(judgments=query.judgments, matching=matching)
        yield case
