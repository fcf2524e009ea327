"""The description of a pipeline's code: where each operator's arguments come from, and what depends on results.

A record cannot tell `fuse(a(q), b(q))` from `a(q) or b(q)` while `a` always finds something. The code can. A
description holds names and a few numbers, and never source text. docs/formats.md has its JSON.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import lru_cache
from typing import Any, Literal, get_args

Constant = int | float | str | None
"""A number, the name of one of the function's arguments, or UNKNOWN_NUMBER."""
UNKNOWN_NUMBER = "?"
"""Its value could not be read, but it does not depend on any result."""
FRAMEWORK = "*"
"""Stands for all the operators that a framework calls, whose integration vouches for the code between them."""
OTHERWISE = ""
"""In place of an argument's name: what reaches an operator through state, or a block through variables."""
MAX_LENGTH = 16_000

Measure = Literal["length", "index", "top_score", "other"]
Mark = Literal[
    "sorts",
    "filters",
    "dedupes",
    "accumulates",
    "greedy",
    "reads_score",
    "reads_rank",
    "compares",
    "aggregates",
    "in_place",
    "branches",
    "zips",
    "opaque",
    "built_in",
]
"""`filters`: it tests candidates, other than by score. `accumulates`: a test depends on the candidates before.
`greedy`: it picks the best of the rest again and again, as MMR does. `reads_score`, `reads_rank`: those that candidates
came with. `compares`: it asks which of two things is greater. `aggregates`: it takes a sum or an extreme of many.
`in_place`: it writes on the candidates that it is given. `branches`: it does otherwise when a list is short.
`zips`: it stops at the end of the shortest list. `opaque`: it hands candidates to code that was not read.
`built_in`: one of `rt.ops` that runs its rule."""


@dataclass(frozen=True, slots=True)
class Traits:
    """What a piece of code seems to do to a list. They only choose among explanations that fit the record."""

    marks: tuple[Mark, ...] = ()
    cuts: tuple[Constant, ...] = ()
    thresholds: tuple[tuple[Constant, bool], ...] = ()
    """Each with whether a score that equals it is treated as one above it."""
    numbers: tuple[Constant, ...] = ()
    """What it computes with."""
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    """Fields of candidates besides the id and the score, each by its `field_number`."""

    def __or__(self, other: Traits) -> Traits:
        return Traits(*(tuple(dict.fromkeys(getattr(self, f.name) + getattr(other, f.name))) for f in fields(self)))

    @property
    def keeps_list(self) -> bool:
        """It shows no sign of dropping or moving a candidate."""
        return not (
            self.cuts
            or self.thresholds
            or set(self.marks) - {"reads_score", "reads_rank", "compares", "aggregates", "in_place", "zips"}
        )


def field_number(name: object) -> int:
    """The name may be data."""
    return zlib.crc32(str(name).encode(errors="replace")) % 100_000


class Flow:
    """How a value follows from operators' results."""

    __slots__ = ()

    @property
    def parts(self) -> tuple[Flow, ...]:
        return (self.source,) if hasattr(self, "source") else getattr(self, "sources", ())

    def walk(self) -> Iterator[Flow]:
        yield self
        for part in self.parts:
            yield from part.walk()


@dataclass(frozen=True, slots=True)
class Independent(Flow):
    """No result has a part in it."""


@dataclass(frozen=True, slots=True)
class Output(Flow):
    """What a call of this operator returned."""

    operator: str


@dataclass(frozen=True, slots=True)
class State(Flow):
    """What this operator left on an object, in a global or in an argument."""

    operator: str


@dataclass(frozen=True, slots=True)
class Given(Flow):
    """An argument of the operator whose code this is."""

    argument: str


@dataclass(frozen=True, slots=True)
class Cut(Flow):
    source: Flow
    start: Constant
    stop: Constant


@dataclass(frozen=True, slots=True)
class Joined(Flow):
    sources: tuple[Flow, ...]


