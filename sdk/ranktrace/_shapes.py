"""Reading ids and scores out of the application's own lists, without changing them."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Mapping, MappingView, Sequence
from functools import lru_cache
from types import NoneType
from typing import Any

from ranktrace._candidate import (
    ID_FIELDS,
    INNER_FIELDS,
    PLAIN_FIELDS,
    SCORE_FIELDS,
    TEXT_FIELDS,
    UnreadableError,
    as_id,
    candidate,
    id_from_text,
    is_id_type,
    is_score,
    item_shape,
)
from ranktrace._lineage import MAX_CANDIDATES, Ranking, build

Reader = Callable[[Any], Any]
"""Turns what an operator returns, or each item of it, into candidates of a known shape, such as `(id, score)`."""

Snapshot = tuple[Ranking, str]
"""A list as it was when read, and its shape."""

_SURPRISES = (AttributeError, LookupError, TypeError, ValueError)


def read(value: Any, reader: Reader | None = None) -> Snapshot | None:
    """None if `value` is not a list of candidates. An exception from `reader` is the caller's to handle."""
    if type(value) is list and reader is None and 0 < len(value) <= MAX_CANDIDATES:
        try:
            return build(Ranking, (*_columns(value), 0, False)), "list:" + item_shape(value[0])
        except UnreadableError:
            return None
    items, container = members(value, reader)
    if items is None:
        return None
    if not items:
        return Ranking([]), f"{container}:"
    omitted = max(0, len(items) - MAX_CANDIDATES)
    try:
        ids, scores = _columns(items[:MAX_CANDIDATES] if omitted else items)
    except UnreadableError:
        return None
    sample = value[0] if reader is not None and container == "list" and len(value) else items[0]
    return Ranking(ids, scores, omitted), f"{container}:{item_shape(sample)}"


class Stream:
    """The candidates of an iterator, each read at the moment it passes."""

    def __init__(self, reader: Reader | None) -> None:
        self._reader = reader
        self._ids: list[str] = []
        self._scores: list[float | None] = []
        self._omitted = 0
        self._shape: str | None = "list:"

    def note(self, item: Any) -> None:
        if len(self._ids) >= MAX_CANDIDATES:
            self._omitted += 1
        elif self._shape is not None:
            try:
                pairs = [candidate(each) for each in (_through(self._reader, [item]) if self._reader else [item])]
            except Exception:  # Whatever the reason, the stream is marked unreadable, and the application goes on.
                self._shape = None
                return
            if not self._ids:
                self._shape = f"list:{item_shape(item)}"
            for identifier, score in pairs:
                self._ids.append(identifier)
                self._scores.append(score)

    def latest(self) -> str | None:
        return self._ids[-1] if self._ids and self._shape and not self._omitted else None

    def snapshot(self, exhausted: bool) -> Snapshot | None:
        scores = list(self._scores) if any(score is not None for score in self._scores) else None
        ranking = Ranking(list(self._ids), scores, self._omitted, not exhausted)
        return None if self._shape is None else (ranking, self._shape)


def members(value: Any, reader: Reader | None = None) -> tuple[Sequence[Any] | None, str]:
    """The candidates in `value`, and what holds them: `list`, `map`, or the name of a type that we cannot build."""
    if reader is not None:
        return _through(reader, value), "list" if isinstance(value, list) else type(value).__name__
    if isinstance(value, tuple) and (neighbours := _neighbours(value)) is not None:
        return neighbours, "arrays"
    if isinstance(value, list | tuple):
        return value, "list"
    if isinstance(value, Mapping):
        return (list(value.items()) if all(map(is_score, value.values())) else None), "map"
    if isinstance(value, deque | MappingView):
        return list(value), "list"  # type: ignore[arg-type]
    if hasattr(type(value), "itertuples"):
        return value.to_dict("records"), type(value).__name__
    if hasattr(type(value), "tolist") and getattr(value, "ndim", 0) == 1:
        return value.tolist(), "list"
    return None, ""


def _through(reader: Reader, value: Any) -> list[Any]:
    """A reader is given the whole value. If that makes no sense of a list, it was written for one item."""
    try:
        whole = reader(value)
        known = members(whole)[0]
        items = list(whole if known is None else known)
    except Exception:
        if (each := _item_by_item(reader, value)) is None:
            raise
        return each
    # `lambda row: (row[0], row[1])` makes a tuple of a list's first two rows, which would pass for candidates.
    one_item = isinstance(whole, str) or (isinstance(whole, tuple) and isinstance(value, list))
    if not (one_item or (known is None and isinstance(whole, Mapping))) and _known(items):
        return items
    return _item_by_item(reader, value) or items


