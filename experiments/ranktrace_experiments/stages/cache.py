"""Work that is done once: indexes, and the results of stages. Entries are data, named by what they came from.

A stage that is served from a cache is recorded as lasting what it did when it really ran, and loading a model as taking
no time. Since the trace itself holds these times, every reader of it agrees. Stages run one after another, so it is
enough to move everything that the search has recorded so far.
"""

from __future__ import annotations

import contextlib
import json
import os
import platform
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from ranktrace.internal import InputError, atomic, current_search, make_folder
from ranktrace_evaluation.files import Entries, cache_folder, digest, private_folder

T = TypeVar("T")
VERSION = 1
_thread = threading.local()


def now() -> int:
    """In nanoseconds."""
    moved: int = getattr(_thread, "moved", 0)
    return time.perf_counter_ns() + moved


def count_as(since: int, nanoseconds: int) -> None:
    """Make the time from `since`, a reading of `now`, count as this long."""
    extra = since + nanoseconds - now()
    _thread.moved = getattr(_thread, "moved", 0) + extra
    if (search := current_search()) is not None:
        for call in (search.root, *search.calls):
            call.start_ns -= extra
            if call.end_ns:
                call.end_ns -= extra


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    since = now()
    try:
        yield
    finally:
        count_as(since, 0)


class StageCache:
    """Unless it is `lasting`, nothing outlasts it. With `results` off, every call is really made."""

    def __init__(self, *, lasting: bool = False, results: bool = True) -> None:
        self.results = results
        self.reused = 0
        """How many calls have been answered from it."""
        self._scratch = None if lasting else tempfile.TemporaryDirectory(prefix="ranktrace-")
        self._folder = (Path(self._scratch.name) if self._scratch else cache_folder("sweeps")) / f"v{VERSION}"
        self._lasting = Entries(self._folder / "results")
        self._passing: dict[str, str] = {}
        # A time means nothing on another kind of machine.
        self._machine = platform.system(), platform.machine(), os.cpu_count()

    def call(self, key: object, compute: Callable[[], T], *, lasting: bool = True) -> T:
        """What `compute` returns, which must be JSON. `key` is any JSON that holds all it depends on.

        Either way the search is recorded as taking the time that `compute` took. What raises is not kept. Unless
        `lasting`, the result is shared only within this sweep.
        """
        if not self.results:
            return compute()
        since = now()
        key = [self._machine, key]
        try:
            entry = json.loads((self._lasting.get(key) or b"") if lasting else self._passing[digest(key)])
            value, nanoseconds = entry["value"], int(entry["nanoseconds"])
        except (ValueError, KeyError, TypeError):
            entry = None
        if entry is None:
            began = now()
            value = compute()
            nanoseconds = now() - began
            text = json.dumps({"value": value, "nanoseconds": nanoseconds})
            value = json.loads(text)["value"]
            if lasting:
                with self._writing():
                    self._lasting.put(key, text.encode())
            else:
                self._passing[digest(key)] = text
        else:
            self.reused += 1
        count_as(since, nanoseconds)
        return cast(T, value)

    def index(self, key: object, write: Callable[[Path], Any], read: Callable[[Path], T]) -> T:
        """What `read` makes of the folder that `write` filled. One that cannot be read is written again."""
        path = self._folder / "indexes" / digest(key)
        if path.is_dir():
            try:
                return read(path)
            except (OSError, ValueError, EOFError, KeyError, RuntimeError):
                shutil.rmtree(path, ignore_errors=True)
        with self._writing():
            path.parent.mkdir(exist_ok=True)
            try:
                with atomic(path) as draft:
                    make_folder(draft)
                    write(draft)
            except OSError:
                if not path.is_dir():  # Otherwise another process was first.
                    raise
        return read(path)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            private_folder(self._folder)
            yield
        except OSError as error:
            raise InputError(
                f"the cache in {self._folder} cannot be written: {error.strerror or error}. Make room, set "
                "XDG_CACHE_HOME to another folder, or pass --no-cache."
            ) from None
