"""Making the real calls that `--call` and `--query` ask for, to see which functions take and return candidates."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import dis
import inspect
import math
import os
import re
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from ranktrace.internal import (
    Describer,
    InputError,
    Ranking,
    Settings,
    Trace,
    UnreadableError,
    answer_in,
    candidate,
    context,
    encode_request,
    field_of,
    intercept_settings,
    is_lazy,
    names_query,
    shapes,
)
from ranktrace_cli.integrate.scan import subscript
from ranktrace_cli.project import Project
from ranktrace_evaluation.callables import CallableRef
from ranktrace_evaluation.datasets import Query
from ranktrace_evaluation.formats import ended
from ranktrace_evaluation.runner.process import call_in_process
from ranktrace_evaluation.runner.target import Target

T = TypeVar("T")
TIMEOUT = 300.0
_CALLS_EACH = 20
"""Calls of one function that are looked at. A helper may be called once for each document."""
_MOST_LANES = 32
_WORD = re.compile(r"\w+")
_YIELDS = {dis.opmap["YIELD_VALUE"], dis.opmap["RESUME"]}


@dataclass(frozen=True)
class Probe:
    call: str
    queries: tuple[str, ...]
    timeout: float = TIMEOUT
    confined_to: Project | None = None

    @classmethod
    def of(
        cls, call: str | None, queries: Sequence[str], timeout: float, confined_to: Project | None = None
    ) -> Probe | None:
        if bool(call) != bool(queries):
            raise InputError("a call and its queries go together, as in --call app:search --query 'reset password'.")
        if not 0 < timeout < math.inf:
            raise InputError("a timeout is a number of seconds above zero.")
        return cls(call, tuple(queries), timeout, confined_to) if call else None

    def in_fresh_process(self, job: Callable[[], T], project: Project) -> T:
        """It runs in the project's folder if the module is there, and else where the command was given."""
        ref = CallableRef.parse(self.call)
        top = project.root / (ref.location if ref.is_file else ref.location.partition(".")[0])
        here = self.confined_to or os.path.exists(top) or os.path.exists(f"{top}.py")
        return call_in_process(job, project.root if here else Path.cwd(), self.timeout)

    def load(self) -> Target:
        if self.confined_to:
            self.confined_to.check_callable(self.call)
        return Target.load(self.call)

    def run(self, target: Target, starting: Callable[[str], None] = lambda query: None) -> None:
        with asyncio.Runner() as runner:
            for number, text in enumerate(self.queries, 1):
                args, kwargs = target.arguments(Query(str(number), text))
                starting(text)
                try:
                    result = target.function(*args, **kwargs)
                    if inspect.iscoroutine(result) or inspect.isasyncgen(result):
                        result = runner.run(_finished(result))
                    if is_lazy(result):
                        list(result)
                except (Exception, SystemExit) as error:
                    last = traceback.extract_tb(error.__traceback__)[-1]
                    where = f"{last.filename}, line {last.lineno}"
                    raise InputError(
                        ended(f"{self.call} raised {type(error).__name__} at {where}: {error}")
                        + " Fix that, or name a function that runs one search from the query's text."
                    ) from None

    def record(self) -> bytes:
        """The traces that the application's own decorators make, with its redaction, as an OTLP request."""
        traces: list[Trace] = []
        described = Describer()

        def keep(record: object) -> None:
            if isinstance(record, Trace):
                traces.append(described(record))

        def intercept(settings: Settings) -> Settings:
            return replace(settings, submit=keep, sample_rate=1.0)

        intercept_settings(intercept)
        context.follow_threads()
        self.run(self.load())
        return encode_request(traces) if traces else b""


async def _finished(result: Any) -> Any:
    if inspect.iscoroutine(result):
        result = await result
    return [item async for item in result] if inspect.isasyncgen(result) else result


class WatchedList(NamedTuple):
    ranking: Ranking
    shape: str
    place: str = ""
    """Where it is in a record, as code such as `["hits"]`."""
    echoes_query: bool = False
    """It holds the query, or its words."""


@dataclass(eq=False)
class Answer:
    """A result that may be a reranker's, with no ids: positions in a list of `size`, or a score for each item."""

    size: int
    positions: Sequence[int]


@dataclass(eq=False)
class WatchedCall:
    """One call. Its lists only look like candidates: a list of words would too."""

    function: str
    callers: tuple[str, ...]
    """The outermost first."""
    after: int
    """How many calls of the search had finished when it began."""
    takes_text: bool
    takes_batch: bool
    """It was given the query only as an item of a list."""
    asked: bool
    """It was given the query, or what may be made from it. One that loads a corpus is not."""
    inputs: list[WatchedList]
    outputs: list[WatchedList] = field(default_factory=list)
    """The result; or, if that is a record, each list in it."""
    sizes: list[int] = field(default_factory=list)
    """The length of each list of records or passages that it was given."""
    answer: Answer | None = None
    replies: bool = False
    """It returned an answer in words, alone or in a response."""
    returns: str = "nothing"
    """`nothing`, `text`, `objects` for a list of unknown ones, `stream` for one that was not read, or `other`."""


