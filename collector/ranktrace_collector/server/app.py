"""`ranktrace serve`: own a store, listen, answer for it over HTTP, and leave an address for other commands."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from starlette.concurrency import iterate_in_threadpool, run_in_threadpool

from ranktrace import __version__
from ranktrace.internal import InputError
from ranktrace_collector.connection import Location, is_collector, located, owner_file, reach, shared, writable
from ranktrace_collector.server.auth import HEALTH_PATH, JSON, OTLP_PATH, Access, Guard, Refusal, refuse
from ranktrace_collector.server.findings import Diagnose, LatestFindings
from ranktrace_collector.server.otlp import Collector, grpc_listening, read_body, receive_http
from ranktrace_collector.store import remote
from ranktrace_collector.store.database import DEFAULT_MEMORY
from ranktrace_collector.store.file import FileStore
from ranktrace_collector.store.interface import Retention, Unavailable
from ranktrace_collector.store.local import LocalStore

SQL_SECONDS = 60.0
"""A query that nobody waits for any longer must not keep the collector busy."""
SEGMENT_SECONDS = 0.25
"""From one write of segments to the next. Each is a request to pay for, and an object for every read to list."""
JOURNAL_BYTES = 40 << 20
"""Enough for a row group of ordinary searches. It is held in memory too."""
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


@dataclass(frozen=True)
class Serving:
    place: str
    url: str
    grpc_port: int | None
    collector: Collector
    thread: threading.Thread
    """Ends early only if the HTTP server fails."""


def create_app(collector: Collector, access: Access, findings: LatestFindings | None = None) -> FastAPI:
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
    app.state.store, app.state.access, app.state.refuse = collector.store, access, refuse
    app.add_middleware(Guard, access=access)
    app.include_router(_routes(collector, findings))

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
    diagnose: Diagnose | None = None,
) -> Iterator[Serving]:
    """Serve on other threads until the block ends. A port of 0 is chosen by the system.

    `mount` adds routes, and `diagnose` adds findings to `/metrics`.
    """
    if is_collector(db):
        raise InputError("serve needs a store of its own; give --db a path or s3://bucket/prefix")
    if access.read_only and (retention or grpc_port is not None):
        raise InputError("--read-only neither receives nor deletes; leave out --grpc-port, --max-age and --max-size")
    place = located(db)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(access.host, port))
        store = stack.enter_context(reach(place, create=True, read_only=access.read_only, memory=memory))
        if not isinstance(store, LocalStore):
            raise InputError(f"the collector at {store.url} already serves {place}; use it, or give --db another path")
        if shared(place):
            store.commit_gap = SEGMENT_SECONDS
        elif isinstance(store, FileStore) and not store.read_only:
            store.journal_bytes = JOURNAL_BYTES
        collector = Collector(store, retention)
        if grpc_port is not None:
            grpc_port = stack.enter_context(grpc_listening(collector, access, grpc_port))
        stop = threading.Event()
        stack.enter_context(_running(lambda: collector.maintain(stop), stop.set))
        findings = stack.enter_context(contextlib.closing(LatestFindings(store, diagnose))) if diagnose else None
        app = create_app(collector, access, findings)
        mount(app)
        config = uvicorn.Config(
            app, log_config=None, access_log=False, ws="none", timeout_keep_alive=75, timeout_graceful_shutdown=10
        )
        server = uvicorn.Server(config)
        thread = stack.enter_context(
            _running(lambda: server.run([listener]), lambda: setattr(server, "should_exit", True))
        )
        url = _url(listener)
        if not shared(place) and writable(Path(place)):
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
    owner = owner_file(path)
    owner.touch(mode=0o600)
    try:
        owner.write_text(json.dumps({"url": url, "key": key}))
        yield
    finally:
        owner.unlink(missing_ok=True)


def _routes(collector: Collector, findings: LatestFindings | None) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.post(OTLP_PATH)
    async def export(request: Request) -> Response:
        with collector.counted("http"):
            return await receive_http(collector, request)

    @router.post(remote.PREFIX + "{method}")
    async def call(method: str, request: Request) -> Response:
        with collector.admit() as hold:
            return await run_in_threadpool(_answer, collector, method, await read_body(request, hold))

    @router.api_route(HEALTH_PATH, methods=["GET", "HEAD"])
    def health() -> dict[str, str]:
        collector.store.check()
        return {"status": "ok", "version": __version__}

    @router.get("/metrics")
    def metrics() -> PlainTextResponse:
        lines = [*_metrics(collector), *(_finding_metrics(findings) if findings else ())]
        return PlainTextResponse("".join(lines), media_type="text/plain; version=0.0.4")

    return router


def _metrics(collector: Collector) -> Iterator[str]:
    store = collector.store
    requests = sorted(collector.requests.copy().items())
    yield from _family(
        "requests_total",
        "OTLP export requests that passed the access check.",
        [({"transport": transport, "status": str(status)}, count) for (transport, status), count in requests],
    )
    yield from _family(
        "spans_total", "Spans received.", [({"outcome": name}, count) for name, count in collector.spans.items()]
    )
    yield from _family("pruned_traces_total", "Traces that retention deleted.", [({}, collector.pruned)])
    yield from _family("pending_bytes", "Bytes of requests in hand.", [({}, collector.bytes_held)])
    services = []
    if isinstance(store, FileStore):
        services = store.health()
        yield from _family("store_bytes", "Size of the store's file and logs.", [({}, store.size())])
        yield from _family(
            "traces", "Production traces in the store.", [({"service": each.service}, each.stored) for each in services]
        )
    else:
        # Counting would have every collector read every segment. Its own counts matter most while the store is down.
        with contextlib.suppress(Unavailable):
            services = store.reported({})
    yield from _family(
        "sdk_health",
        "The SDK's health counts, summed over a service's processes.",
        [({"service": each.service, "count": name}, count) for each in services for name, count in each.counts.items()],
    )


def _finding_metrics(findings: LatestFindings) -> Iterator[str]:
    when, found = findings.scrape()
    yield from _family(
        "finding_share",
        "The share of a pipeline's recent searches that show a finding which nobody has accepted.",
        [(labels._asdict(), share) for labels, share in found.shares.items()],
    )
    yield from _family("findings_searches", "The recent searches that the findings are about.", [({}, found.searches)])
    yield from _family("findings_sampled_searches", "Those whose lists were read.", [({}, found.sampled)])
    yield from _family("findings_timestamp_seconds", "When the findings were worked out; 0 if never.", [({}, when)])


def _family(name: str, meaning: str, samples: Iterable[tuple[Mapping[str, str], float]]) -> Iterator[str]:
    yield f"# HELP ranktrace_{name} {meaning}\n"
    yield f"# TYPE ranktrace_{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
    for labels, value in samples:
        pairs = ",".join(f'{key}="{text.translate(_ESCAPES)}"' for key, text in labels.items())
        yield f"ranktrace_{name}{{{pairs}}} {value}\n" if pairs else f"ranktrace_{name} {value}\n"


def _answer(collector: Collector, method: str, body: bytes) -> Response:
    result: Any
    if method == "open":
        collector.take_spool()
        result = "ranktrace"
    elif method == "ingest":
        result = collector.ingest(body)
    elif method in remote.STREAMS:
        frames = remote.to_frames(_parts(collector, method, _arguments(method, body)))
        return StreamingResponse(_closing(frames), media_type="application/octet-stream")
    elif method in remote.READS or method in remote.WRITES:
        result = getattr(collector.store, method)(*_arguments(method, body))
    else:
        raise Refusal(404, "the store has no such method; use the same version of ranktrace on both sides")
    return Response(remote.to_json(result), media_type=JSON)


def _arguments(method: str, body: bytes) -> tuple[Any, ...]:
    try:
        return remote.arguments_of(method).validate_python(json.loads(body))
    except (ValueError, RecursionError):
        raise InputError(f"these are not the arguments of `{method}` in this version of ranktrace") from None


def _parts(collector: Collector, method: str, arguments: tuple[Any, ...]) -> Iterator[tuple[str, pa.RecordBatch]]:
    if method == "dump":
        yield from collector.store.dump(*arguments)
    elif method == "sql":
        yield from (("", batch) for batch in collector.store.sql(arguments[0], seconds=SQL_SECONDS))
    else:
        yield "", collector.store.page(*arguments)


async def _closing(frames: Iterator[bytes]) -> AsyncIterator[bytes]:
    """A client that goes away must not leave a snapshot open until the next garbage collection."""
    try:
        async for frame in iterate_in_threadpool(frames):
            yield frame
    finally:
        frames.close()  # type: ignore[attr-defined]
