"""`ranktrace init`, `sweep` and `tradeoffs`, and the part of `validate` that checks a sweep's config."""

from __future__ import annotations

import contextlib
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli.options import Db, Json, Ray, say_workers
from ranktrace_cli.output import emit, plain, printable, say, table, warn, working

if TYPE_CHECKING:
    from ranktrace_experiments.sweeps.run import SweepResult
    from ranktrace_experiments.tradeoffs.results import DatasetTradeoffs, Tradeoffs


Budget = Annotated[
    float | None,
    typer.Option("--latency-budget-ms", metavar="N", help="Choose among the pipelines whose p95 latency is within it."),
]
Csv = Annotated[Path | None, typer.Option("--csv", metavar="FILE", help="Write one row for each pipeline.")]
Plot = Annotated[Path | None, typer.Option("--plot", metavar="FILE.svg", help="Draw quality against latency.")]
_OTHER_METRICS = 1


def check(budget: float | None, csv: Path | None, plot: Path | None, effects_csv: Path | None = None) -> None:
    """Call this before any slow work."""
    from ranktrace.internal import InputError
    from ranktrace_experiments.tradeoffs.decision import check_limits

    check_limits(budget)
    if plot and plot.suffix.lower() != ".svg":
        raise InputError(f"--plot writes SVG, and {plot} is not named so. End its name in .svg.")
    files = [path.expanduser().resolve() for path in (csv, plot, effects_csv) if path]
    for path in files:
        if path.is_dir() or not path.parent.is_dir():
            why = "it is a folder" if path.is_dir() else "its folder does not exist"
            raise InputError(f"{path} cannot be written: {why}. Name another file.")
        if files.count(path) > 1:
            raise InputError(f"{path} is named for two outputs. Give each its own file.")


def write(result: Tradeoffs, csv: Path | None, plot: Path | None, effects_csv: Path | None = None) -> None:
    from ranktrace_evaluation.files import save

    for path, text in ((csv, result.to_csv), (effects_csv, result.effects_to_csv), (plot, lambda: _plot(result))):
        if path:
            save(path, [text()])
            print(f"Wrote {printable(str(path))}.", file=sys.stderr)


def _plot(result: Tradeoffs) -> str:
    from ranktrace_dashboard.charts import document

    return document(result)


def show(result: Tradeoffs) -> None:
    say(result.verdict)
    several = len(result.datasets) > 1
    for part in result.datasets:
        if several:
            say(f"\n{part.dataset}: {part.verdict}")
        say()
        _pipelines(part, result.metric)
        if part.effects:
            say()
            _effects(part, result.metric)
        sys.stdout.flush()
        for warning in part.warnings:
            warn(f"{part.dataset}: {warning}" if several else warning)


def _pipelines(part: DatasetTradeoffs, metric: str) -> None:
    from ranktrace_evaluation.reports.text import amount, duration

    rows = part.pipelines
    others = list(rows[0].metrics)[1 : 1 + _OTHER_METRICS]
    numbers = {
        metric: [f"{each.metrics[metric]:.4f}" for each in rows],
        "95% interval": ["{:.3f} to {:.3f}".format(*each.interval) for each in rows],
        **{other: [f"{each.metrics[other]:.4f}" for each in rows] for other in others},
        **{f"{at} ms": [duration(each.latency_ms.get(at)) for each in rows] for at in ("p50", "p95")},
        "cost/1,000": [amount(each.cost_per_1000) for each in rows],
        "failed": [f"{each.failed:,}" if each.failed else "" for each in rows],
    }
    words = {"undecided": "undecided against {}", "dominated": "dominated by {}", "unplaced": "not timed"}
    notes = {
        "standing": [words.get(each.standing, each.standing).format(each.behind) for each in rows],
        "": ["choice" if e.label == part.choice else "over budget" if e.within_budget is False else "" for e in rows],
    }
    _columns({"pipeline": [each.label for each in rows]}, numbers, notes)


def _effects(part: DatasetTradeoffs, metric: str) -> None:
    rows = part.effects
    numbers = {
        metric: [f"{each.delta:+z.4f}" for each in rows],
        "95% interval": ["{:+z.3f} to {:+z.3f}".format(*each.interval) for each in rows],
        **{name: [f"{getattr(each, name):,}" for each in rows] for name in ("n", "wins", "losses", "ties")},
        "p (adj.)": ["<0.001" if each.p_adjusted < 0.001 else f"{each.p_adjusted:.3f}" for each in rows],
        "p95 ms": ["" if each.p95_delta_ms is None else f"{each.p95_delta_ms:+z,.1f}" for each in rows],
    }
    names = {"from": [each.before for each in rows], "change": [each.change for each in rows]}
    _columns(names, numbers, {"finding": [each.finding for each in rows]})


def _columns(names: dict[str, list[str]], numbers: dict[str, list[str]], notes: dict[str, list[str]]) -> None:
    used = {name: cells for name, cells in (names | numbers | notes).items() if any(cells)}
    table(list(used), zip(*used.values(), strict=True), [at for at, name in enumerate(used) if name in numbers])


