"""The answers of an unfinished run, written one by one so that even a killed run can be resumed.

A journal holds only what the store would, and does not depend on the store, which may prune an unpublished run's
traces. It is a pickle, so it is kept in the user's own state folder and never beside a store, which anyone may have
made.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Generator, Mapping
from itertools import islice
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from ranktrace.internal import InputError, make_folder
from ranktrace_evaluation.files import digest, writing
from ranktrace_evaluation.fingerprint import Fingerprint, unfinished_folder
from ranktrace_evaluation.runs import JudgedQuery


class RunCheckpoint:
    def __init__(self, key: object, conditions: Mapping[str, object], fingerprint: Fingerprint) -> None:
        """`key` says which run this is. It may be resumed only if the `conditions` and the files are the same."""
        self._path = _path(key)
        self._conditions = {name: digest(value) for name, value in conditions.items()}
        self._fingerprint = fingerprint
        self._resumed: list[str] = []
        """The fingerprints that the earlier answers were made under."""
        self._lock = FileLock(self._path.with_suffix(".lock"), timeout=0)
        self._file: IO[bytes] | None = None
        self.interrupted: str | None = None
        """The id of the run that left a journal here."""
        self.earlier: dict[int, JudgedQuery] = {}

    def open(self, run: str, *, resume: bool) -> None:
        try:
            make_folder(self._path.parent)
            self._lock.acquire()
            self._read(resume)
            header = run, self._conditions, *self._resumed, self._fingerprint.cite()
            with writing(self._path) as file:
                for entry in (header, *self.earlier.items()):
                    pickle.dump(entry, file)
            self._file = self._path.open("ab", buffering=0)
        except Timeout:
            if resume:
                raise InputError("this run is still going in another process. Wait for it, or stop it.") from None
        except OSError:
            pass  # Where the home folder is read-only, a run still works, and a later --resume says it found nothing.

    def _read(self, resume: bool) -> None:
        with contextlib.closing(_entries(self._path)) as entries:
            self.interrupted, conditions, *fingerprints = next(entries, (None, self._conditions))
            if not resume:
                return
            changed = [name for name, value in self._conditions.items() if conditions.get(name) != value]
            causes = [f"its {' and '.join(changed)} changed since"] if changed else []
            if cause := "; ".join(filter(None, [*causes, self._fingerprint.changes_since(fingerprints)])):
                raise InputError(
                    f"the interrupted run cannot be resumed, as {cause}. Put that back, or leave out --resume to "
                    "start again."
                )
            self.earlier, self._resumed = dict(entries), fingerprints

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
            self._fingerprint.remove(self._resumed)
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
    return unfinished_folder() / f"{digest(key)[:32]}.journal"


def _entries(path: Path) -> Generator[Any, None, None]:
    # A kill may have cut the last entry anywhere, and a cut pickle fails in many ways.
    with contextlib.suppress(Exception), path.open("rb") as file:
        while True:
            yield pickle.load(file)
