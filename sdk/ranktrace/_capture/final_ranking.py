"""Which list is a search's final ranking.

It is what the pipeline returns. Only a pipeline that returns no candidates, but an answer or nothing, is ranked by
another list: what its closing `generate` call was given, the output of the `with trace` block inside it, or the last
list before the answer was made.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from ranktrace import _health
from ranktrace._candidates import memory
from ranktrace._candidates.attributes import Lazy, defined, defines, is_a, own_attributes, shielded, stored
from ranktrace._candidates.fields import UnreadableError, candidate, contents
from ranktrace._candidates.records import at
from ranktrace._candidates.shapes import holder, members, read, size
from ranktrace._capture import positions, replies
from ranktrace._capture.arguments import MAX_UNTRACED, SCALARS, Held, receive
from ranktrace._capture.search import ActiveCall, ActiveSearch, Received
from ranktrace._lineage import Ranking
from ranktrace._redaction import is_passage
from ranktrace.rules import joined, picked

_HITS = ("hits", "results")
"""Fields of a response that are its ranking, whatever else it holds."""
_SOURCES = frozenset({"", "candidates", "chunks", "docs", "documents", "matches", "passages", "sources"})
"""Fields that probably are. The parts of a tuple have no name."""
_NO_HITS = frozenset({"citations", "errors", "history", "chat_history", "messages", "tags", "tool_calls", "warnings"})
_DEPTH, _WIDTH = 4, 32
"""How far into a response, and at how many parts of each object, to look."""
_WORD, _OPENING = re.compile(r"\w+"), 16
_UNKNOWN = Received("return", None, None)


def choose(search: ActiveSearch, calls: Sequence[ActiveCall]) -> ActiveCall | None:
    """Leave the final ranking in `search.root`; or else give the `generate` call whose input it is."""
    root = search.root
    if root.result and root.result.source and calls and root.result.source is calls[-1] and not search.reported:
        return None
    calls = _until_answer(calls, root)
    answer = _closing_generate(calls, root)
    given = [search.reported] if search.reported else answer.lists if answer else []
    if answer and not search.reported and (whole := _read_in_parts(answer, calls)):
        answer, given = None, [whole]
    if root.error is not None:
        return None
    if not given and not (given := _before_answer(search, calls)):
        if _is_text(root, calls):
            root.seen = None
        elif root.spec.reader is None:
            _as_it_stands(search, calls)
        return None
    returned = Received("return", root.value, root.seen and (root.seen, root.shape))
    # Whatever `candidates=` names is meant to be the ranking.
    named = root.spec.reader is not None and any(each is not None for each in (root.seen, root.value, root.stream))
    chosen = returned if named and (root.seen or not search.reported) else _Response(search, given, calls).ranking()
    if chosen is _UNKNOWN:
        _warn_unknown(root)
    if answer and not search.reported and (chosen is None or (len(given) == 1 and _same(search, chosen, given[0]))):
        root.seen = None
        return answer
    chosen = chosen or given[0]
    root.value = chosen.value
    root.seen, root.shape = chosen.snapshot or (None, root.shape)
    return None


def may_be_elsewhere(search: ActiveSearch) -> bool:
    """Whether a pipeline may have a ranking, though what it returned is no list of hits."""
    if search.reported or any(call.spec.kind == "generate" for call in search.calls):
        return True
    value = replies.content(search.root.value)
    if value is not search.root.value and read(value):
        return True
    return search.root.spec.reader is None and bool(search.calls) and replies.answer_in(value) is not None


def _as_it_stands(search: ActiveSearch, calls: Sequence[ActiveCall]) -> None:
    """With no sign of an answer, the ranking is what was returned, unless that may well be an answer too."""
    root = search.root
    if root.seen is None:
        if (body := replies.content(root.value)) is not root.value and (snapshot := read(body)):
            root.value, (root.seen, root.shape) = body, snapshot
        return
    if search.sent and root.seen.scores is None and not any(call.seen for call in calls):
        # With no list before them, as when a route skips retrieval, an answer's pieces are still no hits.
        if any(_is_piece(item) for item in search.sent.items()):
            root.seen = None
        return
    words = root.stream is not None and root.shape == "list:id"
    texts = root.seen.scores is None and all(map(_is_text_id, root.seen.ids))
    # Texts may have been looked up by id, but then the hits would have none of their own.
    if (words or texts) and _are_strangers(search, calls) and (words or any(map(positions.texts_of, calls))):
        _warn_unknown(root)
        root.seen = None


def _is_text_id(identifier: str) -> bool:
    return identifier.startswith("text:") or is_passage(identifier)


def _are_strangers(search: ActiveSearch, calls: Sequence[ActiveCall]) -> bool:
    """Whether the pipeline returned items without scores that have nothing to do with its operators' lists."""
    seen = search.root.seen
    if seen is None or not seen.ids or seen.scores is not None:
        return False
    if any(call.seen and seen.ids[0] in call.seen.ids for call in reversed(calls)):
        return False
    known = [identifier for call in calls if call.seen for identifier in call.seen.ids]
    return bool(known) and not positions.are_related(search, known, seen.ids)


