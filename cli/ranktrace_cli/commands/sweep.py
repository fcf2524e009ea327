"""`ranktrace init`, `sweep` and `tradeoffs`, and the part of `validate` that checks a sweep's config."""

from __future__ import annotations

import contextlib
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import typer
from rich.markup import escape

from ranktrace.internal import InputError
from ranktrace_cli.arguments import InitArgs, SweepArgs, TradeoffsArgs, WeighingArgs
from ranktrace_cli.output import command, emit, printable, say, say_workers, show_sections, warn, working
from ranktrace_dashboard.strict_json import plain
from ranktrace_evaluation import formats
from ranktrace_evaluation.files import save
from ranktrace_evaluation.formats import counted
from ranktrace_evaluation.reports.text import time_and_cost
from ranktrace_evaluation.sections import Section, Table
from ranktrace_experiments.sweeps.config import ConfigError, schema_text, write_starter
from ranktrace_experiments.sweeps.plan import plan
from ranktrace_experiments.sweeps.run import RunResult, SweepResult
from ranktrace_experiments.sweeps.run import sweep as run_sweep
from ranktrace_experiments.tradeoffs import weigh
from ranktrace_experiments.tradeoffs.decision import check_limits
from ranktrace_experiments.tradeoffs.results import StageEffect, SweptPipeline, Tradeoffs

_STANDINGS = {"undecided": "undecided against {}", "dominated": "dominated by {}", "unplaced": "not timed"}


def sweep(args: SweepArgs) -> None:
    _check_outputs(args)
    with _bars() as progress:
        result = run_sweep(
            args.config,
            dataset=args.dataset,
            cache=not args.no_cache,
            resume=args.resume,
            ray=args.ray,
            db=args.db,
            progress=progress,
        )
    weighed = None if result.unlabelled else weigh(result.sweep, latency_budget_ms=args.latency_budget_ms, db=args.db)
    if args.json:
        emit({**plain(weighed or {}), **plain(result)})
    else:
        show_sections(_tradeoff_sections(weighed) if weighed else _unlabelled_sections(result))
        say_workers(result.workers, timed=True)
        report = command("report", result.runs[-1].run, db=args.db)
        judge = command("judge", result.sweep, "--dataset", "DIR", "--model", "PROVIDER:NAME", db=args.db)
        step = f"Each pipeline is also a run. See one: {report}" if weighed else f"Next: {judge}"
        say(f"\nStored as sweep {result.name} ({result.sweep}). {step}")
    for warning in result.warnings:
        warn(warning)
    if weighed:
        _write_outputs(weighed, args)
    elif args.latency_budget_ms or args.csv or args.plot:
        warn("a budget, --csv and --plot need labels. Give them to `ranktrace tradeoffs` after `ranktrace judge`.")


def tradeoffs(args: TradeoffsArgs) -> None:
    _check_outputs(args, args.effects_csv)
    result = weigh(
        args.sweep, metric=args.metric, latency_budget_ms=args.latency_budget_ms, min_gain=args.min_gain, db=args.db
    )
    _write_outputs(result, args, args.effects_csv)
    emit(result) if args.json else show_sections(_tradeoff_sections(result))


def init(args: InitArgs) -> None:
    if args.schema:
        print(schema_text(), end="")
        return
    files = list(map(str, write_starter(args.folder.expanduser())))
    if args.json:
        emit({"files": files})
    else:
        say("\n".join([*(f"Wrote {file}" for file in files), "", f"Next: ranktrace sweep {shlex.quote(files[0])}"]))


def check_config(config: str, dataset: str | None, as_json: bool) -> None:
    problems: tuple[str, ...] = ()
    pipelines, datasets = [], []
    try:
        planned = plan(config, dataset)
        pipelines, datasets = [each.label for each in planned.pipelines], [each.name for each in planned.datasets]
    except ConfigError as error:
        problems = error.problems
    if as_json:
        found = [{"severity": "error", "kind": "config", "message": problem} for problem in problems]
        emit({"valid": not problems, "problems": found, "pipelines": pipelines, "datasets": datasets})
    elif problems:
        say("\n".join([*(f"error: {each}" for each in problems), f"{counted(len(problems), 'error')} in {config}."]))
    else:
        say("\n".join([*pipelines, f"No problems in {counted(len(pipelines), 'pipeline')} on {', '.join(datasets)}."]))
    if problems:
        raise typer.Exit(2)


