"""Sums and counts that come out the same in any order, and however their terms were shared out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest

_MOST_TERMS = 1_024
_MOST_TEXTS = 5_000


class Sums:
    """Of several columns of numbers. Nothing is rounded until they are read."""

    def __init__(self, columns: int) -> None:
        self._rows: list[Sequence[float]] = [(0.0,) * columns]

    def add(self, row: Sequence[float]) -> None:
        self._rows.append(row)
        if len(self._rows) > _MOST_TERMS:
            self._shorten()

    def merge(self, other: Sums) -> None:
        self._rows += other._rows
        self._shorten()

    def _shorten(self) -> None:
        self._rows = list(zip_longest(*map(_parts, zip(*self._rows, strict=True)), fillvalue=0.0))

    @property
    def totals(self) -> list[float]:
        return [_parts(column)[0] for column in zip(*self._rows, strict=True)]


def _parts(terms: Sequence[float]) -> list[float]:
    """A few numbers with exactly the same sum. The first is that sum, rounded."""
    try:
        parts = [math.fsum(terms)]
    except (OverflowError, ValueError):
        return [math.nan]
    while parts[-1] and math.isfinite(parts[-1]):
        parts.append(math.fsum([*terms, *(-part for part in parts)]))
    return parts


class Tally:
    """How often each text was met. Of thousands of different ones, it keeps those that sort first."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[int, int]] = {}

    def add(self, text: str, place: int, times: int = 1) -> None:
        count, first = self._seen.get(text, (0, place))
        self._seen[text] = count + times, first if first < place else place
        if len(self._seen) > 2 * _MOST_TEXTS:
            self._seen = dict(self._kept())

    def merge(self, other: Tally) -> None:
        for text, (times, place) in other._seen.items():
            self.add(text, place, times)

    def _kept(self) -> list[tuple[str, tuple[int, int]]]:
        return sorted(self._seen.items())[:_MOST_TEXTS]

    def most_common(self) -> list[tuple[str, int]]:
        """Among equals, the one that was met at the earliest place comes first."""
        return [(text, count) for text, (count, _) in sorted(self._kept(), key=lambda item: (-item[1][0], item[1][1]))]
