"""Whether filters and cuts drop what they should, and leave a result worth having."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, median, pstdev

from ranktrace.internal import TEXT_KINDS
from ranktrace_evaluation.diagnosis.cuts import DEPTH_NAMES
from ranktrace_evaluation.diagnosis.graph import UNTRACED, is_subsequence, known_scores
from ranktrace_evaluation.findings.operators import (
    Evidence,
    Operator,
    SampledNode,
    commonest,
    direction_of,
    distinct,
    fault_if,
    is_a_gate,
)
from ranktrace_evaluation.formats import score

_PAGING = re.compile(r"page|offset|skip|start|from|cursor|after")
_TOO_CLOSE = {"above": re.compile("min_dist(ance)?"), "below": re.compile("max_(sim(ilarity)?|score)")}
"""Arguments that ask for the best to be dropped, as near-duplicates are."""


def _input_scores(call: SampledNode) -> list[float]:
    return known_scores(call.lanes[0][1]) if len(call.lanes) == 1 else []


def threshold_keeps_the_worst(operator: Operator) -> Evidence | None:
    if operator.kind == "retrieve":
        return _inside_a_lane(operator)
    # Only where it kept some and dropped some does the record show which side it takes.
    among = [each for each in operator.calls if len(each.lanes) == 1 and 0 < len(each.ids) < len(each.given)]
    seen = [each for each in among if each.keeps_the_end and direction_of(_input_scores(each)) in ("falling", "rising")]
    chance = sum(1 / math.comb(len(each.given), len(each.ids)) for each in {c.query: c for c in among}.values())
    if not operator.often(seen, among, 0.05, 3) or distinct(seen) < 3 + 3 * chance:
        return None
    # A cut by position drops or keeps the same number every time, and one that removes the query's own document, one.
    dropped, kept = {len(each.given) - len(each.ids) for each in seen}, {len(each.ids) for each in seen}
    if len(kept) == 1 or len(dropped) == 1 or max(dropped) <= 2:
        return None
    # One value must part the dropped from the kept in every search; else it drops what the user has seen, or the like.
    edges = [(_input_scores(each)[-len(each.ids) - 1], _input_scores(each)[-len(each.ids)]) for each in seen]
    value = median(sum(edge) / 2 for edge in edges)
    if (
        sum(min(edge) - abs(edge[0] - edge[1]) <= value <= max(edge) + abs(edge[0] - edge[1]) for edge in edges)
        < len(edges) / 2
    ):
        return None
    side = "above" if edges[0][0] < edges[0][1] else "below"
    if any(_TOO_CLOSE[side].fullmatch(name) for name in seen[0].arguments):
        return None
    did = f"dropped the best candidates and kept only those that score {side} about {score(value)}"
    # With the value known, it also shows where every candidate was too good to be kept.
    emptied = [each for each in operator.calls if not each.ids and _input_scores(each)]
    seen += [each for each in emptied if (_input_scores(each)[0] < value) == (side == "above")]
    return Evidence("fault", seen, did, "it confuses a distance with a similarity; reverse the comparison")


def _inside_a_lane(operator: Operator) -> Evidence | None:
    """A threshold makes short lists end at one score. On the wrong side, it makes them begin at one."""
    full = max((len(each.ids) for each in operator.calls), default=0)
    short = [each for each in operator.calls if each.searches and 3 <= len(each.scores) < full]
    short = [each for each in short if each.direction in ("falling", "rising") and math.isfinite(sum(each.scores))]
    if not operator.often(short, operator.calls, 0.08, 8):
        return None
    firsts, lasts = [each.scores[0] for each in short], [each.scores[-1] for each in short]
    # Scores that are scaled to the best, or made from ranks, all begin at the very same value.
    if commonest(firsts)[1] > len(firsts) / 3 or 2 * pstdev(firsts) >= pstdev(lasts):
        return None
    did = f"returned a short list with no score better than about {score(median(firsts))}, as if it dropped the best,"
    advice = "its threshold confuses a distance with a similarity; reverse the comparison"
    unclear = [each for each in operator.calls if each.searches and len(each.ids) < 3]
    return Evidence("fault", short, did, advice, unclear=unclear)


def cut_drops_the_best(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if len(each.lanes) == 1 and 0 < len(each.ids) < len(each.given)]
    starts = {each: each.slice_start for each in among if each.slice_start}
    sliced = [each for each in starts if len(each.ids) >= 3 and each.delivers]
    sliced = [each for each in sliced if each.given[0] not in (each.final or ())]
    sliced = [each for each in sliced if operator.kind == "rerank" or is_subsequence(each.ids, each.given)]
    start, _ = commonest(starts[each] for each in sliced)
    seen = [each for each in sliced if starts[each] == start]
    seen = max(seen, [each for each in sliced if starts[each] + len(each.ids) == len(each.given)], key=len)
    # Any other filter drops the first candidate now and then, but not only the first.
    unclear = [each for each in starts if len(each.ids) < 3 and starts[each] == start]
    others = len(among) - len(sliced) - len(unclear) - sum(each.slice_start == 0 for each in among)
    if not operator.often(seen, among, 0.07, 5) or (others > len(seen) / 4 and operator.kind != "rerank"):
        return None
    if start in (value for name, value in seen[0].arguments.items() if name not in DEPTH_NAMES and value is not True):
        return None
    taus = [found.tau for each in seen for source, _ in each.lanes if source and (found := source.agreement)]
    if taus and fmean(taus) < -0.15 and all(each.keeps_the_end for each in seen):
        return None  # The best came last.
    if any(_PAGING.search(name) and value for each in seen for name, value in each.settings.items()):
        return None
    if all(starts[each] % len(each.ids) == 0 for each in sliced) and len({starts[each] for each in sliced}) > 1:
        return None  # Pages.
    # A filter may remove what the user has seen. A search for documents like one at hand finds that one first.
    itself = operator.kind == "filter" or (start == 1 and all(map(_matches_exactly, seen)))
    page = len(seen) < len(among) and not seen[0].keeps_the_end and start % len(seen[0].ids) == 0
    fewest, most = min(map(starts.__getitem__, seen)), max(map(starts.__getitem__, seen))
    best = f"{f'{fewest:,} to ' * (fewest < most)}{most:,} candidates" if most > 1 else "candidate"
    did = f"skipped the best {best} and kept the next ones"
    advice = "unless it skips them on purpose, look for a slice such as `hits[1:k]` or `hits[-k:]`, or a lost batch"
    clear = list(set(among).difference(unclear))
    return Evidence(fault_if(not itself and not page), seen, did, advice, clear=clear, unclear=unclear)


def _matches_exactly(call: SampledNode) -> bool:
    return any(math.isclose(first, ideal, abs_tol=0.02) for first in _input_scores(call)[:1] for ideal in (0, 1))


def _wanted(operator: Operator) -> int:
    """How long a result is meant to be: what the last cut is asked for, or else what the fuller ones have."""
    lengths = sorted(len(final) for each in operator.calls if (final := each.final) is not None)
    asked = [depth for each in operator.calls[:5] for later in each.downstream[-1:] for depth in later.depths]
    return max(lengths[len(lengths) * 9 // 10] if lengths else 0, min(asked, default=0))


def _is_a_threshold(calls: Sequence[SampledNode]) -> bool:
    """Whether one score parts all that it kept from all that it dropped, and it keeps the better side."""
    kept: list[float] = []
    dropped: list[float] = []
    longest, gate = max(len(each.ids) for each in calls), is_a_gate(calls)
    for each in calls:
        scores = _input_scores(each)
        if not scores or not is_subsequence(each.ids, each.given):
            return False
        sign, passed = -1 if direction_of(scores) == "rising" else 1, set(each.ids)
        for id, value in zip(each.given, scores[:1] if gate else scores, strict=False):
            if id in passed:
                kept.append(sign * value)
            # A limit may have ended the longest lists before the threshold did.
            elif len(each.ids) < longest:
                dropped.append(sign * value)
    return not longest or (bool(dropped) and min(kept) >= max(dropped))


def starves_the_results(operator: Operator) -> Evidence | None:
    wanted = _wanted(operator)
    few = wanted // 4
    calls = [each for each in operator.calls if each.final is not None and each.delivers and not each.node.only_scores]
    among = [each for each in calls if len(set(each.given)) > max(few, 1)]
    # A cut to a fixed few, as of a lane that may add two results, starves nothing.
    fixed = len({len(each.ids) for each in among}) == 1 and all(each.ids and each.keeps_order for each in among)
    if not among or (fixed and operator.kind != "filter"):
        return None
    starved = [each for each in among if len(each.ids) <= few and len(each.ids) not in each.depths]
    felt = [each for each in starved if len(each.final or ()) <= few]
    nothing = [each for each in starved if not each.ids]
    total = len(operator.searches) if operator.kind == UNTRACED else len(among)
    threshold = _is_a_threshold(among)
    # A strict filter leaves some results empty and more of them short. A broken one leaves them empty or full.
    between = sum(few < len(each.ids) < min(wanted, len(set(each.given)) / 2) for each in among)
    steep = 3 if len(nothing) >= 0.3 * len(starved) else 10
    sudden = operator.often(starved, among, 0.06, 5) and steep * between <= len(starved) < 0.9 * total
    mostly_empty = len(nothing) >= (0.9 if not felt else 0.67 if threshold else 0.3) * total
    # A budget, or a cut at a gap in the scores, keeps the first few on purpose.
    mostly_few = len(felt) >= 0.8 * total and (fixed or not all(each.keeps_order for each in felt))
    certain = mostly_empty or (not threshold and (sudden or mostly_few))
    seen = felt if 2 * len(felt) >= len(starved) else starved
    if distinct(seen) < 3 or not (certain or len(felt) >= 0.05 * total):
        certain = False
        seen = [each for each in calls if len(each.given) >= wanted > 1.5 * len(each.ids) >= len(each.final or ())]
        if threshold or fixed or distinct(seen) < 10 or 2 * len(seen) < total:
            return None
    given, most = median(len(each.given) for each in seen), max(len(each.ids) for each in seen)
    empty = sum(not each.ids for each in seen)
    left = f"at most {most}" if most else "none"
    emptied = ", so that the result was empty," * (not most and not any(each.final for each in seen))
    did = f"kept {left} of about {given:,.0f} candidates{emptied}"
    example = f"none at all in {empty:,}" if most and empty else ""
    return Evidence(fault_if(certain and distinct(seen) >= 4), seen, did, _remedy(operator, seen, threshold), example)


def _remedy(operator: Operator, starved: Sequence[SampledNode], threshold: bool) -> str:
    deeper = "retrieve more candidates for it"
    if operator.kind not in ("filter", UNTRACED) and not threshold:
        return (
            f"check the key that it groups or looks up by, and any reply that it parses; if those are right, {deeper}"
        )
    field = "check the name and type of the field that it reads"
    if not threshold or not (best := [scores[0] for each in starved if (scores := _input_scores(each))]):
        return f"{field}; if those are right, {deeper}, or filter in the index"
    scale = f"it may be too strict, as its best input scores are about {score(median(best))}"
    return f"if it is a threshold, {scale}; if not, {field}"


def lookup_loses_hits(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if any(edge.ranking and edge.ranking.ids for edge in each.node.inputs)]
    seen = [each for each in among if not each.ids and each.final == []]
    if not operator.often(seen, among, 0.05):
        return None
    advice = "the document store is empty, is out of date or has other keys than the index; look up one of the ids"
    return Evidence("fault", seen, "was given hits and returned none, so that the result was empty,", advice)


def results_carried_over(operator: Operator) -> Evidence | None:
    calls = [each for each in operator.nodes if each.node.call and each.lanes and each.ids and not each.encloses]
    extra = {each: found for each in calls if len(found := set(each.ids).difference(each.given)) >= 2}
    if not operator.often(list(extra), calls, 0.08, 6):
        return None
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for at, each in enumerate(calls):
        for id in each.given:
            first.setdefault(id, at)
            last[id] = at
    places = {each: at for at, each in enumerate(calls)}
    seen = [each for each, ids in extra.items() if all(first.get(id, len(calls)) < places[each] for id in ids)]
    # In a small collection, what it adds by itself has been in later inputs just as well.
    later = sum(all(last.get(id, 0) > places[each] for id in ids) for each, ids in extra.items())
    if len(seen) < 0.8 * len(extra) or later > 0.4 * len(extra):
        return None
    advice = "look for a mutable default argument, or a list or dict that is shared between searches"
    did = "returned documents that it had been given only in earlier searches"
    clear = [each for each in calls if set(each.given).issuperset(each.ids)]
    return Evidence("fault", seen, did, advice, f"such as {min(extra[seen[0]])}", clear=clear, unclear=calls)


def _repeats(ids: Sequence[str]) -> set[str]:
    return {id for id, times in Counter(ids).items() if times > 1} if len(set(ids)) < len(ids) else set()


def repeated_documents(operator: Operator) -> Evidence | None:
    seen = []
    for each in operator.nodes:
        twice = _repeats(each.final or ()) if each.delivers else set()
        here = twice and twice & _repeats(each.ids)
        if here and not any(here & _repeats(lane.ids) for source, lane in each.lanes if source):
            seen.append((each, min(here)))
    if not seen:
        return None
    calls = [each for each, _ in seen]
    # Chunks that go by their document's id are different hits, and their scores show it.
    chunks = all(each.searches and each.scores for each in calls) and not any(_same_score(*pair) for pair in seen)
    advice = "each copy takes a place in the result; remove repeats by id before the last cut"
    advice = f"if they are chunks, record each chunk's own id; otherwise {advice}" if chunks else advice
    certain = not chunks and (len(calls) == len(operator.searches) or operator.often(calls, operator.calls, 0.02, 2))
    return Evidence(
        fault_if(certain), calls, "put a document into the result more than once", advice, f"such as {seen[0][1]}"
    )


def _same_score(call: SampledNode, id: str) -> bool:
    return len({value for each, value in zip(call.ids, call.scores, strict=True) if each == id}) == 1


def filter_is_bypassed(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if each.final and each.lanes and len(set(each.ids)) < len(set(each.given))]
    leaks = [(each, back) for each in among if (back := set(each.final or ()).intersection(each.given) - set(each.ids))]
    seen = [each for each, _ in leaks if each.delivers]
    required = any(each.node.call and "required" in each.node.call.wiring.flags for each in seen)
    # A threshold or a cut in one lane says nothing against a document that another lane found.
    if not seen or not (
        required or (operator.often(seen, among, 0.05) and not all(each.keeps_order for each in among))
    ):
        return None
    # Nor does one that drops just what another lane has, as a second hop does with the first's documents.
    if not required and all(_drops_only_repeats(each, operator) for each in among):
        return None
    beside = sum(
        any(not source.searches or source not in each.upstream for source in _others(each, operator)) for each in seen
    )
    advice = "they come back through another lane, or code that fills up the list; filter after the lanes are joined"
    did = "dropped documents that still reached the result"
    return Evidence(fault_if(required or 2 * beside > len(seen)), seen, did, advice, f"such as {min(leaks[0][1])}")


def _drops_only_repeats(call: SampledNode, operator: Operator) -> bool:
    elsewhere = (each for each in operator.peers[call.search] if each.searches and each not in call.upstream)
    return set(call.given).difference(call.ids) <= {id for lane in elsewhere for id in lane.ids}


def _others(call: SampledNode, operator: Operator) -> list[SampledNode]:
    """The lanes that reach the result through no filter."""
    return [
        lane
        for lane in operator.peers[call.search]
        if lane.searches and lane.delivers and not any(later.kind == "filter" for later in lane.downstream)
    ]


def output_is_unused(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if each.ids and each.final and each.search.graph.whole]
    seen = [each for each in among if _is_discarded(each, operator)]
    if not operator.often(seen, among, 0.07, 5):
        return None
    # Code may judge a lane's hits too weak, or search in order to learn something else.
    certain = operator.kind != "retrieve" or (
        operator.always(seen, among) and not _is_searched_again(seen[0], operator)
    )
    advice = "the code after it uses an earlier list; unless it runs only for comparison, pass its list on"
    return Evidence(fault_if(certain), seen, "returned a list that was never used", advice)


def _is_searched_again(call: SampledNode, operator: Operator) -> bool:
    """Whether the same list was fetched to another depth and used, as where one call is for counts or facets."""
    used = (each for each in operator.peers[call.search] if each.name == call.name and each.delivers and each.ids)
    return any(each.ids[: len(call.ids)] == call.ids[: len(each.ids)] for each in used)


def _is_discarded(call: SampledNode, operator: Operator) -> bool:
    graph = call.search.graph
    if call.delivers or graph.imported or call.keeps_order or not call.consumers:
        return False
    if not all(later.kind == UNTRACED and later.known and not later.ids for later in call.consumers):
        return False
    readers = (peer for peer in operator.peers[call.search] if peer.kind in TEXT_KINDS or peer.kind == "expand")
    return not any(call.node.name in graph.depends_on(reader.node) for reader in readers)


def reranker_has_no_choice(operator: Operator) -> Evidence | None:
    among = [
        each for each in operator.calls if each.final and each.delivers and len(each.given) >= 3 and each.own_scores
    ]
    seen = [each for each in among if set(each.given) == set(each.final or ())]
    if not operator.always(seen, among, 10):
        return None
    did = f"was given only the {median(len(each.given) for each in seen):,.0f} candidates that were delivered anyway"
    return Evidence("notice", seen, did, "it cannot raise recall; give it more candidates, and cut after it")


def filter_drops_nothing(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if each.given]
    if distinct(among) < 50 or any(len(each.ids) < len(each.given) for each in among):
        return None
    advice = "if some candidates should fail it, check the field that it reads, or its threshold against the scores"
    return Evidence("notice", among, "dropped nothing", advice)
