"""Searches that share an OpenTelemetry trace come out of segments as they do out of a file."""

import time

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from ranktrace._export.wire import PARTS_SCOPE, encode_request
from ranktrace_collector import open_store
from ranktrace_collector.segments import files
from ranktrace_collector.store.interface import Deletion, Retention
from tests.collector.ingest.test_imported_traces import Application, one_by_one, spans_of
from tests.collector.samples import DAY_MS, put, search, stored


def queries(store):
    """As read now, and after compaction if the store has any."""
    found = sorted(trace.query for trace in stored(store))
    if hasattr(store, "compact"):
        store.compact(0)
        assert sorted(trace.query for trace in stored(store)) == found
    return found


def siblings(*names):
    """A body for each search of one request, and last one for the request's own span."""
    app = Application()
    with app.span("GET /search"):
        for name in names:
            with app.span("chain", {"openinference.span.kind": "CHAIN", "input.value": name}):
                app.retrieve(f"only-{name}", query=name)
    *spans, request = one_by_one(app.body())
    return [*(lane + chain for lane, chain in zip(spans[::2], spans[1::2], strict=True)), request]


def earlier(body, milliseconds):
    request = ExportTraceServiceRequest.FromString(body)
    for span in spans_of(request):
        span.start_time_unix_nano -= milliseconds * 10**6
        span.end_time_unix_nano -= milliseconds * 10**6
    return request.SerializeToString()


@pytest.mark.parametrize("compacted", [False, True])
def test_a_search_outlives_its_deleted_sibling_whatever_comes_later(anywhere, compacted):
    gone, kept, late, request = siblings("gone", "kept", "late")
    with open_store(anywhere, create=True) as store:
        store.ingest(gone + kept + request)
        assert store.delete(Deletion(documents=("only-gone",))).traces == 1
        if compacted:
            assert queries(store) == ["kept"]
        put(store, search(otel_trace_id=stored(store)[0].otel_trace_id, query="ours")._replace(calls=()))
        store.ingest(late + request)
        assert "kept" in (found := queries(store))
        store.ingest(kept)
        assert queries(store) == found


def test_retention_leaves_the_younger_of_two_siblings(anywhere):
    old, young, request = siblings("old", "young")
    with open_store(anywhere, create=True) as store:
        store.ingest(earlier(old, DAY_MS) + young + earlier(request, DAY_MS))
        assert store.prune(Retention(max_age_ms=DAY_MS // 2)).traces == 1
        assert queries(store) == ["young"]


def test_a_search_across_services_that_an_instrumentor_also_saw_is_counted_once(anywhere):
    theirs, request = siblings("theirs")
    span = spans_of(ExportTraceServiceRequest.FromString(theirs))[0]
    ours = search(span.start_time_unix_nano // 10**6 - 1_000, otel_trace_id=span.trace_id.hex(), query="ours")
    ours = ours._replace(root=ours.root._replace(end_ns=time.time_ns()))
    parts = ExportTraceServiceRequest.FromString(encode_request([ours]))
    parts.resource_spans[0].scope_spans[0].scope.name = PARTS_SCOPE
    with open_store(anywhere, create=True) as store:
        store.ingest(theirs + request + parts.SerializeToString())
        assert queries(store) == ["ours"]


def test_a_backlog_is_joined_in_the_order_that_it_came(folder, monkeypatch):
    """The request's span begins first and comes last. Without it, its two searches would pass for one."""
    monkeypatch.setattr(files, "TARGET", 4)
    first, second, request = siblings("first", "second")
    with open_store(folder, create=True) as store:
        for body in (first, second, earlier(request, 5)):
            store.ingest(body)
        assert queries(store) == ["first", "second"]
