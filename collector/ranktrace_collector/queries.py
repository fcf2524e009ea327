"""Questions about production searches. They go through `Store.sql`, so they work on every kind of store."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from ranktrace.internal import InputError
from ranktrace_collector.query_text import QueryText
from ranktrace_collector.sampling import Draw, Population, draw, populations
from ranktrace_collector.store.interface import (
    REVISIONS,
    Selection,
    Store,
    future_ms,
    revision_of,
    select,
    span_columns,
    version_name,
)
from ranktrace_collector.store.schema import (
    FEEDBACK,
    LENGTH,
    OPERATOR,
    PARENTS,
    REVISION_VALUES,
    UNDO,
    among,
    feedback_order,
    newest_first,
)
from ranktrace_collector.store.selection import of_version, root_condition, span_condition, text

_NAMED = 20
_FEW_IDS = 8
"""Up to so many, a search of a list for each is quicker than one for all."""
_MILLISECONDS = "(end_ns - start_ns) / 1e6"
PERCENTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99}

Show = Literal["newest", "slowest", "failed", "empty"]


def versions(store: Store, selection: Selection) -> list[str]:
    """What `Selection.version` can be among these searches, whatever it is now: by kind, the latest to begin first."""
    rows = select(
        store,
        f"""SELECT unnest({list(REVISIONS)}) AS kind, unnest(revisions) AS value, first_ms FROM (
            SELECT {REVISION_VALUES} AS revisions, min(time_ms) AS first_ms
            FROM spans WHERE {root_condition(span_condition(selection), None)} AND labels IS NOT NULL GROUP BY 1)""",
    )
    rows.sort(key=lambda row: (-REVISIONS.index(row[0]), row[2], row[1] or ""))
    return [*dict.fromkeys(version_name(kind, value) for kind, value, _ in rows if value is not None)][::-1]


def check_version(store: Store, selection: Selection) -> None:
    """For a selection that found nothing: raises InputError, with the versions there are, if its own is unknown."""
    if selection.version is None:
        return
    known = versions(store, replace(selection, since_ms=None, until_ms=None, ids=None))
    if version_name(*revision_of(selection.version)) not in known:
        raise InputError(unknown_version(selection.version, known))


def sample(store: Store, selection: Selection) -> list[Draw]:
    """The searches to diagnose each selected pipeline by."""
    condition, version = span_condition(selection), selection.version
    return draw(store, root_condition(condition, version), populations(store, condition, version), top_up=True)


class Failures(NamedTuple):
    """Among one operator's calls in every selected search."""

    calls: int
    failed: int = 0
    hidden: int = 0
    """The searches in which it raised, and which did not fail."""
    first_ms: int | None = None
    traces: Sequence[str] = ()
    """The newest few, and those that did not fail first."""


def failures(store: Store, selection: Selection, examples: int) -> dict[tuple[str, str], dict[str, Failures]]:
    """By service and pipeline, and then by operator."""
    condition = span_condition(selection)
    calls = f"position >= 0 AND {of_version(condition, selection.version)}"
    counted = select(
        store,
        f"""SELECT service, pipeline, {OPERATOR}, sum(calls)::BIGINT, sum(failed)::BIGINT FROM (
            SELECT service, pipeline, name, count(*) AS calls, count(error) AS failed
            FROM spans WHERE {calls} GROUP BY ALL) GROUP BY ALL""",
    )
    details = {}
    if any(failed for *_, failed in counted):
        rows = select(
            store,
            f"""SELECT service, pipeline, operator, count(hidden), min(time_ms),
                arg_max(trace, time_ms + if(hidden, 1::BIGINT << 48, 0), {examples:d})
            FROM (
                SELECT DISTINCT service, pipeline, {OPERATOR} AS operator, trace, time_ms
                FROM spans WHERE error IS NOT NULL AND {calls})
            LEFT JOIN (SELECT trace, true AS hidden FROM spans WHERE position = -1 AND {condition} AND error IS NULL)
            USING (trace) GROUP BY ALL""",
        )
        details = {row[:3]: row[3:] for row in rows}
    found: dict[tuple[str, str], dict[str, Failures]] = defaultdict(dict)
    for row in counted:
        found[row[:2]][row[2]] = Failures(*row[3:], *details.get(row[:3], ()))
    return found


