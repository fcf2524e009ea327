"""Searches that have ended, and wait for the lanes of a hybrid request before they are sent."""

from __future__ import annotations

import contextvars
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple, TypeVar

from ranktrace import _health, _threads
from ranktrace._lineage import MAX_CALLS, PIPELINE, Argument, Call, Input, Trace

Inside = Future[Trace | None]
"""What went on inside one call, as a search of its own. None if that could not be seen."""
_MOST_AT_ONCE, _MOST_SECONDS = 4, 10.0
_RELEASING_SECONDS = 1.0
_Edge = TypeVar("_Edge", Input, Argument)


class _Held(NamedTuple):
    trace: Trace
    insides: Sequence[tuple[int, Inside]]
    submit: Callable[[Trace], object]


watchers: list[Callable[[], None]] = []
"""Each is told that the process has a search to lose."""
_held: dict[str, _Held] = {}
_running: set[Inside] = set()
_releasing: set[object] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_held.clear)
    os.register_at_fork(after_in_child=_running.clear)
    os.register_at_fork(after_in_child=_releasing.clear)


def reserve() -> Inside | None:
    """None while several are under way, so that a slow engine is not given yet more to do."""
    if len(_running) >= _MOST_AT_ONCE:
        return None
    _running.add(inside := Inside())
    inside.add_done_callback(_running.discard)
    return inside


def hold(trace: Trace, insides: Sequence[tuple[int, Inside]], submit: Callable[[Trace], object]) -> None:
    """Submit the trace once the insides of the calls at these positions are known, or have taken too long."""
    _held[trace.id] = _Held(trace, insides, submit)
    for watch in watchers:
        watch()

    def release_in_time() -> None:
        wait([inside for _, inside in insides], _MOST_SECONDS)
        _release(trace.id)

    try:
        in_background("ranktrace-held", release_in_time)
    except RuntimeError:  # Out of threads, or the interpreter is ending.
        _release(trace.id)


def in_background(name: str, work: Callable[[], None]) -> None:
    """In a thread that is no part of the current search."""
    contextvars.Context().run(_threads.start, name, work)


def release_all(timeout: float = 0.0) -> None:
    """Those that still wait after `timeout` seconds are submitted as they are."""
    waiting, deadline = list(_held), time.monotonic() + timeout + _RELEASING_SECONDS
    if waiting and timeout:
        wait([inside for held in list(_held.values()) for _, inside in held.insides], timeout)
    for trace_id in waiting:
        _release(trace_id)
    while _releasing and time.monotonic() < deadline:  # Another thread got there first.
        time.sleep(0.001)


def _release(trace_id: str) -> None:
    _releasing.add(mark := object())
    try:
        if (held := _held.pop(trace_id, None)) is None:
            return
        trace = held.trace
        for position, inside in sorted(held.insides, key=lambda pair: -pair[0]):
            found = inside.result() if inside.done() and position != PIPELINE else None
            if found is not None and len(trace.calls) + len(found.calls) < MAX_CALLS:
                trace = _nested(trace, position, found)
        held.submit(trace)
    except Exception as error:
        _health.count("dropped")
        _health.capture_failed(error)
    finally:
        _releasing.discard(mark)


def _nested(trace: Trace, at: int, inside: Trace) -> Trace:
    """The trace with the calls of `inside` within its call at that position."""
    assert trace.root is not None and inside.root is not None
    outer, added = trace.calls[at], len(inside.calls)

    def later(position: int) -> int:
        return position + added if position >= at else position

    def within(position: int) -> int:
        return at + (added if position == PIPELINE else position)

    def around(call: Call) -> Call:
        return _renumbered(call, later, call.wiring.after + added * (call.wiring.after > at))

    # They were searched after the request had ended. Only their lengths say anything of it.
    nested = [
        _renumbered(call, within, at + call.wiring.after)._replace(
            start_ns=max(outer.start_ns, outer.end_ns - (call.end_ns - call.start_ns)),
            end_ns=outer.end_ns,
            parent_span_id=outer.span_id,
        )
        for call in inside.calls
    ]
    result = Input("return", "same", (at + added - 1,), outer.wiring.shape)
    outer = around(outer)
    outer = outer._replace(wiring=outer.wiring._replace(result=result))
    origins = trace.subject.operators
    return trace._replace(
        root=around(trace.root),
        calls=(*map(around, trace.calls[:at]), *nested, outer, *map(around, trace.calls[at + 1 :])),
        expected=trace.expected + added,
        documents={**(inside.documents or {}), **(trace.documents or {})} or None,
        subject=trace.subject._replace(operators=[*origins[:at], *inside.subject.operators, *origins[at:]]),
    )


def _renumbered(call: Call, new: Callable[[int], int], after: int) -> Call:
    def moved(edge: _Edge) -> _Edge:
        return edge._replace(sources=tuple(each if each == PIPELINE else new(each) for each in edge.sources))

    wiring = call.wiring._replace(
        parent=new(call.wiring.parent),
        after=after,
        inputs=tuple(map(moved, call.wiring.inputs)),
        arguments=tuple(map(moved, call.wiring.arguments)),
        result=call.wiring.result and moved(call.wiring.result),
    )
    return call._replace(position=new(call.position), wiring=wiring)
