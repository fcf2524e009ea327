"""One document across searches: where it is found, and where it is lost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, Field

from ranktrace_collector.lookups import traces_with
from ranktrace_collector.store import Selection, Store
from ranktrace_dashboard.journey import Journey, journey
from ranktrace_dashboard.library import FoundRun, NotFound, Visit, with_feedback
from ranktrace_dashboard.queries import Page, paged
from ranktrace_evaluation.explanation import DEFAULT_K, cutoff
from ranktrace_evaluation.runs import JudgedQuery, judged_queries, run_metrics
from ranktrace_evaluation.sentences import counted

NEWEST = 5_000
"""Searches that are looked through."""


@dataclass(frozen=True)
class Appearance:
    trace: str | None
    query_id: str | None
    query: str | None
    journey: Journey


@dataclass(frozen=True)
class Document:
    id: str
    summary: str
    text: str | None
    exhaustive: bool
    """False if only the newest searches were looked through."""
    appearances: Page[Appearance]
    """Those where it is relevant come first."""


class Lookup(BaseModel):
    id: str
    run: str | None = Field(None, description="Without a run, production searches are looked through.")
    db: str | None = Field(None, description="For production: the store's name, if there are several.")
    page: int = Field(1, ge=1)


def document(visit: Visit, wanted: Lookup) -> Document:
    if wanted.run is None:
        return _in_production(visit.store(visit.source(wanted.db)), wanted.id, wanted.page)
    return _in_run(visit, visit.run(wanted.run), wanted.id, wanted.page)


def _in_run(visit: Visit, run: FoundRun, id: str, page: int) -> Document:
    rows, queries = visit.rows(run), visit.digest(run).queries
    traces, exhaustive = traces_with(run.store, id, run.record.id, NEWEST)
    misses = {row.query_id: each.reason for row in queries for each in row.missed if each.id == id}
    relevant = [*misses, *(row.query_id for row in queries if id in row.found)]
    met = [rows.by_trace[trace].query_id for trace in reversed(traces) if trace in rows.by_trace]
    if not relevant and not met:
        raise NotFound(f"No operator of {run.record.name} returned a document {id!r}, and no query has it as relevant.")
    k = cutoff(run_metrics(run.record))
    summary = f"It is relevant to no query, and was a candidate in {counted(len(met), 'query', 'queries')}."
    if relevant:
        reasons = "".join(f"; {reason} in {n:,}" for reason, n in Counter(misses.values()).most_common(3))
        reached = len(relevant) - len(misses) or "none"
        wanted_by = counted(len(relevant), "query", "queries")
        summary = f"It is relevant to {wanted_by}, and reached the top {k} in {reached}{reasons}."
    shown = paged(list(dict.fromkeys([*relevant, *met])), page)
    judged = list(judged_queries(run.store, [rows.by_query[query] for query in shown.items]))
    return _document(id, summary, exhaustive, shown, judged, k)


def _in_production(store: Store, id: str, page: int) -> Document:
    ids, exhaustive = traces_with(store, id, None, NEWEST)
    among = "" if exhaustive else f" of the newest {NEWEST:,}"
    if not ids:
        raise NotFound(f"No production search{among} had a document {id!r} as a candidate.")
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
    return _document(id, summary, exhaustive, shown, judged, DEFAULT_K)


def _document(
    id: str, summary: str, exhaustive: bool, shown: Page[str], queries: Sequence[JudgedQuery], k: int
) -> Document:
    appearances = tuple(
        Appearance(q.trace.id if q.trace else None, q.id or None, q.trace.query if q.trace else None, journey(q, id, k))
        for q in queries
    )
    text = next(filter(None, (each.journey.text for each in appearances)), None)
    return Document(id, summary, text, exhaustive, Page(shown.total, shown.page, shown.pages, appearances))
