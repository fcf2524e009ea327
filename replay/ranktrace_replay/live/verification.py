"""Holding what offline replay relies on against the live runs of one search."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ranktrace import rules
from ranktrace.internal import PIPELINE, Call, Ranking, Trace
from ranktrace_collector import Learned
from ranktrace_replay import partial_ranking
from ranktrace_replay.change import Change
from ranktrace_replay.live.drift import alike, closing_generate, up_to_answer
from ranktrace_replay.live.reuse import Use
from ranktrace_replay.offline.engine import ReplayAnswer, replay_trace
from ranktrace_replay.pipeline_profile import RESULT, ROOT, Assumption, Facts, edges
from ranktrace_replay.rule_table import ContradictionError, KnownScores, check, observed


class LiveSearch(NamedTuple):
    change: Change
    trace: Trace
    contexts: Mapping[str, Hashable]
    by_rule: set[str]
    refusal: str | None
    keys: Mapping[str, str]
    uses: set[Use]
    """Where reuse stood in for the operator, which that run therefore did not test."""


@dataclass
class Findings:
    """What the live runs of one search showed about offline replay."""

    learned: list[Learned] = field(default_factory=list)
    broken: dict[Assumption, str] = field(default_factory=dict)
    disputed: dict[Change, tuple[ReplayAnswer, list[Assumption]]] = field(default_factory=dict)
    """An offline answer that the live run belies, and the assumptions to blame."""


class AssumptionChecker:
    """Checks the variants of one search whose unchanged run matched its record."""

    def __init__(self, recorded: Trace, baseline: LiveSearch, facts: Facts, learned: list[Learned]) -> None:
        self._recorded, self._baseline, self._facts = recorded, baseline, facts
        self._closing = closing_generate(recorded)
        self._old = up_to_answer(recorded, self._closing)
        self._learned_before = learned
        self._known_scores: dict[str, KnownScores] = {}
        self.findings = Findings()

    def verify(self, run: LiveSearch) -> None:
        trace, facts, change = self._recorded, self._facts, run.change
        broken = dict(self.broken_by(run))
        claim = replay_trace(trace, change, facts, self._learned_before)
        if claim.outcome is not None and not _admits(claim, run.trace.ranking):
            # With nothing narrower to blame, no offline answer about these operators stands.
            again = replay_trace(
                trace, change, Facts(facts.profile, {**facts.withdrawn, **broken}), self._learned_before
            )
            if again.outcome is not None and not _admits(again, run.trace.ranking):
                how = f"was belied by a live run {change}"
                broken |= {Assumption("outcome", name): how for name in change.operators}
            self.findings.disputed[change] = claim, list(broken)
        self.findings.broken |= broken

    def broken_by(self, run: LiveSearch) -> Iterator[tuple[Assumption, str]]:
        """Learn the run's new scores and verdicts, and yield each assumption that it breaks, with how."""
        trace, calls = run.trace, up_to_answer(run.trace, self._closing)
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
                    self.findings.learned.append(Learned(self._recorded.id, call.name, *observed(call)))
        except ValueError as error:
            return str(error)
        except ContradictionError:
            return "it treated a candidate otherwise than it had before"
        return None


def _admits(claim: ReplayAnswer, live: Ranking | None) -> bool:
    if live is None or claim.outcome is None:
        # Real code may stumble over an empty list where its rule does not. Either way, nothing is delivered.
        return isinstance(claim.outcome, Ranking) and not claim.outcome.ids
    if isinstance(claim.outcome, Ranking):
        return claim.outcome.ids == live.ids
    return partial_ranking.admits(claim.outcome, live.ids)
