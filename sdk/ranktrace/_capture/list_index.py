"""A finished search's lists by their ids and scores, so that following one list does not mean reading all others."""

from __future__ import annotations

import contextlib
import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from heapq import merge
from itertools import groupby
from operator import attrgetter

from ranktrace._capture.positions import stems
from ranktrace._capture.search import ActiveCall, ActiveSearch
from ranktrace._lineage import Ranking

_Keys = Callable[[ActiveSearch, Ranking], Iterable[Hashable]]
_DONE = attrgetter("done")
_RECENT = 6


class ListIndex:
    """Each part is made when it is first needed. Times are on the search's clock."""

    def __init__(self, search: ActiveSearch, calls: Sequence[ActiveCall]) -> None:
        """`calls` are in the order they finished."""
        self._search, self.calls = search, calls
        self._outputs: dict[_Keys, dict[Hashable, list[ActiveCall]]] = {}
        self._loose: dict[ActiveCall | None, dict[int, list[ActiveCall]]] = {}
        self._last_given: dict[str, float] = {}
        self._given_by_kin: dict[str, list[str]] = {}

    def is_recent(self, id: str, time: float) -> bool:
        """Whether one of the last few outputs before a time has it. That usually spares the making of an index."""
        end = bisect_left(self.calls, time, key=_DONE)
        return any(call.seen and id in call.seen.ids for call in reversed(self.calls[max(0, end - _RECENT) : end]))

    def outputs(self, keys: _Keys, wanted: Iterable[Hashable], time: float) -> Iterator[tuple[Ranking, ActiveCall]]:
        """Those before a time of which `keys` gives any that is wanted, the latest first."""
        if (index := self._outputs.get(keys)) is None:
            index = self._outputs[keys] = {}
            for call in self.calls:
                for key in set(keys(self._search, call.seen)) if call.seen else ():
                    index.setdefault(key, []).append(call)
        return _latest([index[key] for key in wanted if key in index], time)

    def loose_ends(self, parent: ActiveCall, sizes: range, time: float) -> Iterator[tuple[Ranking, ActiveCall]]:
        """The outputs of these sizes directly within a call, likewise, but for those that were tied up."""
        for call in () if self._loose else self.calls:
            by_size = self._loose.setdefault(call.parent, {})
            if call.seen:
                by_size.setdefault(len(call.seen.ids), []).append(call)
        return _latest([calls for size, calls in self._loose.get(parent, {}).items() if size in sizes], time)

    def tie_up(self, output: Ranking, call: ActiveCall) -> None:
        """Its output is known to have gone somewhere."""
        with contextlib.suppress(KeyError, ValueError):  # A thread that is still running may have replaced it.
            self._loose[call.parent][len(output.ids)].remove(call)

    def later_relatives(self, ids: list[str], time: float) -> list[str]:
        """Of the ids that calls were given after a time, or that the pipeline returned, all that may be their kin."""
        search, last = self._search, self._last_given
        if not last:
            for call in sorted(self.calls, key=attrgetter("ready")):
                for given in call.lists:
                    last.update(dict.fromkeys(given.snapshot[0].ids if given.snapshot else (), call.ready))
            last.update(dict.fromkeys(search.root.seen.ids if search.root.seen else (), math.inf))
            for id in last:
                for key in kin(search, id):
                    self._given_by_kin.setdefault(key, []).append(id)
        keys = {*ids, *[search.parents.get(id, id) for id in ids]}
        found = {id for key in keys for id in self._given_by_kin.get(key, ())}.union(*map(stems, ids))
        return [id for id in found if last.get(id, 0) > time]


def kin(search: ActiveSearch, id: str) -> set[str]:
    """An id, the document that it is a chunk of, and those that it may be named after."""
    return {id, search.parents.get(id, id), *stems(id)}


def _latest(runs: list[list[ActiveCall]], time: float) -> Iterator[tuple[Ranking, ActiveCall]]:
    merged = merge(*[_before(calls, time) for calls in runs], key=_DONE, reverse=True)
    return ((call.seen, call) for call, _ in groupby(merged) if call.seen)


def _before(calls: Sequence[ActiveCall], time: float) -> Iterator[ActiveCall]:
    return map(calls.__getitem__, reversed(range(bisect_left(calls, time, key=_DONE))))
