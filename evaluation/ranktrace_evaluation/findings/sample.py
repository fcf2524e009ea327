"""Reading the searches that findings are drawn from, and checking them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ranktrace_collector import Selection, Store, queries
from ranktrace_evaluation.findings.changes import changes
from ranktrace_evaluation.findings.faults import faults
from ranktrace_evaluation.findings.model import (
    EXAMPLES,
    CallCounts,
    Finding,
    PipelineKey,
    PipelineSample,
    SampledSearch,
    owners_in_run,
)


class DrawnPipeline(NamedTuple):
    """A sample that is yet to be read."""

    service: str
    pipeline: str
    n: int
    weights: Mapping[str, float]
    """How many searches each drawn trace stands for."""
    counts: Mapping[str, CallCounts]


class Checked(NamedTuple):
    """Of one pipeline."""

    n: int
    sampled: int
    findings: list[Finding]


def read_samples(store: Store, selection: Selection) -> list[PipelineSample]:
    return read_drawn(store, selection, draw_samples(store, selection))


def draw_samples(store: Store, selection: Selection) -> list[DrawnPipeline]:
    """One for each pipeline that has a selected search, the busiest first. A search counts once it has ended."""
    if not (draws := queries.sample(store, selection)):
        queries.check_version(store, selection)
    partly = {(each.service, each.pipeline) for each in draws if len(each.weights) < each.n}
    several = selection.run is not None and len(draws) > 1
    failures = queries.failures(store, selection, EXAMPLES) if partly or several else {}
    counts = {key: {name: _counts(each) for name, each in failures[key].items()} for key in partly & failures.keys()}
    owners = owners_in_run([(each.service, each.pipeline) for each in draws], failures) if several else {}
    drawn: dict[PipelineKey, DrawnPipeline] = {}
    for each in draws:
        key = owners.get(key := (each.service, each.pipeline), key)
        old = drawn.get(key) or DrawnPipeline(*key, 0, {}, counts.get(key, {}))
        drawn[key] = old._replace(n=old.n + each.n, weights={**old.weights, **each.weights})
    return list(drawn.values())


def read_drawn(store: Store, selection: Selection, pipelines: Sequence[DrawnPipeline]) -> list[PipelineSample]:
    drawn = {trace: draw for draw in pipelines for trace in draw.weights}
    searches = defaultdict(list)
    for batch in store.traces(replace(selection, ids=tuple(drawn), version=None)) if drawn else ():
        for trace in batch:
            draw = drawn[trace.id]
            searches[draw.service, draw.pipeline].append(SampledSearch(trace, draw.weights[trace.id]))
    return [
        PipelineSample(*key, draw.n, searches[key], draw.counts)
        for draw in pipelines
        if (key := (draw.service, draw.pipeline)) in searches
    ]


def checked(sample: PipelineSample) -> Checked:
    return Checked(sample.n, len(sample.searches), [*faults(sample), *map(sample.own, changes(sample))])


def _counts(found: queries.Failures) -> CallCounts:
    return CallCounts(found.calls, found.failed, found.hidden, found.first_ms, tuple(found.traces))
