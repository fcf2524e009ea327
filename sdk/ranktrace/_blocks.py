"""`trace` and `step`, for code that is not divided into functions; and what code may ask of the current search."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, ValuesView
from typing import Any, TypeVar

from ranktrace import _health, _scope, _shapes
from ranktrace._arguments import receive
from ranktrace._attributes import is_a
from ranktrace._lineage import Kind
from ranktrace._scope import Frame
from ranktrace._search import OpenCall, Search, open_call, open_search
from ranktrace._shapes import Reader
from ranktrace._spec import MAX_NAME, Spec, check_kind, flags_of
from ranktrace.rules import Rule

T = TypeVar("T")


class Block:
    """What `with trace(...)` and `with step(...)` give.

    It is no `contextlib.contextmanager`, which writes to the exception that passes through and fails on a frozen one.
    """

    def __init__(self, begin: Callable[[], tuple[Frame, Search | None]], reader: Reader | None = None) -> None:
        """`begin` gives the block's frame, and the search around it whose ranking it reports."""
        self._begin, self._reader = begin, reader

    def __enter__(self) -> Block:
        self._frame, self._speaks_for = self._begin()
        self._token = self._frame.enter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._frame.ended() if error is None else self._frame.failed(error)
        finally:
            # A block inside a generator may be left from another context than it was entered in.
            with contextlib.suppress(ValueError):
                self._frame.leave(self._token)

    def output(self, value: T) -> T:
        """Record the block's result, and return it. Go on with what this returns: a live replay may replace it."""
        if isinstance(call := self._frame, OpenCall):
            if call.search.interceptor is not None and call.parent is not None:
                value = call.search.interceptor.block_output(call, value)
            call.output(value)
        elif self._speaks_for is not None:
            try:
                self._speaks_for.reported = receive(self._speaks_for, "return", value, self._reader)
            except Exception as error:
                _health.capture_failed(error)
        return value


def trace(
    name: str,
    *,
    query: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    metadata: Mapping[str, Any] | None = None,
    candidates: Reader | None = None,
) -> Block:
    """Record the block as one search. `output(...)` gives its final ranking.

    Args:
        arguments: What the search was asked with besides the query, such as `k`.
        metadata: Anything to know the search by, such as a tenant. It is redacted.
        candidates: Turns the output into candidates, if it is not a list of them.
    """

    def begin() -> tuple[Frame, Search | None]:
        outer = _current_search()
        adopting = outer is not None and outer.adopting and not outer.calls
        frame = open_search(Spec("pipeline", _usable(name), candidates), (), {"query": query, **(arguments or {})})
        if metadata and (search := frame.search or outer) is not None:
            _add_metadata(search, metadata)
        return frame, outer if adopting else None

    return Block(begin, candidates)


def step(
    kind: Kind,
    *,
    name: str | None = None,
    inputs: Iterable[Any] = (),
    query: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    rule: Rule | None = None,
    candidates: Reader | None = None,
    required: bool = False,
    side_effects: bool = False,
    cost: float = 0.0,
    cost_per_candidate: float = 0.0,
) -> Block:
    """Record the block as one operator. `output(...)` gives its result.

    `inputs` are the candidate lists that the block reads, and `query` and `arguments` whatever else it does. A block
    that declares none of them is taken to depend on everything before it. The rest is as for `operator`.
    """
    check_kind(kind)

    def begin() -> tuple[Frame, None]:
        bound = {f"inputs[{place}]": value for place, value in enumerate(_lists(inputs))}
        bound |= {**({} if query is None else {"query": query}), **(arguments or {})}
        flags = flags_of(required=required, side_effects=side_effects, step=True, undeclared=not bound)
        costs = _finite(cost), _finite(cost_per_candidate)
        spec = Spec(kind, _usable(name or kind), candidates, rule, None, flags, *costs, ["inputs"])
        spec.previous = _previous
        call, _ = open_call(_scope.current.get(), spec, bound)
        if call is not None and call.search.interceptor is not None:
            try:
                call.search.interceptor.function(call, None)
            except BaseException as error:
                call.failed(error)
                raise
        return call or _scope.TRANSPARENT, None

    return Block(begin)


_previous: dict[tuple[str, str], Any] = {}
"""`Spec.previous` for all blocks, whose specs last for one call."""


def _usable(name: str) -> str:
    """A block's name is made while serving, perhaps from data: too late to refuse it."""
    name = str(name)[:MAX_NAME].replace("#", "_") or "_"
    return name if name.isprintable() else "".join(letter if letter.isprintable() else "_" for letter in name)


def _finite(cost: float) -> float:
    if math.isfinite(cost):
        return float(cost)
    _health.capture_failed(ValueError("a step's cost must be a finite number"))
    return 0.0


def _lists(inputs: Iterable[Any]) -> Sequence[Any]:
    """Both `inputs=[hits]` and `inputs=hits` mean one list."""
    if type(inputs) is not list and type(inputs) is not tuple:
        return list(inputs) if is_a(inputs, ValuesView) else [inputs]
    search = _current_search()
    if search is None or (isinstance(inputs, tuple) and not inputs):
        return inputs
    if id(inputs) in search.producers:
        return [inputs]
    if inputs and id(inputs[0]) not in search.producers and not is_a(inputs[0], list):
        with contextlib.suppress(Exception):
            return [inputs] if _shapes.read([inputs[0]]) else inputs
    return inputs


def annotate(
    *,
    version: str | None = None,
    corpus: str | None = None,
    index: str | None = None,
    model: str | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Label the current search, over what `configure` said. Outside a recorded search this does nothing."""
    if (search := _current_search()) is not None:
        redactor = search.settings.redactor
        revisions = {"version": version, "corpus": corpus, "index": index, "model": model}
        search.labels |= redactor.metadata({key: str(value) for key, value in revisions.items() if value is not None})
        if metadata:
            _add_metadata(search, metadata)


def _add_metadata(search: Search, metadata: Mapping[str, Any]) -> None:
    search.labels["metadata"] = search.labels.get("metadata", {}) | search.settings.redactor.metadata(metadata)


def trace_id() -> str | None:
    """The current search's id, for `feedback` and for logs. None outside a search that is being recorded."""
    search = _current_search()
    return search.id if search else None


def _current_search() -> Search | None:
    frame = _scope.current.get()
    return frame.search if frame is not None and frame.search is not None and not frame.search.closed else None
