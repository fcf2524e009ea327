"""Intervals and tests over queries, which assume only that each query's value lies in a known range.

The sample is joined by one more value, the worst possible, and the p-value against "the mean is at most m" is the
chance that a uniformly random (Dirichlet) weighting of those values averages m or less. That is the chance that
sum(E_i * (x_i - m)) <= 0 for independent exponential E_i. Its Chernoff bound is one over the wealth of the best
constant bet against m, prod(1 + bet * (x_i - m)), so the test rejects whenever any mixture of such bets would.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ranktrace.internal import InputError

_TIE_DIGITS = 12
TIE = 10.0**-_TIE_DIGITS
"""Values this near are one value, reached by sums in another order."""
_GRID = 512
_ROUNDING = 1e-9
_STEP = 0.4
_STEPS = 16
_probit = NormalDist().inv_cdf


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """Distinct values in [low, high] and how often each occurred. Their order is forgotten."""

    values: NDArray[np.float64]
    counts: NDArray[np.float64]
    low: float
    high: float

    @classmethod
    def of(cls, values: ArrayLike, low: float, high: float, counts: ArrayLike | None = None) -> Sample:
        distinct, places = np.unique(np.asarray(values, dtype=np.float64).ravel(), return_inverse=True)
        repeats = np.bincount(places, None if counts is None else np.asarray(counts))
        slack = _ROUNDING * (high - low)
        if not -math.inf < low <= high < math.inf or not ((distinct >= low - slack) & (distinct <= high + slack)).all():
            raise ValueError(f"values must be numbers in the finite range [{low}, {high}]")
        distinct, weights = distinct.clip(low, high), repeats.astype(np.float64)
        if len(distinct) > _GRID and distinct[-1] > distinct[0]:
            # Sharing a value between its two neighbours on a grid keeps the mean and can only add spread.
            position = (distinct - distinct[0]) / (distinct[-1] - distinct[0]) * (_GRID - 1)
            below = np.minimum(position.astype(np.int64), _GRID - 2)
            upper = weights * (position - below)
            shared = np.bincount(np.append(below, below + 1), np.append(weights - upper, upper)).astype(np.float64)
            distinct, weights = np.linspace(distinct[0], distinct[-1], _GRID)[shared > 0], shared[shared > 0]
        return cls(distinct, weights, low, high)

    @property
    def n(self) -> float:
        return float(self.counts.sum())

    @property
    def mean(self) -> float:
        return float(np.clip(self.values @ self.counts / self.n, self.values[0], self.values[-1]))

    def interval(self, confidence: float = 0.95) -> tuple[float, float]:
        values, counts = tuple(self.values.tolist()), tuple(self.counts.tolist())
        return _limits(values, counts, self.low, self.high, _alpha(confidence) / 2)

    def negated(self) -> Sample:
        return Sample(-self.values[::-1], self.counts[::-1], -self.high, -self.low)

    def resized(self, n: int) -> Sample:
        return Sample(self.values, self.counts * (n / self.n), self.low, self.high)

    def lower_limit(self, alpha: float) -> float:
        """The largest mean that `p_above` rules out at level `alpha`."""
        if not self.n or self.mean <= self.low:
            return float(self.low)
        mean = self.mean
        spread = math.sqrt(float(self.counts @ (self.values - mean) ** 2) + (mean - self.low) ** 2) / (self.n + 1)

        # On the normal scale the p-value is nearly a straight line, so few evaluations find the root.
        @functools.cache
        def excess(candidate: float) -> float:
            return _probit(min(max(self.p_above(candidate), 1e-300), 1 - 1e-9)) - _probit(alpha)

        above, below = mean, max(mean + spread * _probit(alpha), (mean + self.low) / 2)
        while excess(below) > 0:
            above, below = below, max(2 * below - mean - math.ulp(mean), self.low)
        return _root(excess, below, above, 1e-6)

    def p_above(self, mean: float) -> float:
        """The p-value for a true mean above `mean`; 1 where the sample's own mean is not above it."""
        if mean < self.low:
            return 0.0
        if not self.n or self.mean <= mean:
            return 1.0
        if mean - self.low <= (self.high - self.low) * 1e-30:
            return 0.0
        # Scaled so that the worst value is -1, and a bet lies between 0 and 1.
        payoffs = (np.append(self.values, self.low) - mean) / (mean - self.low)
        return min(_chance_of_no_gain(payoffs, np.append(self.counts, 1.0)), 1.0)


