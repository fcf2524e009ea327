"""Replay on a real pipeline's scores, against really running each variant."""

import json
import shutil

import pytest

from ranktrace_evaluation import evaluate
from ranktrace_replay import Code, attribute, replay
from tests.replay import recorded_scores as pipeline

METRICS = ["recall@10", "ndcg@10"]
CODE = Code(callable=pipeline.search)
# The change, the same as arguments of `rewritten`, the true metrics, and the limits on recall that the record allows.
TABLE = {
    "without rerank": ({"without": "rerank"}, {"without": "rerank"}, (0.8717, 0.7813), None),
    "without top": ({"without": "top"}, {"without": "top"}, (0.9150, 0.8583), None),
    "fusion.k=15": ({"set": {"fusion.k": 15}}, {"k": 15}, (0.8850, 0.8416), None),
    "fusion.k=35": ({"set": {"fusion.k": 35}}, {"k": 35}, (0.9200, 0.8622), (0.8433, 0.9217)),
    "without bm25": ({"without": "bm25"}, {"without": "bm25"}, (0.8550, 0.8227), (0.1667, 0.8567)),
    "without dense": ({"without": "dense"}, {"without": "dense"}, (0.9167, 0.8594), (0.1733, 0.9233)),
    "without fusion": ({"without": "fusion"}, {"without": "fusion"}, (0.9267, 0.8651), (0.0, 0.9350)),
}
each_row = pytest.mark.parametrize(("change", "rewrite", "truth", "limits"), TABLE.values(), ids=TABLE)


@pytest.fixture(scope="module")
def recorded(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder))
        run = evaluate(pipeline.search, dataset=pipeline.FOLDER, name="run", metrics=METRICS, db=folder / "t.duckdb")
    assert (run.failed, [round(value, 4) for value in run.metrics.values()]) == (0, [0.9150, 0.8583])
    return folder / "t.duckdb"


@pytest.fixture(scope="module")
def attributed(recorded, tmp_path_factory):
    db = shutil.copy(recorded, tmp_path_factory.mktemp("attributed"))
    pipeline.scored.clear()
    return db, attribute("run", live=True, by="type", code=CODE, db=db), pipeline.scored.copy()


def assert_true_rankings(result, rewrite, truth):
    texts = {q["_id"]: q["text"] for q in map(json.loads, (pipeline.FOLDER / "queries.jsonl").read_text().splitlines())}
    assert {q.query_id: q.ranking for q in result.queries} == {
        identifier: pipeline.rewritten(text, **rewrite) for identifier, text in texts.items()
    }
    assert tuple(round(effect.after, 4) for effect in result.effects[:2]) == truth


@each_row
def test_the_record_alone(recorded, change, rewrite, truth, limits):
    result = replay("run", metrics=METRICS, db=recorded, **change)
    if limits is None:
        assert result.labels == {"exact": 300}
        assert_true_rankings(result, rewrite, truth)
    else:
        recall, ndcg = result.effects[:2]
        assert (result.labels, result.delta) == ({"bounded": 300}, None)
        assert (round(recall.low, 4), round(recall.high, 4)) == limits
        assert ndcg.low <= truth[1] <= ndcg.high


def test_a_bound_is_worded_by_its_informative_side(recorded):
    assert replay("run", without="bm25", db=recorded).summary.startswith("bm25 earns at least 0.058 of recall@10")
    assert "could rise by at most 0.020" in replay("run", without="fusion", db=recorded).summary


@each_row
def test_live(recorded, change, rewrite, truth, limits):
    result = replay("run", metrics=METRICS, live=True, code=CODE, db=shutil.copy(recorded, "."), **change)
    assert (result.labels, result.live.drifted, result.live.withdrawn) == ({"observed": 300}, 0, ())
    assert_true_rankings(result, rewrite, truth)
    low, high = result.effects[0].interval
    assert low < result.delta < high


def test_a_live_attribution_scores_each_candidate_once(attributed):
    _, result, scored = attributed
    assert (set(scored.values()), round(len(scored) / 300)) == ({1}, 86)
    deltas = {operator.name: round(operator.delta, 4) for operator in result.operators}
    assert deltas == {"bm25": -0.06, "dense": 0.0017, "fusion": 0.0117, "rerank": -0.0433, "top": 0.0}
    assert [operator.name for operator in result.operators if operator.significant] == ["bm25", "rerank"]
    assert sum(operator.shapley.value for operator in result.operators) == pytest.approx(0.9150)
    assert [(s.value, s.effect.n) for s in result.operators[0].slices] == [("bridge", 224), ("comparison", 76)]


@each_row
def test_after_it_everything_is_exact_offline(attributed, change, rewrite, truth, limits):
    result = replay("run", metrics=METRICS, db=attributed[0], **change)
    assert result.labels == {"exact": 300}
    assert_true_rankings(result, rewrite, truth)
