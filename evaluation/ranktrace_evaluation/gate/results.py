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
    """The baseline file that it was read from. Its traces are then not in the store."""


@dataclass(frozen=True)
class CheckResult:
    """A number is None where it does not apply or is not known."""

    name: str
    """Such as `recall@100 at bm25 for lang=de`."""
    metric: str
    limit: str
    """What the check allows, in words."""
    verdict: Verdict
    reason: str
    n: int = 0
    baseline: float | None = None
    candidate: float | None = None
    delta: float | None = None
    """Candidate minus baseline. Higher is better, except for latency and cost."""
    interval: tuple[float | None, float | None] | None = None
    """Each end is a one-sided bound at the policy's confidence, or None if there are too few queries to bound it.
    There is no interval when the check is judged on its observed values."""
    interval_of: Literal["delta", "candidate", "increase"] = "delta"
    """An increase is a share of the baseline's value."""
    wins: int | None = None
    losses: int | None = None
    ties: int | None = None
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
    candidate: Mapping[str, float]
    """Like `baseline`, the final ranking's score on each metric."""
    baseline_trace: str | None
    candidate_trace: str | None
    error: str | None
    """Why the candidate failed on it."""


@dataclass(frozen=True)
class LostDocument:
    query_id: str
    id: str
    baseline_rank: int
    account: str
    """What became of it in the candidate, as a sentence."""


@dataclass(frozen=True)
class Loss:
    """Relevant documents that left the top k in the same way."""

    reason: str
    cause: str
    """As in `explain`."""
    operator: str | None
    """Where they fell out."""
    origin: str | None
    """Where they began to fare worse than in the baseline: `operator`, or one before it."""
    count: int
    documents: tuple[LostDocument, ...]
    """Those of the queries that fell furthest come first."""


@dataclass(frozen=True)
class OperatorResult:
    """Each pair is the baseline's mean and the candidate's. A search that failed before it counts as zero."""

    name: str
    kind: str
    value: tuple[float | None, float | None]
    """The comparison's leading metric, of its output."""
    recall: tuple[float | None, float | None]
    """Over its whole output."""
    candidates: tuple[float | None, float | None]


@dataclass(frozen=True)
class PipelineChange:
    """One difference between the pipelines. None means that it is not in that run."""

    what: str
    baseline: str | None
    candidate: str | None


@dataclass(frozen=True)
class Comparison(Displayable):
    verdict: Verdict
    summary: str
    """One sentence."""
    reasons: tuple[str, ...]
    """Everything that stands between the candidate and a PASS, the most severe first."""
    blocks: tuple[str, ...]
    """Those of the reasons that concern the runs as a whole. If there are any, no check is decided."""
    baseline: ComparedRun
    candidate: ComparedRun
    n: int
    """The queries compared."""
    confidence: float
    """The policy's one-sided confidence."""
    fixed_suite: bool
    """Whether the policy judges the observed values, with no statistical test."""
    checks: tuple[CheckResult, ...]
    metric: str
    """The leading metric, by which queries and operators are shown: that of the check on quality that fared worst."""
    k: int
    """The last rank that counts for `lost` and `gained`."""
    queries: tuple[QueryResult, ...]
    """Those that fell furthest come first."""
    lost: tuple[Loss, ...]
    """Relevant documents that were in the baseline's top k and are not in the candidate's, commonest way first."""
    gained: int
    """The number that went the other way."""
    operators: tuple[OperatorResult, ...]
    changes: tuple[PipelineChange, ...]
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
