"""`ranktrace evaluate`, and `validate` and `snapshot`, which check its dataset."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ranktrace_cli.commands.runs import show_run
from ranktrace_cli.options import Db, Json, Ray, say_workers
from ranktrace_cli.output import emit, show_sections, warn, working

if TYPE_CHECKING:
    from ranktrace_evaluation.datasets import Validation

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
    from ranktrace.internal import InputError

    parts = [each.partition(separator) for each in given or ()]
    pairs = {name.strip(): value.strip() for name, found, value in parts if found}
    if len(pairs) < len(parts):
        # What was typed may be a secret, so it is not repeated.
        raise InputError(f"{usage}, once for each name.")
    return pairs


_SHOWN_PER_KIND = 10
_LISTED = 20


def validate(
    folder: Annotated[
        str | None, typer.Argument(metavar="[DATASET|SWEEP.yaml]", help="The same as --dataset, or a sweep's config.")
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="DIR", help="A BEIR folder, a file, beir/NAME or hf://OWNER/NAME.")
    ] = None,
    queries: Annotated[str | None, typer.Option(metavar="FILE", help="The queries.")] = None,
    qrels: Annotated[str | None, typer.Option(metavar="FILE", help="The judgments.")] = None,
    corpus: Annotated[str | None, typer.Option(metavar="PATH", help="A corpus, a folder or a snapshot.")] = None,
    split: Annotated[str, typer.Option(metavar="NAME", help="Which of the dataset's judgments to check.")] = "test",
    match_on: Annotated[
        str | None, typer.Option(metavar="FIELD", help="The corpus field that judgments name, such as parent_id.")
    ] = None,
    match_pattern: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Its first group is the part of an id that judgments name.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List a dataset's duplicate ids, empty texts and judgments that match nothing, or a sweep's mistakes.

    Exits with 2 on any error.
    """
    from ranktrace.internal import InputError
    from ranktrace_evaluation.datasets import validate_dataset
    from ranktrace_evaluation.sections import Section

    if folder is not None and folder.lower().endswith((".yaml", ".yml")):
        from ranktrace_cli.commands.sweep import check_config
        from ranktrace_experiments.sweeps.config import is_config

        if is_config(folder):
            if queries or qrels or corpus or match_on or match_pattern or split != "test":
                raise InputError("a sweep's config names the parts of its own dataset. Give only --dataset beside it.")
            return check_config(folder, dataset, as_json)
    if folder is not None and dataset is not None:
        raise InputError("two datasets were given. Validate one at a time.")
    with working("Validating"):
        result = validate_dataset(
            dataset if folder is None else folder,
            queries=queries,
            qrels=qrels,
            corpus=corpus,
            split=split,
            match_on=match_on,
            match_pattern=match_pattern,
        )
    emit(result) if as_json else show_sections([Section(sentences=list(_findings(result)))])
    if not result.valid:
        raise typer.Exit(2)


def _findings(result: Validation) -> Iterator[str]:
    from ranktrace_evaluation.formats import counted

    for kind, count in result.counts.items():
        for problem in [problem for problem in result.problems if problem.kind == kind][:_SHOWN_PER_KIND]:
            yield f"{problem.severity}: {problem.message}"
        if count > _SHOWN_PER_KIND:
            yield f"... and {count - _SHOWN_PER_KIND:,} more of this kind ({kind.replace('_', ' ')})."
    sizes = [
        (result.queries, "query", "queries"),
        (result.judged_queries, "judged query", "judged queries"),
        (result.judgments, "judgment", "judgments"),
        (result.documents, "document", "documents"),
    ]
    read = ", ".join(counted(count, one, many) for count, one, many in sizes if count is not None)
    found = f"{counted(result.error_count, 'error')}, {counted(result.warning_count, 'warning')}"
    yield f"{found if result.counts else 'No problems'}{' in ' if read else ''}{read}."
    if result.judgments and result.documents is None:
        yield "No corpus was read, so the judged document ids were not checked."


def snapshot(
    corpus: Annotated[
        Path, typer.Argument(metavar="CORPUS", help="A corpus file, a folder of text and Markdown, or a snapshot.")
    ],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the snapshot, as JSONL.")] = None,
    since: Annotated[Path | None, typer.Option(metavar="SNAPSHOT", help="Show what changed since this one.")] = None,
    qrels: Annotated[Path | None, typer.Option(metavar="FILE", help="Check these judgments' pinned evidence.")] = None,
    pin: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write --qrels as JSONL, with each document's hash.")
    ] = None,
    json: Json = False,
) -> None:
    """Record a corpus by content hash, compare it with an earlier one, and find stale judgments."""
    from ranktrace.internal import InputError
    from ranktrace_evaluation import snapshots
    from ranktrace_evaluation.formats import counted
    from ranktrace_evaluation.sections import Section

    if pin is not None and qrels is None:
        raise InputError("--pin writes the judgments that --qrels names. Pass --qrels too.")
    for written, others in ((out, (corpus, qrels, pin)), (pin, (corpus, since))):
        if written is not None and any(other and other.resolve() == written.resolve() for other in others):
            raise InputError(f"{written} is named twice, and writing it would lose what it holds. Name another file.")
    now = snapshots.snapshot(corpus)
    changes = None if since is None else now.changes_since(snapshots.snapshot(since))
    if qrels is not None and pin is not None:
        now.pin(qrels, pin)
    review = None if qrels is None else now.review(pin or qrels)
    if out is not None:
        now.save(out)
    if json:
        return emit({"documents": len(now.documents), "hash": now.hash, "changes": changes, "review": review})
    saved = f"Saved as {out}." if out else "" if since or qrels else "Keep it with --out FILE."
    summary = f"{corpus} has {counted(len(now.documents), 'document')}, with corpus hash {now.hash[:12]}. {saved}"
    sections = [Section(sentences=[summary.strip()])]
    if changes is not None:
        lists = vars(changes) | {"moved": [f"{old} -> {new}" for old, new in changes.moved.items()]}
        counts = ", ".join(f"{len(ids):,} {change}" for change, ids in lists.items() if ids)
        items = [line for change, ids in lists.items() for line in _first([f"{change:<7}  {id}" for id in ids])]
        sections.append(Section(sentences=[f"Since {since}: {counts or 'no change'}."], items=items))
    if review is not None:
        summary = (
            f"{pin or qrels} has {counted(review.judgments, 'judgment')}: {len(review.stale):,} stale, "
            f"{review.unpinned:,} not pinned, {review.pending:,} awaiting review."
        )
        items = _first([f"{each.change:<7}  {each.doc_id} (query {each.query_id})" for each in review.stale])
        sections.append(Section(sentences=[summary], items=items))
    show_sections(sections)


def _first(lines: list[str]) -> list[str]:
    more = len(lines) - _LISTED
    return [*lines[:_LISTED], f"and {more:,} more, which --json lists"] if more > 0 else lines
