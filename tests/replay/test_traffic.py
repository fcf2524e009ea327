"""Production traces, which have no labels but may have feedback."""

import time
from datetime import UTC, datetime, timedelta

import pytest

import ranktrace as rt
from ranktrace_collector.store.interface import Deletion
from ranktrace_collector.store.local import LocalStore
from ranktrace_evaluation import InputError
from ranktrace_replay import Code, Traffic, attribute, replay, source
from ranktrace_replay.effects import overlap_limits
from ranktrace_replay.offline.engine import ReplayAnswer
from ranktrace_replay.source import TraceSource, opened
from tests.replay.toy import lane
from tests.sdk.delivery_support import fresh_sdk  # noqa: F401

first, top = lane("first", lambda query, n: -n, depth=20), rt.ops.top_k(10, name="top")
flip = rt.ops.rescore(lambda query, hits: time.sleep(0.002) or [-hit[1] for hit in hits], name="flip")
SHOP = Traffic(service="shop")


@rt.pipeline
def search(query):
    hits = top(flip(query, first(query)))
    if query.startswith("click"):
        rt.feedback(rt.trace_id(), hits[0][0])
    return hits


def serve(*queries, service="shop", version=None):
    rt.configure(service, version=version)
    for query in queries:
        search(query)
    assert rt.flush()


def test_without_labels_it_tells_how_far_results_move_and_the_time_saved():
    serve("a", "b", "c")
    serve("d", service="other")
    result = replay(SHOP, without="flip")
    assert (result.n, result.labels, result.delta, result.effects) == (3, {"exact": 3}, None, ())
    assert (result.similarity.overlap, result.latency_delta_ms <= -2) == ((0.0, 0.0), True)
    assert replay(SHOP, set={"first.k": 15}).summary == "With first.k=15, 50.0% of the top 10 stays, over 3 searches."
    assert replay(Traffic(limit=1), without="top").summary.endswith(", over 1 search.")
    assert replay(Traffic(limit=2), without="top").similarity.rank_biased_overlap == pytest.approx((1, 1))
    with pytest.raises(InputError, match=r"rt\.feedback"):
        attribute(SHOP)
    with pytest.raises(InputError, match="no production trace matches"):
        replay(Traffic(until=datetime.now(UTC) - timedelta(hours=1)), without="flip")


def test_feedback_serves_as_labels_where_there_is_some():
    serve("click 1", "click 2", "no click")
    result = replay(SHOP, without="flip", metrics="mrr@10")
    assert (result.n, result.effects[0].n, result.delta) == (3, 2, -1.0)
    assert "favours the recorded ranking" in result.assumes[-1]
    assert attribute(SHOP).n == 2


def test_live_needs_a_named_callable_and_an_intact_query():
    serve("plain", "ann@example.com")
    with pytest.raises(InputError, match="--callable"):
        replay(SHOP, without="flip", live=True)
    result = replay(SHOP, set={"first.k": 30}, live=True, code=Code(callable=search))
    observed, refused = sorted(result.queries, key=lambda query: query.label, reverse=True)
    assert (observed.label, observed.ranking[0], refused.label) == ("observed", "d29", "not_replayable")
    assert "redacted" in refused.reason


@rt.operator("select", rule=rt.rules.TopK(rt.arg("k")))
def careless(query, hits, k=10):
    return hits[1 : k + 1] if query == "odd" else hits[:k]


@rt.pipeline
def changeable(query):
    hits = careless(query, first(query))
    return top(hits) if query == "rare" else hits


@pytest.mark.parametrize(
    ("last", "change", "labels", "passes"),
    [
        ("usual", {"set": {"careless.k": 5}}, {"exact": 31}, 1),
        # One more looks for the rule that it does follow.
        ("odd", {"set": {"careless.k": 5}}, {"not_replayable": 31}, 3),
        ("rare", {"without": "top"}, {"exact": 31}, 2),
    ],
)
def test_traces_are_read_once_unless_a_late_one_shows_something_new(last, change, labels, passes, monkeypatch):
    rt.configure("shop")
    for number in range(30):
        changeable(f"query {number}")
    time.sleep(0.002)  # Traces are read in the order of their milliseconds.
    changeable(last)
    assert rt.flush()
    reads, traces = [], LocalStore.traces
    monkeypatch.setattr(source, "BATCH", 12)
    monkeypatch.setattr(LocalStore, "traces", lambda *arguments: reads.append(1) or traces(*arguments))
    result = replay(SHOP, **change)
    assert (result.labels, len(result.queries), len(reads)) == (labels, 31, passes)


def test_partitions_hold_every_selected_trace_once_and_know_their_places():
    for number in range(9):
        serve("a", "b", service="other" if number == 4 else "shop", version="old" if number in (0, 6) else "new")
        time.sleep(0.002)
    for traffic in (SHOP, Traffic(service="shop", limit=11), Traffic(version="new")):
        traces = TraceSource(traffic, None)
        partitions = traces.partitions(None, 2, 4)
        held = [[case.id for case in traces.cases_of(each)] for each in partitions]
        assert len(held) > 2 and [id for ids in held for id in ids] == traces.ids()
        assert [each[:2] for each in partitions] == [(traces.ids().index(ids[0]), len(ids)) for ids in held]


def test_rank_biased_overlap_follows_its_definition():
    from ranktrace._lineage import Ranking

    old, new, p = list("abcde"), list("baxed"), 0.9
    agreement = [len({*old[:depth]} & {*new[:depth]}) / depth for depth in range(1, 6)]
    expected = (1 - p) / p * sum(a * p**depth for depth, a in enumerate(agreement, 1)) + agreement[-1] * p**5
    assert overlap_limits(old, ReplayAnswer("exact", Ranking(new)), 5) == pytest.approx((0.8, expected) * 2)


def test_traces_that_expire_after_they_are_profiled_count_in_no_mean(monkeypatch):
    profile = TraceSource.__init__

    def then_one_expires(traces, *arguments, **named):
        profile(traces, *arguments, **named)
        with opened(traces.db) as store:
            assert store.delete(Deletion(traces=(traces.labelled[0],))).traces == 1

    serve("click a", "click b")
    monkeypatch.setattr(TraceSource, "__init__", then_one_expires)
    result = attribute(SHOP, metric="mrr@10")
    assert (result.n, result.total) == (1, 1.0)
    with pytest.raises(InputError, match="deleted while"):
        attribute(SHOP)
