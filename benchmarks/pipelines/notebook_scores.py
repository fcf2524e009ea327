"""From a notebook: the model returns bare scores, and the cell sorts by them."""

import numpy as np

import ranktrace as rt
from benchmarks.pipelines.library import CrossEncoder, keyword_search

model = CrossEncoder()


@rt.operator("retrieve")
def first_stage(query, depth=30):
    return [chunk for chunk, _ in keyword_search(query, depth)]


@rt.operator("rerank")
def score_passages(query, passages):
    return model.predict([(query, passage["text"]) for passage in passages])


@rt.pipeline
def search(query):
    passages = first_stage(query)
    scores = score_passages(query, passages)
    order = np.argsort(scores)[::-1]
    return [passages[i] for i in order[:10]]
