"""Deletion in the files beside a store: those that wait to be taken in, and those that were set aside."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from ranktrace._errors import InputError
from ranktrace._files import private
from ranktrace._wire import SEPARATOR
from ranktrace._wire_reading import decode_lineage
from ranktrace_collector.database import sync_folder
from ranktrace_collector.decoding import MAX_SAVED, decode_request
from ranktrace_collector.permissions import Permissions
from ranktrace_collector.request_size import TooLargeError, parse_request
from ranktrace_collector.store import Deletion

_TRACE_ID = re.compile(rb"[0-9a-f]{32}")


class _Span(NamedTuple):
    trace: str | None
    named: bool
    """It is of a run, or holds a document, that is to be deleted."""


def traces_named(folder: Path | None, deletion: Deletion) -> set[str]:
    """The spooled traces that the deletion takes. Some of their spans may be in the store."""
    found = set()
    for path in _files(folder):
        with _changing(path):
            for scope in _scopes(_request(path)):
                for span in (_read(scope, each, deletion) for each in scope.spans):
                    if span and span.trace and (span.named or span.trace in deletion.traces):
                        found.add(span.trace)
    return found


def erase(folder: Path | None, deletion: Deletion, traces: set[str]) -> None:
    """What cannot be decoded goes if its bytes name a trace, a run or a document."""
    words = [word.encode() for word in (*deletion.documents, *deletion.runs)]

    def mentions(content: bytes | mmap.mmap) -> bool:
        ids = (found[0].decode() for found in _TRACE_ID.finditer(content))
        return any(content.find(word, 0) >= 0 for word in words) or not traces.isdisjoint(ids)

    def doomed(scope: Any, span: Any) -> bool:
        if (read := _read(scope, span, deletion)) is None:
            return mentions(span.SerializeToString())
        return read.named or read.trace in traces

    for path in _files(folder):
        with _changing(path):
            if (request := _request(path)) is None:
                with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                    named = mentions(content)
                if named:
                    path.unlink()
                    sync_folder(path.parent)
                continue
            size = request.ByteSize()
            for scope in _scopes(request):
                for number in reversed([n for n, span in enumerate(scope.spans) if doomed(scope, span)]):
                    del scope.spans[number]
            if request.ByteSize() < size:
                _replace(path, request.SerializeToString())


def _files(folder: Path | None) -> list[Path]:
    if folder is None:
        return []
    with _changing(folder):
        return sorted(path for path in folder.iterdir() if path.is_file())
    return []


@contextlib.contextmanager
def _changing(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        pass
    except OSError as error:
        raise InputError(f"cannot delete from {path}: {error.strerror}; remove it, and delete again") from None


def _request(path: Path) -> ExportTraceServiceRequest | None:
    with contextlib.suppress(DecodeError, TooLargeError):
        if path.stat().st_size <= MAX_SAVED:
            return parse_request(path.read_bytes())
    return None


def _scopes(request: ExportTraceServiceRequest | None) -> list[Any]:
    return [] if request is None else [scope for each in request.resource_spans for scope in each.scope_spans]


def _read(scope: Any, span: Any, deletion: Deletion) -> _Span | None:
    """None for a span that is rejected, or of other instrumentation."""
    alone = ExportTraceServiceRequest()
    alone.resource_spans.add().scope_spans.add(scope=scope.scope).spans.append(span)
    delivery = decode_request(alone.SerializeToString())
    parts = [decode_lineage(content) for content, _ in delivery.staged if isinstance(content, bytes)]
    for lineage in (*(lineage for lineage, _ in delivery.spans), *parts):
        lists = [each for each in (lineage.output, lineage.cut, *(lineage.inputs or ())) if each]
        ids = {document for each in lists for document in each.ids.split(SEPARATOR)}
        return _Span(lineage.trace, lineage.run in deletion.runs or not ids.isdisjoint(deletion.documents))
    for note in delivery.feedback:
        # Feedback on a document goes, but not the trace that it is about.
        return _Span(None, True) if note.document in deletion.documents else _Span(note.trace, False)
    return _Span(None, False) if delivery.reports else None


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f"{path.name}.part")
    with open(draft, "wb", opener=private) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    Permissions.of_file(path).apply(draft)
    draft.replace(path)
    sync_folder(path.parent)
