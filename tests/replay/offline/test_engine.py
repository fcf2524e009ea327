"""What the record alone may and may not tell, through `evaluate` and `replay`."""

import pytest

import ranktrace as rt
from ranktrace_replay import replay
from tests.replay.shop import K, answers, fuse, hits, keep, lane, left, letters, record, refusal, rerank, right, top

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
    assert answers("spell") == [("exact", "0"), ("not_replayable", "echo would run with another `query`; use --live")]
    assert answers("spell", live=True) == [("observed", "0"), ("observed", "1")]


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
    assert "give fetch a bypass=" in refusal("fetch")
    assert answers("fetch", live=True) == [("observed", "ah")]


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


def test_equal_lanes_keep_their_own_edges_and_their_copies_are_ambiguous():
    twin = lane("twin", "abcd")
    record(lambda query: fuse(nothing(query), left(query), void(query), twin(query)))
    assert (both("twin"), both("twin", "left"), both("void")) == ("abcd", "", "abcd")
    record(lambda query: [left(query), twin(query)][0][:])
    assert "could be a copy of left or twin" in refusal("twin")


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
    assert "echo may depend on left: its argument `query` comes from untraced code and varies" in refusal("left")
    assert both("echo") == "aebfcd"


def test_an_argument_computed_from_a_list():
    varying = lane("varying", lambda query: "abcdef"[: 2 + int(query[1:]) % 4])

    def search(query):
        found = varying(query)
        return top(right(query), k=len(found) // 2)

    record(search, n=10)
    assert "its argument `k` comes from untraced code and varies" in refusal(set={"varying.k": 1})


def test_an_argument_that_never_varied_is_assumed_only_after_enough_searches_and_an_audit_withdraws_it():
    def search(query):
        found = left(query)
        return top(right(query), k=len(found) // 2)

    change = {"left.k": 2}
    record(search, n=9)
    assert "fewer than 10 searches" in refusal(set=change)
    record(search, n=10)
    wrong = replay("run", set=change)
    assert wrong.queries[0].ranking == ["e", "f"]
    assert "The argument `k` of top was always 2, and does not depend on earlier results." in wrong.assumes
    audited = replay("run", set=change, audit=2)
    assert [(d.offline, d.live) for d in audited.audit.disagreements] == [(["e", "f"], ["e"])] * 2
    assert audited.labels == {"not_replayable": 10}
    assert "its argument `k` took another value" in refusal(set=change)


def test_a_fallback_that_some_search_took():
    patchy = lane("patchy", lambda query: "" if query == "q1" else "d")
    record(lambda query: patchy(query) or right(query), n=2)
    assert "what patchy returns may decide whether right runs" in refusal("patchy")


def test_a_fallback_that_no_search_took_is_assumed_and_an_audit_finds_it():
    record(lambda query: left(query) or right(query))
    wrong = replay("run", without="left")
    assert (wrong.queries[0].ranking, any("branch" in line for line in wrong.assumes)) == ([], True)
    assert "decides which operators run" in replay("run", without="left", audit=1).audit.disagreements[0].reason
    assert "which operators run" in refusal("left")


def test_a_copy_that_cut_in_any_search_is_an_untraced_step():
    uneven = lane("uneven", lambda query: "abcdef" if query == "q1" else "abd")
    record(lambda query: rerank(query, keep(uneven(query))[:4]), n=2)
    assert "untraced code makes the input of rerank" in refusal("keep")


def test_a_copy_is_not_trusted_with_a_longer_list_than_it_passed():
    record(lambda query: keep(left(query))[:3])
    assert "never seen to pass more than 3" in refusal("keep")
    shorter = replay("run", set={"left.k": 2})
    assert shorter.labels == {"exact": 1}
    assert any("is a copy that never cut" in line for line in shorter.assumes)


@pytest.mark.parametrize("style", ["closure", "block"])
def test_code_that_could_read_any_result_depends_on_all_before_it(style):
    def search(query):
        first = left(query)
        if style == "closure":
            return rt.operator("retrieve", name="again")(lambda: first[:1])()
        with rt.step("retrieve", name="again") as step:
            return step.output(first[:1])

    record(search)
    assert "again may depend on left" in refusal("left")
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


def test_a_cut_made_in_place_that_never_bit_is_assumed_and_an_audit_finds_it():
    def search(query):
        found = top(left(query))
        del found[3:]
        return found

    record(search)
    assert "in place" in replay("run", without="top").assumes[-2]
    audited = replay("run", without="top", audit=1)
    assert (len(audited.audit.disagreements), audited.labels) == (1, {"not_replayable": 1})


def test_hashed_ids_cannot_break_ties():
    one, two = (
        rt.operator("retrieve", name=name)(lambda query, name=name: [f"{name}@example.com"]) for name in ("zoe", "al")
    )
    record(lambda query: fuse(one(query), two(query)))
    assert "hashed" in refusal(set={"fuse.ties": "id"})
    assert answers("zoe")[0][0] == "exact"
