"""`ranktrace import`, `prune`, `delete`, `compact`, `backup` and `export`."""

import contextlib
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ranktrace.internal import InputError
from ranktrace_cli.arguments import (
    BackupArgs,
    CompactArgs,
    DeleteArgs,
    ExportArgs,
    ImportArgs,
    PruneArgs,
    RetentionArgs,
)
from ranktrace_cli.output import command, emit, say, show_sections, warn
from ranktrace_cli.units import milliseconds, readable_size, size_in_bytes
from ranktrace_collector import Deletion, Removed, Retention, RunRecord, Selection, Unavailable, is_segments, open_store
from ranktrace_collector.backup import back_up
from ranktrace_collector.backup import export as export_views
from ranktrace_collector.otlp_files import import_files
from ranktrace_evaluation.files import note_output
from ranktrace_evaluation.formats import counted, listing
from ranktrace_evaluation.identifiers import ID_KEY, stored_forms
from ranktrace_evaluation.sections import Section, Table

if TYPE_CHECKING:
    from ranktrace_collector.segments import Compacted

_PROBLEMS = 10


def import_(args: ImportArgs) -> None:
    with open_store(args.db, create=True) as store:
        before = store.summaries(Selection(), 0)[0]
        result = import_files(store, args.files)
        total = store.summaries(Selection(), 0)[0]
    if args.json:
        emit({**vars(result), "traces": total})
    elif result.read:
        others = result.read - result.stored - result.duplicates - result.rejected
        say(f"Read {result.read:,} spans: {result.stored:,} new, {result.duplicates:,} seen before, {others:,} others.")
        if total:
            say(f"Traces in the store: {total:,} ({total - before:+,}). Next: {command('traces', db=args.db)}")
        else:
            say("None records a retrieval in the conventions of OpenInference, OpenTelemetry GenAI or OpenLLMetry.")
    if result.problems:
        for problem in result.problems[1:_PROBLEMS]:
            warn(problem)
        more = f" ({len(result.problems):,} problems in all)" if len(result.problems) > 1 else ""
        raise InputError(f"{result.problems[0]}{more}. " + "What could be read was imported." * bool(result.read))


def retention_of(args: RetentionArgs) -> Retention | None:
    if args.max_age is None and args.max_size is None:
        return None
    return Retention(
        None if args.max_age is None else milliseconds(args.max_age, "--max-age"),
        None if args.max_size is None else size_in_bytes(args.max_size, "--max-size"),
    )


def prune(args: PruneArgs) -> None:
    if (retention := retention_of(args)) is None:
        raise InputError("say what to keep with --max-age, such as 30d, or --max-size, such as 20GB")
    with open_store(args.db) as store:
        _report(store.prune(retention), args.json)


def delete(args: DeleteArgs) -> None:
    if not (args.trace or args.doc or args.run):
        raise InputError("say what to delete with --trace, --doc or --run")
    traces = tuple(args.trace or ())
    with open_store(args.db) as store:
        found = {each.id for batch in store.traces(Selection(ids=traces)) for each in batch}
        records = store.runs()
        named = {name: _run_id(records, name) for name in args.run or ()}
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
        documents = tuple(dict.fromkeys(form for id in args.doc or () for form in stored_forms(id)))
        deletion = Deletion(traces, documents, runs, args.with_runs)
        removed = earlier if earlier and not args.doc else store.delete(deletion)
    if (earlier or removed).resumed:
        warn("this finished a deletion that had been interrupted")
    elif args.doc and not removed.traces:
        warn(f"no trace holds that document; if ids are hashed with a key, set {ID_KEY} to it")
    _report(removed, args.json)


def _run_id(runs: list[RunRecord], name: str) -> str | None:
    """Unlike the commands that only read, this does not take a repeated name to mean its newest run."""
    ids = [run.id for run in runs if run.id == name] or [run.id for run in runs if run.name == name]
    if len(ids) > 1:
        raise InputError(f"{len(ids)} runs are named {name!r}; give an id (newest first): {', '.join(ids)}")
    return ids[0] if ids else None


def _report(removed: Removed, as_json: bool) -> None:
    if as_json:
        return emit(removed)
    runs = f" and {counted(len(removed.runs), 'run')} ({', '.join(removed.runs)})" if removed.runs else ""
    say(f"Deleted {counted(removed.traces, 'trace')}{runs}. The store now uses {readable_size(removed.used_bytes)}.")


def backup(args: BackupArgs) -> None:
    with open_store(args.db) as store:
        counts = back_up(store, args.to)
    note_output(Path(args.to))
    if args.json:
        return emit({"path": args.to, **counts})
    say(f"Copied {counted(counts['traces'], 'trace')} and {counted(counts['runs'], 'run')} to {args.to}.")


def export(args: ExportArgs) -> None:
    with open_store(args.db) as store:
        counts = export_views(store, args.folder)
    if args.json:
        return emit({"path": str(args.folder), "rows": counts})
    files = ({"file": str(args.folder / f"{name}.parquet"), "rows": f"{rows:,}"} for name, rows in counts.items())
    show_sections([Section(table=Table.of(files, text=["file"]))])


def compact(args: CompactArgs) -> None:
    grace_ms = milliseconds(args.grace, "--grace")
    seconds = None if args.every is None else milliseconds(args.every, "--every") / 1000
    if seconds is not None and (args.json or seconds < 1):
        raise InputError("--every takes 1s or more, and has no one result for --json")
    if not is_segments(args.db):
        raise InputError("give --db the folder or s3://bucket/prefix of the segments; `backup` compacts a file")
    with open_store(args.db) as store:
        from ranktrace_collector.segments import SegmentStore

        assert isinstance(store, SegmentStore)
        if seconds is None:
            return (emit if args.json else _report_compaction)(store.compact(grace_ms))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                due = time.monotonic() + seconds
                try:
                    if (done := store.compact(grace_ms)).merged or done.deleted:
                        _report_compaction(done)
                except Unavailable as error:
                    warn(f"{error}; trying again in {args.every}")
                time.sleep(max(0, due - time.monotonic()))


def _report_compaction(done: "Compacted") -> None:
    say(
        f"Segments: {done.merged:,} merged into {done.written:,}, {done.deleted:,} deleted, "
        f"{done.waiting:,} to be deleted later. "
        f"The store has {done.segments:,} and uses {readable_size(done.used_bytes)}."
    )
    sys.stdout.flush()
