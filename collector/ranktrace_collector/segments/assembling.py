"""The table `spans` of a snapshot.

A collector cannot join staged spans, since the others may have gone to any collector. A reader does, with the code of
`staging`, and compaction keeps the result in a `joined` segment. That stands until more is learned of its trace.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache

from ranktrace._lineage import Trace
from ranktrace._otlp import encode_request
from ranktrace._wire_reading import Decoded
from ranktrace_collector import staging
from ranktrace_collector.database import Cursor
from ranktrace_collector.decoding import Envelope, decode_request
from ranktrace_collector.foreign.pieces import PLAIN
from ranktrace_collector.reading import among
from ranktrace_collector.rows import span_table
from ranktrace_collector.schema import TABLES
from ranktrace_collector.segments.files import holding, repeated
from ranktrace_collector.segments.layout import SCHEMAS, Segment, overlapping
from ranktrace_collector.segments.listing import Listing, Times
from ranktrace_collector.segments.snapshot import Snapshot, distinct
from ranktrace_collector.segments.writing import in_order, shaped

_TELLS = f"coalesce(piece ->> 0, '') != '{PLAIN}'"
"""An application's other spans are kept only to link those of a search."""


class _Search(NamedTuple):
    trace: Trace
    imported: bool
    spans: list[tuple[Decoded, Envelope]]
    written_ns: int


class Assembled(NamedTuple):
    spans: pa.Table
    """Of the searches that were made anew."""
    replaced: pa.Array
    """The stored traces that give way to them."""
    outdated: list[Segment]
    """The `joined` segments that hold some of the same OpenTelemetry traces."""

    def over(self, snapshot: Snapshot, stored: str) -> str:
        """A query for spans of `joined` segments, brought up to date."""
        if len(self.replaced):
            stored = f"FROM ({stored}) ANTI JOIN {snapshot.named(self.replaced)} ON trace = id"
        return f"FROM ({stored}) UNION ALL FROM {snapshot.named(self.spans)}" if self.spans.num_rows else stored


_NOTHING = Assembled(SCHEMAS["spans"].empty_table(), pa.array([], pa.string()), [])


class Assembler:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._made: LRUCache[tuple[str, int, int], list[_Search]] = LRUCache(16 << 20, _size)
        self._last: tuple[object, Assembled] = None, _NOTHING
        """With what it was made of. One page of the explorer asks many queries of the same segments."""

    def show(self, snapshot: Snapshot) -> Assembled:
        listing = snapshot.listing
        own, joined = snapshot.spans(listing.of("spans", "run_spans")), listing.of("joined")
        if not (joined or listing.of("staged")):
            snapshot.show("spans", own, own)
            return _NOTHING
        stored, shown = snapshot.spans(joined), None

        def show(assembled: Assembled) -> Assembled:
            nonlocal shown
            if assembled is not shown:
                rows, shown = f"FROM ({own}) UNION ALL FROM ({assembled.over(snapshot, stored)})", assembled
                snapshot.show("spans", rows, rows)
            return assembled

        segments = listing.of("spans", "run_spans", "staged", "joined")
        source = segments, set(listing.log.removed), listing.log.standing, listing.within.run is None
        if (last := self._last)[0] != source:
            self._last = last = source, self._assemble(snapshot, show)
        return show(last[1])

    def _assemble(self, snapshot: Snapshot, show: Callable[[Assembled], Assembled]) -> Assembled:
        """The code of `staging` asks its questions of the table `spans`, so that is shown as it grows."""
        new, joined = snapshot.listing.of("staged"), snapshot.listing.of("joined")
        ids = snapshot.files.ids(joined, "otel_trace_id")
        found = [*snapshot.files.ids(new, "otel_trace_id"), repeated(ids)]
        if own := _new_near(snapshot.listing, joined):
            show(_NOTHING)
            found += _doubled(snapshot, joined, own)
        if not len(reopened := pc.unique(pa.chunked_array(found, pa.string()))):
            return _NOTHING
        outdated = holding(joined, ids, reopened)
        chosen = f"SEMI JOIN {snapshot.named(reopened)} ON otel_trace_id = id"
        searches = self._searches(snapshot, f"FROM ({snapshot.visible('staged', new + outdated)}) {chosen}")
        if not searches and not outdated:
            return _NOTHING
        replaced = [search.trace.id for search in searches]
        if outdated:
            # A search whose staged spans went with a deleted sibling's cannot be made again, and stands.
            staged = f"FROM ({snapshot.visible('staged', outdated)}) {chosen}"
            query = f"""SELECT DISTINCT trace FROM ({snapshot.visible("spans", outdated)})
                SEMI JOIN ({staged}) USING (otel_trace_id, span_id)"""
            replaced += [trace for (trace,) in snapshot.cursor.execute(query).fetchall()]
        made = snapshot.left("spans", f"FROM {snapshot.named(_rows(searches))}", new + outdated)
        assembled = Assembled(snapshot.cursor.sql(made).to_arrow_table(), pa.array(replaced, pa.string()), outdated)
        if imported := [search.trace for search in searches if search.imported]:
            show(assembled)
            if doubles := _doubles(snapshot.cursor, imported):
                return assembled._replace(spans=assembled.spans.filter(~pc.field("trace").isin(doubles)))
        return assembled

    def _searches(self, snapshot: Snapshot, rows: str) -> list[_Search]:
        # A run has no imported search.
        wanted = _TELLS if snapshot.listing.within.run is None else "lineage IS NOT NULL"
        states = snapshot.cursor.execute(
            f"SELECT otel_trace_id, count(*), max(written_ns) FROM ({rows}) GROUP BY 1 HAVING bool_or({wanted})"
        ).fetchall()
        with self._lock:
            made = {state[0]: self._made[state] for state in states if state in self._made}
        if unknown := {state[0]: state for state in states if state[0] not in made}:
            name = snapshot.named(pa.array(unknown, pa.string()))
            query = distinct("staged", f"FROM ({rows}) SEMI JOIN {name} ON otel_trace_id = id")
            spans = snapshot.cursor.execute(f"SELECT {', '.join(TABLES['staged'].names)} FROM ({query})").fetchall()
            across, imported = staging.made_of(list(map(staging.from_row, spans)))
            fresh = defaultdict(list)
            for number, trace in enumerate([*across, *imported]):
                decoded = decode_request(encode_request([trace])).spans
                written_ns = unknown[trace.otel_trace_id][2]
                fresh[trace.otel_trace_id].append(_Search(trace, number >= len(across), decoded, written_ns))
            made |= fresh
            with self._lock:
                self._made.update(
                    {unknown[id]: found for id, found in fresh.items() if _size(found) <= self._made.maxsize}
                )
        return [search for found in made.values() for search in found]


