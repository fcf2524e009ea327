"""Reading ids and scores out of the application's own lists, without changing them."""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from types import FunctionType, MappingProxyType, NoneType
from typing import Any

from ranktrace import _health
from ranktrace._candidates import memory, responses, rows, scores, tables
from ranktrace._candidates.attributes import (
    Getter,
    Lazy,
    defined,
    defines,
    has_fallback,
    is_a,
    is_plain,
    is_pydantic,
    per_class,
    shielded,
    stored,
)
from ranktrace._candidates.fields import (
    CLIENT_IDS,
    ID_FIELDS,
    INNER_FIELDS,
    TEXT_FIELDS,
    UnreadableError,
    as_id,
    candidate,
    id_from_text,
    identify,
    is_id,
    is_id_type,
    is_real,
    is_score,
    item_shape,
    split,
    unnamed_cells,
)
from ranktrace._candidates.records import SCALARS, opened
from ranktrace._lineage import MAX_CANDIDATES, Ranking, build

Reader = Callable[[Any], Any]
"""Turns what an operator returns, or each item of it, into candidates of a known shape, such as `(id, score)`."""

Snapshot = tuple[Ranking, str]
"""A list as it was when read, and its shape."""

_SURPRISES = (AttributeError, LookupError, TypeError, ValueError, Lazy)
_VIEWS: tuple[Any, ...] = ({}.keys(), {}.values(), {}.items())
_SEQUENCES = (list, tuple, deque, *map(type, _VIEWS))
_STATUS = ("error", "errors", "status", "status_code", "took", "hits", "results")
_COLUMNS = ("sequence", "frame", *tables.ARRAYS)
_COPYABLE = frozenset(map(type, [reversed([]), iter([]), iter(()), *map(iter, _VIEWS)]))
"""Iterators over a container, of which a copy can be read."""


def read(value: Any, reader: Reader | None = None, get: Getter = stored) -> Snapshot | None:
    """None if `value` is not a list of candidates. An exception from `reader` is the caller's to handle."""
    if type(value) is list and reader is None and 0 < len(value) <= MAX_CANDIDATES:
        try:
            first = value[0]
            items = rows.from_id_on(value) if type(first) is not dict and rows.may_begin_with_no_id(first) else value
            ids, numbers = _columns(items, get)
            return build(Ranking, (_named(ids, items, get), numbers, 0, False)), "list:" + item_shape(first)
        except UnreadableError:
            if len(value) > 1:
                return None
    return read_members(value, *members(value, reader), reader, get)


def read_members(
    value: Any, items: Sequence[Any] | None, container: str, reader: Reader | None, get: Getter = stored
) -> Snapshot | None:
    """For a caller that needs the `members` too, and must not run the reader twice."""
    if items is None:
        return None
    if not items:
        return Ranking([]), f"{container}:"
    omitted = max(0, len(items) - MAX_CANDIDATES)
    kept = items[:MAX_CANDIDATES] if omitted else items
    try:
        # The pairs of a map, of two arrays and of a reader are known to begin with the id.
        if reader is None and container in ("list", "batch", "response") and rows.may_begin_with_no_id(kept[0]):
            kept = rows.from_id_on(kept)
        ids, numbers = _columns(kept, get)
    except UnreadableError:
        return None
    sample = value[0] if reader is not None and is_a(value, list) and len(value) else items[0]
    return Ranking(_named(ids, kept, get), numbers, omitted), f"{container}:{item_shape(sample)}"


def _named(ids: list[str], items: Sequence[Any], get: Getter) -> list[str]:
    """The ready operators, which compute fields, go by the application's own ids."""
    return namer(ids, items) if get is stored and (namer := memory.namer()) else ids


def read_as_given(items: list[Any], get: Getter) -> Snapshot | None:
    """Rows are taken to begin with their ids, whatever the search has seen."""
    return read_members(items, members(items)[0], "given", None, get)


