"""The plan: what it may say, and its YAML file."""

from __future__ import annotations

import ast
import hashlib
from collections import Counter
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ranktrace import rules
from ranktrace.internal import KINDS, InputError, Kind, Spec
from ranktrace_evaluation.callables import CallableRef
from ranktrace_evaluation.datasets.files import open_text
from ranktrace_evaluation.datasets.trees import read_settings

FILE = "ranktrace-plan.yaml"
_MAX_BYTES = 1 << 20
_STAMP = "# As written: "
_GUIDE = f"""\
# What `ranktrace integrate PATH apply` will decorate. Change, add or delete entries; the `diff` phase shows the edits.
#   function:    path/to/file.py:name, or path/to/file.py:Class.method
#   kind:        {", ".join(KINDS)}
#   unresolved:  a question for you. Settle it and delete the line, or delete the entry.
#   rule:        for offline replay, such as rt.rules.Predicate(). `verify` says which ones fit.
#   candidates:  where the list is in what it returns, such as lambda result: result["hits"]
#   required:    true for access control, which `suggest` must leave alone
#   service:     the name for the `configure` call that is added; null adds none
"""


class PlannedFunction(BaseModel):
    """A function to decorate. As such, a pipeline."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    function: str
    name: str
    candidates: str | None = None
    confidence: Literal["high", "medium", "low"] | None = None
    reason: str | None = None
    unresolved: str | None = None

    @property
    def file(self) -> str:
        return CallableRef.parse(self.function).location

    @property
    def qualname(self) -> str:
        return CallableRef.parse(self.function).name

    @property
    def question(self) -> str | None:
        return self.unresolved

    @model_validator(mode="before")
    @classmethod
    def _named(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("name") is None and "function" in given:
            return given | {"name": CallableRef.parse(str(given["function"])).name.rpartition(".")[2]}
        return given

    @model_validator(mode="after")
    def _sound(self) -> Self:
        if not self.file.endswith(".py") or not all(map(str.isidentifier, self.qualname.split("."))):
            raise ValueError(f"write the function as path/to/file.py:name, not {self.function!r}")
        Spec("pipeline", self.name)
        if self.candidates is not None and not isinstance(expression(self.candidates), ast.Lambda):
            raise ValueError('write candidates as a lambda, such as: lambda result: result["hits"]')
        return self


class PlannedOperator(PlannedFunction):
    kind: Kind | None = None
    rule: str | None = None
    required: bool = False

    @property
    def question(self) -> str | None:
        return self.unresolved or (None if self.kind else f"It has no kind. Choose one of: {', '.join(KINDS)}.")

    @field_validator("rule")
    @classmethod
    def _known_rule(cls, text: str | None) -> str | None:
        if text is not None:
            build_rule(text)
        return text


class Plan(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1]
    service: str | None = Field(default=None, min_length=1)
    pipelines: tuple[PlannedFunction, ...] = ()
    operators: tuple[PlannedOperator, ...] = ()
    files: dict[str, str] = {}
    """The SHA-256 of each file as it was planned."""

    @property
    def entries(self) -> tuple[PlannedFunction, ...]:
        return *self.pipelines, *self.operators

    @property
    def questions(self) -> tuple[str, ...]:
        asked = [f"{entry.function}: {entry.question}" for entry in self.entries if entry.question]
        if not self.pipelines:
            asked.append("No pipeline is named. Under `pipelines`, add the function that runs one search.")
        if not self.operators:
            asked.append("No operator is named. Under `operators`, add the function of each step.")
        return tuple(asked)

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        for what, values in (
            ("function", [entry.function for entry in self.entries]),
            ("operator name", [operator.name for operator in self.operators]),
        ):
            if twice := [value for value, count in Counter(values).items() if count > 1]:
                raise ValueError(f"the {what} {twice[0]} is there twice; change or delete one")
        return self


def expression(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        raise ValueError(f"{text!r} is not a Python expression: {error.msg}") from None


def build_rule(text: str) -> rules.Rule:
    """A rule from its source, which is never run. A slip in it would otherwise stop the application at import."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Call(ast.Attribute(ast.Name("rt"), "arg"), [ast.Constant(str(name))], []):
                return rules.arg(name)
        return ast.literal_eval(node)

    match expression(text):
        case ast.Call(ast.Attribute(ast.Attribute(ast.Name("rt"), "rules"), name), args, keywords) if (
            name in rules.__all__ and name != "Rule"
        ):
            try:
                rule: rules.Rule = getattr(rules, name)(
                    *map(value, args), **{str(keyword.arg): value(keyword.value) for keyword in keywords}
                )
            except (TypeError, ValueError) as error:
                raise ValueError(f'{text} is no rule ({error}); give it plain values, or rt.arg("name")') from None
            return rule
    raise ValueError('write a rule as in code, such as rt.rules.TopK(limit=rt.arg("k"))')


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _stamp(body: str) -> str:
    return f"{_STAMP}{digest(body.encode())[:12]}\n"


def to_text(plan: Plan) -> str:
    def shown(entry: PlannedFunction) -> dict[str, Any]:
        first = {"function": entry.function} | ({"kind": entry.kind} if isinstance(entry, PlannedOperator) else {})
        return first | entry.model_dump(exclude_defaults=True)

    tree = plan.model_dump() | {name: list(map(shown, getattr(plan, name))) for name in ("pipelines", "operators")}
    body = _GUIDE + yaml.safe_dump(tree, sort_keys=False, allow_unicode=True, width=116)
    return body + _stamp(body)


def was_edited(path: Path) -> bool:
    with open_text(path, _MAX_BYTES) as file:
        body, mark, stamp = file.read().rpartition(_STAMP)
    return mark + stamp != _stamp(body)


def read(path: Path) -> Plan:
    if not path.exists():
        raise InputError(f"there is no plan at {path}. Run the `plan` phase first.")
    try:
        return Plan.model_validate(read_settings(path, _MAX_BYTES))
    except ValidationError as error:
        slips = (
            " ".join([*(str(at + 1 if isinstance(at, int) else at) for at in slip["loc"])] or ["the plan"])
            + f": {slip['msg'].removeprefix('Value error, ')}"
            for slip in error.errors()
        )
        raise InputError(f"{path} cannot be used. {'; '.join(slips)}. Fix it, or plan again with --force.") from None
