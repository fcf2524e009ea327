"""Which searches of a live replay are run again with nothing reused, to check the reuse in the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

_CHECKS = 3
"""Searches that must have checked each use, if that many rest on it."""
_EVERY = 20


class Use(NamedTuple):
    """One way in which reuse stood in for work. A check vouches only for the uses that its run had."""

    operator: str
    what: str
    """`calls`, or `scores` that `ops.rescore` had given in another list."""
    how: str
    """For scores, how that list differed."""
    changed: str
    """The operator that the run changed; blank if there were several."""

    @property
    def subject(self) -> tuple[str, str]:
        return self.operator, self.what


class ReusePlan(NamedTuple):
    """It does not depend on where the searches run, so Ray gives the same answers."""

    off: frozenset[tuple[str, str]] = frozenset()
    """The subjects of the uses that failed a check."""
    checks: Mapping[str, int | None] = {}
    """The cases to check. None for all their uses; a number picks one run, in turn."""

    def runs_to_check(self, case: str, uses: Sequence[set[Use]]) -> list[int]:
        """Of one search's runs, a few that have every use among them, or one of those."""
        unchecked, chosen = distinct(uses) if case in self.checks else set(), []
        while unchecked:
            chosen.append(max(range(len(uses)), key=lambda at: len(uses[at] & unchecked)))
            unchecked -= uses[chosen[-1]]
        turn = self.checks.get(case)
        return chosen if turn is None or not chosen else [chosen[turn % len(chosen)]]


def distinct(uses: Sequence[set[Use]]) -> set[Use]:
    """Those of one search's runs. Changes that are checked alone are not checked together too."""
    alone = {use.subject for own in uses for use in own if use.changed}
    return {use for own in uses for use in own if use.changed or use.subject not in alone}


def first_checks(ids: Sequence[str]) -> dict[str, int | None]:
    return {**{id: turn for turn, id in enumerate(ids[::_EVERY])}, **dict.fromkeys(ids[:_CHECKS])}


def further_checks(uses: Mapping[str, set[Use]], checked: Mapping[str, set[Use]]) -> Iterator[str]:
    """Reuse may have done nothing, or something else, in the cases that were checked so far."""
    counts = Counter(use for own in checked.values() for use in own)
    for case, own in uses.items():
        if any(counts[use] < _CHECKS for use in own - checked[case]):
            counts.update(own - checked[case])
            yield case
