"""Keeping a `candidates=` function from using up the application's iterators or filling its cached properties."""

from __future__ import annotations

import copy
import io
import itertools
import operator
from collections.abc import Iterable, Iterator
from types import FunctionType, GeneratorType, ModuleType, NoneType
from typing import Any

from ranktrace._attributes import Lazy, View, defines, is_a, is_pydantic, own_attributes, per_class, unwrapped

_LEAVES = frozenset({str, bytes, int, float, bool, NoneType, type, ModuleType, FunctionType, itertools.count})
_DEPTH, _WIDTH = 4, 32
"""How far into a result, and at how many parts of each object, to look for iterators."""


@per_class
def is_read_once(kind: Any) -> bool:
    return any(defines(kind, name) for name in ("__next__", "__anext__", "fetchone"))


def shielded(value: Any, *, made_here: bool = False) -> Any:
    """The value, or if it holds iterators a view of it that raises `Lazy` when one is used.

    `made_here` is for what the function returned, which may be an iterator of its own.
    """
    kind = type(value)
    if made_here:
        if kind is View and is_read_once(type(unwrapped(value))):
            raise Lazy
        if kind.__module__ in ("builtins", "itertools"):
            return value
    # What can be iterated and has no length, such as an ORM's query, does its work when it is iterated.
    if is_read_once(kind) or (defines(kind, "__iter__") and not (defines(kind, "__len__") or is_pydantic(kind))):
        raise Lazy
    return _shield(_uncached(value, _DEPTH))


def _uncached(value: Any, depth: int) -> Any:
    """The value, with a copy in place of each object in its lists and dicts that has a cached property."""
    kind = type(value)
    if kind in _LEAVES or not depth:
        return value
    if kind is dict:
        parts = {key: _uncached(part, depth - 1) for key, part in itertools.islice(value.items(), _WIDTH)}
        return value if all(map(operator.is_, parts.values(), value.values())) else value | parts
    if kind in (list, tuple):
        alike = all(_uncached(part, depth - 1) is part for part in _parts(value))
        return value if alike else kind(_uncached(part, depth - 1) for part in value)
    return copy.copy(value) if _caches(kind) else value


@per_class
def _caches(kind: Any) -> bool:
    members = [member for each in kind.__mro__ for member in vars(each).values()]
    # A copy that is collected would close what the original still uses.
    return any(type(member).__name__ == "cached_property" for member in members) and not defines(kind, "__del__")


def _shield(value: Any) -> Any:
    if not _holds_iterator(value, _DEPTH):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_shield, value))
    if type(value) is dict:
        return {key: _shield(part) for key, part in value.items()}
    return View(value, _shield)


def _holds_iterator(value: Any, depth: int) -> bool:
    kind = type(value)
    if kind in _LEAVES:
        return False
    if is_read_once(kind):
        spent = value.gi_frame is None if kind is GeneratorType else is_a(value, io.IOBase) and value.closed
        return not spent
    return depth > 0 and any(_holds_iterator(part, depth - 1) for part in _parts(value))


def _parts(value: Any) -> Iterator[Any]:
    parts: Iterable[Any]
    if is_a(value, list | tuple):
        # The items of a long list are alike.
        each = (list if is_a(value, list) else tuple).__iter__(value)
        parts = list(itertools.islice(each, 9))
        parts = parts if len(parts) < 9 else parts[:1]
    else:
        parts = dict.values(value) if is_a(value, dict) else own_attributes(value).values()
    return itertools.islice(parts, _WIDTH)
