"""A real hybrid pipeline with no model to load: its lanes and its reranker look up the scores that the models gave."""

import json
from collections import Counter
from functools import cache

import ranktrace as rt
from tests.support import DATA

FOLDER = DATA / "hotpotqa-scores"
scored = Counter()


@cache
def table():
    texts = {q["_id"]: q["text"] for q in map(json.loads, (FOLDER / "queries.jsonl").read_text().splitlines())}
    rows = map(json.loads, (FOLDER / "scores.jsonl").read_text().splitlines())
    return {texts[row["query_id"]]: row for row in rows}


@rt.operator("retrieve", rule=rt.rules.Prefix())
def bm25(query, k=50):
    return [tuple(hit) for hit in table()[query]["bm25"][:k]]


@rt.operator("retrieve", rule=rt.rules.Prefix())
def dense(query, k=50):
    return [tuple(hit) for hit in table()[query]["dense"][:k]]


@rt.operator("fuse", rule=rt.rules.RRF(constant=60, limit=rt.arg("k")))
def fusion(*lanes, k=30):
    totals = {}
    for lane in lanes:
        for rank, (document, _) in enumerate(lane, 1):
            totals[document] = totals.get(document, 0) + 1 / (60 + rank)
    return sorted(totals.items(), key=lambda hit: -hit[1])[:k]


def cross_encoder(query, hits):
    scored.update((query, document) for document, _ in hits)
    scores = dict(table()[query]["cross_encoder"])
    return [scores[document] for document, _ in hits]


rerank = rt.ops.rescore(cross_encoder, name="rerank")


@rt.operator("select", rule=rt.rules.TopK(limit=rt.arg("k")))
def top(hits, k=10):
    return hits[:k]


@rt.pipeline
def search(query):
    return top(rerank(query, fusion(bm25(query), dense(query))))


def rewritten(query, without=None, k=30):
    """The same search as its author would write it without one operator. No ranktrace code runs."""
    lanes = [lane.__wrapped__(query) for lane in (bm25, dense) if lane.__name__ != without]
    if without == "fusion":
        hits = list({document: (document, score) for lane in lanes for document, score in lane}.values())
    else:
        hits = fusion.__wrapped__(*lanes, k=k)
    ids = [document for document, _ in hits]
    if without != "rerank":
        ids.sort(key=dict(table()[query]["cross_encoder"]).get, reverse=True)
    return ids if without == "top" else ids[:10]
