"""A support bot that declines to answer when its best passage is weak."""

import ranktrace as rt
from benchmarks.pipelines.library import complete, vector_search

MIN_CONFIDENCE = 0.55


@rt.operator("retrieve")
def lookup(question, k=12):
    return [(chunk, score) for chunk, score in vector_search(question, k)]


@rt.operator("filter")
def only_public(results):
    return [(chunk, score) for chunk, score in results if chunk["public"]]


@rt.operator("select")
def best(results, n=4):
    return results[:n]


@rt.pipeline
def search(question):
    results = only_public(lookup(question))
    if not results or results[0][1] < MIN_CONFIDENCE:
        return {"answer": "Sorry, I could not find that.", "results": []}
    results = best(results)
    return {"answer": complete("\n".join(chunk["text"] for chunk, _ in results)), "results": results}
