"""Rerankers that answer by position or with bare scores, and lists that hold only texts."""

import logging
from types import SimpleNamespace as Thing

import numpy as np
import pytest

import ranktrace as rt
from ranktrace import _health
from tests.sdk.capture_support import calls, traces  # noqa: F401

# ruff: noqa: F811

HITS = [{"id": id, "text": f"all about {id}", "score": score} for id, score in zip("abc", (3.0, 2.0, 1.0), strict=True)]
find = rt.operator("retrieve", name="find")(lambda query: [dict(hit) for hit in HITS])
GIVEN = {
    "hits": lambda hits: hits,
    "texts": lambda hits: [hit["text"] for hit in hits],
    "titled texts": lambda hits: [f"Title: {hit['text']}" for hit in hits],
    "records of text": lambda hits: [{"text": hit["text"]} for hit in hits],
    "pairs": lambda hits: [("q", hit["text"]) for hit in hits],
    "pairs as lists": lambda hits: [["q", hit["text"]] for hit in hits],
    "texts from elsewhere": lambda hits: [f"looked up {ord(hit['id'])}" for hit in hits],
}
RANKED = [(2, 0.9), (0, 0.4)]
POSITIONS = {
    "cross-encoder": [{"corpus_id": at, "score": np.float32(score).item()} for at, score in [(2, 0.875), (0, 0.375)]],
    "cohere": Thing(id="request", results=[Thing(index=at, relevance_score=s, document=None) for at, s in RANKED]),
    "jina": {"results": [{"index": at, "relevance_score": s, "document": {"text": "x y"}} for at, s in RANKED]},
    "pairs": RANKED,
    "argsort": np.array([2, 0]),
}


def run(traces, answer, given=GIVEN["hits"], then=lambda hits: [hits[2], hits[0]], find=find, **options):
    rerank = rt.operator("rerank", name="rerank", **options)(lambda query, hits: answer)

    @rt.pipeline
    def search(query):
        hits = find(query)
        assert rerank(query, given(hits)) is answer
        return then(hits)

    search("q")
    return calls(traces[-1])["rerank"]


@pytest.fixture(autouse=True)
def unwarned(monkeypatch):
    monkeypatch.setattr(_health, "_warned", set())


@pytest.mark.parametrize("given", GIVEN)
@pytest.mark.parametrize("answer", POSITIONS)
def test_positions_are_recorded_as_the_input_s_ids(traces, given, answer):
    call = run(traces, POSITIONS[answer], GIVEN[given])
    assert (call.received[0].ids, call.output.ids, call.dropped) == (["a", "b", "c"], ["c", "a"], {"b"})
    assert call.output.scores == {"cross-encoder": [0.875, 0.375], "argsort": None}.get(answer, [0.9, 0.4])
    assert traces[0].complete


@pytest.mark.parametrize("given", GIVEN)
@pytest.mark.parametrize("answer", [[0.5, 0.25, 1.0], np.float32([0.5, 0.25, 1.0]), np.array([[0.5], [0.25], [1.0]])])
def test_bare_scores_keep_the_input_s_order(traces, given, answer):
    call = run(traces, answer, GIVEN[given])
    assert (call.output[:2], call.dropped, traces[0].complete) == ((["a", "b", "c"], [0.5, 0.25, 1.0]), set(), True)


@pytest.mark.parametrize(
    ("answer", "ids", "scores"),
    [
        ([3, 1], ["c", "a"], None),
        ([3, 0, 7], ["a", "b", "c"], [3.0, 0.0, 7.0]),
        ([1, 0, 2], ["a", "b", "c"], [1.0, 0.0, 2.0]),
        ([2, 0, 1], ["c", "a", "b"], None),
    ],
)
def test_whole_numbers_are_what_the_next_list_shows_them_to_be(traces, answer, ids, scores):
    assert run(traces, answer).output[:2] == (ids, scores)


def test_numbered_documents_are_told_from_positions(traces):
    numbered = rt.operator("retrieve", name="find")(lambda query: [{"id": n, "text": f"no {n}"} for n in (1, 2, 0)])
    answer = [{"corpus_id": 2, "score": 0.9}, {"corpus_id": 0, "score": 0.4}]
    assert run(traces, answer, find=numbered).output.ids == ["0", "1"]
    assert run(traces, answer, find=numbered, then=lambda hits: hits[1:]).output.ids == ["2", "0"]
    assert run(traces, [(2, 0.9), (0, 0.4)], find=numbered, then=lambda hits: []).output.ids == ["2", "0"]
    assert run(traces, answer, find=numbered, then=lambda hits: []).output is None


