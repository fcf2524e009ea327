"""One trace as its page draws it: every list and the lists that fed it, and when each operator ran."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from ranktrace import rules
from ranktrace.internal import PIPELINE, TEXT_KINDS, Call, Ranking, Trace
from ranktrace.rules import RRF, Threshold, TopK, Weighted
from ranktrace_dashboard.operator_graph import columns
from ranktrace_evaluation.diagnosis.explain import OperatorView, counted, diagnose, explanation
from ranktrace_evaluation.diagnosis.graph import UNTRACED, Graph, Node, build_graph
from ranktrace_evaluation.diagnosis.outcomes import NodeRanks
from ranktrace_evaluation.metrics import Judgments
from ranktrace_evaluation.runs import JudgedQuery
from ranktrace_replay.rule_table import check, load_rule, recorded_rule


@dataclass(frozen=True)
class Cut:
    below: Ranking
    """The candidates that would have followed the output, in order."""
    evidence: Literal["recorded", "rule", "order"]
    """The operator reported them; its rule, which gives its output, gives them; or it kept the start of its input."""


def cut_of(node: Node) -> Cut | None:
    output, call = node.output, node.call
    if output is None or not output.complete or node.error is not None:
        return None
    if call and call.cut:
        return Cut(call.cut, "recorded")
    rule = proven_rule(call)
    if call and isinstance(rule, RRF | Weighted):
        rest = rules.fuse(rule, list(filter(None, call.received)))[len(output.ids) :]
        # An operator may order by its rule and return other scores, beside which these would mislead.
        scores: list[float | None] | None = [score for _, score in rest] if check(rule, call) else None
        return Cut(Ranking([id for id, _ in rest], scores), "rule") if rest else None
    given = [edge.ranking for edge in node.inputs if edge.carried]
    by_position = isinstance(rule, TopK) or (node.kind in ("select", UNTRACED) and rule is None and output.ids)
    if by_position and len(given) == 1 and (whole := given[0]) and whole.ids[: len(output.ids)] == output.ids:
        below = rules.picked(whole, range(len(output.ids), len(whole.ids)))
        rescored = whole.scores is None or whole.scores[: len(output.ids)] != output.scores
        return Cut(Ranking(below.ids) if rescored else below, "order") if below.ids else None
    return None


def proven_rule(call: Call | None) -> Any:
    """A call's rule with its arguments filled in, if it has one that gives its recorded output."""
    if call and call.wiring.rule and call.complete:
        with contextlib.suppress(ValueError):
            rule = recorded_rule(call.wiring.rule, call.wiring.arguments)
            check(rule, call)
            return rule
    return None


def threshold_missed(call: Call | None, score: float | None) -> tuple[str, float] | None:
    """Which end of a `Threshold` a score fell beyond, and that end's value."""
    rule: Any = proven_rule(call)
    if isinstance(rule, Threshold) and score is not None:
        minimum, maximum = rules.parameters(rule)["minimum"], rules.parameters(rule)["maximum"]
        if minimum is not None and score <= minimum:
            return "minimum", minimum
        if maximum is not None and score >= maximum:
            return "maximum", maximum
    return None


def limit_parameter(call: Call | None) -> str | None:
    """The name by which a what-if sets how many candidates a call keeps."""
    if call is None or call.wiring.rule is None or getattr(proven_rule(call), "limit", None) is None:
        return None
    return rules.arguments_of(load_rule(call.wiring.rule)).get("limit", "limit")


RESULT = ""
"""The name of the final ranking, where no operator's output is that very list."""


@dataclass(frozen=True)
class FlowList:
    name: str
    label: str
    kind: str
    column: int
    sources: tuple[str, ...]
    """The lists whose candidates it answers for."""
    ambiguous: bool
    final: bool
    ids: list[str] | None
    """Its output. None if that is unknown."""
    scores: list[float | None] | None
    omitted: int
    unfinished: bool
    below: list[str]
    below_scores: list[float | None] | None
    """What it cut, in order, where that is known."""
    dropped: int | None
    """How many distinct candidates went in and not out. None if the record cannot tell."""
    error: str | None
    lost: tuple[str, ...] = ()
    recovered: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()
    """The relevant documents that it dropped, that it brought back, and of which it has no full record."""


@dataclass(frozen=True)
class Flow:
    k: int
    lists: tuple[FlowList, ...]
    grades: Mapping[str, float]
    causes: Mapping[str, str]
    """What became of each relevant document."""
    aliases: Mapping[str, str]
    """The id that a candidate is judged under, where it is not its own."""
    texts: Mapping[str, str]


def flow(query: JudgedQuery, k: int) -> Flow:
    graph, passages, fates = diagnose(query, query.relevant, k)
    drawn = [passage for passage in passages if passage.node.kind not in TEXT_KINDS]
    names = [passage.node.name for passage in drawn]
    sources = {passage.node.name: _sources(passage.node, names) for passage in drawn}
    result = graph.result
    last = next((p.node for p in drawn if p.node.name == result.source and p.node.output == result.ranking), None)
    if last is None:
        sources[RESULT] = (result.source,) if result.source in names and result.source else ()
    column = columns(list(sources), [(source, name) for name, feeding in sources.items() for source in feeding])
    lists = [_list(p, graph, column[p.node.name], sources[p.node.name], p.node is last) for p in drawn]
    if last is None:
        place = max(column[RESULT], max((column[name] + 1 for name in names), default=0))
        ending = NodeRanks(Node(RESULT, "result", (), result.ranking), {}, {}, (), ())
        lists.append(_list(ending, graph, place, sources[RESULT], True, query.error))
    judgments = query.judgments
    return Flow(
        k, tuple(lists), judgments.grades, {f.id: f.cause for f in fates}, judgments.aliases, texts(query.trace)
    )


