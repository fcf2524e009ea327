from itertools import count
from pathlib import Path

import pytest

from ranktrace._lineage import MAX_CANDIDATES
from ranktrace._session import Session
from ranktrace_collector import open_store
from ranktrace_collector.store.file import FileStore
from ranktrace_collector.store.interface import Receipt
from ranktrace_evaluation import InputError, evaluate, score
from ranktrace_evaluation.datasets import Query, TrecRanking
from ranktrace_evaluation.metrics import Judgments
from ranktrace_evaluation.runner import writer
from ranktrace_evaluation.runner.cases import Case, trec_answers

RUN = "q1 Q0 a 1 2 t\nq3 Q0 a 1 2 t\nunjudged Q0 a 1 2 t\n"


@pytest.mark.parametrize(
    ("qrels", "mean", "warning"),
    [
        ({"q1": ["a"], "q2": ["a"]}, 0.5, "1 query (q2) failed"),
        ({"q1": ["a"], "q3": {"a": 0}}, 0.5, "no relevant document"),
        ({"q1": ["x"], "q3": ["y"]}, 0.0, "Returned ids look like 'a'; judged ids look like 'x', 'y'"),
    ],
)
def test_without_storing_the_figures_and_warnings_are_the_same(qrels, mean, warning):
    Path("run").write_text(RUN)
    quick = evaluate(trec_run="run", qrels=qrels, store=False)
    assert not Path(".ranktrace").exists()
    assert (quick.run, quick.n, quick.metrics["ndcg@10"]) == ("", 2, mean)
    assert warning in quick.warnings[0]
    stored = evaluate(trec_run="run", qrels=qrels)
    for name in ("metrics", "intervals", "failures", "unjudged", "relevant", "warnings"):
        assert getattr(quick, name) == getattr(stored, name)


def test_a_stored_ranking_is_what_capture_would_record():
    ids = ["a", "x" * 6000, *map(str, range(MAX_CANDIDATES))]
    scores = [float(-at) for at in range(len(ids))]
    [answer] = trec_answers({"q": TrecRanking(ids, scores)}, [Case(Query("q", ""), Judgments({"a": 1}))], "run", "")
    with Session() as session:
        captured = session.record(lambda: list(zip(ids, scores, strict=True)), [], {}, query=None).root
    assert (captured.output.ids[1][:5], captured.output.omitted) == ("hash:", 2)
    assert (answer.trace.root.output, answer.trace.root.wiring) == (captured.output, captured.wiring)


def test_batches_written_in_the_background_all_arrive(monkeypatch):
    monkeypatch.setattr(writer, "_BATCH_TRACES", 1)
    Path("run").write_text(RUN)
    result = evaluate(trec_run="run", qrels={"q1": ["a"], "q3": ["a"]})
    assert score(result.run).metrics["ndcg@10"] == 1


def test_a_batch_that_fails_in_the_background_leaves_no_run(monkeypatch):
    monkeypatch.setattr(writer, "_BATCH_TRACES", 1)
    ingest, batches = FileStore.ingest, count(1)
    refusal = Receipt(rejected=1, reason="no room")
    monkeypatch.setattr(FileStore, "ingest", lambda *given: refusal if next(batches) == 2 else ingest(*given))
    Path("run").write_text(RUN)
    with pytest.raises(InputError, match="no room"):
        evaluate(trec_run="run", qrels={"q1": ["a"], "q3": ["a"]})
    with open_store(None) as store:
        assert store.runs() == []
        assert next(store.sql("SELECT count(*) FROM spans"))[0].to_pylist() == [0]


def test_a_callable_is_always_stored():
    with pytest.raises(InputError, match="is for --trec-run"):
        evaluate(lambda query: [], store=False)
