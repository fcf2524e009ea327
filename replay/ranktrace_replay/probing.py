"""`explain --live`: why a document does not come up, from running the real code on one query. It stores nothing."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from ranktrace.internal import MAX_CANDIDATES, InputError, Session, current_settings, with_record
from ranktrace_collector import Location, RunRecord, open_store
from ranktrace_evaluation.chunks import Matching
from ranktrace_evaluation.datasets import Query, Source
from ranktrace_evaluation.diagnosis.explain import (
    Explanation,
    check_options,
    cutoff_of,
    explanation,
    find_search,
    why_unfollowed,
)
from ranktrace_evaluation.diagnosis.presence import Presence, Sources
from ranktrace_evaluation.formats import ended
from ranktrace_evaluation.identifiers import known_ids, stored_id
from ranktrace_evaluation.metrics import Judgments
from ranktrace_evaluation.runner.target import Reference
from ranktrace_evaluation.runs import JudgedQuery
from ranktrace_replay.live.depth import DepthProbe, LaneProbe, Remedy
from ranktrace_replay.live.engine import Code, LiveEngine, Trials, setup
from ranktrace_replay.source import ReplayCase, TraceSource

DEPTH = 10_000


@dataclass(frozen=True)
class LiveExplanation(Explanation):
    probe: tuple[LaneProbe, ...] = ()
    """What each lane gave when it was searched deeper for the document."""
    remedy: Remedy | None = None
    """The smallest change that was found to deliver the document. None if no lane has it."""


def explain_live(
    run: str | None = None,
    query: str | None = None,
    *,
    trace: str | None = None,
    doc: str | None = None,
    k: int | None = None,
    corpus: Source | None = None,
    depth: int | None = None,
    code: Code | None = None,
    db: Location = None,
) -> LiveExplanation:
    """As `explain`; then search each lane for `doc`, down to `depth` (10,000), and find a change that delivers it.

    With neither `run` nor `trace`, `query` is a text to search for with `code.callable`, and no store is needed.
    """
    code, depth = code or Code(), DEPTH if depth is None else depth
    check_options(doc, k, corpus)
    if not 0 < depth <= MAX_CANDIDATES:
        raise InputError(f"--depth is {depth}. Give 1 to {MAX_CANDIDATES:,}.")
    record: RunRecord | None = None
    by_text = run is None and trace is None and query is not None
    if by_text:
        if code.callable is None:
            raise InputError("name the pipeline that is to search for this text, with --callable MODULE:CALLABLE.")
        search = JudgedQuery("query", None, Judgments({}))
        reference, queries = Reference(code.callable, Path.cwd()), {search.id: Query(search.id, str(query))}
    elif doc is None:
        raise InputError("--live looks for one document. Name it with --doc ID.")
    else:
        with open_store(db) as store:
            search, record = find_search(store, run, query, trace)
    traces = TraceSource(record.id, db) if record else None
    if not by_text:
        reference, found = setup(traces, code)
        queries = dict(found)

    k = k or cutoff_of(record)
    case = ReplayCase(search.id, search.trace, search.judgments, {}, (), Matching.of(record) if record else Matching())
    target = reference.load()
    with Session() as session:
        facts = traces.facts_of(search.trace) if traces and search.trace else None
        trials = Trials(LiveEngine(session, target, queries, code.generate), case, facts)
        live = JudgedQuery("", trials.baseline.trace, search.judgments)
        notes = _notes(trials)
        lanes, remedy, ids = list[LaneProbe](), None, set[str]()
        if doc is not None:
            # The application has been loaded, so this is how it hashes ids.
            own = stored_id(doc, set(known_ids(live.trace, None))) or current_settings().redactor.identifier(doc)
            if obstacle := why_unfollowed(live, own):
                raise InputError(obstacle)
            probe = DepthProbe(trials, search.judgments, own, k, depth)
            lanes, remedy, ids = probe.lanes(), probe.remedy(), probe.ids
            notes += [] if lanes else ["No `retrieve` operator ran, so there is no lane to search deeper."]
            if by_text or (not trials.drift and why_unfollowed(search, doc)):
                doc = own if why_unfollowed(live, doc) else doc

    if by_text:
        search = replace(live, error=trials.baseline.trace.root and trials.baseline.trace.root.error)
    with contextlib.ExitStack() as stack:
        sources = Sources(None, record, corpus, run_corpus=True, deeper=frozenset(ids))
        with contextlib.suppress(*([InputError] if by_text else [])):  # A text needs no store.
            sources = replace(sources, store=stack.enter_context(open_store(db)))
        told = explanation(search, record, doc=doc, k=k, sources=sources)
    told = replace(_with_lanes(told, lanes), trace=None if by_text else told.trace, notes=(*told.notes, *notes))
    return with_record(LiveExplanation(**vars(told), probe=tuple(lanes), remedy=remedy), search)


def _notes(trials: Trials) -> list[str]:
    notes = []
    if trials.drift:
        notes.append(
            f"The live search differs from its trace, first at {trials.drift}: the code, the index or the arguments "
            "have changed. The deeper ranks and the change are for the pipeline as it is now."
        )
    if refusal := trials.baseline.refusal:
        notes.append(f"The search was cut short: {refusal}.")
    elif (root := trials.baseline.trace.root) and root.error:
        notes.append(ended(f"The live search failed: {root.error}"))
    if trials.stopped_early:
        notes.append(
            f"The live search was stopped at {trials.stopped_early}, so its ranks are those before that call. "
            "Your code makes its ranking afterwards; add --generate to run that part too."
        )
    return notes


def _with_lanes(told: Explanation, lanes: list[LaneProbe]) -> Explanation:
    """What the lanes showed outweighs what the corpus and the store suggest."""
    if not lanes or (known := (view := told.documents[0]).presence) is None:
        return told
    if best := min((lane for lane in lanes if lane.rank), key=lambda lane: lane.rank or 0, default=None):
        presence = Presence("indexed", f"It is indexed: {best.operator} has it at rank {best.rank:,}.")
    elif known.state in ("misspelled", "not_in_corpus"):
        return told
    else:
        whole = [lane.operator for lane in lanes if lane.ending == "whole_index"]
        another = f"Another search had it (trace {known.trace}), but for this query it"
        elsewhere = {"in_corpus": "The corpus has it, but it", "indexed": another}
        subject = elsewhere.get(known.state, "It")
        if whole and known.state != "indexed" and all(lane.ending in ("whole_index", "ran_out") for lane in lanes):
            sentence = f"{subject} is not indexed in {' or '.join(whole)}, unless a filter inside the lane hides it."
            presence = replace(known, state="not_indexed", sentence=sentence)
        elif whole and known.state == "indexed":
            why = "a filter inside the lane hides it, or it is not in that index now"
            presence = replace(known, sentence=f"{subject} is nowhere in {' or '.join(whole)}: {why}.")
        else:
            unsure = "" if known.state == "indexed" else ", which does not show whether it is indexed"
            presence = replace(
                known, sentence=f"{subject} was not found in any lane, as deep as each could be searched{unsure}."
            )
    view = replace(view, presence=presence)
    summary = f"{view.account} {presence.sentence}"
    return replace(told, summary=summary, documents=(view,), lost=(view,) if told.lost else ())
