"""A store that this process reads and writes itself: SQL over the tables of `schema`, wherever their rows are kept."""

from __future__ import annotations

import json
import re
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ranktrace.internal import TRACE_ID, InputError, Trace
from ranktrace_collector.ingest.request import Delivery, decode_request
from ranktrace_collector.store import arrivals, user_sql
from ranktrace_collector.store.arrow import COLUMNS, future_ms, storable, table_of, time_ms, traces_by_page
from ranktrace_collector.store.database import Cursor, Spill
from ranktrace_collector.store.interface import (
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
    TraceSummary,
)
from ranktrace_collector.store.schema import COMPLETE, LISTED, TABLES, VIEWS

_PAGE_SPANS = 18_000
_PAGE_BYTES = 32 << 20
_MAX_RANGES = 8
_NEAR_MS = 1_000

EVERY = Selection()
TRACES = ("spans", "runs")
"""The tables that a selection of traces reads."""

ANY_OF = "(SELECT unnest(from_json(?, '[\"VARCHAR\"]')))"
"""The strings of a JSON list. Binding a Python list takes far longer."""


def among(traces: Iterable[str]) -> str:
    """A condition on `spans` that zone maps can answer: a few ranges of time, split at the widest gaps."""
    ids = sorted(filter(TRACE_ID.fullmatch, set(traces)))
    if not ids:
        return "false"
    times = [time_ms(trace) for trace in ids]
    gaps = sorted(((b - a, a, b) for a, b in pairwise(times) if b - a > _NEAR_MS), reverse=True)[: _MAX_RANGES - 1]
    edges = sorted([times[0], times[-1], *(edge for _, *ends in gaps for edge in ends)])
    ranges = " OR ".join(f"time_ms BETWEEN {a} AND {b}" for a, b in zip(edges[::2], edges[1::2], strict=True))
    return f"({ranges}) AND trace IN (SELECT unnest(string_split('{','.join(ids)}', ',')))"


def newest_first() -> str:
    """An order of `spans`. Those dated in the future come last, or they would hide all that arrives until then."""
    return f"time_ms > {future_ms()}, time_ms DESC, trace DESC"


def feedback_order() -> str:
    """An order of `notes` in which the last one stands. One dated in the future must not overrule its corrections."""
    return f"kind = 'judgment', time_ns // 1000000 <= {future_ms()}, time_ns, id"


def _where(selection: Selection, *, listing: bool) -> tuple[str, list[Any]]:
    given = {
        "run = ?": selection.run,
        "service = ?": selection.service,
        "pipeline = ?": selection.pipeline,
        "time_ms >= ?": selection.since_ms,
        "time_ms < ?": selection.until_ms,
    }
    given = {condition: value for condition, value in given.items() if value is not None}
    conditions = list(given)
    if selection.production:
        conditions.append("run IS NULL")
    elif listing or (selection.run is None and selection.ids is None):
        conditions.append(LISTED)
    if selection.ids is not None:
        conditions.append(among(selection.ids))
    return " AND ".join(conditions), storable(*given.values())


def following(selection: Selection, after: str) -> Selection:
    """From the time of `after`, which is a trace's id or empty."""
    if after and not TRACE_ID.fullmatch(after):
        raise InputError("a page follows a trace id")
    return replace(selection, since_ms=max(selection.since_ms or 0, time_ms(after or "0")))


def _mentioned(query: str) -> Collection[str]:
    """Every table and view that a query may read, and perhaps more."""
    words = set(re.findall(r"\w+", query.lower()))
    words.update(*(re.findall(r"\w+", VIEWS[name]) for name in VIEWS.keys() & words))
    listing = words & {"show", "describe", "information_schema", "duckdb_views", "duckdb_columns", "sqlite_master"}
    known = TABLES.keys() | VIEWS.keys()
    return known if listing else known & words


