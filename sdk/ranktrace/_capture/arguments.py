"""A call's arguments: which are lists of candidates, and what is kept of the others."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from enum import Enum
from itertools import chain, filterfalse, islice
from pathlib import PurePath
from types import NoneType
from typing import Any, NamedTuple

from ranktrace._candidates import shapes
from ranktrace._candidates.attributes import Lazy, is_a, shielded, stored
from ranktrace._candidates.fields import contents
from ranktrace._candidates.shapes import Reader, Stream
from ranktrace._capture import positions
from ranktrace._capture.search import ActiveCall, ActiveSearch, Received
from ranktrace._capture.spec import further_parameters
from ranktrace._capture.streams import Tap, can_follow, follow, is_lazy, is_relay
from ranktrace._redaction import MAX_ITEMS, Redactor, is_passage

SCALARS = frozenset({str, int, float, bool, NoneType})
_CONSUMERS = frozenset({"fuse", "filter", "rerank", "select", "expand"})
_QUERY_NAMES = ("query", "q", "question", "query_text", "query_str")
MAX_SHOWN = 200
"""Characters of an argument's value. Anything longer is a prompt or a passage, not a parameter."""
MAX_UNTRACED = 2_000
"""Candidates in an argument, besides those that the search has output. A list of more is a corpus, and is not read."""


class Held(NamedTuple):
    """An argument that is not a scalar. It may be changed later, so its JSON is taken on entry."""

    value: Any
    json: str | None
    faithful: bool


def hold(search: ActiveSearch, name: str, value: Any) -> Any:
    """A scalar, or a `Held`."""
    if is_a(value, Enum):
        value = value._value_ if type(value._value_) in SCALARS else value._name_
    elif is_a(value, str | PurePath):
        value = str.__str__(value) if is_a(value, str) else PurePath.__str__(value)
    elif type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        value = value.item()
    if type(value) in SCALARS:
        return value
    if _is_parameter(value):
        text, faithful = search.settings.redactor.value(name, value)
        if text is not None and len(text) <= MAX_SHOWN:
            return Held(value, text, faithful)
    # A generator that was held would not run its `finally` when the application lets go of it.
    return Held(object() if is_lazy(value) else value, None, False)


def _is_parameter(value: Any) -> bool:
    """Whether it is a few values in plain containers, with no document's text among them."""
    waiting = [value]
    for _ in range(MAX_ITEMS + 1):
        item = waiting.pop()
        if is_a(item, dict | list | tuple):
            if shapes.holder(type(item)) is None:
                return False
            if (is_a(item, dict) or hasattr(type(item), "_fields")) and contents(item)[0] is not None:
                return False
            waiting += islice(item.values() if is_a(item, dict) else item, MAX_ITEMS + 1)
        elif not is_a(item, str | int | float | NoneType) or (is_a(item, str) and is_passage(item[:MAX_SHOWN])):
            return False
        if not waiting:
            return True
    return False


def names_query(name: str) -> bool:
    return name in _QUERY_NAMES or str(name).endswith(("_query", "_question"))


def query_in(bound: Mapping[str, Any], redactor: Redactor) -> str | None:
    """An argument named like a query, else such a field of a request, else the first text."""
    if type(query := bound.get("query")) is str:
        return query
    for name in chain(_QUERY_NAMES, filter(names_query, bound), ["text"]):
        if is_a(bound.get(name), str):
            return str.__str__(bound[name])
    for name, request in bound.items():
        if name not in ("self", "cls") and type(request) not in SCALARS:
            with contextlib.suppress(Lazy):  # Any object may be passed; this one is no request.
                for field in _QUERY_NAMES:
                    if is_a(value := stored(request, field), str):
                        return str.__str__(value)
    # A lone secret must not be mistaken for the query, and so escape being withheld for its name.
    return next((text for name, text in bound.items() if is_a(text, str) and redactor.value(name, 0)[1]), None)


