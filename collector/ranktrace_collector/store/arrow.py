"""Spans as Arrow rows, and rows as traces. Columns are converted whole, with no Python object for a candidate."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise, repeat
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ranktrace.internal import MAX_CALLS, PIPELINE, SEPARATOR, Call, InputError, Ranking, Trace
from ranktrace_collector.ingest.lineage import Decoded, PackedList, decode_wiring
from ranktrace_collector.ingest.request import Envelope
from ranktrace_collector.store.interface import time_ms, uncollected
from ranktrace_collector.store.schema import MAX_OMITTED, RANKING, SPANS, TABLES

# A column that has the name of a field of `Call` or `Trace` is read into it. A call's `received` is lists, not a count.
_CALL = [name for name in Call._fields if name in SPANS.names and name != "received"]
_SEARCH = ["trace", "operators", *(name for name in Trace._fields if name in SPANS.names)]
COLUMNS = ("parent", "inputs", *_CALL, *_SEARCH)
"""Those that traces are made of."""

_BATCH = 1_000
"""Traces. A page holds more, since as Arrow they take far less memory."""
_SENT = -2
"""The position of no call."""

# A named tuple's own constructor is a Python function, and takes twice as long.
_new: Any = tuple.__new__


def traces_by_page(page: Callable[[str], pa.RecordBatch]) -> Iterator[list[Trace]]:
    """`page` gives the spans of the traces that follow an id."""
    after = ""
    while (spans := page(after)).num_rows:
        for traces in assemble(spans):
            after = traces[-1].id
            yield traces


def traces_of(spans: Sequence[tuple[Decoded, Envelope]]) -> list[Trace]:
    batches = span_table(spans).combine_chunks().to_batches() if spans else []
    return [trace for batch in batches for traces in assemble(batch) for trace in traces]


def span_order(spans: pa.RecordBatch | pa.Table) -> pa.Array:
    """The indices of the rows, by trace and then by position."""
    # The pipeline's span goes last, as it finished.
    positions = pc.if_else(pc.equal(spans["position"], PIPELINE), MAX_CALLS, spans["position"])
    return pc.sort_indices(
        pa.table({"trace": spans["trace"], "position": positions}), [("trace", "ascending"), ("position", "ascending")]
    )


def assemble(spans: pa.RecordBatch) -> Iterator[list[Trace]]:
    """The traces, by id, whose spans are these rows in any order."""
    order = span_order(spans)
    if _values(order) != list(range(len(order))):
        spans = spans.take(order)
    ends = _values(pc.run_end_encode(spans["trace"]).run_ends)
    start = 0
    for first in range(0, len(ends), _BATCH):
        bounds = [end - start for end in ends[first : first + _BATCH]]
        with uncollected():
            traces = _traces(spans.slice(start, bounds[-1]), bounds)
        yield traces
        start += bounds[-1]


def _traces(spans: pa.RecordBatch, ends: list[int]) -> list[Trace]:
    positions, outputs = _values(spans["position"]), _rankings(spans["output"])
    wirings = _repeated(spans["wiring"], decode_wiring)
    sources = _repeated(spans["wiring"], _sources)
    sent = _inputs(spans["inputs"])
    received: list[tuple[Ranking | None, ...]] = []
    bounds = list(pairwise([0, *ends]))
    for a, b in bounds:
        output_at = dict(zip(positions[a:b], outputs[a:b], strict=True)).get
        received += [tuple(map(output_at, each)) if each else () for each in sources[a:b]]
    for row, lists in enumerate(sent):
        if lists:
            merged = zip(sources[row], lists, received[row], strict=True)
            received[row] = tuple(own if source == _SENT else shared for source, own, shared in merged)
    fields: dict[str, Sequence[Any]] = {
        "position": positions,
        "wiring": wirings,
        "received": received,
        "output": outputs,
    }
    fields |= {"name": _repeated(spans["name"], str), "kind": _repeated(spans["kind"], str)}
    fields |= {name: _values(spans[name]) for name in _CALL if name not in fields}
    calls = _records(Call, fields)
    reached = _values(pc.max_element_wise(spans["position"], spans["parent"]))
    last = spans.select(_SEARCH).take([end - 1 for end in ends])
    fields = {name: _values(last[name]) for name in _SEARCH}
    roots = [calls[b - 1] if positions[b - 1] == PIPELINE else None for b in ends]
    counted = zip(fields["operators"], bounds, strict=True)
    fields |= {
        "id": fields["trace"],
        "root": roots,
        "subject": [None] * len(roots),
        "calls": [tuple(calls[a : b - (root is not None)]) for (a, b), root in zip(bounds, roots, strict=True)],
        # Spans that contradict the pipeline's count must not pass for a whole trace.
        "expected": [max(count or 0, max(reached[a:b]) + 1) for count, (a, b) in counted],
        "query_intact": list(map(bool, fields["query_intact"])),
        **{name: [text and json.loads(text) for text in fields[name]] for name in ("labels", "documents")},
    }
    return _records(Trace, fields)


def _records(kind: type[Call | Trace], fields: Mapping[str, Sequence[Any]]) -> list[Any]:
    return list(map(_new, repeat(kind), zip(*(fields[name] for name in kind._fields), strict=True)))


def _sources(wiring: str) -> tuple[int, ...]:
    """For each input, the position of the call whose output it equals."""
    edges = decode_wiring(wiring).inputs
    return tuple(edge.sources[-1] if edge.match in ("same", "copy") else _SENT for edge in edges)


def _values(column: pa.Array) -> list[Any]:
    if column.null_count == len(column):
        return [None] * len(column)
    if column.type == RANKING:
        return _rankings(column)
    if pa.types.is_nested(column.type) or (column.null_count and not pa.types.is_string(column.type)):
        return list(column.to_pylist())
    values: list[Any] = column.to_numpy(zero_copy_only=False).tolist()
    return values


def _repeated(column: pa.Array, decode: Any) -> list[Any]:
    encoded = column.dictionary_encode()
    distinct = list(map(decode, _values(encoded.dictionary)))
    return [distinct[index] for index in _values(encoded.indices)]


def _rankings(column: pa.StructArray) -> list[Ranking | None]:
    if column.null_count == len(column):
        return [None] * len(column)
    children = dict(zip([each.name for each in column.type], column.flatten(), strict=True))
    ids, scores, omitted, unfinished = itemgetter("ids", "scores", "omitted", "unfinished")(children)
    # One split for each list makes its strings faster than any conversion that Arrow offers.
    joined, lengths = _values(pc.binary_join(ids, SEPARATOR)), _values(ids.value_lengths().fill_null(-1))
    flat = _values(scores.flatten())
    bounds = [0, *_values(pc.cumulative_sum(scores.value_lengths().fill_null(0)))]
    return [
        None if length < 0 else _new(Ranking, (text.split(SEPARATOR) if length else [], flat[a:b] or None, more, open_))
        for text, length, (a, b), more, open_ in zip(
            joined,
            lengths,
            pairwise(bounds),
            _values(omitted.fill_null(0)),
            _values(unfinished.fill_null(False)),
            strict=True,
        )
    ]


def _inputs(column: pa.ListArray) -> Sequence[Sequence[Ranking | None] | None]:
    if column.null_count == len(column):
        return [None] * len(column)
    flat = _rankings(column.flatten())
    bounds = [0, *_values(pc.cumulative_sum(column.value_lengths().fill_null(0)))]
    return [flat[a:b] or None for a, b in pairwise(bounds)]


_NOT_UNICODE = "a name, an id or a query is not valid Unicode; give it in UTF-8"


def storable(*values: Any) -> list[Any]:
    """As parameters. A command's arguments hold lone surrogates where their bytes were not UTF-8."""
    try:
        "".join(value for value in values if isinstance(value, str)).encode()
    except UnicodeEncodeError:
        raise InputError(_NOT_UNICODE) from None
    return list(values)


