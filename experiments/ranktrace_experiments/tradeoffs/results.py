"""The trade-offs of one sweep, as `--json` prints them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ranktrace.internal import Displayable
from ranktrace_evaluation.reports.tables import csv_text

Standing = Literal["frontier", "undecided", "dominated", "unplaced"]
Finding = Literal["gain", "small gain", "loss", "not shown", "no change"]


@dataclass(frozen=True)
class SweptPipeline:
    run: str
    label: str
    """The pipeline's name in the sweep, such as `bm25 + dense > rrf`."""
    stages: tuple[str, ...]
    """The names of its stages."""
    n: int
    failed: int
    metrics: Mapping[str, float]
    interval: tuple[float, float]
    """The 95% confidence interval of the metric that decides."""
    latency_ms: Mapping[str, float]
    """`p50` and `p95` of a search's time. Empty if no query was timed."""
    latency: Literal["measured", "carried", "unmeasured"]
    """`carried` if some calls came from the cache, with the times that they first took. `unmeasured` if no query was
    timed."""
    cost_per_1000: float | None
    standing: Standing = "unplaced"
    """Its place on the Pareto frontier. docs/sweep.md#choose-a-pipeline describes each value."""
    behind: str | None = None
    """The `label` of the best pipeline that is no worse in quality, latency and cost. None if there is none."""
    within_budget: bool | None = None
    """Whether its p95 latency fits the budget. None without a budget, or without a latency."""


@dataclass(frozen=True)
class StageEffect:
    """Two pipelines that differ by one stage, paired over queries. Differences are after minus before."""

    stage: str
    """The name of the stage."""
    change: str
    """The difference in words, such as `add rerank` or `replace bm25 with dense`."""
    added: bool
    """True if the stage was added. False if it took the place of another, or of itself with other settings."""
    before: str
    """The `label` of the pipeline without the change."""
    after: str
    """The `label` of the pipeline with it."""
    n: int
    wins: int
    """How many queries score higher after the change."""
    losses: int
    """How many queries score lower."""
    ties: int
    """How many queries score the same."""
    delta: float
    """The mean difference in the metric that decides."""
    interval: tuple[float, float]
    """The 95% confidence interval of `delta`, with no correction for the number of effects."""
    p: float
    """The two-sided p-value of a paired sign-flip test."""
    p_adjusted: float
    """`p`, after the Benjamini-Hochberg correction over the dataset's effects."""
    p95_delta_ms: float | None
    """The difference in p95 latency. None if either pipeline was not timed."""
    cost_delta_per_1000: float | None
    """The difference in the cost of 1,000 searches. None if neither pipeline declares a price."""
    finding: Finding = "not shown"
    """What the test shows. docs/sweep.md#choose-a-pipeline describes each value."""


@dataclass(frozen=True)
class DatasetTradeoffs:
    dataset: str
    """The dataset's name."""
    verdict: str
    """The choice on this dataset, in a sentence."""
    choice: str | None
    """The `label` of the pipeline to choose. None if none will do."""
    rival: str | None
    """The `label` of a faster or cheaper pipeline that the choice is not shown to beat. None if there is none."""
    pipelines: tuple[SweptPipeline, ...]
    """Each pipeline's quality, latency and cost."""
    effects: tuple[StageEffect, ...]
    """What each stage adds."""
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Tradeoffs(Displayable):
    sweep: str
    """The sweep's id."""
    name: str
    metric: str
    """The metric that decides."""
    latency_budget_ms: float | None
    """The limit on p95 latency. None if there is none."""
    min_gain: float
    """How much a slower pipeline must gain in `metric` to be chosen."""
    verdict: str
    """The choice, in one sentence over all datasets."""
    datasets: tuple[DatasetTradeoffs, ...]
    """The trade-offs on each dataset."""
    model_labelled_by: str | None = None
    """The language model whose labels the scores rest on. None if people made them all."""

    @property
    def _mark(self) -> dict[str, str]:
        return {"model_labelled_by": self.model_labelled_by} if self.model_labelled_by else {}

    def to_csv(self) -> str:
        """One row for each pipeline on each dataset."""
        rows = [
            {"dataset": part.dataset, "pipeline": each.label, "run": each.run, "n": each.n, "failed": each.failed}
            | dict(each.metrics)
            | {"low": each.interval[0], "high": each.interval[1]}
            | {"p50_ms": each.latency_ms.get("p50"), "p95_ms": each.latency_ms.get("p95")}
            | _fields(each, "latency cost_per_1000 standing behind within_budget")
            | {"chosen": each.label == part.choice}
            | self._mark
            for part in self.datasets
            for each in part.pipelines
        ]
        return csv_text(list(rows[0]), rows)

    def effects_to_csv(self) -> str:
        """One row for each pair of pipelines that differ by one stage."""
        first = "stage change before after n wins losses ties delta"
        last = "p p_adjusted p95_delta_ms cost_delta_per_1000 finding"
        rows = [
            {"dataset": part.dataset, "metric": self.metric}
            | _fields(each, first)
            | {"low": each.interval[0], "high": each.interval[1]}
            | _fields(each, last)
            | self._mark
            for part in self.datasets
            for each in part.effects
        ]
        return csv_text([*f"dataset metric {first} low high {last}".split(), *self._mark], rows)


def _fields(item: object, names: str) -> dict[str, object]:
    return {name: getattr(item, name) for name in names.split()}
