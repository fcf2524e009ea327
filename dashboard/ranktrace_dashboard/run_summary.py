"""All that the pages show of a run, gathered in one pass and small enough to keep."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar, cast

from pydantic import BaseModel, Field

from ranktrace.internal import TEXT_KINDS
from ranktrace_collector.store.interface import RunRecord, Store
from ranktrace_evaluation.diagnosis.explain import cutoff, diagnose, headline, miss
from ranktrace_evaluation.diagnosis.graph import Graph
from ranktrace_evaluation.diagnosis.outcomes import NodeRanks
from ranktrace_evaluation.gate.policy import as_text
from ranktrace_evaluation.metrics import Metric, score_all
from ranktrace_evaluation.reports.summary import Evaluation, summarize
from ranktrace_evaluation.runs import JudgedQuery, Run, judged_queries, run_metrics
from ranktrace_evaluation.statistics import interval

RESULT = ""
"""Among the operators' labels, the final ranking."""
DEPTHS = (1, 2, 3, 5, 10, 20, 30, 50, 100, 200, 500, 1000)
_RECALLS = tuple(Metric("recall", k) for k in DEPTHS)
_SLICE_VALUES, _SLICE_KEYS = 12, 6


@dataclass(frozen=True, slots=True)
class MissedDocument:
    id: str
    cause: str
    operator: str | None
    reason: str


@dataclass(frozen=True, slots=True)
class QueryRow:
    query_id: str
    query: str | None
    trace: str | None
    summary: str
    metrics: Mapping[str, float]
    milliseconds: float | None
    error: str | None
    metadata: Mapping[str, str]
    found: tuple[str, ...]
    """Its relevant documents that are in the top k."""
    missed: tuple[MissedDocument, ...]


@dataclass(frozen=True)
class Link:
    source: str
    target: str
    relevant: int | None
    """The relevant documents that it carried, over all queries. None if the target only read the source's output."""


@dataclass(frozen=True)
class Passing:
    """Relevant documents at one operator, over all queries."""

    returned: int
    dropped: int
    recovered: int


@dataclass(frozen=True)
class SliceMean:
    key: str
    value: str
    n: int
    mean: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class RunSummary:
    record: RunRecord
    evaluation: Evaluation
    metric: str
    """The run's first."""
    queries: tuple[QueryRow, ...]
    links: tuple[Link, ...]
    passing: Mapping[str, Passing]
    recall: Mapping[str, tuple[tuple[int, float], ...]]
    """By operator: mean recall at each depth, as far as its longest list reaches."""
    slices: tuple[SliceMean, ...]

    @property
    def delivered(self) -> int:
        return self.evaluation.relevant - sum(each.count for each in self.evaluation.misses)


def digest(store: Store, record: RunRecord) -> RunSummary:
    metrics = run_metrics(record)
    gathering = _Gathering(metrics)

    def queries() -> Iterator[JudgedQuery]:
        for query in judged_queries(store, store.run_queries(record.id)):
            gathering.add(query)
            yield query

    # `summarize` reads the queries once and in order, so a run's traces need not all be in memory.
    evaluation = summarize(Run(record.id, record.name, record.manifest, metrics, cast(list[JudgedQuery], queries())))
    lead = str(metrics[0])
    return RunSummary(
        record,
        evaluation,
        lead,
        tuple(gathering.rows),
        tuple(Link(*ends, relevant) for ends, relevant in gathering.links.items()),
        {label: Passing(c["returned"], c["dropped"], c["recovered"]) for label, c in gathering.counts.items()},
        gathering.curves({operator.name: operator.n for operator in evaluation.operators} | {RESULT: evaluation.n}),
        tuple(_slices(gathering.rows, lead)),
    )


