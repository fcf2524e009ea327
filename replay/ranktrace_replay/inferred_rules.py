"""Rules that nobody declares. They are only ever inferred, and some learn their parameters from the record."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from operator import ge, le
from typing import Any, TypeVar

from ranktrace import rules
from ranktrace.internal import Ranking
from ranktrace.rules import FusionRule, ParentRule, Rule, Weighted

R = TypeVar("R", bound=Rule)
Lesson = tuple[object, tuple[float, ...]]
"""What a call showed of a rule, and a rank. Of all the calls that show the same, the lowest in rank says the most."""


@dataclass(frozen=True)
class InferredRule(Rule):
    limit: int | None = None

    def __post_init__(self) -> None:
        rules.TopK(self.limit)

    def learn(self, given: Ranking, output: Ranking) -> dict[str, Any]:
        """New values for those of its parameters that must give way to this call. Earlier calls still fit."""
        return {}

    def lessons(self, before: Any) -> Iterator[Lesson]:
        """What it has learned since it was `before`."""
        return ((name, ()) for name, value in rules.parameters(self).items() if value != getattr(before, name))


@dataclass(frozen=True)
class Sort(InferredRule):
    """Stably, by the scores that the candidates came with."""

    ascending: bool = False
    computable = opaque_ids = needs_scores = keeps_scores = True

    def select(self, ranking: Ranking) -> Sequence[int]:
        return rules.by_score(rules.known_scores(ranking), self.ascending)


@dataclass(frozen=True)
class Latest(InferredRule):
    """As a dict by id does: each id keeps its first place, and takes its last score."""

    computable = opaque_ids = keeps_scores = True

    def select(self, ranking: Ranking) -> Sequence[int]:
        return list({id: place for place, id in enumerate(ranking.ids)}.values())


@dataclass(frozen=True)
class Interleave(InferredRule):
    """One from each lane in turn."""

    zips: bool = False
    """It stops at the end of the shortest."""
    computable = opaque_ids = keeps_scores = True

    def apply(self, lanes: Sequence[Ranking], *, cut: bool = True) -> Ranking:
        starts = [sum(len(lane.ids) for lane in lanes[:at]) for at in range(len(lanes))]
        rows = zip_longest(*(range(start, start + len(lane.ids)) for start, lane in zip(starts, lanes, strict=True)))
        places = [place for row in rows if not (self.zips and None in row) for place in row if place is not None]
        return rules.picked(rules.joined(lanes), places[: self.limit if cut else None])


@dataclass(frozen=True)
class Common(InferredRule):
    """Those of its first lane that all the others have."""

    computable = opaque_ids = keeps_scores = True

    def apply(self, lanes: Sequence[Ranking], *, cut: bool = True) -> Ranking:
        everywhere = set(lanes[0].ids).intersection(*(lane.ids for lane in lanes))
        places = [place for place, id in enumerate(lanes[0].ids) if id in everywhere]
        return rules.picked(lanes[0], places[: self.limit if cut else None])


@dataclass(frozen=True)
class Scaled(InferredRule):
    """Normalizes the scores of one list. What it makes of scores that are all equal is not known."""

    normalize: Any = "minmax"
    computable = opaque_ids = needs_scores = True

    def apply(self, lanes: Sequence[Ranking], *, cut: bool = True) -> Ranking:
        whole = rules.joined(lanes)
        totals = Weighted(normalize=self.normalize).totals([whole._replace(ids=list(map(str, range(len(whole.ids)))))])
        scaled = Ranking(whole.ids, list(totals.values()) if len(set(whole.scores or ())) > 1 else None)
        return rules.picked(scaled, range(len(whole.ids))[: self.limit if cut else None])


@dataclass(frozen=True, kw_only=True)
class Borda(FusionRule):
    """A lane gives its first candidate `points`, or else its length, and each later one a point less."""

    points: float | None = None
    less: int = 0
    weights: Sequence[float] | None = None
    limit: int | None = None
    ties: Any = "first_seen"
    opaque_ids = True

    def __post_init__(self) -> None:
        Weighted(weights=self.weights, limit=self.limit, ties=self.ties)

    def shares(self, lanes: Sequence[Ranking]) -> list[Sequence[float]]:
        tops = [(len(lane.ids) if self.points is None else self.points) - self.less for lane in lanes]
        scored = [
            Ranking(lane.ids, [top - at for at in range(len(lane.ids))]) for lane, top in zip(lanes, tops, strict=True)
        ]
        return Weighted(weights=self.weights).shares(scored)


@dataclass(frozen=True)
class Parents(ParentRule):
    """Puts each chunk's parent in its place."""

    def apply(self, lanes: Sequence[Ranking], *, cut: bool = True) -> Ranking:
        whole = rules.joined(lanes)
        if self.separator is None and not self.parents.keys() >= set(whole.ids):
            raise ValueError("the parent of a chunk was not recorded")
        return whole._replace(ids=self.parents_of(whole.ids))


