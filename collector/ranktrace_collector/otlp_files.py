"""Storing OTLP files: a request's body, or what the OpenTelemetry Collector's file exporter writes."""

from __future__ import annotations

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans

from ranktrace.internal import InputError, Trace
from ranktrace_collector.ingest.request import (
    MAX_SAVED,
    TooLargeError,
    decode_request,
    from_json,
    is_json_object,
    parse_request,
)
from ranktrace_collector.store.arrow import traces_of
from ranktrace_collector.store.interface import Store

_BATCH = 4 << 20
_NAMED = 1_000
"""Unreadable lines of one file that are named. The rest are counted."""
_IN_A_ROW = 10_000
"""After so many lines without a request, a file is given up: it may have no end."""
_STOPPED = "so the rest of the file was not read"
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_ARRAY = re.compile(rb"(\xef\xbb\xbf)?[ \t\r\n]*\[[ \t\r\n]*(\{[ \t\r\n]*[\"}]|\][ \t\r\n]*$)")
_TO_A_BRACE = re.compile(rb'(?:[^"{}]++|"(?:[^"\\]++|\\.)*+")*+([{}])', re.DOTALL)
_NOT_OTLP = "it is not an OTLP export request in protobuf or JSON, or it was cut short"


@dataclass
class Imported:
    """Counts of spans, and what could not be read."""

    read: int = 0
    """How many spans the files held."""
    stored: int = 0
    """How many spans were stored."""
    duplicates: int = 0
    """How many spans the store had already."""
    rejected: int = 0
    """How many spans were refused."""
    problems: list[str] = field(default_factory=list)
    """What could not be read or stored, as sentences."""


def import_files(store: Store, paths: Sequence[Path]) -> Imported:
    """A line or a file that cannot be read is reported, and the rest is stored."""
    result = Imported()
    for path in paths:
        read, problems = result.read, len(result.problems)
        for body in _batches(_requests(path, result.problems), result):
            receipt = store.ingest(body)
            result.stored += receipt.stored
            result.duplicates += receipt.duplicates
            result.rejected += receipt.rejected
            if receipt.rejected:
                result.problems.append(f"{path}: {receipt.rejected:,} spans were rejected: {receipt.reason}")
        if (read, problems) == (result.read, len(result.problems)):
            result.problems.append(f"{path}: it holds no OTLP spans; export traces, with `resourceSpans` at the top")
    return result


def traces_in(body: bytes) -> list[Trace]:
    """The traces of one request, checked and assembled as a store would. Raises InputError for any rejected span."""
    if (delivery := decode_request(body)).rejected:
        raise InputError(delivery.reason)
    return traces_of(delivery.spans)


def _batches(requests: Iterator[ExportTraceServiceRequest], result: Imported) -> Iterator[bytes]:
    """Of about one size, however the file was divided: a commit is slow, and a collector limits a request."""
    batch, size = ExportTraceServiceRequest(), 0
    for request in requests:
        scopes = [(each.resource, scope) for each in request.resource_spans for scope in each.scope_spans]
        spans = [(number, span) for number, (_, scope) in enumerate(scopes) for span in scope.spans]
        copies: dict[int, ScopeSpans] = {}
        # As they ended: a parent of no convention is not kept if it comes in an earlier batch than its children.
        for number, span in sorted(spans, key=lambda pair: pair[1].end_time_unix_nano):
            if number not in copies:
                resource, scope = scopes[number]
                copies[number] = batch.resource_spans.add(resource=resource).scope_spans.add(scope=scope.scope)
                size += resource.ByteSize() + scope.scope.ByteSize()
            copies[number].spans.append(span)
            result.read += 1
            if (size := size + span.ByteSize()) >= _BATCH:
                yield batch.SerializeToString()
                batch, size, copies = ExportTraceServiceRequest(), 0, {}
    if batch.resource_spans:
        yield batch.SerializeToString()


