"""Lists that hold no ids: the candidates' texts, positions in an operator's input, or one score for each input.

Their ids are those of an earlier list. Where that takes a guess, a later list must bear it out.
"""

from __future__ import annotations

import contextlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import filterfalse, repeat
from operator import attrgetter, itemgetter
from typing import Any

from ranktrace import _health
from ranktrace._candidates import rows, scores, shapes
from ranktrace._candidates.attributes import Lazy, is_a, stored
from ranktrace._candidates.fields import contents, id_from_text, is_id, is_score
from ranktrace._candidates.records import at, held
from ranktrace._capture.search import ActiveCall, ActiveSearch, Received
from ranktrace._lineage import Ranking

SELECTING_KINDS = frozenset({"fuse", "filter", "rerank", "select"})
"""They return some of the candidates that they were given."""
TEXTS, POSITIONS, SCORES = "texts:", "positions:", "scores:"
_POSITION_FIELDS = ("index", "corpus_id", "document_index", "original_index")
_SCORE_FIELDS = ("relevance_score", "relevanceScore", "rerank_score", "score", "logit")
_DONE = attrgetter("done")
_START = 16
"""Characters of a text's start that may name it, wherever it is in a list."""

Readings = tuple[list[Ranking], str, bool]
"""What a call's value may mean in terms of its input, its shape, and whether that is sure."""


def texts_of(call: ActiveCall) -> list[tuple[str, str]]:
    """The id and text of each candidate that a call returned, where it has a text."""
    if call.seen is None or call.derived:
        return [pair for given in call.lists for pair in given_texts(given)] if call.seen else []
    return _read_texts(call.value, call.spec.reader)


def given_texts(given: Received) -> list[tuple[str, str]]:
    if given.snapshot is None:
        return []
    if given.texts is not None:
        return list(zip(given.snapshot[0].ids, given.texts, strict=True))
    return _read_texts(given.value, given.reader)


def _read_texts(value: Any, reader: shapes.Reader | None) -> list[tuple[str, str]]:
    # The application may have sorted or cut the list since, so its ids are read again.
    with contextlib.suppress(Exception, Lazy):
        snapshot, items = shapes.read(value, reader), shapes.members(value)[0]
        if snapshot and items and len(items) == len(snapshot[0].ids):
            return [(id, text) for id, item in zip(snapshot[0].ids, items, strict=True) if (text := contents(item)[0])]
    return []


def is_text(id: str) -> bool:
    return rows.is_text(id) or id.startswith("text:")


def _earlier(search: ActiveSearch) -> Iterator[ActiveCall]:
    return (call for call in sorted(search.calls, key=_DONE, reverse=True) if call.seen and call.seen.ids)


def _ids_of(keys: Sequence[str], known: Sequence[tuple[str, str]]) -> list[str] | None:
    """`keys` are texts, or the ids made from texts. Candidates with one text are taken in their order."""
    by_text: dict[str, list[str]] = {}
    hashed = keys[0].startswith("text:")
    for id, text in known:
        by_text.setdefault(id_from_text(text) if hashed else text, []).append(id)
    if all(key in by_text for key in keys):
        return [ids.pop(0) if len(ids := by_text[key]) > 1 else ids[0] for key in keys]
    # A title may have been put in front of each, or its end cut off.
    if len(keys) <= len(known) and all(
        key and (text in key or key in text) for key, (_, text) in zip(keys, known, strict=False)
    ):
        return [id for id, _ in known[: len(keys)]]
    ids = []
    for key in keys:
        if len(cut := [id for id, text in known if len(key) >= _START and text.startswith(key)]) != 1:
            return None
        ids += cut
    return ids


def by_texts(search: ActiveSearch, given: Received, *, reranked: bool = False) -> Received:
    """The list under the ids of the candidates whose texts it holds, or else as it was read.

    A reranker's texts may have been looked up elsewhere. They are then guessed to be those of the latest list.
    """
    if given.reader is None and _are_numbered_texts(given.value):
        for call in _earlier(search):
            if numbered := _by_numbered_texts(given.value, texts_of(call)):
                return Received(given.name, given.value, (numbered, TEXTS))
    ranking = given.snapshot[0] if given.snapshot else Ranking(paired_texts(given.value) or [])
    texts = ranking.ids
    if reranked and texts[:1] == ["0"] and texts == list(map(str, range(len(texts)))):
        return _renumbered(search, given, ranking)
    if not texts or not (is_text(texts[0]) or (reranked and _are_strings(given.value))):
        return given
    if texts[0] in search.history.ids():
        return given
    ids = next((ids for call in _earlier(search) if (ids := _ids_of(texts, texts_of(call)))), None)
    guessed = ids is None and reranked and is_text(texts[0])
    if guessed and (latest := next(_earlier(search), None)) and latest.seen and len(texts) <= len(latest.seen.ids):
        ids = latest.seen.ids[: len(texts)]
    if ids is None:
        return given
    found = Received(given.name, given.value, (ranking._replace(ids=ids), TEXTS), given.reader)
    found.texts, found.guessed = texts, guessed
    return found


