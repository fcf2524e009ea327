"""Giving a finished search the description of its code."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from types import FunctionType
from typing import NamedTuple

from ranktrace import _health
from ranktrace._capture.origin import COMPONENT, STOCK_COMPONENT, Origin, Subject
from ranktrace._code import traits
from ranktrace._code.callables import is_ours
from ranktrace._code.helpers import Function, function_of, function_with, innermost, role_in
from ranktrace._code.reader import Reader
from ranktrace._code.source import parameters
from ranktrace._code.values import Known, UnreadableCodeError, Value
from ranktrace._description import FRAMEWORK, MAX_LENGTH, Body, Callee, Description, Output, Traits
from ranktrace._lineage import PIPELINE, TEXT_KINDS, Call, Trace

_FRESH_SECONDS = 1.0
"""The application may change its settings, or its stages, while it runs."""
_STEADY = 6
"""Searches in a row that must show the same settings before those are taken to stay."""
_REMEMBERED, _SHARE_OF_TIME = 256, 0.005


class _Reading(NamedTuple):
    text: str | None
    expires: float
    agreeing: float
    """How many in a row gave this text. Once two differ it starts from 0, or for a prompt caller never recovers."""


class Describer:
    def __init__(self, *, prompt: bool = False, steady: float = _STEADY) -> None:
        """`prompt` is for a caller that describes each search as soon as it has ended."""
        self._prompt, self._steady = prompt, steady
        self._known: dict[tuple[object, ...], _Reading] = {}

    def __call__(self, trace: Trace) -> Trace:
        subject, root = trace.subject, trace.root
        if subject is None or root is None:
            return trace
        origin, names = subject.origin, [*(call.name for call in trace.calls), ""]
        shape = frozenset([(call.name, names[call.wiring.parent]) for call in trace.calls])
        owner = subject.owner and id(subject.owner())
        key = (origin if origin.line is None else (origin.code, origin.line), owner, shape, subject.differing)
        if (reading := self._known.get(key)) is None or reading.expires <= time.monotonic():
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            reading = self._known[key] = self._read(subject, trace, reading)
        # A setting that has just changed may have had either value in a search that ended a while ago.
        text = reading.text if self._prompt or reading.agreeing > 0 else None
        return trace._replace(subject=None, root=root._replace(wiring=root.wiring._replace(code=text)))

    def _read(self, subject: Subject, trace: Trace, last: _Reading | None) -> _Reading:
        started = time.monotonic()
        try:
            description, has_settings = _describe(subject, trace)
            whole = description.to_json()
            text = whole if len(whole) <= MAX_LENGTH else None
        except Exception as error:
            _health.capture_failed(error)
            text, has_settings = None, False
        agreeing = 1 if last is None else last.agreeing + 1
        if last is not None and has_settings and text != last.text:
            agreeing = -math.inf if self._prompt else 0
        if self._prompt and has_settings and agreeing < self._steady:
            return _Reading(text, started, agreeing)
        # However many shapes of search there are, reading takes little of the process's time.
        rest = (time.monotonic() - started) * (len(self._known) + 1) / _SHARE_OF_TIME
        return _Reading(text, started + max(_FRESH_SECONDS, rest), agreeing)


def _describe(subject: Subject, trace: Trace) -> tuple[Description, bool]:
    """With whether it holds a setting that the application could change."""
    has_settings = False
    origins = {call.operator: origin for call, origin in zip(trace.calls, subject.operators, strict=True)}
    package = _package(subject.origin)
    owner = subject.owner and subject.owner()
    owners: dict[str, Value | None] = {"": None if owner is None else Known(owner)}
    bodies, checksums, functions = [], set[int](), dict[str, Function | None]()
    for name, made in _calls(trace).items():
        reader, origin = Reader(package, subject.components or {}), origins[name] if name else subject.origin
        try:
            body = _body(reader, name, origin, owners.get(name), subject.components)
        except (UnreadableCodeError, RecursionError):
            continue
        finally:
            has_settings |= reader.has_settings
            owners, functions, checksums = (
                reader.owners | owners,
                functions | reader.functions,
                checksums | reader.checksums,
            )
        # A call that the reader did not foresee was made by code that it did not see.
        free = FRAMEWORK in {callee.operator for callee in body.callees}
        others = [each for each, count in made.items() if count > reader.most.get(each, 0)]
        if all(free and (reader.is_vouched or origins[each] in (COMPONENT, STOCK_COMPONENT)) for each in others):
            bodies.append(body)
    found = {}
    for call in trace.calls:
        if call.operator not in found and call.kind not in TEXT_KINDS:
            found[call.operator] = _traits(call, origins[call.operator], functions, package)
    checksums.update(each.checksum for function in functions.values() if function for each in function.walk())
    # Only what something writes is worth recording as read.
    written = {*subject.differing, *(field for each in found.values() if each for field in each.writes)}
    kept = {
        name: replace(each, reads=tuple(sorted(written & {*each.reads})))
        for name, each in sorted(found.items())
        if each
    }
    return Description(sum(checksums) % 2**32, tuple(bodies), tuple(kept.items()), subject.differing), has_settings


def _package(origin: Origin) -> str:
    """That of the pipeline beneath its decorators. It is the application's code, even if it is installed."""
    function, _ = innermost(Known(origin.function and origin.function()))
    namespace = function.__globals__ if type(function) is FunctionType else origin.namespace
    return str(namespace.get("__name__")).partition(".")[0]


