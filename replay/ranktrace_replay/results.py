"""What replay, attribute and suggest return. Their fields are the keys of `--json`."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ranktrace_collector.store.interface import RunRecord
from ranktrace_evaluation.diagnosis.explain import counted
from ranktrace_evaluation.runs import model_caution
from ranktrace_replay.change import Change
from ranktrace_replay.offline.engine import Label
from ranktrace_replay.pipeline_profile import RESULT, Assumption, Facts, known_rule


@dataclass(frozen=True)
class Effect:
    """What a change does to one metric, over all labelled queries. What is not known is None, and still has limits."""

    metric: str
    n: int
    before: float
    after: float | None
    low: float
    high: float
    """Limits of `after`. A query that cannot be replayed counts as anything from 0 to 1."""
    delta: float | None
    delta_low: float
    delta_high: float
    interval: tuple[float, float]
    """A paired 95% interval for the delta on queries like these. It spans the limits."""
    p: float
    """Two-sided, for a mean delta of zero, by the test that gives the interval."""
    wins: int
    losses: int
    ties: int
    """Queries that surely gain, surely lose, and surely stay. The rest are undecided."""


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
    """Limits of `after`; None if the query is not replayable, or has no labels."""
    reason: str | None


@dataclass(frozen=True)
class Similarity:
    """How much of the recorded top k stays. Each is a pair of limits on the mean, equal where all is known."""

    k: int
    overlap: tuple[float, float]
    rank_biased_overlap: tuple[float, float]


@dataclass(frozen=True)
class LiveReport:
    searches: int
    resumed: int
    """Searches answered by an earlier, interrupted replay."""
    calls: int
    calls_saved: int
    """Operator calls that ran, and those answered from an identical earlier call."""
    scores_saved: int
    """Candidates that `ops.rescore` did not score again in the calls that ran."""
    drifted: int
    """Searches whose unchanged run differs from the record."""
    drift_at: Mapping[str, int]
    withdrawn: tuple[str, ...]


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
class Replay:
    run: str | None
    without: tuple[str, ...]
    set: Mapping[str, Any]
    summary: str
    n: int
    labels: Mapping[str, int]
    metric: str
    delta: float | None
    """After minus before, of `metric`, over all labelled queries; None unless it is known for every one."""
    effects: tuple[Effect, ...]
    """One for each metric, then one for `judged` at the first one's depth. Empty if nothing is labelled."""
    similarity: Similarity
    latency_delta_ms: float
    cost_delta_per_1000: float
    """Estimated changes in a search's mean time, and in the declared cost of 1,000."""
    reasons: Mapping[str, int]
    """Why queries are bounded or not replayable, with how many."""
    assumes: tuple[str, ...]
    hints: tuple[RuleHint, ...]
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


@dataclass(frozen=True)
class Contribution:
    name: str
    kind: str
    label: Label
    """That of all its queries; `bounded` if they differ."""
    labels: Mapping[str, int]
    delta: float | None
    """Of removing it: negative for an operator that earns."""
    effect: Effect
    p_adjusted: float
    significant: bool
    shapley: Shapley | None
    """None for an operator that cannot be removed."""
    milliseconds: float
    cost_per_1000: float
    """Its own, a search and for 1,000, as recorded."""
    slices: tuple[Slice, ...]
    reason: str | None


@dataclass(frozen=True)
class Attribution:
    run: str | None
    summary: str
    metric: str
    n: int
    total: float
    base: float | None
    """The metric with every removable operator removed. Shapley values add up to `total` minus this."""
    sampled: bool
    operators: tuple[Contribution, ...]
    assumes: tuple[str, ...]
    hints: tuple[RuleHint, ...]
    live: LiveReport | None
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
    hurts: tuple[str, ...]


@dataclass(frozen=True)
class Suggestions:
    run: str | None
    summary: str
    metric: str
    chosen_on: int
    tested_on: int
    tried: int
    suggestions: tuple[Suggestion, ...]
    unconfirmed: tuple[Suggestion, ...]
    """Chosen on one half, and not borne out by the other."""
    open: tuple[Suggestion, ...]
    """Changes that could gain, but whose scores were never recorded. A live search would settle them."""
    assumes: tuple[str, ...]
    live: LiveReport | None


FEEDBACK = "Feedback stands in for labels. Only what was shown could get any, so it favours the recorded ranking."
_GENERAL = {
    "pure": (
        "Operators are deterministic, read only their arguments, and know a candidate by its id and score. "
        "What one changes in place matters only through what it returns, unless a recorded search shows otherwise."
    ),
    "branch": (
        "The change sends no search down a branch that no recorded search with the same calls took. "
        "Untraced code that never cut or sorted a list in place would not now."
    ),
    "reuse": "An operator gives the same result for the same arguments, so repeated calls were reused.",
}


