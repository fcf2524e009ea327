"""An OTLP export request as checked spans, feedback and health reports."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from ranktrace._errors import InputError
from ranktrace._lineage import Feedback
from ranktrace._wire import FEEDBACK_KEY, HEALTH_KEY, LINEAGE_KEY, PARTS_SCOPE, SCOPE, TRACE_ID
from ranktrace._wire_reading import Decoded, WireError, decode_lineage, decode_object, finite_field, typed_field
from ranktrace_collector.foreign.pieces import PLAIN, Piece, read_piece
from ranktrace_collector.request_size import parse_request

MAX_BODY = 64 << 20
"""Bytes of a request over the network, before and after decompression."""
MAX_SAVED = 256 << 20
"""Bytes of a request in a file, after decompression."""

_LATEST_NS = 9 * 10**18  # In the year 2255, and within a signed 64-bit integer.
_MAX_SERVICE = 1024


class Envelope(NamedTuple):
    """What is kept of the span around a lineage attribute."""

    service: str
    otel_trace_id: str
    span_id: int
    parent_span_id: int
    start_ns: int
    end_ns: int
    size: int


class Report(NamedTuple):
    service: str
    process: str
    time_ns: int
    counts: str


@dataclass
class Delivery:
    """What one request brought."""

    spans: list[tuple[Decoded, Envelope]] = field(default_factory=list)
    staged: list[tuple[bytes | Piece, Envelope]] = field(default_factory=list)
    """Spans that make a trace only with others: see `staging`."""
    feedback: list[Feedback] = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)
    rejected: int = 0
    reason: str = ""

    @property
    def offered(self) -> int:
        """Spans that are either new or duplicates."""
        staged = sum(isinstance(content, bytes) or content.role != PLAIN for content, _ in self.staged)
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
    now, notes = time.time_ns(), sorted(delivery.feedback, key=lambda note: note.time_ns)
    delivery.feedback = [note._replace(time_ns=min(note.time_ns, now + n)) for n, note in enumerate(notes)]
    return delivery


def _add(delivery: Delivery, service: str, scope: str, span: Any) -> None:
    for attribute in span.attributes:
        key = attribute.key
        if key == LINEAGE_KEY:
            if not (packed := attribute.value.bytes_value):
                raise WireError(f"`{LINEAGE_KEY}` is not a bytes value")
            lineage, envelope = decode_lineage(packed), _envelope(service, span, len(packed))
            if scope == PARTS_SCOPE:
                delivery.staged.append((packed, envelope))
            else:
                delivery.spans.append((lineage, envelope))
            return
        if key == FEEDBACK_KEY:
            delivery.feedback.append(_feedback(decode_object(attribute.value.string_value, key)))
            return
        if key == HEALTH_KEY:
            delivery.reports.append(_report(service, decode_object(attribute.value.string_value, key)))
            return
    piece = read_piece(span, ours=scope == SCOPE)
    try:
        delivery.staged.append((piece, _envelope(service, span, 0)))
    except WireError:
        if piece.role != PLAIN:
            raise


def _envelope(service: str, span: Any, size: int) -> Envelope:
    trace_id, span_id, parent_id = span.trace_id, span.span_id, span.parent_span_id
    if len(trace_id) != 16 or len(span_id) != 8 or len(parent_id) not in (0, 8):
        raise WireError("an OpenTelemetry trace id has 16 bytes and a span id has 8")
    start, end = _time(span.start_time_unix_nano), _time(span.end_time_unix_nano)
    return Envelope(service, trace_id.hex(), int.from_bytes(span_id), int.from_bytes(parent_id), start, end, size)


def _time(nanoseconds: int) -> int:
    if not 0 <= nanoseconds <= _LATEST_NS:
        raise WireError("a time is out of range")
    return nanoseconds


def _feedback(fields: dict[str, Any]) -> Feedback:
    trace, kind = typed_field(fields, "trace", str), typed_field(fields, "kind", str)
    if not TRACE_ID.fullmatch(trace):
        raise WireError("the trace id of feedback is not 32 hex digits")
    if kind not in ("click", "judgment"):
        raise WireError("feedback is a click or a judgment")
    return Feedback(
        typed_field(fields, "id", str),
        trace,
        typed_field(fields, "document", str),
        kind,
        finite_field(fields, "grade"),
        _time(typed_field(fields, "time_ns", int)),
    )


def _report(service: str, fields: dict[str, Any]) -> Report:
    counts = typed_field(fields, "counts", dict)
    if not all(name.isprintable() and type(count) is int and 0 <= count < 1 << 63 for name, count in counts.items()):
        raise WireError("a health count is a whole number under a printable name")
    time_ns = _time(typed_field(fields, "time_ns", int))
    return Report(service, typed_field(fields, "process", str), time_ns, json.dumps(counts))
