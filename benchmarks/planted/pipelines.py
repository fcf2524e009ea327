"""Sound operators, and the pipelines that faults are planted in."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import SimpleNamespace

import ranktrace as rt
from benchmarks.planted.corpora import PARAPHRASES, best_first, fraction, logit, scores

ROLES = {
    "retrieve": "bm25 dense keywords faq archive popular",
    "fuse": "fusion merge",
    "filter": "acl allowed threshold dedupe",
    "rerank": "rerank boost diversify reorder",
    "select": "top pack",
    "expand": "parents",
    "rewrite": "rewrite",
    "route": "route",
    "generate": "answer",
}
KINDS = {name: kind for kind, names in ROLES.items() for name in names.split()}

chance = random.Random()
"""What varies between searches, such as the user or a timeout. Each trial seeds it."""
memory: dict = {}
"""What a process keeps between searches. Each trial empties it."""


@dataclass(frozen=True, eq=False)
class Pipeline:
    glue: Callable
    """Called with the operators, as attributes, and the query."""
    operators: Mapping[str, Callable]
    slowdown: Mapping[str, float] = field(default_factory=dict)
    """By operator, a factor on its time."""
    corpus: str | None = None

    def but(self, glue: Callable | None = None, **operators: Callable) -> Pipeline:
        return replace(self, glue=glue or self.glue, operators={**self.operators, **operators})

    @property
    def corpora(self) -> tuple[str, ...]:
        """Only HotpotQA has a cross-encoder's scores."""
        return (self.corpus,) if self.corpus else ("hotpotqa",) + ("scifact",) * ("rerank" not in self.operators)

    @cached_property
    def search(self) -> Callable:
        traced = {
            name: rt.operator(KINDS[name], name=name, required=name == "acl")(function)
            for name, function in self.operators.items()
        }
        operators = SimpleNamespace(**traced)

        @rt.pipeline
        def search(query):
            return self.glue(operators, query)

        return search


def pipeline(glue: Callable, **operators: Callable) -> Pipeline:
    return Pipeline(glue, operators)


def bm25(query, k=20):
    return scores(query)["bm25"][:k]


def dense(query, k=20):
    return scores(query)["dense"][:k]


def distances(query, k=20):
    return [(id, 1 - cosine) for id, cosine in dense(query, k)]


def squared_distances(query, k=20):
    return [(id, 2 - 2 * cosine) for id, cosine in dense(query, k)]


def chunks(query, k=20):
    found = [
        {"id": f"{id}-{part}", "doc_id": id, "score": score - 0.04 * part * fraction(query, id)}
        for id, score in dense(query, k)
        for part in range(1 + int(4 * fraction(id, "length")))
    ]
    return sorted(found, key=lambda chunk: -chunk["score"])[:k]


def reciprocal_ranks(lanes):
    totals = {}
    for lane in lanes:
        for rank, (id, _) in enumerate(lane, 1):
            totals[id] = totals.get(id, 0) + 1 / (60 + rank)
    return list(totals.items())


def rrf(*lanes, limit=30):
    return best_first(reciprocal_ranks(lanes))[:limit]


def min_max(hits):
    low, high = min(score for _, score in hits), max(score for _, score in hits)
    return [(id, (score - low) / (high - low or 1)) for id, score in hits]


def summed(lanes, weights):
    totals = {}
    for lane, weight in zip(lanes, weights, strict=True):
        for id, score in lane:
            totals[id] = totals.get(id, 0) + weight * score
    return best_first(totals.items())


def blend(lexical, semantic, alpha=0.5):
    return summed([min_max(lexical), min_max(semantic)], [1 - alpha, alpha])


def blend_distances(lexical, semantic, alpha=0.5):
    return blend(lexical, [(id, 1 - distance) for id, distance in semantic], alpha)


def distinct(hits):
    first = {}
    for id, score in hits:
        first.setdefault(id, score)
    return list(first.items())


def nearest(*lanes, limit=10):
    return distinct(sorted((hit for lane in lanes for hit in lane), key=lambda hit: hit[1]))[:limit]


def scored(query, hits):
    return [(id, logit(query, id)) for id, _ in hits]


