"""The health and Prometheus endpoints."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from ranktrace._version import __version__
from ranktrace_collector.access import HEALTH_PATH
from ranktrace_collector.collector import Collector
from ranktrace_collector.file_store import FileStore
from ranktrace_collector.store import Unavailable

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


def routes(collector: Collector) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.api_route(HEALTH_PATH, methods=["GET", "HEAD"])
    def health() -> dict[str, str]:
        collector.store.check()
        return {"status": "ok", "version": __version__}

    @router.get("/metrics")
    def metrics() -> PlainTextResponse:
        return PlainTextResponse("".join(_metrics(collector)), media_type="text/plain; version=0.0.4")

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
        yield from _family("store_bytes", "Size of the store's file and log.", [({}, store.database.size())])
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


def _family(name: str, meaning: str, samples: Iterable[tuple[Mapping[str, str], int]]) -> Iterator[str]:
    yield f"# HELP ranktrace_{name} {meaning}\n"
    yield f"# TYPE ranktrace_{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
    for labels, value in samples:
        pairs = ",".join(f'{key}="{text.translate(_ESCAPES)}"' for key, text in labels.items())
        yield f"ranktrace_{name}{{{pairs}}} {value}\n" if pairs else f"ranktrace_{name} {value}\n"
