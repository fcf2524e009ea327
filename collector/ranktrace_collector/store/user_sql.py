"""Users' own SQL: one SELECT, which can neither change the store nor reach past it."""

from __future__ import annotations

import json
import re
import threading
import time
from collections.abc import Iterator
from typing import Any

import duckdb
import pyarrow as pa

from ranktrace.internal import InputError
from ranktrace_collector.store.database import Cursor
from ranktrace_collector.store.interface import MAX_QUERY
from ranktrace_collector.store.schema import VIEWS

_MAX_SYNTAX = 250_000

# Other table functions read files or change settings, even from a SELECT in a read-only transaction.
_TABLE_FUNCTIONS = ("generate_series", "json_each", "json_tree", "range", "unnest")
_WRITES = ("DELETE_QUERY_NODE", "INSERT_QUERY_NODE", "UPDATE_QUERY_NODE")
_ONE_SELECT = "only one SELECT statement can be run; the store is read-only to SQL"


def run(cursor: Cursor, query: str, seconds: float | None) -> Iterator[pa.RecordBatch]:
    """`seconds` limits the whole query, from its start to its last row."""
    timer = threading.Timer(seconds or 0, cursor.interrupt)
    started = time.monotonic()
    if seconds:
        timer.start()
    try:
        _check(cursor, query)
        yield from batches(cursor.execute("BEGIN TRANSACTION READ ONLY").sql(query), 8_192)
    except (duckdb.FatalException, duckdb.InternalException):
        raise
    except duckdb.CatalogException as error:
        raise InputError(f"{error}\nThe views are {', '.join(VIEWS)}.") from None
    # An error met while streaming arrives through Arrow.
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        if seconds and time.monotonic() - started >= seconds:
            raise InputError(f"a collector gives a query {seconds:g} s; narrow it, or run it on a backup") from None
        # DuckDB goes on to advise settings, which cannot be changed here.
        raise InputError(str(error).partition("Possible solutions:")[0].strip()) from None
    except MemoryError:
        raise InputError("the query needs more memory than there is; narrow it") from None
    finally:
        timer.cancel()


def batches(result: duckdb.DuckDBPyRelation, rows: int) -> Iterator[pa.RecordBatch]:
    """A result in parts. One with no rows is one empty part, which still names the columns."""
    with result.to_arrow_reader(rows) as reader:
        yield next(reader, pa.RecordBatch.from_pylist([], reader.schema))
        yield from reader


def _check(cursor: Cursor, query: str) -> None:
    # The syntax tree takes hundreds of times the memory of the text, but a string in it takes only its own.
    if len(query) > MAX_QUERY or len(re.sub("'[^']*'", "''", query)) > _MAX_SYNTAX:
        raise InputError(f"a query may have {MAX_QUERY:,} characters, {_MAX_SYNTAX:,} of them outside strings")
    try:
        tree = json.loads(cursor.execute("SELECT json_serialize_sql(?)", [query]).fetchall()[0][0])
    except RecursionError:
        raise InputError("the query is nested too deeply") from None
    if tree["error"] and tree["error_type"] == "parser":
        raise InputError(f"the query is not valid SQL: {tree['error_message']}")
    if tree["error"] or len(tree["statements"]) != 1:
        raise InputError(_ONE_SELECT)
    nodes: list[Any] = [tree]
    while nodes:
        node = nodes.pop()
        if isinstance(node, list):
            nodes.extend(node)
        elif isinstance(node, dict):
            nodes.extend(node.values())
            if node.get("type") in _WRITES:
                raise InputError(_ONE_SELECT)
            # A segment's address would pass for a table, and show the rows that were deleted from it.
            if node.get("type") == "BASE_TABLE" and any("://" in str(part) for part in node.values()):
                raise InputError(f"reading files is disabled; the views are {', '.join(VIEWS)}")
            if node.get("type") == "TABLE_FUNCTION":
                name = node["function"].get("function_name", "")
                if name.lower() not in _TABLE_FUNCTIONS:
                    raise InputError(f"{name}() is not allowed; the table functions are {', '.join(_TABLE_FUNCTIONS)}")
