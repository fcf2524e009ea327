"""Finding damage in a segment's bytes, and keeping account of what reads go without.

DuckDB does not check a page's checksum, and would read a flipped bit as another id or score. So pyarrow decodes each
column first. It is given bytes that were fetched already, so that a failure of the network cannot pass for damage.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from cachetools import TTLCache

from ranktrace._errors import InputError
from ranktrace_collector.segments.layout import DAMAGED, KINDS, SCHEMAS, Segment
from ranktrace_collector.segments.objects import Objects
from ranktrace_collector.store import Damage

_SECONDS = 600
_CONTENTS = {
    "spans": "searches",
    "run_spans": "a run's searches",
    "staged": "searches across services or from other instrumentation",
    "joined": "searches across services or from other instrumentation",
    "notes": "feedback",
    "reports": "health reports",
    "runs": "runs",
    "run_queries": "a run's queries",
    "learned": "scores learned in live replays",
    "results": "stored results",
}

log = logging.getLogger("ranktrace.collector")


class Unreadable(Exception):
    """The bytes are not what was written."""


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    """Around work on bytes in memory."""
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, RecursionError) as error:
        raise Unreadable(str(error).partition("\n")[0]) from None


def footer(kind: str, tail: pa.Buffer) -> pq.FileMetaData:
    with decoding():
        file = pq.ParquetFile(pa.BufferReader(tail))
        if not file.schema_arrow.equals(SCHEMAS[kind]):
            raise Unreadable("its columns are not those of its table")
        metadata = file.metadata
        if metadata.num_rows != sum(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)):
            raise Unreadable("its footer miscounts its rows")
    return metadata


def extents(metadata: pq.FileMetaData, size: int) -> np.ndarray:
    """The start and the end of each column, by row group."""
    with decoding():
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = [group.column(number) for group in groups for number in range(metadata.num_columns)]
        found = np.array([(each.data_page_offset, each.total_compressed_size) for each in chunks]).cumsum(-1)
    if not len(found) or found.min() < 0 or found.max() > size:
        raise Unreadable("its footer points outside it")
    return found.reshape(metadata.num_row_groups, -1, 2)


def check_pages(metadata: pq.FileMetaData, content: pa.Buffer, columns: Mapping[int, Sequence[int]]) -> None:
    """`content` must hold these columns of these row groups in their places."""
    with decoding():
        file = pq.ParquetFile(pa.BufferReader(content), metadata=metadata, page_checksum_verification=True)
        for group, numbers in columns.items():
            rows = file.reader.read_row_group(group, column_indices=list(numbers), use_threads=False)
            if rows.num_rows != metadata.row_group(group).num_rows:
                raise Unreadable("it holds fewer rows than its footer says")


class Damages:
    def __init__(self, objects: Objects, *, read_only: bool) -> None:
        self._objects, self._read_only = objects, read_only
        self._lock = threading.Lock()
        self._in_place: TTLCache[str, bool] = TTLCache(1 << 20, _SECONDS)
        """Those that could not be renamed. They are looked at again, as they may have been restored."""
        self._met: TTLCache[Segment, Damage] = TTLCache(1 << 20, _SECONDS)

    def set_aside(self, name: str, reason: Unreadable) -> None:
        log.warning("%s in %s is damaged: %s", name, self._objects.place, reason)
        if not self._read_only:
            with contextlib.suppress(InputError):
                return self._objects.rename(name, name + DAMAGED)
        with self._lock:
            self._in_place[name] = True

    def __contains__(self, name: str) -> bool:
        with self._lock:
            return name in self._in_place

    def note(self, damaged: Iterable[Segment], sound: Collection[Segment]) -> None:
        """Say what a read goes without."""
        with self._lock:
            if self._met:
                restored = {each.name for each in sound}
                for each in [each for each in self._met if each.original in restored]:
                    self._met.pop(each, None)
            for each in damaged:
                if each not in self._met:
                    self._met[each] = Damage(KINDS[each.kind], each.written_ns, self.describe(each))
                    log.warning("%s", self._met[each].description)

    def recent(self) -> list[Damage]:
        with self._lock:
            return list(self._met.values())

    def describe(self, segment: Segment) -> str:
        first, last = (np.datetime64(ms // 1000, "s") for ms in (segment.first_ms, segment.last_ms))
        when = f" from {first} to {last} UTC" if segment.last_ms else ""
        return (
            f"the store is missing {_CONTENTS[segment.kind]}{when}: {self._objects.place.rstrip('/')}/{segment.name} "
            "is damaged and set aside. Put a sound copy back as a .parquet file, or move it away to accept the loss"
        )
