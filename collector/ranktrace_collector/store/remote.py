"""The store of a running collector, through its HTTP API."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import json
import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, wraps
from types import GenericAlias
from typing import Any, Concatenate, ParamSpec, TypeVar, cast, get_type_hints

import httpx
import pyarrow as pa
from pydantic import TypeAdapter

from ranktrace.internal import InputError, is_loopback
from ranktrace_collector.store.arrow import COLUMNS, traces_by_page
from ranktrace_collector.store.interface import (
    INGEST_TOKEN,
    READ_TOKEN,
    Outdated,
    Receipt,
    Selection,
    Store,
    TraceBatch,
    TraceSummary,
    Unavailable,
    span_columns,
)
from ranktrace_collector.store.schema import TABLES, with_added

PREFIX = "/store/v1/"
OWNER_HEADER = "ranktrace-owner-key"
INGEST_HEADER = "ranktrace-ingest-token"

READS = frozenset({"summaries", "runs", "run_queries", "feedback", "learned", "results", "health", "damage"})
STREAMS = frozenset({"page", "sql", "dump"})
WRITES = frozenset({"add_run", "discard_run", "add_learned", "put_result", "delete_results", "delete", "prune"})

BUSY_SECONDS = 30.0
"""How long a collector that answers 503 is asked again."""
_FRAME = struct.Struct("<II")

_Parameters = ParamSpec("_Parameters")
_Answer = TypeVar("_Answer")


def to_json(value: Any) -> bytes:
    """Python's JSON, not pydantic's, so that NaN and the infinities come back as they went."""
    text = json.dumps(
        _by_name(value), default=lambda each: vars(each) if dataclasses.is_dataclass(each) else dict(each)
    )
    return text.encode()


def _by_name(value: Any) -> Any:
    """JSON would make a list of a named tuple."""
    if hasattr(value, "_asdict"):
        return value._asdict()
    return list(map(_by_name, value)) if isinstance(value, list | tuple) else value


@cache
def arguments_of(method: str) -> TypeAdapter[tuple[Any, ...]]:
    hints = get_type_hints(getattr(RemoteStore, method))
    shape: Any = GenericAlias(tuple, tuple(hint for name, hint in hints.items() if name != "return"))
    return TypeAdapter(shape)


@cache
def _result_of(method: str) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(getattr(RemoteStore, method))["return"])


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
                kind = Outdated if header.get("now") else Unavailable if header["retry"] else InputError
                raise kind(header["error"])
            if not header:
                return
            yield header["name"], pa.ipc.open_stream(bytes(buffer[start : start + payload_size])).read_next_batch()
            del buffer[: start + payload_size]
    raise Unavailable("the collector's answer was cut short; try again")


def connect(url: str, key: str | None = None, wait: float | None = None) -> RemoteStore:
    """`key` is that of the collector that owns a local file. Otherwise tokens come from the environment."""
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise InputError(f"--db is not a usable URL: {error}") from None
    if address.scheme not in ("http", "https") or not address.host:
        raise InputError("--db takes a path, s3://bucket/prefix or a collector's URL, such as http://127.0.0.1:4318")
    headers = {OWNER_HEADER: key} if key else {}
    for name, header, scheme in ((READ_TOKEN, "authorization", "Bearer "), (INGEST_TOKEN, INGEST_HEADER, "")):
        if not key and (token := os.environ.get(name, "").strip()):
            if not (token.isascii() and token.isprintable()):
                raise InputError(f"{name} may hold only printable ASCII")
            headers[header] = scheme + token
    client = httpx.Client(
        base_url=address,
        headers=headers,
        # A proxy cannot reach this machine's collector, and must not see its key.
        trust_env=not key and not is_loopback(url),
        # Loading certificates takes longer than the rest of opening a store.
        verify=address.scheme == "https",
    )
    store = RemoteStore(client, str(address.copy_with(userinfo=b"")))
    try:
        store.greet(wait)
    except BaseException:
        store.close()
        raise
    return store


def _forwarded(
    method: Callable[Concatenate[Store, _Parameters], _Answer],
) -> Callable[Concatenate[RemoteStore, _Parameters], _Answer]:
    """A method of `Store` whose arguments and result go as JSON."""

    @wraps(method)
    def call(store: RemoteStore, /, *arguments: _Parameters.args, **named: _Parameters.kwargs) -> _Answer:
        given = inspect.signature(method).bind(store, *arguments, **named).args[1:]
        return cast(_Answer, store._call(method.__name__, to_json(given)))

    return call


class RemoteStore:
    add_run = _forwarded(Store.add_run)
    discard_run = _forwarded(Store.discard_run)
    runs = _forwarded(Store.runs)
    run_queries = _forwarded(Store.run_queries)
    feedback = _forwarded(Store.feedback)
    add_learned = _forwarded(Store.add_learned)
    learned = _forwarded(Store.learned)
    put_result = _forwarded(Store.put_result)
    results = _forwarded(Store.results)
    delete_results = _forwarded(Store.delete_results)
    health = _forwarded(Store.health)
    damage = _forwarded(Store.damage)
    delete = _forwarded(Store.delete)
    prune = _forwarded(Store.prune)

    def __init__(self, client: httpx.Client, url: str) -> None:
        self._client, self.url = client, url

    def close(self) -> None:
        self._client.close()

    @contextlib.contextmanager
    def _post(self, method: str, body: bytes, wait: float | None = None) -> Iterator[httpx.Response]:
        deadline = time.monotonic() + (wait or BUSY_SECONDS)
        # A deletion takes as long as copying the store does.
        timeout = httpx.Timeout(None if method == "delete" else wait or 600, connect=5)
        try:
            while True:
                with self._client.stream("POST", PREFIX + method, content=body, timeout=timeout) as response:
                    if response.status_code == 200:
                        yield response
                        return
                    if response.status_code != 503 or time.monotonic() > deadline:
                        raise self._refusal(response)
                time.sleep(0.25)
        except httpx.HTTPError as error:
            raise Unavailable(f"no answer from {self.url} ({error}); is `ranktrace serve` running there?") from None

    def _refusal(self, response: httpx.Response) -> InputError:
        status = response.status_code
        try:
            message = json.loads(response.read())["message"]
        except (ValueError, KeyError, TypeError):
            return InputError(f"{self.url} answered {status}; is it a ranktrace collector of this version?")
        if status == 400:
            return InputError(message)
        return (Unavailable if status == 503 else InputError)(f"{self.url} answered {status}: {message}")

    def _call(self, method: str, body: bytes) -> Any:
        with self._post(method, body) as response:
            return _result_of(method).validate_python(json.loads(response.read()))

    def _stream(self, method: str, *arguments: Any) -> Iterator[tuple[str, pa.RecordBatch]]:
        with self._post(method, to_json(arguments)) as response:
            yield from from_frames(response.iter_bytes())

    def greet(self, wait: float | None = None) -> None:
        """Check that this is a collector, and have it take in its spool. `wait` is the seconds that it has for that."""
        with self._post("open", b"", wait) as response:
            if response.read() != b'"ranktrace"':
                raise InputError(f"{self.url} is not a ranktrace collector; check --db")

    def ingest(self, body: bytes) -> Receipt:
        return cast(Receipt, self._call("ingest", body))

    def traces(self, selection: Selection) -> Iterator[TraceBatch]:
        return traces_by_page(lambda after: self.page(selection, after))

    def page(self, selection: Selection, after: str) -> pa.RecordBatch:
        self._check_selection(selection)
        return with_added("spans", dict(self._stream("page", selection, after))[""], COLUMNS)

    def summaries(self, selection: Selection, limit: int) -> tuple[int, list[TraceSummary]]:
        self._check_selection(selection)
        return cast("tuple[int, list[TraceSummary]]", self._call("summaries", to_json((selection, limit))))

    def _check_selection(self, selection: Selection) -> None:
        """A collector of format 1 would ignore the version, and answer for all of them."""
        if selection.version is not None and "length" not in span_columns(self):
            raise InputError(f"the collector at {self.url} is too old to select by version; upgrade ranktrace there")

    def sql(self, query: str) -> Iterator[pa.RecordBatch]:
        return (batch for _, batch in self._stream("sql", query))

    def dump(self, names: Sequence[str]) -> Iterator[tuple[str, pa.RecordBatch]]:
        for name, rows in self._stream("dump", list(names)):
            # A copy must not silently go without a column.
            if name in TABLES and not set(rows.schema.names).issubset(TABLES[name].names):
                raise InputError(f"{self.url} has a newer format than this version can copy; upgrade ranktrace")
            yield name, with_added(name, rows, TABLES[name].names) if name in TABLES else rows
