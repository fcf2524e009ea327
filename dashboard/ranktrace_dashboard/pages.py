"""The explorer's pages. Each is a thin view, and all of its state is in its URL."""

from __future__ import annotations

from collections import Counter
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import Field

from ranktrace.internal import TRACE_ID, InputError
from ranktrace_collector import queries as _queries
from ranktrace_dashboard import documents, production_page, trace_page
from ranktrace_dashboard.render import url
from ranktrace_dashboard.routing import Route, page, visiting
from ranktrace_dashboard.run_page import Pairing, comparison, comparison_view, predecessors, run_view
from ranktrace_dashboard.run_summary import PAGE, QueryFilter, paged, select
from ranktrace_dashboard.stores import JudgedTrace, NotFound
from ranktrace_dashboard.sweep_page import Limits, listed_sweeps, tradeoff_view, weighed
from ranktrace_dashboard.trace_page import flow, journey, texts
from ranktrace_dashboard.what_if_page import NEIGHBOURS, Question, WhatIf, as_parameters, moved
from ranktrace_evaluation.diagnosis.explain import explanation

router = APIRouter(route_class=Route, include_in_schema=False)
_DELIVERED_ROWS = 100


@router.get("/")
def home(request: Request, number: Annotated[int, Query(alias="page", ge=1)] = 1) -> Response:
    with visiting(request) as visit:
        stores = [(source.name, visit.store(source)) for source in visit.library.sources]
        services = [(name, store.health(), _queries.pipelines(store)) for name, store in stores]
        try:
            sweeps, unreadable = listed_sweeps(visit), []
        except InputError as error:
            sweeps, unreadable = [], [str(error)]
        return page(
            "home",
            runs=paged(visit.listed_runs(), number),
            earlier=predecessors(visit),
            sweeps=sweeps,
            unreadable=unreadable,
            stores=services,
            searches=sum(each.searches for _, _, pipelines in services for each in pipelines),
            troubles=production_page.troubles,
            endpoint=str(request.base_url).rstrip("/"),
            flags=visit.library.sources[0].flags,
        )


@router.get("/find")
def find(request: Request, q: str = "") -> Response:
    """A trace's id, a run's name or id, or else a document of production."""
    with visiting(request) as visit:
        wanted = q.strip()
        target = url("/document", id=wanted) if wanted else "/"
        if run := next((each for each in visit.listed_runs() if wanted in (each.run, each.name)), None):
            target = f"/runs/{quote(run.run, safe='')}"
        elif TRACE_ID.fullmatch(wanted.lower()):
            target = f"/traces/{wanted.lower()}"
    return RedirectResponse(target, 303)


@router.get("/runs/{run}")
def run(request: Request, run: str, reference: Annotated[list[str] | None, Query(max_length=5)] = None) -> Response:
    with visiting(request) as visit:
        found = visit.run(run)
        view = run_view(found.store, visit.digest(found), reference or ())
    return page("run", references=list(filter(None, reference or ())), **view)


@router.get("/runs/{run}/queries")
def queries(request: Request, run: str, wanted: Annotated[QueryFilter, Query()]) -> Response:
    with visiting(request) as visit:
        digest = visit.digest(visit.run(run))
    return page(
        "queries",
        run=digest,
        wanted=wanted,
        rows=paged(select(digest, wanted), wanted.page),
        causes=Counter(cause for row in digest.queries for cause in {each.cause for each in row.missed}),
        losers=Counter(name for row in digest.queries for name in {each.operator for each in row.missed} if name),
        missing=sum(bool(row.missed) for row in digest.queries),
    )


@router.get("/traces/{trace}")
def trace(request: Request, trace: str, doc: str = "") -> Response:
    with visiting(request) as visit:
        search = visit.search(trace)
    told, chart = explanation(search.query, k=search.k), flow(search.query, search.k)
    # The page opens on the miss that an operator answers for, if there is one.
    first = min(told.documents, key=lambda each: (not each.operator, each.cause == "delivered"), default=None)
    followed = doc or (first.id if first else next(iter(search.query.ids), None))
    return page(
        "trace",
        told=told,
        asked=bool(doc),
        flow=chart,
        delivered=trace_page.delivered(chart, _DELIVERED_ROWS),
        spans=trace_page.waterfall(search.trace),
        **_candidate(request, search, followed),
    )


@router.get("/traces/{trace}/candidate")
def candidate(request: Request, trace: str, doc: str) -> Response:
    """The panel beside the chart, which the page fetches when another candidate is chosen."""
    with visiting(request) as visit:
        return page("candidate", **_candidate(request, visit.search(trace), doc))


def _candidate(request: Request, search: JudgedTrace, doc: str | None) -> dict[str, Any]:
    return {
        "search": search,
        "journey": None if doc is None else journey(search.query, doc, search.k),
        "may_judge": search.trace.run is None and not request.app.state.library.read_only,
        "db": search.source.name if len(request.app.state.library.sources) > 1 else None,
    }


