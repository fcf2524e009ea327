"""A retriever class that blends min-max normalised scores with one alpha."""

import ranktrace as rt
from benchmarks.pipelines.library import keyword_search, vector_search


class HybridRetriever:
    def __init__(self, alpha=0.6, candidates=30):
        self.alpha = alpha
        self.candidates = candidates

    @rt.operator("retrieve")
    def sparse_search(self, query: str, k: int) -> dict[str, float]:
        return {chunk["id"]: score for chunk, score in keyword_search(query, k)}

    @rt.operator("retrieve")
    def dense_search(self, query: str, k: int) -> dict[str, float]:
        return {chunk["id"]: score for chunk, score in vector_search(query, k)}

    @staticmethod
    def _normalize(scores):
        if not scores:
            return {}
        low, high = min(scores.values()), max(scores.values())
        return {key: (value - low) / (high - low + 1e-9) for key, value in scores.items()}

    @rt.operator("fuse")
    def combine(self, dense, sparse, alpha, top_k):
        dense, sparse = self._normalize(dense), self._normalize(sparse)
        combined = {}
        for key in {**dense, **sparse}:
            combined[key] = alpha * dense.get(key, 0.0) + (1 - alpha) * sparse.get(key, 0.0)
        return sorted(combined.items(), key=lambda pair: -pair[1])[:top_k]

    @rt.pipeline
    def retrieve(self, query: str, top_k: int = 10):
        sparse = self.sparse_search(query, self.candidates)
        dense = self.dense_search(query, self.candidates)
        return self.combine(dense, sparse, self.alpha, top_k)


search = HybridRetriever().retrieve
