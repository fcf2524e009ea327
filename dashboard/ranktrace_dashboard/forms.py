"""Typos in forms. A page is answered again without the value that it refused, and shows that value in its field.

A view says which field an error is about, with `field`. A template gives an input its value with `ui.value`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from fastapi.exceptions import RequestValidationError

from ranktrace.internal import InputError
from ranktrace_collector import Unavailable
from ranktrace_collector.server import Refusal, status_of


@dataclass(frozen=True)
class Typo:
    field: str
    text: str
    message: str
    status: int


typos: ContextVar[tuple[Typo, ...]] = ContextVar("typos", default=())
"""Those of the request that is being answered."""


class FieldError(Refusal):
    def __init__(self, status: int, message: str, name: str, text: str | None = None) -> None:
        super().__init__(status, message)
        self.name, self.text = name, text

    @classmethod
    def of(cls, error: RequestValidationError) -> FieldError:
        first = error.errors()[0]
        name = next(part for part in reversed(first["loc"]) if isinstance(part, str))
        reason = first["msg"]
        if first["type"] == "float_parsing":
            reason = f"Give a number with no unit in place of {first['input']!r}. For 2%, write 0.02"
        return cls(400, f"`{name}` is not valid. {reason}.", name)

    def is_about(self, name: str, text: str) -> bool:
        return name == self.name and self.text in (None, text)


@contextlib.contextmanager
def field(name: str, text: str | None = None) -> Iterator[None]:
    """Bad input in the block is that of this query parameter. `text` says which value, where it may have several."""
    try:
        yield
    except (Unavailable, FieldError):
        raise
    except InputError as error:
        raise FieldError(status_of(error), str(error), name, text) from None
