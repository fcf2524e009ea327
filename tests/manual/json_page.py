"""docs/json.md, from the result classes and the docstrings of their fields."""

import ast
import dataclasses
import inspect
import itertools
import re
import types
import typing
from collections.abc import Mapping, Sequence

from ranktrace_cli.integrate.apply import Changed, Preview
from ranktrace_cli.integrate.verify import Verification
from ranktrace_collector import Removed
from ranktrace_collector.segments.compaction import Compacted
from ranktrace_evaluation import Comparison, Evaluation, Explanation, Findings, QuerySample
from ranktrace_evaluation.datasets import Validation
from ranktrace_evaluation.gate.baseline import SavedBaseline
from ranktrace_experiments import AnswerScores, Difficulty, Judging, SweepResult, Tradeoffs
from ranktrace_experiments.difficulty.model import Predictions
from ranktrace_replay import Attribution, LiveExplanation, Replay, Suggestions
from tests.manual import json_shapes as shapes
from tests.manual.markdown import link, table

RESULTS = {
    "diagnose": Findings,
    "evaluate": Evaluation,
    "explain": Explanation,
    "explain --live": LiveExplanation,
    "runs": shapes.Runs,
    "report": shapes.Report,
    "replay": Replay,
    "attribute": Attribution,
    "suggest": Suggestions,
    "compare": Comparison,
    "baseline": SavedBaseline,
    "validate": Validation,
    "validate SWEEP.yaml": shapes.ConfigValidation,
    "snapshot": shapes.Snapshot,
    "init": shapes.Init,
    "tradeoffs": Tradeoffs,
    "sweep": SweepResult,
    "judge": Judging,
    "answers": AnswerScores,
    "difficulty train": Difficulty,
    "difficulty report": Difficulty,
    "difficulty predict": Predictions,
    "integrate plan": Preview,
    "integrate diff": Preview,
    "integrate apply": Changed,
    "integrate revert": Changed,
    "integrate verify": Verification,
    "import": shapes.Import,
    "traces": shapes.Traces,
    "health": shapes.Health,
    "queries": QuerySample,
    "sql": shapes.Sql,
    "prune": Removed,
    "delete": Removed,
    "compact": Compacted,
    "backup": shapes.Backup,
    "export": shapes.Export,
}
_NOTES = {"sweep": "If every query has judgments, it also has the keys of [tradeoffs](#tradeoffs)."}
_OPENING = """\
# JSON results

With `--json`, a [command](commands.md) prints one JSON object on stdout. This page lists its keys. Where a Python
function does the same work, its result has fields of the same names.

- A type that ends in `?` may be null. A map is an object whose keys vary, such as the names of metrics.
- NaN and the infinities are the strings `"NaN"`, `"Infinity"` and `"-Infinity"`.
- Throughout, `summary` is the result in a sentence, `run` is a run's id, `n` is a number of queries or searches, and
  `failed` is how many of those failed. An `interval` is a 95% confidence interval, unless its row says otherwise.
- A release may add keys, so ignore those that you do not know. The keys of `demo` may change, and are not listed."""
_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", object: "any", typing.Any: "any"}


def paragraphs():
    yield _OPENING
    yield "Commands: " + ", ".join(link(name, name) for name in sorted(RESULTS)) + "."
    headings = {}
    for name, result in RESULTS.items():
        yield f"## {name}"
        if result in headings:
            yield f"The same as {link(headings[result], headings[result])}."
        else:
            headings[result] = name
            yield _NOTES.get(name)
            yield from _object(result, headings)


def _object(kind, headings):
    """Its keys, and then the objects within it that have no heading yet."""
    base = kind.__base__ if kind.__base__ in headings else None
    inherited = {field.name for field in dataclasses.fields(base)} if base else ()
    hints, meanings, known = typing.get_type_hints(kind), _docstrings(kind), len(headings)
    rows = []
    for field in dataclasses.fields(kind):
        if field.name not in inherited:
            text = _type(hints[field.name], headings)
            text = f"{text.removesuffix('?')}, or absent" if "optional" in field.metadata else text
            rows.append((f"`{field.name}`", text, meanings.get(field.name, "")))
    yield meanings[None]
    if base:
        yield f"It has the keys of {link(headings[base], headings[base])}, and these:"
    alike = itertools.groupby(rows, lambda row: row[1:])
    yield table(["key", "type", "meaning"], [(", ".join(row[0] for row in group), *rest) for rest, group in alike])
    for inner in list(headings)[known:]:
        yield f"### {headings[inner]}"
        yield from _object(inner, headings)


def _type(hint, headings):
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        present = [_type(part, headings) for part in parts if part is not types.NoneType]
        return " or ".join(present) + "?" * (len(present) < len(parts))
    if origin is typing.Literal:
        return ", ".join(f"`{part}`" for part in parts)
    if dataclasses.is_dataclass(hint):
        if hint not in headings:
            assert hint.__name__.lower() not in {*map(str.lower, headings.values()), *RESULTS}, f"{hint} shares a name"
            headings[hint] = hint.__name__
        return link(headings[hint], headings[hint])
    if origin is None:
        return _SCALARS[hint]
    if issubclass(origin, Mapping):
        return f"map of {_type(parts[1], headings)}"
    assert issubclass(origin, Sequence), hint
    if origin is tuple and parts[-1] is not ...:
        return f"[{', '.join(_type(part, headings) for part in parts)}]"
    return f"list of {_type(parts[0], headings)}"


def _docstrings(kind):
    """By field, in JSON's terms. The class's own is under None."""
    found = {}
    for owner in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        [definition] = ast.parse(inspect.getsource(owner)).body
        found[None] = ast.get_docstring(definition) or ""
        for field, after in itertools.pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[field.target.id] = after.value.value
    return {name: re.sub(r"\bNone\b(?! of)", "`null`", text) for name, text in found.items()}
