"""`diagnose`: choosing the searches, checking them here or on Ray, and accepting findings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from ranktrace.internal import InputError
from ranktrace_collector import Location, Selection, Store, open_store
from ranktrace_evaluation.acceptances import Acceptance, acceptances, set_accepted
from ranktrace_evaluation.findings.change_text import ADVICE, OTHER_QUERIES
from ranktrace_evaluation.findings.diagnose import findings_of, summed_up, together
from ranktrace_evaluation.findings.faults import CHECKS
from ranktrace_evaluation.findings.model import Findings, arranged
from ranktrace_evaluation.findings.sample import draw_samples
from ranktrace_evaluation.formats import listing
from ranktrace_evaluation.ray.cluster import RaySettings
from ranktrace_evaluation.ray.findings import checked_on_ray
from ranktrace_evaluation.ray.stores import shared_place
from ranktrace_evaluation.runs import find_run


def diagnose(
    run: str | None = None,
    *,
    service: str | None = None,
    pipeline: str | None = None,
    version: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    accept: Sequence[str] = (),
    unaccept: Sequence[str] = (),
    ray: str | None = None,
    db: Location = None,
) -> Findings:
    """Say what is broken in a run, or else in the production searches that meet every condition. It needs no labels.

    `accept` and `unaccept` name findings as `CHECK:OPERATOR`. The store remembers that. `ray` is a Ray cluster's
    address, or `local`, to share the pipelines among its workers.
    """
    traffic = Selection.of_traffic(service, pipeline, version, since, until)
    if run is not None and traffic != Selection(production=True):
        raise InputError("name either a run, or production searches by service, pipeline, version or time.")
    settings, workers = None if ray is None else RaySettings.checked(ray), None
    with open_store(db) as store:
        selection = traffic if run is None else Selection(run=find_run(store, run).id)
        if settings and (drawn := draw_samples(store, selection)):
            pipelines, workers = checked_on_ray(settings, store, shared_place(db), selection, drawn)
            found = together(store, pipelines)
        else:
            found = findings_of(store, selection)
        if not found.n:
            raise InputError(_nothing_selected(store, run))
        if accept or unaccept:
            found = summed_up(
                found.n, found.sampled, arranged(found.findings, _decided(store, found, accept, unaccept))
            )
    found = replace(found, workers=workers)
    names = {name for each in found.findings for name in (each.acceptance.name, each.check)}
    if absent := [name for name in accept if name not in names]:
        return replace(found, summary=f"{found.summary} There is no {listing(absent)} to accept.")
    return found


def _nothing_selected(store: Store, run: str | None) -> str:
    if run is not None:
        return f"the store has no trace of the run {run}, so there is nothing to check."
    if services := [each.service for each in store.health() if each.stored]:
        return f"no production search matches. The services: {listing(services)}. `ranktrace traces` lists the newest."
    runs = listing(each.name for each in store.runs())
    return "the store has no production search. " + (f"Name a run: {runs}." if runs else "See `rt.configure`.")


def _decided(store: Store, found: Findings, accept: Sequence[str], unaccept: Sequence[str]) -> frozenset[Acceptance]:
    """A finding that is absent may be accepted, so that a build passes both before and after it is mended."""
    known = {*ADVICE, OTHER_QUERIES, *(check.name for check in CHECKS)}
    standing = acceptances(store)
    for name in accept:
        if name.partition(":")[0] not in known:
            names = listing(each.acceptance.name for each in found.findings) or "none"
            raise InputError(f"{name!r} names no check. Give CHECK:OPERATOR; the findings here are {names}.")
    for name in unaccept:
        if not (withdrawn := [each for each in standing if name in (each.name, each.check)]):
            names = listing(sorted(each.name for each in standing)) or "none"
            raise InputError(f"{name!r} is not accepted. Those that are: {names}.")
        for each in withdrawn:
            set_accepted(store, each, stands=False)
    for each in {finding.acceptance for finding in found.findings} - standing:
        if each.name in accept or each.check in accept:
            set_accepted(store, each, stands=True)
    return acceptances(store)
