"""One search across services: a header for the requests that it makes, and ASGI middleware that follows it."""

from __future__ import annotations

import functools
import inspect
import os
import re
import time
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, TypeVar

from ranktrace import _health, _settings
from ranktrace._capture import context, spans
from ranktrace._capture.recorder import lose_search, start_search
from ranktrace._capture.search import ActiveCall, ActiveSearch, Frame, running_frame
from ranktrace._capture.spec import Spec
from ranktrace._lineage import ANSWERS, MAX_CALLS, REQUESTS

__all__ = ["Middleware", "headers", "instrument"]

_HEADER = "ranktrace"
_NOT_RECORDED = "0"
_RECORDED = re.compile(rb"1-([0-9a-f]{32})-([0-9a-f]{32})")
_REQUEST = Spec("pipeline", "request")

Client = TypeVar("Client")
_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]


def headers() -> dict[str, str]:
    """For one request to a service that has the `Middleware`. Empty outside a search.

    The search is incomplete until that service's part of it is in the store.
    """
    frame = running_frame()
    if context.is_unsampled(frame):
        return {_HEADER: _NOT_RECORDED}
    if not isinstance(frame, ActiveCall) or (search := frame.search).closed:
        return {}
    # An evaluation or a live replay is not traffic, and has another store than the service writes to.
    if search.deliver is not None:
        return {_HEADER: _NOT_RECORDED}
    try:
        # Whoever knows the link can add to the search, so it is not made from the search's id, which browsers see.
        link = os.urandom(16).hex()
        requests = search.labels.setdefault(REQUESTS, [])
        if len(requests) < MAX_CALLS:
            requests.append([link, frame.name if frame.parent else "", search.epoch_ns + time.perf_counter_ns()])
        # A search that is kept only if it fails cannot say yet, and the service would have to record every one.
        return {_HEADER: f"1-{_otel_trace_id(search):032x}-{link}" if search.sampled else _NOT_RECORDED}
    except Exception as error:
        _health.capture_failed(error)
        return {}


def _otel_trace_id(search: ActiveSearch) -> int:
    """The one that the search will be stored under, by which the collector finds its parts."""
    if search.otel_trace_id is None:
        known = search.outer_span[0] if search.root.span is None else spans.ids(search.root.span)[0]
        search.otel_trace_id = known or int(search.id, 16)
    return search.otel_trace_id


def instrument(client: Client) -> Client:
    """Make an httpx client, sync or async, or a requests session send `headers()` with each request. Returns it."""
    target: Any = client
    if hasattr(target, "event_hooks"):
        hook = _add_later if inspect.iscoroutinefunction(target.send) else _add
        if hook not in target.event_hooks["request"]:
            target.event_hooks["request"].append(hook)
    elif hasattr(target, "prepare_request"):
        if not (isinstance(target.send, functools.partial) and target.send.func is _send):
            target.send = functools.partial(_send, target.send)
    else:
        raise TypeError(
            f"instrument() takes an httpx client or a requests session, not {type(client).__name__}; "
            "with any other client, send ranktrace.http.headers()"
        )
    return client


def _add(request: Any) -> None:
    request.headers.update(headers())


async def _add_later(request: Any) -> None:
    _add(request)


def _send(send: Callable[..., Any], request: Any, **options: Any) -> Any:
    _add(request)
    return send(request, **options)


class Middleware:
    """Makes the operators that serve a request part of the caller's search, and follows the caller's sampling.

    Args:
        trust: Whose header to follow: True where only your own services can reach this one, or else a function of
            the ASGI scope. A request that is not trusted, or has no such header, is traced as if this were absent.
    """

    def __init__(
        self, app: Callable[[_Message, _Receive, _Send], Awaitable[None]], *, trust: bool | Callable[[_Message], bool]
    ) -> None:
        self.app, self._trust = app, trust

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        frame = self._frame(scope) if scope["type"] == "http" else context.TRANSPARENT

        def end() -> None:
            if frame.search is None or not frame.search.closed:
                frame.ended()

        async def send_and_end(message: _Message) -> None:
            # What runs after the answer, such as a background task, is no part of the caller's search.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                end()
            await send(message)

        token = frame.enter()
        try:
            await self.app(scope, receive, send if frame is context.TRANSPARENT else send_and_end)
        except BaseException as error:
            if isinstance(frame, ActiveCall) and not frame.search.closed:
                frame.failed(error)
            raise
        finally:
            end()
            frame.leave(token)

    def _frame(self, scope: _Message) -> Frame:
        settings = _settings.settings
        values = [value for name, value in scope.get("headers", ()) if name == _HEADER.encode()]
        if len(values) != 1 or settings.submit is None or not self._trusts(scope):
            return context.TRANSPARENT
        if values[0] == _NOT_RECORDED.encode():
            _health.count("sampled_out")
            return context.Unsampled()
        if not (found := _RECORDED.fullmatch(values[0])):
            return context.TRANSPARENT
        try:
            search = start_search(_REQUEST, {}, settings)
        except Exception as error:
            lose_search(error)
            return context.Unsampled()
        search.otel_trace_id, search.labels[ANSWERS], search.adopting = int(found[1], 16), found[2].decode(), True
        return search.root

    def _trusts(self, scope: _Message) -> bool:
        try:
            return (self._trust(scope) if callable(self._trust) else self._trust) is True
        except Exception as error:
            _health.capture_failed(error)
            return False
