"""`ranktrace evaluate`: run labelled queries, store their traces, and score every operator."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from ranktrace.internal import InputError
from ranktrace_cli.commands.runs import show_run
from ranktrace_cli.options import Db, Json, Ray, say_workers
from ranktrace_cli.output import emit, warn, working

_DATA, _SCORING, _CALLING, _SERVICE, _RECORD = "Data", "Scoring", "Calling", "HTTP service", "For the record"


def _option(panel: str, flag: str, metavar: str | None, help: str, **more: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel=panel, **more)


def evaluate(
    target: Annotated[
        str | None,
        typer.Argument(metavar="[TARGET]", help="MODULE:CALLABLE, path/to/file.py:callable, or a service's URL."),
    ] = None,
    dataset: Annotated[
        str | None, _option(_DATA, "--dataset", "SOURCE", "A BEIR folder, one file, beir/NAME or hf://OWNER/NAME.")
    ] = None,
    split: Annotated[str, _option(_DATA, "--split", "NAME", "Which of the dataset's judgments.")] = "test",
    queries: Annotated[Path | None, _option(_DATA, "--queries", "FILE", "The queries' ids and texts.")] = None,
    qrels: Annotated[Path | None, _option(_DATA, "--qrels", "FILE", "The judgments.")] = None,
    corpus: Annotated[
        Path | None, _option(_DATA, "--corpus", "PATH", "A corpus, a folder or a snapshot, to check judgments against.")
    ] = None,
    limit: Annotated[int | None, _option(_DATA, "--limit", "N", "Only the first N judged queries.")] = None,
    trec_run: Annotated[Path | None, _option(_DATA, "--trec-run", "FILE", "Score this instead of a TARGET.")] = None,
    no_store: Annotated[bool, _option(_DATA, "--no-store", None, "Only print a TREC run's metrics: faster.")] = False,
    metric: Annotated[
        list[str] | None, _option(_SCORING, "--metric", "M", "Such as ndcg@10 or recall@100. Repeatable.")
    ] = None,
    match_on: Annotated[
        str | None, _option(_SCORING, "--match-on", "NAME", "Judge a candidate under this field, such as url.")
    ] = None,
    match_pattern: Annotated[
        str | None, _option(_SCORING, "--match-pattern", "REGEX", "Or under part of its id, such as '(.*)#'.")
    ] = None,
    exclude_query_id: Annotated[
        bool, _option(_SCORING, "--exclude-query-id", None, "Skip a result whose id is the query's.")
    ] = False,
    approved_only: Annotated[
        bool, _option(_SCORING, "--approved-only", None, "Leave out judgments that await review.")
    ] = False,
    include_unjudged: Annotated[
        bool, _option(_SCORING, "--include-unjudged", None, "Also run queries with no judgments, for `judge` to label.")
    ] = False,
    k: Annotated[int | None, _option(_CALLING, "--k", "N", "Pass this as the target's `k`.")] = None,
    concurrency: Annotated[int, _option(_CALLING, "--concurrency", "N", "Queries in flight at once.")] = 1,
    timeout: Annotated[
        float | None, _option(_CALLING, "--timeout", "SECONDS", "Stop a call after this long. For a service, 30.")
    ] = None,
    retries: Annotated[int, _option(_CALLING, "--retries", "N", "Further tries for a failed call.")] = 0,
    warmup: Annotated[int, _option(_CALLING, "--warmup", "N", "Score the first N calls, but do not time them.")] = 0,
    seed: Annotated[int | None, _option(_CALLING, "--seed", "N", "Seed random, NumPy and PyTorch.")] = None,
    resume: Annotated[bool, _option(_CALLING, "--resume", None, "Go on from where this command was stopped.")] = False,
    header: Annotated[list[str] | None, _option(_SERVICE, "--header", "'NAME: VALUE'", "Repeatable.")] = None,
    field: Annotated[
        list[str] | None,
        _option(_SERVICE, "--field", "NAME=PATH", "Where query, k, filters, results, id or score is in the JSON."),
    ] = None,
    name: Annotated[str | None, _option(_RECORD, "--name", "NAME", "The run's name; else the target's.")] = None,
    tag: Annotated[list[str] | None, _option(_RECORD, "--tag", "TAG", "Repeatable.")] = None,
    notes: Annotated[str | None, _option(_RECORD, "--notes", "TEXT", "What this run is for.")] = None,
    revision: Annotated[
        list[str] | None, _option(_RECORD, "--revision", "KIND=VALUE", "KIND is version, corpus, index or model.")
    ] = None,
    index_incomplete: Annotated[
        bool, _option(_RECORD, "--index-incomplete", None, "The index lacks part of the corpus.")
    ] = False,
    cost_per_query: Annotated[
        float | None, _option(_RECORD, "--cost-per-query", "PRICE", "Added to the operators' declared prices.")
    ] = None,
    ray: Ray = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Run labelled queries through a pipeline, and score its result and each of its operators."""
    from ranktrace_evaluation import evaluator

    with working("evaluating") as progress:
        result = evaluator.evaluate(
            target,
            dataset=dataset,
            split=split,
            queries=queries,
            qrels=qrels,
            corpus=corpus,
            limit=limit,
            trec_run=trec_run,
            store=not no_store,
            metrics=metric or None,
            match_on=match_on,
            match_pattern=match_pattern,
            exclude_query_id=exclude_query_id,
            approved_only=approved_only,
            include_unjudged=include_unjudged,
            k=k,
            concurrency=concurrency,
            timeout=timeout,
            retries=retries,
            warmup=warmup,
            seed=seed,
            resume=resume,
            headers=_pairs(header, ":", "--header takes 'NAME: VALUE'"),
            fields=_pairs(field, "=", "--field takes NAME=PATH"),
            name=name,
            tags=tag or (),
            notes=notes,
            revisions=_pairs(revision, "=", "--revision takes KIND=VALUE"),
            index_incomplete=index_incomplete,
            cost_per_query=cost_per_query,
            ray=ray,
            db=db,
            progress=progress,
        )
    if json:
        emit(result)
    else:
        show_run(result, db, every_metric=bool(metric))
        say_workers(result.workers, timed=True)
    for warning in result.warnings:
        warn(warning)


def _pairs(given: list[str] | None, separator: str, usage: str) -> dict[str, str]:
    parts = [each.partition(separator) for each in given or ()]
    pairs = {name.strip(): value.strip() for name, found, value in parts if found}
    if len(pairs) < len(parts):
        # What was typed may be a secret, so it is not repeated.
        raise InputError(f"{usage}, once for each name.")
    return pairs
