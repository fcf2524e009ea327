"""What one span of other instrumentation says about a search. Raw text stops here."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pydantic_core
from opentelemetry.proto.trace.v1.trace_pb2 import SpanFlags, Status

from ranktrace.internal import (
    MAX_CANDIDATES,
    MAX_TEXT,
    UNAVAILABLE,
    Ranking,
    Redactor,
    UnreadableError,
    candidate,
    contents,
    is_passage,
    names_query,
)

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

PLAIN, BOUNDARY, CHAIN = "plain", "boundary", "chain"
STORE = "store"
"""A vector store's own query. Within a retriever it is only that retriever's workings."""

_DEFAULT_ATTRIBUTE_LIMIT = 128
_RETRIEVED, _RERANKED, _TO_RERANK = "retrieval.documents", "reranker.output_documents", "reranker.input_documents"
_DOCUMENT_FIELDS = frozenset({"id", "score", "content", "metadata"})
_RESULT_EVENT = "db.query.result"
_OPENINFERENCE = {"RETRIEVER": "retrieve", "RERANKER": "rerank", "CHAIN": CHAIN, "AGENT": BOUNDARY, "TOOL": BOUNDARY}
_OPENLLMETRY = {"workflow": CHAIN, "task": CHAIN, "agent": BOUNDARY, "tool": BOUNDARY}
_GEN_AI = {"retrieval": "retrieve", "invoke_workflow": CHAIN, "invoke_agent": BOUNDARY, "execute_tool": BOUNDARY}
_ERROR_TYPE = re.compile(r"([\w.]*(?:Error|Exception|Timeout))\b", re.ASCII)
_QUOTED = 100
"""Characters of a document's start that are looked for in a query."""
_REDACTOR = Redactor()

Candidate = tuple[str, float | None]


class _JsonAttribute(NamedTuple):
    json: Any = None
    cut: bool = False
    """A length limit took its end."""


class ImportedSpan(NamedTuple):
    role: str = PLAIN
    """An operator's kind; `store`; `chain`, which joins operators into a search; `boundary`, an agent or a tool,
    which parts searches; or `plain`, which only links a parent to its children."""
    remote_parent: bool = False
    convention: str = ""
    name: str = ""
    query: str | None = None
    query_intact: bool = False
    inputs: tuple[Ranking | None, ...] = ()
    output: Ranking | None = None
    error: str | None = None


_STORED = ("role", "remote_parent", "convention", "name", "query", "query_intact", "inputs", "output", "error")
_STORED_LIST = ("ids", "scores", "omitted", "unfinished")
"""The store holds a span, and each list in it, as a JSON array of these fields. A new one goes last, with a default."""


def stored_field(name: str) -> str:
    """SQL for a field of the span in a row of `staged`."""
    return f"(piece ->> {_STORED.index(name)})"


def to_json(span: ImportedSpan) -> str:
    def stored(ranking: Ranking | None) -> list[object] | None:
        return None if ranking is None else [getattr(ranking, name) for name in _STORED_LIST]

    fields = span._asdict() | {"inputs": list(map(stored, span.inputs)), "output": stored(span.output)}
    return json.dumps([fields[name] for name in _STORED])


def from_json(text: str) -> ImportedSpan:
    def ranking(stored: list[Any] | None) -> Ranking | None:
        return None if stored is None else Ranking(**dict(zip(_STORED_LIST, stored, strict=False)))

    fields = dict(zip(_STORED, json.loads(text), strict=False))
    fields |= {"inputs": tuple(map(ranking, fields["inputs"])), "output": ranking(fields["output"])}
    return ImportedSpan(**fields)


