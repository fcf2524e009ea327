"""Whether operators put the best candidates first."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

from ranktrace_evaluation.diagnosis.graph import UNTRACED, by_score, is_subsequence, known_scores
from ranktrace_evaluation.findings.operators import (
    HEAD,
    Evidence,
    Operator,
    SampledNode,
    agreement,
    commonest,
    direction_of,
    distinct,
    fault_if,
)
from ranktrace_evaluation.formats import score

_CHUNK = re.compile(r"(#|::|chunk.?)\d+$")


def _first_scores(call: SampledNode) -> str:
    """Up to where they first turn, if they do."""
    turn = next((n for n in range(3, len(call.scores) + 1) if direction_of(call.scores[:n]) == "unsorted"), 4)
    return "scores " + "... " * (turn > 4) + ", ".join(map(score, call.scores[max(0, turn - 4) : turn]))


def _sorts_what_it_scored(call: SampledNode) -> bool:
    """Whether it reranked the head of a list, and left the rest behind with their old scores or a default."""
    scores = call.new_scores
    head = scores[: scores.index(scores[-1])] if scores[-3:] == scores[-1:] * 3 else scores
    return len(head) < len(call.scores) and head == call.scores[: len(head)] and direction_of(head) != "unsorted"


def _sorted_later(call: SampledNode) -> bool:
    """Whether its caller, or a later operator, put the candidates in the order of its scores."""
    scores = dict(zip(call.ids, call.scores, strict=True))
    if len(scores) < len(call.ids):
        return any(len(set(later.ids)) == len(later.ids) and not later.keeps_order for later in call.consumers)
    best = sorted(call.scores, reverse=True)
    for later in call.downstream:
        theirs = [scores[id] for id in later.ids if id in scores]
        if len(later.lanes) > 1 and not later.keeps_order and call.kind == "rerank":
            return True  # Batches were merged, or the scores blended with others.
        if later.own_scores and call.node.only_scores and not later.keeps_order:
            return True
        if theirs and direction_of(theirs) != "unsorted" and not is_subsequence(later.ids, later.given):
            return True
        if theirs and theirs == best[: len(theirs)]:
            return True
    return False


def _nearly_sorted(scores: Sequence[float]) -> bool:
    """Whether it is sorted but for a few candidates that were pinned, or laid out with the best at both ends."""
    for signed in (scores, [-each for each in scores]):
        tails: list[float] = []
        for each in signed:
            place = bisect_right(tails, each)
            tails[place : place + 1] = [each]
        if len(scores) - len(tails) <= min(3, len(scores) // 4):
            return True
        turn = signed.index(min(signed))
        if direction_of(signed[: turn + 1]) == "falling" and direction_of(signed[turn:]) == "rising":
            return abs(len(scores) - 2 * turn) <= 2
    return False


def not_in_score_order(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if len(each.scores) >= 3]
    seen = [each for each in among if each.direction == "unsorted" and each.own_scores]
    seen = [each for each in seen if not _sorts_what_it_scored(each) and not _sorted_later(each)]
    if not operator.often(seen, among, 0.05, 3):
        return None
    untouched = [each for each in seen if each.lanes and is_subsequence(each.ids, each.given)]
    if operator.often(untouched, among, 0.05, 3) and 2 * len(untouched) > len(seen):
        did = "scored the candidates but did not sort them by those scores"
        advice = "the sort is missing, or its result is thrown away; sort by the new score before any cut"
        # A few scores are often in order by chance.
        clear = [each for each in among if not is_subsequence(each.ids, each.given)]
        unclear = [each for each in operator.calls if each.own_scores and is_subsequence(each.ids, each.given)]
        unclear = [each for each in unclear if each.direction != "unsorted" and len(each.given) > 1]
        severity = fault_if(not _only_grades(untouched))
        return Evidence(severity, untouched, did, advice, _first_scores(untouched[0]), clear=clear, unclear=unclear)
    if any(each.node.only_scores for each in seen):
        return None
    # Diversity and grouping start from the best candidate, and pins move only a few.
    leading = sum(each.scores[0] == max(each.scores) for each in seen)
    leading = max(leading, sum(each.scores[0] == min(each.scores) for each in seen))
    designed = leading >= 0.95 * len(seen) or sum(_nearly_sorted(each.scores) for each in seen) >= 0.9 * len(seen)
    designed = (designed or _is_pinned(seen)) and not _in_sorted_batches(seen)
    advice = "unless it diversifies, groups or pins on purpose, sort the whole list by its numeric score"
    did = "returned a list that is not sorted by its own scores"
    return Evidence(fault_if(not designed and distinct(seen) >= 5), seen, did, advice, _first_scores(seen[0]))


def _only_grades(calls: Sequence[SampledNode]) -> bool:
    """Whether the next step keeps just the candidates that score best, so that the scores are used."""
    cuts = [(each, set(cut.ids)) for each in calls for cut in each.consumers[:1] if 0 < len(cut.ids) < len(each.ids)]
    return len(cuts) >= 3 and all(kept == set(by_score(each.output).ids[: len(kept)]) for each, kept in cuts)


def _is_pinned(calls: Sequence[SampledNode]) -> bool:
    """Whether only the first place or two is ever out of order."""
    return all(direction_of(each.scores[2:]) != "unsorted" for each in calls) and min(len(c.scores) for c in calls) > 4


def _in_sorted_batches(calls: Sequence[SampledNode]) -> bool:
    """Whether the order breaks only at the same few places, far down, as where shards or batches are joined."""
    breaks = [[at for at, (a, b) in enumerate(pairwise(each.scores), 1) if a < b] for each in calls]
    places = {at for each in breaks for at in each}
    return min(places, default=0) >= 4 and 4 * len(places) <= max(len(each.scores) for each in calls)


def _ranked(call: SampledNode) -> list[str]:
    return by_score(call.output).ids if call.node.only_scores else call.ids


def reranker_keeps_order(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if len(each.ids) >= 3 and each.lanes]
    # One whose scores are out of order has done its part, and either its caller sorts or that is another fault.
    same = [each for each in among if each.keeps_order and not (each.own_scores and each.direction == "unsorted")]
    advice = "it may be switched off, swallow an error, or sort only its scores; test it alone"
    short = [each for each in operator.calls if len(each.ids) < 3 and len(each.given) > 1 and each.keeps_order]
    if operator.always(same, among):
        return Evidence("fault", same, "left the order unchanged", advice, clear=among, unclear=short)
    marked = set(same)
    moved = [each for each in among if each not in marked]
    if len(moved) < 5:
        return None
    # A mild boost leaves many lists alone. A reranker that stirs most lists leaves a long one alone only if it is off.
    stirred = median(_disorder(each) for each in moved)
    unlikely = [each for each in same if len(each.given) >= 8 and (1 - 1.5 * stirred) ** _choices(each) < 0.05]
    nearly = [each for each in moved if len(each.given) >= 8 and _ranked(each)[:5] == each.given[:5]]
    if stirred < 0.2 or not operator.often(unlikely, among, 0.07, 5) or distinct(nearly) > distinct(unlikely) / 3:
        return None
    # What only lays out a finished result, as by grouping it, often finds it in order.
    arranges = not any(
        each.own_scores or set(each.ids) != set(each.final or ()) or len(each.ids) < len(each.given) for each in moved
    )
    did = "reorders most lists thoroughly, but left the order unchanged"
    clear = [each for each in moved if len(each.given) >= 8]
    return Evidence(fault_if(not arranges), unlikely, did, advice, clear=clear, unclear=[*same, *short])


def _choices(call: SampledNode) -> int:
    """The neighbours that it could have swapped. A sort leaves ties alone, but one score for all is no excuse."""
    steps = len(set(call.scores)) - 1 if call.own_scores else 0
    return steps or len(call.ids) - 1


def _disorder(call: SampledNode) -> float:
    """The share of neighbours in its output that were the other way round in its input, up to a half."""
    places = {id: place for place, id in enumerate(call.given)}
    order = [places[id] for id in _ranked(call)[:HEAD] if id in places]
    return min(0.5, sum(a > b for a, b in pairwise(order)) / max(1, len(order) - 1))


def _as_sorted(call: SampledNode) -> SampledNode:
    """A call that only scores is judged by the list that its caller made of the scores."""
    return call.consumers[0] if call.node.only_scores and len(call.consumers) == 1 else call


def _best_is_last(scores: Sequence[float]) -> bool:
    """The best scores of a search are outliers, so they lie further apart than the rest."""
    third = len(scores) // 3
    return abs(scores[-1] - scores[-1 - third]) > 1.5 * abs(scores[0] - scores[third])


def worst_first(operator: Operator) -> Evidence | None:
    advice = "the sort runs the wrong way, or treats a distance as a similarity; reverse it"
    calls = [each for each in operator.calls if not any(map(_is_read_from_the_end, (each, *each.upstream[:1])))]
    among = [each for each in calls if len(set(each.scores[:HEAD])) >= 3 and each.direction != "unsorted"]
    # The direction that is wrong in an operator that takes both is the one that has the outliers last, or the rarer.
    sides = [[each for each in among if each.direction == side] for side in ("rising", "falling")]
    if all(distinct(side) >= 3 for side in sides) and (not among[0].lanes or among[0].own_scores):
        seen = max(sides, key=lambda side: (fmean(_best_is_last(each.scores) for each in side) > 0.6, -len(side)))
        long = [each for each in seen if len(each.scores) >= 5]
        if operator.often(long, among, 0.04, 3) and _reversed(long):
            did = f"sorted by {seen[0].direction} score, the opposite of its other lists,"
            alike = [each for each in calls if each.direction == seen[0].direction and each.own_scores]
            return Evidence("fault", list(dict.fromkeys([*seen, *alike])), did, advice)
    if operator.kind == "retrieve":
        scored = [each for each in calls if each.searches and each.direction in ("falling", "rising")]
        among = [each for each in among if len(each.scores) >= 6 and each.searches]
        seen = [each for each in among if _best_is_last(each.scores)]
        if operator.often(seen, among, 0.7, 10):
            direction, _ = commonest(each.direction for each in seen)
            certain = _contradicted(seen, operator)
            severity = fault_if(direction == "rising" if certain is None else certain)
            did = "seems to have listed its best matches last, where its scores are furthest apart,"
            # What shows in most lists is true of all that are sorted the same way.
            alike = [each for each in scored if each.direction == direction]
            return Evidence(severity, alike, did, advice, _first_scores(seen[0]))
        return None
    # To show the best last is a design, so long as the best are the ones that are kept.
    if operator.kind == "rerank":
        pairs = [(each, found) for each in calls if not _lacks_a_batch(each) and (found := _as_sorted(each).agreement)]
        if not any(each.own_scores or _costs_the_best(each) for each, _ in pairs):
            return None
    else:
        pairs = [
            (each, found)
            for each in calls
            if not each.keeps_order and not is_subsequence(each.ids, each.given) and _costs_the_best(each)
            if not any(source and source.node.only_scores for source, _ in each.lanes) and (found := each.agreement)
        ]
    did = "moved the best candidates of its input to the bottom"
    # A reranker that hardly agrees or disagrees with its input does not show which way it sorts.
    clear = [each for each, found in pairs if found.z > 1.5]
    unclear = [each for each in calls if operator.kind == "rerank" and len(each.given) > 1]
    among, against = [each for each, _ in pairs], [each for each, found in pairs if found.tau < 0]
    mostly = len(against) >= 0.75 * len(among) and operator.often(against, among, 0.75, 8)
    if mostly and fmean(found.tau for _, found in pairs) < -0.15:
        return Evidence("fault", against, did, advice, clear=clear, unclear=unclear)
    seen = [each for each, found in pairs if found.z < -1.5]
    usual = [found.z for _, found in pairs if found.z >= -1.5]
    if operator.often(seen, among, 0.08, 6) and 2 * len(seen) > len(against) and usual and median(usual) > 1:
        return Evidence("fault", seen, did, advice, clear=clear, unclear=unclear)
    return None


def _is_read_from_the_end(call: SampledNode) -> bool:
    """As `numpy.argsort`'s order is."""
    readers = [each for each in call.consumers if len(each.ids) >= 3 and not each.own_scores]
    return (
        call.direction == "rising"
        and any(each.ids == call.ids[: -len(each.ids) - 1 : -1] or each.keeps_the_end for each in readers)
        and (call.agreement.tau < 0 if call.agreement else _best_is_last(call.scores))
    )


