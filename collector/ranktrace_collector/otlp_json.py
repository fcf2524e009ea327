"""OTLP's JSON encoding."""

from __future__ import annotations

import base64
import json
from typing import Any

from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from ranktrace._errors import InputError
from ranktrace_collector.request_size import TooLargeError, check_json


def is_json_object(line: bytes) -> bool:
    try:
        check_json(line)
        return json.loads(line, object_pairs_hook=lambda pairs: ...) is ...
    except (ValueError, RecursionError):
        return False


def from_json(body: bytes) -> bytes:
    check_json(body)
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
    """OTLP writes ids in hex, where protobuf's JSON has base64."""
    for key in fields.keys() & {"traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id"}:
        try:
            raw = bytes.fromhex(fields[key] or "")
        except (ValueError, TypeError):
            raw = b"\0"  # The length of no id, so that this span alone is rejected.
        fields[key] = base64.b64encode(raw).decode()
    return fields
