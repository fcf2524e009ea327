"""Standard searches as OTLP requests, and large stores of them for other benchmarks to read."""

from __future__ import annotations

import contextlib
import random
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa

from benchmarks import standard_search
from ranktrace import _settings
from ranktrace._code.describer import Describer
from ranktrace._export.wire import encode_request
from ranktrace._lineage import Trace
from ranktrace_collector.backup import _gathered
from ranktrace_collector.ingest.request import decode_request
from ranktrace_collector.segments.store import fill
from ranktrace_collector.store import database
from ranktrace_collector.store.arrow import span_table
from ranktrace_collector.store.schema import FORMAT, SPANS
from ranktrace_evaluation.files import cache_folder

DISTINCT = 6_000
"""More than twice what a row group holds, so that repeating them does not help compression."""
GAP_MS = 50
"""Between searches: a million span 14 hours."""


@cache
def recorded() -> list[Trace]:
    queries = [f"{standard_search.QUERIES[seed % 200]} {seed}" for seed in range(DISTINCT)]
    traces: list[Trace] = []
    with mock.patch.object(_settings, "settings", _settings.Settings("search", traces.append)):
        for seed, query in enumerate(queries):
            standard_search.DATA[query] = standard_search.lists(seed)
            standard_search.search(query)
            del standard_search.DATA[query]
    return list(map(Describer(), traces))


def _ids(starts: np.ndarray) -> list[str]:
    return [f"{start:012x}{random.getrandbits(80):020x}" for start in starts.tolist()]


class _Template:
    """A request whose ids and times are overwritten in place: encoding anew would cost more than ingesting."""

    def __init__(self, traces: list[Trace]) -> None:
        body = encode_request(traces)
        self._body = np.frombuffer(body, np.uint8).copy()
        ids, times, self._since_start = [], [], []
        for trace in traces:
            calls = [*trace.calls, trace.root]
            ids.append([found.start() for found in re.finditer(trace.id.encode(), body)])
            moments = [moment for call in calls for moment in (call.start_ns, call.end_ns)]
            place = body.index(bytes.fromhex(trace.otel_trace_id))
            times.append([place := body.index(moment.to_bytes(8, "little"), place + 8) for moment in moments])
            self._since_start.append([moment - trace.root.start_ns for moment in moments])
        self._ids, self._times = np.array(ids)[..., None] + np.arange(32), np.array(times)[..., None] + np.arange(8)

    def at(self, first_ms: int) -> bytes:
        starts = first_ms + GAP_MS * np.arange(len(self._ids))
        ids = "".join(_ids(starts))
        self._body[self._ids] = np.frombuffer(ids.encode(), np.uint8).reshape(-1, 1, 32)
        times = (starts[:, None] * 10**6 + np.array(self._since_start)).astype("<u8")
        self._body[self._times] = times.view(np.uint8).reshape(self._times.shape)
        return self._body.tobytes()


def requests(searches: int, each: int, end_ms: int | None = None) -> Iterator[bytes]:
    """Bodies of `each` standard searches, with new ids and times that run up to `end_ms`, or to now."""
    traces = recorded()
    templates = [_Template(traces[start : start + each]) for start in range(0, DISTINCT - each + 1, each)]
    first_ms = (end_ms or time.time_ns() // 10**6) - searches * GAP_MS
    return (templates[n % len(templates)].at(first_ms + n * each * GAP_MS) for n in range(searches // each))


def standard_store(searches: int = 1_000_000) -> Path:
    """A store of standard searches, built once and kept in the user's cache. Copy it before changing it."""
    folder = cache_folder("stores")
    path = folder / f"standard-{searches}-format-{FORMAT}.duckdb"
    if not path.exists():
        print(f"Building {path}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            database.create(draft := Path(scratch, "traces.duckdb"), database.Permissions.inside(Path(scratch)))
            rows = pa.RecordBatchReader.from_batches(SPANS, _whole_groups(_rows(searches)))
            with contextlib.closing(database.Database(draft, memory=4 << 30)) as opened, opened.transaction() as cursor:
                database.insert(cursor, "spans", rows)
            draft.replace(path)
    return path


def standard_segments(searches: int) -> Path:
    """The same as a folder of segments, such as `ranktrace backup` writes."""
    folder = cache_folder("stores")
    path = folder / f"standard-{searches}-format-{FORMAT}-segments"
    if not path.exists():
        print(f"Building {path}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            fill(draft := f"{scratch}/segments/", _gathered(("spans", batch) for batch in _rows(searches)))
            Path(draft).replace(path)
    return path


def _whole_groups(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Ingest fills each row group. A bulk load ends one with each batch, and later checkpoints would merge them."""
    waiting = SPANS.empty_table()
    for batch in batches:
        waiting = pa.concat_tables([waiting, pa.table(batch)])
        while waiting.num_rows >= database.ROW_GROUP:
            yield from waiting.slice(0, database.ROW_GROUP).combine_chunks().to_batches()
            waiting = waiting.slice(database.ROW_GROUP)
    yield from waiting.to_batches()


def _rows(searches: int) -> Iterator[pa.RecordBatch]:
    """The rows that ingest would store, decoded once instead of a million times."""
    spans = decode_request(encode_request(recorded())).spans
    each = len(spans) // DISTINCT
    rows = span_table(spans, [n % each == 0 for n in range(len(spans))])
    began = np.repeat([trace.root.start_ns for trace in recorded()], each)
    first_ms = time.time_ns() // 10**6 - searches * GAP_MS
    for done in range(0, searches, DISTINCT):
        starts = first_ms + GAP_MS * np.arange(done, done + DISTINCT)
        times = np.repeat(starts, each)
        fresh = {"trace": pa.array(_ids(starts)).take(np.arange(len(spans)) // each), "time_ms": times}
        fresh |= {name: rows[name].to_numpy() - began + times * 10**6 for name in ("start_ns", "end_ns")}
        table = pa.table({name: fresh.get(name, rows[name]) for name in SPANS.names}, schema=SPANS)
        yield from table.slice(0, (searches - done) * each).to_batches()
