import asyncio
import json
import queue
import random
import threading
import time
from pathlib import Path

import pytest
import pytrec_eval

import ranktrace as rt
from ranktrace import _settings
from ranktrace._redaction import Redactor
from ranktrace_collector import open_store
from ranktrace_evaluation import InputError, evaluate, explain, score
from ranktrace_evaluation.runner import writer
from ranktrace_evaluation.runs import load_run


def labelled(**relevant):
    return [{"id": id, "text": f"text of {id}", "relevant_doc_ids": docs} for id, docs in relevant.items()]


def trec(run, qrels, **options):
    Path("run.txt").write_text(run)
    Path("qrels.txt").write_text(qrels)
    return evaluate(trec_run="run.txt", qrels="qrels.txt", **options)


@rt.operator("retrieve")
def lane(query):
    return ["a", "b", "c", "d"]


@rt.operator("filter")
def acl(hits):
    return [hit for hit in hits if hit != "a"]


@rt.pipeline
def search(query):
    return acl(lane(query))[:2]


def test_served_order_stands_but_a_trec_file_follows_trec_eval():
    assert evaluate(lambda q: [("b", 1.0), ("c", 1.0)], dataset=labelled(q1=["b"])).metrics["ndcg@10"] == 1
    result = trec("q1 Q0 b 1 1.0 t\nq1 Q0 c 2 1.0 t\n", "q1 0 b 1\n")
    assert (result.metrics["ndcg@10"], result.metrics["mrr@10"]) == pytest.approx((0.6309, 0.5), abs=1e-4)
    assert result.latency_ms == {}


@pytest.mark.parametrize(
    ("ranking", "relevant", "ndcg"),
    [
        (["a", "a"], ["a"], 1),
        (["a"], ["a", "b"], 0.6131),
        (["a", "b"], {"a": -2, "b": 1}, 0.6309),
        (["q1"], ["q1"], 1),
        ([1], ["1"], 1),
        (["0001"], [1], 0),
        ([], ["a"], 0),
    ],
)
def test_known_values_survive_the_store(ranking, relevant, ndcg):
    result = evaluate(lambda q: ranking, dataset=labelled(q1=relevant))
    assert result.metrics["ndcg@10"] == pytest.approx(ndcg, abs=1e-4)
    assert result.failed == 0
    assert score(result.run) == result


def test_a_crashed_query_scores_zero_everywhere_it_did_not_reach():
    def flaky(query):
        hits = lane(query)
        if "q2" in query:
            raise KeyError("shard")
        return acl(hits)

    result = evaluate(flaky, dataset=labelled(q1=["b"], q2=["b"]))
    assert (result.n, result.failed, result.metrics["ndcg@10"]) == (2, 1, 0.5)
    assert [(op.name, op.n, op.recall) for op in result.operators] == [("lane", 2, 1), ("acl", 2, 0.5)]
    assert result.warnings == ("1 query (q2) failed and scored zero. The cause: KeyError: 'shard'",)
    assert score(result.run) == result


def test_a_trec_run_counts_absent_and_unjudged_queries():
    result = trec("q1 Q0 a 1 2 t\nq3 Q0 a 1 2 t\n", "q1 0 a 1\nq2 0 a 1\n")
    assert (result.n, result.failed, result.unjudged, result.metrics["ndcg@10"]) == (2, 1, 1, 0.5)
    assert explain(result.run, "q2").summary == "This search failed: the run file has no results for it."


def test_an_unjudged_query_is_counted_and_not_run():
    asked = []
    queries = [{"id": id, "text": id} for id in ("q1", "q2", "q3", "q4")]
    qrels = {"q1": {"a": 1}, "q3": {"a": 1}, "q4": {"a": 1}, "q5": {"a": 1}}
    result = evaluate(lambda q: asked.append(q) or ["a"], queries=queries, qrels=qrels, limit=2)
    assert (asked, result.n, result.unjudged, result.metrics["ndcg@10"]) == (["q1", "q3"], 2, 1, 1)
    assert "q5" in result.warnings[0]


def test_ids_that_never_match_are_shown_from_both_sides():
    [warning] = evaluate(lambda q: ["doc-1"], dataset=labelled(q1=["1"])).warnings
    assert "'doc-1'" in warning
    assert "'1'" in warning


