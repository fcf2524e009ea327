"""The prefetches, the fusion, the rescoring and the cut of a Qdrant query as operators."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any
from uuid import UUID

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
from ranktrace_integrations._patching import Intercepted

__all__ = ["instrument", "uninstrument"]

_DEFAULT_LIMIT, _DEFAULT_K = 10, 2
_RENAMED = {
    "filter": "query_filter",
    "params": "search_params",
    "with_vector": "with_vectors",
    "shard_key": "shard_key_selector",
}
"""What `query_points` calls the fields of a prefetch, or of a request in a batch."""
_SHARED = ("collection_name", "with_payload", "consistency", "shard_key_selector", "timeout")
"""The arguments that hold for every prefetch, besides the filter."""
_EXAMPLES = (
    "nearest",
    "recommend",
    "discover",
    "context",
    "relevance_feedback",
    "feedback",
    "example",
    "target",
    "positive",
    "negative",
)
"""The fields of a query that may hold a point's id in place of a vector."""


class _Integration(EngineIntegration):
    id_field: str | None = None


_INTEGRATION = _Integration("qdrant")


def instrument(*, share: float = 0.0, id_field: str | None = None) -> None:
    """Record the hybrid queries of `QdrantClient` and `AsyncQdrantClient`. A second call only replaces the options.

    Args:
        share: Of production searches, those whose prefetches are searched again, in the background.
        id_field: The payload field, such as `metadata.id`, that your code names a point by. By default, its own id.
    """
    _INTEGRATION.begin("qdrant_client", share)
    _INTEGRATION.id_field = id_field
    for client in ("qdrant_client:QdrantClient", "qdrant_client:AsyncQdrantClient"):
        _INTEGRATION.wrap(client, _query, "query_points")
        _INTEGRATION.wrap(client, _batch, "query_batch_points")


def uninstrument() -> None:
    """Put the clients' own methods back."""
    _INTEGRATION.remove()


async def _query(call: Intercepted) -> Any:
    arguments = call.arguments
    if not recording() or (plan := _plan(arguments)) is None:
        return await call.proceed()
    return await _INTEGRATION.run(_Query(call.component, arguments, plan, call.proceed))


async def _batch(call: Intercepted) -> Any:
    """The batch is sent once, within the first of its hybrid queries."""
    from qdrant_client import models

    requests = call[1]
    if not recording() or not isinstance(requests, list | tuple):
        return await call.proceed()

    async def responses() -> Any:
        return call.result if call.ran else await call.proceed()

    shared = {name: value for name, value in call.arguments.items() if name in _SHARED}
    answers = {}
    for place, request in enumerate(requests):
        arguments = (
            {**shared, "with_payload": False, **_arguments(request)} if type(request) is models.QueryRequest else {}
        )
        if (plan := _plan(arguments)) is not None:

            async def send(place: int = place) -> Any:
                return (await responses())[place]

            answers[place] = await _INTEGRATION.run(_Query(call.component, arguments, plan, send))
    own = await responses()
    changed = any(answer is not own[place] for place, answer in answers.items())
    return [answers.get(place, each) for place, each in enumerate(own)] if changed else own


def _arguments(part: Any) -> dict[str, Any]:
    """Of `query_points`, for a prefetch or for a request in a batch."""
    return {_RENAMED.get(name, name): value for name, value in vars(part).items() if value is not None}


def _prefetches(arguments: Mapping[str, Any]) -> list[Any]:
    """As the client's own models. Empty if they have another form, such as gRPC's."""
    from qdrant_client import models

    given = arguments.get("prefetch")
    listed = list(given) if isinstance(given, list | tuple) else [given]
    try:
        listed = [models.Prefetch(**each) if isinstance(each, dict) else each for each in listed]
    except ValueError:  # The client tells the application so.
        return []
    return listed if all(isinstance(each, models.Prefetch) for each in listed) else []


def _inner_fusion(arguments: Mapping[str, Any]) -> Any:
    """The one prefetch that fuses the lanes, in a query that rescores them."""
    prefetches = _prefetches(arguments)
    fuses = len(prefetches) == 1 and _rule(prefetches[0].query) and _prefetches(_arguments(prefetches[0]))
    return prefetches[0] if fuses and _rule(arguments.get("query")) is None else None


