"""A pipeline: which orders of stages are valid, and the traced function that one becomes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ranktrace as rt
from ranktrace.internal import MAX_NAME, InputError
from ranktrace_experiments.stages.base import Operator, Stage, StageContext
from ranktrace_experiments.stages.basic import Chunk, Fusion


@dataclass(frozen=True)
class NamedStage:
    name: str
    stage: Stage


Lanes = tuple[tuple[NamedStage, ...], ...]
Chain = Sequence[NamedStage | Lanes]


@dataclass(frozen=True)
class Pipeline:
    label: str
    chain: Chain
    grid: Mapping[str, Any] = field(default_factory=dict)

    @property
    def chunking(self) -> Chunk | None:
        first = self.chain[0]
        return first.stage if isinstance(first, NamedStage) and isinstance(first.stage, Chunk) else None


def nodes(chain: Chain) -> Iterator[tuple[int | None, NamedStage]]:
    """In the order they run, each with its lane."""
    for step in chain:
        if isinstance(step, NamedStage):
            yield None, step
        else:
            yield from ((number, node) for number, lane in enumerate(step) for node in lane)


def chain_of(steps: Sequence[Any], node: Callable[[Any], NamedStage]) -> Chain:
    """From nested lists, as a config has them."""

    def lane(given: Any) -> tuple[NamedStage, ...]:
        return tuple(map(node, given if isinstance(given, list | tuple) else [given]))

    return tuple(tuple(map(lane, step)) if isinstance(step, list | tuple) else node(step) for step in steps)


def nested(chain: Chain, shown: Callable[[NamedStage], Any]) -> list[Any]:
    """The reverse of `chain_of`."""
    return [
        shown(step) if isinstance(step, NamedStage) else [list(map(shown, lane)) for lane in step] for step in chain
    ]


def describe(chain: Chain) -> str:
    def lanes(step: Lanes) -> str:
        return " + ".join(describe(lane) if len(lane) == 1 else f"({describe(lane)})" for lane in step)

    return " > ".join(step.name if isinstance(step, NamedStage) else lanes(step) for step in chain)


def order_problem(chain: Chain, *, lane: bool = False) -> str | None:
    """Why these stages cannot run in this order, with the remedy."""
    has_candidates, lanes = False, 0
    for place, step in enumerate(chain):
        kind = step.stage.kind if isinstance(step, NamedStage) else "lanes"
        if lanes and kind != "fuse":
            break
        if not isinstance(step, NamedStage):
            if has_candidates or len(step) < 2:
                return "parallel lanes are two or more, and come before any other retriever: `[[bm25, dense], rrf]`."
            if found := next(filter(None, (order_problem(each, lane=True) for each in step)), None):
                return found
        elif lane and kind in ("chunk", "fuse", "generate"):
            return f"{step.name} cannot be in a lane. Move it out."
        elif kind == "chunk" and place:
            return f"{step.name} splits the corpus, so put it first."
        elif kind == "generate" and place < len(chain) - 1:
            return f"{step.name} writes the answer, so put it last."
        elif kind == "rewrite" and has_candidates:
            return f"{step.name} rewrites the query, so put it before the retriever."
        elif kind == "retrieve" and has_candidates:
            return (
                f"{step.name} would throw away the candidates before it. To run both, write `[[a, b], rrf]`; to rerank "
                "with it, use `type: rescore`."
            )
        elif kind == "fuse" and not lanes:
            return f"{step.name} fuses lanes, so put a list of them before it: `[[bm25, dense], {step.name}]`."
        elif isinstance(step.stage, Fusion) and (weights := step.stage.weights) is not None and len(weights) != lanes:
            return f"{step.name} has {len(weights)} weights for {lanes} lanes. Give one for each."
        elif isinstance(step.stage, Fusion) and weights and not any(weights):
            return f"every weight of {step.name} is 0, so it would rank nothing. Give a lane more."
        elif kind in ("rerank", "select", "generate") and not has_candidates:
            return f"{step.name} needs candidates, so put a retriever before it."
        has_candidates |= kind in ("retrieve", "fuse")
        lanes = 0 if isinstance(step, NamedStage) else len(step)
    if lanes:
        return "put a fusion, such as `type: rrf`, straight after the lanes."
    return None if has_candidates else f"{'a lane' if lane else 'it'} has no retriever. Add one."


def build(pipeline: Pipeline, context: StageContext) -> Callable[[str], Any]:
    """Lanes run one after another, so a search's latency is the sum of its stages'."""
    if (chunk := pipeline.chunking) is not None:
        context = chunk.applied(context)
    operators: dict[str, Operator] = {
        node.name: node.stage.build(node.name, context)
        for _, node in nodes(pipeline.chain)
        if node.stage.kind != "chunk"
    }

    def follow(chain: Chain, question: str, wording: str, **narrowing: Any) -> Any:
        """Retrievers get the `wording`; rerankers and generators the `question`."""
        result: Any = None
        for step in chain:
            if not isinstance(step, NamedStage):
                result = [follow(lane, question, wording, **narrowing) for lane in step]
            elif step.stage.kind == "rewrite":
                wording = operators[step.name](wording)
                question = question if getattr(step.stage, "retrieval_only", False) else wording
            elif step.stage.kind == "retrieve":
                result = operators[step.name](wording, **narrowing)
            elif step.stage.kind == "fuse":
                result = operators[step.name](*result)
            elif step.stage.kind == "select":
                result = operators[step.name](result)
            elif step.stage.kind != "chunk":
                result = operators[step.name](question, result)
        return result

    def search(query: str) -> Any:
        return follow(pipeline.chain, query, query)

    def filtered(query: str, filters: Mapping[str, Any] | None = None) -> Any:
        return follow(pipeline.chain, query, query, **({"filters": filters} if filters else {}))

    # Filtering only some lanes would hide that the others are not; `evaluate` warns when none is.
    retrievers = [node.stage for _, node in nodes(pipeline.chain) if node.stage.kind == "retrieve"]
    traced = rt.pipeline(name=pipeline.label.replace("#", "")[:MAX_NAME])
    return traced(filtered) if all(getattr(each, "takes_filters", False) for each in retrievers) else traced(search)


def distinct_stages(pipelines: Iterable[Pipeline]) -> Iterable[NamedStage]:
    return {repr(node): node for pipeline in pipelines for _, node in nodes(pipeline.chain)}.values()


def build_checked(pipelines: Sequence[Pipeline], context: StageContext) -> list[Callable[[str], Any]]:
    """For pipelines that no sweep's plan has checked on this machine."""
    for node in distinct_stages(pipelines):
        try:
            node.stage.check(context)
        except InputError as error:
            raise InputError(f"stage {node.name}: {error}") from None
    return [build(pipeline, context) for pipeline in pipelines]
