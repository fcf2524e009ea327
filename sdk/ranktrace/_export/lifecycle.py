"""This process's exporters, through reconfiguration, fork and exit."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ranktrace._health  # noqa: F401  (its fork hook has to run before the one here)
from ranktrace import _held
from ranktrace._export import signals

if TYPE_CHECKING:
    from ranktrace._export.exporter import Exporter

# One that has been replaced lives on while a search that began under it may still submit.
_exporters: weakref.WeakSet[Exporter] = weakref.WeakSet()
_pid = os.getpid()


def adopt(exporter: Exporter) -> None:
    _exporters.add(exporter)
    _wrap_exits()
    signals.install(_end, sum(each.exit_timeout for each in list(_exporters)))


def flush(timeout: float = 10.0) -> bool:
    """Wait up to `timeout` seconds for the searches recorded so far.

    True only if all were delivered, and none has been dropped since the last flush.
    """
    deadline = time.monotonic() + timeout
    _held.release_all(timeout / 2)
    delivered = [exporter.flush(max(deadline - time.monotonic(), 0.0)) for exporter in list(_exporters)]
    return all(delivered)


def catch_up(spool: Path, timeout: float = 10.0) -> None:
    """Write out the searches that are bound for one store, which this process is about to read."""
    _held.release_all(timeout / 2)
    for exporter in list(_exporters):
        if exporter.store_spool == spool:
            exporter.catch_up(timeout)


def close() -> None:
    _held.release_all()
    for exporter in list(_exporters):
        exporter.close()


def _end(ending: Callable[[], Any]) -> Any:
    """Save what is in memory and then, whatever goes wrong with that, call what ends the process."""
    with contextlib.ExitStack() as stack:
        if os.getpid() == _pid:
            with contextlib.suppress(BaseException):
                _held.release_all()
        # A fork made by C code runs no hook, and what it inherits is its parent's to deliver.
        for exporter in list(_exporters) if os.getpid() == _pid else ():
            with contextlib.suppress(BaseException):
                stack.enter_context(exporter.stopped())
        with contextlib.suppress(Exception):  # gevent forbids even a poll in a signal handler.
            signals.release()
        return ending()


@functools.cache
def _wrap_exits() -> None:
    """These skip atexit. Forked workers end with `os._exit`, whichever library made them; every exec is one of two."""

    def wrap(plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return _end(lambda: plain(*args, **kwargs))

        # So that pickle finds it under its name.
        wrapper.__module__ = "os"
        if plain in os.supports_fd:
            os.supports_fd.add(wrapper)
        return wrapper

    for name in ("_exit", "execv", "execve"):
        setattr(os, name, wrap(getattr(os, name)))


def _after_fork() -> None:
    global _pid
    _pid = os.getpid()
    for exporter in list(_exporters):
        exporter.reset()


_held.watchers.append(signals.watch)
# At import, so that it runs after the application's own handlers, which may search.
atexit.register(_end, lambda: None)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
