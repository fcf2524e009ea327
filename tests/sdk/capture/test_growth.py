"""The caller's work grows in step with the size of a search. It is counted in lines of Python, so no clock is read."""

import contextlib
import hashlib
from functools import partial

import pytest

import ranktrace as rt
from ranktrace._capture import copies
from ranktrace._redaction import Redactor
from tests.sdk.capture_support import hits, settings, traces  # noqa: F401
from tests.work import lines_run

# ruff: noqa: F811


def found(query):
    digest = int(hashlib.sha256(query.encode()).hexdigest()[:8], 16)
    return [
        {"id": f"{query}-{n}", "score": digest / (n + 1.37) ** 2, "text": f"about {query} part {n}"} for n in range(4)
    ]


find = rt.operator("retrieve", name="find")(found)
find_ids = rt.operator("retrieve", name="find_ids")(lambda query: hits(f"{query}-a", f"{query}-b", f"{query}-c"))
nothing = rt.operator("retrieve", name="nothing")(lambda query: [])
same = rt.operator("retrieve", name="same")(lambda query: hits("a", "b", "c"))
lookup = rt.operator("retrieve", name="lookup")(lambda ids: hits(*ids))
rewrite = rt.operator("rewrite", name="rewrite")(lambda query: query + "x")
split = rt.operator("rewrite", name="split")(lambda query, count: [f"{query}{n}" for n in range(count)])
keep = rt.operator("filter", name="keep")(lambda hits, **options: hits[:2])
fuse = rt.operator("fuse", name="fuse")(lambda lanes: [lane[0] for lane in lanes])
by_score = rt.operator("rerank", name="by_score")(lambda query, texts: [0.3 + len(text) for text in texts])
by_index = rt.operator("rerank", name="by_index")(lambda hits: [{"index": n, "score": n + 0.5} for n in (2, 1, 0)])
by_place = rt.operator("rerank", name="by_place")(lambda hits: [2, 1])
answer = rt.operator("generate", name="answer")(lambda query, hits=None: "an answer")
lane = rt.operator("retrieve", name="lane")(lambda query: keep(find(query)[:3]))
same_lane = rt.operator("retrieve", name="same_lane")(lambda query: keep(list(same(query))))


@rt.operator("retrieve")
def stream(query):
    yield from found(query)


@rt.operator("retrieve")
def broken(query, api_key):
    raise TimeoutError("no answer")


@rt.operator("filter")
def descend(first, depth):
    return keep(first[:3]) if depth == 0 else descend(first, depth - 1)[:2]


def fail(query):
    with contextlib.suppress(TimeoutError):
        broken(query, "the same key")
    return find(query)


def placed(query):
    listed = find(query)
    return keep([listed[place] for place in by_place(listed)])


def each(turn):
    return lambda query, size: [turn(f"{query}{n}") for n in range(size)][-1]


SEARCHES = {
    "slices": each(lambda query: keep(find(rewrite(query))[:3])),
    "copies": each(lambda query: keep(list(find(query)))),
    "empty lists": each(lambda query: keep(nothing(query))),
    "equal lists": each(lambda query: keep(same(query))),
    "equal lists in lanes": each(same_lane),
    "lanes": each(lane),
    "streams": each(lambda query: keep(list(stream(query)))),
    "lookups": each(lambda query: lookup([hit["id"] for hit in find(query)])),
    "failures": each(fail),
    "scored texts": each(lambda query: [by_score(query, [hit["text"] for hit in find(query)]), keep(find(query))][1]),
    "indexes": each(lambda query: [keep(by_index(find(query))[:2]), keep(find(query)[:3])][1]),
    "places": each(placed),
    "lists from nowhere": each(lambda query: keep(found(query))),
    "unused lists": each(lambda query: [find_ids(query), keep(found(query + "z"))][1]),
    "answers": each(lambda query: answer(query, find(query)[:2])),
    "hops": lambda query, size: answer(str(each(find_ids)(query, size))),
    "only texts": lambda query, size: find(each(lambda query: rewrite(f"{query} and more"))(query, size)),
    "subqueries": lambda query, size: fuse([find(each) for each in split(query, size)]),
    "many inputs": lambda query, size: fuse([find(f"{query}{n}")[:3] for n in range(size)]),
    "many arguments": lambda query, size: keep(find(query), **{rewrite(f"a{n}"): f"a{n}x" for n in range(size)}),
    "deep nesting": lambda query, size: descend(find(query), size),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_each_further_call_costs_the_same(traces, name, monkeypatch):
    # Lanes' copies are compared in only some of a process's searches. Here it must be all, or the counts would vary.
    monkeypatch.setattr(copies, "_EVERY", 1)
    search = rt.pipeline(SEARCHES[name], name="search")
    search("q", 90)
    small, middle, large = (lines_run(partial(search, "q", size))[0] for size in (10, 50, 90))
    assert traces[-1].whole and len(traces[-1].calls) > 89
    assert large - middle < 1.05 * (middle - small)


def test_each_further_argument_of_the_pipeline_costs_the_same(traces):
    search = rt.pipeline(lambda query, **options: keep(find(query), **options), name="search")
    options = [{f"option{n}": n for n in range(size)} for size in (90, 10, 50, 90)]
    _, small, middle, large = (lines_run(partial(search, "q", **each))[0] for each in options)
    assert large - middle < 1.05 * (middle - small)


def test_a_search_hashes_each_id_once_and_the_next_remembers_none(traces):
    hashed = []

    class Noting:
        def copy(self):
            hashed.append(plain.copy())
            return hashed[-1]

    redactor = Redactor(rt.Redaction(id_key="key"))
    plain, redactor._hasher = redactor._hasher, Noting()
    settings(redactor=redactor)
    search = rt.pipeline(lambda query: keep(fuse([same(query)[:2], same(query)])), name="search")
    for count in (3, 6):
        search("q")
        assert len(hashed) == count
    key = hashlib.blake2b(b"key").digest()
    expected = ["hash:" + hashlib.blake2b(id, digest_size=10, key=key).hexdigest() for id in (b"a", b"b", b"c")]
    assert traces[-1].calls[0].output.ids == expected
    assert traces[-1].calls[2].received[0].ids == expected[:2]


def test_every_failure_withholds_the_secrets_of_all_calls_before_it(traces):
    settings(redactor=Redactor(rt.Redaction(errors=True)))
    sign_in = rt.operator("retrieve", name="sign_in")(lambda query, api_key: [])

    @rt.operator("retrieve")
    def refused(query):
        raise PermissionError("neither plum nor quince")

    @rt.pipeline
    def search(query):
        for key in ("plum", "quince"):
            sign_in(query, key)
            with contextlib.suppress(PermissionError):
                refused(query)

    search("q")
    assert [call.error for call in traces[0].calls if call.error] == [
        "PermissionError: neither [secret] nor quince",
        "PermissionError: neither [secret] nor [secret]",
    ]
