"""A search that crosses services: real clients and middleware, a real store, and the services themselves as oracle."""

import asyncio
import dataclasses
import functools
import itertools
import json
import random
import socket
import threading
import tracemalloc

import httpx
import pytest
import requests
import uvicorn
from fastapi import BackgroundTasks, FastAPI
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

import ranktrace as rt
from ranktrace import _settings, http
from ranktrace._export.wire import encode_request
from ranktrace._lineage import ANSWERS, REQUESTS, Argument
from ranktrace._session import Session
from ranktrace_collector import open_store
from ranktrace_collector.ingest.cross_service import joined
from ranktrace_collector.ingest.request import decode_request
from ranktrace_collector.store.interface import Deletion, Selection
from ranktrace_evaluation.diagnosis.explain import explain_trace
from ranktrace_replay import Code, Traffic, replay
from tests.collector import samples

disabled = set()
"""Operators that the services really run without."""
CLIENT = http.instrument(httpx.Client(trust_env=False, verify=False, timeout=120))


def lane(name, query, k):
    generator = random.Random(f"{name} {query}")
    ids = [] if name in disabled else generator.sample(range(12), k)
    return [{"id": f"d{id}", "score": float(k - rank)} for rank, id in enumerate(ids)]


@rt.operator("retrieve")
def words(query, k=6):
    return lane("words", query, k)


@rt.operator("retrieve")
def vectors(query, k=6):
    return lane("vectors", query, k)


@rt.operator("filter", rule=rt.rules.Predicate())
def even(hits):
    return [hit for hit in hits if "even" in disabled or int(hit["id"][1:]) % 2 == 0]


@rt.operator("select", rule=rt.rules.TopK(limit=rt.arg("k")))
def first(hits, k):
    return hits[:k]


fusion = rt.ops.rrf(5, name="fusion")
top = rt.ops.top_k(3, name="top")
app = FastAPI()
app.add_middleware(http.Middleware, trust=lambda scope: scope["path"] != "/public")


@app.get("/hybrid")
@app.get("/public")
@rt.pipeline
def hybrid(query: str):
    return fusion(words(query), vectors(query))


@app.post("/even")
def only_even(hits: list[dict], tasks: BackgroundTasks):
    tasks.add_task(words, "afterwards")
    return even(hits)


@app.post("/first")
@rt.pipeline
def cut(hits: list[dict], k: int):
    return first(hits, k)


@app.get("/onward")
def onward(query: str):
    return top(fetch(query))


@rt.operator("retrieve")
def fetch(query, path="/hybrid"):
    return CLIENT.get(path, params={"query": query}).json()


@rt.operator("filter")
def sift(hits):
    return CLIENT.post("/even", json=hits).json()


@rt.pipeline
def search(query):
    return top(sift(fetch(query)))


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_keep_alive=600))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        CLIENT.base_url = address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield address
        server.should_exit = True
        thread.join()


@pytest.fixture
def sent(url, monkeypatch):
    """What the two services export. They share this process, so the thread tells them apart."""
    traces, caller = [], threading.current_thread()

    def submit(trace):
        traces.append(trace._replace(service="front" if threading.current_thread() is caller else "back"))

    monkeypatch.setattr(_settings, "settings", _settings.Settings(submit=submit))
    yield traces
    disabled.clear()


def configure(**settings):
    _settings.settings = dataclasses.replace(_settings.settings, **settings)


def stored(db, *bodies):
    with open_store(db, create=True) as store:
        for body in bodies:
            assert not store.ingest(body if isinstance(body, bytes) else encode_request(body)).rejected
        return [trace for batch in store.traces(Selection()) for trace in batch]


def explained(db, trace, doc=None):
    with open_store(db) as store:
        return explain_trace(store, trace.id, doc=doc)


def edges(db, trace):
    return {
        each.name: (each.parent, [edge.operator for edge in each.inputs]) for each in explained(db, trace).operators
    }


