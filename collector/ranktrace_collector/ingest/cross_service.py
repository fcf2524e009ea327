"""One search out of the parts that several services recorded. A part's calls go inside the call that asked for it.

Joining changes names and wiring, and no list. So lists stay packed, but for the few that may be on both sides.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ranktrace.internal import (
    ANSWERS,
    MAX_CALLS,
    PIPELINE,
    REQUESTS,
    Argument,
    Input,
    Wiring,
    encode_wiring,
    equal_list,
    names_query,
)
from ranktrace_collector.ingest.lineage import (
    MAX_CACHED_WIRING,
    Decoded,
    PackedList,
    WireError,
    decode_object,
    decode_wiring,
)
from ranktrace_collector.ingest.request import Envelope

_MAX_HOPS = 32

Span = tuple[Decoded, Envelope]


@dataclass(slots=True, eq=False)
class _Call:
    """A span as it came, and what it is in the search so far."""

    lineage: Decoded
    envelope: Envelope
    position: int
    name: str
    wiring: Wiring


class _Part:
    """One service's record of a search. The parts that it asked for are put into it."""

    def __init__(self, spans: list[Span]) -> None:
        spans.sort(key=lambda span: span[0].position)
        self.calls = [
            _Call(span, around, span.position, span.name, decode_wiring(span.wiring)) for span, around in spans
        ]
        self.root = self.calls.pop(0) if self.calls[0].position == PIPELINE else None
        last = self.root or self.calls[-1]
        self.lineage, self.envelope = last.lineage, last.envelope
        reached = max([max(span.position, span.parent) for span, _ in spans])
        self.expected = max(self.lineage.operators or 0, reached + 1)
        self.labels: dict[str, Any] = json.loads(self.lineage.labels) if self.lineage.labels else {}
        self.documents = self.lineage.documents
        self.link = self.labels.pop(ANSWERS, None)
        listed = self.labels.pop(REQUESTS, None)
        self.requests: list[list[Any]] = [
            request
            for request in (listed if type(listed) is list and self.whole else ())
            if type(request) is list and list(map(type, request)) == [str, str, int]
        ]
        """For each: its link, the name of the call that made it or none for the pipeline, and when."""

    @property
    def whole(self) -> bool:
        return self.root is not None and len(self.calls) == self.expected

    @property
    def closed(self) -> bool:
        """Its calls are numbered without a gap, and none is inside one that is missing."""
        count = len(self.calls)
        return self.root is not None and all(c.position < count > c.wiring.parent for c in self.calls)


def joined(spans: Iterable[Span]) -> Iterator[tuple[list[Span], set[str]]]:
    """Each search's spans, with the ids of its parts. A part whose caller is not here stands alone."""
    by_trace = defaultdict(list)
    for span in spans:
        by_trace[span[0].trace].append(span)
    parts = [_Part(by_trace[trace]) for trace in sorted(by_trace)]
    asked = {link for part in parts for link, _, _ in part.requests}
    answers: dict[str, list[_Part]] = defaultdict(list)
    callers: list[_Part] = []
    for part in parts:
        (answers[part.link] if type(part.link) is str and part.link in asked else callers).append(part)
    for search in callers:
        members: set[str] = set()
        made = _spans(_with_parts(search, answers, members, _MAX_HOPS))
        # Otherwise senders could make these caches hold gigabytes.
        if any(len(span.wiring) > MAX_CACHED_WIRING for trace in members for span, _ in by_trace[trace]):
            for cached in (_moved, _remote, _checked, encode_wiring):
                cached.cache_clear()
        yield made, members


def _with_parts(search: _Part, answers: dict[str, list[_Part]], members: set[str], hops: int) -> _Part:
    members.add(search.lineage.trace)
    missing = 0
    for link, name, time_ns in sorted(search.requests, key=lambda request: request[2]):
        parts = [_with_parts(part, answers, members, hops - 1) for part in answers.pop(link, ())] if hops else []
        missing += not parts
        for part in parts:
            if len(search.calls) + len(part.calls) < MAX_CALLS and part.closed:
                _insert(search, part, name, time_ns)
                missing += not part.whole
            else:
                missing += 1
    # How many calls a missing part made is unknown; one is enough to show the gap.
    search.expected = min(MAX_CALLS, search.expected + missing)
    return search


