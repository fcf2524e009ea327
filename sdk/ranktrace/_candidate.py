"""One of the application's candidates, of any shape: its id, score, text and fields."""

from __future__ import annotations

import copy
import hashlib
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from types import MemberDescriptorType, NoneType
from typing import Any
from uuid import UUID

ID_FIELDS = ("id", "_id", "chunk_id", "doc_id", "document_id", "docid", "docno", "corpus_id", "node_id", "id_", "pid")
SCORE_FIELDS = ("score", "_score", "relevance_score", "similarity", "distance", "@search.score")
TEXT_FIELDS = ("text", "page_content", "content", "body")
INNER_FIELDS = ("document", "doc", "node", "meta", "metadata", "_source")
PLAIN_FIELDS = (NoneType, MemberDescriptorType, type(namedtuple("Row", "field").field))  # type: ignore[attr-defined]


class UnreadableError(Exception):
    """Not a candidate of any shape that we know."""


def candidate(item: Any) -> tuple[str, float | None]:
    """One candidate's id and score. A document with no id is named by a hash of its text."""
    if is_id(item):
        return as_id(item), None
    if pair := _as_pair(item):
        return candidate(pair[0])[0], None if pair[1] is None else float(pair[1])
    found = _field(item, ID_FIELDS)
    if found is None:
        text = _field(item, TEXT_FIELDS)
        if not isinstance(text, str):
            raise UnreadableError
        found = id_from_text(text)
    score = _field(item, SCORE_FIELDS)
    try:
        return as_id(found), None if score is None else float(score)
    except (TypeError, ValueError):
        return as_id(found), None


def contents(item: Any) -> tuple[str | None, Mapping[str, Any] | None]:
    """A candidate's text and metadata, where it has them."""
    if pair := _as_pair(item):
        item = pair[0]
    if is_id(item):
        return None, None
    text, metadata = _field(item, TEXT_FIELDS), _field(item, ("metadata", "meta", "payload"))
    return text if isinstance(text, str) else None, metadata if isinstance(metadata, Mapping) else None


def field_of(item: Any, name: str) -> Any:
    """A field of a candidate, of the document that it wraps, or of its metadata. Dots go deeper."""
    value = pair[0] if (pair := _as_pair(item)) else item
    if is_id(value):
        return None
    for part in name.split("."):
        value = _field(value, (part,))
    return (contents(item)[1] or {}).get(name) if value is None else value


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
    return is_id_type(type(value))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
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
    if not isinstance(item, tuple | list) or len(item) < 2:
        return None
    if any(name in ID_FIELDS for name in getattr(item, "_fields", ())):
        return None
    first, second = item[0], item[1]
    if is_score(first) and not is_id(first):
        return (second, first) if len(item) == 2 and (is_id(second) or not is_score(second)) else None
    return (first, second) if is_score(second) and (len(item) == 2 or not is_id(second)) else None


def stored(item: Any, name: str) -> Any:
    """A key or an attribute, unless reading it would run a property."""
    if isinstance(item, Mapping):
        return item.get(name)
    if isinstance(getattr(type(item), name, None), PLAIN_FIELDS):
        return getattr(item, name, None)
    return getattr(item, "__dict__", {}).get(name)


def _field(item: Any, names: Sequence[str], depth: int = 2) -> Any:
    """The first of the named keys or attributes that is set, on the item or on the document that it wraps."""
    get: Callable[[str], Any] = item.get if isinstance(item, Mapping) else lambda name: getattr(item, name, None)
    for name in names:
        if (value := get(name)) is not None and not callable(value):
            return value
    for name in INNER_FIELDS if depth else ():
        # The wrapped document may be a related row that a property would load: worth that only for the id.
        inner = get(name) if names is ID_FIELDS else stored(item, name)
        if inner is not None and (value := _field(inner, names, depth - 1)) is not None:
            return value
    return None
