"""`suggest`: look for a change on one half of the queries, and judge it on the other.

Among dozens of changes, some look good on any queries by luck. The second half has no say in the choice, so what it
confirms is not that luck.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, islice, takewhile
from typing import Any

import numpy as np

from ranktrace import rules
from ranktrace.internal import InputError
from ranktrace_collector.connection import Location
from ranktrace_collector.store.interface import Result
from ranktrace_evaluation.metrics import Metric
from ranktrace_replay import results
from ranktrace_replay.change import Change
from ranktrace_replay.effects import ChangeTotals, deltas, scored
from ranktrace_replay.live.engine import Code
from ranktrace_replay.pipeline_profile import OperatorRecord
from ranktrace_replay.results import Suggestion, Suggestions
from ranktrace_replay.runner import Progress, ReplayRunner, lot
from ranktrace_replay.source import TraceSource, Traffic, held, labelled_ids, operators_of

DEPTH_NAMES = ("k", "top_k", "top_n", "limit", "depth", "n", "size")
_DEPTH_FACTORS = (0.25, 0.5, 0.75, 1.5, 2, 3, 5)
_CONSTANTS = (1, 10, 30, 60, 120)
_WEIGHT_FACTORS = (0.25, 0.5, 2, 4)
_SAMPLE = 200


def proposals(subject: TraceSource, depth: int | None) -> list[Change]:
    """`depth` is the metric's. Nothing is proposed for an operator that is `required`, or encloses one."""
    changes = []
    for name, record in operators_of(subject).items():
        knowing = [facts for facts in subject.facts.values() if name in facts.operators]
        if record.kind == "generate" or any(facts.protected(name) for facts in knowing):
            continue
        if not any(isinstance(facts.removals[name], str) for facts in knowing):
            changes.append(Change.of(name))
        for parameter, old, values in _parameters(subject, name, record, depth):
            changes += [Change.of((), {f"{name}.{parameter}": value}) for value in values if value != old]
    return list(dict.fromkeys(changes))


def _parameters(
    subject: TraceSource, name: str, record: OperatorRecord, depth: int | None
) -> Iterator[tuple[str, Any, list[Any]]]:
    recorded = {key: json.loads(value) for key, value in record.arguments.items() if value is not None}
    rule = record.rule
    behind = rules.arguments_of(rule) if rule else {}
    roles = {
        role: recorded.get(behind[role]) if role in behind else value
        for role, value in (rules.parameters(rule) if rule else {}).items()
    }
    if (
        "limit" not in behind
        and roles.get("limit") is None
        and (key := next(filter(recorded.__contains__, DEPTH_NAMES), None))
    ):
        roles["limit"], behind = recorded[key], behind | {"limit": key}
    for role, old in roles.items():
        values: list[Any] = []
        tuned_as = rule.domains[role].tuned_as if rule and role != "limit" else "depth"
        if tuned_as == "depth" and type(old) is int:
            values = [max(1, round(old * factor)) for factor in _DEPTH_FACTORS]
            # A list that is deep enough for the metric is not cut shorter than the metric reads.
            values = [value for value in values if depth is None or old < depth or value >= depth]
        elif tuned_as == "rank_constant":
            values = list(_CONSTANTS)
        elif tuned_as == "lane_weights" and record.lanes > 1:
            base = old or [1] * record.lanes
            lanes = range(record.lanes if record.lanes > 2 else 1)
            values = [
                [w * f if at == lane else w for at, w in enumerate(base)] for lane in lanes for f in _WEIGHT_FACTORS
            ]
        elif tuned_as == "score" and old is not None:
            values = _quantiles(subject, name)
        yield behind.get(role, role), old, values