def _requests(path: Path, problems: list[str]) -> Iterator[ExportTraceServiceRequest]:
    unreadable = in_a_row = 0
    try:
        with path.open("rb") as file:
            for place, body in _bodies(_unpacked(file)):
                in_a_row += 1
                try:
                    if body.strip() not in (b"", b"{}"):
                        yield _request(body)
                        in_a_row = 0
                except InputError as error:
                    if (unreadable := unreadable + 1) <= _NAMED:
                        problems.append(f"{path}{place}: {error}")
                if in_a_row == _IN_A_ROW:
                    raise InputError(f"{_IN_A_ROW:,} lines or requests in a row are empty or not OTLP, {_STOPPED}")
    except MemoryError:
        problems.append(f"{path}: one request in it does not fit in memory, {_STOPPED}; export smaller batches")
    except (OSError, EOFError, zlib.error, InputError) as error:
        problems.append(f"{path}: {getattr(error, 'strerror', None) or error}")
    if unreadable > _NAMED:
        problems.append(f"{path}: {unreadable - _NAMED:,} more lines or requests could not be read")


def _unpacked(stream: io.BufferedReader) -> io.BufferedReader:
    start = stream.peek(4)
    if start.startswith(_GZIP):
        return io.BufferedReader(gzip.GzipFile(fileobj=stream))
    return io.BufferedReader(pa.CompressedInputStream(stream, "zstd")) if start.startswith(_ZSTD) else stream


def _bodies(stream: io.BufferedReader) -> Iterator[tuple[str, bytes]]:
    start = stream.peek(1)
    # Only a length can begin with so low a byte: protobuf begins with 0x0a, and JSON with a brace or white space.
    if start and start[0] < 0x09:
        for number, prefix in enumerate(iter(lambda: stream.read(4), b""), 1):
            if len(prefix) < 4 or len(body := stream.read(size := _within(int.from_bytes(prefix)))) < size:
                raise InputError(f"it ends in the middle of request {number:,}; import it again once it is whole")
            yield f", request {number:,}", _rest(_unpacked(io.BufferedReader(io.BytesIO(body))))
        return
    if _ARRAY.match(start):
        yield from _elements(stream)
        return
    lines = iter(lambda: stream.readline(MAX_SAVED + 1), b"")
    # What `tail -c` or `split` leaves begins with the end of a line, so the second is looked at too.
    head: list[bytes] = []
    for line in islice(lines, 2):
        _within(len(line))
        head.append(line)
        if is_json_object(line):
            break
    else:
        yield "", _rest(stream, head)
        return
    for number, line in enumerate(chain(head, lines), 1):
        _within(len(line))
        yield f", line {number:,}", line


def _elements(stream: io.BufferedReader) -> Iterator[tuple[str, bytes]]:
    """The objects of a JSON array, one at a time."""
    held, at, depth, number = b"", 0, 0, 0
    # A string that is still open is scanned again, so ever more is read at once.
    while chunk := stream.read(max(1 << 20, len(held) // 2)):
        held, begins = held + chunk, 0
        while found := _TO_A_BRACE.match(held, at):
            at = found.end()
            if not depth:
                begins = at - 1
            depth = depth + 1 if found[1] == b"{" else max(depth - 1, 0)
            if not depth:
                _within(at - begins)
                yield f", request {(number := number + 1):,}", held[begins:at]
                begins = at
        held, at = held[begins:], at - begins
        _within(len(held))
    if depth or not held.rstrip().endswith(b"]"):
        raise InputError(f"its array is cut short after request {number:,}; import it again once it is whole")


def _rest(stream: io.BufferedReader, head: Sequence[bytes] = ()) -> bytes:
    chunks, size = [], 0
    for chunk in chain(head, iter(lambda: stream.read(1 << 20), b"")):
        size = _within(size + len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


def _within(size: int) -> int:
    if size > MAX_SAVED:
        raise InputError(
            f"one request in it is over {MAX_SAVED >> 20} MiB, {_STOPPED}; export smaller batches, one a line"
        )
    return size


def _request(body: bytes) -> ExportTraceServiceRequest:
    # A protobuf request of 123 bytes begins with a line feed and a brace, so protobuf is tried first.
    if body.startswith(b"\n"):
        with contextlib.suppress(DecodeError):
            return parse_request(body)
    try:
        return ExportTraceServiceRequest.FromString(from_json(body))
    except TooLargeError:
        raise
    except (InputError, DecodeError):
        raise InputError(_NOT_OTLP) from None
