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
from itertools import product, repeat
from operator import itemgetter
from typing import NamedTuple, TypeVar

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
_ID, _BEST, _WORST, _REACHES = map(itemgetter, (0, 1, 2, 4))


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
    entries: list[PartialCandidate]
    """By `best`."""
    longest: int
    cuts: tuple[int, ...] = ()
    tight: bool = True
    history: tuple[Ranking, tuple[Transform, ...]] | None = None
    """A known list and the steps from it to here, if none of them read a score. With it, completions can be listed."""

    @classmethod
    def of(cls, ranking: Ranking) -> PartialRanking:
        keys, scores = _places(len(ranking.ids)), ranking.scores
        ranges = [(s, s) if s is not None and s == s else ANY_SCORE for s in scores] if scores else repeat(ANY_SCORE)
        entries = list(
            map(build, repeat(PartialCandidate), zip(ranking.ids, keys, keys, ranges, repeat(KEPT), strict=False))
        )
        return cls(entries, len(entries), history=(ranking, ()))

    def then(self, step: Transform) -> PartialRanking:
        """Apply a step that goes by ids alone."""
        after = step(self)
        after.history = self.history and (self.history[0], (*self.history[1], step))
        return after

    @property
    def repeats(self) -> bool:
        return len(set(map(_ID, self.entries))) < len(self.entries)


Value = Ranking | PartialRanking
"""A `Ranking` here is known id for id. Its scores are None where they are not."""


def as_partial(value: Value) -> PartialRanking:
    return PartialRanking.of(value) if isinstance(value, Ranking) else value


def longest(value: Value) -> int:
    return len(value.ids) if isinstance(value, Ranking) else value.longest


def shortest(value: Value) -> int:
    if isinstance(value, Ranking):
        return len(value.ids)
    if all(entry.reaches[0] in (0, DELIVERED) for entry in value.entries):
        return min(value.longest, sum(entry.reaches == KEPT for entry in value.entries))
    return sum(place.certain for place in places(value))


@lru_cache(maxsize=256)
def _places(length: int) -> list[Key]:
    return [(place, 0) for place in range(length)]


def cut(ranking: PartialRanking, limit: int | None) -> PartialRanking:
    entries, cuts = ranking.entries, ranking.cuts
    if limit is not None and limit < ranking.longest:
        # Two cuts with no filter between them are one.
        merged = cuts and not any(len(cuts) in entry.reaches for entry in entries)
        cuts = (*cuts[:-1], min(limit, cuts[-1])) if merged else (*cuts, limit)
    return PartialRanking(
        entries, ranking.longest if limit is None else min(limit, ranking.longest), cuts, ranking.tight
    )


def filtered(ranking: PartialRanking, verdicts: Iterable[bool | None]) -> PartialRanking:
    """Filter, by one verdict for each entry: kept, dropped, or unknown."""
    here = len(ranking.cuts)
    entries, unsure = [], False
    for entry, verdict in zip(ranking.entries, verdicts, strict=True):
        if verdict:
            entries.append(entry)
            continue
        identifier, best, worst, score, reaches = entry
        if reaches[-1] == DELIVERED:
            if here not in reaches:
                reaches = (*reaches[:-1], here, DELIVERED)
            if verdict is None:
                unsure = True
            else:
                reaches = reaches[:-1]
        if reaches != (0,):
            entries.append(build(PartialCandidate, (identifier, best, worst, score, reaches)))
    most = min(ranking.longest, len([None for entry in entries if entry.reaches[-1] == DELIVERED]))
    # Occurrences of one id share their verdict; here each gets its own.
    return PartialRanking(entries, most, ranking.cuts, ranking.tight and not (unsure and ranking.repeats))


def distinct(ranking: PartialRanking) -> PartialRanking:
    """Keep the first occurrence of each id."""
    by_id: dict[str, list[PartialCandidate]] = {}
    for entry in ranking.entries:
        by_id.setdefault(entry.id, []).append(entry)

    def verdict(entry: PartialCandidate) -> bool | None:
        rivals = [other for other in by_id[entry.id] if other is not entry and other.best <= entry.worst]
        if any(other.worst < entry.best and other.reaches == KEPT for other in rivals):
            return False
        return None if rivals else True

    return filtered(ranking, map(verdict, ranking.entries))


class Place(NamedTuple):
    """What is known of an entry that may be in the list."""

    entry: PartialCandidate
    certain: bool
    first: int
    last: int
    """The range of its places, from 0, in the completions that have it."""


