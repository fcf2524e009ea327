"""A project folder: which paths are inside it, and which code is its own."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib.machinery
import importlib.util
import inspect
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ranktrace.internal import InputError

_INSTALLED = frozenset({"site-packages", "dist-packages", "node_modules", "__pypackages__"})


def is_environment(folder: Path) -> bool:
    return folder.name in _INSTALLED or any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))


@dataclass(frozen=True)
class Project:
    root: Path
    """Absolute, with no symbolic link in it."""

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Project:
        if not os.path.isdir(path):
            raise InputError(f"{path} is not a folder. Name the folder that holds your code.")
        return cls(Path(path).resolve())

    def path(self, given: str | Path) -> Path:
        """Where a path really leads, which must be inside."""
        try:
            real = (self.root / os.path.expanduser(given)).resolve()
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"{str(given)!r} is not a usable path: {error}. Name another.") from None
        if not real.is_relative_to(self.root):
            raise InputError(f"{given} leads outside the project folder, {self.root}. Name a path inside it.")
        return real

    def data(self, given: str) -> Path:
        """A file that exists, or a folder from which no link leads out."""
        real = self.path(given)
        if not os.path.exists(real):
            raise InputError(f"there is no {given} in {self.root}. Name a file or folder there; nothing is downloaded.")
        waiting, seen = [real], {real}
        while waiting:
            for folder, folders, files in os.walk(waiting.pop()):
                links = filter(Path.is_symlink, (Path(folder, name) for name in (*folders, *files)))
                targets = set(map(self.path, links)) - seen
                seen |= targets
                waiting += targets
        return real

    def owns(self, file: str | Path) -> bool:
        """Whether a file is inside, and not among installed packages."""
        real = Path(file).resolve()
        within = [folder for folder in real.parents if self.root in folder.parents]
        return real.is_relative_to(self.root) and not any(map(is_environment, within))

    def check_callable(self, spec: str) -> None:
        """Refuse `MODULE:CALLABLE` unless both are the project's own. Imports the module only if it is."""
        from ranktrace_evaluation.runner.target import import_callable

        location = spec.rpartition(":")[0]
        is_file = location.endswith(".py") or Path(location).name != location
        file = None if "://" in spec else self.path(location) if is_file else self._module_file(location)
        if file is None or not self.owns(file):
            raise InputError(
                f"{spec!r} names no code in the project folder, {self.root}. "
                "Write MODULE:CALLABLE or path/to/file.py:callable, for a file there."
            )
        function = inspect.unwrap(import_callable(spec, self.root))
        while isinstance(function, functools.partial):
            function = inspect.unwrap(function.func)
        if not inspect.isroutine(function):
            function = inspect.unwrap(type(function).__call__)
        code = getattr(function, "__code__", None)
        # Frozen modules and generated functions have names such as "<string>", which would pass for relative paths.
        if code is None or not os.path.isfile(code.co_filename) or not self.owns(code.co_filename):
            raise InputError(f"{spec} is defined outside the project. Write a function there that calls it.")

    def _module_file(self, name: str) -> str | None:
        parts = name.split(".")
        if not all(map(str.isidentifier, parts)):
            return None
        sys.path.insert(0, str(self.root))
        try:
            spec = importlib.util.find_spec(parts[0])
        except ValueError:  # It is loaded, and has no file.
            return None
        for part in parts[1:]:
            if spec is None or (spec.has_location and not self.owns(spec.origin or "")):
                return None
            spec = importlib.machinery.PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
        return spec.origin if spec and spec.has_location else None


T = TypeVar("T")

cancelled: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("cancelled", default=None)
"""Setting the event ends the process that this context is waiting for."""

_STDERR = 2
_EXIT_SECONDS = 3.0


def call(job: Callable[[], T], folder: Path, timeout: float = math.inf) -> T:
    """Run a picklable job with `folder` as its working folder. What it prints goes to stderr."""
    stop = cancelled.get() or threading.Event()
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryDirectory(prefix="ranktrace-") as scratch:
        request, reply = Path(scratch, "request"), Path(scratch, "reply")
        request.write_bytes(pickle.dumps(job))
        # -P: a project's own `queue.py` must not stand in for the one that we import.
        command = [sys.executable, "-P", "-m", __name__, str(request), str(reply)]
        with subprocess.Popen(
            command, cwd=folder, stdin=subprocess.PIPE, stdout=_STDERR, start_new_session=True
        ) as process:
            try:
                while process.poll() is None:
                    if stop.wait(0.02):
                        raise InputError("the call was cancelled.")
                    if time.monotonic() > deadline:
                        raise InputError(f"your code had not finished after {timeout:g} s. Give a longer timeout.")
            finally:
                if process.poll() is None:
                    _kill(process.pid)
        if not reply.exists():
            raise InputError(
                f"your code ended its process, with status {process.returncode}. Run it by itself to see why."
            )
        result: T
        result, refusal = pickle.loads(reply.read_bytes())
    if refusal is not None:
        raise InputError(refusal)
    return result


def _kill(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)


def _die_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    _kill(os.getpid())


def _serve(request: Path, reply: Path) -> None:
    threading.Thread(target=_die_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    job = pickle.loads(request.read_bytes())
    # Cached bytecode is trusted by size and second, so it would hide a quick edit from `k=10` to `k=20`.
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    outcome: tuple[object, str | None]
    try:
        outcome = job(), None
    except InputError as error:
        outcome = None, str(error)
    except Exception as error:
        traceback.print_exc()
        outcome = None, f"{type(error).__name__}: {error}. The traceback is on stderr."
    reply.write_bytes(pickle.dumps(outcome))
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    # The application's exit handlers get their turn, but its threads may never end.
    last_resort = threading.Timer(_EXIT_SECONDS, _kill, [os.getpid()])
    last_resort.daemon = True
    last_resort.start()


if __name__ == "__main__":
    _serve(*map(Path, sys.argv[1:]))
