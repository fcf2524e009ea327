import math
import random
import subprocess
import sys

import pytest
import pytrec_eval

from ranktrace._errors import InputError
from ranktrace_evaluation.datasets import read_trec_run
from ranktrace_evaluation.metrics import DEFAULT_METRICS, FAMILIES, Judgments, Metric, score_all
from tests.evaluation.qrels import read_qrels
from tests.support import labelled

TREC_FAMILIES = ("P", "recall", "ndcg", "ndcg_cut", "map", "map_cut", "recip_rank", "success")


def score(name, ids, grades, **more):
    return Metric.parse(name).score(list(ids), Judgments(grades, **more))


def ours(measure, level):
    """trec_eval's relevance level leaves nDCG alone."""
    name = {"set_P": "precision", "set_recall": "recall"}.get(measure, measure)
    return Metric.parse(name if name.startswith("ndcg") else f"{name}(rel={level})")


@pytest.mark.parametrize(
    ("qrels", "output", "level"),
    [("qrels.test", "out.test.aq", 1), ("qrels.rel_level", "out.test.aql", 2)],
)
def test_matches_trec_evals_own_expected_output(qrels, output, level):
    folder = labelled("trec_eval")
    grades, run = read_qrels(folder / qrels), read_trec_run(folder / "results.test")
    checked = 0
    for measure, query, expected in map(str.split, (folder / output).read_text().splitlines()):
        if measure.rstrip("0123456789").rstrip("_") in (*TREC_FAMILIES, "set_P", "set_recall"):
            queries = list(grades) if query == "all" else [query]
            values = [ours(measure, level).score(run[each].ids, Judgments(grades[each])) for each in queries]
            assert f"{sum(values) / len(values):.4f}" == expected, (measure, query)
            checked += 1
    assert checked == 44 * 4


@pytest.mark.parametrize("level", [1, 2])
def test_matches_pytrec_eval_on_random_runs_with_ties(tmp_path, level):
    rng = random.Random(level)
    pool = [f"{prefix}{number}" for prefix in ("d", "D", "", "é") for number in range(20)]
    grades = {f"q{i}": {d: rng.randint(-1, 3) for d in rng.sample(pool, rng.randint(2, 30))} for i in range(300)}
    grades = {query: {**judged, "unretrieved": 0} for query, judged in grades.items()}
    scores = {query: {d: rng.randint(-8, 8) / 4 for d in rng.sample(pool, rng.randint(1, 60))} for query in grades}
    lines = [f"{query} Q0 {d} 1 {value} tag\n" for query, found in scores.items() for d, value in found.items()]
    rng.shuffle(lines)
    (tmp_path / "run").write_text("".join(lines), encoding="utf-8")
    run = read_trec_run(tmp_path / "run")
    measures = {f"{family}.1,3,10,100" for family in ("P", "recall", "ndcg_cut", "map_cut", "success")}
    measures |= {"ndcg", "map", "recip_rank", "set_P", "set_recall"}
    expected = pytrec_eval.RelevanceEvaluator(grades, measures, relevance_level=level).evaluate(scores)
    assert sum(map(len, expected.values())) == 300 * 25
    for query, values in expected.items():
        ids = run[query].ids
        found = {measure: ours(measure, level).score(ids, Judgments(grades[query])) for measure in values}
        assert found == pytest.approx(values, abs=1e-9), query


def test_served_order_stands_but_a_run_file_breaks_ties_by_id(tmp_path):
    (tmp_path / "run").write_text("q Q0 b 1 1.0 t\nq Q0 c 2 1.0 t\n")
    assert score("ndcg@10", "bc", {"b": 1}) == 1.0
    ids = read_trec_run(tmp_path / "run")["q"].ids
    assert score("ndcg@10", ids, {"b": 1}) == pytest.approx(0.6309, abs=5e-5)
    assert score("mrr", ids, {"b": 1}) == 0.5


@pytest.mark.parametrize(("ids", "aliases"), [(["a", "a"], {}), (["a#1", "a#2"], {"a#1": "a", "a#2": "a"})])
def test_a_document_is_credited_once_and_its_repeat_keeps_its_rank(ids, aliases):
    found = [score(name, ids, {"a": 1}, aliases=aliases) for name in ("ndcg@10", "recall@10", "map", "precision@2")]
    assert found == [1.0, 1.0, 1.0, 0.5]
    assert score("recall@2", [*ids, "b"], {"a": 1, "b": 1}, aliases=aliases) == 0.5


def test_the_ideal_ranking_comes_from_the_judgments():
    assert score("ndcg@10", "a", {"a": 1, "b": 1}) == pytest.approx(0.6131, abs=5e-5)


def test_a_negative_grade_gains_nothing():
    assert score("ndcg@10", "ab", {"a": -2, "b": 1}) == pytest.approx(0.6309, abs=5e-5)


def test_an_id_is_left_out_only_when_asked():
    assert score("mrr@1", "qa", {"a": 1}) == 0.0
    assert score("mrr@1", "qa", {"a": 1}, ignored=frozenset("q")) == 1.0


