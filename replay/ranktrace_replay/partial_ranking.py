"""A ranking that is only partly known, because some scores or verdicts were never recorded.

It stands for a set of possible lists, its completions. In each, every entry takes a place between its `best` and
`worst` keys, and then passes the `cuts` in turn unless a filter drops it on the way. The true list is always one of
the completions. While `tight` holds, any of them could be the true one, so limits taken over them are attained.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress, product
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from ranktrace import rules
from ranktrace.internal import Ranking, build

Key = tuple[float, float]
"""Lower is earlier. A negated score or a rank, then the place that breaks ties."""

EARLIEST = (-math.inf, -math.inf)
ANY_SCORE = (-math.inf, math.inf)
DELIVERED = 1 << 30
"""The reach of an entry that no filter drops. Any other reach is the number of cuts it gets to before one does."""
KEPT, UNSURE = (DELIVERED,), (0, DELIVERED)

T = TypeVar("T")
_BEST, _LAST = itemgetter(1), itemgetter(-1)


class PartialCandidate(NamedTuple):
    id: str
    best: Key
    worst: Key
    score: tuple[float, float]
    reaches: tuple[int, ...] = KEPT
    """Those that it may have, ascending."""


Transform = Callable[["PartialRanking"], "PartialRanking"]


@dataclass(slots=True)
class PartialRanking:
    """Its entries are ordered by `best`, and kept as columns: most steps alter one, and share the rest."""

    ids: list[str]
    best: list[Key]
    worst: list[Key]
    scores: list[tuple[float, float]]
    reaches: list[tuple[int, ...]]
    longest: int
    cuts: tuple[int, ...] = ()
    tight: bool = True
    history: tuple[Ranking, tuple[Transform, ...]] | None = None
    """A known list and the steps from it to here, if none of them read a score. With it, completions can be listed."""

    @classmethod
    def of(cls, ranking: Ranking) -> PartialRanking:
        ids, scores, length = ranking.ids, ranking.scores, len(ranking.ids)
        keys = _places(length)
        ranges = [(s, s) if s is not None and s == s else ANY_SCORE for s in scores] if scores else [ANY_SCORE] * length
        return cls(ids, keys, keys, ranges, [KEPT] * length, length, (), True, (ranking, ()))

    @classmethod
    def sorting(cls, entries: Iterable[tuple[Any, ...]], longest: int, *, tight: bool = False) -> PartialRanking:
        """Of entries in any order, each with the fields of a `PartialCandidate`."""
        columns = list(map(list, zip(*sorted(entries, key=_BEST), strict=True)))
        ids, best, worst, scores, reaches = columns or ([], [], [], [], [])
        return cls(ids, best, worst, scores, reaches, longest, (), tight)

    @property
    def entries(self) -> list[PartialCandidate]:
        return list(map(PartialCandidate, self.ids, self.best, self.worst, self.scores, self.reaches))

    def then(self, step: Transform) -> PartialRanking:
        """Apply a step that goes by ids alone."""
        after = step(self)
        after.history = self.history and (self.history[0], (*self.history[1], step))
        return after

    @property
    def repeats(self) -> bool:
        return len(set(self.ids)) < len(self.ids)


Value = Ranking | PartialRanking
"""A `Ranking` here is known id for id. Its scores are None where they are not."""


def as_partial(value: Value) -> PartialRanking:
    return PartialRanking.of(value) if isinstance(value, Ranking) else value


def longest(value: Value) -> int:
    return len(value.ids) if isinstance(value, Ranking) else value.longest


def shortest(value: Value) -> int:
    if isinstance(value, Ranking):
        return len(value.ids)
    if all(reaches[0] in (0, DELIVERED) for reaches in value.reaches):
        return min(value.longest, value.reaches.count(KEPT))
    return sum(place.certain for place in places(value))


@lru_cache(maxsize=256)
def _places(length: int) -> list[Key]:
    return [(place, 0) for place in range(length)]


def cut(ranking: PartialRanking, limit: int | None) -> PartialRanking:
    cuts, most = ranking.cuts, ranking.longest
    if limit is not None and limit < most:
        # Two cuts with no filter between them are one.
        merged = cuts and not any(len(cuts) in reaches for reaches in ranking.reaches)
        cuts, most = (*cuts[:-1], min(limit, cuts[-1])) if merged else (*cuts, limit), limit
    return PartialRanking(
        ranking.ids, ranking.best, ranking.worst, ranking.scores, ranking.reaches, most, cuts, ranking.tight
    )


def filtered(ranking: PartialRanking, verdicts: Iterable[bool | None]) -> PartialRanking:
    """Filter, by one verdict for each entry: kept, dropped, or unknown."""
    here, most = len(ranking.cuts), 0
    reaches, unsure, unknown, dropped = [], False, (here, DELIVERED), (here,)
    for old, verdict in zip(ranking.reaches, verdicts, strict=True):
        if old[-1] != DELIVERED:
            reaches.append(old)
        elif verdict:
            reaches.append(old)
            most += 1
        elif verdict is None:
            reaches.append(old if here in old else old[:-1] + unknown)
            most, unsure = most + 1, True
        else:
            reaches.append(old[:-1] if here in old else old[:-1] + dropped)
    # Occurrences of one id share their verdict; here each gets its own.
    tight = ranking.tight and not (unsure and ranking.repeats)
    columns: list[Any] = [ranking.ids, ranking.best, ranking.worst, ranking.scores, reaches]
    if most < len(reaches):
        present = list(map(_LAST, reaches))  # One that gets to no cut takes up no room.
        columns = [list(compress(column, present)) for column in columns]
    ids, best, worst, scores, reaches = columns
    return PartialRanking(ids, best, worst, scores, reaches, min(ranking.longest, most), ranking.cuts, tight)


def loosely_filtered(ranking: PartialRanking, verdicts: Iterable[bool | None]) -> PartialRanking:
    """By verdicts that may depend on each other, so that not every completion can be the true one."""
    kept = filtered(ranking, verdicts)
    kept.tight = False
    return kept


def capped(ranking: PartialRanking, groups: Sequence[str], cap: float) -> list[bool | None]:
    """For each entry, whether it is among the first `cap` of its group."""
    best, worst, members = ranking.best, ranking.worst, dict[str, list[int]]()
    for at, group in enumerate(groups):
        members.setdefault(group, []).append(at)

    def verdict(at: int) -> bool | None:
        rivals = [other for other in members[groups[at]] if other != at and best[other] <= worst[at]]
        if sum(worst[other] < best[at] and ranking.reaches[other] == KEPT for other in rivals) >= cap:
            return False
        return None if len(rivals) >= cap else True

    return list(map(verdict, range(len(groups))))


def distinct(ranking: PartialRanking) -> PartialRanking:
    """Keep the first occurrence of each id."""
    return filtered(ranking, capped(ranking, ranking.ids, 1))


class Place(NamedTuple):
    """What is known of an entry that may be in the list."""

    at: int
    """Among the entries."""
    id: str
    certain: bool
    first: int
    last: int
    """The range of its places, from 0, in the completions that have it."""


def places(ranking: PartialRanking, ids: Container[str] | None = None) -> list[Place]:
    """Of all the entries, or of those with the given ids."""
    names, best, worst, reaches = ranking.ids, ranking.best, ranking.worst, ranking.reaches
    stages, depths = [], set().union(*set(reaches))
    for depth, limit in enumerate((*ranking.cuts, math.inf)):
        # Unless a filter stands between this cut and the last, the same entries reach both.
        if not depth or depth in depths:
            surely = sorted([key for at, key in enumerate(worst) if reaches[at][0] > depth])
            perhaps = [key for at, key in enumerate(best) if reaches[at][-1] > depth] if depth else best
        elif limit == math.inf:
            break
        stages.append((limit, surely, perhaps))
    found, end, every = [], ranking.longest - 1, range(len(names))
    for at in every if ids is None else compress(every, map(ids.__contains__, names)):
        if reaches[at][-1] != DELIVERED:
            continue
        certain = len(reaches[at]) == 1
        for limit, surely, perhaps in stages:
            first, last = bisect_left(surely, best[at]), bisect_right(perhaps, worst[at]) - 1
            if first >= limit:
                break
            certain = certain and last < limit
        else:
            found.append(build(Place, (at, names[at], certain, first, last if last < end else end)))
    return found


Scoring = tuple[float, float, bool]
"""An entry's least and greatest new score, and whether it is known to be short of the better of the two."""
ANYTHING = (*ANY_SCORE, False)


