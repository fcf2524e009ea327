"""Making a result in an operator's own shape, after the pattern of one that it returned.

A result is a frame round one or more columns, each with a cell for every candidate. How a cell is made is worked out
from the operator's own cells, and is used only if it gives every one of them.
"""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

from ranktrace.internal import Ranking, Received, shapes, with_score
from ranktrace_replay.live.memo import ATOMS, copied
from ranktrace_replay.live.reach import attributes

_DEEPEST = 5
_MOST_FIELDS = 64
_TOTALS = frozenset({"total", "count", "total_hits", "totalCount", "found", "numFound", "nbHits"})


class ShapeError(Exception):
    """No faithful result can be made."""


class Row(NamedTuple):
    """One candidate of a result."""

    id: str
    item: Any
    """As the operator was given it."""
    place: int
    """Among all that the operator was given."""
    rank: int
    score: float | None


Maker = Callable[[Row], Any]


class Given(NamedTuple):
    """The candidates that a call was given, list after list."""

    lanes: list[Ranking]
    items: list[Any]

    @classmethod
    def of(cls, lists: Sequence[Received]) -> Given:
        given = cls([], [])
        for received in lists:
            value, snapshot = received.value, received.snapshot or shapes.read(received.value, received.reader)
            if snapshot is None or not snapshot[0].complete:
                raise ShapeError("its input cannot be read")
            length = len(snapshot[0].ids)
            items = _cells(value) if _is_column(value, length) else shapes.members(value)[0] or ()
            if length and len(items) != length:
                raise ShapeError("the candidates were not found in its input")
            given.lanes.append(snapshot[0])
            given.items.extend(items[:length])
        return given

    def rows(self, ranking: Ranking, *, last: bool = False) -> list[Row]:
        """With `last`, a candidate that several lanes have is taken from the last of them."""
        ids = list(enumerate(id for lane in self.lanes for id in lane.ids))
        places = {id: place for place, id in (ids if last else ids[::-1])}
        if not places.keys() >= set(ranking.ids):
            raise ShapeError("it returns candidates that it was not given")
        scored = zip(ranking.ids, ranking.scores or [None] * len(ranking.ids), strict=True)
        return [Row(id, self.items[places[id]], places[id], rank, score) for rank, (id, score) in enumerate(scored)]


def is_flat(value: Any, length: int) -> bool:
    """Whether it is a plain list or mapping of that many candidates."""
    return type(value) in (list, dict) and _is_column(value, length)


def emptied(value: Any, length: int) -> Any:
    """A result that has `length` candidates, with none."""
    return _refilled(copied(value), length, 0, lambda column: _like(column, [])) if length else copied(value)


def rebuilt(value: Any, own: Sequence[Row], rows: Sequence[Row], pattern: Pattern) -> Any:
    """A result whose candidates are `own`, with `rows` in their place."""
    if not rows:
        return emptied(value, len(own))
    if not own:
        raise ShapeError("it returned no candidate whose form could be copied")
    return _refilled(
        copied(value),
        len(own),
        len(rows),
        lambda column: _like(column, [*map(pattern.maker(_cells(column), own), rows)]),
    )


def _refilled(value: Any, length: int, new_length: int, fill: Callable[[Any], Any]) -> Any:
    def visit(part: Any, depth: int) -> Any:
        if type(part) in ATOMS or not depth:
            return part
        if _is_column(part, length):
            return fill(part)
        if shapes.holder(type(part)) == "array" and part.ndim == 2 and len(part) == 1:
            return fill(part[0])[None] if part.shape[1] == length else part
        old = parts(part)
        new = {name: visit(each, depth - 1) for name, each in old.items()}
        if all(new[name] is old[name] for name in old):
            return part
        if type(part) is list and len(part) > 1:
            raise ShapeError("it holds several lists")
        for name in _TOTALS.intersection(old):
            if type(old[name]) is int:
                new[name] = new_length
            elif type(old[name]) is dict and "value" in old[name]:
                new[name] = {**old[name], "value": new_length}
        return _assembled(part, new)

    if (result := visit(value, _DEEPEST)) is value:
        raise ShapeError("its candidates were not found in it")
    return result


def _is_column(value: Any, length: int) -> bool:
    sort = shapes.holder(type(value))
    if sort is None or sort == "iterator" or len(value) != length:
        return False
    if sort == "map":
        return all(isinstance(each, Real) for each in value.values())
    if sort == "array":
        return bool(value.ndim == 1 or length > 1 or value.shape[1] > 1)
    if sort != "sequence":
        return True
    # A batch of one, or a pair of columns, may be as long as its own lists by chance.
    return length not in (1, 2) or not any(_holds_column(each, length) for each in value)


def _holds_column(value: Any, length: int) -> bool:
    if shapes.holder(type(value)) in ("array", "column", "frame"):
        return True
    if type(value) is list:
        is_pair = length == 2 == len(value) and type(value[0]) is not type(value[1])
        return (len(value) == length and not is_pair) or (len(value) == 1 and _holds_column(value[0], length))
    return length == 1 and shapes.members(value)[1] in ("response", "batch", "arrays")


def _cells(column: Any) -> list[Any]:
    sort = shapes.holder(type(column))
    if sort == "frame":
        if not hasattr(column, "iloc"):
            raise ShapeError(f"a {type(column).__name__} cannot be made")
        return column.to_dict("records")  # type: ignore[no-any-return]
    if sort == "map":
        return list(column.items())
    return column.tolist() if sort == "array" else list(column)


