"""Adding up one change's answers. Only labelled queries take memory, a few numbers each.

A live replay reuses calls, so its own clock would flatter the change.
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ranktrace.internal import PIPELINE, Call, Ranking, Trace
from ranktrace_evaluation.metrics import Judgments, Metric
from ranktrace_evaluation.runs import cost, size
from ranktrace_replay.cases import Row
from ranktrace_replay.change import Change
from ranktrace_replay.offline import bounds
from ranktrace_replay.offline.engine import Label, ReplayAnswer
from ranktrace_replay.pipeline_profile import Assumption
from ranktrace_replay.results import Effect

_PER_CANDIDATE = ("rerank", "filter")
"""Kinds whose time is taken to grow with their input."""


def estimate(trace: Trace, change: Change, sizes: Mapping[str, int]) -> tuple[float, float]:
    """The change in milliseconds and in cost. `sizes` has the new number of candidates that calls are given."""
    gone: set[int] = set()
    parents: set[int] = set()
    milliseconds = price = 0.0
    for call in reversed(trace.calls):
        parent = call.wiring.parent
        if (parent != PIPELINE and parent in gone) or change.removes(call.name):
            gone.add(call.position)
            price -= cost(call)
            if parent not in gone:
                parents.add(parent)
        elif call.name in sizes and (old := size(call)):
            price += call.wiring.cost_per_candidate * (sizes[call.name] - old)
            if call.kind in _PER_CANDIDATE and call.wiring.result is None:
                milliseconds += call.milliseconds * (sizes[call.name] / old - 1)
    for parent in parents:
        # A lane that ran beside a slower one saves nothing.
        siblings = [call for call in trace.calls if call.wiring.parent == parent]
        milliseconds -= _busy(siblings) - _busy(call for call in siblings if call.position not in gone)
    return milliseconds, price


def _busy(calls: Iterable[Call]) -> float:
    total = reached = 0
    for start, end in sorted([(call.start_ns, call.end_ns) for call in calls]):
        if end > reached:
            total += end - max(start, reached)
            reached = end
    return total / 1e6


SAME = 1e-12
"""Metric values this near are one value, reached by sums in another order."""
_MOST_REASONS = 50


def limits(answer: ReplayAnswer, metrics: Sequence[Metric], judgments: Judgments) -> list[tuple[float, float]]:
    if answer.outcome is None:
        return [(0.0, float(bool(metric.gains(judgments)))) for metric in metrics]
    if isinstance(answer.outcome, Ranking):
        return [(value := metric.score(answer.outcome.ids, judgments), value) for metric in metrics]
    return [
        (low, low if high - low < SAME else high) for low, high in bounds.limits(answer.outcome, metrics, judgments)
    ]


class Score(NamedTuple):
    """All that a tally needs of one answer. It is made where the trace is, and is far smaller."""

    id: str
    label: Label
    reason: str | None
    assumes: set[Assumption]
    milliseconds: float
    cost: float
    values: list[tuple[float, float, float]]
    """For each metric: its value before, and its limits after. Empty if the query has no labels."""


def scored(row: Row, answer: ReplayAnswer, change: Change, metrics: Sequence[Metric]) -> Score:
    case, values = row.case, []
    milliseconds, cost = (0.0, 0.0) if case.trace is None else estimate(case.trace, change, answer.sizes)
    if case.judgments is not None:
        after = zip(metrics, limits(answer, metrics, case.judgments), strict=True)
        values = [(metric.score(row.before, case.judgments), low, high) for metric, (low, high) in after]
    return Score(case.id, answer.label, answer.reason, answer.assumes, milliseconds, cost, values)


class ChangeTotals:
    def __init__(self, change: Change, metrics: Sequence[Metric]) -> None:
        self.change, self.metrics = change, metrics
        self.n = 0
        self.labels: Counter[Label] = Counter()
        self.reasons: Counter[str] = Counter()
        self.assumes: set[Assumption] = set()
        self.ids: list[str] = []
        self._values = array("d")
        self._milliseconds = self._cost = 0.0

    def add(self, score: Score) -> None:
        self.n += 1
        self.labels[score.label] += 1
        self.assumes |= score.assumes
        if score.reason and (score.reason in self.reasons or len(self.reasons) < _MOST_REASONS):
            self.reasons[score.reason] += 1
        self._milliseconds += score.milliseconds
        self._cost += score.cost
        if score.values:
            self.ids.append(score.id)
            for triple in score.values:
                self._values.extend(triple)

    @property
    def label(self) -> Label:
        """Of the queries together. Where only some can be replayed, their mean is bounded."""
        return next(iter(self.labels)) if len(self.labels) == 1 else "bounded"

    @property
    def latency_ms(self) -> float:
        return self._milliseconds / max(self.n, 1)

    @property
    def cost_per_1000(self) -> float:
        return 1000 * self._cost / max(self.n, 1)

    def values(self, metric: int = 0) -> np.ndarray:
        """A row for each labelled query: before, low, high."""
        return np.array(self._values).reshape(-1, len(self.metrics), 3)[:, metric]

    def effect(self, metric: int = 0) -> Effect:
        return effect_of(self.metrics[metric], self.values(metric))


def deltas(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest that each query's delta can be."""
    ends = np.clip(values[:, 1:] - values[:, :1], -1, 1)
    ends[np.abs(ends) < SAME] = 0.0
    return ends[:, 0], ends[:, 1]


@lru_cache(maxsize=64)
def _interval(packed: bytes) -> tuple[float, float]:
    """Finding one takes tens of milliseconds, and operators, slices and metrics often share their deltas."""
    from ranktrace_evaluation.statistics import interval

    return interval(np.frombuffer(packed), low=-1.0, high=1.0)


def effect_of(metric: Metric, values: np.ndarray) -> Effect:
    # It loads SciPy, which unlabelled replays need not wait for.
    from ranktrace_evaluation.statistics import margin_test

    before, low, high = map(float, values.mean(axis=0))
    lows, highs = deltas(values)
    known = bool((lows == highs).all())
    lower, upper = (_interval(np.sort(ends).tobytes()) for ends in (lows, highs))
    # Whatever the missing scores are, each delta is at least its low and at most its high.
    p = min(1.0, 2 * min(margin_test(lows, 0).p_within, margin_test(highs, 0).p_beyond))
    return Effect(
        metric=str(metric),
        n=len(values),
        before=before,
        after=low if known else None,
        low=low,
        high=high,
        delta=float(lows.mean()) if known else None,
        delta_low=float(lows.mean()),
        delta_high=float(highs.mean()),
        interval=(lower[0], upper[1]),
        p=p,
        wins=int((lows > 0).sum()),
        losses=int((highs < 0).sum()),
        ties=int(((lows == 0) & (highs == 0)).sum()),
    )
