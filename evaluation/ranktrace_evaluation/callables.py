"""`MODULE:CALLABLE` and `path/to/file.py:callable`: how users name their code, and how it is imported."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ranktrace.internal import InputError

RECIPE = re.compile("pipeline_[0-9a-f]{24}")
"""The name of a callable that a package builds on demand, from files that only this machine has.

It is an attribute of the top-level package, so that a name on record outlives a move of the module. For Ray, that
package's `pack_recipe(name)` gives its `ShippedCode`.
"""
_MISSING = object()


class CallableRef(NamedTuple):
    location: str
    """A module's name, or a file's path."""
    name: str
    """Its attribute there, which may have dots."""

    @classmethod
    def parse(cls, text: str) -> CallableRef:
        location, _, name = text.rpartition(":")
        if not location or not name:
            raise InputError(f"{text!r} does not name a callable. Write MODULE:CALLABLE or path/to/file.py:callable.")
        return cls(location.partition(".")[0] if RECIPE.fullmatch(name) else location, name)

    def __str__(self) -> str:
        return f"{self.location}:{self.name}"

    @property
    def is_file(self) -> bool:
        return self.location.endswith(".py") or Path(self.location).name != self.location

    @property
    def is_recipe(self) -> bool:
        return bool(RECIPE.fullmatch(self.name))

    def resolve(self, folder: Path) -> Callable[..., Any]:
        """Import it, looking in `folder` first."""
        path = folder / self.location
        if self.is_file and not path.is_file():
            raise InputError(f"cannot import {self}: there is no file {path}. Check the path.")
        _search_first(folder)
        owner: object = None
        try:
            found: Any = _import_file(path.resolve()) if self.is_file else importlib.import_module(self.location)
            for attribute in self.name.split("."):
                owner, found = found, getattr(found, attribute, _MISSING)
                if found is _MISSING:
                    break
        except (Exception, SystemExit) as error:
            raise InputError(f"cannot import {self}: {_failure(error, self.location, folder)}") from error
        if found is _MISSING:
            raise InputError(f"cannot import {self}: {self.location} has no {self.name!r}. {_choices(owner)}")
        if not callable(found):
            raise InputError(f"{self} is a {type(found).__name__}, which cannot be called. {_choices(found)}")
        function: Callable[..., Any] = found
        return function

    def sources(self, folder: Path, *, prefer_folder: bool = False) -> list[Path]:
        """The files of its packages and then of its module, found without running any. Empty if there is no such file.

        With `prefer_folder`, a module in the folder counts even if another of its name is loaded or built in.
        """
        if self.is_file:
            return [path] if (path := folder / self.location).is_file() else []
        first, *rest = parts = self.location.split(".")
        if not all(map(str.isidentifier, parts)):
            return []
        _search_first(folder)
        try:
            own = PathFinder.find_spec(first, [str(folder)]) if prefer_folder else None
            specs = [spec := own or importlib.util.find_spec(first)]
        except ValueError:  # It is loaded, and has no file.
            return []
        for part in rest:
            specs.append(spec := spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ())))
        if spec is None or not spec.has_location:
            return []
        return [Path(each.origin) for each in specs if each and each.has_location and each.origin]


def _search_first(folder: Path) -> None:
    # It stays there: the callable may import its neighbours when it first runs.
    if str(folder) in sys.path:
        sys.path.remove(str(folder))
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _import_file(path: Path) -> ModuleType:
    """Under the name that its neighbours would import it by, so that it is loaded once and relative imports work."""
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    _search_first(root)
    name = ".".join(parts)
    if all(part.isidentifier() for part in parts):
        loaded = sys.modules.get(name)
        spec = loaded.__spec__ if loaded else importlib.util.find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve() == path:
            return importlib.import_module(name)
    # Its name is another module's, or is no module name at all.
    name = f"_ranktrace_target_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise ImportError(f"{path.name} is not a .py file")
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _failure(error: BaseException, location: str, folder: Path) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{location}.".startswith(f"{error.name}."):
        return (
            f"no module {location!r} in {folder} or installed. Run from its folder, or give path/to/file.py:callable."
        )
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename not in (__file__, importlib.__file__) and not frame.filename.startswith("<")
    ]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    where = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
    if isinstance(error, SystemExit):
        return f'it exited{where}. Put what should run only as a script under `if __name__ == "__main__":`.'
    remedy = "Install that beside ranktrace." if isinstance(error, ModuleNotFoundError) else "Fix that and try again."
    return f"{type(error).__name__}{where}: {str(error).rstrip('.')}. {remedy}"


def _choices(owner: object) -> str:
    members = {**vars(type(owner)), **getattr(owner, "__dict__", {})}
    module = owner.__name__ if isinstance(owner, ModuleType) else type(owner).__module__
    names = [
        name
        for name, member in members.items()
        if not name.startswith("_") and callable(member) and getattr(member, "__module__", None) == module
    ]
    return f"Name one of: {', '.join(names[:20])}." if names else "Name a function that takes the query's text."
