"""Where each list of one search came from: by the description of its code, and where that fails by the record."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import islice, product
from operator import attrgetter, or_
from typing import Any, NamedTuple

from ranktrace import rules
from ranktrace.internal import (
    PIPELINE,
    TEXT_KINDS,
    Call,
    Cut,
    Flow,
    Given,
    Input,
    Joined,
    Output,
    Ranking,
    Step,
    Trace,
    Traits,
    build,
    description,
)
from ranktrace_replay import partial_ranking
from ranktrace_replay.inference.explanation import Example
from ranktrace_replay.partial_ranking import Value

ROOT = ""
"""The pipeline's name among its calls."""
RESULT = -1
"""The slot of the list that a call returns from the operators inside it."""
Slot = tuple[str, int]
_MOST_OPTIONS, _MOST_LANES, _REMEMBERED = 64, 8, 512
_POSITION = attrgetter("position")


def edges(call: Call) -> Iterator[tuple[int, Input]]:
    yield from enumerate(call.wiring.inputs)
    if call.wiring.result is not None:
        yield RESULT, call.wiring.result


def name_of(call: Call) -> str:
    return ROOT if call.position == PIPELINE else call.name


def leaves(*flows: Flow) -> list[Flow]:
    return list(dict.fromkeys(each_leaf(flows)))


def each_leaf(flows: Iterable[Flow]) -> Iterator[Flow]:
    kinds = (Output, Given, description.State)
    return (each for flow in flows for each in flow.walk() if isinstance(each, kinds))


def mask(positions: Iterable[int]) -> int:
    """A set of calls, as the bits of a number."""
    return reduce(or_, (1 << position for position in positions), 0)


class Glue(NamedTuple):
    """Code that is not plain, or was not read. What it does with its lanes has to be inferred."""

    lanes: tuple[Flow, ...]
    others: tuple[Flow, ...]
    """What else it uses, such as a text that an operator returned."""
    traits: Traits | None
    where: str


class Feed(NamedTuple):
    """Of one slot. In its flows, an `Output` names a call."""

    frame: str
    """The call whose code makes the list."""
    options: tuple[Flow, ...]
    """Plain ways in which the code may have made it. The record shows which."""
    glue: Glue | None
    recorded: Glue
    """For where the description is missing or wrong."""
    certain: bool = False
    """The record's own edge bears out its one option."""
    may_cut: bool = False
    """A framework copied it."""
    either: tuple[Flow, ...] = ()
    """Beside `glue`: plain ways in which another path makes it."""


class Derived(NamedTuple):
    """An argument that is no list of candidates, and that results have a part in."""

    flows: list[Flow]
    """What it may have been."""
    outputs: int
    states: int
    """Masks with at least the calls whose outputs, and whose state, they name."""
    steps: list[Traits]


@dataclass(frozen=True)
class Frame:
    """The code of the pipeline, or of an operator that encloses others, in one search."""

    branches: tuple[tuple[description.Branch, tuple[Flow, ...]], ...]
    """Each with what it may test."""
    escapes: tuple[tuple[str, list[Flow]], ...]


