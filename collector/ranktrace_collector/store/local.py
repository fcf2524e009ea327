"""A store that this process reads and writes itself: SQL over the tables of `schema`, wherever their rows are kept."""

from __future__ import annotations

import json
import re
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from ranktrace.internal import TRACE_ID, InputError
from ranktrace_collector.ingest.request import Delivery, decode_request
from ranktrace_collector.store.arrow import COLUMNS, storable, table_of, traces_by_page
from ranktrace_collector.store.database import DUCKDB, Cursor, Spill
from ranktrace_collector.store.deletion import Erase, arrivals, discard_run
from ranktrace_collector.store.interface import (
    MAX_QUERY,
    Damage,
    Deletion,
    Learned,
    Receipt,
    Removed,
    Result,
    Retention,
    RunQuery,
    RunRecord,
    Selection,
    ServiceHealth,
    TraceBatch,
    TraceSummary,
    retried,
    time_ms,
)
from ranktrace_collector.store.schema import (
    ANY_OF,
    COMPLETE,
    FEEDBACK,
    FUNCTIONS,
    TABLES,
    VIEWS,
    among,
    feedback_order,
    latest_first,
)
from ranktrace_collector.store.selection import of_version, root_condition, span_condition
from ranktrace_collector.store.spool import Commit, take

_PAGE_SPANS = 18_000
_PAGE_BYTES = 32 << 20
_CROWD = 32
"""Requests that are not kept waiting for others. A collector has 40 threads to wait on."""

_MAX_SYNTAX = 250_000

# Other table functions read files or change settings, even from a SELECT in a read-only transaction.
_TABLE_FUNCTIONS = (*FUNCTIONS, "generate_series", "json_each", "json_tree", "range", "unnest")
_WRITES = ("DELETE_QUERY_NODE", "INSERT_QUERY_NODE", "UPDATE_QUERY_NODE")
_ONE_SELECT = "only one SELECT statement can be run; the store is read-only to SQL"

EVERY = Selection()
TRACES = ("spans", "runs")
"""The tables that a selection of traces reads."""


def following(selection: Selection, after: str) -> Selection:
    """From the time of `after`, which is a trace's id or empty."""
    if after and not TRACE_ID.fullmatch(after):
        raise InputError("a page follows a trace id")
    return replace(selection, since_ms=max(selection.since_ms or 0, time_ms(after or "0")))


def listed(selection: Selection) -> tuple[str, str]:
    """A condition that one span of each selected trace meets, and an order of their times: the newest first."""
    where = span_condition(selection, listing=True)
    where = f"head AND {where}" if selection.version is None else root_condition(where, selection.version)
    return where, latest_first() if selection.until_ms is None else "time_ms DESC"


def newest_summaries(cursor: Cursor, where: str, order: str, limit: int) -> list[TraceSummary]:
    newest = cursor.execute(f"SELECT trace FROM spans WHERE {where} ORDER BY {order}, trace DESC LIMIT {limit:d}")
    ids = [trace for (trace,) in newest.fetchall()]
    rows = cursor.sql(f"""
        SELECT trace AS id, any_value(COLUMNS('^(otel_trace_id|service|pipeline|query|run|query_id)$')),
            {COMPLETE} AS complete, coalesce(min(start_ns) FILTER (position = -1), min(start_ns)) AS start_ns,
            min((end_ns - start_ns) / 1e6) FILTER (position = -1) AS milliseconds,
            min(error) FILTER (position = -1) AS error
        FROM spans WHERE {among(ids)} GROUP BY trace""").to_arrow_table()
    found = {row["id"]: TraceSummary(**row) for row in rows.to_pylist()}
    return [found[trace] for trace in ids]


def _words(query: str) -> set[str]:
    return set(re.findall(r"\w+", query.lower()))


def _mentioned(query: str) -> Collection[str]:
    """Every table and view that a query may read, and perhaps more."""
    words = _words(query)
    words.update(*(_words(text) for name, text in (VIEWS | FUNCTIONS).items() if name in words))
    listing = words & {"show", "describe", "information_schema", "duckdb_views", "duckdb_columns", "sqlite_master"}
    known = TABLES.keys() | VIEWS.keys()
    return known if listing else known & words


