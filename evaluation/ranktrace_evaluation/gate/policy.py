"""What a candidate must meet, read strictly: a slip in a policy must never weaken the gate."""

from __future__ import annotations

import contextlib
import difflib
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from ranktrace.internal import InputError
from ranktrace_evaluation.datasets.model import shown
from ranktrace_evaluation.datasets.trees import SeveralValues, read_tree
from ranktrace_evaluation.formats import counted
from ranktrace_evaluation.identifiers import stored_query_id
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.slices import as_text, slice_values

PolicySource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | None

COST = "cost_per_1000"
DEFAULT_POLICY: Mapping[str, Any] = {"checks": [{"metric": "ndcg@10", "max_regression": 0.02}]}
_MAX_BYTES = 1 << 20
_SMALLEST = "checks: [{metric: ndcg@10, max_regression: 0.02}]"
_CHANGEABLE = ("corpus", "index", "model", "queries")
_LATENCY = re.compile(r"latency_p([1-9][0-9]?(?:\.[0-9]+)?)")


@dataclass(frozen=True)
class CheckScope:
    """The queries and the output that a check is about."""

    operator: str | None = None
    slice: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Metadata keys, each with the values that put a query in the slice."""

    def includes(self, metadata: Mapping[str, object]) -> bool:
        return all(not set(values).isdisjoint(slice_values(metadata, key)) for key, values in self.slice)

    def __str__(self) -> str:
        conditions = ", ".join(f"{key}={'|'.join(values)}" for key, values in self.slice)
        return (f" at {self.operator}" if self.operator else "") + (f" for {conditions}" if conditions else "")


@dataclass(frozen=True)
class QualityCheck:
    metric: Metric
    margin: float
    scope: CheckScope = CheckScope()
    queries: tuple[str, ...] = ()
    """If any are listed, the margin holds for each of them, not for a mean."""

    @property
    def name(self) -> str:
        listed = counted(len(self.queries), "listed query", "listed queries")
        return f"{self.metric}{self.scope}" + (f" on {listed}" if self.queries else "")


@dataclass(frozen=True)
class BudgetCheck:
    """A limit on a latency percentile, or on cost."""

    metric: str
    percentile: float | None
    limit: float
    relative: bool
    """Whether the limit is on the increase, as a share of the baseline's value."""
    scope: CheckScope = CheckScope()

    @property
    def name(self) -> str:
        return f"{self.metric}{self.scope}"


Check = QualityCheck | BudgetCheck


@dataclass(frozen=True)
class Policy:
    checks: tuple[Check, ...]
    confidence: float
    min_queries: int
    max_failure_rate: float
    fixed_suite: bool
    expect_changed: frozenset[str]


def load_policy(source: PolicySource) -> Policy:
    """From a YAML or JSON file, or a mapping of the same form. None gives the default."""
    if source is None or isinstance(source, Mapping):
        return _policy(DEFAULT_POLICY if source is None else source, "the policy")
    try:
        # With its spelling, so that the id or slice 1.10 is not taken for 1.1.
        return _policy(read_tree(Path(source), _MAX_BYTES), str(source))
    except SeveralValues:
        raise InputError(f"{source} holds several JSON values. A policy is one object.") from None


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _policy(tree: Any, source: str) -> Policy:
    with _at(source):
        if not isinstance(tree, Mapping):
            raise InputError(f"this is not a policy. The smallest is `{_SMALLEST}`.")
        _known(tree, ("checks", "confidence", "min_queries", "max_failure_rate", "fixed_suite", "expect_changed"))
        if not (isinstance(entries := tree.get("checks"), list | tuple) and entries):
            raise InputError(f"it has no list of checks, so anything would pass. Add one, as in `{_SMALLEST}`.")
        confidence = _number(tree, "confidence", 0.8, 1, "from 0.8 to below 1, such as 0.95", 0.95)
        failure_rate = _number(tree, "max_failure_rate", 0, 1, "from 0 to below 1, such as 0.01", 0)
        if not (least := _number(tree, "min_queries", 1, math.inf, "of queries, 1 or more", 1)).is_integer():
            raise InputError(f"min_queries is {least}. Give a whole number.")
        if not isinstance(fixed := _meaning(tree.get("fixed_suite", False)), bool):
            raise InputError(f"fixed_suite is {shown(fixed)}. Give true or false.")
        changed = [] if tree.get("expect_changed", []) == [] else _texts(tree["expect_changed"], "expect_changed")
        if unknown := [name for name in changed if name not in _CHANGEABLE]:
            raise InputError(f"expect_changed cannot hold {shown(unknown[0])}. It takes {', '.join(_CHANGEABLE)}.")
    checks = []
    for number, entry in enumerate(entries, 1):
        with _at(f"{source}, line {entry.line}" if hasattr(entry, "line") else f"{source}, check {number}"):
            checks.append(_check(entry))
    return Policy(tuple(dict.fromkeys(checks)), confidence, int(least), failure_rate, fixed, frozenset(changed))


