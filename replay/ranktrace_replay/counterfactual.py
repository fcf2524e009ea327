"""`replay`: what the results, and the metric, would be with operators removed or changed."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

from ranktrace.internal import InputError, Ranking
from ranktrace_collector.connection import Location
from ranktrace_collector.store.interface import Result
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.ray.cluster import RaySettings
from ranktrace_evaluation.reports.summary import need_labels, parse_metrics
from ranktrace_replay import rule_fitting
from ranktrace_replay.cases import Row, known_ids
from ranktrace_replay.change import Change
from ranktrace_replay.effects import ChangeTotals, Score, scored
from ranktrace_replay.live.engine import Code
from ranktrace_replay.partial_ranking import PartialRanking, places
from ranktrace_replay.results import QueryReplay, Replay, Similarity, about_labels, assumptions, movement, verdict
from ranktrace_replay.runner import Progress, ReplayRunner
from ranktrace_replay.source import TraceSource, Traffic, held, in_one_pass, validate

PERSISTENCE = 0.9
"""Of rank-biased overlap: the first ten ranks carry most of the weight."""


class Similarities:
    def __init__(self, k: int) -> None:
        self._k, self._n = k, 0
        self._sums = [0.0] * 4

    def add(self, compared: Sequence[float]) -> None:
        """Take in what `compare` gave for one search."""
        self._n += 1
        for place, value in enumerate(compared):
            self._sums[place] += value

    def result(self) -> Similarity:
        a, b, c, d = (total / max(self._n, 1) for total in self._sums)
        return Similarity(self._k, (a, c), (b, d))


def compare(before: Sequence[str], after: Ranking | PartialRanking | None, k: int) -> tuple[float, float, float, float]:
    """Overlap at k and rank-biased overlap at their least, then both at their greatest."""
    if after is None:
        return 0.0, 0.0, 1.0, 1.0
    top = _ranks(before[:k])
    if isinstance(after, Ranking):
        if not top:
            return (float(not after.ids),) * 4
        latest = earliest = _ranks(after.ids[:k])
    else:
        found = places(after, top or None)
        if not top:
            return 0.0, 0.0, *(float(not any(place.certain for place in found)),) * 2
        earliest = {p.entry.id: p.first for p in reversed(found)}
        latest = {p.entry.id: p.last for p in reversed(found) if p.certain}
    least = _overlaps(top, latest, k)
    return *least, *(least if latest is earliest else _overlaps(top, earliest, k))


def _ranks(ids: Sequence[str]) -> dict[str, int]:
    """Of each id's first occurrence."""
    return dict(zip(reversed(ids), range(len(ids) - 1, -1, -1), strict=True))


def _overlaps(top: dict[str, int], ranks: dict[str, int], k: int) -> tuple[float, float]:
    """Agreement at a depth is the share of the old top that is in the new. Past k, it is taken to stay as it is."""
    old, both = [0] * k, [0] * k
    for identifier, rank in top.items():
        old[rank] = 1
        if (depth := ranks.get(identifier, k)) < k:
            both[depth if depth > rank else rank] += 1
    return _agreement(tuple(both), tuple(old))


@lru_cache(maxsize=4096)
def _agreement(both: tuple[int, ...], old: tuple[int, ...]) -> tuple[float, float]:
    total, weight, agreement = 0.0, 1.0, 0.0
    for shared, size in zip(accumulate(both), accumulate(old), strict=True):
        agreement = shared / size
        total += weight * agreement
        weight *= PERSISTENCE
    return agreement, min(1.0, (1 - PERSISTENCE) * total + weight * agreement)


_LISTED_SEARCHES = 1_000
_DEFAULT_DEPTH = 10
_DEEPEST = 1_000


