"""One pass over the cases, of which each partition does its share. Without Ray, they are all one partition.

No answer stands until every trace has been profiled. But the first batch usually shows all that the rest will. So a
partition profiles each batch and then answers it, for as long as it finds nothing that was not assumed.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Generic, Protocol, Self, TypeVar

from ranktrace_collector import uncollected
from ranktrace_replay.cases import ReplayJob
from ranktrace_replay.source import Db, ReplayCase, Survey, TraceSource

_AT_ONCE = 1_000
"""Cases. With fewer, Python never gets to free whole arenas, and its free lists are ever more scattered in memory."""
_PROGRESS_EVERY = 200
"""Answers."""
_COLLECT_EVERY = 10
"""Batches. Each is freed without the cycle collector, which would otherwise go through it several times."""


class Totals(Protocol):
    """What a job's results are added up in. They come out the same whatever the order of merging."""

    def add(self, result: Any, place: int) -> None: ...

    def merge(self, other: Self) -> None: ...


S = TypeVar("S", bound=Totals)


@dataclass
class Share(Generic[S]):
    """What a pass made of some of the cases."""

    totals: S | None
    """None if not all were answered."""
    survey: Survey = field(default_factory=Survey)
    size: int = 0

    def merge(self, other: Share[S]) -> None:
        self.size += other.size
        self.survey.merge(other.survey)
        if self.totals is None or other.totals is None:
            self.totals = None
        else:
            self.totals.merge(other.totals)


@dataclass(frozen=True)
class Pass(Generic[S]):
    """It does the profiling that is due, if any is, and a job if it has one."""

    traces: TraceSource
    job: ReplayJob[Any] | None = None
    totals: Callable[[], S] | None = None
    """Makes empty ones, for the job."""

    def at(self, db: Db) -> Pass[S]:
        """For another process, which reaches the store by `db`."""
        traces = self.traces.at(db)
        return replace(self, traces=traces, job=self.job and replace(self.job, traces=traces))

    def nothing(self) -> Share[S]:
        return Share(self.totals() if self.totals else None)

    def over(self, cases: Iterable[tuple[int, ReplayCase]], progress: Callable[[int], None] | None = None) -> Share[S]:
        """`cases` come in order, each with its place among all."""
        traces, share, unread, batches = self.traces, self.nothing(), iter(cases), 0
        with uncollected():
            while batch := list(islice(unread, _AT_ONCE)):
                if traces.due:
                    traces.note(batch, share.survey)
                    if share.totals is not None and traces.is_upset_by(share.survey):
                        share.totals = None
                if self.job is not None and share.totals is not None:
                    every = max(1, _PROGRESS_EVERY // max(1, len(self.job.changes)))
                    for done, (place, case) in enumerate(batch, share.size + 1):
                        share.totals.add(self.job.offline(case), place)
                        if progress and not done % every:
                            progress(done)
                share.size, batches = share.size + len(batch), batches + 1
                if not batches % _COLLECT_EVERY:
                    batch.clear()
                    gc.collect(1)
        # Merging leaves behind what was only kept to save time.
        (whole := self.nothing()).merge(share)
        return whole

    def conclude(self, shares: Iterable[Share[S]]) -> S | None:
        """From those of all the partitions, in any order: the job's totals, if they stand."""
        whole = self.nothing()
        for share in shares:
            whole.merge(share)
        return whole.totals if not self.traces.due or self.traces.conclude(whole.survey) else None
