"""A hosted rerank API, which is sent texts and answers with indexes."""

from types import SimpleNamespace

import ranktrace as rt
from benchmarks.pipelines.library import CrossEncoder, vector_search


def rerank_api(query, documents, top_n):
    scores = CrossEncoder("hosted").predict([(query, text) for text in documents])
    results = [SimpleNamespace(index=i, relevance_score=1 / (1 + 2.0 ** -float(s))) for i, s in enumerate(scores)]
    return sorted(results, key=lambda result: -result.relevance_score)[:top_n]


@rt.operator("retrieve")
def query_index(query, top_k=25):
    return [{"id": c["id"], "score": s, "metadata": {"text": c["text"]}} for c, s in vector_search(query, top_k)]


@rt.operator("rerank")
def rerank(query, documents, top_n=5):
    return rerank_api(query, documents, top_n)


@rt.pipeline
def search(query):
    matches = query_index(query)
    results = rerank(query, [match["metadata"]["text"] for match in matches])
    return [matches[result.index] for result in results]