def table_of(name: str, rows: Collection[Mapping[str, Any]]) -> pa.Table:
    """Rows of one of the small tables. Each must have every column."""
    schema = TABLES[name]
    try:
        return pa.table({column: [row[column] for row in rows] for column in schema.names}, schema=schema)
    except UnicodeEncodeError:
        raise InputError(_NOT_UNICODE) from None


def span_table(spans: Sequence[tuple[Decoded, Envelope]], heads: Sequence[bool] | None = None) -> pa.Table:
    """Rows of `spans`. A column is the field of that name of `Decoded` or `Envelope`, or is worked out here."""
    columns: dict[str, Sequence[Any]] = {}
    for records in zip(*spans, strict=True):
        columns.update(zip(records[0]._fields, zip(*records, strict=True), strict=True))
    columns["time_ms"] = [time_ms(trace) for trace in columns["trace"]]
    columns["length"] = [
        None if output is None or output.unfinished else output.length + min(output.omitted, MAX_OMITTED)
        for output in columns["output"]
    ]
    columns["head"] = heads or [False] * len(spans)
    return pa.table({each.name: _column(columns[each.name], each.type) for each in SPANS}, schema=SPANS)


def _column(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if values[0] is None and values.count(None) == len(values):
        return pa.nulls(len(values), kind)
    if kind == RANKING:
        return _ranking_column(values)
    if kind != pa.list_(RANKING):
        return pa.array(values, kind)
    flat = _ranking_column([packed for inputs in values if inputs for packed in inputs])
    return _lists([len(inputs or ()) for inputs in values], flat, [inputs is None for inputs in values])


_ABSENT = PackedList(0, "", b"", b"", 0, False)


def _ranking_column(lists: Sequence[PackedList | None]) -> pa.StructArray:
    lengths, ids, scores, unscored, omitted, unfinished = zip(*[packed or _ABSENT for packed in lists], strict=True)
    joined = pa.array([text for text, length in zip(ids, lengths, strict=True) if length], pa.string())
    counts = [len(packed) // 8 for packed in scores]
    missing = None
    if any(unscored):
        marks = b"".join([marked or bytes(count) for marked, count in zip(unscored, counts, strict=True)])
        missing = np.frombuffer(marks, np.uint8) != 0
    values = pa.array(np.frombuffer(b"".join(scores), "<f8"), mask=missing)
    children = {
        "ids": _lists(lengths, pc.split_pattern(joined, SEPARATOR).values),
        "scores": _lists(counts, values, [not count for count in counts]),
        "omitted": pa.array(omitted, pa.int64()),
        "unfinished": pa.array(unfinished, pa.bool_()),
    }
    absent = pa.array([packed is None for packed in lists], pa.bool_())
    return pa.StructArray.from_arrays([children[each.name] for each in RANKING], fields=list(RANKING), mask=absent)


def _lists(lengths: Sequence[int], values: pa.Array, absent: Sequence[bool] | None = None) -> pa.ListArray:
    offsets = pa.array(list(accumulate(lengths, initial=0)), pa.int32())
    return pa.ListArray.from_arrays(offsets, values, mask=None if absent is None else pa.array(absent, pa.bool_()))
