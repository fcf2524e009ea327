"""Reading a lineage attribute that anyone may have sent. Only the collector needs this."""

from __future__ import annotations

import json
import math
import re
from functools import lru_cache
from typing import Any, NamedTuple, get_args

from google.protobuf.message import DecodeError

from ranktrace.internal import (
    KINDS,
    MAX_CALLS,
    MAX_CANDIDATES,
    PIPELINE,
    SEPARATOR,
    TRACE_ID,
    VERSION,
    Argument,
    Flag,
    Input,
    Lineage,
    Match,
    Origin,
    Wiring,
)

MAX_NESTING = 64
"""Of any JSON that a span carries."""
MAX_WIRING = 1 << 20


class WireError(ValueError):
    """A span that breaks the format or one of its limits. The message quotes none of its text."""


class PackedList(NamedTuple):
    """A checked list of candidates, still in its packed form."""

    length: int
    ids: str
    scores: bytes
    unscored: bytes
    omitted: int
    unfinished: bool


class Decoded(NamedTuple):
    """A checked lineage attribute. The fields from `operators` on are None except on the pipeline's span."""

    trace: str
    position: int
    parent: int
    pipeline: str
    name: str
    kind: str
    wiring: str
    output: PackedList | None
    cut: PackedList | None
    inputs: list[PackedList | None] | None
    """One for each of the wiring's inputs; None as a whole if no input was sent."""
    text: str | None
    error: str | None
    complete: bool
    received: int
    dropped: int | None
    run: str | None
    query_id: str | None
    operators: int | None = None
    query: str | None = None
    query_intact: bool | None = None
    labels: str | None = None
    documents: str | None = None


def decode_lineage(packed: bytes) -> Decoded:
    """Check everything that readers rely on, so that no stored span can crash one. Raises WireError."""
    try:
        message = Lineage.FromString(packed)
    except (DecodeError, UnicodeDecodeError):
        raise WireError("the lineage is not a whole protobuf message; was it cut by an attribute limit?") from None
    if message.version != VERSION:
        raise WireError(f"lineage version {message.version} is not {VERSION}; upgrade the older of SDK and collector")
    trace, position, kind, wiring = _text(message.trace), message.position, message.kind, _text(message.wiring)
    if not TRACE_ID.fullmatch(trace):
        raise WireError("the trace id is not 32 hex digits")
    if kind != "pipeline" if position == PIPELINE else kind not in KINDS:
        raise WireError("the operator's kind is unknown")
    earlier = message.operators if position == PIPELINE else position
    if position < PIPELINE or earlier + (position != PIPELINE) > MAX_CALLS:
        raise WireError(f"a search may make at most {MAX_CALLS:,} operator calls")
    parent, needed, slots = _reach(wiring)
    # Edges only ever point one way, so a walk along them ends.
    if needed > earlier or (parent != PIPELINE and not PIPELINE < position < parent):
        raise WireError("the wiring refers to a call that cannot have come in that order")
    if not (name := _text(message.name)):
        raise WireError("the operator has no name")
    has = message.HasField
    return Decoded(
        trace,
        position,
        parent,
        _text(message.pipeline),
        name,
        kind,
        wiring,
        _unpack(message.output) if has("output") else None,
        _unpack(message.cut) if has("cut") else None,
        _inputs(message.inputs, slots) if message.inputs else None,
        _text(message.text) if has("text") else None,
        _text(message.error) if has("error") else None,
        message.complete,
        message.received,
        message.dropped if has("dropped") else None,
        _text(message.run) if has("run") else None,
        _text(message.query_id) if has("query_id") else None,
        *(_search_fields(message) if position == PIPELINE else ()),
    )


def _search_fields(message: Any) -> tuple[Any, ...]:
    labels, documents = _text(message.labels) or None, _text(message.documents) or None
    if labels:
        decode_object(labels, "labels")
    if documents and not all(type(entry) is dict for entry in decode_object(documents, "documents").values()):
        raise WireError("an entry of `documents` is not an object")
    query = _text(message.query) if message.HasField("query") else None
    return message.operators, query, message.query_intact, labels, documents


def _text(value: str | bytes) -> str:
    # proto2 hands over a string that is not UTF-8 as bytes.
    if type(value) is not str:
        raise WireError("a string is not UTF-8")
    return value


def _unpack(message: Any) -> PackedList:
    length, ids, scores, unscored = message.count, _text(message.ids), message.scores, message.unscored
    if length > MAX_CANDIDATES:
        raise WireError(f"a list has {length:,} candidates; the limit is {MAX_CANDIDATES:,}")
    if ids.count(SEPARATOR) + 1 != length if length else ids:
        raise WireError("a list has more or fewer ids than it declares")
    if (scores and len(scores) != 8 * length) or (unscored and (len(unscored) != length or not scores)):
        raise WireError("a list has more or fewer scores than ids")
    if (omitted := message.omitted) >> 63:
        raise WireError("a list's count of omitted candidates is out of range")
    return PackedList(length, ids, scores, unscored, omitted, message.unfinished)


