"""`ranktrace runs`, `report` and `explain`: stored runs side by side, one in full, or one of its searches."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ranktrace_cli.options import Db, Json
from ranktrace_cli.output import command, emit, printable, say, show_sections, warn

if TYPE_CHECKING:
    from ranktrace_evaluation.diagnosis.explain import Explanation, OperatorView
    from ranktrace_evaluation.reports.summary import Evaluation
    from ranktrace_evaluation.sections import Section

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
    from ranktrace_evaluation import sections
    from ranktrace_evaluation.reports import tables

    form = _form(json=json, csv=csv, markdown=markdown)
    found = tables.list_runs(names or (), metrics=metric, tags=tag or (), limit=limit, db=db)
    rows = found.to_pylist()
    metrics = found.column_names[found.column_names.index("failed") + 1 : found.column_names.index("p50_ms")]
    if form == "json":
        emit({"runs": [_run_json(row, metrics) for row in rows]})
    elif form == "csv":
        _print(tables.csv_text(found.column_names, rows))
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
    from ranktrace_evaluation import formats
    from ranktrace_evaluation.reports.text import time_and_cost
    from ranktrace_evaluation.sections import Section, Table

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
    from ranktrace_evaluation.sections import Section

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
    from ranktrace.internal import InputError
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
    from ranktrace_dashboard.strict_json import dumps, plain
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
    from ranktrace.internal import InputError

    chosen = [name for name, given in flags.items() if given]
    if len(chosen) > 1:
        raise InputError(f"--{chosen[0]} and --{chosen[1]} are two formats. Choose one.")
    return next(iter(chosen), None)


def _print(document: str) -> None:
    """As it is, unless a terminal would act on its control characters."""
    sys.stdout.write(printable(document) if sys.stdout.isatty() else document)


_PER_LINE = 5
_ACCOUNTS = 10
_TEXT = 80


def explain(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="A run's name or id.")] = None,
    query: Annotated[str | None, typer.Option(metavar="ID", help="A query of RUN.")] = None,
    trace: Annotated[str | None, typer.Option(metavar="ID", help="Any trace, instead of RUN and --query.")] = None,
    doc: Annotated[str | None, typer.Option(metavar="ID", help="Follow this document, judged or not.")] = None,
    k: Annotated[
        int | None, typer.Option(metavar="N", help="The last rank that counts.", show_default="the run's cut-off or 10")
    ] = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Show which operator found, dropped or recovered each relevant document of one search."""
    from ranktrace_evaluation.diagnosis import explain as _explain

    result = _explain.explain(run, query, trace=trace, doc=doc, k=k, db=db)
    if json:
        emit(result)
    else:
        show_sections(_sections(result, doc=doc is not None))


def _sections(result: Explanation, *, doc: bool = False) -> Iterator[Section]:
    from ranktrace_evaluation.sections import Section, Table

    margins = {each.id: f" {each.margin.sentence}" for each in result.documents if each.margin}
    # The summary of one document is its account.
    alone = len(result.documents) == 1
    yield Section(sentences=[result.summary + (margins.get(result.documents[0].id, "") if alone else "")])
    query = " ".join(filter(None, (result.query_id, result.query and _quoted(result.query, 200))))
    yield Section(sentences=[f"{name} {value}" for name, value in (("query", query), ("trace", result.trace)) if value])
    subject = result.documents[0].id if doc else "relevant documents (#rank)" if result.documents else "first ids"
    rows = [_row(result, operator, doc) for operator in result.operators]
    yield Section(table=Table(("operator", "kind", "in", "out", subject), rows, right=(2, 3)))
    missed = [each.account + margins.get(each.id, "") for each in result.documents if each.cause != "delivered"]
    if alone or result.error is not None:
        missed = []
    elif len(missed) > _ACCOUNTS:
        missed[_ACCOUNTS:] = [f"--json has the other {len(missed) - _ACCOUNTS}; --doc ID follows any one."]
    yield Section(
        sentences=[*missed, *result.notes, *([] if result.documents else ["Follow any document with --doc ID."])]
    )


def _row(result: Explanation, operator: OperatorView, doc: bool) -> tuple[str, ...]:
    parents = {other.name: other.parent for other in result.operators}
    path = [operator.name]
    while (parent := parents.get(path[0])) is not None and parent not in path:
        path.insert(0, parent)
    sizes = [source.size for source in operator.inputs]
    return (
        " > ".join(path),
        operator.kind if operator.label == operator.name else "your code",
        "+".join("?" if size is None else str(size) for size in sizes),
        "" if operator.size is None else str(operator.size),
        "; ".join(_events(result, operator, doc)) or "-",
    )


def _events(result: Explanation, operator: OperatorView, doc: bool) -> list[str]:
    if operator.error is not None:
        return [f"FAILED: {operator.error}"]
    if operator.text is not None:
        return [_quoted(operator.text, _TEXT)]
    events = []
    if not result.documents:
        events.append(_few([candidate.id for candidate in operator.output]))
    elif doc:
        for rank in operator.present.values():
            score = operator.output[rank - 1].score
            where = f"rank {rank}" + ("" if score is None else f", score {score:.4g}")
            events.append(f"BACK at {where}" if operator.recovered else where)
        events += [f"DROPPED (came in at rank {rank})" for rank in operator.dropped.values()]
    else:
        kept = [f"{id} #{rank}" for id, rank in operator.present.items() if id not in operator.recovered]
        events.append(_few(kept))
        events.append(_few([f"{id} #{operator.present[id]}" for id in operator.recovered], "BACK "))
        events.append(_few([f"{id} (was #{rank})" for id, rank in operator.dropped.items()], "DROPPED "))
    if not operator.complete:
        events.append("not recorded in full")
    return list(filter(None, events))


def _few(items: Sequence[str], prefix: str = "") -> str:
    more = f" and {len(items) - _PER_LINE} more" if len(items) > _PER_LINE else ""
    return prefix + ", ".join(items[:_PER_LINE]) + more if items else ""


def _quoted(text: str, most: int) -> str:
    from ranktrace_evaluation.formats import shortened

    return '"' + shortened(" ".join(text.split()), most) + '"'
