"""The store in one DuckDB file, owned by this process."""

from __future__ import annotations

import contextlib
import json
import math
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from ranktrace.internal import FILE_MODE, InputError, spool_folder
from ranktrace_collector.ingest.request import Delivery
from ranktrace_collector.store import deletion as _deletion
from ranktrace_collector.store import staging
from ranktrace_collector.store.arrow import span_table, table_of
from ranktrace_collector.store.database import RESERVE, Cursor, Database, insert, used_bytes
from ranktrace_collector.store.interface import Deletion, Removed, Retention, Selection, Unavailable
from ranktrace_collector.store.local import ANY_OF, EVERY, LocalStore, among
from ranktrace_collector.store.schema import KEYS

_SIZES = "(SELECT time_ms, size, run FROM spans UNION ALL SELECT start_ns // 1000000, size, NULL FROM staged)"


@contextlib.contextmanager
def erasing(database: Database) -> Iterator[tuple[Cursor, _deletion.Erase]]:
    with database.transaction() as cursor:

        def erase(table: str, condition: str, parameters: Any = None) -> None:
            cursor.execute(f"DELETE FROM {table} WHERE {condition}", parameters)

        yield cursor, erase


def delete(database: Database, spool: Path | None, deletion: Deletion) -> Removed:
    unfinished = Path(f"{database.path}.deleting")
    with database.write_lock:
        resumed = unfinished.exists()
        with erasing(database) as (cursor, erase):
            traces, runs = _deletion.delete(cursor, erase, spool, deletion)
            unfinished.touch(FILE_MODE)
        try:
            database.rewrite()
        except InputError as error:
            raise InputError(f"{error}. {_deletion.UNFINISHED}") from None
        unfinished.unlink()
        return Removed(traces, runs, reclaim(database), resumed)


def prune(database: Database, retention: Retention) -> Removed:
    with erasing(database) as (cursor, erase):
        traces = _deletion.discard_abandoned(cursor, erase)
    if retention.max_age_ms is not None:
        traces += _delete_before(database, _deletion.ago(retention.max_age_ms))
        traces += _delete_after(database, retention.max_age_ms)
    used = reclaim(database)
    if retention.max_bytes is not None and used > retention.max_bytes:
        traces += _delete_after(database, 0)
        used = reclaim(database)
    if retention.max_bytes is not None and used > retention.max_bytes:
        traces += _delete_excess(database, used, retention.max_bytes)
        used = reclaim(database)
    return Removed(traces, (), used)


def _delete_excess(database: Database, used: int, limit: int) -> int:
    with database.cursor() as cursor:
        (total,) = cursor.execute(f"SELECT coalesce(sum(size), 0) FROM {_SIZES}").fetchall()[0]
        # Deleted rows hold their space until their whole row group goes or their last reader ends. Chasing that space
        # would empty the store, so the traces are never taken to need more than they did on the wire.
        if (needed := min(used, total)) <= limit:
            return 0
        (last,) = cursor.execute(
            f"""SELECT max(time_ms) FROM (
                SELECT time_ms, sum(bytes) OVER (ORDER BY time_ms) - bytes AS earlier
                FROM (SELECT time_ms, sum(size) AS bytes FROM {_SIZES} WHERE run IS NULL GROUP BY time_ms)
            ) WHERE earlier < ?""",
            [math.ceil((1 - 0.95 * limit / needed) * total)],
        ).fetchall()[0]
    return 0 if last is None else _delete_before(database, last + 1)


def _delete_before(database: Database, time_ms: int) -> int:
    with erasing(database) as (cursor, erase):
        traces = _deletion.erase_about_older(cursor, erase, time_ms)
        erase("spans", _deletion.older(time_ms))
    return traces


def _delete_after(database: Database, age_ms: int) -> int:
    with erasing(database) as (cursor, erase):
        return _deletion.erase_later(cursor, erase, age_ms)


def reclaim(database: Database) -> int:
    """Free the blocks of deleted rows, and give the bytes still in use."""
    with database.write_lock, database.cursor() as cursor:
        # A reader that can still see deleted rows puts this off until the next checkpoint.
        with contextlib.suppress(duckdb.TransactionException):
            cursor.execute("CHECKPOINT")
        return used_bytes(cursor)


