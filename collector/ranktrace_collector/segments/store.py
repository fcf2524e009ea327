"""The store's interface over segments, and a backup's way of filling new ones."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from ranktrace.internal import InputError, spool_folder
from ranktrace_collector.ingest.request import Delivery
from ranktrace_collector.segments import catalog, compaction, files
from ranktrace_collector.segments.catalog import Listing, Times, parts_of, time_of, write
from ranktrace_collector.segments.files import KINDS
from ranktrace_collector.segments.objects import objects_at, together
from ranktrace_collector.segments.reader import MARKER, SegmentReader, contents, mark, marked_format
from ranktrace_collector.segments.snapshot import StoreView, removal_key
from ranktrace_collector.store import deletion as _deletion
from ranktrace_collector.store import staging
from ranktrace_collector.store.arrow import span_table, table_of
from ranktrace_collector.store.database import DEFAULT_MEMORY, Cursor
from ranktrace_collector.store.interface import (
    Damage,
    Deletion,
    Removed,
    Retention,
    RunQuery,
    Selection,
    TraceSummary,
    Unavailable,
    retried,
)
from ranktrace_collector.store.local import EVERY, TRACES, LocalStore, following, listed, newest_summaries
from ranktrace_collector.store.schema import COMPLETE, FORMAT, TABLES

_RECENT = 200_000
_UNFINISHED = "log/deleting"
"""There from a deletion's entry until its bytes are gone."""
_GRACE_MS = 3_600_000
"""For segments that retention takes. They are few and large, so they can wait for the longest reads."""
_OF_RUNS = ("run_spans", "run_queries", "staged", "joined")

Item = TypeVar("Item")

log = logging.getLogger("ranktrace.collector")


@contextlib.contextmanager
def open_segments(
    place: str, *, create: bool = False, read_only: bool = False, memory: int = DEFAULT_MEMORY
) -> Iterator[SegmentStore]:
    objects = objects_at(place)
    spool = None if objects.remote else spool_folder(Path(place))
    # Another collector may be making the store at this moment.
    if not marked_format(objects) and MARKER not in (found := contents(objects)):
        if found:
            file = "" if spool is None else f", or a file such as {Path(place, 'traces.duckdb')}"
            raise InputError(f"{place} holds other things, and is no store; give --db an empty folder or prefix{file}")
        if read_only or not (create or (spool and spool.is_dir())):
            raise InputError(f"there is no store at {place}; `ranktrace serve --db` makes one there")
        objects.make()
        mark(objects)
    with contextlib.closing(SegmentReader(objects, memory, read_only=read_only)) as reader:
        yield SegmentStore(reader, read_only=read_only, spool=spool)


