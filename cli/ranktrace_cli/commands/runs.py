"""`ranktrace runs`, `report` and `explain`: stored runs side by side, one in full, or one of its searches."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ranktrace.internal import InputError
from ranktrace_cli.arguments import ExplainArgs, ReportArgs, RunsArgs
from ranktrace_cli.commands.pairs import columns
from ranktrace_cli.output import command, emit, printable, say, show_sections, warn, working
from ranktrace_collector import open_store
from ranktrace_dashboard.strict_json import dumps, plain
from ranktrace_evaluation import formats, sections
from ranktrace_evaluation.diagnosis import explain as _explain
from ranktrace_evaluation.diagnosis.explain import Explanation, OperatorView
from ranktrace_evaluation.files import save
from ranktrace_evaluation.reports import tables
from ranktrace_evaluation.reports.summary import Evaluation
from ranktrace_evaluation.reports.text import background, figures, time_and_cost
from ranktrace_evaluation.sections import Section, Table

_SHOWN_METRICS = 3
_SUFFIXES = {".json": "json", ".csv": "csv", ".md": "markdown", ".html": "html", ".trec": "trec", ".run": "trec"}


def runs(args: RunsArgs) -> None:
    form = _form(json=args.json, csv=args.csv, markdown=args.markdown)
    found = tables.list_runs(args.names or (), metrics=args.metric, tags=args.tag or (), limit=args.limit, db=args.db)
    rows = tables.run_rows(found)
    metrics = found.column_names[found.column_names.index("failed") + 1 : found.column_names.index("p50_ms")]
    if form == "json":
        emit({"runs": [_run_json(row, metrics) for row in rows]})
    elif form == "csv":
        _print(tables.csv_text(found.column_names, rows))
    elif not rows:
        tags = " and ".join(args.tag or ())
        say(f"No run has the tag {tags}." if args.tag else "No runs yet. Make one with `ranktrace evaluate`.")
    else:
        section = _runs_section(rows, metrics if args.metric else metrics[:_SHOWN_METRICS])
        if form == "markdown":
            _print(sections.markdown([section]))
        else:
            show_sections([section])


def _run_json(row: dict[str, Any], metrics: list[str]) -> dict[str, Any]:
    scores = {metric: row[metric] for metric in metrics if row[metric] is not None}
    rest = {key: value for key, value in row.items() if key not in metrics}
    return rest | {"created": row["created"].isoformat(), "metrics": scores}


def _runs_section(runs: list[dict[str, Any]], metrics: list[str]) -> Section:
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
    misses = sorted(result.misses, key=lambda miss: miss.cause != "dropped")
    example = [f"See one: {command('explain', result.run, '--query', miss.example, db=db)}" for miss in misses[:1]]
    numbers = figures(result, every_metric=every_metric, diagnose=command("diagnose", result.run, db=db))
    show_sections([*numbers, *more, Section(sentences=example)])


def report(args: ReportArgs) -> None:
    form = _form(json=args.json, csv=args.csv, markdown=args.markdown, html=args.html, trec=args.trec)
    if args.file is not None and not (form := form or _SUFFIXES.get(args.file.suffix.lower())):
        raise InputError(f"{args.file} does not name a format. Add --json, --csv, --markdown, --html or --trec.")
    if args.metric and form in ("html", "trec"):
        raise InputError(f"--metric has no effect on --{form}. Leave it out.")
    if form is None:
        found = tables.report(args.run, metrics=args.metric, db=args.db)
        more = background(found.evaluation, found.manifest)
        show_run(found.evaluation, args.db, every_metric=bool(args.metric), more=more)
        for warning in found.evaluation.warnings:
            warn(warning)
    elif args.file is None:
        _print(_document(args.run, args.metric, args.db, form))
    else:
        save(args.file, [_document(args.run, args.metric, args.db, form)])
        print(f"Wrote {printable(str(args.file))}.", file=sys.stderr)


def _document(run: str, metrics: list[str] | None, db: str | None, form: str) -> str:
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


_PER_LINE = 5
_ACCOUNTS = 10
_TEXT = 80


def explain(args: ExplainArgs) -> None:
    if args.live or args.callable:
        return _explain_live(args)
    if args.depth is not None or args.queries or args.column or args.generate:
        raise InputError("--depth, --queries and --generate are for running the real code. Add --live.")
    result = _explain.explain(
        args.run, args.query, trace=args.trace, doc=args.doc, k=args.k, corpus=args.corpus, db=args.db
    )
    if args.json:
        emit(result)
    else:
        show_sections(_sections(result, doc=args.doc is not None))


def _explain_live(args: ExplainArgs) -> None:
    from ranktrace_replay import Code, explain_live

    with working("searching"):
        result = explain_live(
            args.run,
            args.query,
            trace=args.trace,
            doc=args.doc,
            k=args.k,
            corpus=args.corpus,
            depth=args.depth,
            code=Code(
                callable=args.callable, queries=args.queries, columns=columns(args.column), generate=args.generate
            ),
            db=args.db,
        )
    if args.json:
        return emit(result)
    advice = [result.remedy.sentence] if result.remedy else []
    if result.remedy and (flags := result.remedy.flags):
        code = ["--live", *args.given("callable", "queries", "column", "generate")]
        line = command("replay", *([result.run] if result.run else ["--limit", "200"]), *flags, *code, db=args.db)
        stored = f"See what that does to other queries: {line}"
        advice.append(stored if result.trace else f"As flags of `ranktrace replay`: {shlex.join(flags)}")
    deeper = Section(title="Searched deeper", items=[lane.sentence for lane in result.probe])
    show_sections([*_sections(result, doc=args.doc is not None), deeper, Section(sentences=advice)])


def _sections(result: Explanation, *, doc: bool = False) -> Iterator[Section]:
    margins = {each.id: f" {each.margin.sentence}" for each in result.documents if each.margin}
    # The summary of one document is its account.
    alone = len(result.documents) == 1
    yield Section(sentences=[result.summary + (margins.get(result.documents[0].id, "") if alone else "")])
    query = " ".join(filter(None, (result.query_id, result.query and _quoted(result.query, 200))))
    yield Section(sentences=[f"{name} {value}" for name, value in (("query", query), ("trace", result.trace)) if value])
    subject = result.documents[0].id if doc else "relevant documents (#rank)" if result.documents else "first ids"
    steps = [f"{operator.name}: your code {operator.did}." for operator in result.operators if operator.did]
    rows = [_row(result, operator, doc) for operator in result.operators]
    yield Section(table=Table(("operator", "kind", "in", "out", subject), rows, right=(2, 3)), notes=steps)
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
        if operator.kind == "filter" and operator.complete:
            events.append(_few(_dropped(result, operator), "DROPPED "))
    elif doc:
        for rank in operator.present.values():
            score = operator.output[rank - 1].score
            where = f"rank {rank}" + ("" if score is None else f", score {score:.4g}")
            events.append(f"BACK at {where}" if operator.recovered else where)
        replaced = any(each.cause == "replaced" and each.at == operator.name for each in result.documents)
        events += [
            f"{'REPLACED' if replaced else 'DROPPED'} (came in at rank {rank})" for rank in operator.dropped.values()
        ]
    else:
        kept = [f"{id} #{rank}" for id, rank in operator.present.items() if id not in operator.recovered]
        events.append(_few(kept))
        events.append(_few([f"{id} #{operator.present[id]}" for id in operator.recovered], "BACK "))
        events.append(_few([f"{id} (was #{rank})" for id, rank in operator.dropped.items()], "DROPPED "))
    if not operator.complete:
        events.append("not recorded in full")
    return list(filter(None, events))


def _dropped(result: Explanation, operator: OperatorView) -> list[str]:
    """Its input's candidates that its output lacks, unless it returns them under other ids."""
    outputs = {each.name: each.output for each in result.operators}
    given = dict.fromkeys(each.id for source in operator.inputs for each in outputs.get(source.operator or "", ()))
    kept = {each.id for each in operator.output}
    return [id for id in given if id not in kept] if kept <= given.keys() else []


def _few(items: Sequence[str], prefix: str = "") -> str:
    more = f" and {len(items) - _PER_LINE} more" if len(items) > _PER_LINE else ""
    return prefix + ", ".join(items[:_PER_LINE]) + more if items else ""


def _quoted(text: str, most: int) -> str:
    return '"' + formats.shortened(" ".join(text.split()), most) + '"'
