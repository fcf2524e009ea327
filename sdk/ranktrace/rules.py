"""Rules say what an operator does, so that replay can work out its output for a new input without running it.

A rule is checked against every recorded call before it is trusted. Any parameter may be a value, or `arg("name")`
for an argument of the operator. `limit` keeps that many candidates; None keeps all.

A rule's methods need it resolved, with no `arg` left in it. What a rule cannot do raises ValueError.
"""

from __future__ import annotations

import copy
import itertools
import json
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cache, lru_cache
from typing import Any, ClassVar, Literal, NamedTuple, get_args

from ranktrace._lineage import Argument, Call, Ranking, build
from ranktrace._normalizers import BY_MEAN, NORMALIZERS, Normalizer

__all__ = [
    "RRF",
    "Boost",
    "Budget",
    "Dedupe",
    "Page",
    "PerParent",
    "Pointwise",
    "Predicate",
    "Prefix",
    "Rule",
    "Threshold",
    "TopK",
    "Weighted",
]

_Ties = Literal["first_seen", "id", "id_descending", "numeric_id", "any"]
_Normalize = Normalizer | Sequence[str | None]
_Weighting = Literal["share", "rank"]
_Mode = Literal["multiply", "add"]
_Combine = Literal["sum", "max"]
_Overflow = Literal["stop", "skip"]
_TIE = 1e-9
_FLOAT32 = 2.0**-23
"""The gap between 1 and the next float32."""


@dataclass(frozen=True)
class _Arg:
    name: str
    complement: bool = False

    def __repr__(self) -> str:
        return f"{'1 - ' * self.complement}rt.arg({self.name!r})"

    def __rsub__(self, other: object) -> _Arg:
        return _Arg(self.name, not self.complement) if other == 1 else NotImplemented


def arg(name: str) -> Any:
    """Stands, in a rule, for the value of the operator's argument `name` in each call.

    Two weights that follow from one argument are `[arg("alpha"), 1 - arg("alpha")]`.
    """
    return _Arg(name)


class Domain(NamedTuple):
    """The values that a rule's parameter may take."""

    description: str
    holds: Callable[[Any], bool]
    tuned_as: Literal["depth", "rank_constant", "lane_weights", "score"] | None = None
    """How `suggest` picks other values to try. None if it leaves the parameter alone."""


def _is_number(value: object) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, bool) and value == value


def _one_of(*allowed: object) -> Domain:
    return Domain("one of " + ", ".join(map(repr, allowed)), allowed.__contains__)


_FLAG = _one_of(True, False)
_NUMBER = Domain("a number", _is_number)
_SCORE = Domain("a number", lambda value: value is None or _is_number(value), "score")
_LIMIT = Domain(
    "a whole number from 0, or None",
    lambda value: value is None or (hasattr(value, "__index__") and value.__index__() >= 0),
    "depth",
)
_OFFSET = Domain("a whole number from 0", lambda value: value is not None and _LIMIT.holds(value))
_WEIGHTS = Domain(
    "a list of numbers, one for each lane",
    lambda value: (
        value is None or (isinstance(value, list | tuple) and all(_is_number(w) or isinstance(w, _Arg) for w in value))
    ),
    "lane_weights",
)
_NORMALIZER = _one_of(None, *NORMALIZERS)
_NORMALIZE = Domain(
    f"{_NORMALIZER.description}, or a list with one of these for each lane",
    lambda value: all(map(_NORMALIZER.holds, value if isinstance(value, list | tuple) else [value])),
)


