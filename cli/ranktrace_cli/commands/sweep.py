"""`ranktrace sweep` and `init`, and the part of `validate` that checks a sweep's config."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli import tradeoff_output
from ranktrace_cli.options import Db, Json
from ranktrace_cli.output import emit, plain, printable, say, table, warn, working
from ranktrace_cli.ray_options import Ray, say_workers
from ranktrace_cli.tradeoff_output import Budget, Csv, Plot

if TYPE_CHECKING:
    from ranktrace_experiments.sweeping.running import SweepResult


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
    from ranktrace_experiments.sweeping import running
    from ranktrace_experiments.tradeoffs import weigh

    tradeoff_output.check(budget, csv, plot)
    with _bars() as progress:
        result = running.sweep(
            config, dataset=dataset, cache=not no_cache, resume=resume, ray=ray, db=db, progress=progress
        )
    if result.unlabelled:
        _unweighed(result, db, json, wanted=bool(budget or csv or plot))
        return
    weighed = weigh(result.sweep, latency_budget_ms=budget, db=db)
    if json:
        emit({**plain(weighed), **plain(result)})
    else:
        tradeoff_output.show(weighed)
        say_workers(result.workers, timed=True)
        example = shlex.join(["ranktrace", "report", result.runs[-1].run, *(["--db", db] if db else [])])
        say(f"\nStored as sweep {result.name} ({result.sweep}). Each pipeline is a run, as in: {example}")
    for warning in result.warnings:
        warn(warning)
    tradeoff_output.write(weighed, csv, plot)


def _unweighed(result: SweepResult, db: str | None, as_json: bool, *, wanted: bool) -> None:
    from ranktrace_evaluation.overview import amount, duration
    from ranktrace_evaluation.sentences import counted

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
    from ranktrace_experiments.sweeping.config import schema_text
    from ranktrace_experiments.sweeping.starter import write_starter

    if schema:
        print(schema_text(), end="")
        return
    files = list(map(str, write_starter(folder.expanduser())))
    if json:
        emit({"files": files})
    else:
        say("\n".join([*(f"Wrote {file}" for file in files), "", f"Next: ranktrace sweep {shlex.quote(files[0])}"]))


def check_config(config: str, dataset: str | None, as_json: bool) -> None:
    from ranktrace_evaluation.sentences import counted
    from ranktrace_experiments.sweeping.config import ConfigError
    from ranktrace_experiments.sweeping.planning import plan

    problems: tuple[str, ...] = ()
    pipelines, datasets = [], []
    try:
        planned = plan(config, dataset)
        pipelines, datasets = [each.label for each in planned.pipelines], [each.name for each in planned.subjects]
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
