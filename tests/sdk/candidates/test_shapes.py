import math
import uuid
from collections import deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest

from ranktrace._candidates.fields import with_score
from ranktrace._candidates.shapes import read


@dataclass(frozen=True)
class Hit:
    id: str
    score: float


class Model(pydantic.BaseModel, frozen=True):
    doc_id: int
    score: float


Row = namedtuple("Row", "score id")
Pair = namedtuple("Pair", "document value")


def document(identifier=None, text="text", **metadata):
    return SimpleNamespace(id=identifier, page_content=text, metadata=metadata)


SCORED = {
    "dict": lambda i, s: {"id": str(i), "score": s},
    "dict with a number for an id": lambda i, s: {"id": i, "score": s},
    "Elasticsearch hit": lambda i, s: {"_id": str(i), "_score": s, "_source": {"id": "other"}},
    "sentence-transformers hit": lambda i, s: {"corpus_id": i, "score": s},
    "dataclass": lambda i, s: Hit(str(i), s),
    "pydantic": lambda i, s: Model(doc_id=i, score=s),
    "tuple": lambda i, s: (str(i), s),
    "list": lambda i, s: [str(i), s],
    "score first": lambda i, s: (s, str(i)),
    "triple": lambda i, s: (str(i), s, "some text"),
    "numpy pair": lambda i, s: (np.int64(i), np.float32(s)),
    "named tuple": lambda i, s: Row(s, str(i)),
    "named pair": lambda i, s: Pair(document(str(i)), s),
    "document and score": lambda i, s: (document(str(i)), s),
    "id in metadata": lambda i, s: (document(doc_id=i), s),
    "node with score": lambda i, s: SimpleNamespace(node=SimpleNamespace(id_=str(i)), score=s),
}


@pytest.mark.parametrize("make", SCORED.values(), ids=SCORED)
def test_ids_and_scores_are_read_in_list_order(make):
    ranking, _ = read([make(7, 0.25), make(3, 0.5), make(7, 0.0)])
    assert (ranking.ids, ranking.scores) == (["7", "3", "7"], [0.25, 0.5, 0.0])
    assert {type(value) for value in (*ranking.ids, *ranking.scores)} == {str, float}


@pytest.mark.parametrize("make", SCORED.values(), ids=SCORED)
def test_a_new_score_goes_on_a_copy_of_the_same_shape(make):
    original = make(7, 0.25)
    rescored = with_score(original, 0.75)
    assert (read([original])[0].scores, read([rescored])[0].scores) == ([0.25], [0.75])
    assert type(rescored) is type(original)


@pytest.mark.parametrize("value", [["1", "2"], (1, 2), np.array([1, 2]), deque([b"1", "2"]), {"1": 0, "2": 0}.keys()])
def test_bare_ids_have_no_scores(value):
    ranking, shape = read(value)
    assert (ranking.ids, ranking.scores, shape) == (["1", "2"], None, "list:id")


def test_other_holders_and_ids():
    identifier = uuid.UUID(int=5)
    assert read([identifier])[0].ids == [str(identifier)]
    assert read({"b": 0.1, "a": 0.9})[0][:2] == (["b", "a"], [0.1, 0.9])
    assert read([{"id": "0001"}, {"id": 1}])[0].ids == ["0001", "1"]


def test_scores_are_kept_as_they_are():
    scores = [np.float32(0.1), 0.0, None, math.nan, 0.9, 0.9 + 1e-9, -0.0]
    found = read([{"id": str(place), "score": score, "rank": 99} for place, score in enumerate(scores)])[0].scores
    assert list(map(repr, found)) == list(map(repr, [float(np.float32(0.1)), *scores[1:]]))


def test_documents_without_ids_are_named_by_their_text():
    first, second, third = read([document(text="same"), document(text="other"), document(text="same")])[0].ids
    assert first == third != second
    assert "same" not in first


def test_two_ids_with_one_text_stay_apart():
    assert read([document("a"), document("b")])[0].ids == ["a", "b"]


@pytest.mark.parametrize(
    "value",
    [None, "text", 3, [0.1, 0.2], [object()], {"hits": ["a"]}, np.zeros((2, 3)), [True], [["a", "b"], ["c", "d"]]],
)
def test_what_is_no_list_of_candidates_is_not_guessed_at(value):
    assert read(value) is None


def test_a_list_past_the_limit_says_how_much_is_missing():
    ranking, _ = read(list(range(100_003)))
    assert (len(ranking.ids), ranking.omitted, ranking.complete) == (100_000, 3, False)
