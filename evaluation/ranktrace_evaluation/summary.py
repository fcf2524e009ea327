"""A run's figures: final metrics with intervals, metrics after each operator, and why documents were missed."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ranktrace._errors import InputError
from ranktrace._lineage import TEXT_KINDS
from ranktrace_collector import open_store
from ranktrace_collector.store import RunRecord
from ranktrace_collector.traffic import percentiles
from ranktrace_evaluation.cautions import Cautions
from ranktrace_evaluation.costs import cost, search_cost
from ranktrace_evaluation.explanation import cutoff, diagnose
from ranktrace_evaluation.fates import STALE, Passage
from ranktrace_evaluation.graph import UNTRACED, Graph
from ranktrace_evaluation.manifest import Stale, model_caution
from ranktrace_evaluation.metrics import Metric, score_all
from ranktrace_evaluation.runs import JudgedQuery, Run, load_run
from ranktrace_evaluation.sentences import counted, miss

_RECALL = Metric("recall")


@dataclass(frozen=True)
class OperatorSummary:
    name: str
    """For an untraced step, where it is."""
    kind: str
    n: int
    """The queries that its means are over: those that called it, and those that failed, which count as zero."""
    metrics: Mapping[str, float]
    """Of its output. Empty if it returns text, or nothing readable."""
    recall: float | None
    """Over its whole output: the most that any later operator can deliver from it. None without labels."""
    candidates: float | None
    """The mean length of its output."""
    lost: int
    """Relevant documents that it was the last to drop, apart from those whose evidence is stale."""
    latency_ms: Mapping[str, float]
    cost_per_1000: float | None = None


@dataclass(frozen=True)
class Failure:
    query_id: str
    error: str


@dataclass(frozen=True)
class Miss:
    """Relevant documents that are not in the top k for one reason."""

    reason: str
    cause: str
    count: int
    example: str
    """The id of a query where it happened."""
    diagnosis: str = "unknown"


@dataclass(frozen=True)
class Evaluation:
    run: str
    name: str
    n: int
    failed: int
    unjudged: int
    """Queries that were left out for having no judgments."""
    metrics: Mapping[str, float]
    intervals: Mapping[str, tuple[float, float]]
    """At 95%."""
    operators: tuple[OperatorSummary, ...]
    latency_ms: Mapping[str, float]
    """Percentiles of the callable's own time, over the queries that succeeded after the warm-up."""
    k: int
    relevant: int
    misses: tuple[Miss, ...]
    failures: tuple[Failure, ...]
    warnings: tuple[str, ...]
    missing: tuple[str, ...] = ()
    """Judged queries that were left out for having no text."""
    stale: tuple[Stale, ...] = ()
    retried: int = 0
    timing_ms: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Percentiles of `network`, `server` and `retry` time, each over the queries that had any."""
    cost_per_1000: float | None = None
    """An estimate from declared prices, over the queries that succeeded. None if no price is declared."""
    model_labelled_by: str | None = None
    """The language model whose labels the scores rest on, if they do."""
    workers: int | None = field(default=None, metadata={"optional": True})
    """How many Ray workers answered, if it has just been made on Ray."""
    unlabelled: int = 0
    """Queries that were run with no judgments. While there are any, quality is not known."""


def summarize(run: Run, metrics: Iterable[str | Metric] | None = None) -> Evaluation:
    tally = Tally(parse_metrics(metrics or run.metrics))
    cautions = Cautions()
    for query in run.queries:
        tally.add(query)
        cautions.add(query)
    warnings = dict.fromkeys([*model_caution(run.manifest), *cautions, *run.manifest.get("warnings", ())])
    unjudged, missing = run.manifest.get("unjudged", 0), run.manifest.get("missing", ())
    result = tally.result(run.id, run.name, unjudged, warnings, missing, run.manifest.get("unlabelled", 0))
    return replace(result, model_labelled_by=(run.manifest.get("model_labels") or {}).get("model"))


def score(run: str, metrics: Iterable[str] | None = None, *, db: str | os.PathLike[str] | None = None) -> Evaluation:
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


def need_labels(run: Run | RunRecord, what: str = "quality") -> None:
    if unlabelled := run.manifest.get("unlabelled"):
        raise InputError(
            f"{run.name} has no judgments for {counted(unlabelled, 'query', 'queries')}, so its {what} is not "
            f"known. Have a model label them with `ranktrace judge {run.id}`."
        )


def stale_of(query: JudgedQuery) -> list[Stale]:
    return [Stale(query.id, id, "deleted" if change == "deleted" else "edited") for id, change in query.stale.items()]


def parse_metrics(metrics: str | Iterable[str | Metric]) -> tuple[Metric, ...]:
    return tuple(dict.fromkeys(map(Metric.parse, [metrics] if isinstance(metrics, str) else metrics)))


@dataclass
class _Operator:
    kind: str
    scores: list[list[float]] = field(default_factory=list)
    """For each query where its output is known: every metric, then the recall of the whole list."""
    sizes: list[int] = field(default_factory=list)
    milliseconds: list[float] = field(default_factory=list)
    calls: int = 0
    calls_in_failures: int = 0
    lost: int = 0
    cost: float = 0.0


class Tally:
    """Takes queries one at a time, so that a run's traces need not all be in memory."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self.metrics = metrics
        self.k = cutoff(metrics)
        self.failures: list[Failure] = []
        self._scores: list[list[float]] = []
        self._milliseconds: list[float] = []
        self._operators: dict[str, _Operator] = {}
        self._order: list[str] = []
        self._relevant = 0
        self._misses: Counter[tuple[str, str, str]] = Counter()
        self._examples: dict[tuple[str, str, str], str] = {}
        self._stale: list[Stale] = []
        self._retried = 0
        self._timings: dict[str, list[float]] = {}
        self._costs: list[float | None] = []

    def add(self, query: JudgedQuery) -> Graph:
        ids, relevant = query.ids, query.relevant
        self._scores.append(score_all(self.metrics, ids, query.judgments))
        if query.error is not None:
            self.failures.append(Failure(query.id, query.error))
        elif query.trace:
            self._costs.append(search_cost(query.trace))
        if query.milliseconds is not None:
            self._milliseconds.append(query.milliseconds)
        for part, milliseconds in () if query.warmup else query.timing_ms.items():
            self._timings.setdefault(part, []).append(milliseconds)
        self._retried += query.attempts > 1
        self._stale += stale_of(query)
        graph, passages, fates = diagnose(query, relevant, self.k)
        self._add_operators(query, passages)
        self._relevant += len(relevant)
        labels = {node.name: node.label for node in graph.nodes}
        for fate in fates:
            if fate.operator and fate.diagnosis not in STALE:
                self._operators[labels[fate.operator]].lost += 1
            if fate.diagnosis:
                why = miss(fate, graph, self.k), fate.cause, fate.diagnosis
                self._misses[why] += 1
                self._examples.setdefault(why, query.id)
        return graph

    def _add_operators(self, query: JudgedQuery, passages: Sequence[Passage]) -> None:
        place = 0
        for node in (passage.node for passage in passages):
            if node.label not in self._operators:
                self._operators[node.label] = _Operator(node.kind)
                self._order.insert(place, node.label)
            place = max(place, self._order.index(node.label) + 1)
            operator = self._operators[node.label]
            # An untraced step shows only where it changed a list, so a mean over those queries would mislead.
            if node.call is None:
                continue
            operator.calls += 1
            operator.calls_in_failures += query.error is not None
            if not query.warmup:
                operator.milliseconds.append(node.call.milliseconds)
            if query.error is None:
                operator.cost += cost(node.call)
            if node.kind not in TEXT_KINDS and (node.output or node.error is not None):
                ids = node.output.ids if node.output else []
                operator.scores.append([metric.score(ids, query.judgments) for metric in (*self.metrics, _RECALL)])
            if node.output:
                operator.sizes.append(len(node.output.ids) + node.output.omitted)

    def result(
        self,
        run: str,
        name: str,
        unjudged: int,
        warnings: Iterable[str],
        missing: Iterable[str] = (),
        unlabelled: int = 0,
    ) -> Evaluation:
        # It loads SciPy, which `explain` should not wait for.
        from ranktrace_evaluation.statistics import interval

        columns = dict(zip(map(str, self.metrics), zip(*self._scores, strict=True), strict=False))
        return Evaluation(
            run=run,
            name=name,
            n=len(self._scores),
            failed=len(self.failures),
            unjudged=unjudged,
            metrics={metric: math.fsum(values) / len(values) for metric, values in columns.items()},
            intervals={metric: interval(values, low=0.0, high=1.0) for metric, values in columns.items()},
            operators=tuple(self._summary(name, labelled=not unlabelled) for name in self._order),
            latency_ms=percentiles(self._milliseconds),
            k=self.k,
            relevant=self._relevant,
            misses=tuple(
                Miss(reason, cause, count, self._examples[reason, cause, diagnosis], diagnosis)
                for (reason, cause, diagnosis), count in self._misses.most_common()
            ),
            failures=tuple(self.failures),
            warnings=tuple(warnings),
            missing=tuple(missing),
            stale=tuple(self._stale),
            retried=self._retried,
            timing_ms={part: percentiles(values) for part, values in self._timings.items()},
            cost_per_1000=self._per_1000(math.fsum(filter(None, self._costs))),
            unlabelled=unlabelled,
        )

    def _per_1000(self, total: float) -> float | None:
        return 1000 * total / len(self._costs) if total else None

    def _summary(self, name: str, *, labelled: bool) -> OperatorSummary:
        operator = self._operators[name]
        unreached = 0 if operator.kind == UNTRACED else len(self.failures) - operator.calls_in_failures
        n = (len(operator.scores) or operator.calls) + unreached
        means = [math.fsum(values) / n for values in zip(*operator.scores, strict=True)]
        return OperatorSummary(
            name=name,
            kind=operator.kind,
            n=n,
            metrics=dict(zip(map(str, self.metrics), means, strict=False)),
            recall=means[-1] if means and labelled else None,
            candidates=sum(operator.sizes) / len(operator.sizes) if operator.sizes else None,
            lost=operator.lost,
            latency_ms=percentiles(operator.milliseconds),
            cost_per_1000=self._per_1000(operator.cost),
        )
