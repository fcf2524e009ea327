"""Sharing queries out among callers, and trying failed ones again."""

from __future__ import annotations

import contextvars
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from ranktrace_evaluation.calling.answering import Caller
from ranktrace_evaluation.cases import Case
from ranktrace_evaluation.runs import JudgedQuery

_FIRST_WAIT = 0.1
_LONGEST_WAIT = 5.0
_LONGEST_ASKED_WAIT = 30.0
_ROUND_PER_CALLER = 64


def answers(
    cases: Sequence[Case],
    callers: Sequence[Caller],
    retries: int,
    earlier: Mapping[int, JudgedQuery],
    finished: Callable[[int, JudgedQuery], object],
) -> Generator[JudgedQuery, None, None]:
    """Every case's answer, in order. `finished` is told of each new one as soon as it is known.

    Concurrent calls are made in rounds, and none is in flight while the consumer scores and stores: that work would
    take the interpreter from them, and show in their latency.
    """
    size = 1 if len(callers) == 1 else _ROUND_PER_CALLER * len(callers)
    for start in range(0, len(cases), size):
        places = range(start, min(start + size, len(cases)))
        known = {place: earlier[place] for place in places if place in earlier}
        with closing(_round({at: cases[at] for at in places if at not in known}, callers, retries)) as fresh:
            for place, answer in fresh:
                finished(place, answer)
                known[place] = answer
        yield from (known[place] for place in places)


def _round(
    cases: Mapping[int, Case], callers: Sequence[Caller], retries: int
) -> Generator[tuple[int, JudgedQuery], None, None]:
    stopped = threading.Event()
    if len(callers) == 1:
        # In the caller's own thread, where its database connections and signal handlers work.
        yield from ((place, _answer(case, callers[0], retries, stopped)) for place, case in cases.items())
        return
    waiting = deque(cases.items())
    done: queue.SimpleQueue[tuple[int, JudgedQuery] | BaseException] = queue.SimpleQueue()

    def work(caller: Caller) -> None:
        try:
            for place, case in _taken(waiting):
                done.put((place, _answer(case, caller, retries, stopped)))
        except BaseException as error:
            done.put(error)

    try:
        # Daemons, and so not a pool: Ctrl-C must not wait for a call that hangs.
        for caller in callers:
            threading.Thread(target=contextvars.copy_context().run, args=(work, caller), daemon=True).start()
        for _ in cases:
            if isinstance(outcome := done.get(), BaseException):
                raise outcome
            yield outcome
    finally:
        stopped.set()
        waiting.clear()


def _taken(waiting: deque[tuple[int, Case]]) -> Iterator[tuple[int, Case]]:
    while True:
        try:
            yield waiting.popleft()
        except IndexError:
            return


def pause(tries: int, asked: float) -> float:
    """The seconds to wait after this many tries, when the service asked for `asked`."""
    return max(min(_FIRST_WAIT * 2.0 ** (tries - 1), _LONGEST_WAIT), min(asked, _LONGEST_ASKED_WAIT))


def _answer(case: Case, caller: Caller, retries: int, stopped: threading.Event) -> JudgedQuery:
    began = last = time.perf_counter()
    attempt, tries = caller(case), 1
    while attempt.transient and tries <= retries:
        if stopped.wait(pause(tries, attempt.wait)):
            break
        last = time.perf_counter()
        attempt, tries = caller(case), tries + 1
    if tries == 1:
        return attempt.query
    return replace(attempt.query, attempts=tries, timing_ms={**attempt.query.timing_ms, "retry": (last - began) * 1000})
