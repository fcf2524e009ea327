"""Research code: runs as dicts of scores, standardised and interpolated."""

import numpy as np

import ranktrace as rt
from benchmarks.pipelines.library import keyword_search, vector_search


@rt.operator("retrieve")
def sparse_run(query, depth=50):
    return {chunk["id"]: score for chunk, score in keyword_search(query, depth)}


@rt.operator("retrieve")
def dense_run(query, depth=50):
    return {chunk["id"]: score for chunk, score in vector_search(query, depth)}


@rt.operator("fuse")
def interpolate(runs, weights):
    fused = {}
    for run, weight in zip(runs, weights, strict=True):
        if not run:
            continue
        values = np.array(list(run.values()))
        for docid, z in zip(run, (values - values.mean()) / values.std(), strict=True):
            fused[docid] = fused.get(docid, 0.0) + weight * z
    return dict(sorted(fused.items(), key=lambda item: item[1], reverse=True))


@rt.operator("select")
def truncate(run, k=10):
    return dict(list(run.items())[:k])


@rt.pipeline
def search(query):
    return truncate(interpolate([sparse_run(query), dense_run(query)], [0.6, 0.4]))
