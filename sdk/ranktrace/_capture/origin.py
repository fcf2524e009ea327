"""Where a search's code can be found later. Noting it is cheap, and keeps none of the search's objects alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def weakly(value: Any) -> Callable[[], Any] | None:
    try:
        return weakref.ref(value)
    except TypeError:
        return None


class Origin:
    """Of a function, or of a `with rt.trace` block."""

    __slots__ = ("code", "function", "line", "namespace")

    def __init__(self, function: Any = None) -> None:
        self.function = weakly(function)
        plain = type(function) is FunctionType
        self.code: CodeType | None = function.__code__ if plain else None
        self.namespace: Mapping[str, Any] = function.__globals__ if plain else {}
        self.line: int | None = None
        """Of the block."""

    @classmethod
    def of_block(cls, frame: FrameType) -> Origin:
        origin = cls()
        origin.code, origin.namespace, origin.line = frame.f_code, frame.f_globals, frame.f_lineno
        return origin

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (self.function and self.function(),)


UNREAD, COMPONENT, STOCK_COMPONENT = Origin(), Origin(), Origin()
"""The last two are of what a framework runs: any component, and one of its own classes."""
vouched: set[CodeType] = set()


def vouch(function: F) -> F:
    """For ranktrace's own code that does nothing with results but hand them from one operator to the next."""
    vouched.add(function.__code__)
    return function


class Subject(NamedTuple):
    """What is needed to describe one search."""

    origin: Origin
    owner: Callable[[], Any] | None
    """The pipeline's `self`."""
    operators: list[Origin]
    """By position."""
    differing: tuple[int, ...]
    """As in `Description`."""
    components: Mapping[int | str, bool] | None
    """By `id()`, the frameworks' components that called others or were called by the application, and whether the code
    between those calls is the framework's own. By name, the methods that sent a query which the application built."""
