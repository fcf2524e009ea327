"""A filter's misses, against running the pipeline again with the document spared."""

import random

import pytest

from ranktrace_evaluation import evaluate
from tests.evaluation.diagnosis.test_explain import flip, lane, without

IDS = [f"d{n}" for n in range(30)]


def pipeline(banned, after):
    return lambda query: after(without("stock", banned)(lane("words", IDS)(query)))


@pytest.mark.parametrize("after", [lambda hits: hits, lambda hits: hits[:5], without("brand", IDS[::3]), flip])
def test_a_filtered_document_was_already_below_k_if_sparing_it_would_not_deliver_it(after):
    banned = set(random.Random(0).sample(IDS, 12))
    dataset = [{"id": "q", "text": "q", "relevant_doc_ids": sorted(banned - set(IDS[::3]))}]
    lost = sum(id not in pipeline(banned - {id}, after)("q")[:5] for id in dataset[0]["relevant_doc_ids"])
    result = evaluate(pipeline(banned, after), dataset=dataset, metrics=["recall@5"])
    assert {each.diagnosis for each in result.misses} == {"filtered"}
    # A later reranker might have raised any of them.
    assert dict(result.reasons).get("dropped by stock (already below rank 5)", 0) == (0 if after is flip else lost)
    assert 0 < lost < result.relevant
