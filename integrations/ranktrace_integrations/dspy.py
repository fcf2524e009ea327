"""DSPy's retrievers and tools as operators, and each call of a program as a search."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ranktrace.internal import current_settings, query_in
from ranktrace_integrations._framework import AgentIntegration, Changes, class_name, current
from ranktrace_integrations._patching import Intercepted, captured_returns

__all__ = ["instrument", "uninstrument"]

_INTEGRATION = AgentIntegration("dspy")


def instrument(*, retrieval_tools: Iterable[str] | None = None) -> None:
    """Record DSPy's retrievals from now on. A second call only replaces the option.

    Args:
        retrieval_tools: The tools that retrieve. By default, those with `search`, `retriev` or `lookup` in their name.
    """
    _INTEGRATION.begin("dspy")
    _INTEGRATION.choose(retrieval_tools)
    _INTEGRATION.wrap("dspy:Module", _program, "__call__", "acall")
    _INTEGRATION.wrap("dspy:Tool", _tool, "__call__", "acall")
    _INTEGRATION.wrap_family("dspy.retrievers:Embeddings", {"forward": _embeddings})
    _INTEGRATION.wrap_family("dspy:Retrieve", {"forward": _retrieve})


def uninstrument() -> None:
    """Put DSPy's own methods back."""
    _INTEGRATION.remove()


async def _program(call: Intercepted) -> Any:
    if current() is not None:
        return await call.proceed()
    query = query_in({"input": call[0], **call.keywords}, current_settings().redactor)

    def answers(prediction: Any) -> list[Any]:
        return [value for value in getattr(prediction, "_store", {}).values() if isinstance(value, str)]

    return await _INTEGRATION.program(call, class_name(call.component).replace("re_act", "react"), query, answers)


async def _tool(call: Intercepted) -> Any:
    tool = call.component
    if tool.name in ("submit", "finish"):  # How ReAct's model says that it is done.
        return await call.proceed()

    async def run(changes: Changes) -> Any:
        output = await call.proceed(changes)
        return getattr(output, "passages", output)

    await _INTEGRATION.tool(tool, tool.name, call.keywords, run)
    return call.result if call.ran else []


async def _embeddings(call: Intercepted) -> Any:
    import dspy

    async def run(changes: Changes) -> Any:
        _INTEGRATION.watch_returns(call.component.search_fn, "__call__")
        with captured_returns() as returns:
            result = await call.proceed({0: changes.get("query", call[0])})
        searched = returns and len(returns[-1]) == 3 and returns[-1][1] is result.indices
        scores = returns[-1][2] if searched else [None] * len(result.passages)
        found = zip(result.passages, result.indices, scores, strict=True)
        return [{"text": text, "score": score, "metadata": {"index": index}} for text, index, score in found]

    await _INTEGRATION.retrieve(call.component, class_name(call.component), {"query": call[0]}, run)
    return call.result if call.ran else dspy.Prediction(passages=[], indices=[], scores=[])


async def _retrieve(call: Intercepted) -> Any:
    import dspy

    async def run(changes: Changes) -> Any:
        places = {"query": 0, "k": 1}
        if callable(model := dspy.settings.rm):
            _INTEGRATION.watch_returns(model, "__call__")
        with captured_returns() as returns:
            result = await call.proceed({places.get(name, name): value for name, value in changes.items()})
        passages = getattr(result, "passages", result)
        # The retrieval model gives ids and scores, of which `Retrieve` keeps only the text.
        hits = returns[-1] if returns and isinstance(returns[-1], list) else []
        if hits and all(isinstance(hit, Mapping) for hit in hits) and [h.get("long_text") for h in hits] == passages:
            return [{**hit, "text": hit["long_text"]} for hit in hits]
        return passages

    k = getattr(call.component, "k", None) if call[1] is None else call[1]
    arguments = {"query": call[0], **({} if k is None else {"k": k}), **call.keywords}
    await _INTEGRATION.retrieve(call.component, class_name(call.component), arguments, run)
    return call.result if call.ran else dspy.Prediction(passages=[])
