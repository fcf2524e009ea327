"""Refusing a change that names what the pipeline does not have."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from ranktrace import _rule_json
from ranktrace._errors import InputError
from ranktrace.rules import Rule
from ranktrace_evaluation.summary import need_labels
from ranktrace_replay.change import Change
from ranktrace_replay.checks import load_rule
from ranktrace_replay.offline import divide_settings
from ranktrace_replay.subject import Subject
from ranktrace_replay.survey import OperatorRecord


def operators_of(subject: Subject) -> dict[str, OperatorRecord]:
    records = {name: record for facts in subject.facts.values() for name, record in facts.operators.items()}
    if not records:
        raise InputError(
            f"{subject.name} has no traced operators, so there is nothing to replay. "
            "Put @ranktrace.operator on the pipeline's steps, and record it again. "
            "A trace whose spans are not all in the store does not count."
        )
    return records


def rule_of(record: OperatorRecord) -> Rule | None:
    with contextlib.suppress(ValueError):
        return load_rule(min(record.rules))
    return None


def validate(change: Change, subject: Subject) -> None:
    operators = operators_of(subject)
    calls = {call for facts in subject.facts.values() for call in facts.survey.calls}
    if not change.operators:
        raise InputError(f"say what to change, with --without or --set. The operators are: {', '.join(operators)}.")
    if unknown := change.operators - operators.keys() - calls:
        raise InputError(f"{subject.name} has no operator {min(unknown)!r}. Its operators are: {', '.join(operators)}.")
    for name, parameter, text in change.settings:
        record = operators[name.partition("#")[0]]
        rule, value = rule_of(record), json.loads(text)
        known = [*record.arguments, *(_rule_json.parameters(rule) if rule else ())]
        if parameter not in known:
            has = f"It has: {', '.join(dict.fromkeys(known))}." if known else "It has none; give it an argument."
            raise InputError(f"{name} has no parameter {parameter!r}. {has}")
        if rule is not None:
            try:
                _check_value(rule, record, parameter, value)
            except ValueError as error:
                raise InputError(f"cannot set {name}.{parameter} to {text}. {error}.") from None


def _check_value(rule: Rule, record: OperatorRecord, parameter: str, value: Any) -> None:
    arguments, values = divide_settings({parameter: value}, set(record.arguments), rule)
    values |= {name: value for name, source in _rule_json.arguments_of(rule).items() if source in arguments}
    type(rule)(**_rule_json.parameters(rule) | values)
    if values.get("weights") is not None and len(value) != record.lanes:
        raise ValueError(f"It fuses {record.lanes} lanes, and needs a weight for each")


def labelled_ids(subject: Subject) -> list[str]:
    if subject.run is not None:
        need_labels(subject.run)
    if not subject.labelled:
        raise InputError(
            "none of these traces has feedback, so there is no metric. Attach some with rt.feedback(), "
            "or use `ranktrace replay`, which needs no labels."
        )
    return subject.labelled
