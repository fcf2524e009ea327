"""Each client's response, in its real class where that is installed, and else in a double with the same insides."""

import json
import sqlite3
from collections import namedtuple
from types import SimpleNamespace as Thing

import bm25s
import cohere
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sqlalchemy
from haystack import Document as HaystackDocument
from langchain_core.documents import Document
from llama_index.core.schema import NodeRelationship, NodeWithScore, RelatedNodeInfo, TextNode
from openai.pagination import SyncPage
from openai.types import VectorStoreSearchResponse
from qdrant_client import QdrantClient, models

import ranktrace as rt
from ranktrace._candidates import shapes
from ranktrace._candidates.fields import contents, parents
from ranktrace.testing import capture

ROWS = [("a", 0.9), ("b", 0.5)]
TEXT = "some text"


def double(module, name, *bases, **members):
    return type(name, bases, {"__module__": module, **members})


def holding(kind, *args, **attributes):
    made = kind(*args)
    vars(made).update(attributes)
    return made


def refuse(*args):
    raise AssertionError("the client's lazy code was run")


ApiResponse = double("elastic_transport._response", "ApiResponse", __iter__=lambda self: iter(self._body))
AttrDict = double("elasticsearch.dsl.utils", "AttrDict", __getattr__=refuse)
HybridHits = double("pymilvus.client.search_result", "HybridHits", list, __iter__=refuse, __getitem__=refuse)
MilvusHit = double("pymilvus.client.search_result", "Hit", dict)
ELASTIC = {"hits": {"hits": [{"_id": i, "_score": s, "_source": {"id": 0, "score": 1 - s}} for i, s in ROWS]}}
VESPA = {"root": {"id": "toplevel", "children": [{"id": i, "relevance": s, "fields": {}} for i, s in ROWS]}}
HITS = [{"id": i, "score": s} for i, s in ROWS]


def sqlite_rows(columns):
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    rows = [connection.execute(f"select {columns}", row).fetchone() for row in ROWS]
    connection.close()
    return rows


def alchemy_rows(columns):
    engine = sqlalchemy.create_engine("sqlite://")
    with engine.connect() as connection:
        rows = [connection.exec_driver_sql(f"select {columns}", row).one() for row in ROWS]
    engine.dispose()
    return rows


RESPONSES = {
    "Elasticsearch": holding(ApiResponse, _body=ELASTIC),
    "Elasticsearch, one search of msearch": {"took": 1, "responses": [ELASTIC]},
    "OpenSearch": ELASTIC,
    "elasticsearch-dsl": holding(AttrDict, _d_=ELASTIC),
    "Pinecone": Thing(matches=[Thing(id=i, score=s, metadata={"score": 1 - s}) for i, s in ROWS], namespace=""),
    "Pinecone's records": {"result": {"hits": [{"_id": i, "_score": s, "fields": {}} for i, s in ROWS]}},
    "Qdrant's JSON": {"result": {"points": HITS}, "time": 0.1},
    "Chroma": {"ids": [["a", "b"]], "distances": [[0.9, 0.5]], "documents": [[TEXT, TEXT]], "metadatas": None},
    "Weaviate": Thing(objects=[Thing(uuid=i, metadata=Thing(score=0.0, distance=s), properties={}) for i, s in ROWS]),
    "Weaviate's GraphQL": {"data": {"Get": {"Doc": [{"_additional": {"id": i, "score": str(s)}} for i, s in ROWS]}}},
    "Milvus": [HybridHits(holding(MilvusHit, {"key": i, "distance": s}, _pk_name="key") for i, s in ROWS)],
    "Redis": Thing(total=2, duration=1, docs=[Thing(id=i, vector_distance=str(s)) for i, s in ROWS]),
    "Vespa": Thing(json=VESPA, status_code=200),
    "Solr": {"responseHeader": {}, "response": {"numFound": 2, "docs": HITS}},
    "pysolr": Thing(raw_response={}, docs=HITS, hits=2),
    "Typesense": {"found": 2, "hits": [{"document": {"id": i, "score": 1}, "text_match": s} for i, s in ROWS]},
    "Typesense's groups": {"grouped_hits": [{"hits": [{"document": {"id": i}, "text_match": s}]} for i, s in ROWS]},
    "Meilisearch": {"query": "q", "hits": [{"id": i, "score": s * 2, "_rankingScore": s} for i, s in ROWS]},
    "Azure AI Search": {"value": [{"id": i, "@search.score": s} for i, s in ROWS]},
    "Bedrock": {"retrievalResults": [{"metadata": {"x-amz-bedrock-kb-chunk-id": i}, "score": s} for i, s in ROWS]},
    "turbopuffer": Thing(rows=[{"id": i, "$dist": s} for i, s in ROWS], billing={}),
    "Haystack": {"documents": [HaystackDocument(id=i, content=TEXT, score=s) for i, s in ROWS]},
    "bm25s": bm25s.Results(np.array([[{"id": "a"}, {"id": "b"}]]), np.array([[0.9, 0.5]])),
    "two lists": (["a", "b"], [0.9, 0.5]),
    "a batch of one": [HITS],
    "a Series": pd.Series(dict(ROWS)),
    "ids in the index": pd.DataFrame({"text": TEXT, "score": [0.9, 0.5]}, index=["a", "b"]),
    "PyTerrier": pd.DataFrame({"qid": "1", "docid": [7, 3], "docno": ["a", "b"], "rank": [0, 1], "score": [0.9, 0.5]}),
    "LanceDB": pa.table({"id": ["a", "b"], "vector": [[1.0], [2.0]], "_distance": [0.9, 0.5]}),
}
LISTS = {
    "tuples": [(i, TEXT, s) for i, s in ROWS],
    "tuples with a price": [(i, TEXT, 1 - s, s) for i, s in ROWS],
    "named tuples": [namedtuple("Row", "sku title rank")(i, TEXT, s) for i, s in ROWS],
    "sqlite3": sqlite_rows("'text' body, ? id, ? score"),
    "sqlite3's own names": sqlite_rows("? sku, 'title' title, ? rank"),
    "SQLAlchemy": alchemy_rows("'text' body, ? id, ? similarity"),
    "SQLAlchemy's mappings": [row._mapping for row in alchemy_rows("? id, ? score")],
    "elasticsearch-dsl's hits": [
        holding(AttrDict, _d_={"id": 0}, meta=holding(AttrDict, _d_={"id": i, "score": s})) for i, s in ROWS
    ],
}


