"""Other instrumentation's spans, against what the components really returned."""

import hashlib
import json
import random

import httpx
import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import ranktrace as rt
from ranktrace import _settings
from ranktrace._export.wire import encode_request
from ranktrace._lineage import UNAVAILABLE, Ranking
from ranktrace_collector import open_store
from ranktrace_collector.ingest.imported_spans import ImportedSpan, from_json, to_json
from ranktrace_collector.ingest.imported_traces import searches
from ranktrace_collector.ingest.request import decode_request
from ranktrace_collector.store.interface import Deletion, Retention, Selection
from ranktrace_dashboard.app import mount
from ranktrace_evaluation.diagnosis.explain import explain_trace, explanation
from ranktrace_evaluation.runs import JudgedQuery, Judgments
from ranktrace_replay import Code, Traffic, replay
from tests.support import SHARED, require
from tests.work import lines_run

LANGCHAIN = {
    "BM25Retriever": "bm25",
    "VectorStoreRetriever": "dense",
    "EnsembleRetriever": "ensemble",
    "ContextualCompressionRetriever": "compression_retriever",
}
LLAMAINDEX = {
    "VectorIndexRetriever": "dense_words",
    "VectorIndexRetriever#2": "dense_trigrams",
    "QueryFusionRetriever": "fusion",
    "SimilarityPostprocessor": "cutoff",
    "OverlapRerank": "reranker",
}
HAYSTACK = {
    "InMemoryBM25Retriever": "bm25_long_words",
    "InMemoryBM25Retriever#2": "bm25_words",
    "DocumentJoiner": "joiner",
    "MetaFieldRanker": "ranker",
}
# For each payload: its operators' components, and how many candidates survive in those that were cut.
PAYLOADS = {
    "haystack_k5": (HAYSTACK, {}),
    "langchain_k5": (LANGCHAIN, {}),
    "langchain_k50": (LANGCHAIN, {"bm25": 42, "dense": 42, "ensemble": 42}),
    "llamaindex_k5": (LLAMAINDEX, {}),
    "llamaindex_k50": (LLAMAINDEX, {"reranker": None}),
    "otelgenai_langchain_k5": ({"retrieval": "compression_retriever"}, {}),
    "traceloop_langchain_k5": (LANGCHAIN, {}),
}


def payload(name):
    require((SHARED / "otlp").is_dir(), f"the OTLP payloads are not at {SHARED / 'otlp'}")
    return (SHARED / "otlp" / f"{name}.pb").read_bytes()


def truth(name):
    """The query, and each component's output as `(id, score)`. OpenLLMetry sends texts without ids."""
    expected = json.loads((SHARED / "otlp" / f"{name}.expected.json").read_text())

    def candidate(hit):
        by_text = f"text:{hashlib.sha256(hit['content'].encode()).hexdigest()[:16]}"
        return by_text if name.startswith("traceloop") else hit["id"], hit["score"]

    outputs = {each["component"]: each["output"] for each in expected["components"]} | {"final": expected["final"]}
    return expected["query"], {component: list(map(candidate, hits)) for component, hits in outputs.items()}


def pairs(ranking):
    return list(zip(ranking.ids, ranking.scores or [None] * len(ranking.ids), strict=True))


def everything(store):
    return [trace for batch in store.traces(Selection()) for trace in batch]


def spans_of(request):
    return [span for resource in request.resource_spans for scope in resource.scope_spans for span in scope.spans]


def one_by_one(body):
    for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
        for scope in resource.scope_spans:
            for span in scope.spans:
                request = ExportTraceServiceRequest()
                request.resource_spans.add(resource=resource.resource).scope_spans.add(scope=scope.scope, spans=[span])
                yield request.SerializeToString()


def built(body):
    """Without a store, but through the checks of one."""
    traces = list(searches(decode_request(body).staged))
    assert decode_request(encode_request(traces)).rejected == 0
    return traces


def dropped(trace, documents):
    """Each claim that a node dropped a document."""
    shown = explanation(JudgedQuery("", trace, Judgments(dict.fromkeys(documents, 1))))
    return {(operator.label, id) for operator in shown.operators for id in operator.dropped}


