"""One document across searches: where it is found, and where it is lost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ranktrace_collector import RunQuery, Selection, Store
from ranktrace_collector.queries import traces_with
from ranktrace_evaluation import formats
from ranktrace_evaluation.diagnosis.explain import with_feedback
from ranktrace_evaluation.diagnosis.journey import Journey, journey
from ranktrace_evaluation.diagnosis.run_summary import QueryPage, RunSummary, paged
from ranktrace_evaluation.formats import counted
from ranktrace_evaluation.metrics import DEFAULT_K
from ranktrace_evaluation.runs import JudgedQuery, judged_queries

NEWEST = 5_000
"""Searches that are looked through."""


@dataclass(frozen=True)
class Appearance:
    trace: str | None
    query_id: str | None
    query: str | None
    journey: Journey


@dataclass(frozen=True)
class DocumentHistory:
    id: str
    summary: str
    text: str | None
    exhaustive: bool
    """False if only the newest searches were looked through."""
    appearances: QueryPage[Appearance]
    """Those where it is relevant come first."""


def in_run(store: Store, run: RunSummary, rows: Sequence[RunQuery], id: str, page: int) -> DocumentHistory | None:
    """`rows` are the run's. None if no operator returned the document, and no query has it as relevant."""
    queries, k = run.queries, run.evaluation.k
    traces, exhaustive = traces_with(store, id, run.record.id, NEWEST)
    by_trace, by_query = {row.trace: row for row in rows}, {row.query_id: row for row in rows}
    misses = {row.query_id: each.reason for row in queries for each in row.missed if each.id == id}
    relevant = [*misses, *(row.query_id for row in queries if id in row.found)]
    met = [by_trace[trace].query_id for trace in reversed(traces) if trace in by_trace]
    if not relevant and not met:
        return None
    summary = f"It is relevant to no query, and was a candidate in {formats.queries(len(met))}."
    if relevant:
        reasons = "".join(f"; {reason} in {n:,}" for reason, n in Counter(misses.values()).most_common(3))
        reached = len(relevant) - len(misses) or "none"
        wanted_by = formats.queries(len(relevant))
        summary = f"It is relevant to {wanted_by}, and reached the top {k} in {reached}{reasons}."
    shown = paged(list(dict.fromkeys([*relevant, *met])), page)
    judged = list(judged_queries(store, [by_query[query] for query in shown.items]))
    return _history(id, summary, exhaustive, shown, judged, k)


def in_production(store: Store, id: str, page: int) -> DocumentHistory | None:
    """None if no search had the document as a candidate."""
    ids, exhaustive = traces_with(store, id, None, NEWEST)
    among = "" if exhaustive else f" of the newest {NEWEST:,}"
    if not ids:
        return None
    shown = paged(ids, page)
    feedback = store.feedback(shown.items)
    traces = {trace.id: trace for batch in store.traces(Selection(ids=shown.items)) for trace in batch}
    judged = [with_feedback(traces[each], feedback) for each in shown.items if each in traces]
    delivered = sum(id in query.ids[:DEFAULT_K] for query in judged)
    these = "them" if shown.pages == 1 else f"the {len(judged)} below"
    summary = (
        f"It was a candidate in {counted(len(ids), 'production search', 'production searches')}{among}, "
        f"and reached the top {DEFAULT_K} in {delivered or 'none'} of {these}."
    )
    return _history(id, summary, exhaustive, shown, judged, DEFAULT_K)


def _history(
    id: str, summary: str, exhaustive: bool, shown: QueryPage[str], queries: Sequence[JudgedQuery], k: int
) -> DocumentHistory:
    appearances = tuple(
        Appearance(q.trace.id if q.trace else None, q.id or None, q.trace.query if q.trace else None, journey(q, id, k))
        for q in queries
    )
    text = next(filter(None, (each.journey.text for each in appearances)), None)
    return DocumentHistory(id, summary, text, exhaustive, QueryPage(shown.total, shown.page, shown.pages, appearances))