class SegmentStore(LocalStore):
    def __init__(self, reader: SegmentReader, *, read_only: bool, spool: Path | None) -> None:
        super().__init__(threading.Lock(), reader.spill, read_only=read_only, spool=spool)
        self._reader, self._marked = reader, False
        self._recent: tuple[set[int], set[int]] = set(), set()
        """Hashes of what this process wrote lately. They count retries, but spare no write: it may be deleted since."""

    @contextlib.contextmanager
    def _snapshot(
        self, tables: Collection[str], within: Selection, columns: frozenset[str] | None
    ) -> Iterator[StoreView]:
        with self._reader.snapshot(tables, within, columns) as snapshot:
            if not snapshot.listing.live:
                # A replay must not take a lost mount for the end of its traces.
                self.check()
            yield snapshot

    @contextlib.contextmanager
    def _cursor(self, tables: Collection[str], within: Selection = EVERY, query: str = "") -> Iterator[Cursor]:
        columns = self._reader.planner.narrow_columns(query) if query and "spans" in tables else None
        with self._snapshot(tables, within, columns) as snapshot:
            yield snapshot.cursor

    @retried
    def summaries(self, selection: Selection, limit: int) -> tuple[int, list[TraceSummary]]:
        """The narrow columns say when the newest begin, and only the segments since then are opened."""
        where, order = listed(selection)
        columns = self._reader.planner.narrow_columns(f"SELECT time_ms FROM spans WHERE {where}")
        with self._snapshot(TRACES, selection, columns) as snapshot:
            cursor = snapshot.cursor
            [(total,)] = cursor.execute(f"SELECT count(*) FROM spans WHERE {where}").fetchall()
            if (limit := min(limit, total)) <= 0:
                return total, []
            newest = f"SELECT time_ms FROM spans WHERE {where} ORDER BY {order} LIMIT {limit:d}"
            [(since_ms,)] = cursor.execute(f"SELECT min(time_ms) FROM ({newest})").fetchall()
            snapshot.assembled.show(snapshot, since_ms=since_ms)
            return total, newest_summaries(cursor, where, order, limit)

    def sql(self, query: str, *, seconds: float | None = None) -> Iterator[pa.RecordBatch]:
        return _begun(partial(super().sql, query, seconds=seconds))

    def dump(self, names: Sequence[str]) -> Iterator[tuple[str, pa.RecordBatch]]:
        """A run that lacks a segment is left out, since nothing in the copy would show that it does."""
        lacking: list[str] = []
        if "runs" in names:
            runs = self.runs()
            retried(lambda: self._reader.files.check(self._reader.list(["run_queries", "spans"]).of(*_OF_RUNS)))()
            if self._reader.list(["run_queries", "spans"]).damaged:
                lacking = [run.id for run in runs if self._lacking(run.id)]
        for run in lacking:
            log.warning("the run %s lacks a damaged segment, and is left out", run)
        for name, batch in _begun(partial(super().dump, names)):
            column = {"runs": "id", "run_queries": "run", "spans": "run"}.get(name) if lacking else None
            yield name, batch.filter(pc.invert(pc.is_in(batch[column], pa.array(lacking)))) if column else batch

    def run_queries(self, run: str) -> list[RunQuery]:
        """All that scores a run starts here, and a part of one would give wrong figures."""
        if lacking := self._lacking(run):
            raise InputError(f"the run {run} cannot be used, as {self._reader.files.damages.describe(lacking[0])}")
        return super().run_queries(run)

    @retried
    def _lacking(self, run: str) -> list[files.Segment]:
        within = Selection(run=run)
        listing = self._reader.list(["run_queries", "spans"], within)
        self._reader.files.check(listing.of("run_spans", "run_queries"))
        if own := [each for each in listing.damaged if each.kind in ("run_spans", "run_queries")]:
            return own
        if not (listing.of("staged", "joined") or listing.damaged):
            return []
        # Searches across services lie among production's.
        rows = self._rows(["run_queries"], "SELECT trace FROM run_queries WHERE run = ?", run, within=within)
        near = self._reader.list(["staged"], replace(within, ids=tuple(trace for (trace,) in rows if trace)))
        self._reader.files.check(near.live)
        whole = f"SELECT trace FROM spans WHERE run = ? GROUP BY trace HAVING {COMPLETE}"
        if near.damaged and set(rows).difference([(None,)], self._rows(["spans"], whole, run, within=within)):
            return list(near.damaged)
        return []

    def damage(self) -> list[Damage]:
        return self._reader.files.damages.recent()

    @retried
    def page(self, selection: Selection, after: str) -> pa.RecordBatch:
        """A page opens only the next few segments."""
        selection = following(selection, after)
        ahead = [] if selection.ids else self._reader.list(TRACES, selection).of("spans", "run_spans", "joined")
        since, end = selection.since_ms or 0, files.END_MS if selection.until_ms is None else selection.until_ms
        shares = [(max(since, each.first_ms), each.last_ms, each.weight) for each in ahead if each.last_ms >= since]
        weight = files.TARGET
        while (until := files.time_holding(weight, shares)) < end:
            if (rows := super().page(replace(selection, since_ms=since, until_ms=until), after)).num_rows:
                return rows
            since, weight = until, weight * 2
        return super().page(replace(selection, since_ms=since), after)

    def check(self) -> None:
        self._format()

    def _format(self) -> int:
        if (version := marked_format(self._reader.objects)) is None:
            raise Unavailable(f"the store at {self._reader.objects.place} has gone; is it mounted?")
        return version

    def _check_writable(self) -> None:
        objects = self._reader.objects
        if self.read_only:
            raise InputError(f"the store {objects.place} is read-only here")
        # Without its mount, a shared folder is a local one that nobody reads.
        if not (objects.remote and self._marked) and self._format() < FORMAT:
            # Before the first segment of this format, so that older versions refuse the store and not miss rows.
            mark(objects)
        self._marked = True

    def _write(self, tables: dict[str, pa.Table], written_ns: int = 0) -> None:
        written_ns = written_ns or time.time_ns()
        parts = [part for table, rows in tables.items() for part in parts_of(table, rows, written_ns)]
        self._check_writable()
        write(self._reader.objects, parts, written_ns, new=True)

    def _keep(self, deliveries: Sequence[Delivery]) -> list[int]:
        rows: dict[str, dict[Hashable, Any]] = {"spans": {}, "staged": {}, "notes": {}, "reports": {}}
        counts, (old, young), fresh = [0] * len(deliveries), self._recent, set()
        for number, delivery in enumerate(deliveries):
            for table, key, row, counted in _arrivals(delivery):
                rows[table].setdefault(key, row)
                if counted and not ((seen := hash(key)) in fresh or seen in young or seen in old):
                    fresh.add(seen)
                    counts[number] += 1
        spans = list(rows.pop("spans").values())
        tables = {table: table_of(table, found.values()) for table, found in rows.items() if found}
        self._write(tables | ({"spans": span_table(spans)} if spans else {}))
        young |= fresh
        if len(young) > _RECENT:
            self._recent = young, set()
        return counts

    def _publish(self, run: str, record: pa.Table, queries: pa.Table) -> bool:
        if new := not self._rows(["runs"], "FROM runs WHERE id = ?", run):
            self._write({"run_queries": queries}, written_ns := time.time_ns())
            self._write({"runs": record}, written_ns)
        return new

    def _replace(self, table: str, rows: pa.Table) -> None:
        self._write({table: rows})

    @contextlib.contextmanager
    def _erasing(self, tables: Collection[str] = TABLES) -> Iterator[tuple[Cursor, _deletion.Erase]]:
        """It takes effect with one entry in the log; compaction then takes the bytes."""
        self._check_writable()
        keys = []
        with self._reader.snapshot(tables) as snapshot:

            def erase(table: str, condition: str, parameters: Any = None) -> None:
                if table != "spans" and not any(KINDS[each.kind] == table for each in snapshot.listing.live):
                    return
                found = snapshot.cursor.sql(
                    f"""SELECT '{table}' AS source, {removal_key(table)} AS key, time_ms, max(written_ns) AS written_ns
                    FROM ({snapshot.rows[table]}) WHERE {condition} GROUP BY 2, 3""",
                    params=parameters,
                )
                keys.append(found.to_arrow_table())

            yield snapshot.cursor, erase
        if keys:
            catalog.remove(self._reader.objects, pa.concat_tables(keys))

    def delete(self, deletion: Deletion) -> Removed:
        @retried
        def erase_rows() -> tuple[int, tuple[str, ...]]:
            compaction.join_staged(self._reader)
            with self._erasing() as (cursor, erase):
                removed = _deletion.delete(cursor, erase, self.spool, deletion)
                objects.put(_UNFINISHED, b"")
            return removed

        self._check_writable()
        objects = self._reader.objects
        resumed = _UNFINISHED in objects.under("log")
        traces, runs = erase_rows()
        try:
            compaction.purge(self._reader)
        except InputError as error:
            raise InputError(f"{error}. {_deletion.UNFINISHED}") from None
        listing = self._reader.list(TABLES)
        if unsearched := [each.name for each in listing.damaged if _may_hold(each, deletion)]:
            raise InputError(
                f"the rest is deleted, but {unsearched[0]} in {objects.place} is damaged and may hold some of "
                "it; put a sound copy back or destroy that file, and run the same command again"
            )
        objects.delete(_UNFINISHED)
        return Removed(traces, runs, compaction.used_bytes(listing), resumed)

    @retried
    def prune(self, retention: Retention) -> Removed:
        self._check_writable()
        traces = self._discard_abandoned()
        listing = self._reader.list(TABLES)
        too_large = retention.max_bytes is not None and compaction.used_bytes(listing) > retention.max_bytes
        if (age_ms := 0 if too_large else retention.max_age_ms) is not None:
            traces += self._delete_after(listing, age_ms)
            listing = self._reader.list(TABLES)
        before = 0 if retention.max_age_ms is None else _deletion.ago(retention.max_age_ms)
        shares = compaction.shares_left(listing, listing.of(*compaction.PRODUCTION))
        used = compaction.used_bytes(listing)
        if shares and retention.max_bytes is not None and used > retention.max_bytes:
            # Runs may exceed the limit alone. A horizon in the future would then take feedback yet to come.
            newest = max(last for _, last, _ in shares)
            enough = files.time_holding(used - 0.95 * retention.max_bytes, shares)
            before = max(before, min(enough, newest + 1, _deletion.ahead(0)))
        if before:
            if any(each.first_ms < before for each in listing.of("staged")):
                compaction.join_staged(self._reader)
            with self._erasing(TABLES.keys() - {"results"}) as (cursor, erase):
                traces += _deletion.erase_about_older(cursor, erase, before)
            if any(first < before for first, _, _ in shares):
                catalog.set_horizon(self._reader.objects, before)
            listing = self._reader.list(TABLES)
        taken = [
            each.name for each in listing.of("spans") if compaction.behind_horizon(each, listing.log) > each.last_ms
        ]
        catalog.retire(self._reader.objects, taken, _GRACE_MS)
        compaction.sweep(self._reader)
        return Removed(traces, (), compaction.used_bytes(listing))

    def _delete_after(self, listing: Listing, age_ms: int) -> int:
        time_ms = _deletion.ahead(age_ms)
        if not any(each.last_ms > time_ms for each in listing.of(*compaction.PRODUCTION, "notes", "learned")):
            return 0
        if any(each.last_ms > time_ms for each in listing.of("staged")):
            compaction.join_staged(self._reader)
        with self._erasing() as (cursor, erase):
            minutes = cursor.execute(_deletion.arrived_since(_deletion.ago(age_ms))).fetchall()
            traces = _deletion.erase_later(cursor, erase, age_ms)
        kept = Times(tuple(sorted(minute * _deletion.MINUTE_MS for (minute,) in minutes)), _deletion.MINUTE_MS)
        later = (each for each in listing.of("spans") if each.first_ms > time_ms)
        taken = [each.name for each in later if not kept.meet(each.first_ms, each.last_ms)]
        catalog.retire(self._reader.objects, taken, _GRACE_MS)
        return traces

    def _discard_abandoned(self) -> int:
        with self._reader.snapshot(["runs"]) as snapshot:
            runs = snapshot.cursor.execute("SELECT id FROM runs").fetchall()
        published = {f"run_spans/{files.slug(run)}" for (run,) in runs}
        since, until = _deletion.in_progress()
        old = [
            each
            for each in self._reader.list(["spans"]).of("run_spans")
            if each.first_ms < since or each.last_ms > until
        ]
        # A run whose record is set aside was not abandoned.
        if snapshot.listing.damaged or all(each.folder in published for each in old):
            return 0
        with self._erasing() as (cursor, erase):
            return _deletion.discard_abandoned(cursor, erase)

    def compact(self, grace_ms: int = compaction.GRACE_MS) -> compaction.Compacted:
        self._check_writable()
        return compaction.compact(self._reader, grace_ms)


