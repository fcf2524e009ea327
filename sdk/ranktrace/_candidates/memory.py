"""What one search remembers of the lists it has read, so that a part of a list is read as the whole was."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from typing import Any

Namer = Callable[[list[str], Sequence[Any]], list[str]]
"""From a list's ids and its hits, the ids to record. It never raises."""

of_search: Callable[[], dict[Any, Any] | None] = lambda: None  # noqa: E731
"""The running search's memory. Capture sets this, as it imports this package and not the reverse."""
output_ids: Callable[[], Set[str]] = set
output_scores: Callable[[], Set[tuple[str, float | None]]] = set
"""The ids that the running search's operators have returned so far, and each with its score. Capture sets these too."""
namer: Callable[[], Namer | None] = lambda: None  # noqa: E731
"""The running search's, if it is judged by what its candidates hold. Capture sets this too."""


def recall(topic: str) -> dict[Any, Any] | None:
    """None outside a search."""
    memory = of_search()
    return None if memory is None else memory.setdefault(topic, {})
