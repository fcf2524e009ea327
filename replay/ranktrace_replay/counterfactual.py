"""`replay`: what the results, and the metric, would be with operators removed or changed."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from ranktrace._errors import InputError
from ranktrace_collector.opening import Location
from ranktrace_collector.store import Result
from ranktrace_evaluation.cluster.settings import Settings
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.summary import need_labels, parse_metrics
from ranktrace_replay import fitting, wording
from ranktrace_replay.change import Change
from ranktrace_replay.live import Code
from ranktrace_replay.results import QueryReplay, Replay
from ranktrace_replay.rows import Row, known_ids
from ranktrace_replay.similarity import Similarities, compare
from ranktrace_replay.single_pass import in_one_pass
from ranktrace_replay.study import Progress, Study
from ranktrace_replay.subject import Subject, Traffic, held
from ranktrace_replay.tally import Score, Tally, scored
from ranktrace_replay.validation import validate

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
    cluster = None if ray is None else Settings.checked(ray)

    def answer(subject: Subject) -> Replay:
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
        return answer(Subject(source, store, listed=bool(live or cluster)))


def replay_subject(
    subject: Subject,
    change: Change,
    metrics: tuple[Metric, ...],
    ids: list[str] | None = None,
    live: bool = False,
    audit: int = 0,
    code: Code | None = None,
    progress: Progress | None = None,
    ray: Settings | None = None,
) -> Replay:
    """For a caller that keeps a surveyed subject between replays. Stores nothing but what live runs teach."""
    validate(change, subject)
    if ids is not None:
        wanted, ids = ids, [case.id for case in subject.cases(ids)]
        if missing := {*wanted}.difference(ids):
            raise InputError(f"{subject.name} has no query or trace {min(missing)!r}. See `ranktrace traces`.")
    study = Study(subject, live, code, progress, audit=bool(audit), ray=ray)
    audited = study.audit(change, audit, ids) if audit else None
    depth = min(metrics[0].k or _DEFAULT_DEPTH, _DEEPEST)
    tally = Tally(change, tuple(dict.fromkeys([*metrics, Metric("judged", depth)])))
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
    assumes = wording.assumptions(tally.assumes, subject.facts.values())
    sentences = [] if subject.run and effects else [wording.movement(change, similarity, tally.n)]
    if effects:
        sentences.append(wording.verdict(change, effects[0], labels))
        assumes += wording.about_labels(subject.run)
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
        hints=fitting.hints(subject) if any("rule" in reason for reason in tally.reasons) else (),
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
