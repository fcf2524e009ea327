"""Which segments make up the store: listing them, adding to them, and the log that takes segments or rows out."""

from __future__ import annotations

import json
import re
import secrets
import time
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ranktrace.internal import TRACE_ID, InputError
from ranktrace_collector.segments.files import (
    DAMAGED,
    END_MS,
    HOUR_MS,
    SCHEMAS,
    Files,
    Segment,
    Unreadable,
    decoding,
    format_of,
    hour_name,
    hour_start,
    overlapping,
    parquet,
    segment_name,
    segments_of,
    slug,
)
from ranktrace_collector.segments.objects import Missing, Objects, together
from ranktrace_collector.store.arrow import span_order, storable
from ranktrace_collector.store.interface import Outdated, Selection, Unavailable, time_ms
from ranktrace_collector.store.local import EVERY
from ranktrace_collector.store.schema import readable
from ranktrace_collector.store.staging import NEAR_NS

_NAME = re.compile(r"log/(\d+)-([0-9a-f]+)\.(retired\.json|removed\.parquet|horizon)", re.ASCII)
_REMOVED, _APPLIED = ".removed.parquet", ".applied"
_KEYS = pa.schema({"source": pa.string(), "key": pa.string(), "time_ms": pa.int64(), "written_ns": pa.int64()})

_HOURS_LISTED = 32
_CLOCKS_DIFFER_NS = 60 * 10**9
_TIMED = ("spans", "run_spans", "staged", "joined", "notes", "learned")

REMOVAL_NS = 3_600 * 10**9
"""A removal outlasts its rows, for a compaction that read them before it."""


class Horizon(NamedTuple):
    """Production spans from before `time_ms` are gone, if they were written by `written_ns`."""

    time_ms: int
    written_ns: int

    def covers(self, other: Horizon) -> bool:
        return self != other and self.time_ms >= other.time_ms and self.written_ns >= other.written_ns


@dataclass
class Log:
    """Each by its object's name."""

    retired: dict[str, list[str]] = field(default_factory=dict)
    """Segments whose rows are in others, or removed. They may be deleted from the time in the name."""
    removed: dict[str, pa.Table] = field(default_factory=dict)
    """`source`, `key`, `time_ms`, `written_ns`: that table's rows with the key, if written by then, are gone."""
    horizons: dict[str, Horizon] = field(default_factory=dict)
    applied: set[str] = field(default_factory=set)
    """Removals whose rows have left every segment."""

    @property
    def standing(self) -> list[Horizon]:
        return [one for one in self.horizons.values() if not any(h.covers(one) for h in self.horizons.values())]


def time_in(name: str) -> int:
    return int(name.removeprefix("log/").partition("-")[0])


def read_log(files: Files) -> Log:
    log, sizes = Log(), files.objects.under("log")
    log.applied = {name.removesuffix(_APPLIED) + _REMOVED for name in sizes if name.endswith(_APPLIED)}
    damaged = [name.removesuffix(DAMAGED) for name in sizes if name.endswith(DAMAGED)]

    def read(found: re.Match[str]) -> None:
        name = found[0]
        if found[3] == "horizon":
            log.horizons[name] = Horizon(int(found[2], 16), int(found[1]))
        elif name in files.damages:
            damaged.append(name)
        else:
            try:
                if found[3] == "retired.json":
                    log.retired[name] = _names(files.whole(name, sizes[name], _names))
                else:
                    log.removed[name] = _keys(files.whole(name, sizes[name], _keys))
            except Missing:
                # An entry is deleted only after the segments that it is about, but another reader may set it aside.
                if any(each == name + DAMAGED for each in files.objects.under("log")):
                    damaged.append(name)
            except Outdated:
                damaged.append(name)

    entries = [found for name in sizes if (found := _NAME.fullmatch(name))]
    unread = [found for found in entries if not files.holds(found[0]) and found[3] != "horizon"]
    together(read, unread)
    for found in set(entries).difference(unread):
        read(found)
    # Without a list of retired segments, their rows are met twice and shown once, as after a killed compaction.
    for name in damaged:
        if name.endswith(_REMOVED) and name not in log.applied and name not in log.removed:
            raise InputError(
                f"{name} in {files.objects.place} is damaged, and without it deleted rows would show again. Put a "
                f"sound copy back; or move it (or its {DAMAGED} file) away, and repeat the last `delete` and `prune`"
            )
    return log


def _names(content: pa.Buffer) -> list[str]:
    with decoding():
        names = json.loads(content.to_pybytes())
    if type(names) is not list or not all(type(name) is str for name in names):
        raise Unreadable("it is not a list of names")
    return names


def _keys(content: pa.Buffer) -> pa.Table:
    with decoding():
        keys = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read(use_threads=False)
    if not (keys.num_rows and keys.schema.equals(_KEYS)):
        raise Unreadable("it is not a table of removed rows")
    return keys


