"""Holding what offline replay relies on against the live runs of one search."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ranktrace import rules
from ranktrace.internal import PIPELINE, Call, Ranking, Trace
from ranktrace_collector import Learned
from ranktrace_replay import partial_ranking
from ranktrace_replay.assumptions import disproved
from ranktrace_replay.change import Change
from ranktrace_replay.dataflow import RESULT, ROOT, Lists, UnknownError
from ranktrace_replay.facts import Assumption, Facts, Test
from ranktrace_replay.known_scores import ContradictionError, KnownScores, close, observed
from ranktrace_replay.live.drift import alike, closing_name, up_to_answer
from ranktrace_replay.live.reuse import Use
from ranktrace_replay.offline.doubts import NEW_METHOD, whole_test
from ranktrace_replay.offline.engine import Inference, ReplayAnswer, replay_trace
from ranktrace_replay.partial_ranking import Value
from ranktrace_replay.rule_table import check
from ranktrace_replay.transfers import NeedsLiveError


class LiveSearch(NamedTuple):
    change: Change
    trace: Trace
    contexts: Mapping[str, Hashable]
    by_rule: set[str]
    refusal: str | None
    keys: Mapping[str, str]
    uses: set[Use]
    """Where reuse stood in for the operator, which that run therefore did not test."""
    stopped_at: str | None = None
    passages: Mapping[str, Sequence[str]] = {}
    """Where labels are passages, those in each candidate whose text was seen."""


@dataclass
class Findings:
    """What the live runs of one search showed about offline replay."""

    learned: list[Learned] = field(default_factory=list)
    broken: dict[Assumption, str] = field(default_factory=dict)
    passed: dict[Test, set[str]] = field(default_factory=dict)
    """Each with the id of the trace."""
    disputed: dict[Change, tuple[ReplayAnswer, list[Assumption]]] = field(default_factory=dict)
    """An offline answer that the live run belies, and the assumptions to blame."""


class AssumptionChecker:
    """Checks the variants of one search whose unchanged run matched its record."""

    def __init__(
        self, recorded: Trace, baseline: LiveSearch, facts: Facts, learned: list[Learned], presumed: bool = False
    ) -> None:
        """If the final ranking is `presumed`, the pipeline's last lines did not run, and nothing is learned of them."""
        self._unrun = {(ROOT, RESULT)} if presumed else set()
        self._recorded, self._baseline, self._facts = recorded, baseline, facts
        self._closing = closing_name(recorded)
        self._old = up_to_answer(recorded, self._closing)
        self._learned_before = learned
        self._known_scores: dict[str, KnownScores] = {}
        self.findings = Findings()

    def verify(self, run: LiveSearch) -> None:
        trace, facts, change, live = self._recorded, self._facts, run.change, run.trace.ranking
        claim = again = replay_trace(trace, change, facts, self._learned_before, to_test=True)
        if broken := dict(self._broken_by(run, claim)):
            again = replay_trace(trace, change, facts.with_findings(broken, {}), self._learned_before, to_test=True)
        if again.outcome is not None and not _borne_out(again, live):
            if self._unrun and live is not None:
                self.findings.broken |= broken
                return
            # With nothing narrower to blame, no offline answer about these operators stands.
            failed = next((call.name for call in run.trace.calls if call.error), "the pipeline")
            how = f"was contradicted by a live run {change}" + f", in which {failed} failed" * (live is None)
            broken |= {Assumption("outcome", name): how for name in change.operators}
        elif again.tests and live is not None and self._is_same_code():
            # Where a rule ran in an operator's place, the operator's own code was not put to the test.
            tests = [each for each in again.tests if each.assumption.name not in run.by_rule or each.way == NEW_METHOD]
            if self._unrun:
                tests = [each for each in tests if not self._is_about_the_end(each.assumption)]
            else:
                tests.append(whole_test(change))
            self.findings.passed |= {test: {trace.id} for test in tests}
        if claim.outcome is not None and not _borne_out(claim, live):
            self.findings.disputed[change] = claim, list(broken)
        self.findings.broken |= broken

    def _is_about_the_end(self, assumption: Assumption) -> bool:
        """Any branch of the pipeline's own code may come after the answer."""
        return assumption.name == ROOT or assumption.kind in ("branch", "answer")

    def _is_same_code(self) -> bool:
        """Code that was edited since may agree on these searches, and no others."""
        old, new = (self._facts.profile.dataflow(each).description for each in (self._recorded, self._baseline.trace))
        return old is None or (new is not None and old.checksum == new.checksum)

    def _broken_by(self, run: LiveSearch, claim: ReplayAnswer) -> Iterator[tuple[Assumption, str]]:
        """Learn the run's new scores and verdicts, and yield each assumption that it breaks, with how."""
        trace, calls = run.trace, up_to_answer(run.trace, self._closing)
        where, answered = f"in a live run {run.change}", claim.outcome is not None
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
            for name in changed if answered else ():
                if min(calls[name].position, self._old[name].position) < first:
                    yield Assumption("branch", name), f"did so {where}"
            # Calls may now be numbered differently, so nothing more can be compared.
            return
        if finished and answered:
            yield from self._plain_code(trace, where)
        for inference in claim.inferences if finished else ():
            if inference.glue is None or inference.glue[0] not in self._unrun:
                yield from self._inferences(inference, run, where)
        for call in trace.calls:
            old = self._old.get(call.name)
            if old is None or run.change.removes(call.name) or call.operator in run.by_rule or not call.complete:
                continue
            same_context = run.contexts.get(call.name) == self._baseline.contexts.get(call.name)
            same_context &= "undeclared" not in call.wiring.flags
            yield from self._arguments(old, call, run, changed, where) if answered else ()
            if call.wiring.rule is not None and call.operator not in self._facts.distrust and old.complete:
                if how := self._breaks_rule(old, call, trace, same_context):
                    yield Assumption("rule", call.operator), f"{where}, {how}"
            elif call.name in changed and same_context and self._looks_unchanged(old, call, run):
                yield Assumption("pure", call.name), f"gave a different result for the same arguments {where}"
            elif call.wiring.rule is None and same_context and old.complete:
                yield from self._learn_inferred(old, call, where)

    def _skipped(self, call: Call, run: LiveSearch) -> bool:
        if call.wiring.parent == PIPELINE:
            return False
        parent = self._recorded.calls[call.wiring.parent]
        stood_in = run.change.removes(parent.name) or parent.operator in run.by_rule
        return (stood_in and "step" not in parent.wiring.flags) or self._skipped(parent, run)

    def _looks_unchanged(self, old: Call, call: Call, run: LiveSearch) -> bool:
        plain = not run.change.sets(call.name) and not self._facts.operators[call.operator].encloses
        same_lists = len(old.received) == len(call.received) and all(map(alike, old.received, call.received))
        same_values = rules.argument_values(old.wiring.arguments) == rules.argument_values(call.wiring.arguments)
        return plain and same_lists and same_values and call.name not in self._facts.hidden

    def _plain_code(self, live: Trace, where: str) -> Iterator[tuple[Assumption, str]]:
        profile, lists = self._facts.profile, Lists(live)
        for slot, feed in profile.dataflow(self._recorded).feeds.items():
            with contextlib.suppress(UnknownError):
                if slot not in self._unrun and profile.glue(slot, feed) is None and not lists.options(slot, feed):
                    yield Assumption("copy", slot[0], str(slot[1])), f"was changed by untraced code {where}"

    def _inferences(self, inference: Inference, run: LiveSearch, where: str) -> Iterator[tuple[Assumption, str]]:
        """Each explanation is given the lists that the real code got, so that a fault is blamed on its own stage."""
        fit, explanations, example, settings, glue, _ = inference
        lists = Lists(run.trace)
        try:
            live = lists.of_glue(*glue).call if glue else lists.call(example.call.name)
        except UnknownError:
            return
        if not live.complete or live.output is None or fit.name in run.by_rule or settings.unsorted:
            return
        for each in explanations:
            with contextlib.suppress(ValueError, NeedsLiveError):
                value = each.output(example, rules.lanes_of(live), settings, self._learned_before)
                cut = fit.may_cut and len(live.output.ids) >= fit.longest
                if not any(
                    _admits(v, live.output)
                    for v in (value, partial_ranking.unsure_beyond(value, fit.longest))[: 1 + cut]
                ):
                    yield Assumption("explanation", fit.name, each.key), disproved(each, example.arguments, where)

    def _learn_inferred(self, old: Call, call: Call, where: str) -> Iterator[tuple[Assumption, str]]:
        fit = self._facts.profile.fits.get(call.operator)
        found = list(self._facts.standing(fit, fit.explanations)) if fit else []
        if len(found) != 1 or found[0].reads or not found[0].main.per_candidate or not found[0].scores_follow:
            return
        lists, [explanation] = Lists(self._recorded), found
        try:
            if explanation.fitted(live := lists.example(call)) is None:
                raise ContradictionError
            self._learn(*explanation.last_call(lists.example(old)), explanation.last_call(live)[1])
        except ContradictionError:
            how = disproved(explanation, lists.example(old).arguments, where)
            yield Assumption("explanation", call.operator, explanation.key), how

    def _learn(self, rule: rules.Rule, old: Call, call: Call) -> None:
        if call.name not in self._known_scores:
            self._known_scores[call.name] = KnownScores.of(rule, old, self._learned_before)
        if self._known_scores[call.name].add(*observed(call, rule)):
            self.findings.learned.append(Learned(self._recorded.id, call.name, *observed(call, rule)))

    def _arguments(
        self, old: Call, call: Call, run: LiveSearch, changed: list[str], where: str
    ) -> Iterator[tuple[Assumption, str]]:
        # Replay has allowed for what the code was read to compute from results.
        described = self._facts.profile.dataflow(self._recorded).arguments.get(call.name)
        if call.name in (self._facts.hidden if described is None else self._facts.barred):
            return
        baseline = next((c for c in self._baseline.trace.calls if c.name == call.name), old)
        before = {argument.name: argument for argument in baseline.wiring.arguments}
        marks = [dict(runs.contexts[call.name][2:]) for runs in (self._baseline, run)]  # type: ignore[index]
        if len(call.received) != len(old.received):
            yield Assumption("pure", call.name), f"was given a different number of lists {where}"
        for argument in call.wiring.arguments if not run.change.sets(call.name) else ():
            record = self._facts.profile.arguments.get((call.name, argument.name))
            was = before.get(argument.name)
            if (
                record is None
                or was is None
                or record.sources.intersection(changed)
                or argument.name in (described or ())
            ):
                continue
            # An object is told by its identity, which a pipeline's own argument does not keep from run to run.
            comparable = argument.faithful and was.faithful
            if comparable and (
                argument.value != was.value or marks[0].get(argument.name) != marks[1].get(argument.name)
            ):
                yield Assumption("argument", call.name, argument.name), f"took a different value {where}"

    def _breaks_rule(self, old: Call, call: Call, live: Trace, same_context: bool) -> str | None:
        assert call.output is not None and old.output is not None
        try:
            rule = rules.recorded(call)
            check(rule.among(live.parents), call)
            if not same_context:
                return None
            if rule.is_retriever and all(map(alike, old.received, call.received)):
                limits = (rule.max_length, rules.recorded(old).max_length)
                depth = min((limit for limit in limits if limit is not None), default=None)
                same = old.output.ids[:depth] == call.output.ids[:depth]
                return None if same else "its shallower result was not the start of its deeper one"
            if rule.per_candidate and not self._facts.declared(call.operator, str(call.wiring.rule)).reads:
                self._learn(rule, old, call)
        except ValueError as error:
            return str(error)
        except ContradictionError:
            return "it gave a candidate a different score or decision than before"
        return None


def _borne_out(claim: ReplayAnswer, live: Ranking | None) -> bool:
    if live is None:
        # Real code may stumble over an empty list where its rule does not. Either way, nothing is delivered.
        return any(not partial_ranking.shortest(each) for each in claim.outcomes)
    return any(_admits(each, live._replace(scores=None)) for each in claim.outcomes)


def _admits(value: Value, live: Ranking) -> bool:
    if not isinstance(value, Ranking):
        return partial_ranking.admits(value, live.ids)
    return value.ids == live.ids and all(map(close, value.scores or (), live.scores or ()))
