"""The answers for one case. This process and Ray's workers both get them here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from ranktrace_evaluation.chunks import with_keys
from ranktrace_replay.change import Change
from ranktrace_replay.live.engine import LiveEngine, Observation, not_run
from ranktrace_replay.live.reuse import ReusePlan
from ranktrace_replay.offline.engine import ReplayAnswer, refused, replay_trace
from ranktrace_replay.source import ReplayCase, TraceSource

T = TypeVar("T")
_NO_TRACE = "it has no trace in the store"


class CaseAnswers(NamedTuple):
    case: ReplayCase
    before: list[str]
    """The ranking to compare with: the record's, or that of an unchanged live run."""
    answers: list[ReplayAnswer]
    drift: str | None = None
    """The first call at which that live run differed from the record."""


class LiveCase(NamedTuple, Generic[T]):
    """One case of a live replay."""

    case: str
    scope: str
    seen: Observation
    resumed: bool
    result: T


@dataclass(frozen=True)
class ReplayJob(Generic[T]):
    """Changes to answer for each case, and what to make of the answers."""

    traces: TraceSource
    changes: Sequence[Change]
    measure: Callable[[CaseAnswers], T]

    def offline(self, case: ReplayCase) -> T:
        if (trace := case.trace) is None:
            return self.measure(CaseAnswers(case, case.ids, [refused(_NO_TRACE) for _ in self.changes]))
        facts = self.traces.facts_of(trace)
        return self.measure(
            CaseAnswers(case, case.ids, [replay_trace(trace, c, facts, case.learned) for c in self.changes])
        )

    def live(self, engine: LiveEngine, case: ReplayCase, earlier: Observation | None, plan: ReusePlan) -> LiveCase[T]:
        """Nothing is run if there is an `earlier` observation, and nothing is stored."""
        if (trace := case.trace) is None or earlier is not None:
            seen = earlier or not_run(self.changes, _NO_TRACE)
        else:
            seen = engine.observe(case, self.changes, self.traces.facts_of(trace), plan=plan)
            seen.findings.disputed = {}  # Only an audit reads these, and a bounded claim cannot be pickled.
        if case.judgments is not None and seen.keys:
            case = case._replace(judgments=with_keys(case.judgments, seen.keys))
        row = CaseAnswers(case, case.ids if seen.baseline is None else seen.baseline, seen.answers, seen.drift)
        scope = self.traces.scope_of(trace) if trace else ""
        return LiveCase(case.id, scope, seen, earlier is not None, self.measure(row))