def _is_reply(search: ActiveSearch, calls: Sequence[ActiveCall]) -> bool:
    """Whether what the pipeline returned has the form of a model's answer."""
    root, seen = search.root, search.root.seen
    if search.streamed or _is_text(root, calls):
        return True
    if root.spec.reader is not None:
        return replies.is_prose(root.value)
    if search.sent is None:
        answer = replies.answer_in(replies.content(root.value))
        return answer is not None and (seen is None or _are_strangers(search, calls))
    known = {identifier for call in calls if call.seen for identifier in call.seen.ids}
    if seen is not None and _are_hits(seen, known):
        return False
    return any(_is_token(item, known) for item in search.sent.items())


def _are_hits(streamed: Ranking, known: set[str]) -> bool:
    scores = streamed.scores or [None] * len(streamed.ids)
    return all(score is not None or id in known for id, score in zip(streamed.ids, scores, strict=True))


def _is_token(item: Any, known: set[str]) -> bool:
    if type(item) is str:
        return item != item.strip() and item not in known
    if type(item) is tuple:
        return item[:1] in (("token",), ("messages",))
    try:
        identifier = candidate(item)[0]
    except UnreadableError:
        return replies.is_message(item) or replies.answer_in(item) is not None
    if identifier in known:
        return False
    return _is_piece(item) or (identifier.startswith("text:") and not is_passage(contents(item)[0] or ""))


def _is_piece(item: Any) -> bool:
    """Whether a record holds a piece of an answer. It may have an id: the answer's, or its own number."""
    text = contents(item)[0] or ""
    return replies.is_message(item) or (text != text.strip() and len(text.split()) < 3)


def _before_answer(search: ActiveSearch, calls: Sequence[ActiveCall]) -> list[Received]:
    """The last list, if the pipeline ends in an answer that no `generate` call was given candidates for."""
    root = search.root
    returns_list = root.seen is not None and root.stream is None and calls and calls[-1].lists_out
    if returns_list and replies.answer_in(root.value) is None:
        return []
    own = [call for call in calls if call.parent is root]
    lists = [call for call in own if call.lists_out and call.error is None]
    if not lists:
        return []
    last = lists[-1]
    later = own[own.index(last) + 1 :]
    prompts = [text for call in later if call.spec.kind == "generate" for text in _texts([*call.arguments.values()], 5)]
    if not any(call.spec.kind == "generate" for call in later):
        prose = root.value if replies.is_prose(root.value) else None
        failed = any(call.error is not None for call in own[-1:])
        if failed or not _is_reply(search, calls):
            return []
        # A tool's text that is mostly its hits shows which it returned.
        if prose and (quoted := _quoted(prose, lists)) and 2 * sum(map(len, quoted.values())) > len(prose):
            return [Received("return", None, (Ranking(list(quoted)), positions.TEXTS))]
    if last.seen is None:
        return [_UNKNOWN]
    passed = {id for call in own for given in call.lists if given.snapshot for id in given.snapshot[0].ids}
    unused = [call for call in lists[:-1] if call.seen and call.seen.ids and passed.isdisjoint(call.seen.ids)]
    # Lanes that no operator joined, and scores that none sorted by, are put in order by the prompt's own code.
    if unused or last.shape == positions.SCORES:
        quoted = _quoted("\n".join(prompts), [*unused, last])
        if quoted and (last.shape == positions.SCORES or not set(last.seen.ids).issuperset(quoted)):
            return [Received("return", None, (Ranking(list(quoted)), positions.TEXTS))]
        if not quoted and (last.shape == positions.SCORES or not all(_is_hop(call, lists) for call in unused)):
            _warn_unknown(root)
            return [_UNKNOWN]
    if prompts and (count := _cut_at("\n".join(prompts), last)):
        return [Received("return", None, (picked(last.seen, range(count)), "list:id"))]
    return [Received("return", last.value, (last.seen, last.shape), last.spec.reader)]


