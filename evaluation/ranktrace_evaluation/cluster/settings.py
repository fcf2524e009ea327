"""What can be checked of `--ray` before Ray is imported: the address, and the variables that shape a worker."""

from __future__ import annotations

import importlib.util
import math
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from ranktrace._errors import InputError

CPUS, GPUS, FORWARDED = "RANKTRACE_RAY_CPUS", "RANKTRACE_RAY_GPUS", "RANKTRACE_RAY_ENV"
_CONNECT_SECONDS = 5.0
_HTTP2_PREFACE, _SETTINGS_FRAME = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"
_FORMS = "`local`, `auto`, or the HOST:PORT that `ray start --head` prints, usually port 6379"


@dataclass(frozen=True)
class Settings:
    address: str
    cpus: float
    gpus: float
    """For each worker."""
    variables: Mapping[str, str] = field(repr=False)

    @classmethod
    def checked(cls, address: str) -> Settings:
        if not all(map(importlib.util.find_spec, ("ray", "pandas", "pathspec"))):
            raise InputError('--ray needs Ray. Run: pip install "ranktrace[ray]"')
        names = os.environ.get(FORWARDED, "").replace(",", " ").split()
        if not all(name in os.environ for name in names):
            # What is there may be a secret, so it is not repeated.
            raise InputError(f"{FORWARDED} lists a variable that is not set. Give only names, as in API_KEY,HF_TOKEN.")
        settings = cls(address, _amount(CPUS, 1), _amount(GPUS, 0), {name: os.environ[name] for name in names})
        if not settings.cpus:
            raise InputError(f"{CPUS} is 0. Give each worker some.")
        named = os.environ.get("RAY_ADDRESS") or address if address == "auto" else address
        if named not in ("local", "auto"):
            _knock(named)
        return settings


def _amount(name: str, default: float) -> float:
    try:
        amount = float(os.environ.get(name) or default)
    except ValueError:
        amount = math.nan
    if not (0 <= amount < 1 or (amount > 0 and amount.is_integer())):
        raise InputError(f"{name} is {os.environ[name]!r}. Give a whole number, or a fraction below 1.")
    return amount


def _knock(address: str) -> None:
    """Ray itself would try a wrong address for minutes."""
    if "://" in address:
        raise InputError(f"--ray takes {_FORMS}. Ray Data works through neither a ray:// nor a dashboard address.")
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f"--ray takes {_FORMS}; not {address!r}.")
    try:
        with socket.create_connection((host, port), _CONNECT_SECONDS) as connection:
            if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
                return
            connection.sendall(_HTTP2_PREFACE)
            if connection.recv(4, socket.MSG_WAITALL)[3:] == _SETTINGS_FRAME:
                return
            cause = "something else answers there"
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    raise InputError(f"there is no Ray cluster at {address}: {cause}. --ray takes {_FORMS}.")
