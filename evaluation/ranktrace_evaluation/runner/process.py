"""Running users' code in a child process that can be killed, with whatever it has started.

The process is started afresh, not forked: a fork of a process that has run threads, as any model has, may deadlock.
Both ends of its pipes are ours, and carry pickles. What it prints goes to stderr.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

from ranktrace.internal import InputError

T = TypeVar("T")
Main = Callable[[IO[bytes], IO[bytes]], None]
"""What a child runs, given the pipes of its requests and of its replies. It must be picklable."""

ENDED = object()
"""Received in place of a reply once the process has ended."""
EXIT_SECONDS = 5.0
"""For the application's exit handlers. Its threads may never end."""
_START = f"import sys; sys.path[:] = sys.argv[1:] or sys.path; del sys.argv[1:]; import {__name__} as p; p._serve()"


class ChildProcess:
    def __init__(self, main: Main, folder: Path, import_path: Sequence[str] = ()) -> None:
        """Returns without waiting for `main`. `folder` is its working folder; `import_path` replaces its sys.path."""
        # -P: a project's own `queue.py` must not stand in for the one that we import.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, *import_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,
            start_new_session=True,
        )
        assert self._process.stdin is not None
        self._requests = self._process.stdin
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(self._process.stdout,), daemon=True).start()
        self.send(main)

    def send(self, message: object) -> None:
        # If it has died, `receive` says so.
        with contextlib.suppress(OSError, ValueError):
            write(self._requests, message)

    def receive(self, timeout: float | None = None) -> Any:
        """The next reply, or `ENDED`. Raises TimeoutError."""
        try:
            return self._replies.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError from None

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def stop(self, grace: float = 0.0) -> int:
        """Kill it unless it ends within `grace` seconds. Returns its exit code, or minus the signal that ended it."""
        try:
            if grace:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(grace)
        finally:
            if self._process.returncode is None:
                _kill(self._process.pid)
        code = self._process.wait()
        with contextlib.suppress(OSError):
            self._requests.close()
        return code

    def _listen(self, pipe: IO[bytes]) -> None:
        try:
            with pipe, contextlib.suppress(EOFError, pickle.UnpicklingError):
                while True:
                    self._replies.put(pickle.load(pipe))
        finally:
            self._replies.put(ENDED)


def write(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _kill(leader: int) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)


def _serve() -> None:
    """The child's whole life. The pipes are moved aside, so that users' code can neither read nor print to them."""
    requests, replies = os.fdopen(os.dup(0), "rb", closefd=False), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    with contextlib.suppress(EOFError, BrokenPipeError), replies:
        pickle.load(requests)(requests, replies)


cancelled: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("cancelled", default=None)
"""Setting the event ends the process that `call_in_process` is waiting for in this context."""


def call_in_process(job: Callable[[], T], folder: Path, timeout: float = math.inf) -> T:
    """Run one picklable job in a process of its own, with `folder` as its working folder."""
    stop, deadline = cancelled.get(), time.monotonic() + timeout
    child = ChildProcess(functools.partial(_run_job, job), folder)
    reply = None
    try:
        while reply is None:
            if stop and stop.is_set():
                raise InputError("the call was cancelled.")
            if time.monotonic() > deadline:
                raise InputError(f"your code had not finished after {timeout:g} s. Give a longer timeout.")
            # A process that it forked may hold the pipe open after it has ended.
            exited = child.has_exited()
            try:
                reply = child.receive(EXIT_SECONDS if exited else 0.02)
            except TimeoutError:
                reply = ENDED if exited else None
    finally:
        status = child.stop(0 if reply is None else EXIT_SECONDS)
    if reply is ENDED:
        raise InputError(f"your code ended its process, with status {status}. Run it by itself to see why.")
    result: T
    result, refusal = reply
    if refusal is not None:
        raise InputError(refusal)
    return result


def _run_job(job: Callable[[], object], requests: IO[bytes], replies: IO[bytes]) -> None:
    threading.Thread(target=_die_with_parent, args=(requests.fileno(),), daemon=True).start()
    # Cached bytecode is trusted by size and second, so it would hide a quick edit from `k=10` to `k=20`.
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    try:
        write(replies, (job(), None))
    except InputError as error:
        write(replies, (None, str(error)))
    except Exception as error:
        traceback.print_exc()
        write(replies, (None, f"{type(error).__name__}: {error}. The traceback is on stderr."))


def _die_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    _kill(os.getpid())
