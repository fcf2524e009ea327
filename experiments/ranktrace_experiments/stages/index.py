"""What the retrievers that index the corpus themselves have in common, and their use as rerankers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ranktrace_experiments.stages.base import Fields, Keeps, Retriever, Search, StageContext


class Index(Protocol):
    """Rows follow the corpus's ids."""

    def search(self, query: str, k: int) -> Iterable[tuple[int, float]]: ...

    def scores(self, query: str, rows: Sequence[int]) -> Iterable[float]: ...


@dataclass(frozen=True)
class TermIndex:
    """It scores every row at once, and returns only those that share a term with the query."""

    every_score: Callable[[str], NDArray[Any]]
    matches: Callable[[str, NDArray[Any]], NDArray[np.bool_]] = lambda query, scores: scores != 0

    def search(self, query: str, k: int) -> Iterable[tuple[int, float]]:
        scores = self.every_score(query)
        rows = np.flatnonzero(self.matches(query, scores))
        if len(rows) > k:
            rows = rows[scores[rows] >= np.partition(scores[rows], -k)[-k]]
        return best(rows, scores[rows], k)

    def scores(self, query: str, rows: Sequence[int]) -> Iterable[float]:
        return list(self.every_score(query)[list(rows)])


def best(rows: NDArray[Any], scores: NDArray[Any], k: int) -> Iterable[tuple[int, float]]:
    """Equal scores go by row, so that a shallower result is the start of a deeper one."""
    order = np.lexsort((rows, -scores))[:k]
    return zip(rows[order].tolist(), scores[order].tolist(), strict=True)


class LocalRetriever(Retriever):
    reads_corpus: ClassVar[bool] = True
    fields: Fields = Field(default="title_and_text", description="What is indexed of each document.")

    @property
    def keeps(self) -> Keeps:
        return "always"

    @property
    def exact(self) -> bool:
        return True

    def make_index(self, context: StageContext) -> Index:
        raise NotImplementedError

    def opened(self, context: StageContext) -> Index:
        return context.once(["index", self.identity(context)], lambda: self.make_index(context))

    def load(self, context: StageContext) -> Search:
        index, ids = self.opened(context), context.corpus.ids
        return lambda query, k: [(ids[row], score) for row, score in index.search(query, k)]
