"""The application's own caches, which would answer a changed search with what the unchanged one left in them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Hashable, Iterator
from itertools import islice
from typing import Any

from ranktrace.internal import PIPELINE, Call, Ranking, Trace, shapes
from ranktrace_replay.change import Change
from ranktrace_replay.facts import Facts
from ranktrace_replay.live.drift import closing_name, drift, up_to_answer
from ranktrace_replay.live.memo import ATOMS
from ranktrace_replay.live.reach import Reach, held_by
from ranktrace_replay.live.result_shape import parts

_SELECTING = ("fuse", "filter", "rerank", "select")
_REMEDY = "turn that cache off for the replay"
_MOST_PARTS = 16
NEWEST = 16
MOST_ENTRIES = 4_000


class Caches:
    """Those in memory: `functools` caches, and dicts that the search both fills and reads.

    Only what holds a search's candidates is taken out, so models, embeddings and rewrites stay.
    """

    def __init__(self) -> None:
        self._dicts: dict[int, tuple[dict[Any, Any], set[Hashable]]] = {}
        """Each with the keys that have held results. A changed search may leave anything there."""
        self._lru_caches: dict[int, Any] = {}
        self._of_results: set[int] = set()
        self._lists: dict[int, tuple[Any, list[list[str]]]] = {}

    def add(self, reach: Reach) -> None:
        names = reach.named("filled") & reach.named("read")
        for name, value in reach.variables:
            if name in names and issubclass(type(value), dict):
                self._dicts.setdefault(id(value), (value, set()))
        self._lru_caches |= {id(cache): cache for cache in reach.lru_caches}

    def evict(self, *traces: Trace, entries: int = NEWEST) -> None:
        """A `functools` cache is judged by its newest `entries`."""
        if not (self._dicts or self._lru_caches):
            return
        calls = [call for trace in traces for call in (*trace.calls, trace.root) if call]
        ids = {id for call in calls for each in (*call.received, call.output) if each for id in each.ids}
        earlier, self._lists = self._lists, {}

        def lists_in(value: Any) -> list[list[str]]:
            self._lists[id(value)] = earlier.get(id(value)) or (value, _lists_in(value))
            return self._lists[id(value)][1]

        def is_result(value: Any) -> bool:
            return any(map(ids.issuperset, lists_in(value)))

        for cache, keys in self._dicts.values():
            # Most hold something else, such as embeddings, and may be large.
            if any(map(lists_in, list(islice(reversed(dict.values(cache)), NEWEST)))):
                keys.update(key for key, value in list(dict.items(cache)) if is_result(value))
            for key in keys & dict.keys(cache):
                del cache[key]
        for number, lru in self._lru_caches.items():
            if number in self._of_results or any(map(is_result, held_by(lru, entries))):
                self._of_results.add(number)
                lru.cache_clear()


def _lists_in(value: Any, depth: int = 2) -> list[list[str]]:
    """An entry may have a time or an answer beside its candidates. A model has no list so near its top."""
    if type(value) in ATOMS or callable(value) or (type(value) is dict and len(value) > MOST_ENTRIES):
        return []
    found = []
    with contextlib.suppress(Exception):
        found = [snapshot[0].ids] if (snapshot := shapes.read(value)) and snapshot[0].ids else []
    inner = parts(value).values() if depth and shapes.size(value) <= _MOST_PARTS else ()
    return found + [ids for part in inner if len(inner) <= _MOST_PARTS for ids in _lists_in(part, depth - 1)]


def missing(made: Trace, again: Trace) -> list[tuple[Call, Trace]]:
    """The calls of one unchanged search that another did not make, though nothing before them differed."""
    if again.root is None or again.root.error is not None:
        return []
    old, new = (up_to_answer(trace, closing_name(made)) for trace in (made, again))
    # Where a call that both made differs first, the search may simply have gone another way.
    differs = drift(made, again) in old.keys() & new.keys()
    return [] if differs else [(call, made) for name, call in old.items() if name not in new]


def lacks_calls(baseline: Trace, run: Trace, change: Change) -> bool:
    """Whether the changed search left out a call, other than those inside what it removed."""
    made = {call.name for call in run.calls}
    return any(call.name not in made and not _is_inside(call, baseline, change) for call in baseline.calls)


def hidden_change(
    cached: Collection[tuple[Call, Trace]], change: Change, baseline: Trace, run: Trace, facts: Facts
) -> str | None:
    """Why a run may not show its change. `cached` are the calls that an unchanged search went without."""
    made = {call.name for call in run.calls}
    for call, trace in sorted(cached, key=lambda each: not _is_changed(each[0], change)):
        if call.name in made or _is_inside(call, trace, change):
            continue
        cause = f"a cache in the application seems to answer in place of {call.name}"
        if _is_changed(call, change):
            return f"the change was never reached: {cause}; {_REMEDY}"
        follows = any(_is_changed(earlier, change) for earlier in trace.calls[: call.wiring.after])
        if any(change.sets(outer.name) for outer in _enclosing(call, trace)) or (
            follows and not _is_independent(call, run, facts)
        ):
            return f"{cause}, which the change may reach; {_REMEDY}"
    # The record too may be of a search that a cache answered.
    reached = {name for call in baseline.calls for name in (call.name, call.operator)}
    has_lanes = any(record.kind == "retrieve" for record in facts.operators.values())
    unfound = baseline.ranking and baseline.ranking.ids and all(call.kind != "retrieve" for call in baseline.calls)
    if has_lanes and unfound and change.operators - reached:
        return f"the change was never reached: no retriever ran, so a cache seems to have answered; {_REMEDY}"
    return _stale(baseline, run)


def _is_changed(call: Call, change: Change) -> bool:
    return change.removes(call.name) or bool(change.sets(call.name))


def _enclosing(call: Call, trace: Trace) -> Iterator[Call]:
    while call.wiring.parent != PIPELINE and trace.whole:
        yield (call := trace.calls[call.wiring.parent])


def _is_inside(call: Call, trace: Trace, change: Change) -> bool:
    return any(change.removes(outer.name) for outer in _enclosing(call, trace))


def _is_independent(call: Call, run: Trace, facts: Facts) -> bool:
    """A lane that is given nothing of any result, and whose own list the run went on with."""
    for argument in call.wiring.arguments:
        record = facts.profile.arguments.get((call.name, argument.name))
        if argument.origin == "output" or (argument.origin == "elsewhere" and (record is None or record.varies)):
            return False
    return not call.received and any(call.output in other.received for other in run.calls)


def _stale(baseline: Trace, run: Trace) -> str | None:
    """A list of the unchanged run, which the changed run's own lists could not have given, came from a cache."""
    before = {call.name: call for call in baseline.calls}
    pairs = [(before[call.name], call) for call in run.calls if call.name in before]
    for old, new in pairs:
        if new.kind in _SELECTING and new.complete and _is_kept(old.output, old.given, new.output, new.given):
            return f"{new.name} returned what it did before, which it was not given: it seems to cache; {_REMEDY}"
    was, now = ({id for call in trace.calls if call.output for id in call.output.ids} for trace in (baseline, run))
    lists = [both for old, new in pairs for both in zip(old.received, new.received, strict=False)]
    # A fallback may well give the same ids, but not with their scores.
    if any(b and b.scores and _is_kept(a, was, b, now) for a, b in (*lists, (baseline.ranking, run.ranking))):
        return f"it went on with a list of the unchanged search, which seems to come from a cache; {_REMEDY}"
    return None


def _is_kept(old: Ranking | None, old_supply: set[str], new: Ranking | None, supply: set[str]) -> bool:
    return new is not None and new == old and old_supply.issuperset(new.ids) and not supply.issuperset(new.ids)
