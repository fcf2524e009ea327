import pytest

from ranktrace_collector import open_store
from ranktrace_evaluation import compare, report, score
from ranktrace_evaluation.diagnosis import outcomes
from ranktrace_evaluation.reports.rows import extend_order
from ranktrace_evaluation.reports.run_summary import run_summary
from ranktrace_evaluation.runs import find_run
from tests.evaluation.gate.shop import policy, run


@pytest.fixture
def graphs(monkeypatch):
    """The traces whose graphs have been built."""
    built, build = [], outcomes.build_graph
    monkeypatch.setattr(outcomes, "build_graph", lambda trace, *rest: built.append(trace) or build(trace, *rest))
    return built


def test_a_failed_search_is_zero_at_every_operator_in_the_gate_as_in_the_summary(tmp_path):
    db = tmp_path / "store.duckdb"
    baseline, candidate = run(8, db=db), run(8, db=db, crashes=(0, 1))
    compared = compare(baseline, candidate, policy=policy(max_failure_rate=0.5), db=db).operators
    assert [each.value for each in compared if each.name == "top"] == [(1.0, 0.75)]
    assert [(each.name, each.value[1], each.recall[1]) for each in compared] == [
        (each.name, each.metrics["ndcg@10"], each.recall) for each in score(candidate, db=db).operators
    ]


def test_a_report_and_a_comparison_build_each_graph_once(tmp_path, graphs):
    db = tmp_path / "store.duckdb"
    baseline, candidate = run(4, db=db), run(4, db=db, hidden=(1,))
    graphs.clear()
    found = report(candidate, db=db)
    assert (found.queries.num_rows, len(graphs)) == (4, 0)
    assert (found.misses.num_rows, found.evaluation.n, len(graphs)) == (1, 4, 4)
    graphs.clear()
    assert (compare(baseline, candidate, db=db).lost[0].origin, len(graphs)) == ("acl", 8)


def test_a_streamed_summary_shows_each_row_and_equals_the_loaded_one(tmp_path, graphs):
    db = tmp_path / "store.duckdb"
    made = run(4, db=db, hidden=(1,))
    graphs.clear()
    with open_store(db) as store:
        streamed = run_summary(store, find_run(store, made))
    seen = [[each.operator for each in row.missed] for row in streamed.queries]
    assert (seen, len(graphs)) == ([[], ["acl"], [], []], 4)
    assert streamed.evaluation == score(made, db=db)


def test_an_operator_that_only_some_searches_call_keeps_its_place():
    order = []
    for labels in (["bm25", "top"], ["bm25", "rerank", "top"], ["cache"]):
        extend_order(order, labels)
    assert order == ["cache", "bm25", "rerank", "top"]
