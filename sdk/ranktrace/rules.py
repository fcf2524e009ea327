"""Rules say what an operator does, so that replay can work out its output for a new input without running it.

A rule is checked against every recorded call before it is trusted. Any parameter may be a value, or `arg("name")`
for an argument of the operator. `limit` keeps that many candidates; None keeps all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Literal, get_args

__all__ = ["RRF", "Boost", "Dedupe", "Pointwise", "Predicate", "Prefix", "Rule", "Threshold", "TopK", "Weighted"]

_Ties = Literal["first_seen", "id", "id_descending", "numeric_id"]
_Normalize = Literal["minmax", "max", "zscore"]
_Mode = Literal["multiply", "add"]
_Combine = Literal["sum", "max"]


@dataclass(frozen=True)
class _Arg:
    name: str

    def __repr__(self) -> str:
        return f"rt.arg({self.name!r})"


def _number(value: object) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, bool) and value == value


def _check(name: str, value: object) -> str | None:
    """What the parameter should have been, if it is not valid."""
    if name == "limit":
        whole = value is None or (hasattr(value, "__index__") and value.__index__() >= 0)
        return None if whole else "a whole number from 0, or None"
    if name == "weights":
        valid = value is None or (isinstance(value, list | tuple) and all(map(_number, value)))
        return None if valid else "a list of numbers, one for each lane"
    if name in ("constant", "first_rank", "minimum", "maximum"):
        return None if _number(value) or (value is None and name.endswith("imum")) else "a number"
    choices = {"ties": get_args(_Ties), "normalize": (None, *get_args(_Normalize))}
    choices |= {"mode": get_args(_Mode), "combine": get_args(_Combine)}
    allowed = choices.get(name, (True, False))
    return None if value in allowed else "one of " + ", ".join(map(repr, allowed))


@dataclass(frozen=True)
class Rule:
    """The type of every rule. Replay knows only the built-in ones, so it is not for subclassing."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, _Arg) and (expected := _check(field.name, value)):
                raise ValueError(f"{type(self).__name__}: {field.name} must be {expected}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class RRF(Rule):
    """Reciprocal rank fusion: every occurrence adds `weight / (constant + rank)`, with ranks from `first_rank`.

    If `scaled`, the first of a lane gets its whole weight.
    """

    constant: float | _Arg = 60
    limit: int | _Arg | None = None
    weights: Sequence[float] | _Arg | None = None
    first_rank: int | _Arg = 1
    ties: _Ties | _Arg = "first_seen"
    scaled: bool | _Arg = False


@dataclass(frozen=True, kw_only=True)
class Weighted(Rule):
    """Score fusion: every occurrence adds `weight * score`, after `normalize` is applied to each lane.

    With `combine="max"`, a candidate gets the greatest of these in place of their sum.
    """

    weights: Sequence[float] | _Arg | None = None
    limit: int | _Arg | None = None
    normalize: _Normalize | _Arg | None = None
    ties: _Ties | _Arg = "first_seen"
    combine: _Combine | _Arg = "sum"


@dataclass(frozen=True)
class Predicate(Rule):
    """Keeps or drops each candidate on its own, whatever its neighbours, rank or score. Order is unchanged."""


@dataclass(frozen=True)
class Pointwise(Rule):
    """Scores each candidate on its own, whatever its neighbours, rank or score, then sorts stably."""

    limit: int | _Arg | None = None
    _: KW_ONLY
    ascending: bool | _Arg = False


@dataclass(frozen=True, kw_only=True)
class Boost(Rule):
    """Multiplies each score by, or adds to it, an amount that depends on the candidate alone, then sorts stably."""

    mode: _Mode | _Arg = "multiply"
    limit: int | _Arg | None = None


@dataclass(frozen=True)
class Threshold(Rule):
    """Keeps the candidates whose score is within the limits. Order is unchanged."""

    minimum: float | _Arg | None = None
    maximum: float | _Arg | None = None
    _: KW_ONLY
    inclusive: bool | _Arg = True


@dataclass(frozen=True)
class TopK(Rule):
    """Keeps the first `limit` candidates."""

    limit: int | _Arg | None


@dataclass(frozen=True)
class Dedupe(Rule):
    """Joins its inputs in order, and keeps the first occurrence of each id."""

    limit: int | _Arg | None = None


@dataclass(frozen=True)
class Prefix(Rule):
    """A retriever whose result at a smaller `limit` is the start of its result at a larger one."""

    limit: int | _Arg | None = _Arg("k")
