"""`attribute`: what each operator earns, alone and in company."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from ranktrace.internal import InputError
from ranktrace_collector.connection import Location
from ranktrace_collector.store.interface import Result
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.ray.cluster import RaySettings
from ranktrace_evaluation.runs import cost
from ranktrace_replay import rule_fitting
from ranktrace_replay.cases import Row
from ranktrace_replay.change import Change
from ranktrace_replay.effects import SAME, ChangeTotals, Score, effect_of, limits, scored
from ranktrace_replay.live.engine import Code
from ranktrace_replay.pipeline_profile import Assumption
from ranktrace_replay.results import Attribution, Contribution, Effect, Shapley, Slice, about_labels, assumptions, down
from ranktrace_replay.runner import Progress, ReplayRunner
from ranktrace_replay.source import TraceSource, Traffic, held, labelled_ids, operators_of

MOST_EXACT = 8
ORDERS = 32
"""Sampled above that, each with its reverse."""


class Design:
    """Which sets of operators to remove, and how to combine the results."""

    def __init__(self, players: Sequence[str]) -> None:
        self.players = players
        self.sampled = len(players) > MOST_EXACT
        draws = self._sampled() if self.sampled else [self._exact()]
        self.removals = sorted(
            {gone for draw in draws for _, gone, _ in draw}, key=lambda gone: (len(gone), sorted(gone))
        )
        column = {gone: place for place, gone in enumerate(self.removals)}
        self._weights = np.zeros((len(draws), len(players), len(self.removals)))
        for number, draw in enumerate(draws):
            for player, gone, weight in draw:
                self._weights[number, players.index(player), column[gone]] += weight

    def _exact(self) -> list[tuple[str, frozenset[str], float]]:
        count, terms = len(self.players), []
        for player in self.players:
            for size in range(count):
                weight = 1 / (count * math.comb(count - 1, size))
                for others in combinations([other for other in self.players if other != player], size):
                    terms += [(player, frozenset(others), weight), (player, frozenset((player, *others)), -weight)]
        return terms

    def _sampled(self) -> list[list[tuple[str, frozenset[str], float]]]:
        shuffler, draws = random.Random(0), []
        for _ in range(ORDERS):
            order, terms = shuffler.sample(self.players, len(self.players)), []
            for removing in (order, order[::-1]):
                for place, player in enumerate(removing):
                    terms += [
                        (player, frozenset(removing[:place]), 0.5),
                        (player, frozenset(removing[: place + 1]), -0.5),
                    ]
            draws.append(terms)
        return draws

    def values(self, lows: np.ndarray, highs: np.ndarray) -> dict[str, Shapley]:
        """From the limits of the mean metric under each of `removals`."""
        weights = self._weights.mean(axis=0)
        plus, minus = np.maximum(weights, 0), np.minimum(weights, 0)
        least, most = plus @ lows + minus @ highs, plus @ highs + minus @ lows
        errors = np.zeros(len(self.players))
        if self.sampled:
            errors = (self._weights @ ((lows + highs) / 2)).std(axis=0, ddof=1) / math.sqrt(ORDERS)
        return {
            player: Shapley(float(low) if high - low < SAME else None, float(low), float(high), float(error))
            for player, low, high, error in zip(self.players, least, most, errors, strict=True)
        }


ALPHA = 0.05
MAX_SLICES = 30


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
    cluster = None if ray is None else RaySettings.checked(ray)
    with held(db, runs_code=bool(live or cluster)) as store:
        subject = TraceSource(source, store)
        return _attribute(subject, chosen or subject.metrics[0], keys, live, code, progress, cluster)


class _SearchValues(NamedTuple):
    """Of one labelled search."""

    scores: list[Score]
    """Without each operator alone."""
    limits: list[tuple[float, float]]
    """The metric's, under each change, and last with none."""
    assumes: set[Assumption]
    spent: list[tuple[str, float, float]]
    """Each call's operator, milliseconds, and cost for 1,000."""


def _measure(singles: Sequence[Change], metric: Metric, row: Row) -> _SearchValues:
    judgments, calls = row.case.judgments, row.case.trace.calls if row.case.trace else ()
    assert judgments is not None
    scores = [scored(row, answer, change, [metric]) for change, answer in zip(singles, row.answers, strict=False)]
    ends = [score.values[0][1:] for score in scores]
    ends += [limits(answer, [metric], judgments)[0] for answer in row.answers[len(singles) :]]
    before = metric.score(row.before, judgments)
    assumes = set[Assumption]().union(*(answer.assumes for answer in row.answers))
    spent = [(call.operator, call.milliseconds, 1000 * cost(call)) for call in calls]
    return _SearchValues(scores, [*ends, (before, before)], assumes, spent)


