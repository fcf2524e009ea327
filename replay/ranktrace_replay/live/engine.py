"""Running the real pipeline again: once unchanged, which is checked against the record, then once for each change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ranktrace.internal import InputError, Ranking, Session, Trace, current_settings
from ranktrace_evaluation.chunks import parent_keys
from ranktrace_evaluation.datasets import Query, Source
from ranktrace_evaluation.identifiers import known_ids, named_as_recorded
from ranktrace_evaluation.runner.target import Reference, Target, live_setup
from ranktrace_evaluation.runs import load_run, size
from ranktrace_replay.change import Change
from ranktrace_replay.live.drift import alike, closing_generate, drift
from ranktrace_replay.live.interceptor import QueryState, ReplayInterceptor, ignored_output
from ranktrace_replay.live.verification import AssumptionChecker, Findings, LiveSearch
from ranktrace_replay.offline.engine import IMPORTED, ReplayAnswer, refused, unmatched
from ranktrace_replay.pipeline_profile import Assumption, Facts, edges
from ranktrace_replay.source import ReplayCase, TraceSource, opened


def _ranked_after_answer(recorded: Trace, stopped: Trace) -> bool:
    """Whether a search that was stopped at its prompt did as recorded, and yet has another ranking."""
    if any("answer" in call.wiring.flags for call in recorded.calls) or alike(recorded.ranking, stopped.ranking):
        return False
    return drift(recorded, stopped._replace(root=recorded.root)) is None


@dataclass(frozen=True, kw_only=True)
class Code:
    """How a live replay or an audit runs the real pipeline."""

    callable: str | Callable[..., Any] | None = None
    """The pipeline, or `MODULE:CALLABLE`. By default, the one that was given to `evaluate` on this machine."""
    queries: Source | None = None
    """Where to find the queries' raw text by id. By default, where `evaluate` found it."""
    generate: bool = False
    """Run a closing `generate` operator too. It cannot change the ranking, so it is skipped by default."""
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
    unsteady: str | None = None
    """The first call that differed between two unchanged runs."""
    findings: Findings = field(default_factory=Findings)
    work: Counter[str] = field(default_factory=Counter)


def setup(traces: TraceSource, code: Code) -> tuple[Reference, Mapping[str, Query]]:
    if traces.run is not None:
        with opened(traces.db) as store:
            run = load_run(store, traces.run.id)
        return live_setup(run, callable=code.callable, queries=code.queries)
    if code.callable is None:
        raise InputError("a trace is never trusted to name code. Name the pipeline with --callable MODULE:CALLABLE.")
    return Reference(code.callable, Path.cwd()), {}


