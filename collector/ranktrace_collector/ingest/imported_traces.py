"""The searches in one OpenTelemetry trace. The result depends on which spans are here, not on how they came."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from ranktrace.internal import KINDS, MAX_CALLS, PIPELINE, UNAVAILABLE, Call, Input, Ranking, Trace, Wiring, equal_list
from ranktrace_collector.ingest.imported_spans import BOUNDARY, CHAIN, PLAIN, STORE, ImportedSpan, agree, fuller
from ranktrace_collector.ingest.request import Envelope

_SHAPE = "list:document"
_MAX_DEPTH = 100
_FINDERS = ("retrieve", STORE)


@dataclass(eq=False)
class _SpanNode:
    content: ImportedSpan
    envelope: Envelope
    children: list[_SpanNode] = field(default_factory=list)


def searches(received: Iterable[tuple[ImportedSpan, Envelope]]) -> Iterator[Trace]:
    ordered = sorted(received, key=lambda pair: (pair[1].end_ns, pair[1].start_ns, pair[1].span_id))
    spans = {envelope.span_id: _SpanNode(content, envelope) for content, envelope in ordered}
    roots: dict[int, list[_SpanNode]] = defaultdict(list)
    for span in spans.values():
        parent = span.envelope.parent_span_id
        (spans[parent].children if parent in spans else roots[parent]).append(span)
    # Spans that name each other as parents hang from no root, and are never reached.
    waiting = [(siblings, bool(parent) and not siblings[0].content.remote_parent) for parent, siblings in roots.items()]
    while waiting:
        siblings, orphaned = waiting.pop()
        tops = []
        for span in siblings:
            if span.content.role in (PLAIN, BOUNDARY):
                waiting.append((span.children, False))
            else:
                search = _ImportedSearch(span)
                waiting += [(boundary.children, False) for boundary in search.boundaries]
                tops += [search] if search.operators else []
        for group in [tops] if orphaned and tops else _reranked_together(tops):
            # A chain that only passes documents along has searched nothing.
            if any(span.content.role in (*_FINDERS, "rerank") for search in group for span in search.operators):
                yield _trace(group, orphaned)


class _ImportedSearch:
    """What lies under one outermost span of a framework."""

    def __init__(self, top: _SpanNode) -> None:
        self.top = top
        self.chains: list[_SpanNode] = []
        """Those outside every operator."""
        self.boundaries: list[_SpanNode] = []
        self.too_deep = False
        self.operators = self._operators(top, 0, inside=False)
        """The outermost. Their children are operators too."""

    def _operators(self, span: _SpanNode, depth: int, *, inside: bool) -> list[_SpanNode]:
        content, children = _merged(span)
        if content.role == BOUNDARY:
            self.boundaries += [] if inside else [span]
            return []
        self.too_deep |= depth > _MAX_DEPTH
        if depth > _MAX_DEPTH or (content.role == STORE and inside):
            return []
        named = content.role in (*_FINDERS, "rerank")
        nested = [found for child in children for found in self._operators(child, depth + 1, inside=inside or named)]
        if named or (content.role in KINDS and not nested):
            return [_SpanNode(content, span.envelope, nested)]
        if content.role != PLAIN and not inside:
            self.chains.append(_SpanNode(content._replace(role=CHAIN), span.envelope))
        return nested


def _merged(span: _SpanNode) -> tuple[ImportedSpan, list[_SpanNode]]:
    """LlamaIndex makes one span for `retrieve` and another for the `_retrieve` in it, which no limit cuts."""
    content, children = span.content, span.children
    component, _, method = content.name.rpartition(".")
    if len(children) == 1 and component and children[0].content.role == content.role:
        inner = children[0].content
        if inner.name.endswith(f"._{method}"):
            name = f"{inner.name.rpartition('.')[0]}.{method}"
            output = None if content.error else fuller(content.output, inner.output)
            content = content._replace(name=name, output=output, inputs=content.inputs or inner.inputs)
            if content.query is None:
                content = content._replace(query=inner.query, query_intact=inner.query_intact)
            children = children[0].children
    return content, children


def _reranked_together(tops: list[_ImportedSearch]) -> Iterator[list[_ImportedSearch]]:
    """With no chain around them, a reranker is of one search with the retrievals just before it."""
    groups: list[list[_ImportedSearch]] = []
    for search in tops:
        if not groups or (_reranks(groups[-1][-1]) and not _reranks(search)):
            groups.append([])
        groups[-1].append(search)
    for group in groups:
        yield from [group] if _reranks(group[-1]) else ([search] for search in group)


def _reranks(search: _ImportedSearch) -> bool:
    return search.operators[0].content.role not in _FINDERS


def _component(name: str) -> str:
    """`BM25Retriever.run` is the class's name and a method's."""
    component, _, method = name.rpartition(".")
    return component if component[:1].isupper() and method.isidentifier() and method.islower() else name


def _trace(group: list[_ImportedSearch], orphaned: bool) -> Trace:
    first, last = min((search.top.envelope for search in group), key=lambda e: e.start_ns), group[-1].top
    operators = [span for search in group for span in search.operators]
    calls = _CallNumbering(operators)
    final = None if orphaned or last.content.error else _final(group, operators, calls)
    result = final and _edge("return", final, [calls.outermost])
    wiring = Wiring(after=len(calls.made), result=result, shape=_SHAPE, flags=("imported",))
    name = _component(last.content.name)
    times = first.start_ns, last.envelope.end_ns, last.envelope.span_id, last.envelope.parent_span_id
    root = Call(PIPELINE, name, "pipeline", wiring, (), final, None, None, last.content.error, *times)
    asked = min(calls.spans, key=lambda span: (span.content.query is None, span.envelope.start_ns)).content
    digest = hashlib.blake2b(f"{first.otel_trace_id}{first.span_id}".encode(), digest_size=10).hexdigest()
    missing = orphaned or len(calls.spans) >= MAX_CALLS or any(search.too_deep for search in group)
    return Trace(
        f"{first.start_ns // 1_000_000:012x}{digest}",
        first.otel_trace_id,
        last.envelope.service,
        name,
        root,
        tuple(calls.made),
        len(calls.made) + missing,
        asked.query,
        asked.query_intact,
        {"imported": asked.convention},
    )


def _final(group: list[_ImportedSearch], operators: list[_SpanNode], calls: _CallNumbering) -> Ranking | None:
    """The last list that a chain returned or was given once the operators were done; else the one that is left."""
    done = max(span.envelope.end_ns for span in operators)
    for chain in reversed([chain for search in group for chain in search.chains if chain.envelope.end_ns >= done]):
        if chain.content.output is not None:
            return chain.content.output
        if chain.envelope.start_ns >= done and len(given := list(filter(None, chain.content.inputs))) == 1:
            return given[0]
    spare = list(calls.outermost.spare.values())
    # A reranker whose input is unknown has been given something, and is the end of the line.
    return calls.last.output if calls.last and (len(spare) == 1 or (spare and spare[-1].wiring.inputs)) else None


class _Siblings:
    """The calls so far that have one parent, kept so that a list finds its source without a look at each."""

    def __init__(self) -> None:
        self.outputs: dict[tuple[str, ...], dict[int, Ranking]] = defaultdict(dict)
        """Those that are known in full, by their ids and then by position."""
        self.spare: dict[int, Call] = {}
        """The calls that did not fail, and whose output nothing has been given."""
        self.cut: dict[str, dict[int, Ranking]] = defaultdict(dict)
        """The spare outputs that are known in part, by their first id and then by position."""

    def add(self, call: Call) -> None:
        output = call.output
        if output and output.complete:
            self.outputs[tuple(output.ids)][call.position] = output
        if call.error is None:
            self.spare[call.position] = call
            if output and output.ids and not output.complete:
                self.cut[output.ids[0]][call.position] = output

    def take(self, position: int) -> None:
        if (call := self.spare.pop(position, None)) and call.output and call.output.ids:
            self.cut.get(call.output.ids[0], {}).pop(position, None)


class _CallNumbering:
    """Operators as calls: numbered with the nested ones first, named, and joined by their lists."""

    def __init__(self, operators: list[_SpanNode]) -> None:
        self.spans = list(_nested_first(operators))
        self._positions = {span: position for position, span in enumerate(self.spans[: MAX_CALLS - 1])}
        self._names: dict[_SpanNode, str] = {}
        counts: dict[str, int] = defaultdict(int)
        for span in sorted(self._positions, key=lambda span: span.envelope.start_ns):
            counts[name := _component(span.content.name)] += 1
            self._names[span] = name if counts[name] == 1 else f"{name}#{counts[name]}"
        self.made: list[Call] = []
        self.outermost = _Siblings()
        self.last = self._add(operators, PIPELINE, [self.outermost])
        """Of the outermost."""

    def _add(self, spans: list[_SpanNode], parent: int, visible: list[_Siblings]) -> Call | None:
        """They join the last of the `visible`. Gives the last that was added."""
        call = None
        for span in spans:
            content, envelope, after = span.content, span.envelope, len(self.made)
            position = self._positions.get(span, PIPELINE)
            inputs = tuple(_edge(f"inputs[{slot}]", given, visible) for slot, given in enumerate(content.inputs))
            result = None
            if span.children and self._add(span.children, position, [*visible, nested := _Siblings()]):
                result = content.output and _edge("return", content.output, [nested])
            if position == PIPELINE:
                break
            for source in (source for edge in inputs for source in edge.sources):
                for siblings in visible:
                    siblings.take(source)
            wiring = Wiring(parent, after, inputs, (), result, _SHAPE)
            kind = "retrieve" if content.role == STORE else content.role
            times = envelope.start_ns, envelope.end_ns, envelope.span_id, envelope.parent_span_id
            lists = content.inputs, content.output, None
            call = Call(position, self._names[span], kind, wiring, *lists, None, content.error, *times)
            visible[-1].add(call)
            self.made.append(call)
        return call


def _edge(argument: str, ranking: Ranking | None, visible: list[_Siblings]) -> Input:
    if ranking is None:
        return Input(argument, "unreadable", (), "")
    if ranking.complete:
        ids = tuple(ranking.ids)
        outputs = {at: output for siblings in visible for at, output in siblings.outputs.get(ids, {}).items()}
        if equal := equal_list(argument, ranking, _SHAPE, outputs):
            return equal
    # A cut list may begin with one lane and go on with another, so it is matched only where there is no other.
    if sum(len(siblings.spare) for siblings in visible) == 1:
        (source,) = (call for siblings in visible for call in siblings.spare.values())
        unknown = source.output is None or not source.output.complete
        # Otherwise an untraced step would be blamed for what an operator whose output is unknown may have dropped.
        if agree(ranking, source.output) or (unknown and source.wiring.inputs):
            return Input(argument, "rescored", (source.position,), _SHAPE)
    elif ranking.complete and ranking.ids and argument != "return":
        groups = (siblings.cut.get(first, {}) for siblings in visible for first in {ranking.ids[0], UNAVAILABLE})
        agreeing = (at for group in groups for at, output in group.items() if agree(ranking, output))
        if len(alike := tuple(islice(agreeing, 2))) == 1:
            return Input(argument, "rescored", alike, _SHAPE)
    return Input(argument, "untraced", (), _SHAPE)


def _nested_first(spans: list[_SpanNode]) -> Iterator[_SpanNode]:
    for span in spans:
        yield from _nested_first(span.children)
        yield span
