"""One place's segments, as this process reads them."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection, Iterator

from ranktrace._errors import InputError
from ranktrace_collector.reading import EVERY
from ranktrace_collector.schema import FORMAT
from ranktrace_collector.segments.assembling import Assembler, telling
from ranktrace_collector.segments.engine import Engine
from ranktrace_collector.segments.files import Files
from ranktrace_collector.segments.listing import Listing, list_store, narrowed
from ranktrace_collector.segments.objects import Missing, Objects
from ranktrace_collector.segments.snapshot import Snapshot, distinct
from ranktrace_collector.store import Selection

MARKER = "ranktrace.json"


def is_store(objects: Objects) -> bool:
    try:
        version = json.loads(objects.get(MARKER).to_pybytes())["format"]
    except Missing:
        return False
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise InputError(
            f"{objects.place} is not a ranktrace store; give --db another place, "
            f'or if only its {MARKER} is damaged, write {{"format": {FORMAT}}} to that'
        ) from None
    if version != FORMAT:
        raise InputError(f"{objects.place} has format {version}, and this version reads {FORMAT}; upgrade ranktrace")
    return True


def contents(objects: Objects) -> list[str]:
    """At the top, less what an empty volume holds."""
    return [name for name in objects.children("") if not name.startswith(".") and name != "lost+found"]


def mark(objects: Objects) -> None:
    objects.put(MARKER, json.dumps({"format": FORMAT}).encode())


class Shelf:
    def __init__(self, objects: Objects, memory: int, *, read_only: bool = False) -> None:
        self.objects, self.files = objects, Files(objects, read_only=read_only)
        self.engine, self.assembler = Engine(self.files, memory), Assembler()

    def list(self, tables: Collection[str], within: Selection = EVERY) -> Listing:
        return narrowed(self.files, list_store(self.files, tables, within))

    @contextlib.contextmanager
    def bare(self, listing: Listing) -> Iterator[Snapshot]:
        """With no table shown yet."""
        with self.engine.cursor() as cursor:
            yield Snapshot(self.files, cursor, listing)

    @contextlib.contextmanager
    def snapshot(self, tables: Collection[str], within: Selection = EVERY) -> Iterator[Snapshot]:
        if "staged" in tables:
            tables = {*tables, "spans"}
        with self.bare(listing := self.list(tables, within)) as snapshot:
            self.files.fetch(listing.live)
            snapshot.show_small(tables)
            if "spans" in tables:
                self.assembler.show(snapshot)
            if "staged" in tables:
                staged = snapshot.visible("staged", listing.of("staged", "joined"))
                snapshot.show("staged", staged, distinct("staged", telling(staged)))
            snapshot.show_views(tables)
            yield snapshot
