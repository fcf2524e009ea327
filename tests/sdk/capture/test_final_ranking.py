"""What a pipeline returns is its ranking. Only an answer leaves the ranking to another list."""

import json
from types import SimpleNamespace

import pytest
from fastapi.responses import JSONResponse

import ranktrace as rt
from ranktrace._capture.session import Session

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