def _plan(arguments: Mapping[str, Any]) -> Plan | None:
    """None for a query that is not hybrid."""
    query, prefetches, rescoring = arguments.get("query"), _prefetches(arguments), None
    if query is None or not prefetches:
        return None
    if (fusion := _rule(query)) is None:
        if (inner := _inner_fusion(arguments)) is not None:
            prefetches, fusion = _prefetches(_arguments(inner)), _rule(inner.query, inner.limit or _DEFAULT_LIMIT)
        elif len(prefetches) < 2:
            return None
        rescoring = Rescoring(pointwise=not (hasattr(query, "formula") or getattr(query, "mmr", None)))
    lanes = tuple(Lane(each.using or "vector", each.limit or _DEFAULT_LIMIT, each) for each in prefetches)
    limit = _DEFAULT_LIMIT if arguments.get("limit") is None else arguments["limit"]
    offset = arguments.get("offset") or 0
    return Plan(lanes, fusion or Dedupe(), limit, offset, arguments.get("score_threshold"), rescoring)


def _rule(query: Any, limit: int | None = None) -> Rule | None:
    """None for a query that is no fusion."""
    named, rrf, dbsf = (getattr(query, name, None) for name in ("fusion", "rrf", "dbsf"))
    weights = getattr(rrf or dbsf, "weights", None)
    shared: dict[str, Any] = {"weights": weights and list(weights), "limit": limit, "ties": "any", "float32": True}
    if named == "rrf" or rrf is not None:
        k = getattr(rrf, "k", None)
        return RRF(constant=_DEFAULT_K if k is None else k, first_rank=0, weighting="rank", **shared)
    return Weighted(normalize="dbsf", **shared) if named == "dbsf" or dbsf is not None else None


def _fusion_query(rule: Rule) -> Any:
    """The reverse of `_rule`. It takes the oldest form that will do, since the server may be old."""
    from qdrant_client import models

    def form(name: str, **values: Any) -> Any:
        given = {key: value for key, value in values.items() if value is not None}
        if not given:
            return models.FusionQuery(fusion=models.Fusion(name))
        model = getattr(models, name.title(), None)
        if model is None or not given.keys() <= inspect.signature(model).parameters.keys():
            raise UnsupportedError(f"this version of qdrant-client cannot set the {' and '.join(given)} of {name}")
        return getattr(models, f"{name.title()}Query")(**{name: model(**given)})

    if isinstance(rule, RRF):
        k = rule.constant + rule.first_rank
        weights = None if set(rule.weights or ()) <= {1} else rule.weights
        if k < 1 or k % 1 or rule.scaled or (weights and rule.weighting != "rank"):
            raise UnsupportedError(
                "Qdrant's RRF has a whole k from 1 and weights of its own kind, as in qdrant_rrf:1,2"
            )
        return form("rrf", k=None if k == _DEFAULT_K else int(k), weights=weights)
    if isinstance(rule, Weighted) and (rule.normalize, rule.combine) == ("dbsf", "sum"):
        return form("dbsf", weights=rule.weights)
    raise UnsupportedError("Qdrant fuses only by qdrant_rrf or dbsf")


def _with(model: Any, **fields: Any) -> Any:
    return (getattr(model, "model_copy", None) or model.copy)(update=fields)


def _examples(arguments: Mapping[str, Any]) -> Iterator[str]:
    """The ids of the collection's own points that a query and its prefetches search by."""

    def ids(value: Any) -> Iterator[str]:
        if isinstance(value, int | str | UUID):
            yield str(value)
        for name in _EXAMPLES:
            part = getattr(value, name, None)
            for each in part if isinstance(part, list) and name not in ("nearest", "target", "example") else [part]:
                yield from ids(each) if each is not None else ()

    if getattr(arguments.get("lookup_from"), "collection", None) is None:
        yield from ids(arguments.get("query"))
    for prefetch in _prefetches(arguments):
        yield from _examples(_arguments(prefetch))


def _copied(value: Any) -> Any:
    """The caller waits for this, and `deepcopy` is slow on a vector."""
    return pickle.loads(pickle.dumps(value))