def record(value, then=None):
    find = rt.operator("retrieve", name="find")(lambda query: value)
    with capture() as searches:
        rt.pipeline(lambda query: then(find(query)) if then else find(query))("anything")
    return searches[0].operators


@pytest.mark.parametrize("name", [*RESPONSES, *LISTS])
def test_a_clients_hits_are_recorded(name):
    found = record((RESPONSES | LISTS)[name])["find"]
    assert (found.output, found.scores) == (["a", "b"], [0.9, 0.5])


@pytest.mark.parametrize("response", RESPONSES.values(), ids=RESPONSES)
def test_a_response_has_no_shape_that_a_live_replay_would_build(response):
    assert shapes.read(response)[1].partition(":")[0] not in ("list", "map")


@pytest.mark.parametrize("name", ["Elasticsearch", "Chroma", "Pinecone", "a batch of one", "PyTerrier"])
@pytest.mark.parametrize("operator", [rt.ops.top_k(1, name="cut"), rt.ops.threshold(0.6, name="cut")])
def test_a_ready_operator_takes_a_whole_response(name, operator):
    cut = record(RESPONSES[name], operator)["cut"]
    assert (cut.output, cut.dropped) == (["a"], ["b"])


def test_qdrants_points_groups_and_batches():
    client = QdrantClient(":memory:")
    client.create_collection("c", vectors_config=models.VectorParams(size=1, distance="Dot"))
    payloads = [{"doc_id": name, "text": TEXT, "score": score} for name, score in (("x", 1.0), ("y", 2.0))]
    client.upsert("c", models.Batch(ids=[1, 2], vectors=[[0.5], [0.25]], payloads=payloads))
    request = models.QueryRequest(query=[1], with_payload=True)
    groups = client.query_points_groups("c", group_by="doc_id", query=[1])
    for response in (client.query_points("c", [1]), groups, client.query_batch_points("c", [request])):
        assert shapes.read(response)[0][:2] == (["1", "2"], [0.5, 0.25])
        points = shapes.members(response)[0]
        assert (parents(points), contents(points[0])[0]) == (["x", "y"], TEXT)
    assert shapes.read(client.query_batch_points("c", [request, request])) is None


@pytest.mark.parametrize(
    "response",
    [
        {"hits": {"hits": []}},
        {"hits": []},
        {"ids": [[]], "distances": [[]]},
        [[]],
        Thing(json={"root": {"fields": {"totalCount": 0}}}),
        Thing(docs=[], duration=1),
    ],
    ids=str,
)
def test_a_response_with_no_hits_is_empty_and_not_unknown(response):
    assert shapes.read(response)[0].ids == []


