"""`ranktrace judge`, `answers` and `difficulty`: labels, scores and predictions made by models."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli import options
from ranktrace_cli.options import Db, Json
from ranktrace_cli.output import command, emit, show_sections, warn, working

if TYPE_CHECKING:
    from ranktrace_evaluation.sections import Section
    from ranktrace_experiments.answers import AnswerScores, RunAnswers
    from ranktrace_experiments.difficulty import Difficulty
    from ranktrace_experiments.difficulty.model import Predictions
    from ranktrace_experiments.labels import Judging


difficulty = typer.Typer(help="Predict from its text whether a query will be hard.", no_args_is_help=True)
_Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's name or id.")]
_FEATURES_SHOWN = 6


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
    _show(result, _label_sections(result, db), json)


def _label_sections(result: Judging, db: str | None) -> Iterator[Section]:
    from ranktrace_evaluation import formats
    from ranktrace_evaluation.sections import Section, Table

    yield Section(sentences=[result.summary])
    first = next(iter(result.runs[0].metrics))
    rows = (
        {"run": run.run, "name": run.name, "queries": formats.number(run.n)}
        | {name: formats.metric(value) for name, value in run.metrics.items()}
        | {f"{first} on human labels": formats.metric(run.human_metrics.get(first))}
        for run in result.runs
    )
    yield Section(table=Table.of(rows, text=["run", "name"]))
    if agreed := result.agreement:
        counts = [
            ("people: relevant", f"{agreed.both_relevant:,}", f"{agreed.human_only:,}"),
            ("people: not", f"{agreed.model_only:,}", f"{agreed.neither:,}"),
        ]
        yield Section(table=Table(("", "model: relevant", "model: not"), counts, (1, 2)))
    step = ["compare" if result.runs[1:] else "report", *(run.run for run in result.runs[:2])]
    step = ["tradeoffs", result.sweep] if result.sweep else step
    done = f"Labelled {result.labelled:,} of {result.labelled + result.unjudged:,} results."
    yield Section(sentences=[f"{done} {options.spending(result.usage)}", f"Next: {command(*step, db=db)}"])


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
    from ranktrace_evaluation.sections import Section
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
    spent = Section(sentences=[options.spending(result.usage)] if result.usage.replies else [])
    _show(result, [*(section for run in result.runs for section in _answer_sections(run)), spent], json)


def _answer_sections(run: RunAnswers) -> Iterator[Section]:
    from ranktrace_evaluation import formats
    from ranktrace_evaluation.sections import Section, Table

    failed = f", of which {run.failed:,} failed and scored zero" if run.failed else ""
    yield Section(sentences=[f"{run.name} has {formats.queries(run.n)}{failed}."])
    rows = (
        {
            "metric": name,
            "scored": formats.number(each.n),
            "mean": formats.metric(each.mean),
            "95% interval": formats.span(*each.interval) if each.interval else "",
            "mean of all queries": formats.span(*each.bounds) if each.unscored else "",
            "model-labelled by": each.model_labelled_by or "",
        }
        for name, each in run.metrics.items()
    )
    yield Section(table=Table.of(rows, text=["metric", "model-labelled by"]))
    unscored: dict[tuple[str, int], list[str]] = {}
    for name, each in run.metrics.items():
        for reason in each.unscored.items():
            unscored.setdefault(reason, []).append(name)
    notes = [f"{count:,} unscored on {', '.join(names)}: {why}." for (why, count), names in unscored.items()]
    if run.input_tokens is not None:
        notes.append(f"A query's models read {run.input_tokens:,.0f} tokens and write {run.output_tokens:,.0f}.")
    if run.cost_per_1000 is not None:
        notes.append(f"1,000 queries cost about {formats.amount(run.cost_per_1000)}.")
    yield Section(sentences=notes)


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

    _show_difficulty(train_difficulty(run, metric=metric, below=below, db=db), json)


@difficulty.command()
def report(run: _Run, db: Db = None, json: Json = False) -> None:
    """Show how good the model is, and this run's recall by predicted difficulty."""
    from ranktrace_experiments.difficulty import difficulty_report

    _show_difficulty(difficulty_report(run, db=db), json)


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
    from ranktrace_evaluation.sections import Section, Table
    from ranktrace_experiments.difficulty import predict_difficulty

    if texts and queries:
        raise InputError("queries were given both as text and with --queries. Choose one.")
    asked = {query.id: query.text for query in read_queries(queries)} if queries else texts or None
    found = predict_difficulty(run, asked, db=db)
    rows = (
        {"id": each.query_id or "", "P(hard)": f"{each.probability:.2f}", "bucket": each.bucket, "query": each.query}
        for each in found.predictions
    )
    _show(found, [Section(table=Table.of(rows, text=["id", "bucket", "query"]))], json)


def _show_difficulty(result: Difficulty, as_json: bool) -> None:
    emit(result) if as_json else show_sections(_difficulty_sections(result))


def _difficulty_sections(result: Difficulty) -> Iterator[Section]:
    from ranktrace_evaluation import formats
    from ranktrace_evaluation.sections import Section, Table

    found = result.validation
    left_out = f"; {found.left_out:,} more were left out" if found.left_out else ""
    hard = f"{found.hard:,} of {found.n:,} queries in run {result.trained_on} are hard"
    yield Section(sentences=[result.summary, f"{hard} ({result.metric} below {result.below:g}){left_out}."])
    scores = [("model", found.accuracy, found.brier), ("base rate", found.base_accuracy, found.base_brier)]
    rows = [(name, *map(formats.metric, values)) for name, *values in scores]
    yield Section(table=Table((f"{found.folds}-fold", "accuracy", "Brier score"), rows, (1, 2)))
    features = (
        {"feature": each.feature, "importance": formats.signed(each.importance), "more of it is": each.direction or ""}
        for each in found.importances[:_FEATURES_SHOWN]
    )
    sides = {"Harder": result.harder_words, "Easier": result.easier_words}
    notes = [f"{side} with: {', '.join(words)}" for side, words in sides.items() if words]
    yield Section(table=Table.of(features, text=["feature", "more of it is"]), notes=notes)
    rows = [
        (e.bucket, formats.number(e.n), formats.metric(e.recall), formats.span(*e.interval)) for e in result.buckets
    ]
    header = ("predicted", "queries", f"recall@{result.k}", "95% interval")
    yield Section(table=Table(header, rows, (1, 2, 3)), warnings=result.warnings)


def _show(result: Judging | AnswerScores | Predictions, sections: Iterable[Section], as_json: bool) -> None:
    emit(result) if as_json else show_sections(sections)
    for warning in result.warnings:
        warn(warning)
