"""The bound on the files that DuckDB writes when a query does not fit in memory."""

from __future__ import annotations

import contextlib
import secrets
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

import duckdb

from ranktrace._errors import InputError

RESERVE = 128 << 20
"""Bytes of disk that ingest and queries leave free, so that a checkpoint still fits."""

SETTING = "max_temp_directory_size"
_STEP = 16 << 20


class Spill:
    """DuckDB has one limit for all queries, so that for users' SQL applies to all while any of it runs."""

    def __init__(self, private_folder: Path, memory: int) -> None:
        # DuckDB makes and removes this one itself, with permissions that would let anyone in.
        self.folder = private_folder / secrets.token_hex(8)
        self._for_users = 2 * memory
        self._lock = threading.Lock()
        self._users = 0

    @contextlib.contextmanager
    def bounded(self, cursor: duckdb.DuckDBPyConnection) -> Iterator[None]:
        """Half of the disk's free space at most."""
        with self._lock:
            spare = shutil.disk_usage(self.folder.parent).free - RESERVE if self.folder.parent.exists() else 0
            limit = max(_STEP, min(spare // 2, self._for_users) if self._users else spare // 2)
            # Other queries may hold more than that already. The limit that they began with then stands.
            with contextlib.suppress(duckdb.OutOfMemoryException):
                cursor.execute(f"SET GLOBAL {SETTING} = '{limit}B'")
        try:
            yield
        except (duckdb.Error, OSError, InputError) as error:
            if SETTING not in str(error):
                raise
            raise InputError(
                f"the query needs more memory than it has, and more than {limit >> 20:,} MiB of temporary files; "
                "narrow it, free some disk, or `ranktrace export` the views and query those"
            ) from None

    @contextlib.contextmanager
    def users_query(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
