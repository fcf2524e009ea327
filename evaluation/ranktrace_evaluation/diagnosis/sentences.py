"""What became of documents, in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ranktrace_evaluation.diagnosis.graph import Graph
from ranktrace_evaluation.diagnosis.outcomes import DocumentOutcome, NodeRanks
from ranktrace_evaluation.formats import counted, ended, joined


def account(outcome: DocumentOutcome, graph: Graph, node_ranks: Sequence[NodeRanks], k: int) -> str:
    """One sentence on one document."""
    return f"Document {outcome.id} {_predicate(outcome, graph, node_ranks, k)}."


_CIRCUMSTANCES = {
    "deleted_evidence": "deleted from the corpus since it was judged",
    "edited_evidence": "edited since it was judged",
    "index_incomplete": "not found in an index that is declared incomplete",
}


def _predicate(outcome: DocumentOutcome, graph: Graph, node_ranks: Sequence[NodeRanks], k: int) -> str:
    if outcome.diagnosis in _CIRCUMSTANCES:
        ending = f", and {_cause(outcome, graph, node_ranks, k)}" if outcome.diagnosis == "edited_evidence" else ""
        return f"was {_CIRCUMSTANCES[outcome.diagnosis]}{ending}"
    ending = f"; only {outcome.by} found it" if outcome.diagnosis == "one_lane" else ""
    return _cause(outcome, graph, node_ranks, k) + ending


def _cause(outcome: DocumentOutcome, graph: Graph, node_ranks: Sequence[NodeRanks], k: int) -> str:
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


def headline(
    found: Sequence[DocumentOutcome], graph: Graph, node_ranks: Sequence[NodeRanks], k: int, error: str | None
) -> str:
    """One sentence on all the relevant documents of a search."""
    if error is not None:
        at = next((f" in {outcome.at}" for outcome in found if outcome.at), "")
        return ended(f"This search failed{at}: {error}")
    if not found:
        final = graph.result.ranking
        returned = (
            f"returned {counted(len(final.ids) + final.omitted, 'document')}" if final else "has no final ranking"
        )
        return f"This search {returned}, and no document is judged relevant to it."
    if len(found) == 1:
        return f"The one relevant document, {found[0].id}, {_predicate(found[0], graph, node_ranks, k)}."
    misses = Counter(miss(outcome, graph, k) for outcome in found if outcome.cause != "delivered")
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


def miss(outcome: DocumentOutcome, graph: Graph, k: int) -> str:
    """Why a document is not in the top k, in words that are the same for all that share its outcome."""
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
