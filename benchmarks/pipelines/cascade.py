"""A cascade: a fast reranker over many candidates, and a slow one over the best of those."""

from typing import NamedTuple

import ranktrace as rt
from benchmarks.pipelines.library import BY_ID, CrossEncoder, keyword_search


class Candidate(NamedTuple):
    docid: str
    score: float


def rescore(model, query, candidates):
    scores = []
    for start in range(0, len(candidates), 16):
        batch = candidates[start : start + 16]
        scores.extend(model.predict([(query, BY_ID[c.docid]["text"]) for c in batch]).tolist())
    rescored = [Candidate(c.docid, score) for c, score in zip(candidates, scores, strict=True)]
    return sorted(rescored, key=lambda c: c.score, reverse=True)


@rt.operator("retrieve")
def sparse(query, hits=50):
    return [Candidate(chunk["id"], score) for chunk, score in keyword_search(query, hits)]


@rt.operator("rerank")
def fast_rerank(query, candidates, keep=15):
    return rescore(CrossEncoder("small"), query, candidates)[:keep]


@rt.operator("rerank")
def slow_rerank(query, candidates, keep=5):
    return rescore(CrossEncoder("large"), query, candidates)[:keep]


@rt.pipeline
def search(query):
    return slow_rerank(query, fast_rerank(query, sparse(query)))
