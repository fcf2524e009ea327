"""An async search endpoint with pydantic models, timing and logging."""

import asyncio
import logging
import time

from pydantic import BaseModel

import ranktrace as rt
from benchmarks.pipelines.library import CrossEncoder, keyword_search, vector_search

logger = logging.getLogger(__name__)
reranker = CrossEncoder()


class Hit(BaseModel):
    id: str
    text: str
    score: float
    public: bool


class SearchResponse(BaseModel):
    results: list[Hit]
    took_ms: float


@rt.operator("retrieve")
async def fulltext(query: str, limit: int) -> list[Hit]:
    return [Hit(**chunk, score=score) for chunk, score in keyword_search(query, limit)]


@rt.operator("retrieve")
async def semantic(query: str, limit: int) -> list[Hit]:
    return [Hit(**chunk, score=score) for chunk, score in vector_search(query, limit)]


@rt.operator("fuse")
def rrf(*result_lists: list[Hit], k: int = 60) -> list[Hit]:
    merged: dict[str, Hit] = {}
    for results in result_lists:
        for rank, hit in enumerate(results, 1):
            if hit.id not in merged:
                merged[hit.id] = hit.model_copy(update={"score": 0.0})
            merged[hit.id].score += 1.0 / (k + rank)
    return sorted(merged.values(), key=lambda hit: hit.score, reverse=True)


@rt.operator("filter")
def visible(hits: list[Hit]) -> list[Hit]:
    return [hit for hit in hits if hit.public]


@rt.operator("rerank")
async def rerank(query: str, hits: list[Hit], top_n: int) -> list[Hit]:
    scores = await asyncio.to_thread(reranker.predict, [(query, hit.text) for hit in hits])
    scored = [hit.model_copy(update={"score": float(s)}) for hit, s in zip(hits, scores, strict=True)]
    scored.sort(key=lambda hit: hit.score, reverse=True)
    return scored[:top_n]


@rt.pipeline
async def search(query: str, limit: int = 8) -> SearchResponse:
    started = time.perf_counter()
    lexical, vectors = await asyncio.gather(fulltext(query, limit * 3), semantic(query, limit * 3))
    logger.info("%d lexical and %d vector hits", len(lexical), len(vectors))
    candidates = visible(rrf(lexical, vectors))
    results = await rerank(query, candidates[:20], limit)
    return SearchResponse(results=results, took_ms=(time.perf_counter() - started) * 1000)
