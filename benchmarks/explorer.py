"""The explorer's pages with a million searches stored and more arriving. docs/benchmarks.md."""

from __future__ import annotations

import contextlib
import json
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks import standard_search, stores
from benchmarks.servers import PROTOBUF, collector, cpu_seconds, peak_bytes
from ranktrace_collector import open_store
from ranktrace_collector.store.interface import Selection
from ranktrace_evaluation import evaluate

MILLION = 1_000_000
EACH = 100
"""Searches that arrive every second, in one request."""
REPEATS = 7
TARGET_MS, TRACE_TARGET_MS = 500, 150


def prepare(db: Path) -> tuple[dict[str, Callable[[int], str]], int]:
    """The address of each page's nth request, and the time of the newest search."""
    rng = random.Random(1)
    labels = [
        {"id": f"q{n}", "text": text, "relevant_doc_ids": [hit["id"] for hit in rng.sample(lists.fusion, 3)]}
        for n, (text, lists) in enumerate(standard_search.DATA.items())
    ]
    (dataset := db.with_name("queries.json")).write_text(json.dumps({"queries": labels}))
    with open_store(db) as store:
        total, (newest,) = store.summaries(Selection(), 1)
        assert total == MILLION
        last_ms = int(newest.id[:12], 16)
        moments = [last_ms - stores.GAP_MS * n for n in rng.sample(range(MILLION), 4 * REPEATS)]
        ids = [store.summaries(Selection(since_ms=ms, until_ms=ms + 1), 1)[1][0].id for ms in moments]
    for name in ("before", "after"):
        evaluate(standard_search.search, dataset=dataset, name=name, db=db)
    wanted = [label["relevant_doc_ids"][0] for label in labels]
    common = Counter(id for trace in stores.recorded() for id in trace.calls[0].output.ids).most_common(4 * REPEATS)
    return {
        "home": lambda n: "/",
        "trace, of any age": lambda n: f"/traces/{ids[n]}",
        "production, 24 hours": lambda n: "/production",
        "production, 1 hour": lambda n: "/production?window=1h",
        "searches, newest": lambda n: f"/searches?page={n + 1}",
        "searches, slowest": lambda n: f"/searches?show=slowest&page={n + 1}",
        "searches, by text": lambda n: f"/searches?q=in+{1800 + n}",
        "document, in production": lambda n: f"/document?id={common[n][0]}",
        "what-if, one search": lambda n: f"/what-if?trace={ids[-1 - n]}&set=rerank.k=5",
        "run": lambda n: "/runs/after",
        "queries": lambda n: f"/runs/after/queries?q={n}",
        "document, in a run": lambda n: f"/document?run=after&id={wanted[n]}",
        "what-if, whole run": lambda n: f"/what-if?run=after&set=fusion.k={39 - n}",
        "compare": lambda n: "/compare?baseline=before&candidate=after",
    }, last_ms


@contextlib.contextmanager
def every_second(action: Callable[[], None]) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        due = time.monotonic()
        while not stop.wait((due := due + 1) - time.monotonic()):
            action()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        running.result()


def measure(process: subprocess.Popen, client: httpx.Client, path: str) -> tuple[float, float]:
    """Milliseconds on the clock, and of the server's CPU."""
    start, before = time.perf_counter(), cpu_seconds(process)
    client.get(path).raise_for_status()
    return (time.perf_counter() - start) * 1e3, (cpu_seconds(process) - before) * 1e3


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        pages, last_ms = prepare(db := Path(shutil.copy(stores.standard_store(MILLION), folder)))
        bodies = stores.requests(MILLION, EACH, last_ms + (MILLION + 1) * stores.GAP_MS)
        with (
            collector(db) as (process, url),
            httpx.Client(base_url=url, timeout=300, verify=False, trust_env=False) as client,
        ):

            def ingest() -> None:
                assert not client.post("/v1/traces", content=next(bodies), headers=PROTOBUF).raise_for_status().content

            ingest()
            print(f"{'ms':<26}{'first':>8}{'its CPU':>9}{'median':>8}{'worst':>8}{'CPU':>7}  target")
            for name, path in pages.items():
                with every_second(ingest):
                    first, first_cpu = measure(process, client, path(0))
                    walls = [measure(process, client, path(n))[0] for n in range(1, 1 + REPEATS)]
                # In turns with ingest, so that the CPU time is the page's own and the store has still changed.
                cpus = []
                for n in range(1 + REPEATS, 1 + 2 * REPEATS):
                    ingest()
                    cpus.append(measure(process, client, path(n))[1])
                median, target = statistics.median(walls), TRACE_TARGET_MS if name.startswith("trace") else TARGET_MS
                verdict = "MISSED" if median >= target else "met" if first < target else "met, but not at first"
                figures = f"{first:>8,.0f}{first_cpu:>9,.0f}{median:>8,.0f}{max(walls):>8,.0f}"
                print(f"{name:<26}{figures}{statistics.mean(cpus):>7,.0f}  {target}: {verdict}", flush=True)
            print(f"peak memory: {peak_bytes(process) / 1e6:,.0f} MB; load average: {os.getloadavg()[0]:.1f}")