@dataclass(frozen=True, slots=True)
class Each(Flow):
    """The source of every turn of a loop, joined."""

    source: Flow


@dataclass(frozen=True, slots=True)
class OneOf(Flow):
    sources: tuple[Flow, ...]


@dataclass(frozen=True, slots=True)
class Unless(Flow):
    """An option that is reached only if this operator gave no result."""

    operator: str
    source: Flow


@dataclass(frozen=True, slots=True)
class Length(Flow):
    source: Flow


@dataclass(frozen=True, slots=True)
class Step(Flow):
    """Code that is not plain, such as a comprehension or a helper."""

    sources: tuple[Flow, ...]
    traits: Traits
    where: str


@dataclass(frozen=True, slots=True)
class Branch:
    """A test of a result, which decides what runs or what is passed on."""

    source: Flow
    on: Measure
    """`index` is a length below which the code fails."""
    bound: Constant
    sides: tuple[bool, ...]
    """Whether a value that equals the bound goes with those above it. Both, for a test of equality."""
    where: str


@dataclass(frozen=True, slots=True)
class Callee:
    operator: str
    given: tuple[tuple[str, Flow], ...]
    """Those of its arguments that results have a part in."""


@dataclass(frozen=True, slots=True)
class Body:
    """Of the pipeline, whose name is blank, or of an operator that encloses others."""

    name: str
    callees: tuple[Callee, ...]
    result: Flow
    branches: tuple[Branch, ...] = ()
    escapes: tuple[tuple[Flow, str], ...] = ()
    """Results that reach code which could do anything with them, and where."""


@dataclass(frozen=True, slots=True)
class Description:
    checksum: int
    """Of all the code that was read. What a live run showed of other code says nothing of this."""
    bodies: tuple[Body, ...]
    traits: tuple[tuple[str, Traits], ...]
    """By operator."""
    differing: tuple[int, ...] = ()
    """The fields in which two lanes' copies of one candidate were seen to differ."""

    def to_json(self) -> str:
        return json.dumps(_plain(self), separators=(",", ":"))


_FLOWS = (Independent, Output, State, Given, Cut, Joined, Each, OneOf, Unless, Length, Step)
_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (*_FLOWS, Traits, Branch, Callee, Body, Description)}


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {type(value).__name__: [_plain(getattr(value, field.name)) for field in fields(value)]}
    return list(map(_plain, value)) if type(value) is tuple else value


@lru_cache(maxsize=256)
def from_json(text: str) -> Description | None:
    """None for one that this release cannot use. Anyone may have sent it."""
    try:
        return _read(json.loads(text), "Description") if len(text) <= MAX_LENGTH else None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


_SCALARS: dict[str, Any] = {
    "str": lambda value: type(value) is str,
    "bool": lambda value: type(value) is bool,
    "int": lambda value: type(value) is int,
    "Constant": lambda value: (
        value is None or type(value) is str or (type(value) in (int, float) and abs(value) < 1e18)
    ),
    "Mark": get_args(Mark).__contains__,
    "Measure": get_args(Measure).__contains__,
}


def _read(value: Any, annotation: str) -> Any:
    """The value, if it is of the type that a field is annotated with."""
    if annotation in _SCALARS and _SCALARS[annotation](value):
        return value
    if annotation.startswith("tuple[") and type(value) is list:
        inner = annotation[len("tuple[") : -1]
        members = [inner.removesuffix(", ...")] * len(value) if inner.endswith("...") else inner.split(", ")
        return tuple(_read(*pair) for pair in zip(value, members, strict=True))
    [(name, members)] = value.items()
    kind = _TYPES[name]
    if name != annotation and not (annotation == "Flow" and kind in _FLOWS):
        raise TypeError(name)
    return kind(*(_read(member, str(field.type)) for member, field in zip(members, fields(kind), strict=True)))
