"""Ingest to segments, reading them and compacting them, beside the file store. docs/benchmarks.md."""

from __future__ import annotations

import contextlib
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from benchmarks import stores
from benchmarks.ingest import DROPS, FULL, send, show
from benchmarks.servers import collector, peak_bytes
from ranktrace_collector import open_store
from ranktrace_collector.store.interface import Retention, Selection
from tests import isolation, seaweed

SEARCHES = 96_000
LOADS = ((FULL, 16, SEARCHES), (20, 64, 18_000))
"""Searches in a request, requests at a time, and searches in all."""
TURNS = 6


def ingest(places: dict[str, str], each: int, senders: int, searches: int) -> None:
    """The stores take turns, so that other load on the machine slows all alike."""
    bodies = stores.requests(searches + each, each)
    cpu, wall = dict.fromkeys(places, 0.0), dict.fromkeys(places, 0.0)
    with contextlib.ExitStack() as stack:
        servers = {kind: stack.enter_context(collector(place)) for kind, place in places.items()}
        warming = [next(bodies)]
        for server in servers.values():
            send(server, warming)
        while turn := list(islice(bodies, searches // each // TURNS)):
            for kind, server in servers.items():
                started = time.perf_counter()
                cpu[kind] += send(server, turn, senders)
                wall[kind] += time.perf_counter() - started
        peaks = {kind: peak_bytes(process) for kind, (process, _) in servers.items()}
    for kind, place in places.items():
        with open_store(place) as store:
            assert store.summaries(Selection(), 0)[0] == searches + each
            size = store.prune(Retention()).used_bytes / searches
        show(
            f"{kind}, requests of {each}, {senders} at a time",
            f"{searches / cpu[kind]:,.0f} a CPU second ({cpu['file'] / cpu[kind]:.2f}x), "
            f"{searches / wall[kind]:,.0f} a second, {size / 1000:.1f} KB a search, {peaks[kind] / 1e6:,.0f} MB",
        )


def median_ms(action: Callable[[int], object], repeats: int) -> float:
    times = []
    for number in range(repeats):
        started = time.perf_counter()
        action(number)
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1e3


def reads(place: str) -> dict[str, float]:
    with open_store(place) as store:
        ids = [each.id for each in random.Random(1).sample(store.summaries(Selection(), 50_000)[1], 15)]
        figures = {
            "one trace": median_ms(lambda n: next(store.traces(Selection(ids=(ids[n],)))), len(ids)),
            "the count and the newest 20": median_ms(lambda _: store.summaries(Selection(), 20), 9),
            "drops per operator": median_ms(lambda _: list(store.sql(DROPS)), 9),
        }
        return figures | {"20,000 traces": median_ms(lambda _: _first(store.traces(Selection()), 20_000), 1)}


def _first(batches: Iterator[list], count: int) -> None:
    while count > 0:
        count -= sum(1 for _ in next(batches))


def compact(what: str, place: str, searches: int) -> None:
    command = [sys.executable, "-m", "ranktrace_cli", "compact", "--db", place, "--grace", "0s"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        said = process.stdout.read().strip()
        usage: resource.struct_rusage = os.wait4(process.pid, 0)[2]
    assert said
    rate = searches / (usage.ru_utime + usage.ru_stime)
    show(f"compact, {what}", f"{rate:,.0f} searches a CPU second, {usage.ru_maxrss / 1e3:,.0f} MB. {said}")


def measure(scratch: str, bucket: bool) -> None:
    def places(name: str) -> dict[str, str]:
        local = {"file": str(Path(scratch, f"{name}.duckdb")), "folder": f"{scratch}/{name}/"}
        return local | ({"bucket": f"s3://traces/{name}"} if bucket else {})

    for each, senders, searches in LOADS:
        ingest(places(f"of-{each}"), each, senders, searches)
    file, *others = places(f"of-{FULL}").items()
    for state in ("as written", "compacted"):
        base = reads(file[1])
        show("file", "; ".join(f"{what} {ms:,.0f} ms" for what, ms in base.items()))
        for kind, place in others:
            figures = (f"{what} {ms:,.0f} ms ({ms / base[what]:.1f}x)" for what, ms in reads(place).items())
            show(f"{kind}, {state}", "; ".join(figures))
            if state == "as written":
                compact(kind, place, SEARCHES)


def main() -> None:
    if seaweed.program() and not isolation.only_loopback() and isolation.unshare():
        isolation.main([sys.executable, "-c", f"from {__name__} import main; main()"])
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        if bucket := bool(seaweed.program() and isolation.only_loopback()):
            os.environ.update(stack.enter_context(seaweed.running()).environment)
        else:
            print("No bucket is measured: that needs SeaweedFS and a network namespace.")
        measure(scratch, bucket)
