"""What the stored live results of a run say about one change, without running any code again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ranktrace.internal import Ranking
from ranktrace_evaluation.formats import queries
from ranktrace_evaluation.identifiers import every_id
from ranktrace_evaluation.metrics import Metric
from ranktrace_replay import report
from ranktrace_replay.assumptions import condition_in
from ranktrace_replay.cases import CaseAnswers
from ranktrace_replay.change import Change
from ranktrace_replay.counterfactual import query_replay
from ranktrace_replay.effects import ChangeTotals, search_effect
from ranktrace_replay.offline.engine import ReplayAnswer, refused
from ranktrace_replay.results import Attribution, Effect, QueryReplay, Replay, Suggestions
from ranktrace_replay.source import ReplayCase, TraceSource

_UNJUDGED = "the live replay met chunks whose judgments were not stored; replay it live with this metric"


def rescored(result: Replay, traces: TraceSource, metric: Metric, ids: Sequence[str] | None = None) -> Replay:
    """A live replay's stored rankings under another metric, for these queries or for all. It must not have drifted."""
    change, earlier = Change.of(result.without, result.set), {query.query_id: query for query in result.queries}
    totals, scored = ChangeTotals(change, [metric]), []
    for place, case in enumerate(traces.cases(ids)):
        answer = _answer(case, earlier[case.id])
        score = search_effect(CaseAnswers(case, case.ids, [answer]), answer, change, [metric])
        totals.add(score, place)
        scored.append(query_replay(score, earlier[case.id].ranking))
    if not totals.ids:
        return result
    effect = totals.effect()
    return replace(
        result,
        summary=report.effect_summary(change, effect, totals.label_counts, condition_in(totals.reason)),
        n=totals.n,
        labels=totals.label_counts,
        metric=str(metric),
        delta=effect.delta,
        effects=(effect,),
        reasons=totals.reasons,
        queries=tuple(scored),
    )


def _answer(case: ReplayCase, query: QueryReplay) -> ReplayAnswer:
    if query.ranking is None:
        return ReplayAnswer("not_replayable", reason=query.reason)
    if (judgments := case.judgments) is not None:
        recorded = set(every_id(case.trace))
        by_parent = case.matching.parents and (not recorded or (case.trace and case.trace.parents))
        # Only the live run saw which document or passage a new chunk belongs to.
        new_chunks = (by_parent or judgments.by_text or case.matching.by_option) and {*query.ranking} - recorded
        if new_chunks or not judgments.unread.isdisjoint([*case.ids, *query.ranking]):
            return refused(_UNJUDGED)
    return ReplayAnswer(query.label, Ranking(query.ranking), query.reason)


def tried_live(offline: Replay, results: Iterable[Attribution | Suggestions]) -> Iterator[Replay]:
    """The same change and metric, as live attributions and suggestions measured it. They keep no query's ranking."""
    change = Change.of(offline.without, offline.set)
    for result in results:
        if result.live is None or result.metric != offline.metric:
            continue
        for effect, labels, reason in _measured(result, change):
            summary = report.effect_summary(change, effect, labels, condition_in(reason))
            if isinstance(result, Suggestions):
                summary += f" `suggest --live` measured that, on {queries(effect.n)}."
            yield replace(
                offline,
                summary=report.with_drift(summary, result.live),
                n=effect.n,
                labels=labels,
                delta=effect.delta,
                effects=(effect,),
                reasons={reason: labels["not_replayable"]} if reason and "not_replayable" in labels else {},
                assumes=result.assumes,
                hints=(),
                live=result.live,
                queries=(),
            )


def _measured(result: Attribution | Suggestions, change: Change) -> list[tuple[Effect, Mapping[str, int], str | None]]:
    if isinstance(result, Attribution):
        return [(each.effect, each.labels, each.reason) for each in result.operators if Change.of(each.name) == change]
    found = (*result.suggestions, *result.unconfirmed, *result.open)
    same = [each for each in found if Change.of(each.without, each.set) == change]
    return [(each.effect, {each.label: each.effect.n}, each.condition) for each in same]
