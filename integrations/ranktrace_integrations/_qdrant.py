"""Nearest neighbours from a Qdrant collection, on a server or in the client's local mode."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ranktrace._environment import is_loopback
from ranktrace._errors import InputError
from ranktrace_integrations._services import CallError, key_in, needed, plain_url, quoted

T = TypeVar("T")
_BATCH = 256
_RETRIES = 3
_LONGEST_WAIT = 60
_local: weakref.WeakSet[Qdrant] = weakref.WeakSet()
"""Those open on a local store. One admits a single client, so they share it."""


class Qdrant:
    """Give a server's `url`, or the `path` of a local store; with neither, the collection is in memory.

    A candidate's id is the payload's `id_field`, or else the point's own. A higher score is better, so a distance is
    negated.
    """

    def __init__(
        self,
        collection: str,
        *,
        url: str | None = None,
        path: str | os.PathLike[str] | None = None,
        api_key_env: str | None = None,
        id_field: str | None = None,
        vector_name: str | None = None,
        timeout: int = 30,
    ) -> None:
        if url and path:
            raise InputError("Qdrant is at a `url` or at a `path`. Give one of them.")
        self._library = needed("qdrant_client", "qdrant")
        self._collection, self._id_field, self._vector_name = collection, id_field, vector_name
        self._remote = bool(url)
        self._key = key_in(api_key_env) if api_key_env else None
        self._sign: float | None = None
        where: dict[str, Any] = {"path": os.fspath(path)} if path else {"location": ":memory:"}
        if url:
            where = {"url": plain_url(url), "api_key": self._key, "timeout": timeout, "check_compatibility": False}
            where["trust_env"] = not is_loopback(url)
        self._folder = os.path.realpath(path) if path else None
        shared = next((each._client for each in _local if each._folder == self._folder), None)
        self._client: Any = shared or self._call(lambda: self._library.QdrantClient(**where), InputError)
        if self._folder:
            _local.add(self)

    def close(self) -> None:
        _local.discard(self)
        if all(each._client is not self._client for each in _local):
            self._client.close()

    def count(self) -> int | None:
        """None if there is no such collection."""
        if not self._call(lambda: self._client.collection_exists(self._collection), InputError):
            return None
        return int(self._call(lambda: self._client.count(self._collection, exact=True), InputError).count)

    def create(self, ids: Sequence[str], vectors: Sequence[Sequence[float]] | Any) -> None:
        """Make a collection for cosine search and fill it, or finish filling one. Its points are numbered from 0."""
        if not self._id_field or self._vector_name:
            raise InputError("a new collection keeps its ids in an `id_field`, and has one unnamed vector.")
        models = self._library.models
        if self.count() is None:
            shape = models.VectorParams(size=len(vectors[0]), distance=models.Distance.COSINE)
            self._call(lambda: self._client.create_collection(self._collection, shape), InputError)
        for start in range(0, len(ids), _BATCH):
            points = [
                models.PointStruct(id=at, vector=list(map(float, vectors[at])), payload={self._id_field: ids[at]})
                for at in range(start, min(start + _BATCH, len(ids)))
            ]
            self._call(lambda points=points: self._client.upsert(self._collection, points, wait=True), InputError)

    def search(self, vector: Iterable[float], k: int) -> list[tuple[str, float]]:
        sign = self._sign = self._sign or self._direction()
        query, payload = list(map(float, vector)), [self._id_field] if self._id_field else False
        found = self._call(
            lambda: self._client.query_points(
                self._collection, query, using=self._vector_name, limit=k, with_payload=payload
            ),
            CallError,
        )
        return [(self._id(point), sign * point.score) for point in found.points]

    def _direction(self) -> float:
        shape = self._call(lambda: self._client.get_collection(self._collection), CallError).config.params.vectors
        named = shape if isinstance(shape, dict) else {"": shape}
        if (self._vector_name or "") not in named:
            has = ", ".join(name or "(unnamed)" for name in named)
            raise InputError(f"the collection's vectors are: {has}. Choose one with `vector_name`.")
        return -1.0 if named[self._vector_name or ""].distance in ("Euclid", "Manhattan") else 1.0

    def _id(self, point: Any) -> str:
        if not self._id_field:
            return str(point.id)
        value = point.payload
        for key in self._id_field.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if not isinstance(value, str | int):
            raise InputError(f"point {point.id} has no id in its payload's `{self._id_field}`. Correct `id_field`.")
        return str(value)

    def _call(self, request: Callable[..., T], passing: type[Exception], tries: int = 0) -> T:
        """`passing` is raised for a failure that may pass."""
        try:
            return request()
        except Exception as error:
            # The client reports a 429's Retry-After, and leaves the waiting to its caller.
            wait, status = getattr(error, "retry_after_s", None), getattr(error, "status_code", None)
            if wait is None or tries == _RETRIES or wait > _LONGEST_WAIT:
                if status in (401, 403):
                    raise InputError(f"Qdrant answered {status}. Check the key that `api_key_env` names.") from None
                lasting = status in (400, 404, 422) or not self._remote
                raise (InputError if lasting else passing)(f"Qdrant failed: {quoted(error, self._key)}.") from None
        time.sleep(max(wait, 0))
        return self._call(request, passing, tries + 1)