@dataclass(frozen=True)
class Rule:
    """The type of every rule. Replay knows only the built-in ones, so it is not for subclassing."""

    domains: ClassVar[Mapping[str, Domain]] = {"limit": _LIMIT}
    """One for each parameter."""
    computable: ClassVar[bool] = False
    """Its output follows from its inputs alone, so `apply` and `check` work, and it can run in its operator's place."""
    per_candidate: ClassVar[Literal["verdict", "score"] | None] = None
    """What its operator gives each candidate, whatever the list. Once seen, that is known for any other list."""
    opaque_ids: ClassVar[bool] = False
    """It only compares ids for equality. Without this, it is not replayed on hashed ids."""
    is_retriever: ClassVar[bool] = False
    is_fusion: ClassVar[bool] = False
    is_cut: ClassVar[bool] = False
    """It keeps the start of its input, and never looks inside a candidate."""
    needs_scores: ClassVar[bool] = False
    """It cannot be applied to a candidate that has no score."""
    keeps_scores: ClassVar[bool] = False
    """It returns candidates with the scores that they came with."""

    def __post_init__(self) -> None:
        for name, value in parameters(self).items():
            if not isinstance(value, _Arg) and not (domain := self.domains[name]).holds(value):
                raise ValueError(f"{type(self).__name__}: {name} must be {domain.description}, not {value!r}")

    @property
    def max_length(self) -> int | None:
        """Its `limit`, if it has one."""
        return getattr(self, "limit", None)

    @property
    def reads_ids(self) -> bool:
        """It may do more with ids than compare them for equality, and so would treat hashed ones otherwise."""
        return self.computable and not self.opaque_ids

    def among(self, parents: Mapping[str, str]) -> Rule:
        """The rule in a search whose chunks name these parents."""
        return self

    def select(self, ranking: Ranking) -> Sequence[int]:
        """The places of the candidates that it returns, in their new order, before `limit` cuts them."""
        raise ValueError("only its operator can tell which candidates it returns")

    def apply(self, lanes: Sequence[Ranking], *, cut: bool = True) -> Ranking:
        """Its output. Without `cut`, the candidates beyond its `limit` follow."""
        whole = joined(lanes)
        return picked(whole, self.select(whole)[: self.max_length if cut else None])

    def check(self, lanes: Sequence[Ranking], output: Ranking) -> bool:
        """Raise ValueError, with the difference, unless it gives this output.

        Returns whether it gives the output's scores too. An operator may follow its rule and yet return other scores.
        """
        expected = self.apply(lanes)
        check_ids(expected.ids, output.ids)
        return expected.scores == output.scores

    def missed_bound(self, score: float) -> tuple[str, float] | None:
        """For a candidate that was dropped: the parameter that its score fell beyond, and that parameter's value."""
        return None


