"""An encoded export request, and how much would be lost with it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from ranktrace._spool import MAX_FILE_BYTES
from ranktrace._wire import FEEDBACK_KEY, LINEAGE_KEY


class Batch(NamedTuple):
    body: bytes
    searches: int = 0
    spans: int = 0
    """Of the searches."""
    feedback: int = 0


class Outcome(NamedTuple):
    """Of one attempt to deliver a batch."""

    verdict: Literal["accepted", "away", "refused", "invalid"]
    """`away`: nothing can be delivered for now. `refused`: this was not taken, but it or others may be later.
    `invalid`: the destination says that it will never take this data."""
    problem: str = ""
    status: int = 0
    retry_after: float = 0.0
    rejected_spans: int = 0


def read_batch(body: bytes) -> Batch:
    """Of a request that `encode_request` wrote. Raises protobuf's DecodeError if it is damaged."""
    records = [spans for _, _, spans in _records(body)]
    searches = [spans for spans in records if spans[0].attributes[0].key == LINEAGE_KEY]
    feedback = sum(spans[0].attributes[0].key == FEEDBACK_KEY for spans in records)
    return Batch(body, len(searches), sum(map(len, searches)), feedback)


def read_file(path: Path) -> Batch:
    """Raises ValueError, having read a few bytes, if the file is too large or is not a run of whole resources."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_FILE_BYTES:
            raise ValueError("too large")
        # Each resource is the byte 10, its length in groups of seven bits, and that many bytes.
        while file.read(1) == b"\n":
            length = 0
            for shift in range(0, 35, 7):
                byte = int.from_bytes(file.read(1))
                length |= (byte & 127) << shift
                if byte < 128:
                    break
            if length and file.seek(length, os.SEEK_CUR) == size:
                file.seek(0)
                return read_batch(file.read(size))
            if not length:
                break
    raise ValueError("damaged")


def joined(parts: list[Batch]) -> list[Batch]:
    """One batch, or none if they are empty. In protobuf, requests laid end to end make one request."""
    body = b"".join(part.body for part in parts)
    return [Batch(body, *map(sum, zip(*(part[1:] for part in parts), strict=True)))] if body else []


def halves(batch: Batch) -> list[Batch]:
    """Two batches of whole records, or none if there is only one record."""
    records = list(_records(batch.body))
    middle = len(records) // 2
    batches = []
    for half in (records[:middle], records[middle:]) if middle else ():
        request = ExportTraceServiceRequest()
        for resource, scope, spans in half:
            request.resource_spans.add(resource=resource).scope_spans.add(scope=scope, spans=spans)
        batches.append(read_batch(request.SerializeToString()))
    return batches


def _records(body: bytes) -> Iterator[tuple[Any, Any, list[Any]]]:
    """A search's spans are adjacent, and its pipeline span comes last."""
    for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
        for scope in resource.scope_spans:
            spans = []
            for span in scope.spans:
                spans.append(span)
                kind = next((a.value.string_value for a in span.attributes if a.key == "ranktrace.kind"), None)
                if kind in (None, "pipeline"):
                    yield resource.resource, scope.scope, spans
                    spans = []
            if spans:
                yield resource.resource, scope.scope, spans
