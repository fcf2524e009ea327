"""A search in progress and its calls, as data. The recorder fills them in."""

from __future__ import annotations

import itertools
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import FrameType
from typing import Any, Protocol

from ranktrace._candidates import memory
from ranktrace._candidates.shapes import Reader, Snapshot, Stream
from ranktrace._capture import spans
from ranktrace._capture.history import History
from ranktrace._capture.origin import UNREAD
from ranktrace._capture.replies import Sent
from ranktrace._capture.spec import Spec
from ranktrace._held import Inside
from ranktrace._lineage import TEXT_KINDS, Ranking, Trace
from ranktrace._settings import Settings
from ranktrace.rules import Rule

# Not the global generator: applications seed that one, and drawing from it would change their results.
RANDOM = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=RANDOM.seed)


def new_trace_id() -> str:
    return f"{time.time_ns() // 1_000_000:012x}{RANDOM.getrandbits(80):020x}"


class Frame:
    """A call in progress. This base records nothing; no method of any frame raises."""

    __slots__ = ()
    search: ActiveSearch | None = None

    @property
    def is_root(self) -> bool:
        """It stands for a whole search."""
        return False

    def enter(self) -> Any:
        """Make this the current frame, until `leave` is given the result."""
        return current_frame.set(self)

    def leave(self, token: Any) -> None:
        current_frame.reset(token)

    def returned(self, value: Any) -> Any:
        return value

    def yielded(self, item: Any) -> None:
        pass

    def stopped(self, exhausted: bool) -> None:
        """The call's stream ended, or was closed early."""

    def streamed(self, exhausted: bool) -> None:
        """The body of the web response that the pipeline returned has ended, or was closed early."""
        self.ended()

    def failed(self, error: BaseException) -> None:
        pass

    def ended(self) -> None:
        """The call's block was left."""


current_frame: ContextVar[Frame | None] = ContextVar("ranktrace", default=None)
if hasattr(os, "register_at_fork"):
    # A worker that is forked during a search would otherwise stay inside it for life, and record nothing.
    os.register_at_fork(after_in_child=lambda: current_frame.set(None))

generator_blocks: dict[FrameType, Frame] = {}
"""The innermost `with` block that is open in each generator. A server may resume one in any context."""


class Interceptor(Protocol):
    """How a live replay steers a search. Unlike everything else in capture, it may raise."""

    def arguments(self, spec: Spec, bound: Mapping[str, Any]) -> Mapping[str, Any]:
        """New values for some of the call's arguments."""

    def function(self, call: ActiveCall, function: Callable[..., Any] | None) -> Any:
        """What to run in the function's place. A `with` block has no function, and always runs."""

    def block_output(self, call: ActiveCall, value: Any) -> Any:
        """What the application gets from a `with` block."""

    def known_scores(self, call: ActiveCall) -> dict[str, float] | None:
        """Scores by id that `ops.rescore` need not compute again, and adds to."""

    def revised(self, name: str, rule: Rule) -> Rule | None:
        """The rule that a call within a hybrid request is to follow. None if the call is removed."""

    def refuse(self, reason: str) -> BaseException:
        """What to raise if the change cannot be made."""


class Received:
    """A candidate list that a call was given."""

    __slots__ = ("guessed", "name", "reader", "relayed", "snapshot", "source", "stream", "texts", "value")

    def __init__(self, name: str, value: Any, snapshot: Snapshot | None, reader: Reader | None = None) -> None:
        self.name, self.value, self.snapshot, self.reader = name, value, snapshot, reader
        self.stream: Stream | None = None
        self.relayed = False
        """The stream comes straight from an operator."""
        self.texts: list[str] | None = None
        """If it is only the candidates' texts."""
        self.guessed = False
        """Nothing but their number says whose texts they are."""
        self.source: ActiveCall | None = None
        """The one call that returned this very list, if it is as it was then."""


