"""What the record alone may and may not tell, through `evaluate` and `replay`."""

import runpy
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

import pytest

import ranktrace as rt
from ranktrace_replay import replay
from tests.replay.shop import (
    QUALITY,
    K,
    answers,
    fuse,
    hits,
    keep,
    lane,
    left,
    letters,
    record,
    refusal,
    rerank,
    right,
    top,
)

nothing, void = lane("nothing", ""), lane("void", "")
echo = lane("echo", lambda query: query[-1])


def both(*without, **options):
    """The offline ranking, which must be exact, and the live one too."""
    (label, offline), (_, live) = answers(*without, **options)[0], answers(*without, live=True, **options)[0]
    assert (label, offline) == ("exact", live)
    return offline


def test_removal_of_each_kind_of_list_operator():
    @rt.operator("expand")
    def related(candidates):
        return hits("g")

    @rt.operator("expand")
    def widen(candidates):
        return candidates + hits("h")

    def search(query):
        first = keep(left(query))
        return top(widen(fuse(first, right(query), related(first))), k=20)

    record(lambda query: top(keep(fuse(left(query), right(query)))))
    assert [both(name) for name in ("left", "fuse", "top")] == ["efa", "abc", "aebfc"]
    assert both("keep", "top") == "aebfcd"
    assert both("left", "right") == ""
    record(search, n=10)
    assert both("widen") == "aegbfc"
    assert both("related", "widen") == "aebfc"
    assert "only running widen" in refusal("related")


def test_a_removed_rewrite_returns_its_query():
    @rt.operator("rewrite")
    def spell(query):
        return query if query == "q0" else "h"

    record(lambda query: echo(spell(query)), n=2)
    assert answers("spell") == [
        ("exact", "0"),
        ("not_replayable", "echo would be called with a different `query`; use --live"),
    ]
    assert answers("spell", live=True) == [("observed", "0"), ("observed", "1")]


def test_without_a_rewrite_the_obstacle_is_the_first_operator_to_get_its_text():
    spell = rt.operator("rewrite", name="spell")(lambda query: "h")

    def search(query):
        text = spell(query)
        return rerank(text, echo(text))

    record(search)
    assert refusal("spell").startswith("echo would be called")


def test_what_nothing_can_stand_in_for_is_refused():
    route = rt.operator("route", name="route")(lambda query: "left")
    fetch = rt.operator("rerank", name="fetch")(hits)
    names = rt.operator("retrieve", name="names")(lambda query: ["a", "b"])
    mixed = rt.operator("expand", name="mixed")(lambda candidates: candidates[:1] + hits("h"))
    write = rt.operator("generate", name="write")(lambda query, candidates: "text")
    record(lambda query: write(query, keep(mixed(fetch(names(query))))) if route(query) else [])
    for name in ("route", "write", "mixed"):
        for live in (False, True):
            assert f"give {name} a bypass=" in refusal(name, live=live)
    assert answers("fetch", live=True) == [("observed", "ah")]


def test_an_operator_that_returns_another_shape_is_removed_only_on_that_condition():
    fetch = rt.operator("rerank", name="fetch")(lambda ids: hits(ids[::-1]))
    names = rt.operator("retrieve", name="names")(lambda query: ["a", "d"])
    record(lambda query: keep(fetch(names(query))))
    [query] = replay("run", without="fetch").queries
    assert (query.label, query.ranking) == ("inferred", ["a"])
    assert query.reason.startswith("if you adapt the code after `fetch` to use the input of `fetch` instead")


def test_a_reranker_still_runs_when_the_filter_before_it_is_removed():
    record(lambda query: top(rerank(query, keep(left(query)))), relevant="c")
    query = replay("run", without="keep").queries[0]
    assert (query.label, query.before, query.low, query.high) == ("bounded", 1.0, 0.5, 1.0)
    assert answers("keep", live=True) == [("observed", "dcb")]
    assert answers("keep") == [("exact", "dcb")]


def test_a_candidate_that_a_reranker_cut_scored_no_higher_than_its_last_survivor():
    @rt.operator("rerank", rule=rt.rules.Pointwise(K))
    def best(query, candidates, k=2):
        return rerank.__wrapped__(query, candidates)[:k]

    record(lambda query: best(query, left(query)))
    query = replay("run", set={"best.k": 4}).queries[0]
    assert (query.label, query.low, query.high) == ("bounded", 1 / 4, 1 / 3)


