"""The one capture path, behind decorators, `with` blocks and sessions alike."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ranktrace import _health, _held, _settings
from ranktrace._candidates import shapes
from ranktrace._candidates.attributes import computed, is_a
from ranktrace._candidates.fields import contents, parents
from ranktrace._candidates.shapes import Snapshot, Stream
from ranktrace._capture import context, final_ranking, positions, spans
from ranktrace._capture.arguments import SCALARS, as_returned, asked_for, hold, query_in, receive, sort_arguments
from ranktrace._capture.document_text import error_message
from ranktrace._capture.finalize import to_trace
from ranktrace._capture.origin import UNREAD, weakly
from ranktrace._capture.search import RANDOM, ActiveCall, ActiveSearch, Frame, Received, current_frame, running_frame
from ranktrace._capture.spec import Spec
from ranktrace._capture.streams import is_lazy
from ranktrace._lineage import MAX_CALLS, MAX_CANDIDATES, Ranking, Trace
from ranktrace._searches import note_search
from ranktrace._settings import Settings

MAX_DOCUMENTS = 2_000
_NAME_THE_ID = 'Give it, and each step like it, a function such as candidates=lambda hit: (hit["sku"], hit["score"])'


class Recorder(ActiveCall):
    __slots__ = ()

    def begin(self) -> None:
        search = self.search
        if search.tracer is not None and (self.parent is None or search.settings.operator_spans):
            parent = self.parent.span if self.thread and self.parent else None
            self.span = spans.start(search.tracer, self.name, self.spec.kind, search.id, parent)
        self.ready = next(search.clock)
        self.start_ns = time.perf_counter_ns()

    def enter(self) -> Any:
        token = current_frame.set(self)
        return token if self.span is None else (token, spans.attach(self.span))

    def leave(self, token: Any) -> None:
        if self.span is None:
            current_frame.reset(token)
        else:
            current_frame.reset(token[0])
            spans.detach(token[1])

    def returned(self, value: Any) -> Any:
        self.end_ns = time.perf_counter_ns()
        self.output(value)
        self.finish()
        return value

    def output(self, value: Any) -> None:
        search, reader = self.search, self.spec.reader
        self.value = value
        # The pipeline's frame has been left, and with it the memory of how the search's lists were read.
        token = current_frame.set(self) if self.parent is None else None
        try:
            if not self.lists_out:
                self.text = value if type(value) in SCALARS else hold(search, "", value)
                self.shape = "text" if is_a(value, str) else type(value).__name__
                snapshot = None
            elif self.parent is None and (reader is None or id(value) in search.producers):
                self.result = as_returned(self, "return", value) or receive(search, "return", value)
                snapshot = self.result.snapshot
            else:
                if (own := self.asked or reader) is None:
                    snapshot = shapes.read(value)
                else:
                    items, container = shapes.members(value, own)
                    snapshot = shapes.read_members(value, items, container, own)
                    if snapshot and items:
                        self._note_parents(snapshot[0].ids, items)
                if self.lists and self.spec.kind in positions.SELECTING_KINDS:
                    snapshot = self._in_terms_of_input(value, snapshot)
                if self.asked and snapshot and not self.derived:
                    snapshot = self._derive(snapshot[0], positions.POSITIONS)
            if snapshot is None and self.parent is None and search.evaluating:
                # Here ranktrace is the pipeline's caller, and may use the result as any caller does.
                snapshot = shapes.read(value, reader, computed)
            if snapshot is not None:
                self.note_output(*snapshot)
                if reader is not None:
                    search.readers[reader] = type(value)
                self._keep_parents(value)
                if search.settings.redactor.wants_documents and not self.derived:
                    self._keep_documents(shapes.members(value, reader)[0] or (), snapshot[0].ids)
            elif self.lists_out and (self.parent or type(value) not in SCALARS) and not self.derived:
                self._warn_unreadable(type(value).__name__)
        except Exception as error:
            _health.capture_failed(error)
        finally:
            if token is not None:
                current_frame.reset(token)
        if type(value) is not list and is_lazy(value):
            self.value = None
        elif type(value) not in SCALARS:
            self.shared = (key := id(value)) in search.producers
            search.producers[key] = self

    def _in_terms_of_input(self, value: Any, snapshot: Snapshot | None) -> Snapshot | None:
        if snapshot and type(value) is not list and snapshot[1].startswith("response:"):
            self.unsure = self.unsure or positions.holds_other_hits(self, value, snapshot[0])
        if snapshot and self.search.memory and self.spec.kind == "rerank":
            snapshot = positions.with_added_scores(self, snapshot)
        read = snapshot and snapshot[0]
        if not positions.may_lack_ids(self, read) or not (found := positions.readings(self, value, read)):
            return snapshot
        readings, shape, sure = found
        if not sure or self.lists[0].guessed:
            self.readings = readings
        return self._derive(readings[0] if readings else None, shape)

    def _derive(self, ranking: Ranking | None, shape: str) -> Snapshot | None:
        self.derived = True
        positions.note_derived(self, shape)
        return None if ranking is None else (ranking, shape)

    def _keep_parents(self, value: Any) -> None:
        if self.seen is None or self.derived or self.spec.reader is not None:
            return
        given = self.lists[0].snapshot if self.lists and self.spec.kind in positions.SELECTING_KINDS else None
        if not self.seen.ids or (self.result and self.result.source) or (given and self.seen.ids[0] in given[0].ids):
            return  # These chunks have been seen.
        self._note_parents(self.seen.ids, (value if type(value) is list else shapes.members(value)[0]) or ())

    def _note_parents(self, ids: list[str], items: Sequence[Any]) -> None:
        if len(items) == len(ids) and (named := parents(items)):
            positions.keep_parents(self, ids, named)

    def _warn_unreadable(self, shape: str) -> None:
        search = self.search
        if self.parent is None and final_ranking.may_be_elsewhere(search):
            return
        problem = f"ranktrace finds no candidates in the {shape} that {self.name} returned."
        remedy = _NAME_THE_ID if self.spec.reader is None else "Let it return them as a list"
        _health.warn_once(("unreadable", self.spec.kind, self.spec.name, shape), f"{problem} {remedy}.")

    def _keep_documents(self, items: Any, ids: list[str]) -> None:
        documents = self.search.documents
        for identifier, item in zip(ids, items, strict=False):
            if not documents.get(identifier) and len(documents) < MAX_DOCUMENTS:
                documents[identifier] = self.search.settings.redactor.document(*contents(item))

    def yielded(self, item: Any) -> None:
        if self.parent is None:
            self.search.note_sent(item)
        if self.lists_out:
            self.stream = self.stream or Stream(self.spec.reader, self.search.namer)
            for identifier, hit in self.stream.note(item):
                try:
                    named = parents([hit]) or (None if hit is item else parents([item]))
                    if named and named[0] and named[0] != identifier:
                        self.search.parents[identifier] = named[0]
                    if self.search.settings.redactor.wants_documents:
                        self._keep_documents([item], [identifier])
                except Exception as error:
                    _health.capture_failed(error)
        elif is_a(item, str) and len(self.text or ()) < MAX_CANDIDATES:
            self.text = self.text or []
            self.text.append(item)
        self.done = next(self.search.clock)

    def stopped(self, exhausted: bool) -> None:
        self.end_ns = time.perf_counter_ns()
        self.settle_stream(exhausted)
        self.finish(advance=exhausted)

    def streamed(self, exhausted: bool) -> None:
        search = self.search
        search.streamed = search.streamed or self.parent is None
        if not exhausted and self.seen is None and not any(call.spec.kind == "generate" for call in search.calls):
            search.lost_calls += 1  # Its remaining operators never ran.
        self.ended()

    def failed(self, error: BaseException) -> None:
        self.end_ns = time.perf_counter_ns()
        if not isinstance(error, context.Stop):
            root = getattr(self.search, "root", self)
            self.error, self.text = type(error).__name__, None
            with contextlib.suppress(Exception):  # An exception may fail to say what it is.
                arguments = (*self.arguments.items(), *root.arguments.items(), *self.search.history.secrets())
                self.error = self.search.settings.redactor.error(self.error, error_message(self, error), arguments)
        self.finish()

    def ended(self) -> None:
        self.end_ns = time.perf_counter_ns()
        self.finish()

    def finish(self, advance: bool = True) -> None:
        search = self.search
        if advance or not self.done:
            self.done = next(search.clock)
        for received in self.lists:
            # A generator must end when the application lets go of it, so none is kept.
            if received.source is None and is_lazy(received.value):
                received.value = None
        if self.span is not None:
            spans.end(self.span, self.error)
        if self.parent is None and not search.closed:
            _close(search)


def start_search(spec: Spec, bound: Mapping[str, Any], settings: Settings, sampled: bool = True) -> ActiveSearch:
    search = ActiveSearch(spec.name, settings, sampled)
    search.root = root = Recorder(search, spec, None, spec.name)
    root.arguments = admit(search, spec, bound)
    root.begin()
    return search


def start_aside(settings: Settings, deliver: Callable[[Trace], None]) -> ActiveCall:
    """The root of a search that makes no span, and goes nowhere but to `deliver`."""
    search = ActiveSearch("aside", settings, True)
    search.tracer, search.deliver = None, deliver
    search.root = Recorder(search, Spec("pipeline", search.name), None, search.name)
    search.root.begin()
    return search.root


def admit(search: ActiveSearch, spec: Spec, bound: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {
        name: value if type(value) in SCALARS else hold(search, name, value)
        for name, value in ({**spec.defaults, **bound} if spec.defaults else bound).items()
    }
    if search.origin is UNREAD:
        search.origin, search.owner = spec.origin, weakly(bound["self"]) if "self" in bound else None
    if search.query is None:
        search.query = query_in(bound, search.settings.redactor)
    search.values += (search.query, *arguments.values())
    return arguments


def _join(search: ActiveSearch, spec: Spec, bound: Mapping[str, Any]) -> bool:
    """A pipeline called within a search is part of that search. True if it may speak for it."""
    try:
        # Later on, its arguments may be made of results.
        if search.calls:
            search.reported = None
            return False
        admit(search, spec, bound)
        if search.adopting:
            search.name = search.root.name = spec.name
            search.root.spec = Spec("pipeline", spec.name, spec.reader or search.root.spec.reader)
    except Exception as error:
        _health.capture_failed(error)
    adopted, search.adopting = search.adopting, False
    return adopted


def _close(search: ActiveSearch) -> None:
    search.closed = True
    settings = search.settings
    # The final ranking may yet be read out of the pipeline's reply, and needs the ids that the other lists got.
    token = current_frame.set(search.root) if search.namer else None
    try:
        if search.deliver is not None:
            search.deliver(to_trace(search))
        elif settings.submit is not None and (search.sampled or _worth_keeping(search)):
            trace = to_trace(search)
            _health.count("recorded")
            note_search(trace)
            if search.insides:
                _held.hold(trace, [(call.position, inside) for call, inside in search.insides], settings.submit)
            else:
                settings.submit(trace)
        else:
            _health.count("sampled_out")
            note_search(None)
    except Exception as error:
        lose_search(error)
    finally:
        if token is not None:
            current_frame.reset(token)
        # Calls and their search refer to each other. Let go of the application's objects without waiting for a
        # collection.
        for call in (*search.calls, search.root) if search.threads else ():  # A thread may keep its call for good.
            call.value, call.lists, call.arguments = None, [], {}
        search.calls, search.derived, search.derived_by_id, search.producers, search.values = [], [], {}, {}, []
        search.root.result = search.sent = None
        search.insides, search.lengths = (), {}
        search.history.clear()
        del search.root


def _worth_keeping(search: ActiveSearch) -> bool:
    settings, root = search.settings, search.root
    if settings.keep_errors and any(call.error is not None for call in (root, *search.calls)):
        return True
    limit = settings.keep_slower_than_ms
    return limit is not None and (root.end_ns - root.start_ns) / 1e6 > limit


def lose_search(error: Exception) -> None:
    _health.count("recorded")
    _health.count("dropped")
    note_search(None)
    _health.capture_failed(error)


def _is_another_search(outer: Frame, spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not context.is_inherited(outer):
        return context.is_left_behind(outer)
    if (search := outer.search) is None:
        return True
    return not search.adopting and query_in(spec.bind(args, kwargs), search.settings.redactor) != search.query


def open_search(spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame:
    """The frame for a call of a pipeline."""
    outer = running_frame()
    if outer is not None and _is_another_search(outer, spec, args, kwargs):
        outer = None
    if context.is_unsampled(outer):
        return context.TRANSPARENT
    if outer is not None and outer.search is not None and not outer.search.closed:
        _join(outer.search, spec, spec.bind(args, kwargs))
        return context.TRANSPARENT
    settings = _settings.settings
    if settings.submit is None:
        note_search(None)
        return context.TRANSPARENT
    sampled = settings.sample_rate >= 1 or RANDOM.random() < settings.sample_rate
    if not (sampled or settings.keep_errors or settings.keep_slower_than_ms is not None):
        _health.count("sampled_out")
        note_search(None)
        return context.Unsampled()
    try:
        return start_search(spec, spec.bind(args, kwargs), settings, sampled).root
    except Exception as error:
        lose_search(error)
        return context.Unsampled()


def open_call(parent: Frame | None, spec: Spec, bound: dict[str, Any]) -> tuple[ActiveCall | None, Mapping[str, Any]]:
    """The frame for a call of an operator, if it is recorded, and any arguments to pass in place of the caller's."""
    if not isinstance(parent, ActiveCall) or parent.search.closed:
        if not context.is_unsampled(parent):
            context.outside_trace(spec.name)
        return None, {}
    search = parent.search
    changes: Mapping[str, Any] = {}
    if search.interceptor is not None:
        changes = search.interceptor.arguments(spec, bound)
        bound.update(changes)
    if len(search.calls) >= MAX_CALLS - 1:
        search.lost_calls += 1
        return None, changes
    number = next(search.counters.setdefault(spec.name, itertools.count(1)))
    call = Recorder(search, spec, parent, spec.name if number == 1 else f"{spec.name}#{number}")
    if search.threads and context.is_inherited(parent):
        call.thread = threading.current_thread()
    try:
        if taps := sort_arguments(call, bound):
            changes = {**changes, **taps}
        if spec.asking_reader is not None:
            call.asked = asked_for(call, bound, spec.asking_reader)
    except Exception as error:
        call.lists = [Received("?", None, None)]
        _health.capture_failed(error)
    search.calls.append(call)
    call.begin()
    return call, changes
