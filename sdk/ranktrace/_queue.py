"""The queue between the caller and the export thread: bounded in bytes, and of whole records only."""

from __future__ import annotations

from collections import deque
from typing import Any, Literal

from ranktrace._lineage import Feedback, Trace

Overflow = Literal["drop_newest", "drop_oldest"]

# CPython's sizes, rounded up.
_PER_CALL = 1024
_PER_ARGUMENT = 256
_PER_CANDIDATE = 128
"""Two list slots, a float and a string's header."""
_PER_CHARACTER = 4


def weigh(record: Trace | Feedback) -> int:
    """An upper bound on the memory that a record keeps alive."""
    if isinstance(record, Feedback):
        return _PER_CALL + _PER_CHARACTER * len(record.document)
    size, characters = _PER_CALL, len(record.query or "")
    # Most inputs are an earlier output itself.
    lists: dict[int, list[str]] = {}
    for call in (*record.calls, record.root) if record.root else record.calls:
        size += _PER_CALL
        for ranking in (call.output, call.cut, *call.received):
            if ranking is not None:
                lists[id(ranking)] = ranking.ids
        for argument in call.wiring.arguments:
            size += _PER_ARGUMENT
            characters += len(argument.value or "")
        if call.text or call.error:
            characters += len(call.text or "") + len(call.error or "")
    for ids in lists.values():
        size += _PER_CANDIDATE * len(ids) + "".join(ids).__sizeof__()
    if record.labels:
        size += _weigh_json(record.labels)
    if record.documents:
        size += _weigh_json(record.documents)
    return size + _PER_CHARACTER * characters


def _weigh_json(value: Any) -> int:
    if isinstance(value, str):
        return 32 + value.__sizeof__()
    if isinstance(value, list | tuple):
        return 96 + sum(map(_weigh_json, value))
    if hasattr(value, "items"):
        return 256 + sum(map(_weigh_json, value)) + sum(map(_weigh_json, value.values()))
    return 96


class Queue:
    """Its user holds a lock."""

    def __init__(self, capacity: int, overflow: Overflow) -> None:
        self.capacity = capacity
        self.size = 0
        self.added = 0
        """How many records have ever entered."""
        self._overflow = overflow
        self._entries: deque[tuple[Trace | Feedback, int]] = deque()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def removed(self) -> int:
        return self.added - len(self._entries)

    def put(self, record: Trace | Feedback, size: int) -> list[Trace | Feedback]:
        """Returns what had to be dropped."""
        excess = self.size + size - self.capacity
        if excess > 0 and (self._overflow == "drop_newest" or size > self.capacity):
            return [record]
        dropped = self.take(excess) if excess > 0 else []
        self._entries.append((record, size))
        self.size += size
        self.added += 1
        return dropped

    def take(self, at_least: int) -> list[Trace | Feedback]:
        """The oldest records, until they weigh that much."""
        records = []
        while self._entries and at_least > 0:
            record, size = self._entries.popleft()
            records.append(record)
            self.size -= size
            at_least -= size
        return records
