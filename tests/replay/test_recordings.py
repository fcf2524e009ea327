"""Replay of rerankers that return no ids, prompts, bare threads and chunks, against really making the change."""

import queue
import random
import threading

import pytest

import ranktrace as rt
from ranktrace_evaluation import evaluate
from ranktrace_replay import Code, replay

QUERIES = [{"id": f"q{n}", "text": f"q{n}", "relevant_doc_ids": ["d1", "d2", "d3"]} for n in range(10)]


def found(lane, query, k=6):
    ids = random.Random(f"{lane} {query}").sample(range(12), k)
    return [{"id": f"d{n}", "text": f"all about number {n}.", "score": float(k - at)} for at, n in enumerate(ids)]


def worth(query, text):
    return random.Random(f"{query} {text}").random()


def best(query, texts):
    return sorted(range(len(texts)), key=lambda at: -worth(query, texts[at]))


def plain(*args, **options):
    return lambda function: function


def pipeline(style, operator, off=(), asked=None):
    """With `plain` for `operator` it uses nothing of ranktrace, and really leaves out those that are `off`."""
    words = operator("retrieve", name="words")(lambda query: [] if "words" in off else found("words", query))
    vectors = operator("retrieve", name="vectors")(lambda query: [] if "vectors" in off else found("vectors", query))

    @operator("filter", name="allowed", rule=rt.rules.Predicate())
    def allowed(hits):
        return [hit for hit in hits if "allowed" in off or hit["id"] not in ("d0", "d4")]

    @operator("rerank", name="rerank", rule=rt.rules.Pointwise())
    def by_position(query, texts):
        order = range(len(texts)) if "rerank" in off else best(query, texts)
        return [{"index": at, "relevance_score": worth(query, texts[at])} for at in order]

    @operator("rerank", name="rerank", bypass=lambda query, texts: [float(-at) for at in range(len(texts))])
    def by_score(query, texts):
        return [float(-at) if "rerank" in off else worth(query, text) for at, text in enumerate(texts)]

    @operator("rerank", name="rerank")
    def renaming(query, hits):
        return hits if "rerank" in off else [{**hit, "id": hit["id"].upper()} for hit in reversed(hits)]

    @operator("generate", name="llm")
    def llm(prompt):
        asked.append(prompt)
        return f"answer number {len(asked)}"

    def texts(hits):
        return [hit["text"] for hit in hits]

    def positions(query):
        hits = allowed(words(query))
        return [hits[each["index"]] for each in by_position(query, texts(hits))]

    def scores(query):
        hits = allowed(words(query))
        scored = zip(by_score(query, texts(hits)), hits, strict=True)
        return [hit for _, hit in sorted(scored, key=lambda pair: -pair[0])]

    def lanes(query):
        return list({hit["id"]: hit for hit in words(query) + vectors(query)}.values())

    def in_threads(query):
        boxes = {lane: queue.SimpleQueue() for lane in (words, vectors)}
        for lane, box in boxes.items():
            threading.Thread(target=lambda lane=lane, box=box: box.put(lane(query)), daemon=True).start()
        return allowed([hit for box in boxes.values() for hit in box.get(timeout=5)])

    retrieve, _, ending = style.partition("+")
    retrieve = {
        "filtered": lambda query: allowed(words(query)),
        "unsure": lambda query: renaming(query, allowed(words(query))),
        **{each.__name__: each for each in (positions, scores, lanes, in_threads)},
    }[retrieve]

    def search(query):
        hits = retrieve(query)
        if operator is plain or not ending:
            return hits[:3] if ending == "cut" else hits
        prompt = "\n".join([query, *texts(hits)])
        if ending == "thread":
            box = queue.SimpleQueue()
            threading.Thread(target=lambda: box.put(llm(prompt)), daemon=True).start()
            return box.get(timeout=5)
        answer = llm(prompt)
        return {"answer": answer, "hits": hits[:3]} if ending == "cut" else answer

    return search


REFUSED, OBSERVED, INFERRED = {"not_replayable"}, {"observed"}, {"inferred"}
CASES = {
    "positions": {"allowed": [INFERRED | {"exact"}, OBSERVED]},
    "scores": {"allowed": [INFERRED | {"exact"}], "rerank": [REFUSED, OBSERVED]},
    "unsure": {"rerank": [REFUSED, OBSERVED]},
    "filtered+prompt": {"allowed": [INFERRED | {"exact"}, OBSERVED]},
    "positions+prompt": {"rerank": [INFERRED, OBSERVED]},
    "lanes+prompt": {"words": [INFERRED, OBSERVED]},
    "filtered+cut": {"allowed": [INFERRED | {"exact"}, OBSERVED]},
    "filtered+thread": {"allowed": [INFERRED | {"exact"}, OBSERVED]},
    "in_threads": {"words": [INFERRED, OBSERVED]},
}
"""For each operator that is removed, the labels that come offline, and then live."""
UNSCORED = {("positions", "allowed"), ("scores", "allowed")}
"""The reranker never saw what the filter dropped, so these have limits and may have no ranking."""


@pytest.mark.parametrize("style", CASES)
def test_an_answer_is_what_the_changed_code_returns_or_is_refused_with_a_remedy(style):
    asked = []
    run = evaluate(pipeline(style, rt.operator, asked=asked), dataset=QUERIES).run
    asked.clear()
    for name, labels in CASES[style].items():
        real = pipeline(style, plain, off=[name])
        for live, expected in enumerate(labels):
            code = {}
            if live and style == "filtered+cut":  # Only the code after the answer shows where it cuts.
                assert (set(replay(run, without=name, live=True).labels), asked) == (REFUSED, [])
                code = {"code": Code(generate=True)}
            result = replay(run, without=name, live=bool(live), metrics="mrr@10", **code)
            assert {each.label for each in result.queries} == expected, (name, live, result.queries[0])
            for each in result.queries:
                ids = [hit["id"] for hit in real(each.query_id)]
                score = next((1 / rank for rank, id in enumerate(ids[:10], 1) if id in ("d1", "d2", "d3")), 0)
                if each.label == "not_replayable":
                    assert "--live" in each.reason
                else:
                    assert each.ranking == ids or (each.ranking is None and not live and (style, name) in UNSCORED)
                    assert each.low <= score <= each.high
                if each.label == "inferred":
                    assert each.reason.startswith("if ") and f"--without {name} --audit" in each.reason
            if live:
                assert result.live.drifted == 0
    assert bool(asked) == (style in ("filtered+cut", "filtered+thread"))


@pytest.mark.parametrize("options", [{}, {"match_pattern": "(.*)#"}, {"match_on": "parent_id"}])
def test_a_live_replay_credits_a_chunk_that_the_run_never_saw(options):
    @rt.operator("retrieve")
    def chunks(query, k=1):
        return [{"id": id, "parent_id": id[0]} for id in (f"{query}#0", "a#1", "b#1")[:k]]

    dataset = [{"id": id, "text": id, "relevant_doc_ids": [judged]} for id, judged in ("aa", "xb")]
    run = evaluate(lambda query: chunks(query), dataset=dataset, **options).run
    result = replay(run, set={"chunks.k": 3}, live=True, metrics="mrr@10")
    assert [(each.before, each.after) for each in result.queries] == [(1, 1), (0, 1 / 3)]
