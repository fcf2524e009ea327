"""Running a sweep: each pipeline on each dataset is one ordinary evaluation."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ranktrace._errors import InputError
from ranktrace_collector import open_store
from ranktrace_collector.opening import located
from ranktrace_evaluation import Evaluation, evaluate, score
from ranktrace_evaluation.calling.team import Team
from ranktrace_evaluation.cluster.connecting import connected
from ranktrace_evaluation.cluster.mapping import Cluster
from ranktrace_evaluation.cluster.settings import Settings
from ranktrace_evaluation.datasets import Document
from ranktrace_evaluation.fingerprint import fingerprinted
from ranktrace_experiments.stages.cache import Cache, default_folder
from ranktrace_experiments.stages.chunking import PARENT
from ranktrace_experiments.stages.context import Context, Progress
from ranktrace_experiments.sweeping import recipes
from ranktrace_experiments.sweeping.config import ConfigSource
from ranktrace_experiments.sweeping.expansion import public
from ranktrace_experiments.sweeping.packing import check_portable, pack
from ranktrace_experiments.sweeping.pipelines import Pipeline, nodes
from ranktrace_experiments.sweeping.planning import Plan, Subject, plan
from ranktrace_experiments.sweeping.record import Step, Sweep, SweepRun, save_sweep, unlabelled
from ranktrace_experiments.sweeping.resuming import Bookmark

Db = str | os.PathLike[str] | None
_NOTE = "Made by a sweep. A call that came from its cache is recorded with the time that it took when it really ran."


@dataclass(frozen=True)
class RunResult:
    run: str
    name: str
    dataset: str
    label: str
    n: int
    failed: int
    metrics: Mapping[str, float]
    intervals: Mapping[str, tuple[float, float]]
    latency_ms: Mapping[str, float]
    latency: str
    """`measured`, or `carried` if some calls came from the cache with the times that they had really taken."""
    cached_calls: int
    cost_per_1000: float | None


@dataclass(frozen=True)
class SweepResult:
    sweep: str
    """Its id."""
    name: str
    runs: tuple[RunResult, ...]
    warnings: tuple[str, ...]
    unlabelled: int = 0
    """Queries that have no judgments. While there are any, the sweep has no trade-offs."""
    workers: int | None = field(default=None, metadata={"optional": True})
    """On Ray, how many took part."""


def sweep(
    config: ConfigSource,
    *,
    dataset: str | os.PathLike[str] | None = None,
    cache: bool = True,
    resume: bool = False,
    ray: str | None = None,
    db: Db = None,
    progress: Progress | None = None,
) -> SweepResult:
    """Run every pipeline of a config, which is a YAML file or a mapping of the same form, and store each as a run.

    `dataset` replaces the config's. `ray` is a Ray cluster's address, or `local`, to run them there. `progress` is
    called with what is being done, how much is done, and the total. Bad input raises `InputError` before any model is
    loaded.
    """
    settings = None if ray is None else Settings.checked(ray)
    planned = plan(config, dataset)
    shared = Cache(default_folder() if cache else None, results=cache)
    warnings = []
    records: list[SweepRun] = []
    results: list[RunResult] = []
    total = len(planned.subjects) * len(planned.pipelines)
    with contextlib.ExitStack() as stack:
        fingerprint = stack.enter_context(fingerprinted(planned.folder, located(db)))
        key = located(db), planned.name, [subject.name for subject in planned.subjects]
        bookmark = Bookmark(key, [_conditions(planned, cache), ray is None], fingerprint, resume=resume)
        if resume and not bookmark.runs:
            warnings.append("no sweep of this config and data was interrupted, so every pipeline was run.")
        # This process may go on to a live replay, which must run the real code.
        stack.callback(setattr, shared, "results", False)
        cluster = None
        if settings is not None:
            check_portable(planned.pipelines)
            cluster = stack.enter_context(connected(settings, planned.folder, located(db)))
        for subject in planned.subjects:
            context = Context(subject.corpus, shared, planned.folder, progress or (lambda what, done, total: None))
            options = {"metrics": planned.metrics, **subject.options, **_by_parent(subject, planned.pipelines)}
            prefix = f"{subject.name}: " if len(planned.subjects) > 1 else ""
            named = {prefix + pipeline.label: pipeline for pipeline in planned.pipelines}
            finished = {name: found for name in named if (found := _finished(name, bookmark, db))}
            with _team(cluster, [each for name, each in named.items() if name not in finished], context) as team:
                for name, pipeline in named.items():
                    what = f"{len(results) + 1} of {total}: {name}"
                    given = {
                        **options,
                        "name": name,
                        "tags": [planned.name],
                        "notes": _NOTE if cache else None,
                        "db": db,
                    }
                    run, cached = finished.get(name) or _run(pipeline, subject, context, bookmark, what, given, team)
                    records.append(_record(pipeline, subject, run, cached))
                    results.append(_result(records[-1], run))
                    warnings += [f"{name}: {warning}" for warning in run.warnings if "ranktrace judge" not in warning]
            context.loaded.clear()
        record = Sweep(secrets.token_hex(6), planned.name, time.time_ns(), planned.metrics, tuple(records))
        with open_store(db) as store:
            save_sweep(store, record)
            waiting = unlabelled(store, record)
        bookmark.remove()
    workers = cluster.workers if cluster else None
    return SweepResult(record.id, record.name, tuple(results), tuple(warnings), waiting, workers)


def _team(
    cluster: Cluster | None, pipelines: Sequence[Pipeline], context: Context
) -> contextlib.AbstractContextManager[Team | None]:
    if cluster is None:
        return contextlib.nullcontext()
    cached = context.cache.results
    code = pack(pipelines, context.corpus, context.folder, indexes=cached, results=cached)
    return Team(cluster, code)


def _finished(name: str, bookmark: Bookmark, db: Db) -> tuple[Evaluation, int] | None:
    """What `_run` gave before the sweep was interrupted."""
    run, cached = bookmark.runs.get(name, (None, 0))
    try:
        return (score(run, db=db), cached) if run else None
    except InputError:
        bookmark.forget(name)  # It has been deleted since.
        return None


def _run(
    pipeline: Pipeline,
    subject: Subject,
    context: Context,
    bookmark: Bookmark,
    what: str,
    options: dict[str, Any],
    team: Team | None,
) -> tuple[Evaluation, int]:
    """The run, and how many of its calls came from the cache."""
    name, counter = options["name"], team or context.cache
    begun = name in bookmark.runs
    before = counter.reused - bookmark.runs.get(name, (None, 0))[1]

    def progress(done: int, total: int) -> None:
        if context.fatal:
            raise InputError(str(context.fatal[0]))
        bookmark.note(name, None, counter.reused - before)
        context.progress(what, done, total)

    with recipes.target(pipeline, context, subject.corpus_path, cached=context.cache.results) as target:
        # Queries that failed for want of a model or a key must not be resumed as failures.
        try:
            run = evaluate(target, **options, resume=begun, progress=progress)
        except InputError:
            if context.fatal:
                bookmark.forget(name)
            raise
    bookmark.note(name, run.run, counter.reused - before)
    return run, counter.reused - before


def _by_parent(subject: Subject, pipelines: Sequence[Pipeline]) -> dict[str, Any]:
    """If any pipeline has chunks, all are scored in one way, so that they can be compared.

    The corpus then lists every chunk of a judged document, since a live replay may return one that the run did not.
    """
    chunkings = {chunk for pipeline in pipelines if (chunk := pipeline.chunking)}
    if not chunkings:
        return {}
    documents = subject.corpus.documents
    judged = {id for grades in subject.labelled.judgments.values() for id in grades}
    judged.update(subject.labelled.judgments if subject.options["exclude_query_id"] else ())
    judged.update(*subject.labelled.excluded.values())
    ids = {each.id for id in judged & documents.keys() for chunk in chunkings for each in chunk.chunks(documents[id])}
    return {"match_pattern": PARENT, "corpus": [*documents.values(), *map(Document, sorted(ids - documents.keys()))]}


def _conditions(planned: Plan, cache: bool) -> object:
    def of(subject: Subject) -> Iterator[object]:
        context = Context(subject.corpus, folder=planned.folder)
        settings = {name: value for name, value in subject.options.items() if not isinstance(value, Path | list)}
        yield subject.name, settings, repr(subject.labelled.queries), repr(subject.labelled.judgments)
        yield {query: sorted(ids) for query, ids in subject.labelled.excluded.items()}
        for pipeline in planned.pipelines:
            stages = [node.stage for _, node in nodes(pipeline.chain)]
            yield pipeline.label, [(stage.parameters(), stage.identity(context)) for stage in stages]

    return [planned.folder, planned.metrics, cache, [list(of(subject)) for subject in planned.subjects]]


def _record(pipeline: Pipeline, subject: Subject, run: Evaluation, cached: int) -> SweepRun:
    steps = tuple(
        Step(node.name, node.stage.type, node.stage.kind, public(node.stage.parameters()), lane)
        for lane, node in nodes(pipeline.chain)
    )
    return SweepRun(
        run.run, subject.name, pipeline.label, steps, pipeline.grid, "carried" if cached else "measured", cached
    )


def _result(record: SweepRun, run: Evaluation) -> RunResult:
    return RunResult(
        run=run.run,
        name=run.name,
        dataset=record.dataset,
        label=record.label,
        n=run.n,
        failed=run.failed,
        metrics=run.metrics,
        intervals=run.intervals,
        latency_ms=run.latency_ms,
        latency=record.latency,
        cached_calls=record.cached_calls,
        cost_per_1000=run.cost_per_1000,
    )