@contextlib.contextmanager
def _bars() -> Iterator[Callable[[str, int, int], None]]:
    """One bar at a time, for whatever is being done."""
    with contextlib.ExitStack() as stack:
        shown, advance = "", stack.enter_context(working("checking"))

        def progress(what: str, done: int, total: int) -> None:
            nonlocal shown, advance
            if what != shown:
                stack.close()
                # The bar takes its description for a format with markup.
                literal = escape(printable(what)).replace("{", "{{").replace("}", "}}")
                shown, advance = what, stack.enter_context(working(literal))
            advance(done, total)

        yield progress


def _check_outputs(args: WeighingArgs, effects_csv: Path | None = None) -> None:
    """Call this before any slow work."""
    check_limits(args.latency_budget_ms)
    if args.plot and args.plot.suffix.lower() != ".svg":
        raise InputError(f"--plot writes SVG, and {args.plot} is not named so. End its name in .svg.")
    files = [path.expanduser().resolve() for path in (args.csv, args.plot, effects_csv) if path]
    for path in files:
        if path.is_dir() or not path.parent.is_dir():
            why = "it is a folder" if path.is_dir() else "its folder does not exist"
            raise InputError(f"{path} cannot be written: {why}. Name another file.")
        if files.count(path) > 1:
            raise InputError(f"{path} is named for two outputs. Give each its own file.")


def _write_outputs(result: Tradeoffs, args: WeighingArgs, effects_csv: Path | None = None) -> None:
    outputs = (args.csv, result.to_csv), (effects_csv, result.effects_to_csv), (args.plot, lambda: _plot(result))
    for path, text in outputs:
        if path:
            save(path, [text()])
            print(f"Wrote {printable(str(path))}.", file=sys.stderr)


def _plot(result: Tradeoffs) -> str:
    from ranktrace_dashboard.charts import frontier_svg

    return frontier_svg(result)


def _tradeoff_sections(result: Tradeoffs) -> Iterator[Section]:
    yield Section(sentences=[result.verdict])
    for part in result.datasets:
        prefix = f"{part.dataset}: " if len(result.datasets) > 1 else ""
        yield Section(sentences=[prefix + part.verdict] if prefix else [])
        pipelines = (_pipeline_row(each, result.metric, part.choice) for each in part.pipelines)
        yield Section(table=Table.of(pipelines, text=["pipeline", "standing", ""]))
        effects = Table.of((_effect_row(e, result.metric) for e in part.effects), text=["from", "change", "effect"])
        yield Section(table=effects, warnings=[prefix + warning for warning in part.warnings])


def _pipeline_row(pipeline: SweptPipeline, metric: str, choice: str | None) -> dict[str, str]:
    return {
        "pipeline": pipeline.label,
        metric: formats.metric(pipeline.metrics[metric]),
        "95% interval": formats.span(*pipeline.interval),
        **{other: formats.metric(pipeline.metrics[other]) for other in list(pipeline.metrics)[1:2]},
        **_expense_cells(pipeline),
        "standing": _STANDINGS.get(pipeline.standing, pipeline.standing).format(pipeline.behind),
        "": "choice" if pipeline.label == choice else "over budget" if pipeline.within_budget is False else "",
    }


def _expense_cells(run: SweptPipeline | RunResult) -> dict[str, str]:
    return {**time_and_cost(run.latency_ms, run.cost_per_1000), "failed": formats.number(run.failed or None)}


def _effect_row(effect: StageEffect, metric: str) -> dict[str, str]:
    return {
        "from": effect.before,
        "change": effect.change,
        metric: formats.signed(effect.delta),
        "95% interval": formats.span(*effect.interval, sign=True),
        "queries": formats.number(effect.n),
        "win/loss/tie": f"{effect.wins}/{effect.losses}/{effect.ties}",
        "p (adj.)": formats.p_value(effect.p_adjusted),
        "p95 ms": formats.milliseconds(effect.p95_delta_ms, sign=True),
        "effect": effect.finding,
    }


def _unlabelled_sections(result: SweepResult) -> Iterator[Section]:
    lacking = counted(result.unlabelled, "query has", "queries have")
    yield Section(sentences=[f"{lacking} no judgments, so quality is not known yet."])
    rows = ({"pipeline": run.label, **_expense_cells(run), "latency": run.latency} for run in result.runs)
    yield Section(table=Table.of(rows, text=["pipeline", "latency"]))
