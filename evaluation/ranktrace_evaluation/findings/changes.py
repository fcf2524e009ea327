"""Whether operators behave as they did before: between revisions, between stretches of time, and between runs."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ranktrace_evaluation import formats
from ranktrace_evaluation.diagnosis.graph import RESULT
from ranktrace_evaluation.findings.causes import Cause, Inquiry
from ranktrace_evaluation.findings.change_points import proposals
from ranktrace_evaluation.findings.change_text import check_of, sentence
from ranktrace_evaluation.findings.measures import CALLS, ERRORS, LATENCY, Column, Rows, Table, Values
from ranktrace_evaluation.findings.model import EXAMPLES, Finding, PipelineSample, SampledSearch, iso_time, written_time
from ranktrace_evaluation.findings.query_mix import QueryMix, numbered
from ranktrace_evaluation.findings.shifts import FEWEST, Contrast
from ranktrace_evaluation.findings.two_sample import rank_sum
from ranktrace_evaluation.runs import REVISIONS

_MOST_CUTS = 8
_MOST_REVISIONS = 12
_ENOUGH = 100
"""A revision with fewer searches is joined by those before it that behaved alike."""
_EPISODE, _EPISODE_MS = 50, 300_000
"""The searches and the time that a slowdown must have lasted, to be worth telling once it is over."""
_SIDE_BY_SIDE = 30
"""Searches that two revisions each need in the time that they share, to be compared in that time alone."""


@dataclass(frozen=True)
class _Change:
    cause: Cause
    start: int
    """The row of the first search that it shows in."""
    labelled: bool = False
    """Its two sides are two revisions."""
    end: int | None = None
    """The row from which all was as before."""
    revert: _Change | None = None
    """The later revision that ended it."""


def changes(sample: PipelineSample) -> list[Finding]:
    """Between its versions, its revisions and its stretches of time. A run has none of those."""
    if len(sample.searches) < 2 * FEWEST or not sample.searches[0].timed:
        return []
    mix = QueryMix(sample.searches)
    table = Table(sample.searches, mix.queries)
    results, times = (_History(table, columns, mix).changes() for columns in _families(table))
    found = _distinct(table, [*results, *times])
    return _ordered([_finding(sample, table, each) for each in found])


def changes_between(before: PipelineSample, after: PipelineSample) -> list[Finding]:
    """From one run to another. Searches are paired by their query's id."""
    if min(len(before.searches), len(after.searches)) < FEWEST:
        return []
    searches = [*before.searches, *after.searches]
    mix = QueryMix(searches)
    ids = [search.trace.query_id for search in searches]
    queries = numbered(asked if id is None else id for id, asked in zip(ids, mix.queries.tolist(), strict=True))
    old, new = np.split(np.arange(len(searches)), [len(before.searches)])
    same = set(queries[old].tolist()) == set(queries[new].tolist())
    table = Table(searches, queries)
    found = [
        _Change(cause, int(new[0]), labelled=True)
        for columns in _families(table)
        for cause in Inquiry(Contrast(table, columns, old, new), None if same else mix, 1, declared=True).causes()
    ]
    return _ordered([_finding(after, table, each, "In the second run") for each in _distinct(table, found)])


def _families(table: Table) -> list[dict[Column, Values]]:
    """Latency comes and goes for reasons of its own, so it is kept from cutting up the history of the results."""
    columns = table.columns.items()
    return [
        {column: values for column, values in columns if (column.measure is LATENCY) == timed}
        for timed in (False, True)
    ]


