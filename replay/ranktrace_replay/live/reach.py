"""The variables that the application's code can reach besides its arguments, and which of them a search alters.

They are found by name, in bytecode and in the live objects, and none of the application's code is run for that. Names
make it approximate, so a live replay also checks itself.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import sys
import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice, pairwise
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from ranktrace.internal import Spec
from ranktrace_evaluation.files import digest
from ranktrace_evaluation.runner.target import compiled
from ranktrace_replay.live.memo import ATOMS

LRU_CACHE = type(functools.cache(len))
_CONTAINERS = (list, tuple, set, frozenset, deque, dict)
_WRITERS = frozenset({"append", "appendleft", "add", "extend", "update", "clear", "insert", "remove", "discard", "set"})
_EXCHANGERS = frozenset({"setdefault", "pop", "popleft", "popitem"})
_IMPLIED = ("__call__", "__init__", "__wrapped__", "__getitem__", "__setitem__", "__contains__", "forward", "parts")
"""Attributes that are used without being named. The last holds what a proxied operator stands for."""
_INSTALLED = ("site-packages", "dist-packages")
_OURS = ("ranktrace", "ranktrace_integrations", "ranktrace_experiments")
_MOST_MEMBERS = 64
"""A container with more holds data, and is not looked into."""
_MOST_OBJECTS = 20_000


class Usage(NamedTuple):
    """What one function does with globals, attributes and the variables of enclosing functions."""

    names: set[str]
    read: set[str]
    """Appending to a log, or adding to a count, is no reading of it."""
    assigned: set[str]
    filled: set[str]
    """Stored into under a key."""
    grown: set[str]
    """Altered in a way that builds on what it held."""
    constants: set[Any]


@functools.lru_cache(maxsize=4096)
def usage(code: CodeType) -> Usage:
    found = Usage({*code.co_names, *code.co_freevars}, set(), set(), set(), set(), set())
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            for own, inner in zip(found, usage(constant), strict=True):
                own |= inner
        else:
            found.constants.update(constant if type(constant) is tuple else [constant])
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("COPY", "EXTENDED_ARG", "PUSH_NULL")]
    # An assignment starts at the same place in the source as the name that it assigns to.
    keyed = {_start(step) for step in steps if step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR")}
    augmented = {_start(step) for step in steps if step.opname == "BINARY_OP" and step.argrepr.endswith("=")}
    chain: list[str] = []
    for before, step in pairwise([steps[0], *steps]):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(step.argval)
            continue
        if step.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            if code.co_name not in ("__init__", "__post_init__") and step.argval not in code.co_cellvars:
                found.assigned.add(step.argval)
        elif len(chain) > 1 and chain[-1] in _WRITERS | _EXCHANGERS:
            uses = {"setdefault": found.filled, "clear": found.assigned, "set": found.assigned}
            uses.get(chain[-1], found.grown).add(chain[-2])
            chain = chain[:-2] if chain[-1] in _WRITERS else chain
        elif chain and _start(before) in augmented | keyed:
            (found.grown if _start(before) in augmented else found.filled).add(chain.pop())
        found.read.update(chain)
        chain = [step.argval] if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") else []
    return found


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def attributes(value: Any) -> Mapping[str, Any]:
    """What an object stores, with no property run."""
    found: dict[str, Any] = {}
    with contextlib.suppress(Exception):
        base = threading.local if issubclass(type(value), threading.local) else object
        found = base.__getattribute__(value, "__dict__")
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is MemberDescriptorType and not name.startswith("__"):
                with contextlib.suppress(AttributeError):
                    found = {**found, name: slot.__get__(value)}
    return found


def held_by(cache: Any, most: int) -> list[Any]:
    """The keys and results in a `functools` cache, newest first. Only the garbage collector lists them."""
    held = [each for each in islice(reversed(gc.get_referents(cache)), most) if each is not vars(cache)]
    return [*held, *(value for each in held if type(each) is dict for value in islice(reversed(each.values()), most))]


class Reach:
    """All that follows by name from some functions and objects. Installed packages are not gone into."""

    def __init__(self, roots: Iterable[Any], package: str, *, without: Any = None) -> None:
        """`package` is the application's, even if it is installed. `without` is a function to leave out."""
        self.functions: dict[CodeType, Usage] = {}
        self.variables: list[tuple[str, Any]] = []
        self.lru_caches: list[Any] = []
        self._package, self._names = package, set(_IMPLIED)
        self._namespaces: list[tuple[Mapping[str, Any], set[str]]] = []
        seen, waiting = {id(without): without}, deque(roots)
        while waiting and len(seen) < _MOST_OBJECTS:
            if type(value := waiting.popleft()) not in ATOMS and id(value) not in seen:
                seen[id(value)] = value
                waiting.extend(self._follow(value))
            for namespace, followed in () if waiting else self._namespaces:
                followed.update(fresh := sorted((self._names & namespace.keys()) - followed))
                waiting.extend(self._note((name, namespace[name]) for name in fresh))

    def named(self, *uses: str) -> set[str]:
        """The names that any of its functions puts to one of these uses."""
        return set().union(*(getattr(used, use) for used in self.functions.values() for use in uses))

    def _note(self, variables: Iterable[tuple[str, Any]]) -> Iterator[Any]:
        for name, value in variables:
            if not issubclass(type(value), ModuleType):
                self.variables.append((name, value))
            yield value

    def _is_own(self, module: object) -> bool:
        top = str(module).partition(".")[0]
        if top in _OURS or top in sys.stdlib_module_names:
            return False
        file = attributes(sys.modules.get(str(module))).get("__file__") or ""
        return top == self._package or not any(folder in file for folder in _INSTALLED)

    def _follow(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if kind is FunctionType:
            yield from self._follow_function(value)
        elif kind is MethodType:
            yield from (value.__func__, value.__self__)
        elif kind in (staticmethod, classmethod, property):
            yield value.fget if kind is property else value.__func__
        elif issubclass(kind, functools.partial):
            yield from (value.func, *value.args, *value.keywords.values())
        elif issubclass(kind, type):
            self._namespaces += [(vars(each), set()) for each in value.__mro__ if self._is_own(each.__module__)]
        elif base := next((each for each in _CONTAINERS if issubclass(kind, each)), None):
            if base.__len__(value) <= _MOST_MEMBERS:
                yield from list(dict.values(value) if base is dict else base.__iter__(value))
        elif kind is not Spec and (kind is not ModuleType or self._is_own(attributes(value).get("__name__"))):
            self._namespaces.append((attributes(value), set()))
            yield kind
            if kind is LRU_CACHE:
                self.lru_caches.append(value)
                yield held_by(value, _MOST_MEMBERS)

    def _follow_function(self, function: FunctionType) -> Iterator[Any]:
        code, module = function.__code__, str(function.__globals__.get("__name__"))
        variables = dict(
            zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        )
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                variables[name] = cell.cell_contents
        if module.partition(".")[0] not in _OURS:
            used = self.functions[code] = usage(code)
            self._names |= used.names
            if self._is_own(module):
                variables |= {
                    name: function.__globals__[name] for name in sorted(used.names & function.__globals__.keys())
                }
        yield from self._note(variables.items())


class Application:
    """The reach of a pipeline as it is now, and of each of its operators."""

    def __init__(self, pipeline: Any) -> None:
        # An object or a method may well be a framework's.
        self._package = str(pipeline.__module__).partition(".")[0] if type(pipeline) is FunctionType else ""
        self._pipeline, self.whole = pipeline, Reach([pipeline], self._package)
        self._shared = _state([self.whole])
        self._states: dict[object, str | None] = {}
        self._left: dict[object, str | None] = {}

    def reach(self, function: Any, arguments: Iterable[Any]) -> Reach:
        return Reach(
            [function, *(each for each in arguments if not issubclass(type(each), _CONTAINERS))], self._package
        )

    @property
    def keeps_state(self) -> bool:
        return bool(self._shared)

    def state_of(self, name: str, function: Any, arguments: Collection[Any]) -> str | None:
        """A variable through which an operator may hear from, or speak to, the rest of the search or the next one."""
        if (key := _key(name, function, arguments)) not in self._states:
            own = self.reach(function, arguments)
            self._states[key] = min(_state([self.whole, own]) & own.named("names"), default=None)
        return self._states[key]

    def left_by(self, name: str, function: Any, arguments: Collection[Any]) -> str | None:
        """A variable that the operator writes, and that the rest of the search reads and never resets."""
        if self.state_of(name, function, arguments) is None:
            return None
        if (key := _key(name, function, arguments)) not in self._left:
            own, rest = self.reach(function, arguments), Reach([self._pipeline], self._package, without=function)
            alone = [used for code, used in own.functions.items() if code not in rest.functions]
            written = set[str]().union(*(used.assigned | used.filled | used.grown for used in alone))
            left = (written & rest.named("read") & {name for name, _ in own.variables}) - rest.named("assigned")
            self._left[key] = min(left, default=None)
        return self._left[key]

    def code_hash(self) -> str:
        """Of its functions and settings, which in a notebook have no file."""
        altered = self.whole.named("assigned", "filled", "grown")
        settings = [(name, _setting(value)) for name, value in self.whole.variables if name not in altered]
        return digest([sorted(map(repr, map(compiled, self.whole.functions))), sorted(map(repr, settings))])


def _key(name: str, function: Any, arguments: Iterable[Any]) -> object:
    return name, getattr(function, "__code__", None), *map(type, arguments)


def _setting(value: Any) -> object:
    members = list(value.values()) if type(value) is dict else value if type(value) in (list, tuple) else [value]
    return value if len(members) <= _MOST_MEMBERS and ATOMS.issuperset(map(type, members)) else None


def _state(reaches: list[Reach]) -> set[str]:
    """What one function alone assigns and reads is a cache, or a model that it loads on first use, and is left out."""
    functions = {code: used for reach in reaches for code, used in reach.functions.items()}.values()
    found: set[str] = set()
    for writer in functions:
        found |= (writer.grown - writer.filled) & writer.read
        if written := writer.assigned | writer.filled | writer.grown:
            found.update(*(written & reader.read for reader in functions if reader is not writer))
    return found & {name for reach in reaches for name, _ in reach.variables}
