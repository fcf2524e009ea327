"""Every page that takes a document follows it through its chunks."""

from pathlib import Path

import ranktrace as rt
from ranktrace._export.wire import encode_request
from ranktrace._lineage import Feedback
from ranktrace._redaction import Redactor
from ranktrace_collector import open_store
from ranktrace_evaluation import evaluate
from tests.collector import samples
from tests.dashboard.pipelines import recording

TITLE = "the manual of the small blue machine"
"""Redaction hashes it, as it reads like a passage."""


@rt.operator("retrieve")
def chunks(query):
    return [{"id": id, "parent_id": parent} for id, parent in (("c1", "faq"), ("c2", TITLE), ("c3", TITLE))]


@rt.pipeline
def search(query):
    return chunks(query)


def test_a_document_of_a_run_or_of_production(serve):
    db = Path("traces.duckdb").absolute()
    Path("run.txt").write_text("q Q0 manual#1 1 2 t\nq Q0 faq#0 2 1 t\nq Q0 manuals#0 3 0 t\n")
    gold = [{"id": "q", "text": "x", "relevant_doc_ids": ["faq"]}]
    run = evaluate(search, dataset=gold, db=db).run
    trec = evaluate(trec_run="run.txt", dataset=gold, match_pattern="(.*)#", db=db).run
    with recording("shop") as traces:
        search("x")
    with open_store(db) as store:
        store.ingest(encode_request([*traces, Feedback("1", traces[0].id, "faq", "click", 1.0, 1)]))
    client = serve(db)
    for where, id, expected in (
        ({"run": run}, TITLE, ["c2", "c3"]),
        ({"run": trec}, "manual", ["manual#1"]),
        ({}, TITLE, ["c2", "c3"]),
        ({}, Redactor().hashed(TITLE), ["c2", "c3"]),
    ):
        [found] = client.api("/document", id=id, **where)["appearances"]["items"]
        assert (found["journey"]["cause"], found["journey"]["chunks"]) == ("delivered", expected)
        assert found["journey"]["text"] is None
        assert client.api(f"/traces/{found['trace']}/candidate", doc=id) == found["journey"]
        assert "was delivered at rank" in client.get(f"/traces/{found['trace']}", params={"doc": id}).text
        assert client.get("/document", params={"id": id, **where}).status_code == 200
    assert [each["cause"] for each in client.api(f"/traces/{traces[0].id}")["documents"]] == ["delivered"]
    assert client.get("/document", params={"id": "absent"}).status_code == 404


def test_a_document_s_page_asks_for_the_key_that_it_lacks(serve, monkeypatch):
    with recording("shop", id_key="key") as traces:
        search("x")
    with open_store(db := Path("traces.duckdb").absolute(), create=True) as store:
        store.ingest(encode_request(traces))
    client = serve(db)
    assert "RANKTRACE_ID_KEY" in client.get("/document", params={"id": "faq"}).text
    monkeypatch.setenv("RANKTRACE_ID_KEY", "key")
    assert "top 10 in 1 of them" in client.api("/document", id="faq")["summary"]


def test_a_chunk_is_replaced_by_its_parent_on_every_page(serve):
    with recording("shop") as traces:
        rt.pipeline(lambda query: [hit["parent_id"] for hit in chunks(query)])("x")
    with open_store(db := Path("traces.duckdb").absolute(), create=True) as store:
        store.ingest(encode_request(traces))
    client = serve(db)
    journey = client.api(f"/traces/{traces[0].id}/candidate", doc="c1")
    assert (journey["cause"], [step["state"] for step in journey["steps"]]) == ("replaced", ["returned", "replaced"])
    assert "→ replaced" in client.get(f"/traces/{traces[0].id}", params={"doc": "c1"}).text
    assert "→ replaced" in client.get("/document", params={"id": "c1"}).text


def test_a_document_s_page_counts_all_searches_and_shows_one_page(serve):
    with open_store(db := Path("traces.duckdb").absolute(), create=True) as store:
        samples.put(store, *samples.traffic([0], lane=("b", "old")), *samples.traffic(range(1, 5_010)))
    client = serve(db)
    assert client.api("/document", id="old")["appearances"]["total"] == 1
    last = client.api("/document", id="b", page=999)["appearances"]
    assert (last["total"], last["page"], last["pages"], len(last["items"])) == (5_010, 101, 101, 10)
