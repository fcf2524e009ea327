"""Which search, and which call within it, the running code belongs to."""

from __future__ import annotations

import os
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ranktrace import _health, _runtime

if TYPE_CHECKING:
    from ranktrace._search import Search


class Stop(BaseException):
    """Ends a live replay's search before it generates an answer. It is no error, and `except Exception` lets it by."""


class Frame:
    """A call in progress. This base records nothing; no method of any frame raises."""

    __slots__ = ()
    search: Search | None = None

    def enter(self) -> Any:
        """Make this the current frame, until `leave` is given the result."""
        return current.set(self)

    def leave(self, token: Any) -> None:
        current.reset(token)

    def returned(self, value: Any) -> Any:
        return value

    def yielded(self, item: Any) -> None:
        pass

    def stopped(self, exhausted: bool) -> None:
        """The call's stream ended, or was closed early."""

    def failed(self, error: BaseException) -> None:
        pass

    def ended(self) -> None:
        """The call's block was left."""


class _Transparent(Frame):
    __slots__ = ()

    def enter(self) -> Any:
        return None

    def leave(self, token: Any) -> None:
        pass


class Unsampled(Frame):
    """A search that is not recorded, so that its operators are not counted as strays."""

    __slots__ = ("closed",)

    def __init__(self) -> None:
        self.closed = False

    def returned(self, value: Any) -> Any:
        self.closed = True
        return value

    def ended(self, *how: object, **more: object) -> None:
        self.closed = True

    stopped = failed = ended


def is_unsampled(frame: Frame | None) -> bool:
    """A task keeps the frame that it was started in, also after that search has ended."""
    return type(frame) is Unsampled and not frame.closed


TRANSPARENT = _Transparent()
"""Leaves the current frame as it is."""

current: ContextVar[Frame | None] = ContextVar("ranktrace", default=None)
if hasattr(os, "register_at_fork"):
    # A worker that is forked during a search would otherwise stay inside it for life, and record nothing.
    os.register_at_fork(after_in_child=lambda: current.set(None))

watchers: list[list[str]] = []
"""Each open session's list of the operators that ran outside any trace."""


def stray(name: str) -> None:
    if _runtime.settings.submit is not None:
        _health.count("outside_trace")
    for strays in watchers:
        strays.append(name)
