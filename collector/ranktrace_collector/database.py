"""One DuckDB file: its format version, its settings and its transactions."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path

import duckdb
import pyarrow as pa

from ranktrace._errors import InputError
from ranktrace_collector.schema import FORMAT, TABLES, VIEWS
from ranktrace_collector.store import Unavailable

Cursor = duckdb.DuckDBPyConnection

DEFAULT_MEMORY = 512 << 20

# A small row group is cheap to rewrite at a checkpoint, to skip through for one trace, and to free when it is old.
ROW_GROUP = 16_384
_BULKY_SPAN = 8_192
_MERGES = 4
"""Row groups that one checkpoint may rewrite while ingest waits. DuckDB's own 100 can take half a minute."""
_INVALIDATED = re.compile("has been invalidated|failed to create checkpoint", re.IGNORECASE)


class Locked(Unavailable):
    """Another program has the file open in DuckDB."""


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def insert(cursor: Cursor, table: str, rows: pa.Table) -> None:
    cursor.from_arrow(rows).insert_into(table)


def instance(memory: int, scratch: str) -> Cursor:
    """A DuckDB with nothing attached, which downloads no extension."""
    return duckdb.connect(
        config={
            "memory_limit": f"{memory}B",
            "temp_directory": scratch,
            "checkpoint_threshold": "64MiB",
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
        }
    )


def confine(connection: Cursor) -> None:
    """Users' SQL runs in the instance, so it may reach no file and change no setting."""
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_external_access = false; SET lock_configuration = true")


def create(path: Path) -> None:
    """Make an empty store, whole or not at all."""
    draft = path.with_name(f"{path.name}.new")
    for leftover in (draft, draft.with_name(f"{draft.name}.wal")):
        leftover.unlink(missing_ok=True)
    try:
        with duckdb.connect() as connection:
            connection.execute(f"ATTACH {literal(draft)} AS store (TYPE duckdb); USE store; BEGIN")
            for name, schema in TABLES.items():
                connection.from_arrow(schema.empty_table()).create(name)
            for name, query in VIEWS.items():
                connection.execute(f"CREATE VIEW {name} AS {query}")
            connection.execute(f"CREATE TABLE ranktrace AS SELECT {FORMAT} AS format; COMMIT; CHECKPOINT")
    except (duckdb.OperationalError, duckdb.FatalException) as error:
        raise InputError(f"cannot create {path}: {error}") from None
    # The log of a deleted store must not be played into its successor.
    path.with_name(f"{path.name}.wal").unlink(missing_ok=True)
    draft.replace(path)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Make the names in it durable."""
    if os.name == "posix":
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class Database:
    """Any number of threads may read; one at a time writes."""

    def __init__(self, path: Path, *, read_only: bool = False, memory: int = DEFAULT_MEMORY) -> None:
        self.path, self.read_only, self._memory = path, read_only, memory
        self.write_lock = threading.RLock()
        self._connect()

    def _connect(self) -> None:
        connection = instance(self._memory, f"{self.path}.tmp")
        try:
            self._attach(connection)
        except BaseException:
            connection.close()
            raise
        self._connection, self._broken = connection, False

    def _attach(self, connection: Cursor) -> None:
        options = "READ_ONLY" if self.read_only else f"ROW_GROUP_SIZE {ROW_GROUP}"
        foreign = f"{self.path} is not a ranktrace store; give --db another path"
        try:
            connection.execute(f"ATTACH {literal(self.path)} AS store (TYPE duckdb, {options}); USE store")
            (version,) = connection.execute("SELECT max(format) FROM ranktrace").fetchall()[0]
        except (duckdb.CatalogException, duckdb.BinderException):
            raise InputError(foreign) from None
        except duckdb.Error as error:
            if "not a valid DuckDB database" in str(error):
                raise InputError(foreign) from None
            if "Could not set lock" in str(error):
                raise Locked(f"{self.path} is open in another program; close it there. ({error})") from None
            raise InputError(f"cannot read {self.path}; if it is damaged, restore a backup. ({error})") from None
        if version != FORMAT:
            raise InputError(f"{self.path} has format {version}, and this version reads {FORMAT}; upgrade ranktrace")
        if not self.read_only:
            # A table that is added to the format starts empty.
            for name in TABLES.keys() - {name for (name,) in connection.execute("SHOW TABLES").fetchall()}:
                connection.from_arrow(TABLES[name].empty_table()).create(name)
        connection.execute(f"SET max_vacuum_tasks = {_MERGES}; SET allowed_configs = ['max_vacuum_tasks']")
        confine(connection)
        self._merging = True
        self._weight: tuple[int, int] | None = None

    def _choose_merging(self, cursor: Cursor) -> None:
        """A checkpoint merges small row groups by their number of rows, whatever their bytes. With lists of 10,000
        it would rewrite a gigabyte while ingest waits, so a store of such spans goes without."""
        if self._weight is None:
            self._weight = cursor.execute("SELECT count(*), coalesce(sum(size), 0) FROM spans").fetchall()[0]
        if (merging := self._weight[1] <= _BULKY_SPAN * self._weight[0]) != self._merging:
            cursor.execute(f"SET max_vacuum_tasks = {_MERGES if merging else 0}")
            self._merging = merging

    def note_spans(self, count: int, size: int) -> None:
        """Call inside the transaction that adds them."""
        if self._weight is not None:
            self._weight = self._weight[0] + count, self._weight[1] + size

    def size(self) -> int:
        size = self.path.stat().st_size
        with contextlib.suppress(FileNotFoundError):
            size += Path(f"{self.path}.wal").stat().st_size
        return size

    def close(self) -> None:
        with self.write_lock:
            self._broken = False
            self._connection.close()

    @contextlib.contextmanager
    def cursor(self) -> Iterator[Cursor]:
        if self._broken:
            self._reconnect()
        connection = self._connection
        try:
            with connection.cursor() as cursor:
                yield cursor.execute("USE store")
        except (duckdb.OperationalError, duckdb.FatalException, duckdb.InternalException) as error:
            # A failed checkpoint invalidates the database. What was committed is in the log, so opening it again heals.
            invalid = not isinstance(error, duckdb.OperationalError) or _INVALIDATED.search(str(error))
            if invalid and connection is self._connection:
                self._broken = True
            raise Unavailable(f"the store {self.path.name} failed: {str(error).splitlines()[0]}") from error

    def _reconnect(self) -> None:
        with self.write_lock:
            if self._broken:
                self._connection.close()
                try:
                    self._connect()
                except InputError as error:
                    raise Unavailable(str(error)) from None

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Cursor]:
        """Durable when the block ends; undone if it raises."""
        if self.read_only:
            raise InputError(f"the store {self.path.name} is read-only here")
        with self.write_lock, self.cursor() as cursor:
            self._choose_merging(cursor)
            yield cursor.begin()
            cursor.commit()
