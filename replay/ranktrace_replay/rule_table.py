"""Each rule's check against the record, and what it gives for a new input."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from operator import ge, le
from typing import Any

from ranktrace import rules
from ranktrace.internal import Argument, Call, Ranking
from ranktrace.rules import RRF, Boost, Dedupe, Pointwise, Predicate, Prefix, Rule, Threshold, Weighted
from ranktrace_collector.store.interface import Learned
from ranktrace_evaluation.diagnosis.explain import counted
from ranktrace_replay import partial_ranking as outlooks
from ranktrace_replay.known_scores import KnownScores
from ranktrace_replay.partial_ranking import ANY_SCORE, ANYTHING, KEPT, UNSURE, PartialCandidate, PartialRanking

load_rule = lru_cache(maxsize=256)(rules.from_json)


@lru_cache(maxsize=1024)
def recorded_rule(text: str, arguments: tuple[Argument, ...]) -> Rule:
    """A call's rule with its arguments filled in. Raises ValueError."""
    return resolved(load_rule(text), argument_values(arguments))


def argument_values(arguments: tuple[Argument, ...]) -> dict[str, Any]:
    return {a.name: json.loads(a.value) for a in arguments if a.faithful and a.value is not None}


def resolved(rule: Rule, values: Mapping[str, Any]) -> Rule:
    try:
        return rules.resolve(rule, values)
    except KeyError as error:
        raise ValueError(f"the value of its argument {error} was not recorded") from None


def check(rule: Any, call: Call) -> bool:
    """Raise ValueError, with the difference, unless `rule` gives this complete call's output.

    Returns whether it gives the output's scores too. An operator may follow its rule and yet return other scores.
    """
    lanes: list[Any] = list(call.received)
    output = call.output
    if output is None:
        raise ValueError("it returns no candidates")
    if isinstance(rule, Prefix):
        if rule.limit is not None and len(output.ids) > rule.limit:  # type: ignore[operator]
            raise ValueError(f"it returned {counted(len(output.ids), 'candidate')} for a limit of {rule.limit}")
        return True
    if not lanes:
        raise ValueError("it was given no list of candidates")
    if isinstance(rule, RRF | Weighted):
        return _check_fusion(rule, lanes, output)
    whole = rules.joined(lanes)
    if isinstance(rule, Pointwise | Boost):
        _check_sort(rule, whole, output)
        return True
    if isinstance(rule, Predicate):
        kept = set(output.ids)
        expected = rules.picked(whole, [place for place, key in enumerate(whole.ids) if key in kept])
    else:
        expected = selected(rule, whole)
    _same_ids(expected.ids, output.ids)
    return expected.scores == output.scores


def selected(rule: Any, whole: Ranking) -> Ranking:
    """The output of a `TopK`, `Threshold` or `Dedupe`."""
    if isinstance(rule, Dedupe):
        return rules.picked(whole, rules.first_occurrences(whole.ids)[: rule.limit])  # type: ignore[index]
    return rules.picked(whole, rules.kept(rule, whole))


def fused(rule: Any, lanes: list[Ranking]) -> Ranking:
    pairs = rules.fuse(rule, lanes)[: rule.limit]
    ids, scores = zip(*pairs, strict=True) if pairs else ((), ())
    return Ranking(list(ids), list(scores) or None)


def _check_fusion(rule: Any, lanes: list[Ranking], output: Ranking) -> bool:
    expected = fused(rule, lanes)
    _same_ids(expected.ids, output.ids)
    if output.scores is None or output.scores == expected.scores:
        return output.scores == expected.scores
    whole = rules.joined(lanes)
    arrived = set(zip(whole.ids, whole.scores or (), strict=False))
    if arrived.issuperset(zip(output.ids, output.scores, strict=True)):
        return False
    # The same order with other scores is luck: another constant or other weights were used.
    for rank, (want, got) in enumerate(zip(expected.scores or (), output.scores, strict=True), 1):
        if want is None or got is None or not math.isclose(want, got, rel_tol=1e-6, abs_tol=1e-6):
            raise ValueError(f"at rank {rank} the rule gives the score {want:.6g}, and the record has {got}")
    return False


