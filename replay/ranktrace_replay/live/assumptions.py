"""Holding a live run against the record: drift, what can be learned from it, and which assumptions it breaks."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from ranktrace import rules
from ranktrace.internal import PIPELINE, Call, Ranking, Trace
from ranktrace_collector import Learned
from ranktrace_replay.change import Change
from ranktrace_replay.known_scores import ContradictionError, KnownScores, close, observed
from ranktrace_replay.pipeline_profile import RESULT, ROOT, Assumption, Facts, edges
from ranktrace_replay.rule_table import check


class LiveSearch(NamedTuple):
    """One live search."""

    change: Change
    trace: Trace
    contexts: Mapping[str, Hashable]
    by_rule: frozenset[str] = frozenset()


def alike(a: Ranking | None, b: Ranking | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.ids == b.ids and (
        a.scores == b.scores or bool(a.scores and b.scores and all(map(close, a.scores, b.scores)))
    )


def _up_to_answer(trace: Trace) -> dict[str, Call]:
    """A live search may stop at its generator, whose text is no part of the ranking."""
    calls: dict[str, Call] = {}
    for call in trace.calls:
        if "answer" in call.wiring.flags:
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
    old, new = _up_to_answer(recorded), _up_to_answer(live)
    for name in {**old, **new}:
        a, b = old.get(name), new.get(name)
        if a is None or b is None or not alike(a.output, b.output):
            return name
        # A text that may quote a document is not recorded.
        if a.text != b.text and a.text is not None:
            return name
    return None if alike(recorded.ranking, live.ranking) else recorded.pipeline


class AssumptionChecker:
    """Checks the variants of one search whose unchanged run matched its record."""

    def __init__(self, recorded: Trace, baseline: LiveSearch, facts: Facts, learned: list[Learned]) -> None:
        self._recorded, self._baseline, self._facts = recorded, baseline, facts
        self._old = _up_to_answer(recorded)
        self._learned_before = learned
        self._known_scores: dict[str, KnownScores] = {}
        self.learned: list[Learned] = []

    def broken_by(self, run: LiveSearch) -> Iterator[tuple[Assumption, str]]:
        """Learn the run's new scores and verdicts, and yield each assumption that it breaks, with how."""
        trace, calls = run.trace, _up_to_answer(run.trace)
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
            for name in changed:
                if min(calls[name].position, self._old[name].position) < first and not self._decides(name):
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

    def _decides(self, name: str) -> bool:
        return any(name in deciders for deciders in self._facts.deciders.values())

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
