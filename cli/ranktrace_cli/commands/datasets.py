"""`ranktrace validate` and `snapshot`: what is wrong with a dataset, and what changed in its corpus."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace.internal import InputError
from ranktrace_cli.options import Json
from ranktrace_cli.output import emit, show_sections, working
from ranktrace_evaluation.formats import counted
from ranktrace_evaluation.sections import Section

if TYPE_CHECKING:
    from ranktrace_evaluation.datasets import Validation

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
    from ranktrace_evaluation.datasets import validate_dataset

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
    from ranktrace_evaluation import snapshots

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
