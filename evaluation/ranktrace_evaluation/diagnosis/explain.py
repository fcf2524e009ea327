"""One search, operator by operator: where each relevant document was found, dropped and recovered."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from ranktrace.internal import Displayable, InputError, Ranking, Search, Trace, record_of, with_record
from ranktrace_collector import Location, RunQuery, RunRecord, Selection, Store, open_store
from ranktrace_evaluation.chunks import with_all_keys, with_feedback
from ranktrace_evaluation.datasets import Source
from ranktrace_evaluation.diagnosis.cuts import Margin, margin_of
from ranktrace_evaluation.diagnosis.graph import Graph, size_of
from ranktrace_evaluation.diagnosis.outcomes import (
    FOUND,
    DocumentOutcome,
    FollowedSearch,
    NodeRanks,
    account,
    follow,
    headline,
)
from ranktrace_evaluation.diagnosis.presence import Presence, Sources, passage_presence, presence_of
from ranktrace_evaluation.formats import listing
from ranktrace_evaluation.identifiers import any_hashed, every_id, known_ids, stored_id, stored_query_id, why_unmatched
from ranktrace_evaluation.metrics import DEFAULT_K, cutoff
from ranktrace_evaluation.runs import JudgedQuery, find_run, judged_queries, run_metrics


@dataclass(frozen=True)
class Candidate:
    rank: int
    """Its position in the list, from 1."""
    id: str
    """The id of the document or chunk, as it is stored."""
    score: float | None
    """The score that it came with. None if it had none."""


@dataclass(frozen=True)
class InputSource:
    """Where one of an operator's lists came from."""

    operator: str | None
    """The call or untraced step that returned the list. None if that is not known."""
    size: int | None
    """The length of the list. None if it could not be read."""
    alternatives: tuple[str, ...]
    """Other operators that returned the same list, and so may be its source instead."""


@dataclass(frozen=True)
class OperatorView:
    """One call of an operator, or one untraced step."""

    name: str
    """The operator's name, or `name#2` for its second call. Untraced steps are `untraced`, `untraced#2` and so on."""
    kind: str
    label: str
    """The name to show: `name`, or for an untraced step, where it is."""
    parent: str | None
    """The operator that it was called inside. None if the pipeline itself called it."""
    complete: bool
    """Whether it succeeded, and its inputs and output were recorded in full."""
    error: str | None
    """The error that it raised. None if there was none."""
    milliseconds: float | None
    """How long the call took. None for an untraced step."""
    inputs: tuple[InputSource, ...]
    """Each list that it was given."""
    output: tuple[Candidate, ...]
    """The candidates that it returned, as far as they were recorded."""
    size: int | None
    """How many candidates it returned, recorded or not. None if it returned text, or nothing readable."""
    text: str | None
    """What a `rewrite`, `route` or `generate` operator returned, after redaction. None if no text was recorded."""
    present: Mapping[str, int]
    """By id, the rank in its output of each followed document that it returned."""
    dropped: Mapping[str, int]
    """By id, the best rank on entry of each followed document that it dropped."""
    recovered: tuple[str, ...]
    """The followed documents that it found again, after an earlier step had dropped them."""
    unknown: tuple[str, ...]
    """The followed documents that it may have found or dropped without a record of it."""
    did: str | None = None
    """What an untraced step did, such as `kept the first 20 of bm25`. None for an operator."""


@dataclass(frozen=True)
class DocumentView(DocumentOutcome):
    grade: float | None = None
    """Its relevance grade. None if it is not judged."""
    account: str = ""
    """What became of it, as a sentence."""
    margin: Margin | None = None
    """By how much it missed. None if it was delivered, or if the trace does not show."""
    presence: Presence | None = None
    """Whether it exists elsewhere. None unless it was given with `--doc` and is in none of this search's lists."""


@dataclass(frozen=True)
class Explanation(Displayable):
    summary: str
    trace: str | None
    """The trace's id. None if no trace of the search is stored."""
    run: str | None
    query_id: str | None
    """The query's id in its run. None outside a run."""
    query: str | None
    error: str | None
    """Why the search failed. None if it did not."""
    complete: bool
    """Whether every span has arrived, no call failed, and every list was recorded in full."""
    k: int
    """The last rank at which a document counts as delivered."""
    operators: tuple[OperatorView, ...]
    """Each operator call and untraced step, in the order in which they finished."""
    ranking: tuple[Candidate, ...]
    """The final ranking."""
    documents: tuple[DocumentView, ...]
    """The documents that were followed: the relevant ones, or the one given with `--doc`."""
    lost: tuple[DocumentView, ...]
    """Those of `documents` that are not in the final ranking."""
    notes: tuple[str, ...]
    """Gaps and ambiguities in the trace, as sentences."""


