"""The one table from a rule to its check against the record, and to its transfer: what it gives for a new input."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse, repeat, takewhile
from operator import eq, ge, le
from typing import Any, Generic, NamedTuple, TypeVar

from ranktrace import rules
from ranktrace.internal import Call, Ranking
from ranktrace.rules import (
    RRF,
    Boost,
    Budget,
    Dedupe,
    FusionRule,
    PerParent,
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
from ranktrace_replay.inferred_rules import (
    Blend,
    Borda,
    Common,
    Gap,
    Interleave,
    Latest,
    Order,
    Parents,
    PostFiltered,
    Rearranged,
    Scaled,
    Scorer,
    Sort,
    Subset,
    examined,
    kept_places,
)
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
        known.add(*observed(call, rule))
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


R = TypeVar("R", bound=Rule)
_ROUNDING = 1e-12


class NeedsLiveError(Exception):
    """Only running the operator can tell. The message follows the operator's name."""


class ReplayedCall(NamedTuple):
    recorded: Call
    """It is complete, and passed the rule's check."""
    inputs: Sequence[Value]
    rule: Rule
    """As it was in that call."""
    inputs_changed: bool = True
    learned: Sequence[Learned] = ()
    reads: frozenset[str] = frozenset()
    """What its verdicts or scores may depend on besides the candidate: `score`, `position`."""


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
            return _in_any_order(rule, lanes) if getattr(rule, "ties", None) == "any" else rule.apply(lanes)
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
    expected = rules.picked(whole, [place for place, key in enumerate(whole.ids) if key in kept][: rule.limit])
    rules.check_ids(expected.ids, output.ids)
    return expected.scores == output.scores


def _check_budget(rule: Budget, lanes: Sequence[Ranking], output: Ranking) -> bool:
    whole = rules.joined(lanes)
    if rule.overflow == "stop":
        rules.check_ids(whole.ids[: len(output.ids)], output.ids)
    rules.check_length(len(output.ids[: rule.limit]), len(output.ids))
    try:
        return rules.picked(whole, kept_places(whole, output)).scores == output.scores
    except ValueError:
        raise ValueError("its output is not some of its input, in that order") from None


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


def _prefix(rule: Prefix | PostFiltered, call: ReplayedCall) -> Value:
    found, old_limit = call.recorded.output, call.rule.max_length
    if call.inputs_changed or found is None:
        raise NeedsLiveError("would search with a new input")
    if old_limit is not None and (rule.limit is None or rule.limit > old_limit):
        raise NeedsLiveError("would search deeper than it did")
    start = rules.picked(found, range(len(found.ids))[: rule.limit])
    if isinstance(rule, Prefix) or old_limit is None or rule.limit is None:
        return start
    # All that it dropped may have come first.
    return partial_ranking.unsure_beyond(start, max(0, rule.limit - old_limit + len(found.ids)))


def _recorded(call: ReplayedCall) -> tuple[Ranking, Ranking]:
    assert call.recorded.output is not None
    return rules.joined(rules.lanes_of(call.recorded)), call.recorded.output


def _kept(whole: Value, verdicts: Sequence[bool | None], limit: int | None) -> Value:
    """By verdicts that depend on more than ids."""
    kept = filtered(as_partial(whole), verdicts)
    kept.tight = False
    return simplified(cut(kept, limit))


def _as_before(call: ReplayedCall) -> set[str] | None:
    """The candidates that come as they did in all that the operator may read. None if it reads only the candidate."""
    if not call.reads:
        return None
    old, new = _recorded(call)[0], partial_ranking.joined(call.inputs)
    pairs: list[tuple[str, float | None]] = list(zip(old.ids, old.scores or repeat(None), strict=False))
    entries = [(e.id, e.score[0] if e.score[0] == e.score[1] else None) for e in as_partial(new).entries]
    if "score" not in call.reads or old.scores is None:
        pairs, entries = [(id, None) for id, _ in pairs], [(id, None) for id, _ in entries]
    if "position" in call.reads:  # So may the whole list, if it has scores.
        same = 0 if not isinstance(new, Ranking) else sum(1 for _ in takewhile(bool, map(eq, pairs, entries)))
        same *= "score" not in call.reads or pairs == entries
        return {id for id, _ in entries[:same]} - {id for id, _ in (*entries[same:], *pairs[same:])}
    changed = {id for id, _ in set(entries) - set(pairs)}
    return {id for id, count in Counter(id for id, _ in set(pairs)).items() if count == 1} - changed


