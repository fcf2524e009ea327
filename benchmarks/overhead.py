"""What tracing the standard search costs, against six empty OpenTelemetry spans. Also, that redaction is linear."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

import ranktrace as rt
from benchmarks import summary
from benchmarks.peers import peer_python
from benchmarks.standard_search import DATA, QUERIES, Lists, search
from ranktrace import _settings
from ranktrace._redaction import MAX_TEXT, Redactor
from ranktrace._secrets import find, text_detectors

ROUNDS = 15
PEER_SEARCHES = 15
BASELINE = "six empty OpenTelemetry spans"
HEADLINES = {
    "alone": "ranktrace",
    "with the application's TracerProvider": "ranktrace, application TracerProvider",
    "with hashed ids": "ranktrace, ids hashed with a key",
}
Search = Callable[[str], object]


class Discard(SpanExporter):
    def export(self, spans: Sequence[Any]) -> SpanExportResult:
        return SpanExportResult.SUCCESS


def spans(provider: TracerProvider, *, documents: bool) -> Search:
    """The search as plain spans: empty, or with OpenInference's two attributes a document."""
    tracer = provider.get_tracer("benchmark")

    def run(query: str) -> None:
        with tracer.start_as_current_span("search"):
            for name, hits in zip(Lists._fields, DATA[query], strict=True):
                with tracer.start_as_current_span(name) as span:
                    if documents:
                        span.set_attributes(
                            {
                                f"retrieval.documents.{place}.document.{key}": value
                                for place, hit in enumerate(hits)
                                for key, value in hit.items()
                            }
                        )

    return run


def measure(run: Search, provider: TracerProvider) -> tuple[float, float]:
    """Microseconds of CPU a search: in the caller's thread, and in the whole process until all is exported."""
    queries = QUERIES * 2
    for query in queries[:20]:
        run(query)
    rt.flush()
    process, caller = time.process_time(), time.thread_time()
    for query in queries:
        run(query)
    caller = time.thread_time() - caller
    if not (rt.flush() and provider.force_flush()):
        raise RuntimeError(f"searches were lost, so the figure would flatter: {rt.health()}")
    return caller / len(queries) * 1e6, (time.process_time() - process) / len(queries) * 1e6


def searches(folder: Path) -> dict[str, float]:
    """Prints every case, and returns the ratios of the caller's CPU."""
    provider = TracerProvider(span_limits=SpanLimits(max_span_attributes=1000))
    provider.add_span_processor(BatchSpanProcessor(Discard(), max_queue_size=8192))
    cases: dict[str, tuple[Search, dict[str, Any] | None, float | None]] = {
        BASELINE: (spans(provider, documents=False), None, None),
        "ranktrace": (search, {}, 1.4),
        "ranktrace, application TracerProvider": (search, {"tracer_provider": provider}, 2.5),
        "the same, operator_spans=False": (search, {"tracer_provider": provider, "operator_spans": False}, 2.5),
        "ranktrace, ids hashed with a key": (search, {"redact": rt.Redaction(id_key="benchmark")}, 2.0),
        "ranktrace, sampled out": (search, {"sample_rate": 0}, 0.1),
        "ranktrace, sampled out, TracerProvider": (search, {"sample_rate": 0, "tracer_provider": provider}, 0.1),
        "ranktrace, sampled out, keep_errors": (search, {"sample_rate": 0, "keep_errors": True}, None),
        "ranktrace, unconfigured": (search, None, 0.1),
        "OpenInference attributes": (spans(provider, documents=True), None, None),
    }
    costs: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
    # Interleaved, so that a change in the machine's load falls on every case alike.
    for _ in range(ROUNDS):
        for name, (run, options, _) in cases.items():
            rt.configure("benchmark", db=folder / "traces.duckdb", **options or {})
            if options is None:
                _settings.settings = replace(_settings.settings, submit=None)
            costs[name].append(measure(run, provider))
    if rt.health()["capture_failures"]:
        raise RuntimeError(f"capture failed, so the figures would flatter: {rt.health()}")
    costs["retrieval-observatory 0.8.0"] = observatory(folder)

    baseline = median(caller for caller, _ in costs[BASELINE])
    print(f"{'CPU a search':42}{'caller':>12}{'ratio':>9}{'process':>12}  target")
    for name, rounds in costs.items():
        caller, process = map(median, zip(*rounds, strict=True))
        limit = cases[name][2] if name in cases else None
        verdict = f"  <= {limit}x: {'met' if caller <= limit * baseline else 'MISSED'}" if limit else ""
        print(f"{name:42}{caller:9,.1f} us{caller / baseline:8.2f}x{process:9,.0f} us{verdict}")
    return {name: median(caller for caller, _ in rounds) / baseline for name, rounds in costs.items()}


def observatory(folder: Path) -> list[tuple[float, float]]:
    done = subprocess.run(
        [
            peer_python("retrieval-observatory", "retrieval-observatory==0.8.0"),
            Path(__file__).with_name("observatory_peer.py"),
        ],
        input=json.dumps({query: DATA[query] for query in QUERIES[:PEER_SEARCHES]}).encode(),
        stdout=subprocess.PIPE,
        cwd=folder,
        env={**os.environ, "DO_NOT_TRACK": "1"},
        check=True,
    )
    return [(caller, process) for caller, process in json.loads(done.stdout)]


def redaction() -> None:
    """Near misses, repeated: what makes a careless regular expression quadratic."""
    units = ["a", "a.", "a@", "%40", "1 ", "4111-", "+1", "sk-", "eyJ", "://a:", "token=", "bearer ", 'password:"']
    units += ["-----BEGIN PRIVATE " + "KEY", "secret is ", " "]
    every_hint = " @ %40 = sk- bearer password: -----BEGIN 123456789 " + "a" * 32
    redactor = Redactor()

    def cost(action: Callable[[str], object], unit: str, size: int) -> float:
        text, times = every_hint + unit * (size // len(unit)), []
        for _ in range(3):
            started = time.thread_time()
            action(text)
            times.append(time.thread_time() - started)
        return min(times)

    def scan(text: str) -> object:
        return find(text, text_detectors(text))

    growth = max(cost(scan, unit, 100_000) / cost(scan, unit, 10_000) for unit in units)
    worst = max(cost(redactor.text, unit, 10_000_000) for unit in units)
    print(f"\nRedaction, worst of {len(units)} awkward texts")
    print(f"  scanning 10 times the text takes {growth:.1f} times as long (quadratic would be 100)")
    print(f"  a 10 MB query, cut to {MAX_TEXT:,} characters, takes {worst * 1e3:.1f} ms")


def main() -> None:
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as folder:
        ratios = searches(Path(folder))
    redaction()
    print()
    for row, name in HEADLINES.items():
        summary.record(f"Caller's CPU ÷ six empty spans, {row}", f"{ratios[name]:.2f}x")
