"""Running the real pipeline again: once unchanged, which is checked against the record, then once for each change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ranktrace import rules
from ranktrace.internal import Call, InputError, Ranking, Session, Trace, current_settings
from ranktrace_evaluation.chunks import ChunkNames, parent_keys, passages_in
from ranktrace_evaluation.datasets import ColumnNames, Query, Source
from ranktrace_evaluation.identifiers import known_ids, named_as_recorded, stored_id
from ranktrace_evaluation.runner.target import Reference, Target, live_setup
from ranktrace_evaluation.runs import load_run, size
from ranktrace_replay import generators
from ranktrace_replay.assumptions import presumed_ranking
from ranktrace_replay.change import Change
from ranktrace_replay.dataflow import edges
from ranktrace_replay.facts import Assumption, Facts
from ranktrace_replay.live import caches
from ranktrace_replay.live.drift import alike, closing_name, drift, up_to_answer
from ranktrace_replay.live.interceptor import QueryState, ReplayInterceptor, Reuse, ignored_output
from ranktrace_replay.live.reach import Application
from ranktrace_replay.live.reuse import ReusePlan, Use, distinct
from ranktrace_replay.live.verification import AssumptionChecker, Findings, LiveSearch
from ranktrace_replay.offline.engine import IMPORTED, ReplayAnswer, refused, unmatched
from ranktrace_replay.pipeline_profile import PipelineProfile
from ranktrace_replay.rule_table import check
from ranktrace_replay.source import ReplayCase, TraceSource, opened

T = TypeVar("T")
_UNCHECKED = ReusePlan()
_REDACTED = "its query was redacted, and the raw text cannot be found; give --queries with a file that has it"
_SURVEYS = (1, 10, 100, 1_000)
"""The searches after which the application is looked over again, since it may make its parts on first use."""


def _ranked_after_answer(recorded: Trace, stopped: Trace) -> bool:
    """Whether a search that was stopped at its prompt did as recorded, and yet has another ranking."""
    if any("answer" in call.wiring.flags for call in recorded.calls) or alike(recorded.ranking, stopped.ranking):
        return False
    return drift(recorded, stopped._replace(root=recorded.root)) is None


def _needs_generator(name: str) -> str:
    return f"its ranking may depend on what {name} writes; add --generate to call it for each query and change"


def _end_at_generator(state: QueryState, trace: Trace) -> str | None:
    """Arrange that no generator is called. Gives the reason, if the ranking cannot then be known."""
    closing, settled = generators.closing_generate(trace), generators.is_settled(trace)
    calls = [call for call in trace.calls if call.kind == "generate"]
    if calls and not settled and all({"side_effects", "bypass"} <= {*call.wiring.flags} for call in calls):
        return None
    state.no_answers, state.stop_at = True, closing_name(trace)
    if earlier := [call for call in up_to_answer(trace, state.stop_at).values() if call.kind == "generate"]:
        return _needs_generator(earlier[0].name)
    if closing is None:
        return None
    if "remote" in closing.wiring.flags:
        return f"{closing.name} runs in another service, where it cannot be skipped; add --generate to call it"
    if not settled:
        state.final = tuple(which for which, always in state.facts.profile.is_final.items() if always)
        state.presumed = True
        return None if state.final else _needs_generator(closing.name)
    if closing.received and "answer" not in closing.wiring.flags and generators.returns_last_list(trace):
        state.final = (generators.LAST,)
    return None


def _with_final(stopped: Trace, recorded: Trace, state: QueryState) -> Trace | None:
    """A search that ended at its generator, with the ranking that it would return. None if that is unknown."""
    if not state.final or stopped.root is None:
        return stopped
    lists = generators.lists_before_answer(stopped)
    final, *others = (lists.get(which) for which in state.final)
    if final is None or any(other is None or other.ids != final.ids for other in others):
        return None
    if state.presumed:
        if generators.may_be_cut(recorded, len(final.ids)):
            return None
        # Which scores the code would return is unknown.
        final = recorded.ranking if recorded.ranking and recorded.ranking.ids == final.ids else Ranking(final.ids)
    return stopped._replace(root=stopped.root._replace(output=final))


@dataclass(frozen=True, kw_only=True)
class Code:
    """How a live replay or an audit runs the real pipeline."""

    callable: str | Callable[..., Any] | None = None
    """The pipeline, or `MODULE:CALLABLE`. By default, the one that was given to `evaluate` on this machine."""
    queries: Source | None = None
    """Where to find the queries' raw text by id. By default, where `evaluate` found it."""
    columns: ColumnNames | None = None
    """The names of that file's columns. By default, those that `evaluate` was given."""
    generate: bool = False
    """Run `generate` operators too. By default a search ends at one, and is refused if its ranking needs the call."""
    restart: bool = False
    """Start afresh, though an interrupted replay of the same changes could be resumed."""