class Stream:
    """The candidates of an iterator, each read at the moment it passes."""

    def __init__(self, reader: Reader | None, namer: memory.Namer | None = None) -> None:
        self.exhausted = False
        self._reader, self._namer = reader, namer
        self._ids: list[str] = []
        self._scores: list[scores.Scores] = []
        self._files: dict[str, str] = {}
        self._rows: list[Any] = []
        self._omitted = 0
        self._shape: str | None = "list:"

    def note(self, item: Any) -> list[tuple[str, Any]]:
        """The candidates that the item stands for, each with its id."""
        if len(self._ids) >= MAX_CANDIDATES:
            self._omitted += 1
        elif self._shape is not None:
            try:
                hits = _through(self._reader, [item]) if self._reader else [item]
                pairs = [(identify(document, stored, self._files), found) for document, found in map(split, hits)]
            except (Exception, Lazy):  # Whatever the reason, the stream is unreadable, and the application goes on.
                self._shape = None
                return []
            if self._namer:
                names = self._namer([pair[0] for pair in pairs], hits)
                pairs = [(name, pair[1]) for name, pair in zip(names, pairs, strict=True)]
            if not self._ids:
                self._shape = f"list:{item_shape(item)}"
            if self._reader is None and len(self._rows) == len(self._ids) and rows.may_begin_with_no_id(item):
                self._rows.append(tuple(item))
            for identifier, score in pairs:
                self._scores.append(score)
                self._ids.append(identifier)
            return [(pair[0], hit) for pair, hit in zip(pairs, hits, strict=True)]
        return []

    def snapshot(self) -> Snapshot | None:
        ids = list(self._ids)
        try:
            if ids and len(self._rows) == len(ids) and (cut := rows.from_id_on(self._rows)) is not self._rows:
                ids, numbers = _columns(cut, stored)
            else:
                numbers = scores.column(ids, self._scores[: len(ids)], remember=True)
        except UnreadableError:
            problem = "ranktrace cannot tell which column of a stream's rows is the id."
            _health.warn_once("streamed rows", f"{problem} Give the operator a candidates= function.")
            return None
        ranking = Ranking(ids, numbers, self._omitted, not self.exhausted)
        return None if self._shape is None else (ranking, self._shape)


def members(value: Any, reader: Reader | None = None) -> tuple[Sequence[Any] | None, str]:
    """The candidates in `value`, and what holds them: `list`, `map`, or another name for what we cannot build."""
    kind = type(value)
    if reader is not None:
        if kind in _COPYABLE:
            value = list(copy.copy(value))
        try:
            return _through(reader, value), "list" if is_a(value, list) else kind.__name__
        except Lazy:
            return None, ""
    if kind is list and len(value) != 1:
        return value, "list"
    try:
        return _members(value, 3)
    except _SURPRISES:
        return None, ""


def _members(value: Any, depth: int) -> tuple[Sequence[Any] | None, str]:
    name = type(value).__name__
    plain = "list" if holder(type(value)) == "sequence" or is_a(value, list) else name
    value = opened(value)
    sort = holder(type(value))
    if (pair := _parallel(value)) and (neighbours := tables.neighbours(pair)) is not None:
        return neighbours, "arrays"
    if sort == "iterator":
        return list(copy.copy(value)), "list"
    if sort == "frame":
        return tables.rows(value), name
    if sort in tables.ARRAYS:
        if (pairs := tables.series(value)) is not None:
            return pairs, name
        return tables.values(value), name if sort == "column" else "list" if value.ndim == 1 else "batch"
    if sort == "map" and all(map(is_score, value.values())) and not _is_status(value):
        return list(value.items()), "map"
    if _is_page(value):
        return value[0], "response"
    if type(value) is tuple and len(value) == 2 and type(value[0]) is str and type(value[1]) is int:
        return None, ""  # A message and its status, or one pair.
    # A named tuple may be a response too.
    hits = responses.hits(value) if sort != "sequence" or defines(type(value), "_fields") else None
    if hits is None and sort != "sequence":
        return None, ""
    items = hits if hits is not None else value if type(value) is list else list(value)
    if len(items) == 1 and depth and _is_batch(items[0]) and (inner := _members(items[0], depth - 1)[0]) is not None:
        return inner, "batch"
    return items, plain if hits is None else "response"


def _is_status(numbers: Any) -> bool:
    """Such as `{"status": 500}`, which has the form of scores by id."""
    return any(name in numbers and not is_real(numbers[name]) for name in _STATUS)


def _is_page(value: Any) -> bool:
    """`(hits, total)`, or the hits and the time that they took."""
    if type(value) is not tuple or len(value) != 2 or type(value[0]) is not list or not is_score(value[1]):
        return False
    return not value[0] or type(value[0][0]) not in SCALARS


def _parallel(value: Any) -> tuple[Any, ...] | None:
    """A tuple of two columns. bm25s's tells another length than its own."""
    pair = tuple.__getitem__(value, slice(3)) if is_a(value, tuple) else ()
    return pair if tables.are_parallel(pair) else None


