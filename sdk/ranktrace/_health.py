"""This process's running counts of what was recorded, delivered and lost."""

from __future__ import annotations

import logging
import os
import threading

logger = logging.getLogger("ranktrace")

COUNTS = (
    *("recorded", "sampled_out", "delivered", "dropped", "spooled", "rejected_spans", "feedback_dropped"),
    *("capture_failures", "export_failures", "redaction_failures", "outside_trace", "lanes_mismatched"),
)

strict = False
"""While `ranktrace.testing` captures, internal errors are raised."""

# Re-entrant, because a generator's finaliser may run a search at any moment. No call is made while it is held: Python
# runs signal handlers at calls, and one that ends the process waits for threads that count.
_lock = threading.RLock()
_counts = dict.fromkeys(COUNTS, 0)
_warned: set[object] = set()
_MOST_WARNINGS = 1_000
"""Causes include operators' names, which an application may make anew for each search."""


def count(name: str, n: int = 1) -> None:
    with _lock:
        _counts[name] += n


def health() -> dict[str, int]:
    """This process's counts since it started.

    Every search is `recorded` or `sampled_out`. Every recorded search is in the end `delivered` or `dropped`; until
    then it is in the queue, or on disk for a collector that is away.
    """
    with _lock:
        return {**_counts}


def capture_failed(error: BaseException) -> None:
    """Note an error inside ranktrace. Its message may quote the application's data, so only its type is logged."""
    count("capture_failures")
    if strict:
        raise error
    name = type(error).__name__
    warn_once(("capture", name), f"ranktrace could not record part of a search ({name}); the search is unaffected.")


def warn_once(cause: object, message: str) -> None:
    if cause not in _warned and len(_warned) < _MOST_WARNINGS:
        _warned.add(cause)
        logger.warning("%s", message)


def _forget() -> None:
    """A forked child reports for itself, and must not inherit a lock that another thread held."""
    global _lock, _counts
    _lock, _counts = threading.RLock(), dict.fromkeys(COUNTS, 0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
