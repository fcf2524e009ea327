"""A store that this process reads and writes itself, and so can serve."""

from __future__ import annotations

import json
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pyarrow as pa

from ranktrace._errors import InputError
from ranktrace_collector import arrivals
from ranktrace_collector.decoding import Delivery, decode_request
from ranktrace_collector.reading import Reader
from ranktrace_collector.rows import storable, table_of
from ranktrace_collector.spill import Spill
from ranktrace_collector.store import (
    Damage,
    Deletion,
    Learned,
    Receipt,
    Removed,
    Result,
    Retention,
    RunQuery,
    RunRecord,
)

_CROWD = 32
"""Requests that are not kept waiting for others. A collector has 40 threads to wait on."""


def _json(value: Any) -> str:
    return json.dumps(value, default=dict)


class OwnedStore(Reader):
    def __init__(
        self, write_lock: AbstractContextManager[Any], spill: Spill, *, read_only: bool, spool: Path | None
    ) -> None:
        self.read_only, self.spool, self._spill = read_only, spool, spill
        self.commit_gap = 0.0
        """Seconds from one commit to the next, for a store in which many small ones are dear."""
        self._write_lock, self._next_commit = write_lock, 0.0
        self._waiting: deque[tuple[Delivery, Future[Receipt]]] = deque()

    def ingest(self, body: bytes) -> Receipt:
        receipt: Future[Receipt] = Future()
        self._waiting.append((decode_request(body), receipt))
        # A commit costs as much as dozens of searches, so whoever gets the lock commits for all who are waiting.
        with self._write_lock:
            if not receipt.done():
                while time.monotonic() < self._next_commit and len(self._waiting) < _CROWD:
                    time.sleep(0.01)
                self._next_commit = time.monotonic() + self.commit_gap
                deliveries, futures = zip(*[self._waiting.popleft() for _ in range(len(self._waiting))], strict=True)
                try:
                    for future, result in zip(futures, self.commit(deliveries), strict=True):
                        future.set_result(result)
                except BaseException as error:
                    for future in futures:
                        future.set_exception(error)
        return receipt.result()

    def commit(self, deliveries: Sequence[Delivery]) -> list[Receipt]:
        """Store what several requests brought."""
        # First, or retention could find a future date with no arrival, and take it for an old one.
        if (arrived := arrivals.rows(deliveries)).num_rows:
            self._replace("results", arrived)
        return [
            Receipt(new, each.offered - new, each.rejected, each.reason)
            for each, new in zip(deliveries, self._keep(deliveries), strict=True)
        ]

    def sql(self, query: str, *, seconds: float | None = None) -> Iterator[pa.RecordBatch]:
        with self._spill.users_query():
            yield from super().sql(query, seconds=seconds)

    def damage(self) -> list[Damage]:
        return []

    def add_run(self, run: RunRecord, queries: Sequence[RunQuery]) -> None:
        rows = [
            (run.id, number, q.query_id, q.trace, _json(q.judgments), _json(q.metadata), q.error, _json(q.details))
            for number, q in enumerate(queries)
        ]
        record = table_of("runs", [(run.id, run.name, run.created_ns, _json(run.manifest))])
        if not self._publish(run.id, record, table_of("run_queries", rows)):
            raise InputError(f"the store already has a run with the id {run.id}")

    def add_learned(self, learned: Sequence[Learned]) -> None:
        now = time.time_ns()
        latest = {(each.trace, each.call, tuple(each.received)): each for each in learned}
        self._replace("learned", table_of("learned", [(*each, now + n) for n, each in enumerate(latest.values())]))

    def put_result(self, result: Result) -> None:
        row = (*storable(result.scope, result.kind, result.key), _json(result.body), result.created_ns, time.time_ns())
        self._replace("results", table_of("results", [row]))

    @abstractmethod
    def _keep(self, deliveries: Sequence[Delivery]) -> list[int]:
        """Make their spans durable, and say how many of each are new."""

    @abstractmethod
    def _publish(self, run: str, record: pa.Table, queries: pa.Table) -> bool:
        """False, with nothing written, if the run is there already."""

    @abstractmethod
    def _replace(self, table: str, rows: pa.Table) -> None:
        """Add rows in place of any with the same `schema.KEYS`."""

    @abstractmethod
    def check(self) -> None:
        """Raises Unavailable unless the store can do its work."""

    @abstractmethod
    def discard_run(self, run: str) -> None: ...

    @abstractmethod
    def delete_results(self, scope: str, kind: str) -> None: ...

    @abstractmethod
    def delete(self, deletion: Deletion) -> Removed: ...

    @abstractmethod
    def prune(self, retention: Retention) -> Removed: ...
