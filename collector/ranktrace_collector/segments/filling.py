"""A new store of segments from another store's tables."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from ranktrace._errors import InputError
from ranktrace_collector.database import DEFAULT_MEMORY
from ranktrace_collector.segments.erasing import sweep
from ranktrace_collector.segments.joining import join
from ranktrace_collector.segments.layout import KINDS
from ranktrace_collector.segments.objects import objects_at, together
from ranktrace_collector.segments.rewriting import Rewriting
from ranktrace_collector.segments.shelf import Shelf, contents, is_store, mark
from ranktrace_collector.segments.writing import parts_of, write


def fill(place: str, tables: Iterable[tuple[str, pa.Table]]) -> None:
    """`staged` must come before `spans`. The marker goes last, so that a copy cut short cannot pass for a store."""
    objects = objects_at(place)
    # A bucket keeps the names of the folders that an earlier failure emptied.
    if any(name not in (*KINDS, "log") or objects.under(name) for name in contents(objects)):
        raise InputError(f"{place} is not empty, and nothing is overwritten; choose another place or empty it")
    objects.make()
    shelf = Shelf(objects, DEFAULT_MEMORY)
    try:
        with contextlib.closing(shelf.engine):
            _fill(shelf, tables)
    except BaseException:
        with contextlib.suppress(InputError):
            if not is_store(objects):
                together(objects.delete, [name for folder in (*KINDS, "log") for name in objects.under(folder)])
        raise
    mark(objects)


def _fill(shelf: Shelf, tables: Iterable[tuple[str, pa.Table]]) -> None:
    written_ns, made = time.time_ns(), None
    for table, rows in tables:
        if table == "spans":
            made = _joined(shelf) if made is None else made
            rows = rows.filter(pc.invert(pc.is_in(rows["trace"], made)))
        write(shelf.objects, list(parts_of(table, rows, written_ns)), written_ns, new=True)


def _joined(shelf: Shelf) -> pa.Array:
    """The traces that staged spans make. They are kept beside those, where a late span can still change them."""
    with Rewriting(shelf, grace_ms=0) as rewriting:
        join(rewriting)
    sweep(shelf)
    with shelf.snapshot(["spans"]) as snapshot:
        return snapshot.cursor.sql("SELECT trace FROM spans WHERE head").to_arrow_table()[0].combine_chunks()
