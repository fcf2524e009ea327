"""The collector reports nothing about itself, whatever OpenTelemetry setup it finds."""

import os
import select
import socket

import httpx
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from ranktrace_collector.server.app import serving
from ranktrace_collector.server.auth import Access


def test_it_makes_no_spans_and_exports_nothing(db, monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # The public setter cannot be undone.
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1")
        monkeypatch.setenv("FASTAPI_OTEL_AUTO_CONFIGURE", "true")
        with serving(db, Access(), port=0) as running:
            httpx.post(f"{running.url}/v1/traces", json={}, trust_env=False, timeout=120).raise_for_status()
        # Exporters are flushed as the server stops.
        connected = select.select([listener], [], [], 0)[0]
    assert (connected, exporter.get_finished_spans()) == ([], ())
