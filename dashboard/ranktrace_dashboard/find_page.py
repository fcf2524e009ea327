"""What the header's box finds, in every store. It tries the cheap lookups first."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from urllib.parse import quote

from ranktrace.internal import TRACE_ID, InputError
from ranktrace_collector import RunRecord, TraceSummary, Unavailable, queries
from ranktrace_collector.queries import Period
from ranktrace_collector.query_text import QueryText
from ranktrace_dashboard.production_page import SearchFilter, traffic
from ranktrace_dashboard.stores import DocumentLookup, NotFound, RequestStores
from ranktrace_dashboard.sweep_page import listed_sweeps
from ranktrace_evaluation.diagnosis.documents import DocumentHistory
from ranktrace_evaluation.identifiers import stored_forms
from ranktrace_evaluation.production import summaries_of

_EXAMPLES, _WITH_EXAMPLES = 5, 20


@dataclass(frozen=True)
class PipelineMatches:
    db: str | None
    """None if there is only one store."""
    service: str
    name: str
    searches: int
    newest: list[TraceSummary]


@dataclass(frozen=True)
class RunMatches:
    db: str | None
    record: RunRecord
    queries: int
    document: bool


def address_of(stores: RequestStores, name: str) -> str | None:
    """The page of the trace, run or sweep that has this id or name."""
    if run := next((each for each in stores.listed_runs() if name in (each.run, each.name)), None):
        return f"/runs/{quote(run.run, safe='')}"
    if TRACE_ID.fullmatch(name.lower()):
        # A document's id may have the same form.
        with contextlib.suppress(NotFound, Unavailable):
            stores.search(name.lower())
            return f"/traces/{name.lower()}"
    # Home says why a sweep cannot be read.
    with contextlib.suppress(InputError):
        if sweep := next((each for each in listed_sweeps(stores) if name in (each.sweep, each.name)), None):
            return f"/sweeps/{quote(sweep.sweep, safe='')}"
    return None


def in_production(stores: RequestStores, words: QueryText) -> list[PipelineMatches]:
    """Of any version and age. The pipelines with the most come first."""
    found = []
    for source, store in stores.reachable():
        rows = queries.pipelines_asked(store, words, _EXAMPLES)
        shown = summaries_of(store, [trace for *_, traces in rows[:_WITH_EXAMPLES] for trace in traces])
        for service, name, searches, traces in rows:
            newest = [each for each in shown if each.id in traces]
            found.append(PipelineMatches(stores.db(source), service, name, searches, newest))
    return sorted(found, key=lambda each: -each.searches)


def elsewhere(
    stores: RequestStores, wanted: SearchFilter, db: str | None, period: Period, found: Sequence[TraceSummary]
) -> list[PipelineMatches]:
    """Where else the text is, beside a first page of one pipeline's searches.

    With none found, this pipeline's matches are those that the other filters hide.
    """
    if not (words := QueryText(wanted.q)).plain or wanted.page > 1:
        return []
    shown = found and (db, period.pipeline.service, period.pipeline.name)
    if found and sum(len(known) for _, known in traffic(stores)) == 1:
        # That spares reading every query.
        return []
    return [each for each in in_production(stores, words) if (each.db, each.service, each.name) != shown]


def in_runs(stores: RequestStores, typed: str) -> list[RunMatches]:
    """Newest first."""
    found = []
    for source, runs in groupby(stores.runs(), lambda run: run.source):
        store, records = stores.store(source), [run.record for run in runs]
        asked, having = queries.runs_asked(store, QueryText(typed)), queries.runs_with(store, stored_forms(typed))
        found += [RunMatches(stores.db(source), run, asked.get(run.id, 0), run.id in having) for run in records]
    return sorted((each for each in found if each.queries or each.document), key=lambda each: -each.record.created_ns)


def production_document(stores: RequestStores, id: str) -> tuple[DocumentLookup, DocumentHistory] | list[str]:
    """In the first store that has it, or else what each store knows of it. This reads every search."""
    reasons = []
    if TRACE_ID.fullmatch(id.lower()):
        reasons.append("If this is a trace's id, the trace may not have arrived yet, or may have been pruned.")
    for source, _ in stores.reachable():
        wanted = DocumentLookup.model_validate({"id": id, "db": stores.db(source)})
        try:
            return wanted, stores.document(wanted)
        except InputError as error:
            reasons.append(f"In {wanted.db}: {error}" if wanted.db else str(error))
    return reasons
