"""An operator's function, with those of the application's that it calls."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from ranktrace._code.callables import Arguments, is_library, is_ours, target, wrapped_by
from ranktrace._code.source import Definition, called_name, nodes_of, parameters, source_of
from ranktrace._code.values import UNKNOWN, Known, Partial, Value, attribute, globals_of, instance_for

_MOST_FUNCTIONS, _DEEPEST = 16, 4


@dataclass(eq=False)
class Function:
    node: Definition
    checksum: int
    lookup: Callable[[str], Value]
    known: Mapping[str, Value]
    """Those of its arguments that are the same objects in every search."""
    helpers: dict[ast.Call, tuple[Function, dict[str, ast.expr]]] = field(default_factory=dict)
    """For each call that was followed: the function, and what each of its parameters is given."""

    def __post_init__(self) -> None:
        stored = (
            each for each in nodes_of(self.node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
        )
        self.locals = {each.id for each in stored} | {
            each.arg for each in nodes_of(self.node) if isinstance(each, ast.arg)
        }

    def value_of(self, node: ast.expr) -> Value:
        if isinstance(node, ast.Attribute):
            return attribute(self.value_of(node.value), node.attr)
        if not isinstance(node, ast.Name):
            return UNKNOWN
        return self.known.get(node.id, UNKNOWN) if node.id in self.locals else self.lookup(node.id)

    def walk(self) -> Iterator[Function]:
        yield self
        for helper, _ in self.helpers.values():
            yield from helper.walk()


def innermost(value: Value) -> tuple[Any, tuple[Value, ...]]:
    """The function that does the work, beneath its decorators, and the arguments that are bound to it."""
    callee, arguments = target(value, Arguments())
    for _ in range(_DEEPEST):
        if (inner := getattr(callee, "function", None) if isinstance(callee, tuple) else wrapped_by(callee)) is None:
            break
        callee, arguments = target(Partial(Known(inner), arguments.positional), Arguments())
    return callee, arguments.positional


def role_in(ready: FunctionType) -> str | None:
    """What one of `rt.ops` calls the application's function that it runs, if it runs one."""
    return min({"predicate", "scorer"} & {*ready.__code__.co_freevars}, default=None)


def function_of(value: Value, owner: Value | None, package: str) -> Function | None:
    """`owner` is its `self`, if it is a method that is not bound."""
    callee, bound = innermost(value)
    if type(callee) is FunctionType and is_ours(callee) and (role := role_in(callee)):
        return function_of(globals_of({}, callee)(role), None, package)
    if type(callee) is not FunctionType or is_ours(callee):
        return None
    return _followed(
        _read(callee.__code__, globals_of(callee.__globals__, callee), callee.__globals__, bound, owner), package
    )


def function_with(code: CodeType, namespace: Mapping[str, Any], package: str) -> Function | None:
    """Of a function that is gone, and with it its closure."""
    return _followed(_read(code, globals_of(namespace), namespace, (), None), package)


def functions_in(kind: type, package: str) -> list[Function | None]:
    """What the application wrote in a class, such as validators. None for each that cannot be read."""
    found: list[Any] = [each for base in kind.__mro__ for each in vars(base).values()]
    found = [
        each.fget if type(each) is property else each.__func__ if type(each) is classmethod else each for each in found
    ]
    # A dataclass's own methods are compiled from strings.
    written = [each for each in found if type(each) is FunctionType and not each.__code__.co_filename.startswith("<")]
    return [function_of(Known(each), None, package) for each in written if not is_library(each, package)]


def _read(
    code: CodeType,
    lookup: Callable[[str], Value],
    namespace: Mapping[str, Any],
    bound: tuple[Value, ...],
    owner: Value | None,
) -> Function | None:
    if (source := source_of(code, code.co_filename)) is None or not isinstance(source.node, Definition):
        return None
    known = dict(zip(names := parameters(source.node), bound, strict=False))
    if names[:1] == ["self"] and not bound:
        known["self"] = owner or instance_for(code, namespace)
    return Function(source.node, source.checksum, lookup, known)


def _followed(root: Function | None, package: str) -> Function | None:
    waiting, count = [(root, 0)] if root else [], 1
    for function, depth in waiting:
        for call in (each for each in nodes_of(function.node) if isinstance(each, ast.Call) and depth < _DEEPEST):
            callee, bound = innermost(function.value_of(call.func)) if called_name(call) else (None, ())
            if type(callee) is not FunctionType or is_library(callee, package) or count == _MOST_FUNCTIONS:
                continue
            namespace = callee.__globals__
            if (helper := _read(callee.__code__, globals_of(namespace, callee), namespace, bound, None)) is None:
                continue
            given = dict(zip(parameters(helper.node)[len(bound) :], call.args, strict=False))
            given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
            given |= (
                {"self": call.func.value} if isinstance(call.func, ast.Attribute) and "self" in helper.known else {}
            )
            helper.known = {name: function.value_of(each) for name, each in given.items()} | {**helper.known}
            function.helpers[call], count = (helper, given), count + 1
            waiting.append((helper, depth + 1))
    return root