def test_every_payload_gives_what_its_components_returned(serve):
    running = serve(mount=lambda app: mount(app, db=None, others=[], read_only=False))
    with httpx.Client(base_url=running.url, trust_env=False, timeout=120) as client:
        for name in PAYLOADS:
            response = client.post(
                "/v1/traces", content=payload(name), headers={"content-type": "application/x-protobuf"}
            )
            assert (response.status_code, response.content) == (200, b"")
        traces = everything(running.collector.store)
        assert sorted(trace.service for trace in traces) == sorted(path.stem for path in SHARED.glob("otlp/*.pb"))
        for trace in traces:
            (components, cut), (query, outputs) = PAYLOADS[trace.service], truth(trace.service)
            assert (trace.query, trace.complete, pairs(trace.ranking)) == (query, not cut, outputs["final"])
            assert [call.name for call in trace.calls] == list(components)
            for call in trace.calls:
                component = components[call.name]
                assert call.complete == (component not in cut)
                kept = cut.get(component, len(outputs[component]))
                assert (call.output and pairs(call.output)) == (kept and outputs[component][:kept])
            assert trace.calls[0].name in client.get(f"/traces/{trace.id}").raise_for_status().text


def limited(body, attributes, oldest_go, characters):
    """As a stricter SDK would have sent it. Up to 1.45 Python's drops the oldest attributes; later, the newest."""
    request = ExportTraceServiceRequest.FromString(body)
    for span in spans_of(request):
        if (excess := len(span.attributes) - attributes) > 0:
            del span.attributes[slice(0, excess) if oldest_go else slice(attributes - 1, -1)]
            span.dropped_attributes_count += excess
        for attribute in span.attributes:
            if len(attribute.value.string_value) > characters:
                attribute.value.string_value = attribute.value.string_value[:characters]
    return request.SerializeToString()


@pytest.mark.parametrize("name", PAYLOADS)
def test_however_spans_are_cut_ranks_stay_true_and_no_drop_is_invented(name):
    body, (components, _), (_, outputs) = payload(name), PAYLOADS[name], truth(name)
    documents = {id for output in outputs.values() for id, _ in output}
    generator, shifted = random.Random(name), 0
    for _ in range(40):
        limits = (
            generator.randint(12, 40),
            generator.random() < 0.5,
            generator.choice([10**6, generator.randint(120, 1500)]),
        )
        (trace,) = built(limited(body, *limits))
        for call in trace.calls:
            real = outputs[components[call.name]]
            if call.output is not None:
                shifted += UNAVAILABLE in call.output.ids
                assert not call.output.complete or call.output.ids == [id for id, _ in real], limits
                for (id, score), true in zip(pairs(call.output), real, strict=False):
                    assert id in (UNAVAILABLE, true[0]) and score in (None, true[1]), limits
        for label, id in dropped(trace, documents):
            blamed = components.get(label.removeprefix("untraced code inside "))
            assert blamed is not None, (label, limits)
            assert id not in dict(outputs[blamed]), (label, limits)
    assert shifted or name != "langchain_k50", "no list lost its head"


@pytest.mark.parametrize("name", ["llamaindex_k5", "haystack_k5", "langchain_k50"])
def test_spans_come_singly_in_any_order_and_twice(anywhere, name):
    singles = list(one_by_one(payload(name)))
    random.Random(name).shuffle(singles)
    with open_store(anywhere, create=True) as store:
        for body in singles:
            assert store.ingest(body).rejected == 0
        assert everything(store) == built(payload(name))
        receipt = store.ingest(payload(name))
        assert (receipt.stored, receipt.duplicates > 0) == (0, True)
        assert store.summaries(Selection(), 0)[0] == 1


def test_until_the_span_around_them_arrives_lanes_are_one_incomplete_search(anywhere):
    *early, last = one_by_one(payload("haystack_k5"))
    with open_store(anywhere, create=True) as store:
        store.ingest(b"".join(early))
        (trace,) = everything(store)
        assert (trace.complete, trace.ranking, len(trace.calls)) == (False, None, 4)
    with open_store(anywhere) as store:
        store.ingest(last)
        assert [trace.complete for trace in everything(store)] == [True]


def test_explain_does_not_guess_at_what_was_not_recorded(db):
    with open_store(db, create=True) as store:
        store.ingest(payload("otelgenai_langchain_k5") + payload("traceloop_langchain_k5"))
        hidden, nameless = sorted(everything(store), key=lambda trace: trace.service)
        # BM25 found doc-12, in a span that this instrumentor does not make; doc-05 was delivered.
        assert explain_trace(store, hidden.id, doc="doc-12").lost[0].cause == "unknown"
        assert "came without ids" in explain_trace(store, nameless.id, doc="doc-05").summary


