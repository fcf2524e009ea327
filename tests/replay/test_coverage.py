"""Offline replay of pipelines that have decorators and no rules, against the same pipelines really changed."""

import importlib

import pytest

from benchmarks import replay_coverage
from benchmarks.pipelines.library import QUERIES
from benchmarks.pipelines.truth import Truth
from benchmarks.pipelines.what_ifs import WHAT_IFS
from ranktrace.internal import Session
from ranktrace_evaluation.datasets import Query
from ranktrace_evaluation.runner.target import Target


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coverage")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder / "state"))
        return replay_coverage.measure(folder)


def test_nine_in_ten_what_ifs_are_answered(results):
    refused = [result for result in results if result.overall.label == "not_replayable"]
    assert len(results) - len(refused) >= replay_coverage.ANSWERED * len(results)


def test_nearly_all_inferred_what_ifs_are_right(results):
    inferred = [result.overall.right for result in results if result.overall.label == "inferred"]
    assert inferred
    assert sum(inferred) >= replay_coverage.INFERRED_RIGHT * len(inferred)


def test_no_exact_or_bounded_answer_is_wrong(results):
    sure = [(result.name, a) for result in results for a in result.answers if a.label in ("exact", "bounded")]
    assert sure
    assert not {name for name, answer in sure if not answer.right}


@pytest.mark.parametrize("pipeline", WHAT_IFS)
def test_the_unchanged_truth_is_what_is_recorded(pipeline):
    module = importlib.reload(importlib.import_module(f"benchmarks.pipelines.{pipeline}"))
    target = Target.load(module.search)
    with Session() as session:
        traces = {query["id"]: target.record(session, Query(query["id"], query["text"])) for query in QUERIES}
    assert {key: trace.ranking.ids for key, trace in traces.items()} == Truth(pipeline).rankings
