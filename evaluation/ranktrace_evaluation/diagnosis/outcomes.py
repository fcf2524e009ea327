"""What became of each document in one search and which node is responsible, as data and in words."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Literal

from ranktrace.internal import TEXT_KINDS, Ranking
from ranktrace_evaluation.diagnosis.effects import Effect, effect_of
from ranktrace_evaluation.diagnosis.graph import (
    Graph,
    Node,
    build_graph,
    by_score,
    in_terms_of,
    is_subsequence,
    size_of,
)
from ranktrace_evaluation.formats import counted, ended, joined
from ranktrace_evaluation.runs import JudgedQuery

Cause = Literal[
    "delivered",
    "below_k",
    "dropped",
    "replaced",
    "never_retrieved",
    "not_in_corpus",
    "ignored",
    "uncredited",
    "error",
    "unknown",
]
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
    "uncredited",
    "error",
    "unknown",
]
STALE: frozenset[Diagnosis] = frozenset({"deleted_evidence", "edited_evidence"})
FOUND: frozenset[Cause] = frozenset({"delivered", "below_k"})
_TELLING = 8
"""The shortest list in which a reranker seldom keeps the order by chance."""
_NUDGE = 1 / 8
"""A mean move, as a share of the list. That of a shuffle is a third."""


@dataclass(frozen=True)
class NodeRanks:
    """The followed documents at one node."""

    node: Node
    present: dict[str, int]
    """Their ranks in its output."""
    dropped: dict[str, int]
    """Their best ranks on entry."""
    recovered: tuple[str, ...]
    """Found again here, after an earlier node that this one depends on had dropped them and no lane had kept them."""
    unknown: tuple[str, ...]
    """Those that may have been found or dropped here without a record of it."""
    entered: frozenset[str] = frozenset()
    """Those that it was handed to pass on, apart from those that it left to the operators inside it."""
    effect: Effect | None = None
    """What an untraced step did to its lists."""


@dataclass(frozen=True)
class DocumentOutcome:
    id: str
    """The document's id, as it is stored."""
    cause: Cause
    """What became of it. docs/explain.md#causes describes each value, and those of `diagnosis`."""
    operator: str | None = None
    """The call or untraced step that last dropped it. None unless the cause is `dropped`."""
    rank: int | None = None
    """Its rank in the final ranking; or, if it was dropped, on entering `operator`. Otherwise None."""
    at: str | None = None
    """For `error`, `unknown` and `replaced`: the step past which it cannot be followed, if that is a single step."""
    diagnosis: Diagnosis | None = None
    """Why it missed the top k. None if it was delivered or replaced."""
    by: str | None = None
    """The only lane that found it, or the reranker or fusion that put it below k or a later cut. Otherwise None."""


@dataclass(frozen=True)
class FollowedSearch:
    graph: Graph
    ranks: list[NodeRanks]
    outcomes: list[DocumentOutcome]
    k: int
    """The last rank at which a document counts as delivered."""

    def at(self, name: str | None) -> NodeRanks:
        return next(at for at in self.ranks if at.node.name == name)


def follow(
    query: JudgedQuery, documents: Collection[str], k: int, keys: Mapping[str, str] | None = None
) -> FollowedSearch:
    """Follow documents through a search: its graph, their ranks at each node, and what became of each."""
    if (judgments := query.judgments).by_text:
        # A chunk holds a passage by its own text, whatever its parent holds.
        graph = build_graph(query.trace, followed=[doc for doc in documents if doc not in judgments.grades])
        unread = frozenset() if judgments.grades.keys().isdisjoint(documents) else judgments.unread
        graph = replace(graph, aliases={**graph.aliases, **judgments.aliases}, further=judgments.further, unread=unread)
    else:
        graph = build_graph(query.trace, judgments.aliases, documents, keys)
    search = FollowedSearch(graph, _node_ranks(graph, documents), [], k)
    for outcome in _outcomes(query, graph, search.ranks, documents, k):
        diagnosis, by = _diagnosis(outcome, query, search)
        search.outcomes.append(replace(outcome, diagnosis=diagnosis, by=by) if diagnosis else outcome)
    return search


