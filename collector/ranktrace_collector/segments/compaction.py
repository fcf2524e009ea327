"""Merging segments into fewer, without their duplicates and removed rows, and deleting those that were replaced.

The new are written first, and the old then retired. Between the two, as after a kill, readers meet each row twice and
show it once. Two processes that rewrite the same segments only waste work.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ranktrace_collector.segments import catalog, files
from ranktrace_collector.segments.catalog import Listing, Part, in_order, shaped, write
from ranktrace_collector.segments.files import END_MS, KINDS, Segment, by_folder, overlapping
from ranktrace_collector.segments.objects import together
from ranktrace_collector.segments.reader import SegmentReader
from ranktrace_collector.segments.snapshot import StoreView, distinct, tables_in, telling
from ranktrace_collector.store.interface import Unavailable, retried
from ranktrace_collector.store.schema import TABLES

PRODUCTION = ("spans", "staged", "joined")
"""The kinds of segment that retention takes."""
GRACE_MS = 300_000
"""How long a retired segment stays for the reads that had listed it."""
_RETIRE_SECONDS = 10.0
_FOLLOW_NS = 60 * 10**9
_DRAFT_SECONDS = 3_600
_ENTRY_NS = 600 * 10**9
"""An entry outlasts its work, for the listings that it came in the middle of."""


@dataclass(frozen=True)
class Compacted:
    merged: int
    """How many segments were replaced."""
    written: int
    """How many segments were written in their place."""
    deleted: int
    """How many replaced segments were deleted, because their `--grace` had ended."""
    waiting: int
    """How many replaced segments are still kept for readers."""
    segments: int
    """How many segments the store has now."""
    used_bytes: int
    """The size of their data."""


class _Rewrite(contextlib.AbstractContextManager["_Rewrite"]):
    """Begin it before listing what it rewrites."""

    def __init__(self, reader: SegmentReader, grace_ms: int) -> None:
        self.reader, self._grace_ms = reader, grace_ms
        self.retired = self.written = 0
        self._replaced: list[str] = []
        self._removed: dict[str, pa.Table] = {}
        self._retired_at, self._followed_ns = time.monotonic(), time.time_ns()

    def __exit__(self, *exception: object) -> None:
        self.retire()

    def _follow_log(self) -> None:
        """A removal leaves the log in time. One that came and went unseen would have its rows brought back."""
        now = time.time_ns()
        if now - self._followed_ns > catalog.REMOVAL_NS // 2:
            raise Unavailable("compaction stood still for half an hour and gave up; run it again")
        if now - self._followed_ns > _FOLLOW_NS:
            self._removed |= catalog.read_log(self.reader.files).removed
            self._followed_ns = now

    def snapshot(self, listing: Listing) -> contextlib.AbstractContextManager[StoreView]:
        self._follow_log()
        entries = replace(listing.log, removed=listing.log.removed | self._removed)
        return self.reader.bare(replace(listing, log=entries))

    def write(self, part: Part, listing: Listing) -> None:
        names = write(self.reader.objects, [part], listing.taken_ns, new=False)
        try:
            self._follow_log()
        except Unavailable:
            catalog.retire(self.reader.objects, names, 0)
            together(self.reader.objects.delete, names)
            raise
        self.written += len(names)

    def replaced(self, segments: Iterable[Segment]) -> None:
        """Every read fetches each entry of the log, so one entry serves many merges."""
        self._replaced += [each.name for each in segments]
        if time.monotonic() - self._retired_at > _RETIRE_SECONDS:
            self.retire()

    def retire(self) -> None:
        catalog.retire(self.reader.objects, self._replaced, self._grace_ms)
        self.retired += len(self._replaced)
        self._replaced, self._retired_at = [], time.monotonic()


def compact(reader: SegmentReader, grace_ms: int) -> Compacted:
    known = set(catalog.read_log(reader.files).removed)
    with _Rewrite(reader, grace_ms) as rewrite:
        _merge_all(rewrite)
    # A deletion that came meanwhile may have ended without seeing what was written since.
    if _overtaken(reader, known):
        purge(reader)
    deleted = retried(sweep)(reader)
    after = reader.list(TABLES)
    counts = rewrite.retired, rewrite.written, deleted, len(after.retired), len(after.live)
    return Compacted(*counts, used_bytes(after))


def purge(reader: SegmentReader) -> None:
    """Leave no byte of a row that reads do not show. Reads that had listed a segment which goes are made again."""
    with _Rewrite(reader, 0) as rewrite:
        _merge_all(rewrite)
    # An entry that is due at once tells a listing in progress that these may be gone.
    catalog.retire(reader.objects, [each.original for each in reader.list(TABLES).retired], 0)
    retried(sweep)(reader)
    reader.objects.tidy(0)


@retried
def _overtaken(reader: SegmentReader, known: set[str]) -> bool:
    listing = reader.list(TABLES)
    if not (late := [keys for name, keys in listing.log.removed.items() if name not in known]):
        return False
    with reader.bare(listing) as snapshot:
        return bool(snapshot.with_removed_rows([each for each in listing.live if not each.new], late))


@retried
def _merge_all(rewrite: _Rewrite) -> None:
    rewrite.retire()
    # Listed before staged spans are joined, so that no search stops being new before its double is known.
    listing = (reader := rewrite.reader).list(TABLES)
    reader.files.fetch(listing.live)
    # Those that hold a row that was deleted, or that retention took.
    with reader.bare(listing) as snapshot:
        stale = snapshot.with_removed_rows(listing.live, listing.log.removed.values())
    stale |= {each for each in listing.live if behind_horizon(each, listing.log) > each.first_ms}
    _join(rewrite, stale)
    for own in by_folder(listing.without(listing.of("staged", "joined")).live):
        for group in _packed(overlapping(own), files.TARGET):
            if len(group) > 1 or group[0] in stale or (group[0].new and KINDS[group[0].kind] == "spans"):
                _merge(rewrite, listing, group)


def _merge(rewrite: _Rewrite, listing: Listing, group: Sequence[Segment]) -> None:
    """One stretch of time is in memory at once."""
    table = KINDS[group[0].kind]
    for since, until in _group_stretches(rewrite, listing, group):
        near = [each for each in group if each.first_ms < until and each.last_ms >= since]
        rewrite.reader.files.fetch(near)
        with rewrite.snapshot(listing) as snapshot:
            rows = snapshot.spans(near) if table == "spans" else distinct(table, snapshot.visible(table, near))
            query = f"FROM ({rows}) WHERE time_ms >= {since} AND time_ms < {until}"
            kept = shaped(table, snapshot.cursor.sql(query).to_arrow_table())
        kept = in_order(kept) if table == "spans" else kept.sort_by("time_ms")
        rewrite.write(Part(group[0].folder, [kept]), listing)
    rewrite.replaced(group)


def _group_stretches(rewrite: _Rewrite, listing: Listing, group: Sequence[Segment]) -> list[tuple[int, int]]:
    if (weight := sum(each.weight for each in group)) <= files.TARGET:
        return [(0, END_MS)]
    table = KINDS[group[0].kind]
    # One span may weigh as much as a thousand others.
    share = "sum(size)::DOUBLE" if table == "spans" else "count(*)"
    with rewrite.snapshot(listing) as snapshot:
        query = f"SELECT time_ms, {share} FROM ({snapshot.visible(table, group)}) GROUP BY 1 ORDER BY 1"
        times, shares = snapshot.cursor.sql(query).fetchnumpy().values()
    return _stretches(np.asarray(times), np.asarray(shares), weight)


def _packed(groups: Iterable[list[Segment]], limit: int) -> Iterator[list[Segment]]:
    """Neighbouring groups as one, while their weight is within the limit."""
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


def _stretches(times: np.ndarray, shares: np.ndarray, weight: int) -> list[tuple[int, int]]:
    """All of time in parts of about the target weight or less, given each time in order and its share of the weight."""
    parts = min(len(times), math.ceil(weight / files.TARGET))
    totals = np.cumsum(shares)
    inner = times[np.searchsorted(totals, totals[-1:] * np.arange(1, parts) / parts)] + 1 if parts > 1 else []
    return list(pairwise(sorted({0, *map(int, inner), END_MS})))


def join_staged(reader: SegmentReader, grace_ms: int = GRACE_MS) -> None:
    """A search takes the staged spans of its whole OpenTelemetry trace with it. The others there must be made first."""
    with _Rewrite(reader, grace_ms) as rewrite:
        _join(rewrite)


def _join(rewrite: _Rewrite, stale: Collection[Segment] = ()) -> None:
    """Replace every `staged` segment, and those `joined` ones that are outdated or `stale`."""
    listing = rewrite.reader.list(["staged"])
    if not listing.live:
        return
    due = listing.of("staged") + [each for each in listing.of("joined") if each in stale]
    # In order of arrival: a plain span is kept only if a span of its search came no later.
    due.sort(key=lambda each: each.written_ns)
    # Making searches takes far more memory than their spans do. With nothing due, a double may still have come.
    for batch in list(_packed(([each] for each in due), files.TARGET // 4)) or [[]]:
        listing = rewrite.reader.list(["spans", "staged"])
        _join_batch(rewrite, listing.without(set(listing.of("staged")).difference(batch)), batch)
        rewrite.retire()


def _join_batch(rewrite: _Rewrite, listing: Listing, batch: Collection[Segment]) -> None:
    new, joined = listing.of("staged"), listing.of("joined")
    with rewrite.snapshot(listing) as snapshot:
        assembled = rewrite.reader.assembler.show(snapshot)
        old = {*assembled.outdated, *set(batch).intersection(joined)}
        if new and joined and joined[-1].weight < files.TARGET // 4:
            old.add(joined[-1])
        if not (inputs := sorted({*new, *old})):
            return
        staged = snapshot.cursor.sql(distinct("staged", telling(snapshot.visible("staged", inputs)))).to_arrow_table()
        standing = snapshot.cursor.sql(assembled.standing(snapshot, snapshot.spans(sorted(old)))).to_arrow_table()
    spans = pa.concat_tables([shaped("joined", standing), shaped("joined", assembled.spans)])
    for part in _parts(spans, shaped("joined", staged)):
        rewrite.write(part, listing)
    rewrite.replaced(inputs)


def _parts(spans: pa.Table, staged: pa.Table) -> Iterator[Part]:
    """All of an OpenTelemetry trace goes in one."""
    grouped = pa.concat_tables([spans, staged]).group_by("otel_trace_id")
    traces = grouped.aggregate([("time_ms", "min"), ("size", "sum")]).sort_by("time_ms_min")
    times = traces["time_ms_min"]
    for since, until in _stretches(times.to_numpy(), traces["size_sum"].to_numpy(), spans.nbytes + staged.nbytes):
        ids = pc.unique(traces["otel_trace_id"].filter(pc.and_(pc.greater_equal(times, since), pc.less(times, until))))
        whole = len(ids) == len(traces)
        made, sources = (
            rows if whole else rows.filter(pc.is_in(rows["otel_trace_id"], ids)) for rows in (spans, staged)
        )
        yield Part("joined", [in_order(made), sources.sort_by("time_ms")])


def behind_horizon(segment: Segment, entries: catalog.Log) -> int:
    """The time before which retention has taken the segment's spans."""
    if segment.kind not in PRODUCTION:
        return 0
    return max((each.time_ms for each in entries.standing if segment.written_ns <= each.written_ns), default=0)


