from pathlib import Path

from ranktrace_evaluation import snapshot
from ranktrace_evaluation.datasets import Document, validate_dataset
from tests.evaluation.commands import cli, cli_json
from tests.support import labelled


def test_every_problem_is_reported_at_once_with_its_line():
    Path("queries.csv").write_text("id,text\nq1,one\nq1,other\nq2,\nq3,three\n")
    Path("qrels.txt").write_text("q1 0 a 1\nq1 0 a 2\nq9 0 a 1\nq1 0 gone 1\nq1 0 b x\nq3 0 a 0\n")
    Path("corpus.jsonl").write_text('{"id": "a", "text": "A"}\n{"id": "a", "text": "B"}\n{oops\n{"id": "b"}\n')
    result = cli_json("validate", ".", code=2)
    assert {(p["kind"], p["severity"], p["message"].partition(":")[0]) for p in result["problems"]} == {
        ("duplicate_query", "error", "queries.csv, line 3"),
        ("empty_query", "error", "queries.csv, line 4"),
        ("duplicate_judgment", "error", "qrels.txt, line 2"),
        ("unknown_query", "error", "qrels.txt, line 3"),
        ("unknown_document", "error", "qrels.txt, line 4"),
        ("malformed", "error", "qrels.txt, line 5"),
        ("nothing_relevant", "warning", "qrels.txt, line 6"),
        ("duplicate_document", "error", "corpus.jsonl, line 2"),
        ("malformed", "error", "corpus.jsonl, line 3"),
        ("empty_document", "warning", "corpus.jsonl, line 4"),
    }
    assert (result["valid"], result["error_count"], result["warning_count"]) == (False, 8, 2)


def test_scifact_is_clean():
    said = cli("validate", "--dataset", labelled("scifact")).stdout
    assert said == "No problems in 1,109 queries, 300 judged queries, 339 judgments, 5,183 documents.\n"


def test_an_unreadable_file_does_not_hide_the_rest_or_blame_them():
    result = validate_dataset(queries="gone.jsonl", qrels={"q": ["d", "e"]}, corpus={"d": "text"})
    assert result.counts == {"unreadable": 1, "unknown_document": 1}


def test_chunks_match_through_a_field_or_a_pattern():
    parts = {"qrels": {"q": ["a"]}, "corpus": [{"id": "a#0", "text": "x", "parent": "a"}]}
    assert "ids look like 'a#0', and the judged ids like 'a'" in validate_dataset(**parts).problems[0].message
    assert validate_dataset(**parts, match_on="parent").valid
    assert validate_dataset(**parts, match_pattern="(.*)#").valid


def test_edited_evidence_is_told_from_deleted_evidence():
    pinned = {"hash": Document("", "", "as judged").content_hash}
    qrels = {"q": {"same": pinned | {"status": "pending"}, "edited": pinned, "deleted": pinned}}
    result = validate_dataset(qrels=qrels, corpus={"same": "as judged", "edited": "changed"})
    assert [problem.kind for problem in result.problems] == ["pending_review", "edited_evidence", "unknown_document"]
    assert "'edited'" in result.problems[1].message


def test_a_folder_and_its_snapshot_are_corpora():
    Path("docs").mkdir()
    Path("docs/a.md").write_text("as judged")
    Path("docs/b.md").write_text("changed")
    snapshot("docs").save("saved.jsonl")
    pinned = {"hash": Document("", "", "as judged").content_hash}
    for corpus in ("docs", "saved.jsonl"):
        result = validate_dataset(qrels={"q": {"a.md": pinned, "b.md": pinned}}, corpus=corpus)
        assert (result.documents, result.counts) == (2, {"edited_evidence": 1})
        assert "'b.md'" in result.problems[0].message


def test_a_document_is_not_called_edited_for_being_cut_into_chunks():
    qrels = {"q": {"a": {"hash": Document("", "", "one two").content_hash}}}
    assert validate_dataset(qrels=qrels, corpus={"a#0": "one", "a#1": "two"}, match_pattern="(.*)#").valid