def _cut_at(prompt: str, call: ActiveCall) -> int:
    """How many of its candidates a prompt quotes, if it has the first few whole and no sign of the others. Else 0."""
    hits = list(positions.texts_of(call))
    if call.seen is None or [id for id, _ in hits] != call.seen.ids:
        return 0
    # The first may be there only because the user asked in its very words.
    if hits and any(type(value) is str and hits[0][1] in value for value in call.search.values):
        return 0
    for count, (_, text) in enumerate(hits):
        if text not in prompt:
            # One that was shortened, escaped or tidied on its way in still begins with the same words.
            rest = " ".join(_WORD.findall(prompt.casefold())) if count else ""
            openings = (" ".join(_WORD.findall(text[:_OPENING].casefold())[:3]) for _, text in hits[count:])
            return 0 if any(opening in rest for opening in openings) else count
        prompt = prompt.replace(text, "\n", 1)
    return 0


def _is_hop(call: ActiveCall, lists: Sequence[ActiveCall]) -> bool:
    """Whether a later retriever was asked something new, which may have been made from this call's hits."""
    asked = [value for value in (*call.arguments.values(), *call.search.values) if type(value) is str]
    later = [other for other in lists if other.ready > call.done and other.spec.kind == "retrieve"]
    return any(type(value) is str and value not in asked for other in later for value in other.arguments.values())


def _quoted(text: str, calls: Sequence[ActiveCall]) -> dict[str, str]:
    """The calls' candidates whose texts are in a text, in its order."""
    found = [
        (start, -len(own), id, own)
        for call in calls
        for id, own in positions.texts_of(call)
        if (start := text.find(own)) >= 0
    ]
    quoted, end = {}, 0
    for start, _, id, own in sorted(found):
        if start >= end:
            quoted[id], end = own, start + len(own)
    return quoted


def _warn_unknown(root: ActiveCall) -> None:
    problem = f"ranktrace cannot tell which list is the ranking of {root.name}."
    remedy = "Give it a candidates= function, or pass the hits to its generate operator."
    _health.warn_once(("ranking", root.name), f"{problem} {remedy}")


def _until_answer(calls: Sequence[ActiveCall], root: ActiveCall) -> Sequence[ActiveCall]:
    """A list that came after the answer, such as related reading, is not what the answer was made from."""
    if type(root.value) is str:
        for place in range(len(calls) - 1, 0, -1):
            if (call := calls[place]).spec.kind == "generate" and call.text == root.value and call.parent is root:
                return calls[: place + 1] if any(each.lists_out for each in calls[:place]) else calls
    return calls


def _read_in_parts(answer: ActiveCall, calls: Sequence[ActiveCall]) -> Received | None:
    """All that a generator was given, if it was called for one part of a list after another."""
    parts = [given.snapshot for call in calls if call.spec is answer.spec for given in call.lists]
    if len(parts) == len(answer.lists):
        return None
    ids = [id for part in parts if part for id in part[0].ids]
    wanted = set(ids)
    whole = next((call.seen for call in reversed(calls) if call.seen and wanted.issubset(call.seen.ids)), None)
    if whole is None or len(wanted) < len(ids) or None in parts:
        return None
    return Received("return", None, (picked(whole, [n for n, id in enumerate(whole.ids) if id in wanted]), "list:id"))


def _closing_generate(calls: Sequence[ActiveCall], root: ActiveCall) -> ActiveCall | None:
    """Of the `generate` calls that end the pipeline, the last one that was given candidates."""
    for call in reversed(calls):
        if call.parent is root:
            if call.spec.kind != "generate":
                break
            if call.lists:
                return call
    return None


def _same(search: ActiveSearch, returned: Received, given: Received) -> bool:
    """Whether it is the very list that the generator was given, by itself or as a reader finds it in a response."""
    if returned.snapshot is None or given.snapshot is None or returned.snapshot[0] != given.snapshot[0]:
        return False
    for reader, kind in search.readers.items():
        with contextlib.suppress(Exception, Lazy):
            if kind is type(returned.value) and reader(shielded(returned.value)) is given.value:
                return True
    return returned.value is given.value is not None


def _is_text(root: ActiveCall, calls: Sequence[ActiveCall]) -> bool:
    """Whether the pipeline's strings are the pieces of an answer, and so no ids."""
    if root.seen is None or not root.seen.ids or root.shape != "list:id":
        return False
    pieces = root.seen.ids
    if any(call.seen is not None and pieces[0] in call.seen.ids for call in calls):
        return False
    # Ids may have spaces, but then an operator has returned them.
    listed = any(call.seen for call in calls)
    if root.stream is not None and any(piece != piece.strip() or (listed and " " in piece) for piece in pieces):
        return True
    answers = [call.text for call in calls if call.spec.kind == "generate" and type(call.text) is str]
    return any(text in pieces or all(piece in text for piece in pieces) for text in answers)


