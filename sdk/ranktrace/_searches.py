"""A recorded search as users are given it, and the last one that a caller made."""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from ranktrace._display import Displayable, with_record
from ranktrace._errors import InputError
from ranktrace._lineage import Call, Feedback, Trace, build


@dataclass(frozen=True)
class Operator:
    """One call of an operator, as recorded."""

    kind: str
    output: list[str] | None
    """Ids by rank. None if the call failed, returned text, or returned something unreadable."""
    scores: list[float | None] | None
    dropped: list[str] | None
    """Ids that it received and did not return. None unless its lists are known in full."""
    text: str | None
    error: str | None


@dataclass(frozen=True)
class Search(Displayable):
    """One search, as recorded: after redaction."""

    id: str
    pipeline: str
    query: str | None
    ranking: list[str] | None
    operators: Mapping[str, Operator]
    """By name, in the order they finished. A second call is `name#2`."""
    complete: bool
    error: str | None
    feedback: dict[str, float] = field(default_factory=dict)
    """The latest grade given to each document; 1 for a click."""


class _Ended(NamedTuple):
    trace: Trace | None
    """None if it was not recorded."""
    feedback: dict[str, float]
    callers: tuple[int, ...]
    thread: int


_REMEMBERED, _MOST_CALLERS = 32, 8
_ended: OrderedDict[tuple[int, ...], _Ended] = OrderedDict()
"""Each caller's last search, the latest last."""
_callers: ContextVar[tuple[int, ...]] = ContextVar("ranktrace_callers", default=())
"""The threads and tasks that have searched in this context. Each was started by the one before it."""


def note_search(trace: Trace | None) -> None:
    """None is for a search that is not recorded, so that an earlier one is not taken for it."""
    if trace is None and not _ended:
        return
    callers, thread = _callers.get(), threading.get_ident()
    caller = _task_id() or thread
    if not callers or callers[-1] != caller:
        _callers.set(callers := (*callers[1 - _MOST_CALLERS :], caller))
    _ended.pop(callers, None)
    # Without its last field, the subject, it keeps none of the application's objects alive.
    _ended[callers] = build(_Ended, (trace and build(Trace, (*trace[:-1], None)), {}, callers, thread))
    if len(_ended) > _REMEMBERED:
        _ended.popitem(last=False)


def _task_id() -> int | None:
    asyncio = sys.modules.get("asyncio.tasks")  # Slow to import, and no task runs without it.
    try:
        return None if asyncio is None or (task := asyncio.current_task()) is None else id(task)
    except (RuntimeError, AttributeError):  # No loop is running, or another thread is still importing it.
        return None


def note_feedback(feedback: Feedback) -> None:
    for each in list(_ended.values()):
        if each.trace is not None and each.trace.id == feedback.trace:
            each.feedback[feedback.document] = feedback.grade


def last_search() -> Search:
    """The caller's last search, or if it has made none, the process's. It needs no store and no flush.

    The caller is this thread or task, with the tasks that it has started. The main thread counts every other thread's
    searches as its own, since it may have handed them to a pool or a server.
    """
    callers, main = _callers.get(), threading.main_thread().ident
    on_main, ended = threading.get_ident() == main, list(_ended.values())
    if not ended:
        raise InputError("no search has been recorded. Call `ranktrace.configure()`, and then your pipeline.")
    own = (e for e in reversed(ended) if not callers or callers[-1] in e.callers or (on_main and e.thread != main))
    if (last := next(own, None)) is None:
        raise InputError(f"{_REMEMBERED} other threads or tasks have searched since this one, so its search is gone.")
    if last.trace is None:
        raise InputError(
            "the last search was not recorded. Call `ranktrace.configure()` with no `sample_rate`, and search again."
        )
    search = search_of(last.trace)
    search.feedback.update(last.feedback)
    return search


def search_of(trace: Trace) -> Search:
    search = Search(
        id=trace.id,
        pipeline=trace.pipeline,
        query=trace.query,
        ranking=None if trace.ranking is None else list(trace.ranking.ids),
        operators={call.name: _operator(call) for call in trace.calls},
        complete=trace.complete,
        error=trace.root.error if trace.root else None,
    )
    return with_record(search, trace._replace(subject=None))


def _operator(call: Call) -> Operator:
    if call.output is None:
        return Operator(call.kind, None, None, None, call.text, call.error)
    ids, scores = list(call.output.ids), call.output.scores
    received = dict.fromkeys(id for ranking in call.received if ranking is not None for id in ranking.ids)
    dropped = list(filter((call.dropped or set()).__contains__, received)) if call.complete else None
    return Operator(call.kind, ids, list(scores) if scores else [None] * len(ids), dropped, call.text, call.error)
