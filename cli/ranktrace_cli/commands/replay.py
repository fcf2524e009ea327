"""`ranktrace replay`, `attribute` and `suggest`: what the results would be with operators removed or changed."""

from __future__ import annotations

from typing import Annotated

import typer

from ranktrace_cli import options
from ranktrace_cli.options import Db, Json, Ray, say_workers
from ranktrace_cli.output import emit, show_sections, working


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
    from ranktrace_replay import report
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
        show_sections(report.replay_sections(result))
        say_workers(result.workers)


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
    from ranktrace_replay import report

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
        show_sections(report.attribution_sections(result))
        say_workers(result.workers)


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
    from ranktrace_replay import report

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
        show_sections(report.suggestions_sections(result))
