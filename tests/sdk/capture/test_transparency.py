"""A traced program gives the values, types and side effects of the untraced one."""

import asyncio
import collections
import copy
import dataclasses
import functools
import importlib.util
import inspect
import itertools
import os
import pathlib
import pickle
import random
import re
import sqlite3
import subprocess
import sys
import tracemalloc
import types
from collections.abc import Mapping

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from sqlalchemy import ForeignKey, create_engine, event, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship

import ranktrace as rt
from ranktrace import _health
from tests.sdk.capture_support import calls, edges, hits, traces  # noqa: F401
from tests.support import require

# ruff: noqa: F811

effects = []


def noted(effect, value=None):
    effects.append(effect)
    return value


@dataclasses.dataclass
class Cached:
    id: str
    base: float

    @functools.cached_property
    def score(self):
        return self.base * 2


@dataclasses.dataclass
class Loading:
    id: str
    score = property(lambda self: noted("score", sqlite3.connect(":memory:").execute("select 1.0").fetchone()[0]))
    document = property(lambda self: noted("document"))


@dataclasses.dataclass
class Counting:
    key: str
    reads: int = 0

    @property
    def id(self):
        self.reads += 1
        return self.key


@dataclasses.dataclass
class Dynamic:
    id: str

    def __getattr__(self, name):
        raise AttributeError(noted(name, name))


class Fetching(Mapping):
    def __init__(self, key):
        self.key = key

    def __getitem__(self, name):
        return noted(name, {"id": self.key})[name]

    def __iter__(self):
        return noted("keys", iter(["id"]))

    def __len__(self):
        return noted("len", 1)


class Deferred:
    """Like Django's `request.user`, which loads itself when `isinstance` asks for its class."""

    __class__ = property(lambda self: noted("class", dict))

    def __getattr__(self, name):
        raise AttributeError(noted(name, name))


class Paged(list):
    def __iter__(self):
        return noted("page", super().__iter__())


class Query:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return noted("select", iter(self.items))


def generated(items):
    try:
        for item in items:
            yield noted("yield", item)
    finally:
        noted("finally")


def started(items):
    generator = generated([None, *items])
    next(generator)
    return generator


def cursor(items):
    return sqlite3.connect(":memory:").execute("select 'a', 2.0 union all select 'b', 1.0")


ITEMS = [
    lambda key: key,
    lambda key: (key, 0.5),
    lambda key: {"id": key, "score": 0.5},
    lambda key: collections.defaultdict(float, id=key),
    lambda key: Cached(key, 0.5),
    lambda key: Deferred(),
    *(Loading, Counting, Dynamic, Fetching),
]
HOLDERS = [
    *(list, list, tuple, collections.deque, iter, reversed, generated, started, Paged, Query, cursor, enumerate),
    lambda items: map(lambda item: noted("map", item), items),  # noqa: C417
    lambda items: filter(lambda item: noted("filter", True), items),
    lambda items: zip(items, itertools.count(1.0)),
    lambda items: itertools.islice(generated(items), 2),
    lambda items: itertools.chain(items, items),
    lambda items: itertools.tee(generated(items))[0],
    lambda items: {"hits": generated(items)},
    lambda items: {"hits": items, "answer": generated("ab")},
    lambda items: types.SimpleNamespace(hits=iter(items)),
    lambda items: (generated(items), 3),
]
READERS = [
    *(None, None, list),
    lambda rows: [(row[0], row[1]) for row in rows],
    lambda response: response["hits"],
    lambda response: list(response.get("hits")),
    lambda response: list(response.hits),
    lambda response: list(response[0]),
    lambda rows: rows.fetchall(),
]
ARGUMENTS = [Deferred, lambda: Fetching("a"), lambda: Paged("ab"), lambda: [Deferred()], lambda: generated("ab"), dict]


class Holder:
    def __init__(self, function):
        self.function = function

    def __call__(self, *args):
        return self.function(*args)

    def method(self, *args):
        return self.function(*args)


CALLABLES = [lambda function: function, Holder, lambda function: Holder(function).method, functools.partial]


def described(value):
    """What the application can see of a value, by using it up."""
    kind = type(value)
    if kind in (str, float, int):
        return value
    if kind in (dict, collections.defaultdict):
        return kind, {key: described(part) for key, part in value.items()}
    if kind is not Fetching and hasattr(kind, "__iter__"):
        return kind, [described(part) for part in value]
    return kind, described(vars(value))