def rescored(ranking: PartialRanking, scorings: Sequence[Scoring], ascending: bool) -> PartialRanking:
    """Score every entry anew, and sort stably."""
    tight, order = ranking.tight, range(len(ranking.ids))
    members: Iterable[tuple[str, Scoring, tuple[int, ...], int, int]]
    if not ranking.cuts and ranking.best == ranking.worst:
        # The order is known, even if some entries may be absent.
        members = zip(ranking.ids, scorings, ranking.reaches, order, order, strict=True)
    else:
        found = places(ranking)
        members = [(p.id, scorings[p.at], KEPT if p.certain else UNSURE, p.first, p.last) for p in found]
        if all(ranking.best[p.at] == ranking.worst[p.at] for p in found):
            members = [(id, scoring, reaches, at, at) for at, (id, scoring, reaches, _, _) in enumerate(members)]
        # Which entries passed a cut, and which way ties fall, depended on each other. That is forgotten here.
        tight = False
    entries, unsure, inf = [], False, math.inf
    for id, scoring, reaches, first, last in members:
        if scoring is ANYTHING:
            unsure = True
            entries.append((id, EARLIEST, (inf, last), ANY_SCORE, reaches))
            continue
        low, high, short = scoring
        best, worst = (low, high) if ascending else (-high, -low)
        tie: float = first
        if low != high:
            unsure, tie = True, inf if short else first if best > -inf else -inf
        entries.append((id, (best, tie), (worst, last), (low, high), reaches))
    return PartialRanking.sorting(entries, ranking.longest, tight=tight and not (unsure and ranking.repeats))


