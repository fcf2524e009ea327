"""Findings on Ray. Each pipeline's sample is a partition, since most checks compare its searches with each other."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ranktrace.internal import InputError
from ranktrace_collector import Selection, Store, uncollected
from ranktrace_evaluation.findings.model import PipelineSample
from ranktrace_evaluation.findings.sample import Checked, DrawnPipeline, checked, read_drawn
from ranktrace_evaluation.ray.cluster import RaySettings, connected
from ranktrace_evaluation.ray.stores import NOT_FOUND, open_in_worker

_Partition = DrawnPipeline | list[PipelineSample]
"""The sample itself, from a store that a worker cannot open."""


def checked_on_ray(
    settings: RaySettings, store: Store, place: str | None, selection: Selection, drawn: Sequence[DrawnPipeline]
) -> tuple[list[Checked], int]:
    """With the number of workers that took part. `place` is where they find the store, if they can."""
    partitions = (each if place else read_drawn(store, selection, [each]) for each in drawn)
    found: list[Checked] = []
    with (
        connected(settings) as cluster,
        contextlib.closing(cluster.map(_Task(place, selection), partitions)) as replies,
    ):
        for each, reply in zip(drawn, replies, strict=True):
            read = sum(one.sampled for one in reply)
            if read < len(each.weights) and any(len(s.searches) > read for s in read_drawn(store, selection, [each])):
                raise InputError(NOT_FOUND)
            found += reply
    return found, cluster.workers


@dataclass(frozen=True)
class _Task:
    place: str | None
    selection: Selection

    def open(self, stack: contextlib.ExitStack, folder: Path) -> Callable[[_Partition], list[Checked]]:
        store = open_in_worker(stack, self.place) if self.place else None

        def answer(partition: _Partition) -> list[Checked]:
            with uncollected():
                if isinstance(partition, DrawnPipeline):
                    assert store is not None
                    partition = read_drawn(store, self.selection, [partition])
                return list(map(checked, partition))

        return answer
