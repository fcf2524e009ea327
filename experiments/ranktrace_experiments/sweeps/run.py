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

from ranktrace.internal import Displayable, InputError
from ranktrace_collector import Location, located, open_store
from ranktrace_evaluation import Evaluation, evaluate, score
from ranktrace_evaluation.datasets import Document
from ranktrace_evaluation.fingerprint import fingerprinted
from ranktrace_evaluation.ray.cluster import RaySettings, connected
from ranktrace_evaluation.ray.pool import RayPool
from ranktrace_evaluation.runner.checkpoint import Checkpoint
from ranktrace_experiments.stages.base import Progress, StageContext
from ranktrace_experiments.stages.basic import PARENT
from ranktrace_experiments.stages.cache import StageCache
from ranktrace_experiments.sweeps.config import ConfigSource
from ranktrace_experiments.sweeps.pipeline import Pipeline, check_portable, nodes, pack, target
from ranktrace_experiments.sweeps.plan import SweepDataset, SweepPlan, plan, redacted
from ranktrace_experiments.sweeps.record import Sweep, SweepRun, SweptStage, save_sweep, unlabelled

_NOTE = "Made by a sweep. A call that came from its cache is recorded with the time that it took when it really ran."
_Checkpoint = Checkpoint[str, tuple[str | None, int]]
"""By name: each run's id, or None if it had only begun, and how many of its calls came from the cache."""


@dataclass(frozen=True)
class RunResult:
    run: str
    name: str
    dataset: str
    """The dataset's name."""
    label: str
    """The pipeline's name in the sweep, such as `bm25 + dense > rrf`."""
    n: int
    failed: int
    metrics: Mapping[str, float]
    intervals: Mapping[str, tuple[float, float]]
    latency_ms: Mapping[str, float]
    latency: str
    """`measured`, or `carried` if some calls came from the cache with the times that they had really taken."""
    cached_calls: int
    """How many calls of its stages came from the cache."""
    cost_per_1000: float | None


@dataclass(frozen=True)
class SweepResult(Displayable):
    sweep: str
    """The sweep's id."""
    name: str
    runs: tuple[RunResult, ...]
    """One for each pipeline on each dataset."""
    warnings: tuple[str, ...]
    unlabelled: int = 0
    """How many queries have no judgments. While there are any, the sweep has no trade-offs."""
    workers: int | None = field(default=None, metadata={"optional": True})
    """On Ray, how many took part."""


def sweep(
    config: ConfigSource,
    *,
    dataset: str | os.PathLike[str] | None = None,
    cache: bool = True,
    resume: bool = False,
    ray: str | None = None,
    db: Location = None,
    progress: Progress | None = None,
) -> SweepResult:
    """Run every pipeline of a config, which is a YAML file or a mapping of the same form, and store each as a run.

    `dataset` replaces the config's. `ray` is a Ray cluster's address, or `local`, to run them there. `progress` is
    called with what is being done, how much is done, and the total. Bad input raises `InputError` before any model is
    loaded.
    """
    settings = None if ray is None else RaySettings.checked(ray)
    planned = plan(config, dataset)
    shared = StageCache(lasting=cache, results=cache)
    warnings = []
    records: list[SweepRun] = []
    results: list[RunResult] = []
    total = len(planned.datasets) * len(planned.pipelines)
    with contextlib.ExitStack() as stack:
        fingerprint = stack.enter_context(fingerprinted(planned.folder, located(db)))
        key = located(db), planned.name, [data.name for data in planned.datasets]
        conditions = {"config, data or options": [_conditions(planned, cache), ray is None]}
        checkpoint = stack.enter_context(_Checkpoint("sweep", key, conditions, fingerprint, resume=resume))
        if resume and not checkpoint.earlier:
            warnings.append("no sweep of this config and data was interrupted, so every pipeline was run.")
        # This process may go on to a live replay, which must run the real code.
        stack.callback(setattr, shared, "results", False)
        cluster = None
        if settings is not None:
            check_portable(planned.pipelines)
            cluster = stack.enter_context(connected(settings, planned.folder, located(db)))
        for data in planned.datasets:
            context = StageContext(data.corpus, shared, planned.folder, progress or (lambda what, done, total: None))
            options = {"metrics": planned.metrics, **data.options, **_by_parent(data, planned.pipelines)}
            options |= {"tags": [planned.name], "notes": _NOTE if cache else None, "db": db}
            prefix = f"{data.name}: " if len(planned.datasets) > 1 else ""
            named = {prefix + pipeline.label: pipeline for pipeline in planned.pipelines}
            finished = {name: found for name in named if (found := _finished(name, checkpoint, db))}
            pool = None
            if cluster is not None:
                left = [each for name, each in named.items() if name not in finished]
                pool = RayPool(cluster, pack(left, data.corpus, planned.folder, indexes=cache, results=cache))
            with contextlib.nullcontext() if pool is None else pool:
                for name, pipeline in named.items():
                    what = f"{len(results) + 1} of {total}: {name}"
                    given = {**options, **_by_text(data, pipeline), "name": name}
                    run, cached = finished.get(name) or _run(pipeline, data, context, checkpoint, what, given, pool)
                    records.append(_record(pipeline, data, run, cached))
                    results.append(_result(records[-1], run))
                    warnings += [f"{name}: {warning}" for warning in run.warnings if "ranktrace judge" not in warning]
            context.loaded.clear()
        record = Sweep(secrets.token_hex(6), planned.name, time.time_ns(), planned.metrics, tuple(records))
        with open_store(db) as store:
            save_sweep(store, record)
            waiting = unlabelled(store, record)
    workers = cluster.workers if cluster else None
    return SweepResult(record.id, record.name, tuple(results), tuple(warnings), waiting, workers)


