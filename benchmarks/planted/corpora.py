"""Real models' scores for real queries, looked up by the query's text."""

from __future__ import annotations

import json
import random
import zlib
from functools import cache
from pathlib import Path

from tests.support import DATA

Hits = list[tuple[str, float]]
FILES = ("hotpotqa-scores/scores.jsonl", "hotpotqa-scores/queries.jsonl", "scifact-scores/scores.jsonl")
FILES += ("scifact/queries.jsonl",)
PARAPHRASES = ("In other words: ", "Put simply: ", "Find passages on this: ")


def _lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@cache
def corpus(name: str) -> dict[str, dict]:
    """By query: the lists `bm25` and `dense`, and for HotpotQA `cross_encoder` and the question's `type`."""
    folder = {"hotpotqa": "hotpotqa-scores", "scifact": "scifact"}[name]
    queries = {query["_id"]: query for query in _lines(DATA / folder / "queries.jsonl")}
    rows = {}
    for row in _lines(DATA / f"{name}-scores/scores.jsonl"):
        query = queries[row["query_id"]]
        rows[query["text"]] = {
            "bm25": [tuple(hit) for hit in row["bm25"]],
            "dense": [tuple(hit) for hit in row["dense"]],
            "cross_encoder": dict(row.get("cross_encoder", ())),
            "type": query.get("metadata", {}).get("type"),
        }
    return rows


def fraction(*keys: object) -> float:
    """A number from 0 to 1 that depends only on the keys. It stands for metadata that the datasets lack."""
    return _fraction(repr(keys))


@cache
def _fraction(key: str) -> float:
    return random.Random(zlib.crc32(key.encode())).random()


def best_first(hits) -> Hits:
    return sorted(hits, key=lambda hit: -hit[1])


def perturbed(hits: Hits, seed: str, amount: float) -> Hits:
    """As another wording or model would rank them: the same levels of score, on partly other documents."""
    noise, spread = random.Random(seed), hits[0][1] - hits[-1][1]
    order = best_first((id, score + noise.gauss(0, amount * spread)) for id, score in hits)
    return [(id, score) for (id, _), (_, score) in zip(order, hits, strict=True)]


@cache
def unrelated(text: str, name: str = "hotpotqa") -> dict:
    """The lists of some other query of that corpus. No two queries of one corpus get the same."""
    rows = list(corpus(name).values())
    for queries in map(corpus, ("hotpotqa", "scifact")):
        if text in queries:
            return rows[(list(queries).index(text) + len(rows) // 2) % len(rows)]
    return rows[int(fraction(text, name) * len(rows))]


@cache
def scores(text: str) -> dict:
    for name in ("hotpotqa", "scifact"):
        if text in corpus(name):
            return corpus(name)[text]
    for opening in PARAPHRASES:
        if text.startswith(opening):
            row = scores(text.removeprefix(opening))
            return row | {lane: perturbed(row[lane], text, 0.15) for lane in ("bm25", "dense")}
    return unrelated(text)


def logit(query: str, id: str) -> float:
    """The cross-encoder's score. A document that neither lane found for the query gets one of an irrelevant text."""
    known = scores(query)["cross_encoder"]
    return known[id] if id in known else -11.4 + fraction(query, id)
