"""What a change does to searches: to their metrics, their top k, their time and their cost.

Each search is measured where its trace is. In the totals only labelled queries take memory, a few numbers each.
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np

from ranktrace.internal import Ranking, Trace, build
from ranktrace_evaluation.metrics import Judgments, Metric
from ranktrace_evaluation.runs import cost, size
from ranktrace_evaluation.statistics import TIE, PairedEffect, paired_effect
from ranktrace_replay.assumptions import condition
from ranktrace_replay.cases import CaseAnswers
from ranktrace_replay.change import Change
from ranktrace_replay.facts import Assumption, Untested
from ranktrace_replay.offline import bounds
from ranktrace_replay.offline.engine import Label, ReplayAnswer
from ranktrace_replay.partial_ranking import Value, places
from ranktrace_replay.results import Effect
from ranktrace_replay.sums import Sums, Tally

_PER_CANDIDATE = ("rerank", "filter")
"""Kinds whose time is taken to grow with their input."""
_PERSISTENCE = 0.9
"""Of rank-biased overlap: the first ten ranks carry most of the weight."""
_MOST_REASONS = 50


def estimate(trace: Trace, change: Change, sizes: Mapping[str, int]) -> tuple[float, float]:
    """The change in milliseconds and in cost. `sizes` has the new number of candidates that calls are given.

    A live replay reuses calls, so its own clock would flatter the change.
    """
    gone: set[int] = set()
    siblings: dict[int, list[tuple[int, int, int]]] = {}
    milliseconds = price = 0.0
    for call in reversed(trace.calls):
        parent, name = call.wiring.parent, call.name
        if parent in gone or change.removes(name):
            gone.add(call.position)
            price -= cost(call)
            if parent not in gone:
                siblings[parent] = []
        elif name in sizes and (old := size(call)):
            price += call.wiring.cost_per_candidate * (sizes[name] - old)
            if call.kind in _PER_CANDIDATE and call.wiring.result is None:
                milliseconds += call.milliseconds * (sizes[name] / old - 1)
    for call in trace.calls if siblings else ():
        if (times := siblings.get(call.wiring.parent)) is not None:
            times.append((call.start_ns, call.end_ns, call.position))
    for times in siblings.values():
        # A lane that ran beside a slower one saves nothing.
        times.sort()
        milliseconds -= _busy(times, ()) - _busy(times, gone)
    return milliseconds, price


def _busy(times: Iterable[tuple[int, int, int]], gone: Container[int]) -> float:
    total = reached = 0
    for start, end, position in times:
        if end > reached and position not in gone:
            total += end - (start if start > reached else reached)
            reached = end
    return total / 1e6


def limits(answer: ReplayAnswer, metrics: Sequence[Metric], judgments: Judgments) -> list[tuple[float, float]]:
    if answer.outcome is None:
        return [(0.0, float(bool(metric.gains(judgments)))) for metric in metrics]
    if isinstance(answer.outcome, Ranking) and not answer.others:
        return [(value := metric.score(answer.outcome.ids, judgments), value) for metric in metrics]
    each = [bounds.limits(outcome, metrics, judgments) for outcome in answer.outcomes]
    widest = [(min(low for low, _ in ends), max(high for _, high in ends)) for ends in zip(*each, strict=True)]
    return [(low, low if high - low < TIE else high) for low, high in widest]


def overlap_limits(before: Sequence[str], answer: ReplayAnswer, k: int) -> Sequence[float]:
    """Overlap at k and rank-biased overlap at their least, then both at their greatest."""
    if not answer.others:
        return (0.0, 0.0, 1.0, 1.0) if answer.outcome is None else _overlap_limits(before, answer.outcome, k)
    each = [_overlap_limits(before, outcome, k) for outcome in answer.outcomes]
    return [pick(ends) for pick, ends in zip((min, min, max, max), zip(*each, strict=True), strict=True)]


def _overlap_limits(before: Sequence[str], after: Value, k: int) -> tuple[float, float, float, float]:
    top = _ranks(before, k)
    if isinstance(after, Ranking):
        if not top:
            return (float(not after.ids),) * 4
        return _overlaps(top, _ranks(after.ids, k), k) * 2
    found = places(after, top or None)
    if not top:
        return 0.0, 0.0, *(float(not any(place.certain for place in found)),) * 2
    earliest, latest = {}, {}
    for _, id, certain, first, last in reversed(found):
        earliest[id] = first
        if certain:
            latest[id] = last
    return _overlaps(top, latest, k) + _overlaps(top, earliest, k)


def _ranks(ids: Sequence[str], k: int) -> dict[str, int]:
    """Of each id's first occurrence, in the top k."""
    top = ids[:k]
    return dict(zip(top[::-1], range(len(top) - 1, -1, -1), strict=False))


def _overlaps(top: dict[str, int], ranks: dict[str, int], k: int) -> tuple[float, float]:
    """Agreement at a depth is the share of the old top that is in the new. Past k, it is taken to stay as it is."""
    both = [0] * k
    for identifier, depth in ranks.items():
        if depth < k and (rank := top.get(identifier)) is not None:
            both[depth if depth > rank else rank] += 1
    return _agreement(tuple(both), tuple(top.values()))


@lru_cache(maxsize=4096)
def _agreement(both: tuple[int, ...], firsts: tuple[int, ...]) -> tuple[float, float]:
    """`firsts` are the ranks at which the old list has an id for the first time."""
    old = Counter(firsts)
    total, weight, agreement = 0.0, 1.0, 0.0
    for shared, length in zip(accumulate(both), accumulate(old[rank] for rank in range(len(both))), strict=True):
        agreement = shared / length
        total += weight * agreement
        weight *= _PERSISTENCE
    return agreement, min(1.0, (1 - _PERSISTENCE) * total + weight * agreement)


