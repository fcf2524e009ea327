"""Reading the searches that findings are drawn from."""

from __future__ import annotations

from collections import defaultdict

from ranktrace_collector import Selection, Store
from ranktrace_evaluation.findings.model import PipelineSample, SampledSearch


def read_samples(store: Store, selection: Selection) -> list[PipelineSample]:
    """One for each pipeline that has a selected search, the busiest first."""
    found = defaultdict(list)
    for batch in store.traces(selection):
        for trace in batch:
            found[trace.service, trace.pipeline].append(SampledSearch(trace))
    return sorted((PipelineSample(*key, len(each), each) for key, each in found.items()), key=lambda each: -each.n)
