"""Nothing that the decoder accepts can crash a reader."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranktrace._export.wire import Lineage
from ranktrace._lineage import MAX_CALLS
from ranktrace_collector.ingest.lineage import MAX_NESTING, WireError, decode_lineage, decode_wiring
from tests.collector.fuzz_lineage import check, seeds

SEEDS = seeds()
FUSION, ROOT = SEEDS[2], SEEDS[4]
EDGE = {"argument": "hits", "match": "same", "sources": [0], "shape": ""}


def changed(packed, **fields):
    message = Lineage.FromString(packed)
    for name in fields:
        message.ClearField(name)
    message.MergeFrom(Lineage(**fields))
    return message.SerializeToString()


def wired(**fields):
    return changed(FUSION, wiring=json.dumps(fields))


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


def test_what_the_encoder_writes_is_accepted():
    assert all(map(check, SEEDS))
    assert check(changed(ROOT, labels=nested(MAX_NESTING), operators=MAX_CALLS))
    assert check(wired(added_later=1) + b"\xf8\x07\x01")


def test_equal_wirings_are_one_object():
    text = decode_lineage(FUSION).wiring
    assert decode_wiring(text) is decode_wiring(text.encode().decode())


REFUSED = [
    (FUSION[:-1], "not a whole protobuf"),
    (FUSION.replace(b"fusion", b"fusio\xff"), "UTF-8|not a whole protobuf"),
    (changed(FUSION, version=2), "version 2.*upgrade"),
    (changed(FUSION, trace="0" * 32 + "\n"), "32 hex digits"),
    (changed(FUSION, kind="pipeline"), "kind is unknown"),
    (changed(FUSION, name=""), "no name"),
    (changed(FUSION, position=-2), "1,000 operator calls"),
    (changed(FUSION, position=MAX_CALLS), "1,000 operator calls"),
    (changed(ROOT, operators=MAX_CALLS + 1), "1,000 operator calls"),
    (changed(ROOT, operators=3), "in that order"),
    (changed(FUSION, output={"count": 2, "ids": "a"}), "ids than it declares"),
    (changed(FUSION, output={"count": 0, "ids": "a"}), "ids than it declares"),
    (changed(FUSION, cut={"count": 1, "ids": "a", "scores": bytes(7)}), "scores than ids"),
    (changed(FUSION, output={"count": 1, "ids": "a", "unscored": b"\1"}), "scores than ids"),
    (changed(FUSION, output={"omitted": 2**63}), "out of range"),
    (changed(FUSION, inputs=[{"slot": 2}]), "no slot"),
    (changed(FUSION, inputs=[{"slot": 0}, {"slot": 0}]), "no slot"),
    (changed(ROOT, labels="[]"), "not a JSON object"),
    (changed(ROOT, labels=nested(MAX_NESTING + 1)), "64 deep"),
    (changed(ROOT, labels=nested(100_000)), "64 deep"),
    (changed(ROOT, documents='{"a": 1}'), "not an object"),
    (changed(FUSION, wiring=" " * 2**20 + "{}"), "longer than"),
    (wired(parent=2), "in that order"),
    (wired(after=3), "in that order"),
    (wired(after=True), "`after`.*valid integer"),
    (wired(inputs=[EDGE | {"sources": [2]}]), "in that order"),
    (wired(inputs=[EDGE | {"sources": []}]), "names no source"),
    (wired(inputs=[EDGE | {"argument": "\ud800"}]), "`inputs`.*unicode"),
    (wired(inputs=[None]), "`inputs`.*dictionary"),
    (wired(arguments=[{"name": "k", "origin": "default", "value": "{"}]), "not JSON"),
    (wired(flags=[["step"]]), "`flags`.*should be 'required'"),
    (wired(rule="3"), "not a JSON object"),
    (wired(cost=10**400), "`cost`.*number"),
    (wired(cost=float("nan")), "`cost`.*finite"),
    (wired(after=MAX_CALLS + 1), "`after`.*less than"),
    (wired(inputs=[EDGE | {"sources": [-1]}]), "`inputs`.*greater than"),
    (wired(shape="\ud800"), "`shape`.*unicode"),
]


@pytest.mark.parametrize(("packed", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refusals(packed, message):
    with pytest.raises(WireError, match=message):
        decode_lineage(packed)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(SEEDS), st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), max_size=3))
def test_damaged_bytes_are_refused_or_read(seed, edits):
    packed = bytearray(seed)
    for place, byte in edits:
        packed[place % len(packed)] = byte
    check(bytes(packed))