@pytest.mark.parametrize("provider", [None, TracerProvider()], ids=["alone", "with OpenTelemetry"])
def test_edges_join_across_both_calls(db, sent, provider):
    configure(tracer_provider=provider)
    hits = search("q")
    (trace,) = stored(db, sent)
    assert (trace.complete, trace.service, trace.labels) == (True, "front", None)
    assert trace.ranking.ids == [hit["id"] for hit in hits]
    assert edges(db, trace) == {
        "back:words": ("fetch", []),
        "back:vectors": ("fetch", []),
        "back:fusion": ("fetch", ["back:words", "back:vectors"]),
        "fetch": (None, []),
        "back:even": ("sift", ["fetch"]),
        "sift": (None, ["fetch"]),
        "top": (None, ["sift"]),
    }
    odd = next(id for id in trace.calls[2].output.ids if int(id[1:]) % 2)
    assert explained(db, trace, odd).lost[0].operator == "back:even"


def test_parts_come_in_any_order_and_twice(tmp_path, sent):
    search("q")
    expected = stored(tmp_path / "all.duckdb", sent)
    for number, order in enumerate(list(itertools.permutations(sent))[1::2]):
        assert stored(tmp_path / f"{number}.duckdb", *([part] for part in (*order, order[0]))) == expected
    singles = []
    for resource in ExportTraceServiceRequest.FromString(encode_request(sent)).resource_spans:
        for span in resource.scope_spans[0].spans:
            request = ExportTraceServiceRequest()
            scope = resource.scope_spans[0].scope
            request.resource_spans.add(resource=resource.resource).scope_spans.add(scope=scope, spans=[span])
            singles.append(request.SerializeToString())
    random.Random(1).shuffle(singles)
    assert stored(tmp_path / "singly.duckdb", *singles) == expected


def test_a_missing_part_leaves_the_search_incomplete_and_unreplayable(anywhere, sent):
    search("q")
    retrieved, sifted, caller = sent
    (trace,) = stored(anywhere, [sifted, caller])
    assert not trace.complete
    assert explained(anywhere, trace, "d99").lost[0].cause == "unknown"
    search("whole")
    stored(anywhere, sent[3:])
    result = replay(Traffic(), without="top", db=anywhere)
    assert result.labels == {"inferred": 1, "not_replayable": 1}
    answers = {each.label: each for each in result.queries}
    assert "spans are missing" in answers["not_replayable"].reason
    assert answers["inferred"].ranking == [hit["id"] for hit in sift(fetch("whole"))]
    assert [trace.complete for trace in stored(anywhere, [retrieved])] == [True, True]


def test_a_part_without_its_caller_is_listed_as_incomplete(db, sent):
    search("q")
    assert [(t.service, t.pipeline, t.query, t.complete) for t in stored(db, sent[:1])] == [
        ("back", "hybrid", "q", False)
    ]


def test_a_deleted_search_leaves_no_part_behind(anywhere, sent):
    search("q")
    stored(anywhere, sent)
    with open_store(anywhere) as store:
        assert store.delete(Deletion(documents=(sent[0].calls[0].output.ids[0],))).traces == 1
        assert [batch.num_rows for _, batch in store.dump(["spans", "staged"])] == [0, 0]


def test_a_parent_that_one_service_saw_survives_the_other_s_snippet(db, sent):
    search("q")
    said = {"front": {"text": "words"}, "back": {"parent": "manual"}}
    [trace] = stored(db, [each._replace(documents={"d1": said[each.service]}) for each in sent])
    assert trace.documents == {"d1": {"text": "words", "parent": "manual"}}


def test_three_hops(anywhere, sent):
    with rt.trace("search", query="q") as block:
        block.output(fetch("q", "/onward"))
    (trace,) = stored(anywhere, sent)
    assert trace.complete
    assert edges(anywhere, trace) == {
        "back:words": ("back:fetch", []),
        "back:vectors": ("back:fetch", []),
        "back:fusion": ("back:fetch", ["back:words", "back:vectors"]),
        "back:fetch": ("fetch", []),
        "back:top": ("fetch", ["back:fetch"]),
        "fetch": (None, []),
    }


