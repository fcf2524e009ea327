"""Following results through calls: of operators, of the application's helpers, of Python's own, and of unread code."""

from __future__ import annotations

import ast
import copy
from collections.abc import Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

from ranktrace._capture import decorators
from ranktrace._capture.origin import vouched
from ranktrace._code import traits as traits_of
from ranktrace._code import values
from ranktrace._code.callables import Arguments, bind, defaults_of, is_library, is_ours, target, wrapped_by
from ranktrace._code.expressions import ExpressionReader
from ranktrace._code.helpers import function_of, functions_in
from ranktrace._code.source import Definition, called_name, names_in, parameters, place_of, source_of
from ranktrace._code.state import MUTATORS, state_use
from ranktrace._code.statements import OPAQUE, PLAIN
from ranktrace._code.traits import HARMLESS
from ranktrace._code.values import (
    UNKNOWN,
    Block,
    Choice,
    Closure,
    Group,
    Instance,
    Known,
    Partial,
    Scope,
    UnreadableCodeError,
    Value,
    as_group,
    constant,
    flows_in,
    has_results,
    is_empty,
    iterated,
    merged,
    one_of,
    step,
    unordered,
)
from ranktrace._description import (
    FRAMEWORK,
    OTHERWISE,
    Cut,
    Flow,
    Given,
    Independent,
    Length,
    Output,
    State,
    Step,
)
from ranktrace._lineage import TEXT_KINDS

_AWAITS = frozenset({"create_task", "ensure_future", "run", "run_until_complete", "shield", "wait_for"})
_STARTS = {"run": 0, "run_in_executor": 1, "run_in_threadpool": 0, "run_sync": 0, "submit": 0, "to_thread": 0}
"""With the place of the function among their arguments."""


