"""Labels that are passages of text: how test sets write them, and when a chunk overlaps one.

docs/datasets.md states the rule. Only the passages' ids are ever stored.
"""

from __future__ import annotations

import ast
import contextlib
import hashlib
import html
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ranktrace.internal import is_passage
from ranktrace_evaluation.datasets import fields
from ranktrace_evaluation.datasets.model import Query, passed_over
from ranktrace_evaluation.datasets.qrels import QrelsReader
from ranktrace_evaluation.datasets.records import Record

RUN = 30
"""The fewest letters in a row that count as shared text. Fewer are often the same by chance."""
LEAST_SHARED = 60
SHORTEST = 12
"""The fewest letters by which a passage can be recognised."""
_BLOCK = 12
"""Any run that two texts share holds a whole block of either, wherever its blocks begin."""

_HOP = re.compile(r"\s*<[0-9]+-hop>")
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
_LIST = re.compile(r"""\s*\[\s*(['"]|]\s*$)""")
# A line that starts with a bar is a row of a Markdown table. The bar that ends the table may have a separator after it.
_BAR = re.compile(r"^[ \t]*\|(?:[^|\n]++\|)++|(\|)", re.MULTILINE)
_SEMICOLON = re.compile(r"(?<=[.!?。]);(?=\S)")
_TAGS = (
    "a|b|i|u|p|em|strong|span|div|br|hr|img|code|pre|mark|small|su[bp]|h[1-6]|[ou]l|li|d[ltd]|table|t[rdh]|thead|tbody"
    "|blockquote|section|article|font"
)
# Markup that has letters of its own: the target of a Markdown link, and HTML's tags for text.
_MARKUP = re.compile(
    rf"""(?<=\])\((?:[^\s()]|\([^\s()]*+\))*+(?: "[^"\n]*+")?\)|</?(?:{_TAGS})(?:\s++[\w:-]++=[^<>]*+)?\s*+/?>""",
    re.IGNORECASE,
)
_ENTITY = re.compile(r"&#?\w{1,8};")


class _Letters(dict[int, str | None]):
    """For `str.translate`. A Chinese, Japanese or Korean character says about as much as three letters."""

    def __missing__(self, code: int) -> str | None:
        character = chr(code)
        kept = unicodedata.category(character)[0] in "LNM"
        self[code] = character * (3 if unicodedata.east_asian_width(character) == "W" else 1) if kept else None
        return self[code]


_LETTERS = _Letters()


def letters(text: str) -> str:
    """Its letters and digits, so that case, spacing, hyphenation, ligatures and markup make no difference."""
    text = _MARKUP.sub("", _ENTITY.sub(lambda found: html.unescape(found[0]), text))
    return unicodedata.normalize("NFKC", text).casefold().translate(_LETTERS)


def with_passage_labels(query: Query, record: Record, labels: QrelsReader | None, *, inline: bool) -> Query:
    """The query with its passages, which go to `labels` as relevant ids, unless `inline` is false."""
    if "passages" not in record.fields:
        return query
    name, value = next(key for key, field in record.names.items() if field == "passages"), record.fields["passages"]
    by_ids = not inline or any(True for _ in fields.listed(record.fields.get("relevant"), "labels", record.in_cells))
    # Beside a column of ids, `context` is more likely a conversation or a screen, even where the ids are blank.
    vague = fields.bare(str(name)) == "context" and not record.layout.is_named("passages", name)
    by_ids |= vague and ("relevant" in record.fields or isinstance(value, Mapping))
    texts = [] if by_ids else _texts(value, record.in_cells)
    passages = passage_ids(texts)
    if vague and not passages and _is_name(value):
        # Such as `context: mobile`, to slice by.
        return replace(query, metadata={str(name): fields.plain(value), **query.metadata})
    if labels is not None:
        if any(len(letters(text)) < SHORTEST for text in texts):
            labels.report(passed_over(record.where, f"a passage of under {SHORTEST} letters cannot be recognised"))
        for id in passages:
            labels.grades.setdefault(query.id, {})[id] = 1.0
            labels.places[query.id, id] = record.where
    return replace(query, relevant_passages=passages)


def _is_name(value: Any) -> bool:
    if isinstance(value, Mapping):
        return True
    if isinstance(value, str):
        return bool(value.strip()) and not is_passage(value) and not _LIST.match(value)
    return not (fields.is_blank(value) or isinstance(value, Iterable))


