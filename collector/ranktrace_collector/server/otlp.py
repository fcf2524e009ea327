"""Receiving OTLP over HTTP (as protobuf or JSON) and over gRPC, with a bound on the work in hand."""

from __future__ import annotations

import asyncio
import contextlib
import gzip
import io
import logging
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import Request, Response
from google.protobuf import json_format
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from ranktrace.internal import InputError, require_extra
from ranktrace_collector.ingest.request import MAX_BODY, Delivery, from_json
from ranktrace_collector.server.auth import (
    JSON,
    PROTOBUF,
    RETRY_SECONDS,
    Access,
    Refusal,
    code_of,
    media_type,
    status_of,
)
from ranktrace_collector.store.interface import Receipt, Retention, Unavailable
from ranktrace_collector.store.local import LocalStore

MAX_REQUESTS = 256
MAX_HELD = MAX_BODY * 3 // 2
SPOOL_SECONDS = 0.5
PRUNE_SECONDS = 60.0
BODY_SECONDS = 60.0
_GRPC_SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"

log = logging.getLogger("ranktrace.collector")


class Collector:
    def __init__(self, store: LocalStore, retention: Retention | None = None) -> None:
        self.store, self._retention = store, retention
        self._lock = threading.Lock()
        self.spans: Counter[str] = Counter(stored=0, duplicate=0, rejected=0)
        self.requests: Counter[tuple[str, int]] = Counter()
        """By transport and HTTP status."""
        self.pruned = self.requests_held = self.bytes_held = 0
        self._warned: dict[str, float] = {}

    @contextlib.contextmanager
    def admit(self) -> Iterator[Callable[[int], None]]:
        """Hold a place for one request. The function that it gives holds more bytes for it, or refuses."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            with self._lock:
                if self.requests_held > MAX_REQUESTS or self.bytes_held + size > MAX_HELD:
                    raise Unavailable("the collector is overloaded; send again shortly")
                self.bytes_held += size
                held += size

        with self._lock:
            self.requests_held += 1
        try:
            hold(0)
            yield hold
        finally:
            with self._lock:
                self.requests_held -= 1
                self.bytes_held -= held

    def ingest(self, body: bytes) -> Receipt:
        try:
            receipt = self.store.ingest(body)
        except Unavailable as error:
            self._warn("ingest", f"refusing traces: {error}")
            raise
        self._count(receipt)
        if receipt.rejected:
            self._warn("rejected", f"rejected {receipt.rejected} spans: {receipt.reason}")
        return receipt

    @contextlib.contextmanager
    def counted(self, transport: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            with self._lock:
                self.requests[transport, status_of(error)] += 1
            raise
        with self._lock:
            self.requests[transport, 200] += 1

    def _count(self, receipt: Receipt) -> None:
        with self._lock:
            self.spans.update(stored=receipt.stored, duplicate=receipt.duplicates, rejected=receipt.rejected)

    def _commit(self, deliveries: list[Delivery]) -> list[Receipt]:
        for receipt in (receipts := self.store.commit(deliveries)):
            self._count(receipt)
        return receipts

    def _warn(self, topic: str, message: str) -> None:
        """At most once a minute for each topic: a sender that keeps failing must not fill the log."""
        if time.monotonic() >= self._warned.get(topic, 0):
            self._warned[topic] = time.monotonic() + 60
            log.warning("%s", message)

    def take_spool(self) -> None:
        try:
            self.store.take_spool(self._commit)
        except Unavailable as error:
            self._warn("spool", f"spooled traces are waiting: {error}")

    def maintain(self, stop: threading.Event) -> None:
        """Take in the spool and apply retention, until told to stop."""
        prune_at = 0.0
        while not stop.is_set():
            try:
                self.take_spool()
                if self._retention and time.monotonic() >= prune_at:
                    prune_at = time.monotonic() + PRUNE_SECONDS
                    self.pruned += self.store.prune(self._retention).traces
            except InputError as error:
                self._warn("prune", f"retention failed: {error}")
            except Exception as error:
                self._warn("maintain", f"upkeep failed and will be tried again: {error!r}")
            stop.wait(SPOOL_SECONDS)


async def receive_http(collector: Collector, request: Request) -> Response:
    media, encoding = media_type(request.headers), request.headers.get("content-encoding", "").strip().lower()
    if media not in (PROTOBUF, JSON):
        raise Refusal(415, f"the Content-Type must be {PROTOBUF} or {JSON}")
    if encoding not in ("", "identity", "gzip"):
        raise Refusal(415, "the Content-Encoding must be gzip or none")

    def ingest(body: bytes) -> Receipt:
        body = _gunzip(body, hold) if encoding == "gzip" else body
        return collector.ingest(from_json(body) if media == JSON and body else body)

    with collector.admit() as hold:
        reply = _reply_to(await run_in_threadpool(ingest, await read_body(request, hold)))
    content = json_format.MessageToJson(reply, indent=None) if media == JSON else reply.SerializeToString()
    return Response(content, media_type=media)


def _reply_to(receipt: Receipt) -> ExportTraceServiceResponse:
    reply = ExportTraceServiceResponse()
    if receipt.rejected:
        reply.partial_success.rejected_spans, reply.partial_success.error_message = receipt.rejected, receipt.reason
    return reply


def _within(size: int, limit: int) -> None:
    if size > limit:
        raise Refusal(413, f"a request may hold {limit >> 20} MiB, counted after decompression; send smaller batches")


async def read_body(request: Request, hold: Callable[[int], None], limit: int = MAX_BODY) -> bytes:
    _within(int(request.headers.get("content-length", 0)), limit)
    chunks, size = [], 0
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                _within(size := size + len(chunk), limit)
                hold(len(chunk))
                chunks.append(chunk)
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"the body did not arrive within {BODY_SECONDS:g} s") from None
    return b"".join(chunks)


def _gunzip(body: bytes, hold: Callable[[int], None]) -> bytes:
    chunks, size, held = [], 0, len(body)
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(body)) as stream:
            while chunk := stream.read(1 << 20):
                _within(size := size + len(chunk), MAX_BODY)
                # Counted once, at its larger size: a request within the limit must fit an idle collector.
                hold(max(0, size - held))
                held = max(held, size)
                chunks.append(chunk)
    except (OSError, EOFError, zlib.error):
        raise InputError("the body is not whole gzip data") from None
    return b"".join(chunks)


@contextlib.contextmanager
def grpc_listening(collector: Collector, access: Access, port: int) -> Iterator[int]:
    """Gives the port, which is chosen if `port` is 0."""
    require_extra("grpc", "grpc")
    import grpc

    def export(bodies: Iterator[bytes], context: Any) -> bytes:
        try:
            with collector.counted("grpc"), collector.admit() as hold:
                access.check_ingest(dict(context.invocation_metadata()))
                body = next(bodies, b"")
                hold(len(body))
                reply = _reply_to(collector.ingest(body))
        except InputError as error:
            if isinstance(error, Unavailable):
                context.set_trailing_metadata(_retry_hint(error))
            context.abort(next(code for code in grpc.StatusCode if code.value[0] == code_of(error)), str(error))
        return reply.SerializeToString()

    # On the wire a stream of one message is a unary call. As a stream, it is not read until its sender is admitted.
    handler = grpc.method_handlers_generic_handler(
        _GRPC_SERVICE, {"Export": grpc.stream_unary_rpc_method_handler(export)}
    )
    options = {"grpc.max_receive_message_length": MAX_BODY, "grpc.so_reuseport": 0}
    with ThreadPoolExecutor(8, "ranktrace-grpc") as workers:
        server = grpc.server(workers, [handler], options=list(options.items()))
        try:
            port = server.add_insecure_port(
                f"[{access.host}]:{port}" if ":" in access.host else f"{access.host}:{port}"
            )
        except RuntimeError:
            raise InputError(f"cannot listen on {access.host} port {port}; choose another --grpc-port") from None
        server.start()
        try:
            yield port
        finally:
            server.stop(grace=10).wait()


def _retry_hint(error: Unavailable) -> list[tuple[str, bytes]]:
    """The protocol puts it in the status's details; the Python exporter looks in a key of its own."""
    hint = error_details_pb2.RetryInfo(retry_delay={"seconds": RETRY_SECONDS})
    status = status_pb2.Status(code=code_of(error), message=str(error))
    status.details.add().Pack(hint)
    return [
        ("grpc-status-details-bin", status.SerializeToString()),
        ("google.rpc.retryinfo-bin", hint.SerializeToString()),
    ]
