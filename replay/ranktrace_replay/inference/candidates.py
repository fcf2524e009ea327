"""The explanations that fit a sample of calls.

Those that compute the output from the input come first, since the record could easily have refuted them. Those that
take a verdict or a score from the record fit almost anything, so they are offered only where the code allows them.
Within each, the best are those that account for what the code seems to do, and add the least to it.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, compress, groupby, islice, permutations, product
from typing import Any

import numpy as np

from ranktrace import rules
from ranktrace.internal import SCORES, Ranking, description
from ranktrace.rules import (
    RRF,
    Boost,
    Budget,
    Dedupe,
    FusionRule,
    PerParent,
    Pointwise,
    Predicate,
    Prefix,
    Rule,
    Threshold,
    TopK,
    Weighted,
    arg,
)
from ranktrace_evaluation.diagnosis.cuts import DEPTH_NAMES
from ranktrace_replay.inference.explanation import Example, Explanation
from ranktrace_replay.inferred_rules import (
    Blend,
    Borda,
    Common,
    Gap,
    Interleave,
    Latest,
    Order,
    Parents,
    PostFiltered,
    Rearranged,
    Scaled,
    Scorer,
    Sort,
    Subset,
    altered,
    examined,
)

GLUE = "glue"
"""The kind of an untraced step."""
_CONSTANTS = (60, 0, 1, 2, 5, 10, 20, 30, 40, 50, 100)
_TIES = ("first_seen", "id", "id_descending", "numeric_id", "any")
_UNKNOWN = description.UNKNOWN_NUMBER
_DIVERSIFIES = re.compile("mmr|marginal|diversi", re.IGNORECASE)
_LENGTH = " length"
_MOST, _MOST_CHOICES = 6, 16
_MODES: tuple[Any, ...] = ("multiply", "add")
_MOST_TRIED = 2_000
_ENOUGH = 3
"""Calls that must agree on a pattern that one call always has."""

Stages = tuple[Rule, ...]
Lanes = tuple[int, ...] | None


def reads_of(traits: description.Traits | None, by_score: bool, by_position: bool) -> frozenset[str]:
    """What verdicts or scores may depend on, going by the code, and by what they could be explained by."""
    marks = set(traits.marks) if traits else {"opaque"}
    if marks & {"opaque", "compares"} and (by_score or by_position):
        marks |= {"reads_score"} if by_score else set()
        marks |= {"reads_rank"} if by_position and not (traits and traits.thresholds) else set()
    score = "reads_score" in marks or bool(traits and traits.thresholds)
    position = marks & {"reads_rank", "greedy"} or (score and "aggregates" in marks)
    return frozenset(["score"] * score + ["position"] * bool(position))


def may_cut(traits: description.Traits | None) -> bool:
    """Whether the code may hold a limit that was not read."""
    return traits is None or "opaque" in traits.marks or _UNKNOWN in traits.cuts


def could_go_by(given: Ranking, output: Ranking, limit: int | None) -> tuple[set[int], bool]:
    """The signs of the thresholds that would give a filter's verdicts, and whether a cut would."""
    verdicts, signs = examined(given, output, limit), {1, -1}
    scores: list[Any] = given.scores or [None] * len(given.ids)
    kept, dropped = ([scores[place] for place, kept in verdicts.items() if kept is side] for side in (True, False))
    if None in scores:
        signs = set()
    elif kept and dropped:
        signs = {sign for sign, parted in ((1, min(kept) > max(dropped)), (-1, max(kept) < min(dropped))) if parted}
    return signs, given.ids[: len(output.ids)] == output.ids


