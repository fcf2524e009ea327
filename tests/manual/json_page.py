"""docs/json.md, from the result classes. A key's meaning is its field's docstring, or else its entry in `COMMON`."""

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
from tests.support import ROOT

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
COMMON = {
    "summary": ("string", "The result in words."),
    "sentence": ("string", "What the object's other keys say, as a sentence."),
    "warnings": ("list of string", "The warnings, as sentences."),
    "run": ("string", "The run's id. Where it may be `null`, that means searches outside a run."),
    "name": ("string", "The name of the run, sweep or operator that the object describes."),
    "kind": ("string", "The operator's kind, such as `retrieve`; or `untraced`, for code between operators."),
    "tags": ("list of string", "The run's tags, from `--tag`."),
    "notes": ("string", "The run's `--notes`, or `null`."),
    "service": ("string", "The name of the application that sent the traces."),
    "pipeline": ("string", "The pipeline's name."),
    "query_id": ("string", "The query's id."),
    "query": ("string", "The query's text, after redaction. `null` if it was not recorded."),
    "doc_id": ("string", "The judged document's id."),
    "n": ("integer", "How many queries the figures cover, including those that failed."),
    "failed": ("integer", "How many of those queries failed. Each scores zero."),
    "metric": ("string", "The metric that the figures are about, such as `ndcg@10`."),
    "metrics": ("map of number", "The mean of each metric, by name."),
    "intervals": ("map of [number, number]", "The 95% confidence interval of each of `metrics`."),
    "latency_ms": ("map of number", "`p50`, `p95` and `p99` of the time, in milliseconds. Empty if nothing was timed."),
    "cost_per_1000": ("number", "The cost of 1,000 searches, from declared prices. `null` if none is declared."),
}
"""The type and meaning of each key that many objects have. It holds for a field of that type with no docstring."""
_OPENING = """\
# JSON results

With `--json`, a [command](commands.md) prints one JSON object on stdout. This page says what each key means, in the
words of the [glossary](concepts.md#glossary). Where a Python function does the same work, its result has fields of
the same names.

- A `?` marks a value that may be null. A map is an object whose keys vary, such as the names of metrics.
- NaN and the infinities are the strings `"NaN"`, `"Infinity"` and `"-Infinity"`.
- Ids and texts are as [redaction](redaction.md) left them. Costs are in the currency of the prices that you declared.
- A release may add keys, so ignore those that you do not know. The keys of `demo` may change, and are not listed."""
_COLUMNS = ["key", "type", "meaning"]
_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", object: "any", typing.Any: "any"}


def paragraphs():
    yield _OPENING
    yield "Commands: " + ", ".join(link(name, name) for name in sorted(RESULTS)) + "."
    yield "## Common keys"
    yield "These mean the same in every object that lists them under its table."
    yield table(_COLUMNS, [(f"`{key}`", *rest) for key, rest in COMMON.items()])
    headings = {}
    for name, result in RESULTS.items():
        yield f"## {name}"
        if result in headings:
            yield f"The same as {link(headings[result], headings[result])}."
        else:
            headings[result] = name
            yield _NOTES.get(name)
            yield from describe(result, headings)


def describe(kind, headings):
    """Its keys, and then the objects within it that have no heading yet."""
    base = kind.__base__ if kind.__base__ in headings else None
    inherited = {field.name for field in dataclasses.fields(base)} if base else ()
    hints, meanings, known = typing.get_type_hints(kind), _docstrings(kind), len(headings)
    rows, common = [], []
    for field in dataclasses.fields(kind):
        if field.name in inherited:
            continue
        key, text = f"`{field.name}`", _type(hints[field.name], headings)
        plain = text.removesuffix("?")
        if field.name in meanings:
            rows.append((key, f"{plain}, or absent" if "optional" in field.metadata else text, meanings[field.name]))
        else:
            assert field.name in COMMON and COMMON[field.name][0] == plain, (
                f"{kind.__name__}.{field.name} has no meaning. Give the field a docstring."
            )
            common.append(key + text.removeprefix(plain))
    yield meanings[None]
    if base:
        yield f"It has the keys of {link(headings[base], headings[base])}, and these:"
    yield table(_COLUMNS, rows)
    if common:
        yield f"{link('Common keys', 'Common keys')}: {', '.join(common)}."
    for inner in list(headings)[known:]:
        yield f"### {headings[inner]}"
        yield from describe(inner, headings)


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
    return {name: _linked(re.sub(r"\bNone\b(?! of)", "`null`", text)) for name, text in found.items()}


def _linked(text):
    """`docs/explain.md#causes` becomes a link, under that page's title."""

    def titled(found):
        title = (ROOT / "docs" / found[1]).read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        return f"[{title}]({found[1]}{found[2] or ''})"

    return re.sub(r"\bdocs/([\w-]+\.md)(#[\w-]+)?", titled, text)
