"""The store's interface over segments."""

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
from ranktrace_collector.segments import compaction, files
from ranktrace_collector.segments import retention as _retention
from ranktrace_collector.segments.catalog import parts_of, time_of, write
from ranktrace_collector.segments.files import KINDS
from ranktrace_collector.segments.objects import objects_at, together
from ranktrace_collector.segments.retention import sweep
from ranktrace_collector.segments.rewrite import GRACE_MS, Rewriting, join
from ranktrace_collector.segments.snapshot import MARKER, SegmentReader, contents, is_store, mark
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
from ranktrace_collector.store.local import EVERY, TRACES, LocalStore, following
from ranktrace_collector.store.schema import COMPLETE, TABLES

_RECENT = 200_000

_OF_RUNS = ("run_spans", "run_queries", "staged", "joined")

Part = TypeVar("Part")

log = logging.getLogger("ranktrace.collector")


@contextlib.contextmanager
def open_segments(
    place: str, *, create: bool = False, read_only: bool = False, memory: int = DEFAULT_MEMORY
) -> Iterator[SegmentStore]:
    objects = objects_at(place)
    spool = None if objects.remote else spool_folder(Path(place))
    # Another collector may be making the store at this moment.
    if not is_store(objects) and MARKER not in (found := contents(objects)):
        if found:
            file = "" if spool is None else f", or a file such as {Path(place, 'traces.duckdb')}"
            raise InputError(f"{place} holds other things, and is no store; give --db an empty folder or prefix{file}")
        if read_only or not (create or (spool and spool.is_dir())):
            raise InputError(f"there is no store at {place}; `ranktrace serve --db` makes one there")
        objects.make()
        mark(objects)
    shelf = SegmentReader(objects, memory, read_only=read_only)
    with contextlib.closing(shelf.engine):
        yield SegmentStore(shelf, read_only=read_only, spool=spool)


