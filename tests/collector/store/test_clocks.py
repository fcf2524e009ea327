"""A sender whose clock is fast: its traces are replayed and listed, and hide nothing."""

import time

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import ranktrace as rt
from ranktrace._lineage import Feedback
from ranktrace_collector import open_store, queries
from ranktrace_collector.store.interface import Retention, Selection
from ranktrace_replay import Traffic, replay
from ranktrace_replay.source import TraceSource
from tests.collector.ingest.test_imported_traces import payload, spans_of
from tests.collector.samples import DAY_MS, put, search, stored, trace_id
from tests.dashboard.conftest import explorer
from tests.dashboard.pipelines import recording
from tests.support import cli

YEAR_MS = 365 * DAY_MS

_find, _top = rt.operator("retrieve", name="find")(lambda query: ["a", "b"] if query else []), rt.ops.top_k(1)
_search = rt.pipeline(name="search")(lambda query: _top(_find(query)))


def now_ms():
    return time.time_ns() // 10**6


def recorded(*ahead_ms, query="q"):
    with recording("shop") as traces:
        for _ in ahead_ms:
            _search(query)
    return [trace._replace(id=trace_id(now_ms() + ms)) for trace, ms in zip(traces, ahead_ms, strict=True)]


def ids(traces):
    return [trace.id for trace in traces]


@pytest.mark.parametrize("ahead_ms", [30_000, DAY_MS, YEAR_MS])
def test_it_is_replayed_with_its_feedback_and_stored_once(store, ahead_ms):
    real, fast = recorded(-1_000, ahead_ms)
    note = Feedback("1", fast.id, "b", "judgment", 1.0, (now_ms() + ahead_ms) * 10**6)
    for _ in range(2):
        put(store, real, fast, note)
    assert store.feedback([fast.id]) == {fast.id: {"b": 1.0}}
    assert queries.select(store, "SELECT count(*) FROM feedback") == [(1,)]
    for only in (None, [fast.id]):
        result = replay(Traffic(service="shop"), without=["top_k"], only=only, db=store)
        assert [query.query_id for query in result.queries] == (only or ids([real, fast]))


def test_what_arrives_during_a_replay_is_in_none_of_its_passes(store):
    put(store, *(first := recorded(-1_000, YEAR_MS)))
    subject = TraceSource(Traffic(service="shop"), store)
    put(store, *recorded(1_000, DAY_MS, 2 * YEAR_MS))
    assert subject.ids() == ids(first)


def test_the_newest_are_those_of_a_right_clock(store):
    real, fast = recorded(-3_000, -2_000, -1_000), recorded(YEAR_MS, YEAR_MS + 1_000, YEAR_MS + 2_000)
    put(store, *real, *fast)
    assert ids(store.summaries(Selection(), 6)[1]) == ids(real[::-1] + fast[::-1])
    assert TraceSource(Traffic(limit=2), store).ids() == ids(real[1:])
    assert queries.production_with(store, ["a"], 1, 4) == (6, ids(real[::-1] + fast[2:]))


def test_the_listing_names_the_clock(db):
    with open_store(db, create=True) as store:
        put(store, fast := search(now_ms() + YEAR_MS))
    listed = cli("traces", "--db", db)
    assert fast.id in listed.stdout and "clock" in listed.stderr


def test_a_judgment_that_was_stored_with_a_future_date_can_be_corrected(store, monkeypatch):
    put(store, trace := search())
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda real=time.time_ns: real() + YEAR_MS * 10**6)
        put(store, Feedback("1", trace.id, "a", "judgment", 1.0, time.time_ns()))
    put(store, Feedback("2", trace.id, "a", "judgment", 0.0, time.time_ns()))
    assert store.feedback([trace.id]) == {trace.id: {"a": 0.0}}
    assert queries.judgments(store, None, None)[-1].grade == 0.0


def test_a_fast_clock_s_judgment_counts_from_its_first_arrival(store):
    put(store, trace := search())

    def judged(name, grade, ahead_ms):
        return Feedback(name, trace.id, "a", "judgment", grade, (now_ms() + ahead_ms) * 10**6)

    fast = judged("c", 1.0, YEAR_MS), judged("b", 2.0, YEAR_MS + 1_000)
    put(store, judged("d", 0.0, -1_000), *fast)
    assert store.feedback([trace.id]) == {trace.id: {"a": 2.0}}
    put(store, judged("a", 3.0, 1_000))
    put(store, *fast)
    assert store.feedback([trace.id]) == {trace.id: {"a": 3.0}}
    assert queries.select(store, "SELECT count(*) FROM feedback") == [(4,)]


def test_retention_counts_its_age_from_its_arrival(anywhere, monkeypatch):
    with open_store(anywhere, create=True) as store:
        put(store, old := search(now_ms() + YEAR_MS), Feedback("1", old.id, "a", "click", 1.0, 1))
        store.ingest(imported(YEAR_MS))
        assert store.prune(Retention(DAY_MS)).traces == 0
        assert len(stored(store)) == 2 and store.feedback([old.id])
        monkeypatch.setattr(time, "time_ns", lambda real=time.time_ns: real() + 2 * DAY_MS * 10**6)
        put(store, fresh := search(now_ms() + YEAR_MS))
        assert store.prune(Retention(DAY_MS)).traces == 2
        assert (stored(store), store.feedback([old.id])) == ([fresh], {})


def imported(ahead_ms):
    request = ExportTraceServiceRequest.FromString(payload("haystack_k5"))
    spans = list(spans_of(request))
    shift = (now_ms() + ahead_ms) * 10**6 - min(span.start_time_unix_nano for span in spans)
    for span in spans:
        span.start_time_unix_nano += shift
        span.end_time_unix_nano += shift
    return request.SerializeToString()


def test_an_imported_search_is_listed_once_and_hides_nothing(store):
    body = imported(YEAR_MS)
    store.ingest(body)
    put(store, real := search())
    store.ingest(body)
    total, listed = store.summaries(Selection(), 5)
    assert (total, listed[0].id) == (2, real.id)


@pytest.mark.parametrize("window", ["1h", "all"])
def test_the_production_page_charts_real_traffic_and_counts_the_rest(db, window):
    real = recorded(-600_000, -300_000) + recorded(-1_000, query="")
    fast = recorded(DAY_MS, YEAR_MS, 8_500 * YEAR_MS - now_ms())
    with explorer(db) as client:
        with open_store(db) as store:
            put(store, *fast)
            assert client.api("/production", window=window)["whole"]["searches"] == 3
            put(store, *real)
        result = client.api("/production", window=window)
        assert (result["whole"]["searches"], result["sampled"], result["period"]["step_ms"]) == (6, 6, 60_000)
        assert [step["searches"] for step in result["steps"]] == [1, 1, 1, 3]
        assert [each["id"] for each in client.api("/searches", window=window)["traces"]] == ids(real[::-1] + fast[::-1])
        assert [each["id"] for each in client.api("/searches", show="empty")["traces"]] == ids(real[-1:])
        assert 'id="future"' in client.get("/production", params={"window": window}).text
        for trace in (real[0], fast[1]):
            [answer] = client.api("/replay", trace=trace.id, without="top_k")["queries"]
            assert answer["ranking"] == ["a", "b"]
        assert client.get("/api/v1/replay", params={"trace": fast[2].id, "without": "top_k"}).status_code == 400
