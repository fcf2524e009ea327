"""The searches of a run that is in memory or still being made, as a sample to draw findings from."""

from __future__ import annotations

import heapq
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from ranktrace_evaluation.diagnosis.graph import Graph
from ranktrace_evaluation.findings.model import PipelineSample, SampledSearch, owners_in_run
from ranktrace_evaluation.runs import JudgedQuery

_MOST_SEARCHES = 1_500
_LEAST_SEARCHES = 200
_MOST_CANDIDATES = 1_500_000


class RunSample:
    """Takes queries one at a time. It chooses by their ids, so that two runs keep the same ones."""

    def __init__(self, queries: Iterable[JudgedQuery] = ()) -> None:
        self._kept: list[tuple[int, int, int, SampledSearch]] = []
        self._n = self._candidates = 0
        self._bar = -1 << 32
        for query in queries:
            self.add(query)

    def add(self, query: JudgedQuery, graph: Graph | None = None) -> None:
        if (trace := query.trace) is None or trace.root is None:
            return
        self._n += 1
        if (order := -zlib.crc32(query.id.encode(errors="replace"))) <= self._bar:
            return
        size = sum(len(call.output.ids) for call in (*trace.calls, trace.root) if call.output)
        # Checks look at the ids as they were recorded, and not at the judged documents that they stand for.
        plain = graph if graph and not graph.aliases and graph.parents == trace.parents else None
        heapq.heappush(self._kept, (order, self._n, size, SampledSearch(trace, built=plain)))
        self._candidates += size
        while len(self._kept) > (_LEAST_SEARCHES if self._candidates > _MOST_CANDIDATES else _MOST_SEARCHES):
            self._bar, _, size, _ = heapq.heappop(self._kept)
            self._candidates -= size

    def pipelines(self) -> list[PipelineSample]:
        """The busiest first."""
        if not self._kept:
            return []
        searches = sorted((search for *_, search in self._kept), key=lambda search: search.trace.id)
        keys = [(search.trace.service, search.trace.pipeline) for search in searches]
        traced = {key for key, search in zip(keys, searches, strict=True) if search.trace.calls}
        owners = owners_in_run([key for key, _ in Counter(keys).most_common()], traced)
        found, weight = defaultdict(list), self._n / len(searches)
        for key, search in zip(keys, searches, strict=True):
            found[owners.get(key, key)].append(replace(search, weight=weight))
        samples = (PipelineSample(*key, round(weight * len(each)), each) for key, each in found.items())
        return sorted(samples, key=lambda each: -each.n)
