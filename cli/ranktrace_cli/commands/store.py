"""`ranktrace import`, `prune`, `delete`, `compact`, `backup` and `export`."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli.options import Db, Json, milliseconds, readable_size, size_in_bytes
from ranktrace_cli.output import command, emit, say, show_sections, warn

if TYPE_CHECKING:
    from ranktrace_collector import Removed, Retention, RunRecord
    from ranktrace_collector.segments import Compacted


ID_KEY = "RANKTRACE_ID_KEY"
_PROBLEMS = 10

MaxAge = Annotated[str | None, typer.Option(metavar="AGE", help="Delete production traces older than 12h, 30d...")]
MaxSize = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Delete the oldest production traces beyond 500MB, 20GB...")
]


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
    from ranktrace.internal import InputError
    from ranktrace_collector import Selection, open_store
    from ranktrace_collector.otlp_files import import_files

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
            say(f"Traces in the store: {total:,} ({total - before:+,}). Next: {command('traces', db=db)}")
        else:
            say("None records a retrieval in the conventions of OpenInference, OpenTelemetry GenAI or OpenLLMetry.")
    if result.problems:
        for problem in result.problems[1:_PROBLEMS]:
            warn(problem)
        more = f" ({len(result.problems):,} problems in all)" if len(result.problems) > 1 else ""
        raise InputError(f"{result.problems[0]}{more}. " + "What could be read was imported." * bool(result.read))


def retention_of(max_age: str | None, max_size: str | None) -> "Retention | None":
    from ranktrace_collector import Retention

    if max_age is None and max_size is None:
        return None
    return Retention(
        None if max_age is None else milliseconds(max_age, "--max-age"),
        None if max_size is None else size_in_bytes(max_size, "--max-size"),
    )


def prune(max_age: MaxAge = None, max_size: MaxSize = None, db: Db = None, as_json: Json = False) -> None:
    """Delete old production traces. Labelled runs are kept."""
    from ranktrace.internal import InputError
    from ranktrace_collector import open_store

    if (retention := retention_of(max_age, max_size)) is None:
        raise InputError("say what to keep with --max-age, such as 30d, or --max-size, such as 20GB")
    with open_store(db) as store:
        _report(store.prune(retention), as_json)


def delete(
    trace: Annotated[list[str] | None, typer.Option(metavar="ID", help="This trace.")] = None,
    doc: Annotated[list[str] | None, typer.Option(metavar="ID", help="Every trace that holds this document.")] = None,
    run: Annotated[list[str] | None, typer.Option(metavar="NAME|ID", help="This run.")] = None,
    with_runs: Annotated[
        bool, typer.Option("--with-runs", help="Also delete, whole, the labelled runs that this touches.")
    ] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Delete traces by id, by document or by run, with all that is kept about them.

    When it ends, their bytes are gone. If it was interrupted, run it again.
    """
    from ranktrace.internal import InputError
    from ranktrace_collector import Deletion, Selection, open_store
    from ranktrace_evaluation.formats import listing

    if not (trace or doc or run):
        raise InputError("say what to delete with --trace, --doc or --run")
    traces = tuple(trace or ())
    with open_store(db) as store:
        found = {each.id for batch in store.traces(Selection(ids=traces)) for each in batch}
        records = store.runs()
        named = {name: _run_id(records, name) for name in run or ()}
        runs, missing = tuple(filter(None, named.values())), tuple(each for each in traces if each not in found)
        known = listing(each.name for each in records) or "none"
        unknown = [f"no trace has the id {each!r}, so nothing was deleted; see `ranktrace traces`" for each in missing]
        unknown += [f"no run has the name or id {n!r}; the newest are: {known}" for n in named if not named[n]]
        if unknown and (found or runs):
            raise InputError(unknown[0])
        # What no read shows may still be in the spool, or have left its bytes.
        earlier = store.delete(Deletion(missing)) if unknown else None
        if earlier and not (earlier.resumed or earlier.traces):
            raise InputError(unknown[0])
        deletion = Deletion(traces, _stored_forms(doc or []), runs, with_runs)
        removed = earlier if earlier and not doc else store.delete(deletion)
    if (earlier or removed).resumed:
        warn("this finished a deletion that had been interrupted")
    elif doc and not removed.traces:
        warn(f"no trace holds that document; if ids are hashed with a key, set {ID_KEY} to it")
    _report(removed, as_json)


