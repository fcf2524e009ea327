import hashlib
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ranktrace._errors import InputError
from ranktrace_evaluation.datasets import (
    Document,
    Evidence,
    Query,
    aliases_from_field,
    aliases_from_pattern,
    document_ages,
    load_dataset,
    read_corpus,
)
from tests.support import labelled


def beir(qrels):
    Path("set", qrels).parent.mkdir(parents=True)
    Path("set", qrels).write_text("query-id\tcorpus-id\tscore\nb\td\t1\na\td\t0\ngone\td\t1\nblank\td\t1\n")
    texts = {"a": "A", "unjudged": "U", "b": "B", "blank": " "}
    Path("set/queries.jsonl").write_text("\n".join(json.dumps({"_id": q, "text": t}) for q, t in texts.items()))
    Path("set/corpus.jsonl").write_text('{"_id": "d", "text": "D"}\n')
    return "set"


@pytest.mark.parametrize("qrels", ["qrels/test.tsv", "qrels.tsv"])
def test_a_beir_folder_counts_what_it_leaves_out(qrels):
    dataset = load_dataset(beir(qrels))
    assert dataset.queries == (Query("a", "A"), Query("b", "B"))
    assert (dataset.unjudged, dataset.missing, dataset.corpus) == (1, ("gone", "blank"), Path("set/corpus.jsonl"))
    assert load_dataset("set", qrels={"unjudged": ["d"]}).queries == (Query("unjudged", "U"),)
    with pytest.raises(InputError, match="has no split 'dev'"):
        load_dataset("set", split="dev")


def test_a_query_of_another_split_is_not_counted_as_unjudged():
    beir("qrels/test.tsv")
    Path("set/qrels/dev.tsv").write_bytes(b"\xff is not even text")
    assert load_dataset("set").unjudged == 1
    Path("set/qrels/train.tsv").write_text("query-id\tcorpus-id\tscore\nunjudged\td\t1\n")
    assert load_dataset("set").unjudged == 0
    assert load_dataset("set", qrels="set/qrels/test.tsv").unjudged == 1


def test_the_splits_are_listed():
    with pytest.raises(InputError, match="it has: dev"):
        load_dataset(beir("qrels/dev.tsv"))
    assert len(load_dataset("set", split="dev").queries) == 2


def test_scifact():
    dataset = load_dataset(labelled("scifact"))
    assert (len(dataset.queries), dataset.unjudged, dataset.missing) == (300, 0, ())
    assert sum(1 for _ in read_corpus(dataset.corpus)) == 5183


@pytest.mark.parametrize(
    ("listed", "grades"),
    [
        (["a", 2], {"a": 1, "2": 1}),
        ({"a": 2, "b": 0}, {"a": 2, "b": 0}),
        ([{"id": "a", "relevance": 3}, {"doc_id": "b", "grade": 1}], {"a": 3, "b": 1}),
        ("Paris, Texas", {"Paris, Texas": 1}),
    ],
)
def test_judgments_inline(listed, grades):
    records = [{"query": "first", "relevant_doc_ids": []}, {"query": "second", "relevant_doc_ids": listed}]
    dataset = load_dataset(records)
    assert (dataset.queries, dataset.judgments, dataset.unjudged) == ((Query("2", "second"),), {"2": grades}, 1)


@pytest.mark.parametrize("cell", ["a|01", "a; 01", '"a, 01"', '"[""a"", ""01""]"', "\"['a', '01']\""])
def test_a_list_in_one_cell(cell):
    Path("set.csv").write_text(f"id,text,relevant_doc_ids\nq,text,{cell}\n")
    assert load_dataset("set.csv").judgments == {"q": {"a": 1, "01": 1}}


def test_graded_judgments_inline_survive_parquet():
    rows = [{"id": q, "text": q, "relevant_doc_ids": {"a": a, "b": b}} for q, a, b in [("q", 2, None), ("r", None, 1)]]
    pq.write_table(pa.Table.from_pylist(rows), "set.parquet")
    assert load_dataset("set.parquet").judgments == {"q": {"a": 2}, "r": {"b": 1}}


