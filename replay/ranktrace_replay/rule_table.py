"""The one table from a rule to its check against the record, and to its transfer: what it gives for a new input."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse, repeat
from operator import ge, le
from typing import Any, Generic, NamedTuple, TypeVar

from ranktrace import rules
from ranktrace.internal import Call, Ranking
from ranktrace.rules import (
    RRF,
    Boost,
    Dedupe,
    FusionRule,
    Pointwise,
    Predicate,
    Prefix,
    Rule,
    Threshold,
    TopK,
    Weighted,
)
from ranktrace_collector import Learned
from ranktrace_evaluation.formats import counted
from ranktrace_replay import partial_ranking
from ranktrace_replay.partial_ranking import (
    ANY_SCORE,
    ANYTHING,
    KEPT,
    UNSURE,
    PartialCandidate,
    PartialRanking,
    Value,
    as_partial,
    cut,
    distinct,
    filtered,
    longest,
    rescored,
    simplified,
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
    ceilings: dict[str, tuple[float, float, bool]] = field(default_factory=dict)
    """For a candidate scored and cut: its range, up to the last survivor's score, and whether it fell short."""

    @classmethod
    def of(cls, rule: Rule, call: Call, learned: Iterable[Learned] = ()) -> KnownScores:
        """`rule` goes `per_candidate`, and reproduces the call."""
        known = cls(rule.per_candidate == "score", getattr(rule, "ascending", False))
        known.add(*observed(call))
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
            size = len(self.verdicts)
            self.verdicts |= verdicts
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
        kept, is_new, sign = set(output), False, 1 if self.ascending else -1
        ends = (last, math.inf) if self.ascending else (-math.inf, last)
        # The sort is stable: a candidate that came before the last survivor would have won a tie with it.
        split = received.index(output[-1])
        for part, ceiling in ((received[:split], (*ends, True)), (received[split:], (*ends, False))):
            for identifier in filterfalse(kept.__contains__, part):
                if identifier in self.scores:
                    if self._better(self.scores[identifier], last):
                        raise ContradictionError
                    continue
                old = self.ceilings.get(identifier)
                if old is None or (sign * last, ceiling[2]) > (sign * self._ceiling(old), old[2]):
                    self.ceilings[identifier], is_new = ceiling, True
        return is_new

    def _ceiling(self, known: tuple[float, float, bool]) -> float:
        return known[0 if self.ascending else 1]

    def _better(self, score: float, than: float) -> bool:
        return bool(score < than if self.ascending else score > than) and not close(score, than)

    def scoring(self, entry: PartialCandidate) -> tuple[float, float, bool]:
        score = self.scores.get(entry.id)
        return self.ceilings.get(entry.id, ANYTHING) if score is None else (score, score, False)


def observed(call: Call) -> tuple[list[str], list[str], list[float | None] | None]:
    """What a complete call received, and what it returned or reported as cut, with the scores."""
    assert call.output is not None
    received = rules.joined(rules.lanes_of(call))
    output = call.output if call.cut is None else rules.joined([call.output, call.cut])
    return received.ids, output.ids, output.scores


R = TypeVar("R", bound=Rule)
_ROUNDING = 1e-12


class NeedsLiveError(Exception):
    """Only running the operator can tell. The message follows the operator's name."""


class ReplayedCall(NamedTuple):
    recorded: Call
    """It is complete, and passed the rule's check."""
    inputs: Sequence[Value]
    inputs_changed: bool
    learned: Sequence[Learned]


class RuleRow(NamedTuple, Generic[R]):
    check: Callable[[R, Sequence[Ranking], Ranking], bool]
    """As `Rule.check`."""
    transfer: Callable[[R, ReplayedCall], Value] | None
    """The output where `Rule.apply` cannot give it: the rule is not computable, or an input is only partly known.
    With None, such a search is not replayable."""


def check(rule: Rule, call: Call) -> bool:
    """Raise ValueError, with the difference, unless `rule` gives this complete call's output.

    Returns whether it gives the output's scores too.
    """
    if call.output is None:
        raise ValueError("it returns no candidates")
    if not call.received and not rule.is_retriever:
        raise ValueError("it was given no list of candidates")
    return _row(rule).check(rule, rules.lanes_of(call), call.output)


def output(rule: Rule, call: ReplayedCall) -> Value:
    """Raises ValueError if the rule cannot take the inputs, and NeedsLiveError if the record cannot tell."""
    transfer, inputs = _row(rule).transfer, call.inputs
    if rule.reads_ids and any(map(_has_hashed_ids, inputs)):
        raise ValueError("it reads ids, say to break ties, and these are hashed; use --live")
    if rule.computable:
        lanes = [value for value in inputs if isinstance(value, Ranking) and (not rule.needs_scores or _scored(value))]
        if len(lanes) == len(inputs):
            return rule.apply(lanes)
    if transfer is None:
        raise NeedsLiveError("would be given a list that is only partly known")
    return transfer(rule, call)


