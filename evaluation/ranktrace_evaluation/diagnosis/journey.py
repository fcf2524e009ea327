"""One document's rank and score at each step of one search."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ranktrace.internal import Ranking, Trace
from ranktrace_evaluation.diagnosis.cuts import cut_of, limit_parameter
from ranktrace_evaluation.diagnosis.explain import follow_one, size_of
from ranktrace_evaluation.diagnosis.graph import Graph
from ranktrace_evaluation.diagnosis.outcomes import NodeRanks
from ranktrace_evaluation.runs import JudgedQuery

StepState = Literal["returned", "recovered", "dropped", "absent", "failed", "unknown"]


@dataclass(frozen=True)
class JourneyStep:
    operator: str
    state: StepState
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
    steps: tuple[JourneyStep, ...]
    margin: str | None
    """How far it missed the cut, as a sentence."""
    without: str | None
    set: str | None
    """A change that would let it past the operator that dropped it, as `replay` takes it."""


def journey(query: JudgedQuery, document: str, k: int) -> Journey:
    graph, node_ranks, view = follow_one(query, document, k)
    steps = {at.node.name: step for at in node_ranks if (step := _step(view.id, at, graph))}
    without = setting = None
    if view.operator and (call := graph.node(view.operator).call):
        if (rank := steps[call.name].rank) and (limit := limit_parameter(call)):
            setting = f"{call.name}.{limit}={rank}"
        else:
            without = call.name
    text = next((text for id, text in texts(query.trace).items() if graph.aliases.get(id, id) == view.id), None)
    margin = view.margin.sentence if view.margin else None
    return Journey(view.id, view.account, view.cause, view.grade, text, tuple(steps.values()), margin, without, setting)


def texts(trace: Trace | None) -> dict[str, str]:
    """By id, the text of those documents whose text was recorded."""
    documents = (trace.documents if trace else None) or {}
    return {id: each["text"] for id, each in documents.items() if isinstance(each.get("text"), str)}


def _step(doc: str, at: NodeRanks, graph: Graph) -> JourneyStep | None:
    """None for a step that never met the document, unless it was one that might have found it."""
    node, size = at.node, size_of(at.node.output)
    if rank := at.present.get(doc):
        state: StepState = "recovered" if doc in at.recovered else "returned"
        return JourneyStep(node.label, state, rank, _score(node.output, rank), size)
    if doc in at.dropped:
        if (cut := cut_of(node)) and (place := graph.rank(cut.below, doc)):
            return JourneyStep(node.label, "dropped", (size or 0) + place, _score(cut.below, place), size)
        return JourneyStep(node.label, "dropped", None, None, size)
    if doc in at.unknown:
        return JourneyStep(node.label, "unknown" if node.error is None else "failed", None, None, size)
    return JourneyStep(node.label, "absent", None, None, size) if node.kind in ("retrieve", "expand") else None


def _score(ranking: Ranking | None, rank: int) -> float | None:
    return ranking.scores[rank - 1] if ranking and ranking.scores else None
