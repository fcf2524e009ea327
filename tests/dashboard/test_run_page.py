from ranktrace_collector import open_store
from ranktrace_dashboard.run_page import run_html
from ranktrace_dashboard.strict_json import plain
from ranktrace_evaluation import evaluate
from ranktrace_experiments.difficulty import difficulty_report, train_difficulty
from tests.experiments.asked import literal, planted


def test_a_run_s_page_gains_its_buckets_once_a_model_is_trained(serve, tmp_path):
    server = serve(tmp_path / "traces.duckdb")
    queries = planted(60)
    evaluate(literal, dataset=queries, name="base", db=server.db)
    queries[0]["relevant_doc_ids"].append("other")
    evaluate(literal, dataset=queries[:40], name="later", db=server.db)
    assert "predicted difficulty" not in server.get("/runs/later").text
    assert server.get("/api/v1/runs/later/difficulty").status_code == 404
    train_difficulty("base", db=server.db)
    expected = difficulty_report("later", db=server.db)
    assert server.api("/runs/later/difficulty") == plain(expected)
    with open_store(server.db) as store:
        for html in (server.get("/runs/later").text, run_html(store, "later")):
            card = html.partition('id="difficulty"')[2].partition("</section>")[0]
            assert expected.summary in card and all(f">{each.recall:.4f}<" in card for each in expected.buckets)


def test_a_slice_of_a_list_links_to_its_queries(serve, tmp_path):
    server = serve(tmp_path / "traces.duckdb")
    queries = [query | {"metadata": {"tag": ["x", "y"][: 1 + n % 2]}} for n, query in enumerate(planted(6))]
    evaluate(literal, dataset=queries, name="tagged", db=server.db)
    assert "key=tag&amp;value=y" in server.get("/runs/tagged").text
    assert [server.api("/runs/tagged/queries", key="tag", value=value)["total"] for value in "xy"] == [6, 3]
