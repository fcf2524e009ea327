import itertools
import math

import numpy as np
import pytest
from scipy import stats

from benchmarks.gate_simulation import MARGIN, SHAPES, bootstrap_pass_rate, verdict_rates
from ranktrace._errors import InputError
from ranktrace_evaluation.datasets import read_trec_run
from ranktrace_evaluation.metrics import Judgments, Metric
from ranktrace_evaluation.statistics import (
    benjamini_hochberg,
    holm,
    interval,
    margin_test,
    paired_effect,
    paired_p,
    queries_to_settle,
)
from tests.evaluation.qrels import read_qrels
from tests.support import labelled


def race(deltas, mean):
    """The same p-value another way: the chance that a chain of exponential waits ends before a second chain does."""
    payoffs = np.append(deltas, -1.0) - mean
    losses = -payoffs[payoffs < 0]
    chance = [1.0] * len(losses) + [0.0]
    for gain in payoffs[payoffs > 0]:
        for at in reversed(range(len(losses))):
            chance[at] = (losses[at] * chance[at] + gain * chance[at + 1]) / (gain + losses[at])
    return chance[0]


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_the_p_value_matches_an_exact_recurrence(shape):
    random = np.random.default_rng(0)
    for n, gap in itertools.product((1, 2, 5, 20, 100), (0.001, 0.03, 0.2)):
        deltas = shape(random, 0.02, (1, n))[0]
        mean = max(deltas.mean() - gap, -0.999)
        if mean < deltas.mean():
            assert margin_test(deltas, -mean).p_within == pytest.approx(race(deltas, mean), rel=1e-3)


@pytest.mark.parametrize(("hits", "n"), [(0, 1), (1, 1), (0, 10), (3, 10), (299, 300), (1, 10**6), (400_000, 10**6)])
def test_on_hits_and_misses_the_interval_is_clopper_pearsons(hits, n):
    expected = stats.binomtest(hits, n).proportion_ci(0.95)
    assert interval(np.arange(n) < hits, low=0, high=1) == pytest.approx(tuple(expected), rel=1e-4, abs=1e-11)


def test_on_many_queries_the_interval_is_as_tight_as_the_normal_one():
    values = np.random.default_rng(0).beta(2, 5, 1_000_000)
    low, high = interval(values, low=0, high=1)
    half = 1.96 * values.std() / 1000
    assert (values.mean() - low, high - values.mean()) == pytest.approx((half, half), rel=0.01)


def test_ten_unchanged_queries_prove_little():
    assert interval([0.0] * 10, low=-1, high=1) == pytest.approx((-0.3085, 0.3085), abs=1e-4)
    assert interval([], low=-1, high=1) == (-1, 1)
    assert margin_test([0.0] * 10, 0.02).p_within > 0.5
    assert margin_test([], 0.02).p_within == margin_test([], 0.02).p_beyond == 1


def test_order_does_not_matter():
    values = np.random.default_rng(0).uniform(-1, 1, 3000)
    assert interval(values, low=-1, high=1) == interval(values[::-1], low=-1, high=1)
    assert paired_p(values) == paired_p(values[::-1])


@pytest.mark.parametrize("values", [[1.5], [math.nan], [-0.1]])
def test_a_value_out_of_range_is_refused(values):
    with pytest.raises(ValueError, match="range"):
        interval(values, low=0, high=1)


def test_a_confidence_in_percent_is_refused():
    with pytest.raises(InputError, match=r"such as 0\.95"):
        interval([0.5], low=0, high=1, confidence=95)


@pytest.mark.parametrize("support", [(-1.0, 0.0, 1.0), (-1.0, 0.0, 0.1), (-0.4, 0.0, 0.6)])
def test_coverage_holds_exactly_for_every_distribution_on_three_values(support):
    n = 8
    samples = np.array([(a, b, n - a - b) for a in range(n + 1) for b in range(n + 1 - a)])
    limits = np.array([interval(np.repeat(support, counts), low=-1, high=1) for counts in samples])
    for chances in np.random.default_rng(0).dirichlet([0.5] * 3, 500):
        likelihood, mean = stats.multinomial.pmf(samples, n, chances), chances @ support
        assert likelihood @ (limits[:, 0] > mean) <= 0.025
        assert likelihood @ (limits[:, 1] < mean) <= 0.025


@pytest.mark.parametrize("name", SHAPES)
def test_false_verdicts_stay_within_the_level(name):
    shape, trials = SHAPES[name], 150
    assert shape(np.random.default_rng(0), -MARGIN, (1, 10**6)).mean() == pytest.approx(-MARGIN, abs=6e-4)
    for n in (10, 50, 300):
        assert max(verdict_rates(shape, -MARGIN, n, trials)) * trials <= stats.binom.ppf(0.99, trials, 0.05)


