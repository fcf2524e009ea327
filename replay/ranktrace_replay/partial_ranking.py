"""A list that is only partly known, because some scores or verdicts were never recorded.

An outlook stands for a set of possible lists, its worlds. In each, every entry takes a place between its `best` and
`worst` keys, and then passes the `cuts` in turn unless a filter drops it on the way. The true list is always one of
the worlds. While `tight` holds, every world could be the true one, so limits taken over them are attained.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product, repeat
from operator import itemgetter
from typing import NamedTuple, TypeVar

from ranktrace.internal import Ranking, build

Key = tuple[float, float]
"""Lower is earlier. A negated score or a rank, then the place that breaks ties."""

EARLIEST = (-math.inf, -math.inf)
ANY_SCORE = (-math.inf, math.inf)
DELIVERED = 1 << 30
"""The fate of an entry that no filter drops. Any other fate is the number of cuts it reaches before one does."""
KEPT, UNSURE = (DELIVERED,), (0, DELIVERED)

T = TypeVar("T")
_ID, _BEST, _WORST, _FATES = map(itemgetter, (0, 1, 2, 4))


class PartialCandidate(NamedTuple):
    id: str
    best: Key
    worst: Key
    score: tuple[float, float]
    fates: tuple[int, ...] = KEPT
    """Ascending."""


Step = Callable[["PartialRanking"], "PartialRanking"]


@dataclass(slots=True)
class PartialRanking:
    entries: list[PartialCandidate]
    """By `best`."""
    longest: int
    cuts: tuple[int, ...] = ()
    tight: bool = True
    history: tuple[Ranking, tuple[Step, ...]] | None = None
    """A known list and the steps from it to here, if none of them read a score. With it, worlds can be listed."""

    @classmethod
    def of(cls, ranking: Ranking) -> PartialRanking:
        keys, scores = _places(len(ranking.ids)), ranking.scores
        ranges = [(s, s) if s is not None and s == s else ANY_SCORE for s in scores] if scores else repeat(ANY_SCORE)
        entries = list(
            map(build, repeat(PartialCandidate), zip(ranking.ids, keys, keys, ranges, repeat(KEPT), strict=False))
        )
        return cls(entries, len(entries), history=(ranking, ()))

    def then(self, step: Step) -> PartialRanking:
        """Apply a step that goes by ids alone."""
        after = step(self)
        after.history = self.history and (self.history[0], (*self.history[1], step))
        return after

    @property
    def repeats(self) -> bool:
        return len(set(map(_ID, self.entries))) < len(self.entries)


@lru_cache(maxsize=256)
def _places(length: int) -> list[Key]:
    return [(place, 0) for place in range(length)]


def cut(outlook: PartialRanking, limit: int | None) -> PartialRanking:
    entries, cuts = outlook.entries, outlook.cuts
    if limit is not None and limit < outlook.longest:
        # Two cuts with no filter between them are one.
        merged = cuts and not any(len(cuts) in entry.fates for entry in entries)
        cuts = (*cuts[:-1], min(limit, cuts[-1])) if merged else (*cuts, limit)
    return PartialRanking(
        entries, outlook.longest if limit is None else min(limit, outlook.longest), cuts, outlook.tight
    )


def sift(outlook: PartialRanking, verdicts: Iterable[bool | None]) -> PartialRanking:
    """Filter, by one verdict for each entry: kept, dropped, or unknown."""
    here = len(outlook.cuts)
    entries, unsure = [], False
    for entry, verdict in zip(outlook.entries, verdicts, strict=True):
        if verdict:
            entries.append(entry)
            continue
        identifier, best, worst, score, fates = entry
        if fates[-1] == DELIVERED:
            if here not in fates:
                fates = (*fates[:-1], here, DELIVERED)
            if verdict is None:
                unsure = True
            else:
                fates = fates[:-1]
        if fates != (0,):
            entries.append(build(PartialCandidate, (identifier, best, worst, score, fates)))
    longest = min(outlook.longest, len([None for entry in entries if entry.fates[-1] == DELIVERED]))
    # Occurrences of one id share their verdict; here each gets its own.
    return PartialRanking(entries, longest, outlook.cuts, outlook.tight and not (unsure and outlook.repeats))


def distinct(outlook: PartialRanking) -> PartialRanking:
    """Keep the first occurrence of each id."""
    by_id: dict[str, list[PartialCandidate]] = {}
    for entry in outlook.entries:
        by_id.setdefault(entry.id, []).append(entry)

    def verdict(entry: PartialCandidate) -> bool | None:
        rivals = [other for other in by_id[entry.id] if other is not entry and other.best <= entry.worst]
        if any(other.worst < entry.best and other.fates == KEPT for other in rivals):
            return False
        return None if rivals else True

    return sift(outlook, map(verdict, outlook.entries))


class Place(NamedTuple):
    """What is known of an entry that may be in the list."""

    entry: PartialCandidate
    certain: bool
    first: int
    last: int
    """The range of its places, from 0, in the worlds that have it."""


def places(outlook: PartialRanking, ids: Container[str] | None = None) -> list[Place]:
    """Of all the entries, or of those with the given ids."""
    entries = outlook.entries
    stages = []
    for depth, limit in (*enumerate(outlook.cuts), (len(outlook.cuts), math.inf)):
        # Unless a filter stands between this cut and the last, the same entries reach both.
        if not depth or any(depth in fates for fates in set(map(_FATES, entries))):
            surely = sorted([entry.worst for entry in entries if entry.fates[0] > depth])
            perhaps = [entry.best for entry in entries if entry.fates[-1] > depth]
        elif limit == math.inf:
            break
        stages.append((limit, surely, perhaps))
    found, end = [], outlook.longest - 1
    for entry in entries if ids is None else [entry for entry in entries if entry.id in ids]:
        _, best, worst, _, fates = entry
        if fates[-1] != DELIVERED:
            continue
        certain = len(fates) == 1
        for limit, surely, perhaps in stages:
            first, last = bisect_left(surely, best), bisect_right(perhaps, worst) - 1
            if first >= limit:
                break
            certain = certain and last < limit
        else:
            found.append(build(Place, (entry, certain, first, last if last < end else end)))
    return found


Scoring = Callable[[PartialCandidate], tuple[float, float, bool]]
"""An entry's least and greatest new score, and whether it is known to be short of the better of the two."""
ANYTHING = (*ANY_SCORE, False)


