"""A trained model as plain data, and where it is kept. Using one needs no scikit-learn and loads no code."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import re
import time
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ranktrace.internal import Displayable, InputError, Redactor
from ranktrace_collector import Location, Result, RunRecord, Store, open_store
from ranktrace_evaluation.runs import JudgedQuery, find_run, judged_queries

VERSION = 1
MIN_QUERIES, MIN_EACH = 50, 10
_SCOPE, _KIND = "difficulty", "model"

Bucket = Literal["easy", "medium", "hard"]
WORDS = "particular words"
"""Among the features, the vocabulary as a whole."""

_WORD = re.compile(r"\w+")
_FUNCTION = re.compile(
    "an?|the|of|in|on|at|to|for|from|by|with|as|is|are|was|were|be|do|does|did|has|have|it|that|this|and|or"
)
_QUESTION = re.compile("who|whom|whose|what|which|when|where|why|how")
_NEGATION = re.compile("no|not|never|none|nor|without|except|cannot|t")
_COMPARISON = re.compile("than|versus|vs|more|less|most|least|both|same|between|compared?|difference")


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def fingerprint(text: str) -> str:
    """Equal for texts that differ only in case, spacing or punctuation."""
    return hashlib.sha256((" ".join(words(text)) or text).encode(errors="replace")).hexdigest()[:16]


def shape(text: str) -> dict[str, float]:
    written, folded = _WORD.findall(text), words(text)
    n = len(folded) or 1
    return {
        "length in words": math.log1p(len(folded)),
        "word length": min(sum(map(len, folded)) / n, 20),
        "function words": sum(bool(_FUNCTION.fullmatch(word)) for word in folded) / n,
        "repeated words": (len(folded) - len(set(folded))) / n,
        "capitalised words": sum(word.istitle() for word in written[1:]) / n,
        "acronyms": sum(sum(map(str.isupper, word)) > 1 for word in written) / n,
        "numbers": sum(any(map(str.isdigit, word)) for word in folded) / n,
        "punctuation": math.log1p(len(re.findall(r"[^\w\s]", text.rstrip(" .?!")))),
        "question": float("?" in text or bool(folded and _QUESTION.fullmatch(folded[0]))),
        "negation": float(any(map(_NEGATION.fullmatch, folded))),
        "comparison": float(any(map(_COMPARISON.fullmatch, folded))),
    }


def terms(text: str, vocabulary: Container[str]) -> list[str]:
    return sorted(word for word in set(words(text)) if word in vocabulary)


@dataclass(frozen=True)
class Weights:
    """A logistic regression."""

    intercept: float
    shape: Mapping[str, float]
    words: Mapping[str, float]

    def parts(self, text: str) -> dict[str, float]:
        """What each feature adds to the log odds."""
        found = {name: value * self.shape.get(name, 0.0) for name, value in shape(text).items()}
        return found | {WORDS: math.fsum(self.words[word] for word in terms(text, self.words))}

    def probability(self, text: str) -> float:
        return 0.5 + 0.5 * math.tanh((self.intercept + math.fsum(self.parts(text).values())) / 2)


@dataclass(frozen=True)
class Importance:
    feature: str
    """A property of the query's text, such as `length in words`."""
    importance: float
    """How much the Brier score of held-out queries worsens when this feature is shuffled among them."""
    direction: Literal["harder", "easier"] | None
    """What more of it predicts. None unless it helps, and the model beats the base rate."""


@dataclass(frozen=True)
class CrossValidation:
    """Every figure is over predictions by a model that had not seen the query."""

    n: int
    """How many queries it was trained on."""
    hard: int
    """How many of those were hard."""
    left_out: int
    """How many more queries failed, or have no text or no relevant document."""
    folds: int
    """The number of folds."""
    accuracy: float
    """The share of queries that are classed rightly, when a probability over 0.5 means hard."""
    base_accuracy: float
    """The accuracy of always answering with the commoner class."""
    brier: float
    """The Brier score, which is the mean squared error of the probability. Lower is better."""
    base_brier: float
    """The Brier score of always answering with the share of queries that are hard."""
    p: float
    """The paired p-value for a difference between the two Brier scores."""
    better: bool
    """Whether `brier` is below `base_brier`, with `p` at most 0.05."""
    importances: tuple[Importance, ...]
    """How much each feature matters."""


@dataclass(frozen=True)
class Prediction:
    query_id: str | None
    """The query's id. None if only its text was given."""
    query: str
    """The query's text."""
    probability: float
    """The probability that the query is hard."""
    bucket: Bucket
    """The predicted difficulty. Each bucket holds a third of the training queries."""
    out_of_fold: bool
    """Whether the query was trained on. If so, the prediction comes from the fold that held it out."""


@dataclass(frozen=True)
class Predictions(Displayable):
    trained_on: str
    """The id of the run that the model was trained on."""
    better: bool
    """Whether the model is shown to be better than the base rate."""
    predictions: tuple[Prediction, ...]
    """One for each query."""
    warnings: tuple[str, ...]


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
    validation: CrossValidation
    warnings: tuple[str, ...] = ()
    """About the labels that it was trained on."""
    version: int = VERSION

    def predict(self, text: str, query_id: str | None = None) -> Prediction:
        seen = self.held_out.get(fingerprint(text))
        chance = self.weights.probability(text) if seen is None else seen
        bucket: Bucket = "easy" if chance < self.cuts[0] else "hard" if chance > self.cuts[1] else "medium"
        return Prediction(query_id, text, chance, bucket, seen is not None)


def save_model(store: Store, model: Model) -> None:
    store.put_result(Result(_SCOPE, _KIND, model.run, dataclasses.asdict(model), time.time_ns()))


def model_for(store: Store, run: RunRecord, texts: Collection[str]) -> Model | None:
    """The run's own; or else the newest that was trained on its corpus, or on most of its queries."""
    stored = sorted(store.results(_SCOPE, _KIND), key=lambda result: (result.key != run.id, -result.created_ns))
    if not stored:
        return None
    prints, corpus = set(map(fingerprint, texts)), run.manifest.get("corpus_hash")
    for model in _read(stored):
        shared = len(prints.intersection(model.held_out))
        if model.run == run.id or (corpus and corpus == model.corpus_hash) or 2 * shared > len(prints):
            return model
    return None


def _read(results: Iterable[Result]) -> Iterator[Model]:
    from pydantic import TypeAdapter, ValidationError

    adapter = TypeAdapter(Model)
    for result in results:
        which = f"the difficulty model of run {result.key}"
        if result.body.get("version") != VERSION:
            raise InputError(f"{which} was stored by a newer ranktrace. Upgrade to use it.")
        try:
            yield adapter.validate_python(dict(result.body))
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise InputError(f"{which} is damaged: {cause}. Run `ranktrace difficulty train {result.key}`.") from None


def predict_difficulty(
    run: str, queries: Iterable[str] | Mapping[str, str] | None = None, *, db: Location = None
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