def _check_sort(rule: Any, whole: Ranking, output: Ranking) -> None:
    wanted = len(whole.ids[: rule.limit])
    if len(output.ids) != wanted:
        raise ValueError(f"the rule gives {counted(wanted, 'candidate')}, and the record has {len(output.ids)}")
    try:
        scores = rules.known_scores(output)
    except ValueError:
        raise ValueError("it returns candidates without their new scores") from None
    ascending = getattr(rule, "ascending", False)
    if not all(map(le if ascending else ge, scores, scores[1:])):
        raise ValueError("its output is not sorted by the scores that it returns")
    if not set(whole.ids).issuperset(output.ids):
        raise ValueError("it returns a candidate that it was not given")
    if isinstance(rule, Boost):
        rules.known_scores(whole)
        if Counter(output.ids) - Counter(whole.ids):
            raise ValueError("it returns a candidate more often than it was given")
    if len(set(scores)) < len(scores) or len(set(whole.ids)) < len(whole.ids):
        known = dict(zip(output.ids, scores, strict=True))
        if isinstance(rule, Boost) and len(set(whole.ids)) < len(whole.ids):
            return  # Occurrences of an id may have arrived with different scores; replay will not tell them apart.
        if any(known[identifier] != score for identifier, score in zip(output.ids, scores, strict=True)):
            raise ValueError("it gives one candidate two different scores")
        ids = [identifier for identifier in whole.ids if identifier in known]
        order = rules.by_score([known[identifier] for identifier in ids], ascending)
        _same_ids([ids[place] for place in order][:wanted], output.ids)


def _same_ids(expected: list[str], recorded: list[str]) -> None:
    if expected == recorded:
        return
    for rank, (want, got) in enumerate(zip(expected, recorded, strict=False), 1):
        if want != got:
            raise ValueError(f"at rank {rank} the rule gives {want!r}, and the record has {got!r}")
    raise ValueError(f"the rule gives {counted(len(expected), 'candidate')}, and the record has {len(recorded)}")


Value = Ranking | PartialRanking
"""A `Ranking` here is known id for id. Its scores are None where they are not."""

_ROUNDING = 1e-12


def output(rule: Any, inputs: Sequence[Value], call: Call, learned: Sequence[Learned]) -> Value:
    """`call` is the recorded one, which the rule reproduces. Raises ValueError if the rule cannot take the inputs."""
    if isinstance(rule, RRF | Weighted):
        return _fusion(rule, inputs)
    whole = _joined(inputs)
    if isinstance(rule, Predicate):
        return _filtered(KnownScores.of(rule, call, learned), whole)
    if isinstance(rule, Pointwise):
        return _rescored(KnownScores.of(rule, call, learned), whole)
    if isinstance(rule, Boost):
        boosted = outlooks.resort(_outlook(whole), _Boosts(rule.mode == "add", call).scoring, ascending=False)
        boosted.tight = False
        return _settle(outlooks.cut(boosted, rule.limit))  # type: ignore[arg-type]
    if isinstance(whole, Ranking) and (not isinstance(rule, Threshold) or _scored(whole)):
        return selected(rule, whole)
    outlook = _outlook(whole)
    if isinstance(rule, Threshold):
        kept = outlooks.sift(outlook, [_within(rule, *entry.score) for entry in outlook.entries])
        kept.tight = False
        return _settle(kept)
    if isinstance(rule, Dedupe):
        outlook = outlook.then(outlooks.distinct)
    return _settle(outlook.then(partial(outlooks.cut, limit=rule.limit)))


def passed_through(inputs: Sequence[Value]) -> Value:
    """What a removed operator returns: its inputs in order, with later duplicates dropped."""
    whole = _joined(inputs)
    return selected(Dedupe(), whole) if isinstance(whole, Ranking) else _settle(whole.then(outlooks.distinct))


def without_scores(value: Value) -> Value:
    return value._replace(scores=None) if isinstance(value, Ranking) else outlooks.unscored(value)


def longest(value: Value) -> int:
    return len(value.ids) if isinstance(value, Ranking) else value.longest


def _outlook(value: Value) -> PartialRanking:
    return PartialRanking.of(value) if isinstance(value, Ranking) else value


def _settle(outlook: PartialRanking) -> Value:
    return outlooks.settled(outlook) or outlook


def _joined(inputs: Sequence[Value]) -> Value:
    rankings = [value for value in inputs if isinstance(value, Ranking)]
    if len(rankings) == len(inputs):
        return rules.joined(rankings)
    return outlooks.concatenated([_outlook(value) for value in inputs if longest(value)] or [_outlook(inputs[0])])


def _scored(ranking: Ranking) -> bool:
    return not ranking.ids or all(score is not None and score == score for score in ranking.scores or [None])