def test_not_in_corpus_is_not_never_retrieved():
    corpus = [{"id": id, "text": id} for id in "abcde"]
    result = evaluate(search, dataset=labelled(q1=["b", "e", "gone"]), corpus=corpus)
    causes = {lost.id: (lost.cause, lost.operator) for lost in explain("search", "q1").lost}
    assert causes == {"e": ("never_retrieved", None), "gone": ("not_in_corpus", None)}
    assert "gone" in result.warnings[0]


def test_latency_holds_no_storage_time(monkeypatch):
    """The clock jumps an hour whenever the store is opened."""
    clock, offset = time.perf_counter_ns, [0]

    def slow_store(*args, **options):
        offset[0] += 3600 * 10**9
        return open_store(*args, **options)

    monkeypatch.setattr(time, "perf_counter_ns", lambda: clock() + offset[0])
    monkeypatch.setattr(writer, "open_store", slow_store)
    monkeypatch.setattr(writer, "_BATCH_TRACES", 1)
    assert 0 < evaluate(search, dataset=labelled(q1=["b"], q2=["b"])).latency_ms["p99"] < 600_000


def test_operators_are_scored_and_blamed_and_any_metric_can_be_asked_later():
    result = evaluate(search, dataset=labelled(q1=["a", "d"], q2=["c"]), metrics=["mrr@1"])
    assert [(op.name, op.metrics, op.recall, op.lost) for op in result.operators] == [
        ("lane", {"mrr@1": 0.5}, 1, 0),
        ("acl", {"mrr@1": 0}, 0.75, 1),
        ("untraced code before the result", {}, None, 1),
    ]
    assert {miss.cause for miss in result.misses} == {"dropped", "below_k"}
    assert score("search", ["recall@3"]).operators[0].metrics == {"recall@3": 0.75}


def test_metrics_match_pytrec_eval_end_to_end():
    chance = random.Random(3)
    documents = [f"d{n}" for n in range(60)]
    qrels = {f"q{n}": {id: chance.randrange(4) for id in chance.sample(documents, 9)} for n in range(40)}
    run = {query: {id: float(chance.randrange(12)) for id in chance.sample(documents, 30)} for query in qrels}
    result = trec(
        "".join(f"{query} Q0 {id} 0 {value} t\n" for query in run for id, value in run[query].items()),
        "".join(f"{query} 0 {id} {grade}\n" for query in qrels for id, grade in qrels[query].items()),
    )
    expected = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut_10", "map"}).evaluate(run)
    for ours, theirs in (("ndcg@10", "ndcg_cut_10"), ("map", "map")):
        mean = sum(row[theirs] for row in expected.values()) / 40
        assert score(result.run).metrics[ours] == pytest.approx(mean, abs=1e-9)
        assert result.intervals[ours][0] < mean < result.intervals[ours][1]


def test_every_query_failing_is_loud_and_names_the_remedy():
    result = evaluate(lambda q: None, dataset=labelled(q1=["a"], q2=["a"]))
    assert result.failed == 2
    assert result.warnings[0].startswith("EVERY QUERY FAILED")
    assert "candidates=" in result.warnings[0]


def test_async_and_generator_callables():
    async def later(query):
        await asyncio.sleep(0)
        return lane(query)

    def lazily(query):
        yield from lane(query)

    for target in (later, lazily):
        assert evaluate(target, dataset=labelled(q1=["b"])).metrics["mrr@10"] == 0.5


def test_only_an_operator_in_a_thread_that_the_search_did_not_start_is_reported():
    def in_thread(query):
        thread = threading.Thread(target=lambda: found.put(lane(query)))
        thread.start()
        return found.get()

    def in_worker(query):
        asked.put(query)
        return found.get()

    asked, found = queue.SimpleQueue(), queue.SimpleQueue()
    threading.Thread(target=lambda: found.put(lane(asked.get())), daemon=True).start()
    assert evaluate(in_thread, dataset=labelled(q1=["a"])).warnings == ()
    assert "copy_context" in evaluate(in_worker, dataset=labelled(q1=["a"])).warnings[0]


