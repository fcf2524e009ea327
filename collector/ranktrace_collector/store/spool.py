"""The files that the SDK leaves beside a store: taking them in, and deleting from those that still wait."""

from __future__ import annotations

import contextlib
import json
import logging
import mmap
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from ranktrace.internal import SEPARATOR, SUFFIX, InputError, atomic, private, sync
from ranktrace_collector.ingest.lineage import Decoded, decode_lineage
from ranktrace_collector.ingest.request import MAX_SAVED, Delivery, TooLargeError, decode_request, parse_request
from ranktrace_collector.store.database import Permissions
from ranktrace_collector.store.interface import Deletion, Receipt

SET_ASIDE = ".rejected"
_COMMIT_BYTES = 16 << 20
_PART_BYTES = 4 << 20
_TRACE_ID = re.compile(rb"[0-9a-f]{32}")

Commit = Callable[[list[Delivery]], list[Receipt]]

log = logging.getLogger("ranktrace.collector")


def take(folder: Path, commit: Commit) -> None:
    """A file is deleted only after its commit. One that outlives a crash comes again as duplicates."""
    group: dict[Path, Delivery] = {}
    size = 0
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        try:
            length = _checked_size(path)
            group[path] = decode_request(path.read_bytes())
        except FileNotFoundError:
            continue
        except (InputError, OSError, MemoryError) as error:
            _set_aside(path, str(error) or "it does not fit in memory")
            continue
        if length > _COMMIT_BYTES:
            _commit_early(group[path], commit)
        if (size := size + length) >= _COMMIT_BYTES:
            _commit_files(group, commit)
            group, size = {}, 0
    if group:
        _commit_files(group, commit)


def _commit_early(delivery: Delivery, commit: Commit) -> None:
    """Take the searches out of a large file in parts. As one commit it could fail, and hold up every later file."""
    part, size = Delivery(), 0
    for span in delivery.spans:
        part.spans.append(span)
        if (size := size + span[1].size) >= _PART_BYTES:
            commit([part])
            part, size = Delivery(), 0
    delivery.spans = part.spans


def _commit_files(group: dict[Path, Delivery], commit: Commit) -> None:
    for path, receipt in zip(group, commit(list(group.values())), strict=True):
        if receipt.rejected:
            _set_aside(path, f"{receipt.rejected} of its spans were rejected: {receipt.reason}")
            continue
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            log.warning("cannot delete %s, so it will be read again: %s", path, error.strerror)


def _checked_size(path: Path) -> int:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError("it is not a regular file")
    if status.st_size > MAX_SAVED:
        raise InputError(f"a spool file may hold {MAX_SAVED >> 20} MiB")
    return status.st_size


def _set_aside(path: Path, reason: str) -> None:
    kept = path.with_name(path.name + SET_ASIDE)
    while kept.exists():
        kept = kept.with_name(kept.name + SET_ASIDE)
    try:
        path.rename(kept)
        log.warning("set aside %s: %s", kept, reason)
    except OSError as error:
        log.warning("cannot take in %s (%s) or set it aside (%s)", path, reason, error.strerror)


class _SpooledSpan(NamedTuple):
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


def parents(folder: Path | None) -> set[tuple[str, str]]:
    """Each spooled chunk that names a parent, with that parent."""
    found: set[tuple[str, str]] = set()
    for path in _files(folder):
        with _changing(path):
            for scope in _scopes(_request(path)):
                for lineage in (each for span in scope.spans for each in _lineages(_delivery(scope, span))):
                    found.update(_parents(lineage).items())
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
                with path.open("rb") as whole, mmap.mmap(whole.fileno(), 0, access=mmap.ACCESS_READ) as content:
                    named = mentions(content)
                if named:
                    path.unlink()
                    sync(path.parent)
                continue
            size = request.ByteSize()
            for scope in _scopes(request):
                for number in reversed([n for n, span in enumerate(scope.spans) if doomed(scope, span)]):
                    del scope.spans[number]
            if request.ByteSize() < size:
                with atomic(path, durable=True) as draft, open(draft, "xb", opener=private) as file:
                    file.write(request.SerializeToString())
                    Permissions.of_file(path).apply(draft)


def _files(folder: Path | None) -> list[Path]:
    if folder is not None:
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


def _delivery(scope: Any, span: Any) -> Delivery:
    alone = ExportTraceServiceRequest()
    alone.resource_spans.add().scope_spans.add(scope=scope.scope).spans.append(span)
    return decode_request(alone.SerializeToString())


def _lineages(delivery: Delivery) -> list[Decoded]:
    parts = [decode_lineage(content) for content, _ in delivery.staged if isinstance(content, bytes)]
    return [*(lineage for lineage, _ in delivery.spans), *parts]


def _parents(lineage: Decoded) -> dict[str, str]:
    documents = json.loads(lineage.documents or "{}").items()
    return {id: parent for id, document in documents if type(parent := document.get("parent")) is str}


def _read(scope: Any, span: Any, deletion: Deletion) -> _SpooledSpan | None:
    """None for a span that is rejected, or of other instrumentation."""
    delivery = _delivery(scope, span)
    for lineage in _lineages(delivery):
        lists = [each for each in (lineage.output, lineage.cut, *(lineage.inputs or ())) if each]
        ids = {document for each in lists for document in each.ids.split(SEPARATOR)}.union(_parents(lineage).values())
        return _SpooledSpan(lineage.trace, lineage.run in deletion.runs or not ids.isdisjoint(deletion.documents))
    for note in delivery.feedback:
        # Feedback on a document goes, but not the trace that it is about.
        return _SpooledSpan(None, True) if note.document in deletion.documents else _SpooledSpan(note.trace, False)
    return _SpooledSpan(None, False) if delivery.reports else None
