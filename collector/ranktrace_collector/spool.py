"""Taking in the files that the SDK leaves beside the store."""

from __future__ import annotations

import logging
import stat
import threading
from collections.abc import Callable
from pathlib import Path

from ranktrace._errors import InputError
from ranktrace._spool import SUFFIX
from ranktrace_collector.decoding import MAX_SAVED, Delivery, decode_request
from ranktrace_collector.owned import OwnedStore
from ranktrace_collector.store import Receipt

SET_ASIDE = ".rejected"
_COMMIT_BYTES = 16 << 20
_PART_BYTES = 4 << 20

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
                    length = _checked_size(path)
                    group[path] = decode_request(path.read_bytes())
                except FileNotFoundError:
                    continue
                except (InputError, OSError, MemoryError) as error:
                    _set_aside(path, str(error) or "it does not fit in memory")
                    continue
                if length > _COMMIT_BYTES:
                    self._commit_early(group[path])
                if (size := size + length) >= _COMMIT_BYTES:
                    self._commit(group)
                    group, size = {}, 0
            if group:
                self._commit(group)

    def _commit_early(self, delivery: Delivery) -> None:
        """Take the searches out of a large file in parts. As one commit it could fail, and hold up every later file."""
        part, size = Delivery(), 0
        for span in delivery.spans:
            part.spans.append(span)
            if (size := size + span[1].size) >= _PART_BYTES:
                self._count(*self._store.commit([part]))
                part, size = Delivery(), 0
        delivery.spans = part.spans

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


def _checked_size(path: Path) -> int:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError("it is not a regular file")
    if status.st_size > MAX_SAVED:
        raise InputError(f"a spool file may hold {MAX_SAVED >> 20} MiB")
    return status.st_size


def _set_aside(path: Path, reason: str) -> None:
    kept = path.with_name(path.name + SET_ASIDE)
    while kept.exists():
        kept = kept.with_name(kept.name + SET_ASIDE)
    try:
        path.rename(kept)
        log.warning("set aside %s: %s", kept, reason)
    except OSError as error:
        log.warning("cannot take in %s (%s) or set it aside (%s)", path, reason, error.strerror)
