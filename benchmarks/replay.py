"""Offline replay of the standard search: searches for each second of CPU, and peak memory.

RANKTRACE_BENCH_SIZES lists the stores' sizes. Every change is replayed on the first, and one on the others.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

TARGET = 2_000
CHANGES: dict[str, dict[str, Any]] = {
    "--without rerank": {"without": "rerank"},
    "--without dense": {"without": "dense"},
}


class Measured(NamedTuple):
    per_second: float
    megabytes: float
    labels: dict[str, int]


def _measure(path: Path, size: int, change: dict[str, Any] | None) -> Measured:
    """With no change, the traces are only read."""
    from ranktrace_collector.store.database import Database
    from ranktrace_collector.store.file import FileStore
    from ranktrace_collector.store.interface import Selection
    from ranktrace_replay import Traffic
    from ranktrace_replay.change import Change
    from ranktrace_replay.counterfactual import replay_traces
    from ranktrace_replay.source import TraceSource

    with contextlib.closing(Database(path, read_only=True)) as database:
        store, started = FileStore(database), time.process_time()
        if change is None:
            labels = {"read": sum(map(len, store.traces(Selection(production=True))))}
        else:
            made = Change.of(change["without"])
            found = TraceSource(Traffic(), store, settle=False)
            labels = replay_traces(found, made, found.metrics[:1]).labels
        seconds = time.process_time() - started
    if sum(labels.values()) != size or "not_replayable" in labels:
        raise SystemExit(f"Of {size:,} searches, the answers were {labels}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Measured(size / seconds, peak, labels)


def _in_new_process(size: int, change: dict[str, Any] | None) -> Measured:
    from benchmarks.stores import standard_store

    # A child forked from this process, which may just have built a store, would start with its peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_measure, standard_store(size), size, change).result()


def main() -> None:
    first, *others = map(int, os.environ.get("RANKTRACE_BENCH_SIZES", "100000,1000000").split(","))
    reading = _in_new_process(first, None)
    print(f"reading alone, {first:,}: {reading.per_second:,.0f} searches/s, {reading.megabytes:.0f} MB", flush=True)
    peaks: dict[str, float] = {}
    for size, name in [*((first, name) for name in CHANGES), *((size, next(iter(CHANGES))) for size in others)]:
        rate, megabytes, labels = _in_new_process(size, CHANGES[name])
        print(
            f"{name}, {size:,}: {rate:,.0f} searches/s (target {TARGET:,}), {reading.per_second / rate:.1f}x the CPU "
            f"of reading; {megabytes:.0f} MB, {megabytes / peaks.setdefault(name, megabytes):.2f}x that at {first:,}; "
            f"{labels}",
            flush=True,
        )
