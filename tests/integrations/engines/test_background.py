"""Searching lanes again costs the application neither its latency, nor its trace, nor its own objects."""

import asyncio
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from qdrant_client import QdrantClient, models

import ranktrace as rt
from ranktrace import _held
from ranktrace._session import Session
from ranktrace_evaluation import evaluate
from ranktrace_integrations import qdrant
from ranktrace_integrations.engines import hybrid_search
from ranktrace_replay import replay
from tests.integrations.frameworks.library import outputs
from tests.sdk.capture_support import calls, settings
from tests.support import cli

LANES = {"dense": ["a", "b", "c"], "words": ["b", "d", "e"]}
FUSION = rt.rules.RRF(ties="id")
HOUR = 3_600_000


def fused(depths, fusion, limit):
    scores = {}
    for name, ids in LANES.items():
        for rank, id in enumerate(ids[: depths[name]], 1):
            scores[id] = scores.get(id, 0) + 1 / (fusion.constant + rank)
    return sorted(scores, key=lambda id: (-scores[id], id))[:limit]


def ask(request=fused, lane=lambda ids: ids, share=0.0):
    lanes = {name: lambda depth, ids=ids: lane(ids[:depth]) for name, ids in LANES.items()}
    return hybrid_search("db", request, lanes=lanes, depth=3, fusion=FUSION, limit=3, share=share)


def recorded(search):
    with Session() as session:
        return session.record(search, ["tea"], {}, query="tea")


@pytest.fixture
def clock(monkeypatch):
    """`clock(hours, value)` returns the value that much later."""
    passed, real = [], time.perf_counter_ns
    monkeypatch.setattr(time, "perf_counter_ns", lambda: real() + sum(passed) * HOUR * 1_000_000)
    return lambda hours, value=None: passed.append(hours) or value


def hours(trace):
    every = {**calls(trace), "search": trace.root}
    return {name: round(call.milliseconds / HOUR) for name, call in every.items()}


def test_the_latency_of_a_run_is_the_application_s_own(clock):
    find = rt.operator("retrieve", name="find")(
        lambda query: ask(lambda *plan: clock(3, fused(*plan)), lambda ids: clock(2, ids))
    )
    rerank = rt.operator("rerank", name="rerank")(lambda hits: clock(5, hits[::-1]))

    def search(query):
        return rerank(find(query) + clock(1, find(query)))

    trace = recorded(search)
    expected = {"search": 12, "find": 3, "find#2": 3, "db_hybrid": 3, "db_dense#2": 2, "db_fusion": 0, "rerank": 5}
    assert hours(trace).items() >= expected.items()
    for call in trace.calls:
        parent = trace.calls[call.wiring.parent] if call.wiring.parent >= 0 else trace.root
        assert parent.start_ns <= call.start_ns <= call.end_ns <= parent.end_ns
    result = evaluate(search, queries=[{"id": "q", "text": "tea", "relevant_doc_ids": ["a"]}], warmup=0)
    assert round(result.latency_ms["p50"] / HOUR) == 12


@pytest.mark.parametrize(("beside", "whole"), [(1, 3), (5, 5), (20, 20)])
def test_a_call_that_ran_beside_the_lanes_still_counts(clock, beside, whole):
    """The request takes 3 hours, and its lanes 10 more."""
    ends = {"request": 3, "lanes": 13, "other": beside}

    async def search(query):
        reached = {name: asyncio.Event() for name in ends}

        async def after(name, value):
            await reached[name].wait()
            return value

        async def request(*plan):
            return await after("request", fused(*plan))

        @rt.operator("retrieve")
        async def other(query):
            return await after("other", ["z"])

        both, now = asyncio.gather(ask(request, lambda ids: after("lanes", ids)), other(query)), 0
        for name in sorted(ends, key=ends.get):
            for _ in range(5):
                await asyncio.sleep(0)
            now = clock(ends[name] - now, ends[name])
            reached[name].set()
        return (await both)[0]

    assert hours(recorded(search)).items() >= {"search": whole, "db_hybrid": 3, "other": beside}.items()


def test_requests_in_two_threads_save_their_time_once(clock):
    sent, searched = threading.Barrier(2, lambda: clock(3), 30), threading.Barrier(2, lambda: clock(5), 30)

    def one(_):
        return ask(lambda *plan: (sent.wait(), fused(*plan))[1], lambda ids: (searched.wait(), ids)[1])

    def search(query):
        with ThreadPoolExecutor(2) as pool:
            return next(pool.map(one, "12"))

    assert hours(recorded(search)).items() >= {"search": 3, "db_hybrid": 3, "db_hybrid#2": 3}.items()


def test_a_lambda_that_returns_a_coroutine_is_an_async_request():
    sent = []

    async def later(value):
        await asyncio.sleep(0)
        return value

    @rt.pipeline
    async def search(query):
        return await ask(lambda *plan: sent.append(plan) or later(fused(*plan)), later)

    assert calls(recorded(search))["db_words"].output.ids == LANES["words"] and len(sent) == 1
    evaluate(search, queries=[{"id": "q", "text": "tea", "relevant_doc_ids": ["a"]}], name="run")
    (answer,) = replay("run", without="db_dense", live=True).queries
    assert (answer.label, answer.ranking) == ("observed", LANES["words"])


