"""Keeping the explanations that fit every recorded call, in memory that does not grow with their number."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from ranktrace.internal import description
from ranktrace_replay.inference.candidates import Candidates, may_cut
from ranktrace_replay.inference.explanation import Example, Explanation
from ranktrace_replay.inferred_rules import altered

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
    stale: bool = False
    """The explanations were made anew after some calls had gone by, so those must be seen again."""
    sample: list[Example] = field(default_factory=list, compare=False)
    _counterexamples: int | None = field(default=None, compare=False)
    """None until the sample has been explained."""

    def add(self, example: Example) -> None:
        self.longest = max(self.longest, len(example.output.ids))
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

    def subset(self, changed: Collection[str]) -> list[Explanation]:
        """The one that claims most, if any fits. An argument that it does not explain may be a limit, or a filter."""
        for each in self.subsets:
            if each.arguments.issuperset(changed):
                return [each]
            if each.arguments or each.main.max_length is None:
                return [replace(each, stages=(*each.stages[:-1], altered(each.main, full=False, greedy=False)))]
        return []

    def _candidates(self) -> Candidates:
        return Candidates(self.sample, self.name, self.kind, self.traits)

    @property
    def may_cut(self) -> bool:
        """Whether its code may hold a limit that no recorded list reached."""
        return may_cut(self.traits)
