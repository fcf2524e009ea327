"""Comparing pipelines without writing one. Each name loads when it is first used, so that one part needs no other."""

import importlib
from typing import TYPE_CHECKING

from ranktrace_evaluation.callables import RECIPE

if TYPE_CHECKING:
    from ranktrace_experiments.answers import Answer, AnswerScores, score_answers
    from ranktrace_experiments.difficulty import Difficulty, difficulty_report, predict_difficulty, train_difficulty
    from ranktrace_experiments.labels import Judging, judge
    from ranktrace_experiments.stages.basic import RRF, Chunk, TopK, Weighted
    from ranktrace_experiments.stages.factories import (
        GeneratorFactory,
        RerankerFactory,
        RetrieverFactory,
        RewriterFactory,
    )
    from ranktrace_experiments.stages.llm import Answering, HyDE, Intent, Spelling
    from ranktrace_experiments.stages.local import BM25, CrossEncoder, Dense, Rescore, Sparse
    from ranktrace_experiments.stages.remote import Cohere, Endpoint, LangChain, LlamaIndex, PgVector, Qdrant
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

_MODULES = ("tradeoffs", "difficulty", "sweeps.plan", "sweeps.run", "labels", "answers")
"""Where a name is looked for, the quickest to import first. Stages are found in `STAGES`."""

if not TYPE_CHECKING:  # Or a type checker would pass any misspelt name.

    def __getattr__(name: str) -> object:
        # A stored sweep names its pipelines here; see `ranktrace_evaluation.callables.RECIPE`.
        if name == "pack_recipe" or RECIPE.fullmatch(name):
            recipes = importlib.import_module(f"{__name__}.sweeps.pipeline")
            return recipes.pack_recipe if name == "pack_recipe" else recipes.build_recipe(name)
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for module in _MODULES:
            if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
                return found
        return next(stage for stage in importlib.import_module(f"{__name__}.stages").STAGES if stage.__name__ == name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