def _begun(read: Callable[[], Iterator[Item]]) -> Iterator[Item]:
    """A read can be made again only until its first part is given out."""

    @retried
    def begin() -> tuple[list[Item], Iterator[Item]]:
        parts = read()
        return list(islice(parts, 1)), parts

    first, rest = begin()
    yield from first
    yield from rest


def _may_hold(segment: files.Segment, deletion: Deletion) -> bool:
    if segment.kind == "reports" or not (deletion.documents or deletion.traces or deletion.runs):
        return False
    if deletion.documents or segment.kind == "results":
        return True
    runs = map(files.slug, deletion.runs)
    if segment.kind in ("run_spans", "run_queries") and segment.folder.partition("/")[2] in runs:
        return True
    if deletion.runs and segment.kind in ("runs", "notes", "learned", "staged", "joined"):
        return True
    return any(segment.first_ms <= time_of(trace) <= segment.last_ms for trace in deletion.traces)


def _arrivals(delivery: Delivery) -> Iterator[tuple[str, Hashable, Any, bool]]:
    """Each span's table, key and row, and whether a receipt counts it."""
    for span in delivery.spans:
        yield "spans", span[0].key, span, True
    for staged in delivery.staged:
        yield "staged", staged.key, staging.to_row(staged), not staged.plain
    for note in delivery.feedback:
        yield "notes", note.id, vars(note), True
    for report in delivery.reports:
        yield "reports", (report.service, report.process, report.time_ns), report._asdict(), True


