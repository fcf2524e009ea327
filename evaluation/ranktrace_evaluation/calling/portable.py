"""Users' code in a form that can be sent to a Ray worker, and loaded there."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ranktrace._errors import InputError
from ranktrace_evaluation.calling.workers import portable_settings

_RECIPES = "ranktrace_experiments.sweeping.recipes"
"""Its attributes are a sweep's pipelines. They are made from files that only this machine has, so it packs them."""


class Loaded(NamedTuple):
    targets: Sequence[str | Callable[..., Any]]
    reused: Callable[[], int] = int
    """How many calls a cache has answered so far. Raises `InputError` after a failure that every query would meet."""


@dataclass(frozen=True)
class Portable:
    load: Callable[[Path], Loaded]
    """Given the project's folder on the worker."""
    folder: Path
    settings: bytes

    @classmethod
    def loaded_by(cls, load: Callable[[Path], Loaded], folder: Path) -> Portable:
        if (settings := portable_settings()) is None:
            raise InputError(
                "Ray's workers must redact as this process does, and cannot import its Redaction(function=...). "
                "Define that function at the top of a module."
            )
        return cls(load, folder, settings)

    @classmethod
    def of(cls, target: str | Callable[..., Any], folder: Path) -> Portable:
        if not isinstance(target, str):
            raise InputError(
                "a function object is not sent to Ray, where the state it depends on could differ. Name it as "
                "'MODULE:CALLABLE'."
            )
        location, _, name = target.rpartition(":")
        if location == _RECIPES:
            packed: Portable = importlib.import_module(_RECIPES).packed(name)
            return packed
        if Path(location).is_relative_to(folder):
            target = f"{Path(location).relative_to(folder)}:{name}"
        return cls.loaded_by(_Named(target), folder)


@dataclass(frozen=True)
class _Named:
    target: str

    def __call__(self, folder: Path) -> Loaded:
        return Loaded([self.target])
