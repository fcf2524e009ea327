"""A listing as the tables and views of a store: each row once, and none that the log removed.

A collector cannot join staged spans, since the others may have gone to any collector. A reader does, with the code of
`staging`, and compaction keeps the result in a `joined` segment. That stands until more is learned of its trace.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache

from ranktrace.internal import Trace
from ranktrace_collector.ingest.imported_spans import PLAIN, stored_field
from ranktrace_collector.ingest.lineage import Decoded
from ranktrace_collector.ingest.request import Envelope
from ranktrace_collector.segments.catalog import Listing, Times, in_order, shaped
from ranktrace_collector.segments.files import (
    KEPT,
    KINDS,
    SCHEMAS,
    Files,
    Segment,
    by_folder,
    format_of,
    holding,
    overlapping,
    repeated,
)
from ranktrace_collector.store import deletion, staging
from ranktrace_collector.store.arrow import span_table
from ranktrace_collector.store.database import Cursor
from ranktrace_collector.store.interface import uncollected
from ranktrace_collector.store.schema import KEYS, TABLES, among, literal, select_list, sql_type

# Feedback from a fast clock is dated anew each time that it is sent, and the first copy stands.
_LATEST = {"notes": "-time_ns", "reports": "time_ns", "learned": "added_ns", "results": "added_ns"}
_HOLDS = {"spans": "trace IS NOT NULL", "staged": "trace IS NULL"}
"""Each table's rows in a `joined` segment."""
_TELLS = f"coalesce({stored_field('role')}, '') != '{PLAIN}'"
"""An application's other spans are kept only to link those of a search."""
SCHEME = "segment://"


def address(segment: Segment) -> str:
    return f"{SCHEME}{segment.size}/{segment.name}"


def tables_in(kind: str) -> Collection[str]:
    return _HOLDS.keys() if kind == "joined" else [KINDS[kind]]


def scan(segments: Iterable[Segment]) -> str:
    addresses = ", ".join(literal(address(each)) for each in segments)
    return f"read_parquet([{addresses}], hive_partitioning = false, filename = true)"


def _select(table: str, segments: Iterable[Segment], also: str = "") -> str:
    """A query for the table's rows in these segments, whatever their formats."""
    groups = defaultdict(list)
    for each in segments:
        groups[format_of(each.name), each.kind == "joined"].append(each)
    kept = "".join(f", {name}" for name in KEPT.names if name not in TABLES[table].names)
    return " UNION ALL ".join(
        f"SELECT {select_list(table, version)}{kept}{also} FROM {scan(own)} WHERE {_HOLDS[table] if joined else 'true'}"
        for (version, joined), own in groups.items()
    )


@lru_cache(256)
def _nothing(table: str, but: frozenset[str] = frozenset()) -> str:
    return ", ".join(
        f'"{each.name}"' if each.name in but else f'NULL::{sql_type(each.type)} AS "{each.name}"'
        for each in SCHEMAS[table]
    )


def removal_key(table: str) -> str:
    """What the log knows a row by. It outlives the row, so text is hashed."""
    if table == "spans":
        return "trace"
    parts = ("array_to_string(received, chr(10))" if part == "received" else part for part in KEYS[table])
    return f"md5(concat_ws(chr(10), {', '.join(parts)}))"


def distinct(table: str, rows: str) -> str:
    """`time_ms` adds nothing to a key, but lets a condition on it through to the files."""
    return f"""FROM ({rows}) QUALIFY row_number() OVER (
        PARTITION BY time_ms, {", ".join(KEYS[table])} ORDER BY {_LATEST.get(table, "written_ns")} DESC) = 1"""


