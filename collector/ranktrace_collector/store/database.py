"""One DuckDB file: its permissions, its format, its settings and its transactions."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow as pa

from ranktrace.internal import FILE_MODE, InputError, make_folder, sync
from ranktrace_collector.store.interface import Unavailable
from ranktrace_collector.store.schema import FORMAT, TABLES, create_views, literal, readable, select_list, upgrade

Cursor = duckdb.DuckDBPyConnection

DUCKDB = tuple(map(int, duckdb.__version__.split(".")[:2]))
_ADJUSTABLE = DUCKDB >= (1, 5)
"""Whether a setting can be exempt from the lock. If none can, each keeps the value that it had at the start."""

RESERVE = 128 << 20
"""Bytes of disk that ingest and queries leave free, so that a checkpoint still fits."""

SETTING = "max_temp_directory_size"
_STEP = 16 << 20

DEFAULT_MEMORY = 512 << 20

# A small row group is cheap to rewrite at a checkpoint, to skip through for one trace, and to free when it is old.
ROW_GROUP = 16_384
_STORAGE = "STORAGE_VERSION 'v1.0.0'"
"""DuckDB's default is its own newest, which an older one cannot open."""
_STORAGE_NUMBER = 64
_BULKY_SPAN = 8_192
_MERGES = 4
"""Row groups that one checkpoint may rewrite while ingest waits. DuckDB's own 100 can take half a minute."""
READERS_SECONDS = 30.0
"""How long a rewrite waits for the reads of the old file to end."""
_LOCKED = re.compile("Could not set lock|File is already open in|being used by another process")
"""On Windows, the system's words are in the user's language, and DuckDB adds its own only if it finds the holder."""
_INVALIDATED = re.compile("has been invalidated|failed to create checkpoint", re.IGNORECASE)


class Permissions(NamedTuple):
    mode: int
    """Of a file."""
    user: int
    group: int

    @classmethod
    def of_file(cls, path: Path) -> Permissions:
        status = path.stat()
        return cls(status.st_mode & 0o666, status.st_uid, status.st_gid)

    @classmethod
    def inside(cls, folder: Path) -> Permissions:
        """Private, unless the folder is shared on purpose. The 755 of a plain `mkdir` shows no purpose."""
        status = folder.stat()
        given, mode = status.st_mode, 0o600
        if given & (stat.S_IWGRP | stat.S_ISGID) or not given & stat.S_IROTH:
            mode |= given & 0o060
        if given & stat.S_IWOTH:
            mode |= given & 0o006
        return cls(mode, status.st_uid, status.st_gid)

    def apply(self, path: Path) -> None:
        """To a file or folder that was made private. What root writes must stay open to the store's owner."""
        mode = self.mode
        if path.is_dir():
            mode |= (mode & 0o444) >> 2
        if os.name == "posix":
            # Only root may give a file away, and some file systems have no owners or modes.
            with contextlib.suppress(OSError):
                os.chown(path, self.user if os.geteuid() == 0 else -1, self.group)
            if path.stat().st_gid != self.group and not mode & stat.S_IROTH:
                mode &= ~stat.S_IRWXG
            with contextlib.suppress(OSError):
                path.chmod(mode)