def fill(place: str, tables: Iterable[tuple[str, pa.Table]]) -> None:
    """`staged` must come before `spans`. The marker goes last, so that a copy cut short cannot pass for a store."""
    objects = objects_at(place)
    # A bucket keeps the names of the folders that an earlier failure emptied.
    if any(name not in (*KINDS, "log") or objects.under(name) for name in contents(objects)):
        raise InputError(f"{place} is not empty, and nothing is overwritten; choose another place or empty it")
    objects.make()
    written_ns, made = time.time_ns(), None
    try:
        with contextlib.closing(SegmentReader(objects, DEFAULT_MEMORY)) as reader:
            for table, rows in tables:
                if table == "spans":
                    made = _joined(reader) if made is None else made
                    rows = rows.filter(pc.invert(pc.is_in(rows["trace"], made)))
                write(objects, list(parts_of(table, rows, written_ns)), written_ns, new=True)
    except BaseException:
        with contextlib.suppress(InputError):
            if not marked_format(objects):
                together(objects.delete, [name for folder in (*KINDS, "log") for name in objects.under(folder)])
        raise
    mark(objects)


def _joined(reader: SegmentReader) -> pa.Array:
    """The traces that staged spans make. They are kept beside those, where a late span can still change them."""
    compaction.join_staged(reader, grace_ms=0)
    compaction.sweep(reader)
    with reader.snapshot(["spans"]) as snapshot:
        return snapshot.cursor.sql("SELECT trace FROM spans WHERE head").to_arrow_table()[0].combine_chunks()