def _insert(search: _Part, part: _Part, name: str, time_ns: int) -> None:
    """Only the caller's clock is read, so the services' clocks need not agree."""
    root, own, size = search.root, search.calls, len(part.calls)
    assert root is not None
    local = [call for call in own if "remote" not in call.wiring.flags]
    caller = next((call for call in local if call.name == name), root)
    at = next((call.position for call in local if call.envelope.end_ns > time_ns or call is caller), len(own))
    # Replay checks the caller's arguments. The request can hold more than those only if the caller saw lists too.
    opaque = caller is root or bool(caller.wiring.inputs) or any(call.wiring.parent == caller.position for call in own)
    ours, theirs = search.lineage, part.lineage
    same_query = bool(ours.query_intact and theirs.query_intact and ours.query == theirs.query)
    counts: dict[str, int] = defaultdict(int)
    for call in own:
        counts[call.name.partition("#")[0]] += 1
        after = call.wiring.after
        later = after > at or (call.position >= at and call.envelope.start_ns >= time_ns)
        call.wiring = _moved(call.wiring, at, size, max(after, at) + size if later else after)
        call.position += size * (call.position >= at)
    root.wiring = _moved(root.wiring, at, size, len(own) + size)
    service = part.envelope.service.replace("#", "_")
    for call in part.calls:
        operator = call.name.partition("#")[0]
        operator = operator if "remote" in call.wiring.flags else f"{service}:{operator}"
        counts[operator] += 1
        call.name = operator + (f"#{n}" if (n := counts[operator]) > 1 else "")
        call.wiring = _remote(call.wiring, at, caller.position, opaque, same_query)
        call.position += at
    search.calls = [*own[:at], *part.calls, *own[at:]]
    _rewire([*own, root], part.calls, search.calls)
    _rewire(part.calls, own, search.calls)
    if caller.lineage.output is not None and (nested := [c for c in part.calls if c.wiring.parent == caller.position]):
        answered = caller is root and any("answer" in call.wiring.flags for call in own)
        if not answered:
            result = caller.wiring.result or Input("return", "untraced", (), caller.wiring.shape)
            caller.wiring = caller.wiring._replace(result=_matched(result, caller.lineage.output, nested))
    search.expected += size
    search.documents = _documents(search.documents, part.documents)
    if part.labels:
        others = services if type(services := search.labels.get("services")) is dict else {}
        search.labels["services"] = {**others, part.envelope.service: part.labels}


def _documents(ours: str | None, theirs: str | None) -> str | None:
    """One service may have seen a chunk's parent, and the other its text."""
    if not (ours and theirs):
        return ours or theirs
    first, second = json.loads(theirs), json.loads(ours)
    return _json({id: {**first.get(id, {}), **second.get(id, {})} for id in (*first, *second)})


def _json(fields: Mapping[str, Any]) -> str | None:
    return json.dumps(fields) if fields else None


@lru_cache(maxsize=1024)
def _moved(wiring: Wiring, at: int, by: int, after: int) -> Wiring:
    """Once the calls from `at` on have moved down. Wiring seldom differs between searches."""

    def place(position: int) -> int:
        return position + by * (position >= at)

    def moved(edge: Any) -> Any:
        return edge and edge._replace(sources=tuple(map(place, edge.sources)))

    return wiring._replace(
        parent=place(wiring.parent),
        after=after,
        inputs=tuple(map(moved, wiring.inputs)),
        arguments=tuple(map(moved, wiring.arguments)),
        result=moved(wiring.result),
    )


