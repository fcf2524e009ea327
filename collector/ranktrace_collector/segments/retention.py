"""Deletion and retention. Each takes effect with one entry in the log; compaction then takes the bytes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from ranktrace_collector.segments import catalog
from ranktrace_collector.segments.catalog import Listing
from ranktrace_collector.segments.files import KINDS, Segment, slug, time_holding
from ranktrace_collector.segments.objects import together
from ranktrace_collector.segments.rewrite import Rewriting, join
from ranktrace_collector.segments.snapshot import SegmentReader, removal_key
from ranktrace_collector.store import arrivals
from ranktrace_collector.store import deletion as _deletion
from ranktrace_collector.store.database import Cursor
from ranktrace_collector.store.interface import Deletion, Removed, Retention
from ranktrace_collector.store.schema import TABLES

UNFINISHED = "log/deleting"
"""There from a deletion's entry until its bytes are gone."""

_PRODUCTION = ("spans", "staged", "joined")
_GRACE_MS = 3_600_000
"""For segments that retention takes. They are few and large, so they can wait for the longest reads."""
_DRAFT_SECONDS = 3_600
_ENTRY_NS = 600 * 10**9
"""An entry outlasts its work, for the listings that it came in the middle of."""


@contextlib.contextmanager
def erasing(shelf: SegmentReader, tables: Collection[str] = TABLES) -> Iterator[tuple[Cursor, _deletion.Erase]]:
    """What is erased goes all at once, when the block ends well."""
    keys = []
    with shelf.snapshot(tables) as snapshot:

        def erase(table: str, condition: str, parameters: Any = None) -> None:
            if table != "spans" and not any(KINDS[each.kind] == table for each in snapshot.listing.live):
                return
            found = snapshot.cursor.sql(
                f"""SELECT '{table}' AS source, {removal_key(table)} AS key, time_ms, max(written_ns) AS written_ns
                FROM ({snapshot.rows[table]}) WHERE {condition} GROUP BY 2, 3""",
                params=parameters,
            )
            keys.append(found.to_arrow_table())

        yield snapshot.cursor, erase
    if keys:
        catalog.remove(shelf.objects, pa.concat_tables(keys))


def behind_horizon(segment: Segment, entries: catalog.Log) -> int:
    """The time before which retention has taken the segment's spans."""
    if segment.kind not in _PRODUCTION:
        return 0
    return max((each.time_ms for each in entries.standing if segment.written_ns <= each.written_ns), default=0)


def _shares(listing: Listing, segments: Collection[Segment]) -> list[tuple[int, int, float]]:
    """The time and the bytes of what is left of each, taking its rows to be spread evenly."""
    starts = ((each, max(each.first_ms, behind_horizon(each, listing.log))) for each in segments)
    return [
        (start, each.last_ms, each.size * (each.last_ms + 1 - start) / (each.last_ms + 1 - each.first_ms))
        for each, start in starts
        if start <= each.last_ms
    ]


def used_bytes(listing: Listing) -> int:
    return round(sum(size for _, _, size in _shares(listing, listing.live)))


def _keep_siblings(shelf: SegmentReader) -> None:
    """A search takes the staged spans of its whole OpenTelemetry trace with it. The others there must be made first."""
    with Rewriting(shelf) as rewriting:
        join(rewriting)


def delete(shelf: SegmentReader, spool: Path | None, deletion: Deletion) -> tuple[int, tuple[str, ...]]:
    _keep_siblings(shelf)
    with erasing(shelf) as (cursor, erase):
        removed = _deletion.delete(cursor, erase, spool, deletion)
        shelf.objects.put(UNFINISHED, b"")
    return removed


