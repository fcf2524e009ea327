"""The OTLP/gRPC receiver, which needs the `grpc` extra."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from google.rpc import error_details_pb2, status_pb2

from ranktrace.internal import InputError, require_extra
from ranktrace_collector.ingest.request import MAX_BODY
from ranktrace_collector.server.auth import RETRY_SECONDS, Access, code_of, status_of
from ranktrace_collector.server.otlp import Collector, reply_to
from ranktrace_collector.store.interface import Unavailable

_SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"


@contextlib.contextmanager
def listening(collector: Collector, access: Access, port: int) -> Iterator[int]:
    """Gives the port, which is chosen if `port` is 0."""
    require_extra("grpc", "grpc")
    import grpc

    def export(bodies: Iterator[bytes], context: Any) -> bytes:
        try:
            with collector.admit() as hold:
                access.check_ingest(dict(context.invocation_metadata()))
                body = next(bodies, b"")
                hold(len(body))
                reply = reply_to(collector.ingest(body))
        except InputError as error:
            collector.count_request("grpc", status_of(error))
            if isinstance(error, Unavailable):
                context.set_trailing_metadata(_retry_hint(error))
            context.abort(next(code for code in grpc.StatusCode if code.value[0] == code_of(error)), str(error))
        collector.count_request("grpc", 200)
        return reply.SerializeToString()

    # On the wire a stream of one message is a unary call. As a stream, it is not read until its sender is admitted.
    handler = grpc.method_handlers_generic_handler(_SERVICE, {"Export": grpc.stream_unary_rpc_method_handler(export)})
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
