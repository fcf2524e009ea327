"""Replay's results in words: one-sentence summaries, assumptions, and the sections that commands and pages show."""

from __future__ import annotations

import math
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from ranktrace_collector import RunRecord
from ranktrace_evaluation import formats
from ranktrace_evaluation.formats import counted, joined, span
from ranktrace_evaluation.runs import model_warnings
from ranktrace_evaluation.sections import Section, Table
from ranktrace_replay.assumptions import AUDIT, GENERATE, ONLY_LIVE, capital, condition_in, short_condition_in
from ranktrace_replay.change import Change
from ranktrace_replay.results import (
    Attribution,
    Audit,
    Contribution,
    Effect,
    LiveReport,
    QueryReplay,
    Replay,
    RuleHint,
    Similarity,
    Slice,
    Suggestion,
    Suggestions,
)

_LISTED = 5
_FEEDBACK = "Feedback is used as judgments. Only results that were shown get any, so it favours the recorded ranking."
Command = Callable[[str, Sequence[str]], str]
"""From a command's name and some options, the line that runs it on the same searches with the real code."""


def label_warnings(run: RunRecord | None) -> tuple[str, ...]:
    return model_warnings(run.manifest) if run else (_FEEDBACK,)


def with_drift(summary: str, live: LiveReport | None) -> str:
    """The warning comes first, since a summary is quoted and clipped."""
    if live is None or not live.drifted:
        return summary
    return f"Drifted: {_drift(live)}, so this is not about the pipeline as it was recorded. {summary}"


def _live_test(live: LiveReport | None) -> tuple[str, ...]:
    """A live answer is inferred only where the search ended at its generator."""
    return ("--live", GENERATE) if live and live.searches else ("--live",)


def _drift(live: LiveReport) -> str:
    return f"{_drifted(live.drifted)}, first at {next(iter(live.drift_at))}"


def _drifted(n: int) -> str:
    differ = counted(n, "search differs from its trace", "searches differ from their traces")
    return f"{differ} even with nothing changed"


def _probably(condition: str | None) -> str:
    return " probably" if condition else ""


def _closed(sentence: str, condition: str | None) -> str:
    return f"{sentence}, {condition}." if condition else f"{sentence}."


def effect_summary(change: Change, effect: Effect, labels: Mapping[str, int], condition: str | None = None) -> str:
    """One sentence, worded by the informative side of the limits. `condition` is what inferred answers rest on."""
    metric, low, high, probably = effect.metric, effect.delta_low, effect.delta_high, _probably(condition)
    subject = f"{capital(str(change))}, {metric}{probably}"
    if labels.get("not_replayable", 0) == sum(labels.values()):
        return f"{subject} is unknown: no query can be replayed."
    if effect.delta is not None and effect.after is not None:
        if not effect.wins and not effect.losses:
            return _closed(f"{subject} stays at {effect.before:.4f} on every query", condition)
        move = "rises" if effect.delta > 0 else "falls" if effect.delta < 0 else "goes"
        moved = f"{subject} {move} from {effect.before:.4f} to {effect.after:.4f} ({effect.delta:+.4f})"
        chance = ", which could be chance" if effect.n > 1 and effect.interval[0] < 0 < effect.interval[1] else ""
        return _closed(moved + chance, condition)
    name = next(iter(change.without)) if len(change.without) == 1 and not change.settings else None
    if high < 0 or low > 0:
        worth, move, least = ("earns", "falls", _down(-high)) if high < 0 else ("costs", "rises", _down(low))
        finding = (
            f"{name}{probably} {worth} at least {least} of {metric}"
            if name
            else f"{subject} {move} by at least {least}"
        )
    else:
        move, most = ("rise", high) if high <= -low else ("fall", -low)
        if not most:
            finding = f"{subject} cannot {move}"
        elif condition:
            # "Probably falls by at most" would read as a forecast of a fall.
            finding = f"{subject} cannot {move} by more than {_up(most)}"
        else:
            finding = f"{subject} could {move} by at most {_up(most)}"
    limits = f"it would go from {effect.before:.4f} to between {effect.low:.4f} and {effect.high:.4f}"
    return _closed(f"{finding}: {limits}", condition)


