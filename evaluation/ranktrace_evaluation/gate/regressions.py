"""Where a candidate got worse: the documents that it lost, each operator's figures, and what no check looks for."""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from ranktrace.internal import TEXT_KINDS
from ranktrace_evaluation import formats
from ranktrace_evaluation.diagnosis.graph import Graph, Node, size_of
from ranktrace_evaluation.diagnosis.outcomes import (
    STALE,
    DocumentOutcome,
    NodeRanks,
    account,
    miss,
    only_nudges,
    ranker_of,
)
from ranktrace_evaluation.formats import duration, listing, some_queries
from ranktrace_evaluation.gate.comparability import QueryPair, call_of
from ranktrace_evaluation.gate.results import Loss, LostDocument, OperatorResult
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.reports.rows import OperatorSummary, OperatorTotals, ScoredQuery, extend_order
from ranktrace_evaluation.slices import sliced
from ranktrace_evaluation.statistics import benjamini_hochberg, paired_effect

_NOT_RANKING = STALE | {"index_incomplete"}
_FEWEST_UNCHANGED = 5
_STEADY = 0.98
"""The share of queries for which an operator must repeat itself, as an approximate index may not for all."""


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


def losses(pairs: Sequence[ScoredPair], metric: Metric) -> tuple[tuple[Loss, ...], int]:
    """The ways in which documents that count for the metric left the top k, and how many entered it."""
    ways: dict[tuple[str, str, str | None, str | None], list[LostDocument]] = defaultdict(list)
    gained, steady = 0, cache(partial(_steady, pairs, metric.k or 10))
    for pair in pairs:
        if not pair.same_ids or pair.before.ids == pair.after.ids:
            continue
        search, gains = pair.new.followed, metric.gains(pair.before.judgments)
        outcomes = {outcome.id: outcome for outcome in search.outcomes if outcome.id in gains}
        labels = {node.name: node.label for node in search.graph.nodes}
        for was in sorted((o for o in pair.old.followed.outcomes if o.id in outcomes), key=lambda o: o.rank or 0):
            now = outcomes[was.id]
            gained += now.cause == "delivered" != was.cause
            if was.cause == "delivered" != now.cause:
                operator = labels.get(now.operator or now.at or "")
                origin, how = _origin(now, pair, search.k)
                if origin and (rewrite := _reworded_by(pair, origin)):
                    if steady(origin):
                        origin, how = rewrite, f", after {rewrite} worded the query differently"
                    else:
                        how += f", for a query that {rewrite} worded differently"
                # `how` takes the place of a diagnosis that knows only this run.
                plain = now if now.diagnosis in _NOT_RANKING else replace(now, diagnosis=None, by=None)
                way = (miss(plain, search) + how, now.cause, operator, origin or operator)
                ways[way].append(LostDocument(pair.id, now.id, was.rank or 0, account(now, search)))
    found = (Loss(*way, len(documents), tuple(documents)) for way, documents in ways.items())
    return tuple(sorted(found, key=lambda loss: -loss.count)), gained