def _node_ranks(graph: Graph, documents: Collection[str]) -> list[NodeRanks]:
    found: list[NodeRanks] = []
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
        if _may_hide(node) or (node.kind not in TEXT_KINDS and graph.has_unread(node.output, *node.carried)):
            unknown = tuple(key for key in documents if not (key in present or key in dropped or key in delegated))
        returned = node.result.ranking if node.result else None
        handed = frozenset(entered.keys() - delegated).union(graph.ranks(returned, documents))
        recovered = tuple(key for key in present if key not in handed and _is_recovered(key, node, found, graph))
        found.append(NodeRanks(node, present, dropped, recovered, unknown, handed, effect_of(node, graph)))
    return found


def _is_recovered(doc: str, node: Node, earlier: list[NodeRanks], graph: Graph) -> bool:
    """A lane that runs beside the one that dropped a document recovers nothing, whichever finishes first."""
    if not (droppers := [at.node for at in earlier if doc in at.dropped]):
        return False
    gone = {name for dropper in droppers for name in graph.upstream(dropper)}
    if any(doc in at.present and at.node.name not in gone for at in earlier):
        return False
    return not graph.depends_on(node).isdisjoint(dropper.name for dropper in droppers)


def spared(at: NodeRanks, search: FollowedSearch) -> set[str]:
    """The documents that a node dropped and did not lose, as they went on by another way."""
    if not (
        dropped := {
            each.id: each for each in search.outcomes if each.id in at.dropped and each.operator != at.node.name
        }
    ):
        return set()
    above = search.graph.upstream(at.node)
    others = {doc for other in search.ranks if other.node.name not in above for doc in (*other.present, *other.entered)}
    return {doc for doc, outcome in dropped.items() if doc in others or outcome.cause in FOUND}


def _settled(node: Node, graph: Graph) -> bool:
    """Whether a document that went in and is not in the recorded output was certainly dropped by this node."""
    if node.error is not None or node.unsure or node.output is None or not node.output.complete:
        return False
    # A missing span may be the very call that an untraced step or an enclosing operator would be blamed for.
    return graph.whole or (node.call is not None and node.call.wiring.result is None)


def _may_hide(node: Node) -> bool:
    """Whether a document may have passed through here without showing in any recorded list."""
    if node.kind in TEXT_KINDS:
        return False
    # What went into an unsure node may have been the document under another id.
    if any(node.unsure or ranking is None or not ranking.complete for ranking in node.carried):
        return True
    return not node.carried and (node.output is None or not node.output.complete)


def _outcomes(
    query: JudgedQuery, graph: Graph, node_ranks: list[NodeRanks], documents: Collection[str], k: int
) -> Iterator[DocumentOutcome]:
    ignored = query.judgments.ignored
    final = graph.result.ranking
    scored = Ranking([id for id in final.ids if id not in ignored]) if final and ignored else final
    delivered = returned = graph.ranks(scored, documents)
    if query.id and graph.aliases != query.judgments.aliases:
        # A run's metrics know only its own aliases, and what is delivered must agree with them.
        judged = [key for key in returned if key in query.judgments.grades]
        delivered = {key: rank for key, rank in returned.items() if key not in judged}
        delivered |= replace(graph, aliases=query.judgments.aliases).ranks(scored, judged)
    # Any recorded loss matters more than what a retriever that failed might have found,
    # and a loss on the way to the result more than a later one on a branch that leads nowhere.
    weightiest = sorted(
        node_ranks, key=lambda at: (at.node.error is None or bool(at.node.inputs), at.node.name in graph.delivering)
    )[::-1]
    for key in documents:
        last = next((at for at in weightiest if key in at.dropped or key in at.unknown), None)
        seen = any(key in at.present or key in at.dropped for at in node_ranks)
        if key in delivered:
            yield DocumentOutcome(key, "delivered" if delivered[key] <= k else "below_k", rank=delivered[key])
        elif key in ignored:
            yield DocumentOutcome(key, "ignored")
        elif key in returned:
            yield DocumentOutcome(key, "uncredited", rank=returned[key])
        elif key in query.not_in_corpus and not seen and not graph.unread:
            yield DocumentOutcome(key, "not_in_corpus")
        elif query.error is not None:
            yield DocumentOutcome(key, "error", at=_raiser(graph))
        elif not graph.whole or final is None or not final.complete or graph.has_unread(final):
            yield DocumentOutcome(key, "unknown")
        elif last is None and not seen and (request := _hiding_lanes(graph)):
            yield DocumentOutcome(key, "unknown", at=request)
        elif last is None:
            yield DocumentOutcome(key, "unknown" if seen or graph.imported else "never_retrieved")
        elif key in last.dropped and key not in query.relevant and key in graph.replaced(last.node):
            yield DocumentOutcome(key, "replaced", rank=last.dropped[key], at=last.node.name)
        elif key in last.dropped:
            yield DocumentOutcome(key, "dropped", last.node.name, last.dropped[key])
        else:
            yield DocumentOutcome(key, "unknown" if last.node.error is None else "error", at=last.node.name)