def about_labels(run: RunRecord | None) -> tuple[str, ...]:
    return model_caution(run.manifest) if run else (FEEDBACK,)


def assumptions(assumes: Iterable[Assumption], all_facts: Collection[Facts]) -> tuple[str, ...]:
    """The particular ones first."""
    ordered = sorted(
        assumes, key=lambda assumption: (assumption.kind in _GENERAL, assumption.kind != "rule", assumption)
    )
    return tuple(_assumption(assumption, all_facts) for assumption in ordered)


def _assumption(assumption: Assumption, all_facts: Collection[Facts]) -> str:
    kind, name, detail = assumption
    if kind in _GENERAL:
        return _GENERAL[kind]
    if kind == "copy":
        return f"{capital(_slot(name, detail))} is a copy that never cut or reordered anything, and would not now."
    if kind == "argument":
        record = next(f.survey.arguments[name, detail] for f in all_facts if (name, detail) in f.survey.arguments)
        if record.sources:
            return f"The argument `{detail}` of {name} always equalled one that was traced, and would still."
        always = record.first.value if record.first.faithful else "the same"
        return f"The argument `{detail}` of {name} was always {always}, and does not depend on earlier results."
    texts = {text for facts in all_facts if name in facts.operators for text in facts.operators[name].rules}
    types = " or ".join(sorted({type(rule).__name__ for rule in map(known_rule, texts) if rule}))
    if kind == "stand_in":
        return f"The code of {name} cannot be given the new value, so its {types} rule ran in its place."
    return f"{name} follows its {types} rule beyond the inputs that it was recorded with."


def withdrawal(assumption: Assumption, how: str) -> str:
    kind, name, detail = assumption
    subject = {
        "rule": f"The rule of {name} is wrong:",
        "argument": f"The argument `{detail}` of {name} depends on earlier results: it",
        "copy": f"{capital(_slot(name, detail if kind == 'copy' else '0'))} is no plain copy: it",
        "branch": f"What {name} returns decides which operators run: it",
        "pure": f"{name} depends on more than its arguments: it",
    }.get(kind, f"An offline answer about {name}")
    return f"{subject} {how}."


def _slot(name: str, slot: str) -> str:
    return f"what {name or 'the pipeline'} returns" if int(slot) == RESULT else f"input {int(slot) + 1} of {name}"


def capital(text: str) -> str:
    return text[0].upper() + text[1:]


def verdict(change: Change, effect: Effect, labels: Mapping[str, int]) -> str:
    """One sentence, worded by the informative side of the limits."""
    metric, low, high = effect.metric, effect.delta_low, effect.delta_high
    opening = capital(str(change))
    if labels.get("not_replayable", 0) == sum(labels.values()):
        return f"{opening}, {metric} is unknown: no query can be replayed."
    if effect.delta is not None and effect.after is not None:
        if not effect.wins and not effect.losses:
            return f"{opening}, {metric} stays at {effect.before:.4f} on every query."
        move = "rises" if effect.delta > 0 else "falls" if effect.delta < 0 else "goes"
        moved = f"{opening}, {metric} {move} from {effect.before:.4f} to {effect.after:.4f} ({effect.delta:+.4f})"
        return moved + (
            ", which could be chance." if effect.n > 1 and effect.interval[0] < 0 < effect.interval[1] else "."
        )
    name = next(iter(change.without)) if len(change.without) == 1 and not change.settings else None
    if high < 0:
        least = down(-high)
        finding = (
            f"{name} earns at least {least} of {metric}" if name else f"{opening}, {metric} falls by at least {least}"
        )
    elif low > 0:
        least = down(low)
        finding = (
            f"{name} costs at least {least} of {metric}" if name else f"{opening}, {metric} rises by at least {least}"
        )
    elif high <= -low:
        finding = f"{opening}, {metric} " + (f"could rise by at most {_up(high)}" if high else "cannot rise")
    else:
        finding = f"{opening}, {metric} " + (f"could fall by at most {_up(-low)}" if low else "cannot fall")
    return f"{finding}: it would go from {effect.before:.4f} to between {effect.low:.4f} and {effect.high:.4f}."


def down(value: float) -> str:
    """Rounded so that the claim stays true."""
    return f"{int(value * 1000 + 1e-9) / 1000:.3f}" if value >= 0.001 else f"{value:.1e}"


def _up(value: float) -> str:
    return f"{math.ceil(value * 1000 - 1e-9) / 1000:.3f}"


def movement(change: Change, similarity: Similarity, n: int) -> str:
    low, high = similarity.overlap
    share = f"{low:.1%}" if high - low < 5e-4 else f"between {low:.1%} and {high:.1%}"
    order = " but changes order" if low == 1 and similarity.rank_biased_overlap[1] < 1 - 5e-4 else ""
    searches = counted(n, "search", "searches")
    return f"{capital(str(change))}, {share} of the top {similarity.k} stays{order}, over {searches}."
