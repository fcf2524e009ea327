"""Where a candidate got worse: the documents that it lost, and the warnings that leave the verdict as it is."""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ranktrace.internal import TEXT_KINDS
from ranktrace_evaluation.diagnosis.explain import account, counted, diagnose, miss
from ranktrace_evaluation.diagnosis.graph import Graph
from ranktrace_evaluation.diagnosis.outcomes import STALE, DocumentOutcome, NodeRanks
from ranktrace_evaluation.gate.comparability import QueryPair, call_of, tags
from ranktrace_evaluation.gate.policy import Policy, QualityCheck
from ranktrace_evaluation.gate.results import CheckResult, Loss, LostDocument, OperatorResult, figure, some_queries
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.runs import JudgedQuery, listing
from ranktrace_evaluation.statistics import benjamini_hochberg, paired_p

_RECALL = Metric("recall")
_NOT_RANKING = STALE | {"index_incomplete"}


def losses(pairs: Sequence[QueryPair], metric: Metric, k: int) -> tuple[tuple[Loss, ...], int]:
    """The ways in which documents that count for the metric left the top k, and how many entered it."""
    ways: dict[tuple[str, str, str | None, str | None], list[LostDocument]] = defaultdict(list)
    gained = 0
    for pair in pairs:
        if not pair.same_ids or pair.before.ids == pair.after.ids:
            continue
        relevant = pair.before.relevant if metric.family == "judged" else list(metric.gains(pair.before.judgments))
        _, old_passages, old = diagnose(pair.before, relevant, k)
        graph, passages, new = diagnose(pair.after, relevant, k)
        for was, fate in sorted(zip(old, new, strict=True), key=lambda fates: fates[0].rank or 0):
            gained += fate.cause == "delivered" != was.cause
            if was.cause == "delivered" != fate.cause:
                labels = {node.name: node.label for node in graph.nodes}
                operator = labels.get(fate.operator or fate.at or "")
                origin, how = _origin(fate, graph, passages, old_passages, k)
                # `how` takes the place of a diagnosis that knows only this run.
                plain = fate if fate.diagnosis in _NOT_RANKING else replace(fate, diagnosis=None, by=None)
                way = (miss(plain, graph, k) + how, fate.cause, operator, origin or operator)
                ways[way].append(LostDocument(pair.id, fate.id, was.rank or 0, account(fate, graph, passages, k)))
    found = (Loss(*way, len(documents), tuple(documents)) for way, documents in ways.items())
    return tuple(sorted(found, key=lambda loss: -loss.count)), gained


def _origin(
    fate: DocumentOutcome, graph: Graph, passages: Sequence[NodeRanks], old_passages: Sequence[NodeRanks], k: int
) -> tuple[str | None, str]:
    """The operator that drops a document is often only a cut: look upstream for the first to treat it worse."""
    if fate.cause not in ("dropped", "below_k", "never_retrieved") or fate.diagnosis in _NOT_RANKING:
        return None, ""
    new = {passage.node.name: passage for passage in passages}
    old = {passage.node.label: passage for passage in old_passages}
    labels = {node.label for node in graph.nodes}
    finders = [p.node.label for p in old_passages if fate.id in p.present and not _inputs(p, fate.id, old_passages)]
    if fate.cause == "never_retrieved":
        if not finders:
            return None, ""
        lacking = "no longer finds them" if finders[0] in labels else "found them, and no longer runs"
        return finders[0], f": {finders[0]} {lacking}"
    here = new.get((fate.operator if fate.cause == "dropped" else graph.result.source) or "")
    if here is None:
        return None, ""
    start = here
    while here.node.kind != "filter" and not (here.node.kind == "rerank" and fate.id in here.present):
        if here.node.label in old and (gone := _removed_helper(old[here.node.label], fate.id, old_passages, labels)):
            return gone, f", without the lift from {gone}, which no longer runs"
        sources = [new[edge.source] for edge in here.node.inputs if edge.carried and edge.source in new]
        worse = [source for source in sources if _fall(source, fate.id, old, passages, k) > 0]
        if not worse:
            break
        here = max(worse, key=lambda source: _fall(source, fate.id, old, passages, k))
    name = here.node.label
    if here is start and fate.cause == "dropped":
        return name, "" if name in old else ", which is new"
    did = "ranked them lower" if fate.id in here.present else "dropped them"
    if fate.id not in here.present and fate.id not in here.dropped:
        did = "no longer found them" if here.node.error is None else "failed"
    return name, f", after {name}{'' if name in old else ' (new)'} {did}"


def _inputs(passage: NodeRanks, id: str, passages: Sequence[NodeRanks]) -> list[NodeRanks]:
    """Those that handed it the document."""
    sources = {edge.source for edge in passage.node.inputs if edge.carried}
    return [other for other in passages if other.node.name in sources and id in other.present]


def _rank_on_entry(passage: NodeRanks, id: str, passages: Sequence[NodeRanks]) -> float:
    return min((source.present[id] for source in _inputs(passage, id, passages)), default=math.inf)


def _fall(passage: NodeRanks, id: str, old: Mapping[str, NodeRanks], passages: Sequence[NodeRanks], k: int) -> float:
    """How many places worse the document stands here than it did; at a new operator, than it did on entry."""
    if passage.node.label in old:
        was = old[passage.node.label].present.get(id, math.inf)
    else:
        was = min(_rank_on_entry(passage, id, passages), k if id in passage.present else math.inf)
    return 0 if was == math.inf else passage.present.get(id, math.inf) - was


