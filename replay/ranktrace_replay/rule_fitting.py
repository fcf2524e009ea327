"""Finding the built-in rule that reproduces every recorded call of an operator that has none, or a wrong one."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, field, fields, replace
from itertools import product
from typing import Any

import numpy as np

from ranktrace import rules
from ranktrace.internal import Call, Ranking
from ranktrace.rules import RRF, Dedupe, Pointwise, Predicate, Rule, Threshold, TopK, Weighted, arg
from ranktrace_replay.results import RuleHint
from ranktrace_replay.rule_table import check
from ranktrace_replay.source import TraceSource
from ranktrace_replay.suggestion import DEPTH_NAMES

_KINDS = ("fuse", "filter", "rerank", "select")
_CONSTANTS = (60, 0, 1, 2, 5, 10, 20, 30, 40, 50, 100)
_TIES = ("first_seen", "id", "id_descending", "numeric_id")
_PROMISES: dict[str | None, str] = {
    "verdict": "its verdict on a candidate does not depend on the other candidates, nor on its rank or score",
    "score": "its score for a candidate does not depend on the other candidates, nor on the score it came with",
    None: "it does the same with any other input",
}


@dataclass
class _OperatorSample:
    """What a first look at an operator's calls says of the rules worth trying."""

    fullest: Call
    longest: int = 0
    alters: bool = False
    cuts: bool = False
    rescores: bool = False
    lowest_kept: float = math.inf
    highest_dropped: float = -math.inf
    fitting: dict[str, Rule] = field(default_factory=dict)
    """Those that have fitted every call so far, by their source."""
    unscored: set[str] = field(default_factory=set)
    """Those of them that give the order, and not the scores."""

    def add(self, call: Call, whole: Ranking, output: Ranking) -> None:
        self.longest = max(self.longest, len(output.ids))
        self.alters |= whole.ids != output.ids
        self.cuts |= not set(output.ids).issuperset(whole.ids)
        arrived = set(zip(whole.ids, whole.scores or (), strict=False))
        returned = zip(output.ids, output.scores or (), strict=False)
        self.rescores |= not arrived.issuperset(pair for pair in returned if pair[1] is not None)
        if self.fullest.output is not None and len(output.ids) > len(self.fullest.output.ids):
            self.fullest = call
        kept = set(output.ids)
        for identifier, score in zip(whole.ids, whole.scores or (), strict=False):
            if score is not None and identifier in kept:
                self.lowest_kept = min(self.lowest_kept, score)
            elif score is not None:
                self.highest_dropped = max(self.highest_dropped, score)

    def drop_misfits(self, call: Call) -> None:
        values = rules.argument_values(call.wiring.arguments)
        for source, rule in list(self.fitting.items()):
            try:
                if not check(rules.resolve(rule, values), call):
                    self.unscored.add(source)
            except ValueError:
                del self.fitting[source]


def hints(traces: TraceSource) -> tuple[RuleHint, ...]:
    wanting = {
        name
        for facts in traces.facts.values()
        for name, record in facts.operators.items()
        if record.kind in _KINDS and not record.encloses and (not record.rules or record.distrust)
    }
    if not wanting:
        return ()
    samples: dict[str, _OperatorSample] = {}
    for call in _calls(traces, wanting):
        assert call.output is not None
        whole = rules.joined(rules.lanes_of(call))
        samples.setdefault(call.operator, _OperatorSample(call)).add(call, whole, call.output)
    for sample in samples.values():
        # An operator that never changed a list fits every rule, and so shows none.
        sample.fitting = {_as_code(rule): rule for rule in _candidates(sample)} if sample.alters else {}
    for call in _calls(traces, wanting):
        samples[call.operator].drop_misfits(call)
    return tuple(hint for name, sample in samples.items() if (hint := _hint(name, sample)))


def _hint(operator: str, sample: _OperatorSample) -> RuleHint | None:
    fits = [rule for code, rule in sample.fitting.items() if code not in sample.unscored] or [*sample.fitting.values()]
    # An argument that could be either the constant or the limit is not shown to be one of them.
    twofold = {name for rule in fits for name, uses in Counter(rules.arguments_of(rule).values()).items() if uses > 1}
    fits = [rule for rule in fits if twofold.isdisjoint(rules.arguments_of(rule).values())] or fits
    # Lanes that hardly differ come out of a rank fusion as they do out of a join.
    if not fits or (not fits[0].is_fusion and any(rule.is_fusion and not rule.needs_scores for rule in fits)):
        return None
    promise = _PROMISES[fits[0].per_candidate]
    if unsettled := _unsettled([rule for rule in fits if type(rule) is type(fits[0])], sample.fullest):
        promise += f", and its code agrees with the rule's {' and '.join(unsettled)}, which the traces leave open"
    return RuleHint(operator, f"rule={_as_code(fits[0])}", promise)