def _joined(call: ReplayedCall) -> PartialRanking:
    return as_partial(partial_ranking.joined(call.inputs))


def _top_k(rule: TopK, call: ReplayedCall) -> Value:
    return simplified(_joined(call).then(partial(cut, limit=rule.limit)))


def _dedupe(rule: Dedupe, call: ReplayedCall) -> Value:
    return simplified(_joined(call).then(distinct).then(partial(cut, limit=rule.limit)))


def _passes(rule: Threshold, low: float, high: float) -> bool | None:
    if low == high or (rule.passes(low) and rule.passes(high)):
        return rule.passes(low)
    too_low = rule.minimum is not None and high < rule.minimum
    return False if too_low or (rule.maximum is not None and low > rule.maximum) else None


def _threshold(rule: Threshold, call: ReplayedCall) -> Value:
    whole = _joined(call)
    return _kept(whole, [_passes(rule, *entry.score) for entry in whole.entries], None)


def _gap(rule: Gap, call: ReplayedCall) -> Value:
    whole = partial_ranking.joined(call.inputs)
    if isinstance(whole, Ranking) and _scored(whole):
        ranges: Iterable[Sequence[float]] = [(measure, measure) for measure in rule.measures(whole)]
    else:
        entries = as_partial(whole).entries
        ranges = [ANY_SCORE if rule.relative else sorted(rule.sign * end for end in entry.score) for entry in entries]
    verdicts = [True if low >= rule.kept else False if high <= rule.dropped else None for low, high in ranges]
    return _kept(whole, verdicts, rule.limit)


def _sort(rule: Sort, call: ReplayedCall) -> Value:
    ranking = rescored(_joined(call), lambda entry: (*entry.score, False), rule.ascending)
    ranking.tight = False
    return simplified(cut(ranking, rule.limit))


def _latest(rule: Latest, call: ReplayedCall) -> Value:
    return partial_ranking.without_scores(_dedupe(Dedupe(rule.limit), call))


def _scaled(rule: Scaled, call: ReplayedCall) -> Value:
    return partial_ranking.without_scores(_top_k(TopK(rule.limit), call))


def _parents(rule: Parents, call: ReplayedCall) -> Value:
    whole = _joined(call)
    parents = rule.apply([Ranking([entry.id for entry in whole.entries])]).ids
    entries = [entry._replace(id=parent) for entry, parent in zip(whole.entries, parents, strict=True)]
    return PartialRanking(entries, whole.longest, whole.cuts, tight=False)


def _per_parent(rule: PerParent, call: ReplayedCall) -> Value:
    whole, cap = _joined(call), math.inf if rule.cap is None else rule.cap
    parents = rule.parents_of([entry.id for entry in whole.entries])
    siblings: dict[str, list[PartialCandidate]] = {}
    for entry, parent in zip(whole.entries, parents, strict=True):
        siblings.setdefault(parent, []).append(entry)

    def verdict(entry: PartialCandidate, parent: str) -> bool | None:
        rivals = [other for other in siblings[parent] if other is not entry and other.best <= entry.worst]
        if sum(other.worst < entry.best and other.reaches == KEPT for other in rivals) >= cap:
            return False
        return None if len(rivals) >= cap else True

    return _kept(whole, list(map(verdict, whole.entries, parents)), rule.limit)


def _predicate(rule: Predicate, call: ReplayedCall) -> Value:
    whole, trusted = partial_ranking.joined(call.inputs), _as_before(call)
    verdicts = KnownScores.of(call.rule, call.recorded, call.learned if trusted is None else ()).verdicts
    if trusted is not None:
        verdicts = {id: verdict for id, verdict in verdicts.items() if id in trusted}
    if isinstance(whole, Ranking) and all(map(verdicts.__contains__, whole.ids)):
        return rules.picked(whole, [place for place, key in enumerate(whole.ids) if verdicts[key]][: rule.limit])
    if trusted is not None:
        return _kept(whole, [verdicts.get(entry.id) for entry in as_partial(whole).entries], rule.limit)
    return simplified(
        as_partial(whole).then(lambda it: cut(filtered(it, [verdicts.get(e.id) for e in it.entries]), rule.limit))
    )