@dataclass
class Observation:
    answers: list[ReplayAnswer]
    baseline: list[str] | None = None
    """The unchanged run's ranking, if there was one."""
    drift: str | None = None
    """The first call at which it differed from the record."""
    keys: dict[str, str] = field(default_factory=dict)
    """The id that each chunk of the live rankings is judged under. The record may never have had that chunk."""
    passages: dict[str, Sequence[str]] = field(default_factory=dict)
    """Where labels are passages, those in each chunk of the live rankings whose text was seen."""
    unsteady: str | None = None
    """The first call that differed between two unchanged runs."""
    uses: set[Use] = field(default_factory=set)
    """How reuse stood in for work."""
    checked: set[Use] = field(default_factory=set)
    """The uses that runs with nothing reused bore out."""
    off: set[tuple[str, str]] = field(default_factory=set)
    """What was not reused, because this or an earlier search disagreed."""
    findings: Findings = field(default_factory=Findings)
    work: Counter[str] = field(default_factory=Counter)


def setup(traces: TraceSource | None, code: Code) -> tuple[Reference, Mapping[str, Query]]:
    if traces is not None and traces.run is not None:
        with opened(traces.db) as store:
            run = load_run(store, traces.run.id)
        return live_setup(run, callable=code.callable, queries=code.queries, columns=code.columns)
    if code.callable is None:
        raise InputError("a trace does not say which code to run. Name the pipeline with --callable MODULE:CALLABLE.")
    return Reference(code.callable, Path.cwd()), {}


