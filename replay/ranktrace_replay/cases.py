"""The answers for one case. This process and Ray's workers both get them here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from ranktrace.internal import Ranking
from ranktrace_replay.change import Change
from ranktrace_replay.live.engine import LiveEngine, Observation
from ranktrace_replay.offline.engine import ReplayAnswer, replay_trace
from ranktrace_replay.source import ReplayCase, TraceSource

T = TypeVar("T")


class Row(NamedTuple):
    case: ReplayCase
    before: list[str]
    """The ranking to compare with: the record's, or that of an unchanged live run."""
    answers: list[ReplayAnswer]


class LiveCase(NamedTuple, Generic[T]):
    """One case of a live replay."""

    case: str
    scope: str
    seen: Observation
    resumed: bool
    result: T


def offline_row(subject: TraceSource, case: ReplayCase, changes: Sequence[Change]) -> Row:
    if (trace := case.trace) is None:
        return Row(case, case.ids, _traceless(changes))
    facts = subject.facts_of(trace)
    return Row(case, case.ids, [replay_trace(trace, change, facts, case.learned) for change in changes])


def trial(
    laboratory: LiveEngine,
    subject: TraceSource,
    case: ReplayCase,
    changes: Sequence[Change],
    measure: Callable[[Row], T],
    earlier: Observation | None,
) -> LiveCase[T]:
    """Nothing is run if there is an `earlier` observation, and nothing is stored."""
    if earlier is not None or case.trace is None:
        seen, scope = earlier or Observation(_traceless(changes)), ""
    else:
        seen, scope = laboratory.observe(case, changes, subject.facts_of(case.trace)), subject.scope_of(case.trace)
        seen.disputed = {}  # Only an audit reads these, and a bounded claim cannot be pickled.
    row = Row(case, case.ids if seen.baseline is None else seen.baseline, seen.answers)
    return LiveCase(case.id, scope, seen, earlier is not None, measure(row))


def known_ids(outcome: object) -> list[str] | None:
    return list(outcome.ids) if isinstance(outcome, Ranking) else None


def _traceless(changes: Sequence[Change]) -> list[ReplayAnswer]:
    return [ReplayAnswer("not_replayable", reason="it has no trace in the store") for _ in changes]
