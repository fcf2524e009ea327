"""What a pipeline returns is its ranking. Only an answer leaves the ranking to another list."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from langchain_core.messages import AIMessage, AIMessageChunk
from openai.types.chat import ChatCompletionChunk

import ranktrace as rt
from ranktrace._session import Session
from tests.sdk.capture_support import traces  # noqa: F401

# ruff: noqa: F811

A, B, C = (
    {"id": key, "score": 1 / rank, "text": f"All about {key}.", "title": "Title"} for rank, key in enumerate("abc", 1)
)
STRANGER = {"id": "z", "score": 1.0}
find = rt.operator("retrieve", name="find")(lambda query: [A, B, C])
generate = rt.operator("generate", name="generate")(lambda query, hits: "It is so. Truly.")


def with_generator(respond):
    def search(query):
        hits = find(query)
        return respond(hits, generate(query, hits))

    return search


def with_block(respond):
    def search(query):
        with rt.trace("search", query=query) as block:
            hits = block.output(find(query))
        return respond(hits, "It is so. Truly.")

    return search


def ranking(search):
    with Session() as session:
        found = session.record(search, ["q"], {}, query="q").ranking
    return found and "".join(found.ids)


RETURNED = {
    "an answer": (lambda hits, answer: answer, "abc"),
    "nothing": (lambda hits, answer: None, "abc"),
    "an answer in a dict": (lambda hits, answer: {"answer": answer, "warnings": [], "citations": ["b"]}, "abc"),
    "a confidence": (lambda hits, answer: {"confidence": 0.9}, "abc"),
    "tokens": (lambda hits, answer: (token for token in ("It", " is", " so")), "abc"),
    "events": (lambda hits, answer: ({"content": token} for token in answer.split()), "abc"),
    "the hits": (lambda hits, answer: hits, "abc"),
    "no hits": (lambda hits, answer: [], ""),
    "fewer hits": (lambda hits, answer: hits[1:], "bc"),
    "other hits": (lambda hits, answer: [STRANGER], "z"),
    "other ids": (lambda hits, answer: ["z"], "z"),
    "streamed hits": (lambda hits, answer: (hit for hit in hits[::-1]), "cba"),
    "their texts": (lambda hits, answer: [f"[{hit['text']}]" for hit in hits[:0:-1]], "cb"),
    "hits in a response": (lambda hits, answer: {"answer": answer, "sources": hits[:1]}, "a"),
    "hits in an object": (lambda hits, answer: SimpleNamespace(answer=answer, documents=hits[1:]), "bc"),
    "hits in a pair": (lambda hits, answer: (answer, hits[:2]), "ab"),
    "no hits in a response": (lambda hits, answer: {"hits": [], "context": hits}, ""),
    "other hits in a response": (lambda hits, answer: {"results": [STRANGER]}, "z"),
    "no sources": (lambda hits, answer: {"answer": "I don't know.", "sources": []}, ""),
    "perhaps no hits": (lambda hits, answer: (answer, []), None),
    "perhaps other hits": (lambda hits, answer: {"sources": [STRANGER]}, None),
    "nested hits": (lambda hits, answer: {"data": {"answer": answer, "hits": {"total": 0, "hits": []}}}, ""),
    "hits in JSON": (lambda hits, answer: json.dumps({"answer": answer, "hits": hits[2:]}), "c"),
    "hits in an HTTP response": (lambda hits, answer: JSONResponse({"answer": answer, "sources": hits[1:]}), "bc"),
    "an answer in an HTTP response": (lambda hits, answer: JSONResponse({"answer": answer}), "abc"),
    "hits in another form": (lambda hits, answer: {"sources": [{"from": hit["id"]} for hit in hits[1:]]}, "bc"),
    "hits by id": (lambda hits, answer: {"answer": answer, "sources": {"c": 0.9}}, "c"),
    "their titles": (lambda hits, answer: {"answer": answer, "sources": ["Title"], "next": ["And why?"]}, "abc"),
    "an earlier list too": (lambda hits, answer: {"context": hits, "all": [*hits, STRANGER], "flags": []}, "abc"),
    "null hits": (lambda hits, answer: {"answer": answer, "hits": None}, None),
    "unread hits": (lambda hits, answer: {"answer": answer, "hits": map(dict, hits)}, None),
    "strangers beside the context": (lambda hits, answer: {"sources": [STRANGER], "context": hits}, None),
    "fewer beside the context": (lambda hits, answer: {"shown": hits[:1], "context": hits}, None),
    "two lists": (lambda hits, answer: {"top": hits[:1], "rest": hits[1:]}, None),
}


@pytest.mark.parametrize("pipeline", [with_generator, with_block])
@pytest.mark.parametrize(("respond", "expected"), RETURNED.values(), ids=RETURNED)
def test_returned_hits_are_the_ranking(pipeline, respond, expected):
    assert ranking(pipeline(respond)) == expected


@pytest.mark.parametrize(("shown", "expected"), [([], ""), ([STRANGER], "z"), (None, None)])
def test_what_candidates_names_is_the_ranking(shown, expected):
    search = with_generator(lambda hits, answer: {"shown": shown, "context": hits})
    assert ranking(rt.pipeline(candidates=lambda response: response["shown"] or shown)(search)) == expected


@pytest.mark.parametrize(("glue", "skipped"), [(lambda hits: hits, True), (lambda hits: hits[:5], False)])
def test_a_replay_may_skip_the_generator_only_if_its_very_input_is_returned(glue, skipped):
    search = rt.pipeline(candidates=lambda response: response["shown"])(with_generator(lambda h, a: {"shown": glue(h)}))
    with Session() as session:
        assert ("answer" in session.record(search, ["q"], {}, query="q").calls[-1].wiring.flags) is skipped


@pytest.mark.parametrize(
    "wrap",
    [
        lambda answer: answer.split(". "),
        lambda answer: [{"role": "assistant", "content": answer}],
        lambda answer: SimpleNamespace(id="run-1", content=answer, invalid_tool_calls=[]),
        lambda answer: {"id": "msg-1", "content": [{"type": "text", "text": answer}]},
    ],
)
def test_an_answer_in_parts_or_in_a_message_is_no_ranking(wrap):
    assert ranking(with_generator(lambda hits, answer: wrap(answer))) == "abc"


def test_an_evaluation_reads_the_result_as_any_caller_would():
    class Hit:
        id = property(lambda self: next(iter(["a"])))

    assert ranking(lambda query: [Hit()]) == "a"


ANSWER = "It is so, as the first of the sources says."
TOKENS = ["It", " is", " so"]


def openai_chunks():
    choices = [*([{"index": 0, "delta": {"content": token}}] for token in TOKENS), []]
    return [
        ChatCompletionChunk(id="1", created=1, model="m", object="chat.completion.chunk", choices=c) for c in choices
    ]


STREAMS = {
    "token dicts": ([{"content": token} for token in TOKENS], "abc"),
    "named tokens": ([{"token": token} for token in TOKENS], "abc"),
    "numbered events": ([{"id": n, "event": "message", "data": token} for n, token in enumerate(TOKENS)], "abc"),
    "OpenAI's chunks": (openai_chunks(), "abc"),
    "LangChain's chunks": ([AIMessageChunk(token, id="run") for token in TOKENS], "abc"),
    "sources first": ([{"sources": [B, A]}, *TOKENS], "ba"),
    "sources after many tokens": ([*TOKENS * 200, {"sources": [B]}], "b"),
    "sources as an event": (['event: sources\ndata: [{"id": "c"}]\n\n', "data: It\n\n"], "c"),
    "hits and then tokens": ([C, A, *TOKENS], "ca"),
    "a citation": ([*TOKENS, {"type": "citation", "id": "b"}], "abc"),
    "a growing state": ([{"documents": []}, {"documents": [A, B, C]}, {"answer": ANSWER}], "abc"),
    "texts": ([C["text"], A["text"]], "ca"),
    "records of text": ([{"content": C["text"]}, {"content": A["text"]}], "ca"),
    "a token that spells an id": (["a", " cat"], "abc"),
}


@pytest.mark.parametrize("generator", [False, True])
@pytest.mark.parametrize(("items", "expected"), STREAMS.values(), ids=STREAMS)
def test_a_streamed_answer_is_no_ranking(traces, generator, items, expected):
    @rt.pipeline
    def search(query):
        hits = find(query)
        if generator:
            generate(query, hits)
        yield from items

    assert list(search("q")) == items
    assert ("".join(traces[0].ranking.ids), traces[0].complete) == (expected, True)


@pytest.mark.parametrize(
    ("items", "expected"), [(["It", "is"], None), ([101, 7], None), (["a#1"], None), ([STRANGER], ["z"])]
)
def test_streamed_strangers_are_hits_only_if_they_are_more_than_words(traces, items, expected):
    list(rt.pipeline(lambda query: find(query) and (item for item in items))("q"))
    assert (traces[0].ranking and traces[0].ranking.ids, traces[0].complete) == (expected, expected is not None)


def test_hits_in_a_streaming_response(traces):
    response = rt.pipeline(lambda query: StreamingResponse(json.dumps(hit) + "\n" for hit in find(query)[:0:-1]))("q")

    async def send():
        return [json.loads(line) async for line in response.body_iterator]

    assert asyncio.run(send()) == [C, B]
    assert traces[0].ranking.ids == ["c", "b"]


REPLIES = {
    "an answer in a dict": ({"answer": ANSWER}, "abc"),
    "with its sources": ({"answer": ANSWER, "sources": [C, A]}, "ca"),
    "with other sources": ({"answer": ANSWER, "sources": [STRANGER]}, None),
    "with the model's name": ((ANSWER, "gpt"), "abc"),
    "with hits in a pair": ((ANSWER, [B]), "b"),
    "a message": (AIMessage(ANSWER, id="run"), "abc"),
    "a chat": ([{"role": "user", "content": "q"}, {"role": "assistant", "content": ANSWER}], "abc"),
    "plain text over HTTP": (PlainTextResponse(ANSWER), "abc"),
    "hits over HTTP": (JSONResponse({"hits": [B]}), "b"),
    "an error over HTTP": (PlainTextResponse("not found", 404), None),
    "an error with its status": (("not found", 404), None),
    "an error in a pair": ((None, "no index"), None),
    "an error in a dict": ({"error": "no index"}, None),
    "texts of no hit": ([ANSWER], None),
    "other ids": (["z"], "z"),
}


@pytest.mark.parametrize(("reply", "expected"), REPLIES.values(), ids=REPLIES)
def test_an_answer_that_no_operator_made(traces, reply, expected):
    assert rt.pipeline(lambda query: find(query) and reply)("q") is reply
    found = traces[0].ranking
    assert (found and "".join(found.ids), traces[0].complete) == (expected, expected is not None)


@pytest.mark.parametrize(("second_query", "expected"), [("q", None), ("a second hop", "z")])
def test_the_last_of_two_lanes_is_not_the_ranking(second_query, expected):
    other = rt.operator("retrieve", name="other")(lambda query: [STRANGER])
    assert ranking(lambda query: find(query) + other(second_query) and ANSWER) == expected


PIECES = {
    "content": [{"content": token} for token in ("It", " is", " so")],
    "the answer's id": [{"id": "chat-1", "content": token} for token in ("It", " is", " so")],
    "numbered": [{"id": number, "text": token} for number, token in enumerate(("It ", "is ", "so"))],
}


@pytest.mark.parametrize("retrieves", [True, False])
@pytest.mark.parametrize("pieces", PIECES.values(), ids=PIECES)
def test_an_answer_s_pieces_in_records_are_no_ranking(traces, pieces, retrieves):
    @rt.pipeline
    def chat(query):
        if retrieves:
            find(query)
        yield from pieces

    assert list(chat("q")) == pieces
    assert (traces[0].ranking and traces[0].ranking.ids) == (["a", "b", "c"] if retrieves else None)


@pytest.mark.parametrize("given", [lambda hits: hits, lambda hits: "a prompt"])
def test_a_list_after_the_answer_is_not_its_ranking(given):
    related = rt.operator("retrieve", name="related")(lambda query: [STRANGER])

    def search(query):
        answer = generate(query, given(find(query)))
        related(answer)
        return answer

    assert ranking(search) == "abc"


@pytest.mark.parametrize(("parts", "expected"), [([[B], [A]], "ab"), ([[A, B, C], [B]], "b")])
def test_a_generator_that_reads_the_hits_in_parts_or_tries_again(parts, expected):
    assert ranking(lambda query: find(query) and " ".join(generate(query, part) for part in parts)) == expected


@pytest.mark.parametrize(("status", "expected"), [(200, "b"), (500, None)])
def test_hits_in_a_flask_response(status, expected):
    response = SimpleNamespace(_status_code=status, response=[json.dumps({"hits": [B]}).encode()])
    assert ranking(lambda query: find(query) and response) == expected