@dataclass
class LiveEngine:
    session: Session
    target: Target
    queries: Mapping[str, Query]
    generate: bool = False

    def __post_init__(self) -> None:
        self._searches, self._caches = 0, caches.Caches()
        self._survey()

    def _survey(self) -> None:
        self._application = Application(self.target.function)
        self._caches.add(self._application.whole)

    def _query(self, case: ReplayCase) -> Query | None:
        if case.id in self.queries:
            return self.queries[case.id]
        trace = case.trace
        return Query(case.id, trace.query) if trace and trace.query is not None and trace.query_intact else None

    def observe(
        self,
        case: ReplayCase,
        changes: Sequence[Change],
        facts: Facts,
        *,
        audit: bool = False,
        plan: ReusePlan = _UNCHECKED,
    ) -> Observation:
        """An audit reuses nothing, and runs the unchanged search twice."""
        trace = case.trace
        assert trace is not None
        if trace.imported:
            return not_run(changes, IMPORTED)
        if (query := self._query(case)) is None:
            return not_run(changes, _REDACTED)
        removed = {name.partition("#")[0] for change in changes for name in change.without}
        off, work = set(plan.off), Counter[str]()
        while True:
            state = QueryState(facts, self._application, None, removed, off, work=work)
            if why := (not self.generate and _end_at_generator(state, trace)) or _side_effects(trace, state.stop_at):
                return not_run(changes, why)
            if seen := self._variants(case, query, state, changes, "none" if audit else "all", plan):
                return seen

    def _variants(
        self,
        case: ReplayCase,
        query: Query,
        state: QueryState,
        changes: Sequence[Change],
        reuse: Reuse,
        plan: ReusePlan,
    ) -> Observation | None:
        """None if reuse failed a check. It is then off for what disagreed, and nothing of these runs is kept."""
        trace, facts = case.trace, state.facts
        assert trace is not None
        run = partial(self._run, case, query, state)
        # An earlier `evaluate` in this process may have left any number of entries.
        self._caches.evict(trace, entries=caches.NEWEST if self._searches else caches.MOST_ENTRIES)
        baseline = run(Change(), reuse)
        self._searches += 1
        if self._searches in _SURVEYS:
            self._survey()
            state.application = self._application
            self._caches.evict(baseline.trace)
        if caches.missing(trace, baseline.trace):
            self._caches.evict(trace, entries=caches.MOST_ENTRIES)
            baseline = run(Change(), reuse)
        if state.stop_at is not None and not baseline.refusal and _ranked_after_answer(trace, baseline.trace):
            if state.final or not generators.returns_last_list(trace):
                return not_run(changes, _needs_generator(state.stop_at))
            state.final = (generators.LAST,)
            baseline = run(Change(), reuse)
        if baseline.refusal is not None:
            return not_run(changes, baseline.refusal)
        runs = [
            baseline._replace(change=c, refusal=why) if (why := _remote(c, facts)) else run(c, reuse) for c in changes
        ]
        ranking = baseline.trace.ranking
        seen = Observation([], ranking.ids if ranking else [], drift(trace, baseline.trace))
        seen.keys, seen.passages = _final(baseline, baseline.keys), _final(baseline, baseline.passages)
        uses = [each.uses for each in runs]
        seen.uses, seen.off, seen.work = distinct(uses), state.off, state.work
        cached, refusal = caches.missing(trace, baseline.trace), None
        keeps_state = bool(state.stateful) or self._application.keeps_state
        lacking = any(not each.refusal and caches.lacks_calls(baseline.trace, each.trace, each.change) for each in runs)
        if reuse == "none" or state.off or keeps_state or lacking:
            again = run(Change(), reuse).trace
            cached += (unmade := caches.missing(baseline.trace, again))
            seen.unsteady = None if unmade else drift(baseline.trace, again)
            if seen.unsteady and seen.drift is None and keeps_state:
                refusal = f"{seen.unsteady} gives a different result on a repeated search; reset its state each time"
            elif reuse != "none":
                seen.drift = seen.drift or seen.unsteady
        for at in plan.runs_to_check(case.id, uses):
            reused, runs[at] = runs[at], run(changes[at], "check")
            seen.checked |= reused.uses
            if not refusal and (differs := drift(runs[at].trace, reused.trace)):
                # One that was not reused itself may have missed what a reused one would have left for it.
                own = {use.subject for use in reused.uses if use.operator == differs.partition("#")[0]}
                state.off.update(own or (use.subject for use in reused.uses))
                return None
        steady = not (seen.drift or seen.unsteady or cached) and trace.whole and ranking is not None
        checker = AssumptionChecker(trace, baseline, facts, list(case.learned), state.presumed) if steady else None
        for each in runs:
            why = (
                each.refusal or refusal or caches.hidden_change(cached, each.change, baseline.trace, each.trace, facts)
            )
            seen.answers.append(refused(why) if why else _answer(each, baseline.trace, state))
            seen.keys |= _final(each, each.keys)
            seen.passages |= _final(each, each.passages)
            if checker is not None and not why:
                checker.verify(each)
        if checker is not None:
            seen.findings = checker.findings
        return seen

    def _run(
        self,
        case: ReplayCase,
        query: Query,
        state: QueryState,
        change: Change,
        reuse: Reuse,
        *,
        low_scores: bool = False,
    ) -> LiveSearch:
        interceptor = ReplayInterceptor(state, change, reuse, low_scores=low_scores)
        self.session.strays.clear()
        by_text = case.judgments is not None and case.judgments.by_text
        candidates: list[tuple[str, Any]] | None = [] if case.matching.by_option or by_text else None
        if (names := state.names.get(query.text)) is None:
            names = state.names[query.text] = case.matching.names(query.relevant_passages if by_text else None)
        trace = self.target.record(self.session, query, interceptor=interceptor, candidates=candidates, namer=names)
        self._caches.evict(trace)
        trace = named_as_recorded(trace, case.trace, case.judgments)
        refusal = interceptor.refusal
        if (stop := interceptor.stopped_at) and not state.partial and case.trace and refusal is None:
            closing = generators.closing_generate(case.trace)
            expected = closing is not None and closing.operator == stop.partition("#")[0]
            ended = _with_final(trace, case.trace, state) if expected else None
            trace, refusal = (ended, None) if ended else (trace, _needs_generator(stop))
        if interceptor.unfinished and refusal is None:
            refusal = (
                f"{min(interceptor.unfinished)} is an rt.step block that ended before its output(); make it a function"
            )
        if strays := change.operators.intersection(self.session.strays):
            refusal = (
                f"{min(strays)} ran outside the search; give its worker the task in contextvars.copy_context().run"
            )
        if interceptor.replaced and trace.root is not None and trace.root.error is None:
            used = {s for call in (*trace.calls, trace.root) for _, edge in edges(call) for s in edge.sources}
            for call in trace.calls:
                if call.name in interceptor.replaced and call.position not in used:
                    refusal = refusal or ignored_output(call.name)
        for call in trace.calls:
            if call.name in interceptor.by_inference and refusal is None:
                refusal = _breaks_inferred_rule(call, state.facts)
        if interceptor.made_up_scores and refusal is None and not low_scores:
            other = self._run(case, query, state, change, reuse, low_scores=True).trace
            refusal = _rests_on_scores(interceptor.made_up_scores, trace, other)
        keys = _keys(case, trace, candidates or [], names)
        contexts, by_rule = interceptor.contexts, interceptor.by_rule
        passages = _passages(case, query, candidates or [], names) if by_text and names else {}
        return LiveSearch(
            change, trace, contexts, by_rule, refusal, keys, interceptor.uses, interceptor.stopped_at, passages
        )