def test_exponential_gain_and_threshold():
    discount = 1 / math.log2(3)
    assert score("ndcg(gain=exp)", "ab", {"a": 1, "b": 3}) == pytest.approx((1 + 7 * discount) / (7 + discount))
    assert score("ndcg(rel=2)", "ab", {"a": 1, "b": 3}) == pytest.approx(discount)
    assert (score("recall", "a", {"a": 0.5}), score("recall(rel=1)", "a", {"a": 0.5})) == (1.0, 0.0)
    with pytest.raises(InputError, match="linear gain"):
        score("ndcg(gain=exp)", "a", {"a": 5000})


def test_judged_divides_by_what_was_returned():
    assert score("judged@10", "abxy", {"a": 0, "b": -1}) == 0.5
    assert score("judged@1", "ax", {"a": 0}) == 1.0


def test_a_second_chunk_of_a_judged_document_is_judged_but_not_relevant_again():
    judgments = Judgments({"a": 1}, aliases={"a1": "a", "a2": "a"})
    metrics, ids = list(map(Metric.parse, ("judged", "judged@2", "precision"))), ["a1", "a2", "x", "a1"]
    assert [metric.score(ids, judgments) for metric in metrics] == score_all(metrics, ids, judgments) == [0.75, 1, 0.25]


def test_temporal_recall_halves_a_documents_weight_each_half_life():
    grades = {"new": 1, "old": 1, "other": 0}
    assert score("temporal_recall@10", ["new"], grades, ages={"new": 0, "old": 30}) == pytest.approx(2 / 3)
    assert score("temporal_recall(half_life=10)", ["old"], grades, ages={"new": 0, "old": -30}) == pytest.approx(1 / 9)
    assert score("temporal_recall", ["new"], grades, ages={"new": 90_000, "old": 90_030}) == pytest.approx(2 / 3)
    with pytest.raises(InputError, match=r"'old'.*time_anchor"):
        score("temporal_recall", ["new"], grades, ages={"new": 0})


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cut", ["", "@3"])
def test_score_is_value_of_gains_and_lies_between_zero_and_one(family, cut):
    metric, rng = Metric.parse(family + cut), random.Random(0)
    assert metric.score([], Judgments({"a": 1}, ages={"a": 0})) == metric.score(["a"], Judgments({})) == 0.0
    for _ in range(100):
        grades = {key: rng.randint(-1, 3) for key in rng.sample("abcdefgh", 4)}
        judgments = Judgments(grades, ages={key: rng.uniform(0, 99) for key in grades})
        ids, gains = rng.sample("abcdefgh", rng.randint(0, 8)), metric.gains(judgments)
        assert all(gain > 0 for gain in gains.values())
        assert 0 <= metric.score(ids, judgments) == metric.value([gains.get(key, 0.0) for key in ids], gains) <= 1


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ("nDCG@10", "ndcg@10"),
        ("ndcg_cut.10", "ndcg@10"),
        ("P_5", "precision@5"),
        ("Hit Rate @ 3", "hit_rate@3"),
        ("success_1", "hit_rate@1"),
        ("RR@10", "mrr@10"),
        ("recall_at_20", "recall@20"),
        ("AP(rel=2.0)", "map(rel=2)"),
        ("ndcg@5(gain=exponential, rel=2)", "ndcg(rel=2,gain=exp)@5"),
        ("ndcg(gain=linear)@5", "ndcg@5"),
        ("temporal-recall(half_life=7)@10", "temporal_recall(half_life=7)@10"),
    ],
)
def test_names(written, canonical):
    assert str(Metric.parse(written)) == canonical
    assert {Metric.parse(written)} == {Metric.parse(canonical)}


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("f1@10", "ndcg, recall, precision"),
        ("ndcg@", "unknown metric"),
        ("ndcg@-1", "unknown metric"),
        ("ndcg@0", "cut-off of 0"),
        ("recall(gain=exp)", "recall takes rel"),
        ("recall(rel=0)", "above zero"),
        ("recall(rel=nan)", "above zero"),
        ("ndcg(gain=cubic)", "gain=linear or gain=exp"),
    ],
)
def test_a_bad_name_says_what_is_valid(name, says):
    with pytest.raises(InputError, match=says):
        Metric.parse(name)


def test_scoring_several_metrics_at_once_changes_nothing():
    metrics, rng = [Metric.parse(family + cut) for family in FAMILIES for cut in ("", "@3")], random.Random(0)
    for _ in range(200):
        grades = {key: rng.randint(-1, 3) for key in rng.sample("abcdefgh", 4)}
        judgments = Judgments(grades, {"x": "a"}, frozenset("b"), dict.fromkeys(grades, 1.0))
        ids = rng.choices("abcdefghx", k=rng.randint(0, 12))
        assert score_all(metrics, ids, judgments) == [metric.score(ids, judgments) for metric in metrics]


def test_defaults():
    assert {"ndcg@10", "recall@10"} <= set(map(str, DEFAULT_METRICS))


def test_importing_metrics_loads_no_scipy():
    code = "import sys, ranktrace_evaluation.metrics; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
