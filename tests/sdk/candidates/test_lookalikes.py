"""Values whose first likely reading is the wrong one."""

import sqlite3
from contextlib import closing

import pandas as pd
import pytest

from ranktrace._candidates import shapes

IDS, SCORES, OLD = ["c", "a", "b"], [3.0, 2.0, 1.0], [1.0, 5.0, 2.0]


def each(make):
    return [make(*row) for row in zip(IDS, SCORES, OLD, strict=True)]


def sql(columns):
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        database.create_function("bm25_of", 1, float)
        database.execute("create table t(id, x)")
        database.executemany("insert into t values (?, ?)", zip(IDS, SCORES, strict=True))
        return database.execute(f"select {columns} from t order by x desc").fetchall()


HITS = {
    "an empty id": each(lambda id, score, old: {"id": "", "chunk_id": id, "score": score}),
    "camel case": each(lambda id, score, old: {"docId": id, "text": "some words", "score": score}),
    "a stage's name": each(lambda id, score, old: {"id": id, "score": old, "combined": score}),
    "a flag": each(lambda id, score, old: {"id": id, "score": score, "final": 1}),
    "scores by name": each(lambda id, score, old: {"id": id, "scores": {"bm25": old, "final": score}}),
    "an unnamed column": sql("id, bm25_of(x)"),
    "counts": pd.Series(list("cccaab")).value_counts(),
    "columns": {"id": IDS, "score": SCORES},
    "hits and their total": (each(lambda id, score, old: (id, score)), 30),
}


@pytest.mark.parametrize("value", HITS.values(), ids=HITS)
def test_hits(value):
    assert shapes.read(value)[0][:2] == (IDS, SCORES)


@pytest.mark.parametrize("value", [{"error": 500}, {"status": 503, "took": 3}, {"hits": None}, [("c", "Coral")]])
def test_no_hits(value):
    assert shapes.read(value) is None
