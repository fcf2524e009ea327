"""A vector collection that answers in columns, with distances: lower is better."""

import ranktrace as rt
from benchmarks.pipelines.library import vector_search


def query_collection(query_texts, n_results):
    found = [vector_search(text, n_results) for text in query_texts]
    return {
        "ids": [[chunk["id"] for chunk, _ in row] for row in found],
        "documents": [[chunk["text"] for chunk, _ in row] for row in found],
        "distances": [[1 - cosine for _, cosine in row] for row in found],
    }


class KnowledgeBase:
    @rt.operator("retrieve")
    def nearest(self, query, n_results=15):
        raw = query_collection([query], n_results)
        rows = zip(raw["ids"][0], raw["documents"][0], raw["distances"][0], strict=True)
        return [{"id": key, "content": text, "distance": distance} for key, text, distance in rows]

    @rt.operator("filter")
    def close_enough(self, items, max_distance=0.45):
        return [item for item in items if item["distance"] < max_distance]

    @rt.operator("filter")
    def long_enough(self, items, min_chars=130):
        return [item for item in items if len(item["content"]) >= min_chars]

    @rt.pipeline
    def search(self, query, limit=6):
        items = self.nearest(query)
        items = self.close_enough(items)
        items = self.long_enough(items)
        return items[:limit]


search = KnowledgeBase().search
