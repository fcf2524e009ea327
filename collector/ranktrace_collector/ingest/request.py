"""An OTLP export request as checked spans, feedback and health reports."""

from __future__ import annotations

import base64
import json
import re
import time
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from pydantic import Field

from ranktrace.internal import FEEDBACK_KEY, HEALTH_KEY, LINEAGE_KEY, PARTS_SCOPE, SCOPE, TRACE_ID, InputError
from ranktrace_collector.ingest.imported_spans import PLAIN, ImportedSpan, read_span
from ranktrace_collector.ingest.lineage import Checked, Decoded, Finite, WireError, decode_lineage

MAX_BODY = 64 << 20
"""Bytes of a request over the network, before and after decompression."""
MAX_SAVED = 256 << 20
"""Bytes of a request in a file, after decompression."""

_LATEST_NS = 9 * 10**18  # In the year 2255, and within a signed 64-bit integer.
_MAX_SERVICE = 1024
_MAX_PARSED = 1 << 30
_SMALL = 6 << 20
"""Bytes that stay within `_MAX_PARSED` whatever they hold. An empty span takes two, and hundreds once parsed."""
_FIXED_SIZES = {1: 8, 5: 4}


class TooLargeError(InputError):
    def __init__(self) -> None:
        super().__init__("the request has too many spans or attributes to hold in memory; use smaller batches")


class Envelope(NamedTuple):
    """What is kept of the span around a lineage attribute."""

    service: str
    otel_trace_id: str
    span_id: int
    parent_span_id: int
    start_ns: int
    end_ns: int
    size: int


class Staged(NamedTuple):
    """A span that makes a trace only with others: see `staging`."""

    content: bytes | ImportedSpan
    """A lineage attribute, or what a span of other instrumentation says."""
    envelope: Envelope

    @property
    def key(self) -> tuple[str, int, bool]:
        return self.envelope.otel_trace_id, self.envelope.span_id, isinstance(self.content, bytes)

    @property
    def plain(self) -> bool:
        return isinstance(self.content, ImportedSpan) and self.content.role == PLAIN

    @property
    def imported(self) -> bool:
        """Other instrumentation's, and more than a link between its spans."""
        return isinstance(self.content, ImportedSpan) and self.content.role != PLAIN


class ReceivedHealth(NamedTuple):
    """A row of `reports`."""

    service: str
    process: str
    time_ns: int
    counts: str


class ReceivedFeedback(Checked):
    """A row of `notes`."""

    id: str
    trace: str = Field(pattern=f"^{TRACE_ID.pattern}$")
    document: str
    kind: Literal["click", "judgment", "undo"]
    grade: Finite
    time_ns: int = Field(ge=0, le=_LATEST_NS)


class _HealthJson(Checked):
    process: str
    time_ns: int = Field(ge=0, le=_LATEST_NS)
    counts: dict[str, Annotated[int, Field(ge=0, lt=1 << 63)]]


@dataclass
class Delivery:
    """What one request brought."""

    spans: list[tuple[Decoded, Envelope]] = field(default_factory=list)
    staged: list[Staged] = field(default_factory=list)
    feedback: list[ReceivedFeedback] = field(default_factory=list)
    reports: list[ReceivedHealth] = field(default_factory=list)
    rejected: int = 0
    reason: str = ""

    @property
    def offered(self) -> int:
        """Spans that are either new or duplicates."""
        staged = sum(not span.plain for span in self.staged)
        return len(self.spans) + staged + len(self.feedback) + len(self.reports)


def decode_request(body: bytes) -> Delivery:
    """A bad span is rejected alone. What other instrumentation recorded is redacted here."""
    try:
        request = parse_request(body)
    except DecodeError:
        raise InputError("the body is not an OTLP ExportTraceServiceRequest in protobuf") from None
    delivery = Delivery()
    for resource in request.resource_spans:
        names = (each.value.string_value for each in resource.resource.attributes if each.key == "service.name")
        # Every row repeats the name, so a long one would multiply the request's size.
        service = next(names, "")[:_MAX_SERVICE] or "unknown_service"
        for scope in resource.scope_spans:
            scope_name = scope.scope.name
            for span in scope.spans:
                try:
                    _add(delivery, service, scope_name, span)
                except WireError as error:
                    delivery.rejected += 1
                    delivery.reason = delivery.reason or str(error)
    # The latest judgment stands, so one from a fast clock is dated by its arrival, and keeps its order.
    delivery.feedback.sort(key=lambda note: note.time_ns)
    for latest, note in enumerate(delivery.feedback, time.time_ns()):
        note.time_ns = min(note.time_ns, latest)
    return delivery


