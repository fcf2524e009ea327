"""LanceDB's hybrid queries as their lanes, reranker and cut. It fuses in Python, so nothing is searched twice."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any

from ranktrace.internal import UnreadableError, candidate, warn_once
from ranktrace.rules import RRF, Dedupe, Rule, Weighted
from ranktrace_integrations._hybrid import (
    EngineIntegration,
    Hit,
    HybridRequest,
    Lane,
    Plan,
    Rescoring,
    UnsupportedError,
    recording,
)
from ranktrace_integrations._patching import Intercepted, set_within

__all__ = ["instrument", "uninstrument"]


class _Integration(EngineIntegration):
    id_field: str | None = None


_INTEGRATION = _Integration("lancedb")
_SCORES = {"vector": "_distance", "fts": "_score"}
"""The column that has each lane's scores."""
_RELEVANCE = "_relevance_score"
_LARGE = re.compile(r"list<\w+: (halffloat|float|double|u?int8)|^(large_)?binary$")
"""The Arrow types of vectors and blobs, which say nothing of a hit."""
_LINEAR = ["minmax_distance", "minmax"]
_COMBINE_ARGUMENTS = {"vector_results", "fts_results", "reranker", "norm", "limit", "offset"}
_sending: ContextVar[_Query | None] = ContextVar("ranktrace_lancedb_query", default=None)


def instrument(*, id_field: str | None = None) -> None:
    """Record the lanes and the fusion of each hybrid query within a search. A second call only replaces the options.

    Args:
        id_field: The column that has a row's id, if its name is not a usual one such as `id`.
    """
    _INTEGRATION.begin("lancedb")
    _INTEGRATION.id_field = id_field
    import lancedb

    hooks = {
        ("LanceHybridQueryBuilder", "to_arrow"): _query,
        ("LanceHybridQueryBuilder", "_create_query_builders"): _lane_queries,
        ("LanceHybridQueryBuilder", "_combine_hybrid_results"): _combine,
        ("AsyncHybridQuery", "_execute_batches"): _query,
        ("AsyncHybridQuery", "_create_child_queries"): _lane_queries,
    }
    if not _fits(lancedb, hooks):
        warn_once(
            ("integration", "lancedb"),
            f"ranktrace does not know lancedb {lancedb.__version__}, so the lanes of its hybrid queries are not "
            "recorded. The queries run as before. To record their lanes, install lancedb 0.42.",
        )
        return
    for (owner, method), hook in hooks.items():
        _INTEGRATION.wrap(f"lancedb.query:{owner}", hook, method)


def uninstrument() -> None:
    """Put LanceDB's own methods back."""
    _INTEGRATION.remove()


def _fits(lancedb: Any, methods: Iterable[tuple[str, str]]) -> bool:
    """Whether this version has the private parts that the hooks rely on. They work only all together."""
    # Earlier versions normalise a lane's equal scores otherwise, so replays of their fusions would be wrong.
    if tuple(map(int, re.findall(r"\d+", lancedb.__version__)[:2])) < (0, 42):
        return False
    module = lancedb.query
    if not all(method in getattr(getattr(module, owner, None), "__dict__", ()) for owner, method in methods):
        return False
    combine = inspect.signature(module.LanceHybridQueryBuilder._combine_hybrid_results).parameters
    return hasattr(module, "DEFAULT_HYBRID_LIMIT") and combine.keys() >= _COMBINE_ARGUMENTS


async def _query(call: Intercepted) -> Any:
    if not recording():
        with set_within(_sending, None):  # A reranker may make queries of its own.
            return await call.proceed()
    await _INTEGRATION.run(query := _Query(call))
    if not call.ran:  # A live replay has removed the whole query.
        await query.send(replace(query.plan, limit=0))
    return call.result


async def _lane_queries(call: Intercepted) -> Any:
    """LanceDB gives both lanes the query's own limit, and a live replay may change each by itself."""
    made, query = await call.proceed(), _sending.get()
    if query is not None and query.changed is not None:
        fts, vector = made[:2] if query.asynchronous else (call.component._fts_query, call.component._vector_query)
        for search, lane in zip((vector, fts), query.changed.lanes, strict=True):
            search.limit(max(lane.limit, 1))
    return made


async def _combine(call: Intercepted) -> Any:
    if (query := _sending.get()) is None:
        return await call.proceed()
    tables, changes = {name: call.arguments[f"{name}_results"] for name in _SCORES}, dict[str, Any]()
    if (plan := query.changed) is not None:
        tables = {lane.name: tables[lane.name].slice(0, lane.limit) for lane in plan.lanes}
        changes = {f"{name}_results": table for name, table in tables.items()}
        changes |= {"limit": plan.limit, "offset": plan.offset, "reranker": query.reranker, "norm": query.norm}
    if query.plan.rescoring is not None:
        changes["reranker"] = _Watched(query)
    query.lanes, query.answer = tables, await call.proceed(changes)
    return query.answer


class _Watched:
    """Stands in for a reranker, to see its whole list before LanceDB cuts it."""

    def __init__(self, query: _Query) -> None:
        self._query = query

    def __getattr__(self, name: str) -> Any:
        return getattr(self._query.reranker, name)

    def rerank_hybrid(self, *args: Any, **kwargs: Any) -> Any:
        self._query.reranked = self._query.reranker.rerank_hybrid(*args, **kwargs)
        return self._query.reranked