class SegmentStore(LocalStore):
    def __init__(self, shelf: SegmentReader, *, read_only: bool, spool: Path | None) -> None:
        super().__init__(threading.Lock(), shelf.engine.spill, read_only=read_only, spool=spool)
        self._shelf = shelf
        self._recent: tuple[set[int], set[int]] = set(), set()
        """Hashes of what this process wrote lately. They count retries, but spare no write: it may be deleted since."""

    @contextlib.contextmanager
    def _cursor(self, tables: Collection[str], within: Selection = EVERY) -> Iterator[Cursor]:
        with self._shelf.snapshot(tables, within) as snapshot:
            if not snapshot.listing.live:
                # A replay must not take a lost mount for the end of its traces.
                self.check()
            yield snapshot.cursor

    def _rows(
        self, tables: Collection[str], query: str, *parameters: Any, within: Selection = EVERY
    ) -> list[tuple[Any, ...]]:
        return retried(partial(super()._rows, tables, query, *parameters, within=within))

    def summaries(self, selection: Selection, limit: int) -> tuple[int, list[TraceSummary]]:
        return retried(partial(super().summaries, selection, limit))

    def sql(self, query: str, *, seconds: float | None = None) -> Iterator[pa.RecordBatch]:
        return _begun(partial(super().sql, query, seconds=seconds))

    def dump(self, names: Sequence[str]) -> Iterator[tuple[str, pa.RecordBatch]]:
        """A run that lacks a piece is left out, since nothing in the copy would show that it does."""
        lacking: list[str] = []
        if "runs" in names:
            runs = self.runs()
            retried(lambda: self._shelf.files.check(self._shelf.list(["run_queries", "spans"]).of(*_OF_RUNS)))
            if self._shelf.list(["run_queries", "spans"]).damaged:
                lacking = [run.id for run in runs if retried(partial(self._lacking, run.id))]
        for run in lacking:
            log.warning("the run %s lacks a damaged segment, and is left out", run)
        for name, batch in _begun(partial(super().dump, names)):
            column = {"runs": "id", "run_queries": "run", "spans": "run"}.get(name) if lacking else None
            yield name, batch.filter(pc.invert(pc.is_in(batch[column], pa.array(lacking)))) if column else batch

    def run_queries(self, run: str) -> list[RunQuery]:
        """All that scores a run starts here, and a part of one would give wrong figures."""
        if lacking := retried(partial(self._lacking, run)):
            raise InputError(f"the run {run} cannot be used, as {self._shelf.files.damages.describe(lacking[0])}")
        return super().run_queries(run)

    def _lacking(self, run: str) -> list[files.Segment]:
        within = Selection(run=run)
        listing = self._shelf.list(["run_queries", "spans"], within)
        self._shelf.files.check(listing.of("run_spans", "run_queries"))
        if own := [each for each in listing.damaged if each.kind in ("run_spans", "run_queries")]:
            return own
        if not (listing.of("staged", "joined") or listing.damaged):
            return []
        # Searches across services lie among production's.
        rows = self._rows(["run_queries"], "SELECT trace FROM run_queries WHERE run = ?", run, within=within)
        near = self._shelf.list(["staged"], replace(within, ids=tuple(trace for (trace,) in rows if trace)))
        self._shelf.files.check(near.live)
        whole = f"SELECT trace FROM spans WHERE run = ? GROUP BY trace HAVING {COMPLETE}"
        if near.damaged and set(rows).difference([(None,)], self._rows(["spans"], whole, run, within=within)):
            return list(near.damaged)
        return []

    def damage(self) -> list[Damage]:
        return self._shelf.files.damages.recent()

    def page(self, selection: Selection, after: str) -> pa.RecordBatch:
        return retried(partial(self._page, selection, after))

    def _page(self, selection: Selection, after: str) -> pa.RecordBatch:
        """A page opens only the next few segments."""
        selection = following(selection, after)
        ahead = [] if selection.ids else self._shelf.list(TRACES, selection).of("spans", "run_spans", "joined")
        since, end = selection.since_ms or 0, files.END_MS if selection.until_ms is None else selection.until_ms
        shares = [(max(since, each.first_ms), each.last_ms, each.weight) for each in ahead if each.last_ms >= since]
        weight = files.TARGET
        while (until := files.time_holding(weight, shares)) < end:
            if (rows := super().page(replace(selection, since_ms=since, until_ms=until), after)).num_rows:
                return rows
            since, weight = until, weight * 2
        return super().page(replace(selection, since_ms=since), after)

    def check(self) -> None:
        if not is_store(self._shelf.objects):
            raise Unavailable(f"the store at {self._shelf.objects.place} has gone; is it mounted?")

    @property
    def _changed(self) -> SegmentReader:
        if self.read_only:
            raise InputError(f"the store {self._shelf.objects.place} is read-only here")
        if not self._shelf.objects.remote:
            # Without its mount, a shared folder is a local one that nobody reads.
            self.check()
        return self._shelf

    def _write(self, tables: dict[str, pa.Table], written_ns: int = 0) -> None:
        written_ns = written_ns or time.time_ns()
        parts = [part for table, rows in tables.items() for part in parts_of(table, rows, written_ns)]
        write(self._changed.objects, parts, written_ns, new=True)

    def _keep(self, deliveries: Sequence[Delivery]) -> list[int]:
        rows: dict[str, dict[Hashable, Any]] = {"spans": {}, "staged": {}, "notes": {}, "reports": {}}
        counts, (old, young), fresh = [0] * len(deliveries), self._recent, set()
        for number, delivery in enumerate(deliveries):
            for table, key, row, counted in _arrivals(delivery):
                rows[table].setdefault(key, row)
                if counted and not ((mark := hash(key)) in fresh or mark in young or mark in old):
                    fresh.add(mark)
                    counts[number] += 1
        spans = list(rows.pop("spans").values())
        tables = {table: table_of(table, found.values()) for table, found in rows.items() if found}
        self._write(tables | ({"spans": span_table(spans, [False] * len(spans))} if spans else {}))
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

    def discard_run(self, run: str) -> None:
        def discard() -> None:
            with _retention.erasing(self._changed) as (cursor, erase):
                _deletion.discard_run(cursor, erase, run)

        if self._rows(["spans"], "SELECT 1 FROM spans WHERE run = ? LIMIT 1", run, within=Selection(run=run)):
            retried(discard)

    def delete_results(self, scope: str, kind: str) -> None:
        def delete() -> None:
            with _retention.erasing(self._changed, ["results"]) as (_, erase):
                _deletion.delete_results(erase, scope, kind)

        retried(delete)

    def delete(self, deletion: Deletion) -> Removed:
        shelf = self._changed
        resumed = _retention.UNFINISHED in shelf.objects.under("log")
        traces, runs = retried(lambda: _retention.delete(shelf, self.spool, deletion))
        try:
            compaction.purge(shelf)
        except InputError as error:
            raise InputError(f"{error}. {_deletion.UNFINISHED}") from None
        listing = shelf.list(TABLES)
        if unsearched := [each.name for each in listing.damaged if _may_hold(each, deletion)]:
            raise InputError(
                f"the rest is deleted, but {unsearched[0]} in {shelf.objects.place} is damaged and may hold some of "
                "it; put a sound copy back or destroy that file, and run the same command again"
            )
        shelf.objects.delete(_retention.UNFINISHED)
        return Removed(traces, runs, _retention.used_bytes(listing), resumed)

    def prune(self, retention: Retention) -> Removed:
        return retried(lambda: _retention.prune(self._changed, retention))

    def compact(self, grace_ms: int = GRACE_MS) -> compaction.Compacted:
        return compaction.compact(self._changed, grace_ms)