def test_requests_and_plain_headers_from_the_pipeline_itself(db, sent, url):
    with http.instrument(http.instrument(requests.Session())) as session, rt.trace("search", query="q") as block:
        session.trust_env = False
        hits = session.get(f"{url}/hybrid", params={"query": "q"}).json()
        block.output(top(httpx.post(f"{url}/even", json=hits, headers=http.headers(), trust_env=False).json()))
    (trace,) = stored(db, sent)
    assert trace.complete
    assert list(edges(db, trace).items())[-2:] == [
        ("back:even", (None, ["back:fusion"])),
        ("top", (None, ["back:even"])),
    ]


def test_concurrent_requests_each_stay_with_their_own_call(db, sent, url):
    @rt.operator("retrieve")
    async def ask(client, query):
        return (await client.get("/hybrid", params={"query": query})).json()

    @rt.pipeline
    async def both(query):
        async with http.instrument(httpx.AsyncClient(base_url=url, trust_env=False, timeout=120)) as client:
            return fusion(*await asyncio.gather(ask(client, query), ask(client, "another")))

    asyncio.run(both("q"))
    (trace,) = stored(db, sent)
    assert trace.complete
    assert not any(name.startswith("untraced") for name in edges(db, trace))
    for name, query in (("ask", "q"), ("ask#2", "another")):
        (caller,) = [call for call in trace.calls if call.name == name]
        inside = [call for call in trace.calls if call.wiring.parent == caller.position]
        assert inside[0].output.ids == [hit["id"] for hit in lane("words", query, 6)]
        assert caller.wiring.result.sources == (inside[2].position,)


def test_the_caller_alone_decides_what_is_sampled(db, sent):
    with rt.trace("search", query="q"):
        configure(sample_rate=0.0)  # The other service's own rate.
        fetch("q")
    assert len(sent) == 2
    with rt.trace("search", query="q"):
        configure(sample_rate=1.0)
        fetch("q")
    assert len(sent) == 2


def test_an_unsampled_request_that_starts_a_worker_thread_is_not_recorded(sent):
    async def ask():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://back") as client:
            return await client.get("/hybrid", params={"query": "q"}, headers={"ranktrace": "0"})

    # A new event loop has no worker thread yet.
    assert (len(asyncio.run(ask()).json()), sent) == (5, [])


def test_a_search_kept_for_its_error_is_marked_as_lacking_the_other_service(db, sent):
    configure(sample_rate=0.0, keep_errors=True)
    with pytest.raises(KeyError), rt.trace("search", query="q"):
        fetch("q")
        raise KeyError
    assert [(trace.whole, len(trace.calls)) for trace in stored(db, sent)] == [(False, 1)]


def test_an_evaluation_sees_one_operator_and_sends_the_service_nothing_to_record(sent):
    with Session() as session:
        trace = session.record(search, ["q"], {}, query="q")
    assert (trace.complete, [call.name for call in trace.calls], sent) == (True, ["fetch", "sift", "top"], [])


GOOD = f"1-{'a' * 32}-{'b' * 32}"