def unknown_version(version: str, known: Sequence[str]) -> str:
    more = f" and {len(known) - _NAMED:,} more" if len(known) > _NAMED else ""
    names = f"The versions and revisions: {', '.join(known[:_NAMED])}{more}."
    return f"No search has the version {version!r}. " + (
        names if known else "None has a version; set one with `rt.configure(version=...)`."
    )


@dataclass(frozen=True)
class PipelineTraffic:
    service: str
    name: str
    searches: int
    first_ms: int
    last_ms: int
    """Of the newest search that is not dated in the future, if there is one."""
    future: int
    """Searches that a sender's fast clock dated in the future."""
    first_future_ms: int | None
    version: str | None = None
    """What its searches were chosen by, as in `Selection`."""

    @property
    def condition(self) -> str:
        """Whatever their version."""
        return _production(self.service, self.name)


def pipelines(store: Store, version: str | None = None) -> list[PipelineTraffic]:
    """Those with production searches, the busiest first."""
    where = "head AND run IS NULL" if version is None else root_condition("run IS NULL", version)
    rows = select(
        store,
        f"""SELECT service, pipeline, count(*), min(time_ms), coalesce(max(time_ms) FILTER (NOT future), max(time_ms)),
            count(*) FILTER (future), min(time_ms) FILTER (future)
        FROM (SELECT *, time_ms > {future_ms()} AS future FROM spans WHERE {where})
        GROUP BY ALL ORDER BY 3 DESC, 1, 2""",
    )
    return [replace(PipelineTraffic(*row), version=version) for row in rows]


@dataclass(frozen=True)
class Period:
    """Searches that are dated in the future belong to every period. Those past its end make one more step."""

    pipeline: PipelineTraffic
    since_ms: int
    until_ms: int
    """Exclusive."""
    step_ms: int

    @property
    def condition(self) -> str:
        future = "" if (first := self.pipeline.first_future_ms) is None else f" OR time_ms >= {first:d}"
        return f"{self.pipeline.condition} AND time_ms >= {self.since_ms:d} AND (time_ms < {self.until_ms:d}{future})"

    @property
    def step(self) -> str:
        start = f"time_ms // {self.step_ms:d} * {self.step_ms:d}"
        first = self.pipeline.first_future_ms
        return start if first is None else f"if(time_ms < {self.until_ms:d}, {start}, {first:d})"

    def step_of(self, ms: int) -> int:
        first = self.pipeline.first_future_ms
        return ms // self.step_ms * self.step_ms if first is None or ms < self.until_ms else first

    @property
    def roots(self) -> str:
        return root_condition(self.condition, self.pipeline.version)


@dataclass(frozen=True)
class Volume:
    """Every search of one step, or of the whole period, whose pipeline span has arrived."""

    start_ms: int | None
    searches: int
    failed: int
    latency_ms: Mapping[str, float] | None
    first_ms: int
    last_ms: int


def volumes(store: Store, period: Period) -> tuple[Volume, list[Volume]]:
    """The whole period's, and that of each step that had a search."""
    rows = select(
        store,
        f"""SELECT {period.step} AS step, count(*), count(error),
            quantile_cont({_MILLISECONDS}, {list(PERCENTILES.values())}), min(time_ms), max(time_ms)
        FROM spans WHERE {period.roots} GROUP BY ROLLUP (step) ORDER BY step NULLS FIRST""",
    )
    whole, *steps = (
        Volume(start, n, failed, times and _named(times), *span) for start, n, failed, times, *span in rows
    )
    return whole, steps


def _named(values: Sequence[float]) -> dict[str, float]:
    return dict(zip(PERCENTILES, values, strict=True))


def percentiles(times: Sequence[float]) -> dict[str, float]:
    return _named(np.quantile(times, list(PERCENTILES.values())).tolist()) if times else {}


class CallTotals(NamedTuple):
    """All the calls of one name in one step. A name of None is the pipeline."""

    start_ms: int
    name: str | None
    kind: str
    positions: int
    """Their sum."""
    calls: int
    failed: int
    incomplete: int
    received: int
    dropped: int
    """Both over the calls whose output is known in full."""
    lengths: list[tuple[int, int]]
    """Each length of list that was returned, and how often."""
    size: int
    """The bytes of their spans."""