def _chance_of_no_gain(payoffs: NDArray[np.float64], counts: NDArray[np.float64]) -> float:
    """P(sum(E_i * payoff_i) <= 0), each payoff occurring `counts` times, to four digits or more.

    It is the integral of 1 / (bet * wealth(bet)) / (2 pi i) up the complex plane. Along the path of steepest descent
    from the saddle point the integrand is a Gaussian in `u` times a smooth factor, for which a few even steps suffice.
    """
    weighted = payoffs * counts
    # The factor 1 - bet takes out the pole at the worst value.
    bet = _root(lambda bet: (bet - 1) * (1 + bet * float(weighted @ (1 / (1 + bet * payoffs)))), 0.0, 1 - 1e-15, 1e-13)
    peak = math.exp(-float(counts @ np.log1p(bet * payoffs))) / bet
    if not peak:
        return 0.0
    slopes, counts = np.append(payoffs / (1 + bet * payoffs), 1 / bet), np.append(counts, 1.0)
    weighted = slopes * counts
    offset, direction = 0j, 1j / math.sqrt(float(weighted @ slopes))
    total, previous = direction.imag / 2, direction
    for step in range(1, _STEPS + 1):
        u = step * _STEP
        change = (1.5 * direction - 0.5 * previous) * _STEP
        for _ in range(50):
            # The path stays above the real axis, where the logarithms have their cuts.
            while (offset + change).imag <= 0:
                change /= 2
            offset += change
            factors = 1 + offset * slopes
            derivative = complex(weighted @ (1 / factors))
            error = u * u / 2 - complex(counts @ np.log(np.abs(factors)), counts @ np.angle(factors))
            change = error / derivative
            if abs(error) < 1e-7 * math.exp(u * u / 6):
                break
        else:
            raise ArithmeticError("the path of steepest descent was lost")
        previous, direction = direction, u / derivative
        total += math.exp(-u * u / 2) * direction.imag
    return float(peak * total * _STEP / math.pi)


def _root(function: Callable[[float], float], low: float, high: float, tolerance: float) -> float:
    """Where a function that is negative at `low` and positive at `high` is zero, by Ridders' method.

    SciPy has this, but importing it would add about a second to every command that prints an interval.
    """
    at_low, at_high = function(low), function(high)
    while high - low > 1e-13 * max(abs(low), abs(high)) and low < (middle := (low + high) / 2) < high:
        at_middle = function(middle)
        guess = middle - (middle - low) * at_middle / (math.sqrt(at_middle**2 - at_low * at_high) or 1.0)
        guess = min(max(guess, low), high)
        if abs(at_guess := function(guess)) <= tolerance:
            return guess
        for point, value in ((middle, at_middle), (guess, at_guess)):
            if value < 0 and point > low:
                low, at_low = point, value
            elif value >= 0 and point < high:
                high, at_high = point, value
    return low


_ENUMERATED = 14
_FLIPS = 20_000
_FLIPPED = 256
_MAX_QUERIES = 10_000_000


def interval(values: ArrayLike, *, low: float, high: float, confidence: float = 0.95) -> tuple[float, float]:
    """A two-sided interval for the mean of per-query values that are known to lie in [low, high]."""
    return Sample.of(values, low, high).interval(confidence)