def _hiding_lanes(graph: Graph, name: str | None = None) -> str | None:
    """The first hybrid request whose lanes were not traced, or that one if it is such."""
    return next((n.name for n in graph.nodes if n.call and name in (None, n.name) and n.call.hides_lanes), None)


def _raiser(graph: Graph) -> str | None:
    """The innermost call of the last to fail."""
    name = None
    for node in reversed(graph.nodes):
        if node.error is not None and (name is None or node.parent == name):
            name = node.name
    return name


def _diagnosis(
    outcome: DocumentOutcome, query: JudgedQuery, search: FollowedSearch
) -> tuple[Diagnosis | None, str | None]:
    """The diagnosis, and the operator that it names."""
    graph, k = search.graph, search.k
    if outcome.cause == "delivered" or outcome.cause == "replaced":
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
            ranker = ranker_of(search.at(last.name), graph)
            overtaken = ranker.kind == "rerank" and kept >= (outcome.rank or 0)
            if overtaken:
                return "demoted", ranker.name
            decider = _last_ranker(outcome.id, last, search, kept) if _keeps_the_start(last) else None
            return _demoted(outcome.id, decider, search, kept) or ("cut", None)
        if _keeps_the_start(last) and "rerank" in graph.kinds_after(last):
            # Any place inside this cut would have given it a chance.
            k = max(k, size_of(last.output) or 0)
    decider = _last_ranker(outcome.id, last, search, k)
    alone = _one_lane(outcome.id, decider, graph) if decider and decider.kind == "fuse" else None
    return alone or _demoted(outcome.id, decider, search, k) or ("below_k", None)


def _keeps_the_start(node: Node) -> bool:
    given = node.sole_input
    return bool(given and node.output and node.output.ids == given.ids[: len(node.output.ids)])


def _filtered_below(outcome: DocumentOutcome, search: FollowedSearch) -> bool:
    """Whether a document that a filter dropped would have stayed below k, had the filter kept it."""
    graph, k = search.graph, search.k
    node, final = graph.node(outcome.operator), graph.result.ranking
    if not ((given := node.sole_input) and node.output and final and outcome.rank):
        return False
    later = graph.kinds_after(node)
    if not later.isdisjoint(("rerank", "fuse")) or ("filter" in later and len(final.ids) < k):
        return False
    return node.kept_ahead(outcome.rank) >= k and is_subsequence(final.ids[:k], given.ids[: outcome.rank - 1])


def ranker_of(at: NodeRanks, graph: Graph) -> Node:
    """Who decided a node's order: the node itself, or the operator by whose scores untraced code sorted."""
    if at.effect and at.effect.order != "same" and at.effect.by_score and len(at.node.inputs) == 1:
        return graph.node(at.node.inputs[0].source)
    return at.node


def ranked(node: Node, search: FollowedSearch) -> list[str]:
    """A call's ids, best first. One that only scored its input is measured in the order of those scores."""
    if node.output is None or not node.only_scores:
        return node.output.ids if node.output else []
    sorters = [at.effect for at in search.ranks if at.effect and ranker_of(at, search.graph) is node]
    return by_score(node.output, rising=any(effect.order == "rising" for effect in sorters)).ids


def _one_lane(doc: str, fusion: Node, graph: Graph) -> tuple[Diagnosis, str] | None:
    lanes = fusion.carried
    if len(lanes) < 2 or len(graph.sources_of(fusion, doc, nested=True)) != 1:
        return None
    if not all(lane is not None and lane.complete for lane in lanes):
        return None
    # Another lane may have found it too, and lost it on the way here.
    finders = [node.name for node in graph.nodes if node.kind == "retrieve" and graph.rank(node.output, doc)]
    if len(finders) != 1:
        return None
    # A lane that failed or was skipped did not miss it.
    others = (graph.node(name) for name in graph.upstream(fusion) - {finders[0]})
    searched = any(node.output is not None and not node.carried and node.result is None for node in others)
    return ("one_lane", finders[0]) if searched else None


