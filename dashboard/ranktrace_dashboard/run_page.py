"""What the Run page and the offline report both show."""

from __future__ import annotations

import base64
import hashlib
import math
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from markupsafe import Markup
from pydantic import BaseModel, Field

from ranktrace.internal import InputError
from ranktrace_collector.store.interface import RunRecord, Store
from ranktrace_dashboard import charts
from ranktrace_dashboard.operator_graph import HEIGHT, WIDTH, operator_graph
from ranktrace_dashboard.render import render
from ranktrace_dashboard.run_summary import DEPTHS, RESULT, QueryFilter, RunSummary, digest, select
from ranktrace_dashboard.stores import RequestStores
from ranktrace_evaluation.diagnosis.explain import counted
from ranktrace_evaluation.gate.comparison import compare_runs
from ranktrace_evaluation.gate.policy import DEFAULT_POLICY, load_policy
from ranktrace_evaluation.gate.results import Comparison
from ranktrace_evaluation.reports.text import unknown_quality
from ranktrace_evaluation.runs import find_run, load_run, read_manifest
from ranktrace_experiments.difficulty.report import Difficulty, difficulty_of


def run_view(store: Store, run: RunSummary, references: Sequence[str] = (), worst: int = 5) -> dict[str, Any]:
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


def difficulty(store: Store, run: RunSummary) -> Difficulty | None:
    """Never kept with the digest, as a model can be trained at any time."""
    rows = [(text, row) for row in run.queries if (text := (row.query or "").strip())]
    recalls = [(text, len(row.found) / (len(row.found) + len(row.missed) or 1)) for text, row in rows]
    return difficulty_of(store, run.record, recalls)


def summary(run: RunSummary) -> str:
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


def recall_chart(run: RunSummary, references: Sequence[str]) -> charts.LineChart | None:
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


[_DEFAULT] = DEFAULT_POLICY["checks"]


class Pairing(BaseModel):
    baseline: str = ""
    candidate: str = ""
    metric: str = Field(_DEFAULT["metric"], description="What the policy's one check is on.")
    margin: float = Field(_DEFAULT["max_regression"], description="How far it may fall.")


def predecessors(visit: RequestStores) -> dict[str, RunRecord]:
    """By a run's id, the newest earlier run with the same judgments. The gate would refuse any other."""
    latest: dict[str | None, RunRecord] = {}
    found = {}
    for record in sorted((run.record for run in visit.runs()), key=lambda record: record.created_ns):
        if (labels := record.manifest.get("label_hash")) in latest:
            found[record.id] = latest[labels]
        latest[labels] = record
    return found


def comparison(visit: RequestStores, pairing: Pairing) -> Comparison:
    policy = load_policy({"checks": [{"metric": pairing.metric, "max_regression": pairing.margin}]})
    old, new = visit.run(pairing.baseline), visit.run(pairing.candidate)
    return visit.library.comparisons.get(
        (old.record.id, new.record.id, pairing.metric, pairing.margin),
        lambda: compare_runs(load_run(old.store, old.record.id), load_run(new.store, new.record.id), policy),
    )


_QUERIES = 25


def run_html(store: Store, run: str) -> str:
    """`run` is a name or an id."""
    return _offline("run", **run_view(store, digest(store, find_run(store, run)), worst=_QUERIES))


def comparison_html(comparison: Comparison) -> str:
    return _offline("compare", **comparison_view(comparison))


def comparison_view(comparison: Comparison) -> dict[str, Any]:
    metric = comparison.metric
    moved = [(query, query.candidate[metric] - query.baseline[metric]) for query in comparison.queries]
    return {
        "comparison": comparison,
        "losses": [pair for pair in moved if pair[1] < 0],
        "wins": [pair for pair in reversed(moved) if pair[1] > 0],
    }


def _offline(template: str, **context: Any) -> str:
    style = (files("ranktrace_dashboard") / "static" / "explorer.css").read_text(encoding="utf-8")
    hashed = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{hashed}'; base-uri 'none'; form-action 'none'"
    return render(f"{template}.html", offline=True, style=Markup(style), policy=policy, **context)
