"""OTLP over HTTP, with the standard library alone."""

from __future__ import annotations

import contextlib
import encodings.idna  # noqa: F401  (or the export thread imports it, and a fork in mid-import deadlocks the child)
import gzip
import http.client
import ssl
import time
import urllib.request
from email.utils import parsedate_to_datetime

from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import Int32Value
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from ranktrace._batch import Outcome
from ranktrace._environment import Endpoint, is_loopback
from ranktrace._version import __version__

MAX_RETRY_AFTER = 300.0
_MAX_RESPONSE = 65536
_PROTOBUF = "application/x-protobuf"
_REMEDIES = {401: "; check the token", 403: "; check the token", 404: "; check the endpoint"}
_INVALID = {(400, 3), (413, 3), (413, 8)}
"""An HTTP status with the gRPC code INVALID_ARGUMENT or RESOURCE_EXHAUSTED: a collector's own verdict on the data."""


class Client:
    """One connection a request. Requests are few and large, and a fork then has no connection to share."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._opener: urllib.request.OpenerDirector | None = None
        self._headers = {"user-agent": f"ranktrace/{__version__}", **endpoint.headers, "content-type": _PROTOBUF}
        if endpoint.gzip:
            self._headers["content-encoding"] = "gzip"

    def send(self, body: bytes) -> Outcome:
        endpoint = self._endpoint
        body = gzip.compress(body, compresslevel=1) if endpoint.gzip else body
        try:
            self._opener = self._opener or self._new_opener()
            request = urllib.request.Request(endpoint.url, body, self._headers)
            with self._opener.open(request, timeout=endpoint.timeout) as response:
                status, headers, answer = response.status, response.headers, response.read(_MAX_RESPONSE)
        except (OSError, http.client.HTTPException) as error:
            cause = error if isinstance(error, OSError) else type(error).__name__
            return Outcome("away", f"{endpoint} cannot be reached: {cause}")
        problem = f"{endpoint} answered {status}{_REMEDIES.get(status, '')}"
        if status in (429, 502, 503, 504):
            return Outcome("away", problem, status, retry_after=_retry_after(headers.get("retry-after", "")))
        # A proxy, a login page or the wrong server can give any status, but does not answer in protobuf.
        protobuf = "content-type" not in headers or headers.get_content_type() in (_PROTOBUF, "application/protobuf")
        # `http.client` takes a connection that closes early for the end of the answer.
        cut_off = not headers or (response.length and len(answer) < _MAX_RESPONSE)
        with contextlib.suppress(DecodeError):
            if protobuf and status == 200 and not cut_off:
                partial = ExportTraceServiceResponse.FromString(answer).partial_success
                problem = f"{endpoint} rejected some spans ({partial.error_message[:200]!r})"
                return Outcome("accepted", problem, status, rejected_spans=max(partial.rejected_spans, 0))
            # The code is the first field of a google.rpc.Status, whose package the SDK does without.
            if protobuf and (status, Int32Value.FromString(answer).value) in _INVALID:
                return Outcome("invalid", problem, status)
        if 200 <= status < 300:
            problem += ", but not in OTLP; check the endpoint"
        return Outcome("refused", problem, status)

    def _new_opener(self) -> urllib.request.OpenerDirector:
        """Follows no redirect, and uses a proxy only as a tunnel for TLS: no one else may see the token or the data."""
        endpoint = self._endpoint
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.HTTPHandler())
        if endpoint.url.lower().startswith("https:"):
            if not is_loopback(endpoint.url):
                opener.add_handler(urllib.request.ProxyHandler())
            context = ssl.create_default_context(cafile=endpoint.certificate)
            if endpoint.client_certificate:
                context.load_cert_chain(endpoint.client_certificate, endpoint.client_key, password="")
            opener.add_handler(urllib.request.HTTPSHandler(context=context))
        return opener


def _retry_after(header: str) -> float:
    try:
        seconds = int(header) if header.strip().isdecimal() else parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0
    return min(max(seconds, 0.0), MAX_RETRY_AFTER)