def replay(
    source: str | Traffic,
    *,
    without: Iterable[str] | str = (),
    set: Mapping[str, Any] | None = None,
    metrics: Iterable[str] | str | None = None,
    only: Iterable[str] | None = None,
    live: bool = False,
    audit: int = 0,
    code: Code | None = None,
    ray: str | None = None,
    db: Location = None,
    progress: Progress | None = None,
) -> Replay:
    """Replay a run, or production traffic, with a change.

    Args:
        source: A run's name or id, or a `Traffic`.
        without: Operators to remove.
        set: New values, such as `{"fusion.k": 50}`.
        metrics: The first leads the result. By default, the first that the run was evaluated with.
        only: The ids of the queries, or of the production traces, to answer for. The rest still serve as evidence.
        live: Run the real code.
        audit: First run this many queries live, and withdraw any assumption that they contradict.
        ray: A Ray cluster's address, or `local`, to share the searches among its workers.
        progress: Called with the searches done, and their total.
    """
    change = Change.of(without, set)
    chosen = parse_metrics(metrics or ())
    if audit < 0:
        raise InputError("an audit takes a number of queries, from 1.")
    ids = None if only is None else [only] if isinstance(only, str) else list(only)
    cluster = None if ray is None else RaySettings.checked(ray)

    def answer(subject: TraceSource) -> Replay:
        if chosen and subject.run is not None:
            need_labels(subject.run, str(chosen[0]))
        measures = chosen or subject.metrics[:1]
        result = replay_subject(subject, change, measures, ids, live, audit, code, progress, cluster)
        if ids is None:
            key = json.dumps([change.flags, result.metric, "live" if live else "offline"])
            subject.keep([Result(subject.scope, "replay", key, dataclasses.asdict(result))])
        return result

    if isinstance(source, Traffic) and ids is None and not (live or audit or cluster):
        return in_one_pass(source, db, answer)
    with held(db, runs_code=bool(live or audit or cluster)) as store:
        return answer(TraceSource(source, store, listed=bool(live or cluster)))


def replay_subject(
    subject: TraceSource,
    change: Change,
    metrics: tuple[Metric, ...],
    ids: list[str] | None = None,
    live: bool = False,
    audit: int = 0,
    code: Code | None = None,
    progress: Progress | None = None,
    ray: RaySettings | None = None,
) -> Replay:
    """For a caller that keeps a surveyed subject between replays. Stores nothing but what live runs teach."""
    validate(change, subject)
    if ids is not None:
        wanted, ids = ids, [case.id for case in subject.cases(ids)]
        if missing := {*wanted}.difference(ids):
            raise InputError(f"{subject.name} has no query or trace {min(missing)!r}. See `ranktrace traces`.")
    study = ReplayRunner(subject, live, code, progress, audit=bool(audit), ray=ray)
    audited = study.audit(change, audit, ids) if audit else None
    depth = min(metrics[0].k or _DEFAULT_DEPTH, _DEEPEST)
    tally = ChangeTotals(change, tuple(dict.fromkeys([*metrics, Metric("judged", depth)])))
    similarities = Similarities(depth)
    queries: list[QueryReplay] = []
    with contextlib.closing(study.measured([change], partial(_measure, change, tally.metrics, depth), ids)) as results:
        for score, compared, ranking in results:
            tally.add(score)
            similarities.add(compared)
            if subject.run is not None or len(queries) < _LISTED_SEARCHES:
                queries.append(_query(score, ranking))
    effects = tuple(map(tally.effect, range(len(tally.metrics)))) if tally.ids else ()
    labels = {str(label): count for label, count in tally.labels.most_common()}
    similarity = similarities.result()
    assumes = assumptions(tally.assumes, subject.facts.values())
    sentences = [] if subject.run and effects else [movement(change, similarity, tally.n)]
    if effects:
        sentences.append(verdict(change, effects[0], labels))
        assumes += about_labels(subject.run)
    return Replay(
        run=subject.run.id if subject.run else None,
        without=tuple(sorted(change.without)),
        set=change.values,
        summary=" ".join(sentences),
        n=tally.n,
        labels=labels,
        metric=str(metrics[0]),
        delta=effects[0].delta if effects else None,
        effects=effects,
        similarity=similarity,
        latency_delta_ms=tally.latency_ms,
        cost_delta_per_1000=tally.cost_per_1000,
        reasons=dict(tally.reasons.most_common()),
        assumes=assumes,
        hints=rule_fitting.hints(subject) if any("rule" in reason for reason in tally.reasons) else (),
        live=study.finish(),
        audit=audited,
        queries=tuple(queries),
        workers=study.workers,
    )


def _measure(
    change: Change, metrics: Sequence[Metric], depth: int, row: Row
) -> tuple[Score, Sequence[float], list[str] | None]:
    [answer] = row.answers
    return scored(row, answer, change, metrics), compare(row.before, answer.outcome, depth), known_ids(answer.outcome)


def _query(score: Score, ranking: list[str] | None) -> QueryReplay:
    before, low, high = score.values[0] if score.values else (None, None, None)
    if score.label == "not_replayable":
        low = high = None
    return QueryReplay(score.id, score.label, ranking, before, low if low == high else None, low, high, score.reason)
