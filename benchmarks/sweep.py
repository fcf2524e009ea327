"""A sweep of BM25, dense and hybrid on SciFact: cold, beside ragaroo, and then warm. Whole processes are timed.

`SWEEP_DOCUMENTS=N` makes the cold comparison on N of the 5,183 documents. The warm sweep is always on all of them, and
uses the user's own cache, which it fills first if need be.
"""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers import peer_python
from ranktrace_evaluation.datasets import load_dataset, read_corpus
from tests.support import DATA

ROOT = Path(__file__).resolve().parent.parent
SCIFACT = DATA / "scifact"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RAGAROO = "ragaroo==0.1.1"
METRICS = ["ndcg@10", "recall@10", "recall@100"]
PEER = """
import json, sys
sys.path.append(sys.argv[1])
import ragaroo

lexical = ragaroo.BM25Retriever(top_k=100)
dense = ragaroo.DenseRetriever(ragaroo.SentenceTransformerEmbedder(sys.argv[3]), top_k=100)
retrievers = {"bm25": lexical, "dense": dense, "hybrid": ragaroo.HybridRetriever(lexical, dense, top_k=100)}
pipelines = [ragaroo.Pipeline(name=name, retriever=each) for name, each in retrievers.items()]
dataset = ragaroo.Dataset.from_folder(sys.argv[2])
report = ragaroo.Experiment(dataset, pipelines, metrics=sys.argv[4:], show_progress=False).run()
print(json.dumps({"runs": [{"metrics": each.metrics} for each in report.results]}))
"""


@dataclass(frozen=True)
class Measured:
    wall: float
    cpu: float
    ndcg: list[float]

    def __str__(self) -> str:
        return f"{self.cpu:7.1f} s CPU {self.wall:7.1f} s wall   nDCG@10 " + " ".join(f"{n:.4f}" for n in self.ndcg)


def measure(command: list[object], folder: Path, **variables: str) -> Measured:
    quiet = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "XDG_STATE_HOME": str(folder / "state")}
    before, began = os.times(), time.perf_counter()
    env = os.environ | quiet | variables
    done = subprocess.run(list(map(str, command)), cwd=folder, env=env, stdout=subprocess.PIPE, text=True, check=True)
    wall, after = time.perf_counter() - began, os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return Measured(wall, cpu, [run["metrics"]["ndcg@10"] for run in json.loads(done.stdout.splitlines()[-1])["runs"]])


def ours(python: Path, folder: Path, dataset: Path, lexical: dict[str, object], **variables: str) -> Measured:
    stages = {
        "bm25": {"type": "bm25", "fields": "text", **lexical},
        "dense": {"type": "dense", "model": MODEL, "fields": "text"},
        "rrf": {"type": "rrf"},
    }
    pipelines = [["bm25"], ["dense"], [["bm25", "dense"], "rrf"]]
    config = {"dataset": str(dataset), "metrics": METRICS, "stages": stages, "pipelines": pipelines}
    (folder / "sweep.yaml").write_text(json.dumps(config))
    with tempfile.TemporaryDirectory() as store:
        command = [python, "-m", "ranktrace_cli", "sweep", "sweep.yaml", "--json", "--db", f"{store}/traces.duckdb"]
        return measure(command, folder, **variables)


def write_subset(folder: Path, size: int) -> tuple[int, int]:
    """The judged documents come first. Queries are kept if their documents are. Gives how many of each there are."""
    labelled = load_dataset(SCIFACT)
    judged = {id for grades in labelled.judgments.values() for id in grades}
    documents = sorted(read_corpus(SCIFACT / "corpus.jsonl"), key=lambda each: each.id not in judged)[:size]
    kept = {document.id for document in documents}
    queries = [query for query in labelled.queries if labelled.judgments[query.id].keys() <= kept]
    folder.mkdir()
    for name, records in (("corpus", documents), ("queries", queries)):
        lines = (json.dumps({"_id": record.id, "text": record.text}) + "\n" for record in records)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    rows = (f"{q.id}\t{id}\t{grade:g}\n" for q in queries for id, grade in labelled.judgments[q.id].items())
    (folder / "qrels.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(rows))
    return len(documents), len(queries)


def ragaroo_beside(python: Path, caches: Path) -> Path:
    """A folder with what ragaroo needs beyond that interpreter's packages, so that both tools run on one PyTorch."""
    folder = caches / "ranktrace" / "peers" / RAGAROO.replace("==", "-")
    if not (folder / "ragaroo").is_dir():
        install = [python, "-m", "pip", "install", "--quiet", "--upgrade", "--target", folder]
        subprocess.run([*install, "matplotlib", "pandas", "python-dotenv"], check=True)
        subprocess.run([*install, "--no-deps", RAGAROO], check=True)
    return folder


def main() -> None:
    if not SCIFACT.is_dir():
        sys.exit(f"SciFact is not at {SCIFACT}.")
    has_models = all(map(importlib.util.find_spec, ("faiss", "sentence_transformers")))
    python = Path(sys.executable) if has_models else peer_python("dense", f"--editable={ROOT}[dense]")
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    peer = ragaroo_beside(python, caches)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        published = {"library": "rank-bm25"}
        # First, since it also downloads the model.
        ours(python, folder, SCIFACT, published)
        print("Warm, all of SciFact, into a new store (target: under 10 s)")
        print(f"  ranktrace {ours(python, folder, SCIFACT, published)}", flush=True)

        documents, queries = write_subset(folder / "data", int(os.environ.get("SWEEP_DOCUMENTS", "5183")))
        print(f"Cold, {documents:,} documents and {queries} queries (target: no slower)")
        empty = {"XDG_CACHE_HOME": str(folder / "cache"), "HF_HOME": os.environ.get("HF_HOME", f"{caches}/huggingface")}
        # ragaroo's BM25 is bm25s without a stemmer.
        mine = ours(python, folder, folder / "data", {"stem": False}, **empty)
        print(f"  ranktrace {mine}", flush=True)
        theirs = measure([python, "-c", PEER, peer, folder / "data", MODEL, *METRICS], folder)
        print(f"  ragaroo   {theirs}")
        print(f"  ratio     {mine.cpu / theirs.cpu:7.2f}x  CPU {mine.wall / theirs.wall:7.2f}x  wall")
