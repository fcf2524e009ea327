import gzip
import json
from collections import namedtuple
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ranktrace._errors import InputError
from ranktrace_evaluation.datasets import Document, Query, read_corpus, read_queries
from tests.evaluation.qrels import read_qrels

GRADES = {"q1": {"0001": 1.5, "é": 0.0}, "2": {"7": -1.0}}
ROWS = [{"query_id": q, "doc_id": d, "grade": grade} for q, judged in GRADES.items() for d, grade in judged.items()]
CSV = "query_id,doc_id,grade\nq1,0001,1.5\nq1,é,0\n2,7,-1\n"
BODY = CSV.partition("\n")[2]
TREC = "q1 0 0001 1.5\nq1 0 é 0\n2 0 7 -1\n"


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


QRELS_FILES = {
    "plain.csv": CSV,
    "bom-crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + CSV.replace(",", ";").replace("1.5", "1,5"),
    "header-case.csv": "Query ID, Doc-ID , RELEVANCE\n" + BODY,
    "no-header.csv": BODY,
    "title.csv": "Judgments, spring export\n\n" + CSV,
    "title-no-header.csv": "Judgments,,\n" + BODY,
    "trec.csv": TREC.replace(" 0 ", " Q0 ").replace(" ", ","),
    "list.jsonl": json.dumps(ROWS, indent=1),
    "empty-rows.csv": "\n" + CSV.replace("\n", "\n,,\n\n"),
    "joined.csv": CSV.replace("2,7", "query_id,doc_id,grade\n2,7"),
    "data-frame.csv": ",grade,doc_id,query_id\n0,1.5,0001,q1\n1,0.0,é,q1\n2,-1.0,7,2\n",
    "quoted.csv": '"query_id","doc_id","grade"\n"q1" , "0001" ,"1,5"\nq1,é,FALSE\n2,7,-1\n',
    "beir.tsv": "query-id\tcorpus-id\tscore\n" + BODY.replace(",", "\t"),
    "no-header.tsv": BODY.replace(",", "\t"),
    "qrels": TREC,
    "msmarco.tsv": TREC.replace(" ", "\t"),
    "comments.txt": "# one two three\n" + TREC.replace("\n2", "\n# four\n2"),
    "mixed-blanks.txt": TREC.replace(" 0 ", "  Q0\t"),
    "headed.txt": "qid iter docno rel\n" + TREC,
    "three-columns.txt": BODY.replace(",", " "),
    "qrels.txt.gz": gzip.compress(TREC.encode()),
    "rows.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS)),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "rows.json": json.dumps(ROWS),
    "nested.json": json.dumps(GRADES),
    "nested.yaml": "q1: {0001: 1.5, é: 0}\n2:\n  7: -1\n",
    "grouped.jsonl": "\n".join(json.dumps({"query_id": q, "relevant_doc_ids": d}) for q, d in GRADES.items()),
}


@pytest.mark.parametrize("name", QRELS_FILES)
def test_judgments_as_people_save_them(name):
    assert read_qrels(saved(name, QRELS_FILES[name])) == GRADES


def test_judgments_in_parquet_and_in_memory():
    table = pa.Table.from_pylist(ROWS)
    pq.write_table(table, "qrels.parquet")
    qrel = namedtuple("Qrel", "doc_id relevance query_id")
    named = [qrel(row["doc_id"], row["grade"], row["query_id"]) for row in ROWS]
    for source in (Path("qrels.parquet"), table, ROWS, iter(ROWS), GRADES, named, [tuple(r.values()) for r in ROWS]):
        assert read_qrels(source) == GRADES


