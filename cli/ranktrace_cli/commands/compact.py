"""`ranktrace compact`."""

import contextlib
import signal
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli.options import Json

if TYPE_CHECKING:
    from ranktrace_collector.segments.compaction import Compacted


def compact(
    db: Annotated[str, typer.Option(metavar="FOLDER|s3://...", help="A store of segments.")],
    every: Annotated[str | None, typer.Option(metavar="AGE", help="Go on, this often, until stopped: 1m...")] = None,
    grace: Annotated[str, typer.Option(metavar="AGE", help="How long replaced segments stay for readers.")] = "5m",
    as_json: Json = False,
) -> None:
    """Merge a store's segments, and free the space of what was deleted.

    It is safe to kill, and to run beside collectors and readers.
    """
    from ranktrace._errors import InputError
    from ranktrace_cli.output import emit, warn
    from ranktrace_cli.quantities import milliseconds
    from ranktrace_collector import open_store
    from ranktrace_collector.opening import is_segments
    from ranktrace_collector.store import Unavailable

    grace_ms = milliseconds(grace, "--grace")
    seconds = None if every is None else milliseconds(every, "--every") / 1000
    if seconds is not None and (as_json or seconds < 1):
        raise InputError("--every takes 1s or more, and has no one result for --json")
    if not is_segments(db):
        raise InputError("give --db the folder or s3://bucket/prefix of the segments; `backup` compacts a file")
    with open_store(db) as store:
        from ranktrace_collector.segments.store import SegmentStore

        assert isinstance(store, SegmentStore)
        if seconds is None:
            return (emit if as_json else _report)(store.compact(grace_ms))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                due = time.monotonic() + seconds
                try:
                    if (done := store.compact(grace_ms)).merged or done.deleted:
                        _report(done)
                except Unavailable as error:
                    warn(f"{error}; trying again in {every}")
                time.sleep(max(0, due - time.monotonic()))


def _report(done: "Compacted") -> None:
    from ranktrace_cli.output import say
    from ranktrace_cli.quantities import readable_size

    say(
        f"Segments: {done.merged:,} merged into {done.written:,}, {done.deleted:,} deleted, "
        f"{done.waiting:,} left for readers. The store has {done.segments:,} and uses {readable_size(done.used_bytes)}."
    )
    sys.stdout.flush()