def _finished(name: str, checkpoint: _Checkpoint, db: Location) -> tuple[Evaluation, int] | None:
    """What `_run` gave before the sweep was interrupted."""
    run, cached = checkpoint.earlier.get(name, (None, 0))
    try:
        return (score(run, db=db), cached) if run else None
    except InputError:
        del checkpoint.earlier[name]  # It has been deleted since.
        checkpoint.add(name, None)
        return None


def _run(
    pipeline: Pipeline,
    data: SweepDataset,
    context: StageContext,
    checkpoint: _Checkpoint,
    what: str,
    options: dict[str, Any],
    pool: RayPool | None,
) -> tuple[Evaluation, int]:
    """The run, and how many of its calls came from the cache."""
    name, counter = options["name"], pool or context.cache
    before = counter.reused - checkpoint.earlier.get(name, (None, 0))[1]
    noted: bool | None = None

    def progress(done: int, total: int) -> None:
        nonlocal noted
        if context.fatal:
            raise InputError(str(context.fatal[0]))
        # An unfinished run's count need only show that some calls came from the cache.
        if noted != (counter.reused > before):
            noted = counter.reused > before
            checkpoint.add(name, (None, counter.reused - before))
        context.progress(what, done, total)

    with target(
        pipeline, context, data.corpus_path, cached=context.cache.results, columns=data.options["columns"]
    ) as search:
        # Queries that failed for want of a model or a key must not be resumed as failures.
        try:
            run = evaluate(search, **options, resume=name in checkpoint.earlier, ray=pool, progress=progress)
        except InputError:
            if context.fatal:
                checkpoint.add(name, None)
            raise
    checkpoint.add(name, (run.run, counter.reused - before))
    return run, counter.reused - before


def _by_parent(data: SweepDataset, pipelines: Sequence[Pipeline]) -> dict[str, Any]:
    """If any pipeline has chunks, all are scored in one way, so that they can be compared.

    The corpus then lists every chunk of a judged document, since a live replay may return one that the run did not.
    """
    chunkings = {chunk for pipeline in pipelines if (chunk := pipeline.chunking)}
    if not chunkings or _has_passages(data):
        return {}
    documents = data.corpus.documents
    judged = {id for grades in data.labelled.judgments.values() for id in grades}
    judged.update(data.labelled.judgments if data.options["exclude_query_id"] else ())
    judged.update(*data.labelled.excluded.values())
    ids = {each.id for id in judged & documents.keys() for chunk in chunkings for each in chunk.chunks(documents[id])}
    return {"match_pattern": PARENT, "corpus": [*documents.values(), *map(Document, sorted(ids - documents.keys()))]}


def _has_passages(data: SweepDataset) -> bool:
    return all(query.relevant_passages for query in data.labelled.queries)


def _by_text(data: SweepDataset, pipeline: Pipeline) -> dict[str, Any]:
    """Passages are matched with the pipeline's own chunks, whose text it does not return."""
    if (chunk := pipeline.chunking) is None or not _has_passages(data):
        return {}
    return {"corpus": [each for document in data.corpus.documents.values() for each in chunk.chunks(document)]}


def _conditions(planned: SweepPlan, cache: bool) -> object:
    def of(data: SweepDataset) -> Iterator[object]:
        context = StageContext(data.corpus, folder=planned.folder)
        settings = {name: value for name, value in data.options.items() if not isinstance(value, Path | list)}
        yield data.name, settings, repr(data.labelled.queries), repr(data.labelled.judgments)
        yield {query: sorted(ids) for query, ids in data.labelled.excluded.items()}
        for pipeline in planned.pipelines:
            stages = [node.stage for _, node in nodes(pipeline.chain)]
            yield pipeline.label, [(stage.parameters(), stage.identity(context)) for stage in stages]

    return [planned.folder, planned.metrics, cache, [list(of(data)) for data in planned.datasets]]


def _record(pipeline: Pipeline, data: SweepDataset, run: Evaluation, cached: int) -> SweepRun:
    steps = tuple(
        SweptStage(node.name, node.stage.type, node.stage.kind, redacted(node.stage.parameters()), lane)
        for lane, node in nodes(pipeline.chain)
    )
    return SweepRun(
        run.run, data.name, pipeline.label, steps, pipeline.grid, "carried" if cached else "measured", cached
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
