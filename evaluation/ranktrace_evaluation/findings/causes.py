"""From the measures that moved to the operators that moved them: the most upstream ones, or else the queries."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ranktrace.internal import PIPELINE
from ranktrace_evaluation.diagnosis.graph import RESULT
from ranktrace_evaluation.findings.measures import (
    CALLS,
    CONCENTRATION,
    DOCUMENTS,
    DROP_RATE,
    ERRORS,
    LANE_SHARE,
    LATENCY,
    MEASURES,
    OVERLAP,
    Column,
    Rows,
)
from ranktrace_evaluation.findings.query_mix import LENGTH, QueryMix, apart, one_per_query
from ranktrace_evaluation.findings.shifts import FEWEST, Contrast, Shift, matters
from ranktrace_evaluation.findings.two_sample import fisher, middle, rank_sum, set_shift, tail, z_of

ALPHA = 0.003
"""The chance of a false finding that each of the three kinds of test is allowed, over all that it looks at."""
_SUPPORT = 0.001
"""Once something has surely changed, this p-value is enough to follow it upstream."""
_STRAY = 0.02
"""The share of queries that may move for no reason, as in an approximate index."""
_LASTING = 30
"""Searches that a slowdown must last for, or half as many if they take a minute."""
_SLOWER = 1.8
_OTHER_DOCUMENTS = 4.0
_NEAR, _JUMP = (40, 100), 6.0
"""Queries on each side of a change point, and the z-score that a measure must reach in those alone."""
_ORDER = (*MEASURES[: MEASURES.index(OVERLAP)], OVERLAP, DOCUMENTS, *MEASURES[MEASURES.index(OVERLAP) + 1 :])


@dataclass(frozen=True)
class Setting:
    """A recorded argument that changed."""

    name: str
    before: str
    after: str


@dataclass(frozen=True)
class Cause:
    operator: str
    shifts: tuple[Shift, ...]
    """The one to report comes first."""
    before: Rows
    after: Rows
    settings: tuple[Setting, ...] = ()
    doubt: str | None = None
    """Why this may be no change in the operator."""
    other_queries: bool = False
    """The doubt is about what was asked."""
    rivals: tuple[str, ...] = ()
    """Other lanes that could as well be the one that moved."""


class Inquiry:
    """What explains one contrast.

    `looks` is how many such contrasts could have been tried. The sides are `declared` if they are revisions or runs,
    and not found by a search. There is no `mix` where both sides asked the same queries.
    """

    def __init__(self, contrast: Contrast, mix: QueryMix | None, looks: float, *, declared: bool) -> None:
        self.contrast, self.table, self.mix, self.declared = contrast, contrast.table, mix, declared
        self.shifts = [each for each in contrast.shifts if not contrast.refutes(each) and not self._cached(each)]
        large = (each for each in self.shifts if not each.slight)
        self.sure = [each for each in large if contrast.corrected(each) * looks < ALPHA]

    def causes(self) -> list[Cause]:
        if not self.sure:
            return []
        if all(each.column.measure is LATENCY for each in self.sure):
            return self._slowdowns()
        own = [each for each in self.sure if not self._doubt(each)]
        if not own:
            doubts = [self._doubt(each) for each in self.sure]
            first = self._most_upstream(self.sure, self.sure)[0]
            doubt = self._doubt(first.shifts[0]) or doubts[0]
            return [replace(first, doubt=doubt, other_queries=not first.shifts[0].maybe_noise)]
        # Faint evidence upstream does not explain a glaring change downstream.
        bar = min(_SUPPORT, tail(z_of(min(each.p for each in own)) / 2))
        if all(each.column.measure is LANE_SHARE and self.table.kinds[each.column.operator] != "fuse" for each in own):
            bar = 10 * _SUPPORT  # A reranker that behaves as before, yet takes less from a lane, is judging that lane.
        support = [
            each
            for each in self.shifts
            if each.p < (_SUPPORT if each.maybe_noise else bar) and self._supports(each, own)
        ]
        if overlaps := [each for each in own if each.column.measure is OVERLAP]:
            # A faint shift in one lane's scores does not outweigh all that points to another lane.
            cleared = set(self.table.lanes) - set(self._suspects(min(overlaps, key=lambda each: each.p))[:1])
            support = [each for each in support if each.test == "pairs" or each.column.operator not in cleared]
        return self._most_upstream(own, [*own, *(each for each in support if each not in own)])

    def _supports(self, shift: Shift, own: Sequence[Shift]) -> bool:
        """A lane that returned other documents explains what follows it. A language model's new wording need not."""
        if not shift.maybe_noise:
            return not self._doubt(shift)
        operator = shift.column.operator
        return self.table.kinds[operator] != "rewrite" or self._only_where_reworded(operator, own)

    def _only_where_reworded(self, rewrite: str, own: Sequence[Shift]) -> bool:
        """Whether the operators after a rewrite moved for the queries that it words differently, and for no others."""
        table, pairs = self.table, self.contrast.across
        after = {each.column for each in own if rewrite in table.upstream[each.column.operator]}
        after = {column for column in after if not column.measure.volatile}
        # Other results are a shift only where the operator's input was the same.
        if not after or any(column.measure is DOCUMENTS for column in after):
            return False
        distances = np.array([table.distance(rewrite, *pair) for pair in pairs.tolist()])
        moved = np.zeros(len(pairs), dtype=np.bool_)
        # Concentration is worked out from other queries' results too.
        for column in (each for each in after if each.measure is not CONCENTRATION):
            moved |= matters(column.measure, *self.contrast.columns[column][pairs].T)
        reworded, same = moved[distances > 0], moved[distances == 0]
        if len(same) < FEWEST or same.mean() > _STRAY:
            return False
        return fisher(int(reworded.sum()), len(reworded), int(same.sum()), len(same)) < _SUPPORT

    def _most_upstream(self, sure: Sequence[Shift], support: Sequence[Shift]) -> list[Cause]:
        upstream = self.table.upstream
        moved: dict[str, list[Shift]] = defaultdict(list)
        for shift in support:
            moved[shift.column.operator].append(shift)
        # A fall in overlap shows in both lanes. It belongs to the one that moved in some way of its own.
        meeting = [name for name, shifts in moved.items() if all(each.column.measure is OVERLAP for each in shifts)]
        rivals: dict[str, tuple[str, ...]] = {}
        if meeting:
            overlaps = {name: moved.pop(name) for name in meeting}
            if not any(lane in moved or upstream[lane] & moved.keys() for lane in self.table.lanes):
                shift = min((each for shifts in overlaps.values() for each in shifts), key=lambda each: each.p)
                lane, *others = self._suspects(shift)
                moved[lane], rivals[lane] = overlaps.get(lane, [shift]), tuple(others)
        roots = [name for name in moved if not upstream[name] & moved.keys()]
        certain = {each.column.operator for each in sure if each.column.measure is not OVERLAP}
        roots = [name for name in roots if name in certain] or [
            min(roots, key=lambda name: min(s.p for s in moved[name]))
        ]
        return [replace(self._cause(name, moved[name]), rivals=rivals.get(name, ())) for name in roots]

    def _cause(self, operator: str, shifts: Sequence[Shift]) -> Cause:
        def order(shift: Shift) -> tuple[bool, float, bool, float]:
            measure = shift.column.measure
            # A filter's list is as long as its drop rate makes it.
            place = _ORDER.index(measure) - 2.5 * (measure is DROP_RATE and self.table.kinds[operator] == "filter")
            return shift not in self.sure, place, shift.beyond is not None, shift.p

        before, after = self.contrast.before, self.contrast.after
        return Cause(operator, tuple(sorted(shifts, key=order)), before, after, self._settings(operator))

    def _suspects(self, overlap: Shift) -> list[str]:
        """The lane that most likely moved when lanes agree more or less than they did, and any that are as likely."""
        z, table = self.contrast.z, self.table
        sign = 1 if overlap.rose else -1

        def suspicion(lane: str) -> float:
            own = [abs(z[each]) for each in z if each.operator == lane and each.measure is not OVERLAP]
            judged = [z[each] for each in z if each.lane == lane and table.kinds[each.operator] == "rerank"]
            agreement = z.get(Column(lane, OVERLAP), 0.0) + (judged[0] if judged else 0.0)
            return (
                sign * agreement
                + max([1.5, *own])
                + max(self._other_documents[lane], 1.5)
                + 5 * bool(self._settings(lane))
            )

        scores = {lane: suspicion(lane) for lane in table.lanes}
        return sorted(
            (lane for lane in scores if scores[lane] > max(scores.values()) - 1), key=lambda lane: -scores[lane]
        )

    @cached_property
    def _other_documents(self) -> dict[str, float]:
        """For each lane, how far the documents that it returns, whatever the query, are other ones than before."""

        def lists(lane: str, rows: Rows) -> list[list[str]]:
            return [ids[:30] for row in rows.tolist() if (ids := self.table.outputs[lane].get(row))]

        sides = apart(self.table.queries, self.contrast.before, self.contrast.after)
        return {lane: set_shift(*(lists(lane, rows) for rows in sides)) for lane in self.table.lanes}

    def _doubt(self, shift: Shift) -> str | None:
        """Why a shift may not be the pipeline's doing."""
        operator, measure, _ = shift.column
        if shift.maybe_noise and (not self.declared or self.table.kinds[operator] in {"rewrite", "route"}):
            return "no query was repeated either before or after, so it may always vary like this"
        if shift.test == "pairs" or measure is ERRORS or self.mix is None or self._settings(operator):
            return None
        if difference := self._difference or (self._difference_in(shift) if shift.beyond else None):
            values, (before, after) = self.contrast.columns[shift.column], self.contrast.distinct
            if difference == LENGTH and not shift.beyond and not self.mix.length_explains(values, before, after):
                return None
            return None if self._abrupt(shift.column) else f"{difference} changed too"
        if self.mix.readable(self.contrast.after) or self._side_by_side or self._alone(shift):
            return None
        return "the queries are not recorded"

    @cached_property
    def _difference(self) -> str | None:
        return self.mix.difference(self.contrast.before, self.contrast.after) if self.mix else None

    def _abrupt(self, column: Column) -> bool:
        """Whether a measure jumped where the queries did not. Over a long time, queries always drift a little."""
        values, (before, after) = self.contrast.columns[column], self.contrast.distinct
        first = one_per_query(self.table.queries, self.contrast.after[::-1])
        for size in _NEAR:
            if min(len(before), len(after)) >= 2 * size and self.mix and self.mix.readable(after):
                near = before[-size:], first[:size]
                old, new = (side[~np.isnan(side)] for side in (values[near[0]], values[near[1]]))
                if min(len(old), len(new)) >= FEWEST and abs(rank_sum(old, new)[0]) > _JUMP:
                    return self.mix.difference(*near) is None
        return False

    def _difference_in(self, shift: Shift) -> str | None:
        """A new kind of query in a few searches is lost among the rest, so those are looked at alone."""
        few = shift.before < shift.after < 0.5
        return self.mix.difference(self.contrast.before, np.sort(shift.rows)) if self.mix and few else None

    @property
    def _side_by_side(self) -> bool:
        return bool(self.contrast.after[len(self.contrast.after) // 2] < self.contrast.before[-1] and self.declared)

    def _alone(self, shift: Shift) -> bool:
        """With no queries to read: whether some lane went on as before, and this is not what other queries would do."""
        operator, measure, _ = shift.column
        z, documents = self.contrast.z, self._other_documents
        steady = [
            lane
            for lane in self.table.lanes
            if documents[lane] < 3 and all(abs(z[c]) < 3 for c in z if c.operator == lane and c.measure is not OVERLAP)
        ]
        if not set(steady) - {operator}:
            return False
        if measure in {OVERLAP, CONCENTRATION, LANE_SHARE} or operator in documents:
            narrower = (z.get(Column(lane, CONCENTRATION), 0.0) for lane in documents)
            return max(*documents.values(), *narrower) > _OTHER_DOCUMENTS or (
                shift.beyond is not None and not shift.before
            )
        return len(steady) == len(documents) and (measure in {CALLS, LATENCY} or self.table.kinds[operator] != "filter")

    def _cached(self, shift: Shift) -> bool:
        """Whether an operator is skipped only for queries that were asked before, as behind a cache that fills up."""
        if shift.column.measure is not CALLS:
            return False
        values, queries = self.contrast.columns[shift.column], self.table.queries
        _, firsts = np.unique(queries, return_index=True)
        old, new = (values[np.intersect1d(firsts, rows)] for rows in (self.contrast.before, self.contrast.after))
        old, new = old[~np.isnan(old)], new[~np.isnan(new)]
        return min(len(old), len(new)) >= FEWEST and len(set(old) | set(new)) == 1

    def _settings(self, operator: str) -> tuple[Setting, ...]:
        return self._all_settings.get(operator, ())

    @cached_property
    def _all_settings(self) -> dict[str, tuple[Setting, ...]]:
        """Arguments that had one value, and now have another in some or all searches. The caller's own do not count."""
        sides: list[dict[tuple[str, str], Counter[str]]] = [defaultdict(Counter), defaultdict(Counter)]
        for side, rows in zip(sides, self.contrast.distinct, strict=True):
            for row in rows.tolist():
                trace = self.table.searches[row].trace
                given = (
                    {a.value for a in trace.root.wiring.arguments if a.origin != "default"}
                    if trace.root and self.mix
                    else ()
                )
                for call in trace.calls:
                    for each in call.wiring.arguments:
                        if each.value is not None and not (PIPELINE in each.sources and each.value in given):
                            side[call.name, each.name][each.value] += 1
        found: dict[str, dict[str, Setting]] = defaultdict(dict)
        for (call_name, name), old in sides[0].items():
            new = sides[1].get((call_name, name), Counter())
            (was, count), others = old.most_common(1)[0], Counter(new)
            del others[was]
            if others and count >= 0.9 * old.total():
                now, times = others.most_common(1)[0]
                if times >= 0.8 * others.total() and fisher(times, new.total(), old[now], old.total()) < _SUPPORT:
                    found[call_name.partition("#")[0]].setdefault(name, Setting(name, was, now))
        return {operator: tuple(each.values()) for operator, each in found.items()}

    def _slowdowns(self) -> list[Cause]:
        """The operators that take much longer than they did, unless most of them do."""
        contrast, nested = self.contrast, self.table.nested
        found = sorted(filter(self._lasts, self.sure), key=lambda each: each.beyond is None)
        slower = {shift.column.operator: shift for shift in found}
        innermost = [name for name in slower if name != RESULT and not nested[name] & slower.keys()]
        causes = []
        for name in innermost or slower.keys() & {RESULT}:
            rows = np.sort(slower[name].rows)
            ratios = {
                column.operator: self._usual(column, rows) / self._usual(column, contrast.before)
                for column in contrast.columns
            }
            own = ratios.pop(name)
            others = [r for other, r in ratios.items() if other != RESULT and not nested[other] and not np.isnan(r)]
            if others and own < _SLOWER * middle(np.array(others)):
                whole = self._cause(RESULT, [slower.get(RESULT, slower[name])])
                return [replace(whole, doubt="most operators slowed down together, as on a busy machine")]
            doubt = self._doubt(slower[name]) if self.mix and self.mix.readable(rows) else None
            causes.append(replace(self._cause(name, [slower[name]]), doubt=doubt, other_queries=doubt is not None))
        return causes

    def _lasts(self, shift: Shift) -> bool:
        """Whether it is a slowdown, and more than a pause or the warming up of a new process."""
        before, after, searches = self.contrast.before, self.contrast.after, self.table.searches
        minute = searches[after[-1]].time_ms - searches[after[0]].time_ms >= 60_000
        if not shift.rose or len(after) < (_LASTING / 2 if minute else _LASTING):
            return False
        late = self.contrast.columns[shift.column][after[-max(len(after) // 3, FEWEST) :]]
        slow = matters(LATENCY, late[~np.isnan(late)], self._usual(shift.column, before))
        return bool(slow.any() and slow.mean() >= 0.4 * (shift.after if shift.beyond else 1))

    def _usual(self, column: Column, rows: Rows) -> float:
        values = self.contrast.columns[column][rows]
        return middle(known) if len(known := values[~np.isnan(values)]) else np.nan