def _unsettled(fits: list[Rule], call: Call) -> list[str]:
    """The parameters on which rules that all fit disagree."""
    seen: dict[str, set[Any]] = {name: set() for name in ("constant", "limit", "normalize", "combine", "ties")}
    for rule in fits:
        values = rules.parameters(rules.resolve(rule, rules.argument_values(call.wiring.arguments)))
        if "constant" in values:
            values["constant"] += values["first_rank"]
        for name, known in seen.items():
            known.add(values.get(name))
    return [f"`{name}`" for name, known in seen.items() if len(known) > 1]


def _calls(traces: TraceSource, operators: set[str]) -> Iterator[Call]:
    for case in traces.cases():
        for call in case.trace.calls if case.trace and case.trace.whole else ():
            if call.operator in operators and call.complete and call.received:
                yield call


def _candidates(sample: _OperatorSample) -> Iterator[Rule]:
    """The rules that say most come first: a cut or a threshold also looks like a predicate."""
    call = sample.fullest
    values = rules.argument_values(call.wiring.arguments)
    numbers: list[Any] = [arg(name) for name, value in values.items() if type(value) in (int, float)]
    whole = [name for name, value in values.items() if type(value) is int]
    # With no cut to go by, only its name speaks for an argument.
    named = [name for name in whole if name in DEPTH_NAMES]
    limits: list[Any] = [*map(arg, whole), sample.longest] if sample.cuts else [*map(arg, named), None]
    if not sample.rescores:
        yield from _selections(sample, numbers, limits)
    if call.kind == "fuse":
        yield from _fusions(sample, numbers, limits)
    elif sample.rescores:
        yield from (Pointwise(limit, ascending=ascending) for limit, ascending in product(limits, (False, True)))


def _selections(sample: _OperatorSample, numbers: list[Any], limits: list[Any]) -> Iterator[Rule]:
    yield from (TopK(limit) for limit in limits if limit is not None)
    yield from (Dedupe(limit) for limit in limits)
    yield from (Threshold(minimum=number) for number in numbers)
    yield from (Threshold(maximum=number) for number in numbers)
    if -math.inf < sample.highest_dropped < sample.lowest_kept < math.inf:
        yield Threshold(minimum=_roundest(sample.highest_dropped, sample.lowest_kept))
    yield Predicate()


def _fusions(sample: _OperatorSample, numbers: list[Any], limits: list[Any]) -> Iterator[Rule]:
    call = sample.fullest
    lists = [
        arg(name) for name, value in rules.argument_values(call.wiring.arguments).items() if isinstance(value, list)
    ]
    shapes: list[Any] = [RRF(constant=value, first_rank=first) for value in (*numbers, *_CONSTANTS) for first in (1, 0)]
    shapes += [
        Weighted(normalize=how, combine=by) for by in ("sum", "max") for how in (None, "minmax", "max", "zscore")
    ]
    for shape in shapes:
        for weights, limit, ties in product((*lists, None, *_fitted_weights(shape, call)), limits, _TIES):
            if sample.cuts or limit is None or limit != getattr(shape, "constant", None):
                yield replace(shape, weights=weights, limit=limit, ties=ties)


def _fitted_weights(shape: Rule, call: Call) -> Iterator[list[float]]:
    """A fused score is a weighted sum of what each lane would give alone, so the weights are a linear fit."""
    assert call.output is not None
    with contextlib.suppress(ValueError, np.linalg.LinAlgError):
        rule = rules.resolve(shape, rules.argument_values(call.wiring.arguments))
        fused = [rule.apply([lane]) for lane in rules.lanes_of(call)]
        shares = [dict(zip(alone.ids, alone.scores or (), strict=True)) for alone in fused]
        table = np.array([[share.get(identifier, 0.0) for share in shares] for identifier in call.output.ids])
        fit = np.linalg.lstsq(table, np.array(rules.known_scores(call.output)), rcond=None)[0]
        yield [round(float(weight), 6) for weight in fit]


def _roundest(above: float, up_to: float) -> float:
    middle = (above + up_to) / 2
    return next((rounded for digits in range(16) if above < (rounded := round(middle, digits)) <= up_to), up_to)


def _as_code(rule: Rule) -> str:
    values: dict[str, Any] = rules.parameters(rule)
    shown = [
        f.name for f in fields(rule) if f.default is MISSING or values[f.name] != f.default or f.name == "constant"
    ]
    listed = ", ".join(f"{name}={values[name]!r}" for name in shown)
    return f"rt.rules.{type(rule).__name__}({listed})".replace("'", '"')
