"""How far an unfinished sweep has got. Within a run, `evaluate` keeps its own journal."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from ranktrace_evaluation.digests import digest
from ranktrace_evaluation.targets import state_folder


class Bookmark:
    def __init__(self, key: object, *, resume: bool) -> None:
        """`key` holds everything that the sweep's results depend on."""
        self._path = state_folder() / "unfinished" / f"{digest(key)[:32]}.sweep"
        self.runs: dict[str, Any] = {}
        """By name: each run's id, or None if it had only begun, and how many of its calls came from the cache."""
        with contextlib.suppress(OSError, ValueError):
            self.runs = json.loads(self._path.read_bytes()) if resume else {}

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
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            fresh = self._path.with_suffix(".new")
            fresh.write_text(json.dumps(self.runs), encoding="utf-8")
            fresh.replace(self._path)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