def _are_numbered_texts(value: Any) -> bool:
    return type(value) is list and bool(value) and type(value[0]) is not dict and rows.are_numbered_texts(value)


def _by_numbered_texts(pairs: Sequence[Any], known: Sequence[tuple[str, str]]) -> Ranking | None:
    """The texts show whose they are, and so whether the numbers beside them are their ids or their scores."""
    if (ids := _ids_of([text for text, _ in pairs], known)) is None:
        return None
    numbers = [number for _, number in pairs]
    return Ranking(ids, None if ids == list(map(str, numbers)) else list(map(float, numbers)))


def _renumbered(search: ActiveSearch, given: Received, ranking: Ranking) -> Received:
    """Some rerankers take each text with its position for an id."""
    texts = [text for _, text in _read_texts(given.value, given.reader)]
    found = (_ids_of(texts, texts_of(call)) for call in _earlier(search) if len(texts) == len(ranking.ids))
    if (ids := next(filter(None, found), ranking.ids)) == ranking.ids:
        return given
    renamed = Received(given.name, given.value, (ranking._replace(ids=ids), TEXTS), given.reader)
    renamed.texts = texts
    return renamed


def _are_strings(value: Any) -> bool:
    return type(value) in (list, tuple) and (type(value[0]) is str or paired_texts(value) is not None)


def paired_texts(value: Any) -> list[str] | None:
    """Of `(query, text)` pairs, as a cross-encoder takes them."""
    if type(value) not in (list, tuple) or not value:
        return None
    if all(
        type(pair) in (list, tuple) and len(pair) == 2 and is_a(pair[0], str) and is_a(pair[1], str) for pair in value
    ):
        return [text for _, text in value] if len({query for query, _ in value}) == 1 else None
    return None


def with_added_scores(call: ActiveCall, snapshot: shapes.Snapshot) -> shapes.Snapshot:
    """A reranker's own scores, where it put them beside older ones that order its list as well."""
    output, given = snapshot[0], call.lists[0].snapshot
    before = dict(zip(given[0].ids, given[0].scores, strict=True)) if given and given[0].scores else {}
    if call.lists[0].reader or output.scores is None or output.scores != list(map(before.get, output.ids)):
        return snapshot
    added = scores.added(output.ids, reordered=given is None or given[0].ids != output.ids)
    return snapshot if added is None else (output._replace(scores=added), snapshot[1])


def may_lack_ids(call: ActiveCall, output: Ranking | None) -> bool:
    """False for nearly every call, at almost no cost."""
    if len(call.lists) != 1 or (given := call.lists[0].snapshot) is None:
        return False
    return output is None or (bool(output.ids) and (output.ids[0].isdecimal() or output.ids[0] not in given[0].ids))


def readings(call: ActiveCall, value: Any, read: Ranking | None) -> Readings | None:
    """`read` is the value as it reads by itself. None if that reading stands."""
    [given] = call.lists
    assert given.snapshot is not None
    ids, items = given.snapshot[0].ids, _items(value)
    if not items or not ids:
        return None
    if all(type(item).__name__ in ("bool", "bool_") for item in items) and len(items) == len(ids):
        return [Ranking([id for id, kept in zip(ids, items, strict=True) if kept])], SCORES, True
    numbers = len(items) == len(ids) and all(
        item is not None and is_score(item) and not is_a(item, str) for item in items
    )
    if numbers and not any(map(is_id, items)):
        return [Ranking(ids, list(map(float, items)))], SCORES, True
    if call.spec.reader is None and _are_numbered_texts(items):
        numbered = _by_numbered_texts(items, given_texts(given))
        return None if numbered is None else ([numbered], TEXTS, True)
    field, keys, scores = _keys(items, read)
    if read is not None and set(read.ids) <= set(ids) and read.ids != list(map(str, keys or ())):
        return None
    if keys is None:
        found = _ids_of(read.ids, given_texts(given)) if read and read.ids else None
        return None if found is None or read is None else ([read._replace(ids=found)], TEXTS, True)
    # An operator that was given only texts has seen no id, and its input's own field is no position.
    own = read is not None and given.texts is None and set(read.ids) <= set(ids)
    if own and (field is None or _field_of(_items(given.value)[0], field) is not None):
        return None
    if field is None and call.spec.kind != "rerank":
        return None
    found_lists = [read] if own and read is not None else []
    for first in (0,) if field else (0, 1):
        if len(set(keys)) == len(keys) and first <= min(keys) and max(keys) < len(ids) + first:
            found_lists.insert(0, Ranking([ids[key - first] for key in keys], scores))
    if numbers:  # Whole numbers may be grades as well.
        found_lists.append(Ranking(ids, list(map(float, keys))))
    if not found_lists or (field and not _texts_agree(items, found_lists[0].ids, given)):
        return ([], POSITIONS, False) if field and not own else None
    different = [each for place, each in enumerate(found_lists) if each not in found_lists[:place]]
    sure = len(different) == 1 and (field is not None or numbers or 0 in keys)
    return different, SCORES if numbers and len(found_lists) == 1 and found_lists[0].ids is ids else POSITIONS, sure


