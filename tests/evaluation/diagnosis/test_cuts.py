"""Margins, against pipelines whose scores are known."""

import pytest

import ranktrace as rt
from ranktrace._lineage import Ranking
from ranktrace_evaluation.diagnosis.documents import journey
from ranktrace_evaluation.metrics import Judgments
from ranktrace_evaluation.runs import JudgedQuery
from tests.evaluation.diagnosis.test_explain import edit_call, explained, lane, record, without

SCORES = {"a": 9.0, "b": 7.0, "c": 4.0, "d": 1.5}
bm25, dense = lane("bm25", SCORES.items()), lane("dense", [("b", 0.9), ("a", 0.8), ("x", 0.7), ("c", 0.1)])
top = rt.ops.top_k(2, name="top")


def margin(search, doc, **options):
    [document] = explained(search, [doc], **options).documents
    return document.margin and (document.margin.places, document.margin.score, document.margin.evidence)


def fusion(declared, used=60, scored=True):
    @rt.operator("fuse", rule=declared and rt.rules.RRF(constant=declared, limit=2))
    def fuse(*lanes):
        totals = {}
        for hits in lanes:
            for rank, (id, _) in enumerate(hits, 1):
                totals[id] = totals.get(id, 0) + 1 / (used + rank)
        kept = sorted(totals.items(), key=lambda pair: -pair[1])[:2]
        return kept if scored else [id for id, _ in kept]

    return lambda query: fuse(bm25(query), dense(query))


def test_a_cut_of_a_sorted_list():
    assert margin(lambda query: top(bm25(query)), "d") == (2, 5.5, "order")
    assert margin(lambda query: bm25(query)[:1], "c") == (2, 5.0, "order")
    distances = lane("distances", [("a", 0.25), ("b", 0.5), ("c", 0.5), ("d", 2.0)])
    assert margin(lambda query: top(distances(query)), "d") == (2, 1.5, "order")
    [tied] = explained(lambda query: top(distances(query)), "c").lost
    assert tied.margin.sentence == "It missed the cut by 1 place, on a tie in score."


def test_a_reranker_that_reports_what_it_cut():
    rerank = rt.ops.rescore(lambda query, hits: [10 - score for _, score in hits], 2, name="rerank")
    assert margin(lambda query: rerank(query, bm25(query)), "a") == (2, 5.0, "recorded")


def test_a_fusion_by_its_rule():
    last_kept = 1 / 61 + 1 / 62
    assert margin(fusion(60), "c") == (1, pytest.approx(last_kept - 1 / 63 - 1 / 64), "rule")
    assert margin(fusion(60), "d") == (3, pytest.approx(last_kept - 1 / 64), "rule")
    assert margin(fusion(60, scored=False), "d") == (3, None, "rule")


def test_a_fusion_with_no_rule_by_the_rrf_that_gives_its_scores():
    assert margin(fusion(None), "d") == (3, pytest.approx(1 / 61 + 1 / 62 - 1 / 64), "rule")
    assert margin(fusion(None, used=7), "d") is margin(fusion(None, scored=False), "d") is None


def test_a_threshold_is_missed_in_score_by_the_nearest_chunk():
    floor = rt.ops.threshold(5.0, name="floor")
    assert margin(lambda query: floor(bm25(query)), "d") == (None, 3.5, "rule")
    chunks = lane("chunks", [("a", 9.0), ("d1", 1.0), ("d2", 4.5)])
    assert margin(lambda query: floor(chunks(query)), "d", aliases={"d1": "d", "d2": "d"}) == (None, 0.5, "rule")


def test_below_k_is_missed_in_places():
    assert margin(bm25, "d", k=1) == (3, None, "recorded")


@pytest.mark.parametrize(
    "hits",
    [
        [("a", 1.0), ("b", 3.0), ("c", 2.0), ("d", 8.0)],
        [("a", 3.0), ("b", 2.0), ("c", 1.0), ("d", None)],
        [("a", 3.0), ("b", 2.0), ("c", 1.0), ("d", float("nan"))],
        [("a", 3.0), ("b", 2.0), ("c", 1.0), ("d", float("-inf"))],
        "abcd",
    ],
)
def test_no_gap_in_score_where_scores_did_not_decide(hits):
    assert margin(lambda query: top(lane("hits", hits)(query)), "d") == (2, None, "order")


def test_no_margin_that_the_record_cannot_support():
    sort = rt.operator("rerank", name="sort")(lambda hits: hits[:2])
    predicate = rt.operator("select", name="fresh", rule=rt.rules.Predicate())(lambda hits: hits[:2])
    assert margin(fusion(60, used=1), "d") is None
    assert margin(lambda query: sort(bm25(query)), "d") is None
    assert margin(lambda query: predicate(bm25(query)), "d") is None
    assert margin(lambda query: without("acl", "d")(lane("ids", "abcd")(query)), "d") is None
    assert margin(lambda query: top(bm25(query)), "a") is margin(lambda query: top(bm25(query)), "z") is None
    cut_short = edit_call("top", output=Ranking(["a"], [9.0], omitted=1))
    assert margin(lambda query: top(bm25(query)), "d", edit=cut_short) is None


def test_a_journey_has_the_same_margin_and_the_limit_that_would_keep_the_document():
    result = journey(JudgedQuery("q", record(fusion(60)), Judgments({})), "d", 10)
    assert result.margin == explained(fusion(60), "d").lost[0].margin.sentence
    assert [(step.operator, step.state, step.rank) for step in result.steps] == [
        ("bm25", "returned", 4),
        ("dense", "absent", None),
        ("fuse", "dropped", 5),
    ]
    assert result.set == "fuse.limit=5"


def sentence(search, doc):
    return explained(search, [doc]).documents[0].margin.sentence


def test_untraced_code_is_not_said_to_cut_by_position():
    assert sentence(lambda query: [hit for hit in bm25(query) if hit[0] != "d"], "d").startswith("If the step")


def test_a_rule_that_fails_its_check_gives_no_margin():
    stale = rt.operator("select", name="floor", rule=rt.rules.Threshold(8))(lambda hits: hits[:2])
    assert margin(lambda query: stale(bm25(query)), "c") is None


def test_no_gap_between_scores_that_are_not_comparable():
    reverse = rt.operator("rerank", name="reverse")(lambda hits: hits[::-1])
    pinned = lane("pinned", [("a", 0.2), ("b", 0.9)])
    assert margin(lambda query: top(reverse(bm25(query))), "a") == (2, None, "order")
    assert margin(lambda query: pinned(query)[:1], "b") == (1, None, "order")
    joined = rt.ops.dedupe(name="joined")
    assert margin(lambda query: rt.ops.top_k(4)(joined(bm25(query), dense(query))), "x") == (1, None, "order")


def test_a_lane_that_came_closer_is_named():
    fuse = rt.ops.rrf(9, name="fuse")
    said = sentence(lambda query: fuse(top(bm25(query)), rt.ops.top_k(1, name="best")(dense(query))), "c")
    assert "by 3 places" in said and "closer at top, 1 place" in said


def test_a_score_is_not_rounded_to_the_threshold_that_it_missed():
    near = lane("near", [("a", 0.9), ("b", 0.69999)])
    assert "0.69999," in sentence(lambda query: rt.ops.threshold(0.7)(near(query)), "b")
