"""Real pipelines, recorded by the SDK, with the blame that reading their code gives."""

import random
from collections import Counter

import pytest

import ranktrace as rt
from ranktrace._lineage import Ranking
from ranktrace._session import Session
from ranktrace_evaluation.diagnosis.explain import explanation
from ranktrace_evaluation.metrics import Judgments
from ranktrace_evaluation.runs import JudgedQuery


def lane(name, ids, kind="retrieve"):
    return rt.operator(kind, name=name)(lambda query: list(ids))


def without(name, ids):
    return rt.operator("filter", name=name)(lambda hits: [hit for hit in hits if hit not in ids])


@rt.operator("fuse")
def merge(*lanes, k=100):
    return list(dict.fromkeys(hit for hits in lanes for hit in hits))[:k]


@rt.operator("rerank")
def flip(hits):
    return hits[::-1]


@rt.operator("rewrite")
def reword(query, hits):
    return f"{query} again"


@rt.operator("filter")
def broken(hits):
    raise RuntimeError("no service")


left, right = lane("left", "abcd"), lane("right", "wxyz")


def record(search):
    with Session() as session:
        return session.record(search, ("q",), {}, query="q")


def explained(search, relevant, *, edit=lambda trace: trace, aliases=None, **options):
    trace = edit(record(search))
    judgments = Judgments(dict.fromkeys(relevant, 1), aliases or {})
    return explanation(JudgedQuery("q1", trace, judgments, error=trace.root and trace.root.error), **options)


def blame(result):
    labels = {operator.name: operator.label for operator in result.operators}
    return {lost.id: labels.get(lost.operator, lost.cause) for lost in result.lost}


def operator(result, name):
    return next(operator for operator in result.operators if operator.name == name)


def edit_call(name, **changes):
    return lambda t: t._replace(calls=tuple(c._replace(**changes) if c.name == name else c for c in t.calls))


def test_each_lost_document_names_its_operator():
    result = explained(lambda q: without("acl", "b")(merge(left(q), right(q), k=6)), "abzn")
    assert {lost.id: lost.operator for lost in result.lost} == {"b": "acl", "z": "merge", "n": None}
    assert operator(result, "merge").present == {"a": 1, "b": 2}
    assert operator(result, "merge").dropped == {"z": 4}
    assert result.lost[1].account == (
        "Document z was dropped by merge, which got it from right at rank 4 and kept 6 of 8; only right found it."
    )
    assert result.summary == (
        "1 of the 4 relevant documents is in the top 10: "
        "1 was dropped by acl, 1 was dropped by merge (found only by right) and 1 was never retrieved."
    )


def test_a_document_that_comes_back_is_lost_by_whoever_dropped_it_last():
    def search(q):
        kept = without("early", "bc")(left(q))
        return without("late", "b")(merge(kept, lane("hop", "cb")(reword(q, kept))))

    result = explained(search, "bc")
    assert operator(result, "hop").recovered == ("c", "b")
    assert blame(result) == {"b": "late"}


def test_below_k_is_not_lost():
    result = explained(lambda q: flip(left(q)), "a", k=2)
    assert not result.lost
    assert (
        result.summary == "The one relevant document, a, was delivered at rank 4, below the top 2; "
        "flip had moved it down to rank 4, from rank 1 in left."
    )


def discarded_lane(q):
    right(q)
    return flip(left(q))


def discarded_rerank(q):
    hits = left(q)
    without("acl", "ad")(hits)
    return hits[:2]


def second_hop(q):
    return right(reword(q, left(q)))


def peek(q):
    hits = left(q)
    kept = without("acl", "d")(hits)
    reword(q, hits[:1])
    return kept


def side_branch(q):
    hits = left(q)
    kept = without("acl", "d")(hits)
    reword(q, without("seeds", "bcd")(hits))
    return kept


def top_up(q):
    hits = left(q)
    return [*without("acl", "ad")(hits), hits[0]]


