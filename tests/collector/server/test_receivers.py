"""The OTLP receivers, against the protocol's specification and with the stock exporters as clients."""

import base64
import gzip
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from google.protobuf import json_format
from google.rpc import code_pb2, status_pb2
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from ranktrace._export.wire import LINEAGE_KEY, encode_call, encode_request
from ranktrace._lineage import Feedback, HealthReport, Ranking
from ranktrace_collector.ingest.request import MAX_BODY, decode_request
from ranktrace_collector.server import otlp
from ranktrace_collector.server.auth import Access
from ranktrace_collector.store import file
from tests.collector.samples import http, put, search, stored, trace_id
from tests.support import SHARED, require

PROTOBUF, JSON = {"content-type": "application/x-protobuf"}, {"content-type": "application/json"}
GZIP = {"content-encoding": "gzip"}


@pytest.fixture
def running(serve):
    return serve(grpc_port=0)


@pytest.fixture
def post(running):
    return lambda body, headers=PROTOBUF: http(running, "POST", "/v1/traces", content=body, headers=headers)


def export(running, request, **options):
    with grpc.insecure_channel(f"127.0.0.1:{running.grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel:
        return TraceServiceStub(channel).Export(request, timeout=30, **options)


def request_of(*records):
    return ExportTraceServiceRequest.FromString(encode_request(records))


def as_json(*records):
    fields = json_format.MessageToDict(request_of(*records), use_integers_for_enums=True)
    spans = fields["resourceSpans"][0]["scopeSpans"][0]["spans"]
    for span in spans:
        for key in span.keys() & {"traceId", "spanId", "parentSpanId"}:
            span[key] = base64.b64decode(span[key]).hex().upper()
    return fields, spans


def stock_spans(trace):
    provider = TracerProvider(resource=Resource.create({"service.name": "stock"}), shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(finished := InMemorySpanExporter()))
    tracer = provider.get_tracer("test")
    with tracer.start_as_current_span("GET /search"):
        for call in (*trace.calls, trace.root):
            tracer.start_span(call.name, attributes={"other": 1, LINEAGE_KEY: encode_call(trace, call)}).end()
    return finished.get_finished_spans()


EXPORTERS = {
    "http": lambda at: HttpExporter(f"{at.url}/v1/traces"),
    "http-gzip": lambda at: HttpExporter(f"{at.url}/v1/traces", compression=Compression.Gzip),
    "grpc": lambda at: GrpcExporter(f"127.0.0.1:{at.grpc_port}", insecure=True),
    "grpc-gzip": lambda at: GrpcExporter(f"127.0.0.1:{at.grpc_port}", True, compression=grpc.Compression.Gzip),
}


@pytest.mark.parametrize("name", EXPORTERS)
def test_stock_exporters_deliver_ten_thousand_candidates(running, name):
    trace = search(lane=Ranking([f"{n:0500}" for n in range(10_000)], [n / 7 for n in range(10_000)]))
    spans, exporter = stock_spans(trace), EXPORTERS[name](running)
    assert exporter.export(spans) == exporter.export(spans) == SpanExportResult.SUCCESS
    exporter.shutdown()
    (back,) = stored(running.collector.store)
    assert (back.service, back.otel_trace_id) == ("stock", f"{spans[0].context.trace_id:032x}")
    assert back.complete
    assert [call.output for call in back.calls] == [call.output for call in trace.calls]


@pytest.mark.parametrize("name", ["http", "grpc"])
def test_stock_exporters_retry_a_refusal_that_will_pass(running, name, monkeypatch):
    reserves = iter([1 << 62])
    check = file.FileStore._check_room

    def full_once(store):
        monkeypatch.setattr(file, "RESERVE", next(reserves, 0))
        check(store)

    monkeypatch.setattr(file.FileStore, "_check_room", full_once)
    exporter = EXPORTERS[name](running)
    assert exporter.export(stock_spans(search())) == SpanExportResult.SUCCESS
    exporter.shutdown()
    assert running.collector.requests == {(name, 503): 1, (name, 200): 1}
    assert len(stored(running.collector.store)) == 1


def test_json_has_hex_ids_either_form_of_int64_and_unknown_fields(running, post):
    fields, spans = as_json(trace := search())
    spans[0]["startTimeUnixNano"] = int(spans[0]["startTimeUnixNano"])
    assert isinstance(spans[0]["endTimeUnixNano"], str)
    fields["fromTheFuture"] = spans[1]["fromTheFuture"] = {"a": [1]}
    answer = post(
        gzip.compress(json.dumps(fields).encode()), {"content-type": "application/json; charset=utf-8"} | GZIP
    )
    assert (answer.status_code, answer.headers["content-type"], answer.json()) == (200, "application/json", {})
    assert stored(running.collector.store) == [trace]


@pytest.mark.parametrize(("body", "headers"), [(b"", PROTOBUF), (b"{}", JSON), (b"", JSON)])
def test_an_empty_request_succeeds(post, body, headers):
    answer = post(body, headers)
    assert (answer.status_code, answer.headers["content-type"]) == (200, headers["content-type"])


def test_partly_bad_data_is_a_partial_success(running, post):
    request = request_of(search())
    request.resource_spans[0].scope_spans[0].spans[1].attributes[0].value.bytes_value = b"\x0a\x7fcut"
    answer = post(request.SerializeToString())
    assert answer.status_code == 200
    for reply in (ExportTraceServiceResponse.FromString(answer.content), export(running, request)):
        assert reply.partial_success.rejected_spans == 1
        assert "not a whole protobuf" in reply.partial_success.error_message
    fields, spans = as_json(search())
    spans[0]["traceId"] = "not hex"
    assert post(json.dumps(fields), JSON).json()["partialSuccess"]["rejectedSpans"] == "1"
    assert [(len(trace.calls), trace.complete) for trace in stored(running.collector.store)] == [(3, False)] * 2


@pytest.mark.parametrize(
    "note",
    [
        Feedback("1", "short", "a", "click", 1.0, 1),
        Feedback("1", trace_id(), "a", "like", 1.0, 1),
        Feedback("1", trace_id(), "a", "click", float("nan"), 1),
        Feedback("1", trace_id(), "\ud800", "click", 1.0, 1),
        Feedback("1", trace_id(), "a", "click", 1.0, 2**63),
        HealthReport("p", 1, {"recorded": "many"}),
        HealthReport("p", 1, {"two\nlines": 1}),
    ],
)
def test_a_bad_note_is_rejected(note):
    delivery = decode_request(encode_request([note]))
    assert (delivery.rejected, delivery.feedback, delivery.reports) == (1, [], [])


def test_other_instrumentation_s_spans_are_accepted(post):
    bodies = sorted((SHARED / "otlp").glob("*.pb"))
    require(bodies, f"no third-party OTLP bodies are in {SHARED / 'otlp'}")
    assert {(answer.status_code, answer.content) for answer in (post(b.read_bytes()) for b in bodies)} == {(200, b"")}


def test_errors_carry_a_status_in_the_request_s_encoding(post):
    whole = gzip.compress(encode_request([search()]))
    for body, headers, status, message in [
        (b"\xff\xff", PROTOBUF, 400, "not an OTLP"),
        (b"plain", PROTOBUF | GZIP, 400, "gzip"),
        (whole[:-5], PROTOBUF | GZIP, 400, "gzip"),
        (b"", PROTOBUF | {"content-encoding": "zstd"}, 415, "gzip or none"),
        (b"{", JSON, 400, "JSON"),
        (b"[]", JSON, 400, "JSON"),
        (b'{"resourceSpans": [3]}', JSON, 400, "JSON"),
        (b"[" * 100_000, JSON, 400, "nested too deeply"),
        (b"{}", {"content-type": "text/plain"}, 415, "Content-Type"),
        (gzip.compress(bytes(1 << 20)) * 65, PROTOBUF | GZIP, 413, "64 MiB"),
    ]:
        answer = post(body, headers)
        if "protobuf" in headers["content-type"]:
            reply = status_pb2.Status.FromString(answer.content)
        else:
            reply = json_format.Parse(answer.text, status_pb2.Status())
        assert answer.status_code == status
        assert reply.code != code_pb2.OK
        assert message in reply.message


def partly_sent(running, length):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(running.url).port), timeout=30)
    head = "POST /v1/traces HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {length}\r\n\r\n{{".encode())
    return connection


