"""Slices: the queries that share a value of one metadata key."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


def as_text(value: object) -> str:
    """Slices match on this, so that `2024`, `2024.0` and `"2024"` are one value."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def slice_values(metadata: Mapping[str, object], key: str) -> list[str]:
    """The slices of one key that a query is in: several if its value is a list, and none if it is null or absent."""
    value = metadata.get(key)
    items = value if isinstance(value, list | tuple) else [value]
    return list(dict.fromkeys(as_text(item) for item in items if item is not None))


def sliced(members: Iterable[tuple[T, Mapping[str, object]]]) -> dict[str, dict[str, list[T]]]:
    """Group things, each given with its query's metadata, by key and then by value, in the order first seen."""
    groups: dict[str, dict[str, list[T]]] = {}
    for member, metadata in members:
        for key in metadata:
            values = groups.setdefault(key, {})
            for value in slice_values(metadata, key):
                values.setdefault(value, []).append(member)
    return groups