class SampledCall(NamedTuple):
    trace: str
    name: str | None
    untraced: bool
    """Whether it received or returned a list that no operator gave."""
    milliseconds: float
    delivered: int
    """Distinct delivered documents that this retriever returned. For the pipeline, all of them."""
    alone: int
    """Those that no other retriever returned."""


@dataclass
class Kept:
    """What was read for a period and cannot change, because every span of its searches had arrived."""

    steps: dict[tuple[int, int, int], list[CallTotals]] = field(default_factory=dict)
    """By the times of a step's first and last search, and their number."""
    searches: dict[str, list[SampledCall]] = field(default_factory=dict)


def call_totals(store: Store, period: Period, steps: Sequence[Volume], kept: Kept) -> list[CallTotals]:
    """Exact. `kept` is updated, so that the next call reads only the steps that have changed."""
    keys, known = {step.start_ms: (step.first_ms, step.last_ms, step.searches) for step in steps}, kept.steps
    found = {start: known[key] for start, key in keys.items() if key in known}
    whole = set(found)
    # A scan skips to one range of time, and not to several.
    for run in [list(run) for read, run in groupby(steps, lambda step: step.start_ms in found) if not read]:
        times = f"time_ms BETWEEN {run[0].first_ms} AND {run[-1].last_ms}"
        for start, (totals, expected) in _read_totals(store, period, times).items():
            found[start] = totals
            if sum(each.calls for each in totals) == expected:
                whole.add(start)
    kept.steps = {key: found[start] for start, key in keys.items() if start in whole}
    return [each for start in keys for each in found.get(start, ())]


def _read_totals(store: Store, period: Period, times: str) -> dict[int, tuple[list[CallTotals], int]]:
    """By step, with the number of spans that its searches say they have."""
    rows = select(
        store,
        f"""
        SELECT step, CASE WHEN position >= 0 THEN name END AS call, min(kind), sum(position * calls)::BIGINT,
            sum(calls)::BIGINT, sum(failed)::BIGINT, sum(incomplete)::BIGINT, coalesce(sum(received), 0)::BIGINT,
            coalesce(sum(dropped), 0)::BIGINT, coalesce(list([length, calls]) FILTER (length IS NOT NULL), []),
            sum(size)::BIGINT, coalesce(sum(expected), 0)::BIGINT
        FROM (
            SELECT {period.step} AS step, position, name, kind, {_length(store)} AS length, count(*) AS calls,
                count(error) AS failed, count(CASE WHEN NOT complete AND error IS NULL THEN 1 END) AS incomplete,
                sum(CASE WHEN dropped IS NOT NULL THEN received END) AS received, sum(dropped) AS dropped,
                sum(operators + 1) AS expected, sum(size) AS size
            FROM spans WHERE {of_version(f"{period.condition} AND {times}", period.pipeline.version)}
            GROUP BY 1, 2, 3, 4, 5)
        GROUP BY step, call ORDER BY step, avg(position), call""",
    )
    steps = {step: list(own) for step, own in groupby(rows, itemgetter(0))}
    return {step: ([CallTotals(*row[:-1]) for row in own], sum(row[-1] for row in own)) for step, own in steps.items()}


def _length(store: Store) -> str:
    """An older collector has to work it out from each list."""
    return "length" if "length" in span_columns(store) else LENGTH


def sampled_calls(store: Store, period: Period, totals: Sequence[CallTotals], kept: Kept) -> list[SampledCall]:
    """Those of a uniform sample of the searches. `kept` is updated, so that a search is read only once."""
    if not (n := sum(each.calls for each in totals if each.name is None)):
        return []
    population = Population(period.pipeline.service, period.pipeline.name, n, sum(each.size for each in totals) / n)
    drawn = draw(store, period.roots, [population], top_up=False)
    traces, known = sorted(trace for each in drawn for trace in each.weights), kept.searches
    found = {trace: known[trace] for trace in traces if trace in known}
    whole = dict(found)
    for trace, rows in groupby(_read_calls(store, set(traces) - found.keys()), itemgetter(0)):
        own = list(rows)
        found[trace] = [SampledCall(*row[:-1]) for row in own]
        if own[0][-1] == len(own) - 1:
            whole[trace] = found[trace]
    kept.searches = whole
    return [call for trace in traces for call in found.get(trace, ())]


