"""The log: small objects that take segments or rows out of the store."""

from __future__ import annotations

import json
import re
import secrets
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ranktrace_collector.segments.files import Files, parquet
from ranktrace_collector.segments.objects import Missing, Objects, together

_NAME = re.compile(r"log/(\d+)-([0-9a-f]+)\.(retired\.json|removed\.parquet|horizon)", re.ASCII)

REMOVAL_NS = 3_600 * 10**9
"""A removal outlasts its rows, for a compaction that read them before it."""


class Horizon(NamedTuple):
    """Production spans from before `time_ms` are gone, if they were written by `written_ns`."""

    time_ms: int
    written_ns: int

    def covers(self, other: Horizon) -> bool:
        return self != other and self.time_ms >= other.time_ms and self.written_ns >= other.written_ns


@dataclass
class Log:
    """Each by its object's name."""

    retired: dict[str, list[str]] = field(default_factory=dict)
    """Segments whose rows are in others, or removed. They may be deleted from the time in the name."""
    removed: dict[str, pa.Table] = field(default_factory=dict)
    """`source`, `key`, `time_ms`, `written_ns`: that table's rows with the key, if written by then, are gone."""
    horizons: dict[str, Horizon] = field(default_factory=dict)

    @property
    def standing(self) -> list[Horizon]:
        return [one for one in self.horizons.values() if not any(h.covers(one) for h in self.horizons.values())]


def time_in(name: str) -> int:
    return int(name.removeprefix("log/").partition("-")[0])


def read_log(files: Files) -> Log:
    log = Log()

    def read(found: re.Match[str]) -> None:
        if found[3] == "horizon":
            log.horizons[found[0]] = Horizon(int(found[2], 16), int(found[1]))
            return
        try:
            content = files.whole(found[0])
        except Missing:
            # An entry is deleted only after the segments that it is about.
            return
        with files.objects.failing(found[0]):
            if found[3] == "retired.json":
                log.retired[found[0]] = json.loads(content.to_pybytes())
            else:
                log.removed[found[0]] = pq.ParquetFile(pa.BufferReader(content)).read()

    entries = [found for name in files.objects.under("log") if (found := _NAME.fullmatch(name))]
    together(read, [found for found in entries if not files.holds(found[0]) and found[3] != "horizon"])
    for found in entries:
        if found[0] not in log.retired and found[0] not in log.removed:
            read(found)
    return log


def retire(objects: Objects, names: list[str], grace_ms: int) -> None:
    if names:
        due = time.time_ns() + grace_ms * 10**6
        objects.put(f"log/{due}-{secrets.token_hex(8)}.retired.json", json.dumps(names).encode())


def remove(objects: Objects, keys: pa.Table) -> None:
    if keys.num_rows:
        objects.put(f"log/{time.time_ns()}-{secrets.token_hex(8)}.removed.parquet", parquet([keys]))


def set_horizon(objects: Objects, time_ms: int) -> None:
    objects.put(f"log/{time.time_ns()}-{time_ms:012x}.horizon", b"")
