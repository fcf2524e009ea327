"""What one hybrid request asks of its engine, and the steps by which its lanes give the engine's answer."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ranktrace import arg
from ranktrace.internal import Kind, Ranking
from ranktrace.rules import Page, Pointwise, Prefix, Rule, Threshold, TopK
from ranktrace_integrations._framework import valid_name

FUSION, RESCORE, THRESHOLD, CUT = "fusion", "rescore", "threshold", "cut"


class Hit(NamedTuple):
    id: Any
    score: float | None
    """As the fusion's rule must read it."""
    source: Any = None
    """The engine's own hit, for its text and metadata."""


@dataclass(frozen=True)
class Lane:
    name: str
    limit: int
    """0 if a live replay removes the lane."""
    source: Any = None
    """The engine's own form of it."""
    prefix: bool = True
    """At a smaller limit it gives the start of its hits, ties included."""


@dataclass(frozen=True)
class Rescoring:
    pointwise: bool
    """A candidate's new score depends on nothing but the candidate."""


@dataclass(frozen=True)
class Plan:
    lanes: tuple[Lane, ...]
    fusion: Rule
    """With plain values. It has a limit of its own only if a rescoring follows."""
    limit: int
    offset: int = 0
    min_score: float | None = None
    rescoring: Rescoring | None = None

    def active(self) -> Plan:
        """Without the lanes that are removed, and their weights."""
        fusion: Any = self.fusion
        if (weights := getattr(fusion, "weights", None)) is not None:
            fusion = replace(fusion, weights=[w for w, lane in zip(weights, self.lanes, strict=True) if lane.limit])
        return replace(self, lanes=tuple(lane for lane in self.lanes if lane.limit), fusion=fusion)

    @property
    def lane_names(self) -> list[str]:
        """Namesakes are numbered by their place."""
        counts, names = Counter(("hybrid", FUSION, RESCORE, THRESHOLD, CUT)), []
        for lane in self.lanes:
            counts[name := valid_name(lane.name)[:100]] += 1
            names.append(name if counts[name] == 1 else f"{name}_{counts[name]}")
        return names


class EngineStep(NamedTuple):
    """One operator within a request. A fusion reads all the lanes, and any later step the one before it."""

    name: str
    kind: Kind
    rule: Rule | None
    settings: Mapping[str, Any]
    output: Sequence[Hit]


def steps_of(
    plan: Plan, lanes: Sequence[Sequence[Hit]], rescored: Sequence[Hit] | None, answer: Sequence[Hit]
) -> list[EngineStep]:
    """Raises ValueError unless they give the engine's answer, up to ties and float32."""
    steps = [
        EngineStep(name, "retrieve", Prefix(arg("limit")) if lane.prefix else None, {"limit": lane.limit}, hits)
        for name, lane, hits in zip(plan.lane_names, plan.lanes, lanes, strict=True)
    ]
    given = list(map(_ranking, lanes))
    sources = {hit.id: hit.source for hits in reversed(lanes) for hit in hits}
    whole = plan.fusion.apply(given, cut=False)
    scores = whole.scores or [None] * len(whole.ids)
    fused = [Hit(id, score, sources[id]) for id, score in zip(whole.ids, scores, strict=True)]
    if rescored is None:
        ranked = fused = _as_answered(fused[: plan.fusion.max_length], answer, plan.offset)
    else:
        new = {hit.id: hit for hit in rescored}
        kept = [hit for hit in fused if hit.id in new]
        if len(kept) != len(rescored):
            raise ValueError("the engine rescored a candidate that is in no lane")
        # Of the candidates that tie at the fusion's limit, only a pointwise rescoring shows which the engine kept.
        # Any other reranker may leave some out.
        fused = kept if plan.rescoring and plan.rescoring.pointwise else fused
        values = [hit.score or 0.0 for hit in rescored]
        ascending = bool(values) and values[0] < values[-1]
        in_order = sorted((new[hit.id] for hit in kept), key=lambda hit: hit.score or 0.0, reverse=not ascending)
        ranked = _as_answered(in_order, answer, plan.offset)
    plan.fusion.check(given, _ranking(fused))
    steps.append(EngineStep(FUSION, "fuse", plan.fusion, {}, fused))
    if rescored is not None:
        rule = Pointwise(ascending=ascending) if plan.rescoring and plan.rescoring.pointwise else None
        steps.append(EngineStep(RESCORE, "rerank", rule, {}, ranked))
    if plan.min_score is not None:
        ranked = [hit for hit in ranked if hit.score is not None and hit.score >= plan.min_score]
        steps.append(EngineStep(THRESHOLD, "filter", Threshold(arg("minimum")), {"minimum": plan.min_score}, ranked))
    if [hit.id for hit in ranked[plan.offset :][: plan.limit]] != [hit.id for hit in answer]:
        raise ValueError("the engine's answer has another length")
    cut = Page(arg("limit"), plan.offset) if plan.offset else TopK(arg("limit"))
    return [*steps, EngineStep(CUT, "select", cut, {"limit": plan.limit}, answer)]


def _as_answered(ranked: Sequence[Hit], answer: Sequence[Hit], offset: int) -> list[Hit]:
    """The list with the engine's own order of ties, and its own scores, wherever its answer shows them."""
    own, answered = {hit.id: hit for hit in ranked}, {hit.id for hit in answer}
    if len(answered) < len(answer) or not answered <= own.keys() or (answer and offset + len(answer) > len(ranked)):
        raise ValueError("the engine's answer has a candidate that the lanes do not give")
    for hit, expected in zip(answer, ranked[offset:], strict=False):
        score = own[hit.id].score
        if not _close(score, expected.score) or (hit.score is not None and not _close(hit.score, score)):
            raise ValueError("the engine's answer has another order, or other scores")
    shown = [own[hit.id] if hit.score is None else hit for hit in answer]
    # A candidate that ties with one of the answer's must not differ from it by rounding.
    ends = [hit.score for hit in shown[:1] + shown[-1:]]
    rest = [
        hit._replace(score=next((end for end in ends if _close(end, hit.score)), hit.score))
        for hit in ranked
        if hit.id not in answered
    ]
    return [*rest[:offset], *shown, *rest[offset:]]


def _close(one: float | None, other: float | None) -> bool:
    if one is None or other is None:
        return one is other
    return math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-7)


def _ranking(hits: Sequence[Hit]) -> Ranking:
    scores = [hit.score for hit in hits]
    return Ranking([hit.id for hit in hits], scores if any(score is not None for score in scores) else None)