def test_ids_stay_text_and_whole_numbers_match_it():
    lists = {1: ["0001"], "1": [np.int64(1), 2.0, 10**20]}
    assert read_qrels(lists) == {"1": {"0001": 1, "1": 1, "2": 1, "100000000000000000000": 1}}
    assert list(read_qrels(saved("q.yaml", "q: [0010, 1.10, 1e3, no, 12:30]"))["q"]) == [
        *("0010", "1.10", "1e3", "no", "12:30")
    ]
    assert list(read_qrels(saved("q.csv", "q,NA\nq,1e3\nq,null\n"))["q"]) == ["NA", "1e3", "null"]


QUERIES = [Query("01", 'a "b", c'), Query("2", "no")]
QUERY_FILES = {
    "beir.jsonl": '{"_id": "01", "text": "a \\"b\\", c", "metadata": {}}\n{"_id": 2, "text": "no"}',
    "named.jsonl": '{"query_id": "01", "query": "a \\"b\\", c"}\n{"id": 2, "question": "no"}',
    "queries.csv": 'ID,Text\n01,"a ""b"", c"\n2,no\n',
    "queries.yaml": "queries:\n- {id: 01, text: 'a \"b\", c'}\n- {id: 2, text: no}\n",
    "mapping.json": '{"01": "a \\"b\\", c", "2": "no"}',
    "topics.txt": '01\ta "b", c\n2\tno\n',
    "spreadsheet.tsv": 'id\ttext\n01\t"a ""b"", c"\n2\tno\n',
}


@pytest.mark.parametrize("name", QUERY_FILES)
def test_queries_in_each_format(name):
    assert read_queries(saved(name, QUERY_FILES[name])) == QUERIES


def test_stray_quotes_in_a_tab_separated_file_are_text():
    texts = ['"star wars" cast', '"never closed', "plain"]
    path = saved("queries.tsv", "".join(f"{at}\t{text}\n" for at, text in enumerate(texts)))
    assert [query.text for query in read_queries(path)] == texts


def test_trec_topics():
    classic = "<top>\n<num> Number: 051\n<title> Topic: Airbus\n subsidies\n<desc> Description:\nWho pays?\n</top>"
    assert read_queries(saved("topics", classic)) == [Query("51", "Airbus subsidies", {"desc": "Who pays?"})]
    xml = '<topics><topic number="7"><query>R&amp;D</query><question>Why?</question></topic></topics>'
    assert read_queries(saved("topics.xml", xml)) == [Query("7", "R&D", {"question": "Why?"})]


def test_other_fields_become_metadata_and_filters_keep_their_types():
    expected = [Query("q", "t", {"team": "a", "time_anchor": "2024-03-01"}, {"year": 2024, "open": True})]
    table = 'id,text,team,Time Anchor,filters\nq,t,a,2024-03-01,"{""year"": 2024, ""open"": true}"'
    tree = "- {id: q, text: t, metadata: {team: a}, time_anchor: 2024-03-01, filters: {year: 2024, open: true}}"
    assert read_queries(saved("q.csv", table)) == read_queries(saved("q.yaml", tree)) == expected
    assert read_queries(expected) == expected


def test_a_column_of_plain_values_can_be_named_as_the_filters():
    columns = {"filters": "User Group"}
    table = 'id,text,User Group\na,t,finance\nb,u,\nc,v,"{""year"": 2024}"'
    found = read_queries(saved("q.csv", table), columns=columns)
    assert [query.filters for query in found] == [{"User Group": "finance"}, {}, {"year": 2024}]
    with pytest.raises(InputError, match="cannot be read"):
        read_queries(saved("cut.csv", "id,text,User Group\na,t,{year: 20"), columns=columns)


def test_a_corpus_is_streamed():
    long = "word " * 100_000 + "end"
    documents = read_corpus(saved("corpus.csv", f'id,title,text,url\nd,T,"{long}\nmore",u\n,T,no id,u\n'))
    assert next(documents) == Document("d", "T", f"{long}\nmore", {"url": "u"})
    with pytest.raises(InputError, match=r"corpus\.csv, line 4: the document id is missing"):
        next(documents)


