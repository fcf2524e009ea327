"""Merging segments into fewer, without their duplicates and removed rows.

The new segments are written first, and the old then retired. Between the two, as after a kill, readers see each row
twice and show it once. Two compactions at once only waste work.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ranktrace_collector.schema import TABLES
from ranktrace_collector.segments import layout
from ranktrace_collector.segments.assembling import telling
from ranktrace_collector.segments.erasing import behind_horizon, sweep, used_bytes
from ranktrace_collector.segments.layout import END_MS, KINDS, Segment, overlapping
from ranktrace_collector.segments.listing import Listing
from ranktrace_collector.segments.log import read_log, retire
from ranktrace_collector.segments.shelf import Shelf
from ranktrace_collector.segments.snapshot import distinct
from ranktrace_collector.segments.writing import Part, in_order, shaped, write

GRACE_MS = 300_000
"""How long a retired segment stays for the reads that had listed it."""
_RETIRE_SECONDS = 10.0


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


def compact(shelf: Shelf, grace_ms: int = GRACE_MS) -> Compacted:
    # Listed before staged spans are joined, so that no search stops being new before its double is known.
    listing = shelf.list(TABLES)
    with shelf.bare(listing) as snapshot:
        stale = snapshot.with_removed_rows(listing.live, listing.log.removed.values())
    stale.update(each for each in listing.live if behind_horizon(each, listing.log) > each.first_ms)
    with Merging(shelf, grace_ms) as merging:
        merging.join(stale)
        for group in _groups(listing.without(listing.of("staged", "joined")).live):
            if len(group) > 1 or group[0] in stale or (group[0].new and KINDS[group[0].kind] == "spans"):
                merging.merge(group, listing)
    deleted = sweep(shelf)
    after = shelf.list(TABLES)
    return Compacted(merging.merged, merging.written, deleted, len(after.retired), len(after.live), used_bytes(after))


def _groups(segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    """In each folder, those that overlap in time, with their neighbours while all would fit in one."""
    folders = defaultdict(list)
    for segment in segments:
        folders[segment.folder].append(segment)
    for own in folders.values():
        yield from _packed(overlapping(own), layout.TARGET)


def _packed(groups: Iterable[list[Segment]], limit: int) -> Iterator[list[Segment]]:
    held: list[Segment] = []
    weight = 0
    for group in groups:
        more = sum(each.weight for each in group)
        if held and weight + more > limit:
            yield held
            held, weight = [], 0
        held += group
        weight += more
    if held:
        yield held


def _cuts(times: np.ndarray, counts: np.ndarray, weight: int) -> list[tuple[int, int]]:
    """Even stretches of time, each of no more than about the target weight."""
    pieces = min(len(times), math.ceil(weight / layout.TARGET))
    totals = np.cumsum(counts)
    inner = times[np.searchsorted(totals, totals[-1:] * np.arange(1, pieces) / pieces)] + 1 if pieces > 1 else []
    return list(pairwise(sorted({0, *map(int, inner), END_MS})))


class Merging(contextlib.AbstractContextManager["Merging"]):
    def __init__(self, shelf: Shelf, grace_ms: int) -> None:
        self._shelf, self._grace_ms = shelf, grace_ms
        self.merged = self.written = 0
        self._replaced: list[str] = []
        self._retired_at = time.monotonic()

    def __exit__(self, *exception: object) -> None:
        self._retire()

    def _retire(self) -> None:
        """Every read fetches each entry of the log, so one entry serves many merges."""
        retire(self._shelf.objects, self._replaced, self._grace_ms)
        self.merged += len(self._replaced)
        self._replaced, self._retired_at = [], time.monotonic()

    def _write(self, part: Part, listing: Listing) -> None:
        self.written += len(write(self._shelf.objects, [part], listing.taken_ns, new=False))

    def merge(self, group: Sequence[Segment], listing: Listing) -> None:
        table = KINDS[group[0].kind]
        stretches = [(0, END_MS)]
        if (weight := sum(each.weight for each in group)) > layout.TARGET:
            with self._shelf.bare(listing) as snapshot:
                query = f"SELECT time_ms, count(*) FROM ({snapshot.visible(table, group)}) GROUP BY 1 ORDER BY 1"
                times, counts = snapshot.cursor.sql(query).fetchnumpy().values()
                stretches = _cuts(np.asarray(times), np.asarray(counts), weight)
        for since, until in stretches:
            near = [each for each in group if each.first_ms < until and each.last_ms >= since]
            # A removal leaves the log an hour after its rows. One made since the listing must not be outlived.
            if time.time_ns() - listing.taken_ns > 60 * 10**9:
                listing = replace(listing, log=read_log(self._shelf.files))
            with self._shelf.bare(listing) as snapshot:
                self._shelf.files.fetch(near)
                rows = snapshot.spans(near) if table == "spans" else distinct(table, snapshot.visible(table, near))
                query = f"FROM ({rows}) WHERE time_ms >= {since} AND time_ms < {until}"
                kept = shaped(table, snapshot.cursor.sql(query).to_arrow_table())
            self._write(
                Part(group[0].folder, [in_order(kept) if table == "spans" else kept.sort_by("time_ms")]), listing
            )
        self._replaced += [each.name for each in group]
        if time.monotonic() - self._retired_at > _RETIRE_SECONDS:
            self._retire()

    def join(self, stale: Iterable[Segment] = ()) -> None:
        """Keep the searches that staged spans make, so that reads need not make them again."""
        listing = self._shelf.list(["staged"])
        new, due = listing.of("staged"), [each for each in listing.of("joined") if each in set(stale)]
        if not (new or listing.of("joined")):
            return
        # Making searches takes far more memory than their spans do.
        for batch in list(_packed(([each] for each in sorted(new + due)), layout.TARGET // 4)) or [[]]:
            listing = self._shelf.list(["spans", "staged"])
            self._join(listing.without(set(listing.of("staged")).difference(batch)), batch)
            self._retire()

    def _join(self, listing: Listing, batch: Sequence[Segment]) -> None:
        with self._shelf.bare(listing) as snapshot:
            assembled = self._shelf.assembler.show(snapshot)
            joined = listing.of("joined")
            old = {*assembled.outdated, *set(batch).intersection(joined)}
            if listing.of("staged") and joined and joined[-1].weight < layout.TARGET // 4:
                old.add(joined[-1])
            if not (inputs := sorted({*listing.of("staged"), *old})):
                return
            staged = snapshot.cursor.sql(distinct("staged", telling(snapshot.visible("staged", inputs))))
            staged_rows = shaped("joined", staged.to_arrow_table())
            name = snapshot.named(assembled.open)
            standing = snapshot.cursor.sql(
                f"FROM ({snapshot.spans(sorted(old))}) ANTI JOIN {name} ON otel_trace_id = id"
            )
            spans = pa.concat_tables(shaped("joined", each) for each in (standing.to_arrow_table(), assembled.spans))
        # All of an OpenTelemetry trace goes in one segment.
        traces = (
            pa.concat_tables([staged_rows, spans])
            .group_by("otel_trace_id")
            .aggregate([("time_ms", "min"), ([], "count_all")])
        )
        traces = traces.sort_by("time_ms_min")
        times = traces["time_ms_min"]
        for since, until in _cuts(times.to_numpy(), traces["count_all"].to_numpy(), staged_rows.nbytes + spans.nbytes):
            ids = traces["otel_trace_id"].filter(pc.and_(pc.greater_equal(times, since), pc.less(times, until)))
            made, pieces = (
                rows.filter(pc.is_in(rows["otel_trace_id"], pc.unique(ids))) for rows in (spans, staged_rows)
            )
            self._write(Part("joined", [in_order(made), pieces.sort_by("time_ms")]), listing)
        self._replaced += [each.name for each in inputs]
