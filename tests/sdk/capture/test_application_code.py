"""Code as applications really write it, recorded and then read back as the collector reads it."""

import asyncio
import copy
import dataclasses
import functools
import gc
import inspect
import math
import multiprocessing
import pickle
from collections import namedtuple

import numpy as np
import pydantic
import pytest

import ranktrace as rt
from ranktrace import _health
from ranktrace._capture import decorators, wiring
from ranktrace._export.wire import encode_call, encode_request
from ranktrace._redaction import Redactor
from ranktrace_collector.ingest.lineage import decode_lineage, decode_wiring
from tests.sdk.capture_support import arguments, calls, edges, hits, lane, settings, traces  # noqa: F401

# ruff: noqa: F811

keywords = lane("keywords", "a", "b", "c")


def returning(value, kind="retrieve", **options):
    return rt.operator(kind, name="given", **options)(lambda *args, **kwargs: value)


def run(function, *args):
    return rt.pipeline(name="search")(function)(*(args or ("q",)))


def assert_accepted(trace):
    for call in (*trace.calls, trace.root):
        assert decode_wiring(decode_lineage(encode_call(trace, call)).wiring) == call.wiring


def test_the_first_search_that_passes_an_object_is_accepted(traces):
    dense = returning(hits("a"))
    for _ in range(2):
        run(lambda query: dense(np.zeros(3)))
    assert [trace.calls[0].wiring.arguments[0].fresh for trace in traces] == [None, True]
    for trace in traces:
        assert_accepted(trace)


def test_keywords_made_of_user_input_are_redacted_and_accepted(traces):
    run(lambda query: returning(hits("a"))(query, **{"\ud800": 1, "bob@example.com": 2}))
    assert_accepted(traces[0])
    assert b"bob@" not in encode_request(traces)


def test_a_cost_that_is_not_finite_never_reaches_the_wire(traces, monkeypatch):
    with pytest.raises(ValueError, match="finite"):
        returning([], cost=math.inf)
    monkeypatch.setattr(_health, "strict", False)
    with rt.trace("search"), rt.step("retrieve", cost=math.nan) as step:
        step.output(["a"])
    assert_accepted(traces[0])


ROWS = [("a", "text", 0.9), ("b", "text", 0.8), ("c", "text", 0.7)]
READERS = {
    "per item, by place": (ROWS, lambda row: (row[0], row[2])),
    "per item, rows as lists": ([list(row) for row in ROWS], lambda row: (row[0], row[2])),
    "per item, a slice": (ROWS, lambda row: row[::2]),
    "per item, by key": ([{"key": i, "s": s} for i, _, s in ROWS], lambda row: (row["key"], row["s"])),
    "per item, to a dict": (ROWS, lambda row: {"id": row[0], "score": row[2]}),
    "per list": (ROWS, lambda rows: [(row[0], row[2]) for row in rows]),
    "per list, lazily": (ROWS, lambda rows: ((row[0], row[2]) for row in rows)),
    "per list, to a mapping": (ROWS, lambda rows: {row[0]: row[2] for row in rows}),
    "first of a batch": ([[(i, s) for i, _, s in ROWS]], lambda batch: batch[0]),
    "first of a pair": (([(i, s) for i, _, s in ROWS], "ok"), lambda reply: reply[0]),
    "first of a pair, all tuples": ((tuple((i, s) for i, _, s in ROWS), "ok"), lambda reply: reply[0]),
    "per item, of rows that could pass": ([(i, s, text) for i, text, s in ROWS], lambda row: (row[0], row[1])),
}


@pytest.mark.parametrize(("value", "reader"), READERS.values(), ids=READERS)
def test_candidates_may_be_written_for_an_item_or_for_the_list(traces, value, reader):
    run(lambda query: returning(value, candidates=reader)(query))
    assert traces[0].ranking[:2] == (["a", "b", "c"], [0.9, 0.8, 0.7])


@pytest.mark.parametrize("rows", [ROWS, [list(row) for row in ROWS], [], iter(ROWS)], ids=range(4))
def test_candidates_may_pick_an_items_id(traces, rows):
    returned = list(run(lambda query: returning(rows, candidates=lambda row: row[0])(query)))
    assert traces[0].calls[0].output.ids == [row[0] for row in returned]


def test_a_vector_indexs_arrays_are_read_without_their_padding(traces):
    run(lambda query: returning((np.float32([[0.5, 0.25, -3e38]]), np.array([[7, 3, -1]])))(query))
    assert traces[0].ranking[:2] == (["7", "3"], [0.5, 0.25])


def test_an_unreadable_result_says_what_to_do(traces, caplog, monkeypatch):
    monkeypatch.setattr(_health, "_warned", set())
    run(lambda query: {"found": keywords(query)})
    assert "dict that search returned" in caplog.text and "candidates=" in caplog.text


