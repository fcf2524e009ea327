"""Callers only add to a queue. One thread encodes it and another sends, so that a slow collector stalls neither."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from ranktrace import _threads
from ranktrace._code.cells import CellDescriber
from ranktrace._code.describer import Describer
from ranktrace._export import signals
from ranktrace._export.sender import MAX_HELD, Batch, Outcome, Sender, joined
from ranktrace._export.spool import Spool
from ranktrace._export.wire import encode_request
from ranktrace._health import count, health, warn_once
from ranktrace._lineage import Feedback, HealthReport, Trace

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
    calls = (*record.calls, record.root) if record.root else record.calls
    size, characters = _PER_CALL * (len(calls) + 1), len(record.query or "")
    # Most inputs are an earlier output itself.
    lists = {id(call.output): call.output for call in calls}
    for call in calls:
        for ranking in call.received:
            lists[id(ranking)] = ranking
        if call.cut:
            lists[id(call.cut)] = call.cut
        for argument in call.wiring.arguments:
            size += _PER_ARGUMENT
            if argument.value:
                characters += len(argument.value)
        if call.text or call.error:
            characters += len(call.text or "") + len(call.error or "")
    for ranking in filter(None, lists.values()):
        size += _PER_CANDIDATE * len(ranking.ids) + "".join(ranking.ids).__sizeof__()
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


ENCODE_FROM, ENCODE_UPTO = 256 << 10, 4 << 20
"""As the queue weighs records. Encoding a few at a time holds the interpreter only briefly, and frees their objects
before the garbage collector has to visit them, in the caller's thread."""
BATCH_BYTES = 1 << 20
LINGER_SECONDS = 0.5
REPORT_SECONDS = 10.0
PATIENCE_AT_EXIT = 3
"""Failed attempts after which a process whose traces are all on disk stops waiting for the collector."""


@dataclass(eq=False)
class _Flush:
    upto: int
    """Its place in the queue: later searches are not waited for."""
    closing: bool
    delivered: bool = False
    done: bool = False


