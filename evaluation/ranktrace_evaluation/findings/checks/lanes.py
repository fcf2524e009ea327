"""Whether each lane finds something, and whether what it finds counts."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations, pairwise, permutations
from statistics import median
from typing import NamedTuple

from ranktrace.internal import Ranking
from ranktrace_evaluation.diagnosis.cuts import DEPTH_NAMES
from ranktrace_evaluation.diagnosis.graph import UNTRACED, is_subsequence, known_scores
from ranktrace_evaluation.findings.conditions import is_new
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

_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_MOST_LANES = 6
_VAGUE = ("n", "size", "depth")
_MATCHED = 150
"""Searches in which ids are compared part by part."""
_LOSERS = 5
"""Ranks of a lane that must each lose to a worse one, with none that wins, to show that one search reversed it."""


def lane_is_empty(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if each.searches and 0 not in each.depths]
    seen = [each for each in among if not each.ids]
    advice = "check its index or collection name, its filters, and whether it swallows an error"
    if len(seen) == len(among) and distinct(seen) >= 5:
        return Evidence("fault", seen, "returned nothing", advice)
    if not operator.often(seen, among, 0.05):
        return None
    # A keyword search that finds nothing for some queries finds little for others. A broken one is full or empty.
    lengths = [len(each.ids) for each in among if each.ids]
    full = max(lengths, default=0)
    short = sum(2 * length < full for length in lengths)
    broken = full >= 4 and len(lengths) >= 5 and short <= min(len(seen) / 5, len(lengths) / 20)
    if broken and not _has_a_fallback(seen, among, operator):
        return Evidence("fault", seen, "usually returns a full list, but returned nothing", advice)
    if is_new(seen, among):
        return Evidence("notice", seen, "returned nothing", advice)
    advice = f"a keyword search may well find nothing, but if this is too often, {advice}"
    return Evidence("notice", seen, "returned nothing", advice) if broken or len(seen) >= 0.25 * len(among) else None


def _has_a_fallback(empty: Sequence[SampledNode], among: Sequence[SampledNode], operator: Operator) -> bool:
    """Whether another lane is searched only where this one is empty, so that the code expects it."""

    def lanes(calls: Sequence[SampledNode]) -> set[str]:
        return {peer.node.name for each in calls for peer in operator.peers[each.search] if peer.kind == "retrieve"}

    return bool(lanes(empty) - lanes([each for each in among if each.ids]))


def depth_is_ignored(operator: Operator) -> Evidence | None:
    # A fusion's `k` is as often RRF's constant.
    among = [each for each in operator.calls if len(each.depths) == 1 and each.depths[0] > 0 and each.ids]
    name = next((name for each in among for name in each.arguments if name in DEPTH_NAMES), None)
    # These also name a page, a shard or an n-gram's length, so a list must have had just that many.
    if name in _VAGUE and distinct(each for each in among if len(each.ids) == each.depths[0]) < 5:
        return None
    long = [each for each in among if len(each.ids) > each.depths[0] and not each.node.only_scores]
    if operator.often(long, among, 0.05):
        did = f"returned {len(long[0].ids):,} candidates when asked for {name}={long[0].depths[0]:,}"
        # A lane that fetches a multiple of the depth does so for a later cut.
        multiple = all(len(each.ids) % each.depths[0] == 0 for each in long) and len(long) == len(among)
        uncut = any(each.final is not None and len(each.final) > each.depths[0] for each in long)
        advice = "the argument is not passed on, or limits each of several lists and not their total; cut the list"
        return Evidence(fault_if(uncut or not multiple), long, did, advice)
    short = [each for each in among if each.searches and len(each.ids) < each.depths[0]]
    length, _ = commonest(len(each.ids) for each in short)
    capped = [each for each in short if len(each.ids) == length]
    # A small collection is returned whole, and a keyword search comes short by any amount.
    if len(capped) < 0.8 * len(short) or not operator.often(capped, among, 0.08, 5):
        return None
    if len({id for each in capped for id in each.ids}) < 2 * length or any(len(each.ids) > length for each in short):
        return None
    did = f"returned only {length:,} candidates when asked for {name}={capped[0].depths[0]:,}"
    advice = "the argument is not passed on, or the index has a lower limit of its own, such as ef_search; raise that"
    # A lookup by a name has one match.
    return Evidence("fault", capped, did, advice) if length > 1 else None


class _Lane(NamedTuple):
    """One of the lists that a call joins."""

    call: SampledNode
    source: SampledNode
    ranking: Ranking

    @property
    def name(self) -> str:
        return self.source.lane.name


def _lanes(call: SampledNode) -> list[_Lane]:
    found = [_Lane(call, source, ranking) for source, ranking in call.lanes[:_MOST_LANES] if source and ranking.ids]
    return found if len(found) > 1 else []


def _pairs(operator: Operator) -> Iterator[list[tuple[_Lane, _Lane]]]:
    """For each two lanes that it joins, their lists in every search in which both found something."""
    found = defaultdict(list)
    for call in operator.calls:
        for pair in combinations(_lanes(call), 2):
            a, b = sorted(pair, key=lambda lane: lane.source.lane.node.name)
            if a.source.lane is not b.source.lane and a.source.lane.searches and b.source.lane.searches:
                found[a.source.lane.node.name, b.source.lane.node.name].append((a, b))
    return iter(found.values())


@lru_cache(maxsize=1 << 14)
def _spellings(id: str) -> tuple[str, frozenset[str]]:
    """An id without its case, punctuation and leading zeros; and the same of each run of its parts."""
    parts: list[str] = []
    for part in re.findall(r"[^\W_]+", _UUID.sub(lambda found: found[0].replace("-", ""), id.casefold()))[-8:]:
        numbered = re.fullmatch(r"([^\W\d]*)0*(\d+)", part)
        parts += filter(None, numbered.groups()) if numbered else [part]
    runs = combinations(range(len(parts) + 1), 2)
    return "".join(parts), frozenset("".join(parts[a:b]) for a, b in runs)


def _respelled(plain: Sequence[str], odd: Sequence[str]) -> tuple[str, str] | None:
    """An id of one list that another list has in another spelling, or with something added."""
    wholes = {_spellings(id)[0]: id for id in plain[:HEAD]}
    return next(((wholes[run], id) for id in odd[:HEAD] for run in sorted(wholes.keys() & _spellings(id)[1])), None)


def _are_respelled(one: Sequence[str], other: Sequence[str]) -> bool:
    return bool(_respelled(one, other) or _respelled(other, one))


def _form(ids: Sequence[str]) -> str:
    for form in (r"-?\d+", r"(hash:|text:)?[0-9a-f]{16,}", _UUID.pattern):
        if all(re.fullmatch(form, id) for id in ids[:5]):
            return form
    return ""


def lanes_share_no_ids(operator: Operator) -> Evidence | None:
    found = [evidence for pairs in _pairs(operator) if (evidence := _never_meet(operator, pairs))]
    # Of three lanes, the odd one is the one that meets neither of the others.
    odd = commonest(each.operator for each in found if each.severity == "fault")[0]
    return next((each for each in found if each.operator == odd), next(iter(found), None))


def _never_meet(operator: Operator, pairs: Sequence[tuple[_Lane, _Lane]]) -> Evidence | None:
    disjoint = [set(a.ranking.ids).isdisjoint(b.ranking.ids) for a, b in pairs]
    apart = [pair for pair, is_apart in zip(pairs, disjoint, strict=True) if is_apart]
    among, calls = [a.call for a, _ in pairs], [a.call for a, _ in apart]
    if not operator.often(calls, among, 0.04, 3) or _meet_later(apart):
        return None
    advice = f"{operator.name} cannot tell when both found the same document; give both lanes the same ids"
    met = [pair for pair, is_apart in zip(pairs, disjoint, strict=True) if not is_apart]
    tried = apart[:: -(-len(apart) // _MATCHED)]
    sides = []
    for side in (tried, [(b, a) for a, b in tried]):
        matches = [
            (odd, plain, match) for plain, odd in side if (match := _respelled(plain.ranking.ids, odd.ranking.ids))
        ]
        # Small numbers match by chance, and then as often between different searches.
        others = [(a, b) for (a, _), (_, b) in pairwise(side) if a.call.query != b.call.query]
        chance = sum(_respelled(a.ranking.ids, b.ranking.ids) is not None for a, b in others)
        if len(matches) >= max(3, 0.3 * len(side)) and len(matches) * len(others) >= 2 * chance * len(side):
            sides.append(matches)
    if sides:
        odd, plain, (theirs, its) = max(sides, key=lambda matches: _oddness(matches, pairs, disjoint))[0]
        did = f"used other ids than {plain.name} for the same documents"
        # Lanes that sometimes share ids may also just have found different documents.
        seen = [a.call for a, b in apart if not met or _are_respelled(a.ranking.ids, b.ranking.ids)]
        example, clear = f"{its!r} for {theirs!r}", [a.call for a, _ in met]
        return Evidence("fault", seen, did, advice, example, _namer(odd).name, clear, unclear=calls)
    a, b = apart[0]
    example = f"{a.name} has {a.ranking.ids[0]!r}, and {b.name} {b.ranking.ids[0]!r}"
    for at in (0, 1) if len(met) >= 5 else ():
        usual = {_form(pair[at].ranking.ids) for pair in met}
        strange = [pair[at] for pair in apart if _form(pair[at].ranking.ids) not in usual]
        if operator.often([each.call for each in strange], among, 0.04):
            did = f"returned ids in an unusual format, none of which {apart[0][1 - at].name} had,"
            return Evidence("fault", [each.call for each in strange], did, advice, example, _namer(strange[0]).name)
    # Row numbers meet numeric ids now and then by chance.
    if distinct(calls) < max(10, 0.85 * distinct(among)) or a.name == b.name:
        return None
    did = f"got lists from {a.name} and {b.name} that had no id in common"
    return Evidence("notice", calls, did, f"if they search the same documents, {advice}", example)


def _meet_later(pairs: Sequence[tuple[_Lane, _Lane]]) -> bool:
    """Whether the call that joins them puts one lane's ids into the other's terms."""
    renamed = (not set(a.call.ids) <= {id for _, lane in a.call.lanes for id in lane.ids} for a, _ in pairs)
    return 2 * sum(renamed) > len(pairs)


def _oddness(
    matches: Sequence[tuple[_Lane, _Lane, tuple[str, str]]],
    pairs: Sequence[tuple[_Lane, _Lane]],
    disjoint: Sequence[bool],
) -> tuple[int, int, int, int]:
    """Where each lane's ids are a spelling of the other's: a lane that otherwise spells them like that is not odd."""
    known = {id for pair, apart in zip(pairs, disjoint, strict=True) if not apart for id in pair[0].ranking.ids}
    marks = set("".join(known))
    strange = sum(not marks.issuperset(its) for _, _, (_, its) in matches) if known else 0
    longer = sum(len(its) - len(theirs) for _, _, (theirs, its) in matches)
    return (
        4 * strange // len(matches),
        len(matches),
        longer,
        sum(its in (its.upper(), its.lower()) for *_, (_, its) in matches),
    )


def _namer(lane: _Lane) -> SampledNode:
    """The first node on the way that has these ids."""
    ids = set(lane.ranking.ids)
    holders = [each for each in (lane.source, *lane.source.upstream) if not ids.isdisjoint(each.ids)]
    return holders[-1] if holders else lane.source


def lanes_are_identical(operator: Operator) -> Evidence | None:
    for pairs in _pairs(operator):
        short = [a.call for a, b in pairs if len(a.ranking.ids) < 5 and a.ranking[:2] == b.ranking[:2]]
        pairs = [(a, b) for a, b in pairs if len(a.ranking.ids) >= 5]
        among = [a.call for a, _ in pairs]
        # Two rankers of a small collection may agree on the order, but not on the scores.
        seen = [a.call for a, b in pairs if a.ranking[:2] == b.ranking[:2]]
        if pairs and (
            operator.always(seen, among) or (pairs[0][0].name != pairs[0][1].name and _bimodal(operator, pairs, seen))
        ):
            a, b = pairs[0]
            did = f"returned exactly the same list as {'its other call' if a.name == b.name else a.name}"
            advice = "both send the same query to the same index, or share a cache; check what each is given"
            # Of several variants of a query, two may differ only in what the lane ignores.
            varied = a.name == b.name and any(
                lane.name == a.name and lane.ranking.ids != a.ranking.ids for a, _ in pairs for lane in _lanes(a.call)
            )
            return Evidence(fault_if(not varied), seen, did, advice, operator=b.name, clear=among, unclear=short)
    return None


def _bimodal(operator: Operator, pairs: Sequence[tuple[_Lane, _Lane]], same: Sequence[SampledNode]) -> bool:
    near = sum(len(set(a.ranking.ids) & set(b.ranking.ids)) > 0.8 * len(a.ranking.ids) for a, b in pairs)
    return operator.often(same, [a.call for a, _ in pairs], 0.07, 5) and (
        bool(pairs[0][0].ranking.scores) or near < 1.3 * len(same)
    )


def _by_lane(operator: Operator) -> Iterator[list[tuple[_Lane, list[str], set[str]]]]:
    """For each lane that it joins: its list in each search, the ids that it alone has, and those of the others."""
    found = defaultdict(list)
    for call in operator.calls:
        lanes = _lanes(call)
        for lane in lanes:
            others = set().union(*[each.ids for source, each in call.lanes if each is not lane.ranking])
            own = [id for id in lane.ranking.ids if id not in others]
            found[lane.source.lane.node.name].append((lane, own, others))
    return iter(found.values())


def fusion_reverses_a_lane(operator: Operator) -> Evidence | None:
    for searches in _by_lane(operator):
        among, seen = [], []
        for lane, own, _ in searches:
            if direction_of(known_scores(lane.ranking)) == "unsorted":
                continue
            found = agreement(own, lane.call.ids) if len(own) >= 4 else None
            backwards = bool(found and found.tau < -0.8 and found.z < -1.5) or _is_backwards_throughout(lane)
            among += [lane.call] * (backwards or len(own) >= 4)
            seen += [lane.call] * backwards
        # Few of a lane's own candidates may get through, so that many searches show nothing.
        if operator.often(seen, among, 0.06, 5) and _is_ranked(seen):
            readings = {lane.call: _reads_backwards(lane) for lane, _, _ in searches if len(lane.ranking.ids) > 1}
            did = f"favoured the worst results of {searches[0][0].name} over its best"
            advice = (
                "it sorts the wrong way, or treats a distance as a similarity; "
                "convert the scores so that higher is better in every lane, or fuse by rank"
            )
            seen = list(dict.fromkeys([*seen, *(call for call, backwards in readings.items() if backwards)]))
            clear = [call for call, backwards in readings.items() if backwards is False]
            return Evidence("fault", seen, did, advice, clear=clear, unclear=list(readings))
    return None


def _reads_backwards(lane: _Lane) -> bool | None:
    """Whether the fused order fits only the lane's order reversed. None if it fits both ways round, or neither."""
    backwards = {first_lost for _, first_lost in _decided_pairs(lane)}
    return backwards.pop() if len(backwards) == 1 else None


