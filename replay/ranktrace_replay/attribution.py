"""`attribute`: what each operator earns, alone and in company."""

from __future__ import annotations

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ranktrace.internal import InputError
from ranktrace_collector import Location
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.ray.cluster import RaySettings
from ranktrace_evaluation.runs import cost
from ranktrace_evaluation.slices import slice_values
from ranktrace_evaluation.statistics import TIE, benjamini_hochberg
from ranktrace_replay import assumptions, report, stored
from ranktrace_replay.cases import CaseAnswers
from ranktrace_replay.change import Change
from ranktrace_replay.effects import (
    ChangeTotals,
    EachChange,
    SearchEffect,
    effect_of,
    limits,
    search_effect,
)
from ranktrace_replay.facts import Assumption, Untested
from ranktrace_replay.hints import hints
from ranktrace_replay.live.engine import Code
from ranktrace_replay.results import Attribution, Contribution, Effect, Shapley, Slice
from ranktrace_replay.runner import Progress, ReplayOptions, ReplayRunner
from ranktrace_replay.source import TraceSource, Traffic
from ranktrace_replay.sums import Sums

ALPHA = 0.05
MAX_SLICES = 30
MOST_EXACT = 8
"""Up to so many operators, every set of them is removed."""
ORDERS = 32
"""Orders of removal that are sampled above that, each with its reverse."""
_Term = tuple[str, frozenset[str], float]
"""An operator, the others that are gone when it goes, and the weight of the difference that it then makes."""


class ShapleyDesign:
    """Which sets of operators to remove, and how to combine the results."""

    def __init__(self, operators: Sequence[str]) -> None:
        self.operators = operators
        self.sampled = len(operators) > MOST_EXACT
        draws = self._sampled() if self.sampled else [self._exact()]
        removals = {gone for draw in draws for operator, others, _ in draw for gone in (others, others | {operator})}
        self.removals = sorted(removals, key=lambda gone: (len(gone), sorted(gone)))
        column = {gone: place for place, gone in enumerate(self.removals)}
        self._weights = np.zeros((len(draws), len(operators), len(self.removals)))
        for weights, draw in zip(self._weights, draws, strict=True):
            for operator, others, weight in draw:
                weights[operators.index(operator), column[others]] += weight
                weights[operators.index(operator), column[others | {operator}]] -= weight

    def _exact(self) -> list[_Term]:
        count, terms = len(self.operators), []
        for operator in self.operators:
            for size in range(count):
                for others in combinations([other for other in self.operators if other != operator], size):
                    terms.append((operator, frozenset(others), 1 / (count * math.comb(count - 1, size))))
        return terms

    def _sampled(self) -> list[list[_Term]]:
        shuffler, draws = random.Random(0), []
        for _ in range(ORDERS):
            order, terms = shuffler.sample(self.operators, len(self.operators)), []
            for removing in (order, order[::-1]):
                terms += [(operator, frozenset(removing[:place]), 0.5) for place, operator in enumerate(removing)]
            draws.append(terms)
        return draws

    def values(self, lows: np.ndarray, highs: np.ndarray, *, inferred: bool = False) -> dict[str, Shapley]:
        """From the limits of the mean metric under each of `removals`."""
        weights = self._weights.mean(axis=0)
        plus, minus = np.maximum(weights, 0), np.minimum(weights, 0)
        least, most = plus @ lows + minus @ highs, plus @ highs + minus @ lows
        errors = np.zeros(len(self.operators))
        if self.sampled:
            errors = (self._weights @ ((lows + highs) / 2)).std(axis=0, ddof=1) / math.sqrt(ORDERS)
        return {
            operator: Shapley(float(low) if high - low < TIE else None, float(low), float(high), float(error), inferred)
            for operator, low, high, error in zip(self.operators, least, most, errors, strict=True)
        }


def attribute(
    source: str | Traffic,
    *,
    metric: str | None = None,
    by: Iterable[str] | str = (),
    live: bool = False,
    code: Code | None = None,
    ray: str | None = None,
    db: Location = None,
    progress: Progress | None = None,
) -> Attribution:
    """Attribute the metric to the operators: the effect of removing each alone, and Shapley values.

    Args:
        by: Keys of the queries' metadata to slice by.

    The rest is as for `replay`.
    """
    chosen = None if metric is None else Metric.parse(metric)
    keys = [by] if isinstance(by, str) else list(by)
    options = ReplayOptions(live, code, progress, None if ray is None else RaySettings.checked(ray))
    with options.reading(source, db) as traces:
        result = _attribute(traces, chosen or traces.metrics[0], keys, options)
        stored.keep(traces, result)
    return result


class _SearchValues(NamedTuple):
    """Of one labelled search."""

    scores: list[SearchEffect]
    """Without each operator alone."""
    limits: list[tuple[float, float]]
    """The metric's, under each change, and last with none."""
    assumes: set[Assumption]
    spent: list[tuple[str, float, float]]
    """Each call's operator, milliseconds, and cost for 1,000."""
    untested: set[Untested]


def _measure(singles: Sequence[Change], metric: Metric, row: CaseAnswers) -> _SearchValues:
    judgments, calls = row.case.judgments, row.case.trace.calls if row.case.trace else ()
    assert judgments is not None
    scores = [
        search_effect(row, answer, change, [metric]) for change, answer in zip(singles, row.answers, strict=False)
    ]
    ends = [score.values[0][1:] for score in scores]
    ends += [limits(answer, [metric], judgments)[0] for answer in row.answers[len(singles) :]]
    before = metric.score(row.before, judgments)
    assumes = set[Assumption]().union(*(answer.assumes for answer in row.answers))
    spent = [(call.operator, call.milliseconds, 1000 * cost(call)) for call in calls]
    untested = set[Untested]().union(*(answer.untested for answer in row.answers))
    return _SearchValues(scores, [*ends, (before, before)], assumes, spent, untested)