def _read_calls(store: Store, traces: Collection[str]) -> list[tuple[Any, ...]]:
    """The fields of `SampledCall`, by trace. The pipeline's comes first, and ends with its number of operators."""
    if not traces:
        return []
    return select(
        store,
        f"""
        WITH calls AS MATERIALIZED (
            SELECT trace, position, name, kind, operators, contains(wiring, '"untraced"') AS untraced,
                {_MILLISECONDS} AS milliseconds, output.ids
            FROM spans WHERE {among(traces)}),
        finals AS (SELECT trace, list_distinct(ids) AS ids FROM calls WHERE position = -1),
        found AS (
            SELECT trace, position, unnest(list_intersect(finals.ids, calls.ids)) AS document
            FROM calls JOIN finals USING (trace) WHERE position >= 0 AND kind = 'retrieve'),
        shares AS (
            SELECT trace, position, count(*) AS delivered, count(*) FILTER (finders = 1) AS alone
            FROM (SELECT *, count(*) OVER (PARTITION BY trace, document) AS finders FROM found) GROUP BY ALL
            UNION ALL SELECT trace, -1, len(ids), 0 FROM finals)
        SELECT trace, CASE WHEN position >= 0 THEN name END, untraced, milliseconds, coalesce(delivered, 0),
            coalesce(alone, 0), operators
        FROM calls LEFT JOIN shares USING (trace, position) ORDER BY trace, position""",
    )


def find_searches(store: Store, period: Period, show: Show, words: str, limit: int, offset: int = 0) -> list[str]:
    """Trace ids."""
    where = period.roots
    if show == "failed":
        where += " AND error IS NOT NULL"
    if show == "empty":
        where += f" AND {_length(store)} = 0"
    if words:
        where += f" AND {QueryText(words).condition}"
    order = "end_ns - start_ns DESC, trace DESC" if show == "slowest" else newest_first()
    query = f"SELECT trace FROM spans WHERE {where} ORDER BY {order} LIMIT {limit:d} OFFSET {offset:d}"
    return [trace for (trace,) in select(store, query)]


def pipelines_asked(store: Store, words: QueryText, examples: int) -> list[tuple[str, str, int, list[str]]]:
    """Each service and pipeline, its number of production searches with this text, and the newest. The most first."""
    return select(
        store,
        f"""SELECT service, pipeline, count(*), arg_max(trace, if(time_ms > {future_ms()}, 0, time_ms), {examples:d})
        FROM spans WHERE position = -1 AND run IS NULL AND {words.condition} GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2""",
    )


def runs_asked(store: Store, words: QueryText) -> dict[str, int]:
    """By run, the number of its queries that have this in their text or id."""
    query = f"""SELECT run, count(DISTINCT query_id) FROM spans WHERE position = -1 AND run IS NOT NULL
        AND (contains(lower(query_id), lower({text(words.plain)})) OR {words.condition}) GROUP BY run"""
    return dict(select(store, query))


def runs_with(store: Store, ids: Sequence[str]) -> set[str]:
    """The runs that had one of the ids as a candidate or as its parent, or that hold it relevant."""
    rows = select(
        store,
        f"""SELECT run FROM run_queries WHERE trace IN (SELECT trace FROM ({_having(ids, "run IS NOT NULL")}))
        UNION SELECT run FROM (
            SELECT run, unnest(json_keys(judgments)) AS id, unnest(judgments ->> '$.*') AS grade FROM run_queries)
        WHERE id IN ({", ".join(map(text, ids))}) AND grade::DOUBLE > 0""",
    )
    return {run for (run,) in rows}


def newest(store: Store, condition: str, searches: int) -> str | None:
    """A condition on time that leaves about this many of the searches that meet another. None if there are no more.

    As many again may be dated in the future.
    """
    now = future_ms()
    sides = f"time_ms <= {now}", f"time_ms > {now}"
    ranges = []
    for side in sides:
        query = f"SELECT time_ms FROM spans WHERE head AND {condition} AND {side} ORDER BY 1 DESC"
        beyond = select(store, f"{query} LIMIT 1 OFFSET {searches:d}")
        ranges.append(f"{side} AND time_ms > {beyond[0][0]}" if beyond else side)
    return None if tuple(ranges) == sides else f"({' OR '.join(ranges)})"