def _down(value: float) -> str:
    """Rounded so that the claim stays true."""
    return f"{int(value * 1000 + 1e-9) / 1000:.3f}" if value >= 0.001 else f"{value:.1e}"


def _up(value: float) -> str:
    return f"{math.ceil(value * 1000 - 1e-9) / 1000:.3f}"


def overlap_summary(change: Change, similarity: Similarity, n: int, condition: str | None = None) -> str:
    low, high = similarity.overlap
    share = f"{low:.1%}" if high - low < 5e-4 else f"between {low:.1%} and {high:.1%}"
    order = ", in a different order" if low == 1 and similarity.rank_biased_overlap[1] < 1 - 5e-4 else ""
    stays = f"{share} of the top {similarity.k}{_probably(condition)} stays{order}"
    return _closed(f"{capital(str(change))}, {stays}, over {_searches(n)}", condition)


def _searches(n: int) -> str:
    return counted(n, "search", "searches")


def query_summary(change: Change, answer: QueryReplay, metric: str, recorded: Sequence[str], k: int) -> str:
    condition = short_condition_in(answer.reason) if answer.label == "inferred" else None
    before, after, opening, probably = answer.before, answer.after, capital(str(change)), _probably(condition)
    if before is not None and after == before:
        finding = f"{metric}{probably} stays at {before:.4f}"
    elif before is not None and after is not None:
        finding = f"{metric}{probably} {'rises' if after > before else 'falls'} from {before:.4f} to {after:.4f}"
    elif before is not None and answer.low is not None:
        finding = f"{metric}{probably} goes from {before:.4f} to between {answer.low:.4f} and {answer.high:.4f}"
    elif answer.ranking is None:
        return f"{opening}, what this search would return is unknown."
    else:
        finding = f"the top {k}{probably} {_difference(recorded[:k], answer.ranking[:k])}"
    return _closed(f"{opening}, {finding}", condition)


def _difference(old: Sequence[str], new: Sequence[str]) -> str:
    if set(old) == set(new):
        return "stays as it is" if old == new else "has the same documents in another order"
    return f"gains {counted(len({*new} - {*old}), 'document')} and loses {len({*old} - {*new})}"


def attribution_summary(
    contributions: Sequence[Contribution], metric: str, condition: Callable[[Iterable[str]], str | None]
) -> str:
    """`condition` gives what the inferred answers of some operators rest on."""

    def worth(contribution: Contribution, verb: str, value: float) -> str:
        amount = f"{value:.4f}" if contribution.delta is not None else f"at least {_down(value)}"
        return f"{contribution.name}{' probably' * (contribution.label == 'inferred')} {verb} {amount}"

    shown = [contribution for contribution in contributions if contribution.significant]
    earner = min((c for c in shown if c.effect.delta_high < 0), key=lambda c: c.effect.delta_high, default=None)
    harmer = max((c for c in shown if c.effect.delta_low > 0), key=lambda c: c.effect.delta_low, default=None)
    parts = [worth(earner, "earns", -earner.effect.delta_high)] if earner else []
    parts += [worth(harmer, "costs", harmer.effect.delta_low)] if harmer else []
    finding = f"Of {metric}, {' and '.join(parts)}" if parts else f"No single operator is shown to change {metric}"
    stated = [each.name for each in (earner, harmer) if each and each.label == "inferred"]
    sentences = [_closed(finding, condition(stated) if stated else None)]
    for label, sentence in (
        ("bounded", "For {}, only bounds are known."),
        ("inferred", "For {}, the figures are inferred."),
        ("not_replayable", "The removal of {} could not be replayed."),
    ):
        if names := [each.name for each in contributions if each.label == label and each.name not in stated]:
            sentences.append(sentence.format(joined(names)))
    return " ".join(sentences)


