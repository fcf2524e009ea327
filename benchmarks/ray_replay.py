"""Replay on one and on two Ray workers, beside the single process: whole commands, by the clock.

RANKTRACE_BENCH_SEARCHES is the size of the offline stores, and RANKTRACE_BENCH_QUERIES that of the live run. It all
runs in a network namespace that has only loopback, since Ray probes outside addresses.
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

from tests.isolation import only_loopback, unshare

SEARCHES = int(os.environ.get("RANKTRACE_BENCH_SEARCHES", "30000"))
QUERIES = int(os.environ.get("RANKTRACE_BENCH_QUERIES", "100"))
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
JOBS = {
    "start-up: one search, offline": ("live.duckdb", "replay", "search", "--without", "dense", "--query", "q0"),
    f"live, waiting, {QUERIES:,} queries": ("live.duckdb", "replay", "waiting", "--without", "dense", "--live"),
    f"live, computing, {QUERIES:,} queries": ("live.duckdb", "replay", "search", "--without", "dense", "--live"),
    f"exact, {SEARCHES:,} in segments": ("segments/", *OFFLINE, "rerank"),
    f"bounded, {SEARCHES:,} in segments": ("segments/", *OFFLINE, "dense"),
    f"bounded, {SEARCHES:,} in a file": ("offline.duckdb", *OFFLINE, "dense"),
}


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
    """On a fresh copy of a file, since a live replay leaves what it learned."""
    return _command(*arguments, "--db", store if store.endswith("/") else shutil.copy(store, "copy.duckdb"))


def _prepare() -> None:
    from benchmarks.stores import standard_store

    shutil.copy(standard_store(SEARCHES), "offline.duckdb")
    _command("backup", "segments/", "--db", "offline.duckdb")
    Path("app").mkdir()
    Path("app/app.py").write_text(APP)
    queries = ({"id": f"q{n}", "text": f"query {n}", "relevant_doc_ids": [f"d{n % 300}"]} for n in range(QUERIES))
    Path("app/queries.jsonl").write_text("".join(f"{json.dumps(query)}\n" for query in queries))
    with contextlib.chdir("app"):
        for target in ("app:search", "app:waiting"):
            _command("evaluate", target, "--dataset", "queries.jsonl", "--concurrency", "4", "--db", "../live.duckdb")


@contextlib.contextmanager
def _cluster(nodes: int) -> Iterator[str]:
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for _ in range(nodes):
            cluster.add_node(num_cpus=1, object_store_memory=1 << 30, include_dashboard=False)
        # A cluster's first job also starts Ray Data's own helpers.
        _timed(*next(iter(JOBS.values())), "--ray", cluster.address)
        yield cluster.address
    finally:
        cluster.shutdown()


def _measure() -> None:
    _prepare()
    alone = {name: _timed(*job) for name, job in JOBS.items()}
    for name, timed in alone.items():
        print(f"{name}, single process: {timed.seconds:.1f} s, {timed.own_cpu:.1f} s of CPU; {timed.result['labels']}")
    for nodes in (2, 1):
        with _cluster(nodes) as address:
            for name, job in JOBS.items():
                seconds, own_cpu, result = _timed(*job, "--ray", address)
                workers = result.pop("workers")
                if result != alone[name].result or workers != min(nodes, result["n"]):
                    raise SystemExit(f"{name}: {workers} of {nodes} workers took part, or their result differs")
                print(
                    f"{name}, workers={nodes}: {seconds:.1f} s, {alone[name].seconds / seconds:.2f}x the speed; the "
                    f"command's own CPU {own_cpu:.1f} s, {own_cpu / alone[name].own_cpu:.0%} of the single process's",
                    flush=True,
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
