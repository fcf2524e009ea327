"""Which faulty operator a missed document owes its miss to, where the operator that dropped it is only a cut."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ranktrace_evaluation.diagnosis.outcomes import STALE, DocumentOutcome, FollowedSearch
from ranktrace_evaluation.findings.faults import SeenFault

_NOT_FOUND = ("never_retrieved", "one_lane", "cut_by_fusion")


class Suspects(NamedTuple):
    """The operators of one search that a miss may be due to."""

    trace: str = ""
    dropper: str | None = None
    rankers: frozenset[str] = frozenset()
    """Those that had the document, from the last reranker that did onwards."""
    lanes: frozenset[str] = frozenset()
    """The lanes that lacked it, with the rewrites before them."""


def suspects(trace: str, outcome: DocumentOutcome, search: FollowedSearch) -> Suspects:
    if outcome.diagnosis in STALE or outcome.cause not in ("dropped", "below_k", "never_retrieved"):
        return Suspects()
    names = {at.node.name: at.node.operator if at.node.call else at.node.label for at in search.ranks}
    had = [at for at in search.ranks if outcome.id in at.present or outcome.id in at.dropped]
    reranked = [n for n, at in enumerate(had) if at.node.kind == "rerank" and at.node.name in search.graph.delivering]
    rankers = [] if outcome.diagnosis == "filtered" else had[reranked[-1] if reranked else 0 :]
    lacking = [at for at in search.ranks if at.node.kind in ("retrieve", "rewrite") and outcome.id not in at.present]
    return Suspects(
        trace,
        names.get(outcome.operator or ""),
        frozenset(names[at.node.name] for at in rankers),
        frozenset(names[at.node.name] for at in lacking if outcome.diagnosis in _NOT_FOUND),
    )


def blame(miss: Suspects, faults: Sequence[SeenFault], k: int) -> tuple[SeenFault, str] | None:
    """The first fault that bears on it, and the reason for the miss in those terms."""
    for fault in faults:
        name = fault.finding.operator
        if fault.finding.severity != "fault" or not miss.trace or not fault.is_in(miss.trace):
            continue
        faulty = f"{name}, which has a fault ({fault.finding.check})"
        if name == miss.dropper and fault.harm is not None:
            return fault, f"dropped by {faulty}"
        if name in miss.rankers and fault.harm == "order":
            return fault, f"kept out of the top {k} by {faulty}"
        if name in miss.lanes and fault.harm in ("recall", "order"):
            return fault, f"not brought in by {faulty}"
    return None
