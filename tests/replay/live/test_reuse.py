"""Reuse must never change an answer."""

import math
from collections import Counter
from contextvars import ContextVar
from types import SimpleNamespace

import pytest

import ranktrace as rt
from ranktrace_evaluation import evaluate
from ranktrace_replay import Code, replay
from tests.replay.live.edited import (
    bm25,
    dense,
    found,
    fuse,
    observed,
    quality,
    queries,
    rankings,
    refusal,
    replayed,
    rerank,
)
from tests.sdk.delivery_support import fresh_sdk  # noqa: F401


def softmax(query, hits):
    powers = [math.exp(5 * quality(query, id)) for id, _ in hits]
    return [power / sum(powers) for power in powers]


def blend(query, hits):
    return [quality(query, id) + 50 * score for id, score in hits]


def hybrid(scorer, **settings):
    model = rt.ops.rescore(scorer, 5, name="model")
    return lambda query: model(query, fuse(bm25(query), dense(query), **settings))


@pytest.mark.parametrize(("scorer", "settings"), [(softmax, {"k": 12}), (blend, {"constant": 1})])
def test_a_scorer_that_depends_on_its_list_is_asked_again(scorer, settings):
    change = {f"fuse.{name}": value for name, value in settings.items()}
    result = replayed(hybrid(scorer), 8, set=change)
    assert observed(result) == rankings(hybrid(scorer, **settings), 8)
    assert result.live.not_reused == ("model",)
    assert not any("model" in line for line in result.assumes)
    assert "exact" not in replay("run", set=change).labels


@pytest.mark.parametrize("interrupted", [False, True])
def test_answers_given_before_a_check_failed_are_given_again(interrupted):
    def scorer(query, hits):
        return softmax(query, hits) if int(query[1:]) > 2 else [quality(query, id) for id, _ in hits]

    def interrupt(done, total):
        if done == 15:
            raise KeyboardInterrupt

    evaluate(hybrid(scorer), dataset=queries(22), name="run")
    if interrupted:
        with pytest.raises(KeyboardInterrupt):
            replay("run", set={"fuse.k": 12}, live=True, progress=interrupt)
        assert "exact" not in replay("run", set={"fuse.k": 12}).labels
    result = replay("run", set={"fuse.k": 12}, live=True)
    assert observed(result) == rankings(hybrid(scorer, k=12), 22)
    assert (result.live.searches, result.live.not_reused) == (22, ("model",))


def test_reuse_that_only_a_late_search_needs_is_checked_there():
    def build(k=8):
        model = rt.ops.rescore(softmax, 5, name="model")
        return lambda query: (model if query == "q7" else rerank)(query, fuse(bm25(query), dense(query), k=k))

    assert observed(replayed(build(), 9, set={"fuse.k": 12})) == rankings(build(12), 9)


class OnSelf:
    def __init__(self, depth):
        self.depth, self.weak = depth, False

    @rt.operator("retrieve")
    def first(self, query, k=None):
        hits = found("bm25", query, k or self.depth)
        self.weak = query == "q5" and len(hits) < 5
        return hits

    @rt.operator("retrieve")
    def second(self, query):
        return found("other" if self.weak else "dense", query)

    def __call__(self, query):
        return fuse(self.first(query), self.second(query))


def in_an_argument(depth):
    context = SimpleNamespace(weak=False)

    @rt.operator("retrieve")
    def first(query, notes, k=depth):
        notes.weak = query == "q5" and k < 5
        return found("bm25", query, k)

    second = rt.operator("retrieve", name="second")(
        lambda query, notes: found("other" if notes.weak else "dense", query)
    )
    return lambda query: fuse(first(query, context), second(query, context))


def in_a_context_variable(depth):
    weak = ContextVar("weak")

    @rt.operator("retrieve")
    def first(query, k=depth):
        weak.set(query == "q5" and k < 5)
        return found("bm25", query, k)

    second = rt.operator("retrieve", name="second")(lambda query: found("other" if weak.get() else "dense", query))
    return lambda query: fuse(first(query), second(query))


def out_of_sight(depth):
    notes = SimpleNamespace()

    @rt.operator("retrieve")
    def first(query, k=depth):
        setattr(notes, "weak", k < 5)  # noqa: B010
        return found("bm25", query, k)

    second = rt.operator("retrieve", name="second")(lambda query: found("other" if notes.weak else "dense", query))
    return lambda query: fuse(first(query), second(query))


@pytest.mark.parametrize("build", [OnSelf, in_an_argument, in_a_context_variable, out_of_sight])
def test_state_that_one_operator_keeps_for_another_is_seen(build):
    assert observed(replayed(build(8), 7, set={"first.k": 3})) == rankings(build(3), 7)


def test_an_operator_whose_last_state_would_outlive_its_removal_is_refused():
    assert "first leaves `weak`" in refusal(replayed(OnSelf(8), without="first"))


def test_state_that_each_search_resets_is_no_obstacle_to_removal():
    class Reset(OnSelf):
        def __call__(self, query):
            self.weak = False
            return fuse(self.first(query), self.second(query))

    assert observed(replayed(Reset(3), 7, without="first")) == rankings(lambda query: fuse([], dense(query)), 7)


def test_a_pipeline_that_remembers_the_unchanged_search_is_refused():
    def build():
        shown = set()

        @rt.operator("filter")
        def unseen(query, hits):
            kept = [hit for hit in hits if (query, hit[0]) not in shown]
            shown.update((query, id) for id, _ in kept)
            return kept

        return lambda query: unseen(query, fuse(bm25(query), dense(query)))

    assert "repeated search" in refusal(replayed(build(), fresh=build(), without="bm25"))


def test_few_searches_are_run_in_full_and_only_the_others_assume_reuse():
    calls = Counter()

    @rt.operator("retrieve")
    def counted(query):
        calls[query] += 1
        return found("bm25", query)

    def search(query):
        return rerank(query, counted(query))

    assert replayed(search, 3, without="rerank").assumes == ()
    calls.clear()
    [assumption] = replayed(search, 30, without="rerank").assumes
    assert "counted" in assumption
    assert calls.total() == 30 + 30 + 4


def test_a_function_that_has_no_file_is_not_resumed_once_it_is_edited():
    def written(fallback):
        names = {"bm25": bm25, "dense": dense}
        exec(f"def helper(query): return {fallback}\ndef search(query): return bm25(query) or helper(query)", names)
        return names["search"]

    def interrupt(done, total):
        if done == 3:
            raise KeyboardInterrupt

    evaluate(written("[]"), dataset=queries(4), name="run")
    with pytest.raises(KeyboardInterrupt):
        replay("run", without="bm25", live=True, progress=interrupt)
    result = replay("run", without="bm25", live=True, code=Code(callable=written("dense(query)")))
    assert (observed(result), result.live.resumed) == (rankings(dense), 0)
