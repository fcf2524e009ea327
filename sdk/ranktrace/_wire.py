"""The packed lineage attribute: one protobuf message a span, and writing it. docs/formats.md describes it."""

from __future__ import annotations

import json
import re
import struct
from functools import lru_cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from ranktrace._lineage import (
    PIPELINE,
    UNAVAILABLE,
    Call,
    Ranking,
    Trace,
    Wiring,
)

VERSION = 1
LINEAGE_KEY = "ranktrace.lineage"
FEEDBACK_KEY = "ranktrace.feedback"
HEALTH_KEY = "ranktrace.health"
SCOPE, PARTS_SCOPE = "ranktrace", "ranktrace.parts"
"""The second holds the spans of searches that cross services, which the collector has to join."""
SEPARATOR = "\n"
"""Between the ids of a list. Redaction hashes any id that holds one."""
TRACE_ID = re.compile("[0-9a-f]{32}")

# A field's number is its place in its list, so fields are only ever appended.
_SCHEMA = {
    "CandidateList": [
        "uint32 count",
        "string ids",
        "bytes scores",
        "bytes unscored",
        "uint64 omitted",
        "bool unfinished",
        "uint32 slot",
    ],
    "Lineage": [
        "uint32 version",
        "string trace",
        "sint32 position",
        "string pipeline",
        "string name",
        "string kind",
        "string wiring",
        "CandidateList output",
        "repeated CandidateList inputs",
        "CandidateList cut",
        "string text",
        "string error",
        "bool complete",
        "uint32 received",
        "uint32 dropped",
        "string run",
        "string query_id",
        "uint32 operators",
        "string query",
        "bool query_intact",
        "string labels",
        "string documents",
    ],
}


def _message_class() -> Any:
    # Built from the table, so that there is no generated code to tie us to one protobuf release.
    types = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="ranktrace/lineage.proto", package="ranktrace", syntax="proto2")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in enumerate(fields, 1):
            *repeated, type_name, name = declaration.split()
            field = message.field.add(name=name, number=number)
            field.label = types.LABEL_REPEATED if repeated else types.LABEL_OPTIONAL
            if type_name in _SCHEMA:
                field.type, field.type_name = types.TYPE_MESSAGE, f".ranktrace.{type_name}"
            else:
                field.type = getattr(types, f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("ranktrace.Lineage"))


Lineage = _message_class()


def encode_call(trace: Trace, call: Call) -> bytes:
    """The lineage attribute of one of a trace's spans."""
    message = Lineage(
        version=VERSION,
        trace=trace.id,
        position=call.position,
        pipeline=trace.pipeline,
        name=call.name,
        kind=call.kind,
        wiring=encode_wiring(call.wiring),
        text=call.text,
        error=call.error,
        complete=call.complete,
        run=trace.run,
        query_id=trace.query_id,
    )
    if call.output is not None:
        _pack(message.output, call.output)
    if call.cut is not None:
        _pack(message.cut, call.cut)
    received: set[str] = set()
    for slot, (edge, ranking) in enumerate(zip(call.wiring.inputs, call.received, strict=True)):
        if ranking is not None:
            received.update(ranking.ids)
            # An input equal to its source's output is not sent twice.
            if edge.match not in ("same", "copy"):
                _pack(message.inputs.add(slot=slot), ranking)
    received.discard(UNAVAILABLE)
    message.received = len(received)
    if call.output is not None and call.output.complete:
        message.dropped = len(received.difference(call.output.ids))
    if call.position == PIPELINE:
        message.operators = trace.expected
        message.query_intact = trace.query_intact
        if trace.query is not None:
            message.query = trace.query
        if trace.labels:
            message.labels = json.dumps(trace.labels)
        if trace.documents:
            message.documents = json.dumps(trace.documents)
    packed: bytes = message.SerializeToString()
    return packed


def _pack(message: Any, ranking: Ranking) -> None:
    message.count = len(ranking.ids)
    message.ids = SEPARATOR.join(ranking.ids)
    if scores := ranking.scores:
        try:
            message.scores = struct.pack(f"<{len(scores)}d", *scores)
        except struct.error:
            message.scores = struct.pack(f"<{len(scores)}d", *[0.0 if score is None else score for score in scores])
            message.unscored = bytes([score is None for score in scores])
    if not ranking.complete:
        message.omitted, message.unfinished = ranking.omitted, ranking.unfinished


@lru_cache(maxsize=1024)
def encode_wiring(wiring: Wiring) -> str:
    fields = wiring._asdict()
    fields["inputs"] = [edge._asdict() for edge in wiring.inputs]
    fields["arguments"] = [argument._asdict() for argument in wiring.arguments]
    fields["result"] = wiring.result and wiring.result._asdict()
    return json.dumps(fields, separators=(",", ":"))
