"""Pipelines with decorators alone. Each takes its decorator, so that an oracle can run it changed, and untraced."""

import asyncio
import heapq
import math
import random
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import zip_longest
from operator import itemgetter

APPLICATIONS = {}
DOCS = [f"doc{n // 3}#{n % 3}" for n in range(60)]
MIN_SCORE, WIDTH = 0.55, 12


@cache
def chance(*key):
    return random.Random(repr(key)).random()


def found(lane, query, k):
    return heapq.nlargest(k, ((id, chance(query, id) / 2 + chance(lane, query, id) / 2) for id in DOCS), itemgetter(1))


def model(query, id):
    return chance(query, id) + chance("model", query, id) / 5


def text(id):
    return f"{id} " + "word " * int(5 + 40 * chance("length", id))


def language(id):
    return "en" if chance("language", id) < 0.7 else "de"


@dataclass
class Doc:
    id: str
    score: float
    text: str = ""
    metadata: dict = field(default_factory=dict)


def application(ranked=(), limited=(), refused=()):
    """Changes that must get a ranking, those that must get limits at least, and those that must be refused."""

    def register(build):
        APPLICATIONS[build.__name__] = build, ranked, limited, refused
        return build

    return register


def lanes(operator, make=lambda id, score: (id, score)):
    @operator("retrieve")
    def bm25(query, k=15):
        return [make(id, 20 * score) for id, score in found("bm25", query, k)]

    @operator("retrieve")
    def dense(query, k=15):
        return [make(id, score) for id, score in found("dense", query, k)]

    return bm25, dense


def as_dict(id, score):
    return {"id": id, "score": score, "text": text(id), "lang": language(id)}


def as_doc(id, score):
    return Doc(id, score, text(id), {"lang": language(id), "year": 2000 + int(4 * chance("year", id))})


@application(
    ["rerank", "fusion.top=8", "rerank.top_n=3"], ["bm25", "fusion.k=5", "dense.k=5", "fusion", "fusion.top=20"]
)
def hybrid_with_dicts(operator):
    bm25, dense = lanes(operator, as_dict)

    @operator("fuse")
    def fusion(results, k=60, top=WIDTH):
        scores, docs = defaultdict(float), {}
        for hits in results:
            for rank, hit in enumerate(hits):
                scores[hit["id"]] += 1.0 / (k + rank + 1)
                docs.setdefault(hit["id"], hit)
        return [{**docs[id], "score": scores[id]} for id in sorted(scores, key=scores.get, reverse=True)[:top]]

    @operator("rerank")
    def rerank(query, hits, top_n=WIDTH):
        for hit in hits:
            hit["score"] = model(query, hit["id"])
        return sorted(hits, key=lambda hit: hit["score"], reverse=True)[:top_n]

    return lambda query: rerank(query, fusion([bm25(query), dense(query)]))[:5]


@application(["blend.alpha=0.2", "bm25", "dense.k=6", "blend"])
def blend_with_one_alpha(operator):
    bm25, dense = lanes(operator)

    def normalized(hits):
        if not hits:
            return {}
        low, high = min(score for _, score in hits), max(score for _, score in hits)
        return {id: (score - low) / (high - low + 1e-9) for id, score in hits}

    @operator("fuse")
    def blend(sparse, vectors, alpha=0.7):
        one, other = normalized(sparse), normalized(vectors)
        scores = {id: (1 - alpha) * one.get(id, 0) + alpha * other.get(id, 0) for id in {**one, **other}}
        return sorted(scores.items(), key=lambda pair: -pair[1])

    def search(query, k=8):
        return blend(bm25(query), dense(query))[:k]

    return search


@application([], ["bm25.k=5", "fusion.k=10"])
def fusion_over_a_set(operator):
    bm25, dense = lanes(operator, lambda id, score: id)

    @operator("fuse")
    def fusion(one, other, k=60):
        ids = sorted({*one, *other}, key=lambda id: chance("hash", id))
        total = {id: sum(1 / (k + lane.index(id)) for lane in (one, other) if id in lane) for id in ids}
        return sorted(ids, key=total.get, reverse=True)[:10]

    return lambda query: fusion(bm25(query), dense(query))


@application(["bm25", "dense.k=4", "english"], ["bm25.k=3"])
def concatenated_in_a_helper(operator):
    bm25, dense = lanes(operator, as_doc)

    @operator("filter")
    def english(docs):
        return [doc for doc in docs if doc.metadata["lang"] == "en"]

    def unique(docs):
        seen, kept = set(), []
        for doc in docs:
            if doc.id not in seen:
                seen.add(doc.id)
                kept.append(doc)
        return kept

    def search(query):
        return english(unique(bm25(query)[:6] + dense(query)))[:10]

    return search


