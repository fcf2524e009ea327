"""Cutting a long result short for an agent, and holding the whole of it so that the agent can read on."""

from __future__ import annotations

import itertools
import threading
from collections.abc import MutableMapping
from typing import Any

from cachetools import LRUCache

from ranktrace.internal import InputError
from ranktrace_dashboard.strict_json import plain

HELD = 32
_ITEMS = 10
_INNER_ITEMS = 5
_OPERATORS = 40
_CHARACTERS = 6_000
_INNER_CHARACTERS = 600


class Pages:
    def __init__(self) -> None:
        self._held: MutableMapping[str, Any] = LRUCache(HELD)
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    def first(self, result: Any) -> dict[str, Any]:
        whole = plain(result)
        cuts: dict[str, int] = {}
        page: dict[str, Any] = _shortened(whole, (), cuts, top=1)
        if not cuts:
            return page
        with self._lock:
            name = f"r{next(self._numbers)}"
            self._held[name] = whole
        return page | {"result": name, "more": cuts}

    def more(self, name: str, path: str, offset: int, limit: int) -> dict[str, Any]:
        with self._lock:
            if name not in self._held:
                raise InputError(f"there is no result {name!r}; the last {HELD} are held. Call the tool again.")
            value = self._held[name]
        steps = tuple(path.split("/"))
        try:
            for step in steps:
                value = value[int(step)] if isinstance(value, list) else value[step]
        except (LookupError, TypeError, ValueError):
            value = None
        if not isinstance(value, list | str):
            raise InputError(f"{name} has no list or text at {path!r}. Use a path from its `more`.")
        cuts: dict[str, int] = {}
        end = offset + (_CHARACTERS if isinstance(value, str) else limit)
        items = value[offset:end]
        if isinstance(items, list):
            items = [_shortened(item, (*steps, str(at)), cuts, top=0) for at, item in enumerate(items, offset)]
        page = {"items": items, "total": len(value), "next_offset": end if end < len(value) else None}
        return page | ({"result": name, "more": cuts} if cuts else {})


def _shortened(value: Any, path: tuple[str, ...], cuts: dict[str, int], top: int) -> Any:
    """`top` is the depth of the fields that are the result's own, which get more room than those of its rows."""
    own = len(path) <= top
    if isinstance(value, dict):
        # Null stays: an unknown delta is not a missing one.
        kept = {str(key): item for key, item in value.items() if len(path) < top or item not in ([], {})}
        return {key: _shortened(item, (*path, key), cuts, top) for key, item in kept.items()}
    if isinstance(value, float):
        return float(f"{value:.6g}")
    if isinstance(value, str):
        room = _CHARACTERS if own else _INNER_CHARACTERS
    elif isinstance(value, list):
        room = _OPERATORS if path == ("operators",) else _ITEMS if own else _INNER_ITEMS
    else:
        return value
    if len(value) > room:
        cuts["/".join(path)] = len(value)
    if isinstance(value, str):
        return value[:room].encode(errors="backslashreplace").decode()
    return [_shortened(item, (*path, str(at)), cuts, top) for at, item in enumerate(value[:room])]
