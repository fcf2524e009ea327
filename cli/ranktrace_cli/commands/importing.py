"""`ranktrace import`."""

from pathlib import Path
from typing import Annotated

import typer

from ranktrace_cli.options import Db, Json

_PROBLEMS = 10


def import_(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...", exists=True, dir_okay=False, help="Protobuf, JSON or JSON Lines; plain, gzip or zstd."
        ),
    ],
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Store the searches in OTLP files: OpenInference, OpenTelemetry GenAI, OpenLLMetry or ranktrace's own."""
    from ranktrace._errors import InputError
    from ranktrace_cli.output import emit, say, warn
    from ranktrace_collector import open_store
    from ranktrace_collector.otlp_files import import_files
    from ranktrace_collector.store import Selection

    with open_store(db, create=True) as store:
        before = store.summaries(Selection(), 0)[0]
        result = import_files(store, files)
        total = store.summaries(Selection(), 0)[0]
    if as_json:
        emit({**vars(result), "traces": total})
    elif result.read:
        others = result.read - result.stored - result.duplicates - result.rejected
        say(f"Read {result.read:,} spans: {result.stored:,} new, {result.duplicates:,} seen before, {others:,} others.")
        if total:
            say(f"Traces in the store: {total:,} ({total - before:+,}). Next: ranktrace traces")
        else:
            say("None records a retrieval in the conventions of OpenInference, OpenTelemetry GenAI or OpenLLMetry.")
    if result.problems:
        for problem in result.problems[1:_PROBLEMS]:
            warn(problem)
        more = f" ({len(result.problems):,} problems in all)" if len(result.problems) > 1 else ""
        raise InputError(f"{result.problems[0]}{more}. " + "What could be read was imported." * bool(result.read))