def _texts(value: Any, in_cell: bool) -> list[str]:
    """The texts in a query's field of passages, without the `<1-hop>` that ragas puts before some."""
    if isinstance(value, str):
        value = _written_list(value) if _LIST.match(value) else _separated(value) if in_cell else [value]
    if isinstance(value, Mapping):  # By id, as a `Query` has them.
        if not all(isinstance(text, str) for text in value.values()):
            raise ValueError("passages take no grades or other fields. Give a list of their texts")
        value = value.values()
    texts = [fields.text(item, "passage") for item in (value if isinstance(value, Iterable) else [value])]
    return [text[hop.end() :] if (hop := _HOP.match(text)) else text for text in texts if text.strip()]


def _written_list(cell: str) -> list[Any]:
    """As JSON, as Python prints a list, or as numpy does, with no commas."""
    with contextlib.suppress(ValueError, RecursionError):
        return list(json.loads(cell))
    if re.fullmatch(r"\s*\[[\s,]*]\s*", _STRING.sub("", cell)):
        with contextlib.suppress(ValueError, SyntaxError):
            return [ast.literal_eval(each.replace("\r", "").replace("\n", "\\n")) for each in _STRING.findall(cell)]
    raise ValueError("the list of passages cannot be read; it may have been cut short. Write it as JSON")


def _separated(cell: str) -> list[str]:
    """deepeval saves `a|b`, and has long read `a;b`. Both marks occur in prose too, and it escapes neither."""
    marks = [found.start() for found in _BAR.finditer(cell) if found[1]]
    texts, start = [], 0
    for end in marks or [found.start() for found in _SEMICOLON.finditer(cell)]:
        if min(len(letters(cell[start:end])), len(letters(cell[end:]))) >= SHORTEST:
            texts.append(cell[start:end])
            start = end + 1
    return [*texts, cell[start:]]


def passage_ids(texts: Iterable[str]) -> dict[str, str]:
    """A query's passages by id, which tells its place and changes with its letters. A repeat is left out."""
    found: dict[str, tuple[str, str]] = {}
    for place, text in enumerate(texts, 1):
        if len(plain := letters(text)) >= SHORTEST:
            found.setdefault(plain, (f"passage{place}-{hashlib.sha256(plain.encode()).hexdigest()[:12]}", text))
    return dict(found.values())


def overlaps(chunk: str, passage: str) -> bool:
    """The rule. Both are given as `letters`."""
    if passage in chunk:
        return True
    if len(passage) < 2 * LEAST_SHARED:
        # Half of so short a passage may be found in another that differs in one word. A cut through it is surer.
        cuts = range(max((len(passage) + 1) // 2, SHORTEST), len(passage))
        if any(chunk.endswith(passage[:kept]) or chunk.startswith(passage[-kept:]) for kept in cuts):
            return True
    shorter, longer = sorted((chunk, passage), key=len)
    runs = {longer[at : at + RUN] for at in range(len(longer) - RUN + 1)}
    shared = end = 0
    for at in range(len(shorter) - RUN + 1):
        if shorter[at : at + RUN] in runs:
            shared, end = shared + at + RUN - max(at, end), at + RUN
    return shared >= max(len(shorter) / 2, LEAST_SHARED)


class PassageIndex:
    """Finds the passages that a text overlaps, without applying the rule to each."""

    def __init__(self, passages: Mapping[str, str]) -> None:
        self._passages = [(id, letters(text)) for id, text in passages.items()]
        self._places: dict[str, set[int]] = defaultdict(set)
        for place, (_, passage) in enumerate(self._passages):
            for at in (*range(0, len(passage) - _BLOCK, _BLOCK), len(passage) - _BLOCK):
                self._places[passage[at : at + _BLOCK]].add(place)

    def overlapped(self, text: str) -> list[str]:
        """Their ids, in the order they were given."""
        chunk = letters(text)
        blocks = self._places.keys() & [chunk[at : at + _BLOCK] for at in range(len(chunk) - _BLOCK + 1)]
        places = {place for block in blocks for place in self._places[block]}
        near = (self._passages[place] for place in sorted(places))
        return [id for id, passage in near if overlaps(chunk, passage)]
