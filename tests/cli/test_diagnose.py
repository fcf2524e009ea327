import json
import subprocess
import sys
from pathlib import Path

import pytest

import ranktrace as rt
from ranktrace_evaluation import diagnose, evaluate
from tests.support import cli, cli_json

APP = """\
import random

import ranktrace as rt

@rt.operator("retrieve")
def dense(query):
    ids = [f"{query}-{place}" for place in range(11)]
    ids.insert(7, f"gold-{query}")
    return [(id, 0.9 - place / 100) for place, id in enumerate(ids)]

def scored(hits):
    return [(id, 2.0 if id.startswith("gold") else random.Random(id).random() + score) for id, score in hits]

top = rt.ops.top_k(5, name="top")
unsorted = rt.operator("rerank", name="rerank")(scored)
sound = rt.operator("rerank", name="rerank")(lambda hits: sorted(scored(hits), key=lambda hit: -hit[1]))
broken = rt.pipeline(lambda query: top(unsorted(dense(query))), name="search")
mended = rt.pipeline(lambda query: top(sound(dense(query))), name="search")

def guarded(query):
    if query in ("q1", "q2", "q3"):
        raise TimeoutError("no connection")
    return mended(query)
"""
TRAFFIC = """\
import app, ranktrace as rt
for version, search in (("1", app.mended), ("2", app.broken)):
    rt.configure("shop", version=version)
    for n in range(40):
        search(f"q{version}x{n}")
"""
FINDING = "not_in_score_order:rerank"


@pytest.fixture(autouse=True)
def project(isolated):
    Path("app.py").write_text(APP)
    queries = [{"id": f"q{n}", "text": f"q{n}", "relevant_doc_ids": [f"gold-q{n}"]} for n in range(30)]
    Path("labelled.jsonl").write_text("\n".join(map(json.dumps, queries)))
    Path("bare.jsonl").write_text("\n".join(json.dumps({"id": each["id"], "text": each["text"]}) for each in queries))


def test_a_fault_in_production_fails_the_command_until_it_is_accepted():
    subprocess.run([sys.executable, "-c", TRAFFIC], check=True)
    result = cli_json("diagnose", code=1)
    fault = result["findings"][0]
    assert (result["n"], fault["severity"], fault["operator"]) == (80, "fault", "rerank")
    assert (fault["searches"], fault["share"], fault["version"]) == (40, 0.5, "2")
    assert cli_json("explain", "--trace", fault["traces"][0])["query"].startswith("q2x")
    assert cli_json("diagnose", "--version", "1")["findings"] == []
    assert f"--accept {FINDING}" in cli("diagnose", "--service", "shop", code=1).stdout

    assert "not_in_order" in cli("diagnose", "--accept", "not_in_order:rerank", code=2).stderr
    absent = cli("diagnose", "--accept", "not_in_score_order:dense", "--accept", "latency_changed:dense", code=1)
    assert "There is no not_in_score_order:dense" in absent.stdout
    cli("diagnose", "--accept", FINDING)
    assert diagnose().faults == ()
    assert [each.accepted for each in diagnose().findings if each.severity == "fault"] == [True]
    cli("diagnose", "--unaccept", FINDING, code=1)


def test_a_miss_is_put_on_the_faulty_operator_and_not_on_the_cut_after_it():
    result = cli_json("evaluate", "app:broken", "--queries", "labelled.jsonl", "--name", "broken")
    [miss], [finding] = result["misses"], result["findings"]
    assert (miss["faulty"], miss["count"], "top" in miss["reason"].replace("the top", "")) == ("rerank", 30, False)
    assert finding["summary"] in result["warnings"]
    assert cli_json("diagnose", "broken", code=1)["findings"] == [finding]
    assert cli_json("report", "broken")["misses"] == [miss]

    cli("diagnose", "broken", "--accept", FINDING)
    again = cli_json("evaluate", "app:broken", "--queries", "labelled.jsonl")
    assert (again["warnings"], again["misses"][0]["faulty"]) == ([], None)


def test_searches_that_fail_before_the_pipeline_are_counted_among_all_of_the_run():
    scored = cli_json("evaluate", "app:guarded", "--queries", "labelled.jsonl", "--name", "run")
    for result in (scored, cli_json("diagnose", "run", code=1)):
        [failure] = [each for each in result["findings"] if each["check"] == "fails"]
        assert (failure["pipeline"], failure["searches"], failure["share"]) == ("search", 3, 0.1)


def test_two_runs_with_no_labels_are_blocked_but_compared():
    for name in ("mended", "broken"):
        cli("evaluate", f"app:{name}", "--queries", "bare.jsonl", "--include-unjudged", "--name", name)
    result = cli_json("compare", "mended", "broken", code=4)
    assert result["verdict"] == "BLOCK"
    assert {(each["severity"], each["operator"]) for each in result["findings"]} == {
        ("fault", "rerank"),
        ("change", "rerank"),
    }
    assert result["findings"][0]["summary"] in cli("compare", "mended", "broken", code=4).stdout
    assert cli_json("compare", "mended", "mended", code=4)["findings"] == []


def test_a_selection_of_nothing_is_an_error_and_no_clean_bill():
    cli("evaluate", "app:mended", "--queries", "labelled.jsonl", "--name", "main")
    assert "main" in cli("diagnose", code=2).stderr
    assert "either" in cli("diagnose", "main", "--since", "1h", code=2).stderr


def test_the_order_of_a_runs_queries_is_no_time_line():
    @rt.operator("retrieve")
    def words(query):
        size = 20 if query.startswith("boots") else 10 if query.startswith("hats") else 0
        return [f"{query}-{place}" for place in range(size)]

    texts = [f"{topic} {n}" for topic in ("boots", "hats", "ties") for n in range(30)]
    dataset = [{"id": text, "text": text, "relevant_doc_ids": [f"{text}-0"]} for text in texts]
    scored = evaluate(rt.pipeline(lambda query: words(query), name="search"), dataset=dataset)
    for findings in (scored.findings, diagnose(scored.run).findings):
        assert [(each.check, each.since) for each in findings] == [("lane_is_empty", None)]
