"""One document through one search: its rank and score at each step, and how narrowly it was cut."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from ranktrace._lineage import Ranking
from ranktrace_dashboard.cuts import cut_of, limit_parameter, threshold_missed
from ranktrace_dashboard.flow import texts
from ranktrace_evaluation.explanation import OperatorView, explanation
from ranktrace_evaluation.fates import ranks
from ranktrace_evaluation.graph import Node
from ranktrace_evaluation.graph_building import build_graph
from ranktrace_evaluation.judgments import Judgments
from ranktrace_evaluation.runs import JudgedQuery
from ranktrace_evaluation.sentences import counted

State = Literal["returned", "recovered", "dropped", "absent", "failed", "unknown"]


@dataclass(frozen=True)
class Step:
    operator: str
    state: State
    rank: int | None
    """In the output; for a drop, the rank that it would have had without the cut, if that is known."""
    score: float | None
    size: int | None


@dataclass(frozen=True)
class Journey:
    id: str
    account: str
    cause: str
    grade: float | None
    text: str | None
    steps: tuple[Step, ...]
    margin: str | None
    """How far it missed the cut, as a sentence."""
    without: str | None
    set: str | None
    """A change that would let it past the operator that dropped it, as `replay` takes it."""


def journey(query: JudgedQuery, document: str, k: int) -> Journey:
    told = explanation(query, doc=document, k=k)
    [fate] = told.documents
    nodes = {node.name: node for node in build_graph(query.trace).nodes} if query.trace else {}
    # A chunk's own id follows that chunk, as in `explain`.
    judgments = replace(query.judgments, aliases={}) if fate.id in query.judgments.aliases else query.judgments
    steps = {
        view.name: step
        for view in told.operators
        if (step := _step(view, nodes[view.name], fate.id, judgments)) is not None
    }
    margin = without = setting = None
    if fate.operator:
        node, step = nodes[fate.operator], steps[fate.operator]
        margin = _margin(node, step, fate.id, judgments)
        if step.rank and (limit := limit_parameter(node.call)):
            setting = f"{node.name}.{limit}={step.rank}"
        elif node.call:
            without = node.name
    elif fate.cause == "below_k" and fate.rank:
        margin = f"It missed the top {k} by {counted(fate.rank - k, 'place')}."
    text = next((text for id, text in texts(query.trace).items() if judgments.key(id) == fate.id), None)
    return Journey(fate.id, fate.account, fate.cause, fate.grade, text, tuple(steps.values()), margin, without, setting)


def _score(ranking: Ranking | None, rank: int) -> float | None:
    return ranking.scores[rank - 1] if ranking and ranking.scores else None


def _step(view: OperatorView, node: Node, id: str, judgments: Judgments) -> Step | None:
    """None for a step that never met the document, unless it was one that might have found it."""
    if rank := view.present.get(id):
        state: State = "recovered" if id in view.recovered else "returned"
        return Step(view.label, state, rank, _score(node.output, rank), view.size)
    if id in view.dropped:
        cut = cut_of(node)
        if cut and (place := ranks(cut.below, [id], judgments).get(id)):
            return Step(view.label, "dropped", len(view.output) + place, _score(cut.below, place), view.size)
        return Step(view.label, "dropped", None, None, view.size)
    if id in view.unknown:
        return Step(view.label, "unknown" if view.error is None else "failed", None, None, view.size)
    finds = view.kind in ("retrieve", "expand")
    return Step(view.label, "absent", None, None, view.size) if finds else None


def _margin(node: Node, step: Step, id: str, judgments: Judgments) -> str | None:
    if step.rank is None or node.output is None:
        for edge in node.inputs:
            score = _score(edge.ranking, rank) if (rank := ranks(edge.ranking, [id], judgments).get(id)) else None
            if score is not None and (missed := threshold_missed(node.call, score)):
                return (
                    f"Its score, {score:.4g}, missed the {missed[0]} of {missed[1]:g} by {abs(score - missed[1]):.3g}."
                )
        return None
    kept = len(node.output.ids)
    sentence = f"It missed the cut by {counted(step.rank - kept, 'place')}"
    last = _score(node.output, kept) if kept else None
    if step.score is not None and last is not None and math.isfinite(gap := abs(last - step.score)):
        sentence += f" and {gap:.3g} in score" if gap else ", on a tie in score"
    cut = cut_of(node)
    return sentence + (f", worked out from the rule of {node.name}." if cut and cut.evidence == "rule" else ".")
