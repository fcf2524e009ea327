"""Results in the formats that other tools read: CSV and TREC runs."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ranktrace.internal import InputError
from ranktrace_evaluation.datasets.model import shown
from ranktrace_evaluation.runs import JudgedQuery, Run

# Where the list separator is a semicolon, a spreadsheet starts a new cell after one, quoted or not.
_FORMULA = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[-=+@\uff1d\uff0b\uff0d\uff20])|^(?=[\t\r])")
_SPACE = re.compile(r"[\s\x00-\x1f]+")


def csv_text(columns: Sequence[str], records: Iterable[Mapping[str, object]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe first. Numbers stay numbers."""
    text = io.StringIO()
    rows = (columns, *(map(record.get, columns) for record in records))
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, list):
        value = ", ".join(value)
    return _FORMULA.sub("'", value) if isinstance(value, str) else value


def trec_lines(run: Run) -> Iterator[str]:
    """The rankings as they were scored, so that trec_eval gives the run's figures. A failed query has no lines."""
    tag = _SPACE.sub("_", run.name)
    for query in run.queries:
        ids, scores = _as_scored(query)
        if bad := next((id for id in (query.id, *ids) if not id or _SPACE.search(id)), None):
            raise InputError(f"the id {shown(bad)} has white space, which a TREC run cannot hold. Use --csv or --json.")
        yield from (
            f"{query.id} Q0 {id} {rank} {score!r} {tag}\n"
            for rank, (id, score) in enumerate(zip(ids, scores, strict=True), 1)
        )


def _as_scored(query: JudgedQuery) -> tuple[list[str], list[float]]:
    served = query.ids
    ranking = query.trace.ranking if query.trace and served else None
    ids: dict[str, float | None] = {}
    for id, score in zip(served, (ranking and ranking.scores) or [None] * len(served), strict=True):
        if id not in query.judgments.ignored:
            key = query.judgments.key(id) or "#empty"
            # A repeat keeps its rank and earns nothing, and trec_eval refuses the same id twice.
            ids[f"{key}#repeat{len(ids) + 1}" if key in ids else key] = score
    scores = np.array(list(ids.values()), dtype=np.float64)
    # trec_eval orders by score alone, in single precision, so scores stay only if they give the served order.
    with np.errstate(over="ignore"):
        single = scores.astype(np.float32)
    if not (np.isfinite(single).all() and (single[1:] < single[:-1]).all()):
        scores = np.arange(len(ids), 0, -1, dtype=np.float64)
    return list(ids), scores.tolist()
