"""What a running collector's receivers share: the store, a bound on work in hand, and counts."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

from ranktrace._errors import InputError
from ranktrace_collector.decoding import MAX_BODY
from ranktrace_collector.owned import OwnedStore
from ranktrace_collector.spool import Intake
from ranktrace_collector.store import Receipt, Retention, Unavailable

MAX_REQUESTS = 256
MAX_HELD = MAX_BODY * 3 // 2
SPOOL_SECONDS = 0.5
PRUNE_SECONDS = 60.0

log = logging.getLogger("ranktrace.collector")


class Collector:
    def __init__(self, store: OwnedStore, retention: Retention | None = None) -> None:
        self.store, self._retention = store, retention
        self._intake = Intake(store, self._count)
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

    def count_request(self, transport: str, status: int) -> None:
        with self._lock:
            self.requests[transport, status] += 1

    def _count(self, receipt: Receipt) -> None:
        with self._lock:
            self.spans.update(stored=receipt.stored, duplicate=receipt.duplicates, rejected=receipt.rejected)

    def _warn(self, topic: str, message: str) -> None:
        """At most once a minute for each topic: a sender that keeps failing must not fill the log."""
        if time.monotonic() >= self._warned.get(topic, 0):
            self._warned[topic] = time.monotonic() + 60
            log.warning("%s", message)

    def take_spool(self) -> None:
        try:
            self._intake.take()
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
