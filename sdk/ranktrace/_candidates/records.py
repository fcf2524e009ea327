"""The named fields of a hit or a response, whatever holds them: a dict, an object, a database row or a wrapper."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ranktrace._candidates.attributes import (
    Getter,
    Lazy,
    defines,
    has_fallback,
    is_a,
    is_pydantic,
    own_attributes,
    per_class,
    stored,
)
from ranktrace._candidates.clients import Path

SCALARS = frozenset({str, bytes, int, float, bool, type(None)})


class Row(dict[str, Any]):
    """A database row, whose columns have both names and an order."""


def opened(value: Any) -> Any:
    """What a client's wrapper holds, where only the client's own code could read it by name. Else the value."""
    opener = _opener(type(value))
    return value if opener is None else opener(value)


def _row(names: Iterable[str], values: Iterable[Any]) -> Row:
    row = Row()
    for name, value in zip(names, values, strict=True):
        # A join may give two columns one name. As in the drivers, the first has it.
        row[f"{name} {len(row)}" if name in row else name] = value
    return row


def _dsl(value: Any) -> Any:
    own = own_attributes(value)
    if "meta" not in own:
        return own["_d_"]
    meta = own_attributes(own["meta"])["_d_"]
    return {"_id": meta.get("id"), "_score": meta.get("score"), "_source": own["_d_"]}


def _milvus(hit: Any) -> Any:
    fields = dict(dict.items(hit)) if is_a(hit, dict) else dict(own_attributes(hit).get("data", ()))
    # Older versions have attributes in place of keys.
    return {**fields, "id": fields.get(own_attributes(hit).get("_pk_name") or "id")} if fields else own_attributes(hit)


def _protobuf(message: Any) -> dict[str, Any]:
    """Only the fields that are set, as the others would pass for an empty id and a score of 0."""
    empty: dict[str, Any] = {field.name: [] for field in message.DESCRIPTOR.fields if field.name == "results"}
    return empty | {field.name: value for field, value in message.ListFields()}


_OPENERS: dict[str, Callable[[Any], Any]] = {
    "sqlite3.Row": lambda row: _row(row.keys(), row),
    "asyncpg.Record": lambda row: _row(row.keys(), row),
    "psycopg2.DictRow": lambda row: _row(row.keys(), row),
    "sqlalchemy.Row": lambda row: _row(row._fields, row),
    "sqlalchemy.RowMapping": lambda row: _row(row.keys(), row.values()),
    "elastic_transport.ApiResponse": lambda response: stored(response, "_body"),
    **dict.fromkeys(("elasticsearch.AttrDict", "elasticsearch_dsl.AttrDict", "opensearchpy.AttrDict"), _dsl),
    **dict.fromkeys(("elasticsearch.AttrList", "elasticsearch_dsl.AttrList", "opensearchpy.AttrList"), list),
    "pymilvus.Hit": _milvus,
    # Iterating these would decode every vector that came with the hits.
    "pymilvus.HybridHits": lambda hits: list(list.__iter__(hits)),
    "pinecone.OpenApiModel": lambda model: stored(model, "_data_store"),
    "proto.Message": lambda message: _protobuf(stored(message, "_pb")),
    "google.Message": _protobuf,
    **dict.fromkeys(("proto.Repeated", "google.RepeatedCompositeContainer"), list),
}
"""By a class's library and name."""


@per_class
def _opener(kind: Any) -> Callable[[Any], Any] | None:
    names = (f"{str(each.__module__).partition('.')[0]}.{each.__name__}" for each in kind.__mro__)
    return next((_OPENERS[name] for name in names if name in _OPENERS), None)


def held(value: Any) -> tuple[Any, ...]:
    """The names of the values that it stores. Its class may offer more: see `offered`."""
    if is_a(value, dict):
        return tuple(dict.keys(value))
    names = tuple(own_attributes(value))
    if is_pydantic(type(value)):
        return (*names, *(stored(value, "__pydantic_extra__") or ()))
    return (*names, *getattr(type(value), "_fields", ())) if is_a(value, tuple) else names


@per_class
def offered(kind: Any, names: tuple[str, ...]) -> tuple[str, ...]:
    """Those of the names that an instance may have without storing them."""
    if issubclass(kind, dict):
        return ()
    dynamic = issubclass(kind, Mapping) or has_fallback(kind) or defines(kind, "iloc")
    return tuple(name for name in names if dynamic or defines(kind, name))


def at(value: Any, path: Path, get: Getter = stored) -> Any:
    """What is at the end of a path; None if nothing is, or it cannot be had. `*` takes a dict's first that has it."""
    for place, name in enumerate(path):
        if type(value) in SCALARS:
            return None
        if name == "*":
            found = (at(part, path[place + 1 :], get) for part in (value.values() if type(value) is dict else ()))
            return next((part for part in found if part is not None), None)
        try:
            value = get(opened(value), name)
        except Lazy:
            return None
    return None if callable(value) else value
