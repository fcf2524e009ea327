"""Milvus's `hybrid_search` as its lanes, ranker and cut. The lanes are searched again, each by itself."""

from __future__ import annotations

import copy
import inspect
import json
from dataclasses import replace
from typing import Any

from ranktrace.internal import warn_once
from ranktrace.rules import RRF, Rule, Weighted
from ranktrace_integrations._hybrid import (
    EngineIntegration,
    Hit,
    HybridRequest,
    Lane,
    Plan,
    UnsupportedError,
    recording,
)
from ranktrace_integrations._patching import Intercepted

__all__ = ["instrument", "uninstrument"]


class _Integration(EngineIntegration):
    id_field: str | None = None


_INTEGRATION = _Integration("milvus")
_COLLECTION, _LANES, _RANKER, _LIMIT, _OUTPUT_FIELDS, _TIMEOUT, _PARTITIONS, _CHAINS = range(8)
"""The places of `hybrid_search`'s arguments."""
_SIMILARITIES = {"COSINE": "cosine", "IP": "atan_signed", "BM25": "atan"}
_DISTANCE = "atan_distance"
_UNKNOWN_STEPS = ("group_by_field", "group_by_fields", "order_by_fields", "round_decimal", "_async")
_NOT_FOR_LANES = ("offset", "filter", "filter_params", "expr", "search_params", "anns_field", "data")
"""`search` would act on these, and `hybrid_search` keeps them from its lanes."""


def instrument(*, share: float = 0.0, id_field: str | None = None) -> None:
    """Record the lanes and the fusion of each `hybrid_search` within a search. A second call only replaces the options.

    Args:
        share: The share of production searches whose lanes are searched again. In `evaluate` and live replays, all are.
        id_field: The output field that has a hit's id, if that is not the primary key.
    """
    _INTEGRATION.begin("pymilvus", share)
    _INTEGRATION.id_field = id_field
    for client in ("MilvusClient", "AsyncMilvusClient"):
        _INTEGRATION.wrap(f"pymilvus:{client}", _hybrid_search, "hybrid_search")


def uninstrument() -> None:
    """Put pymilvus's own methods back."""
    _INTEGRATION.remove()


async def _hybrid_search(call: Intercepted) -> Any:
    if not recording() or not (queries := _queries(call)):
        return await call.proceed()
    answers = [await _INTEGRATION.run(query) for query in queries]
    changed = [query.changed_response for query in queries if query.changed_response is not None]
    response = changed[0] if changed and not call.ran else await queries[0].response()
    if list(map(id, response)) != list(map(id, answers)):  # Only in a live replay.
        response[:] = answers
    return response


def _queries(call: Intercepted) -> list[_Query]:
    """One for each query of the request. There are none if it has a step that no rule describes, or is not valid."""
    try:
        requests, ranker = call[_LANES], _ranker_of(call[_RANKER])
        if ranker is None or not isinstance(requests, list | tuple) or call[_CHAINS]:
            return []
        if any(call.keywords.get(name) not in (None, False, -1) for name in _UNKNOWN_STEPS):
            return []
        if any(getattr(each, "function_chains", None) for each in requests):
            return []
        if (field := _INTEGRATION.id_field) is not None and {field, "*"}.isdisjoint(call[_OUTPUT_FIELDS] or ()):
            problem = f"its output_fields lack the id_field {field!r}"
            warn_once(("milvus id_field", field), f"ranktrace does not record a request to milvus, as {problem}.")
            return []
        (count,) = {each.data.shape[0] if hasattr(each.data, "shape") else len(each.data) for each in requests}
        return [_Query(call, *ranker, place, count) for place in range(count)]
    except (AttributeError, LookupError, TypeError, ValueError):
        return []


def _ranker_of(ranker: Any) -> tuple[RRF | Weighted, bool] | None:
    """Its rule, but for what depends on the collection, and whether it normalises scores."""
    from pymilvus import Function, RRFRanker, WeightedRanker

    if isinstance(ranker, RRFRanker | WeightedRanker):
        method, values = ranker.dict()["strategy"], ranker.dict()["params"]
    elif isinstance(ranker, Function):
        method = str(ranker.params.get("reranker")).lower()
        given = {name: ranker.params[name] for name in ("k", "weights", "norm_score") if name in ranker.params}
        values = {name: json.loads(it.lower()) if isinstance(it, str) else it for name, it in given.items()}
    else:
        return (RRF(float32=True), False) if ranker is None else None
    if method == "rrf":
        return RRF(constant=values.get("k", 60), float32=True), False
    if method == "weighted":
        return Weighted(weights=list(values["weights"]), float32=True), bool(values.get("norm_score"))
    return None