def _is_backwards_throughout(lane: _Lane) -> bool:
    """Unlike the order of a lane's own candidates, this shows where scores tie or the lanes find the same documents."""
    losers = set()
    for rank, first_lost in _decided_pairs(lane):
        if not first_lost:
            return False
        losers.add(rank)
    return len(losers) >= _LOSERS


def _decided_pairs(lane: _Lane) -> Iterator[tuple[int, bool]]:
    """For each pair that the lane decided: the better one's rank in the lane, and whether it was put second.

    Of two candidates that the same lanes found, if no other lane prefers the one that came first, this lane decided.
    """
    others = [_tied_ranks(each) for _, each in lane.call.lanes if each is not lane.ranking]
    places = {id: place for place, id in enumerate(dict.fromkeys(lane.call.ids))}
    ranks = _tied_ranks(lane.ranking)
    ids = list(ranks)
    for better, worse in combinations(ids[: 2 * HEAD] + ids[2 * HEAD :][-HEAD:], 2):
        lead = places.get(worse, len(places)) - places.get(better, len(places))
        if not lead or ranks[better] == ranks[worse] or any((better in each) != (worse in each) for each in others):
            continue
        if all(lead * (each.get(worse, 0) - each.get(better, 0)) <= 0 for each in others):
            yield ranks[better], lead < 0


