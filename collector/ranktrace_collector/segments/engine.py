"""The DuckDB that reads segments. It gets their bytes from pyarrow, so it needs no extension and sees no credential."""

from __future__ import annotations

import contextlib
import datetime
import re
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import duckdb
import fsspec

from ranktrace.internal import InputError, make_folder
from ranktrace_collector.segments.files import Files, Segment
from ranktrace_collector.store.database import Cursor, Spill, confine, instance, literal
from ranktrace_collector.store.interface import Outdated, Unavailable
from ranktrace_collector.store.schema import FORMAT

_SCHEME = "segment://"
_FAILED_FETCH = re.compile(r"^(?:[\w.]+\.)?(Missing|Outdated|Unavailable): (.*)", re.MULTILINE)


def address(segment: Segment) -> str:
    return f"{_SCHEME}{segment.size}/{segment.name}"


def scan(segments: Iterable[Segment]) -> str:
    return f"read_parquet([{', '.join(literal(address(each)) for each in segments)}], hive_partitioning = false)"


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

    protocol, cachable = _SCHEME.removesuffix("://"), False

    def __init__(self, files: Files) -> None:
        super().__init__()
        self._files = files

    def open(self, path: str, *arguments: Any, **options: Any) -> _Unopened:
        size, _, name = path.removeprefix(_SCHEME).partition("/")
        if not (size.isdecimal() and name.endswith(".parquet")) or ".." in name:
            raise FileNotFoundError(path)
        return _Unopened(self._files, name, int(size))

    def size(self, path: str) -> int:
        return int(path.removeprefix(_SCHEME).partition("/")[0])

    def modified(self, path: str) -> datetime.datetime:
        return datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC)

    def glob(self, path: str, **options: Any) -> list[str]:
        return [path]


class Engine:
    """It starts at the first read: a collector that only receives has none."""

    def __init__(self, files: Files, memory: int) -> None:
        self._files, self._memory = files, memory
        self._lock = threading.Lock()
        self.spill = Spill(Path(tempfile.gettempdir(), f"ranktrace-{secrets.token_hex(8)}"), memory)
        self._connection: Cursor | None = None

    def _connected(self) -> Cursor:
        with self._lock:
            if self._connection is None:
                make_folder(self.spill.folder.parent)
                connection = instance(self._memory, self.spill)
                connection.register_filesystem(_System(self._files))
                connection.execute(f"""
                    CREATE TABLE ranktrace AS SELECT {FORMAT} AS format;
                    SET GLOBAL parquet_metadata_cache = true;
                    SET GLOBAL validate_external_file_cache = 'NO_VALIDATION';
                    SET allowed_directories = ['{_SCHEME}']""")
                confine(connection)
                self._connection = connection
            return self._connection

    def close(self) -> None:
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
            raise Unavailable(f"cannot read {self._files.objects.place}: {str(error).splitlines()[0]}") from error
