"""Readers hand what is wrong to a callback, so that loading stops at the first error and validation lists them all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from ranktrace._errors import InputError

Severity = Literal["error", "warning"]


@dataclass(frozen=True, slots=True)
class Problem:
    kind: str
    message: str
    severity: Severity = "error"


Report = Callable[[Problem], None]


def refuse(problem: Problem) -> None:
    if problem.severity == "error":
        raise InputError(problem.message)


def passed_over(where: str, cause: str) -> Problem:
    """Something in a file that is not used. A run keeps the message, so it may quote a field's name, but no value."""
    return Problem("passed_over", f"{where}: {cause}.", "warning")


def check_columns(name: str, columns: Iterable[object]) -> None:
    if (twice := repeated(columns)) is not None:
        raise InputError(f"{name}: two columns are named {shown(twice)}. Rename one.")


def repeated(names: Iterable[object]) -> object:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def shown(value: object, most: int = 80) -> str:
    """A user's value as it appears in a message."""
    text = repr(value)
    return text if len(text) <= most else text[: most - 3] + "..."


def examples(values: Iterable[object], limit: int = 3) -> str:
    return ", ".join(map(shown, islice(values, limit)))
