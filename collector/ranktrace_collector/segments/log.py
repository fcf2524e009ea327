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

from ranktrace._errors import InputError
from ranktrace_collector.segments.damage import Unreadable, decoding
from ranktrace_collector.segments.files import Files, parquet
from ranktrace_collector.segments.layout import DAMAGED
from ranktrace_collector.segments.objects import Missing, Objects, together
from ranktrace_collector.store import Outdated

_NAME = re.compile(r"log/(\d+)-([0-9a-f]+)\.(retired\.json|removed\.parquet|horizon)", re.ASCII)
_REMOVED, _APPLIED = ".removed.parquet", ".applied"
_KEYS = pa.schema({"source": pa.string(), "key": pa.string(), "time_ms": pa.int64(), "written_ns": pa.int64()})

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
    applied: set[str] = field(default_factory=set)
    """Removals whose rows have left every segment."""

    @property
    def standing(self) -> list[Horizon]:
        return [one for one in self.horizons.values() if not any(h.covers(one) for h in self.horizons.values())]


def time_in(name: str) -> int:
    return int(name.removeprefix("log/").partition("-")[0])


def read_log(files: Files) -> Log:
    log, sizes = Log(), files.objects.under("log")
    log.applied = {name.removesuffix(_APPLIED) + _REMOVED for name in sizes if name.endswith(_APPLIED)}
    damaged = [name.removesuffix(DAMAGED) for name in sizes if name.endswith(DAMAGED)]

    def read(found: re.Match[str]) -> None:
        name = found[0]
        if found[3] == "horizon":
            log.horizons[name] = Horizon(int(found[2], 16), int(found[1]))
        elif name in files.damages:
            damaged.append(name)
        else:
            try:
                if found[3] == "retired.json":
                    log.retired[name] = _names(files.whole(name, sizes[name], _names))
                else:
                    log.removed[name] = _keys(files.whole(name, sizes[name], _keys))
            except Missing:
                # An entry is deleted only after the segments that it is about, but another reader may set it aside.
                if any(each == name + DAMAGED for each in files.objects.under("log")):
                    damaged.append(name)
            except Outdated:
                damaged.append(name)

    entries = [found for name in sizes if (found := _NAME.fullmatch(name))]
    unread = [found for found in entries if not files.holds(found[0]) and found[3] != "horizon"]
    together(read, unread)
    for found in set(entries).difference(unread):
        read(found)
    # Without a list of retired segments, their rows are met twice and shown once, as after a killed compaction.
    for name in damaged:
        if name.endswith(_REMOVED) and name not in log.applied and name not in log.removed:
            raise InputError(
                f"{name} in {files.objects.place} is damaged, and without it deleted rows would show again. Put a "
                f"sound copy back; or move it (or its {DAMAGED} file) away, and repeat the last `delete` and `prune`"
            )
    return log


def _names(content: pa.Buffer) -> list[str]:
    with decoding():
        names = json.loads(content.to_pybytes())
    if type(names) is not list or not all(type(name) is str for name in names):
        raise Unreadable("it is not a list of names")
    return names


def _keys(content: pa.Buffer) -> pa.Table:
    with decoding():
        keys = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read(use_threads=False)
    if not (keys.num_rows and keys.schema.equals(_KEYS)):
        raise Unreadable("it is not a table of removed rows")
    return keys


def applied_mark(removal: str) -> str:
    return removal.removesuffix(_REMOVED) + _APPLIED


def retire(objects: Objects, names: list[str], grace_ms: int) -> None:
    if names:
        due = time.time_ns() + grace_ms * 10**6
        objects.put(f"log/{due}-{secrets.token_hex(8)}.retired.json", json.dumps(names).encode())


def remove(objects: Objects, keys: pa.Table) -> None:
    if keys.num_rows:
        objects.put(f"log/{time.time_ns()}-{secrets.token_hex(8)}.removed.parquet", parquet([keys]))


def set_horizon(objects: Objects, time_ms: int) -> None:
    objects.put(f"log/{time.time_ns()}-{time_ms:012x}.horizon", b"")
