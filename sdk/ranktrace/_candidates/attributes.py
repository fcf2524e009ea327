"""Reading an object without running the application's lazy code or using up its iterators.

A property may query a database or fill a cache. Most only work on what the object holds, and their values are needed.
So a copy of the getter runs on read-only views of the object and of its globals, and ends at its first step that is no
plain read.
"""

from __future__ import annotations

import builtins
import copy
import dis
import hashlib
import io
import itertools
import json
import math
import operator
import os.path
import re
import uuid
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cached_property, lru_cache, partial
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any, NoReturn, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
Getter = Callable[[Any, str], Any]
"""`stored` or `computed`."""

_MISSING = object()
_COMPILED = (MemberDescriptorType, GetSetDescriptorType, type(namedtuple("Row", "field").field))  # type: ignore[attr-defined]
_METHODS = (FunctionType, MethodDescriptorType, classmethod, staticmethod)
_VALUES = frozenset({str, bytes, int, float, bool, NoneType, Decimal, uuid.UUID, date, datetime, timedelta, re.Pattern})
_PURE = (
    *(abs, all, any, bool, dict, enumerate, float, getattr, hasattr, int, len, list, max, min, round, sorted, str, sum),
    *(tuple, zip, hashlib, math, re, json.dumps, json.loads, uuid.UUID, uuid.uuid3, uuid.uuid5),
    *(os.path.basename, os.path.dirname, os.path.join, os.path.splitext),
)
_PURE_IDS = frozenset(map(id, _PURE))
_COPIED = 64
"""A getter gets its own copy of a list or a dict of up to this many items."""
_PYDANTIC_FIELDS = ("__pydantic_extra__", "__pydantic_private__")


class Lazy(BaseException):
    """Only the application's own code can give this value. A getter's `except Exception` must not catch it."""


