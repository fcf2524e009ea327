"""Running one component as an operator, with its rule if it is a stock one."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ranktrace import arg
from ranktrace._lineage import Kind
from ranktrace.rules import RRF, Dedupe, Pointwise, Prefix, Rule, Weighted
from ranktrace_integrations._hooks import Intercepted, listening, stock
from ranktrace_integrations._scopes import Scope
from ranktrace_integrations._steps import Changes, Integration, Step, altered

INTEGRATION = Integration("haystack", lambda document: getattr(document, "content", None))
_PACKAGE = "haystack"
QUERIES = ("query", "queries", "question", "text")
_RANKER = "SentenceTransformersSimilarityRanker"


def holds_documents(socket: Any) -> bool:
    return "Document]" in str(socket.type)


@dataclasses.dataclass
class ComponentRun:
    """One run of a component that gives documents, or something to search with."""

    scope: Scope
    call: Intercepted
    node: Mapping[str, Any]
    inputs: Mapping[str, Any]
    taken: str | None
    given: str

    async def operate(self, kind: Kind, lists: list[Any]) -> Any:
        instance, scope = self.node["instance"], self.scope
        known = stock(instance, _PACKAGE, "run", "run_async")
        arguments, settings = self._values()
        rule: Rule | None = None
        limit = None
        if known in ("InMemoryBM25Retriever", "InMemoryEmbeddingRetriever"):
            rule = Prefix(arg("top_k"))
        elif known == "DocumentJoiner" and lists:
            settings["weights"] = instance.weights or [1 / len(lists)] * len(lists)
            rule = _fusion_rule(instance, lists)
        elif known == _RANKER and (settings | arguments).get("score_threshold") is None and "top_k" in settings:
            limit = settings.pop("top_k")
            lists = [await self._deduplicated(lists)] if len(lists) > 1 else lists
            rule = Pointwise() if len({document.id for document in lists[0]}) == len(lists[0]) else None

        async def run(changes: Changes) -> Any:
            node = self.node
            if known == "DocumentJoiner" and "weights" in changes:
                node = {**node, "instance": _reweighted(instance, changes.pop("weights"))}
            if limit is not None:
                INTEGRATION.overhear(instance._cross_encoder, "rank")
                changes[self.taken or ""] = lists[0]
            with listening() as heard:
                outputs = await self.call.proceed({1: node, 2: {**self.inputs, **changes}})
            if self.given not in outputs:
                return None
            return _uncut(outputs[self.given], lists[0], heard[-1]) if rule and limit and heard else outputs[self.given]

        # What it sends besides its result is not remembered, so a live replay has to run it every time.
        sends_more = any(key != self.given and socket.receivers for key, socket in self.node["output_sockets"].items())
        step = Step(
            kind, scope.name, run, lists, arguments, settings, rule, flags=("undeclared",) if sends_more else ()
        )
        result = await INTEGRATION.operate(scope, step)
        if limit is None or (self.call.ran and len(result) < len(lists[0])):
            return result
        return await INTEGRATION.cut(scope, result, "top_k", limit)

    def _values(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What other components sent it, or is a query; and what the application or the constructor gave it."""
        arguments, settings = {}, {}
        for key, socket in self.node["input_sockets"].items():
            if key in self.inputs and key != self.taken and not holds_documents(socket):
                value = self.inputs[key]
                if socket.senders or key in QUERIES:
                    arguments[key] = value
                else:
                    settings[key] = vars(self.node["instance"]).get(key) if value is None else value
        return arguments, settings

    async def _deduplicated(self, lanes: Sequence[Any]) -> Any:
        """The ranker begins with this, which the rule for its scoring could not express."""
        from haystack.utils.misc import _deduplicate_documents

        async def run(changes: Changes) -> Any:
            return _deduplicate_documents([document for lane in lanes for document in lane])

        return await INTEGRATION.operate(self.scope, Step("fuse", f"{self.scope.name}_join", run, lanes, rule=Dedupe()))


def _fusion_rule(joiner: Any, lanes: Sequence[Any]) -> Rule | None:
    mode, limit = str(joiner.join_mode), arg("top_k")
    if not stock(joiner, _PACKAGE, "_rrf", "_merge"):
        return None
    if not joiner.sort_by_score:
        # Of two occurrences it keeps the place of the first and the score of the better.
        return Dedupe(limit) if mode == "concatenate" and len(lanes) <= 2 else None
    if mode == "reciprocal_rank_fusion":
        return RRF(constant=61, limit=limit, weights=arg("weights"), first_rank=0, scaled=True)
    if any(document.score is None for lane in lanes for document in lane):
        return None
    if mode == "merge":
        return Weighted(weights=arg("weights"), limit=limit)
    return Weighted(limit=limit, combine="max") if mode == "concatenate" else None


def _reweighted(joiner: Any, weights: Sequence[float]) -> Any:
    changed = altered(joiner, {"weights": weights})
    changed.join_mode_function = getattr(changed, joiner.join_mode_function.__name__)
    return changed


def _uncut(kept: list[Any], documents: Sequence[Any], ranked: Sequence[Mapping[str, Any]]) -> list[Any]:
    """The ranker's result, followed by the documents that its model scored and it cut."""
    scored = [(documents[each["corpus_id"]], float(each["score"])) for each in ranked]
    if [(each.id, each.score) for each in kept] != [(each.id, score) for each, score in scored[: len(kept)]]:
        return kept
    return kept + [dataclasses.replace(each, score=score) for each, score in scored[len(kept) :]]
