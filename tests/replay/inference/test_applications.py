"""What is inferred is held against really running each application changed, with nothing of ranktrace."""

import asyncio
import functools
import inspect
import json

import pytest

import ranktrace as rt
from ranktrace_evaluation import evaluate
from ranktrace_replay import replay
from tests.replay.inference.applications import APPLICATIONS, DOCS, chance

QUERIES = [f"query {number}" for number in range(20)]


def id_of(hit):
    return hit if isinstance(hit, str) else hit[0] if isinstance(hit, tuple) else getattr(hit, "id", None) or hit["id"]


def changed(change):
    """A decorator that makes the change, such as `rerank` or `fusion.k=5`."""
    name, _, setting = change.partition(".")

    def decorate(kind, function):
        def removed(*args, **kwargs):
            lists = [each for each in args if isinstance(each, list)]
            if function.__name__ == "score":
                return [-at for at in range(len(lists[0]))]
            hits = [
                hit
                for each in lists
                for lane in (each if each and isinstance(each[0], list) else [each])
                for hit in lane
            ]
            return [hit for at, hit in enumerate(hits) if id_of(hit) not in map(id_of, hits[:at])]

        def adjusted(*args, **kwargs):
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            bound.arguments[setting.partition("=")[0]] = json.loads(setting.partition("=")[2])
            return function(*bound.args, **bound.kwargs)

        return function if function.__name__ != name else adjusted if setting else removed

    return lambda kind: functools.partial(decorate, kind)


def really(search, query):
    result = search(query)
    result = asyncio.run(result) if inspect.iscoroutine(result) else result
    return list(map(id_of, result))


def relevant(query):
    return sorted(DOCS, key=lambda id: -chance(query, id))[:4]


def asked(change, **options):
    target, _, value = change.partition("=")
    return replay("run", **({"set": {target: json.loads(value)}} if value else {"without": target}), **options)


@pytest.mark.parametrize("name", APPLICATIONS)
def test_answers_agree_with_the_changed_application(name):
    build, ranked, limited, refused = APPLICATIONS[name]
    dataset = [{"id": query, "text": query, "relevant_doc_ids": relevant(query)} for query in QUERIES]
    assert not evaluate(build(rt.operator), dataset=dataset, metrics=["precision@5"], name="run").failed
    faults = []
    for change in (*ranked, *limited, *refused):
        search = build(changed(change))
        for answer in asked(change).queries:
            truth = really(search, answer.query_id)
            value = len({*truth[:5]} & {*relevant(answer.query_id)}) / 5
            if answer.label == "not_replayable":
                right = change in refused
            elif answer.ranking is None:
                right = change in limited and answer.low - 1e-9 <= value <= answer.high + 1e-9
            else:
                right = change not in refused and answer.ranking == truth
            if not right:
                faults.append((change, answer.label, answer.reason, answer.ranking, truth))
                break
    assert not faults, "\n".join(map(str, faults))


def test_a_merge_that_keeps_its_scores_is_not_called_rrf():
    """Lanes that share no id and score by rank are put in the same order by both."""

    def lane(name):
        return rt.operator("retrieve", name=name)(lambda query: [(f"{name}{n}", 1 / n) for n in range(1, 15)])

    eu, us = lane("eu"), lane("us")

    @rt.operator("fuse")
    def merge(one, other, k=12):
        return sorted(dict(one + other).items(), key=lambda hit: -hit[1])[:k]

    dataset = [{"id": query, "text": query, "relevant_doc_ids": ["us7"]} for query in QUERIES]
    evaluate(lambda query: merge(eu(query), us(query)), dataset=dataset, metrics=["recall@20"], name="run")
    answer = asked("merge.k=14").queries[0]
    assert (answer.before, answer.low, answer.high) == (0, 1, 1)
    assert "sort" in answer.reason and "RRF" not in answer.reason
