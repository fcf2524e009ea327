"""The answers for one case. This process and Ray's workers both get them here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from ranktrace.internal import build
from ranktrace_evaluation.chunks import with_keys, with_passages
from ranktrace_replay.change import Change
from ranktrace_replay.live.engine import LiveEngine, Observation, not_run
from ranktrace_replay.live.reuse import ReusePlan
from ranktrace_replay.offline.engine import ReplayAnswer, refused, replay_trace
from ranktrace_replay.source import ReplayCase, TraceSource

T = TypeVar("T")
_NO_TRACE = "it has no trace in the store"
_NO_TEXT = (
    "some results could not be matched with the labelled passages; replay with --live and the run's --queries, or "
    "evaluate with a --corpus that has their text"
)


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
        answers = [replay_trace(trace, change, facts, case.learned) for change in self.changes]
        return self.measure(_scorable(build(CaseAnswers, (case, case.ids, answers, None))))

    def live(self, engine: LiveEngine, case: ReplayCase, earlier: Observation | None, plan: ReusePlan) -> LiveCase[T]:
        """Nothing is run if there is an `earlier` observation, and nothing is stored."""
        if (trace := case.trace) is None or earlier is not None:
            seen = earlier or not_run(self.changes, _NO_TRACE)
        else:
            seen = engine.observe(case, self.changes, self.traces.facts_of(trace), plan=plan)
            seen.findings.disputed = {}  # Only an audit reads these, and a bounded claim cannot be pickled.
        if case.judgments is not None and seen.keys:
            case = case._replace(judgments=with_keys(case.judgments, seen.keys))
        if case.judgments is not None and case.judgments.by_text:
            ids = [*(seen.baseline or ()), *(id for answer in seen.answers for id in _candidates(answer))]
            case = case._replace(judgments=with_passages(case.judgments, seen.passages, case.unmatched(ids)))
        row = CaseAnswers(case, case.ids if seen.baseline is None else seen.baseline, seen.answers, seen.drift)
        scope = self.traces.scope_of(trace) if trace else ""
        return LiveCase(case.id, scope, seen, earlier is not None, self.measure(_scorable(row)))


def _scorable(row: CaseAnswers) -> CaseAnswers:
    """A ranking has no known score if a candidate of it may hold a passage, and nobody saw its text."""
    if row.case.judgments is None or not (unread := row.case.judgments.unread):
        return row
    answers = [
        each if each.outcome is None or unread.isdisjoint([*row.before, *_candidates(each)]) else refused(_NO_TEXT)
        for each in row.answers
    ]
    return row._replace(answers=answers)


def _candidates(answer: ReplayAnswer) -> Iterator[str]:
    for outcome in answer.outcomes:
        yield from outcome.ids
