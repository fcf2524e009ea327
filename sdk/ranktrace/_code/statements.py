"""Following results through statements: assignments, branches, loops, handlers and blocks."""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ranktrace._code import traits as traits_of
from ranktrace._code import values
from ranktrace._code.helpers import Function
from ranktrace._code.paths import Path, Variables
from ranktrace._code.source import called_name, names_in
from ranktrace._code.state import holder_of, state_name
from ranktrace._code.traits import changed_in
from ranktrace._code.values import (
    UNKNOWN,
    Block,
    Closure,
    Group,
    Known,
    Parameter,
    Scope,
    UnreadableCodeError,
    Value,
    as_group,
    constant,
    flows_in,
    has_results,
    iterated,
    merged,
    step,
    unordered,
)
from ranktrace._description import (
    OTHERWISE,
    UNKNOWN_NUMBER,
    Branch,
    Flow,
    Given,
    Independent,
    Length,
    Output,
    State,
    Traits,
)

DEEPEST = 8
YIELDED, _RETURNED = "<yielded>", "<returned>"
NONE, PLAIN, OPAQUE = Known(None, True), Traits(), Traits(("opaque",))


@dataclass
class _Exits:
    """The paths that leave a function or a loop early."""

    paths: list[Path] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)


class StatementReader(ABC):
    """It holds all that is found, and leaves expressions to its subclasses."""

    def __init__(self, package: str, components: Mapping[int | str, bool]) -> None:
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
        self._inherited: set[str] = set()
        """State that is read as an earlier search left it."""
        self.is_vouched = False
        self.has_settings = False
        """It cuts by a number that the application could change at any time."""

    @abstractmethod
    def _value(self, node: ast.expr) -> Value: ...

    @abstractmethod
    def _test(self, node: ast.expr) -> bool | None: ...

    @abstractmethod
    def _combine(self, left: Value, how: ast.operator, right: Value, node: ast.AST) -> Value: ...

    @abstractmethod
    def _note_call(self, name: str, bound: Mapping[str, Value], node: ast.AST | None) -> Flow: ...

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

    # Each statement says whether the path goes on.

    def _run(self, body: list[ast.stmt] | ast.expr, scope: Scope) -> Value:
        if len(self._variables.stack) > DEEPEST:
            raise UnreadableCodeError
        self._variables.stack.append(scope)
        self._returns.append(exits := _Exits())
        try:
            if isinstance(body, ast.expr):
                return self._value(body)
            if self._statements(body):
                self._leave(NONE)
            return self._variables.meet(exits.paths, exits.values) if exits.paths else UNKNOWN
        finally:
            self._variables.stack.pop()
            self._returns.pop()

    def _leave(self, value: Value) -> None:
        self._returns[-1].paths.append(self._variables.save())
        self._returns[-1].values.append(self._scope.names.get(YIELDED, value))

    def _statements(self, body: Sequence[ast.stmt]) -> bool:
        return all(map(self._statement, body))

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Expr():
                self._value(node.value)
            case ast.Assign() | ast.AnnAssign():
                if node.value is not None:
                    value = self._value(node.value)
                    if _is_iterator(node.value) and isinstance(value, Flow):  # It is empty once it has been read.
                        value = step([value], PLAIN, self._where(node))
                    for each in node.targets if isinstance(node, ast.Assign) else [node.target]:
                        self._assign(each, value)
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
                self._leave(self._value(node.value) if node.value else NONE)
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
                self._scope.names[node.name] = step([made], OPAQUE, self._where(node)) if node.decorator_list else made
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
                self._scope.names[name] = self._variables.view(step([subject], PLAIN, self._where(each)))
        return (node.guard is None or self._test(node.guard) is not False) and self._statements(node.body)

    def _try(self, node: ast.Try) -> bool:
        points, returns = [], len(self._returns[-1].paths)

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
        end, exits = self._variables.save(), self._returns[-1]
        # What is being returned can still be changed in place.
        for at in range(returns, len(exits.paths)) if node.finalbody else ():
            self._variables.restore(exits.paths[at])
            self._scope.names[_RETURNED] = exits.values[at]
            self._statements(node.finalbody)
            exits.values[at], exits.paths[at] = self._scope.names.pop(_RETURNED), self._variables.save()
        self._variables.restore(end)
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
        self._note_call(block.operator, block.given | {OTHERWISE: step(others, PLAIN, self._where(node))}, node)
        escapes = len(self._escapes)
        with self._muted() as branches:
            goes_on = self._statements(node.body)
        del self._escapes[escapes:]
        if any(isinstance(each, ast.Return | ast.Raise) for each in ast.walk(inside)):
            self._branches += branches
        for name, value in self._scope.names.items():
            if value is not before.get(name) and value != Output(block.operator):
                self._scope.names[name] = step([before.get(name, UNKNOWN), State(block.operator)], PLAIN, "")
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
                if breaks:
                    self._maybe(functools.partial(turn, member))
                else:
                    turn(member)
        elif group is None and (has_results(over) or self._tests_results(node)):
            self._loop_over_results(node, over, turn)
        else:
            self._repeat(functools.partial(turn, merged(group.members) if group and group.members else UNKNOWN), node)
        return self._statements(node.orelse)

    def _members(self, value: Value, node: ast.AST) -> Group | None:
        """What a loop meets, unless that is candidates or is not known. The queries of a rewrite are no candidates."""
        if (group := iterated(value)) is not None:
            return group
        found = [each for flow in flows_in(value) for each in flow.walk() if isinstance(each, Output | Given | State)]
        if not found or not all(isinstance(each, Output) and each.operator in self._texts for each in found):
            return None
        self._branch(value, node)
        return unordered([step([value], PLAIN, "")])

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
            turn(item := step([over], PLAIN, where))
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
                    parts = [step([value], PLAIN, where) if starred else merged(group.members)] * len(node.elts)
                elif isinstance(value, Output) and not starred:  # A result with its total, or ids with their scores.
                    parts = [copy.copy(value) for _ in node.elts]
                else:
                    parts = [step([value], PLAIN, where)] * len(node.elts)
                for each, part in zip(node.elts, parts, strict=True):
                    self._assign(each.value if isinstance(each, ast.Starred) else each, part)
            case ast.Attribute() if state_name(node):
                if values.intercepts(self._value(node.value), node.attr) and has_results(value):
                    self._escapes += [(flow, where) for flow in flows_in(value)]
                    value = step([value], OPAQUE, where)
                self._variables.state[node.attr] = value
            case ast.Attribute() | ast.Subscript():
                owner = self._value(node.value)
                key = self._value(node.slice) if isinstance(node, ast.Subscript) else Known(node.attr, True)
                if isinstance(owner, Group) and not has_results(key) and not isinstance(key, Group):
                    self._alter(node.value, owner, values.with_member(owner, key, value))
                elif isinstance(owner, Known) and not has_results(key, value):
                    # A setting that the search makes for itself need not be what it is now.
                    name = (
                        node.attr
                        if isinstance(node, ast.Attribute)
                        else getattr(node.value, "attr", None) or state_name(node.value)
                    )
                    self._variables.state.setdefault(name or "", UNKNOWN)
                elif has_results(owner, key, value):
                    cuts = isinstance(getattr(node, "slice", None), ast.Slice)
                    traits = self._traits(node) | (PLAIN if cuts or isinstance(node.ctx, ast.Store) else OPAQUE)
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
            new = step([self._value(holder), new], PLAIN, where)  # type: ignore[arg-type]
            self._variables.alter(self._value(holder), new, where)  # type: ignore[arg-type]
        scopes = [
            scope for scope in self._variables.stack[::-1] if name in scope.names and isinstance(holder, ast.Name)
        ]
        (scopes[0].names if scopes else self._variables.state)[name] = new


def _is_iterator(node: ast.expr) -> bool:
    made_by = called_name(node) if isinstance(node, ast.Call) else ""
    return isinstance(node, ast.GeneratorExp) or made_by in ("chain", "from_iterable", "iter")