def test_a_lane_may_be_a_cursor():
    db = sqlite3.connect(":memory:")
    trace = recorded(lambda query: ask(lane=lambda ids: db.execute("values (?, 3.0), (?, 2.0), (?, 1.0)", ids)))
    db.close()
    assert outputs(trace)["db_words"] == [("b", 3), ("d", 2), ("e", 1)]


def test_a_trace_is_sent_though_its_lanes_never_come_and_no_search_follows(traces, monkeypatch):
    monkeypatch.setattr(_held, "_MOST_SECONDS", 0.01)
    go, sent = threading.Event(), threading.Event()
    settings(submit=lambda trace: (traces.append(trace), sent.set()))
    rt.pipeline(name="search")(lambda query: ask(lane=lambda ids: go.wait() and ids, share=1))("tea")
    arrived = sent.wait(10)
    go.set()
    assert arrived and list(calls(traces[0])) == ["db_hybrid"]


STOPPED = """
import os, signal, sys, time
import ranktrace as rt
from ranktrace_integrations.engines import hybrid_search

rt.configure("search", db=sys.argv[1])
with rt.trace("search", query="tea") as search:
    lanes = {"dense": lambda depth: time.sleep(60)}
    search.output(hybrid_search("db", lambda *_: ["a"], lanes=lanes, depth=1, fusion=rt.rules.RRF(), limit=1, share=1))
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
"""


def test_a_first_search_that_waits_for_its_lanes_is_saved_at_sigterm(tmp_path):
    db = str(tmp_path / "traces.duckdb")
    assert subprocess.run([sys.executable, "-c", STOPPED, db], check=False, timeout=50).returncode == -signal.SIGTERM
    assert "db_hybrid" in cli("sql", "select operator from operators", "--db", db).stdout


@pytest.fixture
def client():
    qdrant.instrument(share=1)
    client, vector = QdrantClient(":memory:"), models.VectorParams(size=2, distance=models.Distance.DOT)
    client.create_collection("docs", {"title": vector, "body": vector})
    client.upsert("docs", [models.PointStruct(id=n, vector={"title": [n, 1], "body": [9 - n, 1]}) for n in range(9)])
    yield client
    qdrant.uninstrument()


RRF = models.FusionQuery(fusion="rrf")


def test_the_lanes_are_those_of_the_request_as_it_was_sent(client, traces, monkeypatch):
    started, start = [], _held.in_background
    monkeypatch.setattr(_held, "in_background", lambda *work: started.append(work))
    lanes = [models.Prefetch(query=[1, 1], using=name, limit=3) for name in ("title", "body")]
    wanted = models.Filter(must_not=[models.HasIdCondition(has_id=[0])])
    with rt.trace("search", query="tea") as search:
        search.output(client.query_points("docs", RRF, prefetch=lanes, query_filter=wanted).points)
    lanes[0].query[0], wanted.must_not[0].has_id = -1, [2]
    for work in started:
        start(*work)
    rt.flush(60)
    assert [calls(traces[0])[f"qdrant_{name}"].output.ids for name in ("title", "body")] == [list("876"), list("123")]


def test_the_client_s_embedder_is_not_used_beside_the_application(client, traces, monkeypatch):
    threads = []

    def embed(parts, **_):
        threads.append(threading.current_thread())
        if isinstance(parts, list):
            return [each.model_copy(update={"query": [1, 1]}) for each in parts]
        return [parts if parts is RRF else [1, 1]]

    monkeypatch.setattr(client, "_embed_models", embed)
    lanes = [models.Prefetch(query=models.Document(text="tea", model="m"), using=name) for name in ("title", "body")]
    search = rt.pipeline(name="search")(lambda query: client.query_points("docs", RRF, prefetch=lanes).points)
    search("tea")
    rt.flush(60)
    assert set(threads) == {threading.current_thread()} and calls(traces[0])["qdrant_hybrid"].hides_lanes
    assert "qdrant_title" in calls(recorded(search))


def test_prefetches_as_dicts_and_no_limit(client, monkeypatch):
    send = client._client.query_points

    def as_a_server_reads_it(*, prefetch, limit, **given):
        return send(prefetch=models.QueryRequest(prefetch=prefetch).prefetch, limit=limit or 10, **given)

    monkeypatch.setattr(client._client, "query_points", as_a_server_reads_it)
    lanes = [{"query": [1, 1], "using": name, "limit": 2} for name in ("title", "body")]
    found = calls(recorded(lambda query: client.query_points("docs", RRF, prefetch=lanes, limit=None).points))
    assert found["qdrant_title"].output.ids == ["8", "7"]
    assert {each.name: each.value for each in found["qdrant_cut"].wiring.arguments}["limit"] == "10"
