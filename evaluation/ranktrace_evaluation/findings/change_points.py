"""Where in a series of searches something may have changed. These are only proposals: `Contrast` tests them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from ranktrace_evaluation.findings.measures import DOCUMENTS, LATENCY, Column, Rows, Table, Values
from ranktrace_evaluation.findings.shifts import FEWEST, matters, outliers, varies
from ranktrace_evaluation.findings.two_sample import ranks

_PROMISING = 16.0
"""A squared z-score below which no test would pass."""
_PROPOSALS = 4


def proposals(table: Table, columns: Mapping[Column, Values], rows: Rows) -> Iterator[tuple[int, ...]]:
    """One place in `rows` for a change that lasts, or two for one that ended. The most promising come first."""
    n = len(rows)
    series = list(_series(table, columns, rows)) if n >= 2 * FEWEST else []
    if not series:
        return
    residuals = np.array(series).T
    sums, counts = (
        np.vstack([np.zeros(len(series)), np.cumsum(each, axis=0)])
        for each in (np.nan_to_num(residuals), ~np.isnan(residuals))
    )

    def strength(starts: Rows, ends: Rows, which: Rows) -> Values:
        """The squared z-score of each stretch against the rest, in each series."""
        total, seen = sums[:, which], counts[:, which]
        inside = seen[ends] - seen[starts]
        share = inside / seen[-1]
        enough = np.minimum(inside, seen[-1] - inside) >= FEWEST
        return np.where(enough, (total[ends] - total[starts]) ** 2 / np.maximum(share * (1 - share), 1e-9), 0.0)

    starts, ends = _stretches(n)
    # There are many more stretches that end than that last, so one of them has to be clearly better.
    scores = strength(starts, ends, np.arange(len(series)))
    scores[ends < n] = 0.9 * scores[ends < n] - 5
    best, peaks = scores.argmax(axis=0), scores.max(axis=0)
    waiting = peaks > _PROMISING
    for _ in range(_PROPOSALS):
        if not waiting.any():
            return
        stretch = best[np.where(waiting, peaks, 0).argmax()]
        agreeing = waiting & (scores[stretch] >= 0.7 * peaks)
        waiting &= ~agreeing
        which = np.flatnonzero(agreeing & (peaks >= 0.5 * peaks[agreeing].max()))
        start, end = int(starts[stretch]), int(ends[stretch])
        for _ in range(2):
            places = np.arange(FEWEST, end - FEWEST + 1)
            start = int(places[(strength(places, np.full_like(places, end), which) ** 2).sum(axis=1).argmax()])
            if end < n:
                places = np.arange(start + FEWEST, n - FEWEST + 1)
                end = int(places[(strength(np.full_like(places, start), places, which) ** 2).sum(axis=1).argmax()])
        yield (start,) if end == n else (start, end)


def _stretches(n: int) -> tuple[Rows, Rows]:
    """Every one that runs to the end, and a grid of those that do not."""
    found = [(start, n) for start in range(FEWEST, n - FEWEST + 1)]
    length = 2 * FEWEST
    while length <= n - 2 * FEWEST:
        found += [(start, start + length) for start in range(FEWEST, n - FEWEST - length + 1, length // 4)]
        length = length * 4 // 3
    starts, ends = np.array(found, dtype=np.intp).T
    return starts, ends


def _series(table: Table, columns: Mapping[Column, Values], rows: Rows) -> Iterator[Values]:
    """Each adds up to 0 and its squares to 1, and is NaN where a search has no value."""
    _, firsts, queries = np.unique(table.queries[rows], return_index=True, return_inverse=True)
    repeated = len(rows) - len(firsts) >= FEWEST
    for column, all_values in columns.items():
        known = ~np.isnan(all_values[rows])
        values = all_values[rows][known]
        if len(values) < 2 * FEWEST or not matters(column.measure, values.min(), values.max()):
            continue
        forms = [far.astype(np.float64) for _, far in outliers(column.measure, values)]
        for form in (*forms, ranks(values)) if varies(values) else forms:
            weights = 1 / np.bincount(queries[known])[queries[known]]
            # A popular query must not outvote the others.
            weights = np.minimum(weights / np.median(weights), 1)
            yield from _scaled((form - np.average(form, weights=weights)) * weights, known)
            if repeated and not column.measure.volatile:
                yield from _within_queries(form, queries, known)
    if repeated and any(column.measure is not LATENCY for column in columns):
        pairs = list(zip(rows[firsts[queries]].tolist(), rows.tolist(), strict=True))
        for operator in list(table.outputs):
            distances = np.array([table.distance(operator, *pair) for pair in pairs])
            known = ~np.isnan(distances)
            yield from _within_queries((distances[known] >= DOCUMENTS.least).astype(np.float64), queries, known)


def _within_queries(values: Values, queries: Rows, known: NDArray[np.bool_]) -> Iterator[Values]:
    """What is left of each value once its query's mean is taken off."""
    asked = queries[known]
    counts = np.bincount(asked)[asked]
    # Weighted up, since a few repeated queries that differ are stronger evidence than their z-score says.
    yield from _scaled(values - np.bincount(asked, values)[asked] / counts, known, 1.4)


def _scaled(values: Values, known: NDArray[np.bool_], factor: float = 1.0) -> Iterator[Values]:
    if (size := float(np.linalg.norm(values))) > 1e-9:
        series = np.full(len(known), np.nan)
        series[known] = values * factor / size
        yield series