class CallReader(ExpressionReader):
    def _call(self, node: ast.Call) -> Value:
        name, receiver = (
            called_name(node),
            self._value(node.func.value) if isinstance(node.func, ast.Attribute) else None,
        )
        if receiver is None:
            callee = self._value(node.func)
        else:
            callee = UNKNOWN if has_results(receiver) else values.attribute(receiver, name)
        arguments = self._arguments(node)
        if isinstance(receiver, Block) and name == "output" and arguments.positional:
            return self._output(receiver, arguments.positional[0])
        if receiver is not None and (self._is_component(receiver) or self._sends_request(name, receiver, callee)):
            return self._framework(arguments, node)
        if receiver is not None and (found := self._method(node, receiver, arguments)) is not None:
            return found
        return self._apply(callee, arguments, node, receiver)

    def _arguments(self, node: ast.Call) -> Arguments:
        positional, keywords, rest = list[Value](), dict[str, Value](), list[Value]()
        for each in node.args:
            value = self._value(each.value if isinstance(each, ast.Starred) else each)
            group = as_group(value) if isinstance(each, ast.Starred) else Group((value,))
            if group is not None and group.ordered and not rest:
                positional += group.members
            else:
                rest += group.members if group else [value if isinstance(value, Given) else step([value], PLAIN, "")]
        for keyword in node.keywords:
            value = self._value(keyword.value)
            group = Group((value,), (keyword.arg,)) if keyword.arg else as_group(value)
            if group is not None and group.keys is not None:
                keywords |= zip(group.keys, group.members, strict=True)
            else:
                rest += group.members if group else [value]
        return Arguments(tuple(positional), keywords, merged(rest) if rest else None)

    def _output(self, block: Block, value: Value) -> Value:
        if block.operator is None:
            block.outputs.append(value)
            return value
        self._variables.alter(value, result := Output(block.operator), "", elsewhere=False)
        return result

    def _method(self, node: ast.Call, receiver: Value, arguments: Arguments) -> Value | None:
        """Of a list or a future. None for any other."""
        assert isinstance(node.func, ast.Attribute)
        name, where, given, group = node.func.attr, self._where(node), arguments.positional, as_group(receiver)
        if name == "result" and has_results(receiver):
            return receiver
        if name == "copy" and (group is not None or has_results(receiver)):
            return copy.copy(receiver)
        if group is not None and name in ("values", "keys", "items", "get"):
            keys: list[Value] = (
                [Known(key, True) for key in group.keys] if group.keys is not None else [UNKNOWN] * len(group.members)
            )
            if name == "get":
                return (
                    merged([values.member(group, given[0]), *given[1:]])
                    if given and not has_results(given[0])
                    else None
                )
            pairs = [Group(pair) for pair in zip(keys, group.members, strict=True)]
            views: dict[str, Sequence[Value]] = {"values": group.members, "keys": keys, "items": pairs}
            return Group(tuple(views[name]), None, group.ordered)
        is_own = isinstance(receiver, Instance) or (
            isinstance(receiver, Known)
            and group is None
            and values.attribute(receiver, name) != UNKNOWN
            and type(receiver.value).__module__ not in ("builtins", "collections")
        )
        if (
            name not in MUTATORS
            or is_own
            or not (isinstance(receiver, Group) or has_results(receiver, *arguments.values))
        ):
            return None
        if name == "append" and isinstance(receiver, Group) and given:
            new = self._combine(receiver, ast.Add(), Group(given), node)
        elif name == "extend" and given:
            new = self._combine(receiver, ast.Add(), given[0], node)
        else:
            removes = name in ("pop", "remove", "clear", "insert", "reverse", "discard")
            new = step([receiver, *arguments.values], self._traits(node) | (OPAQUE if removes else PLAIN), where)
        self._alter(node.func.value, receiver, new)
        return step([new], PLAIN, where)

    def _apply(self, value: Value, arguments: Arguments, node: ast.Call, receiver: Value | None = None) -> Value:
        if isinstance(value, Choice):
            start, paths, found = self._variables.save(), [], []
            for option in value.options:
                self._variables.restore(start)
                found.append(self._apply(option, arguments, node))
                paths.append(self._variables.save())
            return self._variables.meet(paths, found)
        if self._is_component(value):
            return self._framework(arguments, node)
        callee, given = target(value, arguments)
        if type(callee) is decorators.TracedOperator:
            return self._operator(callee, given, node)
        if type(callee) is decorators.TracedPipeline:
            return self._apply(Known(callee.function), given, node)
        if callee is decorators.trace or callee is decorators.step:
            return self._block(callee is decorators.step, given)
        if type(callee) is FunctionType and is_ours(callee) and callee.__name__ in ("annotate", "feedback"):
            return UNKNOWN
        if isinstance(callee, Closure):
            names = bind(callee.node, given, lambda _, default: self._value(default))
            return self._run(
                callee.node.body, Scope(self._scope.function, callee.scope.get, names, within=callee.scope)
            )
        if type(callee) is FunctionType and not self._is_outside(callee):
            if callee.__code__ in vouched or source_of(callee.__code__, callee.__code__.co_filename):
                return self._inline(callee, given, node)
        elif (inner := wrapped_by(callee)) is not None and not self._is_outside(target(Known(inner), given).callee):
            self._escape([*given.values, result := self._apply(Known(inner), given, node)], node)
            return result
        if has_results(value):
            self._branch(value, node)
        found_here = self._builtin(called_name(node), arguments, node)
        return self._unknown(value, arguments, node, receiver) if found_here is None else found_here

    def _is_outside(self, callee: Any) -> bool:
        if type(callee) in (decorators.TracedOperator, decorators.TracedPipeline):
            return False
        return type(callee) is not FunctionType or is_library(callee, self._package)

    def _is_component(self, value: Value) -> bool:
        held = value.value if isinstance(value, Known) else None
        return id(values.owner_of(held)) in self._components and all(self._components.values())

    def _sends_request(self, method: str, receiver: Value, callee: Value) -> bool:
        """A query that is built up by a chain of calls is no object that the reader knows."""
        is_known = has_results(receiver) or _is_callable(callee)
        return method in self._components and not is_known and all(self._components.values())

    def _framework(self, arguments: Arguments, node: ast.AST | None) -> Value:
        """The record shows which of its operators got a plain list."""
        made = [flow for flow in flows_in(*arguments.values) if any(isinstance(each, Step) for each in flow.walk())]
        self._escapes += [(flow, self._where(node)) for flow in made]
        return self._note_call(FRAMEWORK, {}, node)

    def _definition(self, code: CodeType) -> Definition:
        source = source_of(code, code.co_filename)
        if source is None or not isinstance(source.node, Definition):
            raise UnreadableCodeError
        self.checksums.add(source.checksum)
        return source.node

    def _inline(self, function: FunctionType, arguments: Arguments, node: ast.Call | None) -> Value:
        if function.__code__ in vouched:
            self.is_vouched = True
            return self._framework(arguments, node)
        definition = self._definition(function.__code__)
        if any(scope.node is definition for scope in self._variables.stack):
            assert node is not None
            return self._unknown(UNKNOWN, arguments, node, None)
        names = bind(definition, arguments, defaults_of(function))
        scope = Scope(place_of(function.__code__), values.globals_of(function.__globals__, function), names, definition)
        given, calls = list(flows_in(*arguments.values)), sum(map(len, self._sites.values()))
        with self._muted() as branches:
            result = self._run(definition.body, scope)
        if len(given) == 1 and calls == sum(map(len, self._sites.values())) and _has_empty_guard(definition):
            branches = [each for each in branches if each.source != given[0] or each.on == "other" or each.bound != 1]
        self._branches += branches
        # One that only logs gives nothing back, and what it changes in place has been followed.
        if node is not None and wrapped_by(function) is None and has_results(result):
            self._escapes += [(flow, self._where(node)) for flow in given]
        return result

    def _operator(self, traced: decorators.TracedOperator, arguments: Arguments, node: ast.Call | None) -> Value:
        spec, where = traced.spec, self._where(node)
        bound = spec.bind(arguments.positional, arguments.keywords)
        if spec.name not in self.functions:
            self.owners[spec.name] = bound.get("self")
            self.functions[spec.name] = function_of(Known(traced.function), bound.get("self"), self._package)
        self._texts.update([spec.name] * (spec.kind in TEXT_KINDS))
        use = state_use(self.functions[spec.name])
        read = [self._variables.state[name] for name in sorted(use.reads & self._variables.state.keys())]
        read += [State(writer) for name in sorted(use.reads) for writer in self._writers.get(name, ())]
        if arguments.rest is not None:
            for name in (*spec.positional[len(arguments.positional) :], spec.star or "args"):
                bound.setdefault(name, unordered([arguments.rest]))
        result = self._note_call(spec.name, bound | {OTHERWISE: step(read, PLAIN, where)}, node)
        for name in use.writes:
            self._writers[name] = sorted({*self._writers.get(name, ()), spec.name})
        altered = use.alters & bound.keys() - {"self"}
        if use.alters and type(traced.function) is FunctionType and is_ours(traced.function):
            altered = frozenset(bound) - {"hits"}  # A predicate has its own names for them.
        for name in sorted(altered):
            old = bound[name]
            is_list = (
                isinstance(old, Flow) and has_results(old) and not any(isinstance(each, State) for each in old.walk())
            )
            self._variables.alter(old, step([old, result if is_list else State(spec.name)], PLAIN, where), where)
        return result

    def _note_call(self, name: str, bound: Mapping[str, Value], node: ast.AST | None) -> Flow:
        site: dict[str, Flow] = {}
        for argument, value in bound.items():
            if isinstance(value, Group) and value.ordered and has_results(value):
                site |= {
                    f"{argument}[{at}]": values.as_list(each, self._where(node))
                    for at, each in enumerate(value.members)
                }
            elif has_results(value):
                site[argument] = one_of(values.lists_in(value))
        self._sites.setdefault(name, []).append(site)
        self.most[name] = self.most.get(name, 0) + (float("inf") if self._repeating else 1)
        self._variables.called |= {name}
        return Output(name)

    def _block(self, is_step: bool, arguments: Arguments) -> Value:
        if not is_step:
            self._blocks.append(Block(None))
            return self._blocks[-1]
        named = arguments.keywords.get("name", arguments.keywords.get("kind", next(iter(arguments.positional), None)))
        if not isinstance(named, Known) or type(named.value) is not str:
            raise UnreadableCodeError
        inputs, others = arguments.keywords.get("inputs", Group()), arguments.keywords.get("arguments", UNKNOWN)
        given = {"inputs": inputs, "query": arguments.keywords.get("query", UNKNOWN)}
        if isinstance(others, Group) and others.keys is not None:
            return Block(named.value, given | dict(zip(others.keys, others.members, strict=True)))
        return Block(named.value, given | {"arguments": others})

    def _builtin(self, name: str, arguments: Arguments, node: ast.Call) -> Value | None:
        """What Python's own functions do with lists, lanes and futures. None for any other."""
        given, where = arguments.positional, self._where(node)
        first = given[0] if given else UNKNOWN
        group, place = as_group(first), _STARTS.get(name, len(given))
        if name in traits_of.LOGS:
            return UNKNOWN
        if place < len(given) and _is_callable(given[place]):
            return self._apply(given[place], arguments._replace(positional=given[place + 1 :]), node)
        if name in _AWAITS and has_results(first) and not isinstance(node.args[0], ast.Name | ast.JoinedStr):
            return first
        if name in ("wait_for", "wait") and has_results(first):
            return first if name == "wait_for" else UNKNOWN
        if name == "Thread" and _is_callable(work := arguments.keywords.get("target", UNKNOWN)):
            extra = arguments.keywords.get("args", Group())
            self._apply(work, Arguments(extra.members) if isinstance(extra, Group) else Arguments(rest=extra), node)
            return UNKNOWN
        if name == "partial" and given:
            return Partial(first, given[1:], arguments.keywords)
        if name in ("gather", "chain"):
            lanes = Group(given) if arguments.rest is None else unordered([*given, arguments.rest])
            return lanes if name == "gather" else values.flattened(lanes, where)
        if name in ("list", "tuple", "copy", "deepcopy", "iter") and len(given) == 1:
            return (
                iterated(first)
                if name in ("list", "tuple") and group is not None
                else copy.copy(first)
                if isinstance(first, Flow | Group)
                else None
            )
        if name in ("list", "dict") and not given and arguments.rest is None:
            return Group(tuple(arguments.keywords.values()), tuple(arguments.keywords) if name == "dict" else None)
        if name in ("max", "min", "mean", "median") and len(given) == 1 and "default" not in arguments.keywords:
            self._needs_candidates(first, node)
        if name == "len" and isinstance(first, Flow) and has_results(first):
            return Length(first)
        if (
            name == "min"
            and len(given) == 2
            and len(lengths := [each for each in given if isinstance(each, Length)]) == 1
        ):
            other = given[given[0] is lengths[0]]
            return Length(Cut(lengths[0].source, None, constant(other))) if not has_results(other) else None
        maps = name == "map" and len(given) == 2 and _is_callable(first)
        if maps and ((items := self._members(given[1], node)) or not has_results(given[1])):
            items = items or unordered([UNKNOWN])
            self._repeating += not items.ordered
            results = tuple(self._apply(first, Arguments((each,)), node) for each in items.members)
            self._repeating -= not items.ordered
            return Group(results, None, items.ordered)
        if group is None or (items := iterated(first)) is None:
            return None
        if (
            name in ("sum", "from_iterable")
            and has_results(group)
            and not any(isinstance(each, Length) for each in group.members)
        ):
            return values.flattened(items, where)
        if name in ("len", "as_completed", "reversed"):
            return UNKNOWN if name == "len" else unordered(items.members)
        others = [iterated(each) or unordered([step([each], PLAIN, where)]) for each in given[1:]]
        if name == "enumerate" or (name == "zip" and not has_results(*(g for g in given if as_group(g) is None))):
            columns = [unordered([UNKNOWN]), items] if name == "enumerate" else [items, *others]
            return values.zipped(columns)
        return None

    def _unknown(self, callee: Value, arguments: Arguments, node: ast.Call, receiver: Value | None) -> Value:
        """A call of code that is not read. It may keep what it is given, or change it."""
        name, where = called_name(node), self._where(node)
        given = [callee, *([] if receiver is None else [receiver]), *arguments.values]
        if not has_results(*given):
            return Independent()
        traits, kind = self._traits(node), callee.value if isinstance(callee, Known) else None
        is_record = name[:1].isupper() and isinstance(kind, type)
        if is_record and isinstance(kind, type) and not self._repeating:
            # A response's class may filter or cut what it is given.
            for function in (code := functions_in(kind, self._package)):
                traits |= traits_of.of_operator(function, parameters(function.node), (), {}) if function else OPAQUE
            is_record = not code and values.only_holds(kind)
            if is_record and not any(isinstance(each, Step) for each in given) and arguments.rest is None:
                return unordered(each for each in given if has_results(each))
        if name in HARMLESS or name in traits_of.UNDERSTOOD or is_record:
            return (self._variables.view if name in ("get", "getattr") else copy.copy)(step(given, traits, where))
        self._escape(given, node)
        for each in given:
            if isinstance(each, Flow) and has_results(each) and not isinstance(each, Step | Given):
                self._variables.alter(each, step([each], PLAIN, where), where)
        return self._variables.view(step(given, traits | OPAQUE, where))

    def _escape(self, given: Sequence[Value], node: ast.AST) -> None:
        self._escapes += [(flow, self._where(node)) for flow in flows_in(*given) if not isinstance(flow, Length)]


def _is_callable(value: Value) -> bool:
    return isinstance(value, Closure | Partial | Choice) or (isinstance(value, Known) and callable(value.value))


def _has_empty_guard(function: Definition) -> bool:
    """Whether it begins by returning nothing for nothing, as `if not hits: return []` does."""
    body = function.body if isinstance(function.body, list) else []
    guard = next((each for each in body[:2] if isinstance(each, ast.If)), None)
    if guard is None or not isinstance(leaves := guard.body[0], ast.Return):
        return False
    return is_empty(leaves.value) or getattr(leaves.value, "id", None) in names_in(guard.test)
