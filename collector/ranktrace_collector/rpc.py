"""How the store's interface crosses HTTP: each method is a route, typed by its own signature."""

from __future__ import annotations

import dataclasses
import json
import struct
from collections.abc import Iterable, Iterator
from functools import cache
from types import GenericAlias
from typing import Any, get_type_hints

import pyarrow as pa
from pydantic import TypeAdapter

from ranktrace._environment import TOKEN_VARIABLE
from ranktrace._errors import InputError
from ranktrace_collector.store import Outdated, Store, Unavailable

PREFIX = "/store/v1/"
OWNER_HEADER = "ranktrace-owner-key"
INGEST_HEADER = "ranktrace-ingest-token"
READ_TOKEN, INGEST_TOKEN = "RANKTRACE_READ_TOKEN", TOKEN_VARIABLE

READS = frozenset({"summaries", "runs", "run_queries", "feedback", "learned", "results", "health", "damage"})
STREAMS = frozenset({"page", "sql", "dump"})
WRITES = frozenset({"add_run", "discard_run", "add_learned", "put_result", "delete_results", "delete", "prune"})

_FRAME = struct.Struct("<II")


def to_json(value: Any) -> bytes:
    """Python's JSON, not pydantic's, so that NaN and the infinities come back as they went."""
    return json.dumps(value, default=lambda item: vars(item) if dataclasses.is_dataclass(item) else dict(item)).encode()


@cache
def arguments_of(method: str) -> TypeAdapter[tuple[Any, ...]]:
    from ranktrace_collector.reading import Reader

    hints = get_type_hints(getattr(Reader if method == "page" else Store, method), localns={"pa": pa})
    shape: Any = GenericAlias(tuple, tuple(hint for name, hint in hints.items() if name != "return"))
    return TypeAdapter(shape)


@cache
def result_of(method: str) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(getattr(Store, method))["return"])


def to_frames(parts: Iterable[tuple[str, pa.RecordBatch]]) -> Iterator[bytes]:
    """Each frame is a JSON header and an Arrow stream. The last says how it ended, so a cut cannot pass for the end."""
    try:
        for name, batch in parts:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write(batch)
            yield _frame({"name": name}, sink.getvalue().to_pybytes())
    except InputError as error:
        yield _frame({"error": str(error), "retry": isinstance(error, Unavailable), "now": isinstance(error, Outdated)})
    else:
        yield _frame({})


def _frame(header: dict[str, Any], payload: bytes = b"") -> bytes:
    text = to_json(header)
    return _FRAME.pack(len(text), len(payload)) + text + payload


def from_frames(chunks: Iterable[bytes]) -> Iterator[tuple[str, pa.RecordBatch]]:
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        while len(buffer) >= _FRAME.size:
            header_size, payload_size = _FRAME.unpack_from(buffer)
            start = _FRAME.size + header_size
            if len(buffer) < start + payload_size:
                break
            header = json.loads(buffer[_FRAME.size : start])
            if "error" in header:
                raise (Outdated if header.get("now") else Unavailable if header["retry"] else InputError)(
                    header["error"]
                )
            if not header:
                return
            yield header["name"], pa.ipc.open_stream(bytes(buffer[start : start + payload_size])).read_next_batch()
            del buffer[: start + payload_size]
    raise Unavailable("the collector's answer was cut short; try again")
