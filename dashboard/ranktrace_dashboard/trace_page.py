"""One trace as its page draws it: every list and the lists that fed it, and when each operator ran."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ranktrace.internal import PIPELINE, TEXT_KINDS, Call, Ranking, Trace
from ranktrace_dashboard.charts import columns
from ranktrace_dashboard.corpus import CorpusTexts
from ranktrace_dashboard.names import shortened
from ranktrace_evaluation.diagnosis.cuts import cut_of
from ranktrace_evaluation.diagnosis.graph import RESULT, Graph, Node
from ranktrace_evaluation.diagnosis.outcomes import NodeRanks, follow
from ranktrace_evaluation.runs import JudgedQuery

_NARROWEST_CARD = 15
"""In characters."""


@dataclass(frozen=True)
class FlowList:
    name: str
    label: str
    kind: str
    column: int
    sources: tuple[str, ...]
    """The lists whose candidates it may drop."""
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
    lost: tuple[str, ...]
    recovered: tuple[str, ...]
    """The relevant documents that it dropped, and that it brought back."""


@dataclass(frozen=True)
class Flow:
    k: int
    lists: tuple[FlowList, ...]
    grades: Mapping[str, float]
    causes: Mapping[str, str]
    """What became of each relevant document."""
    aliases: Mapping[str, str]
    """The id that a candidate is judged under, where it is not its own."""
    parents: Mapping[str, str]
    """The document of each chunk, whatever it is judged under."""
    texts: Mapping[str, str]
    further: Mapping[str, Sequence[str]]
    """The passages that a candidate holds besides its alias."""
    short_labels: Mapping[str, str]
    """For cards so narrow that two labels would be cut to the same text."""

    def _names(self, id: str) -> tuple[str | None, ...]:
        return id, self.parents.get(id), self.aliases.get(id), *self.further.get(id, ())

    def finders(self, id: str) -> list[tuple[str, int]]:
        """The retrievers that returned a candidate or a chunk of it, each with its best rank."""
        found = []
        for lane in self.lists:
            ranks = (rank for rank, each in enumerate(lane.ids or (), 1) if id in self._names(each))
            if lane.kind == "retrieve" and (rank := next(ranks, None)):
                found.append((lane.label, rank))
        return found


def flow(query: JudgedQuery, k: int, corpus: CorpusTexts | None = None) -> Flow:
    search = follow(query, query.relevant, k)
    graph = search.graph
    drawn = [at for at in search.ranks if at.node.kind not in TEXT_KINDS]
    names = [at.node.name for at in drawn]
    sources = {at.node.name: _sources(at.node, names) for at in drawn}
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
    causes = {outcome.id: outcome.cause for outcome in search.outcomes}
    judgments = query.judgments
    shown = (corpus or CorpusTexts()).excerpts(query)
    short = shortened((each.label for each in lists), _NARROWEST_CARD)
    return Flow(
        k, tuple(lists), judgments.grades, causes, judgments.aliases, graph.parents, shown, judgments.further, short
    )


def _sources(node: Node, drawn: list[str]) -> tuple[str, ...]:
    """An operator with others inside it is drawn after them, and takes its list from them."""
    edges = [node.result] if node.result and node.result.source else [edge for edge in node.inputs if edge.carried]
    return tuple(dict.fromkeys(edge.source for edge in edges if edge.source and edge.source in drawn))


def _list(
    at: NodeRanks, graph: Graph, column: int, sources: tuple[str, ...], final: bool, error: str | None = None
) -> FlowList:
    node, cut = at.node, cut_of(at.node)
    output, below = node.output or Ranking([]), cut.below if cut else Ranking([])
    return FlowList(
        name=node.name,
        label=node.label if node.name else "result",
        kind=node.kind,
        column=column,
        sources=sources,
        ambiguous=any(edge.alternatives for edge in node.inputs),
        final=final,
        ids=node.output.ids if node.output else None,
        scores=output.scores,
        omitted=output.omitted,
        unfinished=output.unfinished,
        below=below.ids,
        below_scores=below.scores,
        dropped=graph.dropped_count(node),
        error=node.error or error,
        lost=tuple(at.dropped),
        recovered=at.recovered,
    )


@dataclass(frozen=True)
class TimelineRow:
    call: Call
    depth: int
    start: float
    end: float
    """As shares of the whole search."""


def timeline(trace: Trace) -> list[TimelineRow]:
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
