"""Vector search with a score floor, topped up from keyword search, with the floor and the cut in helpers."""

import ranktrace as rt
from benchmarks.pipelines.library import CrossEncoder, keyword_search, vector_search

SCORE_FLOOR = 0.5
MAX_RESULTS = 8


def above_floor(hits):
    return [hit for hit in hits if hit["score"] > SCORE_FLOOR]


def citations(hits):
    return [{"n": n, "id": hit["id"], "snippet": hit["text"][:40]} for n, hit in enumerate(hits[:MAX_RESULTS], 1)]


@rt.operator("retrieve")
def embeddings(query, limit=15):
    return [{**chunk, "score": score} for chunk, score in vector_search(query, limit)]


@rt.operator("retrieve")
def keywords(query, limit=5):
    return [{**chunk, "score": score} for chunk, score in keyword_search(query, limit)]


@rt.operator("rerank")
def rerank(query, hits):
    scores = CrossEncoder().predict([(query, hit["text"]) for hit in hits])
    return [hit for _, hit in sorted(zip(scores, hits, strict=True), key=lambda pair: pair[0], reverse=True)]


@rt.pipeline
def search(query):
    hits = above_floor(embeddings(query))
    found = {hit["id"] for hit in hits}
    hits += [hit for hit in keywords(query) if hit["id"] not in found]
    try:
        hits = rerank(query, hits)
    except RuntimeError:
        hits.sort(key=lambda hit: hit["score"], reverse=True)
    return citations(hits)
