"""A product search whose steps take and return pandas tables. What is inferred must agree with the changed code."""

import random

import pytest

import ranktrace as rt
from ranktrace_cli.main import main
from ranktrace_evaluation import evaluate
from ranktrace_replay import replay

pd = pytest.importorskip("pandas")

LABELS = [{"id": f"q{n}", "text": f"q{n}", "relevant_doc_ids": [f"d{id}" for id in range(0, 40, 3)]} for n in range(10)]


def drawn(seed, k):
    draw = random.Random(seed)
    return list(zip(draw.sample(range(40), 20), sorted(draw.random() for _ in range(20))[::-1], strict=True))[:k]


@rt.operator("retrieve")
def keywords(query, k):
    return [(f"d{id}", -9 * score) for id, score in drawn(query, k)]  # As SQLite's bm25().


@rt.operator("retrieve")
def vectors(query):
    return [(f"d{id}", score) for id, score in drawn(query * 2, 20)]


def scaled(column):
    return ((column - column.min()) / (column.max() - column.min())).fillna(0)


@rt.operator("fuse")
def blend(words, meanings, alpha):
    table = pd.DataFrame(words, columns=["id", "a"]).merge(pd.DataFrame(meanings, columns=["id", "b"]), how="outer")
    table["score"] = alpha * scaled(-table.a) + (1 - alpha) * scaled(table.b)
    table["brand"] = [int(id[1:]) % 17 for id in table.id]
    return table.sort_values(["score", "id"], ascending=[False, True])


@rt.operator("rerank", name="step")
def boost(table, factor=1.2):
    boosted = table.copy()
    boosted.loc[boosted.brand < 5, "score"] *= factor
    return boosted.sort_values("score", ascending=False, kind="stable")


@rt.operator("rerank", name="step")
def assigned(table):
    return table.assign(score=table.score + table.brand / 100).sort_values("score", ascending=False, kind="stable")


@rt.operator("filter", name="step")
def capped(table):
    return table.groupby("brand", sort=False).head(1)


@rt.operator("filter", name="step")
def distinct(table):
    return table.drop_duplicates(subset="brand")


@rt.operator("filter", name="step")
def stocked(table):
    return table[table.brand != 3]


def run(step, k=20, alpha=0.4):
    @rt.pipeline
    def search(query):
        return step(blend(keywords(query, k), vectors(query), alpha))

    return evaluate(search, dataset=LABELS, metrics=["ndcg@10"])


@pytest.mark.parametrize("step", [boost, assigned, capped, distinct])
def test_a_step_that_goes_by_scores_or_neighbours_is_not_taken_to_judge_each_row_alone(step):
    result = replay(run(step).run, set={"keywords.k": 8})
    effect = result.effects[0]
    assert effect.low - 1e-9 <= run(step, k=8).metrics["ndcg@10"] <= effect.high + 1e-9
    assert not [hint for hint in result.hints if "Pointwise" in hint.rule or "Predicate" in hint.rule]


def test_a_blend_with_a_lane_whose_best_score_is_lowest_is_inferred():
    effect = replay(run(stocked).run, set={"blend.alpha": 0.8}).effects[0]
    assert effect.after == pytest.approx(run(stocked, alpha=0.8).metrics["ndcg@10"])


def test_one_function_reads_another_id_from_rows_a_table_and_a_response():
    def sku(hit):
        return hit["sku"], hit["score"]

    find = rt.operator("retrieve", name="find", candidates=sku)(lambda query: [{"sku": "d0", "score": 2.0}])
    table = rt.operator("filter", name="table", candidates=sku)(lambda rows: pd.DataFrame(rows))

    @rt.pipeline(candidates=sku)
    def search(query):
        return {"page": 1, "hits": table(find(query)).to_dict("records")}

    assert evaluate(search, dataset=LABELS[:1]).metrics["mrr@10"] == 1


def test_bounds_that_decide_little_are_sent_to_a_live_replay(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["ranktrace", "replay", run(boost).run, "--set", "step.factor=2"])
    with pytest.raises(SystemExit):
        main()
    assert "--live" in capsys.readouterr().out.partition("too wide")[2].splitlines()[1]