class FusionRule(Rule, ABC):
    """Gives each candidate a share from every lane that has it, and sorts by the total."""

    weights: Sequence[float] | None
    limit: int | None
    ties: _Ties
    float32: bool = False

    domains: ClassVar = {"limit": _LIMIT, "weights": _WEIGHTS, "ties": _one_of(*get_args(_Ties)), "float32": _FLAG}
    computable = is_fusion = True

    @abstractmethod
    def shares(self, lanes: Sequence[Ranking]) -> list[Sequence[float]]:
        """What each lane gives each of its candidates."""

    def totals(self, lanes: Sequence[Ranking]) -> dict[str, float]:
        """Each candidate's fused score, in the order first seen."""
        return _combined(lanes, self.shares(lanes))

    def rounding(self, lanes: Sequence[Ranking]) -> Rounding:
        """How far the operator's totals may be from the rule's."""
        return Rounding(4 * _FLOAT32 if self.float32 else _TIE / 2, _TIE**2)

    @property
    def leaves_order_open(self) -> bool:
        """Candidates whose totals are equal, or nearly so, may come in another order than `apply` gives."""
        return self.ties == "any" or self.float32

    def with_method(self, method: FusionRule) -> FusionRule:
        """Another fusion in this one's place. An engine would round it, and order its ties, as it does now."""
        kept = {"ties": self.ties, "float32": True} if self.float32 else {}
        return replace(method, **{"limit": self.limit, **kept})

    def rank_shares(self, lane: int, lanes: int, length: int) -> Sequence[float] | None:
        """The share that each rank of one lane gives. None if shares do not follow from ranks."""
        self._weights(lanes)
        return None

    def _weights(self, lanes: int) -> Sequence[float]:
        if self.weights is not None and len(self.weights) != lanes:
            raise ValueError(f"{len(self.weights)} weights for {lanes} lanes")
        return [1.0] * lanes if self.weights is None else self.weights

    @property
    def reads_ids(self) -> bool:
        return super().reads_ids or self.ties not in ("first_seen", "any")

    def apply(self, lanes: Sequence[Ranking], *, cut: bool = True) -> Ranking:
        totals = self.totals(lanes)
        ids = list(totals)
        if self.ties == "numeric_id":
            ids.sort(key=int)
        elif self.ties in ("id", "id_descending"):
            ids.sort(reverse=self.ties == "id_descending")
        ids.sort(key=totals.__getitem__, reverse=True)
        kept = ids[: self.limit] if cut else ids
        return build(Ranking, (kept, [totals[id] for id in kept] or None, 0, False))

    def tiers(self, lanes: Sequence[Ranking]) -> list[list[tuple[str, float]]]:
        """The uncut output as groups of ids with their totals. Within a group, the operator may give any order."""
        fused = self.apply(lanes, cut=False)
        rounding, tiers = self.rounding(lanes), list[list[tuple[str, float]]]()
        for id, total in zip(fused.ids, known_scores(fused), strict=True):
            if self.leaves_order_open and tiers and tiers[-1][-1][1] - total <= 2 * rounding.at(total):
                tiers[-1].append((id, total))
            else:
                tiers.append([(id, total)])
        if self.ties == "any" or len(tiers) == len(fused.ids):
            return tiers
        # Sums of the same terms are equal however they are rounded, so `ties` orders them. Two terms may swap.
        terms = defaultdict[str, list[float]](list)
        for lane, shares in zip(lanes, self.shares(lanes), strict=True):
            for id, share in zip(lane.ids, shares, strict=True):
                terms[id] += [share] if share else []
        sums = {id: tuple(sorted(each) if len(each) == 2 else each) for id, each in terms.items()}
        return [
            group
            for tier in tiers
            for group in ([[pair] for pair in tier] if len({sums[id] for id, _ in tier}) == 1 else [tier])
        ]

    def _nearest(self, lanes: Sequence[Ranking], output: Ranking) -> Ranking:
        """Of the outputs that it allows, the one most like this."""
        ranks = {id: rank for rank, id in enumerate(output.ids)}
        tiers = (sorted(tier, key=lambda pair: ranks.get(pair[0], math.inf)) for tier in self.tiers(lanes))
        kept = list(itertools.chain.from_iterable(tiers))[: self.limit]
        return Ranking([id for id, _ in kept], [total for _, total in kept] or None)

    def check(self, lanes: Sequence[Ranking], output: Ranking) -> bool:
        expected = self._nearest(lanes, output) if self.leaves_order_open else self.apply(lanes)
        check_ids(expected.ids, output.ids)
        if output.scores == expected.scores:
            return True
        if output.scores is None:
            return False
        pairs = list(zip(known_scores(expected), output.scores, strict=True))
        rounding = self.rounding(lanes)
        rounded = [self.float32 and got is not None and abs(want - got) <= rounding.at(want) for want, got in pairs]
        if all(rounded) or not has_new_scores(joined(lanes), output):
            return all(rounded)
        # The same order with other scores is luck: another constant or other weights were used.
        for rank, ((want, got), near) in enumerate(zip(pairs, rounded, strict=True), 1):
            if not near and (got is None or not math.isclose(want, got, rel_tol=1e-6, abs_tol=1e-6)):
                raise ValueError(f"at rank {rank} the rule gives the score {want:.6g}, and the record has {got}")
        return False


class Rounding(NamedTuple):
    relative: float
    absolute: float

    def at(self, total: float) -> float:
        return self.absolute + (self.relative * abs(total) if math.isfinite(total) else 0.0)


def _combined(lanes: Sequence[Ranking], shares: Iterable[Sequence[float]], greatest: bool = False) -> dict[str, float]:
    totals: dict[str, float] = {}
    for lane, given in zip(lanes, shares, strict=True):
        # Nothing is added up before an id comes twice, which in the first lane is rare.
        if not totals and len(first := dict(zip(lane.ids, given, strict=True))) == len(given):
            totals = first
            continue
        for identifier, share in zip(lane.ids, given, strict=True):
            if identifier not in totals:
                totals[identifier] = share
            elif not greatest:
                totals[identifier] += share
            elif share > totals[identifier]:
                totals[identifier] = share
    return totals


