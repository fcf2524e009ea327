"""What is recorded of plain functions and blocks: lists, edges and arguments."""

import functools
import gc
import inspect
import random
import weakref

import numpy as np
import pytest
from opentelemetry import trace as otel
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import ranktrace as rt
from ranktrace import _health
from ranktrace._redaction import Redactor
from tests.sdk.capture_support import arguments, calls, edges, hits, lane, settings, traces  # noqa: F401

# ruff: noqa: F811

left, right = lane("left", "a", "b", "c"), lane("right", "c", "d")


@rt.operator("fuse")
def merge(*lanes, weights=None):
    return [hit for each in lanes for hit in each]


@rt.operator("select")
def top(found, k=2):
    return found[:k]


def run(body, query="q"):
    return rt.pipeline(name="search")(body)(query)


def test_a_search_is_one_trace_with_its_edges(traces):
    assert run(lambda query: top(merge(left(query), right(query)))) == hits("a", "b")
    (trace,) = traces
    assert (trace.pipeline, trace.query, trace.complete, trace.ranking.ids) == ("search", "q", True, ["a", "b"])
    assert list(calls(trace)) == ["left", "right", "merge", "top"]
    assert edges(trace, "merge") == [("same", "left"), ("same", "right")]
    assert (edges(trace, "top"), edges(trace)) == ([("same", "merge")], [("same", "top")])
    assert calls(trace)["merge"].output.ids == ["a", "b", "c", "c", "d"]


def test_scores_overwritten_in_place_are_recorded_as_they_were(traces):
    @rt.operator("rerank")
    def rerank(found):
        for hit in found:
            hit["score"] = 0.9
        found.reverse()
        return found

    run(lambda query: rerank(right(query)))
    call = calls(traces[0])["rerank"]
    assert call.received[0][:2] == calls(traces[0])["right"].output[:2] == (["c", "d"], [1.0, 0.5])
    assert call.output[:2] == (["d", "c"], [0.9, 0.9])


@pytest.mark.parametrize(
    ("glue", "edge"),
    [
        (lambda found: found, ("same", "left")),
        (lambda found: found[:20], ("copy", "left")),
        (lambda found: [hit["id"] for hit in found], ("rescored", "left")),
        (lambda found: [{**hit, "score": 7} for hit in found], ("rescored", "left")),
        (lambda found: found[:2], ("untraced",)),
        (lambda found: found.reverse() or found, ("untraced",)),
        (lambda found: [object() for _ in found], ("unreadable",)),
    ],
)
def test_code_between_operators_shows_in_the_edge(traces, glue, edge):
    run(lambda query: top(glue(left(query))))
    assert edges(traces[0], "top") == [edge]


@pytest.mark.parametrize("ids", [("a", "b"), ()])
def test_equal_lanes_are_told_apart_or_marked_ambiguous(traces, ids):
    one, two = lane("one", *ids), lane("two", *ids)

    def search(query):
        first, second = one(query), two(query)
        return top(list(first)) + merge(second, first)

    run(search)
    assert edges(traces[0], "merge") == [("same", "two"), ("same", "one")]
    assert edges(traces[0], "top") == [("copy", "one", "two")]


@pytest.mark.parametrize("pack", [list, tuple, lambda lanes: dict(zip("xy", lanes, strict=True))])
def test_lanes_may_come_in_one_argument(traces, pack):
    fuse = rt.operator("fuse", name="fuse")(lambda lanes: [])
    run(lambda query: fuse(pack([left(query), right(query)[:1]])))
    assert edges(traces[0], "fuse") == [("same", "left"), ("untraced",)]


def test_lanes_passed_by_keyword_follow_the_signature(traces):
    fuse = rt.operator("fuse", name="fuse")(lambda first, second: first + second)
    run(lambda query: fuse(second=right(query), first=left(query)))
    assert edges(traces[0], "fuse") == [("same", "left"), ("same", "right")]


def test_lists_that_are_parameters_are_no_inputs(traces):
    corpus = hits(*"abcdefgh")
    acl = rt.operator("filter", name="acl")(lambda allowed, found, corpus: [h for h in found if h["id"] in allowed])
    again = rt.operator("retrieve", name="again")(lambda query, corpus, vector: corpus[:1])

    def search(query):
        fused = merge(left(query), again(query, corpus, [0.1, 0.2]), weights=[1, 0])
        return acl(["a", "z"], fused[:3], corpus)

    run(search)
    assert [len(call.received) for call in traces[0].calls] == [0, 0, 2, 1]
    assert calls(traces[0])["acl"].received[0].ids == ["a", "b", "c"]
    assert arguments(traces[0], "merge")["weights"].value == "[1,0]"