@dataclass(frozen=True, kw_only=True)
class Blend(Weighted):
    """Min-max fusion that gives `flat`, and not 1, to a lane whose scores are all equal."""

    flat: float = 0.0

    def __post_init__(self) -> None:
        Weighted(weights=self.weights, limit=self.limit, normalize=self.normalize, ties=self.ties)

    def _normalized(self, scores: list[float], how: Any) -> list[float]:
        return [self.flat] * len(scores) if len(set(scores)) == 1 else super()._normalized(scores, how)


def altered(rule: R, **parameters: Any) -> R:
    return replace(rule, **parameters)


def kept_places(given: Ranking, output: Ranking) -> list[int]:
    """Raises ValueError unless the output is some of the input, in its order."""
    places, at = [], -1
    for identifier in output.ids:
        places.append(at := given.ids.index(identifier, at + 1))
    return places


def examined(given: Ranking, output: Ranking, limit: int | None) -> dict[int, bool]:
    """The verdict at each place that a filter got to before it had kept `limit` candidates."""
    kept = kept_places(given, output)
    if limit is not None and len(kept) > limit:
        raise ValueError(f"it returned {len(kept)} candidates for a limit of {limit}")
    end = len(given.ids) if len(kept) != limit else kept[-1] + 1 if kept else 0
    return dict.fromkeys(range(end), False) | dict.fromkeys(kept, True)


@dataclass(frozen=True)
class Gap(InferredRule):
    """A threshold that lies somewhere between the best score that was dropped and the worst that was kept."""

    sign: int = 1
    """-1 if it keeps the low ones."""
    relative: bool = False
    """It is a share of the best score."""
    dropped: float = field(default=-math.inf, repr=False)
    kept: float = field(default=math.inf, repr=False)
    keeps_scores = True

    def measures(self, given: Ranking) -> list[float]:
        scores = rules.known_scores(given)
        best = (max if self.sign > 0 else min)(scores, default=1.0) if self.relative else 1.0
        if best <= 0:
            raise ValueError("its best score is not above 0")
        return [self.sign * score / best for score in scores]

    def learn(self, given: Ranking, output: Ranking) -> dict[str, Any]:
        measures, verdicts = self.measures(given), examined(given, output, self.limit).items()
        dropped = max([self.dropped, *(measures[place] for place, kept in verdicts if not kept)])
        kept = min([self.kept, *(measures[place] for place, kept in verdicts if kept)])
        if dropped >= kept:
            raise ValueError("no threshold parts what it kept from what it dropped")
        return {} if (dropped, kept) == (self.dropped, self.kept) else {"dropped": dropped, "kept": kept}

    def lessons(self, before: Any) -> Iterator[Lesson]:
        if self.dropped != before.dropped:
            yield "dropped", (-self.dropped,)
        if self.kept != before.kept:
            yield "kept", (self.kept,)

    def check(self, lanes: Sequence[Ranking], output: Ranking) -> bool:
        whole = rules.joined(lanes)
        self.learn(whole, output)
        return rules.picked(whole, kept_places(whole, output)).scores == output.scores


