"""One of the application's candidates, of any shape: its id, score, text and fields."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any
from uuid import UUID

from ranktrace import _health
from ranktrace._candidates.attributes import Getter, Lazy, computed, is_a, per_class, stored

ID_FIELDS = ("id", "_id", "chunk_id", "doc_id", "document_id", "docid", "docno", "corpus_id", "node_id", "id_", "pid")
SCORE_FIELDS = ("score", "_score", "relevance_score", "relevanceScore", "similarity", "distance", "@search.score")
TEXT_FIELDS = ("text", "page_content", "content", "body")
INNER_FIELDS = ("document", "doc", "node", "meta", "metadata", "_source")
PARENT_FIELDS = ("parent_id", "ref_doc_id", "source_id", "file_id", "doc_id", "document_id")
_MAY_NAME_PARENT = frozenset([*PARENT_FIELDS, *INNER_FIELDS])


class UnreadableError(Exception):
    """Not a candidate of any shape that we know."""


def candidate(item: Any, get: Getter = stored) -> tuple[str, float | None]:
    """One candidate's id and score. A document with no id is named by a hash of its text."""
    if is_id(item):
        return as_id(item), None
    if pair := _as_pair(item):
        return candidate(pair[0], get)[0], None if pair[1] is None else float(pair[1])
    found = _field(item, ID_FIELDS, get)
    if found is None:
        text = _field(item, TEXT_FIELDS, get)
        if not is_a(text, str):
            raise UnreadableError
        found = id_from_text(text)
    score = _field(item, SCORE_FIELDS, get)
    try:
        return as_id(found), None if score is None else float(score)
    except (TypeError, ValueError):
        return as_id(found), None


def contents(item: Any, get: Getter = stored) -> tuple[str | None, Mapping[str, Any] | None]:
    """A candidate's text and metadata, where it has them."""
    if pair := _as_pair(item):
        item = pair[0]
    if is_id(item):
        return None, None
    text, metadata = _field(item, TEXT_FIELDS, get), _field(item, ("metadata", "meta", "payload"), get)
    return text if is_a(text, str) else None, metadata if is_a(metadata, Mapping) else None


def parents(items: Sequence[Any]) -> list[str | None] | None:
    """The document that each chunk names as its own; None if the first names none. It never raises."""
    try:
        first = items[0]
        if (type(first) is dict and _MAY_NAME_PARENT.isdisjoint(first)) or _parent(first) is None:
            return None
        return list(map(_parent, items))
    except (Exception, Lazy):
        return None


def _parent(item: Any) -> str | None:
    if pair := _as_pair(item):
        item = pair[0]
    if is_id(item):
        return None
    for name in PARENT_FIELDS:
        if is_id(value := _field(item, (name,), stored)) and as_id(value) != candidate(item)[0]:
            return as_id(value)
    return None


def field_of(item: Any, name: str) -> Any:
    """A field of a candidate, of the document that it wraps, or of its metadata. Dots go deeper."""
    value = pair[0] if (pair := _as_pair(item)) else item
    if is_id(value):
        return None
    for part in name.split("."):
        value = _field(value, (part,), computed)
    return (contents(item, computed)[1] or {}).get(name) if value is None else value


def item_shape(item: Any) -> str:
    if type(item) is dict:
        return "dict"
    if is_id(item):
        return "id"
    pair = _as_pair(item)
    return f"pair of {item_shape(pair[0])}" if pair else type(item).__name__


def with_score(item: Any, score: float) -> Any:
    """A candidate of the same shape that carries `score`; the same one if its shape has no place for a score."""
    if is_id(item):
        return item
    if _as_pair(item):
        values = list(item)
        values[1 if is_score(item[1]) else 0] = score
        return values if isinstance(item, list) else getattr(item, "_make", tuple)(values)
    if isinstance(item, Mapping):
        return {**item, next((name for name in SCORE_FIELDS if name in item), "score"): score}
    name = next((name for name in SCORE_FIELDS if hasattr(item, name)), None)
    if name is None:
        return item
    if isinstance(item, tuple):
        return item._replace(**{name: score})  # type: ignore[attr-defined]
    item = copy.copy(item)
    object.__setattr__(item, name, score)  # The copy is ours, even if its class is frozen.
    return item


def is_id(value: Any) -> bool:
    return is_id_type(type(value))


@per_class
def is_id_type(kind: type) -> bool:
    return kind is not bool and issubclass(kind, str | bytes | UUID | Integral)


def is_score(value: Any) -> bool:
    return value is None or (hasattr(type(value), "__float__") and getattr(value, "ndim", 0) == 0)


def as_id(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def id_from_text(text: Any) -> str:
    return "text:" + hashlib.sha256(str.encode(text, errors="surrogatepass")).hexdigest()[:16]


def _as_pair(item: Any) -> tuple[Any, Any] | None:
    """`(document, score)`, from that or from `(score, document)` or `(id, score, anything...)`."""
    if not is_a(item, tuple | list) or len(item) < 2:
        return None
    if any(name in ID_FIELDS for name in getattr(type(item), "_fields", ())):
        return None
    first, second = item[0], item[1]
    if is_score(first) and not is_id(first):
        return (second, first) if len(item) == 2 and (is_id(second) or not is_score(second)) else None
    return (first, second) if is_score(second) and (len(item) == 2 or not is_id(second)) else None


def _field(item: Any, names: Sequence[str], get: Getter, depth: int = 2) -> Any:
    """The first of the named keys or attributes that is set, on the item or on the document that it wraps."""
    for name in (*names, *(INNER_FIELDS if depth else ())):
        try:
            value = get(item, name)
        except Lazy:
            # The next field that can be read would be another id, or an older score.
            if name in names and (names is ID_FIELDS or names is SCORE_FIELDS):
                _warn_lazy(type(item).__name__, name)
                if names is ID_FIELDS:
                    raise UnreadableError from None
                return None
            continue
        if name not in names and value is not None:
            value = _field(value, names, get, depth - 1)
        if value is not None and not callable(value):
            return value
    return None


def _warn_lazy(kind: str, name: str) -> None:
    problem = f"ranktrace does not record {kind}.{name}, as reading it would run code that may have effects."
    _health.warn_once(("lazy", kind, name), f"{problem} If that is safe, read it in a candidates= function.")