@pytest.mark.parametrize(
    ("search", "relevant", "expected"),
    [
        (lambda q: flip(left(q)[:2]), "d", {"d": "untraced code before flip"}),
        (lambda q: flip(left(q))[:2], "a", {"a": "untraced code before the result"}),
        (lambda q: flip(left(q)[:0]), "a", {"a": "untraced code before flip"}),
        (lambda q: flip(without("acl", "d")(left(q))[:2]), "cd", {"c": "untraced code before flip", "d": "acl"}),
        (
            lambda q: merge(left(q)[:1], right(q)[:3], k=3),
            "by",
            {"b": "untraced code between left and merge", "y": "merge"},
        ),
        (lambda q: flip((left(q) + right(q))[:6]), "z", {"z": "untraced code before flip"}),
        (lambda q: flip((left(q) + right(q))[:3]), "dw", dict.fromkeys("dw", "untraced code before flip")),
        (discarded_lane, "w", {"w": "untraced code after right"}),
        (discarded_rerank, "cd", dict.fromkeys("cd", "untraced code before the result")),
        (second_hop, "a", {"a": "untraced code after left"}),
        (peek, "d", {"d": "acl"}),
        (side_branch, "d", {"d": "acl"}),
        (top_up, "d", {"d": "acl"}),
    ],
)
def test_untraced_code_takes_its_own_blame_and_no_other(search, relevant, expected):
    assert blame(explained(search, relevant)) == expected


def test_a_cut_that_did_not_bite_is_no_step():
    assert [op.name for op in explained(lambda q: flip(left(q)[:20]), "a").operators] == ["left", "flip"]


@pytest.mark.parametrize(
    ("kind", "found"), [("expand", "mn"), ("retrieve", "mn"), ("expand", "ma"), ("retrieve", "ma")]
)
@pytest.mark.parametrize("join", [merge, lambda hits, more: hits + more])
def test_an_operator_that_only_adds_does_not_drop_its_inputs(kind, found, join):
    more = rt.operator(kind, name="more")(lambda hits: list(found))

    def search(q):
        hits = left(q)
        return without("acl", "b")(join(hits, more(hits)))

    result = explained(search, "bc")
    assert blame(result) == {"b": "acl"}
    assert [op.name for op in result.operators if op.dropped] == ["acl"]


def test_an_expander_that_passes_on_some_of_its_inputs_drops_the_rest():
    grow = rt.operator("expand", name="grow")(lambda hits: [*hits[:2], "m"])
    assert blame(explained(lambda q: grow(left(q)), "d")) == {"d": "grow"}


def test_an_enclosing_operator_is_not_blamed_for_a_nested_one():
    @rt.operator("rerank")
    def outer(hits):
        return flip(without("inner", "a")(hits))[:1]

    result = explained(lambda q: outer(left(q)[:3]), "abd")
    assert blame(result) == {"a": "inner", "b": "untraced code inside outer", "d": "untraced code before outer"}
    assert not operator(result, "outer").dropped
    assert operator(result, "inner").parent == "outer"


def test_an_operator_that_nests_only_text_answers_for_itself():
    @rt.operator("rerank")
    def outer(query, hits):
        reword(query, hits)
        return hits[:2]

    assert blame(explained(lambda q: outer(q, left(q)), "d")) == {"d": "outer"}


def test_a_generator_drops_nothing_and_its_input_is_the_result():
    answer = rt.operator("generate", name="answer")(lambda query, hits: "It is so.")
    result = explained(lambda q: answer(q, left(q)[:2]), "ad")
    assert [op.kind for op in result.operators] == ["retrieve", "untraced", "generate"]
    assert blame(result) == {"d": "untraced code before answer"}


def test_equal_lanes_are_ambiguous_and_a_chain_of_equal_lists_is_not():
    twins = explained(lambda q: merge(list(left(q)), list(lane("twin", "abcd")(q)), k=2), "d")
    assert [source.alternatives for source in operator(twins, "merge").inputs] == [("left",), ("left",)]
    assert [op.name for op in twins.operators] == ["left", "twin", "merge"]
    assert twins.notes == ("left and twin returned the same list; merge may have had either.",)
    chain = explained(lambda q: flip(list(without("acl", "")(left(q)))), "d")
    assert [(source.operator, source.alternatives) for source in operator(chain, "flip").inputs] == [("acl", ())]