def _add(delivery: Delivery, service: str, scope: str, span: Any) -> None:
    for attribute in span.attributes:
        key = attribute.key
        if key == LINEAGE_KEY:
            if not (packed := attribute.value.bytes_value):
                raise WireError(f"`{LINEAGE_KEY}` is not a bytes value")
            lineage, envelope = decode_lineage(packed), _envelope(service, span, len(packed))
            if scope == PARTS_SCOPE:
                delivery.staged.append(Staged(packed, envelope))
            else:
                delivery.spans.append((lineage, envelope))
            return
        if key == FEEDBACK_KEY:
            delivery.feedback.append(ReceivedFeedback.decode(attribute.value.string_value, key))
            return
        if key == HEALTH_KEY:
            report = _HealthJson.decode(attribute.value.string_value, key)
            if not all(map(str.isprintable, report.counts)):
                raise WireError("a health count has a name that is not printable")
            delivery.reports.append(ReceivedHealth(service, report.process, report.time_ns, json.dumps(report.counts)))
            return
    imported = read_span(span, ours=scope == SCOPE)
    try:
        delivery.staged.append(Staged(imported, _envelope(service, span, 0)))
    except WireError:
        if imported.role != PLAIN:
            raise


def _envelope(service: str, span: Any, size: int) -> Envelope:
    trace_id, span_id, parent_id = span.trace_id, span.span_id, span.parent_span_id
    if len(trace_id) != 16 or len(span_id) != 8 or len(parent_id) not in (0, 8):
        raise WireError("an OpenTelemetry trace id has 16 bytes and a span id has 8")
    if (start := span.start_time_unix_nano) > _LATEST_NS or (end := span.end_time_unix_nano) > _LATEST_NS:
        raise WireError("a time is out of range")
    return Envelope(service, trace_id.hex(), int.from_bytes(span_id), int.from_bytes(parent_id), start, end, size)


def parse_request(body: bytes) -> ExportTraceServiceRequest:
    """Raises protobuf's DecodeError, or TooLargeError."""
    try:
        if len(body) > _SMALL:
            _room_left(body, 0, len(body), ExportTraceServiceRequest.DESCRIPTOR, _MAX_PARSED)
        return ExportTraceServiceRequest.FromString(body)
    except (IndexError, KeyError, RecursionError, UnicodeDecodeError):
        raise DecodeError from None


def _check_json(body: bytes) -> None:
    """OTLP's JSON has an object or an array in about every 30 bytes."""
    if body.count(b"{") + body.count(b"[") > max(1 << 20, len(body) // 12):
        raise TooLargeError


def _room_left(body: bytes, at: int, end: int, message: Any, room: int) -> int:
    """Protobuf's parser takes no limit on memory, so the messages are counted before it runs."""
    size, nested = _layout(message)
    if (room := room - size) < 0:
        raise TooLargeError
    while at < end:
        tag, at = _varint(body, at)
        if tag & 7 == 0:
            _, at = _varint(body, at)
        elif tag & 7 == 2:
            length, at = _varint(body, at)
            if inner := nested.get(tag >> 3):
                room = _room_left(body, at, at + length, inner, room)
            at += length
        else:
            at += _FIXED_SIZES[tag & 7]
    if at > end:
        raise DecodeError
    return room


@cache
def _layout(message: Any) -> tuple[int, dict[int, Any]]:
    """About how many bytes one such message takes in memory, and the types of those in it by field number."""
    slots = 2 + sum(field.containing_oneof is None for field in message.fields)
    return 16 * slots, {field.number: field.message_type for field in message.fields if field.message_type}


def _varint(body: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = body[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise DecodeError


_BASE64_ID = re.compile(r"[\w+/-]{11}=|[\w+/-]{22}==", re.ASCII)


def is_json_object(line: bytes) -> bool:
    try:
        _check_json(line)
        return json.loads(line, object_pairs_hook=lambda pairs: ...) is ...
    except (ValueError, RecursionError):
        return False


def from_json(body: bytes) -> bytes:
    _check_json(body)
    try:
        fields = json.loads(body, object_hook=_ids_as_base64)
        if not isinstance(fields, dict):
            raise ValueError("it is not an object")
        request = json_format.ParseDict(fields, ExportTraceServiceRequest(), ignore_unknown_fields=True)
    except MemoryError:
        raise TooLargeError from None
    except RecursionError:
        raise InputError("the body is nested too deeply") from None
    # Protobuf's C extension raises SystemError for a key that is not valid Unicode.
    except (ValueError, TypeError, OverflowError, SystemError, json_format.Error) as error:
        raise InputError(f"the body is not an OTLP export request in JSON: {str(error)[:200]}") from None
    return request.SerializeToString()


def _ids_as_base64(fields: dict[str, Any]) -> dict[str, Any]:
    """OTLP writes ids in hex. Protobuf's own writers give base64, whose padding no hex has."""
    for key in fields.keys() & {"traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id"}:
        if isinstance(fields[key], str) and _BASE64_ID.fullmatch(fields[key]):
            continue
        try:
            raw = bytes.fromhex(fields[key] or "")
        except (ValueError, TypeError):
            raw = b"\0"  # The length of no id, so that this span alone is rejected.
        fields[key] = base64.b64encode(raw).decode()
    return fields
