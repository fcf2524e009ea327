"""Components with a `run` method, which answer with a dict of documents."""

from dataclasses import dataclass, replace

import ranktrace as rt
from benchmarks.pipelines.library import CrossEncoder, keyword_search, vector_search


@dataclass
class Doc:
    id: str
    content: str
    score: float | None = None


class KeywordRetriever:
    @rt.operator("retrieve", name="keyword_retriever")
    def run(self, query, top_k=12):
        return {"documents": [Doc(c["id"], c["text"], score) for c, score in keyword_search(query, top_k)]}


class EmbeddingRetriever:
    @rt.operator("retrieve", name="embedding_retriever")
    def run(self, query, top_k=12):
        return {"documents": [Doc(c["id"], c["text"], score) for c, score in vector_search(query, top_k)]}


class Joiner:
    @rt.operator("fuse", name="joiner")
    def run(self, documents):
        best = {}
        for docs in documents:
            for doc in docs:
                if doc.id not in best or doc.score > best[doc.id].score:
                    best[doc.id] = doc
        return {"documents": sorted(best.values(), key=lambda doc: doc.score, reverse=True)}


class Ranker:
    model = CrossEncoder()

    @rt.operator("rerank", name="ranker")
    def run(self, query, documents, top_k=6):
        scores = self.model.predict([(query, doc.content) for doc in documents])
        ranked = [replace(doc, score=float(score)) for doc, score in zip(documents, scores, strict=True)]
        return {"documents": sorted(ranked, key=lambda doc: -doc.score)[:top_k]}


keywords, embeddings, joiner, ranker = KeywordRetriever(), EmbeddingRetriever(), Joiner(), Ranker()


@rt.pipeline
def search(query):
    sparse = keywords.run(query)["documents"]
    dense = embeddings.run(query)["documents"]
    joined = joiner.run([sparse, dense])
    return ranker.run(query, joined["documents"])["documents"]