def test_an_oversized_body_is_refused_unread_and_a_stalled_one_given_up(running, monkeypatch):
    monkeypatch.setattr(otlp, "BODY_SECONDS", 0.2)
    for length, status in ((MAX_BODY + 1, b"413"), (10, b"408")):
        with partly_sent(running, length) as connection:
            assert connection.recv(12) == b"HTTP/1.1 " + status
    assert running.collector.bytes_held == running.collector.requests_held == 0


def test_grpc_refuses_an_oversized_message(running):
    request = ExportTraceServiceRequest(resource_spans=[{"schema_url": "x" * MAX_BODY}])
    with pytest.raises(grpc.RpcError) as refused:
        export(running, request, compression=grpc.Compression.Gzip)
    assert refused.value.code() != grpc.StatusCode.UNAVAILABLE
    assert running.collector.requests["grpc", 200] == 0


@pytest.mark.parametrize(("limit", "value"), [("MAX_REQUESTS", 2), ("MAX_HELD", 8_000)])
def test_overload_is_refused_at_once_and_what_was_admitted_is_stored(running, post, monkeypatch, limit, value):
    monkeypatch.setattr(otlp, limit, value)
    traces, refusals = [search() for _ in range(6)], threading.Semaphore(0)

    def send(trace):
        if (answer := post(encode_request([trace]))).status_code != 200:
            refusals.release()
        return answer

    with ThreadPoolExecutor(6) as pool:
        with running.collector.store.database.write_lock:
            sending = [pool.submit(send, trace) for trace in traces]
            assert all(refusals.acquire(timeout=30) for _ in range(4))
        answers = [each.result() for each in sending]
    assert {(a.status_code, a.headers.get("retry-after")) for a in answers} == {(200, None), (503, "1")}
    accepted = [trace for trace, answer in zip(traces, answers, strict=True) if answer.status_code == 200]
    assert stored(running.collector.store) == sorted(accepted)


