"""Following operators' results through a function, without running it.

Every path is read. A short loop over known things is unrolled, and the application's helpers are read in place.
Whatever is not understood becomes a `Step`, a `Branch` or an escape, and so is never taken to be plain.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType, FunctionType
from typing import Any

from ranktrace._capture import decorators
from ranktrace._capture.origin import vouched
from ranktrace._code import traits as traits_of
from ranktrace._code import values
from ranktrace._code.callables import Arguments, bind, defaults_of, is_library, is_ours, target, wrapped_by
from ranktrace._code.helpers import Function, function_of
from ranktrace._code.paths import Path, Variables
from ranktrace._code.source import Definition, called_name, names_in, source_of
from ranktrace._code.state import MUTATORS, holder_of, state_name, state_use
from ranktrace._code.traits import HARMLESS, Comprehension, changed_in, equal_goes_above, names_score
from ranktrace._code.values import (
    UNKNOWN,
    Block,
    Choice,
    Closure,
    First,
    Group,
    Instance,
    Known,
    Parameter,
    Partial,
    Scope,
    UnreadableCodeError,
    Value,
    as_group,
    constant,
    flows_in,
    has_results,
    merged,
    step,
    unordered,
)
from ranktrace._description import (
    FRAMEWORK,
    OTHERWISE,
    UNKNOWN_NUMBER,
    Body,
    Branch,
    Callee,
    Cut,
    Flow,
    Given,
    Independent,
    Length,
    OneOf,
    Output,
    State,
    Step,
    Traits,
)
from ranktrace._lineage import TEXT_KINDS

_MOST_NODES, _DEEPEST = 20_000, 8
_YIELDED = "<yielded>"
_NONE, _PLAIN, _OPAQUE = Known(None, True), Traits(), Traits(("opaque",))
_AWAITS = frozenset({"create_task", "ensure_future", "run", "run_until_complete", "shield", "wait_for"})
_STARTS = {"run": 0, "run_in_executor": 1, "run_in_threadpool": 0, "run_sync": 0, "submit": 0, "to_thread": 0}
"""With the place of the function among their arguments."""
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


@dataclass
class _Exits:
    """The paths that leave a function or a loop early."""

    paths: list[Path] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)


class Reader:
    """Of one function: the pipeline, or an operator that encloses others."""

    def __init__(self, package: str, components: Mapping[int, bool]) -> None:
        self._package, self._components = package, components
        self._variables = Variables()
        self._sites: dict[str, list[dict[str, Flow]]] = {}
        self._branches: list[Branch] = []
        self._escapes: list[tuple[Flow, str]] = []
        self._returns: list[_Exits] = []
        self._loops: list[_Exits] = []
        self._blocks: list[Block] = []
        self._sliced: set[ast.AST] = set()
        self._texts: set[str] = set()
        self._writers: dict[str, list[str]] = {}
        self._repeating = self._nodes = 0
        self.most: dict[str, float] = {}
        """How often the code may call each operator."""
        self.owners: dict[str, Value | None] = {}
        """The `self` of each."""
        self.functions: dict[str, Function | None] = {}
        self.checksums: set[int] = set()
        self.is_vouched = False

    def function(self, name: str, value: Value, owner: Value | None) -> Body:
        """An operator's arguments may be results. The pipeline's, whose name is blank, are not."""
        for _ in range(_DEEPEST):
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
        scope = Scope(code.co_name, values.globals_of(namespace), dict.fromkeys(names, UNKNOWN))
        if "self" in names:
            scope.names["self"] = values.instance_for(code, namespace)
        body: Any = source.node.body
        if line is not None:
            blocks = [each for each in ast.walk(source.node) if isinstance(each, ast.With | ast.AsyncWith)]
            if not (body := [each for each in blocks if each.lineno <= line < each.body[0].lineno][:1]):
                raise UnreadableCodeError
        self.checksums.add(source.checksum)
        result = self._run(body, scope)
        return self._body("", result if line is None else _NONE)

    def _body(self, name: str, result: Value) -> Body:
        outputs = [each for block in self._blocks for each in block.outputs]
        lists = [flow for each in (result, *outputs) if has_results(each) for flow in values.lists_in(each)]
        callees = []
        for callee, sites in self._sites.items():
            names = dict.fromkeys(argument for site in sites for argument in site)
            given = {each: _one_of([site.get(each, UNKNOWN) for site in sites]) for each in names}
            callees.append(Callee(callee, tuple(given.items())))
        found = (tuple(dict.fromkeys(each)) for each in (self._branches, self._escapes))
        return Body(name, tuple(callees), _one_of(lists or [UNKNOWN]), *found)  # type: ignore[arg-type]

    @property
    def _scope(self) -> Scope:
        return self._variables.stack[-1]

    def _where(self, node: ast.AST | None) -> str:
        return f"line {getattr(node, 'lineno', 0)} of {self._scope.function}" if node else ""

    def _traits(self, node: ast.AST) -> Traits:
        def constant_of(each: ast.expr) -> Any:
            simple = values.is_simple(each) and not names_in(each) & (changed_in(node) - {"self"})
            with self._muted():
                return constant(self._value(each)) if simple else UNKNOWN_NUMBER

        return traits_of.of_glue(node, constant_of, self._sliced)

    @contextlib.contextmanager
    def _muted(self, on: bool = True) -> Iterator[list[Branch]]:
        """Branches within it are set aside."""
        outer, aside = self._branches, list[Branch]()
        self._branches = aside if on else outer
        try:
            yield aside
        finally:
            self._branches = outer

    def _branch(self, value: Value, node: ast.AST) -> None:
        self._branches += [Branch(flow, "other", None, (), self._where(node)) for flow in flows_in(value)]

    # Statements. Each says whether the path goes on.

    def _run(self, body: list[ast.stmt] | ast.expr, scope: Scope) -> Value:
        if len(self._variables.stack) > _DEEPEST:
            raise UnreadableCodeError
        self._variables.stack.append(scope)
        self._returns.append(exits := _Exits())
        try:
            if isinstance(body, ast.expr):
                return self._value(body)
            if self._statements(body):
                self._leave(_NONE)
            return self._variables.meet(exits.paths, exits.values) if exits.paths else UNKNOWN
        finally:
            self._variables.stack.pop()
            self._returns.pop()

    def _leave(self, value: Value) -> None:
        self._returns[-1].paths.append(self._variables.save())
        self._returns[-1].values.append(self._scope.names.get(_YIELDED, value))

    def _statements(self, body: Sequence[ast.stmt]) -> bool:
        return all(map(self._statement, body))

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Expr():
                self._value(node.value)
            case ast.Assign() | ast.AnnAssign():
                value = self._value(node.value) if node.value else None
                for each in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._assign(each, value) if value is not None else None
            case ast.AugAssign():
                old, added = self._value(node.target), self._value(node.value)
                new = self._combine(old, node.op, added, node)
                if not isinstance(old, Known | Parameter | Length):
                    self._variables.alter(old, new, self._where(node))
                self._assign(node.target, new)
            case ast.Delete():
                for each in node.targets:
                    self._assign(each, UNKNOWN)
            case ast.Return():
                self._leave(self._value(node.value) if node.value else _NONE)
                return False
            case ast.Raise():
                return False
            case ast.Break() | ast.Continue():
                self._loops[-1].paths.append(self._variables.save())
                return False
            case ast.Assert():
                self._test(node.test)
            case ast.If():
                truth = self._test(node.test)
                sides = [side for side, taken in ((node.body, True), (node.orelse, False)) if truth in (None, taken)]
                return self._fork([functools.partial(self._statements, side) for side in sides])
            case ast.Match():
                subject = self._value(node.subject)
                self._branch(subject.source if isinstance(subject, Length) else subject, node)
                return self._fork(
                    [lambda: True, *(functools.partial(self._case, each, subject) for each in node.cases)]
                )
            case ast.For() | ast.AsyncFor() | ast.While():
                return self._loop(node)
            case ast.Try():
                return self._try(node)
            case ast.With() | ast.AsyncWith():
                return self._with(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                made = Closure(node, self._scope)
                self._scope.names[node.name] = step([made], _OPAQUE, self._where(node)) if node.decorator_list else made
            case ast.Global() | ast.Nonlocal():
                self._scope.shared.update(node.names)
            case ast.Import() | ast.ImportFrom():
                self._scope.names |= values.imported(node)
            case ast.Pass():
                pass
            case _:
                raise UnreadableCodeError
        return True

    def _fork(self, sides: Sequence[Callable[[], bool]]) -> bool:
        start, ends = self._variables.save(), []
        for side in sides:
            self._variables.restore(start)
            if side():
                ends.append(self._variables.save())
        if ends:
            self._variables.meet(ends)
        return bool(ends)

    def _case(self, node: ast.match_case, subject: Value) -> bool:
        for each in ast.walk(node.pattern):
            if name := getattr(each, "name", None) or getattr(each, "rest", None):
                self._scope.names[name] = self._variables.view(step([subject], _PLAIN, self._where(each)))
        return (node.guard is None or self._test(node.guard) is not False) and self._statements(node.body)

    def _try(self, node: ast.Try) -> bool:
        points = []

        def body() -> bool:
            for statement in node.body:
                points.append(self._variables.save())
                if not self._statement(statement):
                    return False
            return self._statements(node.orelse)

        def handler(caught: ast.ExceptHandler) -> bool:
            self._variables.meet(points)
            self._scope.names[caught.name or ""] = UNKNOWN
            return self._statements(caught.body)

        def guarded() -> bool:
            """Another list may make an operator fail, and so send the search to a handler."""
            before, goes_on = {name: len(sites) for name, sites in self._sites.items()}, body()
            if not all(each.body and isinstance(each.body[-1], ast.Raise) for each in node.handlers):
                sites = [site for name, each in self._sites.items() for site in each[before.get(name, 0) :]]
                for flow in [flow for site in sites for name, flow in site.items() if name != OTHERWISE]:
                    self._branches.append(Branch(flow, "index", 1, (True,), self._where(node)))
                    self._escapes.append((flow, self._where(node)))
            return goes_on

        goes_on = self._fork([guarded, *(functools.partial(handler, each) for each in node.handlers)])
        return self._statements(node.finalbody) and goes_on

    def _with(self, node: ast.With | ast.AsyncWith) -> bool:
        managers = [self._value(item.context_expr) for item in node.items]
        for item, manager in zip(node.items, managers, strict=True):
            if item.optional_vars:
                self._assign(item.optional_vars, manager if isinstance(manager, Block) else Independent())
        block = next((each for each in managers if isinstance(each, Block) and each.operator), None)
        if block is not None:
            return self._step_block(node, block)
        if any(isinstance(each, ast.Call) and called_name(each) == "suppress" for each in ast.walk(node.items[0])):
            return self._try(ast.copy_location(ast.Try(node.body, [ast.ExceptHandler(None, None, [])], [], []), node))
        return self._statements(node.body)

    def _step_block(self, node: ast.With | ast.AsyncWith, block: Block) -> bool:
        """It is an operator that can read and write any variable."""
        assert block.operator is not None
        inside = ast.Module(node.body, [])
        before = dict(self._scope.names)
        declared = list(flows_in(*block.given.values()))
        reached = [before[name] for name in sorted(names_in(inside)) if name in before and before[name] is not block]
        others = [flow for flow in flows_in(*reached) if flow not in declared]
        self._note_call(block.operator, block.given | {OTHERWISE: step(others, _PLAIN, self._where(node))}, node)
        escapes = len(self._escapes)
        with self._muted() as branches:
            goes_on = self._statements(node.body)
        del self._escapes[escapes:]
        if any(isinstance(each, ast.Return | ast.Raise) for each in ast.walk(inside)):
            self._branches += branches
        for name, value in self._scope.names.items():
            if value is not before.get(name) and value != Output(block.operator):
                self._scope.names[name] = step([before.get(name, UNKNOWN), State(block.operator)], _PLAIN, "")
        return goes_on

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While) -> bool:
        over = UNKNOWN if isinstance(node, ast.While) else self._value(node.iter)

        def turn(item: Value) -> None:
            self._loops.append(exits := _Exits())
            if isinstance(node, ast.While):
                self._test(node.test)
            else:
                self._assign(node.target, item)
            ends = [self._variables.save()] if self._statements(node.body) else []
            self._loops.pop()
            if ends + exits.paths:
                self._variables.meet(ends + exits.paths)

        group = self._members(over, node)
        breaks = any(isinstance(each, ast.Break) for each in ast.walk(node))
        if group is not None and group.ordered:
            for member in group.members:
                self._maybe(functools.partial(turn, member)) if breaks else turn(member)
        elif group is None and (has_results(over) or self._tests_results(node)):
            self._loop_over_results(node, over, turn)
        else:
            self._repeat(functools.partial(turn, merged(group.members) if group and group.members else UNKNOWN), node)
        return self._statements(node.orelse)

    def _members(self, value: Value, node: ast.AST) -> Group | None:
        """What a loop meets, unless that is candidates or is not known. The queries of a rewrite are no candidates."""
        if (group := _iterated(value)) is not None:
            return group
        found = [each for flow in flows_in(value) for each in flow.walk() if isinstance(each, Output | Given | State)]
        if not found or not all(isinstance(each, Output) and each.operator in self._texts for each in found):
            return None
        self._branch(value, node)
        return unordered([step([value], _PLAIN, "")])

    def _tests_results(self, node: ast.stmt) -> bool:
        return isinstance(node, ast.While) and has_results(*map(self._scope.get, sorted(names_in(node))))

    def _maybe(self, action: Callable[[], object]) -> None:
        self._fork([lambda: True, lambda: action() or True])  # type: ignore[list-item, return-value]

    def _repeat(self, turn: Callable[[], object], node: ast.AST) -> None:
        """Any number of times. Two turns show all that one can pass to the next."""
        variables, where = self._variables, self._where(node)
        before = variables.save()
        self._repeating += 1
        turn()
        once = variables.save()
        turn()
        self._repeating -= 1
        for scope, old, middle in zip(variables.stack, before.variables, once.variables, strict=True):
            for name, value in scope.names.items():
                if value is not old.get(name):
                    scope.names[name] = values.repeated(old.get(name), middle.get(name, value), value, where)

    def _loop_over_results(self, node: ast.stmt, over: Value, turn: Callable[[Value], None]) -> None:
        """All that it changes is made by one step."""
        variables, where = self._variables, self._where(node)
        before, calls, returns = variables.save(), sum(map(len, self._sites.values())), len(self._returns[-1].paths)
        self._repeating += 1
        with self._muted() as branches:
            turn(item := step([over], _PLAIN, where))
            turn(item)
        self._repeating -= 1
        tested = [branch.source for branch in branches]
        if calls < sum(map(len, self._sites.values())) or returns < len(self._returns[-1].paths):
            self._branch(Group((over, *tested)), node)
        traits = self._traits(node)
        for scope, old in zip(variables.stack, before.variables, strict=True):
            for name, value in scope.names.items():
                if value is not old.get(name):
                    scope.names[name] = step([old.get(name, UNKNOWN), over, value, *tested], traits, where)
        if traits_of.writes_scores(node):
            variables.alter(over, step([over], traits, where), where)

    def _assign(self, node: ast.expr, value: Value) -> None:
        where = self._where(node)
        match node:
            case ast.Name():
                self._holder(node.id)[node.id] = value
            case ast.Tuple() | ast.List():
                group, starred = as_group(value), any(isinstance(each, ast.Starred) for each in node.elts)
                if group and group.ordered and len(group.members) == len(node.elts) and not starred:
                    parts: Sequence[Value] = group.members
                elif group and group.members:
                    parts = [step([value], _PLAIN, where) if starred else merged(group.members)] * len(node.elts)
                elif isinstance(value, Output) and not starred:  # A result with its total, or ids with their scores.
                    parts = [copy.copy(value) for _ in node.elts]
                else:
                    parts = [step([value], _PLAIN, where)] * len(node.elts)
                for each, part in zip(node.elts, parts, strict=True):
                    self._assign(each.value if isinstance(each, ast.Starred) else each, part)
            case ast.Attribute() if state_name(node):
                self._variables.state[node.attr] = value
            case ast.Attribute() | ast.Subscript():
                owner = self._value(node.value)
                key = self._value(node.slice) if isinstance(node, ast.Subscript) else Known(node.attr, True)
                if isinstance(owner, Group) and not has_results(key) and not isinstance(key, Group):
                    self._alter(node.value, owner, values.with_member(owner, key, value))
                elif has_results(owner, key, value):
                    cuts = isinstance(getattr(node, "slice", None), ast.Slice)
                    traits = self._traits(node) | (_PLAIN if cuts or isinstance(node.ctx, ast.Store) else _OPAQUE)
                    self._alter(node.value, owner, step([owner, key, value], traits, where))

    def _holder(self, name: str) -> dict[str, Value]:
        """The variables that a name is among. One that is in none is a global, and so state."""
        if name not in self._scope.shared:
            return self._scope.names
        return next(
            (scope.names for scope in self._variables.stack[-2::-1] if name in scope.names), self._variables.state
        )

    def _alter(self, node: ast.expr, old: Value, new: Value) -> None:
        where = self._where(node)
        self._variables.alter(old, new, where)
        holder = holder_of(node)
        if (name := state_name(holder)) is None or (holder is not node and isinstance(self._value(holder), Group)):  # type: ignore[arg-type]
            return
        if holder is not node:
            new = step([self._value(holder), new], _PLAIN, where)  # type: ignore[arg-type]
            self._variables.alter(self._value(holder), new, where)  # type: ignore[arg-type]
        scopes = [
            scope for scope in self._variables.stack[::-1] if name in scope.names and isinstance(holder, ast.Name)
        ]
        (scopes[0].names if scopes else self._variables.state)[name] = new

    # Expressions.

    def _value(self, node: ast.expr) -> Value:
        self._nodes += 1
        if self._nodes > _MOST_NODES:
            raise UnreadableCodeError
        match node:
            case ast.Constant():
                return Known(node.value, True)
            case ast.Name():
                found = self._scope.get(node.id)
                return found if self._scope.has(node.id) else self._state(node.id, found)
            case ast.Attribute():
                owner = self._value(node.value)
                if has_results(owner):
                    return self._part(owner, node.attr, node)
                return self._state(node.attr, values.attribute(owner, node.attr))
            case ast.Subscript():
                return self._subscript(node)
            case ast.Call():
                return self._call(node)
            case ast.Await():
                return self._value(node.value)
            case ast.NamedExpr():
                self._assign(node.target, value := self._value(node.value))
                return value
            case ast.Lambda():
                return Closure(node, self._scope)
            case ast.List() | ast.Tuple():
                return self._display(node)
            case ast.Dict():
                keys = [self._value(each) if each else UNKNOWN for each in node.keys]
                members = tuple(map(self._value, node.values))
                if all(isinstance(key, Known) for key in keys):
                    return Group(members, tuple(key.value for key in keys))  # type: ignore[union-attr]
                return step([*keys, *members], _PLAIN, self._where(node)) if has_results(*keys) else unordered(members)
            case ast.BinOp():
                return self._combine(self._value(node.left), node.op, self._value(node.right), node)
            case ast.IfExp():
                truth = self._test(node.test)
                sides = ((node.body, True), (node.orelse, False))
                return self._either([side for side, taken in sides if truth in (None, taken)])
            case ast.BoolOp():
                return self._short_circuit(node.values, isinstance(node.op, ast.Or))
            case ast.Yield() | ast.YieldFrom():
                value, earlier = self._value(node.value) if node.value else _NONE, self._scope.names.get(_YIELDED)
                whole = isinstance(node, ast.YieldFrom) and earlier is None
                self._scope.names[_YIELDED] = (
                    value if whole else step([earlier or UNKNOWN, value], _PLAIN, self._where(node))
                )
                return UNKNOWN
            case ast.UnaryOp(op=ast.USub()):
                if type(number := constant(inner := self._value(node.operand))) in (int, float):
                    return Known(-number)  # type: ignore[operator]
                return step([inner], _PLAIN, self._where(node))
        if isinstance(node, Comprehension):
            return self._comprehension(node)
        parts = [self._value(each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        return step(parts, _PLAIN, self._where(node))

    def _state(self, name: str, found: Value) -> Value:
        """With what this search has put under that name."""
        held = self._variables.state.get(name, found)
        writers = [State(each) for each in self._writers.get(name, ())]
        is_data = not isinstance(held, Known | Partial) or not callable(getattr(held, "value", len))
        return step([held, *writers], _PLAIN, "") if writers and is_data else held

    def _either(self, nodes: Sequence[ast.expr | Value]) -> Value:
        start, paths, found = self._variables.save(), [], []
        for node in nodes:
            self._variables.restore(start)
            found.append(self._value(node) if isinstance(node, ast.AST) else node)
            paths.append(self._variables.save())
        return self._variables.meet(paths, found)

    def _short_circuit(self, nodes: Sequence[ast.expr], is_or: bool) -> Value:
        first, rest = self._value(nodes[0]), nodes[1:]
        if not rest or (is_or and has_results(first) and len(rest) == 1 and _is_empty(rest[0])):
            return first
        truth = self._truth(first, nodes[0])
        following = (
            rest[0]
            if len(rest) == 1
            else ast.copy_location(ast.BoolOp(ast.Or() if is_or else ast.And(), list(rest)), rest[0])
        )
        return first if truth is is_or else self._either([following] if truth is not None else [first, following])

    def _test(self, node: ast.expr) -> bool | None:
        """Note what the test asks of results. Returns its outcome, if that is the same in every search."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return None if (truth := self._test(node.operand)) is None else not truth
        if isinstance(node, ast.BoolOp):
            settles, truths = isinstance(node.op, ast.Or), []
            for each in node.values:
                truths.append(self._test(each))
                if truths[-1] is settles:
                    return settles
            return None if None in truths else not settles
        if not (isinstance(node, ast.Compare) and len(node.ops) == 1):
            return self._truth(self._value(node), node)
        left, how, right = self._value(node.left), node.ops[0], self._value(node.comparators[0])
        if isinstance(how, ast.Is | ast.IsNot) and isinstance(right, Known) and right.value is None:
            if isinstance(left, Known) and (left.fixed or left.value is not None):
                return (left.value is None) == isinstance(how, ast.Is)
            return self._truth(left, node) if has_results(left) and not isinstance(left, Group) else None
        flipped = not has_results(left)
        tested, bound = (right, left) if flipped else (left, right)
        sides = (True, False) if isinstance(how, ast.Eq | ast.NotEq) else (equal_goes_above(how, flipped),)
        measure = isinstance(tested, Length) or (isinstance(tested, First) and tested.score)
        if measure and not isinstance(how, ast.In | ast.NotIn) and (isinstance(bound, Given) or not has_results(bound)):
            on: Any = "length" if isinstance(tested, Length) else "top_score"
            self._branches.append(Branch(tested.source, on, constant(bound), sides, self._where(node)))  # type: ignore[union-attr]
        elif _is_empty(node.comparators[0]):
            self._truth(left, node)
        elif isinstance(left, Known) and isinstance(right, Known) and left.fixed and right.fixed:
            plain = {type(left.value), type(right.value)} <= {str, int, bool} and isinstance(how, ast.Eq | ast.NotEq)
            return (left.value == right.value) == isinstance(how, ast.Eq) if plain else None
        else:
            self._branch(Group((left, right)), node)
        return None

    def _truth(self, value: Value, node: ast.AST) -> bool | None:
        if isinstance(value, Known):
            if value.fixed and type(value.value) in (bool, int, float, str, type(None)):
                return bool(value.value)
            return True if type(value.value) is FunctionType else None
        if isinstance(value, Group):
            return bool(value.members) if value.ordered else None
        if isinstance(value, Flow) and has_results(value):
            source = value.source if isinstance(value, Length) else value
            self._branches.append(Branch(source, "length", 1, (True,), self._where(node)))
        else:
            self._branch(value, node)
        return None

    def _display(self, node: ast.List | ast.Tuple) -> Value:
        parts = [
            (self._value(each.value), True) if isinstance(each, ast.Starred) else (self._value(each), False)
            for each in node.elts
        ]
        groups = [as_group(value) if starred else Group((value,)) for value, starred in parts]
        if all(group is not None for group in groups):
            members = tuple(member for group in groups if group for member in group.members)
            return Group(members) if all(group and group.ordered for group in groups) else unordered(members)
        if all(starred for _, starred in parts):
            return values.concatenated([value for value, _ in parts], self._where(node))
        return step([value for value, _ in parts], _PLAIN, self._where(node))

    def _combine(self, left: Value, how: ast.operator, right: Value, node: ast.AST) -> Value:
        numbers = constant(left), constant(right)
        if type(how) in _ARITHMETIC and all(type(each) in (int, float) for each in numbers):
            return UNKNOWN if self._repeating else Known(_ARITHMETIC[type(how)](*numbers))
        if not isinstance(how, ast.Add) or isinstance(left, Length | First) or isinstance(right, Length | First):
            return step([left, right], _PLAIN, self._where(node))
        one, other = as_group(left), as_group(right)
        if one is not None and other is not None:
            members = one.members + other.members
            return Group(members) if one.ordered and other.ordered else unordered(members)
        return values.concatenated([left, right], self._where(node))

    def _part(self, owner: Value, key: object, node: ast.AST) -> Value:
        if isinstance(owner, First) and not owner.score and names_score(key):
            return First(owner.source, score=True)
        # The hits of a response. Replay holds that against the record.
        part = copy.copy(owner) if isinstance(owner, Output) else step([owner], _PLAIN, self._where(node))
        return part if self._repeating and not isinstance(owner, Output) else self._variables.view(part)

    def _subscript(self, node: ast.Subscript) -> Value:
        owner, index, where = self._value(node.value), node.slice, self._where(node)
        if isinstance(index, ast.Slice):
            start, stop, stride = (
                self._value(each) if each else _NONE for each in (index.lower, index.upper, index.step)
            )
            if isinstance(owner, Group):
                return unordered(owner.members) if index.lower or index.upper or index.step else copy.copy(owner)
            ends = constant(start), constant(stop)
            computed = has_results(*(each for each in (start, stop, stride) if not isinstance(each, Given)))
            negated = isinstance(index.upper, ast.UnaryOp) and ends[1] == UNKNOWN_NUMBER
            simple = not (computed or negated or index.step) and ends[0] != UNKNOWN_NUMBER
            if isinstance(owner, Flow) and has_results(owner) and simple:
                self._sliced.add(node)
                return Cut(owner, *ends) if any(end is not None for end in ends) else copy.copy(owner)
            return step([owner, start, stop, stride], Traits(("reads_rank",)), where)
        key = self._value(index)
        if has_results(key):
            masks = isinstance(index, ast.Compare) or (has_results(owner) and isinstance(index, ast.BinOp))
            return step([owner, key], Traits(("filters",)) if masks else _PLAIN, where)
        if (group := as_group(owner)) is not None:
            return values.member(group, key)
        if not has_results(owner):
            return UNKNOWN
        written = key.value if isinstance(key, Known) else None
        if type(written) is int and isinstance(owner, Flow) and not isinstance(owner, Step):
            self._branches.append(Branch(owner, "index", max(written + 1, -written), (True,), where))
            return First(owner) if written == 0 else step([owner], _PLAIN, where)
        return self._part(owner if written is not None else step([owner], _PLAIN, where), written, node)

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> Value:
        where, found, keys, over, ordered = self._where(node), list[Value](), list[Value](), list[Value](), True
        flattens = len(node.generators) > 1 and ast.dump(getattr(node, "elt", node)) == ast.dump(
            ast.Name(getattr(node.generators[-1].target, "id", ""), ast.Load())
        )
        flattens = flattens and not node.generators[-1].ifs and not isinstance(node, ast.SetComp)
        loops = node.generators[:-1] if flattens else node.generators

        def turn(depth: int, item: Value) -> None:
            nonlocal ordered
            self._assign(loops[depth].target, item)
            with self._muted(bool(over)) as branches:
                truths = [self._test(test) for test in loops[depth].ifs]
                ordered = ordered and None not in truths
                if False not in truths:
                    follow(depth + 1)
            over.extend(branch.source for branch in branches)

        def follow(depth: int) -> None:
            nonlocal ordered
            if depth == len(loops):
                keys.extend([self._value(node.key)] if isinstance(node, ast.DictComp) else [])
                made = node.value if isinstance(node, ast.DictComp) else node.elt
                found.append(self._value(node.generators[-1].iter if flattens else made))
                return
            group = self._members(source := self._value(loops[depth].iter) if depth else outermost, node)
            if group is not None and group.ordered:
                for member in group.members:
                    turn(depth, member)
                return
            ordered = False
            over.extend([source] if group is None and has_results(source) else [])
            self._repeating += 1
            turn(depth, merged(group.members) if group and group.members else step([source], _PLAIN, where))
            self._repeating -= 1

        outermost = self._value(loops[0].iter)
        calls = sum(map(len, self._sites.values()))
        self._variables.stack.append(Scope(self._scope.function, self._scope.get, within=self._scope))
        try:
            follow(0)
            traits = self._traits(node) if over else _PLAIN
        finally:
            self._variables.stack.pop()
        if over and calls < sum(map(len, self._sites.values())):
            self._branch(Group(tuple(over)), node)
        if over or has_results(*keys) or isinstance(node, ast.SetComp):
            return step([*over, *keys, *found], traits, where)
        if isinstance(node, ast.DictComp) and ordered and all(isinstance(key, Known) for key in keys):
            return Group(tuple(found), tuple(key.value for key in keys))  # type: ignore[union-attr]
        group = Group(tuple(found)) if ordered and not keys else unordered(found)
        return values.flattened(group, where) if flattens else group

    # Calls.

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
        if receiver is not None and self._is_component(receiver):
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
                rest += group.members if group else [value if isinstance(value, Given) else step([value], _PLAIN, "")]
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
            new = step([receiver, *arguments.values], self._traits(node) | (_OPAQUE if removes else _PLAIN), where)
        self._alter(node.func.value, receiver, new)
        return step([new], _PLAIN, where)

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
        scope = Scope(function.__code__.co_name, values.globals_of(function.__globals__, function), names, definition)
        given, calls = list(flows_in(*arguments.values)), sum(map(len, self._sites.values()))
        with self._muted() as branches:
            result = self._run(definition.body, scope)
        if len(given) == 1 and calls == sum(map(len, self._sites.values())) and _has_empty_guard(definition):
            branches = [each for each in branches if each.source != given[0] or each.on == "other" or each.bound != 1]
        self._branches += branches
        if node is not None and wrapped_by(function) is None:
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
        result = self._note_call(spec.name, bound | {OTHERWISE: step(read, _PLAIN, where)}, node)
        for name in use.writes:
            self._writers[name] = sorted({*self._writers.get(name, ()), spec.name})
        for name in sorted(use.alters & bound.keys() - {"self"}):
            old = bound[name]
            is_list = (
                isinstance(old, Flow) and has_results(old) and not any(isinstance(each, State) for each in old.walk())
            )
            self._variables.alter(old, step([old, result if is_list else State(spec.name)], _PLAIN, where), where)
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
                site[argument] = _one_of(values.lists_in(value))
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
                _iterated(first)
                if name in ("list", "tuple") and group is not None
                else copy.copy(first)
                if isinstance(first, Flow | Group)
                else None
            )
        if name in ("list", "dict") and not given and arguments.rest is None:
            return Group(tuple(arguments.keywords.values()), tuple(arguments.keywords) if name == "dict" else None)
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
        if group is None or (items := _iterated(first)) is None:
            return None
        if (
            name in ("sum", "from_iterable")
            and has_results(group)
            and not any(isinstance(each, Length) for each in group.members)
        ):
            return values.flattened(items, where)
        if name in ("len", "as_completed", "reversed"):
            return UNKNOWN if name == "len" else unordered(items.members)
        others = [_iterated(each) or unordered([step([each], _PLAIN, where)]) for each in given[1:]]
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
        is_record = name[:1].isupper() and isinstance(callee, Known) and isinstance(callee.value, type)
        if is_record and not any(isinstance(each, Step) for each in given) and arguments.rest is None:
            return unordered(each for each in given if has_results(each))
        traits = self._traits(node)
        if name in HARMLESS or name in traits_of.UNDERSTOOD or is_record:
            return (self._variables.view if name in ("get", "getattr") else copy.copy)(step(given, traits, where))
        self._escape(given, node)
        for each in given:
            if isinstance(each, Flow) and has_results(each) and not isinstance(each, Step | Given):
                self._variables.alter(each, step([each], _PLAIN, where), where)
        return self._variables.view(step(given, traits | _OPAQUE, where))

    def _escape(self, given: Sequence[Value], node: ast.AST) -> None:
        self._escapes += [(flow, self._where(node)) for flow in flows_in(*given) if not isinstance(flow, Length)]


