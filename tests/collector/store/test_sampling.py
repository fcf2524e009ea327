"""The sample that findings and Production's figures come from, on every kind of store."""

import random
from collections import Counter

import pytest

from ranktrace._lineage import Ranking
from ranktrace.internal import InputError
from ranktrace_collector import Selection, sampling, time_ms
from ranktrace_evaluation.findings.model import CallCounts
from ranktrace_evaluation.findings.sample import read_samples
from tests.collector.samples import put, search

EVERY = Selection(production=True)


def searches(times, seed=0, **fields):
    generator = random.Random(seed)
    return [search(ms, **fields)._replace(id=f"{ms:012x}{generator.getrandbits(80):020x}") for ms in times]


def weight(sample, holds):
    return sum(each.weight for each in sample.searches if holds(each))


def test_few_searches_are_all_read(store):
    put(store, *(busy := searches(range(5))), *(quiet := searches(range(2), seed=1, pipeline="it's")))
    samples = read_samples(store, EVERY)
    assert [(each.pipeline, each.n, each.counts) for each in samples] == [("search", 5, {}), ("it's", 2, {})]
    assert [[each.trace for each in sample.searches] for sample in samples] == [busy, quiet]
    assert {each.weight for sample in samples for each in sample.searches} == {1}
    assert read_samples(store, Selection(service="other")) == []
    with pytest.raises(InputError, match="No search has the version '2'"):
        read_samples(store, Selection(version="2"))


def test_weighted_shares_are_true_with_bursts_and_with_what_is_added(store, monkeypatch):
    monkeypatch.setattr(sampling, "FEW", 600)
    steady = searches(range(0, 10**7, 10**4), labels={"version": "1", "index": "a"})
    burst = searches([5_000_001] * 900, seed=1, labels={"version": "1", "index": "a"}, query="burst")
    canary = searches(range(2, 10**7, 10**5), seed=2, labels={"version": "1", "index": "b"})
    put(store, *steady, *burst, *canary)
    [sample] = read_samples(store, EVERY)
    read = [each.trace for each in sample.searches]
    assert sample.n == 2000 and len(read) < 500 and read == sorted(read)
    assert read == [each.trace for each in read_samples(store, EVERY)[0].searches]
    assert read[-60:] == sorted(steady + canary)[-60:]
    assert weight(sample, lambda each: True) == pytest.approx(2000)
    assert weight(sample, lambda each: each.revisions["index"] == "b") == pytest.approx(100)
    assert sum(each.revisions["index"] == "b" for each in sample.searches) >= 40
    # Three standard errors.
    assert weight(sample, lambda each: each.trace.query == "burst") == pytest.approx(900, abs=130)
    [chosen] = read_samples(store, Selection(version="index=b"))
    assert [each.trace for each in chosen.searches] == canary


def failing(trace, *, whole):
    calls = tuple(call._replace(error="TimeoutError") if call.name == "dense" else call for call in trace.calls)
    return trace._replace(calls=calls, root=trace.root._replace(error="TimeoutError") if whole else trace.root)


def test_failures_are_counted_in_the_searches_that_were_not_read(store, monkeypatch):
    monkeypatch.setattr(sampling, "FEW", 6)
    traces = searches(range(200), labels={"version": "1"})
    traces[7], traces[9] = failing(traces[7], whole=False), failing(traces[9], whole=True)
    again = [call._replace(name="dense#2", error="OSError") if call.name == "top" else call for call in traces[7].calls]
    traces[7] = traces[7]._replace(calls=tuple(again))
    put(store, *traces, failing(search(3, labels={"version": "2"}), whole=False))
    [sample] = read_samples(store, Selection(version="1"))
    assert len(sample.searches) == 4
    assert sample.counts["dense"] == CallCounts(201, 3, 1, time_ms(traces[7].id), (traces[7].id, traces[9].id))
    assert sample.counts["bm25"] == CallCounts(200, 0, 0)


def test_many_pipelines_and_long_lists_bound_what_is_read(store, monkeypatch):
    for name, value in {"FEW": 60, "_LEAST": 15, "_TOTAL": 120, "_MOST": 240, "_BYTES": 200_000}.items():
        monkeypatch.setattr(sampling, name, value)
    long = Ranking([f"document-{number}" for number in range(3000)])
    put(store, *searches(range(50), pipeline="short"), *searches(range(50), seed=1, lane=long, pipeline="long"))
    assert {each.pipeline: len(each.searches) for each in read_samples(store, EVERY)} == {"short": 50, "long": 11}
    put(store, *(trace for n in range(30) for trace in searches(range(20), seed=n + 2, pipeline=f"p{n}")))
    samples = read_samples(store, EVERY)
    assert Counter(each.n for each in samples) == {50: 2, 20: 30}
    assert sum(len(each.searches) for each in samples) <= 240