def share_interval(share: float, n: float) -> tuple[float, float]:
    """Wilson's 95% interval of a share that was seen among `n` independent draws."""
    share, spread = min(share, 1.0), _probit(0.975) ** 2 / n
    middle, half = share + spread / 2, math.sqrt(spread * (share * (1 - share) + spread / 4))
    return max(0.0, min(share, (middle - half) / (1 + spread))), min(1.0, max(share, (middle + half) / (1 + spread)))


# Metrics often share their values, as recall and hit rate do with one relevant document, and pages are reloaded.
@functools.lru_cache(maxsize=128)
def _limits(
    values: tuple[float, ...], counts: tuple[float, ...], low: float, high: float, tail: float
) -> tuple[float, float]:
    sample = Sample(np.array(values), np.array(counts), low, high)
    return sample.lower_limit(tail), 0.0 - sample.negated().lower_limit(tail)


@dataclass(frozen=True, slots=True)
class MarginTest:
    """Two one-sided p-values about a mean delta, where higher is better."""

    p_within: float
    """Small when the regression is shown to be less than the margin."""
    p_beyond: float
    """Small when the regression is shown to be more than the margin."""


def margin_test(deltas: ArrayLike, margin: float, *, low: float = -1.0, high: float = 1.0) -> MarginTest:
    """Test the mean of paired deltas (after minus before), each in [low, high], against a regression of `margin`."""
    sample = Sample.of(deltas, low, high)
    return MarginTest(sample.p_above(-margin), sample.negated().p_above(margin))


def queries_to_settle(
    deltas: ArrayLike, margin: float, *, low: float = -1.0, high: float = 1.0, confidence: float = 0.95
) -> int | None:
    """How many queries in all, with deltas like these, would decide `margin_test`. None if ten million would not."""
    alpha = _alpha(confidence)
    sample = Sample.of(deltas, low, high)
    if not sample.n:
        return None
    if sample.mean < -margin:
        sample, margin = sample.negated(), -margin
    sizes = range(_MAX_QUERIES + 1)
    enough = bisect.bisect_left(sizes, True, lo=1, key=lambda n: sample.resized(n).p_above(-margin) <= alpha)
    return enough if enough in sizes else None


def paired_p(deltas: ArrayLike) -> float:
    """The two-sided p-value of a sign-flip test that two systems are interchangeable on every query."""
    values = np.asarray(deltas, dtype=np.float64)
    if not np.isfinite(values).all():
        raise ValueError("deltas must be finite")
    values = np.sort(values[values != 0])
    if not len(values):
        return 1.0
    sizes = np.sort(np.abs(values))[::-1]
    # Sums that differ only by rounding are ties, and ties count against significance.
    observed = abs(float(values.sum())) - 1e-12 * float(sizes.sum())
    if len(sizes) <= _ENUMERATED:
        sums = np.zeros(1)
        for size in sizes:
            sums = np.concatenate([sums - size, sums + size])
        return float(np.mean(np.abs(sums) >= observed))
    random = np.random.default_rng(0)
    distinct, counts = np.unique(sizes, return_counts=True)
    rest = sizes[:0]
    if len(distinct) > _FLIPPED:
        # Each delta past the largest few hundred carries a sliver of the variance, so together they are normal.
        rest = sizes[sizes < distinct[-_FLIPPED]]
        distinct, counts = distinct[-_FLIPPED:], counts[-_FLIPPED:]
    sums = random.normal(0.0, math.sqrt(float(rest @ rest)), _FLIPS)
    for size, count in zip(distinct, counts, strict=True):
        heads = random.integers(0, 2, _FLIPS, np.int8) if count == 1 else random.binomial(count, 0.5, _FLIPS)
        sums += size * (2.0 * heads - count)
    reached = int(np.count_nonzero(np.abs(sums) >= observed))
    # Hoeffding's bound on the exact p-value goes below what the flips can resolve.
    bound = 1.0 if reached else 2 * math.exp(-(observed**2) / (2 * float(sizes @ sizes)))
    return min((reached + 1) / (_FLIPS + 1), bound)


