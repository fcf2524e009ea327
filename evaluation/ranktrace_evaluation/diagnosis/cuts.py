"""What an operator cut from the end of its list, and by how much a document missed, as far as the record shows."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ranktrace import rules
from ranktrace.internal import Call, Ranking
from ranktrace_evaluation.diagnosis.graph import UNTRACED, Graph, Node, by_score
from ranktrace_evaluation.diagnosis.outcomes import DocumentOutcome
from ranktrace_evaluation.formats import counted

DEPTH_NAMES = ("k", "top_k", "topk", "limit", "n", "top_n", "size", "depth", "num_results", "n_results")
"""The usual names of an argument that says how many candidates to return."""


@dataclass(frozen=True)
class Cut:
    below: Ranking
    """The candidates that would have followed the output, in order."""
    evidence: Literal["recorded", "rule", "order"]
    """The operator reported them; its rule, which gives its output, gives them; or it kept the start of its input,
    which untraced code may have sorted by score."""


@dataclass(frozen=True)
class Margin:
    places: int | None
    """How many places it stood below the last candidate that was kept. None if a threshold dropped it."""
    score: float | None
    """How far its score was from that candidate's, or from the threshold. None for the final top k, and unless one
    operator gave both candidates finite scores and the list is sorted by them."""
    evidence: Literal["recorded", "rule", "order"]
    """How this is known: it was `recorded`, follows from the operator's `rule`, or from the `order` of its input.
    docs/explain.md#see-by-how-much-it-missed says when each applies."""
    sentence: str


def cut_of(node: Node) -> Cut | None:
    output, call = node.output, node.call
    if output is None or not output.complete or node.error is not None or node.unsure:
        return None
    if call and call.cut:
        return Cut(call.cut, "recorded")
    rule = _rule_of(call) or (_evident_rrf(call) if call and node.kind == "fuse" else None)
    if call and rule and rule.is_fusion:
        lanes = rules.lanes_of(call)
        # An operator may order by its rule and return other scores, beside which the rule's would mislead.
        return _cut_after(output, rule.apply(lanes, cut=False), "rule", scored=rule.check(lanes, output))
    declared = call is not None and call.wiring.rule is not None
    by_position = rule and rule.is_cut if declared else node.kind in ("select", UNTRACED) and output.ids
    kept = len(output.ids)
    if by_position and (given := node.sole_input):
        for whole in (given,) if call else (given, by_score(given), by_score(given, rising=True)):
            if whole.ids[:kept] == output.ids:
                return _cut_after(output, whole, "order", scored=(whole.scores or [])[:kept] == output.scores)
    return None


def _cut_after(output: Ranking, whole: Ranking, evidence: Literal["rule", "order"], *, scored: bool) -> Cut | None:
    below = rules.picked(whole, range(len(output.ids), len(whole.ids)))
    return Cut(below if scored else Ranking(below.ids), evidence) if below.ids else None


def _rule_of(call: Call | None) -> rules.Rule | None:
    """A call's rule, unless it would have given another output than the recorded one."""
    if call and call.output and call.complete:
        with contextlib.suppress(ValueError):
            rule = rules.recorded(call)
            if rule.computable:
                rule.check(rules.lanes_of(call), call.output)
            return rule
    return None


def _evident_rrf(call: Call) -> rules.Rule | None:
    """For a fusion with no rule: the RRF that gives both its order and its very scores."""
    if call.wiring.rule is None and call.complete and call.output and call.output.scores:
        for constant in (*_whole_arguments(call).values(), rules.RRF.constant):
            with contextlib.suppress(ValueError):
                rule = rules.RRF(constant=constant, limit=len(call.output.ids))
                if rule.check(rules.lanes_of(call), call.output):
                    return rule
    return None


def _whole_arguments(call: Call) -> dict[str, int]:
    known = (each for each in call.wiring.arguments if each.faithful)
    return {each.name: int(each.value) for each in known if each.value and each.value.isdecimal()}


def limit_parameter(call: Call | None) -> str | None:
    """The name by which a replay sets how many candidates a call keeps."""
    if call and call.output and call.wiring.rule is None:
        names = [name for name, value in _whole_arguments(call).items() if value == len(call.output.ids)]
        return names[0] if len(names) == 1 else None
    if call is None or call.wiring.rule is None or (rule := _rule_of(call)) is None or rule.max_length is None:
        return None
    return rules.arguments_of(rules.from_json(call.wiring.rule)).get("limit", "limit")


