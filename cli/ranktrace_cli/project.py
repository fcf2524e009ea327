"""A project folder: which paths are inside it, and which code is its own."""

from __future__ import annotations

import functools
import inspect
import os
from dataclasses import dataclass
from pathlib import Path

from ranktrace.internal import InputError
from ranktrace_evaluation.callables import CallableRef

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
        ref = CallableRef.parse(spec)
        if ref.is_file and "://" not in spec:
            self.path(ref.location)  # Raises if it leads outside.
        files = [] if "://" in spec else ref.sources(self.root)
        if not files or not all(map(self.owns, files)):
            raise InputError(
                f"{spec!r} names no code in the project folder, {self.root}. "
                "Write MODULE:CALLABLE or path/to/file.py:callable, for a file there."
            )
        function = inspect.unwrap(ref.resolve(self.root))
        while isinstance(function, functools.partial):
            function = inspect.unwrap(function.func)
        if not inspect.isroutine(function):
            function = inspect.unwrap(type(function).__call__)
        code = getattr(function, "__code__", None)
        # Frozen modules and generated functions have names such as "<string>", which would pass for relative paths.
        if code is None or not os.path.isfile(code.co_filename) or not self.owns(code.co_filename):
            raise InputError(f"{spec} is defined outside the project. Write a function there that calls it.")
