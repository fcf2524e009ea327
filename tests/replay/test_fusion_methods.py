"""Changing a fusion's method, and `suggest`'s search for a better one."""

import json
import random
from functools import cache

import numpy as np
import pytest

import ranktrace as rt
from ranktrace_evaluation import evaluate
from ranktrace_replay import replay, suggest
from ranktrace_replay.fusion_methods import alternatives
from ranktrace_replay.source import TraceSource
from tests.replay.toy import lane, noise, record
from tests.support import labelled


def hybrid(first, second, fusion):
    def search(query):
        return fusion(first(query), second(query))

    return search


def pasted(code, *lanes):
    """The fusion that the code defines, called as its comment says."""
    names = {"rt": rt}
    exec(code, names)
    usage = code.partition("# call it as ")[2]
    return lambda *hits, **more: eval(usage, names | dict(zip(lanes, hits, strict=True)) | more)


METHODS = {
    "rrf": lambda scores: 1 / (60 + np.arange(1, len(scores) + 1)),
    "rrf2": lambda scores: 1 / (2 + np.arange(1, len(scores) + 1)),
    "sum": lambda scores: scores,
    "max": lambda scores: scores / scores.max(),
    "minmax": lambda scores: (scores - scores.min()) / np.ptp(scores),
    "zscore": lambda scores: (scores - scores.mean()) / scores.std(),
}


@pytest.mark.parametrize("method", METHODS)
def test_another_method_gives_its_own_ranking_and_keeps_the_limit(method):
    lanes = lane("one", lambda query, n: 9 * noise(1, query, n)), lane("two", lambda query, n: noise(2, query, n) ** 4)
    record(hybrid(*lanes, rt.ops.rrf(12, constant=20, name="fusion")), 6)
    result = replay("run", set={"fusion.rule": f"{method}:0.31,0.69"})
    assert result.labels == {"exact": 6}
    for query in result.queries:
        totals = {}
        for each, weight in zip(lanes, (0.31, 0.69), strict=True):
            ids, scores = zip(*each(query.query_id), strict=True)
            for document, share in zip(ids, METHODS[method](np.array(scores)), strict=True):
                totals[document] = totals.get(document, 0) + weight * share
        assert query.ranking == sorted(totals, key=totals.get, reverse=True)[:12]
    shorter = replay("run", set={"fusion.rule": f"{method}:0.31,0.69", "fusion.k": 3})
    assert [query.ranking for query in shorter.queries] == [query.ranking[:3] for query in result.queries]


def decisive(query, n):
    """d0 leads by far, in a lane that otherwise agrees with no other."""
    return 5.0 if n == 0 else noise("decisive", query, n)


def vague(query, n):
    return -1.0 if n == 0 else noise("vague", query, n)


def by_rank(lanes, k):
    totals = {}
    for hits in lanes:
        for rank, (document, _) in enumerate(hits, 1):
            totals[document] = totals.get(document, 0) + 1 / (60 + rank)
    return sorted(totals.items(), key=lambda hit: -hit[1])[:k]


@pytest.mark.parametrize("shape", [list, dict, lambda hits: [document for document, _ in hits]])
@pytest.mark.parametrize("limit", [lambda query: 8, lambda query: 5 + len(query)])
def test_the_code_replaces_a_fusion_of_ones_own(shape, limit):
    one, two = lane("one", decisive), lane("two); exit(", vague)

    @rt.operator("fuse", rule=rt.rules.RRF(limit=rt.arg("size")))
    def fusion(lanes, size):
        return shape(by_rank(lanes, size))

    def search(query):
        return fusion([one(query), two(query)], limit(query))

    record(search, 30, metric="mrr@5")
    traces = TraceSource("run", None)
    calls = [(case.trace, case.trace.calls[-1]) for case in traces.cases()]
    found = dict(alternatives("fusion", traces.rule("fusion"), calls))
    for spelling in "rrf10:0.9,0.1", "minmax:0.6,0.4", "zscore:0.5,0.5":
        new = pasted(found[spelling], "one_hits", "lane_2")
        for query in replay("run", set={"fusion.rule": spelling}).queries:
            text = query.query_id
            fused, old = new(one(text), two(text), size=limit(text)), search(text)
            assert (type(fused), type(next(iter(fused)))) == (type(old), type(next(iter(old))))
            assert [hit if isinstance(hit, str) else hit[0] for hit in fused] == query.ranking


