"""One search, operator by operator: where each relevant document was found, dropped and recovered."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ranktrace.internal import InputError, Ranking, Trace
from ranktrace_collector import open_store
from ranktrace_collector.store.interface import RunQuery, RunRecord, Selection, Store
from ranktrace_evaluation.diagnosis.graph import Graph
from ranktrace_evaluation.diagnosis.outcomes import FOUND, DocumentOutcome, NodeRanks, follow
from ranktrace_evaluation.diagnosis.sentences import account, counted, ended, headline, miss  # noqa: F401
from ranktrace_evaluation.identifiers import stored_id, stored_query_id
from ranktrace_evaluation.metrics import Judgments, Metric
from ranktrace_evaluation.runs import JudgedQuery, find_run, judged_queries, listing, run_metrics

DEFAULT_K = 10


@dataclass(frozen=True)
class Candidate:
    rank: int
    id: str
    score: float | None


@dataclass(frozen=True)
class InputSource:
    """Where one of an operator's lists came from."""

    operator: str | None
    size: int | None
    alternatives: tuple[str, ...]
    """Other operators that returned the same list. If there are any, the edge is ambiguous."""


@dataclass(frozen=True)
class OperatorView:
    name: str
    kind: str
    label: str
    """The name; for an untraced step, where it is."""
    parent: str | None
    complete: bool
    error: str | None
    milliseconds: float | None
    inputs: tuple[InputSource, ...]
    output: tuple[Candidate, ...]
    size: int | None
    """How many candidates it returned, recorded or not. None if it returned text, or nothing readable."""
    text: str | None
    present: Mapping[str, int]
    """The ranks of the followed documents in its output."""
    dropped: Mapping[str, int]
    """The followed documents that it dropped, with their ranks on entry."""
    recovered: tuple[str, ...]
    unknown: tuple[str, ...]


@dataclass(frozen=True)
class DocumentView(DocumentOutcome):
    grade: float | None = None
    """None if it is not judged."""
    account: str = ""
    """Its outcome, as a sentence."""


@dataclass(frozen=True)
class Explanation:
    summary: str
    trace: str | None
    run: str | None
    query_id: str | None
    query: str | None
    error: str | None
    complete: bool
    k: int
    operators: tuple[OperatorView, ...]
    ranking: tuple[Candidate, ...]
    documents: tuple[DocumentView, ...]
    """Those followed: the relevant ones, or the one asked for."""
    lost: tuple[DocumentView, ...]
    """Those of `documents` that are not in the final ranking."""
    notes: tuple[str, ...]


def explain(
    run: str | None = None,
    query: str | None = None,
    *,
    trace: str | None = None,
    doc: str | None = None,
    k: int | None = None,
    db: str | os.PathLike[str] | None = None,
) -> Explanation:
    """Explain one query of a run, or any trace. `doc` follows that document instead of the relevant ones.

    A document counts as delivered within the top `k`: by default the cut-off of the run's first metric, or 10.
    """
    if (trace is None) == (run is None) or (run is None) != (query is None):
        raise InputError("say what to explain: either RUN with --query ID, or --trace ID.")
    if k is not None and k < 1:
        raise InputError(f"--k is {k}. Give 1 or more.")
    with open_store(db, create=False) as store:
        if run is not None:
            return explain_query(store, run, str(query), doc=doc, k=k)
        return explain_trace(store, str(trace), doc=doc, k=k)


def explain_query(
    store: Store, run: str, query_id: str, *, doc: str | None = None, k: int | None = None
) -> Explanation:
    record = find_run(store, run)
    rows = store.run_queries(record.id)
    for row in rows:
        if row.query_id in (query_id, stored_query_id(query_id)):
            return _explain_row(store, record, row, doc, k)
    ids = listing([row.query_id for row in rows])
    raise InputError(f"run {record.name!r} has no judged query {query_id!r}. Its queries: {ids}.")


def explain_trace(store: Store, trace_id: str, *, doc: str | None = None, k: int | None = None) -> Explanation:
    """A run's trace has the run's judgments; any other has its feedback."""
    trace = next((trace for batch in store.traces(Selection(ids=(trace_id.lower(),))) for trace in batch), None)
    if trace is None:
        raise InputError(f"no trace {trace_id!r}. `ranktrace traces` lists the ids of those in this store.")
    for record in store.runs() if trace.run else ():
        for row in store.run_queries(record.id) if record.id == trace.run else ():
            if row.trace == trace.id:
                return _explain_row(store, record, row, doc, k)
    query = JudgedQuery(trace.query_id or "", trace, Judgments(store.feedback([trace.id]).get(trace.id, {})))
    return explanation(replace(query, error=trace.root.error if trace.root else None), doc=doc, k=k or DEFAULT_K)