@dataclass(frozen=True, kw_only=True)
class RRF(FusionRule):
    """Reciprocal rank fusion: every occurrence adds `weight / (constant + rank)`, with ranks from `first_rank`.

    If `scaled`, the first of a lane gets its whole weight. With `weighting="rank"`, as in Qdrant, a weight divides the
    candidate's place in its lane, so that with a weight of 3 the third counts as a first.
    `float32` says that the operator computes in single precision.
    """

    constant: float = 60
    limit: int | None = None
    weights: Sequence[float] | None = None
    first_rank: int = 1
    ties: _Ties = "first_seen"
    scaled: bool = False
    weighting: _Weighting = "share"
    float32: bool = False

    domains: ClassVar = FusionRule.domains | {
        "constant": _NUMBER._replace(tuned_as="rank_constant"),
        "first_rank": _NUMBER,
        "scaled": _FLAG,
        "weighting": _one_of(*get_args(_Weighting)),
    }
    opaque_ids = True

    def shares(self, lanes: Sequence[Ranking]) -> list[Sequence[float]]:
        return [self.rank_shares(at, len(lanes), len(lane.ids)) for at, lane in enumerate(lanes)]

    def totals(self, lanes: Sequence[Ranking]) -> dict[str, float]:
        if not self.scaled or self.weighting == "rank":
            return _combined(lanes, self.shares(lanes))
        # Rounding decides between sums that are equal on paper, so scaling takes the very steps that Haystack takes.
        shares = [
            _reciprocal_ranks(weight * len(lanes), self.constant, self.first_rank, len(lane.ids))
            for lane, weight in zip(lanes, self._weights(len(lanes)), strict=True)
        ]
        totals = _combined(lanes, shares).items()
        return {key: total / (len(lanes) / (self.constant + self.first_rank)) for key, total in totals}

    def rank_shares(self, lane: int, lanes: int, length: int) -> Sequence[float]:
        weight, scale = self._weights(lanes)[lane], self.constant + self.first_rank if self.scaled else 1
        if self.weighting == "rank":
            return _reciprocal_places(weight, self.constant + self.first_rank - 1, scale, length)
        return _reciprocal_ranks(weight * scale, self.constant, self.first_rank, length)

    def rounding(self, lanes: Sequence[Ranking]) -> Rounding:
        relative, absolute = super().rounding(lanes)
        # Qdrant adds its constant to a place and then subtracts 1, which loses digits if little is left.
        cancels = self.float32 and self.weighting == "rank" and self.constant + self.first_rank < 2
        return Rounding(relative * max([1.0, *(self.weights or ())]) if cancels else relative, absolute)


@lru_cache(maxsize=256)
def _reciprocal_ranks(weight: float, constant: float, first_rank: float, length: int) -> tuple[float, ...]:
    if constant + first_rank <= 0:
        raise ValueError("constant plus first_rank must be above 0")
    return tuple(weight / (constant + (first_rank + place)) for place in range(length))


@lru_cache(maxsize=256)
def _reciprocal_places(weight: float, constant: float, scale: float, length: int) -> tuple[float, ...]:
    if constant < 0:
        raise ValueError('with weighting="rank", constant plus first_rank must be 1 or more')
    return tuple(scale / (place / weight + constant) if weight > 0 else 0.0 for place in range(1, length + 1))


