"""Whether lanes give one id different contents, as when each has its own highlight. No content is noted."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ranktrace._candidates import shapes
from ranktrace._candidates.attributes import Lazy, own_attributes
from ranktrace._capture.search import ActiveCall, ActiveSearch
from ranktrace._description import field_number

_FIRST, _EVERY = 32, 256
"""Of a process's searches, those that are looked at."""
_MOST_IDS, _MOST_FIELDS = 8, 32
_searches = itertools.count()


def differing_fields(search: ActiveSearch, calls: Sequence[ActiveCall]) -> tuple[int, ...]:
    number = next(_searches)
    if number >= _FIRST and number % _EVERY and not search.evaluating:
        return ()
    first: dict[str, Any] = {}
    pairs, found = list[tuple[Any, Any]](), set[int]()
    with contextlib.suppress(Exception, Lazy):
        for call in calls:
            # A `candidates=` function is the application's code, which production must not run again.
            readable = call.spec.kind == "retrieve" and call.seen and (search.evaluating or call.spec.reader is None)
            # The list may have been sorted since, so its ids are read again.
            if readable and (snapshot := shapes.read(call.value, call.spec.reader)):
                items = zip(snapshot[0].ids, shapes.members(call.value, call.spec.reader)[0] or (), strict=False)
                pairs += [(other, item) for id, item in items if (other := first.setdefault(id, item)) is not item]
        for pair in pairs[:_MOST_IDS]:
            one, other = (set(itertools.islice(_fields(item), _MOST_FIELDS)) for item in pair)
            found.update(field_number(name) for name, _ in one ^ other)
    return tuple(sorted(found))


def _fields(item: Any, depth: int = 2) -> Iterator[tuple[object, object]]:
    """Its texts and flags. Numbers are scores and ranks, which lanes are bound to differ in."""
    members = enumerate(item) if type(item) is tuple else (item if type(item) is dict else own_attributes(item)).items()
    for name, value in members:
        if type(value) in (str, bool):
            yield name, value
        elif type(value) is dict and depth:
            yield from _fields(value, depth - 1)
