"""The finished parts of an unfinished run or sweep, written one by one so that even a killed one can be resumed.

A checkpoint holds only what the store would, and does not depend on the store, which may prune an unpublished run's
traces. It is a pickle, so it is kept in the user's own state folder and never beside a store, which anyone may have
made.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Generator, Mapping
from itertools import islice
from pathlib import Path
from typing import IO, Any, Generic, Literal, Self, TypeVar

from filelock import FileLock, Timeout

from ranktrace.internal import InputError, make_folder
from ranktrace_evaluation.files import digest, unfinished_folder, writing
from ranktrace_evaluation.fingerprint import Fingerprint

K = TypeVar("K")
V = TypeVar("V")
Work = Literal["run", "sweep"]


class Checkpoint(Generic[K, V]):
    """A context manager. It is removed when its block completes, and kept after an error."""

    def __init__(
        self,
        work: Work,
        key: object,
        conditions: Mapping[str, object],
        fingerprint: Fingerprint,
        *,
        resume: bool,
        run: str | None = None,
    ) -> None:
        """`key` says which one this is. It may be resumed only if the named `conditions` and the files are the same."""
        self._work, self._resume, self._run, self._fingerprint = work, resume, run, fingerprint
        self._path = _path(work, key)
        self._conditions = {name: digest(value) for name, value in conditions.items()}
        self._earlier_fingerprints: list[str] = []
        self._lock = FileLock(self._path.with_suffix(".lock"), timeout=0)
        self._file: IO[bytes] | None = None
        self.interrupted: str | None = None
        """The `run` of the process that left a checkpoint here."""
        self.earlier: dict[K, V] = {}
        """What is resumed. `add` does not change it, so that a long run is not held in memory."""

    def __enter__(self) -> Self:
        try:
            make_folder(self._path.parent)
            self._lock.acquire()
            self._read()
            header = self._run, self._conditions, *self._earlier_fingerprints, self._fingerprint.cite()
            with writing(self._path) as file:
                for entry in (header, *self.earlier.items()):
                    pickle.dump(entry, file)
            self._file = self._path.open("ab", buffering=0)
        except Timeout:
            if self._resume:
                raise InputError(
                    f"this {self._work} is still going in another process. Wait for it, or stop it."
                ) from None
        except OSError:
            pass  # Where the home folder is read-only, the work is done, and a later --resume says it found nothing.
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        completed = error is None and self._lock.is_locked
        if self._file is not None:
            self._file.close()
        self._lock.release()
        if completed:
            self._fingerprint.remove(self._earlier_fingerprints)
            for path in (self._path, self._path.with_suffix(".lock")):
                with contextlib.suppress(OSError):
                    path.unlink()

    def add(self, part: K, result: V | None) -> None:
        """A later result replaces a part's earlier one, and None withdraws it."""
        if self._file is not None:
            try:
                self._file.write(pickle.dumps((part, result)))
            except OSError:
                self._file.close()
                self._file = None

    def _read(self) -> None:
        with contextlib.closing(_entries(self._path)) as entries:
            self.interrupted, conditions, *fingerprints = next(entries, (None, self._conditions))
            if not self._resume:
                return
            earlier = {part: result for part, result in dict(entries).items() if result is not None}
        if not earlier:
            return
        changed = [name for name, value in self._conditions.items() if conditions.get(name) != value]
        causes = [f"its {' and '.join(changed)} changed since"] if changed else []
        if cause := "; ".join(filter(None, [*causes, self._fingerprint.changes_since(fingerprints)])):
            raise InputError(
                f"the interrupted {self._work} cannot be resumed, as {cause}. Put that back, or leave out --resume to "
                "start again."
            )
        self.earlier, self._earlier_fingerprints = earlier, fingerprints


def answered(key: object) -> set[int]:
    """The places of the queries that a run's checkpoint has answers to, whether or not it may be resumed."""
    return {place for place, _ in islice(_entries(_path("run", key)), 1, None)}


def _path(work: Work, key: object) -> Path:
    return unfinished_folder() / f"{work}-{digest(key)[:32]}.checkpoint"


def _entries(path: Path) -> Generator[Any, None, None]:
    # A kill may have cut the last entry anywhere, and a cut pickle fails in many ways.
    with contextlib.suppress(Exception), path.open("rb") as file:
        while True:
            yield pickle.load(file)