@dataclass(frozen=True, eq=False)
class PairedEffect:
    """What a change did to a metric over the same queries. Intervals and tests are worked out when asked for."""

    lows: NDArray[np.float64]
    highs: NDArray[np.float64]
    """The least and the greatest that each delta can be. They are equal where it is known."""
    counts: NDArray[np.int64]
    """How many queries have each."""

    @property
    def n(self) -> int:
        return int(self.counts.sum())

    @property
    def wins(self) -> int:
        return int(self.counts[self.lows > 0].sum())

    @property
    def losses(self) -> int:
        return int(self.counts[self.highs < 0].sum())

    @property
    def ties(self) -> int:
        """A query whose limits leave its direction open is no win, loss or tie."""
        return int(self.counts[(self.lows == 0) & (self.highs == 0)].sum())

    @property
    def known(self) -> bool:
        return bool((self.lows == self.highs).all())

    @property
    def delta_low(self) -> float:
        """The least that the mean delta can be; the mean delta itself if it is `known`."""
        return math.fsum(self.lows * self.counts) / self.n

    @property
    def delta_high(self) -> float:
        return math.fsum(self.highs * self.counts) / self.n

    @property
    def interval(self) -> tuple[float, float]:
        """At 95%, whatever each delta is between its limits."""
        return self._sample(self.lows).interval()[0], self._sample(self.highs).interval()[1]

    @property
    def p(self) -> float:
        """Two-sided, against a mean delta of zero. It agrees with `interval`."""
        return min(1.0, 2 * min(self._sample(self.lows).p_above(0), self._sample(self.highs).negated().p_above(0)))

    @property
    def p_sign_flip(self) -> float:
        """Two-sided, against the two systems being interchangeable. It is the more sensitive, but needs `known`."""
        if not self.known:
            raise ValueError("a sign-flip test needs every delta")
        return paired_p(np.repeat(self.lows, self.counts).round(_TIE_DIGITS))

    def _sample(self, deltas: NDArray[np.float64]) -> Sample:
        return Sample.of(deltas, -1.0, 1.0, self.counts)


def rounded(value: float) -> float:
    """To a multiple of `TIE`, for sorting: figures that differ only by the error of their arithmetic are equal."""
    return round(value, _TIE_DIGITS)


def paired_effect(
    deltas: ArrayLike, highs: ArrayLike | None = None, *, counts: ArrayLike | None = None
) -> PairedEffect:
    """From each query's metric after a change, minus its metric before. A delta within `TIE` of zero is a tie.

    Where only limits are known, `deltas` has the lower and `highs` the upper. With `counts`, each delta stands for so
    many queries, so that the parts of a large job need only count their distinct deltas and add up the counts.
    """
    ends = np.clip(np.array([deltas, deltas if highs is None else highs], dtype=np.float64), -1, 1)
    ends[np.abs(ends) < TIE] = 0.0
    return PairedEffect(ends[0], ends[1], np.asarray(np.ones(len(ends[0])) if counts is None else counts, np.int64))


def holm(ps: Sequence[float]) -> list[float]:
    """Adjusted p-values, in the order given, that control the chance of any false finding."""
    order = np.argsort(ps)
    adjusted = np.maximum.accumulate(np.asarray(ps, dtype=np.float64)[order] * np.arange(len(ps), 0, -1))
    return [min(float(p), 1.0) for p in adjusted[np.argsort(order)]]


def benjamini_hochberg(ps: Sequence[float]) -> list[float]:
    """Adjusted p-values, in the order given, that control the expected share of false findings."""
    order = np.argsort(ps)[::-1]
    adjusted = np.minimum.accumulate(np.asarray(ps, dtype=np.float64)[order] * len(ps) / np.arange(len(ps), 0, -1))
    return [min(float(p), 1.0) for p in adjusted[np.argsort(order)]]


def _alpha(confidence: float) -> float:
    if not 0.5 < confidence < 1:
        raise InputError(f"a confidence of {confidence} is out of range. Give one between 0.5 and 1, such as 0.95.")
    return 1 - confidence
