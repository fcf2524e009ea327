"""Comparing a candidate run with a baseline under a policy."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ranktrace.internal import InputError
from ranktrace_collector import Location, Store, open_store
from ranktrace_evaluation.findings.changes import changes_between
from ranktrace_evaluation.findings.faults import faults
from ranktrace_evaluation.findings.model import Finding, arranged
from ranktrace_evaluation.findings.runs import RunSample
from ranktrace_evaluation.formats import counted
from ranktrace_evaluation.gate import comparability, regressions
from ranktrace_evaluation.gate.baseline import SUFFIX, is_baseline, read_baseline
from ranktrace_evaluation.gate.checks import check_results, policy_warnings
from ranktrace_evaluation.gate.comparability import QueryPair, Side
from ranktrace_evaluation.gate.policy import Check, Policy, PolicySource, QualityCheck, load_policy
from ranktrace_evaluation.gate.regressions import ScoredPair
from ranktrace_evaluation.gate.results import (
    SEVEREST_FIRST,
    CheckResult,
    ComparedRun,
    Comparison,
    Loss,
    OperatorResult,
    QueryResult,
    severest,
)
from ranktrace_evaluation.metrics import cutoff
from ranktrace_evaluation.reports.rows import ScoredQuery
from ranktrace_evaluation.runs import Run, load_run, read_manifest
from ranktrace_evaluation.statistics import TIE

RunOrFile = str | os.PathLike[str]


def compare(
    baseline: RunOrFile, candidate: RunOrFile, *, policy: PolicySource = None, db: Location = None
) -> Comparison:
    """Judge a candidate against a baseline. Each is a run's name or id, or a file from `save_baseline`.

    `policy` is a YAML or JSON file, or a mapping of the same form. Bad input raises `InputError`; runs that cannot be
    compared give the verdict BLOCK.
    """
    rules = load_policy(policy)
    files = [_file(baseline), _file(candidate)]
    with contextlib.ExitStack() as stack:
        store = None if all(files) else stack.enter_context(open_store(db))
        if store and baseline == candidate:
            _refuse_shared_name(store, str(baseline))
        old, new = (
            load_run(store, str(given)) if store and not file else read_baseline(Path(given))
            for given, file in zip((baseline, candidate), files, strict=True)
        )
    result = compare_runs(old, new, rules)
    return replace(
        result, baseline=replace(result.baseline, path=files[0]), candidate=replace(result.candidate, path=files[1])
    )


def _refuse_shared_name(store: Store, name: str) -> None:
    """Whoever names two runs alike and gives that name twice means both, and would get a PASS of one against itself."""
    if len(ids := [run.id for run in store.runs() if run.name == name]) > 1:
        raise InputError(
            f"{name!r} means its newest run on both sides. For the last two of that name, give {ids[1]} {ids[0]}."
        )


def _file(given: RunOrFile) -> str | None:
    """A run may well share its name with some other file, such as the TREC run that it was made from."""
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"a {type(given).__name__} names no run. Pass a run's name or id, such as `evaluation.run`.")
    named = not isinstance(given, str) or given.endswith(SUFFIX) or is_baseline(Path(given))
    return os.fspath(given) if named else None


def compare_runs(baseline: Run, candidate: Run, policy: Policy) -> Comparison:
    old = Side("baseline", baseline, read_manifest(baseline.manifest))
    new = Side("candidate", candidate, read_manifest(candidate.manifest))
    answers = {query.id: query for query in candidate.queries}
    common = [QueryPair(query, answers[query.id]) for query in baseline.queries if query.id in answers]
    blocks, warnings = comparability.blocks_and_warnings(old, new, common, policy)
    # A failed baseline query is no evidence: scored as zero, it would be a win for any candidate.
    pairs = [pair for pair in common if pair.before.error is None]
    checks = check_results(policy, pairs, comparability.timing_difference(old.manifest, new.manifest))
    ranked = sorted(zip(policy.checks, checks, strict=True), key=lambda both: SEVEREST_FIRST.index(both[1].verdict))
    reasons = (*blocks, *(r.reason for _, r in ranked if (r.verdict == "BLOCK" if blocks else r.verdict != "PASS")))
    quality = [check for check, result in ranked if isinstance(check, QualityCheck) and result.n]
    metrics = list(dict.fromkeys(check.metric for check in quality)) or [candidate.metrics[0]]
    metric, k = metrics[0], cutoff(metrics[:1])
    if blocks:
        checks = [result if result.verdict == "BLOCK" else _undecided(result) for result in checks]
    scored = [
        ScoredPair(p.before, p.after, ScoredQuery(p.before, metrics, k), ScoredQuery(p.after, metrics, k))
        for p in pairs
    ]
    furthest_first = sorted(scored, key=lambda pair: pair.delta(metric))
    lost, gained = regressions.losses(furthest_first, metric)
    operators = tuple(regressions.operator_results(scored, metric))
    return Comparison(
        verdict=severest(result.verdict for result in checks),
        summary=_summary(reasons, checks, "" if blocks else _blame(*ranked[0], lost, operators, pairs, k)),
        reasons=reasons,
        blocks=tuple(blocks),
        baseline=_compared(baseline),
        candidate=_compared(candidate),
        n=len(pairs),
        confidence=policy.confidence,
        fixed_suite=policy.fixed_suite,
        checks=tuple(checks),
        metric=str(metric),
        k=k,
        queries=tuple(map(_query_result, furthest_first)),
        lost=lost,
        gained=gained,
        operators=operators,
        changes=tuple(comparability.changes(old.manifest, new.manifest)),
        warnings=(*warnings, *regressions.candidate_warnings(scored, metric, k), *policy_warnings(policy, checks)),
        findings=_findings(baseline, candidate),
    )


def _findings(baseline: Run, candidate: Run) -> tuple[Finding, ...]:
    before, after = (RunSample(run.queries).pipelines() for run in (baseline, candidate))
    found = [each for sample in after for each in faults(sample)]
    if before and after:
        found += map(after[0].own, changes_between(before[0], after[0]))
    return arranged(found, candidate.accepted)


def _undecided(result: CheckResult) -> CheckResult:
    """Its numbers stay, as a hint; but no view may show it as passed."""
    reason = f"{result.name} is not decided while the comparison is blocked."
    return replace(result, verdict="BLOCK", reason=reason, queries_to_settle=None, p_within=None, p_beyond=None)


def _summary(reasons: Sequence[str], checks: Sequence[CheckResult], blame: str) -> str:
    if blame:
        return f"{reasons[0].removesuffix('.')}; {blame}."
    if reasons:
        # The sentences after the first give a remedy.
        return reasons[0].partition(". ")[0].rstrip(".") + "."
    if len(checks) == 1:
        return checks[0].reason
    return f"{'Both checks' if len(checks) == 2 else 'All ' + counted(len(checks), 'check')} passed; {checks[0].reason}"


def _blame(
    check: Check,
    result: CheckResult,
    lost: Sequence[Loss],
    operators: Sequence[OperatorResult],
    pairs: Sequence[QueryPair],
    k: int,
) -> str:
    """The operator behind most of what a failed check lost, counted on that check's own queries."""
    if result.verdict != "FAIL" or not isinstance(check, QualityCheck) or check.scope.operator:
        return ""
    ids = set(check.queries) or {pair.id for pair in pairs if check.scope.includes(pair.before.metadata)}
    origins = Counter(loss.origin for loss in lost for document in loss.documents if document.query_id in ids)
    origin, count = next(iter(origins.most_common(1)), (None, 0))
    if not all(pair.same_ids for pair in pairs):
        return ""
    if not origins and check.name == str(check.metric):
        fallen = (o.name for o in operators if o.value[1] is not None and o.value[1] < (o.value[0] or 0) - TIE)
        first = next((f", and {name} is the first operator to score lower" for name in fallen), "")
        return f"no relevant document left the top {k}{first}"
    if origin is None:
        return ""
    documents = f"the {counted(origins.total(), 'relevant document')} that left the top {k}"
    share = "" if count == origins.total() else f"{count:,} of "
    return f"{share}{documents} {'traces' if count == 1 else 'trace'} back to {origin}"


def _compared(run: Run) -> ComparedRun:
    return ComparedRun(run.id, run.name, len(run.queries), sum(query.error is not None for query in run.queries), None)


def _query_result(pair: ScoredPair) -> QueryResult:
    traces = pair.before.trace, pair.after.trace
    text = next((trace.query for trace in traces if trace and trace.query), None)
    old, new = (trace.id if trace else None for trace in traces)
    return QueryResult(pair.id, text, pair.old.scores, pair.new.scores, old, new, pair.after.error)
