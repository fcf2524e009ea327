import threading
from pathlib import Path

import pytest
from opentelemetry.semconv._incubating.attributes.gen_ai_attributes import GenAiOperationNameValues

import ranktrace as rt
from ranktrace import _health, _settings
from ranktrace._capture import context
from ranktrace._capture.spans import standard_attributes
from ranktrace._errors import InputError
from ranktrace._export import client
from ranktrace._lineage import KINDS
from ranktrace_collector import open_store
from ranktrace_collector.store.interface import Selection
from tests.sdk.delivery_support import (  # noqa: F401
    RESULT,
    collector,
    dead,
    fresh_sdk,
    lane,
    notes,
    queries,
    search,
    spooled,
)

# ruff: noqa: F811


def stored(db=None):
    with open_store(db) as store:
        return [trace for batch in store.traces(Selection()) for trace in batch]


def test_configuring_starts_nothing(dead):
    threads = set(threading.enumerate())
    rt.configure()
    rt.configure(endpoint=dead.url)
    assert rt.flush()
    assert set(threading.enumerate()) <= threads
    assert list(Path().iterdir()) == []


def test_the_default_store_is_settled_when_configured(tmp_path, monkeypatch):
    rt.configure("shop", version="1.4", corpus="2025-06", index=7, model="e5")
    Path("later").mkdir()
    monkeypatch.chdir("later")
    search("q")
    assert rt.flush()
    (trace,) = stored(tmp_path / ".ranktrace/traces.duckdb")
    assert (trace.service, trace.pipeline) == ("shop", "search")
    assert trace.labels == {"version": "1.4", "corpus": "2025-06", "index": "7", "model": "e5"}


def test_configuring_again_loses_nothing_and_counts_nothing_twice():
    rt.configure("first")
    search("a")
    with rt.trace("straddling", query="b") as trace:
        rt.configure("second")
        trace.output(lane("b"))
    search("c")
    assert rt.flush()
    assert {trace.query: trace.service for trace in stored()} == {"a": "first", "b": "first", "c": "second"}
    with open_store(None) as store:
        assert sum(service.counts["recorded"] for service in store.health()) == 3


def test_a_process_that_records_nothing_still_reports():
    rt.configure(sample_rate=0)
    search("q")
    lane("q")
    assert rt.flush()
    (report,) = notes(spooled(), "health")
    assert {name: n for name, n in report["counts"].items() if n} == {"sampled_out": 1, "outside_trace": 1}


