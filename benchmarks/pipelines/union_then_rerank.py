"""Two retrievers whose results are merged by hand, and a reranker to sort it out."""

import ranktrace as rt
from benchmarks.pipelines.library import CrossEncoder, keyword_search, vector_search

ranker = CrossEncoder()


@rt.operator("retrieve")
def keyword(query, top_k=15):
    return [{**chunk, "score": score} for chunk, score in keyword_search(query, top_k)]


@rt.operator("retrieve")
def vector(query, top_k=15):
    return [{**chunk, "score": score} for chunk, score in vector_search(query, top_k)]


@rt.operator("rerank")
def rerank(query, docs):
    scores = ranker.predict([(query, doc["text"]) for doc in docs])
    for doc, score in zip(docs, scores, strict=True):
        doc["rerank_score"] = float(score)
    docs.sort(key=lambda doc: doc["rerank_score"], reverse=True)
    return docs


@rt.pipeline
def search(query, k=6):
    seen, candidates = set(), []
    for doc in vector(query) + keyword(query):
        if doc["id"] not in seen:
            seen.add(doc["id"])
            candidates.append(doc)
    if not candidates:
        return []
    return rerank(query, candidates)[:k]
