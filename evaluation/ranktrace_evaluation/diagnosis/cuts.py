"""What an operator cut from the end of its list, and by how much a document missed, as far as the record shows."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import Literal

from ranktrace import rules
from ranktrace.internal import Call, Ranking
from ranktrace_evaluation.diagnosis.graph import UNTRACED, Graph, Node
from ranktrace_evaluation.diagnosis.outcomes import DocumentOutcome
from ranktrace_evaluation.formats import counted


@dataclass(frozen=True)
class Cut:
    below: Ranking
    """The candidates that would have followed the output, in order."""
    evidence: Literal["recorded", "rule", "order"]
    """The operator reported them; its rule, which gives its output, gives them; or it kept the start of its input."""


@dataclass(frozen=True)
class Margin:
    places: int | None
    """How far below the last candidate that was kept it stood. None at a threshold."""
    score: float | None
    """How far its score was from that candidate's, or from the threshold. None if scores did not decide."""
    evidence: Literal["recorded", "rule", "order"]
    sentence: str


def cut_of(node: Node) -> Cut | None:
    output, call = node.output, node.call
    if output is None or not output.complete or node.error is not None:
        return None
    if call and call.cut:
        return Cut(call.cut, "recorded")
    rule = _rule_of(call)
    if call and rule and rule.is_fusion:
        lanes = rules.lanes_of(call)
        # An operator may order by its rule and return other scores, beside which the rule's would mislead.
        return _cut_after(output, rule.apply(lanes, cut=False), "rule", scored=rule.check(lanes, output))
    by_position = rule.is_cut if rule else node.kind in ("select", UNTRACED) and output.ids
    kept = len(output.ids)
    if by_position and len(node.carried) == 1 and (whole := node.carried[0]) and whole.ids[:kept] == output.ids:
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


def limit_parameter(call: Call | None) -> str | None:
    """The name by which a replay sets how many candidates a call keeps."""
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
    cut = cut_of(node)
    if not (cut and node.output and (places := graph.rank(cut.below, outcome.id))):
        return _threshold_margin(outcome.id, node, graph)
    gap = _score_gap(node.output, cut.below, places)
    in_score = "" if gap is None else f" and {gap:.3g} in score" if gap else ", on a tie in score"
    basis = f", worked out from the rule of {node.name}" if cut.evidence == "rule" else ""
    return Margin(places, gap, cut.evidence, f"It missed the cut by {counted(places, 'place')}{in_score}{basis}.")


def _score_gap(kept: Ranking, below: Ranking, place: int) -> float | None:
    if not kept.scores or not below.scores:
        return None
    last, own = kept.scores[-1], below.scores[place - 1]
    scores = [score for score in (*kept.scores, *below.scores) if score is not None and not math.isnan(score)]
    # In a list that is not in the order of its scores, a better score would not have saved the document.
    if last is None or own is None or sorted(scores) not in (scores, scores[::-1]):
        return None
    return abs(last - own) if math.isfinite(last - own) else None


def _threshold_margin(doc: str, node: Node, graph: Graph) -> Margin | None:
    """That of the nearest miss, if the document came more than once or in several chunks."""
    if (rule := _rule_of(node.call)) is None:
        return None
    given = rules.joined(list(filter(None, node.carried)))
    misses = [
        (abs(score - bound[1]), score, *bound)
        for id, score in zip(given.ids, given.scores or (), strict=False)
        if graph.aliases.get(id, id) == doc and score is not None and (bound := rule.missed_bound(score))
    ]
    if not misses or not math.isfinite(min(misses)[0]):
        return None
    gap, score, name, value = min(misses)
    return Margin(None, gap, "rule", f"Its score, {score:.4g}, missed the {name} of {value:g} by {gap:.3g}.")
