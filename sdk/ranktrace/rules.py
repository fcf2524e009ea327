"""Rules say what an operator does, so that replay can work out its output for a new input without running it.

A rule is checked against every recorded call before it is trusted. Any parameter may be a value, or `arg("name")`
for an argument of the operator. `limit` keeps that many candidates; None keeps all.

Rules arrive here resolved, with no `arg` left in them; hence `Any`. What a rule cannot do raises ValueError.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import lru_cache
from operator import itemgetter
from typing import Any, Literal, get_args

from ranktrace._lineage import Ranking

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


_TYPES: dict[str, type[Rule]] = {kind.__name__: kind for kind in Rule.__subclasses__()}


def arg(name: str) -> _Arg:
    """Stands, in a rule, for the value of the operator's argument `name` in each call."""
    return _Arg(name)


def parameters(rule: Rule) -> dict[str, Any]:
    return {field.name: getattr(rule, field.name) for field in fields(rule)}


def arguments_of(rule: Rule) -> dict[str, str]:
    """The argument behind each parameter that names one."""
    return {name: value.name for name, value in parameters(rule).items() if isinstance(value, _Arg)}


def resolve(rule: Rule, arguments: Mapping[str, Any]) -> Rule:
    """The rule of one call. Raises KeyError for a missing argument, ValueError for an unfit one."""
    return type(rule)(**parameters(rule) | {name: arguments[source] for name, source in arguments_of(rule).items()})


def to_json(rule: Rule) -> str:
    if type(rule) not in _TYPES.values():
        raise TypeError(f"rule must be one of ranktrace.rules, such as rules.Predicate(), not {rule!r}")

    def plain(value: Any) -> Any:
        return {"arg": value.name} if isinstance(value, _Arg) else value.item()  # The latter is a numpy number.

    return json.dumps({"type": type(rule).__name__, **parameters(rule)}, default=plain, separators=(",", ":"))


def from_json(text: str) -> Rule:
    """Raises ValueError for anything but a rule that this release knows."""
    try:
        values = json.loads(text)
        kind = _TYPES[values.pop("type")]
        return kind(**{name: _Arg(str(v["arg"])) if isinstance(v, dict) else v for name, v in values.items()})
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"unknown rule {text}") from error


def fuse(rule: Any, lanes: Sequence[Ranking]) -> list[tuple[str, float]]:
    """Every candidate of the lanes with its `RRF` or `Weighted` score, best first and not yet cut."""
    totals: dict[str, float] = {}
    # Rounding decides between sums that are equal on paper, so scaling takes the very steps that Haystack takes.
    scaled = isinstance(rule, RRF) and rule.scaled
    weights = [weight * len(lanes) if scaled else weight for weight in _given_weights(rule, len(lanes))]
    greatest = not isinstance(rule, RRF) and rule.combine == "max"
    for lane, weight in zip(lanes, weights, strict=True):
        if isinstance(rule, RRF):
            shares: Iterable[float] = reciprocal_ranks(weight, rule.constant, rule.first_rank, len(lane.ids))
        else:
            shares = [weight * score for score in _normalized(known_scores(lane), rule.normalize)]
        for identifier, share in zip(lane.ids, shares, strict=True):
            if identifier not in totals:
                totals[identifier] = share
            elif not greatest:
                totals[identifier] += share
            elif share > totals[identifier]:
                totals[identifier] = share
    fused = list(totals.items())
    if scaled:
        fused = [(key, total / (len(lanes) / (rule.constant + rule.first_rank))) for key, total in fused]
    if rule.ties == "numeric_id":
        fused.sort(key=lambda pair: int(pair[0]))
    elif rule.ties != "first_seen":
        fused.sort(reverse=rule.ties == "id_descending")
    fused.sort(key=itemgetter(1), reverse=True)
    return fused


def lane_weights(rule: Any, lanes: int) -> Sequence[float]:
    """What each lane's reciprocal ranks or scores are multiplied by, in effect."""
    scale = rule.constant + rule.first_rank if getattr(rule, "scaled", False) else 1
    return [weight * scale for weight in _given_weights(rule, lanes)]


def _given_weights(rule: Any, lanes: int) -> Sequence[float]:
    if rule.weights is not None and len(rule.weights) != lanes:
        raise ValueError(f"{len(rule.weights)} weights for {lanes} lanes")
    return [1.0] * lanes if rule.weights is None else rule.weights


@lru_cache(maxsize=256)
def reciprocal_ranks(weight: float, constant: float, first_rank: float, length: int) -> tuple[float, ...]:
    if constant + first_rank <= 0:
        raise ValueError("constant plus first_rank must be above 0")
    return tuple(weight / (constant + (first_rank + place)) for place in range(length))


def _normalized(scores: list[float], how: str | None) -> list[float]:
    if how is None or not scores:
        return scores
    if how == "zscore":
        mean = sum(scores) / len(scores)
        spread = math.sqrt(sum((score - mean) ** 2 for score in scores) / len(scores))
        return [(score - mean) / spread if spread else 0.0 for score in scores]
    low, high = min(scores) if how == "minmax" else 0.0, max(scores)
    return [(score - low) / (high - low) if high != low else 1.0 for score in scores]


def known_scores(ranking: Ranking) -> list[float]:
    scores: list[Any] = ranking.scores or []
    if len(scores) != len(ranking.ids) or None in scores or any(map(math.isnan, scores)):
        raise ValueError("a candidate has no score")
    return scores


def passes(rule: Any, score: float) -> bool:
    low = -math.inf if rule.minimum is None else rule.minimum
    high = math.inf if rule.maximum is None else rule.maximum
    return bool(low <= score <= high and (rule.inclusive or score not in (rule.minimum, rule.maximum)))


def kept(rule: Any, ranking: Ranking) -> Sequence[int]:
    """The places that a `TopK` or a `Threshold` keeps."""
    if isinstance(rule, Threshold):
        return [place for place, score in enumerate(known_scores(ranking)) if passes(rule, score)]
    return range(len(ranking.ids))[: rule.limit]


def first_occurrences(ids: Sequence[str]) -> list[int]:
    places: dict[str, int] = {}
    for place, identifier in enumerate(ids):
        places.setdefault(identifier, place)
    return list(places.values())


def by_score(scores: Sequence[float], ascending: bool) -> list[int]:
    """Places in sorted order; equal scores keep their order."""
    return sorted(range(len(scores)), key=scores.__getitem__, reverse=not ascending)


def joined(rankings: Sequence[Ranking]) -> Ranking:
    if len(rankings) == 1:
        return rankings[0]
    ids = [identifier for ranking in rankings for identifier in ranking.ids]
    scores = [score for ranking in rankings for score in ranking.scores or [None] * len(ranking.ids)]
    return Ranking(
        ids,
        scores if any(ranking.scores for ranking in rankings) else None,
        unfinished=not all(ranking.complete for ranking in rankings),
    )


def picked(ranking: Ranking, places: Sequence[int]) -> Ranking:
    ids, scores = ranking.ids, ranking.scores
    return Ranking([ids[place] for place in places], [scores[place] for place in places] if scores and places else None)
