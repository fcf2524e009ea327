"""`operator` and `pipeline`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, cast, overload

from ranktrace._lineage import Kind
from ranktrace._proxy import proxy
from ranktrace._scope import TRANSPARENT, Frame, current, is_unsampled, stray
from ranktrace._search import open_call, open_search
from ranktrace._shapes import Reader
from ranktrace._spec import Spec, check_kind, flags_of, name_of
from ranktrace._streams import async_relay, settle, sync_relay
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
    if kind != "pipeline" and current.get() is not None and getattr(function, "__closure__", None):
        spec.flags += ("undeclared",)
    traced = _like(function, (_Pipeline if kind == "pipeline" else _Operator)(spec.sign(function), function))
    if type(function) is FunctionType:
        return traced
    return proxy(function, traced, functools.partial(_decorate, kind, spec.name, settings))


def traced_operator(spec: Spec, function: F) -> F:
    return cast(F, _like(function, _Operator(spec.sign(function), function)))


class _Operator(NamedTuple):
    """A wrapper refers to nothing but this, so that cloudpickle can copy a traced function to another process."""

    spec: Spec
    function: Callable[..., Any]

    def call(self, args: Arguments, kwargs: Keywords) -> Any:
        frame = current.get()
        if frame is None:
            stray(self.spec.name)
        elif not is_unsampled(frame):
            return settle(*self.begin(args, kwargs))
        return self.function(*args, **kwargs)

    def begin(self, args: Arguments, kwargs: Keywords) -> tuple[Frame, Any]:
        spec, function = self
        call, changes = open_call(current.get(), spec, spec.bind(args, kwargs))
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


class _Pipeline(NamedTuple):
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


def _like(function: Any, traced: _Operator | _Pipeline) -> Any:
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
