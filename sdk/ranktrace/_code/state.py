"""What an operator's code reads and writes besides its arguments and its result."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ranktrace._code.helpers import Function
from ranktrace._code.source import Definition, called_name, nodes_of, parameters

MUTATORS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "remove", "reverse"}
    | {"put", "put_nowait", "set", "set_result", "setdefault", "sort", "update"}
)


class StateUse(NamedTuple):
    """State is known by its name: an attribute of `self`, a global, or a variable of an enclosing function."""

    reads: frozenset[str] = frozenset()
    writes: frozenset[str] = frozenset()
    alters: frozenset[str] = frozenset()
    """The arguments that it changes in place."""


def state_use(function: Function | None) -> StateUse:
    if function is None:
        return StateUse()
    reads, writes, alters = map(set, _own_use(function.node))
    for helper, given in function.helpers.values():
        use = state_use(helper)
        reads, writes = reads | use.reads, writes | use.writes
        for holder in (holder_of(given[name]) for name in use.alters & given.keys()):
            if (name := state_name(holder)) and (name not in function.locals or isinstance(holder, ast.Attribute)):
                writes.add(name)
            elif name in parameters(function.node):
                alters.add(str(name))
    return StateUse(frozenset(reads), frozenset(writes), frozenset(alters))


@lru_cache(maxsize=1024)
def _own_use(tree: Definition) -> StateUse:
    reads, writes, alters = set[str](), set[str](), set[str]()
    nodes, given = nodes_of(tree), set(parameters(tree))
    shared = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own = (bound | {node.arg for node in nodes if isinstance(node, ast.arg)}) - shared

    def state_in(node: ast.AST) -> str | None:
        name = state_name(node)
        return name if name not in own or isinstance(node, ast.Attribute) else None

    written = set[ast.AST]()
    for target, changes_object, is_memo in _targets(tree):
        written.add(holder := holder_of(target))
        if name := state_in(holder):
            writes.update(() if is_memo else [name])
        elif changes_object and not is_memo and state_name(holder) in given:
            alters.add(str(state_name(holder)))
    reads.update(filter(None, map(state_in, set(nodes) - written)))
    return StateUse(frozenset(reads), frozenset(writes), frozenset(alters))


def state_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ("self", "cls"):
        return node.attr
    return node.id if isinstance(node, ast.Name) else None


def holder_of(target: ast.AST) -> ast.AST:
    """`self.seen` for `self.seen[query].ids`."""
    while state_name(target) is None and isinstance(target, ast.Attribute | ast.Subscript | ast.Call):
        target = target.func if isinstance(target, ast.Call) else target.value
    return target


def _targets(
    node: ast.AST, tested: frozenset[str] = frozenset(), looping: bool = False
) -> Iterator[tuple[ast.AST, bool, bool]]:
    """Each place that is written; whether an object changes, and not just a name; and whether it only fills a cache."""
    if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del) and not isinstance(node, ast.Tuple | ast.List):
        yield node, not isinstance(node, ast.Name), not looping and state_name(holder_of(node)) in tested
    elif isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add | ast.BitOr):
        yield node.target, not isinstance(node.value, ast.Constant), False
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and called_name(node) in MUTATORS:
        yield node.func.value, True, False
    looping = looping or isinstance(node, ast.For | ast.While)
    for child in ast.iter_child_nodes(node):
        if isinstance(node, ast.If) and child is node.test:
            tested |= _absent(child)
        yield from _targets(child, tested, looping)
        if isinstance(child, ast.If) and isinstance(child.body[-1], ast.Return):
            tested |= _absent(child.test)


def _absent(test: ast.expr) -> set[str]:
    """The state of which a test asks whether it is there yet."""
    asks = isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Is | ast.IsNot | ast.In | ast.NotIn)
    return {name for node in ast.walk(test) if asks and (name := state_name(node))}