class _History:
    def __init__(self, table: Table, columns: Mapping[Column, Values], mix: QueryMix) -> None:
        self.table, self.columns, self.mix = table, columns, mix
        self._contrasts: dict[tuple[bytes, bytes], Contrast] = {}

    def changes(self) -> list[_Change]:
        """Revisions that behave alike are joined into one series, and each series is searched for change points."""
        groups = _revisions(self.table.searches)
        group_of, series = np.zeros((2, len(self.table.searches)), dtype=np.intp)
        for place, rows in enumerate(groups):
            group_of[rows] = place
        tested = [place for place, rows in enumerate(groups) if place and len(rows) >= FEWEST][-_MOST_REVISIONS:]
        found: list[_Change] = []
        for place, rows in enumerate(groups[1:], 1):
            older = np.flatnonzero(group_of < place)
            # It is compared with the revision that served most of the searches around its start.
            old = groups[np.bincount(group_of[older], 1 / (np.abs(older - rows[0]) + 2.0) ** 2).argmax()]
            series[rows] = series[old[0]]
            if place not in tested:
                continue
            if len(old) < _ENOUGH:
                old = older[series[older] == series[old[0]]]
            if causes := self._between_revisions(old, rows, len(tested)):
                series[rows] = place
                ended = len(later := old[old > rows[-1]]) >= max(_SIDE_BY_SIDE, 10 * len(old) / len(rows))
                found += [_Change(each, int(rows[0]), True, int(later[0]) if ended else None) for each in causes]
        for number in np.unique(series):
            found += self._over_time(np.flatnonzero(series == number))
        return self._mended(self._reverted(found, series), series)

    def _reverted(self, found: list[_Change], series: Rows) -> list[_Change]:
        """A revision that undoes what an earlier one did to an operator is the end of that change."""
        kept: list[_Change] = []
        for change in found:
            for at, earlier in enumerate(kept if change.labelled else ()):
                cause = earlier.cause
                if not earlier.labelled or earlier.end is not None or cause.operator != change.cause.operator:
                    continue
                last = int(np.flatnonzero(series == series[earlier.start])[-1])
                if last >= change.cause.after[-1]:
                    continue
                left = self._causes(cause.before, change.cause.after, 1, declared=True)
                if not _moved(left, cause) and all(s.column != cause.shifts[0].column for c in left for s in c.shifts):
                    kept[at] = replace(earlier, end=max(change.start, last + 1), revert=change)
                    break
            else:
                kept.append(change)
        return kept

    def _mended(self, found: list[_Change], series: Rows) -> list[_Change]:
        """A revision that puts an operator back as it was is the end of that change, and no change of its own."""
        kept, ends = [], set()
        for change in found:
            if not change.labelled and change.end is None:
                last = np.flatnonzero(series == series[change.start])[-1]
                later = np.arange(last + 1, len(series))
                if len(later) >= FEWEST:
                    after = self._stretches(later[series[later] == series[later[0]]])[0]
                    moved = (s.column for each in self._causes(change.cause.before, after, 1) for s in each.shifts)
                    if len(after) >= FEWEST and change.cause.shifts[0].column not in moved:
                        change = replace(change, end=int(later[0]))
                        ends.add((change.cause.operator, series[later[0]]))
            kept.append(change)
        return [each for each in kept if not each.labelled or (each.cause.operator, series[each.start]) not in ends]

    def _inquiry(self, before: Rows, after: Rows, looks: float, *, declared: bool = False) -> Inquiry:
        key = before.tobytes(), after.tobytes()
        if key not in self._contrasts:
            self._contrasts[key] = Contrast(self.table, self.columns, before, after)
        return Inquiry(self._contrasts[key], self.mix, looks, declared=declared)

    def _causes(self, before: Rows, after: Rows, looks: float, *, declared: bool = False) -> list[Cause]:
        return self._inquiry(before, after, looks, declared=declared).causes()

    def _between_revisions(self, old: Rows, new: Rows, looks: int) -> list[Cause]:
        """A change in the middle of either's time is not the revision's doing, so like times are compared."""
        shared = old[(old > new[0]) & (old < new[-1])], new[(new > old[0]) & (new < old[-1])]
        if len(shared[0]) >= _SIDE_BY_SIDE and len(shared[1]) >= min(_SIDE_BY_SIDE, 0.8 * len(new)):
            return self._causes(*shared, 2 * looks, declared=True) or (
                []
                if self._stretches(old)[1:] or self._stretches(new)[1:]
                else self._causes(old, new, 2 * looks, declared=True)
            )
        if not self._causes(old, new, looks, declared=True):
            return []
        before = [rows for place, rows in enumerate(self._stretches(old)) if not place or rows[0] < new[0]][-1]
        return self._causes(before, self._stretches(new)[0], looks, declared=True)

    def _over_time(self, rows: Rows) -> Iterator[_Change]:
        stretches = self._stretches(rows)
        undone: set[str] = set()
        for place, (before, after) in enumerate(pairwise(stretches)):
            causes = self._causes(before, after, _looks(len(rows), before, after))
            causes, undone = [each for each in causes if each.operator not in undone], set()
            for cause in causes:
                end = None
                for later in stretches[place + 2 :]:
                    if not _moved(self._causes(before, later, 1), cause) and (
                        cause.shifts[0].column.measure is LATENCY or _moved(self._causes(after, later, 1), cause)
                    ):
                        end = int(later[0])
                        undone.update([cause.operator] * (later is stretches[place + 2]))
                        break
                if end is not None and cause.shifts[0].column.measure is LATENCY:
                    lasted = self.table.searches[end].time_ms - self.table.searches[after[0]].time_ms
                    if cause.doubt or len(after) < _EPISODE or lasted < _EPISODE_MS:
                        continue
                yield _Change(cause, int(after[0]), end=end)

    def _stretches(self, rows: Rows) -> list[Rows]:
        """`rows`, cut wherever the stretches on the two sides differ."""
        cuts, waiting = [0, len(rows)], [(0, len(rows))]
        while waiting and len(cuts) < _MOST_CUTS + 2:
            start, end = waiting.pop(0)
            for proposal in proposals(self.table, self.columns, rows[start:end]):
                edges = [start, *(start + cut for cut in proposal), end]
                if any(self._differ(rows, *edges[at : at + 3]) for at in range(len(proposal))):
                    cuts += edges[1:-1]
                    waiting += pairwise(edges)
                    break
        cuts.sort()
        while needless := [
            at for at in range(1, len(cuts) - 1) if not self._differ(rows, *cuts[at - 1 : at + 2], lenient=True)
        ]:
            del cuts[needless[0]]
        return [rows[start:end] for start, end in pairwise(cuts)]

    def _differ(self, rows: Rows, start: int, cut: int, end: int, *, lenient: bool = False) -> bool:
        before, after = rows[start:cut], rows[cut:end]
        return bool(self._inquiry(before, after, 1 if lenient else _looks(len(rows), before, after)).sure)


