"""One place's segments, as this process reads them."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Collection, Iterator

from ranktrace._errors import InputError
from ranktrace_collector.reading import EVERY
from ranktrace_collector.schema import FORMAT
from ranktrace_collector.segments.assembling import Assembler, telling
from ranktrace_collector.segments.damage import Unreadable
from ranktrace_collector.segments.engine import Engine, scan
from ranktrace_collector.segments.files import Files
from ranktrace_collector.segments.listing import Listing, list_store, narrowed
from ranktrace_collector.segments.objects import Missing, Objects
from ranktrace_collector.segments.snapshot import Snapshot, distinct
from ranktrace_collector.store import Outdated, Selection

MARKER = "ranktrace.json"
_BAD_FOOTER = re.compile("TProtocolException|don't know what type|metadata is corrupt|Failed to read file")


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
        try:
            with self.engine.cursor() as cursor:
                yield Snapshot(self.files, cursor, listing)
        except InputError as error:
            if _BAD_FOOTER.search(str(error)):
                self._find_bad_footer(listing)
            raise

    def _find_bad_footer(self, listing: Listing) -> None:
        """DuckDB refuses some that pyarrow takes, and seldom says whose it was."""
        for segment in listing.live:
            try:
                with self.engine.cursor() as cursor:
                    cursor.execute(f"SELECT max(hash(rows)) FROM {scan([segment])} rows").fetchall()
            except InputError as error:
                if not _BAD_FOOTER.search(str(error)):
                    raise
                self.files.damages.set_aside(segment.name, Unreadable("its footer cannot be decoded"))
                raise Outdated(f"{segment.name} is damaged and was set aside; try again to go on without it") from None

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
