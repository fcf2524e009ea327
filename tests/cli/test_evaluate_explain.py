import json
import os
from pathlib import Path

import pytest

from tests.support import cli, cli_json, labelled

APP = """
import ranktrace as rt

print("loading")
rt.configure(service="shop", sample_rate=0)

@rt.operator("retrieve")
def bm25(query):
    print("searching")
    return [("a", 3.0), ("b", 2.0), ("[red]c\\x1b", 1.0)]

@rt.operator("filter")
def acl(hits):
    return [hit for hit in hits if hit[0] != "a"]

@rt.operator("expand")
def pinned(hits):
    return [("a", None)]

@rt.pipeline
def search(query):
    hits = acl(bm25(query))
    return hits[:1] + pinned(hits)
"""


@pytest.fixture
def app():
    Path("app.py").write_text(APP)
    Path("queries.jsonl").write_text(json.dumps({"id": "q1", "text": "socks", "relevant_doc_ids": ["a", "[red]c\x1b"]}))


def test_evaluate_then_explain(app):
    result = cli_json(
        "evaluate", "app:search", "--queries", "queries.jsonl", env=os.environ | {"OTEL_SDK_DISABLED": "true"}
    )
    assert (result["n"], result["failed"], result["metrics"]["recall@10"]) == (1, 0, 0.5)

    explained = cli_json("explain", result["run"], "--query", "q1")
    assert [(lost["id"], lost["operator"]) for lost in explained["lost"]] == [("[red]c\x1b", "untraced")]
    assert explained["operators"][0]["output"][0] == {"rank": 1, "id": "a", "score": 3.0}

    lines = [" ".join(line.split()) for line in cli("explain", "search", "--query", "q1").stdout.splitlines()]
    assert lines[0] == (
        "1 of the 2 relevant documents is in the top 10: "
        "1 was dropped by untraced code before the result (cut from within the top 10)."
    )
    assert r"acl filter 3 2 [red]c\x1b #2; DROPPED a (was #1)" in lines
    assert "pinned expand 2 1 BACK a #1" in lines

    followed = cli("explain", "--trace", explained["trace"], "--doc", "b").stdout
    assert followed.startswith("Document b was delivered at rank 1.\n")
    assert "rank 2, score 2" in followed


def test_explain_says_by_how_much_a_document_missed(app):
    cli("evaluate", "app:search", "--queries", "queries.jsonl")
    asked = "explain", "search", "--query", "q1"
    sentence = "It missed the top 1 by 1 place."
    assert f"below the top 1; bm25 had it at rank 1. {sentence}" in cli(*asked, "--k", 1).stdout
    assert cli(*asked, "--k", 1, "--doc", "a").stdout.splitlines()[0].endswith(sentence)
    margins = {each["id"]: each["margin"] for each in cli_json(*asked, "--k", 1)["documents"]}
    assert margins["a"] == {"places": 1, "score": None, "evidence": "recorded", "sentence": sentence}


def test_the_printed_run_names_the_next_command(app):
    lines = cli("evaluate", "app.py:search", "--queries", "queries.jsonl", "--db", "my.duckdb").stdout.splitlines()
    assert lines[0].startswith("search scores ndcg@10 0.3869 on 1 query.")
    assert cli(*lines[-1].removeprefix("See one: ranktrace ").split()).stdout.startswith("1 of the 2")


@pytest.mark.parametrize(
    "arguments", [("evaluate", "app:absent", "--queries", "queries.jsonl"), ("explain", "run", "--query", "q1")]
)
def test_bad_input_is_one_message_and_no_store(app, arguments):
    done = cli(*arguments, code=2)
    assert done.stdout == ""
    assert done.stderr.splitlines()[-1].startswith("error: ")
    assert "Traceback" not in done.stderr
    assert not Path(".ranktrace/traces.duckdb").exists()


def test_a_published_trec_run_scores_its_published_figure():
    folder = labelled("trec-dl-2019")
    result = cli_json("evaluate", "--trec-run", folder / "run.bm25.txt", "--qrels", folder / "qrels.dl19-passage.txt")
    assert (result["n"], round(result["metrics"]["ndcg@10"], 4)) == (43, 0.5058)
    # Such a trace has no time and no text, so its row ends with its state and the query's id.
    *_, pipeline, state, query = cli("traces", "--limit", 1).stdout.splitlines()[1].split()
    assert (pipeline, state, query.isdigit()) == ("run.bm25", "complete", True)
