"""How often the gate's own decision rule gives each verdict, on seeded deltas whose true mean is known."""

from __future__ import annotations

from collections.abc import Callable
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from ranktrace_evaluation.gate.results import severest
from ranktrace_evaluation.gate.significance import (
    Sampled,
    cost_evidence,
    decide,
    increase_evidence,
    mean_evidence,
    percentile_evidence,
)

MARGIN = 0.02
CONFIDENCE = 0.95
TRIALS = 2000
POWER_TRIALS = 400
SIZES = (10, 50, 300)

Shape = Callable[[np.random.Generator, float, tuple[int, int]], NDArray[np.float64]]


def sparse(random: np.random.Generator, mean: float, size: tuple[int, int]) -> NDArray[np.float64]:
    """One query in ten moves, by 0.25 to 0.75."""
    up = (1 + mean / 0.05) / 2
    return random.choice([1, -1, 0], size, p=[0.1 * up, 0.1 * (1 - up), 0.9]) * random.uniform(0.25, 0.75, size)


def skewed(random: np.random.Generator, mean: float, size: tuple[int, int]) -> NDArray[np.float64]:
    """Three queries in a hundred lose everything, and the rest gain a little."""
    gain = (mean + 0.03) / 0.97
    return np.where(random.random(size) < 0.03, -1.0, 2 * gain * random.random(size))


def dense(random: np.random.Generator, mean: float, size: tuple[int, int]) -> NDArray[np.float64]:
    """Every query moves, with a standard deviation of 0.15."""
    return mean + (random.beta(8.5, 8.5, size) - 0.5) * 1.27


def all_or_nothing(random: np.random.Generator, mean: float, size: tuple[int, int]) -> NDArray[np.float64]:
    """Queries are won or lost outright, and only in one direction: the hardest case for a test."""
    return np.sign(mean) * (random.random(size) < abs(mean))


SHAPES: dict[str, Shape] = {"sparse": sparse, "skewed": skewed, "dense": dense, "all or nothing": all_or_nothing}


def verdict(*checks: Sampled) -> str:
    return severest(decision.verdict for decision in decide(checks, CONFIDENCE))


def _shares(verdicts: list[str]) -> tuple[float, float]:
    return verdicts.count("PASS") / len(verdicts), verdicts.count("FAIL") / len(verdicts)


def verdict_rates(shape: Shape, mean: float, n: int, trials: int = TRIALS) -> tuple[float, float]:
    """The shares of PASS and of FAIL."""
    samples = shape(np.random.default_rng(n), mean, (trials, n))
    return _shares([verdict(mean_evidence(deltas, MARGIN)) for deltas in samples])


def bootstrap_pass_rate(shape: Shape, mean: float, n: int, trials: int = TRIALS) -> float:
    """The usual alternative, on the same samples: PASS if the percentile bootstrap's lower limit clears the margin."""
    resamples = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), 1000) / n
    means = shape(np.random.default_rng(n), mean, (trials, n)) @ resamples.T
    return float(np.mean(np.quantile(means, 1 - CONFIDENCE, axis=1) > -MARGIN))


def several_checks(shape: Shape, n: int, checks: int = 5) -> tuple[float, float]:
    """False PASS with one check at the margin and the rest sure to pass; false FAIL with all at the margin."""
    samples = shape(np.random.default_rng(n), -MARGIN, (POWER_TRIALS * checks, n))
    evidence = [mean_evidence(deltas, MARGIN) for deltas in samples]
    sure = [mean_evidence(np.ones(n), MARGIN)] * (checks - 1)
    passes = [verdict(each, *sure) for each in evidence]
    fails = [verdict(*evidence[start : start + checks]) for start in range(0, len(evidence), checks)]
    return passes.count("PASS") / len(passes), fails.count("FAIL") / len(fails)


def _times(random: np.random.Generator, n: int) -> NDArray[np.float64]:
    """Log-normal, with a 95th percentile of 1."""
    return random.lognormal(-0.5 * NormalDist().inv_cdf(0.95), 0.5, n)


def _costs(random: np.random.Generator, n: int) -> NDArray[np.float64]:
    return random.uniform(0.5, 1.5, n)


def _rare_costs(random: np.random.Generator, n: int) -> NDArray[np.float64]:
    """One search in a hundred takes a fallback that costs 21 times as much, which the cost test assumes away."""
    return np.where(random.random(n) < 0.01, 21.0, 1.0) / 1.2


BUDGETS: dict[str, Callable[[np.random.Generator, int, float], Sampled]] = {
    "latency_p95, max": lambda r, n, load: percentile_evidence(load * _times(r, n), 0.95, 1.0),
    "latency_p95, max_increase": lambda r, n, load: increase_evidence(
        _times(r, n), 1.2 * load * _times(r, n), 0.95, 0.2
    ),
    "cost, max": lambda r, n, load: cost_evidence(np.zeros(n), load * _costs(r, n), 1.0, relative=False),
    "cost, max, rare dear searches": lambda r, n, load: cost_evidence(
        np.zeros(n), load * _rare_costs(r, n), 1.0, relative=False
    ),
}
"""Each is given the true value as a share of its limit."""


def budget_rates(name: str, n: int, load: float, trials: int) -> tuple[float, float]:
    random = np.random.default_rng(n)
    return _shares([verdict(BUDGETS[name](random, n, load)) for _ in range(trials)])


def _heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")


def _row(name: str, n: int, *rates: float) -> None:
    print(f"| {name} | {n} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)


def main() -> None:
    print(f"Margin {MARGIN}, confidence {CONFIDENCE}, {TRIALS} trials a cell ({POWER_TRIALS} for power).")
    errors = ("false PASS", "bootstrap's false PASS", "false FAIL")
    _heading("deltas", "n", *errors, "PASS at 0", "PASS at +0.02", "FAIL at -0.05")
    for name, shape in SHAPES.items():
        for n in SIZES:
            false_pass, false_fail = verdict_rates(shape, -MARGIN, n)
            power = [verdict_rates(shape, mean, n, POWER_TRIALS)[mean < 0] for mean in (0.0, MARGIN, -0.05)]
            _row(name, n, false_pass, bootstrap_pass_rate(shape, -MARGIN, n), false_fail, *power)
    _heading("five checks", "n", "false PASS", "false FAIL")
    for name, shape in SHAPES.items():
        _row(name, SIZES[-1], *several_checks(shape, SIZES[-1]))
    _heading("limit", "n", "false PASS", "false FAIL", "PASS at 75% of it")
    for name in BUDGETS:
        for n in SIZES:
            _row(name, n, *budget_rates(name, n, 1.0, TRIALS), budget_rates(name, n, 0.75, POWER_TRIALS)[0])
