"""Reading ids and scores out of the application's own lists, without changing them."""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from types import FunctionType, MappingProxyType, NoneType
from typing import Any

from ranktrace._candidates.attributes import (
    Getter,
    Lazy,
    defined,
    defines,
    has_fallback,
    is_a,
    is_plain,
    is_pydantic,
    per_class,
    shielded,
    stored,
)
from ranktrace._candidates.clients import RERANKED
from ranktrace._candidates.fields import (
    ID_FIELDS,
    INNER_FIELDS,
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

_SURPRISES = (AttributeError, LookupError, TypeError, ValueError, Lazy)
_VIEWS: tuple[Any, ...] = ({}.keys(), {}.values(), {}.items())
_SEQUENCES = (list, tuple, deque, *map(type, _VIEWS))
_COPYABLE = frozenset(map(type, [reversed([]), iter([]), iter(()), *map(iter, _VIEWS)]))
"""Iterators over a container, of which a copy can be read."""
_FRAME_COLUMNS = frozenset([*ID_FIELDS, *SCORE_FIELDS, *TEXT_FIELDS, *INNER_FIELDS, "payload"])


def read(value: Any, reader: Reader | None = None, get: Getter = stored) -> Snapshot | None:
    """None if `value` is not a list of candidates. An exception from `reader` is the caller's to handle."""
    if type(value) is list and reader is None and 0 < len(value) <= MAX_CANDIDATES:
        try:
            return build(Ranking, (*_columns(value, get), 0, False)), "list:" + item_shape(value[0])
        except UnreadableError:
            return None
    items, container = members(value, reader)
    if items is None:
        return None
    if not items:
        return Ranking([]), f"{container}:"
    omitted = max(0, len(items) - MAX_CANDIDATES)
    try:
        ids, scores = _columns(items[:MAX_CANDIDATES] if omitted else items, get)
    except UnreadableError:
        return None
    sample = value[0] if reader is not None and is_a(value, list) and len(value) else items[0]
    return Ranking(ids, scores, omitted), f"{container}:{item_shape(sample)}"


class Stream:
    """The candidates of an iterator, each read at the moment it passes."""

    def __init__(self, reader: Reader | None) -> None:
        self.exhausted = False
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
            except (Exception, Lazy):  # Whatever the reason, the stream is unreadable, and the application goes on.
                self._shape = None
                return
            if not self._ids:
                self._shape = f"list:{item_shape(item)}"
            for identifier, score in pairs:
                self._ids.append(identifier)
                self._scores.append(score)

    def latest(self) -> str | None:
        return self._ids[-1] if self._ids and self._shape and not self._omitted else None

    def snapshot(self) -> Snapshot | None:
        scores = list(self._scores) if any(score is not None for score in self._scores) else None
        ranking = Ranking(list(self._ids), scores, self._omitted, not self.exhausted)
        return None if self._shape is None else (ranking, self._shape)


def members(value: Any, reader: Reader | None = None) -> tuple[Sequence[Any] | None, str]:
    """The candidates in `value`, and what holds them: `list`, `map`, or the name of a type that we cannot build."""
    kind = type(value)
    if reader is not None:
        if kind in _COPYABLE:
            value = list(copy.copy(value))
        try:
            return _through(reader, value), "list" if is_a(value, list) else kind.__name__
        except Lazy:
            return None, ""
    sort = holder(kind)
    if is_a(value, tuple) and (neighbours := _neighbours(value)) is not None:
        return neighbours, "arrays"
    for name in RERANKED if sort in (None, "map") else ():
        with contextlib.suppress(Lazy):
            if type(hits := stored(value, name)) is list and hits and type(stored(hits[0], "index")) is int:
                return hits, "response"
    if sort == "sequence":
        return value if kind is list else list(value), "list"
    if sort == "map":
        return (list(value.items()) if all(map(is_score, value.values())) else None), "map"
    if sort == "iterator":
        return list(copy.copy(value)), "list"
    if sort == "frame":
        wanted = [name for name in value.columns if name in _FRAME_COLUMNS]
        rows = zip(*[value[name].tolist() for name in wanted], strict=True)
        records = [dict(zip(wanted, row, strict=True)) for row in rows]
        return (records if len(records) == len(value) else None), kind.__name__
    if sort == "array" and value.ndim == 1:
        return value.tolist(), "list"
    return None, ""


def size(value: Any) -> int:
    """How many candidates reading it could find, at no cost; 0 for what `members` does not know."""
    sort = holder(type(value))
    if sort == "iterator":
        return int(value.__length_hint__())
    if sort == "sequence" and len(value) == 2 and holder(type(first := next(iter(value)))) == "array":
        return int(first.shape[-1]) if first.ndim else 2
    return len(value) if sort and (sort != "array" or value.ndim == 1) else 0


@per_class
def holder(kind: Any) -> str | None:
    """The sort of container, if reading it runs none of the application's code."""
    if kind in _COPYABLE:
        return "iterator"
    if issubclass(kind, (*_SEQUENCES, dict, MappingProxyType)):
        if any(type(defined(kind, name)) is FunctionType for name in ("__iter__", "__len__", "values", "items")):
            return None
        return "sequence" if issubclass(kind, _SEQUENCES) else "map"
    libraries = {each.__module__.partition(".")[0] for each in kind.__mro__}
    if "pandas" in libraries and defines(kind, "itertuples"):
        return "frame"
    arrays = {"numpy", "pandas", "torch", "jax", "jaxlib", "cupy"}
    return "array" if libraries & arrays and defines(kind, "tolist") and defines(kind, "__len__") else None


def _through(reader: Reader, value: Any) -> list[Any]:
    """A reader is given the whole value. If that makes no sense of a list, it was written for one item."""
    value = shielded(value)
    try:
        whole = reader(value)
        known = members(whole)[0]
        items = list(shielded(whole, made_here=True) if known is None else known)
    except Exception:
        if (each := _item_by_item(reader, value)) is None:
            raise
        return each
    # `lambda row: (row[0], row[1])` makes a tuple of a list's first two rows, which would pass for candidates.
    one_item = is_a(whole, str) or (is_a(whole, tuple) and is_a(value, list))
    if not (one_item or (known is None and is_a(whole, Mapping))) and _known(items):
        return items
    return _item_by_item(reader, value) or items


def _item_by_item(reader: Reader, value: Any) -> list[Any] | None:
    with contextlib.suppress(Exception):
        if is_a(value, list | tuple) and _known(items := list(map(reader, value))):
            return items
    return None


def _known(items: list[Any]) -> bool:
    try:
        return not items or bool(_columns(items, stored))
    except UnreadableError:
        return False


def _neighbours(value: tuple[Any, ...]) -> list[tuple[int, float]] | None:
    """A vector index's answer to one query: an array of scores and one of ids, which FAISS pads with -1."""
    if len(value) != 2 or any(holder(type(array)) != "array" for array in value):
        return None
    arrays = {getattr(array.dtype, "kind", ""): array for array in value}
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
        return list(map(dict.get, items, repeat(id_key))), list(map(dict.get, items, repeat(score_key)))
    if kind is str or kind is int:
        return list(items), None
    (kind,) = set(map(type, items))
    if (kind is tuple or kind is list) and len(first) == 2 and not is_a(first[1], str):
        return [item[0] for item in items], [item[1] for item in items]
    if not (is_plain(kind, "id") and is_plain(kind, "score")):
        raise Lazy
    return [item.id for item in items], [item.score for item in items]


def _columns(items: Sequence[Any], get: Getter) -> tuple[list[str], list[float | None] | None]:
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
        if (found := _column(items, ID_FIELDS, get)) is None:
            found = [id_from_text(text) for text in _column(items, TEXT_FIELDS, get) or [None]]
        given = _column(items, SCORE_FIELDS, get)
        return found if type(found[0]) is str else list(map(as_id, found)), given and list(map(float, given))
    pairs = [candidate(item, get) for item in items]
    scores = [score for _, score in pairs]
    return [identifier for identifier, _ in pairs], scores if any(s is not None for s in scores) else None


def _column(items: Sequence[Any], names: Sequence[str], get: Getter, depth: int = 2) -> list[Any] | None:
    """`_field` of each item, many times quicker; None if none has it. Raises ValueError unless they are all alike."""
    (kind,) = set(map(type, items))
    present = frozenset().union(*items) if kind is dict else _declared(kind).union(*map(vars, items))
    for name in filter(present.__contains__, (*names, *(INNER_FIELDS if depth else ()))):
        inner = name not in names
        if kind is dict:
            column = [item.get(name) for item in items]
        else:
            column = [getattr(i, name, None) for i in items] if is_plain(kind, name) else [get(i, name) for i in items]
        (found,) = set(map(type, column))
        if found is NoneType or (not inner and callable(column[0])):
            continue
        if not inner:
            return column
        if (within := _column(column, names, get, depth - 1)) is not None:
            return within
    return None


@per_class
def _declared(kind: Any) -> frozenset[str]:
    """What its instances may have besides their `vars`. Raises TypeError if there is no telling."""
    model = is_pydantic(kind) and not has_fallback(kind) and kind.model_config.get("extra") != "allow"
    plain = (model or not defines(kind, "__getattr__")) and kind.__getattribute__ is object.__getattribute__
    if not (plain and is_plain(kind, "__dict__")) or issubclass(kind, Mapping | Sequence) or is_id_type(kind):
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