class FileStore(LocalStore):
    def __init__(self, database: Database) -> None:
        super().__init__(
            database.write_lock, database.spill, read_only=database.read_only, spool=spool_folder(database.path)
        )
        self.database = database
        self._foreign: bool | None = None
        """Whether other instrumentation's spans may be here. If not, our own need no look at them."""

    def _cursor(self, tables: Collection[str], within: Selection = EVERY) -> AbstractContextManager[Cursor]:
        return self.database.cursor()

    def _keep(self, deliveries: Sequence[Delivery]) -> list[int]:
        with self.database.transaction() as cursor:
            self._check_room()
            sizes = [envelope.size for delivery in deliveries for _, envelope in delivery.spans]
            self.database.note_spans(len(sizes), sum(sizes))
            counts = zip(
                _add_spans(cursor, deliveries),
                self._stage(cursor, deliveries),
                _add_feedback(cursor, deliveries),
                _add_reports(cursor, deliveries),
                strict=True,
            )
        return list(map(sum, counts))

    def _stage(self, cursor: Cursor, deliveries: Sequence[Delivery]) -> list[int]:
        if self._foreign is None:
            self._foreign = staging.holds_foreign(cursor)
        self._foreign = self._foreign or staging.brings_foreign(deliveries)
        return staging.stage(cursor, deliveries, lambda made: _add_spans(cursor, [made]), foreign=self._foreign)

    def check(self) -> None:
        self._rows((), "FROM ranktrace")
        if not self.read_only:
            self._check_room()

    def _check_room(self) -> None:
        if shutil.disk_usage(self.database.path.parent).free < RESERVE:
            raise Unavailable(f"the store's disk has under {RESERVE >> 20} MiB free; make room or prune the store")

    def _publish(self, run: str, record: pa.Table, queries: pa.Table) -> bool:
        with self.database.transaction() as cursor:
            if new := not cursor.execute("FROM runs WHERE id = ?", [run]).fetchall():
                insert(cursor, "runs", record)
                insert(cursor, "run_queries", queries)
        return new

    def _replace(self, table: str, rows: pa.Table) -> None:
        same = " AND ".join(f"{table}.{column} = fresh.{column}" for column in KEYS[table])
        with self.database.transaction() as cursor:
            cursor.register("fresh", rows).execute(f"DELETE FROM {table} USING fresh WHERE {same}")
            insert(cursor, table, rows)

    def discard_run(self, run: str) -> None:
        with erasing(self.database) as (cursor, erase):
            _deletion.discard_run(cursor, erase, run)

    def delete_results(self, scope: str, kind: str) -> None:
        with erasing(self.database) as (_, erase):
            _deletion.delete_results(erase, scope, kind)

    def delete(self, deletion: Deletion) -> Removed:
        return delete(self.database, self.spool, deletion)

    def prune(self, retention: Retention) -> Removed:
        return prune(self.database, retention)


def _add_spans(cursor: Cursor, deliveries: Sequence[Delivery]) -> list[int]:
    counts = [0] * len(deliveries)
    if not (traces := {lineage.trace for delivery in deliveries for lineage, _ in delivery.spans}):
        return counts
    seen = set(cursor.execute(f"SELECT trace, position FROM spans WHERE {among(traces)}").fetchall())
    headless = traces.difference(trace for trace, _ in seen)
    spans, heads = [], []
    for number, delivery in enumerate(deliveries):
        for span in delivery.spans:
            if (key := span[0][:2]) not in seen:
                seen.add(key)
                spans.append(span)
                heads.append(key[0] in headless)
                headless.discard(key[0])
                counts[number] += 1
    if spans:
        insert(cursor, "spans", span_table(spans, heads))
    return counts


def _add_feedback(cursor: Cursor, deliveries: Sequence[Delivery]) -> list[int]:
    counts = [0] * len(deliveries)
    if not (notes := [note for delivery in deliveries for note in delivery.feedback]):
        return counts
    stored = cursor.execute(
        f"SELECT id FROM notes WHERE trace >= ? AND id IN {ANY_OF}",
        [min(note.trace for note in notes), json.dumps([note.id for note in notes])],
    )
    seen = {note for (note,) in stored.fetchall()}
    rows = []
    for number, delivery in enumerate(deliveries):
        for note in delivery.feedback:
            if note.id not in seen:
                seen.add(note.id)
                rows.append(note)
                counts[number] += 1
    insert(cursor, "notes", table_of("notes", rows))
    return counts


def _add_reports(cursor: Cursor, deliveries: Sequence[Delivery]) -> list[int]:
    counts = [0] * len(deliveries)
    if not (processes := [report.process for delivery in deliveries for report in delivery.reports]):
        return counts
    stored = cursor.execute(
        f"SELECT service, process, time_ns, rowid FROM reports WHERE process IN {ANY_OF}", [json.dumps(processes)]
    ).fetchall()
    times = {row[:2]: row[2] for row in stored}
    latest = {}
    for number, delivery in enumerate(deliveries):
        for report in delivery.reports:
            if report.time_ns > times.get(report[:2], -1):
                times[report[:2]], latest[report[:2]] = report.time_ns, report
                counts[number] += 1
    if replaced := [str(row[3]) for row in stored if row[:2] in latest]:
        cursor.execute(f"DELETE FROM reports WHERE rowid IN ({', '.join(replaced)})")
    insert(cursor, "reports", table_of("reports", latest.values()))
    return counts