def test_looking_for_a_score_loads_no_related_row(traces):
    loads = []

    class Chunk:
        id = 1
        document = property(lambda self: loads.append(self))

    run(lambda query: returning([Chunk()])(query))
    assert (traces[0].ranking.ids, loads) == (["1"], [])


class Question(pydantic.BaseModel):
    question: str


@dataclasses.dataclass(slots=True)
class Slotted:
    query: str


@pytest.mark.parametrize(
    "body", [Question(question="hi"), Slotted("hi"), {"q": "hi"}, namedtuple("Request", "query")("hi")], ids=range(4)
)
def test_the_query_is_found_in_a_request(traces, body):
    run(lambda tenant, request: [], "acme", body)
    assert traces[0].query == "hi"


def test_an_argument_named_like_a_query_is_preferred(traces):
    run(lambda tenant, user_query: [], "acme", "hi")
    assert traces[0].query == "hi"


def test_an_exception_cannot_quote_a_secret_argument(traces):
    settings(redactor=Redactor(rt.Redaction(errors=True)))
    inner = rt.operator("retrieve", name="inner")(lambda query, password: int(password))
    with pytest.raises(ValueError, match="opensesame"):
        run(lambda query: inner(query, "opensesame"))
    assert "[secret]" in traces[0].root.error
    assert b"opensesame" not in encode_request(traces)


@pytest.mark.parametrize(
    "value",
    [
        "PRIVATE is how the first hit begins",
        {"a": "PRIVATE is the whole of this document"},
        [{"title": "x", "passage": "PRIVATE is the whole of this document"}],
        {"examples": [{"text": "PRIVATE"}]},
        [("Authorization", "Basic PRIVATE")],
    ],
    ids=range(5),
)
def test_passages_and_headers_are_no_parameters(traces, value):
    run(lambda query: returning(hits("a"))(query, extra=value))
    assert not arguments(traces[0], "given")["extra"].faithful
    assert b"PRIVATE" not in encode_request(traces)


def test_a_step_may_be_given_one_list_and_any_name(traces):
    with rt.trace("C# docs\n", query="q"):
        found = keywords("q")
        with rt.step("filter", name="lang=C#", inputs=found) as step:
            step.output(found[:1])
        lazy = iter(found)
        with rt.step("select", inputs=lazy):
            assert list(lazy) == found
    assert edges(traces[0], "lang=C_") == [("same", "keywords")]
    assert_accepted(traces[0])


def test_steps_named_after_data_are_not_remembered_for_ever(traces, monkeypatch):
    monkeypatch.setattr(wiring, "_REMEMBERED", 10)
    monkeypatch.setattr(decorators, "_previous", {})
    for tenant in range(30):
        with rt.trace("search"), rt.step("retrieve", name=f"index-{tenant}", arguments={"client": object()}):
            pass
    assert len(decorators._previous) <= 10


class Index:
    depth = 2

    def __call__(self, query):
        return hits("a", "b", "c")[: self.depth]

    async def later(self, query):
        return self(query)


class Service:
    dense = rt.operator("retrieve", name="dense")(Index())
    fuse = rt.ops.rrf(k=1)


def test_a_decorated_object_keeps_its_attributes_and_takes_no_self(traces):
    service = copy.copy(Service())
    assert run(lambda query: service.fuse(service.dense(query)))[0]["id"] == "a"
    assert list(calls(traces[0])) == ["dense", "rrf"]
    dense = rt.operator("retrieve")(Index())
    dense.depth += 1
    assert len(dense("q")) == 3


def test_operators_that_are_no_plain_functions_can_be_pickled(traces):
    later = rt.operator("retrieve", rule=rt.rules.Prefix(None))(Index().later)
    later, dense, fuse = pickle.loads(pickle.dumps((later, Service.dense, Service.fuse)))
    assert inspect.iscoroutinefunction(later)

    async def search(query):
        return fuse(await later(query), dense(query))

    assert len(asyncio.run(run(search))) == 1
    assert edges(traces[0], "rrf") == [("same", "later"), ("same", "dense")]


def test_a_cache_can_still_be_cleared():
    cached = rt.operator("retrieve", name="cached")(functools.lru_cache(lambda query: ["a"]))
    cached("q")
    cached.cache_clear()
    assert cached.cache_info().currsize == 0


def test_a_class_is_refused():
    with pytest.raises(TypeError, match="__call__"):
        rt.operator("retrieve")(Index)


def test_a_stream_that_nobody_reads_still_ends_its_search(traces):
    run(lambda query: (hit for hit in keywords(query)))
    gc.collect()
    assert [(list(calls(trace)), trace.complete) for trace in traces] == [(["keywords"], False)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_worker_forked_during_a_search_records_its_own(traces):
    def work():
        run(keywords)
        raise SystemExit(len(traces))

    worker = multiprocessing.get_context("fork").Process(target=work)
    run(lambda query: worker.start())
    worker.join()
    assert worker.exitcode == 1
