"""What replay, attribute and suggest return. Their fields are the keys of `--json`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ranktrace.internal import Displayable
from ranktrace_replay.offline.engine import Label


@dataclass(frozen=True)
class Effect:
    """What a change does to the mean of one metric. A value that is not known is None, and still has bounds."""

    metric: str
    n: int
    """How many judged queries the means are over."""
    before: float
    """The mean without the change."""
    after: float | None
    """The mean with the change. None unless it is known for every query."""
    low: float
    """The least that `after` can be. A query that cannot be replayed counts as 0."""
    high: float
    """The most that `after` can be. A query that cannot be replayed counts as 1."""
    delta: float | None
    """`after` minus `before`."""
    delta_low: float
    """The least that `delta` can be."""
    delta_high: float
    """The most that `delta` can be."""
    interval: tuple[float, float]
    """The paired 95% confidence interval of `delta`, widened to take in its bounds."""
    p: float
    """The two-sided p-value for a `delta` of zero, by the test that gives the interval."""
    wins: int
    """How many queries surely score higher."""
    losses: int
    """How many queries surely score lower."""
    ties: int
    """How many queries surely score the same. The rest of `n` are undecided."""

    @property
    def undecided(self) -> int:
        return self.n - self.wins - self.losses - self.ties


@dataclass(frozen=True)
class QueryReplay:
    query_id: str
    """The query's id; for a production search, the trace's id."""
    label: Label
    """How far this answer can be trusted. See docs/concepts.md#labels-of-a-replay."""
    ranking: list[str] | None
    """The final ranking with the change, as ids. None if it is not known."""
    before: float | None
    """The query's score on `metric` without the change. None if it has no judgments."""
    after: float | None
    """Its score with the change. None unless `low` and `high` are equal."""
    low: float | None
    """The least that `after` can be. None if the query is not replayable, or has no judgments."""
    high: float | None
    """The most that `after` can be. None when `low` is."""
    reason: str | None
    """Why the answer is bounded, inferred or not replayable."""
    drift: str | None = None
    """The first call at which its unchanged live run differed from the trace, if any. `before` is then that run's."""


@dataclass(frozen=True)
class Similarity:
    """Each figure is a lower and an upper bound on the mean over searches. The two are equal if all is known."""

    k: int
    """The depth that is compared: the metric's, or 10."""
    overlap: tuple[float, float]
    """The share of the recorded top k that is still in the top k."""
    rank_biased_overlap: tuple[float, float]
    """That share at each depth, weighted by 0.9 for each rank down, and extrapolated past k."""


@dataclass(frozen=True)
class LiveReport:
    searches: int
    """How many searches were run with the real code."""
    resumed: int
    """How many searches were answered by an earlier, interrupted replay."""
    calls: int
    """How many operator calls ran."""
    calls_saved: int
    """How many more were answered from an identical earlier call."""
    scores_saved: int
    """How many scores `rt.ops.rescore` reused, in the calls that ran."""
    drifted: int
    """How many searches gave another result than the recorded one when they were run unchanged."""
    drift_at: Mapping[str, int]
    """Those searches, counted by the first call that differed."""
    withdrawn: tuple[str, ...]
    """A sentence for each rule or inference that the live runs contradicted."""
    not_reused: tuple[str, ...] = ()
    """The operators whose results were no longer reused, because a search that was run in full disagreed."""


@dataclass(frozen=True)
class Disagreement:
    query_id: str
    label: Label
    """The label that the offline answer had."""
    offline: list[str] | None
    """The final ranking by offline replay, as ids. None if that gave only bounds."""
    live: list[str] | None
    """The final ranking of the live run, as ids. None if it gave none."""
    reason: str
    """The rule or inference that is to blame."""


@dataclass(frozen=True)
class Audit:
    sampled: int
    """How many searches were chosen to be run live."""
    compared: int
    """How many of those could be run, with no drift and the same result twice."""
    disagreements: tuple[Disagreement, ...]
    """The offline answers that the live runs contradicted."""
    drifted: int
    """How many searches gave another result than the recorded one when they were run unchanged."""
    nondeterministic: tuple[str, ...]
    """The calls whose results differed between two unchanged runs of one search."""
    withdrawn: tuple[str, ...]
    """A sentence for each rule or inference that the live runs contradicted."""


@dataclass(frozen=True)
class RuleHint:
    operator: str
    """The operator that the rule fits."""
    rule: str
    """The rule, as a line to paste into the operator's decorator."""
    promise: str
    """What you vouch for by declaring it, since traces cannot show that."""


@dataclass(frozen=True)
class Replay(Displayable):
    run: str | None
    without: tuple[str, ...]
    """The operators that were removed."""
    set: Mapping[str, Any]
    """The new value of each `OPERATOR.PARAMETER` that was changed."""
    summary: str
    n: int
    """How many searches were replayed."""
    labels: Mapping[str, int]
    """How many answers have each label. See docs/concepts.md#labels-of-a-replay."""
    metric: str
    delta: float | None
    """The change in `metric`: after minus before. None unless it is known for every judged query."""
    effects: tuple[Effect, ...]
    """One for each metric, then one for `judged` at the first one's depth. Empty if nothing is judged."""
    similarity: Similarity
    """How much of the recorded top k stays. It needs no judgments."""
    latency_delta_ms: float
    """The estimated change in a search's mean time, in milliseconds."""
    cost_delta_per_1000: float
    """The estimated change in the declared cost of 1,000 searches."""
    reasons: Mapping[str, int]
    """Each reason why an answer is bounded, inferred or not replayable, with the number of such answers."""
    assumes: tuple[str, ...]
    """The rules and inferences that the answers rest on."""
    hints: tuple[RuleHint, ...]
    """Rules that you could declare, for operators that have none."""
    live: LiveReport | None
    """What a live replay ran. None without `--live`."""
    audit: Audit | None
    """What `--audit` found. None without it."""
    queries: tuple[QueryReplay, ...]
    """The answer for each query of a run, or for the first 1,000 production searches."""
    workers: int | None = field(default=None, metadata={"optional": True})
    """On Ray, how many took part."""