def _calls(trace: Trace) -> dict[str, Counter[str]]:
    """How often each operator was called: by the pipeline, whose name is blank, and then by those that it encloses."""
    frames: dict[int, Counter[str]] = {PIPELINE: Counter()}
    for call in reversed(trace.calls):
        frames.setdefault(call.wiring.parent, Counter())[call.operator] += 1
    calls: dict[str, Counter[str]] = {}
    for position, made in frames.items():
        name = "" if position == PIPELINE else trace.calls[position].operator
        calls[name] = calls.get(name, Counter()) | made
    return calls


def _body(
    reader: Reader, name: str, origin: Origin, owner: Value | None, components: Mapping[int | str, bool] | None
) -> Body:
    if origin is STOCK_COMPONENT and all((components or {}).values()):
        return Body(name, (Callee(FRAMEWORK, ()),), Output(FRAMEWORK))
    if (function := origin.function and origin.function()) is not None:
        return reader.function(name, Known(function), owner)
    if origin.code is None or name:
        raise UnreadableCodeError
    return reader.code(origin.code, origin.namespace, origin.line)


def _traits(call: Call, origin: Origin, functions: dict[str, Function | None], package: str) -> Traits | None:
    live, lists = (
        origin.function and origin.function(),
        {edge.argument.partition("[")[0] for edge in call.wiring.inputs},
    )
    if type(live) is FunctionType and is_ours(live):
        return _of_ready(live, call.operator, functions, package)
    if call.operator not in functions and live is not None:
        functions[call.operator] = function_of(Known(live), None, package)
    elif call.operator not in functions and origin.code is not None:
        functions[call.operator] = function_with(origin.code, origin.namespace, package)
    if (function := functions.get(call.operator)) is None:
        return None
    arguments = {name: name for name in parameters(function.node) if name not in function.known}
    found = traits.of_operator(function, lists, (), arguments, deep=call.kind != "retrieve")
    # What a retriever makes is no change to a candidate, and what a fusion makes is taken from its lanes.
    return found if lists and (call.kind != "fuse" or "in_place" in found.marks) else replace(found, writes=())


def _of_ready(ready: FunctionType, name: str, functions: dict[str, Function | None], package: str) -> Traits | None:
    """One of `rt.ops` is the application's predicate or scorer, or else just its rule."""
    if (role := role_in(ready)) is None:
        return Traits(("built_in",))
    function = functions[name] = function_of(Known(ready), None, package)
    if function is None:
        return None
    free = [each for each in parameters(function.node) if each not in function.known]
    lists, items = (free[1:2], []) if role == "scorer" else ([], free[:1])
    return traits.of_operator(function, lists, items, {})