def _quantiles(subject: TraceSource, operator: str) -> list[float]:
    """Thresholds that would keep various shares of what the operator was given. Labels play no part."""
    scores = [
        score
        for case in islice(subject.cases(), _SAMPLE)
        for call in (case.trace.calls if case.trace else ())
        for ranking in (call.received if call.operator == operator else ())
        for score in (ranking.scores if ranking else None) or ()
        if score is not None and np.isfinite(score)
    ]
    return [float(f"{value:.3g}") for value in np.quantile(scores, (0.02, 0.1, 0.25, 0.5, 0.75, 0.9))] if scores else []


ALPHA = 0.025
"""One-sided, for all the finalists of a goal together. It matches the 95% interval that is shown."""
FINALISTS = 3
LEAST_SAVING = 0.1
LEAST_SAVING_MS = 1.0
NEARLY_BEST = 0.98
"""Of the best gain: a cheaper value of the same parameter that reaches this share is preferred."""


def suggest(
    source: str | Traffic,
    *,
    metric: str | None = None,
    margin: float = 0.02,
    live: bool = False,
    code: Code | None = None,
    db: Location = None,
    progress: Progress | None = None,
) -> Suggestions:
    """Search single removals and parameter changes for one that raises the metric, or cuts latency without harm.

    Args:
        margin: The fall in the metric that must be ruled out for a change to count as harmless.

    The rest is as for `replay`.
    """
    if not 0 < margin < 1:
        raise InputError(f"a margin is between 0 and 1, such as 0.02; got {margin}.")
    chosen = None if metric is None else Metric.parse(metric)
    with held(db, runs_code=live) as store:
        subject = TraceSource(source, store)
        return _suggest(subject, chosen or subject.metrics[0], margin, live, code, progress)


