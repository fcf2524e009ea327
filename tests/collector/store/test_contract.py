"""What every kind of store promises."""

import math
import random
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ranktrace._errors import InputError
from ranktrace._lineage import MAX_CANDIDATES, Feedback, HealthReport, Input, Ranking, Wiring
from ranktrace_collector import queries
from ranktrace_collector.store import database, local
from ranktrace_collector.store.interface import (
    Deletion,
    Learned,
    Receipt,
    Result,
    Retention,
    RunQuery,
    RunRecord,
    Selection,
    ServiceHealth,
    TraceSummary,
)
from tests.collector.samples import DAY_MS, put, rows, search, stored, trace_id


def listed(store, limit=100, **selection):
    total, found = store.summaries(Selection(**selection), limit)
    return total, [each.id for each in found]


def publish(store, run, *traces, judgments=None):
    put(store, *traces)
    queries = [RunQuery(f"q{n}", trace.id, judgments or {"a": 1}, {}) for n, trace in enumerate(traces)]
    store.add_run(RunRecord(run, f"{run}-name", time.time_ns()), queries)


def test_an_empty_store_answers_everything(store):
    assert store.summaries(Selection(), 10) == (0, [])
    assert store.ingest(b"") == Receipt()
    assert stored(store) == store.runs() == store.health() == store.learned([]) == store.run_queries("r") == []
    assert store.feedback([trace_id()]) == {}
    assert next(store.sql("SELECT trace FROM searches")).schema.names == ["trace"]
    assert store.prune(Retention(0, 0)).traces == store.delete(Deletion(documents=("a",))).traces == 0


def test_a_trace_comes_back_as_it_went_in(store):
    trace = search(
        query="naïve '; DROP TABLE spans; -- \0 🔍",
        query_intact=False,
        labels={"version": "2", "metadata": {"tags": ["x", None]}},
        documents={"a": {"text": "snippet"}},
    )
    assert put(store, trace) == Receipt(stored=5)
    (back,) = stored(store)
    assert back == trace
    assert back.calls[2].received[0] is back.calls[0].output
    summary = TraceSummary(
        trace.id, trace.otel_trace_id, "shop", "search", trace.query, True, trace.root.start_ns, 9.0, None, None, None
    )
    assert store.summaries(Selection(), 5) == (1, [summary])


def bits(ranking):
    return ranking._replace(scores=ranking.scores and [s if s is None else struct.pack("d", s) for s in ranking.scores])


def test_every_list_comes_back_exactly(store):
    scores = [float(np.float32(0.1)), 0.0, -0.0, None, math.nan, 0.9, 0.9 + 1e-9, math.inf, -math.inf, 5e-324]
    lanes = [
        Ranking([f"d{n}" for n in range(len(scores))], scores),
        Ranking([]),
        Ranking([""], [1.0]),
        Ranking(["a", "a", "", "0001", "1", "é\r\t\0 \u2028"]),
        Ranking(["a", "b"], [None, None]),
        Ranking(["far", "near"], [0.1, 0.9], omitted=7),
        Ranking(["a"], None, unfinished=True),
    ]
    traces = [search(ms, lane) for ms, lane in enumerate(lanes)]
    put(store, *traces)
    for _ in range(2):
        assert [bits(trace.calls[0].output) for trace in stored(store)] == list(map(bits, lanes))
        store.prune(Retention())  # Checkpoints, so that the second reading is of compressed blocks.
    assert [each.complete for each in store.summaries(Selection(), 9)[1]] == [t.complete for t in reversed(traces)]


def test_failures_text_and_unreadable_inputs_come_back(store):
    trace = search()
    bm25, dense, fusion, top = trace.calls
    edges = (Input("a", "unreadable", (), ""), Input("b", "rescored", (0,), ""), Input("c", "same", (0,), ""))
    calls = (
        bm25,
        dense._replace(kind="rewrite", output=None, text=""),
        fusion._replace(wiring=Wiring(inputs=edges), received=(None, Ranking(["a", "b", "c"]), bm25.output)),
        top._replace(name="top#2", output=None, error="KeyError: 'x'"),
    )
    trace = trace._replace(calls=calls, root=trace.root._replace(output=None, error="KeyError: 'x'"), query=None)
    put(store, trace)
    assert stored(store) == [trace]
    (summary,) = store.summaries(Selection(), 1)[1]
    assert (summary.complete, summary.error) == (False, "KeyError: 'x'")