def _budget(rule: Budget, call: ReplayedCall) -> Value:
    """What fitted beside some candidates fits beside fewer, and what did not fit does not beside more."""
    (old, output), whole = _recorded(call), partial_ranking.joined(call.inputs)
    verdicts = examined(old, output, call.rule.max_length)
    if not isinstance(whole, Ranking):
        return _kept(whole, [None] * len(whole.entries), rule.limit)
    fitted, refused = Counter(output.ids), dict[str, Counter[str]]()
    for place in [place for place, kept in verdicts.items() if not kept][: 1 if rule.overflow == "stop" else None]:
        refused.setdefault(old.ids[place], Counter(old.ids[at] for at in range(place) if verdicts[at]))
    # Some code takes a candidate first, and stops if the budget is then used up.
    last = output.ids[-1] if output.ids and rule.overflow == "stop" else None
    surely, perhaps, found = Counter[str](), Counter[str](), list[bool | None]()
    for place, id in enumerate(whole.ids):
        reached = Counter(whole.ids[:place]) if rule.overflow == "stop" else surely
        over = [each for each in refused if each == id or (rule.overflow == "stop" and each in reached)]
        if any(refused[each] <= reached and (place or each == old.ids[0]) for each in over):
            found.append(False)
            continue
        perhaps[id] += 1
        fits = perhaps <= fitted and (last not in perhaps or (id == last and perhaps[id] == fitted[id]))
        surely[id] += fits
        found.append(fits or None)
    return _kept(whole, found, rule.limit)


def _rearranged(rule: Rearranged, call: ReplayedCall) -> Value:
    whole = partial_ranking.joined(call.inputs)
    if isinstance(whole, Ranking) and (len(whole.ids) in rule.places or not whole.ids):
        return rules.picked(whole, rule.places.get(len(whole.ids), ()))
    keeps_all = all(len(places) == length for length, places in rule.places.items())
    # One that never moved a candidate must be a cut that never bit.
    keeps_all &= any(list(places) != sorted(places) for places in rule.places.values())
    return _subset(Subset(ordered=False, full=keeps_all), call._replace(inputs_changed=True))


def _subset(rule: Subset, call: ReplayedCall) -> Value:
    whole, output, before = _joined(call), _recorded(call)[1], call.rule.max_length
    if (
        rule.greedy
        and not call.inputs_changed
        and rule.limit is not None
        and before is not None
        and rule.limit < before
    ):
        return rules.picked(output, range(len(output.ids))[: rule.limit])
    if not rule.ordered:
        whole = rescored(whole, lambda entry: ANYTHING, ascending=False)
    free = rule.full and (not rule.ordered or rule.limit is None or rule.limit >= whole.longest)
    return _kept(whole, [free or None] * len(whole.entries), rule.limit)


def _order(rule: Order, call: ReplayedCall) -> Value:
    """Neighbours that came in the order in which they left may have tied, so their order holds only while that does."""
    (old, output), whole = _recorded(call), _joined(call)
    came = {id: place for place, id in reversed(list(enumerate(old.ids)))}
    runs: list[list[str]] = []
    for id in dict.fromkeys(output.ids):
        runs += [] if runs and came[runs[-1][-1]] < came[id] else [[]]
        runs[-1].append(id)
    now = {entry.id: entry for entry in reversed(whole.entries)}
    ranges: dict[str, tuple[float, float, bool]] = {}

    def holds(earlier: str, later: str) -> bool:
        return earlier not in now or later not in now or now[earlier].worst < now[later].best

    cut_off = [id for id in came if id not in set(output.ids) and id in now]
    for run in runs:
        present, first = [id for id in run if id in now], len(ranges)
        steady = all(map(holds, present, present[1:]))
        ranges |= {
            id: (at, at, False) if steady else (first, first + len(run) - 1, False) for at, id in enumerate(run, first)
        }
    for id in cut_off:
        ties = runs and came[id] > came[runs[-1][-1]] and not all(holds(each, id) for each in runs[-1])
        ranges[id] = (len(output.ids) - len(runs[-1]) - 0.5 if ties else len(output.ids), math.inf, False)
    ranking = rescored(whole, lambda entry: ranges.get(entry.id, ANYTHING), ascending=True)
    ranking.tight = False
    return simplified(cut(ranking, rule.limit))