def margin_of(outcome: DocumentOutcome, graph: Graph, k: int) -> Margin | None:
    """By how much a document missed the top k, or the cut of the operator that dropped it."""
    if outcome.cause == "below_k" and outcome.rank:
        below = outcome.rank - k
        return Margin(below, None, "recorded", f"It missed the top {k} by {counted(below, 'place')}.")
    if outcome.operator is None:
        return None
    node = graph.node(outcome.operator)
    if (margin := _cut_margin(outcome.id, node, graph)) is None:
        return _threshold_margin(outcome.id, node, graph)
    # Where several lanes cut it, the last to do so need not have come closest.
    before = graph.upstream(node)
    for other in graph.nodes:
        if other.name not in before and other.name in graph.delivering:
            nearer = _cut_margin(outcome.id, other, graph)
            if nearer and (places := nearer.places or 0) < (margin.places or 0):
                said = f" It came closer at {other.label}, {counted(places, 'place')} below the last that was kept."
                return replace(margin, sentence=margin.sentence + said)
    return margin


def _cut_margin(doc: str, node: Node, graph: Graph) -> Margin | None:
    cut = cut_of(node)
    if not (cut and node.output and (places := graph.rank(cut.below, doc))):
        return None
    gap = _score_gap(node.output, cut, places, node, graph)
    in_score = "" if gap is None else f" and {gap:.3g} in score" if gap else ", on a tie in score"
    distance = counted(places, "place") + in_score
    if cut.evidence == "order" and not (node.call and node.call.wiring.rule):
        # A filter or a threshold that drops only the end of a list looks the same.
        sentence = f"If the step that dropped it is a top-k cut, it missed the cut by {distance}."
    else:
        source = (
            f"the rule of {node.name}"
            if node.call and node.call.wiring.rule
            else "the RRF formula that fits the fused scores"
        )
        basis = f", worked out from {source}" if cut.evidence == "rule" else ""
        sentence = f"It missed the cut by {distance}{basis}."
    return Margin(places, gap, cut.evidence, sentence)


def _score_gap(kept: Ranking, cut: Cut, place: int, node: Node, graph: Graph) -> float | None:
    """None unless a better score would have saved the document."""
    if not kept.scores or not cut.below.scores:
        return None
    last, own = kept.scores[-1], cut.below.scores[place - 1]
    direction = _direction([*kept.scores, *cut.below.scores])
    if last is None or own is None or direction is None or not math.isfinite(last - own):
        return None
    if cut.evidence == "order" and last != own:
        scorer = _scorer(node, kept.ids[-1], last, graph)
        if scorer is not _scorer(node, cut.below.ids[place - 1], own, graph):
            return None
        # Scores rise down a list if they are distances, and also by chance or after a step that ignores them.
        given = (scorer.output and scorer.output.scores) or []
        if direction == "rising" and (len(given) < 3 or _direction(given) != "rising"):
            return None
    return abs(last - own)


def _direction(scores: Sequence[float | None]) -> Literal["falling", "rising"] | None:
    known = [score for score in scores if score is not None and not math.isnan(score)]
    return "falling" if known == sorted(known, reverse=True) else "rising" if known == sorted(known) else None


def _scorer(node: Node, id: str, score: float, graph: Graph) -> Node:
    """The node that gave a candidate this score."""
    for source, _ in graph.sources_of(node, graph.aliases.get(id, id), nested=True):
        if source.output and (id, score) in zip(source.output.ids, source.output.scores or (), strict=False):
            return _scorer(source, id, score, graph)
    return node


def _threshold_margin(doc: str, node: Node, graph: Graph) -> Margin | None:
    """That of the nearest miss, if the document came more than once or in several chunks."""
    if (rule := _rule_of(node.call)) is None:
        return None
    given = rules.joined(list(filter(None, node.carried)))
    misses = [
        (abs(score - bound[1]), score, *bound)
        for id, score in zip(given.ids, given.scores or (), strict=False)
        if graph.stands_for(id, doc) and score is not None and (bound := rule.missed_bound(score))
    ]
    if not misses or not math.isfinite(min(misses)[0]):
        return None
    gap, score, name, value = min(misses)
    return Margin(None, gap, "rule", f"Its score, {score:.10g}, missed the {name} of {value:g} by {gap:.3g}.")