class Dataflow:
    """It holds no list, and so serves all the searches that are wired alike."""

    def __init__(self, trace: Trace) -> None:
        assert trace.root is not None
        calls, code = trace.calls, trace.root.wiring.code
        self._calls, self._size = calls, len(calls)
        self.description = found = description.from_json(code) if code else None
        self.traits = dict(found.traits) if found else {}
        self.positions = {call.name: call.position for call in calls}
        self.graph = frozenset(self.positions)
        self.frames: dict[str, Frame] = {}
        """Those that are described."""
        self.feeds: dict[Slot, Feed] = {}
        self.arguments: dict[str, dict[str, Derived]] = {}
        """For each call that a description names: those of its other arguments that results have a part in."""
        self.vouched: set[str] = set()
        """The calls that a framework made."""
        self.sources: dict[int, set[int]] = {}
        """The calls whose objects each call may have been given."""
        self.within: dict[int, list[int]] = {PIPELINE: []}
        """The calls that ran directly inside the pipeline, and inside each call that has any."""
        for call in calls:
            self.within.setdefault(call.wiring.parent, []).append(call.position)
        bodies = {body.name: body for body in found.bodies} if found else {}
        for owner in (trace.root, *calls):
            if owner.position in self.within:
                within = [calls[position] for position in self.within[owner.position]]
                body = bodies.get(ROOT if owner is trace.root else owner.operator)
                self._add_frame(owner, within, body if body and _accounts_for(body, within) else None)
        self.peers = (self.graph, frozenset(self.frames))
        """Shared by searches whose feeds can be compared. With no description, the same code has other feeds."""
        self._calls = ()

    @cached_property
    def kin(self) -> list[int]:
        """For each call, the mask of those whose candidates may be the same objects as its own."""
        masks = [1 << position for position in range(self._size)]
        for position in reversed(range(len(masks))):  # First those that its output may go to.
            for source in self.sources.get(position, ()):
                masks[source] |= masks[position]
        for position in range(len(masks)):
            for source in self.sources.get(position, ()):
                masks[position] |= masks[source]
        return masks

    def _add_frame(self, owner: Call, within: Sequence[Call], body: description.Body | None) -> None:
        callees = {callee.operator: dict(callee.given) for callee in body.callees} if body else {}
        end = len(self._calls) if owner.position == PIPELINE else owner.position
        index = _Index(within, callees)
        whole = _Binder(owner, index, end)
        for call in within:
            binder, given = _Binder(owner, index, call.wiring.after), callees.get(call.operator)
            used = set[str]()
            for slot, edge in enumerate(call.wiring.inputs):
                flow = None if given is None else _flow_of(edge.argument, given, used)
                self._add_feed(call, slot, edge, binder, flow, vouched=body is not None and given is None)
            others = given or {}
            if body is not None:
                self.arguments[call.name] = {name: binder.derived(others[name]) for name in others if name not in used}
        if (result := owner.wiring.result) is not None:
            self._add_feed(owner, RESULT, result, whole, body.result if body else None, vouched=False)
        self.vouched |= {call.name for call in within if body and call.operator not in callees}
        if body is not None:
            branches = tuple((each, tuple(whole.options(each.source, prune=False))) for each in body.branches)
            escapes = tuple((where, leaves(*whole.options(flow, prune=False))) for flow, where in body.escapes)
            self.frames[name_of(owner)] = Frame(branches, escapes)

    def _add_feed(self, call: Call, slot: int, edge: Input, binder: _Binder, flow: Flow | None, vouched: bool) -> None:
        sources = [Output(self._calls[source].name) for source in edge.sources]
        feed = Feed(name_of(binder.owner), (), None, self._recorded(edge, binder, sources))
        origin = self._calls[edge.sources[0]] if edge.match == "same" and len(sources) == 1 else None
        if vouched and sources:
            feed = feed._replace(options=tuple(sources), certain=len(sources) == 1, may_cut=edge.match != "same")
        elif flow is not None and (options := binder.only(flow, origin) or binder.options(flow)):
            if origin is not None:  # No cut or join is the very list.
                own = [
                    each for each in options if each == sources[0] or (_has_step(each) and sources[0] in leaves(each))
                ]
                options = own or options
            lists = [each for each in options if binder.holds_list(each)]
            if any(map(_has_step, lists)):
                either = tuple(each for each in lists if leaves(each) and not _has_step(each))
                feed = feed._replace(glue=binder.glue(lists), either=either)
            else:
                feed = feed._replace(options=tuple(lists), certain=len(lists) == 1 and lists[0] in sources)
        self.feeds[name_of(call), slot] = feed
        self.sources.setdefault(call.position, set()).update(self.sources_of(feed), edge.sources)

    def sources_of(self, feed: Feed) -> set[int]:
        flows = feed.options or (feed.glue or feed.recorded).lanes
        return {self.positions[each.operator] for each in leaves(*flows) if isinstance(each, Output)}

    def _recorded(self, edge: Input, binder: _Binder, sources: list[Output]) -> Glue:
        if edge.match == "same" and len(sources) == 1:
            return Glue((sources[0],), (), Traits(), "")
        owner, scopes = binder.owner, {PIPELINE}
        while owner.position != PIPELINE:
            scopes.add(owner.position)
            owner = (
                self._calls[owner.wiring.parent]
                if owner.wiring.parent != PIPELINE
                else owner._replace(position=PIPELINE)
            )
        visible = (call for call in self._calls[: binder.after][::-1] if call.wiring.parent in scopes and call.output)
        lanes = [Output(call.name) for call in islice(visible, _MOST_LANES)][::-1]
        made = [Given(each.argument) for each in binder.owner.wiring.inputs if not each.sources]
        return Glue((*made, *lanes), (), None, "")


