"""A whole run as one file. docs/formats.md describes the format, which every later release must read."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from pydantic import BaseModel, ConfigDict, FiniteFloat, ValidationError

from ranktrace import __version__
from ranktrace.internal import Displayable, InputError, Trace, encode_request
from ranktrace_collector import Location, RunQuery, RunRecord, Selection, Store, open_store
from ranktrace_collector.otlp_files import traces_in
from ranktrace_evaluation.datasets.files import checked_size, reading
from ranktrace_evaluation.files import exporting
from ranktrace_evaluation.runs import Run, find_run, judged_query, run_metrics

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
class SavedBaseline(Displayable):
    run: str
    name: str
    n: int
    failed: int
    path: str
    """The file that was written."""
    bytes: int
    """The size of that file."""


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
        if cause := _size_limit_passed(archive):
            raise InputError(f"this run {cause}. Compare it in its store instead.")


def _size_limit_passed(archive: zipfile.ZipFile) -> str | None:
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


class _BaselineQuery(BaseModel):
    model_config = ConfigDict(strict=True)
    query_id: str
    trace: str | None
    judgments: dict[str, FiniteFloat]
    metadata: dict[str, Any]
    error: str | None
    details: dict[str, Any] | None


class _BaselineHeader(BaseModel):
    model_config = ConfigDict(strict=True)
    id: str
    name: str
    created_ns: int
    manifest: dict[str, Any]
    queries: list[_BaselineQuery]
    traces: list[str]


def read_baseline(path: Path) -> Run:
    checked_size(path, MAX_UNPACKED)
    with reading(path), path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _read(path, archive)
        except InputError:
            raise
        except ValidationError as error:
            cause = f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg']}"
        except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, RuntimeError) as error:
            cause = str(error).strip('"')
    raise InputError(
        f"{path} is not a baseline, or is damaged ({cause}). Save one with `ranktrace baseline RUN FILE`; "
        "if it is kept in Git LFS, fetch it first."
    )


def _read(path: Path, archive: zipfile.ZipFile) -> Run:
    if cause := _size_limit_passed(archive):
        raise InputError(f"{path} {cause}.")
    fields = json.loads(_member(archive, INDEX))
    if fields["format"] != FORMAT:
        raise ValueError("its format is another")
    if fields["version"] != VERSION:
        raise InputError(
            f"{path} is in version {fields['version']} of the baseline format, and this release reads version "
            f"{VERSION}. Upgrade ranktrace."
        )
    index = _BaselineHeader.model_validate(fields)
    rows = [RunQuery(**vars(query)) for query in index.queries]
    if len({row.query_id for row in rows}) < len(rows):
        raise ValueError("a query occurs twice")
    traces = {trace.id: trace for name in set(index.traces) for trace in _decoded(_member(archive, name))}
    record = RunRecord(index.id, index.name, index.created_ns, index.manifest)
    queries = tuple(judged_query(row, traces.get(row.trace or "")) for row in rows)
    return Run(record.id, record.name, record.manifest, run_metrics(record), queries)


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    """No more than its declared size is unpacked, which zipfile can ensure only for these two methods."""
    member = archive.getinfo(name)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} is compressed by another method than Deflate")
    with archive.open(member) as file:
        return file.read(member.file_size)


def _decoded(body: bytes) -> list[Trace]:
    """By the same checks and assembly as a store's, so that a file and a stored run cannot differ."""
    try:
        return traces_in(body)
    except InputError as error:
        raise ValueError(str(error)) from None
