"""A whole run as one file. docs/gate.md describes the format, which every later release must read."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ranktrace._errors import InputError
from ranktrace._otlp import encode_request
from ranktrace._version import __version__
from ranktrace_collector import open_store
from ranktrace_collector.opening import Location
from ranktrace_collector.store import RunQuery, RunRecord, Selection, Store
from ranktrace_evaluation.datasets.files import checked_size
from ranktrace_evaluation.runs import find_run
from ranktrace_evaluation.saving import exporting

FORMAT = "ranktrace-baseline"
VERSION = 1
SUFFIX = ".baseline"
MAX_UNPACKED = 2 << 30
INDEX = "baseline.json"
_TRACES_PER_MEMBER = 100
_MAX_INFLATION = 200
_SMALL = 64 << 20
"""Up to this size, any compression is let through."""


@dataclass(frozen=True)
class SavedBaseline:
    run: str
    name: str
    n: int
    failed: int
    path: str
    bytes: int


def save_baseline(run: str, path: str | os.PathLike[str], *, db: Location = None) -> SavedBaseline:
    """Write a run, with its judgments and traces, to a file that `compare` takes in place of it on any machine.

    An earlier baseline at that path is replaced; no other file is.
    """
    path = Path(path).expanduser()
    if path.exists() and not is_baseline(path):
        raise InputError(f"{path} exists and is not a baseline, so it is left alone. Choose another name.")
    with open_store(db) as store:
        record = find_run(store, run)
        rows = store.run_queries(record.id)
        with exporting(path, parents=True) as file:
            _write(file, store, record, rows)
    failed = sum(row.error is not None for row in rows)
    return SavedBaseline(record.id, record.name, len(rows), failed, str(path), path.stat().st_size)


def _write(file: IO[bytes], store: Store, record: RunRecord, rows: Sequence[RunQuery]) -> None:
    with zipfile.ZipFile(file, "w") as archive:

        def add(name: str, content: str | bytes) -> None:
            # Undated, so that saving a run again leaves version control nothing to commit.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)

        ids = sorted(row.trace for row in rows if row.trace)
        members: list[str] = []
        for start in range(0, len(ids), _TRACES_PER_MEMBER):
            part = Selection(ids=tuple(ids[start : start + _TRACES_PER_MEMBER]))
            members.append(f"traces/{len(members):06}.otlp")
            add(members[-1], encode_request(trace for batch in store.traces(part) for trace in batch))
        index = {"format": FORMAT, "version": VERSION, "ranktrace": __version__, **vars(record), "traces": members}
        add(INDEX, json.dumps(index | {"queries": [row._asdict() for row in rows]}))
        if cause := excess(archive):
            raise InputError(f"this run {cause}. Compare it in its store instead.")


def excess(archive: zipfile.ZipFile) -> str | None:
    """The limit that it would pass if it were unpacked."""
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > MAX_UNPACKED:
        return f"unpacks to over {MAX_UNPACKED >> 30} GiB, the limit for a baseline"
    if unpacked > max(_SMALL, _MAX_INFLATION * sum(member.compress_size for member in archive.infolist())):
        return f"unpacks to over {_MAX_INFLATION} times its size, the limit for a baseline"
    return None


def is_baseline(path: Path) -> bool:
    try:
        checked_size(path, MAX_UNPACKED)
        with zipfile.ZipFile(path) as archive:
            return INDEX in archive.namelist()
    except (OSError, ValueError, zipfile.BadZipFile):
        return False