def rerank(query, hits):
    return best_first(scored(query, hits))


def rerank_top(query, hits, top_n=5):
    return rerank(query, hits)[:top_n]


def top(hits, k=10):
    return hits[:k]


def allowed(hits):
    return [hit for hit in hits if fraction(hit[0], "public") < 0.8]


def within(hits, threshold=0.65):
    return [hit for hit in hits if hit[1] <= threshold]


def at_least(hits, min_score=0.35):
    return [hit for hit in hits if hit[1] >= min_score]


def parents(hits):
    return distinct((chunk["doc_id"], chunk["score"]) for chunk in hits)


def rewrite(query):
    return PARAPHRASES[0] + query


def paraphrase(query):
    return [opening + query for opening in PARAPHRASES]


def hybrid(op, query):
    return op.top(op.rerank(query, op.fusion(op.bm25(query), op.dense(query))))


def fused(op, query):
    return op.top(op.fusion(op.bm25(query), op.dense(query)))


def reranked(op, query):
    return op.top(op.rerank(query, op.dense(query)))


def filtered(op, query):
    return op.top(op.rerank(query, op.allowed(op.fusion(op.bm25(query), op.dense(query)))))


def guarded(op, query):
    lanes = []
    for lane in (op.bm25, op.dense):
        try:
            lanes.append(lane(query))
        except ConnectionError:
            continue
    hits = op.fusion(*lanes)
    try:
        return op.top(op.rerank(query, hits))
    except TimeoutError:
        return op.top(hits)


def rewritten(op, query):
    try:
        text = op.rewrite(query)
    except ValueError:
        text = query
    return op.top(op.fusion(op.bm25(text), op.dense(text)))


def multi_query(op, query):
    return op.top(op.fusion(*[op.dense(text) for text in op.rewrite(query)]))


ONE_LANE = pipeline(lambda op, query: op.top(op.dense(query)), dense=dense, top=top)
FUSED = pipeline(fused, bm25=bm25, dense=dense, fusion=rrf, top=top)
BLENDED = FUSED.but(fusion=blend)
BLENDED_DISTANCES = FUSED.but(dense=distances, fusion=blend_distances)
HYBRID = FUSED.but(hybrid, rerank=rerank)
GUARDED = HYBRID.but(guarded)
FILTERED = HYBRID.but(filtered, allowed=allowed)
RERANKED = ONE_LANE.but(reranked, rerank=rerank)
TOP_N = pipeline(lambda op, query: op.rerank(query, op.dense(query), top_n=5), dense=dense, rerank=rerank_top)
NEAR = ONE_LANE.but(lambda op, query: op.top(op.threshold(op.dense(query))), dense=distances, threshold=within)
SIMILAR = NEAR.but(dense=dense, threshold=at_least)
NEAR_RERANKED = NEAR.but(lambda op, query: op.top(op.rerank(query, op.threshold(op.dense(query)))), rerank=rerank)
FUSED_THRESHOLD = FUSED.but(
    lambda op, query: op.top(op.threshold(op.fusion(op.bm25(query), op.dense(query)), min_score=0.014)),
    threshold=at_least,
)
EACH_LANE_FILTERED = FUSED.but(
    lambda op, query: op.top(op.fusion(op.acl(op.bm25(query)), op.acl(op.dense(query)))), acl=allowed
)
UNION = pipeline(
    lambda op, query: op.top(op.rerank(query, op.dedupe(op.merge(op.bm25(query), op.dense(query))))),
    bm25=bm25,
    dense=dense,
    merge=lambda first, second: first + second,
    dedupe=distinct,
    rerank=rerank,
    top=top,
)
PARENTS = ONE_LANE.but(lambda op, query: op.top(op.parents(op.dense(query, k=40))), dense=chunks, parents=parents)
REWRITTEN = FUSED.but(rewritten, rewrite=rewrite)
MULTI_QUERY = pipeline(multi_query, rewrite=paraphrase, dense=dense, fusion=rrf, top=top)
MULTI_QUERY_DISTANCES = pipeline(
    lambda op, query: op.merge(*[op.dense(text) for text in op.rewrite(query)]),
    rewrite=paraphrase,
    dense=distances,
    merge=nearest,
)
