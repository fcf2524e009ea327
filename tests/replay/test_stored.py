"""Which of the answers to one question counts, and what a stored one may still claim."""

from dataclasses import replace

import pytest

import ranktrace as rt
from ranktrace_collector import open_store
from ranktrace_replay import Attribution, Code, Replay, Suggestions, attribute, replay, stored, suggest
from tests.replay.toy import lane, record

NEWER_KEYS = {"format", "probable", "condition", "code", "drift", "inferred"}


class Shop:
    """`hide` drops the one relevant document. The lane's scores shift for the queries in `moved`."""

    def __init__(self, **options):
        self.moved = moved = set()
        first = lane("first", lambda query, n: (query in moved) - n)
        hide, top = rt.ops.keep(lambda hit: hit[0] != "d0", name="hide"), rt.ops.top_k(10, name="top")

        def search(query):
            return top(hide(first(query)))

        self.search = search
        self.run = record(search, 20, **options).run


def kept(run, shape):
    with open_store(None) as store:
        return stored.read(store, run, shape)


def as_released(run, summary=None):
    """Rewrites the run's results to have only what the last release stored."""

    def older(value):
        if isinstance(value, dict):
            dropped = NEWER_KEYS | ({"drifted"} if "goal" in value else {"labels"} if "tried" in value else set())
            return {key: older(each) for key, each in value.items() if key not in dropped}
        return list(map(older, value)) if isinstance(value, list) else value

    with open_store(None) as store:
        for kind in stored.KINDS.values():
            results = store.results(run, kind)
            store.delete_results(run, kind)
            for result in results:
                body = older(result.body) | ({"summary": summary} if summary else {})
                if kind == "suggestions" and summary:
                    body |= {"suggestions": body["unconfirmed"], "unconfirmed": []}
                store.put_result(replace(result, key=result.key.replace("drifted", "live"), body=body))


def test_drift_goes_with_every_result():
    shop = Shop()
    shop.moved.add("q3")
    replayed = replay("run", without="hide", live=True)
    attributed, found = attribute("run", live=True), suggest("run", live=True)
    for result in replayed, attributed, found:
        assert result.summary.startswith("Drifted: 1 ") and "first at first" in result.summary
    assert {query.query_id: query.drift for query in replayed.queries if query.drift} == {"q3": "first"}
    assert (found.suggestions, found.probable) == ((), ())
    assert [(each.without, each.effect.delta, each.drifted) for each in found.unconfirmed] == [(("hide",), 1.0, 1)]


def test_a_later_answer_that_drifted_hides_none_that_did_not():
    shop = Shop()
    asks = {
        Replay: lambda: replay("run", without="hide", live=True),
        Attribution: lambda: attribute("run", live=True),
        Suggestions: lambda: suggest("run", live=True),
    }
    steady = {shape: ask() for shape, ask in asks.items()}
    assert steady[Suggestions].suggestions[0].without == ("hide",)
    shop.moved.add("q3")
    for shape, ask in asks.items():
        later = ask()
        assert [each.summary for each in kept(shop.run, shape)] == [later.summary, steady[shape].summary]
        assert stored.strongest(kept(shop.run, shape)).summary == steady[shape].summary


def test_a_later_answer_with_weaker_labels_hides_none():
    first, top = lane("first", lambda query, n: -n), rt.ops.top_k(10, name="top")
    broken = set()

    @rt.operator("rerank")
    def rerank(query, hits):
        if query in broken and len(hits) > 10:
            raise TimeoutError
        return sorted(hits, key=lambda hit: (int(hit[0][1:]) * 7) % 11)

    def search(query):
        return rerank(query, top(first(query)))

    run = record(search, 12).run
    observed = attribute("run", live=True)
    offline = attribute("run")
    broken.add("q1")
    partly = attribute("run", live=True, code=Code(callable=search))
    assert [next(o.label for o in each.operators if o.name == "top") for each in (observed, partly)] == [
        "observed",
        "bounded",
    ]
    assert not offline.live and stored.strongest(kept(run, Attribution)).operators == observed.operators


def test_an_offline_result_of_the_last_release_is_only_inferred():
    shop = Shop()
    assert suggest("run").suggestions and {each.label for each in attribute("run").operators} == {"exact"}
    as_released(shop.run)
    [attributed], [found] = kept(shop.run, Attribution), kept(shop.run, Suggestions)
    assert {(each.label, each.shapley.inferred) for each in attributed.operators} == {("inferred", True)}
    assert attributed.summary.startswith("Of recall@10, hide probably costs 1.0000, if the code between operators")
    assert (found.suggestions, found.probable[0].without) == ((), ("hide",))
    assert found.summary.startswith("Without hide, recall@10 probably rises by 1.0000")
    for shape, newer in (Attribution, attribute("run", live=True)), (Suggestions, suggest("run", live=True)):
        assert stored.strongest(reversed(kept(shop.run, shape))).summary == newer.summary


@pytest.mark.parametrize("shape", [Replay, Suggestions])
def test_a_drifted_result_of_the_last_release_says_so(shape):
    shop = Shop()
    shop.moved.add("q3")
    replay("run", without="hide", live=True) if shape is Replay else suggest("run", live=True)
    as_released(shop.run, "Without hide, recall@10 rises by 1.0000.")
    [result] = kept(shop.run, shape)
    assert result.summary.startswith("Drifted: 1 ")
    if shape is Suggestions:
        assert (result.suggestions, result.unconfirmed[0].drifted) == ((), 1)


def test_a_stored_answer_is_doubted_once_a_live_replay_contradicts_a_rule():
    first, top = lane("first", lambda query, n: -n), rt.ops.top_k(10, name="top")

    @rt.operator("filter", rule=rt.rules.Predicate())
    def hide(hits):
        return hits[1:]

    trim = rt.ops.keep(lambda hit: hit[0] != "d0", name="trim")

    def search(query):
        return top(hide(trim(first(query))))

    run = record(search, 20, lambda query: ["d1"]).run
    assert [each.without for each in suggest("run").suggestions] == [("hide",)]
    assert kept(run, Suggestions)[0].suggestions
    assert replay("run", without="trim", live=True).live.withdrawn
    [found] = kept(run, Suggestions)
    assert not found.suggestions and "since contradicted" in found.summary
