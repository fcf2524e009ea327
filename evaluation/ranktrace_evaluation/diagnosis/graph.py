"""A trace as a graph of lists: the calls that were recorded, and the untraced steps that must lie between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from ranktrace import rules
from ranktrace.internal import PIPELINE, SCORES, TEXT_KINDS, Call, Input, Ranking, Trace, Wiring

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
    """Where an untraced step is, such as `before rerank` or `between bm25 and fuse`. No two of a trace have the same,
    and unlike its name, this holds from one trace to the next."""
    unsure: bool = False
    """Its output cannot be matched with its input, so nobody knows what it dropped."""

    @property
    def label(self) -> str:
        return self.name if self.call else f"untraced code {self.place}"

    @property
    def operator(self) -> str:
        """Its name without the number of the call."""
        return self.name.partition("#")[0]

    @property
    def carried(self) -> list[Ranking | None]:
        """The lists that it received and may drop candidates from."""
        return [edge.ranking for edge in self.inputs if edge.carried]

    @property
    def sole_input(self) -> Ranking | None:
        """Its `carried` list, if it has just one and that is known."""
        return carried[0] if len(carried := self.carried) == 1 else None

    def kept_ahead(self, rank: int) -> int:
        """How many it kept of the candidates that came ahead of this rank in its sole input."""
        given = self.sole_input
        return len(set(given.ids[: rank - 1]).intersection(self.output.ids)) if given and self.output else 0

    @property
    def only_scores(self) -> bool:
        """Whether it answered with a score for each candidate, and left the sorting to its caller."""
        return bool(self.call and self.call.wiring.shape == SCORES and self.output and self.output.scores)

    @property
    def error(self) -> str | None:
        return self.call.error if self.call else None

    @property
    def complete(self) -> bool:
        if self.call:
            return self.call.complete
        lists = self.output, *(edge.ranking for edge in self.inputs)
        return not self.unsure and all(ranking is not None and ranking.complete for ranking in lists)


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
    parents: Mapping[str, str] = field(default_factory=dict)
    """The document of every chunk that is known to have one, followed or not."""
    finals: tuple[Edge, ...] = ()
    """The lists that make up the final ranking: the one returned, or those that the answer was generated from."""
    further: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The passages that a candidate holds besides its alias."""
    unread: frozenset[str] = frozenset()
    """The candidates that may hold any passage, as they had no text."""

    def stands_for(self, id: str, doc: str) -> bool:
        return self.aliases.get(id, id) == doc or doc in self.further.get(id, ())

    def has_unread(self, *rankings: Ranking | None) -> bool:
        return bool(self.unread) and any(not self.unread.isdisjoint(_ids(ranking)) for ranking in rankings)

    def node(self, name: str | None) -> Node:
        return next(node for node in self.nodes if node.name == name)

    def upstream(self, node: Node) -> set[str]:
        return _upstream({each.name: each for each in self.nodes}, [node.name])

    def kinds_after(self, node: Node) -> set[str]:
        return {each.kind for each in self.nodes if each is not node and node.name in self.upstream(each)}

    def ranks(self, ranking: Ranking | None, documents: Collection[str]) -> dict[str, int]:
        """The first rank of each of `documents` in a list, best first."""
        if ranking is None:
            return {}
        if self.further:
            held = ((doc, at) for at, id in enumerate(ranking.ids, 1) for doc in documents if self.stands_for(id, doc))
            first: dict[str, int] = {}
            for doc, rank in held:
                first.setdefault(doc, rank)
            return first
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
        if node.unsure or not call.complete or not (node.call or self.whole):
            return None
        return len(set(call.dropped or ()) - self.replaced(node))

    def replaced(self, node: Node) -> set[str]:
        """The chunks in whose place a node returned their documents."""
        if not self.parents:
            return set()
        given, kept = {id for ranking in node.carried for id in _ids(ranking)}, set(_ids(node.output))
        # Where it still returns chunks, a document that another lane brought stands for none of them.
        documents = kept - given if any(id in self.parents for id in kept) else kept
        return {id for id in given - kept if self.parents.get(id) in documents}

    def depends_on(self, node: Node) -> set[str]:
        """The nodes that it is recorded to have read from, be it a list or a text, and those that they read from."""
        names = {each.call.position: each.name for each in self.nodes if each.call}
        found: set[str] = set()
        for each in reversed(self.nodes):
            if each is node or each.name in found:
                found.update(_sources(filter(None, (*each.inputs, each.result))))
                for reader in (each, self.node(each.parent)) if each.parent else (each,):
                    arguments = reader.call.wiring.arguments if reader.call else ()
                    found.update(names[at] for argument in arguments for at in argument.sources if at in names)
        return found

    def sources_of(self, node: Node, doc: str, *, nested: bool = False) -> list[tuple[Node, int]]:
        """The nodes that handed `doc` to `node`, in the order they finished, each with its rank of it.

        With `nested`, the operator inside `node` whose list it returned counts too.
        """
        edges = (*node.inputs, node.result) if nested else node.inputs
        names = {edge.source for edge in edges if edge and edge.carried}
        sources = (source for source in self.nodes if source.name in names)
        return [(source, rank) for source in sources if (rank := self.rank(source.output, doc))]