class _Query(HybridRequest):
    engine = "qdrant"

    def __init__(self, client: Any, arguments: dict[str, Any], plan: Plan, send: Callable[[], Awaitable[Any]]) -> None:
        self.client, self.plan, self._arguments, self._send = client, plan, arguments, send
        self.asynchronous = inspect.iscoroutinefunction(client.query_points)
        self._sent: Mapping[str, Any] | None = None
        """The arguments of a live replay's changed request."""
        self._inner, self._id_field = _inner_fusion(arguments), _INTEGRATION.id_field

    def detach(self) -> None:
        parts = [self._arguments["query"], *_prefetches(self._arguments)]
        # Its embedder keeps a query's texts in a buffer with no lock, and would block an event loop.
        if not self.client.cloud_inference and self.client._inference_inspector.inspect(parts):
            raise UnsupportedError("the client embeds its query, which cannot be done beside your own searches")
        self._arguments, self._inner, lanes = _copied((self._arguments, self._inner, self.plan.lanes))
        self.plan = replace(self.plan, lanes=lanes)

    async def _query(self, arguments: Mapping[str, Any]) -> Any:
        response = self.client.query_points(**arguments)
        return await response if self.asynchronous else response

    async def send(self, changed: Plan | None) -> Any:
        return await (self._send() if changed is None else self._send_plan(changed))

    async def _send_plan(self, plan: Plan, **others: Any) -> Any:
        from qdrant_client import models
        from qdrant_client.http.models import QueryResponse

        every, plan = plan.lanes, plan.active()
        arguments = {**self._arguments, "limit": plan.limit, "offset": plan.offset, "score_threshold": plan.min_score}
        arguments["prefetch"] = lanes = [_with(lane.source, limit=lane.limit) for lane in plan.lanes]
        kept = plan.fusion.max_length
        if not lanes or not plan.limit or kept == 0:
            return QueryResponse(points=[])
        if plan.rescoring is None:
            limit = plan.limit if kept is None else min(plan.limit, max(kept - plan.offset, 1))
            arguments |= {"query": _fusion_query(plan.fusion), "using": None, "limit": limit}
            arguments["query_filter"] = self._filter()
        elif self._inner is not None or plan.fusion != Dedupe():
            kept = kept or sum(lane.limit for lane in lanes)
            fields = {"prefetch": lanes, "query": _fusion_query(plan.fusion), "limit": kept}
            arguments["prefetch"] = _with(self._inner or models.Prefetch(), **fields)
        elif hasattr(arguments["query"], "formula"):
            # A formula names the lanes' scores by place, so a removed lane stays, and finds nothing.
            empty = models.Prefetch(filter=models.Filter(must=[models.HasIdCondition(has_id=[])]), limit=1)
            arguments["prefetch"] = [_with(lane.source, limit=lane.limit) if lane.limit else empty for lane in every]
        self._sent = self._sent or arguments
        return await self._query(arguments | others)

    def _filter(self, *own: Any) -> Any:
        """Qdrant applies a query's filter within each of its prefetches."""
        from qdrant_client import models

        filters = (self._arguments.get("query_filter"), self._inner and self._inner.filter, *own)
        given = [each for each in filters if each is not None]
        return models.Filter(must=given) if len(given) > 1 else next(iter(given), None)

    def hits(self, response: Any) -> list[Hit]:
        points = response if isinstance(response, list) else response.points
        return [Hit(self._id(point), point.score, point.payload or None) for point in points]

    def _id(self, point: Any) -> Any:
        found = point.payload if self._id_field else None
        for name in (self._id_field or "").split("."):
            found = found.get(name) if isinstance(found, Mapping) else None
        return point.id if found is None else found

    async def search_lane(self, lane: Lane) -> list[Hit]:
        shared = {name: value for name, value in self._arguments.items() if name in _SHARED}
        own = {**_arguments(lane.source), "query_filter": self._filter(lane.source.filter), "limit": lane.limit}
        response, examples = await self._query(shared | own), set(_examples(self._sent or self._arguments))
        # Qdrant leaves it out of every lane, but only while the request has the lane that searches by it.
        if any(str(point.id) in examples for point in response.points):
            raise UnsupportedError("one of its lanes, searched alone, finds a point that another searches by")
        return self.hits(response)

    async def rescore(self, plan: Plan) -> list[Hit]:
        whole = Plan(plan.lanes, plan.fusion, sum(lane.limit for lane in plan.lanes), rescoring=plan.rescoring)
        return self.hits(await self._send_plan(whole, with_vectors=False))
