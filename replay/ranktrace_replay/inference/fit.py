"""Keeping the explanations that fit every recorded call, in memory that does not grow with their number.

A pass holds each call against the explanations of the pass before, and keeps only the few calls that say the most
against each. Which those are depends neither on how the calls were shared out, nor on the order of merging.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

from ranktrace.internal import Ranking, description
from ranktrace.rules import Weighted, lanes_of, parameters
from ranktrace_replay.inference.candidates import Candidates, may_cut
from ranktrace_replay.inference.explanation import Example, Explanation
from ranktrace_replay.inferred_rules import Blend, InferredRule, Lesson, altered
from ranktrace_replay.partial_ranking import ANY_SCORE, Value, as_partial, longest, loosely_filtered, shortest

SAMPLE = 60
_MOST_COUNTEREXAMPLES = 8
_REFUTED = "refuted"
Place = tuple[int, int]
"""Of a search among all that are selected, and of something within that search."""


class _Seen(NamedTuple):
    place: Place
    example: Example
    rank: tuple[float, ...] = ()


_BY_PLACE, _BY_RANK = attrgetter("place"), attrgetter("rank", "place")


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
    sample: list[Example] = field(default_factory=list, compare=False)
    """The calls that the explanations were sought among: the first, and any counterexamples."""
    place: Place = field(default=(0, 0), compare=False)
    """Of its first call."""
    _calls: int = field(default=0, compare=False)
    _first: list[_Seen] = field(default_factory=list, compare=False)
    _witnesses: dict[tuple[int, object], _Seen] = field(default_factory=dict)
    """By the number of an explanation or subset that was assumed, and by what the call showed of it."""

    def add(self, example: Example, place: Place, assumed: Fit | None) -> None:
        """Calls come in the order of their places. `assumed` is what the last pass made of them."""
        self._calls += 1
        lanes, length = lanes_of(example.call), len(example.output.ids)
        if length > self.longest:
            self.longest = length
        if self._branches:
            for at, each in enumerate((example.output, *lanes), -1):
                self.shortest[at] = min(self.shortest.get(at, len(each.ids)), len(each.ids))
            self.always_drops &= length < sum([len(lane.ids) for lane in lanes])
        if self.traits is None and (scores := [each for each in example.output.scores or () if each is not None]):
            self.scores = (min(self.scores[0], *scores), max(self.scores[1], *scores))
        self.met_flat = self.met_flat or (self.kind == "fuse" and any(map(_is_flat, lanes)))
        if len(self._first) < SAMPLE and (assumed is None or len(assumed.sample) < SAMPLE):
            self._first.append(_Seen(place, example))
        for number, old in enumerate((*assumed.explanations, *assumed.subsets) if assumed else ()):
            if (number, _REFUTED) not in self._witnesses and (new := old.fitted(example)) is not old:
                for topic, rank in _lessons(old, new):
                    self._witness((number, topic), _Seen(place, example, rank))

    def _witness(self, key: tuple[int, object], seen: _Seen) -> None:
        self._witnesses[key] = min(self._witnesses.get(key, seen), seen, key=_BY_RANK)

    def merged(self, other: Fit) -> Fit:
        """With that of other calls in the same pass."""
        places = self.shortest.keys() | other.shortest.keys()
        both = replace(
            self,
            longest=max(self.longest, other.longest),
            shortest={at: min(each.shortest[at] for each in (self, other) if at in each.shortest) for at in places},
            scores=(min(self.scores[0], other.scores[0]), max(self.scores[1], other.scores[1])),
            always_drops=self.always_drops and other.always_drops,
            met_flat=self.met_flat or other.met_flat,
            place=min(self.place, other.place),
            _calls=self._calls + other._calls,
            _first=sorted([*self._first, *other._first], key=_BY_PLACE)[:SAMPLE],
            _witnesses=dict(self._witnesses),
        )
        for key, seen in other._witnesses.items():
            both._witness(key, seen)
        return both

    def settle(self, assumed: Fit | None) -> bool:
        """At the end of a pass. False if it has new explanations, which some calls have yet to be held against."""
        first, witnesses = self._first, self._witnesses
        self._first, self._witnesses = [], {}
        if assumed is None or len(first) > len(assumed.sample):
            self.sample = [each.example for each in first]
            candidates = self._candidates()
            self.explanations, self.subsets = candidates.best(), candidates.subsets()
            return self._calls == len(first) or not (self.explanations or self.subsets)
        self.sample, self.explanations, self.subsets = assumed.sample, [], []
        refutations: list[list[_Seen]] = []
        for number, old in enumerate((*assumed.explanations, *assumed.subsets)):
            own = {each.place: each for (of, _), each in witnesses.items() if of == number}
            refuter = witnesses.get((number, _REFUTED))
            new, shown = _held_against(old, [refuter] if refuter else sorted(own.values(), key=_BY_PLACE))
            is_subset = number >= len(assumed.explanations)
            if new is not None:
                (self.subsets if is_subset else self.explanations).append(new)
            elif not is_subset:
                refutations.append(shown)
        if self.explanations or not refutations or len(self.sample) >= SAMPLE + _MOST_COUNTEREXAMPLES:
            return True
        last = max(refutations, key=lambda shown: shown[-1].place)
        self.sample = [*self.sample, *(each.example for each in last)]
        self.explanations = self._candidates().best()
        return not self.explanations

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
        return loosely_filtered(ranking, [None if each else True for each in worse]) if any(worse) else output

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


def _lessons(old: Explanation, new: Explanation | None) -> Iterator[Lesson]:
    if new is None:
        yield _REFUTED, ()
        return
    if new.scores_follow != old.scores_follow:
        yield "scores_follow", ()
    if isinstance(last := new.stages[-1], InferredRule):
        yield from last.lessons(old.stages[-1])


def _held_against(explanation: Explanation, calls: list[_Seen]) -> tuple[Explanation | None, list[_Seen]]:
    """What is left of it, and the calls that it took to show that."""
    for count, each in enumerate(calls, 1):
        if (left := explanation.fitted(each.example)) is None:
            return None, calls[:count]
        explanation = left
    return explanation, calls


def _is_flat(lane: Ranking) -> bool:
    return len(set(lane.scores or ())) == 1
