"""Warnings about a candidate and a policy, on what no check looks for. They leave the verdict as it is."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ranktrace.internal import TEXT_KINDS
from ranktrace_evaluation import formats
from ranktrace_evaluation.formats import duration, listing, some_queries
from ranktrace_evaluation.gate.comparability import QueryPair, call_of
from ranktrace_evaluation.gate.policy import Policy, QualityCheck
from ranktrace_evaluation.gate.regressions import ScoredPair
from ranktrace_evaluation.gate.results import CheckResult
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.slices import sliced
from ranktrace_evaluation.statistics import benjamini_hochberg, paired_effect

_LEAST_SLICE = 5
_SLICE_FALL = 0.02
_SLICES_SHOWN = 5
_FALSE_DISCOVERIES = 0.1
_JUDGED_FALL = 0.1
_SLOWER = 2
_NOTICEABLE_MS = 10


def candidate_warnings(pairs: Sequence[ScoredPair], metric: Metric, k: int) -> Iterator[str]:
    """Failed queries are reported elsewhere, and would only repeat here."""
    if answered := [pair for pair in pairs if pair.after.error is None]:
        yield from _operators(answered)
        yield from _results(answered, k)
        yield from _slices(answered, metric)
        yield from _slowdown(answered)


def policy_warnings(policy: Policy, results: Sequence[CheckResult]) -> Iterator[str]:
    for check, result in zip(policy.checks, results, strict=True):
        if isinstance(check, QualityCheck):
            if result.baseline is not None and result.baseline <= check.margin:
                yield f"{check.name} could not have failed: the baseline scores only {formats.metric(result.baseline)}."
        elif check.percentile and policy.fixed_suite and result.n:
            yield f"{check.name} is judged on one timing of each query, which another run will not repeat exactly."


def _operators(pairs: Sequence[QueryPair]) -> Iterator[str]:
    calls: Counter[str] = Counter()
    emptied: dict[str, list[str]] = defaultdict(list)
    refilled: Counter[str] = Counter()
    errors: dict[str, list[str]] = defaultdict(list)
    for pair in pairs:
        for call in pair.after.trace.calls if pair.after.trace else ():
            was = call_of(pair.before, call.name)
            calls[call.name] += 1
            if call.error is not None and not (was and was.error is not None):
                errors[call.name].append(call.error)
            elif call.kind not in TEXT_KINDS and call.output and call.output.complete:
                had = was is not None and was.output is not None and bool(was.output.ids)
                refilled[call.name] += bool(call.output.ids) and was is not None and not had
                # An operator that was given nothing is not the one to name.
                starved = call.kind != "retrieve" and call.received and not any(r and r.ids for r in call.received)
                if not call.output.ids and not starved and (had or was is None):
                    emptied[call.name].append(pair.id)
    known = {call.name for pair in pairs if pair.before.trace for call in pair.before.trace.calls}
    for name, ids in emptied.items():
        if len(ids) == calls[name]:
            yield f"{name} {'now ' * (name in known)}returns nothing, on every query that calls it ({len(ids):,})."
        elif name in known and len(ids) > refilled[name]:
            yield f"{name} now returns nothing on {some_queries(ids)} where it had candidates."
    for name, found in errors.items():
        error, queries = Counter(found).most_common(1)[0][0], formats.queries(len(found))
        yield f"{name} now fails on {queries}, and the pipeline carries on without it: {error}"


def _results(pairs: Sequence[QueryPair], k: int) -> Iterator[str]:
    for least, what in ((1, "no result"), (k, f"fewer than {k} results")):
        old = sum(len(pair.before.ids) < least for pair in pairs)
        new = [pair for pair in pairs if len(pair.after.ids) < least]
        if len(new) > old:
            ids = listing([pair.id for pair in new if len(pair.before.ids) >= least], 3)
            yield f"queries with {what} rose from {old:,} to {len(new):,} (newly: {ids})."
            return
    judged = Metric("judged", k)
    was = statistics.fmean(judged.score(pair.before.ids, pair.before.judgments) for pair in pairs)
    now = statistics.fmean(judged.score(pair.after.ids, pair.after.judgments) for pair in pairs)
    if was - now > _JUDGED_FALL:
        yield (
            f"{judged} fell from {was:.2f} to {now:.2f}. Unjudged documents count as not relevant, so the candidate "
            "may be better than it scores."
        )


def _slices(pairs: Sequence[ScoredPair], metric: Metric) -> Iterator[str]:
    """Slices that fell, and by clearly more than the whole did."""
    bar = min(statistics.fmean(pair.delta(metric) for pair in pairs), 0) - _SLICE_FALL
    slices = {
        f"{key}={value}": members
        for key, values in sliced((pair, pair.before.metadata) for pair in pairs).items()
        for value, members in values.items()
        if _LEAST_SLICE <= len(members) < len(pairs)
    }
    effects = {name: paired_effect([pair.delta(metric) for pair in members]) for name, members in slices.items()}
    # One-sided, since only a fall is looked for.
    ps = [effect.p_sign_flip / 2 if effect.delta_low < bar else 1.0 for effect in effects.values()]
    fallen = [name for name, p in zip(slices, benjamini_hochberg(ps), strict=True) if p <= _FALSE_DISCOVERIES]
    for name in sorted(fallen, key=lambda name: effects[name].delta_low * effects[name].n)[:_SLICES_SHOWN]:
        sides = zip(*(pair.scores(metric) for pair in slices[name]), strict=True)
        was, now = (formats.metric(statistics.fmean(side)) for side in sides)
        yield f"{metric} fell from {was} to {now} on the {effects[name].n:,} queries with {name}."


def _slowdown(pairs: Sequence[QueryPair]) -> Iterator[str]:
    old, new = (
        statistics.median([query.milliseconds for query in side if query.milliseconds] or [0.0])
        for side in ([pair.before for pair in pairs], [pair.after for pair in pairs])
    )
    if old and new > max(_SLOWER * old, old + _NOTICEABLE_MS):
        yield f"the median search took {duration(new)}, against the baseline's {duration(old)}."
