"""Where each of a call's lists and arguments came from, worked out when the search has ended."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from operator import attrgetter
from typing import Any

from ranktrace._capture.arguments import MAX_SHOWN, SCALARS, Held, hold, names_query
from ranktrace._capture.document_text import may_quote
from ranktrace._capture.search import ActiveCall, ActiveSearch, Received
from ranktrace._lineage import PIPELINE, Argument, Input, equal_list
from ranktrace._redaction import Redactor, is_passage

_NUMBERS = SCALARS - {str}
_REMEMBERED = 4096
"""Arguments compared from search to search. Steps and keywords may be named after data, without end."""
_POSITION = attrgetter("position")

_Keys = Callable[[ActiveCall], Iterable[Hashable]]
_Scopes = frozenset[ActiveCall | None]


class Sources:
    """The calls of a search by what they returned. Each index is made when it is first needed."""

    __slots__ = ("_calls", "_first_list", "_indexes", "_scopes", "_search", "_values", "has_texts")

    def __init__(self, search: ActiveSearch, calls: Sequence[ActiveCall], has_texts: bool) -> None:
        """`calls` are by position."""
        self._search, self._calls, self.has_texts = search, calls, has_texts
        self._indexes: dict[_Keys, dict[Hashable, dict[ActiveCall | None, list[ActiveCall]]]] = {}
        self._scopes: dict[ActiveCall, _Scopes] = {}
        self._values: set[Hashable] | None = None
        self._first_list: float | None = None

    def of_input(self, received: Received, call: ActiveCall, after: int) -> Input:
        return self._edge(received, self._around(call), after)

    def of_result(self, returned: Received, call: ActiveCall) -> Input:
        return self._edge(returned, frozenset([call]), len(self._calls))

    def of_text(self, value: Any, call: ActiveCall, after: int) -> tuple[int, ...]:
        """The positions of the calls that returned this argument, by itself or in a list."""
        if not self.has_texts or value is None or (key := _key(value)) is None:
            return ()
        return tuple(map(_POSITION, self._find(_texts, key, self._around(call), after)))

    def is_pipelines(self, value: Any) -> bool:
        """Whether it equals an argument of the pipeline."""
        if self._values is None:
            self._values = set(map(_key, self._search.values)) - {None}
        return _key(value) in self._values

    def follows_candidates(self, call: ActiveCall, time: int) -> bool:
        """Whether documents were at hand by a time on the search's clock."""
        if self._first_list is None:
            times = [other.done for other in self._search.calls if other.lists_out and other.done]
            self._first_list = min(times, default=math.inf)
        return bool(call.lists) or self._first_list < time

    def _edge(self, received: Received, scopes: _Scopes, after: int) -> Input:
        name, value = received.name, received.value
        if received.snapshot is None:
            return Input(name, "unreadable", tuple(map(_POSITION, self._find(_objects, id(value), scopes, after))), "")
        ranking, shape = received.snapshot
        # Many calls may have returned equal lists, and few this very one.
        returned = not received.relayed and (id(value) in self._search.producers or type(value) in SCALARS)
        if returned and (same := self._find(_objects, id(value), scopes, after)):
            outputs = {call.position: call.seen for call in same if call.seen}
            if (found := equal_list(name, ranking, shape, outputs, same=outputs)) and found.match == "same":
                return found
        if not (alike := self._find(_lists, _outline(ranking.ids), scopes, after)):
            return Input(name, "untraced", (), shape)
        outputs = {call.position: call.seen for call in alike if call.seen}
        streams = {call.position for call in alike if call.stream is not None} if received.relayed else ()
        rescored = {call.position for call in alike if call.scores is not None}
        found = equal_list(name, ranking, shape, outputs, same=streams, rescored=rescored)
        return found or Input(name, "untraced", (), shape)

    def _around(self, call: ActiveCall) -> _Scopes:
        """The calls that enclose it. It can have been given what ran directly in those, and not what others enclose."""
        scopes, unknown, parent = self._scopes, [], call.parent
        while parent is not None and parent not in scopes:
            unknown.append(parent)
            parent = parent.parent
        around = frozenset() if parent is None else scopes[parent]
        for parent in reversed(unknown):
            around = scopes[parent] = around | {parent}
        return around

    def _find(self, keys: _Keys, key: Hashable, scopes: _Scopes, after: int) -> list[ActiveCall]:
        """By position, the calls with this key that ran directly in one of `scopes` and are below position `after`."""
        if (index := self._indexes.get(keys)) is None:
            index = self._indexes[keys] = {}
            for call in self._calls:
                for each in keys(call):
                    index.setdefault(each, {}).setdefault(call.parent, []).append(call)
        if (by_parent := index.get(key)) is None:
            return []
        parents = scopes.intersection(by_parent) if len(by_parent) < len(scopes) else filter(by_parent.get, scopes)
        found = [call for parent in parents for call in takewhile(lambda c: c.position < after, by_parent[parent])]
        return sorted(found, key=_POSITION)


def _objects(call: ActiveCall) -> Iterable[Hashable]:
    return () if call.value is None else [id(call.value)]


def _lists(call: ActiveCall) -> Iterable[Hashable]:
    return () if call.seen is None else [_outline(call.seen.ids)]


def _outline(ids: list[str]) -> Hashable:
    """Equal for equal lists, and for few others."""
    return len(ids), *ids[:3], *ids[-2:]


