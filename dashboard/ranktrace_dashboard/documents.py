"""One document across searches: where it is found, and where it is lost."""

from __future__ import annotations

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, Field

from ranktrace.internal import Feedback, InputError, encode_request
from ranktrace_collector.queries import judgments, traces_with
from ranktrace_collector.store.interface import Selection, Store
from ranktrace_dashboard.run_summary import QueryPage, paged
from ranktrace_dashboard.stores import FoundRun, JudgedTrace, NotFound, RequestStores, with_feedback
from ranktrace_dashboard.trace_page import Journey, journey
from ranktrace_evaluation.diagnosis.explain import DEFAULT_K, counted, cutoff
from ranktrace_evaluation.runs import JudgedQuery, judged_queries, run_metrics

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


class Lookup(BaseModel):
    id: str
    run: str | None = Field(None, description="Without a run, production searches are looked through.")
    db: str | None = Field(None, description="For production: the store's name, if there are several.")
    page: int = Field(1, ge=1)


def document(visit: RequestStores, wanted: Lookup) -> DocumentHistory:
    if wanted.run is None:
        return _in_production(visit.store(visit.source(wanted.db)), wanted.id, wanted.page)
    return _in_run(visit, visit.run(wanted.run), wanted.id, wanted.page)


def _in_run(visit: RequestStores, run: FoundRun, id: str, page: int) -> DocumentHistory:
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


def _in_production(store: Store, id: str, page: int) -> DocumentHistory:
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
    id: str, summary: str, exhaustive: bool, shown: QueryPage[str], queries: Sequence[JudgedQuery], k: int
) -> DocumentHistory:
    appearances = tuple(
        Appearance(q.trace.id if q.trace else None, q.id or None, q.trace.query if q.trace else None, journey(q, id, k))
        for q in queries
    )
    text = next(filter(None, (each.journey.text for each in appearances)), None)
    return DocumentHistory(id, summary, text, exhaustive, QueryPage(shown.total, shown.page, shown.pages, appearances))


def judge(search: JudgedTrace, document: str, grade: float) -> None:
    """As `rt.feedback` does, so that both are one record."""
    if search.trace.run is not None:
        raise InputError(
            "This trace belongs to a run, whose judgments are fixed. Change its dataset, and evaluate again."
        )
    note = Feedback(secrets.token_hex(16), search.trace.id, document, "judgment", grade, time.time_ns())
    if (receipt := search.store.ingest(encode_request([note], search.trace.service))).rejected:
        raise InputError(f"The store refused the judgment: {receipt.reason}.")


@dataclass(frozen=True)
class JudgedSearch:
    id: str
    """The first trace that was judged with this text."""
    text: str
    relevant_doc_ids: dict[str, float]
    redacted: bool
    """Whether redaction changed the text. The query would then need mending before it is run again."""


@dataclass(frozen=True)
class JudgedSearches:
    queries: list[JudgedSearch]


def dataset(store: Store, service: str | None, pipeline: str | None) -> tuple[JudgedSearches, int]:
    """One query for each text, on which the latest judgment stands; and how many searches had no text."""
    found: dict[tuple[str, str], JudgedSearch] = {}
    textless = set()
    for each in judgments(store, service, pipeline):
        if not each.query:
            textless.add(each.trace)
            continue
        # Two redacted queries that read alike may have been different ones.
        key = each.query, "" if each.query_intact else each.trace
        query = found.setdefault(key, JudgedSearch(each.trace, each.query, {}, not each.query_intact))
        query.relevant_doc_ids[each.document] = each.grade
    return JudgedSearches(list(found.values())), len(textless)
