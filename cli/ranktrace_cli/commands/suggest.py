"""`ranktrace suggest`: one change that raises the metric, or saves time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli import replay_options as options
from ranktrace_cli import replay_output as parts
from ranktrace_cli.options import Db, Json
from ranktrace_cli.output import emit, say, table, working

if TYPE_CHECKING:
    from ranktrace_replay.results import Suggestion, Suggestions

_LISTED = 6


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
        show(result)


def show(result: Suggestions) -> None:
    say(result.summary)
    tried = f"Tried {result.tried} changes on {result.chosen_on:,} queries"
    say(f"{tried}, keeping {result.tested_on:,} aside to test the best.")
    _table("confirmed", result.suggestions, result.metric)
    for best in result.suggestions[:1]:
        say()
        say(f"It helps {_some(best.helps)}, and hurts {_some(best.hurts)}.")
    _table("not confirmed", result.unconfirmed, result.metric)
    _table("unsettled, without --live", result.open, result.metric)
    parts.evidence(result.live, (), result.assumes)


def _table(title: str, suggestions: Sequence[Suggestion], metric: str) -> None:
    rows = [
        (
            s.change,
            s.goal,
            s.label,
            parts.delta(s.effect),
            parts.interval(s.effect),
            parts.record(s.effect),
            f"{s.latency_delta_ms:+,.2f}",
        )
        for s in suggestions
    ]
    if rows:
        say()
        table((title, "for", "label", metric, "95% interval", "win/loss/tie", "ms"), rows, right=range(3, 7))


def _some(ids: Sequence[str]) -> str:
    listed = ", ".join(ids[:_LISTED]) + (", ..." if len(ids) > _LISTED else "")
    return f"{len(ids):,} ({listed})" if ids else "none"
