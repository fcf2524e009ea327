"""A trace as a graph of lists: the calls that were recorded, and the untraced steps that must lie between them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from ranktrace.internal import PIPELINE, TEXT_KINDS, Call, Input, Ranking, Trace, Wiring

UNTRACED = "untraced"
RESULT = ""
"""Among the operators' names and labels, the final ranking."""
_FINDERS = frozenset({"retrieve", "expand"})


@dataclass(frozen=True)
class Edge:
    """One list on its way into a node, or out of an enclosing call."""

    source: str | None
    """A node's name. None if the list is unreadable, came from outside the search, or its span is missing."""
    ranking: Ranking | None
    """As it was received. None if unknown."""
    carried: bool = True
    """False if the list was only read, say for a second query, so that its candidates cannot be dropped here."""
    alternatives: tuple[str, ...] = ()
    """Other nodes that it could as well have come from."""


@dataclass(frozen=True)
class Node:
    name: str
    kind: str
    inputs: tuple[Edge, ...]
    output: Ranking | None
    parent: str | None = None
    """The operator that this ran inside."""
    call: Call | None = None
    """None for an untraced step, whose inputs are inferred."""
    result: Edge | None = None
    """For an operator with others nested in it: where its output came from."""
    place: str = ""
    """Where an untraced step is, such as `before rerank`. Unlike its name, this holds from one trace to the next."""

    @property
    def label(self) -> str:
        return self.name if self.call else f"untraced code {self.place}"

    @property
    def carried(self) -> list[Ranking | None]:
        """The lists that it received and may drop candidates from."""
        return [edge.ranking for edge in self.inputs if edge.carried]

    @property
    def error(self) -> str | None:
        return self.call.error if self.call else None

    @property
    def complete(self) -> bool:
        if self.call:
            return self.call.complete
        return all(r is not None and r.complete for r in (self.output, *(edge.ranking for edge in self.inputs)))


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    """In the order they finished."""
    result: Edge
    """The final ranking."""
    delivering: frozenset[str]
    """The nodes from whose output a candidate can reach the final ranking."""
    whole: bool
    """Whether every span is here."""
    imported: bool = False
    """Other instrumentation recorded it, and may have made no span for a retriever."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The document that a candidate stands for, such as a chunk's parent, where that is not its own id."""

    def node(self, name: str | None) -> Node:
        return next(node for node in self.nodes if node.name == name)

    def upstream(self, node: Node) -> set[str]:
        return _upstream({each.name: each for each in self.nodes}, [node.name])

    def ranks(self, ranking: Ranking | None, documents: Collection[str]) -> dict[str, int]:
        """The first rank of each of `documents` in a list, best first."""
        if ranking is None:
            return {}
        keys = [self.aliases.get(id, id) for id in ranking.ids] if self.aliases else ranking.ids
        found = sorted((keys.index(key) + 1, key) for key in set(documents).intersection(keys))
        return {key: rank for rank, key in found}

    def rank(self, ranking: Ranking | None, doc: str) -> int | None:
        return self.ranks(ranking, [doc]).get(doc)

    def dropped_count(self, node: Node) -> int | None:
        """How many distinct candidates went into a node and not out. None if the record cannot tell."""
        if not node.carried or node.result is not None:
            return 0
        call = Call(0, node.name, node.kind, Wiring(), tuple(node.carried), node.output, error=node.error)
        # A missing span may be the very call that an untraced step would be blamed for.
        return len(call.dropped or ()) if call.complete and (node.call or self.whole) else None

    def sources_of(self, node: Node, doc: str, *, nested: bool = False) -> list[tuple[Node, int]]:
        """The nodes that handed `doc` to `node`, in the order they finished, each with its rank of it.

        With `nested`, the operator inside `node` whose list it returned counts too.
        """
        edges = (*node.inputs, node.result) if nested else node.inputs
        names = {edge.source for edge in edges if edge and edge.carried}
        sources = (source for source in self.nodes if source.name in names)
        return [(source, rank) for source in sources if (rank := self.rank(source.output, doc))]


def build_graph(trace: Trace | None, aliases: Mapping[str, str] | None = None) -> Graph:
    """A query that has no trace has a graph with no nodes."""
    graph = _Builder(trace).build() if trace else Graph((), Edge(None, None), frozenset(), whole=True)
    return replace(graph, aliases=aliases) if aliases else graph


