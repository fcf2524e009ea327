"""Who may send, read and change. It stands before every route, including any that are mounted later."""

from __future__ import annotations

import base64
import contextlib
import hmac
import ipaddress
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

from google.rpc import code_pb2, status_pb2
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ranktrace.internal import InputError, is_loopback_host
from ranktrace_collector.store import remote
from ranktrace_collector.store.interface import INGEST_TOKEN, READ_TOKEN, Unavailable

PROTOBUF, JSON = "application/x-protobuf", "application/json"
RETRY_SECONDS = 1
OTLP_PATH, HEALTH_PATH = "/v1/traces", "/healthz"

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_READING_POSTS = {remote.PREFIX + method for method in (*remote.READS, *remote.STREAMS, "open")}

_CODES = {
    401: code_pb2.UNAUTHENTICATED,
    403: code_pb2.PERMISSION_DENIED,
    404: code_pb2.NOT_FOUND,
    408: code_pb2.DEADLINE_EXCEEDED,
    413: code_pb2.RESOURCE_EXHAUSTED,
    503: code_pb2.UNAVAILABLE,
}
_HEADERS = {
    401: {"WWW-Authenticate": 'Basic realm="ranktrace"'},
    503: {"Retry-After": str(RETRY_SECONDS)},
}


class Refusal(InputError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def media_type(headers: Mapping[str, str]) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()


def status_of(error: Exception) -> int:
    return error.status if isinstance(error, Refusal) else 503 if isinstance(error, Unavailable) else 400


def code_of(error: Exception) -> int:
    return int(_CODES.get(status_of(error), code_pb2.INVALID_ARGUMENT))


def refuse(error: Exception, headers: Mapping[str, str]) -> Response:
    status, message = status_of(error), str(error).encode(errors="replace").decode()
    if media_type(headers) == PROTOBUF:
        body = status_pb2.Status(code=code_of(error), message=message).SerializeToString()
        return Response(body, status, _HEADERS.get(status), PROTOBUF)
    return JSONResponse({"code": code_of(error), "message": message}, status, _HEADERS.get(status))


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    """The address that is listened on."""
    ingest_token: str | None = field(default=None, repr=False)
    read_token: str | None = field(default=None, repr=False)
    no_auth: bool = False
    allowed_hosts: tuple[str, ...] = ()
    read_only: bool = False
    owner_key: str = field(default_factory=secrets.token_urlsafe, repr=False)
    """Left beside the store, for commands whose user could open the file itself."""

    def __post_init__(self) -> None:
        needed = {READ_TOKEN: self.read_token} | ({} if self.read_only else {INGEST_TOKEN: self.ingest_token})
        missing = [name for name, token in needed.items() if not token]
        if missing and not self.no_auth and not is_loopback_host(self.host):
            raise InputError(
                f"other machines can reach {self.host or 'every address'}; set {' and '.join(missing)}, "
                "or pass --no-auth if something else guards the port"
            )
        if any(token and not (token.isascii() and token.isprintable()) for token in needed.values()):
            raise InputError("a token may hold only printable ASCII")
        if self.read_token and self.read_token == self.ingest_token and not self.read_only:
            raise InputError(
                f"{READ_TOKEN} equals {INGEST_TOKEN}, so every reader could change the store; "
                "choose two different tokens"
            )

    @property
    def accepts_changes(self) -> bool:
        """From the network. With a read token alone, a reader could not be told from a sender."""
        return not self.read_only and bool(self.ingest_token or not self.read_token)

    def check(self, method: str, path: str, headers: Mapping[str, str]) -> None:
        """Raises a Refusal."""
        if (key := headers.get(remote.OWNER_HEADER)) is not None:
            if not _equal(key, self.owner_key):
                raise Refusal(403, "this collector does not hold that store")
        elif path != HEALTH_PATH:
            self._check_host(headers.get("host", ""))
            if method not in _SAFE_METHODS and _cross_site(headers):
                raise Refusal(403, "a page of another site may not send to this collector")
            self._check_tokens(method, path, headers)
        if self.read_only and _changes(method, path):
            raise Refusal(403, "this collector was started with --read-only")

    def check_ingest(self, headers: Mapping[str, str]) -> None:
        self._check_accepts_changes()
        if self.ingest_token and not _equal(_token(headers), self.ingest_token):
            raise Refusal(401, "send the collector's ingest token as `Authorization: Bearer TOKEN`")

    def _check_tokens(self, method: str, path: str, headers: Mapping[str, str]) -> None:
        if path == OTLP_PATH:
            return self.check_ingest(headers)
        if self.read_token and not _equal(_token(headers), self.read_token):
            raise Refusal(401, f"reading needs the collector's read token; set {READ_TOKEN}")
        if _changes(method, path):
            self._check_accepts_changes()
            if self.ingest_token and not _equal(headers.get(remote.INGEST_HEADER, ""), self.ingest_token):
                raise Refusal(403, f"changing the store needs the ingest token too; set {INGEST_TOKEN}")

    def _check_accepts_changes(self) -> None:
        if not self.accepts_changes and not self.read_only:
            raise Refusal(
                403, f"this collector has only a read token, so it refuses changes; start it with {INGEST_TOKEN}"
            )

    def _check_host(self, header: str) -> None:
        """A page that points its own name at this address must not read it. With a read token it gains nothing."""
        header = header.lower()
        name = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
        if is_loopback_host(name) or name in map(str.lower, (self.host, *self.allowed_hosts)):
            return
        if not is_loopback_host(self.host) and (_is_address(name) or (self.read_token and not self.allowed_hosts)):
            return
        raise Refusal(403, "the Host header is not a name of this collector; allow it with `serve --allow-host NAME`")


def _is_address(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) is not None
    return False


def _changes(method: str, path: str) -> bool:
    return method not in _SAFE_METHODS and path not in _READING_POSTS


def _cross_site(headers: Mapping[str, str]) -> bool:
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != headers.get("host", "").lower()


def _token(headers: Mapping[str, str]) -> str:
    """A bearer token, or the password that a browser asked its user for."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).decode().partition(":")[2]
        except ValueError:
            return ""
    return value.strip() if scheme.lower() == "bearer" else ""


def _equal(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


class Guard:
    """It answers a refused request with `app.state.refuse`, which an app with pages can replace."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            request = Request(scope)
            try:
                self._access.check(scope["method"], scope["path"], request.headers)
            except Refusal as refusal:
                response: Response = request.app.state.refuse(refusal, request.headers)
                return await response(scope, receive, send)
        await self._app(scope, receive, send)