def test_a_hit_s_own_index_is_no_position(traces):
    assert run(traces, [HITS[2] | {"index": 0}, HITS[0] | {"index": 1}]).output.ids == ["c", "a"]


def test_two_candidates_with_one_text_stay_two(traces):
    twins = rt.operator("retrieve", name="find")(lambda query: [{"id": id, "text": "the same"} for id in "abc"])
    assert run(traces, POSITIONS["cohere"], GIVEN["texts"], find=twins).output.ids == ["c", "a"]


def test_texts_that_come_back_are_their_candidates(traces):
    call = run(traces, [("all about c", 0.9), ("all about a", 0.4)], GIVEN["texts"])
    assert call.output[:2] == (["c", "a"], [0.9, 0.4])


def test_the_texts_of_a_slice(traces):
    call = run(traces, [0.1, 0.9], lambda hits: GIVEN["texts"](hits[1:]), lambda hits: [hits[2]])
    assert call.output[:2] == (["b", "c"], [0.1, 0.9])


@pytest.mark.parametrize("cut", [lambda rows: rows, lambda rows: rows[:1]])
def test_positions_that_the_pipeline_returns(traces, cut):
    rows = POSITIONS["cross-encoder"]
    run(traces, rows, then=lambda hits: cut(rows))
    assert traces[0].ranking.ids == cut(["c", "a"])


@pytest.mark.parametrize(
    "options",
    [
        {"answer": POSITIONS["cohere"], "given": GIVEN["texts from elsewhere"], "then": lambda hits: hits[:2]},
        {"answer": [{"index": 7, "score": 0.9}]},
        {"answer": [{"index": 0, "score": 0.9, "document": {"text": "all about b"}}]},
        {"answer": [{"id": "x"}, {"id": "y"}]},
    ],
)
def test_what_cannot_be_matched_is_said_once_and_drops_nothing(traces, caplog, options):
    with caplog.at_level(logging.WARNING, "ranktrace"):
        found = [run(traces, **options) for _ in range(2)]
    assert [(call.dropped, trace.complete) for call, trace in zip(found, traces, strict=True)] == [(None, False)] * 2
    assert [record.message for record in caplog.records if "candidates=" in record.message] == [caplog.messages[0]]


@pytest.mark.parametrize(
    "reader",
    [
        lambda result, hits: [hits[at] for at in result["best"]],
        lambda result, given, k=1: [given[at] for at in result["best"]],
    ],
)
def test_a_reader_may_ask_for_the_input(traces, reader):
    call = run(traces, {"best": [2, 0]}, candidates=reader)
    assert (call.output.ids, traces[0].complete) == (["c", "a"], True)


def test_a_reader_asks_only_for_what_there_is():
    with pytest.raises(TypeError, match="no argument 'docs'"):
        rt.operator("rerank", candidates=lambda result, docs, more: result)(lambda query, hits: hits)


def test_a_mask(traces):
    keep = rt.operator("filter", name="keep")(lambda hits: [True, False, True])
    rt.pipeline(lambda query: keep(find(query)) and [])("q")
    assert calls(traces[0])["keep"].output.ids == ["a", "c"]


@pytest.mark.parametrize(
    "chunks",
    [[{"id": "1", "doc_id": "a"}, {"id": "2", "metadata": {"parent_id": "a"}}], ["a#1", "a#2"]],
)
def test_chunks_keep_their_parents(traces, chunks):
    documents = rt.operator("select", name="documents")(lambda hits: ["a"])
    rt.pipeline(lambda query: documents(rt.operator("retrieve", name="chunks")(lambda query: chunks)(query)))("q")
    assert (list(traces[0].parents.values()), traces[0].complete) == (["a", "a"], True)


def test_a_parent_is_redacted_as_an_id_is(traces):
    chunks = rt.operator("retrieve", name="chunks")(lambda query: [{"id": "1", "parent_id": "inbox/ann@example.com"}])
    rt.pipeline(lambda query: chunks(query))("q")
    assert traces[0].parents["1"].startswith("hash:")


