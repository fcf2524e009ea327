"""Spans that make a trace only with others: those of other instrumentation, and parts of a search across services.

They are kept as they came, redacted. When one is added to a file, the traces that it changes are written to `spans`
anew. Segments make the same traces when they are read.
"""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ranktrace.internal import PIPELINE, Trace, encode_call
from ranktrace_collector.ingest import imported_spans
from ranktrace_collector.ingest.cross_service import Span, joined
from ranktrace_collector.ingest.imported_spans import ImportedSpan
from ranktrace_collector.ingest.imported_traces import searches
from ranktrace_collector.ingest.lineage import WireError, decode_lineage, decode_wiring
from ranktrace_collector.ingest.request import Delivery, Envelope, Staged
from ranktrace_collector.store.arrow import table_of
from ranktrace_collector.store.database import Cursor, insert
from ranktrace_collector.store.interface import uncollected
from ranktrace_collector.store.schema import ANY_OF, among

NEAR_NS = 600 * 10**9
"""How far apart in time the spans of a search are looked for, beyond the span around them."""

Write = Callable[[Delivery], object]


class Made(NamedTuple):
    """A search that staged spans make."""

    spans: list[Span]
    imported: Trace | None = None
    """None for one across services."""


@uncollected()
def stage(cursor: Cursor, deliveries: Sequence[Delivery], write: Write, *, imported: bool) -> list[int]:
    """How many spans of each delivery are new. `imported` says that the store may hold other instrumentation's."""
    # One of our own searches may turn out to be one that other instrumentation has reported.
    roots = [pair for each in deliveries if imported for pair in each.spans if pair[0].position == PIPELINE]
    ours = [envelope for _, envelope in roots]
    asked = [
        (span.query, envelope.start_ns, envelope.end_ns) for span, envelope in roots if not envelope.parent_span_id
    ]
    everything = [span for each in deliveries for span in each.staged]
    envelopes = [*ours, *(span.envelope for span in everything if imported or not span.plain)]
    if not envelopes:
        return [0] * len(deliveries)
    stored = _load(cursor, envelopes)
    seen = {span.key for span in stored}
    wanted = {span.envelope.otel_trace_id for span in (*stored, *everything) if span.imported}
    fresh, counts = [], [0] * len(deliveries)
    for number, delivery in enumerate(deliveries):
        for span in delivery.staged:
            # An application's other spans are kept only to link those of a search.
            if span.key not in seen and (span.envelope.otel_trace_id in wanted or not span.plain):
                seen.add(span.key)
                fresh.append(span)
                counts[number] += not span.plain
    if fresh:
        insert(cursor, "staged", table_of("staged", list(map(to_row, fresh))))
    parts, across = _join_parts(stored, fresh)
    _replace(cursor, parts, [span for search in across for span in search], write)
    if touched := wanted.intersection(each.otel_trace_id for each in (*ours, *(span.envelope for span in fresh))):
        before = {trace.id: trace for trace in _searches(touched, stored)}
        after = not_recorded(cursor, _searches(touched, [*stored, *fresh]))
        traces = [trace for trace in after if before.get(trace.id) != trace]
        _replace(
            cursor,
            before.keys() - {trace.id for trace in after},
            [span for trace in traces for span in _spans(trace)],
            write,
        )
        asked += questions(traces)
    _replace(cursor, unlinked_doubles(cursor, asked), [], write)
    return counts


def to_row(span: Staged) -> dict[str, Any]:
    if isinstance(span.content, bytes):
        return span.envelope._asdict() | {"lineage": span.content, "piece": None}
    text = imported_spans.to_json(span.content)
    return span.envelope._asdict() | {"size": len(text), "lineage": None, "piece": text}


def read(cursor: Cursor, query: str, *parameters: str) -> list[Staged]:
    """The spans that a query for rows of `staged` gives."""
    query = f"SELECT lineage, piece, {', '.join(Envelope._fields)} FROM ({query})"
    rows = cursor.execute(query, parameters).fetchall()
    return [Staged(lineage or imported_spans.from_json(text), Envelope(*rest)) for lineage, text, *rest in rows]


def made_of(spans: list[Staged]) -> list[Made]:
    """Given all the spans of some OpenTelemetry traces: the searches across services, and the imported ones."""
    imported = _searches({span.envelope.otel_trace_id for span in spans}, spans)
    made = [*map(Made, _join_parts([], spans)[1]), *(Made(_spans(trace), trace) for trace in imported)]
    return [search for search in made if search.spans]


def not_recorded(cursor: Cursor, imported: list[Trace]) -> list[Trace]:
    """Those that are not one of the SDK's own searches in the same OpenTelemetry trace."""
    if not (times := [time for trace in imported if trace.root for time in (trace.root.start_ns, trace.root.end_ns)]):
        return []
    rows = cursor.execute(
        f"""SELECT otel_trace_id, wiring, span_id, start_ns, end_ns FROM spans
        WHERE time_ms BETWEEN {(min(times) - NEAR_NS) // 10**6} AND {(max(times) + NEAR_NS) // 10**6}
            AND position = -1 AND otel_trace_id IN {ANY_OF}""",
        [json.dumps([trace.otel_trace_id for trace in imported])],
    ).fetchall()
    ours = defaultdict(list)
    for otel_trace_id, wiring, span_id, start, end in rows:
        if "imported" not in decode_wiring(wiring).flags:
            ours[otel_trace_id].append((span_id, start, end))
    return [trace for trace in imported if not _recorded(trace, ours[trace.otel_trace_id])]


