"""`ranktrace runs` and `ranktrace report`: stored runs, side by side or one in full."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ranktrace.internal import InputError
from ranktrace_cli.options import Db, Json
from ranktrace_cli.output import command, emit, printable, say, show_sections, warn
from ranktrace_dashboard.strict_json import dumps, plain
from ranktrace_evaluation import formats, sections
from ranktrace_evaluation.sections import Section, Table

if TYPE_CHECKING:
    from ranktrace_evaluation.reports.summary import Evaluation

_Metrics = Annotated[
    list[str] | None, typer.Option("--metric", metavar="M", help="Any metric, from the stored rankings. Repeatable.")
]
_Markdown = Annotated[bool, typer.Option("--markdown", help="Print Markdown.")]
_SHOWN_METRICS = 3
_SUFFIXES = {".json": "json", ".csv": "csv", ".md": "markdown", ".html": "html", ".trec": "trec", ".run": "trec"}


def runs(
    names: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="Only these, in this order.")] = None,
    metric: _Metrics = None,
    tag: Annotated[list[str] | None, typer.Option("--tag", metavar="TAG", help="Only runs with this tag.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the newest N.")] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    markdown: _Markdown = False,
    db: Db = None,
    json: Json = False,
) -> None:
    """List runs side by side, newest first."""
    from ranktrace_evaluation.reports import exports, tables

    form = _form(json=json, csv=csv, markdown=markdown)
    found = tables.list_runs(names or (), metrics=metric, tags=tag or (), limit=limit, db=db)
    rows = found.to_pylist()
    metrics = found.column_names[found.column_names.index("failed") + 1 : found.column_names.index("p50_ms")]
    if form == "json":
        emit({"runs": [_run_json(row, metrics) for row in rows]})
    elif form == "csv":
        _print(exports.csv_text(found.column_names, rows))
    elif not rows:
        say(f"No run has the tag {' and '.join(tag)}." if tag else "No runs yet. Make one with `ranktrace evaluate`.")
    else:
        section = _runs_section(rows, metrics if metric else metrics[:_SHOWN_METRICS])
        if form == "markdown":
            _print(sections.markdown([section]))
        else:
            show_sections([section])


def _run_json(row: dict[str, Any], metrics: list[str]) -> dict[str, Any]:
    scores = {metric: row[metric] for metric in metrics if row[metric] is not None}
    rest = {key: value for key, value in row.items() if key not in metrics}
    return rest | {"created": row["created"].isoformat(), "metrics": scores}


def _runs_section(runs: list[dict[str, Any]], metrics: list[str]) -> Section:
    from ranktrace_evaluation.reports.text import time_and_cost

    labels = list(dict.fromkeys(run["labels"] for run in runs))
    rows = [
        {
            "run": run["run"],
            "name": run["name"],
            "created": f"{run['created'].astimezone():%Y-%m-%d %H:%M}",
            "queries": formats.number(run["n"]),
            "failed": formats.number(run["failed"] or None),
            **{metric: formats.metric(run[metric]) for metric in metrics},
            **time_and_cost({"p50": run["p50_ms"], "p95": run["p95_ms"]}, run["cost_per_1000"]),
            "labels": f"set {labels.index(run['labels']) + 1}" if len(labels) > 1 else "",
            "tags": ", ".join(run["tags"]),
        }
        for run in runs
    ]
    notes = ["Scores on different sets of labels cannot be compared."] if len(labels) > 1 else []
    return Section(table=Table.of(rows, text=("run", "name", "created", "labels", "tags")), notes=notes)


def show_run(result: Evaluation, db: str | None, *, every_metric: bool, more: Iterable[Section] = ()) -> None:
    from ranktrace_evaluation.reports.text import figures

    misses = sorted(result.misses, key=lambda miss: miss.cause != "dropped")
    example = [f"See one: {command('explain', result.run, '--query', miss.example, db=db)}" for miss in misses[:1]]
    show_sections([*figures(result, every_metric=every_metric), *more, Section(sentences=example)])


def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's name or id.")],
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="Write here, in the format that its suffix names.")
    ] = None,
    metric: _Metrics = None,
    csv: Annotated[bool, typer.Option("--csv", help="CSV, one row a query.")] = False,
    markdown: _Markdown = False,
    html: Annotated[bool, typer.Option("--html", help="One page that works offline.")] = False,
    trec: Annotated[bool, typer.Option("--trec", help="The rankings, as a TREC run.")] = False,
    db: Db = None,
    json: Json = False,
) -> None:
    """Show one run in full, or export it."""
    from ranktrace_evaluation.files import save
    from ranktrace_evaluation.reports import tables
    from ranktrace_evaluation.reports.text import background

    form = _form(json=json, csv=csv, markdown=markdown, html=html, trec=trec)
    if file is not None and not (form := form or _SUFFIXES.get(file.suffix.lower())):
        raise InputError(f"{file} does not name a format. Add --json, --csv, --markdown, --html or --trec.")
    if metric and form in ("html", "trec"):
        raise InputError(f"--metric has no effect on --{form}. Leave it out.")
    if form is None:
        found = tables.report(run, metrics=metric, db=db)
        show_run(found.evaluation, db, every_metric=bool(metric), more=background(found.evaluation, found.manifest))
        for warning in found.evaluation.warnings:
            warn(warning)
    elif file is None:
        _print(_document(run, metric, db, form))
    else:
        save(file, [_document(run, metric, db, form)])
        print(f"Wrote {printable(str(file))}.", file=sys.stderr)


def _document(run: str, metrics: list[str] | None, db: str | None, form: str) -> str:
    from ranktrace_collector import open_store
    from ranktrace_evaluation.reports import tables

    if form == "html":
        from ranktrace_dashboard.run_page import run_html

        with open_store(db) as store:
            return run_html(store, run)
    found = tables.report(run, metrics=metrics, db=db)
    if form != "json":
        return {"csv": found.to_csv, "markdown": found.to_markdown, "trec": found.to_trec}[form]()
    return dumps(plain(found.evaluation) | {"manifest": found.manifest, "queries": found.queries.to_pylist()}) + "\n"


def _form(**flags: bool) -> str | None:
    chosen = [name for name, given in flags.items() if given]
    if len(chosen) > 1:
        raise InputError(f"--{chosen[0]} and --{chosen[1]} are two formats. Choose one.")
    return next(iter(chosen), None)


def _print(document: str) -> None:
    """As it is, unless a terminal would act on its control characters."""
    sys.stdout.write(printable(document) if sys.stdout.isatty() else document)
