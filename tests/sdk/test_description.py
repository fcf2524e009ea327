"""What is read from a pipeline's source, and what must not be."""

import asyncio
import contextlib
import functools
import gc
import itertools
import json
import logging
import random
import runpy
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import ranktrace as rt
from ranktrace._description import Cut, Each, Joined, OneOf, Output, State, Step, Unless, from_json
from ranktrace.internal import Session
from ranktrace_collector import Selection, open_store
from tests.sdk.delivery_support import fresh_sdk  # noqa: F401

A, B = Output("a"), Output("b")
WIDTH = 2
a, b = (rt.operator("retrieve", name=name)(lambda query, name=name: [f"{name}1", f"{name}2"]) for name in "ab")


def described(function):
    with Session() as session:
        return session.record(function, ["q"], {}, query="q").root.wiring.code


def body(function):
    [found] = from_json(described(function)).bodies
    return found


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        logging.debug("%d hits: %s", len(result), result[:3])
        return result

    return wrapper


def report(hits):
    print(len(hits), [hit for hit in hits if hit])


def reported(query):
    report(hits := a(query))
    return hits


async def gathered(query):
    one, other = await asyncio.gather(asyncio.to_thread(a, query), asyncio.to_thread(b, query))
    return [*one, *other]


def pooled(query):
    with ThreadPoolExecutor() as pool:
        return [hit for future in [pool.submit(lane, query) for lane in (a, b)] for hit in future.result()]


def extended_under_another_name(query):
    hits = same = a(query)
    same.extend(b(query))
    return hits


def for_each_word(query):
    hits = []
    for word in query.split():
        hits += a(word)
    return hits


def unless_it_fails(query):
    hits = a(query)
    with contextlib.suppress(TimeoutError):
        hits = b(query)
    return hits


@pytest.mark.parametrize(
    ("function", "result"),
    [
        (lambda query, k=3: a(query)[:k], Cut(A, None, "k")),
        (logged(lambda query: list(a(query))[1 : WIDTH + 1]), Cut(A, 1, 3)),
        (reported, A),
        (gathered, Joined((A, B))),
        (pooled, Joined((A, B))),
        (extended_under_another_name, Joined((A, B))),
        (for_each_word, Joined((Each(A),))),
        (unless_it_fails, OneOf((B, Unless("b", A)))),
    ],
)
def test_plain_code(function, result):
    found = body(function)
    assert (found.result, found.branches, found.escapes) == (result, (), ())


def cut_while_returning(query):
    hits = a(query)
    try:
        return hits
    finally:
        del hits[5:]


class Holder:
    hits = property(lambda self: self._hits, lambda self, hits: setattr(self, "_hits", hits[:5]))
    extra = ()

    def through_a_setter(self, query):
        self.hits = a(query)
        return self.hits

    def left_for_the_next_search(self, query):
        hits = a(query)
        earlier, self.extra = self.extra, hits[5:]
        return hits if earlier == () else []


def read_twice(query):
    hits = itertools.chain(a(query), b(query))
    logging.debug(list(hits))
    return list(hits)


def logged_with_its_longest(query):
    logging.debug(max(len(hit) for hit in a(query)))
    return b(query)


SEEN = set()
unseen = rt.ops.keep(lambda hit: hit not in SEEN, name="unseen")


def through_a_predicate_s_global(query):
    SEEN.update(a(query))
    return unseen(b(query))


@pytest.mark.parametrize(
    "function",
    [
        *(cut_while_returning, Holder().through_a_setter, Holder().left_for_the_next_search),
        *(read_twice, logged_with_its_longest, through_a_predicate_s_global),
    ],
)
def test_code_that_only_looks_plain(function):
    found = body(function)
    flows = [found.result, *(flow for callee in found.callees for _, flow in callee.given)]
    assert found.branches or found.escapes or any(isinstance(each, Step) for flow in flows for each in flow.walk())


