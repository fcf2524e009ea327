"""An application's own caches must not answer the changed search."""

import functools
import json
from collections import OrderedDict

import pytest

import ranktrace as rt
from ranktrace_evaluation import evaluate
from ranktrace_replay import replay
from tests.replay.live.edited import bm25, dense, fuse, observed, queries, rankings, refusal, replayed, rerank
from tests.sdk.delivery_support import fresh_sdk  # noqa: F401


def in_dict(function):
    cache = {}

    def cached(query, *rest):
        if query not in cache:
            cache[query] = function(query, *rest)
        return cache[query]

    return cached


class OnSelf:
    def __init__(self, function):
        self.function, self.entries = function, OrderedDict()

    def look_up(self, key):
        return self.entries.get(key)

    def __call__(self, query):
        if (entry := self.look_up(hash(query))) is None:
            self.entries[hash(query)] = entry = {"at": 1.5, "value": self.function(query)}
        return entry["value"]


def on_disk(folder):
    def decorate(function):
        def cached(query):
            if not (path := folder / f"{query}.json").exists():
                path.write_text(json.dumps(function(query)))
            return [tuple(hit) for hit in json.loads(path.read_text())]

        return cached

    folder.mkdir()
    return decorate


def around_all(cache, left=bm25):
    return cache(lambda query: rerank(query, fuse(left(query), dense(query))))


def around_several(cache, left=bm25):
    hybrid = cache(lambda query: fuse(left(query), dense(query)))
    return lambda query: rerank(query, hybrid(query))


def inside_an_operator(cache, left=bm25):
    inner = cache(lambda query: fuse(left(query), dense(query)))
    hybrid = rt.operator("retrieve", name="hybrid")(lambda query: inner(query))
    return lambda query: rerank(query, hybrid(query))


PLACES = [around_all, around_several, inside_an_operator]
EDITED = around_all(lambda function: function, left=lambda query: [])


@pytest.mark.parametrize(
    ("place", "cache", "warm"),
    [
        (place, cache, bool((row + column) % 2))
        for row, place in enumerate(PLACES)
        for column, cache in enumerate([functools.lru_cache(64), functools.cache, in_dict, OnSelf])
    ],
)
def test_a_cache_in_memory_is_got_round_and_keeps_no_changed_result(place, cache, warm):
    recorded = place(cache)
    search = recorded if warm else place(cache)
    result = replayed(recorded, fresh=search, without="bm25")
    assert (observed(result), result.live.drifted, result.live.withdrawn) == (rankings(EDITED), 0, ())
    assert rankings(search) == rankings(place(lambda function: function))


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_a_cache_on_disk_is_named_and_withdraws_nothing(place, warm, tmp_path):
    search = place(on_disk(tmp_path / "cache"))
    evaluate(search, dataset=queries(4), name="run")
    before = replay("run", without="fuse").queries
    for path in [] if warm else list((tmp_path / "cache").iterdir()):
        path.unlink()
    assert "never reached: a cache" in refusal(replay("run", without="fuse", live=True))
    assert not replay("run", without="fuse", audit=4).audit.withdrawn
    assert replay("run", without="fuse").queries == before


def test_a_cache_that_many_searches_have_filled_keeps_no_empty_result():
    search = functools.lru_cache(256)(lambda query: rerank(query, bm25(query)))
    assert observed(replayed(search, 30, without="bm25")) == [[]] * 30
    assert rankings(search, 30) == rankings(search.__wrapped__, 30)


def test_a_cache_on_disk_after_the_change_is_named(tmp_path):
    def build(folder):
        lists = []
        best = on_disk(folder)(lambda query: rerank(query, lists.pop()))
        return lambda query: lists.append(fuse(bm25(query), dense(query))) or best(query)

    result = replayed(build(tmp_path / "one"), fresh=build(tmp_path / "two"), without="bm25")
    assert "in place of rerank" in refusal(result)


def test_a_cache_on_disk_that_the_change_does_not_reach_is_no_obstacle(tmp_path):
    stored = on_disk(tmp_path / "cache")(dense)
    result = replayed(lambda query: rerank(query, fuse(bm25(query), stored(query))), without="bm25")
    assert (observed(result), result.live.withdrawn) == (rankings(EDITED), ())


def test_a_search_that_a_cache_answered_when_it_was_recorded_is_refused(tmp_path):
    search = around_all(on_disk(tmp_path / "cache"))
    search("q0")
    assert "cache" in refusal(replayed(search, without="bm25"))


def test_an_operator_that_caches_by_the_query_alone_sees_its_new_input():
    cached = rt.operator("rerank", name="cached")(
        in_dict(lambda query, hits: rerank.__wrapped__.__wrapped__(query, hits))
    )
    result = replayed(lambda query: cached(query, fuse(bm25(query), dense(query))), set={"fuse.k": 14})
    assert observed(result) == rankings(lambda query: rerank(query, fuse(bm25(query), dense(query), k=14)))


def test_caches_of_models_and_embeddings_are_left_alone():
    made = []
    load = functools.cache(lambda name: made.append(name) or object())
    embed = in_dict(lambda query: made.append(query) or [0.5, 0.25, 0.125])

    @functools.cache
    def search(query):
        load("model"), embed(query)
        return rerank(query, fuse(bm25(query), dense(query)))

    assert observed(replayed(search, without="bm25")) == rankings(EDITED)
    assert made == ["model", "q0", "q1", "q2", "q3"]


def test_a_branch_that_the_change_takes_is_not_taken_for_a_cache():
    def search(query, left=bm25):
        return rerank(query, hits) if (hits := left(query)) else dense(query)

    assert observed(replayed(search, without="bm25")) == rankings(lambda query: search(query, lambda query: []))
