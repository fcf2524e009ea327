"""Settings from environment variables. A bad value is reported and ignored: a deployment must not crash its host."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from ranktrace._errors import InputError
from ranktrace._health import logger

TOKEN_VARIABLE = "RANKTRACE_INGEST_TOKEN"
ENDPOINT_VARIABLE = "RANKTRACE_ENDPOINT"
_PATH = "/v1/traces"
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[\t -~]*", re.ASCII)


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    timeout: float = 10.0
    gzip: bool = True
    certificate: str | None = None
    client_certificate: str | None = None
    client_key: str | None = None

    def __str__(self) -> str:
        """Without the path and query, which may hold a key."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc}"


def disabled() -> bool:
    return _get("OTEL_SDK_DISABLED").lower() == "true"


def service_name() -> str | None:
    return _get("OTEL_SERVICE_NAME") or _pairs(_get("OTEL_RESOURCE_ATTRIBUTES")).get("service.name")


def is_loopback(url: str) -> bool:
    return re.fullmatch(r"localhost|::1|127(\.\d+){3}", urlsplit(url).hostname or "") is not None


def endpoint(base: str | None, token: str | None) -> Endpoint | None:
    """Where to send, given `configure`'s arguments. None if the traces stay on this machine."""
    url = _traces_url(_get(ENDPOINT_VARIABLE) if base is None else base)
    if not _usable(url):
        usage = "a URL such as http://127.0.0.1:4318, with no password in it"
        if base is not None:
            raise InputError(f"configure(endpoint=...) takes {usage}; use token=.")
        if url or token or _get(TOKEN_VARIABLE):
            logger.warning(
                "ranktrace keeps traces on this machine. To send them, set %s to %s.", ENDPOINT_VARIABLE, usage
            )
        return None

    # OpenTelemetry's variables are often another back end's. They count only if the endpoint beside them is this one.
    traces, general = _get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"), _get("OTEL_EXPORTER_OTLP_ENDPOINT")
    servers = {
        "RANKTRACE_OTLP_": url,
        "OTEL_EXPORTER_OTLP_TRACES_": traces or general,
        "OTEL_EXPORTER_OTLP_": general or traces,
    }
    prefixes = [prefix for prefix, server in servers.items() if _origin(server) == _origin(url)]

    def option(name: str) -> str:
        return next(filter(None, (_get(prefix + name) for prefix in prefixes)), "")

    headers = {name.lower(): value for name, value in _pairs(option("HEADERS")).items()}
    if token := token or _get(TOKEN_VARIABLE):
        headers["authorization"] = f"Bearer {token.strip()}"
    valid = {name: value for name, value in headers.items() if _HEADER.fullmatch(f"{name}:{value}")}
    if valid != headers:
        logger.warning("ranktrace ignores a token or an OTLP header that holds characters which HTTP forbids.")
    compression = option("COMPRESSION").lower()
    return Endpoint(
        url,
        valid,
        timeout=_timeout(option("TIMEOUT")),
        gzip=compression != "none" if compression else not is_loopback(url),
        certificate=option("CERTIFICATE") or None,
        client_certificate=option("CLIENT_CERTIFICATE") or None,
        client_key=option("CLIENT_KEY") or None,
    )


def _traces_url(base: str) -> str:
    path, mark, query = base.strip().partition("?")
    return path and path.rstrip("/").removesuffix(_PATH) + _PATH + mark + query


def _origin(url: str) -> tuple[object, ...]:
    if not _usable(url):
        return ()
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _usable(url: str) -> bool:
    try:
        parts = urlsplit(url)
        plain = re.fullmatch(r"[!-~]+", url) and "@" not in parts.netloc
        return bool(plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0)
    except ValueError:
        return False


def _timeout(text: str) -> float:
    """The specification says milliseconds and OpenTelemetry's Python exporter reads seconds, so both are in use."""
    if re.fullmatch(r"\d{1,9}(\.\d+)?", text) and (number := float(text)):
        return number if number < 100 else number / 1000
    if text:
        logger.warning("ranktrace ignores an OTLP_TIMEOUT variable that is not a positive number.")
    return 10.0


def _pairs(text: str) -> dict[str, str]:
    """Not OpenTelemetry's `parse_env_headers`, which logs a malformed pair, key and all."""
    pairs = (pair.partition("=") for pair in text.split(","))
    return {name.strip(): unquote(value).strip() for name, equals, value in pairs if equals}


def _get(name: str) -> str:
    return os.environ.get(name, "").strip()
