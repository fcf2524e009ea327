"""What `signals` needs of the C library: the kernel's view of a signal, and a thread that needs no interpreter."""

from __future__ import annotations

import contextlib
import ctypes
import socket
from collections.abc import Iterator
from ctypes import c_int, c_long, c_size_t, c_void_p

from ranktrace._threads import signals_blocked

GRACE_SECONDS = 1
_STACK_BYTES = 64 << 10
_STRUCT_BYTES = 8 << 10
"""More than a `struct sigaction` or a `ucontext_t` takes on any system."""

_libc = ctypes.CDLL(None)
_libc.signal.argtypes, _libc.signal.restype = [c_int, c_void_p], c_void_p
_libc.calloc.argtypes, _libc.calloc.restype = [c_size_t, c_size_t], c_void_p


def handler(number: int) -> int:
    """The address of a signal's handler, or 0 for the default action."""
    return c_void_p.from_buffer(_action(number)).value or 0


def set_handler(number: int, address: int) -> int:
    """Returns the previous one. Any thread may call it."""
    return _libc.signal(number, address) or 0


@contextlib.contextmanager
def handler_kept(number: int) -> Iterator[None]:
    action = _action(number)
    yield
    _libc.sigaction(number, action, None)


def _action(number: int) -> ctypes.Array[ctypes.c_char]:
    action = ctypes.create_string_buffer(_STRUCT_BYTES)
    _libc.sigaction(number, None, action)
    return action


class _UContext(ctypes.Structure):
    """How glibc's `ucontext_t` begins."""

    _fields_ = (("flags", c_long), ("link", c_void_p), ("stack", c_void_p), ("mode", c_int), ("size", c_size_t))


class Watchdog:
    """Gives a signal its default action `GRACE_SECONDS` after a socket becomes readable, even if Python cannot run.

    Its thread runs C library calls only, each linked to the next by makecontext(3). Without glibc there is no thread.
    """

    def __init__(self, descriptor: int, number: int) -> None:
        self._extra = c_long()
        if not hasattr(_libc, "gnu_get_libc_version") or ctypes.sizeof(c_void_p) != 8:
            return
        # Never freed: the thread outlives the interpreter.
        timespec, byte = _allocate(16), _allocate(1)
        self._extra = c_long.from_address(timespec)
        calls = [
            (_libc.recv, descriptor, byte, 1, socket.MSG_PEEK),
            (_libc.sleep, GRACE_SECONDS),
            (_libc.nanosleep, timespec, 0),
            (_libc.signal, number, 0),
            (_libc.kill, _libc.getpid(), number),
            (_libc.pause,),
        ]
        # The contexts and the thread take this mask, so that no signal cuts a call short.
        with signals_blocked():
            following = None
            for function, *arguments in reversed(calls):
                context = _UContext.from_address(_allocate(_STRUCT_BYTES))
                if _libc.getcontext(ctypes.byref(context)):
                    return
                context.link, context.stack, context.size = following, _allocate(_STACK_BYTES), _STACK_BYTES
                _libc.makecontext(ctypes.byref(context), function, len(arguments), *map(c_long, arguments))
                following = ctypes.addressof(context)
            _libc.pthread_create(ctypes.byref(c_void_p()), None, _libc.setcontext, c_void_p(following))

    def allow(self, seconds: float) -> None:
        """Python is running, and needs this much longer."""
        self._extra.value = int(min(seconds, 1e9))


def _allocate(size: int) -> int:
    if not (address := _libc.calloc(1, size)):
        raise OSError("out of memory")
    return int(address)