def read_span(span: Any, *, ours: bool) -> ImportedSpan:
    """`ours` is for the copies that the SDK puts in the application's provider: they have kinds, and no lists."""
    remote = bool(span.flags & SpanFlags.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK)
    attributes = {} if ours else _attributes(span.attributes)
    convention, role = _role(span, attributes)
    if role in (PLAIN, BOUNDARY):
        return ImportedSpan(role, remote)
    name = _REDACTOR.name(_first(attributes, "traceloop.entity.name") or span.name)
    name = "".join(letter if letter.isprintable() and letter != "#" else "_" for letter in name) or role
    given = _first(attributes, "input.value", "traceloop.entity.input", "gen_ai.task.input")
    arguments = _parse(given)
    inputs, output = _lists(span, attributes, role, arguments)
    query = None if role == CHAIN else _query(attributes, given, arguments, role)
    if role == CHAIN and inputs and output is not None:
        role = "fuse" if "join" in name.lower() or sum(map(bool, inputs)) > 1 else "filter"
        role = "rerank" if "rank" in name.lower() else role
    error = None
    if span.status.code == Status.STATUS_CODE_ERROR:
        error, output = _error(span.status.message), None
    safe = query and ("[document]" if _quotes_document(query, attributes, arguments) else _REDACTOR.text(query))
    inputs = tuple(map(_redacted, inputs))
    return ImportedSpan(
        role, remote, convention, name, safe, bool(query) and safe == query, inputs, _redacted(output), error
    )


def _role(span: Any, attributes: dict[str, Any]) -> tuple[str, str]:
    if kind := _first(attributes, "openinference.span.kind"):
        return "OpenInference", _OPENINFERENCE.get(kind.upper(), PLAIN)
    # The kind is an attribute like any other, and a limit may have taken it.
    for prefix, role in ((_RETRIEVED, "retrieve"), ((_RERANKED, _TO_RERANK), "rerank")):
        if any(key.startswith(prefix) for key in attributes):
            return "OpenInference", role
    operation = _first(attributes, "gen_ai.operation.name") or ""
    if operation == "vector_db_retrieve":
        return "OpenLLMetry", "retrieve"
    if any(event.name == _RESULT_EVENT for event in span.events):
        return "OpenLLMetry", STORE
    if operation != "retrieval" and (kind := _first(attributes, "traceloop.span.kind")):
        return "OpenLLMetry", _OPENLLMETRY.get(kind, PLAIN)
    return "OpenTelemetry GenAI", _GEN_AI.get(operation, PLAIN)


def _lists(
    span: Any, attributes: dict[str, Any], role: str, arguments: _JsonAttribute
) -> tuple[tuple[Ranking | None, ...], Ranking | None]:
    if role == STORE:
        return (), _from_events(span)
    # Not every exporter counts what it drops.
    cut = bool(span.dropped_attributes_count) or len(span.attributes) == _DEFAULT_ATTRIBUTE_LIMIT
    inputs: list[Ranking | None] = [] if role == "retrieve" else [*_lists_in(arguments, expected=False)]
    if inputs and (arguments.cut or len(inputs) > MAX_LISTS):
        inputs[MAX_LISTS:] = [None]  # Whole lists may have followed.
    if role == "rerank":
        listed = _flattened(attributes, _TO_RERANK, cut=cut)
        if listed is not None or not inputs:
            inputs = [fuller(listed, inputs[0] if len(inputs) == 1 else None)]
    returned = _returned(attributes)
    outputs = _lists_in(returned, expected=role != CHAIN or (bool(inputs) and returned.json == []))
    listed = _flattened(attributes, _RERANKED if role == "rerank" else _RETRIEVED, cut=cut)
    return tuple(inputs), fuller(listed, outputs[0] if len(outputs) == 1 else None)


def _returned(attributes: dict[str, Any]) -> _JsonAttribute:
    keys = ("gen_ai.retrieval.documents", "output.value", "traceloop.entity.output", "gen_ai.task.output")
    return _parse(next((attributes[key] for key in keys if key in attributes), None))


def _from_events(span: Any) -> Ranking | None:
    """Events carry no rank, so none is known if some were dropped, or if they answer several vectors."""
    if span.dropped_events_count or sum(event.name == "db.query.embeddings" for event in span.events) > 1:
        return None
    results = [_attributes(event.attributes) for event in span.events if event.name == _RESULT_EVENT]
    documents = [
        {name: each.get(f"{_RESULT_EVENT}.{name}") for name in ("id", "score", "distance")} for each in results
    ]
    return next(iter(_lists_in(_JsonAttribute(documents), expected=True)), None)


