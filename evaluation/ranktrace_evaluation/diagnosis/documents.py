"""One document: its rank and score at each step of a search, and where it is found and lost across searches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Literal, TypeVar

from ranktrace.internal import InputError, Ranking, Trace
from ranktrace_collector import RunQuery, RunRecord, Selection, Store
from ranktrace_collector.queries import ids_containing, newest_with_hashed_ids, production_with, traces_with
from ranktrace_evaluation.chunks import Matching, with_all_keys, with_feedback
from ranktrace_evaluation.diagnosis.cuts import cut_of, limit_parameter
from ranktrace_evaluation.diagnosis.explain import chunks_of, follow_one, why_unfollowed
from ranktrace_evaluation.diagnosis.graph import Graph, size_of
from ranktrace_evaluation.diagnosis.outcomes import NodeRanks
from ranktrace_evaluation.diagnosis.presence import Presence, Sources
from ranktrace_evaluation.formats import counted
from ranktrace_evaluation.identifiers import stored_forms
from ranktrace_evaluation.metrics import DEFAULT_K
from ranktrace_evaluation.runs import JudgedQuery, judged_queries, judged_query

T = TypeVar("T")
PAGE = 50
StepState = Literal["returned", "recovered", "dropped", "replaced", "absent", "failed", "unknown"]


@dataclass(frozen=True)
class JourneyStep:
    operator: str
    state: StepState
    rank: int | None
    """In the output; for a drop, the rank that it would have had without the cut, if that is known."""
    score: float | None
    size: int | None


@dataclass(frozen=True)
class Journey:
    id: str
    account: str
    cause: str
    grade: float | None
    text: str | None
    steps: tuple[JourneyStep, ...]
    margin: str | None
    """How far it missed the cut, as a sentence."""
    without: str | None
    set: str | None
    """A change that would let it past the operator that dropped it, as `replay` takes it."""
    chunks: tuple[str, ...] = ()
    """The candidates that stood for it. Each step has the rank and score of the best."""
    parent: str | None = None
    """The document that it is a chunk of."""
    presence: Presence | None = None
    """What else is known of it, if it is in none of this search's lists."""


def journey(query: JudgedQuery, document: str, k: int, sources: Sources | None = None) -> Journey:
    search, view = follow_one(query, document, k, sources)
    graph = search.graph
    steps = {at.node.name: step for at in search.ranks if (step := _step(view.id, at, graph))}
    without = setting = None
    if view.operator and (call := graph.node(view.operator).call):
        if (rank := steps[call.name].rank) and (limit := limit_parameter(call)):
            setting = f"{call.name}.{limit}={rank}"
        else:
            without = call.name
    text = next((text for id, text in texts(query.trace).items() if graph.stands_for(id, view.id)), None)
    margin = view.margin.sentence if view.margin else None
    chunks = chunks_of(view.id, query, graph)
    parent = query.judgments.aliases.get(view.id) or (query.trace.parents.get(view.id) if query.trace else None)
    path = tuple(steps.values())
    return Journey(
        view.id,
        view.account,
        view.cause,
        view.grade,
        text,
        path,
        margin,
        without,
        setting,
        chunks,
        parent,
        view.presence,
    )


def texts(trace: Trace | None) -> dict[str, str]:
    """By id, the text of those documents whose text was recorded."""
    documents = (trace.documents if trace else None) or {}
    return {id: each["text"] for id, each in documents.items() if isinstance(each.get("text"), str)}


def _step(doc: str, at: NodeRanks, graph: Graph) -> JourneyStep | None:
    """None for a step that never met the document, unless it was one that might have found it."""
    node, size = at.node, size_of(at.node.output)
    if rank := at.present.get(doc):
        state: StepState = "recovered" if doc in at.recovered else "returned"
        return JourneyStep(node.label, state, rank, _score(node.output, rank), size)
    if doc in at.dropped:
        if doc in graph.replaced(node):
            return JourneyStep(node.label, "replaced", None, None, size)
        if (cut := cut_of(node)) and (place := graph.rank(cut.below, doc)):
            return JourneyStep(node.label, "dropped", (size or 0) + place, _score(cut.below, place), size)
        return JourneyStep(node.label, "dropped", None, None, size)
    if doc in at.unknown:
        return JourneyStep(node.label, "unknown" if node.error is None else "failed", None, None, size)
    return JourneyStep(node.label, "absent", None, None, size) if node.kind in ("retrieve", "expand") else None


