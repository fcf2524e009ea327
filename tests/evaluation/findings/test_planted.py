"""A few trials of each row of `make bench ONLY=findings`."""

import pytest

from benchmarks.findings import TABLES, healthy_trial, planted_trial
from benchmarks.planted import traffic
from benchmarks.planted.healthy import STYLES
from tests.support import labelled

KINDS = [pytest.param(table, kind, id=kind) for table in TABLES for kind in table.kinds]


@pytest.fixture(autouse=True)
def data():
    for name in ("hotpotqa-scores", "scifact-scores", "scifact"):
        labelled(name)


@pytest.mark.parametrize(("table", "kind"), KINDS)
def test_the_planted_operator_is_named_and_no_other(table, kind):
    widest, *others = table.targeted
    trials = [
        planted_trial(table, kind, variant, spread, 0)
        for place, variant in enumerate(table.kinds[kind])
        for spread in (widest, *(others * 2)[place : place + 1])
    ]
    wrong = [str(trial) for trial in trials if not trial.right or trial.blames_innocent]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(("place", "style"), list(enumerate(STYLES)), ids=list(STYLES))
def test_a_healthy_pipeline_has_no_fault_and_no_change(place, style):
    trial = healthy_trial(style, traffic.HEALTHY_TRAFFIC[place % len(traffic.HEALTHY_TRAFFIC)], 0)
    assert trial.right, str(trial)


def test_a_trending_query_that_a_lane_cannot_answer_is_no_change_in_that_lane():
    trials = [healthy_trial("fallback lane", "a trending query", number) for number in (900, 901)]
    assert all(trial.right for trial in trials), "\n".join(map(str, trials))
