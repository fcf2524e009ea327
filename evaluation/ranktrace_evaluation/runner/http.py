"""An HTTP service as the target: one POST a query."""

from __future__ import annotations

import asyncio
import json
import re
import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import httpx

from ranktrace import __version__
from ranktrace.internal import InputError, is_loopback, parse_retry_after, shapes

DEFAULT_TIMEOUT = 30.0
MAX_REPLY_BYTES = 64_000_000
FIELDS = ("query", "k", "filters", "results", "id", "score")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")
_DURATION = re.compile(r";\s*dur=\"?([0-9]+(?:\.[0-9]+)?)")


class ServiceError(Exception):
    """Its message never quotes the address, a header or the reply."""


@dataclass
class Exchange:
    """What a request tells beyond its ranking."""

    transient: bool = True
    retry_after: float = 0.0
    index_incomplete: bool = False
    timing_ms: dict[str, float] = field(default_factory=dict)


exchange: ContextVar[Exchange] = ContextVar("exchange")


class HttpTarget:
    def __init__(self, url: str, headers: Mapping[str, str], fields: Mapping[str, str], timeout: float | None) -> None:
        try:
            self._url = httpx.URL(url)
        except httpx.InvalidURL:
            self._url = httpx.URL()
        if not self._url.host or not 0 < (self._url.port or 80) < 65536:
            raise InputError("the service's address is not a URL. Give one such as http://127.0.0.1:8000/search.")
        for name, path in fields.items():
            if name not in FIELDS or not all(path.split(".")):
                raise InputError(
                    f"--field takes NAME=PATH, where NAME is one of {', '.join(FIELDS)}; not {name}={path}."
                )
        self._fields = {"query": "query", "k": "k", "filters": "filters", **fields}
        sent = [f"{self._fields[name]}." for name in ("query", "k", "filters")]
        if any(one.startswith(other) for i, one in enumerate(sent) for j, other in enumerate(sent) if i != j):
            raise InputError("--field puts two of query, k and filters in one place. Give each its own.")
        if not all(_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value) for name, value in headers.items()):
            raise InputError("a header cannot be sent. Write each as 'Name: value', in ASCII and on one line.")
        self._timeout = timeout or DEFAULT_TIMEOUT
        # It follows no redirect, which would take the headers elsewhere.
        self._client = httpx.AsyncClient(
            headers={"user-agent": f"ranktrace/{__version__}"},
            timeout=None,
            limits=httpx.Limits(max_connections=None),
            trust_env=not is_loopback(url),
        )
        self._client.headers.update({name: value.strip() for name, value in headers.items()})
        self.host = self._url.host
        self.address = f"{self._url.scheme}://{self._url.netloc.decode()}{self._url.path}"

    async def close(self) -> None:
        await self._client.aclose()

    async def search(self, query: str, k: int, filters: Mapping[str, Any] | None = None) -> list[Any]:
        notes = exchange.get(Exchange())
        body: dict[str, Any] = {}
        for name, value in {"query": query, "k": k, **({"filters": filters} if filters else {})}.items():
            *outer, last = self._fields[name].split(".")
            place = body
            for key in outer:
                place = place.setdefault(key, {})
            place[last] = value
        try:
            # httpx's own limits are on each read, and a reply that trickles in never trips them.
            async with asyncio.timeout(self._timeout):
                content = await self._post(body, notes)
        except TimeoutError:
            raise ServiceError(f"timed out after {self._timeout:g} s") from None
        except httpx.HTTPError as error:
            raise ServiceError(f"the request failed ({type(error).__name__})") from None
        notes.transient = False
        try:
            reply = json.loads(content)
        except (ValueError, RecursionError):
            raise ServiceError("the reply is not JSON") from None
        notes.index_incomplete = isinstance(reply, dict) and reply.get("index_incomplete") is True
        return self._candidates(reply)

    async def _post(self, body: Mapping[str, Any], notes: Exchange) -> bytearray:
        content = bytearray()
        started = time.perf_counter()
        async with self._client.stream("POST", self._url, json=body) as response:
            if not response.is_success:
                notes.transient = response.status_code in (408, 429) or response.is_server_error
                notes.retry_after = parse_retry_after(response.headers.get("retry-after", ""))
                raise ServiceError(f"the service answered {response.status_code}")
            async for chunk in response.aiter_bytes():
                content += chunk
                if len(content) > MAX_REPLY_BYTES:
                    notes.transient = False
                    raise ServiceError(f"the reply is over {MAX_REPLY_BYTES // 10**6} MB")
        whole = (time.perf_counter() - started) * 1000
        notes.timing_ms["network"] = whole
        if durations := _DURATION.findall(response.headers.get("server-timing", "")):
            server = min(max(map(float, durations)), whole)
            notes.timing_ms.update(network=whole - server, server=server)
        return content

    def _candidates(self, reply: Any) -> list[Any]:
        fields = self._fields
        if "results" in fields:
            places = [_at(reply, fields["results"])]
        else:
            places = [reply, _at(reply, "documents"), _at(reply, "results")]
        items = next((place for place in places if isinstance(place, list)), None)
        if items is None:
            where = f"`{fields['results']}`" if "results" in fields else "its top, `documents` or `results`"
            raise ServiceError(f"the reply has no list at {where}. Say where it is with --field results=PATH")
        if "id" in fields and any(_at(item, fields["id"]) is None for item in items):
            raise ServiceError(f"a result has no `{fields['id']}`. Correct --field id=PATH")
        for name in ("id", "score"):
            if name in fields:
                items = [{**item, name: _at(item, fields[name])} if isinstance(item, dict) else item for item in items]
        if shapes.read(items) is None:
            raise ServiceError("a result has no id. Say where it is with --field id=PATH")
        return items


def _at(value: Any, path: str) -> Any:
    if isinstance(value, dict) and path in value:
        return value[path]
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value
