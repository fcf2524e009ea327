"""The one table from a rule to its check against the record, and to its transfer: what it gives for a new input."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, Generic, NamedTuple, TypeVar

from ranktrace import rules
from ranktrace.internal import Call, Ranking
from ranktrace.rules import (
    RRF,
    Boost,
    Budget,
    Dedupe,
    Page,
    PerParent,
    Pointwise,
    Predicate,
    Prefix,
    Rule,
    Threshold,
    TopK,
    Weighted,
)
from ranktrace_evaluation.formats import counted
from ranktrace_replay import partial_ranking, transfers
from ranktrace_replay.inferred_rules import (
    Blend,
    Borda,
    Common,
    Gap,
    Interleave,
    Latest,
    Order,
    Parents,
    PostFiltered,
    Rearranged,
    Scaled,
    Scorer,
    Sort,
    Subset,
    kept_places,
)
from ranktrace_replay.partial_ranking import (
    Value,
    distinct,
    simplified,
)
from ranktrace_replay.transfers import NeedsLiveError, ReplayedCall

R = TypeVar("R", bound=Rule)


class RuleRow(NamedTuple, Generic[R]):
    check: Callable[[R, Sequence[Ranking], Ranking], bool]
    """As `Rule.check`."""
    transfer: Callable[[R, ReplayedCall], Value] | None
    """The output where `Rule.apply` cannot give it: the rule is not computable, or an input is only partly known.
    With None, such a search is not replayable."""


def check(rule: Rule, call: Call) -> bool:
    """Raise ValueError, with the difference, unless `rule` gives this complete call's output.

    Returns whether it gives the output's scores too.
    """
    if call.output is None:
        raise ValueError("it returns no candidates")
    if not call.received and not rule.is_retriever:
        raise ValueError("it was given no list of candidates")
    return _row(rule).check(rule, rules.lanes_of(call), call.output)


def output(rule: Rule, call: ReplayedCall) -> Value:
    """Raises ValueError if the rule cannot take the inputs, and NeedsLiveError if the record cannot tell."""
    transfer, inputs = _row(rule).transfer, call.inputs
    if rule.reads_ids and any(map(_has_hashed_ids, inputs)):
        raise ValueError("it reads ids, say to break ties, and these are hashed; use --live")
    if rule.computable and (lanes := known_lanes(rule, inputs)) is not None:
        if isinstance(rule, rules.FusionRule) and rule.leaves_order_open:
            return transfers.in_tiers(rule, lanes)
        return rule.apply(lanes)
    if transfer is None:
        raise NeedsLiveError("would be given a list that is only partly known")
    return transfer(rule, call)


def known_lanes(rule: Rule, inputs: Sequence[Value]) -> list[Ranking] | None:
    """The inputs, if they are known in all that the rule reads."""
    lanes = []
    for value in inputs:
        if not isinstance(value, Ranking) or (rule.needs_scores and not transfers.is_scored(value)):
            return None
        lanes.append(value)
    return lanes


def passed_through(inputs: Sequence[Value]) -> Value:
    """What a removed operator returns: its inputs in order, with later duplicates dropped."""
    whole = partial_ranking.joined(inputs)
    if isinstance(whole, Ranking):
        repeats = len(set(whole.ids)) < len(whole.ids)
        return rules.picked(whole, rules.first_occurrences(whole.ids) if repeats else range(len(whole.ids)))
    return simplified(whole.then(distinct))


def _row(rule: Rule) -> RuleRow[Any]:
    # By its very class: a rule that extends another need not behave like it.
    if (row := TABLE.get(type(rule))) is None:
        raise ValueError(f"replay does not know the rule {rule}")
    return row


def _has_hashed_ids(value: Value) -> bool:
    return any(identifier.startswith("hash:") for identifier in value.ids)


# Checks of the rules that are not computable.


def _check_prefix(rule: Prefix, lanes: Sequence[Ranking], output: Ranking) -> bool:
    if rule.limit is not None and len(output.ids) > rule.limit:
        raise ValueError(f"it returned {counted(len(output.ids), 'candidate')} for a limit of {rule.limit}")
    return True


def _check_predicate(rule: Predicate, lanes: Sequence[Ranking], output: Ranking) -> bool:
    whole = rules.joined(lanes)
    verdicts = list(map(set(output.ids).__contains__, whole.ids))
    rules.check_ids(list(compress(whole.ids, verdicts))[: rule.limit], output.ids)
    return (list(compress(whole.scores or (), verdicts))[: rule.limit] or None) == output.scores


def _check_budget(rule: Budget, lanes: Sequence[Ranking], output: Ranking) -> bool:
    whole = rules.joined(lanes)
    if rule.overflow == "stop":
        rules.check_ids(whole.ids[: len(output.ids)], output.ids)
    rules.check_length(len(output.ids[: rule.limit]), len(output.ids))
    try:
        return rules.picked(whole, kept_places(whole, output)).scores == output.scores
    except ValueError:
        raise ValueError("its output is not some of its input, in that order") from None


def _check_pointwise(rule: Pointwise, lanes: Sequence[Ranking], output: Ranking) -> bool:
    whole = rules.joined(lanes)
    scores = _sorted_scores(whole, output, rule.limit, rule.ascending)
    if len(set(scores)) < len(scores) or len(set(whole.ids)) < len(whole.ids):
        _check_stable(whole, output, scores, rule.ascending)
    return True


def _check_boost(rule: Boost, lanes: Sequence[Ranking], output: Ranking) -> bool:
    whole = rules.joined(lanes)
    scores = _sorted_scores(whole, output, rule.limit, ascending=False)
    rules.known_scores(whole)
    if Counter(output.ids) - Counter(whole.ids):
        raise ValueError("it returns a candidate more often than it was given")
    # Occurrences of an id may have arrived with different scores; replay will not tell them apart.
    if len(set(scores)) < len(scores) and len(set(whole.ids)) == len(whole.ids):
        _check_stable(whole, output, scores, ascending=False)
    return True


def _sorted_scores(whole: Ranking, output: Ranking, limit: int | None, ascending: bool) -> list[float]:
    """The output's scores, if it could be the input sorted by them and cut."""
    rules.check_length(len(whole.ids[:limit]), len(output.ids))
    try:
        scores = rules.known_scores(output)
    except ValueError:
        raise ValueError("it returns candidates without their new scores") from None
    if scores != sorted(scores, reverse=not ascending):
        raise ValueError("its output is not sorted by the scores that it returns")
    if not set(whole.ids).issuperset(output.ids):
        raise ValueError("it returns a candidate that it was not given")
    return scores