def in_part(value):
    return type(value), [described(part) for part in itertools.islice(value, 1)] if hasattr(value, "__iter__") else None


def closed(value):
    return type(value), value.close() if inspect.isgenerator(value) else None, described(value)


def outcome(seed, operator, pipeline):
    pick = random.Random(seed).choice
    item, holder, argument, use = pick(ITEMS), pick(HOLDERS), pick(ARGUMENTS), pick([described, in_part, closed, type])
    readers = [None]
    if pick([True, False]) and holder is not Paged:
        # What a `candidates=` function asks of an object is the application's own doing. Using up an iterator is not.
        readers, item, argument = READERS, pick(ITEMS[:3]), pick(ARGUMENTS[-2:])
    make = pick(CALLABLES)(lambda query, extra: holder([item(key) for key in "abc"]))
    find = pick([operator("retrieve", name="find", candidates=pick(readers)), lambda function: function])(make)
    kind = pick(["filter", "fuse", "generate", "retrieve"])
    consume = operator(kind, name="consume", candidates=pick(readers))(lambda found, extra: noted(use(found), []))
    ends_early = pick([True, False])

    def search(query, extra):
        found = find(query, argument())
        if ends_early:
            return found
        consume(found, extra)
        noted(use(found))
        if hasattr(found, "__next__"):
            del found
        return noted("end", [])

    effects.clear()
    result = use(pipeline(name="search", candidates=pick(readers))(pick(CALLABLES)(search))("q", argument()))
    return result, list(effects)


def test_tracing_changes_no_value_type_or_side_effect(traces, monkeypatch):
    monkeypatch.setattr(_health, "strict", False)

    def untraced(*args, **options):
        return lambda function: function

    for seed in range(2000):
        assert outcome(seed, rt.operator, rt.pipeline) == outcome(seed, untraced, untraced), seed
    assert len(traces) == 2000
    assert sum(bool(call.output and call.output.ids) for trace in traces for call in trace.calls) > 100


def recorded(traces, value, **options):
    find = rt.operator("retrieve", name="find", **options)(lambda query: value)
    result = rt.pipeline(name="search")(lambda query: (find(query), [])[1])("q")
    assert result == []
    return traces[-1].calls[0].output


WEIGHT = 2


class Wrapped:
    __slots__ = ("_fields",)

    def __init__(self, **fields):
        self._fields = fields

    def __getattr__(self, name):
        try:
            return self._fields[name]
        except KeyError:
            raise AttributeError(name) from None


@dataclasses.dataclass
class Derived:
    inner: dict
    id = property(lambda self: f"{self.inner.get('name')}")
    score = property(lambda self: self.weighted() if self.inner else None)

    def weighted(self):
        return float(self.inner["points"]) * WEIGHT


@dataclasses.dataclass
class Located:
    path: pathlib.Path
    parts: dict
    id = property(lambda self: re.sub(r"\.txt$", "", os.path.basename(str(self.path))))
    score = property(lambda self: np.abs(sum(part for part in self.parts.values())))


@pytest.mark.parametrize(
    "item",
    [
        Cached("a", 0.5),
        Derived({"name": "a", "points": "0.5"}),
        Wrapped(id="a", score=1.0),
        Located(pathlib.Path("docs/a.txt"), {"title": 0.25, "body": 0.75}),
        pd.Series({"id": "a", "score": 1.0}),
        collections.ChainMap({"score": 1.0}, {"id": "a"}),
        collections.UserDict(id="a", score=1.0),
        types.MappingProxyType({"id": "a", "score": 1.0}),
    ],
    ids=lambda item: type(item).__name__,
)
def test_a_getter_that_only_reads_its_object_is_recorded(traces, item):
    assert recorded(traces, [item])[:2] == (["a"], [1.0])


def test_a_getter_with_effects_is_unknown_and_no_other_field_takes_its_place(traces, caplog, monkeypatch):
    monkeypatch.setattr(_health, "_warned", set())
    loading, counting = Loading("a"), Counting("a")
    loading.distance, counting.doc_id = 0.1, "b"
    assert recorded(traces, [loading])[:2] == (["a"], None)
    assert recorded(traces, [counting]) is None
    assert "Loading.score" in caplog.text and "Counting.id" in caplog.text
    assert recorded(traces, [counting], candidates=lambda hit: hit.id).ids == ["a"]