def passed_through(inputs: Sequence[Value]) -> Value:
    """What a removed operator returns: its inputs in order, with later duplicates dropped."""
    whole = partial_ranking.joined(inputs)
    if isinstance(whole, Ranking):
        return rules.picked(whole, rules.first_occurrences(whole.ids))
    return simplified(whole.then(distinct))


def _row(rule: Rule) -> RuleRow[Any]:
    # By its very class: a rule that extends another need not behave like it.
    if (row := TABLE.get(type(rule))) is None:
        raise ValueError(f"replay does not know the rule {rule}")
    return row


def _has_hashed_ids(value: Value) -> bool:
    ids = value.ids if isinstance(value, Ranking) else [entry.id for entry in value.entries]
    return any(identifier.startswith("hash:") for identifier in ids)


def _scored(ranking: Ranking) -> bool:
    return not ranking.ids or all(score is not None and score == score for score in ranking.scores or [None])


# Checks of the rules that are not computable.


def _check_prefix(rule: Prefix, lanes: Sequence[Ranking], output: Ranking) -> bool:
    if rule.limit is not None and len(output.ids) > rule.limit:
        raise ValueError(f"it returned {counted(len(output.ids), 'candidate')} for a limit of {rule.limit}")
    return True


def _check_predicate(rule: Predicate, lanes: Sequence[Ranking], output: Ranking) -> bool:
    whole, kept = rules.joined(lanes), set(output.ids)
    expected = rules.picked(whole, [place for place, key in enumerate(whole.ids) if key in kept])
    rules.check_ids(expected.ids, output.ids)
    return expected.scores == output.scores


def _check_pointwise(rule: Pointwise, lanes: Sequence[Ranking], output: Ranking) -> bool:
    whole = rules.joined(lanes)
    scores = _sorted_scores(whole, output, rule.limit, rule.ascending)
    if len(set(scores)) < len(scores) or len(set(whole.ids)) < len(whole.ids):
        _check_stable(whole, output, scores, rule.ascending)
    return True


def _check_boost(rule: Boost, lanes: Sequence[Ranking], output: Ranking) -> bool:
    whole = rules.joined(lanes)
    scores = _sorted_scores(whole, output, rule.limit, ascending=False)
    rules.known_scores(whole)
    if Counter(output.ids) - Counter(whole.ids):
        raise ValueError("it returns a candidate more often than it was given")
    # Occurrences of an id may have arrived with different scores; replay will not tell them apart.
    if len(set(scores)) < len(scores) and len(set(whole.ids)) == len(whole.ids):
        _check_stable(whole, output, scores, ascending=False)
    return True


def _sorted_scores(whole: Ranking, output: Ranking, limit: int | None, ascending: bool) -> list[float]:
    """The output's scores, if it could be the input sorted by them and cut."""
    rules.check_length(len(whole.ids[:limit]), len(output.ids))
    try:
        scores = rules.known_scores(output)
    except ValueError:
        raise ValueError("it returns candidates without their new scores") from None
    if not all(map(le if ascending else ge, scores, scores[1:])):
        raise ValueError("its output is not sorted by the scores that it returns")
    if not set(whole.ids).issuperset(output.ids):
        raise ValueError("it returns a candidate that it was not given")
    return scores


def _check_stable(whole: Ranking, output: Ranking, scores: list[float], ascending: bool) -> None:
    known = dict(zip(output.ids, scores, strict=True))
    if any(known[identifier] != score for identifier, score in zip(output.ids, scores, strict=True)):
        raise ValueError("it gives one candidate two different scores")
    ids = [identifier for identifier in whole.ids if identifier in known]
    order = rules.by_score([known[identifier] for identifier in ids], ascending)
    rules.check_ids([ids[place] for place in order][: len(scores)], output.ids)


# Transfers.


def _prefix(rule: Prefix, call: ReplayedCall) -> Value:
    found, old_limit = call.recorded.output, rules.recorded(call.recorded).max_length
    if call.inputs_changed or found is None:
        raise NeedsLiveError("would search with a new input")
    if old_limit is not None and (rule.limit is None or rule.limit > old_limit):
        raise NeedsLiveError("would search deeper than it did")
    return rules.picked(found, range(len(found.ids))[: rule.limit])


def _joined(call: ReplayedCall) -> PartialRanking:
    return as_partial(partial_ranking.joined(call.inputs))


def _top_k(rule: TopK, call: ReplayedCall) -> Value:
    return simplified(_joined(call).then(partial(cut, limit=rule.limit)))


def _dedupe(rule: Dedupe, call: ReplayedCall) -> Value:
    return simplified(_joined(call).then(distinct).then(partial(cut, limit=rule.limit)))


