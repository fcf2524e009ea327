"""The pipeline whose searches the stored samples hold. Its documents and labels are made up."""

import random

import ranktrace as rt

DOCUMENTS = [f"doc-{number}" for number in range(8)]
QUERIES = {f"q{number}": f"question {number} about naïve café 🔍" for number in range(24)}
RELEVANT = {query: DOCUMENTS[number % 8] for number, query in enumerate(QUERIES)}


def _lane(name, query, k):
    return [(id, float(k - rank)) for rank, id in enumerate(random.Random(name + query).sample(DOCUMENTS, k))]


@rt.operator("retrieve")
def words(query, k=4):
    return _lane("words", query, k)


@rt.operator("retrieve")
def vectors(query, k=4):
    return _lane("vectors", query, k)


fusion = rt.ops.rrf(3, name="fusion")


@rt.operator("rerank", rule=rt.rules.Pointwise())
def rerank(query, hits):
    return sorted(((id, random.Random(query + id).random()) for id, _ in hits), key=lambda hit: -hit[1])


@rt.pipeline
def search(query):
    return rerank(query, fusion(words(query), vectors(query)))
