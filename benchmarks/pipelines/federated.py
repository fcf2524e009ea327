"""Two sources asked at once. A source may fail, and the rest are sorted together by score."""

import asyncio
import logging

import ranktrace as rt
from benchmarks.pipelines.library import vector_search

log = logging.getLogger(__name__)


def from_sections(query, sections, k):
    found = [{**chunk, "score": score} for chunk, score in vector_search(query, 200) if chunk["section"] in sections]
    return found[:k]


@rt.operator("retrieve")
async def manuals(query, k=10):
    return from_sections(query, {"guide", "faq"}, k)


@rt.operator("retrieve")
async def community(query, k=10):
    return from_sections(query, {"blog", "forum"}, k)


@rt.operator("filter")
async def check_access(results):
    return [result for result in results if result["public"]]


@rt.pipeline
async def search(query, top_k=8):
    responses = await asyncio.gather(manuals(query), community(query), return_exceptions=True)
    results = []
    for response in responses:
        if isinstance(response, Exception):
            log.warning("a source failed: %s", response)
            continue
        results.extend(response)
    results = await check_access(results)
    results.sort(key=lambda result: result["score"], reverse=True)
    return results[:top_k]
