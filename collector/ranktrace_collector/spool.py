"""Taking in the files that the SDK leaves beside the store."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from ranktrace._errors import InputError
from ranktrace._spool import SUFFIX
from ranktrace_collector.decoding import Delivery, decode_request
from ranktrace_collector.owned import OwnedStore
from ranktrace_collector.store import Receipt

SET_ASIDE = ".rejected"
_COMMIT_BYTES = 16 << 20

log = logging.getLogger("ranktrace.collector")


class Intake:
    """A file is deleted only after its commit. One that outlives a crash comes again as duplicates."""

    def __init__(self, store: OwnedStore, count: Callable[[Receipt], None] = lambda receipt: None) -> None:
        self._store, self._count = store, count
        self._lock = threading.Lock()

    def take(self) -> None:
        """On return, every file that was finished before the call is in the store or set aside."""
        if self._store.read_only or self._store.spool is None:
            return
        with self._lock:
            group: dict[Path, Delivery] = {}
            size = 0
            for path in sorted(self._store.spool.glob(f"*{SUFFIX}")):
                try:
                    body = path.read_bytes()
                    group[path] = decode_request(body)
                except FileNotFoundError:
                    continue
                except (InputError, OSError) as error:
                    _set_aside(path, str(error))
                    continue
                if (size := size + len(body)) >= _COMMIT_BYTES:
                    self._commit(group)
                    group, size = {}, 0
            if group:
                self._commit(group)

    def _commit(self, group: dict[Path, Delivery]) -> None:
        for path, receipt in zip(group, self._store.commit(list(group.values())), strict=True):
            self._count(receipt)
            if receipt.rejected:
                _set_aside(path, f"{receipt.rejected} of its spans were rejected: {receipt.reason}")
                continue
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                log.warning("cannot delete %s, so it will be read again: %s", path, error.strerror)


def _set_aside(path: Path, reason: str) -> None:
    kept = path.with_name(path.name + SET_ASIDE)
    while kept.exists():
        kept = kept.with_name(kept.name + SET_ASIDE)
    try:
        path.rename(kept)
        log.warning("set aside %s: %s", kept, reason)
    except OSError as error:
        log.warning("cannot take in %s (%s) or set it aside (%s)", path, reason, error.strerror)
