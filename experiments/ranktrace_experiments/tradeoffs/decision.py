"""Choosing a pipeline for a latency budget and a minimum gain, and saying so in one sentence."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ranktrace.internal import InputError
from ranktrace_collector import Location, Store, open_store
from ranktrace_evaluation import formats
from ranktrace_evaluation.formats import amount, counted, duration, listing
from ranktrace_evaluation.metrics import parse_metrics
from ranktrace_evaluation.runs import ModelLabels, read_manifest
from ranktrace_evaluation.statistics import rounded
from ranktrace_experiments.sweeps.record import Sweep, find_sweep, manifests, unlabelled
from ranktrace_experiments.tradeoffs.effects import (
    LEVEL,
    NOISE,
    DatasetEffects,
    RunFigures,
    best_first,
    dataset_effects,
    measure,
    pairs,
)
from ranktrace_experiments.tradeoffs.results import DatasetTradeoffs, Finding, StageEffect, Tradeoffs

_FEW = 20
"""Below this many times, the 95th percentile is little more than the slowest."""


@dataclass(frozen=True)
class Analysis:
    sweep: Sweep
    metric: str
    datasets: tuple[DatasetEffects, ...]
    labels: ModelLabels | None = None

    def tradeoffs(self, latency_budget_ms: float | None = None, min_gain: float = 0.0) -> Tradeoffs:
        check_limits(latency_budget_ms, min_gain)
        parts = tuple(_decide(each, self.metric, latency_budget_ms, min_gain) for each in self.datasets)
        model = None
        if self.labels:
            model, warning = self.labels.model, self.labels.caution
            parts = tuple(
                replace(part, verdict=f"Model-labelled: {part.verdict}", warnings=(warning, *part.warnings))
                for part in parts
            )
        asked = self.sweep.id, self.sweep.name, self.metric, latency_budget_ms, min_gain
        return Tradeoffs(*asked, _overall(parts, latency_budget_ms), parts, model)


def analyse(store: Store, sweep: Sweep, metric: str | None = None) -> Analysis:
    if waiting := unlabelled(store, sweep):
        raise InputError(
            f"sweep {sweep.name} has {formats.queries(waiting)} with no judgments, so quality cannot be "
            f"weighed. To have a model label them, give `ranktrace judge` the sweep {sweep.id}, its --dataset "
            "and a --model."
        )
    metrics = parse_metrics([metric, *sweep.metrics] if metric else sweep.metrics)
    found = []
    for dataset in dict.fromkeys(run.dataset for run in sweep.runs):
        runs = [run for run in sweep.runs if run.dataset == dataset]
        found.append(dataset_effects(dataset, [measure(store, run, metrics) for run in runs], pairs(runs)))
    # One `judge` labels all of a sweep's runs, or none.
    labels = next((read_manifest(manifest).model_labels for manifest in manifests(store, sweep)), None)
    return Analysis(sweep, str(metrics[0]), tuple(found), labels)


def weigh(
    sweep: str,
    *,
    metric: str | None = None,
    latency_budget_ms: float | None = None,
    min_gain: float = 0.0,
    db: Location = None,
) -> Tradeoffs:
    """The trade-offs of a stored sweep, by name or id. No code is run. By default its first metric decides."""
    check_limits(latency_budget_ms, min_gain)
    with open_store(db) as store:
        return analyse(store, find_sweep(store, sweep), metric).tradeoffs(latency_budget_ms, min_gain)


def check_limits(latency_budget_ms: float | None, min_gain: float = 0.0) -> None:
    if latency_budget_ms is not None and not 0 < latency_budget_ms < math.inf:
        raise InputError(f"a latency budget of {latency_budget_ms:g} cannot be met. Give milliseconds, above zero.")
    if not 0 <= min_gain <= 1:
        raise InputError(f"a minimum gain of {min_gain:g} is out of range. Give one from 0 to 1, such as 0.01.")


def _decide(found: DatasetEffects, metric: str, budget: float | None, min_gain: float) -> DatasetTradeoffs:
    """The fastest pipeline within the budget that gives up less than `min_gain` to the best one there."""
    working = [each for each in found.measured if each.pipeline.failed < each.pipeline.n]
    fitting = [each for each in working if budget is None or each.p95 <= budget]
    choice = rival = None
    if working and not any(each.quality for each in working):
        verdict = f"Every pipeline scores zero on {metric}, so none is chosen; check that the ids match the judgments'."
    elif fitting:
        best = min(fitting, key=best_first)
        near = [each for each in fitting if each is best or rounded(best.quality - each.quality) < min_gain]
        choice = min(near, key=lambda each: (each.p95, each.cost, -each.quality))
        rival = _rival(found, choice, fitting)
        verdict = _chosen(found, choice, rival, fitting, metric, budget, min_gain)
    else:
        verdict = _none(working, budget)
    return DatasetTradeoffs(
        dataset=found.dataset,
        verdict=verdict,
        choice=choice.label if choice else None,
        rival=rival.label if rival else None,
        pipelines=tuple(
            replace(each.pipeline, within_budget=None if budget is None or math.isinf(each.p95) else each.p95 <= budget)
            for each in found.measured
        ),
        effects=tuple(replace(effect, finding=_finding(effect, min_gain)) for effect in found.effects),
        warnings=tuple(_warnings(found.measured, choice, budget)),
    )


def _overall(parts: Sequence[DatasetTradeoffs], budget: float | None) -> str:
    if len(parts) == 1:
        return parts[0].verdict
    choices: dict[str | None, list[str]] = {}
    for part in parts:
        choices.setdefault(part.choice, []).append(part.dataset)
    if list(choices) == [None]:
        said = f"there is no choice on any of the {len(parts)} datasets"
    elif len(choices) == 1:
        said = f"{parts[0].choice} is the choice on each of the {len(parts)} datasets"
    else:
        each = (f"{label or 'none'} on {listing(names, 3)}" for label, names in choices.items())
        said = f"the choice depends on the dataset: {', and '.join(each)}"
    if doubted := [part.dataset for part in parts if part.rival]:
        said += f"; on {listing(doubted, 3)} it is not shown to beat a faster or cheaper pipeline"
    return f"{_opening(budget)}, {said}."


def _rival(found: DatasetEffects, choice: RunFigures, fitting: Sequence[RunFigures]) -> RunFigures | None:
    leaner = [
        each
        for each in fitting
        if each.pipeline.standing == "frontier" and (each.p95 < choice.p95 or each.cost < choice.cost)
    ]
    return min((each for each in leaner if not found.beats(choice, each)), key=best_first, default=None)


def _chosen(
    found: DatasetEffects,
    choice: RunFigures,
    rival: RunFigures | None,
    fitting: Sequence[RunFigures],
    metric: str,
    budget: float | None,
    min_gain: float,
) -> str:
    opening, figures = _opening(budget), f"{metric} {_figures(choice)}"
    if len(fitting) == 1:
        return f"{opening}, {choice.label} is the only choice ({figures})."
    best, second = sorted(fitting, key=best_first)[:2]
    tied = best.quality == second.quality
    if choice is best:
        said = f"{opening}, {choice.label} {'ties for the best score' if tied else 'scores best'} ({figures})"
    else:
        lead = formats.metric(best.quality - choice.quality)
        gain = f"{best.label} gains only {lead}, under the minimum of {min_gain:g}"
        said = f"{opening}, choose {choice.label} ({figures}), as {gain}"
    if rival:
        leaner = "faster" if rival.p95 < choice.p95 else "cheaper"
        subject = "it" if choice is best else choice.label
        said += f", but {subject} is not shown to beat the {leaner} {rival.label} ({_figures(rival)})"
    elif choice is best and not tied and not found.beats(best, second):
        said += f", but it is not shown to beat the next best, {second.label} ({_figures(second)})"
    return f"{said}."


def _none(working: Sequence[RunFigures], budget: float | None) -> str:
    fastest = min(working, key=lambda each: each.p95, default=None)
    if fastest is None:
        return "Every query failed, so there is nothing to choose between."
    if math.isinf(fastest.p95):
        return f"No pipeline was timed, so none is known to answer within {budget:,.10g} ms."
    time = duration(fastest.p95)
    return f"No pipeline answers within {budget:,.10g} ms at p95; the fastest, {fastest.label}, takes {time}."


def _opening(budget: float | None) -> str:
    return "With no latency budget" if budget is None else f"Within {budget:,.10g} ms at p95"


def _figures(each: RunFigures) -> str:
    time = ", latency not measured" if math.isinf(each.p95) else f" in {duration(each.p95)}"
    cost = f", costing {amount(each.cost)} per 1,000 queries" if each.cost else ""
    return f"{formats.metric(each.quality)}{time}{cost}"


def _finding(effect: StageEffect, min_gain: float) -> Finding:
    if effect.ties == effect.n:
        return "no change"
    if effect.p_adjusted > LEVEL:
        return "not shown"
    return "loss" if effect.delta < 0 else "small gain" if rounded(effect.delta) < min_gain else "gain"


def _warnings(measured: Sequence[RunFigures], choice: RunFigures | None, budget: float | None) -> Iterator[str]:
    pipelines = [each.pipeline for each in measured]
    for each in pipelines:
        if each.failed:
            failures = f"{each.failed:,} of {formats.queries(each.n)}"
            yield f"{failures} failed in {each.label}. They score zero, and are in no time or cost."
    if untimed := [each.label for each in pipelines if each.latency == "unmeasured"]:
        yield f"Latency was not measured for {listing(untimed, 3)}, so it cannot be compared or held to a budget."
    if carried := sum(each.latency == "carried" for each in pipelines):
        yield (
            f"The latency of {counted(carried, 'pipeline')} includes cached stages, at the times that they took when "
            "they ran. Sweep with `--no-cache` to time each pipeline whole."
        )
    if budget is not None and choice:
        able = (each for each in measured if each.quality >= choice.quality)
        if close := [each.label for each in able if abs(each.p95 - budget) <= NOISE * budget]:
            yield f"Within {NOISE:.0%} of the budget, and may cross it in another run: {listing(close, 3)}."
        if (timed := choice.pipeline.n - choice.pipeline.failed) < _FEW:
            yield f"A 95th percentile of {formats.queries(timed)} is rough. Time {_FEW} or more."
