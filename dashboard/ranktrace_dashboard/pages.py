"""The explorer's pages. Each is a thin view, and all of its state is in its URL."""

from __future__ import annotations

from collections import Counter
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import Field

from ranktrace.internal import InputError
from ranktrace_collector.queries import pipelines
from ranktrace_collector.query_text import QueryText
from ranktrace_dashboard.evaluate_form import JUDGMENTS_FILE, evaluate_form, evaluated_callable
from ranktrace_dashboard.find_page import address_of, elsewhere, in_production, in_runs, production_document
from ranktrace_dashboard.findings_page import home_view, pipeline_findings, pipeline_view
from ranktrace_dashboard.forms import field
from ranktrace_dashboard.production_page import (
    SearchFilter,
    TrafficFilter,
    production_charts,
    traffic,
    version_menu,
)
from ranktrace_dashboard.routing import Route, from_query, page
from ranktrace_dashboard.run_page import (
    QueryFilter,
    RunPair,
    comparison,
    comparison_view,
    predecessors,
    run_view,
    select,
)
from ranktrace_dashboard.stores import DocumentLookup, JudgedTrace, NotFound, RequestStores
from ranktrace_dashboard.sweep_page import Limits, find_tradeoffs, listed_sweeps, tradeoff_view
from ranktrace_dashboard.trace_page import flow, timeline
from ranktrace_dashboard.what_if_page import Commands, Question, WhatIf, as_parameters, moved
from ranktrace_evaluation.diagnosis.documents import PAGE, paged
from ranktrace_evaluation.diagnosis.explain import explanation
from ranktrace_evaluation.production import drop_rate, find_searches, judged_searches, judgments_for, sdk_losses
from ranktrace_replay.report import shapley_caveat

router = APIRouter(route_class=Route, include_in_schema=False)


@router.get("/")
def home(
    request: Request, number: Annotated[int, Query(alias="page", ge=1)] = 1, callable: str = "", dataset: str = ""
) -> Response:
    with RequestStores(request) as stores:
        services = [(source.name, store.health(), pipelines(store)) for source, store in stores.reachable()]
        try:
            sweeps, unreadable = listed_sweeps(stores), []
        except InputError as error:
            sweeps, unreadable = [], [str(error)]
        return page(
            "home",
            runs=paged(stores.listed_runs(), number),
            findings=home_view(stores, [(stores.source(name), known) for name, _, known in services]),
            earlier=predecessors(stores),
            sweeps=sweeps,
            unreadable=[*stores.unreachable.values(), *unreadable],
            several=len(stores.shared.sources) > 1,
            stores=services,
            searches=sum(each.searches for _, _, known in services for each in known),
            sdk_losses=sdk_losses,
            own=stores.source(None),
            form=evaluate_form(stores.source(None), callable, dataset),
            **_sending(request),
        )


def _sending(request: Request) -> dict[str, Any]:
    """What the lines that send a first trace depend on. A page never gets a token."""
    access = request.app.state.access
    return {
        "endpoint": str(request.base_url).rstrip("/"),
        "needs_token": bool(access.ingest_token),
        "read_only": access.read_only,
        "receives": access.accepts_changes,
    }


@router.get("/find")
def find(request: Request, q: str = "", document: bool = False) -> Response:
    """Production's documents are slow to look through, so that is done only if asked, or if nothing else matches."""
    if not (typed := q.strip()):
        return RedirectResponse("/", 303)
    with RequestStores(request) as stores:
        if address := address_of(stores, typed):
            return RedirectResponse(address, 303)
        words = QueryText(typed)
        matches, runs = in_production(stores, words), in_runs(stores, typed)
        found = production_document(stores, typed) if document or not (matches or runs) else []
        if isinstance(found, tuple):
            wanted, history = found
            return page(
                "document", wanted=wanted, document=history, record=None, db=wanted.db, sources=stores.shared.sources
            )
        reasons = [*found, *stores.unreachable.values()]
    return page("find", typed=typed, words=words, pipelines=matches, runs=runs, reasons=reasons)


