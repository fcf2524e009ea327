"""The difficulty model: it finds a planted signal, finds none in noise, and leaks nothing."""

import dataclasses
import json
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, brier_score_loss

from ranktrace_collector import open_store
from ranktrace_evaluation import InputError, evaluate, report
from ranktrace_experiments.difficulty import difficulty_report, predict_difficulty, train_difficulty
from ranktrace_experiments.difficulty.train import Example, fit
from tests.evaluation.commands import cli, cli_json
from tests.experiments.asked import literal, planted

QUERIES = planted(75)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    db = tmp_path_factory.mktemp("difficulty") / "traces.duckdb"

    def search(query, query_id):
        if query_id in ("q1", "q2", "q4"):
            raise TimeoutError
        return literal(query)

    evaluate(search, dataset=QUERIES, name="base", db=db)
    with open_store(db) as store:
        before = store.runs(), store.run_queries(store.runs()[0].id)
    result = cli_json("difficulty", "train", "base", "--db", db)
    with open_store(db) as store:
        assert (store.runs(), store.run_queries(result["run"])) == before
    return db, result


@pytest.fixture
def db(trained, tmp_path):
    return shutil.copytree(trained[0].parent, tmp_path / "copy") / trained[0].name


def test_a_planted_signal_is_found_and_the_figures_are_those_of_the_predictions_shown(trained):
    db, result = trained
    found = result["validation"]
    assert (found["n"], found["hard"], found["left_out"], found["better"]) == (72, 25, 3, True)
    assert found["importances"][0] | {"importance": 0} == {
        "feature": "negation",
        "importance": 0,
        "direction": "harder",
    }
    assert (result["harder_words"][0], result["easier_words"][0]) == ("without", "having")
    shown = [each for each in predict_difficulty("base", db=db).predictions if each.out_of_fold]
    hard, chances = ["without" in each.query for each in shown], np.array([each.probability for each in shown])
    assert len(shown) == 72
    assert found["brier"] == pytest.approx(brier_score_loss(hard, chances))
    assert found["accuracy"] == accuracy_score(hard, chances > 0.5) == 1
    assert found["base_brier"] == pytest.approx(brier_score_loss(hard, [25 / 72] * 72))
    assert found["base_accuracy"] == pytest.approx(47 / 72)
    assert cli_json("difficulty", "report", "base", "--db", db) == result
    assert cli("difficulty", "report", "base", "--db", db).stdout.startswith("The model predicts hard queries better")


def test_new_queries_are_predicted_without_scikit_learn(trained, monkeypatch):
    db, _ = trained
    for name in ("sklearn", "ranktrace_experiments.difficulty.train"):
        monkeypatch.setitem(sys.modules, name, None)
    texts = ["mittens without wool 900", "mittens having wool 900", f"  {QUERIES[0]['text'].upper()}!"]
    hard, easy, seen = cli_json("difficulty", "predict", "base", *texts, "--db", db)["predictions"]
    assert hard["probability"] > 0.8 > 0.2 > easy["probability"] and not hard["out_of_fold"]
    assert seen["probability"] == predict_difficulty("base", db=db).predictions[0].probability
    Path("new.jsonl").write_text(json.dumps({"id": "n1", "text": texts[0]}))
    lines = cli("difficulty", "predict", "base", "--queries", "new.jsonl", "--db", db).stdout.splitlines()
    assert lines[1].split()[:2] == ["n1", f"{hard['probability']:.2f}"]
    assert 'pip install "ranktrace[difficulty]"' in cli("difficulty", "train", "base", "--db", db, code=2).stderr


def test_later_runs_on_the_dataset_get_its_predictions_and_others_do_not(db, trained):
    evaluate(lambda query: literal(query)[: int(query.split()[-1]) % 2], dataset=QUERIES[:30], name="later", db=db)
    later = difficulty_report("later", db=db)
    assert later.trained_on == trained[1]["run"] != later.run
    buckets = {each.query_id: each.bucket for each in predict_difficulty("base", db=db).predictions}
    rows = report("later", db=db).queries.to_pylist()
    assert sum(each.n for each in later.buckets) == 30
    for each in later.buckets:
        assert each.recall == pytest.approx(
            np.mean([r["recall@10"] for r in rows if buckets[r["query_id"]] == each.bucket])
        )
    evaluate(literal, dataset=planted(10, seed=1), name="elsewhere", db=db)
    assert "ranktrace difficulty train" in cli("difficulty", "report", "elsewhere", "--db", db, code=2).stderr

    cli("delete", "--run", "base", "--db", db)
    with open_store(db) as store:
        assert store.results("difficulty", "model") == []


def test_noise_is_no_better_than_the_base_rate_and_a_shared_corpus_makes_one_dataset():
    corpus = [{"id": f"d{at}", "text": "text"} for at in range(75)]
    lucky = set(random.Random(0).sample([query["text"] for query in QUERIES], 40))
    evaluate(lambda q: [f"d{q.split()[-1]}"] * (q in lucky), dataset=QUERIES, corpus=corpus, name="noise")
    result = train_difficulty("noise")
    assert "no better than the base rate" in result.summary and not result.validation.better
    assert result.harder_words == () and not any(each.direction for each in result.validation.importances)
    evaluate(literal, dataset=planted(5, seed=1), corpus=corpus, name="new")
    assert "not shown to be better" in cli("difficulty", "predict", "new").stderr


def test_a_training_query_is_held_out_though_its_text_was_redacted():
    queries = [{**query, "text": f"from ann@example.com: {query['text']}"} for query in QUERIES]
    evaluate(lambda query: literal(query.partition(": ")[2]), dataset=queries, name="mail")
    train_difficulty("mail")
    [given] = predict_difficulty("mail", queries[0]["text"]).predictions
    assert given.out_of_fold and given.query == queries[0]["text"]
    assert given.probability == predict_difficulty("mail").predictions[0].probability


def test_rewordings_of_one_question_cannot_teach_each_other():
    rng = random.Random(0)
    sides = [rng.random() < 0.5 for _ in range(30)]

    def examples(relevant):
        names = [(f"topic{at}a topic{at}b topic{at}c", at, n) for at in range(30) for n in range(5)]
        return [Example(f"{name} way{n}", sides[at], frozenset([relevant(at, n)])) for name, at, n in names]

    assert fit(examples(lambda at, n: f"{at}-{n}")).validation.accuracy > 0.9
    assert not fit(examples(lambda at, n: str(at))).validation.better


def test_repeats_are_not_more_queries():
    with pytest.raises(InputError, match="repeats"):
        fit([Example(f"text {at % 6}", at % 2 == 0, frozenset([str(at)])) for at in range(60)])


def test_what_cannot_be_trained_on(db):
    evaluate(literal, dataset=QUERIES[:12], name="few", db=db)
    for arguments, message in [
        (["train", "few"], "has 12 queries to learn from, and training needs 50"),
        (["train", "base", "--metric", "precision@10"], "72 of the 72 queries of run base are hard"),
        (["train", "base", "--below", "nan"], "above 0 and at most 1"),
        (["predict", "base", " "], "a query is empty"),
    ]:
        assert message in cli("difficulty", *arguments, "--db", db, code=2).stderr


@pytest.mark.parametrize(("change", "message"), [({"version": 2}, "newer ranktrace"), ({"cuts": "x"}, "damaged")])
def test_a_model_that_cannot_be_read_is_refused(db, change, message):
    with open_store(db) as store:
        [stored] = store.results("difficulty", "model")
        store.put_result(dataclasses.replace(stored, body={**stored.body, **change}))
    assert message in cli("difficulty", "report", "base", "--db", db, code=2).stderr