def test_a_failed_search_drops_nothing():
    result = explained(lambda q: broken(left(q)), "a")
    assert [(lost.operator, lost.cause, lost.at) for lost in result.lost] == [(None, "error", "broken")]
    assert not any(op.dropped for op in result.operators)
    assert result.summary == "This search failed in broken: RuntimeError: no service."


def test_a_failure_that_ends_a_sentence_gets_no_second_stop():
    def search(q):
        raise OSError("is the index built?")

    assert explained(search, "a").summary.endswith("OSError: is the index built?")


def test_a_caught_failure_is_an_error_and_not_a_drop():
    def search(q):
        try:
            return broken(left(q))
        except RuntimeError:
            return without("acl", "w")(right(q))

    assert blame(explained(search, "aw")) == {"a": "error", "w": "acl"}


def test_a_list_that_is_cut_short_in_the_record_proves_no_drop():
    def shorten(trace):
        short = Ranking(["d", "c"], omitted=2)
        return edit_call("acl", received=(short,))(edit_call("flip", output=short)(trace))

    result = explained(lambda q: without("acl", "a")(flip(left(q))), "a", edit=shorten)
    assert [(lost.operator, lost.cause, lost.at) for lost in result.lost] == [(None, "unknown", "acl")]
    assert not any(op.dropped for op in result.operators)


@pytest.mark.parametrize("missing", ["left", "acl", "flip", "root"])
def test_a_missing_span_proves_no_loss(missing):
    def remove(trace):
        calls = tuple(call for call in trace.calls if call.name != missing)
        return trace._replace(calls=calls, root=None if missing == "root" else trace.root)

    result = explained(lambda q: flip(without("acl", "a")(left(q))[:2]), "adn", edit=remove)
    assert blame(result) == dict.fromkeys("adn", "unknown")
    assert not result.complete
    assert result.notes


def test_lanes_that_reach_an_operator_unseen_are_not_called_discarded():
    def search(q):
        hits = left(q)
        return rt.operator("rerank", name="closed")(lambda: hits[:2])()

    assert blame(explained(search, "d")) == {"d": "unknown"}


def test_a_document_survives_while_any_of_its_chunks_does():
    result = explained(
        lambda q: without("late", "b")(without("early", "a")(left(q))), "D", aliases={"a": "D", "b": "D"}
    )
    assert blame(result) == {"D": "late"}
    assert not operator(result, "early").dropped


def test_doc_follows_an_unjudged_document():
    result = explained(lambda q: without("acl", "c")(left(q)), "a", doc="c")
    assert [(lost.id, lost.operator, lost.grade) for lost in result.lost] == [("c", "acl", None)]
    assert result.summary == "Document c was dropped by acl, which got it from left at rank 3 and kept 3 of 4."


def test_doc_is_hashed_as_the_trace_was():
    passage = "the quick brown fox jumps over the dog"
    result = explained(lambda q: without("acl", [passage])(lane("one", [passage, "b"])(q)), "", doc=passage)
    assert result.lost[0].id.startswith("hash:")
    assert result.lost[0].operator == "acl"


def test_doc_is_matched_to_a_hashed_id_that_only_a_recorded_cut_has():
    passage = "the quick brown fox jumps over the dog"
    [hashed] = explained(lane("one", [passage]), "", doc=passage).ranking
    cut = edit_call("one", cut=Ranking([hashed.id]))
    result = explained(lane("one", ["another passage, long enough to be hashed"]), "", doc=passage, edit=cut)
    assert [(each.id, each.cause) for each in result.lost] == [(hashed.id, "never_retrieved")]


