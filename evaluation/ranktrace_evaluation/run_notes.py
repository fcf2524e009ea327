"""What `evaluate` was given for a run, noted in the user's own state folder.

A store can come from anyone, so nothing in it decides what is imported or read.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ranktrace_collector import RunRecord
from ranktrace_evaluation.files import save_bytes, state_folder
from ranktrace_evaluation.runs import Run


def evaluated_as(run: Run | RunRecord) -> str:
    """The id under which `evaluate` made it. A model-labelled copy has its original's."""
    return (run.manifest.get("model_labels") or {}).get("copy_of") or run.id


def save_note(run: str, note: Mapping[str, Any]) -> None:
    """Raises OSError."""
    save_bytes(_path(run), json.dumps(note).encode())


def read_note(run: Run | RunRecord) -> dict[str, Any]:
    """Empty if the run was not made on this machine."""
    try:
        return dict(json.loads(_path(evaluated_as(run)).read_text(encoding="utf-8")))
    except (OSError, ValueError):
        return {}


def names_callable(note: Mapping[str, Any]) -> bool:
    """Whether a command can find the run's pipeline again without `--callable`."""
    return bool(note.get("spec")) and Path(note["folder"]).is_dir()


def _path(run: str) -> Path:
    # The id comes from the store, so it must not be able to name a path.
    return state_folder() / "runs" / f"{hashlib.sha256(run.encode()).hexdigest()[:32]}.json"