def per_class(function: F) -> F:
    """Remember what a function finds out about a class."""
    return cast(F, lru_cache(maxsize=4096)(function))


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance`, which would make a lazy proxy load its object to tell its `__class__`."""
    return issubclass(type(value), kinds)


def computed(item: Any, name: str) -> Any:
    """A key or an attribute, as the application would get it; None if there is none."""
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)


def stored(item: Any, name: str) -> Any:
    """What `computed` would give, with no effect on anything. Raises `Lazy` if that cannot be done."""
    if type(item) is dict:
        return item.get(name)
    try:
        return _key(item, name) if is_a(item, Mapping) else _attribute(item, name)
    except (AttributeError, LookupError):
        return None
    except Exception:
        raise Lazy from None


def own_attributes(item: Any) -> Mapping[str, Any]:
    """Its `vars`, or its slots."""
    kind = type(item)
    if type(found := defined(kind, "__dict__")) in _COMPILED:
        return found.__get__(item, kind)  # type: ignore[no-any-return]
    return {name: stored(item, name) for name in _slots(kind)}


@per_class
def _slots(kind: Any) -> list[str]:
    classes = [each for each in kind.__mro__ if "__slots__" in vars(each)]
    return [name for each in classes for name, value in vars(each).items() if type(value) is MemberDescriptorType]


@per_class
def defined(kind: Any, name: str) -> Any:
    """What a class or its bases define under a name, without the binding that `getattr` would do."""
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), _MISSING)


def defines(kind: Any, name: str) -> bool:
    return defined(kind, name) is not _MISSING


def is_pydantic(kind: Any) -> bool:
    return defines(kind, _PYDANTIC_FIELDS[0])


@per_class
def is_plain(kind: Any, name: str) -> bool:
    """Whether `getattr` runs no Python for this name, on an instance that has it."""
    found = defined(kind, name)
    plain = type(found) in _COMPILED or not defines(type(found), "__get__")
    return plain and type(defined(kind, "__getattribute__")) is not FunctionType and not has_fallback(kind)


def has_fallback(kind: Any) -> bool:
    """Whether it has a `__getattr__` of the application's."""
    fallback = defined(kind, "__getattr__")
    return type(fallback) is FunctionType and fallback.__module__ not in ("pydantic.main", "pandas.core.generic")


def _attribute(item: Any, name: str) -> Any:
    kind: Any = type(item)
    found = defined(kind, name)
    if type(found) is property:
        return _run(found.fget, item)
    if type(found) in _COMPILED:
        return found.__get__(item, kind)
    # An ORM keeps the columns that it has loaded there, and a cached property its value.
    if defines(kind, "__dict__") and name in (own := own_attributes(item)):
        return own[name]
    if found is _MISSING:
        return _undeclared(item, name)
    if not defines(type(found), "__get__"):
        return found
    if type(found) in _METHODS:
        return found.__get__(item, kind)
    if is_a(found, property | cached_property):
        return _run(found.fget if is_a(found, property) else found.func, item)
    return _run(_python(found, "__get__"), found, item, kind)


def _undeclared(item: Any, name: str) -> Any:
    kind: Any = type(item)
    for holder in _PYDANTIC_FIELDS if is_pydantic(kind) else ():
        if name in (fields := _attribute(item, holder) or ()):
            return fields[name]  # type: ignore[call-overload]
    if is_plain(kind, name) and not is_pydantic(kind):
        return getattr(item, name)
    try:
        return _run(_python(item, "__getattr__"), item, name) if has_fallback(kind) else _absent(name)
    except Lazy:  # Asked for every name that we know, it cannot be taken to have them all.
        return _absent(name)


def _absent(name: str) -> NoReturn:
    raise AttributeError(name)


def _key(item: Any, key: Any) -> Any:
    if is_a(item, dict):
        if not dict.__contains__(item, key):
            raise KeyError(key)
        return dict.__getitem__(item, key)
    method = defined(type(item), "__getitem__")
    if type(method) is not FunctionType:
        return item[key] if type(item) in (list, tuple) or is_a(item, Mapping | tuple) else _refuse()
    try:
        return _run(method, item, key)
    except Lazy:
        raise KeyError(key) from None


def _python(item: Any, name: str) -> FunctionType:
    return method if type(method := defined(type(item), name)) is FunctionType else _refuse()


def _run(function: Any, *args: Any, **kwargs: Any) -> Any:
    if type(function) is BuiltinFunctionType:  # A getter of a compiled class.
        return function(*args, **kwargs)
    if type(function) is not FunctionType:
        raise Lazy
    if (path := _path(function.__code__)) is not None:
        value = unwrapped(args[0])
        for name in path:
            value = _attribute(value, name)
        return value
    cells = function.__closure__ and tuple(CellType(_view(cell.cell_contents)) for cell in function.__closure__)
    defaults = function.__defaults__ and tuple(map(_view, function.__defaults__))
    copy = FunctionType(function.__code__, _Globals(function.__globals__), None, defaults, cells)
    return unwrapped(copy(*map(_view, args), **{name: _view(value) for name, value in kwargs.items()}))


@lru_cache(maxsize=1024)
def _path(code: CodeType) -> list[str] | None:
    """The names in a getter that is just `return self.a.b`, as most are. Following them is much quicker."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("RESUME", "NOP")]
    first, names, last = steps[0], steps[1:-1], steps[-1]
    simple = code.co_argcount == 1 and first.opname.startswith("LOAD_FAST") and last.opname == "RETURN_VALUE"
    return [step.argval for step in names] if simple and all(step.opname == "LOAD_ATTR" for step in names) else None


class _Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__(__builtins__={"__import__": _refuse})
        self._real = real

    def __missing__(self, name: str) -> Any:
        return _view(self._real[name] if name in self._real else getattr(builtins, name))


def _view(value: Any) -> Any:
    kind = type(value)
    if kind in _VALUES or kind is View or id(value) in _PURE_IDS:
        return value
    if kind in (list, tuple, dict) and len(value) <= _COPIED:
        return _mapped(_view, value)
    if kind.__module__ == "numpy":
        if defines(kind, "__len__"):
            (value := value.view()).flags.writeable = False
        return value
    if kind is type and issubclass(value, BaseException) and value.__module__ == "builtins":
        return value
    return _is_instance if value is isinstance else View(value, _view)


def _mapped(change: Callable[[Any], Any], container: Any) -> Any:
    if type(container) is dict:
        return {key: change(part) for key, part in container.items()}
    return type(container)(map(change, container))


def _is_instance(value: Any, kinds: Any) -> bool:
    return is_a(unwrapped(value), tuple(map(unwrapped, kinds)) if type(kinds) is tuple else unwrapped(kinds))


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise Lazy


def unwrapped(value: Any) -> Any:
    if type(value) in (list, tuple, dict):
        return _mapped(unwrapped, value)
    return _parts(value)[0] if type(value) is View else value


class View:
    """An object that can only be read. What is read from it goes through `wrap`."""

    __slots__ = ("parts",)

    def __init__(self, value: Any, wrap: Callable[[Any], Any]) -> None:
        object.__setattr__(self, "parts", (value, wrap))

    def __getattribute__(self, name: str) -> Any:
        value, wrap = _parts(self)
        if name == "__class__":
            return View
        if name == "get" and is_a(value, dict):
            return lambda key, default=None: self[key] if key in self else default  # noqa: SIM401
        found = _attribute(value, name)
        return View(found, wrap) if type(found) is MethodType else wrap(found)

    def __getitem__(self, key: Any) -> Any:
        value, wrap = _parts(self)
        return wrap(_key(value, key))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function, wrap = _parts(self)
        run: Callable[..., Any] = partial(_run, function)
        if type(function) is MethodType:
            run, function = partial(_run, function.__func__, function.__self__), function.__func__
        return wrap(run(*args, **kwargs)) if type(function) is FunctionType else _refuse()

    def __contains__(self, key: Any) -> bool:
        return key in _container(self)

    def __len__(self) -> int:
        return len(_container(self))

    def __bool__(self) -> bool:
        kind = type(_parts(self)[0])
        return not (defines(kind, "__bool__") or defines(kind, "__len__")) or len(self) > 0

    def __str__(self) -> str:
        value = _parts(self)[0]
        return str(value) if is_a(value, PurePath) or type(value).__module__ == "pydantic.networks" else _refuse()

    __setattr__ = __delattr__ = __setitem__ = __iter__ = __next__ = __eq__ = __hash__ = __repr__ = _refuse


_parts = vars(View)["parts"].__get__


def _container(view: View) -> Any:
    value = _parts(view)[0]
    return value if type(value) in (dict, list, tuple, set, frozenset) else _refuse()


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
        alike = all(_uncached(part, depth - 1) is part for part in _members(value))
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
    return depth > 0 and any(_holds_iterator(part, depth - 1) for part in _members(value))


def _members(value: Any) -> Iterator[Any]:
    parts: Iterable[Any]
    if is_a(value, list | tuple):
        # The items of a long list are alike.
        each = (list if is_a(value, list) else tuple).__iter__(value)
        parts = list(itertools.islice(each, 9))
        parts = parts if len(parts) < 9 else parts[:1]
    else:
        parts = dict.values(value) if is_a(value, dict) else own_attributes(value).values()
    return itertools.islice(parts, _WIDTH)
