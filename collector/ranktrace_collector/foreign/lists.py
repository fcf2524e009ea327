"""Candidate lists out of the forms in which instrumentors write them. Nothing here is redacted yet."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ranktrace._candidate import UnreadableError, candidate, contents
from ranktrace._lineage import MAX_CANDIDATES, UNAVAILABLE, Ranking

MAX_LISTS = 64
MAX_UNAVAILABLE = 1_000
"""Ranks that one list may hold open. Each costs its sender nothing, and the store a row's entry."""
MASKED = "__REDACTED__"
"""What OpenInference writes in place of a value that it was told to hide."""

_NAMED_LISTS = ("documents", "nodes", "source_nodes", "source_documents", "input_documents", "docs")
_NUMBER = r"[-+]?(?:\d[\d.]*(?:e[-+]?\d+)?|nan|inf)"
# LlamaIndex's and Haystack's objects reach a span as their `repr`.
_NODE = re.compile(rf"<NodeWithScore\(node=\w+\(id_=(.*)\), score=(?:None|({_NUMBER}))\)>", re.DOTALL)
# Other libraries have a `Document` too, whose `repr` goes on with `, name=value`. That is no part of an id.
_DOCUMENT_ID = re.compile(
    r"Document\(id=((?:(?!, \w+=).)*?)(?:, (?:content|blob|meta|score|(?:sparse_)?embedding): |\)$)", re.DOTALL
)
_DOCUMENT_SCORE = re.compile(rf", score: ({_NUMBER})(?:, (?:sparse_)?embedding: vector [\w -]+)*\)$")

Candidate = tuple[str, float | None]


class Value(NamedTuple):
    """A JSON attribute."""

    json: Any = None
    cut: bool = False
    """A length limit took its end."""


def parse(value: Any) -> Value:
    if not isinstance(value, str):
        return Value(value)
    if not value.startswith(("{", "[")):
        return Value()
    try:
        return Value(json.loads(value))
    except (ValueError, RecursionError):
        from pydantic_core import from_json

        try:
            return Value(from_json(value, allow_partial=True), cut=True)
        except ValueError:
            return Value()


def lists_in(value: Value, *, expected: bool) -> list[Ranking]:
    """Unless a list is `expected`, it must show that it holds documents: chat messages have ids and text too."""
    found = []
    for items, named in _sequences(value.json):
        # A cut may have taken any field of the last object, or digits of its score.
        whole = items[:-1] if value.cut and items and isinstance(items[-1], dict) else items
        candidates = [_candidate(item, expected) for item in whole[:MAX_CANDIDATES]]
        if any(candidates) or (not whole and (named or expected)):
            found.append(ranking_of(candidates, cut=value.cut or len(whole) > MAX_CANDIDATES))
    return [ranking for ranking in found if ranking is not None]


def texts_in(value: Value) -> Iterator[str]:
    """The text of each document in its lists."""
    for items, _ in _sequences(value.json):
        for item in items[:MAX_CANDIDATES]:
            if isinstance(item, dict) and (text := contents(item.get("kwargs") if "lc" in item else item)[0]):
                yield text


def _sequences(value: Any, named: bool = False, depth: int = 2) -> Iterator[tuple[list[Any], bool]]:
    if isinstance(value, list):
        lanes = value if value and all(isinstance(item, list) for item in value) else [value]
        yield from ((lane, named) for lane in lanes)
    elif isinstance(value, dict) and depth:
        keys = [key for key in value if key in _NAMED_LISTS]
        for key in keys or [key for key in value if key == "context" or isinstance(value[key], dict)]:
            yield from _sequences(value[key], bool(keys), depth - 1)


def _candidate(item: Any, expected: bool) -> Candidate | None:
    try:
        if isinstance(item, str):
            return _printed(item)
        if not isinstance(item, dict):
            return None
        if "lc" in item and isinstance(item.get("kwargs"), dict):  # LangChain's serialised form, whose `id` is a class.
            item = item["kwargs"]
        if item.get("id") == "":  # It would make one document of all that have none.
            item = {**item, "id": None}
        return candidate(item) if expected or "page_content" in item or "node" in item else None
    except (UnreadableError, ValueError, OverflowError):
        return None


def _printed(text: str) -> Candidate | None:
    if node := _NODE.fullmatch(text):
        return node[1], None if node[2] is None else float(node[2])
    if document := _DOCUMENT_ID.match(text):
        score = _DOCUMENT_SCORE.search(text[-200:])
        return document[1], float(score[1]) if score else None
    return None


def flattened(attributes: Mapping[str, Any], prefix: str, *, cut: bool) -> Ranking | None:
    """OpenInference's `PREFIX.N.document.FIELD`. An attribute limit takes either end, and may split a document."""
    documents: dict[int, dict[str, Any]] = {}
    for key, value in attributes.items():
        if key.startswith(prefix):
            index, _, field = key[len(prefix) + 1 :].partition(".document.")
            if index.isdecimal() and len(index) < 6:
                documents.setdefault(int(index), {})[field] = None if value == MASKED else value
    if not documents or max(documents) >= len(documents) + MAX_UNAVAILABLE:
        return None
    # Where the cut took a document's id, a hash of its text would make it another document.
    split = {min(documents), max(documents)} if cut else set()
    identified = any("id" in document for document in documents.values())
    candidates: list[Candidate | None] = [None] * (max(documents) + 1)
    for place, document in documents.items():
        if "id" in document or place not in split or not (identified or len(document) < 2):
            metadata = None if "id" in document else _metadata(document.get("metadata"))
            candidates[place] = _candidate({**document, "metadata": metadata}, expected=True)
    return ranking_of(candidates, cut=cut)


def _metadata(text: Any) -> Any:
    """A length limit that falls in a number would leave another id or score."""
    value = parse(text)
    return parse(text.rstrip("0123456789.eE+-")).json if value.cut else value.json


def ranking_of(candidates: Sequence[Candidate | None], *, cut: bool) -> Ranking | None:
    """A candidate that cannot be named keeps its place, so that those after it keep their ranks."""
    last = max((place for place, candidate in enumerate(candidates) if candidate), default=-1)
    if candidates and last < 0:
        return None
    kept = [candidate or (UNAVAILABLE, None) for candidate in candidates[: last + 1]]
    scores = [score for _, score in kept]
    scored = any(score is not None for score in scores)
    return Ranking([id for id, _ in kept], scores if scored else None, 0, cut or not all(candidates))


def agree(one: Ranking | None, other: Ranking | None) -> bool:
    """Whether two records could be of the same list."""
    if one is None or other is None:
        return True
    if any(a.complete and len(a.ids) < len(b.ids) for a, b in ((one, other), (other, one))):
        return False
    return all(a == b or UNAVAILABLE in (a, b) for a, b in zip(one.ids, other.ids, strict=False))


def fuller(first: Ranking | None, second: Ranking | None) -> Ranking | None:
    """Of two records of one list, the second only if it bears out the first and tells more."""
    if first is None or second is None or not agree(first, second):
        return second if first is None else first
    return max(first, second, key=lambda r: (r.complete, len(r.ids) - r.ids.count(UNAVAILABLE), bool(r.scores)))
