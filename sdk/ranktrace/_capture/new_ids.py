"""Candidates that get other ids on the way, as when an index's row numbers are looked up in a database.

Their scores or texts show which is which. Each new id is then recorded as the parent of the old.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise

from ranktrace import _health
from ranktrace._capture.list_index import ListIndex, kin
from ranktrace._capture.positions import SELECTING_KINDS, are_related, given_texts, is_text, texts_of
from ranktrace._capture.search import ActiveCall, ActiveSearch
from ranktrace._lineage import TEXT_KINDS, Ranking
from ranktrace.rules import joined

_Link = tuple[Ranking, Ranking, ActiveCall]
"""A list under its old ids and under its new, and the call at which they change."""


def follow(search: ActiveSearch, calls: Sequence[ActiveCall]) -> None:
    """`calls` are in the order they finished. Nearly every list shows by its first id that it has no new ones."""
    root = search.root
    links: list[_Link] = []
    index = None
    for call in calls:
        for given in call.lists:
            if given.source is None and given.snapshot:
                links += _between(index := index or ListIndex(search, calls), given.snapshot[0], call)
        if not call.seen or not call.seen.ids:
            continue
        if call.lists and (call.spec.kind == "expand" or call.spec.kind in SELECTING_KINDS):
            first = call.lists[0].snapshot
            if call.spec.kind == "expand" or (first and call.seen.ids[0] not in first[0].ids):
                links += _within(search, calls, call, call.seen)
        elif not call.lists and (outer := call.parent) is not root and outer and outer.seen and not outer.lists:
            links += [(call.seen, outer.seen, outer)] if _is_renamed(search, call.seen, outer.seen) else []
    if root.seen and not (root.result and root.result.source):
        links += _between(index := index or ListIndex(search, calls), root.seen, root)
    if links:
        _record(search, index or ListIndex(search, calls), links)


def _between(index: ListIndex, new: Ranking, receiver: ActiveCall) -> list[_Link]:
    """For a list that code between the operators made."""
    search, time = receiver.search, math.inf if receiver.is_root else receiver.ready
    if not new.ids or index.is_recent(new.ids[0], time):
        return []
    if any(index.outputs(_ids, new.ids[:1], time)):
        return []
    scored_alike = index.outputs(_telling_scores, (new.scores or [])[:1], time)
    if links := [(old, new, call) for old, call in scored_alike if _is_renamed(search, old, new)][:1]:
        return links
    if _may_be_words(index.calls, new, receiver):
        return []
    relatives = index.outputs(_kin, {*new.ids, *map(search.parents.get, new.ids)}, time)
    if any(are_related(search, old.ids, new.ids) for old, _ in relatives):
        return []
    # A list from nowhere, after one that went nowhere, is probably that list under other ids.
    # A pipeline may return a fallback of its own, so there it takes one id for each.
    sizes = range(len(new.ids), len(new.ids) + 1 if receiver.is_root else sys.maxsize)
    for old, call in index.loose_ends(receiver.parent or receiver, sizes, time):
        if not are_related(search, old.ids, index.later_relatives(old.ids, call.done)):
            _give_up(call)
            break
        index.tie_up(old, call)
    return []


def _ids(search: ActiveSearch, output: Ranking) -> Iterable[Hashable]:
    return output.ids


def _kin(search: ActiveSearch, output: Ranking) -> Iterable[Hashable]:
    return [each for id in output.ids for each in kin(search, id)]


def _telling_scores(search: ActiveSearch, output: Ranking) -> Iterable[Hashable]:
    scores = [score for score in dict.fromkeys(output.scores or ()) if score is not None]
    return () if _may_be_ranks(scores) else scores


def _may_be_words(calls: Sequence[ActiveCall], new: Ranking, receiver: ActiveCall) -> bool:
    """An answer, or what a model was given to read. The choice of the final ranking deals with those."""
    if receiver.is_root and (
        receiver.stream or receiver.search.reported or any(c.spec.kind == "generate" for c in calls)
    ):
        return True
    return (receiver.is_root or receiver.spec.kind in TEXT_KINDS) and any(map(is_text, new.ids))


def _later(search: ActiveSearch, calls: Sequence[ActiveCall], call: ActiveCall) -> list[list[str]]:
    """The ids that each later call was given, and those that the pipeline returned."""
    later = [other.lists for other in calls if other.ready > call.done]
    found = [[id for given in lists if given.snapshot for id in given.snapshot[0].ids] for lists in later]
    return [*found, search.root.seen.ids] if search.root.seen else found


def _within(search: ActiveSearch, calls: Sequence[ActiveCall], call: ActiveCall, new: Ranking) -> list[_Link]:
    old = joined([given.snapshot[0] for given in call.lists if given.snapshot] or [Ranking([])])
    expands = call.spec.kind == "expand"
    if (expands or new.ids[0] not in old.ids) and _is_renamed(search, old, new):
        return [(old, new, call)]
    if not expands or len(new.ids) > len(old.ids) or new.ids[0] in old.ids:
        return []
    # With no scores to go by, row numbers that become names are still no new candidates. Nor need one id for each be.
    rows = _are_numbers(old.ids) and not any(map(str.isdecimal, new.ids))
    one_for_one = len(new.ids) == len(old.ids) and _may_be_ranks([s for s in new.scores or () if s is not None])
    if not (rows or one_for_one) or are_related(search, old.ids, new.ids):
        return []
    if link := _by_texts(call, old, new):
        return [link]
    side_by_side = (set(ids) for ids in _later(search, calls, call))
    if rows or all(ids.isdisjoint(old.ids) or ids.isdisjoint(new.ids) for ids in side_by_side):
        _give_up(call)
    return []


def _by_texts(call: ActiveCall, old: Ranking, new: Ranking) -> _Link | None:
    """If the candidates kept their texts, a number for each text does what their scores would."""
    before, after = dict(pair for given in call.lists for pair in given_texts(given)), dict(texts_of(call))
    numbers = {text: float(number) for number, text in enumerate(before.values())}
    if not (all(id in before for id in old.ids) and all(after.get(id) in numbers for id in new.ids)):
        return None
    numbered = old._replace(scores=[numbers[before[id]] for id in old.ids])
    return numbered, new._replace(scores=[numbers[after[id]] for id in new.ids]), call


def _is_renamed(search: ActiveSearch, old: Ranking, new: Ranking) -> bool:
    """Whether `new` has scores of `old` under other ids, which are not those of the parents that they name."""
    if not (old.scores and new.scores) or new.scores[0] not in old.scores or None in new.scores:
        return False
    if (new.ids[0], new.scores[0]) in zip(old.ids, old.scores, strict=True):
        return False
    counts = Counter(old.scores)
    if not Counter(new.scores) <= counts or _may_be_ranks([score for score in counts if score is not None]):
        return False
    if set(old.ids).isdisjoint(new.ids):
        return not are_related(search, old.ids, new.ids)
    # A row's number may be another document's id.
    return _are_numbers(old.ids) and _are_numbers(new.ids) and search.parents.keys().isdisjoint(old.ids)


def _record(search: ActiveSearch, index: ListIndex, links: list[_Link]) -> None:
    """A call is unsure unless every old id can be followed: one that was dropped before may have been any document."""
    names: dict[str, set[str]] = {}
    for old, new, _ in links:
        counts, by_score = Counter(old.scores), dict(zip(new.scores or (), new.ids, strict=True))
        for id, score in zip(old.ids, old.scores or (), strict=True):
            if counts[score] == 1 and score in by_score:
                names.setdefault(id, set()).add(by_score[score])
    # Two indexes number their rows alike, so one id may stand for two documents.
    taken = {id for _, new, _ in links for id in new.ids}.union(search.parents)
    parents = {id: min(found) for id, found in names.items() if len(found) == 1 and id not in taken}
    for old, new, call in links:
        rows = set(old.ids).union(*[seen.ids for seen, _ in index.outputs(_ids, old.ids, math.inf)])
        if not (sure := rows <= parents.keys()):
            _give_up(call)
        if sure or not _are_numbers(new.ids):
            search.parents.update((id, parents[id]) for id in old.ids if id in parents)


def _are_numbers(ids: list[str]) -> bool:
    return all(map(str.isdecimal, ids))


def _may_be_ranks(scores: list[float]) -> bool:
    """Scores such as `1 / rank` or `1 - rank / 10` are the same in lists that have nothing to do with each other."""
    if all(_is_whole(score) or _is_whole(1 / score) for score in scores):
        return True
    steps = [first - second for first, second in pairwise(scores)]
    return all(math.isclose(step, steps[0]) for step in steps) if len(steps) > 1 else scores[0] == 1


def _is_whole(number: float) -> bool:
    return round(number, 9) % 1 == 0


def _give_up(call: ActiveCall) -> None:
    call.unsure = True
    problem = f"ranktrace cannot follow every candidate at {call.spec.name}, where they get other ids."
    remedy = "Give the hits their documents' ids, or a parent_id, from the retrievers on."
    _health.warn_once(("new ids", call.spec.name), f"{problem} {remedy}")