def _begun(read: Callable[[], Iterator[Part]]) -> Iterator[Part]:
    """A read can be made again only until its first part is given out."""

    def begin() -> tuple[list[Part], Iterator[Part]]:
        parts = read()
        return list(islice(parts, 1)), parts

    first, rest = retried(begin)
    yield from first
    yield from rest


def _may_hold(segment: files.Segment, deletion: Deletion) -> bool:
    if segment.kind == "reports" or not (deletion.documents or deletion.traces or deletion.runs):
        return False
    if deletion.documents or segment.kind == "results":
        return True
    if segment.kind in ("run_spans", "run_queries") and segment.folder.partition("/")[2] in map(
        files.slug, deletion.runs
    ):
        return True
    if deletion.runs and segment.kind in ("runs", "notes", "learned", "staged", "joined"):
        return True
    return any(segment.first_ms <= time_of(trace) <= segment.last_ms for trace in deletion.traces)


def _arrivals(delivery: Delivery) -> Iterator[tuple[str, Hashable, Any, bool]]:
    """Each span's table, key and row, and whether a receipt counts it."""
    for span in delivery.spans:
        yield "spans", span[0][:2], span, True
    for content, envelope in delivery.staged:
        staged = staging.Staged(envelope, content)
        yield "staged", staged.key, staging.to_row(staged), not staged.plain
    for note in delivery.feedback:
        yield "notes", note.id, note, True
    for report in delivery.reports:
        yield "reports", report[:3], report, True


def fill(place: str, tables: Iterable[tuple[str, pa.Table]]) -> None:
    """`staged` must come before `spans`. The marker goes last, so that a copy cut short cannot pass for a store."""
    objects = objects_at(place)
    # A bucket keeps the names of the folders that an earlier failure emptied.
    if any(name not in (*KINDS, "log") or objects.under(name) for name in contents(objects)):
        raise InputError(f"{place} is not empty, and nothing is overwritten; choose another place or empty it")
    objects.make()
    shelf = SegmentReader(objects, DEFAULT_MEMORY)
    try:
        with contextlib.closing(shelf.engine):
            _fill(shelf, tables)
    except BaseException:
        with contextlib.suppress(InputError):
            if not is_store(objects):
                together(objects.delete, [name for folder in (*KINDS, "log") for name in objects.under(folder)])
        raise
    mark(objects)


def _fill(shelf: SegmentReader, tables: Iterable[tuple[str, pa.Table]]) -> None:
    written_ns, made = time.time_ns(), None
    for table, rows in tables:
        if table == "spans":
            made = _joined(shelf) if made is None else made
            rows = rows.filter(pc.invert(pc.is_in(rows["trace"], made)))
        write(shelf.objects, list(parts_of(table, rows, written_ns)), written_ns, new=True)


def _joined(shelf: SegmentReader) -> pa.Array:
    """The traces that staged spans make. They are kept beside those, where a late span can still change them."""
    with Rewriting(shelf, grace_ms=0) as rewriting:
        join(rewriting)
    sweep(shelf)
    with shelf.snapshot(["spans"]) as snapshot:
        return snapshot.cursor.sql("SELECT trace FROM spans WHERE head").to_arrow_table()[0].combine_chunks()
