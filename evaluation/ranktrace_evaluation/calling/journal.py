"""The answers of an unfinished run, written one by one so that even a killed run can be resumed.

A journal holds only what the store would, and does not depend on the store, which may prune an unpublished run's
traces. It is a pickle, so it is kept in the user's own state folder and never beside a store, which anyone may have
made.
"""

from __future__ import annotations

import contextlib
import pickle
import time
from collections.abc import Generator, Mapping
from itertools import islice
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from ranktrace._errors import InputError
from ranktrace_evaluation.digests import digest
from ranktrace_evaluation.runs import JudgedQuery
from ranktrace_evaluation.targets import state_folder

_KEPT_SECONDS = 7 * 86_400


class Journal:
    def __init__(self, key: object, conditions: Mapping[str, object]) -> None:
        """`key` says which run this is. It may be resumed only if the `conditions` are the same."""
        self._path = _path(key)
        self._conditions = {name: digest(value) for name, value in conditions.items()}
        self._lock = FileLock(self._path.with_suffix(".lock"), timeout=0)
        self._file: IO[bytes] | None = None
        self.interrupted: str | None = None
        """The id of the run that left a journal here."""
        self.earlier: dict[int, JudgedQuery] = {}

    def open(self, run: str, *, resume: bool) -> None:
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.acquire()
            _sweep(self._path)
            self._read(resume)
            fresh = self._path.with_suffix(".new")
            with fresh.open("wb") as file:
                for entry in ((run, self._conditions), *self.earlier.items()):
                    pickle.dump(entry, file)
            self._file = fresh.replace(self._path).open("ab", buffering=0)
        except Timeout:
            if resume:
                raise InputError("this run is still going in another process. Wait for it, or stop it.") from None
        except OSError:
            pass  # Where the home folder is read-only, a run still works, and a later --resume says it found nothing.

    def _read(self, resume: bool) -> None:
        with contextlib.closing(_entries(self._path)) as entries:
            self.interrupted, conditions = next(entries, (None, self._conditions))
            if not resume:
                return
            if changed := [name for name, value in self._conditions.items() if conditions.get(name) != value]:
                raise InputError(
                    f"the interrupted run cannot be resumed, as its {' and '.join(changed)} changed since. Put that "
                    "back, or leave out --resume to start again."
                )
            self.earlier = dict(entries)

    def add(self, place: int, answer: JudgedQuery) -> None:
        if self._file is not None:
            try:
                self._file.write(pickle.dumps((place, answer)))
            except OSError:
                self._file.close()
                self._file = None

    def remove(self) -> None:
        if self._lock.is_locked:
            self.close()
            for path in (self._path, self._path.with_suffix(".lock")):
                with contextlib.suppress(OSError):
                    path.unlink()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._lock.release()


def answered(key: object) -> set[int]:
    """The places of the queries that a journal has answers to, whether or not it may be resumed."""
    return {place for place, _ in islice(_entries(_path(key)), 1, None)}


def _path(key: object) -> Path:
    return state_folder() / "unfinished" / f"{digest(key)[:32]}.journal"


def _entries(path: Path) -> Generator[Any, None, None]:
    # A kill may have cut the last entry anywhere, and a cut pickle fails in many ways.
    with contextlib.suppress(Exception), path.open("rb") as file:
        while True:
            yield pickle.load(file)


def _sweep(own: Path) -> None:
    for path in own.parent.iterdir():
        with contextlib.suppress(OSError):
            if path.stem != own.stem and path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                path.unlink()
