"""Which search, and which call within it, the running code belongs to."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ranktrace import _health, _settings
from ranktrace._capture.search import Frame, current_frame


class Stop(BaseException):
    """Ends a live replay's search before it generates an answer. It is no error, and `except Exception` lets it by."""


class _Transparent(Frame):
    __slots__ = ()

    def enter(self) -> Any:
        return None

    def leave(self, token: Any) -> None:
        pass


class Unsampled(Frame):
    """A search that is not recorded, so that its operators are not counted as outside any."""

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

watchers: list[list[str]] = []
"""Each open session's list of the operators that ran outside any trace."""


def outside_trace(name: str) -> None:
    if _settings.settings.submit is not None:
        _health.count("outside_trace")
    for outside_calls in watchers:
        outside_calls.append(name)


_patched = False
installed = False


def follow_thread_pools() -> None:
    global _patched, installed
    installed = True
    if _patched:
        return
    _patched = True
    plain_submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @functools.wraps(plain_submit)
    def submit(self: ThreadPoolExecutor, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        frame = current_frame.get()
        if frame is None or not installed:
            return plain_submit(self, fn, *args, **kwargs)
        return plain_submit(self, _run_in, frame, fn, args, kwargs)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign,assignment]


def leave_thread_pools() -> None:
    # The wrapper stays, idle: another library may have wrapped it since.
    global installed
    installed = False


def _run_in(frame: Frame, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Only our own variable and span cross over. The application's context variables behave as they did without us.
    token = frame.enter()
    try:
        return fn(*args, **kwargs)
    finally:
        frame.leave(token)
