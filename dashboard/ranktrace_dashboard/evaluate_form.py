"""The `ranktrace evaluate` command that Home and Production offer, and the form that asks for what it lacks."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ranktrace_collector import Selection, Store
from ranktrace_collector.queries import PipelineTraffic
from ranktrace_dashboard.forms import field
from ranktrace_dashboard.stores import NamedStore
from ranktrace_evaluation.callables import CallableRef
from ranktrace_evaluation.run_notes import read_note

JUDGMENTS_FILE = "judgments.json"
"""What a browser calls the exported judgments."""
_NEWEST_RUNS = 20


@dataclass(frozen=True)
class EvaluateForm:
    callable: str
    dataset: str
    command: str | None
    """None until both are known."""


def evaluate_form(source: NamedStore, callable: str, dataset: str) -> EvaluateForm | None:
    """None if the store would refuse the run."""
    if source.read_only:
        return None
    callable, dataset = callable.strip(), dataset.strip()
    if callable:
        with field("callable"):
            CallableRef.parse(callable)
    command = source.command("evaluate", callable, "--dataset", dataset) if callable and dataset else None
    return EvaluateForm(callable, dataset, command)


def evaluated_callable(store: Store, pipeline: PipelineTraffic) -> str:
    """What `evaluate` was last given, in this folder, for a pipeline of this name. Empty if that is not known.

    It comes from the user's own notes: a store is never trusted to name code.
    """
    for run in store.runs()[:_NEWEST_RUNS]:
        note = read_note(run)
        # A service's URL may hold a password.
        if note.get("spec") and "://" not in note["spec"] and note["folder"] == str(Path.cwd()):
            _, searches = store.summaries(Selection(run=run.id), 1)
            if any(each.pipeline == pipeline.name for each in searches):
                return str(note["spec"])
    return ""
