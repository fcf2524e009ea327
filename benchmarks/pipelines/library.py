"""A seeded corpus, and small stand-ins for the models and indexes that the pipelines would import."""

import math
import random
import zlib
from collections import Counter
from dataclasses import dataclass, field
from functools import cache

import numpy as np

_rng = random.Random(7)
_WORDS = [a + b + c for a in ("ba", "ko", "mi", "tu", "se", "ra", "lo") for b in "dfglnprv" for c in ("a", "en", "is")]
_rng.shuffle(_WORDS)
_TOPICS = [_WORDS[start : start + 16] for start in range(0, 128, 16)]
_COMMON = _WORDS[128:]


def _chunks():
    for number in range(80):
        topic = _TOPICS[number % len(_TOPICS)]
        document = {
            "doc_id": f"doc{number}",
            "title": " ".join(_rng.sample(topic, 3)),
            "year": _rng.randint(2015, 2025),
            "lang": _rng.choice(["en", "en", "en", "de"]),
            "section": _rng.choice(["guide", "faq", "blog", "forum"]),
            "public": _rng.random() < 0.8,
            "views": int(_rng.paretovariate(1) * 20),
        }
        for part in range(4):
            words = [_rng.choice(topic if _rng.random() < 0.5 else _COMMON) for _ in range(_rng.randint(15, 60))]
            yield {"id": f"doc{number}-{part}", "text": " ".join(words), **document}


def _queries():
    for number, chunk in enumerate(_rng.sample(CHUNKS, 40)):
        words = _rng.sample(sorted(set(chunk["text"].split())), _rng.randint(2, 5))
        text = " ".join([*words, _rng.choice(chunk["title"].split())])
        relevant = [other["id"] for other in CHUNKS if other["doc_id"] == chunk["doc_id"]]
        yield {"id": f"q{number}", "text": text, "relevant_doc_ids": relevant}


CHUNKS = list(_chunks())
QUERIES = list(_queries())
BY_ID = {chunk["id"]: chunk for chunk in CHUNKS}


def tokenize(text):
    return text.lower().split()


class BM25:
    def __init__(self, corpus):
        self.size, self.postings = len(corpus), {}
        average = sum(map(len, corpus)) / len(corpus)
        for row, tokens in enumerate(corpus):
            for token, count in Counter(tokens).items():
                weight = count * 2.5 / (count + 1.5 * (0.25 + 0.75 * len(tokens) / average))
                self.postings.setdefault(token, []).append((row, weight))

    def get_scores(self, tokens):
        scores = np.zeros(self.size)
        for token in tokens:
            rows = self.postings.get(token, [])
            idf = math.log(1 + (self.size - len(rows) + 0.5) / (len(rows) + 0.5))
            for row, weight in rows:
                scores[row] += idf * weight
        return scores


def _gaussian(seed):
    rng = random.Random(seed)
    return np.array([rng.gauss(0, 1) for _ in range(48)])


@cache
def _word_vector(word):
    return _gaussian(word) + sum(0.6 * _gaussian(number) for number, topic in enumerate(_TOPICS) if word in topic)


@cache
def embed(text):
    vector = sum(map(_word_vector, tokenize(text)))
    return vector / np.linalg.norm(vector)


EMBEDDINGS = np.array([embed(chunk["text"]) for chunk in CHUNKS])
TEXT_INDEX = BM25([tokenize(chunk["text"]) for chunk in CHUNKS])
TITLE_INDEX = BM25([tokenize(chunk["title"]) for chunk in CHUNKS])


def _best(scores, k):
    rows = np.argsort(-scores, kind="stable")[:k]
    return [(dict(CHUNKS[row]), float(scores[row])) for row in rows if scores[row] > 0]


def keyword_search(query, k, index=TEXT_INDEX):
    """(chunk, BM25 score) pairs."""
    return _best(index.get_scores(tokenize(query)), k)


def vector_search(query, k):
    """(chunk, cosine) pairs."""
    return _best(EMBEDDINGS @ embed(query), k)


class CrossEncoder:
    def __init__(self, name="base"):
        self.name = name

    def predict(self, pairs):
        return np.array([_logit(self.name, query, text) for query, text in pairs], dtype=np.float32)


@cache
def _logit(model, query, text):
    terms = set(tokenize(query))
    error = zlib.crc32(f"{model} {query} {text}".encode()) / 2**32
    return 8 * len(terms & set(tokenize(text))) / len(terms) + 4 * float(embed(query) @ embed(text)) + 2 * error - 8


def paraphrase(query, n):
    rng = random.Random(query)
    words = tokenize(query)
    topic = max(_TOPICS, key=lambda topic: len(set(topic) & set(words)))
    return [" ".join([*rng.sample(words, len(words) - 1), *rng.sample(topic, 2)]) for _ in range(n)]


def complete(prompt):
    return f"An answer that is based on {len(prompt.split())} words."


@dataclass
class Document:
    page_content: str
    metadata: dict = field(default_factory=dict)


def as_document(chunk):
    return Document(chunk["text"], {key: value for key, value in chunk.items() if key != "text"})