def _score(ranking: Ranking | None, rank: int) -> float | None:
    return ranking.scores[rank - 1] if ranking and ranking.scores else None


@dataclass(frozen=True)
class QueryPage(Generic[T]):
    total: int
    page: int
    pages: int
    items: tuple[T, ...]


def _page_of(total: int, page: int) -> tuple[int, int]:
    """With the number of pages. A page past the last is the last."""
    pages = max(1, -(-total // PAGE))
    return min(page, pages), pages


def paged(items: Sequence[T], page: int) -> QueryPage[T]:
    page, pages = _page_of(len(items), page)
    return QueryPage(len(items), page, pages, tuple(items[(page - 1) * PAGE : page * PAGE]))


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
    appearances: QueryPage[Appearance]
    """Those where it is relevant come first."""


def document_in_production(store: Store, id: str, page: int) -> DocumentHistory | None:
    """None if no search had the document, or a chunk of it, as a candidate."""
    total, ids = production_with(store, stored_forms(id), page, PAGE)
    if not ids:
        _check_followable(id, _production_searches(store, newest_with_hashed_ids(store)))
        return None
    shown = QueryPage(total, *_page_of(total, page), tuple(ids))
    found = history(id, "", shown, _production_searches(store, shown.items), DEFAULT_K)
    listed = found.appearances.items
    delivered = sum(each.journey.cause in ("delivered", "uncredited") for each in listed)
    these = "them" if shown.pages == 1 else f"the {len(listed)} below"
    summary = (
        f"It was a candidate in {counted(total, 'production search', 'production searches')}, "
        f"and reached the top {DEFAULT_K} in {delivered or 'none'} of {these}."
    )
    return replace(found, summary=summary)


def _production_searches(store: Store, ids: Sequence[str]) -> list[JudgedQuery]:
    feedback = store.feedback(ids)
    traces = {trace.id: trace for batch in store.traces(Selection(ids=tuple(ids))) for trace in batch}
    return [with_feedback(traces[id], feedback.get(id, {}))[0] for id in ids if id in traces]


def run_searches(store: Store, run: RunRecord, rows: Sequence[RunQuery]) -> list[JudgedQuery]:
    return [with_all_keys(query, run) for query in judged_queries(store, rows)]


def run_traces_with(store: Store, run: RunRecord, rows: Sequence[RunQuery], id: str) -> list[str]:
    """As `traces_with`, and by the run's own way of matching chunks to documents too. `rows` are the run's."""
    forms, matching = stored_forms(id), Matching.of(run)
    judgments = [judged_query(row, None).judgments for row in rows]
    chunks = {chunk for each in judgments for chunk in each.aliases if not set(forms).isdisjoint(each.keys(chunk))}
    if matching.pattern:
        keys = matching.keys((each, None) for each in ids_containing(store, id, run.id))
        chunks.update(chunk for chunk, key in keys.items() if key == id)
    traces = traces_with(store, [*forms, *chunks], run.id)
    if not traces and not any(form in each.grades for each in judgments for form in forms):
        _check_followable(id, run_searches(store, run, rows[:PAGE]))
    return traces


def _check_followable(id: str, searches: Sequence[JudgedQuery]) -> None:
    """That no search names an id shows nothing if the searches have another name for its document."""
    for query in searches:
        if obstacle := why_unfollowed(query, id):
            raise InputError(obstacle)


def history(id: str, summary: str, shown: QueryPage[str], judged: Sequence[JudgedQuery], k: int) -> DocumentHistory:
    appearances = tuple(
        Appearance(q.trace.id if q.trace else None, q.id or None, q.trace.query if q.trace else None, journey(q, id, k))
        for q in judged
    )
    text = next(filter(None, (each.journey.text for each in appearances)), None)
    return DocumentHistory(id, summary, text, QueryPage(shown.total, shown.page, shown.pages, appearances))