def _tied_ranks(ranking: Ranking) -> dict[str, int]:
    """Candidates with equal scores have the same rank."""
    first: dict[float, int] = {}
    values = known_scores(ranking) or range(len(ranking.ids))
    return {id: first.setdefault(value, at) for at, (id, value) in enumerate(zip(ranking.ids, values, strict=True))}


def _is_ranked(calls: Sequence[SampledNode]) -> bool:
    """A join that has no order, such as a set, reverses a few candidates by chance."""
    reverse = (is_subsequence(dict.fromkeys(reversed(each.ids)), each.given) for each in calls)
    return (
        sum(each.direction in ("falling", "rising") for each in calls) * 2 > len(calls)
        or all(reverse)
        or not any(each.scores for each in calls)
    )


def scores_on_different_scales(operator: Operator) -> Evidence | None:
    for searches in _by_lane(operator):
        among = [lane.call for lane, own, _ in searches if own and lane.call.scores]
        last = [
            lane for lane, own, others in searches if own and lane.call.scores and _comes_last(lane.call, own, others)
        ]
        raw = {lane.call: found for lane in last if lane.call.direction == "falling" and (found := _raw_scores(lane))}
        # Scores that were divided by the best have another factor in each search.
        factor, _ = commonest(factor for factor, _, _ in raw.values())
        seen = [call for call, (its, small, large) in raw.items() if its == factor and abs(large) > 3 * abs(small)]
        if operator.often(seen, among, 0.07, 5) and not _tops_up(searches):
            small, large = (score(median(tops)) for tops in zip(*(raw[call][1:] for call in seen), strict=True))
            did = f"let a lane with far larger scores outweigh {searches[0][0].name}"
            advice = "normalise each lane's scores before they are added or sorted together, or fuse by rank"
            # The scales show only in candidates that one lane alone found.
            unclear = [lane.call for lane, own, others in searches if not own or len(others - {*lane.ranking.ids}) < 2]
            clear = list(set(among).difference(unclear))
            return Evidence("fault", seen, did, advice, f"about {large} against {small}", clear=clear, unclear=unclear)
    return None