def _query(attributes: dict[str, Any], given: str | None, arguments: _JsonAttribute, role: str) -> str | None:
    query = _first(attributes, "gen_ai.retrieval.query.text", "reranker.query")
    if query is None and isinstance(arguments.json, dict):
        scopes = [arguments.json, *(value for value in arguments.json.values() if isinstance(value, dict))]
        named = (value for scope in scopes for key, value in scope.items() if names_query(key))
        query = next((value for value in named if isinstance(value, str)), None)
    elif query is None and role == "retrieve" and not (given or "").startswith(("{", "[")):
        query = given  # What any other span was given may be a prompt or a document.
    return None if query == MASKED else query


def _quotes_document(query: str, attributes: dict[str, Any], arguments: _JsonAttribute) -> bool:
    """A second hop's query may be made from a document, which that hop then finds again."""
    if not is_passage(query := query[:MAX_TEXT]):
        return False
    texts = [text for key, text in attributes.items() if key.endswith(".document.content") and isinstance(text, str)]
    texts += [*_texts_in(arguments), *_texts_in(_returned(attributes))]
    return any(text != query and is_passage(start := text[:_QUOTED]) and start in query for text in texts)


def _error(message: str) -> str:
    """A message that is long, or quotes something, may hold a document or an answer. Only its type is kept."""
    line = message[:MAX_TEXT].partition("\n")[0]
    kind = _ERROR_TYPE.match(line)
    if is_passage(line) or any(map(line.__contains__, "'\"{[")):
        line = kind[1] if kind else ""
    return _REDACTOR.text(line) or "Error"


def _redacted(ranking: Ranking | None) -> Ranking | None:
    return ranking and ranking._replace(ids=_REDACTOR.ids(ranking.ids))


def _first(attributes: dict[str, Any], *keys: str) -> str | None:
    return next((value for key in keys if isinstance(value := attributes.get(key), str)), None)


def _attributes(pairs: Any) -> dict[str, Any]:
    return {key: _value(pair.value) for pair in pairs if not (key := pair.key).startswith(("embedding.", "llm."))}


def _value(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return list(map(_value, value.array_value.values))
    return _attributes(value.kvlist_value.values) if kind == "kvlist_value" else kind and getattr(value, kind)


def _parse(value: Any) -> _JsonAttribute:
    if not isinstance(value, str):
        return _JsonAttribute(value)
    if not value.startswith(("{", "[")):
        return _JsonAttribute()
    try:
        return _JsonAttribute(json.loads(value))
    except (ValueError, RecursionError):
        try:
            return _JsonAttribute(pydantic_core.from_json(value, allow_partial=True), cut=True)
        except ValueError:
            return _JsonAttribute()


def _lists_in(value: _JsonAttribute, *, expected: bool) -> list[Ranking]:
    """Unless a list is `expected`, it must show that it holds documents: chat messages have ids and text too."""
    found = []
    for items, named in _sequences(value.json):
        # A cut may have taken any field of the last object, or digits of its score.
        whole = items[:-1] if value.cut and items and isinstance(items[-1], dict) else items
        candidates = [_candidate(item, expected) for item in whole[:MAX_CANDIDATES]]
        if any(candidates) or (not whole and (named or expected)):
            found.append(_ranking_of(candidates, cut=value.cut or len(whole) > MAX_CANDIDATES))
    return [ranking for ranking in found if ranking is not None]


def _texts_in(value: _JsonAttribute) -> Iterator[str]:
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


def _flattened(attributes: Mapping[str, Any], prefix: str, *, cut: bool) -> Ranking | None:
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
        id, score = document.get("id"), document.get("score")
        # The convention names both fields, so there is no need to look for them.
        if type(id) is str and id and type(score) is float and document.keys() <= _DOCUMENT_FIELDS:
            candidates[place] = id, score
        elif "id" in document or place not in split or not (identified or len(document) < 2):
            metadata = None if "id" in document else _metadata(document.get("metadata"))
            candidates[place] = _candidate({**document, "metadata": metadata}, expected=True)
    return _ranking_of(candidates, cut=cut)


def _metadata(text: Any) -> Any:
    """A length limit that falls in a number would leave another id or score."""
    value = _parse(text)
    return _parse(text.rstrip("0123456789.eE+-")).json if value.cut else value.json


def _ranking_of(candidates: Sequence[Candidate | None], *, cut: bool) -> Ranking | None:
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
