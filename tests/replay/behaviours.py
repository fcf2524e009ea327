"""What the operators of a random program do, as an application would write it. Nothing here uses ranktrace."""

import hashlib
from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from operator import add

DOCUMENTS = [f"d{number}" for number in range(9)]


@dataclass
class Config:
    """What is fixed about one operator."""

    salt: int
    grain: int
    """How many different scores it gives. Few make ties."""
    k: int | None = None
    level: float = 0
    """These two are for a block, which has no parameters."""
    in_place: bool = False
    """It overwrites the scores of the candidates that it is given."""
    empty: float = 0
    repeats: bool = False
    approximate: bool = False
    weights: list | None = None
    ties: str = "first_seen"
    first_rank: int = 1
    normalize: str | None = None
    combine: str = "sum"
    keeps_scores: bool = False
    ascending: bool = False
    mode: str = "multiply"
    size: int = 0


@lru_cache(maxsize=1 << 16)
def noise(*key):
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=4).digest()) / 2**32


def ids(hits):
    return [hit if isinstance(hit, str) else hit["id"] for hit in hits]


def unique(hits):
    first = {}
    for hit in hits:
        first.setdefault(hit["id"], hit)
    return list(first.values())


def _document(identifier, score):
    number = int(identifier[1:])
    return {"id": identifier, "score": score, "parent_id": f"p{number % 4}", "text": "word " * (number + 2)}


def _score(op, *about):
    return int(noise(op.salt, *about) * op.grain) / op.grain


def _scored(op, hit, score):
    if op.in_place:
        hit["score"] = score
        return hit
    return {**hit, "score": score}


def _sorted(op, hits, scores, k):
    scored = [(score, _scored(op, hit, score)) for hit, score in zip(hits, scores, strict=True)]
    return [hit for _, hit in sorted(scored, key=lambda pair: pair[0], reverse=not op.ascending)[:k]]


def lane(op, query, k):
    if noise(op.salt, query) < op.empty:
        return []
    # An approximate index looks at more documents when it is asked for more.
    pool = DOCUMENTS[: k + 3] if op.approximate else DOCUMENTS
    hits = [_document(d, _score(op, query, d)) for d in pool if noise(op.salt, d, query) < 0.8]
    if op.repeats:
        hits += [_document(hit["id"], hit["score"] / 2) for hit in hits[:3]]
    return sorted(hits, key=lambda hit: -hit["score"])[:k]


def _fused(op, lanes, shares, k):
    found = {}
    for hits, values, weight in zip(lanes, shares, op.weights or [1.0] * len(lanes), strict=True):
        for hit, value in zip(hits, values, strict=True):
            found.setdefault(hit["id"], []).append(value(weight))
    # Not `sum`, which rounds otherwise than one addition after another.
    totals = {document: reduce(max if op.combine == "max" else add, values) for document, values in found.items()}
    first = unique(hit for hits in lanes for hit in hits)
    if op.ties != "first_seen":
        first.sort(key=lambda hit: hit["id"], reverse=op.ties == "id_descending")
    first.sort(key=lambda hit: -totals[hit["id"]])
    return first[:k] if op.keeps_scores else [_scored(op, hit, totals[hit["id"]]) for hit in first[:k]]


def rrf(op, lanes, k, level):
    start = op.first_rank
    shares = [[lambda w, r=rank: w / (level + r) for rank in range(start, start + len(hits))] for hits in lanes]
    return _fused(op, lanes, shares, k)


def weighted(op, lanes, k):
    shares = []
    for hits in lanes:
        scores = [hit["score"] for hit in hits]
        if scores and op.normalize:
            low, high = min(scores) if op.normalize == "minmax" else 0, max(scores)
            scores = [1.0 if high == low else (score - low) / (high - low) for score in scores]
        shares.append([lambda w, s=score: w * s for score in scores])
    return _fused(op, lanes, shares, k)


def blend(op, lanes, k, alpha):
    return weighted(replace(op, weights=[alpha, 1 - alpha]), lanes, k)


def union(op, lanes, k):
    return unique(hit for hits in lanes for hit in hits)[:k]


def dedupe(op, hits, k):
    return unique(hits)[:k]


def top(op, hits, k):
    return hits[:k]


def allowed(op, query, hit):
    return noise(op.salt, query, hit["id"]) < 0.7


def predicate(op, query, hits):
    return [hit for hit in hits if allowed(op, query, hit)]


def threshold(op, hits, level):
    return [hit for hit in hits if hit["score"] >= level]


def model_scores(op, query, hits):
    return [_score(op, query, hit["id"]) for hit in hits]


def pointwise(op, query, hits, k):
    return _sorted(op, hits, model_scores(op, query, hits), k)


def boost(op, hits, k):
    amounts = [0.5 + _score(op, hit["id"]) for hit in hits]
    scores = [h["score"] + by if op.mode == "add" else h["score"] * by for h, by in zip(hits, amounts, strict=True)]
    return _sorted(op, hits, scores, k)


def capped(op, query, hits):
    return predicate(op, query, hits)[: op.size]


def above_mean(op, query, hits):
    scores = model_scores(op, query, hits)
    return [hit for hit, score in zip(hits, scores, strict=True) if score * len(scores) >= sum(scores)]


def listwise(op, query, hits, k):
    return _sorted(op, hits, [score + 1 / rank for rank, score in enumerate(model_scores(op, query, hits), 1)], k)


def batch_scaled(op, query, hits, k):
    scores = model_scores(op, query, hits)
    return _sorted(op, hits, [score / (max(scores) or 1) for score in scores], k)


def batch_scores(op, query, hits):
    """As with word weights fitted to the batch: a candidate counts for less when it has many like it."""
    alike = Counter(hit["parent_id"] for hit in hits)
    return [score / alike[hit["parent_id"]] for hit, score in zip(hits, model_scores(op, query, hits), strict=True)]


def batch_fitted(op, query, hits, k):
    return _sorted(op, hits, batch_scores(op, query, hits), k)


def mmr(op, query, hits, k):
    def gain(hit):
        likeness = [noise(*sorted([hit["id"], other["id"]])) for other in chosen]
        return 0.7 * _score(op, query, hit["id"]) - 0.3 * max(likeness, default=0)

    chosen, rest = [], list(hits)
    while rest and (k is None or len(chosen) < k):
        chosen.append(rest.pop(rest.index(max(rest, key=gain))))
    return chosen


def budget(op, hits, tokens):
    kept = []
    for hit in hits:
        if (size := len(hit["text"].split())) <= tokens:
            kept.append(hit)
            tokens -= size
        elif op.size % 2:
            break
    return kept


def per_parent(op, hits, most):
    counts, kept = Counter(), []
    for hit in hits:
        counts[hit["parent_id"]] += 1
        if counts[hit["parent_id"]] <= most:
            kept.append(hit)
    return kept


def neighbours(op, hits):
    near = [DOCUMENTS[int(noise(op.salt, hit["id"]) * len(DOCUMENTS))] for hit in hits[:3]]
    return [_document(document, 0.125) for document in near if document not in ids(hits)]


def with_neighbours(op, hits):
    return hits + neighbours(op, hits)


def rewrite(op, query):
    return query if noise(op.salt, query) < 0.4 else f"{query} too"


def follow_up(op, query, hits):
    return f"{query} {hits[0]['id']}" if hits else query


def route(op, query):
    return "yes" if noise(op.salt, query) < 0.6 else "no"


def enough(op, hits):
    return "yes" if len(hits) > 1 else "no"
