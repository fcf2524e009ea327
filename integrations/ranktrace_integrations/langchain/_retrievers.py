"""Retrievers. Those that only combine others are no operators themselves: their parts are."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any

from ranktrace import _health, arg
from ranktrace.rules import RRF, Dedupe, Prefix, Rule
from ranktrace_integrations import _scopes
from ranktrace_integrations._hooks import Hook, Intercepted, listening, recording, stock
from ranktrace_integrations._scopes import Scope, entered, same_items
from ranktrace_integrations._steps import Changes, Step, altered, merges_by_id, report_scores, settings_of
from ranktrace_integrations.langchain import _compressors
from ranktrace_integrations.langchain._components import (
    INTEGRATION,
    PACKAGE,
    Inherited,
    parts_of,
    reader_of,
    survey,
    unbound,
    without_store_ids,
)

_METHODS = (
    *("_get_relevant_documents", "_aget_relevant_documents", "invoke", "ainvoke", "rank_fusion", "arank_fusion"),
    *("merge_documents", "amerge_documents", "retrieve_documents", "aretrieve_documents", "unique_union"),
)
_SCORED = [f"similarity_search_with_{what}" for what in ("score", "score_by_vector", "relevance_scores")]


def install() -> None:
    hooks: dict[str, Hook] = {"invoke": _invoke, "ainvoke": _invoke, "weighted_reciprocal_rank": _fuse}
    hooks |= {
        "rank_fusion": _lanes,
        "arank_fusion": _lanes,
        "generate_queries": _rewrite,
        "agenerate_queries": _rewrite,
    }
    INTEGRATION.wrap_family("langchain_core.retrievers:BaseRetriever", hooks)
    INTEGRATION.wrap(f"{__name__}:_Lane", _invoke_lane, "invoke", "ainvoke")


async def _invoke(call: Intercepted) -> Any:
    component, query = call.component, call[0]
    keywords = {name: value for name, value in call.keywords.items() if name not in ("run_id", "verbose")}
    known = stock(component, PACKAGE, *_METHODS)
    with entered(component, survey, {"query": query, **keywords}) as scope:
        if scope.frame is None:
            return await call.proceed()
        if known == "EnsembleRetriever" and scope.reader is None and _lacks_ids(component):
            scope.reader = functools.partial(without_store_ids, component.id_key)
        if (combined := _COMBINERS.get(known)) is None:
            scope.output = await _retrieve(scope, call, known, {"query": query, **keywords})
        else:
            scope.output = await combined(scope, await call.proceed(), query)
        return scope.output


def _lacks_ids(ensemble: Any) -> bool:
    """Whether a lane holds documents without ids. Those of the other lanes are then their store's invention."""
    held = (vars(part).get("docs") for part in parts_of(ensemble))
    return any(isinstance(docs, list) and docs and getattr(docs[0], "id", "") is None for docs in held)


async def _retrieve(scope: Scope, call: Intercepted, known: str | None, arguments: dict[str, Any]) -> Any:
    component, fields = call.component, vars(call.component)
    store, options = fields.get("vectorstore"), fields.get("search_kwargs")
    options = options if isinstance(options, dict) else {}
    own = settings_of(component)
    settings = {"k": 4} if known == "VectorStoreRetriever" and _is_exhaustive(component) else {}
    settings = {name: value for name, value in (settings | own | options).items() if name not in arguments}

    async def run(changes: Changes) -> Any:
        passed = {0 if name == "query" else name: changes.pop(name) for name in arguments if name in changes}
        attributes = {name: changes.pop(name) for name in own if name in changes and name not in options}
        if changes:
            attributes["search_kwargs"] = options | changes
        if store is not None:
            INTEGRATION.overhear(store, *_SCORED, *(f"a{name}" for name in _SCORED))
        elif known == "BM25Retriever":
            INTEGRATION.overhear(component.vectorizer, "get_scores")
        with listening() as heard:
            result = await call.proceed(passed, altered(component, attributes))
        if heard and known == "BM25Retriever":
            import numpy as np

            report_scores(np.sort(heard[-1])[::-1][: len(result)])
        elif heard and store is not None:
            pairs = [pair for found in heard if isinstance(found, list) for pair in found if type(pair) is tuple]
            scores = {id(pair[0]): pair[1] for pair in pairs}
            if all(id(document) in scores for document in result):
                report_scores(scores[id(document)] for document in result)
        _inherit_from_parts(scope)
        return result

    # Both sort every document and then cut, so a shallower result is the start of a deeper one.
    prefix = known == "BM25Retriever" or (known == "VectorStoreRetriever" and _is_exhaustive(component))
    step = Step("retrieve", scope.name, run, (), arguments, settings, Prefix() if prefix else None, scope.reader)
    return await INTEGRATION.operate(scope, step, alone=True)


def _is_exhaustive(retriever: Any) -> bool:
    in_memory = stock(retriever.vectorstore, PACKAGE, "similarity_search") == "InMemoryVectorStore"
    return bool(in_memory and retriever.search_type == "similarity")


def _inherit_from_parts(scope: Scope) -> None:
    """A retriever that ran other operators returns documents under the ids that they had there."""
    call = recording()
    if call is not None and (parts := [c.value for c in scope.search.calls if c.parent is call and c.seen]):
        call.spec.reader = Inherited(scope.search, [part for part in parts if isinstance(part, list)])


async def _lanes(call: Intercepted) -> Any:
    """An ensemble's lane may be any runnable, such as a function."""
    from langchain_core.retrievers import BaseRetriever

    def is_retriever(lane: Any) -> bool:
        return isinstance(vars(lane).get("default", lane), BaseRetriever)

    lanes = call.component.retrievers
    if all(is_retriever(unbound(lane)) for lane in lanes):
        return await call.proceed()
    wrapped = [lane if is_retriever(unbound(lane)) else _Lane(lane) for lane in lanes]
    return await call.proceed({}, altered(call.component, {"retrievers": wrapped}))


