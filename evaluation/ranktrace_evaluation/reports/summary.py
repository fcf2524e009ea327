"""A run's figures: final metrics with intervals, metrics after each operator, and why documents were missed."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import mode

from ranktrace.internal import Displayable
from ranktrace_collector import Location, RunRecord, open_store
from ranktrace_collector.queries import percentiles
from ranktrace_evaluation.acceptances import Acceptance
from ranktrace_evaluation.diagnosis.outcomes import STALE, miss
from ranktrace_evaluation.findings.faults import SeenFault, seen_faults
from ranktrace_evaluation.findings.misses import Suspects, blame, suspects
from ranktrace_evaluation.findings.model import Finding, arranged
from ranktrace_evaluation.findings.runs import RunSample
from ranktrace_evaluation.findings.text import fault_warnings
from ranktrace_evaluation.metrics import Metric, cutoff, parse_metrics
from ranktrace_evaluation.reports.rows import OperatorSummary, OperatorTotals, ScoredQuery
from ranktrace_evaluation.reports.warnings import RunWarnings
from ranktrace_evaluation.runs import (
    JudgedQuery,
    Run,
    Stale,
    load_run,
    model_warnings,
    need_labels,
    search_cost,
)
from ranktrace_evaluation.statistics import interval

_ENDINGS = {"dropped": "; not returned", "below_k": "; returned lower down", "never_retrieved": "; in no lane"}
"""By cause, what the reason for a miss ends with if it is put down to a fault."""


def main_reason(reason: str) -> str:
    """Without the ending that tells apart the misses of one fault."""
    return next((reason.removesuffix(each) for each in _ENDINGS.values() if reason.endswith(each)), reason)


@dataclass(frozen=True)
class Failure:
    query_id: str
    error: str
    """Why the query failed."""


@dataclass(frozen=True)
class Miss:
    """Relevant documents that missed the top k for one reason. A fault has one of these for each `cause`."""

    reason: str
    """The reason in words, as reports print it."""
    cause: str
    """What became of them, such as `dropped`. See docs/explain.md#causes."""
    count: int
    """How many relevant documents these are, over all queries."""
    example: str
    """The id of a query where it happened."""
    diagnosis: str = "unknown"
    """Why that happened, such as `filtered`. If `faulty` is set, the commonest among them."""
    faulty: str | None = None
    """The operator whose fault, as `diagnose` found it, explains them. None if no fault does."""


@dataclass(frozen=True)
class Evaluation(Displayable):
    run: str
    """The run's id. Empty with `--no-store`."""
    name: str
    n: int
    """The queries that were run, including those that failed."""
    failed: int
    unjudged: int
    """How many queries were left out for having no judgments, not counting those of another split."""
    metrics: Mapping[str, float]
    """The mean of each metric."""
    intervals: Mapping[str, tuple[float, float]]
    """The 95% confidence interval of each."""
    operators: tuple[OperatorSummary, ...]
    """The figures of each operator and untraced step, in the order in which they finished."""
    latency_ms: Mapping[str, float]
    """`p50`, `p95` and `p99` of a search's time, over the queries that succeeded after the warm-up."""
    k: int
    """The last rank at which a document counts as delivered."""
    relevant: int
    """The number of relevant documents, over all queries."""
    misses: tuple[Miss, ...]
    """Why relevant documents are not in the top k, the commonest reason first."""
    failures: tuple[Failure, ...]
    """The queries that failed. Each scores zero."""
    warnings: tuple[str, ...]
    missing: tuple[str, ...] = ()
    """The ids of judged queries that were left out for having no text."""
    stale: tuple[Stale, ...] = ()
    """The judgments whose document has been edited or deleted since."""
    retried: int = 0
    """How many queries were tried more than once."""
    timing_ms: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Percentiles in milliseconds of `network`, `server` and `retry` time, each over the queries that had any."""
    cost_per_1000: float | None = None
    """The cost of 1,000 searches, estimated from declared prices. None if no price is declared."""
    model_labelled_by: str | None = None
    """The language model whose labels the scores rest on. None if people made them all."""
    workers: int | None = field(default=None, metadata={"optional": True})
    """How many Ray workers answered. Only a run that has just been made on Ray has it."""
    unlabelled: int = 0
    """How many queries were run with no judgments. While there are any, only `judged@k` can be scored."""
    findings: tuple[Finding, ...] = ()
    """What `diagnose` finds wrong with the operators. The faults are among the warnings too."""

    @property
    def below_k(self) -> int:
        """The relevant documents that are in the final ranking, and lost in the step from there to the top k."""
        return sum(each.count for each in self.misses if each.cause == "below_k" and each.diagnosis not in STALE)

    @property
    def reasons(self) -> list[tuple[str, int]]:
        """The misses as they are shown, the commonest first: those of one fault together, whatever their causes."""
        counts = Counter[str]()
        for each in self.misses:
            counts[main_reason(each.reason)] += each.count
        return counts.most_common()


def score(run: str, metrics: Iterable[str] | None = None, *, db: Location = None) -> Evaluation:
    """Score a stored run again from its rankings, on its own metrics or any others. No code is run."""
    with open_store(db) as store:
        found = load_run(store, run)
    return summarize(found, scorable(found, metrics))


def scorable(run: Run, metrics: Iterable[str | Metric] | None) -> tuple[Metric, ...]:
    """The metrics asked for, or else the run's own. Refuses any that would take a lack of judgments for failure."""
    asked = parse_metrics(metrics or run.metrics)
    if unknown := [metric for metric in asked if metric.family != "judged"]:
        need_labels(run, str(unknown[0]))
    return asked


