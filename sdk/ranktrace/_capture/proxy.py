"""A traced callable that is no plain function: a callable object, a bound method, a partial or a cached function.

Calling it is traced. In all else it is the original: `isinstance`, attributes, operators, binding and pickling.
"""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from ranktrace._candidates.attributes import defined, defines, per_class

Decorator = Callable[[Any], Any]

_OPERATORS = ("add", "and", "lshift", "matmul", "mod", "mul", "or", "pow", "rshift", "sub", "truediv", "xor")
_SPECIAL = [
    *("aenter", "aexit", "aiter", "anext", "await", "bool", "contains", "delitem", "dir", "enter", "exit", "format"),
    *("ge", "getitem", "gt", "hash", "invert", "iter", "le", "len", "lt", "neg", "next", "repr", "reversed"),
    *("set_name", "setitem", "str"),
    *(side + name for name in _OPERATORS for side in ("", "r", "i")),
]
_OWN = frozenset({"__call__", "__copy__", "__deepcopy__", "__get__", "__reduce__", "__reduce_ex__"})


class _Proxied(NamedTuple):
    original: Any
    traced: Callable[..., Any]
    decorator: Decorator
    """Traces a copy of the original in the same way. It can be pickled."""


def proxy(original: Any, traced: Callable[..., Any], decorator: Decorator) -> Any:
    made: Any = object.__new__(_class_for(type(original)))
    object.__setattr__(made, "parts", _Proxied(original, traced, decorator))
    return made


class Proxy:
    __slots__ = ("__weakref__", "parts")

    def __getattribute__(self, name: str) -> Any:
        original = _parts(self).original
        if name in _OWN:
            return object.__getattribute__(self, name)
        if name == "__wrapped__" and not hasattr(original, name):
            return original
        value = getattr(original, name)
        if type(value) is MethodType and value.__self__ is original and _returns_at_once(value.__func__):
            return MethodType(_forwarding(value.__func__), self)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_parts(self).original, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_parts(self).original, name)

    def __eq__(self, other: object) -> Any:
        return _parts(self).original == (_parts(other).original if isinstance(other, Proxy) else other)

    def __copy__(self) -> Any:
        return _parts(self).decorator(copy.copy(_parts(self).original))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        original = copy.deepcopy(_parts(self).original, memo)
        return memo[id(self)] if id(self) in memo else _parts(self).decorator(original)

    def __reduce_ex__(self, protocol: Any) -> Any:
        original, _, decorator = _parts(self)
        # What is pickled by name is now found under that name in this form.
        name, module = getattr(original, "__qualname__", ""), sys.modules.get(getattr(original, "__module__", ""))
        found: Any = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
        return name if found is self else (decorator, (original,))


_parts: Callable[[Any], _Proxied] = vars(Proxy)["parts"].__get__


def original_of(value: Any) -> Any:
    return _parts(value).original if issubclass(type(value), Proxy) else value


def traced_by(value: Proxy) -> Callable[..., Any]:
    return _parts(value).traced


@per_class
def _class_for(kind: Any) -> type:
    """Python looks special methods up in the class, so that must have just those of the original's."""
    names = [f"__{name}__" for name in _SPECIAL if defines(kind, f"__{name}__")]
    methods: dict[str, Any] = {name: defined(kind, name) and _special(name) for name in names}
    methods |= {
        name: defined(kind, name) for name in ("__attrs_attrs__", "__dataclass_fields__") if defines(kind, name)
    }
    if defines(kind, "__get__") and kind not in (MethodType, functools.partial):
        methods["__get__"] = _bind
    methods["__call__"] = _call_later if inspect.iscoroutinefunction(kind.__call__) else _call
    return type(kind.__name__, (Proxy,), {"__slots__": (), **methods})


def _call(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
    return _parts(self).traced(*args, **kwargs)


async def _call_later(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
    return await _parts(self).traced(*args, **kwargs)


def _bind(self: Any, instance: Any, owner: type | None = None) -> Any:
    original, _, decorator = _parts(self)
    bound = type(original).__get__(original, instance, owner)
    if type(bound) is MethodType and bound.__func__ is original:
        return MethodType(self, bound.__self__)
    return self if bound is original else decorator(bound)


def _special(name: str) -> Callable[..., Any]:
    method = operator.attrgetter(name)
    return lambda self, *args: _kept(self, method(_parts(self).original)(*args))


def _returns_at_once(function: Any) -> bool:
    later = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    return type(function) is FunctionType and not function.__code__.co_flags & later


@functools.lru_cache(maxsize=1024)
def _forwarding(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def forward(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        return _kept(self, method(_parts(self).original, *args, **kwargs))

    return forward


def _kept(self: Proxy, result: Any) -> Any:
    """`model = model.to(device)` must leave it traced."""
    return self if result is _parts(self).original else result