def traces_with(store: Store, ids: Sequence[str], run: str) -> list[str]:
    """The run's traces that had one of the ids as a candidate or as its parent, newest first."""
    query = f"SELECT trace FROM ({_having(ids, f'run = {text(run)}')}) ORDER BY {newest_first()}"
    return [trace for (trace,) in select(store, query)]


def production_with(store: Store, ids: Sequence[str], page: int, size: int) -> tuple[int, list[str]]:
    """As `traces_with`, in all of production: how many there are, and one page of them, or else the last page."""
    rows = select(
        store,
        f"""SELECT total, trace FROM (
            SELECT trace, count(*) OVER () AS total, row_number() OVER (ORDER BY {newest_first()}) - 1 AS place
            FROM ({_having(ids, "run IS NULL")}))
        WHERE place // {size:d} = least({min(page, 1 << 62) - 1:d}, (total - 1) // {size:d}) ORDER BY place""",
    )
    return rows[0][0] if rows else 0, [trace for _, trace in rows]


def _having(ids: Sequence[str], condition: str) -> str:
    """A query for the `trace` and `time_ms` of each search that had one of the ids."""
    wanted = list(map(text, ids))
    every = f"[{', '.join(wanted)}]"
    returned, parent = f"list_has_any(output.ids, {every})", f"list_has_any({PARENTS}, {every})"
    if len(wanted) <= _FEW_IDS:
        returned = " OR ".join(f"list_contains(output.ids, {id})" for id in wanted)
        # Parsing is slow, and JSON with no backslash holds each of its strings as it is.
        spelled = " OR ".join(f"contains(documents, {part})" for part in (*wanted, "chr(92)"))
        parent = f"CASE WHEN {spelled} THEN {parent} END"
    return f"SELECT DISTINCT trace, time_ms FROM spans WHERE {condition} AND ({returned} OR {parent})"


def ids_containing(store: Store, part: str, run: str) -> list[str]:
    """Among the candidates of a run."""
    every = f"SELECT unnest(output.ids) AS id FROM spans WHERE run = {text(run)}"
    return [id for (id,) in select(store, f"SELECT DISTINCT id FROM ({every}) WHERE contains(id, {text(part)})")]


def ids_like(store: Store, ids: Sequence[str], run: str | None, most: int) -> dict[str, tuple[str, str]]:
    """Candidates and their parents, each with the newest trace that had it and that trace's pipeline.

    They are of the newest `most` traces of a run, or of the whole store. Of very many, `ids` are kept, and those most
    like the first.
    """
    where = f"run = {text(run)}" if run else "true"
    where += f" AND {newest(store, where, most) or 'true'}"
    lists = f"list_concat(list_concat(output.ids, cut.ids), {PARENTS})"
    wanted = f"lower({text(ids[0][:300])})"
    rows = select(
        store,
        f"""SELECT id, max(trace), arg_max(pipeline, trace)
        FROM (SELECT trace, pipeline, unnest({lists}) AS id FROM spans WHERE {where}) WHERE id IS NOT NULL GROUP BY id
        ORDER BY id IN ({", ".join(map(text, ids))}) DESC, contains(lower(id), {wanted}) DESC,
            jaro_similarity(lower(id), {wanted}) DESC, id LIMIT 20000""",
    )
    return {id: (trace, pipeline) for id, trace, pipeline in rows}


_USABLE_QUERY = r"coalesce(query_intact AND regexp_matches(query, '[^\s\pZ\pC]'), false)"


def query_counts(store: Store, selection: Selection) -> tuple[int, ...]:
    """Searches; those whose query was redacted; those that have none; and the distinct queries of the rest."""
    [row] = select(
        store,
        f"""SELECT count(*), count(*) FILTER (NOT query_intact),
            count(*) FILTER (coalesce(query_intact, true) AND NOT {_USABLE_QUERY}),
            count(DISTINCT query) FILTER ({_USABLE_QUERY})
        FROM spans WHERE {root_condition(span_condition(selection), selection.version)}""",
    )
    return row


