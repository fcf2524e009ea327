"""What one span of other instrumentation says about a search. Raw text stops here."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from opentelemetry.proto.trace.v1.trace_pb2 import SpanFlags, Status

from ranktrace._arguments import names_query
from ranktrace._lineage import Ranking
from ranktrace._redaction import MAX_TEXT, Redactor, is_passage
from ranktrace_collector.foreign import lists
from ranktrace_collector.foreign.lists import Value

PLAIN, BOUNDARY, CHAIN = "plain", "boundary", "chain"
STORE = "store"
"""A vector store's own query. Within a retriever it is only that retriever's workings."""

_DEFAULT_ATTRIBUTE_LIMIT = 128
_RETRIEVED, _RERANKED, _TO_RERANK = "retrieval.documents", "reranker.output_documents", "reranker.input_documents"
_RESULT_EVENT = "db.query.result"
_OPENINFERENCE = {"RETRIEVER": "retrieve", "RERANKER": "rerank", "CHAIN": CHAIN, "AGENT": BOUNDARY, "TOOL": BOUNDARY}
_OPENLLMETRY = {"workflow": CHAIN, "task": CHAIN, "agent": BOUNDARY, "tool": BOUNDARY}
_GEN_AI = {"retrieval": "retrieve", "invoke_workflow": CHAIN, "invoke_agent": BOUNDARY, "execute_tool": BOUNDARY}
_ERROR_TYPE = re.compile(r"([\w.]*(?:Error|Exception|Timeout))\b", re.ASCII)
_QUOTED = 100
"""Characters of a document's start that are looked for in a query."""
_REDACTOR = Redactor()


class Piece(NamedTuple):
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


def to_json(piece: Piece) -> str:
    return json.dumps(piece)


def from_json(text: str) -> Piece:
    piece = Piece(*json.loads(text))
    return piece._replace(
        inputs=tuple(given and Ranking(*given) for given in piece.inputs),
        output=piece.output and Ranking(*piece.output),
    )


def read_piece(span: Any, *, ours: bool) -> Piece:
    """`ours` is for the copies that the SDK puts in the application's provider: they have kinds, and no lists."""
    remote = bool(span.flags & SpanFlags.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK)
    attributes = {} if ours else _attributes(span.attributes)
    convention, role = _role(span, attributes)
    if role in (PLAIN, BOUNDARY):
        return Piece(role, remote)
    name = _REDACTOR.name(_first(attributes, "traceloop.entity.name") or span.name)
    name = "".join(letter if letter.isprintable() and letter != "#" else "_" for letter in name) or role
    given = _first(attributes, "input.value", "traceloop.entity.input", "gen_ai.task.input")
    arguments = lists.parse(given)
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
    return Piece(role, remote, convention, name, safe, bool(query) and safe == query, inputs, _redacted(output), error)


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
    span: Any, attributes: dict[str, Any], role: str, arguments: Value
) -> tuple[tuple[Ranking | None, ...], Ranking | None]:
    if role == STORE:
        return (), _from_events(span)
    # Not every exporter counts what it drops.
    cut = bool(span.dropped_attributes_count) or len(span.attributes) == _DEFAULT_ATTRIBUTE_LIMIT
    inputs: list[Ranking | None] = [] if role == "retrieve" else [*lists.lists_in(arguments, expected=False)]
    if inputs and (arguments.cut or len(inputs) > lists.MAX_LISTS):
        inputs[lists.MAX_LISTS :] = [None]  # Whole lists may have followed.
    if role == "rerank":
        listed = lists.flattened(attributes, _TO_RERANK, cut=cut)
        if listed is not None or not inputs:
            inputs = [lists.fuller(listed, inputs[0] if len(inputs) == 1 else None)]
    returned = _returned(attributes)
    outputs = lists.lists_in(returned, expected=role != CHAIN or (bool(inputs) and returned.json == []))
    listed = lists.flattened(attributes, _RERANKED if role == "rerank" else _RETRIEVED, cut=cut)
    return tuple(inputs), lists.fuller(listed, outputs[0] if len(outputs) == 1 else None)


def _returned(attributes: dict[str, Any]) -> Value:
    keys = ("gen_ai.retrieval.documents", "output.value", "traceloop.entity.output", "gen_ai.task.output")
    return lists.parse(next((attributes[key] for key in keys if key in attributes), None))


def _from_events(span: Any) -> Ranking | None:
    """Events carry no rank, so none is known if some were dropped, or if they answer several vectors."""
    if span.dropped_events_count or sum(event.name == "db.query.embeddings" for event in span.events) > 1:
        return None
    results = [_attributes(event.attributes) for event in span.events if event.name == _RESULT_EVENT]
    documents = [
        {name: each.get(f"{_RESULT_EVENT}.{name}") for name in ("id", "score", "distance")} for each in results
    ]
    return next(iter(lists.lists_in(Value(documents), expected=True)), None)


def _query(attributes: dict[str, Any], given: str | None, arguments: Value, role: str) -> str | None:
    query = _first(attributes, "gen_ai.retrieval.query.text", "reranker.query")
    if query is None and isinstance(arguments.json, dict):
        scopes = [arguments.json, *(value for value in arguments.json.values() if isinstance(value, dict))]
        named = (value for scope in scopes for key, value in scope.items() if names_query(key))
        query = next((value for value in named if isinstance(value, str)), None)
    elif query is None and role == "retrieve" and not (given or "").startswith(("{", "[")):
        query = given  # What any other span was given may be a prompt or a document.
    return None if query == lists.MASKED else query


def _quotes_document(query: str, attributes: dict[str, Any], arguments: Value) -> bool:
    """A second hop's query may be made from a document, which that hop then finds again."""
    if not is_passage(query := query[:MAX_TEXT]):
        return False
    texts = [text for key, text in attributes.items() if key.endswith(".document.content") and isinstance(text, str)]
    texts += [*lists.texts_in(arguments), *lists.texts_in(_returned(attributes))]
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
    return {pair.key: _value(pair.value) for pair in pairs if not pair.key.startswith(("embedding.", "llm."))}


def _value(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return list(map(_value, value.array_value.values))
    return _attributes(value.kvlist_value.values) if kind == "kvlist_value" else kind and getattr(value, kind)
