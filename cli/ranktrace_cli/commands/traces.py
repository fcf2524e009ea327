"""`ranktrace traces`, `health`, `queries` and `sql`: looking into the store."""

import json
import sys
import time
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import Any

from ranktrace.internal import InputError
from ranktrace_cli.arguments import HealthArgs, QueriesArgs, SqlArgs, TracesArgs
from ranktrace_cli.output import command, emit, say, show_sections, table, warn
from ranktrace_cli.units import local_time, milliseconds, moment
from ranktrace_collector import MAX_QUERY, Selection, TraceSummary, future_ms, open_store
from ranktrace_collector.queries import check_version
from ranktrace_dashboard import strict_json
from ranktrace_evaluation import formats
from ranktrace_evaluation.sections import Section, Table


def traces(args: TracesArgs) -> None:
    since_ms = None if args.since is None else time.time_ns() // 10**6 - milliseconds(args.since, "--since")
    chosen = partial(Selection, service=args.service, pipeline=args.pipeline, version=args.version)
    with open_store(args.db) as store:
        total, found = store.summaries(chosen(since_ms=since_ms), args.limit)
        if not total:
            check_version(store, chosen())
        everything = total or store.summaries(Selection(), 0)[0]
        future, _ = store.summaries(chosen(since_ms=future_ms() + 1), 0)
    if future:
        warn(f"a sender's clock is fast: it dated {future:,} of the traces in the future, and those are listed last")
    if args.json:
        return emit({"total": total, "traces": found})
    if not total:
        return say(f"None of the store's {everything:,} traces match." if everything else "The store has no traces.")
    shown = f"{len(found):,} of {total:,} shown."
    if found:
        shown += f" Next: {command('explain', '--trace', found[0].id, db=args.db)}"
    listed = Table(("trace", "time", "service", "pipeline", "ms", "state", "query"), list(map(_row, found)), right=[4])
    show_sections([Section(table=listed), Section(sentences=[shown])])


def _row(trace: TraceSummary) -> list[str]:
    state = "failed" if trace.error is not None else "complete" if trace.complete else "incomplete"
    # A ranking that was made elsewhere has no time.
    took = formats.milliseconds(trace.milliseconds or None)
    query = formats.shortened(trace.query or trace.query_id or "", 60)
    return [trace.id, local_time(trace.start_ns), trace.service, trace.pipeline, took, state, query]


def health(args: HealthArgs) -> None:
    with open_store(args.db) as store:
        known = store.health()
    services = [each for each in known if args.service in (None, each.service)]
    if args.service is not None and not services:
        names = ", ".join(each.service for each in known) or "none"
        raise InputError(f"no service named {args.service!r} has sent anything; the store has: {names}")
    if args.json:
        return emit({"services": services})
    if not services:
        return say("No service has sent traces or health counts yet.")
    counts = dict.fromkeys(name for each in services for name in each.counts)
    rows = [
        ["last report", *("never" if s.last_report_ns is None else local_time(s.last_report_ns) for s in services)],
        ["processes", *(f"{s.processes:,}" for s in services)],
        ["traces in the store", *(f"{s.stored:,}" for s in services)],
        *([n.replace("_", " "), *(f"{s.counts[n]:,}" if n in s.counts else "-" for s in services)] for n in counts),
    ]
    header = ["service", *(each.service for each in services)]
    show_sections([Section(table=Table(header, rows, right=range(1, len(header))))])


def queries(args: QueriesArgs) -> None:
    from ranktrace_evaluation import export_queries

    result = export_queries(
        args.file,
        service=args.service,
        pipeline=args.pipeline,
        version=args.version,
        since=moment(args.since, "--since"),
        until=moment(args.until, "--until"),
        limit=args.limit,
        seed=args.seed,
        db=args.db,
    )
    if args.json:
        return emit(result)
    step = command("evaluate", "MODULE:CALLABLE", "--queries", result.file, "--include-unjudged", db=args.db)
    show_sections([Section(sentences=[result.summary, f"Next: {step}"])])


_MAX_RESULT = 512 << 20
_Pages = Iterator[list[tuple[Any, ...]]]


def sql(args: SqlArgs) -> None:
    query = sys.stdin.read(MAX_QUERY + 1) if args.query == "-" else args.query
    batches, rows, size, truncated = [], 0, 0, False
    # The result is held as Arrow, so that the store is free again before a slow reader of the output is waited for.
    with open_store(args.db) as store:
        for batch in store.sql(query):
            truncated = 0 < args.limit < rows + batch.num_rows
            batches.append(batch.slice(0, args.limit - rows) if truncated else batch)
            rows, size = rows + batch.num_rows, size + batches[-1].nbytes
            if size > _MAX_RESULT:
                raise InputError(f"the result is over {_MAX_RESULT >> 20} MiB; narrow it, or use `ranktrace export`")
            if truncated:
                break
    if truncated:
        warn(f"only the first {args.limit:,} rows are shown; --limit 0 shows all")
    pages = (list(zip(*map(_values, batch.columns), strict=True)) for batch in batches if batch.num_rows)
    if args.json:
        _print_json(batches[0].schema.names, pages, truncated)
    else:
        _print_table(batches[0].schema.names, pages)


def _print_json(columns: list[str], pages: _Pages, truncated: bool) -> None:
    texts = (strict_json.dumps(rows)[1:-1] for rows in pages)
    print(f'{{"columns": {json.dumps(columns)}, "rows": [{next(texts, "")}', end="")
    for text in texts:
        print(f", {text}", end="")
    print(f'], "truncated": {json.dumps(truncated)}}}')


def _print_table(columns: list[str], pages: _Pages) -> None:
    """Each page of some thousand rows is aligned by itself."""
    header = [columns]
    for rows in chain([next(pages, [])], pages):
        numbers = [i for i in range(len(columns)) if any(type(row[i]) in (int, float) for row in rows)]
        first, *rest = header + [["NULL" if value is None else str(value) for value in row] for row in rows]
        table(first, rest, right=numbers)
        header = []


def _values(column: Any) -> list[Any]:
    try:
        return [_plain(value) for value in column.to_pylist()]
    except (OverflowError, ValueError) as error:
        raise InputError(f"a {column.type} value cannot be printed ({error}); cast it to VARCHAR") from None
    except MemoryError:
        raise InputError("the result's values are too large to print; narrow it") from None


def _plain(value: Any) -> Any:
    """As JSON holds it. A sum of integers arrives as a decimal."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else str(value)