def _item_by_item(reader: Reader, value: Any) -> list[Any] | None:
    with contextlib.suppress(Exception):
        if isinstance(value, list | tuple) and _known(items := list(map(reader, value))):
            return items
    return None


def _known(items: list[Any]) -> bool:
    try:
        return not items or bool(_columns(items))
    except UnreadableError:
        return False


def _neighbours(value: tuple[Any, ...]) -> list[tuple[int, float]] | None:
    """A vector index's answer to one query: an array of scores and one of ids, which FAISS pads with -1."""
    if len(value) != 2:
        return None
    arrays = {getattr(getattr(array, "dtype", None), "kind", ""): array for array in value}
    ids, scores = arrays.get("i", arrays.get("u")), arrays.get("f")
    if ids is None or scores is None or not ids.ndim or ids.shape != scores.shape or ids.size != ids.shape[-1]:
        return None
    return [pair for pair in zip(ids.ravel().tolist(), scores.ravel().tolist(), strict=True) if pair[0] >= 0]


def _raw_columns(items: Sequence[Any]) -> tuple[list[Any], list[Any] | None]:
    """The ids and scores of a list like most, as they are. It raises if an item is unlike the first."""
    first = items[0]
    kind = type(first)
    if kind is dict:
        id_key, score_key = ("id", "score") if "id" in first else ("_id", "_score")
        return [item[id_key] for item in items], [item[score_key] for item in items]
    if (kind is tuple or kind is list) and len(first) == 2 and not isinstance(first[1], str):
        return [item[0] for item in items], [item[1] for item in items]
    if kind is str or kind is int:
        return list(items), None
    return [item.id for item in items], [item.score for item in items]


def _columns(items: Sequence[Any]) -> tuple[list[str], list[float | None] | None]:
    # Nearly every list holds one shape with text ids and numeric scores. Any surprise falls through to the slow way.
    try:
        ids, scores = _raw_columns(items)
        # Adding them up shows that they are plain numbers, several times faster than converting each.
        if scores and not (type(scores[0]) is float and type(sum(scores)) is float):
            scores = list(map(float, scores))
        if type(ids[0]) is int:
            return list(map(int.__repr__, ids)), scores
        "".join(ids)
        return ids, scores
    except _SURPRISES:
        pass
    with contextlib.suppress(*_SURPRISES):
        if (found := _column(items, ID_FIELDS)) is None:
            found = [id_from_text(text) for text in _column(items, TEXT_FIELDS) or [None]]
        given = _column(items, SCORE_FIELDS)
        return found if type(found[0]) is str else list(map(as_id, found)), given and list(map(float, given))
    pairs = [candidate(item) for item in items]
    scores = [score for _, score in pairs]
    return [identifier for identifier, _ in pairs], scores if any(s is not None for s in scores) else None


def _column(items: Sequence[Any], names: Sequence[str], depth: int = 2) -> list[Any] | None:
    """`_field` of each item, many times quicker; None if none has it. Raises ValueError unless they are all alike."""
    (kind,) = set(map(type, items))
    held = items if kind is dict else list(map(vars, items))
    present = (frozenset() if kind is dict else _attributes(kind)).union(*held)
    for name in filter(present.__contains__, (*names, *(INNER_FIELDS if depth else ()))):
        inner = name not in names
        # As `stored` does, for a wrapped document.
        lazy = inner and names is not ID_FIELDS and not isinstance(getattr(kind, name, None), PLAIN_FIELDS)
        column = [each.get(name) for each in held] if kind is dict or lazy else [getattr(i, name, None) for i in items]
        (found,) = set(map(type, column))
        if found is NoneType or (not inner and callable(column[0])):
            continue
        if not inner:
            return column
        if (within := _column(column, names, depth - 1)) is not None:
            return within
    return None


@lru_cache(maxsize=256)
def _attributes(kind: Any) -> frozenset[str]:
    """What its instances may have besides their `vars`. Raises TypeError if there is no telling."""
    fallback = getattr(kind, "__getattr__", None)
    model = getattr(fallback, "__module__", "") == "pydantic.main" and kind.model_config.get("extra") != "allow"
    plain = (fallback is None or model) and kind.__getattribute__ is object.__getattribute__
    if not plain or issubclass(kind, Mapping | Sequence) or is_id_type(kind):
        raise TypeError
    return frozenset([*dir(kind), *(kind.__private_attributes__ if model else ())])


def unchanged(value: Any, ranking: Ranking) -> bool:
    """True only if `read` would give this ranking again. It is quicker, and False proves nothing."""
    if type(value) is not list or not value:
        return False
    try:
        return _raw_columns(value) == ranking[:2]
    except _SURPRISES:
        return False
