"""A trial's searches: which queries, when, under which version, and which of them meet the plant."""

from __future__ import annotations

import random
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple
from unittest import mock

from benchmarks.planted import pipelines
from benchmarks.planted.bugs import Plant
from benchmarks.planted.corpora import corpus
from benchmarks.planted.pipelines import Pipeline
from ranktrace import _health, _settings
from ranktrace.internal import Trace
from ranktrace_evaluation.findings.model import PipelineSample, SampledSearch

SEARCHES = 100
FIFTH = SEARCHES // 5
START_MS = 1_760_000_000_000
MEAN_GAP_MS = 30_000
DAY_MS = 86_400_000
MEDIAN_MS = {"retrieve": 20, "rerank": 80, "rewrite": 400, "route": 5, "generate": 900}
"""By kind of operator. The others take 0.2 ms."""

FAULT_SPREADS = ("all", "a fifth by chance", "the last fifth", "a fifth as a version")
CHANGE_SPREADS = ("the last half", "the last fifth", "a fifth as a version")
HEALTHY_TRAFFIC = ("steady", "two versions at once", "two stretches", "another query mix", "Zipf", "a trending query")


class Request(NamedTuple):
    pipeline: Pipeline
    query: str
    version: str | None = None
    pause_ms: int = 0


def planted(plant: Plant, spread: str, seed: str, trial: int) -> PipelineSample:
    chance = random.Random(f"{seed} {spread} {trial}")
    queries = chance.sample(list(corpus(chance.choice(plant.sound.corpora))), SEARCHES)
    struck = {
        "all": range(SEARCHES),
        "a fifth by chance": chance.sample(range(SEARCHES), FIFTH),
        "the last fifth": range(SEARCHES - FIFTH, SEARCHES),
        "the last half": range(SEARCHES // 2, SEARCHES),
        "a fifth as a version": chance.sample(range(SEARCHES // 2, SEARCHES), FIFTH),
    }[spread]
    old, new = ("1.0", "1.1") if spread == "a fifth as a version" else (None, None)
    requests = [
        Request(plant.broken, query, new) if at in struck else Request(plant.sound, query, old)
        for at, query in enumerate(queries)
    ]
    return record(requests, chance)


def healthy(pipeline: Pipeline, traffic: str, seed: str, trial: int) -> PipelineSample:
    chance = random.Random(f"{seed} {traffic} {trial}")
    queries = _queries(corpus(chance.choice(pipeline.corpora)), traffic, chance)
    requests = [Request(pipeline, query) for query in queries]
    if traffic == "two versions at once":
        share = chance.choice([0.2, 0.5])
        requests = [each._replace(version="1.1" if chance.random() < share else "1.0") for each in requests]
    elif traffic == "two stretches":
        split = chance.randrange(FIFTH, SEARCHES - FIFTH + 1)
        requests = [
            each._replace(version="1.0" if at < split else "1.1", pause_ms=DAY_MS * (at == split))
            for at, each in enumerate(requests)
        ]
    return record(requests, chance)


def _queries(rows: dict[str, dict], traffic: str, chance: random.Random) -> list[str]:
    queries = chance.sample(list(rows), len(rows))
    if traffic == "Zipf":
        return chance.choices(queries, [1 / rank for rank in range(1, len(queries) + 1)], k=SEARCHES)
    if traffic == "a trending query":
        late = SEARCHES - 2 * FIFTH
        return [queries[-1] if at >= late and chance.random() < 0.5 else queries[at] for at in range(SEARCHES)]
    if traffic == "another query mix":
        comparisons = {query for query in queries if rows[query]["type"] == "comparison"}
        long = set(sorted(queries, key=len)[-len(queries) // 3 :])
        later = comparisons if comparisons and chance.random() < 0.5 else long
        first = [query for query in queries if query not in later][: SEARCHES - 2 * FIFTH]
        return first + [query for query in queries if query in later][: 2 * FIFTH]
    return queries[:SEARCHES]


def record(requests: Iterable[Request], chance: random.Random) -> PipelineSample:
    pipelines.chance.seed(chance.random())
    pipelines.memory.clear()
    traces: list[Trace] = []
    searches, now_ms = [], START_MS
    settings = _settings.Settings("search", traces.append)
    with mock.patch.object(_settings, "settings", settings), mock.patch.object(_health, "strict", True):
        for request in requests:
            with suppress(ConnectionError):
                request.pipeline.search(request.query)
            now_ms += request.pause_ms + 1 + int(chance.expovariate(1 / MEAN_GAP_MS))
            searches.append(SampledSearch(_stamped(traces.pop(), request, now_ms, chance)))
    return PipelineSample("search", "search", len(searches), searches)


def _stamped(trace: Trace, request: Request, start_ms: int, chance: random.Random) -> Trace:
    """With seeded times in place of the clock's, so that a trial does not depend on the machine's load."""
    calls, now = [], start_ms * 10**6
    for call in trace.calls:
        median = MEDIAN_MS.get(call.kind, 0.2) * request.pipeline.slowdown.get(call.operator, 1)
        spike = 5 if chance.random() < 0.02 else 1
        end = now + int(1e6 * median * spike * chance.lognormvariate(0, 0.35))
        calls.append(call._replace(start_ns=now, end_ns=end))
        now = end
    return trace._replace(
        id=f"{start_ms:012x}{chance.getrandbits(80):020x}",
        root=trace.root._replace(start_ns=start_ms * 10**6, end_ns=now),
        calls=tuple(calls),
        labels={"version": request.version} if request.version else trace.labels,
        subject=None,
    )