def _removed_helper(passage: NodeRanks, id: str, old_passages: Sequence[NodeRanks], labels: set[str]) -> str | None:
    """An operator that fed this one in the baseline, found or promoted the document, and is gone."""
    for source in _inputs(passage, id, old_passages):
        if source.node.label not in labels:
            if source.present[id] < _rank_on_entry(source, id, old_passages) and source.node.kind != "fuse":
                return source.node.label
            if earlier := _removed_helper(source, id, old_passages, labels):
                return earlier
    return None


def operator_results(pairs: Sequence[QueryPair], metric: Metric) -> tuple[OperatorResult, ...]:
    (old_kinds, old), (new_kinds, new) = (
        _operator_means(side, metric) for side in ([p.before for p in pairs], [p.after for p in pairs])
    )
    order, place = list(new), 0
    for name in old:
        if name not in order:
            order.insert(place, name)
        place = order.index(name) + 1
    kinds, absent = old_kinds | new_kinds, (None, None, None)
    return tuple(
        OperatorResult(name, kinds[name], *zip(old.get(name, absent), new.get(name, absent), strict=True))
        for name in order
    )


def _operator_means(
    queries: Sequence[JudgedQuery], metric: Metric
) -> tuple[dict[str, str], dict[str, tuple[float | None, ...]]]:
    kinds: dict[str, str] = {}
    rows: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    for query in queries:
        for call in query.trace.calls if query.trace else ():
            if call.kind not in TEXT_KINDS and (call.output or call.error is not None):
                ids = call.output.ids if call.output else []
                kinds[call.name] = call.kind
                rows[call.name].append(
                    (metric.score(ids, query.judgments), _RECALL.score(ids, query.judgments), len(ids))
                )
    return kinds, {
        name: tuple(math.fsum(column) / len(found) for column in zip(*found, strict=True))
        for name, found in rows.items()
    }


_LEAST_SLICE = 5
_SLICE_FALL = 0.02
_SLICES_SHOWN = 5
_FALSE_DISCOVERIES = 0.1
_JUDGED_FALL = 0.1
_SLOWER = 2
_NOTICEABLE_MS = 10


def symptoms(pairs: Sequence[QueryPair], metric: Metric, k: int) -> Iterator[str]:
    """Failed queries are reported elsewhere, and would only repeat here."""
    if answered := [pair for pair in pairs if pair.after.error is None]:
        yield from _operators(answered)
        yield from _results(answered, k)
        yield from _slices(answered, metric)
        yield from _slowdown(answered)


def weak_checks(policy: Policy, results: Sequence[CheckResult]) -> Iterator[str]:
    for check, result in zip(policy.checks, results, strict=True):
        if isinstance(check, QualityCheck):
            if result.baseline is not None and result.baseline <= check.margin:
                yield f"{check.name} could not have failed: the baseline scores only {result.baseline:.4f}."
        elif check.percentile and policy.fixed_suite and result.n:
            yield f"{check.name} is judged on one timing of each query, which another run will not repeat exactly."


def _operators(pairs: Sequence[QueryPair]) -> Iterator[str]:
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
        error, queries = Counter(found).most_common(1)[0][0], counted(len(found), "query", "queries")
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
    if was - now > _JUDGED_FALL:
        yield (
            f"{judged} fell from {was:.2f} to {now:.2f}. Unjudged documents count as not relevant, so the candidate "
            "may be better than it scores."
        )


def _slices(pairs: Sequence[QueryPair], metric: Metric) -> Iterator[str]:
    """Slices that fell, and by clearly more than the whole did."""
    values: dict[str, list[tuple[float, float]]] = defaultdict(list)
    deltas = []
    for pair in pairs:
        old, new = (metric.score(query.ids, query.judgments) for query in (pair.before, pair.after))
        deltas.append(new - old)
        for key in pair.before.metadata:
            for tag in set(tags(pair.before.metadata, key)):
                values[f"{key}={tag}"].append((old, new))
    bar = min(statistics.fmean(deltas), 0) - _SLICE_FALL
    slices = {name: found for name, found in values.items() if _LEAST_SLICE <= len(found) < len(pairs)}
    changes = {name: [new - old for old, new in found] for name, found in slices.items()}
    # One-sided, since only a fall is looked for.
    ps = [paired_p(found) / 2 if statistics.fmean(found) < bar else 1.0 for found in changes.values()]
    fallen = [name for name, p in zip(slices, benjamini_hochberg(ps), strict=True) if p <= _FALSE_DISCOVERIES]
    for name in sorted(fallen, key=lambda name: math.fsum(changes[name]))[:_SLICES_SHOWN]:
        was, now = map(statistics.fmean, zip(*slices[name], strict=True))
        yield f"{metric} fell from {was:.4f} to {now:.4f} on the {len(slices[name]):,} queries with {name}."


def _slowdown(pairs: Sequence[QueryPair]) -> Iterator[str]:
    old, new = (
        statistics.median([query.milliseconds for query in side if query.milliseconds] or [0.0])
        for side in ([pair.before for pair in pairs], [pair.after for pair in pairs])
    )
    if old and new > max(_SLOWER * old, old + _NOTICEABLE_MS):
        yield f"the median search took {figure('latency', new)}, against the baseline's {figure('latency', old)}."
