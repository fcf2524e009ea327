"""All that one dataset's runs show, whatever the budget: the effect of each stage, and the frontier."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from ranktrace_evaluation.statistics import benjamini_hochberg, interval, paired_p
from ranktrace_experiments.tradeoffs.measuring import Measured, best_first
from ranktrace_experiments.tradeoffs.pairs import Pair
from ranktrace_experiments.tradeoffs.results import StageEffect, Standing

LEVEL = 0.05
NOISE = 0.1
"""Times within this share of each other may change places in the next run."""

_Two = frozenset[str]


@dataclass(frozen=True)
class Evidence:
    dataset: str
    measured: tuple[Measured, ...]
    effects: tuple[StageEffect, ...]
    different: frozenset[_Two]
    """The pairs of labels whose quality is shown to differ."""

    def beats(self, better: Measured, worse: Measured) -> bool:
        return better.quality > worse.quality and _two(better, worse) in self.different


def evidence(dataset: str, measured: Sequence[Measured], pairs: Sequence[Pair]) -> Evidence:
    by_label = {each.label: each for each in measured}
    effects = [*_effects(pairs, by_label)]
    leaders = {each.label: _leader(each, measured) for each in measured}
    unbeaten = [each for each in measured if not leaders[each.label]]
    asked = [*combinations(unbeaten, 2), *((by_label[label], leader) for label, leader in leaders.items() if leader)]
    # A pair that is among the effects keeps the answer it has there, so that no two tables disagree.
    known = {frozenset((effect.before, effect.after)): effect.p_adjusted for effect in effects}
    others = {_two(a, b): paired_p(a.minus(b)) for a, b in asked if _two(a, b) not in known}
    # These pairs were picked for their means, so each pair that was not tested counts too, as if its p were 1.
    picked_from = math.comb(len(measured), 2) - len(known)
    adjusted = benjamini_hochberg(list(others.values()))
    known |= {two: q * picked_from / len(others) for two, q in zip(others, adjusted, strict=True)}
    different = frozenset(two for two, q in known.items() if q <= LEVEL)

    def placed(each: Measured) -> Measured:
        leader = leaders[each.label]
        standing = _standing(each, leader, different)
        return replace(
            each, pipeline=replace(each.pipeline, standing=standing, behind=leader.label if leader else None)
        )

    return Evidence(dataset, tuple(map(placed, measured)), tuple(effects), different)


def _two(a: Measured, b: Measured) -> _Two:
    return frozenset((a.label, b.label))


def _effects(pairs: Sequence[Pair], by_label: Mapping[str, Measured]) -> Iterator[StageEffect]:
    paired = {pair: deltas for pair in pairs if (deltas := by_label[pair.after].minus(by_label[pair.before]))}
    ps = [paired_p(deltas) for deltas in paired.values()]
    for (pair, deltas), p, q in zip(paired.items(), ps, benjamini_hochberg(ps), strict=True):
        before, after = by_label[pair.before], by_label[pair.after]
        yield StageEffect(
            stage=pair.stage,
            change=pair.change,
            added=pair.added,
            before=pair.before,
            after=pair.after,
            n=len(deltas),
            wins=sum(delta > 0 for delta in deltas),
            losses=sum(delta < 0 for delta in deltas),
            ties=deltas.count(0),
            delta=math.fsum(deltas) / len(deltas),
            interval=interval(deltas, low=-1.0, high=1.0),
            p=p,
            p_adjusted=q,
            p95_delta_ms=after.p95 - before.p95 if math.isfinite(after.p95 + before.p95) else None,
            cost_delta_per_1000=after.cost - before.cost if after.cost or before.cost else None,
        )


def _leader(each: Measured, measured: Iterable[Measured]) -> Measured | None:
    """The best of those that are no worse in any way, and better in one. Nothing is said of an unknown latency."""
    own = best_first(each)
    ahead = [
        other
        for other in measured
        if best_first(other) != own and all(a <= b for a, b in zip(best_first(other), own, strict=True))
    ]
    return min(ahead, key=best_first, default=None) if math.isfinite(each.p95) else None


def _standing(each: Measured, leader: Measured | None, different: frozenset[_Two]) -> Standing:
    if not math.isfinite(each.p95):
        return "unplaced"
    if leader is None:
        return "frontier"
    if _two(each, leader) in different:
        return "dominated"
    wasteful = each.cost > leader.cost or each.p95 > leader.p95 * (1 + NOISE)
    return "dominated" if wasteful and not any(each.minus(leader)) else "undecided"
