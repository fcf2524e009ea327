"""From a stored sweep to its trade-offs. Reading and testing are slow and done once; deciding is quick."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace

from ranktrace._errors import InputError
from ranktrace_collector import open_store
from ranktrace_collector.store import Store
from ranktrace_evaluation.manifest import ModelLabels, read_manifest
from ranktrace_evaluation.sentences import counted
from ranktrace_evaluation.summary import parse_metrics
from ranktrace_experiments.sweeping.record import Sweep, find_sweep, manifests, unlabelled
from ranktrace_experiments.tradeoffs.evidence import Evidence, evidence
from ranktrace_experiments.tradeoffs.measuring import measure
from ranktrace_experiments.tradeoffs.pairs import pairs
from ranktrace_experiments.tradeoffs.results import Tradeoffs
from ranktrace_experiments.tradeoffs.verdicts import decide, overall


@dataclass(frozen=True)
class Analysis:
    sweep: Sweep
    metric: str
    datasets: tuple[Evidence, ...]
    labels: ModelLabels | None = None

    def tradeoffs(self, latency_budget_ms: float | None = None, min_gain: float = 0.0) -> Tradeoffs:
        check_limits(latency_budget_ms, min_gain)
        parts = tuple(decide(each, self.metric, latency_budget_ms, min_gain) for each in self.datasets)
        model = None
        if self.labels:
            model, caution = self.labels.model, self.labels.caution
            parts = tuple(
                replace(part, verdict=f"Model-labelled: {part.verdict}", warnings=(caution, *part.warnings))
                for part in parts
            )
        asked = self.sweep.id, self.sweep.name, self.metric, latency_budget_ms, min_gain
        return Tradeoffs(*asked, overall(parts, latency_budget_ms), parts, model)


def analyse(store: Store, sweep: Sweep, metric: str | None = None) -> Analysis:
    if waiting := unlabelled(store, sweep):
        raise InputError(
            f"sweep {sweep.name} has {counted(waiting, 'query', 'queries')} with no judgments, so quality cannot be "
            f"weighed. Have a model label them: ranktrace judge {sweep.id} --dataset DIR --model PROVIDER:NAME"
        )
    metrics = parse_metrics([metric, *sweep.metrics] if metric else sweep.metrics)
    found = []
    for dataset in dict.fromkeys(run.dataset for run in sweep.runs):
        runs = [run for run in sweep.runs if run.dataset == dataset]
        found.append(evidence(dataset, [measure(store, run, metrics) for run in runs], pairs(runs)))
    # One `judge` labels all of a sweep's runs, or none.
    labels = next((read_manifest(manifest).model_labels for manifest in manifests(store, sweep)), None)
    return Analysis(sweep, str(metrics[0]), tuple(found), labels)


def weigh(
    sweep: str,
    *,
    metric: str | None = None,
    latency_budget_ms: float | None = None,
    min_gain: float = 0.0,
    db: str | os.PathLike[str] | None = None,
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
