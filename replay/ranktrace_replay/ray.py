"""Replay on Ray. Workers store nothing, and a partition that is run twice counts once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ranktrace.internal import InputError, Session
from ranktrace_collector import located, uncollected
from ranktrace_evaluation.datasets import Query
from ranktrace_evaluation.ray.cluster import Cluster, RaySettings, connected
from ranktrace_evaluation.ray.pool import ShippedCode
from ranktrace_evaluation.ray.stores import NOT_FOUND, open_in_worker, shared_place
from ranktrace_evaluation.runner.pool import adopted
from ranktrace_evaluation.runner.target import Reference
from ranktrace_replay.cases import LiveCase, ReplayJob
from ranktrace_replay.live.engine import LiveEngine, Observation
from ranktrace_replay.live.reuse import ReusePlan
from ranktrace_replay.passes import Pass, S, Share
from ranktrace_replay.source import Partition, ReplayCase, TraceSource, opened

T = TypeVar("T")
_MOST_OFFLINE, _MOST_SENT = 6_000, 2_000
_MOST_LIVE = 64
"""Cases in a partition."""


class _Work(NamedTuple):
    partition: Partition
    cases: list[ReplayCase] | None = None
    """From a store that a worker cannot open."""
    queries: Mapping[str, Query] = {}
    earlier: Mapping[str, Observation | None] = {}


class _Reply(NamedTuple):
    result: Any
    doubted: Partition | None
    """Where the worker found fewer traces than it was told to expect."""
    found: int
    """How many it found there."""


class RayReplay:
    """Offline passes share one connection, which lasts until this is closed."""

    def __init__(self, settings: RaySettings) -> None:
        self._settings, self._stack = settings, contextlib.ExitStack()
        self._cluster: Cluster | None = None
        self.workers = 0

    def close(self) -> None:
        self._cluster = None
        self._stack.close()

    def offline(self, step: Pass[S], ids: Sequence[str] | None) -> Generator[Share[S], None, None]:
        """In the order of the cases."""
        traces, place = step.traces, shared_place(step.traces.location)
        cluster = self._cluster = self._cluster or self._stack.enter_context(connected(self._settings))
        partitions = traces.partitions(ids, cluster.partitions, _MOST_OFFLINE if place else _MOST_SENT)
        yield from self._results(cluster, traces, _OfflineTask(step.at(place)), _works(traces, partitions))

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
        code, traces = ShippedCode.of(target.given, target.folder), job.traces
        task = _LiveTask(replace(job, traces=traces.at(shared_place(traces.location))), code, target.k, generate, plan)
        with connected(self._settings, code.folder, located(traces.location)) as cluster:
            works = (
                each._replace(
                    queries={id: queries[id] for id in each.partition.ids or () if id in queries},
                    earlier={id: earlier(id) for id in each.partition.ids or ()},
                )
                for each in _works(traces, traces.partitions(ids, cluster.partitions, _MOST_LIVE))
            )
            with contextlib.closing(self._results(cluster, traces, task, works)) as results:
                for each in results:
                    yield from each

    def _results(
        self, cluster: Cluster, traces: TraceSource, task: _OfflineTask | _LiveTask, works: Iterator[_Work]
    ) -> Generator[Any, None, None]:
        with contextlib.closing(cluster.map(task, works)) as replies:
            for result, doubted, found in replies:
                self.workers = max(self.workers, cluster.workers)
                if doubted and sum(case.trace is not None for case in traces.cases_of(doubted)) > found:
                    raise InputError(NOT_FOUND)
                yield result


def _works(traces: TraceSource, partitions: Sequence[Partition]) -> Iterator[_Work]:
    if shared_place(traces.location):
        yield from map(_Work, partitions)
        return
    with opened(traces.db) as store:
        reader = traces.at(store)
        for partition in partitions:
            with uncollected():
                cases = list(reader.cases_of(partition))
            yield _Work(partition, cases)


def _worker(
    stack: contextlib.ExitStack, traces: TraceSource, answer: Callable[[_Work, Iterator[ReplayCase]], Any]
) -> Callable[[_Work], _Reply]:
    if isinstance(traces.db, str):
        traces.db = open_in_worker(stack, traces.db)

    def reply(work: _Work) -> _Reply:
        partition, traced = work.partition, set[str]()

        def cases() -> Iterator[ReplayCase]:
            for case in traces.cases_of(partition) if work.cases is None else work.cases:
                if case.trace is not None:
                    traced.add(case.id)
                yield case

        result = answer(work, cases())
        if len(traced) >= partition.size:
            return _Reply(result, None, 0)
        if partition.ids is None:
            return _Reply(result, partition, len(traced))
        return _Reply(result, partition._replace(ids=[id for id in partition.ids if id not in traced]), 0)

    return reply


@dataclass
class _OfflineTask:
    step: Pass[Any]

    def open(self, stack: contextlib.ExitStack, folder: Path) -> Callable[[_Work], _Reply]:
        return _worker(stack, self.step.traces, self._share)

    def _share(self, work: _Work, cases: Iterator[ReplayCase]) -> Share[Any]:
        share = self.step.over(enumerate(cases, work.partition.start))
        if share.totals is None:  # Then no other partition's answers stand either.
            self.step = Pass(self.step.traces)
        return share


@dataclass(frozen=True)
class _LiveTask:
    job: ReplayJob[Any]
    code: ShippedCode
    k: int | None
    generate: bool
    plan: ReusePlan

    def open(self, stack: contextlib.ExitStack, folder: Path) -> Callable[[_Work], _Reply]:
        def answer(work: _Work, cases: Iterator[ReplayCase]) -> list[LiveCase[Any]]:
            own = replace(engine, queries=work.queries)
            return [self.job.live(own, case, work.earlier[case.id], self.plan) for case in list(cases)]

        reply = _worker(stack, self.job.traces, answer)
        with adopted(self.code.settings):
            target = Reference(self.code.load(folder).targets[0], folder, self.k).load()
        engine = LiveEngine(stack.enter_context(Session()), target, {}, self.generate)
        return reply
