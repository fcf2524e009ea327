"""What one offline answer takes on trust, and which live tests would settle that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ranktrace.internal import Ranking
from ranktrace_replay.change import Change
from ranktrace_replay.facts import PASSES, Assumption, Facts, Test
from ranktrace_replay.partial_ranking import Value, longest, shortest

NEW_METHOD = "set rule"
UP_TO, DOWN_TO = "up to ", "down to "
"""These ways end in a length or a setting. One search passes them, for every number that is less extreme."""


class Move(NamedTuple):
    """A list that the change alters."""

    name: str
    """Of the call or the argument. A test of one lane says nothing of another."""
    old: Ranking
    new: Value
    lengths: tuple[int, int]
    """The least and the greatest that were recorded in its place."""


class Doubt(NamedTuple):
    assumption: Assumption
    moves: Iterable[Move] = ()
    settings: Iterable[tuple[str, Any, Any]] = ()
    """Each with its old value and its new."""


def ways(move: Move) -> Iterator[str]:
    """A test in one of these ways says nothing of the others."""
    _, old, new, (least, most) = move
    if shortest(new) < least:
        yield from ("shorter" if shortest(new) else "empty", f"{DOWN_TO}{shortest(new)}")
    if longest(new) > most:
        yield from ("longer", f"{UP_TO}{longest(new)}")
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
    found = [f"{move.name} {way}" for move in doubt.moves for way in ways(move)]
    for name, old, new in doubt.settings:
        if name == "rule":  # All that is inferred then is its limit.
            found.append(NEW_METHOD)
            continue
        numbers = type(old) in (int, float) and type(new) in (int, float)
        found += (
            [f"set {name}", f"{name} {UP_TO if new > old else DOWN_TO}{new}"] if numbers else [f"set {name} to {new}"]
        )
    return [Test(checksum, doubt.assumption, way) for way in dict.fromkeys(found or ["other"])]


def is_testable(assumption: Assumption) -> bool:
    """A branch on something unknown may go another way in any search that was not run."""
    return assumption.kind != "branch" or bool(assumption.detail)


def whole_test(change: Change) -> Test:
    """It is passed by a search whose offline answer to this very change a live run bore out."""
    return Test(0, Assumption("outcome"), " ".join(change.flags))


def extremity(test: Test) -> tuple[Test, float]:
    """The test less its number, and that number with the sign that makes it grow with the extreme. 0 if it has none."""
    for words, sign in ((UP_TO, 1), (DOWN_TO, -1)):
        start, found, number = test.way.rpartition(words)
        if found and not start.startswith("set "):
            return test._replace(way=start + words), sign * float(number)
    return test, 0


def is_passed(test: Test, facts: Facts) -> bool:
    if (found := facts.verdicts.get(test)) is None:
        kind, needed = extremity(test)
        if kind is test:
            found = len(facts.passed.get(test, ())) >= min(PASSES, facts.profile.size)
        else:
            found = any(each == kind and reached >= needed for each, reached in map(extremity, facts.passed))
        found = facts.verdicts[test] = found and is_testable(test.assumption)
    return found
