"""Fitting and cross-validating with scikit-learn. All that is learned from queries is learned inside each fold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import expit
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from ranktrace.internal import InputError
from ranktrace_evaluation.statistics import paired_p
from ranktrace_experiments.difficulty.model import (
    MIN_EACH,
    CrossValidation,
    Importance,
    Weights,
    fingerprint,
    shape,
    terms,
    words,
)

FOLDS, _INNER_FOLDS = 5, 3
_STRENGTHS = (0.001, 0.01, 0.1, 1.0)
_MIN_USES, _MAX_WORDS = 3, 2000
_SHUFFLES = 20
_LEVEL = 0.05

_Ints = NDArray[np.int_]
_Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Example:
    text: str
    hard: bool
    relevant: frozenset[str]


@dataclass(frozen=True)
class Fitted:
    weights: Weights
    held_out: Sequence[float]
    validation: CrossValidation


def fit(examples: Sequence[Example], left_out: int = 0) -> Fitted:
    texts, hard = [each.text for each in examples], np.array([each.hard for each in examples], dtype=int)
    groups = _groups(examples, hard)
    parts = np.zeros((len(texts), len(shape("")) + 1))
    intercepts = np.zeros(len(texts))
    folds = _folds(hard, groups, FOLDS)
    # The problems are tiny, and more threads only wait for each other.
    with threadpool_limits(1):
        for train, test in folds:
            weights = _weights([texts[at] for at in train], hard[train], groups[train])
            parts[test] = [list(weights.parts(texts[at]).values()) for at in test]
            intercepts[test] = weights.intercept
        weights = _weights(texts, hard, groups)
    held_out = expit(intercepts + parts.sum(axis=1))
    rate = float(hard.mean())
    errors, base_errors = (held_out - hard) ** 2, (rate - hard) ** 2
    p = paired_p(np.bincount(groups, base_errors - errors))
    better = bool(errors.mean() < base_errors.mean() and p <= _LEVEL)
    importances = _importances(weights, intercepts, parts, hard, [test for _, test in folds])
    validation = CrossValidation(
        n=len(texts),
        hard=int(hard.sum()),
        left_out=left_out,
        folds=FOLDS,
        accuracy=float(np.mean((held_out > 0.5) == hard)),
        base_accuracy=max(rate, 1 - rate),
        brier=float(errors.mean()),
        base_brier=float(base_errors.mean()),
        p=p,
        better=better,
        # Noise gives every weight a sign.
        importances=tuple(
            each if better and each.importance > 0 else replace(each, direction=None) for each in importances
        ),
    )
    return Fitted(weights, held_out.tolist(), validation)


def _groups(examples: Sequence[Example], hard: _Ints) -> _Ints:
    """Repeats of a query stay in one fold, and so do rewordings: those with the same relevant documents."""
    same_text = [fingerprint(each.text) for each in examples]
    same_answer = [each.relevant or at for at, each in enumerate(examples)]
    # Where all queries share a few answers, as in a short FAQ, so will new ones: only the text can be held out.
    for groups in (_linked(same_text, same_answer), _linked(same_text)):
        if min(len(set(groups[hard == side])) for side in (0, 1)) >= MIN_EACH:
            return groups
    raise InputError(f"too many of these queries are repeats. Training needs {MIN_EACH} different hard and easy ones.")


def _linked(*keyings: Sequence[Hashable]) -> _Ints:
    n = len(keyings[0])
    first: dict[Hashable, int] = {}
    edges = [(at, first.setdefault(key, at)) for keys in keyings for at, key in enumerate(keys)]
    graph = sparse.coo_array((np.ones(len(edges)), tuple(zip(*edges, strict=True))), shape=(n, n))
    return np.asarray(connected_components(graph, directed=False)[1], dtype=int)


def _folds(hard: _Ints, groups: _Ints, count: int) -> list[tuple[_Ints, _Ints]]:
    return list(StratifiedGroupKFold(count, shuffle=True, random_state=0).split(hard, hard, groups))


def _weights(texts: Sequence[str], hard: _Ints, groups: _Ints) -> Weights:
    uses = Counter(word for text in texts for word in sorted(set(words(text))))
    vocabulary = {word for word, count in uses.most_common(_MAX_WORDS) if count >= _MIN_USES}
    shapes = [shape(text) for text in texts]
    scaler, vectorizer = StandardScaler(), DictVectorizer()
    columns = [sparse.csr_matrix(scaler.fit_transform([list(each.values()) for each in shapes]))]
    if vocabulary:
        columns.append(vectorizer.fit_transform([dict.fromkeys(terms(text, vocabulary), 1) for text in texts]))
    rows = sparse.hstack(columns, format="csr")
    folds = _folds(hard, groups, _INNER_FOLDS)

    def error(strength: float) -> float:
        chances = ((_fitted(strength, rows[a], hard[a]).predict_proba(rows[b])[:, 1], b) for a, b in folds)
        return float(sum(np.sum((chance - hard[test]) ** 2) for chance, test in chances))

    model = _fitted(min(_STRENGTHS, key=error), rows, hard)
    scaled, by_word = np.split(model.coef_[0], [len(shapes[0])])
    by_shape = scaled / scaler.scale_
    return Weights(
        intercept=float(model.intercept_[0] - by_shape @ scaler.mean_),
        shape=dict(zip(shapes[0], by_shape.tolist(), strict=True)),
        words=dict(zip(vectorizer.feature_names_, by_word.tolist(), strict=True)) if vocabulary else {},
    )


def _fitted(strength: float, rows: sparse.csr_matrix, hard: _Ints) -> LogisticRegression:
    return LogisticRegression(C=strength, max_iter=1000).fit(rows, hard)


def _importances(
    weights: Weights, intercepts: _Floats, parts: _Floats, hard: _Ints, tests: Sequence[_Ints]
) -> tuple[Importance, ...]:
    random = np.random.default_rng(0)
    orders = np.zeros((_SHUFFLES, len(hard)), dtype=int)
    for test in tests:
        orders[:, test] = random.permuted(np.tile(test, (_SHUFFLES, 1)), axis=1)
    odds = intercepts + parts.sum(axis=1)
    brier = np.mean((expit(odds) - hard) ** 2)
    found = []
    for name, column in zip(weights.parts(""), parts.T, strict=True):
        shuffled = np.mean((expit(odds - column + column[orders]) - hard) ** 2)
        weight = round(weights.shape.get(name, 0.0), 9)
        harm = float(shuffled - brier)
        found.append(Importance(name, harm, None if not weight else "harder" if weight > 0 else "easier"))
    return tuple(sorted(found, key=lambda each: -each.importance))
