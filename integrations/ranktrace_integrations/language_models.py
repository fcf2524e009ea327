"""One way to ask a language model, whether it is behind an OpenAI-compatible API or runs in this process."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, NonNegativeInt, TypeAdapter, ValidationError

from ranktrace.internal import InputError, is_loopback
from ranktrace_evaluation.files import Entries, cache_folder, folder_hash, hub_commit
from ranktrace_integrations import _clients
from ranktrace_integrations._clients import CallError, Unreachable, key_in, needed, plain_url, quoted

VERSION = 1


@dataclass(frozen=True)
class Reply:
    text: str
    input_tokens: int | None = None
    output_tokens: int | None = None
    """None if the service did not say."""
    cost: float | None = None
    """What it cost when it was made. None if no price is known."""
    truncated: bool = False
    """The model was stopped at its limit of tokens."""
    cached: bool = False


@dataclass(frozen=True)
class Usage:
    """Tokens and cost are of the replies that were not cached: what was really spent."""

    replies: int = 0
    cached: int = 0
    input_tokens: int | None = 0
    output_tokens: int | None = 0
    cost: float | None = 0.0
    """Each is None if it is unknown for any reply."""

    @classmethod
    def of(cls, replies: Iterable[Reply]) -> Usage:
        every = list(replies)
        fresh = [reply for reply in every if not reply.cached]
        totals = {}
        for name in ("input_tokens", "output_tokens", "cost"):
            values = [getattr(reply, name) for reply in fresh]
            totals[name] = None if None in values else sum(values)
        return cls(len(every), len(every) - len(fresh), **totals)


_JSON = TypeAdapter(Reply)


class ReplyCache:
    """One file a reply, named by a hash of the request. The request itself is not kept."""

    def __init__(self) -> None:
        self._entries = Entries(cache_folder("replies") / f"v{VERSION}")

    def get(self, request: object) -> Reply | None:
        with contextlib.suppress(ValueError):
            return _JSON.validate_json(self._entries.get(request) or b"")
        return None

    def put(self, request: object, reply: Reply) -> None:
        try:
            self._entries.put(request, _JSON.dump_json(reply))
        except OSError as error:
            raise InputError(
                f"replies cannot be kept in {self._entries.folder}: {error.strerror}. Make room, set XDG_CACHE_HOME "
                "to another folder, or turn the cache off."
            ) from None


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
                self._loaded = Local(self._model, self._max_tokens, self._temperature)
            elif self._loaded is None and self._url is not None:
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
        _clients.charge(reply.cost or 0.0)
        _clients.count(
            replies=1,
            cached=reply.cached,
            uncounted=reply.input_tokens is None or reply.output_tokens is None,
            input_tokens=reply.input_tokens or 0,
            output_tokens=reply.output_tokens or 0,
        )
        return reply


__all__ = ["CallError", "LanguageModel", "Reply", "Usage"]


_REMEDIES = {
    401: "Check the key; beside a base URL, name its variable with api_key_env (--api-key-env)",
    402: "Add credit to the account",
    403: "Check what the key is allowed to use",
    404: "Check the model's name and the base URL",
}
_MEANT = {"API key not valid": 401, "valid API key": 401, "API key expired": 401, "credit balance is too low": 402}
"""Gemini answers a bad key with status 400, and Anthropic an empty account."""


class _Message(BaseModel):
    content: str | None = None


class _Choice(BaseModel):
    message: _Message = _Message()
    finish_reason: str | None = None


class _TokenCounts(BaseModel):
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    total_tokens: NonNegativeInt | None = None
    cost: Any = None


class _Completion(BaseModel):
    choices: Annotated[list[_Choice], Field(min_length=1)]
    usage: _TokenCounts | None = None


class Hosted:
    def __init__(
        self,
        provider: str,
        model: str,
        url: str,
        key: str | None,
        max_tokens: int | None,
        temperature: float | None,
        timeout: float,
        retries: int,
        *,
        usual: bool,
    ) -> None:
        """`usual` says that `url` is the provider's own."""
        self._openai = openai = needed("openai", "llm")
        self._name, self._key, self._model, self._temperature = f"{provider}:{model}", key, model, temperature
        # OpenAI's reasoning models refuse the older name, and other services may not know the newer.
        limit = "max_completion_tokens" if provider == "openai" else "max_tokens"
        self._limit = {} if max_tokens is None else {limit: max_tokens}
        # Left to itself, the client would take these from OpenAI's variables and send them anywhere.
        custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")]
        headers = dict.fromkeys(filter(None, ["OpenAI-Organization", "OpenAI-Project", *custom]), openai.omit)
        headers |= {name: f"Bearer {key or 'none'}" for name in headers if name.lower() == "authorization"}
        self._client = openai.OpenAI(
            base_url=url,
            api_key=key or "none",
            default_headers=None if provider == "openai" and usual else headers,
            timeout=timeout,
            max_retries=retries,
            http_client=openai.DefaultHttpxClient(follow_redirects=False, trust_env=not is_loopback(url)),
        )

    def __call__(self, messages: list[dict[str, str]]) -> Reply:
        sampling = {} if self._temperature is None else {"temperature": self._temperature}
        create = self._client.chat.completions.with_raw_response.create
        try:
            response = create(model=self._model, messages=messages, **self._limit, **sampling)
        except self._openai.APIStatusError as error:
            if not (error.status_code == 400 and error.param == "temperature" and sampling == {"temperature": 0}):
                raise self._refusal(error) from None
            # Reasoning models take no temperature.
            self._temperature = None
            return self(messages)
        except self._openai.APITimeoutError:
            raise CallError(f"{self._name} did not answer in time") from None
        except self._openai.APIError:
            raise Unreachable(f"{self._name} could not be reached") from None
        return self._reply(response.content)

    def _refusal(self, error: Any) -> Exception:
        status = error.status_code
        match error.body:
            # Gemini puts its error in a list.
            case {"message": said} | [{"error": {"message": said}}, *_]:
                pass
            case _:
                said = None
        # The answer to a bad key quotes a part of it.
        detail = f": {quoted(said, self._key)}" if said and status != 401 else ""
        meant = next((code for words, code in _MEANT.items() if status == 400 and words in detail), status)
        remedy = _REMEDIES.get(402 if error.code == "insufficient_quota" else meant)
        # OpenRouter's 403 is for one prompt, which moderation flagged.
        if remedy and not (status == 403 and self._name.startswith("openrouter:")):
            return InputError(f"{self._name} answered {status}{detail}. {remedy}.")
        return CallError(f"{self._name} answered {status}{detail}")

    def _reply(self, content: bytes) -> Reply:
        # OpenRouter reports a failure during generation with status 200, in the body or in the choice.
        completion = None
        with contextlib.suppress(ValidationError):
            completion = _Completion.model_validate_json(content)
        if completion is None:
            raise CallError(f"{self._name} answered with something other than a chat completion")
        choice, usage = completion.choices[0], completion.usage or _TokenCounts()
        text, truncated = choice.message.content or "", choice.finish_reason == "length"
        if choice.finish_reason in ("error", "content_filter"):
            raise CallError(f"{self._name} stopped with `{choice.finish_reason}`")
        if not text.strip():
            remedy = " before its limit of tokens. Raise max_tokens" if truncated else ""
            raise CallError(f"{self._name} wrote no text{remedy}")
        written = usage.completion_tokens
        if written is not None and usage.prompt_tokens is not None and usage.total_tokens is not None:
            # Reasoning is billed as output, and may show only in the total.
            written = max(written, usage.total_tokens - usage.prompt_tokens)
        cost = float(usage.cost) if isinstance(usage.cost, int | float) and 0 <= usage.cost < 1e9 else None
        # A short key is a placeholder, such as `ollama`, and may be an ordinary word.
        if self._key and len(self._key) >= 16:
            text = text.replace(self._key, "[secret]")
        return Reply(text, usage.prompt_tokens, written, cost, truncated)