def test_a_setting_that_differs_from_search_to_search():
    settings = types.SimpleNamespace(size=5)

    def search(query):
        return a(query)[: settings.size]

    def choosing(query):
        settings.size = len(query)
        return search(query)

    with Session() as session:
        for settings.size in (5, 9, 9, 9, 9, 9, 9, 9, 9, 4):
            code = session.record(search, ["q"], {}, query="q").root.wiring.code
            assert from_json(code).bodies[0].result == Cut(A, None, settings.size)
    assert body(choosing).result == Cut(A, None, "?")


def test_a_fallback_that_was_not_taken():
    found = body(lambda query: a(query) or b(query))
    assert [(branch.source, branch.on, branch.bound) for branch in found.branches] == [(A, "length", 1)]


def test_a_change_in_place_through_a_container():
    def search(query):
        hits = a(query)
        by_query = {query.lower(): hits}
        by_query[query.lower()].reverse()
        return hits

    assert any(isinstance(each, Step) for each in body(search).result.walk())


def test_state_that_one_operator_leaves_for_another():
    class Search:
        @rt.operator("retrieve")
        def first(self, query):
            self.seen = ["x"]
            return self.seen

        @rt.operator("retrieve")
        def second(self, query):
            return [id for id in "xy" if id not in self.seen]

        def __call__(self, query):
            return self.first(query) + self.second(query)

    [(_, flow)] = body(Search()).callees[1].given
    assert State("first") in flow.walk()


def test_a_call_that_the_reader_did_not_foresee_voids_the_description():
    assert from_json(described(lambda query: globals()["a"](query))).bodies == ()


def test_a_file_that_was_edited_since_it_ran_is_not_read(tmp_path):
    (path := tmp_path / "app.py").write_text("def search(query):\n    return a(query)[:1]\n")
    search = runpy.run_path(str(path), {"a": a})["search"]
    path.write_text("def search(query):\n    return a(query)[:22]\n")
    assert from_json(described(search)).bodies == ()


def test_an_installed_application_is_read(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (path := tmp_path / "site-packages" / "shop.py").write_text(
        "def find(query):\n    return a(query)\n@pipeline\ndef search(query):\n    return find(query)[:1]\n"
    )
    exec(compile(path.read_text(), str(path), "exec"), module := {"__name__": "shop", "a": a, "pipeline": rt.pipeline})
    assert body(module["search"]).result == Cut(A, None, 1)


def test_reading_runs_none_of_the_application_s_code():
    runs = []

    class Settings:
        @property
        def size(self):
            runs.append("size")
            return 1

        def __getattr__(self, name):
            runs.append(name)
            return 2

    settings = Settings()
    found = body(lambda query: a(query)[: settings.size][: settings.other])
    assert (runs, found.result) == (["size", "other"], Cut(Cut(A, None, "?"), None, "?"))


def test_production_traces_are_described_without_their_text_and_keep_nothing_alive():
    class Search:
        key = "hunter2"

        @rt.pipeline
        def search(self, query):
            return a(query + self.key + "a private remark")[:1]

    rt.configure("shop")
    (search := Search()).search("q")
    watched = weakref.ref(search)
    del search
    gc.collect()
    assert watched() is None and rt.flush()
    with open_store(None) as store:
        [[trace]] = store.traces(Selection())
    code = trace.root.wiring.code
    assert from_json(code).bodies[0].result == Cut(A, None, 1)
    assert "hunter2" not in code and "remark" not in code


def test_a_damaged_description_is_none_or_whole():
    text, draw = described(unless_it_fails), random.Random(0)
    assert from_json(json.dumps({"Description": [1, [[]], []]})) is from_json("[" * 10_000) is None
    for _ in range(500):
        at = draw.randrange(len(text))
        found = from_json(text[:at] + draw.choice(['"', "1", "[", "]", "null", "{}", ""]) + text[at + 1 :])
        assert found is None or from_json(found.to_json()) == found
