"""A pipeline whose reranker scores its hits, and may forget to sort them."""

import random
import secrets
import time

import ranktrace as rt
from ranktrace._export.wire import encode_request
from ranktrace_collector import open_store
from tests.dashboard.pipelines import recording

CHECK = "not_in_score_order"


@rt.operator("retrieve")
def dense(query):
    ids = random.Random(query).sample(range(1000), 12)
    return [{"id": f"doc-{id}", "score": 0.9 - rank / 100} for rank, id in enumerate(ids)]


@rt.operator("rerank")
def rerank(query, hits):
    scored = [{**hit, "score": random.Random(query + hit["id"]).random()} for hit in hits]
    return scored if query.startswith("broken") else sorted(scored, key=lambda hit: -hit["score"])


top = rt.ops.top_k(5, name="top")


@rt.pipeline(name="search")
def search(query):
    return top(rerank(query, dense(query)))


def searches(n, broken=1, service="shop", minutes_ago=0, version=None):
    """One in each `broken` is, or none if that is 0. They end `minutes_ago`."""
    with recording(service) as traces:
        for number in range(n):
            search(f"{'broken' if broken and number % broken == 0 else 'sound'} {number}")
    first = time.time_ns() // 10**6 - minutes_ago * 60_000 - n
    labels = {"version": version} if version else {}
    return [
        trace._replace(id=f"{first + number:012x}{secrets.token_hex(10)}", labels=labels)
        for number, trace in enumerate(traces)
    ]


def send(db, traces):
    with open_store(db, create=True) as store:
        assert not store.ingest(encode_request(traces, traces[0].service)).rejected
    return traces
