"""A framework's call in progress, and running its components as operators through the SDK's own capture."""

from __future__ import annotations

import copy
import importlib
import json
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from operator import is_
from typing import Any

import ranktrace
from ranktrace import arg
from ranktrace.internal import (
    COMPONENT,
    MAX_NAME,
    STOCK_COMPONENT,
    ActiveCall,
    ActiveSearch,
    Flag,
    Kind,
    Reader,
    Spec,
    admit,
    candidate,
    current_call,
    current_settings,
    flags_of,
    query_in,
    receive,
    require_extra,
    shapes,
    traced_operator,
    warn_once,
)
from ranktrace.rules import Rule, TopK, to_json
from ranktrace_integrations._patching import Hooks, Intercepted, set_within

_current: ContextVar[ComponentCall | None] = ContextVar("ranktrace_scope", default=None)
_WORD_STARTS = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_RETRIEVES = re.compile("search|retriev|look_?up", re.IGNORECASE)
_PIPELINE = Spec("pipeline", "framework")
_FRAMEWORKS = ("haystack", "langchain", "llama_index", "ranktrace_integrations")
Changes = dict[str, Any]
"""The arguments and settings to which a live replay gives other values."""

_SETTINGS = ("k", "top_k", "top_n", "similarity_top_k", "similarity_cutoff", "similarity_threshold", "score_threshold")
_previous: dict[tuple[str, str], Any] = {}
"""`Spec.previous` for all steps, whose specs last for one call."""


def class_name(component: object) -> str:
    """`BM25Retriever` gives `bm25`, and `CrossEncoderReranker` gives `cross_encoder_reranker`."""
    words = re.sub(r"(?<=.)(Retriever|VectorStore|(Node)?Post[pP]rocessor)$", "", type(component).__name__)
    return _WORD_STARTS.sub("_", words).lower()


def valid_name(name: str) -> str:
    return "".join(each if each.isprintable() and each != "#" else "_" for each in name)[: MAX_NAME - 20] or "_"


def components_in(component: Any, kinds: tuple[type, ...], found: dict[int, Any] | None = None) -> list[Any]:
    """A component, and every one that its attributes hold, in their order."""
    found = {} if found is None else found
    found[id(component)] = component
    for value in [*vars(component).values(), *(getattr(component, "__pydantic_private__", None) or {}).values()]:
        # A list that does not start with a component may be a whole corpus.
        for part in value if type(value) in (list, tuple) and value and isinstance(value[0], kinds) else [value]:
            if isinstance(part, kinds) and id(part) not in found:
                components_in(part, kinds, found)
    return list(found.values())


def distinct_names(components: Sequence[Any], name_of: Callable[[Any], str]) -> dict[int, str]:
    """By `id()`. Namesakes are numbered by their place, which unlike the order of their calls never varies."""
    counts: Counter[str] = Counter()
    names = {}
    for component in components:
        counts[name := valid_name(name_of(component))] += 1
        names[id(component)] = name if counts[name] == 1 else f"{name}_{counts[name]}"
    return names


@dataclass(eq=False)
class ComponentCall:
    component: Any
    frame: ActiveCall | None
    """None if the search was sampled out."""
    names: Mapping[int, str]
    settled: bool
    """Its components were set up before any operator had returned, so their settings depend on no result."""
    parent: ComponentCall | None = None
    """The component that called this one, with no operator between them."""
    reader: Reader | None = None
    parts: list[ComponentCall] = field(default_factory=list)
    """The components that this one called, in the order that they began."""
    output: Any = None
    returned: Sequence[Any] = ()
    """What the application may return in place of `output`, such as a response that holds it."""

    @property
    def name(self) -> str:
        return self.names[id(self.component)]

    @property
    def search(self) -> ActiveSearch:
        assert self.frame is not None
        return self.frame.search

    def original(self, copy: Any, source: Any) -> Any:
        """The part's output of which the framework made this copy. Only with it is the edge beyond doubt."""
        alike = [part for part in self.parts if type(part.output) is list and same_items(part.output, copy)]
        alike = [part for part in alike if part.component is source] or alike
        return alike[0].output if len(alike) == 1 else copy


