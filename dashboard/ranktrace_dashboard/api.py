"""The JSON API. Each route gives what a page is drawn from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from ranktrace_collector import ServiceHealth, TraceSummary
from ranktrace_collector.queries import PipelineTraffic, pipelines
from ranktrace_dashboard import run_page, strict_json
from ranktrace_dashboard.evaluate_form import JUDGMENTS_FILE
from ranktrace_dashboard.find_page import PipelineMatches, elsewhere
from ranktrace_dashboard.findings_page import FindingFilter, asked_findings, pipeline_findings
from ranktrace_dashboard.production_page import SearchFilter, TrafficFilter, traffic
from ranktrace_dashboard.routing import API, Route, from_query
from ranktrace_dashboard.run_page import QueryFilter, RunPair, comparison, select
from ranktrace_dashboard.stores import DocumentLookup, ListedRun, NotFound, RequestStores
from ranktrace_dashboard.sweep_page import Limits, ListedSweep, find_tradeoffs, listed_sweeps
from ranktrace_dashboard.what_if_page import Question, WhatIf
from ranktrace_evaluation.diagnosis.documents import DocumentHistory, Journey, QueryPage, paged
from ranktrace_evaluation.diagnosis.explain import Explanation, explanation
from ranktrace_evaluation.findings.model import Findings
from ranktrace_evaluation.gate.results import Comparison
from ranktrace_evaluation.production import (
    JudgedSearches,
    Production,
    add_judgment,
    find_searches,
    judged_searches,
    undo_judgment,
)
from ranktrace_evaluation.reports.run_summary import QueryRow
from ranktrace_evaluation.reports.summary import Evaluation
from ranktrace_experiments.difficulty import Difficulty
from ranktrace_experiments.tradeoffs import Tradeoffs
from ranktrace_replay import stored
from ranktrace_replay.results import Attribution, Replay, Suggestions


class Refused(BaseModel):
    code: int = Field(description="A `google.rpc.Code`.")
    message: str = Field(description="The cause, and the remedy.")


router = APIRouter(
    prefix=API,
    route_class=Route,
    responses={
        "4XX": {"model": Refused, "description": "Refused"},
        503: {"model": Refused, "description": "Try again"},
    },
    generate_unique_id_function=lambda route: route.name,
)


def described(openapi: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The OpenAPI document, with the scores that JSON has no number for."""
    document = openapi()
    for schema in document["components"]["schemas"].values():
        if score := schema.get("properties", {}).get("score"):
            score["anyOf"].append({"type": "string", "enum": ["NaN", "Infinity", "-Infinity"]})
    return document


def _json(value: Any, headers: Mapping[str, str] | None = None) -> Response:
    return Response(strict_json.dumps(value, compact=True), headers=headers, media_type="application/json")


@router.get("/findings", response_model=Findings)
def findings(request: Request, wanted: Annotated[FindingFilter, from_query(FindingFilter)]) -> Response:
    """What is broken in production or in a run, as `ranktrace diagnose` gives it."""
    with RequestStores(request) as stores:
        return _json(asked_findings(stores, wanted))


@dataclass(frozen=True)
class Runs:
    runs: list[ListedRun]
    unreachable: list[str]
    """The names of the stores that could not be read, and are left out."""


@router.get("/runs", response_model=Runs)
def runs(request: Request) -> Response:
    """The runs of every store, newest first."""
    with RequestStores(request) as stores:
        return _json(Runs(stores.listed_runs(), list(stores.unreachable)))


@router.get("/runs/{run}", response_model=Evaluation)
def run(request: Request, run: str) -> Response:
    """A run's metrics, operators and misses, as `ranktrace evaluate` gives them."""
    with RequestStores(request) as stores:
        return _json(stores.summary(run).evaluation)


@router.get("/runs/{run}/queries", response_model=QueryPage[QueryRow])
def queries(request: Request, run: str, wanted: Annotated[QueryFilter, from_query(QueryFilter)]) -> Response:
    """A run's queries, 50 to a page."""
    with RequestStores(request) as stores:
        return _json(paged(select(stores.summary(run), wanted), wanted.page))


@router.get("/runs/{run}/attribution", response_model=Attribution)
def attribution(request: Request, run: str) -> Response:
    """The strongest result that `ranktrace attribute` stored, for the metric last asked about."""
    return _strongest(request, run, Attribution, "attribute")


@router.get("/runs/{run}/suggestions", response_model=Suggestions)
def suggestions(request: Request, run: str) -> Response:
    """The strongest result that `ranktrace suggest` stored, for the metric last asked about."""
    return _strongest(request, run, Suggestions, "suggest")


def _strongest(request: Request, run: str, shape: type[stored.A], verb: str) -> Response:
    with RequestStores(request) as stores:
        found = stores.run(run)
        result = stored.strongest_for(stored.read(found.store, found.record.id, shape))
    if result is None:
        raise NotFound(
            f"This run has no stored {stored.KINDS[shape]}. Run `{found.source.command(verb, found.record.id)}`."
        )
    return _json(result)


@router.get("/runs/{run}/difficulty", response_model=Difficulty)
def difficulty(request: Request, run: str) -> Response:
    """A run's recall by predicted difficulty, as `ranktrace difficulty report` gives it."""
    with RequestStores(request) as stores:
        found = stores.run(run)
        if (result := run_page.difficulty(found.store, stores.summary(found.record.id))) is None:
            command = found.source.command("difficulty", "train", found.record.id)
            raise NotFound(f"This run's dataset has no model. Run `{command}`.")
    return _json(result)


@dataclass(frozen=True)
class Sweeps:
    sweeps: list[ListedSweep]
    unreachable: list[str]
    """The names of the stores that could not be read, and are left out."""