def _items(value: Any) -> Sequence[Any]:
    if shapes.holder(type(value)) == "array":
        flat = value.ndim < 2 or (value.ndim == 2 and value.shape[1] == 1)
        return [*value.reshape(-1).tolist()] if flat and hasattr(value, "reshape") else shapes.members(value)[0] or ()
    if type(value) is dict and "scores" in value and shapes.members(value)[0] is None:
        return _items(value["scores"])
    return [value] if type(value) is float else shapes.members(value)[0] or ()


def _field_of(item: Any, name: str) -> Any:
    with contextlib.suppress(Lazy):
        return None if is_id(item) or callable(value := stored(item, name)) else value
    return None


def _keys(items: Sequence[Any], read: Ranking | None) -> tuple[str | None, list[int] | None, list[float | None] | None]:
    """The whole numbers that the items go by, the field that holds them if it is named for a position, and scores."""
    for name in _POSITION_FIELDS:
        keys = [_field_of(item, name) for item in items]
        if all(is_id(key) and not is_a(key, str | bytes) and hasattr(key, "__index__") for key in keys):
            columns = ([_field_of(item, field) for item in items] for field in _SCORE_FIELDS)
            scores = next((each for each in columns if all(s is not None and is_score(s) for s in each)), None)
            return name, list(map(int, keys)), scores and list(map(float, scores))
    if read is not None and all(id.isdecimal() for id in read.ids):
        return None, list(map(int, read.ids)), read.scores
    return None, None, None


def _texts_agree(items: Sequence[Any], ids: list[str], given: Received) -> bool:
    """An operator may have asked about other texts than it was given, such as only those that are not empty."""
    returned = [_field_of(item, "document") for item in items]
    returned = [each if is_a(each, str) else contents(item)[0] for each, item in zip(returned, items, strict=True)]
    if not any(returned):
        return True
    known = dict(given_texts(given))
    own = set(known.values())
    return not any(text in own and text != known.get(id, text) for id, text in zip(ids, returned, strict=True))


def note_derived(call: ActiveCall, shape: str) -> None:
    search = call.search
    entry = len(search.derived), call
    search.derived.append(call)
    items = _items(call.value) if shape == POSITIONS else ()
    for each in (call.value, *filterfalse(is_score, items)):
        search.derived_by_id.setdefault(id(each), []).append(entry)


def derived_from(search: ActiveSearch, name: str, value: Any) -> Received | None:
    """A list that is all or part of what a reranker answered, by position or by score."""
    first = value[0] if type(value) in (list, tuple) and value else None
    holders = [entry for each in (value, first) for entry in search.derived_by_id.get(id(each), ())]
    # The latest answer's items may have been replaced in place.
    for call in dict.fromkeys([*map(itemgetter(1), sorted(holders, key=itemgetter(0))), *search.derived[-1:]]):
        whole = value is call.value
        if whole or (first is not None and not is_score(first) and any(first is item for item in _items(call.value))):
            found = _read_again(call, value) if whole or call.shape == POSITIONS else None
            if found is None:
                continue
            given = Received(name, value, (found[0][0], found[1]) if found[0] else None)
            if whole and found[0][:1] == [call.seen]:
                given.source = call
            elif call.readings is not None:
                given.snapshot = None
            return given
    return None


def _read_again(call: ActiveCall, value: Any) -> Readings | None:
    reader = call.asked or call.spec.reader
    snapshot = shapes.read(value, reader) if reader is None or value is call.value else _read_part(call, value, reader)
    found = readings(call, value, snapshot and snapshot[0]) if may_lack_ids(call, snapshot and snapshot[0]) else None
    return found or (([snapshot[0]], call.shape, True) if snapshot and call.asked else None)


