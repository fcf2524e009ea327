"""Putting new segments in the place of old ones.

The new are written first, and the old then retired. Between the two, as after a kill, readers meet each row twice and
show it once. Two processes that rewrite the same segments only waste work.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ranktrace_collector.segments import catalog, files
from ranktrace_collector.segments.catalog import Listing, Part, in_order, shaped, write
from ranktrace_collector.segments.files import END_MS, Segment
from ranktrace_collector.segments.objects import together
from ranktrace_collector.segments.snapshot import SegmentReader, StoreView, distinct, telling
from ranktrace_collector.store.interface import Unavailable

GRACE_MS = 300_000
"""How long a retired segment stays for the reads that had listed it."""
_RETIRE_SECONDS = 10.0
_FOLLOW_NS = 60 * 10**9


class Rewriting(contextlib.AbstractContextManager["Rewriting"]):
    """Begin it before listing what it rewrites."""

    def __init__(self, shelf: SegmentReader, grace_ms: int = GRACE_MS) -> None:
        self.shelf, self._grace_ms = shelf, grace_ms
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
            self._removed |= catalog.read_log(self.shelf.files).removed
            self._followed_ns = now

    def snapshot(self, listing: Listing) -> contextlib.AbstractContextManager[StoreView]:
        self._follow_log()
        entries = replace(listing.log, removed=listing.log.removed | self._removed)
        return self.shelf.bare(replace(listing, log=entries))

    def write(self, part: Part, listing: Listing) -> None:
        names = write(self.shelf.objects, [part], listing.taken_ns, new=False)
        try:
            self._follow_log()
        except Unavailable:
            catalog.retire(self.shelf.objects, names, 0)
            together(self.shelf.objects.delete, names)
            raise
        self.written += len(names)

    def replaced(self, segments: Iterable[Segment]) -> None:
        """Every read fetches each entry of the log, so one entry serves many merges."""
        self._replaced += [each.name for each in segments]
        if time.monotonic() - self._retired_at > _RETIRE_SECONDS:
            self.retire()

    def retire(self) -> None:
        catalog.retire(self.shelf.objects, self._replaced, self._grace_ms)
        self.retired += len(self._replaced)
        self._replaced, self._retired_at = [], time.monotonic()


def packed(groups: Iterable[list[Segment]], limit: int) -> Iterator[list[Segment]]:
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


def stretches(times: np.ndarray, shares: np.ndarray, weight: int) -> list[tuple[int, int]]:
    """All of time in parts of about the target weight or less, given each time in order and its share of the weight."""
    pieces = min(len(times), math.ceil(weight / files.TARGET))
    totals = np.cumsum(shares)
    inner = times[np.searchsorted(totals, totals[-1:] * np.arange(1, pieces) / pieces)] + 1 if pieces > 1 else []
    return list(pairwise(sorted({0, *map(int, inner), END_MS})))


def join(rewriting: Rewriting, stale: Collection[Segment] = ()) -> None:
    """Replace every `staged` segment, and those `joined` ones that are outdated or `stale`."""
    listing = rewriting.shelf.list(["staged"])
    if not listing.live:
        return
    due = listing.of("staged") + [each for each in listing.of("joined") if each in stale]
    # In order of arrival: a plain span is kept only if a span of its search came no later.
    due.sort(key=lambda each: each.written_ns)
    # Making searches takes far more memory than their spans do. With nothing due, a double may still have come.
    for batch in list(packed(([each] for each in due), files.TARGET // 4)) or [[]]:
        listing = rewriting.shelf.list(["spans", "staged"])
        _join_batch(rewriting, listing.without(set(listing.of("staged")).difference(batch)), batch)
        rewriting.retire()


def _join_batch(rewriting: Rewriting, listing: Listing, batch: Collection[Segment]) -> None:
    new, joined = listing.of("staged"), listing.of("joined")
    with rewriting.snapshot(listing) as snapshot:
        assembled = rewriting.shelf.assembler.show(snapshot)
        old = {*assembled.outdated, *set(batch).intersection(joined)}
        if new and joined and joined[-1].weight < files.TARGET // 4:
            old.add(joined[-1])
        if not (inputs := sorted({*new, *old})):
            return
        staged = snapshot.cursor.sql(distinct("staged", telling(snapshot.visible("staged", inputs)))).to_arrow_table()
        spans = snapshot.cursor.sql(assembled.over(snapshot, snapshot.spans(sorted(old)))).to_arrow_table()
    for part in _parts(shaped("joined", spans), shaped("joined", staged)):
        rewriting.write(part, listing)
    rewriting.replaced(inputs)


def _parts(spans: pa.Table, staged: pa.Table) -> Iterator[Part]:
    """All of an OpenTelemetry trace goes in one."""
    grouped = pa.concat_tables([spans, staged]).group_by("otel_trace_id")
    traces = grouped.aggregate([("time_ms", "min"), ("size", "sum")]).sort_by("time_ms_min")
    times = traces["time_ms_min"]
    for since, until in stretches(times.to_numpy(), traces["size_sum"].to_numpy(), spans.nbytes + staged.nbytes):
        ids = pc.unique(traces["otel_trace_id"].filter(pc.and_(pc.greater_equal(times, since), pc.less(times, until))))
        made, pieces = (rows.filter(pc.is_in(rows["otel_trace_id"], ids)) for rows in (spans, staged))
        yield Part("joined", [in_order(made), pieces.sort_by("time_ms")])
