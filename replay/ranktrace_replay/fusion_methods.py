"""The other ways in which a fusion's lanes could be fused, for `suggest` to try, each with the code that does it."""

from __future__ import annotations

import json
import keyword
import math
from collections.abc import Iterator, Sequence
from operator import ge, le
from typing import Any, NamedTuple

from ranktrace import rules
from ranktrace.internal import Call, Ranking, Trace
from ranktrace_replay.change import fusion_spelling, number

SHARES = tuple(tenths / 10 for tenths in range(1, 10))
"""Of the weight, for the first of two lanes."""
_FACTORS = (0.5, 2)
"""Of more lanes, one at a time has its weight multiplied by these."""
_CONSTANTS = (10, 60)


class _Scale(NamedTuple):
    """Of one lane's scores."""

    sign: int
    """1 if the best is the highest, and -1 for distances."""
    positive: bool
    """Its highest score is never below 0, so dividing by that keeps its order."""


def alternatives(name: str, rule: rules.Rule | None, calls: Sequence[tuple[Trace, Call]]) -> Iterator[tuple[str, str]]:
    """Spellings for `name.rule`, each with its code. `calls` are some of the operator's, and `rule` is its own."""
    whole = [(trace, call) for trace, call in calls if call.complete]
    if len({len(call.received) for _, call in whole}) != 1 or len(whole[0][1].received) < 2:
        return
    trace, call = whole[0]
    try:
        own = rule and rules.resolve(rule, rules.argument_values(call.wiring.arguments))
    except ValueError:
        own = None
    scales = [_scale(lane) for lane in zip(*(rules.lanes_of(each) for _, each in whole), strict=True)]
    lanes = [trace.calls[edge.sources[-1]].name if edge.sources else "" for edge in call.wiring.inputs]
    for other in _rules(own, scales):
        yield fusion_spelling(other), _code(name, other, own.max_length if own else None, lanes)


def _scale(lists: Sequence[Ranking]) -> _Scale | None:
    """None unless every candidate has a score, and the scores give the order."""
    try:
        scores = [rules.known_scores(each) for each in lists if each.ids]
    except ValueError:
        return None
    if scores and all(math.isfinite(score) for each in scores for score in each):
        for sign, ordered in (1, ge), (-1, le):
            if all(all(map(ordered, each, each[1:])) for each in scores):
                return _Scale(sign, all(max(each) >= 0 for each in scores))
    return None


def _rules(own: rules.Rule | None, scales: Sequence[_Scale | None]) -> Iterator[rules.RRF | rules.Weighted]:
    scored = [scale for scale in scales if scale]
    methods: list[Any] = []
    if len(scored) == len(scales):
        # A candidate that a lane lacks gets 0 from it. Of negated distances, only z-scores put the best above 0.
        methods = ["zscore"]
        if all(scale.sign > 0 for scale in scored):
            methods += ["minmax", "max"] if all(scale.positive for scale in scored) else ["minmax"]
    for weights in _weightings(len(scales)):
        for constant in _CONSTANTS:
            # The weights of an RRF are tried as a parameter.
            if not (isinstance(own, rules.RRF) and own.constant == constant):
                yield rules.RRF(constant=constant, weights=weights)
        for method in methods:
            signed = [weight * scale.sign for weight, scale in zip(weights, scored, strict=True)]
            yield rules.Weighted(weights=signed, normalize=method)


def _weightings(lanes: int) -> list[list[float]]:
    if lanes == 2:
        return [[share, rest] for share, rest in zip(SHARES, reversed(SHARES), strict=True)]
    uneven = ([factor if at == lane else 1 for at in range(lanes)] for lane in range(lanes) for factor in _FACTORS)
    return [[1] * lanes, *uneven]


def _code(name: str, rule: rules.RRF | rules.Weighted, limit: int | None, lanes: Sequence[str]) -> str:
    if isinstance(rule, rules.RRF):
        function, method = "rrf", f"constant={number(rule.constant)}"
    else:
        function, method = "weighted", f"normalize={json.dumps(rule.normalize)}"
    weights = f"weights=[{', '.join(map(number, rule.weights or ()))}]"
    arguments = [
        *([] if limit is None else [f"k={limit}"]),
        method,
        weights,
        f"name={json.dumps(name, ensure_ascii=False)}",
    ]
    variable = name if name.isidentifier() and not keyword.iskeyword(name) else "fuse"
    # Names come from traces, and a line break in one would end the comment.
    order = f"  # lanes: {', '.join(lanes)}" if all(lane and lane.isprintable() for lane in lanes) else ""
    return f"{variable} = rt.ops.{function}({', '.join(arguments)}){order}"
