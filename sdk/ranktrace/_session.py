"""Recording searches on demand, for evaluation and live replay: every one, whatever the application configured."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import dataclasses
import inspect
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

from ranktrace import _settings
from ranktrace._candidates import shapes
from ranktrace._candidates.attributes import computed
from ranktrace._candidates.fields import candidate
from ranktrace._candidates.memory import Namer
from ranktrace._capture import context
from ranktrace._capture.decorators import run_in
from ranktrace._capture.recorder import start_search
from ranktrace._capture.search import RANDOM, ActiveSearch, Interceptor, new_trace_id
from ranktrace._capture.spec import Spec, name_of
from ranktrace._capture.streams import body_of, is_lazy, settle
from ranktrace._code.describer import Describer
from ranktrace._event_loop import Runner
from ranktrace._lineage import MAX_CANDIDATES, PIPELINE, Call, Input, Ranking, Trace, Wiring

_CLOSING_SECONDS = 2.0
_PAIRS = "list:pair of id"
_OF_RANKING = Wiring(result=Input("return", "untraced", (), _PAIRS), shape=_PAIRS)
_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclasses.dataclass
class _LentLoop:
    loop: asyncio.AbstractEventLoop
    withdrawn: bool = False


_lent: contextvars.ContextVar[_LentLoop | None] = contextvars.ContextVar("ranktrace_lent_loop", default=None)
_kept: list[BackgroundLoop] = []
"""The loop of a notebook's last session. The pipeline's clients outlive a cell, and are still bound to it."""


async def on_this_loop(function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call `evaluate`, `replay` or the like in a thread, and run its async searches on the caller's event loop.

    This is for a pipeline whose clients are bound to that loop, as they are once it has been awaited in a notebook.
    """
    token = _lent.set(lent := _LentLoop(asyncio.get_running_loop()))
    try:
        return await asyncio.to_thread(function, *args, **kwargs)
    finally:
        lent.withdrawn = True
        _lent.reset(token)


