"""Following operators' results through a function, without running it.

Every path is read. A short loop over known things is unrolled, and the application's helpers are read in place.
Whatever is not understood becomes a `Step`, a `Branch` or an escape, and so is never taken to be plain.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import replace
from types import CodeType, FunctionType
from typing import Any

from ranktrace._capture import decorators
from ranktrace._capture.origin import vouched
from ranktrace._code import values
from ranktrace._code.callables import Arguments, target, wrapped_by
from ranktrace._code.calls import CallReader
from ranktrace._code.source import place_of, source_of
from ranktrace._code.statements import DEEPEST, NONE
from ranktrace._code.values import (
    UNKNOWN,
    Known,
    Parameter,
    Partial,
    Scope,
    UnreadableCodeError,
    Value,
    flows_in,
    has_results,
    one_of,
)
from ranktrace._description import (
    Body,
    Callee,
    Given,
)


class Reader(CallReader):
    """Of one function: the pipeline, or an operator that encloses others."""

    def function(self, name: str, value: Value, owner: Value | None) -> Body:
        """An operator's arguments may be results. The pipeline's, whose name is blank, are not."""
        for _ in range(DEEPEST):
            callee, arguments = target(value, Arguments())
            if type(callee) is decorators.TracedPipeline or (type(callee) is decorators.TracedOperator and not name):
                if type(callee) is decorators.TracedOperator:
                    return self._body(name, self._operator(callee, arguments._replace(rest=UNKNOWN), None))
                value = Partial(Known(callee.function), arguments.positional, arguments.keywords)
            elif (inner := wrapped_by(callee)) is not None and self._is_outside(callee):
                return self._wrapped(name, Partial(Known(inner), arguments.positional, arguments.keywords), owner)
            else:
                break
        if self._is_component(value):
            return self._body(name, self._framework(Arguments(), None))
        if type(callee) is not FunctionType:
            raise UnreadableCodeError
        if callee.__code__ in vouched:
            return self._body(name, self._inline(callee, arguments, None))
        node = self._definition(callee.__code__)
        # A decorator's wrapper takes the arguments of what it wraps.
        signature = getattr(wrapped_by(callee), "__code__", callee.__code__) if node.args.vararg else callee.__code__
        names = signature.co_varnames[: signature.co_argcount + signature.co_kwonlyargcount]
        own: dict[str, Value] = {each: Given(each) if name else Parameter(each) for each in names}
        if names[:1] == ("self",) and not arguments.positional:
            own["self"] = owner or values.instance_for(signature, callee.__globals__)
        free = list(names[len(arguments.positional) : signature.co_argcount])
        keywords = {each: own[each] for each in names[signature.co_argcount :]}
        given = Arguments((*arguments.positional, *(own[each] for each in free)), keywords)
        if node.args.vararg and signature is callee.__code__:
            given = given._replace(rest=Given(node.args.vararg.arg) if name else UNKNOWN)
        return self._body(name, self._inline(callee, given, None))

    def _wrapped(self, name: str, inner: Value, owner: Value | None) -> Body:
        """A library's decorator may do anything with what is returned."""
        body = self.function(name, inner, owner)
        return replace(body, escapes=(*body.escapes, (body.result, "its decorator")))

    def code(self, code: CodeType, namespace: Mapping[str, Any], line: int | None) -> Body:
        """Of a pipeline whose function is not at hand, or of the `with rt.trace` block on that line."""
        if (source := source_of(code, code.co_filename)) is None:
            raise UnreadableCodeError
        names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if code.co_name != "<module>" else ()
        scope = Scope(place_of(code), values.globals_of(namespace), dict.fromkeys(names, UNKNOWN))
        if "self" in names:
            scope.names["self"] = values.instance_for(code, namespace)
        body: Any = source.node.body
        if line is not None:
            blocks = [each for each in ast.walk(source.node) if isinstance(each, ast.With | ast.AsyncWith)]
            if not (body := [each for each in blocks if each.lineno <= line < each.body[0].lineno][:1]):
                raise UnreadableCodeError
        self.checksums.add(source.checksum)
        result = self._run(body, scope)
        return self._body("", result if line is None else NONE)

    def _body(self, name: str, result: Value) -> Body:
        outputs = [each for block in self._blocks for each in block.outputs]
        lists = [flow for each in (result, *outputs) if has_results(each) for flow in values.lists_in(each)]
        # What one search leaves for the next, the change would leave otherwise.
        for state in sorted(self._inherited & self._variables.state.keys()):
            self._escapes += [
                (flow, f"the place that keeps `{state}`") for flow in flows_in(self._variables.state[state])
            ]
        callees = []
        for callee, sites in self._sites.items():
            names = dict.fromkeys(argument for site in sites for argument in site)
            given = {each: one_of([site.get(each, UNKNOWN) for site in sites]) for each in names}
            callees.append(Callee(callee, tuple(given.items())))
        found = (tuple(dict.fromkeys(each)) for each in (self._branches, self._escapes))
        return Body(name, tuple(callees), one_of(lists or [UNKNOWN]), *found)  # type: ignore[arg-type]