class Dataflows:
    """One for each way in which a pipeline's searches are wired."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], Dataflow] = {}
        self._last: tuple[list[Any], Dataflow] | None = None

    def of(self, trace: Trace) -> Dataflow:
        assert trace.root is not None
        calls = [(c.name, c.kind, c.wiring, c.error is None, c.output is None) for c in (*trace.calls, trace.root)]
        # Equal wirings are read as one object, so comparing them is far quicker than hashing them.
        if (last := self._last) is not None and last[0] == calls:
            return last[1]
        key = tuple([(*call[:2], *_structure(call[2]), *call[3:]) for call in calls])
        if (found := self._known.get(key)) is None:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            found = self._known[key] = Dataflow(trace)
        self._last = calls, found
        return found


_structure = attrgetter("parent", "after", "inputs", "result", "rule", "flags", "code")
"""Of a wiring, less the values of arguments, which may differ in every search."""


def _accounts_for(body: description.Body, calls: Sequence[Call]) -> bool:
    """The collector may since have put another service's calls among them."""
    named = {callee.operator for callee in body.callees}
    free = description.FRAMEWORK in named
    return all(call.operator in named or (free and "remote" not in call.wiring.flags) for call in calls)


def _flow_of(argument: str, given: Mapping[str, Flow], used: set[str]) -> Flow:
    """A list may be an argument, or one of several in it."""
    names = [name for name in given if name and (name == argument or argument.startswith(f"{name}["))]
    # Its members were taken for lists, and are its candidates.
    members = [name for name in given if name.startswith(f"{argument}[")]
    used.update(names, members)
    flows = [given[name] for name in names]
    flows += [Step(tuple(given[name] for name in members), Traits(), "")] if members else []
    options = [each for flow in flows for each in (flow.sources if isinstance(flow, description.OneOf) else [flow])]
    return description.OneOf(tuple(options)) if options else description.Independent()


def _has_step(flow: Flow) -> bool:
    inner = [each for part in flow.parts for each in part.walk()]
    unknown = any(isinstance(each, Cut) and each.stop == description.UNKNOWN_NUMBER for each in inner)
    return unknown or any(isinstance(each, Step) for each in (flow, *inner))


def _may_hold_step(flow: Flow) -> bool:
    """Once calls are in the place of its operators."""
    return _has_step(flow) or any(isinstance(each, description.Each | Joined) for each in flow.walk())


class _Index:
    """The calls in one frame, by the operator that its description names them as."""

    def __init__(self, within: Sequence[Call], named: Container[str]) -> None:
        self.calls: dict[str, list[Call]] = defaultdict(list)
        for call in within:
            self.calls[call.operator].append(call)
        self.calls[description.FRAMEWORK] = [call for call in within if call.operator not in named]
        self.masks = {operator: mask(map(_POSITION, calls)) for operator, calls in self.calls.items()}
        self.returned = {
            operator: [call.position for call in calls if call.error is None] for operator, calls in self.calls.items()
        }
        self.outputs: dict[str, list[Flow]] = {
            operator: [Output(call.name) for call in calls if call.error is None]
            for operator, calls in self.calls.items()
        }
        self.lists = {call.name: call.position for call in within if call.kind not in TEXT_KINDS}


