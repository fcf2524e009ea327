"""Whether each operator does its job: the list of checks, and the findings that are made of what they see."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ranktrace_evaluation.diagnosis.graph import UNTRACED
from ranktrace_evaluation.findings import conditions
from ranktrace_evaluation.findings.checks import cuts, errors, lanes, order, rewrites, scores
from ranktrace_evaluation.findings.extent import Extent, extent
from ranktrace_evaluation.findings.model import EXAMPLES, SEVERITIES, Finding, PipelineSample, SampledSearch, iso_time
from ranktrace_evaluation.findings.onset import Onset
from ranktrace_evaluation.findings.operators import Evidence, Operator, operators_of
from ranktrace_evaluation.formats import counted, percent, shortened
from ranktrace_evaluation.statistics import share_interval

Harm = Literal["order", "recall", "drops"]
"""It ranks them low, fails to find them, or drops them itself."""

_RANKERS = ("retrieve", "fuse", "rerank")
_CUTTERS = ("filter", "select", UNTRACED)
_JOINERS = ("fuse", UNTRACED, "select", "filter", "rerank")
_LISTS = (*_RANKERS, *_CUTTERS, "expand")
_ALL = (*_LISTS, "rewrite", "route", "generate")


@dataclass(frozen=True)
class FaultCheck:
    function: Callable[[Operator], Evidence | None]
    """Its name is the finding's `check`, and a heading in docs/diagnose.md."""
    kinds: Collection[str]
    """Of the operators that it is asked about."""
    symptom_of: Collection[str] = ()
    """Checks earlier in the list. It is not reported where one of them found a fault in the same searches."""
    by_request: bool = False
    """A caller may ask for this. It is then only a notice if an argument tells its searches from the others."""
    by_input: bool = False
    """The same, if a kind of query or of input list does. It is a change if such queries were free of it before."""
    harm: Harm | None = "order"
    """How it costs a result its relevant documents, if it does."""

    @property
    def name(self) -> str:
        return self.function.__name__


_BAD_QUERY = ("rewrite_is_not_a_query", "rewrite_is_constant", "rewrite_of_another_query", "query_is_constant")
_BAD_SCORES = (*_BAD_QUERY, "scores_are_nan", "scores_all_equal")
_DISORDER = (*_BAD_SCORES, "not_in_score_order", "worst_first", "fusion_reverses_a_lane")

CHECKS = (
    FaultCheck(errors.fails, _ALL, harm="recall"),
    FaultCheck(errors.fails_behind_a_fallback, _ALL, harm="recall"),
    FaultCheck(rewrites.rewrite_is_not_a_query, ["rewrite"], harm="recall"),
    FaultCheck(rewrites.rewrite_is_constant, ["rewrite"], _BAD_QUERY[:1], harm="recall"),
    FaultCheck(rewrites.rewrite_of_another_query, ["rewrite"], _BAD_QUERY, harm="recall"),
    FaultCheck(rewrites.query_is_constant, ["retrieve", "rerank"], _BAD_QUERY[:-1]),
    FaultCheck(rewrites.rewrite_has_no_effect, ["rewrite"], _BAD_QUERY, by_request=True, harm="recall"),
    FaultCheck(lanes.lane_is_empty, ["retrieve"], _BAD_QUERY, by_request=True, by_input=True, harm="recall"),
    FaultCheck(scores.scores_are_nan, _LISTS, (*_BAD_QUERY, "scores_are_nan")),
    FaultCheck(scores.scores_all_equal, _RANKERS, _BAD_SCORES, by_request=True, by_input=True),
    FaultCheck(scores.padding_as_hits, ["retrieve"], _BAD_SCORES),
    FaultCheck(scores.index_has_duplicates, ["retrieve"]),
    FaultCheck(scores.same_results_for_other_queries, ["retrieve"], _BAD_SCORES, harm="recall"),
    FaultCheck(scores.hub_documents, ["retrieve"], (*_BAD_SCORES, "same_results_for_other_queries")),
    FaultCheck(lanes.lanes_share_no_ids, _JOINERS, (*_BAD_SCORES, "same_results_for_other_queries"), harm="recall"),
    FaultCheck(lanes.lanes_are_identical, _JOINERS, _BAD_SCORES, harm="recall"),
    FaultCheck(order.not_in_score_order, _RANKERS, (*_BAD_SCORES, "padding_as_hits"), by_request=True),
    FaultCheck(lanes.fusion_reverses_a_lane, ["fuse", UNTRACED], _DISORDER[:-2]),
    FaultCheck(order.worst_first, (*_RANKERS, *_CUTTERS), _DISORDER, by_request=True),
    FaultCheck(order.reranker_keeps_order, ["rerank"], _BAD_SCORES, by_request=True, by_input=True),
    FaultCheck(order.order_is_unused, ["rerank"], _BAD_SCORES, by_request=True),
    FaultCheck(order.order_is_lost, ("fuse", "expand", *_CUTTERS), (*_DISORDER, "order_is_unused"), by_request=True),
    FaultCheck(lanes.scores_on_different_scales, ["fuse", UNTRACED], _DISORDER),
    FaultCheck(lanes.fusion_overwrites_scores, ["fuse"], (*_DISORDER, "scores_on_different_scales")),
    FaultCheck(
        lanes.fusion_ignores_a_lane,
        ["fuse", UNTRACED],
        (*_DISORDER, "lanes_are_identical", "scores_on_different_scales", "fusion_overwrites_scores"),
        by_request=True,
    ),
    FaultCheck(cuts.threshold_keeps_the_worst, ("retrieve", "rerank", *_CUTTERS), _DISORDER, harm="recall"),
    FaultCheck(scores.threshold_is_ignored, _LISTS, harm=None),
    FaultCheck(
        cuts.cut_drops_the_best,
        ("rerank", *_CUTTERS),
        (*_DISORDER, "threshold_keeps_the_worst"),
        by_request=True,
        harm="drops",
    ),
    FaultCheck(cuts.starves_the_results, _LISTS, (*_BAD_SCORES, "threshold_keeps_the_worst"), harm="drops"),
    FaultCheck(cuts.lookup_loses_hits, ["expand"], harm="drops"),
    FaultCheck(cuts.results_carried_over, ("fuse", "filter", "rerank", "select"), ["results_carried_over"]),
    FaultCheck(cuts.repeated_documents, _LISTS, ["padding_as_hits", "results_carried_over"]),
    FaultCheck(cuts.filter_is_bypassed, ["filter"], harm=None),
    FaultCheck(cuts.output_is_unused, (*_RANKERS, "filter", "select"), ["order_is_unused"], by_request=True),
    FaultCheck(
        lanes.depth_is_ignored,
        ["retrieve", "rerank", "select"],
        ["repeated_documents", "results_carried_over", "cut_drops_the_best"],
        harm="recall",
    ),
    FaultCheck(cuts.reranker_has_no_choice, ["rerank"], ["starves_the_results"], harm=None),
    FaultCheck(cuts.filter_drops_nothing, ["filter"], ["threshold_keeps_the_worst", "threshold_is_ignored"], harm=None),
)
"""Causes come before their symptoms."""


