"""A policy's checks: their values in both runs, and each verdict in words. One that lacks its evidence is refused."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ranktrace.internal import PIPELINE, TEXT_KINDS, Call, InputError
from ranktrace_evaluation import formats
from ranktrace_evaluation.formats import counted, exact_percent, listing, some_queries
from ranktrace_evaluation.gate import significance
from ranktrace_evaluation.gate.comparability import QueryPair, call_of
from ranktrace_evaluation.gate.policy import COST, BudgetCheck, Check, CheckScope, Policy, QualityCheck
from ranktrace_evaluation.gate.results import CheckResult, figure
from ranktrace_evaluation.gate.significance import COST_HEADROOM, Decision, Evidence, FixedSuiteTest, Sampled, Values
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.runs import JudgedQuery, cost
from ranktrace_evaluation.slices import sliced
from ranktrace_evaluation.statistics import TIE, paired_effect


class NoEvidence(Exception):
    """Why a check cannot be judged."""


@dataclass(frozen=True)
class CheckValues:
    evidence: Evidence
    before: Values
    after: Values
    """For each query that counts. Where a check lists its queries, they are those, in its order."""
    baseline: float | None
    candidate: float
    judged: tuple[float, float] | None = None


def check_results(policy: Policy, pairs: Sequence[QueryPair], timing_difference: str | None) -> list[CheckResult]:
    """In the policy's order. `timing_difference` is why the runs' latencies are not comparable, if they are not."""
    measured, results = {}, {}
    for check in policy.checks:
        try:
            if timing_difference and isinstance(check, BudgetCheck) and check.percentile and check.relative:
                raise NoEvidence(f"{timing_difference}. Evaluate both alike on one machine, or set a `max` instead")
            measured[check] = _measure(check, pairs, fixed_suite=policy.fixed_suite)
        except (NoEvidence, InputError) as cause:
            reason = f"{check.name} cannot be judged: {str(cause).rstrip('.')}."
            results[check] = CheckResult(check.name, str(check.metric), _limit(check), "BLOCK", reason)
    decisions = significance.decide([each.evidence for each in measured.values()], policy.confidence)
    for (check, found), decision in zip(measured.items(), decisions, strict=True):
        results[check] = _result(check, found, decision, policy)
    return [results[check] for check in policy.checks]


def policy_warnings(policy: Policy, results: Sequence[CheckResult]) -> Iterator[str]:
    for check, result in zip(policy.checks, results, strict=True):
        if isinstance(check, QualityCheck):
            if result.baseline is not None and result.baseline <= check.margin:
                yield f"{check.name} could not have failed: the baseline scores only {formats.metric(result.baseline)}."
        elif check.percentile and policy.fixed_suite and result.n:
            yield f"{check.name} is judged on one timing of each query, which another run will not repeat exactly."


def _measure(check: Check, pairs: Sequence[QueryPair], *, fixed_suite: bool) -> CheckValues:
    """`pairs` are those on which the baseline did not fail. Raises NoEvidence."""
    if not pairs:
        raise NoEvidence("there is no query that both runs have and that the baseline answered")
    pairs = _sliced(pairs, check.scope)
    if isinstance(check, QualityCheck):
        measured = _quality(check, _listed(pairs, check.queries))
        fixed_suite = fixed_suite or bool(check.queries)
    else:
        measured = _cost(check, pairs) if check.percentile is None else _latency(check, check.percentile / 100, pairs)
    return replace(measured, evidence=FixedSuiteTest(_within(check, measured))) if fixed_suite else measured


def _within(check: Check, found: CheckValues) -> bool:
    """By the observed values alone."""
    if isinstance(check, QualityCheck):
        falls = found.before - found.after
        return bool((falls.max() if check.queries else falls.mean()) <= check.margin + TIE)
    allowed = (1 + check.limit) * (found.baseline or 0.0) if check.relative else check.limit
    return found.candidate <= allowed * (1 + TIE)


def _sliced(pairs: Sequence[QueryPair], scope: CheckScope) -> Sequence[QueryPair]:
    if moved := [p.id for p in pairs if scope.includes(p.before.metadata) != scope.includes(p.after.metadata)]:
        raise NoEvidence(
            f"the runs disagree on whether {some_queries(moved)} belong to the slice. "
            "Evaluate both with the same queries file"
        )
    if chosen := [pair for pair in pairs if scope.includes(pair.before.metadata)]:
        return chosen
    slices = sliced((pair, pair.before.metadata) for pair in pairs)
    for key, _ in scope.slice:
        if key not in slices:
            known = f"The keys are {listing(sorted(slices))}" if slices else "These queries have no metadata"
            raise NoEvidence(f"no query has the metadata key {key!r}. {known}")
    known = "; ".join(f"{key} is one of {listing(sorted(slices[key]))}" for key, _ in scope.slice)
    raise NoEvidence(f"no query is in the slice. In these queries, {known}")


def _listed(pairs: Sequence[QueryPair], ids: Sequence[str]) -> Sequence[QueryPair]:
    by_id = {pair.id: pair for pair in pairs}
    if absent := [id for id in ids if id not in by_id]:
        raise NoEvidence(f"it lists {some_queries(absent)} that a run lacks, or on which the baseline failed")
    return [by_id[id] for id in ids] or pairs


def _require(operator: str | None, side: str, queries: Sequence[JudgedQuery]) -> None:
    if operator is None or any(call_of(query, operator) for query in queries):
        return
    names = [call.name for query in queries if query.trace for call in query.trace.calls]
    known = f"Its operators are {listing(names)}" if names else "It has no traced operators"
    raise NoEvidence(f"the {side} never called {operator!r} on these queries. {known}")


def _quality(check: QualityCheck, pairs: Sequence[QueryPair]) -> CheckValues:
    metric, operator = check.metric, check.scope.operator
    _require(operator, "baseline", [pair.before for pair in pairs])
    if operator is not None:
        # Where the baseline has no output to measure against, a zero would hand the candidate a win.
        pairs = [pair for pair in pairs if (call := call_of(pair.before, operator)) and call.error is None]
        if not pairs or len(pairs) < len(check.queries):
            raise NoEvidence(f"in the baseline, {operator} failed or was not called on queries that the check needs")
    _require(operator, "candidate", [pair.after for pair in pairs])
    sides = [pair.before for pair in pairs], [pair.after for pair in pairs]
    lists = [[(_ranking(query, operator, metric.k), query.judgments) for query in side] for side in sides]
    before, after = (np.array([metric.score(*answer) for answer in side]) for side in lists)
    if not before.any() and not after.any():
        raise NoEvidence(
            "both runs score zero on every query, so nothing could regress. Check that the pipeline and the judgments "
            "use the same kind of id"
        )
    judged = Metric("judged", metric.k)
    old, new = (math.fsum(judged.score(*answer) for answer in side) / len(side) for side in lists)
    shown = significance.mean_evidence(after - before, check.margin)
    return CheckValues(shown, before, after, float(before.mean()), float(after.mean()), (old, new))


def _ranking(query: JudgedQuery, operator: str | None, k: int | None) -> list[str]:
    """Nothing, if the call failed or was not made."""
    call = call_of(query, operator)
    if call is None or call.error is not None or (operator is None and query.error is not None):
        return []
    if call.kind in TEXT_KINDS:
        raise NoEvidence(f"{call.name} returns text, not candidates. Name an operator that follows it")
    if call.output is None or not (call.output.complete or len(call.output.ids) >= (k or math.inf)):
        raise NoEvidence(f"the output of {call.name} is not recorded in full for query {query.id}")
    return call.output.ids


def _latency(check: BudgetCheck, share: float, pairs: Sequence[QueryPair]) -> CheckValues:
    operator = check.scope.operator
    _require(operator, "candidate", [pair.after for pair in pairs])
    old, new = _timings([pair.before for pair in pairs], operator), _timings([pair.after for pair in pairs], operator)
    if check.relative:
        _require(operator, "baseline", [pair.before for pair in pairs])
    for side, times in (("candidate", new), ("baseline", old))[: 1 + check.relative]:
        if not any(0 < time < math.inf for time in times.values()):
            raise NoEvidence(f"the {side} has no timings. A TREC run has none, nor has a search that failed")
    before, after = np.array(list(old.values())), np.array(list(new.values()))
    if check.relative:
        shown = significance.increase_evidence(before, after, share, check.limit)
    else:
        shown = significance.percentile_evidence(after, share, check.limit)
    baseline = significance.percentile(before, share) if before.any() else None
    if check.relative and baseline == math.inf:
        raise NoEvidence(f"{operator} failed too often in the baseline for it to have this percentile")
    return CheckValues(shown, before, after, baseline, significance.percentile(after, share))


def _timings(queries: Sequence[JudgedQuery], operator: str | None) -> dict[str, float]:
    """A failure never answered, so it is slower than any limit; leaving it out would reward timing out."""
    timings = {}
    for query in queries:
        calls = _calls(query, operator) if operator else list(filter(None, [call_of(query, None)]))
        if query.error is not None or any(call.error is not None for call in calls):
            timings[query.id] = math.inf
        elif calls and not query.warmup:
            timings[query.id] = sum(call.milliseconds for call in calls)
    return timings


def _calls(query: JudgedQuery, operator: str | None) -> list[Call]:
    """Every call of an operator; or with no name, every call and the pipeline's own."""
    calls = (*query.trace.calls, query.trace.root) if query.trace else ()
    return [call for call in calls if call and operator in (None, call.operator, call.name)]