def _last_ranker(doc: str, node: Node | None, search: FollowedSearch, cut: int) -> Node | None:
    """Walk back to the reranker or fusion that decided, unless untraced code on the way put it below `cut`."""
    graph = search.graph
    for _ in graph.nodes:
        if node is None or (node.kind in ("rerank", "fuse") and not left_below(doc, node, graph, cut)):
            return node
        source, rank = min(graph.sources_of(node, doc, nested=True), key=itemgetter(1), default=(None, cut + 1))
        if node.call is None and rank <= cut and ranker_of(search.at(node.name), graph) is not source:
            break
        node = source
    return None


def only_nudges(node: Node) -> bool:
    """Whether a reranker mostly kept the order that it was given, as a boost does and a model does not."""
    given = node.sole_input
    if node.kind != "rerank" or node.only_scores or not given or not node.output or len(node.output.ids) < _TELLING:
        return False
    places, size = {id: place for place, id in enumerate(given.ids)}, len(node.output.ids)
    moves = sum(abs(places.get(id, math.inf) - place) for place, id in enumerate(node.output.ids))
    return moves <= _NUDGE * size * size


def left_below(doc: str, node: Node, graph: Graph, cut: int) -> bool:
    """Whether a reranker only left a document below `cut`, where an earlier step had put it."""
    ranks = [rank for _, rank in graph.sources_of(node, doc)]
    return bool(ranks) and min(ranks) > cut and only_nudges(node)


def _demoted(doc: str, ranker: Node | None, search: FollowedSearch, cut: int) -> tuple[Diagnosis, str] | None:
    """None unless this reranker or fusion was given the document within `cut`, and put it below."""
    if ranker is None:
        return None
    came_within = any(rank <= cut for _, rank in search.graph.sources_of(ranker, doc, nested=True))
    if came_within and (_rank_after(doc, ranker, search) or cut + 1) > cut:
        return "demoted" if ranker.kind == "rerank" else "cut_by_fusion", ranker.name
    return None


def _rank_after(doc: str, node: Node, search: FollowedSearch) -> int | None:
    return search.graph.rank(Ranking(ranked(node, search)), doc)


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
            return f"was delivered at rank {outcome.rank}, below the top {k}{_earlier(outcome, search)}"
        case "dropped":
            return _drop(outcome, search) + _earlier(outcome, search)
        case "replaced":
            return _replacement(outcome.id, graph.node(outcome.at), graph)
        case "never_retrieved":
            return "was never retrieved" if graph.nodes else "was not returned, and no operator is traced to say why"
        case "not_in_corpus":
            return "is not in the corpus"
        case "ignored":
            return "is excluded from scoring"
        case "uncredited":
            return (
                f"was returned at rank {outcome.rank}, but only as a chunk, which the metrics do not credit to it "
                "without --match-on or --match-pattern"
            )
        case "error":
            return f"was not delivered, and {outcome.at or 'the search'} failed"
    if graph.has_unread(graph.result.ranking):
        return "may or may not have been delivered: some results have no text to match"
    if outcome.at and _hiding_lanes(graph, outcome.at):
        return f"was not returned by {outcome.at}, a hybrid request whose lanes were not traced"
    if outcome.at:
        node = graph.node(outcome.at)
        if graph.has_unread(node.output, *node.carried):
            return f"was not delivered; where it was lost is unknown, as some candidates of {node.label} have no text"
        why = "cannot be matched with its input" if node.unsure else "is incomplete"
        part = "output" if node.unsure else "record"
        return f"was not delivered; where it was lost is unknown, as the {part} of {node.label} {why}"
    final = graph.result.ranking
    if final is None or not final.complete:
        return "may or may not have been delivered: the final ranking is not recorded in full"
    if graph.imported and not any(outcome.id in at.present for at in node_ranks):
        return "is in none of the recorded lists"
    return "was not delivered; where it was lost is unknown, as the trace is incomplete"