def _like(column: Any, cells: list[Any]) -> Any:
    kind, sort = type(column), shapes.holder(type(column))
    if sort in ("sequence", "map"):
        return dict(cells) if sort == "map" else kind(cells)
    if not cells:
        return getattr(column, "iloc", column)[:0]
    if sort == "frame":
        return kind(cells)
    if hasattr(column, "new_tensor"):
        return column.new_tensor(cells)
    if kind.__module__ != "numpy":
        raise ShapeError(f"a {kind.__name__} cannot be made")
    import numpy

    return numpy.array(cells, dtype=None if column.dtype.kind == "U" else column.dtype)


def parts(value: Any) -> Mapping[Any, Any]:
    if issubclass(type(value), list | tuple):
        return dict(enumerate(value))
    return value if issubclass(type(value), dict) else {} if callable(value) else attributes(value)


def _assembled(pattern: Any, new: Mapping[Any, Any]) -> Any:
    if issubclass(type(pattern), list | tuple):
        return getattr(type(pattern), "_make", type(pattern))(new.values())
    made = copy.copy(pattern)
    for name, part in new.items():
        if issubclass(type(made), dict):
            made[name] = part
        else:
            object.__setattr__(made, name, part)
    return made


def same(a: Any, b: Any, depth: int = _DEEPEST + 2) -> bool:
    if a is b:
        return True
    if isinstance(a, Real) and isinstance(b, Real):
        if isinstance(a, Integral) or isinstance(b, Integral):
            return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)
        return math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-12)
    if type(a) is not type(b) or not depth:
        return False
    if type(a) not in ATOMS and (left := parts(a)):
        right = parts(b)
        return left.keys() == right.keys() and all(same(left[name], right[name], depth - 1) for name in left)
    with contextlib.suppress(Exception):
        return bool(a.tolist() == b.tolist() if hasattr(a, "tolist") else a == b)
    return False


class Pattern(NamedTuple):
    """Works out how an operator makes its cells."""

    constants: set[Any]
    """Those in its code. Any other text that all its cells share may be shared by chance."""
    positions: bool
    """It answers with places in its input, or with a score for each."""
    rescores: bool
    """What stands in gives its own scores. Otherwise a candidate that keeps its shape is handed on untouched."""

    def maker(self, cells: Sequence[Any], own: Sequence[Row], depth: int = 3) -> Maker:
        first = cells[0]
        for source in self._sources(own[0], first):
            with contextlib.suppress(Exception):
                if all(same(source(row), cell) for row, cell in zip(own, cells, strict=True)):
                    return source
        if type(first) not in ATOMS and depth and (names := parts(first).keys()):
            fields = [parts(cell) if type(cell) is type(first) else {} for cell in cells]
            if all(each.keys() == names for each in fields):
                makers = {name: self.maker([each[name] for each in fields], own, depth - 1) for name in names}
                return lambda row: _assembled(first, {name: make(row) for name, make in makers.items()})
        is_blank = first is None or (type(first) in (list, dict, tuple) and not first)
        is_fixed = is_blank or (type(first) in (str, bool) and first in self.constants)
        if is_fixed and all(same(first, cell) for cell in cells):
            return lambda row: copy.copy(first)
        if any(isinstance(cell, Real) for cell in cells):
            raise ShapeError("it holds numbers that only the operator can work out")
        return partial(_looked_up, {row.id: cell for row, cell in zip(own, cells, strict=True)})

    def _sources(self, row: Row, cell: Any) -> Iterator[Maker]:
        is_whole = isinstance(cell, Integral)
        if self.positions and is_whole:
            yield from (lambda row: row.place, lambda row: row.place + 1)
        if isinstance(cell, Real) and row.score is not None:
            yield _score
            yield from (partial(_score, digits=digits) for digits in range(8, 1, -1))
        if self.rescores and row.score is not None:
            yield lambda row: with_score(row.item, _score(row))
        yield from (lambda row: row.item, (lambda row: int(row.id)) if is_whole else (lambda row: row.id))
        if is_whole:
            yield from (lambda row: row.rank + 1, lambda row: row.rank)
        yield from (partial(_field, path) for path in _paths(row.item, 3))


def _score(row: Row, digits: int | None = None) -> float:
    if row.score is None:
        raise ShapeError("it has scores, and a candidate came with none")
    return row.score if digits is None else round(row.score, digits)


def _paths(item: Any, depth: int) -> Iterator[tuple[Any, ...]]:
    fields = parts(item) if depth and type(item) not in ATOMS else {}
    if len(fields) <= _MOST_FIELDS:
        yield from ((name,) for name in fields)
        yield from ((name, *path) for name, part in fields.items() for path in _paths(part, depth - 1))


def _field(path: tuple[Any, ...], row: Row) -> Any:
    value = row.item
    for name in path:
        if name not in (fields := parts(value)):
            raise ShapeError(f"a candidate came with no {name!r}")
        value = fields[name]
    return value


def _looked_up(cells: Mapping[str, Any], row: Row) -> Any:
    if row.id not in cells:
        raise ShapeError("it holds what the operator looks up for each candidate that it returns")
    return copied(cells[row.id])