class _Binder:
    """Puts calls in the place of operators: those in one frame that had finished by some moment."""

    def __init__(self, owner: Call, index: _Index, after: int) -> None:
        self.owner, self.after, self._index = owner, after, index

    def _returned(self, operator: str) -> int:
        return bisect_left(self._index.returned.get(operator, ()), self.after)

    def _calls(self, operator: str) -> int:
        return self._index.masks.get(operator, 0) & ((1 << self.after) - 1)

    def only(self, flow: Flow, origin: Call | None) -> list[Flow]:
        """The output of that call, if the flow may be it, and has no step that could return the very list too."""
        if origin is None or origin.error is not None:
            return []
        pending, found = [flow], False
        while pending:
            each = pending.pop()
            if isinstance(each, description.OneOf):
                pending += each.sources
            elif isinstance(each, description.Unless):
                pending += [] if self._returned(each.operator) else [each.source]
            elif isinstance(each, Output):
                found = found or bool(self._calls(each.operator) >> origin.position & 1)
            elif _may_hold_step(each):
                return []
        return [Output(origin.name)] if found else []

    def derived(self, flow: Flow) -> Derived:
        flows = self.options(flow, prune=False)
        outputs = reduce(or_, (self._calls(each.operator) for each in leaves(flow) if isinstance(each, Output)), 0)
        left = (self._calls(each.operator) for each in leaves(flow) if isinstance(each, description.State))
        inner = [each for option in flows for each in option.walk()] if _may_hold_step(flow) else []
        return Derived(flows, outputs, reduce(or_, left, 0), [each.traits for each in inner if isinstance(each, Step)])

    def options(self, flow: Flow, *, prune: bool = True) -> list[Flow]:
        """What it may have been. With `prune`, less what only another path would have made."""

        def of(part: Flow) -> list[Flow]:
            return self.options(part, prune=prune)

        match flow:
            case Output():
                return self._index.outputs.get(flow.operator, [])[: self._returned(flow.operator)]
            case description.State():
                calls = self._index.calls.get(flow.operator, ())
                return [description.State(call.name) for call in calls if call.position < self.after]
            case description.Unless():
                return [] if prune and self._returned(flow.operator) else of(flow.source)
            case description.OneOf():
                return list(dict.fromkeys(each for part in flow.sources for each in of(part)))[:_MOST_OPTIONS]
            case description.Each():
                found = of(flow.source)
                one = len(leaves(flow.source)) == 1 and not isinstance(flow.source, description.OneOf)
                return [Joined(tuple(found)) if one else Step(tuple(found), Traits(), "")]
            case Joined():
                return [_joined(parts) for parts in islice(product(*map(of, flow.sources)), _MOST_OPTIONS)]
            case Step():
                sources = tuple(dict.fromkeys(each for part in flow.sources for each in of(part) if leaves(each)))
                return [replace(flow, sources=sources)] if sources else [description.Independent()]
            case Cut() | description.Length():
                return [replace(flow, source=each) if leaves(each) else each for each in of(flow.source)]
        return [flow]

    def holds_list(self, flow: Flow) -> bool:
        return not isinstance(flow, description.Length) and (not leaves(flow) or any(map(self._is_list, leaves(flow))))

    def _is_list(self, leaf: Flow) -> bool:
        if isinstance(leaf, Given):
            return any(edge.argument.partition("[")[0] == leaf.argument for edge in self.owner.wiring.inputs)
        return isinstance(leaf, Output) and self._index.lists.get(leaf.operator, self.after) < self.after

    def glue(self, options: Sequence[Flow]) -> Glue:
        """All that is not plain in them, as one step."""
        lanes: list[Flow] = []
        others: list[Flow] = []
        traits, places = [Traits()], list[str]()

        def take(flow: Flow) -> None:
            if isinstance(flow, description.Length):
                others.append(flow)
            elif (
                isinstance(flow, Joined)
                or _has_step(flow)
                or (isinstance(flow, Cut) and flow.stop == description.UNKNOWN_NUMBER)
            ):
                if isinstance(flow, Step):
                    traits.append(flow.traits)
                    places.extend([flow.where] * bool(flow.where))
                elif isinstance(flow, Cut):
                    traits.append(Traits(cuts=(flow.stop,)) if flow.start is None else Traits(("reads_rank",)))
                for part in flow.parts:
                    take(part)
            elif isinstance(flow, Given) and self._is_list(flow):
                names = [edge.argument for edge in self.owner.wiring.inputs]
                lanes.extend(Given(name) for name in names if name.partition("[")[0] == flow.argument)
            elif leaves(flow):
                (lanes if all(map(self._is_list, leaves(flow))) else others).append(flow)

        for option in options:
            take(option)
        unique = tuple(dict.fromkeys(lanes))
        # The length of one of its own lanes is nothing more.
        rest = [each for each in leaves(*others) if each not in leaves(*unique)]
        return Glue(unique, tuple(rest), reduce(or_, traits), places[0] if places else "")


def _joined(parts: Sequence[Flow]) -> Flow:
    if any(isinstance(part, description.Independent) for part in parts):
        known = tuple(part for part in parts if leaves(part))
        return Step(known, Traits(), "") if known else description.Independent()
    return Joined(tuple(each for part in parts for each in (part.sources if isinstance(part, Joined) else [part])))


class UnknownError(Exception):
    """A flow cannot be evaluated. The message says why."""


def evaluate(flow: Flow, leaf: Callable[[Flow], Value], arguments: Mapping[str, Any]) -> Value:
    """Of a plain flow. `arguments` are those of the function that it is in."""
    if isinstance(flow, Joined):
        return partial_ranking.joined([evaluate(part, leaf, arguments) for part in flow.sources])
    if isinstance(flow, description.Independent):
        return Ranking([])
    if not isinstance(flow, Cut):
        return leaf(flow)
    whole = evaluate(flow.source, leaf, arguments)
    ends: list[Any] = [arguments.get(end, end) if isinstance(end, str) else end for end in (flow.start, flow.stop)]
    if not all(end is None or type(end) is int for end in ends):
        raise UnknownError("is cut at a place that was not recorded")
    return sliced(whole, *ends)