async def _result(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


class _Query(HybridRequest):
    engine = "milvus"

    def __init__(self, call: Intercepted, rule: RRF | Weighted, normalized: bool, place: int, count: int) -> None:
        self._call, self._rule, self._normalized, self.place = call, rule, normalized, place
        self._client, self._collection, self._id_field = call.component, call[_COLLECTION], _INTEGRATION.id_field
        self.client = self._client if count == 1 else None
        self.asynchronous = inspect.iscoroutinefunction(self._client.hybrid_search)
        self._options = {"output_fields": call[_OUTPUT_FIELDS], "timeout": call[_TIMEOUT], **call.keywords}
        self._options["partition_names"] = call[_PARTITIONS]
        self._metrics: dict[str, str] = {}
        self.changed_response: Any = None
        lanes = tuple(Lane(each.anns_field, int(each.limit), self._own(each, count)) for each in call[_LANES])
        limit = 10 if call[_LIMIT] is None else int(call[_LIMIT])
        self.plan = Plan(lanes, rule, limit, int(call.keywords.get("offset") or 0))

    def _own(self, request: Any, count: int) -> Any:
        """A copy with this query alone. The application may change its own before the lane is searched."""
        request = copy.copy(request)
        request._data = request.data[self.place : self.place + 1] if count > 1 else copy.copy(request.data)
        request._param = dict(request.param)
        return request

    async def prepare(self) -> None:
        """Ask for the lanes' metrics, and for the type of the primary key, by which Milvus orders ties."""
        from pymilvus import DataType

        client, collection, timeout = self._client, self._collection, self._options["timeout"]
        for field, lane in {lane.name: lane.source for lane in self.plan.lanes}.items():
            if (metric := lane.param.get("metric_type")) is None:
                index = (await _result(client.list_indexes(collection, field_name=field, timeout=timeout)))[0]
                metric = (await _result(client.describe_index(collection, index, timeout=timeout)))["metric_type"]
            self._metrics[field] = str(metric).upper()
        fields = (await _result(client.describe_collection(collection, timeout=timeout)))["fields"]
        key = next(each for each in fields if each.get("is_primary"))
        ties: Any = "numeric_id" if key["type"] == DataType.INT64 else "id"
        rule = replace(self._rule, ties=ties if self._id_field in (None, key["name"]) else "any")
        if isinstance(rule, Weighted):
            rule = replace(rule, normalize=self._normalizers(self.plan, self._normalized))
        self.plan = replace(self.plan, fusion=rule)
        self.fusion_arguments = {"normalize": self._normalizers(self.plan, True)}

    def _normalizers(self, plan: Plan, normalized: bool) -> list[Any]:
        """Even with `norm_score` off, Milvus turns a distance round if another lane has similarities."""
        metrics = [self._metrics[lane.name] for lane in plan.lanes]
        names = [_SIMILARITIES.get(metric, _DISTANCE) for metric in metrics]
        if normalized:
            return names
        return [name if name == _DISTANCE and set(names) != {_DISTANCE} else None for name in names]

    async def response(self) -> Any:
        """To the application's own request, which is sent once for all its queries."""
        return self._call.result if self._call.ran else await self._call.proceed()

    async def send(self, changed: Plan | None) -> Any:
        if changed is None:
            return (await self.response())[self.place]
        plan, requests = changed.active(), []
        if not plan.lanes or not plan.limit:
            raise UnsupportedError("a request to Milvus needs a lane, and a limit above 0")
        for lane in plan.lanes:
            requests.append(request := copy.copy(lane.source))
            request._limit = lane.limit
        options = self._options | {"offset": plan.offset}
        search = self._client.hybrid_search(self._collection, requests, self._ranker(changed), plan.limit, **options)
        self.changed_response = await _result(search)
        return self.changed_response[0]

    def _ranker(self, plan: Plan) -> Any:
        from pymilvus import RRFRanker, WeightedRanker

        rule: Rule = plan.fusion
        weights = getattr(plan.active().fusion, "weights", None) or [1] * len(plan.active().lanes)
        if isinstance(rule, RRF) and not rule.scaled and set(weights) == {1}:
            if 0 < (constant := rule.constant + rule.first_rank - 1) < 16384:
                return RRFRanker(constant)
        elif isinstance(rule, Weighted) and rule.combine == "sum" and all(0 <= weight <= 1 for weight in weights):
            one = not isinstance(rule.normalize, list | tuple)
            wanted = [rule.normalize] * len(plan.lanes) if one else list(rule.normalize or ())
            wanted = [name for name, lane in zip(wanted, plan.lanes, strict=False) if lane.limit]
            for normalized in (True, False):
                if wanted == self._normalizers(plan.active(), normalized):
                    return WeightedRanker(*weights, norm_score=normalized)
        raise UnsupportedError(
            "Milvus has no such ranker: its RRF takes no weights, and WeightedRanker takes weights from 0 to 1, "
            f"and normalises these lanes by {'+'.join(self._normalizers(plan, True))}"
        )

    def hits(self, response: Any) -> list[Hit]:
        if not type(response).__module__.startswith("pymilvus."):
            raise TypeError("not Milvus's hits")
        field = self._id_field
        return [Hit(hit.id if field is None else hit.get(field), hit["distance"], hit) for hit in response]

    async def search_lane(self, lane: Lane) -> list[Hit]:
        request = lane.source
        options = {name: value for name, value in self._options.items() if name not in _NOT_FOR_LANES}
        options |= {"anns_field": request.anns_field, "search_params": request.param, "filter": request.expr or ""}
        if request.expr_params:
            options["filter_params"] = request.expr_params
        (found,) = await _result(self._client.search(self._collection, request.data, limit=lane.limit, **options))
        hits = self.hits(found)
        if len({hit.id for hit in hits}) < len(hits):
            raise UnsupportedError("two of its hits have one id. Name a field of unique ids in id_field")
        # Milvus Lite negates the scores of a BM25 search, but not those that it fuses.
        return [hit._replace(score=abs(hit.score or 0)) for hit in hits] if self._metrics[lane.name] == "BM25" else hits
