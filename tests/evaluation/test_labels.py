"""How judgments meet rankings: other keys, a query's own id, time, and evidence that has changed."""

import json
from pathlib import Path

import pytest

from ranktrace_evaluation import InputError, evaluate, explain, report, score, snapshot
from ranktrace_evaluation.runs import Stale
from tests.evaluation.commands import cli, cli_json

GOLD = [{"id": "q1", "text": "socks", "relevant_doc_ids": ["a"]}]
CHUNKS = [{"id": id, "text": id, "parent": id[0]} for id in ("a#1", "a#2", "a#3", "b#1")]
RETURNED = CHUNKS[:2]


def lazily(query):
    yield from RETURNED


@pytest.mark.parametrize(
    ("search", "options"),
    [
        (lambda q: RETURNED, {"match_on": "parent"}),
        (lazily, {"match_on": "parent"}),
        (lambda q: [({"id": id, "metadata": {"url": "a"}}, 1.0) for id in ("x", "y")], {"match_on": "url"}),
        (lambda q: ["a#1", "a#2"], {"match_on": "parent", "corpus": CHUNKS}),
        (lambda q: ["a#1", "a#2"], {"match_pattern": "(.*)#"}),
        (lambda q: ["a#1", "a#2"], {"match_pattern": "(.*)#", "corpus": CHUNKS}),
        (lambda q: ["a is an id so long that it is hashed"], {"match_pattern": r"(\w+) "}),
        (None, {"trec_run": "run.txt", "match_pattern": "(.*)#"}),
        (None, {"trec_run": "run.txt", "match_on": "parent", "corpus": CHUNKS}),
    ],
)
def test_two_chunks_of_a_document_are_credited_once(search, options):
    Path("run.txt").write_text("q1 Q0 a#1 1 2 t\nq1 Q0 a#2 2 1 t\n")
    result = evaluate(search, dataset=GOLD, **options)
    assert [result.metrics[name] for name in ("ndcg@10", "recall@10", "precision@10")] == [1, 1, 0.1]
    assert (result.warnings, score(result.run)) == ((), result)


def test_a_chunk_whose_own_id_is_a_judged_one_earns_nothing():
    corpus = [{"id": "a", "text": "x", "parent": "b"}, {"id": "c", "text": "y", "parent": "a"}]
    assert evaluate(lambda q: ["a", "c"], dataset=GOLD, corpus=corpus, match_on="parent").metrics["mrr@10"] == 0.5


def test_a_query_s_own_id_is_excluded_only_on_request_and_on_record():
    assert evaluate(lambda q: ["q1", "a"], dataset=GOLD).metrics["mrr@10"] == 0.5
    result = evaluate(lambda q: ["q1", "q1#2", "a#1"], dataset=GOLD, exclude_query_id=True, match_pattern="(.*)#")
    assert score(result.run).metrics["mrr@10"] == 1
    assert report(result.run).manifest.options.exclude_query_id


def test_temporal_recall_can_be_asked_now_or_later():
    dataset = [{"id": "q1", "text": "news", "relevant_doc_ids": ["new", "old"], "time_anchor": "2024-01-31"}]
    corpus = [{"id": "new", "text": "x", "timestamp": "2024-01-31"}, {"id": "old", "text": "y", "date": "2024-01-01"}]
    run = evaluate(lambda q: ["new"], dataset=dataset, corpus=corpus).run
    assert score(run, ["temporal_recall@10"]).metrics == {"temporal_recall@10": pytest.approx(2 / 3)}
    with pytest.raises(InputError, match="--corpus"):
        evaluate(lambda q: ["new"], dataset=dataset, metrics=["temporal_recall@10"])


def test_a_judged_query_without_text_is_on_record():
    result = evaluate(lambda q: ["a"], queries=[{"id": "q1", "text": "x"}], qrels={"q1": {"a": 1}, "q2": {"a": 1}})
    assert (result.n, result.missing, report(result.run).manifest.missing) == (1, ("q2",), ("q2",))


def test_pending_judgments_are_scored_unless_left_out():
    qrels = [
        {"query_id": "q1", "doc_id": id, "grade": 1, "status": s} for id, s in (("a", "approved"), ("b", "pending"))
    ]
    both, approved = (evaluate(lambda q: ["a"], queries=GOLD, qrels=qrels, approved_only=x) for x in (False, True))
    assert (both.metrics["recall@10"], approved.metrics["recall@10"]) == (0.5, 1)
    assert [report(each.run).manifest.pending for each in (both, approved)] == [1, 0]


def test_deleted_and_edited_evidence_is_told_from_a_ranking_miss():
    Path("docs/.git").mkdir(parents=True)
    for name in ("kept.md", "edited.md", "deleted.txt", "moved.md", ".git/notes.txt", "logo.png"):
        Path("docs", name).write_text(f"about\n{name}")
    Path("qrels.txt").write_text("q1 0 kept.md 1\nq1 0 edited.md 1\nq1 0 deleted.txt 1\n")
    before = cli_json("snapshot", "docs", "--out", "v1.jsonl", "--qrels", "qrels.txt", "--pin", "pinned.jsonl")
    assert (before["documents"], before["review"]["unpinned"], snapshot("v1.jsonl").hash) == (4, 0, before["hash"])

    Path("docs/kept.md").write_bytes(b"\xef\xbb\xbfabout\r\nkept.md")
    Path("docs/edited.md").write_text("new words")
    Path("docs/deleted.txt").unlink()
    Path("docs/moved.md").rename("docs/there.md")
    printed = cli("snapshot", "docs", "--since", "v1.jsonl", "--qrels", "pinned.jsonl", "--out", "v2.jsonl").stdout
    assert "Since v1.jsonl: 1 deleted, 1 edited, 1 moved." in printed
    assert "edited   edited.md (query q1)" in printed

    for corpus in ("docs", "v2.jsonl"):
        result = evaluate(lambda q: [], queries=GOLD, qrels="pinned.jsonl", corpus=corpus)
        assert {lost.id: lost.diagnosis for lost in explain(result.run, "q1").lost} == {
            "kept.md": "never_retrieved",
            "edited.md": "edited_evidence",
            "deleted.txt": "deleted_evidence",
        }
        manifest = report(result.run).manifest
        assert manifest.stale == (Stale("q1", "edited.md", "edited"), Stale("q1", "deleted.txt", "deleted"))
        assert manifest.corpus_hash == snapshot("docs").hash != before["hash"]
    assert report(evaluate(lambda q: [], queries=GOLD, qrels="pinned.jsonl").run).manifest.unverified == 3

    snapshot("docs").pin("pinned.jsonl", "again.jsonl")
    assert Path("again.jsonl").read_text() == Path("pinned.jsonl").read_text()


def test_a_snapshot_never_overwrites_its_corpus():
    Path("corpus.jsonl").write_text(text := json.dumps(CHUNKS[0]))
    assert "named twice" in cli("snapshot", "corpus.jsonl", "--out", "./corpus.jsonl", code=2).stderr
    assert Path("corpus.jsonl").read_text() == text