def _tops_up(searches: Sequence[tuple[_Lane, list[str], set[str]]]) -> bool:
    """Whether the lane is delivered just where the others come short, and no score is changed."""
    plain = [(lane.call, own, others) for lane, own, others in searches if lane.call.keeps_order and lane.call.final]
    short = [call for call, own, others in plain if others <= set(call.final or ()) - set(own) != set(call.final or ())]
    return distinct(short) >= 3 and not any(call.new_scores for call in short)


def fusion_overwrites_scores(operator: Operator) -> Evidence | None:
    # A reranker that gets all of the list needs no order.
    among = [
        each for each in operator.calls if len(_lanes(each)) == 2 and each.direction == "falling" and each.delivers
    ]
    among = [each for each in among if not _is_reranked_whole(each)]
    found = {each: lanes for each in among if (lanes := _overwritten(each))}
    if not operator.often(list(found), among, 0.07, 5):
        return None
    lost, kept = commonest(found.values())[0]
    did = f"ignored the score from {lost} for documents that {kept} also found"
    advice = "it overwrites a score that it should add to; look for `=` in place of `+=`"
    winners = [lane for each in among for lane in _lanes(each) if lane.name == kept]
    clear = [lane.call for lane in winners if not _follows(lane)]
    unclear = [each for each in among if _shared(each)]
    return Evidence("fault", list(found), did, advice, clear=clear, unclear=unclear)