def _is_batch(only: Any) -> bool:
    """Whether a list's only item is the answer to one query, rather than a hit."""
    if type(only) in SCALARS or holder(type(only)) == "iterator":
        return False
    if type(only) is tuple and only and type(only[-1]) is str:  # A row, such as `(id, title)`.
        return False
    with contextlib.suppress(UnreadableError):
        candidate(only)
        return False
    if holder(type(only)) == "map":
        return responses.hits(only) is not None
    # A cross-encoder is given `[[query, text]]`.
    return not (is_a(only, list | tuple) and any(type(part) is str and " " in part for part in opened(only)))


def size(value: Any) -> int:
    """How many candidates reading it could find, at little cost; 0 for what `members` does not know."""
    sort = holder(type(value))
    if sort == "iterator":
        return int(value.__length_hint__())
    if pair := _parallel(value):
        return max(2, tables.length(pair[0]))
    if _is_page(value):
        return len(value[0])
    if sort in tables.ARRAYS:
        return tables.length(value)
    if sort == "sequence" and len(value) == 1 and holder(type(only := next(iter(value)))) in _COLUMNS:
        return max(1, len(only) if is_a(only, list) else size(only))
    if sort in (None, "map"):
        with contextlib.suppress(*_SURPRISES):
            if hits := responses.hits(value):
                return len(hits)
    return len(value) if sort else 0


@per_class
def holder(kind: Any) -> str | None:
    """The sort of container, if reading it runs none of the application's code."""
    if kind in _COPYABLE:
        return "iterator"
    if issubclass(kind, (*_SEQUENCES, dict, MappingProxyType)):
        if any(type(defined(kind, name)) is FunctionType for name in ("__iter__", "__len__", "values", "items")):
            return None
        return "sequence" if issubclass(kind, _SEQUENCES) else "map"
    return tables.sort_of(kind)


def _through(reader: Reader, value: Any) -> list[Any]:
    """A reader is given the whole value. If that makes no sense of a list, it was written for one item."""
    value = shielded(value)
    try:
        whole = reader(value)
        known = members(whole)[0]
        items = list(shielded(whole, made_here=True) if known is None else known)
    except Exception:
        if (each := _item_by_item(reader, value)) is None:
            raise
        return each
    # `lambda row: (row[0], row[1])` makes a tuple of a list's first two rows, which would pass for candidates.
    one_item = is_a(whole, str) or (is_a(whole, tuple) and is_a(value, list))
    if known and is_a(value, list) and is_a(known[0], tuple | list) and len(known[0]) > 2 and known[0] is value[0]:
        # `lambda row: row[::2]` takes some of a list's rows just as well as it makes a pair of each.
        each = _item_by_item(reader, value)
        if each and item_shape(each[0]).startswith("pair") and len(each[0]) == 2:
            return each
    if not (one_item or (known is None and is_a(whole, Mapping))) and _known(items):
        return items
    return _item_by_item(reader, value) or items


def _item_by_item(reader: Reader, value: Any) -> list[Any] | None:
    with contextlib.suppress(Exception):
        hits = value if is_a(value, list | tuple) else responses.hits(value)
        if hits is not None and _known(items := list(map(reader, hits))):
            return items
    return None


def _known(items: list[Any]) -> bool:
    try:
        return not items or bool(_columns(items, stored))
    except UnreadableError:
        return False


def _raw_columns(items: Sequence[Any]) -> tuple[list[Any], list[Any] | None]:
    """The ids and scores of a list like most, as they are. It raises if an item is unlike the first."""
    first = items[0]
    kind = type(first)
    if kind is dict:
        id_key, score_key = ("id", "score") if "id" in first else ("_id", "_score")
        if len(first) > 2:
            _one_score(first, score_key)
        return list(map(dict.get, items, repeat(id_key))), list(map(dict.get, items, repeat(score_key)))
    if kind is str or kind is int:
        return list(items), None
    (kind,) = set(map(type, items))
    if (kind is tuple or kind is list) and len(first) == 2 and not is_a(first[1], str):
        return [item[0] for item in items], [item[1] for item in items]
    if not (is_plain(kind, "id") and is_plain(kind, "score")):
        raise Lazy
    _one_score(first, "score")
    return [item.id for item in items], [item.score for item in items]


def _one_score(item: Any, name: str) -> None:
    if list(scores.of(item)) != [(name,)]:
        raise ValueError