def _read_part(call: ActiveCall, part: Any, reader: shapes.Reader) -> shapes.Snapshot | None:
    """A reader was written for the whole answer, which may be a batch that holds the list."""
    known = _pairs(call.seen) if call.seen else set()
    for value in (part, [part]):
        with contextlib.suppress(Exception):
            snapshot = shapes.read(value, reader)
            if snapshot and (not call.asked or _pairs(snapshot[0]) <= known):
                return snapshot
    return None


def _pairs(ranking: Ranking) -> set[tuple[str, float | None]]:
    return set(zip(ranking.ids, ranking.scores or repeat(None), strict=False))


def holds_other_hits(call: ActiveCall, value: Any, output: Ranking) -> bool:
    """Whether a response whose hits are the input is a state, with the operator's own list under another name."""
    if not output.ids or not any(given.snapshot and given.snapshot[0].ids == output.ids for given in call.lists):
        return False
    lists = (at(value, (name,)) for name in held(value) if type(name) is str)
    read = (shapes.read(each) for each in lists if type(each) is list and 0 < len(each) <= len(output.ids))
    others = [each[0].ids for each in read if each and each[0].ids != output.ids]
    if found := any(set(ids) <= set(output.ids) for ids in others):
        problem = f"ranktrace cannot tell which list in the {type(value).__name__} is the output of {call.spec.name}."
        _health.warn_once(("state", call.spec.name), f"{problem} Give it a candidates= function.")
    return found


def confirm(search: ActiveSearch, calls: Sequence[ActiveCall]) -> None:
    """Settle each guess by the lists that came after it."""
    root = search.root
    if search.memory and scores.UNSURE in search.memory:
        _doubt_scores([read for _, read in search.memory[scores.UNSURE].values()], (*calls, root))
    inputs = None
    for call in calls:
        if (
            call.spec.kind == "rerank"
            and call.seen
            and call.seen.ids
            and (call.derived or call.seen.ids[0].isdecimal())
        ):
            _reconsider(call, inputs := inputs or _Inputs(calls))
    for call in search.derived:
        if call.readings is None:
            continue
        inputs, returned = inputs or _Inputs(calls), None if root.value is call.value else root.seen
        borne_out = [each for each in call.readings if inputs.bear_out(each, call.done, returned, call)]
        call.note_output(borne_out[0] if len(borne_out) == 1 else None, call.shape)
        if call.seen is None:
            _give_up(call)
            if root.value is call.value:
                root.seen = None
        elif call.seen.ids is call.lists[0].snapshot[0].ids:  # type: ignore[index]
            call.shape = SCORES


class _Inputs:
    """The lists that a search's calls were given, by their first id."""

    def __init__(self, calls: Sequence[ActiveCall]) -> None:
        self._calls = calls
        self._by_first: dict[str | None, list[tuple[int, Received]]] = {}

    def bear_out(self, reading: Ranking, time: int, returned: Ranking | None, own: ActiveCall | None = None) -> bool:
        """Whether the reading leads to the returned list, or to one given after `time` that is not `own`'s output."""
        if returned is not None and _follows(returned.ids, reading):
            return True
        for call in () if self._by_first else sorted(self._calls, key=lambda call: call.ready):
            for given in call.lists:
                if given.snapshot:
                    self._by_first.setdefault(next(iter(given.snapshot[0].ids), None), []).append((call.ready, given))
        for first in reading.ids or (None,):
            lists = self._by_first.get(first, [])
            for place in range(bisect_right(lists, time, key=itemgetter(0)), len(lists)):
                _, given = lists[place]
                if (
                    given.snapshot
                    and (own is None or given.source is not own)
                    and _follows(given.snapshot[0].ids, reading)
                ):
                    return True
        return False


def _doubt_scores(unsure: list[list[Any]], calls: Sequence[ActiveCall]) -> None:
    """`unsure` has each list's columns of scores. Only the first call that had the list is unsure."""
    for columns in unsure:
        for call in calls:
            rankings = (call.seen, *[given.snapshot and given.snapshot[0] for given in call.lists])
            if any(ranking and ranking.scores is column for ranking in rankings for column in columns):
                call.unsure = True
                problem = f"ranktrace cannot tell whether `score` or `distance` orders the hits of {call.spec.name}."
                remedy = 'Give it a candidates= function such as lambda hit: (hit["id"], hit["distance"]).'
                _health.warn_once(("two scores", call.spec.name), f"{problem} {remedy}")
                break