@lru_cache(maxsize=1024)
def _remote(wiring: Wiring, at: int, caller: int, opaque: bool, same_query: bool) -> Wiring:
    """Of a call of a part that begins `at` a position."""
    moved = _moved(wiring, 0, at, at + wiring.after)
    return moved._replace(
        parent=caller if wiring.parent == PIPELINE else moved.parent,
        arguments=tuple(_sent(each, same_query) if opaque else each for each in moved.arguments),
        flags=tuple(flag for flag in dict.fromkeys((*wiring.flags, "remote")) if flag != "answer"),
    )


def _sent(argument: Argument, same_query: bool) -> Argument:
    """An argument of the remote pipeline, which the caller may have worked out from any result that it had."""
    if PIPELINE not in argument.sources or (same_query and names_query(argument.name)):
        return argument
    known = argument.faithful and argument.value is not None
    return Argument(argument.name, "elsewhere", argument.value, (), known, not known)


def _rewire(side: list[_Call], across: list[_Call], calls: list[_Call]) -> None:
    """A list that matched nothing in its own process may equal one on the other side."""
    for call in side:
        for slot, edge in enumerate(call.wiring.inputs):
            if edge.match in ("same", "unreadable"):
                continue
            wiring, sent = call.wiring, call.lineage.inputs
            given = calls[edge.sources[-1]].lineage.output if edge.match == "copy" else sent and sent[slot]
            scopes = [wiring.parent]
            while scopes[-1] != PIPELINE:
                scopes.append(calls[scopes[-1]].wiring.parent)
            earlier = [other for other in across if other.position < wiring.after and other.wiring.parent in scopes]
            if given and (found := _matched(edge, given, earlier)) != edge:
                call.wiring = wiring._replace(inputs=(*wiring.inputs[:slot], found, *wiring.inputs[slot + 1 :]))
                # An input equal to its source's output is not kept twice.
                if sent and found.match == "copy":
                    kept = [None if place == slot else each for place, each in enumerate(sent)]
                    call.lineage = call.lineage._replace(inputs=kept if any(kept) else None)


def _matched(edge: Input, given: PackedList, others: list[_Call]) -> Input:
    """No one process saw both ends, so only lists that are known in full are matched."""
    if edge.match in ("same", "unreadable") or not given.complete:
        return edge
    outputs = {
        call.position: output.unpacked()
        for call in others
        if (output := call.lineage.output) and output.ids == given.ids and output.complete
    }
    found = equal_list(edge.argument, given.unpacked(), edge.shape, outputs) if outputs else None
    if found is None or edge.match == "untraced":
        return found or edge
    # A remote filter that dropped nothing returns a list equal to the one that it was sent.
    if found.match == edge.match:
        return edge._replace(sources=tuple(sorted({*edge.sources, *found.sources})))
    return found if found.match == "copy" else edge


def _spans(search: _Part) -> list[Span]:
    """A span that joining took past a limit of the format is left out, as one that was sent so would be."""
    spans, own, (service, otel_trace_id, *_) = [], search.lineage, search.envelope
    for call in (*search.calls, search.root) if search.root else search.calls:
        was = call.lineage
        try:
            wiring = _checked(call.wiring)
            if call is search.root and (labels := _json(search.labels)):
                decode_object(labels, "labels")
        except WireError:
            continue
        lineage = was._replace(
            trace=own.trace,
            pipeline=own.pipeline,
            run=own.run,
            query_id=own.query_id,
            position=call.position,
            parent=call.wiring.parent,
            name=call.name,
            wiring=wiring,
        )
        size = call.envelope.size + len(wiring) - len(was.wiring)
        if call is search.root:
            lineage = lineage._replace(operators=search.expected, labels=labels, documents=search.documents)
            size += len(search.documents or "") - len(was.documents or "")
        spans.append((lineage, Envelope._make((service, otel_trace_id, *call.envelope[2:-1], size))))
    return spans


@lru_cache(maxsize=1024)
def _checked(wiring: Wiring) -> str:
    decode_wiring(text := encode_wiring(wiring))
    return text
