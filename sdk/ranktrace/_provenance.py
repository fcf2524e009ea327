"""Where each list and each argument of a call came from."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ranktrace._arguments import MAX_SHOWN, SCALARS, Held, Received, hold, names_query
from ranktrace._document_text import follows_candidates, may_quote
from ranktrace._lineage import PIPELINE, Argument, Input, Ranking
from ranktrace._redaction import Redactor, is_passage

if TYPE_CHECKING:
    from ranktrace._search import OpenCall

_NUMBERS = SCALARS - {str}
_REMEMBERED = 4096
"""Arguments compared from search to search. Steps and keywords may be named after data, without end."""


def visible(call: OpenCall, earlier: Sequence[OpenCall]) -> list[OpenCall]:
    """Of the calls that had finished, those whose results `call` could have been given: not what others enclose."""
    parent = call.parent
    if parent is not None and parent.parent is None:
        return [other for other in earlier if other.parent is parent]
    ancestors = []
    while parent is not None:
        ancestors.append(parent)
        parent = parent.parent
    return [other for other in earlier if other.parent in ancestors]


def match(received: Received, others: Sequence[OpenCall]) -> Input:
    value = received.value
    if received.snapshot is None:
        return Input(received.name, "unreadable", tuple(c.position for c in others if c.value is value is not None), "")
    (ids, scores, omitted, unfinished), shape = received.snapshot
    alike = [(c, seen) for c in others if (seen := c.seen) is not None and seen.ids == ids and seen.omitted == omitted]
    if alike and not unfinished:
        # A whole list that equals the start of an unfinished stream was cut by whoever stopped reading.
        alike = [(call, seen) for call, seen in alike if not seen.unfinished]
    if not alike:
        return Input(received.name, "untraced", (), shape)
    equal = [call for call, seen in alike if seen.scores == scores or _equal_but_for_nan(seen, scores)]
    if received.relayed:
        same = [call for call in equal if call.stream is not None]
    else:
        same = [call for call in equal if call.value is value is not None]
    if same:
        return Input(received.name, "same", tuple([call.position for call in same]), shape)
    # Bare ids could have been taken from any list with these ids, scored or not.
    if equal and (scores is not None or len(equal) == len(alike)) and all(call.scores is None for call in equal):
        return Input(received.name, "copy", tuple([call.position for call in equal]), shape)
    return Input(received.name, "rescored", tuple([call.position for call, _ in alike]), shape)


def _equal_but_for_nan(seen: Ranking, scores: list[float | None] | None) -> bool:
    if seen.scores is None or scores is None:
        return False
    return all(a == b or (a != a and b != b) for a, b in zip(seen.scores, scores, strict=True))


def arguments(call: OpenCall, texts: Sequence[OpenCall]) -> tuple[Argument, ...]:
    """`texts` are the visible calls that return text."""
    search, found = call.search, []
    for name, value in call.arguments.items():
        if value is search.query is not None and not texts and name not in call.spec.rule_arguments:
            found.append(_query(name, () if call.parent is None else (PIPELINE,)))
        else:
            found.append(_own(call, name, value) if call.parent is None else _passed(call, name, value, texts))
    for name, value in call.spec.defaults.items() if call.parent else ():
        if name in call.arguments:
            continue
        if type(value) in _NUMBERS:
            if value is not None or not _is_list(call, name):
                found.append(_default(search.settings.redactor, name, value))
        elif not _is_list(call, name):
            text, faithful = _shown(call, name, value if type(value) is str else hold(search, name, value))
            found.append(Argument(name, "default", text, (), faithful))
    return tuple(found)


def _is_list(call: OpenCall, name: str) -> bool:
    return any(received.name.partition("[")[0] == name for received in call.lists)


@lru_cache(maxsize=256)
def _query(name: str, sources: tuple[int, ...]) -> Argument:
    return Argument(name, "pipeline", None, sources)


@lru_cache(maxsize=1024, typed=True)
def _default(redactor: Redactor, name: str, value: object) -> Argument:
    text, faithful = redactor.value(name, value)
    return Argument(name, "default", text, (), faithful)


def _own(root: OpenCall, name: str, value: Any) -> Argument:
    is_query = type(value) is str and value == root.search.query
    text, faithful = (None, True) if is_query else _shown(root, name, value)
    if text is not None and type(value) is str and is_passage(value) and not names_query(name):
        text, faithful = None, False  # It may be a document's.
    return Argument(name, "pipeline", text, (), faithful)


def _passed(call: OpenCall, name: str, value: Any, texts: Sequence[OpenCall]) -> Argument:
    search = call.search
    sources: tuple[int, ...] = (PIPELINE,) if _among(value, search.values) else ()
    if texts and (produced := tuple(other.position for other in texts if _gave(other, value))):
        text, faithful = (None, True) if type(value) is str else _shown(call, name, value)
        if text is not None and _may_be_a_documents(call, name, value, text):
            text, faithful = None, False
        return Argument(name, "output", text, sources + produced, faithful)
    # Text from the pipeline is recorded there, under the name that tells whether it is a secret.
    if sources and type(value) is str and name not in call.spec.rule_arguments:
        return Argument(name, "pipeline", None, (PIPELINE,))
    text, faithful = _shown(call, name, value)
    if sources:
        return Argument(name, "pipeline", text, sources, faithful)
    if text is not None and type(value) not in _NUMBERS and _may_be_a_documents(call, name, value, text):
        text, faithful = None, False
    return Argument(name, "elsewhere", text, (), faithful, False if faithful else _fresh(call, name, value))


def _may_be_a_documents(call: OpenCall, name: str, value: Any, text: str) -> bool:
    if type(value) is str and is_passage(value) and not names_query(name):
        return True
    # JSON has white space, and letters that are not ASCII, only within its strings.
    wordy = " " in text or "\\" in text or not text.isascii()
    return wordy and follows_candidates(call, call.ready) and may_quote(call.search, text)


def _among(value: Any, values: Sequence[Any]) -> bool:
    kind = type(value)
    if kind is Held:
        # The same object, unless the pipeline has since put something else in it.
        return any(type(v) is Held and v.value is value.value and v.json == value.json for v in values)
    return any(type(v) is kind and v == value for v in values)


def _gave(call: OpenCall, value: Any) -> bool:
    output = call.text
    if type(value) is str and type(output) is Held and type(output.value) in (list, tuple):
        return _among(value, output.value)
    return value is not None and _among(value, [output])


def _shown(call: OpenCall, name: str, value: Any) -> tuple[str | None, bool]:
    if type(value) is Held:
        return value.json, value.faithful
    # A generator's text arguments are prompts, which quote documents.
    if type(value) is str and (len(value) > MAX_SHOWN or (call.spec.kind == "generate" and not _is_word(value))):
        return None, False
    return call.search.settings.redactor.value(name, value)


def _is_word(text: str) -> bool:
    return text.isascii() and len(text.split(maxsplit=1)) < 2


def _fresh(call: OpenCall, name: str, value: Any) -> bool | None:
    """Compare with the previous search. `id()` would not do: a temporary object takes the address of the last one."""
    previous = call.spec.previous
    last = previous.get((call.name, name))
    mark: Any
    if type(value) is not Held:
        mark = hash((type(value), value))
        same = last == mark if type(last) is int else False
    else:
        try:
            mark = weakref.ref(value.value)
        except TypeError:  # Lists and dicts have no weak references, so the last one is kept alive.
            mark = lambda: value.value  # noqa: E731
        same = callable(last) and last() is value.value
    if last is None and len(previous) >= _REMEMBERED:
        previous.clear()
    previous[call.name, name] = mark
    return None if last is None else not same