def test_long_lists_are_kept_and_longer_ones_refused(store):
    def lane(length):
        return Ranking([f"doc-{n}" for n in range(length)], [float(n) for n in range(length)])

    fine, too_long = search(1, lane(MAX_CANDIDATES)), search(2, lane(MAX_CANDIDATES + 1))
    receipt = put(store, fine, too_long)
    assert (receipt.stored, receipt.rejected) == (9, 1)
    assert "100,001 candidates; the limit is 100,000" in receipt.reason
    first, second = stored(store)
    assert first == fine
    assert not second.whole


def test_retries_never_duplicate_whatever_the_mix_of_ages(store):
    generator = random.Random(3)
    traces = [search(generator.randrange(2 * 10**12)) for _ in range(40)] + [search(0), search(2**42)]
    assert put(store, *traces[:20], traces[0]) == Receipt(stored=100, duplicates=5)
    assert put(store, *traces) == Receipt(stored=110, duplicates=100)
    assert put(store, *traces) == Receipt(duplicates=210)
    assert stored(store) == sorted(traces)
    assert listed(store)[0] == 42


def test_concurrent_retries_are_stored_once(store):
    traces = [search() for _ in range(10)]
    with ThreadPoolExecutor(8) as pool:
        receipts = list(pool.map(lambda trace: put(store, trace), traces * 4))
    assert sum(each.stored for each in receipts) == 50
    assert all(each.stored + each.duplicates == 5 for each in receipts)
    assert stored(store) == sorted(traces)


@pytest.mark.parametrize("order", [(-1, 3, 2, 1, 0), (2, 0, 3, 1, -1)])
def test_spans_may_come_late_and_out_of_order(store, order):
    trace = search()
    for count, position in enumerate(order, 1):
        alone = {"calls": ()} if position == -1 else {"calls": (trace.calls[position],), "root": None}
        put(store, trace._replace(**alone))
        total, (summary,) = store.summaries(Selection(), 5)
        (back,) = stored(store)
        assert total == 1
        assert summary.complete == back.complete == back.whole == (count == 5)
        assert rows(store, "SELECT complete FROM searches") == [(count == 5,)]
        if count == 3:
            assert next(call for call in back.calls if call.name == "fusion").received[1] is None
    assert back == trace


def test_spans_that_contradict_the_count_are_not_a_whole_trace(store):
    trace = search()
    put(store, trace._replace(calls=(*trace.calls[:3], trace.calls[3]._replace(position=7))))
    assert not stored(store)[0].whole
    assert not store.summaries(Selection(), 1)[1][0].complete


def test_selections(store):
    a, b, c = search(1000), search(2000, service="it's"), search(3000, pipeline="other")
    labelled = search(4000, run="r", query_id="q0")
    put(store, c, a, b)
    publish(store, "r", labelled)
    for selection, expected in [
        ({}, [a, b, c, labelled]),
        ({"production": True}, [a, b, c]),
        ({"run": "r"}, [labelled]),
        ({"service": "it's"}, [b]),
        ({"pipeline": "other"}, [c]),
        ({"since_ms": 2000, "until_ms": 4000}, [b, c]),
        ({"ids": (c.id, a.id, a.id, "') OR true --", trace_id())}, [a, c]),
        ({"ids": (a.id, b.id), "service": "shop"}, [a]),
        ({"ids": ()}, []),
    ]:
        assert stored(store, **selection) == expected
        assert listed(store, **selection) == (len(expected), [each.id for each in reversed(expected)])
    assert listed(store, limit=1) == (4, [labelled.id])
    assert listed(store, limit=0) == (4, [])


@pytest.mark.parametrize("page", [2, 1000])
def test_selection_by_version_or_revision(store, monkeypatch, page):
    monkeypatch.setattr(local, "_PAGE_SPANS", page)
    labels = [{"version": "it's 1", "index": "7"}, {"version": "2", "index": "7"}, {"version": "index=7"}, None]
    labels += [{"metadata": {"version": "2"}}, {"version": "a=b"}]
    traces = [search(1000 + n, labels=labels[n % 6]) for n in range(18)]
    put(store, *traces, search(1003, labels=labels[1], root=None))
    for version, kinds in {"it's 1": [0], "2": [1], "index=7": [0, 1], "version=index=7": [2], "a=b": [5]}.items():
        expected = [trace for n, trace in enumerate(traces) if n % 6 in kinds]
        assert stored(store, version=version) == expected
        assert listed(store, version=version) == (len(expected), [each.id for each in reversed(expected)])
    assert stored(store, version="2", since_ms=1002, until_ms=1013) == [traces[7]]
    assert (stored(store, version="7"), listed(store, version="7")) == ([], (0, []))
    queries.check_version(store, Selection(version="version=2", since_ms=5000))
    with pytest.raises(InputError, match="a=b, version=index=7, 2, it's 1, index=7"):
        queries.check_version(store, Selection(version="7"))


