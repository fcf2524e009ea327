"""Keeping the explanations that fit every recorded call, in memory that does not grow with their number."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from ranktrace.internal import Ranking, description
from ranktrace.rules import Weighted, lanes_of, parameters
from ranktrace_replay.inference.candidates import Candidates, may_cut
from ranktrace_replay.inference.explanation import Example, Explanation
from ranktrace_replay.inferred_rules import Blend, altered
from ranktrace_replay.partial_ranking import ANY_SCORE, Value, as_partial, filtered, longest, shortest

SAMPLE = 60
_MOST_COUNTEREXAMPLES = 8


@dataclass(slots=True)
class Fit:
    """Of one operator or untraced step. A sample suggests the explanations, and every other call may refute them."""

    name: str
    kind: str
    traits: description.Traits | None
    explanations: list[Explanation] = field(default_factory=list)
    subsets: list[Explanation] = field(default_factory=list)
    """What is still known where no explanation applies."""
    longest: int = 0
    shortest: dict[int, int] = field(default_factory=dict)
    """Of each input by its place, and at -1 of its output."""
    scores: tuple[float, float] = (math.inf, -math.inf)
    """The least and the greatest that it returned, if its code was not read."""
    always_drops: bool = True
    met_flat: bool = False
    """Some lane's scores were all equal."""
    stale: bool = False
    """The explanations were made anew after some calls had gone by, so those must be seen again."""
    sample: list[Example] = field(default_factory=list, compare=False)
    _counterexamples: int | None = field(default=None, compare=False)
    """None until the sample has been explained."""

    def add(self, example: Example) -> None:
        self.longest = max(self.longest, len(example.output.ids))
        lanes, length = lanes_of(example.call), len(example.output.ids)
        if self._branches:
            for at, each in enumerate((example.output, *lanes), -1):
                self.shortest[at] = min(self.shortest.get(at, len(each.ids)), len(each.ids))
            self.always_drops &= length < sum([len(lane.ids) for lane in lanes])
        if self.traits is None and (scores := [each for each in example.output.scores or () if each is not None]):
            self.scores = (min(self.scores[0], *scores), max(self.scores[1], *scores))
        self.met_flat = self.met_flat or (self.kind == "fuse" and any(map(_is_flat, lanes)))
        if self._counterexamples is None:
            self.sample.append(example)
            if len(self.sample) == SAMPLE:
                self.settle()
            return
        had = bool(self.explanations)
        self.explanations = [found for each in self.explanations if (found := each.fitted(example))]
        self.subsets = [found for each in self.subsets if (found := each.fitted(example))]
        if had and not self.explanations and self._counterexamples < _MOST_COUNTEREXAMPLES:
            self.sample.append(example)
            self._counterexamples += 1
            self.explanations = self._candidates().best()
            self.stale = bool(self.explanations)

    def settle(self) -> None:
        if self._counterexamples is None and self.sample:
            candidates, self._counterexamples = self._candidates(), 0
            self.explanations, self.subsets = candidates.best(), candidates.subsets()

    def variants(self, explanation: Explanation, inputs: Sequence[Value]) -> list[Explanation]:
        """A fusion may treat a lane that is empty, or whose scores are all equal, in a way that no search showed."""
        rule, lanes = explanation.main, [each for each in inputs if isinstance(each, Ranking)]
        written = {*(self.traits.numbers if self.traits else ())}
        weights = getattr(rule, "weights", None)
        if isinstance(weights, tuple) and any(not lane.ids for lane in lanes):
            fitted = all(isinstance(each, float) and not {each, round(1 - each, 12)} & written for each in weights)
            explanation = replace(explanation, scores_follow=False) if fitted else explanation
        if type(rule) is not Weighted or rule.normalize != "minmax" or self.met_flat or not any(map(_is_flat, lanes)):
            return [explanation]
        blends = [Blend(**parameters(rule), flat=flat) for flat in (0.0, 0.5)]
        return [explanation, *(replace(explanation, stages=(blend, *explanation.stages[1:])) for blend in blends)]

    def is_like_the_record(self, inputs: Sequence[Value], output: Value) -> bool:
        """Whether code that does otherwise for a short list can be trusted to do as it did."""
        if not self._branches or not any(map(longest, inputs)):
            return True
        drops = not self.always_drops or longest(output) < sum(map(shortest, inputs))
        return drops and all(
            shortest(each) >= self.shortest.get(at, 0) for at, each in enumerate((output, *inputs), -1)
        )

    def within_record(self, explanation: Explanation, output: Value) -> Value:
        """Code that was not read may drop scores that are worse than any which it was seen to return."""
        least, greatest = self.scores
        if least > greatest or not all(stage.keeps_scores and stage.computable for stage in explanation.stages):
            return output
        ranking = as_partial(output)
        ranges = ranking.scores
        ascending = bool(ranges) and ranges[0] < ranges[-1]
        worse = [each != ANY_SCORE and (each[1] > greatest if ascending else each[0] < least) for each in ranges]
        if not any(worse):
            return output
        kept = filtered(ranking, [None if each else True for each in worse])
        kept.tight = False
        return kept

    @property
    def _branches(self) -> bool:
        return self.traits is not None and "branches" in self.traits.marks

    def subset(self, changed: Collection[str], *, ordered: bool = True) -> list[Explanation]:
        """The one that claims most, if any fits. An argument that it does not explain may be a limit, or a filter."""
        scaled = bool(self.traits and {*changed} & {*self.traits.numbers})
        # A test of its candidates that has dropped none so far may drop any of another list.
        filters = bool(self.traits and (self.traits.thresholds or "filters" in self.traits.marks))
        for each in self.subsets:
            if filters:
                each = replace(each, stages=(*each.stages[:-1], altered(each.main, full=False)))
            if each.arguments.issuperset(changed) and not scaled:
                return [each]
            if each.arguments or each.main.max_length is None:
                loose = altered(each.main, full=False, greedy=False, **({} if ordered else {"ordered": False}))
                loose = altered(loose, limit=None) if scaled or not ordered else loose
                return [replace(each, stages=(*each.stages[:-1], loose), scores_follow=False)]
        return []

    def _candidates(self) -> Candidates:
        return Candidates(self.sample, self.name, self.kind, self.traits)

    @property
    def may_cut(self) -> bool:
        """Whether its code may hold a limit that no recorded list reached."""
        return may_cut(self.traits)


def _is_flat(lane: Ranking) -> bool:
    return len(set(lane.scores or ())) == 1