def sliced(whole: Value, start: int | None, stop: int | None) -> Value:
    if isinstance(whole, Ranking):
        return rules.picked(whole, range(len(whole.ids))[start:stop])
    if start or (stop is not None and stop < 0):
        raise UnknownError("is a slice of a list that is only partly known")
    return partial_ranking.simplified(whole.then(lambda ranking: partial_ranking.cut(ranking, stop)))


def is_open(flow: Flow, arguments: Mapping[str, Any]) -> bool:
    """Whether it ends in a cut whose length is known only if it bit."""
    return isinstance(flow, Cut) and not flow.start and isinstance(flow.stop, str) and flow.stop not in arguments


class Lists:
    """The lists of one search, as recorded or as a live run made them."""

    def __init__(self, trace: Trace) -> None:
        assert trace.root is not None
        self._trace, self._root = trace, trace.root
        self._parents: dict[str, str] | None = None if trace.documents else {}

    @cached_property
    def _calls(self) -> dict[str, Call]:
        return {call.name: call for call in self._trace.calls} | {ROOT: self._root}

    def call(self, name: str) -> Call:
        if name not in self._calls:
            raise UnknownError("was not made")
        return self._calls[name]

    def slot(self, slot: Slot) -> Ranking | None:
        call = self.call(slot[0])
        return call.output if slot[1] == RESULT else call.received[slot[1]] if slot[1] < len(call.received) else None

    def arguments(self, frame: str) -> Mapping[str, Any]:
        return rules.argument_values(self.call(frame).wiring.arguments)

    def leaf(self, flow: Flow, frame: str) -> Ranking:
        found = None
        if isinstance(flow, Output) and flow.operator in self._calls:
            found = self._calls[flow.operator].output
        elif isinstance(flow, Given):
            owner = self.call(frame)
            found = dict(zip((edge.argument for edge in owner.wiring.inputs), owner.received, strict=True)).get(
                flow.argument
            )
        if found is None or not found.complete:
            raise UnknownError("comes from a list that is not recorded in full")
        return found

    def value(self, flow: Flow, frame: str) -> Ranking:
        arguments = {} if isinstance(flow, Output) else self.arguments(frame)
        found = evaluate(flow, lambda each: self.leaf(each, frame), arguments)
        assert isinstance(found, Ranking)
        return found

    def scores(self, flow: Any, frame: str) -> Sequence[float | None]:
        """Before any cut whose length is not known."""
        whole = self.value(flow.source if is_open(flow, self.arguments(frame)) else flow, frame)
        return whole.scores or [None] * len(whole.ids)

    @cached_property
    def ids(self) -> set[str]:
        """All that operators returned."""
        return {id for call in self._trace.calls if call.output for id in call.output.ids}

    def options(self, slot: Slot, feed: Feed) -> list[Flow]:
        """Those that give what the slot got. Raises `UnknownError` if that cannot be told."""
        if feed.options == (description.Independent(),):
            # Candidates that operators found came by some way that the reader did not see.
            return list(feed.options) if self.ids.isdisjoint((self.slot(slot) or Ranking([])).ids) else []
        if (got := self.slot(slot)) is None or not got.complete:
            raise UnknownError("is not recorded in full")
        found, arguments = [], self.arguments(feed.frame)
        for flow in feed.options:
            ids = self.value(flow.source if is_open(flow, arguments) else flow, feed.frame).ids  # type: ignore[attr-defined]
            found += [flow] * (got.ids == (ids[: len(got.ids)] if is_open(flow, arguments) else ids))
        return found

    def example(self, call: Call) -> Example:
        if self._parents is None:
            self._parents = self._trace.parents
        return build(Example, (call, rules.argument_values(call.wiring.arguments), self._parents))

    def of_glue(self, slot: Slot, frame: str, glue: Glue) -> Example:
        """Raises `UnknownError` unless its lists are recorded in full."""
        if (got := self.slot(slot)) is None or not got.complete:
            raise UnknownError("is not recorded in full")
        lanes, owner = tuple(self.value(lane, frame) for lane in glue.lanes), self.call(frame)
        wiring = owner.wiring._replace(shape="")
        return self.example(
            owner._replace(name=f"{slot[0]}/{slot[1]}", wiring=wiring, received=lanes, output=got, cut=None)
        )