def resort(outlook: PartialRanking, scoring: Scoring, ascending: bool) -> PartialRanking:
    """Score every entry anew, and sort stably."""
    tight, old = outlook.tight, outlook.entries
    members: Iterable[tuple[PartialCandidate, tuple[int, ...], int, int]]
    if not outlook.cuts and list(map(_BEST, old)) == list(map(_WORST, old)):
        # The order is known, even if some entries may be absent.
        members = zip(old, map(_FATES, old), range(len(old)), range(len(old)), strict=True)
    else:
        found = places(outlook)
        members = [(p.entry, KEPT if p.certain else UNSURE, p.first, p.last) for p in found]
        if all(p.entry.best == p.entry.worst for p in found):
            members = [(entry, fates, place, place) for place, (entry, fates, _, _) in enumerate(members)]
        # Which entries passed a cut, and which way ties fall, depended on each other. That is forgotten here.
        tight = False
    entries, unsure, inf = [], False, math.inf
    for entry, fates, first, last in members:
        if (scored := scoring(entry)) is ANYTHING:
            unsure = True
            entries.append(build(PartialCandidate, (entry.id, EARLIEST, (inf, last), ANY_SCORE, fates)))
            continue
        low, high, short = scored
        best, worst = (low, high) if ascending else (-high, -low)
        if low == high:
            entries.append(build(PartialCandidate, (entry.id, (best, first), (worst, last), (low, high), fates)))
        else:
            unsure = True
            start = (best, inf if short else first if best > -inf else -inf)
            entries.append(build(PartialCandidate, (entry.id, start, (worst, last), (low, high), fates)))
    entries.sort(key=_BEST)
    return PartialRanking(entries, outlook.longest, (), tight and not (unsure and outlook.repeats))


def unscored(outlook: PartialRanking) -> PartialRanking:
    entries = [entry._replace(score=ANY_SCORE) for entry in outlook.entries]
    return PartialRanking(entries, outlook.longest, outlook.cuts, outlook.tight, outlook.history)