def test_inputs_can_be_named(traces):
    unseen = rt.operator("filter", name="unseen", inputs=["found"])(lambda found, seen: found[:2])
    run(lambda query: unseen(left(query), right(query)))
    assert edges(traces[0], "unseen") == [("same", "left")]


def test_a_second_call_and_a_nested_call_are_told_apart(traces):
    @rt.operator("retrieve")
    def hybrid(query):
        return top(merge(left(query), right(query)), 4)

    run(lambda query: top(hybrid(query)))
    (trace,) = traces
    assert list(calls(trace)) == ["left", "right", "merge", "top", "hybrid", "top#2"]
    assert [call.wiring.parent for call in trace.calls] == [4, 4, 4, 4, -1, -1]
    assert (edges(trace, "top#2"), trace.calls[4].wiring.result.sources) == ([("same", "hybrid")], (3,))
    assert trace.calls[0].parent_span_id == trace.calls[4].span_id


def test_a_custom_shape_is_read_by_its_function_wherever_it_goes(traces):
    @rt.operator("retrieve", candidates=lambda reply: [(row["key"], row["points"]) for row in reply["rows"]])
    def remote(query):
        return {"rows": [{"key": "a", "points": 2}, {"key": "b", "points": 1}]}

    @rt.operator("filter", candidates=lambda rows: [row["key"] for row in rows])
    def unwrap(reply):
        return reply["rows"]

    @rt.pipeline(candidates=lambda response: [row["key"] for row in response["results"]])
    def search(query):
        return {"results": unwrap(remote(query))[:1]}

    search("q")
    assert calls(traces[0])["remote"].output[:2] == (["a", "b"], [2.0, 1.0])
    assert (edges(traces[0], "unwrap"), traces[0].ranking.ids) == ([("same", "remote")], ["a"])


def test_each_argument_says_where_it_came_from(traces):
    rewrite = rt.operator("rewrite", name="rewrite")(lambda query: query + "!")
    find = rt.operator("retrieve", name="find")(lambda text, original, n, depth, exact=True, flag=None: [])

    @rt.pipeline
    def search(query, n=5):
        return find(rewrite(query), query, n, depth=np.int64(9))

    search("q")
    found = {name: (a.origin, a.value, a.sources) for name, a in arguments(traces[0], "find").items()}
    assert found == {
        "text": ("output", None, (0,)),
        "original": ("pipeline", None, (-1,)),
        "n": ("pipeline", "5", (-1,)),
        "depth": ("elsewhere", "9", ()),
        "exact": ("default", "true", ()),
        "flag": ("default", "null", ()),
    }
    assert calls(traces[0])["rewrite"].text == "q!"


def test_equal_values_of_other_types_are_recorded_as_given(traces):
    for k in (1, True, 1.0):
        run(lambda query, k=k: merge(weights=k * 1 if k is not True else k))
    assert [arguments(trace, "merge")["weights"].value for trace in traces] == ["1", "true", "1.0"]


def test_an_object_is_fresh_unless_it_is_the_last_search_s(traces):
    index = {f"word{n}": n for n in range(500)}
    find = rt.operator("retrieve", name="find")(lambda vector, index: [])
    for _ in range(3):
        run(lambda query: find(np.zeros(4), index))
    fresh = [[argument.fresh for argument in arguments(trace, "find").values()] for trace in traces]
    assert fresh == [[None, None], [True, False], [True, False]]


def test_documents_passed_as_parameters_are_not_recorded(traces):
    passage = "the patient was admitted on a cold day"
    hop = rt.operator("retrieve", name="hop")(lambda seed, texts: [])
    answer = rt.operator("generate", name="answer")(lambda prompt: "ok")
    run(lambda query: answer(f"Use: {passage}") and hop({"id": "a", "text": passage}, [passage]))
    assert "patient" not in repr(traces)


def test_a_secret_argument_stays_secret_under_another_name(traces):
    find = rt.operator("retrieve", name="find")(lambda query, who: [])
    rt.pipeline(name="search")(lambda password, text: find(text, password))("hunter2", "q")
    assert "hunter2" not in repr(traces)
    assert traces[0].query == "q"


