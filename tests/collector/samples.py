"""Traces built by hand, so that the store is tested apart from capture."""

import contextlib
import os
import random
import re
import subprocess
import sys
import time

import httpx

from ranktrace._export.spool import Spool, spool_folder
from ranktrace._export.wire import encode_request
from ranktrace._lineage import PIPELINE, Argument, Call, Input, Ranking, Trace, Wiring
from ranktrace_collector.store.interface import Selection

DAY_MS = 86_400_000
START_MS = 1_700_000_040_000


def trace_id(ms=None):
    return f"{time.time_ns() // 10**6 if ms is None else ms:012x}{os.urandom(10).hex()}"


def search(ms=None, lane=None, **fields):
    """Two lanes, a fusion that scores and cuts `c`, and a top 1 that is given an untraced slice."""
    identity = trace_id(ms)
    start = int(identity[:12], 16) * 10**6
    lane = Ranking(["a", "b", "c"], [3.0, 2.0, 1.0]) if lane is None else lane
    dense, fused = Ranking(["b", "d"], [0.9, 0.1]), Ranking(["b", "a", "d"], [0.5, 0.4, 0.3])
    sliced, final = Ranking(["b", "a"], [0.5, 0.4]), Ranking(["b"])
    query = (Argument("query", "pipeline", sources=(PIPELINE,)), Argument("k", "default", "3"))
    lanes = (Input("lanes", "same", (0,), "list:pair"), Input("lanes", "copy", (1,), "list:pair"))

    def call(position, name, kind, wiring, received, output, **more):
        times = {"start_ns": start, "end_ns": start + (9 if position == PIPELINE else position + 1) * 10**6}
        spans = {"span_id": 2**64 - 2 - position, "parent_span_id": 0 if position == PIPELINE else 2**64 - 1}
        return Call(position, name, kind, wiring, received, output, **times, **spans, **more)

    calls = (
        call(0, "bm25", "retrieve", Wiring(arguments=query, shape="list:pair"), (), lane),
        call(1, "dense", "retrieve", Wiring(after=1, arguments=query), (), dense),
        call(2, "fusion", "fuse", Wiring(after=2, inputs=lanes), (lane, dense), fused, cut=Ranking(["c"], [0.2])),
        call(3, "top", "select", Wiring(after=3, inputs=(Input("hits", "untraced", (), ""),)), (sliced,), final),
    )
    root = call(PIPELINE, "search", "pipeline", Wiring(result=Input("", "same", (3,), "list:id")), (), final)
    return Trace(identity, os.urandom(16).hex(), "shop", "search", root, calls, 4, "red shoes")._replace(**fields)


def traffic(times, length=4, lane=("a", "b", "c", "d"), **fields):
    """Searches that deliver the first of a, b, c and d. Of those, `dense` has b and d."""
    generator, made = random.Random(times[0] + length), []
    for ms in times:
        trace = search(START_MS + ms, Ranking(list(lane)), **fields)
        root = trace.root._replace(
            output=Ranking(list("abcd"[:length])), wiring=trace.root.wiring._replace(result=None)
        )
        made.append(trace._replace(id=f"{trace.id[:12]}{generator.getrandbits(80):020x}", root=root))
    return made


def put(store, *records, service="shop"):
    return store.ingest(encode_request(records, service))


def stored(store, **selection):
    return [trace for batch in store.traces(Selection(**selection)) for trace in batch]


def rows(store, query):
    return [tuple(row.values()) for batch in store.sql(query) for row in batch.to_pylist()]


def http(running, method, path, **options):
    return httpx.request(method, running.url + path, timeout=60, verify=False, trust_env=False, **options)


def spool(db, *records):
    return Spool(spool_folder(db), 1 << 30).write(encode_request(records, "shop"))


@contextlib.contextmanager
def served(db):
    """A real `ranktrace serve`, and a function that sends it traces."""
    command = [sys.executable, "-m", "ranktrace_cli", "serve", "--db", db, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())[0] + "/v1/traces"
            with httpx.Client(
                headers={"content-type": "application/x-protobuf"}, timeout=60, trust_env=False
            ) as client:
                yield process, lambda traces: client.post(url, content=encode_request(traces))
        finally:
            process.kill()