def _origin(outcome: DocumentOutcome, pair: ScoredPair, k: int) -> tuple[str | None, str]:
    """The operator that drops a document is often only a cut: look upstream for the first to treat it worse."""
    if outcome.cause not in ("dropped", "below_k", "never_retrieved") or outcome.diagnosis in _NOT_RANKING:
        return None, ""
    doc, old_graph, graph = outcome.id, pair.old.graph, pair.new.graph
    old = {at.node.label: at for at in pair.old.followed.ranks}
    new = {at.node.name: at for at in pair.new.followed.ranks}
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

    def decided(at: NodeRanks) -> bool:
        """A filter's drop and a reranker's order are their own doing, unless the document had fallen before them."""
        node = at.node
        if node.kind != ("rerank" if doc in at.present else "filter"):
            return False
        earlier = max((fall(edge.source) for edge in node.inputs if edge.source in new), default=0)
        if earlier <= 0 or node.label not in old:
            return True
        if node.kind == "rerank":
            return 2 * earlier < fall(node.name) or not only_nudges(node)
        rank = graph.rank(node.sole_input, doc)
        return not rank or node.kept_ahead(rank) < k or "rerank" in graph.kinds_after(node)

    start = here = new.get((outcome.operator if outcome.cause == "dropped" else graph.result.source) or "")
    if here is None:
        return None, ""
    while not decided(here):
        if here.node.label in old and (gone := _removed_promoter(old_graph, old[here.node.label].node, doc, labels)):
            return gone, f", as {gone} no longer runs to rank them higher"
        sources = [edge.source for edge in here.node.inputs if edge.carried and edge.source in new]
        if not (worse := [name for name in sources if name and fall(name) > 0]):
            # A reranker that only scores leaves its list in the order it came, so the fall shows after it.
            ranker = ranker_of(here, graph)
            here = new[ranker.name] if ranker.only_scores and _same_cut(here, old) else here
            break
        here = new[max(worse, key=fall)]
    name = here.node.label
    if here is start and outcome.cause == "dropped":
        return name, "" if name in old else ", which is new"
    did = "ranked them lower" if doc in here.present else "dropped them"
    if doc in here.present and here.node.kind == "filter":
        did = "kept more candidates ahead of them"
    if doc not in here.present and doc not in here.dropped:
        did = "no longer found them" if here.node.error is None else "failed"
    return name, f", after {name}{'' if name in old else ' (new)'} {did}"


def _reworded_by(pair: QueryPair, name: str) -> str | None:
    """The rewrite that gave this operator another text than in the baseline.

    One that reads candidates, as for a second hop, may only pass on an earlier change.
    """
    if not (trace := pair.after.trace) or not (call := call_of(pair.after, name)):
        return None
    sources = {at for argument in call.wiring.arguments for at in argument.sources}
    for rewrite in (each for each in trace.calls if each.position in sources and each.kind == "rewrite"):
        was = call_of(pair.before, rewrite.name)
        if was and not rewrite.received and None not in (was.text, rewrite.text) and was.text != rewrite.text:
            return rewrite.name
    return None


def _steady(pairs: Sequence[QueryPair], k: int, name: str) -> bool:
    """Whether an operator returns what it did wherever its text is the same, which clears it where the text is not."""
    calls = ((call_of(p.before, name), call_of(p.after, name)) for p in pairs if not _reworded_by(p, name))
    same = [old.output.ids[:k] == new.output.ids[:k] for old, new in calls if old and new and old.output and new.output]
    return len(same) >= _FEWEST_UNCHANGED and statistics.fmean(same) >= _STEADY


def _same_cut(step: NodeRanks, baseline: Mapping[str, NodeRanks]) -> bool:
    was = baseline.get(step.node.label)
    return was is None or (size_of(step.node.output) or 0) >= (size_of(was.node.output) or 0)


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


_LEAST_SLICE = 5
_SLICE_FALL = 0.02
_SLICES_SHOWN = 5
_FALSE_DISCOVERIES = 0.1
_JUDGED_FALL = 0.1
_SLOWER = 2
_NOTICEABLE_MS = 10


def candidate_warnings(pairs: Sequence[ScoredPair], metric: Metric, k: int) -> Iterator[str]:
    """Failed queries are reported elsewhere, and would only repeat here."""
    if answered := [pair for pair in pairs if pair.after.error is None]:
        yield from _operator_warnings(answered)
        yield from _results(answered, k)
        yield from _slices(answered, metric)
        yield from _slowdown(answered)


