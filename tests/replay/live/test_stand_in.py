"""What stands in for an operator has that operator's own shape."""

import asyncio
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import ranktrace as rt
from ranktrace_replay.facts import Facts
from tests.replay.live.edited import bm25, dense, found, fuse, observed, quality, rankings, refusal, replayed
from tests.sdk.delivery_support import fresh_sdk  # noqa: F401


@dataclass
class Response:
    results: list
    took: float = 0.5


def as_dicts(hits):
    return [{"id": id, "score": score, "text": f"all about {id}"} for id, score in hits]


def as_pairs(hits):
    return [(hit["id"], hit["score"]) for hit in hits]


FRAMES = {
    "batch": (lambda hits: [as_dicts(hits)], lambda batch: as_pairs(batch[0])),
    "response": (lambda hits: Response(as_dicts(hits)), lambda response: as_pairs(response.results)),
    "elasticsearch": (
        lambda hits: {"hits": {"total": {"value": len(hits)}, "hits": [{"_id": i, "_score": s} for i, s in hits]}},
        lambda body: [(hit["_id"], hit["_score"]) for hit in body["hits"]["hits"][: body["hits"]["total"]["value"]]],
    ),
    "chroma": (
        lambda hits: {"ids": [[id for id, _ in hits]], "distances": [[score for _, score in hits]]},
        lambda body: list(zip(body["ids"][0], body["distances"][0], strict=True)),
    ),
    "faiss": (
        lambda hits: (np.array([[s for _, s in hits]], "float32"), np.array([[int(id[1:]) for id, _ in hits]])),
        lambda both: [(f"d{id}", float(score)) for score, id in zip(both[0][0], both[1][0], strict=True)],
    ),
    "table": (
        lambda hits: pd.DataFrame(as_dicts(hits)),
        lambda table: list(zip(table["id"], table["score"], strict=True)),
    ),
    "page": (lambda hits: (as_dicts(hits), len(hits)), lambda page: as_pairs(page[0])),
}


@pytest.mark.parametrize("frame", FRAMES)
def test_a_removed_lane_returns_its_own_shape_empty(frame):
    wrap, unwrap = FRAMES[frame]
    lane = rt.operator("retrieve", name="lane")(lambda query: wrap(found("bm25", query, 1 + int(query[1:]))))
    result = replayed(lambda query: fuse(unwrap(lane(query)), dense(query)), without="lane")
    assert observed(result) == rankings(dense)


def test_a_removed_lane_that_is_read_by_its_own_function_returns_an_empty_batch():
    lane = rt.operator("retrieve", name="lane", candidates=lambda batch: batch[0])(
        lambda texts: [found("bm25", text) for text in texts]
    )

    def search(query):
        return [hit for own in lane([query]) for hit in fuse(own, dense(query))]

    assert observed(replayed(search, without="lane")) == rankings(dense)


def test_a_removed_lane_that_answers_several_queries_at_once_is_refused():
    lane = rt.operator("retrieve", name="lane", candidates=lambda batch: batch[0])(
        lambda texts: [found("bm25", text, 8 - at) for at, text in enumerate(texts)]
    )
    result = replayed(lambda query: fuse(*lane([query, query + "?"]), dense(query)), without="lane")
    assert "several lists" in refusal(result)


@pytest.mark.parametrize("frame", ["batch", "response", "elasticsearch", "table"])
def test_a_removed_reranker_hands_its_input_on_in_its_own_shape(frame):
    wrap, unwrap = FRAMES[frame]

    @rt.operator("rerank")
    def model(query, hits):
        return wrap(sorted(((hit["id"], quality(query, hit["id"])) for hit in hits), key=lambda hit: -hit[1])[:4])

    lane = rt.operator("retrieve", name="lane")(lambda query: as_dicts(found("bm25", query)))
    assert observed(replayed(lambda query: unwrap(model(query, lane(query)))[:6], without="model")) == [
        ranking[:6] for ranking in rankings(bm25)
    ]


def test_a_removed_operator_from_table_to_table_hands_the_table_on():
    lane = rt.operator("retrieve", name="lane")(lambda query: pd.DataFrame(as_dicts(found("bm25", query))))
    odd = rt.operator("filter", name="odd")(lambda table: table.iloc[1::2])
    assert observed(replayed(lambda query: list(odd(lane(query))["id"]), without="odd")) == rankings(bm25)


def best_first(scores):
    return sorted(range(len(scores)), key=lambda at: -scores[at])


ANSWERS = {
    "positions": (lambda scores: best_first(scores), lambda order: order),
    "results": (
        lambda scores: Response([SimpleNamespace(index=at, relevance_score=scores[at]) for at in best_first(scores)]),
        lambda response: [result.index for result in response.results],
    ),
    "scores": (lambda scores: scores, best_first),
    "array": (np.array, lambda scores: np.argsort(scores)[::-1]),
}


def by_position(answer, order):
    lane = rt.operator("retrieve", name="lane")(lambda query: as_dicts(found("bm25", query)))
    model = rt.operator("rerank", name="model")(lambda query, texts: answer([quality(query, text) for text in texts]))

    def search(query):
        hits = lane(query)
        return [hits[at] for at in order(model(query, [hit["text"] for hit in hits]))][:5]

    return search


@pytest.mark.parametrize("form", ANSWERS)
def test_a_removed_reranker_that_answers_by_position_keeps_the_order(form):
    result = replayed(by_position(*ANSWERS[form]), without="model")
    assert observed(result) == [ranking[:5] for ranking in rankings(bm25)]