def _one_of(flows: Sequence[Flow]) -> Flow:
    options = tuple(
        dict.fromkeys(each for flow in flows for each in (flow.sources if isinstance(flow, OneOf) else [flow]))
    )
    return options[0] if len(options) == 1 else OneOf(options)


def _iterated(value: Value) -> Group | None:
    """What a loop over it would meet."""
    if (group := as_group(value)) is None or group.keys is None:
        return group and copy.copy(group)
    return Group(tuple(Known(key, True) for key in group.keys))


def _is_callable(value: Value) -> bool:
    return isinstance(value, Closure | Partial | Choice) or (isinstance(value, Known) and callable(value.value))


def _is_empty(node: ast.expr | None) -> bool:
    return isinstance(node, ast.List | ast.Tuple | ast.Dict) and not any(
        isinstance(each, ast.expr) for each in ast.iter_child_nodes(node)
    )


def _has_empty_guard(function: Definition) -> bool:
    """Whether it begins by returning nothing for nothing, as `if not hits: return []` does."""
    body = function.body if isinstance(function.body, list) else []
    guard = next((each for each in body[:2] if isinstance(each, ast.If)), None)
    if guard is None or not isinstance(leaves := guard.body[0], ast.Return):
        return False
    return _is_empty(leaves.value) or getattr(leaves.value, "id", None) in names_in(guard.test)