def _operator_warnings(pairs: Sequence[QueryPair]) -> Iterator[str]:
    calls: Counter[str] = Counter()
    emptied: dict[str, list[str]] = defaultdict(list)
    refilled: Counter[str] = Counter()
    errors: dict[str, list[str]] = defaultdict(list)
    for pair in pairs:
        for call in pair.after.trace.calls if pair.after.trace else ():
            was = call_of(pair.before, call.name)
            calls[call.name] += 1
            if call.error is not None and not (was and was.error is not None):
                errors[call.name].append(call.error)
            elif call.kind not in TEXT_KINDS and call.output and call.output.complete:
                had = was is not None and was.output is not None and bool(was.output.ids)
                refilled[call.name] += bool(call.output.ids) and was is not None and not had
                # An operator that was given nothing is not the one to name.
                starved = call.kind != "retrieve" and call.received and not any(r and r.ids for r in call.received)
                if not call.output.ids and not starved and (had or was is None):
                    emptied[call.name].append(pair.id)
    known = {call.name for pair in pairs if pair.before.trace for call in pair.before.trace.calls}
    for name, ids in emptied.items():
        if len(ids) == calls[name]:
            yield f"{name} {'now ' * (name in known)}returns nothing, on every query that calls it ({len(ids):,})."
        elif name in known and len(ids) > refilled[name]:
            yield f"{name} now returns nothing on {some_queries(ids)} where it had candidates."
    for name, found in errors.items():
        error, queries = Counter(found).most_common(1)[0][0], formats.queries(len(found))
        yield f"{name} now fails on {queries}, and the pipeline carries on without it: {error}"


def _results(pairs: Sequence[QueryPair], k: int) -> Iterator[str]:
    for least, what in ((1, "no result"), (k, f"fewer than {k} results")):
        old = sum(len(pair.before.ids) < least for pair in pairs)
        new = [pair for pair in pairs if len(pair.after.ids) < least]
        if len(new) > old:
            ids = listing([pair.id for pair in new if len(pair.before.ids) >= least], 3)
            yield f"queries with {what} rose from {old:,} to {len(new):,} (newly: {ids})."
            return
    judged = Metric("judged", k)
    was = statistics.fmean(judged.score(pair.before.ids, pair.before.judgments) for pair in pairs)
    now = statistics.fmean(judged.score(pair.after.ids, pair.after.judgments) for pair in pairs)
    # A list that only grew has a smaller share of judged documents, and has lost none of them.
    as_deep = (judged.score(pair.after.ids[: len(pair.before.ids)], pair.after.judgments) for pair in pairs)
    if was - max(now, statistics.fmean(as_deep)) > _JUDGED_FALL:
        yield (
            f"{judged} fell from {was:.2f} to {now:.2f}. Unjudged documents count as not relevant, so the candidate "
            "may be better than it scores."
        )


def _slices(pairs: Sequence[ScoredPair], metric: Metric) -> Iterator[str]:
    """Slices that fell, and by clearly more than the other queries did."""
    total = math.fsum(pair.delta(metric) for pair in pairs)
    bar = min(total / len(pairs), 0) - _SLICE_FALL
    slices = {
        f"{key}={value}": members
        for key, values in sliced((pair, pair.before.metadata) for pair in pairs).items()
        for value, members in values.items()
        if _LEAST_SLICE <= len(members) < len(pairs)
    }
    deltas = {name: [pair.delta(metric) for pair in members] for name, members in slices.items()}

    def p_value(own: list[float]) -> float:
        """One-sided, since only a fall is looked for. What the other queries fell by is no fall of this slice's."""
        others = min((total - math.fsum(own)) / (len(pairs) - len(own)), 0)
        return paired_effect([each - others for each in own]).p_sign_flip / 2 if statistics.fmean(own) < bar else 1.0

    ps = benjamini_hochberg([p_value(own) for own in deltas.values()])
    fallen = [name for name, p in zip(slices, ps, strict=True) if p <= _FALSE_DISCOVERIES]
    for name in sorted(fallen, key=lambda name: math.fsum(deltas[name]))[:_SLICES_SHOWN]:
        sides = zip(*(pair.scores(metric) for pair in slices[name]), strict=True)
        was, now = (formats.metric(statistics.fmean(side)) for side in sides)
        yield f"{metric} fell from {was} to {now} on the {len(slices[name]):,} queries with {name}."


def _slowdown(pairs: Sequence[QueryPair]) -> Iterator[str]:
    old, new = (
        statistics.median([query.milliseconds for query in side if query.milliseconds] or [0.0])
        for side in ([pair.before for pair in pairs], [pair.after for pair in pairs])
    )
    if old and new > max(_SLOWER * old, old + _NOTICEABLE_MS):
        yield f"the median search took {duration(new)}, against the baseline's {duration(old)}."