def _attribute(
    subject: TraceSource,
    chosen: Metric,
    keys: list[str],
    live: bool,
    code: Code | None,
    progress: Progress | None,
    ray: RaySettings | None,
) -> Attribution:
    from ranktrace_evaluation.statistics import benjamini_hochberg

    operators, ids = operators_of(subject), labelled_ids(subject)
    groups = _groups(subject, ids, keys)
    fixed = {name: why for f in subject.facts.values() for name, why in f.removals.items() if isinstance(why, str)}
    design = Design([name for name in operators if name not in fixed])
    tallies = {name: ChangeTotals(Change.of(name), [chosen]) for name in operators}
    singles = [tally.change for tally in tallies.values()]
    changes = singles + [Change(gone) for gone in design.removals if len(gone) > 1]
    study = ReplayRunner(subject, live, code, progress, ray=ray)
    sums, spent = np.zeros((len(changes) + 1, 2)), defaultdict[str, np.ndarray](lambda: np.zeros(2))
    assumes: set[Assumption] = set()
    with contextlib.closing(study.measured(changes, partial(_measure, singles, chosen), ids)) as results:
        for measured in results:
            for tally, score in zip(tallies.values(), measured.scores, strict=True):
                tally.add(score)
            sums += measured.limits
            assumes |= measured.assumes
            for operator, *amounts in measured.spent:
                spent[operator] += amounts
    # Retention may have taken traces since the survey.
    if not (ids := next(iter(tallies.values())).ids):
        raise InputError("every labelled trace was deleted while this ran. Choose newer ones, with --since.")
    groups = {key: members for key, members in groups.items() if not members.isdisjoint(ids)}
    means = dict(zip([*(change.without for change in changes), frozenset()], sums / len(ids), strict=True))
    shapley = design.values(*np.array([means[gone] for gone in design.removals]).T) if design.players else {}
    effects = {name: tally.effect() for name, tally in tallies.items()}
    adjusted = dict(zip(effects, benjamini_hochberg([effect.p for effect in effects.values()]), strict=True))
    slices = _slices(tallies, groups, chosen)
    contributions = tuple(
        Contribution(
            name=name,
            kind=operators[name].kind,
            label=tally.label,
            labels={str(label): count for label, count in tally.labels.most_common()},
            delta=effects[name].delta,
            effect=effects[name],
            p_adjusted=adjusted[name],
            significant=adjusted[name] <= ALPHA,
            shapley=shapley.get(name),
            milliseconds=float(spent[name][0]) / len(ids),
            cost_per_1000=float(spent[name][1]) / len(ids),
            slices=tuple(slices[name]),
            reason=next((reason for reason, _ in tally.reasons.most_common(1)), None),
        )
        for name, tally in tallies.items()
    )
    low, high = means[frozenset(design.players)]
    wants_rules = any("rule" in reason for tally in tallies.values() for reason in tally.reasons)
    result = Attribution(
        run=subject.run.id if subject.run else None,
        summary=_summary(contributions, str(chosen)),
        metric=str(chosen),
        n=len(ids),
        total=float(means[frozenset()][0]),
        base=float(low) if high - low < SAME else None,
        sampled=design.sampled,
        operators=contributions,
        assumes=assumptions(assumes, subject.facts.values()) + about_labels(subject.run),
        hints=rule_fitting.hints(subject) if wants_rules else (),
        live=study.finish(),
        workers=study.workers,
    )
    key = json.dumps([result.metric, "live" if live else "offline"])
    subject.keep([Result(subject.scope, "attribution", key, dataclasses.asdict(result))])
    return result


def _groups(subject: TraceSource, ids: Sequence[str], keys: Sequence[str]) -> dict[tuple[str, str], set[str]]:
    groups: dict[tuple[str, str], set[str]] = defaultdict(set)
    known: Counter[str] = Counter()
    for case in subject.cases(ids) if keys else ():
        known.update(case.metadata.keys())
        for key in keys:
            groups[key, _text(case.metadata.get(key))].add(case.id)
    for key in keys:
        if key not in known:
            has = f"They have: {', '.join(name for name, _ in known.most_common(10))}." if known else "They have none."
            raise InputError(f"no query has the metadata key {key!r}. {has}")
        if (count := sum(key == group for group, _ in groups)) > MAX_SLICES:
            raise InputError(f"{key!r} has {count:,} values, and a key may have {MAX_SLICES}. Slice by a coarser one.")
    return dict(sorted(groups.items()))


def _text(value: Any) -> str:
    return "(none)" if value is None else value if isinstance(value, str) else json.dumps(value)


def _slices(
    tallies: Mapping[str, ChangeTotals], groups: Mapping[tuple[str, str], set[str]], metric: Metric
) -> dict[str, list[Slice]]:
    from ranktrace_evaluation.statistics import benjamini_hochberg

    found: list[tuple[str, str, str, Effect]] = [
        (name, key, value, effect_of(metric, tally.values()[[identifier in members for identifier in tally.ids]]))
        for name, tally in tallies.items()
        for (key, value), members in groups.items()
    ]
    slices = defaultdict(list)
    for (name, key, value, effect), p in zip(found, benjamini_hochberg([row[3].p for row in found]), strict=True):
        slices[name].append(Slice(key, value, effect, p))
    return slices


def _summary(contributions: Sequence[Contribution], metric: str) -> str:
    def amount(contribution: Contribution, value: float) -> str:
        return f"{value:.4f}" if contribution.delta is not None else f"at least {down(value)}"

    shown = [contribution for contribution in contributions if contribution.significant]
    earner = min((c for c in shown if c.effect.delta_high < 0), key=lambda c: c.effect.delta_high, default=None)
    harmer = max((c for c in shown if c.effect.delta_low > 0), key=lambda c: c.effect.delta_low, default=None)
    parts = [f"{earner.name} earns {amount(earner, -earner.effect.delta_high)}"] if earner else []
    parts += [f"{harmer.name} costs {amount(harmer, harmer.effect.delta_low)}"] if harmer else []
    unknown = [
        contribution.name for contribution in contributions if contribution.label in ("bounded", "not_replayable")
    ]
    finding = f"Of {metric}, {' and '.join(parts)}." if parts else f"No one operator is shown to move {metric}."
    return finding + (f" For {', '.join(unknown)}, only limits are known." if unknown else "")