class _Query(HybridRequest):
    engine = "lancedb"
    sees_lanes = True
    methods = ("to_arrow", "to_list", "to_pandas", "to_polars", "to_pydantic")

    def __init__(self, call: Intercepted) -> None:
        from lancedb.query import DEFAULT_HYBRID_LIMIT, AsyncHybridQuery
        from lancedb.rerankers import RRFReranker

        builder = call.component
        self._call, self._id_field = call, _INTEGRATION.id_field
        self.asynchronous = isinstance(builder, AsyncHybridQuery)
        if self.asynchronous:
            inner = builder._inner
            fts, vector = inner.to_fts_query().to_query_request(), inner.to_vector_query().to_query_request()
            limit = next((each.limit for each in (fts, vector) if each.limit is not None), DEFAULT_HYBRID_LIMIT)
            offset, postfilter = fts.offset or vector.offset or 0, fts.postfilter or vector.postfilter
        else:
            limit, offset = builder._limit or DEFAULT_HYBRID_LIMIT, builder._offset or 0
            postfilter = builder._postfilter
        self.reranker = RRFReranker() if builder._reranker is None else builder._reranker
        self.norm = builder._norm
        rule = _rule_of(self.reranker, by_rank=self.norm == "rank")
        # Full-text search orders equal scores differently at another limit.
        lanes = Lane("vector", limit + offset, prefix=not postfilter), Lane("fts", limit + offset, prefix=False)
        # Any other reranker is taken to score the lanes' union, in a way that only running it can tell.
        self.plan = Plan(lanes, rule or Dedupe(), limit, offset, rescoring=None if rule else Rescoring(pointwise=False))
        self.changed: Plan | None = None
        self.lanes: dict[str, Any] = {}
        self.reranked: Any = None
        self.answer: Any = None

    async def send(self, changed: Plan | None) -> Any:
        """Returns the fused table. What the application gets may be a stream, and has lost the rows' numbers."""
        if changed is not None and (changed.fusion, changed.rescoring) != (self.plan.fusion, self.plan.rescoring):
            if changed.rescoring is not None:
                raise UnsupportedError("LanceDB has no fusion before a reranker")
            if isinstance(changed.fusion, Dedupe):
                raise UnsupportedError("LanceDB does not return its lanes' union with no reranker")
            self.reranker, self.norm = _reranker_for(changed.fusion), "score"
        self.changed = changed
        with set_within(_sending, self):
            await self._call.proceed()
        return self.answer

    def hits(self, response: Any) -> list[Hit]:
        if response is not self.answer and len(response):
            raise TypeError("not this query's response")
        return self._hits(response, _RELEVANCE)

    async def search_lane(self, lane: Lane) -> list[Hit]:
        return self._identified[lane.name]

    async def rescore(self, plan: Plan) -> list[Hit]:
        return self._hits(self.reranked, _RELEVANCE)

    @cached_property
    def _identified(self) -> dict[str, list[Hit]]:
        """The lanes, if their ids tell rows apart as the fusion does."""
        lanes = {name: self._hits(table, _SCORES[name]) for name, table in self.lanes.items()}
        rows = {hit.source["_rowid"]: hit for hits in lanes.values() for hit in hits}
        if any(self._id(hit.source) is None for hit in rows.values()):
            raise UnsupportedError("its rows have no id. Select a column that has one, and name it in id_field")
        if len({hit.id for hit in rows.values()}) < len(rows):
            raise UnsupportedError("two of its rows have one id. Name a column of unique ids in id_field")
        return lanes

    def _hits(self, table: Any, score: str) -> list[Hit]:
        if not table:
            return []
        names = [each.name for each in table.schema if not _LARGE.search(str(each.type))]
        rows = table.select(names).to_pylist()
        return [Hit(self._id(row) or f"row {row.get('_rowid')}", row[score], row) for row in rows]

    def _id(self, row: dict[str, Any]) -> str | None:
        try:
            return candidate(row if self._id_field is None else row.get(self._id_field))[0]
        except UnreadableError:
            return None


def _rule_of(reranker: Any, by_rank: bool) -> Rule | None:
    from lancedb.rerankers import LinearCombinationReranker, MRRReranker, RRFReranker

    if type(reranker) is RRFReranker:
        return RRF(constant=reranker.K, float32=True)
    if type(reranker) is MRRReranker:
        return RRF(constant=0, weights=[reranker.weight_vector, reranker.weight_fts], float32=True)
    if type(reranker) is LinearCombinationReranker and reranker.fill == 1 and not by_rank:
        weights = [reranker.weight, 1 - reranker.weight]
        return Weighted(weights=weights, normalize=_LINEAR, weigh_alone=False, float32=True)
    return None


def _reranker_for(rule: Rule) -> Any:
    from lancedb.rerankers import LinearCombinationReranker, MRRReranker, RRFReranker

    weights = list(getattr(rule, "weights", None) or [1, 1])
    shares = min(weights) >= 0 and math.isclose(sum(weights), 1)
    if isinstance(rule, RRF) and not rule.scaled and rule.weighting == "share":
        constant = rule.constant + rule.first_rank - 1
        if constant > 0 and weights == [1, 1]:
            return RRFReranker(constant)
        if constant == 0 and shares:
            return MRRReranker(*weights)
    linear = isinstance(rule, Weighted) and rule.combine == "sum" and list(rule.normalize or ()) == _LINEAR
    if linear and shares:
        return LinearCombinationReranker(weights[0])
    raise UnsupportedError(
        "LanceDB has no such reranker: its RRF takes no weights, and those of its other fusions add up to 1"
    )
