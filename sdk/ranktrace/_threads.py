"""Background threads that neither take the application's signals nor keep its process alive."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_POLL_SECONDS = 0.1


class _Thread(threading.Thread):
    """One of ours."""


def start(name: str, target: Callable[..., None], *args: Any) -> None:
    with signals_blocked():
        # A child that was forked from another thread has no true main thread.
        forked = not isinstance(threading.main_thread(), threading._MainThread)  # type: ignore[attr-defined]
        if forked and not any(isinstance(thread, _Thread) for thread in threading.enumerate()):
            _Thread(target=_exit_when_alone, name="ranktrace-exit", daemon=True).start()
        _Thread(target=target, args=args, name=name, daemon=True).start()


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """A thread that starts meanwhile keeps this mask. A crash in it still reaches the application's handler."""
    if os.name != "posix":
        yield
        return
    crashes = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
    added = signal.valid_signals() - crashes - signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, added)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, added)


def _exit_when_alone() -> None:
    """Without a main thread a process runs no exit handler, and ends with status 0 once all its threads have."""
    while not all(isinstance(thread, _Thread) for thread in threading.enumerate()):
        time.sleep(_POLL_SECONDS)
    os._exit(0)  # Wrapped, to save first.
