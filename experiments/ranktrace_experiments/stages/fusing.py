"""Stages that need no model: fusions and the cut."""

from __future__ import annotations

from typing import ClassVar, Literal

from pydantic import Field, NonNegativeFloat

import ranktrace as rt
from ranktrace_experiments.stages.base import Count, Kind, Operator, Stage
from ranktrace_experiments.stages.context import Context


class Fusion(Stage):
    kind: ClassVar[Kind] = "fuse"
    k: Count = Field(default=100, description="How many candidates it returns.")
    weights: tuple[NonNegativeFloat, ...] | None = Field(
        default=None, description="One for each lane. By default they are equal."
    )


class RRF(Fusion):
    """Reciprocal rank fusion of the lanes before it."""

    type: Literal["rrf"] = "rrf"
    constant: float = Field(default=60.0, ge=0, description="Added to each rank.")

    def build(self, name: str, context: Context) -> Operator:
        return rt.ops.rrf(self.k, constant=self.constant, weights=self.weights, name=name)


class Weighted(Fusion):
    """A weighted sum of the scores of the lanes before it."""

    type: Literal["weighted"] = "weighted"
    normalize: Literal["minmax", "max", "zscore"] | None = Field(
        default="minmax", description="Applied to each lane first."
    )

    def build(self, name: str, context: Context) -> Operator:
        return rt.ops.weighted(self.weights, k=self.k, normalize=self.normalize, name=name)


class TopK(Stage):
    """Keeps the first candidates."""

    kind: ClassVar[Kind] = "select"
    type: Literal["top_k"] = "top_k"
    k: Count = Field(default=10, description="How many candidates it keeps.")

    def build(self, name: str, context: Context) -> Operator:
        return rt.ops.top_k(self.k, name=name)
