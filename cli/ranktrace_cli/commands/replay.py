"""`ranktrace replay`: what the results would be with an operator removed or changed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli import replay_options as options
from ranktrace_cli import replay_output as parts
from ranktrace_cli.options import Db, Json
from ranktrace_cli.output import emit, say, table, working
from ranktrace_cli.ray_options import Ray, say_workers

if TYPE_CHECKING:
    from ranktrace_replay.results import Audit, Replay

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
        show(result)
        say_workers(result.workers)


def show(result: Replay) -> None:
    say(result.summary)
    say("Answers: " + ", ".join(f"{count:,} {label}" for label, count in result.labels.items()) + ".")
    if result.labels.get("not_replayable") != result.n:
        _show_figures(result)
    parts.section("Why:", (f"{count:,}: {reason}" for reason, count in list(result.reasons.items())[:_LISTED]))
    if result.audit is not None:
        _show_audit(result.audit)
    parts.evidence(result.live, result.hints, result.assumes)


def _show_figures(result: Replay) -> None:
    say()
    if result.effects:
        rows = [
            (
                e.metric,
                f"{e.before:.4f}",
                parts.span(e.low, e.high, ".4f"),
                parts.delta(e),
                parts.interval(e),
                parts.record(e),
            )
            for e in result.effects
        ]
        table(("metric", "before", "after", "delta", "95% interval", "win/loss/tie"), rows, right=range(1, 6))
        say()
    similarity = result.similarity
    overlap, biased = parts.span(*similarity.overlap, ".3f"), parts.span(*similarity.rank_biased_overlap, ".3f")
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
    parts.section("Withdrawn, here and in later replays:", audit.withdrawn)