def _reconsider(call: ActiveCall, inputs: _Inputs) -> None:
    """The usual meaning of a reranker's numbers stands, unless later lists bear out only the other."""
    if call.readings is not None or (other := _other_reading(call)) is None or call.seen is None:
        return
    returned = call.search.root.seen
    if inputs.bear_out(other, call.done, returned) and not inputs.bear_out(call.seen, call.done, returned):
        call.note_output(other, POSITIONS)
        call.derived = True


def _other_reading(call: ActiveCall) -> Ranking | None:
    """Ids that are small numbers may be positions, and an `index` that is no client's may count from 1."""
    if len(call.lists) != 1 or not (given := call.lists[0].snapshot) or not call.seen or not call.seen.ids:
        return None
    ids, seen = given[0].ids, call.seen
    if call.spec.reader is not None or call.asked or call.shape == given[1]:
        return None
    if not call.derived:
        if not all(id.isdecimal() and len(id) < 7 and int(id) < len(ids) for id in seen.ids):
            return None
        return seen._replace(ids=[ids[int(id)] for id in seen.ids])
    items = _items(call.value) if call.shape == POSITIONS else ()
    field, keys, _ = _keys(items, None)
    if field != "index" or not keys or _field_of(items[0], "relevance_score") is not None:
        return None
    in_range = len(keys) == len(seen.ids) and min(keys) > 0 and max(keys) <= len(ids)
    return seen._replace(ids=[ids[key - 1] for key in keys]) if in_range else None


def _follows(ids: list[str], reading: Ranking) -> bool:
    """Whether a list is the start of the reading, as it stands or by its scores."""
    if len(ids) < min(2, len(reading.ids)):
        return False
    if reading.scores is None or None in reading.scores:
        return reading.ids[: len(ids)] == ids
    scores: dict[str, Any] = dict(zip(reading.ids, reading.scores, strict=True))
    return [scores.get(id) for id in ids] == sorted(scores.values(), reverse=True)[: len(ids)]


def _give_up(call: ActiveCall) -> None:
    call.unsure = True
    for given in call.lists:
        if given.guessed:
            given.snapshot = None
    problem = f"ranktrace cannot tell which of its inputs {call.spec.name} returned."
    remedy = "Give it the hits, and a candidates= function such as lambda result, hits: ... that gives their ids."
    _health.warn_once(("unsure", call.spec.name), f"{problem} {remedy}")


def check_overlap(search: ActiveSearch, call: ActiveCall, output: list[str]) -> None:
    """An output that shares no id with its input is not known to drop it, unless one holds the other's chunks."""
    ids = [id for given in call.lists if given.snapshot for id in given.snapshot[0].ids]
    if ids and all(given.snapshot for given in call.lists) and not are_related(search, ids, output):
        _give_up(call)


def are_related(search: ActiveSearch, ids: list[str], later: list[str]) -> bool:
    """Whether two lists share a candidate, or a document that their chunks are of."""
    returned, parents = set(later), search.parents
    if not returned.isdisjoint(ids):
        return True
    if returned.isdisjoint(map(parents.get, ids)):
        parents.update((id, parent) for id in ids if (parent := _named_after(id, returned)))
    related = {parents.get(id, id) for id in ids}
    return any(id in related or parents.get(id) in related for id in returned)


def keep_parents(call: ActiveCall, ids: list[str], named: list[str | None]) -> None:
    """Chunks that are numbered within each document share their ids, and cannot be followed."""
    pairs = {(id, parent): None for id, parent in zip(ids, named, strict=True) if parent and parent != id}
    found = dict(list(pairs))
    shared = {id for id, parent in pairs if found[id] != parent} if len(found) < len(pairs) else ()
    call.search.parents.update({id: parent for id, parent in found.items() if id not in shared} if shared else found)
    # Joined lanes may name one chunk's parent in two ways.
    if not shared or call.spec.kind != "retrieve":
        return
    call.unsure = True
    problem = f"ranktrace finds one id on chunks of different documents in what {call.spec.name} returned."
    remedy = "Give it a candidates= function that makes an id of both the document's and the chunk's."
    _health.warn_once(("shared id", call.spec.name), f"{problem} {remedy}")


def _named_after(chunk: str, documents: set[str]) -> str | None:
    """As `manual#3` is after `manual`."""
    return next(filter(documents.__contains__, stems(chunk)), None)


def stems(chunk: str) -> Iterator[str]:
    """The ids that a chunk may be named after, the longest first."""
    return (chunk[:end] for end in range(len(chunk) - 1, 0, -1) if not chunk[end].isalnum())
