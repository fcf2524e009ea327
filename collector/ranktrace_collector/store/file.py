"""The store in one DuckDB file, which this process holds."""

from __future__ import annotations

import contextlib
import json
import math
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ranktrace.internal import FILE_MODE, InputError, spool_folder
from ranktrace_collector.ingest.request import Delivery
from ranktrace_collector.store import deletion as _deletion
from ranktrace_collector.store import staging
from ranktrace_collector.store.arrow import span_table, table_of
from ranktrace_collector.store.database import RESERVE, ROW_GROUP, Cursor, Database, insert
from ranktrace_collector.store.interface import Deletion, Removed, Retention, Selection, Unavailable, time_ms
from ranktrace_collector.store.journal import Journal, rows_of
from ranktrace_collector.store.local import EVERY, LocalStore
from ranktrace_collector.store.schema import ANY_OF, KEYS, TABLES, among, create_views

_SIZES = "(SELECT time_ms, size, run FROM spans UNION ALL SELECT start_ns // 1000000, size, NULL FROM staged)"
_AHEAD_MS = 600_000
_WRITER_SECONDS = 0.5
"""How long a read waits for its turn to take the journal in."""


class FileStore(LocalStore):
    def __init__(self, database: Database) -> None:
        super().__init__(
            database.write_lock, database.spill, read_only=database.read_only, spool=spool_folder(database.path)
        )
        self.database = database
        self._imported: bool | None = None
        """Whether other instrumentation's spans may be here. If not, our own need no look at them."""
        self.journal_bytes = 0
        """Small commits gather in the journal, until it holds this much or a row group, or the store is read."""
        self._journal = Journal(database)
        self._in_doubt = self._journal.exists
        """Whether the file may have some of the journal's rows already."""
        self._vacant = range(0)
        """Milliseconds of which the file has no trace."""
        self._reads: set[object] = set()

    def close(self) -> None:
        # What cannot be taken in now stays in the journal, for the next open.
        with contextlib.suppress(Unavailable):
            self._take_journal()

    def size(self) -> int:
        return self.database.size() + self._journal.size

    @contextlib.contextmanager
    def _cursor(self, tables: Collection[str], within: Selection = EVERY, query: str = "") -> Iterator[Cursor]:
        self._reads.add(read := object())
        try:
            records = self._left_in_journal()
            with self.database.cursor() as cursor:
                if records:
                    # The store is read-only, its disk is full or a writer is busy, and reads must go on.
                    rows = rows_of(records)
                    cursor.register("journal", rows)
                    cursor.execute(f"CREATE TEMP VIEW spans AS FROM store.spans UNION ALL BY NAME {_unstored(rows)}")
                    cursor.execute(";".join(create_views("TEMP")))
                yield cursor
        finally:
            self._reads.remove(read)

    def _left_in_journal(self) -> Sequence[memoryview]:
        """Its records, after an attempt to take them in."""
        if not (self._journal.records and self.database.write_lock.acquire(timeout=_WRITER_SECONDS)):
            return self._journal.records
        try:
            with contextlib.suppress(Unavailable):
                self._take_journal()
            return self._journal.records
        finally:
            self.database.write_lock.release()

    def _take_journal(self, *, whole_groups: bool = False) -> None:
        """DuckDB compresses whole row groups straight into the file. Others it logs first, for half as much again."""
        with self.database.write_lock:
            if self.read_only or not self._journal.exists:
                return
            rest = None
            if self._journal.records:
                in_doubt, self._in_doubt, self._vacant = self._in_doubt, True, range(0)
                rows = rows_of(self._journal.records)
                with self.database.transaction() as cursor:
                    if in_doubt:
                        rows = cursor.register("journal", rows).sql(_unstored(rows)).to_arrow_table()
                    if whole_groups and (taken := len(rows) - len(rows) % ROW_GROUP):
                        rows, rest = rows[:taken], rows[taken:]
                    self.database.note_spans(len(rows), pc.sum(rows["size"], min_count=0).as_py())
                    insert(cursor, "spans", rows.combine_chunks())
            self._journal.replace(rest) if rest else self._journal.clear()
            self._in_doubt = False

    @contextlib.contextmanager
    def _changing_spans(self) -> Iterator[Cursor]:
        """A transaction with every span in the file, and none in the journal."""
        with self.database.write_lock:
            self._take_journal()
            self._vacant = range(0)
            with self.database.transaction() as cursor:
                yield cursor

    def _keep(self, deliveries: Sequence[Delivery]) -> list[int]:
        sizes = [envelope.size for delivery in deliveries for _, envelope in delivery.spans]
        with self.database.write_lock:
            if sum(sizes) < self.journal_bytes // 4 and not self._needs_staging(deliveries):
                self._check_room()
                counts = [self._append(deliveries)]
                if any(each.feedback or each.reports for each in deliveries):
                    with self.database.transaction() as cursor:
                        counts += _add_feedback(cursor, deliveries), _add_reports(cursor, deliveries)
            else:
                with self._changing_spans() as cursor:
                    self._check_room()
                    self.database.note_spans(len(sizes), sum(sizes))
                    steps = _add_spans, self._stage, _add_feedback, _add_reports
                    counts = [step(cursor, deliveries) for step in steps]
        return list(map(sum, zip(*counts, strict=True)))

    def _needs_staging(self, deliveries: Sequence[Delivery]) -> bool:
        if self._imported is None:
            with self.database.cursor() as cursor:
                self._imported = _has_imported(cursor)
        return self._imported or not all(span.plain for each in deliveries for span in each.staged)

    def _append(self, deliveries: Sequence[Delivery]) -> list[int]:
        journal = self._journal
        if journal.size >= self.journal_bytes or len(journal.keys) >= ROW_GROUP:
            # A row group may end inside a search, and a read that has begun would not look for the rest in the journal.
            self._take_journal(whole_groups=not self._reads)
        traces = _traces(deliveries)
        seen = self._in_file(traces)
        begun = traces & journal.traces
        if begun:
            seen |= {span.key for each in deliveries for span, _ in each.spans} & journal.keys
        rows, counts = _new_rows(deliveries, seen, begun)
        if rows:
            journal.append(rows)
        return counts

    def _in_file(self, traces: set[str]) -> set[tuple[str, int]]:
        """As a rule they are newer than all that the file has, so one look serves for many requests."""
        if not traces:
            return set()
        first, last = time_ms(min(traces)), time_ms(max(traces))
        if first in self._vacant and last in self._vacant:
            return set()
        with self.database.cursor() as cursor:
            keys, end = _stored_keys(cursor, traces), last + _AHEAD_MS
            if last not in self._vacant:
                query = f"SELECT coalesce(min(time_ms), {end}) FROM spans WHERE time_ms BETWEEN {last} AND {end}"
                self._vacant = range(last, cursor.execute(query).fetchall()[0][0])
        return keys

    def _stage(self, cursor: Cursor, deliveries: Sequence[Delivery]) -> list[int]:
        if self._imported is None:
            self._imported = _has_imported(cursor)
        self._imported = self._imported or any(span.imported for each in deliveries for span in each.staged)
        return staging.stage(cursor, deliveries, lambda made: _add_spans(cursor, [made]), imported=self._imported)

    def check(self) -> None:
        with self.database.cursor() as cursor:
            cursor.execute("FROM ranktrace").fetchall()
        if not self.read_only:
            self._check_room()

    def _check_room(self) -> None:
        if shutil.disk_usage(self.database.path.parent).free < RESERVE:
            raise Unavailable(f"the store's disk has under {RESERVE >> 20} MiB free; make room or prune the store")

    def _publish(self, run: str, record: pa.Table, queries: pa.Table) -> bool:
        # Whoever finds the run in the file must find its spans there too.
        with self._changing_spans() as cursor:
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
        with self._changing_spans() as cursor:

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