def sampled_queries(store: Store, selection: Selection, most: int, seed: int) -> list[tuple[str, int]]:
    """Distinct queries that redaction left whole, each with its number of searches, in a shuffle that `seed` fixes."""
    return select(
        store,
        f"""SELECT query, count(*) FROM spans
        WHERE {root_condition(span_condition(selection), selection.version)} AND {_USABLE_QUERY}
        GROUP BY query ORDER BY md5('{seed:d}:' || query) LIMIT {most:d}""",
    )


def newest_with_hashed_ids(store: Store) -> list[str]:
    """For each service, its newest production trace that has a list of nothing but hashes."""
    every = "list_bool_and([starts_with(id, 'hash:') FOR id IN output.ids])"
    hashed = f"CASE WHEN starts_with(output.ids[1], 'hash:') THEN {every} END"
    query = f"SELECT max(trace) FROM spans WHERE run IS NULL AND {hashed} GROUP BY service"
    return [trace for (trace,) in select(store, query)]


def _production(service: str | None, pipeline: str | None) -> str:
    given = {"service": service, "pipeline": pipeline}
    return "run IS NULL" + "".join(f" AND {name} = {text(value)}" for name, value in given.items() if value is not None)


def traces_since(store: Store, service: str | None, pipeline: str | None, since_ms: int) -> list[str]:
    """The ids of production traces, in order."""
    where = f"head AND {_production(service, pipeline)} AND time_ms >= {since_ms:d}"
    return [trace for (trace,) in select(store, f"SELECT trace FROM spans WHERE {where} ORDER BY trace")]


def periods(store: Store, selection: Selection, least: int, most: int) -> list[tuple[Selection, int]]:
    """The selection cut by time, in order, with the number of traces in each part.

    There are about `least` parts, or more if it takes more to give each only about `most` traces.
    """
    where = span_condition(selection)
    where = f"head AND {where}" if selection.version is None else root_condition(where, selection.version)
    rows = select(
        store,
        f"""SELECT min(time_ms), sum(n)::BIGINT FROM (
            SELECT time_ms, n,
                (sum(n) OVER (ORDER BY time_ms) - n) // least({most:d}, (sum(n) OVER () - 1) // {least:d} + 1) AS part
            FROM (SELECT time_ms, count(*) AS n FROM spans WHERE {where} GROUP BY 1))
        GROUP BY part ORDER BY 1""",
    )
    edges = [selection.since_ms, *(first for first, _ in rows[1:]), selection.until_ms]
    return [(replace(selection, since_ms=edges[at], until_ms=edges[at + 1]), n) for at, (_, n) in enumerate(rows)]


def time_after(store: Store, service: str, pipeline: str, since_ms: int, searches: int) -> int:
    """A time by which a pipeline had made up to this many more production searches."""
    rows = select(
        store,
        f"""SELECT time_ms FROM spans WHERE head AND {_production(service, pipeline)}
            AND time_ms BETWEEN {since_ms:d} AND {max(since_ms, future_ms())} ORDER BY time_ms LIMIT {searches:d}""",
    )
    return int(rows[-1][0] if rows else since_ms) + 1


def learned_revision(store: Store) -> tuple[int, ...]:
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


def judgments(store: Store, service: str | None, pipeline: str | None, query: str | None = None) -> list[Judgment]:
    """Of production searches, oldest first. Clicks are left out. A `query` matches no search that was redacted."""
    notes = select(
        store, f"SELECT trace, document, grade FROM {FEEDBACK} WHERE kind = 'judgment' ORDER BY {feedback_order()}"
    )
    if not notes:
        return []
    asked = "true" if query is None else f"query_intact AND query = {text(query)}"
    roots = select(
        store,
        f"""SELECT trace, query, query_intact FROM spans
        WHERE position = -1 AND {_production(service, pipeline)} AND {asked}
            AND {among(trace for trace, _, _ in notes)}""",
    )
    queries = {trace: (query, bool(intact)) for trace, query, intact in roots}
    return [Judgment(trace, *queries[trace], document, grade) for trace, document, grade in notes if trace in queries]


def judgments_of(store: Store, trace: str) -> list[tuple[str, float, str]]:
    """One search's, oldest first: each document and grade, and the id of the note that would undo it."""
    return select(
        store,
        f"""SELECT document, grade, '{UNDO}' || id FROM {FEEDBACK}
        WHERE kind = 'judgment' AND trace = {text(trace)} ORDER BY {feedback_order()}""",
    )