@pytest.mark.parametrize("live", [False, True])
def test_replay_refuses(db, live):
    with open_store(db, create=True) as store:
        store.ingest(payload("haystack_k5"))
    code = Code(callable=lambda query: ["doc-08"]) if live else None
    result = replay(Traffic(), without="MetaFieldRanker", live=live, code=code, db=db)
    assert (result.labels, "other instrumentation" in result.queries[0].reason) == ({"not_replayable": 1}, True)


@pytest.mark.parametrize("removal", [Deletion(documents=("doc-12",)), Retention(max_age_ms=0), Retention(max_bytes=1)])
def test_removal_takes_the_staged_spans_too(anywhere, removal):
    with open_store(anywhere, create=True) as store:
        store.ingest(Application().retrieve("doc-12").body())
        assert (store.delete if isinstance(removal, Deletion) else store.prune)(removal).traces == 1
        assert [batch.num_rows for _, batch in store.dump(["spans", "staged"])] == [0, 0]


class Application:
    """Spans made by hand, with the real OpenTelemetry SDK."""

    def __init__(self, **limits):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider(span_limits=SpanLimits(**limits))
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))

    def span(self, name, attributes=None):
        return self.provider.get_tracer("app").start_as_current_span(name, attributes=attributes)

    def retrieve(self, *ids, query="q"):
        attributes = {"openinference.span.kind": "RETRIEVER", "input.value": query}
        with self.span("lane", attributes | documents("retrieval.documents", ids)):
            return self

    def body(self):
        return encode_spans(self.exporter.get_finished_spans()).SerializeToString()


def documents(prefix, ids):
    return {f"{prefix}.{place}.document.id": id for place, id in enumerate(ids)}


def test_no_secret_or_document_text_reaches_the_disk(db):
    app = Application()
    content = {"retrieval.documents.0.document.content": "the merger closes on Friday", "user.id": "private-user"}
    with pytest.raises(ValueError), app.span("ask ann@example.org", {"openinference.span.kind": "CHAIN"}):
        app.retrieve("bob@example.org/1", "plain-id", query="mail for eve@example.org")
        with app.span("other", {"openinference.span.kind": "RETRIEVER"} | content):
            raise ValueError("password=hunter2222 was refused")
    with open_store(db, create=True) as store:
        store.ingest(app.body())
        (trace,) = everything(store)
        written = repr([batch.to_pylist() for _, batch in store.dump(["spans", "staged"])]).encode()
        written += b"".join(path.read_bytes() for path in db.parent.iterdir() if path.is_file())
    assert (trace.query, trace.query_intact, trace.calls[0].output.ids[1]) == ("mail for [email]", False, "plain-id")
    assert trace.calls[1].error == "ValueError: password=[secret] was refused"
    assert [secret for secret in (b"example.org", b"merger", b"hunter2", b"private-user") if secret in written] == []


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("ours_outside", [True, False])
def test_a_search_that_the_sdk_recorded_is_counted_once(anywhere, monkeypatch, ours_first, ours_outside):
    app, ours = Application(), []
    monkeypatch.setattr(_settings, "settings", _settings.Settings(submit=ours.append, tracer_provider=app.provider))
    with app.span("GET /search"):
        outer = app.span("chain", {"openinference.span.kind": "CHAIN"}), rt.trace("search", query="both")
        with outer[ours_outside], outer[not ours_outside], rt.step("retrieve") as step:
            app.retrieve(*step.output(["a"]), query="both")
        app.retrieve("b", query="theirs alone")
    with open_store(anywhere, create=True) as store:
        for body in (encode_request(ours), app.body())[:: 1 if ours_first else -1]:
            store.ingest(body)
        assert sorted((t.query, t.imported) for t in everything(store)) == [("both", False), ("theirs alone", True)]


@pytest.mark.parametrize("form", ["retrieval.documents.0.document.content", "output.value"])
def test_no_document_reaches_the_store_through_an_id_an_error_or_a_second_query(db, form):
    app, text, kind = Application(), "the merger with Acme closes on Friday", "openinference.span.kind"
    found = {form: json.dumps([{"id": "d", "text": text}]) if form == "output.value" else text}
    with app.span("ask", {kind: "CHAIN", "output.value": f"It says that {text}"}):
        app.retrieve('{"merger":1}', "Visa 4111111111111111", query="who bought the firm at 198.51.100.7")
        with app.span("hop", {kind: "RETRIEVER", "input.value": f"who? {text}"} | found):
            pass
        for error in (ValueError(f"cannot parse {text}"), KeyError("merger")):
            with pytest.raises(type(error)), app.span("other", {kind: "RETRIEVER"}):
                raise error
    with open_store(db, create=True) as store:
        store.ingest(app.body())
        (trace,) = everything(store)
        written = repr([batch.to_pylist() for _, batch in store.dump(["spans", "staged"])])
    assert trace.query == "who bought the firm at [ip]"
    assert [call.error for call in trace.calls] == [None, None, "ValueError", "KeyError"]
    assert "merger" not in written and "4111111111111111" not in written


