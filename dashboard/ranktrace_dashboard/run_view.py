"""What the Run page and the offline report both show."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ranktrace._errors import InputError
from ranktrace_collector.store import Store
from ranktrace_dashboard import charts
from ranktrace_dashboard.digest import DEPTHS, RESULT, Digest
from ranktrace_dashboard.operator_graph import HEIGHT, WIDTH, operator_graph
from ranktrace_dashboard.queries import QueryFilter, select
from ranktrace_evaluation.manifest import read_manifest
from ranktrace_evaluation.overview import unknown_quality
from ranktrace_evaluation.sentences import counted
from ranktrace_experiments.difficulty.reporting import Difficulty, difficulty_of


def run_view(store: Store, run: Digest, references: Sequence[str] = (), worst: int = 5) -> dict[str, Any]:
    try:
        predicted, unreadable = difficulty(store, run), []
    except InputError as error:
        # The rest of the page does not depend on the model.
        predicted, unreadable = None, [str(error)]
    return {
        "difficulty": predicted,
        "unreadable": unreadable,
        "run": run,
        "evaluation": run.evaluation,
        "manifest": read_manifest(run.record.manifest),
        "summary": summary(run),
        "graph": operator_graph(run),
        "box": (WIDTH, HEIGHT),
        "recall": recall_chart(run, references),
        "worst": [row for row in select(run, QueryFilter()) if row.missed or row.error][:worst],
    }


def difficulty(store: Store, run: Digest) -> Difficulty | None:
    """Never kept with the digest, as a model can be trained at any time."""
    rows = [(text, row) for row in run.queries if (text := (row.query or "").strip())]
    recalls = [(text, len(row.found) / (len(row.found) + len(row.missed) or 1)) for text, row in rows]
    return difficulty_of(store, run.record, recalls)


def summary(run: Digest) -> str:
    evaluation = run.evaluation
    if evaluation.failed == evaluation.n:
        return "Every query failed, so this run says nothing of the pipeline."
    if evaluation.unlabelled:
        return unknown_quality(evaluation)
    opening = f"{run.delivered:,} of {counted(evaluation.relevant, 'relevant document')} reached the top {evaluation.k}"
    loser = max(evaluation.operators, key=lambda operator: operator.lost, default=None)
    if loser and loser.lost and all(loser.lost >= miss.count for miss in evaluation.misses):
        return f"{opening}; the largest loss is at {loser.name}, which dropped {loser.lost:,}."
    if evaluation.misses:
        miss = evaluation.misses[0]
        return f"{opening}; of the rest, {miss.count:,} {'was' if miss.count == 1 else 'were'} {miss.reason}."
    return f"{opening}."


def recall_chart(run: Digest, references: Sequence[str]) -> charts.Chart | None:
    deepest = max((k for curve in run.recall.values() for k, _ in curve), default=1)
    series = [
        charts.Series(name, [(math.log(k), recall) for k, recall in run.recall[name]])
        for name in (operator.name for operator in run.evaluation.operators)
        if name in run.recall and (run.recall[name] != run.recall.get(RESULT))
    ]
    if RESULT in run.recall:
        series.append(charts.Series("delivered", [(math.log(k), r) for k, r in run.recall[RESULT]], "final"))
    for name, level in map(_reference, filter(str.strip, references)):
        series.append(charts.Series(name, [(0.0, level), (math.log(deepest), level)], "reference"))
    ticks = {math.log(k): f"{k:,}" for k in DEPTHS if k <= deepest}
    return charts.lines("Recall at each depth, by operator", series, ticks, "{:.0%}".format, top=1)


def _reference(text: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    try:
        level = float(number)
    except ValueError:
        level = math.nan
    if not 0 <= level <= 1:
        raise InputError(
            f"The reference line {text!r} is not a recall. Write one from 0 to 1, as in 0.9 or target=0.9."
        )
    return f"{name.strip() or 'reference'} ({level:g})", level
