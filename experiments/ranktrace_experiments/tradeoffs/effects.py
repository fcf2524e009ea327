"""All that one dataset's runs show, whatever the budget: the effect of each stage, and the frontier."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, groupby

from ranktrace_collector import Store
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.reports.rows import ScoredQuery
from ranktrace_evaluation.reports.summary import RunTotals
from ranktrace_evaluation.runs import judged_queries
from ranktrace_evaluation.statistics import PairedEffect, benjamini_hochberg, interval, paired_effect, rounded
from ranktrace_experiments.sweeps.record import SweepRun, SweptStage
from ranktrace_experiments.tradeoffs.results import StageEffect, Standing, SweptPipeline


@dataclass(frozen=True)
class PipelinePair:
    stage: str
    change: str
    added: bool
    before: str
    after: str
    """Labels."""


def pairs(runs: Sequence[SweepRun]) -> list[PipelinePair]:
    """Every addition; then each alternative for a stage against the first, so that a grid of n gives n - 1 pairs."""
    # Parameters are stored redacted and cut short, so two pipelines may look alike. Neither can be a baseline.
    alike = Counter(_shape(run.steps) for run in runs)
    distinct = [run for run in runs if alike[_shape(run.steps)] == 1]
    labels = {_shape(run.steps): run.label for run in distinct}
    found: dict[tuple[str, str], PipelinePair] = {}
    for run in runs:
        for step, change, rest in _reductions(run):
            if before := labels.get(_shape(rest)):
                found.setdefault((before, run.label), PipelinePair(step.name, change, True, before, run.label))
    firsts: dict[Hashable, tuple[str, SweptStage]] = {}
    for run in distinct:
        for at, step in enumerate(run.steps):
            blanked = (*run.steps[:at], SweptStage("", "", step.kind, lane=step.lane), *run.steps[at + 1 :])
            before, other = firsts.setdefault(_shape(blanked), (run.label, step))
            if _identity(other) != _identity(step):
                found.setdefault(
                    (before, run.label), PipelinePair(step.name, _swap(other, step, run), False, before, run.label)
                )
    return list(found.values())


def _reductions(run: SweepRun) -> Iterator[tuple[SweptStage, str, Sequence[SweptStage]]]:
    steps = run.steps
    for at, step in enumerate(steps):
        rest = [*steps[:at], *steps[at + 1 :]]
        yield step, f"add {_named(step, run)}", rest
        if step.lane is None:
            continue
        # A second lane cannot come without a fusion, so the two count as one addition.
        start = next((n + 1 for n in reversed(range(at)) if rest[n].lane is None), 0)
        end = next((n for n in range(at, len(rest)) if rest[n].lane is None), len(rest))
        lanes = {each.lane for each in rest[start:end]}
        if step.lane in lanes or end == len(rest) or rest[end].kind != "fuse":
            continue
        fusion = rest[end]
        if len(lanes) == 1:
            alone = [replace(each, lane=None) for each in rest[start:end]]
            change = f"add {_named(step, run)}, with {_named(fusion, run)}"
            yield step, change, [*rest[:start], *alone, *rest[end + 1 :]]
        elif weights := fusion.parameters.get("weights"):
            fewer = {**fusion.parameters, "weights": [*weights[: step.lane], *weights[step.lane + 1 :]]}
            yield step, f"add {_named(step, run)}", [*rest[:end], replace(fusion, parameters=fewer), *rest[end + 1 :]]


def _named(step: SweptStage, run: SweepRun) -> str:
    """With its values from the grid, which tell it from the same stage in another pipeline."""
    own = [
        f"{key.partition('.')[2]}={_text(value)}" for key, value in run.grid.items() if key.startswith(f"{step.name}.")
    ]
    return f"{step.name} ({', '.join(own)})" if own else step.name


def _shape(steps: Sequence[SweptStage]) -> Hashable:
    """Equal for pipelines that do the same, however their lanes are numbered."""
    return tuple((lane is None, tuple(map(_identity, run))) for lane, run in groupby(steps, lambda step: step.lane))


def _identity(step: SweptStage) -> tuple[str, str, str]:
    return step.name, step.kind, _text(dict(step.parameters))


def _swap(old: SweptStage, new: SweptStage, run: SweepRun) -> str:
    if old.name != new.name:
        return f"replace {old.name} with {_named(new, run)}"
    return ", ".join(_changes(new.name, old.parameters, new.parameters))


def _changes(path: str, old: object, new: object) -> Iterator[str]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            yield from _changes(f"{path}.{key}", old.get(key), new.get(key))
    elif old != new or _text(old) != _text(new):
        yield f"{path} from {_text(old)} to {_text(new)}"


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False, default=str)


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
            **vars(pair),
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