@application(["rerank", "dense.k=7"])
def threshold_in_glue(operator):
    _, dense = lanes(operator, as_doc)

    @operator("rerank")
    def rerank(query, docs):
        return sorted((replace(doc, score=model(query, doc.id)) for doc in docs), key=lambda doc: -doc.score)

    def search(query):
        docs = rerank(query, dense(query))
        return [doc for doc in docs if doc.score > MIN_SCORE]

    return search


@application(["score", "dense.k=7"])
def bare_scores_sorted_by_the_caller(operator):
    _, dense = lanes(operator, as_dict)

    @operator("rerank")
    def score(query, texts):
        return [model(query, each.split()[0]) for each in texts]

    def search(query):
        hits = dense(query)
        scores = score(query, [hit["text"] for hit in hits])
        return [hit for hit, _ in sorted(zip(hits, scores, strict=True), key=lambda pair: -pair[1])[:5]]

    return search


@application(["rerank.top_n=2"], ["dense.k=8"])
def picked_by_position(operator):
    _, dense = lanes(operator, as_dict)

    @operator("rerank")
    def rerank(query, documents, top_n=5):
        scored = [{"index": at, "relevance_score": model(query, each.split()[0])} for at, each in enumerate(documents)]
        return sorted(scored, key=lambda each: -each["relevance_score"])[:top_n]

    def search(query):
        hits = dense(query)
        return [hits[each["index"]] for each in rerank(query, [hit["text"] for hit in hits])]

    return search


@application(["pack", "dense.k=10"], ["rerank", "pack.budget=60"])
def token_budget(operator):
    _, dense = lanes(operator, as_doc)

    @operator("rerank")
    def rerank(query, docs):
        return sorted(docs, key=lambda doc: model(query, doc.id), reverse=True) if docs else []

    @operator("select")
    def pack(docs, budget=120):
        used, kept = 0, []
        for doc in docs:
            used += len(doc.text.split())
            if used > budget:
                break
            kept.append(doc)
        return kept

    return lambda query: pack(rerank(query, dense(query, k=10)))


@application(["cap", "cap.most=2", "fusion.k=1", "bm25"])
def one_chunk_for_each_document(operator):
    bm25, dense = lanes(operator)

    @operator("fuse")
    def fusion(*results, k=60):
        total = Counter()
        for hits in results:
            for rank, (id, _) in enumerate(hits, 1):
                total[id] += 1 / (k + rank)
        return total.most_common()

    @operator("filter")
    def cap(hits, most=1):
        counts, kept = Counter(), []
        for id, score in hits:
            counts[id.split("#")[0]] += 1
            if counts[id.split("#")[0]] <= most:
                kept.append((id, score))
        return kept

    async def search(query):
        results = await asyncio.gather(asyncio.to_thread(bm25, query), asyncio.to_thread(dense, query))
        return cap(fusion(*results))[:10]

    return search


@application(["diversify", "diversify.k=3"], ["dense.k=8", "diversify.weight=0.1"])
def marginal_relevance(operator):
    _, dense = lanes(operator)

    @operator("select")
    def diversify(hits, k=6, weight=0.5):
        chosen, rest = [], list(hits)
        while rest and len(chosen) < k:
            best = max(
                rest, key=lambda h: h[1] - weight * max((chance(*sorted((h[0], c[0]))) for c in chosen), default=0)
            )
            chosen.append(best)
            rest.remove(best)
        return chosen

    return lambda query: diversify(dense(query))


@application(["fresh", "floor.minimum=0.8"], ["fusion.k=2", "bm25"])
def a_class_with_a_boost(operator):
    class Search:
        def __init__(self):
            self.lanes, self.size = lanes(operator, as_doc), 6

        @operator("fuse")
        def fusion(self, results, k=10):
            scores, docs = {}, {}
            for hits in results:
                for rank, doc in enumerate(hits, 1):
                    scores[doc.id], docs[doc.id] = scores.get(doc.id, 0) + 10 / (k + rank), doc
            return [replace(docs[id], score=score) for id, score in sorted(scores.items(), key=lambda pair: -pair[1])]

        @operator("rerank")
        def fresh(self, docs):
            boosted = [replace(doc, score=doc.score * (1 + (doc.metadata["year"] - 2000) / 10)) for doc in docs]
            return sorted(boosted, key=lambda doc: -doc.score)

        @operator("filter")
        def floor(self, docs, minimum=0.6):
            return [doc for doc in docs if doc.score >= minimum]

        def __call__(self, query):
            with ThreadPoolExecutor(1) as pool:
                results = [future.result() for future in [pool.submit(lane, query) for lane in self.lanes]]
            return self.floor(self.fresh(self.fusion(results)))[: self.size]

    return Search()


