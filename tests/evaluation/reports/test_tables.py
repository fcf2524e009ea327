import csv
import io
import json
import random
import re
import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest
import pytrec_eval

import ranktrace as rt
from ranktrace_evaluation import InputError, evaluate, list_runs, report
from ranktrace_evaluation.runs import read_manifest
from tests.evaluation.commands import cli, cli_json


@rt.operator("retrieve")
def bm25(query, depth=9):
    return ["top", "sunk", "banned", "low", "both", "lexical"]


@rt.operator("retrieve", cost=0.001)
def dense(query, index, api_key="opensesame"):
    return ["top", "sunk", "banned", "low", "both"]


@rt.operator("fuse")
def fusion(*lanes, k=4):
    return list(dict.fromkeys(hit for lane in lanes for hit in lane))[:k]


@rt.operator("filter")
def acl(hits):
    return [hit for hit in hits if hit != "banned"]


@rt.operator("rerank", cost_per_candidate=0.0001)
def rerank(hits):
    return [hits[0], *hits[:0:-1]]


@rt.pipeline
def search(query):
    rt.annotate(model="minilm", index="postgres://ada:opensesame@db/docs")
    if "boom" in query:
        raise KeyError(query)
    return rerank(acl(fusion(bm25(query.upper()), dense(query, f"{Path.cwd()}/index"))))


def labelled(*texts, relevant=("top",)):
    return [{"id": f"q{n}", "text": text, "relevant_doc_ids": list(relevant)} for n, text in enumerate(texts)]


def test_each_miss_has_its_cause():
    expected = {
        "absent": ("not_in_corpus", None),
        "unseen": ("never_retrieved", None),
        "lexical": ("one_lane", "bm25"),
        "both": ("cut_by_fusion", None),
        "banned": ("filtered", None),
        "sunk": ("demoted", "rerank"),
    }
    dataset = labelled("socks", relevant=[*expected, "top"])
    corpus = [{"id": id, "text": id} for id in (*list(expected)[1:], "top", "low")]

    def causes(dataset, metric="recall@2", **options):
        misses = report(evaluate(search, dataset=dataset, metrics=[metric], **options).run).misses
        return {row["doc_id"]: (row["diagnosis"], row["by"]) for row in misses.to_pylist()}

    assert causes(dataset, corpus=corpus) == expected
    assert causes(labelled("socks", relevant=["low"]), "recall@1") == {"low": ("below_k", None)}
    assert causes(labelled("boom")) == {"top": ("error", None)}
    assert causes(labelled("socks", relevant=["unseen"]), index_incomplete=True)["unseen"][0] == "index_incomplete"


def test_a_retriever_can_declare_its_index_incomplete():
    def building(query):
        rt.annotate(metadata={"index_incomplete": True})
        return ["top"]

    found = [report(evaluate(each, dataset=labelled("socks")).run) for each in (building, search)]
    assert [each.manifest.index_incomplete for each in found] == [True, False]


def test_cost_comes_from_declared_prices():
    result = evaluate(search, dataset=labelled("a", "b", "boom"))
    assert result.cost_per_1000 == pytest.approx(1 + 0.3)
    assert [each.cost_per_1000 for each in result.operators] == pytest.approx([None, 1, None, None, 0.3])
    assert evaluate(lambda q: [], dataset=labelled("a")).cost_per_1000 is None


def test_the_manifest_has_the_pipeline_and_no_secret_query_or_path(tmp_path):
    Path("q.json").write_text(json.dumps(labelled("woollen socks", "boom woollen")))
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-qb", "trunk"], ["add", "q.json"], ["commit", "-qm", "q"]):
        subprocess.run([*git, *arguments], check=True)
    options = {"tags": ["a"], "notes": "password=opensesame", "revisions": {"corpus": "v3"}, "seed": 7}
    manifest = report(evaluate(search, dataset=tmp_path / "q.json", **options).run).manifest
    stored = json.dumps(asdict(manifest)).lower()
    assert not [leak for leak in ("opensesame", "woollen", str(tmp_path).lower()) if leak in stored]
    assert [(stage.name, stage.inputs) for stage in manifest.pipeline[2:]] == [
        ("fusion", ("bm25", "dense")),
        ("acl", ("fusion",)),
        ("rerank", ("acl",)),
        ("search", ("rerank",)),
    ]
    assert (manifest.pipeline[0].parameters, manifest.pipeline[0].varying) == ({"depth": 9}, ("query",))
    assert (manifest.revisions["model"], manifest.revisions["corpus"]) == (("minilm",), ("v3",))
    assert (manifest.git.branch, len(manifest.git.commit), manifest.git.dirty) == ("trunk", 40, False)
    assert (manifest.dependencies["pytest"], manifest.seed) == (pytest.__version__, 7)

    Path("q.json").write_text(json.dumps(labelled("one", "two")))
    manifest = report(evaluate(search, dataset="q.json").run).manifest
    assert (manifest.pipeline[1].parameters, manifest.git.dirty) == ({"index": "./index"}, True)
    with pytest.raises(InputError, match="damaged at `stale`"):
        read_manifest({"stale": 3})


