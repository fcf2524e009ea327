"""What became of each document in one search, and which node answers for it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ranktrace.internal import TEXT_KINDS, Ranking
from ranktrace_evaluation.diagnosis.graph import Graph, Node
from ranktrace_evaluation.metrics import Judgments
from ranktrace_evaluation.runs import JudgedQuery

Cause = Literal["delivered", "below_k", "dropped", "never_retrieved", "not_in_corpus", "ignored", "error", "unknown"]
Diagnosis = Literal[
    "not_in_corpus",
    "deleted_evidence",
    "edited_evidence",
    "never_retrieved",
    "index_incomplete",
    "one_lane",
    "cut_by_fusion",
    "filtered",
    "demoted",
    "cut",
    "below_k",
    "ignored",
    "error",
    "unknown",
]
STALE: frozenset[Diagnosis] = frozenset({"deleted_evidence", "edited_evidence"})
FOUND: frozenset[Cause] = frozenset({"delivered", "below_k"})


@dataclass(frozen=True)
class NodeRanks:
    """The followed documents at one node."""

    node: Node
    present: dict[str, int]
    """Their ranks in its output."""
    dropped: dict[str, int]
    """Their best ranks on entry."""
    recovered: tuple[str, ...]
    """Present here, and dropped when last seen."""
    unknown: tuple[str, ...]
    """Those that may have been found or dropped here without a record of it."""


@dataclass(frozen=True)
class DocumentOutcome:
    id: str
    cause: Cause
    operator: str | None = None
    """The node that last dropped it. Set only when the cause is `dropped`."""
    rank: int | None = None
    """In the final ranking; or, if dropped, on entering `operator`."""
    at: str | None = None
    """For `error` and `unknown`: the node where the record of it ends, if one node is at fault."""
    diagnosis: Diagnosis | None = None
    """Why it missed the top k, where `cause` says only what became of it. None if it was delivered."""
    by: str | None = None
    """The only lane that found it, or the reranker or fusion that put it below k."""


def ranks(ranking: Ranking | None, documents: Collection[str], judgments: Judgments) -> dict[str, int]:
    """The first rank of each of `documents` in a list, best first. A candidate stands for the id it is judged under."""
    if ranking is None:
        return {}
    keys = list(map(judgments.key, ranking.ids)) if judgments.aliases else ranking.ids
    found = sorted((keys.index(key) + 1, key) for key in set(documents).intersection(keys))
    return {key: rank for rank, key in found}


def follow(graph: Graph, documents: Collection[str], judgments: Judgments) -> list[NodeRanks]:
    passages = []
    gone: set[str] = set()
    taken_inside: dict[str | None, set[str]] = {}
    for node in graph.nodes:
        present = ranks(node.output, documents, judgments)
        carried = [edge.ranking for edge in node.inputs if edge.carried]
        entered: dict[str, int] = {}
        for ranking in carried:
            for key, rank in ranks(ranking, documents, judgments).items():
                entered[key] = min(rank, entered.get(key, rank))
        # What a nested node received is that node's to answer for.
        delegated = taken_inside.get(node.name, set())
        taken_inside.setdefault(node.parent, set()).update(entered, delegated)
        missing = {key: rank for key, rank in entered.items() if key not in present and key not in delegated}
        dropped, unknown = {}, tuple(missing)
        if _settled(node, graph):
            dropped, unknown = missing, ()
        if _may_hide(node, carried):
            unknown = tuple(key for key in documents if not (key in present or key in dropped or key in delegated))
        passages.append(NodeRanks(node, present, dropped, tuple(key for key in present if key in gone), unknown))
        gone = gone.difference(present).union(dropped)
    return passages


def _settled(node: Node, graph: Graph) -> bool:
    """Whether a document that went in and is not in the recorded output was certainly dropped by this node."""
    if node.error is not None or node.output is None or not node.output.complete:
        return False
    # A missing span may be the very call that an untraced step or an enclosing operator would be blamed for.
    return graph.whole or (node.call is not None and node.call.wiring.result is None)


def _may_hide(node: Node, carried: list[Ranking | None]) -> bool:
    """Whether a document may have passed through here without showing in any recorded list."""
    if node.kind in TEXT_KINDS:
        return False
    if any(ranking is None or not ranking.complete for ranking in carried):
        return True
    return not carried and (node.output is None or not node.output.complete)


def fates(
    graph: Graph,
    passages: list[NodeRanks],
    documents: Collection[str],
    judgments: Judgments,
    *,
    k: int,
    failed: bool = False,
    not_in_corpus: Collection[str] = (),
) -> Iterator[DocumentOutcome]:
    """`passages` are those that `follow` gave for the same documents. `failed` says that the search raised."""
    final = graph.result.ranking
    scored = Ranking([id for id in final.ids if id not in judgments.ignored]) if final and judgments.ignored else final
    delivered = ranks(scored, documents, judgments)
    # A loss on the way to the result matters more than a later one on a branch that leads nowhere,
    # and any recorded loss more than what a retriever that failed might have found.
    weightiest = sorted(
        passages, key=lambda p: (p.node.name in graph.delivering, p.node.error is None or bool(p.node.inputs))
    )[::-1]
    for key in documents:
        last = next((p for p in weightiest if key in p.dropped or key in p.unknown), None)
        seen = any(key in passage.present or key in passage.dropped for passage in passages)
        if key in delivered:
            yield DocumentOutcome(key, "delivered" if delivered[key] <= k else "below_k", rank=delivered[key])
        elif key in judgments.ignored:
            yield DocumentOutcome(key, "ignored")
        elif key in not_in_corpus and not seen:
            yield DocumentOutcome(key, "not_in_corpus")
        elif failed:
            yield DocumentOutcome(key, "error", at=_raiser(graph))
        elif not graph.whole or final is None or not final.complete:
            yield DocumentOutcome(key, "unknown")
        elif last is None:
            yield DocumentOutcome(key, "unknown" if seen or graph.imported else "never_retrieved")
        elif key in last.dropped:
            yield DocumentOutcome(key, "dropped", last.node.name, last.dropped[key])
        else:
            yield DocumentOutcome(key, "unknown" if last.node.error is None else "error", at=last.node.name)


def _raiser(graph: Graph) -> str | None:
    """The innermost call of the last to fail."""
    name = None
    for node in reversed(graph.nodes):
        if node.error is not None and (name is None or node.parent == name):
            name = node.name
    return name


def diagnosed(
    fate: DocumentOutcome, query: JudgedQuery, graph: Graph, passages: Sequence[NodeRanks], k: int
) -> DocumentOutcome:
    diagnosis, by = _diagnosis(fate, query, graph, passages, k)
    return DocumentOutcome(fate.id, fate.cause, fate.operator, fate.rank, fate.at, diagnosis, by) if diagnosis else fate


def _diagnosis(
    fate: DocumentOutcome, query: JudgedQuery, graph: Graph, passages: Sequence[NodeRanks], k: int
) -> tuple[Diagnosis | None, str | None]:
    if fate.cause == "delivered":
        return None, None
    if fate.id in query.stale:
        return ("deleted_evidence" if query.stale[fate.id] == "deleted" else "edited_evidence"), None
    if fate.cause == "never_retrieved" and query.index_incomplete:
        return "index_incomplete", None
    if fate.cause != "dropped" and fate.cause != "below_k":
        return fate.cause, None
    by_name = {passage.node.name: passage for passage in passages}
    last = by_name.get(fate.operator or graph.result.source or "")
    if fate.operator and last is not None:
        if last.node.kind == "filter":
            return "filtered", None
        if last.node.kind == "fuse":
            return _fusion(fate.id, last, by_name) or ("cut_by_fusion", None)
        if (fate.rank or 0) <= k:
            # A reranker that cuts its list has ranked the document below those it kept.
            kept = len(last.node.output.ids) if last.node.output else 0
            overtaken = last.node.kind == "rerank" and kept >= (fate.rank or 0)
            return ("demoted", last.node.name) if overtaken else ("cut", None)
    return _ranked_low(fate.id, last, by_name, k) or ("below_k", None)


def _givers(document: str, passage: NodeRanks, by_name: dict[str, NodeRanks]) -> list[NodeRanks]:
    """The nodes that handed the document to this one, best rank first."""
    edges = (*passage.node.inputs, passage.node.result)
    sources = dict.fromkeys(edge.source for edge in edges if edge and edge.carried and edge.source in by_name)
    givers = [by_name[name] for name in sources if name and document in by_name[name].present]
    return sorted(givers, key=lambda giver: giver.present[document])


def _fusion(document: str, fusion: NodeRanks, by_name: dict[str, NodeRanks]) -> tuple[Diagnosis, str] | None:
    lanes = [edge.ranking for edge in fusion.node.inputs if edge.carried]
    givers = _givers(document, fusion, by_name)
    if len(lanes) < 2 or len(givers) != 1 or not all(lane is not None and lane.complete for lane in lanes):
        return None
    # Another lane may have found it too, and lost it on the way here.
    finders = [p.node.name for p in by_name.values() if p.node.kind == "retrieve" and document in p.present]
    return ("one_lane", finders[0]) if len(finders) == 1 else None


def _ranked_low(
    document: str, passage: NodeRanks | None, by_name: dict[str, NodeRanks], k: int
) -> tuple[Diagnosis, str | None] | None:
    """Walk back to the last operator that decided the order."""
    for _ in by_name:
        if passage is None:
            break
        givers = _givers(document, passage, by_name)
        was_high = bool(givers) and givers[0].present[document] <= k
        if passage.node.kind == "rerank":
            return ("demoted", passage.node.name) if was_high else None
        if passage.node.kind == "fuse":
            return _fusion(document, passage, by_name) or (("cut_by_fusion", passage.node.name) if was_high else None)
        passage = givers[0] if givers else None
    return None