def _lacks_a_batch(call: SampledNode) -> bool:
    """Whether it ranked only a later part of its input. The first were then left out, and not put last."""
    return bool(call.slice_start) and len(call.ids) >= 5 and not is_subsequence(call.ids[::-1], call.given)


def _costs_the_best(call: SampledNode) -> bool:
    return call.final is not None and bool(call.given) and call.given[0] not in call.final


def _reversed(calls: Sequence[SampledNode]) -> bool:
    """Whether these lists are the wrong way round, and not just scored on another scale than the rest."""
    taus = [found.tau for each in calls if (found := each.agreement)]
    if taus:
        return fmean(taus) < 0.1
    return fmean(not _best_is_last(each.scores[::-1]) for each in calls) > 0.6


def _contradicted(calls: Sequence[SampledNode], operator: Operator) -> bool | None:
    """Whether other rankers prefer the end of these lists. None if no other saw the same candidates."""
    taus = [
        found.tau
        for each in calls
        for other in operator.peers[each.search]
        if other is not each and (other.searches or other.kind == "rerank")
        if (found := agreement(each.ids, _ranked(other)))
    ]
    return fmean(taus) < 0.05 if len(taus) >= 5 else None


def _sorted_by_id(ids: Sequence[str]) -> bool:
    return list(ids) in (sorted(ids), sorted(ids, key=lambda id: (len(id), id)))


