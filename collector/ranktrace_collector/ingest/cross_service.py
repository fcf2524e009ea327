"""One search out of the parts that several services recorded. A part's calls go inside the call that asked for it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ranktrace.internal import (
    ANSWERS,
    MAX_CALLS,
    PIPELINE,
    REQUESTS,
    Argument,
    Call,
    Input,
    Ranking,
    Trace,
    equal_list,
    names_query,
)

_MAX_HOPS = 32


def edge_from(argument: str, ranking: Ranking, shape: str, earlier: Iterable[Call]) -> Input | None:
    """No one process saw both ends, so only lists that are known in full are matched."""
    outputs = {call.position: call.output for call in earlier if call.output and call.output.complete}
    return equal_list(argument, ranking, shape, outputs) if ranking.complete else None


def joined(traces: Sequence[Trace]) -> Iterator[tuple[Trace, set[str]]]:
    """Each search with the ids of its parts. A part whose caller is not here stands alone."""
    asked = {link for trace in traces for link, _, _ in _requests(trace)}
    answers: dict[str, list[Trace]] = defaultdict(list)
    callers: list[Trace] = []
    for trace in traces:
        link = (trace.labels or {}).get(ANSWERS)
        (answers[link] if type(link) is str and link in asked else callers).append(trace)
    for trace in callers:
        members: set[str] = set()
        yield _with_parts(trace, answers, members, _MAX_HOPS), members


def _requests(trace: Trace) -> list[tuple[str, str, int]]:
    """For each: its link, the name of the call that made it or none for the pipeline, and when."""
    listed = (trace.labels or {}).get(REQUESTS) if trace.whole else None
    return [
        tuple(request)
        for request in (listed if type(listed) is list else ())
        if type(request) is list and list(map(type, request)) == [str, str, int]
    ]


def _with_parts(trace: Trace, answers: dict[str, list[Trace]], members: set[str], hops: int) -> Trace:
    members.add(trace.id)
    requests = sorted(_requests(trace), key=lambda request: request[2])
    labels = {key: value for key, value in (trace.labels or {}).items() if key not in (ANSWERS, REQUESTS)}
    trace, missing = trace._replace(labels=labels or None), 0
    for link, name, time_ns in requests:
        parts = [_with_parts(part, answers, members, hops - 1) for part in answers.pop(link, ())] if hops else []
        missing += not parts
        for part in parts:
            fits = len(trace.calls) + len(part.calls) < MAX_CALLS
            numbered = all(call.position == position for position, call in enumerate(part.calls))
            if fits and numbered and _closed(part) and _closed(trace):
                trace = _inserted(trace, part, name, time_ns)
                missing += not part.whole
            else:
                missing += 1
    # How many calls a missing part made is unknown; one is enough to show the gap.
    return trace._replace(expected=min(MAX_CALLS, trace.expected + missing))


def _closed(trace: Trace) -> bool:
    return trace.root is not None and all(call.wiring.parent < len(trace.calls) for call in trace.calls)


def _inserted(trace: Trace, part: Trace, name: str, time_ns: int) -> Trace:
    """Only the caller's clock is read, so the services' clocks need not agree."""
    assert trace.root is not None
    local = [call for call in trace.calls if "remote" not in call.wiring.flags]
    caller = next((call for call in local if call.name == name), trace.root)
    at = min((call.position for call in local if call.end_ns > time_ns or call is caller), default=len(trace.calls))
    size = len(part.calls)
    own = {position: position + size * (position >= at) for position in range(len(trace.calls))} | {PIPELINE: PIPELINE}
    theirs = {position: at + position for position in range(size)} | {PIPELINE: PIPELINE}
    # Replay checks the caller's arguments. The request can hold more than those only if the caller saw lists too.
    encloses = any(call.wiring.parent == caller.position for call in trace.calls)
    opaque = caller is trace.root or bool(caller.received) or encloses
    same_query = part.query_intact and trace.query_intact and part.query == trace.query
    counts = Counter(call.operator for call in trace.calls)
    remote = []
    for call in part.calls:
        moved = _moved(call, theirs, at + call.wiring.after)
        wiring = moved.wiring._replace(
            parent=own[caller.position] if call.wiring.parent == PIPELINE else moved.wiring.parent,
            arguments=tuple(_sent(each, same_query) if opaque else each for each in moved.wiring.arguments),
            flags=tuple(flag for flag in dict.fromkeys((*call.wiring.flags, "remote")) if flag != "answer"),
        )
        operator = (
            call.operator if "remote" in call.wiring.flags else f"{part.service.replace('#', '_')}:{call.operator}"
        )
        counts[operator] += 1
        remote.append(moved._replace(name=operator + (f"#{n}" if (n := counts[operator]) > 1 else ""), wiring=wiring))
    calls = []
    for call in trace.calls:
        later = call.wiring.after > at or (call.position >= at and call.start_ns >= time_ns)
        calls.append(_moved(call, own, max(call.wiring.after, at) + size if later else call.wiring.after))
    calls[at:at] = remote
    root = _moved(trace.root, own, len(calls))
    fresh = range(at, at + size)
    *calls, root = [_rewired(call, calls, fresh) for call in (*calls, root)]
    return trace._replace(
        root=root,
        calls=tuple(calls),
        expected=trace.expected + size,
        labels=_labels(trace.labels or {}, part) or None,
        documents=_documents(trace.documents or {}, part.documents or {}) or None,
    )


def _documents(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """One service may have seen a chunk's parent, and the other its text."""
    return {id: {**theirs.get(id, {}), **ours.get(id, {})} for id in (*theirs, *ours)}


