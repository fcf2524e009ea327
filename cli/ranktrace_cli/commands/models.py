"""`ranktrace judge`, `answers` and `difficulty`: labels, scores and predictions made by models."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli import options as options
from ranktrace_cli.options import Db, Json
from ranktrace_cli.output import emit, say, table, warn, working

if TYPE_CHECKING:
    from ranktrace_experiments.answers import RunAnswers
    from ranktrace_experiments.difficulty import Difficulty
    from ranktrace_experiments.labels import Judging


def judge(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs' names or ids, or one sweep's.")],
    model: Annotated[str, options.MODEL],
    depth: Annotated[int, typer.Option(metavar="N", help="Judge each run's top N.")] = 10,
    only_unjudged: Annotated[
        bool, typer.Option("--only-unjudged", help="Keep people's judgments, and fill the gaps.")
    ] = False,
    prompt: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your own, with {query} and {document} in it.")
    ] = None,
    metric: Annotated[
        list[str] | None, typer.Option("--metric", metavar="M", help="Such as ndcg@10, for the copies. Repeatable.")
    ] = None,
    dataset: options.Dataset = None,
    split: options.Split = "test",
    queries: options.QueryTexts = None,
    corpus: options.Corpus = None,
    base_url: options.BaseUrl = None,
    api_key_env: options.KeyEnv = None,
    max_tokens: options.MaxTokens = None,
    input_price: options.InputPrice = None,
    output_price: options.OutputPrice = None,
    concurrency: options.Concurrency = 4,
    no_cache: options.NoCache = False,
    db: Db = None,
    json: Json = False,
) -> None:
    """Have a language model label the runs' top results, and store a model-labelled copy of each run."""
    from ranktrace_evaluation.datasets.files import open_text
    from ranktrace_experiments.labels import judge as judge_runs

    template = None
    if prompt is not None:
        with open_text(prompt) as file:
            template = file.read()
    with working("judging") as progress:
        result = judge_runs(
            runs,
            options.language_model(model, base_url, api_key_env, max_tokens, input_price, output_price, no_cache),
            dataset=dataset,
            split=split,
            queries=queries,
            corpus=corpus,
            depth=depth,
            only_unjudged=only_unjudged,
            prompt=template,
            metrics=metric,
            concurrency=concurrency,
            db=db,
            progress=progress,
        )
    if json:
        emit(result)
    else:
        _show_labels(result, db)
    for warning in result.warnings:
        warn(warning)


def _show_labels(result: Judging, db: str | None) -> None:
    say(result.summary)
    say()
    metrics = list(result.runs[0].metrics)
    columns = {
        "run": [run.run for run in result.runs],
        "name": [run.name for run in result.runs],
        "queries": [f"{run.n:,}" for run in result.runs],
        **{metric: [f"{run.metrics[metric]:.4f}" for run in result.runs] for metric in metrics},
        f"{metrics[0]} on human labels": [
            f"{run.human_metrics[metrics[0]]:.4f}" if run.human_metrics else "" for run in result.runs
        ],
    }
    used = {name: cells for name, cells in columns.items() if any(cells)}
    table(list(used), zip(*used.values(), strict=True), range(2, len(used)))
    if agreed := result.agreement:
        say()
        rows = [
            ("people: relevant", f"{agreed.both_relevant:,}", f"{agreed.human_only:,}"),
            ("people: not", f"{agreed.model_only:,}", f"{agreed.neither:,}"),
        ]
        table(("", "model: relevant", "model: not"), rows, (1, 2))
    say()
    asked = result.labelled + result.unjudged
    say(f"Labelled {result.labelled:,} of {asked:,} results. {options.spending(result.usage)}")
    step = ["compare", *(run.run for run in result.runs[:2])] if result.runs[1:] else ["report", result.runs[0].run]
    step = ["tradeoffs", result.sweep] if result.sweep else step
    say(f"Next: {shlex.join(['ranktrace', *step, *(['--db', db] if db else [])])}")


def answers(
    runs: options.Runs,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            "--metric",
            metavar="M",
            help="token_f1, exact_match, faithfulness, answer_relevancy, correctness, or MODULE:FUNCTION. Repeatable.",
        ),
    ] = None,
    dataset: options.Dataset = None,
    split: options.Split = "test",
    queries: options.QueryTexts = None,
    corpus: options.Corpus = None,
    model: Annotated[str | None, options.MODEL] = None,
    base_url: options.BaseUrl = None,
    api_key_env: options.KeyEnv = None,
    max_tokens: options.MaxTokens = None,
    input_price: options.InputPrice = None,
    output_price: options.OutputPrice = None,
    concurrency: options.Concurrency = 4,
    no_cache: options.NoCache = False,
    db: Db = None,
    json: Json = False,
) -> None:
    """Score the answers of runs that end in a `generate` operator, with their tokens and cost."""
    from ranktrace_experiments.answers import score_answers

    settings = base_url, api_key_env, max_tokens, input_price, output_price, no_cache
    with working("judging") as progress:
        result = score_answers(
            runs,
            metric,
            model=None if model is None else options.language_model(model, *settings),
            dataset=dataset,
            split=split,
            queries=queries,
            corpus=corpus,
            concurrency=concurrency,
            db=db,
            progress=progress,
        )
    if json:
        emit(result)
    else:
        for place, run in enumerate(result.runs):
            if place:
                say()
            _show_answers(run)
        if result.usage.replies:
            say()
            say(options.spending(result.usage))
    for warning in result.warnings:
        warn(warning)


def _show_answers(run: RunAnswers) -> None:
    from ranktrace_evaluation.diagnosis.explain import counted
    from ranktrace_evaluation.reports.text import amount

    failed = f", of which {run.failed:,} failed and scored zero" if run.failed else ""
    say(f"{run.name} has {counted(run.n, 'query', 'queries')}{failed}.")
    say()
    results, span = run.metrics.values(), "{:.4f} to {:.4f}".format
    columns = {
        "metric": list(run.metrics),
        "scored": [f"{each.n:,}" for each in results],
        "mean": ["" if each.mean is None else f"{each.mean:.4f}" for each in results],
        "95% interval": [span(*each.interval) if each.interval else "" for each in results],
        "mean of all queries": [span(*each.bounds) if each.unscored else "" for each in results],
        "model-labelled by": [each.model_labelled_by or "" for each in results],
    }
    used = {name: cells for name, cells in columns.items() if any(cells)}
    table(list(used), zip(*used.values(), strict=True), (1, 2))
    unscored: dict[tuple[str, int], list[str]] = {}
    for name, each in run.metrics.items():
        for reason in each.unscored.items():
            unscored.setdefault(reason, []).append(name)
    notes = [f"{count:,} unscored on {', '.join(names)}: {why}." for (why, count), names in unscored.items()]
    if run.input_tokens is not None:
        notes.append(f"A query's models read {run.input_tokens:,.0f} tokens and write {run.output_tokens:,.0f}.")
    if run.cost_per_1000 is not None:
        notes.append(f"1,000 queries cost about {amount(run.cost_per_1000)}.")
    if notes:
        say()
        say("\n".join(notes))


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

    (emit if json else _show_difficulty)(train_difficulty(run, metric=metric, below=below, db=db))


@difficulty.command()
def report(run: _Run, db: Db = None, json: Json = False) -> None:
    """Show how good the model is, and this run's recall by predicted difficulty."""
    from ranktrace_experiments.difficulty import difficulty_report

    (emit if json else _show_difficulty)(difficulty_report(run, db=db))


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
    from ranktrace.internal import InputError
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


def _show_difficulty(result: Difficulty) -> None:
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
