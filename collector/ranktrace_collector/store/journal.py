"""Rows of `spans` that are durable, and not yet in the store's file. docs/formats.md describes the records.

A commit in DuckDB costs as much as dozens of searches, and an append as much as one.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import pyarrow as pa

from ranktrace.internal import atomic, private, sync
from ranktrace_collector.store.database import Database, Permissions, journal_file
from ranktrace_collector.store.interface import Unavailable
from ranktrace_collector.store.schema import SPANS, with_added

_HEADER = struct.Struct("<QQ")
"""A record's length and its CRC-32. Arrow wants what follows at a multiple of eight bytes."""
_ARROW_MESSAGE = re.compile(b"(?=\xff\xff\xff\xff)")

log = logging.getLogger("ranktrace.collector")


class Journal:
    """Change it only with the store's write lock."""

    def __init__(self, database: Database) -> None:
        self._database, self.path = database, journal_file(database.path)
        self.records: tuple[memoryview, ...] = ()
        self.size = 0
        """Where the last whole record ends. A write that failed, or that a crash cut off, may have left more."""
        self.keys: set[tuple[str, int]] = set()
        self.traces: set[str] = set()
        self.exists = False
        with contextlib.suppress(FileNotFoundError):
            self._recover(memoryview(self.path.read_bytes()))

    def _recover(self, content: memoryview) -> None:
        self.exists, records = True, []
        while found := _next_record(content, self.size):
            start, end = found
            if start - _HEADER.size > self.size:
                log.warning("%s is damaged at byte %d; the spans written there are lost", self.path, self.size)
            records.append(content[start:end])
            self.size = end
        if records:
            self.records = tuple(records)
            self._note(rows_of(records))

    def _note(self, rows: pa.Table) -> None:
        traces = rows["trace"].to_pylist()
        self.keys.update(zip(traces, rows["position"].to_pylist(), strict=True))
        self.traces.update(traces)

    def append(self, rows: pa.Table) -> None:
        """On return they are on the disk."""
        record = _record(rows)
        with self._writing():
            if self.path.exists() and self.path.stat().st_size == self.size:
                with self.path.open("ab") as file:
                    size = _write(file, [record])
            else:
                size = self._rewrite([*self.records, record])
        self.records, self.size = (*self.records, record), size
        self._note(rows)

    def replace(self, rows: pa.Table) -> None:
        record = _record(rows)
        with self._writing():
            size = self._rewrite([record])
        self.records, self.size, self.keys, self.traces = (record,), size, set(), set()
        self._note(rows)

    def _rewrite(self, records: Sequence[memoryview]) -> int:
        self.exists = True
        # The next open empties that folder, so a draft that a crash leaves cannot outlast a `delete`.
        with atomic(self.path, within=self._database.scratch) as draft, open(draft, "xb", opener=private) as file:
            Permissions.of_file(self._database.path).apply(draft)
            size = _write(file, records)
        sync(self.path.parent)
        return size

    def clear(self) -> None:
        """For good: were it to come back after a crash, so would rows that have been deleted since."""
        with self._writing():
            self.path.unlink(missing_ok=True)
            sync(self.path.parent)
        self.records, self.size, self.keys, self.traces, self.exists = (), 0, set(), set(), False

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unavailable(f"cannot write {self.path.name}: {error.strerror}") from None


def rows_of(records: Sequence[memoryview]) -> pa.Table:
    """They share the records' memory."""
    batches = [batch for record in records for batch in pa.ipc.open_stream(record)]
    batches = [with_added("spans", batch, SPANS.names).select(SPANS.names) for batch in batches]
    return pa.Table.from_batches(batches)


def _record(rows: pa.Table) -> memoryview:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as stream:
        stream.write_table(rows)
    return memoryview(sink.getvalue())


def _write(file: BinaryIO, records: Sequence[memoryview]) -> int:
    for record in records:
        file.writelines([_HEADER.pack(len(record), zlib.crc32(record)), record])
    file.flush()
    os.fsync(file.fileno())
    return file.tell()


def _next_record(content: memoryview, after: int) -> tuple[int, int] | None:
    """Where the next whole one starts and ends. Damage may be in a length, so no length is trusted to skip it."""
    for match in _ARROW_MESSAGE.finditer(content, after + _HEADER.size):
        start = match.start()
        length, checksum = _HEADER.unpack_from(content, start - _HEADER.size)
        end = start + length
        if start % 8 == 0 and start < end <= len(content) and zlib.crc32(content[start:end]) == checksum:
            return start, end
    return None
