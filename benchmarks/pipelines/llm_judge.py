"""A language model grades each passage from 0 to 10, and a cache keeps whole searches."""

import ranktrace as rt
from benchmarks.pipelines.library import CrossEncoder, keyword_search, vector_search

_cache = {}


def llm_grade(query, text):
    return max(0, min(10, round(float(CrossEncoder("llm").predict([(query, text)])[0]) + 5)))


@rt.operator("retrieve")
def by_meaning(query, k=10):
    return [{"id": chunk["id"], "text": chunk["text"]} for chunk, _ in vector_search(query, k)]


@rt.operator("retrieve")
def by_words(query, k=10):
    return [{"id": chunk["id"], "text": chunk["text"]} for chunk, _ in keyword_search(query, k)]


@rt.operator("fuse")
def fuse(a, b, k=60):
    table = {}
    for results in (a, b):
        for i, passage in enumerate(results):
            table.setdefault(passage["id"], {**passage, "rrf_score": 0})["rrf_score"] += 1 / (k + i + 1)
    return sorted(table.values(), key=lambda passage: passage["rrf_score"], reverse=True)


@rt.operator("rerank")
def llm_rerank(query, passages, top_n=5):
    graded = [{**passage, "relevance_score": llm_grade(query, passage["text"])} for passage in passages]
    return sorted(graded, key=lambda passage: passage["relevance_score"], reverse=True)[:top_n]


@rt.pipeline
def search(query):
    key = query.strip().lower()
    if key in _cache:
        return _cache[key]
    fused = fuse(by_meaning(query), by_words(query))
    _cache[key] = llm_rerank(query, fused)
    return _cache[key]
