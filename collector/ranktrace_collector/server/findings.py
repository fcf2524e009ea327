"""The findings that `/metrics` gives. They can take seconds, so a scrape gets the latest and asks for the next."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ranktrace.internal import InputError
from ranktrace_collector.store.interface import Store

DUTY = 0.05
"""The most of the time that is spent on them, however often they are scraped."""
WAIT_SECONDS = 0.5
"""How long a scrape waits for the work that it began, which is enough for a small store."""

log = logging.getLogger("ranktrace.collector")


class FindingLabels(NamedTuple):
    service: str
    pipeline: str
    check: str
    operator: str
    severity: str


@dataclass(frozen=True)
class FindingShares:
    searches: int = 0
    sampled: int = 0
    shares: Mapping[FindingLabels, float] = field(default_factory=dict)


Diagnose = Callable[[Store], FindingShares]


class LatestFindings:
    def __init__(self, store: Store, diagnose: Diagnose) -> None:
        self._store, self._diagnose = store, diagnose
        self._latest = 0.0, FindingShares()
        self._due = 0.0
        self._lock = threading.Lock()
        self._worker: threading.Thread | None = None

    def scrape(self) -> tuple[float, FindingShares]:
        """With the Unix time at which they were begun, which is 0 until the first are ready."""
        begun = None
        with self._lock:
            if not (self._worker and self._worker.is_alive()) and time.monotonic() >= self._due:
                begun = self._worker = threading.Thread(target=self._refresh, name="ranktrace-findings", daemon=True)
                begun.start()
        if begun:
            begun.join(WAIT_SECONDS)
        return self._latest

    def close(self) -> None:
        """The store must outlive the work."""
        if self._worker:
            self._worker.join()

    def _refresh(self) -> None:
        started, now = time.monotonic(), time.time()
        try:
            self._latest = now, self._diagnose(self._store)
        except Exception as error:
            log.warning(
                "the findings of /metrics are out of date: %s", error, exc_info=not isinstance(error, InputError)
            )
        self._due = started + (time.monotonic() - started) / DUTY