class Trials:
    """One search, run with one change after another, where each may depend on what the last showed.

    It needs no record, and teaches replay nothing.
    """

    def __init__(self, engine: LiveEngine, case: ReplayCase, facts: Facts | None) -> None:
        """Without `facts`, or if the code has gained an operator since, they are those of the unchanged search."""
        if (query := engine._query(case)) is None:
            raise InputError(f"this search cannot be run again: {_REDACTED}, or the text as --query TEXT.")
        self._engine, self.case, self._query, record = engine, case, query, case.trace
        self.other_queries = [each for each in engine.queries.values() if each.text != query.text]
        for call in record.calls if record else ():
            if "side_effects" in call.wiring.flags and "remote" in call.wiring.flags:
                raise InputError(f"{call.name} has side effects, and its service would run it again.")
        if record is not None:
            engine._caches.evict(record, entries=caches.MOST_ENTRIES)
        self._start(facts or Facts(PipelineProfile()))
        first = self.baseline.trace
        engine._survey()
        engine._caches.evict(first, entries=caches.MOST_ENTRIES)
        if all(call.kind != "retrieve" for call in first.calls):  # A cache may have answered.
            self._start(self.facts)
            first = self.baseline.trace
        if facts is None or any(call.operator not in facts.operators for call in first.calls):
            self._start(Facts(PipelineProfile.of(first)))
        stop = self.baseline.stopped_at
        early = all(call.kind != "retrieve" for call in self.baseline.trace.calls)
        if record is not None:
            early = stop != closing_name(record) or not generators.is_settled(record)
        self.stopped_early = stop if early else None
        """A `generate` call that was not made, though the search goes on ranking after it."""
        self.drift = drift(record, self.baseline.trace, self.stopped_early) if record and not record.imported else None

    def _start(self, facts: Facts) -> None:
        engine, self.facts = self._engine, facts
        self._state = QueryState(facts, engine._application, None, set(facts.operators), set())
        self._state.no_answers, self._state.partial = not engine.generate, True
        self.baseline = engine._run(self.case, self._query, self._state, Change(), "all")

    def run(
        self, change: Change, *, until: str | None = None, query: Query | None = None, fresh: bool = False
    ) -> LiveSearch:
        """The search ends at the call `until`. With `fresh`, or for another `query`, nothing is reused."""
        state = replace(self._state, stop_at=until)
        reuse: Reuse = "check" if fresh or query else "all"
        run = self._engine._run(self.case, query or self._query, state, change, reuse)
        if run.refusal or until or query:
            return run
        return run._replace(refusal=caches.hidden_change((), change, self.baseline.trace, run.trace, self.facts))


def _side_effects(trace: Trace, stop_at: str | None) -> str | None:
    for call in trace.calls:
        flags = call.wiring.flags
        if "side_effects" in flags and "remote" in flags:
            return f"{call.name} has side effects, and its service would run it again"
        if "side_effects" in flags and "bypass" not in flags and call.name != stop_at:
            return f"{call.name} has side effects, so it is not run again; give it a bypass= function"
    return None


def _breaks_inferred_rule(call: Call, facts: Facts) -> str | None:
    rule = facts.rule(call.operator)
    try:
        if rule is not None and call.complete:
            check(rules.recorded(call._replace(wiring=call.wiring._replace(rule=rules.to_json(rule)))), call)
    except ValueError as error:
        return f"{call.name} does not follow the rule that was inferred for it ({error}); set its argument by name"
    return None


