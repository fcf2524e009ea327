"""What is known of an operator or a pipeline before it is called."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from ranktrace import rules
from ranktrace._candidates.shapes import Reader
from ranktrace._capture.origin import UNREAD, Origin
from ranktrace._lineage import KINDS, Flag
from ranktrace.rules import Rule

MAX_NAME = 200


class _Previous(dict[tuple[str, str], Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Previous, ()  # Its marks mean nothing in another process.


@dataclass(eq=False, slots=True)
class Spec:
    kind: str
    name: str
    reader: Reader | None = None
    rule: Rule | None = None
    bypass: Callable[..., Any] | None = None
    flags: tuple[Flag, ...] = ()
    cost: float = 0.0
    cost_per_candidate: float = 0.0
    inputs: Sequence[str] | None = None
    """The arguments that are candidate lists, if the user says which."""

    positional: tuple[str, ...] = ()
    star: str | None = None
    any_keywords: bool = True
    """Its arguments may have any names, even names made of data."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    rule_json: str | None = None
    rule_arguments: frozenset[str] = frozenset()
    previous: dict[tuple[str, str], Any] = field(default_factory=_Previous)
    """By call and argument, a mark of the last object that could not be recorded by value."""

    origin: Origin = UNREAD
    asking_reader: Callable[..., Any] | None = None
    """In place of `reader`, one that takes arguments of the call after the result."""
    in_engine: bool = False
    """An engine ran it within a hybrid request. It is recorded afterwards, so only that request can be changed."""

    def __post_init__(self) -> None:
        name = self.name
        if self.kind != "pipeline" and further_parameters(self.reader):
            self.reader, self.asking_reader = None, self.reader
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME or "#" in name or not name.isprintable():
            raise ValueError(f"a name is up to {MAX_NAME} printable characters, without '#'; got {name!r}")
        if not (math.isfinite(self.cost) and math.isfinite(self.cost_per_candidate)):
            raise ValueError(f"the cost and cost_per_candidate of {name} must be finite numbers")
        if self.rule is not None:
            self.rule_json = rules.to_json(self.rule)
            self.rule_arguments = rules.argument_names(self.rule)

    def sign(self, function: Callable[..., Any]) -> Spec:
        """Learn the function's arguments, so that calls can be bound without `inspect`."""
        if self.origin is UNREAD:
            self.origin = Origin(function)
        try:
            parameters = list(signature_of(function).parameters.values())
        except ValueError:  # Compiled functions have no signature; their arguments go by position.
            return self
        self.positional = tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
        self.star = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.any_keywords = any(p.kind is p.VAR_KEYWORD for p in parameters)
        unknown = {*self.rule_arguments, *(self.inputs or ())} - {p.name for p in parameters}
        if unknown and not self.any_keywords:
            has = ", ".join(p.name for p in parameters)
            raise TypeError(f"{self.name} has no argument {min(unknown)!r} for its rule or inputs; it has: {has}")
        if len(strange := set(further_parameters(self.asking_reader)) - {p.name for p in parameters}) > 1:
            raise TypeError(f"{self.name} has no argument {min(strange)!r} for its candidates= function")
        return self

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that were passed, by name and in the signature's order."""
        bound = dict(zip(self.positional, args))  # noqa: B905  The keyword would double the time that this takes.
        known = len(self.positional)
        if len(args) > known:
            for place, value in enumerate(args[known:]):
                bound[f"{self.star or 'args'}[{place}]"] = value
        if kwargs:
            # Keywords come in the caller's order; fusion's ties and weights follow the signature's.
            bound.update({name: kwargs[name] for name in self.positional if name in kwargs})
            bound.update(kwargs)
        return bound

    def rebind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], changes: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same call with other values for some arguments."""
        names = list(self.bind(args, {}))
        args = tuple(changes.get(name, value) for name, value in zip(names, args, strict=True))
        return args, kwargs | {name: value for name, value in changes.items() if name not in names}


def further_parameters(reader: Callable[..., Any] | None) -> tuple[str, ...]:
    """Those that a `candidates=` function needs after the result. A block asks on every use, so without `inspect`."""
    function = getattr(reader, "__func__", reader)
    if type(function) is not FunctionType:
        return ()
    code = function.__code__
    return code.co_varnames[1 + (function is not reader) : code.co_argcount - len(function.__defaults__ or ())]


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Its annotations are not evaluated: they may name what is imported only under TYPE_CHECKING."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.STRING)
    return inspect.signature(function)


def name_of(function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


def check_kind(kind: object) -> None:
    if kind not in KINDS:
        raise ValueError(f'an operator needs a kind, as in operator("retrieve"): one of {", ".join(KINDS)}')


def flags_of(**wanted: object) -> tuple[Flag, ...]:
    return tuple(name for name, on in wanted.items() if on)  # type: ignore[misc]
