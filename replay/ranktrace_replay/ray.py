"""Replay on Ray. Every trace has been profiled here, and workers get the facts with their cases.

Workers store nothing. Their results are added up here in the order of the cases, so a partition that is run twice
counts once, and sums come out the same to the last bit.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ranktrace.internal import InputError, Session
from ranktrace_collector import located, shared, uncollected
from ranktrace_evaluation.datasets import Query
from ranktrace_evaluation.ray.cluster import FORWARDED, Cluster, RaySettings, connected
from ranktrace_evaluation.ray.pool import ShippedCode
from ranktrace_evaluation.runner.pool import adopted
from ranktrace_evaluation.runner.target import Reference
from ranktrace_replay.cases import LiveCase, ReplayJob
from ranktrace_replay.live.engine import LiveEngine, Observation
from ranktrace_replay.live.reuse import ReusePlan
from ranktrace_replay.source import ReplayCase, TraceSource, opened

T = TypeVar("T")
_MOST_OFFLINE = 2_000
_MOST_LIVE = 64
"""Cases in a partition."""
_SAME_STORE = f"Every node must reach the same store; name in {FORWARDED} the variables that hold its credentials"


class _Partition(NamedTuple):
    ids: Sequence[str]
    cases: list[ReplayCase] | None = None
    """From a store that a worker cannot open."""
    queries: Mapping[str, Query] = {}
    earlier: Mapping[str, Observation | None] = {}


_Rows = tuple[list[Any], list[str]]
"""A partition's results, and the cases for which the worker found no trace."""


class RayReplay:
    def __init__(self, settings: RaySettings, traces: TraceSource) -> None:
        self._settings, self._traces = settings, traces
        assert traces.db is None or isinstance(traces.db, str | os.PathLike)
        self._place = located(traces.db)
        self._shared = self._place if shared(self._place) else None
        self.workers = 0

    def offline(self, job: ReplayJob[T], ids: Sequence[str]) -> Generator[T, None, None]:
        task = _ReplayTask(replace(job, traces=self._traces.at(self._shared)))
        with connected(self._settings) as cluster:
            yield from self._results(cluster, task, self._partitions(cluster.split(ids, _MOST_OFFLINE)))

    def live(
        self,
        job: ReplayJob[T],
        ids: Sequence[str],
        target: Reference,
        queries: Mapping[str, Query],
        generate: bool,
        earlier: Callable[[str], Observation | None],
        plan: ReusePlan,
    ) -> Generator[LiveCase[T], None, None]:
        code = ShippedCode.of(target.given, target.folder)
        task = _ReplayTask(replace(job, traces=self._traces.at(self._shared)), code, target.k, generate, plan)
        with connected(self._settings, code.folder, self._place) as cluster:
            partitions = (
                each._replace(
                    queries={id: queries[id] for id in each.ids if id in queries},
                    earlier={id: earlier(id) for id in each.ids},
                )
                for each in self._partitions(cluster.split(ids, _MOST_LIVE))
            )
            yield from self._results(cluster, task, partitions)

    def _partitions(self, parts: Sequence[Sequence[str]]) -> Iterator[_Partition]:
        if self._shared:
            yield from map(_Partition, parts)
            return
        with opened(self._traces.db) as store:
            reader = self._traces.at(store)
            for ids in parts:
                with uncollected():
                    cases = list(reader.cases(ids))
                yield _Partition(ids, cases)

    def _results(
        self, cluster: Cluster, task: _ReplayTask, partitions: Iterator[_Partition]
    ) -> Generator[Any, None, None]:
        with contextlib.closing(cluster.map(task, partitions)) as shares:
            for results, traceless in shares:
                self.workers = max(self.workers, cluster.workers)
                # A trace may have been deleted, but a folder of the same name on another node is another store.
                if traceless and any(case.trace for case in self._traces.cases(traceless)):
                    raise InputError(f"a Ray worker did not find traces that this process does. {_SAME_STORE}.")
                yield from results


@dataclass(frozen=True)
class _ReplayTask:
    job: ReplayJob[Any]
    code: ShippedCode | None = None
    """With what follows, for a live replay."""
    k: int | None = None
    generate: bool = False
    plan: ReusePlan = field(default_factory=ReusePlan)

    def open(self, stack: contextlib.ExitStack, folder: Path) -> Callable[[_Partition], _Rows]:
        job, traces = self.job, self.job.traces
        if traces.db is not None:
            try:
                traces.db = stack.enter_context(opened(traces.db))
            except InputError as error:
                raise InputError(f"{str(error).rstrip('.?')}. {_SAME_STORE}") from None
        engine = None
        if self.code is not None:
            with adopted(self.code.settings):
                target = Reference(self.code.load(folder).targets[0], folder, self.k).load()
            engine = LiveEngine(stack.enter_context(Session()), target, {}, self.generate)

        def answer(partition: _Partition) -> _Rows:
            cases = list(traces.cases(partition.ids)) if partition.cases is None else partition.cases
            if engine is None:
                with uncollected():
                    results = [job.offline(case) for case in cases]
            else:
                own = replace(engine, queries=partition.queries)
                results = [job.live(own, case, partition.earlier[case.id], self.plan) for case in cases]
            traced = {case.id for case in cases if case.trace is not None}
            return results, [id for id in partition.ids if id not in traced]

        return answer
