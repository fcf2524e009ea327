"""Whether operators raise."""

from __future__ import annotations

import re

from ranktrace_evaluation.findings.operators import Evidence, Operator, SampledNode, commonest, fault_if
from ranktrace_evaluation.formats import shortened

_NOT_THERE = re.compile(r"[\w.]*(KeyError|LookupError|Miss|NotFound|DoesNotExist)")


def _raised(operator: Operator, *, hidden: bool) -> list[SampledNode]:
    """Its calls in which an error began, in the searches that returned a result or in those that did not."""
    return [
        each
        for each in operator.nodes
        if each.node.error is not None and (root := each.search.trace.root) and hidden == (root.error is None)
        if not any(peer.node.parent == each.node.name and peer.node.error for peer in operator.peers[each.search])
    ]


def _is_regular(seen: list[SampledNode], operator: Operator) -> bool:
    """Any service times out now and then."""
    searches = len({each.search for each in seen})
    return (
        searches == len(operator.searches)
        or searches >= max(3, 0.03 * len(operator.nodes))
        or operator.often(seen, operator.nodes, 0.03)
    )


def _cause(seen: list[SampledNode]) -> str:
    return shortened(" ".join(commonest(each.node.error for each in seen)[0].split()), 120)


def fails_behind_a_fallback(operator: Operator) -> Evidence | None:
    if not (seen := _raised(operator, hidden=True)):
        return None
    if _is_a_cache_miss(seen, operator):
        return None
    troubled = {each.search for each in seen}
    usual, _ = commonest(_answers(each, operator) for each in operator.nodes if each.search not in troubled)
    lost = [each for each in seen if not _was_retried(each, operator, usual)]
    certain = bool(lost) and _is_regular(lost, operator)
    # Work that is no longer needed is cancelled, as when the faster of two lanes wins.
    certain &= not all("Cancelled" in (each.node.error or "") for each in lost) or len(lost) == len(operator.nodes)
    if not lost:
        return Evidence(
            "notice", seen, "failed, and then worked when it was tried again,", "each try adds latency", _cause(seen)
        )
    advice = "users get worse results and see no error; fix the cause, and monitor how often the fallback is used"
    return Evidence(fault_if(certain), lost, "failed, and the search went on without it,", advice, _cause(lost))


def _answers(call: SampledNode, operator: Operator) -> int:
    """How many calls of its operator worked in that search."""
    return sum(each.name == call.name and each.node.error is None for each in operator.peers[call.search])


def _was_retried(call: SampledNode, operator: Operator, usual: int | None) -> bool:
    """Whether a later call was asked the same, or made up the number that a search with no failure has."""
    peers = operator.peers[call.search]
    again = [each for each in peers[peers.index(call) :] if each.name == call.name and each.node.error is None]
    if again and usual:
        return _answers(call, operator) >= usual
    return any(
        each.node.call and call.node.call and each.node.call.wiring.arguments == call.node.call.wiring.arguments
        for each in again
    )


def _is_a_cache_miss(seen: list[SampledNode], operator: Operator) -> bool:
    """Whether it says "not there" by raising, and the lanes are searched just when it does."""

    def searched(call: SampledNode) -> bool:
        return any(each.searches and each.name != call.name for each in operator.peers[call.search])

    hits = [each for each in operator.nodes if each.node.error is None]
    misses = all(_NOT_THERE.match(each.node.error or "") and searched(each) for each in seen)
    return operator.kind == "retrieve" and misses and bool(hits) and not any(map(searched, hits))


def fails(operator: Operator) -> Evidence | None:
    # The error that ended the search is the last one.
    seen = [
        each
        for each in _raised(operator, hidden=False)
        if (each.search.trace.root and each.node.error == each.search.trace.root.error)
        or _is_last_to_fail(each, operator)
    ]
    if not seen:
        return None
    advice = "open one of the searches to see what it was given"
    return Evidence(fault_if(_is_regular(seen, operator)), seen, "made the search fail", advice, _cause(seen))


def _is_last_to_fail(call: SampledNode, operator: Operator) -> bool:
    calls = [peer for peer in operator.peers[call.search] if peer.node.call]
    return all(peer.node.error is not None for peer in calls[calls.index(call) :])