@router.get("/runs/{run}")
def run(request: Request, run: str, reference: Annotated[list[str] | None, Query(max_length=5)] = None) -> Response:
    with RequestStores(request) as stores:
        found = stores.run(run)
        view = run_view(
            found.store, stores.summary(found.record.id), reference or (), flags=found.source.flags_to_change
        )
        view["unreadable"] = list(map(found.source.within, view["unreadable"]))
    return page("run", db=stores.db(found.source), references=list(filter(None, reference or ())), **view)


@router.get("/runs/{run}/queries")
def queries(request: Request, run: str, wanted: Annotated[QueryFilter, from_query(QueryFilter)]) -> Response:
    with RequestStores(request) as stores:
        summary, db = stores.summary(run), stores.db(stores.run(run).source)
    return page(
        "queries",
        db=db,
        run=summary,
        wanted=wanted,
        rows=paged(select(summary, wanted), wanted.page),
        causes=Counter(cause for row in summary.queries for cause in {each.cause for each in row.missed}),
        losers=Counter(name for row in summary.queries for name in {each.operator for each in row.missed} if name),
        missing=sum(bool(row.missed) for row in summary.queries),
    )


@router.get("/traces/{trace}")
def trace(request: Request, trace: str, doc: str = "", db: str | None = None) -> Response:
    with RequestStores(request) as stores:
        search = stores.search(trace, db)
        explained = explanation(search.query, search.run)
        # The page opens on a miss that is attributed to an operator, if there is one.
        first = min(explained.documents, key=lambda each: (not each.operator, each.cause == "delivered"), default=None)
        followed = _candidate(request, search, doc or (first.id if first else next(iter(search.query.ids), None)))
    return page(
        "trace",
        explained=explained,
        asked=bool(doc),
        flow=flow(search.query, search.k, search.corpus),
        spans=timeline(search.trace),
        **followed,
    )


@router.get("/traces/{trace}/candidate")
def candidate(request: Request, trace: str, doc: str, db: str | None = None) -> Response:
    """The panel beside the chart, which the page fetches when another candidate is chosen."""
    with RequestStores(request) as stores:
        return page("candidate", **_candidate(request, stores.search(trace, db), doc))


def _candidate(request: Request, search: JudgedTrace, doc: str | None) -> dict[str, Any]:
    return {
        "search": search,
        "journey": None if doc is None else search.journey(doc),
        "may_judge": search.trace.run is None and request.app.state.access.accepts_changes,
        "judged": judgments_for(search.store, search.trace),
        "db": search.db,
    }


@router.get("/document")
def document(request: Request, wanted: Annotated[DocumentLookup, from_query(DocumentLookup)]) -> Response:
    with RequestStores(request) as stores:
        run = None if wanted.run is None else stores.run(wanted.run)
        record, db = (run.record, stores.db(run.source)) if run else (None, wanted.db)
        stores.source(wanted.db)
        with field("id"):
            found = stores.document(wanted)
    return page("document", document=found, wanted=wanted, record=record, db=db, sources=stores.shared.sources)


class _PagedQuestion(Question):
    callable: str | None = None
    page: int = Field(1, ge=1)


@router.get("/what-if")
def what_if(request: Request, question: Annotated[_PagedQuestion, from_query(_PagedQuestion)]) -> Response:
    with RequestStores(request) as stores:
        asked = WhatIf(stores, question)
        result = asked.offline() if asked.change.operators else None
        run = stores.summary(asked.run.id) if result and asked.run and not asked.search else None
        live = asked.observed(result) if result else None
        shown = result and asked.headline(result, live)
        return page(
            "what_if",
            asked=asked,
            db=stores.db(asked.source),
            commands=Commands(asked, question.callable),
            question=question,
            given={target.strip(): value for target, _, value in (text.partition("=") for text in question.set)},
            summary=shown and asked.summary(shown),
            result=result,
            live=live,
            shown=shown,
            moved=paged(moved(shown) if shown else [], question.page),
            rows={row.query_id: row for row in run.queries} if run else {},
            as_parameters=as_parameters,
            shapley_caveat=shapley_caveat,
            texts=stores.shared.corpus.excerpts(asked.search.query) if asked.search else {},
        )