def _shared(call: SampledNode) -> set[str]:
    first, second = _lanes(call)
    return set(first.ranking.ids) & set(second.ranking.ids)


def _follows(lane: _Lane) -> bool:
    """Whether the call has this lane's candidates in this lane's order."""
    return is_subsequence(list(filter(set(lane.ranking.ids).__contains__, lane.call.ids)), lane.ranking.ids)


def _is_reranked_whole(call: SampledNode) -> bool:
    rerankers = [each for each in call.downstream if each.kind == "rerank"]
    between = [each for each in call.downstream if rerankers and each in rerankers[0].upstream]
    whole = len(set(call.ids)) >= len(set(call.given))
    return bool(rerankers) and whole and all(each.kind == "filter" for each in between)


def _overwritten(call: SampledNode) -> tuple[str, str] | None:
    """The lane whose order is broken by the documents that it shares, and the one whose order they follow exactly."""
    for lost, kept in permutations(_lanes(call)):
        shared, ours = _shared(call), set(kept.ranking.ids)
        if len(shared) < 3 or not _follows(kept):
            continue
        fused = dict(zip(call.ids, call.scores, strict=True))
        scores = [(id in shared, fused.get(id, -math.inf)) for id in lost.ranking.ids]
        alone = [value for both, value in scores if not both]
        passed = any(
            both and any(not other and later > value for other, later in scores[at:])
            for at, (both, value) in enumerate(scores[:HEAD])
        )
        if passed and alone == sorted(alone, reverse=True) and len(ours.intersection(call.ids) - shared) >= 3:
            return lost.name, kept.name
    return None


