"""Results as strict JSON, for the API, the commands' `--json` and MCP. Commands import this, so it stays light."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any


def dumps(result: object, *, compact: bool = False) -> str:
    """Only ASCII, so that neither a control character nor half a surrogate pair in users' text does harm."""
    return json.dumps(plain(result), allow_nan=False, separators=(",", ":") if compact else None)


def plain(value: object) -> Any:
    """As dicts and lists. NaN and the infinities are strings, and a field marked `optional` is absent when None."""
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if value is None or isinstance(value, str | int):
        return value
    if dataclasses.is_dataclass(value):
        items = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {
            field.name: plain(item) for field, item in items if item is not None or "optional" not in field.metadata
        }
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value
