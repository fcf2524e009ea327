"""Spans as Arrow rows, and rows as traces. Columns are converted whole, with no Python object for a candidate."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ranktrace.internal import MAX_CALLS, PIPELINE, SEPARATOR, Call, InputError, Ranking, Trace, Wiring
from ranktrace_collector.ingest.lineage import Decoded, PackedList, decode_wiring
from ranktrace_collector.ingest.request import Envelope
from ranktrace_collector.store.interface import TraceBatch, time_ms
from ranktrace_collector.store.schema import MAX_OMITTED, RANKING, SPANS, TABLES

# A column that has the name of a field of `Call` or `Trace` is read into it. A call's `received` is lists, not a count.
_CALL = [name for name in Call._fields if name in SPANS.names and name != "received"]
_SEARCH = ["trace", "operators", *(name for name in Trace._fields if name in SPANS.names)]
COLUMNS = ("parent", "inputs", *_CALL, *_SEARCH)
"""Those that traces are made of."""

_BATCH = 4_000
"""Traces."""
_SPANS_AT_ONCE = 300
"""Made into objects. Those of a whole batch would take far more memory than its columns."""
_SENT = -2
"""The position of no call."""

# A named tuple's own constructor is a Python function, and takes twice as long.
_new: Any = tuple.__new__


def traces_by_page(page: Callable[[str], pa.RecordBatch]) -> Iterator[TraceBatch]:
    """`page` gives the spans of the traces that follow an id."""
    after = ""
    while (spans := page(after)).num_rows:
        for traces in assemble(spans):
            after = traces.ids[-1]
            yield traces
        del spans  # Or two pages would be in memory while the next is read.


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


def assemble(spans: pa.RecordBatch) -> Iterator[TraceBatch]:
    """The traces, by id, whose spans are these rows in any order."""
    order = span_order(spans)
    if not np.array_equal(order.to_numpy(), np.arange(len(order))):
        spans = spans.take(order)
    ends = _values(pc.run_end_encode(spans["trace"]).run_ends)
    start = 0
    for first in range(0, len(ends), _BATCH):
        bounds = [end - start for end in ends[first : first + _BATCH]]
        yield _Batch(spans.slice(start, bounds[-1]), bounds)
        start += bounds[-1]


class _Batch:
    """Its lists stay in Arrow until their traces are reached."""

    def __init__(self, spans: pa.RecordBatch, ends: list[int]) -> None:
        self._starts = [0, *ends]
        last = spans.select(_SEARCH).take(np.array(ends) - 1)
        searches = {name: _values(last[name]) for name in _SEARCH}
        self.ids: list[str] = searches["trace"]
        reached = pc.max_element_wise(spans["position"], spans["parent"]).to_numpy()
        # Spans that contradict the pipeline's count must not pass for a whole trace.
        expected = np.maximum(
            last["operators"].fill_null(0).to_numpy(), np.maximum.reduceat(reached, self._starts[:-1]) + 1
        )
        self._searches = searches | {
            "id": self.ids,
            "expected": expected.tolist(),
            "query_intact": _values(last["query_intact"].fill_null(False)),
            "subject": [None] * len(ends),
        }
        wirings = _repeated(spans["wiring"], _wiring)
        self._calls: dict[str, Any] = {"wiring": [wiring for wiring, _ in wirings]}
        self._calls |= {name: _repeated(spans[name], str) for name in ("name", "kind")}
        self._calls |= {name: _values(spans[name]) for name in _CALL if name not in self._calls}
        self._sources = [sources for _, sources in wirings]
        self._sent = _values(spans["inputs"].value_lengths().fill_null(0))
        self._inputs, self._input_starts = _values(spans["inputs"].flatten()), [0, *accumulate(self._sent)]

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return repr(list(self))

    def __iter__(self) -> Iterator[Trace]:
        first, starts = 0, self._starts
        while first < len(self):
            last = min(bisect_left(starts, starts[first] + _SPANS_AT_ONCE), len(self))
            yield from self._traces(first, last)
            first = last

    def _traces(self, first: int, last: int) -> list[Trace]:
        start, end = self._starts[first], self._starts[last]
        bounds = list(pairwise([each - start for each in self._starts[first : last + 1]]))
        fields = {name: column[start:end] for name, column in self._calls.items()}
        positions, outputs, sources = fields["position"], fields["output"], self._sources[start:end]
        received: list[tuple[Ranking | None, ...]] = []
        for a, b in bounds:
            output_at = dict(zip(positions[a:b], outputs[a:b], strict=True)).get
            received += [tuple(map(output_at, each)) if each else () for each in sources[a:b]]
        if sent := self._inputs[self._input_starts[start] : self._input_starts[end]]:
            for row, (a, b) in enumerate(pairwise([0, *accumulate(self._sent[start:end])])):
                if a < b:
                    merged = zip(sources[row], sent[a:b], received[row], strict=True)
                    received[row] = tuple(own if source == _SENT else shared for source, own, shared in merged)
        calls = tuple(_records(Call, fields | {"received": received}))
        fields = {name: column[first:last] for name, column in self._searches.items()}
        fields["root"] = [calls[b - 1] if positions[b - 1] == PIPELINE else None for _, b in bounds]
        fields["calls"] = [calls[a : b - (positions[b - 1] == PIPELINE)] for a, b in bounds]
        for name in ("labels", "documents"):
            fields[name] = [text and json.loads(text) for text in fields[name]]
        return list(_records(Trace, fields))


def _records(kind: type[Call | Trace], fields: Mapping[str, Sequence[Any]]) -> Iterator[Any]:
    return map(_new, repeat(kind), zip(*[fields[name] for name in kind._fields], strict=True))


def _wiring(text: str) -> tuple[Wiring, tuple[int, ...]]:
    """And for each input, the position of the call whose output it equals."""
    wiring = decode_wiring(text)
    return wiring, tuple(edge.sources[-1] if edge.match in ("same", "copy") else _SENT for edge in wiring.inputs)


def _values(column: pa.Array) -> Any:
    """A list, or for rankings what gives one when it is sliced."""
    if column.null_count == len(column):
        return [None] * len(column)
    if column.type == RANKING:
        return _Rankings(column)
    if pa.types.is_nested(column.type) or (column.null_count and not pa.types.is_string(column.type)):
        return list(column.to_pylist())
    return column.to_numpy(zero_copy_only=False).tolist()


def _repeated(column: pa.Array, decode: Any) -> list[Any]:
    encoded = column.dictionary_encode()
    distinct = list(map(decode, _values(encoded.dictionary)))
    return list(map(distinct.__getitem__, _values(encoded.indices)))


class _Rankings:
    def __init__(self, column: pa.StructArray) -> None:
        children = dict(zip([each.name for each in column.type], column.flatten(), strict=True))
        ids, scores = children["ids"], children["scores"]
        # One split for each list makes its strings faster than any conversion that Arrow offers.
        self._joined, self._lengths = pc.binary_join(ids, SEPARATOR), _values(ids.value_lengths().fill_null(-1))
        self._scores, self._ends = scores.flatten(), [0, *accumulate(_values(scores.value_lengths().fill_null(0)))]
        self._omitted = _values(children["omitted"].fill_null(0))
        self._unfinished = _values(children["unfinished"].fill_null(False))

    def __getitem__(self, rows: slice) -> list[Ranking | None]:
        if rows.start == rows.stop:
            return []
        ends, base = self._ends[rows.start : rows.stop + 1], self._ends[rows.start]
        scores = _values(self._scores[base : ends[-1]])
        columns = _values(self._joined[rows]), self._lengths[rows], self._omitted[rows], self._unfinished[rows]
        return [
            _new(Ranking, (text.split(SEPARATOR) if length else [], scores[a - base : b - base] or None, more, open_))
            if length >= 0
            else None
            for text, length, more, open_, a, b in zip(*columns, ends, ends[1:], strict=False)
        ]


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
