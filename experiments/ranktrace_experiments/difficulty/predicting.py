"""Predictions for a run's queries, or for any others."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from ranktrace._errors import InputError
from ranktrace._redaction import Redactor
from ranktrace_collector import open_store
from ranktrace_collector.store import RunRecord
from ranktrace_evaluation.runs import JudgedQuery, find_run, judged_queries
from ranktrace_experiments.difficulty.model import Model, Prediction, model_for


@dataclass(frozen=True)
class Predictions:
    trained_on: str
    better: bool
    """Whether the model is shown to be better than the base rate."""
    predictions: tuple[Prediction, ...]
    warnings: tuple[str, ...]


def predict_difficulty(
    run: str, queries: Iterable[str] | Mapping[str, str] | None = None, *, db: str | os.PathLike[str] | None = None
) -> Predictions:
    """With the model of this run's dataset. `queries` are texts, or texts by id; by default they are the run's own."""
    with open_store(db) as store:
        record = find_run(store, run)
        own = {each.id: text for each in judged_queries(store, store.run_queries(record.id)) if (text := text_of(each))}
        if (model := model_for(store, record, own.values())) is None:
            raise no_model(record)
    asked = own if queries is None else [queries] if isinstance(queries, str) else queries
    named = list(asked.items()) if isinstance(asked, Mapping) else [(None, text) for text in asked]
    if not all(text.strip() for _, text in named):
        raise InputError("a query is empty, so nothing can be predicted from its text. Leave it out.")
    doubt = "This model is not shown to be better than the base rate. See `ranktrace difficulty report`."
    warnings = model.warnings if model.validation.better else (doubt, *model.warnings)
    redactor = Redactor()
    found = tuple(_predicted(model, redactor, text, id) for id, text in named)
    return Predictions(model.run, model.validation.better, found, warnings)


def _predicted(model: Model, redactor: Redactor, text: str, id: str | None) -> Prediction:
    """The model learned from stored text, which by default is redacted."""
    given = model.predict(text, id)
    return given if given.out_of_fold else replace(model.predict(redactor.text(text) or text, id), query=text)


def text_of(query: JudgedQuery) -> str:
    return (query.trace.query or "").strip() if query.trace else ""


def no_model(run: RunRecord) -> InputError:
    return InputError(
        f"no model was trained on the dataset of run {run.name}. Run `ranktrace difficulty train {run.id}`."
    )