@pytest.mark.parametrize(
    "order",
    [lambda scores: best_first(scores)[::-1], lambda scores: [at for at in best_first(scores) if scores[at] > 0.1]],
)
def test_a_removed_scorer_whose_scores_do_more_than_order_is_refused(order):
    assert "the scores of model" in refusal(replayed(by_position(list, order), without="model"))


def test_a_removed_multi_query_rewrite_returns_a_list_of_the_query():
    variants = rt.operator("rewrite", name="variants")(lambda query: [f"{query} again", f"{query} in short"])
    result = replayed(lambda query: fuse(*[bm25(text) for text in variants(query)]), without="variants")
    assert observed(result) == rankings(bm25)


def reciprocal(lanes, constant=60):
    totals = {}
    for lane in lanes:
        for rank, (id, _) in enumerate(lane, 1):
            totals[id] = totals.get(id, 0) + 1 / (constant + rank)
    return sorted(totals.items(), key=lambda hit: -hit[1])


def minmax(lanes):
    totals = {}
    for weight, lane in zip((0.3, 0.7), lanes, strict=True):
        for id, score in lane:
            totals[id] = totals.get(id, 0) + weight * (score - lane[-1][1]) / (lane[0][1] - lane[-1][1])
    return sorted(totals.items(), key=lambda hit: -hit[1])


OUTPUTS = {
    "ids": (lambda fused, hits: [id for id, _ in fused], list),
    "pairs": (lambda fused, hits: fused, lambda pairs: [id for id, score in pairs if score > 0.02]),
    "mapping": (lambda fused, hits: dict(fused), lambda scores: sorted(scores, key=lambda id: -scores[id])),
    "copies": (lambda fused, hits: [hits[id] | {"score": s} for id, s in fused], lambda hits: [h["id"] for h in hits]),
    "as they came": (
        lambda fused, hits: [hits[id] for id, _ in fused],
        lambda hits: sorted(as_pairs(hits), key=lambda h: h[1]),
    ),
    "response": (lambda fused, hits: Response(as_dicts(fused)), lambda response: as_pairs(response.results)),
}


def fusing(method, output="pairs", rule=None):
    make, use = OUTPUTS[output]
    left, right = (rt.operator("retrieve", name=n)(lambda query, n=n: as_dicts(found(n, query))) for n in ("a", "b"))

    @rt.operator("fuse", rule=rule)
    def fusion(one, other, k=9):
        return make(method([as_pairs(one), as_pairs(other)])[:k], {hit["id"]: hit for hit in one + other})

    return lambda query: use(fusion(left(query), right(query)))


@pytest.mark.parametrize(
    ("output", "rule"), [*((each, None) for each in OUTPUTS), ("copies", rt.rules.RRF(limit=rt.arg("k")))]
)
def test_another_method_of_fusion_answers_in_the_operators_shape(output, rule):
    result = replayed(fusing(reciprocal, output, rule), set={"fusion.rule": "minmax:0.3,0.7"})
    assert observed(result) == rankings(fusing(minmax, output))
    assert not any("fusion" in line for line in result.assumes)


def test_another_method_of_fusion_takes_a_new_limit_and_new_lanes():
    async def search(query):
        return await later(bm25(query), dense(query))

    @rt.operator("fuse")
    async def later(*lanes, k=9):
        await asyncio.sleep(0)
        return reciprocal(lanes)[:k]

    result = replayed(search, set={"later.rule": "minmax:0.3,0.7", "later.k": 11, "bm25.k": 12})
    assert observed(result) == rankings(lambda query: minmax([bm25(query, 12), dense(query)])[:11])


def test_another_method_stands_in_for_a_ready_fusion():
    result = replayed(lambda query: fuse(bm25(query), dense(query)), set={"fuse.rule": "minmax:0.3,0.7"})
    assert observed(result) == rankings(lambda query: minmax([bm25(query), dense(query)])[:8])


def test_a_fusion_that_also_filters_takes_no_other_method():
    search = fusing(lambda lanes: [hit for hit in reciprocal(lanes) if hit[1] > 0.02])
    assert "not by a limit" in refusal(replayed(search, set={"fusion.rule": "minmax"}))


@pytest.mark.parametrize("true", [True, False])
def test_an_inferred_rule_stands_in_only_where_the_run_bears_it_out(true, monkeypatch):
    guess = rt.rules.RRF(constant=60 if true else 20, limit=rt.arg("k"))
    monkeypatch.setattr(Facts, "rule", lambda self, operator: guess if operator == "fusion" else None)
    for change, edited in (
        ({"fusion.constant": 1}, lambda lanes: reciprocal(lanes, 1)),
        ({"fusion.limit": 2}, lambda lanes: reciprocal(lanes)[:2]),
    ):
        result = replayed(fusing(reciprocal), set=change)
        assert observed(result) == rankings(fusing(edited)) if true else "rule" in refusal(result)


def test_blocks_take_another_method_and_a_list_of_the_query():
    def search(query):
        with rt.step("rewrite", name="variants", query=query) as step:
            texts = step.output([f"{query} again", f"{query} in short"])
        lanes = [bm25(texts[0]), dense(texts[-1])]
        with rt.step("fuse", name="fusion", inputs=lanes) as step:
            return step.output(reciprocal(lanes))

    result = replayed(search, without="variants", set={"fusion.rule": "minmax:0.3,0.7"})
    assert observed(result) == rankings(lambda query: minmax([bm25(query), dense(query)]))
