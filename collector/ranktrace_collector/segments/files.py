"""A segment as a Parquet object: its name, its bytes, and finding damage in them.

DuckDB does not check a page's checksum, and would read a flipped bit as another id or score. So pyarrow decodes each
column first. It is given bytes that were fetched already, so that a failure of the network cannot pass for damage.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import mmap
import re
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from cachetools import LRUCache, TTLCache

from ranktrace.internal import InputError
from ranktrace_collector.segments.objects import AT_ONCE, Objects, together
from ranktrace_collector.store.interface import Damage, Outdated, Unavailable
from ranktrace_collector.store.schema import FORMAT, TABLES, tables_at

HOUR_MS = 3_600_000
END_MS = 1 << 48
"""Later than the time in any trace id."""

TARGET = 64 << 20
"""The weight that compaction aims for."""

KINDS = {name: name for name in TABLES} | {"run_spans": "spans", "joined": "staged"}
"""The table in each top folder. `joined` holds staged spans together with the rows of `spans` that they make."""

KEPT = pa.schema({"time_ms": pa.int64(), "written_ns": pa.int64()})
"""The columns that every segment has."""


@cache
def _schemas_at(version: int) -> dict[str, pa.Schema]:
    tables = tables_at(version)
    schemas = {kind: pa.unify_schemas([tables[table], KEPT]) for kind, table in KINDS.items()}
    return schemas | {"joined": pa.unify_schemas([tables["spans"], schemas["staged"]])}


SCHEMAS = _schemas_at(FORMAT)

DAMAGED = ".damaged"
"""Added to the name of an object that is set aside."""

_NAME = re.compile(
    r"\w+(?:/[\w-]+)*/(?P<first>\d+)-(?P<last>\d+)-(?P<weight>\d+)-(?P<written>\d+)-[0-9a-f]+"
    r"(?:\.v(?P<format>\d+))?\.(?P<state>new|merged)\.parquet(?:\.damaged)?",
    re.ASCII,
)

_ROW_GROUP = 4_096
"""About 2 MB of lists of 100, which is what reading one trace costs."""
_SMALL = 4 << 20
"""Up to this size, one request for the whole costs less than several for parts."""
_NARROW = 128 << 10
_FOOTER = 256 << 10
_REMEMBERED = 128 << 20
_DECODED = 96 << 20
"""With so many bytes of decoded columns, no more are added."""
_FILTERED = ["trace", "time_ms", "run", "position", "otel_trace_id", "start_ns", "end_ns", "time_ns", "scope", "kind"]

NARROW = frozenset(
    {"service", "pipeline", "run", "name", "kind", "error", "position", "parent", "operators", "head", "complete"}
    | {"time_ms", "start_ns", "end_ns", "received", "dropped", "length", "size"}
)
"""The columns of `spans` that take a few bytes a row in memory. Counts and totals need no others."""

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

Answer = TypeVar("Answer")


class Segment(NamedTuple):
    first_ms: int
    last_ms: int
    """Both inclusive."""
    name: str
    size: int
    weight: int
    """Its bytes in memory."""
    written_ns: int
    new: bool
    """No compaction has read it."""

    @property
    def kind(self) -> str:
        return self.name.partition("/")[0]

    @property
    def original(self) -> str:
        """Its name before it was set aside."""
        return self.name.removesuffix(DAMAGED)

    @property
    def folder(self) -> str:
        return self.name.rpartition("/")[0]


def segment_name(folder: str, first_ms: int, last_ms: int, weight: int, written_ns: int, *, new: bool) -> str:
    """The format is in the name, so that an older version never takes a new column for damage."""
    state = f"v{FORMAT}." * (FORMAT > 1) + ("new" if new else "merged")
    return f"{folder}/{first_ms}-{last_ms}-{weight}-{written_ns}-{secrets.token_hex(8)}.{state}.parquet"


def format_of(name: str) -> int:
    return int(found["format"] or 1) if (found := _NAME.fullmatch(name)) else 1


def segments_of(sizes: dict[str, int]) -> list[Segment]:
    """Other files, such as those a desktop leaves, are passed over."""
    return [
        Segment(
            int(at["first"]), int(at["last"]), name, size, int(at["weight"]), int(at["written"]), at["state"] == "new"
        )
        for name, size in sizes.items()
        if (at := _NAME.fullmatch(name))
    ]


def slug(text: str) -> str:
    """A folder's name for any text."""
    plain = re.sub(r"[^a-z0-9_-]", "_", text[:48].lower())
    return text if text and plain == text else f"{plain}-{hashlib.sha256(text.encode()).hexdigest()[:12]}"


