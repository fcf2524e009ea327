"""Rules to paste. One is offered only if the record, and the code where it could be read, support it and no other."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import MISSING, fields

from ranktrace import rules
from ranktrace.rules import Budget, Predicate, Rule
from ranktrace_replay.facts import Facts
from ranktrace_replay.inference.fit import Fit
from ranktrace_replay.pipeline_profile import ENOUGH
from ranktrace_replay.results import RuleHint

_PROMISES: dict[str | None, str] = {
    "verdict": "it keeps or drops a candidate regardless of its rank, its score and the other candidates",
    "score": "it scores a candidate regardless of its earlier score and the other candidates",
    None: "the rule also holds for inputs that were not recorded",
}


def hints(all_facts: Iterable[Facts]) -> tuple[RuleHint, ...]:
    found = {
        name: RuleHint(name, f"rule={_as_code(rule)}", _PROMISES[rule.per_candidate])
        for facts in all_facts
        for name, fit in facts.profile.fits.items()
        if isinstance(name, str) and len(facts.profile.searches) >= ENOUGH and (rule := _supported(fit, facts))
    }
    return tuple(found.values())


def _supported(fit: Fit, facts: Facts) -> Rule | None:
    if len(found := list(facts.standing(fit, fit.explanations))) != 1 or fit.kind == "retrieve":
        return None
    [explanation], traits = found, fit.traits
    rule = explanation.main
    if (
        len(explanation.stages) > 1
        or explanation.lanes
        or explanation.head
        or explanation.reads
        or explanation.passes_on
    ):
        return None
    if type(rule).__name__ not in rules.__all__ or (rule.per_candidate == "score" and not explanation.scores_follow):
        return None
    if isinstance(rule, Budget) and rule.overflow == "skip":  # So does a cap, or the dropping of near-duplicates.
        return None
    # These fit almost any filter, so the code has to speak for them.
    if isinstance(rule, Predicate | Budget) and (traits is None or "opaque" in traits.marks):
        return None
    return None if rule.computable and rule.max_length is None and fit.may_cut else rule


def _as_code(rule: Rule) -> str:
    values = {
        name: list(value) if isinstance(value, tuple) else value for name, value in rules.parameters(rule).items()
    }
    shown = [
        f.name for f in fields(rule) if f.default is MISSING or values[f.name] != f.default or f.name == "constant"
    ]
    listed = ", ".join(f"{name}={values[name]!r}" for name in shown)
    return f"rt.rules.{type(rule).__name__}({listed})".replace("'", '"')
