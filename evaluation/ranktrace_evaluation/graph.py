"""A trace as a graph of lists: the calls that were recorded, and the untraced steps that must lie between them."""

from __future__ import annotations

from dataclasses import dataclass

from ranktrace._lineage import Call, Ranking

UNTRACED = "untraced"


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

    @property
    def ambiguous(self) -> bool:
        return bool(self.alternatives)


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
