"""Getting one reply from a language model: through an OpenAI-compatible API, or from transformers in this process."""

from __future__ import annotations

import contextlib
import os
import threading
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from ranktrace.internal import InputError, is_loopback
from ranktrace_integrations.clients import CallError, Unreachable, import_extra, quoted

Messages = list[dict[str, str]]
_LOCAL_MAX_TOKENS = 256
_REMEDIES = {
    401: "Check the key; beside a base URL, name its variable with api_key_env (--api-key-env)",
    402: "Add credit to the account",
    403: "Check what the key is allowed to use",
    404: "Check the model's name and the base URL",
}
_MEANT = {"API key not valid": 401, "valid API key": 401, "API key expired": 401, "credit balance is too low": 402}
"""Gemini answers a bad key with status 400, and Anthropic an empty account."""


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


class HostedChat:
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
        self._openai = openai = import_extra("openai", "llm")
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

    def __call__(self, messages: Messages) -> Reply:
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
        with contextlib.suppress(ValidationError):  # Which would quote the reply.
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


class LocalChat:
    def __init__(self, name: str, max_tokens: int | None, temperature: float | None) -> None:
        torch, transformers = import_extra("torch", "local-llm"), import_extra("transformers", "local-llm")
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
        self._name, self._max_tokens = name, max_tokens or _LOCAL_MAX_TOKENS
        self._context = getattr(config, "max_position_embeddings", None)
        self._sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        self._lock = threading.Lock()

    def __call__(self, messages: Messages) -> Reply:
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
