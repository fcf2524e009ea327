"""Finding traces by what is in them or beside them."""

from __future__ import annotations

from dataclasses import dataclass

from ranktrace_collector.reading import among, feedback_order, newest_first
from ranktrace_collector.rows import future_ms
from ranktrace_collector.store import Store
from ranktrace_collector.traffic import newest, select, text


def traces_with(store: Store, document: str, run: str | None, most: int) -> tuple[list[str], bool]:
    """The traces in which a document was a candidate, newest first; and whether every trace was looked through.

    They are a run's, or production's. Only the newest `most` are looked through, since every list must be read.
    """
    where = "run IS NULL" if run is None else f"run = {text(run)}"
    recent = newest(store, where, most)
    rows = select(
        store,
        f"""SELECT trace FROM spans WHERE {where} AND {recent or "true"} AND list_contains(output.ids, {text(document)})
        GROUP BY trace, time_ms ORDER BY {newest_first()}""",
    )
    return [trace for (trace,) in rows], recent is None


def _production(service: str | None, pipeline: str | None) -> str:
    given = {"service": service, "pipeline": pipeline}
    return "run IS NULL" + "".join(f" AND {name} = {text(value)}" for name, value in given.items() if value is not None)


def traces_since(store: Store, service: str | None, pipeline: str | None, since_ms: int) -> list[str]:
    """The ids of production traces, in order."""
    where = f"head AND {_production(service, pipeline)} AND time_ms >= {since_ms:d}"
    return [trace for (trace,) in select(store, f"SELECT trace FROM spans WHERE {where} ORDER BY trace")]


def time_after(store: Store, service: str, pipeline: str, since_ms: int, searches: int) -> int:
    """A time by which a pipeline had made up to this many more production searches."""
    rows = select(
        store,
        f"""SELECT time_ms FROM spans WHERE head AND {_production(service, pipeline)}
            AND time_ms BETWEEN {since_ms:d} AND {max(since_ms, future_ms())} ORDER BY time_ms LIMIT {searches:d}""",
    )
    return int(rows[-1][0] if rows else since_ms) + 1


def lessons_revision(store: Store) -> tuple[int, ...]:
    """Changes whenever a live replay stores something that an offline one could use."""
    [row] = select(
        store,
        """SELECT count(*), coalesce(max(added_ns), 0)
        FROM (SELECT added_ns FROM learned UNION ALL SELECT added_ns FROM results WHERE kind = 'withdrawn')""",
    )
    return row


@dataclass(frozen=True)
class Judgment:
    trace: str
    query: str | None
    query_intact: bool
    document: str
    grade: float


def judgments(store: Store, service: str | None, pipeline: str | None) -> list[Judgment]:
    """Of production searches, oldest first. Clicks are left out."""
    notes = select(
        store, f"SELECT trace, document, grade FROM notes WHERE kind = 'judgment' ORDER BY {feedback_order()}"
    )
    roots = select(
        store,
        f"""SELECT trace, query, query_intact FROM spans
        WHERE position = -1 AND {_production(service, pipeline)} AND {among(trace for trace, _, _ in notes)}""",
    )
    queries = {trace: (query, bool(intact)) for trace, query, intact in roots}
    return [Judgment(trace, *queries[trace], document, grade) for trace, document, grade in notes if trace in queries]