def test_a_candidates_function_fills_no_cache(traces):
    found = [Cached("a", 0.5)]
    assert recorded(traces, {"hits": found}, candidates=lambda r: [(h.id, h.score) for h in r["hits"]]).scores == [1.0]
    assert vars(found[0]) == {"id": "a", "base": 0.5}


def test_ready_operators_use_candidates_as_the_application_would():
    assert [hit.key for hit in rt.ops.dedupe()([Counting("a"), Counting("a"), Counting("b")])] == ["a", "b"]


class Base(DeclarativeBase):
    pass


class Page(Base):
    __tablename__ = "pages"
    id: Mapped[int] = mapped_column(primary_key=True)


class Chunk(Base):
    __tablename__ = "chunks"
    id: Mapped[int] = mapped_column(primary_key=True)
    score: Mapped[float] = mapped_column(deferred=True)
    page: Mapped[int] = mapped_column(ForeignKey(Page.id))
    document: Mapped[Page] = relationship()


def test_rows_of_an_orm_cost_no_further_select(traces):
    engine, statements = create_engine("sqlite://"), []
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        session.add_all([Chunk(id=n, score=n / 2, document=Page(id=n)) for n in (1, 2)])
        session.commit()
    event.listen(engine, "before_cursor_execute", lambda *args: statements.append(args[2]))
    with Session(engine) as session:
        assert recorded(traces, session.scalars(select(Chunk)).all())[:2] == (["1", "2"], None)
        columns = select(Chunk.id, Chunk.score)
        assert recorded(traces, session.execute(columns).all())[:2] == (["1", "2"], [0.5, 1.0])
        assert recorded(traces, session.execute(columns).mappings().all())[:2] == (["1", "2"], [0.5, 1.0])
        assert recorded(traces, session.query(Chunk), candidates=lambda rows: [row.id for row in rows]) is None
    assert len(statements) == 3


def test_hits_beside_a_stream_are_read(traces):
    response = types.SimpleNamespace(hits=hits("a"), tokens=generated("ab"))
    assert recorded(traces, response, candidates=lambda response: response.hits).ids == ["a"]
    assert list(response.tokens) == ["a", "b"]


@pytest.mark.parametrize("lazy", [iter, lambda found: map(dict, found), lambda found: (hit for hit in found)])
def test_iterators_are_followed_from_operator_to_operator(traces, lazy):
    find = rt.operator("retrieve", name="find")(lambda query: lazy(hits("a", "b")))
    keep = rt.operator("filter", name="keep")(lambda found: list(found)[:1])
    rt.pipeline(name="search")(lambda query: keep(find(query)))("q")
    assert (calls(traces[0])["keep"].received[0].ids, edges(traces[0], "keep")[0][1:]) == (["a", "b"], ("find",))
    assert traces[0].complete


def test_an_async_generator_argument_stays_one_and_is_closed_once(traces):
    async def source():
        try:
            for key in "abc":
                yield key
        finally:
            await asyncio.sleep(0)
            noted("finally")

    @rt.operator("select")
    async def first(found):
        assert inspect.isasyncgen(found)
        return [await anext(found)]

    @rt.pipeline
    async def search(query):
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: noted(context))
        kept.extend([found := source(), traced := rt.operator("retrieve")(source)()])
        return [*await first(found), await anext(found), await anext(traced)]

    kept = []
    effects.clear()
    assert asyncio.run(search("q")) == ["a", "b", "a"]
    assert effects == ["finally", "finally"]


def test_a_frozen_exception_passes_through_a_block(traces):
    @dataclasses.dataclass(frozen=True)
    class Refused(Exception):
        code: int

    with pytest.raises(Refused), rt.trace("search"), rt.step("retrieve"):
        raise Refused(403)
    assert traces[0].root.error == "Refused"


