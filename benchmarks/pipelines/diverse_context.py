"""Fetch many, filter by metadata, and choose a few by maximal marginal relevance."""

import ranktrace as rt
from benchmarks.pipelines.library import embed, vector_search


@rt.operator("retrieve")
def fetch(query, fetch_k=20):
    return [{**chunk, "score": score} for chunk, score in vector_search(query, fetch_k)]


@rt.operator("filter")
def drop_forum_posts(docs):
    return [doc for doc in docs if doc["section"] != "forum"]


@rt.operator("select")
def mmr(docs, k=5, lambda_mult=0.6):
    selected, remaining = [], list(docs)
    while remaining and len(selected) < k:

        def marginal(doc):
            redundancy = max((embed(doc["text"]) @ embed(other["text"]) for other in selected), default=0)
            return lambda_mult * doc["score"] - (1 - lambda_mult) * redundancy

        best = max(remaining, key=marginal)
        selected.append(best)
        remaining.remove(best)
    return selected


@rt.pipeline
def search(query):
    return mmr(drop_forum_posts(fetch(query)))
