"""The limit on the memory that one OTLP request may take once it is parsed."""

from __future__ import annotations

from functools import cache
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from ranktrace._errors import InputError

_MAX_PARSED = 1 << 30
_SMALL = 6 << 20
"""Bytes that stay within `_MAX_PARSED` whatever they hold. An empty span takes two, and hundreds once parsed."""
_FIXED_SIZES = {1: 8, 5: 4}


class TooLargeError(InputError):
    def __init__(self) -> None:
        super().__init__("the request has too many spans or attributes to hold in memory; use smaller batches")


def parse_request(body: bytes) -> ExportTraceServiceRequest:
    """Raises protobuf's DecodeError, or TooLargeError."""
    try:
        if len(body) > _SMALL:
            _room_left(body, 0, len(body), ExportTraceServiceRequest.DESCRIPTOR, _MAX_PARSED)
        return ExportTraceServiceRequest.FromString(body)
    except (IndexError, KeyError, RecursionError, UnicodeDecodeError):
        raise DecodeError from None


def check_json(body: bytes) -> None:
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
