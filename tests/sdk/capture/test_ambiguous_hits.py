"""Hits with two cells that may be the id, or two fields that may be the score."""

import pandas as pd
import pytest

import ranktrace as rt
from ranktrace import _health
from tests.sdk.capture_support import calls, traces  # noqa: F401

# ruff: noqa: F811

TEXTS = {7: "coral reefs", 4: "the open sea", 9: "small fish"}
FRAME = pd.DataFrame({"id": [4, 9, 7], "text": [TEXTS[4], TEXTS[9], TEXTS[7]], "score": [0.5, 0.2, 0.9]})
FRAME = FRAME.sort_values("score", ascending=False)
ROWS = {
    "text and id": lambda: [(text, id) for id, text in TEXTS.items()],
    "itertuples": lambda: list(FRAME.itertuples(name=None)),
    "two columns": lambda: list(FRAME[["id", "score"]].astype({"id": str}).itertuples(name=None)),
    "a stream": lambda: (row for row in FRAME.itertuples(name=None)),
}


@pytest.fixture(autouse=True)
def unwarned(monkeypatch):
    monkeypatch.setattr(_health, "_warned", set())


def operator(kind, function, **options):
    return rt.operator(kind, name=kind, **options)(function)


@pytest.mark.parametrize("rows", ROWS.values(), ids=ROWS)
def test_rows_whose_id_nothing_shows_are_unknown(traces, caplog, rows):
    find = operator("retrieve", lambda query: rows())
    for _ in range(2):
        rt.pipeline(lambda query: list(find(query)))("q")
    assert (calls(traces[0])["retrieve"].output, traces[0].root.output, traces[0].complete) == (None, None, False)
    assert "candidates=" in caplog.messages[0]
    assert len(set(caplog.messages)) == len(caplog.messages)


@pytest.mark.parametrize("hits", [list(TEXTS), [{"id": id, "text": text} for id, text in TEXTS.items()]])
@pytest.mark.parametrize("name", ROWS)
def test_an_earlier_list_shows_which_cell_is_the_id(traces, name, hits):
    find, keep = operator("retrieve", lambda query: hits), operator("filter", lambda hits: ROWS[name]())
    rt.pipeline(lambda query: list(keep(find(query)))[:2])("q")
    scores = None if name == "text and id" else [0.9, 0.5, 0.2]
    assert calls(traces[0])["filter"].output[:2] == (["7", "4", "9"], scores)
    assert (traces[0].root.output.ids, traces[0].complete) == (["7", "4"], True)


@pytest.mark.parametrize(
    ("name", "reader"), [("text and id", lambda row: row[1]), ("itertuples", lambda row: (row[1], row[3]))]
)
def test_a_candidates_function_on_the_retriever_is_enough(traces, name, reader):
    find = operator("retrieve", lambda query: ROWS[name](), candidates=reader)
    top = operator("select", lambda hits: hits[:2])
    rt.pipeline(lambda query: top(find(query)))("q")
    assert (traces[0].root.output.ids, traces[0].complete) == (["7", "4"], True)


def test_grades_beside_the_texts_are_no_ids(traces):
    find = operator("retrieve", lambda query: [{"id": id, "text": text} for id, text in TEXTS.items()])
    grade = operator("rerank", lambda hits: [(TEXTS[4], 9), (TEXTS[9], 7), (TEXTS[7], 4)])
    rt.pipeline(lambda query: grade(find(query))[:2])("q")
    assert (traces[0].root.output[:2], traces[0].complete) == ((["4", "9"], [9, 7]), True)


def test_the_ready_operators_take_a_pair_as_id_and_score():
    assert rt.ops.threshold(5)([("Coral Sea", 7), ("Red Sea", 2)]) == [("Coral Sea", 7)]


DISTANCES = [0.12, 0.31, 0.58]


def scored(scores):
    return [{"id": id, "score": s, "distance": d} for id, s, d in zip("abc", scores, DISTANCES, strict=True)]


@pytest.mark.parametrize(
    ("scores", "reader", "recorded", "complete"),
    [
        ([4.5, 4.0, 2.5], None, DISTANCES, False),
        ([4.5, 4.0, 2.5], lambda hit: (hit["id"], hit["distance"]), DISTANCES, True),
        ([4.5, 4.0, 2.5], lambda hit: (hit["id"], hit["score"]), [4.5, 4.0, 2.5], True),
        ([4.0, 4.5, 2.5], None, DISTANCES, True),
        ([0.88, 0.69, 0.42], None, [0.88, 0.69, 0.42], True),
    ],
    ids=["both order it", "distance named", "score named", "only the distance does", "made of the distance"],
)
def test_a_score_beside_a_distance(traces, caplog, scores, reader, recorded, complete):
    find = operator("retrieve", lambda query: scored(scores), candidates=reader)
    top = operator("select", lambda hits: hits[:2])
    for _ in range(2):
        rt.pipeline(lambda query: top(find(query)))("q")
    assert [call.output.scores for call in traces[0].calls] == [recorded, recorded[:2]]
    assert (traces[0].complete, len(caplog.messages)) == (complete, int(not complete))


@pytest.mark.parametrize("before", [[None] * 3, [4.0, 4.5, 2.5]])
def test_a_reranker_s_score_beside_a_distance(traces, before):
    find, rerank = (
        operator("retrieve", lambda query: scored(before)),
        operator("rerank", lambda hits: scored([8, 3, 1])),
    )
    rt.pipeline(lambda query: rerank(find(query)))("q")
    assert ([call.output.scores for call in traces[0].calls], traces[0].complete) == ([DISTANCES, [8, 3, 1]], True)