def _known_scores(call: ReplayedCall) -> KnownScores:
    trusted = _as_before(call)
    known = KnownScores.of(call.rule, call.recorded, call.learned if trusted is None else ())
    if trusted is not None:
        known.scores = {id: score for id, score in known.scores.items() if id in trusted}
        known.ceilings = {id: ceiling for id, ceiling in known.ceilings.items() if id in trusted}
    return known


def _pointwise(rule: Pointwise, call: ReplayedCall) -> Value:
    whole, known = partial_ranking.joined(call.inputs), _known_scores(call)
    if isinstance(whole, Ranking) and all(map(known.scores.__contains__, whole.ids)):
        scores: list[Any] = [known.scores[identifier] for identifier in whole.ids]
        return rules.picked(Ranking(whole.ids, scores), rules.by_score(scores, rule.ascending)[: rule.limit])
    return simplified(as_partial(whole).then(lambda it: cut(rescored(it, known.scoring, rule.ascending), rule.limit)))


def _scorer(rule: Scorer, call: ReplayedCall) -> Value:
    whole, known = _joined(call), _known_scores(call)
    if not rule.sorts:
        entries = [entry._replace(score=known.scoring(entry)[:2]) for entry in whole.entries]
        scored = PartialRanking(entries, whole.longest, whole.cuts, tight=False)
        return simplified(scored) if all(entry.id in known.scores for entry in entries) else scored
    ranking = _with_loose_ties(rescored(whole, lambda entry: (*known.scoring(entry)[:2], False), rule.ascending))
    floor = Threshold(rule.floor)
    return _kept(ranking, [_passes(floor, *entry.score) for entry in ranking.entries], rule.limit)


def _with_loose_ties(ranking: PartialRanking) -> PartialRanking:
    entries = [e._replace(best=(e.best[0], -math.inf), worst=(e.worst[0], math.inf)) for e in ranking.entries]
    return PartialRanking(sorted(entries, key=lambda entry: entry.best), ranking.longest, tight=False)


def _in_any_order(rule: Rule, lanes: Sequence[Ranking]) -> Value:
    """A fusion whose ties may fall either way."""
    fused, entries, level = rule.apply(lanes, cut=False), list[PartialCandidate](), math.nan
    for id, score in zip(fused.ids, rules.known_scores(fused), strict=True):
        level = level if rules.tie(level, score) else score
        entries.append(PartialCandidate(id, (-level, -math.inf), (-level, math.inf), (score, score)))
    return simplified(cut(PartialRanking(entries, len(entries), tight=False), rule.max_length))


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
    Budget: RuleRow(_check_budget, _budget),
    PerParent: RuleRow(PerParent.check, _per_parent),
    # Those that are only ever inferred.
    Blend: RuleRow(Blend.check, _fusion),
    Borda: RuleRow(Borda.check, _fusion),
    Common: RuleRow(Common.check, None),
    Scaled: RuleRow(Scaled.check, _scaled),
    Gap: RuleRow(Gap.check, _gap),
    Interleave: RuleRow(Interleave.check, None),
    Latest: RuleRow(Latest.check, _latest),
    Order: RuleRow(Order.check, _order),
    Parents: RuleRow(Parents.check, _parents),
    PostFiltered: RuleRow(PostFiltered.check, _prefix),
    Rearranged: RuleRow(Rearranged.check, _rearranged),
    Scorer: RuleRow(Scorer.check, _scorer),
    Sort: RuleRow(Sort.check, _sort),
    Subset: RuleRow(Subset.check, _subset),
}
