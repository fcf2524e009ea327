"""`ranktrace difficulty`: predicting from its text whether a query will be hard."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli.options import Db, Json
from ranktrace_cli.output import emit, say, table, warn

if TYPE_CHECKING:
    from ranktrace_experiments.difficulty import Difficulty

difficulty = typer.Typer(help="Predict from its text whether a query will be hard.", no_args_is_help=True)
_Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's name or id.")]
_FEATURES_SHOWN = 6


@difficulty.command()
def train(
    run: _Run,
    metric: Annotated[
        str | None, typer.Option(metavar="M", help="The metric that says what is hard.", show_default="the run's first")
    ] = None,
    below: Annotated[float, typer.Option(metavar="X", help="A query is hard if it scores less than this.")] = 0.5,
    db: Db = None,
    json: Json = False,
) -> None:
    """Learn which of a run's queries are hard, and keep the model for every run on its dataset."""
    from ranktrace_experiments.difficulty import train_difficulty

    (emit if json else _show)(train_difficulty(run, metric=metric, below=below, db=db))


@difficulty.command()
def report(run: _Run, db: Db = None, json: Json = False) -> None:
    """Show how good the model is, and this run's recall by predicted difficulty."""
    from ranktrace_experiments.difficulty import difficulty_report

    (emit if json else _show)(difficulty_report(run, db=db))


@difficulty.command()
def predict(
    run: _Run,
    texts: Annotated[
        list[str] | None, typer.Argument(metavar="[QUERY]...", help="By default, the run's own queries.")
    ] = None,
    queries: Annotated[Path | None, typer.Option(metavar="FILE", help="A file of queries.")] = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Give the chance that each query is hard, by the model of this run's dataset."""
    from ranktrace._errors import InputError
    from ranktrace_evaluation.datasets import read_queries
    from ranktrace_experiments.difficulty import predict_difficulty

    if texts and queries:
        raise InputError("queries were given both as text and with --queries. Choose one.")
    asked = {query.id: query.text for query in read_queries(queries)} if queries else texts or None
    found = predict_difficulty(run, asked, db=db)
    if json:
        emit(found)
    else:
        rows = [(each.query_id or "", f"{each.probability:.2f}", each.bucket, each.query) for each in found.predictions]
        skip = 1 if texts else 0
        table(("id", "P(hard)", "bucket", "query")[skip:], [row[skip:] for row in rows], [1 - skip])
    for warning in found.warnings:
        warn(warning)


def _show(result: Difficulty) -> None:
    found = result.validation
    say(result.summary)
    left_out = f"; {found.left_out:,} more were left out" if found.left_out else ""
    say(
        f"{found.hard:,} of {found.n:,} queries in run {result.trained_on} are hard "
        f"({result.metric} below {result.below:g}){left_out}."
    )
    say()
    scores = [("model", found.accuracy, found.brier), ("base rate", found.base_accuracy, found.base_brier)]
    header = (f"{found.folds}-fold", "accuracy", "Brier score")
    table(header, [(name, f"{accuracy:.3f}", f"{brier:.4f}") for name, accuracy, brier in scores], (1, 2))
    say()
    shown = found.importances[:_FEATURES_SHOWN]
    rows = [(each.feature, f"{each.importance:+z.4f}", each.direction or "") for each in shown]
    width = 3 if found.better else 2
    table(("feature", "importance", "more of it is")[:width], [row[:width] for row in rows], [1])
    for side, words in (("Harder", result.harder_words), ("Easier", result.easier_words)):
        if words:
            say(f"{side} with: {', '.join(words)}")
    say()
    table(
        ("predicted", "queries", f"recall@{result.k}", "95% interval"),
        [(e.bucket, f"{e.n:,}", f"{e.recall:.4f}", "{:.3f} to {:.3f}".format(*e.interval)) for e in result.buckets],
        (1, 2, 3),
    )
    for warning in result.warnings:
        warn(warning)
