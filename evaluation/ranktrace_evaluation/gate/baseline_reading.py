"""Reading a baseline file. It may have come from anywhere, so it is checked as the collector checks its input."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel, ConfigDict, FiniteFloat, ValidationError

from ranktrace._errors import InputError
from ranktrace._lineage import Trace
from ranktrace_collector.assembly import assemble
from ranktrace_collector.decoding import decode_request
from ranktrace_collector.rows import span_table
from ranktrace_collector.store import RunQuery, RunRecord, Selection, Store
from ranktrace_evaluation.datasets.files import checked_size, reading
from ranktrace_evaluation.gate.baselines import FORMAT, INDEX, MAX_UNPACKED, VERSION, excess
from ranktrace_evaluation.runs import Run, judged_queries, run_metrics


class _Query(BaseModel):
    model_config = ConfigDict(strict=True)
    query_id: str
    trace: str | None
    judgments: dict[str, FiniteFloat]
    metadata: dict[str, Any]
    error: str | None
    details: dict[str, Any] | None


class _Index(BaseModel):
    model_config = ConfigDict(strict=True)
    id: str
    name: str
    created_ns: int
    manifest: dict[str, Any]
    queries: list[_Query]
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
    if cause := excess(archive):
        raise InputError(f"{path} {cause}.")
    fields = json.loads(_member(archive, INDEX))
    if fields["format"] != FORMAT:
        raise ValueError("its format is another")
    if fields["version"] != VERSION:
        raise InputError(
            f"{path} is in version {fields['version']} of the baseline format, and this release reads version "
            f"{VERSION}. Upgrade ranktrace."
        )
    index = _Index.model_validate(fields)
    rows = [RunQuery(**vars(query)) for query in index.queries]
    if len({row.query_id for row in rows}) < len(rows):
        raise ValueError("a query occurs twice")
    traces = _Traces({trace.id: trace for name in set(index.traces) for trace in _decoded(_member(archive, name))})
    record = RunRecord(index.id, index.name, index.created_ns, index.manifest)
    queries = tuple(judged_queries(cast(Store, traces), rows))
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
        delivery = decode_request(body)
    except InputError as error:
        raise ValueError(str(error)) from None
    if delivery.rejected:
        raise ValueError(delivery.reason)
    if not delivery.spans:
        return []
    [batch] = span_table(delivery.spans, [False] * len(delivery.spans)).combine_chunks().to_batches()
    return [trace for traces in assemble(batch) for trace in traces]


@dataclass(frozen=True)
class _Traces:
    """As much of a store as joining queries to their traces needs."""

    by_id: dict[str, Trace]

    def traces(self, selection: Selection) -> Iterator[list[Trace]]:
        yield [self.by_id[id] for id in selection.ids or () if id in self.by_id]