def _explain_row(store: Store, record: RunRecord, row: RunQuery, doc: str | None, k: int | None) -> Explanation:
    [query] = judged_queries(store, [row])
    return replace(explanation(query, doc=doc, k=k or cutoff(run_metrics(record))), run=record.id)


def cutoff(metrics: Collection[Metric]) -> int:
    return next((metric.k for metric in metrics if metric.k), DEFAULT_K)


diagnose = follow


def explanation(query: JudgedQuery, *, doc: str | None = None, k: int = DEFAULT_K) -> Explanation:
    trace, grades = query.trace, query.judgments.grades
    notes = _gaps(trace) if trace else []
    if query.model_labelled:
        share = f"{len(query.model_labelled):,} of this query's {len(grades):,}"
        notes.append(f"Model-labelled: a language model made {share} judgments.")
    if excluded := [f"{id} (#{rank})" for rank, id in enumerate(query.ids, 1) if id in query.judgments.ignored]:
        notes.append(f"Excluded before scoring, so the results below move up: {listing(excluded)}.")
    documents, unmatched = query.relevant, None
    if doc is not None:
        key, unmatched = stored_id(doc, _every_id(query))
        documents = [key]
        if key in query.judgments.aliases:
            # One chunk was asked for, not the document that it is judged under.
            grades = {key: grades[parent]} if (parent := query.judgments.key(key)) in grades else {}
            query = replace(query, judgments=replace(query.judgments, aliases={}))
        if key != doc:
            notes.append(f"Ids are hashed in this trace: {doc} is {key}.")
    graph, node_ranks, found = follow(query, documents, k)
    if unmatched:
        found = [DocumentOutcome(documents[0], "unknown", diagnosis="unknown")]
    views = tuple(
        DocumentView(
            **vars(outcome), grade=grades.get(outcome.id), account=unmatched or account(outcome, graph, node_ranks, k)
        )
        for outcome in sorted(
            found, key=lambda outcome: (outcome.cause not in FOUND, outcome.cause in FOUND and outcome.rank)
        )
    )
    return Explanation(
        summary=views[0].account if doc is not None else headline(found, graph, node_ranks, k, query.error),
        trace=trace.id if trace else None,
        run=None,
        query_id=query.id or None,
        query=trace.query if trace else None,
        error=query.error,
        complete=trace is not None and trace.complete,
        k=k,
        operators=tuple(map(_operator_view, node_ranks)),
        ranking=_candidates(graph.result.ranking),
        documents=views,
        lost=tuple(view for view in views if view.cause not in FOUND),
        notes=(*notes, *_ambiguities(graph)),
    )


def _every_id(query: JudgedQuery) -> set[str]:
    trace = query.trace
    calls = (*trace.calls, trace.root) if trace else ()
    rankings = [ranking for call in calls if call for ranking in (*call.received, call.output) if ranking]
    return set(query.judgments.grades).union(*(ranking.ids for ranking in rankings))


def _gaps(trace: Trace) -> list[str]:
    if trace.root is None:
        return ["The pipeline's own span has not arrived, so the final ranking is unknown."]
    if trace.imported:
        note = "Imported from other instrumentation: a step that made no span is not shown, or shows as untraced code."
        return [note] if trace.whole else [note, "Some of its spans are missing, such as the one around these."]
    if not trace.whole:
        return [f"Only {len(trace.calls)} of this search's {trace.expected} operator spans have arrived."]
    return []


def _ambiguities(graph: Graph) -> list[str]:
    edges = [(node.label, edge) for node in graph.nodes for edge in node.inputs] + [("the caller", graph.result)]
    notes = (
        f"{' and '.join([*edge.alternatives, str(edge.source)])} returned the same list; {label} may have had either."
        for label, edge in edges
        if edge.ambiguous
    )
    return list(dict.fromkeys(notes))


def _candidates(ranking: Ranking | None) -> tuple[Candidate, ...]:
    if ranking is None:
        return ()
    scores = ranking.scores or [None] * len(ranking.ids)
    return tuple(Candidate(rank, *pair) for rank, pair in enumerate(zip(ranking.ids, scores, strict=True), 1))


def _size(ranking: Ranking | None) -> int | None:
    return len(ranking.ids) + ranking.omitted if ranking else None


def _operator_view(at: NodeRanks) -> OperatorView:
    node = at.node
    return OperatorView(
        name=node.name,
        kind=node.kind,
        label=node.label,
        parent=node.parent,
        complete=node.complete,
        error=node.error,
        milliseconds=node.call.milliseconds if node.call else None,
        inputs=tuple(InputSource(edge.source, _size(edge.ranking), edge.alternatives) for edge in node.inputs),
        output=_candidates(node.output),
        size=_size(node.output),
        text=node.call.text if node.call else None,
        present=at.present,
        dropped=at.dropped,
        recovered=at.recovered,
        unknown=at.unknown,
    )
