"""A listing as the tables and views of a store: each row once, and none that the log removed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

from ranktrace_collector import removal
from ranktrace_collector.database import Cursor
from ranktrace_collector.schema import KEYS, TABLES, VIEWS
from ranktrace_collector.segments.engine import address, scan
from ranktrace_collector.segments.files import Files
from ranktrace_collector.segments.layout import KINDS, SCHEMAS, Segment, by_folder, overlapping
from ranktrace_collector.segments.listing import Listing

# Feedback from a fast clock is dated anew each time that it is sent, and the first copy stands.
_LATEST = {"notes": "-time_ns", "reports": "time_ns", "learned": "added_ns", "results": "added_ns"}
_HOLDS = {"spans": "trace IS NOT NULL", "staged": "trace IS NULL"}
"""Each table's rows in a `joined` segment."""


def removal_key(table: str) -> str:
    """What the log knows a row by. It outlives the row, so text is hashed."""
    if table == "spans":
        return "trace"
    parts = ("array_to_string(received, chr(10))" if part == "received" else part for part in KEYS[table])
    return f"md5(concat_ws(chr(10), {', '.join(parts)}))"


def columns(table: str) -> str:
    return ", ".join(f'"{name}"' for name in SCHEMAS[table].names)


@cache
def _nothing(table: str) -> str:
    return ", ".join(f'NULL::{_sql_type(each.type)} AS "{each.name}"' for each in SCHEMAS[table])


def _sql_type(kind: pa.DataType) -> str:
    if pa.types.is_list(kind):
        return f"{_sql_type(kind.value_type)}[]"
    if pa.types.is_struct(kind):
        return f"STRUCT({', '.join(f'{each.name} {_sql_type(each.type)}' for each in kind)})"
    # DuckDB knows the other types by Arrow's names.
    return str(kind)


def distinct(table: str, rows: str) -> str:
    """`time_ms` adds nothing to a key, but lets a condition on it through to the files."""
    return f"""FROM ({rows}) QUALIFY row_number() OVER (
        PARTITION BY time_ms, {", ".join(KEYS[table])} ORDER BY {_LATEST.get(table, "written_ns")} DESC) = 1"""


def may_share(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Groups that may hold a trace more than once. It may have been sent again under another service's name."""
    production = [each for each in segments if each.kind == "spans"]
    others = by_folder(each for each in segments if each.kind != "spans")
    return [group for own in (production, *others) for group in overlapping(own) if len(group) > 1]


class Snapshot:
    def __init__(self, files: Files, cursor: Cursor, listing: Listing) -> None:
        self.files, self.cursor, self.listing = files, cursor, listing
        self.rows: dict[str, str] = {}
        """A query for each table shown: every copy of its rows, with the columns of a segment."""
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
        joined = [each for each in segments if each.kind == "joined"]
        plain = [each for each in segments if each.kind != "joined"]
        scans = [f"SELECT {columns(table)}{also} FROM {scan(plain)}"] if plain else []
        if joined:
            scans.append(f"SELECT {columns(table)}{also} FROM {scan(joined)} WHERE {_HOLDS[table]}")
        if not scans:
            return f"SELECT {_nothing(table)} WHERE false"
        return self.left(table, " UNION ALL ".join(scans), segments)

    def left(self, table: str, rows: str, segments: Sequence[Segment]) -> str:
        """What the log leaves of rows from the time of these segments."""
        gone = [
            f"{removal.older(horizon.time_ms)} AND written_ns <= {horizon.written_ns}"
            for horizon in self.listing.log.standing
            if table == "spans" and any(each.first_ms < horizon.time_ms for each in segments)
        ]
        if (keys := self.removals(table, segments, self.listing.log.removed.values())) is not None:
            gone.append(self._is_removed(table, keys))
        return f"FROM ({rows}) WHERE {' AND '.join(f'NOT ({each})' for each in gone) or 'true'}"

    def with_removed_rows(self, segments: Sequence[Segment], entries: Collection[pa.Table]) -> set[Segment]:
        """Those that still hold a row that one of these entries of the log removes."""
        found = set()
        for kind, own in KINDS.items():
            for table in _HOLDS if kind == "joined" else [own]:
                of_kind = [each for each in segments if each.kind == kind]
                if (keys := self.removals(table, of_kind, entries)) is None:
                    continue
                times = pc.min_max(keys["time_ms"]).as_py()
                near = {address(s): s for s in of_kind if s.first_ms <= times["max"] and s.last_ms >= times["min"]}
                if near:
                    where = f"{_HOLDS[table] if kind == 'joined' else 'true'} AND {self._is_removed(table, keys)}"
                    query = f"SELECT DISTINCT filename FROM {scan(near.values())} WHERE {where}"
                    found |= {near[name] for (name,) in self.cursor.execute(query).fetchall()}
        return found

    def spans(self, segments: Sequence[Segment]) -> str:
        """A query for their spans, each once and with one head for each trace.

        A segment is so already. For the traces that are in several, a window chooses the copies. It holds its rows in
        memory, so it is given only their keys.
        """
        found = [self.files.shared(group) for group in may_share(segments)]
        if not (mixed := [each for _, holders in found for each in holders]):
            return self.visible("spans", segments)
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
        return f"FROM ({self.visible('spans', others)}) UNION ALL {once}" if others else once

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

    def show_views(self, names: Collection[str]) -> None:
        for name in VIEWS.keys() & names:
            self.cursor.execute(f"CREATE TEMP VIEW {name} AS {VIEWS[name]}")
