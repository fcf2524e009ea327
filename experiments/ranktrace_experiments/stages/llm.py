"""Stages in which a language model writes: three ways to rewrite a query, and the answer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field

import ranktrace as rt
from ranktrace.internal import InputError, require_extra
from ranktrace_experiments.prompts import DATA_NOTICE, checked, documents, fill, without_reasoning
from ranktrace_experiments.stages.base import (
    Count,
    Generate,
    Generator,
    Keeps,
    Operator,
    Price,
    Rewrite,
    Rewriter,
    Stage,
    StageContext,
)
from ranktrace_experiments.stages.cache import untimed
from ranktrace_integrations.clients import Unreachable
from ranktrace_integrations.language_models import CallError, LanguageModel, Reply

_PROMPT = "What the model is asked. {query} stands for the query."


class _LanguageModelStage(Stage):
    placeholders: ClassVar[tuple[str, ...]] = ("query",)
    keeps: ClassVar[Keeps] = "never"
    model: str = Field(description="PROVIDER:NAME, such as ollama:llama3.2 or local:google/flan-t5-base.")
    prompt: str
    base_url: str | None = Field(None, description="In place of the provider's.")
    api_key_env: str | None = Field(None, description="The environment variable that holds the key.")
    max_tokens: Count | None = Field(None, description="The longest reply.")
    temperature: float | None = Field(0.0, ge=0, description="Null leaves it to the service.")
    input_price: Price | None = Field(None, description="Of a million tokens read.")
    output_price: Price | None = Field(None, description="Of a million tokens written.")
    timeout: float = Field(120.0, gt=0, description="Seconds to wait for the service, in each try.")
    retries: int = Field(5, ge=0, le=10, description="Further tries after a time-out, a 429 or a 5xx.")

    def check(self, context: StageContext) -> None:
        super().check(context)
        checked(self.prompt, *self.placeholders)
        self._language_model(context)
        require_extra(*(("local-llm", "torch", "transformers") if self._is_local else ("llm", "openai")))

    @property
    def _is_local(self) -> bool:
        return self.model.startswith("local:")

    def _language_model(self, context: StageContext) -> LanguageModel:
        folder = context.folder / Path(self.model.removeprefix("local:")).expanduser()
        name = f"local:{folder}" if self._is_local and folder != context.folder and folder.is_dir() else self.model
        settings = self.model_dump(include=_LanguageModelStage.model_fields.keys() - {"type", "model", "prompt"})
        return context.once([name, settings], lambda: LanguageModel(name, **settings, cache=False))

    def asker(self, context: StageContext, system: str | None = None) -> Callable[..., Reply]:
        """It fills in the prompt and asks. Replies go in the sweep's cache, which keeps the time that each took."""
        model, reached = self._language_model(context), False

        def cached(request: object, fresh: Callable[[], Reply]) -> Reply:
            def fields() -> dict[str, Any]:
                nonlocal reached
                with untimed():
                    model.load()
                try:
                    reply = fresh()
                except Unreachable as error:
                    if reached:
                        raise
                    raise InputError(f"{error}. Start its server, or check `base_url`.") from None
                reached = True
                return dataclasses.asdict(reply)

            return Reply(**context.cache.call(["reply", request], fields))

        return lambda **values: model.ask(fill(self.prompt, **values), system=system, cache=cached)


class _QueryRewriter(_LanguageModelStage, Rewriter):
    def load(self, context: StageContext) -> Rewrite:
        ask = self.asker(context)

        def rewrite(query: str) -> str:
            reply = ask(query=query)
            if reply.truncated or not (text := without_reasoning(reply)):
                raise CallError("the model did not finish the new query. Raise max_tokens")
            return text

        return rewrite


class Spelling(_QueryRewriter):
    """A language model corrects the query's spelling."""

    type: Literal["spelling"] = "spelling"
    prompt: str = Field(
        "Correct any spelling mistakes in this search query, and change nothing else. Reply with the query alone.\n\n"
        "{query}",
        description=_PROMPT,
    )


class Intent(_QueryRewriter):
    """A language model restates the query as what the searcher wants to find."""

    type: Literal["intent"] = "intent"
    prompt: str = Field(
        "Rewrite this search query so that it says clearly what the searcher wants to find. Keep every name and "
        "number. Reply with the new query alone.\n\n{query}",
        description=_PROMPT,
    )


class HyDE(_LanguageModelStage, Rewriter):
    """A language model writes a passage that would answer the query, and retrievers search with that."""

    retrieval_only: ClassVar[bool] = True
    type: Literal["hyde"] = "hyde"
    prompt: str = Field(
        "Write a short passage that answers this search query, as a reference work would. Reply with the passage "
        "alone.\n\n{query}",
        description=_PROMPT,
    )
    keep_query: bool = Field(False, description="Put the query before the passage.")

    def load(self, context: StageContext) -> Rewrite:
        ask = self.asker(context)

        def rewrite(query: str) -> str:
            if not (passage := without_reasoning(ask(query=query))):
                raise CallError("the model wrote only its reasoning. Raise max_tokens")
            return f"{query}\n{passage}" if self.keep_query else passage

        return rewrite


class Answering(_LanguageModelStage, Generator):
    """A language model answers the query from the candidates' texts."""

    placeholders: ClassVar[tuple[str, ...]] = ("query", "documents")
    type: Literal["generate"] = "generate"
    prompt: str = Field(
        "{documents}\n\nAnswer the question from these documents alone, as briefly as you can. If they do not hold the "
        "answer, say so.\n\nQuestion: {query}",
        description=f"{_PROMPT} {{documents}} stands for the candidates, each in a <document> tag.",
    )
    depth: Count = Field(10, description="It is given only the first this many candidates.")

    def load(self, context: StageContext) -> Generate:
        ask = self.asker(context, DATA_NOTICE)
        return lambda query, ids: without_reasoning(
            ask(query=query, documents=documents(map(context.corpus.text, ids)))
        )

    def build(self, name: str, context: StageContext) -> Operator:
        # The cut is an operator, so that the trace's final ranking is just what the model read.
        generate, cut = super().build(name, context), rt.ops.top_k(self.depth, name=f"{name}_depth")
        return lambda query, hits: generate(query, cut(hits))
