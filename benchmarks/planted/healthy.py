"""Pipelines with nothing wrong, many of which look like one that has a fault."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from itertools import chain, zip_longest

from benchmarks.planted import pipelines as p
from benchmarks.planted.corpora import best_first, fraction, logit, scores, unrelated
from benchmarks.planted.pipelines import chance


@dataclass
class Document:
    id: str
    score: float


def digest(id):
    return hashlib.md5(id.encode()).hexdigest()


def ids_of(lane):
    return lambda query, k=20: [id for id, _ in lane(query, k)]


def hashed(lane):
    return lambda query, k=20: [(digest(id), score) for id, score in lane(query, k)]


def rounded(lane, digits):
    return lambda query, k=20: [(id, round(score, digits)) for id, score in lane(query, k)]


def negated(lane):
    return lambda query, k=20: [(id, -score) for id, score in lane(query, k)]


def fuse_ids(*lanes):
    return [id for id, _ in p.rrf(*[[(id, None) for id in lane] for lane in lanes])]


def documents(query, k=20):
    return [Document(*hit) for hit in p.dense(query, k)]


def rescore_in_place(query, hits):
    for hit in hits:
        hit.score = 1 / (1 + math.exp(-logit(query, hit.id)))
    hits.sort(key=lambda hit: hit.score, reverse=True)
    return hits


def keep_older_score(query, hits):
    return sorted(hits, key=lambda hit: -logit(query, hit[0]))


def sort_by_bare_scores(op, query):
    hits = op.fusion(op.bm25(query), op.dense(query))
    values = op.rerank(query, hits)
    return op.top(best_first((id, value) for (id, _), value in zip(hits, values, strict=True)))


def grade(query, hits):
    return best_first((id, max(0, min(3, round(score / 4 + 1.5)))) for id, score in p.scored(query, hits))


def rerank_head(query, hits, window=15):
    return p.rerank(query, hits[:window]) + hits[window:]


def mmr(hits, k=8, diversity=0.3):
    left, chosen, topics = list(hits), [], set()
    while left and len(chosen) < k:
        best = max(left, key=lambda hit: (1 - diversity) * hit[1] - diversity * (topic(hit) in topics))
        left.remove(best)
        chosen.append(best)
        topics.add(topic(best))
    return chosen


def topic(hit):
    return int(8 * fraction(hit[0], "topic"))


def pin(query, hits):
    pinned = [("announcement", 0.0)] if fraction(query, "pinned") < 0.4 else []
    return pinned + hits


def sponsored_first(hits):
    return sorted(hits, key=lambda hit: fraction(hit[0], "sponsored") > 0.1)


def freshen(hits):
    return best_first((id, score * (1.05 if fraction(id, "date") > 0.95 else 1)) for id, score in hits)


def best_at_the_ends(hits):
    return hits[::2] + hits[1::2][::-1]


def by_date(hits):
    return sorted(hits, key=lambda hit: -fraction(hit[0], "date"))


def by_parent(hits):
    order = list(dict.fromkeys(chunk["doc_id"] for chunk in hits))
    return sorted(hits, key=lambda chunk: (order.index(chunk["doc_id"]), chunk["id"]))


def reordered(op, query):
    return op.reorder(op.top(op.rerank(query, op.dense(query))))


def boosted(op, query):
    return op.top(op.boost(op.dense(query)))


def interleave(*lanes):
    return p.distinct(filter(None, chain.from_iterable(zip_longest(*lanes))))


def one_document(query, k=20):
    [(id, _)] = p.dense(query, 1)
    hits = p.dense(query, k)
    parts = sorted(range(60), key=lambda part: fraction(query, part))
    return [{"id": f"{id}-{part}", "doc_id": id, "score": hit[1]} for part, hit in zip(parts, hits, strict=False)]


def small_collection(query, k=20):
    parts = sorted(range(6), key=lambda part: fraction(query, part))
    return [(f"handbook-{part}", score) for part, (_, score) in zip(parts, p.dense(query, k), strict=False)]


def other_corpus(query, k=20):
    return unrelated(query, "scifact")["dense"][:k]


def all_terms(query, k=20):
    """As with AND between the terms: few documents match, and often none."""
    floor = 0.9 * len(query.split())
    return [hit for hit in scores(query)["bm25"][:k] if hit[1] >= floor]


def faq(query):
    return [(f"faq-{int(30 * fraction(query, 'entry'))}", 1.0)] if fraction(query, "faq") < 0.08 else []


def with_faq(op, query):
    return op.top(op.fusion(op.faq(query), op.bm25(query), op.dense(query)))


def fall_back(op, query):
    return op.top(op.keywords(query) or op.dense(query))


def popular_if_none(op, query):
    return op.top(op.threshold(op.dense(query), min_score=0.55) or op.popular(query))


def routed(op, query):
    return op.top((op.bm25 if op.route(query) == "keyword" else op.dense)(query))


def page(hits, offset=0, limit=5):
    return hits[offset : offset + limit]


def paginated(op, query):
    return op.top(op.fusion(op.bm25(query), op.dense(query)), offset=chance.choice([0, 0, 0, 5, 5, 10]))


def chosen_depth(op, query):
    k = chance.choice([3, 5, 10, 10])
    return op.top(op.rerank(query, op.dense(query, k=4 * k)), k=k)


def of_tenant(hits, tenant):
    return [hit for hit in hits if fraction(hit[0], tenant) < {"staff": 1, "partner": 0.5, "guest": 0.2}[tenant]]


def for_tenant(op, query):
    return op.top(op.acl(op.dense(query, k=50), chance.choice(["staff", "partner", "guest"])))


def pack(hits, budget=1500):
    kept = []
    for hit in hits:
        if (tokens := 60 + 500 * fraction(hit[0], "length")) <= budget:
            kept.append(hit)
            budget -= tokens
    return kept


def answered(op, query):
    return op.answer(query, op.pack(op.rerank(query, op.dense(query))))


STYLES = {
    "hybrid with logits": p.HYBRID,
    "hybrid with a filter": p.FILTERED,
    "fallbacks that are not needed": p.GUARDED,
    "one lane": p.ONE_LANE,
    "one lane and a reranker": p.RERANKED,
    "reranker with top_n": p.TOP_N,
    "no reranker": p.FUSED,
    "weighted fusion": p.BLENDED,
    "weights of 0.2 and 0.8": p.FUSED.but(fusion=lambda first, second, alpha=0.8: p.blend(first, second, alpha)),
    "distances with a threshold": p.NEAR,
    "distances and a reranker": p.NEAR_RERANKED,
    "distances in a weighted fusion": p.BLENDED_DISTANCES,
    "negative scores, ascending": p.FUSED.but(bm25=negated(p.bm25), dense=negated(p.dense)),
    "reranker that returns distances": p.RERANKED.but(
        rerank=lambda query, hits: [(id, 12 - score) for id, score in p.rerank(query, hits)]
    ),
    "no scores": p.FUSED.but(bm25=ids_of(p.bm25), dense=ids_of(p.dense), fusion=fuse_ids),
    "objects rescored in place": p.RERANKED.but(dense=documents, rerank=rescore_in_place),
    "reranker keeps the older score": p.HYBRID.but(rerank=keep_older_score),
    "bare scores that the caller sorts": p.HYBRID.but(
        sort_by_bare_scores, rerank=lambda query, hits: [logit(query, id) for id, _ in hits]
    ),
    "only the head is reranked": p.HYBRID.but(rerank=rerank_head),
    "MMR": p.pipeline(lambda op, query: op.diversify(op.dense(query)), dense=p.dense, diversify=mmr),
    "pinned result": p.ONE_LANE.but(lambda op, query: op.top(op.boost(query, op.dense(query))), boost=pin),
    "sponsored results first": p.ONE_LANE.but(boosted, boost=sponsored_first),
    "mild boost": p.ONE_LANE.but(boosted, boost=freshen),
    "long-context reordering": p.RERANKED.but(reordered, reorder=best_at_the_ends),
    "best last": p.RERANKED.but(reordered, reorder=lambda hits: hits[::-1]),
    "sorted by date": p.RERANKED.but(reordered, reorder=by_date),
    "grouped by parent": p.ONE_LANE.but(
        lambda op, query: op.reorder(op.top(op.dense(query))), dense=p.chunks, reorder=by_parent
    ),
    "chunks to parents": p.PARENTS,
    "chunks of one document": p.ONE_LANE.but(dense=one_document),
    "collection smaller than k": p.ONE_LANE.but(dense=small_collection),
    "interleaving": p.FUSED.but(fusion=interleave),
    "concatenation, then dedupe": p.UNION,
    "rewritten query": p.REWRITTEN,
    "rewrite that is seldom needed": p.REWRITTEN.but(
        rewrite=lambda query: p.rewrite(query) if fraction(query, "follow-up") < 0.1 else query
    ),
    "multi-query": p.MULTI_QUERY,
    "multi-query over distances": p.MULTI_QUERY_DISTANCES,
    "strict filter": p.FILTERED.but(allowed=lambda hits: [hit for hit in hits if fraction(hit[0], "team") < 0.15]),
    "filter that seldom drops": p.FILTERED.but(allowed=lambda hits: [h for h in hits if fraction(h[0], "ban") > 0.001]),
    "filter by tenant": p.ONE_LANE.but(for_tenant, acl=of_tenant),
    "filter on each lane": p.EACH_LANE_FILTERED,
    "strict threshold": p.RERANKED.but(
        lambda op, query: op.top(op.threshold(op.rerank(query, op.dense(query)), min_score=3.0)), threshold=p.at_least
    ),
    "threshold on similarities": p.SIMILAR,
    "threshold on fused scores": p.FUSED_THRESHOLD,
    "threshold on one lane": p.FUSED.but(
        lambda op, query: op.top(op.fusion(op.bm25(query), op.threshold(op.dense(query), min_score=0.45))),
        threshold=p.at_least,
    ),
    "lanes over different corpora": p.Pipeline(p.fused, p.FUSED.but(dense=other_corpus).operators, corpus="hotpotqa"),
    "keyword lane that is often empty": p.HYBRID.but(bm25=all_terms),
    "FAQ lane": p.FUSED.but(with_faq, faq=faq),
    "fallback lane": p.ONE_LANE.but(fall_back, keywords=all_terms),
    "popular documents as a fallback": p.SIMILAR.but(
        popular_if_none, popular=lambda query: [(f"guide-{place}", 900 - 70 * place) for place in range(5)]
    ),
    "routing": p.ONE_LANE.but(
        routed, bm25=p.bm25, route=lambda query: "keyword" if len(query.split()) < 12 else "semantic"
    ),
    "rounded scores": p.FUSED.but(bm25=rounded(p.bm25, None), dense=rounded(p.dense, 1)),
    "integer grades": p.HYBRID.but(rerank=grade),
    "hashed ids": p.FUSED.but(bm25=hashed(p.bm25), dense=hashed(p.dense)),
    "pagination": p.FUSED.but(paginated, top=page),
    "k chosen by the caller": p.RERANKED.but(chosen_depth),
    "token budget and an answer": p.RERANKED.but(answered, pack=pack, answer=lambda query, hits: "It is so."),
}
