"""Faults and changes, each in the ways that people write it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmarks.planted import pipelines as p
from benchmarks.planted.corpora import PARAPHRASES, best_first, fraction, logit, perturbed, scores, unrelated
from benchmarks.planted.healthy import digest, hashed
from benchmarks.planted.pipelines import Pipeline, chance, memory


@dataclass(frozen=True)
class Plant:
    sound: Pipeline
    broken: Pipeline
    culprits: frozenset[str]
    """The planted operator. There are several where the fault lies between operators."""


def plant(sound: Pipeline, glue: Callable | None = None, *, blame: str = "", **operators: Callable) -> Plant:
    return Plant(sound, sound.but(glue, **operators), frozenset(blame.split() or operators))


def on(corpus: str, sound: Pipeline) -> Pipeline:
    return replace(sound, corpus=corpus)


def slower(sound: Pipeline, operator: str, factor: float) -> Plant:
    return Plant(sound, replace(sound, slowdown={operator: factor}), frozenset([operator]))


def renamed(name: Callable[[str], str]) -> Callable:
    return lambda query, k=20: [(name(id), score) for id, score in p.dense(query, k)]


def failing(function: Callable, error: Exception, rate: float = 1.0) -> Callable:
    def fail(query, *rest):
        if chance.random() < rate:
            raise type(error)(*error.args)
        return function(query, *rest)

    return fail


def nothing(query, k=20):
    return []


def zip_sorted_scores(query, hits):
    return [(id, score) for (id, _), (_, score) in zip(hits, p.rerank(query, hits), strict=True)]


def in_completion_order(query, hits):
    return sorted(p.scored(query, hits), key=lambda _: chance.random())


def sort_each_batch(query, hits):
    return [hit for start in range(0, len(hits), 8) for hit in p.rerank(query, hits[start : start + 8])]


def concatenate_shards(query, k=20):
    return sorted(p.dense(query, k), key=lambda hit: fraction(hit[0], "shard") < 0.5)


def farthest(*lanes, limit=10):
    return p.distinct(best_first(hit for lane in lanes for hit in lane))[:limit]


def ingested_twice(query, k=20):
    return [hit for hit in p.dense(query, k) for _ in range(2)][:k]


def cached_without_the_query(query, k=20):
    return list(memory.setdefault(("dense", k), p.dense(query, k)))


def constant_embedding(query, k=20):
    return unrelated("")["dense"][:k]


def zero_vector(query, k=20):
    return [(id, math.nan) for id, _ in p.dense(query, k)]


def padded(filler: str) -> Callable:
    def search(query, k=20):
        found = p.squared_distances(query, 3 + int(6 * fraction(query, "probed")))
        return found + [(filler, 3.4028235e38)] * (k - len(found))

    return search


def padded_with_zeros(query, k=20):
    found = p.bm25(query, 2 + int(4 * fraction(query, "matches")))
    return found + [(f"hp{row:05d}", 0.0) for row in range(k - len(found))]


def last_lane_only(*lanes, limit=30):
    for lane in lanes:
        totals = p.reciprocal_ranks([lane])
    return best_first(totals)[:limit]


def leak_through_a_lane(op, query):
    return op.top(op.fusion(op.bm25(query), op.acl(op.dense(query))))


def top_up_after_the_filter(op, query):
    hits = op.dense(query, k=10)
    return op.top(op.merge(op.acl(hits), hits))


def discard_reranking(op, query):
    hits = op.fusion(op.bm25(query), op.dense(query))
    op.rerank(query, hits)
    return op.top(hits)


def discard_filtering(op, query):
    hits = op.fusion(op.bm25(query), op.dense(query))
    op.allowed(hits)
    return op.top(op.rerank(query, hits))


def sort_by_the_older_score(op, query):
    hits = op.dense(query)
    older = dict(hits)
    return op.top(sorted(op.rerank(query, hits), key=lambda hit: -older[hit[0]]))


def accumulate(*lanes, limit=30):
    totals = memory.setdefault("totals", {})
    for id, score in p.reciprocal_ranks(lanes):
        totals[id] = totals.get(id, 0) + score
    return best_first(totals.items())[:limit]


def append_to_a_default(hits, k=10):
    context = memory.setdefault("context", [])
    context.extend(hits[:k])
    return context[-5 * k :]


def shifted_indices(query, hits):
    return best_first((id, logit(query, other)) for (id, _), (other, _) in zip(hits, hits[7:] + hits[:7], strict=True))


def half_stale(lane: str) -> Callable:
    return lambda query, k=20: [hit for hit in scores(query)[lane] if fraction(hit[0], "indexed") < 0.5][:k]


def narrow_band(query, k=20):
    return [(id, 0.72 + 0.22 * score) for id, score in perturbed(scores(query)["dense"], query, 0.15)[:k]]


def mismatched_model(query, k=20):
    corpus = "hotpotqa" if scores(query)["cross_encoder"] else "scifact"
    return [(id, 0.3 * score) for id, score in unrelated(query, corpus)["dense"][:k]]


def keeping(share: float) -> Callable:
    return lambda hits: [hit for hit in hits if fraction(hit[0], "public") < share]


TOPPED_UP = p.ONE_LANE.but(
    lambda op, query: op.top(op.merge(op.acl(op.dense(query, k=10)), [])),
    acl=p.allowed,
    merge=lambda hits, spare: p.distinct(hits + spare),
)
SQUARED = p.ONE_LANE.but(dense=p.squared_distances)
LEXICAL = p.pipeline(lambda op, query: op.top(op.bm25(query)), bm25=p.bm25, top=p.top)
REFUSAL = "I'm sorry, but I can't help with that."

FAULTS = {
    "ids_never_meet": {
        "a prefix": plant(p.FUSED, dense=renamed("doc:{}".format), blame="dense fusion"),
        "upper case": plant(on("hotpotqa", p.BLENDED), dense=renamed(str.upper), blame="dense fusion"),
        "floats": plant(on("scifact", p.FUSED), dense=renamed("{}.0".format), blame="dense fusion"),
    },
    "empty_lane": {
        "vector lane": plant(p.HYBRID, dense=nothing),
        "keyword lane": plant(p.FUSED, bm25=nothing),
        "the only lane": plant(p.RERANKED, dense=nothing),
    },
    "reranker_keeps_order": {
        "returns its input": plant(p.HYBRID, rerank=lambda query, hits: hits),
        "sorted scores zipped onto the input": plant(p.RERANKED, rerank=zip_sorted_scores),
        "scores, and cuts without sorting": plant(
            p.TOP_N, rerank=lambda query, hits, top_n: p.scored(query, hits)[:top_n]
        ),
    },
    "out_of_score_order": {
        "fusion in dict order": plant(p.FUSED, fusion=lambda *lanes, limit=30: p.reciprocal_ranks(lanes)[:limit]),
        "reranker in completion order": plant(p.HYBRID, rerank=in_completion_order),
        "each batch sorted": plant(p.HYBRID, rerank=sort_each_batch),
        "shards concatenated": plant(p.ONE_LANE, dense=concatenate_shards),
    },
    "worst_first": {
        "reranker": plant(p.HYBRID, rerank=lambda query, hits: p.rerank(query, hits)[::-1]),
        "fusion": plant(p.FUSED, fusion=lambda *lanes, limit=30: p.rrf(*lanes, limit=99)[::-1][:limit]),
        "distances merged descending": plant(p.MULTI_QUERY_DISTANCES, merge=farthest),
    },
    "threshold_on_wrong_side": {
        "a minimum on distances": plant(p.NEAR, threshold=lambda hits, threshold=0.65: p.at_least(hits, threshold)),
        "before a reranker": plant(p.NEAR_RERANKED, threshold=lambda hits, threshold=0.5: p.at_least(hits, threshold)),
        "a maximum on similarities": plant(p.SIMILAR, threshold=lambda hits, min_score=0.45: p.within(hits, min_score)),
    },
    "filter_starves": {
        "metadata of another type": plant(p.FILTERED, allowed=lambda hits: []),
        "nearly nothing matches": plant(p.FILTERED, allowed=keeping(0.005)),
        "a cosine's threshold on RRF": plant(
            p.FUSED_THRESHOLD,
            lambda op, query: op.top(op.threshold(op.fusion(op.bm25(query), op.dense(query)), min_score=0.5)),
            blame="threshold",
        ),
    },
    "repeated_documents": {
        "lanes joined with no dedupe": plant(
            p.HYBRID, fusion=lambda *lanes, limit=30: best_first(h for lane in lanes for h in p.min_max(lane))[:limit]
        ),
        "ingested twice": plant(p.RERANKED, dense=ingested_twice),
        "a parent for each chunk": plant(p.PARENTS, parents=lambda hits: [(h["doc_id"], h["score"]) for h in hits]),
    },
    "fails_behind_fallback": {
        "reranker": plant(p.GUARDED, rerank=failing(p.rerank, TimeoutError("timed out"))),
        "lane": plant(p.GUARDED, dense=failing(p.dense, ConnectionError("connection refused"))),
        "rewriter": plant(p.REWRITTEN, rewrite=failing(p.rewrite, ValueError("not JSON"))),
    },
    "same_results": {
        "cache key without the query": plant(p.HYBRID, dense=cached_without_the_query),
        "constant embedding": plant(on("hotpotqa", p.ONE_LANE), dense=constant_embedding),
    },
    "meaningless_scores": {
        "NaN": plant(p.FUSED, dense=zero_vector),
        "a lane's are all 0": plant(p.BLENDED, dense=lambda query, k=20: [(id, 0.0) for id, _ in p.dense(query, k)]),
        "a swallowed error gives 0.5": plant(p.HYBRID, rerank=lambda query, hits: [(id, 0.5) for id, _ in hits]),
    },
    "padding": {
        "id -1": plant(SQUARED, dense=padded("-1")),
        "the last document": plant(on("hotpotqa", SQUARED), dense=padded("hp09999")),
        "documents that score 0": plant(on("hotpotqa", LEXICAL), bm25=padded_with_zeros),
    },
    "fusion_ignores_lane": {
        "totals reset in the loop": plant(p.FUSED, fusion=last_lane_only),
        "concatenated and cut": plant(p.HYBRID, fusion=lambda first, second, limit=20: (first + second)[:limit]),
        "raw scores added": plant(p.BLENDED, fusion=lambda *lanes, alpha=0.5: p.summed(lanes, [1 - alpha, alpha])),
    },
    "fusion_inverts_lane": {
        "distances added": plant(p.BLENDED_DISTANCES, fusion=p.blend),
        "ranks from an ascending sort": plant(
            p.FUSED, fusion=lambda first, second, limit=30: p.rrf(first, second[::-1], limit=limit)
        ),
    },
    "limit_ignored": {
        "top_n": plant(p.TOP_N, rerank=lambda query, hits, top_n: p.rerank(query, hits)),
        "a lane's k": plant(p.RERANKED, dense=lambda query, k=20: p.dense(query, 50)),
    },
    "threshold_ignored": {
        "min_score": plant(
            p.SIMILAR.but(lambda op, query: op.top(op.threshold(op.dense(query), min_score=0.5))),
            threshold=lambda hits, min_score: list(hits),
        ),
        "in a lane": plant(
            p.ONE_LANE.but(
                lambda op, query: op.top(op.dense(query, score_threshold=0.45)),
                dense=lambda query, score_threshold: p.at_least(p.dense(query), score_threshold),
            ),
            dense=lambda query, score_threshold: p.dense(query),
        ),
    },
    "filter_leaks": {
        "one lane is not filtered": plant(p.EACH_LANE_FILTERED, leak_through_a_lane, blame="acl bm25 fusion"),
        "topped up from the unfiltered list": plant(TOPPED_UP, top_up_after_the_filter, blame="acl merge"),
    },
    "output_unused": {
        "reranker": plant(p.HYBRID, discard_reranking, blame="rerank"),
        "filter": plant(p.FILTERED, discard_filtering, blame="allowed"),
        "sorted again by the older score": plant(p.RERANKED, sort_by_the_older_score, blame="rerank"),
    },
    "dedupe_collapses": {
        "the key is None": plant(p.UNION, dedupe=lambda hits: hits[:1]),
        "in a fusion": plant(p.FUSED, fusion=lambda *lanes, limit=30: [(lanes[-1][-1][0], 0.57)]),
    },
    "lookup_loses_hits": {
        "empty document store": plant(p.PARENTS, parents=lambda hits: []),
        "reranker's reply not parsed": plant(p.HYBRID, rerank=lambda query, hits: []),
    },
    "broken_rewrite": {
        "blank": plant(p.REWRITTEN, rewrite=lambda query: ""),
        "a refusal": plant(on("hotpotqa", p.REWRITTEN), rewrite=lambda query: REFUSAL),
        "blank lines as queries": plant(
            on("hotpotqa", p.MULTI_QUERY),
            rewrite=lambda query: "\n\n".join(opening + query for opening in PARAPHRASES[:2]).split("\n"),
        ),
    },
    "cut_loses_best": {
        "off by one": plant(p.HYBRID, top=lambda hits, k=10: hits[1 : k + 1]),
        "the last k": plant(p.FUSED, top=lambda hits, k=10: hits[-k:]),
        "through a set": plant(p.HYBRID, top=lambda hits, k=10: sorted(hits, key=lambda hit: digest(hit[0]))[:k]),
    },
    "carried_over": {
        "totals shared by searches": plant(p.FUSED, fusion=accumulate),
        "a mutable default": plant(p.RERANKED, top=append_to_a_default),
    },
}

CHANGES = {
    "half_stale_index": {
        "vector lane": plant(p.FUSED, dense=half_stale("dense")),
        "vector lane, with a reranker": plant(p.HYBRID, dense=half_stale("dense")),
        "keyword lane": plant(p.FUSED, bm25=half_stale("bm25")),
    },
    "depth_cut": {
        "a lane": plant(p.HYBRID, dense=lambda query, k=5: p.dense(query, k)),
        "a fusion": plant(p.HYBRID, fusion=lambda *lanes, limit=12: p.rrf(*lanes, limit=limit)),
        "inside the index": plant(p.FUSED, bm25=lambda query, k=20: p.bm25(query, 10)),
    },
    "other_embedding_model": {
        "scores in a narrow band": plant(p.HYBRID, dense=narrow_band),
        "for queries only": plant(p.FUSED, dense=mismatched_model),
    },
    "stricter_filter": {
        "metadata": plant(p.FILTERED, allowed=keeping(0.4)),
        "threshold": plant(p.SIMILAR, threshold=lambda hits, min_score=0.5: p.at_least(hits, min_score)),
    },
    "errors": {
        "that fail the search": plant(p.HYBRID, dense=failing(p.dense, ConnectionError("connection reset"), 0.5)),
        "behind a fallback": plant(p.GUARDED, rerank=failing(p.rerank, TimeoutError("timed out"), 0.5)),
    },
    "latency": {
        "reranker, 3 times": slower(p.HYBRID, "rerank", 3),
        "lane, 5 times": slower(p.FUSED, "dense", 5),
    },
    "scores_on_wrong_documents": {
        "indices of another list": plant(p.HYBRID, rerank=shifted_indices),
        "one lane": plant(p.RERANKED, rerank=shifted_indices),
    },
}

NOTICES = {
    "unrelated_ids": {
        "content hashes": plant(p.FUSED, dense=hashed(p.dense), blame="dense fusion"),
        "row numbers": plant(
            on("hotpotqa", p.FUSED), dense=renamed(lambda id: str(int(1e6 * fraction(id, "row")))), blame="dense fusion"
        ),
    },
    "reranker_sees_only_k": {
        "fusion cuts first": plant(
            p.HYBRID, fusion=lambda *lanes, limit=10: p.rrf(*lanes, limit=limit), blame="fusion rerank"
        ),
        "shallow lane": plant(p.RERANKED, dense=lambda query, k=10: p.dense(query, k), blame="dense rerank"),
    },
    "short_after_cut": {
        "filter after a shallow search": plant(
            p.ONE_LANE.but(lambda op, query: op.top(op.allowed(op.dense(query, k=50))), allowed=keeping(0.3)),
            lambda op, query: op.top(op.allowed(op.dense(query, k=10))),
            blame="dense allowed",
        ),
        "chunks cut before grouping": plant(
            p.PARENTS, lambda op, query: op.top(op.parents(op.dense(query, k=10))), blame="dense parents"
        ),
    },
    "fewer_than_asked": {
        "a default of 4": plant(p.HYBRID, dense=lambda query, k=20: p.dense(query, 4)),
    },
    "filter_never_drops": {
        "a condition that is always true": plant(p.FILTERED, allowed=lambda hits: list(hits)),
    },
}