def order_is_lost(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if len(each.ids) >= 5 and each.lanes and each.delivers]
    seen = [each for each in among if _is_shuffled(each)]
    if not operator.often(seen, among, 0.08, 6):
        return None
    # Among unrelated orders, the first of the input seldom stays first. Diversity and grouping keep it there.
    moved = [each for each in among if not is_subsequence(each.ids, each.given)]
    if sum(each.ids[0] in {lane.ids[0] for _, lane in each.lanes if lane.ids} for each in moved) > 0.6 * len(moved):
        return None
    short = [each for each in operator.calls if 1 < len(each.ids) < 5 and each.lanes and each.delivers]
    if 2 * sum(_sorted_by_id(each.ids) for each in seen) > len(seen):
        by_id = [each for each in moved if _sorted_by_id(each.ids)]
        # Chunks that were chosen already are often put in reading order.
        loses = any(each.final is not None and len(each.final) < len(set(each.given)) for each in by_id)
        advice = "rows fetched with `WHERE id IN (...)` come back in the table's order; put them back in rank order"
        did = "returned the candidates in the order of their ids"
        chunks = seen[0].search.graph.parents or all(map(_CHUNK.search, seen[0].ids))
        unclear = [each for each in short if _sorted_by_id(each.ids)]
        return Evidence(fault_if(loses or not chunks), by_id, did, advice, clear=among, unclear=unclear)
    if len(seen) < 0.7 * len(moved):
        return None
    cut = sum(map(_costs_the_best, seen)) > 0.25 * len(seen)
    advice = "unless it sorts by another field on purpose, a set or a lookup has lost the ranking; keep the order"
    did = "returned the candidates in an order that is unrelated to their ranking"
    certain = operator.kind in ("fuse", "filter") or (cut and operator.kind != UNTRACED)
    clear = list(set(among).difference(moved))
    return Evidence(fault_if(certain), seen, did, advice, clear=clear, unclear=[*moved, *short])


