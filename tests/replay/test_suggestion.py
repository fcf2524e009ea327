import os
import random
import time

import pytest
from scipy.stats import binom

import ranktrace as rt
from ranktrace_evaluation import InputError
from ranktrace_replay import suggest
from tests.replay.toy import lane, noise, record

TRIALS = int(os.environ.get("RANKTRACE_NOISE_TRIALS", "12"))
top = rt.ops.top_k(10, name="top")


def narrow(query):
    return top(rerank(query, merge(somewhere(query))))


somewhere = lane("lane", lambda query, n: noise(query, n))
merge = rt.ops.rrf(10, name="merge")
rerank = rt.ops.rescore(lambda query, hits: [hit[0] == "d0" for hit in hits], name="rerank")


def test_a_narrow_merge_is_open_offline_found_live_and_then_known_offline():
    record(narrow, 80)
    offline = suggest("run")
    assert (offline.suggestions, offline.summary[:23]) == ((), "No change is confirmed:")
    assert "merge" in offline.open[0].change
    live = suggest("run", live=True)
    best = live.suggestions[0]
    assert (best.set, best.label, best.goal, best.hurts) == ({"merge.k": 30}, "observed", "quality", ())
    assert (live.chosen_on, best.effect.n, len(best.helps)) == (40, 40, best.effect.wins)
    assert best.effect.interval[0] > 0 and best.latency_delta_ms > 0
    again = suggest("run").suggestions[0]
    assert (again.set, again.label, again.effect) == (best.set, "exact", best.effect)


@pytest.mark.parametrize("required", [False, True])
def test_a_required_operator_is_never_suggested_away(required):
    first = lane("lane", lambda query, n: -n)
    acl = rt.ops.keep(lambda hit: hit[0] != "d0", name="acl", required=required)
    record(lambda query: top(acl(first(query))), 40)
    result = suggest("run", live=True)
    named = [found.without for found in (*result.suggestions, *result.unconfirmed, *result.open)]
    assert named == ([] if required else [("acl",)])


def test_a_slow_operator_that_earns_nothing():
    first = lane("lane", lambda query, n: -n, documents=12)
    slow = rt.ops.rescore(lambda query, hits: time.sleep(0.003) or [hit[1] for hit in hits], name="slow")
    record(lambda query: top(slow(query, first(query))), 100)
    assert suggest("run").suggestions == (), "50 unchanged queries cannot rule out a loss of 0.02"
    found = {s.without: s for s in suggest("run", margin=0.1).suggestions}[("slow",)]
    assert (found.goal, found.effect.delta) == ("latency", 0.0)
    assert found.latency_delta_ms <= -3


def test_pure_noise_is_seldom_called_a_gain():
    claims = tempted = 0
    for trial in range(TRIALS):
        lanes = [lane(name, lambda q, n, key=(trial, name): noise(key, q, n), 30, 20) for name in ("one", "two")]
        fusion = rt.ops.rrf(20)
        record(
            lambda query, lanes=lanes, fusion=fusion: top(fusion(*(each(query) for each in lanes))),
            60,
            lambda query, trial=trial: [f"d{n}" for n in random.Random(f"{trial}{query}").sample(range(30), 2)],
        )
        result = suggest("run")
        claims += any(found.goal == "quality" for found in result.suggestions)
        tempted += bool(result.suggestions or result.unconfirmed)
        print(f"{claims} claims in {trial + 1} trials; the first half showed a gain in {tempted}", flush=True)
    assert claims <= binom.ppf(0.975, TRIALS, 0.05)
    assert tempted > TRIALS / 2


def test_one_query_cannot_be_halved():
    record(narrow, 1)
    with pytest.raises(InputError, match="more than one"):
        suggest("run")
