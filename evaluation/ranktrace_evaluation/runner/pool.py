"""Choosing where a target runs: here, in threads, in worker processes, or behind a URL.

The process is started afresh, not forked: a fork of a process that has run threads, as any model has, may deadlock.
Both ends of its pipes are ours, and carry pickles.
"""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import inspect
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from ranktrace import Redaction
from ranktrace.internal import (
    InputError,
    Redactor,
    Session,
    Settings,
    current_settings,
    use_settings,
)
from ranktrace_evaluation import fingerprint
from ranktrace_evaluation.diagnosis.explain import counted
from ranktrace_evaluation.runner.attempts import (
    Attempt,
    Caller,
    CallOptions,
    QueryRunner,
    ThreadWithTimeout,
    seed_generators,
    timed_out,
)
from ranktrace_evaluation.runner.cases import Case
from ranktrace_evaluation.runner.target import Profile, Target
from ranktrace_evaluation.runs import Execution, listing

_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from ranktrace_evaluation.calling.workers import serve; serve()"
)
_EXIT_SECONDS = 5.0
_ENDED = object()


@dataclass(frozen=True)
class Setup:
    spec: str
    folder: Path
    terms: CallOptions
    timeout: float
    settings: bytes
    """From `portable_settings`."""


def portable_settings() -> bytes | None:
    """This process's redaction, labels and fingerprints, which a worker must keep to. None if they cannot be sent."""
    settings = current_settings()
    redaction = settings.redactor.redaction
    if getattr(redaction.function, "__module__", None) == "__main__":
        return None
    try:
        return pickle.dumps((redaction, settings.service, dict(settings.labels), fingerprint.watches()))
    except (pickle.PicklingError, AttributeError, TypeError):
        return None


class Worker:
    """One thread at a time may call it."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._process: subprocess.Popen[bytes] | None = None
        self._busy = self._closed = False
        self.strays: list[str] = []

    def start(self) -> None:
        """Returns at once, so that several can load side by side."""
        self._busy = True
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self._setup.folder,
            start_new_session=True,
        )
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(process.stdout, self._replies), daemon=True).start()
        self._send(sys.path)
        self._send(self._setup)

    def loaded(self) -> Profile:
        """Loading has no time limit: a model may take minutes."""
        reply = self._replies.get()
        if isinstance(reply, Profile):
            self._busy = False
            return reply
        ending = self._stop()
        raise InputError(reply if isinstance(reply, str) else f"cannot import {self._setup.spec}: {ending}.")

    def __call__(self, case: Case) -> Attempt:
        if self._closed:
            raise InputError("the run was stopped.")
        # Only the worker knows the application's redaction, so it first sends what to store if the call never returns.
        blank = _ENDED
        if self._process is not None:
            blank = self._begin(case)
        if blank is _ENDED:
            self._stop()
            self.start()
            self.loaded()
            blank = self._begin(case)
        if not isinstance(blank, Attempt):
            raise InputError(f"{self._setup.spec} cannot be kept running: {self._stop()} before it was called.")
        try:
            reply = self._replies.get(timeout=self._setup.timeout)
        except queue.Empty:
            self._stop()
            return replace(blank, query=replace(blank.query, error=timed_out(self._setup.timeout)))
        if reply is _ENDED:
            return replace(blank, query=replace(blank.query, error=self._stop()))
        self._busy = False
        attempt: Attempt = reply[0]
        self.strays += reply[1]
        return attempt

    def close(self) -> None:
        self._closed = True
        if (process := self._process) is not None and not self._busy:
            # An idle one may end by itself, and run the application's exit handlers.
            self._send(None)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
        self._stop()

    def _begin(self, case: Case) -> Any:
        self._busy = True
        self._send(case)
        try:
            return self._replies.get(timeout=self._setup.timeout + _EXIT_SECONDS)
        except queue.Empty:
            return _ENDED

    def _send(self, message: object) -> None:
        # If it has died, the listener says so.
        with contextlib.suppress(OSError, ValueError):
            if (process := self._process) is not None and process.stdin is not None:
                _write(process.stdin, message)

    def _stop(self) -> str:
        """Kill it with whatever it started, and say how it ended."""
        process, self._process = self._process, None
        if process is None:
            return "its process was stopped"
        if process.returncode is None and hasattr(os, "killpg"):
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        code = process.wait()
        with contextlib.suppress(OSError):
            assert process.stdin is not None
            process.stdin.close()
        return f"its process died of signal {-code}" if code < 0 else f"its process exited with code {code}"


def _listen(pipe: IO[bytes], replies: queue.SimpleQueue[Any]) -> None:
    try:
        with pipe, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                replies.put(pickle.load(pipe))
    finally:
        replies.put(_ENDED)


def _write(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def serve() -> None:
    """The worker's whole life."""
    setup: Setup = pickle.load(sys.stdin.buffer)
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    with contextlib.suppress(EOFError, BrokenPipeError), replies:
        try:
            target = _load(setup)
        except InputError as error:
            return _write(replies, str(error))
        _write(replies, Profile.of(target))
        with Session() as session:
            answer = QueryRunner(target, session, setup.terms)
            while (case := pickle.load(requests)) is not None:
                _write(replies, Attempt(case.answered(None), transient=True))
                # Should `evaluate` be killed, this ends a hung call in its place. It needs no interpreter lock.
                faulthandler.dump_traceback_later(setup.timeout + _EXIT_SECONDS, exit=True, file=nowhere)
                attempt = answer(case)
                faulthandler.cancel_dump_traceback_later()
                _write(replies, (attempt, session.strays[:]))
                session.strays.clear()


