"""Finding one document among all searches. The traces themselves are the oracle."""

import math

import pytest

from ranktrace._lineage import Ranking
from ranktrace_collector import open_store, queries
from ranktrace_collector.store.interface import RunRecord
from ranktrace_collector.store.schema import literal
from tests.collector.samples import START_MS, put, rows, search

IDS = ["doc-1", "doc-10", "doc_1", "doc%", "it's", '"q"', "tab\t", "back\\slash", "é", "hash:0f", "7"]


@pytest.fixture(params=["file", "segments"])
def local(request, db, folder):
    with open_store(db if request.param == "file" else folder, create=True) as store:
        yield store


def test_an_id_finds_its_own_searches_and_those_of_its_chunks(local):
    own = [search(START_MS + n, Ranking(["a", id, id], [3.0, float(n), None])) for n, id in enumerate(IDS)]
    chunked = [search(START_MS + 99 + n, documents={"a": {"parent": id}}) for n, id in enumerate(IDS)]
    quoting = search(START_MS, documents={"a": {"text": "doc-1"}, "doc_1": {"parent": "other"}})
    labelled = [search(START_MS, Ranking(["doc-1"]), run=run, query_id="q") for run in ("r", "unpublished")]
    put(local, *own, *chunked, quoting, *labelled)
    put(local, *own[:3])
    local.add_run(RunRecord("r", "base", 1), [])
    for id, with_it, with_chunk in zip(IDS, own, chunked, strict=True):
        assert queries.production_with(local, [id], 1, 50) == (2, [with_chunk.id, with_it.id]), id
    assert queries.production_with(local, IDS, 1, 1) == (2 * len(IDS), [chunked[-1].id])
    for absent in ("doc", "a\ndoc-1"):
        assert queries.production_with(local, [absent], 1, 50) == (0, [])
    assert queries.traces_with(local, ["doc-1"], "r") == [labelled[0].id]

    each = (f"SELECT document, trace, operator, rank, score FROM candidates_of({literal(id)})" for id in IDS[:8])
    expected = {(IDS[n], own[n].id, "bm25", *place) for n in range(8) for place in ((2, n), (3, None))}
    found = rows(local, " UNION ALL ".join(each))
    assert len(found) == 17 and set(found) == expected | {("doc-1", labelled[0].id, "bm25", 1, None)}
    assert rows(local, "FROM Candidates_Of(7) ORDER BY rank") == rows(
        local, "FROM candidates WHERE document = '7' ORDER BY rank"
    )


def test_the_names_in_a_query_do_not_change_what_candidates_of_gives(local):
    put(local, search(START_MS, Ranking(["a", "b"])), search(START_MS + 1, Ranking(["b"]), run="r", query_id="q"))
    local.add_run(RunRecord("r", "base", 1), [])
    expected = sorted(rows(local, "SELECT trace, position, rank FROM candidates WHERE document = 'b'"))
    assert len({trace for trace, _, _ in expected}) == 2
    for column in ("name", "document", "query_id", "wanted"):
        query = f"SELECT trace, position, rank FROM (VALUES ('b'), ('z')) mine({column}), candidates_of({column})"
        assert sorted(rows(local, query)) == expected, column
    for table in ("runs", "spans"):
        query = f"WITH {table} AS (SELECT 'x' AS id) SELECT trace, position, rank FROM candidates_of('b')"
        assert sorted(rows(local, query)) == expected, table


def test_a_document_of_every_search_is_counted_once_in_each_and_paged(local):
    traces = [search(START_MS + n // 2) for n in range(7)]
    put(local, *traces[:5])
    put(local, *traces[3:])
    newest = sorted((trace.id for trace in traces), reverse=True)
    pages = [queries.production_with(local, ["b"], page, 3) for page in (1, 2, 3, math.factorial(30))]
    assert pages == [(7, newest[:3]), (7, newest[3:6]), (7, newest[6:]), (7, newest[6:])]