@pytest.mark.parametrize(
    ("path", "values"),
    [
        *(("/hybrid", [bad]) for bad in ("", "1", "2" + GOOD[1:], GOOD + "0", GOOD.upper(), "x" * 9000, b"\xff\xfe")),
        ("/hybrid", [GOOD, "0"]),
        ("/public", [GOOD]),
        ("/public", ["0"]),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_a_malformed_or_untrusted_header_changes_nothing(sent, path, values):
    response = CLIENT.get(path, params={"query": "q"}, headers=[("ranktrace", value) for value in values])
    (trace,) = sent
    assert (trace.complete, trace.labels, trace.ranking.ids) == (True, None, [hit["id"] for hit in response.json()])


def test_a_large_unsampled_request_does_not_silence_the_next_on_its_connection(sent):
    hits = [{"id": "d2", "text": "x" * 900_000}]
    assert CLIENT.post("/even", json=hits, headers={"ranktrace": "0"}).json() == hits
    CLIENT.get("/public", params={"query": "next"})
    assert [trace.query for trace in sent] == ["next"]


def test_knowing_a_search_s_ids_is_not_enough_to_add_to_it(db, sent):
    search("q")
    caller = sent[-1]
    CLIENT.get("/hybrid", params={"query": "other"}, headers={"ranktrace": f"1-{caller.otel_trace_id}-{caller.id}"})
    assert sorted((trace.query, len(trace.calls)) for trace in stored(db, sent)) == [("other", 3), ("q", 7)]


def test_an_unknown_client_is_refused():
    with pytest.raises(TypeError, match=r"send ranktrace\.http\.headers"):
        http.instrument(object())


QUERIES = [f"query {number}" for number in range(20)]


@pytest.mark.parametrize(
    ("operator", "steps"), [("words", (fetch, top)), ("even", (fetch, top, sift))], ids=["a lane", "a filter"]
)
def test_a_replay_across_the_boundary_equals_the_service_changed(db, sent, operator, steps):
    @rt.pipeline
    def run(query):
        return functools.reduce(lambda value, step: step(value), steps, query)

    for query in QUERIES:
        run(query)
    queries = {trace.id: trace.query for trace in stored(db, sent)}
    disabled.add(operator)
    result = replay(Traffic(), without=f"back:{operator}", db=db)
    assert result.labels == {"inferred": len(QUERIES)}
    assert any("could not be followed" in each for each in result.assumes)
    for answer in result.queries:
        assert answer.ranking == [hit["id"] for hit in run(queries[answer.query_id])]


def test_a_parameter_that_the_caller_made_from_a_list_is_not_taken_for_the_pipeline_s_own(db, sent):
    @rt.operator("select")
    def half(hits):
        return CLIENT.post("/first", json=hits, params={"k": len(hits) // 2}).json()

    for query in QUERIES:
        with rt.trace("search", query=query) as block:
            block.output(half(even(words(query, 6))))
    stored(db, sent)
    answers = replay(Traffic(), without="even", db=db).queries
    assert {answer.label for answer in answers} == {"not_replayable"}
    assert all("`k` comes from untraced code" in answer.reason for answer in answers)


def test_a_live_replay_changes_local_operators_and_refuses_remote_ones(db, sent):
    search("q")
    stored(db, sent)
    options = {"live": True, "code": Code(callable=search), "db": db}
    (refused,) = replay(Traffic(), without="back:words", **options).queries
    assert (refused.label, "runs in another service" in refused.reason) == ("not_replayable", True)
    (observed,) = replay(Traffic(), without="sift", **options).queries
    assert (observed.label, observed.ranking) == ("observed", [hit["id"] for hit in fetch("q")[:3]])


def test_joining_keeps_no_long_wiring_in_memory():
    def parts(number):
        part, long = samples.search(), Argument("filter", "default", f'"{number:0200000}"')
        first = part.calls[0]._replace(wiring=part.calls[0].wiring._replace(arguments=(long,)))
        spans = decode_request(encode_request([samples.search(), part._replace(calls=(first, *part.calls[1:]))])).spans
        labels = iter([{REQUESTS: [["link", "", 0]]}, {ANSWERS: "link"}])
        return [
            (span._replace(labels=json.dumps(next(labels))) if span.kind == "pipeline" else span, envelope)
            for span, envelope in spans
        ]

    searches = [parts(number) for number in range(20)]
    tracemalloc.start()
    try:
        assert [len(members) for spans in searches for _, members in joined(spans)] == [2] * 20
        assert tracemalloc.get_traced_memory()[0] < 1_000_000
    finally:
        tracemalloc.stop()
