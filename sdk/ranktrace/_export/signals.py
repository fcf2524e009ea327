"""Puts off the default action of the signals that stop a process until its searches are saved.

A signal that the application handles or ignores is never touched, and `signal.signal` and `signal.getsignal` go on
reporting SIG_DFL. The kernel sees no change before a process's first search. From then on a signal reaches:

1. a Python handler, which stops the main thread where it is;
2. a thread, for when the main thread is in C code or `configure` could not set a handler;
3. the watchdog, for when C code holds the interpreter lock and no Python can run at all.

The last two hear of it through a socket that `faulthandler` writes to. Unlike `signal.set_wakeup_fd`, which event loops
need, that is for one signal only and can be set from any thread.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import contextlib
import faulthandler
import os
import select
import signal
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ranktrace import _threads

if TYPE_CHECKING:
    from ranktrace._export.watchdog import Watchdog

_SAVING_SECONDS = 10.0
"""Allowed for writing to disk, on top of the wait for the collector."""

_plain_signal, _plain_getsignal = _signal.signal, _signal.getsignal
_lock = threading.RLock()
_forking = threading.local()
_stops: dict[int, _StopSignal] = {}
_end: Callable[[Callable[[], None]], None]
_seconds = 0.0
_watching = False


def install(end: Callable[[Callable[[], None]], None], seconds: float) -> None:
    """`end` saves the searches, waiting up to `seconds` for a collector, and then calls its argument."""
    global _end, _seconds
    _end, _seconds = end, seconds
    if os.name != "posix":
        return
    with _lock, contextlib.suppress(ImportError, OSError):  # Python can be built without ctypes.
        if not _stops:
            _stops.update({number: _StopSignal(number) for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)})
            # The `signal` module calls these, so a name that was imported from it earlier is covered too.
            _signal.signal, _signal.getsignal = _set_handler, _get_handler
            os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
        for stop in _stops.values():
            stop.prepare()


def watch() -> None:
    """This process now has searches to lose."""
    global _watching
    with _lock:
        _watching = True
        for stop in _stops.values():
            stop.catch()


def release() -> None:
    """Nothing is left to save. A signal that has come meanwhile ends the process now."""
    for stop in _stops.values():
        stop.restore()
        if stop.arrived():
            stop.kill()


@dataclass
class _File:
    descriptor: int

    def fileno(self) -> int:
        return self.descriptor

    def flush(self) -> None:
        """Nothing is buffered."""


class _StopSignal:
    """One signal."""

    def __init__(self, number: int) -> None:
        from ranktrace._export import watchdog

        self._native = watchdog
        self._number = number
        self._python_handler = 0
        """The address of the C function through which Python calls its handlers, while ours is the one for this."""
        self._caught = 0
        """The address of the handler that we gave the kernel."""
        self._registered: Callable[[], _File | None] = lambda: None
        """Only `faulthandler` holds the file, so it is gone once the application has registered its own."""
        self._sockets: list[int] = []
        self._watchdog: Watchdog | None = None
        self._made: tuple[int, int] | None = None

    def prepare(self) -> None:
        """Give Python our handler, which only the main thread may do, but leave the kernel its default."""
        if _get_handler(self._number) == signal.SIG_DFL and not self._native.handler(self._number):
            with contextlib.suppress(ValueError):
                _plain_signal(self._number, _on_signal)
                self._python_handler = self._native.set_handler(self._number, 0)

    def catch(self) -> None:
        # The first process of a container has no default action to put off.
        if self._native.handler(self._number) or os.getpid() == 1:
            return
        try:
            if not self._sockets:
                self._listen()
        except (OSError, RuntimeError):  # Out of descriptors or threads.
            return
        chain = _plain_getsignal(self._number) is _on_signal
        faulthandler.unregister(self._number)
        self._native.set_handler(self._number, self._python_handler if chain else 0)
        faulthandler.register(self._number, file := _File(self._sockets[1]), all_threads=False, chain=chain)
        self._registered = weakref.ref(file)
        self._caught = self._native.handler(self._number)

    def restore(self) -> None:
        if (caught := self._caught) and self._registered():
            self._caught = 0
            ours = self._native.handler(self._number) == caught
            with self._native.handler_kept(self._number):  # C code may have set its own since.
                faulthandler.unregister(self._number)
            if ours:
                self._native.set_handler(self._number, 0)

    def forget(self) -> None:
        """In a forked child: the sockets and the threads are its parent's."""
        self.restore()
        while self._sockets:
            with contextlib.suppress(OSError):
                os.close(self._sockets.pop())
        self._watchdog = None

    def arrived(self, timeout: int | None = 0) -> bool:
        made, poll = self._made, select.poll()
        with contextlib.suppress(IndexError, OSError):
            poll.register(reader := self._sockets[0], select.POLLIN)
            # The application may have closed every descriptor since, or forked with greenlets for threads.
            return bool(poll.poll(timeout)) and _identity(reader) == made
        return False

    def end(self) -> None:
        if self._watchdog:
            self._watchdog.allow(_seconds + _SAVING_SECONDS)
        _end(self.kill)

    def kill(self) -> None:
        self._native.set_handler(self._number, 0)
        os.kill(os.getpid(), self._number)

    def _listen(self) -> None:
        # Datagrams, so that closing one end does not wake the reader; from `_socket`, which gevent leaves blocking.
        reader, writer = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        reader.setblocking(True)
        writer.setblocking(False)
        self._made, self._sockets = _identity(reader.fileno()), [reader.detach(), writer.detach()]
        try:
            _threads.start("ranktrace-signal", self._wait)
        except RuntimeError:
            self.forget()
            raise
        self._watchdog = self._native.Watchdog(self._sockets[0], self._number)

    def _wait(self) -> None:
        if self.arrived(timeout=None):
            self.end()


def _identity(descriptor: int) -> tuple[int, int]:
    return os.getpid(), os.fstat(descriptor).st_ino


def _on_signal(number: int, frame: object) -> None:
    _stops[number].end()


def _get_handler(number: int, /) -> Any:
    handler = _plain_getsignal(number)
    return _signal.SIG_DFL if handler is _on_signal else handler


def _set_handler(number: int, handler: Any, /) -> Any:
    """A server that has shut down may restore the default and raise the signal again, as uvicorn does."""
    if (stop := _stops.get(number)) is None:
        return _plain_signal(number, handler)
    with _lock:
        previous = _get_handler(number)
        _plain_signal(number, handler)
        stop.restore()
        stop.prepare()
        if _watching:
            stop.catch()
        return previous


def _before_fork() -> None:
    """Until the child has let go of its parent's sockets, a signal meant for it would stop the parent."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _stops)


def _after_fork() -> None:
    if (mask := vars(_forking).pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    global _lock, _watching
    _lock, _watching = threading.RLock(), False
    for stop in _stops.values():
        stop.forget()
        stop.prepare()
    _after_fork()