def test_scores_overwritten_in_place_are_replayed_as_they_arrived():
    floor = rt.ops.threshold(0.85, name="floor")
    record(lambda query: floor(rerank(query, left(query))))
    assert both("rerank") == "ab"


def test_objects_that_a_removal_exposes_to_overwriting_have_no_known_scores():
    copies = rt.ops.rescore(lambda query, candidates: [0.5] * len(candidates), name="copies")
    blend = rt.ops.weighted(normalize=None, name="blend")

    def search(query):
        first = left(query)
        return blend(copies(query, first), rerank(query, first))

    record(search, n=10)
    assert answers("copies")[0][0] == "bounded"


def test_distances_and_stale_ranks_are_not_sorted_again():
    @rt.operator("retrieve")
    def nearest(query):
        return [{"id": "a", "distance": 0.1, "rank": 3}, {"id": "b", "distance": 0.7, "rank": 1}]

    record(lambda query: rerank(query, nearest(query)))
    assert both("rerank") == "ab"


def test_scores_that_differ_in_the_ninth_place_do_not_tie():
    fine = rt.ops.rescore(lambda query, found: [0.9 + 1e-9 * (hit["id"] == "b") for hit in found], name="fine")
    record(lambda query: fine(query, left(query)))
    assert both(set={"left.k": 2}) == "ba"


def test_an_id_twice_in_a_lane_counts_twice_in_fusion_and_once_without_it():
    twice = lane("twice", "abb")
    record(lambda query: fuse(twice(query), right(query)))
    assert (both("right"), both("fuse")) == ("ba", "abef")


def test_declared_weights_that_were_not_executed_fail_their_check():
    @rt.operator("fuse", rule=rt.rules.RRF(weights=[1, 0]))
    def merge(*lanes):
        return fuse.__wrapped__(*lanes)

    record(lambda query: merge(left(query), right(query)))
    assert "the rule of merge is not trusted, as it fails its check on query q0" in refusal("right")


def test_one_search_that_contradicts_a_rule_discredits_it_for_all():
    @rt.operator("select", rule=rt.rules.TopK(2))
    def moody(query, candidates):
        return candidates[: 3 if query == "q4" else 2]

    record(lambda query: moody(query, keep(left(query))), n=5)
    assert {label for label, _ in answers("keep")} == {"not_replayable"}


def test_equal_lanes_and_their_copies_keep_their_own_edges():
    twin = lane("twin", "abcd")
    record(lambda query: fuse(nothing(query), left(query), void(query), twin(query)))
    assert (both("twin"), both("twin", "left"), both("void")) == ("abcd", "", "abcd")
    record(lambda query: [left(query), twin(query)][0][:])
    assert (both("twin"), both("left")) == ("abcd", "")


def test_each_call_of_an_operator_is_told_apart():
    five = lane("five", "defgh")
    record(lambda query: fuse(top(left(query)), top(five(query))))
    assert (both("top#2"), both("top")) == ("adbecfgh", "dabecfgh")


def test_operators_inside_an_operator():
    @rt.operator("retrieve")
    def hybrid(query):
        return fuse(left(query), right(query))

    record(lambda query: top(hybrid(query)))
    assert (both("left"), both("hybrid"), both(set={"fuse.k": 2})) == ("efa", "", "ae")


def test_a_lane_is_exact_shallower_and_needs_a_live_run_deeper():
    record(lambda query: left(query))
    assert both(set={"left.k": 2}) == "ab"
    assert "deeper" in refusal(set={"left.k": 9})


def test_a_second_hop_depends_on_the_first():
    def search(query):
        first = left(query)
        return fuse(first, right(query), echo(f"{query} {letters(first)}"))

    record(search, n=10)
    assert "echo would be called with a different `query`" in refusal("left")
    assert both("echo") == "aebfcd"


