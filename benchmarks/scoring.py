"""Scoring a TREC run, whole process, beside pytrec_eval and ranx."""

from __future__ import annotations

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers import peer_python, release_python
from benchmarks.summary import record

QUERIES = 7000
DEPTH = 1000
JUDGED = 10
REPEATS = 2
METRICS = ("ndcg@10", "recall@1000", "precision@10", "mrr", "map")

PYTREC_EVAL = """
import json, sys, pytrec_eval
qrels, run = pytrec_eval.parse_qrel(open(sys.argv[1])), pytrec_eval.parse_run(open(sys.argv[2]))
names = ["ndcg_cut_10", "recall_1000", "P_10", "recip_rank", "map"]
rows = pytrec_eval.RelevanceEvaluator(qrels, set(names)).evaluate(run).values()
print(json.dumps({"metrics": {name: sum(row[name] for row in rows) / len(rows) for name in names}}))
"""
RANX = """
import json, sys, ranx
qrels, run = ranx.Qrels.from_file(sys.argv[1], kind="trec"), ranx.Run.from_file(sys.argv[2], kind="trec")
print(json.dumps({"metrics": ranx.evaluate(qrels, run, sys.argv[3:])}))
"""


@dataclass(frozen=True)
class Measured:
    wall: float
    cpu: float
    megabytes: float
    scores: list[float]


def write_files(folder: Path, queries: int) -> tuple[Path, Path]:
    """Ids like MS MARCO's. No scores tie, since ranx breaks ties its own way."""
    rng = random.Random(0)
    tails = [f" {rank} {30 - rank / 50:.6f} bench\n" for rank in range(1, DEPTH + 1)]
    qrels_path, run_path = folder / f"qrels-{queries}.txt", folder / f"run-{queries}.txt"
    with qrels_path.open("w") as qrels, run_path.open("w") as run:
        for query in range(queries):
            first, stride = rng.randrange(4_000_000), rng.randrange(1, 2000)
            ids = range(first, first + 2 * DEPTH * stride, stride)
            run.write("".join([f"{query} Q0 {id}{tail}" for id, tail in zip(ids, tails, strict=False)]))
            ranks = {int((2 * DEPTH) ** rng.random()) - 1 for _ in range(JUDGED)}
            qrels.writelines(f"{query} 0 {ids[rank]} {rng.randrange(4)}\n" for rank in sorted(ranks))
    return qrels_path, run_path


def measure(*command: object) -> Measured:
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "errors").open("w+") as errors:
        started = time.perf_counter()
        # ranx makes folders for its datasets in the home folder unless it is given another.
        environment = {**os.environ, "IR_DATASETS_HOME": scratch}
        arguments = list(map(str, command))
        with subprocess.Popen(arguments, cwd=scratch, env=environment, stdout=subprocess.PIPE, stderr=errors) as child:
            output = child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
        wall = time.perf_counter() - started
        if status:
            errors.seek(0)
            raise SystemExit(errors.read())
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Measured(wall, usage.ru_utime + usage.ru_stime, megabytes, list(json.loads(output)["metrics"].values()))


def ranktrace(qrels: Path, run: Path, *flags: str, python: object = sys.executable) -> Measured:
    metrics = [word for metric in METRICS for word in ("--metric", metric)]
    command = ["evaluate", "--trec-run", run, "--qrels", qrels, *metrics, "--json", *flags]
    return measure(python, "-m", "ranktrace_cli", *command)


def row(name: str, result: Measured, against: Measured) -> None:
    ratios = (result.wall / against.wall, result.cpu / against.cpu, result.megabytes / against.megabytes)
    figures = f"{result.wall:.1f} | {result.cpu:.1f} | {result.megabytes:,.0f}"
    print(f"| {name} | {figures} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)


def main() -> None:
    ranx = peer_python("ranx", "ranx")
    header = "| | wall s | CPU s | peak MB | wall ratio | CPU ratio | memory ratio |\n|---|--:|--:|--:|--:|--:|--:|"
    with tempfile.TemporaryDirectory() as scratch:
        # ranx compiles its metrics on first use and keeps them.
        measure(ranx, "-c", RANX, *write_files(Path(scratch), 10), *METRICS)
        files = write_files(Path(scratch), QUERIES)
        tools = {
            "ranktrace --no-store": lambda: ranktrace(*files, "--no-store"),
            "ranktrace, storing the run": lambda: ranktrace(*files),
            "the release, storing the run": lambda: ranktrace(*files, python=release_python()),
            "pytrec_eval": lambda: measure(sys.executable, "-c", PYTREC_EVAL, *files),
        }
        rounds = [{name: tool() for name, tool in tools.items()} for _ in range(REPEATS)]
        best = {name: min((each[name] for each in rounds), key=lambda result: result.wall) for name in tools}
        best["ranx, once"] = measure(ranx, "-c", RANX, *files, *METRICS)
        peer = min(best["pytrec_eval"], best["ranx, once"], key=lambda result: result.wall)
        print(f"{QUERIES:,} queries x {DEPTH:,} results, best of {REPEATS}, against the faster peer\n\n{header}")
        for name, result in best.items():
            if max(abs(ours - theirs) for ours, theirs in zip(result.scores, peer.scores, strict=True)) > 1e-9:
                raise SystemExit(f"{name} scored {result.scores}, and the peer {peer.scores}")
            row(name, result, peer)
        ours, then = (best[f"{who}, storing the run"] for who in ("ranktrace", "the release"))
        base = best["pytrec_eval"]
        now, before = (f"{each.cpu / base.cpu:.2f}x CPU, {each.wall / base.wall:.2f}x wall" for each in (ours, then))
        record("Scoring and storing a TREC run ÷ pytrec_eval", f"{now}; the release: {before}")
        print(f"\n{QUERIES * 10:,} queries, against ranktrace on {QUERIES:,}\n\n{header}")
        files = write_files(Path(scratch), QUERIES * 10)
        row("ranktrace --no-store", ranktrace(*files, "--no-store"), best["ranktrace --no-store"])
        row("ranktrace, storing the run", ranktrace(*files), best["ranktrace, storing the run"])