@dataclass(frozen=True, kw_only=True)
class Weighted(FusionRule):
    """Score fusion: every occurrence adds `weight * score`, after `normalize` is applied to each lane.

    `normalize` may be a list, with a name for each lane. With `combine="max"`, a candidate gets the greatest of its
    shares in place of their sum. Without `weigh_alone`, a lane's weight is left out if all the others are empty.
    `float32` says that the operator computes in single precision.
    """

    weights: Sequence[float] | None = None
    limit: int | None = None
    normalize: _Normalize | None = None
    ties: _Ties = "first_seen"
    combine: _Combine = "sum"
    weigh_alone: bool = True
    float32: bool = False

    domains: ClassVar = FusionRule.domains | {
        "normalize": _NORMALIZE,
        "combine": _one_of(*get_args(_Combine)),
        "weigh_alone": _FLAG,
    }
    opaque_ids = True
    needs_scores = True

    def shares(self, lanes: Sequence[Ranking]) -> list[Sequence[float]]:
        weights = self._weights(len(lanes))
        if not self.weigh_alone and sum(bool(lane.ids) for lane in lanes) == 1:
            weights = [1.0] * len(lanes)
        return [
            [weight * score for score in self._normalized(known_scores(lane), how)]
            for lane, weight, how in zip(lanes, weights, self.normalizers(len(lanes)), strict=True)
        ]

    def totals(self, lanes: Sequence[Ranking]) -> dict[str, float]:
        return _combined(lanes, self.shares(lanes), greatest=self.combine == "max")

    def rounding(self, lanes: Sequence[Ranking]) -> Rounding:
        relative, absolute = super().rounding(lanes)
        if not self.float32:
            return Rounding(relative, absolute)
        for lane, shares, how in zip(lanes, self.shares(lanes), self.normalizers(len(lanes)), strict=True):
            if scores := known_scores(lane):
                # Normalizing stretches the rounding of scores that lie close together, and a mean gathers that of all.
                spread = max(scores) - min(scores)
                stretch = (max(shares) - min(shares)) / spread if spread else 0.0
                size = max(map(abs, shares)) + stretch * max(map(abs, scores))
                absolute += _FLOAT32 * (2 + math.sqrt(len(scores)) / 2 if how in BY_MEAN else 1) * size
        return Rounding(relative, absolute)

    def normalizers(self, lanes: int) -> Sequence[str | None]:
        """One for each lane."""
        if self.normalize is None or isinstance(self.normalize, str):
            return [self.normalize] * lanes
        if len(self.normalize) != lanes:
            raise ValueError(f"normalize has {len(self.normalize)} names for {lanes} lanes")
        return self.normalize

    def _normalized(self, scores: list[float], how: str | None) -> list[float]:
        return NORMALIZERS[how](scores) if how and scores else scores


@dataclass(frozen=True)
class Predicate(Rule):
    """Keeps or drops each candidate on its own, whatever its neighbours, rank or score. Order is unchanged."""

    limit: int | None = None

    per_candidate = "verdict"
    keeps_scores = True


@dataclass(frozen=True)
class Budget(Rule):
    """Keeps each candidate in turn if it fits beside those already kept, as within a number of tokens.

    At one that does not fit it stops, or with `overflow="skip"` goes on to the next.
    """

    overflow: _Overflow = "stop"
    limit: int | None = None

    domains: ClassVar = {"limit": _LIMIT, "overflow": _one_of(*get_args(_Overflow))}
    keeps_scores = True


@dataclass(frozen=True)
class ParentRule(Rule):
    """A chunk's parent is its id up to the last `separator`, or without one the parent that it names."""

    separator: str | None = field(default=None, kw_only=True)

    domains: ClassVar = {
        "limit": _LIMIT,
        "separator": Domain("text", lambda value: value is None or (type(value) is str and bool(value))),
    }
    parents: ClassVar[Mapping[str, str]] = {}
    computable = keeps_scores = True

    @property
    def reads_ids(self) -> bool:
        return self.separator is not None

    def among(self, parents: Mapping[str, str]) -> Rule:
        object.__setattr__(rule := copy.copy(self), "parents", parents)
        return rule

    def parents_of(self, ids: Sequence[str]) -> list[str]:
        if self.separator is not None:
            return [id.rpartition(self.separator)[0] or id for id in ids]
        if ids and not self.parents:
            raise ValueError("no candidate names its parent; give the rule a separator")
        return [self.parents.get(id, id) for id in ids]


