"""Whether scores and hits mean anything."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise

from ranktrace_evaluation.findings.operators import (
    HEAD,
    Evidence,
    Operator,
    SampledNode,
    commonest,
    distinct,
    fault_if,
    is_a_gate,
    words_of,
)
from ranktrace_evaluation.formats import score

_PLACEHOLDERS = frozenset({"-1", "", "None", "null", "nan", "18446744073709551615"})
_LARGEST_FLOAT32 = 3.4e38


def _has_nan(scores: Sequence[float | None] | None) -> bool:
    return bool(scores) and any(each != each for each in scores or ())


def scores_are_nan(operator: Operator) -> Evidence | None:
    seen = [each for each in operator.calls if not each.scores and _has_nan(each.output.scores)]
    # A join of frames has NaN for a candidate that one lane lacks.
    seen = [each for each in seen if not any(_has_nan(lane.scores) for _, lane in each.lanes)]
    if not seen:
        return None
    advice = "NaN cannot be sorted; look for a zero vector, an empty text, or a normalisation that divides by zero"
    return Evidence(fault_if(operator.often(seen, operator.calls, 0.02, 2)), seen, "gave NaN as a score", advice)


def scores_all_equal(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if len(each.scores) >= 4]
    seen = [each for each in among if each.direction == "flat" and each.own_scores]
    value, times = commonest(each.scores[0] for each in seen)
    if not operator.often(seen, among, 0.05):
        return None
    did = f"gave every candidate the {f'score {score(value)}' if times == len(seen) else 'same score'}"
    advice = "its order is then arbitrary; look for a default that hides an error, an empty query or a zero vector"
    short = [each for each in operator.calls if len(each.scores) > 1 and each.direction == "flat" and each.own_scores]
    if operator.always(seen, among):
        # A lookup by a field has nothing to rank by.
        return Evidence(
            fault_if(operator.kind != "retrieve" or value != 1), seen, did, advice, clear=among, unclear=short
        )
    # Coarse grades are often all alike. Scores that otherwise seldom tie are not.
    others = [each for each in among if each.direction != "flat"]
    fine = sum(len(set(each.scores)) > 0.8 * len(each.scores) for each in others) >= 0.8 * len(others)
    return Evidence("fault", seen, did, advice, clear=among, unclear=short) if fine else None


def padding_as_hits(operator: Operator) -> Evidence | None:
    calls = [each for each in operator.calls if each.searches and each.ids]
    seen = [each for each in calls if _is_padded(each)]
    if seen and operator.often(seen, calls, 0.02, 2):
        advice = "some indexes pad a short list with the id -1, and a missing id field reads as None; drop those hits"
        last = f"id {seen[0].ids[-1]!r}" + (f", score {score(seen[0].scores[-1])}" if seen[0].scores else "")
        return Evidence("fault", seen, "returned placeholders as hits", advice, last)
    # A keyword index scores every document, and the k best may match no word at all.
    zeros = [each for each in calls if each.direction == "falling" and each.scores[-3:] == [0, 0, 0]]
    reach = [each for each in zeros if _zeros_delivered(each)]
    if operator.often(reach, calls, 0.05):
        did = "filled its list with documents that score 0, some of which were delivered,"
        swamped = [each for each in reach if _zeros_delivered(each) >= 5]
        advice = "they match nothing in the query; drop hits that score 0"
        return Evidence(fault_if(operator.often(swamped, calls, 0.1)), reach, did, advice)
    return None


def _is_padded(call: SampledNode) -> bool:
    unreal = bool(call.scores) and abs(call.scores[-1]) >= _LARGEST_FLOAT32
    return unreal or call.ids[-1] in _PLACEHOLDERS


def _zeros_delivered(call: SampledNode) -> int:
    final = set(call.final or ())
    return sum(value == 0 and id in final for id, value in zip(call.ids, call.scores, strict=True))


def index_has_duplicates(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if each.searches and len(each.scores) >= 8]
    seen = [each for each in among if each.scores[0] == each.scores[1] and _copies(each) > 1]
    if not operator.often(seen, among, 0.1, 5):
        return None
    copies, _ = commonest(map(_copies, seen))
    did = f"returned each score {copies} times, under different ids,"
    advice = "the same documents were probably indexed more than once; give them stable ids, and index them again"
    # Other documents that tie make a run several times as long, and a short list has too few runs to tell.
    lists = {each: _runs(each) for each in operator.calls if each.searches and len(each.scores) > 1}
    clear = [each for each, runs in lists.items() if any(run % copies for run in runs)]
    return Evidence("fault", seen, did, advice, " and ".join(seen[0].ids[:2]), clear=clear, unclear=list(lists))


def _runs(call: SampledNode) -> list[int]:
    """How many times each of its first scores occurs, but for the last, which may have been cut short."""
    return [len(list(run)) for _, run in groupby(call.scores[:HEAD])][:-1]


def _copies(call: SampledNode) -> int:
    """How many times each score occurs, if that is the same for nearly all. Chance ties come in runs of any length."""
    runs = _runs(call)
    length, times = commonest(runs)
    regular = len(runs) >= 3 and times >= 0.85 * len(runs) and len(set(call.ids)) == len(call.ids)
    # Scores that were made from ranks, such as `1 - rank // 2 / 10`, are round.
    return length if regular and any(round(each, 2) != each for each in call.scores[:HEAD]) else 1


def _subjects(calls: Sequence[SampledNode]) -> list[str]:
    """Their queries, but for those that only go on from another, as while someone types."""
    texts = {each.search.trace.query for each in calls if each.search.trace.query_intact}
    found: list[str] = []
    for text in sorted(text.casefold() for text in texts if text):
        if not found or not text.startswith(found[-1]):
            found.append(text)
    return found


def unrelated_queries(calls: Sequence[SampledNode]) -> bool:
    """Whether some of them were asked about other things than the first was."""
    first, *others = list(map(words_of, _subjects(calls))) or [frozenset()]
    return any(2 * len(first & other) < max(len(first), len(other)) for other in others) or len(others) >= 4


def same_results_for_other_queries(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if each.searches and len(each.ids) >= 4 and _is_given_the_query(each)]
    alike = defaultdict(list)
    for each in among:
        alike[*each.ids[:HEAD], *each.scores[:HEAD]].append(each)
    # A few short lists of ids can be equal by chance, and scores cannot.
    groups = [
        group
        for group in alike.values()
        if distinct(group) >= (2 if len(group[0].ids) >= 8 or group[0].scores else 5) and unrelated_queries(group)
    ]
    asked = list(map(words_of, _subjects(among))) if groups else []
    groups = [group for group in groups if not _matched_one_word(group, asked)]
    repeated = {each for group in groups for each in group}
    # Two queries may mean the same to a lane. Not so a crowd of them, or each and the one before it.
    crowded = {each for group in groups if len(_subjects(group)) >= max(4, 0.04 * distinct(among)) for each in group}
    stale = {b for a, b in pairwise(among) if b in repeated and a.output == b.output and len(_subjects([a, b])) == 2}
    seen = [each for each in among if each in crowded or each in stale]
    if not operator.often(seen, among, 0.08, 5):
        return None
    # A small collection has few lists to give, and a fallback to popular documents has one.
    small = (
        not seen[0].scores and len(alike) > 1 and len({id for each in among for id in each.ids}) < 3 * len(seen[0].ids)
    )
    counts = bool(seen[0].scores) and all(value == round(value) for value in seen[0].scores if math.isfinite(value))
    fixed = len(alike) == 1 and (counts or len(among) < 0.8 * len(operator.searches))
    advice = "look for a cache whose key lacks the query, a constant embedding, or state shared between searches"
    did, clear = "returned the same list for different queries", list(set(among) - repeated)
    return Evidence(fault_if(not small and not fixed), seen, did, advice, clear=clear, unclear=among)


def _matched_one_word(group: Sequence[SampledNode], asked: Sequence[frozenset[str]]) -> bool:
    """A keyword lane gives one list, with ties, to all the queries of which it knows only the same word."""
    if len(set(group[0].scores)) == len(group[0].scores) or not (own := list(map(words_of, _subjects(group)))):
        return False
    return any(2 * sum(word in each for each in asked) < len(asked) for word in frozenset.intersection(*own))


def _is_given_the_query(call: SampledNode) -> bool:
    """A lane of popular or pinned documents takes nothing that varies."""
    arguments = call.node.call.wiring.arguments if call.node.call else ()
    return any(each.value is None and each.origin != "default" for each in arguments)


def hub_documents(operator: Operator) -> Evidence | None:
    among = [each for each in operator.calls if each.searches and len(each.ids) >= 8 and _is_given_the_query(each)]
    among = list({each.query: each for each in among}.values())
    heads = Counter(id for each in among for id in set(each.ids[:3]))
    hubs = {id for id, times in heads.items() if times >= max(15, len(among) / 2)}
    # In a small collection, every document comes up often.
    if not hubs or len({id for each in among for id in each.ids[:HEAD]}) < 5 * len(among):
        return None
    seen = [each for each in operator.calls if not hubs.isdisjoint(each.ids[:3])]
    advice = "unless they are pinned, they are empty, boilerplate or very long; look at their text and their vectors"
    return Evidence("notice", seen, "had the same few documents in its top 3", advice, ", ".join(sorted(hubs)))


def threshold_is_ignored(operator: Operator) -> Evidence | None:
    names = {name for each in operator.calls for name in each.arguments if _THRESHOLD.fullmatch(name)}
    if is_a_gate(operator.calls):
        return None
    for name in sorted(names):
        among = [each for each in operator.calls if each.scores and type(each.arguments.get(name)) is float]
        # On which side the scores belong depends on what they measure. They never belong on both.
        seen = [each for each in among if min(each.scores) < each.arguments[name] < max(each.scores)]
        # Where it shortened a list all the same, it is relative, has a least number, or goes by an unrecorded score.
        full = max((len(each.ids) for each in among), default=0)
        beyond = [each for each in among if _ends_beyond(each, each.arguments[name])]
        inert = all(len(each.ids) >= min(full, len(each.given) or full) for each in beyond)
        if operator.often(seen, among, 0.05) and math.isfinite(limit := seen[0].arguments[name]):
            advice = "the argument is not passed on, or is compared with another score than the one that is returned"
            did = f"returned candidates that fail its own {name}={score(limit)}"
            # That includes the lists in which every score fails it.
            return Evidence(fault_if(inert), list(dict.fromkeys([*seen, *beyond])), did, advice)
    return None


def _ends_beyond(call: SampledNode, limit: float) -> bool:
    return max(call.scores) > limit if call.direction == "rising" else min(call.scores) < limit


_THRESHOLD = re.compile(
    r"((score|similarity|distance|relevance)_)?(threshold|cutoff)|min_(score|similarity)|max_distance"
)