class ActiveSearch:
    __slots__ = (
        *("adopting", "calls", "clock", "closed", "counters", "deliver", "documents", "epoch_ns", "id", "interceptor"),
        *("labels", "lost_calls", "name", "outer_span", "producers", "query", "random", "readers", "reported", "root"),
        *("otel_trace_id", "parents", "sampled", "settings", "streamed", "threads", "tracer", "values", "evaluating"),
        *("components", "origin", "owner", "derived", "memory", "sent", "namer", "insides", "history"),
        *("derived_by_id", "lengths"),
    )

    def __init__(self, name: str, settings: Settings, sampled: bool) -> None:
        self.settings = settings
        self.sampled = sampled
        self.name = name
        self.random = RANDOM
        self.epoch_ns = time.time_ns() - time.perf_counter_ns()
        self.id = new_trace_id()
        self.clock = itertools.count(1)
        self.counters: dict[str, Iterator[int]] = {}
        self.calls: list[ActiveCall] = []
        self.history = History(self.calls)
        self.lost_calls = 0
        self.insides: tuple[tuple[ActiveCall, Inside], ...] = ()
        """The hybrid requests whose lanes are being searched in the background."""
        self.lengths: dict[ActiveCall, int] = {}
        """Of those whose lanes were searched while the search waited, the nanoseconds that the request itself took."""
        self.producers: dict[int, ActiveCall] = {}
        """By the `id()` of what they returned. Each holds on to its value, so no id is reused."""
        self.derived: list[ActiveCall] = []
        self.derived_by_id: dict[int, list[tuple[int, ActiveCall]]] = {}
        """Those calls and their places, by the `id()` of what they returned and of its items."""
        self.memory: dict[Any, Any] = {}
        """What reading its lists has settled, such as which of several scores counts."""
        self.namer: memory.Namer | None = None
        self.readers: dict[Reader, type] = {}
        self.documents: dict[str, Any] = {}
        self.parents: dict[str, str] = {}
        """Of chunks, by id."""
        self.labels: dict[str, Any] = {}
        self.threads = False
        """It has started threads of its own."""
        self.streamed = False
        """The pipeline returned a web response, whose body was part of the search."""
        self.sent: Sent | None = None
        self.closed = False
        self.deliver: Callable[[Trace], None] | None = None
        self.interceptor: Interceptor | None = None
        self.evaluating = False
        """ranktrace itself ran the search, for `evaluate` or a live replay."""
        self.adopting = False
        """This search was opened round a callable that may open its own, whose name it then takes."""
        self.reported: Received | None = None
        self.tracer = spans.tracer(settings)
        self.outer_span = spans.current_ids()
        self.otel_trace_id: int | None = None
        """Set where services must agree on it."""
        self.query: str | None = None
        self.values: list[Any] = []
        """The pipeline's own arguments."""
        self.origin = UNREAD
        self.owner: Callable[[], Any] | None = None
        self.components: dict[int | str, bool] | None = None
        """These three are as in `Subject`."""
        self.root: ActiveCall

    def note_sent(self, item: Any) -> None:
        self.sent = self.sent or Sent()
        self.sent.note(item)


class ActiveCall(Frame):
    """One call, with raw references to the application's objects. They go no further than `to_trace`."""

    __slots__ = (
        *("arguments", "cut", "done", "end_ns", "error", "lists", "lists_out", "name", "parent", "position", "ready"),
        *("result", "scores", "search", "seen", "shape", "shared", "span", "spec", "start_ns", "stream", "text"),
        *("asked", "derived", "readings", "thread", "unsure", "value"),
    )
    search: ActiveSearch

    def __init__(self, search: ActiveSearch, spec: Spec, parent: ActiveCall | None, name: str) -> None:
        self.search, self.spec, self.parent, self.name = search, spec, parent, name
        self.lists: list[Received] = []
        self.arguments: dict[str, Any] = {}
        self.lists_out = spec.kind not in TEXT_KINDS
        self.value: Any = None
        self.seen: Ranking | None = None
        """The output, as read from the value."""
        self.scores: list[float | None] | None = None
        """The output's scores, where the operator reports them because its candidates cannot carry them."""
        self.cut: Ranking | None = None
        self.result: Received | None = None
        """For the pipeline, the list that it returned."""
        self.derived = False
        """Its value does not hold the ids, which were worked out from its input."""
        self.readings: list[Ranking] | None = None
        """What the output may be, until a later list shows which."""
        self.unsure = False
        self.asked: Reader | None = None
        """Its `candidates=` function, with the arguments that this asks for."""
        self.thread: threading.Thread | None = None
        """The one that it ran in, if the search started that."""
        self.shape = ""
        self.shared = False
        """An earlier call returned the same object."""
        self.text: Any = None
        self.stream: Stream | None = None
        self.error: str | None = None
        self.span: Any = None
        self.position = -1
        # On the search's logical clock: when it had its arguments, and when it last gave output.
        self.ready = self.done = 0
        self.start_ns = self.end_ns = 0

    @property
    def is_root(self) -> bool:
        return self.parent is None

    def note_output(self, seen: Ranking | None, shape: str) -> None:
        earlier, self.seen, self.shape = self.seen, seen, shape
        if self.parent is not None:
            if earlier is not None:
                self.search.history.forget()
            elif seen is not None:
                self.search.history.listed.append(self)

    def settle_stream(self, exhausted: bool) -> None:
        if self.lists_out:
            self.stream = self.stream or Stream(None)
            self.stream.exhausted = exhausted
            self.note_output(*self.stream.snapshot() or (None, ""))
        elif isinstance(self.text, list):
            self.text, self.shape = "".join(self.text), "stream"


def running_frame() -> Frame | None:
    """That of the context, unless the running code is in a generator whose open block the context has lost."""
    frame = current_frame.get()
    if not generator_blocks:
        return frame
    caller: FrameType | None = sys._getframe(1)
    while caller is not None and (block := generator_blocks.get(caller)) is None:
        caller = caller.f_back
    if caller is None:
        return frame
    enclosing = frame
    while enclosing is not block and isinstance(enclosing, ActiveCall):
        enclosing = enclosing.parent
    if enclosing is block:
        return frame
    current_frame.set(block)
    return block


def current_call() -> ActiveCall | None:
    """The call that the running code is in, if its search is being recorded."""
    frame = running_frame()
    return frame if isinstance(frame, ActiveCall) and not frame.search.closed else None


def current_search() -> ActiveSearch | None:
    return call.search if (call := current_call()) else None


memory.of_search = lambda: search.memory if (search := current_search()) else None
memory.namer = lambda: frame.search.namer if (frame := current_frame.get()) and frame.search else None
memory.output_ids = lambda: search.history.ids() if (search := current_search()) else set()
memory.output_scores = lambda: search.history.scores() if (search := current_search()) else set()