@pytest.mark.parametrize(
    "options",
    [
        {"db": "a", "endpoint": "http://127.0.0.1"},
        {"db": "http://127.0.0.1"},
        *({"endpoint": url} for url in ("", "127.0.0.1:4318", "http://", "http://a:port", "http://u:hunter2@a")),
        *({"sample_rate": rate} for rate in (-0.1, 10, float("nan"), "1")),
        {"queue_bytes": 0},
        {"overflow": "block"},
        {"redact": "yes"},
        {"service": 5},
        {"spool_bytes": -1},
        {"exit_timeout": None},
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(options):
    before = _settings.settings
    with pytest.raises(InputError, match=next(iter(options))) as raised:
        rt.configure(**options)
    assert _settings.settings is before
    assert "hunter2" not in str(raised.value)


def test_disabled_sends_nothing_but_keeps_what_evaluation_needs(monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "TRUE")
    rt.configure("shop", version="2", redact=rt.Redaction(drop_query=True))
    assert search("q") == RESULT
    assert rt.flush()
    assert list(Path().iterdir()) == []
    settings = _settings.settings
    assert (settings.service, settings.labels, settings.redactor.text("q")) == ("shop", {"version": "2"}, None)


def test_the_service_name_in_order_of_precedence(monkeypatch):
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "team=a, service.name=my%20shop")
    rt.configure()
    assert _settings.settings.service == "my shop"
    monkeypatch.setenv("OTEL_SERVICE_NAME", "named")
    rt.configure()
    assert _settings.settings.service == "named"
    rt.configure("given")
    assert _settings.settings.service == "given"


def first_request(collector, **options):
    rt.configure(**options)
    search("q")
    assert rt.flush()
    assert queries(collector.accepted) == ["q"]
    return collector.requests[0]


def test_the_standard_variables_apply_to_the_server_that_they_name(collector, monkeypatch):
    monkeypatch.setenv("RANKTRACE_ENDPOINT", f"{collector.url}/base/")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Basic%20YQ==, x-team = search,x-bad=a%0D%0Ab: c")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
    request = first_request(collector)
    assert request.path == "/base/v1/traces"
    assert request.headers.items() >= {"authorization": "Basic YQ==", "x-team": "search"}.items()
    assert request.headers["content-encoding"] == "gzip"
    assert not {"x-bad", "b"} & set(request.headers)


@pytest.mark.parametrize(
    "general, traces, headers, sent",
    [
        ("ours", None, ["OTEL_EXPORTER_OTLP", "OTEL_EXPORTER_OTLP_TRACES"], "OTEL_EXPORTER_OTLP_TRACES"),
        ("ours", "theirs", ["OTEL_EXPORTER_OTLP", "OTEL_EXPORTER_OTLP_TRACES"], "OTEL_EXPORTER_OTLP"),
        ("ours", None, ["OTEL_EXPORTER_OTLP_TRACES", "RANKTRACE_OTLP"], "RANKTRACE_OTLP"),
        ("theirs", None, ["OTEL_EXPORTER_OTLP", "OTEL_EXPORTER_OTLP_TRACES"], None),
        ("theirs", "ours", ["OTEL_EXPORTER_OTLP"], None),
        (None, None, ["OTEL_EXPORTER_OTLP", "OTEL_EXPORTER_OTLP_TRACES"], None),
    ],
)
def test_another_back_ends_key_is_not_sent_to_ours(collector, monkeypatch, general, traces, headers, sent):
    urls = {"ours": collector.url, "theirs": collector.url.replace("http:", "https:"), None: ""}
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", urls[general])
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", urls[traces])
    for prefix in headers:
        monkeypatch.setenv(f"{prefix}_HEADERS", f"x-key={prefix}")
    request = first_request(collector, endpoint=f"{collector.url}/v1/traces", token="ours\n")
    assert (request.path, request.headers["authorization"]) == ("/v1/traces", "Bearer ours")
    assert request.headers.get("x-key") == sent


@pytest.mark.parametrize("variable", ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"])
def test_another_back_end_gets_nothing(collector, monkeypatch, caplog, variable):
    monkeypatch.setenv(variable, collector.url)
    monkeypatch.setenv("RANKTRACE_INGEST_TOKEN", "ours")
    rt.configure()
    search("q")
    assert rt.flush()
    assert (queries(spooled()), collector.requests) == (["q"], [])
    assert "RANKTRACE_ENDPOINT" in caplog.text


def test_a_proxy_gets_no_plain_request(collector, monkeypatch):
    monkeypatch.setattr(client, "is_loopback", lambda url: False)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", collector.url)
    # A request to a proxy names the whole URL.
    assert first_request(collector, endpoint=collector.url).path == "/v1/traces"


def test_an_endpoint_variable_that_is_no_url_leaves_traces_here_and_says_so(monkeypatch, caplog):
    monkeypatch.setenv("RANKTRACE_ENDPOINT", "not a url")
    rt.configure()
    search("q")
    assert rt.flush()
    assert queries(spooled()) == ["q"]
    assert "RANKTRACE_ENDPOINT" in caplog.text


def test_a_db_wins_over_the_environment(collector, monkeypatch):
    monkeypatch.setenv("RANKTRACE_ENDPOINT", collector.url)
    rt.configure(db="t.duckdb")
    search("q")
    assert rt.flush()
    assert (queries(spooled("t.duckdb.spool")), collector.requests) == (["q"], [])


def test_timeouts_and_the_default_compression():
    assert [client._timeout(text) for text in ("", "5", "0.5", "2500", "0", "x")] == [10, 5, 0.5, 2.5, 10, 10]
    assert client.endpoint("https://collector.invalid", None).gzip
    assert not client.endpoint("http://localhost:4318", None).gzip


def test_thread_pools_can_be_left_alone():
    rt.configure()
    assert context.installed
    rt.configure(thread_pools=False)
    assert not context.installed


def test_feedback_reaches_its_trace_under_the_same_hashed_ids():
    rt.configure(redact=rt.Redaction(id_key="k"))
    with rt.trace("search", query="q") as trace:
        trace.output(["a", 7, "c"])
        trace_id = rt.trace_id()
    rt.feedback(trace_id, "a")
    rt.feedback(trace_id, 7, grade=2)
    rt.feedback(None, "c")
    assert rt.flush()
    first, second, _ = stored()[0].ranking.ids
    with open_store(None) as store:
        assert store.feedback([trace_id]) == {trace_id: {first: 1.0, second: 2.0}}
    assert rt.health()["feedback_dropped"] == 0


def test_bad_feedback_is_counted_and_not_raised():
    rt.configure()
    rt.feedback("nonsense", "a")
    rt.feedback("0" * 32, {"text": "a whole document"})
    rt.feedback("0" * 32, "a", grade=float("inf"))
    rt.feedback("0" * 32, "a", grade="2")
    rt.flush()
    assert (rt.health()["feedback_dropped"], notes(spooled(), "feedback")) == (4, [])


def test_an_internal_error_is_logged_once_without_its_text(caplog):
    for _ in range(3):
        _health.capture_failed(KeyError("ann@example.com"))
    assert rt.health()["capture_failures"] == 3
    assert caplog.text.count("KeyError") == 1
    assert "ann@" not in caplog.text


def test_operation_names_are_those_of_the_conventions():
    used = {standard_attributes(kind).get("gen_ai.operation.name") for kind in (*KINDS, "pipeline")} - {None}
    assert used and used <= {name.value for name in GenAiOperationNameValues}
