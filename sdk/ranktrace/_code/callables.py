"""What a callable stands for: an operator, a function that can be read, or neither."""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from ranktrace._candidates.attributes import defined, is_a, own_attributes
from ranktrace._capture.decorators import TracedOperator, TracedPipeline
from ranktrace._capture.proxy import Proxy, traced_by
from ranktrace._code.source import Definition
from ranktrace._code.values import UNKNOWN, Group, Instance, Known, Partial, Value, step, unordered
from ranktrace._description import Traits

_LIBRARIES = tuple({f"{prefix}/lib" for prefix in (sys.prefix.lower(), sys.base_prefix.lower())})
_CACHED = type(functools.cache(len))


class Arguments(NamedTuple):
    positional: tuple[Value, ...] = ()
    keywords: Mapping[str, Value] = {}
    rest: Value | None = None
    """Any of the values of a `*` or `**` whose members are not known."""

    @property
    def values(self) -> list[Value]:
        return [*self.positional, *self.keywords.values(), *([] if self.rest is None else [self.rest])]


class Target(NamedTuple):
    callee: Any
    """A `TracedOperator`, a `TracedPipeline`, a function, or else the value that could be taken no further."""
    arguments: Arguments


def target(value: Value, arguments: Arguments) -> Target:
    """Through methods, partials, callable objects and caches."""
    for _ in range(16):
        held = value.value if isinstance(value, Known) else None
        if isinstance(value, Partial):
            given = (*value.args, *arguments.positional), {**value.keywords, **arguments.keywords}
            value, arguments = value.callee, Arguments(*given, arguments.rest)
        elif isinstance(value, Instance):
            value = Partial(Known(defined(value.kind, "__call__")), (value,))
        elif held is None:
            break
        elif issubclass(type(held), Proxy):
            value = Known(traced_by(held))
        elif type(held) is FunctionType:
            return Target(_traced(held) or held, arguments)
        elif type(held) is MethodType:
            value = Partial(Known(held.__func__), (Known(held.__self__),))
        elif is_a(held, functools.partial):
            keywords = {name: Known(each, True) for name, each in held.keywords.items()}
            value = Partial(Known(held.func), tuple(Known(each, True) for each in held.args), keywords)
        elif type(held) is _CACHED:
            value = Known(held.__wrapped__)
        elif not is_a(held, type) and type(call := defined(type(held), "__call__")) is FunctionType:
            # A model's `__call__` only runs hooks around its `forward`.
            forward = defined(type(held), "forward") if is_library(call) else None
            if is_library(call) and type(forward) is not FunctionType:
                break
            value = Partial(Known(forward or call), (value,))
        else:
            break
    return Target(value, arguments)


def _traced(function: FunctionType) -> TracedOperator | TracedPipeline | None:
    if not is_ours(function):
        return None
    for cell in function.__closure__ or ():
        held = cell.cell_contents
        found: Any = held.__self__ if type(held) is MethodType else held
        if type(found) in (TracedOperator, TracedPipeline):
            return found  # type: ignore[no-any-return]
    return None


def is_ours(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).partition(".")[0] == "ranktrace"


def is_library(function: FunctionType, application: str | None = None) -> bool:
    """`application` is the package that the pipeline is in, which may itself be installed."""
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    path = function.__code__.co_filename.lower().replace("\\", "/")
    installed = path.startswith((*_LIBRARIES, "<frozen")) or "/site-packages/" in path or "/dist-packages/" in path
    return is_ours(function) or (installed and package != application)


def wrapped_by(callee: Any) -> Any:
    """What a library's decorator wraps, if it says."""
    held = callee.value if isinstance(callee, Known) else callee
    return own_attributes(held).get("__wrapped__") if callable(held) and not is_a(held, type) else None


def bind(node: Definition, arguments: Arguments, default: Callable[[str, ast.expr], Value]) -> dict[str, Value]:
    spec, (positional, keywords, rest) = node.args, arguments
    names = [each.arg for each in (*spec.posonlyargs, *spec.args)]
    defaults = dict(zip(reversed(names), reversed(spec.defaults), strict=False))
    defaults |= {each.arg: value for each, value in zip(spec.kwonlyargs, spec.kw_defaults, strict=True) if value}
    bound, left = dict(zip(names, positional, strict=False)), dict(keywords)
    for name in (*names[len(positional) :], *(each.arg for each in spec.kwonlyargs)):
        if name in left:
            bound[name] = left.pop(name)
        elif rest is not None:
            bound[name] = step([rest], Traits(), "")
        else:
            bound[name] = default(name, defaults[name]) if name in defaults else UNKNOWN
    extra: Sequence[Value] = positional[len(names) :]
    if spec.vararg:
        bound[spec.vararg.arg] = Group(tuple(extra)) if rest is None else unordered([*extra, rest])
    if spec.kwarg:
        named = Group(tuple(left.values()), tuple(left))
        bound[spec.kwarg.arg] = named if rest is None else unordered([*left.values(), rest])
    return bound


def defaults_of(function: FunctionType) -> Callable[[str, ast.expr], Value]:
    code = function.__code__
    given = dict(
        zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    )
    given |= function.__kwdefaults__ or {}
    return lambda name, _: Known(given[name], True) if name in given else UNKNOWN
