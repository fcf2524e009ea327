"""`ranktrace judge`, `answers` and `difficulty`: labels, scores and predictions made by models."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ranktrace.internal import InputError
from ranktrace_cli.arguments import (
    AnswersArgs,
    DifficultyPredictArgs,
    DifficultyReportArgs,
    DifficultyTrainArgs,
    JudgeArgs,
    ModelArgs,
)
from ranktrace_cli.commands.pairs import columns
from ranktrace_cli.output import command, emit, show_sections, warn, working
from ranktrace_evaluation import formats
from ranktrace_evaluation.datasets import read_queries
from ranktrace_evaluation.datasets.files import open_text
from ranktrace_evaluation.sections import Section, Table
from ranktrace_experiments.answers import AnswerScores, RunAnswers, score_answers
from ranktrace_experiments.difficulty import Difficulty, predict_difficulty, train_difficulty
from ranktrace_experiments.difficulty import difficulty_report as report_difficulty
from ranktrace_experiments.difficulty.model import Predictions
from ranktrace_experiments.labels import Judging
from ranktrace_experiments.labels import judge as judge_runs
from ranktrace_integrations.language_models import LanguageModel, Usage

_FEATURES_SHOWN = 6


def judge(args: JudgeArgs) -> None:
    template = None
    if args.prompt is not None:
        with open_text(args.prompt) as file:
            template = file.read()
    with working("judging") as progress:
        result = judge_runs(
            args.runs,
            _language_model(args.model, args),
            dataset=args.dataset,
            split=args.split,
            queries=args.queries,
            columns=columns(args.column),
            corpus=args.corpus,
            depth=args.depth,
            only_unjudged=args.only_unjudged,
            prompt=template,
            save_qrels=args.save_qrels,
            metrics=args.metric,
            concurrency=args.concurrency,
            db=args.db,
            progress=progress,
        )
    _show(result, _label_sections(result, args.db), args.json)


def _label_sections(result: Judging, db: str | None) -> Iterator[Section]:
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
    done += f" The labels are in {result.qrels}." if result.qrels else ""
    yield Section(sentences=[f"{done} {_spending(result.usage)}", f"Next: {command(*step, db=db)}"])


def answers(args: AnswersArgs) -> None:
    with working("judging") as progress:
        result = score_answers(
            args.runs,
            args.metric,
            model=None if args.model is None else _language_model(args.model, args),
            dataset=args.dataset,
            split=args.split,
            queries=args.queries,
            columns=columns(args.column),
            corpus=args.corpus,
            concurrency=args.concurrency,
            db=args.db,
            progress=progress,
        )
    spent = Section(sentences=[_spending(result.usage)] if result.usage.replies else [])
    _show(result, [*(section for run in result.runs for section in _answer_sections(run)), spent], args.json)


def _answer_sections(run: RunAnswers) -> Iterator[Section]:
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


def difficulty_train(args: DifficultyTrainArgs) -> None:
    result = train_difficulty(args.run, metric=args.metric, below=args.below, db=args.db)
    emit(result) if args.json else show_sections(_difficulty_sections(result))


def difficulty_report(args: DifficultyReportArgs) -> None:
    result = report_difficulty(args.run, db=args.db)
    emit(result) if args.json else show_sections(_difficulty_sections(result))


def difficulty_predict(args: DifficultyPredictArgs) -> None:
    if args.texts and args.queries:
        raise InputError("queries were given both as text and with --queries. Choose one.")
    read = read_queries(args.queries, columns=columns(args.column)) if args.queries else ()
    asked = {query.id: query.text for query in read} if args.queries else args.texts or None
    found = predict_difficulty(args.run, asked, db=args.db)
    rows = (
        {"id": each.query_id or "", "P(hard)": f"{each.probability:.2f}", "bucket": each.bucket, "query": each.query}
        for each in found.predictions
    )
    _show(found, [Section(table=Table.of(rows, text=["id", "bucket", "query"]))], args.json)


def _difficulty_sections(result: Difficulty) -> Iterator[Section]:
    found = result.validation
    left_out = f"; {found.left_out:,} more were left out" if found.left_out else ""
    hard = f"{found.hard:,} of {found.n:,} queries in run {result.trained_on} are hard"
    yield Section(sentences=[result.summary, f"{hard} ({result.metric} below {result.below:g}){left_out}."])
    scores = [("model", found.accuracy, found.brier), ("base rate", found.base_accuracy, found.base_brier)]
    rows = [(name, *map(formats.metric, values)) for name, *values in scores]
    yield Section(table=Table((f"{found.folds}-fold", "accuracy", "Brier score"), rows, (1, 2)))
    features = (
        {"feature": each.feature, "importance": formats.signed(each.importance), "higher means": each.direction or ""}
        for each in found.importances[:_FEATURES_SHOWN]
    )
    sides = {"Harder": result.harder_words, "Easier": result.easier_words}
    notes = [f"{side} with: {', '.join(words)}" for side, words in sides.items() if words]
    yield Section(table=Table.of(features, text=["feature", "higher means"]), notes=notes)
    rows = [
        (e.bucket, formats.number(e.n), formats.metric(e.recall), formats.span(*e.interval)) for e in result.buckets
    ]
    header = ("predicted", "queries", f"recall@{result.k}", "95% interval")
    yield Section(table=Table(header, rows, (1, 2, 3)), warnings=result.warnings)


def _language_model(name: str, args: ModelArgs) -> LanguageModel:
    return LanguageModel(
        name,
        base_url=args.base_url,
        api_key_env=args.api_key_env,
        max_tokens=args.max_tokens,
        input_price=args.input_price,
        output_price=args.output_price,
        cache=not args.no_cache,
    )


def _spending(usage: Usage) -> str:
    text = f"The judge gave {formats.counted(usage.replies, 'reply', 'replies')}"
    if usage.cached == usage.replies:
        return f"{text}, all from the cache."
    text += f", {usage.cached:,} from the cache" if usage.cached else ""
    if usage.input_tokens is None or usage.output_tokens is None:
        return f"{text}; the service did not count its tokens."
    cost = "" if usage.cost is None else f", at a cost of {formats.amount(usage.cost)}"
    return f"{text}; it read {usage.input_tokens:,} tokens and wrote {usage.output_tokens:,}{cost}."


def _show(result: Judging | AnswerScores | Predictions, sections: Iterable[Section], as_json: bool) -> None:
    emit(result) if as_json else show_sections(sections)
    for warning in result.warnings:
        warn(warning)
