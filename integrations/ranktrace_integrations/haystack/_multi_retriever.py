"""`MultiRetriever` runs its lanes and its fusion itself, out of the pipeline's sight."""

from __future__ import annotations

import contextvars
from collections.abc import Awaitable, Callable
from typing import Any

from ranktrace import arg
from ranktrace.rules import RRF, Dedupe, Rule
from ranktrace_integrations._hooks import finish, stock
from ranktrace_integrations._scopes import Scope, entered
from ranktrace_integrations._steps import Changes, Step, altered
from ranktrace_integrations.haystack._operators import INTEGRATION


def has_lanes(instance: Any) -> bool:
    known = stock(instance, "haystack", "run", "run_async", "_merge_results") == "MultiRetriever"
    return known and hasattr(instance, "_merge_results")


def with_traced_lanes(scope: Scope) -> Any:
    """A copy of the scope's retriever, for one run."""
    retriever = scope.component

    def fuse(lanes: list[Any], top_k: int | None = None) -> Any:
        async def run(changes: Changes) -> Any:
            return retriever._merge_results(lanes, top_k=changes.get("top_k", top_k))

        rule: Rule | None = Dedupe() if len(lanes) <= 2 else None
        if top_k is not None or retriever.join_mode == "reciprocal_rank_fusion":
            weights = [1 / len(lanes)] * len(lanes) if lanes else None
            rule = RRF(constant=61, limit=arg("top_k"), weights=weights, first_rank=0, scaled=True)
        return finish(INTEGRATION.operate(scope, Step("fuse", scope.name, run, lanes, {}, {"top_k": top_k}, rule)))

    lanes = {name: _Lane(lane, scope) for name, lane in retriever.retrievers.items()}
    return altered(retriever, {"retrievers": lanes, "_merge_results": fuse})


class _Lane:
    def __init__(self, retriever: Any, scope: Scope) -> None:
        self._retriever, self._names = retriever, scope.names
        self._context = contextvars.copy_context()  # The lanes run in a pool that does not carry it.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._retriever, name)

    def run(self, **inputs: Any) -> Any:
        async def search(**inputs: Any) -> Any:
            return self._retriever.run(**inputs)

        return self._context.copy().run(finish, self._operate(search, inputs))

    async def run_async(self, **inputs: Any) -> Any:
        from haystack.utils.async_utils import _execute_component_async

        return await self._operate(lambda **given: _execute_component_async(self._retriever, **given), inputs)

    async def _operate(self, search: Callable[..., Awaitable[Any]], inputs: dict[str, Any]) -> Any:
        async def run(changes: Changes) -> Any:
            return (await search(**inputs | changes)).get("documents", [])

        arguments = {name: value for name, value in inputs.items() if name != "top_k"}
        settings = {"top_k": inputs.get("top_k", getattr(self._retriever, "top_k", None))}
        with entered(self._retriever, lambda _: self._names, {}) as scope:
            step = Step("retrieve", scope.name, run, (), arguments, settings)
            return {"documents": await INTEGRATION.operate(scope, step)}
