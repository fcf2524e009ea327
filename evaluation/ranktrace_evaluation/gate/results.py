"""What a comparison finds. Every report is a view of these, and `compare --json` prints them as they are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from ranktrace.internal import Displayable
from ranktrace_evaluation import formats
from ranktrace_evaluation.findings.model import Finding
from ranktrace_evaluation.gate.policy import COST

Verdict = Literal["PASS", "FAIL", "HOLD", "BLOCK"]
SEVEREST_FIRST: tuple[Verdict, ...] = ("BLOCK", "FAIL", "HOLD", "PASS")


def severest(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=SEVEREST_FIRST.index, default="BLOCK")


@dataclass(frozen=True)
class ComparedRun:
    run: str
    name: str
    n: int
    failed: int
    path: str | None
    """The baseline file that it was read from, whose traces are not in the store. None for a stored run."""


@dataclass(frozen=True)
class CheckResult:
    """A number is None where it does not apply or is not known."""

    name: str
    """The check in words, such as `recall@100 at bm25 for lang=de`."""
    metric: str
    """What it checks: a metric, a latency percentile or `cost_per_1000`."""
    limit: str
    """What the check allows, in words."""
    verdict: Verdict
    """The verdict on this check alone."""
    reason: str
    """Why it got that verdict."""
    n: int = 0
    """How many queries it was decided on."""
    baseline: float | None = None
    """The baseline's value: a metric's mean, a time in milliseconds, or the cost of 1,000 searches."""
    candidate: float | None = None
    """The candidate's value, in the same unit."""
    delta: float | None = None
    """Candidate minus baseline. Higher is better, except for latency and cost."""
    interval: tuple[float | None, float | None] | None = None
    """Each end is a one-sided bound at the policy's confidence, or None if there are too few queries to bound it.
    There is no interval when the check is judged on its observed values."""
    interval_of: Literal["delta", "candidate", "increase"] = "delta"
    """What `interval` is about. `increase` is `delta` as a share of the baseline's value."""
    wins: int | None = None
    """How many queries score higher in the candidate. None for latency and cost."""
    losses: int | None = None
    """How many queries score lower."""
    ties: int | None = None
    """How many queries score the same."""
    judged: tuple[float, float] | None = None
    """The judged share of the top k, in the baseline and in the candidate."""
    p_within: float | None = None
    """The p-value of the test for a PASS. A small one shows that the change is within the limit."""
    p_beyond: float | None = None
    """The p-value of the test for a FAIL, after Holm's correction. A small one shows that it is beyond the limit."""
    queries_to_settle: int | None = None
    """For a HOLD: about how many queries like these, in all, would decide it."""


@dataclass(frozen=True)
class QueryResult:
    query_id: str
    query: str | None
    baseline: Mapping[str, float]
    """The query's score on each metric, in the baseline."""
    candidate: Mapping[str, float]
    """The same in the candidate."""
    baseline_trace: str | None
    """The id of its trace in the baseline. None if it has none."""
    candidate_trace: str | None
    """The same in the candidate."""
    error: str | None
    """Why it failed in the candidate. None if it did not."""


@dataclass(frozen=True)
class LostDocument:
    query_id: str
    id: str
    """The document's id, as it is stored."""
    baseline_rank: int
    """Its final rank in the baseline, from 1."""
    account: str
    """What became of it in the candidate, as a sentence."""


@dataclass(frozen=True)
class Loss:
    """Relevant documents that left the top k in the same way."""

    reason: str
    """That way in words, such as `dropped by merge`."""
    cause: str
    """What became of them in the candidate. See docs/explain.md#causes."""
    operator: str | None
    """The operator at which they fell out. None if it was no one operator."""
    origin: str | None
    """The operator at which they began to do worse than in the baseline: `operator`, or one before it."""
    count: int
    """How many documents these are."""
    documents: tuple[LostDocument, ...]
    """The documents. Those of the queries that fell furthest come first."""


@dataclass(frozen=True)
class OperatorResult:
    """Each pair is the baseline's mean and the candidate's, with None for a run that has no such figure.

    A search that failed before the operator counts as zero.
    """

    name: str
    kind: str
    value: tuple[float | None, float | None]
    """The comparison's `metric`, on the operator's output."""
    recall: tuple[float | None, float | None]
    """Recall over its whole output."""
    candidates: tuple[float | None, float | None]
    """The length of its output."""


@dataclass(frozen=True)
class PipelineChange:
    """One difference between the runs."""

    what: str
    """What differs, such as `merge.k`."""
    baseline: str | None
    """Its value in the baseline. None if that run does not have it."""
    candidate: str | None
    """The same in the candidate."""


@dataclass(frozen=True)
class Comparison(Displayable):
    verdict: Verdict
    """The most severe verdict of any check, or BLOCK if there are `blocks`. See docs/gate.md."""
    summary: str
    """The verdict and its main reason, in one sentence."""
    reasons: tuple[str, ...]
    """Everything that stands between the candidate and a PASS, the most severe first."""
    blocks: tuple[str, ...]
    """Those of the reasons that concern the runs as a whole. If there are any, no check is decided."""
    baseline: ComparedRun
    """The run that is compared with."""
    candidate: ComparedRun
    """The run that would replace it."""
    n: int
    """How many queries were compared."""
    confidence: float
    """The policy's one-sided confidence, such as 0.95."""
    fixed_suite: bool
    """Whether the policy judges the observed values, with no statistical test."""
    checks: tuple[CheckResult, ...]
    """The result of each check of the policy."""
    metric: str
    """The metric of the quality check that did worst. `queries` and `operators` go by it."""
    k: int
    """The last rank that counts for `lost` and `gained`."""
    queries: tuple[QueryResult, ...]
    """Each query's scores. Those that fell furthest come first."""
    lost: tuple[Loss, ...]
    """The relevant documents that left the top k, grouped by how. The largest group comes first."""
    gained: int
    """How many relevant documents entered the top k."""
    operators: tuple[OperatorResult, ...]
    """The figures after each operator, in both runs."""
    changes: tuple[PipelineChange, ...]
    """How the runs differ in operators, parameters, revisions, packages and git commit."""
    warnings: tuple[str, ...]
    findings: tuple[Finding, ...] = ()
    """The candidate's faults, and how its operators behave differently from the baseline's. They decide no verdict."""


def figure(metric: str, value: float | None, *, signed: bool = False) -> str:
    """A check's value, in the unit of its metric."""
    if metric.startswith("latency"):
        return formats.duration(value, sign=signed)
    if metric == COST:
        return formats.amount(value, sign=signed)
    return formats.signed(value) if signed else formats.metric(value)
