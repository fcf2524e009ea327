"""A pipeline's reply that is no list of hits: a model's answer, a web response, or a stream of events."""

from __future__ import annotations

import contextlib
import json
from collections import deque
from typing import Any

from ranktrace._candidates.attributes import defines, is_a, own_attributes
from ranktrace._candidates.records import SCALARS, at, held

_MESSAGE = frozenset({"role", "choices", "delta", "tool_calls", "token", "event"})
"""Fields that a model's message, or a piece of one, has and a hit has not."""
_ANSWER = ("answer", "response", "reply", "replies", "completion", "generation", "output_text")
_FIRST, _LAST, _CHARACTERS = 256, 8, 1_000_000


class Sent:
    """The start and the end of what a pipeline streamed, which is where it sends its sources."""

    def __init__(self) -> None:
        self.count = 0
        self._first: list[Any] = []
        self._last: deque[Any] = deque(maxlen=_LAST)
        self._characters = 0

    def note(self, item: Any) -> None:
        self.count += 1
        length = len(item) if type(item) in (str, bytes) else 0
        self._characters += length
        if self.count <= _FIRST and self._characters <= _CHARACTERS:
            self._first.append(item)
        elif length <= _CHARACTERS:
            self._last.append(item)

    def items(self) -> list[Any]:
        return [parsed(item) for item in (*self._first, *self._last)]


def parsed(value: Any) -> Any:
    """What a text holds as JSON, also as a server-sent event. Else the value, with bytes as text."""
    if type(value) is bytes:
        value = value.decode(errors="replace")
    if type(value) is not str:
        return value
    data = value.partition("data:")[2].lstrip() if value.startswith(("data:", "event:", "id:")) else value
    if data[:1] in ("{", "["):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(data)
    return value


def content(value: Any) -> Any:
    """The body of a web response that reports success, or else the value; parsed, if it is JSON."""
    own = own_attributes(value) if defines(type(value), "__dict__") else {}
    if "raw_headers" in own and type(own.get("body")) is bytes and own.get("status_code") == 200:
        value = own["body"]
    elif own.get("_status_code") == 200 and type(body := own.get("response")) is list and len(body) == 1:
        value = body[0]  # Flask's.
    return parsed(value)


def is_prose(value: Any) -> bool:
    return type(value) is str and " " in value and value[:1] not in "{["


def is_message(value: Any) -> bool:
    return type(value) not in SCALARS and not _MESSAGE.isdisjoint(held(value))


def answer_in(value: Any) -> Any:
    """The part of a reply that is a model's answer, going by its form alone; None if there is none."""
    if type(value) in SCALARS:
        return value if is_prose(value) else None
    if type(value) is list:
        return value[-1] if value and is_message(value[-1]) and _says(value[-1]) else None
    if type(value) is tuple:
        texts = [part for part in value[:8] if is_prose(part)]
        # `(None, "no index")` and `("not found", 404)` tell of an error.
        failed = any(part is None for part in value[:1]) or any(type(n) is int and 400 <= n < 600 for n in value[1:2])
        return texts[0] if len(texts) == 1 < len(value) and not failed else None
    if is_message(value) and _says(value):
        return value
    for name in filter(held(value).__contains__, _ANSWER):
        part = at(value, (name,))
        part = part[0] if type(part) is list and part else part
        if (is_a(part, str) and part) or is_message(part):
            return part
    return None


def _says(message: Any) -> bool:
    """A person has a `role` too."""
    return not {"content", "choices"}.isdisjoint(held(message))
