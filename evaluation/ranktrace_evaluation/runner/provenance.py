"""Gathering a manifest's facts: about the labels, the pipeline, and the machine."""

from __future__ import annotations

import json
import os
import platform
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ranktrace.internal import Argument, Call, Redactor, current_settings
from ranktrace_evaluation.datasets import Dataset
from ranktrace_evaluation.diagnosis.graph import Edge, Graph
from ranktrace_evaluation.files import digest
from ranktrace_evaluation.reports.rows import extend_order
from ranktrace_evaluation.runner.cases import Case
from ranktrace_evaluation.runs import MODEL_LABELLED, REVISIONS, Git, JudgedQuery, ManifestOperator, ModelLabels

_GIT_SECONDS = 10
_MOST_REVISIONS = 10


def label_hash(dataset: Dataset, cases: Sequence[Case]) -> str:
    queries = [*(case.query.id for case in cases), *(dataset.missing if dataset.queries else ())]
    # Adding zero turns -0.0 into 0.0, and an integer into a float.
    grades = {query: {id: grade + 0.0 for id, grade in dataset.judgments[query].items()} for query in queries}
    return digest([MODEL_LABELLED, grades] if any(case.model_labelled for case in cases) else grades)


def model_labels(dataset: Dataset, cases: Sequence[Case]) -> ModelLabels | None:
    """None unless the dataset says that a language model made some of these cases' judgments."""
    models = [model for case in cases for model in dataset.model_labels(case.query.id).values()]
    if not models:
        return None
    name = " and ".join(sorted(map(revision, set(models))))
    judged = sum(len(case.judgments.grades) for case in cases)
    share = "all the judgments" if len(models) == judged else f"{len(models):,} of the {judged:,} judgments"
    mixed = any(len(dataset.model_labels(query)) < len(grades) for query, grades in dataset.judgments.items())
    return ModelLabels(name, "", (), 0, mixed, "", f"These scores are model-labelled: {name} made {share}.")


def query_hash(cases: Sequence[Case]) -> str | None:
    queries = {
        case.query.id: (case.query.text, case.query.filters, case.query.metadata.get("time_anchor")) for case in cases
    }
    return digest(queries) if any(case.query.text for case in cases) else None


def scrubbed(text: str, name: str = "text") -> str:
    """Without secrets, even if the application has turned their detection off."""
    for redactor in (current_settings().redactor, Redactor()):
        text = redactor.metadata({name: text}).get(name) or ""
    return text


def revision(text: str) -> str:
    """Two that differ only in what redaction removes must still differ. Four digits tell nothing of a secret."""
    safe = _short(scrubbed(text, "revision"), Path.cwd())
    return text if safe == text or not text else f"{safe} #{digest(text)[:4]}"


def shown_path(path: str | os.PathLike[str], folder: Path) -> str:
    whole = Path(os.path.abspath(folder / Path(path).expanduser()))
    inside = whole.is_relative_to(folder) and folder != folder.parent
    return scrubbed(whole.relative_to(folder).as_posix() if inside else whole.name)