def _moved(causes: Sequence[Cause], like: Cause) -> bool:
    return any(each.operator == like.operator for each in causes)


def _looks(n: int, before: Rows, after: Rows) -> float:
    """How many independent tests a search of `n` rows for these two stretches is worth.

    Neighbouring cuts test nearly the same thing, so the number grows with the logarithm of `n`. A stretch that could
    also have ended anywhere has about as many chances as there is room for.
    """
    cuts = 6 * math.log(n)
    return cuts if len(before) + len(after) == n else cuts * 2 * n / min(len(before), len(after))


def _revisions(searches: Sequence[SampledSearch]) -> list[Rows]:
    """The searches of each combination of labels, the oldest combination first."""
    found = defaultdict(list)
    for row, search in enumerate(searches):
        found[tuple(search.revisions.items())].append(row)
    groups = [(labels, np.array(rows, dtype=np.intp)) for labels, rows in found.items()]
    # Of those that ran side by side from the start, which came first is chance. The canary is the smaller one.
    first = groups[0][1]
    starters = [each for each in groups if _from_the_start(each[1], first)]
    largest = max(len(rows) for _, rows in starters)
    starters.sort(
        key=lambda each: (len(each[1]) < 0.6 * largest, re.sub(r"\d+", lambda m: m[0].zfill(20), str(each[0])))
    )
    return [rows for _, rows in starters] + [rows for _, rows in groups if not _from_the_start(rows, first)]


def _from_the_start(rows: Rows, first: Rows) -> bool:
    early = rows[0] <= 5 * (rows[-1] + 1) / len(rows) and rows[0] < first[-1]
    return rows is first or bool(early and abs(rank_sum(first.astype(np.float64), rows.astype(np.float64))[0]) < 3)


