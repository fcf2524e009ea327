"""Stored sweeps of real traced runs, whose ranks and times are given rather than left to the machine."""

import secrets
import time

import ranktrace as rt
from ranktrace_collector import open_store
from ranktrace_evaluation import evaluate
from ranktrace_experiments.stages import cache
from ranktrace_experiments.sweeps.record import Sweep, SweepRun, SweptStage, save_sweep

N = 40
QUERIES = [{"id": f"q{n}", "text": f"query {n}", "relevant_doc_ids": ["gold"]} for n in range(N)]
BM25, DENSE = SweptStage("bm25", "bm25", "retrieve", {"k": 10}), SweptStage("dense", "dense", "retrieve")
RRF, RERANK = SweptStage("rrf", "rrf", "fuse"), SweptStage("rerank", "cross_encoder", "rerank")
LANES = SweptStage("bm25", "bm25", "retrieve", {"k": 10}, 0), SweptStage("dense", "dense", "retrieve", {}, 1)

# Steps, the rank of the relevant document in query n (0 to fail), milliseconds, and the price of a search.
PIPELINES = {
    "bm25": ((BM25,), lambda n: 1 + n % 4, 500, 0),
    "dense": ((DENSE,), lambda n: 1 + n % 2, 4_000, 0),
    "bm25 + dense > rrf": ((*LANES, RRF), lambda n: 1 + n % 4 if n % 8 else 2, 9_000, 0),
    "bm25 > rerank": ((BM25, RERANK), lambda n: 1 + n % 2 if n > 6 else 1, 60_000, 0.002),
}


def swept_run(db, dataset, label, steps, rank, milliseconds, price, **recorded):
    @rt.operator("retrieve", cost=price)
    def retrieve(query):
        if not (place := rank(int(query.split()[1]))):
            raise TimeoutError
        ids = [f"d{at}" for at in range(9)]
        ids.insert(place - 1, "gold")
        return ids

    def search(query):
        since = cache.now()
        hits = retrieve(query)
        cache.count_as(since, int(milliseconds * 1e6))
        return hits

    run = evaluate(search, dataset=QUERIES, metrics=["mrr@10", "hit_rate@1"], name=ascii(label)[1:-1], db=db).run
    return SweepRun(run, dataset, label, steps, **recorded)


def store_sweep(db, name, runs):
    with open_store(db) as store:
        save_sweep(store, Sweep(secrets.token_hex(6), name, time.time_ns(), ("mrr@10", "hit_rate@1"), tuple(runs)))


def four_pipelines(db, name="four"):
    runs = [swept_run(db, "shop", label, *rest) for label, rest in PIPELINES.items()]
    store_sweep(db, name, runs)
    return runs
