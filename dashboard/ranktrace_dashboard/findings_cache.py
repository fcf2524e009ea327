"""Findings that are kept from one request to the next, since those of a large store take seconds."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from cachetools import LRUCache

from ranktrace_collector import Selection, Store
from ranktrace_evaluation.acceptances import acceptances
from ranktrace_evaluation.findings.diagnose import findings_of, summed_up
from ranktrace_evaluation.findings.model import Findings, arranged

FEW = 500
"""The findings of no more searches than this are never out of date."""
GROWTH = 0.25
"""Nor are any shown once the searches have grown by this share."""
RENEW_SECONDS = 40.0
"""Older findings are worked out again after the page is sent, so that a page which is watched never waits."""
STALE_SECONDS = 90.0
"""A page waits rather than show older ones, if searches have arrived since."""
_LATE_MS = 60_000


@dataclass(frozen=True)
class _Kept:
    findings: Findings
    begun: float
    selection: Selection
    searches: int
    settled: Selection
    """The part of `selection` where late arrivals are unlikely to hide a deletion."""
    settled_searches: int


class FindingsCache:
    def __init__(self, size: int) -> None:
        self._kept: LRUCache[Hashable, _Kept] = LRUCache(size)
        self._lock = threading.Lock()
        # One at a time: each holds a sample in memory, and competes with ingest.
        self._working = threading.Lock()

    def get(self, key: Hashable, store: Store, selection: Selection, renew_later: Callable[[], None]) -> Findings:
        """`key` stays the same while the window of `selection` moves on. An acceptance shows at once."""
        found = self._latest(key, store, selection, renew_later)
        return summed_up(found.n, found.sampled, arranged(found.findings, acceptances(store)))

    def _latest(self, key: Hashable, store: Store, selection: Selection, renew_later: Callable[[], None]) -> Findings:
        asked = time.monotonic()
        if (kept := self._find(key)) and _holds(kept, store):
            if asked - kept.begun > RENEW_SECONDS and selection.run is None:
                renew_later()
            return kept.findings
        with self._working:
            # Another request may have done the work while this one waited.
            if (newer := self._find(key)) and newer is not kept and (newer.begun >= asked or _holds(newer, store)):
                return newer.findings
            return self._work_out(key, store, selection)

    def renew(self, key: Hashable, store: Store, selection: Selection) -> None:
        """Unless other findings are being worked out; a later request will ask again."""
        if self._working.acquire(blocking=False):
            try:
                if (kept := self._find(key)) and time.monotonic() - kept.begun > RENEW_SECONDS:
                    self._work_out(key, store, selection)
            finally:
                self._working.release()

    def _find(self, key: Hashable) -> _Kept | None:
        with self._lock:
            return self._kept.get(key)

    def _work_out(self, key: Hashable, store: Store, selection: Selection) -> Findings:
        # Counted first, so that whatever happens during the work shows as a difference.
        begun, settled = time.monotonic(), replace(selection, until_ms=time.time_ns() // 10**6 - _LATE_MS)
        counts = _count(store, selection), settled, _count(store, settled)
        kept = _Kept(findings_of(store, selection), begun, selection, *counts)
        with self._lock:
            self._kept[key] = kept
        return kept.findings


def _holds(kept: _Kept, store: Store) -> bool:
    arrived = _count(store, kept.selection) - kept.searches
    recent = time.monotonic() - kept.begun <= STALE_SECONDS
    if arrived and not (recent and kept.searches > FEW and 0 < arrived < GROWTH * kept.searches):
        return False
    linked = tuple({trace for each in kept.findings.findings for trace in each.traces})
    if linked and _count(store, Selection(ids=linked)) < len(linked):
        return False
    return _count(store, kept.settled) >= kept.settled_searches


def _count(store: Store, selection: Selection) -> int:
    return store.summaries(selection, 0)[0]
