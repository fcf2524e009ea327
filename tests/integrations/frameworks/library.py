"""A made-up corpus, and models for it that need no download."""

import functools
import random
import zlib

import numpy as np

from ranktrace_evaluation import evaluate
from ranktrace_replay import replay

_random = random.Random(7)
_WORDS = [f"w{number}" for number in range(24)]
TEXTS = {f"d{n}": " ".join([*_random.choices(_WORDS, k=_random.randint(4, 12)), f"n{n}"]) for n in range(220)}
QUERIES = [" ".join(_random.sample(_WORDS, 4)) for _ in range(10)]
QUERY = QUERIES[0]


@functools.cache
def _vector(word):
    return np.random.default_rng(zlib.crc32(word.encode())).normal(size=8)


def embed(text):
    return sum(map(_vector, text.split())).tolist()


def judge(query, text):
    """A cross-encoder's score. There are few different ones, so that ties matter."""
    return len(set(query.split()) & set(text.split())) + zlib.crc32(f"{query}{text}".encode()) % 4 / 4 - 1


def allowed(text):
    return "w3" not in text.split()


def record(search, count=10):
    queries = [{"id": f"q{number}", "text": text} for number, text in enumerate(QUERIES[:count])]
    qrels = [{"query_id": each["id"], "doc_id": "d1", "score": 1} for each in queries]
    return evaluate(search, queries=queries, qrels=qrels, metrics=["mrr"], name="run")


def answers(*without, **options):
    """Each query's label, with its ranking if that is known and its reason if not."""
    result = replay("run", without=without, **options)
    return [(each.label, each.reason if each.ranking is None else each.ranking) for each in result.queries]


def labels(*without, **options):
    return {label for label, _ in answers(*without, **options)}


def assert_inferred(without, truths, doubted):
    """Each answer names what it doubts, and agrees with the true ranking."""
    for each, ids in zip(replay("run", without=without).queries, truths, strict=True):
        assert each.label == "inferred" and doubted in each.reason
        assert each.ranking in (ids, None)
        assert each.low <= (1 / (ids.index("d1") + 1) if "d1" in ids else 0) <= each.high


def outputs(trace):
    """By operator: its `(id, score)` pairs."""
    lists = {call.name: call.output for call in trace.calls if call.output is not None}
    return {name: list(zip(it.ids, it.scores or [None] * len(it.ids), strict=True)) for name, it in lists.items()}


def sources(trace):
    """By operator, the ones that fed it, with how unless it got their very lists. The pipeline's are under None."""

    def named(edges):
        names = [(edge.match, "|".join(trace.calls[at].name for at in edge.sources)) for edge in edges]
        return [name if match == "same" else f"{match} {name}" for match, name in names]

    found = {call.name: named(call.wiring.inputs) for call in trace.calls if call.wiring.inputs}
    return found | {None: named([trace.root.wiring.result])}
