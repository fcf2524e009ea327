"""What replay, attribute and suggest return. Their fields are the keys of `--json`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ranktrace.internal import Displayable
from ranktrace_replay.offline.engine import Label


@dataclass(frozen=True)
class Effect:
    """What a change does to one metric, over all labelled queries. What is not known is None, and still has bounds."""

    metric: str
    n: int
    before: float
    after: float | None
    low: float
    """The least that `after` can be. A query that cannot be replayed counts as 0."""
    high: float
    """The most that it can be. Such a query counts as 1."""
    delta: float | None
    delta_low: float
    delta_high: float
    interval: tuple[float, float]
    """A paired 95% interval for the delta on queries like these. It spans the bounds."""
    p: float
    """Two-sided, for a mean delta of zero, by the test that gives the interval."""
    wins: int
    losses: int
    ties: int
    """`wins` surely gain, `losses` surely lose, and these surely stay. Other queries are undecided."""

    @property
    def undecided(self) -> int:
        return self.n - self.wins - self.losses - self.ties


@dataclass(frozen=True)
class QueryReplay:
    query_id: str
    """For a production search, the trace's id."""
    label: Label
    ranking: list[str] | None
    """The new final ranking, where it is known."""
    before: float | None
    after: float | None
    low: float | None
    high: float | None
    """`low` and this bound `after`. Both are None if the query is not replayable, or has no labels."""
    reason: str | None
    drift: str | None = None
    """The first call at which its unchanged live run differed from the record. `before` is then that run's."""


@dataclass(frozen=True)
class Similarity:
    """How much of the recorded top k stays. Each is a pair of bounds on the mean, equal where all is known."""

    k: int
    overlap: tuple[float, float]
    rank_biased_overlap: tuple[float, float]


@dataclass(frozen=True)
class LiveReport:
    searches: int
    resumed: int
    """Searches answered by an earlier, interrupted replay."""
    calls: int
    """Operator calls that ran."""
    calls_saved: int
    """Those that were answered from an identical earlier call."""
    scores_saved: int
    """Candidates that `ops.rescore` did not score again in the calls that ran."""
    drifted: int
    """Searches whose unchanged run differs from the record."""
    drift_at: Mapping[str, int]
    withdrawn: tuple[str, ...]
    not_reused: tuple[str, ...] = ()
    """Operators for which reuse was turned off, because a search that was run in full disagreed."""


@dataclass(frozen=True)
class Disagreement:
    query_id: str
    label: Label
    offline: list[str] | None
    live: list[str] | None
    reason: str


@dataclass(frozen=True)
class Audit:
    sampled: int
    compared: int
    """Those that could be run, and whose unchanged runs matched the record and each other."""
    disagreements: tuple[Disagreement, ...]
    drifted: int
    nondeterministic: tuple[str, ...]
    withdrawn: tuple[str, ...]


@dataclass(frozen=True)
class RuleHint:
    operator: str
    rule: str
    """A line to paste."""
    promise: str
    """What that would vouch for, which traces cannot show."""


@dataclass(frozen=True)
class Replay(Displayable):
    run: str | None
    without: tuple[str, ...]
    set: Mapping[str, Any]
    summary: str
    n: int
    labels: Mapping[str, int]
    """How many answers have each label."""
    metric: str
    delta: float | None
    """After minus before, of `metric`, over all labelled queries; None unless it is known for every one."""
    effects: tuple[Effect, ...]
    """One for each metric, then one for `judged` at the first one's depth. Empty if nothing is labelled."""
    similarity: Similarity
    latency_delta_ms: float
    """The estimated change in a search's mean time."""
    cost_delta_per_1000: float
    """The estimated change in the declared cost of 1,000 searches."""
    reasons: Mapping[str, int]
    """Why queries are bounded, inferred or not replayable, with how many."""
    assumes: tuple[str, ...]
    """The rules and inferences that the answers rest on."""
    hints: tuple[RuleHint, ...]
    """Rules that fit operators which have none."""
    live: LiveReport | None
    audit: Audit | None
    queries: tuple[QueryReplay, ...]
    """All of a run's; of production searches, the first 1,000."""
    workers: int | None = field(default=None, metadata={"optional": True})
    """On Ray, how many took part."""


@dataclass(frozen=True)
class Slice:
    key: str
    value: str
    effect: Effect
    p_adjusted: float


@dataclass(frozen=True)
class Shapley:
    """An operator's mean contribution over all orders of adding the operators."""

    value: float | None
    low: float
    high: float
    error: float
    """The standard error from sampling orders; 0 when all were counted."""
    inferred: bool = False
    """It rests on `inferred` answers, perhaps for the removal of other operators."""


@dataclass(frozen=True)
class Contribution:
    name: str
    kind: str
    label: Label
    """That of all its queries; where they differ, `inferred` if any is, else `bounded`."""
    labels: Mapping[str, int]
    delta: float | None
    """Of removing it: negative for an operator that earns."""
    effect: Effect
    p_adjusted: float
    significant: bool
    shapley: Shapley | None
    """None for an operator that cannot be removed."""
    milliseconds: float
    """Its own mean time in a search, as recorded."""
    cost_per_1000: float
    """Its own cost for 1,000 searches."""
    slices: tuple[Slice, ...]
    reason: str | None


@dataclass(frozen=True)
class Attribution(Displayable):
    run: str | None
    summary: str
    metric: str
    n: int
    total: float
    """The metric with nothing removed."""
    base: float | None
    """The metric with every removable operator removed. Shapley values add up to `total` minus this."""
    sampled: bool
    """Whether the Shapley values come from a sample of the orders of removal."""
    operators: tuple[Contribution, ...]
    assumes: tuple[str, ...]
    hints: tuple[RuleHint, ...]
    live: LiveReport | None
    condition: str | None = None
    """What the inferred figures rest on, from "if"."""
    workers: int | None = field(default=None, metadata={"optional": True})
    """On Ray, how many took part."""


@dataclass(frozen=True)
class Suggestion:
    goal: str
    """`quality` or `latency`."""
    without: tuple[str, ...]
    set: Mapping[str, Any]
    change: str
    label: Label
    effect: Effect
    """On the half of the queries that played no part in choosing it; for an open question, on the other half."""
    latency_delta_ms: float
    cost_delta_per_1000: float
    helps: tuple[str, ...]
    """The queries that surely gain."""
    hurts: tuple[str, ...]
    """The queries that surely lose."""
    condition: str | None = None
    """What an inferred one rests on, from "if"."""
    drifted: int = 0
    """Searches, of both halves, whose unchanged live run differs from the record. With any, it is not confirmed."""
    code: str | None = None
    """For another method of fusion, or a change to an engine's hybrid request: a line to paste."""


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
    """Chosen on one half, and not borne out by the other; or drifted."""
    open: tuple[Suggestion, ...]
    """Changes that could gain, but whose scores were never recorded. A live search would settle them."""
    assumes: tuple[str, ...]
    live: LiveReport | None
    probable: tuple[Suggestion, ...] = ()
    """Borne out by the other half, but on inferred answers. A live replay of one would confirm it."""
    labels: Mapping[str, int] = field(default_factory=dict)
    """How many of the changes tried have each label."""
