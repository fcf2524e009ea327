"""Running the real pipeline again: once unchanged, which is checked against the record, then once for each change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ranktrace import rules
from ranktrace.internal import PIPELINE, TEXT_KINDS, TEXTS, Call, InputError, Ranking, Session, Trace, current_settings
from ranktrace_collector import Learned
from ranktrace_evaluation.chunks import parent_keys
from ranktrace_evaluation.datasets import Query, Source
from ranktrace_evaluation.identifiers import known_ids, named_as_recorded
from ranktrace_evaluation.runner.target import Reference, Target, live_setup
from ranktrace_evaluation.runs import load_run, size
from ranktrace_replay import partial_ranking
from ranktrace_replay.change import Change
from ranktrace_replay.live.interceptor import QueryState, ReplayInterceptor, ignored_output
from ranktrace_replay.offline.engine import IMPORTED, ReplayAnswer, refused, replay_trace, unmatched
from ranktrace_replay.pipeline_profile import RESULT, ROOT, Assumption, Facts, edges
from ranktrace_replay.rule_table import ContradictionError, KnownScores, check, close, observed
from ranktrace_replay.source import ReplayCase, TraceSource, opened


class LiveSearch(NamedTuple):
    change: Change
    trace: Trace
    contexts: Mapping[str, Hashable]
    by_rule: set[str]
    refusal: str | None
    keys: Mapping[str, str]


def alike(a: Ranking | None, b: Ranking | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.ids == b.ids and (
        a.scores == b.scores or bool(a.scores and b.scores and all(map(close, a.scores, b.scores)))
    )


def closing_generate(trace: Trace) -> str | None:
    """The call at which a search may stop, since its ranking is settled by then."""
    if answer := next((call for call in trace.calls if "answer" in call.wiring.flags), None):
        return answer.name
    own = [call for call in trace.calls if call.wiring.parent == PIPELINE]
    last = max((call.position for call in own if call.kind not in TEXT_KINDS and call.error is None), default=None)
    if last is None or trace.root is None or (result := trace.root.wiring.result) is None:
        return None
    closing = [call.name for call in own if call.position > last and call.kind == "generate"]
    # The ranking is the last list, or was read from the one prompt. Any other was made after the answer.
    settled = (result.match == "same" and last in result.sources) or (result.shape == TEXTS and len(closing) == 1)
    return closing[0] if closing and settled else None


def _up_to_answer(trace: Trace, closing: str | None) -> dict[str, Call]:
    """A live search may stop at its generator, whose text is no part of the ranking."""
    calls: dict[str, Call] = {}
    for call in trace.calls:
        if call.name == closing or "answer" in call.wiring.flags:
            inside = {call.position}
            for other in reversed(trace.calls[: call.position]):
                if other.wiring.parent in inside:
                    inside.add(other.position)
                    del calls[other.name]
            break
        calls[call.name] = call
    return calls


def drift(recorded: Trace, live: Trace) -> str | None:
    """The first call at which two runs of one search differ, in order or in scores beyond the tolerance."""
    old, new = (_up_to_answer(trace, closing_generate(recorded)) for trace in (recorded, live))
    for name in {**old, **new}:
        a, b = old.get(name), new.get(name)
        if a is None or b is None or not alike(a.output, b.output):
            return name
        # A text that may quote a document is not recorded.
        if a.text != b.text and a.text is not None:
            return name
    return None if alike(recorded.ranking, live.ranking) else recorded.pipeline


def _ranked_after_answer(recorded: Trace, stopped: Trace) -> bool:
    """Whether a search that was stopped at its prompt did as recorded, and yet has another ranking."""
    if any("answer" in call.wiring.flags for call in recorded.calls) or alike(recorded.ranking, stopped.ranking):
        return False
    return drift(recorded, stopped._replace(root=recorded.root)) is None


class AssumptionChecker:
    """Checks the variants of one search whose unchanged run matched its record."""

    def __init__(self, recorded: Trace, baseline: LiveSearch, facts: Facts, learned: list[Learned]) -> None:
        self._recorded, self._baseline, self._facts = recorded, baseline, facts
        self._closing = closing_generate(recorded)
        self._old = _up_to_answer(recorded, self._closing)
        self._learned_before = learned
        self._known_scores: dict[str, KnownScores] = {}
        self.learned: list[Learned] = []

    def broken_by(self, run: LiveSearch) -> Iterator[tuple[Assumption, str]]:
        """Learn the run's new scores and verdicts, and yield each assumption that it breaks, with how."""
        trace, calls = run.trace, _up_to_answer(run.trace, self._closing)
        where = f"in a live run {run.change}"
        changed = [
            n
            for n, call in self._old.items()
            if n in calls and (not alike(call.output, calls[n].output) or call.text != calls[n].text)
        ]
        finished = trace.root is not None and trace.root.error is None
        expected = {name for name, call in self._old.items() if not self._skipped(call, run)}
        if finished and expected != calls.keys():
            odd = [calls.get(name) or self._old[name] for name in expected ^ calls.keys()]
            first = min(call.wiring.after for call in odd)
            deciders = set[str]().union(*self._facts.deciders.values())
            for name in changed:
                if min(calls[name].position, self._old[name].position) < first and name not in deciders:
                    yield Assumption("branch", name), f"did so {where}"
            # Calls may now be numbered differently, so nothing more can be compared.
            return
        for call in (*trace.calls, trace.root) if finished and trace.root else trace.calls:
            yield from self._edges(call, trace, where)
            old = self._old.get(call.name) if call.position != PIPELINE else None
            if old is None or run.change.removes(call.name) or call.operator in run.by_rule or not call.complete:
                continue
            same_context = run.contexts.get(call.name) == self._baseline.contexts.get(call.name)
            same_context &= "undeclared" not in call.wiring.flags
            yield from self._arguments(old, call, run, changed, where)
            if call.wiring.rule is not None and call.operator not in self._facts.distrust and old.complete:
                if how := self._breaks_rule(old, call, same_context):
                    yield Assumption("rule", call.operator), f"{where}, {how}"
            elif call.name in changed and same_context and self._looks_unchanged(old, call, run):
                yield Assumption("pure", call.name), f"gave another result for the same arguments {where}"

    def _skipped(self, call: Call, run: LiveSearch) -> bool:
        if call.wiring.parent == PIPELINE:
            return False
        parent = self._recorded.calls[call.wiring.parent]
        stood_in = run.change.removes(parent.name) or parent.operator in run.by_rule
        return (stood_in and "step" not in parent.wiring.flags) or self._skipped(parent, run)

    def _looks_unchanged(self, old: Call, call: Call, run: LiveSearch) -> bool:
        plain = not run.change.sets(call.name) and not self._facts.operators[call.operator].encloses
        same_lists = len(old.received) == len(call.received) and all(map(alike, old.received, call.received))
        return plain and same_lists and call.name not in self._facts.hidden

    def _edges(self, call: Call, trace: Trace, where: str) -> Iterator[tuple[Assumption, str]]:
        name = ROOT if call.position == PIPELINE else call.name
        graph = frozenset(recorded.name for recorded in self._recorded.calls)
        outputs = {other.name: other.output for other in trace.calls}
        profile = self._facts.profile
        for slot, _ in edges(call) if graph in profile.graphs else ():
            got = call.output if slot == RESULT else call.received[slot]
            sources = [outputs.get(source) for source in self._facts.feeds(graph, (name, slot))]
            if got is None or not sources or None in sources:
                continue
            if not any(source and source.ids == got.ids for source in sources):
                yield Assumption("copy", name, str(slot)), f"was changed by untraced code {where}"

    def _arguments(
        self, old: Call, call: Call, run: LiveSearch, changed: list[str], where: str
    ) -> Iterator[tuple[Assumption, str]]:
        if call.name in self._facts.hidden:
            return
        baseline = next((c for c in self._baseline.trace.calls if c.name == call.name), old)
        before = {argument.name: argument for argument in baseline.wiring.arguments}
        marks = [dict(runs.contexts[call.name][2:]) for runs in (self._baseline, run)]  # type: ignore[index]
        if len(call.received) != len(old.received):
            yield Assumption("pure", call.name), f"was given another number of lists {where}"
        for argument in call.wiring.arguments if not run.change.sets(call.name) else ():
            record = self._facts.profile.arguments.get((call.name, argument.name))
            was = before.get(argument.name)
            if record is None or was is None or record.sources.intersection(changed):
                continue
            # An object is told by its identity, which a pipeline's own argument does not keep from run to run.
            comparable = argument.faithful and was.faithful
            if comparable and (
                argument.value != was.value or marks[0].get(argument.name) != marks[1].get(argument.name)
            ):
                yield Assumption("argument", call.name, argument.name), f"took another value {where}"

    def _breaks_rule(self, old: Call, call: Call, same_context: bool) -> str | None:
        assert call.output is not None and old.output is not None
        try:
            rule = rules.recorded(call)
            check(rule, call)
            if not same_context:
                return None
            if rule.is_retriever and all(map(alike, old.received, call.received)):
                limits = (rule.max_length, rules.recorded(old).max_length)
                depth = min((limit for limit in limits if limit is not None), default=None)
                same = old.output.ids[:depth] == call.output.ids[:depth]
                return None if same else "its shallower result was not the start of its deeper one"
            if rule.per_candidate:
                if call.name not in self._known_scores:
                    self._known_scores[call.name] = KnownScores.of(rule, old, self._learned_before)
                if self._known_scores[call.name].add(*observed(call)):
                    self.learned.append(Learned(self._recorded.id, call.name, *observed(call)))
        except ValueError as error:
            return str(error)
        except ContradictionError:
            return "it treated a candidate otherwise than it had before"
        return None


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
    learned: list[Learned] = field(default_factory=list)
    broken: dict[Assumption, str] = field(default_factory=dict)
    disputed: dict[int, tuple[ReplayAnswer, list[Assumption]]] = field(default_factory=dict)
    """By change: an offline answer that the live run belies, and the assumptions to blame."""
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
        for place, change in enumerate(changes):
            if remote := [name for name in change.operators if _is_remote(name, facts)]:
                reason = f"{min(remote)} runs in another service, which a live replay cannot change; replay offline"
                seen.answers.append(refused(reason))
                continue
            run = self._run(case, query, state, change, audit)
            seen.answers.append(_answer(run, baseline.trace))
            seen.keys |= run.keys
            if checker is None or run.refusal is not None:
                continue
            broken = dict(checker.broken_by(run))
            claim = replay_trace(trace, change, facts, case.learned)
            if claim.outcome is not None and not _admits(claim, run.trace.ranking):
                # With nothing narrower to blame, no offline answer about these operators stands.
                again = replay_trace(trace, change, Facts(facts.profile, {**facts.withdrawn, **broken}), case.learned)
                if again.outcome is not None and not _admits(again, run.trace.ranking):
                    how = f"was belied by a live run {change}"
                    broken |= {Assumption("outcome", name): how for name in change.operators}
                seen.disputed[place] = claim, list(broken)
            seen.broken |= broken
        seen.learned = checker.learned if checker else []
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


def _admits(claim: ReplayAnswer, live: Ranking | None) -> bool:
    if live is None or claim.outcome is None:
        # Real code may stumble over an empty list where its rule does not. Either way, nothing is delivered.
        return isinstance(claim.outcome, Ranking) and not claim.outcome.ids
    if isinstance(claim.outcome, Ranking):
        return claim.outcome.ids == live.ids
    return partial_ranking.admits(claim.outcome, live.ids)
