"""The demo's search, with decorators and no rules.

It has two planted flaws. The merge keeps too few, and the reranker's model gives up on a long query without a word.

bm25 ──┬───────────────────────────┐
       └─ follow_up ─ second_hop ──┼─ merge ─ access ─ rerank ─ top
titles ────────────────────────────┘
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import bm25s
import numpy as np
import Stemmer

import ranktrace as rt
from ranktrace_experiments.demo.data import PAGES, WikiPage

Hit = dict[str, Any]

_STOP_WORDS = frozenset(re.findall(r"\w+", "a and do for how i is it its of on s the to was what when where who"))
_STEMMER = Stemmer.Stemmer("english")
_ASKS_FOR = {"fix": ["runbook"], "outag": ["postmortem"], "call": ["service", "team"], "back": ["service", "cluster"]}
_KIND_BONUS = 0.6
_LONGEST_QUERY = 120


def words(text: str) -> list[str]:
    return list(_STEMMER.stemWords([word for word in re.findall(r"\w+", text.lower()) if word not in _STOP_WORDS]))


def trigrams(text: str) -> list[str]:
    return [f" {word} "[at : at + 3] for word in words(text) for at in range(len(word))]


class FieldIndex:
    """BM25 over one field of the pages."""

    def __init__(self, pages: Sequence[WikiPage], field: str, tokens: Callable[[str], list[str]]) -> None:
        self._pages, self._tokens = pages, tokens
        self._bm25 = bm25s.BM25()
        self._bm25.index([tokens(getattr(page, field)) for page in pages], show_progress=False)

    def search(self, query: str, k: int) -> list[Hit]:
        if not (tokens := self._tokens(query)):
            return []
        scores = self._bm25.get_scores(tokens)
        best = np.argsort(-scores, kind="stable")[:k].tolist()
        return [_hit(self._pages[row], float(scores[row])) for row in best if scores[row] > 0]


def _hit(page: WikiPage, score: float) -> Hit:
    return {"id": page.id, "score": score, "text": page.text, "kind": page.kind, "restricted": page.restricted}


def relevance(query: str, hits: list[Hit]) -> list[float]:
    """The share of the question's trigrams that each page has, and more for the kind of page that it asks for."""
    if len(query) > _LONGEST_QUERY:
        return [0.0] * len(hits)
    asked = _trigram_set(query)
    kinds = {kind for word in words(query) for kind in _ASKS_FOR.get(word, ())}
    return [
        len(asked & _trigram_set(hit["text"])) / max(len(asked), 1) + _KIND_BONUS * (hit["kind"] in kinds)
        for hit in hits
    ]


@lru_cache(maxsize=2048)
def _trigram_set(text: str) -> frozenset[str]:
    return frozenset(trigrams(text))


MERGE_WIDTH = 10

_TEXTS = FieldIndex(PAGES, "text", words)
_TITLES = FieldIndex(PAGES, "title", trigrams)
_DIRECTORY = FieldIndex([page for page in PAGES if page.kind in ("team", "cluster")], "title", words)


@rt.operator("retrieve")
def bm25(query: str, k: int = 20) -> list[Hit]:
    return _TEXTS.search(query, k)


@rt.operator("retrieve")
def titles(query: str, k: int = 20) -> list[Hit]:
    """By character trigrams, so that a typo still matches."""
    return _TITLES.search(query, k)


@rt.operator("rewrite")
def follow_up(query: str, hits: list[Hit]) -> str:
    """The teams and clusters that the best page names, if the asker may read it."""
    best = next(filter(_readable, hits), None)
    return " ".join(re.findall(r"(?:Team|Cluster) (\w+)", best["text"] if best else "")) or query


@rt.operator("retrieve")
def second_hop(query: str, k: int = 3) -> list[Hit]:
    return _DIRECTORY.search(query, k)


def _readable(hit: Hit) -> bool:
    return not hit["restricted"]


@rt.operator("fuse")
def merge(
    *lanes: list[Hit], k: int | None = None, constant: float = 60, weights: Sequence[float] | None = None
) -> list[Hit]:
    scores: dict[str, float] = defaultdict(float)
    hits = {hit["id"]: hit for lane in lanes for hit in lane}
    for lane, weight in zip(lanes, weights or [1.0] * len(lanes), strict=True):
        for rank, hit in enumerate(lane, 1):
            scores[hit["id"]] += weight / (constant + rank)
    return [{**hits[id], "score": scores[id]} for id in sorted(scores, key=lambda id: -scores[id])[:k]]


@rt.operator("filter", required=True)
def access(hits: list[Hit]) -> list[Hit]:
    return [hit for hit in hits if _readable(hit)]


@rt.operator("rerank")
def rerank(query: str, hits: list[Hit], k: int | None = None) -> list[Hit]:
    scored = [{**hit, "score": score} for hit, score in zip(hits, relevance(query, hits), strict=True)]
    return sorted(scored, key=lambda hit: -hit["score"])[:k]


@rt.operator("select")
def top(hits: list[Hit], k: int = 10) -> list[Hit]:
    return hits[:k]


@rt.pipeline(name="wiki_search")
def search(query: str, k: int = MERGE_WIDTH) -> list[Hit]:
    """`k` is how many candidates the merge keeps."""
    first = bm25(query)
    lanes = first, titles(query), second_hop(follow_up(query, first))
    return top(rerank(query, access(merge(*lanes, k=k))))
