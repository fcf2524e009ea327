"""A trained model as plain data, and where it is kept. Using one needs no scikit-learn and loads no code."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ranktrace._errors import InputError
from ranktrace_collector.store import Result, RunRecord, Store
from ranktrace_experiments.difficulty import features

VERSION = 1
MIN_QUERIES, MIN_EACH = 50, 10
_SCOPE, _KIND = "difficulty", "model"

Bucket = Literal["easy", "medium", "hard"]


@dataclass(frozen=True)
class Weights:
    """A logistic regression."""

    intercept: float
    shape: Mapping[str, float]
    words: Mapping[str, float]

    def parts(self, text: str) -> dict[str, float]:
        """What each feature adds to the log odds."""
        found = {name: value * self.shape.get(name, 0.0) for name, value in features.shape(text).items()}
        return found | {features.WORDS: math.fsum(self.words[word] for word in features.terms(text, self.words))}

    def probability(self, text: str) -> float:
        return 0.5 + 0.5 * math.tanh((self.intercept + math.fsum(self.parts(text).values())) / 2)


@dataclass(frozen=True)
class Importance:
    feature: str
    importance: float
    """How much the Brier score of held-out queries worsens when this feature is shuffled among them."""
    direction: Literal["harder", "easier"] | None
    """What more of it predicts. None unless it helps a model that is better than the base rate."""


@dataclass(frozen=True)
class Validation:
    """Every figure is over predictions by a model that had not seen the query."""

    n: int
    hard: int
    left_out: int
    """Queries that failed, or have no text."""
    folds: int
    accuracy: float
    base_accuracy: float
    """Of always answering with the commoner class."""
    brier: float
    base_brier: float
    """Of always answering with the share that is hard."""
    p: float
    better: bool
    """Whether the Brier score is shown to be below the base rate's."""
    importances: tuple[Importance, ...]


@dataclass(frozen=True)
class Prediction:
    query_id: str | None
    query: str
    probability: float
    bucket: Bucket
    out_of_fold: bool
    """The query was trained on, so this comes from the fold that held it out."""


@dataclass(frozen=True)
class Model:
    run: str
    trace: str
    """One of the run's. A result that names a deleted trace is deleted, so the model's words go with their run."""
    corpus_hash: str | None
    metric: str
    below: float
    weights: Weights
    cuts: tuple[float, float]
    """The probabilities that divide the held-out predictions into thirds."""
    held_out: Mapping[str, float]
    """The out-of-fold probability of each training query, by fingerprint."""
    validation: Validation
    warnings: tuple[str, ...] = ()
    """About the labels that it was trained on."""
    version: int = VERSION

    def predict(self, text: str, query_id: str | None = None) -> Prediction:
        seen = self.held_out.get(features.fingerprint(text))
        chance = self.weights.probability(text) if seen is None else seen
        bucket: Bucket = "easy" if chance < self.cuts[0] else "hard" if chance > self.cuts[1] else "medium"
        return Prediction(query_id, text, chance, bucket, seen is not None)


def save_model(store: Store, model: Model) -> None:
    store.put_result(Result(_SCOPE, _KIND, model.run, dataclasses.asdict(model), time.time_ns()))


def model_for(store: Store, run: RunRecord, texts: Collection[str]) -> Model | None:
    """The run's own; or else the newest that was trained on its corpus, or on most of its queries."""
    stored = sorted(store.results(_SCOPE, _KIND), key=lambda result: (result.key != run.id, -result.created_ns))
    prints = set(map(features.fingerprint, texts)) if stored else set()
    corpus = run.manifest.get("corpus_hash")
    for model in map(_read, stored):
        shared = len(prints.intersection(model.held_out))
        if model.run == run.id or (corpus and corpus == model.corpus_hash) or 2 * shared > len(prints):
            return model
    return None


def _read(result: Result) -> Model:
    from pydantic import ValidationError

    if result.body.get("version") != VERSION:
        raise InputError(
            f"the difficulty model of run {result.key} was stored by a newer ranktrace. Upgrade to use it."
        )
    try:
        model: Model = _adapter().validate_python(dict(result.body))
    except ValidationError as error:
        raise InputError(
            f"a difficulty model is damaged: {error.errors()[0]['msg']}. Run `ranktrace difficulty train {result.key}`."
        ) from None
    return model


@functools.cache
def _adapter() -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(Model)
