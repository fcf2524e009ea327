"""Results in a notebook: the explorer's parts as HTML that needs no server and no script.

A result finds `html` through an entry point. One that has no view of its own is shown by its fields and its tables.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from functools import singledispatch
from typing import Any

import pyarrow as pa

from ranktrace.internal import Displayable, Search, headline, record_of
from ranktrace_dashboard.charts import frontier
from ranktrace_dashboard.findings_view import ShownFinding, findings_view
from ranktrace_dashboard.rank_chart import fitted, rank_chart
from ranktrace_dashboard.render import render_brief
from ranktrace_dashboard.run_page import comparison_view
from ranktrace_dashboard.scoped_style import scoped
from ranktrace_dashboard.sweep_page import effects_view
from ranktrace_dashboard.trace_page import flow
from ranktrace_evaluation import Comparison, Evaluation, Explanation, Findings, Report, explain, formats
from ranktrace_evaluation.gate.results import SEVEREST_FIRST
from ranktrace_evaluation.reports.text import details, run_headline
from ranktrace_evaluation.result_tables import tables
from ranktrace_evaluation.sections import Section, Table
from ranktrace_experiments.tradeoffs import Tradeoffs
from ranktrace_replay import Attribution, LiveExplanation, Replay, Suggestions
from ranktrace_replay.report import evidence_sections, replay_sections, shapley_caveat, without_condition

_ROWS, _COLUMNS, _DATASETS = 15, 14, 3
_View = tuple[str, dict[str, Any]]


def html(result: Displayable) -> str:
    template, context = _view(result)
    filled = {name: table for name, table in tables(result).items() if table.num_rows}
    common = {"layout": "notebook/base.html", "result": result, "tables": filled, "most": _ROWS}
    return scoped(render_brief(template, **common | context))


@singledispatch
def _view(result: Displayable) -> _View:
    title = headline(result) or type(result).__name__
    found = {name: table for name, table in tables(result).items() if name != "warnings"}
    facts = Section(sentences=["; ".join(_facts(result))], warnings=getattr(result, "warnings", ()))
    sections = [facts, *(_preview(name, table) for name, table in found.items())]
    return "notebook/result.html", {"title": title, "sections": sections}


def _facts(record: Any, path: str = "") -> Iterator[str]:
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        if dataclasses.is_dataclass(value):
            yield from _facts(value, f"{path}{field.name}.")
        elif isinstance(value, str | int | float) and field.name != "summary" and value != field.default:
            yield f"{path}{field.name}: {_cell(value)}"


def _preview(name: str, table: pa.Table) -> Section:
    rows = table.slice(0, _ROWS).to_pylist()
    text = {column for row in rows for column, value in row.items() if not isinstance(value, int | float | None)}
    names = [column for column in table.column_names if any(row[column] is not None for row in rows)]
    cells = ({column: _cell(row[column]) for column in names[:_COLUMNS]} for row in rows)
    size = f"{formats.counted(table.num_rows, 'row')} and {formats.counted(table.num_columns, 'column')}"
    whole = table.num_rows <= _ROWS and len(names) <= _COLUMNS
    return Section(name, table=Table.of(cells, text=text), notes=[] if whole else [f"The whole table has {size}."])


def _cell(value: object) -> str:
    if isinstance(value, list):
        return formats.listing(map(_cell, value), 5)
    return "" if value is None else formats.score(value) if isinstance(value, float) else str(value)


@_view.register
def _search(result: Search) -> _View:
    if record_of(result) is None:
        return _view.dispatch(object)(result)
    template, context = _view(explained := explain(result))
    if not explained.documents and result.error is None and result.ranking is not None:
        context["title"] = f"{result.pipeline} returned {formats.counted(len(result.ranking), 'document')}."
    return template, context | {"result": explained}


@_view.register
def _explanation(result: Explanation) -> _View:
    only = result.documents[0] if len(result.documents) == 1 else None
    chart = marks = None
    if (search := record_of(result)) is not None and search.trace is not None:
        drawn = flow(search, result.k)
        chart, marks = rank_chart(drawn, only.id if only else None), drawn.causes
    sections = [] if chart else [_preview("operators", tables(result)["operators"])]
    if isinstance(result, LiveExplanation):
        sections.append(Section("Searched deeper", items=[lane.sentence for lane in result.probe]))
        sections.append(Section(sentences=[result.remedy.sentence] if result.remedy else []))
    return "notebook/explanation.html", {
        "title": result.summary + (f" {only.margin.sentence}" if only and only.margin else ""),
        "documents": sorted(result.documents, key=lambda each: each.cause == "delivered"),
        "chart": chart,
        "marks": marks,
        "fitted": fitted,
        "sections": sections,
    }


@_view.register
def _evaluation(result: Evaluation) -> _View:
    return "notebook/evaluation.html", {
        "title": run_headline(result),
        "evaluation": result,
        "findings": findings_view((ShownFinding(each, None) for each in result.findings), 0, 0),
        "warnings": [text for text in result.warnings if all(text != each.summary for each in result.findings)],
        "sections": list(details(result)),
    }


@_view.register
def _report(result: Report) -> _View:
    return _view(result.evaluation)


@_view.register
def _findings(result: Findings) -> _View:
    several = len({(each.service, each.pipeline) for each in result.findings}) > 1
    shown = (ShownFinding(each, None, f"{each.service} / {each.pipeline}" * several) for each in result.findings)
    return "notebook/findings.html", {"findings": findings_view(shown, result.n, result.sampled)}


@_view.register
def _comparison(result: Comparison) -> _View:
    # A policy with slices can have thousands of checks.
    lists = {name: getattr(result, name) for name in ("reasons", "operators", "changes", "warnings")}
    lists["checks"] = sorted(result.checks, key=lambda check: SEVEREST_FIRST.index(check.verdict))
    shown: dict[str, Any] = {name: tuple(each[:_ROWS]) for name, each in lists.items()}
    if cut := [name for name, each in lists.items() if len(each) > _ROWS]:
        shown["warnings"] += (f"Only the first {_ROWS} {formats.joined(cut)} are shown.",)
    view = comparison_view(dataclasses.replace(result, **shown))
    # A command that accepts a finding would have to name the store, which a result does not know.
    return "compare.html", view | {"findings": findings_view((ShownFinding(f, None) for f in result.findings), 0, 0)}


@_view.register
def _replay(result: Replay) -> _View:
    _opening, *sections = replay_sections(result)
    return "notebook/replay.html", {"sections": sections}


@_view.register
def _attribution(result: Attribution) -> _View:
    reasons = [f"{each.name}: {without_condition(each.reason)}" for each in result.operators if each.reason]
    why = Section("Why", items=reasons)
    evidence = evidence_sections(result.live, result.hints, result.assumes)
    return "notebook/attribution.html", {"sections": [Section(sentences=shapley_caveat(result)), why, *evidence]}


@_view.register
def _suggestions(result: Suggestions) -> _View:
    return "notebook/suggestions.html", {"sections": list(evidence_sections(result.live, (), result.assumes))}


@_view.register
def _tradeoffs(result: Tradeoffs) -> _View:
    views: list[Mapping[str, Any]] = []
    for part in result.datasets[:_DATASETS]:
        longest_first = sorted((each.stages for each in part.pipelines), key=len, reverse=True)
        stages = list(dict.fromkeys(stage for each in longest_first for stage in each))[:_COLUMNS]
        views.append(effects_view(part) | {"stages": stages, "frontiers": [("wide", frontier(result, part, 720, 320))]})
    return "notebook/tradeoffs.html", {"views": views}