def _texts(call: ActiveCall) -> Iterable[Hashable]:
    if call.lists_out:
        return ()
    listed = call.text.value if type(call.text) is Held and type(call.text.value) in (list, tuple) else ()
    return {_key(call.text), *[_key(item) for item in listed if type(item) is str]}


def _key(value: Any) -> Hashable:
    """Equal for equal scalars, and for one object unless something else was put in it. None if it equals nothing."""
    if type(value) is Held:
        return Held, id(value.value), value.json
    kind: object = type(value)
    return (kind, value) if kind in SCALARS and value == value else None


def arguments(call: ActiveCall, sources: Sources, after: int) -> tuple[Argument, ...]:
    """`after` is as in `Wiring`."""
    search, spec, found = call.search, call.spec, []
    for name, value in call.arguments.items():
        produced = sources.of_text(value, call, after) if sources.has_texts else ()
        if value is search.query is not None and not produced and name not in spec.rule_arguments:
            found.append(_query(name, () if call.parent is None else (PIPELINE,)))
        elif call.parent is None:
            found.append(_own(call, name, value))
        else:
            found.append(_passed(call, name, value, sources, produced))
    if spec.defaults and call.parent is not None:
        for name, value in spec.defaults.items():
            if name in call.arguments:
                continue
            if type(value) in _NUMBERS:
                if value is not None or not _is_list(call, name):
                    found.append(_default(search.settings.redactor, name, value))
            elif not _is_list(call, name):
                text, faithful = _shown(call, name, value if type(value) is str else hold(search, name, value))
                found.append(Argument(name, "default", text, (), faithful))
    return tuple(found)


def _is_list(call: ActiveCall, name: str) -> bool:
    return any(received.name.partition("[")[0] == name for received in call.lists)


@lru_cache(maxsize=256)
def _query(name: str, sources: tuple[int, ...]) -> Argument:
    return Argument(name, "pipeline", None, sources)


@lru_cache(maxsize=1024, typed=True)
def _default(redactor: Redactor, name: str, value: object) -> Argument:
    text, faithful = redactor.value(name, value)
    return Argument(name, "default", text, (), faithful)


def _own(root: ActiveCall, name: str, value: Any) -> Argument:
    is_query = type(value) is str and value == root.search.query
    text, faithful = (None, True) if is_query else _shown(root, name, value)
    if text is not None and type(value) is str and is_passage(value) and not names_query(name):
        text, faithful = None, False  # It may be a document's.
    return Argument(name, "pipeline", text, (), faithful)


def _passed(call: ActiveCall, name: str, value: Any, sources: Sources, produced: tuple[int, ...]) -> Argument:
    pipeline: tuple[int, ...] = (PIPELINE,) if sources.is_pipelines(value) else ()
    if produced:
        text, faithful = (None, True) if type(value) is str else _shown(call, name, value)
        if text is not None and _may_be_a_documents(call, name, value, text, sources):
            text, faithful = None, False
        return Argument(name, "output", text, pipeline + produced, faithful)
    # Text from the pipeline is recorded there, under the name that tells whether it is a secret.
    if pipeline and type(value) is str and name not in call.spec.rule_arguments:
        return Argument(name, "pipeline", None, (PIPELINE,))
    text, faithful = _shown(call, name, value)
    if pipeline:
        return Argument(name, "pipeline", text, pipeline, faithful)
    if text is not None and type(value) not in _NUMBERS and _may_be_a_documents(call, name, value, text, sources):
        text, faithful = None, False
    return Argument(name, "elsewhere", text, (), faithful, False if faithful else _fresh(call, name, value))


def _may_be_a_documents(call: ActiveCall, name: str, value: Any, text: str, sources: Sources) -> bool:
    if type(value) is str and is_passage(value) and not names_query(name):
        return True
    # JSON has white space, and letters that are not ASCII, only within its strings.
    wordy = " " in text or "\\" in text or not text.isascii()
    return wordy and sources.follows_candidates(call, call.ready) and may_quote(call.search, text)


def _shown(call: ActiveCall, name: str, value: Any) -> tuple[str | None, bool]:
    if type(value) is Held:
        return value.json, value.faithful
    # A generator's text arguments are prompts, which quote documents.
    if type(value) is str and (len(value) > MAX_SHOWN or (call.spec.kind == "generate" and not _is_word(value))):
        return None, False
    return call.search.settings.redactor.value(name, value)


def _is_word(text: str) -> bool:
    return text.isascii() and len(text.split(maxsplit=1)) < 2


def _fresh(call: ActiveCall, name: str, value: Any) -> bool | None:
    """Compare with the previous search. `id()` would not do: a temporary object takes the address of the last one."""
    previous = call.spec.previous
    last = previous.get((call.name, name))
    mark: Any
    if type(value) is not Held:
        mark = hash((type(value), value))
        same = last == mark if type(last) is int else False
    else:
        try:
            mark = weakref.ref(value.value)
        except TypeError:  # Lists and dicts have no weak references, so the last one is kept alive.
            mark = lambda: value.value  # noqa: E731
        same = callable(last) and last() is value.value
    if last is None and len(previous) >= _REMEMBERED:
        previous.clear()
    previous[call.name, name] = mark
    return None if last is None else not same