def _distinct(table: Table, found: Sequence[_Change]) -> list[_Change]:
    """Without those that another explains: the same change seen in two revisions, or the time that it costs."""
    kept: list[_Change] = []
    for change in sorted(found, key=lambda each: each.cause.doubt is not None):
        cause = change.cause
        timed = cause.shifts[0].column.measure is LATENCY

        def explains(other: _Change, change: _Change = change, cause: Cause = cause, timed: bool = timed) -> bool:
            near = abs(other.start - change.start) <= max(20, len(table.searches) // 20)
            if timed:
                return near and other.cause.operator in {cause.operator, *table.upstream[cause.operator]}
            if cause.other_queries and other.cause.other_queries:
                return True
            apart = not len(np.intersect1d(other.cause.after, np.concatenate([cause.before, cause.after])))
            return near and apart and not change.labelled and other.cause.operator == cause.operator

        if not any(map(explains, kept)):
            kept.append(change)
    return kept


def _finding(sample: PipelineSample, table: Table, change: _Change, when: str | None = None) -> Finding:
    cause, searches = change.cause, table.searches
    shift = cause.shifts[0]
    labels = _new_labels(searches, change)
    # What hits a share of the searches is seen in those alone. A shift in level is one of them all.
    part = len(shift.rows) / shift.pairs if shift.pairs else len(shift.rows) / len(cause.after) if shift.beyond else 1.0
    if shift.beyond:
        part = shift.after if shift.after > shift.before else 1 - shift.after
    # Those shares are of the searches that called the operator.
    if (
        shift.column.measure is not CALLS
        and (calls := table.columns.get(Column(shift.column.operator, CALLS))) is not None
    ):
        part *= float(np.mean(calls[cause.after] != 0))
    since = searches[change.start].time_ms
    counts = sample.counts.get(cause.operator)
    if shift.column.measure is ERRORS and counts and counts.first_failure_ms and not (shift.before or change.labelled):
        since = min(since, max(counts.first_failure_ms, searches[cause.before[-1]].time_ms))
    named = _named(labels)
    if when is None:
        end = None if change.end is None else written_time(searches[change.end].time_ms)
        when = f"From {written_time(since)} until {end}" if end else f"Since {written_time(since)}"
        if change.revert and (undone_by := _named(_new_labels(searches, change.revert))):
            subject = "the pipeline" if cause.operator == RESULT else cause.operator
            when += f", when {subject} went back to how it was, with {undone_by}"
        when = f"With {named} ({when[0].lower()}{when[1:]})" if named else when
    revision, version = next(iter(labels.items()), (None, None))
    return Finding(
        check=check_of(cause),
        severity="notice" if cause.doubt else "change",
        operator=None if cause.other_queries else cause.operator or None,
        summary=sentence(cause, table, when),
        searches=max(round(part * len(cause.after)), len(shift.rows)),
        share=min(part * sum(searches[row].weight for row in cause.after) / sample.n, 1.0),
        traces=tuple(searches[row].trace.id for row in shift.rows[:EXAMPLES]),
        since=iso_time(since),
        version=version,
        revision=revision,
    )


def _named(labels: Mapping[str, str]) -> str:
    return formats.joined([f"{kind} {formats.shortened(value, 60)}" for kind, value in labels.items()])


def _new_labels(searches: Sequence[SampledSearch], change: _Change) -> dict[str, str]:
    """The revisions that came with a change."""
    before, after = change.cause.before, change.cause.after
    if not change.labelled:
        before, after = before[-FEWEST:], after[:FEWEST]
    labels = {}
    for kind in REVISIONS:
        old, new = (Counter(searches[row].revisions.get(kind) for row in rows) for rows in (before, after))
        value = new.most_common(1)[0][0]
        seen = any(search.revisions.get(kind) == value for search in searches[: before[0]]) and not change.labelled
        if value is not None and value != old.most_common(1)[0][0] and not seen:
            labels[kind] = value
    return labels


def _ordered(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: (each.severity != "change", -each.share))
