"""What became of each document in one search and which node is responsible, as data and in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Literal

from ranktrace.internal import TEXT_KINDS, Ranking
from ranktrace_evaluation.diagnosis.graph import Graph, Node, build_graph, size_of
from ranktrace_evaluation.formats import counted, ended, joined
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


@dataclass(frozen=True)
class FollowedSearch:
    graph: Graph
    ranks: list[NodeRanks]
    outcomes: list[DocumentOutcome]
    k: int
    """The last rank at which a document counts as delivered."""


def follow(query: JudgedQuery, documents: Collection[str], k: int) -> FollowedSearch:
    """Follow documents through a search: its graph, their ranks at each node, and what became of each."""
    graph = build_graph(query.trace, query.judgments.aliases)
    node_ranks = _node_ranks(graph, documents)
    outcomes = []
    for outcome in _outcomes(query, graph, node_ranks, documents, k):
        diagnosis, by = _diagnosis(outcome, query, graph, k)
        outcomes.append(replace(outcome, diagnosis=diagnosis, by=by) if diagnosis else outcome)
    return FollowedSearch(graph, node_ranks, outcomes, k)


def _node_ranks(graph: Graph, documents: Collection[str]) -> list[NodeRanks]:
    found = []
    gone: set[str] = set()
    taken_inside: dict[str | None, set[str]] = {}
    for node in graph.nodes:
        present = graph.ranks(node.output, documents)
        entered: dict[str, int] = {}
        for ranking in node.carried:
            for key, rank in graph.ranks(ranking, documents).items():
                entered[key] = min(rank, entered.get(key, rank))
        # A drop is attributed to the innermost node.
        delegated = taken_inside.get(node.name, set())
        taken_inside.setdefault(node.parent, set()).update(entered, delegated)
        missing = {key: rank for key, rank in entered.items() if key not in present and key not in delegated}
        dropped, unknown = {}, tuple(missing)
        if _settled(node, graph):
            dropped, unknown = missing, ()
        if _may_hide(node):
            unknown = tuple(key for key in documents if not (key in present or key in dropped or key in delegated))
        found.append(NodeRanks(node, present, dropped, tuple(key for key in present if key in gone), unknown))
        gone = gone.difference(present).union(dropped)
    return found


def _settled(node: Node, graph: Graph) -> bool:
    """Whether a document that went in and is not in the recorded output was certainly dropped by this node."""
    if node.error is not None or node.output is None or not node.output.complete:
        return False
    # A missing span may be the very call that an untraced step or an enclosing operator would be blamed for.
    return graph.whole or (node.call is not None and node.call.wiring.result is None)


def _may_hide(node: Node) -> bool:
    """Whether a document may have passed through here without showing in any recorded list."""
    if node.kind in TEXT_KINDS:
        return False
    if any(ranking is None or not ranking.complete for ranking in node.carried):
        return True
    return not node.carried and (node.output is None or not node.output.complete)


def _outcomes(
    query: JudgedQuery, graph: Graph, node_ranks: list[NodeRanks], documents: Collection[str], k: int
) -> Iterator[DocumentOutcome]:
    ignored = query.judgments.ignored
    final = graph.result.ranking
    scored = Ranking([id for id in final.ids if id not in ignored]) if final and ignored else final
    delivered = graph.ranks(scored, documents)
    # A loss on the way to the result matters more than a later one on a branch that leads nowhere,
    # and any recorded loss more than what a retriever that failed might have found.
    weightiest = sorted(
        node_ranks, key=lambda at: (at.node.name in graph.delivering, at.node.error is None or bool(at.node.inputs))
    )[::-1]
    for key in documents:
        last = next((at for at in weightiest if key in at.dropped or key in at.unknown), None)
        seen = any(key in at.present or key in at.dropped for at in node_ranks)
        if key in delivered:
            yield DocumentOutcome(key, "delivered" if delivered[key] <= k else "below_k", rank=delivered[key])
        elif key in ignored:
            yield DocumentOutcome(key, "ignored")
        elif key in query.not_in_corpus and not seen:
            yield DocumentOutcome(key, "not_in_corpus")
        elif query.error is not None:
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


def _diagnosis(
    outcome: DocumentOutcome, query: JudgedQuery, graph: Graph, k: int
) -> tuple[Diagnosis | None, str | None]:
    """The diagnosis, and the operator that it names."""
    if outcome.cause == "delivered":
        return None, None
    if outcome.id in query.stale:
        return ("deleted_evidence" if query.stale[outcome.id] == "deleted" else "edited_evidence"), None
    if outcome.cause == "never_retrieved" and query.index_incomplete:
        return "index_incomplete", None
    if outcome.cause != "dropped" and outcome.cause != "below_k":
        return outcome.cause, None
    name = outcome.operator or graph.result.source
    last = next((node for node in graph.nodes if node.name == name), None)
    if outcome.operator and last is not None:
        if last.kind == "filter":
            return "filtered", None
        if last.kind == "fuse":
            return _one_lane(outcome.id, last, graph) or ("cut_by_fusion", None)
        if (outcome.rank or 0) <= k:
            # A reranker that cuts its list has ranked the document below those it kept.
            kept = len(last.output.ids) if last.output else 0
            overtaken = last.kind == "rerank" and kept >= (outcome.rank or 0)
            return ("demoted", last.name) if overtaken else ("cut", None)
    return _ranked_low(outcome.id, last, graph, k) or ("below_k", None)


def _one_lane(doc: str, fusion: Node, graph: Graph) -> tuple[Diagnosis, str] | None:
    lanes = fusion.carried
    if len(lanes) < 2 or len(graph.sources_of(fusion, doc, nested=True)) != 1:
        return None
    if not all(lane is not None and lane.complete for lane in lanes):
        return None
    # Another lane may have found it too, and lost it on the way here.
    finders = [node.name for node in graph.nodes if node.kind == "retrieve" and graph.rank(node.output, doc)]
    return ("one_lane", finders[0]) if len(finders) == 1 else None


def _ranked_low(doc: str, node: Node | None, graph: Graph, k: int) -> tuple[Diagnosis, str | None] | None:
    """Walk back to the last operator that decided the order."""
    for _ in graph.nodes:
        if node is None:
            break
        source, rank = min(graph.sources_of(node, doc, nested=True), key=itemgetter(1), default=(None, k + 1))
        if node.kind == "rerank":
            return ("demoted", node.name) if rank <= k else None
        if node.kind == "fuse":
            return _one_lane(doc, node, graph) or (("cut_by_fusion", node.name) if rank <= k else None)
        node = source
    return None


def account(outcome: DocumentOutcome, search: FollowedSearch) -> str:
    """One sentence on one document."""
    return f"Document {outcome.id} {_predicate(outcome, search)}."


_CIRCUMSTANCES = {
    "deleted_evidence": "deleted from the corpus since it was judged",
    "edited_evidence": "edited since it was judged",
    "index_incomplete": "not found in an index that is declared incomplete",
}


def _predicate(outcome: DocumentOutcome, search: FollowedSearch) -> str:
    if outcome.diagnosis in _CIRCUMSTANCES:
        ending = f", and {_cause(outcome, search)}" if outcome.diagnosis == "edited_evidence" else ""
        return f"was {_CIRCUMSTANCES[outcome.diagnosis]}{ending}"
    ending = f"; only {outcome.by} found it" if outcome.diagnosis == "one_lane" else ""
    return _cause(outcome, search) + ending


def _cause(outcome: DocumentOutcome, search: FollowedSearch) -> str:
    graph, node_ranks, k = search.graph, search.ranks, search.k
    match outcome.cause:
        case "delivered":
            return f"was delivered at rank {outcome.rank}"
        case "below_k":
            return f"was delivered at rank {outcome.rank}, below the top {k}{_best_earlier(outcome, node_ranks)}"
        case "dropped":
            return _drop(outcome, graph) + _best_earlier(outcome, node_ranks)
        case "never_retrieved":
            return "was never retrieved" if graph.nodes else "was not returned, and no operator is traced to say why"
        case "not_in_corpus":
            return "is not in the corpus"
        case "ignored":
            return "is excluded from scoring"
        case "error":
            return f"was not delivered, and {outcome.at or 'the search'} failed"
    if outcome.at:
        label = graph.node(outcome.at).label
        return f"was not delivered; where it was lost is unknown, as the record of {label} is incomplete"
    final = graph.result.ranking
    if final is None or not final.complete:
        return "may or may not have been delivered: the final ranking is not recorded in full"
    if graph.imported and not any(outcome.id in at.present for at in node_ranks):
        return "is in none of the recorded lists"
    return "was not delivered; where it was lost is unknown, as the trace is incomplete"


def _best_earlier(outcome: DocumentOutcome, node_ranks: Sequence[NodeRanks]) -> str:
    seen = [at for at in node_ranks if at.node.call and outcome.id in at.present]
    best = min(seen, key=lambda at: at.present[outcome.id], default=None)
    if best is None or best.present[outcome.id] >= (outcome.rank or 0):
        return ""
    return f"; {best.node.name} had it at rank {best.present[outcome.id]}"


def _drop(outcome: DocumentOutcome, graph: Graph) -> str:
    node = graph.node(outcome.operator)
    sources = [
        f"from {source.name} at rank {rank}" for source, rank in graph.sources_of(node, outcome.id) if source.call
    ]
    kept = len(node.output.ids) if node.output else 0
    given = [id for ranking in node.carried if ranking for id in ranking.ids]
    distinct = len(set(given))
    got = joined(sources) if sources else f"at rank {outcome.rank}"
    share = f"{kept:,}"
    if kept < distinct:
        share += f" of {distinct:,}" if distinct == len(given) else f" of {distinct:,} distinct candidates"
    return f"was dropped by {node.label}, which got it {got} and kept {share if kept else 'nothing'}"


def headline(search: FollowedSearch, error: str | None) -> str:
    """One sentence on all the relevant documents of a search."""
    found, k = search.outcomes, search.k
    if error is not None:
        at = next((f" in {outcome.at}" for outcome in found if outcome.at), "")
        return ended(f"This search failed{at}: {error}")
    if not found:
        size = size_of(search.graph.result.ranking)
        returned = "has no final ranking" if size is None else f"returned {counted(size, 'document')}"
        return f"This search {returned}, and no document is judged relevant to it."
    if len(found) == 1:
        return f"The one relevant document, {found[0].id}, {_predicate(found[0], search)}."
    misses = Counter(miss(outcome, search) for outcome in found if outcome.cause != "delivered")
    if not misses:
        return f"{'Both' if len(found) == 2 else f'All {len(found)}'} relevant documents are in the top {k}."
    hits = len(found) - misses.total()
    every = "both" if len(found) == 2 else "all"
    parts = [
        f"{every if n == len(found) else n} {'was' if n == 1 else 'were'} {what}" for what, n in misses.most_common()
    ]
    some = hits or ("Neither" if len(found) == 2 else "None")
    verb = "is" if hits < 2 else "are"
    return f"{some} of the {len(found)} relevant documents {verb} in the top {k}: {joined(parts)}."


def miss(outcome: DocumentOutcome, search: FollowedSearch) -> str:
    """Why a document is not in the top k, in words that are the same for all that share its outcome."""
    graph, k = search.graph, search.k
    if outcome.diagnosis in _CIRCUMSTANCES:
        return _CIRCUMSTANCES[outcome.diagnosis]
    if outcome.cause in ("dropped", "below_k"):
        end = f"dropped by {graph.node(outcome.operator).label}" if outcome.operator else f"delivered below rank {k}"
        if outcome.diagnosis == "one_lane":
            return f"{end} (found only by {outcome.by})"
        if outcome.by:
            return f"{end} (demoted {'there' if outcome.by == outcome.operator else f'by {outcome.by}'})"
        return end
    return {
        "never_retrieved": "never retrieved" if graph.nodes else "not returned",
        "not_in_corpus": "not in the corpus",
        "ignored": "excluded from scoring",
        "error": f"missed when {outcome.at or 'the search'} failed",
        "unknown": "lost where the record is incomplete",
    }[outcome.cause]