def _load(setup: Setup) -> Target:
    with adopted(setup.settings):
        seed_generators(setup.terms.seed)
        return Target.load(setup.spec, k=setup.terms.k, depth=setup.terms.depth, folder=setup.folder)


@contextlib.contextmanager
def adopted(settings: bytes) -> Iterator[None]:
    """Take on another process's `portable_settings`. Code loaded within may replace its redaction, not end it."""
    try:
        redaction, service, labels, watches = pickle.loads(settings)
    except Exception as error:  # Reading a function imports its module, which may raise anything.
        raise InputError(
            f"a worker cannot import Redaction(function=...): {type(error).__name__}: {str(error).rstrip('.')}. Keep "
            "it in a module of the project, or of an installed package."
        ) from None
    fingerprint.join(watches)
    use_settings(Settings(service=service, redactor=Redactor(redaction), labels=labels))
    yield
    if redaction != Redaction() and current_settings().redactor.redaction == Redaction():
        use_settings(dataclasses.replace(current_settings(), redactor=Redactor(redaction)))


@dataclass(frozen=True)
class CallerPool:
    profile: Profile
    callers: Sequence[Caller]
    """One for each query that may be in flight."""
    strays: Sequence[list[str]] = ()
    target: Target | None = None
    """If it is a callable that this process has loaded."""
    address: str | None = None
    watched: Sequence[ThreadWithTimeout] = field(default=())

    def warnings(self) -> Iterator[str]:
        if strays := [name for names in self.strays for name in names]:
            yield (
                f"{counted(len(strays), 'operator call')} ({listing(strays, 3)}) ran outside the search's "
                "trace, so their work shows as untraced. A bare thread needs "
                "`threading.Thread(target=contextvars.copy_context().run, args=(function, ...))`."
            )
        if abandoned := sum(each.abandoned for each in self.watched):
            yield (
                f"{counted(abandoned, 'call')} timed out and could not be stopped, which may have slowed later ones. "
                "Name the callable as 'MODULE:CALLABLE', and it runs in a process that can be killed."
            )


def is_url(target: object) -> bool:
    return isinstance(target, str) and target.lower().startswith(("http://", "https://"))


@contextlib.contextmanager
def open_crew(
    target: str | Callable[..., Any],
    terms: CallOptions,
    execution: Execution,
    headers: Mapping[str, str],
    fields: Mapping[str, str],
) -> Iterator[CallerPool]:
    with contextlib.ExitStack() as stack:
        if isinstance(target, str) and is_url(target):
            yield _service(stack, target, terms, execution, headers, fields)
        elif isinstance(target, str) and "://" in target:
            raise InputError("a service's URL begins with http:// or https://.")
        elif isinstance(target, str) and execution.timeout and (settings := portable_settings()):
            yield _workers(stack, Setup(target, Path.cwd(), terms, execution.timeout, settings), execution.concurrency)
        else:
            yield _here(stack, target, terms, execution)


def _here(
    stack: contextlib.ExitStack, given: str | Callable[..., Any], terms: CallOptions, execution: Execution
) -> CallerPool:
    seed_generators(terms.seed)
    target = Target.load(given, k=terms.k, depth=terms.depth)
    threaded = execution.concurrency > 1 or execution.timeout is not None
    session = stack.enter_context(Session(threaded=threaded))
    answer = QueryRunner(stack.enter_context(target.settled()) if threaded else target, session, terms)
    crew = CallerPool(Profile.of(target), [answer] * execution.concurrency, [session.strays], target)
    if execution.timeout is None:
        return crew
    watched = [
        stack.enter_context(contextlib.closing(ThreadWithTimeout(each, session, execution.timeout)))
        for each in crew.callers
    ]
    return replace(crew, callers=watched, watched=watched)


def _workers(stack: contextlib.ExitStack, setup: Setup, count: int) -> CallerPool:
    workers = [stack.enter_context(contextlib.closing(Worker(setup))) for _ in range(count)]
    for worker in workers:
        worker.start()
    profiles = [worker.loaded() for worker in workers]
    return CallerPool(profiles[0], workers, [worker.strays for worker in workers])


def _service(
    stack: contextlib.ExitStack,
    url: str,
    terms: CallOptions,
    execution: Execution,
    headers: Mapping[str, str],
    fields: Mapping[str, str],
) -> CallerPool:
    from ranktrace_evaluation.runner.http import Exchange, HttpTarget, exchange

    service = HttpTarget(url, headers, fields, execution.timeout)
    session = stack.enter_context(Session(threaded=execution.concurrency > 1))
    stack.callback(lambda: session.wait(service.close()))
    target = Target(service.search, service.host, inspect.signature(service.search), terms.k or terms.depth)
    answer = QueryRunner(target, session, terms)

    def call(case: Case) -> Attempt:
        token = exchange.set(notes := Exchange())
        try:
            attempt = answer(case)
        finally:
            exchange.reset(token)
        query = replace(attempt.query, timing_ms=notes.timing_ms, index_incomplete=notes.index_incomplete)
        return Attempt(query, attempt.transient and notes.transient, notes.retry_after)

    return CallerPool(Profile.of(target), [call] * execution.concurrency, address=service.address)
