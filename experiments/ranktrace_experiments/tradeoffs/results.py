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
    stages: tuple[str, ...]
    n: int
    failed: int
    metrics: Mapping[str, float]
    interval: tuple[float, float]
    """Of the deciding metric, at 95%."""
    latency_ms: Mapping[str, float]
    """`p50` and `p95`. Empty if no query was timed."""
    latency: Literal["measured", "carried", "unmeasured"]
    cost_per_1000: float | None
    standing: Standing = "unplaced"
    behind: str | None = None
    """The label of the best pipeline that is no worse in quality, latency and cost."""
    within_budget: bool | None = None
    """None without a budget, or without a latency."""


@dataclass(frozen=True)
class StageEffect:
    """Two pipelines that differ by one stage, paired over queries. Differences are after minus before."""

    stage: str
    change: str
    """In words, such as `add rerank` or `replace bm25 with dense`."""
    added: bool
    """False if the stage took the place of another, or of itself with other parameters."""
    before: str
    after: str
    n: int
    wins: int
    losses: int
    ties: int
    delta: float
    interval: tuple[float, float]
    p: float
    p_adjusted: float
    """`p`, corrected by Benjamini and Hochberg's method over the dataset's effects."""
    p95_delta_ms: float | None
    cost_delta_per_1000: float | None
    finding: Finding = "not shown"


@dataclass(frozen=True)
class DatasetTradeoffs:
    dataset: str
    verdict: str
    choice: str | None
    """A pipeline's label. None if none will do."""
    rival: str | None
    """A faster or cheaper pipeline that the choice is not shown to beat."""
    pipelines: tuple[SweptPipeline, ...]
    effects: tuple[StageEffect, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Tradeoffs(Displayable):
    sweep: str
    name: str
    metric: str
    latency_budget_ms: float | None
    min_gain: float
    verdict: str
    datasets: tuple[DatasetTradeoffs, ...]
    model_labelled_by: str | None = None
    """The language model whose labels the scores rest on, if they do."""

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