def _check(entry: Any) -> Check:
    if not isinstance(entry, Mapping):
        raise InputError(f"{shown(entry)} is not a check. Write one as {{metric: ndcg@10, max_regression: 0.02}}.")
    _known(entry, ("metric", "max_regression", "max", "max_increase", "operator", "slice", "queries"))
    if not isinstance(name := entry.get("metric"), str):
        raise InputError(f"a check needs one `metric`, such as ndcg@10, latency_p95 or {COST}.")
    scope = _scope(entry)
    if "latency" in name.lower() or "cost" in name.lower():
        return _budget(entry, name.lower(), scope)
    metric = Metric.parse(name)
    if "max" in entry or "max_increase" in entry:
        raise InputError(f"max and max_increase limit latency or cost. Give {metric} a max_regression.")
    if "queries" in entry and scope.slice:
        raise InputError("a check has either a slice or a list of queries. Make it two checks.")
    queries = tuple(map(stored_query_id, _texts(entry["queries"], "queries"))) if "queries" in entry else ()
    if not queries and "max_regression" not in entry:
        raise InputError(f"the check on {metric} has no max_regression. Add one, such as 0.02.")
    advice = "from 0 to below 1, in the metric's own units: 0.02 lets 0.50 fall to 0.48"
    return QualityCheck(metric, _number(entry, "max_regression", 0, 1, advice, 0), scope, queries)


def _budget(entry: Mapping[str, Any], name: str, scope: CheckScope) -> BudgetCheck:
    if not (latency := _LATENCY.fullmatch(name)) and name != COST:
        raise InputError(f"unknown metric {shown(name)}. Use {COST}, or a percentile such as latency_p95.")
    if "max_regression" in entry or "queries" in entry or ("max" in entry) == ("max_increase" in entry):
        raise InputError(f"{name} takes one limit: `max`, or `max_increase` such as 20%. For both, write two checks.")
    percentile = float(latency[1]) if latency else None
    if "max" in entry:
        advice = "of milliseconds, 0 or more" if latency else "of 0 or more"
        return BudgetCheck(name, percentile, _number(entry, "max", 0, math.inf, advice), False, scope)
    # A bare 20 or 0.2 could as well mean milliseconds.
    if not (share := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?%", str(entry["max_increase"]))):
        raise InputError(f"max_increase is {shown(entry['max_increase'])}. Give a percentage, such as 20%.")
    return BudgetCheck(name, percentile, float(share[1]) / 100, True, scope)


def _scope(entry: Mapping[str, Any]) -> CheckScope:
    if "operator" in entry and not (isinstance(entry["operator"], str) and entry["operator"]):
        raise InputError("`operator` takes the name of one operator. For several, write a check for each.")
    if "slice" in entry and not (isinstance(entry["slice"], Mapping) and entry["slice"]):
        raise InputError("`slice` takes keys of the queries' metadata and their values, as in {language: de}.")
    conditions = tuple((str(key), _texts(values, f"slice {key}")) for key, values in entry.get("slice", {}).items())
    return CheckScope(entry.get("operator"), conditions)


def _known(mapping: Mapping[Any, Any], keys: Collection[str]) -> None:
    for key in mapping:
        if key not in keys:
            close = difflib.get_close_matches(str(key), keys, 1)
            remedy = f"Did you mean {close[0]}?" if close else f"The keys here are {', '.join(keys)}."
            raise InputError(f"unknown key {shown(key)}. {remedy}")


def _meaning(value: Any) -> Any:
    return getattr(value, "meaning", value)


def _number(
    mapping: Mapping[str, Any], key: str, least: float, below: float, advice: str, default: float | None = None
) -> float:
    given = mapping.get(key, default)
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(_meaning(given), bool) and least <= float(given) < below:
            return float(given)
    raise InputError(f"{key} is {'empty' if given is None else shown(given)}. Give a number {advice}.")


def _texts(value: Any, what: str) -> tuple[str, ...]:
    values = value if isinstance(value, list | tuple) else [value]
    if not values or not all(isinstance(item, str | int | float) for item in values):
        raise InputError(f"{what} takes a value, or a list of values that is not empty.")
    # What was typed stands: the query id 1.10 is not 1.1.
    return tuple(dict.fromkeys(str(item) if isinstance(item, str) else as_text(item) for item in values))