@pytest.mark.parametrize(("bound", "value"), [("_PAGE_SPANS", 12), ("_PAGE_BYTES", 4000), ("_PAGE_BYTES", 1)])
def test_batches_are_bounded_and_never_split_a_trace(store, monkeypatch, bound, value):
    monkeypatch.setattr(local, bound, value)
    traces = [search(n % 3) for n in range(12)]
    put(store, *traces)
    batches = []
    for batch in store.traces(Selection()):
        batches.append(batch)
        store.put_result(Result("s", "k", batch.ids[0], {}))
    assert max(map(len, batches)) <= 3
    assert [trace for batch in batches for trace in batch] == sorted(traces)


def test_pages_are_in_order_of_time_whatever_the_order_of_arrival(store, monkeypatch):
    monkeypatch.setattr(local, "_PAGE_SPANS", 8)
    traces = [search(n) for n in (5, 0, 9, 8, 1, 7, 2, 6, 4, 3)]
    for trace in traces:
        put(store, trace)
    assert [trace for batch in store.traces(Selection()) for trace in batch] == sorted(traces)


def test_a_run_is_listed_only_once_published(store):
    trace = search(run="r", query_id="q")
    put(store, trace)
    assert listed(store) == listed(store, run="r") == (0, [])
    assert stored(store) == rows(store, "FROM searches") == rows(store, "FROM candidates") == []
    assert stored(store, run="r") == stored(store, ids=(trace.id,)) == [trace]
    run = RunRecord("r", "base", 5, {"threshold": math.inf, "nested": [1, {"a": None}]})
    queries = [
        RunQuery("z", trace.id, {"a": 2, "b": -1.5}, {"lang": "en"}),
        RunQuery("a", None, {}, {}, "boom", {"x": 1}),
    ]
    store.add_run(run, queries)
    store.add_run(RunRecord("later", "base", 6), [])
    assert store.runs() == [RunRecord("later", "base", 6), run]
    assert store.run_queries("r") == queries
    assert listed(store) == (1, [trace.id])
    with pytest.raises(InputError, match="already has a run"):
        store.add_run(run, queries[:1])
    assert store.run_queries("r") == queries


def test_discarding_takes_only_an_unpublished_run(store):
    kept, production = search(1, run="kept"), search(2)
    publish(store, "kept", kept)
    put(store, production, search(run="failed"))
    store.discard_run("failed")
    store.discard_run("kept")
    assert stored(store, run="failed") == []
    assert stored(store) == [kept, production]


def test_the_latest_judgment_stands_and_a_click_fills_in(store):
    trace, other = trace_id(), trace_id()
    notes = [
        Feedback("1", trace, "a", "judgment", 0.0, 30),
        Feedback("2", trace, "a", "judgment", 2.0, 20),
        Feedback("3", trace, "a", "click", 1.0, 40),
        Feedback("4", trace, "b", "click", 1.0, 10),
        Feedback("5", other, "c", "click", 1.0, 10),
    ]
    assert put(store, *notes, notes[0]) == Receipt(stored=5, duplicates=1)
    assert put(store, *notes[2:]) == Receipt(duplicates=3)
    assert store.feedback([trace]) == {trace: {"a": 0.0, "b": 1.0}}
    assert rows(store, "SELECT count(*) FROM feedback") == [(5,)]


def test_health_adds_up_each_process_s_latest_report(store):
    put(store, HealthReport("p1", 10, {"recorded": 1}), HealthReport("p1", 30, {"recorded": 5, "dropped": 0}))
    put(store, HealthReport("p1", 20, {"recorded": 2}), HealthReport("p2", 15, {"recorded": 7, "novel": 1}))
    put(store, HealthReport("p2", 40, {"recorded": 8, "novel": 1}), search(), search(service="quiet"))
    assert store.health() == [
        ServiceHealth("quiet", 0, None, {}, 1),
        ServiceHealth("shop", 2, 40, {"recorded": 13, "dropped": 0, "novel": 1}, 1),
    ]


