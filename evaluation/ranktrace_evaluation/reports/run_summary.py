"""A run in brief, gathered in one pass and small enough to keep: its queries, operator graph, recall and slices."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from ranktrace.internal import TEXT_KINDS
from ranktrace_collector import RunQuery, RunRecord, Store
from ranktrace_evaluation.acceptances import Acceptance, acceptances
from ranktrace_evaluation.diagnosis.documents import DocumentHistory, history, paged, run_searches, run_traces_with
from ranktrace_evaluation.diagnosis.graph import RESULT, Edge
from ranktrace_evaluation.diagnosis.outcomes import headline, miss, misses_sentence, ranked, spared
from ranktrace_evaluation.formats import counted, queries
from ranktrace_evaluation.identifiers import stored_forms
from ranktrace_evaluation.metrics import Judgments, Metric, score_all
from ranktrace_evaluation.reports.rows import ScoredQuery
from ranktrace_evaluation.reports.summary import Evaluation, RunTotals, main_reason, summarize_rows
from ranktrace_evaluation.reports.text import unknown_quality
from ranktrace_evaluation.runs import JudgedQuery, judged_queries, run_metrics
from ranktrace_evaluation.slices import as_text, sliced
from ranktrace_evaluation.statistics import interval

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
    counts: Mapping[str, Counter[str]]
    """By operator, the relevant documents over all queries. Those that `entered` it and those that it `found` were
    either `returned`, `dropped` or `untold`: it failed with them in hand, or the record does not say. Its links carry
    `entered` and `repeated` more, which came in several lists. It `recovered` some that it found. Of those dropped, it
    lost some, and another lane had others: `elsewhere`. RESULT has `entered` and `repeated` too."""
    recall: Mapping[str, tuple[tuple[int, float], ...]]
    """By operator: mean recall at each depth, as far as its longest list reaches."""
    slices: tuple[SliceMean, ...]
    """Of those keys that divide the queries into a few groups."""
    groups: Mapping[str, Mapping[str, Sequence[QueryRow]]]
    """The queries of every slice, by key and then by value."""

    @property
    def delivered(self) -> int:
        return self.evaluation.relevant - sum(each.count for each in self.evaluation.misses)

    @property
    def summary(self) -> str:
        evaluation = self.evaluation
        if evaluation.failed == evaluation.n:
            return "Every query failed, so this run says nothing about the pipeline."
        if evaluation.unlabelled:
            return unknown_quality(evaluation)
        opening = (
            f"{self.delivered:,} of {counted(evaluation.relevant, 'relevant document')} reached the top {evaluation.k}"
        )
        loser = max(evaluation.operators, key=lambda operator: operator.lost, default=None)
        # A cut is not the place to look if it mostly drops what a faulty operator, or a ranker, had put below it.
        demoted = evaluation.misses and evaluation.misses[0].diagnosis in ("demoted", "cut_by_fusion")
        excused = any(each.faulty for each in evaluation.misses) or (
            demoted and loser and loser.kind not in ("fuse", "rerank")
        )
        if loser and loser.kind == "filter":
            # Some of what it dropped may have been below k already.
            excused = excused or (f"dropped by {loser.name}", loser.lost) not in evaluation.reasons
        if loser and loser.lost and not excused and all(loser.lost >= each.count for each in evaluation.misses):
            return f"{opening}; the largest loss is at {loser.name}, which dropped {loser.lost:,}."
        if evaluation.misses:
            reason, count = evaluation.reasons[0]
            return f"{opening}; of the rest, {count:,} {'was' if count == 1 else 'were'} {reason}."
        return f"{opening}."


def run_summary(store: Store, record: RunRecord) -> RunSummary:
    """Holds only a few hundred traces at a time."""
    return summary_of(record, judged_queries(store, store.run_queries(record.id)), acceptances(store))


def summary_of(record: RunRecord, judged: Iterable[JudgedQuery], accepted: Collection[Acceptance] = ()) -> RunSummary:
    totals, metrics = _Accumulator(), run_metrics(record)
    rows = (ScoredQuery(query, metrics) for query in judged)
    evaluation = summarize_rows(record, figures := RunTotals(metrics), map(totals.add, rows), accepted)
    query_rows = tuple(_with_faults(row, figures.blamed, evaluation.k) for row in totals.rows)
    metric = next(iter(evaluation.metrics))
    groups = sliced(zip(query_rows, totals.metadata, strict=True))
    return RunSummary(
        record,
        evaluation,
        metric,
        query_rows,
        tuple(Link(*ends, relevant) for ends, relevant in totals.links.items()),
        totals.counts,
        totals.curves({operator.name: operator.n for operator in evaluation.operators} | {RESULT: evaluation.n}),
        tuple(_slices(groups, evaluation.n, metric)),
        groups,
    )


def _query_row(scored: ScoredQuery) -> QueryRow:
    query, search = scored.query, scored.followed
    labels = {node.name: node.label for node in search.graph.nodes}
    return QueryRow(
        query_id=query.id,
        query=query.trace.query if query.trace else None,
        trace=query.trace.id if query.trace else None,
        summary=headline(search, query.error),
        metrics=scored.scores,
        milliseconds=query.milliseconds,
        error=query.error,
        metadata={key: as_text(value) for key, value in query.metadata.items() if isinstance(value, str | int | float)},
        found=tuple(each.id for each in search.outcomes if not each.diagnosis),
        missed=tuple(
            MissedDocument(each.id, each.diagnosis, labels.get(each.operator or ""), miss(each, search))
            for each in search.outcomes
            if each.diagnosis
        ),
    )


def _with_faults(row: QueryRow, blamed: Mapping[tuple[str, str], str], k: int) -> QueryRow:
    """A fault is known only once the whole run has been read. The row then gives the reasons that the run does."""
    if not any((row.query_id, each.id) in blamed for each in row.missed):
        return row
    missed = tuple(replace(each, reason=blamed.get((row.query_id, each.id), each.reason)) for each in row.missed)
    summary = misses_sentence(
        [main_reason(each.reason) for each in missed], [*row.found, *(each.id for each in missed)], k
    )
    return replace(row, missed=missed, summary=summary)


class _Accumulator:
    def __init__(self) -> None:
        self.rows: list[QueryRow] = []
        self.metadata: list[Mapping[str, object]] = []
        self.links: dict[tuple[str, str], int | None] = {}
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._recall: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(DEPTHS))
        self._longest: dict[str, int] = defaultdict(int)

    def add(self, scored: ScoredQuery) -> ScoredQuery:
        """Hands the row on, so that one pass serves the evaluation too."""
        self.rows.append(_query_row(scored))
        self.metadata.append(scored.query.metadata)
        self._add_links(scored)
        self._add_recall(RESULT, scored.query.ids, scored.query.judgments)
        search = scored.followed
        for at in search.ranks:
            node = at.node
            self.counts[node.label].update(
                entered=len(at.entered),
                found=len(at.present.keys() - at.entered),
                returned=len(at.present),
                dropped=len(at.dropped),
                untold=len(at.entered.difference(at.present, at.dropped)),
                elsewhere=len(spared(at, search)),
                recovered=len(at.recovered),
            )
            if node.call and node.output and node.kind not in TEXT_KINDS:
                self._add_recall(node.label, ranked(node, search), scored.query.judgments)
        return scored

    def _add_links(self, scored: ScoredQuery) -> None:
        graph = scored.graph
        by_name = {at.node.name: at for at in scored.followed.ranks}
        names = {node.call.position: node.name for node in graph.nodes if node.call}

        def carry(target: str, edges: Iterable[Edge], entered: Set[str]) -> None:
            sources = [by_name[name] for name in dict.fromkeys(edge.source for edge in edges) if name in by_name]
            lists = [source.present.keys() & entered for source in sources]
            for source, documents in zip(sources, lists, strict=True):
                ends = source.node.label, target
                self.links[ends] = (self.links.get(ends) or 0) + len(documents)
            self.counts[target].update(repeated=sum(map(len, lists)) - len(set().union(*lists)))

        final = graph.ranks(graph.result.ranking, scored.query.relevant).keys()
        self.counts[RESULT].update(entered=len(final))
        carry(RESULT, graph.finals, final)
        for at in scored.followed.ranks:
            node, edges = at.node, [edge for edge in (*at.node.inputs, at.node.result) if edge]
            # A list that an operator hands to those inside it is drawn as going to them.
            inside = {edge.source for inner in graph.nodes if inner.parent == node.name for edge in inner.inputs}
            passed = [edge for edge in edges if edge.carried and (edge is node.result or edge.source not in inside)]
            carry(node.label, passed, at.entered)
            for edge in edges:
                if edge.source in by_name and not edge.carried:
                    self.links.setdefault((by_name[edge.source].node.label, node.label), None)
            for argument in node.call.wiring.arguments if node.call else ():
                if argument.origin == "output" and argument.sources and argument.sources[-1] in names:
                    self.links.setdefault((names[argument.sources[-1]], node.label), None)

    def _add_recall(self, label: str, ids: Sequence[str], judgments: Judgments) -> None:
        self._longest[label] = max(self._longest[label], len(ids))
        # Past the end of the list, recall stays as it is.
        scores = score_all(_RECALLS[: bisect_left(DEPTHS, len(ids)) + 1], ids, judgments)
        totals = self._recall[label]
        for place in range(len(DEPTHS)):
            totals[place] += scores[min(place, len(scores) - 1)]

    def curves(self, sizes: Mapping[str, int]) -> dict[str, tuple[tuple[int, float], ...]]:
        return {
            label: tuple(
                (min(k, longest), total / sizes[label])
                for k, total in zip(DEPTHS[: bisect_left(DEPTHS, longest) + 1], self._recall[label], strict=False)
            )
            for label, longest in self._longest.items()
            if longest and sizes.get(label)
        }


def _slices(groups: Mapping[str, Mapping[str, Sequence[QueryRow]]], n: int, metric: str) -> Iterator[SliceMean]:
    usable = [key for key, values in groups.items() if 1 < len(values) <= min(_SLICE_VALUES, n // 2)]
    for key in usable[:_SLICE_KEYS]:
        by_value = {value: [row.metrics[metric] for row in rows] for value, rows in groups[key].items()}
        slices = (
            SliceMean(key, value, len(scores), math.fsum(scores) / len(scores), interval(scores, low=0.0, high=1.0))
            for value, scores in by_value.items()
        )
        yield from sorted(slices, key=lambda each: each.mean)


def document_in_run(
    store: Store, run: RunSummary, rows: Sequence[RunQuery], id: str, page: int
) -> DocumentHistory | None:
    """`rows` are the run's. None if no operator returned the document, and no query has it as relevant."""
    k, forms = run.evaluation.k, set(stored_forms(id))
    traces = run_traces_with(store, run.record, rows, id)
    by_trace, by_query = {row.trace: row for row in rows}, {row.query_id: row for row in rows}
    misses = {row.query_id: each.reason for row in run.queries for each in row.missed if each.id in forms}
    relevant = [*misses, *(row.query_id for row in run.queries if not forms.isdisjoint(row.found))]
    met = [by_trace[trace].query_id for trace in reversed(traces) if trace in by_trace]
    if not relevant and not met:
        return None
    summary = f"It is not judged relevant to any query, and was a candidate in {queries(len(met))}."
    if relevant:
        reasons = "".join(f"; {reason} in {n:,}" for reason, n in Counter(misses.values()).most_common(3))
        reached = len(relevant) - len(misses) or "none"
        summary = f"It is relevant to {queries(len(relevant))}, and reached the top {k} in {reached}{reasons}."
    shown = paged(list(dict.fromkeys([*relevant, *met])), page)
    judged = run_searches(store, run.record, [by_query[query] for query in shown.items])
    return history(id, summary, shown, judged, k)
