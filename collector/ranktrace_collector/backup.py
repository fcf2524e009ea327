"""Backup and Parquet export. Both read through the store's interface, so they work on a running collector."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Iterator
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ranktrace.internal import FILE_MODE, InputError, atomic, make_folder
from ranktrace_collector.connection import Location, is_collector, is_segments, located, need_segments, store_path
from ranktrace_collector.store import database
from ranktrace_collector.store.interface import Store, retried
from ranktrace_collector.store.schema import TABLES, VIEWS

_COMMIT_BYTES = 32 << 20


@retried
def back_up(store: Store, target: Location) -> dict[str, int]:
    """Copy everything, as of one moment, to a new file or new segments. Gives the copy's numbers of traces and runs."""
    counts = {"traces": 0, "runs": 0}

    def tables() -> Generator[tuple[str, pa.Table]]:
        for name, rows in _gathered(store.dump(sorted(TABLES, key=lambda name: name != "staged"))):
            counts["traces"] += pc.sum(rows["head"], min_count=0).as_py() if name == "spans" else 0
            counts["runs"] += len(rows) if name == "runs" else 0
            yield name, rows

    if is_collector(target):
        raise InputError("a backup goes to a new file, a folder or s3://bucket/prefix, not to a collector")
    with contextlib.closing(tables()) as source:
        if is_segments(target):
            need_segments()
            from ranktrace_collector.segments.store import fill

            fill(located(target), source)
        else:
            _fill_file(store_path(target), source)
    return counts


def _fill_file(target: Path, tables: Iterator[tuple[str, pa.Table]]) -> None:
    with _drafted(target) as draft:
        if logs := [str(log) for log in database.log_files(target) if log.exists()]:
            raise InputError(
                f"an earlier store left {' and '.join(logs)}, whose searches would get into the copy; "
                "delete what it left, or choose another name"
            )
        database.create(draft, database.Permissions(FILE_MODE, user=-1, group=-1))
        with contextlib.ExitStack() as stack:
            stack.callback(Path(f"{draft}.wal").unlink, missing_ok=True)
            copy = stack.enter_context(contextlib.closing(database.Database(draft)))
            for name, rows in tables:
                with copy.transaction() as cursor:
                    database.insert(cursor, name, rows)
                    if name == "spans":
                        copy.note_spans(len(rows), sum(rows["size"].to_pylist()))
            with copy.cursor() as cursor:
                # Closing would hide a failed checkpoint, and the log does not move with the file.
                cursor.execute("CHECKPOINT")


def _gathered(parts: Iterator[tuple[str, pa.RecordBatch]]) -> Iterator[tuple[str, pa.Table]]:
    for name, group in groupby(parts, itemgetter(0)):
        held: list[pa.RecordBatch] = []
        size = 0
        for _, batch in group:
            if size >= _COMMIT_BYTES:
                yield name, pa.Table.from_batches(held)
                held, size = [], 0
            held.append(batch)
            size += batch.nbytes
        yield name, pa.Table.from_batches(held)


@retried
def export(store: Store, folder: Path) -> dict[str, int]:
    """Write each documented view, as of one moment, to `VIEW.parquet` in a new folder. Gives their numbers of rows."""
    counts = dict.fromkeys(VIEWS, 0)
    with _drafted(folder) as draft:
        make_folder(draft)
        for name, group in groupby(store.dump(list(VIEWS)), itemgetter(0)):
            (path := draft / f"{name}.parquet").touch(FILE_MODE)
            batches = map(itemgetter(1), group)
            first = next(batches)
            with pq.ParquetWriter(path, first.schema, compression="zstd") as writer:
                for batch in chain([first], batches):
                    writer.write_batch(batch)
                    counts[name] += batch.num_rows
    return counts


@contextlib.contextmanager
def _drafted(target: Path) -> Iterator[Path]:
    """A path to write, which becomes `target` only if the block ends well."""
    try:
        if target.exists() and not (target.is_dir() and not any(target.iterdir())):
            raise InputError(f"{target} exists, and nothing is overwritten; choose another name or remove it")
        target = target.resolve()
        make_folder(target.parent)
        with atomic(target, durable=True) as draft:
            yield draft
            if os.name == "nt" and target.is_dir():  # Windows replaces no folder, not even an empty one.
                target.rmdir()
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}; choose another place") from None
