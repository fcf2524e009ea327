"""DSPy and the OpenAI Agents SDK, with scripted models."""

import asyncio
import json

import agents
import dspy
import numpy as np
import pytest
from dspy.utils import DummyLM
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

import ranktrace as rt
from ranktrace._candidates.fields import candidate
from ranktrace_integrations import dspy as dspy_integration
from ranktrace_integrations import openai_agents
from tests.integrations.frameworks.library import QUERIES, QUERY, TEXTS, answers, embed, labels, outputs, record
from tests.sdk.capture_support import arguments, calls

agents.set_trace_processors([])


def hashed(texts):
    return [candidate({"text": text})[0] for text in texts]


def embedder(texts):
    return np.array([embed(text) for text in texts])


def test_embeddings_have_the_scores_that_dspy_discards(traces):
    expected = dspy.retrievers.EmbeddingsWithScores(list(TEXTS.values()), embedder, k=100)(QUERY)
    dspy_integration.instrument()
    found = dspy.retrievers.Embeddings(list(TEXTS.values()), embedder, k=100)(QUERY)
    assert found.toDict() == {"passages": expected.passages, "indices": expected.indices}
    assert outputs(traces[0]) == {"embeddings": list(zip(hashed(expected.passages), expected.scores, strict=True))}


def test_react_is_one_search_and_a_module_that_retrieves_nothing_is_none(traces):
    retriever = dspy.retrievers.Embeddings(list(TEXTS.values()), embedder, k=3)

    def consult(query: str) -> str:
        return " / ".join(retriever(query).passages)

    def steps(tool, **given):
        return {"next_thought": "-", "tool_calls": {"tool_calls": [{"name": tool, "args": given}]}}

    script = [steps("consult", query=QUERIES[1]), steps("consult", query=QUERIES[2]), steps("submit", answer="yes")]
    expected = hashed(dict.fromkeys(retriever(QUERIES[1]).passages + retriever(QUERIES[2]).passages))
    dspy_integration.instrument(retrieval_tools=["consult"])
    with dspy.context(lm=DummyLM([*script, {"answer": "no"}])):
        assert dspy.ReAct("question -> answer", [consult])(question=QUERY).answer == "yes"
        assert dspy.Predict("question -> answer")(question=QUERY).answer == "no"
    (trace,) = traces
    assert (trace.pipeline, trace.query, trace.ranking.ids) == ("react", QUERY, expected)
    assert list(calls(trace)) == ["embeddings", "consult", "embeddings#2", "consult#2"]


class Scripted(agents.Model):
    """Calls these tools, one a turn, and then answers with what the last one returned."""

    def __init__(self, *script):
        self.script = script

    async def get_response(self, system_instructions, input, *args, **kwargs):
        if (turn := len(input) // 2) < len(self.script):
            name, given = self.script[turn]
            item = ResponseFunctionToolCall(type="function_call", call_id=f"c{turn}", name=name, arguments=given)
        else:
            text = ResponseOutputText(type="output_text", text=input[-1]["output"], annotations=[])
            item = ResponseOutputMessage(type="message", id="m", role="assistant", status="completed", content=[text])
        return agents.ModelResponse([item], agents.Usage(), None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


@agents.function_tool
def search_notes(query: str, k: int) -> str:
    return json.dumps({"hits": [{"id": f"{query}{rank}", "score": 1 / rank} for rank in range(1, k + 1)]})


@agents.function_tool
def search_web(query: str) -> str:
    return "Some prose that lists no passages."


def runner(tools, *script):
    agent = agents.Agent(name="support", tools=tools, model=Scripted(*script))

    async def search(query):
        return (await agents.Runner.run(agent, query)).final_output

    return search


def test_an_agent_s_run_is_one_search_that_replays_only_live(traces):
    search = runner([search_notes], *[("search_notes", json.dumps({"query": each, "k": 2})) for each in "ab"])
    plain = asyncio.run(search(QUERY))
    openai_agents.instrument()
    assert asyncio.run(search(QUERY)) == plain
    (trace,) = traces
    assert (trace.pipeline, trace.query, trace.ranking.ids) == ("support", QUERY, ["a1", "a2", "b1", "b2"])
    assert outputs(trace) == {"search_notes": [("a1", 1), ("a2", 0.5)], "search_notes#2": [("b1", 1), ("b2", 0.5)]}
    record(search, 1)
    assert labels("search_notes#2") == labels(set={"search_notes.k": 1}) == {"not_replayable"}
    assert answers("search_notes#2", live=True) == [("observed", ["a1", "a2"])]
    assert answers(set={"search_notes.k": 1}, live=True) == [("observed", ["a1", "b1"])]
    assert answers("search_notes", live=True) == [("observed", [])]


def test_a_live_replay_never_runs_a_tool_that_acts(traces):
    sent = []

    @agents.function_tool
    def refund(order: int) -> str:
        sent.append(order)
        return "a receipt that is not for the trace"

    script = ("search_notes", '{"query": "a", "k": 1}'), ("refund", '{"order": 7}')
    openai_agents.instrument()
    search = runner([search_notes, refund], *script)
    asyncio.run(search(QUERY))
    assert (arguments(traces[0], "refund")["order"].value, calls(traces[0])["refund"].text) == ("7", None)
    record(search, 1)
    ((label, reason),) = answers("search_notes", live=True)
    assert (label, sent) == ("not_replayable", [7, 7]) and "side effects" in reason


@pytest.mark.parametrize("given", ['{"query": "a"}', "{not json"])
def test_what_cannot_be_read_is_unknown_and_the_agent_goes_on(traces, given):
    search = rt.pipeline(runner([search_web], ("search_web", given)))
    plain = asyncio.run(search(QUERY))
    openai_agents.instrument()
    assert asyncio.run(search(QUERY)) == plain
    assert traces[-1].ranking is None and not traces[-1].complete
