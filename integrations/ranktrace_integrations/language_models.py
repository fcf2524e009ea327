"""One way to ask a language model, whether it is behind an OpenAI-compatible API or runs in this process."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from ranktrace.internal import InputError
from ranktrace_evaluation.files import Entries, cache_folder, folder_hash, hub_commit
from ranktrace_integrations.clients import CallError, Provider, charge, count
from ranktrace_integrations.clients.chat import HostedChat, LocalChat, Messages, Reply

__all__ = ["CallError", "LanguageModel", "Reply", "Usage"]

LOCAL = "local"
PROVIDERS = {
    "openai": Provider("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "openrouter": Provider("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "gemini": Provider("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "anthropic": Provider("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"),
    "ollama": Provider("http://localhost:11434/v1"),
    "vllm": Provider("http://localhost:8000/v1"),
}
_JSON = TypeAdapter(Reply)

ReplyCache = Callable[[object, Callable[[], Reply]], Reply]
"""Given all that a reply depends on, as JSON, and a way to get a fresh one."""


@dataclass(frozen=True)
class Usage:
    """Tokens and cost cover only the replies that were not cached. Each is None if it is unknown for any of those."""

    replies: int = 0
    """How many replies there were."""
    cached: int = 0
    """How many of them came from the cache."""
    input_tokens: int | None = 0
    """The tokens that the model read."""
    output_tokens: int | None = 0
    """The tokens that the model wrote."""
    cost: float | None = 0.0
    """What they cost, at the prices that you gave or as the service reported it."""

    @classmethod
    def of(cls, replies: Iterable[Reply]) -> Usage:
        every = list(replies)
        fresh = [reply for reply in every if not reply.cached]
        totals = {}
        for name in ("input_tokens", "output_tokens", "cost"):
            values = [getattr(reply, name) for reply in fresh]
            totals[name] = None if None in values else sum(values)
        return cls(len(every), len(every) - len(fresh), **totals)


def _from_disk(entries: Entries, request: object, fresh: Callable[[], Reply]) -> Reply:
    """One file a reply, named by a hash of the request. The request itself is not kept."""
    with contextlib.suppress(ValueError):
        return replace(_JSON.validate_json(entries.get(request) or b""), cached=True)
    reply = fresh()
    try:
        entries.put(request, _JSON.dump_json(reply))
    except OSError as error:
        raise InputError(
            f"replies cannot be kept in {entries.folder}: {error.strerror}. Make room, set XDG_CACHE_HOME to another "
            "folder, or turn the cache off."
        ) from None
    return reply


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
        provider, _, self._model = model.partition(":")
        if provider not in (*PROVIDERS, LOCAL) or not self._model or not model.isprintable():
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
        self._url = None
        self._connect: Callable[[], HostedChat | LocalChat]
        if provider != LOCAL:
            usual = PROVIDERS[provider]
            self._url, key = usual.address_and_key(base_url or usual.base_url, api_key_env)
            settings = provider, self._model, self._url, key, max_tokens, temperature, timeout, retries
            self._connect = functools.partial(HostedChat, *settings, usual=self._url == usual.base_url)
        elif base_url or api_key_env:
            raise InputError("a local model runs in this process, and takes no address or key. Leave them out.")
        else:
            self._connect = functools.partial(LocalChat, self._model, max_tokens, temperature)
        self._max_tokens, self._temperature = max_tokens, temperature
        self._prices = None if input_price is None or output_price is None else (input_price, output_price)
        self._cache = functools.partial(_from_disk, Entries(cache_folder("replies") / "v1")) if cache else None
        self._loading = threading.Lock()
        self._chat: HostedChat | LocalChat | None = None

    def __repr__(self) -> str:
        return f"LanguageModel({self.name!r})"

    def ask(self, prompt: str, *, system: str | None = None, cache: ReplyCache | None = None) -> Reply:
        """Inside a traced search, its tokens and cost are recorded there. `cache` stands in for the model's own.

        Raises `CallError` if this call failed, and `InputError` if every call would, as with a refused key.
        """
        texts = {"system": system, "user": prompt} if system else {"user": prompt}
        messages = [{"role": role, "content": text.encode(errors="replace").decode()} for role, text in texts.items()]
        if (cache := cache or self._cache) is None:
            return self._counted(self.load()(messages))
        request = [self.name, self._url or self._weights, self._max_tokens, self._temperature, messages]
        if self.name.startswith("ollama:"):
            request.append("whole prompt")  # A reply that was kept without this may be to a prompt that was cut.
        return self._counted(cache(request, lambda: self.load()(messages)))

    def load(self) -> Callable[[Messages], Reply]:
        """Load the weights or the client, if no reply has done so yet."""
        with self._loading:
            self._chat = self._chat or self._connect()
            return self._chat

    @functools.cached_property
    def _weights(self) -> str | None:
        """Of a local model, which keeps its name when it is trained again."""
        return folder_hash(Path(self._model)) if Path(self._model).is_dir() else hub_commit(self._model)

    def _counted(self, reply: Reply) -> Reply:
        if self._prices and reply.input_tokens is not None and reply.output_tokens is not None:
            cost = (reply.input_tokens * self._prices[0] + reply.output_tokens * self._prices[1]) / 1e6
            reply = replace(reply, cost=cost)
        # A cached reply is charged too: a run tells what its pipeline costs, not what this evaluation of it did.
        charge(reply.cost or 0.0)
        count(
            replies=1,
            cached=reply.cached,
            uncounted=reply.input_tokens is None or reply.output_tokens is None,
            input_tokens=reply.input_tokens or 0,
            output_tokens=reply.output_tokens or 0,
        )
        return reply
