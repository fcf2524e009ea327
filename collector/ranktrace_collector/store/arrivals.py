"""When the searches that a fast clock dated in the future arrived, so that retention can tell their age.

A trace's id holds its date, and the store finds it by that, so the date stays. For each future minute, `results` has
the time at which something of that minute last arrived.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

import pyarrow as pa

from ranktrace_collector.ingest.request import Delivery
from ranktrace_collector.store.arrow import future_ms, table_of, time_ms

MINUTE_MS = 60_000
_SCOPE, _KIND = "clock", "arrival"
_ROWS = f"scope = '{_SCOPE}' AND kind = '{_KIND}'"


def rows(deliveries: Sequence[Delivery]) -> pa.Table:
    dates: set[int] = set()
    for each in deliveries:
        dates.update(map(time_ms, {span.trace for span, _ in each.spans} | {note.trace for note in each.feedback}))
        dates.update(envelope.start_ns // 10**6 for _, envelope in each.staged)
        dates.update(report.time_ns // 10**6 for report in each.reports)
    now_ns, future = time.time_ns(), future_ms()
    minutes = {date // MINUTE_MS for date in dates if date > future}
    return table_of("results", [(_SCOPE, _KIND, str(minute), "{}", now_ns, now_ns) for minute in minutes])


def recent(arrived_ms: int) -> str:
    """A query for the future minutes of which something has arrived since this time."""
    return f"SELECT try_cast(key AS BIGINT) FROM results WHERE {_ROWS} AND created_ns // 1000000 >= {arrived_ms:d}"


def before(arrived_ms: int) -> str:
    """The rows of `results` for what last arrived before this time."""
    return f"{_ROWS} AND created_ns // 1000000 < {arrived_ms:d}"
