"""`ranktrace traces`."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli.options import Db, Json

if TYPE_CHECKING:
    from ranktrace_collector.store import TraceSummary


def traces(
    service: Annotated[str | None, typer.Option(metavar="NAME", help="Only this service's.")] = None,
    pipeline: Annotated[str | None, typer.Option(metavar="NAME", help="Only this pipeline's.")] = None,
    since: Annotated[str | None, typer.Option(metavar="AGE", help="Only the last 15m, 2h, 7d...")] = None,
    limit: Annotated[int, typer.Option(min=0, max=100_000, metavar="N", help="How many to list.")] = 20,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the newest traces."""
    from ranktrace_cli.output import emit, say, table, warn
    from ranktrace_cli.quantities import milliseconds
    from ranktrace_collector import open_store
    from ranktrace_collector.rows import future_ms
    from ranktrace_collector.store import Selection

    since_ms = None if since is None else time.time_ns() // 10**6 - milliseconds(since, "--since")
    with open_store(db) as store:
        total, found = store.summaries(Selection(service=service, pipeline=pipeline, since_ms=since_ms), limit)
        everything = total or store.summaries(Selection(), 0)[0]
        future, _ = store.summaries(Selection(service=service, pipeline=pipeline, since_ms=future_ms() + 1), 0)
    if future:
        warn(f"a sender's clock is fast: it dated {future:,} of the traces in the future, and those are listed last")
    if as_json:
        return emit({"total": total, "traces": found})
    if not total:
        return say(f"None of the store's {everything:,} traces match." if everything else "The store has no traces.")
    if found:
        table(("trace", "time", "service", "pipeline", "ms", "state", "query"), map(_row, found), right=[4])
        say()
    say(f"{len(found):,} of {total:,} shown." + (f" Next: ranktrace explain --trace {found[0].id}" if found else ""))


def _row(trace: "TraceSummary") -> list[str]:
    from ranktrace_cli.quantities import local_time

    state = "failed" if trace.error is not None else "complete" if trace.complete else "incomplete"
    query = trace.query or trace.query_id or ""
    return [
        trace.id,
        local_time(trace.start_ns),
        trace.service,
        trace.pipeline,
        # A ranking that was made elsewhere has no time.
        f"{trace.milliseconds:.1f}" if trace.milliseconds else "",
        state,
        query if len(query) <= 60 else f"{query[:57]}...",
    ]