def test_one_file_with_three_sections():
    Path("set.yaml").write_text("queries: {q: text}\nqrels: {q: [d]}\ncorpus:\n  d: {title: T, text: body}\n")
    dataset = load_dataset("set.yaml")
    assert (dataset.queries, dataset.judgments) == ((Query("q", "text"),), {"q": {"d": 1}})
    assert list(read_corpus(dataset.corpus)) == [Document("d", "T", "body")]


def test_judgments_alone_serve_a_trec_run():
    dataset = load_dataset(qrels={"q": ["d"]})
    assert (dataset.queries, dataset.missing) == ((), ("q",))


@pytest.mark.parametrize(
    ("parts", "says"),
    [
        ({}, "no dataset was given"),
        ({"dataset": "nowhere"}, "nowhere does not exist"),
        ({"dataset": "."}, "holds no queries"),
        ({"queries": {"q": "text"}}, "no judgments in the queries given"),
        ({"queries": {"0001": "text"}, "qrels": {1: ["d"]}}, "look like '0001'; the judged ids look like '1'"),
        ({"qrels": {"q": ["d"]}, "corpus": "gone.jsonl"}, "gone.jsonl does not exist"),
    ],
)
def test_what_cannot_be_loaded(parts, says):
    with pytest.raises(InputError, match=says):
        load_dataset(**parts)


def test_pinned_evidence_and_review_status():
    digest = hashlib.sha256(b"Title\n\nbody").hexdigest()
    assert Document("a", "Title", "body").content_hash == digest
    rows = f"q,a,1,sha256:{digest.upper()},Approved\nq,b,1,,rejected\nq,c,2,,needs review\nq,d,1,,\n"
    Path("qrels.csv").write_text("query_id,doc_id,grade,evidence_hash,status\n" + rows)
    dataset = load_dataset(qrels="qrels.csv")
    assert dataset.judgments == {"q": {"a": 1, "c": 2, "d": 1}}
    assert dataset.evidence == {
        "q": {"a": Evidence(digest, "approved"), "b": Evidence(None, "rejected"), "c": Evidence(None, "pending")}
    }


CHUNKS = [
    {"id": "a#0", "text": "x", "doc_id": "a", "metadata": {"source": {"url": "u"}}, "timestamp": "2024-01-01"},
    {"id": "a#1", "text": "y", "doc_id": "a", "timestamp": "2024-02-20T12:00+12:00"},
    {"id": "b", "text": "z", "date": 1709337600},
]


def test_aliases():
    by_parent = {"a#0": "a", "a#1": "a"}
    assert aliases_from_field(CHUNKS, "doc_id") == aliases_from_pattern(["a#0", "a#1", "b"], "(.*)#") == by_parent
    assert aliases_from_field(CHUNKS, "source.url") == {"a#0": "u"}
    with pytest.raises(InputError, match=r"has a field 'parent'\. Its fields are 'doc_id'"):
        aliases_from_field(CHUNKS, "parent")
    for pattern, says in [("#", "has no group"), ("(", "not a regular expression")]:
        with pytest.raises(InputError, match=says):
            aliases_from_pattern([], pattern)


def test_ages_are_days_before_the_anchor():
    query = {"id": "q", "text": "t", "time_anchor": "2024-03-01", "relevant_doc_ids": ["a", "b", "absent"]}
    dataset = load_dataset([query], corpus=iter(CHUNKS))
    assert document_ages(dataset, aliases_from_field(dataset.corpus_source, "doc_id")) == {"q": {"a": 10, "b": -1}}
    with pytest.raises(InputError, match="query 'q': '01/02/2024' is not an ISO 8601 time"):
        document_ages(load_dataset([query | {"time_anchor": "01/02/2024"}], corpus=CHUNKS))
    with pytest.raises(InputError, match="--corpus"):
        document_ages(load_dataset([query]))
