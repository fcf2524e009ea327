"""Remembering what operators returned within one query, so that each variant runs only what its change reaches.

Operators overwrite their candidates in place. So nothing remembered is ever handed out, only copies of it.
"""

from __future__ import annotations

import contextlib
import copy
import hashlib
import inspect
import io
import pickle
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Hashable, Iterable
from itertools import chain
from types import NoneType
from typing import Any, Literal, NamedTuple

from ranktrace.internal import ActiveCall, Held, Ranking, is_lazy

ATOMS = frozenset({str, int, float, bool, bytes, NoneType})


def immutable(items: list[Any]) -> bool:
    """Whether they are bare ids, or tuples such as `(id, score)`."""
    kinds = set(map(type, items))
    return kinds <= ATOMS or (kinds == {tuple} and ATOMS.issuperset(map(type, chain.from_iterable(items))))


def deep(value: Any) -> Any:
    """`copy.deepcopy`, many times quicker for the usual lists."""
    if type(value) is list:
        if immutable(value):
            return value[:]
        separate = set(map(type, value)) == {dict} and len(set(map(id, value))) == len(value)
        if separate and ATOMS.issuperset(map(type, chain.from_iterable(map(dict.values, value)))):
            return list(map(dict.copy, value))
    return copy.deepcopy(value)


def copied(value: Any) -> Any:
    """A deep copy; or the value itself, if it holds something like a connection."""
    try:
        return deep(value)
    except Exception:
        return list(value) if type(value) is list else value


class Undo:
    """Puts a list, and each candidate in it, back as it is now. They stay the same objects, wherever else they are."""

    def __init__(self, value: Any) -> None:
        self._states: list[tuple[Any, Any]] = []
        self._note(value, depth=5)

    def _note(self, value: Any, depth: int) -> None:
        if type(value) in ATOMS or not depth:
            return
        state = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", None)
        if not isinstance(state, list | tuple | dict):
            slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
            state = {name: getattr(value, name) for name in slots if hasattr(value, name)}
            self._states.append((value, state))
        elif not isinstance(state, tuple):
            self._states.append((state, list(state) if isinstance(state, list) else dict(state)))
        for member in state.values() if isinstance(state, dict) else state:
            self._note(member, depth - 1)

    def __call__(self) -> None:
        for holder, state in self._states:
            if isinstance(holder, list):
                holder[:] = state
            elif isinstance(holder, dict):
                for name in holder.keys() - state.keys():
                    del holder[name]
                holder.update(state)
            else:
                for name, member in state.items():
                    if getattr(holder, name, None) is not member:
                        object.__setattr__(holder, name, member)


ReturnKind = Literal["value", "coroutine", "iterator", "async_iterator"]
_MOST_ITEMS = 5_000
"""A container with more is a corpus or an index, and is known by its identity."""


def return_kind_of(value: Any) -> ReturnKind:
    if inspect.isasyncgen(value):
        return "async_iterator"
    return "coroutine" if inspect.iscoroutine(value) else "iterator" if is_lazy(value) else "value"


def declared_return_kind(function: Any) -> ReturnKind:
    if inspect.isasyncgenfunction(function):
        return "async_iterator"
    if inspect.isgeneratorfunction(function):
        return "iterator"
    return "coroutine" if inspect.iscoroutinefunction(function) else "value"


def as_return_kind(value: Any, return_kind: ReturnKind) -> Any:
    """A ready value, in the form that the operator's callers expect."""

    async def later() -> Any:
        return await value if inspect.isawaitable(value) else value

    async def each_later() -> AsyncGenerator[Any, None]:
        for item in await later():
            yield item

    if return_kind == "value" or return_kind == return_kind_of(value):
        return value
    if return_kind == "iterator":
        return (item for item in value)
    return later() if return_kind == "coroutine" else each_later()


def then(value: Any, finish: Callable[[Any], Any]) -> Any:
    """What `finish` makes of an operator's whole result, in the form that the operator's callers expect."""
    return_kind = return_kind_of(value)

    async def later() -> Any:
        return finish(await value if return_kind == "coroutine" else [item async for item in value])

    if return_kind in ("coroutine", "async_iterator"):
        return as_return_kind(later(), return_kind)
    return as_return_kind(finish(list(value) if return_kind == "iterator" else value), return_kind)


class _Kept(NamedTuple):
    value: Any
    shared: dict[int, tuple[int, int]]
    """The places that held an input's own object, each with that input and the object's place in it."""
    scores: list[float | None] | None = None
    cut: Ranking | None = None
    """What the operator reported beside its result."""


