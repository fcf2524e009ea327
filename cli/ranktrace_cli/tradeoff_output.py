"""A sweep's trade-offs in the terminal and in files, with the options that `sweep` and `tradeoffs` share."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli.output import printable, say, table, warn

if TYPE_CHECKING:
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
    from ranktrace._errors import InputError
    from ranktrace_experiments.tradeoffs.weighing import check_limits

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
    from ranktrace_evaluation.saving import save

    for path, text in ((csv, result.to_csv), (effects_csv, result.effects_to_csv), (plot, lambda: _plot(result))):
        if path:
            save(path, [text()])
            print(f"Wrote {printable(str(path))}.", file=sys.stderr)


def _plot(result: Tradeoffs) -> str:
    from ranktrace_dashboard.frontier_chart import document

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
    from ranktrace_evaluation.overview import amount, duration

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
