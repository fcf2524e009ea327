"""When a fault began and ended, and with which version, from the searches that show it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import accumulate

from ranktrace_evaluation.findings.model import SampledSearch, written_time

_EVIDENT = 9.0
"""A log-likelihood ratio that chance reaches at any point of a sample about once in a thousand."""
_CLEAN = 0.15
"""Where a fault is absent, it is seen at no more than this part of its rate."""


@dataclass(frozen=True)
class Onset:
    since_ms: int | None = None
    until_ms: int | None = None
    """Of the last search that had it, if those after are free of it."""
    revision: str | None = None
    version: str | None = None

    @property
    def words(self) -> str:
        parts = [f"with {self.revision} {self.version}"] if self.version else []
        parts += [f"since {written_time(self.since_ms)}"] if self.since_ms is not None else []
        parts += [f"until {written_time(self.until_ms)}"] if self.until_ms is not None else []
        return ", " + " ".join(parts) if parts else ""


def _contrast(inside: int, size: int, seen: int, n: int) -> float:
    """The evidence that a fault is confined to one part of the searches."""
    if not inside or size == n or (seen - inside) / (n - size) > _CLEAN * inside / size:
        return 0.0

    def fit(hits: int, of: int) -> float:
        return sum(count * math.log(count / of) for count in (hits, of - hits) if count)

    return fit(inside, size) + fit(seen - inside, n - size) - fit(seen, n)


def _start(marks: Sequence[bool]) -> tuple[float, int]:
    total, before = sum(marks), [0, *accumulate(marks)]
    places = (at for at, mark in enumerate(marks) if mark)
    return max(
        ((_contrast(total - before[at], len(marks) - at, total, len(marks)), at) for at in places), default=(0, 0)
    )


def onset(searches: Sequence[SampledSearch], seen: Set[SampledSearch]) -> Onset:
    """`searches` are oldest first."""
    marks, timed = [each in seen for each in searches], searches[0].timed
    # One end may hide the other, so each is sought among the searches up to the other.
    last = len(marks) - marks[::-1].index(True)
    begun, first = _start(marks[:last]) if timed else (0, 0)
    first = first if begun > _EVIDENT else 0
    ended, from_end = _start(marks[first:][::-1]) if timed else (0, 0)
    since = searches[first].time_ms if first else None
    until = searches[-1 - from_end].time_ms if ended > _EVIDENT else None
    # What ended in the middle of a version may still have come with it.
    if until is not None and searches[last - 1].revisions == searches[min(last, len(searches) - 1)].revisions:
        searches, marks = searches[:last], marks[:last]
    sizes = Counter(revision for each in searches for revision in each.revisions.items())
    counts = Counter(revision for each in searches if each in seen for revision in each.revisions.items())
    best, found = _EVIDENT * 2 / 3, None
    for kind in dict.fromkeys(kind for kind, _ in sizes):
        # Later versions keep a fault until it is mended, so it goes with every version that has much of it.
        top = max((counts[each] / size for each, size in sizes.items() if each[0] == kind and counts[each]), default=1)
        having = [each for each, size in sizes.items() if each[0] == kind and counts[each] / size > 0.3 * top]
        evidence = _contrast(
            sum(counts[each] for each in having), sum(sizes[each] for each in having), len(seen), len(marks)
        )
        if evidence > best:
            best, found = evidence, having[0]
    # A fault that began in the middle of a version did not come with it.
    if found is None or best < begun - _EVIDENT / 2:
        return Onset(since, until)
    if timed and since is None and next(each for each in sizes if each[0] == found[0]) != found:
        since = next(each.time_ms for each in searches if each in seen and each.revisions.get(found[0]) == found[1])
    return Onset(since, until, *found)
