"""Putting new segments in the place of old ones.

The new are written first, and the old then retired. Between the two, as after a kill, readers meet each row twice and
show it once. Two processes that rewrite the same segments only waste work.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ranktrace_collector.segments import layout, log
from ranktrace_collector.segments.layout import END_MS, Segment
from ranktrace_collector.segments.listing import Listing
from ranktrace_collector.segments.objects import together
from ranktrace_collector.segments.shelf import Shelf
from ranktrace_collector.segments.snapshot import Snapshot
from ranktrace_collector.segments.writing import Part, write
from ranktrace_collector.store import Unavailable

GRACE_MS = 300_000
"""How long a retired segment stays for the reads that had listed it."""
_RETIRE_SECONDS = 10.0
_FOLLOW_NS = 60 * 10**9


class Rewriting(contextlib.AbstractContextManager["Rewriting"]):
    """Begin it before listing what it rewrites."""

    def __init__(self, shelf: Shelf, grace_ms: int = GRACE_MS) -> None:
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
        if now - self._followed_ns > log.REMOVAL_NS // 2:
            raise Unavailable("compaction stood still for half an hour and gave up; run it again")
        if now - self._followed_ns > _FOLLOW_NS:
            self._removed |= log.read_log(self.shelf.files).removed
            self._followed_ns = now

    def snapshot(self, listing: Listing) -> contextlib.AbstractContextManager[Snapshot]:
        self._follow_log()
        entries = replace(listing.log, removed=listing.log.removed | self._removed)
        return self.shelf.bare(replace(listing, log=entries))

    def write(self, part: Part, listing: Listing) -> None:
        names = write(self.shelf.objects, [part], listing.taken_ns, new=False)
        try:
            self._follow_log()
        except Unavailable:
            log.retire(self.shelf.objects, names, 0)
            together(self.shelf.objects.delete, names)
            raise
        self.written += len(names)

    def replaced(self, segments: Iterable[Segment]) -> None:
        """Every read fetches each entry of the log, so one entry serves many merges."""
        self._replaced += [each.name for each in segments]
        if time.monotonic() - self._retired_at > _RETIRE_SECONDS:
            self.retire()

    def retire(self) -> None:
        log.retire(self.shelf.objects, self._replaced, self._grace_ms)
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
    pieces = min(len(times), math.ceil(weight / layout.TARGET))
    totals = np.cumsum(shares)
    inner = times[np.searchsorted(totals, totals[-1:] * np.arange(1, pieces) / pieces)] + 1 if pieces > 1 else []
    return list(pairwise(sorted({0, *map(int, inner), END_MS})))
