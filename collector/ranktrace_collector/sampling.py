"""Which searches to read whole, when there are too many to read them all.

Each is drawn by the hash of its id. So all have the same chance however they are spread over time, the same store
gives the same sample, and new searches displace only a few of it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ranktrace_collector.store.interface import REVISIONS, Store, future_ms, select
from ranktrace_collector.store.schema import REVISION_VALUES
from ranktrace_collector.store.selection import has_revision, root_condition, text

FEW = 1_500
"""A pipeline with no more searches is read whole. Of more, two thirds as many are drawn."""
_LEAST = 300
"""`FEW` falls to this for long lists, or when pipelines share `_TOTAL`. Only `_MOST` takes it lower."""
_BYTES = 24 << 20
_TOTAL, _MOST = 4_500, 9_000
"""Searches, for all the pipelines together."""
_NEWEST, _OF_REVISION = 0.15, 0.1
"""What is added of the newest searches and of each rare revision, as shares of the number drawn."""
_RARE_REVISIONS, _PIPELINES_WITH_REVISIONS = 4, 30

_Pipeline = tuple[str, str]


class Population(NamedTuple):
    service: str
    pipeline: str
    n: int
    search_bytes: float
    """Their mean, as a guide to the length of their lists."""


@dataclass(frozen=True)
class Draw:
    service: str
    pipeline: str
    n: int
    weights: Mapping[str, float]
    """How many searches each drawn trace stands for. They add up to `n`."""


class _Stratum(NamedTuple):
    n: int
    drawn: list[str]
    """In the order of their hashes, so that any first part of it is a uniform sample."""
    newest: list[str]


def populations(store: Store, condition: str, version: str | None) -> list[Population]:
    """Of each pipeline whose spans meet a condition, the busiest first."""
    rows = select(
        store,
        f"""SELECT service, pipeline, count(*) FILTER ({root_condition("true", version)}) AS n,
            sum(size)::DOUBLE / count(*) FILTER (position = -1)
        FROM spans WHERE {condition} GROUP BY 1, 2 HAVING n > 0 ORDER BY n DESC, 1, 2""",
    )
    return [Population(*row) for row in rows]


def draw(store: Store, roots: str, among: Sequence[Population], *, top_up: bool) -> list[Draw]:
    """From each of these pipelines, whose own spans meet the condition `roots`.

    `top_up` adds the newest searches, and some of each rare revision, at lower weights. A change shows first in those.
    """
    if not among:
        return []
    counts = {(each.service, each.pipeline): each.n for each in among}
    limit = max(_level(counts, _TOTAL), min(_LEAST, _level(counts, _MOST)))
    sizes = {}
    for service, pipeline, n, search_bytes in among:
        few = min(limit, FEW, max(_LEAST, int(_BYTES / max(1, search_bytes))))
        sizes[service, pipeline] = n if n <= few else max(1, few * 2 // 3)
    sampled = [key for key in counts if sizes[key] < counts[key]] if top_up else []
    rare = _rare_revisions(store, roots, {key: counts[key] for key in sampled[:_PIPELINES_WITH_REVISIONS]})
    strata = _strata(store, roots, rare, max(sizes.values()), newest=bool(sampled))
    # Searches may arrive, or be deleted, between the queries. The last one decides.
    found = [(key, _weights(strata[key], sizes[key], top_up)) for key in counts if key in strata]
    return [Draw(*key, sum(each.n for each in strata[key]), weights) for key, weights in found]


def _level(counts: Mapping[_Pipeline, int], total: int) -> int:
    """The most that each may have, so that together they have no more than the total."""
    for done, n in enumerate(sorted(counts.values())):
        if n > (share := total // (len(counts) - done)):
            return share
        total -= n
    return FEW


def _of(key: _Pipeline) -> str:
    return f"service = {text(key[0])} AND pipeline = {text(key[1])}"


def _rare_revisions(store: Store, roots: str, counts: Mapping[_Pipeline, int]) -> list[str]:
    """A condition for each of the latest revisions that a uniform sample would hold too few of."""
    if not counts:
        return []
    arms = " ".join(f"WHEN {_of(key)} THEN {n * _OF_REVISION}" for key, n in counts.items())
    rows = select(
        store,
        f"""
        WITH combined AS (
            SELECT service, pipeline, {REVISION_VALUES} AS revisions, count(*) AS n, min(trace) AS first
            FROM spans WHERE {roots} AND labels IS NOT NULL GROUP BY ALL),
        single AS (
            SELECT service, pipeline, kind, value, sum(n) AS searches, min(first) AS began
            FROM (SELECT *, unnest({list(REVISIONS)}) AS kind, unnest(revisions) AS value FROM combined)
            WHERE value IS NOT NULL GROUP BY ALL),
        -- Revisions that came with the same search, and are as common, are taken to be one release.
        releases AS (
            SELECT service, pipeline, min(kind) AS label, arg_min(value, kind) AS named, began
            FROM single WHERE searches < CASE {arms} END GROUP BY service, pipeline, began, searches)
        SELECT service, pipeline, label, named FROM releases
        QUALIFY row_number() OVER (PARTITION BY service, pipeline ORDER BY began DESC, label) <= {_RARE_REVISIONS}
        ORDER BY began DESC, label""",
    )
    return [f"{_of(row[:2])} AND {has_revision(*row[2:])}" for row in rows]


def _strata(
    store: Store, roots: str, rare: Sequence[str], most: int, *, newest: bool
) -> dict[_Pipeline, list[_Stratum]]:
    arms = " ".join(f"WHEN {condition} THEN {number}" for number, condition in enumerate(rare, 1))
    latest = f"max(trace, {int(most * _NEWEST) + 1}) FILTER (time_ms <= {future_ms()})" if newest else "NULL"
    rows = select(
        store,
        f"""SELECT service, pipeline, {f"CASE {arms} ELSE 0 END" if arms else 0} AS stratum, count(*),
            arg_min(trace, hash(trace), {most}), {latest}
        FROM spans WHERE {roots} GROUP BY 1, 2, 3""",
    )
    strata = defaultdict(list)
    for service, pipeline, _, n, drawn, last in rows:
        strata[service, pipeline].append(_Stratum(n, drawn, last or []))
    return strata


def _weights(strata: Sequence[_Stratum], size: int, top_up: bool) -> dict[str, float]:
    """The newest stand for themselves. What is left of each stratum is shared among those drawn from it."""
    n = sum(each.n for each in strata)
    latest = sorted((trace for each in strata for trace in each.newest), reverse=True)
    weights = dict.fromkeys(latest[: int(size * _NEWEST) if top_up else 0], 1.0)
    for stratum in strata:
        left = stratum.n - sum(trace in weights for trace in stratum.newest)
        wanted = max(1, round(size * stratum.n / n), round(size * _OF_REVISION))
        drawn = [trace for trace in stratum.drawn if trace not in weights][:wanted]
        weights |= {trace: left / len(drawn) for trace in drawn}
    return weights
