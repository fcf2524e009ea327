"""SciFact's claims and abstracts, with vectors that need no model, and replays of searches over them."""

import functools
import json
import os
import re
import zlib

import numpy as np

from ranktrace.internal import DEFAULT_DB
from ranktrace_collector import Selection, open_store
from ranktrace_evaluation import evaluate
from ranktrace_replay import replay, suggest, suggestion
from tests.support import labelled

DIMENSIONS = 32
THOROUGH = os.environ.get("RANKTRACE_TEST_THOROUGH") == "1"
"""Try each fusion on all 100 claims, with and without a filter, and every change live too. That takes minutes."""
COUNT = 100 if THOROUGH else 4
_WORDS = np.random.default_rng(0).normal(size=(4096, DIMENSIONS))


def embed(text):
    vector = _WORDS[[zlib.crc32(word.encode()) % len(_WORDS) for word in re.findall(r"\w{5,}|$", text.lower())]].sum(0)
    return (vector / np.linalg.norm(vector)).astype("float32").tolist()


@functools.cache
def scifact():
    """100 claims, their judgments, and 500 abstracts with all the relevant ones. Half of them are `open`."""
    folder = labelled("scifact")
    judged = [line.split("\t") for line in (folder / "qrels" / "test.tsv").read_text().splitlines()[1:]]
    asked = list(dict.fromkeys(row[0] for row in judged))[:100]
    qrels = [{"query_id": query, "doc_id": doc, "score": int(grade)} for query, doc, grade in judged if query in asked]
    claims = {
        each["_id"]: each["text"] for each in map(json.loads, (folder / "queries.jsonl").read_text().splitlines())
    }
    relevant = {each["doc_id"] for each in qrels}
    with (folder / "corpus.jsonl").open() as lines:
        abstracts = sorted(map(json.loads, lines), key=lambda each: each["_id"] not in relevant)[:500]
    texts = {int(each["_id"]): f"{each['title']} {each['text'][:300]}" for each in abstracts}
    rows = [{"id": id, "text": text, "open": id % 2 == 0, "vector": embed(text)} for id, text in texts.items()]
    return [{"id": id, "text": claims[id]} for id in asked], qrels, rows


def claims(count):
    return [each["text"] for each in scifact()[0][:count]]


def record(search, count):
    """Evaluate it as the run `run`, and return each claim's trace."""
    queries, qrels, _ = scifact()
    asked = {each["id"] for each in queries[:count]}
    qrels = [each for each in qrels if each["query_id"] in asked]
    run = evaluate(search, queries=queries[:count], qrels=qrels, metrics=["mrr"], name="run")
    assert not run.failures
    with open_store(DEFAULT_DB) as store:
        traces = {trace.query_id: trace for batch in store.traces(Selection(run=run.run)) for trace in batch}
    return [traces[each["id"]] for each in queries[:count]]


def outputs(trace):
    """By operator: its `(id, score)` pairs."""
    lists = {call.name: call.output for call in trace.calls if call.output is not None}
    return {name: list(zip(it.ids, it.scores or [None] * len(it.ids), strict=True)) for name, it in lists.items()}


def mrr(query_id, pairs):
    relevant = {each["doc_id"] for each in scifact()[1] if each["query_id"] == query_id}
    return next((1 / rank for rank, (id, _) in enumerate(pairs, 1) if id in relevant), 0)


def assert_replays(truths, *labels, **change):
    """`truths` has, for each claim, the `(id, score)` pairs that the engine gives to the changed request, or None."""
    answers = replay("run", **change).queries
    for answer, truth in zip(answers, truths, strict=True):
        assert answer.label in labels, (change, answer)
        if truth is None:
            continue
        ids, problem = [id for id, _ in truth], (change, answer, truth)
        if answer.ranking is None:  # Sums that are equal on paper may round either way.
            assert answer.low - 1e-9 <= mrr(answer.query_id, truth) <= answer.high + 1e-9, problem
        else:
            assert answer.ranking == ids, problem
    ranked = sum(None not in (answer.ranking, truth) for answer, truth in zip(answers, truths, strict=True))
    print(f"{ranked} of {len(answers)} whole rankings were compared: {change}")
    assert ranked, change


def suggested(monkeypatch):
    """By change: the code for each that `suggest` tries within the hybrid request of the run."""
    tried, proposals = {}, suggestion._proposals
    monkeypatch.setattr(suggestion, "_proposals", lambda *given: tried.update(proposals(*given)) or tried)
    suggest("run")
    return {change: code for change, code in tried.items() if not min(change.operators).endswith("_hybrid")}


def assert_offline(truths, live=THOROUGH, **change):
    """Answers are inferred until a live replay has tested the code that unpacks the response."""
    assert_replays(truths, "inferred", "exact", "bounded", **change)
    if live:
        assert_replays(truths, "observed", live=True, **change)


assert_both = functools.partial(assert_offline, live=True)