def test_a_nearly_full_disk_refuses_and_shows_in_the_health_check(running, post, monkeypatch):
    assert http(running, "GET", "/healthz").json()["status"] == "ok"
    monkeypatch.setattr(file, "RESERVE", 1 << 62)
    answer = post(encode_request([search()]))
    assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")
    assert "make room" in status_pb2.Status.FromString(answer.content).message
    assert http(running, "GET", "/healthz").status_code == 503


def test_grpc_takes_nothing_with_a_read_token_alone(serve):
    running = serve(Access(read_token="out"), grpc_port=0)
    for metadata in ([], [("authorization", "Bearer out")]):
        with pytest.raises(grpc.RpcError) as refused:
            export(running, request_of(search()), metadata=metadata)
        assert refused.value.code() == grpc.StatusCode.PERMISSION_DENIED
    assert stored(running.collector.store) == []


def test_grpc_needs_the_ingest_token(serve):
    running, request = serve(Access(ingest_token="in", read_token="out"), grpc_port=0), request_of(search())
    for metadata in ([], [("authorization", "Bearer out")]):
        with pytest.raises(grpc.RpcError) as refused:
            export(running, request, metadata=metadata)
        assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert stored(running.collector.store) == []
    export(running, request, metadata=[("authorization", "Bearer in")])
    assert len(stored(running.collector.store)) == 1


def test_prometheus_metrics(running, post):
    body = encode_request([search()])
    for each in (body, body, b"\xff"):
        post(each)
    put(running.collector.store, HealthReport("p", 1, {"dropped": 3}), service='a "b"\\\n')
    assert {
        "# TYPE ranktrace_spans_total counter",
        'ranktrace_requests_total{transport="http",status="200"} 2',
        'ranktrace_requests_total{transport="http",status="400"} 1',
        'ranktrace_spans_total{outcome="stored"} 5',
        'ranktrace_spans_total{outcome="duplicate"} 5',
        'ranktrace_traces{service="shop"} 1',
        r'ranktrace_sdk_health{service="a \"b\"\\\n",count="dropped"} 3',
        "ranktrace_pending_bytes 0",
    } <= set(http(running, "GET", "/metrics").text.splitlines())