def suggestions_summary(result: Suggestions) -> str:
    metric, live = result.metric, result.live
    if live is not None and live.drifted:
        return f"Drifted: {_drift(live)}, so no change is confirmed. Evaluate again, and run suggest on the new run."
    sentences = [_gain(best) for best in result.suggestions[:1]]
    for likely in result.probable[:1]:
        flags = shlex.join([*Change.of(likely.without, likely.set).flags, *_live_test(live)])
        sentences += [_gain(likely), f"It is not confirmed; to test it, replay with `{flags}`."]
    if sentences:
        return " ".join(sentences)
    unsettled = 0 if live else sum(count for label, count in result.labels.items() if label != "exact")
    finding = f"of {result.tried} tried, none is shown to raise {metric}, or to save time without lowering it"
    remedy = f" The traces give no exact answer for {unsettled} of them; --live can." if unsettled else ""
    return f"No change is confirmed: {finding}.{remedy}"


def _gain(best: Suggestion) -> str:
    opening, effect = capital(best.change), best.effect
    metric = effect.metric + _probably(best.condition)
    if best.goal == "latency":
        faster = f"a search is about {-best.latency_delta_ms:,.0f} ms faster"
        return _closed(f"{opening}, {faster}, and {metric} holds", best.condition)
    gain = f"at least {_down(effect.delta_low)}" if effect.delta is None else f"{effect.delta:.4f}"
    tested = f"on {effect.n:,} held-out queries"
    return _closed(f"{opening}, {metric} rises by {gain} {tested}", best.condition)


def without_condition(reason: str) -> str:
    """For where the assumptions are stated already."""
    return reason.replace(found, "the answer is inferred", 1) if (found := condition_in(reason)) else reason


def reasons_beside_assumptions(reasons: Mapping[str, int]) -> Counter[str]:
    """With the number of searches that have each. Those of inferred answers keep only their remedy."""
    found = Counter[str]()
    for reason, count in reasons.items():
        found[without_condition(reason)] += count
    return found


def replay_sections(result: Replay, command: Command | None = None) -> Iterator[Section]:
    answers = ", ".join(f"{count:,} {label}" for label, count in result.labels.items())
    yield Section(sentences=[result.summary, f"Answers: {answers}."])

    def line(*options: str) -> str:
        flags = Change.of(result.without, result.set).flags
        return command("replay", [*flags, *options]) if command else shlex.join(options)

    answered = result.labels.get("not_replayable") != result.n
    unsettled = answered and not result.live and any(e.delta_low < 0 < e.delta_high for e in result.effects[:1])
    if unsettled:
        title = f"The bounds are too wide to say whether {result.effects[0].metric} rises or falls. To settle it"
        yield Section(title, items=[line("--live")])
    if answered:
        rows = (
            {"metric": e.metric, "before": formats.metric(e.before), "after": span(e.low, e.high), **_cells(e, "delta")}
            for e in result.effects
        )
        yield Section(table=Table.of(rows, text=["metric"]))
        yield Section(sentences=list(_other_effects(result)))
    why = [f"{_searches(count)}: {reason}" for reason, count in result.reasons.items() if not condition_in(reason)]
    yield Section("Why", items=why[:_LISTED])
    if result.audit is not None:
        yield from _audit_sections(result.audit)
    yield from _evidence_below_summary(result)
    if "inferred" in result.labels and not unsettled:
        only_live = result.audit is not None or any(reason.endswith(ONLY_LIVE) for reason in result.reasons)
        # An audit tests the bounds, and does not narrow them.
        wide = any(2 * effect.undecided > effect.n for effect in result.effects[:1])
        test = _live_test(result.live) if only_live or wide or (result.live and result.live.searches) else AUDIT
        if GENERATE not in test and any(GENERATE in reason for reason in result.reasons):
            test = (*test, GENERATE)
        yield Section("To test what is inferred", items=[line(*test)])
    yield _hints(result.hints)


def _evidence_below_summary(result: Replay | Attribution | Suggestions) -> Iterator[Section]:
    """A summary that rests on one assumption has stated it."""
    yield from evidence_sections(result.live, (), ())
    said = result.summary.lower()
    rest = [each for each in result.assumes if f"if {each.removesuffix('.').lower()}, as " not in said]
    yield Section("Assumes" if len(rest) == len(result.assumes) else "Also assumes", items=rest)