def test_an_argument_computed_from_a_list():
    varying = lane("varying", lambda query: "abcdef"[: 2 + int(query[1:]) % 4])

    def search(query):
        found = varying(query)
        return top(right(query), k=len(found) // 2)

    record(search, n=10)
    assert "top would be called with a different `k`" in refusal(set={"varying.k": 1})
    record(lambda query: top(right(query), k=min(2, len(left(query)))))
    assert (both(set={"left.k": 1}), both(set={"left.k": 3})) == ("e", "ef")


def unread(source, **names):
    """The pipeline, with no source to be had."""
    return eval(source, globals() | names)


def test_code_that_cannot_be_read_makes_every_answer_inferred_until_it_is_tested():
    record(unread("lambda query: top(rerank(query, left(query)))"), n=5)
    [query, *_] = replay("run", without="rerank").queries
    assert (query.label, query.ranking) == ("inferred", ["a", "b", "c"])
    assert "the code of the pipeline, which could not be followed" in query.reason
    assert replay("run", without="rerank", audit=3).labels == replay("run", without="rerank").labels == {"exact": 5}


def test_in_unread_code_an_argument_counts_as_constant_after_enough_searches_and_an_audit_withdraws_that():
    search, change = unread("lambda query: top(right(query), k=len(left(query)) // 2)"), {"left.k": 2}
    record(search, n=9)
    assert "fewer than 10 searches" in refusal(set=change)
    record(search, n=10)
    assert answers(set=change)[0] == ("inferred", "ef")
    audited = replay("run", set=change, audit=2)
    assert [(d.offline, d.live) for d in audited.audit.disagreements] == [(["e", "f"], ["e"])] * 2
    assert audited.labels == {"not_replayable": 10}
    assert "its argument `k` took a different value" in refusal(set=change)


def test_in_unread_code_a_fallback_shows_in_another_search_or_in_an_audit():
    patchy = lane("patchy", lambda query: "" if query == "q1" else "d")
    record(unread("lambda query: patchy(query) or right(query)", patchy=patchy), n=2)
    assert "what patchy returns may decide whether right runs" in refusal("patchy")
    record(unread("lambda query: left(query) or right(query)"))
    assert answers("left") == [("inferred", "")]
    assert "decides which operators run" in replay("run", without="left", audit=1).audit.disagreements[0].reason
    assert "which operators run" in refusal("left")


def test_a_fallback_that_no_search_took_is_refused_where_the_change_would_take_it():
    record(lambda query: left(query) or right(query), n=4)
    assert "the test of what left returns, at line" in refusal("left")
    assert answers(set={"left.k": 2})[0] == ("inferred", "ab")
    assert replay("run", set={"left.k": 2}, audit=3).labels == {"exact": 4}
    assert answers(set={"left.k": 3})[0] == ("exact", "abc")
    assert answers(set={"left.k": 1})[0] == ("inferred", "a")
    assert "may take the other branch" in refusal("left")


def test_a_branch_on_something_unknown_is_settled_only_for_the_searches_that_ran():
    def search(query):
        found = rerank(query, left(query))
        return right(query) if found[-1]["id"] + query == "dq5" else found

    record(search, n=6)
    assert replay("run", without="rerank", audit=3, only=["q0", "q1", "q2"]).labels == {"exact": 3}
    assert [label for label, _ in answers("rerank")] == ["exact"] * 3 + ["inferred"] * 3


@dataclass
class Plain:
    hits: list


def by_length(query, found):
    return [len(hit["text"]) for hit in found]


def passages(name, **texts):
    return rt.operator("retrieve", name=name)(lambda query: [{"id": id, "text": texts[id]} for id in texts])


def test_scores_are_not_reused_for_a_text_that_a_removed_operator_wrote():
    short, longest = passages("short", a="x", b="xx"), rt.ops.rescore(by_length, name="longest")

    @rt.operator("filter")
    def window(found):
        return [{**hit, "text": hit["text"] * (5 if hit["id"] == "a" else 1)} for hit in found]

    record(lambda query: longest(query, window(short(query))))
    [query] = replay("run", without="window").queries
    assert (query.label, query.before, query.low, query.high) == ("bounded", 1, 0.5, 1)


def test_scores_are_not_reused_for_another_lane_s_text_of_the_same_id():
    one, other = passages("one", a="xxx"), passages("other", a="x", b="xx")
    longest, distinct = rt.ops.rescore(by_length, name="longest"), rt.ops.dedupe()
    record(lambda query: longest(query, distinct(one(query), other(query))))
    [query] = replay("run", without="one").queries
    assert (query.label, query.before, query.low, query.high) == ("bounded", 1, 0.5, 1)
    assert both("other") == "a"


def test_scores_written_in_place_go_with_the_operator_that_wrote_them():
    floor = rt.ops.threshold(0.95, name="floor")

    def search(query):
        found = left(query)
        rerank(query, found)
        return floor(found)

    record(search, n=10)
    query = replay("run", without="rerank").queries[0]
    assert (query.label, query.before, query.high) == ("bounded", 0, 1)


def test_an_operator_that_may_fail_into_a_handler():
    @rt.operator("select", rule=rt.rules.TopK(1))
    def best(found):
        return [found[0]]

    def search(query):
        try:
            return best(left(query))
        except IndexError:
            return right(query)

    record(search)
    assert "may take the other branch" in refusal("left")
    assert answers(set={"left.k": 2}) == [("inferred", "a")]


def test_a_response_s_class_may_filter_what_it_is_given():
    @dataclass
    class Response:
        hits: list

        def __post_init__(self):
            self.hits = [hit for hit in self.hits if hit["score"] != 1 or hit["id"] == "b"]

    record(lambda query: Response(rerank(query, left(query))), n=3)
    assert "exact" not in replay("run", without="rerank").labels
    record(lambda query: Plain(rerank(query, left(query))))
    assert both("rerank") == "abcd"


def test_a_slice_that_only_some_searches_take():
    def search(query):
        found = top(left(query))
        return found[:3] if query == "q1" else found

    record(search, n=2, relevant="d")
    whole, cut = replay("run", without="top").queries
    assert (whole.label, whole.after, cut.label, cut.low) == ("exact", 1 / 4, "bounded", 0)


def test_a_test_of_one_lane_says_nothing_of_another():
    @rt.operator("fuse")
    def merge(one, other):
        return one + other if one else []

    record(lambda query: merge(left(query), right(query)), n=3)
    assert "inferred" not in replay("run", without="right", audit=3).labels
    [query, *_] = replay("run", without="left").queries
    assert (query.label, query.low) == ("inferred", 0)


def test_an_audit_confirms_another_method_of_fusion_and_a_setting_that_is_passed_on():
    @rt.operator("fuse")
    def merge(*lanes):
        scores = Counter()
        for found in lanes:
            scores.update({hit["id"]: 1 / (60 + rank) for rank, hit in enumerate(found, 1)})
        return scores.most_common()

    @rt.operator("retrieve")
    def hybrid(query, k=4):
        return merge(near(query, k), left(query, k))

    near = rt.operator("retrieve", name="near")(lambda query, k: hits("AzCa")[:k])
    record(lambda query: hybrid(query), n=3)
    for change in ({"merge.rule": "minmax:1,2"}, {"hybrid.k": 2}):
        assert replay("run", set=change).labels == {"inferred": 3}
        assert replay("run", set=change, audit=3).labels == {"exact": 3}


def test_an_audit_of_one_value_says_nothing_of_a_more_extreme_one():
    cut = rt.operator("select", name="cut")(lambda found, k=4: found[:k])
    record(lambda query: cut(left(query)), n=3)
    assert replay("run", set={"cut.k": 2}, audit=3).labels == {"exact": 3}
    assert [answers(set={"cut.k": k})[0] for k in (3, 1)] == [("exact", "abc"), ("inferred", "a")]


def test_slices_and_joins_are_plain_whether_or_not_they_bit():
    record(lambda query: keep(left(query))[:3])
    assert (both("keep"), both(set={"left.k": 2})) == ("abc", "ab")
    record(lambda query, k=4: (right(query)[1:] + left(query)[:3])[:k])
    assert (both("right"), both(set={"right.k": 2})) == ("abc", "fabc")
    assert replay("run", without="right").assumes == ()


def test_a_slice_of_unknown_length_is_known_only_as_far_as_it_was_seen():
    record(lambda query: keep(left(query))[: len(query) + 1], relevant="d")
    [query] = replay("run", without="keep").queries
    assert (query.label, query.low, query.high) == ("bounded", 0, 1 / 4)


@pytest.mark.parametrize("reads", ["hit['score'] > 0.5", "hit[key] > 0.5"])
def test_a_predicate_that_may_go_by_score_is_not_trusted_when_scores_change(reads, tmp_path):
    (tmp_path / "floors.py").write_text(f"def floor(hit, key='score'):\n    return {reads}\n")
    floor = rt.ops.keep(runpy.run_path(str(tmp_path / "floors.py"))["floor"], name="floor")
    record(lambda query: floor(rerank(query, left(query))))
    [query] = replay("run", without="rerank").queries
    assert (query.label, query.low, query.high) == ("bounded", 0, 1)
    # Where the code does not show that it goes by score, it could as well go by position.
    assert answers(set={"left.k": 3})[0][0] == ("bounded" if "key" in reads else "exact")


def test_a_declared_budget_and_a_cap_on_each_parent():
    @rt.operator("select", rule=rt.rules.Budget())
    def pack(candidates):
        return candidates[: sum(total <= 7 for total in accumulate(1 + QUALITY[hit["id"]] for hit in candidates))]

    @rt.operator("filter", rule=rt.rules.PerParent(rt.arg("most"), separator="#"))
    def cap(ids, most=1):
        return [id for at, id in enumerate(ids) if sum(other[0] == id[0] for other in ids[:at]) < most]

    record(lambda query: pack(left(query)), relevant="c")
    assert both(set={"left.k": 2}) == "ab"
    record(lambda query: pack(rerank(query, left(query))), relevant="c")
    [query] = replay("run", without="rerank").queries
    assert (query.label, query.low) == ("bounded", 0) and query.high >= 1 / 3
    chunks = rt.operator("retrieve", name="chunks")(lambda query: ["a#1", "a#2", "b#1", "a#3"])
    record(lambda query: cap(chunks(query)))
    assert both(set={"cap.most": 2}) == "a#1a#2b#1"


@pytest.mark.parametrize("style", ["closure", "block"])
def test_code_that_could_read_any_result_depends_on_all_before_it(style):
    def search(query):
        first = left(query)
        if style == "closure":
            return rt.operator("retrieve", name="again")(lambda: first[:1])()
        with rt.step("retrieve", name="again") as step:
            return step.output(first[:1])

    record(search)
    assert "again may depend on left" in refusal(set={"left.k": 2})
    assert answers("left", live=True) == [("observed", "")]


def test_a_stream_that_was_not_read_to_its_end_is_not_replayed():
    @rt.operator("retrieve")
    def stream(query):
        yield from hits("abcd")

    @rt.operator("select", rule=rt.rules.TopK(K))
    def first(candidates, k=2):
        return [hit for _, hit in zip(range(k), candidates, strict=False)]

    record(lambda query: first(stream(query)))
    assert "not recorded in full" in refusal(set={"first.k": 3})
    assert answers(set={"first.k": 3}, live=True) == [("observed", "abc")]


def test_the_mean_of_only_the_replayable_queries_is_never_the_delta():
    def search(query):
        if query == "q1":
            raise TimeoutError
        return rerank(query, left(query))

    record(search, n=2)
    result = replay("run", without="rerank")
    effect = result.effects[0]
    assert (result.labels, result.delta) == ({"exact": 1, "not_replayable": 1}, None)
    assert (effect.before, effect.low, effect.high) == (0.125, 0.5, 1.0)


def test_a_cut_made_in_place_that_never_bit_is_read():
    def search(query):
        found = top(left(query))
        del found[3:]
        return found

    record(search)
    assert answers("top") == [("inferred", "abc")]
    assert replay("run", without="top", audit=1).labels == {"exact": 1}


def test_hashed_ids_cannot_break_ties():
    one, two = (
        rt.operator("retrieve", name=name)(lambda query, name=name: [f"{name}@example.com"]) for name in ("zoe", "al")
    )
    record(lambda query: fuse(one(query), two(query)))
    assert "hashed" in refusal(set={"fuse.ties": "id"})
    assert answers("zoe")[0][0] == "exact"
