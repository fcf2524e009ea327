"""Which list is a search's final ranking.

It is what the pipeline returns. Only a pipeline that returns no candidates, but an answer or nothing, is ranked by
another list: what its closing `generate` call was given, or the output of the `with trace` block inside it.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from ranktrace import _health, _shapes
from ranktrace._arguments import MAX_UNTRACED, SCALARS, Held, Received, receive
from ranktrace._attributes import is_a, own_attributes
from ranktrace._candidate import candidate, contents
from ranktrace._lineage import Ranking

if TYPE_CHECKING:
    from ranktrace._search import OpenCall, Search

_HITS = ("hits", "results")
_NO_HITS = frozenset({"citations", "errors", "history", "chat_history", "messages", "tags", "tool_calls", "warnings"})
_MAX_FIELDS = 64


def choose(search: Search, calls: Sequence[OpenCall]) -> OpenCall | None:
    """Leave the final ranking in `search.root`; or else give the `generate` call whose input it is."""
    root = search.root
    answer = _closing_generate(calls, root)
    given = [search.reported] if search.reported else answer.lists if answer else []
    if root.error is not None:
        return None
    if not given:
        if _is_text(root, calls):
            root.seen = None
        return None
    returned = Received("return", root.value, root.seen and (root.seen, root.shape))
    # Whatever `candidates=` names is meant to be the ranking.
    named = root.spec.reader is not None and any(each is not None for each in (root.seen, root.value, root.stream))
    found = [returned] if named and (root.seen or not search.reported) else _returned(search, returned, given, calls)
    if len(found) > 1:
        problem = f"ranktrace cannot tell which list in what {root.name} returns is its ranking."
        _health.warn_once(("ranking", root.name), f"{problem} Give it a candidates= function.")
        found = [Received("return", root.value, None)]
    chosen = found[0] if found else given[0]
    root.value = chosen.value
    root.seen, root.shape = chosen.snapshot or (None, root.shape)
    if search.reported is None and (not found or (len(given) == 1 and _same(chosen, given[0]))):
        root.seen = None
        return answer
    return None


def _closing_generate(calls: Sequence[OpenCall], root: OpenCall) -> OpenCall | None:
    """Of the `generate` calls that end the pipeline, the last one that was given candidates."""
    for call in reversed(calls):
        if call.parent is root:
            if call.spec.kind != "generate":
                break
            if call.lists:
                return call
    return None


def _same(a: Received, b: Received) -> bool:
    return a.value is b.value is not None and a.snapshot is not None and a.snapshot == b.snapshot


def _returned(search: Search, returned: Received, given: list[Received], calls: Sequence[OpenCall]) -> list[Received]:
    """The lists of candidates that the pipeline returned. More than one if it is not clear which is the ranking."""
    root, value = search.root, returned.value
    answers = [call.text for call in calls if call.spec.kind == "generate"]
    if any(type(text) is Held and text.value is value for text in answers) or _is_text(root, calls):
        return []
    rankings = [each for each in (*[call.seen for call in calls], *map(_ranking, given)) if each is not None]
    known = {identifier for ranking in rankings for identifier in ranking.ids}
    if root.stream is not None:
        seen = root.seen
        hits = seen is not None and (known.issuperset(seen.ids) or seen.scores is not None)
        return [returned] if hits and seen is not None and (seen.ids or (any(answers) and not seen.unfinished)) else []
    holds_lists = is_a(value, tuple) and any(is_a(part, list) for part in value)
    if root.seen is None or holds_lists or (root.shape.startswith("map:") and _is_foreign(root.seen, known)):
        return _in_response(search, value, given, known)
    return [_by_text(returned, given) or returned] if _is_foreign(root.seen, known) else [returned]


def _in_response(search: Search, response: Any, given: list[Received], known: set[str]) -> list[Received]:
    fields = {name: value for name, value in _fields(response) if name not in _NO_HITS}
    if named := [receive(search, "return", fields[name]) for name in _HITS if is_a(fields.get(name), list | tuple)]:
        return [_by_text(named[0], given) or named[0]]
    lists = [value for value in fields.values() if is_a(value, list) and len(value) <= len(known) + MAX_UNTRACED]
    read = [receive(search, "return", value) for value in lists]
    read = [_by_text(each, given) or each for each in read if each.snapshot]
    ids = [ranking.ids for ranking in map(_ranking, given) if ranking is not None]
    if equal := [each for each in read if (ranking := _ranking(each)) and ranking.ids in ids]:
        return equal[:1] if len(given) == 1 else []
    if traced := [each for each in read if (ranking := _ranking(each)) and not known.isdisjoint(ranking.ids)]:
        return traced
    # An empty list, or one of strangers that look like the candidates, may be the hits gone wrong.
    shapes = {"list:", *[each.snapshot[1] for each in given if each.snapshot]}
    doubtful = [each for each in read if each.snapshot and each.snapshot[1] in shapes]
    return doubtful and [*doubtful, *given]


def _fields(response: Any) -> list[tuple[Any, Any]]:
    if type(response) in SCALARS:
        return []
    if is_a(response, tuple):
        return list(zip(getattr(type(response), "_fields", range(_MAX_FIELDS)), response, strict=False))
    return list(islice(dict.items(response) if is_a(response, dict) else own_attributes(response).items(), _MAX_FIELDS))


def _ranking(received: Received) -> Ranking | None:
    return received.snapshot[0] if received.snapshot else None


def _is_foreign(ranking: Ranking, known: set[str]) -> bool:
    return bool(ranking.ids) and known.isdisjoint(ranking.ids)


def _is_text(root: OpenCall, calls: Sequence[OpenCall]) -> bool:
    """Whether the pipeline's strings are the pieces of an answer, and so no ids."""
    if root.seen is None or not root.seen.ids or root.shape != "list:id":
        return False
    pieces = root.seen.ids
    if any(call.seen is not None and pieces[0] in call.seen.ids for call in calls):
        return False
    if root.stream is not None and any(piece != piece.strip() for piece in pieces):
        return True
    answers = [call.text for call in calls if call.spec.kind == "generate" and type(call.text) is str]
    return any(text in pieces or all(piece in text for piece in pieces) for text in answers)


def _by_text(returned: Received, given: list[Received]) -> Received | None:
    """Where the pipeline returned the texts of candidates, those candidates."""
    if returned.snapshot is None or returned.snapshot[1] != "list:id":
        return None
    items = [item for each in given if each.snapshot for item in _shapes.members(each.value, each.reader)[0] or ()]
    by_text = {text: item for item in reversed(items) if (text := contents(item)[0])}
    pairs = []
    for piece in returned.snapshot[0].ids:
        text = piece if piece in by_text else max((text for text in by_text if text in piece), key=len, default=None)
        if text is None:
            return None
        pairs.append(candidate(by_text[text]))
    return Received("return", returned.value, _shapes.read(pairs))