def test_a_pipeline_that_ends_in_a_generator_is_ranked_by_its_input(traces):
    settings(redactor=Redactor(rt.Redaction(answers=True)))
    answer = rt.operator("generate", name="answer")(lambda query, found, history: "Write to ann@example.com")
    run(lambda query: answer(query, top(left(query)), [{"role": "user", "content": "hello"}]))
    assert (traces[0].ranking.ids, edges(traces[0]), traces[0].complete) == (["a", "b"], [("same", "top")], True)
    assert calls(traces[0])["answer"].text == "Write to [email]"


def test_blocks_record_what_decorators_do(traces):
    with rt.trace("search", query="q", metadata={"tenant": "t1"}) as search:
        found = left("q")
        with rt.step("filter", name="fresh", inputs=[found], arguments={"days": 3}) as fresh:
            found = fresh.output(found[1:])
        rt.annotate(index="v7")
        assert search.output(found) is found
        identifier = rt.trace_id()
    (trace,) = traces
    assert (trace.id, trace.ranking.ids, trace.complete) == (identifier, ["b", "c"], True)
    assert (edges(trace, "fresh"), arguments(trace, "fresh")["days"].value) == ([("same", "left")], "3")
    assert trace.labels == {"index": "v7", "metadata": {"tenant": "t1"}}
    assert rt.trace_id() is None


def test_a_block_with_no_output_is_incomplete(traces):
    with rt.trace("search"), rt.step("retrieve"):
        pass
    assert (traces[0].ranking, traces[0].complete) == (None, False)


def test_an_error_is_recorded_and_raised_untouched(traces):
    settings(redactor=Redactor(rt.Redaction(errors=True)))
    error = KeyError("ann@example.com")

    @rt.operator("retrieve")
    def broken(query):
        raise error

    with pytest.raises(KeyError) as raised:
        run(lambda query: merge(left(query), broken(query)))
    assert raised.value is error
    assert calls(traces[0])["broken"].error == traces[0].root.error == "KeyError: '[email]'"
    assert not traces[0].complete


def test_a_failure_of_capture_is_counted_and_the_search_goes_on(traces, monkeypatch):
    monkeypatch.setattr(_health, "strict", False)

    class Hostile:
        def __getattr__(self, name):
            raise RuntimeError

        def __eq__(self, other):
            raise RuntimeError

    before, value = rt.health()["capture_failures"], [Hostile()]
    odd = rt.operator("retrieve", name="odd", candidates=lambda reply: 1 / 0)(lambda query, extra: value)
    assert run(lambda query: top(odd(query, Hostile()), 1), Hostile())[0] is value[0]
    assert rt.health()["capture_failures"] > before
    assert not traces[0].complete


def test_methods_and_other_callables(traces):
    class Engine:
        @rt.operator("retrieve")
        def plain(self, query):
            return hits("a")

        @rt.operator("retrieve")
        @staticmethod
        def static(query):
            return hits("b")

        @classmethod
        @rt.operator("retrieve")
        def shared(cls, query):
            return hits("c")

        def __call__(self, query, extra=None):
            return hits("d")

        @rt.pipeline
        def search(self, query):
            partial = rt.operator("retrieve")(functools.partial(self, extra=1))
            return merge(self.plain(query), self.static(query), self.shared(query), partial(query))

    assert [hit["id"] for hit in Engine().search("q")] == ["a", "b", "c", "d"]
    assert list(calls(traces[0])) == ["plain", "static", "shared", "Engine", "merge"]
    assert (traces[0].query, arguments(traces[0], "plain")["self"].origin) == ("q", "pipeline")
    assert list(inspect.signature(Engine.search).parameters) == ["self", "query"]


def test_a_pipeline_inside_a_pipeline_is_part_of_it(traces):
    inner = rt.pipeline(name="inner")(lambda query: left(query))
    run(lambda query: merge(inner(query), inner(query + "?")))
    assert [list(calls(trace)) for trace in traces] == [["left", "left#2", "merge"]]
    assert arguments(traces[0], "left#2")["query"].origin == "elsewhere"


def test_an_operator_outside_any_search_is_counted(traces):
    before = rt.health()["outside_trace"]
    assert left("q") == hits("a", "b", "c")
    assert (rt.health()["outside_trace"] - before, traces) == (1, [])


