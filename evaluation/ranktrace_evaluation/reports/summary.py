"""A run's figures: final metrics with intervals, metrics after each operator, and why documents were missed."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from ranktrace.internal import TEXT_KINDS
from ranktrace_collector import open_store
from ranktrace_collector.queries import percentiles
from ranktrace_evaluation.diagnosis.explain import counted, cutoff, diagnose, miss
from ranktrace_evaluation.diagnosis.graph import UNTRACED, Graph
from ranktrace_evaluation.diagnosis.outcomes import STALE, NodeRanks
from ranktrace_evaluation.identifiers import stored_query_id
from ranktrace_evaluation.metrics import Judgments, Metric, score_all
from ranktrace_evaluation.metrics import parse_metrics as parse_metrics
from ranktrace_evaluation.runs import JudgedQuery, Run, Stale, cost, listing, load_run, model_caution, search_cost
from ranktrace_evaluation.runs import need_labels as need_labels

_SAMPLE = 3
_SEPARATOR = re.compile(r"[\s,;|:=]")


class RunWarnings:
    def __init__(self) -> None:
        self._queries = 0
        self._errors: Counter[str] = Counter()
        self._failed: list[str] = []
        self._incomplete: list[str] = []
        self._no_relevant: list[str] = []
        self._not_in_corpus: dict[str, None] = {}
        self._returned: dict[str, None] = {}
        self._judged: dict[str, None] = {}
        self._matched = False
        self._stale: list[str] = []
        self._index_incomplete = False
        self._joined: list[tuple[str, set[str]]] = []
        self._separators: set[str] = set()

    def add(self, query: JudgedQuery) -> None:
        self._queries += 1
        if query.error is not None:
            self._errors[query.error] += 1
            self._failed.append(query.id)
        elif query.trace and not query.trace.complete:
            self._incomplete.append(query.id)
        if query.judgments.grades and not query.relevant:
            self._no_relevant.append(query.id)
        self._not_in_corpus.update(dict.fromkeys(id for id in query.not_in_corpus if id not in query.stale))
        if query.stale:
            self._stale.append(query.id)
        self._index_incomplete |= query.index_incomplete
        self.compare(query.id, query.judgments, query.ids)
        if not self._matched:
            self._returned.update(dict.fromkeys(map(query.judgments.key, query.ids)))
            self._judged.update(dict.fromkeys(query.judgments.grades))
            # A judged id that an operator found and a later one dropped shows that the kinds of id agree.
            found = [id for call in (query.trace.calls if query.trace else ()) if call.output for id in call.output.ids]
            self._matched = any(query.judgments.key(id) in self._judged for id in (*query.ids, *found)) or any(
                key in self._returned for key in query.judgments.grades
            )

    def compare(self, query: str, judgments: Judgments, returned: Sequence[str]) -> None:
        """Look for a label such as `d1 d9` or `d1:2`, which is read as one id, where `d1` was returned."""
        if labels := list(filter(_SEPARATOR.search, (*judgments.grades, *judgments.ignored))):
            keys = {*returned, *map(judgments.key, returned)}
            self._separators.update(_SEPARATOR.findall("".join(keys)))
            for label in labels:
                # What follows a colon is a grade, or an id after its prefix.
                if not keys.isdisjoint(_SEPARATOR.split(re.sub(r"[:=][^\s,;|:=]*(?=[\s,;|]|$)", "", label))):
                    self._joined.append((query, set(_SEPARATOR.findall(label))))

    def __iter__(self) -> Iterator[str]:
        if self._failed:
            yield self._failures()
        if self._returned and self._judged and not self._matched:
            returned, judged = (", ".join(map(repr, islice(ids, _SAMPLE))) for ids in (self._returned, self._judged))
            yield (
                f"no returned id occurs in the judgments. Returned ids look like {returned}; judged ids look like "
                f"{judged}. Check that both use the same kind of id, or see --match-on and --match-pattern."
            )
        if joined := dict.fromkeys(stored_query_id(id) for id, marks in self._joined if marks - self._separators):
            yield (
                f"in {_some(list(joined))} a judged or excluded id matches nothing, though a part of it was returned. "
                'Write several ids as a|b or as a list, and grades as {"a": 2}.'
            )
        if not self._returned and len(self._failed) < self._queries:
            yield "no query returned any document."
        if self._not_in_corpus:
            yield (
                f"the corpus lacks {counted(len(self._not_in_corpus), 'relevant document')}, which no pipeline can "
                f"then return: {listing(list(self._not_in_corpus), _SAMPLE)}."
            )
        if self._stale:
            yield (
                f"the evidence of {_some(self._stale)} was deleted or edited after it was judged. Review those "
                "judgments: `ranktrace snapshot CORPUS --qrels FILE` lists them."
            )
        if self._index_incomplete:
            yield "the index is declared incomplete, so a miss may say nothing of the ranking."
        if self._no_relevant:
            yield f"{_some(self._no_relevant)} had judgments but no relevant document, and scored zero."
        if self._incomplete:
            yield (
                f"in {_some(self._incomplete)} an operator failed, or a list was not recorded in full. "
                "`ranktrace explain` shows where."
            )

    def _failures(self) -> str:
        error, times = self._errors.most_common(1)[0]
        cause = "The cause" if times == len(self._failed) else f"The commonest cause ({times:,})"
        if len(self._failed) == self._queries:
            return f"EVERY QUERY FAILED, so these metrics say nothing of the pipeline. {cause}: {error}"
        return f"{_some(self._failed)} failed and scored zero. {cause}: {error}"


def _some(queries: list[str]) -> str:
    return f"{counted(len(queries), 'query', 'queries')} ({listing(queries, _SAMPLE)})"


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
    tally = RunTotals(parse_metrics(metrics or run.metrics))
    cautions = RunWarnings()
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


def stale_of(query: JudgedQuery) -> list[Stale]:
    return [Stale(query.id, id, "deleted" if change == "deleted" else "edited") for id, change in query.stale.items()]


@dataclass
class _OperatorTotals:
    kind: str
    scores: list[list[float]] = field(default_factory=list)
    """For each query where its output is known: every metric, then the recall of the whole list."""
    sizes: list[int] = field(default_factory=list)
    milliseconds: list[float] = field(default_factory=list)
    calls: int = 0
    calls_in_failures: int = 0
    lost: int = 0
    cost: float = 0.0


class RunTotals:
    """Takes queries one at a time, so that a run's traces need not all be in memory."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self.metrics = metrics
        self.k = cutoff(metrics)
        self.failures: list[Failure] = []
        self._scores: list[list[float]] = []
        self._milliseconds: list[float] = []
        self._operators: dict[str, _OperatorTotals] = {}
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

    def _add_operators(self, query: JudgedQuery, passages: Sequence[NodeRanks]) -> None:
        place = 0
        for node in (passage.node for passage in passages):
            if node.label not in self._operators:
                self._operators[node.label] = _OperatorTotals(node.kind)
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
