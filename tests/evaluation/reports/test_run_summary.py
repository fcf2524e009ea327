import pytest

import ranktrace as rt
from ranktrace_collector import open_store
from ranktrace_evaluation import evaluate
from ranktrace_evaluation.diagnosis import graph
from ranktrace_evaluation.reports.run_summary import run_summary
from tests.evaluation.diagnosis.test_explain import flip, left


def test_a_list_puts_a_query_in_several_slices_and_each_graph_is_built_once(tmp_path, monkeypatch):
    found = {"text": "q", "relevant_doc_ids": ["a"], "metadata": {"tag": ["x", "y"], "year": 2024}}
    missed = {"text": "q", "relevant_doc_ids": ["z"], "metadata": {"tag": "y", "year": 2024.0}}
    queries = [query | {"id": f"q{n}"} for n, query in enumerate([found, found, missed, missed])]
    evaluate(left, dataset=queries, metrics=["mrr@10"], db=(db := tmp_path / "traces.duckdb"))
    built, build = [], graph._Builder.build
    monkeypatch.setattr(graph._Builder, "build", lambda builder: built.append(builder) or build(builder))
    with open_store(db) as store:
        summary = run_summary(store, store.runs()[0])
    assert [(each.key, each.value, each.n, each.mean) for each in summary.slices] == [
        ("tag", "y", 4, 0.5),
        ("tag", "x", 2, 1.0),
    ]
    assert summary.queries[0].metadata == {"year": "2024"}
    assert len(built) == 4


def test_the_summary_leads_from_a_cut_to_the_operator_that_ranked_the_documents_below_it(tmp_path):
    queries = [{"id": "q1", "text": "q", "relevant_doc_ids": ["a"]}]
    evaluate(lambda query: flip(left(query))[:2], dataset=queries, db=(db := tmp_path / "traces.duckdb"))
    with open_store(db) as store:
        assert "demoted by flip" in run_summary(store, store.runs()[0]).summary


@rt.operator("retrieve")
def sized(query):
    return list("abcdef")[: int(query)]


@pytest.mark.parametrize("then", [flip, list])
def test_an_untraced_cut_has_the_mean_length_over_all_queries(tmp_path, then):
    queries = [{"id": n, "text": n, "relevant_doc_ids": ["e"]} for n in "236"]
    result = evaluate(lambda query: then(sized(query)[:4]), dataset=queries, db=tmp_path / "traces.duckdb")
    assert [each.candidates for each in result.operators if each.kind == "untraced"] == [(2 + 3 + 4) / 3]
    assert any(each.reason.endswith("(cut from within the top 10)") for each in result.misses)