@router.get("/sweeps", response_model=Sweeps)
def sweeps(request: Request) -> Response:
    """The sweeps of every store, newest first."""
    with RequestStores(request) as stores:
        return _json(Sweeps(listed_sweeps(stores), list(stores.unreachable)))


@router.get("/sweeps/{sweep}", response_model=Tradeoffs)
def sweep(request: Request, sweep: str, limits: Annotated[Limits, from_query(Limits)]) -> Response:
    """A sweep's verdict, frontier and stage effects, as `ranktrace tradeoffs` gives them."""
    with RequestStores(request) as stores:
        return _json(find_tradeoffs(stores, sweep, limits)[1])


@router.get("/traces/{trace}", response_model=Explanation)
def trace(request: Request, trace: str, db: str | None = None) -> Response:
    """One search, operator by operator, as `ranktrace explain` gives it."""
    with RequestStores(request) as stores:
        search = stores.search(trace, db)
    return _json(explanation(search.query, search.run))


@router.get("/traces/{trace}/candidate", response_model=Journey)
def candidate(request: Request, trace: str, doc: str, db: str | None = None) -> Response:
    """One document's rank and score at each step of a search, and how far it missed the cut."""
    with RequestStores(request) as stores:
        return _json(stores.search(trace, db).journey(doc))


class NewJudgment(BaseModel):
    document: str = Field(min_length=1, max_length=4096, description="Its id, as the trace has it.")
    grade: float = Field(allow_inf_nan=False, strict=True, description="Above zero is relevant.")


@router.post("/traces/{trace}/judgments", status_code=204)
def judge(request: Request, trace: str, judgment: NewJudgment, db: str | None = None) -> Response:
    """Judge a document for a production search. The latest judgment stands."""
    with RequestStores(request) as stores:
        search = stores.search(trace, db)
        add_judgment(search.store, search.trace, judgment.document, judgment.grade)
    return Response(status_code=204)


@router.delete("/traces/{trace}/judgments", status_code=204)
def undo(request: Request, trace: str, document: str, db: str | None = None) -> Response:
    """Undo a document's latest judgment for a production search. The one before it, if any, stands again."""
    with RequestStores(request) as stores:
        search = stores.search(trace, db)
        undo_judgment(search.store, search.trace, document)
    return Response(status_code=204)


@router.get("/judgments", response_model=JudgedSearches)
def judgments(
    request: Request, db: str | None = None, service: str | None = None, pipeline: str | None = None
) -> Response:
    """The judgments of production searches, as a dataset for `ranktrace evaluate`."""
    with RequestStores(request) as stores:
        found, _ = judged_searches(stores.store(stores.source(db)), service, pipeline)
    return _json(found, {"Content-Disposition": f'attachment; filename="{JUDGMENTS_FILE}"'})


@router.get("/document", response_model=DocumentHistory)
def document(request: Request, wanted: Annotated[DocumentLookup, from_query(DocumentLookup)]) -> Response:
    """One document across a run's queries, or across all production searches."""
    with RequestStores(request) as stores:
        return _json(stores.document(wanted))


@router.get("/replay", response_model=Replay)
def replay(request: Request, question: Annotated[Question, from_query(Question)]) -> Response:
    """An offline replay, as `ranktrace replay` gives it. No code is run and nothing is stored."""
    with RequestStores(request) as stores:
        return _json(WhatIf(stores, question).offline())


@router.get("/compare", response_model=Comparison)
def compare(request: Request, pair: Annotated[RunPair, from_query(RunPair)]) -> Response:
    """The gate's verdict under a policy of one check, as `ranktrace compare` gives it."""
    with RequestStores(request) as stores:
        return _json(comparison(stores, pair))


@dataclass(frozen=True)
class Services:
    services: list[ServiceHealth]
    pipelines: list[PipelineTraffic]


@router.get("/services", response_model=Services)
def services(request: Request, db: str | None = None) -> Response:
    """The services that have sent to a store, with their health and their pipelines."""
    with RequestStores(request) as stores:
        store = stores.store(stores.source(db))
        return _json(Services(store.health(), pipelines(store)))


@router.get("/production", response_model=Production)
def traffic_over_time(request: Request, scope: Annotated[TrafficFilter, from_query(TrafficFilter)]) -> Response:
    """A pipeline's counts and latency over every search, and its lanes' shares and operators' latency over a sample."""
    with RequestStores(request) as stores:
        source, known = scope.source(stores, traffic(stores))
        period = scope.period(stores.store(source), known)
        found = pipeline_findings(stores, source, period.pipeline, scope.window)
        return _json(stores.production(source, period, found))


@dataclass(frozen=True)
class Searches:
    traces: list[TraceSummary]
    db: str | None
    """The store that they are in. None if there is only one."""
    elsewhere: list[PipelineMatches]
    """On the first page, the other pipelines of any store that have `q`, in any version and period."""
    unreachable: list[str]
    """The names of the stores that were asked, and could not be read."""


@router.get("/searches", response_model=Searches)
def searches(request: Request, wanted: Annotated[SearchFilter, from_query(SearchFilter)]) -> Response:
    """A pipeline's production searches, 50 to a page, and the other pipelines that have the text."""
    with RequestStores(request) as stores:
        source, known = wanted.source(stores, traffic(stores))
        period = wanted.period(store := stores.store(source), known)
        found, db = find_searches(store, period, wanted.show, wanted.q, wanted.page), stores.db(source)
        others = elsewhere(stores, wanted, db, period, found)
        return _json(Searches(found, db, others, list(stores.unreachable)))