@pytest.mark.parametrize("ours_first", [True, False])
def test_it_is_counted_once_though_the_instrumentor_passes_on_no_context(anywhere, monkeypatch, ours_first):
    app, ours = Application(), []
    monkeypatch.setattr(_settings, "settings", _settings.Settings(submit=ours.append))
    attributes = {"openinference.span.kind": "RETRIEVER"} | documents("retrieval.documents", "a")
    tracer = app.provider.get_tracer("app")
    spans = [tracer.start_span("lane", attributes=attributes | {"input.value": query}) for query in ("both", "other")]
    with rt.trace("search", query="both") as search:
        search.output(["a"])
    for span in spans:
        span.end()
    app.retrieve("a", query="both")
    with open_store(anywhere, create=True) as store:
        for body in (encode_request(ours), app.body())[:: 1 if ours_first else -1]:
            store.ingest(body)
        found = sorted((trace.query, trace.imported) for trace in everything(store))
        store.delete(Deletion(traces=(ours[0].id,)))
        staged = [row["otel_trace_id"] for _, batch in store.dump(["staged"]) for row in batch.to_pylist()]
        assert sorted(staged) == sorted(trace.otel_trace_id for trace in everything(store))
    assert found == [("both", False), ("both", True), ("other", True)]


def test_a_reranker_joins_the_retrievers_before_it_and_each_tool_call_is_a_search():
    app = Application()
    lists = documents("reranker.input_documents", "ab") | documents("reranker.output_documents", "b")
    with app.span("agent", {"openinference.span.kind": "AGENT"}):
        for _ in range(2):
            with app.span("tool", {"openinference.span.kind": "TOOL"}):
                app.retrieve("a", "b")
                with app.span("model", {"openinference.span.kind": "RERANKER"} | lists):
                    pass
    traces = built(app.body())
    assert [(t.complete, t.ranking.ids, dropped(t, "ab")) for t in traces] == [(True, ["b"], {("model", "a")})] * 2


def test_a_cut_input_that_begins_like_one_lane_does_not_lose_the_other():
    app = Application(max_span_attributes=6)
    with app.span("chain", {"openinference.span.kind": "CHAIN"}):
        app.retrieve(*"abcd").retrieve(*"efgh")
        with app.span("model", documents("reranker.input_documents", "abcdefgh")):
            pass
    (trace,) = built(app.body())
    assert (trace.complete, dropped(trace, "abcdefgh")) == (False, set())


def test_structured_documents_and_vector_store_events():
    app = Application(max_events=2)
    with app.span("retrieval kb", {"gen_ai.operation.name": "retrieval"}):
        pass
    for ids in ("ab", "abc"):
        with app.span("chroma.query") as span:
            for id in ids:
                span.add_event("db.query.result", {"db.query.result.id": id, "db.query.result.distance": 0.5})
    request = ExportTraceServiceRequest.FromString(app.body())
    unsaid = built(request.SerializeToString())
    listed = spans_of(request)[0].attributes.add(key="gen_ai.retrieval.documents").value.array_value.values
    listed.add().kvlist_value.values.add(key="id").value.int_value = 7
    listed.add().kvlist_value.values.add(key="score").value.double_value = 0.5
    listed.add().kvlist_value.values.add(key="id").value.string_value = "x"
    assert [trace.ranking for trace in unsaid] == [None, Ranking(["a", "b"], [0.5, 0.5]), None]
    assert built(request.SerializeToString())[0].ranking == Ranking(["7", UNAVAILABLE, "x"], None, 0, True)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"output.value": json.dumps(["Document(id='a', metadata={}, page_content='the merger')"])}, None),
        ({"output.value": json.dumps(["Document(id=a, b, content: 'x, y=1', score: 0.5)"])}, [("a, b", 0.5)]),
        ({"retrieval.documents.0.document.metadata": '{"page": 1, "id": 12'}, None),
        ({"retrieval.documents.0.document.metadata": '{"id": "a", "relevance_score": 0.9'}, [("a", None)]),
        (documents("retrieval.documents", ["", "b"]), [(UNAVAILABLE, None), ("b", None)]),
    ],
    ids=["another library's repr", "Haystack's repr", "an id cut short", "a score cut short", "an empty id"],
)
def test_no_id_or_score_is_made_of_something_else(attributes, expected):
    app = Application()
    with app.span("lane", {"openinference.span.kind": "RETRIEVER"} | attributes):
        pass
    (trace,) = built(app.body())
    assert (trace.ranking and pairs(trace.ranking)) == expected


