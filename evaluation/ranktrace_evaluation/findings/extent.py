"""How many searches have a fault, where some of them can neither show it nor rule it out."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ranktrace_evaluation.findings.model import SampledSearch
from ranktrace_evaluation.findings.onset import Onset, onset
from ranktrace_evaluation.statistics import share_interval

_NEGLIGIBLE = 0.05
"""An estimate that adds less than this to the count of searches that show a fault is not worth its doubt."""


class Chance(NamedTuple):
    """That an unclear search has the fault, with the 95% interval of the share of such searches that do."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Extent:
    seen: Sequence[SampledSearch]
    """Those that show the fault."""
    checked: int
    """Those that show it or rule it out."""
    unclear: Mapping[SampledSearch, Chance]
    onset: Onset

    @property
    def searches(self) -> int:
        return len(self.seen) + round(math.fsum(each.mean for each in self.unclear.values()))

    @property
    def estimated(self) -> bool:
        return self.searches > (1 + _NEGLIGIBLE) * len(self.seen)

    def shares(self, n: int) -> Chance:
        """Of the `n` searches that the sample stands for."""
        weight = math.fsum(each.weight for each in self.seen)
        unclear = self.unclear.items() if self.estimated else ()
        more = (math.fsum(search.weight * chance[at] for search, chance in unclear) for at in range(3))
        return Chance(*(min(1.0, round((weight + each) / n, 12)) for each in more))


def extent(
    searches: Sequence[SampledSearch],
    seen: Sequence[SampledSearch],
    clear: Sequence[SampledSearch] = (),
    unclear: Sequence[SampledSearch] = (),
) -> Extent:
    """An unclear search is taken to have the fault as often as the checked ones of its own revisions and time."""
    showing, checked = set(seen), {*seen, *clear}
    doubtful = set(unclear) - checked
    began = onset([each for each in searches if each not in doubtful], showing)
    groups = defaultdict(list)
    for each in searches if doubtful else ():
        during = (began.since_ms or 0) <= each.time_ms <= (began.until_ms or math.inf)
        groups[during, *each.revisions.items()].append(each)
    chances: dict[SampledSearch, Chance] = {}
    for group in groups.values():
        known = len(checked.intersection(group))
        rate = len(showing.intersection(group)) / max(1, known)
        if unknown := doubtful.intersection(group):
            # The unclear searches are a sample too, and a few of them may be far from the rate.
            limits = share_interval(rate, 1 / (1 / known + 1 / len(unknown))) if known else (0.0, 1.0)
            chances |= dict.fromkeys(unknown, Chance(rate, *limits))
    return Extent(list(dict.fromkeys(seen)), len(checked), chances, began)