def build_graph(
    trace: Trace | None,
    aliases: Mapping[str, str] | None = None,
    followed: Collection[str] = (),
    keys: Mapping[str, str] | None = None,
) -> Graph:
    """A query that has no trace has a graph with no nodes.

    A candidate stands for its alias. Without one, a chunk stands for the parent that the trace gives it, if that is
    `followed` and the chunk itself is not. So judgments may name either. `keys` are the documents of all chunks, where
    `aliases` has only some of them.
    """
    aliases, named = aliases or {}, trace.parents if trace else {}
    parents = {**(keys or aliases), **named} if named else keys or aliases
    graph = _Builder(trace, parents).build() if trace else Graph((), Edge(None, None), frozenset(), whole=True)
    documents = {chunk: aliases.get(parent, parent) for chunk, parent in named.items() if chunk not in followed}
    if inherited := {chunk: document for chunk, document in documents.items() if document in followed}:
        aliases = {**inherited, **aliases}
    return replace(graph, aliases=aliases) if aliases else graph


def size_of(ranking: Ranking | None) -> int | None:
    """How many candidates a list had, recorded or not."""
    return len(ranking.ids) + ranking.omitted if ranking else None


def is_subsequence(part: Iterable[str], whole: Iterable[str]) -> bool:
    rest = iter(whole)
    return all(item in rest for item in part)


def _ids(ranking: Ranking | None) -> list[str]:
    return ranking.ids if ranking else []


def in_terms_of(source: Ranking, made: Collection[str], parents: Mapping[str, str]) -> Ranking:
    """`source` with its chunks named by their documents, if that is how a list that was made from it names them."""
    if not parents or not any(id not in made and parents.get(id) in made for id in source.ids):
        return source
    return source._replace(ids=[id if id in made else parents.get(id, id) for id in source.ids])


def known_scores(ranking: Ranking) -> list[float]:
    """Empty unless every candidate has one."""
    try:
        return rules.known_scores(ranking)
    except ValueError:
        return []


def by_score(ranking: Ranking, *, rising: bool = False) -> Ranking:
    """Sorted stably. A list in which a candidate has no score stays as it is."""
    scores = known_scores(ranking)
    return rules.picked(ranking, rules.by_score(scores, rising)) if scores else ranking


def _forms(node: Node) -> list[Ranking]:
    """Its output as its caller may hold it: hits that were sorted by bare scores often keep their older ones."""
    if node.output is None:
        return []
    if not node.only_scores or not (scores := known_scores(node.output)):
        return [node.output]
    given = [each for each in node.carried if each and each.ids == node.output.ids]
    orders = [rules.by_score(scores, rising) for rising in (False, True)]
    return [node.output, *(rules.picked(each, order) for each in (node.output, *given) for order in orders)]


def _pairs(ranking: Ranking) -> set[tuple[str, float | None]]:
    return set(zip(ranking.ids, ranking.scores or (), strict=False))


def _similarity(ranking: Ranking, source: Ranking) -> tuple[bool, ...]:
    """Evidence that `ranking` was made from `source`. Scores outrank a prefix, which a short list is by chance."""
    scored = bool(ranking.scores) and _pairs(ranking) <= _pairs(source)
    scores = [score for score in ranking.scores or () if score is not None]
    ordered = is_subsequence(ranking.ids, source.ids)
    follows = ordered or (scored and scores == sorted(scores, reverse=True))
    return follows and scored, follows, ordered, source.ids[: len(ranking.ids)] == ranking.ids, scored


