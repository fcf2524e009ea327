"""Capture searches in your own tests.

with ranktrace.testing.capture() as searches:
    search("reset my password")
assert "doc-7" not in searches[0].operators["acl"].dropped
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ranktrace import _health, _settings
from ranktrace._capture import context
from ranktrace._lineage import Call, Feedback, Trace
from ranktrace._settings import Settings

__all__ = ["Operator", "Search", "capture"]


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
class Search:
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


@contextmanager
def capture() -> Iterator[list[Search]]:
    """Collect every search that ends inside the block, in any thread, and send none anywhere.

    The application's redaction applies and its sampling does not. An error inside ranktrace is raised, not logged.
    """
    searches: list[Search] = []
    restored = _settings.settings

    def submit(record: Trace | Feedback) -> None:
        if isinstance(record, Trace):
            _health.count("delivered")
            searches.append(_search(record))
            return
        for search in searches:
            if search.id == record.trace:
                search.feedback[record.document] = record.grade

    def intercept(settings: Settings) -> Settings:
        # An application that is first imported inside one test keeps its redaction for the next.
        nonlocal restored
        restored = outer(settings) if outer else settings
        return replace(settings, submit=submit, sample_rate=1.0)

    outer, was_strict = _settings.intercept, _health.strict
    if restored.submit is None:
        context.follow_threads()
    _settings.intercept, _health.strict = intercept, True
    _settings.settings = replace(restored, submit=submit, sample_rate=1.0)
    try:
        yield searches
    finally:
        _settings.intercept, _health.strict, _settings.settings = outer, was_strict, restored


def _search(trace: Trace) -> Search:
    return Search(
        id=trace.id,
        pipeline=trace.pipeline,
        query=trace.query,
        ranking=None if trace.ranking is None else list(trace.ranking.ids),
        operators={call.name: _operator(call) for call in trace.calls},
        complete=trace.complete,
        error=trace.root.error if trace.root else None,
    )


def _operator(call: Call) -> Operator:
    if call.output is None:
        return Operator(call.kind, None, None, None, call.text, call.error)
    ids, scores = list(call.output.ids), call.output.scores
    received = dict.fromkeys(id for ranking in call.received if ranking is not None for id in ranking.ids)
    dropped = list(filter((call.dropped or set()).__contains__, received)) if call.complete else None
    return Operator(call.kind, ids, list(scores) if scores else [None] * len(ids), dropped, call.text, call.error)