@dataclass(eq=False, repr=False)
class Exporter:
    """Starts no thread and touches no file until there is something to send."""

    service: str
    send: Callable[[bytes], Outcome]
    outbox: Spool | None
    local: bool
    """`send` only writes a file, so it is safe to call at exit."""
    queue_bytes: int
    overflow: Overflow
    exit_timeout: float
    store_spool: Path | None = None
    """The folder that `send` writes to, if it is local."""

    def __post_init__(self) -> None:
        share = max(self.queue_bytes // 8, 1)
        self._encode_from, self._encode_upto = min(ENCODE_FROM, share), min(ENCODE_UPTO, 4 * share)
        self._batch_bytes = min(BATCH_BYTES, share)
        self._closed = False
        self._described, self._described_in_cell = Describer(), CellDescriber()
        self.reset()

    def reset(self) -> None:
        """Start empty. A forked child does: what was queued is its parent's to deliver."""
        # Re-entrant, because a signal handler or a generator's finaliser may end a search at any moment.
        self._lock = threading.RLock()
        self._to_encode = threading.Condition(self._lock)
        self._to_send = threading.Condition(self._lock)
        """Flushes wait for it too."""
        self._queue = Queue(self.queue_bytes, self.overflow)
        self._sender = Sender(self.send, self.outbox)
        self._threads: set[str] = set()
        self._due = math.inf
        """When the oldest record that the sender does not yet have must leave."""
        self._encoding: list[Trace | Feedback] = []
        self._encoded: list[Batch] = []
        self._handed = 0
        """The place in the queue up to which the sender has had everything."""
        self._flushes: list[_Flush] = []
        self._losses_told = 0
        self._process = f"{os.getpid()}-{os.urandom(8).hex()}"
        self._baseline = self._reported = health()
        self._report_due = time.monotonic() + REPORT_SECONDS

    def submit(self, record: Trace | Feedback) -> None:
        if isinstance(record, Trace):
            record = self._described_in_cell(record)
        size = weigh(record)
        with self._lock:
            before = self._queue.size
            if dropped := self._queue.put(record, size):
                self._lose(dropped)
            if self._closed and not threading.main_thread().is_alive():
                self._leave_the_rest()  # From an exit handler that runs after ours: there is no later.
            elif self._due == math.inf:
                self._due = time.monotonic() + LINGER_SECONDS
                self._wake()
            elif before < self._encode_from <= self._queue.size or len(self._threads) < 2:
                self._wake()

    def flush(self, timeout: float, *, closing: bool = False) -> bool:
        with self._lock:
            if self._ended() or not (self._threads or self._queue or health() != self._reported):
                return self._nothing_lost()
            flush = _Flush(self._queue.added, closing)
            self._flushes.append(flush)
            self._sender.hurry()
            self._sender.look_again()
            try:
                self._wake()
                self._to_send.notify_all()
                self._to_send.wait_for(
                    lambda: flush.done or len(self._threads) < 2, min(timeout, threading.TIMEOUT_MAX)
                )
            finally:
                self._flushes.remove(flush)
            return self._nothing_lost() and flush.delivered

    def catch_up(self, timeout: float) -> None:
        """A flush that the application did not ask for, so its own next one still tells of any loss."""
        with self._lock:
            if self._queue or self._threads:
                told = self._losses_told
                self.flush(timeout)
                self._losses_told = min(told, self._losses_told)

    def close(self) -> None:
        """Deliver what can be within the time allowed, and leave the rest on disk."""
        try:
            self._last_flush()
        finally:  # Ctrl-C ends the wait and loses nothing.
            self._leave_the_rest()

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Close, and let no other thread's search return until the block, which ends the process, is left."""
        with contextlib.suppress(BaseException):  # Ctrl-C only ends the wait: the process is ending anyway.
            self._last_flush()
        with self._lock:
            self._leave_the_rest()
            yield

    def _last_flush(self) -> None:
        with self._lock:
            if not (self._queue or self._threads or health()["sampled_out"] > self._baseline["sampled_out"]):
                self._closed = True
        self.flush(self.exit_timeout, closing=True)

    def _leave_the_rest(self) -> None:
        with self._lock:
            # A thread may be stuck in a request. If that does arrive, the collector ignores the copy.
            stranded, chunks = self._sender.abandon() + joined(self._encoded), [self._encoding]
            while self._queue:
                chunks.append(self._queue.take(ENCODE_UPTO))
            self._sender, self._losses_told = Sender(self.send, self.outbox), 0
            self._encoding, self._encoded, self._due, self._handed = [], [], math.inf, self._queue.added
            reporting, self._closed = not self._closed, True
            for flush in self._flushes:
                flush.done = True
            self._to_encode.notify_all()
            self._to_send.notify_all()
        for batch in chain(stranded, chain.from_iterable(map(self._encode, filter(None, chunks)))):
            self._leave(batch)
        if reporting and (counts := health()) != self._reported:
            self._leave(Batch(self._report_body(counts)))

    def _leave(self, batch: Batch) -> None:
        sender = Sender(self.send, self.outbox)
        if self.local:
            sender.held.append(batch)
            sender.step()
        elif not sender.spool(batch) and (batch.searches or batch.feedback):
            warn_once("exit", "ranktrace is dropping traces that it could neither send in time nor keep on disk.")
            self._sender.lose(batch.searches, batch.feedback)

    def _nothing_lost(self) -> bool:
        told, self._losses_told = self._losses_told, self._sender.losses
        return told == self._losses_told

    def _lose(self, records: list[Trace | Feedback]) -> None:
        searches = sum(isinstance(record, Trace) for record in records)
        self._sender.lose(searches, len(records) - searches)

    def _ended(self) -> bool:
        return self._closed and not (
            self._queue or self._encoding or self._encoded or self._sender.held or self._flushes
        )

    def _wake(self) -> None:
        self._to_encode.notify()
        if len(self._threads) == 2:
            return
        for name, work in (
            ("ranktrace-export", (self._to_encode, self._encoding_due, self._pack)),
            ("ranktrace-send", (self._to_send, self._sending_due, self._step)),
        ):
            if name not in self._threads:
                self._threads.add(name)
                try:
                    _threads.start(name, self._run, name, *work)
                except RuntimeError:
                    # Out of threads, or the interpreter is ending. The queue keeps its records until `close`.
                    self._threads.remove(name)
                    count("export_failures")
                    return
        signals.watch()

    def _run(self, name: str, changed: threading.Condition, due: Callable[[], float], step: Callable[[], None]) -> None:
        while True:
            with self._lock:
                while not self._ended() and (seconds := due() - time.monotonic()) > 0:
                    changed.wait(min(seconds, REPORT_SECONDS))
                if self._ended():
                    self._threads.remove(name)
                    return
            try:
                step()
            except Exception as error:
                count("export_failures")
                warn_once(type(error), f"ranktrace's export thread met an error ({type(error).__name__}).")
                time.sleep(LINGER_SECONDS)

    def _encoding_due(self) -> float:
        """While the sender can place nothing, records stay in the queue, whose policy settles what is dropped."""
        if self._sender.full:
            return math.inf
        return 0.0 if self._queue.size >= self._encode_from or self._awaited() else self._due

    def _sending_due(self) -> float:
        return 0.0 if self._finished_flushes() else min(self._sender.due, self._report_due)

    def _awaited(self) -> bool:
        return any(flush.upto > self._handed for flush in self._flushes)

    def _finished_flushes(self) -> list[_Flush]:
        sender = self._sender
        given_up = sender.drained or (not sender.held and sender.failures >= PATIENCE_AT_EXIT)
        return [
            flush
            for flush in self._flushes
            if not flush.done and flush.upto <= self._handed and (sender.idle or (flush.closing and given_up))
        ]

    def _pack(self) -> None:
        """Encode some of the queue, and give the sender a batch if one is full or awaited."""
        with self._lock:
            sender, now = self._sender, time.monotonic()
            urgent = now >= self._due or self._awaited()
            self._encoding = records = self._queue.take(self._encode_upto)
            taken = self._queue.removed
        parts = self._encode(records) if records else []
        with self._lock:
            if sender is not self._sender:  # `close` has taken them over meanwhile.
                return
            self._encoding = []
            self._encoded += parts
            if not urgent and sum(len(part.body) for part in self._encoded) < self._batch_bytes:
                return
            batches = joined(self._encoded)
        if len(sender.held) >= MAX_HELD:
            batches = [batch for batch in batches if not sender.spool(batch)]
        with self._lock:
            if sender is self._sender:
                sender.held.extend(batches)
                self._encoded, self._handed = [], taken
                self._due = now + LINGER_SECONDS if self._queue else math.inf
                self._to_send.notify_all()

    def _step(self) -> None:
        sender = self._sender
        sender.step()
        with self._lock:
            self._to_encode.notify()
            finished = self._finished_flushes() if sender is self._sender else []
            for flush in finished:
                flush.delivered = sender.idle
        if not finished and time.monotonic() >= self._report_due:
            sender.look_again()
        if finished or time.monotonic() >= self._report_due:
            self._report(sender)
            with self._lock:
                for flush in finished:
                    flush.done = True
                self._to_send.notify_all()

    def _encode(self, records: list[Trace | Feedback]) -> list[Batch]:
        """One batch, or none if no record can be encoded."""
        try:
            described = [self._described(each) if isinstance(each, Trace) else each for each in records]
            body = encode_request(described, self.service)
        except Exception as error:
            if len(records) > 1:
                # A bad record need not cost its neighbours.
                return joined([batch for record in records for batch in self._encode([record])])
            count("export_failures")
            warn_once(("encode", type(error)), f"ranktrace could not encode a search ({type(error).__name__}).")
            self._lose(records)
            return []
        searches = [record for record in records if isinstance(record, Trace)]
        spans = sum(len(search.calls) + 1 for search in searches)
        return [Batch(body, len(searches), spans, len(records) - len(searches))]

    def _report(self, sender: Sender) -> None:
        """Totals, so a report that fails is made good by the next."""
        now, counts = time.monotonic(), health()
        self._report_due = now + REPORT_SECONDS
        if counts["dropped"] > self._baseline["dropped"]:
            warn_once("dropped", "ranktrace has dropped searches; ranktrace.health() has the counts.")
        if self._closed or counts == self._reported or now < sender.ready_at:
            return
        if sender.attempt(self._report_body(counts)).verdict in ("accepted", "invalid"):
            # A failure is itself counted, which alone is no reason to report again.
            self._reported = {**counts, "export_failures": health()["export_failures"]}

    def _report_body(self, counts: dict[str, int]) -> bytes:
        """Since this exporter began, because an earlier one has reported the rest, perhaps as another service."""
        own = {name: total - self._baseline.get(name, 0) for name, total in counts.items()}
        return encode_request([HealthReport(self._process, time.time_ns(), own)], self.service)