class Reader(ABC):
    @abstractmethod
    def _cursor(self, tables: Collection[str], within: Selection = EVERY) -> AbstractContextManager[Cursor]:
        """It has at least these tables and views, with at least the rows about these traces."""

    def _rows(
        self, tables: Collection[str], query: str, *parameters: Any, within: Selection = EVERY
    ) -> list[tuple[Any, ...]]:
        with self._cursor(tables, within) as cursor:
            return cursor.execute(query, storable(*parameters)).fetchall()

    def summaries(self, selection: Selection, limit: int) -> tuple[int, list[TraceSummary]]:
        where, parameters = _where(selection, listing=True)
        order = newest_first() if selection.until_ms is None else "time_ms DESC, trace DESC"
        with self._cursor(TRACES, selection) as cursor:
            cursor.begin()
            (total,) = cursor.execute(f"SELECT count(*) FROM spans WHERE head AND {where}", parameters).fetchall()[0]
            newest = cursor.execute(
                f"SELECT trace FROM spans WHERE head AND {where} ORDER BY {order} LIMIT ?",
                [*parameters, max(0, min(limit, total))],
            ).fetchall()
            rows = cursor.execute(f"""
                SELECT trace, any_value(otel_trace_id), any_value(service), any_value(pipeline), any_value(query),
                    {COMPLETE}, coalesce(min(start_ns) FILTER (position = -1), min(start_ns)),
                    min((end_ns - start_ns) / 1e6) FILTER (position = -1), min(error) FILTER (position = -1),
                    any_value(run), any_value(query_id)
                FROM spans WHERE {among(trace for (trace,) in newest)} GROUP BY trace""").fetchall()
        found = {row[0]: TraceSummary(*row) for row in rows}
        return total, [found[trace] for (trace,) in newest]

    def traces(self, selection: Selection) -> Iterator[list[Trace]]:
        return traces_by_page(lambda after: self.page(selection, after))

    def page(self, selection: Selection, after: str) -> pa.RecordBatch:
        """Every span of the next few selected traces whose ids follow `after`, which is an id or empty."""
        selection = following(selection, after)
        where, parameters = _where(selection, listing=False)
        where += f" AND trace > '{after}'"
        with self._cursor(TRACES, selection) as cursor:
            cursor.begin()
            # The first spans in time are no later than any so many. Without this, each page would sort all the rest.
            [(latest,)] = cursor.execute(
                f"SELECT max(time_ms) FROM (SELECT time_ms FROM spans WHERE {where} LIMIT {_PAGE_SPANS})", parameters
            ).fetchall()
            if latest is None:
                return pa.RecordBatch.from_pylist([], TABLES["spans"]).select(COLUMNS)
            where += f" AND time_ms <= {latest}"
            ahead = cursor.sql(
                f"SELECT trace, size FROM spans WHERE {where} ORDER BY time_ms, trace LIMIT {_PAGE_SPANS}",
                params=parameters,
            ).to_arrow_table()
            fitting = pc.sum(pc.less_equal(pc.cumulative_sum(ahead["size"]), _PAGE_BYTES)).as_py()
            first, last = ahead["trace"][0].as_py(), ahead["trace"][max(0, fitting - 1)].as_py()
            where += f" AND time_ms BETWEEN {time_ms(first)} AND {time_ms(last)} AND trace <= '{last}'"
            rows = cursor.sql(f"SELECT {', '.join(COLUMNS)} FROM spans WHERE {where}", params=parameters)
            return rows.to_arrow_table().combine_chunks().to_batches()[0]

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
            f"SELECT trace, document, grade FROM notes WHERE trace IN {ANY_OF} ORDER BY {feedback_order()}",
            json.dumps(list(traces)),
            within=Selection(ids=tuple(traces)),
        ):
            grades.setdefault(trace, {})[document] = grade
        return grades

    def learned(self, traces: Sequence[str]) -> list[Learned]:
        rows = self._rows(
            ["learned"],
            f"SELECT trace, call, received, output, scores FROM learned WHERE trace IN {ANY_OF} ORDER BY added_ns",
            json.dumps(list(traces)),
            within=Selection(ids=tuple(traces)),
        )
        return [Learned(*row) for row in rows]

    def results(self, scope: str, kind: str) -> list[Result]:
        rows = self._rows(
            ["results"],
            "SELECT key, body, created_ns FROM results WHERE scope = ? AND kind = ? ORDER BY created_ns, added_ns",
            scope,
            kind,
        )
        return [Result(scope, kind, key, json.loads(body), created) for key, body, created in rows]

    def health(self) -> list[ServiceHealth]:
        query = "SELECT service, count(*) FROM spans WHERE head AND run IS NULL GROUP BY service"
        return self.reported(dict(self._rows(["spans"], query, within=Selection(production=True))))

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
        with self._cursor(_mentioned(query)) as cursor:
            yield from user_sql.run(cursor, storable(query)[0], seconds)

    def dump(self, names: Sequence[str]) -> Iterator[tuple[str, pa.RecordBatch]]:
        if unknown := [name for name in names if name not in TABLES and name not in VIEWS]:
            raise InputError(f"no table or view named {unknown[0]!r}; the views are {', '.join(VIEWS)}")
        with self._cursor(_mentioned(" ".join(names))) as cursor:
            cursor.begin()
            for name in names:
                for batch in user_sql.batches(cursor.sql(f"FROM {name}"), 2_048 if name in TABLES else 65_536):
                    yield name, batch


