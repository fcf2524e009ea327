"""All that one dataset's runs show, whatever the budget: the effect of each stage, and the frontier."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from ranktrace_collector import Store
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.reports.rows import ScoredQuery
from ranktrace_evaluation.reports.summary import RunTotals
from ranktrace_evaluation.runs import judged_queries
from ranktrace_evaluation.statistics import PairedEffect, benjamini_hochberg, interval, paired_effect, rounded
from ranktrace_experiments.sweeps.record import SweepRun
from ranktrace_experiments.tradeoffs.pairs import PipelinePair
from ranktrace_experiments.tradeoffs.results import StageEffect, Standing, SweptPipeline

LEVEL = 0.05
NOISE = 0.1
"""Times within this share of each other may change places in the next run."""

_Two = frozenset[str]


@dataclass(frozen=True)
class RunFigures:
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

    def minus(self, other: RunFigures) -> PairedEffect:
        """Over the queries that both have."""
        return paired_effect([score - other.scores[id] for id, score in self.scores.items() if id in other.scores])


def best_first(each: RunFigures) -> tuple[float, float, float]:
    return -each.quality, each.p95, each.cost


def measure(store: Store, run: SweepRun, metrics: Sequence[Metric]) -> RunFigures:
    """The first metric decides."""
    totals, rows = RunTotals(metrics), store.run_queries(run.run)
    for query in judged_queries(store, rows):
        totals.add_result(ScoredQuery(query, metrics))
    scores, latency = totals.scores[str(metrics[0])], totals.latency_ms
    pipeline = SweptPipeline(
        run=run.run,
        label=run.label,
        stages=tuple(step.name for step in run.steps),
        n=totals.n,
        failed=len(totals.failures),
        metrics=totals.means,
        interval=interval(scores, low=0.0, high=1.0),
        latency_ms={at: latency[at] for at in ("p50", "p95") if latency},
        latency=run.latency if latency else "unmeasured",
        cost_per_1000=totals.cost_per_1000,
    )
    return RunFigures(pipeline, {row.query_id: score for row, score in zip(rows, scores, strict=True)})


@dataclass(frozen=True)
class DatasetEffects:
    dataset: str
    measured: tuple[RunFigures, ...]
    effects: tuple[StageEffect, ...]
    different: frozenset[_Two]
    """The pairs of labels whose quality is shown to differ."""

    def beats(self, better: RunFigures, worse: RunFigures) -> bool:
        return better.quality > worse.quality and _two(better, worse) in self.different


def dataset_effects(dataset: str, measured: Sequence[RunFigures], pairs: Sequence[PipelinePair]) -> DatasetEffects:
    by_label = {each.label: each for each in measured}
    effects = [*_effects(pairs, by_label)]
    leaders = {each.label: _leader(each, measured) for each in measured}
    unbeaten = [each for each in measured if not leaders[each.label]]
    asked = [*combinations(unbeaten, 2), *((by_label[label], leader) for label, leader in leaders.items() if leader)]
    # A pair that is among the effects keeps the answer it has there, so that no two tables disagree.
    known = {frozenset((effect.before, effect.after)): effect.p_adjusted for effect in effects}
    others = {_two(a, b): a.minus(b).p_sign_flip for a, b in asked if _two(a, b) not in known}
    # These pairs were picked for their means, so each pair that was not tested counts too, as if its p were 1.
    picked_from = math.comb(len(measured), 2) - len(known)
    adjusted = benjamini_hochberg(list(others.values()))
    known |= {two: q * picked_from / len(others) for two, q in zip(others, adjusted, strict=True)}
    different = frozenset(two for two, q in known.items() if q <= LEVEL)

    def placed(each: RunFigures) -> RunFigures:
        leader = leaders[each.label]
        standing = _standing(each, leader, different)
        return replace(
            each, pipeline=replace(each.pipeline, standing=standing, behind=leader.label if leader else None)
        )

    return DatasetEffects(dataset, tuple(map(placed, measured)), tuple(effects), different)


def _two(a: RunFigures, b: RunFigures) -> _Two:
    return frozenset((a.label, b.label))


def _effects(pairs: Sequence[PipelinePair], by_label: Mapping[str, RunFigures]) -> Iterator[StageEffect]:
    paired = {pair: effect for pair in pairs if (effect := by_label[pair.after].minus(by_label[pair.before])).n}
    ps = [effect.p_sign_flip for effect in paired.values()]
    for (pair, effect), p, q in zip(paired.items(), ps, benjamini_hochberg(ps), strict=True):
        before, after = by_label[pair.before], by_label[pair.after]
        yield StageEffect(
            stage=pair.stage,
            change=pair.change,
            added=pair.added,
            before=pair.before,
            after=pair.after,
            n=effect.n,
            wins=effect.wins,
            losses=effect.losses,
            ties=effect.ties,
            delta=effect.delta_low,
            interval=effect.interval,
            p=p,
            p_adjusted=q,
            p95_delta_ms=after.p95 - before.p95 if math.isfinite(after.p95 + before.p95) else None,
            cost_delta_per_1000=after.cost - before.cost if after.cost or before.cost else None,
        )


def _leader(each: RunFigures, measured: Iterable[RunFigures]) -> RunFigures | None:
    """The best of those that are no worse in any way, and better in one. Nothing is said of an unknown latency."""
    own = best_first(each)
    ahead = [
        other
        for other in measured
        if best_first(other) != own and all(a <= b for a, b in zip(best_first(other), own, strict=True))
    ]
    return min(ahead, key=best_first, default=None) if math.isfinite(each.p95) else None


def _standing(each: RunFigures, leader: RunFigures | None, different: frozenset[_Two]) -> Standing:
    if not math.isfinite(each.p95):
        return "unplaced"
    if leader is None:
        return "frontier"
    if _two(each, leader) in different:
        return "dominated"
    wasteful = each.cost > leader.cost or each.p95 > leader.p95 * (1 + NOISE)
    return "dominated" if wasteful and not each.minus(leader).lows.any() else "undecided"
