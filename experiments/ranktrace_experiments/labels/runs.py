"""Storing a run again under a model's labels. The copy is an ordinary run, and the original is left as it was."""

from __future__ import annotations

import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from ranktrace.internal import InputError
from ranktrace_collector import open_store
from ranktrace_evaluation.files import digest
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.reports.summary import Evaluation, summarize
from ranktrace_evaluation.runner.writer import RunWriter
from ranktrace_evaluation.runs import JudgedQuery, ModelLabels, Run, read_manifest
from ranktrace_experiments.labels.pool import Db
from ranktrace_experiments.sweeps.record import Sweep, find_sweep, save_sweep, sweeps

MARK = "model-labelled"


def publish_copy(
    run: Run,
    labels: Mapping[str, Mapping[str, float]],
    keys: Mapping[str, str],
    made: ModelLabels,
    metrics: Sequence[Metric],
    db: Db,
) -> Evaluation:
    """`labels` holds the model's grades for each query that the copy is to have."""
    chunks: dict[str, list[str]] = {}
    for id, key in keys.items():
        chunks.setdefault(key, []).append(id)
    name, original = f"{run.name}:{MARK}", read_manifest(run.manifest)
    with RunWriter(db) as writer:
        queries = [
            _relabelled(query, labels[query.id], keys, chunks, writer.run, keep_human=made.only_unjudged)
            for query in run.queries
            if query.id in labels
        ]
        manifest = replace(
            original,
            metrics=tuple(map(str, metrics)),
            label_hash=digest([MARK, {query.id: query.judgments.grades for query in queries}]),
            model_labels=made,
            tags=(*original.tags, MARK),
            unlabelled=0,
            unjudged=original.unjudged + len(run.queries) - len(queries),
            warnings=tuple(text for text in original.warnings if "ranktrace judge" not in text),
        )
        if not made.only_unjudged:
            manifest = replace(manifest, pending=0, unverified=0)
        result = summarize(Run(writer.run, name, asdict(manifest), tuple(metrics), queries))
        figures = replace(
            manifest,
            n=result.n,
            failed=result.failed,
            stale=result.stale,
            scores=result.metrics,
            latency_ms=result.latency_ms,
            cost_per_1000=result.cost_per_1000,
        )
        for query in queries:
            writer.add(query)
        writer.publish(name, asdict(figures))
    return result


def _relabelled(
    query: JudgedQuery,
    by_model: Mapping[str, float],
    keys: Mapping[str, str],
    chunks: Mapping[str, list[str]],
    run: str,
    *,
    keep_human: bool,
) -> JudgedQuery:
    grades = {**by_model, **(query.judgments.grades if keep_human else {})}
    aliases = {id: key for key in grades for id in chunks.get(key, ())} | {id: keys[id] for id in grades if id in keys}
    trace_id = f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(10)}"
    return replace(
        query,
        trace=query.trace and query.trace._replace(id=trace_id, run=run),
        judgments=replace(query.judgments, grades=grades, aliases=aliases),
        model_labelled=frozenset(by_model),
        not_in_corpus=query.not_in_corpus if keep_human else (),
        stale=query.stale if keep_human else {},
    )


def named_sweep(names: Sequence[str], db: Db) -> Sweep | None:
    """The sweep that one of the names stands for. A run of the same name comes first."""
    with open_store(db) as store:
        others = set(names).difference(*((run.id, run.name) for run in store.runs()))
        found = others and others & {key for sweep in sweeps(store) for key in (sweep.id, sweep.name)}
        if not found:
            return None
        sweep = find_sweep(store, min(found))
    if len(set(names)) > 1:
        raise InputError(f"{sweep.name} is a sweep. Name it alone, or name runs.")
    if len({run.dataset for run in sweep.runs}) > 1:
        raise InputError(f"sweep {sweep.name} has several datasets, and a pool is of one. Sweep each with --dataset.")
    return sweep


def publish_sweep(sweep: Sweep, copies: Mapping[str, str], metrics: Sequence[Metric], db: Db) -> str:
    """`copies` holds the id of each run's copy. Returns the new sweep's id."""
    runs = tuple(replace(each, run=copies[each.run]) for each in sweep.runs)
    copy = Sweep(secrets.token_hex(6), f"{sweep.name}:{MARK}", time.time_ns(), tuple(map(str, metrics)), runs)
    with open_store(db) as store:
        save_sweep(store, copy)
    return copy.id
