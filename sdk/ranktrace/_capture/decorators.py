"""How code is marked for tracing: `operator` and `pipeline` for functions, `step` and `trace` for blocks."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence, ValuesView
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, cast, overload

from ranktrace import _health
from ranktrace._candidates import shapes
from ranktrace._candidates.attributes import is_a
from ranktrace._candidates.shapes import Reader
from ranktrace._capture import context
from ranktrace._capture.arguments import receive
from ranktrace._capture.context import TRANSPARENT, is_unsampled, outside_trace
from ranktrace._capture.origin import Origin
from ranktrace._capture.proxy import proxy
from ranktrace._capture.recorder import Recorder, open_call, open_search
from ranktrace._capture.search import ActiveSearch, Frame, current_search, generator_blocks, running_frame
from ranktrace._capture.spec import MAX_NAME, Spec, check_kind, flags_of, name_of
from ranktrace._capture.streams import async_relay, settle, sync_relay
from ranktrace._lineage import Kind
from ranktrace.rules import Rule

F = TypeVar("F", bound=Callable[..., Any])
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def operator(
    kind: Kind,
    *,
    name: str | None = None,
    rule: Rule | None = None,
    candidates: Reader | None = None,
    inputs: Sequence[str] | None = None,
    bypass: Callable[..., Any] | None = None,
    required: bool = False,
    side_effects: bool = False,
    cost: float = 0.0,
    cost_per_candidate: float = 0.0,
) -> Callable[[F], F]:
    """Record each call of a function as one operator of the current search.

    Args:
        kind: What it does, which also settles what removing it means.
        name: Defaults to the function's.
        rule: One of `ranktrace.rules`. With it, replay can work out the output for a new input offline.
        candidates: For a shape that is not known: turns the result, or one item of it, into ids or `(id, score)`.
        inputs: The names of the arguments that are candidate lists, if they are not found by themselves.
        bypass: Called with the same arguments in the function's place when a live replay removes it.
        required: It must stay (access control, say): its removal is never suggested.
        side_effects: A live replay must not run it.
        cost: The price of a call, in any one currency.
        cost_per_candidate: The price of each candidate it receives.
    """
    check_kind(kind)
    named = [inputs] if isinstance(inputs, str) else inputs
    flags = flags_of(required=required, side_effects=side_effects, bypass=bypass)
    settings = (candidates, rule, bypass, flags, float(cost), float(cost_per_candidate), named)
    return functools.partial(_decorate, kind, name, settings)


def _decorate(kind: str, name: str | None, settings: tuple[Any, ...], function: Any) -> Any:
    """`settings` are those of `Spec` that follow its name."""
    if type(function) in (staticmethod, classmethod):
        return type(function)(_decorate(kind, name, settings, function.__func__))
    if isinstance(function, type) and kind != "pipeline":
        raise TypeError(f"decorate an instance of {function.__name__}, or its __call__ method, not the class")
    spec = Spec(kind, name or name_of(function), *settings)
    # A function defined during a search can read that search's results without being passed them.
    if kind != "pipeline" and context.in_search() and getattr(function, "__closure__", None):
        spec.flags += ("undeclared",)
    traced = _like(function, (TracedPipeline if kind == "pipeline" else TracedOperator)(spec.sign(function), function))
    if type(function) is FunctionType:
        return traced
    return proxy(function, traced, functools.partial(_decorate, kind, spec.name, settings))


def traced_operator(spec: Spec, function: F) -> F:
    return cast(F, _like(function, TracedOperator(spec.sign(function), function)))


class TracedOperator(NamedTuple):
    """A wrapper refers to nothing but this, so that cloudpickle can copy a traced function to another process."""

    spec: Spec
    function: Callable[..., Any]

    def call(self, args: Arguments, kwargs: Keywords) -> Any:
        frame = running_frame()
        if frame is None:
            outside_trace(self.spec.name)
        elif type(frame) is Recorder or not is_unsampled(frame):
            call, value = self.begin(args, kwargs, frame)
            return call.returned(value) if type(value) is list else settle(call, value)
        return self.function(*args, **kwargs)

    def begin(self, args: Arguments, kwargs: Keywords, within: Frame | None = None) -> tuple[Frame, Any]:
        spec, function = self.spec, self.function
        call, changes = open_call(within or running_frame(), spec, spec.bind(args, kwargs))
        if changes:
            args, kwargs = spec.rebind(args, kwargs, changes)
        if call is None:
            return TRANSPARENT, function(*args, **kwargs)
        token = call.enter()
        try:
            interceptor = call.search.interceptor
            run = function if interceptor is None else interceptor.function(call, function)
            return call, run(*args, **kwargs)
        except BaseException as error:
            call.failed(error)
            raise
        finally:
            call.leave(token)


@overload
def pipeline(function: F, /) -> F: ...
@overload
def pipeline(*, name: str | None = None, candidates: Reader | None = None) -> Callable[[F], F]: ...
def pipeline(function: Any = None, /, *, name: str | None = None, candidates: Reader | None = None) -> Any:
    """Record each call of a function as one search. What it returns is the final ranking.

    Args:
        name: Defaults to the function's.
        candidates: Turns what the function returns into candidates, if it is not a list of them.
    """
    if function is None or isinstance(function, str):
        return functools.partial(pipeline, name=name or function, candidates=candidates)
    return _decorate("pipeline", name, (candidates,), function)


class TracedPipeline(NamedTuple):
    spec: Spec
    function: Callable[..., Any]

    def call(self, args: Arguments, kwargs: Keywords) -> Any:
        frame = open_search(self.spec, args, kwargs)
        if frame is TRANSPARENT:
            return self.function(*args, **kwargs)
        return settle(*run_in(frame, self.function, args, kwargs))

    def begin(self, args: Arguments, kwargs: Keywords) -> tuple[Frame, Any]:
        return run_in(open_search(self.spec, args, kwargs), self.function, args, kwargs)


def run_in(frame: Frame, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> tuple[Frame, Any]:
    token = frame.enter()
    try:
        return frame, function(*args, **kwargs)
    except BaseException as error:
        frame.failed(error)
        raise
    finally:
        frame.leave(token)


def _like(function: Any, traced: TracedOperator | TracedPipeline) -> Any:
    """A wrapper that is a coroutine or a generator if the function is, since frameworks call it by what it is."""
    wrapper: Any
    if inspect.isasyncgenfunction(function):
        wrapper = async_relay(traced.begin)
    elif inspect.isgeneratorfunction(function):
        wrapper = sync_relay(traced.begin)
    elif inspect.iscoroutinefunction(function) and not _is_marked(function):

        async def wrapper(*args: Any, **kwargs: Any) -> Any:
            return await traced.call(args, kwargs)
    else:

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return traced.call(args, kwargs)

    return functools.wraps(function)(wrapper) if type(function) is FunctionType else wrapper


def _is_marked(function: Any) -> bool:
    """As by `inspect.markcoroutinefunction`: its body runs when it is called, and not when it is awaited."""
    return type(function) is FunctionType and not function.__code__.co_flags & inspect.CO_COROUTINE


T = TypeVar("T")


class Block:
    """What `with trace(...)` and `with step(...)` give.

    It is no `contextlib.contextmanager`, which writes to the exception that passes through and fails on a frozen one.
    """

    def __init__(self, begin: Callable[[], tuple[Frame, ActiveSearch | None]], reader: Reader | None = None) -> None:
        """`begin` gives the block's frame, and the search around it whose ranking it reports."""
        self._begin, self._reader = begin, reader

    def __enter__(self) -> Block:
        self._frame, self._speaks_for = self._begin()
        self._token, self._outside_calls = self._frame.enter(), context.outside_calls
        self._generator = None if self._frame is TRANSPARENT else context.owning_generator(sys._getframe(1))
        if self._generator is not None:
            self._outer = generator_blocks.get(self._generator)
            generator_blocks[self._generator] = self._frame
            if self._frame.is_root:
                context.search_generators[self._frame] = self._generator
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        frame, generator, self._generator = self._frame, self._generator, None
        if generator is not None:
            context.search_generators.pop(frame, None)
            generator_blocks.pop(generator, None)
            if self._outer is not None:
                generator_blocks[generator] = self._outer
        try:
            frame.leave(self._token)
        except ValueError:
            # It was entered in another context, so an operator that found no search may have been one of its own.
            if frame.search is not None and context.outside_calls != self._outside_calls:
                frame.search.lost_calls += 1
        if isinstance(error, GeneratorExit):  # Its reader went away, which is no failure of the search.
            frame.streamed(exhausted=False)
        else:
            frame.ended() if error is None else frame.failed(error)

    def output(self, value: T) -> T:
        """Record the block's result, and return it. Go on with what this returns: a live replay may replace it."""
        if isinstance(call := self._frame, Recorder):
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

    origin = Origin.of_block(sys._getframe(1))

    def begin() -> tuple[Frame, ActiveSearch | None]:
        outer = current_search()
        adopting = outer is not None and outer.adopting and not outer.calls
        frame = open_search(
            Spec("pipeline", _usable(name), candidates, origin=origin), (), {"query": query, **(arguments or {})}
        )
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
        call, _ = open_call(running_frame(), spec, bound)
        if call is not None and call.search.interceptor is not None:
            try:
                call.search.interceptor.function(call, None)
            except BaseException as error:
                call.failed(error)
                raise
        return call or context.TRANSPARENT, None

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
    search = current_search()
    if search is None or (isinstance(inputs, tuple) and not inputs):
        return inputs
    if id(inputs) in search.producers:
        return [inputs]
    if inputs and id(inputs[0]) not in search.producers and not is_a(inputs[0], list):
        with contextlib.suppress(Exception):
            return [inputs] if shapes.read([inputs[0]]) else inputs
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
    if (search := current_search()) is not None:
        redactor = search.settings.redactor
        revisions = {"version": version, "corpus": corpus, "index": index, "model": model}
        search.labels |= redactor.metadata({key: str(value) for key, value in revisions.items() if value is not None})
        if metadata:
            _add_metadata(search, metadata)


def _add_metadata(search: ActiveSearch, metadata: Mapping[str, Any]) -> None:
    search.labels["metadata"] = search.labels.get("metadata", {}) | search.settings.redactor.metadata(metadata)


def trace_id() -> str | None:
    """The current search's id, for `feedback` and for logs. None outside a search that is being recorded."""
    search = current_search()
    return search.id if search else None
