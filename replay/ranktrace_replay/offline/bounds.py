"""The least and greatest value that a metric can take over the worlds of an outlook."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from ranktrace_evaluation.metrics import Judgments, Metric
from ranktrace_replay.partial_ranking import DELIVERED, Key, PartialCandidate, PartialRanking, completions, play, sift

MAX_STATES = 20_000


def limits(outlook: PartialRanking, metrics: Sequence[Metric], judgments: Judgments) -> list[tuple[float, float]]:
    ranking = outlook
    if judgments.ignored:
        ranking = sift(outlook, [entry.id not in judgments.ignored for entry in outlook.entries])
    keys = [judgments.key(entry.id) for entry in ranking.entries]
    repeats = len(set(keys)) < len(keys)
    if (repeats or not outlook.tight or any(map(_is_share, metrics))) and (listed := completions(outlook)):
        values = [[metric.score(ids, judgments) for ids in listed] for metric in metrics]
        return [(min(column), max(column)) for column in values]
    return [_limits(ranking, keys, repeats, metric, metric.gains(judgments)) for metric in metrics]


def _is_share(metric: Metric) -> bool:
    """Whether it divides by the length of the list, so that a longer list may score less."""
    return metric.family == "judged" or (metric.family == "precision" and metric.k is None)


def _limits(
    outlook: PartialRanking, keys: list[str], repeats: bool, metric: Metric, worth: Mapping[str, float]
) -> tuple[float, float]:
    gains = sure_gains = [worth.get(key, 0.0) for key in keys]
    if not any(gains):
        return 0.0, 0.0
    if repeats and not metric.credits_repeats:
        # A document is credited once. Any of its occurrences may earn that; the safest one earns at least as much.
        safety = sorted(range(len(keys)), key=lambda at: (-outlook.entries[at].fates[0], outlook.entries[at].worst))
        credited = {keys[at]: at for at in reversed(safety)}
        sure_gains = [
            gain if credited[key] == at else 0.0 for at, (key, gain) in enumerate(zip(keys, gains, strict=True))
        ]
    depth = metric.k or math.inf
    worst, best = (
        _by_levels(outlook, sure_gains, sure_gains, depth, False),
        _by_levels(outlook, gains, sure_gains, depth, True),
    )
    if _is_share(metric):
        fewest, most = (len(_favouring(outlook, [True] * len(keys), depth, side)) for side in (False, True))
        return sum(worst) / max(most, 1), sum(best) / max(fewest, sum(best), 1)
    if outlook.tight and not repeats and len({*gains, 0.0}) > 2:
        worst = _by_search(outlook, gains, metric, worth, False) or worst
        best = _by_search(outlook, gains, metric, worth, True) or best
    return metric.value(worst, worth), min(1.0, metric.value(best, worth))


def _extreme_placement(entry: PartialCandidate, wanted: bool, upper: bool) -> tuple[Key, int]:
    """The place and fate of an entry in the world that is best, or worst, for the wanted ones.

    Every cut keeps a start of the list, so an entry can only ever push others down or out. The best world has the
    wanted entries as early as they can be, and the rest as late and as soon dropped; the worst has the reverse.
    """
    fates = entry.fates
    if upper:
        return (entry.best, DELIVERED) if wanted and fates[-1] == DELIVERED else (entry.worst, fates[0])
    if not wanted or fates[-1] != DELIVERED:
        return entry.best, fates[-1]
    # If it can be dropped late, it takes up room first.
    return (entry.worst, DELIVERED) if len(fates) == 1 else (entry.best, fates[-2])


def _favouring(outlook: PartialRanking, wanted: Sequence[bool], depth: float, upper: bool) -> list[bool]:
    """Which ranks hold a wanted entry, in the best or the worst world for them."""
    placed = []
    for entry, want in zip(outlook.entries, wanted, strict=True):
        key, fate = _extreme_placement(entry, want, upper)
        placed.append((key, (want and fate == DELIVERED) != upper, (want, fate)))
    placed.sort(key=itemgetter(0, 1))
    return play(map(itemgetter(2), placed), outlook.cuts, depth)


def _by_levels(
    outlook: PartialRanking, gains: list[float], once: list[float], depth: float, upper: bool
) -> list[float]:
    """The gain at each rank. Each level of gain takes its own extreme world: exact for one level, sound for more."""
    by_rank: list[float] = []
    below = 0.0
    for level in sorted(set(filter(None, gains))):
        documents = sum([gain >= level for gain in once])
        ranks = _favouring(outlook, [gain >= level for gain in gains], depth, upper)
        by_rank += [0.0] * (len(ranks) - len(by_rank))
        for rank in [rank for rank, wanted in enumerate(ranks) if wanted][:documents]:
            by_rank[rank] += level - below
        below = level
    return by_rank


class _Slot(NamedTuple):
    key: Key
    """Its own, or the best that it could have."""
    gain: float
    fates: tuple[int, ...]
    arrival: float = -1
    """Of a loose entry: the place that breaks its ties, if that could put it between two that tie."""


class _State(NamedTuple):
    used: int
    left: tuple[int, ...]
    tied: float
    """The arrival of the last entry, if it is loose and has to tie with the next fixed one; else -1."""


class _SearchSpace:
    """Entries with no gain go where `_kindest` puts them. Those with a gain and no known score are loose."""

    def __init__(self, outlook: PartialRanking, gains: Sequence[float], upper: bool) -> None:
        self._fixed: list[_Slot] = []
        loose: list[_Slot] = []
        for entry, gain in zip(outlook.entries, gains, strict=True):
            if not gain:
                key, fate = _extreme_placement(entry, False, upper)
                self._fixed.append(_Slot(key, 0.0, (fate,)))
            elif entry.best == entry.worst:
                self._fixed.append(_Slot(entry.best, gain, entry.fates))
            else:
                loose.append(_Slot(entry.best, gain, entry.fates, entry.worst[1]))
        self._fixed.sort()
        last = {card.key[0]: card.key[1] for card in self._fixed if all(map(math.isfinite, card.key))}
        spans = [(place, last[score]) for (score, place), *_ in (*self._fixed, *loose) if score in last]
        # Loose entries that differ in nothing that matters are dealt as one kind.
        kinds = Counter(
            card if any(start <= card.arrival < end for start, end in spans) else card._replace(arrival=-1)
            for card in loose
        )
        self._kinds, self.start = list(kinds), _State(0, tuple(kinds.values()), -1)

    def moves(self, deal: _State) -> Iterator[tuple[_Slot, _State]]:
        used, left, tied = deal
        score = place = math.inf
        if used < len(self._fixed):
            score, place = self._fixed[used].key
            yield self._fixed[used], _State(used + 1, left, -1)
            if used and self._fixed[used - 1].key[0] == score:
                tied = max(tied, self._fixed[used - 1].key[1])
        for at, card in enumerate(self._kinds):
            must_tie = math.isfinite(score + place) and (tied >= 0 or card.key[0] == score)
            if left[at] and card.key <= (score, place) and (not must_tie or tied < card.arrival < place):
                yield card, _State(used, (*left[:at], left[at] - 1, *left[at + 1 :]), card.arrival if must_tie else -1)


def _by_search(
    outlook: PartialRanking, gains: list[float], metric: Metric, worth: Mapping[str, float], upper: bool
) -> list[float] | None:
    """The gain at each rank of the one extreme world, for graded gains. None if the search would be too long.

    Entries are dealt one at a time. Of the deals that leave the same entries and room, only the most extreme is kept.
    """
    deck, pick = _SearchSpace(outlook, gains, upper), max if upper else min
    deals: dict[tuple[_State, tuple[int, ...], int], tuple[float, tuple[float, ...]]]
    deals = {(deck.start, outlook.cuts, 0): (0.0, ())}
    ends, states = [], 0
    while deals:
        if (states := states + len(deals)) > MAX_STATES:
            return None
        current, deals = deals, {}
        for (deal, room, length), (value, by_rank) in current.items():
            if 0 in room or length == metric.k or not (moves := list(deck.moves(deal))):
                ends.append((value, by_rank))
                continue
            for (_, gain, fates, _), following in moves:
                for fate in fates:
                    dealt = (*by_rank, gain) if fate == DELIVERED else by_rank
                    reached = (metric.value(dealt, worth) if gain and fate == DELIVERED else value, dealt)
                    state = (following, tuple(space - (stage < fate) for stage, space in enumerate(room)), len(dealt))
                    deals[state] = pick(reached, deals.get(state, reached))
    return list(pick(ends)[1]) or [0.0]