def questions(traces: Iterable[Trace]) -> list[tuple[str | None, int, int]]:
    """What `unlinked_doubles` takes."""
    return [(trace.query, trace.root.start_ns, trace.root.end_ns) for trace in traces if trace.root]


def _extent(envelopes: Iterable[Envelope]) -> tuple[int, int]:
    times = [time for envelope in envelopes for time in (envelope.start_ns, envelope.end_ns)]
    return min(times), max(times)


def _load(cursor: Cursor, envelopes: Sequence[Envelope]) -> list[Staged]:
    """The time range lets zone maps skip most of the table. A long span that it finds widens it, once."""
    ids = json.dumps(list({envelope.otel_trace_id for envelope in envelopes}))
    found: list[Staged] = []
    start, end = _extent(envelopes)
    for _ in range(2):
        low, high = start - NEAR_NS, end + NEAR_NS
        query = f"FROM staged WHERE end_ns >= {low} AND start_ns <= {high} AND otel_trace_id IN {ANY_OF}"
        found = read(cursor, query, ids)
        start, end = _extent([*envelopes, *(span.envelope for span in found)])
        if low <= start and end <= high:
            break
    return found


def _replace(cursor: Cursor, stale: set[str], spans: list[Span], write: Write) -> None:
    if stale := stale.union(span.trace for span, _ in spans):
        cursor.execute(f"DELETE FROM spans WHERE {among(stale)}")
    if spans:
        write(Delivery(spans))


def _spans(trace: Trace) -> list[Span]:
    """Those that pass the checks of a span that the SDK sends."""
    spans = []
    for call in filter(None, (*trace.calls, trace.root)):
        packed, own = encode_call(trace, call), (call.span_id, call.parent_span_id, call.start_ns, call.end_ns)
        with contextlib.suppress(WireError):
            spans.append((decode_lineage(packed), Envelope(trace.service, trace.otel_trace_id, *own, len(packed))))
    return spans


def _join_parts(stored: list[Staged], fresh: list[Staged]) -> tuple[set[str], list[list[Span]]]:
    new = [(decode_lineage(content), envelope) for content, envelope in fresh if isinstance(content, bytes)]
    if not new:
        return set(), []
    old = [(decode_lineage(content), envelope) for content, envelope in stored if isinstance(content, bytes)]
    spans = {span.key: (span, envelope) for span, envelope in (*new, *old)}.values()
    changed = {span.trace for span, _ in new}
    found = [each for each in joined(spans) if not changed.isdisjoint(each[1])]
    return {part for _, parts in found for part in parts}, [search for search, _ in found]


def _searches(touched: set[str], spans: list[Staged]) -> list[Trace]:
    groups = defaultdict(list)
    for content, envelope in spans:
        if isinstance(content, ImportedSpan) and envelope.otel_trace_id in touched:
            groups[envelope.otel_trace_id].append((content, envelope))
    return [trace for group in groups.values() for trace in searches(group)]


def unlinked_doubles(cursor: Cursor, asked: list[tuple[str | None, int, int]]) -> set[str]:
    """Imported searches during which the SDK began an OpenTelemetry trace of its own for the same query.

    OpenInference does not make a LangChain chain's span the current one, so a search inside it has no parent.
    """
    if not (asked := [search for search in asked if search[0]]):
        return set()
    queries, starts, ends = zip(*asked, strict=True)
    rows = cursor.execute(
        f"""SELECT query, wiring, parent_span_id, trace, start_ns, end_ns FROM spans
        WHERE time_ms BETWEEN {(min(starts) - NEAR_NS) // 10**6} AND {max(ends) // 10**6 + 1}
            AND end_ns >= {min(starts)} AND position = -1 AND query IN {ANY_OF}""",
        [json.dumps(queries)],
    ).fetchall()
    imported, middles = [], defaultdict(list)
    for query, wiring, parent, trace, start, end in rows:
        if "imported" in decode_wiring(wiring).flags:
            imported.append((trace, query, start, end))
        elif not parent:
            middles[query].append((start + end) // 2)
    return {trace for trace, query, start, end in imported if any(start <= time <= end for time in middles[query])}


def _recorded(trace: Trace, ours: list[tuple[int, int, int]]) -> bool:
    """Whether it ran inside one of our searches, or around one. Instrumentors seldom keep the parents straight."""
    assert trace.root is not None
    first, last = trace.root.start_ns, trace.root.end_ns
    return any(
        span_id == trace.root.parent_span_id
        or start <= (first + last) // 2 <= end
        or first <= (start + end) // 2 <= last
        for span_id, start, end in ours
    )