def size_of(ranking: Ranking | None) -> int | None:
    """How many candidates a list had, recorded or not."""
    return len(ranking.ids) + ranking.omitted if ranking else None


def _is_subsequence(part: Iterable[str], whole: Iterable[str]) -> bool:
    rest = iter(whole)
    return all(item in rest for item in part)


def _ids(ranking: Ranking | None) -> list[str]:
    return ranking.ids if ranking else []


def _similarity(ranking: Ranking, source: Ranking) -> tuple[bool, bool, bool]:
    """Evidence that `ranking` was made from `source`. Scores outrank a prefix, which a short list is by chance."""
    ordered = _is_subsequence(ranking.ids, source.ids)
    scored = bool(ranking.scores and source.scores) and set(zip(ranking.ids, ranking.scores or (), strict=True)) <= set(
        zip(source.ids, source.scores or (), strict=True)
    )
    return ordered, scored, source.ids[: len(ranking.ids)] == ranking.ids


def _carries(call: Call, received: Ranking | None) -> bool:
    """Whether the call may drop the list's candidates. `_Builder._claim` settles a partial overlap."""
    if call.kind in _FINDERS:
        return received is not None and call.output is not None and set(received.ids) <= set(call.output.ids)
    return call.kind not in TEXT_KINDS


def _sources(edges: Iterable[Edge]) -> Iterator[str]:
    for edge in edges:
        if edge.source is not None:
            yield edge.source
            yield from edge.alternatives


def _passed_on(node: Node) -> list[Edge]:
    return [edge for edge in (*node.inputs, node.result) if edge and edge.carried]


def _upstream(nodes: Mapping[str, Node], names: Iterable[str]) -> set[str]:
    """These nodes, and all whose candidates flow into them."""
    found: set[str] = set()
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name not in found and name in nodes:
            found.add(name)
            waiting.extend(_sources(_passed_on(nodes[name])))
    return found


