"""Deletion and retention in a DuckDB file, and the freeing of its space."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb

from ranktrace._errors import InputError
from ranktrace._files import FILE_MODE
from ranktrace_collector import removal
from ranktrace_collector.database import Cursor, Database, used_bytes
from ranktrace_collector.store import Deletion, Removed, Retention

_SIZES = "(SELECT time_ms, size, run FROM spans UNION ALL SELECT start_ns // 1000000, size, NULL FROM staged)"


@contextlib.contextmanager
def erasing(database: Database) -> Iterator[tuple[Cursor, removal.Erase]]:
    with database.transaction() as cursor:

        def erase(table: str, condition: str, parameters: Any = None) -> None:
            cursor.execute(f"DELETE FROM {table} WHERE {condition}", parameters)

        yield cursor, erase


def delete(database: Database, spool: Path | None, deletion: Deletion) -> Removed:
    unfinished = Path(f"{database.path}.deleting")
    with database.write_lock:
        resumed = unfinished.exists()
        with erasing(database) as (cursor, erase):
            traces, runs = removal.delete(cursor, erase, spool, deletion)
            unfinished.touch(FILE_MODE)
        try:
            database.rewrite()
        except InputError as error:
            raise InputError(f"{error}. {removal.UNFINISHED}") from None
        unfinished.unlink()
        return Removed(traces, runs, reclaim(database), resumed)


def prune(database: Database, retention: Retention) -> Removed:
    with erasing(database) as (cursor, erase):
        traces = removal.discard_abandoned(cursor, erase)
    if retention.max_age_ms is not None:
        traces += _delete_before(database, removal.ago(retention.max_age_ms))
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
        traces = removal.erase_about_older(cursor, erase, time_ms)
        erase("spans", removal.older(time_ms))
    return traces


def _delete_after(database: Database, age_ms: int) -> int:
    with erasing(database) as (cursor, erase):
        return removal.erase_later(cursor, erase, age_ms)


def reclaim(database: Database) -> int:
    """Free the blocks of deleted rows, and give the bytes still in use."""
    with database.write_lock, database.cursor() as cursor:
        # A reader that can still see deleted rows puts this off until the next checkpoint.
        with contextlib.suppress(duckdb.TransactionException):
            cursor.execute("CHECKPOINT")
        return used_bytes(cursor)