def _row(fields: Mapping[str, Any], *as_json: str, **more: object) -> dict[str, Any]:
    return {**fields, **{name: json.dumps(fields[name], default=dict) for name in as_json}, **more}


class LocalStore(ABC):
    def __init__(
        self, write_lock: AbstractContextManager[Any], spill: Spill, *, read_only: bool, spool: Path | None
    ) -> None:
        self.read_only, self.spool, self._spill = read_only, spool, spill
        self._spool_lock = threading.Lock()
        self.commit_gap = 0.0
        """Seconds from one commit to the next, for a store in which many small ones are dear."""
        self._write_lock, self._next_commit = write_lock, 0.0
        self._waiting: deque[tuple[Delivery, Future[Receipt]]] = deque()

    @retried
    def _rows(
        self, tables: Collection[str], query: str, *parameters: Any, within: Selection = EVERY
    ) -> list[tuple[Any, ...]]:
        with self._cursor(tables, within) as cursor:
            return cursor.execute(query, storable(*parameters)).fetchall()

    @retried
    def summaries(self, selection: Selection, limit: int) -> tuple[int, list[TraceSummary]]:
        where, order = listed(selection)
        with self._cursor(TRACES, selection) as cursor:
            cursor.begin()
            (total,) = cursor.execute(f"SELECT count(*) FROM spans WHERE {where}").fetchall()[0]
            return total, newest_summaries(cursor, where, order, max(0, min(limit, total)))

    def traces(self, selection: Selection) -> Iterator[TraceBatch]:
        return traces_by_page(lambda after: self.page(selection, after))

    def page(self, selection: Selection, after: str) -> pa.RecordBatch:
        """Every span of the next few selected traces whose ids follow `after`, which is an id or empty."""
        selection = following(selection, after)
        where, version = f"{span_condition(selection)} AND trace > '{after}'", selection.version
        with self._cursor(TRACES, selection) as cursor:
            cursor.begin()
            # The first spans in time are no later than any so many. Without this, each page would sort all the rest.
            some = where if version is None else root_condition(where, version)
            [(latest,)] = cursor.execute(
                f"SELECT max(time_ms) FROM (SELECT time_ms FROM spans WHERE {some} LIMIT {_PAGE_SPANS})"
            ).fetchall()
            if latest is None:
                return pa.RecordBatch.from_pylist([], TABLES["spans"]).select(COLUMNS)
            where += f" AND time_ms <= {latest}"
            ahead = cursor.sql(
                f"""SELECT trace, size FROM spans WHERE {of_version(where, version)}
                ORDER BY time_ms, trace LIMIT {_PAGE_SPANS}"""
            ).to_arrow_table()
            fitting = pc.sum(pc.less_equal(pc.cumulative_sum(ahead["size"]), _PAGE_BYTES)).as_py()
            first, last = ahead["trace"][0].as_py(), ahead["trace"][max(0, fitting - 1)].as_py()
            where += f" AND time_ms BETWEEN {time_ms(first)} AND {time_ms(last)} AND trace <= '{last}'"
            rows = cursor.sql(f"SELECT {', '.join(COLUMNS)} FROM spans WHERE {of_version(where, version)}")
            # In small pieces, DuckDB reuses its buffers. Large ones cost it new memory from the system every time.
            return rows.to_arrow_table(2048).combine_chunks().to_batches()[0]

    def runs(self) -> list[RunRecord]:
        rows = self._rows(["runs"], "SELECT id, name, created_ns, manifest FROM runs ORDER BY created_ns DESC, id DESC")
        return [RunRecord(run, name, created, json.loads(manifest)) for run, name, created, manifest in rows]

    def run_queries(self, run: str) -> list[RunQuery]:
        rows = self._rows(
            ["run_queries"],
            """SELECT query_id, trace, judgments, metadata, error, details
            FROM run_queries WHERE run = ? ORDER BY number""",
            run,
            within=Selection(run=run),
        )
        return [
            RunQuery(query_id, trace, json.loads(judgments), json.loads(metadata), error, json.loads(details))
            for query_id, trace, judgments, metadata, error, details in rows
        ]

    def feedback(self, traces: Sequence[str]) -> dict[str, dict[str, float]]:
        grades: dict[str, dict[str, float]] = {}
        for trace, document, grade in self._rows(
            ["notes"],
            f"SELECT trace, document, grade FROM {FEEDBACK} WHERE trace IN {ANY_OF} ORDER BY {feedback_order()}",
            json.dumps(list(traces)),
            within=Selection(ids=tuple(traces)),
        ):
            grades.setdefault(trace, {})[document] = grade
        return grades

    def learned(self, traces: Sequence[str]) -> list[Learned]:
        query = f"SELECT {', '.join(Learned._fields)} FROM learned WHERE trace IN {ANY_OF} ORDER BY added_ns"
        rows = self._rows(["learned"], query, json.dumps(list(traces)), within=Selection(ids=tuple(traces)))
        return [Learned(*row) for row in rows]

    def results(self, scope: str, kind: str) -> list[Result]:
        rows = self._rows(
            ["results"],
            "SELECT key, body, created_ns FROM results WHERE scope = ? AND kind = ? ORDER BY created_ns, added_ns",
            scope,
            kind,
        )
        return [Result(scope, kind, key, json.loads(body), created) for key, body, created in rows]

    @retried
    def health(self) -> list[ServiceHealth]:
        query = "SELECT service, count(*) FROM spans WHERE head AND run IS NULL GROUP BY service"
        with self._cursor(["spans"], Selection(production=True), query) as cursor:
            stored = dict(cursor.execute(query).fetchall())
        return self.reported(stored)

    def reported(self, stored: dict[str, int]) -> list[ServiceHealth]:
        """`health`, given each service's number of traces."""
        times: dict[str, list[int]] = defaultdict(list)
        totals: dict[str, Counter[str]] = defaultdict(Counter)
        for service, time_ns, counts in self._rows(
            ["reports"],
            "SELECT service, max(time_ns), arg_max(counts, time_ns) FROM reports GROUP BY service, process ORDER BY 2",
        ):
            times[service].append(time_ns)
            totals[service].update(json.loads(counts))
        return [
            ServiceHealth(
                name, len(times[name]), max(times[name], default=None), dict(totals[name]), stored.get(name, 0)
            )
            for name in sorted({*stored, *times})
        ]

    def sql(self, query: str, *, seconds: float | None = None) -> Iterator[pa.RecordBatch]:
        with self._spill.users_query(), self._cursor(_mentioned(query), query=storable(query)[0]) as cursor:
            yield from _run_select(cursor, query, seconds)

    def dump(self, names: Sequence[str]) -> Iterator[tuple[str, pa.RecordBatch]]:
        if unknown := [name for name in names if name not in TABLES and name not in VIEWS]:
            raise InputError(f"no table or view named {unknown[0]!r}; the views are {', '.join(VIEWS)}")
        with self._cursor(_mentioned(" ".join(names))) as cursor:
            cursor.begin()
            for name in names:
                for batch in _batches(cursor.sql(f"FROM {name}"), 2_048 if name in TABLES else 65_536):
                    yield name, batch

    def ingest(self, body: bytes) -> Receipt:
        receipt: Future[Receipt] = Future()
        self._waiting.append((decode_request(body), receipt))
        # A commit costs as much as dozens of searches, so whoever gets the lock commits for all who are waiting.
        with self._write_lock:
            if not receipt.done():
                while time.monotonic() < self._next_commit and len(self._waiting) < _CROWD:
                    time.sleep(0.01)
                self._next_commit = time.monotonic() + self.commit_gap
                deliveries, futures = zip(*[self._waiting.popleft() for _ in range(len(self._waiting))], strict=True)
                try:
                    for future, result in zip(futures, self.commit(deliveries), strict=True):
                        future.set_result(result)
                except BaseException as error:
                    for future in futures:
                        future.set_exception(error)
        return receipt.result()

    def take_spool(self, commit: Commit | None = None) -> None:
        """On return, every file that was finished before the call is in the store or set aside."""
        if self.spool is not None and not self.read_only:
            with self._spool_lock:
                take(self.spool, commit or self.commit)

    def commit(self, deliveries: Sequence[Delivery]) -> list[Receipt]:
        """Store what several requests brought."""
        # First, or retention could find a future date with no arrival, and take it for an old one.
        if arrived := arrivals(deliveries):
            self._put_results(arrived)
        return [
            Receipt(new, each.offered - new, each.rejected, each.reason)
            for each, new in zip(deliveries, self._keep(deliveries), strict=True)
        ]

    def damage(self) -> list[Damage]:
        return []

    def add_run(self, run: RunRecord, queries: Sequence[RunQuery]) -> None:
        rows = [
            _row(query._asdict(), "judgments", "metadata", "details", run=run.id, number=number)
            for number, query in enumerate(queries)
        ]
        if not self._publish(run.id, table_of("runs", [_row(vars(run), "manifest")]), table_of("run_queries", rows)):
            raise InputError(f"the store already has a run with the id {run.id}")

    def add_learned(self, learned: Sequence[Learned]) -> None:
        now = time.time_ns()
        latest = {(each.trace, each.call, tuple(each.received)): each for each in learned}
        rows = [_row(each._asdict(), added_ns=now + n) for n, each in enumerate(latest.values())]
        self._replace("learned", table_of("learned", rows))

    def put_result(self, result: Result) -> None:
        self._put_results([result])

    def _put_results(self, results: Sequence[Result]) -> None:
        rows = [_row(vars(each), "body", added_ns=time.time_ns()) for each in results]
        self._replace("results", table_of("results", rows))

    @retried
    def discard_run(self, run: str) -> None:
        with self._cursor(["spans"], Selection(run=run)) as cursor:
            begun = cursor.execute("SELECT 1 FROM spans WHERE run = ? LIMIT 1", storable(run)).fetchall()
        if begun:
            with self._erasing() as (cursor, erase):
                discard_run(cursor, erase, run)

    @retried
    def delete_results(self, scope: str, kind: str) -> None:
        with self._erasing(["results"]) as (_, erase):
            erase("results", "scope = ? AND kind = ?", storable(scope, kind))

    @abstractmethod
    def _cursor(
        self, tables: Collection[str], within: Selection = EVERY, query: str = ""
    ) -> AbstractContextManager[Cursor]:
        """It has at least these tables and views, with at least the rows about these traces.

        If it is for one `query`, it may lack the values that this does not read.
        """

    @abstractmethod
    def _keep(self, deliveries: Sequence[Delivery]) -> list[int]:
        """Make their spans durable, and say how many of each are new."""

    @abstractmethod
    def _publish(self, run: str, record: pa.Table, queries: pa.Table) -> bool:
        """False, with nothing written, if the run is there already."""

    @abstractmethod
    def _replace(self, table: str, rows: pa.Table) -> None:
        """Add rows in place of any with the same `schema.KEYS`."""

    @abstractmethod
    def check(self) -> None:
        """Raises Unavailable unless the store can do its work."""

    @abstractmethod
    def _erasing(self, tables: Collection[str] = TABLES) -> AbstractContextManager[tuple[Cursor, Erase]]:
        """What is erased goes all at once, when the block ends well."""

    @abstractmethod
    def delete(self, deletion: Deletion) -> Removed: ...

    @abstractmethod
    def prune(self, retention: Retention) -> Removed: ...


def _run_select(cursor: Cursor, query: str, seconds: float | None) -> Iterator[pa.RecordBatch]:
    """A user's SQL, which can neither change the store nor reach past it. `seconds` lasts until its last row."""
    timer = threading.Timer(seconds or 0, cursor.interrupt)
    started = time.monotonic()
    if seconds:
        timer.start()
    try:
        check_select(cursor, query)
        for name in FUNCTIONS.keys() & _words(query):
            cursor.execute(f"CREATE TEMP MACRO {name}{FUNCTIONS[name]}")
        yield from _batches(cursor.execute("BEGIN TRANSACTION READ ONLY").sql(query), 8_192)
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


def _batches(result: duckdb.DuckDBPyRelation, rows: int) -> Iterator[pa.RecordBatch]:
    """A result in parts. One with no rows is one empty part, which still names the columns."""
    # DuckDB 1.5 renamed it.
    with getattr(result, "to_arrow_reader" if DUCKDB >= (1, 5) else "fetch_arrow_reader")(rows) as reader:
        yield next(reader, pa.RecordBatch.from_pylist([], reader.schema))
        yield from reader


def check_select(cursor: Cursor, query: str) -> None:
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
