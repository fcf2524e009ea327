"""Replay on a real pipeline's scores, against really running each variant."""

import hashlib
import json
import os
import shutil

import pytest

from ranktrace_evaluation import evaluate
from ranktrace_replay import Code, attribute, replay
from tests.replay import recorded_scores as pipeline
from tests.support import labelled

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
SAMPLE = "ef47a01366f0de31e65f9b37de7e7632b3b66574b8c22f09f7c0367da7c4d337"


def assert_figures(found, expected):
    """They are those of one sample of questions, which CI must have. `make data` draws another."""
    digest = hashlib.sha256((pipeline.FOLDER / "scores.jsonl").read_bytes()).hexdigest()
    if digest == SAMPLE or os.environ.get("RANKTRACE_TEST_REQUIRE_ALL") == "1":
        assert found == expected


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    labelled("hotpotqa-scores")
    folder = tmp_path_factory.mktemp("recorded")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder))
        run = evaluate(pipeline.search, dataset=pipeline.FOLDER, name="run", metrics=METRICS, db=folder / "t.duckdb")
    assert run.failed == 0
    assert_figures([round(value, 4) for value in run.metrics.values()], [0.9150, 0.8583])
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
    assert_figures(tuple(round(effect.after, 4) for effect in result.effects[:2]), truth)


@each_row
def test_the_record_alone(recorded, change, rewrite, truth, limits):
    result = replay("run", metrics=METRICS, db=recorded, **change)
    if limits is None:
        assert result.labels == {"exact": 300}
        assert_true_rankings(result, rewrite, truth)
    else:
        recall, ndcg = result.effects[:2]
        assert result.delta is None
        assert_figures((result.labels, round(recall.low, 4), round(recall.high, 4)), ({"bounded": 300}, *limits))
        assert_figures(ndcg.low <= truth[1] <= ndcg.high, True)


def test_a_bound_is_worded_by_its_informative_side(recorded):
    lane, fusion = (replay("run", without=name, db=recorded).summary for name in ("bm25", "fusion"))
    assert "recall@10" in lane and "recall@10" in fusion
    assert_figures(lane.startswith("bm25 earns at least 0.058 of recall@10"), True)
    assert_figures("could rise by at most 0.020" in fusion, True)


@each_row
def test_live(recorded, change, rewrite, truth, limits):
    result = replay("run", metrics=METRICS, live=True, code=CODE, db=shutil.copy(recorded, "."), **change)
    assert (result.labels, result.live.drifted, result.live.withdrawn) == ({"observed": 300}, 0, ())
    assert_true_rankings(result, rewrite, truth)
    low, high = result.effects[0].interval
    assert low <= result.delta <= high
    assert_figures(low < result.delta < high, True)


def test_a_live_attribution_scores_each_candidate_once(attributed):
    _, result, scored = attributed
    # But for the first three searches and every twentieth, which check the reuse.
    assert len({query for (query, _), times in scored.items() if times > 1}) <= 17
    assert sum(scored.values()) <= 1.05 * len(scored)
    assert_figures(round(len(scored) / 300), 86)
    deltas = {operator.name: round(operator.delta, 4) for operator in result.operators}
    assert_figures(deltas, {"bm25": -0.06, "dense": 0.0017, "fusion": 0.0117, "rerank": -0.0433, "top": 0.0})
    assert_figures([operator.name for operator in result.operators if operator.significant], ["bm25", "rerank"])
    assert_figures(sum(operator.shapley.value for operator in result.operators), pytest.approx(0.9150))
    assert_figures([(s.value, s.effect.n) for s in result.operators[0].slices], [("bridge", 224), ("comparison", 76)])


@each_row
def test_after_it_everything_is_exact_offline(attributed, change, rewrite, truth, limits):
    result = replay("run", metrics=METRICS, db=attributed[0], **change)
    assert result.labels == {"exact": 300}
    assert_true_rankings(result, rewrite, truth)
