"""The store in one DuckDB file, which this process holds."""

from __future__ import annotations

import contextlib
import json
import math
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pyarrow as pa

from ranktrace.internal import FILE_MODE, InputError, spool_folder
from ranktrace_collector.ingest.request import Delivery
from ranktrace_collector.store import deletion as _deletion
from ranktrace_collector.store import staging
from ranktrace_collector.store.arrow import span_table, table_of
from ranktrace_collector.store.database import RESERVE, Cursor, Database, insert
from ranktrace_collector.store.interface import Deletion, Removed, Retention, Selection, Unavailable
from ranktrace_collector.store.local import EVERY, LocalStore
from ranktrace_collector.store.schema import ANY_OF, KEYS, TABLES, among

_SIZES = "(SELECT time_ms, size, run FROM spans UNION ALL SELECT start_ns // 1000000, size, NULL FROM staged)"


class FileStore(LocalStore):
    def __init__(self, database: Database) -> None:
        super().__init__(
            database.write_lock, database.spill, read_only=database.read_only, spool=spool_folder(database.path)
        )
        self.database = database
        self._imported: bool | None = None
        """Whether other instrumentation's spans may be here. If not, our own need no look at them."""

    def _cursor(
        self, tables: Collection[str], within: Selection = EVERY, query: str = ""
    ) -> AbstractContextManager[Cursor]:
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
        if self._imported is None:
            self._imported = bool(cursor.execute("SELECT 1 FROM staged WHERE piece IS NOT NULL LIMIT 1").fetchall())
        self._imported = self._imported or any(span.imported for each in deliveries for span in each.staged)
        return staging.stage(cursor, deliveries, lambda made: _add_spans(cursor, [made]), imported=self._imported)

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

    @contextlib.contextmanager
    def _erasing(self, tables: Collection[str] = TABLES) -> Iterator[tuple[Cursor, _deletion.Erase]]:
        with self.database.transaction() as cursor:

            def erase(table: str, condition: str, parameters: Any = None) -> None:
                cursor.execute(f"DELETE FROM {table} WHERE {condition}", parameters)

            yield cursor, erase

    def delete(self, deletion: Deletion) -> Removed:
        unfinished = Path(f"{self.database.path}.deleting")
        with self.database.write_lock:
            resumed = unfinished.exists()
            with self._erasing() as (cursor, erase):
                traces, runs = _deletion.delete(cursor, erase, self.spool, deletion)
                unfinished.touch(FILE_MODE)
            try:
                self.database.rewrite()
            except InputError as error:
                raise InputError(f"{error}. {_deletion.UNFINISHED}") from None
            unfinished.unlink()
            return Removed(traces, runs, self.database.reclaim(), resumed)

    def prune(self, retention: Retention) -> Removed:
        with self._erasing() as (cursor, erase):
            traces = _deletion.discard_abandoned(cursor, erase)
        if retention.max_age_ms is not None:
            traces += self._delete_before(_deletion.ago(retention.max_age_ms))
            traces += self._delete_after(retention.max_age_ms)
        used = self.database.reclaim()
        if retention.max_bytes is not None and used > retention.max_bytes:
            traces += self._delete_after(0)
            used = self.database.reclaim()
        if retention.max_bytes is not None and used > retention.max_bytes:
            traces += self._delete_excess(used, retention.max_bytes)
            used = self.database.reclaim()
        return Removed(traces, (), used)

    def _delete_excess(self, used: int, limit: int) -> int:
        [(total,)] = self._rows((), f"SELECT coalesce(sum(size), 0) FROM {_SIZES}")
        # Deleted rows hold their space until their whole row group goes or their last reader ends. Chasing that space
        # would empty the store, so the traces are never taken to need more than they did on the wire.
        if (needed := min(used, total)) <= limit:
            return 0
        query = f"""SELECT max(time_ms) FROM (
                SELECT time_ms, sum(bytes) OVER (ORDER BY time_ms) - bytes AS earlier
                FROM (SELECT time_ms, sum(size) AS bytes FROM {_SIZES} WHERE run IS NULL GROUP BY time_ms)
            ) WHERE earlier < ?"""
        [(last,)] = self._rows((), query, math.ceil((1 - 0.95 * limit / needed) * total))
        return 0 if last is None else self._delete_before(last + 1)

    def _delete_before(self, time_ms: int) -> int:
        with self._erasing() as (cursor, erase):
            traces = _deletion.erase_about_older(cursor, erase, time_ms)
            erase("spans", _deletion.older(time_ms))
        return traces

    def _delete_after(self, age_ms: int) -> int:
        with self._erasing() as (cursor, erase):
            return _deletion.erase_later(cursor, erase, age_ms)


def _add_spans(cursor: Cursor, deliveries: Sequence[Delivery]) -> list[int]:
    counts = [0] * len(deliveries)
    if not (traces := {lineage.trace for delivery in deliveries for lineage, _ in delivery.spans}):
        return counts
    seen = set(cursor.execute(f"SELECT trace, position FROM spans WHERE {among(traces)}").fetchall())
    headless = traces.difference(trace for trace, _ in seen)
    spans, heads = [], []
    for number, delivery in enumerate(deliveries):
        for span in delivery.spans:
            if (key := span[0].key) not in seen:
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
                rows.append(vars(note))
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
            if report.time_ns > times.get(key := (report.service, report.process), -1):
                times[key], latest[key] = report.time_ns, report
                counts[number] += 1
    if replaced := [str(row[3]) for row in stored if row[:2] in latest]:
        cursor.execute(f"DELETE FROM reports WHERE rowid IN ({', '.join(replaced)})")
    insert(cursor, "reports", table_of("reports", [each._asdict() for each in latest.values()]))
    return counts
