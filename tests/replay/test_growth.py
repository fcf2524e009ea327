"""The work of `attribute`, as lines of Python run, against the number of calls in one search."""

from functools import partial

import pytest

import ranktrace as rt
from ranktrace_replay import attribute
from tests.replay.toy import noise, ranked, record
from tests.work import lines_run

fusion, top = rt.ops.rrf(name="fusion"), rt.ops.top_k(10, name="top")


@rt.operator("rewrite")
def rewrite(query):
    return f"{query}?"


@rt.operator("retrieve", rule=rt.rules.Prefix())
def find(query, k=4):
    return ranked({f"d{number}": noise("find", query, number) for number in range(12)}, k)


@rt.operator("filter", rule=rt.rules.Predicate())
def keep(hits):
    return [hit for hit in hits if hit != hits[0] or len(hits) < 4]


@rt.operator("rerank", rule=rt.rules.Pointwise())
def rerank(hits):
    return ranked({hit[0]: noise("rerank", "", hit[0]) for hit in hits}, len(hits))


@rt.operator("retrieve")
def branch(query):
    return rerank(find(query))


def lanes(turns):
    return lambda query: top(fusion(*[find(f"{query} {turn}") for turn in range(turns)]))


def rewritten_lanes(turns):
    return lambda query: top(fusion(*[rerank(find(rewrite(f"{query} {turn}"))) for turn in range(turns)]))


def nested_lanes(turns):
    return lambda query: top(fusion(*[branch(f"{query} {turn}") for turn in range(turns)]))


def chain(turns):
    def search(query):
        hits = find(query)
        for _ in range(turns):
            hits = keep(hits)
        return top(hits)

    return search


@pytest.mark.parametrize("pipeline", [lanes, rewritten_lanes, nested_lanes, chain])
def test_a_call_costs_no_more_among_ten_times_as_many(pipeline):
    work, labels = {}, {}
    for turns in (4, 8, 16, 80):  # The first only warms the caches.
        record(pipeline(turns), 2, name=f"run{turns}")
        work[turns], result = lines_run(partial(attribute, f"run{turns}"), "ranktrace")
        labels[turns] = {operator.name: operator.label for operator in result.operators}
    assert (work[80] - work[16]) / 64 < 1.15 * (work[16] - work[8]) / 8
    assert labels[80] == labels[8]