def places(ranking: PartialRanking, ids: Container[str] | None = None) -> list[Place]:
    """Of all the entries, or of those with the given ids."""
    entries = ranking.entries
    stages = []
    for depth, limit in (*enumerate(ranking.cuts), (len(ranking.cuts), math.inf)):
        # Unless a filter stands between this cut and the last, the same entries reach both.
        if not depth or any(depth in reaches for reaches in set(map(_REACHES, entries))):
            surely = sorted([entry.worst for entry in entries if entry.reaches[0] > depth])
            perhaps = [entry.best for entry in entries if entry.reaches[-1] > depth]
        elif limit == math.inf:
            break
        stages.append((limit, surely, perhaps))
    found, end = [], ranking.longest - 1
    for entry in entries if ids is None else [entry for entry in entries if entry.id in ids]:
        _, best, worst, _, reaches = entry
        if reaches[-1] != DELIVERED:
            continue
        certain = len(reaches) == 1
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


def rescored(ranking: PartialRanking, scoring: Scoring, ascending: bool) -> PartialRanking:
    """Score every entry anew, and sort stably."""
    tight, old = ranking.tight, ranking.entries
    members: Iterable[tuple[PartialCandidate, tuple[int, ...], int, int]]
    if not ranking.cuts and list(map(_BEST, old)) == list(map(_WORST, old)):
        # The order is known, even if some entries may be absent.
        members = zip(old, map(_REACHES, old), range(len(old)), range(len(old)), strict=True)
    else:
        found = places(ranking)
        members = [(p.entry, KEPT if p.certain else UNSURE, p.first, p.last) for p in found]
        if all(p.entry.best == p.entry.worst for p in found):
            members = [(entry, reaches, place, place) for place, (entry, reaches, _, _) in enumerate(members)]
        # Which entries passed a cut, and which way ties fall, depended on each other. That is forgotten here.
        tight = False
    entries, unsure, inf = [], False, math.inf
    for entry, reaches, first, last in members:
        if (scored := scoring(entry)) is ANYTHING:
            unsure = True
            entries.append(build(PartialCandidate, (entry.id, EARLIEST, (inf, last), ANY_SCORE, reaches)))
            continue
        low, high, short = scored
        best, worst = (low, high) if ascending else (-high, -low)
        if low == high:
            entries.append(build(PartialCandidate, (entry.id, (best, first), (worst, last), (low, high), reaches)))
        else:
            unsure = True
            start = (best, inf if short else first if best > -inf else -inf)
            entries.append(build(PartialCandidate, (entry.id, start, (worst, last), (low, high), reaches)))
    entries.sort(key=_BEST)
    return PartialRanking(entries, ranking.longest, (), tight and not (unsure and ranking.repeats))


def unsure_beyond(value: Value, length: int) -> Value:
    """After a cut that may be anywhere from `length` on."""
    if longest(value) <= length:
        return value
    ranking = as_partial(value)
    late = {id(place.entry) for place in places(ranking) if place.last >= length}
    kept = filtered(ranking, [None if id(entry) in late else True for entry in ranking.entries])
    kept.tight = False
    return kept


def without_scores(value: Value) -> Value:
    if isinstance(value, Ranking):
        return value._replace(scores=None)
    return replace(value, entries=[entry._replace(score=ANY_SCORE) for entry in value.entries])


def joined(values: Sequence[Value]) -> Value:
    """One after the other."""
    rankings = [value for value in values if isinstance(value, Ranking)]
    if len(rankings) == len(values):
        return rules.joined(rankings)
    lanes = [as_partial(value) for value in values if longest(value)] or [as_partial(values[0])]
    if len(lanes) == 1:
        return lanes[0]
    entries = [
        PartialCandidate(p.entry.id, (lane, p.first), (lane, p.last), p.entry.score, KEPT if p.certain else UNSURE)
        for lane, ranking in enumerate(lanes)
        for p in places(ranking)
    ]
    return PartialRanking(sorted(entries, key=_BEST), sum(map(longest, lanes)), tight=False)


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
    entries = ranking.entries
    known = 0
    for entry in entries:
        if len(entry.reaches) > 1 or (known + 1 < len(entries) and entry.worst >= entries[known + 1].best):
            break
        known += 1
    head = entries[:known]
    full = any(sum([entry.reaches[0] > stage for entry in head]) >= limit for stage, limit in enumerate(ranking.cuts))
    if not full and any(entry.reaches[-1] == DELIVERED for entry in entries[known:]):
        return ranking
    delivered = apply_cuts([(entry, entry.reaches[0]) for entry in head], ranking.cuts)
    scored = delivered and all(entry.score[0] == entry.score[1] for entry in delivered)
    return Ranking([entry.id for entry in delivered], [entry.score[0] for entry in delivered] if scored else None)


def admits(ranking: PartialRanking, ids: Sequence[str]) -> bool:
    """False only if `ids` is none of the completions."""
    by_id: dict[str, list[Place]] = {}
    for place in places(ranking):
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
    unsure = {entry.id: entry.reaches for entry in ranking.entries if len(entry.reaches) > 1}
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
