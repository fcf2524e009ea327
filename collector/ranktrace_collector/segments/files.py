"""Parquet in and out of the objects. Since none ever changes, what was read once is remembered."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from cachetools import LRUCache

from ranktrace_collector.segments.layout import Segment
from ranktrace_collector.segments.objects import Objects, together

_ROW_GROUP = 4_096
"""About 2 MB of lists of 100, which is what reading one trace costs."""
_SMALL = 4 << 20
"""Up to this size, one request for the whole costs less than several for parts."""
_NARROW = 128 << 10
_REMEMBERED = 128 << 20
_FILTERED = ["trace", "time_ms", "run", "position", "otel_trace_id", "start_ns", "end_ns", "time_ns", "scope", "kind"]


def parquet(tables: Sequence[pa.Table]) -> pa.Buffer:
    """Each table starts a row group. zstd alone packs ids tighter than with a dictionary, in a third of the time."""
    sink = pa.BufferOutputStream()
    options = {"compression": "zstd", "use_dictionary": False, "write_page_checksum": True, "store_schema": False}
    with pq.ParquetWriter(sink, tables[0].schema, write_statistics=_FILTERED, **options) as writer:
        for table in tables:
            if table.num_rows:
                writer.write_table(table, _ROW_GROUP)
    return sink.getvalue()


class Files:
    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self._lock = threading.Lock()
        self._contents: LRUCache[Any, pa.Buffer] = LRUCache(_REMEMBERED, lambda content: content.size + 512)
        self._opened: LRUCache[Any, pa.NativeFile] = LRUCache(4_096)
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

    def whole(self, name: str) -> pa.Buffer:
        return self._remembered(self._contents, name, lambda: self.objects.get(name))

    def open(self, name: str, size: int) -> pa.NativeFile:
        return pa.BufferReader(self.whole(name)) if size <= _SMALL else self.objects.open(name)

    def read(self, name: str, size: int, start: int, count: int) -> bytes:
        """Narrow columns are remembered: most queries read only those, in many small requests."""

        def fetch() -> pa.Buffer:
            # Opening costs a bucket one more request, and an open object holds nothing there.
            keep = self.objects.remote and size > _SMALL
            file = (
                self._remembered(self._opened, name, lambda: self.open(name, size)) if keep else self.open(name, size)
            )
            return pa.py_buffer(file.read_at(count, start))

        with self.objects.failing(name):
            narrow = size > _SMALL and count <= _NARROW
            content = self._remembered(self._contents, (name, start, count), fetch) if narrow else fetch()
        return cast(bytes, content.to_pybytes())

    def fetch(self, segments: Sequence[Segment]) -> None:
        """DuckDB would ask for the small ones one after another."""
        small = [segment for segment in segments if segment.size <= _SMALL]
        if sum(segment.size for segment in small) <= _REMEMBERED // 2:
            together(self.whole, [segment.name for segment in small if not self.holds(segment.name)])

    def ids(self, segments: Sequence[Segment], column: str) -> list[pa.Array]:
        """Each segment's distinct values of a column."""

        def read(segment: Segment) -> pa.Array:
            with self.objects.failing(segment.name), self.open(segment.name, segment.size) as file:
                rows = pq.ParquetFile(file, pre_buffer=True).read(columns=[column], use_threads=False)
            return pc.unique(rows[column]).drop_null()

        def get(segment: Segment) -> pa.Array:
            return self._remembered(self._ids, (segment.name, column), lambda: read(segment))

        unread = [segment for segment in segments if (segment.name, column) not in self._ids]
        fresh = dict(zip(unread, together(get, unread), strict=True))
        return [cast(pa.Array, fresh[segment] if segment in fresh else get(segment)) for segment in segments]
