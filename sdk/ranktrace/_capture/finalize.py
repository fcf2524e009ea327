"""Turning a finished search into a redacted `Trace`, which holds none of the application's objects."""

from __future__ import annotations

from bisect import bisect_left
from functools import lru_cache
from itertools import islice
from operator import attrgetter

from ranktrace._capture import final_ranking, latency, new_ids, positions, spans
from ranktrace._capture.arguments import Held
from ranktrace._capture.copies import differing_fields
from ranktrace._capture.document_text import may_quote
from ranktrace._capture.origin import Subject
from ranktrace._capture.search import ActiveCall, ActiveSearch, Received
from ranktrace._capture.wiring import Sources, arguments
from ranktrace._lineage import PIPELINE, Argument, Call, Flag, Input, Ranking, Trace, Wiring, build
from ranktrace.rules import first_occurrences, joined, picked

MAX_PARENTS = 10_000
_OWNERS = ("self", "cls")
_DONE = attrgetter("done")


def to_trace(search: ActiveSearch) -> Trace:
    root, redactor = search.root, search.settings.redactor
    builder = _CallBuilder(search)
    built, origins = builder.calls(), [call.spec.origin for call in builder.active]
    query = None if search.query is None else redactor.text(search.query)
    documents = {redactor.identifier(key): document for key, document in search.documents.items() if document}
    if search.parents:
        chunks = list(islice(search.parents.copy().items(), MAX_PARENTS))
        columns = (redactor.ids(list(ids), builder.hashes) for ids in zip(*chunks, strict=True))
        for chunk, parent in zip(*columns, strict=True):
            documents[chunk] = {**documents.get(chunk, {}), "parent": parent}
    trace_id = search.otel_trace_id or (search.outer_span[0] if root.span is None else spans.ids(root.span)[0])
    fields = (
        search.id,
        f"{trace_id or search.random.getrandbits(128):032x}",
        search.settings.service,
        search.name,
        built.pop(),
        tuple(built),
        len(built) + bool(search.lost_calls),
        query,
        query == search.query,
        {**search.settings.labels, **search.labels} or None,
        documents or None,
        None,
        None,
        build(
            Subject, (search.origin, search.owner, origins, differing_fields(search, builder.active), search.components)
        )
        if built
        else None,
    )
    return build(Trace, fields)