def _filtered(knowledge: KnownScores, whole: Value) -> Value:
    verdicts = knowledge.verdicts
    if isinstance(whole, Ranking) and all(map(verdicts.__contains__, whole.ids)):
        return rules.picked(whole, [place for place, key in enumerate(whole.ids) if verdicts[key]])
    return _settle(_outlook(whole).then(lambda it: outlooks.sift(it, [verdicts.get(e.id) for e in it.entries])))


def _rescored(knowledge: KnownScores, whole: Value) -> Value:
    rule = knowledge.rule
    if isinstance(whole, Ranking) and all(map(knowledge.scores.__contains__, whole.ids)):
        scores: list[Any] = [knowledge.scores[identifier] for identifier in whole.ids]
        return rules.picked(Ranking(whole.ids, scores), rules.by_score(scores, rule.ascending)[: rule.limit])
    return _settle(
        _outlook(whole).then(
            lambda it: outlooks.cut(outlooks.resort(it, knowledge.scoring, rule.ascending), rule.limit)
        )
    )


def _within(rule: Any, low: float, high: float) -> bool | None:
    if low == high or (rules.passes(rule, low) and rules.passes(rule, high)):
        return rules.passes(rule, low)
    outside = (rule.minimum is not None and high < rule.minimum) or (rule.maximum is not None and low > rule.maximum)
    return False if outside else None


class _Boosts:
    """Each candidate's boost, worked back from its recorded scores, and so known only to within rounding."""

    def __init__(self, adds: bool, call: Call) -> None:
        assert call.output is not None
        whole = rules.joined([ranking for ranking in call.received if ranking is not None])
        after = dict(zip(call.output.ids, rules.known_scores(call.output), strict=True))
        self._adds = adds
        self._seen = {
            identifier: (before, after[identifier])
            for identifier, before in zip(whole.ids, rules.known_scores(whole), strict=True)
            if identifier in after and whole.ids.count(identifier) == 1
        }

    def scoring(self, entry: PartialCandidate) -> tuple[float, float, bool]:
        before, after = self._seen.get(entry.id, (math.nan, math.nan))
        if entry.score == (before, before):
            return after, after, False
        if not all(map(math.isfinite, (before, after, *entry.score))) or not (self._adds or before):
            return ANYTHING
        low, high = sorted(s + (after - before) if self._adds else s * (after / before) for s in entry.score)
        slack = _ROUNDING * max(abs(low), abs(high), *((abs(before), abs(after)) if self._adds else ()))
        return low - slack, high + slack, False


def _hashed(value: Value) -> bool:
    ids = value.ids if isinstance(value, Ranking) else [entry.id for entry in value.entries]
    return any(identifier.startswith("hash:") for identifier in ids)


def _fusion(rule: Any, inputs: Sequence[Value]) -> Value:
    if rule.ties != "first_seen" and any(map(_hashed, inputs)):
        raise ValueError("it breaks ties by id, and hashed ids sort otherwise than the real ones; use --live")
    lanes = [value for value in inputs if isinstance(value, Ranking) and (isinstance(rule, RRF) or _scored(value))]
    if len(lanes) == len(inputs):
        return fused(rule, lanes)
    # Each candidate's fused score lies between what its worst and its best ranks would give it.
    # Under `Weighted` it may be anything, however the scores are combined.
    scores: dict[str, list[float]] = {}
    certain: set[str] = set()
    for value, weight in zip(inputs, rules.lane_weights(rule, len(inputs)), strict=True):
        for place in outlooks.places(_outlook(value)):
            ends: Sequence[float] = ANY_SCORE
            if isinstance(rule, RRF):
                shares = rules.reciprocal_ranks(weight, rule.constant, rule.first_rank, longest(value) + 1)
                ends = [shares[min(place.first, longest(value))], shares[place.last], *([] if place.certain else [0.0])]
            total = scores.setdefault(place.entry.id, [0.0, 0.0])
            total[0] += min(ends) - _ROUNDING
            total[1] += max(ends) + _ROUNDING
            if place.certain:
                certain.add(place.entry.id)
    entries = [
        PartialCandidate(
            identifier,
            (-high, -math.inf),
            (-low, math.inf),
            (low, high),
            KEPT if identifier in certain else UNSURE,
        )
        for identifier, (low, high) in scores.items()
    ]
    entries.sort(key=lambda entry: entry.best)
    most = min(len(entries), sum(map(longest, inputs)))
    return _settle(outlooks.cut(PartialRanking(entries, most, tight=False), rule.limit))