def _stored_forms(documents: list[str]) -> tuple[str, ...]:
    """Each id as it is, and as redaction would have hashed it."""
    from ranktrace import Redaction
    from ranktrace.internal import Redactor

    keyed = Redactor(Redaction(id_key=os.environ.get(ID_KEY) or None))
    return tuple(dict.fromkeys([*documents, *Redactor().ids(documents), *keyed.ids(documents)]))


def _run_id(runs: "list[RunRecord]", name: str) -> str | None:
    """Unlike the commands that only read, this does not take a repeated name to mean its newest run."""
    from ranktrace.internal import InputError

    ids = [run.id for run in runs if run.id == name] or [run.id for run in runs if run.name == name]
    if len(ids) > 1:
        raise InputError(f"{len(ids)} runs are named {name!r}; give an id (newest first): {', '.join(ids)}")
    return ids[0] if ids else None


def _report(removed: "Removed", as_json: bool) -> None:
    from ranktrace_evaluation.formats import counted

    if as_json:
        return emit(removed)
    runs = f" and {counted(len(removed.runs), 'run')} ({', '.join(removed.runs)})" if removed.runs else ""
    say(f"Deleted {counted(removed.traces, 'trace')}{runs}. The store now uses {readable_size(removed.used_bytes)}.")


def backup(
    to: Annotated[str, typer.Argument(metavar="TO", help="A new file, or a new folder/ or s3://bucket/prefix.")],
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Copy the store to a new file or to new segments, even while it is served."""
    from ranktrace_collector import open_store
    from ranktrace_collector.backup import back_up
    from ranktrace_evaluation.files import note_output
    from ranktrace_evaluation.formats import counted

    with open_store(db) as store:
        counts = back_up(store, to)
    note_output(Path(to))
    if as_json:
        return emit({"path": to, **counts})
    say(f"Copied {counted(counts['traces'], 'trace')} and {counted(counts['runs'], 'run')} to {to}.")


def export(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new or empty folder.")],
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Write the SQL views as Parquet files."""
    from ranktrace_collector import open_store
    from ranktrace_collector.backup import export
    from ranktrace_evaluation.sections import Section, Table

    with open_store(db) as store:
        counts = export(store, folder)
    if as_json:
        return emit({"path": str(folder), "rows": counts})
    files = ({"file": str(folder / f"{name}.parquet"), "rows": f"{rows:,}"} for name, rows in counts.items())
    show_sections([Section(table=Table.of(files, text=["file"]))])


def compact(
    db: Annotated[str, typer.Option(metavar="FOLDER|s3://...", help="A store of segments.")],
    every: Annotated[str | None, typer.Option(metavar="AGE", help="Go on, this often, until stopped: 1m...")] = None,
    grace: Annotated[str, typer.Option(metavar="AGE", help="How long replaced segments stay for readers.")] = "5m",
    as_json: Json = False,
) -> None:
    """Merge a store's segments, and free the space of what was deleted.

    It is safe to kill, and to run beside collectors and readers.
    """
    from ranktrace.internal import InputError
    from ranktrace_collector import Unavailable, is_segments, open_store

    grace_ms = milliseconds(grace, "--grace")
    seconds = None if every is None else milliseconds(every, "--every") / 1000
    if seconds is not None and (as_json or seconds < 1):
        raise InputError("--every takes 1s or more, and has no one result for --json")
    if not is_segments(db):
        raise InputError("give --db the folder or s3://bucket/prefix of the segments; `backup` compacts a file")
    with open_store(db) as store:
        from ranktrace_collector.segments import SegmentStore

        assert isinstance(store, SegmentStore)
        if seconds is None:
            return (emit if as_json else _report_compaction)(store.compact(grace_ms))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                due = time.monotonic() + seconds
                try:
                    if (done := store.compact(grace_ms)).merged or done.deleted:
                        _report_compaction(done)
                except Unavailable as error:
                    warn(f"{error}; trying again in {every}")
                time.sleep(max(0, due - time.monotonic()))


def _report_compaction(done: "Compacted") -> None:

    say(
        f"Segments: {done.merged:,} merged into {done.written:,}, {done.deleted:,} deleted, "
        f"{done.waiting:,} left for readers. The store has {done.segments:,} and uses {readable_size(done.used_bytes)}."
    )
    sys.stdout.flush()
