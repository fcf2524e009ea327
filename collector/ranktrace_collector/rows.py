"""Checked spans as Arrow rows. No Python object is made for a candidate."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ranktrace._errors import InputError
from ranktrace._wire import SEPARATOR
from ranktrace._wire_reading import Decoded, PackedList
from ranktrace_collector.decoding import Envelope
from ranktrace_collector.schema import RANKING, SPANS, TABLES

_NOT_UNICODE = "a name, an id or a query is not valid Unicode; give it in UTF-8"
_CLOCK_TOLERANCE_MS = 60_000


def storable(*values: Any) -> list[Any]:
    """As parameters. A command's arguments hold lone surrogates where their bytes were not UTF-8."""
    try:
        "".join(value for value in values if isinstance(value, str)).encode()
    except UnicodeEncodeError:
        raise InputError(_NOT_UNICODE) from None
    return list(values)


def time_ms(trace: str) -> int:
    return int(trace[:12], 16)


def future_ms() -> int:
    """A later time came from a sender whose clock is fast, and does not say when the search was made."""
    return time.time_ns() // 10**6 + _CLOCK_TOLERANCE_MS


def table_of(name: str, rows: Iterable[Sequence[Any]]) -> pa.Table:
    """Rows of one of the small tables, given in the order of its columns."""
    schema = TABLES[name]
    try:
        return pa.table(list(zip(*rows, strict=True)) or [() for _ in schema], schema=schema)
    except UnicodeEncodeError:
        raise InputError(_NOT_UNICODE) from None


def span_table(spans: Sequence[tuple[Decoded, Envelope]], heads: Sequence[bool]) -> pa.Table:
    lineages, envelopes = zip(*spans, strict=True)
    columns: list[Any] = [*zip(*lineages, strict=True), *zip(*envelopes, strict=True)]
    columns += [[time_ms(trace) for trace in columns[0]], heads]
    return pa.Table.from_arrays(list(map(_column, columns, SPANS.types)), schema=SPANS)


def _column(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if values[0] is None and values.count(None) == len(values):
        return pa.nulls(len(values), kind)
    if not pa.types.is_nested(kind):
        return pa.array(values, kind)
    if kind == RANKING:
        return _rankings(values)
    flat = _rankings([packed for inputs in values if inputs for packed in inputs])
    return _lists([len(inputs or ()) for inputs in values], flat, [inputs is None for inputs in values])


_ABSENT = PackedList(0, "", b"", b"", 0, False)


def _rankings(lists: Sequence[PackedList | None]) -> pa.StructArray:
    lengths, ids, scores, unscored, omitted, unfinished = zip(*[packed or _ABSENT for packed in lists], strict=True)
    joined = pa.array([text for text, length in zip(ids, lengths, strict=True) if length], pa.string())
    counts = [len(packed) // 8 for packed in scores]
    missing = None
    if any(unscored):
        marks = b"".join([marked or bytes(count) for marked, count in zip(unscored, counts, strict=True)])
        missing = np.frombuffer(marks, np.uint8) != 0
    values = pa.array(np.frombuffer(b"".join(scores), "<f8"), mask=missing)
    children = [
        _lists(lengths, pc.split_pattern(joined, SEPARATOR).values),
        _lists(counts, values, [not count for count in counts]),
        pa.array(omitted, pa.int64()),
        pa.array(unfinished, pa.bool_()),
    ]
    absent = pa.array([packed is None for packed in lists], pa.bool_())
    return pa.StructArray.from_arrays(children, fields=list(RANKING), mask=absent)


def _lists(lengths: Sequence[int], values: pa.Array, absent: Sequence[bool] | None = None) -> pa.ListArray:
    offsets = pa.array(list(accumulate(lengths, initial=0)), pa.int32())
    return pa.ListArray.from_arrays(offsets, values, mask=None if absent is None else pa.array(absent, pa.bool_()))
