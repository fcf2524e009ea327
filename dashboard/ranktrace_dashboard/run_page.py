"""What the pages of a run, its comparison with another, and their offline reports show."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from ranktrace.internal import InputError
from ranktrace_collector import RunRecord, Store
from ranktrace_collector.query_text import QueryText
from ranktrace_dashboard import charts
from ranktrace_dashboard.charts import WIDTH, operator_graph
from ranktrace_dashboard.findings_view import ShownFinding, findings_view, run_scope
from ranktrace_dashboard.forms import FieldError, field
from ranktrace_dashboard.render import render_offline
from ranktrace_dashboard.stores import RequestStores
from ranktrace_evaluation.acceptances import acceptances
from ranktrace_evaluation.diagnosis.graph import RESULT
from ranktrace_evaluation.gate.comparison import compare_runs
from ranktrace_evaluation.gate.policy import DEFAULT_POLICY, load_policy
from ranktrace_evaluation.gate.results import Comparison
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.reports.run_summary import DEPTHS, QueryRow, RunSummary, run_summary
from ranktrace_evaluation.reports.summary import main_reason
from ranktrace_evaluation.runs import find_run, load_run, read_manifest
from ranktrace_experiments.difficulty import Difficulty, difficulty_of

_WORST_IN_A_REPORT = 25
[_DEFAULT] = DEFAULT_POLICY["checks"]


class QueryFilter(BaseModel):
    q: str = Field(default="", description="Text in the query or its id, in any case.")
    cause: str = Field(default="", description="The diagnosis of a relevant document that missed the top k.")
    operator: str = Field(default="", description="The operator that dropped that document.")
    reason: str = Field(default="", description="The reason for that miss, as the run's `misses` word it.")
    key: str = Field(default="", description="A key of the queries' metadata.")
    value: str = Field(default="", description="Its value.")
    sort: Literal["worst", "best", "missed", "slowest", "given"] = "worst"
    page: int = Field(default=1, ge=1)

    def admits_misses(self, row: QueryRow) -> bool:
        return not (self.cause or self.operator or self.reason) or any(
            self.cause in ("", each.cause)
            and self.operator in ("", each.operator)
            and self.reason in ("", each.reason, main_reason(each.reason))
            for each in row.missed
        )


def select(run: RunSummary, wanted: QueryFilter) -> list[QueryRow]:
    orders: dict[str, Callable[[QueryRow], tuple[float, ...]]] = {
        # Among equals, a loss that is attributed to an operator is the one that can be mended.
        "worst": lambda row: (row.metrics[run.metric], -sum(each.operator is not None for each in row.missed)),
        "best": lambda row: (-row.metrics[run.metric],),
        "missed": lambda row: (-len(row.missed), row.metrics[run.metric]),
        "slowest": lambda row: (-(row.milliseconds or 0),),
        "given": lambda row: (),
    }
    rows = run.groups.get(wanted.key, {}).get(wanted.value, ()) if wanted.key else run.queries
    if (words := QueryText(wanted.q)).plain:
        rows = [row for row in rows if words.matches(row.query or "") or words.matches(row.query_id)]
    return sorted(filter(wanted.admits_misses, rows), key=orders[wanted.sort])


def run_html(store: Store, run: str) -> str:
    """`run` is a name or an id."""
    return render_offline(
        "run.html", **run_view(store, run_summary(store, find_run(store, run)), worst=_WORST_IN_A_REPORT)
    )


def run_view(
    store: Store, run: RunSummary, references: Sequence[str] = (), worst: int = 5, flags: Sequence[str] | None = ()
) -> dict[str, Any]:
    """`flags` name the store in a command. With None, no command that changes it is shown."""
    found = run.evaluation.findings
    checked = run.evaluation.n if run.evaluation.operators or found else 0
    try:
        predicted, unreadable = difficulty(store, run), []
    except InputError as error:
        # The rest of the page does not depend on the model.
        predicted, unreadable = None, [str(error)]
    return {
        "difficulty": predicted,
        "unreadable": unreadable,
        "run": run,
        "findings": findings_view(
            (ShownFinding(each, run_scope(run.record.id, flags)) for each in found), checked, checked
        ),
        "warnings": [text for text in run.evaluation.warnings if all(text != each.summary for each in found)],
        "evaluation": run.evaluation,
        "manifest": read_manifest(run.record.manifest),
        "graph": operator_graph(run),
        "box_width": WIDTH,
        "recall": recall_chart(run, references),
        "worst": [row for row in select(run, QueryFilter()) if row.missed or row.error][:worst],
    }


def difficulty(store: Store, run: RunSummary) -> Difficulty | None:
    """Never kept with the summary, as a model can be trained at any time."""
    rows = [(text, row) for row in run.queries if (text := (row.query or "").strip())]
    recalls = [(text, len(row.found) / (len(row.found) + len(row.missed) or 1)) for text, row in rows]
    return difficulty_of(store, run.record, recalls)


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
        message = f"The reference line {text!r} is not a recall. Write one from 0 to 1, as in 0.9 or target=0.9."
        raise FieldError(400, message, "reference", text)
    return f"{name.strip() or 'reference'} ({level:g})", level


class RunPair(BaseModel):
    baseline: str = ""
    candidate: str = ""
    metric: str = Field(_DEFAULT["metric"], description="What the policy's one check is on.")
    margin: float = Field(_DEFAULT["max_regression"], description="How far it may fall.")


def predecessors(stores: RequestStores) -> dict[str, RunRecord]:
    """By a run's id, the newest earlier run with the same judgments. The gate would refuse any other."""
    latest: dict[str | None, RunRecord] = {}
    found = {}
    for record in sorted((run.record for run in stores.runs()), key=lambda record: record.created_ns):
        if (labels := record.manifest.get("label_hash")) in latest:
            found[record.id] = latest[labels]
        latest[labels] = record
    return found