def test_the_simulation_shows_power_and_catches_a_test_that_is_not_valid():
    assert verdict_rates(SHAPES["dense"], MARGIN, 300, 50)[0] > 0.9
    assert bootstrap_pass_rate(SHAPES["skewed"], -MARGIN, 10, 200) > 0.5


def test_unchanged_runs_pass_a_margin_of_two_points_at_149_queries():
    assert margin_test([0.0] * 148, 0.02).p_within > 0.05 >= margin_test([0.0] * 149, 0.02).p_within
    assert queries_to_settle([0.0] * 10, 0.02) == 149


def test_the_queries_said_to_settle_it_do():
    worse = [-0.5, 0.0, 0.0, 0.25]
    repeats = queries_to_settle(worse, 0.02) // 4
    assert margin_test(worse * repeats, 0.02).p_beyond > 0.05 >= margin_test(worse * (repeats + 1), 0.02).p_beyond
    assert queries_to_settle([-0.02] * 10, 0.02) is None
    assert queries_to_settle([0.0] * 10, 0.0) is None


def test_the_trec_dl_runs_are_decided_both_ways():
    folder, metric = labelled("trec-dl-2019"), Metric.parse("ndcg@10")
    grades = read_qrels(folder / "qrels.dl19-passage.txt")
    runs = (read_trec_run(folder / f"run.{name}.txt") for name in ("bm25", "colbert"))
    bm25, colbert = (np.array([metric.score(run[q].ids, Judgments(grades[q])) for q in grades]) for run in runs)
    assert (bm25.mean(), colbert.mean()) == pytest.approx((0.5058, 0.7320), abs=5e-5)
    better, worse = margin_test(colbert - bm25, 0.02), margin_test(bm25 - colbert, 0.02)
    assert better.p_within < 0.01 < better.p_beyond
    assert worse.p_beyond < 0.01 < worse.p_within


def test_paired_p_is_exact_on_few_changes():
    deltas = np.random.default_rng(0).normal(0.1, 0.2, 10).round(1)
    expected = stats.permutation_test((deltas,), np.sum, permutation_type="samples").pvalue
    assert paired_p([*deltas, *[0.0] * 500]) == pytest.approx(expected)
    assert paired_p([0.0] * 10) == paired_p([]) == paired_p([0.5, -0.5] * 20) == 1.0


def test_paired_p_matches_the_sign_test_and_the_t_test_where_they_apply():
    assert paired_p([1.0] * 60 + [-1.0] * 40) == pytest.approx(stats.binomtest(60, 100).pvalue, abs=0.005)
    assert stats.binomtest(100, 100).pvalue <= paired_p([1.0] * 100) < 1e-20
    for n in (200, 5000):
        deltas = np.random.default_rng(n).normal(0, 0.2, n)
        deltas += 0.4 / math.sqrt(n) - deltas.mean()
        assert paired_p(deltas) == pytest.approx(stats.ttest_1samp(deltas, 0).pvalue, abs=0.005)


def test_corrections():
    assert holm([0.01, 0.04, 0.03, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.6])
    assert holm([0.9, 0.8]) == [1.0, 1.0]
    ps = list(np.random.default_rng(0).random(30).round(1) ** 3)
    assert benjamini_hochberg(ps) == pytest.approx(list(stats.false_discovery_control(ps)))
    assert holm([]) == benjamini_hochberg([]) == []


def test_a_paired_effect_takes_rounding_for_a_tie_and_nothing_larger():
    deltas = [0.1 + 0.2 - 0.3, 0.5, 0.25, -1e-10]
    effect = paired_effect(deltas)
    assert (effect.n, effect.wins, effect.losses, effect.ties) == (4, 2, 1, 1)
    assert effect.delta_low == effect.delta_high == pytest.approx(0.1875)
    assert effect.interval == pytest.approx(interval(deltas, low=-1, high=1))
    assert effect.p_sign_flip == paired_p(deltas[1:])


def test_a_paired_effect_between_limits_claims_only_what_holds_at_both():
    effect = paired_effect([0.5] * 30 + [-0.5] * 30, [0.5] * 60)
    assert (effect.known, effect.wins, effect.losses, effect.ties) == (False, 30, 0, 0)
    assert (effect.delta_low, effect.delta_high, effect.p) == (0, 0.5, 1)
    assert effect.interval[0] < 0 < 0.5 < effect.interval[1]
    assert paired_effect([0.5] * 60).p < 0.001


def test_counts_of_deltas_from_several_parts_give_the_effect_of_the_whole():
    whole = paired_effect([0.5] * 30 + [0.0] * 50 + [-0.25] * 20)
    parts = paired_effect([0.5, 0.0, -0.25, 0.5], counts=[10, 50, 20, 20])
    for figure in ("n", "wins", "losses", "ties", "delta_low", "interval", "p", "p_sign_flip"):
        assert getattr(parts, figure) == getattr(whole, figure)