def test_a_search_with_too_many_calls_is_marked_incomplete(traces):
    run(lambda query: [lane("one", "a")(query) for _ in range(1_200)].pop())
    assert (len(traces[0].calls), traces[0].whole) == (999, False)


def test_sampling_keeps_errors_and_slow_searches_on_request(traces):
    before = rt.health()
    settings(sample_rate=0.0)
    run(left)
    settings(keep_errors=True)
    run(left)
    with pytest.raises(ZeroDivisionError):
        run(lambda query: left(query) and 1 / 0, "failed")
    settings(keep_errors=False, keep_slower_than_ms=0.0)
    run(left, "slow")
    assert [trace.query for trace in traces] == ["failed", "slow"]
    moved = {name: count - before[name] for name, count in rt.health().items() if count != before[name]}
    assert moved == {"recorded": 2, "sampled_out": 2}


def test_sampling_follows_its_rate_and_leaves_the_global_generator_alone(traces):
    settings(sample_rate=0.25)
    state = random.getstate()
    for _ in range(2_000):
        run(left)
    assert random.getstate() == state
    assert 350 < len(traces) < 650


def test_snippets_are_recorded_only_on_request(traces):
    find = rt.operator("retrieve", name="find")(lambda query: [{"id": "a", "text": "Mail ann@example.com today"}])
    run(find)
    settings(redactor=Redactor(rt.Redaction(snippets=100)))
    run(find)
    assert [trace.documents for trace in traces] == [None, {"a": {"text": "Mail [email] today"}}]


def test_nothing_of_the_application_s_outlives_its_search(traces):
    class Hit:
        id, score = "a", 1.0

    find = rt.operator("retrieve", name="find")(lambda query: [Hit()])
    gc.disable()
    try:
        reference = weakref.ref(run(lambda query: top(find(query)))[0])
        assert reference() is None
    finally:
        gc.enable()


def test_spans_nest_in_the_application_s_own_trace(traces):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer, before = provider.get_tracer("app"), otel.get_tracer_provider()
    settings(tracer_provider=provider)

    @rt.operator("retrieve")
    def find(query):
        with tracer.start_as_current_span("database"):
            return hits("a")

    with tracer.start_as_current_span("request") as request:
        run(find)
        run(find)
    spans = exporter.get_finished_spans()
    names = {span.context.span_id: span.name for span in spans}
    assert [(span.name, names[span.parent.span_id]) for span in spans[:3]] == [
        ("database", "find"),
        ("find", "search"),
        ("search", "request"),
    ]
    assert spans[1].attributes["openinference.span.kind"] == "RETRIEVER"
    assert [names[call.span_id] for call in (*traces[0].calls, traces[0].root)] == ["find", "search"]
    assert {trace.otel_trace_id for trace in traces} == {f"{request.context.trace_id:032x}"}
    assert traces[0].id != traces[1].id
    assert otel.get_tracer_provider() is before
    exporter.clear()
    settings(operator_spans=False)
    run(find)
    assert ([span.name for span in exporter.get_finished_spans()], len(traces[2].calls)) == (["database", "search"], 1)


def test_a_broken_span_processor_does_not_reach_the_application(traces, monkeypatch):
    class Broken(SpanProcessor):
        def on_end(self, span):
            raise RuntimeError

    monkeypatch.setattr(_health, "strict", False)
    provider = TracerProvider()
    provider.add_span_processor(Broken())
    settings(tracer_provider=provider)
    assert run(left) == hits("a", "b", "c")
    assert traces[0].complete


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: rt.operator("ranker"), "one of rewrite, retrieve"),
        (lambda: rt.operator(len), "needs a kind"),
        (lambda: rt.operator("select", name="a#2")(len), "without '#'"),
        (lambda: rt.operator("select", rule=rt.rules.TopK(rt.arg("n")))(lambda hits, k: hits), "no argument 'n'"),
        (lambda: rt.operator("filter", rule=rt.rules.Predicate)(len), r"such as rules.Predicate\(\)"),
        (lambda: rt.rules.RRF(ties="random"), "one of 'first_seen'"),
        (lambda: rt.rules.TopK(-1), "a whole number"),
    ],
)
def test_a_wrong_declaration_is_refused_where_it_is_made(declare, message):
    with pytest.raises((TypeError, ValueError), match=message):
        declare()
