"""What each rule gives for a new input, where it is not computable or the input is only partly known."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat, takewhile
from operator import eq
from typing import Any, NamedTuple

from ranktrace import rules
from ranktrace.internal import Call, Ranking
from ranktrace.rules import (
    Boost,
    Budget,
    Dedupe,
    FusionRule,
    Page,
    PerParent,
    Pointwise,
    Predicate,
    Prefix,
    Rule,
    Threshold,
    TopK,
)
from ranktrace_collector import Learned
from ranktrace_replay import partial_ranking
from ranktrace_replay.inferred_rules import (
    Gap,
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
)
from ranktrace_replay.known_scores import KnownScores
from ranktrace_replay.partial_ranking import (
    ANY_SCORE,
    ANYTHING,
    KEPT,
    UNSURE,
    PartialRanking,
    Value,
    as_partial,
    capped,
    cut,
    distinct,
    filtered,
    longest,
    loosely_filtered,
    places,
    rescored,
    simplified,
)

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


def is_scored(ranking: Ranking) -> bool:
    return not ranking.ids or all(score is not None and score == score for score in ranking.scores or [None])


def prefix(rule: Prefix | PostFiltered, call: ReplayedCall) -> Value:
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
    return simplified(cut(loosely_filtered(as_partial(whole), verdicts), limit))


def _as_before(call: ReplayedCall) -> set[str] | None:
    """The candidates that come as they did in all that the operator may read. None if it reads only the candidate."""
    if not call.reads:
        return None
    old, new = _recorded(call)[0], partial_ranking.joined(call.inputs)
    pairs: list[tuple[str, float | None]] = list(zip(old.ids, old.scores or repeat(None), strict=False))
    scores = [low if low == high else None for low, high in as_partial(new).scores]
    entries = list(zip(new.ids, scores, strict=True))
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


def top_k(rule: TopK, call: ReplayedCall) -> Value:
    return simplified(_joined(call).then(partial(cut, limit=rule.limit)))


def page(rule: Page, call: ReplayedCall) -> Value:
    whole = _joined(call)
    ranks = {place.at: (place.first, place.last) for place in places(whole)}
    spans = (ranks.get(at, (-1, -1)) for at in range(len(whole.ids)))
    rest = filtered(whole, [first >= rule.offset or (None if last >= rule.offset else False) for first, last in spans])
    rest.longest, rest.tight = min(rest.longest, max(whole.longest - rule.offset, 0)), False
    return simplified(cut(rest, rule.limit))


def dedupe(rule: Dedupe, call: ReplayedCall) -> Value:
    return simplified(_joined(call).then(distinct).then(partial(cut, limit=rule.limit)))


def _passes(rule: Threshold, low: float, high: float) -> bool | None:
    if low == high or (rule.passes(low) and rule.passes(high)):
        return rule.passes(low)
    too_low = rule.minimum is not None and high < rule.minimum
    return False if too_low or (rule.maximum is not None and low > rule.maximum) else None


def threshold(rule: Threshold, call: ReplayedCall) -> Value:
    whole = _joined(call)
    return _kept(whole, [_passes(rule, *score) for score in whole.scores], None)


def gap(rule: Gap, call: ReplayedCall) -> Value:
    whole = partial_ranking.joined(call.inputs)
    if isinstance(whole, Ranking) and is_scored(whole):
        ranges: Iterable[Sequence[float]] = [(measure, measure) for measure in rule.measures(whole)]
    else:
        scores = as_partial(whole).scores
        ranges = [ANY_SCORE if rule.relative else sorted(rule.sign * end for end in score) for score in scores]
    verdicts = [True if low >= rule.kept else False if high <= rule.dropped else None for low, high in ranges]
    return _kept(whole, verdicts, rule.limit)


def sort(rule: Sort, call: ReplayedCall) -> Value:
    whole = _joined(call)
    ranking = rescored(whole, [(*score, False) for score in whole.scores], rule.ascending)
    ranking.tight = False
    return simplified(cut(ranking, rule.limit))


def latest(rule: Latest, call: ReplayedCall) -> Value:
    return partial_ranking.without_scores(dedupe(Dedupe(rule.limit), call))


def scaled(rule: Scaled, call: ReplayedCall) -> Value:
    return partial_ranking.without_scores(top_k(TopK(rule.limit), call))


def parents(rule: Parents, call: ReplayedCall) -> Value:
    whole = _joined(call)
    return replace(whole, ids=rule.apply([Ranking(whole.ids)]).ids, tight=False, history=None)


def per_parent(rule: PerParent, call: ReplayedCall) -> Value:
    whole, cap = _joined(call), math.inf if rule.cap is None else rule.cap
    return _kept(whole, capped(whole, rule.parents_of(whole.ids), cap), rule.limit)


def predicate(rule: Predicate, call: ReplayedCall) -> Value:
    whole, trusted = partial_ranking.joined(call.inputs), _as_before(call)
    verdicts = KnownScores.of(call.rule, call.recorded, call.learned if trusted is None else ()).verdicts
    if trusted is not None:
        verdicts = {id: verdict for id, verdict in verdicts.items() if id in trusted}
    if isinstance(whole, Ranking) and all(map(verdicts.__contains__, whole.ids)):
        return rules.picked(whole, [place for place, key in enumerate(whole.ids) if verdicts[key]][: rule.limit])
    if trusted is not None:
        return _kept(whole, list(map(verdicts.get, whole.ids)), rule.limit)
    return simplified(as_partial(whole).then(lambda it: cut(filtered(it, map(verdicts.get, it.ids)), rule.limit)))


def budget(rule: Budget, call: ReplayedCall) -> Value:
    """What fitted beside some candidates fits beside fewer, and what did not fit does not beside more."""
    (old, output), whole = _recorded(call), partial_ranking.joined(call.inputs)
    verdicts = examined(old, output, call.rule.max_length)
    if not isinstance(whole, Ranking):
        return _kept(whole, [None] * len(whole.ids), rule.limit)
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


def rearranged(rule: Rearranged, call: ReplayedCall) -> Value:
    whole = partial_ranking.joined(call.inputs)
    if isinstance(whole, Ranking) and (len(whole.ids) in rule.places or not whole.ids):
        return rules.picked(whole, rule.places.get(len(whole.ids), ()))
    keeps_all = all(len(places) == length for length, places in rule.places.items())
    # One that never moved a candidate must be a cut that never bit.
    keeps_all &= any(list(places) != sorted(places) for places in rule.places.values())
    return subset(Subset(ordered=False, full=keeps_all), call._replace(inputs_changed=True))


def subset(rule: Subset, call: ReplayedCall) -> Value:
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
        whole = rescored(whole, [ANYTHING] * len(whole.ids), ascending=False)
    free = rule.full and (not rule.ordered or rule.limit is None or rule.limit >= whole.longest)
    return _kept(whole, [free or None] * len(whole.ids), rule.limit)


def order(rule: Order, call: ReplayedCall) -> Value:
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
    ranking = rescored(whole, [ranges.get(id, ANYTHING) for id in whole.ids], ascending=True)
    ranking.tight = False
    return simplified(cut(ranking, rule.limit))


def _known_scores(call: ReplayedCall) -> KnownScores:
    trusted = _as_before(call)
    known = KnownScores.of(call.rule, call.recorded, call.learned if trusted is None else ())
    if trusted is not None:
        known.scores = {id: score for id, score in known.scores.items() if id in trusted}
        known.ceilings = {id: ceiling for id, ceiling in known.ceilings.items() if id in trusted}
    return known


def pointwise(rule: Pointwise, call: ReplayedCall) -> Value:
    whole, known = partial_ranking.joined(call.inputs), _known_scores(call)
    if isinstance(whole, Ranking) and all(map(known.scores.__contains__, whole.ids)):
        scores: list[Any] = [known.scores[identifier] for identifier in whole.ids]
        return rules.picked(Ranking(whole.ids, scores), rules.by_score(scores, rule.ascending)[: rule.limit])
    ranking = as_partial(whole).then(lambda it: cut(rescored(it, known.scorings(it.ids), rule.ascending), rule.limit))
    return simplified(ranking)


def scorer(rule: Scorer, call: ReplayedCall) -> Value:
    whole, known = _joined(call), _known_scores(call)
    ranges = [scoring[:2] for scoring in known.scorings(whole.ids)]
    if not rule.sorts:
        scored = replace(whole, scores=ranges, tight=False, history=None)
        return simplified(scored) if all(id in known.scores for id in whole.ids) else scored
    ranking = _with_loose_ties(rescored(whole, [(*each, False) for each in ranges], rule.ascending))
    floor = Threshold(rule.floor)
    return _kept(ranking, [_passes(floor, *score) for score in ranking.scores], rule.limit)


def _with_loose_ties(ranking: PartialRanking) -> PartialRanking:
    entries = [e._replace(best=(e.best[0], -math.inf), worst=(e.worst[0], math.inf)) for e in ranking.entries]
    return PartialRanking.sorting(entries, ranking.longest)


def in_tiers(rule: FusionRule, lanes: Sequence[Ranking]) -> Value:
    """A fusion whose ties, or totals that only rounding tells apart, may fall either way."""
    entries = [
        (id, (level, -math.inf), (level, math.inf), (score, score), KEPT)
        for level, tier in enumerate(rule.tiers(lanes))
        for id, score in tier
    ]
    return simplified(cut(PartialRanking.sorting(entries, len(entries)), rule.limit))


def boost(rule: Boost, call: ReplayedCall) -> Value:
    """Each candidate's boost is worked back from its recorded scores, and so known only to within rounding."""
    given, returned, adds = rules.joined(rules.lanes_of(call.recorded)), call.recorded.output, rule.mode == "add"
    assert returned is not None
    boosted = dict(zip(returned.ids, rules.known_scores(returned), strict=True))
    seen = {
        identifier: (before, boosted[identifier])
        for identifier, before in zip(given.ids, rules.known_scores(given), strict=True)
        if identifier in boosted and given.ids.count(identifier) == 1
    }

    def scoring(id: str, score: tuple[float, float]) -> tuple[float, float, bool]:
        before, after = seen.get(id, (math.nan, math.nan))
        if score == (before, before):
            return after, after, False
        if not all(map(math.isfinite, (before, after, *score))) or not (adds or before):
            return ANYTHING
        low, high = sorted(s + (after - before) if adds else s * (after / before) for s in score)
        slack = _ROUNDING * max(abs(low), abs(high), *((abs(before), abs(after)) if adds else ()))
        return low - slack, high + slack, False

    whole = _joined(call)
    ranking = rescored(whole, list(map(scoring, whole.ids, whole.scores)), ascending=False)
    ranking.tight = False
    return simplified(cut(ranking, rule.limit))


