"""A live replay calls no generator unasked."""

import pytest

import ranktrace as rt
from ranktrace_evaluation import evaluate
from ranktrace_replay import Code, replay
from tests.sdk.delivery_support import fresh_sdk  # noqa: F401

pytestmark = pytest.mark.usefixtures("fresh_sdk")
DOCUMENTS = [f"d{n}" for n in range(9)]
WRITTEN = []
DEEPER = {"find.k": 6}


@rt.operator("retrieve")
def find(query, k=4):
    return [{"id": id, "score": 1 / rank} for rank, id in enumerate(DOCUMENTS[:k], 1)]


@rt.operator("generate")
def write(query, hits=None):
    WRITTEN.append(query)
    return "An answer."


@rt.operator("generate", side_effects=True, bypass=lambda query, hits: "")
def send(query, hits):
    WRITTEN.append(query)
    return "An answer."


def ids(hits):
    return [hit["id"] for hit in hits]


def responding(sources, given=lambda hits: hits, generator=write):
    def search(query):
        hits = find(query)
        return {"answer": generator(query, given(hits)), "sources": sources(query, hits)}

    return search


def recorded(search):
    queries = [{"id": str(n), "text": f"q{n}", "relevant_doc_ids": ["d5"]} for n in range(12)]
    run = evaluate(search, dataset=queries).run
    WRITTEN.clear()
    return run


def answers(result):
    return {(each.label, each.ranking and len(each.ranking)) for each in result.queries}


@pytest.mark.parametrize(
    ("search", "label"),
    [
        (responding(lambda query, hits: hits), "observed"),
        (responding(lambda query, hits: hits, lambda hits: hits[:2]), "observed"),
        (responding(lambda query, hits: hits, lambda hits: hits[:4]), "observed"),
        (responding(lambda query, hits: ids(hits), generator=send), "observed"),
        (responding(lambda query, hits: ids(hits)), "inferred"),
        (responding(lambda query, hits: ids(hits), lambda hits: hits[:2]), "inferred"),
    ],
)
def test_the_ranking_is_the_real_one_without_a_call(search, label):
    result = replay(recorded(search), set=DEEPER, live=True)
    assert (answers(result), result.live.drifted, WRITTEN) == ({(label, 6)}, 0, [])
    assert result.queries[0].ranking == DOCUMENTS[:6]
    assert ("if the final ranking is" in result.summary) == (label == "inferred")


@pytest.mark.parametrize(
    "search",
    [
        responding(lambda query, hits: ids(hits)[: 3 if query == "q7" else None]),
        responding(lambda query, hits: ids(hits), lambda hits: hits[:4]),
        lambda query: find(write(query)),
    ],
    ids=["one search cites less", "two lists fit the record", "it writes the query"],
)
def test_a_ranking_that_may_need_the_generator_is_refused(search):
    run = recorded(search)
    result = replay(run, set=DEEPER, live=True)
    assert (answers(result), WRITTEN) == ({("not_replayable", None)}, [])
    assert all("--generate" in reason for reason in result.reasons)
    assert ("observed", 6) in answers(replay(run, set=DEEPER, live=True, code=Code(generate=True)))


def test_a_generator_that_only_the_change_reaches_is_not_called():
    def search(query):
        hits = find(query)
        return {"answer": write(query, hits) if len(hits) > 4 else "Unknown.", "hits": hits}

    result = replay(recorded(search), set=DEEPER, live=True)
    assert (answers(result), WRITTEN) == ({("not_replayable", None)}, [])


def test_code_that_did_not_run_is_not_taken_as_tested():
    def search(query):
        hits = find(query)
        return {"answer": write(query, hits), "sources": [hit["id"] for hit in hits if hit["score"] > 0.22]}

    run = recorded(search)
    replay(run, set=DEEPER, live=True)
    replay(run, set={"find.k": 3}, live=True)
    assert set(replay(run, set={"find.k": 3}).labels) == {"inferred"}
    assert answers(replay(run, set=DEEPER, live=True, code=Code(generate=True))) == {("observed", 4)}


def sorting(query):
    hits = find(query)
    answer = write(query, hits)
    hits.sort(key=lambda hit: hit["id"] != "d5")
    return answer, hits


def streaming_the_first(query):
    hits = find(query)
    yield write(query, hits)
    yield {"sources": hits[:4]}


def streaming_more_than_it_read(query):
    hits = find(query)
    yield write(query, hits[:4])
    yield {"sources": hits}


@rt.operator("generate")
def count(query, hits):
    WRITTEN.append(query)
    return "Too many." if len(hits) > 4 else "An answer."


def withholding(query):
    hits = find(query)
    answer = count(query, hits)
    if answer == "Too many.":
        return {"answer": "I don't know.", "sources": []}
    return {"answer": answer, "sources": hits}


def trimming(query):
    hits = find(query)
    answer = write(query, hits)
    if len(hits) > 4:
        return {"answer": answer, "sources": hits[:2]}
    return {"answer": answer, "sources": hits}


@pytest.mark.parametrize(
    ("search", "real"),
    [
        (sorting, ["d5", *DOCUMENTS[:5]]),
        (streaming_the_first, DOCUMENTS[:4]),
        (streaming_more_than_it_read, DOCUMENTS[:6]),
        (withholding, []),
        (trimming, DOCUMENTS[:2]),
    ],
)
def test_code_after_the_answer_counts_though_it_changed_nothing_in_the_record(search, real):
    run = recorded(rt.pipeline(search))
    assert set(replay(run, set=DEEPER, live=True).labels) <= {"inferred", "not_replayable"}
    assert WRITTEN == []
    result = replay(run, set=DEEPER, live=True, code=Code(generate=True))
    assert {(each.label, tuple(each.ranking)) for each in result.queries} == {("observed", tuple(real))}


@rt.operator("select", rule=rt.rules.TopK(limit=rt.arg("k")))
def first(hits, k=4):
    return hits[:k]


def test_an_offline_answer_allows_for_a_cut_after_the_answer():
    @rt.pipeline
    def search(query):
        hits = first(find(query, 9))
        yield write(query, hits)
        yield {"sources": hits[:4]}

    run = recorded(search)
    assert set(replay(run, set={"first.k": 6}).labels) == {"not_replayable"}
    result = replay(run, set={"first.k": 3})
    assert answers(result) == {("inferred", 3)}
    assert all("--audit 20 --generate" in reason for reason in result.reasons)
    assert answers(replay(run, set={"first.k": 3}, audit=20)) == {("inferred", 3)}
    assert answers(replay(run, set={"first.k": 3}, audit=20, code=Code(generate=True))) == {("exact", 3)}


def test_sources_that_are_streamed_before_the_tokens_need_no_call():
    @rt.pipeline
    def search(query):
        hits = find(query)
        yield {"sources": hits}
        for token in write(query, hits).split():
            yield f"{token} "

    assert (answers(replay(recorded(search), set=DEEPER, live=True)), WRITTEN) == ({("observed", 6)}, [])
