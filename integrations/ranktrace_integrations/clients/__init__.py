"""Clients of models and databases, for `language_models` and the stages of a sweep. They are not for applications.

This module has what they share: an address, a key, errors that hold no key, and the record of what a call cost.
"""

from __future__ import annotations

import dataclasses
import importlib
import os
import re
import threading
from types import ModuleType
from typing import NamedTuple
from urllib.parse import urlsplit

from ranktrace.internal import (
    InputError,
    Redactor,
    current_call,
    current_search,
    require_extra,
)
from ranktrace_evaluation.runs import USAGE

__all__: list[str] = []

_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]{0,63}")
_QUOTED = 300
_lock = threading.Lock()


class CallError(Exception):
    """One call failed, and the next may not. What would fail every call is an `InputError`."""


class Unreachable(CallError):
    """No connection was made."""


def import_extra(module: str, extra: str) -> ModuleType:
    require_extra(extra, module.partition(".")[0])
    return importlib.import_module(module)


def from_environment(name: str) -> str:
    # What is not a variable's name may be the secret itself, so it is not repeated.
    if not _VARIABLE.fullmatch(name):
        raise InputError("give the name of an environment variable, in capitals, such as MY_API_KEY; not its value.")
    if not (value := os.environ.get(name, "").strip()):
        raise InputError(f"the environment variable {name} is not set. Set it, or name another.")
    return value


def key_in(name: str) -> str:
    key = from_environment(name)
    # An HTTP client would quote the header that it could not send.
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the key in {name} has a line break or a character outside ASCII. Copy it again.")
    return key


def plain_url(url: str) -> str:
    """An address is shown and stored, so it may carry no secret."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise InputError("the address is not a URL. Give one such as http://127.0.0.1:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError("the address has a password or a query string. Put a key in an environment variable instead.")
    return url


class Provider(NamedTuple):
    base_url: str
    key_variable: str | None = None

    def address_and_key(self, base_url: str, api_key_env: str | None) -> tuple[str, str | None]:
        """The provider's usual key goes only to its own address."""
        url = plain_url(base_url).rstrip("/")
        variable = api_key_env or (self.key_variable if url == self.base_url else None)
        return url, key_in(variable) if variable else None


def quoted(message: object, *secrets: str | None) -> str:
    """A service's own words, which may repeat what it was sent."""
    text = str(message)
    for secret in filter(None, secrets):
        text = text.replace(secret, "[secret]")
    return " ".join((Redactor().text(text) or "").split())[:_QUOTED].rstrip(".")


def charge(cost: float) -> None:
    """Add to the price of the operator call that is running, so that every figure of cost includes it."""
    if cost and (call := current_call()):
        with _lock:
            call.spec = dataclasses.replace(call.spec, cost=call.spec.cost + cost)


def count(**amounts: int) -> None:
    """Add to the totals in the search's metadata."""
    if (search := current_search()) is not None:
        with _lock:
            metadata = search.labels.get("metadata", {})
            before = metadata.get(USAGE) if isinstance(metadata.get(USAGE), dict) else {}
            totals = {name: before.get(name, 0) + amount for name, amount in amounts.items()}
            search.labels["metadata"] = metadata | {USAGE: totals}
