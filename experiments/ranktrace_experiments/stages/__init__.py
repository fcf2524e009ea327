"""The parts that a sweep builds its pipelines from. Importing them loads no model and no client."""

from ranktrace_experiments.stages import basic, factories, llm, local, remote
from ranktrace_experiments.stages.base import Stage

STAGES: tuple[type[Stage], ...] = (
    local.BM25,
    local.Dense,
    local.Sparse,
    local.CrossEncoder,
    local.Rescore,
    basic.Chunk,
    factories.RetrieverFactory,
    factories.RerankerFactory,
    factories.RewriterFactory,
    factories.GeneratorFactory,
    remote.Endpoint,
    remote.LangChain,
    remote.LlamaIndex,
    remote.Cohere,
    remote.PgVector,
    remote.Qdrant,
    llm.HyDE,
    llm.Spelling,
    llm.Intent,
    llm.Answering,
    basic.RRF,
    basic.Weighted,
    basic.TopK,
)
"""Every stage that a config can name by its `type`."""
BY_TYPE: dict[str, type[Stage]] = {stage.model_fields["type"].default: stage for stage in STAGES}
