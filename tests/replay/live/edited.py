"""Pipelines that are really edited and run again, as the oracle for a live replay."""

import ranktrace as rt
from ranktrace_evaluation import evaluate
from ranktrace_replay import Code, replay
from tests.replay.toy import noise, ranked


def found(name, query, k=8):
    return ranked({f"d{number}": noise(name, query, number) for number in range(20)}, k)


def quality(query, id):
    return noise("quality", query, id)


def queries(n):
    return [{"id": f"q{at}", "text": f"q{at}", "relevant_doc_ids": ["d0", "d1"]} for at in range(n)]


bm25 = rt.operator("retrieve", name="bm25")(lambda query, k=8: found("bm25", query, k))
dense = rt.operator("retrieve", name="dense")(lambda query, k=8: found("dense", query, k))
fuse = rt.ops.rrf(8, name="fuse")
rerank = rt.ops.rescore(lambda query, hits: [quality(query, id) for id, _ in hits], 5, name="rerank")


def rankings(search, n=4):
    """What the pipeline returns when it is simply called."""
    first = lambda hit: hit if type(hit) is str else hit["id"] if type(hit) is dict else hit[0]  # noqa: E731
    return [[first(hit) for hit in search(query["text"])] for query in queries(n)]


def replayed(search, n=4, *, fresh=None, **change):
    """With `fresh`, another copy of the pipeline is replayed, as in a new process."""
    assert not evaluate(search, dataset=queries(n), name="run").failed
    return replay("run", live=True, code=Code(callable=fresh), **change)


def observed(result):
    assert result.labels == {"observed": result.n}, result.reasons
    return [query.ranking for query in result.queries]


def refusal(result):
    assert result.labels == {"not_replayable": result.n}, result.labels
    assert not result.live.withdrawn
    return " ".join(result.reasons)