def hour_name(time_ms: int) -> str:
    return str(np.datetime64(time_ms // HOUR_MS, "h"))


def hour_start(name: str) -> int | None:
    return int(np.datetime64(name, "ms").astype(np.int64)) if re.fullmatch(r"\d+-\d\d-\d\dT\d\d", name) else None


def by_folder(segments: Iterable[Segment]) -> Iterable[list[Segment]]:
    folders = defaultdict(list)
    for segment in segments:
        folders[segment.folder].append(segment)
    return folders.values()


def overlapping(segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    """Groups, in order of time, no two of which can hold the same trace."""
    group: list[Segment] = []
    reach = -1
    for segment in sorted(segments):
        if group and segment.first_ms > reach:
            yield group
            group = []
        group.append(segment)
        reach = max(reach, segment.last_ms)
    if group:
        yield group


def time_holding(amount: float, shares: Sequence[tuple[int, int, float]]) -> int:
    """The earliest time with this much before it, taking each share to be spread evenly from its first to its last."""
    first, last, size = np.array(shares, float).reshape(-1, 3).T
    low, high = 0, END_MS
    while low < high:
        middle = (low + high) // 2
        if size @ np.clip((middle - first) / (last + 1 - first), 0, 1) >= amount:
            high = middle
        else:
            low = middle + 1
    return low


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


def footer(name: str, tail: pa.Buffer) -> pq.FileMetaData:
    with decoding():
        file = pq.ParquetFile(pa.BufferReader(tail))
        found, wanted = _types(file.schema_arrow), _types(_schemas_at(format_of(name))[name.partition("/")[0]])
        if not found.items() <= wanted.items():
            raise Unreadable("its columns are not those of its table")
        metadata = file.metadata
        if metadata.num_rows != sum(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)):
            raise Unreadable("its footer miscounts its rows")
    # No damage removes a column cleanly, so this file must not be set aside.
    if missing := wanted.keys() - found.keys():
        raise Unavailable(f"{name} lacks the column {min(missing)}, and no migration adds it")
    return metadata


def _types(schema: pa.Schema) -> dict[str, pa.DataType]:
    return dict(zip(schema.names, schema.types, strict=True))


def column_extents(metadata: pq.FileMetaData, size: int) -> np.ndarray:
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


def _untouched(size: int) -> np.ndarray:
    """Zeros that cost nothing until they are written. numpy's own are huge pages, each cleared whole at a touch."""
    return np.frombuffer(mmap.mmap(-1, size), np.uint8)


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


class _Decoded(NamedTuple):
    columns: frozenset[str]
    rows: pa.Table


_UNDECODED = _Decoded(frozenset(), pa.table({}))


class Files:
    def __init__(self, objects: Objects, *, read_only: bool = False) -> None:
        self.objects, self.damages = objects, Damages(objects, read_only=read_only)
        self._lock = threading.Lock()
        self._contents: LRUCache[Any, pa.Buffer] = LRUCache(_REMEMBERED, lambda content: content.size + 512)
        self._opened: LRUCache[Any, pa.NativeFile] = LRUCache(4_096)
        self._columns: LRUCache[Any, _Columns] = LRUCache(1_024)
        self._shared: LRUCache[Any, tuple[pa.Array, list[Segment]]] = LRUCache(
            _REMEMBERED // 2, lambda found: found[0].nbytes + 4_096
        )
        self._ids: LRUCache[Any, pa.Array] = LRUCache(_REMEMBERED // 2, lambda ids: ids.nbytes + 512)
        self._decoded: TTLCache[str, _Decoded] = TTLCache(
            _REMEMBERED, _SECONDS, getsizeof=lambda found: found.rows.get_total_buffer_size() + 4_096
        )

    def _remembered(self, cache: LRUCache[Any, Any], key: object, make: Callable[[], Answer]) -> Answer:
        with self._lock:
            found = cache.get(key)
        if found is None and cache.getsizeof(found := make()) <= cache.maxsize:
            with self._lock:
                cache[key] = found
        return cast(Answer, found)

    def holds(self, name: str) -> bool:
        return name in self._contents

    def _sound(self, name: str, attempt: Callable[[], Answer]) -> Answer:
        """Bytes may be spoiled on their way, so only a second failure is damage."""
        with contextlib.suppress(Unreadable):
            return attempt()
        try:
            return attempt()
        except Unreadable as reason:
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
            metadata = footer(name, content)
            every = dict.fromkeys(range(metadata.num_row_groups), range(metadata.num_columns))
            check_pages(metadata, content, every)

        return self.whole(name, size, check)

    def _large(self, name: str, size: int) -> _Columns:
        def attempt() -> _Columns:
            tail = self._fetch(name, size, max(0, size - _FOOTER), _FOOTER)
            # A Parquet file ends with its footer, that footer's length, and four letters.
            if tail.size < (length := int.from_bytes(tail.to_pybytes()[-8:-4], "little") + 8) <= size:
                tail = self._fetch(name, size, size - length, length)
            extents = column_extents(metadata := footer(name, tail), size)
            return _Columns(metadata, extents, np.zeros(extents.shape[:2], bool))

        return self._remembered(self._columns, name, lambda: self._sound(name, attempt))

    def _part(self, name: str, size: int, start: int, count: int) -> pa.Buffer:
        metadata, extents, checked = self._large(name, size)
        end = min(size, start + count)
        due = (extents[..., 0] < end) & (extents[..., 1] > start) & ~checked
        if not due.any():
            return self._fetch(name, size, start, count)
        low, high = min(start, int(extents[due].min())), max(end, int(extents[due].max()))

        def attempt() -> pa.Buffer:
            placed = _untouched(size)
            placed[low:high] = np.frombuffer(content := self._fetch(name, size, low, high - low), np.uint8)
            columns = {int(group): np.flatnonzero(due[group]).tolist() for group in np.flatnonzero(due.any(1))}
            check_pages(metadata, pa.py_buffer(placed), columns)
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

        return self._remembered(self._shared, tuple(group), find)

    def _read_columns(self, segment: Segment, columns: Sequence[str], *, dictionary: bool = False) -> pa.Table:
        name, size = segment.name, segment.size

        def decode(content: pa.Buffer, metadata: pq.FileMetaData | None = None) -> pa.Table:
            options = {"read_dictionary": columns if dictionary else None, "page_checksum_verification": True}
            with decoding():
                file = pq.ParquetFile(pa.BufferReader(content), metadata=metadata, **options)
                rows = file.read(columns=columns, use_threads=False)
                if rows.num_rows != file.metadata.num_rows:
                    raise Unreadable("it holds fewer rows than its footer says")
                return rows

        if size <= _SMALL:
            return decode(self._small(name, size))
        metadata, extents, _ = self._large(name, size)
        paths = [metadata.schema.column(n).path for n in range(metadata.num_columns)]

        def attempt() -> pa.Table:
            placed = _untouched(size)
            for start, end in extents[:, list(map(paths.index, columns))].reshape(-1, 2).tolist():
                placed[start:end] = np.frombuffer(self._fetch(name, size, start, end - start), np.uint8)
            return decode(pa.py_buffer(placed), metadata)

        return self._sound(name, attempt)

    def ids(self, segments: Sequence[Segment], column: str) -> list[pa.Array]:
        """Each segment's distinct values of a column."""

        def get(segment: Segment) -> pa.Array:
            def read() -> pa.Array:
                return pc.unique(self._read_columns(segment, [column])[column]).drop_null()

            return self._remembered(self._ids, (segment.name, column), read)

        unread = [segment for segment in segments if (segment.name, column) not in self._ids]
        fresh = dict(zip(unread, together(get, unread), strict=True))
        return [fresh[segment] if segment in fresh else get(segment) for segment in segments]

    def decoded(self, segments: Sequence[Segment], columns: frozenset[str]) -> dict[Segment, pa.Table]:
        """`NARROW` columns of the spans of those segments that are kept in memory, less any that hold only nulls.

        DuckDB takes several times as long to decode them as to add them up. The first segments are the first to be
        kept. None gives way to another while it is in use, or a store that does not fit would be decoded without end.
        """
        columns |= {"position"}
        with self._lock:
            kept = {each: self._decoded.get(each.name, _UNDECODED) for each in segments}
            self._decoded.update({each.name: found for each, found in kept.items() if found.columns})

        def decode(segment: Segment) -> None:
            wanted = columns | kept[segment].columns
            rows = self._read_columns(segment, sorted(wanted), dictionary=True).combine_chunks()
            if segment.kind == "joined":
                # A staged span has no position.
                rows = rows.filter(pc.is_valid(rows["position"]))
            nulls = [name for name in wanted - {"position"} if rows[name].null_count == len(rows)]
            kept[segment] = found = _Decoded(wanted, rows.drop_columns(nulls))
            with self._lock, contextlib.suppress(ValueError):  # It is larger than the whole cache.
                self._decoded[segment.name] = found

        due = [each for each in segments if not columns <= kept[each].columns and self._worth_decoding(each, columns)]
        for start in range(0, len(due), AT_ONCE):
            with self._lock:
                if self._decoded.currsize >= _DECODED:
                    break
            together(decode, due[start : start + AT_ONCE])
        return {
            each: rows.select([name for name in rows.column_names if name in columns])
            for each, (held, rows) in kept.items()
            if columns <= held
        }

    def _worth_decoding(self, segment: Segment, columns: frozenset[str]) -> bool:
        """Only once a query has gone through it: one about the last hour must not fetch the columns of a month."""
        if not columns.issubset(_schemas_at(format_of(segment.name))["spans"].names):
            return False
        if segment.size <= _SMALL:
            return True
        with self._lock:
            large = self._columns.get(segment.name)
        return large is not None and bool(large.checked.all(0).any())
