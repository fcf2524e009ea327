"""Whether a test of a list comes out as it did."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ranktrace.internal import Ranking, description
from ranktrace_replay.partial_ranking import Value, as_partial, longest, places, shortest


def holds(branch: description.Branch, old: Ranking, new: Value, arguments: Mapping[str, Any]) -> bool | None:
    """False if it may not. None if what it asks, or the bound that it compares with, is not known."""
    if old.ids and not longest(new):
        return False
    if branch.on == "other":
        return None
    before, after = _measure(branch, old), _measure(branch, new)
    bound: Any = arguments.get(branch.bound) if isinstance(branch.bound, str) else branch.bound
    if type(bound) not in (int, float):
        return True if before == after and before[0] == before[1] else None
    sides = [{end >= bound if above else end > bound for end in (*before, *after)} for above in branch.sides]
    return all(len(side) == 1 for side in sides)


def _measure(branch: description.Branch, value: Value) -> tuple[float, float]:
    if branch.on != "top_score":
        return shortest(value), longest(value)
    ranking = as_partial(value)
    scores = [ranking.scores[place.at] for place in places(ranking) if not place.first]
    if not scores:  # Another test keeps the code from asking.
        return math.nan, math.nan
    return min(low for low, _ in scores), max(high for _, high in scores)
