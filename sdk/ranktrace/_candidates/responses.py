"""The hits in a search client's whole response."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ranktrace._candidates import scores, tables
from ranktrace._candidates.attributes import defines, is_a, is_read_once
from ranktrace._candidates.clients import ALONE, CLIENTS, Client, Path
from ranktrace._candidates.fields import is_id, split
from ranktrace._candidates.records import SCALARS, at, held, offered, opened

_REQUEST = frozenset({"query", "question", "queries", "top_k", "top_n", "k", "filter", "filters", "answer"})
"""Fields of a request or of a pipeline's state. Beside them, `documents` or `data` is no engine's answer."""

_PLACES: dict[str, list[tuple[Path, Client]]] = {}
for _client in CLIENTS:
    for _path in _client.hits.split() or _client.columns.split()[:1]:
        _PLACES.setdefault(_path.partition("/")[0], []).append((tuple(_path.split("/")), _client))
_HEADS = tuple(_PLACES)


def hits(response: Any) -> list[Any] | None:
    """None if it is no response that we know, or if two of its lists could be the hits."""
    found = None
    for each in _lists(opened(response)):
        if found and each and each is not found and list(map(id, each)) != list(map(id, found)):
            return None
        found = found or each
    return found


def _lists(response: Any) -> Iterator[list[Any]]:
    kind = type(response)
    # A pager passes on the fields of its first page, and iterating it fetches more.
    if kind in SCALARS or is_read_once(kind) or defines(kind, "pages") or is_a(response, type):
        return
    names = response.keys() if kind is dict else held(response)
    # A property beside the stored list gives that list again, or an empty one after an error.
    heads = [head for head in _HEADS if head in names] or offered(kind, _HEADS)
    for path, client in (place for head in heads for place in _PLACES[head]):
        marked = any(len(names) == 1 if mark == ALONE else mark in names for mark in client.marks.split())
        if client.columns:
            if (rows := _rows(response, client.columns.split(), marked)) is not None:
                yield rows
                return
        elif (found := _follow(response, path)) is None or (found and not _is_record(found[0])):
            pass
        elif not client.marks or marked or (found and _REQUEST.isdisjoint(names) and _is_scored(found[0])):
            yield found
    # Vespa leaves out the list when it is empty.
    empty = (("root", "fields", "totalCount"), ("json", "root", "fields", "totalCount"))
    if any(path[0] in names and type(count := at(response, path)) is int and not count for path in empty):
        yield []


def _follow(value: Any, path: Path) -> list[Any] | None:
    if "*" not in path:
        found = opened(at(value, path))
        return found if type(found) is list else list(found) if type(found) is tuple else None
    star = path.index("*")
    if star == len(path) - 1:
        named = at(value, path[:star])
        return _follow(named, tuple(named)) if type(named) is dict and len(named) == 1 and "*" not in named else None
    groups = _follow(value, path[:star])
    lists = [_follow(group, path[star + 1 :]) for group in groups or ()]
    return None if groups is None or None in lists else [hit for each in lists for hit in each or ()]


def _is_record(item: Any) -> bool:
    """Bare values are more often a filter's, or an answer's."""
    return type(item) not in SCALARS and not is_id(item)


def _is_scored(item: Any) -> bool:
    return any(map(scores.is_known, split(item)[1]))


def _rows(response: Any, names: list[str], marked: bool) -> list[dict[str, Any]] | None:
    """Ids with no scores beside them are a filter, or documents to be added."""
    ids, numbers, *rest = [tables.values(at(response, (name,))) for name in names]
    if ids is None or (numbers is None and not marked):
        return None
    keys = ("id", "distance" if names[1] == "distances" else "score", "text", "metadata")
    columns: Mapping[str, list[Any]] = {k: c for k, c in zip(keys, (ids, numbers, *rest), strict=False) if c}
    if any(len(column) != len(ids) for column in columns.values()):
        return None
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
