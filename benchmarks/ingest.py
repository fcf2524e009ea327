"""Ingest beside Arize Phoenix, disk, and the collector at a million searches. docs/benchmarks.md."""

from __future__ import annotations

import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import httpx

from benchmarks import phoenix, stores
from benchmarks.servers import PROTOBUF, collector, cpu_seconds, peak_bytes, written_bytes
from benchmarks.summary import record
from ranktrace._export.wire import encode_request
from ranktrace_collector import open_store
from ranktrace_collector.store.database import journal_file
from ranktrace_collector.store.interface import Selection

EACH = 100
"""Searches in a request. A stock OpenTelemetry batch of 512 spans holds 85; a full batch of the SDK's, over 400."""
FULL = 400
MILLION = 1_000_000
DROPS = "SELECT operator, sum(dropped) AS dropped FROM operators GROUP BY operator"
SCORES = "SELECT max(score) FROM candidates WHERE position = -1"
"""Reads more than the collector can cache, so its peak memory is that of a full cache."""

Server = tuple[subprocess.Popen, str]


def show(what: str, figure: str) -> None:
    print(f"{what:<62}{figure}", flush=True)


def send(server: Server, bodies: Iterable[bytes], senders: int = 1) -> float:
    """The collector's CPU seconds until it has answered them all. The last may still be in its journal."""
    process, url = server
    before = cpu_seconds(process)
    with httpx.Client(base_url=url, headers=PROTOBUF, timeout=300, verify=False, trust_env=False) as client:

        def post(body: bytes) -> None:
            assert not client.post("/v1/traces", content=body).raise_for_status().content, "spans were rejected"

        with ThreadPoolExecutor(senders) as pool:
            list(map(post, bodies) if senders == 1 else pool.map(post, bodies))
    return cpu_seconds(process) - before


def settle(server: Server) -> float:
    """The collector's CPU seconds for taking its journal into the file, which any read makes it do."""
    process, url = server
    with open_store(url) as store:
        before = cpu_seconds(process)
        store.runs()
        return cpu_seconds(process) - before


def cost(db: Path, each: int, senders: int, searches: int) -> tuple[float, float]:
    """Searches a CPU second until all are in the file, and bytes written for each byte received."""
    with collector(db) as server, open_store(server[1]) as store:
        first, *bodies = stores.requests(searches + each, each)
        send(server, [first])
        settle(server)
        before = written_bytes(server[0])
        seconds = send(server, bodies, senders) + settle(server)
        written = written_bytes(server[0]) - before
        assert not journal_file(db).exists()
        assert store.summaries(Selection(), 0)[0] == searches + each
    return searches / seconds, written / sum(map(len, bodies))


def beside_phoenix() -> None:
    peer_rate, peer_bytes = phoenix.measure(stores.recorded()[: 5 * EACH], EACH)
    show(f"Phoenix {phoenix.VERSION}, requests of {EACH}", f"{peer_rate:,.1f} searches a CPU second")
    show("Phoenix's disk", f"{peer_bytes / 1000:.1f} KB a search")
    rates, written = {}, {}
    for each, senders, searches in ((EACH, 1, 24_000), (20, 16, 24_000), (20, 1, 24_000), (1, 1, 3_000)):
        with tempfile.TemporaryDirectory() as folder:
            rate, written[each] = cost(db := Path(folder, "traces.duckdb"), each, senders, searches)
            figures = f"{rate:,.0f}: {rate / peer_rate:.0f}x; {db.stat().st_size / searches / 1000:.1f} KB a search"
        show(f"ranktrace, requests of {each}, {senders} at a time", figures)
        rates[each, senders] = rate / peer_rate
    record(f"Ingest ÷ Phoenix, requests of {EACH}", f"{rates[EACH, 1]:.0f}x")
    record("A lone sender of 20-search requests ÷ Phoenix", f"{rates[20, 1]:.0f}x")
    record("Bytes written for each byte received, requests of one search", f"{written[1]:.1f}")


def at_a_million() -> None:
    show("disk at a million", f"{stores.standard_store().stat().st_size / MILLION / 1000:.1f} KB a search")
    with tempfile.TemporaryDirectory() as folder:
        copies = [Path(shutil.copy(stores.standard_store(size), folder)) for size in (100_000, MILLION)]
        with collector(copies[0]) as small, collector(copies[1]) as large:
            queries(large)
            window = 30_000
            bodies = stores.requests(window + FULL, FULL, time.time_ns() // 10**6 + (window + FULL) * stores.GAP_MS)
            # In turns, so that other load on the machine slows both alike. The first turn warms up.
            _, *turns = [(send(small, [body]), send(large, [body])) for body in bodies]
            turns.append((settle(small), settle(large)))
            early, late = (window / sum(seconds) for seconds in zip(*turns, strict=True))
            show(
                f"requests of {FULL} at 100,000 and at a million", f"{early:,.0f}, {late:,.0f}: {late / early - 1:+.0%}"
            )
            show("the collector's peak memory", f"{peak_bytes(large[0]) / 1e6:,.0f} MB")


def queries(server: Server) -> None:
    process, url = server

    def timed(what: str, action: Callable[[int], object], repeats: int) -> None:
        walls, before = [], cpu_seconds(process)
        for n in range(repeats):
            start = time.perf_counter()
            action(n)
            walls.append(time.perf_counter() - start)
        cpu = (cpu_seconds(process) - before) / repeats
        show(what, f"median {statistics.median(walls) * 1e3:,.0f} ms; collector CPU {cpu * 1e3:,.0f} ms")

    with open_store(url) as store:
        total, (newest,) = store.summaries(Selection(), 1)
        assert total == MILLION
        moments = [int(newest.id[:12], 16) - stores.GAP_MS * n for n in random.Random(1).sample(range(MILLION), 80)]
        ids = [store.summaries(Selection(since_ms=ms, until_ms=ms + 1), 1)[1][0].id for ms in moments]
        found = []
        timed("one trace, over HTTP", lambda n: found.extend(next(store.traces(Selection(ids=(ids[n],))))), len(ids))
        assert [trace.id for trace in found if trace.complete] == ids
        timed("drops per operator", lambda _: list(store.sql(DROPS)), 5)
        list(store.sql(SCORES))
        timed("the count and the newest 20", lambda _: store.summaries(Selection(), 20), 5)
        retries = encode_request(found)
        timed(f"{len(ids)} retried searches of all ages in one request", lambda _: store.ingest(retries), 5)
        assert store.summaries(Selection(), 0)[0] == MILLION


def reading() -> None:
    with open_store(stores.standard_store()) as store:
        start = time.process_time()
        searches = sum(1 for batch in islice(store.traces(Selection()), 17) for _ in batch)
        show("reading traces in bulk", f"{(time.process_time() - start) / searches * 1e6:.0f} us of CPU a search")


def main() -> None:
    beside_phoenix()
    at_a_million()
    reading()