def _suggest(
    subject: TraceSource, chosen: Metric, margin: float, live: bool, code: Code | None, progress: Progress | None
) -> Suggestions:
    ids = sorted(labelled_ids(subject), key=lambda identifier: lot(identifier, "half"))
    if len(ids) < 2:
        raise InputError(
            "suggest chooses on one half of the queries and tests on the other, so it needs more than one."
        )
    first, second = ids[: len(ids) // 2], ids[len(ids) // 2 :]
    study = ReplayRunner(subject, live, code, progress)
    tried = _tallies(study, proposals(subject, chosen.k), chosen, first)
    times = [case.trace.root.milliseconds for case in subject.cases(first) if case.trace and case.trace.root]
    worthwhile = max(LEAST_SAVING_MS, LEAST_SAVING * sum(times) / max(len(times), 1))
    gainers = _gainers(tried)
    savers = [t for t in tried if t.latency_ms <= -worthwhile and _least(t) > -margin / 4 and t not in gainers]
    savers = _one_each(sorted(savers, key=lambda tally: tally.latency_ms))
    tested = _tallies(study, [tally.change for tally in (*gainers, *savers)], chosen, second)
    verdicts = [
        *_judged("quality", gainers, tested[: len(gainers)], 0.0),
        *_judged("latency", savers, tested[len(gainers) :], margin),
    ]
    confirmed = tuple(suggestion for suggestion, holds in verdicts if holds)
    hopeful = [
        tally for tally in tried if tally.label == "bounded" and _least(tally) <= 0 and _most(tally) > margin / 4
    ]
    open_questions = tuple(_suggestion("quality", t) for t in _one_each(sorted(hopeful, key=lambda t: -_most(t))))
    assumes = set().union(*(tally.assumes for tally in tested))
    result = Suggestions(
        run=subject.run.id if subject.run else None,
        summary=_summary(confirmed, tried, chosen, live),
        metric=str(chosen),
        chosen_on=len(first),
        tested_on=len(second),
        tried=len(tried),
        suggestions=confirmed,
        unconfirmed=tuple(suggestion for suggestion, holds in verdicts if not holds),
        open=open_questions,
        assumes=results.assumptions(assumes, subject.facts.values()) + results.about_labels(subject.run),
        live=study.finish(),
    )
    key = json.dumps([result.metric, "live" if live else "offline"])
    subject.keep([Result(subject.scope, "suggestions", key, dataclasses.asdict(result))])
    return result


def _tallies(study: ReplayRunner, changes: Sequence[Change], metric: Metric, ids: Sequence[str]) -> list[ChangeTotals]:
    tallies = [ChangeTotals(change, [metric]) for change in changes]
    for row in study.measured(changes, lambda row: row, ids) if changes else ():
        for tally, answer in zip(tallies, row.answers, strict=True):
            tally.add(scored(row, answer, tally.change, tally.metrics))
    return tallies


def _least(tally: ChangeTotals) -> float:
    return float(deltas(tally.values())[0].mean())


def _most(tally: ChangeTotals) -> float:
    return float(deltas(tally.values())[1].mean())


def _gainers(tried: Sequence[ChangeTotals]) -> list[ChangeTotals]:
    gaining = sorted((tally for tally in tried if _least(tally) > 0), key=lambda tally: -_least(tally))
    finalists = []
    for best in _one_each(gaining):
        rivals = [
            t
            for t in gaining
            if t.change.operators == best.change.operators and _least(t) >= NEARLY_BEST * _least(best)
        ]
        # Changing a value is a smaller step than removing the operator.
        finalists.append(min(rivals, key=lambda tally: (bool(tally.change.without), round(tally.latency_ms, 2))))
    return finalists


def _one_each(tallies: Iterable[ChangeTotals]) -> list[ChangeTotals]:
    """The first for each operator."""
    firsts: dict[frozenset[str], ChangeTotals] = {}
    for tally in tallies:
        firsts.setdefault(tally.change.operators, tally)
    return list(firsts.values())[:FINALISTS]


def _judged(
    goal: str, chosen: Sequence[ChangeTotals], tested: Sequence[ChangeTotals], margin: float
) -> list[tuple[Suggestion, bool]]:
    """Test the finalists in the order of their evidence on the first half, and stop at the first that fails.

    That order was fixed before the second half was seen, so each may have the whole of ALPHA.
    """
    from ranktrace_evaluation.statistics import margin_test

    def p(tally: ChangeTotals) -> float:
        return margin_test(deltas(tally.values())[0], margin).p_within

    order = sorted(range(len(chosen)), key=lambda place: p(chosen[place]))
    confirmed = set(takewhile(lambda place: p(tested[place]) <= ALPHA, order))
    return [(_suggestion(goal, tally), place in confirmed) for place, tally in enumerate(tested)]


def _suggestion(goal: str, tally: ChangeTotals) -> Suggestion:
    lows, highs = deltas(tally.values())
    return Suggestion(
        goal=goal,
        without=tuple(sorted(tally.change.without)),
        set=tally.change.values,
        change=str(tally.change),
        label=tally.label,
        effect=tally.effect(),
        latency_delta_ms=tally.latency_ms,
        cost_delta_per_1000=tally.cost_per_1000,
        helps=tuple(compress(tally.ids, lows > 0)),
        hurts=tuple(compress(tally.ids, highs < 0)),
    )


def _summary(confirmed: Sequence[Suggestion], tried: Sequence[ChangeTotals], metric: Metric, live: bool) -> str:
    if confirmed:
        best = confirmed[0]
        opening = results.capital(best.change)
        if best.goal == "latency":
            return f"{opening}, a search is about {-best.latency_delta_ms:,.0f} ms faster, and {metric} holds."
        gain = (
            f"{best.effect.delta:.4f}"
            if best.effect.delta is not None
            else f"at least {results.down(best.effect.delta_low)}"
        )
        return f"{opening}, {metric} rises by {gain} on {best.effect.n:,} queries that had no say in the choice."
    sentence = (
        f"No change is supported: of {len(tried)} tried, none is shown to raise {metric} or to save time without harm."
    )
    unsettled = sum(tally.label in ("bounded", "not_replayable") for tally in tried)
    if unsettled and not live:
        sentence += f" The record cannot settle {unsettled} of them; --live would."
    return sentence
