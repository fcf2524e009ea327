"""Predicting from its text whether a query will be hard: training on a run, and what the model says of a run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from ranktrace.internal import Displayable, InputError, require_extra
from ranktrace_collector import Location, RunRecord, Store, open_store
from ranktrace_evaluation.formats import counted
from ranktrace_evaluation.metrics import Metric, cutoff
from ranktrace_evaluation.runs import JudgedQuery, find_run, judged_queries, model_warnings, run_metrics
from ranktrace_evaluation.statistics import interval
from ranktrace_experiments.difficulty.model import (
    MIN_EACH,
    MIN_QUERIES,
    Bucket,
    CrossValidation,
    Model,
    fingerprint,
    model_for,
    no_model,
    predict_difficulty,
    save_model,
    text_of,
)

__all__ = ["Difficulty", "difficulty_of", "difficulty_report", "predict_difficulty", "train_difficulty"]

_WORDS_SHOWN = 8


@dataclass(frozen=True)
class BucketRecall:
    bucket: Bucket
    """The predicted difficulty. Each bucket holds a third of the training queries."""
    n: int
    recall: float
    """The mean recall of the run's queries in this bucket."""
    interval: tuple[float, float]
    """The 95% confidence interval of `recall`."""


@dataclass(frozen=True)
class Difficulty(Displayable):
    run: str
    trained_on: str
    """The id of the run that the model was trained on."""
    summary: str
    metric: str
    below: float
    """A training query was hard if its `metric` was below this."""
    validation: CrossValidation
    """How well the model predicts."""
    harder_words: tuple[str, ...]
    """Up to eight words that most predict a hard query. Empty unless the model beats the base rate."""
    easier_words: tuple[str, ...]
    """The same for an easy query."""
    k: int
    """The cut-off of the recall in `buckets`."""
    buckets: tuple[BucketRecall, ...]
    """This run's recall at `k`, by predicted difficulty."""
    warnings: tuple[str, ...]


def train_difficulty(run: str, *, metric: str | None = None, below: float = 0.5, db: Location = None) -> Difficulty:
    """Train on a stored run, and keep the model. A query is hard if `metric` (the run's first) is `below`."""
    if not 0 < below <= 1:
        raise InputError(f"no score is hard, or all are, below {below:g}. Give --below above 0 and at most 1.")
    require_extra("difficulty", "sklearn")
    with open_store(db) as store:
        record = find_run(store, run)
        queries = list(judged_queries(store, store.run_queries(record.id)))
    model = _trained(record, queries, Metric.parse(metric or run_metrics(record)[0]), below)
    with open_store(db) as store:
        find_run(store, record.id)  # A model must not outlive a run that was deleted meanwhile.
        save_model(store, model)
    return _describe(model, record, _recalls(record, queries))


def difficulty_report(run: str, *, db: Location = None) -> Difficulty:
    """How good the model of this run's dataset is, and the run's recall by predicted difficulty."""
    with open_store(db) as store:
        record = find_run(store, run)
        recalls = _recalls(record, judged_queries(store, store.run_queries(record.id)))
        if (found := difficulty_of(store, record, recalls)) is None:
            raise no_model(record)
    return found


def difficulty_of(store: Store, run: RunRecord, recalls: Sequence[tuple[str, float]]) -> Difficulty | None:
    """`recalls` has the text and the recall of each query. None if no model is about this run's dataset."""
    model = model_for(store, run, [text for text, _ in recalls])
    return _describe(model, run, recalls) if model else None


def _describe(model: Model, run: RunRecord, recalls: Iterable[tuple[str, float]]) -> Difficulty:
    buckets: dict[Bucket, list[float]] = {bucket: [] for bucket in get_args(Bucket)}
    for text, recall in recalls:
        buckets[model.predict(text).bucket].append(recall)
    weights = model.weights.words if model.validation.better else {}
    ranked = sorted(weights, key=weights.__getitem__)
    return Difficulty(
        run=run.id,
        trained_on=model.run,
        summary=_summary(model.validation),
        metric=model.metric,
        below=model.below,
        validation=model.validation,
        harder_words=tuple(word for word in ranked[::-1][:_WORDS_SHOWN] if weights[word] > 0),
        easier_words=tuple(word for word in ranked[:_WORDS_SHOWN] if weights[word] < 0),
        k=cutoff(run_metrics(run)),
        buckets=tuple(
            BucketRecall(bucket, len(values), math.fsum(values) / len(values), interval(values, low=0.0, high=1.0))
            for bucket, values in buckets.items()
            if values
        ),
        warnings=tuple(dict.fromkeys((*model.warnings, *model_warnings(run.manifest)))),
    )


def _summary(found: CrossValidation) -> str:
    scores = f"its Brier score is {found.brier:.4f}, against {found.base_brier:.4f}"
    if found.better:
        return f"The model predicts hard queries better than the base rate: {scores}."
    if found.brier < found.base_brier:
        return f"The model is not shown to be better than the base rate: {scores} (p = {found.p:.2f})."
    return f"The model is no better than the base rate: {scores}."


def _recalls(run: RunRecord, queries: Iterable[JudgedQuery]) -> list[tuple[str, float]]:
    recall = Metric("recall", cutoff(run_metrics(run)))
    return [(text, recall.score(query.ids, query.judgments)) for query in queries if (text := text_of(query))]


def _trained(run: RunRecord, queries: Sequence[JudgedQuery], metric: Metric, below: float) -> Model:
    # A crash says nothing of the query, and neither does having nothing to find.
    usable = [(text, query) for query in queries if (text := text_of(query)) and query.error is None and query.relevant]
    hard = [metric.score(query.ids, query.judgments) < below for _, query in usable]
    _check(run, len(queries), hard, f"{metric} below {below:g}")

    from ranktrace_experiments.difficulty.train import Example, fit

    examples = [
        Example(text, side, frozenset(query.relevant)) for (text, query), side in zip(usable, hard, strict=True)
    ]
    # In an order of their own, so that the folds do not depend on the order of a file.
    examples.sort(key=lambda each: (fingerprint(each.text), each.text, each.hard, sorted(each.relevant)))
    fitted = fit(examples, len(queries) - len(usable))
    low, high = np.quantile(fitted.held_out, [1 / 3, 2 / 3]).tolist()
    return Model(
        run=run.id,
        trace=next(query.trace.id for _, query in usable if query.trace),
        corpus_hash=run.manifest.get("corpus_hash"),
        metric=str(metric),
        below=below,
        weights=fitted.weights,
        cuts=(low, high),
        held_out={fingerprint(each.text): chance for each, chance in zip(examples, fitted.held_out, strict=True)},
        validation=fitted.validation,
        warnings=model_warnings(run.manifest),
    )


def _check(run: RunRecord, total: int, hard: Sequence[bool], rule: str) -> None:
    if len(hard) < MIN_QUERIES:
        lacking = total - len(hard)
        others = f" The other {lacking:,} failed, or lack text or a relevant document." if lacking else ""
        raise InputError(
            f"run {run.name} has {counted(len(hard), 'query', 'queries')} to learn from, and training needs "
            f"{MIN_QUERIES}.{others} Evaluate more labelled queries, with their text."
        )
    if min(sum(hard), len(hard) - sum(hard)) < MIN_EACH:
        remedy = (
            "a higher --below or a stricter --metric" if sum(hard) < MIN_EACH else "a lower --below or another --metric"
        )
        raise InputError(
            f"{sum(hard):,} of the {len(hard):,} queries of run {run.name} are hard ({rule}), and training needs "
            f"{MIN_EACH} hard and {MIN_EACH} easy ones. Try {remedy}."
        )