def test_chunks_that_are_numbered_within_their_documents_are_not_taken_for_one(traces, caplog):
    chunks = rt.operator("retrieve", name="chunks")(lambda query: [{"chunk_id": 0, "doc_id": id} for id in "ab"])
    rt.pipeline(lambda query: chunks(query))("q")
    assert (traces[0].parents, traces[0].complete) == ({}, False)
    assert "candidates=" in caplog.text


@pytest.mark.parametrize(
    ("field", "shown", "expected"),
    [("score", [1, 0], "ba"), ("score", [2, 1], "cb"), ("relevance_score", [1, 0], "cb")],
)
def test_an_index_counts_from_one_if_the_next_list_shows_so(traces, field, shown, expected):
    answer = [{"index": 2, field: 0.9}, {"index": 1, field: 0.4}]
    assert run(traces, answer, then=lambda hits: [hits[at] for at in shown]).output.ids == list(expected)


@pytest.mark.parametrize("answer", ["pairs", "argsort"])
def test_positions_that_are_ids_as_well(traces, answer):
    numbered = rt.operator("retrieve", name="find")(lambda query: [{"id": n} for n in (1, 2, 0)])
    assert run(traces, POSITIONS[answer], find=numbered).output.ids == ["0", "1"]
    assert run(traces, POSITIONS[answer], find=numbered, then=lambda hits: hits[1:]).output.ids == ["2", "0"]


def test_texts_that_were_numbered_for_the_reranker(traces):
    answer = [{"id": at, "text": HITS[at]["text"], "score": score} for at, score in RANKED]
    call = run(traces, answer, lambda hits: [{"id": at, "text": hit["text"]} for at, hit in enumerate(hits)])
    assert (call.output[:2], call.dropped) == ((["c", "a"], [0.9, 0.4]), {"b"})


def test_the_starts_of_texts_in_another_order(traces):
    long = rt.operator("retrieve", name="find")(lambda query: [{"id": id, "text": f"{id} is " * 9} for id in "abc"])
    call = run(traces, {"scores": [0.1, 0.9]}, lambda hits: [hit["text"][:20] for hit in hits[:0:-1]], find=long)
    assert call.output[:2] == (["c", "b"], [0.1, 0.9])


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("field", "added", "order"),
    [("model_score", [0.9, 0.5, 0.2], "abc"), ("rerank_score", [0.5, 0.2, 0.9], "abc"), ("ce", [0.5, 0.2, 0.9], "cab")],
)
def test_the_score_that_a_reranker_adds_is_its_own(traces, in_place, field, added, order):
    @rt.operator("rerank")
    def rerank(query, hits):
        hits = hits if in_place else [dict(hit) for hit in hits]
        for hit, score in zip(hits, added, strict=True):
            hit[field] = score
        return sorted(hits, key=lambda hit: order.index(hit["id"]))

    rt.pipeline(lambda query: rerank(query, find(query))[:2])("q")
    expected = [added["abc".index(id)] for id in order]
    assert (calls(traces[0])["rerank"].output.scores, traces[0].ranking.scores) == (expected, expected[:2])


def test_a_field_that_the_hits_came_with_is_not_the_reranker_s(traces):
    rated = rt.operator("retrieve", name="find")(lambda query: [hit | {"quality_score": 0.5} for hit in HITS])
    rerank = rt.operator("rerank", name="rerank")(lambda hits: [dict(hit) for hit in hits])
    rt.pipeline(lambda query: rerank(rated(query)))("q")
    assert calls(traces[0])["rerank"].output.scores == [3.0, 2.0, 1.0]


@pytest.mark.parametrize(("field", "complete"), [("hits", True), ("reranked", False)])
def test_a_state_that_keeps_the_input_beside_the_output(traces, field, complete):
    rerank = rt.operator("rerank")(lambda state: state | {field: state["hits"][:0:-1]})
    rt.pipeline(lambda query: rerank({"hits": find(query)})[field])("q")
    assert traces[0].complete is complete


def test_an_operator_that_returns_no_list_is_named(traces, caplog):
    in_place = rt.operator("rerank", name="in_place")(lambda hits: hits.reverse())
    with caplog.at_level(logging.WARNING):
        _health._warned.clear()
        rt.pipeline(lambda query: in_place(hits := find(query)) or hits)("q")
    assert "in_place" in caplog.text and not traces[0].complete
