"""Scored nodes that pass through a list of postprocessors."""

from dataclasses import dataclass

import ranktrace as rt
from benchmarks.pipelines.library import CrossEncoder, vector_search


@dataclass
class TextNode:
    node_id: str
    text: str
    metadata: dict


@dataclass
class ScoredNode:
    node: TextNode
    score: float


class Retriever:
    @rt.operator("retrieve", name="vector")
    def retrieve(self, query, similarity_top_k=20):
        found = vector_search(query, similarity_top_k)
        return [ScoredNode(TextNode(c["id"], c["text"], {"lang": c["lang"]}), score) for c, score in found]


class SimilarityCutoff:
    @rt.operator("filter", name="cutoff")
    def postprocess(self, nodes, query, cutoff=0.55):
        return [node for node in nodes if node.score >= cutoff]


class LanguageFilter:
    @rt.operator("filter", name="language")
    def postprocess(self, nodes, query):
        return [node for node in nodes if node.node.metadata["lang"] == "en"]


class Reranker:
    model = CrossEncoder()

    @rt.operator("rerank", name="rerank")
    def postprocess(self, nodes, query, top_n=5):
        if not nodes:
            return []
        for node, score in zip(nodes, self.model.predict([(query, n.node.text) for n in nodes]), strict=True):
            node.score = float(score)
        return sorted(nodes, key=lambda node: -node.score)[:top_n]


class QueryEngine:
    def __init__(self, retriever, postprocessors):
        self.retriever = retriever
        self.postprocessors = postprocessors

    @rt.pipeline
    def retrieve(self, query):
        nodes = self.retriever.retrieve(query)
        for postprocessor in self.postprocessors:
            nodes = postprocessor.postprocess(nodes, query)
        return nodes


search = QueryEngine(Retriever(), [SimilarityCutoff(), LanguageFilter(), Reranker()]).retrieve
