"""`ranktrace replay`, `attribute` and `suggest`: what the results would be with operators removed or changed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli import options as options
from ranktrace_cli.options import Db, Json, Ray, say_workers
from ranktrace_cli.output import emit, say, table, working

if TYPE_CHECKING:
    from ranktrace_replay.results import (
        Attribution,
        Audit,
        Contribution,
        Effect,
        LiveReport,
        Replay,
        RuleHint,
        Suggestion,
        Suggestions,
    )


def span(low: float, high: float, form: str = "+.4f") -> str:
    # Rounding first keeps a minus sign off a zero.
    ends = [format(round(end, 9) + 0.0, form) for end in (low, high)]
    return " to ".join(dict.fromkeys(ends))


def delta(effect: Effect) -> str:
    return span(effect.delta_low, effect.delta_high)


def interval(effect: Effect) -> str:
    return "{:+.4f} to {:+.4f}".format(*effect.interval)


def record(effect: Effect) -> str:
    undecided = effect.n - effect.wins - effect.losses - effect.ties
    return f"{effect.wins}/{effect.losses}/{effect.ties}" + (f", {undecided} open" if undecided else "")


def section(title: str, lines: Iterable[str]) -> None:
    if lines := list(lines):
        say()
        say(title)
        for line in lines:
            say(f"  {line}")


def evidence(live: LiveReport | None, hints: Sequence[RuleHint], assumes: Sequence[str]) -> None:
    from ranktrace_evaluation.diagnosis.explain import counted

    if live is not None and live.searches:
        say()
        resumed = f" ({live.resumed:,} resumed)" if live.resumed else ""
        saved = f", and {counted(live.scores_saved, 'score')}" if live.scores_saved else ""
        ran = f"{counted(live.searches, 'search', 'searches')}{resumed} in {counted(live.calls, 'operator call')}"
        say(f"Ran {ran}; reuse saved {counted(live.calls_saved, 'call')}{saved}.")
        if live.drifted:
            where = ", ".join(f"{name} ({count:,})" for name, count in live.drift_at.items())
            differ = counted(live.drifted, "unchanged search differs from its", "unchanged searches differ from their")
            say(f"Drift: {differ} record, first at {where}.")
            say("Their deltas compare the two live runs, and nothing was learned from them.")
        else:
            say("No drift: every unchanged search matched its record.")
        section("Withdrawn from offline replay:", live.withdrawn)
    section(
        "These rules reproduce every recorded call:",
        (line for hint in hints for line in (f"{hint.operator}: {hint.rule}", f"  Use it only if {hint.promise}.")),
    )
    section("Assumes:", assumes)


_LISTED = 5


def replay(
    run: options.Run = None,
    without: Annotated[list[str] | None, typer.Option(metavar="OP", help="Remove this operator. Repeatable.")] = None,
    set: Annotated[
        list[str] | None, typer.Option(metavar="OP.PARAM=V", help="Set a parameter, as in fusion.k=50. Repeatable.")
    ] = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="M", help="Repeatable.", show_default="the run's first")
    ] = None,
    query: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Answer only for this query, or production trace.")
    ] = None,
    live: options.Live = False,
    audit: Annotated[
        int, typer.Option(metavar="N", min=0, help="Check the offline answers against N live runs.", show_default=False)
    ] = 0,
    callable: options.Callable = None,
    queries: options.Queries = None,
    generate: options.Generate = False,
    restart: options.Restart = False,
    service: options.Service = None,
    pipeline: options.Pipeline = None,
    since: options.Since = None,
    until: options.Until = None,
    limit: options.Limit = None,
    ray: Ray = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Replay traces with an operator removed or changed, and say how far the answer can be trusted."""
    import ranktrace_replay
    from ranktrace_replay.change import parse_settings

    with working("replaying") as progress:
        result = ranktrace_replay.replay(
            options.source(run, service, pipeline, since, until, limit),
            without=without or (),
            set=parse_settings(set or ()),
            metrics=metric,
            only=query or None,
            live=live,
            audit=audit,
            code=options.code(live or bool(audit), callable, queries, generate, restart),
            ray=ray,
            db=db,
            progress=progress,
        )
    if json:
        emit(result)
    else:
        show_replay(result)
        say_workers(result.workers)