def test_an_interrupted_run_leaves_nothing_and_the_store_is_free_meanwhile(monkeypatch):
    monkeypatch.setattr(writer, "_BATCH_TRACES", 1)

    def spans():
        with open_store(None) as store:
            assert store.runs() == []
            return sum(batch.num_rows for _, batch in store.dump(["spans"]))

    counts = []

    def interrupted(query):
        counts.append(spans())
        if "q2" in query:
            raise KeyboardInterrupt
        return ["a"]

    with pytest.raises(KeyboardInterrupt):
        evaluate(interrupted, dataset=labelled(q1=["a"], q2=["a"]))
    assert (counts, spans()) == ([0, 1], 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": None}, "say what to evaluate"),
        ({"trec_run": "run.txt"}, "say what to evaluate"),
        ({"target": None, "trec_run": "absent.txt"}, "absent.txt"),
        ({"target": "absent_module:search"}, "no module 'absent_module'"),
        ({"target": lambda query, index: []}, "'index'"),
        ({"dataset": None, "qrels": {"q1": {"a": 1}}}, "--queries"),
        ({"corpus": "absent.jsonl"}, "absent.jsonl"),
        ({"metrics": ["ndgc@10"]}, "unknown metric"),
        ({"k": 5}, "takes no `k`"),
        ({"limit": 0}, "--limit"),
        ({"name": " "}, "--name"),
        ({"timeout": float("nan")}, "--timeout"),
        ({"retries": 11}, "0 to 10"),
        ({"concurrency": 0}, "--concurrency"),
        ({"revisions": {"indx": "2"}}, "KIND is one of"),
        ({"headers": {"a": "b"}}, "for a service"),
        ({"match_pattern": "no group"}, "has no group"),
        ({"match_on": "url", "corpus": [{"id": "a", "text": "x"}]}, "has a field 'url'"),
    ],
)
def test_bad_input_writes_nothing(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        evaluate(**{"target": search, "dataset": labelled(q1=["a"])} | options)
    assert list(tmp_path.iterdir()) == []


def test_a_name_means_the_newest_run_and_an_unknown_one_lists_them():
    first = evaluate(search, dataset=labelled(q1=["a"]), name="base")
    second = evaluate(search, dataset=labelled(q2=["a"]), name="base")
    with open_store(None) as store:
        assert [load_run(store, name).id for name in ("base", first.run)] == [second.run, first.run]
        with pytest.raises(InputError, match=r"no run 'bass'.*base"):
            load_run(store, "bass")
    with pytest.raises(InputError, match=r"no judged query 'q1'.*q2"):
        explain("base", "q1")
    assert explain(trace=explain("base", "q2").trace) == explain("base", "q2")


def test_judgments_and_metadata_are_redacted_like_the_traces(monkeypatch, tmp_path):
    monkeypatch.setattr(_settings, "settings", _settings.Settings(redactor=Redactor(rt.Redaction(id_key="key"))))
    find = rt.operator("retrieve", name="find")(lambda: ["patient-7", "a"])
    query = {"id": "q1", "text": "mail ada@example.com", "relevant_doc_ids": ["patient-7", "patient-8"]}
    result = evaluate(lambda query: acl(find()), dataset=[query | {"metadata": {"by": "bob@example.com"}}])
    assert result.metrics["recall@10"] == 0.5
    assert explain(result.run, "q1", doc="a").lost[0].operator == "acl"
    with open_store(None) as store:
        stored = repr(load_run(store, result.run))
    stored += "".join(file.read_text() for file in (tmp_path / "state").rglob("*.json"))
    assert not [secret for secret in ("patient", "ada@", "bob@") if secret in stored + json.dumps(result.warnings)]

    monkeypatch.setattr(_settings, "settings", _settings.Settings())
    keyless = explain(result.run, "q1", doc="a")
    assert keyless.lost[0].cause == "unknown"
    assert "without a key" in keyless.summary


def test_a_first_query_that_returns_nothing_does_not_speak_for_the_rest():
    lane, sizes = rt.operator("retrieve", name="lane")(lambda query: ["a"]), iter([0, 1])
    result = evaluate(lambda query: lane(query)[: next(sizes)], dataset=labelled(q1=["a"], q2=["a"]))
    assert not result.warnings
    assert result.operators[-1].did == "passed on nothing of lane, in 1 query"


def test_a_dropped_relevant_document_is_not_taken_for_a_mismatch_of_ids():
    lane, top = rt.operator("retrieve", name="lane")(lambda query: ["x", "a"]), rt.ops.top_k(1)
    assert not evaluate(lambda query: top(lane(query)), dataset=labelled(q1=["a"])).warnings
    [warning] = evaluate(lambda query: top(lane(query)), dataset=labelled(q1=["b"])).warnings
    assert "no returned id occurs" in warning