def test_a_live_search_finds_a_method_for_a_fusion_with_no_rule():
    one, two = lane("one", decisive), lane("two", vague, required=True)
    record(hybrid(one, two, rt.operator("fuse", name="fusion")(lambda *lanes: by_rank(lanes, 8))), 16, metric="mrr@5")
    [best] = (each for each in suggest("run", live=True).suggestions if each.code)
    new = pasted(best.code, "one_hits", "two_hits")
    for query in replay("run", set=best.set, live=True).queries:
        fused = new(one(query.query_id), two(query.query_id))
        assert (query.label, query.ranking) == ("observed", [document for document, _ in fused])


def test_a_lane_of_distances_gets_a_negative_weight():
    words = lane("words", vague)

    @rt.operator("retrieve")
    def vectors(query):
        return sorted(((f"d{n}", 6 - decisive(query, n)) for n in range(40)), key=lambda hit: hit[1])[:30]

    record(hybrid(words, vectors, rt.ops.rrf(name="fusion")), 40, metric="mrr@10")
    traces = TraceSource("run", None)
    calls = [(case.trace, case.trace.calls[-1]) for case in traces.cases()]
    by_score = [spelling for spelling, _ in alternatives("fusion", None, calls) if not spelling.startswith("rrf")]
    assert by_score == [f"zscore:0.{tenths},-0.{10 - tenths}" for tenths in range(1, 10)]
    assert replay("run", set={"fusion.rule": "zscore:0.5,-0.5"}).effects[0].after == 1


@cache
def scifact_scores():
    queries = map(json.loads, (labelled("scifact") / "queries.jsonl").read_text().splitlines())
    texts = {query["_id"]: query["text"] for query in queries}
    rows = map(json.loads, (labelled("scifact-scores") / "scores.jsonl").read_text().splitlines())
    return {texts[row["query_id"]]: row for row in rows}


def recorded(system):
    return rt.operator("retrieve", name=system)(lambda query: [tuple(hit) for hit in scifact_scores()[query][system]])


def on_scifact(lexical, fusion, name):
    search = hybrid(recorded(lexical), recorded("dense"), fusion)
    return evaluate(search, dataset=labelled("scifact"), metrics=["ndcg@10"], name=name).metrics["ndcg@10"]


def test_on_scifact_a_better_fusion_is_confirmed_and_its_code_gives_that_result():
    assert on_scifact("okapi", rt.ops.rrf(name="fusion"), "rrf") == pytest.approx(0.6227, abs=5e-4)
    best = suggest("rrf").suggestions[0]
    assert (best.goal, best.label, list(best.set)) == ("quality", "exact", ["fusion.rule"])
    really = on_scifact("okapi", pasted(best.code, "okapi_hits", "dense_hits"), "pasted")
    assert really >= 0.678
    assert replay("rrf", set=best.set).effects[0].after == pytest.approx(really, abs=1e-12)


def test_on_scifact_a_gain_too_small_to_confirm_is_not_claimed():
    assert on_scifact("bm25", rt.ops.rrf(name="fusion"), "rrf") == pytest.approx(0.7034, abs=5e-4)
    result = suggest("rrf")
    assert (result.suggestions, result.probable) == ((), ())
    assert any("fusion.rule" in each.set for each in result.unconfirmed)


@pytest.mark.parametrize("seed", range(3))
def test_on_scifact_with_labels_drawn_by_lot_nothing_is_claimed(seed):
    draw, queries = random.Random(seed), []
    for text, row in scifact_scores().items():
        found = sorted({document for document, _ in row["okapi"] + row["dense"]})
        queries.append({"id": row["query_id"], "text": text, "relevant_doc_ids": draw.sample(found, 20)})
    search = hybrid(recorded("okapi"), recorded("dense"), rt.ops.rrf(name="fusion"))
    evaluate(search, dataset=queries, metrics=["ndcg@10"], name="noise")
    result = suggest("noise")
    assert [each for each in (*result.suggestions, *result.probable) if each.goal == "quality"] == []
    assert any(each.effect.n == 150 and each.goal == "quality" for each in result.unconfirmed)
