"""Writing a run to the store: traces in batches, then the run itself, or else nothing."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ranktrace.internal import InputError, encode_request
from ranktrace_collector import Location, RunQuery, RunRecord, located, open_store
from ranktrace_evaluation.acceptances import Acceptance, acceptances
from ranktrace_evaluation.runs import JudgedQuery, to_row

_BATCH_TRACES = 1_000
_BATCH_BYTES = 16_000_000
"""Each batch costs an opening of the store and a checkpoint."""


class RunWriter:
    """Holds the store only while it writes, so that other commands can use it while users' code runs.

    With `overlap`, a batch is written while the next is made. That would disturb the timing of a callable.
    """

    def __init__(self, db: Location, *, overlap: bool = False) -> None:
        # Resolved now, since the callable may change the working folder.
        self.place = located(db)
        self.run = secrets.token_hex(6)
        self.accepted: frozenset[Acceptance] = frozenset()
        self._rows: list[RunQuery] = []
        self._traces: list[bytes] = []
        """A request each. Protobuf reads them, end to end, as one."""
        self._bytes = 0
        self._unpublished = False
        self._thread = ThreadPoolExecutor(1, "ranktrace-writer") if overlap else None
        self._writing: Future[None] | None = None

    def __enter__(self) -> RunWriter:
        # A store that cannot be opened should be found out before the queries are run, not after.
        with open_store(self.place, create=True) as store:
            self.accepted = acceptances(store)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._thread:
            self._thread.shutdown()
        if self._unpublished:
            # The first error is the one to report, and an unpublished run's traces are in no listing anyway.
            with contextlib.suppress(Exception), open_store(self.place) as store:
                if all(run.id != self.run for run in store.runs()):
                    store.discard_run(self.run)

    def discard(self, run: str) -> None:
        """Delete whatever an interrupted process stored of a run."""
        with open_store(self.place) as store:
            store.discard_run(run)

    def add(self, query: JudgedQuery) -> None:
        self._rows.append(to_row(query))
        self.add_trace(query)

    def add_trace(self, query: JudgedQuery) -> None:
        """For a query whose row is given to `publish`."""
        if query.trace is not None:
            self._traces.append(encode_request([query.trace]))
            self._bytes += len(self._traces[-1])
        if len(self._traces) >= _BATCH_TRACES or self._bytes >= _BATCH_BYTES:
            batch = self._batch()
            if self._thread:
                self._writing = self._thread.submit(self._write, batch)
            else:
                self._write(batch)

    def publish(self, name: str, manifest: Mapping[str, Any], rows: Iterable[RunQuery] = ()) -> None:
        self._rows += rows
        self._write(self._batch(), RunRecord(self.run, name, time.time_ns(), manifest))
        self._unpublished = False

    def _batch(self) -> bytes:
        """The traces that await writing, once the last batch is in the store."""
        body = b"".join(self._traces)
        self._traces, self._bytes, self._unpublished = [], 0, True
        if self._writing:
            self._writing.result()
        return body

    def _write(self, batch: bytes, record: RunRecord | None = None) -> None:
        with open_store(self.place) as store:
            if batch and (receipt := store.ingest(batch)).rejected:
                raise InputError(f"the store refused {receipt.rejected} of the run's spans: {receipt.reason}")
            if record is not None:
                store.add_run(record, self._rows)
