"""Replies, their totals, and their cache."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from pydantic import TypeAdapter

from ranktrace._errors import InputError
from ranktrace_evaluation.user_cache import Entries, cache_folder

VERSION = 1


@dataclass(frozen=True)
class Reply:
    text: str
    input_tokens: int | None = None
    output_tokens: int | None = None
    """None if the service did not say."""
    cost: float | None = None
    """What it cost when it was made. None if no price is known."""
    truncated: bool = False
    """The model was stopped at its limit of tokens."""
    cached: bool = False


@dataclass(frozen=True)
class Usage:
    """Tokens and cost are of the replies that were not cached: what was really spent."""

    replies: int = 0
    cached: int = 0
    input_tokens: int | None = 0
    output_tokens: int | None = 0
    cost: float | None = 0.0
    """Each is None if it is unknown for any reply."""

    @classmethod
    def of(cls, replies: Iterable[Reply]) -> Usage:
        every = list(replies)
        fresh = [reply for reply in every if not reply.cached]
        totals = {}
        for name in ("input_tokens", "output_tokens", "cost"):
            values = [getattr(reply, name) for reply in fresh]
            totals[name] = None if None in values else sum(values)
        return cls(len(every), len(every) - len(fresh), **totals)


_JSON = TypeAdapter(Reply)


class ReplyCache:
    """One file a reply, named by a hash of the request. The request itself is not kept."""

    def __init__(self) -> None:
        self._entries = Entries(cache_folder("replies") / f"v{VERSION}")

    def get(self, request: object) -> Reply | None:
        with contextlib.suppress(ValueError):
            return _JSON.validate_json(self._entries.get(request) or b"")
        return None

    def put(self, request: object, reply: Reply) -> None:
        try:
            self._entries.put(request, _JSON.dump_json(reply))
        except OSError as error:
            raise InputError(
                f"replies cannot be kept in {self._entries.folder}: {error.strerror}. Make room, set XDG_CACHE_HOME "
                "to another folder, or turn the cache off."
            ) from None