def _columns(items: Sequence[Any], get: Getter) -> tuple[list[str], list[float | None] | None]:
    # Nearly every list holds one shape with text ids and numeric scores. Any surprise falls through to the slow way.
    try:
        ids, numbers = _raw_columns(items)
        # Adding them up shows that they are plain numbers, several times faster than converting each.
        if numbers and not (type(numbers[0]) is float and type(sum(numbers)) is float):
            numbers = list(map(float, numbers))
        if type(ids[0]) is int:
            return list(map(int.__repr__, ids)), numbers
        if "".join(ids):
            return ids, numbers
    except _SURPRISES:
        pass
    try:
        ids = _ids(items, get)
        with contextlib.suppress(*_SURPRISES):
            return ids, _only_scores(items, get)
        found = [split(item, get)[1] for item in items]
    except _SURPRISES:
        files: dict[str, str] = {}
        documents, found = map(list, zip(*[split(item, get) for item in items], strict=True))
        ids = [identify(document, get, files) for document in documents]
        if _begin_with_no_id(items):
            raise UnreadableError from None
    # The ready operators must give the same result whether or not a search is being recorded.
    return ids, scores.column(ids, found, remember=get is stored)


def _ids(items: Sequence[Any], get: Getter) -> list[str]:
    if (found := _column(items, ID_FIELDS, get)) is not None:
        if type(found[0]) is str and not found[0]:
            raise ValueError
        return found if type(found[0]) is str else list(map(as_id, found))
    if _column(items, CLIENT_IDS, get) is not None:
        raise ValueError
    return [id_from_text(text) for text in _column(items, TEXT_FIELDS, get) or [None]]


def _only_scores(items: Sequence[Any], get: Getter) -> list[float | None] | None:
    """Raises ValueError if there is a choice to make."""
    first = scores.of(items[0], get)
    given = _column(items, scores.NAMES, get, scores.WRAPPED)
    if len(first) != (given is not None) or not all(path[-1] in scores.NAMES for path in first):
        raise ValueError
    return given and list(map(float, given))


def _begin_with_no_id(items: Sequence[Any]) -> bool:
    """Rows such as `(query, id, score)` or `(rank, id, score)`, which only the whole list gives away."""
    table = [cells for item in items if (cells := unnamed_cells(opened(item))) and len(cells) > 1 and is_id(cells[1])]
    if len(table) < max(2, len(items)) or (len(table[0]) == 2 and type(table[0][1]) is not str):
        return False
    firsts = [row[0] for row in table]
    if not all(map(is_id, firsts)):
        return False
    counted = firsts in (list(range(len(table))), list(range(1, len(table) + 1)))
    return len(set(firsts)) == 1 or (counted and not any(" " in as_id(row[1]) for row in table))


def _column(
    items: Sequence[Any], names: Sequence[str], get: Getter, within: Sequence[str] = INNER_FIELDS, depth: int = 2
) -> list[Any] | None:
    """`_field` of each item, many times quicker; None if none has it. Raises ValueError unless they are all alike."""
    (kind,) = set(map(type, items))
    present = frozenset().union(*items) if kind is dict else _declared(kind).union(*map(vars, items))
    for name in filter(present.__contains__, (*names, *(within if depth else ()))):
        inner = name not in names
        if kind is dict:
            column = [item.get(name) for item in items]
        else:
            column = [getattr(i, name, None) for i in items] if is_plain(kind, name) else [get(i, name) for i in items]
        (found,) = set(map(type, column))
        if found is NoneType or (not inner and callable(column[0])):
            continue
        if not inner:
            return column
        if (deeper := _column(column, names, get, within, depth - 1)) is not None:
            return deeper
    return None


@per_class
def _declared(kind: Any) -> frozenset[str]:
    """What its instances may have besides their `vars`. Raises TypeError if there is no telling."""
    model = is_pydantic(kind) and not has_fallback(kind) and kind.model_config.get("extra") != "allow"
    plain = (model or not defines(kind, "__getattr__")) and kind.__getattribute__ is object.__getattribute__
    if not (plain and is_plain(kind, "__dict__")) or issubclass(kind, Mapping | Sequence) or is_id_type(kind):
        raise TypeError
    return frozenset([*dir(kind), *(kind.__private_attributes__ if model else ())])


def unchanged(value: Any, ranking: Ranking) -> bool:
    """True only if `read` would give this ranking again. It is quicker, and False proves nothing."""
    if type(value) is not list or not value:
        return False
    try:
        return _raw_columns(value) == ranking[:2]
    except _SURPRISES:
        return False