def texts(trace: Trace | None) -> dict[str, str]:
    documents = (trace.documents if trace else None) or {}
    return {id: each["text"] for id, each in documents.items() if isinstance(each.get("text"), str)}


def _sources(node: Node, drawn: list[str]) -> tuple[str, ...]:
    """An operator with others inside it is drawn after them, and takes its list from them."""
    edges = [node.result] if node.result and node.result.source else [edge for edge in node.inputs if edge.carried]
    return tuple(dict.fromkeys(edge.source for edge in edges if edge.source and edge.source in drawn))


def dropped_count(node: Node, graph: Graph) -> int | None:
    given = [edge.ranking for edge in node.inputs if edge.carried]
    if not given or node.result is not None:
        return 0
    if node.error is not None or not (node.call or graph.whole):
        return None
    if node.output is None or not all(ranking and ranking.complete for ranking in (*given, node.output)):
        return None
    return len({id for ranking in given if ranking for id in ranking.ids}.difference(node.output.ids))


def _list(
    passage: NodeRanks, graph: Graph, column: int, sources: tuple[str, ...], final: bool, error: str | None = None
) -> FlowList:
    node, cut = passage.node, cut_of(passage.node)
    output, below = node.output or Ranking([]), cut.below if cut else Ranking([])
    return FlowList(
        name=node.name,
        label=node.label if node.name else "result",
        kind=node.kind,
        column=column,
        sources=sources,
        ambiguous=any(edge.ambiguous for edge in node.inputs),
        final=final,
        ids=node.output.ids if node.output else None,
        scores=output.scores,
        omitted=output.omitted,
        unfinished=output.unfinished,
        below=below.ids,
        below_scores=below.scores,
        dropped=dropped_count(node, graph),
        error=node.error or error,
        lost=tuple(passage.dropped),
        recovered=passage.recovered,
        unknown=passage.unknown,
    )


@dataclass(frozen=True)
class Delivered:
    rank: int
    id: str
    score: float | None
    grade: float | None
    text: str | None
    lanes: tuple[tuple[str, int], ...]
    """The retrievers that returned it, with their ranks."""


def delivered(chart: Flow, most: int) -> list[Delivered]:
    final = next(each for each in chart.lists if each.final)
    lanes = [
        (each.label, {id: rank for rank, id in reversed(list(enumerate(each.ids, 1)))})
        for each in chart.lists
        if each.kind == "retrieve" and each.ids
    ]
    return [
        Delivered(
            rank,
            id,
            final.scores[rank - 1] if final.scores else None,
            chart.grades.get(chart.aliases.get(id, id)),
            chart.texts.get(id),
            tuple((label, ranks[id]) for label, ranks in lanes if id in ranks),
        )
        for rank, id in enumerate((final.ids or [])[:most], 1)
    ]


@dataclass(frozen=True)
class TimelineRow:
    call: Call
    depth: int
    start: float
    end: float
    """As shares of the whole search."""


def waterfall(trace: Trace) -> list[TimelineRow]:
    calls = [*filter(None, [trace.root]), *sorted(trace.calls, key=lambda call: (call.start_ns, -call.end_ns))]
    first = min(call.start_ns for call in calls)
    length = max(1, max(call.end_ns for call in calls) - first)
    depths = {PIPELINE: 0}
    for call in reversed(trace.calls):
        depths[call.position] = depths.get(call.wiring.parent, 0) + 1
    return [
        TimelineRow(call, depths[call.position], (call.start_ns - first) / length, (call.end_ns - first) / length)
        for call in calls
    ]


State = Literal["returned", "recovered", "dropped", "absent", "failed", "unknown"]


@dataclass(frozen=True)
class JourneyStep:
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
    steps: tuple[JourneyStep, ...]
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


def _step(view: OperatorView, node: Node, id: str, judgments: Judgments) -> JourneyStep | None:
    """None for a step that never met the document, unless it was one that might have found it."""
    if rank := view.present.get(id):
        state: State = "recovered" if id in view.recovered else "returned"
        return JourneyStep(view.label, state, rank, _score(node.output, rank), view.size)
    if id in view.dropped:
        cut = cut_of(node)
        if cut and (place := build_graph(None, judgments.aliases).ranks(cut.below, [id]).get(id)):
            return JourneyStep(view.label, "dropped", len(view.output) + place, _score(cut.below, place), view.size)
        return JourneyStep(view.label, "dropped", None, None, view.size)
    if id in view.unknown:
        return JourneyStep(view.label, "unknown" if view.error is None else "failed", None, None, view.size)
    finds = view.kind in ("retrieve", "expand")
    return JourneyStep(view.label, "absent", None, None, view.size) if finds else None


def _margin(node: Node, step: JourneyStep, id: str, judgments: Judgments) -> str | None:
    if step.rank is None or node.output is None:
        for edge in node.inputs:
            score = _score(edge.ranking, rank) if (rank := build_graph(None, judgments.aliases).ranks(edge.ranking, [id]).get(id)) else None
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
