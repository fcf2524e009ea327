"""Seeing inside a hybrid request to any engine, given a way to search each of its lanes alone."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any, TypeVar, cast

from ranktrace.internal import Reader, candidate, shapes
from ranktrace.rules import Rule, argument_names
from ranktrace_integrations._framework import valid_name
from ranktrace_integrations._hybrid import (
    Hit,
    HybridRequest,
    Lane,
    Plan,
    UnsupportedError,
    as_operator,
    check_share,
    recording,
)
from ranktrace_integrations._patching import finish

__all__ = ["hybrid_search"]

T = TypeVar("T")


def hybrid_search(
    engine: str,
    request: Callable[[dict[str, int], Any, int], T],
    *,
    lanes: Mapping[str, Callable[[int], Any]],
    depth: int | Mapping[str, int],
    fusion: Rule,
    limit: int,
    share: float = 0.0,
    candidates: Reader | None = None,
) -> T:
    """Return `request(depths, fusion, limit)`, and record it as its lanes, its fusion and its cut.

    If `request` returns a coroutine, await the result; the lanes may then be async too.

    Args:
        engine: Begins the operators' names.
        request: Makes the hybrid request. A live replay gives it other values, and a depth of 0 for a removed lane.
        lanes: By name, a function from a depth to that lane's hits, in the order that the fusion takes them.
        depth: How many candidates each lane gives: one number, or one for each name.
        fusion: What the engine does with the lanes, such as `rules.RRF(ties="any")`.
        limit: How many hits the request returns.
        share: Of production searches, those whose lanes are searched again, in the background.
        candidates: Turns a response, and a lane's hits, into ids or `(id, score)`, if its shape is not known.
    """
    check_share(share)
    depths = dict(depth) if isinstance(depth, Mapping) else dict.fromkeys(lanes, depth)
    if not lanes or depths.keys() != lanes.keys():
        raise ValueError(f"give at least one lane, and a depth for each: the lanes are {list(lanes)}")
    if not (isinstance(fusion, Rule) and fusion.is_fusion) or argument_names(fusion) or fusion.max_length is not None:
        raise ValueError(f"fusion is a rules.RRF or rules.Weighted with plain values and no limit, not {fusion!r}")
    if len(getattr(fusion, "weights", None) or lanes) != len(lanes):
        raise ValueError(f"fusion needs {len(lanes)} weights, one for each lane")
    if not recording():
        return request(depths, fusion, limit)
    plan = Plan(tuple(Lane(name, depths[name], search) for name, search in lanes.items()), fusion, limit)
    made = _Request(valid_name(engine)[:50], plan, request, candidates)
    return cast(T, as_operator(made, share, made.run))


class _AsyncError(Exception):
    """The request turned out to be async, which a lambda shows only once it is called."""


class _Request(HybridRequest):
    def __init__(self, engine: str, plan: Plan, request: Callable[..., Any], reader: Reader | None) -> None:
        self.engine, self.plan, self._request, self._reader = engine, plan, request, reader
        self.client, self.asynchronous = hybrid_search, inspect.iscoroutinefunction(request)
        self._unawaited: Any = None

    def run(self, record: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        if not self.asynchronous:
            try:
                return finish(record())
            except _AsyncError:
                self.asynchronous = True
        return record()

    async def _result(self, value: Any) -> Any:
        return await value if self.asynchronous and inspect.isawaitable(value) else value

    async def send(self, changed: Plan | None) -> Any:
        plan = changed or self.plan
        depths = {lane.name: lane.limit for lane in plan.lanes}
        response = self._unawaited or self._request(depths, plan.fusion, plan.limit)
        if inspect.iscoroutine(response) and not self.asynchronous:
            self._unawaited = response
            raise _AsyncError
        return await self._result(response)

    def hits(self, response: Any) -> list[Hit]:
        if (items := shapes.members(response, self._reader)[0]) is None:
            raise UnsupportedError(f"it cannot read a {type(response).__name__}; return a list, or give candidates=")
        return [Hit(*candidate(item), item) for item in items]

    async def search_lane(self, lane: Lane) -> list[Hit]:
        hits = await self._result(lane.source(lane.limit))
        # Unlike the response, a lane's cursor is ours to use up.
        return self.hits(list(hits) if self._reader is None and isinstance(hits, Iterator) else hits)
