"""Programs in which a model decides what to retrieve. What it would do otherwise only a live replay can show."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

from ranktrace.internal import (
    ActiveCall,
    candidate,
    current_settings,
    query_in,
    shapes,
    warn_once,
)
from ranktrace_integrations._framework import Changes, ComponentStep, Integration, entered, valid_name
from ranktrace_integrations._patching import Intercepted, recording

_RETRIEVES = re.compile("search|retriev|look_?up", re.IGNORECASE)


class AgentIntegration(Integration):
    retrieval_tools: frozenset[str] | None = None

    def choose(self, names: Iterable[str] | None) -> None:
        self.retrieval_tools = None if names is None else frozenset([names] if isinstance(names, str) else names)

    async def program(self, call: Intercepted, name: str, query: Any, answers: Callable[[Any], list[Any]]) -> Any:
        """One search, whose ranking is everything that was retrieved, in the order that it was asked for."""
        outer = recording()
        before = 0 if outer is None else len(outer.search.calls)
        with entered(call.component, lambda each: {id(each): valid_name(name)}, {"query": query}) as scope:
            try:
                result = await call.proceed()
            finally:
                if outer is None and scope.frame and not any(c.spec.kind == "retrieve" for c in scope.search.calls):
                    scope.search.deliver = lambda trace: None  # It was no search after all.
            if scope.frame is not None:
                scope.output = _retrieved(scope.frame, scope.search.calls[before:])
                scope.returned = [result, *answers(result)]
            return result

    async def tool(
        self, tool: Any, name: str, arguments: Mapping[str, Any], run: Callable[[Changes], Awaitable[Any]]
    ) -> None:
        """Run a tool as an operator, unless a live replay removes it. `run` returns the tool's output."""
        names = self.retrieval_tools
        if _RETRIEVES.search(name) if names is None else name in names:
            return await self.retrieve(tool, name, arguments, run)

        async def act(changes: Changes) -> None:
            await run(changes)

        if recording() is None:
            return await act({})
        with entered(tool, lambda each: {id(each): valid_name(name)}, {}) as scope:
            await self.operate(scope, ComponentStep("route", scope.name, act, (), arguments, flags=("side_effects",)))

    async def retrieve(
        self, source: Any, name: str, arguments: Mapping[str, Any], run: Callable[[Changes], Awaitable[Any]]
    ) -> None:
        async def read(changes: Changes) -> Any:
            output, call = await run(changes), recording()
            found = _passages(output)
            if found is None and call is not None:
                # A tool that formats the results of a traced retriever.
                found = _retrieved(call, call.search.calls)
            if found is None:
                problem = f"ranktrace finds no candidates in what {name} returned."
                warn_once(("tool", name), f"{problem} Let it return a list, or JSON, of passages.")
            return found

        # The arguments are the model's choice, so they are not admitted as the search's own.
        query = {} if recording() else {"query": query_in(arguments, current_settings().redactor)}
        with entered(source, lambda each: {id(each): valid_name(name)}, query) as scope:
            step = ComponentStep(
                "retrieve", scope.name, read, (), arguments, bypass=lambda **_: [], flags=("undeclared",)
            )
            scope.output = await self.operate(scope, step)


def _passages(output: Any) -> list[Any] | None:
    if isinstance(output, str):
        with contextlib.suppress(ValueError):
            output = json.loads(output)
    if isinstance(output, Mapping):
        lists = [value for value in output.values() if isinstance(value, list)]
        output = lists[0] if len(lists) == 1 else None
    if not isinstance(output, list | tuple):
        return None
    # A tool's texts are for the model to read. They are no ids.
    found = [{"text": each} if isinstance(each, str) else each for each in output]
    return found if shapes.read(found) is not None else None


def _retrieved(within: ActiveCall, calls: Sequence[ActiveCall]) -> list[Any] | None:
    """Each candidate of the results that went to no other operator within the call. None if one is unknown."""

    def shown(call: ActiveCall) -> bool:
        parent = call.parent
        while parent is not None and parent is not within and not parent.lists_out:
            parent = parent.parent
        return parent is within and call.lists_out and call.error is None

    passed_on = {id(given.value) for call in calls if call.lists_out for given in call.lists}
    results = [call for call in calls if shown(call) and id(call.value) not in passed_on]
    if not results or any(call.seen is None for call in results):
        return None
    found: dict[str, Any] = {}
    for call in results:
        for item in shapes.members(call.value, call.spec.reader)[0] or ():
            found.setdefault(candidate(item)[0], item)
    return list(found.values())
