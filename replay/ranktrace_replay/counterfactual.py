"""`replay`: what the results, and the metric, would be with operators removed or changed."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

from ranktrace import rules
from ranktrace.internal import InputError
from ranktrace_collector import Location
from ranktrace_evaluation.metrics import Metric, parse_metrics
from ranktrace_evaluation.ray.cluster import RaySettings
from ranktrace_evaluation.runs import need_labels
from ranktrace_replay import assumptions, report, stored
from ranktrace_replay.cases import CaseAnswers
from ranktrace_replay.change import Change, divide_settings, fusion_rule
from ranktrace_replay.effects import ChangeTotals, SearchEffect, overlap_limits, search_effect
from ranktrace_replay.hints import hints
from ranktrace_replay.live.engine import Code
from ranktrace_replay.pipeline_profile import OperatorRecord
from ranktrace_replay.results import QueryReplay, Replay, Similarity
from ranktrace_replay.runner import Progress, ReplayOptions, ReplayRunner
from ranktrace_replay.source import TraceSource, Traffic
from ranktrace_replay.sums import Sums

_LISTED_SEARCHES = 1_000
_DEFAULT_DEPTH = 10
_DEEPEST = 1_000
_MOST_RESTARTS = 3
"""Retention may take more traces during every pass."""
_OFFLINE = ReplayOptions()


def replay(
    source: str | Traffic,
    *,
    without: Iterable[str] | str = (),
    set: Mapping[str, Any] | None = None,
    metrics: Iterable[str] | str | None = None,
    only: Iterable[str] | None = None,
    live: bool = False,
    audit: int = 0,
    code: Code | None = None,
    ray: str | None = None,
    db: Location = None,
    progress: Progress | None = None,
) -> Replay:
    """Replay a run, or production traffic, with a change.

    Args:
        source: A run's name or id, or a `Traffic`.
        without: Operators to remove.
        set: New values, such as `{"fusion.k": 50}`, or another method of fusion: `{"fusion.rule": "zscore:0.3,0.7"}`.
        metrics: The first leads the result. By default, the first that the run was evaluated with.
        only: The ids of the queries, or of the production traces, to answer for. The rest still serve as evidence.
        live: Run the real code.
        audit: First run this many queries live, and withdraw any assumption that they contradict.
        ray: A Ray cluster's address, or `local`, to share the searches among its workers.
        progress: Called with the searches done, and their total.
    """
    change = Change.of(without, set)
    chosen = parse_metrics(metrics or ())
    if audit < 0:
        raise InputError("an audit takes a number of queries, from 1.")
    ids = None if only is None else [only] if isinstance(only, str) else list(only)
    options = ReplayOptions(live, code, progress, None if ray is None else RaySettings.checked(ray), audit)
    with options.reading(source, db, settle=False) as traces:
        if chosen and traces.run is not None:
            need_labels(traces.run, str(chosen[0]))
        result = replay_traces(traces, change, chosen or traces.metrics[:1], ids, options)
        if ids is None:
            stored.keep(traces, result, change.flags)
    return result


class _ReplayTotals:
    def __init__(self, change: Change, metrics: Sequence[Metric], listed: float) -> None:
        """The searches at places below `listed` are also kept one by one."""
        self.effects, self.overlaps, self._listed = ChangeTotals(change, metrics), Sums(4), listed
        self.queries: list[tuple[int, QueryReplay]] = []

    def add(self, result: tuple[SearchEffect, Sequence[float], list[str] | None], place: int) -> None:
        score, compared, ranking = result
        self.effects.add(score, place)
        self.overlaps.add(compared)
        if place < self._listed:
            self.queries.append((place, query_replay(score, ranking)))

    def merge(self, other: _ReplayTotals) -> None:
        self.effects.merge(other.effects)
        self.overlaps.merge(other.overlaps)
        self.queries += other.queries


def replay_traces(
    traces: TraceSource,
    change: Change,
    metrics: Sequence[Metric],
    ids: list[str] | None = None,
    options: ReplayOptions = _OFFLINE,
) -> Replay:
    """For a caller that keeps profiled traces between replays. Stores nothing but what live runs show."""
    depth = min(metrics[0].k or _DEFAULT_DEPTH, _DEEPEST)
    scored = tuple(dict.fromkeys([*metrics, Metric("judged", depth)]))
    measure = partial(_measure, change, scored, depth)
    empty = partial(_ReplayTotals, change, scored, math.inf if traces.run else _LISTED_SEARCHES)
    summed = None
    # A run's answers say how many searches they rest on, which its first batch does not show.
    if traces.due and traces.run is None and ids is None and _is_valid(change, traces):
        summed = ReplayRunner(traces, options).first_totals([change], measure, empty)
    options.settle(traces)
    validate(change, traces)
    if ids is not None:
        wanted, ids = ids, [case.id for case in traces.cases(ids)]
        if missing := {*wanted}.difference(ids):
            raise InputError(f"{traces.name} has no query or trace {min(missing)!r}. See `ranktrace traces`.")
    runner = ReplayRunner(traces, options)
    audited = runner.audit(change, options.audit, ids) if options.audit else None
    summed = summed or runner.totals([change], measure, empty, ids)
    # Searches that began before the replay may reach the store after the pass that checked the others.
    for _ in range(_MOST_RESTARTS if traces.run is None and ids is None and not options.live else 0):
        if summed.effects.n == traces.size:
            break
        traces.due = "add"
        summed = runner.first_totals([change], measure, empty)
        options.settle(traces)
        summed = summed or runner.totals([change], measure, empty)
    totals = summed.effects
    effects = tuple(map(totals.effect, range(len(scored)))) if totals.ids else ()
    least, least_biased, most, most_biased = (total / max(totals.n, 1) for total in summed.overlaps.totals)
    similarity = Similarity(depth, (least, most), (least_biased, most_biased))
    assumes = assumptions.in_words(totals.assumes, totals.untested, traces.facts.values())
    live, condition = runner.finish(), totals.condition
    sentences = [] if traces.run and effects else [report.overlap_summary(change, similarity, totals.n, condition)]
    if effects:
        condition = "on the same condition" if condition and sentences else condition
        sentences.append(report.effect_summary(change, effects[0], totals.label_counts, condition))
        assumes += report.label_warnings(traces.run)
    return Replay(
        run=traces.run.id if traces.run else None,
        without=tuple(sorted(change.without)),
        set=change.values,
        summary=report.with_drift(" ".join(sentences), live),
        n=totals.n,
        labels=totals.label_counts,
        metric=str(metrics[0]),
        delta=effects[0].delta if effects else None,
        effects=effects,
        similarity=similarity,
        latency_delta_ms=totals.latency_ms,
        cost_delta_per_1000=totals.cost_per_1000,
        reasons=totals.reasons,
        assumes=assumes,
        hints=hints(traces.facts.values()) if totals.wants_rules else (),
        live=live,
        audit=audited,
        queries=tuple(query for _, query in sorted(summed.queries, key=itemgetter(0))),
        workers=runner.workers,
    )


def _is_valid(change: Change, traces: TraceSource) -> bool:
    """An operator that the first batch lacks may come later."""
    try:
        validate(change, traces)
    except InputError:
        return False
    return True


def validate(change: Change, traces: TraceSource) -> None:
    operators = traces.operators()
    calls = {call for facts in traces.facts.values() for call in facts.profile.calls}
    if not change.operators:
        raise InputError(f"say what to change, with --without or --set. The operators are: {', '.join(operators)}.")
    if unknown := change.operators - operators.keys() - calls:
        name = min(unknown)
        cause = f"{traces.name} has no operator {name!r}. Its operators are: {', '.join(operators)}."
        if name.partition("#")[0] == "untraced":
            cause += " To change an untraced step, make that code an operator and record the searches again."
        raise InputError(cause)
    for name in sorted(change.operators - change.without):
        operator, settings = name.partition("#")[0], change.sets(name)
        record, rule = operators[operator], traces.rule(operator)
        if "rule" in settings and (record.kind == "fuse" or "rule" not in record.arguments):
            fusions = [other for other in operators if operators[other].kind == "fuse"]
            if operator not in fusions:
                has = f"Those here are: {', '.join(fusions)}." if fusions else "This pipeline has none."
                raise InputError(
                    f"{name} is a {record.kind} operator, and only a fuse operator's rule can be set. {has}"
                )
            _validate_method(name, settings.pop("rule"), settings, record, rule)
        for parameter, value in settings.items():
            _validate_setting(name, parameter, value, record, rule)
        if rule and (twice := [pair for pair in rules.arguments_of(rule).items() if len({*pair} & {*settings}) > 1]):
            raise InputError(f"{name}.{twice[0][0]} and {name}.{twice[0][1]} are one parameter. Set it once.")


def _validate_method(
    name: str, spelling: object, others: Iterable[str], record: OperatorRecord, rule: rules.Rule | None
) -> None:
    refusal = f"cannot set {name}.rule to {json.dumps(spelling)}."
    try:
        method = fusion_rule(spelling)
        if isinstance(method, rules.Weighted):
            method.normalizers(record.lanes)
    except ValueError as error:
        raise InputError(f"{refusal} {error}.") from None
    _validate_weights(refusal, method.weights, record)
    if rule and (replaced := {*others} - {"limit", rules.arguments_of(rule).get("limit")}):
        raise InputError(
            f"{name}.rule replaces all of {name} but its limit, so {name}.{min(replaced)} would do nothing. "
            "Put a constant and weights in the rule, as in rrf10:1,2."
        )


def _validate_setting(name: str, parameter: str, value: Any, record: OperatorRecord, rule: rules.Rule | None) -> None:
    known = [*record.arguments, *(rules.parameters(rule) if rule else ())]
    if parameter not in known:
        known = [each for each in known if each not in ("self", "cls")] + (["rule"] if record.kind == "fuse" else [])
        has = f"It has: {', '.join(dict.fromkeys(known))}." if known else "It has none; give it an argument."
        raise InputError(f"{name} has no parameter {parameter!r}. {has}")
    if rule is not None:
        arguments, values = divide_settings({parameter: value}, record.arguments, rule)
        values |= {role: value for role, source in rules.arguments_of(rule).items() if source in arguments}
        refusal = f"cannot set {name}.{parameter} to {json.dumps(value, separators=(',', ':'))}."
        try:
            replace(rule, **values)
        except ValueError as error:
            raise InputError(f"{refusal} {error}.") from None
        if any(rule.domains[role].tuned_as == "lane_weights" for role in values):
            _validate_weights(refusal, value, record)


def _validate_weights(refusal: str, weights: Sequence[float] | None, record: OperatorRecord) -> None:
    if weights is not None and len(weights) != record.lanes:
        raise InputError(f"{refusal} It fuses {record.lanes} lanes, and needs a weight for each.")


def _measure(
    change: Change, metrics: Sequence[Metric], depth: int, row: CaseAnswers
) -> tuple[SearchEffect, Sequence[float], list[str] | None]:
    [answer] = row.answers
    return search_effect(row, answer, change, metrics), overlap_limits(row.before, answer, depth), answer.ids


def query_replay(score: SearchEffect, ranking: list[str] | None) -> QueryReplay:
    before, low, high = score.values[0] if score.values else (None, None, None)
    if score.label == "not_replayable":
        low = high = None
    after = low if low == high else None
    return QueryReplay(score.id, score.label, ranking, before, after, low, high, score.reason, score.drift)