def _short(value: Any, folder: Path) -> Any:
    """A parameter without the working folder or the home folder in it."""
    if isinstance(value, dict):
        return {key: _short(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_short(item, folder) for item in value]
    for base, mark in ((folder, "."), (Path(os.path.expanduser("~")), "~")):
        if isinstance(value, str) and value.startswith(f"{base}{os.sep}"):
            return mark + value.removeprefix(str(base))
    return value


def machine() -> dict[str, str]:
    return {
        "python": platform.python_version(),
        "system": platform.system(),
        "machine": platform.machine(),
        "cpus": str(os.cpu_count()),
    }


def dependencies() -> dict[str, str]:
    """From the names of the .dist-info folders. Reading each one's metadata would slow every run."""
    found: dict[str, str] = {}
    for entry in sys.path:
        for folder in Path(entry).glob("*.dist-info"):
            name, _, version = folder.stem.partition("-")
            found.setdefault(name.lower().replace("_", "-"), version)
    return dict(sorted(found.items()))


def git_state() -> Git | None:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        status = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    # A branch's name may be any bytes, and is only shown: it is no reason to refuse a run.
    lines = status.stdout.decode(errors="replace").splitlines()
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    commit, branch = headers.get("branch.oid"), headers.get("branch.head", "(detached)")
    return Git(
        None if commit == "(initial)" else commit,
        None if branch == "(detached)" else scrubbed(branch),
        dirty=len(headers) < len(lines),
    )


@dataclass
class _ObservedOperator:
    kind: str
    call: Call | None = None
    inputs: dict[str, None] = field(default_factory=dict)
    first: dict[str, tuple[Argument, str | None]] = field(default_factory=dict)
    """Each argument as first seen, and the query it was seen with."""
    varying: set[str] = field(default_factory=set)
    repeated: set[str] = field(default_factory=set)
    """Arguments that had the same value for two different queries, and so are made from neither."""


class ObservedPipeline:
    """The pipeline and its revisions, as a run's traces show them."""

    def __init__(self, declared: Mapping[str, str]) -> None:
        self._folder = Path.cwd()
        self._operators: dict[str, _ObservedOperator] = {}
        self._order: list[str] = []
        self._root: tuple[str, _ObservedOperator] | None = None
        self._revisions = {kind: dict.fromkeys([declared[kind]] if kind in declared else ()) for kind in REVISIONS}

    def add(self, query: JudgedQuery, graph: Graph) -> None:
        trace = query.trace
        if trace is None:
            return
        for kind, value in (trace.labels or {}).items():
            if kind in self._revisions and len(self._revisions[kind]) < _MOST_REVISIONS:
                self._revisions[kind][str(value)] = None
        if query.error is not None or trace.root is None:
            return
        labels = {node.name: node.label for node in graph.nodes}
        extend_order(self._order, (node.label for node in graph.nodes))
        for node in graph.nodes:
            operator = self._operators.setdefault(node.label, _ObservedOperator(node.kind))
            _note(operator, node.call, (*node.inputs, node.result), labels, trace.query)
        self._root = self._root or (trace.pipeline, _ObservedOperator("pipeline"))
        _note(self._root[1], trace.root, (graph.result,), labels, trace.query)

    def revisions(self) -> dict[str, tuple[str, ...]]:
        return {kind: tuple(sorted(map(revision, values))) for kind, values in self._revisions.items() if values}

    def pipeline(self) -> tuple[ManifestOperator, ...]:
        operators = [(name, self._operators[name]) for name in self._order] + ([self._root] if self._root else [])
        return tuple(self._operator(name, operator) for name, operator in operators)

    def _operator(self, name: str, operator: _ObservedOperator) -> ManifestOperator:
        parameters = {}
        for key, (argument, _) in operator.first.items():
            if argument.value is None or key in operator.varying or key == "query_id":
                continue
            # Text that was seen with one query only may be that query's, reworded.
            if '"' not in argument.value or argument.origin == "default" or key in operator.repeated:
                parameters[key] = _short(json.loads(argument.value, parse_constant=str), self._folder)
        wiring = operator.call.wiring if operator.call else None
        return ManifestOperator(
            name,
            operator.kind,
            tuple(operator.inputs),
            parameters,
            tuple(key for key in operator.first if key not in parameters),
            json.loads(wiring.rule, parse_constant=str) if wiring and wiring.rule else None,
            wiring.cost if wiring else 0.0,
            wiring.cost_per_candidate if wiring else 0.0,
        )


def _note(
    operator: _ObservedOperator,
    call: Call | None,
    edges: Sequence[Edge | None],
    labels: Mapping[str, str],
    text: str | None,
) -> None:
    operator.inputs.update(
        (labels[edge.source], None) for edge in edges if edge and edge.source and edge.source in labels
    )
    operator.call = operator.call or call
    words = " ".join((text or "").lower().split())
    for argument in call.wiring.arguments if call else ():
        first, seen_with = operator.first.setdefault(argument.name, (argument, words))
        if first.value != argument.value:
            operator.varying.add(argument.name)
        elif seen_with != words:
            operator.repeated.add(argument.name)