def applied_mark(removal: str) -> str:
    return removal.removesuffix(_REMOVED) + _APPLIED


def retire(objects: Objects, names: list[str], grace_ms: int) -> None:
    if names:
        due = time.time_ns() + grace_ms * 10**6
        objects.put(f"log/{due}-{secrets.token_hex(8)}.retired.json", json.dumps(names).encode())


def remove(objects: Objects, keys: pa.Table) -> None:
    if keys.num_rows:
        objects.put(f"log/{time.time_ns()}-{secrets.token_hex(8)}.removed.parquet", parquet([keys]))


def set_horizon(objects: Objects, time_ms: int) -> None:
    objects.put(f"log/{time.time_ns()}-{time_ms:012x}.horizon", b"")


class Part(NamedTuple):
    """The rows of one segment."""

    folder: str
    tables: Sequence[pa.Table]


def time_of(trace: str) -> int:
    return time_ms(trace) if TRACE_ID.fullmatch(trace) else 0


def shaped(kind: str, rows: pa.Table) -> pa.Table:
    """With that kind's columns, null where it lacks one."""
    schema, names = SCHEMAS[kind], rows.column_names
    columns = [rows[each.name] if each.name in names else pa.nulls(len(rows), each.type) for each in schema]
    return pa.table(columns, schema=schema)


def in_order(spans: pa.Table) -> pa.Table:
    """As replay reads them, with one head for each trace."""
    if not spans.num_rows:
        return spans
    if (np.diff((order := span_order(spans)).to_numpy().astype(np.int64)) < 0).any():
        spans = spans.take(order)
    traces = spans["trace"].combine_chunks()
    heads = pa.concat_arrays([pa.array([True]), pc.not_equal(traces[1:], traces[:-1])])
    return spans.set_column(spans.schema.get_field_index("head"), "head", heads)


def parts_of(table: str, rows: pa.Table, written_ns: int) -> Iterator[Part]:
    """A table's new rows, each with the folder that it belongs in."""
    if not rows.num_rows:
        return
    if table == "staged":
        rows = rows.append_column("time_ms", pc.divide(rows["start_ns"], 10**6))
    elif table != "spans":
        times = map(time_of, rows["trace"].to_pylist()) if table in ("notes", "learned") else [0] * len(rows)
        rows = rows.append_column("time_ms", pa.array(times, pa.int64()))
    rows = shaped(table, rows.append_column("written_ns", pa.repeat(written_ns, len(rows))))
    if table == "run_queries":
        yield from (Part(f"{table}/{slug(key['run'])}", [group]) for key, group in _by(rows, rows.select(["run"])))
    elif table == "spans":
        production = pc.is_null(rows["run"])
        hours = pc.if_else(production, pc.divide(rows["time_ms"], HOUR_MS), 0)
        keys = pa.table({"run": rows["run"], "hour": hours, "service": pc.if_else(production, rows["service"], "")})
        for key, group in _by(rows, keys):
            traffic = f"spans/{hour_name(key['hour'] * HOUR_MS)}/{slug(key['service'])}"
            yield Part(traffic if key["run"] is None else f"run_spans/{slug(key['run'])}", [in_order(group)])
    else:
        yield Part(table, [rows])


def _by(rows: pa.Table, keys: pa.Table) -> Iterator[tuple[dict[str, Any], pa.Table]]:
    numbered = keys.append_column("row", pa.array(np.arange(len(rows))))
    groups = numbered.group_by(keys.column_names, use_threads=False).aggregate([("row", "list")])
    for key, members in zip(groups.select(keys.column_names).to_pylist(), groups["row_list"], strict=True):
        yield key, rows if len(groups) == 1 else rows.take(members.values)


def write(objects: Objects, parts: Sequence[Part], written_ns: int, *, new: bool) -> list[str]:
    def put(part: Part) -> str:
        times = [table["time_ms"] for table in part.tables]
        if part.folder in ("staged", "joined"):
            times += [pc.divide(table["end_ns"], 10**6) for table in part.tables]
        extent = pc.min_max(pa.chunked_array([chunk for column in times for chunk in column.chunks])).as_py()
        weight = sum(table.nbytes for table in part.tables)
        name = segment_name(part.folder, extent["min"], extent["max"], weight, written_ns, new=new)
        objects.put(name, parquet(part.tables))
        return name

    return together(put, [part for part in parts if any(table.num_rows for table in part.tables)])