def watch(probe: Probe, root: Path, functions: frozenset[str]) -> list[list[WatchedCall]]:
    """Each search's calls, as they finished. This changes the interpreter for good, so it is for a fresh process."""
    # These calls are no traffic, even if the application configures ranktrace.
    intercept_settings(lambda settings: Settings(redactor=settings.redactor))
    watcher = _Watcher(root, functions)
    _carry_context_into_pools()
    threading.setprofile(watcher.notice)
    target = probe.load()
    watcher.on = True
    sys.setprofile(watcher.notice)
    try:
        probe.run(target, watcher.begin)
    finally:
        sys.setprofile(None)
        watcher.on = False
    return watcher.searches


def _carry_context_into_pools() -> None:
    submit = ThreadPoolExecutor.submit

    def in_context(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, contextvars.copy_context().run, function, *args, **kwargs)

    ThreadPoolExecutor.submit = in_context  # type: ignore[method-assign, assignment]


@dataclass
class _RunningCall:
    seen: WatchedCall
    yielded: list[Any] = field(default_factory=list)
    resumed_from: tuple[str, ...] = ()


class _Watcher:
    def __init__(self, root: Path, functions: frozenset[str]) -> None:
        self.on = False
        self.searches: list[list[WatchedCall]] = []
        self._query = _Query("")
        self._thread = threading.get_ident()
        self._waiting: tuple[str, ...] = ()
        self._root, self._functions = root, functions
        self._keys: dict[tuple[str, str], str | None] = {}
        self._answers: dict[int, tuple[Any, Answer]] = {}
        self._counts: Counter[str] = Counter()
        self._open: dict[FrameType, _RunningCall] = {}
        self._current: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("callers", default=())

    def begin(self, query: str) -> None:
        self.searches.append([])
        self._query = _Query(query)
        self._counts.clear()

    def notice(self, frame: FrameType, event: str, value: Any) -> None:
        if (
            not (self.on and self.searches)
            or event not in ("call", "return")
            or (key := self._key(frame.f_code)) is None
        ):
            return
        # Reading the application's objects may raise anything, which must not reach the application.
        with contextlib.suppress(Exception):
            if event == "call":
                self._enter(frame, key)
            elif frame in self._open:
                self._leave(frame, value)

    def _key(self, code: CodeType) -> str | None:
        where = code.co_filename, code.co_qualname
        if where not in self._keys:
            path, key = Path(code.co_filename).resolve(), None
            if path.is_relative_to(self._root):
                key = f"{path.relative_to(self._root).as_posix()}:{code.co_qualname.replace('<locals>.', '')}"
            self._keys[where] = key if key in self._functions else None
        return self._keys[where]

    def _enter(self, frame: FrameType, key: str) -> None:
        if frame not in self._open:
            self._counts[key] += 1
            if self._counts[key] > _CALLS_EACH:
                return
            given = inspect.getargvalues(frame)
            values: list[Any] = [given.locals.get(name) for name in given.args if name not in ("self", "cls")]
            values += given.locals[given.varargs] if given.varargs else ()
            values += given.locals[given.keywords].values() if given.keywords else ()
            query = self._query
            texts = [value for value in values if isinstance(value, str)]
            batched = any(type(value) is list and len(value) == 1 and query.is_in(value[0], 0) for value in values)
            call = WatchedCall(
                key,
                # A bare thread inherits no context. It works for the call that is waiting for it.
                self._current.get() or (self._waiting if threading.get_ident() != self._thread else ()),
                after=len(self.searches[-1]),
                takes_text=bool(texts),
                takes_batch=batched and not any(map(query.is_in, texts)),
                asked=any(map(query.is_in, values)) or any(map(names_query, given.args)),
                inputs=[query.marked(found) for value in values for found in _given(value)],
                sizes=[len(value) for value in values if _holds_documents(value)],
            )
            self._open[frame] = _RunningCall(call)
        self._open[frame].resumed_from = self._current.get()
        self._move_to((*self._open[frame].seen.callers, key))

    def _move_to(self, stack: tuple[str, ...]) -> None:
        self._current.set(stack)
        if threading.get_ident() == self._thread:
            self._waiting = stack

    def _leave(self, frame: FrameType, value: Any) -> None:
        call, code = self._open[frame], frame.f_code
        self._move_to(call.resumed_from)
        # A coroutine or a generator "returns" each time that it is suspended.
        resumable = code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
        if resumable and code.co_code[frame.f_lasti] in _YIELDS:
            call.yielded.append(value)
            return
        del self._open[frame]
        self.searches[-1].append(call.seen)
        value = call.yielded if code.co_flags & inspect.CO_GENERATOR else value
        if code.co_flags & inspect.CO_ASYNC_GENERATOR or isinstance(value, Iterator) or inspect.isawaitable(value):
            call.seen.returns = "stream"
        elif value is not None:
            call.seen.returns, call.seen.replies = _return_kind(value), answer_in(value) is not None
            call.seen.outputs = [*map(self._query.marked, _returned(value))]
            # A function that passes an answer on has the same one.
            if id(value) not in self._answers and (answer := _answer(value, call.seen)):
                self._answers[id(value)] = value, answer
            call.seen.answer = self._answers.get(id(value), (None, None))[1]
            if call.seen.asked and not isinstance(value, int | float):
                self._query.derived[id(value)] = value


