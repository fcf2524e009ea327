"""Which of a hit's numbers is its score: the one that orders the list, and by its name where the order cannot tell."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from ranktrace import _health
from ranktrace._candidates import memory
from ranktrace._candidates.attributes import Getter, Lazy, stored
from ranktrace._candidates.clients import Path, paths
from ranktrace._candidates.records import SCALARS, at, held, offered, opened

Scores = Mapping[Path, float]
"""A hit's numbers that may be its score, by where they are."""

USUAL = ("score", "_score", "relevance_score", "similarity", "distance", "@search.score")
WRAPPED = ("document", "doc", "node", "meta", "metadata")
"""Where a hit keeps the document that it wraps, or notes about it."""
NAMES = tuple(dict.fromkeys([*USUAL, *[path[0] for path in paths("score") if len(path) == 1]]))
PAIRED: Path = ("1",)
"""The score of `(document, score)`. Other columns of a row without names are `("2",)` and so on."""
UNSURE = "unsure scores"
"""In a search's memory: for hits that both `score` and `distance` order, the fields chosen and each column read."""

_DEEP = tuple(path for path in paths("score") if len(path) > 1)
_INNER = (*WRAPPED, "scores")
_LOOKED_FOR = (*NAMES, *_INNER, *[path[0] for path in _DEEP])
_BEFORE_SCORE = ("@search.score", "_rankingScore", "text_match")
"""These engines put the document's own fields beside theirs, so a `score` there is likely the product's."""
_WORDS = re.compile(r"[A-Z]?[a-z]+(?:25)?|[A-Z]+(?:25)?(?![a-z])")
_SCORE_WORDS = frozenset("score distance dist similarity sim relevance logit rrf bm25 cosine rank".split())  # noqa: SIM905
_RERANKED = frozenset({"rerank", "reranker", "reranked", "reranking", "cross", "ce", "colbert", "final"})
_FUSED = frozenset({"rrf", "fused", "fusion", "hybrid", "combined"})
_STAGES = frozenset({"ce", "reranker", "final", "fusion", "hybrid", "combined"})
"""By themselves these name a score, or a flag."""
_COMPUTED = re.compile(r"(bm25|rank|distance|similarity|score)\w*\(|<[-=#]>|^(\?column\?|_no_label|anon_\d)")
"""What a database calls a column that was computed and given no name."""
_LATEST, _LATER, _KNOWN, _OTHER = range(4)
_REMEMBERED = 64
_DISTANCE: Path = ("_distance",)
_SIMILARITIES: tuple[Callable[[float], float], ...] = (
    *(operator.pos, operator.neg, lambda d: 1 - d, lambda d: max(0, 1 - d), lambda d: 1 - d / 2),
    *(lambda d: 1 - d * d / 2, lambda d: 1 - d / math.sqrt(2), lambda d: 1 / (1 + d), lambda d: math.exp(-d)),
)
"""The usual ways to make a score of a distance."""
_BACKWARDS = 3
"""Its place in what `_fit` returns."""


def of(item: Any, get: Getter = stored) -> dict[Path, float]:
    """Empty also if one of them cannot be read, as the next would be an older score."""
    found: dict[Path, float] = {}
    try:
        _collect(item, (), get, found)
    except Lazy:
        return {}
    return found


def _collect(item: Any, within: Path, get: Getter, found: dict[Path, float]) -> None:
    plain = type(item) is dict
    names, inner, deep = _layout(tuple(item), ()) if plain else _layout(held(item), offered(type(item), _LOOKED_FOR))
    for name in names:
        if within and name == "score" and any(len(path) <= len(within) and is_known(path) for path in found):
            continue  # The wrapped document's own.
        try:
            number = _number(value := item[name] if plain else get(item, name))
        except Lazy:
            warn_lazy(type(item).__name__, name)
            raise
        if name in _STAGES and type(value) in (int, str):
            continue
        # A `rank` is a position, unless a database's ranking function gave it.
        if number is not None and not (name.endswith(("rank", "Rank", "RANK")) and number.is_integer()):
            found[(*within, name)] = number
    for path in () if within else deep:
        if (number := _number(at(item, path, get))) is not None:
            found[path] = number
    for name in inner if len(within) < 2 else ():
        if type(part := at(item, (name,), get)) not in SCALARS:
            _collect(opened(part), (*within, name), get, found)


@lru_cache(maxsize=1024)
def _layout(stores: tuple[Any, ...], offers: tuple[str, ...]) -> tuple[list[str], list[str], list[Path]]:
    present = [name for name in dict.fromkeys([*stores, *offers]) if isinstance(name, str)]
    names = [name for name in present if is_name(name) and not (name[-1] == "_" and name[:-1] in present)]
    return names, [name for name in _INNER if name in present], [path for path in _DEEP if path[0] in present]