def test_random_pipelines_blame_whoever_really_dropped_each_document():
    """The oracle notes every loss as the pipeline runs. Lanes are disjoint, so each document is lost once."""
    seen = Counter()
    for seed in range(400):
        chance, truth = random.Random(seed), {}

        def search(q, chance=chance, truth=truth):
            def stages(hits, prefix):
                for n in range(chance.randrange(4)):
                    kept = chance.sample(hits, len(hits) * 3 // 4)
                    name = chance.choice([f"{prefix}{n}", f"{prefix}{n}", "untraced"])
                    if name == "untraced":
                        kept = [hit for hit in hits if hit in kept] if chance.random() < 0.5 else hits[: len(kept)]
                    else:
                        kept = rt.operator("rerank", name=name)(lambda hits, kept=kept: kept)(hits)
                    truth.update(dict.fromkeys(set(hits) - set(kept), name))
                    hits = kept
                return hits

            lanes = [stages(lane(name, [f"{name}{n}" for n in range(40)])(q), f"{name}_") for name in "ab"]
            return stages(merge(*lanes) if chance.random() < 0.5 else lanes[0] + lanes[1], "last")

        result = explained(search, [f"{name}{n}" for name in "ab" for n in range(40)])
        assert {lost.id: (lost.operator or "").partition("#")[0] for lost in result.lost} == truth, seed
        seen.update(name == "untraced" for name in truth.values())
    assert min(seen[True], seen[False]) > 1000


def head_and_tail(rerank):
    def search(q):
        hits = left(q)
        return rerank(hits[:2]) + hits[2:]

    return search


@pytest.mark.parametrize(
    ("search", "did"),
    [
        (lambda q: left(q)[:3] + lane("near", "cbxy")(q)[:2], ["joined the first 3 of left and the first 2 of near"]),
        (lambda q: left(q) + right(q)[:1], ["joined left and the first 1 of right"]),
        (head_and_tail(flip), ["kept the first 2 of left", "joined flip and 2 of left from rank 3"]),
        (head_and_tail(rt.operator("rerank", name="same")(lambda hits: list(hits))), ["kept the first 2 of left"]),
    ],
)
def test_joined_slices_are_told_as_such(search, did):
    result = explained(search, "abc")
    assert [each.did for each in result.operators if each.did] == did
    assert not result.lost
    assert not any(each.recovered for each in result.operators)


@rt.operator("retrieve")
def down(query):
    raise TimeoutError


def or_nothing(find, query):
    try:
        return find(query)
    except TimeoutError:
        return []


@pytest.mark.parametrize(
    ("other", "diagnosis"),
    [
        (right, "one_lane"),
        (lane("empty", ""), "one_lane"),
        (lambda q: or_nothing(down, q), "cut_by_fusion"),
        (lambda q: [], "cut_by_fusion"),
    ],
)
def test_only_a_lane_that_answered_can_have_missed_a_document(other, diagnosis):
    [lost] = explained(lambda q: merge(left(q), other(q), k=2), "d").lost
    assert (lost.operator, lost.diagnosis) == ("merge", diagnosis)


def test_a_failed_lane_s_empty_list_drops_nothing_of_another_lane():
    def search(q):
        unused = right(q)
        return (merge(left(q), or_nothing(down, q)) + unused)[:2]

    assert blame(explained(search, "w")) == {"w": "untraced code before the result"}


@pytest.mark.parametrize(("doc", "cause"), [("a", "delivered"), ("b", "dropped"), ("z", "never_retrieved")])
def test_one_document_is_followed_through_code_that_maps_every_chunk_by_its_key(doc, cause):
    chunks = lane("chunks", ["a#1", "b#1", "a#2"])
    result = explained(lambda q: [chunks(q)[0][0]], "z", aliases={"a#1": "a", "a#2": "a", "b#1": "b"}, doc=doc)
    assert result.documents[0].cause == cause
    assert result.operators[-1].did == "mapped the chunks of chunks to their documents and kept the first 1"


def test_a_batch_of_which_nothing_is_kept_went_where_the_other_batches_did():
    letters = lane("letters", "abcdef")
    score = rt.operator("rerank", name="score")(lambda hits: [(hit, float(ord(hit))) for hit in hits[::-1]])

    def search(q):
        hits = letters(q)
        return sorted((hit for start in (0, 2, 4) for hit in score(hits[start : start + 2])), reverse=True)[:3]

    result = explained(search, "ab")
    assert blame(result) == dict.fromkeys("ab", "untraced code before the result")
    assert [each.did for each in result.operators if each.did][:3] == [
        "kept the first 2 of letters",
        "kept 2 of letters from rank 3",
        "kept 2 of letters from rank 5",
    ]


@rt.operator("retrieve")
def passages(query):
    return [{"id": f"p{n}", "parent_id": parent} for n, parent in enumerate("abac")]


@rt.operator("retrieve")
def fetch(ids):
    return [{"id": id} for id in ids if id != "b"]


@pytest.mark.parametrize(
    ("search", "did"),
    [
        (lambda q: fetch(left(q)[:2]), "kept the first 2 of left"),
        (
            lambda q: fetch([hit["parent_id"] for hit in passages(q)[:2]]),
            "mapped the chunks of passages to their documents and kept the first 2",
        ),
    ],
)
def test_a_retriever_that_looks_up_earlier_hits_by_id_was_given_them(search, did):
    result = explained(search, "abc")
    assert blame(result) == {"b": "fetch", "c": "untraced code before fetch"}
    assert [each.did for each in result.operators if each.did] == [did]


def test_ids_that_only_narrow_a_query_are_no_input():
    within = rt.operator("retrieve", name="within")(lambda query, among: ["z"])
    assert not operator(explained(lambda q: merge(left(q), within(q, ["a"])), "a"), "within").inputs


@rt.operator("fuse")
def first_of_each(*lanes):
    return [hits[0] for hits in lanes]


@pytest.mark.parametrize(
    ("search", "relevant", "cause"),
    [
        (lambda q: [hit["parent_id"] for hit in passages(q)], "b", "replaced"),
        (lambda q: [hit["parent_id"] for hit in passages(q)], ["p1"], "dropped"),
        (lambda q: first_of_each(passages(q), lane("titles", "b")(q)), "b", "dropped"),
    ],
)
def test_a_chunk_that_gave_way_to_its_parent_is_dropped_only_if_it_is_what_was_judged(search, relevant, cause):
    [chunk] = explained(search, relevant, doc="p1").documents
    assert chunk.cause == cause
    assert ("replaced by its parent" in chunk.account) == (chunk.operator != "first_of_each")


@rt.operator("fuse")
def backwards(*lanes):
    return list(dict.fromkeys(hit for hits in lanes for hit in hits))[::-1]


@pytest.mark.parametrize("k", [1, 2, 3, 10])
def test_a_document_that_fusion_put_below_a_cut_is_put_down_to_the_fusion(k):
    """Whether the cut is longer or shorter than k."""
    result = explained(lambda q: flip(backwards(left(q), lane("same", "abcd")(q))[:2]), "b", k=k)
    [lost] = result.lost
    assert (lost.operator, lost.diagnosis, lost.by) == ("untraced", "cut_by_fusion", "backwards")
    assert "backwards had moved it down to rank 3, from rank 2 in left and rank 2 in same" in lost.account


def test_the_fusion_is_named_too_where_only_one_lane_found_the_document():
    [lost] = explained(lambda q: backwards(left(q), right(q))[:2], "a", k=2).lost
    assert (lost.diagnosis, lost.by) == ("one_lane", "left")
    assert "backwards had moved it down to rank 8, from rank 1 in left" in lost.account


def test_a_reranker_is_blamed_for_a_cut_just_where_the_document_would_have_passed_without_it():
    chance = random.Random(0)
    for _ in range(40):
        order, kept = chance.sample("abcdefgh", 8), chance.randrange(1, 8)
        rerank = rt.operator("rerank", name="rerank")(lambda hits, order=order: list(order))

        def search(query, rerank=rerank, kept=kept):
            return rerank(lane("bm25", "abcdefgh")(query))[:kept]

        lost = explained(search, "abcdefgh", k=8).lost
        assert {each.id for each in lost if each.by == "rerank"} == set("abcdefgh"[:kept]) - set(order[:kept])


def test_a_reranker_is_not_blamed_for_what_a_later_step_moved_down():
    keep = rt.operator("rerank", name="keep")(lambda hits: list(hits))
    turn = rt.operator("select", name="turn")(lambda hits: hits[::-1])
    [document] = explained(lambda q: turn(keep(left(q))), "a", k=2).documents
    assert (document.diagnosis, document.by) == ("below_k", None)