def _digest(value: Any) -> bytes:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.fast = True  # Equal values give equal bytes, whichever objects they happen to share.
    pickler.dump(value)
    return hashlib.blake2b(buffer.getvalue(), digest_size=16).digest()


class Memo:
    def __init__(self) -> None:
        self._outputs: dict[Hashable, _Kept] = {}
        self._alive: list[Any] = []
        """Objects that keys know by `id()`."""

    def context(self, call: ActiveCall, ignoring: Iterable[str] = ()) -> Hashable:
        """Equal for two calls of one operator only if their arguments, lists aside, are."""
        arguments = {name: value for name, value in call.arguments.items() if name not in ignoring}
        return call.spec.name, call.spec.rule_json, *[(name, self._mark(value)) for name, value in arguments.items()]

    def _mark(self, value: Any) -> Hashable:
        if type(value) is not Held:
            return type(value).__name__, value
        value = value.value
        by_value = isinstance(value, list | tuple | dict | set | frozenset) and len(value) <= _MOST_ITEMS
        if by_value or (hasattr(value, "__array__") and len(getattr(value, "shape", ())) == 1):
            with contextlib.suppress(Exception):
                return _digest(value)
        self._alive.append(value)
        return id(value)

    def _key(self, call: ActiveCall) -> Hashable | None:
        if any(received.stream is not None for received in call.lists):
            return None
        try:
            return call.name, self.context(call), _digest([received.value for received in call.lists])
        except Exception:  # Whatever cannot be compared is run again.
            return None

    def run(self, call: ActiveCall, compute: Callable[[], Any], return_kind: ReturnKind) -> tuple[Any, bool]:
        """The call's result, and whether it was remembered."""
        key = self._key(call)
        if key in self._outputs:
            return as_return_kind(self._recall(call, key), return_kind), True
        value = compute()
        if key is None:
            return value, False
        keepers = {"coroutine": self._keep_later, "iterator": self._keep_each, "async_iterator": self._keep_each_later}
        return keepers.get(return_kind_of(value), self._keep)(call, key, value), False  # type: ignore[operator]

    def _keep(self, call: ActiveCall, key: Hashable, value: Any) -> Any:
        # An operator that changed its arguments did more than return a value, so it has to run every time.
        if is_lazy(value) or any(value is received.value for received in call.lists) or self._key(call) != key:
            return value
        shared = {}
        if type(value) is list and call.lists and not immutable(value):
            given = {id(item): (lane, at) for lane, items in enumerate(_lanes(call)) for at, item in enumerate(items)}
            shared = {at: given[id(item)] for at, item in enumerate(value) if id(item) in given}
        with contextlib.suppress(Exception):
            own = [item for at, item in enumerate(value) if at not in shared] if shared else value
            self._outputs[key] = _Kept(deep(own), shared, call.scores, call.cut)
            # A retriever's objects may be its own index's, which this search must not alter for the next.
            if not call.lists and call.lists_out:
                return deep(value)
        return value

    def _recall(self, call: ActiveCall, key: Hashable) -> Any:
        kept, shared, call.scores, call.cut = self._outputs[key]
        if not shared:
            return deep(kept)
        lanes, own = _lanes(call), iter(deep(kept))
        places = range(len(kept) + len(shared))
        return [lanes[shared[at][0]][shared[at][1]] if at in shared else next(own) for at in places]

    async def _keep_later(self, call: ActiveCall, key: Hashable, value: Awaitable[Any]) -> Any:
        return self._keep(call, key, await value)

    def _keep_each(self, call: ActiveCall, key: Hashable, items: Iterable[Any]) -> Generator[Any, None, None]:
        kept = []
        for item in items:
            kept.append(copied(item))
            yield item if call.lists else copied(item)
        if not call.lists:
            self._outputs[key] = _Kept(kept, {})

    async def _keep_each_later(self, call: ActiveCall, key: Hashable, items: Any) -> AsyncGenerator[Any, None]:
        kept = []
        async with contextlib.aclosing(items):
            async for item in items:
                kept.append(copied(item))
                yield item if call.lists else copied(item)
        if not call.lists:
            self._outputs[key] = _Kept(kept, {})


def _lanes(call: ActiveCall) -> list[Any]:
    return [received.value if isinstance(received.value, list | tuple) else () for received in call.lists]
