"""Joining searches across services."""

from __future__ import annotations

import tempfile

from benchmarks import stores
from benchmarks.segments import compact
from ranktrace._export.wire import encode_request
from ranktrace._lineage import ANSWERS, REQUESTS
from ranktrace_collector import open_store
from ranktrace_collector.store.interface import Selection


def joining(place: str) -> None:
    """Searches of two services, each of which ran a standard search."""
    traces = stores.recorded()
    with open_store(place, create=True) as store:
        for start in range(0, len(traces), 200):
            parts = []
            for caller, called in zip(*(traces[start + n : start + 200 : 2] for n in (0, 1)), strict=True):
                parts.append(caller._replace(labels={REQUESTS: [[called.id, "", caller.root.start_ns]]}))
                parts.append(called._replace(labels={ANSWERS: called.id}, otel_trace_id=caller.otel_trace_id))
            store.ingest(encode_request(parts))
    compact("searches across services", place, len(traces) // 2)
    with open_store(place) as store:
        assert store.summaries(Selection(), 0)[0] == len(traces) // 2


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        joining(f"{scratch}/joining/")
