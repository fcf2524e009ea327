"""Finding a sweep in any store, and what its page shows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from ranktrace_dashboard.charts import frontier
from ranktrace_dashboard.forms import field
from ranktrace_dashboard.stores import NamedStore, NotFound, RequestStores
from ranktrace_evaluation.formats import listing
from ranktrace_evaluation.metrics import parse_metrics
from ranktrace_experiments.sweeps.record import Sweep, sweeps
from ranktrace_experiments.tradeoffs.decision import analyse, check_limits
from ranktrace_experiments.tradeoffs.results import DatasetTradeoffs, Tradeoffs

_ROUND = (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
_GAINS = (0, 0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5)


class Limits(BaseModel):
    latency_budget_ms: Annotated[float | None, BeforeValidator(lambda given: None if given == "" else given)] = Field(
        None, description="On p95 latency."
    )
    min_gain: Annotated[float, BeforeValidator(lambda given: given or 0)] = Field(
        0.0, description="The least gain that is worth any more time."
    )
    metric: str | None = Field(None, description="The one that decides. By default the sweep's first.")


@dataclass(frozen=True)
class ListedSweep:
    sweep: str
    name: str
    db: str
    created_ns: int
    datasets: tuple[str, ...]
    pipelines: int


def listed_sweeps(stores: RequestStores) -> list[ListedSweep]:
    listed = [
        ListedSweep(
            sweep.id,
            sweep.name,
            source.name,
            sweep.created_ns,
            tuple(dict.fromkeys(run.dataset for run in sweep.runs)),
            len({run.label for run in sweep.runs}),
        )
        for source, sweep in _sweeps(stores)
    ]
    return sorted(listed, key=lambda sweep: -sweep.created_ns)


def _sweeps(stores: RequestStores) -> Iterator[tuple[NamedStore, Sweep]]:
    """One that a backup copied comes once, from the first store that has it."""
    seen: set[str] = set()
    for source, store in stores.reachable():
        found = [sweep for sweep in sweeps(store) if sweep.id not in seen]
        seen.update(sweep.id for sweep in found)
        yield from ((source, sweep) for sweep in found)


def find_tradeoffs(stores: RequestStores, name_or_id: str, limits: Limits) -> tuple[Sweep, Tradeoffs]:
    with field("latency_budget_ms"):
        check_limits(limits.latency_budget_ms)
    with field("min_gain"):
        check_limits(None, limits.min_gain)
    with field("metric"):
        parse_metrics([limits.metric] if limits.metric else ())
    names = []
    for source, sweep in _sweeps(stores):
        if name_or_id in (sweep.id, sweep.name):
            key = sweep.id, tuple(run.run for run in sweep.runs), limits.metric or sweep.metrics[0]
            analysis = stores.shared.analyses.get(key, partial(analyse, stores.store(source), sweep, limits.metric))
            return sweep, analysis.tradeoffs(limits.latency_budget_ms, limits.min_gain)
        names.append(sweep.name)
    known = f"The sweeps, newest first: {listing(names)}." if names else "Make one with `ranktrace sweep`."
    raise stores.missing(f"sweep {name_or_id!r}", known)


def tradeoff_view(sweep: Sweep, result: Tradeoffs, dataset: str | None) -> dict[str, Any]:
    part = next((each for each in result.datasets if dataset in (None, each.dataset)), None)
    if part is None:
        known = listing([each.dataset for each in result.datasets])
        raise NotFound(f"The sweep {sweep.name} has no dataset {dataset!r}. Its datasets: {known}.")
    return {
        "sweep": sweep,
        "result": result,
        **effects_view(part),
        "stages": _stages(sweep, part),
        "frontiers": [("wide", frontier(result, part, 908, 350)), ("narrow", frontier(result, part, 350, 316))],
        "budgets": _budgets(part, result.latency_budget_ms),
        "gains": sorted({*_GAINS, result.min_gain}),
    }


def effects_view(part: DatasetTradeoffs) -> dict[str, Any]:
    return {
        "part": part,
        "runs": {each.label: each.run for each in part.pipelines},
        "additions": {(each.after, each.stage): each for each in part.effects if each.added},
        "reach": max((abs(limit) for each in part.effects for limit in each.interval), default=1),
    }


def _stages(sweep: Sweep, part: DatasetTradeoffs) -> list[str]:
    """By kind, in the order that kinds run in."""
    kinds = ("chunk", "rewrite", "retrieve", "fuse", "rerank", "select", "generate")
    order = {kind: at for at, kind in enumerate(kinds)}
    steps = {step.name: step.kind for run in sweep.runs if run.dataset == part.dataset for step in run.steps}
    return sorted(steps, key=lambda name: order.get(steps[name], len(kinds)))


def _budgets(part: DatasetTradeoffs, budget: float | None) -> list[float | None]:
    """The slider's stops: round numbers from just under the fastest pipeline to just over the slowest, then none."""
    stops = {budget} if budget else set()
    if times := [each.latency_ms["p95"] for each in part.pipelines if each.latency_ms]:
        low, high = min(times) / 1.4, max(times) * 1.4
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        rounded = (float(f"{multiple}e{power}") for power in powers for multiple in _ROUND)
        stops |= {stop for stop in rounded if low <= stop <= high}
    return [*sorted(stops), None]