def same_items(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def current() -> ComponentCall | None:
    scope, frame = _current.get(), current_call()
    return scope if scope and scope.frame and frame and scope.search is frame.search else None


@contextmanager
def entered(
    component: Any, name_components: Callable[[Any], Mapping[int, str]], arguments: Mapping[str, Any]
) -> Iterator[ComponentCall]:
    """Join the current search, or be one, whose final ranking is then the scope's `output`.

    `name_components` names a component and those within it. `arguments` are the call's own, such as its query.
    """
    outer, frame = current(), current_call()
    if outer is not None and id(component) in outer.names:
        scope = ComponentCall(component, frame, outer.names, outer.settled, reader=outer.reader)
    else:
        settled = frame is None or not any(call.end_ns for call in frame.search.calls)
        scope = ComponentCall(component, frame, name_components(component), settled)
        if frame is not None and settled:
            admit(frame.search, _PIPELINE, arguments)
    if outer is not None and outer.frame is frame:
        scope.parent = outer
        outer.parts.append(scope)
    if frame is not None:
        _note_caller(frame.search, scope)
        with set_within(_current, scope):
            yield scope
        for value in scope.returned if scope.output is not None else ():
            frame.search.readers[_Unwrapping(value, scope.output)] = type(value)
        return
    with ranktrace.trace(scope.name, arguments=arguments) as block, set_within(_current, scope):
        if (frame := current_call()) is not None:
            frame.search.origin = STOCK_COMPONENT
        scope.frame = frame
        yield scope
        if scope.output is not None:
            block.output(scope.output)


def _is_stock(component: object) -> bool:
    return type(component).__module__.startswith(_FRAMEWORKS)


def _note_caller(search: ActiveSearch, scope: ComponentCall) -> None:
    """An integration vouches for what its framework's own classes do between operators, and for no other code."""
    components = search.components = search.components or {}
    if scope.parent is None:
        components.setdefault(id(scope.component), True)
    elif not _is_stock(scope.parent.component):
        components[id(scope.parent.component)] = False


@dataclass(eq=False)
class _Unwrapping:
    """Reads the candidates in one response, should the pipeline return that."""

    response: Any
    candidates: Any

    def __call__(self, value: Any) -> Any:
        if value is not self.response:
            raise TypeError("not the framework's response")
        return self.candidates


@dataclass
class ComponentStep:
    kind: Kind
    run: Callable[[Changes], Awaitable[Any]]
    lists: Sequence[Any] = ()
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """What this call was given, besides its lists."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """What the component was set up with."""
    rule: Rule | None = None
    reader: Reader | None = None
    bypass: Callable[..., Any] | None = None
    flags: tuple[Flag, ...] = ()
    suffix: str = ""
    """Follows the component's name, where one component is several operators."""


class Integration(Hooks):
    """The hooks, and what the application declared of its operators."""

    def __init__(self, extra: str, text_of: Callable[[Any], Any] | None = None) -> None:
        super().__init__(extra)
        self._text_of = text_of
        self._rules: Mapping[str, Rule] = {}
        self._required: frozenset[str] = frozenset()

    def begin(self, module: str, rules: Mapping[str, Rule] | None = None, required: Iterable[str] = ()) -> None:
        require_extra(self.extra, module)
        importlib.import_module(module)  # A broken installation is an error, not an unknown version.
        for rule in (rules or {}).values():
            to_json(rule)
        self._rules = dict(rules or {})
        self._required = frozenset([required] if isinstance(required, str) else required)
        self.installed = True

    async def operate(self, scope: ComponentCall, step: ComponentStep, *, alone: bool = False) -> Any:
        """`alone` is for a component that the application may have called itself, with no other around it."""
        given = {**step.settings, **step.arguments}

        async def body(*lists: Any, **values: Any) -> Any:
            texts = self._texts(step.lists) if step.rule is None and step.kind in ("filter", "rerank") else None
            result = await step.run({name: new for name, new in values.items() if new is not given.get(name, new)})
            if texts is not None and not texts >= self._texts([result]) and (call := current_call()):
                # Without it, later operators would read other texts under the same ids. Only a live replay can tell.
                call.spec.flags += ("bypass",)
            # The framework's copy of this list will be swapped for it, so it must be nobody else's.
            return result[:] if type(result) is list and scope.parent and step.kind != "rewrite" else result

        name = scope.name + step.suffix
        flags = step.flags + flags_of(required=name in self._required, bypass=step.bypass)
        rule = self._rules.get(name, step.rule)
        spec = Spec(step.kind, name, step.reader, rule, step.bypass, flags, inputs=["lists"], previous=_previous)
        spec.origin = STOCK_COMPONENT if _is_stock(scope.component) else COMPONENT
        traced = traced_operator(spec, body)
        if scope.settled and not (alone and scope.parent is None):
            spec.defaults = step.settings
            return await traced(*step.lists, **step.arguments)
        # As for any method, replay takes an object that differs from search to search to depend on earlier results.
        return await traced(*step.lists, **given | {"self": scope.component})

    def _texts(self, lists: Sequence[Any]) -> set[Any]:
        read = self._text_of
        return {read(hit) for hits in lists if read and isinstance(hits, list | tuple) for hit in hits}

    async def cut(
        self, scope: ComponentCall, hits: list[Any], setting: str, limit: int, reader: Reader | None = None
    ) -> Any:
        """A component's own cut, as an operator after it."""

        async def run(changes: Changes) -> Any:
            kept, source = hits[: changes.get(setting, limit)], scope.search.producers.get(id(hits))
            if source is not None and source.scores is not None:
                report_scores(source.scores[: len(kept)])
            return kept

        step = ComponentStep("select", run, [hits], {}, {setting: limit}, TopK(arg(setting)), reader, suffix="_cut")
        return await self.operate(scope, step)


def report_scores(scores: Iterable[Any]) -> None:
    """Give the running operator's output the scores that its candidates have no place for."""
    if (call := current_call()) is not None:
        call.scores = [float(score) for score in scores] or None


def settings_of(component: Any) -> dict[str, Any]:
    values = {name: getattr(component, name, None) for name in _SETTINGS if _has(component, name)}
    return {name: value for name, value in values.items() if type(value) in (int, float)}


def _has(component: Any, name: str) -> bool:
    return name in vars(component) or getattr(getattr(type(component), name, None), "fset", None) is not None


def with_attributes(component: Any, attributes: Mapping[str, Any]) -> Any:
    """The component with other settings. It is a copy, since other searches may be using the original."""
    if attributes:
        component = copy.copy(component)
        for name, value in attributes.items():
            object.__setattr__(component, name, value)
    return component


def kind_of(component: Any) -> Kind:
    """Of a component that takes a list and returns one. Both kinds are removed alike, so a guess does no harm."""
    return "rerank" if re.search("rank|reorder|sort|boost", type(component).__name__.lower()) else "filter"


def ids_of(search: ActiveSearch, hits: Any) -> list[str]:
    producer = search.producers.get(id(hits))
    if producer is not None and producer.seen is not None and len(producer.seen.ids) == len(hits):
        return producer.seen.ids
    snapshot = receive(search, "", hits).snapshot
    return snapshot[0].ids if snapshot else []


def merges_by_id(search: ActiveSearch, lanes: Sequence[Any], kind: type, key: Callable[[Any], Hashable]) -> bool:
    """Whether a fusion that tells candidates apart by `key` merges just those that have one id, as its rule would.

    That must hold of every candidate of the search so far, since a replay may bring any of them to the fusion.
    """
    lists = {id(hits): hits for hits in (*[call.value for call in search.calls if call.seen], *lanes)}
    pairs = {
        (identifier, key(hit))
        for hits in lists.values()
        if isinstance(hits, list) and hits and isinstance(hits[0], kind)
        for identifier, hit in zip(ids_of(search, hits), hits, strict=False)
    }
    return len(pairs) == len({identifier for identifier, _ in pairs}) == len({each for _, each in pairs})


class AgentIntegration(Integration):
    """For programs in which a model decides what to retrieve. Only a live replay shows what it would do otherwise."""

    retrieval_tools: frozenset[str] | None = None

    def choose(self, names: Iterable[str] | None) -> None:
        self.retrieval_tools = None if names is None else frozenset([names] if isinstance(names, str) else names)

    async def program(self, call: Intercepted, name: str, query: Any, answers: Callable[[Any], list[Any]]) -> Any:
        """One search, whose ranking is everything that was retrieved, in the order that it was asked for."""
        outer = current_call()
        before = 0 if outer is None else len(outer.search.calls)
        with entered(call.component, lambda each: {id(each): valid_name(name)}, {"query": query}) as scope:
            try:
                result = await call.proceed()
            finally:
                if outer is None and scope.frame and not any(c.spec.kind == "retrieve" for c in scope.search.calls):
                    scope.search.deliver = lambda trace: None  # It was no search after all.
            if scope.frame is not None:
                scope.output = _retrieved(scope.frame, scope.search.calls[before:])
                scope.returned = [result, *answers(result)]
            return result

    async def tool(
        self, tool: Any, name: str, arguments: Mapping[str, Any], run: Callable[[Changes], Awaitable[Any]]
    ) -> None:
        """Run a tool as an operator, unless a live replay removes it. `run` returns the tool's output."""
        names = self.retrieval_tools
        if _RETRIEVES.search(name) if names is None else name in names:
            return await self.retrieve(tool, name, arguments, run)

        async def act(changes: Changes) -> None:
            await run(changes)

        if current_call() is None:
            return await act({})
        with entered(tool, lambda each: {id(each): valid_name(name)}, {}) as scope:
            await self.operate(scope, ComponentStep("route", act, (), arguments, flags=("side_effects",)))

    async def retrieve(
        self, source: Any, name: str, arguments: Mapping[str, Any], run: Callable[[Changes], Awaitable[Any]]
    ) -> None:
        async def read(changes: Changes) -> Any:
            output, call = await run(changes), current_call()
            found = _passages(output)
            if found is None and call is not None:
                # A tool that formats the results of a traced retriever.
                found = _retrieved(call, call.search.calls)
            if found is None:
                problem = f"ranktrace finds no candidates in what {name} returned."
                warn_once(("tool", name), f"{problem} Let it return a list, or JSON, of passages.")
            return found

        # The arguments are the model's choice, so they are not admitted as the search's own.
        query = {} if current_call() else {"query": query_in(arguments, current_settings().redactor)}
        with entered(source, lambda each: {id(each): valid_name(name)}, query) as scope:
            step = ComponentStep("retrieve", read, (), arguments, bypass=lambda **_: [], flags=("undeclared",))
            scope.output = await self.operate(scope, step)


def _passages(output: Any) -> list[Any] | None:
    if isinstance(output, str):
        with suppress(ValueError):
            output = json.loads(output)
    if isinstance(output, Mapping):
        lists = [value for value in output.values() if isinstance(value, list)]
        output = lists[0] if len(lists) == 1 else None
    if not isinstance(output, list | tuple):
        return None
    # A tool's texts are for the model to read. They are no ids.
    found = [{"text": each} if isinstance(each, str) else each for each in output]
    return found if shapes.read(found) is not None else None


def _retrieved(within: ActiveCall, calls: Sequence[ActiveCall]) -> list[Any] | None:
    """Each candidate of the results that went to no other operator within the call. None if one is unknown."""

    def shown(call: ActiveCall) -> bool:
        parent = call.parent
        while parent is not None and parent is not within and not parent.lists_out:
            parent = parent.parent
        return parent is within and call.lists_out and call.error is None

    passed_on = {id(given.value) for call in calls if call.lists_out for given in call.lists}
    results = [call for call in calls if shown(call) and id(call.value) not in passed_on]
    if not results or any(call.seen is None for call in results):
        return None
    found: dict[str, Any] = {}
    for call in results:
        for item in shapes.members(call.value, call.spec.reader)[0] or ():
            found.setdefault(candidate(item)[0], item)
    return list(found.values())
