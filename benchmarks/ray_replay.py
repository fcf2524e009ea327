"""Replay on one and on two Ray workers, beside the single process: whole commands, by the clock.

RANKTRACE_BENCH_SIZES lists the sizes of the offline stores. RANKTRACE_BENCH_QUERIES, such as 100, adds live replays of
a run of that many. It all runs in a network namespace that has only loopback, since Ray probes outside addresses.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.summary import record
from tests.isolation import only_loopback, unshare

SIZES = [int(size) for size in os.environ.get("RANKTRACE_BENCH_SIZES", "40000,300000").split(",")]
QUERIES = int(os.environ.get("RANKTRACE_BENCH_QUERIES", "0"))
APP = '''
import hashlib
import random
import time

import ranktrace as rt


def lane(name):
    @rt.operator("retrieve", name=name)
    def retrieve(query):
        return [f"d{number}" for number in random.Random(name + query).sample(range(300), 100)]

    return retrieve


def model(query, hits):
    """Stands in for a cross-encoder: a few milliseconds of one core for each pair."""
    return [int.from_bytes(hashlib.pbkdf2_hmac("sha256", query.encode(), hit[0].encode(), 15_000)[:4]) for hit in hits]


def served(query, hits):
    """Stands in for one on a GPU or behind an API: as long a wait, and no CPU."""
    time.sleep(0.005 * len(hits))
    return [random.Random(query + hit[0]).random() for hit in hits]


lexical, dense, fusion = lane("lexical"), lane("dense"), rt.ops.rrf(40)
rerank, rerank_elsewhere = rt.ops.rescore(model, 10), rt.ops.rescore(served, 10)


@rt.pipeline
def waiting(query):
    return rerank_elsewhere(query, fusion(lexical(query), dense(query)))


@rt.pipeline
def search(query):
    return rerank(query, fusion(lexical(query), dense(query)))
'''
OFFLINE = ("replay", "--service", "search", "--without")


class Timed(NamedTuple):
    seconds: float
    own_cpu: float
    """Of the command's own process, which no number of workers shortens."""
    result: dict[str, Any]


def _command(*arguments: str) -> Timed:
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    command = [sys.executable, "-m", "ranktrace_cli", *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    seconds, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        raise SystemExit(done.stderr)
    return Timed(seconds, sum(after[:2]) - sum(before[:2]), json.loads(done.stdout))


def _timed(store: str, *arguments: str) -> Timed:
    """On a fresh copy, since a replay leaves its result and what it learned. Segments are never written over."""
    if not os.path.isdir(store):
        return _command(*arguments, "--db", shutil.copy(store, "copy.duckdb"))
    with tempfile.TemporaryDirectory(dir=Path(store).parent) as scratch:
        return _command(*arguments, "--db", shutil.copytree(store, f"{scratch}/segments", copy_function=os.link))


def _live_jobs() -> dict[str, tuple[str, ...]]:
    Path("app").mkdir()
    Path("app/app.py").write_text(APP)
    queries = ({"id": f"q{n}", "text": f"query {n}", "relevant_doc_ids": [f"d{n % 300}"]} for n in range(QUERIES))
    Path("app/queries.jsonl").write_text("".join(f"{json.dumps(query)}\n" for query in queries))
    with contextlib.chdir("app"):
        for target in ("app:search", "app:waiting"):
            _command("evaluate", target, "--dataset", "queries.jsonl", "--concurrency", "4", "--db", "../live.duckdb")
    return {
        f"live, {name}, {QUERIES:,} queries": ("live.duckdb", "replay", run, "--without", "dense", "--live")
        for name, run in {"waiting": "waiting", "computing": "search"}.items()
    }


@contextlib.contextmanager
def _cluster() -> Iterator[str]:
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, object_store_memory=1 << 30, include_dashboard=False)
        yield cluster.address
    finally:
        cluster.shutdown()


def _measure() -> None:
    from benchmarks.stores import standard_segments

    stores = {size: str(standard_segments(size)) for size in SIZES}
    jobs = {f"offline, exact, {size:,} in segments": (store, *OFFLINE, "rerank") for size, store in stores.items()}
    jobs[f"offline, bounded, {min(SIZES):,} in segments"] = (stores[min(SIZES)], *OFFLINE, "dense")
    jobs |= _live_jobs() if QUERIES else {}
    alone = {name: _timed(*job) for name, job in jobs.items()}
    with _cluster() as address:
        # A cluster's first job is slower than the rest.
        _timed(stores[min(SIZES)], *OFFLINE, "rerank", "--limit", "2", "--ray", address)
        for name, job in jobs.items():
            single, (seconds, own_cpu, result) = alone[name], _timed(*job, "--ray", address)
            if (workers := result.pop("workers")) != 2 or result != single.result:
                raise SystemExit(f"{name}: {workers} of 2 workers took part, or their result differs")
            record(
                f"Replay on Ray, {name}: the command's own CPU ÷ a single process's",
                f"{own_cpu / single.own_cpu:.2f} ({own_cpu:.1f} s and {single.own_cpu:.1f} s)",
            )
            record(
                f"Replay on Ray, {name}: speed on two workers ÷ a single process's",
                f"{single.seconds / seconds:.2f} ({seconds:.1f} s and {single.seconds:.1f} s), with identical results",
            )


def main() -> None:
    if not only_loopback():
        if unshare() is None:
            return print("Skipped: it needs a network namespace, which `unshare --net` cannot make here.")
        again = [sys.executable, "-c", f"from {__name__} import main; main()"]
        sys.exit(subprocess.run([sys.executable, "-m", "tests.isolation", *again]).returncode)
    sys.path.insert(0, str(Path.cwd()))
    with tempfile.TemporaryDirectory(prefix="ray") as folder, contextlib.chdir(folder):
        os.environ.update(RAY_TMPDIR=folder, RAY_AUTH_TOKEN=secrets.token_hex(16), XDG_STATE_HOME=folder)
        _measure()