def fusion(rule: FusionRule, call: ReplayedCall) -> Value:
    """Each candidate's fused score lies between what its worst and its best ranks would give it.

    If shares do not follow from ranks it may be anything, however the scores are combined.
    """
    scores: dict[str, list[float]] = {}
    certain: set[str] = set()
    # Totals that are within twice their rounding of each other may swap.
    rounding = 2 * rule.rounding([Ranking([])] * len(call.inputs)).relative if rule.leaves_order_open else 0.0
    for lane, value in enumerate(call.inputs):
        shares = rule.rank_shares(lane, len(call.inputs), longest(value) + 1)
        for place in partial_ranking.places(as_partial(value)):
            ends: Sequence[float] = ANY_SCORE
            if shares is not None:
                ends = [shares[min(place.first, longest(value))], shares[place.last], *([] if place.certain else [0.0])]
            total = scores.setdefault(place.id, [0.0, 0.0])
            slack = _ROUNDING + (0.0 if shares is None else rounding * max(map(abs, ends)))
            total[0] += min(ends) - slack
            total[1] += max(ends) + slack
            if place.certain:
                certain.add(place.id)
    entries = [
        (key, (-high, -math.inf), (-low, math.inf), (low, high), KEPT if key in certain else UNSURE)
        for key, (low, high) in scores.items()
    ]
    most = min(len(entries), sum(map(longest, call.inputs)))
    return simplified(cut(PartialRanking.sorting(entries, most), rule.limit))
