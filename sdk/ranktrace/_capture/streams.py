"""Following a value that is not ready when it is returned or passed: coroutines, generators and other iterators.

What follows an iterator has the iterator's own type, and does to it only what the application does.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from operator import itemgetter
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from ranktrace._candidates.attributes import defines, is_a, own_attributes
from ranktrace._candidates.shapes import Stream
from ranktrace._capture.search import Frame

_BODIES = ("body_iterator", "response", "_iterator")

Begin = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Frame, Any]]


def is_lazy(value: Any) -> bool:
    """Generators, `map`, `islice` and the like. Other iterators (cursors, files) have more to them than their items."""
    kind = type(value)
    return kind is AsyncGeneratorType or (kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__"))


def can_follow(value: Any) -> bool:
    return type(value) in _FOLLOWED


def settle(frame: Frame, value: Any) -> Any:
    """Finish the frame with `value`, now or when it is ready."""
    kind = type(value)
    if kind is CoroutineType:
        return _named(_awaited(frame, value), value)
    if kind in _FOLLOWED:
        return follow(frame, value)
    if kind is not list and frame.is_root and (body := body_of(value)) is not None:
        return _with_body(value, body, follow(_Body(frame), body))
    return frame.returned(value)


def body_of(response: Any) -> Any:
    """The iterator of a streaming web response: Starlette's, Werkzeug's or Django's. None for anything else."""
    if type(response) is tuple:  # Flask's `(body, status, headers)`.
        if len(response) not in (2, 3) or not all(map(_is_status_or_headers, response[1:])):
            return None
        return response[0] if type(response[0]) is GeneratorType else body_of(response[0])
    own = own_attributes(response) if defines(type(response), "__dict__") else {}
    is_response = "headers" in own or "raw_headers" in own
    return next((own[name] for name in _BODIES if is_response and type(own.get(name)) in _FOLLOWED), None)


def _is_status_or_headers(part: Any) -> bool:
    if type(part) is dict:
        return any(type(name) is str and name.lower().startswith(("content-", "cache-", "x-")) for name in part)
    return is_a(part, int) and 200 <= part < 300


def _with_body(response: Any, old: Any, new: Any) -> Any:
    if type(response) is tuple:
        return (_with_body(response[0], old, new), *response[1:])
    if response is old:
        return new
    vars(response).update({name: new for name in _BODIES if vars(response).get(name) is old})
    return response


class _Body(Frame):
    """Keeps a search open while its response is sent."""

    def __init__(self, root: Frame) -> None:
        self._root = root

    def enter(self) -> Any:
        return self._root.enter()

    def leave(self, token: Any) -> None:
        self._root.leave(token)

    def yielded(self, item: Any) -> None:
        if (search := self._root.search) is not None and not search.closed:
            search.note_sent(item)

    def stopped(self, exhausted: bool) -> None:
        self._root.streamed(exhausted)

    def failed(self, error: BaseException) -> None:
        self._root.failed(error)


def follow(frame: Frame, inner: Any) -> Any:
    """An iterator like `inner` that tells the frame of each item.

    The frame is current only while `inner` runs: two searches may be interleaved.
    """
    kind = type(inner)
    if kind in _REBUILT:
        return _REBUILT[kind](_Steps(frame, inner), inner)
    # Each is advanced to a first `yield`, so that whatever the application first does to it reaches `inner`.
    alive: list[weakref.ref[Any]] = []
    outer: Any
    if kind is GeneratorType:
        next(outer := _relay(frame, inner, alive))
    else:
        outer = async_relay(lambda args, kwargs: (frame, args[0].pop()), alive)([inner])
        next(_first_step(outer, None), None)
    alive.append(weakref.ref(outer))
    return _named(outer, inner)


def _named(outer: Any, inner: Any) -> Any:
    outer.__name__, outer.__qualname__ = inner.__name__, inner.__qualname__
    return outer


async def _awaited(frame: Frame, awaitable: Awaitable[Any]) -> Any:
    token = frame.enter()
    try:
        value = await awaitable
    except BaseException as error:
        frame.failed(error)
        raise
    finally:
        _leave(frame, token)
    return settle(frame, value)


def _leave(frame: Frame, token: Any) -> None:
    try:  # noqa: SIM105
        frame.leave(token)
    except ValueError:  # An abandoned coroutine is closed by the garbage collector, in some other context.
        pass


def _advance(frame: Frame, step: Callable[[Any], Any], argument: Any) -> Any:
    token = frame.enter()
    try:
        item = step(argument)
    except StopIteration:
        frame.stopped(exhausted=True)
        raise
    except BaseException as error:
        frame.failed(error)
        raise
    finally:
        frame.leave(token)
    frame.yielded(item)
    return item