@dataclass(frozen=True)
class SeenFault:
    finding: Finding
    harm: Harm | None
    traces: Mapping[str, float]
    """For each search that was read, the chance that it has the fault."""

    def is_in(self, trace: str) -> bool:
        return self.traces.get(trace, self.finding.share) > 0.95


def faults(sample: PipelineSample) -> list[Finding]:
    """Faults, and what may be a fault or a design: a change if it is new, or else a notice."""
    return [each.finding for each in seen_faults(sample)]


def seen_faults(sample: PipelineSample) -> list[SeenFault]:
    operators = operators_of(sample.searches)
    found: dict[tuple[str, str], Evidence] = {}
    causes: list[tuple[str, Evidence]] = []
    for check in CHECKS:
        for operator in operators:
            evidence = check.function(operator) if operator.kind in check.kinds else None
            if evidence is None or _is_a_symptom(evidence, check, causes):
                continue
            if evidence.severity == "fault":
                causes.append((check.name, evidence))
            requested = check.by_request and conditions.argument(evidence.nodes, operator.calls)
            if asked := requested or (check.by_input and conditions.kind_of_input(evidence.nodes, operator.calls)):
                severity = evidence.severity if asked == conditions.LONG else "notice"
                # The calls that could not be checked need not meet the condition as often as the rest.
                did = f"{evidence.did.rstrip(',')}, when {asked},"
                evidence = replace(evidence, severity=severity, did=did, unclear=())
            excused = check.by_input and evidence.severity == "notice" and not requested
            if excused and conditions.is_new(evidence.nodes, operator.calls):
                advice = f"earlier searches for such queries did not show this; {evidence.advice}"
                evidence = replace(evidence, severity="change", advice=advice)
            key = check.name, evidence.operator or operator.name
            found[key] = _merged(evidence, found[key]) if key in found else evidence
    harms, read = {check.name: check.harm for check in CHECKS}, {each.trace.id: 0.0 for each in sample.searches}
    seen = []
    for (name, culprit), evidence in found.items():
        calls = evidence.nodes, evidence.clear, evidence.unclear
        where = extent(sample.searches, *([each.search for each in some] for some in calls))
        traces = read | {each.trace.id: chance.mean for each, chance in where.unclear.items()}
        traces |= {each.trace.id: 1.0 for each in where.seen}
        seen.append(SeenFault(sample.own(_finding(name, culprit, evidence, where, sample)), harms[name], traces))
    others = *_rare_failures(sample), *_failures_outside_operators(sample)
    return [*seen, *(SeenFault(sample.own(each), None, {}) for each in others)]


