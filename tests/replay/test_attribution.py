import itertools
import math

import numpy as np
import pytest

import ranktrace as rt
from ranktrace_collector import open_store
from ranktrace_evaluation import InputError, evaluate
from ranktrace_replay import attribute, replay, suggest
from ranktrace_replay.attribution import ShapleyDesign
from tests.replay.toy import lane, noise, record

top = rt.ops.top_k(10, name="top")


def finder(name, finds, **options):
    """Has d0 first for the queries that it finds it for, and otherwise not at all."""
    return lane(
        name, lambda q, n: (1 if finds(int(q[1:])) else -1) * 2 if n == 0 else noise(name, q, n), depth=2, **options
    )


def by_name(result):
    return {operator.name: operator for operator in result.operators}


def fused(*lanes):
    fusion = rt.ops.rrf(name="fusion")
    return lambda query: top(fusion(*(each(query) for each in lanes)))


def test_redundant_lanes_earn_nothing_alone_and_share_the_whole():
    record(fused(finder("one", lambda n: True), finder("two", lambda n: True), finder("idle", lambda n: False)), 30)
    result = attribute("run")
    operators = by_name(result)
    assert {(operator.delta, operator.label) for operator in result.operators} == {(0.0, "exact")}
    assert [round(operators[name].shapley.value, 9) for name in ("one", "two", "idle")] == [0.5, 0.5, 0.0]
    assert (result.total, result.base, result.summary) == (1.0, 0.0, "No single operator is shown to change recall@10.")


def test_slices_cost_and_the_stored_result():
    record(fused(finder("even", lambda n: n % 2 == 0, cost=0.002), finder("idle", lambda n: False)), 60)
    result = attribute("run", by="parity")
    even = by_name(result)["even"]
    assert (even.delta, even.significant, even.cost_per_1000) == (-0.5, True, pytest.approx(2.0))
    assert [(s.value, s.effect.n, s.effect.delta, s.p_adjusted < 0.05) for s in even.slices] == [
        ("0", 30, -1.0, True),
        ("1", 30, 0.0, False),
    ]
    assert result.summary == "Of recall@10, even earns 0.5000."
    with open_store(None) as store:
        assert store.results(result.run, "attribution")[0].body["summary"] == result.summary
    with pytest.raises(InputError, match="They have: parity, number"):
        attribute("run", by="colour")
    with pytest.raises(InputError, match="60 values"):
        attribute("run", by="number")


def test_slices_are_those_of_the_gate():
    metadata = [{"tag": ["x", "y"], "year": 2024}, {"tag": "x", "year": 2024.0}, {"tag": [], "year": None}]
    queries = [{"id": f"q{n}", "text": f"q{n}", "metadata": each} for n, each in enumerate(metadata)]
    qrels = [{"query_id": query["id"], "doc_id": "d0", "score": 1} for query in queries]
    evaluate(fused(finder("one", lambda n: True)), queries=queries, qrels=qrels, name="run")
    slices = by_name(attribute("run", by=["tag", "year"]))["one"].slices
    assert {(each.key, each.value): each.effect.n for each in slices} == {
        ("tag", "x"): 2,
        ("tag", "y"): 1,
        ("tag", "(none)"): 1,
        ("year", "2024"): 2,
        ("year", "(none)"): 1,
    }


def test_what_cannot_be_removed_is_held_fixed():
    answer = rt.operator("generate", name="answer")(lambda hits: "text")
    search = fused(finder("one", lambda n: True))
    record(lambda query: answer(search(query)), 12)
    operators = by_name(attribute("run"))
    assert (operators["answer"].label, operators["answer"].shapley, operators["answer"].delta) == (
        "not_replayable",
        None,
        None,
    )
    assert "bypass=" in operators["answer"].reason
    assert operators["one"].shapley.value == pytest.approx(1.0)


def test_offline_limits_hold_the_live_values():
    lanes = [lane(name, lambda q, n, name=name: noise(name, q, n), depth=12) for name in ("one", "two")]
    fusion, rerank = rt.ops.rrf(12), rt.ops.rescore(lambda q, hits: [noise(q, hit[0]) for hit in hits])
    record(lambda query: top(rerank(query, fusion(*(each(query) for each in lanes)))), 20, lambda q: ["d0", "d1", "d2"])
    offline, live = by_name(attribute("run")), by_name(attribute("run", live=True))
    assert (offline["one"].label, offline["one"].shapley.value, live["one"].label) == ("bounded", None, "observed")
    for name, operator in live.items():
        assert offline[name].effect.delta_low - 1e-9 <= operator.delta <= offline[name].effect.delta_high + 1e-9
        assert offline[name].shapley.low - 1e-9 <= operator.shapley.value <= offline[name].shapley.high + 1e-9


def shapley_of(players, worth):
    design = ShapleyDesign(players)
    means = np.array([worth(set(players) - gone) for gone in design.removals])
    return design.values(means, means)


def test_exact_values_are_the_mean_over_every_order():
    players = list("abcde")

    def worth(present):
        return noise(sorted(present))

    orders = list(itertools.permutations(players))
    for player, found in shapley_of(players, worth).items():
        befores = [set(order[: order.index(player)]) for order in orders]
        assert found.value == pytest.approx(sum(worth(b | {player}) - worth(b) for b in befores) / len(orders))
        assert found.error == 0


def test_sampled_values_sum_to_the_whole_and_carry_their_error():
    players = [f"p{n}" for n in range(11)]
    found = shapley_of(players, lambda present: math.sqrt(len(present - {"p0"}) / 10))
    assert sum(each.value for each in found.values()) == pytest.approx(1.0)
    assert (found["p0"].value, found["p0"].error) == (pytest.approx(0, abs=1e-12), pytest.approx(0, abs=1e-12))
    assert all(0 < each.error < 0.02 and abs(each.value - 0.1) < 4 * each.error for each in list(found.values())[1:])


@pytest.mark.parametrize("labels", [{}, {"relevant_doc_ids": ["d0"]}])
def test_a_run_that_lacks_labels_has_no_metric_to_move(labels):
    first = lane("first", lambda query, number: -number)
    queries = [{"id": "q1", "text": "socks", **labels}, {"id": "q2", "text": "tents"}]
    evaluate(lambda query: top(first(query)), dataset=queries, include_unjudged=True, name="raw")
    result = replay("raw", set={"top.k": 5})
    assert result.summary == "With top.k=5, 50.0% of the top 10 stays, over 2 searches."
    assert (result.effects, result.delta, result.queries[0].before) == ((), None, None)
    for ask in (attribute, suggest, lambda run: replay(run, without="top", metrics="ndcg@10")):
        with pytest.raises(InputError, match=r"raw has no judgments for .*`ranktrace judge"):
            ask("raw")
