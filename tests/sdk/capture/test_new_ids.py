"""Candidates that get other ids on the way, and the parents that a `candidates=` function gives."""

import pytest

import ranktrace as rt
from ranktrace import _health
from tests.sdk.capture_support import calls, traces  # noqa: F401

# ruff: noqa: F811

ROWS = [(7, 0.91), (4, 0.51)]
PARENTS = {"7": "doc-7", "4": "doc-4"}


def index(rows, name="index"):
    return rt.operator("retrieve", name=name)(lambda query: list(rows))


def named(rows, prefix="doc"):
    return [(f"{prefix}-{row}", score) for row, score in rows]


def outcome(traces, search):
    rt.pipeline(search)("q")
    return {id: each["parent"] for id, each in (traces[0].documents or {}).items()}, traces[0].complete


def expand(function):
    return rt.operator("expand", name="lookup")(function)


top = rt.operator("select", name="top")(lambda hits: hits[:1])
fuse = rt.operator("fuse", name="fuse")(lambda *lanes: [hit for lane in lanes for hit in lane])
WAYS = {
    "an expand": lambda rows: lambda query: expand(named)(rows(query)),
    "a select": lambda rows: lambda query: rt.operator("select")(named)(rows(query)),
    "in another order": lambda rows: lambda query: expand(lambda hits: named(hits)[::-1])(rows(query)),
    "code before the result": lambda rows: lambda query: named(rows(query)),
    "code before an operator": lambda rows: lambda query: top(named(rows(query))),
    "a retriever round the index": lambda rows: rt.operator("retrieve")(lambda query: named(rows(query))),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_new_ids_with_the_same_scores_are_the_parents_of_the_old(traces, way):
    assert outcome(traces, way(index(ROWS))) == (PARENTS, True)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_rows_with_one_score_cannot_be_told_apart(traces, way):
    assert outcome(traces, way(index([*ROWS, (2, 0.3), (9, 0.3)]))) == (PARENTS, False)


def test_a_row_that_was_cut_before_may_have_been_any_document(traces):
    assert outcome(traces, lambda query: expand(named)(top(index(ROWS)(query)))) == ({"7": "doc-7"}, False)


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [("doc", (PARENTS | {"9": "doc-9"}, True)), ("faq", ({"4": "doc-4", "9": "faq-9"}, False))],
)
def test_two_indexes_may_number_their_rows_alike_or_not(traces, prefix, expected):
    lookup, other = expand(named), index([(7, 3.7), (9, 2.2)], "other")
    assert outcome(traces, lambda query: fuse(lookup(index(ROWS)(query)), lookup(other(query), prefix))) == expected


@pytest.mark.parametrize("new", [["doc-7", "doc-4"], [(4, 0.91), (12, 0.51)]], ids=["no scores", "numbers of both"])
def test_new_ids_that_cannot_be_matched(traces, new):
    assert outcome(traces, lambda query: expand(lambda hits: new)(index(ROWS)(query))) == ({}, False)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((1, 1 / 2, 1 / 3), (1, 1 / 2)),
        ((0.9, 0.8, 0.7), (0.9, 0.8)),
        ((0.91, 0.51), (0.91, 0.91)),
        ((0.91, 0.51), (0.3, 0.2)),
    ],
)
def test_related_documents_are_not_the_same_ones(traces, old, new):
    related = expand(lambda hits: list(zip("xyz", new, strict=False)))
    assert outcome(traces, lambda query: related(index(zip("abc", old, strict=False))(query))) == ({}, True)


SLUGS = {"a": "reefs", "b": "tides", "c": "kelp"}
RENAMES = {
    "no scores": lambda hits: [SLUGS[id] for id, _ in hits],
    "ranks": lambda hits: [(SLUGS[id], 1 / rank) for rank, (id, _) in enumerate(hits, 1)],
}
PLACES = {
    "an expand": lambda rename, hits: top(expand(rename)(hits)),
    "between operators": lambda rename, hits: top(rename(hits)),
    "before the result": lambda rename, hits: rename(hits),
    "one of two lanes": lambda rename, hits: fuse(rename(hits), index([("z", 2.2)], "other")("q")),
}
lettered = index([("a", 0.91), ("b", 0.51), ("c", 0.43)])


@pytest.mark.parametrize("rename", RENAMES.values(), ids=RENAMES)
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_text_ids_that_are_renamed_without_their_scores(traces, caplog, monkeypatch, place, rename):
    monkeypatch.setattr(_health, "_warned", set())
    for _ in range(2):
        assert outcome(traces, lambda query: place(rename, lettered(query))) == ({}, False)
    assert ["parent_id" in message for message in caplog.messages] == [True]


def test_renamed_hits_are_followed_by_their_texts(traces):
    find = index([{"id": id, "text": f"all about {slug}"} for id, slug in SLUGS.items()])
    rename = expand(lambda hits: [{**hit, "id": SLUGS[hit["id"]]} for hit in reversed(hits)])
    assert outcome(traces, lambda query: rename(find(query))) == (SLUGS, True)


@pytest.mark.parametrize("more", [expand(lambda hits: list("xyz")), lambda hits: list("xyz")])
def test_a_list_that_goes_on_beside_the_new_one_was_not_renamed(traces, more):
    assert outcome(traces, lambda query: fuse(hits := lettered(query), more(hits))) == ({}, True)


def chunk(row):
    return {"id": row[0], "score": row[1], "parent_id": f"doc-{row[0]}"}


def streamed(query):
    yield from ROWS


@pytest.mark.parametrize(
    ("function", "reader"),
    [
        (lambda query: ROWS, chunk),
        (lambda query: {"rows": ROWS}, lambda answer: list(map(chunk, answer["rows"]))),
        (lambda query: ROWS, lambda answer, query: list(map(chunk, answer))),
        (streamed, chunk),
    ],
)
def test_parents_that_a_candidates_function_gives(traces, function, reader):
    find = rt.operator("retrieve", candidates=reader)(function)
    assert outcome(traces, lambda query: list(find(query)) and ROWS) == (PARENTS, True)


@pytest.mark.parametrize("part", [lambda batch: batch[0], lambda batch: batch[0][:2]])
def test_the_list_within_a_batch_whose_reader_asks_for_an_argument(traces, part):
    dense = rt.operator("retrieve", candidates=lambda batch, query: [(row, score) for row, score in batch[0]])(
        lambda query: [list(ROWS)]
    )
    assert outcome(traces, lambda query: top(part(dense(query)))) == ({}, True)
    assert calls(traces[0])["top"].received[0][:2] == (["7", "4"], [0.91, 0.51])