def _merged(*both: Evidence) -> Evidence:
    """Of an operator that is called several times in a search: each call may show the fault in other searches."""
    best, other = sorted(both, key=lambda each: (SEVERITIES.index(each.severity), -len(each.nodes)))
    return replace(best, nodes=[*best.nodes, *other.nodes]) if best.did == other.did else best


def _is_a_symptom(evidence: Evidence, check: FaultCheck, causes: Sequence[tuple[str, Evidence]]) -> bool:
    for name, cause in causes:
        if name in check.symptom_of:
            at = set(cause.nodes)
            rewritten = {each.search for each in at if each.kind == "rewrite"}
            explained = (
                each in at or each.search in rewritten or not at.isdisjoint((*each.upstream, *each.downstream[:1]))
                for each in evidence.nodes
            )
            if sum(explained) >= 0.7 * len(evidence.nodes):
                return True
    return False


def _finding(check: str, name: str | None, evidence: Evidence, found: Extent, sample: PipelineSample) -> Finding:
    seen, began, whole = found.seen, found.onset, len(sample.searches) >= sample.n
    known = None if found.estimated else len(seen) if whole else _failures(check, name, seen, sample)
    share, low, high = found.shares(sample.n)
    if not whole:
        low, high = _interval(low, sample.searches)[0], _interval(high, sample.searches)[1]
    where = _of(known, sample.n) if known else f"an estimated {percent(round(share, 9))} of searches"
    where += f", judging by the {found.checked:,} that could be checked" * found.estimated
    return Finding(
        check,
        evidence.severity,
        name,
        _sentence(name, evidence, where, began),
        searches=known or (found.searches if found.estimated else len(seen)),
        share=known / sample.n if known else share,
        traces=tuple(each.trace.id for each in sorted(seen, key=lambda each: each.trace.id)[: -EXAMPLES - 1 : -1]),
        since=None if began.since_ms is None else iso_time(began.since_ms),
        version=began.version,
        revision=began.revision,
        interval=None if known else (low, high),
    )


def _failures(check: str, name: str | None, seen: Sequence[SampledSearch], sample: PipelineSample) -> int | None:
    """The store's count of these searches, where they are all that it has counted: one failed call in each."""
    counts = sample.counts.get(name or "")
    if not counts or counts.calls > sample.n or check not in ("fails", "fails_behind_a_fallback"):
        return None
    hidden = check != "fails"
    failed = (each for each in sample.searches for call in each.trace.calls if call.operator == name and call.error)
    alike = [each for each in failed if each.trace.root and hidden == (each.trace.root.error is None)]
    return None if len(alike) != len(seen) else counts.hidden if hidden else counts.failed - counts.hidden


def _of(seen: int, n: int) -> str:
    searches = counted(n, "search", "searches")
    return f"{seen:,} of {searches}" if seen < n else f"all {searches}" if n > 1 else "the one search"


def _sentence(name: str | None, evidence: Evidence, where: str, began: Onset) -> str:
    example = f" ({shortened(evidence.example, 160)})" if evidence.example else ""
    subject = "The pipeline's own code" if name is None else f"The {name}" if name.startswith(f"{UNTRACED} ") else name
    return f"{subject} {evidence.did} in {where}{began.words}{example}: {evidence.advice}."


def _interval(share: float, searches: Sequence[SampledSearch]) -> tuple[float, float]:
    """Wilson's, for as many searches of equal weight as would tell as much."""
    n = math.fsum(each.weight for each in searches) ** 2 / math.fsum(each.weight**2 for each in searches)
    return share_interval(share, n)


def _rare_failures(sample: PipelineSample) -> Iterator[Finding]:
    """A sample misses errors that are rare, and the store has counted them all."""
    sampled = {call.operator for search in sample.searches for call in search.trace.calls if call.error is not None}
    for name, counts in sample.counts.items():
        if counts.failed and name not in sampled:
            seen = counts.hidden or min(counts.failed, sample.n)
            check = errors.fails_behind_a_fallback if counts.hidden else errors.fails
            did = "failed, and the search went on without it," if counts.hidden else "failed"
            summary = f"{name} {did} in {_of(seen, sample.n)}: open one of them to see the error."
            yield Finding(check.__name__, "notice", name, summary, seen, seen / sample.n, counts.failures[:EXAMPLES])


def _failures_outside_operators(sample: PipelineSample) -> Iterator[Finding]:
    seen = [
        each
        for each in sample.searches
        if each.trace.root and each.trace.root.error is not None
        if not each.trace.calls or each.trace.calls[-1].error is None
        if all(call.error != each.trace.root.error for call in each.trace.calls)
    ]
    if seen:
        [(error, _)] = Counter(each.trace.root.error for each in seen if each.trace.root).most_common(1)
        regular = len(seen) >= min(len(sample.searches), max(3, 0.03 * len(sample.searches)))
        advice = "no operator raised the error, so look at the code between the operators"
        evidence = Evidence("fault" if regular else "notice", (), "failed", advice, " ".join((error or "").split()))
        yield _finding(errors.fails.__name__, None, evidence, extent(sample.searches, seen), sample)