def explain(
    run: str | Search | None = None,
    query: str | None = None,
    *,
    trace: str | None = None,
    doc: str | None = None,
    k: int | None = None,
    corpus: Source | None = None,
    db: Location = None,
) -> Explanation:
    """Explain one query of a run, or any trace. `doc` follows that document instead of the relevant ones.

    In place of a run it takes a search from `ranktrace.last_search` or `ranktrace.testing.capture`, and then opens a
    store only if `db` names one.

    A document counts as delivered within the top `k`: by default the cut-off of the run's first metric, or 10.
    If no operator returned `doc`, it is looked for in other searches, and in `corpus` or else the run's own.
    """
    check_options(doc, k, corpus)
    if isinstance(run, Search):
        if query is not None or trace is not None:
            raise InputError("a search says what to explain. Leave out `query` and `trace`; `doc` follows a document.")
        if (recorded := record_of(run)) is None:
            raise InputError("this search is a changed copy, and has no trace. Pass the one that was captured.")
        with nullcontext() if db is None else open_store(db) as other:
            sources = Sources(other, corpus=corpus)
            return explanation(with_feedback(recorded, dict(run.feedback))[0], doc=doc, k=k, sources=sources)
    with open_store(db, create=False) as store:
        found, record = find_search(store, run, query, trace)
        return explanation(found, record, doc=doc, k=k, sources=Sources(store, record, corpus, run_corpus=True))


def check_options(doc: str | None, k: int | None, corpus: Source | None) -> None:
    if k is not None and k < 1:
        raise InputError(f"--k is {k}. Give 1 or more.")
    if corpus is not None and doc is None:
        raise InputError("--corpus is where one document is looked up. Name it with --doc ID.")


def find_search(
    store: Store, run: str | None, query: str | None, trace: str | None
) -> tuple[JudgedQuery, RunRecord | None]:
    if (trace is None) == (run is None) or (run is None) != (query is None):
        raise InputError("say what to explain: either RUN with --query ID, or --trace ID, or --query TEXT --callable.")
    if run is not None:
        record = find_run(store, run)
        return find_query(store, record, store.run_queries(record.id), str(query)), record
    if (found := find_trace(store, str(trace))) is None:
        raise InputError(f"no trace {trace!r}. `ranktrace traces` lists the ids of those in this store.")
    return with_judgments(store, found, store.run_queries)


def explain_trace(store: Store, trace_id: str, *, doc: str | None = None, k: int | None = None) -> Explanation:
    found, record = find_search(store, None, None, trace_id)
    return explanation(found, record, doc=doc, k=k, sources=Sources(store, record))


def find_query(store: Store, run: RunRecord, rows: Sequence[RunQuery], query_id: str) -> JudgedQuery:
    """`rows` are the run's."""
    wanted = query_id, stored_query_id(query_id)
    for query in judged_queries(store, [row for row in rows if row.query_id in wanted][:1]):
        return with_all_keys(query, run)
    ids = listing(row.query_id for row in rows)
    raise InputError(f"run {run.name!r} has no judged query {query_id!r}. Its queries: {ids}.")


def find_trace(store: Store, trace_id: str) -> Trace | None:
    return next((trace for batch in store.traces(Selection(ids=(trace_id.lower(),))) for trace in batch), None)


def with_judgments(
    store: Store, trace: Trace, rows_of: Callable[[str], Sequence[RunQuery]]
) -> tuple[JudgedQuery, RunRecord | None]:
    """A run's trace has the run's judgments, and comes with the run; any other has its feedback."""
    if run := next((record for record in (store.runs() if trace.run else ()) if record.id == trace.run), None):
        for query in judged_queries(store, [row for row in rows_of(run.id) if row.trace == trace.id]):
            return with_all_keys(query, run), run
    return with_feedback(trace, store.feedback([trace.id]).get(trace.id, {}))[0], None


def cutoff_of(run: RunRecord | None) -> int:
    return cutoff(run_metrics(run)) if run else DEFAULT_K


def explanation(
    query: JudgedQuery,
    run: RunRecord | None = None,
    *,
    doc: str | None = None,
    k: int | None = None,
    sources: Sources | None = None,
) -> Explanation:
    trace, grades, k = query.trace, query.judgments.grades, k or cutoff_of(run)
    notes = _gaps(trace) if trace else []
    if query.model_labelled:
        share = f"{len(query.model_labelled):,} of this query's {len(grades):,}"
        notes.append(f"Model-labelled: a language model made {share} judgments.")
    if excluded := [f"{id} (#{rank})" for rank, id in enumerate(query.ids, 1) if id in query.judgments.ignored]:
        notes.append(f"Excluded before scoring, so the results below move up: {listing(excluded)}.")
    if doc is None:
        search = follow(query, query.relevant, k)
        summary = headline(search, query.error)
        outcomes = sorted(search.outcomes, key=lambda o: (o.cause not in FOUND, o.cause in FOUND and o.rank))
        views = [_document_view(each, grades.get(each.id), search) for each in outcomes]
    else:
        search, view = follow_one(query, doc, k, sources)
        summary, views = view.account + (f" {view.presence.sentence}" if view.presence else ""), [view]
        if view.id != doc:
            notes.append(f"Ids are {'' if any_hashed([view.id]) else 'not '}hashed in this trace: {doc} is {view.id}.")
        if chunks := chunks_of(view.id, query, search.graph):
            notes.append(f"It is followed through its chunks, and has the rank of the best: {listing(chunks)}.")
    result = Explanation(
        summary=summary,
        trace=trace.id if trace else None,
        run=run.id if run else None,
        query_id=query.id or None,
        query=trace.query if trace else None,
        error=query.error,
        complete=trace is not None and trace.complete,
        k=k,
        operators=tuple(map(_operator_view, search.ranks)),
        ranking=_candidates(search.graph.result.ranking),
        documents=tuple(views),
        lost=tuple(view for view in views if view.cause not in FOUND),
        notes=(*notes, *_ambiguities(search.graph)),
    )
    return with_record(result, query)


