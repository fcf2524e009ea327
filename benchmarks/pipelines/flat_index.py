"""Row numbers and arrays, as with a flat vector index."""

import numpy as np

import ranktrace as rt
from benchmarks.pipelines.library import CHUNKS, EMBEDDINGS, CrossEncoder, embed

model = CrossEncoder()
IDS = np.array([chunk["id"] for chunk in CHUNKS])
TEXTS = dict(zip(IDS, (chunk["text"] for chunk in CHUNKS), strict=True))


@rt.operator("retrieve")
def knn(query, k=40):
    similarities = (EMBEDDINGS @ embed(query)).astype("float32")
    rows = np.argsort(similarities)[::-1][:k]
    return similarities[rows], IDS[rows]


@rt.operator("rerank")
def cross_encode(query, ids, k=10):
    scores = model.predict([(query, TEXTS[i]) for i in ids])
    return ids[np.argsort(scores)[::-1][:k]]


@rt.pipeline
def search(query):
    _, ids = knn(query)
    return cross_encode(query, ids).tolist()
