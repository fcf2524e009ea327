"""The one pass over a run: a row for each query, and the means of each operator over those rows."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ranktrace.internal import TEXT_KINDS
from ranktrace_collector.queries import percentiles
from ranktrace_evaluation.diagnosis.effects import Effect
from ranktrace_evaluation.diagnosis.graph import RESULT, UNTRACED, Graph, size_of
from ranktrace_evaluation.diagnosis.outcomes import STALE, FollowedSearch, follow, ranked
from ranktrace_evaluation.formats import queries
from ranktrace_evaluation.metrics import Metric, cutoff, score_all
from ranktrace_evaluation.runs import JudgedQuery, cost

_RECALL = Metric("recall")


@dataclass(frozen=True)
class ScoredQuery:
    """One query's figures. Each is worked out once, when it is first asked for."""

    query: JudgedQuery
    metrics: Sequence[Metric]
    k: int | None = None
    """The last rank at which a document counts as delivered, if it is not the metrics' own cut-off."""
    ranking: Sequence[str] | None = None
    """What is scored, for a query that has no trace to say so."""

    @cached_property
    def scores(self) -> dict[str, float]:
        """Of the final ranking, by the metric's name."""
        ids = self.query.ids if self.ranking is None else self.ranking
        return dict(zip(map(str, self.metrics), score_all(self.metrics, ids, self.query.judgments), strict=True))

    @cached_property
    def followed(self) -> FollowedSearch:
        """What became of each relevant document."""
        return follow(self.query, self.query.relevant, self.k or cutoff(self.metrics))

    @property
    def graph(self) -> Graph:
        return self.followed.graph


def extend_order(order: list[str], labels: Iterable[str]) -> None:
    """Add one search's operators to those of earlier searches. A new one goes after all that it came after."""
    place = 0
    for label in labels:
        if label not in order:
            order.insert(place, label)
        place = max(place, order.index(label) + 1)


@dataclass(frozen=True)
class OperatorSummary:
    name: str
    """The operator's name; for an untraced step, where it is."""
    kind: str
    n: int
    """How many queries its means are over: those that called it, and those that failed before it (as zero)."""
    metrics: Mapping[str, float]
    """The mean of each metric on its output. Empty if it returns text, or its output cannot be read or matched."""
    recall: float | None
    """Recall over its whole output, which is printed as `recall@all`. None without judgments, or with no `metrics`."""
    candidates: float | None
    """The mean length of its output. None if no list of it was recorded."""
    lost: int
    """How many relevant documents it was the last to drop, not counting stale judgments."""
    latency_ms: Mapping[str, float]
    cost_per_1000: float | None = None
    failed: int = 0
    """How many queries it raised an error in."""
    unknown: int = 0
    """How many relevant documents cannot be followed past it, because it failed or was not recorded in full."""
    did: str | None = None
    """What an untraced step did, such as `kept the first 20 of bm25`. None for an operator."""


@dataclass
class _OperatorCalls:
    kind: str
    scores: list[list[float]] = field(default_factory=list)
    """For each query where its output is known: every metric, then the recall of the whole list."""
    sizes: list[int] = field(default_factory=list)
    milliseconds: list[float] = field(default_factory=list)
    calls: int = 0
    errors: int = 0
    cost: float = 0.0
    effect: Effect | None = None
    effects: int = 0
    unread: bool = False
    """Some of its candidates had no text to match with passages, so its scores are not known."""


