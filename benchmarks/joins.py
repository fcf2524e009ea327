"""Joining searches across services, and imported ones, beside the first release. docs/benchmarks.md."""

from __future__ import annotations

import os
import pickle
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from benchmarks import standard_search, stores
from benchmarks.peers import release_python
from benchmarks.summary import record
from ranktrace._export.wire import encode_request
from ranktrace._lineage import ANSWERS, REQUESTS

SEARCHES = 3_000
EACH = 100
"""Searches in a request."""
DEPTH = 20
"""Of an imported list. OpenTelemetry's default limit on attributes leaves room for little more."""
SPANS = 900
"""Of a long imported search. One may have 1,000 calls."""

INGEST = """
import pickle, sys, time
from ranktrace_collector import open_store
with open(sys.argv[1], "rb") as file, open_store(sys.argv[2], create=True) as store:
    warming, *bodies = pickle.load(file)
    store.ingest(warming)
    started = time.process_time()
    for body in bodies:
        store.ingest(body)
    print(time.process_time() - started)
"""
COUNT = """
import sys
from ranktrace_collector import open_store
with open_store(sys.argv[1]) as store:
    print(next(store.sql("SELECT count(*) FROM searches WHERE complete"))[0][0])
"""


def across_services() -> Iterator[bytes]:
    """Searches of two services, each of which ran a standard search."""
    traces = stores.recorded()[: 2 * SEARCHES]
    for start in range(0, len(traces), 2 * EACH):
        parts = []
        for caller, called in zip(*(traces[start + n : start + 2 * EACH : 2] for n in (0, 1)), strict=True):
            parts.append(caller._replace(labels={REQUESTS: [[called.id, "", caller.root.start_ns]]}))
            parts.append(called._replace(labels={ANSWERS: called.id}, otel_trace_id=caller.otel_trace_id))
        yield encode_request(parts)


def imported_search(seed: int, lanes: int, rerankers: int) -> list[Span]:
    """As OpenInference records a chain of retrievers and then rerankers, in the order that they end."""
    rng, query = random.Random(seed), f"{standard_search.QUERIES[seed % 200]} {seed}"
    trace, top, began = rng.randbytes(16), rng.randbytes(8), time.time_ns()
    spans: list[Span] = []

    def add(name: str, kind: str, lists: dict[str, list[tuple[str, float]]]) -> None:
        values = {"openinference.span.kind": AnyValue(string_value=kind), "input.value": AnyValue(string_value=query)}
        for prefix, hits in lists.items():
            for place, (id, score) in enumerate(hits):
                values[f"{prefix}.{place}.document.id"] = AnyValue(string_value=id)
                values[f"{prefix}.{place}.document.score"] = AnyValue(double_value=score)
        start = began + 1_000 * len(spans)
        span = Span(name=name, trace_id=trace, span_id=rng.randbytes(8), parent_span_id=top)
        span.start_time_unix_nano, span.end_time_unix_nano = start, start + 900
        span.attributes.extend(KeyValue(key=key, value=value) for key, value in values.items())
        spans.append(span)

    for lane in range(lanes):
        hits = [(f"doc-{number:07d}", rng.random()) for number in rng.sample(range(1_000_000), DEPTH)]
        add(f"Retriever{lane % 2}", "RETRIEVER", {"retrieval.documents": hits})
    for _ in range(rerankers):
        given, hits = hits, [(id, rng.random()) for id, _ in rng.sample(hits, DEPTH)]
        add("Reranker", "RERANKER", {"reranker.input_documents": given, "reranker.output_documents": hits})
    add("Chain", "CHAIN", {})
    spans[-1].span_id, spans[-1].parent_span_id, spans[-1].start_time_unix_nano = top, b"", began
    return spans


def request(spans: Sequence[Span]) -> bytes:
    message = ExportTraceServiceRequest()
    message.resource_spans.add().scope_spans.add(spans=spans)
    return message.SerializeToString()


def imported() -> Iterator[bytes]:
    for start in range(0, SEARCHES, EACH):
        yield request([span for seed in range(start, start + EACH) for span in imported_search(seed, 1, 2)])


def run(python: Path, *arguments: object) -> tuple[str, float]:
    """What it printed, and its CPU seconds."""
    with subprocess.Popen([python, "-P", *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        said = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert not status
    return said, usage.ru_utime + usage.ru_stime


def seconds(python: Path, bodies: Sequence[bytes], searches: int, *, segments: bool) -> list[float]:
    """A file joins spans as they come. Segments leave that to `ranktrace compact`: its CPU, and that less start-up."""
    with tempfile.TemporaryDirectory() as scratch:
        place = f"{scratch}/store/" if segments else f"{scratch}/store.duckdb"
        warming = request(imported_search(SEARCHES, 1, 1))
        (saved := Path(scratch, "requests")).write_bytes(pickle.dumps([warming, *bodies]))
        figures = [float(run(python, "-c", INGEST, saved, place)[0])]
        if segments:
            command = "-m", "ranktrace_cli", "compact", "--db", place, "--grace", "0s"
            busy, idle = (run(python, *command)[1] for _ in range(2))
            figures = [busy, busy - idle]
        assert int(run(python, "-c", COUNT, place)[0]) == searches + 1
    return figures


def growth(python: Path, each: int, searches: int) -> float:
    """The CPU that a file takes for searches of SPANS spans, `each` in a request, over that for a tenth of them."""
    cpu = []
    for size, count in ((SPANS, searches), (SPANS // 10, 10 * searches)):
        spans = [span for seed in range(count) for span in imported_search(seed, size // 2 - 1, size // 2)]
        bodies = [request(spans[at : at + each]) for at in range(0, len(spans), each)]
        cpu.append(seconds(python, bodies, count, segments=False)[0] / count)
    return cpu[0] / cpu[1]


def main() -> None:
    pythons = Path(sys.executable), release_python()
    for what, requests in (("searches across services", across_services), ("imported searches", imported)):
        bodies = list(requests())
        for store, segments in (("segments", True), ("a file", False)):
            now, then = (seconds(python, bodies, SEARCHES, segments=segments) for python in pythons)
            figure = f"{then[0] / now[0]:.1f}x ({SEARCHES / now[0]:,.0f} a CPU second)"
            more = f"; {then[1] / now[1]:.1f}x without start-up" if segments else ""
            record(f"Joining {what}, in {store} ÷ the release", figure + more)
    for how, each, searches in (("one request", SPANS, 3), ("requests of 30", 30, 1)):
        now_x, then_x = (growth(python, each, searches) for python in pythons)
        row = f"Ten times the imported spans of one trace, in {how}, in a file"
        record(row, f"{now_x:.0f}x the CPU; {then_x:.0f}x at the release")
