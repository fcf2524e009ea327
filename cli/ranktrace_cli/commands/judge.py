"""`ranktrace judge`: have a language model label the top results of stored runs."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli import model_options as options
from ranktrace_cli.options import Db, Json
from ranktrace_cli.output import emit, say, table, warn, working

if TYPE_CHECKING:
    from ranktrace_experiments.judging import Judging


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
    queries: options.Queries = None,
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
    from ranktrace_experiments import judging

    template = None
    if prompt is not None:
        with open_text(prompt) as file:
            template = file.read()
    with working("judging") as progress:
        result = judging.judge(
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
        _show(result, db)
    for warning in result.warnings:
        warn(warning)


def _show(result: Judging, db: str | None) -> None:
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
