"""Search with a hypothetical answer and with the question, then rerank and drop weak passages."""

import math

import ranktrace as rt
from benchmarks.pipelines.library import CrossEncoder, keyword_search, paraphrase, vector_search


class Pipeline:
    def __init__(self, use_reranker=True):
        self.reranker = CrossEncoder() if use_reranker else None

    @rt.operator("rewrite")
    def hypothesize(self, query):
        return " ".join(paraphrase(query, 3))

    @rt.operator("retrieve")
    def dense(self, text, k=12):
        return [{**chunk, "score": score} for chunk, score in vector_search(text, k)]

    @rt.operator("retrieve")
    def sparse(self, query, k=12):
        return [{**chunk, "score": score} for chunk, score in keyword_search(query, k)]

    @rt.operator("fuse")
    def merge(self, first, second):
        return list({passage["id"]: passage for passage in first + second}.values())

    @rt.operator("rerank")
    def rerank(self, query, passages):
        logits = self.reranker.predict([(query, passage["text"]) for passage in passages])
        scored = [{**p, "score": 1 / (1 + math.exp(-x))} for p, x in zip(passages, logits, strict=True)]
        return sorted(scored, key=lambda passage: passage["score"], reverse=True)

    @rt.operator("select")
    def shortlist(self, passages, min_score=0.5, top_k=6):
        return [passage for passage in passages if passage["score"] >= min_score][:top_k]

    @rt.pipeline
    def run(self, query):
        passages = self.merge(self.dense(self.hypothesize(query)), self.sparse(query))
        if self.reranker is not None:
            passages = self.rerank(query, passages)
        return self.shortlist(passages)


search = Pipeline().run
