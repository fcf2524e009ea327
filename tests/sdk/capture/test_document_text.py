"""Documents' text is recorded only on request, by whatever way it might come."""

import contextlib
import errno

import pytest

import ranktrace as rt
from ranktrace._redaction import Redactor
from ranktrace._session import Session
from tests.sdk.capture_support import arguments, calls, settings, traces  # noqa: F401

# ruff: noqa: F811

TEXTS = {
    "English": ("The Leeds office closes on the third of March", "Leeds"),
    "Chinese": ("董事会纪要：利兹办事处将于三月三日裁员，名单请勿外传，切记切记。", "利兹"),  # noqa: RUF001
    "Japanese": ("取締役会議事録：大阪支社は三月三日に閉鎖される予定です。", "大阪"),  # noqa: RUF001
    "lines": ("The\nLeeds\noffice\ncloses\non\nthe\nthird\nof\nMarch", "Leeds"),
}


def operator(kind, function):
    return rt.operator(kind, name=kind)(function)


def fail(error):
    raise error


ROUTES = {
    "a rewrite given the hits": lambda q, hits: operator("rewrite", lambda q, hits: q + hits[0]["text"])(q, hits),
    "a rewrite given a text": lambda q, hits: operator("rewrite", lambda q, text: [q, text])(q, hits[0]["text"]),
    "a rewrite that closes over them": lambda q, hits: operator("rewrite", lambda q: hits[0]["text"])(q),
    "a route's reason": lambda q, hits: operator("route", lambda hits: f"yes: {hits[0]['text']}")(hits),
    "a second hop": lambda q, hits: operator("retrieve", lambda query: [])(f"{q} {hits[0]['text']}"),
    "an argument": lambda q, hits: operator("retrieve", lambda like: [])(hits[0]["text"]),
    "a list of texts": lambda q, hits: operator("retrieve", lambda like: [])({"texts": [hits[0]["text"]]}),
    "a prompt": lambda q, hits: operator("generate", lambda prompt: "ok")(f"{q}\n{hits[0]['text']}"),
    "a library's error": lambda q, hits: operator("rerank", lambda hits: int(hits[0]["text"]))(hits),
    "an error of its own": lambda q, hits: fail(ValueError(f"cannot score {hits[0]}")),
    "an error of the system's": lambda q, hits: fail(OSError(errno.ENOENT, hits[0]["text"], hits[0]["text"])),
}
ONLY_IN_EVALUATIONS = {
    "an answer": lambda q, hits: operator("generate", lambda hits: hits[0]["text"])(hits),
    "a streamed answer": lambda q, hits: list(operator("generate", lambda hits: (c for c in hits[0]["text"]))(hits)),
}


def pipeline(route, text):
    find = rt.operator("retrieve", name="find")(lambda query: [{"id": "d", "text": text}])
    return lambda query: route(query, find(query)) and []


def serve(search, query="when does it close"):
    with contextlib.suppress(ValueError, OSError):
        return rt.pipeline(name="search")(search)(query)


@pytest.mark.parametrize(("text", "word"), [*TEXTS.values(), ("Leeds closes soon", "Leeds")], ids=[*TEXTS, "short"])
@pytest.mark.parametrize("route", (ROUTES | ONLY_IN_EVALUATIONS).values(), ids=ROUTES | ONLY_IN_EVALUATIONS)
def test_production_records_none(traces, route, text, word):
    serve(pipeline(route, text))
    assert traces[0].calls and word not in repr(traces)


@pytest.mark.parametrize(("text", "word"), TEXTS.values(), ids=TEXTS)
def test_an_evaluation_records_only_the_answer(text, word):
    with Session() as session:
        for name, route in (ROUTES | ONLY_IN_EVALUATIONS).items():
            trace = session.record(pipeline(route, text), ["q"], {}, query="q")
            assert (word in repr(trace)) == (name in ONLY_IN_EVALUATIONS), name


@pytest.mark.parametrize(
    ("option", "route"),
    [
        ("answers", ONLY_IN_EVALUATIONS["an answer"]),
        ("answers", ROUTES["a rewrite given the hits"]),
        ("answers", ROUTES["a second hop"]),
        ("errors", ROUTES["a library's error"]),
    ],
)
def test_each_is_recorded_on_request(traces, option, route):
    settings(redactor=Redactor(rt.Redaction(**{option: True})))
    serve(pipeline(route, TEXTS["English"][0]))
    assert "Leeds" in repr(traces)


def test_tokens_that_a_pipeline_streams_are_no_ids(traces):
    list(serve(lambda query: (token for token in ("The", " Leeds", " office"))))
    assert traces[0].ranking is None and "Leeds" not in repr(traces)


def test_what_is_made_of_the_query_is_kept(traces):
    first, second = (rt.operator("retrieve", name=name)(lambda query, mode="": ["d"]) for name in ("first", "second"))
    expand = operator("rewrite", lambda query: query + " or shut down for good, and at what hour")
    serve(lambda query: first(query) + second(query.upper(), "exact") + second(expand(query)))
    assert [each.value for each in arguments(traces[0], "second").values()] == ['"WHEN DOES IT CLOSE"', '"exact"']
    assert calls(traces[0])["rewrite"].text.endswith("at what hour")


def plain(detail):
    raise ValueError("the index is down")


def formatted(detail):
    raise ValueError(f"the index answered {503} with {detail}")


def with_percent(detail):
    raise ValueError("cannot score %s" % detail)  # noqa: UP031


def refused(detail):
    raise OSError(errno.ECONNREFUSED, detail)


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        (plain, "ValueError: the index is down"),
        (formatted, "ValueError: the index answered 503…"),
        (with_percent, "ValueError: cannot score …"),
        (refused, f"ConnectionRefusedError: [Errno {errno.ECONNREFUSED}] Connection refused"),
        (int, "ValueError"),
    ],
)
def test_an_error_keeps_the_words_that_its_code_has(traces, search, expected):
    serve(search)
    assert traces[0].root.error == expected


def test_an_error_that_cannot_say_what_it_is_has_its_type(traces):
    class Unprintable(ValueError):
        def __str__(self):
            raise RuntimeError

    settings(redactor=Redactor(rt.Redaction(errors=True)))
    serve(lambda query: fail(Unprintable()))
    assert traces[0].root.error == "Unprintable"
