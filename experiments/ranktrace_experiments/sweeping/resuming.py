"""How far an unfinished sweep has got. Within a run, `evaluate` keeps its own journal."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from ranktrace._errors import InputError
from ranktrace_evaluation.digests import digest
from ranktrace_evaluation.fingerprint import Fingerprint, unfinished_folder
from ranktrace_evaluation.saving import save_bytes


class Bookmark:
    def __init__(self, key: object, conditions: object, fingerprint: Fingerprint, *, resume: bool) -> None:
        """`key` says which sweep this is. It may be resumed only if the `conditions` and the files are the same."""
        self._path = unfinished_folder() / f"{digest(key)[:32]}.sweep"
        self._conditions, self._fingerprint = digest(conditions), fingerprint
        earlier: dict[str, Any] = {"conditions": self._conditions, "fingerprints": [], "runs": {}}
        with contextlib.suppress(OSError, ValueError):
            earlier = json.loads(self._path.read_bytes()) if resume else earlier
        self._resumed: list[str] = earlier["fingerprints"]
        self.runs: dict[str, Any] = earlier["runs"]
        """By name: each run's id, or None if it had only begun, and how many of its calls came from the cache."""
        cause = fingerprint.changes_since(self._resumed)
        if cause or earlier["conditions"] != self._conditions:
            raise InputError(
                f"the interrupted sweep cannot be resumed, as {cause or 'its config, data or options changed since'}. "
                "Put that back, or leave out --resume to start again."
            )

    def note(self, name: str, run: str | None, cached: int) -> None:
        # It is told after every query. An unfinished run's count need only show that there were some.
        if run or name not in self.runs or (cached and not self.runs[name][1]):
            self.runs[name] = run, cached
            self._write()

    def forget(self, name: str) -> None:
        self.runs.pop(name, None)
        self._write()

    def _write(self) -> None:
        # Where the home folder is read-only, a sweep still works, and a later --resume says it found nothing.
        with contextlib.suppress(OSError):
            fingerprints = [*self._resumed, self._fingerprint.cite()]
            state = {"conditions": self._conditions, "fingerprints": fingerprints, "runs": self.runs}
            save_bytes(self._path, json.dumps(state).encode())

    def remove(self) -> None:
        self._fingerprint.remove(self._resumed)
        with contextlib.suppress(OSError):
            self._path.unlink()