@application(["dense.k=5", "merge"])
def several_queries(operator):
    _, dense = lanes(operator, as_dict)

    @operator("rewrite")
    def expand(query):
        return [query, f"{query} more", f"{query} other"]

    @operator("fuse")
    def merge(hits):
        best = {}
        for hit in hits:
            if hit["id"] not in best or hit["score"] > best[hit["id"]]["score"]:
                best[hit["id"]] = hit
        return sorted(best.values(), key=lambda hit: -hit["score"])[:8]

    def search(query):
        hits = []
        for each in expand(query):
            hits.extend(dense(each))
        return merge(hits)

    return search


@application(["bm25", "dense.k=2", "reorder"])
def interleaved_and_reordered(operator):
    bm25, dense = lanes(operator, lambda id, score: id)

    @operator("fuse")
    def interleave(one, other):
        return list(dict.fromkeys(id for pair in zip_longest(one, other) for id in pair if id))

    @operator("rerank")
    def reorder(ids):
        return ids[::2] + ids[1::2][::-1]

    return lambda query: reorder(interleave(bm25(query), dense(query))[:6])


@application(["rerank", "dense.k=6"], [], ["dense", "dense.k=2"])
def fallback_for_a_short_list(operator):
    bm25, dense = lanes(operator)

    @operator("rerank")
    def rerank(query, hits):
        powers = [math.exp(model(query, id)) for id, _ in hits]
        return sorted(((id, p / sum(powers)) for (id, _), p in zip(hits, powers, strict=True)), key=lambda h: -h[1])

    def search(query):
        hits = dense(query)
        if len(hits) < 3:
            hits = hits + bm25(query)
        return rerank(query, hits)[:5]

    return search


@application(["rerank", "dense.k=9"])
def chunks_to_documents(operator):
    _, dense = lanes(operator, as_dict)

    @operator("rerank")
    def rerank(query, hits):
        return sorted(({**hit, "score": model(query, hit["id"])} for hit in hits), key=lambda hit: -hit["score"])

    def search(query):
        hits = rerank(query, dense(query))
        return list(dict.fromkeys(hit["id"].split("#")[0] for hit in hits))[:4]

    return search


@application(["bm25", "scale"], ["dense.k=5"])
def scaled_lanes_and_a_borda_count(operator):
    bm25, dense = lanes(operator)

    @operator("rerank")
    def scale(hits):
        best = max((score for _, score in hits), default=1)
        return [(id, score / best) for id, score in hits]

    @operator("fuse")
    def borda(*results):
        points = Counter()
        for hits in results:
            points.update({id: len(hits) - place for place, (id, _) in enumerate(hits)})
        return points.most_common(8)

    return lambda query: borda(scale(bm25(query)), dense(query))


@application(["bm25", "dense.k=8"])
def found_by_both_lanes(operator):
    bm25, dense = lanes(operator)

    @operator("fuse")
    def both(one, other):
        return [hit for hit in one if hit[0] in dict(other)]

    return lambda query: both(bm25(query), dense(query))


@application([], ["floor.minimum=0.99", "dense.k=4"])
def a_threshold_that_keeps_one_at_least(operator):
    _, dense = lanes(operator)

    @operator("filter")
    def floor(hits, minimum=0.6):
        kept = [hit for hit in hits if hit[1] >= minimum]
        return kept or hits[:1]

    return lambda query: floor(dense(query))


@application(["hybrid.k=4", "near"], ["dense.k=5", "bm25"])
def an_operator_around_others(operator):
    bm25, dense = lanes(operator)

    @operator("fuse")
    def best(one, other):
        return sorted({**dict(one), **dict(other)}.items(), key=lambda pair: -pair[1])

    @operator("retrieve")
    def hybrid(query, k=10):
        return best(bm25(query, k), dense(query, k=k))[:k]

    @operator("filter")
    def near(hits):
        return [hit for hit in hits if hit[1] >= 0.9 * hits[0][1]]

    return lambda query: near(hybrid(query))