def show_replay(result: Replay) -> None:
    say(result.summary)
    say("Answers: " + ", ".join(f"{count:,} {label}" for label, count in result.labels.items()) + ".")
    if result.labels.get("not_replayable") != result.n:
        _show_figures(result)
    section("Why:", (f"{count:,}: {reason}" for reason, count in list(result.reasons.items())[:_LISTED]))
    if result.audit is not None:
        _show_audit(result.audit)
    evidence(result.live, result.hints, result.assumes)


def _show_figures(result: Replay) -> None:
    say()
    if result.effects:
        rows = [
            (
                e.metric,
                f"{e.before:.4f}",
                span(e.low, e.high, ".4f"),
                delta(e),
                interval(e),
                record(e),
            )
            for e in result.effects
        ]
        table(("metric", "before", "after", "delta", "95% interval", "win/loss/tie"), rows, right=range(1, 6))
        say()
    similarity = result.similarity
    overlap, biased = span(*similarity.overlap, ".3f"), span(*similarity.rank_biased_overlap, ".3f")
    say(f"Overlap at {similarity.k}: {overlap}. Rank-biased overlap: {biased}.")
    cost = f", and {result.cost_delta_per_1000:+,.2f} in cost per 1,000" if result.cost_delta_per_1000 else ""
    say(f"Estimated from the record: {result.latency_delta_ms:+,.2f} ms a search{cost}.")
    if len(result.queries) == 1 and result.queries[0].ranking is not None:
        say(f"New ranking: {' '.join(result.queries[0].ranking) or '(empty)'}")


def _show_audit(audit: Audit) -> None:
    say()
    found = (
        f"{len(audit.disagreements):,} offline answers disagree"
        if audit.disagreements
        else "no offline answer disagrees"
        if audit.compared
        else "nothing was checked, and --live shows why"
    )
    say(f"Audit: of {audit.sampled:,} sampled, {audit.compared:,} could be compared with a live run; {found}.")
    for disagreement in audit.disagreements[:_LISTED]:
        say(f"  {disagreement.query_id} ({disagreement.label}): {disagreement.reason}")
    if audit.drifted:
        say(f"  {audit.drifted:,} differ from their record even unchanged.")
    if audit.nondeterministic:
        say(f"  Not deterministic: {', '.join(audit.nondeterministic)}.")
    section("Withdrawn, here and in later replays:", audit.withdrawn)