class OperatorTotals:
    """A search that failed counts as zero at each operator that it did not get past.

    Left out, it would let a pipeline that fails on its hardest queries look better at every operator.
    """

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics = metrics
        self._operators: dict[str, _OperatorCalls] = {}
        self._order: list[str] = []
        self._lost: Counter[str] = Counter()
        self._unknown: Counter[str] = Counter()
        self._feeds: dict[str, set[str]] = defaultdict(set)
        """By label, the nodes that took its output in any search."""
        self._failures: Counter[tuple[frozenset[str], frozenset[str]]] = Counter()
        """The searches that failed, by the operators that they called, and those of them that got all their lists."""
        self._answered = 0
        self._places: dict[str, set[tuple[str, str]]] = defaultdict(set)
        """For each untraced step, the nodes that it was seen between."""
        self._passed: Counter[tuple[str, str, frozenset[str], int]] = Counter()
        """Lists, by their source, their reader, the untraced steps of their search, and their length."""

    def add(self, row: ScoredQuery) -> None:
        query, graph, outcomes = row.query, row.graph, row.followed.outcomes
        self._answered += query.error is None
        self._add_progress(graph, failed=query.error is not None)
        self._add_lists(graph)
        extend_order(self._order, (node.label for node in graph.nodes))
        self._lost.update(graph.node(o.operator).label for o in outcomes if o.operator and o.diagnosis not in STALE)
        self._unknown.update(graph.node(o.at).label for o in outcomes if o.at and o.diagnosis not in STALE)
        for at in row.followed.ranks:
            node = at.node
            operator = self._operators.setdefault(node.label, _OperatorCalls(node.kind))
            if (size := size_of(node.output)) is not None:
                operator.sizes.append(size)
            # An untraced step shows only where it changed a list, so a score over those queries would mislead.
            if node.call is None:
                operator.effect = operator.effect.merged(at.effect) if operator.effect and at.effect else at.effect
                operator.effects += 1
                continue
            operator.calls += 1
            operator.errors += node.error is not None
            if not query.warmup:
                operator.milliseconds.append(node.call.milliseconds)
            if query.error is None:
                operator.cost += cost(node.call)
            if node.kind not in TEXT_KINDS and (node.output or node.error is not None):
                ids = ranked(node, row.followed)
                operator.unread |= graph.has_unread(node.output)
                operator.scores.append([metric.score(ids, query.judgments) for metric in (*self._metrics, _RECALL)])

    def _add_lists(self, graph: Graph) -> None:
        nodes = {node.name: node for node in graph.nodes}
        steps = frozenset(node.label for node in graph.nodes if node.call is None)
        edges = [(node.label, edge) for node in graph.nodes for edge in (*node.inputs, node.result) if edge]
        for reader, edge in (*edges, (RESULT, graph.result)):
            if (source := nodes.get(edge.source or "")) is None:
                continue
            if source.call is None:
                self._places[source.label].update((each.source, reader) for each in source.inputs if each.source)
            elif (size := size_of(edge.ranking)) is not None:
                self._passed[source.name, reader, steps, size] += 1

    def _sizes(self, name: str) -> list[int]:
        """For an untraced step, also of the lists that went past its place unchanged."""
        sizes, places = list(self._operators[name].sizes), self._places.get(name, ())
        for (source, reader, steps, size), count in self._passed.items() if places else ():
            if (source, reader) in places and name not in steps:
                sizes += [size] * count
        return sizes

    def _add_progress(self, graph: Graph, *, failed: bool) -> None:
        labels = {node.name: node.label for node in graph.nodes}
        for node in graph.nodes:
            for edge in filter(None, (*node.inputs, node.result)):
                if edge.source in labels:
                    self._feeds[labels[edge.source]].add(node.label)
        if failed:
            called = frozenset(node.label for node in graph.nodes if node.call)
            enclosing = {node.parent for node in graph.nodes}
            cut_short = {node.label for node in graph.nodes if node.error is not None and node.name in enclosing}
            self._failures[called, called - cut_short] += 1

    def _unreached(self, name: str) -> int:
        """The searches that failed before they came to it. One that went on to a later operator only skipped it."""
        later: set[str] = set()
        waiting = [name]
        while waiting:
            new = self._feeds.get(waiting.pop(), set()) - later
            later |= new
            waiting += new
        return sum(n for (called, fed), n in self._failures.items() if name not in called and fed.isdisjoint(later))

    def summaries(self, *, labelled: bool = True) -> tuple[OperatorSummary, ...]:
        return tuple(self._summary(name, labelled) for name in self._order)

    def _summary(self, name: str, labelled: bool) -> OperatorSummary:
        operator = self._operators[name]
        unreached = 0 if operator.kind == UNTRACED else self._unreached(name)
        n = (len(operator.scores) or operator.calls) + unreached
        means = [math.fsum(values) / n for values in zip(*operator.scores, strict=True) if not operator.unread]
        some = f", in {queries(operator.effects)}" if operator.effects < self._answered else ""
        return OperatorSummary(
            name=name,
            kind=operator.kind,
            n=n,
            metrics=dict(zip(map(str, self._metrics), means, strict=False)),
            recall=means[-1] if means and labelled else None,
            candidates=sum(sizes) / len(sizes) if (sizes := self._sizes(name)) else None,
            lost=self._lost[name],
            latency_ms=percentiles(operator.milliseconds),
            cost_per_1000=1000 * operator.cost / self._answered if operator.cost else None,
            failed=operator.errors,
            unknown=self._unknown[name],
            did=operator.effect.sentence + some if operator.effect else None,
        )
