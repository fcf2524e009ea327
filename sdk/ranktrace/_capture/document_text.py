"""Keeping documents' text out of the texts that a search records: answers, rewrites, arguments and error messages.

No pattern can tell a document's words from others. So a text that was made after candidates were seen is withheld,
unless it adds next to nothing to the query.
"""

from __future__ import annotations

import dis
import os
import re
from functools import lru_cache
from types import CodeType

from ranktrace._candidates import shapes
from ranktrace._candidates.attributes import is_a, stored
from ranktrace._candidates.fields import contents
from ranktrace._capture.search import ActiveCall, ActiveSearch
from ranktrace._redaction import MAX_TEXT, MAX_VALUE, is_passage

_WORDS = re.compile(r"[^\s\",\[\]{}]+")
_PLACEHOLDER = re.compile("[%{]")
_STATUS = re.compile(r"\d{1,3}\b")
_SHORT_WORD = 8
"""Characters, where there may be no spaces between words."""
_QUOTE = 24
"""Characters in common that show one text to quote another."""


def may_quote(search: ActiveSearch, text: str) -> bool:
    if search.settings.redactor.redaction.answers:
        return False
    asked = set(_WORDS.findall((search.query or "")[:MAX_TEXT].casefold()))
    added = [word for word in _WORDS.findall(text[:MAX_TEXT].replace("\\n", " ")) if word.casefold() not in asked]
    if is_passage(" ".join(added)):
        return True
    return not search.evaluating and any(
        place > 0 or (len(word) > _SHORT_WORD and not word.isascii()) for place, word in enumerate(added)
    )


def error_message(call: ActiveCall, error: BaseException) -> str:
    """As much of it as cannot be a document's."""
    search = call.search
    if search.settings.redactor.redaction.errors:
        return str(error)
    if search.evaluating:
        return _before_quote(str(error)[:MAX_VALUE], search)
    if is_a(error, OSError) and type(number := stored(error, "errno")) is int and number > 0:
        return f"[Errno {number}] {os.strerror(number)}"
    message, raised = next(iter(stored(error, "args")), None), error.__traceback__
    if type(message) is not str or raised is None:
        return ""
    while raised.tb_next is not None:
        raised = raised.tb_next
    literals = _literals(raised.tb_frame.f_code, raised.tb_lasti)
    starts = [*literals, *(_PLACEHOLDER.split(each)[0] for each in literals)]
    start = max(filter(message.startswith, starts), key=len, default="")
    if start and (status := _STATUS.match(message, len(start))):
        start += status[0]
    return start if start == message or not start else start + "…"


@lru_cache(maxsize=256)
def _literals(code: CodeType, offset: int) -> list[str]:
    """The texts that are written in the statement at an offset. They are the programmer's words, and no data."""
    lines = {at: line for start, end, line in code.co_lines() if line for at in range(start, end, 2) if at <= offset}
    # A statement's last instruction has its first line, and those that come before it have that or a later one.
    first = lines[max(lines)] if lines else 1
    return [
        step.argval
        for step in dis.get_instructions(code)
        if step.opname == "LOAD_CONST" and type(step.argval) is str and lines.get(step.offset, 0) >= first
    ]


def _before_quote(message: str, search: ActiveSearch) -> str:
    texts: set[str | None] = set()
    for call in search.calls:
        texts.update(value for value in call.arguments.values() if type(value) is str and value not in search.values)
        lists = [(call.value, call.spec.reader)] if call.seen else []
        lists += [(each.value, each.reader) for each in call.lists if each.snapshot]
        for value, reader in lists:
            items = shapes.members(value)[0] or shapes.members(value, reader)[0] or ()
            texts.update(item if type(item) is str and is_passage(item) else contents(item)[0] for item in items)
    documents = "\n".join(f"{text}\n{text!r}" for text in texts if text and text != search.query)
    for start in range(len(message) - _QUOTE + 1):
        if (part := message[start : start + _QUOTE]) in documents and part not in (search.query or ""):
            return message[:start] + "…"
    return message