def sweep(
    config: Annotated[str, typer.Argument(metavar="FILE.yaml", help="`ranktrace init` writes one.")],
    dataset: Annotated[str | None, typer.Option(metavar="DIR", help="In place of the config's own.")] = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Make every index and every call afresh.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from where the same sweep was stopped.")] = False,
    budget: Budget = None,
    csv: Csv = None,
    plot: Plot = None,
    ray: Ray = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Run the pipelines of a config on your data, and weigh their quality, latency and cost."""
    from ranktrace_experiments.sweeps import run as _run
    from ranktrace_experiments.tradeoffs import weigh

    check(budget, csv, plot)
    with _bars() as progress:
        result = _run.sweep(
            config, dataset=dataset, cache=not no_cache, resume=resume, ray=ray, db=db, progress=progress
        )
    if result.unlabelled:
        _unweighed(result, db, json, wanted=bool(budget or csv or plot))
        return
    weighed = weigh(result.sweep, latency_budget_ms=budget, db=db)
    if json:
        emit({**plain(weighed), **plain(result)})
    else:
        show(weighed)
        say_workers(result.workers, timed=True)
        example = shlex.join(["ranktrace", "report", result.runs[-1].run, *(["--db", db] if db else [])])
        say(f"\nStored as sweep {result.name} ({result.sweep}). Each pipeline is a run, as in: {example}")
    for warning in result.warnings:
        warn(warning)
    write(weighed, csv, plot)


def _unweighed(result: SweepResult, db: str | None, as_json: bool, *, wanted: bool) -> None:
    from ranktrace_evaluation.diagnosis.explain import counted
    from ranktrace_evaluation.reports.text import amount, duration

    if as_json:
        emit(result)
    else:
        say(f"{counted(result.unlabelled, 'query has', 'queries have')} no judgments, so quality is not known yet.\n")
        columns = {
            "pipeline": [run.label for run in result.runs],
            **{f"{at} ms": [duration(run.latency_ms.get(at)) for run in result.runs] for at in ("p50", "p95")},
            "cost/1,000": [amount(run.cost_per_1000) for run in result.runs],
            "failed": [f"{run.failed:,}" if run.failed else "" for run in result.runs],
            "latency": [run.latency for run in result.runs],
        }
        used = {name: cells for name, cells in columns.items() if any(cells)}
        table(list(used), zip(*used.values(), strict=True), range(1, len(used) - 1))
        say_workers(result.workers, timed=True)
        step = ["judge", result.sweep, "--dataset", "DIR", "--model", "PROVIDER:NAME", *(["--db", db] if db else [])]
        say(f"\nStored as sweep {result.name} ({result.sweep}). Next: ranktrace {shlex.join(step)}")
    for warning in result.warnings:
        warn(warning)
    if wanted:
        warn("a budget, --csv and --plot need labels. Give them to `ranktrace tradeoffs` after `ranktrace judge`.")


def init(
    folder: Annotated[Path, typer.Argument(metavar="[FOLDER]", help="Where to write.")] = Path(),
    schema: Annotated[bool, typer.Option("--schema", help="Only print the JSON Schema of a config.")] = False,
    json: Json = False,
) -> None:
    """Write starter configs for `sweep`, with sample data."""
    from ranktrace_experiments.sweeps.config import schema_text
    from ranktrace_experiments.sweeps.starter import write_starter

    if schema:
        print(schema_text(), end="")
        return
    files = list(map(str, write_starter(folder.expanduser())))
    if json:
        emit({"files": files})
    else:
        say("\n".join([*(f"Wrote {file}" for file in files), "", f"Next: ranktrace sweep {shlex.quote(files[0])}"]))


def check_config(config: str, dataset: str | None, as_json: bool) -> None:
    from ranktrace_evaluation.diagnosis.explain import counted
    from ranktrace_experiments.sweeps.config import ConfigError
    from ranktrace_experiments.sweeps.plan import plan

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
    from rich.markup import escape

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


def tradeoffs(
    sweep: Annotated[str, typer.Argument(metavar="SWEEP", help="A sweep's name or id.")],
    budget: Budget = None,
    min_gain: Annotated[float, typer.Option(metavar="X", help="The least gain that is worth any more time.")] = 0.0,
    metric: Annotated[
        str | None, typer.Option(metavar="M", help="The metric that decides.", show_default="the sweep's first")
    ] = None,
    csv: Csv = None,
    effects_csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write what each stage adds.")] = None,
    plot: Plot = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Weigh a stored sweep's quality against its latency and cost."""
    from ranktrace_experiments.tradeoffs import weigh

    check(budget, csv, plot, effects_csv)
    result = weigh(sweep, metric=metric, latency_budget_ms=budget, min_gain=min_gain, db=db)
    write(result, csv, plot, effects_csv)
    (emit if json else show)(result)
