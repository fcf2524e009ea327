"""An id means one document, whether it is given plain or as the store has it."""

import pytest

import ranktrace as rt
from ranktrace_collector import open_store
from ranktrace_evaluation import evaluate, explain
from ranktrace_evaluation.runs import find_run
from ranktrace_replay import replay
from tests.sdk.delivery_support import fresh_sdk  # noqa: F401

PRIVATE = "Visa 4111111111111111"
REDACTIONS = [rt.Redaction(), rt.Redaction(id_key="key")]


@rt.operator("retrieve")
def lane(query):
    return [{"id": id, "score": 1.0} for id in ("other", PRIVATE)]


@rt.operator("filter")
def keep(hits):
    return hits[1:]


@rt.pipeline
def search(query):
    return keep(lane(query))


def judged(id, **options):
    return evaluate(search, dataset=[{"id": "q", "text": "x", "relevant_doc_ids": [id]}], **options)


@pytest.mark.parametrize("redaction", REDACTIONS)
def test_a_hashed_judgment_scores_as_the_plain_one(redaction):
    rt.configure(redact=redaction)
    stored = explain(judged(PRIVATE).run, "q").ranking[0].id
    assert stored.startswith("hash:")
    again = judged(stored)
    assert again.metrics["ndcg@10"] == 1.0
    assert {explain(again.run, "q", doc=id).documents[0].cause for id in (PRIVATE, stored)} == {"delivered"}


@pytest.mark.parametrize("redaction", REDACTIONS)
def test_a_run_with_plain_ids_is_followed_and_replayed_once_they_are_hashed(redaction):
    rt.configure(redact=False)
    run = judged(PRIVATE).run
    before = replay(run, without=["keep"], live=True)
    rt.configure(redact=redaction)
    after = replay(run, without=["keep"], live=True)
    assert after.effects == before.effects and after.delta == pytest.approx(0.6309 - 1, abs=1e-4)
    stored = explain(judged(PRIVATE).run, "q").ranking[0].id
    assert explain(run, "q", doc=stored).documents[0].cause == "delivered"


@pytest.mark.parametrize("corpus", [None, [{"id": PRIVATE, "text": "t"}]])
def test_a_hashed_judgment_is_matched_to_chunks_and_to_the_corpus(corpus):
    rt.configure(redact=rt.Redaction(id_key="key"))
    options = {"match_pattern": "(.+) ", "corpus": corpus}
    stored = explain(judged("Visa", **options).run, "q").documents[0].id
    assert stored.startswith("hash:")
    again = judged(stored, **options)
    assert (again.metrics["ndcg@10"], list(again.warnings)) == (1.0, [])


def test_a_revision_that_is_a_digest_is_kept():
    commit = "3cb7c2c9a1f04e5d8b6a7c2c9a1f04e5d8b6a7c2"
    rt.configure(index=commit)
    run = judged(PRIVATE).run
    with open_store(None) as store:
        assert list(find_run(store, run).manifest["revisions"]["index"]) == [commit]
