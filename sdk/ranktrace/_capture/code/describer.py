"""Giving a finished search the description of its code."""

from __future__ import annotations

import ast
import time
import zlib
from collections import Counter
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from ranktrace import _health
from ranktrace._capture.code import traits, values
from ranktrace._capture.code.callables import Arguments, is_ours, target, wrapped_by
from ranktrace._capture.code.origin import COMPONENT, STOCK_COMPONENT, Origin, Subject
from ranktrace._capture.code.reader import Reader
from ranktrace._capture.code.source import source_of
from ranktrace._capture.code.values import Known, Partial, UnreadableCodeError, Value
from ranktrace._description import FRAMEWORK, MAX_LENGTH, Body, Callee, Description, Output, Traits
from ranktrace._lineage import PIPELINE, Trace

_FRESH_SECONDS = 1.0
"""The application may change its settings, or its stages, while it runs."""
_REMEMBERED = 256
Calls = Mapping[str, Counter[str]]
"""By the operator that they ran in, or blank for the pipeline: how often each operator was called."""


class Describer:
    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], tuple[float, str | None]] = {}

    def __call__(self, trace: Trace) -> Trace:
        subject, root = trace.subject, trace.root
        if subject is None or root is None:
            return trace
        origin, now = subject.origin, time.monotonic()
        shape = [(call.name, call.wiring.parent) for call in trace.calls]
        owner = subject.owner and id(subject.owner())
        key = (origin if origin.line is None else (origin.code, origin.line), owner, *shape)
        expires, text = self._known.get(key, (now, None))
        if expires <= now:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            text = _text(subject, trace)
            # However many shapes of search there are, reading takes little of the process's time.
            self._known[key] = now + max(_FRESH_SECONDS, 200 * (time.monotonic() - now)), text
        return trace._replace(subject=None, root=root._replace(wiring=root.wiring._replace(code=text)))


def _text(subject: Subject, trace: Trace) -> str | None:
    try:
        text = _describe(subject, trace).to_json()
    except Exception as error:
        _health.capture_failed(error)
        return None
    return text if len(text) <= MAX_LENGTH else None


def _describe(subject: Subject, trace: Trace) -> Description:
    origins = {call.operator: origin for call, origin in zip(trace.calls, subject.operators, strict=True)}
    frames: dict[int, Counter[str]] = {PIPELINE: Counter()}
    for call in trace.calls:
        frames.setdefault(call.wiring.parent, Counter())[call.operator] += 1
    calls: dict[str, Counter[str]] = {}
    for position, made in sorted(frames.items(), key=lambda frame: (frame[0] != PIPELINE, -frame[0])):
        name = "" if position == PIPELINE else trace.calls[position].operator
        calls[name] = calls.get(name, Counter()) | made
    bodies, read = [], list[ast.AST]()
    functions: dict[str, tuple[Any, Value | None]] = {
        n: (o.function and o.function(), None) for n, o in origins.items()
    }
    package = str(subject.origin.namespace.get("__name__")).partition(".")[0]
    for name, made in calls.items():  # An operator's `self` is known once its caller has been read.
        reader = Reader(package, subject.components or {})
        origin = origins[name] if name else subject.origin
        owner = subject.owner and subject.owner()
        function = functions[name] if name else (origin.function and origin.function(), owner and Known(owner))
        try:
            body = _body(reader, name, origin, *function, subject.components)
        except (UnreadableCodeError, RecursionError):
            continue
        finally:
            functions |= reader.operators
            read += reader.read
        # A call that the reader did not foresee was made by code that it did not see.
        free = FRAMEWORK in {callee.operator for callee in body.callees}
        others = [each for each, count in made.items() if count > reader.most.get(each, 0)]
        if all(free and (reader.is_vouched or origins[each] in (COMPONENT, STOCK_COMPONENT)) for each in others):
            bodies.append(body)
    found = {name: _traits(origins[name], *functions[name]) for name in sorted(origins)}
    # It must not depend on which operators this search happened to call.
    for name, (function, _) in sorted(functions.items()):
        if (code := getattr(_innermost(function, None)[0], "__code__", None)) and (
            source := source_of(code, code.co_filename)
        ):
            read.append(source.node)
    checksum = zlib.crc32("".join(sorted(set(map(ast.dump, read)))).encode())
    return Description(checksum, tuple(bodies), tuple((n, each) for n, each in found.items() if each is not None))


def _body(
    reader: Reader, name: str, origin: Origin, function: Any, owner: Value | None, components: Mapping[int, bool] | None
) -> Body:
    if origin is STOCK_COMPONENT and all((components or {}).values()):
        return Body(name, (Callee(FRAMEWORK, ()),), Output(FRAMEWORK))
    if function is not None:
        return reader.function(name, Known(function), owner)
    if origin.code is None or name:
        raise UnreadableCodeError
    return reader.code(origin.code, origin.namespace, origin.line)


def _innermost(function: Any, owner: Value | None) -> tuple[Any, Value | None]:
    """The function that does an operator's work, beneath its decorators, and its `self`."""
    callee, arguments = target(Known(function), Arguments())
    while (inner := wrapped_by(callee)) is not None and inner is not callee:
        callee, arguments = target(Partial(Known(inner), arguments.positional), Arguments())
        if not isinstance(callee, FunctionType):
            break
    return callee, arguments.positional[0] if arguments.positional else owner


def _traits(origin: Origin, function: Any, owner: Value | None) -> Traits | None:
    callee, owner = _innermost(function, owner)
    if type(callee) is not FunctionType:
        return origin.code and traits.of_operator(origin.code, values.globals_of(origin.namespace), None)
    lookup = values.globals_of(callee.__globals__, callee)
    if not is_ours(callee):
        return traits.of_operator(callee.__code__, lookup, owner)
    # A ready operator is the application's predicate or scorer, or else just its rule.
    for name in {"predicate", "scorer"} & {*callee.__code__.co_freevars}:
        inner, owner = _innermost(getattr(lookup(name), "value", None), None)
        if type(inner) is not FunctionType:
            return None
        return traits.of_operator(
            inner.__code__, values.globals_of(inner.__globals__, inner), owner, name == "predicate"
        )
    return Traits(("built_in",))
