"""Who is blamed when a rewrite gives the lanes another text."""

import random

import ranktrace as rt
from ranktrace_evaluation import compare, evaluate

N = 80
LABELS = [{"id": f"q{n}", "text": f"how to renew the item{n}", "relevant_doc_ids": [f"item{n}"]} for n in range(N)]


def run(reword=lambda n, query: query, indexed=lambda n: True):
    @rt.operator("rewrite")
    def rewrite(query):
        return reword(int(query.rpartition("item")[2]), query)

    @rt.operator("retrieve")
    def keywords(query):
        word = query.split()[-1]
        found = [(word, 9.0)] if word.startswith("item") and indexed(int(word[4:])) else []
        others = random.Random(word).sample(range(1000), 20)
        return (found + [(f"d{id}", 3 - rank / 10) for rank, id in enumerate(others)])[:20]

    return evaluate(lambda query: keywords(rewrite(query)), dataset=LABELS).run


def blamed(result):
    changes = [finding.operator for finding in result.findings if finding.severity == "change"]
    return changes, {loss.origin for loss in result.lost}


def test_a_rewrite_that_spoils_some_queries_is_blamed_and_not_the_lane():
    result = compare(run(), run(lambda n, query: query if n % 4 else query.replace("item", "thing")))
    assert blamed(result) == (["rewrite"], {"rewrite"})
    assert "trace back to rewrite" in result.summary


def test_a_rewrite_that_varies_harmlessly_is_not_blamed_for_the_index():
    result = compare(run(), run(lambda n, query: query if n % 4 else query.replace("renew", "extend"), lambda n: n % 3))
    assert blamed(result) == (["keywords"], {"keywords"})


def test_a_rewrite_that_changes_every_query_is_mentioned_beside_the_lane():
    [loss] = compare(run(), run(lambda n, query: query.replace("item", "thing"))).lost
    assert (loss.origin, "rewrite worded differently" in loss.reason) == ("keywords", True)
