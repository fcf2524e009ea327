"""A list of documents is read a field at a time. That must give what reading each candidate gives."""

import random
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import pytest
from pydantic import BaseModel, ConfigDict, PrivateAttr

from ranktrace._candidates import fields, scores, shapes
from ranktrace._candidates.attributes import stored


class Document(BaseModel):
    id: Any = None
    page_content: Any = None
    metadata: Any = None


class Open(Document):
    model_config = ConfigDict(extra="allow")


class Private(Document):
    _id: str = PrivateAttr("private")


@dataclass
class Hit:
    node: Any = field(default=None)
    score: Any = None

    @property
    def node_id(self):
        return getattr(self.node, "id", None)

    def distance(self):
        raise AssertionError("a method is no score")


class Dynamic(SimpleNamespace):
    def __getattr__(self, name):
        return "dynamic" if name == "pid" else None


def made(plan, number):
    kind, identifier, text, inner, score, wrapped = plan
    metadata = dict.fromkeys(inner, number / 2)
    values = {"id": identifier and identifier(number), "page_content": text and text(number), "metadata": metadata}
    document = kind(**values, **({"score": score(number)} if score and kind is not Document else {}))
    return Hit(document, score and score(number)) if wrapped else document


def test_columns_are_the_candidates_read_one_by_one(monkeypatch):
    generator, quick = random.Random(3), 0
    choices = (
        [Document, Open, Private, dict, SimpleNamespace, Dynamic],
        [None, str, int, float],
        [None, str, int],
        [(), ("doc_id",), ("relevance_score", "pid")],
        [None, float, int, "{}th".format],
        [False, True],
    )
    asked = []
    monkeypatch.setattr(shapes, "split", lambda item, get: asked.append(item) or fields.split(item))
    for _ in range(3000):
        plans = [[generator.choice(each) for each in choices]] * 3
        if generator.random() < 0.5:
            place = generator.randrange(len(choices))
            plans[generator.randrange(3)] = [
                *plans[0][:place],
                generator.choice(choices[place]),
                *plans[0][place + 1 :],
            ]
        items = [made(plan, number) for number, plan in enumerate(plans, 1)]
        if type(getattr(items[0], "id", None) or (isinstance(items[0], dict) and items[0]["id"])) is int:
            continue  # The usual shapes have a way of their own.
        try:
            ids = [fields.candidate(item)[0] for item in items]
        except shapes.UnreadableError:
            with pytest.raises(shapes.UnreadableError):
                shapes._columns(items, stored)
            continue
        asked.clear()
        expected = scores.column(ids, [fields.split(item)[1] for item in items], remember=False)
        assert shapes._columns(items, stored) == (ids, expected), items
        quick += not asked
    assert quick > 500
