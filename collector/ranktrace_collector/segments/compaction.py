"""Merging segments into fewer, without their duplicates and removed rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ranktrace_collector.segments import catalog, files
from ranktrace_collector.segments.catalog import Listing, Part, in_order, shaped
from ranktrace_collector.segments.files import END_MS, KINDS, Segment, by_folder, overlapping
from ranktrace_collector.segments.retention import behind_horizon, sweep, used_bytes
from ranktrace_collector.segments.rewrite import Rewriting, join, packed, stretches
from ranktrace_collector.segments.snapshot import SegmentReader, distinct
from ranktrace_collector.store.interface import retried
from ranktrace_collector.store.schema import TABLES


@dataclass(frozen=True)
class Compacted:
    merged: int
    """Segments that were replaced."""
    written: int
    deleted: int
    """Segments whose grace had ended."""
    waiting: int
    """Those whose grace has not."""
    segments: int
    used_bytes: int


def compact(shelf: SegmentReader, grace_ms: int) -> Compacted:
    known = set(catalog.read_log(shelf.files).removed)
    with Rewriting(shelf, grace_ms) as rewriting:
        retried(lambda: _rewrite(rewriting))
    # A deletion that came meanwhile may have ended without seeing what was written since.
    if retried(lambda: _overtaken(shelf, known)):
        purge(shelf)
    deleted = retried(lambda: sweep(shelf))
    after = shelf.list(TABLES)
    counts = rewriting.retired, rewriting.written, deleted, len(after.retired), len(after.live)
    return Compacted(*counts, used_bytes(after))


def purge(shelf: SegmentReader) -> None:
    """Leave no byte of a row that reads do not show. Reads that had listed a segment which goes are made again."""
    with Rewriting(shelf, 0) as rewriting:
        retried(lambda: _rewrite(rewriting))
    # An entry that is due at once tells a listing in progress that these may be gone.
    catalog.retire(shelf.objects, [each.original for each in shelf.list(TABLES).retired], 0)
    retried(lambda: sweep(shelf))
    shelf.objects.tidy(0)


def _overtaken(shelf: SegmentReader, known: set[str]) -> bool:
    listing = shelf.list(TABLES)
    if not (late := [keys for name, keys in listing.log.removed.items() if name not in known]):
        return False
    with shelf.bare(listing) as snapshot:
        return bool(snapshot.with_removed_rows([each for each in listing.live if not each.new], late))


def _rewrite(rewriting: Rewriting) -> None:
    rewriting.retire()
    # Listed before staged spans are joined, so that no search stops being new before its double is known.
    listing = (shelf := rewriting.shelf).list(TABLES)
    shelf.files.fetch(listing.live)
    stale = _stale(shelf, listing)
    join(rewriting, stale)
    for own in by_folder(listing.without(listing.of("staged", "joined")).live):
        for group in packed(overlapping(own), files.TARGET):
            if len(group) > 1 or group[0] in stale or (group[0].new and KINDS[group[0].kind] == "spans"):
                _merge(rewriting, listing, group)


def _stale(shelf: SegmentReader, listing: Listing) -> set[Segment]:
    """Those that hold a row that was deleted, or that retention took."""
    with shelf.bare(listing) as snapshot:
        stale = snapshot.with_removed_rows(listing.live, listing.log.removed.values())
    return stale | {each for each in listing.live if behind_horizon(each, listing.log) > each.first_ms}


def _merge(rewriting: Rewriting, listing: Listing, group: Sequence[Segment]) -> None:
    """One stretch of time is in memory at once."""
    table = KINDS[group[0].kind]
    for since, until in _stretches(rewriting, listing, group):
        near = [each for each in group if each.first_ms < until and each.last_ms >= since]
        rewriting.shelf.files.fetch(near)
        with rewriting.snapshot(listing) as snapshot:
            rows = snapshot.spans(near) if table == "spans" else distinct(table, snapshot.visible(table, near))
            query = f"FROM ({rows}) WHERE time_ms >= {since} AND time_ms < {until}"
            kept = shaped(table, snapshot.cursor.sql(query).to_arrow_table())
        kept = in_order(kept) if table == "spans" else kept.sort_by("time_ms")
        rewriting.write(Part(group[0].folder, [kept]), listing)
    rewriting.replaced(group)


def _stretches(rewriting: Rewriting, listing: Listing, group: Sequence[Segment]) -> list[tuple[int, int]]:
    if (weight := sum(each.weight for each in group)) <= files.TARGET:
        return [(0, END_MS)]
    table = KINDS[group[0].kind]
    # One span may weigh as much as a thousand others.
    share = "sum(size)::DOUBLE" if table == "spans" else "count(*)"
    with rewriting.snapshot(listing) as snapshot:
        query = f"SELECT time_ms, {share} FROM ({snapshot.visible(table, group)}) GROUP BY 1 ORDER BY 1"
        times, shares = snapshot.cursor.sql(query).fetchnumpy().values()
    return stretches(np.asarray(times), np.asarray(shares), weight)