class _ComparePage(RunPair):
    query: str | None = None
    page: int = Field(1, ge=1)


@router.get("/compare")
def compare(request: Request, wanted: Annotated[_ComparePage, from_query(_ComparePage)]) -> Response:
    with RequestStores(request) as stores:
        runs = stores.listed_runs()
        if not (wanted.baseline and wanted.candidate):
            away = list(stores.unreachable.values())
            return page("choose_runs", runs=runs, wanted=wanted, earlier=predecessors(stores), unreadable=away)
        result = comparison(stores, wanted)
        if wanted.query is None:
            view = comparison_view(result, stores.run(result.candidate.run).source.flags_to_change)
            return page("compare", runs=runs, wanted=wanted, paged=paged, **view)
        sides = [stores.query(side.run, wanted.query) for side in (result.baseline, result.candidate)]
    scores = next((query for query in result.queries if query.query_id == wanted.query), None)
    if scores is None:
        raise NotFound(f"The query {wanted.query!r} failed in the baseline, so it was not compared.")
    lineages = [(explanation(side, k=result.k), flow(side, result.k, stores.shared.corpus)) for side in sides]
    return page("compare_query", comparison=result, wanted=wanted, scores=scores, lineages=lineages)


class _SweepPage(Limits):
    dataset: str | None = None


@router.get("/sweeps/{sweep}")
def sweep(request: Request, sweep: str, wanted: Annotated[_SweepPage, from_query(_SweepPage)]) -> Response:
    with RequestStores(request) as stores:
        found, result = find_tradeoffs(stores, sweep, wanted)
    return page("sweep", **tradeoff_view(found, result, wanted.dataset))


@router.get("/production")
def live_traffic(
    request: Request, scope: Annotated[TrafficFilter, from_query(TrafficFilter)], callable: str = ""
) -> Response:
    with RequestStores(request) as stores:
        source, known = scope.source(stores, menu := list(traffic(stores)))
        store, scope.db = stores.store(source), stores.db(source)
        if not known and scope.service is None:
            return page("no_traffic", unreadable=list(stores.unreachable.values()), **_sending(request))
        period = scope.period(store, known)
        versions = version_menu(store, period.pipeline)
        found = pipeline_findings(stores, source, period.pipeline, scope.window)
        result = stores.production(source, period, found)
        judged, textless = judged_searches(store, period.pipeline.service, period.pipeline.name)
        newest = find_searches(store, period, "newest", most=8)
        named = callable or (evaluated_callable(store, period.pipeline) if judged.queries else "")
    return page(
        "production",
        findings=pipeline_view(found, source, period.pipeline, scope.window, stores.db(source)),
        db=stores.db(source),
        result=result,
        period=period,
        scope=scope,
        menu=menu,
        versions=versions,
        charts=production_charts(result),
        drop_rate=drop_rate,
        sdk_losses=sdk_losses(result.health),
        searches=newest,
        judged=judged.queries,
        textless=textless,
        form=evaluate_form(source, named, JUDGMENTS_FILE),
    )


@router.get("/searches")
def searches(request: Request, wanted: Annotated[SearchFilter, from_query(SearchFilter)]) -> Response:
    with RequestStores(request) as stores:
        source, known = wanted.source(stores, menu := list(traffic(stores)))
        period = wanted.period(store := stores.store(source), known)
        wanted.db = stores.db(source)
        versions = version_menu(store, period.pipeline)
        found = find_searches(store, period, wanted.show, wanted.q, wanted.page)
        others = elsewhere(stores, wanted, wanted.db, period, found)
    return page(
        "searches",
        searches=found,
        period=period,
        scope=wanted,
        words=QueryText(wanted.q),
        elsewhere=others,
        unreadable=list(stores.unreachable.values()),
        menu=menu,
        versions=versions,
        page_size=PAGE,
    )


@router.get("/api")
def reference(request: Request) -> Response:
    return page("api", paths=request.app.openapi()["paths"])