class Candidates:
    def __init__(self, sample: Sequence[Example], name: str, kind: str, traits: description.Traits | None) -> None:
        self._sample, self._kind, self._traits = sample, kind, traits
        self._code = traits or description.Traits(("opaque",))
        self._marks: set[str] = {*self._code.marks, *["greedy"] * bool(_DIVERSIFIES.search(name))}
        by_length = sorted(sample, key=lambda example: -len(example.output.ids))
        self._fullest = max(by_length, key=lambda example: all(lane and lane.ids for lane in example.call.received))
        altered = [each for each in by_length if each.output.ids != _whole(each).ids]
        self._probes = [self._fullest, *altered[:1], *altered[-1:]]
        self._is_scored = bool(self._fullest.output.scores)
        self._rescores = any(rules.has_new_scores(_whole(each), each.output) for each in self._probes)
        self._lists: dict[tuple[object, ...], Sequence[Ranking] | None] = {}
        self._resolved: dict[tuple[int, Rule], Rule] = {}
        self._longest = len(by_length[0].output.ids)
        values = self._fullest.arguments
        self._names = [name for name in values if all(name in example.arguments for example in sample)]
        self._numbers = [name for name in self._names if type(values[name]) in (int, float)]

    def best(self) -> list[Explanation]:
        if self._kind == "retrieve":
            return self._best(self._searches())
        # What the code was seen to do is tried first, since nothing that adds to it could be better.
        suggested = self._computable(novel=False)
        found = self._best(chain(self._fusions(), suggested) if self._kind == "fuse" else suggested)
        found = found or self._best(self._computable(novel=True))
        many = len(self._fullest.call.received) > 1
        if not found and many and self._kind != "fuse" and (self._traits is None or "sorts" in self._marks):
            found = self._best(self._fusions())
        if found and not self._does_more(found[0]):
            return found
        return next(filter(None, map(self._best, self._from_record())), [])

    def subsets(self) -> list[Explanation]:
        """From the one that claims most. The last fits whatever returns some of its input."""
        if self._kind in ("retrieve", "expand") or not (lanes := self._lanes(parents=False)):
            return []
        greedy = "greedy" in self._marks
        found = [
            self._fit(
                Explanation(
                    (*self._distinct, Subset(limit, self._kind not in ("rerank", "fuse"), greedy=greedy)),
                    lanes[-1] if self._traits is None else None,
                )
            )
            for limit in self._limits
        ]
        # The longest output is no limit, unless it was reached whenever it could be.
        guessed = [each for each in found if each and each.stages[-1].max_length not in (*self._cuts, None)]
        doubtful = [each for each in guessed if not (each.arguments or getattr(each.stages[-1], "full", False))]
        return sorted(
            (each for each in found if each and each not in doubtful), key=lambda e: e.stages[-1].max_length is None
        )

    # Choosing.

    def _fit(self, explanation: Explanation | None, examples: Sequence[Example] | None = None) -> Explanation | None:
        for example in self._sample if examples is None else examples:
            explanation = explanation and explanation.fitted(example)
        return explanation

    def _best(self, candidates: Iterable[Explanation]) -> list[Explanation]:
        probed = {
            each.key: each
            for candidate in islice(candidates, _MOST_TRIED)
            if (each := self._fit(candidate, self._probes))
        }
        for _, group in groupby(sorted(probed.values(), key=self._cost), self._cost):
            if found := list(filter(None, map(self._fit, group))):
                return sorted(_with_ties_merged(found), key=self._remoteness)[:_MOST]
        return []

    def _remoteness(self, explanation: Explanation) -> tuple[bool, bool]:
        """Orders those that fit equally well, since the user is shown the first: it should give the recorded scores."""
        return self._is_scored and not explanation.scores_follow, explanation.main.is_fusion and not self._rescores

    def _cost(self, explanation: Explanation) -> tuple[float, ...]:
        stages, code, marks = explanation.stages, self._code, self._marks
        limits = [stage.max_length for stage in (*stages, explanation.head) if stage and stage.max_length is not None]
        bounds = [bound for stage in stages for bound in _bounds(stage)]
        missed = sum(cut not in limits for cut in self._cuts) + sum(each not in bounds for each, _ in self._floors)
        missed += "sorts" in marks and not any(map(_sorts, stages))
        missed += "dedupes" in marks and not any(
            s.is_fusion or isinstance(s, Dedupe | Latest | PerParent) for s in stages
        )
        added = sum(limit not in self._cuts for limit in limits) + sum(map(self._novelty, stages))
        added += (explanation.head is not None) + 0.1 * (explanation.lanes is not None)
        uses = [name for stage in (*stages, explanation.head) if stage for name in rules.arguments_of(stage).values()]
        unscored = not explanation.scores_follow and (self._rescores or (self._kind != "fuse" and self._is_scored))
        constant = getattr(explanation.main, "constant", None)
        strange = self._traits is not None and type(constant) in (int, float) and constant not in code.numbers
        # Other code often keeps scores that the explanation would not, but a fusion's own scores tell what it is.
        added += 0.75 * unscored
        return (
            unscored and self._kind == "fuse",
            missed,
            added,
            len(uses) - len(set(uses)),
            -len(explanation.arguments),
            strange,
        )

    def _novelty(self, stage: Rule) -> float:
        """How much it adds to what the code was seen to do."""
        if isinstance(stage, FusionRule):
            fitted = isinstance(stage.weights, tuple) and all(isinstance(each, int | float) for each in stage.weights)
            return (self._kind != "fuse") + (stage.ties == "any") + isinstance(stage, Blend | Borda) + 0.5 * fitted
        if isinstance(stage, Dedupe | Latest):
            return ("dedupes" not in self._marks and self._kind != "fuse") + 0.5 * isinstance(stage, Latest)
        if isinstance(stage, Sort):
            return ("sorts" not in self._marks) + 0.5 * stage.ascending
        if isinstance(stage, Threshold):
            return not any(floor in _bounds(stage) for floor, _ in self._floors)
        if isinstance(stage, Gap | Scorer):
            return 0.5 + 0.25 * getattr(stage, "relative", False)
        if isinstance(stage, Scaled):
            return 0.25
        by_record = isinstance(stage, Parents) and stage.separator is None
        return 1.5 * isinstance(stage, Interleave | Common | Parents | PerParent) + 0.25 * by_record

    def _does_more(self, explanation: Explanation) -> bool:
        """Whether the code tests candidates in some way that the explanation does not account for."""
        stages = explanation.stages
        if any(isinstance(stage, Scaled) for stage in stages):
            return not explanation.scores_follow
        if any(stage.is_fusion or self._novelty(stage) >= 1 for stage in stages if not isinstance(stage, Sort)):
            return False
        if self._kind == "rerank" and not (explanation.scores_follow and any(map(_sorts, stages))):
            return True
        unseen = self._kind == "filter" and "opaque" in self._marks and not any(map(_bounds, stages))
        return unseen or self._hidden_floor or bool(self._marks & {"filters", "accumulates", "greedy", "reads_rank"})

    # Parameters.

    def _parameter(self, constant: description.Constant) -> Any:
        """None if it is not known."""
        return (arg(constant) if constant in self._names else None) if isinstance(constant, str) else constant

    @cached_property
    def _cuts(self) -> list[Any]:
        found = map(self._parameter, self._code.cuts)
        return [
            cut
            for cut in found
            if cut is not None and (type(cut) not in (int, float) or (type(cut) is int and cut > 0))
        ]

    @cached_property
    def _floors(self) -> list[tuple[Any, bool]]:
        found = [(self._parameter(constant), above) for constant, above in self._code.thresholds]
        return [(floor, above) for floor, above in found if floor is not None]

    @property
    def _hidden_floor(self) -> bool:
        return len(self._floors) < len(self._code.thresholds)

    @cached_property
    def _limits(self) -> list[Any]:
        if self._kind == GLUE and not may_cut(self._traits):
            return [*self._cuts, None]
        reached = [n for n in self._numbers if any(len(e.output.ids) == e.arguments[n] for e in self._sample)]
        whole = [name for name in reached if type(self._fullest.arguments[name]) is int]
        cuts = any(len(each.output.ids) == self._longest < len(_whole(each).ids) for each in self._sample)
        return list(dict.fromkeys([*self._cuts, None, *map(arg, whole), *[self._longest] * cuts]))

    def _heads(self, lanes: Lanes) -> list[TopK | None]:
        found = list(self._cuts)
        if self._traits is None or _UNKNOWN in self._code.cuts:
            # The deepest place from which anything was ever returned.
            used = [
                (e, lane)
                for e in self._sample
                for at, lane in enumerate(rules.lanes_of(e.call))
                if at in (lanes or [at])
            ]
            if len(used) > len(self._sample):
                first = used[:: len(used) // len(self._sample)]
                found.append(max(_common_start(lane.ids, each.output.ids) for each, lane in first))
        return [None, *(TopK(limit) for limit in dict.fromkeys(found) if limit)]

    def _lanes(self, *, parents: bool) -> list[Lanes]:
        """The choices of inputs that hold all that was returned. The fewest and latest come last."""
        count = len(self._fullest.call.received)
        choices: list[Lanes] = [None]
        if count > 1 and all(len(example.call.received) == count for example in self._sample):
            most = 3 if self._kind == GLUE and count <= 4 else 2 if self._kind == GLUE or count == 2 else 1
            choices += [each for size in range(min(most, count), 0, -1) for each in permutations(range(count), size)]
        # A fusion is of all its lanes, though the record may never show one of them to matter.
        whole = [each for each in choices if each is None or self._kind != "fuse" or len(each) == count]
        choices = [each for each in whole if each != tuple(range(count))]

        def holds(lanes: Lanes) -> bool:
            return all(set(_whole(example, lanes).ids).issuperset(example.output.ids) for example in self._sample)

        return choices if parents else list(filter(holds, choices))

    @cached_property
    def _separators(self) -> list[str | None]:
        first = next((id for example in self._sample for id in _whole(example).ids), "")
        stem = first.rstrip("0123456789")
        ends = [stem[at:] for at in range(1, len(stem)) if not stem[at].isalnum()][-3:]
        marks = [letter for letter in first[1:] if not letter.isalnum()][-2:]
        return list(dict.fromkeys([*[None] * bool(self._fullest.parents), *marks, *ends]))

    @cached_property
    def _distinct(self) -> Stages:
        def repeats(ranking: Ranking) -> bool:
            return len(set(ranking.ids)) < len(ranking.ids)

        seen = any(repeats(_whole(example)) for example in self._sample) or "dedupes" in self._marks
        return (Dedupe(),) if seen and not any(repeats(example.output) for example in self._sample) else ()

    def _thresholds(self) -> list[Stages]:
        guessed = [(arg(name), above) for name in self._numbers for above in (True, False)]
        bounds = dict.fromkeys([*self._floors, *(guessed if self._traits is None or not self._floors else ())])
        sides = [(Threshold(b, inclusive=above), Threshold(None, b, inclusive=not above)) for b, above in bounds]
        return [(), *((rule,) for pair in sides for rule in pair)]

    def _limited(self, stages: Stages, lanes: Lanes, head: TopK | None) -> Iterator[Explanation]:
        if not stages or "limit" not in rules.parameters(stages[-1]):
            stages += (TopK(None),)
        for limit in self._limits:
            last: Stages = (altered(stages[-1], limit=limit),)
            yield Explanation(stages[:-1] if last == (TopK(None),) and stages[:-1] else stages[:-1] + last, lanes, head)

    # Candidates.

    def _searches(self) -> Iterator[Explanation]:
        values = self._fullest.arguments
        for name in self._numbers:
            reached = [len(example.output.ids) == example.arguments[name] for example in self._sample]
            if name in self._code.numbers and "sorts" in self._marks:
                continue  # It finds more than it is asked for, and chooses among them.
            if type(values[name]) is int and (any(reached) or name in DEPTH_NAMES or arg(name) in self._cuts):
                drops = sum(reached) < len(reached) / 2 and self._marks & {"filters", "accumulates", "dedupes"}
                yield Explanation((PostFiltered(arg(name)) if drops else Prefix(arg(name)),))

    def _computable(self, *, novel: bool) -> Iterator[Explanation]:
        holding = self._lanes(parents=False)
        choices = holding or self._lanes(parents=True)
        # Of code that was not read, the latest lists are the likeliest lanes.
        for lanes in dict.fromkeys([choices[0], *choices[-_MOST_CHOICES:]]):
            many = len(self._fullest.call.received if lanes is None else lanes) > 1
            starts: list[Stages] = [(), *[(each,) for each in self._merges] * many]
            if not holding:
                starts = [(Parents(separator=each),) for each in self._separators]
            chains = [(*start, *each) for start in starts for each in self._selections]
            chains = [stages for stages in chains if novel == any(self._novelty(stage) >= 1 for stage in stages)]
            for head, stages in product(self._heads(lanes), chains):
                if self._begins_right(stages, lanes, head):
                    yield from self._limited(stages, lanes, head)

    @cached_property
    def _merges(self) -> list[Rule]:
        zips = (False, True) if "opaque" in self._marks else ("zips" in self._marks,)
        return [Common(), *(Interleave(zips=each) for each in zips)]

    @cached_property
    def _selections(self) -> list[Stages]:
        sorts: list[Stages] = [(), (Sort(),), (Sort(ascending=True),)]
        found = [each for sort in sorts for each in (sort, (*sort, Dedupe()), (Dedupe(), *sort), (Latest(), *sort))]
        found += [(Weighted(),), (Weighted(combine="max"),)]
        found += [(Scaled(normalize=how),) for how in ("minmax", "max", "zscore") if self._rescores]
        if self._marks & {"accumulates", "dedupes", "opaque"}:
            whole = [arg(name) for name in self._numbers if type(self._fullest.arguments[name]) is int]
            caps = product(sorts[:2], (*whole, 1, 2, 3, 4, 5), self._separators)
            found += [(*sort, PerParent(cap, separator=separator)) for sort, cap, separator in caps]
        return [(*threshold, *each) for threshold in self._thresholds() for each in dict.fromkeys(found)]

    def _made(self, probe: int, stages: Stages, lanes: Lanes, head: TopK | None) -> Sequence[Ranking] | None:
        """What computable stages make of one probe. Many candidates begin alike."""
        if (key := (probe, stages, lanes, head)) not in self._lists:
            example, self._lists[key] = self._probes[probe], None
            with contextlib.suppress(ValueError):
                if not stages:
                    self._lists[key] = rules.lanes_of(Explanation((TopK(None),), lanes, head).last_call(example)[1])
                elif (given := self._made(probe, stages[:-1], lanes, head)) is not None:
                    if (probe, stages[-1]) not in self._resolved:
                        self._resolved[probe, stages[-1]] = rules.resolve(stages[-1], example.arguments).among(
                            example.parents
                        )
                    self._lists[key] = [self._resolved[probe, stages[-1]].apply(given)]
        return self._lists[key]

    def _begins_right(self, stages: Stages, lanes: Lanes, head: TopK | None) -> bool:
        """Whether some limit could make it fit."""
        for probe, example in enumerate(self._probes):
            made, output = self._made(probe, stages, lanes, head), example.output.ids
            if made is None or rules.joined(made).ids[: len(output)] != output:
                return False
        return True

    def _fusions(self) -> Iterator[Explanation]:
        holding, found = self._lanes(parents=False), list[Explanation]()
        for lanes in dict.fromkeys([*holding[:1], *[each for each in holding if each and each[1:]][-2:]]):
            for head, shape in product(self._heads(lanes), self._shapes):
                for weights in self._weights(shape, self._made(0, (), lanes, head) or ()):
                    loose = altered(shape, weights=weights, ties="any", limit=arg(_LENGTH))
                    found += filter(None, [self._fit(Explanation((loose,), lanes, head), self._sized)])
        # Which cuts it accounts for shows only once it has a limit.
        for each in sorted(found, key=lambda each: (self._cost(each)[0], *self._cost(each)[2:]))[:_MOST]:
            for ties, threshold in product(_TIES, self._thresholds() if self._floors else [()]):
                rule = altered(each.main, ties=ties, limit=None)
                yield from self._limited((rule, *threshold), each.lanes, each.head)

    @cached_property
    def _sized(self) -> list[Example]:
        """A few, each with the length of its output as one more argument."""
        chosen = [*self._probes, *self._sample[:_MOST]]
        return [each._replace(arguments={**each.arguments, _LENGTH: len(each.output.ids)}) for each in chosen]

    @cached_property
    def _shapes(self) -> list[FusionRule]:
        by_rank: dict[Any, FusionRule] = {}
        for name, first in product(self._numbers, (1, 0)):
            by_rank[name, first] = RRF(constant=arg(name), first_rank=first)
        for constant, first in product((*self._code.numbers, *_CONSTANTS), (1, 0)):
            if isinstance(constant, int | float) and constant + first > 0:
                by_rank.setdefault(constant + first, RRF(constant=constant, first_rank=first))
        methods: Iterable[Any] = product((None, "minmax", "max", "zscore"), ("sum", "max"))
        by_score: list[FusionRule] = [Weighted(normalize=normalize, combine=combine) for normalize, combine in methods]
        # A lane of distances, or of SQLite's negative BM25, has its best score first and lowest.
        scores: list[Any] = [lane.scores or [None] for lane in rules.lanes_of(self._fullest.call)]
        ways: Any = tuple("minmax_distance" if None not in each and each[0] < each[-1] else "minmax" for each in scores)
        by_score += [Weighted(normalize=ways)] * ("minmax_distance" in ways)
        depths = dict.fromkeys([None, *(len(lane.ids) for lane in rules.lanes_of(self._fullest.call))])
        by_score += [Borda(points=points, less=less) for points in depths for less in (0, 1)]
        return [*by_rank.values(), *by_score, *(Blend(normalize="minmax", flat=flat) for flat in (0.0, 0.5))]

    def _weights(self, shape: FusionRule, lanes: Sequence[Ranking]) -> list[Any]:
        """Those that put the fullest output in its order, and of those the ones that give its scores, if any do."""
        example, output = self._fullest, self._fullest.output
        try:
            rule = rules.resolve(shape, example.arguments)
            ways = getattr(rule, "normalize", None)
            own = [altered(rule, normalize=way) for way in ways] if isinstance(ways, tuple) else [rule] * len(lanes)
            alone = [each.totals([lane]) for each, lane in zip(own, lanes, strict=True)]  # type: ignore[attr-defined]
            table = np.array([[share.get(id, math.nan) for share in alone] for id in output.ids], ndmin=2)
        except ValueError:
            return []
        found = dict(self._given_weights(len(lanes)))
        scores, shares = np.array(output.scores or [], dtype=float), np.nan_to_num(table)
        if not table.size:
            return [None]
        if len(scores) > len(lanes) and np.isfinite(scores).all():
            # A fused score is a weighted sum of what each lane would give alone, so the weights are a linear fit.
            fitted = tuple(float(f"{weight:.5g}") for weight in np.linalg.lstsq(shares, scores, rcond=None)[0])
            found |= {fitted: fitted} if min(map(abs, fitted)) > 1e-6 else {}
        with np.errstate(all="ignore"):
            weighted = np.array(list(found.values()), dtype=float)[:, None, :] * table
            is_sum = getattr(shape, "combine", "sum") == "sum"
            totals = np.nansum(weighted, axis=2) if is_sum else np.fmax.reduce(weighted, axis=2)
            ordered = (np.diff(totals) <= 1e-9 * np.abs(totals[:, 1:])).all(axis=1)
            scored = ordered & np.isclose(totals, scores, rtol=1e-4).all(axis=1) if len(scores) else ordered
        return list(compress(found, scored if scored.any() else ordered))

    def _given_weights(self, count: int) -> Iterator[tuple[Any, Sequence[float]]]:
        """Those that its arguments or its code suggest, each with its values in the fullest call."""
        values = self._fullest.arguments
        yield None, [1.0] * count
        yield from ((arg(name), [1.0] * count) for name in self._names if values[name] is None and "weight" in name)
        for name in self._names:
            if isinstance(given := values[name], list) and len(given) == count and {*map(type, given)} <= {int, float}:
                yield arg(name), given
        small = [(arg(name), values[name]) for name in self._numbers if abs(values[name]) <= 10]
        written = [(each, each) for each in self._code.numbers if isinstance(each, int | float) and 0 < each < 10][:4]
        for share, value in [*small, *(each for each in written if each[1] < 1)] if count == 2 else ():
            rest = round(1 - value, 12) if share == value else 1 - share
            yield from (((share, rest), (value, 1 - value)), ((rest, share), (1 - value, value)))
            yield from (((share, 1), (value, 1)), ((1, share), (1, value)))
        if count == 2 and not self._rescores:
            yield from (
                (pair, pair) for step in range(1, 20) if (pair := (step / 20, round(1 - step / 20, 2))) != (0.5, 0.5)
            )
        seen = set()
        for chosen in (*permutations(small[:4], count), *permutations(written, count)):
            weights, numbers = zip(*chosen, strict=True) if chosen else ((), ())
            if numbers not in seen:  # Of arguments that are equal, the first goes with the first lane.
                seen.add(numbers)
                yield weights, numbers

    def _from_record(self) -> Iterator[Iterator[Explanation]]:
        """In the order in which to try them."""
        if self._kind == "expand" or not (choices := self._lanes(parents=False)):
            return
        lanes = choices[-1]
        rescores = any(rules.has_new_scores(_whole(each, lanes), each.output) for each in self._sample)
        if not rescores and self._is_positional(lanes):
            yield iter([Explanation((Rearranged(),), lanes)])
        for last, reads in self._scorers(lanes) if rescores else self._selectors(lanes):
            sorts: list[Stages] = [(), (Sort(),)] if not rescores and not isinstance(last[0], Order) else [()]
            thresholds = [()] if isinstance(last[0], Gap) else self._thresholds()[: 1 + 2 * len(self._floors)]
            before = product(self._heads(lanes), dict.fromkeys([(), self._distinct]), thresholds, sorts, last)
            yield (
                replace(each, reads=reads, scores_follow=not self._is_normalized)
                for head, distinct, threshold, sort, rule in before
                for each in self._limited((*threshold, *sort, *distinct, rule), lanes, head)
            )

    def _scorers(self, lanes: Lanes) -> Iterator[tuple[list[Rule], frozenset[str]]]:
        reads = reads_of(self._traits and replace(self._traits, thresholds=()), False, False)
        if "position" in reads or "greedy" in self._marks or (self._kind == "fuse" and "reads_score" in self._marks):
            return
        if self._kind == "fuse" and len(self._fullest.call.received) > 1:
            return
        in_order = all(each.output.ids == _whole(each, lanes).ids for each in self._sample)
        if self._fullest.call.wiring.shape == SCORES or (in_order and "sorts" not in self._marks):
            yield [Scorer(sorts=False)], reads
        for mode in _MODES:
            if self._boosts(lanes, mode):
                yield [Boost(mode=mode)], frozenset()
        floors = [floor for floor, _ in self._floors]
        if not self._hidden_floor:
            scorers: list[Rule] = [Scorer(floor=floor) for floor in floors]
            yield [*scorers, *(kind(ascending=up) for kind in (Pointwise, Scorer) for up in (False, True))], reads

    def _boosts(self, lanes: Lanes, mode: str) -> bool:
        """Whether the same amounts recur, though the scores that they were applied to differ."""
        amounts: dict[str, set[float]] = {}
        for example in self._sample:
            whole = _whole(example, lanes)
            before = dict(zip(whole.ids, whole.scores or (), strict=False))
            for id, after in zip(example.output.ids, example.output.scores or (), strict=False):
                if (old := before.get(id)) and after and math.isfinite(after + old):
                    amounts.setdefault(f"{after / old if mode == 'multiply' else after - old:.9g}", set()).add(old)
        recurring = sum(len(scores) for scores in amounts.values() if len(scores) > 1)
        return recurring >= max(2 * _ENOUGH, sum(map(len, amounts.values())) / 2) and "reads_score" in self._marks | (
            {"reads_score"} if "opaque" in self._marks and len(amounts) * 4 < recurring else set()
        )

    @cached_property
    def _is_normalized(self) -> bool:
        """Whether the scores of a list are scaled together. Then only their order carries over to another list."""
        lists: list[Any] = [
            scores for each in self._sample if len(scores := each.output.scores or []) > 1 and None not in scores
        ]
        if len(lists) < _ENOUGH or not self._rescores:
            return False
        return any(
            all(math.isclose(total(each), 1, rel_tol=1e-5) for each in lists)
            for total in (sum, max, lambda s: 1 + sum(s))
        )

    def _is_positional(self, lanes: Lanes) -> bool:
        if any(len(set(ids := _whole(each, lanes).ids)) < len(ids) for each in self._sample):
            return False
        lengths = [
            len(_whole(each, lanes).ids)
            for each in self._sample
            if _whole(each, lanes).ids[: len(each.output.ids)] != each.output.ids or "reads_rank" in self._marks
        ]
        return (
            len(lengths) - len(set(lengths)) >= _ENOUGH
            and len({str(each.output.ids) for each in self._sample}) > _ENOUGH
        )

    def _selectors(self, lanes: Lanes) -> Iterator[tuple[list[Rule], frozenset[str]]]:
        marks, none = self._marks, frozenset[str]()
        if "greedy" in marks or (self._kind == "fuse" and (marks & {"sorts", "opaque"} or lanes is None)):
            return
        plain_code = self._traits and replace(self._traits, thresholds=())
        reads = reads_of(plain_code, False, False)
        if "accumulates" not in marks or "reads_score" in marks:
            gaps = self._best(
                each
                for sign, relative in product((1, -1), (False, True))
                for each in self._limited((Gap(sign=sign, relative=relative),), lanes, None)
            )
            if any(getattr(each.main, "dropped", 0) > -math.inf for each in gaps) or self._hidden_floor:
                yield [altered(each.main, limit=None) for each in gaps] or [Gap()], none
        if self._hidden_floor or "position" in reads:
            return
        if "accumulates" in marks or ("opaque" in marks and self._kind != "rerank" and not self._verdicts_recur(lanes)):
            if "score" not in reads:
                yield [Budget("stop")], none
                yield [Budget("skip")], none
        elif self._kind != "rerank" and (marks & {"filters", "opaque"} or "sorts" not in marks):
            guarded = self._floors and "filters" in marks
            yield [Predicate()], none if guarded else reads
        if not reads and "accumulates" not in marks and (self._kind == "rerank" or "sorts" in marks):
            yield [Order()], none

    def _verdicts_recur(self, lanes: Lanes) -> bool:
        """Whether each document gets one verdict in all searches, as under a filter by its metadata."""
        kept = {id for example in self._sample for id in example.output.ids}
        dropped = [id for each in self._sample for id in set(_whole(each, lanes).ids).difference(each.output.ids)]
        return kept.isdisjoint(dropped) and (not dropped or len(dropped) - len(set(dropped)) >= _ENOUGH)


def _whole(example: Example, lanes: Lanes = None) -> Ranking:
    given = rules.lanes_of(example.call)
    return rules.joined(given if lanes is None else [given[at] for at in lanes])


def _common_start(one: Sequence[str], other: Sequence[str]) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _bounds(stage: Rule) -> list[Any]:
    return [bound for name in ("minimum", "maximum", "floor") if (bound := getattr(stage, name, None)) is not None]


def _sorts(stage: Rule) -> bool:
    return stage.is_fusion or isinstance(stage, Sort | Order | Boost | Pointwise | Scorer)


def _with_ties_merged(found: list[Explanation]) -> list[Explanation]:
    """Fusions that differ only in how they break ties become one that may break them in any way."""
    merged: dict[str, Explanation] = {}
    for each in found:
        stages = tuple(altered(stage, ties="any") if stage.is_fusion else stage for stage in each.stages)
        loose = replace(each, stages=stages) if len(stages) == 1 else each
        merged[loose.key] = loose if loose.key in merged else each
    return list(merged.values())