class Spill:
    """DuckDB has one limit for all queries, so that for users' SQL applies to all while any of it runs."""

    def __init__(self, private_folder: Path, memory: int) -> None:
        # DuckDB makes and removes this one itself, with permissions that would let anyone in.
        self.folder = private_folder / secrets.token_hex(8)
        self._for_users = 2 * memory
        self._lock = threading.Lock()
        self._users = self._limit = 0

    def set_limit(self, cursor: Cursor) -> int:
        """Half of the disk's free space at most. One that cannot be changed later must do for users' SQL."""
        with self._lock:
            spare = shutil.disk_usage(self.folder.parent).free - RESERVE if self.folder.parent.exists() else 0
            strict = self._users or not _ADJUSTABLE
            self._limit = max(_STEP, min(spare // 2, self._for_users) if strict else spare // 2)
            # Other queries may hold more than that already. The limit that they began with then stands.
            with contextlib.suppress(duckdb.OutOfMemoryException):
                cursor.execute(f"SET GLOBAL {SETTING} = '{self._limit}B'")
            return self._limit

    @contextlib.contextmanager
    def bounded(self, cursor: Cursor) -> Iterator[None]:
        limit = self.set_limit(cursor) if _ADJUSTABLE else self._limit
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


def insert(cursor: Cursor, table: str, rows: pa.Table) -> None:
    cursor.register("fresh", rows).execute(f"INSERT INTO {table} BY NAME FROM fresh").unregister("fresh")


def instance(memory: int, spill: Spill) -> Cursor:
    """A DuckDB with nothing attached, which downloads no extension."""
    return duckdb.connect(
        config={
            "memory_limit": f"{memory}B",
            "temp_directory": str(spill.folder),
            "checkpoint_threshold": "64MiB",
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
        }
    )


def confine(connection: Cursor, spill: Spill) -> None:
    """Users' SQL runs in the instance, so it may reach no file and change no setting."""
    if _ADJUSTABLE:
        connection.execute(f"SET allowed_configs = ['max_vacuum_tasks', '{SETTING}']")
    else:
        spill.set_limit(connection)
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_external_access = false; SET lock_configuration = true")


@contextlib.contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    """An empty private folder for the store's owner. DuckDB cannot be told to make a file private."""
    folder = Path(f"{path}.tmp")
    shutil.rmtree(folder, ignore_errors=True)
    make_folder(folder)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def create(path: Path, permissions: Permissions) -> None:
    """Make an empty store, whole or not at all."""
    with _scratch(path) as folder:
        draft = folder / "draft"
        try:
            with duckdb.connect() as connection:
                connection.execute(f"ATTACH {literal(draft)} AS store (TYPE duckdb, {_STORAGE}); USE store; BEGIN")
                for name, schema in TABLES.items():
                    connection.from_arrow(schema.empty_table()).create(name)
                connection.execute(";".join(create_views()))
                connection.execute(f"CREATE TABLE ranktrace AS SELECT {FORMAT} AS format; COMMIT; CHECKPOINT")
        except (duckdb.OperationalError, duckdb.FatalException) as error:
            raise InputError(f"cannot create {path}: {error}") from None
        permissions.apply(draft)
        _install(draft, path)


def _needed_duckdb(path: Path) -> tuple[int, ...]:
    """The version that wrote the file, if its header names one and its storage is newer than ours."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        header = file.read(128)
        if int.from_bytes(header[12:20], "little") > _STORAGE_NUMBER and (
            named := re.search(rb"v(\d+)\.(\d+)", header)
        ):
            return int(named[1]), int(named[2])
    return ()


def journal_file(path: Path) -> Path:
    return Path(f"{path}.journal")


def log_files(path: Path) -> tuple[Path, Path]:
    """They are played into whatever file is at that path."""
    return Path(f"{path}.wal"), journal_file(path)


def _install(draft: Path, path: Path) -> None:
    for log in log_files(path):
        log.unlink(missing_ok=True)
    draft.replace(path)
    sync(path.parent)


class Database:
    """Any number of threads may read; one at a time writes."""

    def __init__(self, path: Path, *, read_only: bool = False, memory: int = DEFAULT_MEMORY) -> None:
        self.path, self.read_only, self._memory = path, read_only, memory
        self.write_lock = threading.RLock()
        self._wal = Path(f"{path}.wal")
        self._gate, self._cursors, self._replacing = threading.Condition(), 0, False
        with contextlib.ExitStack() as stack:
            if read_only:
                self.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ranktrace-")))
            else:
                self.scratch = stack.enter_context(_scratch(path))
            self.spill = Spill(self.scratch, memory)
            self._connect()
            self._cleanup = stack.pop_all()

    def _connect(self) -> None:
        connection = instance(self._memory, self.spill)
        try:
            self._attach(connection)
        except BaseException:
            connection.close()
            raise
        self._connection, self._broken = connection, False

    def _open(self, connection: Cursor, options: str) -> object:
        """Attach the file, and give its format."""
        not_a_store = f"{self.path} is not a ranktrace store; give --db another path"
        try:
            connection.execute(f"ATTACH {literal(self.path)} AS store (TYPE duckdb, {options}); USE store")
            (version,) = connection.execute("SELECT max(format) FROM ranktrace").fetchall()[0]
        except (duckdb.CatalogException, duckdb.BinderException):
            raise InputError(not_a_store) from None
        except duckdb.Error as error:
            if "not a valid DuckDB database" in str(error):
                raise InputError(not_a_store) from None
            if not os.access(self.path, os.R_OK):
                raise InputError(f"{self.path} is private to its owner; give --db the URL of a collector") from None
            if _LOCKED.search(str(error)):
                raise Unavailable(f"{self.path} is open in another program; close it there. ({error})") from None
            if (writer := _needed_duckdb(self.path)) > DUCKDB:
                needed = ".".join(map(str, writer))
                raise InputError(
                    f"{self.path} needs DuckDB {needed}, and this is {duckdb.__version__}. "
                    f'Run: pip install "duckdb>={needed}". With that, `ranktrace backup` makes a copy that any can open'
                ) from None
            raise InputError(f"cannot read {self.path}; if it is damaged, restore a backup. ({error})") from None
        return version

    def _upgrade(self, connection: Cursor, version: int) -> None:
        """It is one transaction, so a kill leaves the old format or the new."""
        try:
            self._make_wal()
            connection.begin()
            for statement in upgrade(version):
                connection.execute(statement)
            connection.commit()
        except (duckdb.Error, OSError) as error:
            raise InputError(
                f"cannot upgrade {self.path} from format {version} to {FORMAT}, and nothing is lost; "
                f"free some disk, or read it with `ranktrace serve --read-only`. ({error})"
            ) from None

    def _attach(self, connection: Cursor) -> None:
        if not self.read_only and self._logged():
            # Opening it for writing takes the log in, which must not happen to a store that is then refused.
            found: object = FORMAT
            # Only a writer may be able to recover from a crash, so any failure is left to that.
            with contextlib.suppress(InputError), instance(self._memory, self.spill) as reader:
                found = self._open(reader, "READ_ONLY")
            readable(self.path, found)
        options = "READ_ONLY" if self.read_only else f"ROW_GROUP_SIZE {ROW_GROUP}"
        version = readable(self.path, self._open(connection, options))
        self._catalog = "store"
        if version < FORMAT and self.read_only:
            self._catalog = "memory"
            connection.execute("USE memory; CREATE VIEW ranktrace AS FROM store.ranktrace")
            for table in TABLES:
                columns = select_list(table, version)
                connection.execute(f"CREATE VIEW {table} AS SELECT {columns} FROM store.{table}")
            connection.execute(";".join(create_views()))
        elif version < FORMAT:
            self._upgrade(connection, version)
        connection.execute(f"SET max_vacuum_tasks = {_MERGES}")
        connection.execute(f"SET allowed_directories = [{literal(self.scratch / 'copy')}]")
        self._merging = True
        self._weight: tuple[int, int] | None = None
        if not (_ADJUSTABLE or self.read_only):
            self._choose_merging(connection)
        confine(connection, self.spill)

    def _make_wal(self) -> None:
        """DuckDB deletes its log at each checkpoint, and would make the next readable by all."""
        with contextlib.suppress(FileExistsError):
            self._wal.touch(FILE_MODE, exist_ok=False)
            Permissions.of_file(self.path).apply(self._wal)
            sync(self.path.parent)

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

    def _logged(self) -> int:
        """The bytes of the commits that are not yet in the file."""
        try:
            return self._wal.stat().st_size
        except FileNotFoundError:
            return 0

    def size(self) -> int:
        return self.path.stat().st_size + self._logged()

    def close(self) -> None:
        with self.write_lock, self._cleanup:
            self._broken = False
            self._connection.close()
            if not self.read_only and not self._logged():
                self._wal.unlink(missing_ok=True)

    @contextlib.contextmanager
    def cursor(self) -> Iterator[Cursor]:
        if self._broken:
            self._reconnect()
        with self._gate:
            # Not for long: the read that a rewrite is waiting for may be waiting for this one.
            self._gate.wait_for(lambda: not self._replacing, 1)
            self._cursors += 1
            connection = self._connection
        try:
            with connection.cursor() as cursor, self.spill.bounded(cursor):
                yield cursor.execute(f"USE {self._catalog}")
        except (duckdb.OperationalError, duckdb.FatalException, duckdb.InternalException) as error:
            # A failed checkpoint invalidates the database. What was committed is in the log, so opening it again heals.
            invalid = not isinstance(error, duckdb.OperationalError) or _INVALIDATED.search(str(error))
            if invalid and connection is self._connection:
                self._broken = True
            raise Unavailable(f"the store {self.path.name} failed: {str(error).splitlines()[0]}") from error
        finally:
            with self._gate:
                self._cursors -= 1
                self._gate.notify_all()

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
            if _ADJUSTABLE:
                self._choose_merging(cursor)
            with self._writing():
                self._make_wal()
            yield cursor.begin()
            cursor.commit()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unavailable(f"cannot write beside {self.path}: {error.strerror}") from None

    def reclaim(self) -> int:
        """Free the blocks of deleted rows, and give the bytes still in use."""
        with self.write_lock, self.cursor() as cursor:
            # A reader that can still see deleted rows puts this off until the next checkpoint.
            with contextlib.suppress(duckdb.TransactionException):
                cursor.execute("CHECKPOINT")
            return _used_bytes(cursor)

    def rewrite(self) -> None:
        """Put a copy in the file's place, since DuckDB leaves deleted rows in its blocks. Writers wait meanwhile."""
        draft = self.scratch / "copy" / "draft"
        with self.write_lock, self._writing():
            make_folder(draft.parent)
            try:
                self._copy_to(draft)
                Permissions.of_file(self.path).apply(draft)
                self._replace_with(draft)
            finally:
                shutil.rmtree(draft.parent, ignore_errors=True)

    def _copy_to(self, draft: Path) -> None:
        with self.cursor() as cursor:
            # The log is then empty, so the old file is whole without it.
            cursor.execute("CHECKPOINT")
            if shutil.disk_usage(draft.parent).free < (needed := _used_bytes(cursor) + RESERVE // 2):
                raise InputError(f"rewriting {self.path} needs {needed >> 20:,} MiB of free disk")
            cursor.execute(f"ATTACH {literal(draft)} AS copy (TYPE duckdb, {_STORAGE}, ROW_GROUP_SIZE {ROW_GROUP})")
            try:
                cursor.execute("COPY FROM DATABASE store TO copy; CHECKPOINT copy")
            finally:
                cursor.execute("DETACH copy")

    def _replace_with(self, draft: Path) -> None:
        with self._gate:
            self._replacing = True
            try:
                if not self._gate.wait_for(lambda: not self._cursors, READERS_SECONDS):
                    raise InputError(f"a backup or a query has been reading {self.path.name} for too long")
                self._broken = True
                self._connection.close()
                if self._logged():
                    raise Unavailable(f"the log of {self.path.name} could not be emptied")
                _install(draft, self.path)
                self._connect()
            finally:
                self._replacing = False
                self._gate.notify_all()


def _used_bytes(cursor: Cursor) -> int:
    query = "SELECT used_blocks * block_size FROM pragma_database_size() WHERE database_name = 'store'"
    return int(cursor.execute(query).fetchall()[0][0])
