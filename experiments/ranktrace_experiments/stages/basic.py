"""Stages that need no model: chunking, fusions and the cut."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

import ranktrace as rt
from ranktrace.internal import InputError
from ranktrace_evaluation.datasets import Document
from ranktrace_experiments.stages.base import Corpus, Count, Kind, Operator, Stage, StageContext

PARENT = r"(?s)^(.*)#chunk\d+$"
"""Finds the document's id in a chunk's."""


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

    def build(self, name: str, context: StageContext) -> Operator:
        return rt.ops.rrf(self.k, constant=self.constant, weights=self.weights, name=name)


class Weighted(Fusion):
    """A weighted sum of the scores of the lanes before it."""

    type: Literal["weighted"] = "weighted"
    normalize: Literal["minmax", "max", "zscore"] | None = Field(
        default="minmax", description="Applied to each lane first."
    )

    def build(self, name: str, context: StageContext) -> Operator:
        return rt.ops.weighted(self.weights, k=self.k, normalize=self.normalize, name=name)


class TopK(Stage):
    """Keeps the first candidates."""

    kind: ClassVar[Kind] = "select"
    type: Literal["top_k"] = "top_k"
    k: Count = Field(default=10, description="How many candidates it keeps.")

    def build(self, name: str, context: StageContext) -> Operator:
        return rt.ops.top_k(self.k, name=name)


class Chunk(Stage):
    """Later stages work on chunks of each document. A document is credited once, at its best chunk."""

    kind: ClassVar[Kind] = "chunk"
    reads_corpus: ClassVar[bool] = True
    type: Literal["chunk"] = "chunk"
    size: Count = Field(default=200, description="The words in a chunk. Each chunk also keeps its document's title.")
    overlap: int = Field(default=0, ge=0, strict=True, description="The words that a chunk shares with the one before.")

    @model_validator(mode="after")
    def _advances(self) -> Self:
        if self.overlap >= self.size:
            raise ValueError(f"an overlap of {self.overlap} leaves nothing new in {self.size} words, so make it less")
        return self

    def check(self, context: StageContext) -> None:
        super().check(context)
        # Such an id would lose its ending when a pipeline without chunks is scored.
        if id := next(filter(re.compile(PARENT).match, context.corpus.ids), None):
            raise InputError(f"{id!r} shows that the corpus is in chunks already. Give its whole documents.")

    def chunks(self, document: Document) -> Iterator[Document]:
        words = [word.span() for word in re.finditer(r"\S+", document.text)] or [(0, 0)]
        starts = range(0, max(len(words) - self.overlap, 1), self.size - self.overlap)
        for number, start in enumerate(starts, 1):
            text = document.text[words[start][0] : words[min(start + self.size, len(words)) - 1][1]]
            yield Document(f"{document.id}#chunk{number}", document.title, text, document.metadata)

    def applied(self, context: StageContext) -> StageContext:
        split = Corpus(lambda: (chunk for each in context.corpus.documents.values() for chunk in self.chunks(each)))
        return replace(context, corpus=context.once(self.identity(context), lambda: split))