def unsure_beyond(value: Value, length: int) -> Value:
    """After a cut that may be anywhere from `length` on."""
    if longest(value) <= length:
        return value
    ranking = as_partial(value)
    late = {place.at for place in places(ranking) if place.last >= length}
    return loosely_filtered(ranking, [None if at in late else True for at in range(len(ranking.ids))])


def without_scores(value: Value) -> Value:
    if isinstance(value, Ranking):
        return value._replace(scores=None)
    return replace(value, scores=[ANY_SCORE] * len(value.ids))


def joined(values: Sequence[Value]) -> Value:
    """One after the other."""
    if len(values) == 1:
        return values[0]
    rankings = [value for value in values if isinstance(value, Ranking)]
    if len(rankings) == len(values):
        return rules.joined(rankings)
    lanes = [as_partial(value) for value in values if longest(value)] or [as_partial(values[0])]
    if len(lanes) == 1:
        return lanes[0]
    entries = [
        (p.id, (lane, p.first), (lane, p.last), ranking.scores[p.at], KEPT if p.certain else UNSURE)
        for lane, ranking in enumerate(lanes)
        for p in places(ranking)
    ]
    return PartialRanking.sorting(entries, sum(map(longest, lanes)))


def apply_cuts(completion: Iterable[tuple[T, int]], cuts: Sequence[int], depth: float = math.inf) -> list[T]:
    """The first `depth` entries that one completion delivers, given its entries in order, each with its reach."""
    room = list(cuts)
    delivered: list[T] = []
    for entry, reach in completion:
        if 0 in room or len(delivered) >= depth:
            break
        for stage in range(min(reach, len(room))):
            room[stage] -= 1
        if reach == DELIVERED:
            delivered.append(entry)
    return delivered


def simplified(ranking: PartialRanking) -> Value:
    """A plain `Ranking`, if there is only one completion."""
    best, worst, reaches, known = ranking.best, ranking.worst, ranking.reaches, 0
    for each in reaches:
        if len(each) > 1 or (known + 1 < len(best) and worst[known] >= best[known + 1]):
            break
        known += 1
    head = [each[0] for each in reaches[:known]]
    for stage, limit in enumerate(ranking.cuts):
        if known >= limit and sum([reach > stage for reach in head]) >= limit:
            break  # The known entries fill this cut.
    else:
        if DELIVERED in map(_LAST, reaches[known:]):
            return ranking
    delivered = apply_cuts(enumerate(head), ranking.cuts)
    ranges = [ranking.scores[at] for at in delivered]
    scored = ranges and all(low == high for low, high in ranges)
    return Ranking([ranking.ids[at] for at in delivered], [low for low, _ in ranges] if scored else None)


def admits(ranking: PartialRanking, ids: Sequence[str]) -> bool:
    """False only if `ids` is none of the completions."""
    by_id: dict[str, list[Place]] = {}
    for place in places(ranking):
        by_id.setdefault(place.id, []).append(place)
    passed = EARLIEST
    for rank, identifier in enumerate(ids):
        here = [place.at for place in by_id.get(identifier, ()) if place.first <= rank <= place.last]
        fitting = [ranking.best[at] for at in here if ranking.worst[at] >= passed]
        if not fitting:
            return False
        passed = max(passed, min(fitting))
    return set(ids).issuperset(key for key, found in by_id.items() if any(place.certain for place in found))


MAX_CANDIDATES = 7
MAX_WORK = 30_000


def completions(ranking: PartialRanking) -> set[tuple[str, ...]] | None:
    """None if there are too many to list."""
    if ranking.history is None or len(ranking.history[0].ids) > MAX_CANDIDATES:
        return None
    start, steps = ranking.history
    lists, work = {tuple(start.ids)}, 0
    for step in steps:
        following = set()
        for ids in lists:
            for completion in _expanded(step(PartialRanking.of(Ranking(list(ids))))):
                following.add(completion)
                if (work := work + 1) > MAX_WORK:
                    return None
        lists = following
    return lists


def _expanded(ranking: PartialRanking) -> Iterator[tuple[str, ...]]:
    """The completions of one step from a known list. Occurrences of an id share their verdict."""
    unsure = {id: reaches for id, reaches in zip(ranking.ids, ranking.reaches, strict=True) if len(reaches) > 1}
    for order in _orders(ranking.entries):
        for choice in product(*unsure.values()):
            reaches = dict(zip(unsure, choice, strict=True))
            completion = [(entry, reaches.get(entry.id, entry.reaches[0])) for entry in order]
            yield tuple(entry.id for entry in apply_cuts(completion, ranking.cuts))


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