def summarize(run: Run, metrics: Iterable[str | Metric] | None = None) -> Evaluation:
    asked = parse_metrics(metrics or run.metrics)
    return summarize_rows(run, RunTotals(asked), (ScoredQuery(query, asked) for query in run.queries), run.accepted)


def summarize_rows(
    run: Run | RunRecord, totals: RunTotals, rows: Iterable[ScoredQuery], accepted: Collection[Acceptance]
) -> Evaluation:
    found = RunWarnings()
    for row in rows:
        totals.add(row)
        found.add(row.query)
    manifest, labels = run.manifest, run.manifest.get("model_labels") or {}
    warnings = dict.fromkeys([*model_warnings(manifest), *found, *manifest.get("warnings", ())])
    unjudged, missing = manifest.get("unjudged", 0), manifest.get("missing", ())
    result = totals.result(run.id, run.name, unjudged, warnings, missing, manifest.get("unlabelled", 0), accepted)
    return replace(result, model_labelled_by=labels.get("model"))


def stale_of(query: JudgedQuery) -> list[Stale]:
    return [Stale(query.id, id, "deleted" if change == "deleted" else "edited") for id, change in query.stale.items()]


class RunTotals:
    """Takes rows one at a time, so that a run's traces need not all be in memory."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self.n = 0
        self.scores: dict[str, list[float]] = defaultdict(list)
        """For each metric, every query's value, in order."""
        self.failures: list[Failure] = []
        self.blamed: dict[tuple[str, str], str] = {}
        """After `result`: by query and document, the reason for each miss that is put down to a fault."""
        self._k = cutoff(metrics)
        self._operators = OperatorTotals(metrics)
        self._milliseconds: list[float] = []
        self._timings: dict[str, list[float]] = defaultdict(list)
        self._costs: list[float] = []
        self._relevant = self._retried = 0
        self._misses: list[tuple[str, Miss, Suspects]] = []
        self._sample = RunSample()
        self._stale: list[Stale] = []

    def add(self, row: ScoredQuery) -> None:
        self.add_result(row)
        self._operators.add(row)
        self._sample.add(query := row.query, row.graph)
        for outcome in row.followed.outcomes:
            if outcome.diagnosis:
                one = Miss(miss(outcome, row.followed), outcome.cause, 1, query.id, outcome.diagnosis)
                among = suspects(query.trace.id if query.trace else "", outcome, row.followed)
                self._misses.append((outcome.id, one, among))

    def _counted_misses(self, faults: Sequence[SeenFault]) -> Iterator[Miss]:
        alike: dict[str, list[Miss]] = defaultdict(list)
        for doc, one, among in self._misses:
            if found := blame(among, faults, self._k):
                one = replace(one, reason=found[1] + _ENDINGS[one.cause], faulty=found[0].finding.operator)
                self.blamed[one.example, doc] = one.reason
            alike[one.reason].append(one)
        for each in sorted(alike.values(), key=len, reverse=True):
            yield replace(each[0], count=len(each), diagnosis=mode(one.diagnosis for one in each))

    def add_result(self, row: ScoredQuery) -> None:
        """All but the operators and the misses, which need the query's graph and so take most of the time."""
        query = row.query
        self.n += 1
        for metric, value in row.scores.items():
            self.scores[metric].append(value)
        if query.error is not None:
            self.failures.append(Failure(query.id, query.error))
        elif query.trace:
            self._costs.append(search_cost(query.trace) or 0.0)
        if query.milliseconds is not None:
            self._milliseconds.append(query.milliseconds)
        for part, milliseconds in () if query.warmup else query.timing_ms.items():
            self._timings[part].append(milliseconds)
        self._relevant += len(query.relevant)
        self._retried += query.attempts > 1
        self._stale += stale_of(query)

    @property
    def means(self) -> dict[str, float]:
        return {metric: math.fsum(values) / self.n for metric, values in self.scores.items()}

    @property
    def latency_ms(self) -> dict[str, float]:
        return percentiles(self._milliseconds)

    @property
    def cost_per_1000(self) -> float | None:
        return 1000 * math.fsum(self._costs) / len(self._costs) if any(self._costs) else None

    def result(
        self,
        run: str,
        name: str,
        unjudged: int,
        warnings: Iterable[str],
        missing: Iterable[str] = (),
        unlabelled: int = 0,
        accepted: Collection[Acceptance] = (),
    ) -> Evaluation:
        faults = [fault for sample in self._sample.pipelines() for fault in seen_faults(sample)]
        findings = arranged([each.finding for each in faults], accepted)
        return Evaluation(
            run=run,
            name=name,
            n=self.n,
            failed=len(self.failures),
            unjudged=unjudged,
            metrics=self.means,
            intervals={metric: interval(values, low=0.0, high=1.0) for metric, values in self.scores.items()},
            operators=self._operators.summaries(labelled=not unlabelled),
            latency_ms=self.latency_ms,
            k=self._k,
            relevant=self._relevant,
            misses=tuple(self._counted_misses([each for each in faults if each.finding.acceptance not in accepted])),
            failures=tuple(self.failures),
            warnings=(*warnings, *fault_warnings(findings)),
            missing=tuple(missing),
            stale=tuple(self._stale),
            retried=self._retried,
            timing_ms={part: percentiles(values) for part, values in self._timings.items()},
            cost_per_1000=self.cost_per_1000,
            unlabelled=unlabelled,
            findings=findings,
        )