def test_what_is_learned_again_replaces_the_same_input(store):
    trace = trace_id()
    first, other = Learned(trace, "rerank", ["a", "b"], ["b", "a"], [0.5, None]), Learned(trace, "acl", [], [], None)
    store.add_learned([first, other, Learned(trace_id(), "acl", ["x"], [], None)])
    store.add_learned([])
    assert store.learned([trace]) == [first, other]
    store.add_learned([again := first._replace(scores=[math.inf, 0.0]), wider := first._replace(received=["a", "c"])])
    assert store.learned([trace]) == [other, again, wider]


def test_results(store):
    one, two, apart = (
        Result("r", "replay", "z", {"d": 1}),
        Result("r", "replay", "a", {"d": 2}),
        Result("r", "x", "z", {}),
    )
    for result in (one, two, apart):
        store.put_result(result)
    assert store.results("r", "replay") == [one, two]
    store.put_result(newer := Result("r", "replay", "z", {"d": -math.inf}, 9))
    assert store.results("r", "replay") == [two, newer]
    store.delete_results("r", "replay")
    assert (store.results("r", "replay"), store.results("r", "x")) == ([], [apart])


def test_deleting_a_trace_takes_all_that_is_kept_about_it(store):
    doomed, kept = search(1), search(2)
    for trace in (doomed, kept):
        put(store, trace, Feedback(trace.id, trace.id, "a", "click", 1.0, 1))
        store.add_learned([Learned(trace.id, "c", [], [], None)])
        store.put_result(Result("production", "replay", trace.id[:12], {"queries": [{"trace": trace.id}]}))
    assert store.delete(Deletion(traces=(doomed.id,))).traces == 1
    both = [doomed.id, kept.id]
    assert stored(store) == [kept]
    assert list(store.feedback(both)) == [each.trace for each in store.learned(both)] == [kept.id]
    assert [each.key for each in store.results("production", "replay")] == [kept.id[:12]]


def test_deleting_a_document_finds_it_in_any_list(store):
    def holding(position, **fields):
        trace = search()
        return trace._replace(calls=tuple(c._replace(**fields) if c.position == position else c for c in trace.calls))

    secret, kept = Ranking(["x", "secret"]), search(lane=Ranking(["secret-2"]))
    put(store, search(lane=secret), holding(2, cut=secret), holding(3, received=(secret,)), kept)
    put(store, Feedback("1", kept.id, "secret", "click", 1.0, 1))
    store.add_learned([Learned(kept.id, "c", ["secret"], [], None)])
    store.put_result(Result("production", "replay", "k", {"ranking": ["secret"]}))
    assert store.delete(Deletion(documents=("secret",))).traces == 3
    assert stored(store) == [kept]
    assert not (store.feedback([kept.id]) or store.learned([kept.id]) or store.results("production", "replay"))


def test_a_run_is_deleted_whole_or_not_at_all(store):
    first, second, production = search(1, run="r"), search(2, run="r"), search(3)
    publish(store, "r", first, second, judgments={"only-judged": 1})
    put(store, production)
    store.put_result(Result("r", "replay", "k", {}))
    for deletion in (Deletion(traces=(first.id, production.id)), Deletion(documents=("only-judged",))):
        with pytest.raises(InputError, match=r"r-name.*--with-runs"):
            store.delete(deletion)
    assert stored(store) == [first, second, production]
    removed = store.delete(Deletion(traces=(first.id,), with_runs=True))
    assert (removed.traces, removed.runs) == (2, ("r-name",))
    assert store.runs() == store.run_queries("r") == store.results("r", "replay") == stored(store, run="r") == []
    assert stored(store) == [production]


def test_retention_by_age_keeps_runs(store):
    now = time.time_ns() // 10**6
    old, recent, labelled = search(now - 3 * DAY_MS), search(now - DAY_MS), search(now - 90 * DAY_MS, run="r")
    running, abandoned = search(now - 3 * DAY_MS, run="running"), search(now - 90 * DAY_MS, run="abandoned")
    publish(store, "r", labelled)
    put(store, old, recent, running, abandoned, HealthReport("gone", 1, {"recorded": 1}))
    ids = [labelled.id, old.id, recent.id]
    put(store, *(Feedback(each, each, "a", "click", 1.0, 1) for each in ids))
    assert store.prune(Retention(max_age_ms=2 * DAY_MS)).traces == 2
    assert stored(store) == [labelled, recent]
    assert (stored(store, run="running"), stored(store, run="abandoned")) == ([running], [])
    assert sorted(store.feedback(ids)) == [labelled.id, recent.id]
    assert store.health()[0].processes == 0


@pytest.fixture
def small_row_groups(monkeypatch):
    monkeypatch.setattr(database, "ROW_GROUP", 2048)