def sort_arguments(call: ActiveCall, bound: dict[str, Any]) -> dict[str, Any]:
    """Fill `call.lists` and `call.arguments`. Returns a tap for each iterator, to be passed in its place."""
    search, spec = call.search, call.spec
    if _sort_plain(call, bound):
        return {}
    taps: dict[str, Any] = {}
    lists: dict[str, list[Received]] = {}
    doubtful: list[str] = []
    for name, value in bound.items():
        if type(value) in SCALARS:
            call.arguments[name] = value
            continue
        producer = search.producers.get(id(value))
        base = name.partition("[")[0]
        if spec.inputs is not None and base not in spec.inputs:
            pass
        elif producer is not None and producer.lists_out:
            lists[name] = [receive(search, name, value) if producer.seen else Received(name, value, None)]
        elif name in spec.rule_arguments or base in ("self", "cls"):
            pass
        elif is_lazy(value):
            if spec.kind in _CONSUMERS or spec.kind == "generate":
                lists[name] = [_iterator(call, name, value)]
                if lists[name][0].stream is not None:
                    taps[name] = lists[name][0].value
        elif found := _lists_in(call, name, value, bool(lists)):
            lists[name] = found
            if spec.inputs is None and not (_surely_input(call, name, found) or _is_lookup(call, bound, found)):
                doubtful.append(name)
    if doubtful:
        # Allow-lists, corpora and chat histories look like candidates too. Only one can be the input: the likeliest.
        best = None
        if len(doubtful) == len(lists) and spec.kind in _CONSUMERS:
            best = max(doubtful, key=lambda name: _likelihood(search, lists[name][0]))
        for name in doubtful:
            if name != best:
                del lists[name]
    for name, value in bound.items():
        if name in lists:
            call.lists += lists[name]
        elif name not in call.arguments:
            call.arguments[name] = hold(search, name, value)
    return taps


def _sort_plain(call: ActiveCall, bound: dict[str, Any]) -> bool:
    """The usual call, quickly: nothing but scalars, and lists straight from the operators beside it."""
    named = call.spec.inputs
    arguments, lists = {}, []
    for name, value in bound.items():
        if type(value) in SCALARS:
            arguments[name] = value
        elif (named is None or name.partition("[")[0] in named) and (received := as_returned(call.parent, name, value)):
            lists.append(received)
        else:
            return False
    call.arguments, call.lists = arguments, lists
    return True


def as_returned(within: ActiveCall | None, name: str, value: Any) -> Received | None:
    """A list that just one call directly `within` another has returned, if it is as it was then."""
    source = within and within.search.producers.get(id(value))
    if source is None or source.seen is None or source.parent is not within or source.shared:
        return None
    if source.derived or not shapes.unchanged(value, source.seen):
        return None
    if (namer := source.search.namer) and namer(source.seen.ids, value) != source.seen.ids:
        return None  # Its hits were given other texts in place.
    received = Received(name, value, (source.seen, source.shape), source.spec.reader)
    received.source = source
    return received


def asked_for(call: ActiveCall, bound: Mapping[str, Any], reader: Callable[..., Any]) -> Reader:
    """A `candidates=` function, with each further parameter given the argument of its name, or else the input."""
    lists = [given.value for given in call.lists] or [value for value in bound.values() if type(value) in (list, tuple)]
    named = {**call.spec.defaults, **bound}
    values = [named.get(name, lists[0] if len(lists) == 1 else lists) for name in further_parameters(reader)]
    if any(map(is_lazy, values)):
        return _unreadable
    return lambda result: reader(result, *map(shielded, values))


def _unreadable(result: Any) -> Any:
    raise Lazy


def _iterator(call: ActiveCall, name: str, value: Any) -> Received:
    reader = call.spec.reader if call.spec.kind != "generate" else None
    if not can_follow(value):
        readable = shapes.size(value) <= call.search.history.size() + MAX_UNTRACED
        return receive(call.search, name, value, reader) if readable else Received(name, value, None)
    stream = Stream(reader, call.search.namer)
    received = Received(name, follow(Tap(call.parent or call, stream), value), None)
    received.stream, received.relayed = stream, is_relay(value)
    return received


def receive(
    search: ActiveSearch, name: str, value: Any, own: Reader | None = None, *, reranked: bool = False
) -> Received:
    if search.derived and (found := positions.derived_from(search, name, value)):
        return found
    return positions.by_texts(search, _read(search, name, value, own), reranked=reranked)


def _read(search: ActiveSearch, name: str, value: Any, own: Reader | None) -> Received:
    """Read a list by its producer's reader, else by the reader that finds the most known ids in it."""
    producer = search.producers.get(id(value))
    if producer is not None and producer.seen is not None:
        return Received(name, value, shapes.read(value, producer.spec.reader), producer.spec.reader)
    if own is None and not search.readers:
        return Received(name, value, shapes.read(value))
    readings = []
    for reader in (own, None, *reversed(search.readers)):
        if reader is None or shapes.holder(type(value)) == "sequence" or search.readers.get(reader) is type(value):
            with contextlib.suppress(Exception):  # A reader may have been written for another shape.
                readings.append(Received(name, value, shapes.read(value, reader), reader))
    readable = [reading for reading in readings if reading.snapshot]
    return max(readable, key=lambda reading: _likelihood(search, reading)[0], default=Received(name, value, None))