def concatenated(outlooks: Sequence[PartialRanking]) -> PartialRanking:
    if len(outlooks) == 1:
        return outlooks[0]
    entries = [
        PartialCandidate(p.entry.id, (lane, p.first), (lane, p.last), p.entry.score, KEPT if p.certain else UNSURE)
        for lane, outlook in enumerate(outlooks)
        for p in places(outlook)
    ]
    return PartialRanking(sorted(entries, key=_BEST), sum(outlook.longest for outlook in outlooks), tight=False)


def play(world: Iterable[tuple[T, int]], cuts: Sequence[int], depth: float = math.inf) -> list[T]:
    """The first `depth` entries that one world delivers, given its entries in order, each with its fate."""
    room = list(cuts)
    delivered: list[T] = []
    for entry, fate in world:
        if 0 in room or len(delivered) >= depth:
            break
        for stage in range(min(fate, len(room))):
            room[stage] -= 1
        if fate == DELIVERED:
            delivered.append(entry)
    return delivered


def settled(outlook: PartialRanking) -> Ranking | None:
    """The list, if every world gives the same one."""
    entries = outlook.entries
    known = 0
    for entry in entries:
        if len(entry.fates) > 1 or (known + 1 < len(entries) and entry.worst >= entries[known + 1].best):
            break
        known += 1
    head = entries[:known]
    full = any(sum([entry.fates[0] > stage for entry in head]) >= limit for stage, limit in enumerate(outlook.cuts))
    if not full and any(entry.fates[-1] == DELIVERED for entry in entries[known:]):
        return None
    delivered = play([(entry, entry.fates[0]) for entry in head], outlook.cuts)
    scored = delivered and all(entry.score[0] == entry.score[1] for entry in delivered)
    return Ranking([entry.id for entry in delivered], [entry.score[0] for entry in delivered] if scored else None)


def admits(outlook: PartialRanking, ids: Sequence[str]) -> bool:
    """False only if `ids` is none of the worlds."""
    by_id: dict[str, list[Place]] = {}
    for place in places(outlook):
        by_id.setdefault(place.entry.id, []).append(place)
    passed = EARLIEST
    for rank, identifier in enumerate(ids):
        fitting = [
            p.entry.best for p in by_id.get(identifier, ()) if p.first <= rank <= p.last and p.entry.worst >= passed
        ]
        if not fitting:
            return False
        passed = max(passed, min(fitting))
    return set(ids).issuperset(key for key, found in by_id.items() if any(place.certain for place in found))


MAX_CANDIDATES = 7
MAX_WORK = 30_000


def completions(outlook: PartialRanking) -> set[tuple[str, ...]] | None:
    """None if there are too many to list."""
    if outlook.history is None or len(outlook.history[0].ids) > MAX_CANDIDATES:
        return None
    start, steps = outlook.history
    lists, work = {tuple(start.ids)}, 0
    for step in steps:
        following = set()
        for ids in lists:
            for world in _expanded(step(PartialRanking.of(Ranking(list(ids))))):
                following.add(world)
                if (work := work + 1) > MAX_WORK:
                    return None
        lists = following
    return lists


def _expanded(outlook: PartialRanking) -> Iterator[tuple[str, ...]]:
    """The worlds of one step from a known list. Occurrences of an id share their verdict."""
    unsure = {entry.id: entry.fates for entry in outlook.entries if len(entry.fates) > 1}
    for order in _orders(outlook.entries):
        for choice in product(*unsure.values()):
            fates = dict(zip(unsure, choice, strict=True))
            world = [(entry, fates.get(entry.id, entry.fates[0])) for entry in order]
            yield tuple(entry.id for entry in play(world, outlook.cuts))


def _orders(entries: Sequence[PartialCandidate], passed: Key = EARLIEST) -> Iterator[tuple[PartialCandidate, ...]]:
    """Each entry in turn takes the earliest key that is left to it."""
    if not entries:
        yield ()
        return
    deadline = min(entry.worst for entry in entries)
    for place, entry in enumerate(entries):
        key = entry.best
        if key < passed:
            # It can tie with the one before only if it arrived after it. Else it scores a little less.
            key = (passed[0], entry.worst[1] if entry.worst[1] > passed[1] else math.inf)
        if key <= deadline:
            for rest in _orders([*entries[:place], *entries[place + 1 :]], key):
                yield (entry, *rest)
