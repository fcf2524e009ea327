"""Results kept for the explorer, and which of several answers to one question counts."""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

from ranktrace.internal import InputError
from ranktrace_collector import Result, Store
from ranktrace_replay import report
from ranktrace_replay.results import Attribution, Contribution, Replay, Suggestion, Suggestions
from ranktrace_replay.source import TraceSource, opened

Answer = Replay | Attribution | Suggestions
A = TypeVar("A", Replay, Attribution, Suggestions)
KINDS: Mapping[type, str] = {Replay: "replay", Attribution: "attribution", Suggestions: "suggestions"}
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
_FORMAT = 2
"""In a body. One without it was made before replay read the pipeline's code, and its summary omits drift."""
_UNREAD = "if the code between operators only passes their results on, which the release that stored this did not check"
_CONTRADICTED = "if it does not rest on what a live replay has since contradicted"
_FROM_THE_RECORD = ("exact", "bounded")


def drifted(result: Answer) -> bool:
    return bool(result.live and result.live.drifted)


def strength(result: Answer) -> tuple[float, ...]:
    """Any answer without drift is stronger than one with it. After that, the labels decide."""
    if isinstance(result, Attribution):
        labels = sum((Counter(each.labels) for each in result.operators), Counter[str]())
    else:
        labels = Counter(result.labels)
    counts = labels["exact"] + labels["observed"], labels["bounded"], labels["inferred"]
    return not drifted(result), *(count / max(labels.total(), 1) for count in counts)


def strongest(results: Iterable[A]) -> A | None:
    """The first among equals."""
    return max(results, key=strength, default=None)


def strongest_for(results: Sequence[A], metric: str | None = None) -> A | None:
    """Of results that come newest first. If none is for `metric`, it is for the metric last asked about."""
    metrics = [each.metric for each in sorted(results, key=drifted)]
    chosen = metric if metric in metrics else next(iter(metrics), None)
    return strongest(each for each in results if each.metric == chosen)


def keep(traces: TraceSource, result: Answer, *question: object) -> None:
    """A question has one place for an offline answer, one for a live one, and one for a live one that drifted.

    An offline answer always replaces the last, since it knows all that that did, and what was contradicted since.
    """
    kind, place = KINDS[type(result)], "drifted" if drifted(result) else "live" if result.live else "offline"
    key = json.dumps([*question, result.metric, place])
    if place == "live":
        with contextlib.suppress(InputError), opened(traces.db) as store:
            for earlier in store.results(traces.scope, kind):
                rival = earlier.key == key and "format" in earlier.body
                if rival and strength(_adapter(type(result)).validate_python(earlier.body)) > strength(result):
                    return
    traces.keep([Result(traces.scope, kind, key, asdict(result) | {"format": _FORMAT})])


def read(store: Store, run: str, shape: type[A]) -> list[A]:
    """Newest first, each claiming no more than it still can."""
    contradicted = max((each.created_ns for each in store.results(run, "withdrawn")), default=0)
    results = []
    for kept in reversed(store.results(run, KINDS[shape])):
        result = _adapter(shape).validate_python(kept.body)
        if "format" not in kept.body:
            result = _with_drift(result) if result.live else _doubted(result, _UNREAD)
        elif not result.live and kept.created_ns < contradicted:
            result = _doubted(result, _CONTRADICTED)
        # An offline replay is worked out afresh wherever it is shown.
        if result.live or shape is not Replay:
            results.append(result)
    return results


def _with_drift(result: Answer) -> Answer:
    if not isinstance(result, Suggestions):
        return replace(result, summary=report.with_drift(result.summary, result.live))
    result = replace(result, labels={"observed": result.tried})
    if not (result.live and result.live.drifted):
        return result
    finalists = (replace(each, drifted=result.live.drifted) for each in (*result.suggestions, *result.unconfirmed))
    result = replace(result, suggestions=(), unconfirmed=tuple(finalists))
    return replace(result, summary=report.suggestions_summary(result))


def _doubted(result: Answer, condition: str) -> Answer:
    """What an offline result took to follow from the record becomes inferred."""

    def labels(counts: Mapping[str, int]) -> dict[str, int]:
        doubted: Counter[str] = Counter()
        for label, count in counts.items():
            doubted["inferred" if label in _FROM_THE_RECORD else label] += count
        return dict(doubted)

    def contribution(each: Contribution) -> Contribution:
        each = replace(each, labels=labels(each.labels), shapley=each.shapley and replace(each.shapley, inferred=True))
        return replace(each, label="inferred") if each.label in _FROM_THE_RECORD else each

    def suggestions(group: Iterable[Suggestion]) -> tuple[Suggestion, ...]:
        return tuple(replace(each, label="inferred", condition=condition) for each in group)

    if isinstance(result, Attribution):
        operators = tuple(map(contribution, result.operators))
        summary = report.attribution_summary(operators, result.metric, lambda names: condition)
        return replace(result, operators=operators, condition=condition, summary=summary)
    if isinstance(result, Suggestions):
        result = replace(
            result,
            suggestions=(),
            probable=suggestions((*result.suggestions, *result.probable)),
            unconfirmed=suggestions(result.unconfirmed),
            open=suggestions(result.open),
            labels=labels(result.labels),
        )
        return replace(result, summary=report.suggestions_summary(result))
    return result