def attribute(
    run: options.Run = None,
    metric: options.OneMetric = None,
    by: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Slice by this key of the queries' metadata.")
    ] = None,
    live: options.Live = False,
    callable: options.Callable = None,
    queries: options.Queries = None,
    generate: options.Generate = False,
    restart: options.Restart = False,
    service: options.Service = None,
    pipeline: options.Pipeline = None,
    since: options.Since = None,
    until: options.Until = None,
    limit: options.Limit = None,
    ray: Ray = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Show what each operator earns: the effect of removing it alone, and its Shapley value."""
    import ranktrace_replay

    with working("attributing") as progress:
        result = ranktrace_replay.attribute(
            options.source(run, service, pipeline, since, until, limit),
            metric=metric,
            by=by or (),
            live=live,
            code=options.code(live, callable, queries, generate, restart),
            ray=ray,
            db=db,
            progress=progress,
        )
    if json:
        emit(result)
    else:
        show_attribution(result)
        say_workers(result.workers)


def show_attribution(result: Attribution) -> None:
    say(result.summary)
    say(f"The whole pipeline scores {result.total:.4f} on {result.n:,} {'query' if result.n == 1 else 'queries'}.")
    say()
    header = (
        "operator",
        "label",
        "without it",
        "95% interval",
        "win/loss/tie",
        "p (adj.)",
        "Shapley",
        "ms",
        "cost/1,000",
    )
    columns = len(header) - (not any(operator.cost_per_1000 for operator in result.operators))
    table(header[:columns], [_row(operator)[:columns] for operator in result.operators], right=range(2, columns))
    slices = [
        (
            o.name,
            f"{s.key}={s.value}",
            f"{s.effect.n:,}",
            delta(s.effect),
            interval(s.effect),
            _p(s.p_adjusted),
        )
        for o in result.operators
        for s in o.slices
    ]
    if slices:
        say()
        table(("operator", "slice", "n", "without it", "95% interval", "p (adj.)"), slices, right=range(2, 6))
    section("Why:", (f"{operator.name}: {operator.reason}" for operator in result.operators if operator.reason))
    evidence(result.live, result.hints, result.assumes)


def _p(value: float) -> str:
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def _row(operator: Contribution) -> list[str]:
    effect, shapley = operator.effect, operator.shapley
    figures = [delta(effect), interval(effect), record(effect), _p(operator.p_adjusted)]
    if operator.labels.get("not_replayable") == effect.n:
        figures = [""] * len(figures)
    share = "" if shapley is None else span(shapley.low, shapley.high)
    if shapley is not None and shapley.error:
        share += f" ± {shapley.error:.4f}"
    return [
        operator.name,
        operator.label,
        *figures,
        share,
        f"{operator.milliseconds:,.2f}",
        f"{operator.cost_per_1000:,.2f}",
    ]


_LISTED_CHANGES = 6


def suggest(
    run: options.Run = None,
    metric: options.OneMetric = None,
    margin: Annotated[float, typer.Option(metavar="X", help="The loss that a faster change must rule out.")] = 0.02,
    live: options.Live = False,
    callable: options.Callable = None,
    queries: options.Queries = None,
    generate: options.Generate = False,
    restart: options.Restart = False,
    service: options.Service = None,
    pipeline: options.Pipeline = None,
    since: options.Since = None,
    until: options.Until = None,
    limit: options.Limit = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Look for one change that raises the metric, or saves time without harm; confirm it on held-out queries."""
    import ranktrace_replay

    with working("searching") as progress:
        result = ranktrace_replay.suggest(
            options.source(run, service, pipeline, since, until, limit),
            metric=metric,
            margin=margin,
            live=live,
            code=options.code(live, callable, queries, generate, restart),
            db=db,
            progress=progress,
        )
    if json:
        emit(result)
    else:
        show_suggestions(result)


def show_suggestions(result: Suggestions) -> None:
    say(result.summary)
    tried = f"Tried {result.tried} changes on {result.chosen_on:,} queries"
    say(f"{tried}, keeping {result.tested_on:,} aside to test the best.")
    _table("confirmed", result.suggestions, result.metric)
    for best in result.suggestions[:1]:
        say()
        say(f"It helps {_some(best.helps)}, and hurts {_some(best.hurts)}.")
    _table("not confirmed", result.unconfirmed, result.metric)
    _table("unsettled, without --live", result.open, result.metric)
    evidence(result.live, (), result.assumes)


def _table(title: str, suggestions: Sequence[Suggestion], metric: str) -> None:
    rows = [
        (
            s.change,
            s.goal,
            s.label,
            delta(s.effect),
            interval(s.effect),
            record(s.effect),
            f"{s.latency_delta_ms:+,.2f}",
        )
        for s in suggestions
    ]
    if rows:
        say()
        table((title, "for", "label", metric, "95% interval", "win/loss/tie", "ms"), rows, right=range(3, 7))


def _some(ids: Sequence[str]) -> str:
    listed = ", ".join(ids[:_LISTED_CHANGES]) + (", ..." if len(ids) > _LISTED_CHANGES else "")
    return f"{len(ids):,} ({listed})" if ids else "none"