class _Gathering:
    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics, self._names, self._k = metrics, list(map(str, metrics)), cutoff(metrics)
        self.rows: list[QueryRow] = []
        self.links: dict[tuple[str, str], int | None] = {}
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._recall: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(DEPTHS))
        self._longest: dict[str, int] = defaultdict(int)

    def add(self, query: JudgedQuery) -> None:
        graph, passages, fates = diagnose(query, query.relevant, self._k)
        labels = {node.name: node.label for node in graph.nodes}
        self._add_links(query, graph, passages, labels)
        self._add_recall(RESULT, query.ids, query)
        for passage in passages:
            node = passage.node
            self.counts[node.label].update(
                returned=len(passage.present), dropped=len(passage.dropped), recovered=len(passage.recovered)
            )
            if node.call and node.output and node.kind not in TEXT_KINDS:
                self._add_recall(node.label, node.output.ids, query)
        self.rows.append(
            QueryRow(
                query_id=query.id,
                query=query.trace.query if query.trace else None,
                trace=query.trace.id if query.trace else None,
                summary=headline(fates, graph, passages, self._k, query.error),
                metrics=dict(zip(self._names, score_all(self._metrics, query.ids, query.judgments), strict=True)),
                milliseconds=query.milliseconds,
                error=query.error,
                metadata={k: as_text(v) for k, v in query.metadata.items() if isinstance(v, str | int | float)},
                found=tuple(fate.id for fate in fates if not fate.diagnosis),
                missed=tuple(
                    MissedDocument(fate.id, fate.diagnosis, labels.get(fate.operator or ""), miss(fate, graph, self._k))
                    for fate in fates
                    if fate.diagnosis
                ),
            )
        )

    def _add_links(
        self, query: JudgedQuery, graph: Graph, passages: Sequence[NodeRanks], labels: Mapping[str, str]
    ) -> None:
        present = {passage.node.name: len(passage.present) for passage in passages}
        names = {call.position: call.name for call in query.trace.calls} if query.trace else {}
        carried: dict[tuple[str, str], int] = {}
        for node in graph.nodes:
            for edge in filter(None, (*node.inputs, node.result)):
                if edge.source is None or edge.source not in labels:
                    continue
                if edge.carried:
                    carried[labels[edge.source], node.label] = present[edge.source]
                else:
                    self.links.setdefault((labels[edge.source], node.label), None)
            for argument in node.call.wiring.arguments if node.call else ():
                if argument.origin == "output" and argument.sources and argument.sources[-1] in names:
                    self.links.setdefault((names[argument.sources[-1]], node.label), None)
        if graph.result.source is not None and graph.result.source in labels:
            carried[labels[graph.result.source], RESULT] = present[graph.result.source]
        for ends, count in carried.items():
            self.links[ends] = (self.links.get(ends) or 0) + count

    def _add_recall(self, label: str, ids: Sequence[str], query: JudgedQuery) -> None:
        self._longest[label] = max(self._longest[label], len(ids))
        # Past the end of the list, recall stays as it is.
        scores = score_all(_RECALLS[: _reach(len(ids))], ids, query.judgments)
        totals = self._recall[label]
        for place in range(len(DEPTHS)):
            totals[place] += scores[min(place, len(scores) - 1)]

    def curves(self, sizes: Mapping[str, int]) -> dict[str, tuple[tuple[int, float], ...]]:
        return {
            label: tuple(
                (min(k, longest), total / sizes[label])
                for k, total in zip(DEPTHS[: _reach(longest)], self._recall[label], strict=False)
            )
            for label, longest in self._longest.items()
            if longest and sizes.get(label)
        }


def _reach(length: int) -> int:
    """How many of DEPTHS it takes to cover a list."""
    return next((n for n, k in enumerate(DEPTHS, 1) if k >= length), len(DEPTHS))


def _slices(rows: Sequence[QueryRow], metric: str) -> Iterator[SliceMean]:
    groups: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for key, value in row.metadata.items():
            groups[key][value].append(row.metrics[metric])
    usable = [key for key, values in groups.items() if 1 < len(values) <= min(_SLICE_VALUES, len(rows) // 2)]
    for key in usable[:_SLICE_KEYS]:
        slices = (
            SliceMean(key, value, len(scores), math.fsum(scores) / len(scores), interval(scores, low=0.0, high=1.0))
            for value, scores in groups[key].items()
        )
        yield from sorted(slices, key=lambda each: each.mean)


T = TypeVar("T")
PAGE = 50


@dataclass(frozen=True)
class QueryPage(Generic[T]):
    total: int
    page: int
    pages: int
    items: tuple[T, ...]


def paged(items: Sequence[T], page: int) -> QueryPage[T]:
    """A page past the last is the last."""
    pages = max(1, -(-len(items) // PAGE))
    page = min(page, pages)
    return QueryPage(len(items), page, pages, tuple(items[(page - 1) * PAGE : page * PAGE]))


class QueryFilter(BaseModel):
    q: str = Field(default="", description="Text in the query or its id, in any case.")
    cause: str = Field(default="", description="The diagnosis of a relevant document that missed the top k.")
    operator: str = Field(default="", description="The operator that dropped that document.")
    reason: str = Field(default="", description="The reason for that miss, as the run's `misses` word it.")
    key: str = Field(default="", description="A key of the queries' metadata.")
    value: str = Field(default="", description="Its value.")
    sort: Literal["worst", "best", "missed", "slowest", "given"] = "worst"
    page: int = Field(default=1, ge=1)

    def admits(self, row: QueryRow) -> bool:
        text = self.q.strip().casefold()
        if text and text not in row.query_id.casefold() and text not in (row.query or "").casefold():
            return False
        if self.key and row.metadata.get(self.key) != self.value:
            return False
        return not (self.cause or self.operator or self.reason) or any(
            self.cause in ("", each.cause) and self.operator in ("", each.operator) and self.reason in ("", each.reason)
            for each in row.missed
        )


def select(run: RunSummary, wanted: QueryFilter) -> list[QueryRow]:
    orders: dict[str, Callable[[QueryRow], tuple[float, ...]]] = {
        # Among equals, a loss that an operator answers for is the one that can be mended.
        "worst": lambda row: (row.metrics[run.metric], -sum(each.operator is not None for each in row.missed)),
        "best": lambda row: (-row.metrics[run.metric],),
        "missed": lambda row: (-len(row.missed), row.metrics[run.metric]),
        "slowest": lambda row: (-(row.milliseconds or 0),),
        "given": lambda row: (),
    }
    return sorted(filter(wanted.admits, run.queries), key=orders[wanted.sort])