@dataclass(frozen=True)
class Slice:
    key: str
    """The key in the queries' metadata."""
    value: str
    """The value that these queries have for it, or `(none)`."""
    effect: Effect
    """The effect of removing the operator, on these queries."""
    p_adjusted: float
    """The effect's p-value, after the Benjamini-Hochberg correction over the slices."""


@dataclass(frozen=True)
class Shapley:
    """An operator's mean contribution over all orders of adding the operators."""

    value: float | None
    """In the metric's units. None if it has only bounds."""
    low: float
    """The least that `value` can be."""
    high: float
    """The most that `value` can be."""
    error: float
    """The standard error from sampling orders; 0 when all were counted."""
    inferred: bool = False
    """Whether it rests on `inferred` answers, perhaps for the removal of other operators."""


@dataclass(frozen=True)
class Contribution:
    name: str
    kind: str
    label: Label
    """The label that all its answers have. If they differ, `inferred` if any is, and otherwise `bounded`."""
    labels: Mapping[str, int]
    """How many answers have each label. See docs/concepts.md#labels-of-a-replay."""
    delta: float | None
    """The change in the metric without it, which is negative if it helps. None if that has only bounds."""
    effect: Effect
    """The same change, with its bounds and confidence interval."""
    p_adjusted: float
    """The effect's p-value, after the Benjamini-Hochberg correction over the operators."""
    significant: bool
    """Whether `p_adjusted` is at most 0.05."""
    shapley: Shapley | None
    """Its Shapley value. None for an operator that cannot be removed."""
    milliseconds: float
    """Its own mean time in a search, as recorded."""
    cost_per_1000: float
    """Its own declared cost for 1,000 searches."""
    slices: tuple[Slice, ...]
    """The effect for each value of `--by`. Empty without that option."""
    reason: str | None
    """The commonest reason why its answers are inferred, or else bounded or not replayable."""


@dataclass(frozen=True)
class Attribution(Displayable):
    run: str | None
    summary: str
    metric: str
    n: int
    """How many judged queries were replayed."""
    total: float
    """The metric with nothing removed."""
    base: float | None
    """The metric with all removable operators removed. Shapley values add up to `total` minus this. None if it has only
    bounds."""
    sampled: bool
    """Whether the Shapley values come from a sample of the orders of removal."""
    operators: tuple[Contribution, ...]
    """What each operator contributes."""
    assumes: tuple[str, ...]
    """The rules and inferences that the figures rest on."""
    hints: tuple[RuleHint, ...]
    """Rules that you could declare, for operators that have none."""
    live: LiveReport | None
    """What a live replay ran. None without `--live`."""
    condition: str | None = None
    """The assumption behind the inferred figures, as a clause that starts with "if". None if there are none."""
    workers: int | None = field(default=None, metadata={"optional": True})
    """On Ray, how many took part."""


@dataclass(frozen=True)
class Suggestion:
    goal: str
    """`quality` if it raises the metric, or `latency` if it saves time."""
    without: tuple[str, ...]
    """The operators to remove."""
    set: Mapping[str, Any]
    """The new value of each `OPERATOR.PARAMETER`."""
    change: str
    """The same in words, such as `with merge.k=30`."""
    label: Label
    """The label that all its answers have. If they differ, `inferred` if any is, and otherwise `bounded`."""
    effect: Effect
    """Its effect on the held-out queries. For a change in `open`, on the queries that it was chosen on."""
    latency_delta_ms: float
    """The estimated change in a search's mean time, in milliseconds."""
    cost_delta_per_1000: float
    """The estimated change in the declared cost of 1,000 searches."""
    helps: tuple[str, ...]
    """The ids of the queries that surely gain."""
    hurts: tuple[str, ...]
    """The ids of the queries that surely lose."""
    condition: str | None = None
    """The assumption behind an inferred one, as a clause that starts with "if". Otherwise None."""
    drifted: int = 0
    """How many searches, of both halves, drifted when they were run live. With any, it is not confirmed."""
    code: str | None = None
    """A line to paste, for another fusion method or a change to an engine's hybrid request. Otherwise None."""


@dataclass(frozen=True)
class Suggestions(Displayable):
    run: str | None
    summary: str
    metric: str
    chosen_on: int
    """How many queries the changes were chosen on."""
    tested_on: int
    """How many held-out queries they were tested on."""
    tried: int
    """How many changes were tried."""
    suggestions: tuple[Suggestion, ...]
    """The changes that the held-out queries confirmed."""
    unconfirmed: tuple[Suggestion, ...]
    """Changes that the held-out queries did not confirm, or whose live searches drifted."""
    open: tuple[Suggestion, ...]
    """Changes that could help, but need scores that were never recorded. `--live` settles them. Printed as
    "unsettled"."""
    assumes: tuple[str, ...]
    """The rules and inferences that the answers rest on."""
    live: LiveReport | None
    """What a live replay ran. None without `--live`."""
    probable: tuple[Suggestion, ...] = ()
    """Changes that hold on the held-out queries, but on `inferred` answers. A live replay can confirm one."""
    labels: Mapping[str, int] = field(default_factory=dict)
    """How many of the changes tried have each label. See docs/concepts.md#labels-of-a-replay."""