BROKEN = {
    "grade.csv": (CSV + "\n3,d,high\n", "line 6: the grade 'high' is not a number"),
    "nan.txt": (TREC + "3 0 d nan\n", "line 4: the grade 'nan' is not a number"),
    "short.txt": (TREC + "3 0 d\n", "line 4: the grade is missing"),
    "short-first.txt": ("3 0 d\n" + TREC, "line 1: the grade is missing"),
    "long.txt": (TREC + "3 0 my doc 1\n", "line 4: 5 fields where 4 are expected"),
    "thousands.csv": ("q;d;1,000\n", "line 1: the grade '1,000' can be read two ways"),
    "conflict.csv": (CSV + "2,7,2\n", "line 5: document '7' is judged twice for query '2', as -1 and 2"),
    "quote.csv": (CSV + '3,"d,1\n4,e,1\n', "line 5: a quote is unbalanced"),
    "verdict.csv": ("query_id,doc_id,verdict\nq,d,0\n", "line 2: there is no grade, unless it is one of 'verdict'"),
    "column.csv": ("query_id,grade\nq,1\n", "line 1: the header .* has no doc_id column"),
    "twice.csv": ("query_id,doc_id,grade,grade\nq,d,0,1\n", "line 1: two columns are named 'grade'"),
    "run.txt": ("q Q0 d 1 2.5 tag\n", "line 1: .* is not a table of judgments"),
    "latin.csv": (CSV.encode("cp1252"), "line 3: this is not UTF-8"),
    "wide.csv": (CSV.encode("utf-16"), "line 1: this is not UTF-8"),
    "cut.jsonl": (json.dumps(ROWS[0]) + '\n{"query_id": ', "line 2: this is not JSON"),
    "some.jsonl": (json.dumps(ROWS[0]) + '\n{"query_id": "q", "doc_id": "d"}', "line 2: some judgments have a grade"),
    "scalar.jsonl": ("5\n", "line 1: 5 is not a record"),
    "float.jsonl": ('{"query_id": 1.5, "doc_id": "d"}', "line 1: the query id 1.5 is neither text nor"),
    "key.json": ('{"q": {"d": 1, "d": 0}}', "the key 'd' occurs twice"),
    "key.yaml": ("q: [a]\nq: [b]\n", "line 2: the key 'q' occurs twice"),
    "syntax.yaml": ("q: [a]\n\tr: [b]\n", "line 2: this is not YAML"),
    "loop.yaml": ("q: &a [*a]\n", "refers to itself"),
    "status.csv": ("query_id,doc_id,status\nq,d,maybe\n", "line 2: the review status 'maybe' is unknown"),
    "hash.csv": ("query_id,doc_id,hash\nq,d,abc\n", "line 2: the evidence hash 'abc' is not a SHA-256"),
    "bad.parquet": (CSV, "cannot be read as Parquet"),
    "cut.gz": (gzip.compress(TREC.encode())[:-9], "cannot be read"),
    "book.xlsx": ("PK", "cannot be read as a workbook"),
    "empty.csv": ("\n", "--column"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line_and_cause(name):
    content, says = BROKEN[name]
    with pytest.raises(InputError, match=f"{name}.*{says}"):
        read_qrels(saved(name, content))


def test_a_missing_file_and_a_folder():
    with pytest.raises(InputError, match=r"gone\.tsv does not exist"):
        read_qrels("gone.tsv")
    with pytest.raises(InputError, match="is a folder"):
        read_queries(".")


def test_one_id_for_two_queries_is_refused():
    with pytest.raises(InputError, match="record 2: the query id '1' is used for two different queries"):
        read_queries([{"id": 1, "text": "a"}, {"id": "1", "text": "b"}])


def test_a_no_break_space_in_yaml_is_named():
    with pytest.raises(InputError, match="line 1: this has a no-break space"):
        read_queries(saved("pasted.yaml", "q1:\N{NO-BREAK SPACE}one\nq2: two\n"))
