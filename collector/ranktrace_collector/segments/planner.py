"""Which columns of `spans` a query reads, as DuckDB plans it over empty tables."""

from __future__ import annotations

import re
import threading

import duckdb
from cachetools import LRUCache

from ranktrace_collector.segments.files import NARROW
from ranktrace_collector.store.database import Cursor
from ranktrace_collector.store.local import check_select
from ranktrace_collector.store.schema import SPANS, TABLES, create_views, sql_type

_WIDE = frozenset(SPANS.names) - NARROW
_MARK = "_read_"
"""Before the name of each column of `spans`, so that it can be told from any other word in a plan."""


class Planner:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connection: Cursor | None = None
        self._planned: LRUCache[str, frozenset[str]] = LRUCache(256)

    def close(self) -> None:
        with self._lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def narrow_columns(self, query: str) -> frozenset[str] | None:
        """None unless all that it reads are `NARROW`. Raises InputError if it is not a user's to run."""
        if len(query) > 20_000 or not _WIDE.isdisjoint(re.findall(r"\w+", query)):
            return None
        with self._lock:
            columns = self._planned.get(query)
            connection = self._connection = self._connection or _empty_store()
        if columns is None:
            try:
                with connection.cursor() as cursor:
                    check_select(cursor, query)
                    plan = cursor.execute(f"EXPLAIN (FORMAT json) {query}").fetchall()[0][1]
            except (duckdb.Error, MemoryError) as error:
                if isinstance(error, duckdb.FatalException | duckdb.InternalException):
                    self._connection = None
                # Running it will say what is wrong with it.
                return None
            with self._lock:
                columns = self._planned[query] = frozenset(re.findall(rf"{_MARK}(\w+)", plan))
        return columns if columns and columns <= NARROW else None


def _empty_store() -> Cursor:
    """Its only optimizer drops unused columns. Others go by the rows or the clock, and their plans would not last."""
    off = ("autoinstall_known_extensions", "autoload_known_extensions", "python_enable_replacements")
    connection = duckdb.connect(config={"threads": 1, "memory_limit": "64MiB", **dict.fromkeys(off, False)})
    for table, schema in TABLES.items():
        mark = _MARK if table == "spans" else ""
        columns = ", ".join(f'"{mark}{each.name}" {sql_type(each.type)}' for each in schema)
        connection.execute(f"CREATE TABLE {mark and 'marked_'}{table} ({columns})")
    plain = ", ".join(f'{_MARK}{name} AS "{name}"' for name in SPANS.names)
    connection.execute(";".join([f"CREATE VIEW spans AS SELECT {plain} FROM marked_spans", *create_views()]))
    others = connection.execute("SELECT name FROM duckdb_optimizers() WHERE name != 'unused_columns'").fetchall()
    connection.execute(f"""
        SET disabled_optimizers = '{",".join(name for (name,) in others)}';
        SET enable_external_access = false; SET lock_configuration = true""")
    return connection