_CROWD = 32
"""Requests that are not kept waiting for others. A collector has 40 threads to wait on."""


def _json(value: Any) -> str:
    return json.dumps(value, default=dict)


class LocalStore(Reader):
    def __init__(
        self, write_lock: AbstractContextManager[Any], spill: Spill, *, read_only: bool, spool: Path | None
    ) -> None:
        self.read_only, self.spool, self._spill = read_only, spool, spill
        self.commit_gap = 0.0
        """Seconds from one commit to the next, for a store in which many small ones are dear."""
        self._write_lock, self._next_commit = write_lock, 0.0
        self._waiting: deque[tuple[Delivery, Future[Receipt]]] = deque()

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

    def commit(self, deliveries: Sequence[Delivery]) -> list[Receipt]:
        """Store what several requests brought."""
        # First, or retention could find a future date with no arrival, and take it for an old one.
        if (arrived := arrivals.rows(deliveries)).num_rows:
            self._replace("results", arrived)
        return [
            Receipt(new, each.offered - new, each.rejected, each.reason)
            for each, new in zip(deliveries, self._keep(deliveries), strict=True)
        ]

    def sql(self, query: str, *, seconds: float | None = None) -> Iterator[pa.RecordBatch]:
        with self._spill.users_query():
            yield from super().sql(query, seconds=seconds)

    def damage(self) -> list[Damage]:
        return []

    def add_run(self, run: RunRecord, queries: Sequence[RunQuery]) -> None:
        rows = [
            (run.id, number, q.query_id, q.trace, _json(q.judgments), _json(q.metadata), q.error, _json(q.details))
            for number, q in enumerate(queries)
        ]
        record = table_of("runs", [(run.id, run.name, run.created_ns, _json(run.manifest))])
        if not self._publish(run.id, record, table_of("run_queries", rows)):
            raise InputError(f"the store already has a run with the id {run.id}")

    def add_learned(self, learned: Sequence[Learned]) -> None:
        now = time.time_ns()
        latest = {(each.trace, each.call, tuple(each.received)): each for each in learned}
        self._replace("learned", table_of("learned", [(*each, now + n) for n, each in enumerate(latest.values())]))

    def put_result(self, result: Result) -> None:
        row = (*storable(result.scope, result.kind, result.key), _json(result.body), result.created_ns, time.time_ns())
        self._replace("results", table_of("results", [row]))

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
    def discard_run(self, run: str) -> None: ...

    @abstractmethod
    def delete_results(self, scope: str, kind: str) -> None: ...

    @abstractmethod
    def delete(self, deletion: Deletion) -> Removed: ...

    @abstractmethod
    def prune(self, retention: Retention) -> Removed: ...
