"""`ranktrace snapshot`: record a corpus by content hash, and see what changed under the judgments."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ranktrace_cli.options import Json
from ranktrace_cli.output import emit, say

_LISTED = 20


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
    from ranktrace._errors import InputError
    from ranktrace_evaluation import snapshots
    from ranktrace_evaluation.sentences import counted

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
    say(f"{corpus} has {counted(len(now.documents), 'document')}, with corpus hash {now.hash[:12]}. {saved}".strip())
    if changes is not None:
        lists = vars(changes) | {"moved": [f"{old} -> {new}" for old, new in changes.moved.items()]}
        counts = ", ".join(f"{len(ids):,} {change}" for change, ids in lists.items() if ids)
        say(f"\nSince {since}: {counts or 'no change'}.")
        for change, ids in lists.items():
            _list([f"{change:<7}  {id}" for id in ids])
    if review is not None:
        say(
            f"\n{pin or qrels} has {counted(review.judgments, 'judgment')}: {len(review.stale):,} stale, "
            f"{review.unpinned:,} not pinned, {review.pending:,} awaiting review."
        )
        _list([f"{each.change:<7}  {each.doc_id} (query {each.query_id})" for each in review.stale])


def _list(lines: list[str]) -> None:
    for line in lines[:_LISTED]:
        say("  " + line.replace("\n", " "))
    if len(lines) > _LISTED:
        say(f"  and {len(lines) - _LISTED:,} more, which --json lists")
