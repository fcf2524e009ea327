"""Rows without column names in which either of two cells may be the id. Only the search's earlier lists can tell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ranktrace._candidates import memory
from ranktrace._candidates.attributes import is_a
from ranktrace._candidates.fields import UnreadableError, as_id, is_id

_PLAIN = (tuple, list)


def is_text(cell: Any) -> bool:
    return is_a(cell, str) and (" " in cell or not cell.isascii())


def _is_integer(cell: Any) -> bool:
    return is_id(cell) and hasattr(cell, "__index__")


def may_begin_with_no_id(item: Any) -> bool:
    """False for nearly every hit, at almost no cost."""
    if type(item) not in _PLAIN or len(item) < 2 or type(item[1]) is float:
        return False
    return _is_integer(item[1 if len(item) == 2 else 0])


def are_numbered_texts(items: Sequence[Any]) -> bool:
    """Pairs of a text and a whole number, which may be its id or its score."""
    return all(may_begin_with_no_id(item) and len(item) == 2 and is_a(item[0], str) for item in items) and any(
        is_text(item[0]) for item in items
    )


def from_id_on(items: Sequence[Any]) -> Sequence[Any]:
    """The rows without what comes before the id: a text, or a frame's index. Raises if that cannot be told."""
    if are_numbered_texts(items):
        place: int | None = 1
    elif not all(may_begin_with_no_id(item) and len(item) == len(items[0]) > 2 for item in items):
        return items
    else:
        # After a text, a column of keys is usually a source or a year, unless the first only counts the rows.
        counted = len(items) > 1 and [item[0] for item in items] == list(range(len(items)))
        places = range(1, len(items[0]) if counted else 2)
        place = next((place for place in places if _are_keys([item[place] for item in items])), None)
    if place is None:
        return items
    known = memory.output_ids()
    first, other = (all(as_id(item[each]) in known for item in items) for each in (0, place))
    if first == other:
        raise UnreadableError
    return items if first else [item[place] if len(item) == 2 else (*item[place:], *item[1:place]) for item in items]


def _are_keys(cells: list[Any]) -> bool:
    return all(is_id(cell) and not is_text(cell) for cell in cells) and len(set(cells)) == len(cells)