def _cost(check: BudgetCheck, pairs: Sequence[QueryPair]) -> CheckValues:
    operator = check.scope.operator
    # A search that failed stopped early, and would look cheap.
    pairs = [pair for pair in pairs if pair.after.error is None]
    _require(operator, "candidate", [pair.after for pair in pairs])
    old, new = [_calls(pair.before, operator) for pair in pairs], [_calls(pair.after, operator) for pair in pairs]
    was, now = _prices(old), _prices(new)
    if unpriced := sorted(name for name, priced in now.items() if was.get(name) and not priced):
        raise NoEvidence(f"{listing(unpriced)} declared a price in the baseline, and declares none now")
    # With no price at all, the candidate is known to be free only if it kept some of the baseline's free operators.
    freed = any(was.values()) and len(now) > 1 and now.keys() <= was.keys()
    for side, known in (
        ("candidate", freed or any(now.values())),
        ("baseline", any(was.values()) or not check.relative),
    ):
        if not known:
            raise NoEvidence(f"the {side} declares no price. Give an operator `cost=` or `cost_per_candidate=`")
    before, after = (np.array([1000 * math.fsum(map(cost, calls)) for calls in side]) for side in (old, new))
    if min(before.min(), after.min()) < 0 or not max(before.max(), after.max()):
        raise NoEvidence("the declared prices come to nothing, or less")
    shown = significance.cost_evidence(before, after, check.limit, relative=check.relative)
    baseline = float(before.mean()) if any(was.values()) else None
    return CheckValues(shown, before, after, baseline, float(after.mean()))


