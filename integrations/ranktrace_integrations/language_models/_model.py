"""Choosing a model, and what is the same for all of them: the cache, prices and counting."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ranktrace._errors import InputError
from ranktrace_evaluation.model_weights import folder_hash, hub_commit
from ranktrace_integrations import _metering
from ranktrace_integrations._services import key_in, plain_url
from ranktrace_integrations.language_models._replies import Reply, ReplyCache

Messages = list[dict[str, str]]


class Provider(NamedTuple):
    base_url: str
    key_variable: str | None = None


LOCAL = "local"
PROVIDERS = {
    "openai": Provider("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "openrouter": Provider("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "gemini": Provider("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "anthropic": Provider("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"),
    "ollama": Provider("http://localhost:11434/v1"),
    "vllm": Provider("http://localhost:8000/v1"),
}


class LanguageModel:
    """`model` is `PROVIDER:NAME`. Nothing is loaded or sent until a reply is needed. Threads may share one.

    Args:
        base_url: In place of the provider's. Its usual key is then not sent; name one with `api_key_env`.
        api_key_env: The environment variable that holds the key.
        temperature: None leaves it to the service.
        input_price, output_price: For a million tokens.
        timeout: Seconds to wait for the service, in each try.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key_env: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = 0.0,
        input_price: float | None = None,
        output_price: float | None = None,
        timeout: float = 120.0,
        retries: int = 5,
        cache: bool = True,
    ) -> None:
        self._provider, _, self._model = model.partition(":")
        if self._provider not in (*PROVIDERS, LOCAL) or not self._model or not model.isprintable():
            raise InputError(
                f"a model is PROVIDER:NAME, where PROVIDER is one of {', '.join(PROVIDERS)} or {LOCAL}; as in "
                "ollama:llama3.2 or local:google/flan-t5-base."
            )
        for name, value, least in (
            ("max_tokens", max_tokens, 1),
            ("temperature", temperature, 0),
            ("input_price", input_price, 0),
            ("output_price", output_price, 0),
            ("timeout", timeout, 0.001),
            ("retries", retries, 0),
        ):
            if value is not None and not least <= value < math.inf:
                raise InputError(f"{name} is {value}. Give {least} or more.")
        if (input_price is None) != (output_price is None):
            raise InputError("half a price would understate the cost. Give the input and the output price, or neither.")
        self.name = model
        self._url = self._key = None
        if self._provider != LOCAL:
            usual = PROVIDERS[self._provider]
            self._url = plain_url(base_url or usual.base_url).rstrip("/")
            variable = api_key_env or (usual.key_variable if self._url == usual.base_url else None)
            self._key = key_in(variable) if variable else None
        elif base_url or api_key_env:
            raise InputError("a local model runs in this process, and takes no address or key. Leave them out.")
        self._max_tokens, self._temperature, self._timeout, self._retries = max_tokens, temperature, timeout, retries
        self._prices = None if input_price is None or output_price is None else (input_price, output_price)
        self._cache = ReplyCache() if cache else None
        self._loading = threading.Lock()
        self._loaded: Callable[[Messages], Reply] | None = None

    def __repr__(self) -> str:
        return f"LanguageModel({self.name!r})"

    def ask(self, prompt: str, *, system: str | None = None) -> Reply:
        """Inside a traced search, its tokens and cost are recorded there.

        Raises `CallError` if this call failed, and `InputError` if every call would, as with a refused key.
        """
        messages = self._messages(prompt, system)
        request = self._request(messages) if self._cache else None
        if self._cache and (kept := self._cache.get(request)):
            return self._counted(replace(kept, cached=True))
        reply = self._backend()(messages)
        if self._cache:
            self._cache.put(request, reply)
        return self._counted(reply)

    @staticmethod
    def _messages(prompt: str, system: str | None) -> Messages:
        texts = {"system": system, "user": prompt} if system else {"user": prompt}
        return [{"role": role, "content": text.encode(errors="replace").decode()} for role, text in texts.items()]

    def _request(self, messages: Messages) -> object:
        """All that a reply depends on."""
        return [self.name, self._url or self._weights, self._max_tokens, self._temperature, messages]

    @functools.cached_property
    def _weights(self) -> str | None:
        """Of a local model, which keeps its name when it is trained again."""
        return folder_hash(Path(self._model)) if Path(self._model).is_dir() else hub_commit(self._model)

    def _backend(self) -> Callable[[Messages], Reply]:
        with self._loading:
            if self._loaded is None and self._url is None:
                from ranktrace_integrations.language_models._local import Local

                self._loaded = Local(self._model, self._max_tokens, self._temperature)
            elif self._loaded is None and self._url is not None:
                from ranktrace_integrations.language_models._hosted import Hosted

                settings = self._max_tokens, self._temperature, self._timeout, self._retries
                usual = self._url == PROVIDERS[self._provider].base_url
                self._loaded = Hosted(self._provider, self._model, self._url, self._key, *settings, usual=usual)
            assert self._loaded is not None
            return self._loaded

    def _counted(self, reply: Reply) -> Reply:
        if self._prices and reply.input_tokens is not None and reply.output_tokens is not None:
            cost = (reply.input_tokens * self._prices[0] + reply.output_tokens * self._prices[1]) / 1e6
            reply = replace(reply, cost=cost)
        # A cached reply is charged too: a run tells what its pipeline costs, not what this evaluation of it did.
        _metering.charge(reply.cost or 0.0)
        _metering.count(
            replies=1,
            cached=reply.cached,
            uncounted=reply.input_tokens is None or reply.output_tokens is None,
            input_tokens=reply.input_tokens or 0,
            output_tokens=reply.output_tokens or 0,
        )
        return reply
