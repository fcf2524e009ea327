"""A hybrid retriever that is one step of a larger chain, which puts the best passages at the prompt's two ends."""

import ranktrace as rt
from benchmarks.pipelines.library import CrossEncoder, as_document, keyword_search, vector_search


class Hybrid:
    @rt.operator("retrieve")
    def keyword(self, query, k=15):
        return [(as_document(chunk), score) for chunk, score in keyword_search(query, k)]

    @rt.operator("retrieve")
    def vector(self, query, k=15):
        return [(as_document(chunk), score) for chunk, score in vector_search(query, k)]

    @rt.operator("fuse")
    def blend(self, vector_hits, keyword_hits, vector_weight=0.7, keyword_weight=0.3):
        docs, scores = {}, {}
        for hits, weight in ((vector_hits, vector_weight), (keyword_hits, keyword_weight)):
            top = max((score for _, score in hits), default=1.0)
            for doc, score in hits:
                docs[doc.metadata["id"]] = doc
                scores[doc.metadata["id"]] = scores.get(doc.metadata["id"], 0.0) + weight * score / top
        return sorted(((docs[key], score) for key, score in scores.items()), key=lambda hit: -hit[1])

    @rt.operator("retrieve", name="hybrid")
    def invoke(self, query, k=12):
        return [doc for doc, _ in self.blend(self.vector(query), self.keyword(query))[:k]]


retriever = Hybrid()


@rt.operator("rerank")
def rerank(query, docs, top_n=6):
    scores = CrossEncoder().predict([(query, doc.page_content) for doc in docs])
    for doc, score in zip(docs, scores, strict=True):
        doc.metadata["relevance_score"] = float(score)
    return sorted(docs, key=lambda doc: doc.metadata["relevance_score"], reverse=True)[:top_n]


@rt.operator("rerank")
def best_at_the_ends(docs):
    return docs[0::2] + docs[1::2][::-1]


@rt.pipeline
def search(query):
    return best_at_the_ends(rerank(query, retriever.invoke(query)))