def _lists_in(call: ActiveCall, name: str, value: Any, lists_found: bool) -> list[Received]:
    search, spec = call.search, call.spec
    reranked = spec.kind == "rerank"
    lanes = [] if reranked and positions.paired_texts(value) else _lanes(search, value)
    new = [each for each in lanes or [value] if id(each) not in search.producers]
    if spec.inputs is None and sum(map(shapes.size, new)) > _most_candidates(call, lists_found):
        wanted = spec.kind == "fuse" or (spec.kind in _CONSUMERS and not lists_found)
        return [Received(name, value, None)] if wanted else []
    if lanes:
        found = [receive(search, f"{name}[{place}]", lane, spec.reader) for place, lane in enumerate(lanes)]
        return found if spec.kind == "fuse" or any(lane.snapshot for lane in found) else []
    received = receive(search, name, value, spec.reader, reranked=reranked)
    if received.snapshot is None and spec.inputs is None:
        # A list of objects that we cannot read is still an input, and must show as a gap.
        opaque = type(value) is list and not is_a(value[0], float | int | str | list)
        return [received] if opaque and spec.kind in _CONSUMERS else []
    return [received]


def _lanes(search: ActiveSearch, value: Any) -> list[Any]:
    """The lists in a list or a dict of lists."""
    if not is_a(value, list | tuple | dict) or not 0 < shapes.size(value) <= MAX_UNTRACED:
        return []
    lanes = value.values() if is_a(value, dict) else value
    first = next(iter(lanes))
    are_lanes = id(first) in search.producers or is_lazy(first) or (type(first) is list and not _is_pair(first))
    return list(lanes) if are_lanes else []


def _most_candidates(call: ActiveCall, lists_found: bool) -> int:
    """An operator that is handed its whole corpus must not pay for reading it."""
    if call.spec.kind not in _CONSUMERS and call.spec.kind != "generate":
        return call.search.history.size()
    return call.search.history.size() + (100 if call.spec.kind != "fuse" and lists_found else MAX_UNTRACED)


def _is_pair(item: list[Any]) -> bool:
    return len(item) == 2 and (is_a(item[1], float | NoneType) or type(item[0]) is not type(item[1]))


def _surely_input(call: ActiveCall, name: str, found: list[Received]) -> bool:
    spec, search = call.spec, call.search
    if any(id(received.value) in search.producers for received in found):
        return True
    if spec.kind == "fuse":
        return "[" in name if spec.star else name not in spec.defaults and "weight" not in name
    if found[0].snapshot is None:
        return False
    ranking, shape = found[0].snapshot
    if spec.kind == "generate":
        return _likelihood(search, found[0])[0] > 0 if ranking.ids else search.history.has_output([])
    if found[0].texts is not None:  # The hits themselves may be another argument.
        return False
    if shape.endswith(":id") or not ranking.ids:
        return bool(ranking.ids) and search.history.has_output(ranking.ids)
    return _likelihood(search, found[0])[0] == 1


def _is_lookup(call: ActiveCall, bound: Mapping[str, Any], found: list[Received]) -> bool:
    """Whether a retriever is given no query, but ids that the search has found or the parents of those."""
    search, snapshot = call.search, found[0].snapshot
    if call.spec.kind != "retrieve" or snapshot is None or not snapshot[0].ids:
        return False
    if any(names_query(name) or (type(value) is str and value == search.query) for name, value in bound.items()):
        return False
    others = set(filterfalse(search.history.ids().__contains__, snapshot[0].ids))
    return not others or not others.difference(search.parents.copy().values())


def _likelihood(search: ActiveSearch, received: Received) -> tuple[float, bool]:
    """The share of a list's ids that this search has output, and whether its items are more than bare ids."""
    if received.snapshot is None:
        return 0.0, shapes.size(received.value) <= MAX_UNTRACED
    ranking, shape = received.snapshot
    if received.texts is not None:
        return 0.5 if received.guessed else 1.0, False
    if not ranking.ids:
        return float(search.history.has_output([])), False
    return sum(map(search.history.ids().__contains__, ranking.ids)) / len(ranking.ids), not shape.endswith(":id")
