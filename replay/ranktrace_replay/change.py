"""A what-if: operators removed, parameters set."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ranktrace import rules
from ranktrace.internal import InputError


@dataclass(frozen=True, slots=True)
class Change:
    without: frozenset[str] = frozenset()
    settings: tuple[tuple[str, str, str], ...] = ()
    """Operator, parameter and JSON value."""

    @classmethod
    def of(cls, without: Iterable[str] | str = (), settings: Mapping[str, Any] | None = None) -> Change:
        found = []
        for target, value in (settings or {}).items():
            operator, _, parameter = target.rpartition(".")
            if not operator or not parameter:
                raise InputError(f"cannot set {target!r}: name an operator and its parameter, as in fusion.k=50.")
            try:
                found.append((operator, parameter, json.dumps(value, separators=(",", ":"), allow_nan=False)))
            except (TypeError, ValueError):
                raise InputError(f"cannot set {target} to {value!r}: give a number, text, or a list of them.") from None
        change = cls(frozenset([without] if isinstance(without, str) else without), tuple(sorted(found)))
        if both := change.without.intersection(operator for operator, _, _ in found):
            raise InputError(f"{min(both)} is both removed and changed. Do one or the other.")
        return change

    @property
    def operators(self) -> frozenset[str]:
        return self.without.union(operator for operator, _, _ in self.settings)

    @property
    def values(self) -> dict[str, Any]:
        return {f"{operator}.{parameter}": json.loads(value) for operator, parameter, value in self.settings}

    def removes(self, call: str) -> bool:
        """An operator's name stands for all its calls; `name#2` for that one."""
        return call in self.without or ("#" in call and call.partition("#")[0] in self.without)

    def sets(self, call: str) -> dict[str, Any]:
        names = (call, call.partition("#")[0])
        return {parameter: json.loads(value) for operator, parameter, value in self.settings if operator in names}

    @property
    def flags(self) -> list[str]:
        """The change as arguments of `ranktrace replay`."""
        pairs = [("--without", name) for name in sorted(self.without)]
        pairs += [("--set", f"{operator}.{parameter}={value}") for operator, parameter, value in self.settings]
        return [word for pair in pairs for word in pair]

    def __str__(self) -> str:
        parts = [f"without {' and '.join(sorted(self.without))}"] if self.without else []
        if self.settings:
            parts.append("with " + ", ".join(f"{op}.{parameter}={value}" for op, parameter, value in self.settings))
        return ", ".join(parts) or "unchanged"


def divide_settings(
    settings: Mapping[str, Any], arguments: Iterable[str], rule: rules.Rule | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """New values for an operator's arguments, and for those parameters of its rule that are no argument."""
    names, behind = set(arguments), rules.arguments_of(rule) if rule else {}
    fixed = {name for name in (rules.parameters(rule) if rule else ()) if name not in behind and name not in names}
    given = {name if name in names else behind.get(name, name): v for name, v in settings.items() if name not in fixed}
    return given, {name: value for name, value in settings.items() if name in fixed}


def fusion_rule(spelling: str) -> rules.FusionRule:
    """What `OPERATOR.rule=METHOD:WEIGHTS` stands for. The operator keeps its limit."""
    method, _, listed = spelling.partition(":")
    weights = [float(weight) for weight in listed.split(",")] if listed else None
    if method.startswith("rrf"):
        return rules.RRF(constant=float(method[3:] or 60), weights=weights)
    normalize: Any = None if method == "sum" else method
    return rules.Weighted(weights=weights, normalize=normalize)


def parse_settings(texts: Iterable[str]) -> dict[str, Any]:
    """`OP.PARAM=V`, where V is JSON, numbers with commas between them, or text."""
    settings: dict[str, Any] = {}
    for text in texts:
        target, equals, value = text.partition("=")
        if not equals or not value:
            raise InputError(f"--set {text!r} has no value. Write OPERATOR.PARAMETER=VALUE, as in fusion.k=50.")
        if target.strip() in settings:
            raise InputError(f"{target} is set twice. Replay one value at a time.")
        settings[target.strip()] = _value(value.strip())
    return settings


def _value(text: str) -> Any:
    spelled = {"None": "null", "none": "null", "True": "true", "False": "false"}.get(text, text)
    for form in (spelled, f"[{text}]", f"0{text}"):
        try:
            return json.loads(form)
        except ValueError:
            continue
    return text