CORPORA = {
    "list": lambda n: [{"id": f"d{at}", "score": 1.0} for at in range(n)],
    "tuple of ids": lambda n: tuple(f"d{at}" for at in range(n)),
    "frame": lambda n: pd.DataFrame({"id": [f"d{at}" for at in range(n)], "text": "x"}),
    "array": np.arange,
    "scores by id": lambda n: dict.fromkeys(map(str, range(n)), 1.0),
    "keys": lambda n: dict.fromkeys(map(str, range(n))).keys(),
    "shards": lambda n: {name: [f"{name}{at}" for at in range(n // 2)] for name in "ab"},
    "tokens": lambda n: [["some", "words", "here"]] * n,
}


@pytest.mark.parametrize("kind", ["retrieve", "filter", "rerank", "fuse", "generate"])
@pytest.mark.parametrize("corpus", CORPORA.values(), ids=CORPORA)
def test_the_memory_that_a_search_takes_does_not_grow_with_a_corpus_argument(traces, kind, corpus):
    corpus, find = corpus(50_000), rt.operator(kind, name="find")(lambda query, corpus: hits("a"))
    search = rt.pipeline(name="search")(lambda query, corpus: find(query, corpus))
    search("q", corpus)
    tracemalloc.start()
    try:
        search("q", corpus)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


def test_an_input_too_long_to_read_is_unknown_unless_it_is_named(traces):
    for options in ({}, {"inputs": ["found"]}):
        top = rt.operator("select", name="top", **options)(lambda found: found[:1])
        rt.pipeline(name="search")(lambda query, top=top: top(list(range(3000))))("q")
    assert [trace.complete for trace in traces] == [False, True]


@dataclasses.dataclass
class Engine:
    depth: int = 2
    ids: list = dataclasses.field(default_factory=lambda: ["a", "b", "c"])

    def __call__(self, query):
        return self.ids[: self.depth]

    def search(self, query):
        return self(query)

    def tuned(self, depth):
        self.depth = depth
        return self

    def __len__(self):
        return len(self.ids)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.depth = 0


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_traced_object_is_still_that_object(traces, clone):
    engine = Engine()
    search = rt.pipeline(engine)
    assert isinstance(search, Engine)
    assert (len(search), search.depth, search, dataclasses.asdict(search)) == (3, 2, engine, vars(engine))
    with clone(search).tuned(1) as other:
        assert (other("q"), search("q")) == (["a"], ["a", "b"])
    search.depth = 3
    assert (engine.depth, other.depth, len(traces)) == (3, 0, 2)
    assert not hasattr(search, "__iter__")


def test_a_traced_method_stays_bound(traces):
    engine = Engine()
    engine.search = rt.pipeline(engine.search)
    service = type("Service", (), {"search": engine.search})()
    assert service.search("q") == pickle.loads(pickle.dumps(engine.search))("q") == ["a", "b"]
    assert copy.deepcopy(engine).tuned(1).search("q") == ["a"]
    assert (engine.search.__self__, list(inspect.signature(engine.search).parameters)) == (engine, ["query"])
    assert [trace.pipeline for trace in traces] == ["search"] * 3


@rt.pipeline
@functools.cache
def remembered(query):
    return [query]


def test_a_cached_function_binds_and_pickles_as_before(traces):
    class Service:
        search = rt.pipeline(functools.lru_cache(lambda self, query: [query]))

    assert (Service().search("a"), Service.search.cache_info().misses) == (["a"], 1)
    assert pickle.loads(pickle.dumps(remembered)) is remembered


def test_a_function_that_has_run_can_be_sent_to_another_process(traces):
    find = rt.operator("retrieve", name="find")(lambda query, index: ["a"])
    index = Engine()
    rt.pipeline(name="search")(lambda query: find(query, index))("q")
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)('q', None))"
    done = subprocess.run([sys.executable, "-c", code], input=cloudpickle.dumps(find), capture_output=True)
    assert done.stdout.strip() == b"['a']", done.stderr


def test_a_traced_module_stays_a_part_of_its_model(traces):
    require(importlib.util.find_spec("torch"), "needs the dense extra")
    import torch

    def model(wrap):
        parent = torch.nn.Module()
        parent.rerank = wrap(torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(2, 1))).to("cpu")
        return parent.eval()

    plain, traced = model(lambda module: module), model(rt.operator("route", name="rerank"))
    traced.load_state_dict(plain.state_dict())
    given = torch.ones(2)
    rt.pipeline(name="search")(lambda query: effects.append(copy.deepcopy(traced).rerank(given)))("q")
    assert (effects[-1], repr(traced), len(traced.rerank)) == (plain.rerank(given), repr(plain), 2)
    assert (len(list(traced.parameters())), list(calls(traces[0]))) == (2, ["rerank"])


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_an_annotation_that_exists_only_for_type_checkers_is_not_evaluated():
    names = {}
    exec("def find(query: OnlyUnderTypeChecking) -> Neither: return ['a']", names)
    assert rt.pipeline(rt.operator("retrieve")(names["find"]))("q") == ["a"]