def shares_left(listing: Listing, segments: Collection[Segment]) -> list[tuple[int, int, float]]:
    """The time and the bytes of what is left of each, taking its rows to be spread evenly."""
    starts = ((each, max(each.first_ms, behind_horizon(each, listing.log))) for each in segments)
    return [
        (start, each.last_ms, each.size * (each.last_ms + 1 - start) / (each.last_ms + 1 - each.first_ms))
        for each, start in starts
        if start <= each.last_ms
    ]


def used_bytes(listing: Listing) -> int:
    return round(sum(size for _, _, size in shares_left(listing, listing.live)))


def sweep(reader: SegmentReader) -> int:
    """Delete the retired segments that are due, and then the entries of the log that have done their work."""
    listing, now = reader.list(TABLES), time.time_ns()
    entries = listing.log
    due = {name for entry, names in entries.retired.items() if catalog.time_in(entry) <= now for name in names}
    deleted = together(reader.objects.delete, [each.name for each in listing.retired if each.original in due])
    spent = [entry for entry in entries.retired if catalog.time_in(entry) + _ENTRY_NS <= listing.taken_ns]
    settled = [each for each in entries.horizons.values() if each.written_ns + _ENTRY_NS <= now]
    spent += [entry for entry, horizon in entries.horizons.items() if any(each.covers(horizon) for each in settled)]
    waiting = [each for each in listing.retired if each.original not in due and each.name == each.original]
    for entry, keys in entries.removed.items():
        old = catalog.time_in(entry) + catalog.REMOVAL_NS <= listing.taken_ns
        if old or entry not in entries.applied:
            with reader.bare(listing) as snapshot:
                if snapshot.with_removed_rows([*listing.live, *waiting], [keys]):
                    continue
                # A sound copy of a damaged segment may be put back.
                held = any(snapshot.removals(t, [s], [keys]) for s in listing.damaged for t in tables_in(s.kind))
            if old and not held:
                spent += [entry, catalog.applied_mark(entry)]
            elif entry not in entries.applied:
                reader.objects.put(catalog.applied_mark(entry), b"")
    together(reader.objects.delete, spent)
    reader.objects.tidy(_DRAFT_SECONDS)
    return len(deleted)
