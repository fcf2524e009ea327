"""`ranktrace serve`: own a store, listen, and leave an address for other commands."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response

from ranktrace._errors import InputError
from ranktrace._version import __version__
from ranktrace_collector import monitoring, otlp_grpc, otlp_http, store_api
from ranktrace_collector.access import Access, Guard
from ranktrace_collector.collector import Collector
from ranktrace_collector.database import DEFAULT_MEMORY
from ranktrace_collector.opening import Location, is_collector, located, owner_file, reach, shared
from ranktrace_collector.owned import OwnedStore
from ranktrace_collector.refusals import refuse
from ranktrace_collector.store import Retention

SEGMENT_SECONDS = 0.25
"""From one write of segments to the next. Each is a request to pay for, and an object for every read to list."""


@dataclass(frozen=True)
class Serving:
    place: str
    url: str
    grpc_port: int | None
    collector: Collector
    thread: threading.Thread
    """Ends early only if the HTTP server fails."""


def create_app(collector: Collector, access: Access) -> FastAPI:
    """Routes that are added later find the store at `app.state.store`, and stand behind the same guard."""
    app = FastAPI(
        title="ranktrace",
        version=__version__,
        # The stock documentation pages load scripts from another site.
        docs_url=None,
        redoc_url=None,
        # The environment's OTLP endpoint is often this server, which would then trace its own traces without end.
        # A FastAPI that has no telemetry takes the keyword as an unused extra.
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    app.state.store = collector.store
    app.add_middleware(Guard, access=access)
    for module in (otlp_http, store_api, monitoring):
        app.include_router(module.routes(collector))

    @app.exception_handler(InputError)
    async def refused(request: Request, error: InputError) -> Response:
        return refuse(error, request.headers)

    return app


@contextlib.contextmanager
def serving(
    db: Location,
    access: Access,
    *,
    port: int = 4318,
    grpc_port: int | None = None,
    retention: Retention | None = None,
    memory: int = DEFAULT_MEMORY,
    mount: Callable[[FastAPI], None] = lambda app: None,
) -> Iterator[Serving]:
    """Serve on other threads until the block ends. A port of 0 is chosen by the system; `mount` adds routes."""
    if is_collector(db):
        raise InputError("serve needs a store of its own; give --db a path or s3://bucket/prefix")
    if access.read_only and (retention or grpc_port is not None):
        raise InputError("--read-only neither receives nor deletes; leave out --grpc-port, --max-age and --max-size")
    place = located(db)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(access.host, port))
        store = stack.enter_context(reach(place, create=True, read_only=access.read_only, memory=memory))
        if not isinstance(store, OwnedStore):
            raise InputError(f"the collector at {store.url} already serves {place}; use it, or give --db another path")
        if shared(place):
            store.commit_gap = SEGMENT_SECONDS
        collector = Collector(store, retention)
        if grpc_port is not None:
            grpc_port = stack.enter_context(otlp_grpc.listening(collector, access, grpc_port))
        stop = threading.Event()
        stack.enter_context(_running(lambda: collector.maintain(stop), stop.set))
        app = create_app(collector, access)
        mount(app)
        config = uvicorn.Config(
            app, log_config=None, access_log=False, ws="none", timeout_keep_alive=75, timeout_graceful_shutdown=10
        )
        server = uvicorn.Server(config)
        thread = stack.enter_context(
            _running(lambda: server.run([listener]), lambda: setattr(server, "should_exit", True))
        )
        url = _url(listener)
        if not shared(place):
            stack.enter_context(_announced(Path(place), url, access.owner_key))
        yield Serving(place, url, grpc_port, collector, thread)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise InputError(f"cannot listen on {host} port {port}: {reason}; choose another --port or --host") from None
    # Connections inherit this. Without it an answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.contextmanager
def _running(work: Callable[[], None], stop: Callable[[], None]) -> Iterator[threading.Thread]:
    thread = threading.Thread(target=work, name="ranktrace-serve", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        stop()
        thread.join()


@contextlib.contextmanager
def _announced(path: Path, url: str, key: str) -> Iterator[None]:
    if not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
        # Nobody locks a store that cannot be written, so other commands read it directly.
        yield
        return
    owner = owner_file(path)
    owner.touch(mode=0o600)
    try:
        owner.write_text(json.dumps({"url": url, "key": key}))
        yield
    finally:
        owner.unlink(missing_ok=True)
