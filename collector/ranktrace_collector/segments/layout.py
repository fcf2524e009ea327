"""Where a segment lies, and what its name says of it."""

from __future__ import annotations

import hashlib
import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ranktrace_collector.schema import SPANS, TABLES

HOUR_MS = 3_600_000
END_MS = 1 << 48
"""Later than the time in any trace id."""

TARGET = 64 << 20
"""The weight that compaction aims for."""

KINDS = {name: name for name in TABLES} | {"run_spans": "spans", "joined": "staged"}
"""The table in each top folder. `joined` holds staged spans together with the rows of `spans` that they make."""

_KEPT = pa.schema({"time_ms": pa.int64(), "written_ns": pa.int64()})
SCHEMAS = {kind: pa.unify_schemas([TABLES[table], _KEPT]) for kind, table in KINDS.items()}
SCHEMAS["joined"] = pa.unify_schemas([SPANS, SCHEMAS["staged"]])

DAMAGED = ".damaged"
"""Added to the name of an object that is set aside."""

_NAME = re.compile(
    r"(\w+)(?:/[\w-]+)*/(\d+)-(\d+)-(\d+)-(\d+)-[0-9a-f]+\.(new|merged)\.parquet(?:\.damaged)?", re.ASCII
)


class Segment(NamedTuple):
    first_ms: int
    last_ms: int
    """Both inclusive."""
    name: str
    size: int
    weight: int
    """Its bytes in memory."""
    written_ns: int
    new: bool
    """No compaction has read it."""

    @property
    def kind(self) -> str:
        return self.name.partition("/")[0]

    @property
    def original(self) -> str:
        """Its name before it was set aside."""
        return self.name.removesuffix(DAMAGED)

    @property
    def folder(self) -> str:
        return self.name.rpartition("/")[0]


def segment_name(folder: str, first_ms: int, last_ms: int, weight: int, written_ns: int, *, new: bool) -> str:
    state = "new" if new else "merged"
    return f"{folder}/{first_ms}-{last_ms}-{weight}-{written_ns}-{secrets.token_hex(8)}.{state}.parquet"


def segments_of(sizes: dict[str, int]) -> list[Segment]:
    """Other files, such as those a desktop leaves, are passed over."""
    return [
        Segment(int(found[2]), int(found[3]), name, size, int(found[4]), int(found[5]), found[6] == "new")
        for name, size in sizes.items()
        if (found := _NAME.fullmatch(name))
    ]


def slug(text: str) -> str:
    """A folder's name for any text."""
    plain = re.sub(r"[^a-z0-9_-]", "_", text[:48].lower())
    return text if text and plain == text else f"{plain}-{hashlib.sha256(text.encode()).hexdigest()[:12]}"


def hour_name(time_ms: int) -> str:
    return str(np.datetime64(time_ms // HOUR_MS, "h"))


def hour_start(name: str) -> int | None:
    return int(np.datetime64(name, "ms").astype(int)) if re.fullmatch(r"\d+-\d\d-\d\dT\d\d", name) else None


def by_folder(segments: Iterable[Segment]) -> Iterable[list[Segment]]:
    folders = defaultdict(list)
    for segment in segments:
        folders[segment.folder].append(segment)
    return folders.values()


def overlapping(segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    """Groups, in order of time, no two of which can hold the same trace."""
    group: list[Segment] = []
    reach = -1
    for segment in sorted(segments):
        if group and segment.first_ms > reach:
            yield group
            group = []
        group.append(segment)
        reach = max(reach, segment.last_ms)
    if group:
        yield group


def time_holding(amount: float, shares: Sequence[tuple[int, int, float]]) -> int:
    """The earliest time with this much before it, taking each share to be spread evenly from its first to its last."""
    first, last, size = np.array(shares, float).reshape(-1, 3).T
    low, high = 0, END_MS
    while low < high:
        middle = (low + high) // 2
        if size @ np.clip((middle - first) / (last + 1 - first), 0, 1) >= amount:
            high = middle
        else:
            low = middle + 1
    return low
