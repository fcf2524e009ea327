"""Parquet in and out of the objects. Since none ever changes, what was read once is remembered."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from cachetools import LRUCache

from ranktrace_collector.segments import damage
from ranktrace_collector.segments.layout import Segment
from ranktrace_collector.segments.objects import Objects, together
from ranktrace_collector.store import Outdated, Unavailable

_ROW_GROUP = 4_096
"""About 2 MB of lists of 100, which is what reading one trace costs."""
_SMALL = 4 << 20
"""Up to this size, one request for the whole costs less than several for parts."""
_NARROW = 128 << 10
_FOOTER = 256 << 10
_REMEMBERED = 128 << 20
_FILTERED = ["trace", "time_ms", "run", "position", "otel_trace_id", "start_ns", "end_ns", "time_ns", "scope", "kind"]

Answer = TypeVar("Answer")


def parquet(tables: Sequence[pa.Table]) -> pa.Buffer:
    """Each table starts a row group. zstd alone packs ids tighter than with a dictionary, in a third of the time."""
    sink = pa.BufferOutputStream()
    options = {"compression": "zstd", "use_dictionary": False, "write_page_checksum": True, "store_schema": False}
    with pq.ParquetWriter(sink, tables[0].schema, write_statistics=_FILTERED, **options) as writer:
        for table in tables:
            if table.num_rows:
                writer.write_table(table, _ROW_GROUP)
    return sink.getvalue()


def repeated(ids: Sequence[pa.Array]) -> pa.Array:
    counts = pc.value_counts(pa.chunked_array(ids, pa.string()))
    return counts.field("values").filter(pc.greater(counts.field("counts"), 1))


def holding(segments: Sequence[Segment], ids: Sequence[pa.Array], wanted: pa.Array) -> list[Segment]:
    """Those whose ids include a wanted one."""
    found, start = pc.is_in(pa.chunked_array(ids, pa.string()), wanted), 0
    chosen = []
    for segment, own in zip(segments, ids, strict=True):
        if pc.any(found.slice(start, len(own))).as_py():
            chosen.append(segment)
        start += len(own)
    return chosen


class _Columns(NamedTuple):
    """Of a large segment, whose columns are checked as they are first read."""

    metadata: pq.FileMetaData
    extents: np.ndarray
    checked: np.ndarray


class Files:
    def __init__(self, objects: Objects, *, read_only: bool = False) -> None:
        self.objects, self.damages = objects, damage.Damages(objects, read_only=read_only)
        self._lock = threading.Lock()
        self._contents: LRUCache[Any, pa.Buffer] = LRUCache(_REMEMBERED, lambda content: content.size + 512)
        self._opened: LRUCache[Any, pa.NativeFile] = LRUCache(4_096)
        self._columns: LRUCache[Any, _Columns] = LRUCache(1_024)
        self._shared: LRUCache[Any, tuple[pa.Array, list[Segment]]] = LRUCache(
            _REMEMBERED // 2, lambda found: found[0].nbytes + 4_096
        )
        self._ids: LRUCache[Any, pa.Array] = LRUCache(_REMEMBERED // 2, lambda ids: ids.nbytes + 512)

    def _remembered(self, cache: LRUCache[Any, Any], key: object, make: Callable[[], Any]) -> Any:
        with self._lock:
            found = cache.get(key)
        if found is None and cache.getsizeof(found := make()) <= cache.maxsize:
            with self._lock:
                cache[key] = found
        return found

    def holds(self, name: str) -> bool:
        return name in self._contents

    def _sound(self, name: str, attempt: Callable[[], Answer]) -> Answer:
        """Bytes may be spoiled on their way, so only a second failure is damage."""
        with contextlib.suppress(damage.Unreadable):
            return attempt()
        try:
            return attempt()
        except damage.Unreadable as reason:
            self.damages.set_aside(name, reason)
            with self._lock:
                self._opened.pop(name, None)
                self._columns.pop(name, None)
            raise Outdated(f"{name} is damaged and was set aside; try again to go on without it") from None

    def _fetch(self, name: str, size: int, start: int, count: int) -> pa.Buffer:
        count = min(count, size - start)
        with self.objects.failing(name):
            # Opening costs a bucket one more request, and an open object holds nothing there.
            if self.objects.remote and size > _SMALL:
                file = self._remembered(self._opened, name, lambda: self.objects.open(name))
                content = file.read_at(count, start)
            else:
                with self.objects.open(name) as file:
                    content = file.read_at(count, start)
        if len(content) < count:
            raise Unavailable(f"only a part of {name} came from {self.objects.place}; try again")
        return pa.py_buffer(content)

    def whole(self, name: str, size: int, check: Callable[[pa.Buffer], object]) -> pa.Buffer:
        def attempt() -> pa.Buffer:
            check(content := self._fetch(name, size, 0, size))
            return content

        return self._remembered(self._contents, name, lambda: self._sound(name, attempt))

    def _small(self, name: str, size: int) -> pa.Buffer:
        def check(content: pa.Buffer) -> None:
            metadata = damage.footer(name.partition("/")[0], content)
            every = dict.fromkeys(range(metadata.num_row_groups), range(metadata.num_columns))
            damage.check_pages(metadata, content, every)

        return self.whole(name, size, check)

    def _large(self, name: str, size: int) -> _Columns:
        def attempt() -> _Columns:
            tail = self._fetch(name, size, max(0, size - _FOOTER), _FOOTER)
            # A Parquet file ends with its footer, that footer's length, and four letters.
            if tail.size < (length := int.from_bytes(tail.to_pybytes()[-8:-4], "little") + 8) <= size:
                tail = self._fetch(name, size, size - length, length)
            extents = damage.extents(metadata := damage.footer(name.partition("/")[0], tail), size)
            return _Columns(metadata, extents, np.zeros(extents.shape[:2], bool))

        return cast(_Columns, self._remembered(self._columns, name, lambda: self._sound(name, attempt)))

    def _part(self, name: str, size: int, start: int, count: int) -> pa.Buffer:
        metadata, extents, checked = self._large(name, size)
        end = min(size, start + count)
        due = (extents[..., 0] < end) & (extents[..., 1] > start) & ~checked
        if not due.any():
            return self._fetch(name, size, start, count)
        low, high = min(start, int(extents[due].min())), max(end, int(extents[due].max()))

        def attempt() -> pa.Buffer:
            # Memory that is never touched costs nothing.
            placed = np.zeros(size, np.uint8)
            placed[low:high] = np.frombuffer(content := self._fetch(name, size, low, high - low), np.uint8)
            columns = {int(group): np.flatnonzero(due[group]).tolist() for group in np.flatnonzero(due.any(1))}
            damage.check_pages(metadata, pa.py_buffer(placed), columns)
            return content

        content = self._sound(name, attempt)
        checked[due] = True
        return pa.py_buffer(content.slice(start - low, end - start).to_pybytes())

    def read(self, name: str, size: int, start: int, count: int) -> bytes:
        """Narrow columns are remembered: most queries read only those, in many small requests."""
        if size <= _SMALL:
            content = self._small(name, size)[start : start + count]
        elif count <= _NARROW:
            key = name, start, count
            content = self._remembered(self._contents, key, lambda: self._part(name, size, start, count))
        else:
            content = self._part(name, size, start, count)
        return cast(bytes, content.to_pybytes())

    def fetch(self, segments: Sequence[Segment]) -> None:
        """DuckDB would ask for the small ones one after another, and for none too short to be Parquet."""
        small = [segment for segment in segments if segment.size <= _SMALL]
        if sum(segment.size for segment in small) > _REMEMBERED // 2:
            small = [segment for segment in small if segment.size < 1_024]
        self.check([segment for segment in small if not self.holds(segment.name)])

    def check(self, segments: Sequence[Segment]) -> None:
        """Set aside all that are damaged anywhere. Raises Outdated if one was."""

        def check(segment: Segment) -> Outdated | None:
            try:
                if segment.size <= _SMALL:
                    self._small(segment.name, segment.size)
                elif not self._large(segment.name, segment.size).checked.all():
                    self._part(segment.name, segment.size, 0, segment.size)
            except Outdated as error:
                return error
            return None

        for error in filter(None, together(check, segments)):
            raise error

    def shared(self, group: Sequence[Segment]) -> tuple[pa.Array, list[Segment]]:
        """The traces that are in more than one of these segments, and the segments that hold them."""

        def find() -> tuple[pa.Array, list[Segment]]:
            split = repeated(ids := self.ids(group, "trace"))
            return split, holding(group, ids, split) if len(split) else []

        return cast(tuple[pa.Array, list[Segment]], self._remembered(self._shared, tuple(group), find))

    def ids(self, segments: Sequence[Segment], column: str) -> list[pa.Array]:
        """Each segment's distinct values of a column."""

        def read(segment: Segment) -> pa.Array:
            name, size = segment.name, segment.size
            if size <= _SMALL:
                file = pq.ParquetFile(pa.BufferReader(self._small(name, size)))
            else:
                metadata, extents, _ = self._large(name, size)
                number = [metadata.schema.column(n).path for n in range(metadata.num_columns)].index(column)
                placed = np.zeros(size, np.uint8)
                for start, end in extents[:, number].tolist():
                    placed[start:end] = np.frombuffer(self._part(name, size, start, end - start), np.uint8)
                file = pq.ParquetFile(pa.BufferReader(pa.py_buffer(placed)), metadata=metadata)
            return pc.unique(file.read(columns=[column], use_threads=False)[column]).drop_null()

        def get(segment: Segment) -> pa.Array:
            return self._remembered(self._ids, (segment.name, column), lambda: read(segment))

        unread = [segment for segment in segments if (segment.name, column) not in self._ids]
        fresh = dict(zip(unread, together(get, unread), strict=True))
        return [cast(pa.Array, fresh[segment] if segment in fresh else get(segment)) for segment in segments]
