"""Who is blamed in a search that blends two lanes, boosts a little, keeps one item of each brand, and cuts."""

import random

import ranktrace as rt
from ranktrace_evaluation import compare, diagnose, evaluate, report
from ranktrace_replay import Code, explain_live


def items(query):
    return random.Random(query).sample(range(500), 40)


LABELS = [{"id": f"q{n}", "text": f"q{n}", "relevant_doc_ids": list(map(str, items(f"q{n}")[:6]))} for n in range(20)]


def pipeline(sign=-1, factor=1.03, model=False):
    @rt.operator("retrieve")
    def keywords(query):
        return [(id, rank // 3 - 20.0) for rank, id in enumerate(items(query))]  # As SQLite's bm25(), with ties.

    @rt.operator("retrieve")
    def vectors(query):
        draw = random.Random(query)
        return sorted(((id, draw.random()) for id in items(query)), key=lambda hit: -hit[1])

    @rt.operator("fuse")
    def blend(words, meanings):
        near = dict(meanings)
        return sorted(((id, 30 + sign * score + 3 * near[id]) for id, score in words), key=lambda hit: -hit[1])

    @rt.operator("rerank")
    def boost(hits):
        scored = ((id, id * 37 % 101 if model else score * (factor if id % 4 == 0 else 1)) for id, score in hits)
        return sorted(scored, key=lambda hit: -hit[1])

    @rt.operator("filter")
    def per_brand(hits):
        brands = [id % 60 for id, _ in hits]
        return [hit for place, hit in enumerate(hits) if brands.index(brands[place]) == place]

    @rt.operator("select")
    def page(hits, k=10):
        return hits[:k]

    return rt.pipeline(lambda query: page(per_brand(boost(blend(keywords(query), vectors(query))))))


def run(**options):
    return evaluate(pipeline(**options), dataset=LABELS).run


def test_the_gate_blames_a_blend_and_not_the_boost_or_filter_after_it():
    lost = compare(run(), run(sign=1)).lost
    assert {loss.origin for loss in lost} == {"blend"}
    assert {loss.operator for loss in lost} == {"page", "per_brand"}


def test_the_gate_blames_a_boost_that_changed():
    assert compare(run(), run(factor=0.5)).lost[0].origin == "boost"


def test_the_gate_blames_a_model_that_was_free_to_undo_the_blend():
    lost = compare(run(), run(sign=1, model=True)).lost
    assert {loss.origin for loss in lost if loss.operator == "page"} <= {"boost", "per_brand"}


def test_a_miss_is_put_down_to_the_blend_past_a_boost_but_not_past_a_model():
    def demoters(**options):
        return {miss["by"] for miss in report(run(sign=1, **options)).misses.to_pylist() if miss["operator"] == "page"}

    assert demoters() == {"blend"}
    assert "blend" not in demoters(model=True)


def test_searching_deeper_names_the_blend():
    doc = str(min(items("q0")[:6], key=lambda id: [each % 60 for each in items("q0")].count(id % 60)))
    assert explain_live(query="q0", doc=doc, code=Code(callable=pipeline(sign=1))).remedy.kept_out_by == "blend"


def test_a_reversed_lane_is_found_though_it_has_ties_and_no_documents_of_its_own():
    assert [(each.check, each.operator) for each in diagnose(run(sign=1)).faults] == [
        ("fusion_reverses_a_lane", "blend")
    ]
    assert not diagnose(run()).faults