def comparison(stores: RequestStores, pair: RunPair) -> Comparison:
    with field("metric"):
        Metric.parse(pair.metric)
    if not 0 <= pair.margin < 1:
        advice = "Give a number from 0 to below 1: 0.02 lets 0.50 fall to 0.48."
        raise FieldError(400, f"A metric cannot be allowed to fall by {pair.margin:g}. {advice}", "margin")
    policy = load_policy({"checks": [{"metric": pair.metric, "max_regression": pair.margin}]})
    old, new = stores.run(pair.baseline), stores.run(pair.candidate)
    return stores.shared.comparisons.get(
        (old.record.id, new.record.id, pair.metric, pair.margin, acceptances(new.store)),
        lambda: compare_runs(load_run(old.store, old.record.id), load_run(new.store, new.record.id), policy),
    )


def comparison_html(comparison: Comparison) -> str:
    return render_offline("compare.html", **comparison_view(comparison))


def comparison_view(comparison: Comparison, flags: Sequence[str] | None = ()) -> dict[str, Any]:
    """`flags` name the candidate's store, as in `run_view`."""
    metric = comparison.metric
    # `diagnose` reads one run, so it cannot accept a change from one to another.
    scope = run_scope(comparison.candidate.run, flags)
    shown = [ShownFinding(each, scope if each.severity == "fault" else None) for each in comparison.findings]
    moved = [(query, query.candidate[metric] - query.baseline[metric]) for query in comparison.queries]
    scores = [(query.baseline[metric], query.candidate[metric]) for query in comparison.queries]
    return {
        "comparison": comparison,
        "final": [math.fsum(side) / len(side) for side in zip(*scores, strict=True)],
        "findings": findings_view(shown, 0, 0),
        "failed": sum(query.error is not None for query in comparison.queries),
        "losses": [pair for pair in moved if pair[1] < 0],
        "wins": [pair for pair in reversed(moved) if pair[1] > 0],
    }