def _raw_scores(lane: _Lane) -> tuple[str, float, float] | None:
    """If the call takes another lane's scores as they are, times a weight: that weight, and each lane's best score."""
    fused, its = dict(zip(lane.call.ids, lane.call.scores, strict=True)), known_scores(lane.ranking)
    for _, other in lane.call.lanes if its else ():
        theirs, shared = dict(zip(other.ids, known_scores(other), strict=False)), set(lane.ranking.ids)
        alone = [id for id, value in theirs.items() if value and id in fused and id not in shared]
        factors = {f"{fused[id] / theirs[id]:.3g}" for id in alone[:1] + alone[-1:]}
        if len(alone) >= 2 and len(factors) == 1:
            return factors.pop(), its[0], theirs[other.ids[0]]
    return None


def fusion_ignores_a_lane(operator: Operator) -> Evidence | None:
    for searches in _by_lane(operator):
        name = searches[0][0].name
        calls = [lane.call for lane, own, _ in searches if len(own) >= 3 and len(_passed_on(lane.call)) >= 5]
        without = [lane.call for lane, own, _ in searches if len(own) >= 3 and _as_if_absent(lane)]
        if operator.often(without, calls, 0.08, 6) and (
            len(without) > 0.9 * len(calls) or _mixes(calls, without) or _is_cut_off(calls, without)
        ):
            did = f"ignored {name} and passed on another lane's list unchanged"
            advice = "look for a weight of 0, a loop that overwrites its totals, or lists that are concatenated and cut"
            # Code that only tops one lane up from another does the same while the first is full. A reranker is there
            # to choose among them all.
            reranked = any(each.kind == "rerank" for each in _lanes(without[0])[0].source.downstream)
            certain = (operator.kind == "fuse" and not _tops_up(searches)) or (
                reranked and 2 * len(without) > len(calls)
            )
            unclear = [lane.call for lane, _, _ in searches if _is_another_lanes(lane)]
            return Evidence(fault_if(certain), without, did, advice, clear=calls, unclear=unclear)
        # Only where the lane's best candidate is its own does the record show what that counts for.
        telling = [each for each in searches if each[0].ranking.ids[0] in each[1][:1] and len(each[2]) >= 5]
        seen = [lane.call for lane, own, others in telling if _comes_last(lane.call, own, others)]
        if operator.kind != UNTRACED and operator.always(seen, [lane.call for lane, _, _ in telling], 10):
            did = f"gave {name} too little weight to add a document to the result"
            clear = [lane.call for lane, own, _ in searches if not set(own).isdisjoint(lane.call.final or ())]
            unclear = [lane.call for lane, _, _ in searches]
            return Evidence("notice", seen, did, "give it more weight, or remove it", clear=clear, unclear=unclear)
    return None


