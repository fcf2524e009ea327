"""BM25."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from ranktrace.internal import InputError
from ranktrace_experiments.stages.base import StageContext
from ranktrace_experiments.stages.index import Index, LocalRetriever, TermIndex

Language = Literal[
    "english", "dutch", "french", "german", "italian", "norwegian", "portuguese", "russian", "spanish", "swedish"
]


class BM25(LocalRetriever):
    """BM25. It returns only documents that share a term with the query."""

    libraries: ClassVar[tuple[str, ...]] = ("bm25s", "PyStemmer", "rank-bm25")
    type: Literal["bm25"] = "bm25"
    library: Literal["bm25s", "rank-bm25"] = Field(
        default="bm25s", description="With rank-bm25, text is only put in lower case and split on white space."
    )
    language: Language | None = Field(
        default="english", description="Of the stop words and the stemmer. Null for neither."
    )
    stem: bool = Field(default=True, description="Whether words are stemmed.")
    k1: float = Field(default=1.5, ge=0, description="How slowly a repeated term saturates.")
    b: float = Field(default=0.75, ge=0, le=1, description="How much a long document is marked down.")

    @model_validator(mode="after")
    def _analysis_is_bm25s_own(self) -> Self:
        if self.library == "rank-bm25" and (self.language != "english" or not self.stem):
            raise ValueError("rank-bm25 has no stemmer or stop words, so leave out `language` and `stem`")
        if self.library == "rank-bm25" and not self.k1:
            raise ValueError("rank-bm25 divides by zero when `k1` is 0, so make it more")
        return self

    def make_index(self, context: StageContext) -> Index:
        return self._bm25s(context) if self.library == "bm25s" else self._rank_bm25(context)

    def _bm25s(self, context: StageContext) -> Index:
        import bm25s
        import Stemmer

        stemmer = Stemmer.Stemmer(self.language) if self.language and self.stem else None

        def tokens(texts: list[str], *, ids: bool) -> Any:
            stop: str | list[str] = self.language or []
            return bm25s.tokenize(texts, stopwords=stop, stemmer=stemmer, return_ids=ids, show_progress=False)

        def write(folder: Path) -> None:
            documents = tokens(context.corpus.texts(self.fields), ids=True)
            self._need_words(documents.ids)
            made = bm25s.BM25(k1=self.k1, b=self.b)
            made.index(documents, show_progress=False)
            made.save(folder, show_progress=False)

        index = context.cache.index(self.identity(context), write, lambda folder: bm25s.BM25.load(folder))

        def every_score(query: str) -> NDArray[Any]:
            terms = [term for term in tokens([query], ids=False)[0] if term]
            return np.asarray(index.get_scores(terms)) if terms else np.zeros(len(context.corpus.ids))

        return TermIndex(every_score)

    def _rank_bm25(self, context: StageContext) -> Index:
        """Its index is Python objects, which take as long to read as to make, so it is not kept."""
        from rank_bm25 import BM25Okapi

        documents = [text.lower().split() for text in context.corpus.texts(self.fields)]
        self._need_words(documents)
        index = BM25Okapi(documents, k1=self.k1, b=self.b)

        def every_score(query: str) -> NDArray[Any]:
            # At a `b` of 1 it gives an empty document 0 / 0.
            with np.errstate(invalid="ignore"):
                return np.asarray(np.nan_to_num(index.get_scores(query.lower().split())))

        def matches(query: str, scores: NDArray[Any]) -> NDArray[np.bool_]:
            # A term that is in half of the documents scores zero, and is a match all the same.
            if weightless := [term for term in query.lower().split() if index.idf.get(term) == 0]:
                scores = np.logical_or(scores, [any(term in each for term in weightless) for each in index.doc_freqs])
            return scores.astype(bool)

        return TermIndex(every_score, matches)

    def _need_words(self, documents: list[list[Any]]) -> None:
        if not any(documents):
            raise InputError(f"no document has a word to index with `fields: {self.fields}`. Check the corpus.")
