"""Rows from two SQL queries, fused in Python, and then looked up."""

import heapq

import ranktrace as rt
from benchmarks.pipelines.library import BY_ID, keyword_search, vector_search


@rt.operator("retrieve")
def text_rows(query, limit=20):
    return [(chunk["id"], chunk["text"], rank) for chunk, rank in keyword_search(query, limit)]


@rt.operator("retrieve")
def vector_rows(query, limit=20):
    return [(chunk["id"], chunk["text"], similarity) for chunk, similarity in vector_search(query, limit)]


@rt.operator("fuse")
def fuse_rows(text, vector, text_weight=1.0, vector_weight=1.0, rrf_k=50, match_count=10):
    text_rank = {row[0]: i + 1 for i, row in enumerate(text)}
    vector_rank = {row[0]: i + 1 for i, row in enumerate(vector)}
    scored = []
    for key in sorted(text_rank.keys() | vector_rank.keys()):
        score = 0.0
        if key in text_rank:
            score += text_weight / (rrf_k + text_rank[key])
        if key in vector_rank:
            score += vector_weight / (rrf_k + vector_rank[key])
        scored.append((key, score))
    return heapq.nlargest(match_count, scored, key=lambda row: row[1])


@rt.pipeline
def search(query):
    fused = fuse_rows(text_rows(query), vector_rows(query))
    return [{"id": key, "title": BY_ID[key]["title"], "score": score} for key, score in fused]
