"""A small pipeline, and a loopback collector that answers as it is told."""

import contextlib
import gzip
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import ranktrace as rt
from ranktrace import _health, _settings
from ranktrace._capture import context
from ranktrace._export import lifecycle
from ranktrace._export.wire import Lineage


@rt.operator("retrieve")
def lane(query, k=20):
    return [(f"doc-{number}", 1 / (number + 1)) for number in range(k)]


@rt.operator("select")
def top(hits):
    return hits[:3]


@rt.pipeline
def search(query, k=20):
    return top(lane(query, k))


RESULT = [("doc-0", 1.0), ("doc-1", 0.5), ("doc-2", 1 / 3)]


@pytest.fixture(autouse=True)
def fresh_sdk(monkeypatch):
    """Unconfigured, with counts at zero; and nothing left running afterwards."""
    lifecycle.close()
    lifecycle._exporters.clear()
    monkeypatch.setattr(_settings, "settings", _settings.Settings())
    monkeypatch.setattr(context, "installed", context.installed)
    monkeypatch.setattr(_health, "_counts", dict.fromkeys(_health.COUNTS, 0))
    monkeypatch.setattr(_health, "_warned", set())
    yield
    for exporter in list(lifecycle._exporters):
        exporter.exit_timeout = 0
    lifecycle.close()
    lifecycle._exporters.clear()


def attributes(bodies, key):
    return [
        attribute.value
        for body in bodies
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
        for attribute in span.attributes
        if attribute.key == key
    ]


def queries(bodies):
    """Of the searches in these requests, each of which must be there whole."""
    spans = [Lineage.FromString(value.bytes_value) for value in attributes(bodies, "ranktrace.lineage")]
    roots = [span for span in spans if span.kind == "pipeline"]
    assert sorted(span.trace for span in spans) == sorted(r.trace for r in roots for _ in range(r.operators + 1))
    return [root.query for root in roots]


def notes(bodies, kind):
    return [json.loads(value.string_value) for value in attributes(bodies, f"ranktrace.{kind}")]


def spooled(folder="."):
    return [path.read_bytes() for path in sorted(Path(folder).rglob("*.otlp"))]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


class Request(NamedTuple):
    path: str
    headers: dict
    body: bytes
    time: float


class Collector(ThreadingHTTPServer):
    """It holds its port from the start, but refuses connections until `start`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self.server_bind()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.accepted = [], []
        self.answer = lambda request: 200
        """Gives a status, or a status, headers and a body; or None or raw bytes, and then hangs up."""
        self.released = threading.Event()
        self.started = False

    def start(self):
        self.server_activate()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        self.started = True
        return self

    def stall(self, request):
        self.released.wait(60)
        return 200

    def answer_with(self, *answers):
        """These in turn, and then 200."""
        remaining = iter(answers)
        self.answer = lambda request: next(remaining, 200)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers["content-length"]))
        body = gzip.decompress(body) if headers.get("content-encoding") == "gzip" else body
        request = Request(self.path, headers, body, time.monotonic())
        self.server.requests.append(request)
        if isinstance(answer := self.server.answer(request), bytes | None):
            self.wfile.write(answer or b"")
            return
        status, headers, content = (answer, {}, b"") if isinstance(answer, int) else answer
        if status == 200:
            self.server.accepted.append(body)
        with contextlib.suppress(OSError):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(content)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def dead():
    with Collector() as server:
        yield server
        server.released.set()
        if server.started:
            server.shutdown()


@pytest.fixture
def collector(dead):
    return dead.start()