def prune(shelf: SegmentReader, retention: Retention) -> Removed:
    traces = _discard_abandoned(shelf)
    listing = shelf.list(TABLES)
    too_large = retention.max_bytes is not None and used_bytes(listing) > retention.max_bytes
    if (age_ms := 0 if too_large else retention.max_age_ms) is not None:
        traces += _delete_after(shelf, listing, age_ms)
        listing = shelf.list(TABLES)
    before = 0 if retention.max_age_ms is None else _deletion.ago(retention.max_age_ms)
    shares = _shares(listing, listing.of(*_PRODUCTION))
    if shares and retention.max_bytes is not None and (used := used_bytes(listing)) > retention.max_bytes:
        # Runs may exceed the limit alone. A horizon in the future would then take feedback yet to come.
        newest = max(last for _, last, _ in shares)
        before = max(
            before, min(time_holding(used - 0.95 * retention.max_bytes, shares), newest + 1, _deletion.ahead(0))
        )
    if before:
        if any(each.first_ms < before for each in listing.of("staged")):
            _keep_siblings(shelf)
        with erasing(shelf, TABLES.keys() - {"results"}) as (cursor, erase):
            traces += _deletion.erase_about_older(cursor, erase, before)
        if any(first < before for first, _, _ in shares):
            catalog.set_horizon(shelf.objects, before)
        listing = shelf.list(TABLES)
    taken = [each.name for each in listing.of("spans") if behind_horizon(each, listing.log) > each.last_ms]
    catalog.retire(shelf.objects, taken, _GRACE_MS)
    sweep(shelf)
    return Removed(traces, (), used_bytes(listing))


def _delete_after(shelf: SegmentReader, listing: Listing, age_ms: int) -> int:
    time_ms = _deletion.ahead(age_ms)
    if not any(each.last_ms > time_ms for each in listing.of(*_PRODUCTION, "notes", "learned")):
        return 0
    if any(each.last_ms > time_ms for each in listing.of("staged")):
        _keep_siblings(shelf)
    with erasing(shelf) as (cursor, erase):
        kept = [
            minute * arrivals.MINUTE_MS
            for (minute,) in cursor.execute(arrivals.recent(_deletion.ago(age_ms))).fetchall()
        ]
        traces = _deletion.erase_later(cursor, erase, age_ms)
    taken = [
        each.name
        for each in listing.of("spans")
        if each.first_ms > time_ms and not any(each.first_ms - arrivals.MINUTE_MS < ms <= each.last_ms for ms in kept)
    ]
    catalog.retire(shelf.objects, taken, _GRACE_MS)
    return traces


def _discard_abandoned(shelf: SegmentReader) -> int:
    with shelf.snapshot(["runs"]) as snapshot:
        published = {f"run_spans/{slug(run)}" for (run,) in snapshot.cursor.execute("SELECT id FROM runs").fetchall()}
    since, until = _deletion.in_progress()
    old = [each for each in shelf.list(["spans"]).of("run_spans") if each.first_ms < since or each.last_ms > until]
    # A run whose record is set aside was not abandoned.
    if snapshot.listing.damaged or all(each.folder in published for each in old):
        return 0
    with erasing(shelf) as (cursor, erase):
        return _deletion.discard_abandoned(cursor, erase)


def sweep(shelf: SegmentReader) -> int:
    """Delete the retired segments that are due, and then the entries of the log that have done their work."""
    listing, now = shelf.list(TABLES), time.time_ns()
    entries = listing.log
    due = {name for entry, names in entries.retired.items() if catalog.time_in(entry) <= now for name in names}
    deleted = together(shelf.objects.delete, [each.name for each in listing.retired if each.original in due])
    spent = [entry for entry in entries.retired if catalog.time_in(entry) + _ENTRY_NS <= listing.taken_ns]
    settled = [each for each in entries.horizons.values() if each.written_ns + _ENTRY_NS <= now]
    spent += [entry for entry, horizon in entries.horizons.items() if any(each.covers(horizon) for each in settled)]
    waiting = [each for each in listing.retired if each.original not in due and each.name == each.original]
    for entry, keys in entries.removed.items():
        old = catalog.time_in(entry) + catalog.REMOVAL_NS <= listing.taken_ns
        if old or entry not in entries.applied:
            with shelf.bare(listing) as snapshot:
                if snapshot.with_removed_rows([*listing.live, *waiting], [keys]):
                    continue
                # A sound copy of a damaged segment may be put back.
                held = any(snapshot.removals(t, [each], [keys]) for each in listing.damaged for t in _tables(each))
            if old and not held:
                spent += [entry, catalog.applied_mark(entry)]
            elif entry not in entries.applied:
                shelf.objects.put(catalog.applied_mark(entry), b"")
    together(shelf.objects.delete, spent)
    shelf.objects.tidy(_DRAFT_SECONDS)
    return len(deleted)


def _tables(segment: Segment) -> tuple[str, ...]:
    return ("spans", "staged") if segment.kind == "joined" else (KINDS[segment.kind],)