class SearchEffect(NamedTuple):
    """All that the totals need of one answer. It is far smaller than the trace."""

    id: str
    label: Label
    reason: str | None
    assumes: set[Assumption]
    milliseconds: float
    cost: float
    values: list[tuple[float, float, float]]
    """For each metric: its value before, and its limits after. Empty if the query has no labels."""
    drift: str | None
    untested: frozenset[Untested]


def search_effect(row: CaseAnswers, answer: ReplayAnswer, change: Change, metrics: Sequence[Metric]) -> SearchEffect:
    case, values = row.case, []
    milliseconds, cost = (0.0, 0.0) if case.trace is None else estimate(case.trace, change, answer.sizes)
    if case.judgments is not None:
        after = zip(metrics, limits(answer, metrics, case.judgments), strict=True)
        values = [(metric.score(row.before, case.judgments), low, high) for metric, (low, high) in after]
    fields = (
        case.id,
        answer.label,
        answer.reason,
        answer.assumes,
        milliseconds,
        cost,
        values,
        row.drift,
        answer.untested,
    )
    return build(SearchEffect, fields)


class ChangeTotals:
    """One change's effects on many searches, added up. The order of adding and merging makes no difference."""

    def __init__(self, change: Change, metrics: Sequence[Metric]) -> None:
        self.change, self.metrics = change, metrics
        self.n = 0
        self._labels, self._reasons, self._inferences = Tally(), Tally(), Tally()
        self.assumes: set[Assumption] = set()
        self.untested: set[Untested] = set()
        self._ids: list[str] = []
        self._places, self._values = array("q"), array("d")
        self._spent = Sums(2)

    def add(self, score: SearchEffect, place: int) -> None:
        """`place` is the search's among all."""
        self.n += 1
        self._labels.add(score.label, place)
        self.assumes |= score.assumes
        if score.reason:
            self._reasons.add(score.reason, place)
            if score.label == "inferred":
                self._inferences.add(score.reason, place)
                self.untested |= score.untested
        self._spent.add((score.milliseconds, score.cost))
        if score.values:
            self._ids.append(score.id)
            self._places.append(place)
            for triple in score.values:
                self._values.extend(triple)

    def merge(self, other: ChangeTotals) -> None:
        self.n += other.n
        self._labels.merge(other._labels)
        self._reasons.merge(other._reasons)
        self._inferences.merge(other._inferences)
        self.assumes |= other.assumes
        self.untested |= other.untested
        self._spent.merge(other._spent)
        self._ids += other._ids
        self._places += other._places
        self._values += other._values

    @property
    def _order(self) -> np.ndarray:
        return np.argsort(self._places, kind="stable")

    @property
    def ids(self) -> list[str]:
        """Of the labelled queries."""
        return [self._ids[at] for at in self._order.tolist()]

    @property
    def reasons(self) -> dict[str, int]:
        """The commonest, with their counts."""
        return dict(self._reasons.most_common()[:_MOST_REASONS])

    @property
    def label(self) -> Label:
        """Of the queries together. Where only some can be replayed, their mean is bounded."""
        if "inferred" in (labels := self.label_counts):
            return "inferred"
        return cast(Label, next(iter(labels))) if len(labels) == 1 else "bounded"

    @property
    def condition(self) -> str | None:
        """None unless some answer is inferred."""
        return condition(self.untested)

    @property
    def reason(self) -> str | None:
        """The commonest for its label."""
        return next((reason for reason, _ in self._inferences.most_common() or self._reasons.most_common()), None)

    @property
    def latency_ms(self) -> float:
        return self._spent.totals[0] / max(self.n, 1)

    @property
    def cost_per_1000(self) -> float:
        return 1000 * self._spent.totals[1] / max(self.n, 1)

    @property
    def label_counts(self) -> dict[str, int]:
        return dict(self._labels.most_common())

    @property
    def wants_rules(self) -> bool:
        return "inferred" in self.label_counts or any("rule" in reason for reason in self.reasons)

    def values(self, metric: int = 0) -> np.ndarray:
        """A row for each labelled query: before, low, high."""
        return np.array(self._values).reshape(-1, len(self.metrics), 3)[:, metric].take(self._order, axis=0)

    def paired(self) -> PairedEffect:
        """On the first metric."""
        return _paired(self.values())

    def effect(self, metric: int = 0) -> Effect:
        return effect_of(self.metrics[metric], self.values(metric))


class EachChange:
    """The totals of several changes, on one metric."""

    def __init__(self, changes: Sequence[Change], metric: Metric) -> None:
        self.totals = [ChangeTotals(change, [metric]) for change in changes]

    def add(self, result: Sequence[SearchEffect], place: int) -> None:
        for totals, score in zip(self.totals, result, strict=True):
            totals.add(score, place)

    def merge(self, other: EachChange) -> None:
        for totals, more in zip(self.totals, other.totals, strict=True):
            totals.merge(more)


def _paired(values: np.ndarray) -> PairedEffect:
    before, low, high = values.T
    return paired_effect(low - before, high - before)


def effect_of(metric: Metric, values: np.ndarray) -> Effect:
    before, low, high = map(float, values.mean(axis=0))
    paired = _paired(values)
    return Effect(
        metric=str(metric),
        n=paired.n,
        before=before,
        after=low if paired.known else None,
        low=low,
        high=high,
        delta=paired.delta_low if paired.known else None,
        delta_low=paired.delta_low,
        delta_high=paired.delta_high,
        interval=paired.interval,
        p=paired.p,
        wins=paired.wins,
        losses=paired.losses,
        ties=paired.ties,
    )
