"""How far a change moves the results, which needs no labels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

from ranktrace._lineage import Ranking
from ranktrace_replay.outlook import Outlook, places
from ranktrace_replay.results import Similarity

PERSISTENCE = 0.9
"""Of rank-biased overlap: the first ten ranks carry most of the weight."""


class Similarities:
    def __init__(self, k: int) -> None:
        self._k, self._n = k, 0
        self._sums = [0.0] * 4

    def add(self, compared: Sequence[float]) -> None:
        """Take in what `compare` gave for one search."""
        self._n += 1
        for place, value in enumerate(compared):
            self._sums[place] += value

    def result(self) -> Similarity:
        a, b, c, d = (total / max(self._n, 1) for total in self._sums)
        return Similarity(self._k, (a, c), (b, d))


def compare(before: Sequence[str], after: Ranking | Outlook | None, k: int) -> tuple[float, float, float, float]:
    """Overlap at k and rank-biased overlap at their least, then both at their greatest."""
    if after is None:
        return 0.0, 0.0, 1.0, 1.0
    top = _ranks(before[:k])
    if isinstance(after, Ranking):
        if not top:
            return (float(not after.ids),) * 4
        latest = earliest = _ranks(after.ids[:k])
    else:
        found = places(after, top or None)
        if not top:
            return 0.0, 0.0, *(float(not any(place.certain for place in found)),) * 2
        earliest = {p.entry.id: p.first for p in reversed(found)}
        latest = {p.entry.id: p.last for p in reversed(found) if p.certain}
    least = _overlaps(top, latest, k)
    return *least, *(least if latest is earliest else _overlaps(top, earliest, k))


def _ranks(ids: Sequence[str]) -> dict[str, int]:
    """Of each id's first occurrence."""
    return dict(zip(reversed(ids), range(len(ids) - 1, -1, -1), strict=True))


def _overlaps(top: dict[str, int], ranks: dict[str, int], k: int) -> tuple[float, float]:
    """Agreement at a depth is the share of the old top that is in the new. Past k, it is taken to stay as it is."""
    old, both = [0] * k, [0] * k
    for identifier, rank in top.items():
        old[rank] = 1
        if (depth := ranks.get(identifier, k)) < k:
            both[depth if depth > rank else rank] += 1
    return _agreement(tuple(both), tuple(old))


@lru_cache(maxsize=4096)
def _agreement(both: tuple[int, ...], old: tuple[int, ...]) -> tuple[float, float]:
    total, weight, agreement = 0.0, 1.0, 0.0
    for shared, size in zip(accumulate(both), accumulate(old), strict=True):
        agreement = shared / size
        total += weight * agreement
        weight *= PERSISTENCE
    return agreement, min(1.0, (1 - PERSISTENCE) * total + weight * agreement)