def follow_one(
    query: JudgedQuery, doc: str, k: int, sources: Sources | None = None
) -> tuple[FollowedSearch, DocumentView]:
    """Follow any document or chunk, judged or not, by its hash or by the id that the user's code has for it.

    One that the search never had is looked for in `sources`.
    """
    search, view = _follow_one(query, doc, k)
    met = any(at.present or at.dropped for at in search.ranks)
    if sources is None or met or view.cause not in ("never_retrieved", "not_in_corpus", "unknown"):
        return search, view
    if query.judgments.by_text and view.id in query.judgments.grades:
        return search, replace(view, presence=passage_presence(view.id, query))
    manifest, noted = sources.run.manifest if sources.run else {}, None
    # A corpus of chunks does not tell a run which of its judged documents exist.
    if view.id in query.relevant and manifest.get("corpus_hash") and not manifest.get("chunks"):
        noted = view.id not in query.not_in_corpus
    presence = presence_of(doc, query.trace, sources, judged_in_corpus=noted, missed=view.cause != "unknown")
    if presence.stored_as and view.cause == "unknown":
        # The hash was found elsewhere, so its key is the right one.
        search, view = _follow_one(query, presence.stored_as, k)
    elif presence.state == "not_in_corpus":
        search, view = _follow_one(replace(query, not_in_corpus=(view.id,)), doc, k)
    elif presence.state == "in_corpus" and view.cause == "not_in_corpus":
        search, view = _follow_one(replace(query, not_in_corpus=()), doc, k)
    return search, replace(view, presence=presence)


def _follow_one(query: JudgedQuery, doc: str, k: int) -> tuple[FollowedSearch, DocumentView]:
    judgments = query.judgments
    key = stored_id(doc, set(known_ids(query.trace, judgments))) or doc
    grade = judgments.grades.get(judgments.key(key))
    # Any other alias would hide a chunk that was asked for, or one that names the document as its parent.
    own = {id: key for id in judgments.aliases if key in judgments.keys(id)}
    search = follow(replace(query, judgments=replace(judgments, aliases=own, further={})), [key], k, judgments.aliases)
    if obstacle := why_unfollowed(query, doc):
        return search, DocumentView(key, "unknown", diagnosis="unknown", grade=grade, account=obstacle)
    return search, _document_view(search.outcomes[0], grade, search)


def why_unfollowed(query: JudgedQuery, doc: str) -> str | None:
    """A sentence, if the search does not name the document and may have had it even so."""
    if stored_id(doc, set(known_ids(query.trace, query.judgments))):
        return None
    why = why_unmatched(doc, query.trace)
    if why is None and query.keys_unknown:
        why = "this run does not say which unjudged document a chunk is of. Give a chunk's id, or evaluate it again."
    return why and f"Document {doc} cannot be followed by that id: {why}"


def chunks_of(document: str, query: JudgedQuery, graph: Graph) -> tuple[str, ...]:
    """The candidates that stood for a followed document, other than itself."""
    ids = dict.fromkeys(every_id(query.trace))
    return tuple(id for id in ids if id != document and graph.stands_for(id, document))


def _document_view(outcome: DocumentOutcome, grade: float | None, search: FollowedSearch) -> DocumentView:
    margin = margin_of(outcome, search.graph, search.k)
    return DocumentView(**vars(outcome), grade=grade, account=account(outcome, search), margin=margin)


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
        if edge.alternatives
    )
    return list(dict.fromkeys(notes))


def _candidates(ranking: Ranking | None) -> tuple[Candidate, ...]:
    if ranking is None:
        return ()
    scores = ranking.scores or [None] * len(ranking.ids)
    return tuple(Candidate(rank, *pair) for rank, pair in enumerate(zip(ranking.ids, scores, strict=True), 1))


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
        inputs=tuple(InputSource(edge.source, size_of(edge.ranking), edge.alternatives) for edge in node.inputs),
        output=_candidates(node.output),
        size=size_of(node.output),
        text=node.call.text if node.call else None,
        present=at.present,
        dropped=at.dropped,
        recovered=at.recovered,
        unknown=at.unknown,
        did=at.effect.sentence if at.effect else None,
    )
