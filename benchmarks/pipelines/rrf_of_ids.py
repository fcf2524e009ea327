"""Hybrid search as blog posts write it: lists of ids, and reciprocal rank fusion."""

from collections import defaultdict

import ranktrace as rt
from benchmarks.pipelines.library import keyword_search, vector_search


@rt.operator("retrieve")
def bm25(query, n=25):
    return [chunk["id"] for chunk, _ in keyword_search(query, n)]


@rt.operator("retrieve")
def dense(query, n=25):
    return [chunk["id"] for chunk, _ in vector_search(query, n)]


@rt.operator("fuse")
def reciprocal_rank_fusion(rankings, k=60):
    scores = defaultdict(float)
    for ranking in rankings:
        for rank, doc_id in enumerate(ranking):
            scores[doc_id] += 1 / (k + rank + 1)
    return sorted(scores.items(), key=lambda item: item[1], reverse=True)


@rt.pipeline
def search(query, top_k=10):
    fused = reciprocal_rank_fusion([bm25(query), dense(query)])
    return [doc_id for doc_id, _ in fused[:top_k]]
