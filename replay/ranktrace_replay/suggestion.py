"""`suggest`: look for a change on one half of the queries, and judge it on the other.

Among dozens of changes, some look good on any queries by luck. The second half has no say in the choice, so what it
confirms is not that luck.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, islice, takewhile
from typing import Any

import numpy as np

from ranktrace import rules
from ranktrace.internal import Call, InputError, Trace
from ranktrace_collector import Location
from ranktrace_evaluation.diagnosis.cuts import DEPTH_NAMES
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.statistics import margin_test
from ranktrace_replay import assumptions, engine_requests, fusion_methods, report, stored
from ranktrace_replay.cases import CaseAnswers
from ranktrace_replay.change import Change
from ranktrace_replay.effects import ChangeTotals, EachChange, SearchEffect, search_effect
from ranktrace_replay.live.engine import Code
from ranktrace_replay.pipeline_profile import OperatorRecord
from ranktrace_replay.results import Suggestion, Suggestions
from ranktrace_replay.runner import Progress, ReplayOptions, ReplayRunner, stable_hash
from ranktrace_replay.source import TraceSource, Traffic

_DEPTH_FACTORS = (0.25, 0.5, 0.75, 1.5, 2, 3, 5)
_CONSTANTS = (1, 10, 30, 60, 120)
_WEIGHT_FACTORS = (0.25, 0.5, 2, 4)
_SAMPLE = 200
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
    """Search removals, parameters and fusions for one change that raises the metric, or cuts latency without harm.

    Args:
        margin: The fall in the metric that must be ruled out for a change to count as harmless.

    The rest is as for `replay`.
    """
    if not 0 < margin < 1:
        raise InputError(f"a margin is between 0 and 1, such as 0.02; got {margin}.")
    chosen = None if metric is None else Metric.parse(metric)
    options = ReplayOptions(live, code, progress)
    with options.reading(source, db) as traces:
        result = _suggest(traces, chosen or traces.metrics[0], margin, options)
        stored.keep(traces, result)
    return result


def _suggest(traces: TraceSource, chosen: Metric, margin: float, options: ReplayOptions) -> Suggestions:
    ids = sorted(traces.labelled_ids(), key=lambda identifier: stable_hash(identifier, "half"))
    if len(ids) < 2:
        raise InputError(
            "suggest chooses on one half of the queries and tests on the other, so it needs more than one."
        )
    first, second = ids[: len(ids) // 2], ids[len(ids) // 2 :]
    runner = ReplayRunner(traces, options)
    proposals = _proposals(traces, chosen.k)
    tried = _replayed(runner, list(proposals), chosen, first)
    times = [case.trace.root.milliseconds for case in traces.cases(first) if case.trace and case.trace.root]
    worthwhile = max(LEAST_SAVING_MS, LEAST_SAVING * sum(times) / max(len(times), 1))
    gainers = _gainers(tried)
    savers = [t for t in tried if t.latency_ms <= -worthwhile and _least(t) > -margin / 4 and t not in gainers]
    savers = _one_each(sorted(savers, key=lambda totals: totals.latency_ms))
    tested = _replayed(runner, [totals.change for totals in (*gainers, *savers)], chosen, second)
    passed = [*_borne_out(gainers, tested[: len(gainers)], 0.0), *_borne_out(savers, tested[len(gainers) :], margin)]
    live = runner.finish()
    drifted = live.drifted if live else 0
    borne_out: list[Suggestion] = []
    unconfirmed: list[Suggestion] = []
    for place, totals in enumerate(tested):
        found = _suggestion("quality" if place < len(gainers) else "latency", totals, drifted, proposals[totals.change])
        (borne_out if passed[place] and not drifted else unconfirmed).append(found)
    hopeful = [t for t in tried if t.label != "not_replayable" and _least(t) <= 0 and _most(t) > margin / 4]
    hopeful = _one_each(sorted(hopeful, key=lambda totals: -_most(totals)))
    assumes = set().union(*(totals.assumes for totals in tested))
    untested = set().union(*(totals.untested for totals in tested))
    result = Suggestions(
        run=traces.run.id if traces.run else None,
        summary="",
        metric=str(chosen),
        chosen_on=len(first),
        tested_on=len(second),
        tried=len(tried),
        suggestions=tuple(found for found in borne_out if found.label != "inferred"),
        probable=tuple(found for found in borne_out if found.label == "inferred"),
        unconfirmed=tuple(unconfirmed),
        open=tuple(_suggestion("quality", totals, drifted, proposals[totals.change]) for totals in hopeful),
        labels=dict(Counter(totals.label for totals in tried).most_common()),
        assumes=assumptions.in_words(assumes, untested, traces.facts.values()) + report.label_warnings(traces.run),
        live=live,
    )
    return replace(result, summary=report.suggestions_summary(result))


def _replayed(
    runner: ReplayRunner, changes: Sequence[Change], metric: Metric, ids: Sequence[str]
) -> list[ChangeTotals]:
    if not changes:
        return []
    return runner.totals(changes, partial(_effects, changes, metric), partial(EachChange, changes, metric), ids).totals


def _effects(changes: Sequence[Change], metric: Metric, row: CaseAnswers) -> list[SearchEffect]:
    return [search_effect(row, answer, change, [metric]) for change, answer in zip(changes, row.answers, strict=True)]


def _least(totals: ChangeTotals) -> float:
    return totals.paired().delta_low


def _most(totals: ChangeTotals) -> float:
    return totals.paired().delta_high


def _gainers(tried: Sequence[ChangeTotals]) -> list[ChangeTotals]:
    gaining = sorted((totals for totals in tried if _least(totals) > 0), key=lambda totals: -_least(totals))
    finalists = []
    for best in _one_each(gaining):
        rivals = [
            t
            for t in gaining
            if t.change.operators == best.change.operators and _least(t) >= NEARLY_BEST * _least(best)
        ]
        finalists.append(min(rivals, key=lambda totals: (_step(totals.change), round(totals.latency_ms, 2))))
    return finalists


def _step(change: Change) -> tuple[bool, bool]:
    """Another value is a smaller step than another method, and that than removing the operator."""
    return bool(change.without), any(parameter == "rule" for _, parameter, _ in change.settings)


def _one_each(by_change: Iterable[ChangeTotals]) -> list[ChangeTotals]:
    """The first for each operator."""
    firsts: dict[frozenset[str], ChangeTotals] = {}
    for totals in by_change:
        firsts.setdefault(totals.change.operators, totals)
    return list(firsts.values())[:FINALISTS]


def _borne_out(chosen: Sequence[ChangeTotals], tested: Sequence[ChangeTotals], margin: float) -> list[bool]:
    """Test the finalists in the order of their evidence on the first half, and stop at the first that fails.

    That order was fixed before the second half was seen, so each may have the whole of ALPHA.
    """

    def p(totals: ChangeTotals) -> float:
        return margin_test(totals.paired().lows, margin).p_within

    order = sorted(range(len(chosen)), key=lambda place: p(chosen[place]))
    passed = set(takewhile(lambda place: p(tested[place]) <= ALPHA, order))
    return [place in passed for place in range(len(tested))]


def _suggestion(goal: str, totals: ChangeTotals, drifted: int, code: str | None) -> Suggestion:
    paired = totals.paired()
    return Suggestion(
        goal=goal,
        without=tuple(sorted(totals.change.without)),
        set=totals.change.values,
        change=str(totals.change),
        label=totals.label,
        effect=totals.effect(),
        latency_delta_ms=totals.latency_ms,
        cost_delta_per_1000=totals.cost_per_1000,
        helps=tuple(compress(totals.ids, paired.lows > 0)),
        hurts=tuple(compress(totals.ids, paired.highs < 0)),
        condition=totals.condition,
        drifted=drifted,
        code=code,
    )


def _proposals(traces: TraceSource, depth: int | None) -> dict[Change, str | None]:
    """The changes to try, each with any code to paste. `depth` is the metric's.

    Nothing is proposed for an operator that is `required`, or encloses one. Labels play no part.
    """
    sample = [case.trace for case in islice(traces.cases(), _SAMPLE) if case.trace]
    changes: dict[Change, str | None] = {}
    for name, record in traces.operators().items():
        knowing = [facts for facts in traces.facts.values() if name in facts.operators]
        if record.kind == "generate" or any(facts.protected(name) for facts in knowing):
            continue
        own: dict[Change, str | None] = {}
        if not any(isinstance(facts.removals[name], str) for facts in knowing):
            own[Change.of(name)] = None
        rule, calls = traces.rule(name), [(t, call) for t in sample for call in t.calls if call.operator == name]
        for parameter, old, values in _parameters(record, rule, calls, depth):
            own |= {Change.of((), {f"{name}.{parameter}": value}): None for value in values if value != old}
        if record.kind == "fuse":
            for spelling, code in fusion_methods.alternatives(name, rule, calls):
                own[Change.of((), {f"{name}.rule": spelling})] = code
        engine = engine_requests.engine_of(calls)
        changes |= own if engine is None else engine_requests.proposals(engine, calls, own)
    return changes


def _parameters(
    record: OperatorRecord, rule: rules.Rule | None, calls: Sequence[tuple[Trace, Call]], depth: int | None
) -> Iterator[tuple[str, Any, Sequence[Any]]]:
    recorded = {key: json.loads(value) for key, value in record.arguments.items() if value is not None}
    behind = rules.arguments_of(rule) if rule else {}
    roles = {
        role: recorded.get(behind[role]) if role in behind else value
        for role, value in (rules.parameters(rule) if rule else {}).items()
    }
    # Many a fusion calls its constant `k`.
    depths = [key for key in DEPTH_NAMES if key in recorded and key not in behind.values()]
    if "limit" not in behind and roles.get("limit") is None and depths:
        roles["limit"], behind = recorded[depths[0]], behind | {"limit": depths[0]}
    for role, old in roles.items():
        values: list[Any] = []
        tuned_as = rule.domains[role].tuned_as if rule and role != "limit" else "depth"
        if tuned_as == "depth" and type(old) is int:
            values = [max(1, round(old * factor)) for factor in _DEPTH_FACTORS]
            # A list that is deep enough for the metric is not cut shorter than the metric reads.
            values = [value for value in values if depth is None or old < depth or value >= depth]
        elif tuned_as == "rank_constant":
            values = list(_CONSTANTS)
        elif tuned_as == "lane_weights" and record.lanes > 1 and (old is None or _are_numbers(old)):
            base = old or [1] * record.lanes
            lanes = range(record.lanes if record.lanes > 2 else 1)
            values = [
                [w * f if at == lane else w for at, w in enumerate(base)] for lane in lanes for f in _WEIGHT_FACTORS
            ]
        elif tuned_as == "score" and old is not None:
            values = _quantiles(call for _, call in calls)
        yield behind.get(role, role), old, values
    for key, old in recorded.items() if record.kind == "fuse" else ():
        # One lane's share of the weight, such as `alpha`.
        if type(old) is float and 0 <= old <= 1:
            yield key, old, fusion_methods.SHARES


def _are_numbers(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, int | float) for each in value)


def _quantiles(calls: Iterable[Call]) -> list[float]:
    """Thresholds that would keep various shares of what an operator was given."""
    scores = [
        score
        for call in calls
        for ranking in call.received
        for score in (ranking.scores if ranking else None) or ()
        if score is not None and np.isfinite(score)
    ]
    return [float(f"{value:.3g}") for value in np.quantile(scores, (0.02, 0.1, 0.25, 0.5, 0.75, 0.9))] if scores else []
