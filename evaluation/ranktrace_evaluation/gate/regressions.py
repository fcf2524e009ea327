"""Where a candidate got worse: the documents that it lost, and each operator's figures in both runs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ranktrace_evaluation.diagnosis.graph import Graph, Node
from ranktrace_evaluation.diagnosis.outcomes import STALE, DocumentOutcome
from ranktrace_evaluation.diagnosis.sentences import account, miss
from ranktrace_evaluation.gate.comparability import QueryPair
from ranktrace_evaluation.gate.results import Loss, LostDocument, OperatorResult
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.reports.rows import OperatorSummary, OperatorTotals, ScoredQuery, extend_order

_NOT_RANKING = STALE | {"index_incomplete"}


@dataclass(frozen=True)
class ScoredPair(QueryPair):
    old: ScoredQuery
    new: ScoredQuery

    def scores(self, metric: Metric) -> tuple[float, float]:
        return self.old.scores[str(metric)], self.new.scores[str(metric)]

    def delta(self, metric: Metric) -> float:
        old, new = self.scores(metric)
        return new - old


def operator_results(pairs: Sequence[ScoredPair], metric: Metric) -> Iterator[OperatorResult]:
    old, new = _operators((p.old for p in pairs), metric), _operators((p.new for p in pairs), metric)
    order = list(new)
    extend_order(order, old)
    for name in order:
        means = (
            (each.metrics[str(metric)], each.recall, each.candidates or 0.0) if each else (None, None, None)
            for each in (old.get(name), new.get(name))
        )
        yield OperatorResult(name, (new.get(name) or old[name]).kind, *zip(*means, strict=True))


def _operators(rows: Iterable[ScoredQuery], metric: Metric) -> dict[str, OperatorSummary]:
    totals = OperatorTotals([metric])
    for row in rows:
        totals.add(row)
    return {each.name: each for each in totals.summaries() if each.metrics}


def losses(pairs: Sequence[ScoredPair], metric: Metric, k: int) -> tuple[tuple[Loss, ...], int]:
    """The ways in which documents that count for the metric left the top k, and how many entered it."""
    ways: dict[tuple[str, str, str | None, str | None], list[LostDocument]] = defaultdict(list)
    gained = 0
    for pair in pairs:
        if not pair.same_ids or pair.before.ids == pair.after.ids:
            continue
        graph, gains = pair.new.graph, metric.gains(pair.before.judgments)
        outcomes = {outcome.id: outcome for outcome in pair.new.outcomes if outcome.id in gains}
        labels = {node.name: node.label for node in graph.nodes}
        for was in sorted((o for o in pair.old.outcomes if o.id in outcomes), key=lambda o: o.rank or 0):
            now = outcomes[was.id]
            gained += now.cause == "delivered" != was.cause
            if was.cause == "delivered" != now.cause:
                operator = labels.get(now.operator or now.at or "")
                origin, how = _origin(now, pair, k)
                # `how` takes the place of a diagnosis that knows only this run.
                plain = now if now.diagnosis in _NOT_RANKING else replace(now, diagnosis=None, by=None)
                way = (miss(plain, graph, k) + how, now.cause, operator, origin or operator)
                ways[way].append(LostDocument(pair.id, now.id, was.rank or 0, account(now, graph, pair.new.ranks, k)))
    found = (Loss(*way, len(documents), tuple(documents)) for way, documents in ways.items())
    return tuple(sorted(found, key=lambda loss: -loss.count)), gained


def _origin(outcome: DocumentOutcome, pair: ScoredPair, k: int) -> tuple[str | None, str]:
    """The operator that drops a document is often only a cut: look upstream for the first to treat it worse."""
    if outcome.cause not in ("dropped", "below_k", "never_retrieved") or outcome.diagnosis in _NOT_RANKING:
        return None, ""
    doc, old_graph, graph = outcome.id, pair.old.graph, pair.new.graph
    old = {at.node.label: at for at in pair.old.ranks}
    new = {at.node.name: at for at in pair.new.ranks}
    labels = {node.label for node in graph.nodes}
    if outcome.cause == "never_retrieved":
        for label, at in old.items():
            if doc in at.present and not old_graph.sources_of(at.node, doc):
                lacking = "no longer finds them" if label in labels else "found them, and no longer runs"
                return label, f": {label} {lacking}"
        return None, ""

    def fall(name: str) -> float:
        """How many places worse the document stands there than it did; at a new operator, than it did on entry."""
        at = new[name]
        if at.node.label in old:
            was = old[at.node.label].present.get(doc, math.inf)
        else:
            was = min(_rank_on_entry(graph, at.node, doc), k if doc in at.present else math.inf)
        return 0 if was == math.inf else at.present.get(doc, math.inf) - was

    start = here = new.get((outcome.operator if outcome.cause == "dropped" else graph.result.source) or "")
    if here is None:
        return None, ""
    while here.node.kind != "filter" and not (here.node.kind == "rerank" and doc in here.present):
        if here.node.label in old and (gone := _removed_promoter(old_graph, old[here.node.label].node, doc, labels)):
            return gone, f", without the lift from {gone}, which no longer runs"
        sources = [edge.source for edge in here.node.inputs if edge.carried and edge.source in new]
        if not (worse := [name for name in sources if name and fall(name) > 0]):
            break
        here = new[max(worse, key=fall)]
    name = here.node.label
    if here is start and outcome.cause == "dropped":
        return name, "" if name in old else ", which is new"
    did = "ranked them lower" if doc in here.present else "dropped them"
    if doc not in here.present and doc not in here.dropped:
        did = "no longer found them" if here.node.error is None else "failed"
    return name, f", after {name}{'' if name in old else ' (new)'} {did}"


def _rank_on_entry(graph: Graph, node: Node, doc: str) -> float:
    return min((rank for _, rank in graph.sources_of(node, doc)), default=math.inf)


def _removed_promoter(baseline: Graph, node: Node, doc: str, remaining: Collection[str]) -> str | None:
    """An operator that fed this one in the baseline, found or promoted the document, and is gone."""
    for source, rank in baseline.sources_of(node, doc):
        if source.label not in remaining:
            if rank < _rank_on_entry(baseline, source, doc) and source.kind != "fuse":
                return source.label
            if earlier := _removed_promoter(baseline, source, doc, remaining):
                return earlier
    return None