@dataclass
class LiveEngine:
    session: Session
    target: Target
    queries: Mapping[str, Query]
    generate: bool = False

    def observe(self, case: ReplayCase, changes: Sequence[Change], facts: Facts, *, audit: bool = False) -> Observation:
        """An audit reuses nothing, and runs the unchanged search twice."""
        trace = case.trace
        assert trace is not None
        if trace.imported:
            return not_run(changes, IMPORTED)
        query = self.queries.get(case.id)
        if query is None and trace.query is not None and trace.query_intact:
            query = Query(case.id, trace.query)
        if query is None:
            reason = "its query was redacted, and the raw text cannot be found; give --queries with a file that has it"
            return not_run(changes, reason)
        stop_at = None if self.generate else closing_generate(trace)
        for call in trace.calls:
            flags = call.wiring.flags
            if "side_effects" in flags and "remote" in flags:
                return not_run(changes, f"{call.name} has side effects, and its service would run it again")
            if "side_effects" in flags and "bypass" not in flags and call.name != stop_at:
                return not_run(changes, f"{call.name} has side effects, so it is not run again; give it a bypass=")
        state = QueryState(facts, stop_at)
        baseline = self._run(case, query, state, Change(), audit)
        if stop_at is not None and _ranked_after_answer(trace, baseline.trace):
            state.stop_at = None
            baseline = self._run(case, query, state, Change(), audit)
        if baseline.refusal is not None:
            return not_run(changes, baseline.refusal)
        ranking = baseline.trace.ranking
        seen = Observation([], ranking.ids if ranking else [], drift(trace, baseline.trace), work=state.work)
        seen.keys |= baseline.keys
        if audit:
            seen.unsteady = drift(baseline.trace, self._run(case, query, state, Change(), audit).trace)
        steady = seen.drift is None and seen.unsteady is None and trace.whole and ranking is not None
        checker = AssumptionChecker(trace, baseline, facts, list(case.learned)) if steady else None
        for change in changes:
            if remote := [name for name in change.operators if _is_remote(name, facts)]:
                reason = f"{min(remote)} runs in another service, which a live replay cannot change; replay offline"
                seen.answers.append(refused(reason))
                continue
            run = self._run(case, query, state, change, audit)
            seen.answers.append(_answer(run, baseline.trace))
            seen.keys |= run.keys
            if checker is not None and run.refusal is None:
                checker.verify(run)
        if checker is not None:
            seen.findings = checker.findings
        return seen

    def _run(self, case: ReplayCase, query: Query, state: QueryState, change: Change, audit: bool) -> LiveSearch:
        interceptor = ReplayInterceptor(state, change, reuse=not audit)
        self.session.strays.clear()
        candidates: list[tuple[str, Any]] | None = [] if case.matching.by_option else None
        trace = self.target.record(self.session, query, interceptor=interceptor, candidates=candidates)
        trace = named_as_recorded(trace, case.trace, case.judgments)
        refusal = interceptor.refusal
        if interceptor.unfinished and refusal is None:
            refusal = f"{min(interceptor.unfinished)} is a block that ended before its output(); make it a function"
        if strays := change.operators.intersection(self.session.strays):
            refusal = (
                f"{min(strays)} ran outside the search; give its worker the task in contextvars.copy_context().run"
            )
        if interceptor.replaced and trace.root is not None and trace.root.error is None:
            used = {s for call in (*trace.calls, trace.root) for _, edge in edges(call) for s in edge.sources}
            for call in trace.calls:
                if call.name in interceptor.replaced and call.position not in used:
                    refusal = refusal or ignored_output(call.name)
        keys = _keys(case, trace, candidates or [])
        return LiveSearch(change, trace, interceptor.contexts, interceptor.by_rule, refusal, keys)


def _keys(case: ReplayCase, live: Trace, candidates: list[tuple[str, Any]]) -> dict[str, str]:
    """For the final ranking of a live search, with ids as the record has them."""
    if case.judgments is None or live.ranking is None:
        return {}
    keys = parent_keys(live, case.judgments) if case.matching.parents else {}
    if raw := case.matching.keys(candidates):
        known, safe = set(known_ids(case.trace, case.judgments)), current_settings().redactor.identifier
        stored = {id: id if id in known else safe(id) for id in (*raw, *raw.values())}
        keys = {stored[id]: stored[key] for id, key in raw.items()}
    return {id: keys[id] for id in live.ranking.ids if id in keys}


def _is_remote(call: str, facts: Facts) -> bool:
    record = facts.operators.get(call.partition("#")[0])
    return record is not None and "remote" in record.flags


def not_run(changes: Sequence[Change], reason: str) -> Observation:
    return Observation([refused(reason) for _ in changes])


def _answer(run: LiveSearch, baseline: Trace) -> ReplayAnswer:
    trace = run.trace
    if run.refusal is not None:
        return refused(run.refusal)
    sizes = {call.name: size(call) for call in trace.calls}
    assumes = {Assumption("reuse"), *(Assumption("stand_in", name) for name in run.by_rule)}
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
    reason = f"with the change, {failed} fails ({error}); let it take that input, or give what is removed a bypass="
    return refused(reason)
