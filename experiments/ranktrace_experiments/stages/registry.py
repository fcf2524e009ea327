"""Every stage that a config can name by its `type`. Importing this loads no model and no client."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from ranktrace_experiments.stages import basic, bm25, factories, llm, neural, remote, vector_databases
from ranktrace_experiments.stages.base import Keeps, Reranker, Score, Stage, StageContext
from ranktrace_experiments.stages.bm25 import BM25
from ranktrace_experiments.stages.neural import Dense, Sparse


class Rescore(Reranker):
    """Reranks by the scores that a retriever gives the candidates. The retriever indexes the whole corpus."""

    type: Literal["rescore"] = "rescore"
    retriever: BM25 | Dense | Sparse = Field(discriminator="type", description="A bm25, dense or sparse stage.")

    @property
    def keeps(self) -> Keeps:
        return "always"

    def check(self, context: StageContext) -> None:
        self.retriever.check(context)

    def identity(self, context: StageContext) -> object:
        return [self.type, self.retriever.identity(context)]

    def load(self, context: StageContext) -> Score:
        index = self.retriever.opened(context)
        rows = {id: row for row, id in enumerate(context.corpus.ids)}

        def score(query: str, ids: list[str]) -> list[float]:
            return list(index.scores(query, [rows[context.corpus.document(id).id] for id in ids]))

        return score


STAGES: tuple[type[Stage], ...] = (
    bm25.BM25,
    neural.Dense,
    neural.Sparse,
    neural.CrossEncoder,
    Rescore,
    basic.Chunk,
    factories.RetrieverFactory,
    factories.RerankerFactory,
    factories.RewriterFactory,
    factories.GeneratorFactory,
    remote.Endpoint,
    remote.LangChain,
    remote.LlamaIndex,
    remote.Cohere,
    vector_databases.PgVector,
    vector_databases.Qdrant,
    llm.HyDE,
    llm.Spelling,
    llm.Intent,
    llm.Answering,
    basic.RRF,
    basic.Weighted,
    basic.TopK,
)
BY_TYPE: dict[str, type[Stage]] = {stage.model_fields["type"].default: stage for stage in STAGES}