def _is_shuffled(call: SampledNode) -> bool:
    if call.keeps_order or (call.scores and (call.own_scores or call.direction != "unsorted")):
        return False
    if any(source and source.node.only_scores for source, _ in call.lanes):
        return False
    for _, lane in call.lanes:
        found = agreement(lane.ids, call.ids)
        if (found and (found.z > 2 or found.tau > 0.5)) or direction_of(known_scores(lane)) == "unsorted":
            return False
    # A candidate under a new id, as a shortened text has, shows no order unless the ids are sorted.
    followed = call.ids if _sorted_by_id(call.ids) else list(filter(set(call.given).__contains__, call.ids))
    if len(call.lanes) == 1 and is_subsequence(followed, call.given):
        return False
    # A later ranker that gets all of the list needs no order.
    whole = len(set(call.ids)) >= len(set(call.given))
    ranked_again = (later.kind == "rerank" or later.own_scores for later in call.consumers)
    return not (whole and (any(ranked_again) or (call.scores and _sorted_later(call))))


def order_is_unused(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if each.lanes and len(each.ids) >= 5 and not each.keeps_order]
    seen = [each for each in among if each.final and len(each.final) >= 4 and _is_undone(each)]
    if not operator.often(seen, among, 0.07, 5):
        return None
    advice = "the code after it uses the old list, or sorts by the old score again; use the list that it returns"
    # Once that is known to happen, a short result in its old order shows it too.
    seen = [
        each
        for each in operator.calls
        if (final := each.final)
        and not each.keeps_order
        and each.given[: len(final)] == final != each.ids[: len(final)]
    ]
    return Evidence("fault", seen, "reordered the candidates, but the result kept their old order", advice)


def _is_undone(call: SampledNode) -> bool:
    """Whether the result is the start of its input, though it put other candidates first."""
    final = call.final or []
    return final == call.given[: len(final)] and not set(call.ids[: len(final)]) <= set(final)