def telling(staged: str) -> str:
    return f"FROM ({staged}) WHERE otel_trace_id IN (SELECT otel_trace_id FROM ({staged}) WHERE {_TELLS})"


def _size(searches: list[_Search]) -> int:
    return sum(envelope.size for search in searches for _, envelope in search.spans)


def _rows(searches: list[_Search]) -> pa.Table:
    if not (spans := [span for search in searches for span in search.spans]):
        return SCHEMAS["spans"].empty_table()
    written = pa.array([search.written_ns for search in searches for _ in search.spans], pa.int64())
    return in_order(shaped("spans", span_table(spans, [False] * len(spans)).append_column("written_ns", written)))


def _doubles(cursor: Cursor, imported: list[Trace]) -> list[str]:
    """Those that the SDK recorded too."""
    alone = {trace.id for trace in staging.not_recorded(cursor, imported)}
    alone -= staging.unlinked_doubles(cursor, staging.questions(imported))
    return [trace.id for trace in imported if trace.id not in alone]


def _new_near(listing: Listing, joined: list[Segment]) -> list[Segment]:
    """The SDK's segments that no compaction has compared with these."""
    extents = ((group[0].first_ms, max(each.last_ms for each in group)) for group in overlapping(joined))
    near = [Times((first,), last + 1 - first).widened(staging.NEAR_NS // 10**6) for first, last in extents]
    own = (each for each in listing.of("spans", "run_spans") if each.new)
    return [each for each in own if any(times.meet(each.first_ms, each.last_ms) for times in near)]


def _doubled(snapshot: Snapshot, joined: list[Segment], own: list[Segment]) -> list[pa.Array]:
    """The OpenTelemetry traces of `joined` in which an imported search may be the double of one in `own`."""
    cursor = snapshot.cursor
    roots = f"FROM ({snapshot.visible('spans', own)}) WHERE position = -1"
    # The word may stand elsewhere in a wiring, which only costs a second look.
    imported = f"FROM ({snapshot.visible('spans', joined)}) WHERE position = -1 AND contains(wiring, 'imported')"
    both = f"SELECT otel_trace_id FROM ({imported}) SEMI JOIN ({roots}) USING (otel_trace_id)"
    found: list[pa.Array] = cursor.sql(both).to_arrow_table()[0].chunks
    alike = f"SELECT query, start_ns, end_ns FROM ({roots} AND parent_span_id = 0) SEMI JOIN ({imported}) USING (query)"
    if doubles := staging.unlinked_doubles(cursor, cursor.execute(alike).fetchall()):
        found += cursor.sql(f"SELECT otel_trace_id FROM spans WHERE {among(doubles)}").to_arrow_table()[0].chunks
    return found