def _rests_on_scores(names: Collection[str], trace: Trace, other: Trace) -> str | None:
    """Scores that were made up must do nothing but keep the order, so other such scores give the same ranking."""
    for call in (call for call in trace.calls if call.name in names):
        later = [each for after in trace.calls[call.position + 1 :] for each in after.received]
        ranks = {id: rank for rank, id in enumerate(dict.fromkeys(call.output.ids if call.output else ()))}
        following = next((each.ids for each in (*later, trace.ranking) if each and ranks.keys() >= set(each.ids)), [])
        order = [ranks[id] for id in dict.fromkeys(following)]
        if order != sorted(order) or (trace.ranking and trace.ranking.ids) != (other.ranking and other.ranking.ids):
            return f"the search uses the scores of {call.name} for more than sorting; give it a bypass= function"
    return None


def _keys(case: ReplayCase, live: Trace, candidates: list[tuple[str, Any]], names: ChunkNames | None) -> dict[str, str]:
    """For the chunks of a live search, with ids as the record has them."""
    if case.judgments is None:
        return {}
    keys = parent_keys(live, case.judgments) if case.matching.parents else {}
    if raw := case.matching.keys(candidates, names):
        known, safe = set(known_ids(case.trace, case.judgments)), current_settings().redactor.identifier
        stored = {id: id if id in known else safe(id) for id in (*raw, *raw.values())}
        keys = {stored[id]: stored[key] for id, key in raw.items()}
    return keys


def _passages(
    case: ReplayCase, query: Query, candidates: list[tuple[str, Any]], names: ChunkNames
) -> dict[str, Sequence[str]]:
    """With ids as the record has them. Nothing is read if the query no longer has the passages that were judged."""
    assert case.judgments is not None
    known, safe = set(known_ids(case.trace, case.judgments)), current_settings().redactor.identifier
    passages = {stored_id(id, case.judgments.grades) or id: text for id, text in query.relevant_passages.items()}
    if passages.keys() != case.judgments.grades.keys():
        return {}
    found = passages_in(candidates, names, passages, case.judgments)
    return {id if id in known else safe(id): keys for id, keys in found.items()}


def _final(run: LiveSearch, by_id: Mapping[str, T]) -> dict[str, T]:
    return {id: by_id[id] for id in (run.trace.ranking.ids if run.trace.ranking else ()) if id in by_id}


def _remote(change: Change, facts: Facts) -> str | None:
    for name in sorted(change.operators):
        if (record := facts.operators.get(name.partition("#")[0])) and "remote" in record.flags:
            return f"{name} runs in another service, which a live replay cannot change; replay offline"
    return None


def not_run(changes: Sequence[Change], reason: str) -> Observation:
    return Observation([refused(reason) for _ in changes])


def _answer(run: LiveSearch, baseline: Trace, state: QueryState) -> ReplayAnswer:
    trace = run.trace
    if run.refusal is not None:
        return refused(run.refusal)
    sizes = {call.name: size(call) for call in trace.calls}
    assumes = {Assumption("reuse", use.operator) for use in run.uses}
    assumes.update(Assumption("stand_in", name) for name in run.by_rule if "rule" not in run.change.sets(name))
    if trace.ranking is not None and run.stopped_at and state.presumed:
        reason, untested = presumed_ranking(run.stopped_at, generators.GIVEN in state.final, state.facts)
        return ReplayAnswer("inferred", Ranking(trace.ranking.ids), reason, assumes, sizes, untested=untested)
    if trace.ranking is not None:
        return ReplayAnswer("observed", Ranking(trace.ranking.ids), None, assumes, sizes)
    if unsure := [call.name for call in trace.calls if "unsure" in call.wiring.flags and call.output is None]:
        return refused(unmatched(unsure[0]))
    error = (trace.root and trace.root.error) or "it returned no readable ranking"
    if baseline.ranking is None:
        return ReplayAnswer("observed", Ranking([]), "the search fails with or without the change", assumes)
    lanes = [call for call in baseline.calls if call.kind == "retrieve" and not call.wiring.result]
    if lanes and all(run.change.removes(call.name) for call in lanes):
        return ReplayAnswer("observed", Ranking([]), "with nothing retrieved, the search fails", assumes)
    failed = next((call.name for call in trace.calls if call.error), "the pipeline")
    reason = f"with the change, {failed} fails ({error}); make it handle that input"
    reason += ", or give the removed operator a bypass= function" * bool(run.change.without)
    return refused(reason)