MAX_TOKENS = 256


class Local:
    def __init__(self, name: str, max_tokens: int | None, temperature: float | None) -> None:
        torch, transformers = needed("torch", "local-llm"), needed("transformers", "local-llm")
        transformers.utils.logging.disable_progress_bar()
        try:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self._two_part = bool(config.is_encoder_decoder)
            kind = transformers.AutoModelForSeq2SeqLM if self._two_part else transformers.AutoModelForCausalLM
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            gpu = torch.cuda.is_available()
            # Half precision is slow on most CPUs.
            model = kind.from_pretrained(name, dtype="auto" if gpu else torch.float32, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"the model {name} cannot be loaded: {quoted(error)}. Give a hub id or a folder."
            ) from None
        self._model = model.to("cuda" if gpu else "cpu")
        self._name, self._max_tokens = name, max_tokens or MAX_TOKENS
        self._context = getattr(config, "max_position_embeddings", None)
        self._sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        self._lock = threading.Lock()

    def __call__(self, messages: list[dict[str, str]]) -> Reply:
        with self._lock:
            # One turn, as some chat templates refuse a system message.
            text = "\n\n".join(message["content"] for message in messages)
            if self._tokenizer.chat_template:
                turn = [{"role": "user", "content": text}]
                inputs = self._tokenizer.apply_chat_template(
                    turn, add_generation_prompt=True, return_dict=True, return_tensors="pt"
                )
            else:
                inputs = self._tokenizer(text, return_tensors="pt", verbose=False)
            read = inputs["input_ids"].shape[1]
            # Cutting the prompt would lose its last part, which is the instruction.
            if self._context and read + (0 if self._two_part else self._max_tokens) > self._context:
                raise CallError(
                    f"a prompt of {read:,} tokens and its reply do not fit the {self._context:,} of {self._name}"
                )
            [tokens] = self._model.generate(
                **inputs.to(self._model.device), max_new_tokens=self._max_tokens, **self._sampling
            ).tolist()
            written = tokens[1 if self._two_part else read :]
            text = self._tokenizer.decode(written, skip_special_tokens=True)
        if not text.strip():
            raise CallError(f"{self._name} wrote no text")
        truncated = len(written) == self._max_tokens and written[-1] not in self._tokenizer.all_special_ids
        return Reply(text, read, len(written), None, truncated)