def _check_stable(whole: Ranking, output: Ranking, scores: list[float], ascending: bool) -> None:
    known = dict(zip(output.ids, scores, strict=True))
    if any(known[identifier] != score for identifier, score in zip(output.ids, scores, strict=True)):
        raise ValueError("it gives one candidate two different scores")
    ids = [identifier for identifier in whole.ids if identifier in known]
    order = rules.by_score([known[identifier] for identifier in ids], ascending)
    rules.check_ids([ids[place] for place in order][: len(scores)], output.ids)


TABLE: dict[type[Rule], RuleRow[Any]] = {
    Prefix: RuleRow(_check_prefix, transfers.prefix),
    RRF: RuleRow(RRF.check, transfers.fusion),
    Weighted: RuleRow(Weighted.check, transfers.fusion),
    TopK: RuleRow(TopK.check, transfers.top_k),
    Page: RuleRow(Page.check, transfers.page),
    Dedupe: RuleRow(Dedupe.check, transfers.dedupe),
    Threshold: RuleRow(Threshold.check, transfers.threshold),
    Predicate: RuleRow(_check_predicate, transfers.predicate),
    Pointwise: RuleRow(_check_pointwise, transfers.pointwise),
    Boost: RuleRow(_check_boost, transfers.boost),
    Budget: RuleRow(_check_budget, transfers.budget),
    PerParent: RuleRow(PerParent.check, transfers.per_parent),
    # Those that are only ever inferred.
    Blend: RuleRow(Blend.check, transfers.fusion),
    Borda: RuleRow(Borda.check, transfers.fusion),
    Common: RuleRow(Common.check, None),
    Scaled: RuleRow(Scaled.check, transfers.scaled),
    Gap: RuleRow(Gap.check, transfers.gap),
    Interleave: RuleRow(Interleave.check, None),
    Latest: RuleRow(Latest.check, transfers.latest),
    Order: RuleRow(Order.check, transfers.order),
    Parents: RuleRow(Parents.check, transfers.parents),
    PostFiltered: RuleRow(PostFiltered.check, transfers.prefix),
    Rearranged: RuleRow(Rearranged.check, transfers.rearranged),
    Scorer: RuleRow(Scorer.check, transfers.scorer),
    Sort: RuleRow(Sort.check, transfers.sort),
    Subset: RuleRow(Subset.check, transfers.subset),
}