class _Query:
    """One search's query, in the forms that it takes on its way to a retriever."""

    def __init__(self, text: str) -> None:
        self._text = text.casefold()
        self._words = frozenset(_WORD.findall(self._text))
        self.derived: dict[int, Any] = {}
        """What the calls that were given it returned, by identity."""

    def is_in(self, value: Any, depth: int = 3) -> bool:
        if isinstance(value, str):
            text = value.casefold()
            return id(value) in self.derived or self._text in text or not self._words.isdisjoint(_WORD.findall(text))
        if not depth:
            return False
        if id(value) in self.derived or shapes.holder(type(value)) == "array":
            return True
        if isinstance(value, list | tuple):
            # Numbers are a vector or tokens. Records are a corpus, whose texts may well hold the query's words.
            items = [item for item in value[:_MOST_LANES] if not _is_candidate(item) or isinstance(item, str | int)]
            return any(isinstance(item, int | float) or self.is_in(item, depth - 1) for item in items)
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        return len(fields) <= _MOST_LANES and any(self.is_in(item, depth - 1) for item in fields.values())

    def marked(self, listed: WatchedList) -> WatchedList:
        ids = [id.casefold() for id in listed.ranking.ids]
        # A stem starts a word. A short id may do so by chance, and a query may be for a document's number.
        echoes = sum(
            id == self._text or any(word == id or (len(id) > 3 and word.startswith(id)) for word in self._words)
            for id in ids
            if len(id) > 1 and not id.isdigit()
        )
        plain = listed.shape.endswith("id") and not (listed.ranking.scores and len(ids) == 1)
        return listed._replace(echoes_query=plain and echoes * 2 > len(ids))


def _holds_documents(value: Any) -> bool:
    if type(value) not in (list, tuple) or len(value) < 2:
        return False
    first = value[0][-1] if isinstance(value[0], list | tuple) and value[0] else None
    text = first if isinstance(first, str) else value[0]
    return " " in text if isinstance(text, str) else _is_candidate(text) and not isinstance(text, int)


def _answer(value: Any, call: WatchedCall) -> Answer | None:
    if not call.sizes or not (items := shapes.members(value)[0]):
        return None
    if len(items) in call.sizes and all(isinstance(item, Real) and not isinstance(item, Integral) for item in items):
        return Answer(len(items), range(len(items)))
    keys = [str(field_of(item, "index")) for item in items]
    if call.outputs:
        ids = call.outputs[0].ranking.ids
        if set(ids) <= {id for given in call.inputs for id in given.ranking.ids}:
            return None
        keys = keys if keys[0].isdecimal() else ids
    if keys and all(map(str.isdecimal, keys)) and max(map(int, keys)) < call.sizes[0]:
        return Answer(call.sizes[0], [*map(int, keys)])
    return None


def _return_kind(value: Any) -> str:
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, str):
        return "text"
    if hasattr(type(value), "iloc") and len(getattr(value, "shape", ())) == 2:
        return "objects"
    return "objects" if first is not value and not isinstance(first, int | float | list) else "other"


def _read(value: Any, place: str = "") -> list[WatchedList]:
    with contextlib.suppress(Exception):
        if (found := shapes.read(value)) is not None:
            return [WatchedList(*found, place)]
    return []


def _given(value: Any) -> list[WatchedList]:
    lanes = list(value.values()) if isinstance(value, Mapping) else value
    if isinstance(lanes, list | tuple) and 0 < len(lanes) <= _MOST_LANES and all(map(_is_lane, lanes)):
        return [found for lane in lanes for found in _read(lane)]
    return _read(value)


def _is_lane(value: Any) -> bool:
    if isinstance(value, list):
        return not (len(value) == 2 and isinstance(value[1], float))
    return not _is_candidate(value) and bool(_read(value))


def _is_candidate(value: Any) -> bool:
    try:
        return bool(candidate(value))
    except UnreadableError:
        return False


def _returned(value: Any) -> list[WatchedList]:
    fields: Sequence[tuple[str, Any]]
    if isinstance(value, tuple) and any(isinstance(item, list) for item in value):
        fields = [(subscript(at), item) for at, item in enumerate(value)]
    elif whole := _read(value):
        return whole
    elif isinstance(value, Mapping):
        fields = [(subscript(key), item) for key, item in value.items()]
    else:
        names = (*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ()))
        fields = [(f".{name}", getattr(value, name, None)) for name in names if not name.startswith("_")]
    return [found for place, item in fields if isinstance(item, list) for found in _read(item, place)]