def _labels(labels: Mapping[str, Any], part: Trace) -> Mapping[str, Any]:
    services = labels.get("services")
    others = services if type(services) is dict else {}
    return {**labels, "services": {**others, part.service: part.labels}} if part.labels else labels


def _sent(argument: Argument, same_query: bool) -> Argument:
    """An argument of the remote pipeline, which the caller may have worked out from any result that it had."""
    if PIPELINE not in argument.sources or (same_query and names_query(argument.name)):
        return argument
    known = argument.faithful and argument.value is not None
    return Argument(argument.name, "elsewhere", argument.value, (), known, not known)


def _moved(call: Call, places: Mapping[int, int], after: int) -> Call:
    def moved(edge: Any) -> Any:
        return edge and edge._replace(sources=tuple(places[source] for source in edge.sources))

    wiring = call.wiring
    return call._replace(
        position=places[call.position],
        wiring=wiring._replace(
            parent=places[wiring.parent],
            after=after,
            inputs=tuple(map(moved, wiring.inputs)),
            arguments=tuple(map(moved, wiring.arguments)),
            result=moved(wiring.result),
        ),
    )


def _rewired(call: Call, calls: list[Call], fresh: range) -> Call:
    """A list that matched nothing in its own process may equal one on the other side."""
    wiring, scopes = call.wiring, [call.wiring.parent]
    while scopes[-1] != PIPELINE:
        scopes.append(calls[scopes[-1]].wiring.parent)
    across = [other for other in calls if (other.position in fresh) != (call.position in fresh)]
    earlier = [other for other in across if other.position < wiring.after and other.wiring.parent in scopes]
    inputs = tuple(_matched(edge, given, earlier) for edge, given in zip(wiring.inputs, call.received, strict=True))
    result = wiring.result
    if call.output is not None and (nested := [other for other in across if other.wiring.parent == call.position]):
        answered = call.position == PIPELINE and any("answer" in other.wiring.flags for other in calls)
        if not answered:
            result = _matched(result or Input("return", "untraced", (), wiring.shape), call.output, nested)
    return call._replace(wiring=wiring._replace(inputs=inputs, result=result))


def _matched(edge: Input, ranking: Ranking | None, others: list[Call]) -> Input:
    if ranking is None or edge.match in ("same", "unreadable"):
        return edge
    found = edge_from(edge.argument, ranking, edge.shape, others)
    if found is None or edge.match == "untraced":
        return found or edge
    # A remote filter that dropped nothing returns a list equal to the one that it was sent.
    if found.match == edge.match:
        return edge._replace(sources=tuple(sorted({*edge.sources, *found.sources})))
    return found if found.match == "copy" else edge