UNKNOWN = {
    "several queries": [HITS, HITS],
    "several queries in Chroma": {"ids": [["a"], ["b"]], "distances": [[0.1], [0.2]]},
    "several queries in arrays": (np.ones((2, 2)), np.ones((2, 2), int)),
    "several queries in a frame": pd.DataFrame({"qid": ["1", "2"], "docno": ["a", "b"], "score": [0.9, 0.5]}),
    "two lists": {"hits": HITS, "results": HITS[:1]},
    "a filter": {"ids": ["a", "b"]},
    "a filter on a field": {"matches": ["a", "b"]},
    "a request to add": {"ids": ["a"], "documents": [TEXT]},
    "a request to rerank": {"query": "q", "documents": HITS},
    "a request to fetch": {"docs": [{"_id": "a"}]},
    "a query and a text": [["a query", TEXT]],
    "rows that begin with the query": [("q1", i, s) for i, s in ROWS],
    "rows that begin with the rank": [(rank, i, s) for rank, (i, s) in enumerate(ROWS)],
    "rows that begin with the text": [(TEXT, i, s) for i, s in ROWS],
    "scores by row number": pd.Series([0.9, 0.5], index=[4, 2]),
    "an error": Thing(json={"root": {"errors": [{"code": 12}]}}),
    "a pager": double("azure", "Paged", __next__=refuse, __iter__=refuse, results=HITS)(),
    "a pager that shows its first page": double("google", "Pager", pages=property(refuse), results=HITS)(),
}


@pytest.mark.parametrize("value", UNKNOWN.values(), ids=UNKNOWN)
def test_what_is_ambiguous_or_no_response_is_unknown(value):
    assert shapes.read(value) is None


def test_a_rerank_response_gives_its_items():
    items = [{"index": 1, "relevance_score": 0.5}]
    answer = cohere.V2RerankResponse(id="x", results=items)
    assert shapes.members(answer)[0] == answer.results
    for response in ({"results": items, "model": "m"}, Thing(data=items, usage={})):
        assert shapes.members(response)[0] == items


def chunk(file, text, score):
    content = [{"type": "text", "text": text}]
    return VectorStoreSearchResponse(file_id=file, filename="f", score=score, attributes={}, content=content)


def test_chunks_of_one_file_stay_apart_and_keep_their_ids_through_a_filter():
    chunks = [chunk("a", "first part", 0.9), chunk("b", TEXT, 0.7), chunk("a", "second part", 0.5)]
    page = SyncPage[VectorStoreSearchResponse](object="page", data=chunks)
    operators = record(page, rt.operator("filter", name="later")(lambda page: page.data[1:]))
    first, other, second = operators["find"].output
    assert (first, other, second[:2]) == ("a", "b", "a#")
    assert (operators["later"].output, operators["later"].dropped) == ([other, second], [first])
    assert parents(chunks) == ["a", "b", "a"]
    assert rt.ops.dedupe()(chunks[:1], chunks[2:], chunks[:1]) == [chunks[0], chunks[2]]


SOURCE = {NodeRelationship.SOURCE: RelatedNodeInfo(node_id="d")}
S3 = {"type": "S3", "s3Location": {"uri": "s3://b/d"}}
PARENTS = [
    ({"id": "c", "parent_id": "d", "source": "other.pdf"}, "d"),
    ({"chunk_id": "c", "doc_id": 7}, "7"),
    ({"_id": "c", "_source": {"document_id": "d"}}, "d"),
    ((Document(TEXT, metadata={"source": "docs/d.md"}), 0.5), "docs/d.md"),
    (NodeWithScore(node=TextNode(id_="c", relationships=SOURCE), score=0.5), "d"),
    (HaystackDocument(id="c", meta={"source_id": "d", "file_path": "d.txt"}), "d"),
    ({"content": {"text": TEXT}, "location": S3, "score": 0.5}, "s3://b/d"),
    ({"doc_id": "d", "source": "all.json"}, None),
    ({"id": "c", "source": "bm25"}, None),
    ({"id": "c", "parent_id": ""}, None),
    ("c", None),
    (object(), None),
]


@pytest.mark.parametrize(("item", "parent"), PARENTS, ids=range(len(PARENTS)))
def test_a_chunk_names_its_parent(item, parent):
    assert parents([item]) == (parent and [parent])


def test_reading_changes_no_response():
    before = json.dumps(ELASTIC)
    record(ELASTIC, rt.ops.rrf())
    assert json.dumps(ELASTIC) == before
