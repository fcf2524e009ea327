"""The least and greatest value that a metric can take over the completions of a partial ranking."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from ranktrace_evaluation.metrics import Judgments, Metric
from ranktrace_replay.partial_ranking import (
    DELIVERED,
    Key,
    PartialRanking,
    Value,
    apply_cuts,
    completions,
    filtered,
)

MAX_STATES = 20_000


def limits(ranking: Value, metrics: Sequence[Metric], judgments: Judgments) -> list[tuple[float, float]]:
    if not isinstance(ranking, PartialRanking):
        return [(value := metric.score(ranking.ids, judgments), value) for metric in metrics]
    counted = ranking
    if judgments.ignored:
        counted = filtered(ranking, [id not in judgments.ignored for id in ranking.ids])
    keys = list(map(judgments.key, counted.ids))
    shared = not judgments.further.keys().isdisjoint(counted.ids)
    judged = [key for key in keys if key in judgments.grades]
    repeats = len(set(judged)) < len(judged) or counted.repeats
    if (repeats or shared or not ranking.tight or any(map(_is_share, metrics))) and (listed := completions(ranking)):
        values = [[metric.score(ids, judgments) for ids in listed] for metric in metrics]
        return [(min(column), max(column)) for column in values]
    return [
        _by_passage(counted, metric, judgments)
        if shared and not metric.credits_repeats
        else _limits(counted, keys, repeats, metric, metric.gains(judgments))
        for metric in metrics
    ]


def _by_passage(ranking: PartialRanking, metric: Metric, judgments: Judgments) -> tuple[float, float]:
    """Where a chunk holds several passages. Each takes its own extreme rank, which is sound but may not be tight."""
    gain_of, depth, size = metric.gains(judgments), metric.k or math.inf, len(ranking.ids)
    worst: dict[str, int] = {}
    best: dict[str, int] = {}
    for key in gain_of:
        holders = [key in judgments.keys(id) for id in ranking.ids]
        for ranks, upper in ((worst, False), (best, True)):
            if True in (placed := _wanted_ranks(ranking, holders, depth, upper)):
                ranks[key] = placed.index(True) + 1
    if metric.family == "precision":
        # Passages that share their extreme rank may yet be found apart, and the others together.
        return bool(worst) / (metric.k or size), min(1.0, len(best) / (metric.k or 1))
    return metric.value_at(worst, size, gain_of), metric.value_at(best, size, gain_of)


def _is_share(metric: Metric) -> bool:
    """Whether it divides by the length of the list, so that a longer list may score less."""
    return metric.family == "judged" or (metric.family == "precision" and metric.k is None)


def _limits(
    ranking: PartialRanking, keys: list[str], repeats: bool, metric: Metric, gain_of: Mapping[str, float]
) -> tuple[float, float]:
    gains = sure_gains = [gain_of.get(key, 0.0) for key in keys]
    if not any(gains):
        return 0.0, 0.0
    if repeats and not metric.credits_repeats:
        # A document is credited once. Any of its occurrences may earn that; the safest one earns at least as much.
        safety = sorted(range(len(keys)), key=lambda at: (-ranking.reaches[at][0], ranking.worst[at]))
        credited = {keys[at]: at for at in reversed(safety)}
        sure_gains = [
            gain if credited[key] == at else 0.0 for at, (key, gain) in enumerate(zip(keys, gains, strict=True))
        ]
    depth = metric.k or math.inf
    worst, best = (
        _by_levels(ranking, sure_gains, sure_gains, depth, False),
        _by_levels(ranking, gains, sure_gains, depth, True),
    )
    if _is_share(metric):
        fewest, most = (len(_wanted_ranks(ranking, [True] * len(keys), depth, side)) for side in (False, True))
        return sum(worst) / max(most, 1), sum(best) / max(fewest, sum(best), 1)
    if ranking.tight and not repeats and len({*gains, 0.0}) > 2:
        worst = _by_search(ranking, gains, metric, gain_of, False) or worst
        best = _by_search(ranking, gains, metric, gain_of, True) or best
    return metric.value(worst, gain_of), min(1.0, metric.value(best, gain_of))


def _extreme_placement(best: Key, worst: Key, reaches: tuple[int, ...], wanted: bool, upper: bool) -> tuple[Key, int]:
    """The place and reach of an entry in the completion that is best, or worst, for the wanted ones.

    Every cut keeps a start of the list, so an entry can only ever push others down or out. The best completion has the
    wanted entries as early as they can be, and the rest as late and as soon dropped; the worst has the reverse.
    """
    if upper:
        return (best, DELIVERED) if wanted and reaches[-1] == DELIVERED else (worst, reaches[0])
    if not wanted or reaches[-1] != DELIVERED:
        return best, reaches[-1]
    # If it can be dropped late, it takes up room first.
    return (worst, DELIVERED) if len(reaches) == 1 else (best, reaches[-2])


def _wanted_ranks(ranking: PartialRanking, wanted: Sequence[bool], depth: float, upper: bool) -> list[bool]:
    """Which ranks hold a wanted entry, in the best or the worst completion for them."""
    placed = []
    for best, worst, reaches, want in zip(ranking.best, ranking.worst, ranking.reaches, wanted, strict=True):
        key, reach = _extreme_placement(best, worst, reaches, want, upper)
        placed.append((key, (want and reach == DELIVERED) != upper, (want, reach)))
    placed.sort(key=itemgetter(0, 1))
    return apply_cuts(map(itemgetter(2), placed), ranking.cuts, depth)


def _by_levels(
    ranking: PartialRanking, gains: list[float], once: list[float], depth: float, upper: bool
) -> list[float]:
    """The gain at each rank. Each level of gain takes its own extreme: exact for one level, sound for more."""
    by_rank: list[float] = []
    below = 0.0
    for level in sorted(set(filter(None, gains))):
        documents = sum([gain >= level for gain in once])
        ranks = _wanted_ranks(ranking, [gain >= level for gain in gains], depth, upper)
        by_rank += [0.0] * (len(ranks) - len(by_rank))
        for rank in [rank for rank, wanted in enumerate(ranks) if wanted][:documents]:
            by_rank[rank] += level - below
        below = level
    return by_rank


class _Slot(NamedTuple):
    key: Key
    """Its own, or the best that it could have."""
    gain: float
    reaches: tuple[int, ...]
    arrival: float = -1
    """Of a loose entry: the place that breaks its ties, if that could put it between two that tie."""


class _State(NamedTuple):
    used: int
    left: tuple[int, ...]
    tied: float
    """The arrival of the last entry, if it is loose and has to tie with the next fixed one; else -1."""


class _SearchSpace:
    """Entries with no gain go where `_extreme_placement` puts them. Those with a gain and no known score are loose."""

    def __init__(self, ranking: PartialRanking, gains: Sequence[float], upper: bool) -> None:
        self._fixed: list[_Slot] = []
        loose: list[_Slot] = []
        for entry, gain in zip(ranking.entries, gains, strict=True):
            if not gain:
                key, reach = _extreme_placement(entry.best, entry.worst, entry.reaches, False, upper)
                self._fixed.append(_Slot(key, 0.0, (reach,)))
            elif entry.best == entry.worst:
                self._fixed.append(_Slot(entry.best, gain, entry.reaches))
            else:
                loose.append(_Slot(entry.best, gain, entry.reaches, entry.worst[1]))
        self._fixed.sort()
        last = {slot.key[0]: slot.key[1] for slot in self._fixed if all(map(math.isfinite, slot.key))}
        spans = [(place, last[score]) for (score, place), *_ in (*self._fixed, *loose) if score in last]
        # Loose entries that differ in nothing that matters count as one kind.
        kinds = Counter(
            slot if any(start <= slot.arrival < end for start, end in spans) else slot._replace(arrival=-1)
            for slot in loose
        )
        self._kinds, self.start = list(kinds), _State(0, tuple(kinds.values()), -1)

    def moves(self, state: _State) -> Iterator[tuple[_Slot, _State]]:
        used, left, tied = state
        score = place = math.inf
        if used < len(self._fixed):
            score, place = self._fixed[used].key
            yield self._fixed[used], _State(used + 1, left, -1)
            if used and self._fixed[used - 1].key[0] == score:
                tied = max(tied, self._fixed[used - 1].key[1])
        for at, slot in enumerate(self._kinds):
            must_tie = math.isfinite(score + place) and (tied >= 0 or slot.key[0] == score)
            if left[at] and slot.key <= (score, place) and (not must_tie or tied < slot.arrival < place):
                yield slot, _State(used, (*left[:at], left[at] - 1, *left[at + 1 :]), slot.arrival if must_tie else -1)


def _by_search(
    ranking: PartialRanking, gains: list[float], metric: Metric, gain_of: Mapping[str, float], upper: bool
) -> list[float] | None:
    """The gain at each rank of the one extreme completion, for graded gains. None if the search would be too long.

    Entries are placed one at a time. Of the orders that leave the same entries and room, only the most extreme is kept.
    """
    space, pick = _SearchSpace(ranking, gains, upper), max if upper else min
    frontier: dict[tuple[_State, tuple[int, ...], int], tuple[float, tuple[float, ...]]]
    frontier = {(space.start, ranking.cuts, 0): (0.0, ())}
    ends, states = [], 0
    while frontier:
        if (states := states + len(frontier)) > MAX_STATES:
            return None
        current, frontier = frontier, {}
        for (state, room, length), (value, by_rank) in current.items():
            if 0 in room or length == metric.k or not (moves := list(space.moves(state))):
                ends.append((value, by_rank))
                continue
            for (_, gain, reaches, _), following in moves:
                for reach in reaches:
                    placed = (*by_rank, gain) if reach == DELIVERED else by_rank
                    reached = (metric.value(placed, gain_of) if gain and reach == DELIVERED else value, placed)
                    key = (following, tuple(free - (stage < reach) for stage, free in enumerate(room)), len(placed))
                    frontier[key] = pick(reached, frontier.get(key, reached))
    return list(pick(ends)[1]) or [0.0]