def _earlier(outcome: DocumentOutcome, search: FollowedSearch) -> str:
    """The operator that moved it down before it was lost, or else the one that ranked it best."""
    graph, doc = search.graph, outcome.id
    ranker = graph.node(outcome.by) if outcome.by else None
    if outcome.diagnosis == "one_lane":
        ranker = _last_ranker(doc, graph.node(outcome.operator or graph.result.source), search, 0)
    if ranker and ranker.name != outcome.operator and (after := _rank_after(doc, ranker, search)):
        before = [f"rank {rank} in {source.label}" for source, rank in graph.sources_of(ranker, doc) if rank < after]
        if before:
            return f"; {ranker.label} had moved it down to rank {after}, from {joined(before)}"
    seen = [at for at in search.ranks if at.node.call and not at.node.only_scores and outcome.id in at.present]
    best = min(seen, key=lambda at: at.present[outcome.id], default=None)
    if best is None or best.present[outcome.id] >= (outcome.rank or 0):
        return ""
    return f"; {best.node.name} had it at rank {best.present[outcome.id]}"


def _replacement(chunk: str, node: Node, graph: Graph) -> str:
    return f"was replaced by its parent, {graph.parents[chunk]}, in {node.label}"


def _drop(outcome: DocumentOutcome, search: FollowedSearch) -> str:
    graph, at = search.graph, search.at(outcome.operator)
    node = at.node
    if outcome.id in graph.replaced(node):
        return _replacement(outcome.id, node, graph)
    sources = [f"from {source.label} at rank {rank}" for source, rank in graph.sources_of(node, outcome.id)]
    got = joined(sources) if sources else f"at rank {outcome.rank}"
    if at.effect:
        scored = any(source.only_scores for source, _ in graph.sources_of(node, outcome.id))
        return f"was dropped by {node.label}, which {at.effect.sentence}" + ("" if scored else f"; it came {got}")
    kept = len(node.output.ids) if node.output else 0
    made = set(node.output.ids if node.output else ())
    given = [id for ranking in node.carried if ranking for id in in_terms_of(ranking, made, graph.parents).ids]
    distinct = len(set(given))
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
    reasons = [miss(outcome, search) for outcome in found if outcome.cause != "delivered"]
    return misses_sentence(reasons, [outcome.id for outcome in found], k)


def misses_sentence(reasons: Sequence[str], found: Sequence[str], k: int) -> str:
    """`found` are the ids of a search's relevant documents, and `reasons` are those of the ones that it missed."""
    misses = Counter(reasons)
    if len(found) == 1 and reasons:
        return f"The one relevant document, {found[0]}, was {reasons[0]}."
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
    """Why a document is not in the top k, in words that are the same for all that share its outcome, and no other."""
    graph, k = search.graph, search.k
    if outcome.diagnosis in _CIRCUMSTANCES:
        circumstance = _CIRCUMSTANCES[outcome.diagnosis]
        if outcome.cause == ("not_in_corpus" if outcome.diagnosis == "deleted_evidence" else "never_retrieved"):
            return circumstance
        return f"{circumstance} ({miss(replace(outcome, diagnosis=None), search)})"
    if outcome.cause in ("dropped", "below_k"):
        end = f"dropped by {graph.node(outcome.operator).label}" if outcome.operator else f"delivered below rank {k}"
        if outcome.diagnosis == "filtered" and _filtered_below(outcome, search):
            return f"{end} (already below rank {k})"
        if outcome.diagnosis == "one_lane":
            return f"{end} (found only by {outcome.by})"
        if outcome.by:
            return f"{end} (demoted by {outcome.by}{' itself' * (outcome.by == outcome.operator)})"
        if outcome.diagnosis == "cut":
            return f"{end} (cut from within the top {k})"
        return f"{end} (already below rank {k})" if outcome.operator and outcome.diagnosis == "below_k" else end
    if outcome.cause == "unknown" and outcome.at and _hiding_lanes(graph, outcome.at):
        return f"not returned by {outcome.at}, a hybrid request whose lanes were not traced"
    return {
        "never_retrieved": "never retrieved" if graph.nodes else "not returned",
        "not_in_corpus": "not in the corpus",
        "ignored": "excluded from scoring",
        "uncredited": "returned only in chunks (see --match-on)",
        "error": f"missed when {outcome.at or 'the search'} failed",
        "unknown": "lost at an unknown step (the trace is incomplete)",
    }[outcome.cause]
