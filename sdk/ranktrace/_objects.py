"""Applying a rule to the application's own candidates."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ranktrace import _arithmetic, _shapes
from ranktrace._attributes import computed
from ranktrace._candidate import with_score
from ranktrace._lineage import MAX_CANDIDATES, Ranking
from ranktrace._shapes import Reader
from ranktrace.rules import RRF, Dedupe, Weighted

if TYPE_CHECKING:
    from ranktrace._search import OpenCall


def listed(lane: Any, reader: Reader | None = None) -> tuple[list[Any], Ranking]:
    """A lane's candidates, and their ids and scores."""
    known = None if isinstance(lane, Iterator) else _shapes.members(lane)[0]
    items = list(lane if known is None else known)
    snapshot = _shapes.read(items, reader, computed)
    if snapshot is None:
        raise TypeError(f"cannot find an id in a {type(items[0]).__name__}; give it an `id` key or attribute")
    if len(snapshot[0].ids) != len(items):
        raise ValueError(f"a list may hold up to {MAX_CANDIDATES:,} candidates, with one id each")
    return items, snapshot[0]


def apply(rule: Any, lanes: Sequence[Any], call: OpenCall | None) -> list[Any]:
    """The output of an operator that follows a fusion, `TopK`, `Threshold` or `Dedupe` rule."""
    read = [listed(lane) for lane in lanes]
    items, rankings = [item for lane, _ in read for item in lane], [ranking for _, ranking in read]
    whole, limit = _arithmetic.joined(rankings), getattr(rule, "limit", None)
    if isinstance(rule, RRF | Weighted):
        first = dict(zip(reversed(whole.ids), reversed(items), strict=True))
        fused = [(identifier, first[identifier], score) for identifier, score in _arithmetic.fuse(rule, rankings)]
        return _scored(fused, limit, call)
    if isinstance(rule, Dedupe):
        return [items[place] for place in _arithmetic.first_occurrences(whole.ids)][:limit]
    return [items[place] for place in _arithmetic.kept(rule, whole)]


def _scored(ranked: Sequence[tuple[str, Any, float]], limit: Any, call: OpenCall | None) -> list[Any]:
    kept = ranked[:limit]
    if call is not None:
        call.scores = [score for _, _, score in kept] or None
        if cut := ranked[len(kept) :]:
            call.cut = Ranking([identifier for identifier, _, _ in cut], [score for _, _, score in cut])
    return [with_score(item, score) for _, item, score in kept]


class Scoring:
    """One call of a pointwise scorer. In a live replay, `wanted` leaves out the candidates already scored."""

    def __init__(self, hits: Any, call: OpenCall | None) -> None:
        self._call = call
        self._items, ranking = listed(hits)
        self._ids = ranking.ids
        interceptor = call and call.search.interceptor
        self._known = interceptor.known_scores(call) if call and interceptor else None
        self._places: Sequence[int] = range(len(self._ids))
        if self._known is not None:
            self._places = [p for p in _arithmetic.first_occurrences(self._ids) if self._ids[p] not in self._known]
        self.wanted = [self._items[place] for place in self._places]

    def ranked(self, given: Any, rule: Any) -> list[Any]:
        scores = list(map(float, given))
        if len(scores) != len(self._places):
            raise ValueError(f"the scorer gave {len(scores)} scores for {len(self._places)} candidates")
        if self._known is not None:
            self._known.update(zip((self._ids[place] for place in self._places), scores, strict=True))
            scores = [self._known[identifier] for identifier in self._ids]
        last = math.inf if rule.ascending else -math.inf
        order: Iterable[int] = _arithmetic.by_score([last if math.isnan(s) else s for s in scores], rule.ascending)
        return _scored([(self._ids[p], self._items[p], scores[p]) for p in order], rule.limit, self._call)