def _relay(frame: Frame, inner: Any, alive: list[weakref.ref[Any]]) -> Generator[Any, Any, Any]:
    item = None
    while True:
        try:
            sent = yield item
            thrown = False
        except GeneratorExit:
            token = frame.enter()
            try:
                # Weak references go before a dropped generator is closed. Someone may still be reading `inner`.
                if alive[0]() is not None:
                    inner.close()
                del inner
            finally:
                frame.leave(token)
                frame.stopped(exhausted=False)
            raise
        except BaseException as error:
            sent, thrown = error, True
        try:
            item = _advance(frame, inner.throw if thrown else inner.send, sent)
        except StopIteration as stop:
            return stop.value


def sync_relay(begin: Begin) -> Callable[..., Generator[Any, Any, Any]]:
    def relay_sync(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from follow(*begin(args, kwargs)))

    return relay_sync


def async_relay(begin: Begin, alive: list[weakref.ref[Any]] | None = None) -> Callable[..., AsyncGenerator[Any, Any]]:
    """`_relay` for async generators. They cannot delegate, so this builds the very function that users call."""

    async def relay_async(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        frame, inner = begin(args, kwargs)
        step, item = _first_step(inner, _leave_to_outer) if alive is None else None, None
        while True:
            if step is not None:
                token = frame.enter()
                try:
                    item = await step
                except StopAsyncIteration:
                    frame.stopped(exhausted=True)
                    return
                except BaseException as error:
                    frame.failed(error)
                    raise
                finally:
                    _leave(frame, token)
                frame.yielded(item)
            try:
                sent = yield item
            except GeneratorExit:
                token = frame.enter()
                try:
                    if alive is None or alive[0]() is not None:
                        await inner.aclose()
                finally:
                    _leave(frame, token)
                    frame.stopped(exhausted=False)
                raise
            except BaseException as error:
                step = inner.athrow(error)
            else:
                step = inner.asend(sent)

    return relay_async


def _first_step(generator: Any, finalizer: Callable[[Any], None] | None) -> Any:
    """Start an async generator that the event loop must not know: it would close both of a pair at the same time."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, finalizer)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _leave_to_outer(generator: Any) -> None:
    """The relay that reads it is being collected too, and will close it."""


class _Steps:
    """Unlike a generator, `map` and its kin can go on after an error."""

    def __init__(self, frame: Frame, inner: Iterator[Any]) -> None:
        self._frame, self._inner, self._ended = frame, inner, False

    def __iter__(self) -> _Steps:
        return self

    def __next__(self) -> Any:
        if self._ended:
            return next(self._inner)
        self._ended = True
        item = _advance(self._frame, next, self._inner)
        self._ended = False
        return item

    def __reduce__(self) -> tuple[Any, ...]:
        return iter, (self._inner,)

    def __del__(self) -> None:
        if not self._ended:
            self._frame.stopped(exhausted=False)


def _zipped(rows: Iterator[Any], like: Any) -> Iterator[Any]:
    copies = itertools.tee(rows, len(like.__reduce__()[1]))
    return zip(*[map(itemgetter(place), each) for place, each in enumerate(copies)], strict=False)


_REBUILT: dict[type, Callable[[Iterator[Any], Any], Iterator[Any]]] = {
    map: lambda items, like: map(lambda item: item, items),  # noqa: C417
    filter: lambda items, like: filter(lambda item: True, items),
    zip: _zipped,
    enumerate: lambda items, like: enumerate(map(itemgetter(1), items), like.__reduce__()[1][1]),
    itertools.chain: lambda items, like: itertools.chain(items),
    itertools.islice: lambda items, like: itertools.islice(items, None),
    itertools.takewhile: lambda items, like: itertools.takewhile(lambda item: True, items),
    itertools.dropwhile: lambda items, like: itertools.dropwhile(lambda item: False, items),
    itertools.filterfalse: lambda items, like: itertools.filterfalse(lambda item: False, items),
    itertools.compress: lambda items, like: itertools.compress(items, itertools.repeat(True)),
    itertools.starmap: lambda items, like: itertools.starmap(lambda item: item, ([item] for item in items)),
}
_FOLLOWED = frozenset([GeneratorType, AsyncGeneratorType, *_REBUILT])


class Tap(Frame):
    """Notes the items of an iterator that an operator was given, as the operator reads them."""

    def __init__(self, outside: Frame, stream: Stream) -> None:
        self._outside, self._stream = outside, stream

    def enter(self) -> Any:
        # An operator that produces these items is its reader's neighbour, not nested in it.
        return self._outside.enter()

    def leave(self, token: Any) -> None:
        self._outside.leave(token)

    def yielded(self, item: Any) -> None:
        self._stream.note(item)

    def stopped(self, exhausted: bool) -> None:
        self._stream.exhausted = exhausted


def is_relay(value: Any) -> bool:
    """Whether an iterator is an operator's own stream, with no code of the application's in between."""
    code = getattr(value, "gi_code", None) or getattr(value, "ag_code", None)
    return code is not None and code.co_filename == __file__