@dataclass(frozen=True)
class PerParent(ParentRule):
    """Keeps the first `cap` chunks of each parent. Order is unchanged.

    A chunk's parent is the one that it names, or with a `separator` its id up to the last of those.
    """

    cap: int = 1
    limit: int | None = None

    domains: ClassVar = ParentRule.domains | {"cap": _LIMIT._replace(tuned_as=None)}

    def select(self, ranking: Ranking) -> Sequence[int]:
        counts = defaultdict[str, Iterator[int]](itertools.count)
        parents = enumerate(self.parents_of(ranking.ids))
        return [place for place, parent in parents if self.cap is None or next(counts[parent]) < self.cap]


@dataclass(frozen=True)
class Pointwise(Rule):
    """Scores each candidate on its own, whatever its neighbours, rank or score, then sorts stably."""

    limit: int | None = None
    _: KW_ONLY
    ascending: bool = False

    domains: ClassVar = {"limit": _LIMIT, "ascending": _FLAG}
    per_candidate = "score"


@dataclass(frozen=True, kw_only=True)
class Boost(Rule):
    """Multiplies each score by, or adds to it, an amount that depends on the candidate alone, then sorts stably."""

    mode: _Mode = "multiply"
    limit: int | None = None

    domains: ClassVar = {"limit": _LIMIT, "mode": _one_of(*get_args(_Mode))}
    needs_scores = True


@dataclass(frozen=True)
class Threshold(Rule):
    """Keeps the candidates whose score is within the limits. Order is unchanged."""

    minimum: float | None = None
    maximum: float | None = None
    _: KW_ONLY
    inclusive: bool = True

    domains: ClassVar = {"minimum": _SCORE, "maximum": _SCORE, "inclusive": _FLAG}
    computable = opaque_ids = needs_scores = keeps_scores = True

    def passes(self, score: float) -> bool:
        low = -math.inf if self.minimum is None else self.minimum
        high = math.inf if self.maximum is None else self.maximum
        return bool(low <= score <= high and (self.inclusive or score not in (self.minimum, self.maximum)))

    def select(self, ranking: Ranking) -> Sequence[int]:
        return [place for place, score in enumerate(known_scores(ranking)) if self.passes(score)]

    def missed_bound(self, score: float) -> tuple[str, float] | None:
        if self.minimum is not None and score <= self.minimum:
            return "minimum", self.minimum
        return ("maximum", self.maximum) if self.maximum is not None and score >= self.maximum else None


@dataclass(frozen=True)
class TopK(Rule):
    """Keeps the first `limit` candidates."""

    limit: int | None

    computable = opaque_ids = is_cut = keeps_scores = True

    def select(self, ranking: Ranking) -> Sequence[int]:
        return range(len(ranking.ids))


@dataclass(frozen=True)
class Page(Rule):
    """Skips the first `offset` candidates, and keeps the next `limit`."""

    limit: int | None
    offset: int

    domains: ClassVar[Mapping[str, Domain]] = {"limit": _LIMIT, "offset": _OFFSET}
    computable = opaque_ids = keeps_scores = True

    def select(self, ranking: Ranking) -> Sequence[int]:
        return range(self.offset, len(ranking.ids))


@dataclass(frozen=True)
class Dedupe(Rule):
    """Joins its inputs in order, and keeps the first occurrence of each id."""

    limit: int | None = None

    computable = opaque_ids = keeps_scores = True

    def select(self, ranking: Ranking) -> Sequence[int]:
        return first_occurrences(ranking.ids)


@dataclass(frozen=True)
class Prefix(Rule):
    """A retriever whose result at a smaller `limit` is the start of its result at a larger one."""

    limit: int | None = arg("k")

    is_retriever = True


# Rules as they are declared and recorded.

_TYPES: dict[str, type[Rule]] = {name: globals()[name] for name in __all__ if name != "Rule"}


def parameters(rule: Rule) -> dict[str, Any]:
    return {name: getattr(rule, name) for name in _parameter_names(type(rule))}  # type: ignore[arg-type]


@cache
def _parameter_names(kind: type[Rule]) -> tuple[str, ...]:
    return tuple(each.name for each in fields(kind))


def arguments_of(rule: Rule) -> dict[str, str]:
    """The argument behind each parameter that names one."""
    return {
        name: value.name for name, value in parameters(rule).items() if isinstance(value, _Arg) and not value.complement
    }


