"""Live `attribute` with a real cross-encoder, against running the pipeline once for each variant.

The lanes are looked up, so nearly all the time is the model's. RANKTRACE_BENCH_DATA names the folder that holds
`hotpotqa` and `hotpotqa-scores`, and RANKTRACE_BENCH_QUERIES how many queries to use.
"""

from __future__ import annotations

import importlib.util
import json
import os
import tempfile
import time
from pathlib import Path

import ranktrace as rt
from ranktrace_evaluation import evaluate
from ranktrace_evaluation.datasets import load_dataset
from ranktrace_evaluation.metrics import Judgments, Metric
from ranktrace_replay import attribute
from tests import support

DATA = Path(os.environ.get("RANKTRACE_BENCH_DATA", support.DATA))
QUERIES = int(os.environ.get("RANKTRACE_BENCH_QUERIES", "24"))
MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
MAX_TOKENS = 128
METRIC = "ndcg@10"
TARGET = 1.8
# Removing `top` changes no input of the model's, so nobody would run the pipeline again for it.
VARIANTS = (None, "bm25", "dense", "fusion", "rerank")


class Pipeline:
    def __init__(self, lanes, texts, predict):
        self.pairs = []
        """Every (query, id) that the model has been asked about."""

        def score(query, hits):
            self.pairs += [(query, id) for id, _ in hits]
            return predict([(query, texts[id]) for id, _ in hits])

        def lane(name):
            return rt.operator("retrieve", name=name, rule=rt.rules.Prefix())(
                lambda query, k=50: [tuple(hit) for hit in lanes[query][name][:k]]
            )

        self.lanes = {name: lane(name) for name in ("bm25", "dense")}
        self.fusion = rt.ops.rrf(30, name="fusion")
        self.rerank = rt.ops.rescore(score, name="rerank")
        self.top = rt.ops.top_k(10, name="top")

    def search(self, query):
        return self.without(None, query)

    def without(self, removed, query):
        lanes = [lane(query) for name, lane in self.lanes.items() if name != removed]
        hits = list({hit[0]: hit for lane in lanes for hit in lane}.values()) if removed == "fusion" else None
        hits = hits or self.fusion(*lanes)
        return self.top(hits if removed == "rerank" else self.rerank(query, hits))

    def measured(self, work):
        """Its result, its CPU seconds, and the pairs that it scored."""
        self.pairs, start = [], time.process_time()
        result = work()
        return result, time.process_time() - start, self.pairs


def compare(predict, count):
    """`predict` scores (query, text) pairs. Returns the CPU seconds and the scored pairs of each way."""
    dataset = load_dataset(DATA / "hotpotqa-scores")
    queries = dataset.queries[:count]
    rows = {row["query_id"]: row for row in _lines(DATA / "hotpotqa-scores" / "scores.jsonl")}
    texts = {row["_id"]: f"{row['title']}. {row['text']}" for row in _lines(DATA / "hotpotqa" / "corpus.jsonl")}
    pipeline = Pipeline({query.text: rows[query.id] for query in queries}, texts, predict)
    metric = Metric.parse(METRIC)

    def mean(removed):
        ranked = {q.id: [id for id, _ in pipeline.without(removed, q.text)] for q in queries}
        return sum(metric.score(ids, Judgments(dataset.judgments[key])) for key, ids in ranked.items()) / len(ranked)

    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder) / "traces.duckdb"
        run = evaluate(pipeline.search, dataset=DATA / "hotpotqa-scores", limit=count, metrics=[METRIC], db=db).run
        result, *live = pipeline.measured(lambda: attribute(run, live=True, db=db))
    means, *separate = pipeline.measured(lambda: {removed: mean(removed) for removed in VARIANTS})
    deltas = {operator.name: operator.delta for operator in result.operators}
    if result.live.drifted or any(abs(deltas[name] - means[name] + means[None]) > 1e-9 for name in VARIANTS[1:]):
        raise AssertionError(f"the two ways disagree: {deltas}, {means}, {result.live}")
    if any(operator.shapley.value is None for operator in result.operators):
        raise AssertionError("attribute left a Shapley value unsettled")
    return separate, live


def main():
    if absent := [name for name in ("hotpotqa", "hotpotqa-scores") if not (DATA / name).is_dir()]:
        return print(f"Skipped: there is no {DATA / absent[0]}. Set RANKTRACE_BENCH_DATA to the folder that has it.")
    if importlib.util.find_spec("sentence_transformers") is None:
        return print("Skipped: the cross-encoder needs `pip install -e '.[dense]'`.")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import torch
    from sentence_transformers import CrossEncoder

    torch.set_num_threads(1)
    model = CrossEncoder(MODEL, max_length=MAX_TOKENS, device="cpu")
    with tempfile.TemporaryDirectory() as os.environ["XDG_STATE_HOME"]:
        # One pair a batch: with no padding, a pair costs the same whichever way asks for it.
        ways = compare(lambda pairs: model.predict(pairs, batch_size=1, show_progress_bar=False), QUERIES)
    (separate_seconds, separate), (live_seconds, live) = ways
    print(f"{QUERIES} queries, {MODEL}, {MAX_TOKENS} tokens")
    for name, (seconds, pairs) in zip(("a run for each variant", "attribute --live"), ways, strict=True):
        print(f"{name:<24}{seconds:7.1f} CPU s {len(pairs):7,} pairs scored {len(set(pairs)):7,} distinct")
    ratio = separate_seconds / live_seconds
    print(f"Speed-up: {ratio:.2f}x (target {TARGET}x: {'met' if ratio >= TARGET else 'MISSED'}).")
    print(f"Limit, by pairs: {len(separate) / len(set(separate)):.2f}x.")
    print(f"Pairs scored for Shapley values and for checks of reuse: {len(live) - len(set(separate))}.")


def _lines(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]
