"""Reading the searches that findings are drawn from."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ranktrace_collector import Selection, Store, queries
from ranktrace_evaluation.findings.model import EXAMPLES, CallCounts, PipelineSample, SampledSearch


def read_samples(store: Store, selection: Selection) -> list[PipelineSample]:
    """One for each pipeline that has a selected search, the busiest first. A search counts once it has ended."""
    if not (draws := queries.sample(store, selection)):
        queries.check_version(store, selection)
        return []
    drawn = {trace: each for each in draws for trace in each.weights}
    searches = defaultdict(list)
    for batch in store.traces(replace(selection, ids=tuple(drawn), version=None)):
        for trace in batch:
            draw = drawn[trace.id]
            searches[draw.service, draw.pipeline].append(SampledSearch(trace, draw.weights[trace.id]))
    partly = {(each.service, each.pipeline) for each in draws if len(each.weights) < each.n}
    failures = queries.failures(store, selection, EXAMPLES) if partly else {}
    counts = {key: {name: _counts(each) for name, each in failures[key].items()} for key in partly & failures.keys()}
    return [
        PipelineSample(*key, each.n, searches[key], counts.get(key, {}))
        for each in draws
        if (key := (each.service, each.pipeline)) in searches
    ]


def _counts(found: queries.Failures) -> CallCounts:
    return CallCounts(found.calls, found.failed, found.hidden, found.first_ms, tuple(found.traces))
