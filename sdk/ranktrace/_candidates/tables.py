"""Hits that come as columns: the frames and series of pandas, polars and Arrow, and parallel arrays or lists."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ranktrace._candidates import scores
from ranktrace._candidates.attributes import defines, is_a, per_class
from ranktrace._candidates.fields import ID_FIELDS, NAMES, is_id, is_real

ARRAYS = ("array", "column")
_QUERY_COLUMNS = ("qid", "query_id", "query_index")


@per_class
def sort_of(kind: Any) -> str | None:
    """`frame`, `array`, or `column` for an array that has no dimensions. A lazy frame has no length, and is none."""
    libraries = {str(each.__module__).partition(".")[0] for each in kind.__mro__}
    if not defines(kind, "__len__"):
        return None
    frames = {"pandas": "itertuples", "polars": "iter_rows", "pyarrow": "column_names"}
    if any(library in libraries and defines(kind, mark) for library, mark in frames.items()):
        return "frame"
    arrays = {"numpy", "pandas", "torch", "jax", "jaxlib", "cupy", "polars", "pyarrow"}
    if not (libraries & arrays and _lister(kind)):
        return None
    return "array" if defines(kind, "ndim") else "column"


@per_class
def _lister(kind: Any) -> str:
    return next((name for name in ("to_pylist", "tolist", "to_list") if defines(kind, name)), "")


def _listed(array: Any) -> list[Any]:
    return getattr(array, _lister(type(array)))()  # type: ignore[no-any-return]


def length(column: Any) -> int:
    """How many values an array or a list has for one query; 0 if it is for several."""
    if is_a(column, list):
        return len(column[0]) if len(column) == 1 and is_a(column[0], list) else len(column)
    shape = getattr(column, "shape", None)
    if shape is None:
        return len(column)
    return int(shape[-1]) if len(shape) == 1 or (len(shape) == 2 and shape[0] == 1) else 0


def values(column: Any) -> list[Any] | None:
    """Those of an array or a list for one query, which may be a batch of one."""
    if type(column) is not list:
        if sort_of(type(column)) not in ARRAYS or not (
            length(column) or tuple(getattr(column, "shape", (0,))) in _EMPTY
        ):
            return None
        column = _listed(column)
    if column and (is_a(column[0], list) or sort_of(type(column[0])) == "array"):
        return values(column[0]) if len(column) == 1 else None
    return column  # type: ignore[no-any-return]


_EMPTY = ((0,), (1, 0))


def series(array: Any) -> list[tuple[Any, Any]] | None:
    """The ids and scores of a pandas Series that has the ids in its index."""
    if not defines(type(array), "iloc") or getattr(array.dtype, "kind", "") not in ("f", "i"):
        return None
    # Whole numbers may be the ids themselves, in a column taken from a frame.
    if array.name != "count" and not (
        _has_ids(array) and (array.dtype.kind == "f" or scores.is_name(str(array.name or "score")))
    ):
        return None
    return list(zip(array.index.tolist(), array.tolist(), strict=True))


def _has_ids(frame: Any) -> bool:
    """An index of numbers with no name may only count the rows."""
    index = frame.index
    named = index.name is not None and index.name != "rank" and index.inferred_type == "integer"
    return index.nlevels == 1 and index.name not in _QUERY_COLUMNS and (named or index.inferred_type == "string")


def rows(frame: Any) -> list[dict[str, Any]] | None:
    """None for a frame with nothing that we read, or with the hits of several queries."""
    names = frame.column_names if defines(type(frame), "column_names") else frame.columns
    columns = {name: _listed(frame[name]) for name in names if _is_wanted(name) and list(names).count(name) == 1}
    if defines(type(frame), "iloc"):
        for name in filter(_is_wanted, frame.index.names):
            columns.setdefault(name, frame.index.get_level_values(name).tolist())
        if columns.keys().isdisjoint(ID_FIELDS) and _has_ids(frame):
            columns["id"] = frame.index.tolist()
    if any(len(set(columns.get(name, ()))) > 1 for name in _QUERY_COLUMNS):
        return None
    found = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return found if len(found) == len(frame) else None


@lru_cache(maxsize=1024)
def _is_wanted(name: Any) -> bool:
    return isinstance(name, str) and (name in NAMES or name in _QUERY_COLUMNS or scores.is_name(name))


def are_parallel(pair: Sequence[Any]) -> bool:
    return len(pair) == 2 and all(type(each) is list or sort_of(type(each)) in ARRAYS for each in pair)


def neighbours(pair: Sequence[Any]) -> list[tuple[Any, float]] | None:
    """An index's answer to one query: its scores and its ids or documents, in either order. FAISS pads with -1."""
    first, second = map(values, pair)
    if first is None or second is None or len(first) != len(second):
        return None
    for hits, numbers in ((first, second), (second, first)):
        if all(map(is_real, numbers)) and not any(map(is_real, hits)):
            return [each for each in zip(hits, numbers, strict=True) if not (is_id(each[0]) and each[0] == -1)]
    return None