def _cells(effect: Effect, delta: str) -> dict[str, str]:
    undecided = f", {effect.undecided} undecided" if effect.undecided else ""
    return {
        delta: span(effect.delta_low, effect.delta_high, sign=True),
        "95% interval": span(*effect.interval, sign=True),
        "win/loss/tie": f"{effect.wins}/{effect.losses}/{effect.ties}{undecided}",
    }


def _other_effects(result: Replay) -> Iterator[str]:
    similarity, cost = result.similarity, result.cost_delta_per_1000
    overlap, biased = span(*similarity.overlap), span(*similarity.rank_biased_overlap)
    yield f"Overlap with the old top {similarity.k}: {overlap}. Rank-biased overlap: {biased}."
    priced = f", and in cost: {formats.amount(cost, sign=True)} per 1,000 searches" if cost else ""
    yield f"Estimated change in time: {formats.duration(result.latency_delta_ms, sign=True)} per search{priced}."
    if len(result.queries) == 1 and result.queries[0].ranking is not None:
        probably = ", probably" if result.queries[0].label == "inferred" else ""
        yield f"New ranking{probably}: {' '.join(result.queries[0].ranking) or '(empty)'}"


def _audit_sections(audit: Audit) -> Iterator[Section]:
    found = "no offline answer disagrees" if audit.compared else "nothing was checked, and --live shows why"
    if ids := [each.query_id for each in audit.disagreements]:
        found = (
            f"{counted(len(ids), 'offline answer disagrees', 'offline answers disagree')} ({formats.listing(ids, 3)})"
        )
    items = []
    if audit.drifted:
        items.append(f"{_drifted(audit.drifted)}.")
    if audit.nondeterministic:
        items.append(f"Not deterministic: {', '.join(audit.nondeterministic)}.")
    sentence = f"Audit: of {audit.sampled:,} sampled, {audit.compared:,} could be compared with a live run; {found}."
    yield Section(sentences=[sentence], items=items)
    yield _withdrawn(audit.withdrawn)


def _withdrawn(withdrawn: Sequence[str]) -> Section:
    return Section("Assumptions that proved wrong (neither this result nor later ones use them)", items=withdrawn)


def _hints(hints: Sequence[RuleHint]) -> Section:
    lines = [line for hint in hints for line in (f"{hint.operator}: {hint.rule}", f"  Use it only if {hint.promise}.")]
    return Section("Rules that fit every recorded call, which you can declare in @rt.operator", items=lines)


def evidence_sections(live: LiveReport | None, hints: Sequence[RuleHint], assumes: Sequence[str]) -> Iterator[Section]:
    """What a result rests on, and which rules would make it stronger."""
    if live is not None and live.searches:
        yield Section(sentences=list(_live_sentences(live)))
        yield _withdrawn(live.withdrawn)
    yield Section("Assumes", items=assumes)
    yield _hints(hints)


def _live_sentences(live: LiveReport) -> Iterator[str]:
    resumed = f" ({live.resumed:,} resumed)" if live.resumed else ""
    saved = f" and {counted(live.scores_saved, 'score')}" if live.scores_saved else ""
    ran = f"{_searches(live.searches)}{resumed} with {counted(live.calls, 'operator call')}"
    yield f"Ran {ran}; reusing results saved {counted(live.calls_saved, 'call')}{saved}."
    if live.not_reused:
        yield f"Reuse was turned off for {joined(live.not_reused)}: a search without reuse gave a different result."
    if live.drifted:
        where = joined([f"{name} ({count:,})" for name, count in live.drift_at.items()])
        yield f"Drift: searches first differ from their traces at {where}."
        yield "For those, the changed live run is compared with the unchanged one, and no new scores are stored."
    else:
        yield "No drift: with nothing changed, every search matched its trace."