def _has_imported(cursor: Cursor) -> bool:
    return bool(cursor.execute("SELECT 1 FROM staged WHERE piece IS NOT NULL LIMIT 1").fetchall())


def _unstored(rows: pa.Table) -> str:
    """A query for those of the rows, registered as `journal`, that the file lacks."""
    stored = f"SELECT trace, position FROM store.spans WHERE {among(rows['trace'].unique().to_pylist())}"
    return f"FROM journal ANTI JOIN ({stored}) USING (trace, position)"


def _traces(deliveries: Sequence[Delivery]) -> set[str]:
    return {lineage.trace for delivery in deliveries for lineage, _ in delivery.spans}


def _stored_keys(cursor: Cursor, traces: set[str]) -> set[tuple[str, int]]:
    return set(cursor.execute(f"SELECT trace, position FROM spans WHERE {among(traces)}").fetchall())


def _new_rows(
    deliveries: Sequence[Delivery], seen: set[tuple[str, int]], begun: set[str]
) -> tuple[pa.Table | None, list[int]]:
    """The spans whose keys were not `seen`, and how many each delivery has. `begun` are more traces with a head."""
    headed = begun.union(trace for trace, _ in seen)
    spans, heads, counts = [], [], [0] * len(deliveries)
    for number, delivery in enumerate(deliveries):
        for span in delivery.spans:
            if (key := span[0].key) not in seen:
                seen.add(key)
                spans.append(span)
                heads.append(key[0] not in headed)
                headed.add(key[0])
                counts[number] += 1
    return span_table(spans, heads) if spans else None, counts


def _add_spans(cursor: Cursor, deliveries: Sequence[Delivery]) -> list[int]:
    traces = _traces(deliveries)
    rows, counts = _new_rows(deliveries, _stored_keys(cursor, traces) if traces else set(), set())
    if rows:
        insert(cursor, "spans", rows)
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
