"""Of a hit's several scores, the one that orders the list is recorded."""

import random
from types import SimpleNamespace

import pandas as pd
import pytest

import ranktrace as rt
from ranktrace._candidates.fields import with_score
from ranktrace._candidates.shapes import read, unchanged
from ranktrace.testing import capture

NEW, OLD = [0.9, 0.5, 0.2], [0.1, 0.3, 0.2]
NAMED = {
    "relevance_score": lambda old, new: {"score": old, "relevance_score": new},
    "rerank_score": lambda old, new: {"score": old, "rerank_score": new},
    "in the metadata": lambda old, new: {"score": old, "metadata": {"rerank_score": new}},
    "a fusion's": lambda old, new: {"score": old, "rrf_score": new},
    "Azure": lambda old, new: {"@search.score": old, "@search.reranker_score": new},
    "Typesense": lambda old, new: {"document": {"score": old}, "text_match": new},
    "Meilisearch": lambda old, new: {"score": old, "_rankingScore": new},
    "a product's own": lambda old, new: {"score": new, "metadata": {"score": old, "quality_score": old}},
}
ORDERED = {
    "any name": lambda old, new: {"score": old, "myModelScore": new},
    "sorted back": lambda old, new: {"score": new, "rerank_score": old},
    "one lane's": lambda old, new: {"bm25_score": old, "dense_score": new},
}


def hits(make, old, new, kind=dict):
    return [kind(id=f"d{place}", **make(*pair)) for place, pair in enumerate(zip(old, new, strict=True))]


@pytest.mark.parametrize("kind", [dict, SimpleNamespace])
@pytest.mark.parametrize("name", [*NAMED, *ORDERED])
def test_the_score_that_orders_the_list_is_read(name, kind):
    for new in (NEW, NEW[::-1]):
        assert read(hits((NAMED | ORDERED)[name], OLD, new, kind))[0].scores == new


@pytest.mark.parametrize("make", NAMED.values(), ids=NAMED)
def test_its_name_decides_where_the_order_cannot(make):
    assert read(hits(make, [0.1], [0.9]))[0].scores == [0.9]
    assert read(hits(make, [0.3, 0.1], [0.9, 0.9]))[0].scores == [0.9, 0.9]


@pytest.mark.parametrize("kind", [dict, SimpleNamespace])
@pytest.mark.parametrize("make", NAMED.values(), ids=NAMED)
def test_a_new_score_is_the_one_read(make, kind):
    [hit] = hits(make, [0.1], [0.9], kind)
    changed = with_score(hit, 0.75)
    assert changed is hit or read([changed])[0].scores == [0.75]
    assert read([hit])[0].scores == [0.9]


def test_a_number_that_is_no_score_is_not_taken_for_one():
    fields = [{"rank": 1.0}, {"score_threshold": 0.5}, {"metadata": {"quality_score": 0.5}}, {"_source": {"score": 1}}]
    assert [read([{"id": "a", **each}])[0].scores for each in fields] == [None] * 4
    assert read(hits(lambda old, new: {"credit_score": old}, OLD, NEW))[0].scores is None


def test_a_score_added_in_place_is_a_change():
    found = [{"id": "a", "score": 0.1}, {"id": "b", "score": 0.3}]
    ranking = read(found)[0]
    assert unchanged(found, ranking)
    for hit in found:
        hit["rerank_score"] = 1 - hit["score"]
    assert not unchanged(found, ranking)


@pytest.mark.parametrize("seed", range(40))
def test_a_filter_keeps_the_scores_of_its_input(seed):
    generator = random.Random(seed)
    names = generator.sample(["score", "rerank_score", "bm25_score", "_distance", "rrf_score", "my_score"], 3)
    found = [{"id": f"d{n}", **{name: generator.random() for name in names}} for n in range(12)]
    if ordered := seed % 4:
        found.sort(key=lambda hit: hit[names[0]], reverse=seed % 2)
    kept = sorted(generator.sample(range(12), generator.randint(1, 3)))
    find = rt.operator("retrieve", name="find")(lambda query: (hit for hit in found) if seed % 5 == 0 else found)
    keep = rt.operator("filter", name="keep")(lambda hits: [dict(hits[place]) for place in kept])
    with capture() as searches:
        rt.pipeline(lambda query: keep(list(find(query))))("anything")
    whole, part = (searches[0].operators[name].scores for name in ("find", "keep"))
    assert not ordered or whole == [hit[names[0]] for hit in found]
    assert part == (whole and [whole[place] for place in kept])


def test_a_stored_score_before_lancedb_s_distance_is_not_the_hit_s():
    stored = [{"id": "a", "score": 4.5, "_distance": 0.25}, {"id": "b", "score": 4.0, "_distance": 0.5}]
    added = [{"id": hit["id"], "_distance": hit["_distance"], "score": hit["score"]} for hit in stored]
    assert (read(stored)[0].scores, read(added)[0].scores) == ([0.25, 0.5], [4.5, 4.0])


def test_a_null_in_a_row_leaves_the_other_rows_their_scores():
    rows = [("a", "coral reefs", 0.9), ("b", "the sea", 0.5), ("c", "small fish", None)]
    assert read(rows)[0][:2] == (["a", "b", "c"], [0.9, 0.5, None])


def test_counts_of_numbered_ids_are_their_scores():
    assert read(pd.Series([7, 4, 7]).value_counts())[0][:2] == (["7", "4"], [2, 1])