def _comes_last(call: SampledNode, own: Sequence[str], others: set[str]) -> bool:
    """Whether no candidate of its own is ahead of the other lanes', and none was delivered."""
    if not call.final or not call.delivers or not set(call.final).isdisjoint(own):
        return False
    rest = call.ids[call.ids.index(own[0]) :] if own[0] in call.ids else []
    # A reranker that gets them all needs no order.
    return len(others.intersection(rest)) <= 1 and not (rest and any(c.kind == "rerank" for c in call.downstream))


def _passed_on(call: SampledNode) -> list[str]:
    """Its list, if that is used. Of lanes that were put end to end, only what the cut after them leaves."""
    if call.keeps_order and not call.own_scores and len(call.consumers) == 1:
        [cut], (first, ranking) = call.consumers, call.lanes[0]
        if cut.kind in ("select", UNTRACED) and cut.keeps_order and cut.ids and cut.delivers:
            return cut.ids
        # A cut to the first lane's length is recorded as that lane's list.
        if cut.kind == UNTRACED and not cut.ids and first and first.delivers:
            return ranking.ids
    return call.ids if call.delivers else []


def _is_another_lanes(lane: _Lane) -> bool:
    """Whether what the call passed on starts like another lane's list, by chance or not."""
    passed = _passed_on(lane.call)
    others = (each.ids for _, each in lane.call.lanes if each is not lane.ranking and each.ids)
    return bool(passed) and any(passed[: len(ids)] == ids[: len(passed)] for ids in others)


def _as_if_absent(lane: _Lane) -> bool:
    call, passed = lane.call, _passed_on(lane.call)
    if len(passed) < 5 or passed == lane.ranking.ids[: len(passed)]:
        return False
    for _, other in call.lanes:
        if other is not lane.ranking and passed == other.ids[: len(passed)]:
            return True
        # With a weight of 0, its candidates trail the others.
        if other is not lane.ranking and call.own_scores and call.ids[: len(other.ids)] == other.ids:
            return not any(call.scores[len(other.ids) :]) and len(other.ids) >= 5
    return False


def _is_cut_off(calls: Sequence[SampledNode], without: Sequence[SampledNode]) -> bool:
    """Whether the lanes are always put end to end, and in most searches the first takes all the room."""
    return 2 * len(without) > len(calls) and all(each.keeps_order for each in calls)


def _mixes(calls: Sequence[SampledNode], without: Sequence[SampledNode]) -> bool:
    """Whether in its other calls the lanes are well mixed, so that those are no chance."""
    others = set(calls).difference(without)
    led = sum(any(each.ids[:8] == lane.ids[: min(8, len(each.ids))] for _, lane in each.lanes) for each in others)
    return bool(others) and led <= len(without) / 2
