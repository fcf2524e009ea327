"""The two-stage tutorial: a bi-encoder, then a cross-encoder whose scores are written into the hits."""

import numpy as np

import ranktrace as rt
from benchmarks.pipelines.library import CHUNKS, EMBEDDINGS, CrossEncoder, embed

cross_encoder = CrossEncoder()


@rt.operator("retrieve")
def semantic_search(query, top_k=32):
    similarities = EMBEDDINGS @ embed(query)
    best = np.argsort(-similarities)[:top_k]
    return [{"id": CHUNKS[i]["id"], "text": CHUNKS[i]["text"], "score": float(similarities[i])} for i in best]


@rt.operator("rerank")
def rerank(query, hits):
    cross_scores = cross_encoder.predict([[query, hit["text"]] for hit in hits])
    for i in range(len(cross_scores)):
        hits[i]["cross_score"] = cross_scores[i]
    return sorted(hits, key=lambda x: x["cross_score"], reverse=True)


@rt.pipeline
def search(query):
    hits = semantic_search(query)
    hits = rerank(query, hits)
    return hits[0:5]