def shared_run(made: Sequence[object], source: Sequence[object]) -> int:
    """For how long `source` goes on as `made` does, from the first of those."""
    pairs = list(zip(made, source[source.index(made[0]) :], strict=False)) if made[0] in source else []
    return next((n for n, (one, other) in enumerate(pairs) if one != other), len(pairs))


def marks(made: Ranking, sources: Sequence[Ranking]) -> list[list[object]]:
    """The candidates of `made`, and then of each source, in the terms that best show which list each came from.

    Lanes share ids and seldom scores, so those are pairs of the two if the sources hold every pair that `made` has.
    """
    if made.scores and _pairs(made) <= set().union(*map(_pairs, sources)):
        return [list(zip(each.ids, each.scores or (), strict=False)) for each in (made, *sources)]
    return [list(each.ids) for each in (made, *sources)]


def _sources(edges: Iterable[Edge]) -> list[str]:
    return [name for edge in edges if edge.source is not None for name in (edge.source, *edge.alternatives)]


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
    def __init__(self, trace: Trace, parents: Mapping[str, str]) -> None:
        self.trace, self.parents = trace, parents
        self.nodes: dict[str, Node] = {}
        self.entered: dict[str, tuple[Edge, ...]] = {}
        """The inputs of each call, known before its nested calls are."""
        self.visible: dict[str, list[str]] = {}
        """For each untraced step, the nodes it could have drawn on."""
        self.lane_of: dict[str, str] = {}
        """For an untraced step that made one of a call's several lists, that call."""
        self.readers: set[str] = set()
        self.unused: set[str] = set()
        """The untraced steps that made a list for a call that failed. Its fallback may go on with that list."""
        self.calls = {call.position: call for call in self.trace.calls}
        self.enclosing = {call.wiring.parent for call in self.trace.calls if call.kind not in TEXT_KINDS}
        self.scorers = any(call.wiring.shape == SCORES for call in self.trace.calls)
        # No operator's name has a control character. `_named` gives those steps that remain their real names.
        self.drafts = (f"\0{n}" for n in count())
        self.consumed: dict[str, set[str]] = {}
        """By node, those that are known to pass its output on."""
        for call in self.trace.calls:
            for origin, received in zip(call.wiring.inputs, call.received, strict=True):
                if origin.sources and call.error is None and self._carries(call, received):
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
            parent, unsure = scopes[0].name if scopes else None, "unsure" in call.wiring.flags
            self.nodes[call.name] = Node(
                call.name, call.kind, self.entered[call.name], call.output, parent, call, result, unsure=unsure
            )
        finals = self._finals()
        self._mark_readers(finals)
        nodes = self._with_discards(finals) if self.trace.whole else list(self.nodes.values())
        if self.visible or len(nodes) > len(self.nodes):
            nodes, finals = self._named(nodes, finals)
        delivering = frozenset(_upstream({node.name: node for node in nodes}, _sources(finals)))
        whole, imported = self.trace.whole, self.trace.imported
        if imported:
            nodes = [_without_guessed_inputs(node, nodes) for node in nodes]
        result = replace(finals[0] if len(finals) == 1 else Edge(None, None), ranking=self.trace.ranking)
        return Graph(tuple(nodes), result, delivering, whole, imported, parents=self.parents, finals=tuple(finals))

    def _finals(self) -> list[Edge]:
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

    def _held(self, source: Ranking | None, made: Ranking | None) -> set[str]:
        """The ids of `source`, as `made` would name them."""
        return set(in_terms_of(source, set(_ids(made)), self.parents).ids) if source else set()

    def _carries(self, call: Call, received: Ranking | None) -> bool:
        """Whether the call may drop the list's candidates. `_claim` settles a partial overlap."""
        if call.kind in _FINDERS and "unsure" not in call.wiring.flags:
            output = call.output
            return received is not None and output is not None and self._held(received, output) <= set(output.ids)
        return call.kind not in TEXT_KINDS

    def _enter(self, call: Call) -> None:
        if call.name in self.entered:
            return
        scopes, edges = self._scopes(call), []
        for origin, received in zip(call.wiring.inputs, call.received, strict=True):
            known = len(self.visible)
            edge = self._edge(origin, received, scopes, call.wiring.after, f"before {call.name}")
            has_lanes = call.kind == "fuse" or len(call.received) > 1 or "[" in origin.argument
            if edge.source and len(self.visible) > known and has_lanes:
                self.lane_of[edge.source] = call.name
            if edge.source in self.visible:
                (self.unused.discard if call.error is None else self.unused.add)(edge.source)
            edges.append(replace(edge, carried=self._carries(call, received)))
            if edge.source and call.error is None and edges[-1].carried:
                self.consumed.setdefault(edge.source, set()).add(call.name)
        self.entered[call.name] = tuple(edges)

    def _edge(self, origin: Input, ranking: Ranking | None, scopes: list[Call], after: int, place: str) -> Edge:
        if ranking is not None and (origin.match == "untraced" or self._is_lookalike(origin, ranking, scopes, after)):
            edge = Edge(self._step(ranking, scopes, after, place), ranking)
        elif origin.sources and origin.sources[-1] in self.calls:
            *others, source = self._names(origin.sources)
            chain = _upstream(self.nodes, [source]) if others else set()
            edge = Edge(source, ranking, alternatives=tuple(name for name in others if name not in chain))
        else:
            return Edge(None, ranking)
        # If sorting by a reranker's bare scores moved nothing, the list looks as if it had passed the reranker by.
        for node in self._spare(self._visible(scopes, after), scopes) if self.scorers else ():
            if node.only_scores and _ids(node.output) == _ids(ranking) and edge.source in _sources(node.inputs):
                edge = Edge(node.name, ranking)
        return edge

    def _is_lookalike(self, origin: Input, ranking: Ranking, scopes: list[Call], after: int) -> bool:
        """Whether a list has the ids of one output by chance, and is made of others, whose scores it has."""
        if origin.match != "rescored" or not ranking.scores:
            return False
        forms = [(node, form) for node in self._visible(scopes, after) if node.call for form in _forms(node)]
        own = _pairs(ranking)
        if any(_ids(node.output) == ranking.ids and own <= _pairs(form) for node, form in forms):
            return False
        return own <= {pair for _, form in forms for pair in _pairs(form)}

    def _visible(self, scopes: list[Call], after: int) -> list[Node]:
        inside = {call.name for call in scopes}
        return [
            node
            for node in self.nodes.values()
            if (node.parent is None or node.parent in inside)
            and node.kind not in TEXT_KINDS
            and (node.call is None or node.call.position < after)
        ]

    def _spare(self, visible: list[Node], scopes: list[Call]) -> list[Node]:
        """The nodes whose output nothing is yet known to pass on."""
        inside = {call.name for call in scopes}
        free = (node for node in visible if node.call or node.name in self.unused)
        return [node for node in free if self.consumed.get(node.name, set()) <= inside]

    def _step(self, ranking: Ranking, scopes: list[Call], after: int, place: str) -> str | None:
        """The untraced step that made `ranking`, added unless that list has been seen before."""
        if not self.trace.calls:
            return None
        visible = self._visible(scopes, after)
        spare = {node.name for node in self._spare(visible, scopes)}
        # An empty list is no evidence of its source. It gets one only if `_claim` finds an output that went nowhere.
        sources = self._infer(ranking, [node for node in visible if node.output], spare) if ranking.ids else []
        if len(sources) == 1 and sources[0].call is None and _ids(sources[0].output) == ranking.ids:
            return sources[0].name
        name, parent = next(self.drafts), scopes[0].name if scopes else None
        edges = tuple(Edge(node.name, node.output) for node in sources)
        self.nodes[name] = Node(
            name, UNTRACED, edges, ranking, parent, place=place, unsure=bool(ranking.ids) > bool(edges)
        )
        self.visible[name] = [node.name for node in visible]
        for node in sources:
            self.consumed.setdefault(node.name, set()).add(name)
        return name

    def _infer(self, ranking: Ranking, visible: list[Node], spare: set[str]) -> list[Node]:
        """The list that is most like `ranking` and holds all of it; or else as few lists as do so together."""
        ids = set(ranking.ids)
        names = [node.name for node in visible[::-1] for _ in _forms(node)]
        forms = [in_terms_of(form, ids, self.parents) for node in visible[::-1] for form in _forms(node)]
        made, *lists = marks(ranking, forms)
        wanted, held = set(made), [set(each) for each in lists]
        if holders := [n for n, each in enumerate(held) if wanted <= each]:
            fit = {n: _similarity(ranking, forms[n]) for n in holders}
            best = max(holders, key=lambda n: (fit[n][0], fit[n][0] and names[n] in spare, fit[n], names[n] in spare))
            return [self.nodes[names[best]]]
        pairs = [_pairs(form) for form in forms]
        chosen: set[str] = set()
        for at, mark in enumerate(made):
            if mark in wanted and (holders := [n for n, each in enumerate(held) if mark in each]):
                pair, rest = (ranking.ids[at], ranking.scores[at] if ranking.scores else None), made[at:]
                best = max(holders, key=lambda n: (pair in pairs[n], names[n] in spare, shared_run(rest, lists[n])))
                chosen.add(names[best])
                wanted -= held[best]
        return [node for node in visible if node.name in chosen]

    def _mark_readers(self, finals: list[Edge]) -> None:
        """An untraced step whose list is only ever read, as in `rewrite(hits[:3])`, drops nothing."""
        passed = set(_sources(finals))
        passed.update(name for node in self.nodes.values() if node.call for name in _sources(_passed_on(node)))
        for node in reversed(list(self.nodes.values())):
            if node.call is None and node.name not in passed and not self._overlapping_finder(node):
                self.readers.add(node.name)
                self.nodes[node.name] = replace(node, inputs=tuple(replace(e, carried=False) for e in node.inputs))
            elif node.call is None:
                passed.update(_sources(node.inputs))

    def _overlapping_finder(self, source: Node) -> Node | None:
        """A retrieve or expand call that was given this node's output and returned part of it."""
        for node in self.nodes.values():
            if node.kind in _FINDERS and source.name in _sources(node.inputs):
                given, returned = self._held(source.output, node.output), set(_ids(node.output))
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
            if name in passed or node.kind in TEXT_KINDS or node.error is not None or empty:
                continue
            if self._claim(node, finals):
                continue
            outer = self.nodes[node.parent].call if node.parent else self.trace.root
            if node.call is None or (outer and (outer.error is not None or outer.kind in TEXT_KINDS)):
                continue
            if node.output is None and outer and outer.output is None:
                continue  # Its caller may have returned this very list.
            later = [self.nodes[other] for other in order[index + 1 :]]
            if self._may_lead(node, [*finals, *(edge for other in later for edge in _passed_on(other))]):
                continue
            # Whatever received a list that we cannot see may have received this one.
            hidden = (outer and outer.output is None) or any(map(_has_unseen_input, later))
            discards[name] = Node(
                next(self.drafts),
                UNTRACED,
                (Edge(name, node.output),),
                None if hidden else Ranking([]),
                node.parent,
                place=f"after {name}",
            )
        for name in self.visible:
            self._uncarry_ancestors(self.nodes[name])
        return [node for name in order for node in (self.nodes[name], discards.get(name)) if node]

    def _may_lead(self, node: Node, later: list[Edge]) -> bool:
        """Whether a later list starts with its output, as `rerank(hits[:5]) + hits[5:]` does if nothing moved."""
        ids, above = _ids(node.output), _upstream(self.nodes, [node.name])
        lists = (_ids(edge.ranking) for edge in later if edge.source in above)
        return bool(ids) and ids == _ids(next(iter(node.carried), None)) and any(e[: len(ids)] == ids for e in lists)

    def _claim(self, source: Node, finals: list[Edge]) -> bool:
        """Hand an output that nothing passed on to a call that returned part of it, or to the likeliest later step."""
        if finder := self._overlapping_finder(source):
            edges = tuple(replace(e, carried=True) if e.source == source.name else e for e in finder.inputs)
            self.nodes[finder.name] = replace(finder, inputs=edges)
            return True
        steps = [self.nodes[name] for name, visible in self.visible.items() if source.name in visible]
        steps = [step for step in steps if step.parent == source.parent and step.name not in self.readers]
        steps = [step for step in steps if not self._stands_in(step)]
        if source.call is None or not steps:
            return False
        edge, above = Edge(source.name, source.output), _upstream(self.nodes, [source.name])
        if step := next((step for step in steps if self._could_swap(step, source, finals)), None):
            self.nodes[step.name] = replace(step, inputs=(edge,))
            return True

        def likelihood(step: Node) -> tuple[bool, ...]:
            overlaps = not self._held(source.output, step.output).isdisjoint(_ids(step.output))
            descends = overlaps and not above.isdisjoint(_sources(step.inputs))
            joins = len(step.inputs) > 1
            # Of a loop's batches, one that the result has nothing of went where the others did.
            gathers = any(self.nodes[name].operator == source.operator for name in _sources(step.inputs))
            return descends, not step.inputs, step.unsure, overlaps and joins, overlaps, gathers, joins

        step = max(steps, key=likelihood)
        self.nodes[step.name] = replace(step, inputs=(*step.inputs, edge))
        return True

    def _stands_in(self, step: Node) -> bool:
        """Whether it is an empty list that a failed lane explains."""
        earlier = (self.nodes[name] for name in self.visible[step.name])
        return not _ids(step.output) and any(node.error is not None and not node.carried for node in earlier)

    def _could_swap(self, step: Node, source: Node, finals: list[Edge]) -> bool:
        """Whether `source` explains a step as well as its one input does, which goes on elsewhere in any case."""
        if len(step.inputs) != 1 or not (step.output and source.output and (given := step.inputs[0].ranking)):
            return False
        made = set(step.output.ids)
        old, new = (in_terms_of(each, made, self.parents) for each in (given, source.output))
        others = [*finals, *(edge for node in self.nodes.values() if node is not step for edge in _passed_on(node))]
        return (
            made <= set(new.ids)
            and _similarity(step.output, new) >= _similarity(step.output, old)
            and step.inputs[0].source in _sources(others)
        )

    def _uncarry_ancestors(self, step: Node) -> None:
        """A step that takes a filtered list is not who dropped what the filter did, even if it tops the list up."""
        if len(step.inputs) < 2 or step.name in self.readers:
            return
        feeding = (name for source in _sources(step.inputs) for name in _sources(_passed_on(self.nodes[source])))
        above, output = _upstream(self.nodes, feeding), step.output or Ranking([])
        forms = [(name, form) for name in _sources(step.inputs) for form in _forms(self.nodes[name])]
        made, *lists = marks(output, [in_terms_of(form, set(output.ids), self.parents) for _, form in forms])
        nearest = {mark for (name, _), each in zip(forms, lists, strict=True) if name not in above for mark in each}
        edges = [edge for edge in step.inputs if edge.source not in above]
        if not nearest.issuperset(made):
            edges = [
                replace(edge, carried=edge.source not in above or self._answers_for(edge, above, step))
                for edge in step.inputs
            ]
        self.nodes[step.name] = replace(step, inputs=tuple(edges))

    def _answers_for(self, edge: Edge, above: set[str], step: Node) -> bool:
        """Whether a step may be blamed for a list that it got both directly and through calls."""
        if is_subsequence(_ids(step.output), _ids(edge.ranking)):
            return True
        others = above.union(_sources(step.inputs)) - {edge.source}
        between = [self.nodes[name] for name in others if edge.source in _upstream(self.nodes, [name])]
        return all(node.call is None or node.call.dropped == set() for node in between)

    def _named(self, nodes: list[Node], finals: list[Edge]) -> tuple[list[Node], list[Edge]]:
        """Name the untraced steps, and leave out those that made an empty list out of nothing."""
        operators = {node.name for node in nodes if node.call}
        fresh = (name for n in count(1) if (name := UNTRACED if n == 1 else f"{UNTRACED}#{n}") not in operators)
        failed = [node.name for node in nodes if node.error is not None and not node.carried]
        names: dict[str | None, str | None] = {}
        places: Counter[str] = Counter()
        kept = []

        def renamed(edge: Edge) -> Edge:
            return replace(edge, source=names[edge.source]) if edge.source in names else edge

        for node in nodes:
            if node.call is None and not node.inputs and not _ids(node.output):
                # It stands in for a lane that failed, or for one that was skipped.
                lane = next((name for name in failed if name in self.visible[node.name]), None)
                names[node.name], failed = lane, [name for name in failed if name != lane]
                continue
            if node.call is None:
                names[node.name] = name = next(fresh)
                place = self._place(node)
                places[place] += 1
                node = replace(node, name=name, place=place if places[place] == 1 else f"{place} ({places[place]})")
            inputs = tuple(map(renamed, node.inputs))
            kept.append(replace(node, inputs=inputs, result=node.result and renamed(node.result)))
        return kept, list(map(renamed, finals))

    def _place(self, step: Node) -> str:
        """A lane is known by where it comes from, since its place among the arguments shifts if another is left out."""
        source = step
        while step.name in self.lane_of and source.call is None and source.inputs:
            names = set(_sources(source.inputs))
            source = next(node for node in self.nodes.values() if node.name in names)
        return f"between {source.name} and {self.lane_of[step.name]}" if source.call else step.place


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
