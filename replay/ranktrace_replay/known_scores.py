"""The scores and verdicts that an operator is known to give, in one search."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from ranktrace import rules
from ranktrace.internal import Call, Ranking
from ranktrace.rules import (
    Rule,
)
from ranktrace_collector import Learned
from ranktrace_replay.inferred_rules import (
    examined,
)
from ranktrace_replay.partial_ranking import (
    ANYTHING,
    Scoring,
)

TOLERANCE = 1e-4
"""Two scores of one candidate agree within this, relative or absolute. Models vary in the last digits with batching."""


def close(a: float | None, b: float | None) -> bool:
    if a is None or b is None:
        return a is b
    return math.isclose(a, b, rel_tol=TOLERANCE, abs_tol=TOLERANCE) or (a != a and b != b)


class ContradictionError(Exception):
    """One candidate got two different scores or verdicts, so they do not depend on it alone."""


@dataclass(slots=True)
class KnownScores:
    scorer: bool
    """Whether the operator gives scores, and not verdicts."""
    ascending: bool
    verdicts: dict[str, bool] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    ceilings: dict[str, Scoring] = field(default_factory=dict)
    """For a candidate scored and cut: its range, up to the last survivor's score, and whether it fell short."""

    @classmethod
    def of(cls, rule: Rule, call: Call, learned: Iterable[Learned] = ()) -> KnownScores:
        """`rule` goes `per_candidate`, and reproduces the call."""
        known = cls(rule.per_candidate == "score", getattr(rule, "ascending", False))
        received, output, scores = observed(call, rule)
        known.add(received, output, scores)
        for earlier in learned:
            if earlier.call == call.name:
                known.add(earlier.received, earlier.output, earlier.scores)
        return known

    def add(self, received: Sequence[str], output: Sequence[str], scores: Sequence[Any] | None) -> bool:
        """Take in one call. True if it told anything new."""
        if not self.scorer:
            verdicts = dict.fromkeys(received, False)
            verdicts.update(zip(output, repeat(True)))
            if self.verdicts and any(self.verdicts.get(key, value) != value for key, value in verdicts.items()):
                raise ContradictionError
            size, self.verdicts = len(self.verdicts), self.verdicts | verdicts if self.verdicts else verdicts
            return len(self.verdicts) > size
        is_new = False
        for identifier, score in zip(output, scores or (), strict=True):
            if identifier not in self.scores:
                if identifier in self.ceilings and self._better(score, self._ceiling(self.ceilings.pop(identifier))):
                    raise ContradictionError
                self.scores[identifier], is_new = score, True
            elif not close(score, self.scores[identifier]):
                raise ContradictionError
        if scores and len(output) < len(received):
            is_new |= self._add_cut(received, output, self.scores[output[-1]])
        return is_new

    def _add_cut(self, received: Sequence[str], output: Sequence[str], last: float) -> bool:
        sign, ends = (1, (last, math.inf)) if self.ascending else (-1, (-math.inf, last))
        # The sort is stable: a candidate that came before the last survivor would have won a tie with it.
        split = received.index(output[-1])
        cut = dict.fromkeys(received, (*ends, False))
        cut.update(zip(received[:split], repeat((*ends, True))))
        kept = set(output)
        for identifier, score in self.scores.items():
            if cut.pop(identifier, None) and identifier not in kept and self._better(score, last):
                raise ContradictionError
        for identifier, old in self.ceilings.items():
            if identifier in cut and (sign * last, cut[identifier][2]) <= (sign * self._ceiling(old), old[2]):
                del cut[identifier]
        self.ceilings |= cut
        return bool(cut)

    def _ceiling(self, known: Scoring) -> float:
        return known[0 if self.ascending else 1]

    def _better(self, score: float, than: float) -> bool:
        return bool(score < than if self.ascending else score > than) and not close(score, than)

    def scorings(self, ids: Iterable[str]) -> list[Scoring]:
        known = self.ceilings | {id: (score, score, False) for id, score in self.scores.items()}
        return list(map(known.get, ids, repeat(ANYTHING)))


def observed(call: Call, rule: Rule) -> tuple[list[str], list[str], list[float | None] | None]:
    """What a complete call received, and what it returned or reported as cut, with the scores."""
    assert call.output is not None
    received = rules.joined(rules.lanes_of(call))
    output = call.output if call.cut is None else rules.joined([call.output, call.cut])
    if rule.per_candidate == "verdict" and rule.max_length is not None:  # It may never have got to the rest.
        received = rules.picked(received, list(examined(received, output, rule.max_length)))
    if (floor := getattr(rule, "floor", None)) is not None and len(output.ids) != rule.max_length:
        dropped = [id for id in received.ids if id not in output.ids]
        output = rules.joined([output, Ranking(dropped, [floor - 1 - abs(floor)] * len(dropped))])
    return received.ids, output.ids, output.scores