def attribution_sections(result: Attribution, command: Command) -> Iterator[Section]:
    whole = f"The whole pipeline scores {result.total:.4f} on {formats.queries(result.n)}."
    yield Section(sentences=[result.summary, whole])
    priced, inferred = any(operator.cost_per_1000 for operator in result.operators), bool(shapley_caveat(result))
    rows = (_operator_row(operator, priced, inferred) for operator in result.operators)
    yield Section(table=Table.of(rows, text=["operator", "label"]))
    slices = (
        {"operator": operator.name, "slice": f"{each.key}={each.value}", "queries": f"{each.effect.n:,}"}
        | _removal_cells(operator, each)
        | {"win/loss/tie": ""}
        for operator in result.operators
        for each in operator.slices
    )
    yield Section(table=Table.of(slices, text=["operator", "slice", "label"]))
    why = [each for each in result.operators if each.reason and not condition_in(each.reason)]
    yield Section("Why", items=[f"Without {each.name}: {each.reason}" for each in why])
    yield from _evidence_below_summary(result)
    if result.condition:
        yield Section("To test what is inferred", items=[command("attribute", [*_live_test(result.live)])])
    yield _hints(result.hints)


def shapley_caveat(result: Attribution) -> list[str]:
    inferred = any(each.shapley and each.shapley.inferred for each in result.operators)
    return [f"The Shapley values are inferred, and are right only {result.condition}."] if inferred else []


def _removal_cells(operator: Contribution, of: Contribution | Slice) -> dict[str, str]:
    figures = _cells(of.effect, "without it") | {"p (adj.)": formats.p_value(of.p_adjusted)}
    return {"label": operator.label, **(dict.fromkeys(figures, "") if operator.label == "not_replayable" else figures)}


def _operator_row(operator: Contribution, priced: bool, inferred: bool) -> dict[str, str]:
    share = ""
    if shapley := operator.shapley:
        share = span(shapley.low, shapley.high, sign=True) + (f" ± {shapley.error:.4f}" if shapley.error else "")
    return {
        "operator": operator.name,
        **_removal_cells(operator, operator),
        "Shapley (inferred)" if inferred else "Shapley": share,
        "ms": formats.milliseconds(operator.milliseconds),
        "cost/1,000": formats.amount(operator.cost_per_1000 if priced else None),
    }


def suggestions_sections(result: Suggestions, command: Command) -> Iterator[Section]:
    def listed(standing: str, suggestions: Sequence[Suggestion]) -> Section:
        rows = (
            {standing: each.change, "for": each.goal, "label": each.label}
            | _cells(each.effect, result.metric)
            | {"ms": formats.milliseconds(each.latency_delta_ms, sign=True)}
            for each in suggestions
        )
        return Section(table=Table.of(rows, text=[standing, "for", "label"]))

    tried = f"Tried {result.tried} changes on {result.chosen_on:,} queries"
    yield Section(sentences=[result.summary, f"{tried}, keeping {result.tested_on:,} aside to test the best."])
    yield listed("confirmed", result.suggestions)
    for best in result.suggestions[:1]:
        helps, hurts = (formats.some_queries(ids) if ids else "none" for ids in (best.helps, best.hurts))
        yield Section(sentences=[f"It helps {helps}, and hurts {hurts}."])
    yield from _pasted(result.suggestions)
    yield listed("probable", result.probable)
    changes = (Change.of(each.without, each.set) for each in result.probable)
    yield Section("To test", items=[command("replay", [*change.flags, *_live_test(result.live)]) for change in changes])
    yield from _pasted(result.probable)
    yield listed(
        "drifted, not confirmed" if result.live and result.live.drifted else "not confirmed", result.unconfirmed
    )
    yield listed("unsettled", result.open)
    if result.open and result.live is None:
        yield Section("To settle those", items=[command("suggest", ["--live"])])
    yield from _evidence_below_summary(result)


def _pasted(suggestions: Sequence[Suggestion]) -> Iterator[Section]:
    for each in suggestions:
        if each.code:
            yield Section(f"The code for {each.change.removeprefix('with ')}", items=[each.code])
