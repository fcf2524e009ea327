"""What an operator or an untraced step does, as a chain of rules. A declared rule is a chain of one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from ranktrace import rules
from ranktrace.internal import Call, Ranking, build
from ranktrace.rules import FusionRule, Rule, TopK
from ranktrace_collector import Learned
from ranktrace_replay import rule_table
from ranktrace_replay.inferred_rules import InferredRule, Sort, altered
from ranktrace_replay.known_scores import ContradictionError, KnownScores
from ranktrace_replay.partial_ranking import Value, without_scores
from ranktrace_replay.transfers import NeedsLiveError, ReplayedCall

_REMEMBERED = 64


class Example(NamedTuple):
    """One complete call. An untraced step is given the form of one."""

    call: Call
    arguments: Mapping[str, Any]
    parents: Mapping[str, str]

    @property
    def output(self) -> Ranking:
        assert self.call.output is not None
        return self.call.output


class Settings(NamedTuple):
    """What a change sets."""

    arguments: Mapping[str, Any] = {}
    parameters: Mapping[str, Any] = {}
    """Of the main rule, where they are no argument."""
    fusion: FusionRule | None = None
    unsorted: bool = False
    """The scores that it would sort by are gone with the operator that gave them."""


UNSET = Settings()


@dataclass(frozen=True)
class Explanation:
    stages: tuple[Rule, ...]
    """All but the last are computable."""
    lanes: tuple[int, ...] | None = None
    """The inputs that it uses, in order. None for all."""
    head: TopK | None = None
    """Cuts each of them first."""
    scores_follow: bool = True
    reads: frozenset[str] = frozenset()
    """What a verdict or a score may depend on besides the candidate: `score`, `position`."""
    _resolved: dict[str, tuple[Rule, ...]] = field(default_factory=dict, init=False, compare=False, repr=False)
    _last: list[tuple[object, Sequence[Rule]]] = field(default_factory=list, init=False, compare=False, repr=False)

    @cached_property
    def arguments(self) -> frozenset[str]:
        return frozenset().union(*map(rules.argument_names, (*self.stages, self.head or TopK(None))))

    @cached_property
    def key(self) -> str:
        """The same however many searches it was learned from."""
        return repr((self.stages, self.lanes, self.head))

    @cached_property
    def main(self) -> Rule:
        return next((stage for stage in self.stages if stage.is_fusion), self.stages[-1])

    @property
    def passes_on(self) -> bool:
        """Whether it returns what it is given, and nothing else."""
        return self.stages == (TopK(None),) and self.head is None

    def resolved(self, arguments: Mapping[str, Any], parents: Mapping[str, str]) -> Sequence[Rule]:
        """Its head, then its stages."""
        # Equal arguments are read as one object, so most calls have the very same as the last.
        # Another thread may replace them at any moment, so they are read once.
        if not parents and self._last and (last := self._last[0])[0] is arguments:
            return last[1]
        key = ""
        for name in self.arguments:
            key += f"{arguments[name]!r}\n" if name in arguments else "\n"
        if (found := self._resolved.get(key)) is None:
            if len(self._resolved) >= _REMEMBERED:
                self._resolved.clear()
            found = tuple(rules.resolve(stage, arguments) for stage in (self.head or TopK(None), *self.stages))
            self._resolved[key] = found
        self._last[:] = [(arguments, found)]
        return [stage.among(parents) for stage in found] if parents else found

    def _used(self, given: Sequence[Any]) -> list[Any]:
        if self.lanes is not None and max(self.lanes) >= len(given):
            raise ValueError("it was given fewer lists")
        return list(given) if self.lanes is None else [given[at] for at in self.lanes]

    def last_call(self, example: Example) -> tuple[Rule, Call]:
        """Its last stage, and the call as that stage saw it."""
        resolved = self.resolved(example.arguments, example.parents)
        return resolved[-1], self._last_call(example.call, resolved)

    def _last_call(self, call: Call, resolved: Sequence[Rule]) -> Call:
        if len(resolved) == 2 and self.lanes is None and self.head is None:
            return call
        head, *first, _ = resolved
        lanes = [head.apply([lane]) if self.head else lane for lane in self._used(call.received)]
        for stage in first:
            lanes = [stage.apply(lanes)]
        return call._replace(received=tuple(lanes))

    def fitted(self, example: Example) -> Explanation | None:
        """Itself, less whatever the example shows that it claimed too much. None if it does not fit."""
        output, found = example.output, self
        try:
            resolved = self.resolved(example.arguments, example.parents)
            last, call = resolved[-1], self._last_call(example.call, resolved)
            lanes = rules.lanes_of(call)
            if isinstance(last, InferredRule) and (learnt := last.learn(rules.joined(lanes), output)):
                last = replace(last, **learnt)
                found = replace(self, stages=(*self.stages[:-1], replace(self.stages[-1], **learnt)))
            if not last.computable:
                follow = rule_table.check(last, call)
                if last.per_candidate and len(set(given := rules.joined(lanes).ids)) < len(given):
                    KnownScores.of(last, call)
            elif isinstance(last, FusionRule) and last.leaves_order_open:
                last.check(lanes, output._replace(scores=None))
                follow = _alike(last.apply(lanes).scores, output.scores)
            elif (expected := last.apply(lanes)).ids != output.ids:
                return None
            else:
                follow = _alike(expected.scores, output.scores)
        except (ValueError, ContradictionError):
            return None
        return found if follow or not found.scores_follow else replace(found, scores_follow=False)

    def output(
        self,
        example: Example,
        inputs: Sequence[Value] | None,
        settings: Settings = UNSET,
        learned: Sequence[Learned] = (),
    ) -> Value:
        """`inputs` is None if they are as recorded. Raises as `rule_table.output` does."""
        resolved = self.resolved(example.arguments, example.parents)
        recorded, call = resolved[-1], self._last_call(example.call, resolved)
        if settings.arguments:
            resolved = self.resolved({**example.arguments, **settings.arguments}, example.parents)
        head, *stages = resolved
        follow, main = self.scores_follow, self.stages.index(self.main)
        if settings.parameters:
            if foreign := settings.parameters.keys() - rules.parameters(stages[main]).keys():
                raise NeedsLiveError(f"may have no `{min(foreign)}`")
            stages[main] = replace(stages[main], **settings.parameters).among(example.parents)
        if settings.fusion is not None and isinstance(own := stages[main], FusionRule):
            stages[main] = own.with_method(settings.fusion)
        elif settings.fusion is not None:
            stages, follow = [altered(settings.fusion, limit=stages[-1].max_length)], False
        if not stages[-1].computable and not _differ_in_limit(stages[-1], recorded):
            raise NeedsLiveError("scores in a way that the record does not show with that setting")
        values = self._used(example.call.received if inputs is None else inputs)
        changed = inputs is not None or len(stages) > 1 or self.head is not None
        if self.head is not None:
            values = [rule_table.output(head, ReplayedCall(call, [value], head)) for value in values]
        for stage in stages:
            if settings.unsorted and isinstance(stage, Sort):
                stage = TopK(stage.limit)
            replayed = build(ReplayedCall, (call, values, recorded, changed, learned, self.reads))
            values = [rule_table.output(stage, replayed)]
        return values[0] if follow else without_scores(values[0])


def _differ_in_limit(one: Rule, other: Rule) -> bool:
    """And in nothing else."""
    return one is other or rules.parameters(one) | {"limit": None} == rules.parameters(other) | {"limit": None}


def _alike(expected: Sequence[float | None] | None, recorded: Sequence[float | None] | None) -> bool:
    """Code may add a little to a divisor, or compute in single precision."""
    if expected == recorded or expected is None or recorded is None:
        return expected == recorded
    pairs = zip(expected, recorded, strict=True)
    return all(a is not None and b is not None and math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-7) for a, b in pairs)
