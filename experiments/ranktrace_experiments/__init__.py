"""Comparing pipelines without writing one. Each name loads when it is first used, so that one part needs no other."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ranktrace_experiments.answers import Answer, AnswerScores, score_answers
    from ranktrace_experiments.difficulty import Difficulty, difficulty_report, predict_difficulty, train_difficulty
    from ranktrace_experiments.labels.judge import Judging, judge
    from ranktrace_experiments.stages.basic import RRF, Chunk, TopK, Weighted
    from ranktrace_experiments.stages.bm25 import BM25
    from ranktrace_experiments.stages.factories import (
        GeneratorFactory,
        RerankerFactory,
        RetrieverFactory,
        RewriterFactory,
    )
    from ranktrace_experiments.stages.llm import Answering, HyDE, Intent, Spelling
    from ranktrace_experiments.stages.neural import CrossEncoder, Dense, Sparse
    from ranktrace_experiments.stages.registry import Rescore
    from ranktrace_experiments.stages.remote import Cohere, Endpoint, LangChain, LlamaIndex
    from ranktrace_experiments.stages.vector_databases import PgVector, Qdrant
    from ranktrace_experiments.sweeps.plan import build_pipeline
    from ranktrace_experiments.sweeps.run import SweepResult, sweep
    from ranktrace_experiments.tradeoffs import Tradeoffs, weigh

__all__ = [
    "BM25",
    "RRF",
    "Answer",
    "AnswerScores",
    "Answering",
    "Chunk",
    "Cohere",
    "CrossEncoder",
    "Dense",
    "Difficulty",
    "Endpoint",
    "GeneratorFactory",
    "HyDE",
    "Intent",
    "Judging",
    "LangChain",
    "LlamaIndex",
    "PgVector",
    "Qdrant",
    "RerankerFactory",
    "Rescore",
    "RetrieverFactory",
    "RewriterFactory",
    "Sparse",
    "Spelling",
    "SweepResult",
    "TopK",
    "Tradeoffs",
    "Weighted",
    "build_pipeline",
    "difficulty_report",
    "judge",
    "predict_difficulty",
    "score_answers",
    "sweep",
    "train_difficulty",
    "weigh",
]

_HOMES = {
    "answers": ("Answer", "AnswerScores", "score_answers"),
    "difficulty": ("Difficulty", "difficulty_report", "predict_difficulty", "train_difficulty"),
    "labels.judge": ("Judging", "judge"),
    "sweeps.run": ("SweepResult", "sweep"),
    "sweeps.plan": ("build_pipeline",),
    "tradeoffs": ("Tradeoffs", "weigh"),
}
"""Every other name is a stage."""

if not TYPE_CHECKING:  # Or a type checker would pass any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        from ranktrace_experiments.stages.registry import STAGES

        return next(stage for stage in STAGES if stage.__name__ == name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