def _number(value: Any) -> float | None:
    if type(value) is float or value is None:
        return value
    # Redis gives every number as text.
    if type(value) is bool or not (type(value) in (str, bytes) or hasattr(type(value), "__float__")):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]


def is_name(name: str) -> bool:
    """Whether a field may be a score. `score_threshold` and `max_score` are about scores, and are none."""
    words = _words(name)
    if name in NAMES or not words:
        return bool(words)
    if name in _STAGES or _COMPUTED.search(name):
        return True
    about = not {"threshold", "min", "max", "cutoff"}.isdisjoint(words)
    return not about and (words[-1] in _SCORE_WORDS or words[-1] in ("rerank", "fused") or words[0] == "score")


@lru_cache(maxsize=1024)
def _standing(path: Path) -> tuple[int, int, int]:
    """How deep it is, how late a stage its name tells of, and its place among the known names. The least is best."""
    name, words = path[-1], _words(path[-1])
    depth = 0 if path in _DEEP else len(path) - 1
    if not _RERANKED.isdisjoint(words):
        return 0, _LATEST, depth - 3 * ("final" in words)
    if words == ["relevance", "score"]:
        return (0, _LATEST, 3) if depth < 2 else (depth, _LATEST, 3)
    if not _FUSED.isdisjoint(words):
        return depth, _LATER, 0
    if name in NAMES or path == PAIRED:
        return depth, _KNOWN, NAMES.index(name) if name in NAMES and name not in _BEFORE_SCORE else -1
    return depth, _OTHER, -int(name) if name.isdecimal() else 0


def is_known(path: Path) -> bool:
    """Whether its name alone shows it to be a search's score, which `quality_score` does not."""
    return _standing(path)[1] != _OTHER


def by_name(scores: Scores) -> Path | None:
    return min(filter(_may_stand_alone, scores), key=_by_name, default=None)


def _by_name(path: Path) -> tuple[bool, tuple[int, int, int]]:
    return not is_known(path), _standing(path)


def _may_stand_alone(path: Path) -> bool:
    return len(path) == 1 or is_known(path)


def column(ids: Sequence[str], hits: Sequence[Scores], *, remember: bool) -> list[float | None] | None:
    """Each hit's score. With `remember`, a list that is part of an earlier one is read by the same fields."""
    chosen: list[Path | None] | None
    earlier = memory.recall("scores") if remember and any(hits) else None
    if earlier is None:
        chosen = _choose(hits, [])
        if remember and (distance := _rival_distance(ids, hits, chosen)):
            chosen = [distance] * len(hits)
    else:
        keys = tuple(zip(ids, [frozenset(hit.items()) for hit in hits], strict=True))
        # No earlier list has all of these hits, unless one has the last.
        wholes = list(earlier.items()) if ids[-1] in (memory.recall("score fields") or ()) else []
        if (chosen := earlier.get(keys) or _as_part(keys, wholes)) is None:
            before = {key: path for each in wholes for key, path in zip(*each, strict=True)}
            last = [before[key] for key in keys] if all(key in before for key in keys) else []
            chosen = _choose(hits, last)
            if chosen != last and (distance := _rival_distance(ids, hits, chosen)):
                chosen = [distance] * len(hits)
                if not _is_settled(ids, hits, distance) and (unsure := memory.recall(UNSURE)) is not None:
                    unsure[keys] = chosen, []
        if len(earlier) < _REMEMBERED:
            earlier[keys] = chosen
            _note_fields(ids, hits, keys, chosen)
    found = [None if path is None else hit.get(path) for hit, path in zip(hits, chosen, strict=True)]
    if (
        earlier is not None
        and (doubt := (memory.of_search() or {}).get(UNSURE))
        and doubt.get(keys, [None])[0] is chosen
    ):
        doubt[keys][1].append(found)
    return found if any(score is not None for score in found) else None


def _rival_distance(ids: Sequence[str], hits: Sequence[Scores], chosen: list[Path | None]) -> Path | None:
    """A distance that orders the list beside the chosen `score`, so that either may be a stored field."""
    if not chosen or (score := chosen[0]) is None or score[-1] != "score":
        return None
    distance = (*score[:-1], "distance")
    if not all(score in hit and distance in hit for hit in hits):
        return None
    values = [hit[distance] for hit in hits]
    if _fit(distance, values) is None or not any(values) or (len(values) > 2 and len(set(values)) == 1):
        return None
    seen = memory.recall("score fields") or {}
    if any(seen.get(id, hit).get(score, hit[score]) != hit[score] for id, hit in zip(ids, hits, strict=True)):
        return None  # The search has written over it.
    converted = (
        all(math.isclose(hit[score] / scale, convert(abs(hit[distance])), abs_tol=0.0051) for hit in hits)
        for convert in _SIMILARITIES
        for scale in (1, 100)
    )
    return None if any(converted) or _was_recorded(ids, hits, score) else distance


