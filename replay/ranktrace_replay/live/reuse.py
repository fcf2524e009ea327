"""Which searches of a live replay are run again with nothing reused, to check the reuse in the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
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
    checked: frozenset[str] = frozenset()
    """The cases to check."""


def first_checks(ids: Sequence[str]) -> frozenset[str]:
    return frozenset([*ids[:_CHECKS], *ids[::_EVERY]])


def further_checks(uses: Mapping[str, Collection[Use]], checked: Collection[str]) -> Iterator[str]:
    """Reuse may have done nothing, or something else, in the cases that were checked so far."""
    counts = Counter(use for case in checked for use in uses[case])
    for case, own in uses.items():
        if case not in checked and any(counts[use] < _CHECKS for use in own):
            counts.update(own)
            yield case


def covering(uses: Sequence[set[Use]]) -> Iterator[int]:
    """Of one search's runs, a few that have every use among them."""
    covered: set[Use] = set()
    for at in sorted(range(len(uses)), key=lambda at: -len(uses[at])):
        if not uses[at] <= covered:
            covered |= uses[at]
            yield at