def may_share(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Groups that may hold a trace more than once. It may have been sent again under another service's name."""
    production = [each for each in segments if each.kind == "spans"]
    others = by_folder(each for each in segments if each.kind != "spans")
    return [group for own in (production, *others) for group in overlapping(own) if len(group) > 1]


class StoreView:
    def __init__(self, files: Files, cursor: Cursor, listing: Listing) -> None:
        self.files, self.cursor, self.listing = files, cursor, listing
        self.rows: dict[str, str] = {}
        """A query for each table shown: every copy of its rows, with the columns of a segment."""
        self.assembled = _NOTHING
        """The searches in `spans` that staged spans make."""
        self._named = 0

    def named(self, rows: pa.Table | pa.Array) -> str:
        """A name for Arrow data in this cursor's SQL."""
        self._named += 1
        self.cursor.register(
            name := f"_arrow_{self._named}", rows if isinstance(rows, pa.Table) else pa.table([rows], ["id"])
        )
        return name

    def removals(self, table: str, segments: Sequence[Segment], entries: Collection[pa.Table]) -> pa.Table | None:
        """Those of the table's rows from the time of these segments, if there are any."""
        if not (segments and entries):
            return None
        first, last = min(each.first_ms for each in segments), max(each.last_ms for each in segments)
        wanted = (pc.field("source") == table) & (pc.field("time_ms") >= first) & (pc.field("time_ms") <= last)
        return found if (found := pa.concat_tables(entries).filter(wanted)).num_rows else None

    def _is_removed(self, table: str, keys: pa.Table) -> str:
        keys = keys.select(["key", "written_ns"]).rename_columns(["_key", "_until_ns"])
        return f"EXISTS (FROM {self.named(keys)} WHERE _key = {removal_key(table)} AND written_ns <= _until_ns)"

    def visible(self, table: str, segments: Sequence[Segment], also: str = "") -> str:
        """A query for the table's rows in these segments that the log leaves."""
        if not segments:
            return f"SELECT {_nothing(table)} WHERE false"
        return self.left(table, _select(table, segments, also), segments)

    def left(self, table: str, rows: str, segments: Sequence[Segment]) -> str:
        """What the log leaves of rows from the time of these segments."""
        gone = [
            f"{deletion.older(horizon.time_ms)} AND written_ns <= {horizon.written_ns}"
            for horizon in self.listing.log.standing
            if table == "spans" and any(each.first_ms < horizon.time_ms for each in segments)
        ]
        if (keys := self.removals(table, segments, self.listing.log.removed.values())) is not None:
            gone.append(self._is_removed(table, keys))
        return f"FROM ({rows}) WHERE {' AND '.join(f'NOT ({each})' for each in gone) or 'true'}"

    def with_removed_rows(self, segments: Sequence[Segment], entries: Collection[pa.Table]) -> set[Segment]:
        """Those that still hold a row that one of these entries of the log removes."""
        found = set()
        for kind in KINDS:
            for table in tables_in(kind):
                of_kind = [each for each in segments if each.kind == kind]
                if (keys := self.removals(table, of_kind, entries)) is None:
                    continue
                times = pc.min_max(keys["time_ms"]).as_py()
                near = {address(s): s for s in of_kind if s.first_ms <= times["max"] and s.last_ms >= times["min"]}
                if near:
                    rows = _select(table, near.values(), ", filename")
                    query = f"SELECT DISTINCT filename FROM ({rows}) WHERE {self._is_removed(table, keys)}"
                    found |= {near[name] for (name,) in self.cursor.execute(query).fetchall()}
        return found

    def _unshared(self, segments: Sequence[Segment], columns: frozenset[str] | None) -> str:
        """A query for the spans of segments that share no trace. Those that the log leaves whole come from memory."""
        if columns is None:
            return self.visible("spans", segments)
        log = self.listing.log
        keys = self.removals("spans", segments, log.removed.values())
        removed = Times(() if keys is None else tuple(pc.unique(keys["time_ms"]).sort().to_pylist()), 1)
        horizon = max((each.time_ms for each in log.standing), default=0)
        whole = [
            each for each in segments if each.first_ms >= horizon and not removed.meet(each.first_ms, each.last_ms)
        ]
        decoded, alike = self.files.decoded(sorted(whole, reverse=True), columns), defaultdict(list)
        for rows in reversed(decoded.values()):
            alike[frozenset(rows.column_names)].append(rows)
        parts = [
            f"SELECT {_nothing('spans', but=names)} FROM {self.named(pa.concat_tables(own))}"
            for names, own in alike.items()
        ]
        if (rest := [each for each in segments if each not in decoded]) or not parts:
            parts.append(self.visible("spans", rest))
        return " UNION ALL BY NAME ".join(f"FROM ({part})" for part in parts) if parts[1:] else parts[0]

    def spans(self, segments: Sequence[Segment], columns: frozenset[str] | None = None) -> str:
        """A query for their spans, each once and with one head for each trace. Given `columns`, others may be null.

        A segment is so already. For the traces that are in several, a window chooses the copies. It holds its rows in
        memory, so it is given only their keys.
        """
        found = [self.files.shared(group) for group in may_share(segments)]
        if not (mixed := [each for _, holders in found for each in holders]):
            return self._unshared(segments, columns)
        name = self.named(pa.concat_arrays([split for split, _ in found]).unique())
        rows = self.visible("spans", mixed, also=", filename")
        copies = f"SELECT time_ms, trace, position, written_ns, filename FROM ({rows}) SEMI JOIN {name} ON trace = id"
        chosen = f"""SELECT * EXCLUDE (written_ns),
                row_number() OVER (PARTITION BY time_ms, trace ORDER BY position) = 1 AS heads
            FROM ({distinct("spans", copies)})"""
        once = f"""SELECT * EXCLUDE (filename, heads) REPLACE (coalesce(heads, head) AS head)
            FROM ({rows}) LEFT JOIN ({chosen}) USING (time_ms, trace, position, filename)
            WHERE heads IS NOT NULL OR trace NOT IN (FROM {name})"""
        others = sorted(set(segments).difference(mixed))
        return f"FROM ({self._unshared(others, columns)}) UNION ALL BY NAME {once}" if others else once

    def show(self, table: str, rows: str, once: str | None = None) -> None:
        """Make the table of the store from a query for its rows, and one for each of them `once`."""
        self.rows[table] = rows
        shown = ", ".join(f'"{name}"' for name in TABLES[table].names)
        self.cursor.execute(
            f"CREATE OR REPLACE TEMP VIEW {table} AS SELECT {shown} FROM ({once or distinct(table, rows)})"
        )

    def show_small(self, tables: Collection[str]) -> None:
        """The tables that no span goes to."""
        for table in ("notes", "reports", "runs", "learned", "results"):
            if table in tables or (table == "runs" and "run_queries" in tables):
                self.show(table, self.visible(table, self.listing.of(table)))
        if "run_queries" in tables:
            # A run's queries are written before it. Those of an attempt that failed belong to no run.
            rows = self.visible("run_queries", self.listing.of("run_queries"))
            runs = f"SELECT id, written_ns AS published_ns FROM ({distinct('runs', self.rows['runs'])})"
            published = f"FROM ({rows}) SEMI JOIN ({runs}) ON run = id AND written_ns = published_ns"
            self.show("run_queries", rows, distinct("run_queries", published))


class _JoinedTrace(NamedTuple):
    spans: list[tuple[Decoded, Envelope]]
    imported: Trace | None
    written_ns: int


class Assembled(NamedTuple):
    spans: pa.Table
    """Of the searches that were made anew."""
    replaced: pa.Array
    """The stored traces that give way to them."""
    outdated: list[Segment]
    """The `joined` segments that hold some of the same OpenTelemetry traces."""

    def standing(self, snapshot: StoreView, stored: str) -> str:
        """A query for those spans of `joined` segments that were not replaced."""
        if not len(self.replaced):
            return stored
        return f"FROM ({stored}) ANTI JOIN {snapshot.named(self.replaced)} ON trace = id"

    def over(self, snapshot: StoreView, stored: str) -> str:
        """A query for spans of `joined` segments, brought up to date."""
        stored = self.standing(snapshot, stored)
        if not self.spans.num_rows:
            return stored
        return f"FROM ({stored}) UNION ALL BY NAME FROM {snapshot.named(self.spans)}"

    def show(self, snapshot: StoreView, *, columns: frozenset[str] | None = None, since_ms: int = 0) -> None:
        """Make the table `spans`. Give either the only `columns` that will be read, or the earliest time."""

        def of(*kinds: str) -> list[Segment]:
            return [each for each in snapshot.listing.of(*kinds) if each.last_ms >= since_ms]

        rows = snapshot.spans(of("spans", "run_spans"), columns)
        if snapshot.listing.of("staged", "joined"):
            # A stored search that was made anew is left out by its id.
            stored = snapshot.spans(of("joined"), None if len(self.replaced) else columns)
            rows = f"FROM ({rows}) UNION ALL BY NAME FROM ({self.over(snapshot, stored)})"
        if since_ms:
            rows = f"FROM ({rows}) WHERE time_ms >= {since_ms:d}"
        snapshot.show("spans", rows, rows)
        snapshot.assembled = self


_NOTHING = Assembled(SCHEMAS["spans"].empty_table(), pa.array([], pa.string()), [])


class Assembler:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._made: LRUCache[tuple[str, int, int], list[_JoinedTrace]] = LRUCache(16 << 20, _size)
        self._last: tuple[object, Assembled] = None, _NOTHING
        """With what it was made of. One page of the explorer asks many queries of the same segments."""

    def show(self, snapshot: StoreView, columns: frozenset[str] | None = None) -> Assembled:
        (assembled := self._assembled(snapshot)).show(snapshot, columns=columns)
        return assembled

    def _assembled(self, snapshot: StoreView) -> Assembled:
        listing = snapshot.listing
        if not listing.of("staged", "joined"):
            return _NOTHING
        segments = listing.of("spans", "run_spans", "staged", "joined")
        source = segments, set(listing.log.removed), listing.log.standing, listing.within.run is None
        if (last := self._last)[0] != source:
            self._last = last = source, self._assemble(snapshot)
        return last[1]

    @uncollected()
    def _assemble(self, snapshot: StoreView) -> Assembled:
        """The code of `staging` asks its questions of the table `spans`, so that is shown as it grows."""
        new, joined = snapshot.listing.of("staged"), snapshot.listing.of("joined")
        ids = snapshot.files.ids(joined, "otel_trace_id")
        found = [*snapshot.files.ids(new, "otel_trace_id"), repeated(ids)]
        if own := _new_near(snapshot.listing, joined):
            _NOTHING.show(snapshot)
            found += _doubled(snapshot, joined, own)
        if not len(reopened := pc.unique(pa.chunked_array(found, pa.string()))):
            return _NOTHING
        outdated = holding(joined, ids, reopened)
        chosen = f"SEMI JOIN {snapshot.named(reopened)} ON otel_trace_id = id"
        searches = self._searches(snapshot, f"FROM ({snapshot.visible('staged', new + outdated)}) {chosen}")
        if not searches and not outdated:
            return _NOTHING
        replaced = [search.spans[0][0].trace for search in searches]
        if outdated:
            # A search whose staged spans went with a deleted sibling's cannot be made again, and stands.
            staged = f"FROM ({snapshot.visible('staged', outdated)}) {chosen}"
            query = f"""SELECT DISTINCT trace FROM ({snapshot.visible("spans", outdated)})
                SEMI JOIN ({staged}) USING (otel_trace_id, span_id)"""
            replaced += [trace for (trace,) in snapshot.cursor.execute(query).fetchall()]
        made = _rows(searches)
        left = snapshot.left("spans", f"FROM {snapshot.named(made)}", new + outdated)
        if len(kept := snapshot.cursor.sql(f"SELECT trace FROM ({left})").to_arrow_table()) < len(made):
            made = made.filter(pc.is_in(made["trace"], kept["trace"].combine_chunks()))
        assembled = Assembled(made, pa.array(replaced, pa.string()), outdated)
        if imported := [search.imported for search in searches if search.imported]:
            assembled.show(snapshot)
            if doubles := _doubles(snapshot.cursor, imported):
                return assembled._replace(spans=assembled.spans.filter(~pc.field("trace").isin(doubles)))
        return assembled

    def _searches(self, snapshot: StoreView, rows: str) -> list[_JoinedTrace]:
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
            fresh = defaultdict(list)
            for search in staging.made_of(staging.read(snapshot.cursor, query)):
                otel_trace_id = search.spans[0][1].otel_trace_id
                fresh[otel_trace_id].append(_JoinedTrace(*search, unknown[otel_trace_id][2]))
            made |= fresh
            with self._lock:
                self._made.update(
                    {unknown[id]: found for id, found in fresh.items() if _size(found) <= self._made.maxsize}
                )
        return [search for found in made.values() for search in found]


def telling(staged: str) -> str:
    return f"FROM ({staged}) WHERE otel_trace_id IN (SELECT otel_trace_id FROM ({staged}) WHERE {_TELLS})"


def _size(searches: list[_JoinedTrace]) -> int:
    return sum(envelope.size for search in searches for _, envelope in search.spans)


def _rows(searches: list[_JoinedTrace]) -> pa.Table:
    if not (spans := [span for search in searches for span in search.spans]):
        return SCHEMAS["spans"].empty_table()
    written = pa.array([search.written_ns for search in searches for _ in search.spans], pa.int64())
    return in_order(shaped("spans", span_table(spans).append_column("written_ns", written)))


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


def _doubled(snapshot: StoreView, joined: list[Segment], own: list[Segment]) -> list[pa.Array]:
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