class _Builder:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.nodes: dict[str, Node] = {}
        self.entered: dict[str, tuple[Edge, ...]] = {}
        """The inputs of each call, known before its nested calls are."""
        self.visible: dict[str, list[str]] = {}
        """For each untraced step, the nodes it could have drawn on."""
        self.calls = {call.position: call for call in self.trace.calls}
        self.enclosing = {call.wiring.parent for call in self.trace.calls if call.kind not in TEXT_KINDS}
        self.taken = {call.name for call in self.trace.calls}
        self.consumed: dict[str, set[str]] = {}
        """By node, the calls that are recorded as passing its output on."""
        for call in self.trace.calls:
            for origin, received in zip(call.wiring.inputs, call.received, strict=True):
                if origin.sources and _carries(call, received):
                    for name in self._names(origin.sources):
                        self.consumed.setdefault(name, set()).add(call.name)

    def build(self) -> Graph:
        for call in self.trace.calls:
            scopes = self._scopes(call)
            for outer in (*reversed(scopes), call):
                self._enter(outer)
            result = None
            if call.position in self.enclosing and call.wiring.result:
                result = self._edge(
                    call.wiring.result, call.output, [call, *scopes], call.position, f"inside {call.name}"
                )
            parent = scopes[0].name if scopes else None
            self.nodes[call.name] = Node(
                call.name, call.kind, self.entered[call.name], call.output, parent, call, result
            )
        finals = self._finals()
        self._mark_readers(finals)
        nodes = self._with_discards(finals) if self.trace.whole else list(self.nodes.values())
        if self.trace.imported:
            nodes = [_without_guessed_inputs(node, nodes) for node in nodes]
        result = replace(finals[0] if len(finals) == 1 else Edge(None, None), ranking=self.trace.ranking)
        delivering = frozenset(_upstream(self.nodes, _sources(finals)))
        return Graph(tuple(nodes), result, delivering, self.trace.whole, self.trace.imported)

    def _finals(self) -> list[Edge]:
        """The lists that make up the final ranking: the one returned, or those that the answer was generated from."""
        root = self.trace.root
        if root is None or root.output is None:
            return []
        for call in self.trace.calls:
            if "answer" in call.wiring.flags:
                return [replace(edge, carried=True) for edge in self.entered[call.name]]
        if root.wiring.result is None:
            return []
        return [self._edge(root.wiring.result, root.output, [], self.trace.expected, "before the result")]

    def _names(self, positions: Sequence[int]) -> list[str]:
        return [self.calls[position].name for position in positions if position in self.calls]

    def _scopes(self, call: Call) -> list[Call]:
        """The calls that this one ran inside, innermost first."""
        scopes: list[Call] = []
        seen = {PIPELINE, call.position}
        while call.wiring.parent in self.calls and call.wiring.parent not in seen:
            call = self.calls[call.wiring.parent]
            seen.add(call.position)
            scopes.append(call)
        return scopes

    def _enter(self, call: Call) -> None:
        if call.name not in self.entered:
            scopes = self._scopes(call)
            self.entered[call.name] = tuple(
                replace(
                    self._edge(origin, received, scopes, call.wiring.after, f"before {call.name}"),
                    carried=_carries(call, received),
                )
                for origin, received in zip(call.wiring.inputs, call.received, strict=True)
            )

    def _edge(self, origin: Input, ranking: Ranking | None, scopes: list[Call], after: int, place: str) -> Edge:
        if origin.match == "untraced" and ranking is not None:
            return Edge(self._step(ranking, scopes, after, place), ranking)
        if not origin.sources or origin.sources[-1] not in self.calls:
            return Edge(None, ranking)
        *others, source = self._names(origin.sources)
        chain = _upstream(self.nodes, [source]) if others else set()
        return Edge(source, ranking, alternatives=tuple(name for name in others if name not in chain))

    def _step(self, ranking: Ranking, scopes: list[Call], after: int, place: str) -> str | None:
        """The untraced step that made `ranking`, added unless that list has been seen before."""
        inside = {call.name for call in scopes}
        visible = [
            node
            for node in self.nodes.values()
            if (node.parent is None or node.parent in inside)
            and node.kind not in TEXT_KINDS
            and node.error is None
            and (node.call is None or node.call.position < after)
        ]
        newest = max((i for i, node in enumerate(visible) if node.call), default=-1)
        for index, node in reversed(list(enumerate(visible))):
            # An empty list resembles every other, so it is the same step only if nothing has run since.
            if node.call is None and _ids(node.output) == ranking.ids and (ranking.ids or index > newest):
                return node.name
        if not self.trace.calls:
            return None
        name = self._fresh_name()
        edges = self._infer(ranking, [node for node in visible if node.output], inside)
        self.nodes[name] = Node(name, UNTRACED, edges, ranking, scopes[0].name if scopes else None, place=place)
        self.visible[name] = [node.name for node in visible]
        return name

    def _fresh_name(self) -> str:
        names = (UNTRACED if n == 1 else f"{UNTRACED}#{n}" for n in count(1))
        name = next(name for name in names if name not in self.taken)
        self.taken.add(name)
        return name

    def _infer(self, ranking: Ranking, visible: list[Node], inside: set[str]) -> tuple[Edge, ...]:
        wanted = set(ranking.ids)
        spare = [node for node in visible if node.call and self.consumed.get(node.name, set()) <= inside]
        holders = [node for node in reversed(visible) if wanted.issubset(_ids(node.output))]
        if holders:
            # An empty list is no evidence of its source; a list that nothing else took is the likelier one.
            if not wanted:
                holders = [node for node in reversed(spare) if _ids(node.output)] or holders
            best = max(holders, key=lambda node: _similarity(ranking, node.output or ranking))
            return (Edge(best.name, best.output),)
        chosen = {node.name for node in spare if not wanted.isdisjoint(_ids(node.output))}
        wanted.difference_update(*(_ids(self.nodes[name].output) for name in chosen))
        for node in reversed(visible):
            if not wanted.isdisjoint(_ids(node.output)):
                chosen.add(node.name)
                wanted.difference_update(_ids(node.output))
        return tuple(Edge(node.name, node.output) for node in visible if node.name in chosen)

    def _mark_readers(self, finals: list[Edge]) -> None:
        """An untraced step whose list is only ever read, as in `rewrite(hits[:3])`, drops nothing."""
        passed = set(_sources(finals))
        passed.update(name for node in self.nodes.values() if node.call for name in _sources(_passed_on(node)))
        for node in reversed(list(self.nodes.values())):
            if node.call is None and node.name not in passed and not self._overlapping_finder(node):
                self.nodes[node.name] = replace(node, inputs=tuple(replace(e, carried=False) for e in node.inputs))
            elif node.call is None:
                passed.update(_sources(node.inputs))

    def _overlapping_finder(self, source: Node) -> Node | None:
        """A retrieve or expand call that was given this node's output and returned part of it."""
        for node in self.nodes.values():
            if node.kind in _FINDERS and source.name in _sources(node.inputs):
                given, returned = set(_ids(source.output)), set(_ids(node.output))
                # A second search meets some of its seeds by chance; it passes them on only if it stays among them.
                if given & returned and (node.kind == "expand" or returned <= given):
                    return node
        return None

    def _with_discards(self, finals: list[Edge]) -> list[Node]:
        """Give every output that nothing passed on to the code that must have let go of it."""
        passed = set(_sources([*finals, *(edge for node in self.nodes.values() for edge in _passed_on(node))]))
        order = list(self.nodes)
        discards = {}
        for index, name in enumerate(order):
            node = self.nodes[name]
            empty = node.output is not None and node.output.complete and not node.output.ids
            if name in passed or node.kind in TEXT_KINDS or node.error is not None or empty or self._claim(node):
                continue
            outer = self.nodes[node.parent].call if node.parent else self.trace.root
            if node.call is None or (outer and (outer.error is not None or outer.kind in TEXT_KINDS)):
                continue
            # Whatever received a list that we cannot see may have received this one.
            later = [self.nodes[other] for other in order[index + 1 :]]
            hidden = (outer and outer.output is None) or any(map(_has_unseen_input, later))
            discards[name] = Node(
                self._fresh_name(),
                UNTRACED,
                (Edge(name, node.output),),
                None if hidden else Ranking([]),
                node.parent,
                place=f"after {name}",
            )
        for name in self.visible:
            self._uncarry_ancestors(self.nodes[name])
        return [node for name in order for node in (self.nodes[name], discards.get(name)) if node]

    def _claim(self, source: Node) -> bool:
        """Hand an output that nothing passed on to a call that returned part of it, or to the next untraced step."""
        if finder := self._overlapping_finder(source):
            edges = tuple(replace(e, carried=True) if e.source == source.name else e for e in finder.inputs)
            self.nodes[finder.name] = replace(finder, inputs=edges)
            return True
        for name, visible in self.visible.items():
            step = self.nodes[name]
            reads = step.inputs and not any(edge.carried for edge in step.inputs)
            if source.call and source.name in visible and step.parent == source.parent and not reads:
                self.nodes[name] = replace(step, inputs=(*step.inputs, Edge(source.name, source.output)))
                return True
        return False

    def _uncarry_ancestors(self, step: Node) -> None:
        """A step that tops up a filtered list from the unfiltered one is not who dropped what the filter did."""
        if len(step.inputs) > 1:
            above = _upstream(
                self.nodes,
                (name for source in _sources(step.inputs) for name in _sources(_passed_on(self.nodes[source]))),
            )
            edges = tuple(
                replace(edge, carried=False)
                if edge.source in above and not _is_subsequence(_ids(step.output), _ids(edge.ranking))
                else edge
                for edge in step.inputs
            )
            self.nodes[step.name] = replace(step, inputs=edges)


def _without_guessed_inputs(node: Node, nodes: list[Node]) -> Node:
    """Among several imported lists of which one is cut, which of them an untraced step was given is a guess."""
    outputs = [other.output for other in nodes if other.call and other.parent == node.parent] if not node.call else []
    if len(outputs) < 2 or all(output is not None and output.complete for output in outputs):
        return node
    if node.output is not None and not node.output.complete:
        return node  # No drop is attributed to it as it is.
    return replace(node, inputs=tuple(replace(edge, carried=False) for edge in node.inputs))


def _has_unseen_input(node: Node) -> bool:
    """Whether a call works on candidates that the trace does not show it receiving."""
    if node.call is None or node.kind in TEXT_KINDS or node.kind == "retrieve":
        return False
    unseen = not node.inputs and node.kind != "expand" and node.result is None
    return unseen or any(edge.ranking is None for edge in node.inputs)