@router.get("/document")
def document(request: Request, wanted: Annotated[documents.Lookup, Query()]) -> Response:
    with visiting(request) as visit:
        found = documents.document(visit, wanted)
        record = None if wanted.run is None else visit.run(wanted.run).record
    return page("document", document=found, wanted=wanted, record=record, newest=documents.NEWEST)


class _PagedQuestion(Question):
    page: int = Field(1, ge=1)


@router.get("/what-if")
def what_if(request: Request, question: Annotated[_PagedQuestion, Query()]) -> Response:
    with visiting(request) as visit:
        asked = WhatIf(visit, question.model_copy(update={"without": [], "set": []}))
        result = problem = None
        try:
            asked.change = question.change
            result = asked.offline() if asked.change.operators else None
        except InputError as error:
            # The form stays, so that the slip can be mended.
            problem = str(error)
        run = visit.digest(visit.run(asked.run.id)) if result and asked.run and not asked.search else None
        live = asked.observed() if result else None
        # A stored live answer stands in where the record cannot give one number.
        shown = live if live and result and result.delta is None else result
        return page(
            "what_if",
            400 if problem else 200,
            asked=asked,
            question=question,
            given={target.strip(): value for target, _, value in (text.partition("=") for text in question.set)},
            summary=shown and asked.summary(shown),
            result=result,
            live=live,
            shown=shown,
            moved=paged(moved(shown) if shown else [], question.page),
            rows={row.query_id: row for row in run.queries} if run else {},
            problem=problem,
            neighbours=NEIGHBOURS,
            as_parameters=as_parameters,
            texts=texts(asked.search.trace if asked.search else None),
        )


class _ComparePage(Pairing):
    query: str | None = None
    page: int = Field(1, ge=1)


@router.get("/compare")
def compare(request: Request, wanted: Annotated[_ComparePage, Query()]) -> Response:
    with visiting(request) as visit:
        runs = visit.listed_runs()
        if not (wanted.baseline and wanted.candidate):
            return page("choose_runs", runs=runs, wanted=wanted, earlier=predecessors(visit))
        result = comparison(visit, wanted)
        if wanted.query is None:
            return page("compare", runs=runs, wanted=wanted, paged=paged, **comparison_view(result))
        sides = [visit.query(visit.run(side.run), wanted.query) for side in (result.baseline, result.candidate)]
    scores = next((query for query in result.queries if query.query_id == wanted.query), None)
    if scores is None:
        raise NotFound(f"The query {wanted.query!r} failed in the baseline, so it was not compared.")
    lineages = [(explanation(side, k=result.k), flow(side, result.k)) for side in sides]
    return page("compare_query", comparison=result, wanted=wanted, scores=scores, lineages=lineages)


class _SweepPage(Limits):
    dataset: str | None = None


@router.get("/sweeps/{sweep}")
def sweep(request: Request, sweep: str, wanted: Annotated[_SweepPage, Query()]) -> Response:
    with visiting(request) as visit:
        found, result = weighed(visit, sweep, wanted)
    return page("sweep", **tradeoff_view(found, result, wanted.dataset))


@router.get("/production")
def live_traffic(request: Request, scope: Annotated[production_page.TrafficFilter, Query()]) -> Response:
    with visiting(request) as visit:
        source = visit.source(scope.db)
        known = _queries.pipelines(store := visit.store(source))
        if not known and scope.service is None:
            others = visit.library.sources[1:] if scope.db is None else ()
            if other := next((each for each in others if _queries.pipelines(visit.store(each))), None):
                return RedirectResponse(url("/production", db=other.name), 303)
            return page("no_traffic", endpoint=str(request.base_url).rstrip("/"))
        period = production_page.period_of(known, scope)
        result = production_page.production(visit, source, period)
        judged, textless = documents.dataset(store, period.pipeline.service, period.pipeline.name)
        newest = production_page.searches(store, period, "newest", most=8)
    return page(
        "production",
        result=result,
        period=period,
        scope=scope,
        known=known,
        charts=production_page.production_charts(result),
        drop_rate=production_page.drop_rate,
        troubles=production_page.troubles(result.health),
        searches=newest,
        judged=judged.queries,
        textless=textless,
    )


@router.get("/searches")
def searches(request: Request, wanted: Annotated[production_page.SearchFilter, Query()]) -> Response:
    with visiting(request) as visit:
        known = _queries.pipelines(store := visit.store(visit.source(wanted.db)))
        period = production_page.period_of(known, wanted)
        found = production_page.searches(store, period, wanted.show, wanted.q, wanted.page)
    return page(
        "searches",
        searches=found,
        period=period,
        scope=wanted,
        known=known,
        among=_queries.EMPTY_AMONG,
        page_size=PAGE,
    )


@router.get("/api")
def reference(request: Request) -> Response:
    return page("api", paths=request.app.openapi()["paths"])