def test_nonsense_is_harmless(db):
    app = Application()
    values = ["[" * 5000, '{"documents": [[1], {"id": {"a": 1}}, {"id": "\\ud800"}]}', '[{"id": 1, "score": 1e999}]', 7]
    values += ['[{"id": "a", "score": ' + "9" * 400 + "}]", '{"query": "\\ud800", "nodes": [[], null]}', "[]", ""]
    for kind in ("RETRIEVER", "RERANKER", "CHAIN"):
        for value in values:
            keys = ("input.value", "output.value", "retrieval.documents.99999.document.id", "retrieval.documents.².x")
            with app.span("#\n", {"openinference.span.kind": kind} | dict.fromkeys(keys, value)):
                pass
    with app.span("chain", {"openinference.span.kind": "CHAIN"}):
        for _ in range(1_010):
            app.retrieve("a")
    request = ExportTraceServiceRequest.FromString(app.body())
    looped, malformed, *_ = spans_of(request)
    looped.parent_span_id, malformed.trace_id = looped.span_id, b"short"
    with open_store(db, create=True) as store:
        assert store.ingest(request.SerializeToString()).rejected == 1
        traces = sorted(everything(store), key=lambda trace: len(trace.calls))
        assert len(traces) == 2 * len(values) - 2 + 1
        for trace in traces[:-1]:
            explain_trace(store, trace.id)
    assert (len(traces[-1].calls), traces[-1].complete) == (999, False)


def test_every_field_of_a_staged_span_is_stored_where_format_1_has_it():
    span = ImportedSpan("rerank", True, "c", "n", "q", True, (None, Ranking(["a"], [1.0], 2, True)), Ranking([]), "e")
    assert all(getattr(span, name) != default for name, default in ImportedSpan._field_defaults.items())
    then = '["rerank", true, "c", "n", "q", true, [null, [["a"], [1.0], 2, true]], [[], null, 0, false], "e"]'
    assert from_json(to_json(span)) == from_json(then) == span


def long_search(lanes):
    """A chain in which each lane is reranked, and each is cut by untraced code and reranked again."""
    spans = []

    def add(kind, **lists):
        values = {"openinference.span.kind": kind}
        for name, ids in lists.items():
            prefix = "retrieval" if name == "documents" else "reranker"
            values |= {f"{prefix}.{name}.{place}.document.id": id for place, id in enumerate(ids)}
        number = len(spans) + 2
        ids = {"trace_id": b"t" * 16, "span_id": number.to_bytes(8), "parent_span_id": (1).to_bytes(8)}
        spans.append(span := Span(name=kind, start_time_unix_nano=number, end_time_unix_nano=number, **ids))
        for key, value in values.items():
            span.attributes.add(key=key).value.string_value = value

    found = [[f"{lane}a", f"{lane}b", f"{lane}c"] for lane in range(lanes)]
    for ids in found:
        add("RETRIEVER", documents=ids)
    for ids in found:
        add("RERANKER", input_documents=ids, output_documents=ids[::-1])
        add("RERANKER", input_documents=ids[1:], output_documents=ids[2:])
    add("CHAIN")
    spans[-1].span_id, spans[-1].parent_span_id, spans[-1].start_time_unix_nano = (1).to_bytes(8), b"", 1
    return spans


@pytest.mark.parametrize(("place", "each"), [("{}.duckdb", 1_000), ("{}/", 1_000), ("{}/", 30)])
def test_ten_times_the_spans_of_one_trace_take_ten_times_the_work(tmp_path, place, each):
    def work(lanes):
        spans, traces = long_search(lanes), []

        def store_and_read():
            for at in range(0, len(spans), each):
                request = ExportTraceServiceRequest()
                request.resource_spans.add().scope_spans.add(spans=spans[at : at + each])
                store.ingest(request.SerializeToString())
            traces.extend(everything(store))

        with open_store(f"{tmp_path}/{place.format(lanes)}", create=True) as store:
            count, _ = lines_run(store_and_read, "ranktrace_collector")
        [trace] = traces
        sources = [edge.sources for call in trace.calls for edge in call.wiring.inputs]
        assert sources == [each for lane in range(lanes) for each in ((lane,), ())]
        return count

    assert work(300) < 11 * work(30)