class _CallBuilder:
    __slots__ = ("_built", "_callers", "_enclosing", "_redactor", "_safe", "_search", "_sources", "active", "hashes")

    def __init__(self, search: ActiveSearch) -> None:
        self._search, self._redactor = search, search.settings.redactor
        self.active = calls = _in_order(search)
        if search.lengths:
            latency.shorten(search.root, calls, search.lengths)
        self._built: list[Call] = []
        positions.confirm(search, calls)
        new_ids.follow(search, calls)
        self._enclosing: set[ActiveCall | None] = set()
        self._callers: set[ActiveCall | None] | None = None
        ids: list[str] = []
        has_texts = False
        for call in calls:
            self._enclosing.add(call.parent)
            if call.seen is None:
                has_texts = has_texts or not call.lists_out
                continue
            ids += (output := call.seen.ids)
            # Nearly every call shows at once that it returns some of what it was given.
            if output and call.lists and call.spec.kind in positions.SELECTING_KINDS:
                first = call.lists[0].snapshot
                if not (first and output[0] in first[0].ids) and call not in self._enclosing:
                    positions.check_overlap(search, call, output)
        self._sources = Sources(search, calls, has_texts)
        self.hashes: dict[str, str] = {}
        # One look at all the ids together usually shows that none needs hashing.
        self._safe = not self._redactor.redaction.id_key and self._redactor.ids(ids, self.hashes) is ids

    def calls(self) -> list[Call]:
        """By position, and then the pipeline's own."""
        search, calls, built, sources = self._search, self.active, self._built, self._sources
        root, epoch, bits = search.root, search.epoch_ns, search.random.getrandbits
        times = list(map(_DONE, calls))
        answer = final_ranking.choose(search, calls)
        everyone = (*calls, root)
        span_ids = [(call.span and call.span.get_span_context().span_id) or bits(64) or 1 for call in everyone]
        for call in everyone:
            spec, parent = call.spec, call.parent
            after = bisect_left(times, call.ready) if parent else len(calls)
            inputs: tuple[Input, ...] = ()
            received: tuple[Ranking | None, ...] = ()
            if call.lists:
                inputs, received = self._inputs(call, after)
            result, output = None, call.seen
            if call is root and answer is not None:
                result, output = _before_answer(built[answer.position])
            elif call.result and (source := call.result.source) and source.seen is output:
                result = build(Input, ("return", "same", (source.position,), source.shape))
                output = built[source.position].output
            elif output is not None and (call is root or call in self._enclosing):
                returned = Received("return", call.value, (output, call.shape))
                result = sources.of_result(returned, call)
                output = self._ranking(returned, result)
            elif output is not None and not self._safe:
                output = self._redacted(output)
            if call.scores is not None and output is not None:
                output = output._replace(scores=call.scores)
            passed = arguments(call, sources, after)
            text = None if call.text is None else self._text(call, passed)
            if spec.any_keywords:
                passed = tuple([each._replace(name=self._redactor.name(each.name)) for each in passed])
                inputs = tuple([each._replace(argument=self._redactor.name(each.argument)) for each in inputs])
            wiring = _wiring(
                parent.position if parent else PIPELINE,
                after,
                inputs,
                passed,
                result,
                call.shape,
                spec.rule_json,
                spec.flags if call.lists_out and call.end_ns and not call.unsure else _flags(call, answer),
                spec.cost,
                spec.cost_per_candidate,
            )
            fields = (
                call.position,
                call.name,
                spec.kind,
                wiring,
                received,
                output,
                call.cut and self._redacted(call.cut),
                text,
                call.error,
                epoch + call.start_ns,
                epoch + (call.end_ns or root.end_ns),
                span_ids[call.position],
                span_ids[parent.position] if parent else search.outer_span[1],
            )
            built.append(build(Call, fields))
        return built

    def _inputs(self, call: ActiveCall, after: int) -> tuple[tuple[Input, ...], tuple[Ranking | None, ...]]:
        inputs, received = [], []
        for given in call.lists:
            if (source := given.source) is not None and source.position < after and source.seen:
                inputs.append(build(Input, (given.name, "same", (source.position,), source.shape)))
                received.append(self._built[source.position].output)
            else:
                inputs.append(edge := self._sources.of_input(given, call, after))
                received.append(self._ranking(given, edge))
        return tuple(inputs), tuple(received)

    def _ranking(self, received: Received, edge: Input) -> Ranking | None:
        if edge.match == "same" or edge.match == "copy":
            return self._built[edge.sources[-1]].output
        return self._redacted(received.snapshot[0]) if received.snapshot else None

    def _redacted(self, ranking: Ranking) -> Ranking:
        ids = self._redactor.ids(ranking.ids, self.hashes)
        return ranking if ids is ranking.ids else build(Ranking, (ids, *ranking[1:]))

    def _text(self, call: ActiveCall, passed: tuple[Argument, ...]) -> str | None:
        text, search, redactor = call.text, self._search, self._redactor
        if call.spec.kind == "generate" and not (search.evaluating or redactor.redaction.answers):
            return None
        if type(text) is Held:
            listed = type(text.value) in (list, tuple) and all(type(item) is str for item in text.value)
            shown = redactor.text("\n".join(text.value)) if listed else text.json
        else:
            shown = redactor.text(str(text))
        # A live replay compares these texts, and stores none.
        if shown is None or call.spec.kind == "generate" or search.interceptor is not None:
            return shown
        return None if self._could_read_documents(call, passed) and may_quote(search, shown) else shown

    def _could_read_documents(self, call: ActiveCall, passed: tuple[Argument, ...]) -> bool:
        if self._callers is None:  # A call that is left out of the trace may have read them too.
            self._callers = {other.parent for other in self._search.calls}
        if call.lists or call in self._callers:
            return True
        others = [each for each in passed if each.origin in ("elsewhere", "output") and each.name not in _OWNERS]
        if not self._sources.follows_candidates(call, call.done):
            return any(not (each.value or each.faithful) and type(call.arguments[each.name]) is str for each in others)
        return "undeclared" in call.spec.flags or any(each.value is None for each in others)