@dataclass(frozen=True)
class Times:
    """Stretches of one length, by their starts in order."""

    starts: tuple[int, ...]
    length: int

    @classmethod
    def of(cls, selection: Selection) -> Times:
        since, until = selection.since_ms or 0, END_MS if selection.until_ms is None else selection.until_ms
        if selection.ids is None:
            return cls((since,), until - since)
        return cls(tuple(sorted(ms for ms in set(map(time_of, selection.ids)) if since <= ms < until)), 1)

    def widened(self, by_ms: int) -> Times:
        return Times(tuple(start - by_ms for start in self.starts), self.length + 2 * by_ms)

    def meet(self, first_ms: int, last_ms: int) -> bool:
        at = bisect_left(self.starts, first_ms - self.length + 1)
        return at < len(self.starts) and self.starts[at] <= last_ms


@dataclass(frozen=True)
class Listing:
    live: tuple[Segment, ...]
    retired: tuple[Segment, ...]
    log: Log
    taken_ns: int
    within: Selection
    damaged: tuple[Segment, ...]
    """They would be live."""

    def of(self, *kinds: str) -> list[Segment]:
        return [segment for segment in self.live if segment.kind in kinds]

    def without(self, segments: Iterable[Segment]) -> Listing:
        return replace(self, live=tuple(sorted(set(self.live).difference(segments))))


def list_store(files: Files, tables: Collection[str], within: Selection = EVERY) -> Listing:
    """A listing is not one moment, so it goes against the order of writing: whoever sees an object sees all that
    had to be written before it."""
    storable(within.run, within.service)
    for _ in range(10):
        taken_ns = time.time_ns()
        before = read_log(files)
        found = _find(files.objects, tables, within)
        # A newer version may have begun to write here since the store was opened.
        readable(files.objects.place, max((format_of(each.name) for each in found if ".v" in each.name), default=1))
        after = read_log(files)
        # Segments retired meanwhile still count, as their successors may have been missed. But they may be gone too.
        if all(time_in(name) > time.time_ns() + _CLOCKS_DIFFER_NS for name in after.retired.keys() - before.retired):
            gone = {name for names in before.retired.values() for name in names}
            retired = tuple(each for each in found if each.original in gone)
            live = tuple(
                each for each in found if each.name == each.original not in gone and each.name not in files.damages
            )
            accounted = gone.union(each.name for each in live)
            damaged = tuple(each for each in found if each.original not in accounted)
            files.damages.note((each for each in damaged if _of_service(each, within)), live)
            return Listing(live, retired, replace(after, retired=before.retired), taken_ns, within, damaged)
    raise Unavailable(f"{files.objects.place} changes faster than it can be listed; give `compact` a longer --grace")


def _of_service(segment: Segment, within: Selection) -> bool:
    return within.service is None or segment.kind != "spans" or segment.folder.endswith(f"/{slug(within.service)}")


def narrowed(files: Files, listing: Listing) -> Listing:
    """Without other services' segments, but for those that a search was also sent to."""
    others = {each for each in listing.live if not _of_service(each, listing.within)}
    # Any of the SDK's searches nearby may show an imported one to be its double.
    if not others or listing.of("staged", "joined"):
        return listing
    for group in overlapping(listing.of("spans")):
        if len(group) > 1 and not others.issuperset(group):
            others.difference_update(files.shared(group)[1])
    return listing.without(others)


def _find(objects: Objects, tables: Collection[str], within: Selection) -> list[Segment]:
    # Listing a local folder takes less time than starting a thread.
    each_of = together if objects.remote else map

    def listed(folders: Iterable[str], times: Times) -> list[Segment]:
        found = [segment for sizes in each_of(objects.under, folders) for segment in segments_of(sizes)]
        return [each for each in found if each.kind not in _TIMED or times.meet(each.first_ms, each.last_ms)]

    times, run = Times.of(within), "" if within.run is None else f"/{slug(within.run)}"
    near = times.widened(NEAR_NS // 10**6)
    found = listed(["runs"] if "runs" in tables or "run_queries" in tables else [], times)
    staged = listed(["staged", "joined"] if "spans" in tables or "staged" in tables else [], near)
    folders = [table for table in ("notes", "reports", "learned", "results") if table in tables]
    found += listed(folders + [f"run_queries{run}"] * ("run_queries" in tables), times)
    if "spans" in tables:
        if staged and not run:
            # Any of the SDK's searches nearby may show an imported one to be its double.
            within, times = EVERY, near
        folders = [] if run else _hours(objects, times)
        found += listed(folders + [f"run_spans{run}"] * (not within.production), times)
    return sorted({*found, *staged})


def _hours(objects: Objects, times: Times) -> list[str]:
    if times.meet(0, 0) and times.meet(END_MS - 1, END_MS - 1):
        return ["spans"]
    starts = {folder: hour_start(folder.removeprefix("spans/")) for folder in objects.children("spans")}
    wanted = [name for name, start in starts.items() if start is not None and times.meet(start, start + HOUR_MS - 1)]
    return wanted if len(wanted) <= _HOURS_LISTED else ["spans"]
