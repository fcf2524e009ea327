"""The variables on the path being read: how paths fork and meet, and what changes in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ranktrace._code.values import UNKNOWN, Scope, Value, may_be, merged, step, swapped
from ranktrace._description import Flow, Given, Output, Traits


class Path(NamedTuple):
    variables: tuple[dict[str, Value], ...]
    """Of each scope on the stack."""
    called: frozenset[str]


class Variables:
    def __init__(self) -> None:
        self.stack = [Scope("", lambda name: UNKNOWN)]
        """The first holds state: attributes of `self`, and globals, by name."""
        self.called = frozenset[str]()
        """The operators that this path may have called."""
        self._views: dict[int, Value] = {}

    def view(self, value: Value) -> Value:
        """Note that it was taken out of a container, or came from unread code, and so may be any list that went in."""
        self._views[id(value)] = value
        return value

    @property
    def state(self) -> dict[str, Value]:
        return self.stack[0].names

    def save(self) -> Path:
        return Path(tuple(dict(scope.names) for scope in self.stack), self.called)

    def restore(self, path: Path) -> None:
        for scope, names in zip(self.stack, path.variables, strict=False):
            scope.names = dict(names)
        self.called = path.called

    def meet(self, paths: Sequence[Path], values: Sequence[Value] = ()) -> Value:
        """Go on from where these paths meet. Returns what becomes of `values`, which has one for each of them."""
        self.called = frozenset().union(*(path.called for path in paths))
        without = [self.called - path.called for path in paths]
        for depth, scope in enumerate(self.stack):
            each = [path.variables[depth] for path in paths]
            scope.names = {}
            for name in dict.fromkeys(name for names in each for name in names):
                # A local that a path never set cannot be read on it. State has a value from before the search.
                held = [at for at, names in enumerate(each) if name in names or not depth]
                scope.names[name] = merged([each[at].get(name, UNKNOWN) for at in held], [without[at] for at in held])
        return merged(values, without) if values else UNKNOWN

    def alter(self, old: Value, new: Value, where: str, *, elsewhere: bool = True) -> None:
        """`old` is changed in place, under whatever names it has."""
        if old is UNKNOWN:
            return
        held = _results_in(old) if id(old) in self._views else set()
        for scope in self.stack:
            for name, value in scope.names.items():
                if elsewhere and value is not old and (may_be(value, old) or held & _results_in(value)):
                    scope.names[name] = step([value, new], Traits(), where)
                else:
                    scope.names[name] = swapped(value, old, new)


def _results_in(value: Value) -> set[Flow]:
    return {each for each in value.walk() if isinstance(each, Output | Given)} if isinstance(value, Flow) else set()