def argument_names(rule: Rule) -> frozenset[str]:
    """Of all the arguments that it depends on, those among its weights too."""
    values = [
        each for value in parameters(rule).values() for each in (value if isinstance(value, list | tuple) else [value])
    ]
    return frozenset(value.name for value in values if isinstance(value, _Arg))


def resolve(rule: Rule, arguments: Mapping[str, Any]) -> Rule:
    """The rule of one call. Raises ValueError for an argument that is missing or unfit."""

    def filled(value: Any) -> Any:
        if not isinstance(value, _Arg):
            return list(map(filled, value)) if isinstance(value, list | tuple) else value
        given = arguments[value.name]
        return 1 - given if value.complement and _is_number(given) else given

    if not argument_names(rule):
        return rule
    try:
        return replace(rule, **{name: filled(value) for name, value in parameters(rule).items()})
    except KeyError as error:
        raise ValueError(f"the value of its argument {error} was not recorded") from None


def to_json(rule: Rule) -> str:
    if type(rule) not in _TYPES.values():
        raise TypeError(f"rule must be one of ranktrace.rules, such as rules.Predicate(), not {rule!r}")

    def plain(value: Any) -> Any:
        if not isinstance(value, _Arg):
            return value.item()  # A numpy number.
        return {"arg": value.name, **({"complement": True} if value.complement else {})}

    return json.dumps({"type": type(rule).__name__, **parameters(rule)}, default=plain, separators=(",", ":"))


@lru_cache(maxsize=256)
def from_json(text: str) -> Rule:
    """Raises ValueError for anything but a rule that this release knows."""
    try:
        values = json.loads(text, object_hook=lambda v: _Arg(str(v["arg"]), "complement" in v) if "arg" in v else v)
        return _TYPES[values.pop("type")](**values)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"unknown rule {text}") from error


@lru_cache(maxsize=1024)
def argument_values(arguments: tuple[Argument, ...]) -> Mapping[str, Any]:
    return {a.name: json.loads(a.value) for a in arguments if a.faithful and a.value is not None}


def recorded(call: Call) -> Rule:
    """A call's rule with its arguments filled in. Raises ValueError if it has none that this release can use."""
    if call.wiring.rule is None:
        raise ValueError("it has no rule")
    return _recorded(call.wiring.rule, call.wiring.arguments)


@lru_cache(maxsize=1024)
def _recorded(text: str, arguments: tuple[Argument, ...]) -> Rule:
    return resolve(from_json(text), argument_values(arguments))


# Operations on lists, which rules share.


def lanes_of(call: Call) -> list[Ranking]:
    """Those of its inputs that are known."""
    return [ranking for ranking in call.received if ranking is not None]


def known_scores(ranking: Ranking) -> list[float]:
    scores: list[Any] = ranking.scores or []
    if len(scores) != len(ranking.ids) or None in scores or any(map(math.isnan, scores)):
        raise ValueError("a candidate has no score")
    return scores


def has_new_scores(given: Ranking, output: Ranking) -> bool:
    """Whether some candidate is returned with a score that it did not come with."""
    arrived = set(zip(given.ids, given.scores or (), strict=False))
    return not arrived.issuperset(zip(output.ids, output.scores or (), strict=False))


def check_length(expected: int, recorded: int) -> None:
    if expected != recorded:
        raise ValueError(f"the rule gives {expected:,} candidate{'s' * (expected != 1)}, and the record has {recorded}")


def check_ids(expected: list[str], recorded: list[str]) -> None:
    if expected != recorded:
        for rank, (want, got) in enumerate(zip(expected, recorded, strict=False), 1):
            if want != got:
                raise ValueError(f"at rank {rank} the rule gives {want!r}, and the record has {got!r}")
        check_length(len(expected), len(recorded))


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
    if isinstance(places, range) and places.step == 1:
        span = slice(places.start, places.stop)
        return build(Ranking, (ids[span], scores[span] if scores and places else None, 0, False))
    return Ranking([ids[place] for place in places], [scores[place] for place in places] if scores and places else None)