def _prices(searches: Sequence[Sequence[Call]]) -> dict[str, bool]:
    """Whether each operator, and the pipeline itself, declares one."""
    priced: dict[str, bool] = {}
    for call in (call for calls in searches for call in calls):
        name = "the pipeline" if call.position == PIPELINE else call.operator
        priced[name] = priced.get(name, False) or bool(call.wiring.cost or call.wiring.cost_per_candidate)
    return priced


def _limit(check: Check) -> str:
    if isinstance(check, QualityCheck):
        return f"a fall of {check.margin:g}" if check.margin else "no fall"
    if check.relative:
        return f"a rise of {exact_percent(check.limit)}" if check.limit else "no rise"
    return f"{check.limit:,.12g}{' ms' if check.percentile else ''}"


def _known(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _result(check: Check, found: CheckValues, decision: Decision, policy: Policy) -> CheckResult:
    baseline, candidate = _known(found.baseline), _known(found.candidate)
    result = CheckResult(
        name=check.name,
        metric=str(check.metric),
        limit=_limit(check),
        verdict=decision.verdict,
        reason="",
        n=len(found.after),
        baseline=baseline,
        candidate=candidate,
        delta=None if baseline is None or candidate is None else candidate - baseline,
        judged=found.judged,
        p_beyond=decision.p_beyond,
    )
    if isinstance(check, QualityCheck):
        effect = paired_effect(found.after - found.before)
        result = replace(result, wins=effect.wins, losses=effect.losses, ties=effect.ties)
    elif not check.relative or check.percentile:
        result = replace(result, interval_of="increase" if check.relative else "candidate")
    needed = None
    if isinstance(found.evidence, Sampled):
        low, high = found.evidence.bounds(policy.confidence)
        result = replace(result, interval=(_known(low), _known(high)), p_within=found.evidence.p_within)
        if result.verdict == "HOLD":
            # A FAIL must clear Holm's first step, whose level is shared among the checks.
            sharing = len(policy.checks) if found.evidence.p_beyond < found.evidence.p_within else 1
            needed = found.evidence.needed(1 - (1 - policy.confidence) / sharing)
            needed = needed and max(needed, result.n + 1, policy.min_queries)
    if isinstance(check, QualityCheck) and check.queries:
        return replace(result, reason=_of_listed(check, found))
    if result.verdict == "PASS" and result.n < policy.min_queries:
        few = f"the policy asks for {policy.min_queries:,} queries and this check has {result.n:,}"
        reason = f"{_movement(result)}, but {few}."
        return replace(result, verdict="HOLD", queries_to_settle=policy.min_queries, reason=reason)
    result = replace(result, queries_to_settle=needed)
    return replace(result, reason=f"{_movement(result)}{_finding(check, result, found, policy)}.")


def _movement(result: CheckResult) -> str:
    old, new = figure(result.metric, result.baseline), figure(result.metric, result.candidate)
    if not new:
        return f"{result.name} falls among the searches that failed"
    if not old:
        return f"{result.name} is {new}"
    if old == new:
        return f"{result.name} stayed at {new}"
    return f"{result.name} {'rose' if (result.delta or 0) > 0 else 'fell'} from {old} to {new}"


def _finding(check: Check, result: CheckResult, found: CheckValues, policy: Policy) -> str:
    if isinstance(check, QualityCheck):
        bound = f"the margin of {check.margin:g}"
        breach = f"a fall of more than {check.margin:g}" if check.margin else "a fall"
    elif check.relative:
        rise = exact_percent(check.limit)
        bound, breach = f"the limit of +{rise}", f"a rise of more than {rise}"
    else:
        bound, breach = f"the limit of {result.limit}", f"more than {result.limit}"
    if not isinstance(found.evidence, Sampled):
        return f" on the fixed suite, {'within' if result.verdict == 'PASS' else 'beyond'} {bound}"
    sure = f"with {exact_percent(policy.confidence)} confidence"
    if result.verdict == "PASS":
        assumed = f", if no search costs over {COST_HEADROOM} times the costliest seen" if check.metric == COST else ""
        return f", which rules out {breach} {sure}{assumed}"
    if result.verdict == "FAIL":
        return f", which is beyond {bound} {sure}"
    queries = formats.queries(result.n)
    if found.evidence.p_beyond <= 1 - policy.confidence:
        doubt = f", which is beyond {bound} taken alone, but may be chance among several checks"
    elif found.evidence.p_beyond < found.evidence.p_within and not _within(check, found):
        doubt = f", which is beyond {bound}, but on {queries} that may be chance"
    else:
        doubt = f", but {queries} cannot rule out {breach}"
    if result.queries_to_settle:
        return f"{doubt}; about {result.queries_to_settle:,} queries like these would settle it"
    if isinstance(check, QualityCheck) and not check.margin:
        return f"{doubt}; on a sample, only a significant improvement passes a margin of 0"
    return f"{doubt}; it lies so near the limit that more queries are unlikely to settle it"


def _of_listed(check: QualityCheck, found: CheckValues) -> str:
    scores = zip(check.queries, found.before, found.after, strict=True)
    fallen = [
        f"{id} ({formats.metric(old)} to {formats.metric(new)})"
        for id, old, new in sorted(scores, key=lambda q: q[2] - q[1])
        if old - new > check.margin + TIE
    ]
    fell = f"{check.metric}{check.scope} fell" + (f" by more than {check.margin:g}" if check.margin else "")
    listed = counted(len(check.queries), "listed query", "listed queries")
    return f"{fell} on {len(fallen)} of {listed}: {listing(fallen, 5)}." if fallen else f"{fell} on none of {listed}."
