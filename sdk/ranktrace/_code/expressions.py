"""Following results through expressions: slices, joins, comprehensions and tests."""

from __future__ import annotations

import ast
import copy
import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from ranktrace._code import values
from ranktrace._code.statements import NONE, PLAIN, YIELDED, StatementReader
from ranktrace._code.traits import Comprehension, equal_goes_above, names_score
from ranktrace._code.values import (
    UNKNOWN,
    Closure,
    First,
    Group,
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
    merged,
    step,
    unordered,
)
from ranktrace._description import (
    UNKNOWN_NUMBER,
    Branch,
    Cut,
    Flow,
    Given,
    Length,
    Output,
    State,
    Step,
    Traits,
)

_MOST_NODES = 20_000
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


class ExpressionReader(StatementReader):
    @abstractmethod
    def _call(self, node: ast.Call) -> Value: ...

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
                return step([*keys, *members], PLAIN, self._where(node)) if has_results(*keys) else unordered(members)
            case ast.BinOp():
                return self._combine(self._value(node.left), node.op, self._value(node.right), node)
            case ast.IfExp():
                truth = self._test(node.test)
                sides = ((node.body, True), (node.orelse, False))
                return self._either([side for side, taken in sides if truth in (None, taken)])
            case ast.BoolOp():
                return self._short_circuit(node.values, isinstance(node.op, ast.Or))
            case ast.Yield() | ast.YieldFrom():
                value, earlier = self._value(node.value) if node.value else NONE, self._scope.names.get(YIELDED)
                whole = isinstance(node, ast.YieldFrom) and earlier is None
                self._scope.names[YIELDED] = (
                    value if whole else step([earlier or UNKNOWN, value], PLAIN, self._where(node))
                )
                return UNKNOWN
            case ast.UnaryOp(op=ast.USub()):
                if type(number := constant(inner := self._value(node.operand))) in (int, float):
                    return Known(-number)  # type: ignore[operator]
                return step([inner], PLAIN, self._where(node))
        if isinstance(node, Comprehension):
            return self._comprehension(node)
        parts = [self._value(each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        return step(parts, PLAIN, self._where(node))

    def _state(self, name: str, found: Value) -> Value:
        """With what this search has put under that name."""
        held = self._variables.state.get(name, found)
        if name not in self._variables.state:
            self._inherited.add(name)
        writers = [State(each) for each in self._writers.get(name, ())]
        is_data = not isinstance(held, Known | Partial) or not callable(getattr(held, "value", len))
        return step([held, *writers], PLAIN, "") if writers and is_data else held

    def _either(self, nodes: Sequence[ast.expr | Value]) -> Value:
        start, paths, found = self._variables.save(), [], []
        for node in nodes:
            self._variables.restore(start)
            found.append(self._value(node) if isinstance(node, ast.AST) else node)
            paths.append(self._variables.save())
        return self._variables.meet(paths, found)

    def _short_circuit(self, nodes: Sequence[ast.expr], is_or: bool) -> Value:
        first, rest = self._value(nodes[0]), nodes[1:]
        if not rest or (is_or and has_results(first) and len(rest) == 1 and is_empty(rest[0])):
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
        elif is_empty(node.comparators[0]):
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
        return step([value for value, _ in parts], PLAIN, self._where(node))

    def _combine(self, left: Value, how: ast.operator, right: Value, node: ast.AST) -> Value:
        numbers = constant(left), constant(right)
        if isinstance(how, ast.Div | ast.FloorDiv) and isinstance(right, Length):
            self._needs_candidates(right.source, node)
        if type(how) in _ARITHMETIC and all(type(each) in (int, float) for each in numbers):
            return UNKNOWN if self._repeating else Known(_ARITHMETIC[type(how)](*numbers))
        if not isinstance(how, ast.Add) or isinstance(left, Length | First) or isinstance(right, Length | First):
            return step([left, right], PLAIN, self._where(node))
        one, other = as_group(left), as_group(right)
        if one is not None and other is not None:
            members = one.members + other.members
            return Group(members) if one.ordered and other.ordered else unordered(members)
        return values.concatenated([left, right], self._where(node))

    def _needs_candidates(self, value: Value, node: ast.AST) -> None:
        """The code fails if it is empty."""
        for flow in flows_in(value):
            for source in flow.sources if isinstance(flow, Step) else [flow]:
                self._branches.append(Branch(source, "index", 1, (True,), self._where(node)))

    def _part(self, owner: Value, key: object, node: ast.AST) -> Value:
        if isinstance(owner, First) and not owner.score and names_score(key):
            return First(owner.source, score=True)
        # The hits of a response. Replay holds that against the record.
        part = copy.copy(owner) if isinstance(owner, Output) else step([owner], PLAIN, self._where(node))
        return part if self._repeating and not isinstance(owner, Output) else self._variables.view(part)

    def _subscript(self, node: ast.Subscript) -> Value:
        owner, index, where = self._value(node.value), node.slice, self._where(node)
        if isinstance(index, ast.Slice):
            start, stop, stride = (
                self._value(each) if each else NONE for each in (index.lower, index.upper, index.step)
            )
            if isinstance(owner, Group):
                return unordered(owner.members) if index.lower or index.upper or index.step else copy.copy(owner)
            ends = constant(start), constant(stop)
            computed = has_results(*(each for each in (start, stop, stride) if not isinstance(each, Given)))
            negated = isinstance(index.upper, ast.UnaryOp) and ends[1] == UNKNOWN_NUMBER
            simple = not (computed or negated or index.step) and ends[0] != UNKNOWN_NUMBER
            if isinstance(owner, Flow) and has_results(owner) and simple:
                self._sliced.add(node)
                self.has_settings |= any(isinstance(end, Known) and not end.fixed for end in (start, stop))
                return Cut(owner, *ends) if any(end is not None for end in ends) else copy.copy(owner)
            return step([owner, start, stop, stride], Traits(("reads_rank",)), where)
        key = self._value(index)
        if has_results(key):
            masks = isinstance(index, ast.Compare) or (has_results(owner) and isinstance(index, ast.BinOp))
            return step([owner, key], Traits(("filters",)) if masks else PLAIN, where)
        if (group := as_group(owner)) is not None:
            return values.member(group, key)
        if not has_results(owner):
            return UNKNOWN
        written = key.value if isinstance(key, Known) else None
        if type(written) is int and isinstance(owner, Flow) and not isinstance(owner, Step):
            self._branches.append(Branch(owner, "index", max(written + 1, -written), (True,), where))
            return First(owner) if written == 0 else step([owner], PLAIN, where)
        return self._part(owner if written is not None else step([owner], PLAIN, where), written, node)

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
            turn(depth, merged(group.members) if group and group.members else step([source], PLAIN, where))
            self._repeating -= 1

        outermost = self._value(loops[0].iter)
        calls = sum(map(len, self._sites.values()))
        self._variables.stack.append(Scope(self._scope.function, self._scope.get, within=self._scope))
        try:
            follow(0)
            traits = self._traits(node) if over else PLAIN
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
