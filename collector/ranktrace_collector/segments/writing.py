"""Rows as new segments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ranktrace._wire import TRACE_ID
from ranktrace_collector.assembly import span_order
from ranktrace_collector.rows import time_ms
from ranktrace_collector.segments.files import parquet
from ranktrace_collector.segments.layout import HOUR_MS, SCHEMAS, hour_name, segment_name, slug
from ranktrace_collector.segments.objects import Objects, together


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
    spans = spans.take(span_order(spans))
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
    numbered = keys.append_column("row", pa.arange(0, len(rows)))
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