@dataclass(frozen=True)
class Rearranged(InferredRule):
    """Goes by position alone, as a reordering for a long context does."""

    places: Mapping[int, Sequence[int]] = field(default_factory=dict, repr=False)
    """By the length of its input."""
    keeps_scores = True

    def learn(self, given: Ranking, output: Ranking) -> dict[str, Any]:
        if len(given.ids) in self.places or len(set(given.ids)) < len(given.ids):
            return {}
        return {"places": {**self.places, len(given.ids): list(map(given.ids.index, output.ids))}}

    def lessons(self, before: Any) -> Iterator[Lesson]:
        # If any two orders of a length differ, the least and the greatest do.
        for length in self.places.keys() - before.places.keys():
            yield (length, "least"), tuple(self.places[length])
            yield (length, "greatest"), (*(-place for place in self.places[length]), math.inf)

    def check(self, lanes: Sequence[Ranking], output: Ranking) -> bool:
        whole = rules.joined(lanes)
        if (places := self.places.get(len(whole.ids))) is None:
            return True
        rules.check_ids((expected := rules.picked(whole, places)).ids, output.ids)
        return expected.scores == output.scores


@dataclass(frozen=True)
class Scorer(InferredRule):
    """As `Pointwise`, but that it may leave the sorting to its caller, break ties otherwise, or have a floor."""

    ascending: bool = False
    sorts: bool = True
    floor: float | None = None
    per_candidate = "score"

    def check(self, lanes: Sequence[Ranking], output: Ranking) -> bool:
        whole, scores = rules.joined(lanes), rules.known_scores(output)
        if not self.sorts:
            rules.check_length(0, self.limit or 0)
            rules.check_ids(whole.ids, output.ids)
            return True
        most = len(whole.ids[: self.limit])
        if len(scores) > most or self.floor is None:
            rules.check_length(most, len(scores))
        if not all(map(le if self.ascending else ge, scores, scores[1:])) or Counter(output.ids) - Counter(whole.ids):
            raise ValueError("its output is not some of its input, sorted by the scores that it returns")
        if self.floor is not None and min(scores, default=math.inf) < self.floor:
            raise ValueError("it returns a score below its floor")
        return True


@dataclass(frozen=True)
class Order(InferredRule):
    """Sorts stably by something of each candidate's own, which it does not return."""

    def check(self, lanes: Sequence[Ranking], output: Ranking) -> bool:
        whole = rules.joined(lanes)
        rules.check_length(len(whole.ids[: self.limit]), len(output.ids))
        if Counter(output.ids) - Counter(whole.ids):
            raise ValueError("it returns a candidate that it was not given")
        return False


@dataclass(frozen=True)
class Subset(InferredRule):
    """All that is known of some operators: they return some of their input."""

    ordered: bool = True
    full: bool = True
    """It returns as many as it can, up to its limit."""
    greedy: bool = False
    """With a lower limit, it returns the start of what it did."""

    def learn(self, given: Ranking, output: Ranking) -> dict[str, Any]:
        changes = {"full": False} if self.full and len(output.ids) != len(given.ids[: self.limit]) else {}
        try:
            if self.ordered:
                kept_places(given, output)
        except ValueError:
            changes["ordered"] = False
        return changes

    def check(self, lanes: Sequence[Ranking], output: Ranking) -> bool:
        whole = rules.joined(lanes)
        if self.learn(whole, output) or len(output.ids) > len(whole.ids[: self.limit]):
            raise ValueError("it returns another number of candidates, or another order")
        if Counter(output.ids) - Counter(whole.ids):
            raise ValueError("it returns a candidate that it was not given")
        return self.ordered and not rules.has_new_scores(whole, output) and bool(output.scores or not output.ids)


@dataclass(frozen=True)
class PostFiltered(InferredRule):
    """A retriever that finds `limit` candidates, and then drops some."""

    is_retriever = True

    def check(self, lanes: Sequence[Ranking], output: Ranking) -> bool:
        rules.check_length(len(output.ids[: self.limit]), len(output.ids))
        return True