def _inputs(messages: Any, slots: int) -> list[PackedList | None]:
    inputs: list[PackedList | None] = [None] * slots
    for message in messages:
        if message.slot >= slots or inputs[message.slot] is not None:
            raise WireError("an input list has no slot of its own in the wiring")
        inputs[message.slot] = _unpack(message)
    return inputs


def decode_json(text: str, what: str) -> Any:
    try:
        value = json.loads(text)
    except ValueError:
        raise WireError(f"`{what}` is not JSON") from None
    except RecursionError:
        raise WireError(f"`{what}` is nested more than {MAX_NESTING} deep") from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (containers := [item for item in level if type(item) in (dict, list)]):
            return value
        level = [item for held in containers for item in (held.values() if type(held) is dict else held)]
    raise WireError(f"`{what}` is nested more than {MAX_NESTING} deep")


def decode_object(text: str, what: str) -> dict[str, Any]:
    value = decode_json(text, what)
    if type(value) is not dict:
        raise WireError(f"`{what}` is not a JSON object")
    return value


_REQUIRED: Any = object()
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def typed_field(fields: Any, name: str, *types: type, default: Any = _REQUIRED) -> Any:
    """A member of a JSON object. It may be null only if that is its default."""
    value = fields.get(name, default) if type(fields) is dict else _REQUIRED
    if value is None and default is None:
        return None
    if type(value) not in types or (type(value) is str and _SURROGATE.search(value)):
        raise WireError(f"`{name}` is missing or of the wrong type")
    return value


def finite_field(fields: Any, name: str, default: Any = _REQUIRED) -> float:
    value = typed_field(fields, name, int, float, default=default)
    if abs(value) > 1e300 or math.isnan(value):
        raise WireError(f"`{name}` is not a finite number")
    return float(value)


def _choice(value: Any, choices: Any, name: str) -> Any:
    if value not in get_args(choices):
        raise WireError(f"`{name}` has an unknown value")
    return value


def _position(value: Any, lowest: int, highest: int = MAX_CALLS - 1) -> int:
    if type(value) is not int or not lowest <= value <= highest:
        raise WireError("the wiring holds a position that is out of range")
    return value


def _edge(fields: Any) -> Input:
    match = _choice(typed_field(fields, "match", str), Match, "match")
    sources = tuple(_position(source, 0) for source in typed_field(fields, "sources", list))
    if not sources and match in ("same", "copy", "rescored"):
        raise WireError("a matched input names no source")
    return Input(typed_field(fields, "argument", str), match, sources, typed_field(fields, "shape", str))


def _argument(fields: Any) -> Argument:
    if (value := typed_field(fields, "value", str, default=None)) is not None:
        decode_json(value, "value")
    return Argument(
        typed_field(fields, "name", str),
        _choice(typed_field(fields, "origin", str), Origin, "origin"),
        value,
        tuple(_position(source, PIPELINE) for source in typed_field(fields, "sources", list, default=[])),
        typed_field(fields, "faithful", bool, default=True),
        typed_field(fields, "fresh", bool, default=None) if "fresh" in fields else False,
    )


def decode_wiring(text: str) -> Wiring:
    """Equal texts give the same object. Unknown members are ignored, so that later versions can add some."""
    return _cached_wiring(text) if len(text) <= _CACHED_LENGTH else _wiring(text)


def _wiring(text: str) -> Wiring:
    if len(text) > MAX_WIRING:
        raise WireError(f"the wiring is longer than {MAX_WIRING:,} characters")
    fields = decode_object(text, "wiring")
    if (rule := typed_field(fields, "rule", str, default=None)) is not None:
        decode_object(rule, "rule")
    result = typed_field(fields, "result", dict, default=None)
    return Wiring(
        parent=_position(fields.get("parent", PIPELINE), PIPELINE),
        after=_position(fields.get("after", 0), 0, MAX_CALLS),
        inputs=tuple(map(_edge, typed_field(fields, "inputs", list, default=[]))),
        arguments=tuple(map(_argument, typed_field(fields, "arguments", list, default=[]))),
        result=None if result is None else _edge(result),
        shape=typed_field(fields, "shape", str, default=""),
        rule=rule,
        flags=tuple(_choice(flag, Flag, "flags") for flag in typed_field(fields, "flags", list, default=[])),
        cost=finite_field(fields, "cost", 0.0),
        cost_per_candidate=finite_field(fields, "cost_per_candidate", 0.0),
    )


# Without a bound on length, senders could make the cache hold gigabytes.
_CACHED_LENGTH = 32_768
_cached_wiring = lru_cache(maxsize=1024)(_wiring)


def _reach(text: str) -> tuple[int, int, int]:
    return _cached_reach(text) if len(text) <= _CACHED_LENGTH else _cached_reach.__wrapped__(text)


@lru_cache(maxsize=1024)
def _cached_reach(text: str) -> tuple[int, int, int]:
    """A wiring's parent, how many calls must have finished before it, and its number of inputs."""
    wiring = decode_wiring(text)
    edges: tuple[Input | Argument | None, ...] = (*wiring.inputs, *wiring.arguments, wiring.result)
    needed = [source + 1 for edge in edges if edge for source in edge.sources]
    return wiring.parent, max([wiring.after, *needed]), len(wiring.inputs)