def _was_recorded(ids: Sequence[str], hits: Sequence[Scores], path: Path) -> bool:
    """Whether earlier lists have these scores, as when a `candidates=` function named the field."""
    recorded = memory.output_scores()
    return all((id, hit[path]) in recorded for id, hit in zip(ids, hits, strict=True))


def _is_settled(ids: Sequence[str], hits: Sequence[Scores], distance: Path) -> bool:
    """Whether the hits were read by this distance before, and have got no `score` since."""
    seen, score = memory.recall("score fields") or {}, (*distance[:-1], "score")
    had_none = any(id in seen and score not in seen[id] for id in ids)
    return not had_none and _was_recorded(ids, hits, distance)


def _note_fields(ids: Sequence[str], hits: Sequence[Scores], keys: Any, chosen: list[Path | None]) -> None:
    """Which of its fields the latest list was the first to give its hits."""
    seen, latest = memory.recall("score fields"), memory.recall("latest scores")
    if seen is not None and latest is not None:
        had = seen.get(ids[0], ())
        latest.update(ids=ids, hits=hits, keys=keys, chosen=chosen, new=[path for path in hits[0] if path not in had])
        seen.update(zip(ids, hits, strict=True))


def added(ids: Sequence[str], *, reordered: bool) -> list[float | None] | None:
    """Of the list just read by an old score, one that its hits did not have before, if that may be the reranker's.

    From then on the list is read by that field.
    """
    latest, earlier = memory.recall("latest scores"), memory.recall("scores")
    if not latest or earlier is None or latest["ids"] is not ids:
        return None
    hits, chosen = latest["hits"], latest["chosen"]
    new = [path for path in latest["new"] if path not in chosen and all(path in hit for hit in hits)]
    fits = {path: fit for path in new if (fit := _fit(path, [hit[path] for hit in hits])) is not None}
    if not (fits or (len(new) == 1 and not reordered)):
        return None
    path = min(fits, key=fits.__getitem__) if fits else new[0]
    earlier[latest["keys"]] = [path] * len(hits)
    return [hit[path] for hit in hits]


def _as_part(keys: tuple[Any, ...], wholes: list[tuple[Any, list[Path | None]]]) -> list[Path | None] | None:
    """The fields of the latest list that has these very hits in this order."""
    for whole, fields in reversed(wholes):
        rest = zip(whole, fields, strict=True)
        found = [next((pair for pair in rest if pair[0] == key), None) for key in keys]
        if found[-1] is not None:
            return [pair[1] for pair in found if pair]
    return None


def _choose(hits: Sequence[Scores], before: list[Path | None]) -> list[Path | None]:
    """`before` has the field that each hit was last read by, if all were read before."""
    fits: dict[Path, tuple[Any, ...]] = {}
    partial: dict[Path, tuple[Any, ...]] = {}
    for path in dict.fromkeys(path for hit in hits for path in hit):
        values = [hit[path] for hit in hits if path in hit]
        # A row's column without a name may be NULL, as after an outer join.
        if (len(values) == len(hits) or path[-1].isdecimal()) and (fit := _fit(path, values)) is not None:
            (fits if len(values) == len(hits) else partial)[path] = fit
    fits = fits or partial
    if len(set(before)) == 1 and before[0] in fits:
        return before
    if fits:
        best = min(fits, key=fits.__getitem__)
        # LanceDB puts its distance after the stored columns, one of which may be named `score`.
        if best == ("score",) and _DISTANCE in fits and not fits[_DISTANCE][_BACKWARDS]:
            best = _DISTANCE if list(hits[0])[-1] == _DISTANCE else best
        return [best] * len(hits)
    # Nothing orders it: lanes were joined, or the hits were grouped or diversified.
    return before or [by_name({path: 0 for path in hit if is_known(path)}) for hit in hits]


def _fit(path: Path, values: list[float]) -> tuple[Any, ...] | None:
    """None unless these values order the list. The least is best."""
    values = [value for value in values if value == value]
    falls, rises = (all(map(compare, values, values[1:])) for compare in (operator.ge, operator.le))
    # Any two values are in order, so they say nothing for a stored document's `quality_score`.
    if not (falls or rises) or not (_may_stand_alone(path) or len(set(values)) > 2):
        return None
    depth, stage, place = _standing(path)
    backwards = not (rises if {"distance", "dist"} & set(_words(path[-1])) else falls)
    flat = falls and rises and len(values) > 2 and stage >= _KNOWN
    # Some clients put 0 in each score that was not asked for.
    return stage == _OTHER and depth > 0, depth, not any(values), backwards, flat, stage, place


def warn_lazy(kind: str, name: str) -> None:
    problem = f"ranktrace does not record {kind}.{name}, as reading it would run code that may have effects."
    _health.warn_once(("lazy", kind, name), f"{problem} If that is safe, read it in a candidates= function.")
