"""Cohere's reranker, through its own client. That does the retrying, and honours Retry-After."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import httpx

from ranktrace.internal import InputError, is_loopback
from ranktrace_integrations.clients import CallError, Provider, import_extra, quoted

COHERE = Provider("https://api.cohere.com", "CO_API_KEY")
_TIMEOUT = 60.0
_BATCH = 1_000
_REMEDIES = {
    401: "Check the key",
    402: "Check the account's billing",
    403: "Check the key",
    404: "Check the model's name",
    498: "Check the key",
}


class CohereReranker:
    def __init__(self, model: str, url: str, key: str | None, max_tokens_per_doc: int, retries: int) -> None:
        self._model, self._key, self._max_tokens = model, key, max_tokens_per_doc
        self._refusal = import_extra("cohere.core.api_error", "cohere").ApiError
        self._client = import_extra("cohere", "cohere").ClientV2(
            key or "none",
            base_url=url,
            timeout=_TIMEOUT,
            max_retries=retries,
            httpx_client=httpx.Client(timeout=_TIMEOUT, trust_env=not is_loopback(url)),
        )

    def score(self, query: str, texts: Sequence[str]) -> tuple[list[float], float]:
        """A score for each text, in their order, and the search units that Cohere bills for them."""
        # An empty text is about nothing, and is not sent.
        places = [at for at, text in enumerate(texts) if text.strip()]
        scores, units = [0.0] * len(texts), 0.0
        for start in range(0, len(places), _BATCH):
            batch = places[start : start + _BATCH]
            found, billed = self._rerank(query, [texts[at] for at in batch])
            units += billed
            for at, score in zip(batch, found, strict=True):
                scores[at] = score
        return scores, units

    def _rerank(self, query: str, texts: list[str]) -> tuple[list[float], float]:
        malformed = CallError("Cohere's reply does not score each document once")
        try:
            reply = self._client.rerank(
                model=self._model, query=query, documents=texts, max_tokens_per_doc=self._max_tokens
            )
            results = sorted((result.index, float(result.relevance_score)) for result in reply.results)
        except self._refusal as error:
            raise (malformed if error.status_code == 200 else self._refused(error)) from None
        except httpx.HTTPError as error:
            raise CallError(f"the request to Cohere failed ({type(error).__name__})") from None
        except (AttributeError, TypeError, ValueError):
            raise malformed from None
        if [at for at, _ in results] != list(range(len(texts))) or not all(math.isfinite(s) for _, s in results):
            raise malformed
        billed = getattr(getattr(reply.meta, "billed_units", None), "search_units", None)
        return [score for _, score in results], billed if isinstance(billed, int | float) else -(-len(texts) // 100)

    def _refused(self, error: Any) -> Exception:
        status = error.status_code
        said = error.body.get("message") if isinstance(error.body, dict) else getattr(error.body, "message", None)
        detail = f": {quoted(said, self._key)}" if said and status not in (401, 498) else ""
        if status in _REMEDIES:
            return InputError(f"Cohere answered {status}{detail}. {_REMEDIES[status]}.")
        return CallError(f"Cohere answered {status}{detail}")
