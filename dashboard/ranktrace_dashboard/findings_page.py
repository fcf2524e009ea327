"""Which searches the findings of Home, Production and the API are drawn from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import quote

from pydantic import Field

from ranktrace.internal import InputError
from ranktrace_collector import Selection
from ranktrace_collector.queries import PipelineTraffic, pipelines
from ranktrace_dashboard.findings_view import FindingsView, ShownFinding, findings_view, run_scope
from ranktrace_dashboard.production_page import TrafficFilter, traffic
from ranktrace_dashboard.render import url
from ranktrace_dashboard.stores import NamedStore, RequestStores
from ranktrace_evaluation.findings.model import Finding, Findings, iso_time
from ranktrace_evaluation.production import Window, period_of


class FindingFilter(TrafficFilter):
    pipeline: str | None = Field(None, description="By default, all.")
    run: str | None = Field(None, description="A run's name or id, in place of production searches.")


def asked_findings(stores: RequestStores, wanted: FindingFilter) -> Findings:
    if wanted.run is not None:
        if wanted.service or wanted.pipeline or wanted.version:
            raise InputError("Name either a run, or production searches by service, pipeline or version.")
        run = stores.run(wanted.run)
        return stores.findings(run.source, Selection(run=run.record.id))
    source, every = wanted.source(stores, traffic(stores))
    store = stores.store(source)
    known = pipelines(store, wanted.version or None)
    chosen = [each for each in known if wanted.service in (None, each.service) and wanted.pipeline in (None, each.name)]
    if not chosen:
        # It refuses, and names what there is.
        wanted.period(store, every)
    selection = _latest(chosen, wanted.window)
    return stores.findings(source, selection, wanted.window)


def pipeline_findings(stores: RequestStores, source: NamedStore, pipeline: PipelineTraffic, window: Window) -> Findings:
    return stores.findings(source, _latest([pipeline], window), window)


def pipeline_view(
    found: Findings, source: NamedStore, pipeline: PipelineTraffic, window: Window, db: str | None
) -> FindingsView:
    selection = _latest([pipeline], window)
    shown = [ShownFinding(each, _scope(each, selection, source), db=db) for each in found.findings]
    return findings_view(shown, found.n, found.sampled)


def home_view(stores: RequestStores, served: Sequence[tuple[NamedStore, Sequence[PipelineTraffic]]]) -> FindingsView:
    """Of each store's latest day of traffic. Where there is none at all, of the newest run."""
    shown, checked, window = [], [], TrafficFilter.model_fields["window"].default
    for source, known in served:
        if known:
            checked.append(found := stores.findings(source, selection := _latest(known, window), window))
            db = stores.db(source)
            for each in found.findings:
                page = url("/production", db=db, service=each.service, pipeline=each.pipeline)
                place = f"{each.service} / {each.pipeline}" + (f" ({db})" if db else "")
                shown.append(ShownFinding(each, _scope(each, selection, source), place, page, db))
    if not checked and (run := max(stores.runs(), key=lambda each: each.record.created_ns, default=None)):
        checked.append(found := stores.findings(run.source, Selection(run=run.record.id)))
        scope, page = run_scope(run.record.id, run.source.flags_to_change), f"/runs/{quote(run.record.id, safe='')}"
        shown = [ShownFinding(each, scope, f"the run {run.record.name}", page) for each in found.findings]
    return findings_view(shown, sum(each.n for each in checked), sum(each.sampled for each in checked))


def _latest(chosen: Sequence[PipelineTraffic], window: Window) -> Selection:
    """The window ends at the newest of their searches that is not dated in the future.

    It names only what they have in common, so that Home shares its findings with the page of a store's one pipeline.
    """
    newest = max(chosen, key=lambda each: (each.future < each.searches, each.last_ms))
    service = newest.service if all(each.service == newest.service for each in chosen) else None
    pipeline = newest.name if all(each.name == newest.name for each in chosen) else None
    since_ms = period_of(replace(newest, first_ms=0), window).since_ms or None
    return Selection(production=True, service=service, pipeline=pipeline, since_ms=since_ms, version=newest.version)


def _scope(finding: Finding, selection: Selection, source: NamedStore) -> list[str] | None:
    if source.read_only:
        return None
    version = ["--version", selection.version] if selection.version else []
    since = ["--since", iso_time(selection.since_ms)] if selection.since_ms else []
    return [*source.flags, "--service", finding.service, "--pipeline", finding.pipeline, *version, *since]
