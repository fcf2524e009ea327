"""Reading a lineage attribute that anyone may have sent."""

from __future__ import annotations

import json
import struct
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, Self

from google.protobuf.message import DecodeError
from pydantic import BaseModel, ConfigDict, Field, ValidationError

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
    Ranking,
    Wiring,
)

MAX_NESTING = 64
"""Of any JSON that a span carries."""
MAX_WIRING = 1 << 20
MAX_CACHED_WIRING = 32_768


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

    @property
    def complete(self) -> bool:
        return not self.omitted and not self.unfinished

    def unpacked(self) -> Ranking:
        scores: list[float | None] = list(struct.unpack(f"<{len(self.scores) // 8}d", self.scores))
        if self.unscored:
            scores = [None if missing else score for score, missing in zip(scores, self.unscored, strict=True)]
        return Ranking(self.ids.split(SEPARATOR) if self.length else [], scores or None, self.omitted, self.unfinished)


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

    @property
    def key(self) -> tuple[str, int]:
        return self.trace, self.position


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
    checked, needed = _wiring(wiring)
    parent, slots = checked.parent, len(checked.inputs)
    # Edges only ever point one way, so a walk along them ends.
    if needed > earlier or (parent != PIPELINE and not PIPELINE < position < parent):
        raise WireError("the wiring refers to a call that cannot have come in that order")
    if not (name := _text(message.name)):
        raise WireError("the operator has no name")
    has = message.HasField
    # With keywords, this is quicker than calling the class.
    decoded = Decoded.__new__(
        Decoded,
        trace=trace,
        position=position,
        parent=parent,
        pipeline=_text(message.pipeline),
        name=name,
        kind=kind,
        wiring=wiring,
        output=_unpack(message.output) if has("output") else None,
        cut=_unpack(message.cut) if has("cut") else None,
        inputs=_inputs(message.inputs, slots) if message.inputs else None,
        text=_text(message.text) if has("text") else None,
        error=_text(message.error) if has("error") else None,
        complete=message.complete,
        received=message.received,
        dropped=message.dropped if has("dropped") else None,
        run=_text(message.run) if has("run") else None,
        query_id=_text(message.query_id) if has("query_id") else None,
    )
    return _with_search(decoded, message) if position == PIPELINE else decoded


def _with_search(decoded: Decoded, message: Any) -> Decoded:
    labels, documents = _text(message.labels) or None, _text(message.documents) or None
    if labels:
        decode_object(labels, "labels")
    if documents and not all(type(entry) is dict for entry in decode_object(documents, "documents").values()):
        raise WireError("an entry of `documents` is not an object")
    query = _text(message.query) if message.HasField("query") else None
    operators, intact = message.operators, message.query_intact
    return decoded._replace(operators=operators, query=query, query_intact=intact, labels=labels, documents=documents)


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


def _decode_json(text: str, what: str) -> Any:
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
    value = _decode_json(text, what)
    if type(value) is not dict:
        raise WireError(f"`{what}` is not a JSON object")
    return value


class Checked(BaseModel):
    """A JSON object in a span. Unknown members are ignored, so that later versions can add some."""

    # With a bound on its length, a string is also refused if it has a lone surrogate, which cannot be stored.
    model_config = ConfigDict(strict=True, str_min_length=0, defer_build=True)

    @classmethod
    def decode(cls, text: str, what: str) -> Self:
        try:
            return cls.model_validate(decode_object(text, what))
        except ValidationError as error:
            first = error.errors()[0]
            # The rest of the path may be the sender's own text.
            member = first["loc"][0] if first["loc"] else what
            raise WireError(f"`{member}` in `{what}` is not valid: {first['msg']}") from None


Finite = Annotated[float, Field(ge=-1e300, le=1e300, allow_inf_nan=False)]
_Position = Annotated[int, Field(ge=PIPELINE, lt=MAX_CALLS)]


class _InputJson(Checked):
    argument: str
    match: Match
    sources: list[Annotated[int, Field(ge=0, lt=MAX_CALLS)]]
    shape: str

    def read(self) -> Input:
        if not self.sources and self.match in ("same", "copy", "rescored"):
            raise WireError("a matched input names no source")
        return Input(self.argument, self.match, tuple(self.sources), self.shape)


class _ArgumentJson(Checked):
    name: str
    origin: Origin
    value: str | None = None
    sources: list[_Position] = []
    faithful: bool = True
    fresh: bool | None = False

    def read(self) -> Argument:
        if self.value is not None:
            _decode_json(self.value, "value")
        return Argument(self.name, self.origin, self.value, tuple(self.sources), self.faithful, self.fresh)


class _WiringJson(Checked):
    parent: _Position = PIPELINE
    after: int = Field(0, ge=0, le=MAX_CALLS)
    inputs: list[_InputJson] = []
    arguments: list[_ArgumentJson] = []
    result: _InputJson | None = None
    shape: str = ""
    rule: str | None = None
    flags: list[Flag] = []
    cost: Finite = 0.0
    cost_per_candidate: Finite = 0.0
    code: str | None = None


def decode_wiring(text: str) -> Wiring:
    """Equal texts give the same object."""
    return _wiring(text)[0]


def _wiring(text: str) -> tuple[Wiring, int]:
    """With how many calls must have finished before it."""
    # Without a bound on length, senders could make the cache hold gigabytes.
    return (_cached_wiring if len(text) <= MAX_CACHED_WIRING else _cached_wiring.__wrapped__)(text)


@lru_cache(maxsize=1024)
def _cached_wiring(text: str) -> tuple[Wiring, int]:
    if len(text) > MAX_WIRING:
        raise WireError(f"the wiring is longer than {MAX_WIRING:,} characters")
    given = _WiringJson.decode(text, "wiring")
    if given.rule is not None:
        decode_object(given.rule, "rule")
    wiring = Wiring(**vars(given))._replace(
        inputs=tuple(each.read() for each in given.inputs),
        arguments=tuple(each.read() for each in given.arguments),
        result=given.result.read() if given.result else None,
        flags=tuple(given.flags),
    )
    edges: tuple[Input | Argument | None, ...] = (*wiring.inputs, *wiring.arguments, wiring.result)
    needed = [source + 1 for edge in edges if edge for source in edge.sources]
    return wiring, max([wiring.after, *needed])