def _threshold(rule: Threshold, call: ReplayedCall) -> Value:
    def verdict(low: float, high: float) -> bool | None:
        if low == high or (rule.passes(low) and rule.passes(high)):
            return rule.passes(low)
        too_low = rule.minimum is not None and high < rule.minimum
        return False if too_low or (rule.maximum is not None and low > rule.maximum) else None

    whole = _joined(call)
    kept = filtered(whole, [verdict(*entry.score) for entry in whole.entries])
    kept.tight = False
    return simplified(kept)


def _predicate(rule: Predicate, call: ReplayedCall) -> Value:
    whole, verdicts = partial_ranking.joined(call.inputs), KnownScores.of(rule, call.recorded, call.learned).verdicts
    if isinstance(whole, Ranking) and all(map(verdicts.__contains__, whole.ids)):
        return rules.picked(whole, [place for place, key in enumerate(whole.ids) if verdicts[key]])
    return simplified(as_partial(whole).then(lambda it: filtered(it, [verdicts.get(e.id) for e in it.entries])))


def _pointwise(rule: Pointwise, call: ReplayedCall) -> Value:
    whole, known = partial_ranking.joined(call.inputs), KnownScores.of(rule, call.recorded, call.learned)
    if isinstance(whole, Ranking) and all(map(known.scores.__contains__, whole.ids)):
        scores: list[Any] = [known.scores[identifier] for identifier in whole.ids]
        return rules.picked(Ranking(whole.ids, scores), rules.by_score(scores, rule.ascending)[: rule.limit])
    return simplified(as_partial(whole).then(lambda it: cut(rescored(it, known.scoring, rule.ascending), rule.limit)))


def _boost(rule: Boost, call: ReplayedCall) -> Value:
    """Each candidate's boost is worked back from its recorded scores, and so known only to within rounding."""
    given, returned, adds = rules.joined(rules.lanes_of(call.recorded)), call.recorded.output, rule.mode == "add"
    assert returned is not None
    boosted = dict(zip(returned.ids, rules.known_scores(returned), strict=True))
    seen = {
        identifier: (before, boosted[identifier])
        for identifier, before in zip(given.ids, rules.known_scores(given), strict=True)
        if identifier in boosted and given.ids.count(identifier) == 1
    }

    def scoring(entry: PartialCandidate) -> tuple[float, float, bool]:
        before, after = seen.get(entry.id, (math.nan, math.nan))
        if entry.score == (before, before):
            return after, after, False
        if not all(map(math.isfinite, (before, after, *entry.score))) or not (adds or before):
            return ANYTHING
        low, high = sorted(s + (after - before) if adds else s * (after / before) for s in entry.score)
        slack = _ROUNDING * max(abs(low), abs(high), *((abs(before), abs(after)) if adds else ()))
        return low - slack, high + slack, False

    ranking = rescored(_joined(call), scoring, ascending=False)
    ranking.tight = False
    return simplified(cut(ranking, rule.limit))


def _fusion(rule: FusionRule, call: ReplayedCall) -> Value:
    """Each candidate's fused score lies between what its worst and its best ranks would give it.

    If shares do not follow from ranks it may be anything, however the scores are combined.
    """
    scores: dict[str, list[float]] = {}
    certain: set[str] = set()
    for lane, value in enumerate(call.inputs):
        shares = rule.rank_shares(lane, len(call.inputs), longest(value) + 1)
        for place in partial_ranking.places(as_partial(value)):
            ends: Sequence[float] = ANY_SCORE
            if shares is not None:
                ends = [shares[min(place.first, longest(value))], shares[place.last], *([] if place.certain else [0.0])]
            total = scores.setdefault(place.entry.id, [0.0, 0.0])
            total[0] += min(ends) - _ROUNDING
            total[1] += max(ends) + _ROUNDING
            if place.certain:
                certain.add(place.entry.id)
    entries = [
        PartialCandidate(key, (-high, -math.inf), (-low, math.inf), (low, high), KEPT if key in certain else UNSURE)
        for key, (low, high) in scores.items()
    ]
    entries.sort(key=lambda entry: entry.best)
    most = min(len(entries), sum(map(longest, call.inputs)))
    return simplified(cut(PartialRanking(entries, most, tight=False), rule.limit))


TABLE: dict[type[Rule], RuleRow[Any]] = {
    Prefix: RuleRow(_check_prefix, _prefix),
    RRF: RuleRow(RRF.check, _fusion),
    Weighted: RuleRow(Weighted.check, _fusion),
    TopK: RuleRow(TopK.check, _top_k),
    Dedupe: RuleRow(Dedupe.check, _dedupe),
    Threshold: RuleRow(Threshold.check, _threshold),
    Predicate: RuleRow(_check_predicate, _predicate),
    Pointwise: RuleRow(_check_pointwise, _pointwise),
    Boost: RuleRow(_check_boost, _boost),
}