class _Response:
    """What a pipeline returned, where another list is at hand in case that holds no hits."""

    def __init__(self, search: ActiveSearch, given: list[Received], calls: Sequence[ActiveCall]) -> None:
        self._search, self._given, self._calls = search, given, calls
        texts = [call.text for call in calls if call.spec.kind == "generate"]
        self._answers = [text for text in texts if type(text) is str and text]
        self._answer_objects = {id(text.value) for text in texts if type(text) is Held}
        if not texts and (answer := replies.answer_in(replies.content(search.root.value))) is not None:
            self._answer_objects.add(id(answer))
        self._rankings = [each.snapshot[0] for each in given if each.snapshot]
        rankings = (*self._rankings, *[call.seen for call in calls if call.seen])
        self._known = {identifier for ranking in rankings for identifier in ranking.ids}

    def ranking(self) -> Received | None:
        """None if it holds no hits, and `_UNKNOWN` if it may."""
        root, seen = self._search.root, self._search.root.seen
        if root.stream is not None or self._search.sent is not None:
            hits = seen is not None and _are_hits(seen, self._known)
            hits = hits and seen is not None and bool(seen.ids or (self._answers and not seen.unfinished))
            return Received("return", None, seen and (seen, root.shape)) if hits else self._streamed()
        if _is_text(root, self._calls):
            return None
        if seen is not None and (not seen.ids or seen.ids[0] in self._known):
            return Received("return", root.value, (seen, root.shape))
        return self._choice(list(self._lists(root.value, _HITS[0], _DEPTH, True)))

    def _streamed(self) -> Received | None:
        """Hits may be sent among an answer's tokens, one by one or as a list in an event."""
        if (sent := self._search.sent) is None:
            return None
        items = sent.items()
        # A token may happen to spell an id.
        records = [item for item in items if type(item) not in SCALARS or " " in str(item).strip()]
        if places := [place for item in records for place in self._places_of_hit(item)]:
            if -1 in places or (sent.count > len(items) and len(places) > len(items) // 2):
                return _UNKNOWN
            return Received("return", None, (picked(joined(self._rankings), places), "list:id"))
        found = [each for item in records for each in self._lists(item, "", _DEPTH, False)]
        # A state may be sent again with each step, and holds the earlier steps' lists too.
        lists = {
            tuple(each[1].snapshot[0].ids): each for each in found if each[1].snapshot and self._is_traced(each[1])
        }
        return None if tuple(joined(self._rankings).ids) in lists else self._choice(list(lists.values()))

    def _places_of_hit(self, item: Any) -> list[int]:
        """Empty if it is no hit, and -1 for a hit of another list."""
        if replies.is_message(item) or at(item, ("type",)) == "citation":
            return []
        try:
            identifier = candidate(item)[0]
        except UnreadableError:
            return []
        if namer := memory.namer():
            (identifier,) = namer([identifier], [item])
        key = contents(item)[0] if identifier.startswith("text:") and identifier not in self._known else identifier
        return [self._places[key]] if key in self._places else [-1] if key in self._known else []

    def _choice(self, found: list[tuple[str, Received]]) -> Received | None:
        if named := [each for name, each in found if name in _HITS]:
            return named[0] if named[0].snapshot else _UNKNOWN
        # An answer such as "I don't know" has no sources.
        name, only = found[0] if len(found) == 1 else ("", _UNKNOWN)
        if name and name in _SOURCES and only.snapshot and not only.snapshot[0].ids:
            return only
        traced = [(each.snapshot[0].ids, each) for _, each in found if each.snapshot and self._is_traced(each)]
        given = [ranking.ids for ranking in self._rankings]
        if equal := [each for ids, each in traced if ids in given]:
            # A longer list beside it is an earlier stage's.
            traced = [(ids, each) for ids, each in traced if not set(ids) >= set(given[0]) and ids not in given]
        doubtful = [name for name, each in found if not self._is_traced(each) and (name in _SOURCES or not equal)]
        if doubtful or len(traced) + bool(equal) > 1:
            return _UNKNOWN
        return traced[0][1] if traced else equal[0] if equal and len(given) == 1 else None

    def _is_traced(self, received: Received) -> bool:
        return received.snapshot is not None and not self._known.isdisjoint(received.snapshot[0].ids)

    def _lists(self, value: Any, name: str, depth: int, by_answer: bool) -> Iterator[tuple[str, Received]]:
        """Each list within a value that could be hits, with the name of its field."""
        if type(value) is bytes or (type(value) is str and value not in self._answers):
            value = replies.parsed(value)
        if name in _NO_HITS or id(value) in self._answer_objects:
            return
        if type(value) in SCALARS or defines(type(value), "__next__"):
            if name in _HITS and depth < _DEPTH and type(value) is not str:
                yield name, _UNKNOWN
        elif self._is_list(value):
            found = self._read(value, name)
            shapes = [each.snapshot[1] for each in self._given if each.snapshot]
            if found and (
                name in (*_HITS, *_SOURCES)
                or self._is_traced(found)
                or (by_answer and found.snapshot and found.snapshot[1] in ("list:", *shapes))
            ):
                yield name, found
        elif depth and not any(value is item for item in self._items):
            fields = _fields(value)
            # A model's message has lists of its own, such as its tool calls.
            beside = (depth == _DEPTH or any(self._is_answer(part) for _, part in fields)) and not self._is_answer(
                value
            )
            for field, part in fields:
                yield from self._lists(part, field, depth - 1, beside)

    def _is_list(self, value: Any) -> bool:
        """As opposed to a response that has the form of one, such as `(answer, hits)`."""
        sort = "sequence" if type(value) in (set, frozenset) else holder(type(value))
        if sort == "map":
            return not self._known.isdisjoint(key for key in islice(value, _WIDTH) if type(key) is str)
        parts = islice(value, _WIDTH) if sort == "sequence" else ()
        return sort is not None and not any(
            self._is_answer(part) or (type(value) is tuple and type(part) is list) for part in parts
        )

    def _is_answer(self, value: Any) -> bool:
        text = value if type(value) is str else contents(value)[0]
        return id(value) in self._answer_objects or any(text == answer for answer in self._answers)

    def _read(self, value: Any, name: str) -> Received | None:
        """None for a list that is about the hits, such as their titles or further questions."""
        if size(value) > len(self._known) + MAX_UNTRACED:
            return None
        if type(value) in (set, frozenset):
            ids = self._known.intersection(each for each in value if type(each) is str)
            return _UNKNOWN if not value or (ids and all(ids != set(each.ids) for each in self._rankings)) else None
        received = receive(self._search, "return", value)
        items = members(value)[0]
        if not items or self._is_traced(received):
            return received
        texts = [_texts(item) for item in items]
        if None not in (places := list(map(self._place, texts))):
            whole = joined(self._rankings)
            return Received("return", value, (picked(whole, places), "list:id"))  # type: ignore[arg-type]
        if name in _HITS:
            return received
        described = {text for item in self._items for text in _texts(item) if text}
        return None if all(any(text in described or " " in text for text in each) for each in texts) else received

    def _place(self, texts: list[str]) -> int | None:
        """Of the candidate whose id or text an item holds."""
        places = self._places
        if (key := next((text for text in texts if text in places), None)) is None:
            quoted = [key for key in places if " " in key and any(key in text for text in texts)]
            key = max(quoted, key=len, default=None)
        return None if key is None else places[key]

    @cached_property
    def _places(self) -> dict[str, int]:
        places: dict[str, int] = {}
        for place, identifier in enumerate(joined(self._rankings).ids):
            places.setdefault(identifier, place)
            if place < len(self._items) and (text := contents(self._items[place])[0]):
                places.setdefault(text, place)
        return places

    @cached_property
    def _items(self) -> list[Any]:
        lists = [members(each.value, each.reader)[0] for each in self._given if each.snapshot and not each.stream]
        return [item for items in lists for item in items or ()]


def _fields(value: Any) -> list[tuple[str, Any]]:
    if holder(type(value)) == "sequence":
        return list(zip(getattr(type(value), "_fields", [""] * _WIDTH), value, strict=False))
    fields = dict(islice(dict.items(value) if is_a(value, dict) else own_attributes(value).items(), _WIDTH))
    for name in _HITS:
        if type(defined(type(value), name)) in (property, cached_property):
            try:
                fields[name] = stored(value, name)
            except Lazy:
                fields[name] = None
    return [(name, part) for name, part in fields.items() if type(name) is str and not name.startswith("_")]


def _texts(item: Any, depth: int = 2) -> list[str]:
    """The strings that an item is made of."""
    if type(item) in SCALARS or not depth:
        return [item] if type(item) is str else []
    return [text for _, part in _fields(item) for text in _texts(part, depth - 1)]
