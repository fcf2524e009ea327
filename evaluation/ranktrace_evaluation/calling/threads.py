"""A time-out for a callable that lives in this process, and so cannot be killed."""

from __future__ import annotations

import contextvars
import ctypes
import queue
import threading
from concurrent.futures import Future, wait

from ranktrace._session import Session
from ranktrace_evaluation.calling.answering import Attempt, Caller, timed_out
from ranktrace_evaluation.cases import Case

_GRACE_SECONDS = 0.25

_Jobs = queue.SimpleQueue[tuple[Case, Future[Attempt]] | None]


class _Interrupt(BaseException):
    """Raised inside a call that is out of time. `except Exception` lets it by."""


class Watched:
    """Calls from one daemon thread, which is replaced after a time-out."""

    def __init__(self, caller: Caller, session: Session, timeout: float) -> None:
        self._caller, self._session, self._timeout = caller, session, timeout
        self._running: tuple[threading.Thread, _Jobs] | None = None
        self.abandoned = 0
        """Calls that did not stop when told to."""

    def __call__(self, case: Case) -> Attempt:
        if self._running is None:
            jobs, guarded, context = _Jobs(), threading.Event(), contextvars.copy_context()
            thread = threading.Thread(target=context.run, args=(self._serve, jobs, guarded), daemon=True)
            thread.start()
            guarded.wait()
            self._running = thread, jobs
        thread, jobs = self._running
        future: Future[Attempt] = Future()
        jobs.put((case, future))
        if wait([future], self._timeout).done:
            attempt = future.result()
            # A C call that holds the interpreter's lock keeps this thread from waking in time.
            root = attempt.query.trace and attempt.query.trace.root
            if not root or root.milliseconds <= self._timeout * 1000:
                return attempt
        else:
            assert thread.ident is not None
            self._session.cancel(thread.ident)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(_Interrupt))
            self.close()
            thread.join(_GRACE_SECONDS)
            self.abandoned += thread.is_alive()
        return Attempt(case.answered(None, timed_out(self._timeout)), transient=True)

    def close(self) -> None:
        if self._running is not None:
            self._running[1].put(None)
            self._running = None

    def _serve(self, jobs: _Jobs, guarded: threading.Event) -> None:
        """An interruption may be sent only once `guarded` is set, and is sent before the jobs are ended."""
        try:
            guarded.set()
            for case, future in iter(jobs.get, None):
                try:
                    future.set_result(self._caller(case))
                except (Exception, KeyboardInterrupt) as error:
                    future.set_exception(error)
            # One that came just after its call had returned is raised at the next call of Python code, which is this.
            guarded.is_set()
        except _Interrupt:
            pass
