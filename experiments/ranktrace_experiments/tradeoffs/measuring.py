"""Reading one run of a sweep: its figures, and the score of each query."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ranktrace_collector.store import Store
from ranktrace_evaluation.costs import search_cost
from ranktrace_evaluation.metrics import Metric, score_all
from ranktrace_evaluation.runs import judged_queries
from ranktrace_evaluation.statistics import interval
from ranktrace_experiments.sweeping.record import SweepRun
from ranktrace_experiments.tradeoffs.results import SweptPipeline


@dataclass(frozen=True)
class Measured:
    pipeline: SweptPipeline
    scores: Mapping[str, float]
    """The deciding metric, by query."""

    @property
    def label(self) -> str:
        return self.pipeline.label

    @property
    def quality(self) -> float:
        return rounded(next(iter(self.pipeline.metrics.values())))

    @property
    def p95(self) -> float:
        return self.pipeline.latency_ms.get("p95", math.inf)

    @property
    def cost(self) -> float:
        return rounded(self.pipeline.cost_per_1000 or 0.0)

    def minus(self, other: Measured) -> list[float]:
        """Over the queries that both have."""
        return [rounded(score - other.scores[id]) for id, score in self.scores.items() if id in other.scores]


def rounded(value: float) -> float:
    """So that figures which differ only by the error of their arithmetic are tied."""
    return round(value, 12)


def best_first(each: Measured) -> tuple[float, float, float]:
    return -each.quality, each.p95, each.cost


def measure(store: Store, run: SweepRun, metrics: Sequence[Metric]) -> Measured:
    """The first metric decides."""
    scores: dict[str, list[float]] = {}
    times: list[float] = []
    costs: list[float] = []
    for query in judged_queries(store, store.run_queries(run.run)):
        scores[query.id] = score_all(metrics, query.ids, query.judgments)
        if query.milliseconds is not None:
            times.append(query.milliseconds)
        if query.trace and query.error is None:
            costs.append(search_cost(query.trace) or 0.0)
    columns = list(zip(*scores.values(), strict=True))
    pipeline = SweptPipeline(
        run=run.run,
        label=run.label,
        stages=tuple(step.name for step in run.steps),
        n=len(scores),
        failed=len(scores) - len(costs),
        metrics={str(metric): math.fsum(values) / len(values) for metric, values in zip(metrics, columns, strict=True)},
        interval=interval(columns[0], low=0.0, high=1.0),
        latency_ms={f"p{at}": float(np.percentile(times, at)) for at in (50, 95) if times},
        latency=run.latency if times else "unmeasured",
        cost_per_1000=1000 * math.fsum(costs) / len(costs) if any(costs) else None,
    )
    return Measured(pipeline, dict(zip(scores, columns[0], strict=True)))