def test_retention_by_size_takes_the_oldest_and_then_stops(small_row_groups, store):
    generator = random.Random(1)

    def bulky(ms, **fields):
        ids = [generator.randbytes(16).hex() for _ in range(150)]
        return search(ms, Ranking(ids, [generator.random() for _ in ids]), **fields)

    put(store, *(traces := [bulky(ms) for ms in range(1, 2001)]))
    publish(store, "r", labelled := bulky(0, run="r"))
    full = store.prune(Retention()).used_bytes
    assert store.prune(Retention(max_bytes=full)).traces == 0
    removals = [store.prune(Retention(max_bytes=full // 2)) for _ in range(5)]
    removed = sum(each.traces for each in removals)
    assert 900 < removed < 1600
    assert removals[-1].traces == 0
    assert removals[-1].used_bytes < full * 0.7
    assert listed(store, 2000)[1][::-1] == [each.id for each in (labelled, *traces[removed:])]


def test_a_dump_is_of_one_moment_and_holds_up_no_writer(store):
    put(store, old := search(1))
    parts = store.dump(["searches", "operators"])
    _, searches = next(parts)
    put(store, new := search())
    assert store.prune(Retention(max_age_ms=DAY_MS)).traces == 1
    assert {trace for batch in (searches, *(b for _, b in parts)) for trace in batch["trace"].to_pylist()} == {old.id}
    assert stored(store) == [new]


def test_the_views(store):
    trace = search(1000, Ranking(["a", "b", "c"], [3.0, None, 1.0]), labels={"index": "v7", "metadata": {"lang": "fr"}})
    put(store, trace)
    assert rows(
        store, "SELECT trace, epoch_ms(time), query, milliseconds, returned, index, metadata->>'lang' FROM searches"
    ) == [(trace.id, 1000, "red shoes", 9.0, 1, "v7", "fr")]
    assert rows(store, "SELECT operator, received, returned, dropped FROM operators ORDER BY position") == [
        ("bm25", 0, 3, 0),
        ("dense", 0, 2, 0),
        ("fusion", 4, 3, 1),
        ("top", 2, 1, 1),
    ]
    assert rows(store, "SELECT operator, rank, score FROM candidates WHERE document = 'b' ORDER BY position") == [
        (None, 1, None),
        ("bm25", 2, None),
        ("dense", 1, 0.9),
        ("fusion", 1, 0.5),
        ("top", 1, None),
    ]
    assert rows(store, "SELECT column_name FROM (DESCRIBE feedback) LIMIT 1; -- comment") == [("trace",)]


def test_sql_neither_writes_nor_reaches_past_the_store(store, tmp_path):
    put(store, trace := search())
    (tmp_path / "private.csv").write_text("a\n1\n")
    for query, message in [
        ("DELETE FROM spans", "only one SELECT"),
        ("SELECT 1; COMMIT; DELETE FROM spans", "only one SELECT"),
        ("WITH gone AS (DELETE FROM spans RETURNING 1) FROM gone", "only one SELECT|read-only"),
        (f"COPY searches TO '{tmp_path}/out.csv'", "only one SELECT"),
        ("SET enable_external_access = true", "only one SELECT"),
        ("", "only one SELECT"),
        (f"FROM read_csv('{tmp_path}/private.csv')", "read_csv.. is not allowed"),
        ("SELECT (SELECT count(*) FROM checkpoint())", "checkpoint.. is not allowed"),
        (f"FROM '{tmp_path}/private.csv'", "disabled"),
        ("SELEC 1", "not valid SQL"),
        ("FROM serches", "The views are searches"),
        ("SELECT error('late') FROM range(200000) WHERE range = 199999", "late"),
    ]:
        with pytest.raises(InputError, match=message):
            rows(store, query)
    assert stored(store) == [trace]
    assert not (tmp_path / "out.csv").exists()


def test_sql_runs_under_locked_settings(store):
    safe = {
        "lock_configuration": True,
        "enable_external_access": False,
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
    }
    assert {name: rows(store, f"SELECT current_setting('{name}')")[0][0] for name in safe} == safe


def test_a_body_that_is_not_otlp_is_refused(store):
    with pytest.raises(InputError, match="not an OTLP"):
        store.ingest(b"\xff\xff\xff")


def test_text_that_is_not_unicode_is_bad_input(store):
    with pytest.raises(InputError, match="not valid Unicode"):
        store.add_run(RunRecord("r", "caf\udce9", 1), [])
    with pytest.raises(InputError, match="not valid Unicode"):
        store.summaries(Selection(service="caf\udce9"), 1)
    assert store.runs() == []