_wiring = lru_cache(maxsize=256)(Wiring)
"""Searches share them, which leaves the garbage collector fewer objects to visit while traces are queued."""


def _in_order(search: ActiveSearch) -> list[ActiveCall]:
    """The calls in the order they finished, numbered. Other threads may still be running some of them."""
    root, calls = search.root, search.calls[:]
    for call in calls:
        if not (call.end_ns and call.done):
            _abandon(call)
    if search.threads:
        calls = _own_calls(search, calls)
    for call in calls:
        for received in call.lists:
            if received.stream is not None:
                received.snapshot = received.stream.snapshot()
                call.ready = call.done
    calls.sort(key=_DONE)
    for position, call in enumerate(calls):
        call.position = position
        # A call that outlived the operator that started it is not part of that operator's result.
        while call.parent is not None and call.parent is not root and call.parent.done < call.done:
            call.parent = call.parent.parent
    return calls


def _own_calls(search: ActiveSearch, calls: list[ActiveCall]) -> list[ActiveCall]:
    """A thread that outlives the search may be a worker, whose calls count only if they had to do with this one."""
    asked = {search.query, *(call.text for call in calls if type(call.text) is str and not call.thread)}
    used = {id(search.root.value), *(id(given.value) for call in calls if not call.thread for given in call.lists)}
    own: dict[ActiveCall | None, bool] = {search.root: True}
    for call in calls:  # In the order they began, so a call's parent and sources come before it.
        own[call] = own.get(call.parent, False) and (
            not (call.thread and call.thread.is_alive())
            or (call.value is not None and id(call.value) in used)
            or any(type(value) is str and value in asked for value in call.arguments.values())
            or any(own.get(search.producers.get(id(given.value))) for given in call.lists)
        )
    search.lost_calls += not all(own.values())
    return [call for call in calls if own[call]]


def _abandon(call: ActiveCall) -> None:
    """Fix, as they are now, the facts of a call that has not ended."""
    if call.stream is not None or isinstance(call.text, list):
        call.settle_stream(exhausted=False)
    call.done = call.done or next(call.search.clock)


def _before_answer(answer: Call) -> tuple[Input | None, Ranking | None]:
    edges, rankings = answer.wiring.inputs, [ranking for ranking in answer.received if ranking is not None]
    if len(rankings) < len(edges):
        return None, None
    if len(edges) == 1:
        return edges[0]._replace(argument="return") if edges[0].sources else None, rankings[0]
    both = joined(rankings)
    return None, picked(both, first_occurrences(both.ids))._replace(unfinished=both.unfinished)


def _flags(call: ActiveCall, answer: ActiveCall | None) -> tuple[Flag, ...]:
    flags = call.spec.flags
    if not call.end_ns:
        flags += ("unfinished",)
    if call.unsure:
        flags += ("unsure",)
    if call is answer:
        flags += ("answer",)
    if call.spec.kind == "rewrite" and type(call.text) is str and call.text == given_query(call):
        flags += ("echo",)
    return flags


def given_query(call: ActiveCall) -> str | None:
    """The text that a rewrite was given to rewrite."""
    texts = {name: value for name, value in call.arguments.items() if type(value) is str}
    return texts.get("query", next(iter(texts.values()), None))