class _AttributionTotals:
    def __init__(self, singles: Sequence[Change], changes: int, metric: Metric) -> None:
        self.singles, self.limits = EachChange(singles, metric), Sums(2 * (changes + 1))
        self.spent = defaultdict[str, Sums](partial(Sums, 2))
        self.assumes: set[Assumption] = set()
        self.untested: set[Untested] = set()

    def add(self, result: _SearchValues, place: int) -> None:
        self.singles.add(result.scores, place)
        self.limits.add([end for ends in result.limits for end in ends])
        self.assumes |= result.assumes
        self.untested |= result.untested
        for operator, *amounts in result.spent:
            self.spent[operator].add(amounts)

    def merge(self, other: _AttributionTotals) -> None:
        self.singles.merge(other.singles)
        self.limits.merge(other.limits)
        self.assumes |= other.assumes
        self.untested |= other.untested
        for operator, amounts in other.spent.items():
            self.spent[operator].merge(amounts)


def _attribute(traces: TraceSource, chosen: Metric, keys: list[str], options: ReplayOptions) -> Attribution:
    operators, ids = traces.operators(), traces.labelled_ids()
    groups = _groups(traces, ids, keys)
    fixed = {name: why for f in traces.facts.values() for name, why in f.removals.items() if isinstance(why, str)}
    design = ShapleyDesign([name for name in operators if name not in fixed])
    singles = [Change.of(name) for name in operators]
    changes = singles + [Change(gone) for gone in design.removals if len(gone) > 1]
    runner = ReplayRunner(traces, options)
    empty = partial(_AttributionTotals, singles, len(changes), chosen)
    summed = runner.totals(changes, partial(_measure, singles, chosen), empty, ids)
    by_change = dict(zip(operators, summed.singles.totals, strict=True))
    sums, untested = np.reshape(summed.limits.totals, (-1, 2)), summed.untested
    # Retention may have taken traces since they were profiled.
    if not (ids := next(iter(by_change.values())).ids):
        raise InputError("every labelled trace was deleted while this ran. Choose newer ones, with --since.")
    groups = {key: members for key, members in groups.items() if not members.isdisjoint(ids)}
    means = dict(zip([*(change.without for change in changes), frozenset()], sums / len(ids), strict=True))
    ends = np.array([means[gone] for gone in design.removals]).T
    shapley = design.values(*ends, inferred=bool(untested)) if design.operators else {}
    effects = {name: totals.effect() for name, totals in by_change.items()}
    adjusted = dict(zip(effects, benjamini_hochberg([effect.p for effect in effects.values()]), strict=True))
    slices = _slices(by_change, groups, chosen)
    contributions = tuple(
        Contribution(
            name=name,
            kind=operators[name].kind,
            label=totals.label,
            labels=totals.label_counts,
            delta=effects[name].delta,
            effect=effects[name],
            p_adjusted=adjusted[name],
            significant=adjusted[name] <= ALPHA,
            shapley=shapley.get(name),
            milliseconds=summed.spent[name].totals[0] / len(ids),
            cost_per_1000=summed.spent[name].totals[1] / len(ids),
            slices=tuple(slices[name]),
            reason=totals.reason,
        )
        for name, totals in by_change.items()
    )
    low, high = means[frozenset(design.operators)]
    live, assumes = runner.finish(), assumptions.in_words(summed.assumes, untested, traces.facts.values())

    def condition(names: Iterable[str]) -> str | None:
        return assumptions.condition({each for name in names for each in by_change[name].untested})

    return Attribution(
        run=traces.run.id if traces.run else None,
        summary=report.with_drift(report.attribution_summary(contributions, str(chosen), condition), live),
        metric=str(chosen),
        n=len(ids),
        total=float(means[frozenset()][0]),
        base=float(low) if high - low < TIE else None,
        sampled=design.sampled,
        operators=contributions,
        assumes=assumes + report.label_warnings(traces.run),
        hints=hints(traces.facts.values()) if any(totals.wants_rules for totals in by_change.values()) else (),
        live=live,
        condition=assumptions.condition(untested),
        workers=runner.workers,
    )


def _groups(traces: TraceSource, ids: Sequence[str], keys: Sequence[str]) -> dict[tuple[str, str], set[str]]:
    groups: dict[tuple[str, str], set[str]] = defaultdict(set)
    known: Counter[str] = Counter()
    for case in traces.cases(ids) if keys else ():
        known.update(case.metadata.keys())
        for key in keys:
            for value in slice_values(case.metadata, key) or ["(none)"]:
                groups[key, value].add(case.id)
    for key in keys:
        if key not in known:
            has = f"They have: {', '.join(name for name, _ in known.most_common(10))}." if known else "They have none."
            raise InputError(f"no query has the metadata key {key!r}. {has}")
        if (count := sum(key == group for group, _ in groups)) > MAX_SLICES:
            raise InputError(f"{key!r} has {count:,} values, and a key may have {MAX_SLICES}. Slice by a coarser one.")
    return dict(sorted(groups.items()))


def _slices(
    by_change: Mapping[str, ChangeTotals], groups: Mapping[tuple[str, str], set[str]], metric: Metric
) -> dict[str, list[Slice]]:
    found: list[tuple[str, str, str, Effect]] = [
        (name, key, value, effect_of(metric, totals.values()[[identifier in members for identifier in totals.ids]]))
        for name, totals in by_change.items()
        for (key, value), members in groups.items()
    ]
    slices = defaultdict(list)
    for (name, key, value, effect), p in zip(found, benjamini_hochberg([row[3].p for row in found]), strict=True):
        slices[name].append(Slice(key, value, effect, p))
    return slices
