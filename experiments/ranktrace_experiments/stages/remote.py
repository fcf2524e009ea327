"""Stages that are served by something else: an HTTP endpoint, a framework, or Cohere."""

from __future__ import annotations

import asyncio
import json
import time
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

import ranktrace as rt
from ranktrace.internal import BackgroundLoop, InputError, field_of
from ranktrace.ops import listed
from ranktrace_evaluation.runner.attempts import pause
from ranktrace_evaluation.runner.http import Exchange, HttpTarget, ServiceError, exchange
from ranktrace_experiments.stages import cache
from ranktrace_experiments.stages.base import (
    Count,
    Fields,
    Hit,
    Keeps,
    Operator,
    Price,
    Reranker,
    Retriever,
    Score,
    Search,
    StageContext,
    _plain_hits,
)
from ranktrace_experiments.stages.factories import _Factory
from ranktrace_integrations import _clients, _cohere
from ranktrace_integrations._clients import from_environment, key_in, plain_url

Filters = Mapping[str, Any] | None
_KEY = "The environment variable that holds the key."


def _hits(candidates: Any) -> list[Hit]:
    ranking = listed(candidates)[1]
    return list(zip(ranking.ids, ranking.scores or [None] * len(ranking.ids), strict=True))


class Endpoint(Retriever):
    """A search service: one POST of JSON a query."""

    takes_filters: ClassVar[bool] = True
    type: Literal["http"] = "http"
    url: str | None = Field(None, description="With no password or query string.")
    url_env: str | None = Field(None, description="Or the environment variable that holds any URL.")
    api_key_env: str | None = Field(None, description=f"{_KEY} It is sent as a bearer token.")
    headers_env: dict[str, str] = Field({}, description="For each header, the variable that holds its value.")
    fields: dict[str, str] = Field({}, description="Where query, k, filters, results, id or score is in the JSON.")
    timeout: float = Field(30.0, gt=0, description="Seconds for each try.")
    retries: int = Field(2, ge=0, le=10, description="Further tries after a time-out, a 429 or a 5xx.")

    @model_validator(mode="after")
    def _one_address(self) -> Self:
        if (self.url is None) == (self.url_env is None):
            raise ValueError("give either `url` or `url_env`")
        return self

    def check(self, context: StageContext) -> None:
        self._service()

    def _service(self) -> HttpTarget:
        headers = {name: from_environment(variable) for name, variable in self.headers_env.items()}
        headers |= {"Authorization": f"Bearer {key_in(self.api_key_env)}"} if self.api_key_env else {}
        url = from_environment(self.url_env) if self.url_env else plain_url(self.url or "")
        try:
            return HttpTarget(url, headers, self.fields, self.timeout)
        except InputError as error:
            raise InputError(str(error).replace("--field", "`fields`")) from None

    def build(self, name: str, context: StageContext) -> Operator:
        search = self.prepared(name, context, _plain_hits)

        @rt.operator("retrieve", name=name, cost=self.cost)
        def retrieve(query: str, k: int = self.k, filters: Filters = None) -> list[Hit]:
            # A YAML dataset may hold dates, which JSON lacks.
            plain = [json.loads(json.dumps(filters, default=str))] if filters else []
            return [(id, score) for id, score in search(query, k, *plain)[:k]]

        return retrieve

    def load(self, context: StageContext) -> Search:
        service, background = self._service(), BackgroundLoop()

        async def attempt(query: str, k: int, filters: Filters, notes: Exchange) -> list[Any]:
            exchange.set(notes)
            return await service.search(query, k, filters)

        def search(query: str, k: int, filters: Filters = None) -> Iterable[Hit]:
            tries = 0
            while True:
                since, notes, tries = cache.now(), Exchange(), tries + 1
                try:
                    request = attempt(query, k, filters, notes)
                    return _hits(asyncio.run_coroutine_threadsafe(request, background.loop).result())
                except ServiceError as error:
                    if not notes.transient or tries > self.retries:
                        raise ServiceError(str(error).replace("--field", "`fields`:")) from None
                time.sleep(pause(tries, notes.retry_after))
                cache.count_as(since, 0)  # As in `evaluate`, latency is that of the last try.

        def close() -> None:
            closing = asyncio.run_coroutine_threadsafe(service.close(), background.loop)
            closing.add_done_callback(lambda _: background.loop.call_soon_threadsafe(background._ended.set))

        weakref.finalize(search, close).atexit = False
        return search


class _Framework(_Factory, Retriever):
    method: ClassVar[str]
    id_field: str | None = Field(None, description="The field or metadata key that holds the id which is judged.")

    def load(self, context: StageContext) -> Search:
        made = self.made(context)
        if not callable(retrieve := getattr(made, self.method, None)):
            raise InputError(f"the factory returned a {type(made).__name__}. Return a retriever, with `{self.method}`.")

        def search(query: str, k: int) -> Iterable[Hit]:
            found = list(retrieve(query))
            if self.id_field is None:
                return _hits(found)
            # Several chunks may have one id, and the best stands for them.
            best: dict[str, float | None] = {}
            for candidate, (_, score) in zip(found, _hits(found), strict=True):
                if (id := field_of(candidate, self.id_field)) is None:
                    raise InputError(f"a result has no `{self.id_field}`. Correct `id_field`.")
                best.setdefault(str(id), score)
            return best.items()

        return search


class LangChain(_Framework):
    """A LangChain retriever, which the factory returns."""

    needs: ClassVar[Mapping[str, str]] = {"langchain_core": "langchain"}
    method: ClassVar[str] = "invoke"
    type: Literal["langchain"] = "langchain"


class LlamaIndex(_Framework):
    """A LlamaIndex retriever, which the factory returns."""

    needs: ClassVar[Mapping[str, str]] = {"llama_index": "llama-index"}
    method: ClassVar[str] = "retrieve"
    type: Literal["llama_index"] = "llama_index"


class Cohere(Reranker):
    """Reranks with Cohere's API."""

    needs: ClassVar[Mapping[str, str]] = {"cohere": "cohere"}
    type: Literal["cohere"] = "cohere"
    model: str = Field(min_length=1, description="Such as rerank-v3.5.")
    base_url: str = _cohere.BASE_URL
    api_key_env: str | None = Field(None, description=f"{_KEY} For Cohere's own address, CO_API_KEY.")
    fields: Fields = Field("title_and_text", description="What it reads of each candidate.")
    max_tokens_per_doc: Count = Field(4096, description="Cohere cuts a document to this.")
    price: Price = Field(0.0, description="Of 1,000 search units, as Cohere bills them.")
    retries: int = Field(6, ge=0, le=10, description="Further tries after a 429 or a 5xx.")

    @property
    def keeps(self) -> Keeps:
        return "never"

    def check(self, context: StageContext) -> None:
        super().check(context)
        if plain_url(self.base_url).rstrip("/") == _cohere.BASE_URL or self.api_key_env:
            key_in(self.api_key_env or _cohere.KEY_VARIABLE)

    def load(self, context: StageContext) -> Score:
        settings = self.model_dump(include={"model", "base_url", "max_tokens_per_doc"})
        client = _cohere.CohereReranker(**settings, api_key_env=self.api_key_env, retries=self.retries)

        def score(query: str, ids: list[str]) -> list[float]:
            texts = [context.corpus.text(id, self.fields) for id in ids]
            scores, units = context.cache.call([settings, query, texts], lambda: client._billed(query, texts))
            _clients.charge(units * self.price / 1000)
            return scores

        return score