class Session:
    """Async pipelines share one event loop for the session, since their clients are bound to it."""

    def __init__(self, *, threaded: bool = False) -> None:
        """`threaded` lets several threads record at once. The loop then runs in a thread of its own."""
        self.strays: list[str] = []
        """Operators that ran outside any trace."""
        self.empty_off_loop: list[str] = []
        """Retrievers that gave nothing in an async search, which could not run on the loop that the caller blocks."""
        self._last: tuple[object, Spec] | None = None
        self._described = Describer(prompt=True)
        self._runner = Runner()
        self._threaded = threaded
        self._keeps_loop = _loop_is_running()
        self._lent = None if self._keeps_loop else _lent.get()
        self._lock = threading.Lock()
        self._background: BackgroundLoop | None = None
        self._awaited: dict[int, Future[None]] = {}

    @property
    def outside(self) -> int:
        return len(self.strays)

    def __enter__(self) -> Session:
        self._pools_were_on = context.installed
        context.follow_threads()
        context.watchers.append(self.strays)
        return self

    def __exit__(self, *exception: object) -> None:
        context.watchers[:] = [strays for strays in context.watchers if strays is not self.strays]
        if not self._pools_were_on:
            context.leave_threads()
        self._runner.close()
        for future in list(self._awaited.values()):
            future.cancel()
        if self._background is None:
            return
        if self._keeps_loop and not _kept and self._background.responds():
            _kept.append(self._background)
        else:
            self._background.close()

    def record(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        query: str,
        run: str | None = None,
        query_id: str | None = None,
        interceptor: Interceptor | None = None,
        candidates: list[tuple[str, Any]] | None = None,
        namer: Namer | None = None,
    ) -> Trace:
        """Run one search. What it raises is in the trace, not raised.

        `candidates` is filled with each raw id that was seen, and the application's object for it or None.
        """
        if self._lent is not None and self._lent.withdrawn:
            raise KeyboardInterrupt  # Whoever awaited this was interrupted, and a thread cannot be.
        last = self._last
        if last is None or last[0] is not function:
            last = self._last = function, Spec("pipeline", name_of(function).replace("#", "")).sign(function)
        spec = last[1]
        traces: list[Trace] = []
        search = _open(spec, spec.bind(args, kwargs), query, traces)
        search.interceptor, search.adopting, search.evaluating = interceptor, True, True
        search.namer = namer
        if candidates is not None:

            def deliver(trace: Trace) -> None:
                traces.append(trace)
                candidates.extend(_candidates(search))

            search.deliver = deliver
        streamed: list[Any] = []
        off_loop = False
        with contextlib.suppress(Exception, context.Stop, SystemExit, asyncio.CancelledError):
            value = _body(settle(*run_in(search.root, function, tuple(args), dict(kwargs))))
            if inspect.iscoroutine(value) or inspect.isasyncgen(value):
                off_loop = self._keeps_loop
                self.wait(_drained(value, streamed))
            elif is_lazy(value):
                streamed.extend(value)
        if candidates is not None:
            candidates.extend(_identified(streamed, search))
        if not traces:
            raise RuntimeError(f"ranktrace could not record the search for query {query_id or query!r}")
        if off_loop:
            lanes = (call for call in traces[0].calls if call.kind == "retrieve" and call.error is None)
            self.empty_off_loop += (call.operator for call in lanes if call.output is None or not call.output.ids)
        return self._described(traces[0])._replace(run=run, query_id=query_id)

    def wait(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run a coroutine on the session's loop."""
        if not self._threaded and self._lent is None and not _loop_is_running():
            return self._runner.run(coroutine, context=contextvars.copy_context())
        thread = threading.get_ident()
        future = self._awaited[thread] = asyncio.run_coroutine_threadsafe(coroutine, self._other_loop())
        try:
            future.result()
        finally:
            self._awaited.pop(thread).cancel()

    def _other_loop(self) -> asyncio.AbstractEventLoop:
        if self._lent is not None:
            return self._lent.loop
        with self._lock:
            if self._background is None:
                with contextlib.suppress(IndexError):
                    if self._keeps_loop and (kept := _kept.pop()).responds():
                        self._background = kept
            self._background = self._background or BackgroundLoop()
            return self._background.loop

    def cancel(self, thread: int) -> None:
        """Cancel the coroutine that a thread is waiting for, if there is one."""
        if (future := self._awaited.get(thread)) is not None:
            future.cancel()


class BackgroundLoop:
    """An event loop in a daemon thread, so that a coroutine which blocks it cannot keep the process alive."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._ended = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="ranktrace-loop", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._ended.wait())

    def responds(self) -> bool:
        """It does not if a coroutine blocks it, or in a forked process."""
        if not self._thread.is_alive():
            return False
        answered = threading.Event()
        self.loop.call_soon_threadsafe(answered.set)
        return answered.wait(_CLOSING_SECONDS)

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self._ended.set)
        self._thread.join(_CLOSING_SECONDS)


def _loop_is_running() -> bool:
    """As it is in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _candidates(search: ActiveSearch) -> Iterator[tuple[str, Any]]:
    lists: dict[int, tuple[Any, Any]] = {}
    for call in (*search.calls, search.root):
        for received in call.lists:
            if received.snapshot:
                yield from ((id, None) for id in received.snapshot[0].ids)
                lists.setdefault(id(received.value), (received.value, received.reader))
        if call.cut is not None:
            yield from ((id, None) for id in call.cut.ids)
        if call.seen is not None:
            yield from ((id, None) for id in call.seen.ids)
            lists[id(call.value)] = call.value, call.spec.reader
    # The application may have changed a list since it was read, so each object is asked for its own id.
    for value, reader in lists.values():
        with contextlib.suppress(Exception):
            yield from _identified(shapes.members(value, reader)[0] or (), search)


def _identified(items: Sequence[Any], search: ActiveSearch) -> Iterator[tuple[str, Any]]:
    # Of the chunks that name only their file, the first that the search saw has the file's id.
    firsts = {f"{file}#{digest}": file for file, digest in search.memory.get("files", {}).items()}
    with contextlib.suppress(Exception):
        for item in items:
            own = candidate(item, computed)[0]
            yield firsts.get(own, own), item


def _body(value: Any) -> Any:
    return body_of(value) or value


async def _drained(value: Any, items: list[Any]) -> None:
    # An exit that reached the loop would stop it for every other search.
    with contextlib.suppress(context.Stop, SystemExit):
        if inspect.iscoroutine(value):
            value = _body(await value)
        if inspect.isasyncgen(value):
            async for item in value:
                items.append(item)
        elif is_lazy(value):
            items.extend(value)


def _open(spec: Spec, bound: Mapping[str, Any], query: str | None, traces: list[Trace]) -> ActiveSearch:
    settings = _settings.settings
    search = start_search(spec, bound, dataclasses.replace(settings, service=_service(settings)))
    search.query = query
    search.values.append(query)
    search.deliver = traces.append
    return search


def ranking_trace(
    name: str,
    ids: list[str],
    scores: Sequence[float | None],
    *,
    run: str | None = None,
    query_id: str | None = None,
    query: str | None = None,
) -> Trace:
    """The trace of a ranking that was made elsewhere, in an unknown time: a pipeline with no operators."""
    settings, now = _settings.settings, time.time_ns()
    name, kept = name.replace("#", ""), settings.redactor.ids(ids[:MAX_CANDIDATES])
    output = Ranking(kept, list(scores[:MAX_CANDIDATES]), len(ids) - len(kept))
    root = Call(
        PIPELINE, name, "pipeline", _OF_RANKING, (), output, None, None, None, now, now, RANDOM.getrandbits(63) + 1
    )
    shown = None if query is None else settings.redactor.text(query)
    trace = Trace(new_trace_id(), f"{RANDOM.getrandbits(128):032x}", _service(settings), name, root, (), 0, shown)
    return trace._replace(query_intact=shown == query, labels=dict(settings.labels) or None, run=run, query_id=query_id)


def _service(settings: _settings.Settings) -> str:
    return "evaluation" if settings.service == "unknown_service" else settings.service
