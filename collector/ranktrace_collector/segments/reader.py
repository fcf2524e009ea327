"""Opening segments for reading: the marker of a store, and the DuckDB that queries it.

DuckDB gets their bytes from pyarrow, so it needs no extension and sees no credential.
"""

from __future__ import annotations

import contextlib
import datetime
import json
import re
import secrets
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import duckdb
import fsspec

from ranktrace.internal import InputError, make_folder
from ranktrace_collector.segments.catalog import Listing, list_store, narrowed
from ranktrace_collector.segments.files import Files, Unreadable
from ranktrace_collector.segments.objects import Missing, Objects
from ranktrace_collector.segments.planner import Planner
from ranktrace_collector.segments.snapshot import SCHEME, Assembler, StoreView, distinct, scan, telling
from ranktrace_collector.store.database import DUCKDB, Cursor, Spill, confine, instance
from ranktrace_collector.store.interface import Outdated, Selection, Unavailable
from ranktrace_collector.store.local import EVERY
from ranktrace_collector.store.schema import FORMAT, VIEWS, readable

MARKER = "ranktrace.json"
_BAD_FOOTER = re.compile("TProtocolException|don't know what type|metadata is corrupt|Failed to read file")
_FAILED_FETCH = re.compile(r"^(?:[\w.]+\.)?(Missing|Outdated|Unavailable): (.*)", re.MULTILINE)


class _Unopened:
    """DuckDB opens every file of a query, and reads nothing of most."""

    def __init__(self, files: Files, name: str, size: int) -> None:
        self._files, self._name, self._size = files, name, size
        self._at: dict[int, int] = {}
        """By thread: several seek and read in one file at once."""

    def seek(self, position: int) -> None:
        self._at[threading.get_ident()] = position

    def tell(self) -> int:
        return self._at.get(threading.get_ident(), 0)

    def read(self, count: int) -> bytes:
        content = self._files.read(self._name, self._size, self.tell(), count)
        self.seek(self.tell() + len(content))
        return content

    def close(self) -> None:
        pass


class _System(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """An address holds its segment's size, so that only reading asks anything of the store."""

    protocol, cachable = SCHEME.removesuffix("://"), False

    def __init__(self, files: Files) -> None:
        super().__init__()
        self._files = files

    def open(self, path: str, *arguments: Any, **options: Any) -> _Unopened:
        size, _, name = path.removeprefix(SCHEME).partition("/")
        if not (size.isdecimal() and name.endswith(".parquet")) or ".." in name:
            raise FileNotFoundError(path)
        return _Unopened(self._files, name, int(size))

    def size(self, path: str) -> int:
        return int(path.removeprefix(SCHEME).partition("/")[0])

    def modified(self, path: str) -> datetime.datetime:
        return datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC)

    def glob(self, path: str, **options: Any) -> list[str]:
        return [path]


def marked_format(objects: Objects) -> int | None:
    """The newest format that has been written there. None if it is no store."""
    try:
        version = json.loads(objects.get(MARKER).to_pybytes())["format"]
    except Missing:
        return None
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise InputError(
            f"{objects.place} is not a ranktrace store; give --db another place, "
            f'or if only its {MARKER} is damaged, write {{"format": {FORMAT}}} to that'
        ) from None
    return readable(objects.place, version)


def contents(objects: Objects) -> list[str]:
    """At the top, less what an empty volume holds."""
    return [name for name in objects.children("") if not name.startswith(".") and name != "lost+found"]


def mark(objects: Objects) -> None:
    objects.put(MARKER, json.dumps({"format": FORMAT}).encode())


class SegmentReader:
    def __init__(self, objects: Objects, memory: int, *, read_only: bool = False) -> None:
        self.objects, self.files = objects, Files(objects, read_only=read_only)
        self.assembler, self.planner, self._memory = Assembler(), Planner(), memory
        self._lock = threading.Lock()
        self.spill = Spill(Path(tempfile.gettempdir(), f"ranktrace-{secrets.token_hex(8)}"), memory)
        self._connection: Cursor | None = None
        """It is made at the first read: a collector that only receives has none."""

    def _connected(self) -> Cursor:
        with self._lock:
            if self._connection is None:
                make_folder(self.spill.folder.parent)
                connection = instance(self._memory, self.spill)
                connection.register_filesystem(_System(self.files))
                connection.execute(f"""
                    CREATE TABLE ranktrace AS SELECT {FORMAT} AS format;
                    SET GLOBAL parquet_metadata_cache = true;
                    SET allowed_directories = ['{SCHEME}']""")
                if DUCKDB >= (1, 5):
                    connection.execute("SET GLOBAL validate_external_file_cache = 'NO_VALIDATION'")
                confine(connection, self.spill)
                self._connection = connection
            return self._connection

    def close(self) -> None:
        self.planner.close()
        with self._lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None
            shutil.rmtree(self.spill.folder.parent, ignore_errors=True)

    @contextlib.contextmanager
    def cursor(self) -> Iterator[Cursor]:
        connection = self._connected()
        try:
            with connection.cursor() as cursor, self.spill.bounded(cursor):
                yield cursor
        # An error met while streaming arrives through Arrow.
        except (duckdb.Error, OSError, InputError) as error:
            # DuckDB passes on a failure to fetch only as the text of its traceback.
            if fetching := _FAILED_FETCH.search(str(error)):
                raise (Unavailable if fetching[1] == "Unavailable" else Outdated)(fetching[2]) from None
            if isinstance(error, InputError):
                raise
            if isinstance(error, duckdb.FatalException | duckdb.InternalException) and connection is self._connection:
                self._connection = None
            raise Unavailable(f"cannot read {self.objects.place}: {str(error).splitlines()[0]}") from error

    def list(self, tables: Collection[str], within: Selection = EVERY) -> Listing:
        return narrowed(self.files, list_store(self.files, tables, within))

    @contextlib.contextmanager
    def bare(self, listing: Listing) -> Iterator[StoreView]:
        """With no table shown yet."""
        try:
            with self.cursor() as cursor:
                yield StoreView(self.files, cursor, listing)
        except InputError as error:
            if _BAD_FOOTER.search(str(error)):
                self._find_bad_footer(listing)
            raise

    def _find_bad_footer(self, listing: Listing) -> None:
        """DuckDB refuses some that pyarrow takes, and seldom says whose it was."""
        for segment in listing.live:
            try:
                with self.cursor() as cursor:
                    cursor.execute(f"SELECT max(hash(rows)) FROM {scan([segment])} rows").fetchall()
            except InputError as error:
                if not _BAD_FOOTER.search(str(error)):
                    raise
                self.files.damages.set_aside(segment.name, Unreadable("its footer cannot be decoded"))
                raise Outdated(f"{segment.name} is damaged and was set aside; try again to go on without it") from None

    @contextlib.contextmanager
    def snapshot(
        self, tables: Collection[str], within: Selection = EVERY, columns: frozenset[str] | None = None
    ) -> Iterator[StoreView]:
        """If `columns` of `spans` are given, its others may be null."""
        if "staged" in tables:
            tables = {*tables, "spans"}
        with self.bare(listing := self.list(tables, within)) as snapshot:
            self.files.fetch(listing.live)
            snapshot.show_small(tables)
            if "spans" in tables:
                self.assembler.show(snapshot, columns)
            if "staged" in tables:
                staged = snapshot.visible("staged", listing.of("staged", "joined"))
                snapshot.show("staged", staged, distinct("staged", telling(staged)))
            for name in VIEWS.keys() & tables:
                snapshot.cursor.execute(f"CREATE TEMP VIEW {name} AS {VIEWS[name]}")
            yield snapshot
