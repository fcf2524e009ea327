"""What a search's calls have returned so far, indexed so that a new call need not look at every earlier one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, Protocol

from ranktrace._lineage import Ranking
from ranktrace._secrets import secret_name


class _Call(Protocol):
    seen: Ranking | None
    arguments: dict[str, Any]


class History:
    """An index takes in the new calls when it is asked. Threads need no lock: at worst two take in the same call."""

    __slots__ = ("_calls", "_indexes", "_size", "listed")

    def __init__(self, calls: Sequence[_Call]) -> None:
        self._calls = calls
        self.listed: list[_Call] = []
        """The calls that have returned candidates. Like `calls`, it only grows."""
        self._indexes: dict[object, tuple[int, set[Any]]] = {}
        self._size = 0, 0

    def forget(self) -> None:
        """An output has been replaced."""
        self._indexes, self._size = {}, (0, 0)

    def clear(self) -> None:
        self._calls, self.listed, self._indexes = (), [], {}

    def size(self) -> int:
        """The lengths of all outputs together."""
        done, size = self._size
        new = self.listed[done:]
        size += sum([len(call.seen.ids) for call in new if call.seen])
        self._size = done + len(new), size
        return size

    def ids(self) -> Set[str]:
        return self._index(self.listed, _ids)

    def scores(self) -> Set[tuple[str, float | None]]:
        return self._index(self.listed, _scores)

    def has_output(self, ids: list[str]) -> bool:
        return tuple(ids) in self._index(self.listed, _whole)

    def secrets(self) -> list[tuple[str, str]]:
        """The arguments that are named as secrets."""
        return list(self._index(self._calls, _secrets))

    def _index(self, calls: Sequence[_Call], keys: Callable[[_Call], Iterable[Any]]) -> set[Any]:
        indexes = self._indexes
        done, found = indexes.setdefault(keys, (0, set()))
        new = calls[done:]
        for call in new:
            found.update(keys(call))
        indexes[keys] = done + len(new), found
        return found


def _ids(call: _Call) -> Iterable[str]:
    return call.seen.ids if call.seen else ()


def _scores(call: _Call) -> Iterable[tuple[str, float | None]]:
    return zip(call.seen.ids, call.seen.scores or (), strict=False) if call.seen else ()


def _whole(call: _Call) -> Iterable[tuple[str, ...]]:
    return [tuple(call.seen.ids)] if call.seen else ()


def _secrets(call: _Call) -> Iterable[tuple[str, str]]:
    return [(name, value) for name, value in call.arguments.items() if type(value) is str and secret_name(str(name))]
