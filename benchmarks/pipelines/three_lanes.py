"""Three retrievers in a thread pool, with the settings in a config object."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import ranktrace as rt
from benchmarks.pipelines.library import TITLE_INDEX, keyword_search, vector_search


@dataclass
class Settings:
    depth: int = 20
    rrf_k: int = 20
    weights: tuple = (1.0, 1.5, 0.5)
    final_k: int = 10


@dataclass
class Result:
    id: str
    score: float
    origin: str


settings = Settings()


@rt.operator("retrieve")
def lexical(query, depth):
    return [Result(chunk["id"], score, "lexical") for chunk, score in keyword_search(query, depth)]


@rt.operator("retrieve")
def semantic(query, depth):
    return [Result(chunk["id"], score, "semantic") for chunk, score in vector_search(query, depth)]


@rt.operator("retrieve")
def titles(query, depth):
    return [Result(chunk["id"], score, "titles") for chunk, score in keyword_search(query, depth, TITLE_INDEX)]


@rt.operator("fuse")
def weighted_rrf(runs, weights, rrf_k, limit):
    totals = {}
    for weight, run in zip(weights, runs, strict=True):
        for position, result in enumerate(run, start=1):
            totals[result.id] = totals.get(result.id, 0.0) + weight * (1.0 / (rrf_k + position))
    ranked = sorted(totals, key=totals.get, reverse=True)
    return [Result(key, round(totals[key], 6), "fused") for key in ranked[:limit]]


@rt.pipeline
def search(query):
    with ThreadPoolExecutor(max_workers=3) as pool:
        futures = [pool.submit(retriever, query, settings.depth) for retriever in (lexical, semantic, titles)]
        runs = [future.result() for future in futures]
    return weighted_rrf(runs, settings.weights, settings.rrf_k, settings.final_k)
