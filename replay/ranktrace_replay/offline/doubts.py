"""What one offline answer takes on trust, and which live tests would settle that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ranktrace.internal import Ranking
from ranktrace_replay.change import Change
from ranktrace_replay.partial_ranking import Value, longest, shortest
from ranktrace_replay.pipeline_profile import PASSES, Assumption, Facts, Test


class Move(NamedTuple):
    """A list that the change alters."""

    old: Ranking
    new: Value
    lengths: tuple[int, int]
    """The least and the greatest that were recorded in its place."""


class Doubt(NamedTuple):
    assumption: Assumption
    moves: Iterable[Move] = ()
    settings: Iterable[str] = ()


def ways(move: Move) -> Iterator[str]:
    """A test in one of these ways says nothing of the others."""
    old, new, (least, most) = move
    if shortest(new) < least:
        yield "shorter" if shortest(new) else "empty"
    if longest(new) > most:
        yield "longer"
    if not isinstance(new, Ranking):
        yield from ("order", "scores", "company")
        return
    before, after = (dict(zip(each.ids, each.scores or each.ids, strict=True)) for each in (old, new))
    common = [id for id in after if id in before]
    if common != [id for id in before if id in after]:
        yield "order"
    if any(before[id] != after[id] for id in common):
        yield "scores"
    if common and old.ids != new.ids:
        yield "company"


def tests_of(doubt: Doubt, checksum: int) -> list[Test]:
    found = [way for move in doubt.moves for way in ways(move)] + [f"set {name}" for name in doubt.settings]
    return [Test(checksum, doubt.assumption, way) for way in dict.fromkeys(found or ["other"])]


def is_testable(assumption: Assumption) -> bool:
    """A branch on something unknown may go another way in any search that was not run."""
    return assumption.kind != "branch" or bool(assumption.detail)


def whole_test(change: Change) -> Test:
    """It is passed by a search whose offline answer to this very change a live run bore out."""
    return Test(0, Assumption("outcome"), " ".join(change.flags))


def is_passed(test: Test, facts: Facts) -> bool:
    return len(facts.passed.get(test, ())) >= min(PASSES, facts.profile.size) and is_testable(test.assumption)
