"""A query's `excluded_ids` leave its ranking wherever it is scored."""

import json
from pathlib import Path

import pytest

import ranktrace as rt
from ranktrace import _settings
from ranktrace._redaction import Redactor
from ranktrace_evaluation import evaluate, explain, score
from ranktrace_evaluation.datasets import load_dataset, validate_dataset
from tests.evaluation.commands import cli, cli_json

QUERY = {"id": "q1", "query": "primes", "relevant_doc_ids": ["gold"], "excluded_ids": ["twin"]}
CHUNKS = [{"id": id, "text": id, "parent": id[:4]} for id in ("twin#1", "twin#2", "gold#1")]
LONG = "twin, whose id is a sentence so long that it is stored as a hash"
APP = """
import ranktrace as rt

@rt.operator("retrieve")
def lane(query):
    return ["twin", "spam", "gold"]

@rt.operator("filter")
def clean(hits):
    return [hit for hit in hits if hit != "spam"]

@rt.pipeline
def search(query):
    return clean(lane(query))
"""


def saved(name="q.jsonl", **changes):
    Path(name).write_text(json.dumps(QUERY | changes))
    return name


@pytest.mark.parametrize(
    ("search", "options"),
    [
        (lambda q: ["twin", "gold"], {}),
        (lambda q: [LONG, "gold"], {"dataset": [QUERY | {"excluded_ids": [LONG]}]}),
        (lambda q: ["q1", "twin", "gold"], {"exclude_query_id": True}),
        (lambda q: ["twin", "gold"], {"qrels": {"q1": ["gold"]}}),
        (lambda q: CHUNKS, {"match_on": "parent"}),
        (lambda q: ["twin#1", "twin#2", "gold#1"], {"match_on": "parent", "corpus": CHUNKS}),
        (lambda q: CHUNKS, {"match_pattern": "(.*)#"}),
        (lambda q: CHUNKS[1:], {"match_pattern": "(.*)#", "dataset": [QUERY | {"excluded_ids": ["twin#2"]}]}),
        (None, {"trec_run": "run.txt", "match_pattern": "(.*)#"}),
        (None, {"trec_run": "run.txt", "match_pattern": "(.*)#", "store": False}),
        (None, {"trec_run": "run.txt", "match_pattern": "(.*)#", "dataset": None, "qrels": [QUERY]}),
    ],
)
def test_the_results_below_move_up(search, options):
    Path("run.txt").write_text("q1 Q0 twin 1 3 t\nq1 Q0 twin#1 2 2 t\nq1 Q0 gold 3 1 t\n")
    result = evaluate(search, **{"dataset": [QUERY], **options})
    assert result.metrics["ndcg@10"] == 1
    if result.run:
        assert score(result.run, ["recall@1"]).metrics == {"recall@1": 1}
        assert explain(result.run, "q1").documents[0].rank == 1


def test_with_every_id_hashed(monkeypatch):
    monkeypatch.setattr(_settings, "settings", _settings.Settings(redactor=Redactor(rt.Redaction(id_key="key"))))
    result = evaluate(lambda q: ["twin", "gold"], dataset=[QUERY])
    assert score(result.run).metrics["ndcg@10"] == 1
    assert explain(result.run, "q1", doc="twin").documents[0].cause == "ignored"
    assert "twin" not in cli("report", result.run, "--json").stdout


def test_operators_and_replay():
    Path("excluding.py").write_text(APP)
    result = cli_json("evaluate", "excluding:search", "--queries", saved(), "--metric", "mrr")
    assert [operator["metrics"]["mrr"] for operator in result["operators"]] == [0.5, 1]
    for live in ((), ("--live",)):
        replayed = cli_json("replay", "search", "--without", "clean", *live)
        assert [replayed["effects"][0][side] for side in ("before", "after")] == [1, 0.5]


def test_the_gate_compares_only_runs_that_exclude_the_same_ids():
    def run(name, **changes):
        return evaluate(lambda q: ["twin", "gold"], dataset=[QUERY | changes], name=name).run

    cli("baseline", run("old"), "old.baseline")
    assert cli_json("compare", "old.baseline", run("same"), code=3)["blocks"] == []
    for excluded in (["N/A"], ["other"]):
        assert "excluded_ids" in cli("compare", "old.baseline", run("new", excluded_ids=excluded), code=4).stdout


def test_a_sweep_of_chunks():
    from ranktrace_experiments import sweep

    corpus = [{"id": "twin", "text": "primes primes primes"}, {"id": "gold", "text": "primes and other numbers"}]
    stages = {"chunks": {"type": "chunk", "size": 8, "overlap": 0}, "bm25": {"type": "bm25"}}
    data = {"queries": saved(), "corpus": corpus}
    result = sweep({"dataset": data, "stages": stages, "pipelines": [["bm25"], ["chunks", "bm25"]]})
    assert [run.metrics["ndcg@10"] for run in result.runs] == [1, 1]


@pytest.mark.parametrize(("cell", "ids"), [("a|01", {"a", "01"}), ("N/A", None), ("['N/A']", None), ("", None)])
def test_in_a_table(cell, ids):
    Path("set.csv").write_text(f"id,text,relevant_doc_ids,excluded_ids\nq,t,gold,{cell}\n")
    dataset = load_dataset("set.csv")
    assert (dataset.excluded.get("q"), dataset.queries[0].metadata) == (ids, {})


def test_validate_tells_of_a_relevant_document_that_is_excluded():
    assert validate_dataset([QUERY | {"excluded_ids": ["gold"]}]).counts == {"excluded_relevant": 1}


def test_a_callable_is_asked_for_enough_to_fill_the_cut_off():
    ranking = ["twin", *"abcdefghi", "gold"]
    assert evaluate(lambda query, k: ranking[:k], dataset=[QUERY], metrics=["recall@10"]).metrics["recall@10"] == 1
