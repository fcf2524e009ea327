"""Keeping the searches that staged spans make, in `joined` segments, so that reads need not make them again."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from ranktrace_collector.segments import layout
from ranktrace_collector.segments.assembling import telling
from ranktrace_collector.segments.layout import Segment
from ranktrace_collector.segments.listing import Listing
from ranktrace_collector.segments.rewriting import Rewriting, packed, stretches
from ranktrace_collector.segments.snapshot import distinct
from ranktrace_collector.segments.writing import Part, in_order, shaped


def join(rewriting: Rewriting, stale: Collection[Segment] = ()) -> None:
    """Replace every `staged` segment, and those `joined` ones that are outdated or `stale`."""
    listing = rewriting.shelf.list(["staged"])
    if not listing.live:
        return
    due = listing.of("staged") + [each for each in listing.of("joined") if each in stale]
    # In order of arrival: a plain span is kept only if a span of its search came no later.
    due.sort(key=lambda each: each.written_ns)
    # Making searches takes far more memory than their spans do. With nothing due, a double may still have come.
    for batch in list(packed(([each] for each in due), layout.TARGET // 4)) or [[]]:
        listing = rewriting.shelf.list(["spans", "staged"])
        _join_batch(rewriting, listing.without(set(listing.of("staged")).difference(batch)), batch)
        rewriting.retire()


def _join_batch(rewriting: Rewriting, listing: Listing, batch: Collection[Segment]) -> None:
    new, joined = listing.of("staged"), listing.of("joined")
    with rewriting.snapshot(listing) as snapshot:
        assembled = rewriting.shelf.assembler.show(snapshot)
        old = {*assembled.outdated, *set(batch).intersection(joined)}
        if new and joined and joined[-1].weight < layout.TARGET // 4:
            old.add(joined[-1])
        if not (inputs := sorted({*new, *old})):
            return
        staged = snapshot.cursor.sql(distinct("staged", telling(snapshot.visible("staged", inputs)))).to_arrow_table()
        spans = snapshot.cursor.sql(assembled.over(snapshot, snapshot.spans(sorted(old)))).to_arrow_table()
    for part in _parts(shaped("joined", spans), shaped("joined", staged)):
        rewriting.write(part, listing)
    rewriting.replaced(inputs)


def _parts(spans: pa.Table, staged: pa.Table) -> Iterator[Part]:
    """All of an OpenTelemetry trace goes in one."""
    grouped = pa.concat_tables([spans, staged]).group_by("otel_trace_id")
    traces = grouped.aggregate([("time_ms", "min"), ("size", "sum")]).sort_by("time_ms_min")
    times = traces["time_ms_min"]
    for since, until in stretches(times.to_numpy(), traces["size_sum"].to_numpy(), spans.nbytes + staged.nbytes):
        ids = pc.unique(traces["otel_trace_id"].filter(pc.and_(pc.greater_equal(times, since), pc.less(times, until))))
        made, pieces = (rows.filter(pc.is_in(rows["otel_trace_id"], ids)) for rows in (spans, staged))
        yield Part("joined", [in_order(made), pieces.sort_by("time_ms")])