def test_hashes_follow_content_and_not_order_or_format():
    def hashes(**parts):
        manifest = report(evaluate(search, **parts).run).manifest
        return manifest.label_hash, manifest.query_hash

    labels, queries = hashes(dataset=labelled("a", "b"))
    Path("qrels.txt").write_text("q1 0 top 1\nq0 0 top 1\n")
    assert hashes(queries={"q1": "b", "q0": "a"}, qrels="qrels.txt") == (labels, queries)
    reworded, regraded = hashes(dataset=labelled("a", "c")), hashes(dataset=labelled("a", "b", relevant=["low"]))
    assert reworded[0] == labels != regraded[0]
    assert regraded[1] == queries != reworded[1]


def test_trec_eval_scores_an_export_as_the_run_was_scored():
    chance = random.Random(5)
    documents = [f"d{n}" for n in range(20)]
    qrels = {f"q{n}": {id: chance.randrange(1, 4) for id in chance.sample(documents, 6)} for n in range(40)}
    kinds = (lambda rank: 1.0, float, lambda rank: None, lambda rank: 1 - rank * 1e-12, lambda rank: 50.5 - rank)

    def served(query_id):
        return [(chance.choice(documents), kinds[int(query_id[1:]) % 5](rank)) for rank in range(12)]

    result = evaluate(served, queries=dict.fromkeys(qrels, "x"), qrels=qrels, name="my run")
    text = report(result.run).to_trec()
    assert " 1 50.5 my_run\n" in text
    theirs = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut_10", "map"}).evaluate(
        pytrec_eval.parse_run(io.StringIO(text))
    )
    for row in report(result.run).queries.to_pylist():
        expected = theirs[row["query_id"]]
        assert (row["ndcg@10"], row["map"]) == pytest.approx((expected["ndcg_cut_10"], expected["map"]))
    with pytest.raises(InputError, match="white space"):
        report(evaluate(lambda q: ["two words"], dataset=labelled("a")).run).to_trec()


def test_users_text_stays_text_in_csv_and_markdown():
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\tx", "a;=1", 'say "a-b", c']
    found = report(evaluate(search, dataset=labelled(*texts), name="<b>x</b>", notes="[a](b) | <img>").run)
    cells = [row["query"] for row in csv.DictReader(io.StringIO(found.to_csv()))]
    assert cells == [*(f"'{text}" for text in texts[:6]), "a;'=1", texts[7]]
    assert r"## Run \<b>x\</b>" in found.to_markdown()
    assert r"notes: \[a\](b) \| \<img>" in found.to_markdown()


def test_many_runs_share_one_table_on_any_metric():
    evaluate(search, dataset=labelled("a", relevant=["sunk"]), name="old", tags="kept", metrics=["mrr"])
    evaluate(search, dataset=labelled("a"), name="=new")
    assert list_runs(metrics=["recall@2"]).select(["name", "recall@2"]).to_pydict() == {
        "name": ["=new", "old"],
        "recall@2": [1, 0],
    }
    assert list_runs(tags=["kept"])["name"].to_pylist() == ["old"]
    assert [run["metrics"].get("mrr") for run in cli_json("runs")["runs"]] == [None, pytest.approx(1 / 3)]
    assert '"\'=new"' in cli("runs", "--csv").stdout
    assert cli("runs").stdout.endswith("Scores on different sets of labels cannot be compared.\n")


def test_the_report_command_writes_each_format():
    result = evaluate(search, dataset=labelled("socks", "boom"))
    assert "q1: KeyError: 'boom'" in cli("report", "search").stdout
    printed = cli_json("report", "search", "--metric", "recall@1")
    assert (printed["metrics"], printed["manifest"]["n"], len(printed["queries"])) == ({"recall@1": 0.5}, 2, 2)
    cli("report", "search", "out.md")
    assert Path("out.md").read_text() == report(result.run).to_markdown()
    assert cli("report", "search", "--html").stdout.lower().startswith("<!doctype html>")
    assert "does not name a format" in cli("report", "search", "out.xyz", code=2).stderr


@pytest.mark.parametrize(("labels", "share"), [({}, "none"), ({"relevant_doc_ids": ["top"]}, "only 1")])
def test_a_run_that_lacks_labels_shows_no_scores(labels, share):
    queries = [{"id": "q1", "text": "socks", **labels}, {"id": "q2", "text": "tents"}]
    result = evaluate(search, dataset=queries, include_unjudged=True, name="raw")
    assert result.unlabelled == 2 - len(labels) and {each.recall for each in result.operators} == {None}
    assert cli_json("report", "raw")["unlabelled"] == result.unlabelled
    for form in ([], ["--markdown"], ["--html"]):
        shown = cli("report", "raw", *form).stdout.rpartition("</style>")[2]
        assert f"is not known: it ran 2 queries, {share} with judgments." in shown and "bm25" in shown
        assert not re.search(r"\b0\.[05]000\b|\b5?0(\.0)?%", shown)
    assert "ndcg@10 is not known" in cli("report", "raw", "--metric", "ndcg@10", "--csv", code=2).stderr
    assert list_runs(metrics=["ndcg@10"])["ndcg@10"].to_pylist() == [None]