class _Lane:
    """Stands for a lane that is no retriever, so that it can be hooked as one."""

    def __init__(self, runnable: Any) -> None:
        self.bound = runnable

    def invoke(self, query: Any, config: Any = None) -> Any:
        return self.bound.invoke(query, config)

    async def ainvoke(self, query: Any, config: Any = None) -> Any:
        return await self.bound.ainvoke(query, config)


async def _invoke_lane(call: Intercepted) -> Any:
    from langchain_core.documents import Document

    with entered(unbound(call.component), survey, {"query": call[0]}) as scope:

        async def run(changes: Changes) -> Any:
            result = await call.proceed({0: changes.get("query", call[0])})
            _inherit_from_parts(scope)
            # As the ensemble would do next. A bare text would be taken for an id.
            return [Document(each) if isinstance(each, str) else each for each in result]

        step = Step("retrieve", scope.name, run, (), {"query": call[0]}, reader=scope.reader)
        scope.output = await INTEGRATION.operate(scope, step)
        return scope.output


async def _fuse(call: Intercepted) -> Any:
    from langchain_core.documents import Document

    ensemble, scope = call.component, _scopes.current()
    if scope is None or not hasattr(scope.component, "weighted_reciprocal_rank"):
        return await call.proceed()
    lanes = [scope.original(lane, unbound(source)) for lane, source in zip(call[0], ensemble.retrievers, strict=False)]
    known = stock(ensemble, PACKAGE, "weighted_reciprocal_rank") == "EnsembleRetriever"

    def key(document: Any) -> Hashable:
        return document.page_content if ensemble.id_key is None else document.metadata.get(ensemble.id_key)  # type: ignore[no-any-return]

    async def run(changes: Changes) -> Any:
        result = await call.proceed({}, changed := altered(ensemble, changes))
        if known:
            # The scores never leave the method, so they are added up again, and held against its order.
            totals: dict[Hashable, float] = defaultdict(float)
            for lane, weight in zip(lanes, changed.weights, strict=True):
                for rank, document in enumerate(lane, 1):
                    totals[key(document)] += weight / (rank + changed.c)
            if sorted(totals, key=totals.__getitem__, reverse=True) == list(map(key, result)):
                report_scores(totals[key(document)] for document in result)
        return result

    by_id = known and merges_by_id(scope.search, lanes, Document, key)
    rule = RRF(constant=arg("c"), weights=arg("weights")) if by_id else None
    if known and rule is None:
        problem = f"{scope.name} merges documents whose ids differ, so ranktrace can replay such searches only live."
        _health.warn_once(("ensemble", scope.name), f"{problem} Give a document one Document.id in every lane.")
    # A subclass's own code runs as a retriever, under the ensemble's name.
    name = scope.name if scope.frame is recording() else f"{scope.name}_fusion"
    settings = {"weights": ensemble.weights, "c": ensemble.c}
    step = Step("fuse", name, run, lanes, {}, settings, rule, reader_of(scope.search, lanes, copies=not known))
    return await INTEGRATION.operate(scope, step)


async def _rewrite(call: Intercepted) -> Any:
    scope = _scopes.current()
    if scope is None or scope.component is not call.component:
        return await call.proceed()

    async def run(changes: Changes) -> Any:
        return await call.proceed({0: changes.get("query", call[0])})

    def only_the_query(**_: Any) -> list[str]:
        return [] if getattr(call.component, "include_original", False) else [call[0]]

    step = Step("rewrite", f"{scope.name}_queries", run, (), {"query": call[0]}, bypass=only_the_query)
    queries = await INTEGRATION.operate(scope, step)
    return list(queries)  # The retriever appends to it.


async def _ensemble(scope: Scope, result: Any, query: str) -> Any:
    return result


async def _compressed(scope: Scope, result: Any, query: str) -> Any:
    last = scope.parts[-1] if scope.parts else None
    if last is None or type(last.output) is not list or not same_items(last.output, result):
        return result
    if not result and last.component is unbound(scope.component.base_retriever):
        return await _compressors.skipped(scope.component.base_compressor, last.output, query)
    return last.output


async def _merged(scope: Scope, result: Any, query: str) -> Any:
    outputs = {id(part.component): part.output for part in scope.parts}
    return await _fused(scope, result, [outputs[id(lane)] for lane in scope.component.retrievers], None)


async def _united(scope: Scope, result: Any, query: str) -> Any:
    from langchain_core.documents import Document

    lanes = [part.output for part in scope.parts if part.component is scope.component.retriever]
    by_id = merges_by_id(scope.search, lanes, Document, lambda each: (each.id, each.page_content, repr(each.metadata)))
    return await _fused(scope, result, lanes, Dedupe() if by_id else None)


async def _fused(scope: Scope, result: Any, lanes: Sequence[Any], rule: Rule | None) -> Any:
    """Record a fusion that has no method of its own, and so has already happened."""

    async def run(changes: Changes) -> Any:
        return result

    step = Step("fuse", scope.name, run, lanes, rule=rule, reader=reader_of(scope.search, lanes, copies=False))
    return await INTEGRATION.operate(scope, step)


_COMBINERS: dict[str | None, Callable[[Scope, Any, str], Awaitable[Any]]] = {
    "ContextualCompressionRetriever": _compressed,
    "EnsembleRetriever": _ensemble,
    "MergerRetriever": _merged,
    "MultiQueryRetriever": _united,
}
