"""The table `spans` of a snapshot.

A collector cannot join staged spans, since the others may have gone to any collector. A reader does, with the code of
`staging`, and compaction keeps the result in a `joined` segment. That stands until more is learned of its trace.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache

from ranktrace._lineage import Trace
from ranktrace._otlp import encode_request
from ranktrace._wire_reading import Decoded
from ranktrace_collector import staging
from ranktrace_collector.decoding import Envelope, decode_request
from ranktrace_collector.foreign.pieces import PLAIN
from ranktrace_collector.reading import among
from ranktrace_collector.rows import span_table
from ranktrace_collector.schema import TABLES
from ranktrace_collector.segments.layout import SCHEMAS, Segment, overlapping
from ranktrace_collector.segments.listing import Times
from ranktrace_collector.segments.snapshot import Snapshot, distinct, holding, repeated
from ranktrace_collector.segments.writing import in_order, shaped

_TELLS = f"coalesce(piece ->> 0, '') != '{PLAIN}'"
"""An application's other spans are kept only to link those of a search."""


class _Search(NamedTuple):
    trace: Trace
    imported: bool
    spans: list[tuple[Decoded, Envelope]]
    written_ns: int


class Assembled(NamedTuple):
    open: pa.Array
    """The OpenTelemetry traces whose searches were made anew."""
    spans: pa.Table
    """Of those searches."""
    outdated: list[Segment]
    """The `joined` segments that hold one of those traces."""


class Assembler:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._made: LRUCache[tuple[str, int, int], list[_Search]] = LRUCache(16 << 20, _size)

    def show(self, snapshot: Snapshot) -> Assembled:
        listing = snapshot.listing
        own = snapshot.spans(listing.of("spans", "run_spans"))
        new, joined = listing.of("staged"), listing.of("joined")
        stored = snapshot.spans(joined)
        rows = f"FROM ({own}) UNION ALL FROM ({stored})" if joined else own
        snapshot.show("spans", rows, rows)
        done = Assembled(pa.array([], pa.string()), SCHEMAS["spans"].empty_table(), [])
        if not (new or joined):
            return done
        ids = snapshot.files.ids(joined, "otel_trace_id")
        reopened = _reopened(snapshot, joined, ids)
        if not len(reopened):
            return done
        outdated = holding(joined, ids, reopened)
        name = snapshot.named(reopened)
        searches = self._searches(
            snapshot, f"FROM ({snapshot.visible('staged', new + outdated)}) SEMI JOIN {name} ON otel_trace_id = id"
        )

        def show(kept: list[_Search]) -> pa.Table:
            made = snapshot.left("spans", f"FROM {snapshot.named(_rows(kept))}", new + outdated)
            spans = snapshot.cursor.sql(made).to_arrow_table()
            rows = f"""FROM ({own}) UNION ALL FROM ({stored}) ANTI JOIN {name} ON otel_trace_id = id
                UNION ALL FROM {snapshot.named(spans)}"""
            snapshot.show("spans", rows, rows)
            return spans

        imported = staging.not_recorded(snapshot.cursor, [each.trace for each in searches if each.imported])
        wanted = {trace.id for trace in imported}
        spans = show(searches := [each for each in searches if not each.imported or each.trace.id in wanted])
        if doubles := wanted & staging.unlinked_doubles(snapshot.cursor, staging.questions(imported)):
            spans = show([each for each in searches if each.trace.id not in doubles])
        return Assembled(reopened, spans, outdated)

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


def _reopened(snapshot: Snapshot, joined: list[Segment], ids: list[pa.Array]) -> pa.Array:
    """Traces with a new staged span, in two `joined` segments, or in one and doubled by a new search of the SDK's."""
    cursor, listing = snapshot.cursor, snapshot.listing
    found = [repeated(ids), *snapshot.files.ids(listing.of("staged"), "otel_trace_id")]
    near = [
        Times((group[0].first_ms,), max(each.last_ms for each in group) + 1 - group[0].first_ms).widened(
            staging.NEAR_NS // 10**6
        )
        for group in overlapping(joined)
    ]
    own = [
        each
        for each in listing.of("spans", "run_spans")
        if each.new and any(times.meet(each.first_ms, each.last_ms) for times in near)
    ]
    if own:
        roots = f"FROM ({snapshot.visible('spans', own)}) WHERE position = -1"
        # The word may stand elsewhere in a wiring, which only costs a second look.
        imported = f"FROM ({snapshot.visible('spans', joined)}) WHERE position = -1 AND contains(wiring, 'imported')"
        both = f"SELECT otel_trace_id FROM ({imported}) SEMI JOIN ({roots}) USING (otel_trace_id)"
        found += cursor.sql(both).to_arrow_table()[0].chunks
        alike = (
            f"SELECT query, start_ns, end_ns FROM ({roots} AND parent_span_id = 0) SEMI JOIN ({imported}) USING (query)"
        )
        if doubles := staging.unlinked_doubles(cursor, cursor.execute(alike).fetchall()):
            found += cursor.sql(f"SELECT otel_trace_id FROM spans WHERE {among(doubles)}").to_arrow_table()[0].chunks
    return pc.unique(pa.chunked_array(found, pa.string()))
